"""File I/O in a local directory."""

import errno
import os
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from groupfit.runtime.disk import DISK_FULL_ERRNOS
from groupfit.runtime.file_names import INTERNAL_DIRECTORY
from groupfit.runtime.logs import log
from groupfit.storage.interface import RETRY_DELAYS_SECONDS, OpenFile, compute_crc32


class LocalStorage:
    """Implements Storage for a local directory. Files are staged at their final paths."""

    is_remote = False

    def __init__(self, address: str) -> None:
        self.address = address
        self.root = Path(address).expanduser().absolute()

    def read_bytes(self, name: str) -> bytes | None:
        try:
            return (self.root / name).read_bytes()
        except FileNotFoundError, NotADirectoryError, IsADirectoryError:
            return None

    def open_file(self, name: str) -> OpenFile | None:
        try:
            return OpenFile((self.root / name).open("rb"))
        except FileNotFoundError:
            return None

    def fetch_file(self, name: str, scratch_directory: Path) -> Path:
        return self.root / name

    def get_staging_path(self, name: str, scratch_directory: Path) -> Path:
        path = self.root / name
        if not os.path.isdir(directory := os.path.dirname(path)):
            os.makedirs(directory, exist_ok=True)
        return path

    def persist_file(self, name: str, staging_path: Path) -> None:
        sync_to_disk(staging_path)

    def get_checksum(self, name: str) -> str | None:
        try:
            with (self.root / name).open("rb", buffering=0) as file:
                return compute_crc32(file)
        except FileNotFoundError:
            return None

    def copy_file(self, source: str, target: str, source_checksum: str | None) -> str | None:
        path = self.get_staging_path(target, self.root)
        try:
            os.link(self.root / source, path)
        except OSError:  # not every file system has hard links
            shutil.copyfile(self.root / source, path)
            sync_to_disk(path)
        return source_checksum

    def list_files(self, directory: str) -> list[str]:
        prefix_length = len(str(self.root)) + 1
        return [
            f"{parent[prefix_length:].replace(os.sep, '/')}/{name}"
            for parent, _, names in os.walk(self.root / directory)
            for name in names or [""]
        ]

    def list_directories(self) -> list[str]:
        return sorted(path.name for path in self.root.iterdir() if path.is_dir()) if self.root.is_dir() else []

    def delete_files(self, names: Iterable[str]) -> None:
        directories = set()
        for name in names:
            directory, _, file_name = name.rpartition("/")
            if file_name:
                try:
                    (self.root / name).unlink(missing_ok=True)
                except PermissionError as error:  # as on Windows, while a reader has the file open
                    log.warning("Could not delete an obsolete file; a later run will retry: %s", error)
            directories |= {directory, directory.rpartition("/")[0]}
        for directory in sorted(directories - {INTERNAL_DIRECTORY, ""}, reverse=True):
            with suppress(OSError):  # it is not empty
                (self.root / directory).rmdir()


def replace_file(source: Path, target: Path) -> None:
    """Flush `source` and rename it to `target`, with retries: Windows and SMB refuse while a reader has it open."""
    sync_to_disk(source)
    for delay in RETRY_DELAYS_SECONDS[1:]:
        with suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(delay)
    return os.replace(source, target)


def sync_to_disk(path: Path) -> None:
    """Flush a file, or the entries of a directory, to the disk."""
    is_directory = path.is_dir()
    try:
        descriptor = os.open(path, os.O_RDONLY if is_directory else os.O_RDWR)  # Windows syncs only writable files
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # Not every file system can sync a directory.
        if not is_directory or error.errno in (*DISK_FULL_ERRNOS, errno.EIO):
            raise
