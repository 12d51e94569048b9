"""The transaction that publishes a run: lock, write an immutable directory, commit one pointer, delete old files."""

import json
import re
import secrets
from collections.abc import Callable, Collection, Generator, Iterable
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from groupfit.config.options import Address
from groupfit.errors import BusyError, DataError, GroupfitError
from groupfit.runtime.file_names import INTERNAL_DIRECTORY, POINTER_FILE, STABLE_FILE_NAMES, SUMMARY_FILE, TABLE_NAMES
from groupfit.runtime.logs import log
from groupfit.runtime.s3 import S3Error
from groupfit.runtime.streams import map_in_threads
from groupfit.storage.committer import Committer
from groupfit.storage.interface import Storage, run_concurrently
from groupfit.storage.local_committer import LocalCommitter
from groupfit.storage.metadata import RunMetadata
from groupfit.storage.runs import (
    MANIFEST_FILE,
    RUN_DIRECTORY_PATTERN,
    RUN_ID_PATTERN,
    RUNS_DIRECTORY,
    STATS_DIRECTORY,
    PublishedRun,
    deduplicate_runs,
    generate_run_id,
    open_storage,
    parse_metadata,
    parse_pointer,
    read_current_directory,
)
from groupfit.storage.s3 import S3Storage
from groupfit.storage.s3_committer import S3Committer

MIN_THREADED_BYTES = 1 << 20  # of local files; for less, starting the threads costs more than they save
# Only names that match are ever deleted.
DELETABLE_NAME = re.compile(
    rf"{RUN_DIRECTORY_PATTERN}/({'|'.join((*STABLE_FILE_NAMES, MANIFEST_FILE))})?"
    rf"|{STATS_DIRECTORY}/{RUN_ID_PATTERN}-\d+\.parquet"
)


@contextmanager
def begin_transaction(
    address: Address | None, keep_runs: int, scratch_directory: Path
) -> Generator[Transaction | None]:
    """Lock the output and yield a transaction, or None without an `address`. An exception rolls it back."""
    if not address:
        yield None
        return
    storage = open_storage(address)
    committer: Committer = S3Committer(storage) if isinstance(storage, S3Storage) else LocalCommitter(storage)
    with committer.acquire_lock() as (pointer, summary):
        parse_metadata(summary, storage.address)  # rejects a newer format, whatever its layout
        transaction = Transaction(committer, parse_pointer(pointer), keep_runs, scratch_directory)
        try:
            yield transaction
        except BaseException as error:
            # On S3 the winner of a race deletes the files of the loser, which may then fail before its commit.
            if transaction.roll_back() and isinstance(error, S3Error):
                raise BusyError(f"Another run published to {storage.address} first.") from None
            raise


