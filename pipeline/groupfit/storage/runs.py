"""Read access to published runs: finding the current run, and opening its tables."""

import io
import json
import mmap
import os
import re
import secrets
import shutil
import weakref
import zlib
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from groupfit.config.addresses import is_s3_url
from groupfit.config.options import Address
from groupfit.errors import DataError
from groupfit.runtime.disk import wrap_temporary_write_errors
from groupfit.runtime.file_names import INTERNAL_DIRECTORY, POINTER_FILE, SUMMARY_FILE, TABLE_NAMES
from groupfit.storage.interface import OpenFile, Storage, compute_crc32
from groupfit.storage.local import LocalStorage
from groupfit.storage.metadata import FORMAT_VERSION, RunMetadata
from groupfit.storage.s3 import S3Storage

MANIFEST_FILE = "inputs.json"
RUNS_DIRECTORY = f"{INTERNAL_DIRECTORY}/runs"
STATS_DIRECTORY = f"{INTERNAL_DIRECTORY}/state"  # the reusable statistics of each batch of input files
RUN_ID_PATTERN = r"\d{8}T\d{6}Z-[0-9a-f]{8}"
RUN_DIRECTORY_PATTERN = rf"{RUNS_DIRECTORY}/{RUN_ID_PATTERN}(?:-[0-9a-f]{{8}})?"
DESCRIPTOR_DIRECTORY = "/dev/fd"  # gives each open file a path, on systems that have it
CRC32_LENGTH = 8


def generate_run_id() -> str:
    """Return a unique id that starts with the current UTC time."""
    return f"{datetime.now(UTC):%Y%m%dT%H%M%SZ}-{secrets.token_hex(4)}"


def open_storage(address: Address) -> LocalStorage | S3Storage:
    """Return the Storage for a local path or an s3:// URL."""
    address = os.fspath(address)
    return S3Storage(address) if is_s3_url(address) else LocalStorage(address)


def add_checksum(manifest: dict[str, Any]) -> dict[str, Any]:
    """Return `manifest` with a "crc32" key that holds the checksum of its JSON."""
    return manifest | {"crc32": zlib.crc32(json.dumps(manifest).encode())}


@dataclass(frozen=True)
class PublishedRun:
    """A committed run. Its tables are read through open files, which stay valid if a later commit deletes them."""

    storage: Storage
    directory: str
    metadata: RunMetadata
    # If these two are None, they are read from the storage on demand.
    manifest_bytes: bytes | None = None
    internal_names: list[str] | None = None  # of the files below _groupfit
    open_files: dict[str, OpenFile] = field(default_factory=dict)  # by table

    @cached_property
    def manifest_content(self) -> dict[str, Any] | None:
        """The parsed inputs.json, or None if it is missing or fails its checksum."""
        with suppress(ValueError, AttributeError):
            content = self.manifest_bytes or self.storage.read_bytes(f"{self.directory}/{MANIFEST_FILE}")
            stored = json.loads(content or b"")
            manifest = {key: value for key, value in stored.items() if key != "crc32"}
            if add_checksum(manifest) == stored:
                return manifest
        return None

    def list_retained_runs(self) -> list[str]:
        """Return the directories of this run and of the earlier runs that it retains, newest first."""
        return [self.directory, *(self.metadata.earlier_runs or ())]

    def has_files(self, names: Iterable[str]) -> bool:
        """Return whether all of `names`, which are below _groupfit, exist."""
        return set(self.internal_names or self.storage.list_files(INTERNAL_DIRECTORY)).issuperset(names)

    def get_table_name(self, table: str) -> str:
        """Return the storage name of a table's file."""
        return f"{self.directory}/{table}.parquet"

    def open_table(self, table: str) -> bool:
        """Open a table for the lifetime of this object. Return False if its file does not exist."""
        if table not in self.open_files and (open_file := self.storage.open_file(self.get_table_name(table))):
            self.open_files[table] = open_file
            weakref.finalize(self, open_file.file.close)
        return table in self.open_files

    def fetch_table(self, table: str, scratch_directory: Path, verify: bool = True) -> Path:
        """Return a local path to a table, valid while this object lives: a symlink to its descriptor, or a copy."""
        path = scratch_directory / f"{secrets.token_hex(4)}-{table}.parquet"  # libraries quote this name in errors
        file, descriptor_path = self._get_open_file(table)
        try:
            descriptor_path.stat()
            path.symlink_to(descriptor_path)
        except OSError:
            file.seek(0)
            with wrap_temporary_write_errors(), path.open("wb") as copy:
                shutil.copyfileobj(file, copy)
        if verify:
            with path.open("rb", buffering=0) as content:
                content.seek(0)  # on macOS, it shares its offset with `file`
                self.verify_checksum(table, content)
        return path

    def map_table(self, table: str) -> pa.Buffer:
        """Memory-map a table without verifying it, and close its file to release the descriptor."""
        file, descriptor_path = self._get_open_file(table)
        with file:
            if descriptor_path.exists():
                with pa.memory_map(str(descriptor_path)) as mapping:
                    return mapping.read_buffer()
            size = file.seek(0, os.SEEK_END)  # Python's mmap keeps a descriptor, and cannot be empty
            return pa.py_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if size else b"")

    def verify_checksum(self, table: str, content: io.RawIOBase) -> None:
        """Raise a DataError if `table` is `stats`, the input of predictions and roll-ups, and fails its checksum."""
        if table != "stats":
            return
        actual = self.open_files[table].etag or compute_crc32(content)
        expected = self.manifest_content and self.manifest_content["checksums"][table]
        if not expected:
            raise self._make_damage_error(f"{MANIFEST_FILE} is unreadable")
        # After a move between S3 and a disk, one checksum is an ETag and the other a CRC.
        if actual != expected and (len(actual) == CRC32_LENGTH) == (len(expected) == CRC32_LENGTH):
            raise self._make_damage_error("stats.parquet fails its checksum")

    def _get_open_file(self, table: str) -> tuple[IO[bytes], Path]:
        """Return a table's open file, and the path of its descriptor."""
        if not self.open_table(table):
            raise self._make_damage_error(f"{table}.parquet is missing")
        file = self.open_files[table].file
        return file, Path(DESCRIPTOR_DIRECTORY, str(file.fileno()))

    def _make_damage_error(self, cause: str) -> DataError:
        return DataError(f"{self.storage.address} is damaged: {cause}. Run the fit again.")


