"""Opening of Parquet files, and their column types and categories according to footers and writer metadata."""

import base64
import io
from collections.abc import Collection, Generator, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from itertools import islice
from typing import IO, NamedTuple

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from groupfit.errors import DataError, summarize_error
from groupfit.runtime import s3
from groupfit.runtime.streams import map_in_threads
from groupfit.sources.columns import ColumnUse
from groupfit.sources.files import SourceFile
from groupfit.sources.readers.categories import (
    find_pandas_categoricals,
    is_declared_category,
    is_string_type,
    read_field_traits,
)
from groupfit.sources.readers.parquet_checksums import PREFIX_BYTES, may_have_checksums
from groupfit.sources.requirements import ColumnRequirements, Header
from groupfit.sources.schema.column_traits import ColumnTraits

TYPICAL_FOOTER_BYTES = 4096
MAX_SMALL_OBJECT_BYTES = 2 << 20  # up to this size, one request for an S3 object is faster than several for its parts


class Footer(NamedTuple):
    """A file's metadata, and whether its pages may have checksums."""

    metadata: pq.FileMetaData
    may_have_checksums: bool


@contextmanager
def wrap_read_errors(file: SourceFile) -> Generator[None]:
    """Convert pyarrow's errors into a DataError that names `file`."""
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        if isinstance(error, PermissionError | FileNotFoundError):
            raise DataError(f"{file.display_path}: {error.strerror}.") from None
        raise DataError(
            f"{file.display_path} is truncated, corrupt or not Parquet: {summarize_error(error)}."
        ) from None


def read_footer(file: SourceFile, requirements: ColumnRequirements) -> Footer:
    """Return a file's footer. Raise DataError if the footer or a required column is encrypted."""
    with wrap_read_errors(file):
        with file.open_unbuffered() as stream:
            # A small object is fetched whole for its rows, so its prefix needs no request of its own.
            needs_verification = is_small_object(file) or may_have_checksums(stream.read(PREFIX_BYTES))
            tail, reader = _read_tail(file, stream), pq.ParquetReader()
        if tail.endswith(b"PARE"):
            raise DataError(f"{file.display_path} is encrypted. Save a decrypted copy.")
        reader.open(pa.BufferReader(tail))
        # A file with encrypted columns has a signature after its metadata.
        if int.from_bytes(tail[-8:-4], "little") > reader.metadata.serialized_size:
            _validate_not_encrypted(file, requirements)
        return Footer(reader.metadata, needs_verification)


def _read_tail(file: SourceFile, stream: IO[bytes]) -> bytes:
    """Return a suffix of the file that contains its footer. pyarrow's own search is twice as slow on a small file."""
    stream.seek(max(0, file.size - TYPICAL_FOOTER_BYTES * (16 if file.is_remote else 1)))
    tail = stream.read()
    footer_size = int.from_bytes(tail[-8:-4], "little") + 8
    if tail.endswith(b"PAR1") and len(tail) < footer_size <= file.size:
        stream.seek(file.size - footer_size)
        return stream.read()
    return tail


def is_small_object(file: SourceFile) -> bool:
    """Return whether a file is on S3, and small enough to be fetched whole."""
    return file.is_remote and file.size <= MAX_SMALL_OBJECT_BYTES


def open_streams(files: list[SourceFile]) -> Iterator[tuple[SourceFile, IO[bytes]]]:
    """Yield each file with an open stream, in order. Small S3 objects are prefetched."""

    def open_stream(file: SourceFile) -> tuple[SourceFile, IO[bytes]]:
        with wrap_read_errors(file):
            if not is_small_object(file):
                return file, file.open()
            with file.open() as stream:
                return file, io.BytesIO(stream.read(file.size))

    return map_in_threads(open_stream, files, s3.MAX_CONCURRENT_REQUESTS if files[0].is_remote else 1)


def _validate_not_encrypted(file: SourceFile, requirements: ColumnRequirements) -> None:
    """Raise DataError if a required column is encrypted. Reading its statistics would make pyarrow abort."""
    with file.open() as stream:
        parquet_file = pq.ParquetFile(stream, pre_buffer=False)
        names = parquet_file.schema_arrow.names
        for _, index in requirements.match_header(make_header(names, file), file.display_path).columns:
            try:
                for row_group in range(parquet_file.num_row_groups):
                    next(parquet_file.iter_batches(1, [row_group], [names[index]]), None)
            except OSError as error:
                if "decrypt" not in str(error).lower():
                    raise
                raise DataError(
                    f'{file.display_path}: column "{names[index]}" is encrypted. Save a decrypted copy.'
                ) from None


def make_header(names: list[str], file: SourceFile) -> Header:
    """Return a file's columns and partitions. A column that its Delta table added later is a partition of NULL."""
    if not file.delta_entry:
        return Header(names, file.partitions)
    stored_names = {name.lower() for name in names}  # Delta is case-insensitive
    added_columns = {name: None for name in file.delta_entry.schema.names if name.lower() not in stored_names}
    return Header(names, file.partitions | added_columns)


