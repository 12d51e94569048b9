"""The reader for Parquet. DuckDB or polars reads the rows; pyarrow reads what they can't, and locates corrupt files."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress, pairwise

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from groupfit.errors import summarize_error
from groupfit.runtime import s3
from groupfit.runtime.file_names import OUTPUT_METADATA
from groupfit.runtime.sql import render_sql_file
from groupfit.runtime.streams import map_in_threads, split_into_runs
from groupfit.sources.columns import FILE_INDEX_COLUMN, ColumnUse, Schema
from groupfit.sources.files import SourceFile, describe_files
from groupfit.sources.read_errors import FastReadError
from groupfit.sources.reader import BATCH_ROWS, HEAD_ROWS, FileFormat, FrameLoader, Reader
from groupfit.sources.readers.arrow_types import convert_arrow_table, get_supported_type, validate_not_period
from groupfit.sources.readers.categories import is_string_type
from groupfit.sources.readers.parquet_checksums import ColumnChunk, list_column_chunks, may_have_checksums, verify_chunk
from groupfit.sources.readers.parquet_metadata import (
    Footer,
    cast_columns,
    choose_int96_unit,
    find_leaves,
    get_table_type,
    is_small_object,
    make_header,
    open_streams,
    read_category_traits,
    read_footer,
    wrap_read_errors,
)
from groupfit.sources.readers.parquet_statistics import FooterStatistics, iter_null_counts
from groupfit.sources.requirements import ColumnMatch
from groupfit.sources.schema.column_traits import merge_traits

VIRTUAL_COLUMNS = ("file_index", "file_row_number")  # DuckDB's; a file's column of the same name would shadow them
POLARS_ERRORS = (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError)
MIN_PARALLEL_CHUNK_BYTES = 1 << 18  # threads slow down the verification of smaller column chunks


class ParquetFormat(FileFormat):
    extensions = (".parquet", ".pq", ".parq")
    magic_bytes = b"PAR1"

    def read_metadata(self, file: SourceFile) -> Footer | None:
        """Return the footer, or None for an output table of groupfit that the source doesn't name explicitly."""
        footer = read_footer(file, self.requirements)
        is_skipped = not file.is_explicit and all(
            key.encode() in (footer.metadata.metadata or {}) for key in OUTPUT_METADATA
        )
        return None if is_skipped else footer

    def create_readers(self, entries: list[tuple[SourceFile, Footer]]) -> Iterator[tuple[Reader, ColumnMatch]]:
        for run in split_into_runs(entries, _can_share_reader):
            file, footer = run[0]
            schema = footer.metadata.schema.to_arrow_schema()
            match = self.requirements.match_header(make_header(schema.names, file), file.display_path)
            yield ParquetReader.from_footers(run, schema, match, self.engine.thread_count), match


