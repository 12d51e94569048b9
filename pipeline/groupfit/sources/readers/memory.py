"""The reader for polars, pandas and Arrow data. Only required columns are converted, so the others may be anything."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import polars as pl
import pyarrow as pa

from groupfit.errors import DataError, summarize_error
from groupfit.runtime.streams import split_into_runs
from groupfit.sources.columns import FILE_INDEX_COLUMN, ColumnUse, Schema
from groupfit.sources.files import SourceFile
from groupfit.sources.reader import BATCH_ROWS, DEFAULT_ROW_ESTIMATE, HEAD_ROWS, FileFormat, FrameLoader, Reader
from groupfit.sources.readers.arrow_types import convert_arrow_table, validate_not_period
from groupfit.sources.readers.categories import is_declared_category, make_category_traits, read_field_traits
from groupfit.sources.requirements import ColumnMatch, ColumnRequirements, Header
from groupfit.sources.schema.column_traits import ColumnTraits, merge_traits


class MemoryFormat(FileFormat):
    def create_readers(self, entries: list[tuple[SourceFile, SourceFile]]) -> Iterator[tuple[Reader, ColumnMatch]]:
        return ((MemoryReader.from_file(file, self.requirements), ColumnMatch((), ())) for file, _ in entries)


@dataclass
class MemoryReader(Reader):
    frame: pl.LazyFrame | pl.DataFrame

    @classmethod
    def from_file(cls, file: SourceFile, requirements: ColumnRequirements) -> MemoryReader:
        """Create the reader for the required columns of `file.data`."""
        select = _select_polars if _is_polars(file.data) else _select_pandas if _is_pandas(file.data) else _select_arrow
        try:
            uses, frame, traits = select(file, requirements)
            schema = frame.collect_schema()
        except (pa.ArrowException, pl.exceptions.PolarsError) as error:
            raise _make_read_error(file, error) from error
        types = {use: schema[use.name] for use in uses}
        frame = frame.with_columns(pl.lit(0, pl.UInt32).alias(FILE_INDEX_COLUMN))
        return cls([file], types, frame, declared_traits=traits)

    def select_files(self, indexes: list[int]) -> Reader:
        return self

    @property
    def is_in_memory(self) -> bool:
        return isinstance(self.frame, pl.DataFrame)

    def estimate_row_count(self) -> int:
        return len(self.frame) if isinstance(self.frame, pl.DataFrame) else DEFAULT_ROW_ESTIMATE

    def is_null_free(self, uses: Iterable[ColumnUse]) -> bool:
        frame = self.frame
        return isinstance(frame, pl.DataFrame) and all(
            use in self.types and not frame[use.name].has_nulls() for use in uses
        )

    def read_head(self) -> pl.DataFrame:
        try:
            return self.frame.head(HEAD_ROWS).lazy().collect()
        except pl.exceptions.PolarsError as error:
            raise _make_read_error(self.files[0], error) from error

    def iter_loaders(self, numeric_types: Schema) -> Iterator[FrameLoader]:
        try:
            for batch in (
                self.frame.iter_slices(8 * BATCH_ROWS)
                if isinstance(self.frame, pl.DataFrame)
                else self.frame.collect_batches(chunk_size=BATCH_ROWS)
            ):
                yield batch.clone
        except pl.exceptions.PolarsError as error:
            raise _make_read_error(self.files[0], error) from error


class _SelectedColumns(NamedTuple):
    """The required columns of a table, named by their uses."""

    uses: list[ColumnUse]
    frame: pl.LazyFrame | pl.DataFrame
    declared_traits: ColumnTraits


def _is_polars(data: object) -> bool:
    return isinstance(data, pl.DataFrame | pl.LazyFrame)


def _is_pandas(data: object) -> bool:
    pandas = sys.modules.get("pandas")  # slow to import, and already loaded if `data` is a pandas frame
    return pandas is not None and isinstance(data, pandas.DataFrame)


def _match_columns(names: Iterable[object], file: SourceFile, requirements: ColumnRequirements) -> dict[ColumnUse, int]:
    """Return the index in `names` of each required column."""
    return dict(requirements.match_header(Header([str(name) for name in names]), file.display_path).columns)


def _select_polars(file: SourceFile, requirements: ColumnRequirements) -> _SelectedColumns:
    indexes = _match_columns(file.data.collect_schema(), file, requirements)
    frame = file.data.select(pl.nth(index).alias(use.name) for use, index in indexes.items())
    traits = merge_traits(
        make_category_traits(file, use, [dtype.categories] if isinstance(dtype, pl.Enum) else [])
        for use, dtype in zip(indexes, frame.collect_schema().dtypes(), strict=True)
        if isinstance(dtype, pl.Enum | pl.Categorical)
    )
    return _SelectedColumns(list(indexes), frame, traits)


def _select_pandas(file: SourceFile, requirements: ColumnRequirements) -> _SelectedColumns:
    data = file.data.reset_index([name for name in file.data.index.names if name and name not in file.data.columns])
    indexes = _match_columns(data.columns, file, requirements)
    table = pa.table({use.name: _convert_pandas_column(data.iloc[:, index], use) for use, index in indexes.items()})
    traits = merge_traits(
        read_field_traits(file, use, table.field(use.name), partial(_iter_dictionaries, table[use.name]))
        for use, index in indexes.items()
        if pa.types.is_dictionary(table[use.name].type) and data.dtypes.iloc[index] == "category"
    )
    return _SelectedColumns(list(indexes), convert_arrow_table(table), traits)


def _select_arrow(file: SourceFile, requirements: ColumnRequirements) -> _SelectedColumns:
    table = file.data
    indexes = _match_columns(table.column_names, file, requirements)
    traits: ColumnTraits = {}
    for use, index in indexes.items():
        validate_not_period(file, use, table.field(index))
        if is_declared_category(table.field(index), table.schema.metadata):
            traits |= read_field_traits(file, use, table.field(index), partial(_iter_dictionaries, table.column(index)))
    frame = convert_arrow_table(pa.table({use.name: table.column(index) for use, index in indexes.items()}))
    return _SelectedColumns(list(indexes), frame, traits)


def _iter_dictionaries(column: pa.ChunkedArray) -> Iterator[pa.Array]:
    """Yield the dictionaries of a column's chunks, without consecutive duplicates."""
    runs = split_into_runs(column.chunks, lambda first, second: first.dictionary.equals(second.dictionary))
    return (run[0].dictionary for run in runs)


