"""Application of --na and --date-format to any file format, by passing the affected columns on as text."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import polars as pl

from groupfit.config.options import ReadOptions
from groupfit.sources.columns import (
    CODED_DATE_ROLES,
    EXPRESSION_ROLES,
    KEY_ROLES,
    VERBATIM_ROLES,
    ColumnUse,
    Schema,
    get_canonical_dtype,
)
from groupfit.sources.keys import BOOLEAN
from groupfit.sources.reader import FrameLoader, Reader, TextTableReader
from groupfit.sources.schema.inference import matches_format
from groupfit.sources.schema.value_formats import (
    ANY_FULL_DATE,
    CODED_DATE,
    get_candidate_formats,
    get_numeric_na_values,
    is_missing,
)


@dataclass
class NaValuesReader(Reader):
    """A wrapper of `inner` that returns the columns in `uses` as text, with null for the values of --na."""

    inner: Reader
    uses: list[ColumnUse]
    read_options: ReadOptions

    def list_untyped_columns(self) -> list[ColumnUse]:
        return self.uses

    def estimate_row_count(self) -> int:
        return self.inner.estimate_row_count()

    def read_head(self) -> pl.DataFrame:
        return self._load_as_text(self.inner.read_head)

    def iter_loaders(self, numeric_types: Schema) -> Iterator[FrameLoader]:
        return (partial(self._load_as_text, loader) for loader in self.inner.iter_loaders(numeric_types))

    def select_files(self, indexes: list[int]) -> Reader:
        return self._wrap_reader(self.inner.select_files(indexes))

    def with_fallback(self) -> Reader:
        return self._wrap_reader(self.inner.with_fallback())

    @property
    def text_table(self) -> TextTableReader | None:
        return self.inner.text_table

    def _wrap_reader(self, inner: Reader) -> Reader:
        """Return this wrapper around `inner`: the same object if `inner` is unchanged."""
        return self if inner is self.inner else replace(self, files=inner.files, inner=inner)

    def _load_as_text(self, load_frame: FrameLoader) -> pl.DataFrame:
        """Load a frame, cast `uses` to text, and replace the values of --na with null."""
        frame, columns = load_frame(), []
        for use in self.uses:
            column = frame[use.name]
            # For numbers that the CSV reader has already parsed, --na is applied in SQL, as for all numbers.
            if self.inner.types[use] != pl.String or column.dtype == pl.String:
                text = (column.cast(pl.Float64) if column.dtype.is_float() else column).cast(pl.String)
                columns.append(text if use.role in VERBATIM_ROLES else nullify_na_values(text, self.read_options))
        return frame.with_columns(columns)


def nullify_na_values(text: pl.Series, read_options: ReadOptions) -> pl.Series:
    """Return `text` with null for the values of --na."""
    if not read_options.na:
        return text
    stripped = text.str.strip_chars()
    is_na_number = stripped.cast(pl.Float64, strict=False).is_in(get_numeric_na_values(read_options))
    return text.set((stripped.is_in(list(read_options.na)) | is_na_number).fill_null(False), None)


def has_only_coded_dates(text: pl.Series) -> bool:
    """Return whether every non-missing value could be a date such as 20260321 or 202603."""
    return bool(text.to_frame().select((pl.first().str.contains(CODED_DATE) | is_missing(pl.first())).all()).item())


def apply_read_options(reader: Reader, read_options: ReadOptions, compared_uses: set[ColumnUse]) -> Reader:
    """Wrap `reader` in a NaValuesReader if it has text that --na applies to, or typed columns that may hold dates.

    A String column in `compared_uses` is parsed as in CSV if its first values are all dates or all booleans.
    """
    untyped_uses = reader.list_untyped_columns()
    roles = (*CODED_DATE_ROLES, *EXPRESSION_ROLES, *KEY_ROLES) if read_options.date_format else CODED_DATE_ROLES
    date_uses = [
        use
        for use, dtype in reader.types.items()
        if use.role in roles
        and use not in untyped_uses
        and (dtype.is_integer() or dtype.is_float() or dtype.is_decimal() or dtype == pl.String)
        and (read_options.date_format or read_options.na or _is_in_coded_date_range(reader, use))
    ]
    string_uses = [
        use
        for use, dtype in reader.types.items()
        if use in compared_uses and use not in untyped_uses and get_canonical_dtype(dtype, use.role) == pl.String
    ]
    if parsed_uses := list(dict.fromkeys(date_uses + string_uses)):
        head = NaValuesReader(reader.files, reader.types, reader, parsed_uses, read_options).read_head()
        parsed_uses = [
            use
            for use in parsed_uses
            if (use in date_uses and _may_hold_dates(head[use.name], use, read_options))
            or (use in string_uses and _has_only_dates_or_booleans(head[use.name]))
        ]
    if not parsed_uses and not (untyped_uses and read_options.na):
        return reader
    uses = untyped_uses + parsed_uses
    return NaValuesReader(reader.files, reader.types | dict.fromkeys(uses, pl.String()), reader, uses, read_options)


def _has_only_dates_or_booleans(text: pl.Series) -> bool:
    """Return whether every non-missing value is a boolean, or starts with a full date."""
    is_typed = pl.first().str.strip_chars().str.contains(f"{BOOLEAN}|^(?:{ANY_FULL_DATE})")
    return bool(text.unique().to_frame().select((is_typed | is_missing(pl.first())).all()).item())


def _is_in_coded_date_range(reader: Reader, use: ColumnUse) -> bool:
    """Return whether the values known from metadata allow dates such as 20260321. If not, no row need be read."""
    return all(180_001 <= value <= 21_991_231 for value in reader.get_known_values(use))


def _may_hold_dates(text: pl.Series, use: ColumnUse, read_options: ReadOptions) -> bool:
    """Return whether a column's first values, `text`, look like coded dates or match --date-format."""
    if use.role in CODED_DATE_ROLES and has_only_coded_dates(text):
        return True
    formats = get_candidate_formats(use.role, read_options)
    date_format = formats.get("given") or formats.get("given key")
    return date_format is not None and text.count() > 0 and matches_format(text, date_format)
