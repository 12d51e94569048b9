"""One estimator per covariance type: the scores that it sums, its small-sample factor and its degrees of freedom.

A meat is stored as a root R with meat = Rᵀ·R, so R is multiplied by the square root of each factor.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from groupfit.config.aggregation_plan import TIME_KEY
from groupfit.config.covariance_types import DEFAULT_LAGS_SQL
from groupfit.config.model import Model
from groupfit.estimation.design_matrix.matrix import FactoredDesign
from groupfit.estimation.fixed_effects.absorption import find_non_singleton_cells
from groupfit.estimation.inference import sandwich
from groupfit.estimation.inference.covariance import Covariance
from groupfit.estimation.inference.decay import compute_decay_counts
from groupfit.estimation.inference.effective_df import ScoreUnits
from groupfit.estimation.inference.scores import iter_row_scores, sum_scores_by_level
from groupfit.estimation.models.ols import RegressionEquation, Solution
from groupfit.linalg.arrays import Array
from groupfit.linalg.levels import Levels
from groupfit.linalg.matrices import dot
from groupfit.linalg.qr import Factor


@dataclass(frozen=True)
class EstimationSample:
    """The inputs for estimating the covariance of one equation.

    A singleton, a row that is alone in a level of a fixed effect, is fitted exactly and carries no information. As in
    fixest, singletons count toward none of n, G and K.
    """

    model: Model
    solution: Solution
    equation: RegressionEquation
    moments: Factor | None = None  # for hc0 to hc3: of the residuals in units of sigma
    loadings: Array | None = None  # for two-way clustering, of the equation's coefficients

    @property
    def df(self) -> Array:
        df = self.solution.df + self.solution.rank - self.equation.rank
        return np.asarray(np.where(df > 0, df, np.nan))

    @cached_property
    def sigma(self) -> Array:
        """The root of the estimated dispersion: SSE / df, or Pearson's χ² / df in a GLM."""
        chi2 = self.solution.pearson_chi2
        return np.asarray(np.sqrt((self.equation.sse if chi2 is None else chi2) / self.df))

    @property
    def standardized_equation(self) -> RegressionEquation:
        """The equation with its residual in units of sigma, so that its square can't overflow or underflow."""
        return self.equation._replace(
            residual_weights=np.where(self.sigma > 0, self.equation.residual_weights / self.sigma, 0)
        )

    def get_levels(self, keys: tuple[str, ...]) -> Levels:
        return self.solution.design.matrix.layout.levels[keys]

    @cached_property
    def non_singleton_cells(self) -> Array | None:
        """The indices of the cells left after removing singletons, or None if there are no singletons."""
        effects = [self.get_levels(effect.keys) for effect in self.model.effects]
        is_retained = find_non_singleton_cells(effects, self.solution.cells.stats.n)
        return None if is_retained is None else np.flatnonzero(is_retained)

    def drop_singletons(self, levels: Levels) -> Levels:
        """Return `levels` restricted to the non-singleton cells."""
        return levels if self.non_singleton_cells is None else levels.select_cells(self.non_singleton_cells)

    @property
    def n(self) -> Array:
        cells = self.solution.cells
        if self.non_singleton_cells is None:
            return cells.n
        return np.bincount(
            cells.fit.code[self.non_singleton_cells], cells.stats.n[self.non_singleton_cells], len(cells)
        )

    def compute_n_minus_k(self, clusters: list[Levels]) -> Array:
        """Return n − K, where K = slopes + 1 + (levels − 1) per effect not nested in a cluster, as in fixest."""
        n_minus_k = self.n - self.equation.rank - (not self.model.no_intercept)
        for levels in (self.drop_singletons(self.get_levels(effect.keys)) for effect in self.model.effects):
            is_counted = np.logical_and.reduce([_is_not_nested(levels, dimension) for dimension in clusters], axis=0)
            n_minus_k = n_minus_k - (levels.level_counts - 1) * is_counted
        return np.asarray(np.where(n_minus_k > 0, n_minus_k, np.nan))


def _is_not_nested(levels: Levels, clusters: Levels) -> Array:
    """Return, by fit, whether some level has cells in more than one cluster."""
    is_not_nested = np.zeros(levels.fit_count, bool)
    if levels.code is not clusters.code:
        is_in_other_cluster = levels.broadcast(clusters.code[levels.representative_cell]) != clusters.code
        is_not_nested[levels.fit[levels.sum(is_in_other_cluster) > 0]] = True
    return is_not_nested


def estimate_covariance(sample: EstimationSample) -> Covariance:
    """Return the covariance of the model's type. With a fixed dispersion, unclustered tests use the normal."""
    model = sample.model
    covariance = (
        _estimate_decay_weighted(sample)
        if model.half_life
        else ESTIMATORS_BY_SCORE_UNIT[model.covariance_type.score_unit](sample)
    )
    if model.response_family.has_estimated_dispersion or model.cluster_by:
        return covariance
    return replace(covariance, df=np.where(np.isfinite(covariance.df) | (covariance.root is None), np.inf, np.nan))


def _estimate_classical(sample: EstimationSample) -> Covariance:
    """Return σ²·(XᵀWX)⁻¹, where σ is 1 if the family's dispersion is fixed."""
    is_estimated = sample.model.response_family.has_estimated_dispersion
    return Covariance(sample.sigma if is_estimated else np.ones(len(sample.df)), None, sample.df)


def _estimate_robust(sample: EstimationSample) -> Covariance:
    """Return White's sandwich, with the meat Σ (w·e)²·x·xᵀ over the rows. HC1 multiplies it by n / (n − K)."""
    assert sample.moments is not None
    root = _compute_row_meat_root(sample.solution.design, sample.equation, sample.moments)
    return Covariance(
        sample.sigma,
        root * np.sqrt(sample.n / sample.df) if sample.model.covariance_type.has_df_correction else root,
        sample.df,
        dimensions=[ScoreUnits(None, sample.n)],
    )


