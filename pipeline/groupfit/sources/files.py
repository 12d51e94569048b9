"""An input file: its identity and its partition values."""

import io
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import IO, Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa

from groupfit.config.addresses import STDIN
from groupfit.runtime import s3

COMPRESSIONS = {".gz": "gzip", ".zst": "zstd"}


class DeltaLogEntry(NamedTuple):
    """The metadata that a Delta table's log records for one data file."""

    table_directory: str
    schema: pa.Schema  # of the table; an older file may lack some of its columns
    partitions: dict[str, Any]  # this file's partition values, in their declared types
    widened_types: tuple[str, ...]  # as "column: type". Type widening changes how unchanged files are read


@dataclass(frozen=True)
class SourceFile:
    """A file of a source, or a table in memory. Instances are equal if they have the same path and content."""

    path: str  # absolute, with links unresolved
    display_path: str = field(compare=False)  # for messages
    label: str  # the path relative to the source
    real_path: str = ""  # with links resolved
    size: int = 0
    signature: str = ""  # changes whenever the content may have changed
    is_explicit: bool = field(default=True, compare=False)  # named by the user, not found in a directory or by a glob
    data: Any = field(default=None, compare=False)  # the table, if the source is in memory
    delta_entry: DeltaLogEntry | None = field(default=None, compare=False)

    @property
    def is_tracked(self) -> bool:
        """Whether a run counts and records this file. Standard input and tables in memory are not tracked."""
        return self.data is None and self.real_path != STDIN

    @property
    def is_remote(self) -> bool:
        return self.path.startswith(s3.SCHEME)

    @property
    def partitions(self) -> dict[str, str | None]:
        """The partition values as text, from directories named key=value or from the Delta log."""
        if self.delta_entry is None:
            return _parse_hive_partitions(self.path.rpartition("/")[0])
        values = {name: None if value is None else str(value) for name, value in self.delta_entry.partitions.items()}
        return _parse_hive_partitions(self.delta_entry.table_directory) | values

    def open(self) -> IO[bytes]:
        """Open the file for buffered binary reading."""
        if self.is_remote:
            return io.BufferedReader(s3.S3ObjectReader(self.path, self.size, self.signature), 1 << 16)
        return open(self.path, "rb")

    def open_unbuffered(self) -> IO[bytes]:
        """Open the file for a few small reads, which buffering would slow down."""
        return self.open() if self.is_remote else open(self.path, "rb", buffering=0)

    @property
    def has_reliable_signature(self) -> bool:
        """Whether any change will alter `signature`. With whole-second timestamps, a change to a new file may not."""
        ctime_ns = 0 if self.is_remote else int(self.signature.rpartition(":")[2])
        return ctime_ns % 10**9 != 0 or ctime_ns < time.time_ns() - 3 * 10**9


@cache
def _parse_hive_partitions(directory: str) -> dict[str, str | None]:
    """Return the key=value pairs in the names of `directory` and its ancestors."""
    pairs = (name.partition("=") for name in directory.split("/") if "=" in name)
    return {unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value) for key, _, value in pairs}


def describe_files(files: Sequence[SourceFile]) -> str:
    """Return the location to report for an error that is in one of `files`."""
    if not files:
        return "The source"
    return f"{files[0].display_path} or a later file" if len(files) > 1 else files[0].display_path
