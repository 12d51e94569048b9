"""Products of batched matrices, whose last axis is the fit.

Narrow matrices are processed entry by entry, for all fits at once. Wide ones go to BLAS and LAPACK, a fit at a time,
within one numpy call. Sending narrow ones there too would add 25% to the time of a Poisson fit.
"""

import numpy as np

from groupfit.linalg.arrays import Array

MAX_NARROW_COLUMNS = 8


def move_fits_first(matrices: Array) -> Array:
    """Return a contiguous array with the fits on the first axis, as numpy.linalg expects."""
    return np.ascontiguousarray(np.moveaxis(matrices, -1, 0))


def move_fits_last(matrices: Array) -> Array:
    """Return a view with the fits moved from the first axis to the last."""
    return np.moveaxis(matrices, 0, -1)


def multiply_matrices(a: Array, b: Array) -> Array:
    """Return A·B for each fit."""
    if a.shape[1] <= MAX_NARROW_COLUMNS:
        return np.asarray(np.einsum("ikf,kjf->ijf", a, b))
    return move_fits_last(move_fits_first(a) @ move_fits_first(b))


def dot(a: Array, b: Array) -> Array:
    """Sum a·b over the second-to-last axis: aᵀb of vectors, A·b of a matrix and a vector, or diag(A·Bᵀ)."""
    return np.asarray(np.einsum("...kf,...kf->...f", a, b))


def transform_vectors(matrices: Array, vectors: Array, fit: Array) -> Array:
    """Multiply each of `vectors` by the matrix of its `fit`."""
    if max(matrices.shape[:2]) <= MAX_NARROW_COLUMNS or not len(fit):
        return dot(matrices.take(fit, axis=-1), vectors)
    blocks = RowBlocks(fit)
    return blocks.unpack_rows(blocks.pack_rows(vectors) @ move_fits_first(matrices[..., blocks.fit]).mT)


class RowBlocks:
    """A layout of vectors as the rows of zero-padded blocks of equal height. A fit with many vectors has several."""

    def __init__(self, fit: Array, min_height: int = 1) -> None:
        row_counts = np.bincount(fit)
        present_fits = np.flatnonzero(row_counts)
        row_counts = row_counts[present_fits]
        typical_height = max(min_height, len(fit) // len(present_fits))
        self.height = int(row_counts.max()) if row_counts.max() <= 2 * typical_height else typical_height
        block_counts = -(-row_counts // self.height)
        self.fit = present_fits.repeat(block_counts)  # of each block
        padding = (np.cumsum(block_counts) - block_counts) * self.height - (np.cumsum(row_counts) - row_counts)
        self._row_indices = np.empty(len(fit), np.intp)
        self._row_indices[np.argsort(fit, kind="stable")] = np.arange(len(fit)) + padding.repeat(row_counts)

    def pack_rows(self, vectors: Array) -> Array:
        """Return `vectors`, indexed [column, vector], as an array indexed [block, row, column]."""
        packed = np.zeros((len(self.fit) * self.height, len(vectors)))
        packed[self._row_indices] = vectors.T
        return packed.reshape(len(self.fit), self.height, len(vectors))

    def unpack_rows(self, packed: Array) -> Array:
        """Invert `pack_rows`, dropping the padding."""
        return packed.reshape(len(self.fit) * self.height, packed.shape[-1]).take(self._row_indices, axis=0).T
