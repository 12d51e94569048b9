"""Floating-point limits, and helpers for arrays that have one element per group."""

from collections.abc import Iterable
from functools import reduce
from operator import add
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]
type Triangle = dict[tuple[int, int], Array]  # the upper triangle of a matrix, by row and column

EPSILON = 2.0**-52
# A residual sum of squares below this fraction of its variable's own is rounding error. It is (16ε)².
RELATIVE_SS_FLOOR = 2.0**-96
# Below this, a sum of squares loses digits to underflow.
UNDERFLOW_SS = 1e-295
# The smallest pivot of a non-constant variable. Raising a smaller one to this keeps its products with other variables
# exact, and changes no sum that is above UNDERFLOW_SS.
MIN_PIVOT = 2.0**-1020


def add_arrays(terms: Iterable[Array]) -> Array:
    """Return the sum of one or more arrays, without the copy that sum() makes by adding 0 to the first."""
    return reduce(add, terms)


def broadcast_zeros(length: int) -> Array:
    """Return read-only zeros with a stride of 0, which take no memory.

    Most statistics of a one-row cell are zero, and this saves 27% of the time of a daily panel with two effects.
    """
    return np.broadcast_to(0.0, length)


def is_broadcast_zeros(values: Array) -> bool:
    """Return, in constant time, whether `values` came from `broadcast_zeros`."""
    return values.strides == (0,) and not values[:1].any()


def has_nonzero(values: Array) -> bool:
    """Return whether any element is nonzero, without scanning broadcast zeros."""
    return not is_broadcast_zeros(values) and bool(values.any())


def list_upper_indices(size: int) -> list[tuple[int, int]]:
    """Return the (row, column) indices above the diagonal of a square matrix, column by column."""
    return [(i, j) for j in range(size) for i in range(j)]