def _compute_row_meat_root(design: FactoredDesign, equation: RegressionEquation, moments: Factor) -> Array:
    """Return a root of Σ ω·x·xᵀ over the rows, given each cell's `moments`."""
    score_size = len(equation.whitening) + design.has_intercept
    return sandwich.compute_meat_root(iter_row_scores(design, equation, moments), score_size, len(design.weight))


def _estimate_clustered(sample: EstimationSample) -> Covariance:
    """Return the cluster-robust sandwich, times G/(G − 1) · (n − 1)/(n − K), with G − 1 degrees of freedom.

    With two-way clustering, G is the smaller cluster count.
    """
    dimensions = [sample.get_levels(dimension.keys) for dimension in sample.model.clusters]
    partitions = [*dimensions, dimensions[0].cross_with(dimensions[1])] if len(dimensions) == 2 else dimensions
    scores = sum_scores_by_level(sample.solution.design, sample.standardized_equation, partitions)
    roots = [
        sandwich.compute_cluster_root(level_scores, levels.fit_partition)
        for level_scores, levels in zip(scores, partitions, strict=True)
    ]
    root = roots[0]
    if len(dimensions) == 2:
        assert sample.loadings is not None
        root = sandwich.compute_two_way_root(roots[0], roots[1], roots[2], sample.loadings)
    counted_dimensions = list(map(sample.drop_singletons, dimensions))
    cluster_count = np.minimum.reduce([levels.level_counts for levels in counted_dimensions])
    df = np.where(cluster_count > 1, cluster_count - 1, np.nan)
    factor = cluster_count / df * (sample.n - 1) / sample.compute_n_minus_k(counted_dimensions)
    units = [
        ScoreUnits(levels, counted.level_counts) for levels, counted in zip(dimensions, counted_dimensions, strict=True)
    ]
    return Covariance(sample.sigma, root * np.sqrt(factor), df, {"n_clusters": cluster_count}, units)


def choose_lags(time_counts: Array, lags: int | None) -> Array:
    """Return each fit's number of Newey–West lags: `lags`, or by default a function of its number of times."""
    if lags is not None:
        return np.full(len(time_counts), lags, np.int64)
    default_lags = pl.DataFrame({"n_times": time_counts}).select(pl.sql_expr(DEFAULT_LAGS_SQL).cast(pl.Int64))
    return default_lags.to_series().to_numpy()


def _estimate_newey_west(sample: EstimationSample) -> Covariance:
    """Return the Newey–West sandwich times n/(n − K), with scores summed per distinct time (Driscoll and Kraay)."""
    cells = sample.solution.cells
    times = all_times = cells.split_by_keys(TIME_KEY)
    [scores] = sum_scores_by_level(sample.solution.design, sample.standardized_equation, [times])
    if sample.non_singleton_cells is not None:
        scores = scores[:, times.has_any(sample.non_singleton_cells)]
        times = times.select_cells(sample.non_singleton_cells)
    lags = choose_lags(times.level_counts, sample.model.lags)
    root = sandwich.compute_newey_west_root(scores, times.fit_partition, lags)
    n_minus_k = sample.compute_n_minus_k([])
    df = np.where(times.level_counts > 1, np.minimum(n_minus_k, times.level_counts - 1), np.nan)
    return Covariance(
        sample.sigma,
        root * np.where(df > 0, np.sqrt(sample.n / n_minus_k), np.nan),
        df,
        {"n_times": times.level_counts},
        # Scores at most `lags` apart are summed, so a dummy on consecutive times rests on few windows.
        [ScoreUnits(all_times, times.level_counts), ScoreUnits(all_times, times.level_counts / (lags + 1), lags)],
    )


def _estimate_decay_weighted(sample: EstimationSample) -> Covariance:
    """Return the covariance under exponential decay weights λ, which are not precision weights.

    With A = Σλ·w·x·xᵀ and B = Σλ²·w·x·xᵀ, the covariance is σ²·A⁻¹BA⁻¹. σ² follows from E[SSE] = σ²·(Σλ − tr A⁻¹B). The
    df is Kish's effective sample size, (Σλ)² / Σλ², minus K. The clustered sandwich is valid under any weights, so
    it only takes σ and the bound on its df from here.
    """
    cells, design = sample.solution.cells, sample.solution.design
    assert cells.squared_decay_stats is not None
    squared_design = replace(design, stats=cells.squared_decay_stats, cached_deviations=None)
    # A cell's moments are diagonal in its own basis.
    root = _compute_row_meat_root(
        squared_design,
        sample.equation,
        Factor.from_diagonal(np.array([cells.squared_decay_stats.weight, *cells.squared_decay_stats.factor.d[:-1]])),
    )
    counts = compute_decay_counts(sample.model, sample.solution)
    df = np.where(sample.df > 0, counts.df, np.nan)
    sigma = np.where(
        df > 0, np.sqrt(sample.equation.sse / (counts.net_decay_sum - dot(root, root).sum(axis=0))), np.nan
    )
    if not sample.model.cluster_by:
        return Covariance(sigma, root, df)
    clustered = _estimate_clustered(sample)
    assert clustered.root is not None
    root = clustered.root * np.where(sigma == 0, 1, clustered.scale / sigma)
    return replace(clustered, scale=sigma, root=root, df=np.minimum(clustered.df, df))


ESTIMATORS_BY_SCORE_UNIT: dict[str | None, Callable[[EstimationSample], Covariance]] = {
    None: _estimate_classical,
    "rows": _estimate_robust,
    "clusters": _estimate_clustered,
    "times": _estimate_newey_west,
}
