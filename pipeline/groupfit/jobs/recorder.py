"""Recording of a job's attempts in its table, `job`."""

import time
from contextlib import suppress
from datetime import datetime

from groupfit.errors import DataError, GroupfitError, summarize_error
from groupfit.storage.job_table import JobRow, list_fit_directories, read_current_rows, read_job_rows, update_job_table
from groupfit.storage.metadata import RunMetadata
from groupfit.storage.runs import open_storage

FLUSH_INTERVAL_SECONDS = 1


class JobRecorder:
    """Buffers attempts, since rewriting the table after each of many small fits would take longer than the fits."""

    def __init__(self, output_directory: str) -> None:
        self._storage = open_storage(output_directory)
        self._pending_rows: dict[str, JobRow] = {}
        self._is_reconciled = False
        self._flush_time = time.monotonic()

    def record_success(self, fit: str, attempted_at: datetime, metadata: RunMetadata) -> None:
        """Buffer an attempt that published the run of `metadata`."""
        self._pending_rows[fit] = JobRow.from_run(fit, metadata)._replace(attempted_at=attempted_at)

    def record_failure(self, fit: str, attempted_at: datetime, message: str) -> None:
        """Buffer an attempt that failed, with the run that remains current."""
        current = read_current_rows(self._storage, [fit]).get(fit)
        run_id, finished_at = (current.run_id, current.finished_at) if current else (None, None)
        message = message.encode(errors="backslashreplace").decode()  # a file's name may not be UTF-8
        self._pending_rows[fit] = JobRow(fit, "failed", message, attempted_at, run_id, finished_at)

    def checkpoint_rows(self, is_forced: bool) -> None:
        """Flush if `is_forced` or if the interval has elapsed. After a failure the rows stay for the next flush."""
        if is_forced or time.monotonic() - self._flush_time >= FLUSH_INTERVAL_SECONDS:
            with suppress(GroupfitError):
                self.flush_rows()

    def flush_rows(self) -> None:
        """Write the buffered rows, or raise a DataError."""
        if not self._pending_rows:
            return
        try:
            unrecorded_rows, removed_fits = ({}, []) if self._is_reconciled else self._compare_with_directories()
            update_job_table(self._storage, (unrecorded_rows | self._pending_rows).values(), removed_fits)
        except OSError as error:
            raise DataError(f"The table `job` in {self._storage.address}: {summarize_error(error)}.") from None
        finally:
            self._flush_time = time.monotonic()
        self._pending_rows, self._is_reconciled = {}, True

    def _compare_with_directories(self) -> tuple[dict[str, JobRow], list[str]]:
        """Return rows for the results that have none, such as an earlier release's, and the fits that were deleted."""
        rows, directories = read_job_rows(self._storage), set(list_fit_directories(self._storage))
        removed_fits = [fit for fit, row in rows.items() if row.run_id and fit not in directories]
        return read_current_rows(self._storage, directories - rows.keys() - self._pending_rows.keys()), removed_fits
