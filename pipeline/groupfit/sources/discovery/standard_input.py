"""Standard input, spooled to a file because a fit may read its rows twice and a job may hold several fits."""

import atexit
import shutil
import sys
from contextlib import ExitStack
from functools import cache
from typing import IO, Any

from groupfit.config.addresses import STDIN
from groupfit.errors import UsageError
from groupfit.runtime.scratch import create_scratch_directory
from groupfit.sources.files import SourceFile


def spool_standard_input() -> SourceFile:
    """Return a temporary file with the content of standard input."""
    if sys.stdin is None or sys.stdin.isatty() or not hasattr(sys.stdin, "buffer"):
        raise UsageError("The source - is standard input, but nothing is piped in.")
    return _spool_stream(sys.stdin.buffer)


@cache
def _spool_stream(stream: IO[Any]) -> SourceFile:
    """Copy `stream` to a scratch directory, once. The copy is deleted when the process exits."""
    with ExitStack() as stack:
        path = stack.enter_context(create_scratch_directory()) / "input"
        with path.open("wb") as output:
            shutil.copyfileobj(stream, output, 1 << 20)
        atexit.register(stack.pop_all().close)
    return SourceFile(str(path), "standard input", STDIN, STDIN, path.stat().st_size)
