"""Rolling windows, merged from the statistics of their buckets.

Each combination of the cell keys (categories, effects, clusters and the times of Newey–West errors) is aggregated
separately, so a window is a fit with its own cells, which is then estimated like any other.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import polars as pl

from groupfit.aggregation.cells import Cells, WindowBounds, expand_ranges, sort_by_series
from groupfit.aggregation.merge import index_within_runs, merge_runs, merge_stats
from groupfit.aggregation.prefix_merge import DECAYED_N, ExponentialDecay, merge_prefixes
from groupfit.aggregation.sufficient_stats import RESPONSE, KeyedStats, SufficientStats, mark_run_starts
from groupfit.config.aggregation_plan import BUCKET_KEY, DECAY_KEY, TIME_KEY
from groupfit.config.periods import WindowCalendar
from groupfit.linalg.arrays import Array
from groupfit.linalg.levels import Levels

MIN_RELATIVE_WEIGHT = 1e-12  # a level that has decayed below this fraction of a window's weight is dropped from it
NANOSECONDS_PER_MICROSECOND = 1000


class Timeline:
    """The distinct times (ticks) of each series, and the ticks that each window covers.

    By tick: `series`, `bucket`, `time`, `is_block_start`, and `position`, in the window length's unit.
    By window: `first_ticks`, `ends` (its last tick), and `head_starts` (the first tick of the block in which it ends).
    `cell_offsets` has each tick's first cell, and then the number of cells.
    """

    def __init__(self, cells: KeyedStats, is_series_start: Array, calendar: WindowCalendar) -> None:
        bucket = cells.keys[BUCKET_KEY].to_numpy()
        has_times = calendar.is_observation_based and TIME_KEY in cells.keys.columns
        time = cells.keys[TIME_KEY].to_physical().to_numpy() if has_times else bucket
        decay_step = cells.keys[DECAY_KEY].to_numpy() if DECAY_KEY in cells.keys.columns else bucket
        is_new_tick = is_series_start | _mark_changes(time) | _mark_changes(decay_step)
        self.cell_offsets = np.flatnonzero(np.append(is_new_tick, True))
        first_cells = self.cell_offsets[:-1]
        self.tick_of_cell = np.cumsum(is_new_tick) - 1
        is_start, self.bucket, self.time = (values[first_cells] for values in (is_series_start, bucket, time))
        self.series = np.cumsum(is_start) - 1
        self.ends = np.flatnonzero(np.roll(is_start | _mark_changes(self.bucket), -1))
        self.position, self._calendar = decay_step[first_cells], calendar
        if calendar.is_half_life_in_months:
            self.position = _convert_days_to_months(self.position)
        if calendar.is_observation_based:  # a time without a usable row belongs to the previous observation
            observation_counts = np.cumsum(np.add.reduceat(cells.stats.n, first_cells) > 0)
            self.position = observation_counts - observation_counts[np.flatnonzero(is_start)[self.series]]
            self.ends = self.ends[np.diff(observation_counts[self.ends], prepend=0) > 0]
        length = calendar.length
        self.is_block_start = is_start | _mark_changes(self.position // length) if length else is_start
        self.head_starts = np.flatnonzero(self.is_block_start)[np.cumsum(self.is_block_start)[self.ends] - 1]
        self.first_ticks = self._find_first_ticks(is_start, length) if length else self.head_starts

    def _find_first_ticks(self, is_series_start: Array, length: int) -> Array:
        """Find each window's first tick by binary search on one axis, with a gap between non-adjacent blocks."""
        block = self.position // length
        offset, span = self.position - block * length, length
        if span * len(offset) >= 2**61:  # the axis would overflow, so use ranks
            offset, span = np.unique(offset, return_inverse=True)[1], len(offset)
        starts = np.flatnonzero(self.is_block_start)
        is_adjacent = ~is_series_start[starts] & (block[starts] - 1 == block[starts - 1])
        axis = np.repeat(np.cumsum(2 - is_adjacent) * span, np.diff(starts, append=len(offset))) + offset
        return np.asarray(np.searchsorted(axis, axis[self.ends] - span, side="right"))

    def get_cell_ranges(self, windows: Array | slice) -> tuple[Array, Array]:
        """Return the first cell and the cell count of the ticks of the windows at the indices `windows`."""
        starts = self.cell_offsets[self.first_ticks[windows]]
        return starts, self.cell_offsets[self.ends[windows] + 1] - starts

    def get_window_bounds(self, windows: Array | slice) -> WindowBounds:
        """Return the time ranges of the windows at the indices `windows`."""
        ends, (grid, is_observation_based, length, *_) = self.ends[windows], self._calendar
        if length and not is_observation_based:
            first = self.bucket[ends] - (length - 1)
        else:
            first = self.time[self.first_ticks[windows]]
        end = self.bucket[ends] + 1
        if grid.base_unit == "ns":  # Spark can't read nanoseconds: round up to microseconds, but not past the next tick
            next_ticks = np.minimum(ends + 1, len(self.bucket) - 1)
            has_next = (next_ticks > ends) & (self.series[next_ticks] == self.series[ends])
            end = -(-end // NANOSECONDS_PER_MICROSECOND) * NANOSECONDS_PER_MICROSECOND
            end = np.where(has_next, np.minimum(end, self.bucket[next_ticks]), end)
        is_incomplete = (
            self.position[ends] < length - 1 if length and is_observation_based else np.zeros(len(ends), bool)
        )
        return WindowBounds(first, end, is_incomplete)


class CellBatch(NamedTuple):
    """A batch of fits that is built on demand."""

    cell_count: int  # an upper bound
    build_cells: Callable[[], Cells]


class _PrefixTable(NamedTuple):
    """Merged prefixes, and the index of each cell's prefix among them. The last of both is the empty prefix."""

    stats: SufficientStats
    indices: Array

    @staticmethod
    def from_runs(
        stats: SufficientStats, is_start: Array, order: Array, decay: ExponentialDecay | None = None
    ) -> _PrefixTable:
        """Merge the prefixes of the runs of stats[order], given a mask of where the runs start."""
        prefixes, indices = merge_prefixes(stats, index_within_runs(is_start), order, decay)
        return _PrefixTable(prefixes, np.append(indices, len(prefixes) - 1))

    def get_prefixes(self, cells: Array, exists: Array) -> SufficientStats:
        """Return the prefix that ends at each of `cells`, or the empty prefix where `exists` is False."""
        return self.stats[self.indices[np.where(exists, cells, -1)]]


class WindowAggregator:
    """Computes the cells of the windows of complete groups, by van Herk's method.

    Time is divided into blocks of one window's length. A window is then the tail of one block merged with the head of
    the next, and both are prefix scans. So the cost of a cell doesn't depend on the length, and nothing is subtracted.
    `cell_bounds` has, by window, an upper bound on its number of cells, to which its cost is proportional.
    """

    def __init__(
        self,
        cells: KeyedStats,
        is_series_start: Array,
        keys: Sequence[str],
        cell_keys: Sequence[str],
        calendar: WindowCalendar,
    ) -> None:
        self._cells, self._cell_keys, self._calendar = cells, cell_keys, calendar
        self.series_keys = cells.keys[np.flatnonzero(is_series_start), [*keys, RESPONSE]].rechunk()
        self.timeline = timeline = Timeline(cells, is_series_start, calendar)
        combinations = Levels.from_fit_index(np.cumsum(is_series_start) - 1, int(np.count_nonzero(is_series_start)))
        for name in cell_keys:
            combinations = combinations.split_by_column(cells.keys[name])
        self._combinations = combinations
        self.cell_bounds = np.ones(len(timeline.ends), np.int64)
        if cell_keys:
            self.cell_bounds = np.minimum(
                combinations.level_counts[timeline.series[timeline.ends]], timeline.get_cell_ranges(slice(None))[1]
            )
        self._heads: _PrefixTable | None = None
        self._tails: _PrefixTable | None = None
        self._squared_decay_heads: _PrefixTable | None = None
        # If no combination recurs, as when the time is a cell key, a window's cells are those of its buckets.
        if not cell_keys or calendar.half_life or len(combinations) < len(cells):
            self._scan_prefixes()

    def _scan_prefixes(self) -> None:
        """Sort the cells by combination and time, and merge the heads and the tails of each combination's blocks."""
        timeline, code, stats = self.timeline, self._combinations.code, self._cells.stats
        order = np.argsort(code, kind="stable")
        tick, is_combination_start = timeline.tick_of_cell[order], _mark_changes(code[order])
        self._axis = code[order] * len(timeline.time) + tick  # sorted, for binary search
        self._position = timeline.position[tick]
        if self._cell_keys:
            self._previous_cells = np.empty_like(order)  # by cell: the one before it in its combination, or -1
            self._previous_cells[order] = np.where(is_combination_start, -1, np.roll(order, 1))
        is_start = is_combination_start | _mark_changes(np.cumsum(timeline.is_block_start)[tick])
        if half_life := self._calendar.half_life:
            stats = replace(stats, totals=stats.totals | {DECAYED_N: stats.n.astype(float)})
            self._heads = _PrefixTable.from_runs(stats, is_start, order, ExponentialDecay(self._position, half_life))
            squared_decay = ExponentialDecay(self._position, half_life / 2)
            self._squared_decay_heads = _PrefixTable.from_runs(stats, is_start, order, squared_decay)
        else:
            self._heads = _PrefixTable.from_runs(stats, is_start, order)
        if self._calendar.length:
            self._tails = _PrefixTable.from_runs(stats, np.roll(is_start, -1)[::-1], order[::-1])

    def split_series(self, category: str) -> Levels:
        """Return the levels of the cell key `category` in each series."""
        values = self._cells.keys[category].gather(self._combinations.representative_cell)
        return self._combinations.fit_partition.split_by_column(values)

    def build_window_cells(self, windows: Array | slice) -> Cells:
        """Return the windows at the indices `windows` as fits."""
        keys = self.series_keys[self.timeline.series[self.timeline.ends[windows]]]
        if self._heads:
            cells = self._merge_heads_and_tails(keys, windows, self._heads)
        else:
            window, indices = expand_ranges(*self.timeline.get_cell_ranges(windows))
            cells = Cells.from_stats(keys, window, self._cells.stats[indices], self._gather_cell_keys(indices))
        return replace(cells, windows=self.timeline.get_window_bounds(windows))

    def _gather_cell_keys(self, cells: Array) -> dict[str, pl.Series]:
        return {name: self._cells.keys[name].gather(cells) for name in self._cell_keys}

    def _list_combinations(self, windows: Array | slice) -> tuple[Array, Array]:
        """Return pairs of an index into `windows` and a combination, which include all those that each window has.

        A window takes every combination of its series or, if its buckets have fewer cells than that, only their
        combinations. So short-lived levels, such as customers, cost nothing in the windows that lack them.
        """
        timeline, combinations = self.timeline, self._combinations
        series = timeline.series[timeline.ends[windows]]
        if not self._cell_keys:
            return np.arange(len(series)), series
        starts, cell_counts = timeline.get_cell_ranges(windows)
        is_sparse = cell_counts < combinations.level_counts[series]
        first_indices = np.where(is_sparse, starts, combinations.first_levels[series])
        window, indices = expand_ranges(first_indices, self.cell_bounds[windows])
        if not is_sparse.any():
            return window, indices
        is_cell = is_sparse[window]
        is_kept = ~is_cell | (self._previous_cells[indices] < starts[window])
        return window[is_kept], np.where(is_cell, combinations.code[indices], indices)[is_kept]

    def _merge_heads_and_tails(self, keys: pl.DataFrame, windows: Array | slice, heads: _PrefixTable) -> Cells:
        """Return `windows` as the fits with `keys`, each with one cell for each of its combinations."""
        timeline, axis, ends = self.timeline, self._axis, self.timeline.ends[windows]
        window, combination = self._list_combinations(windows)
        axis_offset = combination * len(timeline.time)
        head_start = axis_offset + timeline.head_starts[windows][window]
        head = self._find_first_cells(axis_offset, ends[window] + 1) - 1
        has_head = (head >= 0) & (axis[head] >= head_start)
        stats, squared_decay_stats = heads.get_prefixes(head, has_head), None
        if self._tails:
            tail = self._find_first_cells(axis_offset, timeline.first_ticks[windows][window])
            has_tail = (tail < len(axis)) & (axis.take(tail, mode="clip") < head_start)
            stats = merge_stats(stats, self._tails.get_prefixes(len(axis) - 1 - tail, has_tail))
        if self._squared_decay_heads and (half_life := self._calendar.half_life):
            squared_decay_stats = self._squared_decay_heads.get_prefixes(head, has_head)
            if self._cell_keys:  # a level's last row may be older than the window's
                until = timeline.position[ends[window]]
                since = np.where(has_head, self._position[head], until)
                stats = ExponentialDecay(since, half_life).decay_stats(stats, since, until)
                squared_decay = ExponentialDecay(since, half_life / 2)
                squared_decay_stats = squared_decay.decay_stats(squared_decay_stats, since, until)
        if not self._cell_keys:
            return Cells.from_stats(keys, window, stats, {}, squared_decay_stats)
        cell_keys = self._gather_cell_keys(self._combinations.representative_cell[combination])
        cells = Cells.from_stats(keys, window, stats, cell_keys, squared_decay_stats)
        if self._squared_decay_heads:
            weight = cells.stats.weight
            min_weight = MIN_RELATIVE_WEIGHT * cells.fit.broadcast(cells.fit.sum(weight))
            cells = cells.select_cells(np.flatnonzero(weight > min_weight))
        return cells

    def _find_first_cells(self, axis_offset: Array, ticks: Array) -> Array:
        """Return the axis index of each combination's first cell at or after its element of `ticks`."""
        # Without cell keys, each tick is one cell.
        return np.searchsorted(self._axis, axis_offset + ticks) if self._cell_keys else ticks

    def iter_batches(self, batch_size: int, backtest: bool) -> Iterator[CellBatch]:
        """Yield the windows in batches of about `batch_size` cells."""

        def build_cells(windows: slice) -> Cells:
            cells = self.build_window_cells(windows)
            return replace(cells, held_out=self._build_backtest_cells(windows, cells)) if backtest else cells

        starts = np.flatnonzero(_mark_changes((np.cumsum(self.cell_bounds) - 1) // batch_size))
        for start, stop in pairwise(np.append(starts, len(self.cell_bounds))):
            yield CellBatch(int(self.cell_bounds[start:stop].sum()), partial(build_cells, slice(start, stop)))

    def _build_backtest_cells(self, windows: slice, window_cells: Cells) -> Cells:
        """Return, for each of `windows`, the cells of its series' next bucket. The last window of a series has none."""
        timeline, bounds = self.timeline, self.timeline.cell_offsets
        ends = timeline.ends[windows]
        next_ends = timeline.ends.take(np.arange(windows.start, windows.stop) + 1, mode="clip")
        next_ends = np.where(timeline.series[next_ends] == timeline.series[ends], next_ends, ends)
        window, cells = expand_ranges(bounds[ends + 1], bounds[next_ends + 1] - bounds[ends + 1])
        stats = self._cells.stats[cells]
        if self._cell_keys:
            return Cells.from_stats(window_cells.keys, window, stats, self._gather_cell_keys(cells))
        is_start = _mark_changes(window)
        return Cells.from_stats(window_cells.keys, window[is_start], merge_runs(stats, is_start), {})


def build_window_aggregator(
    buckets: KeyedStats, keys: Sequence[str], cell_keys: Sequence[str], calendar: WindowCalendar
) -> WindowAggregator | None:
    """Return the aggregator for the `buckets` of complete groups, or None if they have no window."""
    if buckets.keys[BUCKET_KEY].has_nulls():
        buckets = buckets[np.flatnonzero(buckets.keys[BUCKET_KEY].is_not_null().to_numpy())]
    buckets, is_start = sort_by_series(buckets, keys)
    if calendar.is_observation_based and not buckets.stats.n.all():  # drop the times before the first observation
        cumulative_n = np.cumsum(buckets.stats.n)
        n_before_series = (cumulative_n - buckets.stats.n)[is_start][np.cumsum(is_start) - 1]
        time_keys = [name for name in (BUCKET_KEY, TIME_KEY) if name in buckets.keys.columns]
        is_new_time = is_start | mark_run_starts(buckets.keys, time_keys)
        n_through_time = cumulative_n[np.roll(is_new_time, -1)][np.cumsum(is_new_time) - 1]
        buckets, is_start = sort_by_series(buckets[np.flatnonzero(n_through_time > n_before_series)], keys)
    return WindowAggregator(buckets, is_start, keys, cell_keys, calendar) if len(buckets) else None


def _convert_days_to_months(days: Array) -> Array:
    """Return days since 1970 as calendar months since 1970, with the elapsed fraction of the month."""
    months = days.astype("datetime64[D]").astype("datetime64[M]")
    start, end = (first.astype("datetime64[D]").astype(np.int64) for first in (months, months + np.timedelta64(1, "M")))
    return np.asarray(months.astype(np.int64) + (days - start) / (end - start))


def _mark_changes(values: Array) -> Array:
    """Return a mask of the first element and of each element that differs from its predecessor."""
    is_change = np.ones(len(values), bool)
    is_change[1:] = values[1:] != values[:-1]
    return is_change
