"""The LDLᵀ factor of sums of products, and its computation from weighted rows by QR decomposition without the Q."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from groupfit.linalg.arrays import MIN_PIVOT, Array, Triangle, add_arrays, has_nonzero
from groupfit.linalg.levels import Levels, SingleCellLevels
from groupfit.linalg.matrices import MAX_NARROW_COLUMNS, RowBlocks, move_fits_last

MIN_R_DIAGONAL = 1e-150  # of a nonzero row of R


class WeightedRows(NamedTuple):
    """Rows of the fits' matrices. `columns` are the last columns; the rows are 0 in those before."""

    weight: Array
    columns: Sequence[Array] | Array
    fit: Levels


class Factor[Diagonal: Array | list[Array] = Array, Upper: Array | Triangle = Array](NamedTuple):
    """Sums of products S = Uᵀ·diag(d)·U, with U unit upper triangular. Row i of U is a row of weight dᵢ.

    The entries d[i] and u[i, j] have one element per fit or cell. A plain `Factor` stores them in two dense arrays.
    An `EntrywiseFactor` has a separate array for each entry with i < j, which can be shared or be broadcast zeros.
    A method that needs one kind of storage says so in the type of `self`, which mypy can't check on a NamedTuple.
    """

    d: Diagonal
    u: Upper

    def compute_product_sum(self, i: int, j: int) -> Array:
        """Return S_ij = Σₖ dₖ·uₖᵢ·uₖⱼ, for i ≤ j."""
        d, u = self.d, self.u
        return add_arrays([d[i] if i == j else d[i] * u[i, j], *(d[k] * u[k, i] * u[k, j] for k in range(i))])

    def iter_rows(self, fit: Levels) -> Iterator[WeightedRows]:
        """Yield the rows of U with their weights dᵢ, assigned to the fits by `fit`. Skip rows whose dᵢ are all 0."""
        for i, weight in enumerate(self.d):
            if has_nonzero(weight):
                ones = np.broadcast_to(1.0, len(weight))
                yield WeightedRows(weight, [ones, *(self.u[i, j] for j in range(i + 1, len(self.d)))], fit)

    def rotate_in_row(self: Factor[list[Array], Any], weight: Array, values: Sequence[Array]) -> None:  # type: ignore[misc]
        """Add weight·v·vᵀ to S by rebinding the entries of d and u. v ends with `values`, and is 0 before them.

        This uses Givens rotations without square roots (Gentleman 1973). For each pivot i in turn:

            dᵢ′ = dᵢ + w·vᵢ²     uᵢⱼ′ = (dᵢ·uᵢⱼ + w·vᵢ·vⱼ) / dᵢ′     vⱼ′ = vⱼ − vᵢ·uᵢⱼ     w′ = w·dᵢ / dᵢ′
        """
        d, u = self.d, self.u
        row = dict(enumerate(values, len(d) - len(values)))
        for i in row:
            weighted = weight * row[i]
            old_pivot, d[i] = d[i], d[i] + weighted * row[i]
            if i + 1 < len(d):
                new_pivot = d[i]
                if (has_underflowed := new_pivot < MIN_PIVOT).any():
                    old_pivot = np.where(has_underflowed, MIN_PIVOT, old_pivot)
                    new_pivot = new_pivot + MIN_PIVOT * has_underflowed
                    d[i] = np.where(weighted == 0, d[i], new_pivot)
                cosine, sine = old_pivot / new_pivot, weighted / new_pivot
                # If the scales are very different, `cosine` underflows although weight·cosine doesn't.
                if (is_subnormal := (cosine < MIN_PIVOT) & (old_pivot > 0)).any():
                    weight = np.where(is_subnormal, old_pivot * (weight / new_pivot), weight * cosine)
                else:
                    weight = weight * cosine
                for j in range(i + 1, len(d)):
                    u[i, j], row[j] = cosine * u[i, j] + sine * row[j], row[j] - row[i] * u[i, j]

    def to_dense(self: EntrywiseFactor) -> Factor:  # type: ignore[misc]
        """Return a copy in dense storage."""
        dense = Factor.from_diagonal(np.array(self.d))
        for index, values in self.u.items():
            dense.u[index] = values
        return dense

    @staticmethod
    def from_diagonal(d: Array) -> Factor:
        """Return the factor of diag(d), whose U is the identity."""
        u = np.zeros((len(d), *d.shape))
        u[np.diag_indices(len(d))] = 1
        return Factor(d, u)

    def select_fits(self: Factor, fits: Array | slice) -> Factor:  # type: ignore[misc]
        """Return the factors at the indices `fits`."""
        return Factor(self.d[..., fits], self.u[..., fits])

    def sum_column_squares(self: Factor) -> Array:  # type: ignore[misc]
        """Return each column's sum of squares, the diagonal of S."""
        squares = self.d.copy()
        for i in range(len(squares) - 1):
            squares[i + 1 :] += self.d[i] * self.u[i, i + 1 :] * self.u[i, i + 1 :]
        return squares

    def add_row(self: Factor, weight: Array, values: Array) -> Factor:  # type: ignore[misc]
        """Return the factor with one more weighted row, which ends with `values` and is 0 before them."""
        updated = Factor(list(self.d), self.u.copy())
        updated.rotate_in_row(weight, list(values))
        return Factor(np.array(updated.d), updated.u)

    def select_columns(self: Factor, columns: Sequence[int], row_count: int | None = None) -> Factor:  # type: ignore[misc]
        """Return the factor of `columns`, in that order, or of their projections on the first `row_count` columns."""
        fits = SingleCellLevels(self.d.shape[-1])
        rows = [WeightedRows(self.d[i], self.u[i, list(columns)], fits) for i in range(len(self.d))[:row_count]]
        return factorize_rows(rows, len(columns), len(fits))


