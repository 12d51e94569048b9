"""The interface that aggregation needs from a source: its rows as a SQL relation."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple, Protocol

import polars as pl

from groupfit.runtime.engine import Engine
from groupfit.runtime.frames import QueryTables
from groupfit.runtime.sql import render_sql


class Variable(NamedTuple):
    """The columns of an x or a y, whose value is (high + low) · unit.

    Long integers, decimals and timestamps are two doubles, so that an origin is subtracted before any digit is lost.
    Other types have no `low`.
    """

    high: str
    low: str | None
    unit: Fraction
    is_integer: bool = False  # high and low are integers, so subtracting an integer from them is exact
    undefined_column: str | None = None  # marks the rows in which a logarithm or root is outside its domain

    def build_deviation_sql(self, origin: str | None, offset: str | None = None) -> str:
        """Return SQL for (high + low − origin − offset) · unit, where `origin` and `offset` are SQL expressions."""
        deviation = t"({self.high:sql} - {origin:sql})" if origin else t"{self.high:sql}"
        if self.low:
            deviation = t"({deviation} + {self.low:sql})"
        if offset:
            deviation = t"({deviation} - {offset:sql})"
        return render_sql(deviation if self.unit == 1 else t"({deviation} * {float(self.unit)})")


class RowColumns(NamedTuple):
    """The columns of the relation `source_rows`."""

    keys: list[str]  # the group's, then the cell's
    pool_keys: list[str] | None  # a prefix of `keys`, if cells that share it are only ever fitted together
    xs: list[Variable]
    ys: list[Variable]
    has_weights: bool  # there is a column `w`
    has_counts: bool  # there is a column `copies`, the number of rows that each represents. It is a factor of `w`
    has_zero_origin: bool  # no origin is subtracted, so that a cell of zeros has a mean of exactly 0
    totals: tuple[str, ...]  # see totals.py

    def get_units(self, j: int) -> list[Fraction]:
        """Return the unit of variable j as a list: one unit for an x, or one per response for y, the last variable."""
        return [self.xs[j].unit] if j < len(self.xs) else [y.unit for y in self.ys]

    def build_usable_sql(self, variables: Sequence[Variable]) -> str:
        """Return a SQL condition: `variables` are finite, and any weight is finite and positive."""
        tests = [render_sql(t"isfinite({variable.high:sql})") for variable in variables]
        if self.has_weights:
            tests.append("isfinite(w) AND w > 0")
        return " AND ".join(tests) or "true"


class RowSource(Protocol):
    """A source's rows as the relation `source_rows`, which can be read any number of times."""

    @property
    def engine(self) -> Engine: ...

    @property
    def columns(self) -> RowColumns: ...

    @property
    def has_cheap_projection(self) -> bool:
        """Whether a pass over a few of the columns is cheap."""

    @property
    def estimated_row_count(self) -> int: ...

    @property
    def has_no_nulls(self) -> bool:
        """Whether no x or y can be NULL. They may still be NaN or infinite."""

    @property
    def sample(self) -> pl.DataFrame:
        """The first few rows."""

    def run_query(self, sql: str, tables: QueryTables, batch_size: int, setup_sql: str = "") -> Iterator[pl.DataFrame]:
        """Run `sql` as one pass over the rows, and return its result in frames of about `batch_size` rows."""
