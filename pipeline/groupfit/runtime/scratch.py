"""Private temporary directories, and removal of those that killed runs left behind."""

import os
import platform
import shutil
import tempfile
import time
import zlib
from collections.abc import Generator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from pathlib import Path

lazy from filelock import FileLock

from groupfit.runtime.disk import wrap_temporary_write_errors


def _compute_host_tag() -> str:
    """Return a hash of the host name and, where there is one, the boot id, since two hosts can have one name.

    Hosts can share a TMPDIR without seeing each other's locks, so each removes only directories with its own tag.
    """
    host_id = platform.node()
    with suppress(OSError):
        host_id += Path("/proc/sys/kernel/random/boot_id").read_text()
    return f"{zlib.crc32(os.fsencode(host_id)):08x}"


SCRATCH_PREFIX = f"groupfit-host-{_compute_host_tag()}-"
LOCK_FILE_NAME = "lock"
LOCK_GRACE_SECONDS = 60  # a younger, empty directory may be about to be locked by its creator
# A locked scratch directory, in which a job's small fits create theirs. That saves each a lock and a scan of TMPDIR.
enclosing_scratch_directory: ContextVar[Path | None] = ContextVar("enclosing_scratch_directory", default=None)


@contextmanager
def create_scratch_directory() -> Generator[Path]:
    """Yield a private directory, locked while in use so that a later run can tell it from an abandoned one.

    A full-disk error in the block is attributed to temporary files, so other writes must name their own path.
    """
    parent = enclosing_scratch_directory.get()
    with (
        wrap_temporary_write_errors(),
        tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX, dir=parent, ignore_cleanup_errors=True) as name,
        nullcontext() if parent else FileLock(Path(name, LOCK_FILE_NAME)),
    ):
        if not parent:
            _remove_abandoned_directories(Path(name))
        yield Path(name)


def _remove_abandoned_directories(own_directory: Path) -> None:
    """Remove the unlocked scratch directories of this host and user beside `own_directory`."""
    for directory in set(own_directory.parent.glob(SCRATCH_PREFIX + "*")) - {own_directory}:
        with suppress(OSError):
            status = directory.lstat()
            is_old = status.st_mtime < time.time() - LOCK_GRACE_SECONDS
            was_used = set(os.listdir(directory)) - {LOCK_FILE_NAME} or is_old
            if was_used and status.st_uid == own_directory.stat().st_uid and not directory.is_symlink():
                with FileLock(directory / LOCK_FILE_NAME, blocking=False):
                    pass  # Windows can't delete a lock that is held
                shutil.rmtree(directory)
