"""Aggregation of rows: one pass over all groups, then refinement passes over those that may have lost precision."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from groupfit.aggregation.basis import BasisTable
from groupfit.aggregation.first_pass import FirstPassQuery, run_first_pass
from groupfit.aggregation.passes import PassBatch
from groupfit.aggregation.refinement import run_refinement_pass
from groupfit.aggregation.rows import RowSource
from groupfit.aggregation.single_rows import aggregate_by_sorting, build_sorting_sql
from groupfit.aggregation.strategy import choose_strategy
from groupfit.aggregation.sufficient_stats import KeyedStats
from groupfit.runtime.streams import Rebatcher, Spool


def aggregate_rows(rows: RowSource) -> Iterator[KeyedStats]:
    """Return batches of every group's statistics, sorted by the keys. All passes finish before this returns."""
    strategy = choose_strategy(rows)
    if strategy.has_single_row_groups:
        batches = (PassBatch(groups, np.zeros(0, int)) for groups in aggregate_by_sorting(rows))
        return _refine_batches(rows, batches, 1)
    return _refine_batches(rows, run_first_pass(rows, strategy), 1)


def build_first_pass_sql(rows: RowSource) -> str:
    """Return the SQL of the first pass, for --show-sql."""
    if (strategy := choose_strategy(rows)).has_single_row_groups:
        return build_sorting_sql(rows.columns)
    query = FirstPassQuery(rows.columns, strategy)
    return query.build_sql(list(query.aggregates))


def _refine_batches(rows: RowSource, batches: Iterable[PassBatch], pass_number: int) -> Iterator[KeyedStats]:
    """Return the statistics of pass `pass_number`, with the inaccurate ones replaced by those of later passes."""
    spool: Spool[PassBatch] = Spool(rows.engine.spool_budget_bytes)
    bases = BasisTable(rows)
    for batch in batches:
        spool.append(batch, batch.groups.nbytes)
        if len(batch.inaccurate_indices):
            bases.add_groups(batch.groups[batch.inaccurate_indices])
    next_pass = pass_number + 1
    refined = Rebatcher(
        _refine_batches(rows, run_refinement_pass(bases, next_pass), next_pass) if bases.group_count else (),
        KeyedStats.concat,
    )

    def substitute_refined(batch: PassBatch) -> KeyedStats:
        groups, indices = batch
        if not len(indices):
            return groups
        stats = replace(groups.stats, totals={}).replace_groups(indices, refined.take_exactly(len(indices)).stats)
        return KeyedStats(groups.keys, replace(stats, totals=groups.stats.totals))

    return map(substitute_refined, spool)
