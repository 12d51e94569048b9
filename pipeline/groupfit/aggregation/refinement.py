"""Iterative refinement of the factor: a pass that sums only the inaccurate groups, each in its own basis."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import polars as pl

from groupfit.aggregation.basis import BasisTable
from groupfit.aggregation.ldl import factorize_sums
from groupfit.aggregation.passes import (
    PassBatch,
    ResponseSums,
    build_stats,
    build_sums_sql,
    is_finite,
    make_variable_names,
    mark_for_refinement,
    read_product_sums,
    read_sum_column,
)
from groupfit.aggregation.sufficient_stats import RESPONSE, KeyedStats
from groupfit.linalg.arrays import MIN_PIVOT
from groupfit.runtime.progress import progress
from groupfit.runtime.sql import render_sql
from groupfit.runtime.streams import map_in_threads

# Each pass gains about seven digits. What hasn't converged after these is rounding noise in aliased columns.
MAX_PASSES = 8


def run_refinement_pass(bases: BasisTable, pass_number: int) -> Iterator[PassBatch]:
    """Sum the groups of `bases` again, without their totals, which need no refinement. The first pass is number 1."""
    columns = bases.rows.columns
    names = [*make_variable_names(len(columns.xs), "x"), "y"]
    response_sums = ResponseSums(names, columns, is_guarded=True)
    row_values = {name: render_sql(t"CASE WHEN usable THEN z{j} END") for j, name in enumerate(names)}
    row_values |= {"w": "w", "copies": "copies"}
    aggregates = response_sums.build_aggregates("fsum", "fsum")
    for j, variable in enumerate(bases.variables):
        for name, column in ((f"high{j}", variable.high), (f"low{j}", variable.low)):
            if column:
                row_values[name] = render_sql(t"CASE WHEN usable THEN {column:sql} END")
                aggregates[f"min_{name}"] = render_sql(t"min({name:sql})")
                aggregates[f"max_{name}"] = render_sql(t"max({name:sql})")
    build_sql = partial(build_sums_sql, render_sql(t"({bases.build_relation_sql():sql})"), ["id"], row_values)
    progress.begin_stage(f"Refining {bases.group_count:,} groups")
    build_batch = partial(_build_pass_batch, bases, response_sums, pass_number)
    return map_in_threads(build_batch, bases.query_batches(build_sql, aggregates), bases.rows.engine.thread_count)


@np.errstate(all="ignore")
def _build_pass_batch(
    bases: BasisTable, response_sums: ResponseSums, pass_number: int, frames: tuple[pl.DataFrame, pl.DataFrame]
) -> PassBatch:
    """Convert `frames`, a batch of bases and the sums taken in them, into statistics, and check their accuracy."""
    columns, size = bases.rows.columns, len(bases.variables)
    basis_frame, sums_frame = frames
    read_basis_column, read_sum = partial(read_sum_column, basis_frame), partial(read_sum_column, sums_frame)
    sums, basis = read_product_sums(sums_frame, [response_sums], is_compensated=True), bases.read_basis(basis_frame)
    origins, offsets = ([read_basis_column(f"{name}{j}") for j in range(size)] for name in ("origin", "offset"))

    # No threshold distinguishes a constant from tiny variation, but min = max does. It becomes its own origin: z = 0.
    constant_masks, is_basis_valid = [], np.ones(len(sums.n), bool)
    for j, variable in enumerate(bases.variables):
        parts = ["high", "low"] if variable.low else ["high"]
        is_constant = np.logical_and.reduce(
            [read_sum(f"min_{part}{j}") == read_sum(f"max_{part}{j}") for part in parts]
        )
        constant_masks.append(is_constant)
        origins[j] = np.where(is_constant, read_sum(f"min_high{j}"), origins[j])
        offsets[j] = np.where(is_constant, read_sum(f"min_low{j}") if variable.low else 0, offsets[j])
        sums.linear[j] = np.where(is_constant, 0, sums.linear[j])
        sums.quadratic[j, j] = np.maximum(sums.quadratic[j, j], MIN_PIVOT)
        for k in range(j + 1, size):
            is_basis_valid &= ~is_constant | (basis[j, k] == 0)  # otherwise zₖ was computed from the old zⱼ
        for triangle in (sums.quadratic, basis):
            triangle |= {index: np.where(is_constant, 0, triangle[index]) for index in triangle if j in index}

    factorized, response = factorize_sums(sums, basis), read_basis_column(RESPONSE)
    factor = factorized.factor
    for j, is_constant in enumerate(constant_masks):
        # Variation whose square underflows must not be mistaken for a constant.
        factor.d[j] = np.where(~is_constant & (factor.compute_product_sum(j, j) == 0), MIN_PIVOT, factor.d[j])
    stats = build_stats(columns, response, read_sum("n_rows"), sums, factorized, origins, offsets)
    is_final = is_basis_valid & factorized.is_accurate
    if pass_number > 2:
        # The origin now lies among the group's own values, so an overflow is due to the data.
        is_final |= ~is_finite(stats) | (pass_number == MAX_PASSES)
    minima = [read_sum(f"min_high{j}") for j in range(size)]
    groups = KeyedStats(basis_frame.select(*columns.keys, RESPONSE), stats)
    return mark_for_refinement(groups, is_final, columns, response, minima)
