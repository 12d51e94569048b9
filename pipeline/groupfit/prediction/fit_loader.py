"""Re-estimate the fits of a result from its stored statistics, in blocks and on demand."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from groupfit.aggregation.cells import Cells, WindowBounds
from groupfit.aggregation.sufficient_stats import KeyedStats, make_key_names
from groupfit.aggregation.windows import build_window_aggregator
from groupfit.estimation.batching import FitBatcher, classify_widths
from groupfit.estimation.design_matrix.layout import MAX_COLUMNS, MAX_LEVELS
from groupfit.estimation.estimator import Estimator
from groupfit.linalg.arrays import Array
from groupfit.linalg.levels import Levels
from groupfit.linalg.matrices import MAX_NARROW_COLUMNS
from groupfit.prediction.intervals import BlockScorer
from groupfit.results.result_set import ResultSet
from groupfit.results.stats_files import merge_stats_files
from groupfit.runtime.engine import Engine

MAX_BLOCK_BYTES = 32 << 20
# The memory that an estimated fit retains, as measured: square matrices of its width, and doubles for its statistics.
MATRICES_PER_FIT, DOUBLES_PER_FIT = 7, 60


class BlockRows(NamedTuple):
    """The rows whose fits are in one block."""

    scorer: BlockScorer
    rows: Array | slice
    fit_index: Array  # for each of `rows`, the index of its fit in the block


class _BlockLayout(NamedTuple):
    """A division of some fits into blocks."""

    blocks: list[Array]  # the sorted fits of each block
    block_index: Array  # by fit
    index_in_block: Array  # by fit


class FitLoader:
    """Estimates fits on demand. A fit's index is its row number in the table `fits`.

    A fit of width w takes O(w²) memory, and a window repeats the cells of its buckets, so the fits can be far larger
    than their statistics. If all of them take at most half of the memory limit, each block is estimated once and
    cached. Otherwise each call of `load_blocks` estimates only the fits that it is given, and keeps none.
    """

    def __init__(self, result_set: ResultSet, engine: Engine, selected: Array | None = None) -> None:
        """Load the statistics. `selected` has the sorted indexes of the only fits to be used; the default is all."""
        schema = result_set.schema
        # Standard errors that need a pass over the rows can't be recomputed, so those fits have no confidence band.
        self._has_band = not schema.model.needs_row_pass
        self._model = model = replace(
            schema.model, test=(), backtest=False, se=schema.model.se if self._has_band else "classical"
        )
        self._batcher = FitBatcher(model, schema.calendar, engine)
        self._estimator = Estimator(model, schema.x_types, schema.level_orders, engine.thread_count)
        stats_path = result_set.get_table_path("stats", engine.scratch_directory)
        keyed_stats = KeyedStats.concat(list(merge_stats_files([stats_path], schema, engine)))
        self.key_types = keyed_stats.keys.schema
        self.windows: WindowBounds | None = None
        self._get_cells: Callable[[Array], Cells]
        if schema.calendar:
            group_keys = make_key_names(len(schema.group_keys))
            aggregator = build_window_aggregator(keyed_stats, group_keys, model.window_cell_keys, schema.calendar)
            assert aggregator
            series = aggregator.timeline.series[aggregator.timeline.ends]
            self.keys, self.windows = aggregator.series_keys[series], aggregator.timeline.get_window_bounds(slice(None))
            self._get_cells = aggregator.build_window_cells
            self._widths = self._bound_widths(len(aggregator.series_keys), aggregator.split_series)[series]
            cell_doubles = aggregator.cell_bounds * 3 * len(keyed_stats.stats.to_arrays())
        else:
            cells = replace(self._batcher.build_cells(keyed_stats), held_out=None)
            self.keys = cells.keys
            self._get_cells = cells.select_fits
            self._widths = self._bound_widths(len(cells), cells.split_by_keys)
            cell_doubles = np.zeros(len(cells), int)  # the cells stay in memory whether or not their fits do
        self._fit_bytes = 8 * (MATRICES_PER_FIT * self._widths**2 + DOUBLES_PER_FIT + cell_doubles)

        selected = np.arange(len(self.keys)) if selected is None else selected
        self._index_in_selection = np.zeros(len(self.keys), np.intp)
        self._index_in_selection[selected] = np.arange(len(selected))
        self._is_cached = self._fit_bytes[selected].sum() <= engine.memory_bytes // 2
        self._block_bytes = min(MAX_BLOCK_BYTES, engine.memory_bytes // (8 * engine.thread_count))
        self._layout = self._partition_fits(selected)
        self._locks = [threading.Lock() for _ in self._layout.blocks]
        self._cache: dict[int, BlockScorer] = {}

    @property
    def first_block(self) -> BlockScorer:
        return self._load_cached_block(0)

    @property
    def efficient_row_count(self) -> int:
        """The fewest rows that amortize a call of `load_blocks`, after which levels are hashed or fits estimated."""
        if not self._is_cached:
            return np.iinfo(np.intp).max
        return self.first_block.batch.predictor.max_level_count * len(self._layout.blocks)

    def load_blocks(self, fit: Array) -> Iterator[BlockRows]:
        """Yield the blocks that hold each row's `fit`, skipping rows whose `fit` is -1. This is thread-safe."""
        if self._is_cached and len(self._layout.blocks) == 1 and len(fit) and fit.min() >= 0:
            yield BlockRows(self.first_block, slice(None), self._index_in_selection[fit])
            return
        if not len(rows := np.flatnonzero(fit >= 0)):
            return
        if self._is_cached:
            layout, index_in_layout = self._layout, self._index_in_selection[fit[rows]]
        else:
            distinct_fits, index_in_layout = np.unique(fit[rows], return_inverse=True)
            layout = self._partition_fits(distinct_fits)
        row_blocks = layout.block_index[index_in_layout]
        for members in _group_indexes(row_blocks):
            block = int(row_blocks[members[0]])
            scorer = self._load_cached_block(block) if self._is_cached else self._estimate_fits(layout.blocks[block])
            yield BlockRows(scorer, rows[members], layout.index_in_block[index_in_layout[members]])

    def _load_cached_block(self, block_index: int) -> BlockScorer:
        with self._locks[block_index]:
            if block_index not in self._cache:
                self._cache[block_index] = self._estimate_fits(self._layout.blocks[block_index])
            return self._cache[block_index]

    def _estimate_fits(self, fits: Array) -> BlockScorer:
        cells = self._get_cells(fits)
        self._batcher.check_widths(cells)
        return BlockScorer(self._estimator.fit_batch(cells), self._has_band)

    def _bound_widths(self, series_count: int, split_series: Callable[[str], Levels]) -> Array:
        """Return an upper bound on the column count of each series' fits. `split_series` gives a cell key's levels."""
        model = self._model

        @cache
        def count_levels(term: str) -> Array:
            return np.minimum(
                split_series(model.level_keys[term].name).level_counts,
                MAX_COLUMNS if model.absorbed_slopes else MAX_LEVELS,
            )

        widths = np.ones(series_count, np.int64)
        for regressor in model.design_regressors:
            counts = [count_levels(category.term) for category in regressor.categories]
            widths += np.minimum(np.prod(counts, axis=0, dtype=float), MAX_COLUMNS).astype(np.int64)
        return np.minimum(widths, MAX_COLUMNS + 1)

    def _partition_fits(self, fits: Array) -> _BlockLayout:
        """Divide the sorted `fits` into blocks of similar width."""
        widths = self._widths[fits]
        # With one block, rows need no sorting. But windows of many cells are too costly to estimate unless used.
        has_window_cells = self._model.is_rolling and self._model.window_cell_keys
        if self._is_cached and widths.max() <= MAX_NARROW_COLUMNS and not has_window_cells:
            return _BlockLayout([fits], np.zeros(len(fits), np.uint8), np.arange(len(fits)))
        blocks: list[Array] = []
        for members in _group_indexes(classify_widths(widths)):
            block_numbers = (np.cumsum(self._fit_bytes[fits[members]]) - 1) // self._block_bytes
            blocks += np.split(members, np.flatnonzero(np.diff(block_numbers)) + 1)
        # numpy sorts integers of at most 16 bits in linear time.
        block_index = np.empty(len(fits), np.min_scalar_type(len(blocks)))
        index_in_block = np.empty(len(fits), np.intp)
        for index, members in enumerate(blocks):
            block_index[members], index_in_block[members] = index, np.arange(len(members))
        return _BlockLayout([fits[members] for members in blocks], block_index, index_in_block)


def _group_indexes(labels: Array) -> list[Array]:
    """Return the sorted indexes of each distinct label."""
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
