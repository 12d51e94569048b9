"""Aggregation of one-row cells, as in daily data. A row is its own exact statistics; rows that share a cell merge.

Sorting the rows instead of summing them saves 65% of the time of a panel with two effects, and 23% of daily windows.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import polars as pl

from groupfit.aggregation.basis import apply_unit, list_long_variables
from groupfit.aggregation.merge import merge_equal_keys
from groupfit.aggregation.passes import read_sum_column
from groupfit.aggregation.rows import RowColumns, RowSource
from groupfit.aggregation.sufficient_stats import RESPONSE, KeyedStats, SufficientStats
from groupfit.aggregation.totals import build_summand_sql
from groupfit.linalg.arrays import Array, broadcast_zeros
from groupfit.runtime.progress import progress
from groupfit.runtime.sql import render_sql, render_sql_file


def build_sorting_sql(columns: RowColumns) -> str:
    """Return a query with one row per source row and response, sorted by the keys."""
    ys, has_several_ys = columns.ys, len(columns.ys) > 1
    response_values = {RESPONSE: [str(index) for index in range(len(ys))], "y_high": [y.high for y in ys]}
    if any(y.low for y in ys):
        response_values["y_low"] = [y.low or "0e0" for y in ys]
    response_values |= {total: [build_summand_sql(total, columns, y) for y in ys] for total in columns.totals}
    selected = [*columns.keys, *(name for x in columns.xs for name in (x.high, x.low) if name)]
    selected += [name for name, exists in (("w", columns.has_weights), ("copies", columns.has_counts)) if exists]
    for name, values in response_values.items():
        value = t"unnest([{values:sql}])" if has_several_ys else values[0]
        selected.append(render_sql(t"{value:sql} AS {name:sql}"))
    order = [*columns.keys, RESPONSE] if has_several_ys or not columns.keys else columns.keys
    return render_sql_file("single_rows", columns=selected, order=order)


def aggregate_by_sorting(rows: RowSource) -> Iterator[KeyedStats]:
    """Return batches of every cell's statistics, by sorting the rows and merging those with equal keys."""
    progress.begin_stage("Sorting")
    batch_size = rows.engine.choose_batch_size((len(rows.columns.xs) + 3) ** 2)
    frames = rows.run_query(build_sorting_sql(rows.columns), {}, batch_size)
    return merge_equal_keys(_build_row_stats(rows.columns, frame) for frame in frames if len(frame))


def _build_row_stats(columns: RowColumns, frame: pl.DataFrame) -> KeyedStats:
    """Return the statistics of each row of `frame` on its own. An unusable row counts as dropped."""
    variables, response = list_long_variables(columns), frame[RESPONSE].to_numpy()
    weight = frame["w"].to_numpy() if columns.has_weights else np.ones(len(frame))
    copies = frame["copies"].fill_null(1).to_numpy() if columns.has_counts else np.ones(len(frame), np.int64)
    is_usable = (weight > 0) & (weight < np.inf)
    for variable in variables:
        is_usable &= np.isfinite(frame[variable.high].to_numpy())
    is_all_usable = is_usable.all()

    def read_values(name: str | None) -> Array:
        if name is None:
            return broadcast_zeros(len(frame))
        return frame[name].to_numpy() if is_all_usable else np.where(is_usable, frame[name].to_numpy(), 0)

    means = [
        apply_unit(columns, response, j, read_values(variable.high), read_values(variable.low))
        for j, variable in enumerate(variables)
    ]
    origin, remainder = map(list, zip(*means, strict=True))
    n, totals = copies * is_usable, {name: read_sum_column(frame, name) for name in columns.totals}
    stats = SufficientStats.from_points(
        n, weight if is_all_usable else np.where(is_usable, weight, 0), origin, remainder
    )
    return KeyedStats(frame.select(*columns.keys, RESPONSE), replace(stats, dropped=copies - n, totals=totals))
