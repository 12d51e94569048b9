"""Cells: the statistics of a fit's rows, one set for each combination of its cell keys."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import NamedTuple

import numpy as np
import polars as pl

from groupfit.aggregation.sufficient_stats import RESPONSE, KeyedStats, SufficientStats, mark_run_starts
from groupfit.linalg.arrays import Array
from groupfit.linalg.levels import Levels, SingleCellLevels
from groupfit.linalg.qr import Factor


class WindowBounds(NamedTuple):
    """The time range of each fit of a rolling result."""

    first: Array  # its first bucket, or its first time if cells have times
    end: Array  # the first bucket after it
    is_incomplete: Array  # it has fewer observations than --window specifies


class SquaredLeverages(NamedTuple):
    """Sums over each cell's rows of squared partial leverages, for the estimates whose regressor varies most in it."""

    estimate_index: Array  # by form and cell; -1 for an unused form
    sums: Array  # by form and cell
    weight_concentration: Array  # by cell: Σw² / (Σw)²


@dataclass(frozen=True)
class Cells:
    """A batch of fits, each with all its usable cells."""

    # By fit:
    keys: pl.DataFrame  # the group's keys, and the response
    n: Array
    dropped: Array
    totals: dict[str, Array]
    # By cell, sorted by fit:
    fit: Levels
    stats: SufficientStats
    cell_keys: dict[str, pl.Series]
    # Only for models that use them:
    windows: WindowBounds | None = None
    held_out: Cells | None = None  # the same fits' cells that are scored instead of fitted
    squared_decay_stats: SufficientStats | None = None  # with --half-life, the same cells with the decay squared
    residual_moments: list[Factor] = field(default_factory=list)  # for robust covariances: see residual_moments.py
    squared_leverages: SquaredLeverages | None = None  # from the same pass, which follows any selection of cells

    @staticmethod
    def from_stats(
        keys: pl.DataFrame,
        fit: Array,
        stats: SufficientStats,
        cell_keys: dict[str, pl.Series],
        squared_decay_stats: SufficientStats | None = None,
    ) -> Cells:
        """Group cells by their `fit` and drop empty ones. Without `cell_keys`, each fit is one cell, even if empty."""
        if not cell_keys:
            if len(fit) < len(keys):
                indices = np.full(len(keys), len(fit))
                indices[fit] = np.arange(len(fit))
                stats = SufficientStats.concat([stats, stats.make_empty()])[indices]
            fits: Levels = SingleCellLevels(len(keys))
            return Cells(
                keys, stats.n, stats.dropped, stats.totals, fits, stats, {}, squared_decay_stats=squared_decay_stats
            )
        fits = Levels.from_fit_index(fit, len(keys))
        n, dropped = (fits.sum(counts).astype(np.int64) for counts in (stats.n, stats.dropped))
        totals = {name: fits.sum(values) for name, values in stats.totals.items()}
        cells = Cells(keys, n, dropped, totals, fits, stats, cell_keys, squared_decay_stats=squared_decay_stats)
        return cells if stats.n.all() else cells.select_cells(np.flatnonzero(stats.n))

    def __len__(self) -> int:
        """Return the number of fits."""
        return len(self.n)

    @property
    def nbytes(self) -> int:
        cell_key_bytes = sum(int(values.estimated_size()) for values in self.cell_keys.values())
        return KeyedStats(self.keys, self.stats).nbytes + cell_key_bytes

    def split_by_keys(self, *names: str) -> Levels:
        """Return each fit's distinct combinations of the cell keys `names`."""
        return reduce(Levels.split_by_column, (self.cell_keys[name] for name in names), self.fit)

    def select_cells(self, cells: Array) -> Cells:
        """Return the same fits with only the cells at the indices `cells`. The fits' counts are unchanged."""
        return replace(
            self,
            fit=Levels.from_fit_index(self.fit.code[cells], len(self)),
            stats=self.stats[cells],
            cell_keys={name: values.gather(cells) for name, values in self.cell_keys.items()},
            squared_decay_stats=None if self.squared_decay_stats is None else self.squared_decay_stats[cells],
            residual_moments=[moments.select_fits(cells) for moments in self.residual_moments],
        )

    def select_fits(self, fits: Array) -> Cells:
        """Return only the fits at the sorted indices `fits`."""
        if len(fits) == len(self):
            return self
        starts, stops = (np.searchsorted(self.fit.code, fits, side) for side in ("left", "right"))
        fit, cells = expand_ranges(starts, stops - starts)
        is_single_cell = isinstance(self.fit, SingleCellLevels)
        return replace(
            self.select_cells(cells),
            keys=self.keys[fits],
            n=self.n[fits],
            dropped=self.dropped[fits],
            totals={name: values[fits] for name, values in self.totals.items()},
            fit=SingleCellLevels(len(fits)) if is_single_cell else Levels.from_fit_index(fit, len(fits)),
            windows=self.windows and WindowBounds(*(values[fits] for values in self.windows)),
            held_out=None if self.held_out is None else self.held_out.select_fits(fits),
        )


