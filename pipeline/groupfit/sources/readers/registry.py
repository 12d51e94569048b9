"""The registry of file formats, and format detection."""

from collections.abc import Iterator
from typing import Any

from groupfit.errors import DataError
from groupfit.runtime import s3
from groupfit.runtime.engine import Engine
from groupfit.runtime.sql import render_sql
from groupfit.runtime.streams import map_in_threads, split_into_runs
from groupfit.sources.files import SourceFile
from groupfit.sources.reader import FileFormat, Reader
from groupfit.sources.readers.arrow import ArrowFormat
from groupfit.sources.readers.csv.reader import CsvFormat
from groupfit.sources.readers.json_lines import JsonLinesFormat
from groupfit.sources.readers.memory import MemoryFormat
from groupfit.sources.readers.parquet import ParquetFormat
from groupfit.sources.readers.sql import SqlFormat
from groupfit.sources.readers.workbook.reader import WorkbookFormat
from groupfit.sources.requirements import ColumnMatch, ColumnRequirements

FORMATS: list[type[FileFormat]] = [ParquetFormat, CsvFormat, JsonLinesFormat, ArrowFormat, WorkbookFormat, SqlFormat]
DATA_EXTENSIONS = tuple(extension for entry in FORMATS if not entry.is_dynamic for extension in entry.extensions)
# Files with these extensions are read only if the source names them explicitly.
DYNAMIC_EXTENSIONS = tuple(extension for entry in FORMATS if entry.is_dynamic for extension in entry.extensions)
DATABASE_EXTENSIONS = (".db", ".mdb", ".accdb", ".fdb", ".mdf", ".ibd")


def is_persistent(file: SourceFile) -> bool:
    """Return whether a file can be compared between runs and read by other machines, unlike a query or stdin."""
    return file.is_tracked and not file.path.lower().endswith(DYNAMIC_EXTENSIONS)


def detect_format(file: SourceFile) -> type[FileFormat] | None:
    """Return a file's format by its extension, or else by its magic bytes. Return None if neither is known."""
    if file.data is not None:
        return MemoryFormat
    if by_extension := next((entry for entry in FORMATS if file.path.lower().endswith(entry.extensions)), None):
        return by_extension
    with file.open() as stream:
        prefix = stream.read(16)
    return next((entry for entry in FORMATS if entry.magic_bytes and prefix.startswith(entry.magic_bytes)), None)


def _choose_fallback_format(file: SourceFile) -> type[FileFormat]:
    """Return CsvFormat for a file of unknown format. Raise DataError, with instructions, if it is a database."""
    with file.open() as stream:
        prefix = stream.read(20)
    if prefix[8:12] == b"DUCK":
        script = render_sql(t"ATTACH {file.path} AS db; FROM db.my_table")
        raise DataError(
            f"{file.display_path} is a DuckDB database. As the source, use a .sql file containing: {script}"
        )
    is_sqlite = prefix.startswith(b"SQLite format 3\0")
    if is_sqlite or (b"\0" in prefix and file.path.lower().endswith(DATABASE_EXTENSIONS)):
        connection = f"sqlite3.connect({file.display_path!r})" if is_sqlite else "connection"
        description = "SQLite database" if is_sqlite else "database"
        raise DataError(
            f"{file.display_path} is a {description}. In Python: groupfit.fit(polars.read_database("
            f'"SELECT * FROM my_table", {connection}, infer_schema_length=None), …).'
        )
    return CsvFormat


def open_readers(
    files: list[SourceFile], requirements: ColumnRequirements, engine: Engine
) -> Iterator[tuple[Reader, ColumnMatch]]:
    """Yield readers for `files`, with their column matches. Only consecutive files share one, to keep the row order."""
    format_types: list[type[FileFormat]] = [MemoryFormat, *FORMATS]
    formats = {format_type: format_type(requirements, engine) for format_type in format_types}

    def inspect_file(file: SourceFile) -> tuple[FileFormat, SourceFile, Any]:
        file_format = formats[detect_format(file) or _choose_fallback_format(file)]
        return file_format, file, file_format.read_metadata(file)

    inspected = map_in_threads(inspect_file, files, s3.MAX_CONCURRENT_REQUESTS if files[0].is_remote else 1)
    included = ((file_format, file, metadata) for file_format, file, metadata in inspected if metadata is not None)
    for run in split_into_runs(included, lambda first, second: first[0] is second[0]):
        yield from run[0][0].create_readers([(file, metadata) for _, file, metadata in run])
