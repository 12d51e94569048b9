"""Rows expressed in their group's basis: centered, with each variable orthogonalized against the earlier ones.

This is Gram–Schmidt, row by row: zⱼ = (vⱼ − meanⱼ) − Σ u_ij·zᵢ over i < j. The z are nearly orthogonal, so sums of
their products don't cancel.
"""

from collections.abc import Callable, Iterator
from fractions import Fraction

import numpy as np
import polars as pl

from groupfit.aggregation.column_slices import query_in_column_slices
from groupfit.aggregation.rows import RowColumns, RowSource, Variable
from groupfit.aggregation.sufficient_stats import RESPONSE, KeyedStats, SufficientStats
from groupfit.linalg.arrays import MIN_PIVOT, Array, Triangle, is_broadcast_zeros
from groupfit.linalg.double_double import scale_double_double
from groupfit.runtime.frames import FrameStream
from groupfit.runtime.sql import render_sql, render_sql_file
from groupfit.runtime.streams import Rebatcher, Spool

MAX_SCALAR_TERMS = 8  # the coefficients of a longer linear combination are one list column


def list_long_variables(columns: RowColumns) -> list[Variable]:
    """Return the variables of a long-format query, which has one row per response and a single pair of y columns."""
    return [*columns.xs, Variable("y_high", "y_low" if any(y.low for y in columns.ys) else None, Fraction(1))]


def apply_unit(
    columns: RowColumns, response: Array, j: int, high: Array, low: Array, power: int = 1
) -> tuple[Array, Array]:
    """Return (high + low) · unit^power as a double-double, with variable j's unit for each element's `response`."""
    units = columns.get_units(j)
    if set(units) == {1} and is_broadcast_zeros(low):
        return high, low
    scaled_high, scaled_low = scale_double_double(high, low, units[0] ** power)
    for unit in set(units) - {units[0]}:
        has_unit = np.array([other == unit for other in units])[response]
        scaled_high[has_unit], scaled_low[has_unit] = scale_double_double(high[has_unit], low[has_unit], unit**power)
    return scaled_high, scaled_low


def get_basis(stats: SufficientStats) -> Triangle:
    """Return the u that defines each group's basis. It is 0 in the row of a variable whose squares underflow."""
    is_reliable = [d > 1000 * MIN_PIVOT for d in stats.factor.d]
    return {(i, j): np.where(is_reliable[i], values, 0) for (i, j), values in stats.factor.u.items()}


def make_coefficient_columns(name: str, values: list[Array]) -> dict[str, Array]:
    """Return the columns that `build_combination_sql` reads. Many become one list: each column slows a projection."""
    if len(values) > MAX_SCALAR_TERMS:
        return {name: np.stack(values, axis=1)}
    return {f"{name}_{i}": value for i, value in enumerate(values)}


def read_coefficient_columns(frame: pl.DataFrame, name: str, count: int) -> Array:
    """Return the `count` coefficients that `make_coefficient_columns` stored as `name`, by coefficient and row."""
    if count > MAX_SCALAR_TERMS:
        return frame[name].list.to_array(count).to_numpy().T
    return np.array([frame[f"{name}_{i}"].to_numpy() for i in range(count)])


def build_combination_sql(name: str, terms: list[str], sign: str) -> str:
    """Return a SQL suffix that adds (`sign` "+") or subtracts ("-") each of `terms` times its coefficient in `name`."""
    if len(terms) > MAX_SCALAR_TERMS:
        return render_sql(t" {sign:sql} list_inner_product({name:sql}, [{terms:sql}])")
    return "".join(render_sql(t" {sign:sql} {name:sql}_{i} * {term:sql}") for i, term in enumerate(terms))


