"""Maximum likelihood for the negative binomial's α = 1/θ, alternating with the coefficients as in MASS's glm.nb."""

import numpy as np
import polars as pl
lazy from scipy import special

from groupfit.aggregation.cells import Cells
from groupfit.estimation.models.objectives import CellResponses, Objective
from groupfit.families.family import Family
from groupfit.linalg.arrays import EPSILON, Array

TOLERANCE = 1e-7  # on the change in η, and on the relative change in α. The alternation converges only linearly
MAX_NEWTON_STEPS = 4  # on α, for each step on the coefficients
MAX_INITIAL_ALPHA = 30
# In α·max(y). Below the first, the slope of the likelihood at 0 decides whether α is 0. The second is rounding error.
NEAR_POISSON, MIN_EXCESS_VARIANCE = 0.05, 1e-7
MIN_SERIES_ARGUMENT = 30


def _compute_digamma_remainder(x: Array) -> Array:
    """Return h(x) = ln x − ψ(x) and h′(x), from the asymptotic series where that difference would cancel."""
    r = 1 / (x * x)
    value = 0.5 / x + r * (1 / 12 - r * (1 / 120 - r * (1 / 252 - r / 240)))
    derivative = -r * (0.5 + (1 / 6 - r * (1 / 30 - r * (1 / 42 - r / 30))) / x)
    small = np.flatnonzero(x < MIN_SERIES_ARGUMENT)
    value[small] = np.log(x[small]) - special.digamma(x[small])
    derivative[small] = 1 / x[small] - special.zeta(2, x[small])
    return np.array([value, derivative])


class NegativeBinomialObjective(Objective):
    """The negative binomial likelihood. The parameter is α, which is 0 for Poisson's variance."""

    max_steps = 300

    def __init__(self, family: Family, cells: Cells, responses: CellResponses, parameter: Array) -> None:
        super().__init__(family, cells, responses, parameter)
        self.step_tolerance, self._max_y = TOLERANCE, cells.fit.max(responses.y)
        # The gamma functions are evaluated once for each distinct y of a fit.
        values = pl.Series(responses.y)
        integers = values.cast(pl.Int64, strict=False)
        levels = cells.fit.split_by_column(integers if integers.eq_missing(values).all() else values)
        self._value_fits, self._values = levels.fit_partition, responses.y[levels.representative_cell]
        self._value_weights = levels.sum(responses.weight)

    def update_parameter(self, eta: Array) -> Array:
        """Take safeguarded Newton steps on α ≥ 0, and return the mask of fits in which it has converged.

        The first α is MASS's moment estimate, which is too large. Starting at 0 could miss the maximum, since one large
        count that is fitted exactly makes 0 a local maximum.
        """
        (y, weight, _), fits, mean = self._responses, self._fits, np.exp(eta)
        residual, alpha = y - mean, self.parameter
        if np.isnan(alpha).any():
            moment = fits.sum(weight * np.square(np.where(y > 0, residual / mean, 1))) / fits.sum(weight)
            alpha = np.where(np.isnan(alpha), np.minimum(moment, MAX_INITIAL_ALPHA), alpha)
        # Fisher's step from α = 0.
        first_step = fits.sum(weight * (residual * residual - y)) / fits.sum(weight * mean * mean)
        alpha = np.where(alpha == 0, np.maximum(first_step, 0), alpha)
        for _ in range(MAX_NEWTON_STEPS):
            ratio = self._compute_newton_ratio(1 / alpha, mean, residual)
            alpha = alpha * ratio
            is_poisson = alpha * self._max_y < np.where(first_step > 0, MIN_EXCESS_VARIANCE, NEAR_POISSON)
            alpha[is_poisson] = 0
            if (is_poisson | (np.abs(ratio - 1) < 0.01)).all():
                break
        change, self.parameter = np.abs(alpha - self.parameter), alpha
        return np.asarray(change <= TOLERANCE * (alpha + 1 / self._max_y))

    def _compute_newton_ratio(self, theta: Array, mean: Array, residual: Array) -> Array:
        """Return the factor by which a Newton step changes α, limited to [1/3, 2].

        With u = (y − μ)/(θ + μ), a row has ∂ℓ/∂θ = h(θ) − h(θ + y) + ln(1 + u) − u, which is accurate for a large θ.
        """
        (y, weight, _), fits, value_fits = self._responses, self._fits, self._value_fits
        differences = value_fits.broadcast(_compute_digamma_remainder(theta))
        differences = differences - _compute_digamma_remainder(value_fits.broadcast(theta) + self._values)
        gradient, hessian = value_fits.sum(self._value_weights * differences)
        cell_theta = fits.broadcast(theta)
        u = np.maximum(residual / (cell_theta + mean), EPSILON - 1)
        gradient += fits.dot(weight, np.log1p(u) - u)
        hessian += fits.dot(weight, u * u / (cell_theta + y))
        curvature = theta * hessian + 2 * gradient  # ∂²ℓ/∂α² / θ³
        return np.asarray(
            np.clip(np.where(curvature < 0, 1 + gradient / curvature, np.where(gradient < 0, np.inf, 0)), 1 / 3, 2)
        )
