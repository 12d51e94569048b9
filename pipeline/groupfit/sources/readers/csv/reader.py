"""The reader for CSV files, which reads blocks of rows and excludes rows of totals."""

from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, replace
from functools import cached_property, partial

import polars as pl

from groupfit.errors import DataError
from groupfit.runtime.engine import Engine
from groupfit.runtime.streams import split_into_runs
from groupfit.sources.columns import FILE_INDEX_COLUMN, ColumnUse, Schema
from groupfit.sources.files import COMPRESSIONS, SourceFile
from groupfit.sources.read_errors import TypeInferenceError
from groupfit.sources.reader import HEAD_ROWS, FileFormat, FrameLoader, Reader, SubtotalRule, TextTableReader
from groupfit.sources.readers.csv.edges import EdgeRow, EdgeTracker, find_fields_without_sums
from groupfit.sources.readers.csv.header import LayoutDetector
from groupfit.sources.readers.csv.parser import BlockParser
from groupfit.sources.readers.csv.pivot import validate_block_labels
from groupfit.sources.readers.csv.rows import blank_repeated_headers, parse_rows, suggest_line_option
from groupfit.sources.readers.csv.text import CsvBlock, CsvLayout, blank_first_lines, find_line_number, read_blocks
from groupfit.sources.readers.csv.totals import NO_TOTALS, FileTotals, classify_edge_row
from groupfit.sources.requirements import ColumnMatch

HEAD_BYTES = 1 << 16
BLOCK_BYTES = 8 << 20


