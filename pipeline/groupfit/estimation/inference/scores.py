"""The scores w·e·x of sandwich estimators, computed from the cells' sufficient statistics rather than from rows.

x denotes the orthonormal regressors of a RegressionEquation, preceded by the constant if there is an intercept.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from groupfit.aggregation.basis import get_basis
from groupfit.aggregation.sufficient_stats import SufficientStats
from groupfit.estimation.design_matrix.layout import DesignPoints
from groupfit.estimation.design_matrix.matrix import FactoredDesign
from groupfit.estimation.models.ols import RegressionEquation
from groupfit.linalg.arrays import Array, Triangle
from groupfit.linalg.levels import Levels
from groupfit.linalg.matrices import MAX_NARROW_COLUMNS, dot, transform_vectors
from groupfit.linalg.qr import Factor, WeightedRows
lazy from groupfit.estimation.design_matrix.sparse import SparseDesignMatrix


def sum_scores_by_level(
    design: FactoredDesign, equation: RegressionEquation, partitions: Sequence[Levels]
) -> list[Array]:
    """Return Σ w·e·x by regressor and level, for each partition.

    A cell contributes W·ē·x̄ + S·b, where S holds its centered cross products and b maps its variables to e.
    """
    has_dummies = design.matrix.layout.column_count > max(MAX_NARROW_COLUMNS, 2 * design.stats.variable_count) and len(
        design.stats
    )
    sums = (_sum_sparse_scores if has_dummies else _sum_dense_scores)(design, equation, partitions)
    return [
        _whiten_rows(design, equation, totals[0], totals[1:], levels.fit)
        for levels, totals in zip(partitions, sums, strict=True)
    ]


def _sum_dense_scores(
    design: FactoredDesign, equation: RegressionEquation, partitions: Sequence[Levels]
) -> list[Array]:
    """Return each partition's unwhitened score sums: for the constant, and then for each column but y."""
    stats, layout = design.stats, design.matrix.layout
    sums = [np.zeros((layout.column_count, len(levels))) for levels in partitions]
    for cells, points, deviations in design.iter_chunks():
        chunk_stats = stats[cells]
        weighted_residuals = chunk_stats.weight * dot(equation.residual_weights.take(points.fit, axis=1), deviations)
        scores = weighted_residuals * deviations[:-1]
        if chunk_stats.has_variation:
            scores += layout.compute_column_changes(
                points,
                _multiply_cross_products(chunk_stats, layout.compute_gradient(points, equation.residual_weights)),
            )[:-1]
        for levels, totals in zip(partitions, sums, strict=True):
            levels.add_chunk_sums(totals[1:], scores, cells)
            if design.has_intercept:
                levels.add_chunk_sums(totals[0], weighted_residuals, cells)
    return sums


def _sum_sparse_scores(
    design: FactoredDesign, equation: RegressionEquation, partitions: Sequence[Levels]
) -> list[Array]:
    """Return the same sums as `_sum_dense_scores`, faster when most columns are dummies."""
    stats, points = design.stats, design.points
    matrix, within_scores = SparseDesignMatrix(design.matrix, points), None
    weighted_residuals = stats.weight * matrix.multiply_coefficients(equation.residual_weights)
    if stats.has_variation:
        within_scores = _multiply_cross_products(
            stats, design.matrix.layout.compute_gradient(points, equation.residual_weights)
        )
    return [
        np.vstack([levels.sum(weighted_residuals), matrix.sum_by_level(weighted_residuals, within_scores, levels)[:-1]])
        for levels in partitions
    ]


def _multiply_cross_products(stats: SufficientStats, vector: Array) -> Array:
    """Return S·vector = Uᵀ·diag(d)·U·vector for each cell, where S holds its centered cross products."""
    result = np.zeros(vector.shape)
    for weight, row, _ in stats.factor.iter_rows(Levels.from_fit_index(np.zeros(0, int), 0)):
        first = stats.variable_count - len(row)
        projection = weight * sum(value * vector[j] for j, value in enumerate(row, first))
        for j, value in enumerate(row, first):
            result[j] += value * projection
    return result


def _whiten_rows(
    design: FactoredDesign, equation: RegressionEquation, constant: Array, columns: Array, fit: Array
) -> Array:
    """Map design matrix rows, and their values of the constant, to the orthonormal regressors."""
    regressors = transform_vectors(equation.whitening, columns[: equation.whitening.shape[1]], fit)
    if design.has_intercept:
        return np.concatenate([(constant / np.sqrt(design.weight).take(fit))[None], regressors])
    return regressors


def build_frame(
    design: FactoredDesign, points: DesignPoints, deviations: Array, u: Triangle, direction_count: int
) -> list[Array]:
    """Return each cell's frame: the design matrix at its means, then its change along the first rows of U."""
    variable_count, layout = len(points.origin), design.matrix.layout
    rows = (
        [np.ones(()) * (i == j) if j <= i else u[i, j] for j in range(variable_count)] for i in range(direction_count)
    )
    return [deviations, *(layout.compute_column_changes(points, row) for row in rows)]


def _whiten_frame(design: FactoredDesign, equation: RegressionEquation, frame: list[Array], fit: Array) -> Array:
    """Map a frame to the orthonormal regressors, by regressor, frame vector and cell."""
    constant = np.repeat(np.arange(len(frame)) == 0, len(fit))
    whitened = _whiten_rows(design, equation, constant, np.concatenate(frame, axis=1), np.tile(fit, len(frame)))
    return whitened.reshape(len(whitened), len(frame), len(fit))


def compute_residual_forms(
    design: FactoredDesign, equation: RegressionEquation, with_leverage: bool
) -> tuple[Array, Array | None]:
    """Return a row's residual as a linear form in its cell's basis, and its leverage as a quadratic form.

    aggregation/residual_moments.py evaluates the forms on the rows.
    """
    stats, variable_count = design.stats, design.stats.variable_count
    direction_count = variable_count if stats.has_variation else 0
    residual = np.zeros((variable_count + 1, len(stats)))
    leverage = np.zeros((variable_count, variable_count, len(stats))) if with_leverage else None
    for cells, points, deviations in design.iter_chunks(direction_count + 1):
        frame = build_frame(design, points, deviations, get_basis(stats[cells]), direction_count)
        residual[: len(frame), cells] = dot(np.array(frame), equation.residual_weights.take(points.fit, axis=1))
        if leverage is not None:
            x = _whiten_frame(design, equation, frame[:variable_count], points.fit)
            leverage[: x.shape[1], : x.shape[1], cells] = np.einsum("kac,kbc->abc", x, x)
    return residual, leverage


def iter_row_scores(design: FactoredDesign, equation: RegressionEquation, moments: Factor) -> Iterator[WeightedRows]:
    """Yield weighted rows with the same Σ ω·x·xᵀ as the data rows, given each cell's `moments` Σ ω·v·vᵀ."""
    for cells, points, deviations in design.iter_chunks(len(moments.d)):
        frame = build_frame(design, points, deviations, get_basis(design.stats[cells]), len(moments.d) - 1)
        x, (d, u) = _whiten_frame(design, equation, frame, points.fit), moments.select_fits(cells)
        for a in range(len(frame)):
            yield WeightedRows(d[a], dot(x[:, a:], u[a, a:]), design.fits.slice_cells(cells))