type EntrywiseFactor = Factor[list[Array], Triangle]


def factorize_rows(row_sets: Iterable[WeightedRows], column_count: int, fit_count: int) -> Factor:
    """Return each fit's factor of the rows of all `row_sets` together."""
    factorize = _factorize_by_gram_schmidt if column_count <= MAX_NARROW_COLUMNS else _factorize_by_householder
    return factorize(row_sets, column_count, fit_count)


def _factorize_by_gram_schmidt(row_sets: Iterable[WeightedRows], column_count: int, fit_count: int) -> Factor:
    """Apply modified Gram–Schmidt. For each column i: dᵢ = Σw·vᵢ², u_ij = Σw·vᵢ·vⱼ / dᵢ, then vⱼ ← vⱼ − u_ij·vᵢ."""
    d, u = Factor.from_diagonal(np.zeros((column_count, fit_count)))
    residuals = [(rows, dict(enumerate(rows.columns, column_count - len(rows.columns)))) for rows in row_sets]
    for i in range(column_count):
        active = [(rows.fit, rows.weight * v[i], v) for rows, v in residuals if i in v]
        if not active:
            continue
        d[i] = add_arrays(fit.dot(weighted, v[i]) for fit, weighted, v in active)
        divisor = np.maximum(d[i], MIN_PIVOT)
        for j in range(i + 1, column_count):
            u[i, j] = add_arrays(fit.dot(weighted, v[j]) for fit, weighted, v in active) / divisor
            for fit, _, v in active:
                v[j] = v[j] - fit.broadcast(u[i, j]) * v[i]
    return Factor(d, u)


def _factorize_by_householder(row_sets: Iterable[WeightedRows], column_count: int, fit_count: int) -> Factor:
    """Apply LAPACK's QR to the rows times √w. Replacing each block of rows by its R (TSQR) bounds the memory."""
    reduced_sets: list[tuple[Array, Array]] = []
    for weight, columns, fit in row_sets:
        rows = np.zeros((column_count, len(weight)))
        np.multiply(columns, np.sqrt(weight), out=rows[column_count - len(columns) :])
        if len(weight):
            is_tall = len(weight) > 2 * column_count * np.count_nonzero(np.bincount(fit.code))
            reduced_sets.append(_compress_rows(rows, fit.code) if is_tall else (rows, fit.code))
    factor = Factor.from_diagonal(np.zeros((column_count, fit_count)))
    if not reduced_sets:
        return factor
    rows, fit_index = (np.concatenate(arrays, axis=-1) for arrays in zip(*reduced_sets, strict=True))
    while np.bincount((blocks := RowBlocks(fit_index, 2 * column_count)).fit).max() > 1:
        rows, fit_index = _compress_rows(rows, fit_index)
    r = _compute_square_r(blocks.pack_rows(rows))
    # An aliased column can have a zero pivot in a nonzero row. The solver rotates that row into the later columns.
    pivots = np.diagonal(r, axis1=1, axis2=2)
    needs_pivot = np.triu(r, 1).any(axis=2) & (np.abs(pivots) < MIN_R_DIAGONAL)
    pivots = np.where(needs_pivot, MIN_R_DIAGONAL, pivots)
    factor.d[:, blocks.fit] = (pivots * pivots).T
    factor.u[..., blocks.fit] = move_fits_last(r / np.where(pivots == 0, 1, pivots)[..., None])
    factor.u[np.diag_indices(column_count)] = 1
    return factor


def _compress_rows(rows: Array, fit: Array) -> tuple[Array, Array]:
    """Return fewer rows with the same sums of products in each fit, and the fit of each."""
    blocks = RowBlocks(fit, 2 * len(rows))
    r = np.asarray(np.linalg.qr(blocks.pack_rows(rows), mode="r"))
    return r.reshape(-1, len(rows)).T, blocks.fit.repeat(r.shape[1])


def _compute_square_r(blocks: Array) -> Array:
    """Return the square R of each block. A column of zeros, such as that of an absent level, gets a row of zeros."""
    block_count, _, column_count = blocks.shape
    is_empty = ~blocks.any(axis=1)
    order = np.argsort(is_empty, axis=1, kind="stable")
    if is_empty.any():
        blocks = np.take_along_axis(blocks, order[:, None, :], axis=2)
    r = np.zeros((block_count, column_count, column_count))
    r[:, : blocks.shape[1]] = np.linalg.qr(blocks, mode="r")
    if not is_empty.any():
        return r
    inverse_order = np.argsort(order, axis=1)
    return np.asarray(r[np.arange(block_count)[:, None, None], inverse_order[:, :, None], inverse_order[:, None, :]])
