"""The variances and the intervals of totals of predictions."""

from collections.abc import Mapping
from statistics import NormalDist

import numpy as np
from scipy.special import betaincinv, gammaincinv

from groupfit.config.model import Model
from groupfit.estimation.inference.distributions import StudentT
from groupfit.linalg.arrays import Array
from groupfit.linalg.matrices import dot
from groupfit.prediction.intervals import BlockScorer
from groupfit.prediction.total_sums import unpack_slopes

VARIANCE_COLUMNS = ("mean_variance", "mean_uncertainty", "prediction_variance", "prediction_uncertainty")
MIN_RELATIVE_VARIANCE = 1e-18  # of the slopes to the effects; less is the rounding error of x that sum to their mean

type Component = tuple[Array, Array]  # a variance and its df


@np.errstate(all="ignore")
def compute_variances(scorer: BlockScorer, fit: Array, sums: Mapping[str, Array]) -> tuple[Array, ...]:
    """Return VARIANCE_COLUMNS for each fit's part of a total. `sums` has the columns of total_sums.py, or zeros.

    The error of the expected total is that of the coefficients and of an effect. The new rows add their own variance
    and that of their clusters. An uncertainty is variance² / df, which adds over fits (Welch and Satterthwaite).
    """
    batch, residuals = scorer.batch, scorer.residual_model
    own_df, cluster_df = residuals.df.take(fit), batch.covariance.df.take(fit)
    cluster_df = np.where(np.isinf(cluster_df), own_df, cluster_df)
    clusterings = range(len(residuals.cluster_variances))
    zeros = np.zeros(len(fit))
    inflation = long_run_inflation = truncation = np.ones(len(fit))
    if serial := residuals.serial:
        time_count = np.where(sums["clusters0_count"] > 0, sums["clusters0_count"], np.maximum(sums["n"], 1))
        inflation, long_run_inflation = serial.compute_inflation(fit, time_count), serial.variance_ratio.take(fit)
        truncation, own_df, cluster_df = serial.truncation_ratio.take(fit), serial.df.take(fit), serial.df.take(fit)
    effects = [
        (long_run_inflation * sums["levels_squares"], own_df),
        (long_run_inflation * sum((sums[f"effect{index}"] ** 2 for index in clusterings), zeros), cluster_df),
    ]
    noise = [
        (inflation * np.where(sums["unclustered"] > 0, np.nan, sums["own_variance"]), own_df),
        (inflation * sum((sums[f"clusters{index}_squares"] for index in clusterings), zeros), cluster_df),
    ]
    variance, df = _compute_coefficient_variance(scorer, fit, sums)
    return (
        *_add_components([(variance, df), *effects]),
        *_add_components([(truncation * variance, df), *effects, *noise]),
    )


def _compute_coefficient_variance(scorer: BlockScorer, fit: Array, sums: Mapping[str, Array]) -> Component:
    """Return aᵀVa, where a is the gradient of the total by the intercept and the slopes, and V is their covariance.

    It includes twice the covariance of the slopes' error with that of an effect, and so can be negative.
    """
    batch, solution = scorer.batch, scorer.batch.predictor.solution
    if len(batch.model.effects) > 1:
        return np.full(len(fit), np.nan), np.full(len(fit), np.nan)
    is_present = solution.design.matrix.layout.compute_presence_mask()[solution.slope_columns].take(fit, axis=1)
    loadings = solution.compute_gradient_loadings(sums["gradient"], unpack_slopes("x", sums, is_present), fit)
    classical_variance = dot(loadings, loadings) * batch.covariance.scale.take(fit) ** 2
    if (is_negligible := classical_variance <= MIN_RELATIVE_VARIANCE * sums["levels_squares"]).all():
        return np.zeros(len(fit)), np.ones(len(fit))
    variance = np.square(batch.covariance.compute_point_standard_errors(loadings, fit))
    if "effect_x0" in sums:
        covariance = dot(loadings, solution.compute_slope_loadings(unpack_slopes("effect_x", sums, is_present), fit))
        max_covariance = np.sqrt(variance * sums["levels_squares"])
        variance += 2 * np.clip(covariance, -max_covariance, max_covariance)
    return np.where(is_negligible, 0, variance), np.where(is_negligible, 1, batch.compute_point_df(loadings, fit))


def _add_components(components: list[Component]) -> tuple[Array, Array]:
    """Return the sum of one fit's variances, and its uncertainty. They share residuals, so their errors add."""
    variances, dfs = map(np.array, zip(*components, strict=True))
    errors = np.where(variances == 0, 0, np.abs(variances) / np.sqrt(dfs)).sum(axis=0)
    return np.where(np.isnan(errors), np.nan, variances.sum(axis=0)), errors * errors


@np.errstate(all="ignore")
def compute_margin(variance: Array, uncertainty: Array, confidence: float) -> Array:
    """Return t·√variance, with variance² / uncertainty degrees of freedom."""
    df = np.where(uncertainty > 0, variance * variance / uncertainty, np.inf)
    # Rounding makes the totals of equal fits share one quantile.
    return np.asarray(StudentT(df.round(6)).compute_critical_value(confidence) * np.sqrt(variance))


@np.errstate(all="ignore")
def compute_mean_interval(model: Model, total: Array, size: Array, margin: Array) -> tuple[Array, Array]:
    """Return the interval of the expected total of `size` observations. It is symmetric in the link of their mean."""
    link = model.response_family.link
    if link.is_identity:
        return total - margin, total + margin
    eta = link.compute_eta(total / size)
    eta_margin = margin / (size * link.compute_residual_and_derivative(eta, eta)[1])
    return size * link.compute_mean(eta - eta_margin), size * link.compute_mean(eta + eta_margin)


@np.errstate(all="ignore")
def compute_prediction_interval(model: Model, total: Array, size: Array, margin: Array) -> tuple[Array, Array]:
    """Return the interval of the total of `size` new observations, whose symmetric interval would be ± `margin`.

    A GLM's total is skewed and bounded, so its bounds are quantiles of the gamma distribution with that mean and
    variance, or for successes of the beta distribution. Those of a count are widened by one step, for continuity.
    """
    family, tail = model.response_family, (1 - model.confidence) / 2
    if family.link.is_identity:
        return total - margin, total + margin
    variance = np.square(margin / NormalDist().inv_cdf(tail))
    if family.is_binary:
        rate = total / size
        concentration = np.maximum(total * (size - total) / variance - 1, 1e-3)
        low, high = (size * betaincinv(rate * concentration, (1 - rate) * concentration, p) for p in (tail, 1 - tail))
    else:
        low, high = (variance / total * gammaincinv(total * total / variance, p) for p in (tail, 1 - tail))
    # The step of a count is 1. A response on a finer scale has a variance below its mean.
    step = 0 if family.has_estimated_dispersion else 1 if family.is_binary else np.minimum(variance / total, 1)
    return np.maximum(low - step, 0), np.minimum(high + step, size if family.is_binary else np.inf)
