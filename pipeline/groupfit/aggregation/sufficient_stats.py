"""The sufficient statistics of many groups at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from groupfit.linalg.arrays import Array, broadcast_zeros, has_nonzero, is_broadcast_zeros, list_upper_indices
from groupfit.linalg.qr import EntrywiseFactor, Factor

RESPONSE = "response"  # the key column that holds the index of the y

MAX_ROW_COUNT = 2**63  # exclusive: row counts are 64-bit integers
COUNT_OVERFLOW_MESSAGE = "--counts must add up to less than 2^63. For values that are not row counts, use --weights"


@dataclass(frozen=True)
class SufficientStats:
    """Counts, means and centered sums of products of [x₁ … xₖ, y]. Every array has one element per group or cell.

    Variable j has the mean origin[j] + remainder[j]. The centered sums of products are stored as their LDLᵀ factor.
    For one x, its d is [S_xx, SSE] and its u[0, 1] is the slope.

    One array may be shared by several fields, so none is ever modified in place.
    """

    n: Array
    dropped: Array
    weight: Array  # Σw, or n without weights
    origin: list[Array]
    remainder: list[Array]
    factor: EntrywiseFactor
    totals: dict[str, Array] = field(default_factory=dict)  # see totals.py

    @classmethod
    def from_arrays(cls, arrays: Sequence[Array], size: int, totals: Sequence[str] = ()) -> SufficientStats:
        """Invert `to_arrays`, for `size` variables and the names `totals`."""
        n, dropped, weight, *remaining = arrays
        origin, remainder, d = (remaining[part * size : (part + 1) * size] for part in range(3))
        by_key = dict(zip([*list_upper_indices(size), *totals], remaining[3 * size :], strict=True))
        u = {index: by_key[index] for index in list_upper_indices(size)}
        return cls(n, dropped, weight, origin, remainder, Factor(d, u), {name: by_key[name] for name in totals})

    @classmethod
    def from_points(cls, n: Array, weight: Array, origin: list[Array], remainder: list[Array]) -> SufficientStats:
        """Return statistics whose centered sums are 0, such as those of single rows."""
        size, zeros = len(origin), broadcast_zeros(len(n))
        u = dict.fromkeys(list_upper_indices(size), zeros)
        return cls(n, np.zeros_like(n), weight, origin, remainder, Factor([zeros] * size, u))

    @classmethod
    def concat(cls, parts: Sequence[SufficientStats]) -> SufficientStats:
        """Concatenate the groups of `parts`. A field that is broadcast zeros in all of them stays so."""

        def concat_field(*arrays: Array) -> Array:
            is_zero = all(map(is_broadcast_zeros, arrays))
            return broadcast_zeros(sum(map(len, arrays))) if is_zero else np.concatenate(arrays)

        return parts[0]._with_arrays(list(map(concat_field, *(part.to_arrays() for part in parts), strict=True)))

    def to_arrays(self) -> list[Array]:
        """Return every array, in the order in which they are stored."""
        d, u = self.factor.d, [self.factor.u[index] for index in list_upper_indices(self.variable_count)]
        return [self.n, self.dropped, self.weight, *self.origin, *self.remainder, *d, *u, *self.totals.values()]

    def _with_arrays(self, arrays: Sequence[Array]) -> SufficientStats:
        """Return statistics of the same variables and totals, made of `arrays`."""
        return SufficientStats.from_arrays(arrays, self.variable_count, list(self.totals))

    @property
    def variable_count(self) -> int:
        return len(self.factor.d)

    @property
    def has_variation(self) -> bool:
        """Whether any variable varies within any group."""
        return any(map(has_nonzero, self.factor.d))

    def __len__(self) -> int:
        return len(self.n)

    def map_arrays(self, function: Callable[[Array], Array]) -> SufficientStats:
        """Return the statistics with `function` applied to every array."""
        return self._with_arrays([function(array) for array in self.to_arrays()])

    def __getitem__(self, groups: Array | slice) -> SufficientStats:
        if isinstance(groups, slice):
            return self.map_arrays(lambda array: array[groups])
        indices = np.flatnonzero(groups) if groups.dtype == bool else groups
        return self.map_arrays(
            lambda array: broadcast_zeros(len(indices)) if is_broadcast_zeros(array) else array.take(indices)
        )

    def replace_groups(self, groups: Array, other: SufficientStats) -> SufficientStats:
        """Return a copy with the elements of `other` at the indices `groups`."""
        copy = self.map_arrays(np.copy)
        for array, values in zip(copy.to_arrays(), other.to_arrays(), strict=True):
            array[groups] = values
        return copy

    def make_empty(self) -> SufficientStats:
        """Return the statistics of one group with these variables and no rows."""
        return self.map_arrays(
            lambda array: broadcast_zeros(1) if is_broadcast_zeros(array) else np.zeros(1, array.dtype)
        )

    def get_mean(self, j: int) -> Array:
        """Return the mean of variable j, rounded to a double."""
        return self.origin[j] if is_broadcast_zeros(self.remainder[j]) else self.origin[j] + self.remainder[j]


@dataclass(frozen=True)
class KeyedStats:
    """Statistics for each cell and response. The columns of `keys` are the group's, the cell's, and RESPONSE."""

    keys: pl.DataFrame
    stats: SufficientStats

    def __len__(self) -> int:
        return len(self.stats)

    def __getitem__(self, groups: Array | slice) -> KeyedStats:
        return KeyedStats(self.keys[groups], self.stats[groups])

    @property
    def nbytes(self) -> int:
        return int(self.keys.estimated_size()) + sum(len(array) * array.strides[0] for array in self.stats.to_arrays())

    @staticmethod
    def concat(parts: Sequence[KeyedStats]) -> KeyedStats:
        """Concatenate the cells of `parts`."""
        if len(parts) == 1:
            return parts[0]
        keys = pl.concat([part.keys for part in parts])
        return KeyedStats(keys, SufficientStats.concat([part.stats for part in parts]))


def make_key_names(count: int) -> list[str]:
    """Return the internal names of a group's key columns, k0, k1, …, which no user's column name can collide with."""
    return [f"k{index}" for index in range(count)]


def mark_run_starts(keys: pl.DataFrame, names: Sequence[str]) -> Array:
    """Return a mask of the rows at which a run of equal values in the columns `names` starts."""
    is_start = np.zeros(len(keys), bool)
    for name in names:
        column = keys[name]
        if column.dtype in (pl.Int32, pl.Int64) and not column.has_nulls():
            values = column.to_numpy()  # numpy has less overhead than polars' thread pool
            is_start[1:] |= values[1:] != values[:-1]
        else:
            is_start[1:] |= column[1:].ne_missing(column[:-1]).to_numpy()
    is_start[:1] = True
    return is_start
