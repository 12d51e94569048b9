"""Process setup for a command: signals, standard streams, exit codes, logging and the progress bar."""

import io
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Generator
from contextlib import contextmanager, suppress
from typing import Any, TextIO
lazy import resource

lazy from rich.console import Console
lazy from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from groupfit.config.spelling import current_interface
from groupfit.errors import DataError, GroupfitError, escape_unprintable
from groupfit.runtime.logs import log
from groupfit.runtime.progress import progress

PROGRESS_DELAY_SECONDS = 0.7  # before the progress bar appears


class _StderrHandler(logging.Handler):
    """Prints log records to standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        # sys.stderr is looked up on each call, since the progress bar replaces it.
        # A traceback is indented, so that none of its lines can be mistaken for a record.
        print("\n  ".join(map(escape_unprintable, self.format(record).split("\n"))), file=sys.stderr)


class _StandardStream(io.FileIO):
    """Standard output or error. After a failed write it discards all data. Only standard output's failure raises."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            _redirect_to_null(self.fileno())
            if self.fileno() == 2:
                return len(data)
            if isinstance(error, BrokenPipeError):
                raise SystemExit(141) from None  # as after SIGPIPE, which Windows lacks
            raise DataError(f"Can't write to standard output: {error.strerror}.") from None


def _redirect_to_null(descriptor: int) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def _reopen_stream(stream: TextIO | None, descriptor: int) -> TextIO:
    """Return a replacement for a standard stream that writes UTF-8 in any locale, and handles write errors."""
    if stream is None:  # it is closed, so the next opened file would reuse its descriptor
        _redirect_to_null(descriptor)
    raw = _StandardStream(descriptor, "w", closefd=False)
    is_line_buffered = descriptor == 2 or raw.isatty()
    return io.TextIOWrapper(io.BufferedWriter(raw), "utf-8", "backslashreplace", line_buffering=is_line_buffered)


@contextmanager
def supervise_process() -> Generator[None]:
    """Set up the streams and logging, and convert errors and signals into a message and an exit code."""
    received_signals: list[int] = []

    def handle_signal(signal_number: int, frame: object) -> None:
        received_signals.append(signal_number)
        if len(received_signals) == 1:  # a second signal must not interrupt the cleanup
            raise KeyboardInterrupt

    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, handle_signal)
    sys.stdout, sys.stderr = _reopen_stream(sys.stdout, 1), _reopen_stream(sys.stderr, 2)
    with suppress(ImportError, ValueError, OSError):  # a query keeps the files of all its results open
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    handler = _StderrHandler()
    if not sys.stderr.isatty():
        handler.formatter = logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%SZ")
        handler.formatter.converter = time.gmtime
    log.logger.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        try:
            with current_interface.set("cli"):
                yield
        finally:
            sys.stdout.flush()
    except BaseException as error:
        # Libraries re-raise an interrupt as various exception types.
        if received_signals:
            log.error("Stopped by %s.", signal.Signals(received_signals[0]).name)
            raise SystemExit(128 + received_signals[0]) from None
        if isinstance(error, GroupfitError):
            print(f"Error: {escape_unprintable(str(error))}", file=sys.stderr)
            raise SystemExit(error.exit_code) from None
        raise


@contextmanager
def prepare_execution(threads: int | None) -> Generator[None]:
    """Set the libraries' thread counts, which they read on import, and show progress if stderr is a terminal."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its threads spin at startup, and groupfit has its own
    if threads and threads > 0:
        os.environ["POLARS_MAX_THREADS"] = os.environ["OMP_NUM_THREADS"] = str(threads)
    if not sys.stderr.isatty():
        yield
        return
    progress.is_displayed, finished = True, threading.Event()
    thread = threading.Thread(target=_show_progress, args=[finished], daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()


def _show_progress(finished: threading.Event) -> None:
    """Draw the progress bar until `finished` is set."""
    if finished.wait(PROGRESS_DELAY_SECONDS):
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.tasks[bar.add_task(progress.stage, total=None)]
        while not finished.wait(0.1):
            fraction = progress.get_fraction()
            task.description, task.total, task.completed = (
                progress.get_description(),
                None if fraction is None else 1,
                fraction or 0,
            )