def parse_pointer(content: bytes | None) -> str | None:
    """Return the run directory that the content of CURRENT names, or None if it is invalid."""
    directory = (content or b"").decode(errors="replace")
    return directory if re.fullmatch(RUN_DIRECTORY_PATTERN, directory) else None


def parse_metadata(content: bytes | None, address: str) -> RunMetadata | None:
    """Parse a published run.json. Return None if it is damaged, and raise a DataError if its format is newer."""
    with suppress(ValueError, KeyError, TypeError):
        stored = json.loads(content or b"")
        if stored["format_version"] > FORMAT_VERSION:
            raise DataError(
                f"{address} has format_version {stored['format_version']}, "
                f"but this release reads formats up to {FORMAT_VERSION}. Upgrade groupfit."
            )
        if "earlier_runs" in stored:
            return RunMetadata.from_dict(stored)
    return None


def read_current_directory(storage: Storage) -> str | None:
    """Return the directory of the current run, or None if there is no valid pointer."""
    return parse_pointer(storage.read_bytes(POINTER_FILE))


def read_current_run(storage: Storage) -> PublishedRun | None:
    """Return the current run, or None if it is missing or damaged."""
    parse_metadata(storage.read_bytes(SUMMARY_FILE), storage.address)  # rejects a newer format, whatever its layout
    directory = read_current_directory(storage)
    return _read_run(storage, directory) if directory else None


def deduplicate_runs(directories: Iterable[str]) -> list[str]:
    """Return the first of `directories` for each run id. A run that finds no new input reuses the previous id."""
    by_run_id: dict[str, str] = {}
    for directory in directories:
        by_run_id.setdefault(re.sub(f"({RUN_ID_PATTERN}).*", r"\1", directory), directory)
    return list(by_run_id.values())


def read_runs(storage: Storage, directories: Iterable[str]) -> list[PublishedRun]:
    """Return the distinct runs in `directories`, skipping those that are deleted or damaged."""
    return [run for directory in deduplicate_runs(directories) if (run := _read_run(storage, directory))]


def try_open_run(storage: Storage, tables: Collection[str] = TABLE_NAMES) -> PublishedRun | None:
    """Return the current run with `tables` open, or None. Retry if a concurrent commit deletes it meanwhile."""
    # The address may be the directory of one retained run.
    if match := re.fullmatch(f"(.*?)/?({RUN_DIRECTORY_PATTERN})/?", storage.address.replace(os.sep, "/")):
        return _read_run(open_storage(match[1] or "."), match[2])
    while True:
        directory, run = read_current_directory(storage), read_current_run(storage)
        is_open = (
            run
            and run.manifest_content
            and all(run.open_table(table) for table in run.manifest_content["checksums"] if table in tables)
        )
        if is_open or read_current_directory(storage) == directory:
            return run


def open_run(address: Address, tables: Collection[str] = TABLE_NAMES) -> PublishedRun:
    """Return the current run at `address` with `tables` open, or raise a DataError that suggests another address."""
    storage = open_storage(address)
    if run := try_open_run(storage, tables):
        return run
    remedy = "Publish one with groupfit fit --out."
    for name in storage.list_directories():
        if read_current_directory(open_storage(f"{storage.address}/{name}")):
            remedy = f"Specify one of its subdirectories, such as {storage.address.rstrip('/')}/{name}."
            break
    raise DataError(f"{storage.address} contains no readable groupfit result. {remedy}")


def _read_run(storage: Storage, directory: str) -> PublishedRun | None:
    """Return the run in `directory`, or None if its run.json is missing or damaged."""
    metadata = parse_metadata(storage.read_bytes(f"{directory}/{SUMMARY_FILE}"), storage.address)
    return PublishedRun(storage, directory, metadata) if metadata else None
