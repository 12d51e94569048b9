"""Predictions, intervals and diagnostics, as from R's predict, hatvalues, residuals, rstandard and cooks.distance."""

from functools import cached_property

import numpy as np

from groupfit.aggregation.prefix_merge import DECAYED_N
from groupfit.estimation.fitted import FitBatch
from groupfit.estimation.inference.distributions import StudentT
from groupfit.estimation.predictor import EvaluatedPoints
from groupfit.linalg.arrays import Array
from groupfit.linalg.matrices import dot, transform_vectors
lazy from groupfit.prediction.residual_model import ResidualModel, estimate_residual_model

MAX_RELATIVE_LEVERAGE = 5  # a row beyond this multiple of its fit's mean leverage is `extrapolated`


class BlockScorer:
    """Scores rows with a batch of fits. `has_band` is false if the covariance of the fits is unavailable."""

    def __init__(self, batch: FitBatch, has_band: bool) -> None:
        self.batch, self._model = batch, batch.model
        # A fixed effect has a standard error only under the classical covariance.
        self.has_band = has_band and (batch.covariance.root is None or not batch.model.absorb)

    @cached_property
    def _noise_margin(self) -> Array:
        """By fit, t·σ: the half-width of the interval for a new row of weight 1 around a known mean."""
        statistics = self.batch.statistics
        critical_value = StudentT(statistics["df_resid"]).compute_critical_value(self._model.confidence)
        return np.asarray(critical_value * statistics["sigma"])

    @cached_property
    def _parameter_count(self) -> Array:
        solution = self.batch.predictor.solution
        return np.asarray(solution.cells.n - solution.df)

    @cached_property
    def residual_model(self) -> ResidualModel:
        return estimate_residual_model(self.batch)

    @cached_property
    def _mean_weight_and_leverage(self) -> tuple[Array, Array]:
        """By fit, the mean weight and the mean leverage of an observation. A half-life discounts the row count."""
        cells = self.batch.predictor.solution.cells
        n = cells.fit.sum(cells.stats.totals.get(DECAYED_N, cells.stats.n))
        return cells.fit.sum(cells.stats.weight) / n, self._parameter_count / n

    @cached_property
    def _max_unit_leverage(self) -> Array:
        """By fit, the largest xᵀ(XᵀWX)⁻¹x of the cells of a GLM."""
        predictor, design = self.batch.predictor, self.batch.predictor.solution.design
        unit_leverage = np.zeros(len(design.stats))
        for cells, points, _ in design.iter_chunks():
            loadings = predictor.compute_loadings(predictor.evaluate_points(points))
            unit_leverage[cells] = dot(loadings, loadings)
        return design.fits.max(unit_leverage)

    def _flag_extrapolation(self, unit_leverage: Array, eta: Array, unit_weight: Array | None, fit: Array) -> Array:
        """Return 1 where one observation's leverage is far above the mean, 0 elsewhere, and NaN if it is undefined.

        Without `unit_weight` the fit's mean weight is used. A GLM's leverage vanishes as μ nears a bound, so a row is
        also flagged if its leverage without the working weight is far above that of every fitted row.
        """
        family, (mean_weight, mean_leverage) = self.batch.bind_family(fit), self._mean_weight_and_leverage
        ratio = (
            unit_leverage * (mean_weight.take(fit) if unit_weight is None else unit_weight) / mean_leverage.take(fit)
        )
        if not family.link.is_identity:
            information = family.evaluate_likelihood(np.zeros(len(eta)), eta).information
            ratio = np.maximum(ratio * information, unit_leverage / self._max_unit_leverage.take(fit))
        return np.asarray(
            np.where(np.isnan(ratio) | bool(self._model.endogenous), np.nan, ratio > MAX_RELATIVE_LEVERAGE)
        )

    def compute_mean_margin(self, loadings: Array, fit: Array) -> Array:
        """Return the half-width of the confidence interval of the fitted values with `loadings`, under --se."""
        if not self.has_band:
            return np.full(len(fit), np.nan)
        return self.batch.compute_point_margins(loadings, fit)

    @np.errstate(all="ignore")
    def predict_rows(
        self,
        evaluated: EvaluatedPoints,
        weight: Array,
        offset: Array | float,
        has_y: bool,
        unit_weight: Array | None = None,
    ) -> dict[str, Array]:
        """Return the columns of `predict`. `weight` is each row's, and `unit_weight` that of one of its --counts."""
        fit, loadings = evaluated.points.fit, self.batch.predictor.compute_loadings(evaluated)
        eta, mean_margin = evaluated.linear_predictor + offset, self.compute_mean_margin(loadings, fit)
        unit_leverage = dot(loadings, loadings)  # xᵀ(XᵀWX)⁻¹x
        predict_columns = (
            self._predict_least_squares if self._model.response_family.link.is_identity else self._predict_glm
        )
        columns = predict_columns(evaluated, eta, mean_margin, unit_leverage, weight, has_y)
        return columns | {"extrapolated": self._flag_extrapolation(unit_leverage, eta, unit_weight, fit)}

    def _predict_glm(
        self,
        evaluated: EvaluatedPoints,
        eta: Array,
        mean_margin: Array,
        unit_leverage: Array,
        weight: Array,
        has_y: bool,
    ) -> dict[str, Array]:
        """Return the columns for a GLM: the interval of η mapped through the inverse link, and deviance residuals."""
        fit, y = evaluated.points.fit, evaluated.points.origin[-1]
        family = self.batch.bind_family(fit)
        residual, variance, _, information = family.evaluate_likelihood(y, eta)
        leverage, undefined = weight * information * unit_leverage, np.full(len(fit), np.nan)
        columns = {
            "predicted": family.link.compute_mean(eta),
            "mean_low": family.link.compute_mean(eta - mean_margin),
            "mean_high": family.link.compute_mean(eta + mean_margin),
            "prediction_low": undefined,
            "prediction_high": undefined,
            "leverage": leverage,
        }
        if has_y:
            deviance = np.sign(residual) * np.sqrt(weight * np.maximum(family.compute_unit_deviance(y, eta), 0))
            pearson = residual * np.sqrt(weight / variance)
            scale = np.sqrt(self.batch.statistics["dispersion"].take(fit)) if family.has_estimated_dispersion else 1.0
            columns["residual"] = deviance
            columns |= self._compute_influence(deviance / scale, pearson / scale, leverage, fit)
        return columns

    def _predict_least_squares(
        self,
        evaluated: EvaluatedPoints,
        eta: Array,
        mean_margin: Array,
        unit_leverage: Array,
        weight: Array,
        has_y: bool,
    ) -> dict[str, Array]:
        """Return the columns for a linear model.

        The prediction interval is ŷ ± t·σ·√(xᵀ(XᵀWX)⁻¹x + 1/w) under any --se, since only the classical model gives the
        variance of one row. With --half-life, `mean_margin` replaces the first term if the fit has a band.
        """
        model, fit = self._model, evaluated.points.fit
        noise_margin = self._noise_margin.take(fit)
        if model.half_life and self.has_band:
            prediction_margin = np.hypot(mean_margin, noise_margin / np.sqrt(weight))
        else:
            prediction_margin = noise_margin * np.sqrt(unit_leverage + 1 / weight)
        leverage = np.full(len(fit), np.nan) if model.endogenous else weight * unit_leverage
        columns = {
            "predicted": eta,
            "mean_low": eta - mean_margin,
            "mean_high": eta + mean_margin,
            "prediction_low": eta - prediction_margin,
            "prediction_high": eta + prediction_margin,
            "leverage": leverage,
        }
        if has_y:
            residual = evaluated.y - evaluated.slope_contribution
            scaled = residual * np.sqrt(weight) / self.batch.statistics["sigma"].take(fit)
            columns |= {"residual": residual} | self._compute_influence(scaled, scaled, leverage, fit)
        return columns

    def _compute_influence(self, residual: Array, pearson: Array, leverage: Array, fit: Array) -> dict[str, Array]:
        """Return the standardized residual r / √(1 − h) and Cook's distance p²·h / (K·(1 − h)²).

        The residuals r and p (Pearson's) are in units of their standard deviation, and K counts the parameters.
        """
        complement = np.where(leverage < 1 - 1e-10, 1 - leverage, np.nan)
        cooks_distance = np.square(pearson / complement) * leverage / self._parameter_count.take(fit)
        return {"std_residual": residual / np.sqrt(complement), "cooks_distance": cooks_distance}

    @np.errstate(all="ignore")
    def predict_inverse(self, evaluated: EvaluatedPoints, weight: Array | None, offset: Array) -> dict[str, Array]:
        """Return the x at which the fitted mean equals each row's y, with Fieller's interval. Rows are at x = 0.

        With d = x − x̄ and δ the distance of y's link from η(x̄), the bounds solve (δ − β·d)² = t²·Var(d). In least
        squares y is a new observation, and Var is that of the prediction interval. In a GLM y is the target mean, and
        Var is that of η(x), under --se.
        """
        batch, family, fit, [centered_zero] = self.batch, self._model.response_family, evaluated.points.fit, evaluated.x
        slope, y = batch.predictor.solution.regression.slopes[0, fit], evaluated.points.origin[-1]
        eta = family.link.compute_eta(y)
        distance = evaluated.y if family.link.is_identity else eta - offset - evaluated.center[0] - evaluated.center[1]
        estimate = distance / slope
        # The loadings at d are center + d·direction.
        center, direction = np.zeros((2, 1 + (not self._model.no_intercept), len(fit)))
        center[:-1] = batch.predictor.compute_loadings(evaluated)[:-1]
        direction[-1] = batch.predictor.solution.regression.loadings[0, 0, fit]
        loadings = center + estimate * direction
        if family.link.is_identity:
            margin, noise = self._noise_margin[fit], 1.0 if weight is None else 1 / weight
        elif self.has_band:
            df = batch.compute_point_df(loadings, fit)
            margin, noise = batch.compute_critical_values(df, fit) * batch.covariance.scale[fit], 0.0
            if (root := batch.covariance.root) is not None:
                center, direction = transform_vectors(root, center, fit), transform_vectors(root, direction, fit)
        else:
            margin, noise = np.full(len(fit), np.nan), 0.0
        center, direction = center * margin, direction * margin
        bounds = _solve_fieller(
            distance, slope, dot(center, center) + noise * margin**2, dot(center, direction), dot(direction, direction)
        )
        columns = dict(
            zip(("x_estimate", "x_low", "x_high"), np.array([estimate, *bounds]) - centered_zero, strict=True)
        )
        columns["extrapolated"] = self._flag_extrapolation(dot(loadings, loadings), eta, weight, fit)
        return {name: np.where(np.isfinite(estimate), values, np.nan) for name, values in columns.items()}


def _solve_fieller(distance: Array, slope: Array, v00: Array, v01: Array, v11: Array) -> tuple[Array, Array]:
    """Return the roots d of (distance − slope·d)² = v00 + 2·v01·d + v11·d², or NaN if the set between is unbounded.

    That is the case if the slope's confidence interval contains 0.
    """
    leading = np.where(slope * slope > v11, slope * slope - v11, np.nan)
    discriminant = leading * v00 + v11 * distance * distance + v01 * (2 * slope * distance + v01)
    midpoint, half_width = (slope * distance + v01) / leading, np.sqrt(discriminant) / leading
    return midpoint - half_width, midpoint + half_width
