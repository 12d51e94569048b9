"""One sheet of a workbook as a grid of text, and its conversion to CSV."""

import io
from dataclasses import dataclass, replace
from datetime import timedelta
from itertools import chain, pairwise
from typing import Any, Self

import numpy as np
import polars as pl
lazy import python_calamine

from groupfit.errors import DataError
from groupfit.linalg.arrays import Array
from groupfit.sources.readers.csv.text import CsvLayout
from groupfit.sources.readers.workbook.cells import format_column
from groupfit.sources.readers.workbook.xml_scan import MergedRange, SheetMarkup, read_sheet_markup

# From this value (1927) on, a cell in a time format such as h:mm is a timestamp whose date is hidden, not a duration.
MIN_TIMESTAMP_SERIAL = timedelta(days=10_000)


@dataclass(frozen=True)
class Sheet:
    """A sheet's cells, from its first non-empty row and column. Wide gaps between cells may be omitted."""

    cells: pl.DataFrame  # text, in columns named by field index
    row_indexes: Array  # for each row of `cells`, its 0-based index in the sheet
    merges: list[MergedRange]  # by field, and by the sheet's row indexes
    uncalculated_cells: list[tuple[int, int]]  # (the sheet's row index, field) of each formula without a result

    @classmethod
    def from_workbook(cls, workbook: Any, patched: bytes, original: bytes, name: str, decimal_mark: str) -> Self:
        """Load the sheet `name`. `workbook` was opened from `patched`, which is `patch_workbook(original)`."""
        markup, sheet, values = _load_values(workbook, patched, name)
        if sheet.start is None:
            return cls(pl.DataFrame(), np.zeros(0, int), [], [])
        merges = markup.merges
        if merges is None:
            merges = [MergedRange(column, top, bottom) for (top, column), (bottom, _) in sheet.merged_cell_ranges]

        (top, left), width = sheet.start, sheet.width
        if patched is not original and any(map(_may_be_timestamp, values)):
            *_, unpatched = _load_values(open_workbook(original), original, name)
            values = [old if _may_be_timestamp(new) else new for old, new in zip(unpatched, values, strict=True)]
        del values[: -sheet.height * width]  # the empty rows above the first cell
        cells = pl.DataFrame({str(field): format_column(values[field::width], decimal_mark) for field in range(width)})
        column_indexes = _restore_indexes(markup.column_mapping, left + width)[left:]
        fields = {int(column): field for field, column in enumerate(column_indexes)}
        return cls(
            cells,
            _restore_indexes(markup.row_mapping, top + len(cells))[top:],
            [merge._replace(column=fields[merge.column]) for merge in merges if merge.column in fields],
            [(row, fields[column]) for row, column in markup.uncalculated_cells if column in fields],
        )

    def to_csv(self) -> bytes:
        """Return the sheet as CSV. Empty rows are kept, so that line numbers match row numbers."""
        text, empty_line = io.BytesIO(), b"," * (self.cells.width - 1) + b"\n"
        gap_sizes = np.diff(self.row_indexes, prepend=-1) - 1
        bounds = sorted({0, *np.flatnonzero(gap_sizes).tolist(), len(self.cells)})
        for start, end in pairwise(bounds):
            text.write(empty_line * int(gap_sizes[start]))
            self.cells[start:end].write_csv(text, include_header=False)
        return text.getvalue()

    def extract_table(self, layout: CsvLayout, display_path: str) -> Self:
        """Return the table that `layout` describes, or this sheet itself if nothing changes.

        A merged cell's value fills every row that it covers, and notes to the right of the table are removed. A
        formula without a result is an error in a column that the model uses, and an empty cell elsewhere.
        """
        required_fields = {field for _, field in layout.match.columns}
        last_field = max(required_fields | {field for field, name in enumerate(layout.names) if name}, default=0)
        note_columns = [column for column in self.cells.get_columns()[last_field + 1 :] if column.count()]
        if not (note_columns or self.merges or self.uncalculated_cells):
            return self
        self._validate_formulas(layout, display_path)
        is_data = self._get_line_numbers(self.row_indexes) > layout.skipped_lines

        columns = self.cells.with_columns(column.clear(len(column)) for column in note_columns).get_columns()
        for field in {field for _, field in self.uncalculated_cells}:
            lacks_result = np.isin(self.row_indexes, [row for row, other in self.uncalculated_cells if other == field])
            columns[field] = columns[field].set(pl.Series(lacks_result & is_data), None)
        # A y that is merged over several rows is still one observation.
        for field in required_fields - set(layout.response_fields):
            origins = self._find_merge_origins(field)
            # A merge that starts above the data is part of the header, unless --first-line is inside the table.
            is_filled = is_data if layout.first_line else is_data[origins]
            columns[field] = columns[field].gather(origins).zip_with(pl.Series(is_filled), columns[field])
        return replace(self, cells=pl.DataFrame(columns))

    def _find_merge_origins(self, field: int) -> Array:
        """Return, for each row of `cells`, the first row of its merged range in `field`, or else the row itself."""
        origins = np.arange(len(self.row_indexes))
        for merge in self.merges:
            if merge.column == field and merge.top < merge.bottom:
                start, end = np.searchsorted(self.row_indexes, [merge.top, merge.bottom + 1])
                if start < end and self.row_indexes[start] == merge.top:
                    origins[start:end] = start
        return origins

    def _get_line_numbers(self, row_indexes: Array) -> Array:
        """Return the line of `to_csv` on which each of `row_indexes` starts. A cell can contain line breaks."""
        break_counts = self.cells.select(pl.sum_horizontal(pl.all().str.count_matches("\r\n|\r|\n"))).to_series()
        breaks_above = np.cumulative_sum(break_counts.fill_null(0).to_numpy(), dtype=int, include_initial=True)
        line_numbers: Array = row_indexes + 1 + breaks_above[np.searchsorted(self.row_indexes, row_indexes)]
        return line_numbers

    def _validate_formulas(self, layout: CsvLayout, display_path: str) -> None:
        """Raise DataError if a data row has a formula without a result in a column that the model uses."""
        names = {field: use.column for use, field in layout.match.columns if use.role != "carried"}
        cells = [(row, field) for row, field in self.uncalculated_cells if field in names]
        line_numbers = self._get_line_numbers(np.array([row for row, _ in cells], int))
        for line_number, (_, field) in zip(line_numbers, cells, strict=True):
            if layout.skipped_lines < line_number <= (layout.last_line or line_number):
                is_first_row = line_number == layout.skipped_lines + 1
                hint = "" if is_first_row else f" If the table ends above it, use --last-line {line_number - 1}."
                raise DataError(
                    f'{display_path}, line {line_number}: column "{names[field]}" has a formula that was never '
                    f"calculated. Open the workbook in a spreadsheet program, recalculate it and save it.{hint}"
                )