def expand_ranges(starts: Array, lengths: Array) -> tuple[Array, Array]:
    """Concatenate the integer ranges [start, start + length). Return each element's range index, and its value."""
    range_index = np.arange(len(lengths)).repeat(lengths)
    return range_index, np.arange(len(range_index)) + (starts - (np.cumsum(lengths) - lengths)).repeat(lengths)


def sort_by_series(cells: KeyedStats, group_keys: Sequence[str]) -> tuple[KeyedStats, Array]:
    """Sort each group's cells by response. Return them, and a mask of where each series (group and response) starts."""
    is_start, response = mark_run_starts(cells.keys, group_keys), cells.keys[RESPONSE].to_numpy()
    if not response.any():
        return cells, is_start
    cells = cells[np.lexsort((response, np.cumsum(is_start)))]
    return cells, mark_run_starts(cells.keys, [*group_keys, RESPONSE])


def rebatch_by_group(
    batches: Iterable[KeyedStats],
    group_keys: Sequence[str],
    batch_size: int,
    max_cell_count: int,
    make_size_error: Callable[[pl.DataFrame, int], Exception],
) -> Iterator[KeyedStats]:
    """Yield a sorted stream in batches of about `batch_size` cells, without splitting a group.

    A group of over `max_cell_count` cells is only counted, to raise `make_size_error(its key, its cell count)`.
    """
    pending: list[KeyedStats] = []
    stream = iter(batches)
    for batch in stream:
        cell_count = sum(map(len, pending)) + len(batch)
        if cell_count >= batch_size:
            previous = pending[-1][-1:] if pending else batch[:1]
            is_start = mark_run_starts(pl.concat([previous.keys, batch.keys]), group_keys)[1:]
            if is_start.any():
                last_start = int(np.flatnonzero(is_start)[-1])
                complete, pending, batch = KeyedStats.concat([*pending, batch[:last_start]]), [], batch[last_start:]
                yield complete
            elif cell_count > max_cell_count + batch_size:
                key = batch.keys[:1]
                group_size = sum(_count_leading_matches(key, part.keys[::-1], group_keys) for part in [*pending, batch])
                while (later := next(stream, None)) and (count := _count_leading_matches(key, later.keys, group_keys)):
                    group_size += count
                raise make_size_error(key, group_size)
        pending.append(batch)
    if pending:
        complete, pending = KeyedStats.concat(pending), []
        yield complete


def _count_leading_matches(key: pl.DataFrame, keys: pl.DataFrame, names: Sequence[str]) -> int:
    """Count the leading rows of `keys` that equal the one row of `key` in the columns `names`."""
    return int(np.argmax([*mark_run_starts(pl.concat([key, keys]), names)[1:], True]))
