"""The file I/O interface of an output. It has no knowledge of runs, locks or commits."""

import io
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, NamedTuple, Protocol

from zlib_ng import zlib_ng

from groupfit.runtime.s3 import MAX_CONCURRENT_REQUESTS
from groupfit.runtime.streams import map_in_threads

RETRY_DELAYS_SECONDS = (0, 0.2, 0.5, 1, 2, 4)  # before each attempt to replace a file


class OpenFile(NamedTuple):
    """A file that is held open, so that it stays readable after a later run deletes it."""

    file: IO[bytes]
    etag: str | None = None  # its checksum, if it was downloaded from S3


class Storage(Protocol):
    """The files below a local directory or an S3 prefix. Every `name` is a path relative to `address`."""

    address: str
    is_remote: bool  # each call is a network request, and `open_file` downloads the whole file

    def read_bytes(self, name: str) -> bytes | None:
        """Return the content of a small file, or None if it does not exist."""

    def open_file(self, name: str) -> OpenFile | None:
        """Open a file for reading, or return None if it does not exist."""

    def fetch_file(self, name: str, scratch_directory: Path) -> Path:
        """Return the path of a local file with the content of `name`, downloading it if necessary."""

    def get_staging_path(self, name: str, scratch_directory: Path) -> Path:
        """Return the local path at which to write a new file before `persist_file`."""

    def persist_file(self, name: str, staging_path: Path) -> None:
        """Make the file at `staging_path` durable as `name`."""

    def get_checksum(self, name: str) -> str | None:
        """Return the CRC-32 or the ETag of a file, or None if it does not exist."""

    def copy_file(self, source: str, target: str, source_checksum: str | None) -> str | None:
        """Copy a file without downloading it, and return the checksum of the copy."""

    def list_files(self, directory: str) -> list[str]:
        """Return the names of all files below `directory`, recursively. An empty directory is listed with a final /."""

    def list_directories(self) -> list[str]:
        """Return the names of the directories directly below `address`."""

    def delete_files(self, names: Iterable[str]) -> None:
        """Delete files, ignoring those that do not exist."""


def run_concurrently[T](storage: Storage, calls: Iterable[Callable[[], T]]) -> list[T]:
    """Run independent calls, in threads if `storage` is remote. All have finished when this returns or raises."""
    return list(map_in_threads(lambda call: call(), calls, MAX_CONCURRENT_REQUESTS if storage.is_remote else 1))


def compute_crc32(file: io.RawIOBase) -> str:
    """Return the CRC-32 of a file as 8 hex digits. zlib-ng is four times as fast as Python's usual zlib."""
    crc, buffer = 0, bytearray(1 << 20)
    while size := file.readinto(buffer):
        crc = zlib_ng.crc32(memoryview(buffer)[:size], crc)
    return f"{crc:08x}"
