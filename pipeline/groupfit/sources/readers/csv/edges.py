"""The first and last rows of a CSV file, and a cheap test of whether either may be a row of totals.

The test reads a bounded sample, so a clean file costs no extra pass. `totals.py` decides about the rows that pass it.
"""

import math
import re
from collections import deque
from collections.abc import Iterator, Sequence, Set
from itertools import islice
from typing import NamedTuple

import numpy as np
import polars as pl

from groupfit.sources.columns import FILE_INDEX_COLUMN
from groupfit.sources.readers.csv.text import CsvBlock, CsvLayout, find_line_number, split_columns
from groupfit.sources.schema.value_formats import CURRENCIES, SPACES

MAX_NOTE_LINES = 50  # that may lie between a row and the end of the file, besides empty lines
SAMPLE_BYTES = (1 << 12, 1 << 18)  # the second sample is read only if the first leaves the row a candidate
TOTAL_LABEL = re.compile(r"(?i)\b(?:sub)?(?:totals?|sums?)\b")
NUMBER_PATTERN = re.compile(r"[\W\d]*\d[\W\deE]*")
MAX_RELATIVE_ERROR = 0.02  # of a total, from rounding
PREFIX_CELLS = 12  # whose sum usually suffices to rule out a total of non-negative values
SUBTOTAL_DEPTHS = (1, 2, 3)  # each level of subtotals counts every row once more
# None deletes a character as "" does, but keeps str.translate on its fast path for ASCII.
_SYMBOLS: dict[str, str | None] = dict.fromkeys(CURRENCIES + SPACES + "%)'’") | {"(": "-", "−": "-"}
_FLOAT_TRANSLATIONS = {
    ".": str.maketrans(_SYMBOLS | {",": None}),
    ",": str.maketrans(_SYMBOLS | {".": None, ",": "."}),
}


class EdgeRow(NamedTuple):
    """The first or the last row that has a number in y."""

    is_first: bool
    block: CsvBlock
    start: int  # its offsets in the block
    end: int
    cells: list[str]

    def get_line_number(self, layout: CsvLayout) -> int:
        return find_line_number(self.block, layout, self.start)

    @property
    def is_labelled(self) -> bool:
        return bool(TOTAL_LABEL.search(" ".join(self.cells)))


class EdgeTracker:
    """Keeps the first and last blocks of a file as they are read."""

    def __init__(self, layout: CsvLayout) -> None:
        self._layout, self._blank_bytes = layout, f'{layout.separator} \t\r\n"'.encode()
        self._first_block: CsvBlock | None = None
        self._last_blocks: deque[CsvBlock] = deque(maxlen=2)

    def add_block(self, block: CsvBlock) -> None:
        if block.data[:100].strip(self._blank_bytes) or block.data.strip(
            self._blank_bytes
        ):  # the first test avoids a copy
            self._first_block = self._first_block or block
            self._last_blocks.append(block)

    @property
    def is_small_file(self) -> bool:
        """Whether the file is one block that a sample covers, so that its rows are compared with exact sums."""
        return len(self._last_blocks) == 1 and len(self._last_blocks[0].data) <= SAMPLE_BYTES[-1]

    def find_candidates(self, fields_without_sums: Set[int] = frozenset()) -> list[EdgeRow]:
        """Return the last and the first row, each only if its label or its values may be those of a total."""
        if not self._layout.response_fields:
            return []
        last, first = self._find_row(self._iter_last_lines(), False), self._find_row(self._iter_first_lines(), True)
        if last and first and (last.block is first.block and last.start == first.start):
            return []
        return [row for row in (last, first) if row and (row.is_labelled or self._may_be_sum(row, fields_without_sums))]

    def _find_row(self, lines: Iterator[tuple[CsvBlock, int, bytes]], is_first: bool) -> EdgeRow | None:
        """Return the first of `lines` that has a number in y, if it is within MAX_NOTE_LINES."""
        for block, start, line in islice(lines, MAX_NOTE_LINES):
            cells = [column[0] for column in split_columns(line, self._layout)]
            if any(
                NUMBER_PATTERN.fullmatch(cells[field]) for field in self._layout.response_fields if field < len(cells)
            ):
                cells = (cells + [""] * self._layout.field_count)[: self._layout.field_count]
                # An odd number of quotes may be one line of a multiline value.
                is_partial = is_first and line.count(b'"') % 2
                return None if is_partial else EdgeRow(is_first, block, start, start + len(line), cells)
        return None

    def _iter_first_lines(self) -> Iterator[tuple[CsvBlock, int, bytes]]:
        if block := self._first_block:
            yield from ((block, line.start(), line[0]) for line in re.finditer(rb"[^\r\n]+", block.data))

    def _iter_last_lines(self) -> Iterator[tuple[CsvBlock, int, bytes]]:
        """Yield (block, offset, line) for the non-blank lines, in reverse order."""
        for block in reversed(self._last_blocks):
            data = block.data
            while end := len(data.rstrip(self._blank_bytes)):
                start = data.rfind(b"\n", 0, end) + 1
                start = max(start, data.rfind(b"\r", start, end) + 1)
                yield block, start, data[start:].splitlines()[0]
                data = data[:start]

    def _may_be_sum(self, row: EdgeRow, fields_without_sums: Set[int]) -> bool:
        """Return whether y, or a third of the required or of all numeric fields, may be sums of the other rows."""
        layout = self._layout
        numeric_fields = {field for field, cell in enumerate(row.cells) if NUMBER_PATTERN.fullmatch(cell)}
        if not (fields := numeric_fields - fields_without_sums):
            return False
        required_fields = numeric_fields.intersection(layout.parsed_fields)
        for size in SAMPLE_BYTES:
            columns, is_complete = self._sample_columns(row, size)
            fields = {
                field
                for field in fields
                if field < len(columns)
                and _may_be_column_sum(row.cells[field], columns[field], is_complete, layout.separator)
            }
            is_common = 3 * len(fields) >= len(numeric_fields) or 3 * len(fields & required_fields) >= len(
                required_fields
            )
            if not is_common and fields.isdisjoint(layout.response_fields):
                return False
            if is_complete:
                break
        return True

    def _sample_columns(self, row: EdgeRow, size: int) -> tuple[list[Sequence[str]], bool]:
        """Return the columns of about `size` bytes of rows next to `row`, and whether those are all the other rows."""
        data, is_only_block = row.block.data, len(self._last_blocks) == 1
        if row.is_first:
            is_complete = is_only_block and len(data) <= row.end + size
            sample = data[row.end : row.end + size]
            sample = sample if is_complete else b"".join(sample.splitlines(keepends=True)[:-1])
        else:
            is_complete = is_only_block and row.start <= size
            if row.start < size and row.block is not self._last_blocks[0]:
                sample = self._last_blocks[0].data[-size:] + data[: row.start]
            else:
                sample = data[max(0, row.start - size) : row.start]
            sample = sample if is_complete else b"".join(sample.splitlines(keepends=True)[1:])
        return split_columns(sample, self._layout), is_complete