class BasisTable:
    """The bases of the groups that a later pass reads, as a table to join the rows to."""

    def __init__(self, rows: RowSource) -> None:
        self.rows = rows
        self.variables = list_long_variables(rows.columns)
        self.group_count = 0
        self._covered_row_count = 0
        self._frames: Spool[pl.DataFrame] = Spool(rows.engine.spool_budget_bytes)
        self._nullable_keys: set[str] = set()
        self._schema = pl.Schema()

    def add_groups(self, groups: KeyedStats, **extra_columns: Array) -> None:
        """Add the bases of a batch of groups, with any `extra_columns` that the pass needs."""
        stats, response, columns = groups.stats, groups.keys[RESPONSE].to_numpy(), self.rows.columns
        table = dict(extra_columns)
        for j, variable in enumerate(self.variables):
            origin, offset = apply_unit(columns, response, j, stats.origin[j], stats.remainder[j], power=-1)
            is_x = j < len(columns.xs)
            is_integer = variable.is_integer if is_x else np.array([y.is_integer for y in columns.ys])[response]
            rounded = np.where(is_integer, np.round(origin), origin)
            table |= {f"origin{j}": rounded, f"offset{j}": (origin - rounded) + offset}
        u = get_basis(stats)
        for j in range(1, stats.variable_count):
            coefficients, list_length = [u[i, j] for i in range(j)], _get_list_length(j)
            table |= {f"u{j}": np.stack(coefficients[:list_length], axis=1)} if list_length else {}
            table |= make_coefficient_columns(f"u{j}", coefficients[list_length:])
        # The round trip through Arrow copies text keys, which would otherwise keep their whole batch in memory.
        self.add_frame(pl.DataFrame(groups.keys.to_arrow()).hstack(pl.DataFrame(table)))
        self._covered_row_count += int((stats.n + stats.dropped).sum())

    def add_frame(self, frame: pl.DataFrame) -> None:
        """Add bases that are already a frame, such as those of an earlier pass, and give each a new `id`."""
        frame = frame.with_columns(column.cast(pl.List(pl.Float64)) for column in frame if column.dtype == pl.Array)
        frame = frame.with_columns(pl.Series("id", np.arange(self.group_count, self.group_count + len(frame))))
        self._nullable_keys |= {key for key in self.rows.columns.keys if frame[key].has_nulls()}
        self._frames.append(frame, int(frame.estimated_size()))
        self._schema, self.group_count = frame.schema, self.group_count + len(frame)

    def read_basis(self, frame: pl.DataFrame) -> Triangle:
        """Return the u stored in `frame`, one of this table's batches."""
        u: Triangle = {}
        for j in range(len(self.variables)):
            list_length = _get_list_length(j)
            from_list = list(frame[f"u{j}"].list.to_array(list_length).to_numpy().T) if list_length else []
            from_scalars = [frame[f"u{j}_{i}"].to_numpy() for i in range(j - list_length)]
            u |= {(i, j): values for i, values in enumerate([*from_list, *from_scalars])}
        return u

    def __iter__(self) -> Iterator[pl.DataFrame]:
        return iter(self._frames)

    @property
    def _needs_semi_join(self) -> bool:
        """Whether the query is wide and reads few of the rows, so that selecting them first is faster."""
        is_wide = len(self.variables) > MAX_SCALAR_TERMS
        return is_wide and self._covered_row_count < self.rows.estimated_row_count // 4

    def build_relation_sql(self) -> str:
        """Return SQL for the rows joined to their bases, with the deviations z0, z1, … of the usable rows.

        In other rows the deviations are 0, since `list_inner_product` raises on a NULL element even in a row that a
        CASE skips.
        """
        sql = self._build_join_sql()
        # One projection per variable, so that each builds on the rounded values of those before it.
        for j, variable in enumerate(self.variables):
            z = variable.build_deviation_sql(f"origin{j}", f"offset{j}")
            if j == len(self.rows.columns.xs):
                z += " * y_unit"
            if list_length := _get_list_length(j):
                if list_length > _get_list_length(j - 1):
                    leading_z = [f"z{i}" for i in range(list_length)]
                    sql = render_sql(t"SELECT *, [{leading_z:sql}] AS first{list_length} FROM ({sql:sql})")
                z += render_sql(t" - list_inner_product(u{j}, first{list_length})")
            z += build_combination_sql(f"u{j}", [f"z{i}" for i in range(list_length, j)], "-")
            sql = render_sql(t"SELECT *, CASE WHEN usable THEN {z:sql} ELSE 0 END AS z{j} FROM ({sql:sql})")
        return sql

    def _build_join_sql(self) -> str:
        """Return SQL for the rows joined to their bases, with one row per response."""
        columns = self.rows.columns
        highs, lows = [y.high for y in columns.ys], [y.low or "0e0" for y in columns.ys]
        units = [float(y.unit) for y in columns.ys]
        # Plain equality lets DuckDB skip the row groups that contain none of these keys.
        operators = {key: "IS NOT DISTINCT FROM" if key in self._nullable_keys else "=" for key in columns.keys}
        tests = [render_sql(t"r.{key:sql} {operator:sql} b.{key:sql}") for key, operator in operators.items()]
        condition = " AND ".join(tests) or "true"
        has_several_ys = len(columns.ys) > 1
        return render_sql_file(
            "join_basis",
            y_lists=t", [{highs:sql}] AS y_highs, [{lows:sql}] AS y_lows" if has_several_ys else "",
            y_high="y_highs[response + 1]" if has_several_ys else highs[0],
            y_low="y_lows[response + 1]" if has_several_ys else lows[0],
            y_unit=t"[{units}][response + 1]" if len(set(units)) > 1 else units[0],
            keys=[*columns.keys, RESPONSE],
            condition=condition,
            rows=render_sql_file("semi_join_basis", condition=condition) if self._needs_semi_join else "source_rows",
            usable=columns.build_usable_sql(self.variables),
        )

    def query_batches(
        self, build_sql: Callable[[dict[str, str]], str], aggregates: dict[str, str]
    ) -> Iterator[tuple[pl.DataFrame, pl.DataFrame]]:
        """Yield each batch of bases with its `aggregates`. `build_sql` must select one row per basis, in order."""
        batch_size = self.rows.engine.choose_batch_size(len(aggregates))
        table_names = ["bases", "basis_keys"] if self._needs_semi_join else ["bases"]

        def run_query(names: list[str]) -> Iterator[pl.DataFrame]:
            tables = {name: FrameStream(self._schema, self) for name in table_names}
            return self.rows.run_query(build_sql({name: aggregates[name] for name in names}), tables, batch_size)

        results = Rebatcher(query_in_column_slices(run_query, list(aggregates)), pl.concat)
        for frame in self:
            yield frame, results.take_exactly(len(frame))
        results.take_at_most(1)  # exhausts the query, which closes it


def _get_list_length(j: int) -> int:
    """Return how many of the z before zⱼ are read as one list. A full list for each j would take 100 MB at 50 x."""
    return max(j - 1, 0) // MAX_SCALAR_TERMS * MAX_SCALAR_TERMS
