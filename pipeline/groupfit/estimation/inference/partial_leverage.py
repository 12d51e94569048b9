"""Partial leverages: the share of each row, cluster or time in an estimate's Σw·x̃².

x̃ is the estimate's regressor, net of the other terms and the effects. It is the dot product of the estimate's loadings
and the orthonormal regressors. With loadings of norm 1, Σw·x̃² is 1, so a row's partial leverage is h = w·x̃².
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
lazy from scipy.sparse import coo_array

from groupfit.aggregation.basis import get_basis
from groupfit.aggregation.cells import SquaredLeverages
from groupfit.estimation.design_matrix.matrix import FactoredDesign
from groupfit.estimation.inference.scores import build_frame
from groupfit.estimation.models.ols import RegressionEquation
from groupfit.linalg.arrays import Array
from groupfit.linalg.levels import Levels
from groupfit.linalg.matrices import MAX_NARROW_COLUMNS, dot, multiply_matrices, transform_vectors

MAX_CANCELLATION = 1e3  # of the terms of an expanded Σw·x̃², whose total is 1


class CellForms(NamedTuple):
    """Each estimate's x̃ in a chunk of cells, as a linear form in a row's [1, z₀ … zₖ₋₁] (see aggregation/basis.py)."""

    cells: slice
    coefficients: list[Array]  # for 1 and then each z: by estimate and cell
    weights: list[Array]  # for 1 and then each z: Σw·z² by cell

    def sum_products(self, a: Array | slice = slice(None), b: Array | slice = slice(None), start: int = 0) -> Array:
        """Return each cell's Σw·x̃ₐ·x̃ᵦ, by default Σw·x̃². A `start` of 1 gives the part within the cell."""
        pairs = zip(self.weights[start:], self.coefficients[start:], strict=True)
        products = (weight * values[a] * values[b] for weight, values in pairs)
        return np.asarray(sum(products, np.zeros(self.coefficients[0][a].shape)))


def _compute_column_weights(
    design: FactoredDesign, equation: RegressionEquation, loadings: Array
) -> tuple[Array, Array | None]:
    """Return each x̃ as weights, by estimate, design column and fit; and its constant if there is an intercept."""
    norms = np.sqrt(dot(loadings, loadings))
    loadings = loadings / np.where(norms > 0, norms, np.inf)[:, None]
    column_weights = multiply_matrices(loadings[:, int(design.has_intercept) :], equation.whitening)
    constants = loadings[:, 0] / np.sqrt(design.weight) if design.has_intercept else None
    return column_weights, constants


