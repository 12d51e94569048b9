"""FitBatch, the output of estimation that result tables, predictions and the report read."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

from groupfit.aggregation.cells import WindowBounds
from groupfit.config.model import Model
from groupfit.estimation.coefficients import Coefficients
from groupfit.estimation.inference.covariance import Covariance
from groupfit.estimation.inference.distributions import StudentT, interpolate_critical_value
from groupfit.estimation.inference.effective_df import EffectiveDf
from groupfit.estimation.inference.wald import WaldTestResult
from groupfit.estimation.predictor import Predictor
from groupfit.estimation.terms import CoefficientTerms, get_column_labels, join_strings
from groupfit.families.family import Family
from groupfit.linalg.arrays import Array
from groupfit.linalg.levels import format_level_labels
from groupfit.linalg.matrices import dot


class EffectEstimates(NamedTuple):
    """The estimates of one fixed effect, by level, across all fits of a batch."""

    fit: Array
    labels: pl.Series
    estimates: Array


@dataclass(frozen=True)
class FitBatch:
    """A batch of fits. Arrays have one element per fit, which is NaN where the statistic is undefined."""

    model: Model
    keys: pl.DataFrame  # the group keys and the response
    windows: WindowBounds | None
    status: Array
    coefficients: Coefficients
    covariance: Covariance
    se: Array  # by term
    term_df: Array  # by term; infinite for the normal distribution
    effective_df: EffectiveDf
    statistics: dict[str, Array]  # per-fit statistics, by column name in `fits`
    tests: list[WaldTestResult]  # by hypothesis of the model
    predictor: Predictor
    lacks_reference: Array  # by term: its estimate is not relative to the requested reference level

    @property
    def terms(self) -> CoefficientTerms:
        return self.coefficients.terms

    @property
    def has_estimates(self) -> Array:
        return self.predictor.solution.has_estimates

    @cached_property
    def reference_distribution(self) -> StudentT:
        """The null distribution of the test statistics that have their fit's nominal df."""
        return StudentT(self.covariance.df)

    @cached_property
    def _nominal_critical_value(self) -> Array:
        return self.reference_distribution.compute_critical_value(self.model.confidence)

    def bind_family(self, fit: Array) -> Family:
        """Return the model's family, with the estimated parameters of the fits `fit`."""
        return self.model.response_family.bind_parameter(self.predictor.solution.family_parameter, fit)

    def compute_critical_values(self, df: Array, fit: Array | slice = slice(None)) -> Array:
        """Return the half-widths of intervals in standard errors, for estimates of the fits `fit` that have `df`."""
        values = np.broadcast_to(self._nominal_critical_value[fit], df.shape)
        if self.covariance.dimensions and (is_reduced := df != self.covariance.df[fit]).any():
            values = values.copy()
            values[is_reduced] = interpolate_critical_value(df[is_reduced], self.model.confidence)
        return values

    def _get_distribution(self, df: Array) -> StudentT:
        """Return the t distribution with `df` by fit. Classical errors share one, which caches its distinct df."""
        return StudentT(df) if self.covariance.dimensions else self.reference_distribution

    @np.errstate(all="ignore")
    def compute_point_df(self, loadings: Array, fit: Array) -> Array:
        """Return the degrees of freedom of the fitted value at each point. `loadings` is by regressor and point."""
        if not self.covariance.dimensions:
            return np.asarray(self.covariance.df[fit])
        term_loadings = self.coefficients.term_combinations.loadings
        return self.effective_df.compute_point_df(loadings, fit, term_loadings, self.term_df)

    @np.errstate(all="ignore")
    def compute_point_margins(self, loadings: Array, fit: Array) -> Array:
        """Return the half-width of the confidence interval at each point. `loadings` is by regressor and point."""
        df = self.compute_point_df(loadings, fit)
        return np.asarray(
            self.compute_critical_values(df, fit) * self.covariance.compute_point_standard_errors(loadings, fit)
        )

    @np.errstate(all="ignore")
    def compute_term_inference(self) -> dict[str, Array]:
        """Return the estimate, standard error, two-sided test and confidence interval, by term and fit."""
        values, loadings, _ = self.coefficients.term_combinations
        nan_mask = np.where(self.has_estimates & ~self.coefficients.is_dropped & ~self.lacks_reference, 1.0, np.nan)
        estimate, se = (values + 0.0) * nan_mask, self.se * nan_mask  # adding 0 turns -0.0 into 0.0
        t, margin = estimate / se, self.compute_critical_values(self.term_df) * se
        if (is_exact := se == 0).any():
            t[is_exact & self.coefficients.is_rounding_error(values, loadings)] = np.nan
        p = np.reshape(
            [self._get_distribution(df).compute_p_value(term_t) for df, term_t in zip(self.term_df, t, strict=True)],
            t.shape,
        )
        return {
            "estimate": estimate,
            "se": se,
            "t": t,
            "p": p,
            "ci_low": estimate - margin,
            "ci_high": estimate + margin,
            "df": np.where(np.isfinite(self.term_df + se), self.term_df, np.nan),
        }

    @np.errstate(all="ignore")
    def compute_overall_p_value(self, term_p_values: Array) -> Array:
        """Return the p-value of the F test that all slopes are 0. With one slope it equals that term's p-value."""
        if self.model.has_one_slope:
            return np.asarray(term_p_values[-1])
        rank, df = (
            self.predictor.solution.term_rank,
            self.term_df[self.model.has_intercept :].min(axis=0, initial=np.inf),
        )
        return self._get_distribution(df).compute_f_p_value(self.statistics["f_statistic"], rank)

    @np.errstate(all="ignore")
    def compute_test_inference(self) -> dict[str, Array]:
        """Return the estimate, standard error, confidence interval and F test, by fit and hypothesis."""
        by_test = []
        for test in self.tests:
            margin = self.compute_critical_values(test.df) * test.se
            p = self._get_distribution(test.df).compute_f_p_value(test.f, test.equation_count)
            low, high = test.estimate - margin, test.estimate + margin
            values = [test.estimate, test.se, low, high, test.f, test.equation_count, p]
            by_test.append(np.where(self.has_estimates, values, np.nan))
        names = ("estimate", "se", "ci_low", "ci_high", "f", "df", "p")
        return dict(zip(names, np.stack(by_test, axis=-1), strict=True))

    @np.errstate(all="ignore")
    def find_aliased_terms(self) -> Array:
        """Return, by term and fit, whether the estimate includes the effect of a dropped collinear term."""
        coefficients = self.coefficients
        has_alias = coefficients.has_dropped_alias(coefficients.term_combinations)
        return np.asarray(has_alias & ~coefficients.is_dropped & self.has_estimates)

    @np.errstate(all="ignore")
    def estimate_effects(self) -> list[EffectEstimates]:
        """Return the fixed effects, ȳ − β·x̄ in each level.

        The first level of each later effect is normalized to 0, so the first effect includes the intercept. The
        slopes of each a[x] follow.
        """
        solution = self.predictor.solution
        matrix = solution.design.matrix
        residual_weights = np.where(self.has_estimates, solution.residual_weights, np.nan)
        effects: list[EffectEstimates] = []
        for _, keys in self.model.effects:
            levels = matrix.layout.levels[keys]
            level_weights = residual_weights.take(levels.fit, axis=1)
            estimates = dot(level_weights, matrix.effect_components[matrix.effects.index(keys)])
            if keys == matrix.effects[0]:
                estimates += dot(level_weights, matrix.anchor)
            if not effects and self.coefficients.polynomial_mean is not None:
                estimates += self.coefficients.polynomial_mean[levels.fit]
            if effects and len(levels):
                reference_estimates = estimates.take(levels.first_levels, mode="clip")
                estimates -= reference_estimates[levels.fit]
                effects[0] = effects[0]._replace(estimates=effects[0].estimates + reference_estimates[effects[0].fit])
            label_parts = [
                format_level_labels(solution.cells.cell_keys[name].gather(levels.representative_cell)).alias(str(index))
                for index, name in enumerate(keys)
            ]
            effects.append(
                EffectEstimates(levels.fit, pl.select(pl.concat_str(label_parts, separator="^")).to_series(), estimates)
            )
        for block in matrix.layout.blocks[: len(self.model.absorbed_slopes)]:
            fit, column = np.nonzero(np.arange(block.width) < block.column_count[:, None])
            is_dropped = solution.regression.is_aliased[block.start + column, fit]
            labels = join_strings(get_column_labels(block, column, fit), "^")
            effects.append(
                EffectEstimates(fit, labels, np.where(is_dropped, np.nan, -residual_weights[block.start + column, fit]))
            )
        return effects
