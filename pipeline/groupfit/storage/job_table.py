"""job.parquet, the table in a job's output that records the last attempt of each fit."""

import io
import random
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple, Self

import polars as pl
lazy import filelock

from groupfit.errors import DataError
from groupfit.runtime.disk import wrap_output_write_errors
from groupfit.runtime.file_names import INTERNAL_DIRECTORY, JOB_FILE, JOB_LOCK_FILE, OUTPUT_METADATA
from groupfit.runtime.s3 import S3Error
from groupfit.storage.interface import RETRY_DELAYS_SECONDS, Storage, run_concurrently
from groupfit.storage.local import LocalStorage, replace_file, sync_to_disk
from groupfit.storage.metadata import RunMetadata
from groupfit.storage.runs import open_storage, read_current_run
from groupfit.storage.s3 import S3Storage

TIMESTAMP = pl.Datetime("us", "UTC")
JOB_SCHEMA = pl.Schema(
    {
        "fit": pl.String(),
        "status": pl.String(),
        "error": pl.String(),
        "attempted_at": TIMESTAMP,
        "run_id": pl.String(),
        "finished_at": TIMESTAMP,
    }
)
LOCK_TIMEOUT_SECONDS = 60


class JobRow(NamedTuple):
    """A fit's last attempt. `run_id` and `finished_at` are those of its current run, if it has one."""

    fit: str
    status: str
    error: str | None
    attempted_at: datetime
    run_id: str | None
    finished_at: datetime | None

    @classmethod
    def from_run(cls, fit: str, metadata: RunMetadata) -> Self:
        """Return the row of the attempt that published a run."""
        started_at, finished_at = map(datetime.fromisoformat, (metadata.started_at, metadata.finished_at))
        return cls(fit, "ok", None, started_at, metadata.run_id, finished_at)


def build_job_frame(rows: Mapping[str, JobRow]) -> pl.DataFrame:
    """Return `rows` as a table that is sorted by the fit."""
    return pl.DataFrame([rows[name] for name in sorted(rows)], JOB_SCHEMA, orient="row")


def read_job_rows(storage: Storage) -> dict[str, JobRow]:
    """Return the stored rows by fit. An output without the table has none."""
    return _parse_rows(storage.read_bytes(JOB_FILE), storage.address)


def list_fit_directories(storage: Storage) -> list[str]:
    """Return the names of the directories in a job's output that may hold a result."""
    return [name for name in storage.list_directories() if name != INTERNAL_DIRECTORY]


def read_current_rows(storage: Storage, fits: Iterable[str]) -> dict[str, JobRow]:
    """Return the row of the current run of each of `fits` that has a readable one."""

    def read_row(fit: str) -> JobRow | None:
        try:
            run = read_current_run(open_storage(f"{storage.address}/{fit}"))
        except DataError, OSError:
            return None
        return JobRow.from_run(fit, run.metadata) if run else None

    rows = run_concurrently(storage, (partial(read_row, fit) for fit in fits))
    return {row.fit: row for row in rows if row}


def update_job_table(storage: LocalStorage | S3Storage, rows: Iterable[JobRow], removed_fits: Iterable[str]) -> None:
    """Atomically merge `rows` into the table, without losing those that a concurrent run writes."""
    new_rows, removed_names = list(rows), set(removed_fits)

    def merge_rows(content: bytes | None) -> bytes:
        merged = {fit: row for fit, row in _parse_rows(content, storage.address).items() if fit not in removed_names}
        now = datetime.now(UTC)
        for row in new_rows:
            # A concurrent run may have recorded a later attempt. A time in the future comes from a wrong clock.
            if row.fit not in merged or not row.attempted_at < merged[row.fit].attempted_at <= now:
                merged[row.fit] = row
        buffer = io.BytesIO()
        build_job_frame(merged).write_parquet(buffer, metadata=OUTPUT_METADATA)
        return buffer.getvalue()

    if isinstance(storage, S3Storage):
        _update_s3_object(storage, merge_rows)
    else:
        _update_local_file(storage, merge_rows)


def _parse_rows(content: bytes | None, address: str) -> dict[str, JobRow]:
    if content is None:
        return {}
    with suppress(pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError):
        if (frame := pl.read_parquet(content)).schema == JOB_SCHEMA:
            return {row[0]: JobRow(*row) for row in frame.iter_rows()}
    raise DataError(
        f"{address}/{JOB_FILE} is damaged, or was not written by groupfit. Move it, and the next run writes a new one."
    )


def _update_local_file(storage: LocalStorage, update_content: Callable[[bytes | None], bytes]) -> None:
    """Replace the table under a file lock."""
    with wrap_output_write_errors(storage.address):
        lock_path = storage.get_staging_path(JOB_LOCK_FILE, storage.root)
        with filelock.FileLock(lock_path, timeout=LOCK_TIMEOUT_SECONDS, preserve_lock_file=True):
            temporary_path = lock_path.with_suffix(".next")
            temporary_path.write_bytes(update_content(storage.read_bytes(JOB_FILE)))
            replace_file(temporary_path, storage.root / JOB_FILE)
            sync_to_disk(storage.root)


def _update_s3_object(storage: S3Storage, update_content: Callable[[bytes | None], bytes]) -> None:
    """Replace the table with a put that is conditional on its ETag, and start again if another run replaced it."""
    for delay in RETRY_DELAYS_SECONDS:
        time.sleep(delay * random.uniform(0.5, 1))
        response = storage.send_request("get_object", JOB_FILE)
        content = update_content(response and response["Body"])
        condition = {"IfMatch": response["ETag"]} if response else {"IfNoneMatch": "*"}
        if not response:
            with storage.open_client(JOB_LOCK_FILE) as (client, location):
                client.put_object(**location, Body=b"", Metadata=OUTPUT_METADATA)
        try:
            with storage.open_client(JOB_FILE) as (client, location):
                client.put_object(**location, Body=content, Metadata=OUTPUT_METADATA, **condition)
            return
        except S3Error as error:
            if error.status not in (409, 412):
                raise
    raise DataError(f"Other runs kept replacing {storage.address}/{JOB_FILE}.")