def iter_cell_forms(design: FactoredDesign, equation: RegressionEquation, loadings: Array) -> Iterator[CellForms]:
    """Yield the forms of the estimates with `loadings`, which are by estimate, regressor and fit."""
    column_weights, constants = _compute_column_weights(design, equation, loadings)
    layout, column_count = design.matrix.layout, column_weights.shape[1]
    varying = [j for block in layout.blocks if block.variable is not None for j in block.columns if j < column_count]
    varying_weights = column_weights[:, varying]
    z_count = design.stats.variable_count - 1 if design.stats.has_variation else 0
    for cells, points, deviations in design.iter_chunks((z_count + 1) * (1 + len(loadings) // layout.column_count)):
        at_means = transform_vectors(column_weights, deviations[:column_count], points.fit)
        if constants is not None:
            at_means += constants.take(points.fit, axis=1)
        forms = CellForms(cells, [at_means], [design.stats.weight[cells]])
        if z_count:
            stats = design.stats[cells]
            for changes in build_frame(design, points, deviations, get_basis(stats), z_count)[1:]:
                forms.coefficients.append(transform_vectors(varying_weights, changes[varying], points.fit))
            forms.weights.extend(stats.factor.d[:z_count])
        yield forms


def sum_level_leverages(
    design: FactoredDesign, equation: RegressionEquation, loadings: Array, partitions: Sequence[Levels]
) -> dict[Levels, Array]:
    """Return the partial leverages of each distinct partition, by estimate and level."""
    if leverages := _sum_leverages_by_pattern(design, equation, loadings, partitions):
        return leverages
    leverages = {levels: np.zeros((len(loadings), len(levels))) for levels in partitions}
    for forms in iter_cell_forms(design, equation, loadings):
        cell_leverages = forms.sum_products()
        for levels, totals in leverages.items():
            levels.add_chunk_sums(totals, cell_leverages, forms.cells)
    return leverages


def _sum_leverages_by_pattern(
    design: FactoredDesign, equation: RegressionEquation, loadings: Array, partitions: Sequence[Levels]
) -> dict[Levels, Array] | None:
    """Return the same as `sum_level_leverages` without forming the dummies, or None if that is slower or loses digits.

    A pattern is a combination of the levels of all categories and effects. Within one, x̃ = c·v, where v is 1 and each
    numeric x less its value at the pattern's representative cell. So Σw·x̃² = Σ cₐ·cᵦ·(Σw·vₐ·vᵦ), a sparse product.
    """
    matrix, layout, stats, size = design.matrix, design.matrix.layout, design.stats, design.stats.variable_count
    pairs = list(combinations_with_replacement(range(size), 2))
    if layout.column_count <= max(MAX_NARROW_COLUMNS, len(pairs)) or not len(stats):
        return None
    pattern_keys = [*(coding.keys for block in layout.blocks for coding in block.codings), *matrix.effects]
    patterns = reduce(
        lambda a, b: a.cross_with(b), (layout.levels[keys] for keys in dict.fromkeys(pattern_keys) if keys)
    )
    if len(patterns) * len(pairs) > len(stats):
        return None
    column_weights, constants = _compute_column_weights(design, equation, loadings)
    points = design.points.select_points(patterns.representative_cell)
    frame = [
        matrix.compute_deviations(points),
        *(layout.compute_column_changes(points, row) for row in np.eye(size)[:-1]),
    ]
    c = [transform_vectors(column_weights, columns[: column_weights.shape[1]], points.fit) for columns in frame]
    if constants is not None:
        c[0] += constants.take(points.fit, axis=1)
    v = [np.ones(len(stats))]
    for j in range(size - 1):
        origin, remainder = patterns.broadcast(points.origin[j]), patterns.broadcast(points.remainder[j])
        v.append((stats.origin[j] - origin) + (stats.remainder[j] - remainder))
    leverages = {levels: np.zeros((len(levels), len(loadings))) for levels in partitions}
    for a, b in pairs:
        moments, products = stats.weight * v[a] * v[b], c[a] * c[b] * (1 if a == b else 2)
        if a and stats.has_variation:
            moments += stats.factor.compute_product_sum(a - 1, b - 1)
        if a == b and (patterns.fit_partition.sum(products * patterns.sum(moments)) > MAX_CANCELLATION).any():
            return None
        for levels, totals in leverages.items():
            totals += coo_array((moments, (levels.code, patterns.code)), (len(levels), len(patterns))) @ products.T
    return {levels: totals.T for levels, totals in leverages.items()}


def sum_squared_row_leverages(
    design: FactoredDesign,
    equation: RegressionEquation,
    loadings: Array,
    row_counts: Array,
    summed: SquaredLeverages | None,
) -> Array:
    """Return Σh² over the rows, by estimate and fit. `summed` has what the pass over the rows summed, if one ran.

    The other sums follow from a cell's statistics. If its mean contributes m to Σw·x̃² and its variation s, its Σh² is
    (m² + 6·m·s + 3·s²) · Σw²/(Σw)². That is exact if s is 0, and else assumes that the variation is normal.
    `row_counts` has each cell's (Σw)²/Σw², which is used without `summed`.
    """
    if (
        summed is not None
        and len(summed.sums) == len(loadings)
        and (np.arange(len(loadings)) == summed.estimate_index.T).all()
    ):
        return design.fits.sum(summed.sums)  # the pass summed every estimate in every cell
    totals = np.zeros((len(loadings), len(design.weight)))
    for forms in iter_cell_forms(design, equation, loadings):
        cells, between = forms.cells, forms.weights[0] * np.square(forms.coefficients[0])
        squares = between * between
        if len(forms.weights) > 1:
            within = forms.sum_products(start=1)
            squares += within * (6 * between + 3 * within)
        if summed is None:
            squares /= row_counts[cells]
        else:
            squares *= summed.weight_concentration[cells]
            form, cell = np.nonzero(summed.estimate_index[:, cells] >= 0)
            squares[summed.estimate_index[:, cells][form, cell], cell] = summed.sums[:, cells][form, cell]
        design.fits.add_chunk_sums(totals, squares, cells)
    return totals


def select_row_forms(
    design: FactoredDesign, equation: RegressionEquation, loadings: Array, form_count: int
) -> tuple[Array, Array]:
    """Return the `form_count` estimates whose x̃ varies most in each cell, for the pass over the rows.

    The results are their indices, by form and cell, with -1 for none; and their coefficients, by form, z and cell.
    """
    indices = np.full((form_count, len(design.stats)), -1)
    coefficients = np.zeros((form_count, design.stats.variable_count, len(design.stats)))
    count = min(form_count, len(loadings))
    for forms in iter_cell_forms(design, equation, loadings) if count and design.stats.has_variation else ():
        selected, by_z = np.arange(count)[:, None], forms.coefficients
        if count < len(loadings):
            selected = np.argpartition(-forms.sum_products(start=1), count, axis=0)[:count]
            by_z = [np.take_along_axis(values, selected, axis=0) for values in by_z]
        indices[:count, forms.cells] = np.where(design.stats.n[forms.cells] > 1, selected, -1)
        for z, values in enumerate(by_z):
            coefficients[:count, z, forms.cells] = values
    return indices, coefficients