def materialize_stream(file: SourceFile) -> SourceFile:
    """Return `file` with any Arrow stream collected into a table, so that it can be read more than once."""
    data = file.data
    if _is_polars(data) or _is_pandas(data):
        return file
    try:
        # Only read_all validates each batch against the schema. pa.table would reinterpret a double as an integer.
        return replace(file, data=data.read_all() if isinstance(data, pa.RecordBatchReader) else pa.table(data))
    except pa.ArrowException as error:
        raise _make_read_error(file, error) from error


def _convert_pandas_column(column: Any, use: ColumnUse) -> pa.Array:
    """Return a pandas column as Arrow. Mixed types are an error, unless the column is only copied to a prediction."""
    if str(column.dtype).startswith("period"):
        column = column.dt.to_timestamp()
    try:
        return pa.array(column.sparse.to_dense() if hasattr(column, "sparse") else column, from_pandas=True)
    except pa.ArrowException as error:
        if use.role == "carried":
            return pa.array(column.astype("string"))
        raise DataError(
            f'Column "{use.column}" of the DataFrame has mixed types: {summarize_error(error)}. '
            "Convert it to one type with .astype()."
        ) from None


def _make_read_error(file: SourceFile, error: Exception) -> DataError:
    return DataError(f"Cannot read {file.display_path}: {summarize_error(error)}.")
