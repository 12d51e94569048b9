"""The bipartite graph of the levels of two effects, with an edge per cell. Only connected levels are comparable.

Import this module lazily: scipy.sparse is slow to load.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from groupfit.aggregation.merge import index_within_runs
from groupfit.linalg.arrays import Array, add_arrays
from groupfit.linalg.levels import Levels

MAX_DENSE_ENTRIES_PER_CELL = 3  # above this, the sparse matrix is faster


def count_connected_components(a: Levels, b: Levels) -> Array:
    """Return the number of connected components in each fit's graph of the levels of `a` and `b`."""
    if _is_connected_in_two_hops(*sorted((a, b), key=len)):
        return np.minimum(a.level_counts, 1)
    components = np.concatenate(label_connected_components(a, b))
    fit = np.zeros(components.max(initial=-1) + 1, np.intp)
    fit[components] = np.concatenate([a.fit, b.fit])
    return np.bincount(fit, minlength=a.fit_count)


def _is_connected_in_two_hops(smaller: Levels, larger: Levels) -> bool:
    """Return whether each fit's first level of `smaller` reaches all its others via one level of `larger`.

    This holds in most panels, and is ten times faster than a graph search.
    """
    is_first = np.diff(smaller.fit, prepend=-1) > 0
    is_reached = larger.has_any(np.flatnonzero(smaller.broadcast(is_first)))
    return bool(smaller.has_any(larger.broadcast(is_reached)).all())


def label_connected_components(a: Levels, b: Levels) -> list[Array]:
    """Return the component label of each level of `a`, and of each level of `b`."""
    size = len(a) + len(b)
    adjacency = coo_array((np.ones(len(a.code)), (a.code, b.code + len(a))), (size, size))
    return np.split(connected_components(adjacency, directed=False)[1], [len(a)])


class LevelPairs:
    """The pairs of a major and a minor level that share a cell: the part of a demeaner that no weight changes.

    The levels of the minor effects are numbered one effect after another. If most pairs have a cell, as in a balanced
    panel, each fit has a dense matrix of them. Its products are ten times faster, which saves 10% of a Poisson fit.
    """

    def __init__(self, major: Levels, minor: Sequence[Levels]) -> None:
        self.major, self.minor = major, minor
        self.bounds = np.cumsum([0, *map(len, minor)])
        self.minor_codes = [
            levels.code + start if start else levels.code for levels, start in zip(minor, self.bounds, strict=False)
        ]
        minor_fit = np.concatenate([levels.fit for levels in minor])
        self.minor_fits = Levels.from_fit_index(minor_fit, major.fit_count)
        self.entry_count = len(major.code) * len(minor)
        height, width = int(major.level_counts.max()), int(np.bincount(minor_fit).max())
        self._shape, self._size = (major.fit_count, height, width), major.fit_count * height * width
        order, column = np.argsort(minor_fit, kind="stable"), np.empty(len(minor_fit), np.intp)
        column[order] = index_within_runs(np.diff(minor_fit[order], prepend=-1) > 0)
        # Each level's index among the padded rows or columns of all dense matrices.
        self.rows = major.fit * height + (np.arange(len(major)) - major.first_levels[major.fit])
        self.columns = minor_fit * width + column
        self._entry_indices: list[Array] = []
        if self._size <= MAX_DENSE_ENTRIES_PER_CELL * self.entry_count:
            starts = major.broadcast(self.rows * width)
            self._entry_indices = [starts + column.take(code) for code in self.minor_codes]
        # In a sorted balanced panel, the cells are the entries in order.
        self._is_grid = len(minor) == 1 and self._size == self.entry_count and _is_increasing(self._entry_indices[0])

    def build_dense_matrices(self, weight: Array) -> Array | None:
        """Return the total `weight` of each pair by fit, row and column, or None if few pairs have a cell."""
        if self._is_grid:
            return np.ascontiguousarray(weight, float).reshape(self._shape)
        if not self._entry_indices:
            return None
        return add_arrays(np.bincount(indices, weight, self._size) for indices in self._entry_indices).reshape(
            self._shape
        )


def _is_increasing(values: Array) -> bool:
    return bool((values[1:] > values[:-1]).all())


class CrossWeightMatrix:
    """The matrix B of the total weight shared by each level of the major effect and each level of the minor effects."""

    def __init__(self, pairs: LevelPairs, weight: Array, major_weight: Array) -> None:
        indices = [(pairs.major.code, code) for code in pairs.minor_codes]
        self._entries = weight, indices, (len(pairs.rows), len(pairs.columns))
        self.entry_count, self.major_weight = pairs.entry_count, major_weight
        self._dense, self._rows, self._columns = pairs.build_dense_matrices(weight), pairs.rows, pairs.columns

    @cached_property
    def sparse(self) -> coo_array[np.float64]:
        return build_sparse_matrix(*self._entries)

    def compute_major_means(self, minor_values: Array) -> Array:
        """Return B·v / w, the weighted mean of `minor_values` in each major level, by column."""
        if self._dense is None:
            sums = np.array([self.sparse @ column for column in minor_values])
        else:
            sums = _multiply_dense(minor_values, self._columns, self._dense.mT, self._rows)
        return np.asarray(sums / self.major_weight)

    def compute_minor_sums(self, major_values: Array) -> Array:
        """Return Bᵀ·v, the weighted sum of `major_values` in each minor level, by column."""
        if self._dense is None:
            return np.array([self.sparse.T @ column for column in major_values])
        return _multiply_dense(major_values, self._rows, self._dense, self._columns)


def _multiply_dense(vectors: Array, indices: Array, matrices: Array, result_indices: Array) -> Array:
    """Multiply `vectors` by their fits' matrices. The index arrays map levels to padded rows and columns."""
    padded = np.zeros((len(vectors), len(matrices) * matrices.shape[1]))
    padded[:, indices] = vectors
    products = padded.reshape(len(vectors), len(matrices), -1).swapaxes(0, 1) @ matrices
    return np.asarray(products.swapaxes(0, 1).reshape(len(vectors), -1).take(result_indices, axis=1))


def build_sparse_matrix(
    weight: Array, indices: Sequence[tuple[Array, ...]], shape: tuple[int, int]
) -> coo_array[np.float64]:
    """Return the matrix that has each cell's weight at each of its (row, column) pairs in `indices`."""
    rows, columns = (np.concatenate(axis_indices, dtype=np.int32) for axis_indices in zip(*indices, strict=True))
    return coo_array((np.tile(weight, len(indices)) if indices[1:] else weight, (rows, columns)), shape)
