"""The variance of new rows about their mean, and their correlation, estimated from the residuals of the fit's cells.

A row of information I = w·(dμ/dη)²/V(μ) has the variance (φ + α·I)·V(μ)/w. Two rows of one cluster have the covariance
τ·(dμ/dη)₁·(dμ/dη)₂, as from a random intercept. For Newey–West errors the clusters are the times, which are also
autocorrelated. Classical errors have α = τ = 0.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from groupfit.aggregation.prefix_merge import DECAYED_N
from groupfit.config.aggregation_plan import TIME_KEY
from groupfit.estimation.fitted import FitBatch
from groupfit.estimation.inference.sandwich import compute_newey_west_root
from groupfit.estimation.inference.standard_errors import choose_lags
from groupfit.estimation.models.glm import extract_responses
from groupfit.estimation.models.irls import compute_fitted_values
from groupfit.families.family import MIN_VARIANCE
from groupfit.linalg.arrays import Array
from groupfit.linalg.levels import Levels

DISPERSION_ITERATIONS = 3
MAX_AUTOCORRELATION = 0.97  # as in Andrews and Monahan (1992)


class SerialCorrelation(NamedTuple):
    """The autocorrelation of each fit's residuals, summed by time."""

    variance_ratio: Array  # the long-run variance over the variance; at least 1
    truncation_ratio: Array  # the long-run variance over its Newey–West estimate; at least 1
    df: Array

    def compute_inflation(self, fit: Array, time_count: Array) -> Array:
        """Return the factor by which AR(1) errors raise the variance of a sum over `time_count` consecutive times."""
        ratio = self.variance_ratio[fit]
        rho = (ratio - 1) / (ratio + 1)
        return np.asarray(1 + (ratio - 1) * (1 - (1 - rho**time_count) / (time_count * (1 - rho))))


class EffectErrors(NamedTuple):
    """The estimation error of an effect, by level. `own` and `shared` are the standard deviations of its components."""

    own: Array  # independent between the levels
    shared: list[Array]  # by clustering: taken as perfectly correlated between the levels, as in a balanced panel
    # By slope: the mean of x, weighted by the rows' variances, times the level's dispersion. It correlates the effect
    # with the slopes, and is None where the dispersion is constant, which makes it 0.
    x_covariance: Array | None


@dataclass(frozen=True)
class ResidualModel:
    """The parameters of the module's model. Arrays are by fit."""

    dispersion: Array  # φ
    dispersion_slope: Array  # α
    df: Array  # of φ and α
    cluster_variances: list[Array] = field(default_factory=list)  # τ, by clustering
    serial: SerialCorrelation | None = None
    effect_errors: EffectErrors | None = None  # if the model has exactly one effect

    def compute_own_variance(self, fit: Array, weight: Array, variance: Array, derivative: Array) -> Array:
        """Return the part of each row's variance that it shares with no other row. `variance` is V(μ)."""
        squared = derivative * derivative
        net_slope = self.dispersion_slope - sum(self.cluster_variances)
        return np.asarray(np.maximum(self.dispersion.take(fit) * variance / weight + net_slope.take(fit) * squared, 0))


@np.errstate(all="ignore")
def estimate_residual_model(batch: FitBatch) -> ResidualModel:
    """Estimate the parameters that the batch's type of standard errors allows for, by the method of moments."""
    model, solution, covariance = batch.model, batch.predictor.solution, batch.covariance
    design, fits, score_unit = solution.design, solution.cells.fit, model.covariance_type.score_unit
    dispersion, slope = covariance.scale**2, np.zeros(len(fits))
    # Under a half-life, a cell's score Σλ·w·e has the variance φ·Σλ²·w.
    squared_decay = solution.cells.squared_decay_stats
    variance_weight = design.stats.weight if squared_decay is None else squared_decay.weight
    if not score_unit or not len(design.stats):
        cell_variances = fits.broadcast(dispersion) * variance_weight
        effect_errors = _estimate_effect_errors(batch, cell_variances, [], [])
        return ResidualModel(dispersion, slope, covariance.df, effect_errors=effect_errors)

    fitted, weight = compute_fitted_values(design, solution.residual_weights), design.stats.weight
    information = variance_weight / design.stats.totals.get(DECAYED_N, design.stats.n)
    if not model.response_family.is_least_squares:
        dispersion, slope = _estimate_dispersion(batch, fitted, information)
    cell_variances = variance_weight * (fits.broadcast(dispersion) + fits.broadcast(slope) * information)
    scores = weight * ((design.stats.origin[-1] - fitted) + design.stats.remainder[-1])
    partitions = [design.matrix.layout.levels[cluster.keys] for cluster in model.clusters]
    serial = None
    if score_unit == "times":
        partitions = [solution.cells.split_by_keys(TIME_KEY)]
        serial = _estimate_serial_correlation(partitions[0], scores, model.lags)
    taus = [_estimate_cluster_variance(levels, scores, cell_variances, weight, information) for levels in partitions]
    own_variances = np.maximum(cell_variances - fits.broadcast(sum(taus, 0 * slope)) * weight * information, 0)
    effect_errors = _estimate_effect_errors(batch, own_variances, partitions, taus)
    df = batch.statistics["df_resid"] if model.half_life else solution.df
    return ResidualModel(dispersion, slope, df, taus, serial, effect_errors)


