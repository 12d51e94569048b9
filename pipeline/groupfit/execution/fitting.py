"""The estimation stage of a fit or a roll-up: from a stream of sufficient statistics to the result tables."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

import pyarrow as pa

from groupfit.aggregation.rows import RowSource
from groupfit.aggregation.sufficient_stats import KeyedStats
from groupfit.aggregation.totals import FRACTIONAL
from groupfit.estimation.batching import FitBatcher, FitPartition
from groupfit.estimation.estimator import Estimator
from groupfit.estimation.row_pass import attach_residual_moments
from groupfit.execution.backtest import BacktestAligner
from groupfit.execution.effect_check import EffectCheck
from groupfit.execution.key_check import KeyCheck
from groupfit.execution.recorder import TableRecorder
from groupfit.execution.run_counts import FitCounts, RunCounts, count_fits
from groupfit.execution.term_check import FoundTerms, find_terms, validate_terms
from groupfit.results.arrays import build_table_with_run_id
from groupfit.results.schema import ResultSchema
from groupfit.results.stats_files import build_stats_columns
from groupfit.results.table_builder import build_tables
from groupfit.runtime.engine import Engine
from groupfit.runtime.progress import progress
from groupfit.runtime.streams import Spool
from groupfit.storage.transaction import Transaction


class GroupFitter:
    """Fits every group of one run in bounded memory, writing to `recorder` and counting in `counts`.

    After `fit_groups`, `schema` has the standard errors that were used.
    """

    def __init__(
        self, schema: ResultSchema, engine: Engine, transaction: Transaction | None, key_check: KeyCheck | None = None
    ) -> None:
        self.schema, self._engine, self._key_check = schema, engine, key_check
        self._effect_check = EffectCheck(schema.model)
        self._found_terms = FoundTerms()
        self.recorder = TableRecorder(schema.table_names, transaction, engine.spool_budget_bytes)
        self.counts = RunCounts(schema.model)

    def fit_groups(self, stats: Iterable[KeyedStats], rows: RowSource | None = None) -> None:
        """Fit `stats`, which are sorted by key, and write every table. Robust standard errors reread `rows`."""
        if self.schema.model.has_adaptive_se:
            stats = self._choose_standard_errors(iter(stats))
        schema, model, engine = self.schema, self.schema.model, self._engine
        estimator = Estimator(model, schema.x_types, schema.level_orders, engine.thread_count)
        aligner = BacktestAligner() if model.backtest else None

        def fit_batch(partitions: list[FitPartition]) -> tuple[dict[str, pa.Table], FitCounts, FoundTerms]:
            indexed_fits = [(partition.fit_indices, estimator.fit_batch(partition.cells)) for partition in partitions]
            fits = [batch for _, batch in indexed_fits]
            return build_tables(indexed_fits, schema, self.recorder.run_id), count_fits(fits), find_terms(fits, model)

        with self.recorder.open_tables():
            batcher = FitBatcher(model, schema.calendar, engine)
            batches = batcher.iter_batches(self._record_stats(stats))
            if model.needs_row_pass:
                assert rows
                batches = attach_residual_moments(batches, estimator, rows)
            for tables, fit_counts, found_terms in batcher.map_batches(fit_batch, batches):
                self.counts.add_fits(fit_counts)
                self._found_terms = self._found_terms.merge_with(found_terms)
                progress.begin_stage(f"Solved {self.counts.fit_count:,} groups")
                if aligner:
                    tables["fits"] = aligner.shift_scores(tables["fits"])
                self.recorder.write_batch(tables)

    def validate_fits(self, source_name: str) -> None:
        """Raise an error if the run had no usable row, an ambiguous effect, or a term that no group has."""
        self.counts.validate_usable_rows(source_name)
        self._effect_check.validate_levels()
        validate_terms(self._found_terms, self.schema.model)

    def _choose_standard_errors(self, stats: Iterator[KeyedStats]) -> Iterator[KeyedStats]:
        """Switch the model to hc1 if any row has a fractional tally. Return all batches of `stats`."""
        spool: Spool[KeyedStats] = Spool(self._engine.spool_budget_bytes)
        for cells in stats:
            spool.append(cells, cells.nbytes)
            if cells.stats.totals[FRACTIONAL].any():
                self.schema = replace(self.schema, model=replace(self.schema.model, se="hc1"))
                break
        return chain(spool, stats)

    def _record_stats(self, stats: Iterable[KeyedStats]) -> Iterator[KeyedStats]:
        """Check each batch, count it, write it to the `stats` table, and then yield it. `stats` can be read once."""
        for cells in stats:
            if self._key_check:
                self._key_check.add_keys(cells)
            self._effect_check.add_levels(cells.keys)
            self.counts.add_stats(cells)
            table = build_table_with_run_id(build_stats_columns(cells, self.schema), self.recorder.run_id)
            self.recorder.write_batch({"stats": table})
            yield cells
