"""What the first pass and refinement passes share: their SQL aggregates, and the conversion of those to statistics."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
import polars as pl

from groupfit.aggregation.basis import apply_unit
from groupfit.aggregation.ldl import FactorizedSums, ProductSums, bound_summation_error
from groupfit.aggregation.rows import RowColumns
from groupfit.aggregation.sufficient_stats import COUNT_OVERFLOW_MESSAGE, MAX_ROW_COUNT, KeyedStats, SufficientStats
from groupfit.linalg.arrays import Array, broadcast_zeros
from groupfit.runtime.sql import render_sql, render_sql_file

MAX_SUMS_PER_PASS = 240  # more are faster in several passes, each of whose sums fit the CPU cache


class PassBatch(NamedTuple):
    """The result of a pass for a batch of groups."""

    groups: KeyedStats
    inaccurate_indices: Array  # of the groups that need refinement


def make_variable_names(count: int, prefix: str) -> list[str]:
    """Return `count` names such as x, x2, x3."""
    return [f"{prefix}{number}" if number > 1 else prefix for number in range(1, count + 1)]


class ResponseSums(NamedTuple):
    """The SQL aggregates of one response, and their column names."""

    variables: list[str]  # the column names of its deviations: each x, then y
    columns: RowColumns
    is_guarded: bool  # the deviations are NULL in unusable rows

    @property
    def y(self) -> str:
        return self.variables[-1]

    @property
    def count_column(self) -> str:
        """The name of the count of usable rows, which unguarded responses share."""
        return f"n_{self.y}" if self.is_guarded and self.y != "y" else "n"

    def build_aggregates(self, sum_function: str, x_sum_function: str) -> dict[str, str]:
        """Return the SQL of n, Σw, Σw·a and Σw·a·b for all variables, by name. `x_sum_function` sums products of x."""
        y, times_w = self.y, "w * " if self.columns.has_weights else ""
        sums = {"n_rows": "count(*)", self.count_column: render_sql(t"count({y if self.is_guarded else '*':sql})")}
        if self.columns.has_counts:
            sums["n_rows"] = _build_count_sum_sql("coalesce(copies, 1)")
            sums[self.count_column] = _build_count_sum_sql(render_sql(t"CASE WHEN {y:sql} IS NOT NULL THEN copies END"))
        if self.columns.has_weights:
            sums[f"weight_{y}"] = render_sql(t"{sum_function:sql}(CASE WHEN {y:sql} IS NOT NULL THEN w END)")
        for a in self.variables:
            sums[f"sum_{a}"] = render_sql(t"{sum_function:sql}({times_w:sql}{a:sql})")
        for a, b in combinations_with_replacement(self.variables, 2):
            function = sum_function if b == y else x_sum_function
            sums[f"sum_{a}{b}"] = render_sql(t"{function:sql}({times_w:sql}{a:sql} * {b:sql})")
        return sums


def _build_count_sum_sql(counts_sql: str) -> str:
    """Return SQL for the sum of row counts as a BIGINT, which fails with COUNT_OVERFLOW_MESSAGE if it overflows."""
    total = t"sum({counts_sql:sql})"
    return render_sql(
        t"(CASE WHEN {total} >= {MAX_ROW_COUNT} THEN error({COUNT_OVERFLOW_MESSAGE}) ELSE {total} END)::BIGINT"
    )


def build_sums_sql(source: str, keys: Sequence[str], row_values: dict[str, str], aggregates: dict[str, str]) -> str:
    """Return a query that groups `source` by `keys` and computes `aggregates` of `row_values`, both SQL by name."""
    # Each column takes time to plan, even if it is unused.
    used_names = set(re.findall(r"\w+", " ".join(aggregates.values())))
    value_columns = [
        name if sql == name else render_sql(t"{sql:sql} AS {name:sql}")
        for name, sql in row_values.items()
        if name in used_names
    ]
    aggregate_columns = [render_sql(t"{sql:sql} AS {name:sql}") for name, sql in aggregates.items()]
    return render_sql_file(
        "sums",
        aggregates=",\n    ".join([*keys, *aggregate_columns]),
        values=",\n        ".join([*keys, *value_columns]) or "1",
        source=source,
        order=keys or "1",
    )


def interleave_responses(frame: pl.DataFrame, names: list[str]) -> Array:
    """Interleave the columns `names`, one per response, into one element per row of `frame` and response."""
    columns = [read_sum_column(frame, name) for name in names]
    return columns[0] if len(columns) == 1 else np.stack(columns, axis=1).ravel()


def read_product_sums(frame: pl.DataFrame, responses: list[ResponseSums], is_compensated: bool) -> ProductSums:
    """Return the sums in a frame of a query's result, with one element per row and response."""

    def read_sum(*indices: int) -> Array:
        names = ["sum_" + "".join(response.variables[j] for j in indices) for response in responses]
        return interleave_responses(frame, names)

    n = interleave_responses(frame, [response.count_column for response in responses])
    if responses[0].columns.has_weights:
        weight = interleave_responses(frame, [f"weight_{response.y}" for response in responses])
    else:
        weight = n.astype(float)
    indices = range(len(responses[0].variables))
    quadratic = {(i, j): read_sum(i, j) for i, j in combinations_with_replacement(indices, 2)}
    return ProductSums(n, weight, list(map(read_sum, indices)), quadratic, bound_summation_error(n, is_compensated))


