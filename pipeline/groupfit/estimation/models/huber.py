"""Huber's M-estimator as in MASS's rlm: its objective, and the least-squares problem that gives its covariance."""

from typing import NamedTuple

import numpy as np
import polars as pl

from groupfit.aggregation.cells import Cells
from groupfit.estimation.models.objectives import MAX_WORKING_RESIDUAL, CellResponses, Objective
from groupfit.families.family import Family
from groupfit.linalg.arrays import Array
from groupfit.linalg.levels import Levels
from groupfit.linalg.matrices import dot

HUBER_K = 1.345
NORMAL_MAD = 0.6745  # rounded as in MASS
TOLERANCE = 1e-8  # on the change in η, relative to the scale
# Relative to the largest fitted value: its rounding error, and the scale that counts as 0.
ETA_ROUNDING, MIN_RELATIVE_SCALE = 4e-15, 1e-12
MIN_MAGNITUDE = 1e-280
# A working residual is at most this multiple of the threshold or of the last step, so that a y of 1e37 costs no digits.
MAX_RESIDUAL_MULTIPLE = 1e4
MAX_REPEATED_ROWS_PER_CELL = 4
MAX_RELATIVE_SE = MAX_WORKING_RESIDUAL**0.5 / 20  # of a sandwich to the bread alone. A singular Hessian gives the root


def compute_medians(values: Array, counts: Array, fits: Levels) -> Array:
    """Return each fit's median of the cells' `values`, each repeated `counts` times. It is NaN without cells."""
    medians, fit = np.full(len(fits), np.nan), fits.code
    if (row_count := counts.sum(dtype=float)) <= MAX_REPEATED_ROWS_PER_CELL * len(values):  # selection beats sorting
        if row_count > len(values):
            values, fit = values.repeat(counts), fit.repeat(counts)
        by_fit = pl.DataFrame({"fit": fit, "value": values}).set_sorted("fit").group_by("fit").median()
        medians[by_fit["fit"].to_numpy()] = by_fit["value"].to_numpy()
        return medians
    order, present = np.lexsort((values, fit)), np.unique(fit)
    ranks = np.concatenate([[0], np.cumsum(counts[order])])
    start, stop = (ranks[np.searchsorted(fit, present, side)] for side in ("left", "right"))
    middle_ranks = start + np.array([stop - start - 1, stop - start]) // 2
    medians[present] = values[order[np.searchsorted(ranks, middle_ranks, "right") - 1]].mean(axis=0)
    return medians


class HuberTerms(NamedTuple):
    """The working problem at the minimum, and the sums that its covariance needs."""

    score: Array  # by cell: the clipped residual over the share of rows that are not clipped
    information: Array  # by cell; its mean is 1
    score_ss: Array  # by fit: Σw·score², or NaN if the scale is 0
    downweighted_count: Array  # by fit
    scale: Array  # by fit


class HuberObjective(Objective):
    """Huber's loss of the residuals r·√w/s. The parameter is the scale s = median(|r|·√w)/0.6745.

    A step has the weights min(1, k·s/(|r|·√w)), and so never raises the loss. If over half of the residuals vanish, s
    is kept just above rounding error, which gives the limit of the estimates: those of least absolute deviations.
    """

    max_steps = 1000

    def __init__(self, family: Family, cells: Cells, responses: CellResponses, parameter: Array) -> None:
        super().__init__(family, cells, responses, parameter)
        self.max_unchecked_step, self._counts, fits = np.inf, cells.stats.n, cells.fit
        self._root_weight = np.sqrt(responses.weight / self._counts)
        self._typical_root_weight = np.exp(fits.sum(np.log(self._root_weight)) / fits.sum(np.ones(len(fits.code))))
        # Where the fitted values tend to 0, the smallest nonzero |y| gives the magnitude.
        min_y = 1 / fits.max(np.where(responses.y == 0, 0, 1 / np.abs(responses.y)))
        self._min_magnitude = np.where(np.isfinite(min_y), min_y, MIN_MAGNITUDE)
        self._eta: Array | None = None
        self._has_zero_scale, self._max_residual = np.zeros(len(fits), bool), np.zeros(len(fits))

    def update_parameter(self, eta: Array) -> Array:
        """Set the scale and the step limits at `eta`. Return an all-true mask: the scale converges with η."""
        fits, unit = self._fits, self._typical_root_weight
        scale = compute_medians(np.abs(self._responses.y - eta) * self._root_weight, self._counts, fits) / NORMAL_MAD
        magnitude = np.maximum(fits.max(np.abs(eta)), self._min_magnitude)
        min_scale = MIN_RELATIVE_SCALE * magnitude * unit
        self._has_zero_scale, self.parameter = scale <= min_scale, np.maximum(scale, min_scale)
        self.step_tolerance = np.maximum(TOLERANCE * self.parameter / unit, ETA_ROUNDING * magnitude)
        last_step = 0 if self._eta is None else fits.max(np.abs(eta - self._eta))
        self._eta, self._max_residual = eta, MAX_RESIDUAL_MULTIPLE * np.maximum(self.parameter / unit, last_step)
        return super().update_parameter(eta)

    def compute_derivatives(self, eta: Array) -> tuple[Array, Array]:
        """Return each cell's clipped residual and Huber weight. Before the first scale, this is least squares."""
        residual = self._responses.y - eta
        if self._eta is None:
            return residual, np.ones(len(eta))
        threshold = self._compute_thresholds()
        distance = np.minimum(np.abs(residual), self._fits.broadcast(self._max_residual))
        return np.clip(residual, -threshold, threshold), threshold / np.maximum(distance, threshold)

    def compute_final_terms(self, eta: Array, has_sandwich: bool) -> HuberTerms:
        """Return the working problem whose solution is `eta`, and whose XᵀWX is the bread of the covariance.

        A sandwich has the Hessian, which omits the downweighted rows. Classical errors have its expectation.
        """
        self.update_parameter(eta)
        fits, residual, threshold = self._fits, self._responses.y - eta, self._compute_thresholds()
        is_downweighted = np.abs(residual) > threshold
        downweighted_count = fits.sum(self._counts * is_downweighted)
        share = 1 - downweighted_count / fits.sum(self._counts)
        score, information = np.clip(residual, -threshold, threshold) / fits.broadcast(share), np.ones(len(eta))
        if has_sandwich:
            is_flat = is_downweighted & ~fits.broadcast(self._has_zero_scale)
            information = np.where(is_flat, 1 / MAX_WORKING_RESIDUAL, 1) / fits.broadcast(share)
        score_ss = np.where(self._has_zero_scale, np.nan, fits.sum(self._responses.weight * score * score))
        scale = np.where(self._has_zero_scale, 0, self.parameter)
        return HuberTerms(score, information, score_ss, downweighted_count, scale)

    def _compute_thresholds(self) -> Array:
        """Return the residual beyond which each cell is downweighted."""
        return np.asarray(self._fits.broadcast(HUBER_K * self.parameter) / self._root_weight)


def find_flat_terms(standard_errors: Array, loadings: Array, scale: Array) -> Array:
    """Return, by term and fit, whether only downweighted rows determine the term, so that its Hessian is singular."""
    return np.asarray(standard_errors > MAX_RELATIVE_SE * scale * np.sqrt(dot(loadings, loadings)))


def compute_small_sample_factor(n: Array, parameter_count: Array, downweighted_count: Array) -> Array:
    """Return Huber's κ = 1 + K·var(ψ′)/(n·mean(ψ′)²), the factor on classical standard errors."""
    return np.asarray(1 + parameter_count * downweighted_count / ((n - 1) * (n - downweighted_count)))
