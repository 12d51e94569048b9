"""The standard error and the test of the mean error of held-out rows."""

from typing import NamedTuple

import numpy as np

from groupfit.aggregation.cells import Cells
from groupfit.aggregation.merge import index_within_runs
from groupfit.config.aggregation_plan import TIME_KEY
from groupfit.config.model import Model
from groupfit.estimation.inference.covariance import Covariance
from groupfit.estimation.inference.distributions import StudentT
from groupfit.estimation.models.ols import Solution
from groupfit.linalg.arrays import Array
from groupfit.linalg.levels import Levels
from groupfit.linalg.matrices import dot, transform_vectors

TIME_BLOCK_COUNT = 6  # for Newey–West errors, this many consecutive blocks of held-out times count as independent


class CellErrors(NamedTuple):
    """The prediction errors of held-out cells. Every array is by cell, on its last axis."""

    mean: Array  # ē
    centered_ss: Array  # Σw·(e − ē)²
    variance: Array  # V(μ)
    derivative: Array  # dμ/dη
    x: Array  # by slope: the deviation from the fit's center
    level: Array  # of the first effect, or else the fit


def compute_bias_inference(
    model: Model, solution: Solution, covariance: Covariance, cells: Cells, errors: CellErrors, bias: Array
) -> tuple[Array, Array]:
    """Return the standard error and the two-sided p-value of `bias`, the weighted mean error of `cells`.

    With a = Σw·(dμ/dη)·x and W = Σw, the variance of W·bias is aᵀVa + φ·Σw·V(μ), where V is the fit's covariance and φ
    its dispersion. An effect adds φ·Σ a²/(the level's weight) over its levels. Unless the errors are classical, the
    terms in φ are scaled up to the variance that the held-out errors show, with Satterthwaite's degrees of freedom.
    """
    design, fits = solution.design, cells.fit
    score_unit = model.covariance_type.score_unit
    # Several effects would need the inverse of their cross products. Without an intercept, the sums don't give Σw²·e².
    lacks_moments = model.weights and model.response_family.is_least_squares and not design.has_intercept
    if len(model.effects) > 1 or (score_unit == "rows" and lacks_moments) or not len(cells.stats):
        return np.full(len(bias), np.nan), np.full(len(bias), np.nan)
    dispersion, gradient_weight = covariance.scale**2, cells.stats.weight * errors.derivative
    noise = dispersion * solution.relative_noise * fits.sum(cells.stats.weight * errors.variance)
    estimation = dispersion * _compute_coefficient_variance(solution, covariance, fits, gradient_weight, errors.x)
    effect = np.zeros(len(bias))
    if model.effects:
        levels = design.matrix.layout.levels[design.matrix.effects[0]]
        level_gradient = np.bincount(errors.level, gradient_weight, len(levels))
        effect = dispersion * levels.fit_partition.sum(level_gradient**2 / levels.sum(design.stats.weight))
    variance, df = estimation + noise + effect, covariance.df
    if score_unit:
        observed, observed_df = _estimate_observed_variance(model, cells, errors, bias)
        if score_unit != "clusters" and design.has_intercept and covariance.root is not None:
            # The intercept's sandwich measures how much the fit's own rows exceed the classical variance.
            design_effect = np.maximum(1, np.square(covariance.root[:, 0]).sum(axis=0))
            noise = noise * design_effect
            if model.weights:  # the held-out weights may be less equal than the fit's
                df = np.minimum(df, np.maximum(fits.sum(cells.stats.n) / design_effect - 1, 1))
        # Clusters that hold whole levels also show the estimation error of those levels.
        inflation = observed / (noise + effect * model.has_effect_within_cluster) - 1
        if score_unit != "clusters":  # one row shows no variance, so the fit's is used
            inflation = np.where(observed_df > 0, inflation, 0)
        excess = np.maximum(inflation, 0) * (noise + effect)
        variance = estimation + noise + effect + excess
        uncertain = np.where(excess > 0, (excess + noise + effect) / variance, 0)
        df = np.minimum(df, np.where(uncertain > 0, observed_df / uncertain**2, np.inf))
    is_defined = solution.has_estimates & (df > 0) & ((variance > 0) | model.response_family.is_least_squares)
    se = np.where(is_defined, np.sqrt(variance) / fits.sum(cells.stats.weight), np.nan)
    return se, StudentT(df).compute_p_value(np.where(se > 0, bias / se, np.nan))


def _compute_coefficient_variance(
    solution: Solution, covariance: Covariance, fits: Levels, gradient_weight: Array, x: Array
) -> Array:
    """Return aᵀVa / φ for the intercept and the slopes, where a = Σ gradient_weight·x."""
    fit = np.arange(len(fits))
    gradient = np.array([fits.sum(gradient_weight * column) for column in x]).reshape(len(x), len(fit))
    loadings = solution.compute_gradient_loadings(fits.sum(gradient_weight), gradient, fit)
    classical = dot(loadings, loadings)
    if covariance.root is None:
        return classical
    projected = transform_vectors(covariance.root, loadings, fit)
    # A sandwich is too small where few rows determine a coefficient. Under a half-life it is exact.
    return np.maximum(dot(projected, projected), classical * bool(covariance.dimensions))


def _estimate_observed_variance(model: Model, cells: Cells, errors: CellErrors, bias: Array) -> tuple[Array, Array]:
    """Return the variance of Σw·e from the spread of the held-out rows, clusters or time blocks, and its df."""
    fits, stats = cells.fit, cells.stats
    deviation = errors.mean - fits.broadcast(bias)
    if model.covariance_type.score_unit == "rows":
        row_weight, df = stats.weight / stats.n, fits.sum(stats.n) - 1
        return fits.sum(row_weight * (errors.centered_ss + stats.weight * deviation**2)) * (df + 1) / df, df
    partitions = [cells.split_by_keys(*cluster.keys) for cluster in model.clusters] or [_split_into_time_blocks(cells)]
    variances, dfs = [], []
    for clusters in partitions:
        share = clusters.sum(stats.weight) / fits.sum(stats.weight)[clusters.fit]
        # A large cluster pulls the mean toward itself, which dividing by 1 − share undoes (as in CR2).
        squares = clusters.sum(stats.weight * deviation) ** 2 / (1 - share)
        variances.append(np.where(clusters.level_counts > 1, clusters.fit_partition.sum(squares), np.nan))
        dfs.append(1 / clusters.fit_partition.sum(share**2) - 1)
    return np.sum(variances, axis=0), np.min(dfs, axis=0)


def _split_into_time_blocks(cells: Cells) -> Levels:
    """Return up to TIME_BLOCK_COUNT blocks of consecutive times in each fit."""
    times = cells.split_by_keys(TIME_KEY)
    block = index_within_runs(np.diff(times.fit, prepend=-1) > 0) * TIME_BLOCK_COUNT // times.level_counts[times.fit]
    return cells.fit.split_by_rank(times.broadcast(block), TIME_BLOCK_COUNT)
