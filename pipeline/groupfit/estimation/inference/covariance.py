"""The covariance of a fit's coefficients, and the standard errors and Wald statistics derived from it."""

from dataclasses import dataclass, field

import numpy as np

from groupfit.estimation.inference.effective_df import ScoreUnits
from groupfit.linalg.arrays import Array
from groupfit.linalg.levels import Levels
from groupfit.linalg.matrices import dot, multiply_matrices, transform_vectors
from groupfit.linalg.qr import WeightedRows, factorize_rows

# Relative to the classical standard error. Scores that cancel by construction leave only rounding error, which would be
# reported as near certainty.
MIN_RELATIVE_SE = 1e-9


@dataclass(frozen=True)
class Covariance:
    """The covariance of the coefficients on the orthonormal regressors, scale² · rootᵀ·root.

    Any other coefficient, combination or prediction is expressed by its loadings on those regressors. Keeping the two
    separate avoids cancellation where x is far from 0.
    """

    scale: Array
    root: Array | None  # None is the identity, as for classical errors
    df: Array  # of the reference distribution in a balanced design; infinite for the normal
    counts: dict[str, Array] = field(default_factory=dict)  # cluster or time counts, by column name in `fits`
    dimensions: list[ScoreUnits] = field(default_factory=list)  # of a sandwich estimator

    def compute_standard_errors(self, loadings: Array) -> Array:
        """Return the standard error of each combination. `loadings` is by combination, regressor and fit."""
        root_loadings = None if self.root is None else multiply_matrices(loadings, self.root.swapaxes(0, 1))
        return _scale_standard_errors(loadings, root_loadings, self.scale)

    def compute_matrix(self, loadings: Array) -> Array:
        """Return the covariance of each pair of combinations. `loadings` is by combination, regressor and fit."""
        factor = self.scale * (loadings if self.root is None else multiply_matrices(loadings, self.root.swapaxes(0, 1)))
        return multiply_matrices(factor, factor.swapaxes(0, 1))

    def compute_point_standard_errors(self, loadings: Array, fit: Array) -> Array:
        """Return the standard error at each point. `loadings` is by regressor and point, and `fit` is by point."""
        root_loadings = None if self.root is None else transform_vectors(self.root, loadings, fit)
        return _scale_standard_errors(loadings, root_loadings, self.scale.take(fit))

    def compute_wald_statistic(self, distances: Array, root_loadings: Array | None, is_active: Array) -> Array:
        """Return θᵀ·(R·Rᵀ)⁻¹·θ / scale², for orthonormal combinations at `distances` θ from their null values.

        R is `root_loadings`, their loadings times rootᵀ. With R·Rᵀ = Uᵀ·diag(d)·U, the statistic is Σ (U⁻ᵀθ)² / d. It
        is NaN where R·Rᵀ is singular, as with fewer clusters than constraints.
        """
        standardized = np.where(is_active, distances, 0) / np.where(self.scale == 0, 1, self.scale)
        if root_loadings is not None and (is_active.sum(axis=0) > root_loadings.shape[1]).all():
            standardized = np.full_like(standardized, np.nan)
        elif root_loadings is not None:
            constraint_count, root_rank, fit_count = root_loadings.shape
            rows = (root_loadings * is_active[:, None]).swapaxes(1, 2).reshape(constraint_count, fit_count * root_rank)
            fit_partition = Levels.from_fit_index(np.arange(fit_count).repeat(root_rank), fit_count)
            d, u = factorize_rows(
                [WeightedRows(np.ones(fit_count * root_rank), rows, fit_partition)], constraint_count, fit_count
            )
            for j in range(1, constraint_count):  # forward substitution
                standardized[j] -= dot(u[:j, j], standardized[:j])
            is_nonsingular = d > MIN_RELATIVE_SE**2 * np.maximum(1, dot(root_loadings, root_loadings))
            standardized = np.where(is_active, standardized / np.sqrt(np.where(is_nonsingular, d, np.nan)), 0)
        return np.where(self.scale == 0, np.inf, dot(standardized, standardized))


def _scale_standard_errors(loadings: Array, root_loadings: Array | None, scale: Array) -> Array:
    """Return scale times the norm of the loadings: 0 in a perfect fit, and NaN where the scores cancel."""
    classical_norm = np.sqrt(dot(loadings, loadings))
    if root_loadings is None:
        return np.asarray(scale * classical_norm)
    sandwich_norm = np.sqrt(dot(root_loadings, root_loadings))
    return np.where((sandwich_norm > MIN_RELATIVE_SE * classical_norm) | (scale == 0), scale * sandwich_norm, np.nan)
