"""The commit protocol of a local directory: a file lock, and one atomic rename.

Each stable path is a symlink through _groupfit/live, itself a symlink to the current run's directory, so one rename
commits them all. On a file system without symlinks, the rename replaces only the pointer, and stable paths are copies.
"""

import filecmp
import os
import shutil
from collections.abc import Collection, Generator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

lazy import filelock

from groupfit.errors import BusyError
from groupfit.runtime.disk import DISK_FULL_ERRNOS, wrap_output_write_errors
from groupfit.runtime.file_names import INTERNAL_DIRECTORY, POINTER_FILE, STABLE_FILE_NAMES, SUMMARY_FILE
from groupfit.storage.local import LocalStorage, replace_file, sync_to_disk
from groupfit.storage.runs import MANIFEST_FILE, RUNS_DIRECTORY, STATS_DIRECTORY

LIVE_LINK = f"{INTERNAL_DIRECTORY}/live"
LOCK_FILE = f"{INTERNAL_DIRECTORY}/lock"
TEMPORARY_FILE = f"{INTERNAL_DIRECTORY}/next"


class LocalCommitter:
    """Implements Committer for a local directory."""

    is_exclusive = True
    is_commit_uncertain = False  # a rename always has a definite result

    def __init__(self, storage: LocalStorage) -> None:
        self.storage, self._root = storage, storage.root

    @contextmanager
    def acquire_lock(self) -> Generator[tuple[bytes | None, bytes | None]]:
        with wrap_output_write_errors(self.storage.address):
            lock_path = self._root / LOCK_FILE
            created_directories = [directory for directory in lock_path.parents if not directory.exists()]
            lock_path.parent.mkdir(parents=True, exist_ok=True)
            with self._lock_file(lock_path):
                try:
                    for directory in created_directories:
                        sync_to_disk(directory.parent)
                    yield self.storage.read_bytes(POINTER_FILE), self.storage.read_bytes(SUMMARY_FILE)
                finally:
                    if not self._has_committed_run():
                        self._remove_empty_output(created_directories)

    def is_foreign(self, name: str, current_directory: str | None, refresh: bool = False) -> bool:
        path = self._root / name
        if not os.path.lexists(path) or self._is_stable_link(name):
            return False
        # Without symlinks it is a copy of some run's file: of an earlier run's, if a commit was interrupted.
        candidates = sorted((self._root / RUNS_DIRECTORY).glob(f"*/{name}"), reverse=True)
        return not (path.exists() and any(filecmp.cmp(path, candidate, shallow=False) for candidate in candidates))

    def commit_pointer(self, directory: str, stable_names: Collection[str], current_directory: str | None) -> bool:
        for name in (directory, RUNS_DIRECTORY, STATS_DIRECTORY):
            if (self._root / name).exists():
                sync_to_disk(self._root / name)
        live_link = self._root / LIVE_LINK
        if live_link.is_dir() and not live_link.is_symlink():  # copying an output can dereference its symlinks
            self.storage.delete_files(f"{LIVE_LINK}/{name}" for name in (*STABLE_FILE_NAMES, MANIFEST_FILE))
        if not self._has_symlink_support():
            self.update_stable_path(directory, POINTER_FILE)
            return False
        if current_directory and not (live_link.is_symlink() and self._is_stable_link(POINTER_FILE)):
            self._replace_symlink(LIVE_LINK, current_directory.removeprefix(f"{INTERNAL_DIRECTORY}/"))
        for name in STABLE_FILE_NAMES:
            is_copy = os.path.lexists(self._root / name) and not self.is_foreign(name, current_directory)
            if (name in stable_names or is_copy) and not self._is_stable_link(name):
                self._replace_symlink(name, f"{LIVE_LINK}/{name}")
        sync_to_disk(self._root)
        self._replace_symlink(LIVE_LINK, directory.removeprefix(f"{INTERNAL_DIRECTORY}/"))
        sync_to_disk(self._root / INTERNAL_DIRECTORY)
        for name in STABLE_FILE_NAMES:
            if name not in stable_names and self._is_stable_link(name):
                (self._root / name).unlink()
        return True

    def update_stable_path(self, directory: str, name: str) -> bool:
        temporary_path = self._clear_temporary_path()
        shutil.copyfile(self._root / directory / name, temporary_path)
        replace_file(temporary_path, self._root / name)
        sync_to_disk(self._root)
        # run.json is updated last, so no stable path needs the symlink any more.
        if name == SUMMARY_FILE and (self._root / LIVE_LINK).is_symlink():
            (self._root / LIVE_LINK).unlink()
        return True

    def _lock_file(self, path: Path) -> AbstractContextManager[object]:
        """Lock `path` without blocking, or raise a BusyError."""

        def validate_same_file(descriptor: int) -> None:  # a first run that fails deletes the lock file
            if not os.path.samestat(os.fstat(descriptor), path.stat()):
                raise FileNotFoundError

        try:
            # preserve_lock_file rules out filelock's soft lock, which would outlive a killed process.
            lock = filelock.FileLock(path, preserve_lock_file=True, on_acquired=validate_same_file)
            return lock.acquire(blocking=False)
        except filelock.Timeout, FileNotFoundError:
            raise BusyError(f"Another run is writing to {self.storage.address}. Retry when it has finished.") from None

    def _has_committed_run(self) -> bool:
        """Return whether any run has been committed to this directory."""
        if os.path.lexists(self._root / LIVE_LINK):
            return True
        return (self.storage.read_bytes(POINTER_FILE) or b"").startswith(RUNS_DIRECTORY.encode())

    def _remove_empty_output(self, created_directories: list[Path]) -> None:
        """Remove the symlinks, the lock file and the directories that a failed first run created."""
        with suppress(OSError):
            for name in filter(self._is_stable_link, STABLE_FILE_NAMES):
                (self._root / name).unlink()
            for name in (TEMPORARY_FILE, LOCK_FILE):
                (self._root / name).unlink(missing_ok=True)
            for directory in created_directories:
                directory.rmdir()

    def _is_stable_link(self, name: str) -> bool:
        """Return whether a stable path is groupfit's symlink to the current run's file."""
        path = self._root / name
        return path.is_symlink() and os.readlink(path) == f"{LIVE_LINK}/{name}"

    def _has_symlink_support(self) -> bool:
        """Return whether a commit can use symlinks on this file system."""
        if os.name == "nt":  # even a user who may create symlinks cannot rename one over a symlink to a directory
            return False
        try:
            self._clear_temporary_path().symlink_to("live")
        except OSError as error:
            if error.errno in DISK_FULL_ERRNOS:
                raise
            return False
        return True

    def _clear_temporary_path(self) -> Path:
        """Clear and return the path at which a symlink or a copy is created before it is renamed."""
        (self._root / TEMPORARY_FILE).unlink(missing_ok=True)
        return self._root / TEMPORARY_FILE

    def _replace_symlink(self, name: str, target: str) -> None:
        """Atomically replace `name`, whatever its file type, with a symlink to `target`."""
        temporary_path = self._clear_temporary_path()
        temporary_path.symlink_to(target)
        temporary_path.replace(self._root / name)
