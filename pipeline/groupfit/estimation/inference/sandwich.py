"""The meat of each sandwich estimator, as a pure function of the scores.

A covariance is bread · meat · bread, with bread = (XᵀWX)⁻¹ = L·Lᵀ. Scores refer to the orthonormal regressors X·L,
whose bread is the identity, so the covariance of the coefficients is L · meat · Lᵀ.

Each meat is returned as a root R with meat = Rᵀ·R. A variance is then a sum of squares, free of cancellation.
"""

from collections.abc import Iterable

import numpy as np

from groupfit.aggregation.cells import expand_ranges
from groupfit.aggregation.merge import index_within_runs
from groupfit.aggregation.residual_moments import FULL_LEVERAGE
from groupfit.linalg.arrays import Array
from groupfit.linalg.levels import Levels
from groupfit.linalg.matrices import MAX_NARROW_COLUMNS, move_fits_first, move_fits_last
from groupfit.linalg.qr import WeightedRows, factorize_rows

EIGENVALUE_TOLERANCE = 1e-13  # relative to the trace of both one-way meats; smaller eigenvalues are rounding error


def compute_meat_root(scores: Iterable[WeightedRows], score_size: int, fit_count: int) -> Array:
    """Return a root of Σ weight · s·sᵀ over the score vectors s."""
    d, u = factorize_rows(scores, score_size, fit_count)
    return np.asarray(np.sqrt(d)[:, None] * u)


def compute_cluster_root(scores: Array, fits: Levels) -> Array:
    """Return a root of Σ s·sᵀ over the cluster scores (Liang and Zeger 1986).

    With fewer clusters than regressors, the scores themselves are the root.
    """
    cluster_index = index_within_runs(np.diff(fits.code, prepend=-1) > 0)
    if len(scores) > MAX_NARROW_COLUMNS and (max_cluster_count := cluster_index.max(initial=0) + 1) < len(scores):
        root = np.zeros((len(fits), max_cluster_count, len(scores)))
        root[fits.code, cluster_index] = scores.T
        return move_fits_last(root)
    return compute_meat_root([WeightedRows(np.ones(len(fits.code)), scores, fits)], len(scores), len(fits))


def compute_newey_west_root(scores: Array, fits: Levels, lags: Array) -> Array:
    """Return a root of Σ (1 − |i − j| / (lags + 1)) · sᵢ·sⱼᵀ over the pairs of times at most `lags` apart.

    The Bartlett weight is the fraction of the windows of lags + 1 times around i that also contain j. The sum therefore
    equals Σ m·mᵀ / (lags + 1) over the moving sums m, at a cost independent of `lags`.
    """
    return np.asarray(compute_cluster_root(*compute_moving_sums(scores, fits, lags)) / np.sqrt(lags + 1))


def compute_moving_sums(scores: Array, fits: Levels, lags: Array) -> tuple[Array, Levels]:
    """Return the sums of `scores` in each window of lags + 1 times that overlaps a fit, and the windows' fits."""
    time_counts = np.bincount(fits.code, minlength=len(fits))
    # longer windows hold all the scores, which sum to 0
    effective_lags = np.minimum(lags, np.maximum(time_counts - 1, 0))
    fit, last = expand_ranges(np.zeros_like(time_counts), time_counts + effective_lags)
    first = (np.cumsum(time_counts) - time_counts)[fit]
    start, stop = first + np.maximum(last - effective_lags[fit], 0), first + np.minimum(last + 1, time_counts[fit])
    prefix_sums = np.zeros((len(scores), len(fits.code) + 1))
    # Non-finite scores of one fit must not propagate to the next.
    np.cumsum(np.nan_to_num(scores, posinf=0, neginf=0), axis=1, out=prefix_sums[:, 1:])
    moving_sums = prefix_sums.take(stop, axis=1) - prefix_sums.take(start, axis=1)
    return moving_sums, Levels.from_fit_index(fit, len(fits))


def adjust_for_leverage(squares: Array, leverage: Array, exponent: float) -> Array:
    """Divide squared scores by (1 − h)^(2·exponent): ½ gives HC2, and 1 gives HC3 (MacKinnon and White 1985)."""
    return np.asarray(np.where(leverage < FULL_LEVERAGE, squares / (1 - leverage) ** (2 * exponent), np.nan))


def compute_two_way_root(first: Array, second: Array, both: Array, loadings: Array) -> Array:
    """Return a root of the two one-way meats minus the meat of their intersection (Cameron, Gelbach and Miller 2011).

    The difference can be indefinite. As in fixest, negative eigenvalues of the covariance L · meat · Lᵀ are set to 0.
    """
    root = np.full(loadings.shape, np.nan)
    finite_fits = np.flatnonzero(np.isfinite(np.concatenate([first, second, both, loadings])).all(axis=(0, 1)))
    a, b, c = (
        matrix.mT @ matrix
        for matrix in (move_fits_first(one_way_root[..., finite_fits]) for one_way_root in (first, second, both))
    )
    meat, floor = a + b - c, EIGENVALUE_TOLERANCE * np.trace(a + b, axis1=1, axis2=2)[:, None]
    values, vectors = np.linalg.eigh(meat)
    # The covariance has a negative eigenvalue exactly when the meat has one.
    if (is_indefinite := (values < -floor).any(axis=1)).any():
        clipped = _clip_negative_eigenvalues(
            meat[is_indefinite], move_fits_first(loadings[..., finite_fits[is_indefinite]])
        )
        values[is_indefinite], vectors[is_indefinite] = np.linalg.eigh(clipped)
    root[..., finite_fits] = move_fits_last(np.sqrt(np.where(values > floor, values, 0))[..., None] * vectors.mT)
    return root


def _clip_negative_eigenvalues(meat: Array, loadings: Array) -> Array:
    """Return meat + L⁻¹·(|λ|·v·vᵀ)·L⁻ᵀ over the negative eigenpairs (λ, v) of the covariance. Axis 0 is the fit."""
    loadings = loadings / np.abs(loadings).max(axis=(1, 2), keepdims=True)
    # A dropped term has a zero row, and there is a matching zero column. Pairing them makes L invertible.
    rows, columns = (np.nonzero(~loadings.any(axis=axis)) for axis in (2, 1))
    loadings[*rows, columns[1]] = 1
    values, vectors = np.linalg.eigh(loadings @ meat @ loadings.mT)
    correction = np.linalg.solve(loadings, vectors * np.sqrt(np.maximum(-values, 0))[:, None, :])
    return np.asarray(meat + correction @ correction.mT)
