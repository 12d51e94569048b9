"""The interfaces that each file format implements.

A FileFormat opens files, and creates one Reader for each run of consecutive files with the same schema.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import duckdb
import polars as pl

from groupfit.errors import DataError
from groupfit.runtime.engine import Engine
from groupfit.sources.columns import PARSED_ROLES, ColumnUse, Schema
from groupfit.sources.files import SourceFile
from groupfit.sources.requirements import ColumnMatch, ColumnRequirements
from groupfit.sources.schema.column_traits import ColumnTraits

type FrameLoader = Callable[[], pl.DataFrame]

HEAD_ROWS = 2048
BATCH_ROWS = 1 << 17
DEFAULT_ROW_ESTIMATE = 10**7  # for a source whose size is unknown until it is read
SOURCE_VIEW = "groupfit_source"


class SubtotalRule(NamedTuple):
    """The rule that distinguishes the subtotal rows of one file from its data rows."""

    display_path: str
    columns: dict[int, str]  # the names of the label columns, by field index
    pattern: str  # an ILIKE pattern that a subtotal's label matches in one of `columns`; "" matches an empty cell
    example_label: str

    @property
    def predicate(self) -> pl.Expr:
        """The expression that is true for subtotal rows, in a String frame whose columns are named by field index."""
        cells = (pl.col(str(index)).str.strip_chars().fill_null("") for index in self.columns)
        return pl.any_horizontal(cell.str.contains(f"(?is)^{self.pattern.replace('%', '.*')}$") for cell in cells)


@dataclass
class Reader:
    """Reads the required columns of one or more files that have the same schema."""

    files: list[SourceFile]
    types: Schema  # as stored
    declared_traits: ColumnTraits = field(default_factory=dict, kw_only=True)  # categorical columns and level orders

    def list_untyped_columns(self) -> list[ColumnUse]:
        """Return the text columns whose type and value format must be inferred."""
        return [use for use, dtype in self.types.items() if dtype == pl.String and use.role in PARSED_ROLES]

    def estimate_row_count(self) -> int:
        """Return the approximate number of rows."""
        raise NotImplementedError

    def read_head(self) -> pl.DataFrame:
        """Return up to HEAD_ROWS first rows, with the columns that `iter_loaders` produces."""
        raise NotImplementedError

    def iter_loaders(self, numeric_types: Schema) -> Iterator[FrameLoader]:
        """Yield, in row order, callables that each parse one frame and can run on any thread.

        A frame has FILE_INDEX_COLUMN and one column per use. A text column in `numeric_types` may be returned parsed
        as that type; a key column only if its values round-trip to the same text.
        """
        raise NotImplementedError

    def select_files(self, indexes: list[int]) -> Reader:
        """Return a reader for the files at `indexes`."""
        raise NotImplementedError

    def with_fallback(self) -> Reader:
        """Return a reader that avoids the fast path which raises FastReadError, or this reader if it has none."""
        return self

    @property
    def text_table(self) -> TextTableReader | None:
        """The underlying reader, if the files are CSV or sheets."""
        return None

    def make_parse_error(self, file: SourceFile, use: ColumnUse, value: str, reason: str) -> DataError:
        """Return the error for a `value` that failed to parse, with its line number if the format has lines."""
        location, hint = table.locate_value(file, use, value) if (table := self.text_table) else (file.display_path, "")
        reason = f"which is not a number. {hint}" if hint else reason
        return DataError(f'{location}: column "{use.column}" holds "{value[:80]}", {reason}')

    def get_known_values(self, use: ColumnUse) -> tuple[float, ...]:
        """Return the values of a column that are known from metadata, such as a maximum in a Parquet footer."""
        return ()

    def is_null_free(self, uses: Iterable[ColumnUse]) -> bool:
        """Return whether metadata proves that the columns in `uses` have no nulls."""
        return False

    def may_have_empty_text(self, use: ColumnUse) -> bool:
        """Return False if metadata proves that a String column has no empty string."""
        return True

    def split_file(self, index: int, max_count: int) -> list[Reader]:
        """Split the file at `index` into up to `max_count` readers, in row order. Fewer than 2 means unsplittable."""
        return []

    @property
    def is_in_memory(self) -> bool:
        return False

    def is_duckdb_scannable(self) -> bool:
        """Return whether DuckDB can scan the files directly, with `build_scan_sql`."""
        return False

    def verify_checksums(self) -> None:
        """Raise DataError if the data of a direct scan fails a checksum. `iter_loaders` verifies its own reads."""

    def build_scan_sql(self, constants: list[str]) -> str:
        """Return a query for the required columns of the files in $paths, plus `constants` from the table constants."""
        raise NotImplementedError

    def open_source_database(self) -> AbstractContextManager[duckdb.DuckDBPyConnection] | None:
        """Open the DuckDB database that produces the rows, if any. Its view SOURCE_VIEW has the required columns."""
        return None


class TextTableReader(Reader):
    """A reader of CSV files or sheets, in which every column is text, rows have line numbers, and totals may occur."""

    @property
    def text_table(self) -> TextTableReader:
        return self

    def list_untyped_columns(self) -> list[ColumnUse]:
        return list(self.types)

    @property
    def may_have_decimal_commas(self) -> bool:
        """Whether 1.234 may mean 1234, because the separator is a semicolon or some column has decimal commas."""
        raise NotImplementedError

    def detect_totals(self) -> TextTableReader:
        """Scan the files, and return a reader that excludes rows of totals. Return this one if no scan is needed."""
        raise NotImplementedError

    @property
    def totals_row_count(self) -> int:
        """The number of excluded rows of totals."""
        raise NotImplementedError

    @property
    def subtotals(self) -> dict[int, SubtotalRule]:
        """The rule of each file with subtotals, by file index. If there is any, frames have SUBTOTAL_COLUMN."""
        raise NotImplementedError

    def locate_value(self, file: SourceFile, use: ColumnUse, value: str) -> tuple[str, str]:
        """Return the path and line of a cell that equals `value`, and a hint if that line is outside the table."""
        raise NotImplementedError


@dataclass
class FileFormat:
    """Opens files of one format. To add a format, subclass this and list it in readers/registry.py."""

    extensions: ClassVar[tuple[str, ...]] = ()
    magic_bytes: ClassVar[bytes] = b""  # the prefix that identifies a file with an unknown extension
    is_dynamic: ClassVar[bool] = False  # the rows can change while the file does not, as with a query

    requirements: ColumnRequirements
    engine: Engine

    def read_metadata(self, file: SourceFile) -> Any:
        """Return one file's metadata, such as its footer, or None to skip the file. Must be thread-safe."""
        return file

    def create_readers(self, entries: list[tuple[SourceFile, Any]]) -> Iterator[tuple[Reader, ColumnMatch]]:
        """Yield a reader and its column match for each run of compatible (file, metadata) `entries`."""
        raise NotImplementedError
