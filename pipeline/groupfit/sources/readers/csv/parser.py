"""Parsing of CSV blocks into frames: with polars where its result is reliable, and otherwise with Python's csv module.

A field frame has columns named by field index, and at least those of the required fields.
"""

import csv
import io
import re
from collections.abc import Iterable
from enum import IntEnum
from functools import partial, reduce
from operator import ior

import numpy as np
import polars as pl

from groupfit.sources.columns import (
    FILE_INDEX_COLUMN,
    FREE_TEXT_ROLES,
    SUBTOTAL_COLUMN,
    ColumnUse,
    Schema,
    add_file_index,
)
from groupfit.sources.keys import normalize_text
from groupfit.sources.reader import SubtotalRule
from groupfit.sources.readers.csv.rows import blank_repeated_headers, find_header_field, make_row_error, parse_rows
from groupfit.sources.readers.csv.text import CsvBlock, CsvLayout, collapse_spaces, count_character, find_line_number
from groupfit.sources.readers.csv.unquoted_na import find_fields_with_na, nullify_unquoted_na


def choose_field_types(fields: Iterable[tuple[ColumnUse, str]], numeric_types: Schema) -> dict[str, pl.DataType]:
    """Return the type to parse each field as: String, unless all its uses have the same type in `numeric_types`."""
    types: dict[str, pl.DataType] = {}
    for use, field in fields:
        dtype = numeric_types.get(use, pl.String())
        types[field] = dtype if types.get(field, dtype) == dtype else pl.String()
    return types


class _ParseMode(IntEnum):
    """Which columns polars converts while it splits fields. That is faster than converting their text afterwards."""

    TEXT_ONLY = 0
    NUMBERS = 1
    NUMBERS_AND_KEYS = 2


