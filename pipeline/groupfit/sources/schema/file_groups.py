"""FileGroup: consecutive files with the same types and formats, and the conversion of their rows to typed frames."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
import polars as pl

from groupfit.config.options import ReadOptions
from groupfit.errors import DataError, summarize_error
from groupfit.sources.columns import (
    FILE_INDEX_COLUMN,
    FREE_TEXT_ROLES,
    KEY_ROLES,
    ColumnUse,
    Schema,
    can_exceed_double_precision,
    cast_column,
    get_canonical_dtype,
    split_into_double_double,
)
from groupfit.sources.read_errors import TypeInferenceError, ValueFormatError
from groupfit.sources.reader import FrameLoader, Reader
from groupfit.sources.schema.column_traits import ColumnTraits
from groupfit.sources.schema.inference import FormatNames, find_invalid_rows, parse_column
from groupfit.sources.schema.partitions import ValuesPerFile
from groupfit.sources.schema.value_formats import PLAIN_FORMAT_NAMES, ValueFormat, get_value_format, localize_timestamps


@dataclass
class FileGroup:
    """A reader, with the formats and per-file constants that turn its rows into typed columns."""

    reader: Reader
    constants: ValuesPerFile  # partition values and labels
    partition_text: ValuesPerFile  # the original text of the partition values that were parsed
    read_options: ReadOptions
    metadata_traits: ColumnTraits  # known without reading any row
    format_names: FormatNames = field(default_factory=dict)  # of each text column
    format_traits: ColumnTraits = field(default_factory=dict)  # found while choosing those formats

    @property
    def traits(self) -> ColumnTraits:
        return self.metadata_traits | self.format_traits

    def get_format(self, use: ColumnUse) -> ValueFormat:
        return get_value_format(self.format_names[use], use.role, self.read_options)

    def is_format_guessed(self, use: ColumnUse) -> bool:
        """Return whether the format of `use` is based only on some of its values. That of free text always is."""
        return use in self.format_names and (use.role in FREE_TEXT_ROLES or (use, "guessed") in self.format_traits)

    @property
    def totals_row_count(self) -> int:
        """The number of excluded totals rows."""
        return table.totals_row_count if (table := self.reader.text_table) else 0

    @property
    def has_independent_formats(self) -> bool:
        """Whether it has text columns, all in formats that don't depend on which other columns are read."""
        table = self.reader.text_table
        if not self.format_names or (
            table and (table.may_have_decimal_commas or table.totals_row_count or table.subtotals)
        ):
            return False
        return all(
            use.role in FREE_TEXT_ROLES
            or (self.is_format_guessed(use) and name in PLAIN_FORMAT_NAMES and name != "comma float")
            for use, name in self.format_names.items()
        )

    @cached_property
    def types(self) -> Schema:
        """The column types after parsing, and before promotion to the types of other files."""
        stored_types = {use: get_canonical_dtype(dtype, use.role) for use, dtype in self.reader.types.items()}
        parsed_types = {use: get_canonical_dtype(self.get_format(use).dtype, use.role) for use in self.format_names}
        types = stored_types | parsed_types | {use: values.dtype for use, values in self.constants.items()}
        return {use: dtype for use, dtype in types.items() if use.role != "unique"}

    def select_files(self, indexes: list[int]) -> FileGroup:
        """Return the group of the files at `indexes`."""
        constants = {use: values.gather(indexes) for use, values in self.constants.items()}
        text = {use: values.gather(indexes) for use, values in self.partition_text.items()}
        return replace(self, reader=self.reader.select_files(indexes), constants=constants, partition_text=text)

    def iter_frame_loaders(self, schema: Schema, time_zone: str) -> Iterator[FrameLoader]:
        """Yield loaders of the rows, in order. Each returns a frame of `schema`, which must hold the group's types."""
        return (partial(self.load_typed_frame, schema, time_zone, loader) for loader in self.iter_raw_loaders(schema))

    def iter_raw_loaders(self, schema: Schema) -> Iterator[FrameLoader]:
        """Yield the reader's loaders, whose frames `load_typed_frame` converts to `schema`."""
        numeric_types = {
            use: self.get_format(use).dtype
            for use, name in self.format_names.items()
            if name in ("integer", "float", "integer key") and schema[use] != pl.String
        }
        return self.reader.iter_loaders(numeric_types)

    def load_typed_frame(self, schema: Schema, time_zone: str, load_frame: FrameLoader) -> pl.DataFrame:
        """Call one of the reader's loaders, and convert its frame to `schema`. Naive times are in `time_zone`."""
        frame = load_frame()
        parsed = {use: self.extract_column(frame, use, schema[use]) for use in self.types}
        columns = {}
        for use, column in parsed.items():
            dtype = schema[use]
            if (
                time_zone != "UTC"
                and _is_zoned(dtype)
                and column.dtype.is_temporal()
                and not _is_zoned(self.types[use])
            ):
                local_times = pl.first().cast(pl.Datetime(getattr(dtype, "time_unit", "us")))
                column = column.to_frame().select(localize_timestamps(local_times, time_zone)).to_series()
            if use.role in KEY_ROLES and column.dtype == pl.Float32 and dtype == pl.Float64:
                column = column.cast(pl.String).cast(pl.Float64)  # so that its 0.2 equals the other files' 0.2
            try:
                columns[use] = cast_column(column, dtype)
            except pl.exceptions.PolarsError as error:
                raise self._make_promotion_error(frame, use, f"{dtype}: {summarize_error(error)}") from error
            if can_exceed_double_precision(column.dtype) and dtype.is_float():
                columns[use], columns[use.remainder] = split_into_double_double(column)
                if use.role in KEY_ROLES and columns[use.remainder].ne(0).any():
                    raise self._make_promotion_error(frame, use, "a float, which would merge different keys")
            self._validate_float_guess(frame, use, column)
        for use in schema.keys() - columns.keys():
            columns[use] = pl.repeat(0 if use.role == "remainder" else None, len(frame), dtype=schema[use], eager=True)
        return pl.DataFrame([columns[use].alias(use.name) for use in schema])

    def extract_column(self, frame: pl.DataFrame, use: ColumnUse, target_dtype: pl.DataType) -> pl.Series:
        """Return the values of `use` for the rows of `frame`. Text is parsed unless `target_dtype` is String."""
        if use in self.partition_text and target_dtype == pl.String:
            return self.partition_text[use].gather(frame[FILE_INDEX_COLUMN])
        if use in self.constants:
            return self.constants[use].gather(frame[FILE_INDEX_COLUMN])
        column = frame[use.name]
        if isinstance(column.dtype, pl.Categorical | pl.Enum):
            column = column.cast(pl.String)
        if use not in self.format_names or column.dtype != pl.String:
            return column
        if target_dtype != pl.String:
            return self._parse_text(frame, use, column)
        if use.role in KEY_ROLES and self.types[use] == pl.Null:
            self._parse_text(frame, use, column)  # the first rows had no value, so a later one must determine the type
        return column

    def _parse_text(self, frame: pl.DataFrame, use: ColumnUse, text: pl.Series) -> pl.Series:
        """Parse `text` in the format of `use`. Raise ValueFormatError if any value is invalid."""
        value_format = self.get_format(use)
        values = parse_column(text, value_format)
        if rows := find_invalid_rows(text, values, value_format):
            message = (
                f'{self._get_display_path(frame, rows[0])}: column "{use.column}" failed to parse as '
                f'{value_format.dtype}: "{text[rows[0]][:80]}". The source may have changed while it was read.'
            )
            raise ValueFormatError(message, use, text.gather(rows).to_list())
        return values

    def _validate_float_guess(self, frame: pl.DataFrame, use: ColumnUse, column: pl.Series) -> None:
        """Raise TypeInferenceError if a float format, guessed from one file, may round another file's integers."""
        is_shared_guess = len(self.reader.files) > 1 and self.is_format_guessed(use)
        if is_shared_guess and self.format_names[use] == "float" and column.dtype.is_float():
            for row in np.flatnonzero(np.abs(column.to_numpy()) >= 2.0**53)[:1].tolist():
                raise TypeInferenceError(
                    f'{self._get_display_path(frame, row)}: column "{use.column}" holds {column[row]}, which Float64 '
                    "may have rounded. The source may have changed while it was read."
                )

    def _make_promotion_error(self, frame: pl.DataFrame, use: ColumnUse, target: str) -> DataError:
        """Return the error for values that can't be cast to `target`, the type that other files require."""
        return DataError(f'{self._get_display_path(frame, 0)}: other files need column "{use.column}" to be {target}.')

    def _get_display_path(self, frame: pl.DataFrame, row: int) -> str:
        """Return the path of the file that `row` of `frame` is from."""
        file_index: int = frame[FILE_INDEX_COLUMN][row]
        return self.reader.files[file_index].display_path


def _is_zoned(dtype: pl.DataType) -> bool:
    return isinstance(dtype, pl.Datetime) and dtype.time_zone is not None
