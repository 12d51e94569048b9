"""One attempt at a fit of a job, in this process or in a worker."""

import logging
from collections.abc import Callable
from datetime import UTC, datetime
from logging.handlers import QueueHandler
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple

from groupfit.config.options import FitOptions
from groupfit.config.spelling import current_interface, translate_errors
from groupfit.errors import BusyError, GroupfitError, summarize_error
from groupfit.reporting.text import list_notices
from groupfit.results.result_set import ResultSet
from groupfit.runtime.logs import current_fit, log
from groupfit.runtime.scratch import enclosing_scratch_directory
from groupfit.storage.metadata import RunMetadata
lazy from groupfit.execution.runner import run_fit
lazy from groupfit.scan.shared_scan import SharedScanCache


class WorkerReply(NamedTuple):
    """The outcome of an attempt in a worker: the directory and metadata of its run, or its error."""

    attempted_at: datetime
    outcome: tuple[str, RunMetadata] | GroupfitError
    log_records: list[logging.LogRecord]


def attempt_fit[T](name: str, options: FitOptions | None, function: Callable[[], T]) -> T | GroupfitError:
    """Return `function()`, or log and return its error. Every message names the fit, and spells options as keys."""
    with current_interface.set("job"), current_fit.set(name):
        try:
            with translate_errors(*(vars(options).values() if options else ())):
                return function()
        except GroupfitError as error:
            log.log(logging.WARNING if isinstance(error, BusyError) else logging.ERROR, "%s", error)
            return error
        except Exception as error:
            if isinstance(error.__cause__, KeyboardInterrupt):  # a library wrapped it
                raise KeyboardInterrupt from None
            failure = GroupfitError(f"Unexpected {type(error).__name__}: {summarize_error(error)}.")
            log.exception("%s", str(failure))
            return failure


def report_error(name: str, error: GroupfitError) -> GroupfitError:
    """Log and return an error that occurred outside the fit `name`, as if the fit had raised it."""

    def raise_error() -> GroupfitError:
        raise error

    return attempt_fit(name, None, raise_error)


def run_logged_fit(options: FitOptions, scan_cache: SharedScanCache | None = None) -> ResultSet:
    """Run and publish one fit, and log its summary."""
    log.info("started")
    result_set = run_fit(options, scan_cache)
    metadata = result_set.metadata
    size = f"{metadata.groups:,} fits from {metadata.rows_used:,} rows in {metadata.seconds:.2f} s"
    log.info("published %s; %s", size, f"files read {metadata.files_read:,}, reused {metadata.files_reused:,}")
    for notice in list_notices(result_set):
        log.warning("%s", notice)
    return result_set


def attempt_fit_in_worker(scratch_directory: Path | None, item: tuple[str, FitOptions]) -> WorkerReply:
    """Attempt the named fit, and return its outcome and log in a form that can be pickled."""
    name, options = item
    enclosing_scratch_directory.set(scratch_directory)
    records: SimpleQueue[logging.LogRecord] = SimpleQueue()
    log.logger.handlers = [QueueHandler(records)]
    log.setLevel(logging.INFO)
    attempted_at = datetime.now(UTC)

    def publish_fit() -> tuple[str, RunMetadata]:
        run = run_logged_fit(options).run
        assert run
        return run.directory, run.metadata

    outcome = attempt_fit(name, options, publish_fit)
    if isinstance(outcome, GroupfitError):  # a subclass's constructor may not accept the message alone
        public_type = next(base for base in type(outcome).__mro__ if base.__module__ == GroupfitError.__module__)
        outcome = public_type(str(outcome))
        outcome.is_translated = True
    return WorkerReply(attempted_at, outcome, [records.get() for _ in range(records.qsize())])
