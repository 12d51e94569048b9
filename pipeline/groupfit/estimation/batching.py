"""Batching of a stream of merged sufficient statistics into cells for the estimator, in bounded memory."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import numpy as np
import polars as pl

from groupfit.aggregation.cells import Cells, rebatch_by_group, sort_by_series
from groupfit.aggregation.sufficient_stats import RESPONSE, KeyedStats, make_key_names
from groupfit.aggregation.windows import CellBatch, WindowAggregator, build_window_aggregator
from groupfit.config.aggregation_plan import HOLDOUT_KEY, TIME_KEY
from groupfit.config.model import Model
from groupfit.config.periods import WindowCalendar
from groupfit.errors import DataError
from groupfit.estimation.design_matrix.layout import DesignMatrixLayout
from groupfit.linalg.arrays import Array
from groupfit.linalg.matrices import MAX_NARROW_COLUMNS
from groupfit.runtime.engine import Engine
from groupfit.runtime.streams import map_in_threads, map_small_items_in_threads

# Rolling aggregation is faster on many series at a time, whereas later stages need batches that fit the CPU cache.
ROLLING_BATCH_MULTIPLE = 8
NARROW_BATCH_CELLS = 1 << 18  # fixed effects take so many steps that larger batches are 10% faster
DEFAULT_BATCH_CELLS = 1 << 16
MAX_PARTITION_ENTRIES = 1 << 21  # summed over the matrices of all fits in a wide partition
DOUBLES_PER_EFFECT_LEVEL, DOUBLES_PER_CLUSTER, DOUBLES_PER_TIME = 6, 5, 7  # per column, measured
MAX_TEST_ROWS = 1 << 19  # rows of the table `tests` per batch


@dataclass(frozen=True)
class FitPartition:
    """The fits of a batch that have a similar number of columns."""

    fit_indices: Array  # in the batch
    cells: Cells


def classify_widths(widths: Array) -> Array:
    """Return a class for each width. Padding a matrix to the widest of its class at most doubles its size."""
    return np.asarray(np.ceil(2 * np.log2(np.maximum(widths, MAX_NARROW_COLUMNS / 2))))


def _count_stats_doubles(variable_count: int) -> int:
    """Return the number of values in one cell's sufficient statistics."""
    return 3 + variable_count * (variable_count + 5) // 2