class Transaction:
    """The files of one run, from their creation until the commit or the rollback."""

    def __init__(self, committer: Committer, base_directory: str | None, keep_runs: int, scratch: Path) -> None:
        self.storage = committer.storage
        self._committer, self._keep_runs, self._scratch_directory = committer, keep_runs, scratch
        self._base_directory = base_directory  # of the run that was current when the transaction began
        self.previous_run = _prefetch_run(self.storage, base_directory) if base_directory else None
        self.run_id = generate_run_id()
        self.directory = f"{RUNS_DIRECTORY}/{self.run_id}"
        self._written_names: list[str] = []

    def validate_stable_paths(self, tables: Collection[str]) -> None:
        """Raise a DataError if publishing `tables` would replace a file that groupfit did not write."""
        for name in _list_stable_names(tables):
            if self._committer.is_foreign(name, self._base_directory):
                raise DataError(
                    f"{self.storage.address.rstrip('/')}/{name} was not written by groupfit, and will not be replaced. "
                    "Move it, or specify another --out."
                )

    def get_table_name(self, table: str) -> str:
        """Return the storage name of a table of this run."""
        return f"{self.directory}/{table}.parquet"

    def allocate_stats_name(self) -> str:
        """Return an unused storage name for a file that later runs may reuse."""
        name = f"{STATS_DIRECTORY}/{self.run_id}-{len(self._written_names)}.parquet"
        self._written_names.append(name)
        return name

    def stage_file(self, name: str) -> Path:
        """Register a new file for rollback, and return the local path at which to write it."""
        self._written_names.append(name)
        return self.storage.get_staging_path(name, self._scratch_directory)

    def persist_files(self, names: Collection[str]) -> dict[str, str | None]:
        """Make staged files durable, and return their checksums by name."""

        paths = {name: self.storage.get_staging_path(name, self._scratch_directory) for name in names}

        def persist_file(name: str) -> str | None:
            self.storage.persist_file(name, paths[name])
            return self.storage.get_checksum(name)

        is_slow = self.storage.is_remote or sum(path.stat().st_size for path in paths.values()) >= MIN_THREADED_BYTES
        return dict(zip(names, map_in_threads(persist_file, names, len(TABLE_NAMES) if is_slow else 1), strict=True))

    def fetch_files(self, names: Collection[str]) -> list[Path]:
        """Return local paths with the content of `names`."""
        calls = [partial(self.storage.fetch_file, name, self._scratch_directory) for name in names]
        return run_concurrently(self.storage, calls)

    def copy_file(self, source: str, target: str, source_checksum: str | None) -> str | None:
        """Copy a stored file into this transaction, and return the checksum of the copy."""
        self._written_names.append(target)
        return self.storage.copy_file(source, target, source_checksum)

    def copy_previous_tables(self, checksums: dict[str, str | None]) -> dict[str, str | None]:
        """Copy the previous run's tables, and adopt the run id that they contain. Return the new checksums by table."""
        assert self.previous_run
        self.run_id = self.previous_run.metadata.run_id
        self.directory = f"{RUNS_DIRECTORY}/{self.run_id}-{secrets.token_hex(4)}"
        calls = [
            partial(self.copy_file, self.previous_run.get_table_name(table), self.get_table_name(table), checksum)
            for table, checksum in checksums.items()
        ]
        return dict(zip(checksums, run_concurrently(self.storage, calls), strict=True))

    def list_earlier_runs(self, is_repeat: bool) -> list[str]:
        """Return the directories of earlier runs, newest first, without the previous run if this one repeats it."""
        directories = deduplicate_runs(self.previous_run.list_retained_runs()) if self.previous_run else []
        return directories[1:] if is_repeat else directories

    def commit(
        self,
        metadata: RunMetadata,
        manifest_bytes: bytes,
        tables: Collection[str],
        reusable_names: Collection[str],
        is_repeat: bool,
    ) -> PublishedRun:
        """Make this run current, and delete the files that no retained run needs.

        `tables` must be persisted already. `reusable_names` are the stored files that the next run may reuse.
        """
        earlier_runs = self.list_earlier_runs(is_repeat)[: self._keep_runs - 1]
        metadata = replace(metadata, earlier_runs=earlier_runs)
        contents = {
            MANIFEST_FILE: manifest_bytes,
            SUMMARY_FILE: f"{json.dumps(metadata.to_dict(), indent=2)}\n".encode(),
            POINTER_FILE: self.directory.encode(),
        }
        calls: list[Callable[[], Any]] = [partial(self._write_file, *item) for item in contents.items()]
        calls += [partial(self._committer.is_foreign, name, self._base_directory, True) for name in STABLE_FILE_NAMES]
        # List before the commit: the files of a run that starts after it must not be deleted.
        calls.append(partial(self.storage.list_files, INTERNAL_DIRECTORY))
        *_, internal_names = run_concurrently(self.storage, calls)
        self.validate_stable_paths(tables)
        stable_names = _list_stable_names(tables)
        if not self._committer.commit_pointer(self.directory, stable_names, self._base_directory):
            self._update_stable_paths(stable_names)
        # A repeated run is retained until the next commit, for a reader that has just resolved the pointer to it.
        retained = [self.directory, *earlier_runs, self._base_directory if self._keep_runs > 1 else None]
        try:
            self._delete_obsolete_files(internal_names, retained, reusable_names)
        except (OSError, GroupfitError) as error:
            log.warning("The run was published, but old runs could not be deleted: %s", error)
        run = PublishedRun(self.storage, self.directory, metadata, manifest_bytes)
        for table in tables:
            if self.storage.get_staging_path(run.get_table_name(table), self._scratch_directory).exists():
                run.open_table(table)
        return run

    def remove_orphan_files(self, reusable_names: Collection[str]) -> None:
        """Delete the files of killed runs, which could otherwise fill the disk.

        This requires an exclusive lock, or they could be a live run's, and a readable previous run, which lists the
        runs to retain.
        """
        if not (self.previous_run and self._committer.is_exclusive):
            return
        # If the stable paths are still copies of an earlier run's files, `is_foreign` needs those for comparison.
        if self.storage.read_bytes(SUMMARY_FILE) == self.storage.read_bytes(f"{self._base_directory}/{SUMMARY_FILE}"):
            internal_names = self.storage.list_files(INTERNAL_DIRECTORY)
            self._delete_obsolete_files(internal_names, self.previous_run.list_retained_runs(), reusable_names)

    def roll_back(self) -> bool:
        """Delete this run's files, unless it may have committed. Return whether another run committed meanwhile."""
        with suppress(OSError, GroupfitError):
            current_directory = read_current_directory(self.storage)
            if current_directory != self.directory:
                if not self._committer.is_commit_uncertain:
                    self.storage.delete_files(dict.fromkeys(self._written_names))
                return current_directory != self._base_directory
        return False

    def _write_file(self, file_name: str, content: bytes) -> None:
        """Write and persist a small file in this run's directory."""
        name = f"{self.directory}/{file_name}"
        path = self.stage_file(name)
        path.write_bytes(content)
        self.storage.persist_file(name, path)

    def _update_stable_paths(self, stable_names: Collection[str]) -> None:
        """Copy the current run's files to the stable paths, after a commit that replaced only the pointer."""

        def update_path(directory: str, name: str) -> None:
            is_own_run = directory == self.directory
            if self._committer.is_foreign(name, self._base_directory, refresh=not is_own_run):
                return
            if (is_own_run and name not in stable_names) or not self._committer.update_stable_path(directory, name):
                self.storage.delete_files([name])

        # A later run may commit during the copy. The writer that finishes last then copies that run's files.
        copied, latest = None, self.directory
        while latest != copied:
            run_concurrently(self.storage, [partial(update_path, latest, f"{table}.parquet") for table in TABLE_NAMES])
            update_path(latest, SUMMARY_FILE)  # last, so that a reader of the new run.json finds the new tables
            copied, latest = latest, read_current_directory(self.storage) or latest

    def _delete_obsolete_files(
        self, names: Iterable[str], retained_directories: Collection[str | None], reusable_names: Collection[str]
    ) -> None:
        """Delete those of `names` that groupfit wrote and that are neither reusable nor in a retained directory."""
        self.storage.delete_files(
            name
            for name in filter(DELETABLE_NAME.fullmatch, names)
            if name not in reusable_names and name.rpartition("/")[0] not in retained_directories
        )


def _prefetch_run(storage: Storage, directory: str) -> PublishedRun | None:
    """Return the run in `directory` with all that a refresh needs, read concurrently, or None if it is damaged."""
    calls: list[Callable[[], Any]] = [
        partial(storage.read_bytes, f"{directory}/{SUMMARY_FILE}"),
        partial(storage.read_bytes, f"{directory}/{MANIFEST_FILE}"),
        partial(storage.list_files, INTERNAL_DIRECTORY),
    ]
    summary, manifest_bytes, internal_names = run_concurrently(storage, calls)
    metadata = parse_metadata(summary, storage.address)
    return PublishedRun(storage, directory, metadata, manifest_bytes, internal_names) if metadata else None


def _list_stable_names(tables: Collection[str]) -> list[str]:
    """Return the stable paths of a run that has `tables`."""
    return [*(f"{table}.parquet" for table in tables), SUMMARY_FILE, POINTER_FILE]
