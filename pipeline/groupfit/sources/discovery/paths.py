"""Path rules shared by local and S3 listings."""

import re
from collections.abc import Sequence

from groupfit.errors import DataError

# The glob of the metadata files that identify each table format.
TABLE_FORMATS = {"Delta": "_delta_log/*", "Iceberg": "metadata/*.metadata.json*", "Hudi": ".hoodie/*"}
TABLE_FORMAT_HINTS = {
    "Delta": "Name {} itself as the source, and select rows with --where.",
    "Iceberg": 'In Python, with its latest metadata file: groupfit.fit(polars.scan_iceberg("{}/metadata/….json"), …).',
    "Hudi": "In Python: groupfit.fit(pyarrow.Table.from_batches(hudi.HudiTable({!r}).read()), …).",
}


class TableFormatError(DataError):
    """A source is inside a Delta, Iceberg or Hudi table, whose files can't be read without its log."""

    def __init__(self, directory: str, table_format: str) -> None:
        super().__init__(
            f"{directory} is a table in {table_format} format: its Parquet files also hold deleted rows. "
            + TABLE_FORMAT_HINTS[table_format].format(directory.rstrip("/"))
        )
        self.directory, self.table_format = directory, table_format


def is_hidden(segments: Sequence[str]) -> bool:
    """Return whether the relative path with these `segments` is hidden. A partition such as `_key=1` is not."""
    *directories, file_name = segments
    return file_name.startswith(".") or any(
        name.startswith(".") or (name.startswith("_") and "=" not in name) for name in directories
    )


def strip_compression_suffix(name: str) -> str:
    """Return `name` without a final suffix such as the .gz of a.csv.gz, or the .gzip of a.parquet.gzip."""
    return re.sub(r"(?i)\.(gz|gzip|zst|snappy|bz2|xz|zip)$", "", name)


def get_glob_root(pattern: str) -> str:
    """Return the directory that precedes the first wildcard of `pattern`, with its trailing slash."""
    return pattern[: re.split(r"[*?[]", pattern)[0].rfind("/") + 1]
