"""The first pass, which sums every group about one common origin."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

from groupfit.aggregation.column_slices import query_in_column_slices
from groupfit.aggregation.ldl import ProductSums, bound_summation_error, check_pooled_accuracy, factorize_sums
from groupfit.aggregation.passes import (
    MAX_SUMS_PER_PASS,
    PassBatch,
    ResponseSums,
    build_stats,
    build_sums_sql,
    interleave_responses,
    make_variable_names,
    mark_for_refinement,
    read_product_sums,
    read_sum_column,
)
from groupfit.aggregation.rows import RowColumns, RowSource
from groupfit.aggregation.strategy import FirstPassStrategy
from groupfit.aggregation.sufficient_stats import RESPONSE, KeyedStats, mark_run_starts
from groupfit.aggregation.totals import build_summand_sql
from groupfit.linalg.arrays import Array, broadcast_zeros, is_broadcast_zeros
from groupfit.runtime.progress import progress
from groupfit.runtime.sql import render_sql
from groupfit.runtime.streams import map_in_threads


class FirstPassQuery:
    """The SQL of the first pass. `aggregates` maps each result column to its expression."""

    def __init__(self, columns: RowColumns, strategy: FirstPassStrategy) -> None:
        self.columns, self.strategy = columns, strategy
        self.responses: list[ResponseSums] = []
        self.aggregates: dict[str, str] = {}
        self._row_values = {"w": "w", "copies": "copies"}
        sum_function = "fsum" if strategy.is_compensated else "sum"
        x_sum_function = "fsum" if strategy.is_x_compensated else "sum"
        is_guarded, usable_columns = strategy.is_guarded, []
        for y, y_name in zip(columns.ys, make_variable_names(len(columns.ys), "y"), strict=True):
            usable = f"usable_{y_name}"
            usable_columns.append(t"{columns.build_usable_sql([*columns.xs, y]):sql} AS {usable:sql}")
            # Responses share the sums of x, unless each has its own missing rows.
            suffix = f"_{y_name}_" if is_guarded and self.responses else ""
            names = [*(name + suffix for name in make_variable_names(len(columns.xs), "x")), y_name]
            for name, variable in zip(names, [*columns.xs, y], strict=True):
                origin = strategy.origins[variable]
                value = variable.build_deviation_sql(render_sql(t"{origin}") if origin else None)
                if is_guarded:
                    value = render_sql(t"CASE WHEN {usable:sql} THEN {value:sql} END")
                self._row_values[name] = value
            self.responses.append(ResponseSums(names, columns, is_guarded))
            self.aggregates |= self.responses[-1].build_aggregates(sum_function, x_sum_function)
            for total in columns.totals:
                summand = f"of_{total}_{y_name}"
                self._row_values[summand] = build_summand_sql(total, columns, y, usable if is_guarded else None)
                self.aggregates[f"{total}_{y_name}"] = render_sql(t"{sum_function:sql}({summand:sql})")
        self._source = render_sql(t"(SELECT *, {usable_columns} FROM source_rows)") if is_guarded else "source_rows"

    def build_sql(self, names: list[str]) -> str:
        """Return the query for the aggregates in `names`."""
        aggregates = {name: self.aggregates[name] for name in names}
        return build_sums_sql(self._source, self.columns.keys, self._row_values, aggregates)


def run_first_pass(rows: RowSource, strategy: FirstPassStrategy) -> Iterator[PassBatch]:
    """Sum every cell about one origin, and mark those that need refinement."""
    query, columns = FirstPassQuery(rows.columns, strategy), rows.columns
    column_count = len(query.responses[0].build_aggregates("sum", "sum")) + len(columns.xs) + 1
    batch_size = max(1, rows.engine.choose_batch_size(column_count) // len(columns.ys))

    def run_query(names: list[str]) -> Iterator[pl.DataFrame]:
        return rows.run_query(query.build_sql(names), {}, batch_size, _build_perfect_hash_sql(rows, len(names)))

    progress.begin_stage("Summing")
    max_width = MAX_SUMS_PER_PASS if rows.has_cheap_projection else None
    frames = filter(len, query_in_column_slices(run_query, list(query.aggregates), max_width))
    return map_in_threads(partial(_build_pass_batch, query), frames, rows.engine.thread_count)


def _build_perfect_hash_sql(rows: RowSource, aggregate_count: int) -> str:
    """Return a SET that lets DuckDB index sums by integer keys, in a table smaller than the data and the memory."""
    slots_in_memory = rows.engine.memory_bytes // (4 * rows.engine.thread_count * 16 * aggregate_count)
    slot_count = min(rows.estimated_row_count // 4, slots_in_memory)
    return render_sql(t"SET perfect_ht_threshold = {min(22, max(8, slot_count.bit_length() - 1))}")


@np.errstate(all="ignore")
def _build_pass_batch(query: FirstPassQuery, frame: pl.DataFrame) -> PassBatch:
    """Convert one frame of the query's result into statistics, one per cell and response, and check their accuracy."""
    columns, strategy, responses = query.columns, query.strategy, query.responses
    response = np.tile(np.arange(len(responses), dtype=np.int32), len(frame))
    keys = frame.select(columns.keys)
    if columns.keys and len(responses) > 1:
        keys = keys[np.arange(len(frame)).repeat(len(responses))]
    keys = pl.DataFrame([*keys, pl.Series(RESPONSE, response)])

    sums = read_product_sums(frame, responses, strategy.is_compensated)
    if strategy.is_compensated != strategy.is_x_compensated:
        sums.x_product_error = bound_summation_error(sums.n, is_compensated=False)
    origins = [np.broadcast_to(strategy.origins[x], len(response)) for x in columns.xs]
    y_origins = np.array([strategy.origins[y] for y in columns.ys])
    origins.append(y_origins[response] if y_origins.any() else broadcast_zeros(len(response)))

    is_accurate = _mark_exact_groups(columns, sums, origins)
    if columns.pool_keys is not None:
        pool_starts = np.flatnonzero(mark_run_starts(frame, columns.pool_keys))
        sums, is_pool_accurate = check_pooled_accuracy(sums, pool_starts, len(responses))
        is_accurate |= is_pool_accurate
    factorized = factorize_sums(sums, None)
    row_counts = read_sum_column(frame, "n_rows").repeat(len(responses))
    stats = build_stats(columns, response, row_counts, sums, factorized, origins, None)
    totals = {name: interleave_responses(frame, [f"{name}_{one.y}" for one in responses]) for name in columns.totals}
    groups = KeyedStats(keys, replace(stats, totals=totals))
    return mark_for_refinement(groups, is_accurate | factorized.is_accurate, columns, response, origins)


def _mark_exact_groups(columns: RowColumns, sums: ProductSums, origins: list[Array]) -> Array:
    """Mark empty groups, and unscaled one-row groups in which subtracting the origin was exact (Sterbenz's lemma).

    Not refining them saves 21% where most groups have one or two rows.
    """
    is_unscaled = not columns.has_weights and all(variable.unit == 1 for variable in [*columns.xs, *columns.ys])
    is_exact = (sums.n == 1) & is_unscaled
    if is_exact.any():
        for deviation, origin in zip(sums.linear, origins, strict=True):
            distance = np.abs(deviation)
            is_exact &= distance < 2.0**53
            if not is_broadcast_zeros(origin):
                is_exact &= (origin == 0) | (distance < np.abs(origin) / 2)
    return np.asarray(is_exact | (sums.n == 0))