class BlockParser:
    """Parses the blocks of CSV files that have one layout."""

    def __init__(self, layout: CsvLayout) -> None:
        self.layout = layout
        self._header_field = find_header_field(layout)
        self._mode = _ParseMode.NUMBERS_AND_KEYS  # lowered permanently when a mode fails

    def parse_blocks(self, blocks: list[tuple[int, CsvBlock]], numeric_types: Schema) -> pl.DataFrame:
        """Return the required columns of `blocks`, which are (file index, block) pairs."""
        if len(blocks) == 1:
            file_index, block = blocks[0]
            return self._select_uses(add_file_index(self._parse_fields(block, numeric_types), file_index), block.data)
        data = b"".join(block.data for _, block in blocks)
        frame = self._try_polars(data, numeric_types)
        # Rows are assigned to files by line counts, which fails if a value contains a line break.
        line_counts = [count_character(block.data, "\n") for _, block in blocks]
        if (
            frame is None
            or len(frame) != sum(line_counts)
            or self._may_repeat_header(frame)
            or find_fields_with_na(frame, data, self.layout.match)
        ):
            return pl.concat(self.parse_blocks([entry], {}) for entry in blocks)
        for _, block in blocks:
            self._validate_not_truncated(block)
        file_indexes = np.repeat(np.array([file_index for file_index, _ in blocks], np.uint32), line_counts)
        return self._select_uses(frame.with_columns(pl.Series(FILE_INDEX_COLUMN, file_indexes)), data)

    def parse_all_fields(self, block: CsvBlock, file_index: int = 0) -> pl.DataFrame:
        """Return every field of the non-empty rows of `block` as text, with FILE_INDEX_COLUMN."""
        return _drop_empty_rows(add_file_index(self._parse_fields(block, {}, all_fields=True), file_index))

    def parse_with_subtotals(self, block: CsvBlock, file_index: int, rule: SubtotalRule | None) -> pl.DataFrame:
        """Return the required columns of `block` as text, with SUBTOTAL_COLUMN true where `rule` matches."""
        fields = self.parse_all_fields(block, file_index)
        predicate = rule.predicate if rule else pl.lit(False)
        is_subtotal = fields.with_columns(predicate.alias(SUBTOTAL_COLUMN))[SUBTOTAL_COLUMN]
        frame = self._select_uses(fields, block.data)
        # A label such as "2020 Total" may be in a numeric column, which must be parsed before --where is applied.
        unlabelled_columns = [
            frame[use.name].set(is_subtotal, None)
            for use, field in self.layout.match.columns
            if rule and field in rule.columns and use.role not in FREE_TEXT_ROLES
        ]
        return frame.with_columns(*unlabelled_columns, is_subtotal)

    def _parse_fields(self, block: CsvBlock, numeric_types: Schema, all_fields: bool = False) -> pl.DataFrame:
        """Return the field frame of `block`, without repeated headers."""
        try_polars = partial(self._try_polars, numeric_types=numeric_types, all_fields=all_fields)
        frame, cleaned = try_polars(block.data), block
        if frame is None or self._may_repeat_header(frame):
            cleaned = blank_repeated_headers(block, self.layout)
        if cleaned is not block:
            frame = try_polars(cleaned.data)
        self._validate_not_truncated(block)
        if frame is None:
            data = _write_canonical_csv(row for _, row in parse_rows(cleaned, self.layout))
            return self._read_with_polars(data, {}, ",", has_quotes=True)
        return nullify_unquoted_na(frame, cleaned.data, self.layout.match, try_polars)

    def _may_repeat_header(self, frame: pl.DataFrame) -> bool:
        """Return whether a row may be a repeated header. A column that parsed as numbers proves that none is."""
        if self._header_field is None or (column := frame[str(self._header_field)]).dtype != pl.String:
            return False
        return bool(column.str.contains_any([self.layout.names[self._header_field]], ascii_case_insensitive=True).any())

    def _validate_not_truncated(self, block: CsvBlock) -> None:
        """Raise DataError if the file ends within a row: its last line has too few fields, and no line end."""
        if block.is_unterminated:
            start = max(block.data.rfind(line_end, 0, -1) for line_end in (b"\n", b"\r")) + 1
            last_line = block.data[start:]
            field_count = count_character(last_line, self.layout.separator) + 1
            if last_line.strip() and b'"' not in last_line and field_count < self.layout.field_count:
                reason = "the file ends in the middle of a row, so it may be truncated."
                raise make_row_error(block.file, self.layout, find_line_number(block, self.layout, start), reason)

    def _try_polars(self, data: bytes, numeric_types: Schema, all_fields: bool = False) -> pl.DataFrame | None:
        """Return the field frame of `data` in the highest mode that succeeds, or None if polars may misread it."""
        separator, has_quotes = self.layout.separator, b'"' in data
        if b"\r" in data:
            codes = np.frombuffer(data, np.uint8)
            if ((codes[:-1] == 13) & (codes[1:] != 10)).any():  # polars doesn't support CR line ends
                if has_quotes:
                    return None
                data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if self.layout.is_padded and has_quotes and f'{separator} "'.encode() in data:
            return None
        if separator == " ":
            if has_quotes and re.search(rb"  |^ |\n | [\r\n]", data):
                return None
            data = data if has_quotes else collapse_spaces(data)
        measure_types = {use: dtype for use, dtype in numeric_types.items() if use.role not in FREE_TEXT_ROLES}
        key_fields = [
            field for use, field in self.layout.match.columns if use in numeric_types and use not in measure_types
        ]
        attempts: dict[_ParseMode, Schema] = {_ParseMode.TEXT_ONLY: {}}
        if measure_types and self._mode >= _ParseMode.NUMBERS:
            attempts[_ParseMode.NUMBERS] = measure_types
        key_delimiters = {separator if field else "\n" for field in key_fields}
        may_parse_keys = key_fields and self._mode == _ParseMode.NUMBERS_AND_KEYS and not has_quotes
        if may_parse_keys and _has_only_canonical_integers(data, key_delimiters):
            attempts[_ParseMode.NUMBERS_AND_KEYS] = numeric_types
        for mode, types in reversed(attempts.items()):
            try:
                frame = self._read_with_polars(data, types, separator, has_quotes, all_fields)
            except pl.exceptions.PolarsError:
                self._mode = _ParseMode(max(mode - 1, 0))
                continue
            has_short_row = separator == " " and (frame[:, -1].is_null() & frame[:, 0].is_not_null()).any()
            return None if has_short_row else frame
        return None

    def _read_with_polars(
        self, data: bytes, numeric_types: Schema, separator: str, has_quotes: bool, all_fields: bool = False
    ) -> pl.DataFrame:
        """Split `data` into fields, and parse those in `numeric_types`. Raise PolarsError for an invalid row."""
        field_count = self.layout.field_count
        types = choose_field_types(((use, str(field)) for use, field in self.layout.match.columns), numeric_types)
        schema = {str(field): types.get(str(field), pl.String()) for field in range(field_count)}
        surplus = {str(field_count + index): pl.String() for index in range(self.layout.trailing_separators)}
        scan = pl.scan_csv(
            data,
            has_header=False,
            separator=separator,
            quote_char='"' if has_quotes else None,
            schema=schema | surplus,
            missing_columns="insert",
            raise_if_empty=False,
        )
        if surplus:
            frame = scan.collect()
            if frame.select(pl.any_horizontal(pl.col(*surplus).str.strip_chars() != "").any()).item():
                raise pl.exceptions.ComputeError("a row has more fields than the header")
            return frame.drop(*surplus)
        # polars overlooks surplus fields and stray quotes when it skips columns. But if no row lacks its last field,
        # the number of separators proves that no row has more.
        if field_count > len(types) + 3 and not has_quotes and not all_fields:
            last_field = field_count - 1
            header_fields = [] if self._header_field is None else [self._header_field]
            frame = scan.select(map(str, sorted({*map(int, types), last_field, *header_fields}))).collect()
            if not frame[str(last_field)].has_nulls() and count_character(data, separator) == len(frame) * last_field:
                return frame
        return scan.collect()

    def _select_uses(self, frame: pl.DataFrame, data: bytes) -> pl.DataFrame:
        """Return one column of a field frame per use, without empty rows. Empty text becomes null, quoted or not."""
        frame, columns = _drop_empty_rows(frame), []
        for use, field in self.layout.match.columns:
            column = frame[str(field)].alias(use.name)
            if column.dtype == pl.String:
                column = column.str.strip_chars(" ") if self.layout.is_padded else column
                if use.role in ("key", "level", "text", "value") and not _is_normalized(data):
                    column = normalize_text(column)
                is_empty = column == ""
                column = column.set(is_empty, None) if is_empty.any() else column
            columns.append(column)
        return pl.DataFrame([*columns, frame[FILE_INDEX_COLUMN]])