@dataclass
class ParquetReader(Reader):
    """Reads Parquet files of one schema."""

    row_group_sizes: list[list[int]]  # row counts by file and row group; whole footers are too large to keep
    statistics: FooterStatistics
    stored_names: dict[ColumnUse, str]
    column_indexes: list[int]  # polars selects by index, since it interprets some names as patterns
    is_duckdb_compatible: bool  # DuckDB reads the required columns as polars does
    uses_pyarrow: bool
    casts: dict[str, pa.DataType]  # by column, the types of a Delta table that differ from the stored ones
    unverified_chunks: list[list[ColumnChunk]]  # by file, the required chunks whose page checksums are unverified
    thread_count: int
    int96_unit: str  # INT96 timestamps have no unit of their own
    row_groups: range | None = None  # set by `split_file`

    @classmethod
    def from_footers(
        cls, entries: list[tuple[SourceFile, Footer]], schema: pa.Schema, match: ColumnMatch, thread_count: int
    ) -> ParquetReader:
        """Create the reader for `entries`, which share `schema`. `match` has the indexes of the required columns."""
        files, footers = [file for file, _ in entries], [footer.metadata for _, footer in entries]
        fields = {use: schema.field(index) for use, index in match.columns}
        names = {use: field.name for use, field in fields.items()}
        leaves = {leaf.path: index for index, leaf in enumerate(footers[0].schema) if leaf.path in names.values()}
        int96_columns = [
            name for name, index in leaves.items() if footers[0].schema.column(index).physical_type == "INT96"
        ]
        int96_unit = choose_int96_unit(files, int96_columns)

        types: Schema = {}
        casts: dict[str, pa.DataType] = {}
        for use, field in fields.items():
            validate_not_period(files[0], use, field)
            arrow_type = pa.timestamp(int96_unit) if field.name in int96_columns else get_supported_type(field.type)
            # pandas writes an all-null column as float64, whatever its type in other files.
            if arrow_type == pa.float64() and all(
                null_count == row_count for null_count, row_count in iter_null_counts(footers, leaves[field.name])
            ):
                arrow_type = pa.null()
            if (table_type := get_table_type(files[0], field.name, arrow_type)) != arrow_type:
                arrow_type = casts[field.name] = table_type
            types[use] = pl.Schema(pa.schema([("column", arrow_type)]))["column"]

        stored_types = [field.type for field in fields.values()]
        has_duplicate_names = len(set(schema.names)) < len(schema)
        needs_pyarrow = (
            bool(int96_columns or casts) or has_duplicate_names or any(map(pa.types.is_decimal256, stored_types))
        )
        may_verify = any(footer.may_have_checksums for _, footer in entries)
        required_leaves = find_leaves(footers[0], set(names.values()), set(schema.names)) if may_verify else []
        traits = map_in_threads(
            lambda entry: read_category_traits(*entry, fields),
            zip(files, footers, strict=True),
            s3.MAX_CONCURRENT_REQUESTS if files[0].is_remote else 1,
        )
        return cls(
            files,
            types,
            declared_traits=merge_traits(traits),
            row_group_sizes=[
                [footer.row_group(index).num_rows for index in range(footer.num_row_groups)] for footer in footers
            ],
            statistics=FooterStatistics.from_footers(
                footers, {use: leaves[name] for use, name in names.items() if name in leaves}, types
            ),
            stored_names=names,
            column_indexes=sorted({index for _, index in match.columns}),
            is_duckdb_compatible=_has_duckdb_compatible_names(schema) and all(map(_is_duckdb_compatible, stored_types)),
            uses_pyarrow=needs_pyarrow,
            casts=casts,
            unverified_chunks=[
                list_column_chunks(footer.metadata, required_leaves) if footer.may_have_checksums else []
                for _, footer in entries
            ],
            thread_count=thread_count,
            int96_unit=int96_unit,
        )

    def select_files(self, indexes: list[int]) -> ParquetReader:
        return replace(
            self,
            files=[self.files[index] for index in indexes],
            row_group_sizes=[self.row_group_sizes[index] for index in indexes],
            unverified_chunks=[self.unverified_chunks[index] for index in indexes],
        )

    def estimate_row_count(self) -> int:
        return len(self._get_row_range())

    def _get_row_range(self) -> range:
        """Return the indexes of the rows to read, counted across all files."""
        if self.row_groups is None:
            return range(sum(map(sum, self.row_group_sizes)))
        sizes = self.row_group_sizes[0][: self.row_groups.stop]
        return range(sum(sizes[: self.row_groups.start]), sum(sizes))

    def get_known_values(self, use: ColumnUse) -> tuple[float, ...]:
        return self.statistics.known_values.get(use, ())

    def is_null_free(self, uses: Iterable[ColumnUse]) -> bool:
        return self.statistics.null_free_uses.issuperset(uses)

    def may_have_empty_text(self, use: ColumnUse) -> bool:
        return use not in self.statistics.nonempty_uses

    def split_file(self, index: int, max_count: int) -> list[Reader]:
        row_group_count = len(self.row_group_sizes[index])
        shard_count = max(1, min(row_group_count, max_count))
        bounds = pairwise(row_group_count * shard // shard_count for shard in range(shard_count + 1))
        return [replace(self.select_files([index]), row_groups=range(start, stop)) for start, stop in bounds]

    def verify_checksums(self) -> None:
        self._verify_files(range(len(self.files)))

    def _verify_files(self, indexes: Sequence[int]) -> None:
        """Verify the page checksums of the required columns and row groups in the files at `indexes`, once."""

        def run_task(task: tuple[SourceFile, ColumnChunk]) -> None:
            file, chunk = task
            with wrap_read_errors(file):
                verify_chunk(file, chunk)

        def has_checksums(index: int) -> bool:
            file = self.files[index]  # `read_footer` has checked the prefix of all but small objects
            return not is_small_object(file) or may_have_checksums(s3.read_head(file.path, file.signature))

        is_remote = self.files[0].is_remote
        request_count = s3.MAX_CONCURRENT_REQUESTS if is_remote else 1
        indexes = [index for index in indexes if self.unverified_chunks[index]]
        checksummed = compress(indexes, map_in_threads(has_checksums, indexes, request_count))
        tasks = [(self.files[index], chunk) for index in checksummed for chunk in self._get_unverified_chunks(index)]
        has_large_chunks = sum(chunk.size for _, chunk in tasks) > len(tasks) * MIN_PARALLEL_CHUNK_BYTES
        list(
            map_in_threads(run_task, tasks, self.thread_count if has_large_chunks and not is_remote else request_count)
        )
        for index in indexes:
            self.unverified_chunks[index] = []

    def _get_unverified_chunks(self, index: int) -> list[ColumnChunk]:
        chunks = self.unverified_chunks[index]
        return chunks if self.row_groups is None else [chunk for chunk in chunks if chunk.row_group in self.row_groups]

    def build_scan_sql(self, constants: list[str]) -> str:
        columns = [t"f.{name:identifier} AS {use.name:identifier}" for use, name in self.stored_names.items()]
        rows = self._get_row_range()
        return render_sql_file(
            "parquet",
            columns=[*columns, *(t"c.{name:identifier}" for name in constants)],
            join=t"JOIN constants AS c ON f.file_index = c.position" if constants else t"",
            where=t"WHERE f.file_row_number BETWEEN {rows.start} AND {rows.stop - 1}" if self.row_groups else t"",
        )

    def with_fallback(self) -> Reader:
        return self if self.uses_pyarrow else replace(self, uses_pyarrow=True)

    def is_duckdb_scannable(self) -> bool:
        paths = "".join(file.path for file in self.files)
        has_glob_syntax = any(character in paths for character in "*?[\\")  # DuckDB expands every path as a glob
        return self.is_duckdb_compatible and not (self.uses_pyarrow or self.files[0].is_remote or has_glob_syntax)

    def read_head(self) -> pl.DataFrame:
        if self.uses_pyarrow:
            empty_frame = pl.DataFrame(schema={self.stored_names[use]: dtype for use, dtype in self.types.items()})
            return next(self._read_with_pyarrow(HEAD_ROWS), self._select_uses(empty_frame, 0))
        index = next((index for index, sizes in enumerate(self.row_group_sizes) if any(sizes)), 0)
        try:
            scan = self._scan_files(range(index, index + 1))
            return self._select_uses(scan.slice(self._get_row_range().start, HEAD_ROWS).collect(), index)
        except POLARS_ERRORS:
            self._verify_files([index])
            return self.with_fallback().read_head()

    def iter_loaders(self, numeric_types: Schema) -> Iterator[FrameLoader]:
        for frame in self._read_with_pyarrow(BATCH_ROWS) if self.uses_pyarrow else self._read_with_polars():
            yield frame.clone

    def _scan_files(self, indexes: range) -> pl.LazyFrame:
        """Return a polars scan of the required columns of the files at `indexes`."""
        files = [self.files[index] for index in indexes]
        if all(map(is_small_object, files)):
            contents = [stream.read() for _, stream in open_streams(files)]
            for index, content in zip(indexes, contents, strict=True):
                for chunk in self._get_unverified_chunks(index) if may_have_checksums(content) else ():
                    verify_chunk(self.files[index], chunk, content)
            scan = pl.scan_parquet(contents)
        else:
            s3_options = s3.build_polars_options(files[0].path) if files[0].is_remote else {}
            scan = pl.scan_parquet([file.path for file in files], glob=False, hive_partitioning=False, **s3_options)
        return scan.select(pl.nth(self.column_indexes or [0]))

    def _iter_scans(self) -> Iterator[pl.LazyFrame]:
        """Return scans that cover all files. Small S3 objects are held in memory, so each scan has only a few."""
        indexes, step = range(len(self.files)), s3.MAX_CONCURRENT_REQUESTS
        if all(map(is_small_object, self.files)):  # `_scan_files` verifies these in memory
            return (self._scan_files(indexes[start : start + step]) for start in indexes[::step])
        self.verify_checksums()
        return iter([self._scan_files(indexes)])

    def _read_with_polars(self) -> Iterator[pl.DataFrame]:
        rows = self._get_row_range()
        file_ends, start = np.cumsum([sum(sizes) for sizes in self.row_group_sizes]), rows.start
        try:
            scans = (scan.slice(rows.start, len(rows)) if self.row_groups else scan for scan in self._iter_scans())
            for frame in (frame for scan in scans for frame in scan.collect_batches(chunk_size=BATCH_ROWS)):
                rows_per_file = np.diff(np.clip(file_ends, start, start + len(frame)), prepend=start)
                start += len(frame)
                file_indexes = np.repeat(np.arange(len(file_ends), dtype=np.uint32), rows_per_file)
                yield self._select_uses(frame, pl.Series(file_indexes))
        except POLARS_ERRORS as error:
            raise FastReadError(f"{describe_files(self.files)}: {summarize_error(error)}.") from error

    def _read_with_pyarrow(self, batch_size: int) -> Iterator[pl.DataFrame]:
        columns = list(dict.fromkeys(self.stored_names.values()))
        for index, (file, stream) in enumerate(open_streams(self.files)):
            with wrap_read_errors(file), stream:
                parquet_file = pq.ParquetFile(
                    stream,
                    coerce_int96_timestamp_unit=self.int96_unit,
                    pre_buffer=False,
                    page_checksum_verification=True,
                )
                for batch in parquet_file.iter_batches(batch_size, self.row_groups, columns):
                    # The row count comes from the batch, since a file may have none of the required columns.
                    file_indexes = pl.repeat(index, batch.num_rows, dtype=pl.UInt32, eager=True)
                    table = cast_columns(file, pa.Table.from_batches([batch]), self.casts)
                    yield self._select_uses(convert_arrow_table(table), file_indexes)

    def _select_uses(self, frame: pl.DataFrame, file_index: int | pl.Series) -> pl.DataFrame:
        """Return one column of `frame` per use, plus FILE_INDEX_COLUMN. `file_index` is a constant or one per row."""
        if isinstance(file_index, int):
            file_index = pl.repeat(file_index, len(frame), dtype=pl.UInt32, eager=True)
        columns = [frame[name].alias(use.name) for use, name in self.stored_names.items()]
        return pl.DataFrame([*columns, file_index.alias(FILE_INDEX_COLUMN)])


def _can_share_reader(first: tuple[SourceFile, Footer], second: tuple[SourceFile, Footer]) -> bool:
    """Return whether two files have the same storage, Delta table, partition keys and schema."""
    (file_a, (footer_a, _)), (file_b, (footer_b, _)) = first, second
    table_a, table_b = (file.delta_entry and file.delta_entry.table_directory for file in (file_a, file_b))
    if (file_a.is_remote, table_a) != (file_b.is_remote, table_b):
        return False
    if file_a.partitions.keys() != file_b.partitions.keys() or not footer_a.schema.equals(footer_b.schema):
        return False
    # Writer metadata can map the same Parquet type to different Arrow types, such as a duration.
    return bool(
        footer_a.metadata == footer_b.metadata or footer_a.schema.to_arrow_schema() == footer_b.schema.to_arrow_schema()
    )


def _has_duckdb_compatible_names(schema: pa.Schema) -> bool:
    """Return whether the column names are unique ignoring case, as DuckDB needs, and shadow no virtual column."""
    names = {name.lower() for name in schema.names}
    return len(names) == len(schema) and names.isdisjoint(VIRTUAL_COLUMNS)


def _is_duckdb_compatible(arrow_type: pa.DataType) -> bool:
    """Return whether DuckDB reads a column of `arrow_type` as polars does."""
    if pa.types.is_timestamp(arrow_type):
        return arrow_type.unit != "ns" or arrow_type.tz is None
    if pa.types.is_dictionary(arrow_type):
        arrow_type = arrow_type.value_type
    return bool(
        pa.types.is_integer(arrow_type)
        or pa.types.is_decimal128(arrow_type)
        or is_string_type(arrow_type)
        or arrow_type in (pa.float32(), pa.float64(), pa.bool_(), pa.date32())
    )