def open_workbook(content: bytes) -> Any:
    """Return calamine's workbook for `content`."""
    return python_calamine.CalamineWorkbook.from_filelike(io.BytesIO(content))


def _load_values(workbook: Any, content: bytes, name: str) -> tuple[SheetMarkup, Any, list[Any]]:
    """Return the markup of the sheet `name`, calamine's sheet, and its cell values in row-major order."""
    markup = read_sheet_markup(content, name)
    if markup.compacted_workbook:
        workbook = open_workbook(markup.compacted_workbook)
    sheet = workbook.get_sheet_by_name(name, load_merged_cells=markup.merges is None)
    rows = sheet.iter_rows(preserve_errors=True, empty_as_none=True) if sheet.start else ()
    return markup, sheet, list(chain.from_iterable(rows))


def _may_be_timestamp(value: object) -> bool:
    return type(value) is timedelta and value >= MIN_TIMESTAMP_SERIAL


def _restore_indexes(mapping: dict[int, int] | None, count: int) -> Array:
    """Return the original index of each of the first `count` rows or columns of a sheet compacted with `mapping`."""
    shifts = np.zeros(count, int)
    for original_index, index in (mapping or {}).items():
        if index < count:
            shifts[index] = original_index - index
    return np.asarray(np.arange(count) + np.maximum.accumulate(shifts))