@dataclass(frozen=True)
class FitBatcher:
    """Splits one model's sufficient statistics into batches of complete fits."""

    model: Model
    calendar: WindowCalendar | None
    engine: Engine

    @property
    def _key_names(self) -> list[str]:
        return make_key_names(len(self.model.keys))

    def iter_batches(self, keyed_stats: Iterable[KeyedStats]) -> Iterator[list[FitPartition]]:
        """Yield batches of fits in key order, each partitioned by width."""
        model, engine = self.model, self.engine
        if not model.cell_keys:
            return chain.from_iterable(self._split_batch(self.build_cells(groups)) for groups in keyed_stats)
        is_narrow = not (model.has_categories or self.calendar)
        batch_size = engine.choose_batch_size(
            3 * _count_stats_doubles(len(model.numeric_x) + 1), NARROW_BATCH_CELLS if is_narrow else DEFAULT_BATCH_CELLS
        )
        max_cell_count = engine.memory_bytes // self._estimate_bytes_per_cell()
        groups = rebatch_by_group(
            keyed_stats,
            self._key_names,
            batch_size * (ROLLING_BATCH_MULTIPLE if self.calendar else 1),
            max_cell_count,
            self._make_memory_error,
        )
        batches = chain.from_iterable(
            map_in_threads(partial(self._plan_batches, batch_size=batch_size), groups, engine.thread_count)
        )
        return chain.from_iterable(
            map_small_items_in_threads(
                lambda batch: self._split_batch(batch.build_cells()),
                batches,
                engine.thread_count,
                lambda batch: self._is_large(batch.cell_count),
            )
        )

    def _split_batch(self, cells: Cells) -> list[list[FitPartition]]:
        """Return `cells` as one batch, or as several if its fits have too many rows in the table `tests`."""
        if not (test_count := len(self.model.test)):
            return [self.partition_by_width(cells)]
        max_fits = self.engine.choose_batch_size(test_count, MAX_TEST_ROWS // test_count)
        batches = np.array_split(np.arange(len(cells)), max(1, -(-len(cells) // max_fits)))
        return [self.partition_by_width(cells.select_fits(fits)) for fits in batches]

    def build_single_batch(self, keyed_stats: Iterable[KeyedStats]) -> list[FitPartition]:
        """Return all fits as one batch, partitioned by width."""
        [batch] = self._plan_batches(KeyedStats.concat(list(keyed_stats)), batch_size=1 << 62)
        return self.partition_by_width(batch.build_cells())

    def _plan_batches(self, keyed_stats: KeyedStats, batch_size: int) -> Iterable[CellBatch]:
        """Return the batches of complete groups, or of their rolling windows."""
        if self.calendar is None:
            return [CellBatch(len(keyed_stats), partial(self.build_cells, keyed_stats))]
        aggregator = build_window_aggregator(keyed_stats, self._key_names, self.model.window_cell_keys, self.calendar)
        if aggregator is None:
            return []
        self._validate_window_memory_use(aggregator)
        return aggregator.iter_batches(batch_size, self.model.backtest)

    def _validate_window_memory_use(self, aggregator: WindowAggregator) -> None:
        """Raise DataError if the largest window exceeds the memory limit, together with the cells of its series."""
        timeline, window = aggregator.timeline, int(aggregator.cell_bounds.argmax())
        series = int(timeline.series[timeline.ends[window]])
        first_cell, end_cell = timeline.cell_offsets[np.searchsorted(timeline.series, [series, series + 1])]
        cell_count, window_cell_count = int(end_cell - first_cell), int(aggregator.cell_bounds[window])
        required_bytes = (cell_count + window_cell_count) * self._estimate_bytes_per_cell()
        if self.model.window_cell_keys and required_bytes > self.engine.memory_bytes:
            raise self._make_memory_error(aggregator.series_keys[series], cell_count, required_bytes)

    def map_batches[T](
        self, function: Callable[[list[FitPartition]], T], batches: Iterable[list[FitPartition]]
    ) -> Iterator[T]:
        """Yield `function(batch)` for each batch, on as many threads as the memory limit allows."""
        return map_small_items_in_threads(
            function,
            batches,
            self.engine.thread_count,
            lambda batch: self._is_large(sum(len(partition.cells.stats) for partition in batch)),
        )

    def _is_large(self, cell_count: int) -> bool:
        """Return whether windows of `cell_count` cells on every thread would take over a quarter of the memory."""
        required_bytes = self.engine.thread_count * cell_count * self._estimate_bytes_per_cell()
        return self.calendar is not None and required_bytes > self.engine.memory_bytes // 4

    def build_cells(self, keyed_stats: KeyedStats) -> Cells:
        """Return the cells of complete groups, one fit per group, with held-out cells in `held_out`."""
        if not self.model.cell_keys:
            return Cells.from_stats(keyed_stats.keys, np.arange(len(keyed_stats)), keyed_stats.stats, {})
        keyed_stats, starts = sort_by_series(keyed_stats, self._key_names)
        keys, fit = keyed_stats.keys[np.flatnonzero(starts), [*self._key_names, RESPONSE]], np.cumsum(starts) - 1
        cell_keys = {key.name: keyed_stats.keys[key.name] for key in self.model.cell_keys if key.name != HOLDOUT_KEY}
        if not self.model.holdout:
            return Cells.from_stats(keys, fit, keyed_stats.stats, cell_keys)

        def select_cells(indices: Array) -> Cells:
            selected_keys = {name: values.gather(indices) for name, values in cell_keys.items()}
            return Cells.from_stats(keys, fit[indices], keyed_stats.stats[indices], selected_keys)

        # A row whose holdout condition is NULL is dropped, so its cell is empty and only adds to the dropped count.
        fitted, held_out = (
            select_cells(np.flatnonzero(keyed_stats.keys[HOLDOUT_KEY].eq_missing(is_held_out)))
            for is_held_out in (False, True)
        )
        dropped = np.bincount(fit, keyed_stats.stats.dropped).astype(np.int64)
        return replace(fitted, dropped=dropped, held_out=held_out)

    def check_widths(self, cells: Cells) -> Array:
        """Return each fit's number of columns. Raise DataError if a fit of that width exceeds the memory limit."""
        if not any(regressor.categories for regressor in self.model.design_regressors):
            return np.full(len(cells), len(self.model.numeric_x) + 1)
        layout = DesignMatrixLayout.from_cells(self.model, cells, {})
        self._validate_memory_use(cells, layout)
        return layout.widths

    def partition_by_width(self, cells: Cells) -> list[FitPartition]:
        """Partition a batch by column count, so that a fit with many levels doesn't pad all the others."""
        widths = self.check_widths(cells)
        if widths.max() <= MAX_NARROW_COLUMNS:
            return [FitPartition(np.arange(len(cells)), cells)]
        classes = classify_widths(widths)
        max_entries = min(MAX_PARTITION_ENTRIES, self.engine.memory_bytes // (self.engine.thread_count * 8 * 100))
        partitions = []
        for indices in (np.flatnonzero(classes == width_class) for width_class in np.unique(classes)):
            partition_count = -(-len(indices) * int(widths[indices].max()) ** 2 // max_entries)
            partitions += [
                FitPartition(fit_indices, cells.select_fits(fit_indices))
                for fit_indices in np.array_split(indices, min(partition_count, len(indices)))
            ]
        return partitions

    def _estimate_bytes_per_cell(self) -> int:
        """Return the measured peak memory per cell of a large group: copies of its statistics, plus working arrays."""
        model, variable_count = self.model, len(self.model.numeric_x) + 1
        copy_count = 4 if model.needs_row_pass else 2
        if model.is_rolling:  # the cells of Newey–West windows are not merged, so they need no prefix tables
            copy_count = 10 if model.half_life else 4 if model.se == "newey-west" else 8
        # In a GLM each x is a cell key, so the statistics hold no cross products of x.
        stats_doubles = _count_stats_doubles(
            variable_count if model.response_family.is_least_squares else min(variable_count, 2)
        )
        doubles = copy_count * stats_doubles + 3 * variable_count + 4 * (len(model.cell_keys) + len(model.absorb))
        if not model.response_family.is_least_squares:
            doubles += 28 + 8 * len(model.absorb)
        if model.se == "newey-west":
            doubles += 10 * variable_count
        return 8 * doubles

    def _validate_memory_use(self, cells: Cells, layout: DesignMatrixLayout) -> None:
        """Raise DataError if a fit exceeds the memory limit, counting its arrays per effect level, cluster and time."""
        model, cell_counts = self.model, np.bincount(cells.fit.code, minlength=len(cells))
        dimensions = [layout.levels[keys] for _, keys in model.clusters]
        if len(dimensions) == 2:
            dimensions.append(dimensions[0].cross_with(dimensions[1]))
        doubles = DOUBLES_PER_EFFECT_LEVEL * sum(layout.levels[keys].level_counts for _, keys in model.effects)
        doubles += DOUBLES_PER_CLUSTER * sum(dimension.level_counts for dimension in dimensions)
        if model.se == "newey-west":
            doubles += DOUBLES_PER_TIME * cells.split_by_keys(TIME_KEY).level_counts
        required_bytes = cell_counts * self._estimate_bytes_per_cell() + 8 * layout.widths * doubles
        if required_bytes[fit := int(required_bytes.argmax())] > self.engine.memory_bytes:
            raise self._make_memory_error(cells.keys[fit], int(cell_counts[fit]), int(required_bytes[fit]))

    def _make_memory_error(self, key: pl.DataFrame, cell_count: int, required_bytes: int | None = None) -> DataError:
        """Return the error for a group whose cells exceed the memory limit."""
        # The number of dummy columns is unknown until the cells are collected, so allow a 25% margin.
        required_bytes = required_bytes or int(
            cell_count * self._estimate_bytes_per_cell() * (1.25 if self.model.has_categories else 1)
        )
        megabytes = -(-required_bytes // 10**8) * 100
        group_label = ", ".join(
            f'{term} = "{key[key_name][0]}"' for term, key_name in zip(self.model.keys, self._key_names, strict=True)
        )
        return DataError(
            f"The group{f' with {group_label}' if group_label else ''} has {cell_count:,} cells, "
            "which are fitted together and need about "
            f"{megabytes}MB. Pass --memory-limit {megabytes}MB, or fit smaller groups."
        )