def get_block_size(engine: Engine) -> int:
    """Return the number of bytes of text that each thread may parse at once."""
    return min(BLOCK_BYTES, engine.memory_bytes // (50 * engine.thread_count))


@dataclass
class CsvFormat(FileFormat):
    extensions = tuple(
        base + suffix for base in (".csv", ".tsv", ".psv", ".tab", ".txt") for suffix in ("", *COMPRESSIONS)
    )

    def __post_init__(self) -> None:
        self._layout_detector = LayoutDetector(self.requirements)

    def read_metadata(self, file: SourceFile) -> CsvLayout:
        return self._layout_detector.detect_layout(file)

    def create_readers(self, entries: list[tuple[SourceFile, CsvLayout]]) -> Iterator[tuple[Reader, ColumnMatch]]:
        for run in split_into_runs(entries, _can_share_reader):
            layout = run[0][1]._replace(has_decimal_commas=any(other.has_decimal_commas for _, other in run))
            types: Schema = {use: pl.String() for use, _ in layout.match.columns}
            yield CsvReader([file for file, _ in run], types, layout, get_block_size(self.engine)), layout.match


def _can_share_reader(first: tuple[SourceFile, CsvLayout], second: tuple[SourceFile, CsvLayout]) -> bool:
    """Return whether two layouts are equal apart from decimal commas, which make 1.234 ambiguous in both files."""
    return first[1] == second[1]._replace(has_decimal_commas=first[1].has_decimal_commas)


@dataclass
class CsvReader(TextTableReader):
    """Reads CSV files of one layout."""

    layout: CsvLayout
    block_size: int
    totals: list[FileTotals] | None = None  # by file index; None until `detect_totals` has run

    @property
    def csv_files(self) -> list[SourceFile]:
        """The CSV content of each of `files`."""
        return self.files

    @cached_property
    def _parser(self) -> BlockParser:
        return BlockParser(self.layout)

    def select_files(self, indexes: list[int]) -> Reader:
        totals = None if self.totals is None else [self.totals[index] for index in indexes]
        return replace(self, files=[self.files[index] for index in indexes], totals=totals)

    @cached_property
    def _head_sample(self) -> tuple[pl.DataFrame, float]:
        """The first rows, and the number of rows per byte in their block."""
        for index in range(len(self.files)):
            for block in self._read_data_blocks(index, HEAD_BYTES):
                frame = self._parse_blocks([(index, block)], {})
                return frame.head(HEAD_ROWS), len(frame) / len(block.data)
        return pl.DataFrame(schema={use.name: pl.String for use in self.types} | {FILE_INDEX_COLUMN: pl.UInt32}), 0

    def read_head(self) -> pl.DataFrame:
        return self._head_sample[0]

    def estimate_row_count(self) -> int:
        size = sum(file.size * (3 if file.path.endswith(tuple(COMPRESSIONS)) else 1) for file in self.csv_files)
        return int(self._head_sample[1] * size)

    def iter_loaders(self, numeric_types: Schema) -> Iterator[FrameLoader]:
        # The blocks of small files are parsed together.
        pending: list[tuple[int, CsvBlock]] = []
        pending_size = 0
        pending_edges: dict[int, EdgeTracker] = {}
        for index in range(len(self.files)):
            edges = EdgeTracker(self.layout)
            for block in self._read_data_blocks(index, self.block_size):
                edges.add_block(block)
                if not block.position:
                    frames = self._parse_all_fields(self._read_data_blocks(index, HEAD_BYTES))
                    validate_block_labels(block, self.layout, frames)
                if pending and pending_size + len(block.data) > self.block_size:
                    yield partial(self._load_blocks, pending, pending_edges, numeric_types)
                    pending, pending_edges, pending_size = [], {}, 0
                pending.append((index, block))
                pending_size += len(block.data)
            if self.totals is None:
                if edges.is_small_file and pending[-1][1].position == 0:
                    pending_edges[index] = edges
                else:
                    self._validate_no_totals({index: edges}, {})
        if pending:
            yield partial(self._load_blocks, pending, pending_edges, numeric_types)

    def _load_blocks(
        self, blocks: list[tuple[int, CsvBlock]], edges: dict[int, EdgeTracker], numeric_types: Schema
    ) -> pl.DataFrame:
        """Parse `blocks`, and check the small files among them, whose `edges` are by file index, for totals."""
        try:
            frame = self._parse_blocks(blocks, numeric_types)
        except DataError:
            self._validate_no_totals(edges, {})  # the invalid row may be a row of totals
            raise
        if edges:
            self._validate_no_totals(edges, find_fields_without_sums(frame, self.layout))
        return frame

    def _validate_no_totals(self, edges: dict[int, EdgeTracker], fields_without_sums: Mapping[int, Set[int]]) -> None:
        """Raise TypeInferenceError if a file has a row of totals. Both arguments are by file index."""
        for index, tracker in edges.items():
            file = self.csv_files[index]
            if self._classify_edges(file, tracker, fields_without_sums.get(index, frozenset())) != NO_TOTALS:
                raise TypeInferenceError(
                    f"{file.display_path} has a row of totals. The source may have changed while it was read."
                )

    def _parse_blocks(self, blocks: list[tuple[int, CsvBlock]], numeric_types: Schema) -> pl.DataFrame:
        """Return the required columns of (file index, block) pairs, with SUBTOTAL_COLUMN if any file has subtotals."""
        if not self.subtotals:
            return self._parser.parse_blocks(blocks, numeric_types)
        return pl.concat(
            self._parser.parse_with_subtotals(block, index, self.subtotals.get(index)) for index, block in blocks
        )

    def _parse_all_fields(self, blocks: Iterable[CsvBlock]) -> Iterator[pl.DataFrame]:
        return (self._parser.parse_all_fields(block).drop(FILE_INDEX_COLUMN) for block in blocks)

    def _read_data_blocks(self, index: int, block_size: int) -> Iterator[CsvBlock]:
        """Return the blocks of the file at `index`, without its row of totals."""
        totals = self.totals[index] if self.totals else NO_TOTALS
        return self._read_blocks(self.csv_files[index], block_size, totals.line_number, totals.is_first)

    def _read_blocks(
        self, file: SourceFile, block_size: int, excluded_line: int | None, is_first: bool
    ) -> Iterator[CsvBlock]:
        """Return a file's blocks without `excluded_line`, which is its first row if `is_first` and else its last."""
        layout = self.layout
        if excluded_line and is_first:
            return blank_first_lines(read_blocks(file, layout, block_size), excluded_line - layout.skipped_lines)
        return read_blocks(file, layout._replace(last_line=excluded_line - 1) if excluded_line else layout, block_size)

    @property
    def may_have_decimal_commas(self) -> bool:
        return self.layout.separator == ";" or self.layout.has_decimal_commas

    @property
    def totals_row_count(self) -> int:
        return sum(totals.line_number is not None for totals in self.totals or ())

    @cached_property
    def subtotals(self) -> dict[int, SubtotalRule]:
        return {index: totals.subtotals for index, totals in enumerate(self.totals or ()) if totals.subtotals}

    def detect_totals(self) -> CsvReader:
        if self.totals is not None or not self.layout.response_fields:
            return self
        return replace(self, totals=[self._find_totals(file) for file in self.csv_files])

    def _find_totals(self, file: SourceFile) -> FileTotals:
        """Read `file`, and return its row of totals and its subtotals."""
        edges = EdgeTracker(self.layout)
        for block in read_blocks(file, self.layout, self.block_size):
            edges.add_block(block)
        return self._classify_edges(file, edges)

    def _classify_edges(
        self, file: SourceFile, edges: EdgeTracker, fields_without_sums: Set[int] = frozenset()
    ) -> FileTotals:
        """Return the totals of a file whose blocks have all been added to `edges`."""
        for row in edges.find_candidates(fields_without_sums):
            totals = classify_edge_row(file, row, partial(self._read_other_rows, file, row), self.layout)
            if totals != NO_TOTALS:
                return totals
        return NO_TOTALS

    def _read_other_rows(self, file: SourceFile, row: EdgeRow) -> Iterator[pl.DataFrame]:
        """Yield all fields, as text, of the rows below a first `row` or above a last `row`."""
        line_number = row.get_line_number(self.layout)
        return self._parse_all_fields(self._read_blocks(file, self.block_size, line_number, row.is_first))

    def locate_value(self, file: SourceFile, use: ColumnUse, value: str) -> tuple[str, str]:
        layout, index = self.layout, self.files.index(file)
        csv_file, field = self.csv_files[index], dict(layout.match.columns)[use]
        prefix = value.partition('"')[0].encode()  # the file has any quote doubled
        for block in self._read_data_blocks(index, 1 << 20):
            if prefix in block.data:
                for line_offset, row in parse_rows(blank_repeated_headers(block, layout), layout):
                    if len(row) > field and row[field].strip() == value.strip():
                        line_number = find_line_number(block, layout) + line_offset
                        hint = suggest_line_option(csv_file, layout, line_number)
                        return f"{csv_file.display_path}, line {line_number}", hint
        return csv_file.display_path, ""