def _drop_empty_rows(frame: pl.DataFrame) -> pl.DataFrame:
    """Drop the rows in which every field is empty. The last column of `frame` is FILE_INDEX_COLUMN."""
    if any(not column.has_nulls() and column.dtype != pl.String for column in frame.get_columns()[:-1]):
        return frame
    fields = frame.drop(FILE_INDEX_COLUMN)
    is_empty = [
        pl.col(name).str.strip_chars().fill_null("") == "" if dtype == pl.String else pl.col(name).is_null()
        for name, dtype in fields.schema.items()
    ]
    # Testing the column with the fewest nulls first usually avoids testing the others.
    may_have_empty_rows = fields.select(is_empty[int(np.argmin(fields.null_count().row(0)))].any()).item()
    return frame.filter(~pl.all_horizontal(is_empty)) if may_have_empty_rows else frame


def _has_only_canonical_integers(data: bytes, delimiters: set[str]) -> bool:
    """Return False if a field after one of `delimiters` may be an integer that doesn't round-trip: 007, +7 or -0."""
    if "\n" in delimiters and re.match(rb"[ \t+]|0[0-9]|-0", data):
        return False
    codes = np.frombuffer(data, np.uint8)
    for start in range(0, len(codes), 1 << 20):  # in chunks that fit the CPU cache
        chunk = codes[start : start + (1 << 20) + 1]
        is_candidate = reduce(ior, (chunk[:-1] == ord(delimiter) for delimiter in delimiters))
        is_candidate &= chunk[1:] <= ord("0")
        offsets = np.flatnonzero(is_candidate) + start
        first, second, third = (codes.take(offsets + step, mode="clip") for step in (1, 2, 3))
        has_leading_zero = (first == ord("0")) & (second - np.uint8(ord("0")) < 10)
        has_redundant_sign = (first == ord("+")) | ((first == ord("-")) & (second == ord("0")) & (third != ord(".")))
        if (has_leading_zero | has_redundant_sign | (first == ord(" ")) | (first == ord("\t"))).any():
            return False
    return True


def _is_normalized(data: bytes) -> bool:
    """Return True if no field in `data` can have surrounding whitespace or a non-normalized Unicode form."""
    return data.isascii() and not any(character in data for character in (b" ", b"\t", b"\0", b'"'))


def _write_canonical_csv(rows: Iterable[list[str]]) -> bytes:
    """Return `rows` as comma-separated, fully quoted CSV, which polars always reads correctly."""
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_ALL, lineterminator="\n").writerows(rows)
    return text.getvalue().encode()
