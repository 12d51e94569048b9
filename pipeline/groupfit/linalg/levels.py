"""Partitions of each fit's cells into levels, with reductions from cells to levels and broadcasts back."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from groupfit.linalg.arrays import Array
from groupfit.runtime.formatting import format_as_text

DOT_BLOCK_SIZE = 1024  # cells


@dataclass(frozen=True, eq=False)
class Levels:
    """The levels of an effect, a category or a cluster in each fit, numbered consecutively across all fits."""

    code: Array  # the level of each cell
    fit: Array  # the fit of each level
    fit_count: int

    @staticmethod
    def from_fit_index(fit: Array, fit_count: int) -> Levels:
        """Return one level per fit, given the `fit` of each cell."""
        return Levels(fit, np.arange(fit_count), fit_count)

    def split_by_rank(self, rank: Array, rank_count: int) -> Levels:
        """Subdivide each level by the cells' `rank`, an integer in [0, rank_count)."""
        joint_code = self.code * rank_count + rank
        if len(self) * rank_count <= 8 * len(joint_code):
            is_present = np.zeros(len(self) * rank_count, bool)
            is_present[joint_code] = True
            present = np.flatnonzero(is_present)
            code = joint_code if len(present) == len(is_present) else (np.cumsum(is_present) - 1).take(joint_code)
        else:
            present, code = np.unique(joint_code, return_inverse=True)
        return Levels(code, self.fit[present // rank_count], self.fit_count)

    def split_by_column(self, values: pl.Series, order: Sequence[str] = ()) -> Levels:
        """Subdivide each level by the cells' `values`: first those whose labels `order` lists, then the rest sorted."""
        is_integer = values.dtype.is_signed_integer() or values.dtype == pl.Date
        if is_integer and len(values) and not order and not values.has_nulls():
            integers = values.to_physical().to_numpy().astype(np.int64, copy=False)
            minimum = int(integers.min())
            if (span := int(integers.max()) - minimum + 1) <= len(integers):
                return self.split_by_rank(integers - minimum, span)
        distinct = values.unique().sort()
        if order:
            rank_by_label = {label: rank for rank, label in enumerate(order)}
            declared_ranks = format_as_text(distinct).replace_strict(rank_by_label, default=len(order))
            distinct = distinct.gather(np.argsort(declared_ranks.to_numpy(), kind="stable"))
        ranks = distinct.to_frame("value").with_row_index()
        ranks = values.to_frame("value").join(ranks, "value", "left", nulls_equal=True, maintain_order="left")
        return self.split_by_rank(ranks["index"].to_numpy(), max(len(distinct), 1))

    def cross_with(self, other: Levels) -> Levels:
        """Return one level for each pair of a level of `self` and a level of `other` that share a cell."""
        rank = other.code - other.first_levels.take(other.fit).take(other.code)
        return self.split_by_rank(rank, other.level_counts.max(initial=1))

    def slice_cells(self, cells: slice) -> Levels:
        """Return the partition of a slice of the cells, keeping all levels and their numbers."""
        code = self.code[cells]
        return self if len(code) == len(self.code) else Levels(code, self.fit, self.fit_count)

    def renumber_slice(self, cells: slice) -> tuple[slice, Levels]:
        """Return the range of the levels in a nonempty slice of the cells, and its partition numbered from 0."""
        code = self.code[cells]
        low, high = int(code.min()), int(code.max()) + 1
        return slice(low, high), Levels(code - low if low else code, self.fit[low:high], self.fit_count)

    def has_any(self, cells: Array | None) -> Array:
        """Return whether each level contains one of `cells`. None selects all cells."""
        has_any = np.full(len(self), cells is None)
        if cells is not None:
            has_any[self.code[cells]] = True
        return has_any

    def select_cells(self, cells: Array) -> Levels:
        """Return the partition of the selected `cells`, renumbered without the levels that become empty."""
        is_kept = self.has_any(cells)
        return Levels((np.cumsum(is_kept) - 1).take(self.code[cells]), self.fit[is_kept], self.fit_count)

    def __len__(self) -> int:
        return len(self.fit)

    @cached_property
    def level_counts(self) -> Array:
        """The number of levels in each fit."""
        return np.bincount(self.fit, minlength=self.fit_count)

    @cached_property
    def first_levels(self) -> Array:
        """The first level of each fit."""
        return np.asarray(np.cumsum(self.level_counts) - self.level_counts)

    @cached_property
    def representative_cell(self) -> Array:
        """The index of one cell of each level."""
        if self._sorted_runs:
            return np.minimum(self._sorted_runs[0], len(self.code) - 1)
        cells = np.zeros(len(self), np.intp)
        cells[self.code] = np.arange(len(self.code))
        return cells

    @cached_property
    def fit_partition(self) -> Levels:
        """The partition of the levels themselves by fit."""
        return Levels.from_fit_index(self.fit, self.fit_count)

    @cached_property
    def _sorted_runs(self) -> tuple[Array, Array] | None:
        """Each level's start and length if levels are long runs of cells. Runs sum pairwise, and save a GLM 24%."""
        if len(self.code) <= 16 * len(self) or (self.code[1:] < self.code[:-1]).any():
            return None
        starts = np.searchsorted(self.code, np.arange(len(self) + 1))
        return starts[:-1], np.diff(starts)

    def sum(self, values: Array) -> Array:
        """Sum the cells' `values` within each level, along the last axis."""
        sums = np.zeros((*values.shape[:-1], len(self)))
        if self._sorted_runs:
            starts, lengths = self._sorted_runs
            sums[..., lengths > 0] = np.add.reduceat(values, starts[lengths > 0], axis=-1, dtype=float)
        else:
            for row in np.ndindex(values.shape[:-1]):
                sums[row] = np.bincount(self.code, values[row], len(self))
        return sums

    def add_chunk_sums(self, totals: Array, values: Array, cells: slice) -> None:
        """Add the `values` of a slice of the cells to the levels' `totals`, in place."""
        if len(self.code[cells]) == len(self.code):
            totals += self.sum(values)
        else:
            level_range, levels = self.renumber_slice(cells)
            totals[..., level_range] += levels.sum(values)

    def dot(self, a: Array, b: Array) -> Array:
        """Return Σ a·b in each level. With one level, this and `broadcast` avoid a temporary array, which saves 10%."""
        if len(self) > 1 or len(a) < DOT_BLOCK_SIZE or not (a.flags.c_contiguous and b.flags.c_contiguous):
            return self.sum(a * b)
        end = len(a) - len(a) % DOT_BLOCK_SIZE  # summing in blocks limits the rounding error
        block_sums = np.vecdot(a[:end].reshape(-1, DOT_BLOCK_SIZE), b[:end].reshape(-1, DOT_BLOCK_SIZE))
        return np.array([block_sums.sum() + a[end:] @ b[end:]])

    def max(self, values: Array) -> Array:
        """Return the maximum of 0 and the cells' `values` in each level. NaN propagates."""
        maxima = np.zeros(len(self))
        if self._sorted_runs:
            starts, lengths = self._sorted_runs
            maxima[lengths > 0] = np.maximum(np.maximum.reduceat(values, starts[lengths > 0]), 0)
        else:
            np.maximum.at(maxima, self.code, values)
        return maxima

    def broadcast(self, values: Array) -> Array:
        """Return each cell's element of the levels' `values`, along the last axis. The result may be a view."""
        if len(self) == 1:
            return np.broadcast_to(values, (*values.shape[:-1], len(self.code)))
        return values.repeat(self._sorted_runs[1], axis=-1) if self._sorted_runs else values.take(self.code, axis=-1)


class SingleCellLevels(Levels):
    """The partition in which each fit is one cell, so that `sum` and `broadcast` are the identity."""

    def __init__(self, fit_count: int) -> None:
        indices = np.arange(fit_count)
        super().__init__(indices, indices, fit_count)

    def sum(self, values: Array) -> Array:
        return values

    def broadcast(self, values: Array) -> Array:
        return values


def format_level_labels(values: pl.Series) -> pl.Series:
    """Format levels as text without a trailing .0, so that labels survive a change from integers to floats."""
    text = format_as_text(values)
    return text.str.replace(r"\.0+$", "") if values.dtype.is_float() or values.dtype.is_decimal() else text