def _estimate_dispersion(batch: FitBatch, fitted: Array, information: Array) -> tuple[Array, Array]:
    """Return φ and α of a GLM, from a reweighted regression of the squared Pearson residuals on the information.

    Counts that are a constant multiple of Poisson's variance give α = 0, and negative binomial counts give φ = 1.
    """
    solution = batch.predictor.solution
    cells, fits, responses = solution.cells, solution.cells.fit, extract_responses(solution.cells)
    terms = batch.bind_family(fits.code).evaluate_likelihood(responses.y, fitted + responses.offset)
    chi2 = (cells.stats.factor.d[-1] + responses.weight * terms.residual**2) / np.maximum(terms.variance, MIN_VARIANCE)
    squares = chi2 / cells.stats.n * fits.broadcast(cells.n / solution.df)
    pearson_dispersion = batch.covariance.scale**2
    dispersion = min_dispersion = np.minimum(pearson_dispersion, 1)
    slope = (pearson_dispersion - dispersion) * cells.n / solution.design.weight
    for _ in range(DISPERSION_ITERATIONS):
        weight = cells.stats.n / np.square(fits.broadcast(dispersion) + fits.broadcast(slope) * information)
        moments = [information, information**2, squares, information * squares]
        x, xx, y, xy = (fits.sum(weight * values) / fits.sum(weight) for values in moments)
        slope = np.where(xx - x * x > 1e-9 * xx, np.maximum((xy - x * y) / (xx - x * x), 0), 0)
        dispersion = np.maximum(y - slope * x, min_dispersion)
        slope = np.where(slope > 0, np.maximum((xy - dispersion * x) / xx, 0), 0)
    return dispersion, slope


def _estimate_cluster_variance(
    clusters: Levels, scores: Array, cell_variances: Array, weight: Array, information: Array
) -> Array:
    """Return τ, from the excess of each cluster's squared score over the variance of independent rows.

    It is 0 if each cluster has one row, or if an effect makes the scores of each cluster sum to 0.
    """
    cluster_weight, cluster_count = clusters.sum(weight), clusters.level_counts[clusters.fit]
    excess = np.square(clusters.sum(scores)) * cluster_count / (cluster_count - 1) - clusters.sum(cell_variances)
    pair_weight = cluster_weight**2 - clusters.sum(weight * information)
    numerator, denominator = (clusters.fit_partition.sum(values / cluster_weight) for values in (excess, pair_weight))
    has_pairs = denominator > 1e-9 * clusters.fit_partition.sum(cluster_weight)
    return np.where(has_pairs, np.maximum(numerator / denominator, 0), 0)


def _estimate_serial_correlation(times: Levels, scores: Array, lags: int | None) -> SerialCorrelation:
    """Return the larger long-run variance of Newey–West and of an AR(1) model. The former alone is biased low."""
    sums, fits, time_count = np.nan_to_num(times.sum(scores)), times.fit_partition, times.level_counts
    total_ss, lag_counts = fits.sum(sums * sums), choose_lags(time_count, lags)
    newey_west = np.square(compute_newey_west_root(sums[None], fits, lag_counts)).sum(axis=(0, 1)) / total_ss
    rho = fits.sum(sums * np.roll(sums, 1) * (np.diff(times.fit, prepend=-1) == 0)) / total_ss
    rho = np.clip(np.nan_to_num(rho + (1 + 3 * rho) / time_count), 0, MAX_AUTOCORRELATION)  # Kendall's bias correction
    ratio = np.fmax((1 + rho) / (1 - rho), newey_west)
    df = np.minimum(time_count * (1 - rho * rho) / 2, 1.5 * time_count / (lag_counts + 1))
    return SerialCorrelation(ratio, np.fmax(ratio / newey_west, 1), np.maximum(df, 1))


def _estimate_effect_errors(
    batch: FitBatch, own_variances: Array, partitions: list[Levels], cluster_variances: list[Array]
) -> EffectErrors | None:
    """Return the errors of a single effect, whose estimate in each level is a weighted mean of the level's cells."""
    if len(batch.model.effects) != 1:
        return None
    design = batch.predictor.solution.design
    levels, weight = design.matrix.layout.levels[design.matrix.effects[0]], design.stats.weight
    level_weight, shared = levels.sum(weight), []
    for clusters, tau in zip(partitions, cluster_variances, strict=True):
        pairs = levels.cross_with(clusters)
        shared.append(np.sqrt(tau[levels.fit] * levels.sum(weight * pairs.broadcast(pairs.sum(weight)))) / level_weight)
    x_covariance = None
    if batch.model.covariance_type.score_unit and not batch.model.response_family.is_least_squares:
        x_covariance = np.zeros((design.matrix.layout.column_count - 1, len(levels)))
        for cells, _, deviations in design.iter_chunks():
            levels.add_chunk_sums(x_covariance, own_variances[cells] * deviations[:-1], cells)
        x_covariance /= level_weight
    return EffectErrors(np.sqrt(levels.sum(own_variances)) / level_weight, shared, x_covariance)
