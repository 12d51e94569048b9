"""The steps of a transaction that depend on the storage backend: excluding other writers, and the atomic commit.

The files of each run are immutable, in a directory of their own below _groupfit/runs. The pointer, CURRENT, names the
directory of the current run. The stable paths, such as fits.parquet, expose its files at the top level of the output.
"""

from collections.abc import Collection
from contextlib import AbstractContextManager
from typing import Protocol

from groupfit.storage.interface import Storage


class Committer(Protocol):
    """The commit protocol of one backend, used by a single Transaction."""

    is_exclusive: bool  # `acquire_lock` excludes other writers; otherwise all but one fail at `commit_pointer`
    is_commit_uncertain: bool  # a commit had no definite response, so it may take effect later

    @property
    def storage(self) -> Storage:
        """The output's files."""

    def acquire_lock(self) -> AbstractContextManager[tuple[bytes | None, bytes | None]]:
        """Become the only writer, and yield the contents of CURRENT and run.json at that time.

        A concurrent writer gets a BusyError, here or from `commit_pointer`.
        """

    def is_foreign(self, name: str, current_directory: str | None, refresh: bool = False) -> bool:
        """Return whether groupfit did not write the stable path `name`. `refresh` bypasses any cached response."""

    def commit_pointer(self, directory: str, stable_names: Collection[str], current_directory: str | None) -> bool:
        """Atomically make `directory` the current run. Return whether that also updated the stable paths."""

    def update_stable_path(self, directory: str, name: str) -> bool:
        """Atomically replace a stable path with a copy of a run's file. Return False if the run has no such file."""