@np.errstate(all="ignore")
def find_fields_without_sums(frame: pl.DataFrame, layout: CsvLayout) -> dict[int, Set[int]]:
    """Return, by file index, fields whose first and last values are not the sum of the others.

    `frame` has the parsed rows of whole files. For small files, this is much faster than `_may_be_column_sum`.
    """
    columns = {field: frame[use.name] for use, field in layout.match.columns if frame[use.name].dtype.is_numeric()}
    if frame.is_empty() or not columns.keys() >= set(layout.response_fields):
        return {}
    file_indexes, starts = np.unique(frame[FILE_INDEX_COLUMN].to_numpy(), return_index=True)
    ends = np.append(starts[1:], len(frame)) - 1
    multiples = 2 + np.array([0, *SUBTOTAL_DEPTHS]).reshape(-1, 1, 1)  # the sums include the row itself
    has_no_sums = np.ones(len(starts), bool)
    for column in columns.values():
        values = column.cast(pl.Float64).to_numpy()  # a missing value makes its file's errors NaN
        edge_values = values[[starts, ends]]
        errors = np.abs(np.add.reduceat(values, starts) - multiples * edge_values)
        tolerance = np.abs(edge_values) * MAX_RELATIVE_ERROR + np.add.reduceat(np.abs(values), starts) * 1e-11
        has_no_sums &= (errors > tolerance).all(axis=(0, 1))
    return dict.fromkeys(file_indexes[has_no_sums].tolist(), frozenset(columns))


def _may_be_column_sum(cell: str, others: Sequence[str], is_complete: bool, separator: str) -> bool:
    """Return whether `cell` is near the sum of `others`, or, if those are only a sample, is an outlier among them."""
    text = "\0".join(others)
    for mark in ".," if separator != "," or "," in text else ".":
        numbers = text.translate(_FLOAT_TRANSLATIONS[mark])
        for total in _parse_floats([cell.translate(_FLOAT_TRANSLATIONS[mark])]):
            if "-" not in numbers:  # the sum of a prefix is then a lower bound
                prefix = numbers.split("\0", PREFIX_CELLS)[:PREFIX_CELLS]
                if sum(_parse_floats(prefix)) > (2 + max(SUBTOTAL_DEPTHS)) * abs(total):
                    continue
            values = _parse_floats(numbers.split("\0"))
            if is_complete:
                decimals = len(cell.partition(mark)[2].rstrip(f"{CURRENCIES}{SPACES}%)"))
                expected, magnitude = sum(values), sum(map(abs, values))
                tolerance = (
                    min((len(values) + 4) / 2 * 10.0**-decimals, abs(total) * MAX_RELATIVE_ERROR) + magnitude * 1e-12
                )
                depths = (0, *SUBTOTAL_DEPTHS) if len(cell) > 2 else (0,)  # two digits can't prove subtotals
                if magnitude and any(abs(expected - (1 + depth) * total) <= tolerance for depth in depths):
                    return True
            elif abs(total) > max(map(abs, values), default=0) and (1 + max(SUBTOTAL_DEPTHS)) * abs(total) >= abs(
                sum(values)
            ):
                return True
    return False


def _parse_floats(cells: list[str]) -> list[float]:
    """Return the finite numbers among `cells`."""
    values: list[float] = []
    remaining = map(float, filter(None, cells))
    while True:
        try:
            values.extend(remaining)
        except ValueError:
            continue  # `remaining` resumes after the cell that is not a number
        return list(filter(math.isfinite, values))
