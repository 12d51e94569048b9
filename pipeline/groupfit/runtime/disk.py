"""Translation of full-disk errors into DataErrors that name the path, which the libraries' errors seldom do."""

import errno
import os
import re
import tempfile
from collections.abc import Generator
from contextlib import contextmanager

from groupfit.errors import DataError, GroupfitError

DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT)
# DuckDB stops spilling just before the disk is full, with an out-of-memory error that names this setting.
SPILL_LIMIT_SETTING = "max_temp_directory_size"


@contextmanager
def wrap_output_write_errors(address: str) -> Generator[None]:
    """Convert a full-disk error in the block into a DataError that names the output `address`."""
    try:
        yield
    except Exception as error:
        _raise_if_disk_full(error, address, "Free some space, or choose another --out.")
        raise


@contextmanager
def wrap_temporary_write_errors() -> Generator[None]:
    """Convert a full-disk error in the block into a DataError that names the temporary directory."""
    try:
        yield
    except Exception as error:
        directory, path_match = tempfile.gettempdir(), re.search('Could not write file "([^"]*)"', str(error))
        if path_match and not path_match[1].startswith(directory):  # the target of a COPY in a user's query
            _raise_if_disk_full(error, path_match[1], "Free some space.")
        remedy = "Free some space, or set TMPDIR to a larger disk."
        _raise_if_disk_full(error, f"temporary files in {directory}", remedy)
        raise


def _raise_if_disk_full(error: Exception, target: str, remedy: str) -> None:
    """Raise a DataError if `error`, from Python, pyarrow, DuckDB or xlsxwriter, reports a full disk."""
    if isinstance(error, GroupfitError):
        return
    for code in (*DISK_FULL_ERRNOS, errno.EFBIG):
        if getattr(error, "errno", None) == code or os.strerror(code) in str(error):
            cause = "The disk is full" if code in DISK_FULL_ERRNOS else "The disk is full, or limits the size of a file"
            raise DataError(f"{cause}: {target} can't be written ({os.strerror(code)}). {remedy}") from None
    if SPILL_LIMIT_SETTING in str(error):
        raise DataError(f"The disk is full: {target} can't be written. {remedy}") from None