def get_table_type(file: SourceFile, column: str, stored_type: pa.DataType) -> pa.DataType:
    """Return the type that the file's Delta table declares for `column`, or `stored_type` if no cast is needed.

    Files that predate a type widening keep the narrower type, and Spark stores instants without their time zone.
    """
    fields = file.delta_entry.schema if file.delta_entry else ()
    table_type = next((field.type for field in fields if field.name.lower() == column.lower()), None)
    if table_type is None or pa.types.is_nested(table_type) or pa.types.is_null(stored_type):
        return stored_type
    if pa.types.is_timestamp(table_type) and pa.types.is_timestamp(stored_type):
        is_equivalent = bool(table_type.tz) == bool(stored_type.tz)
        return stored_type if is_equivalent else pa.timestamp(stored_type.unit, table_type.tz)
    value_type = stored_type.value_type if pa.types.is_dictionary(stored_type) else stored_type
    return stored_type if is_string_type(table_type) and is_string_type(value_type) else table_type


def cast_columns(file: SourceFile, table: pa.Table, types: dict[str, pa.DataType]) -> pa.Table:
    """Cast the columns in `types` to those types of the file's Delta table. Raise DataError for a lossy cast."""
    for name, table_type in types.items():
        try:
            table = table.set_column(table.column_names.index(name), name, table[name].cast(table_type))
        except pa.ArrowException as error:
            raise DataError(
                f'{file.display_path}: column "{name}" is stored as {table[name].type}, and does not fit its type in '
                f"the Delta table, {table_type}: {summarize_error(error)}. Rewrite the file with that type."
            ) from None
    return table


def find_leaves(footer: pq.FileMetaData, columns: Collection[str], all_columns: Collection[str]) -> list[int]:
    """Return the indexes of the leaf columns that store `columns`. A nested column can have several."""
    prefixes = tuple(f"{name}." for name in columns)
    return [
        index
        for index, leaf in enumerate(footer.schema)
        if leaf.path in columns or (leaf.path.startswith(prefixes) and leaf.path not in all_columns)
    ]


def read_category_traits(file: SourceFile, footer: pq.FileMetaData, fields: dict[ColumnUse, pa.Field]) -> ColumnTraits:
    """Return the traits of the `fields` that the writer's metadata declares categorical. Parquet has no such type."""
    metadata = footer.metadata or {}
    traits: ColumnTraits = {}
    with wrap_read_errors(file):
        original_fields = _decode_arrow_fields(metadata.get(b"ARROW:schema", b""))
    for use, field in fields.items():
        field = original_fields.get(field.name, field)
        if (
            is_declared_category(field, metadata)
            if original_fields
            else field.name in find_pandas_categoricals(metadata)
        ):
            traits |= read_field_traits(file, use, field, partial(_read_first_dictionary, file, footer, field.name))
    return traits


@lru_cache(16)
def _decode_arrow_fields(encoded_schema: bytes) -> dict[str, pa.Field]:
    """Return the writer's Arrow fields by name. The schema that pyarrow reconstructs loses numeric categoricals."""
    if not encoded_schema:
        return {}
    return {field.name: field for field in pa.ipc.read_schema(pa.py_buffer(base64.b64decode(encoded_schema)))}


def _read_first_dictionary(file: SourceFile, footer: pq.FileMetaData, name: str) -> list[pa.Array]:
    """Return the first dictionary page of a string column, if any. Only there do writers keep the level order."""
    leaf_index = [column.path for column in footer.schema].index(name)
    encodings = footer.row_group(0).column(leaf_index).encodings if footer.num_rows else ()
    if not any("DICTIONARY" in encoding for encoding in encodings):
        return []
    with wrap_read_errors(file), file.open() as stream:
        source = pq.ParquetFile(stream, metadata=footer, read_dictionary=[name], buffer_size=1 << 16, pre_buffer=False)
        columns = [batch.column(0) for batch in islice(source.iter_batches(1, columns=[name]), 1)]
    return [
        column.dictionary
        for column in columns
        if pa.types.is_dictionary(column.type) and is_string_type(column.type.value_type)
    ]


def choose_int96_unit(files: list[SourceFile], columns: list[str]) -> str:
    """Return "ns" if the INT96 `columns` fit that unit, or else "us". Spark's 9999-12-31 would overflow silently."""
    for file, stream in open_streams(files) if columns else ():
        with wrap_read_errors(file), stream:
            for batch in pq.ParquetFile(stream, coerce_int96_timestamp_unit="ms").iter_batches(columns=columns):
                if any((column.to_physical().abs() >= 2**63 // 10**6).any() for column in pl.DataFrame(batch)):
                    return "us"
    return "ns"