def read_sum_column(frame: pl.DataFrame, name: str) -> Array:
    """Return a column of sums as an array, with 0 for NULL, which is SQL's sum of no rows."""
    column = frame[name]
    return (column.fill_null(0) if column.has_nulls() else column).to_numpy()


def build_stats(
    columns: RowColumns,
    response: Array,
    row_counts: Array,
    sums: ProductSums,
    factorized: FactorizedSums,
    origins: list[Array],
    offsets: list[Array] | None,
) -> SufficientStats:
    """Return the statistics of sums taken about origins + offsets, with each mean as a double-double."""
    means = []
    for j, mean in enumerate(factorized.means):
        units = list(map(float, columns.get_units(j)))
        unscaled_mean = mean if set(units) == {1} else mean / np.array(units)[response % len(units)]
        high, low = (origins[j], unscaled_mean + offsets[j]) if offsets else (unscaled_mean, origins[j])
        means.append(apply_unit(columns, response, j, high, low))
    origin, remainder = map(list, zip(*means, strict=True))
    return SufficientStats(sums.n, row_counts - sums.n, sums.weight, origin, remainder, factorized.factor)


def is_finite(stats: SufficientStats) -> Array:
    """Return whether each group's means and factor are finite."""
    return np.asarray(np.isfinite(np.stack([*stats.origin, *stats.factor.d, *stats.factor.u.values()])).all(axis=0))


def mark_for_refinement(
    groups: KeyedStats, is_accurate: Array, columns: RowColumns, response: Array, fallback_origins: list[Array]
) -> PassBatch:
    """Return `groups` with the indices of the inaccurate ones.

    Sums that aren't finite can't define a basis, so those groups get `fallback_origins` and u = 0.
    """
    stats, inaccurate = groups.stats, np.flatnonzero(~is_accurate)
    if len(inaccurate) and len(non_finite := inaccurate[~is_finite(stats[inaccurate])]):
        zeros = broadcast_zeros(len(non_finite))
        means = [
            apply_unit(columns, response[non_finite], j, origin[non_finite], zeros)
            for j, origin in enumerate(fallback_origins)
        ]
        origin, remainder = map(list, zip(*means, strict=True))
        overflowed = stats[non_finite]
        factor = overflowed.factor._replace(u=dict.fromkeys(stats.factor.u, zeros))
        stats = stats.replace_groups(non_finite, replace(overflowed, origin=origin, remainder=remainder, factor=factor))
    return PassBatch(KeyedStats(groups.keys, stats), inaccurate)
