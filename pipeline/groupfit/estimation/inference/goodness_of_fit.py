"""Summary statistics of a least-squares fit, as defined by R's summary.lm, AIC and BIC."""

import numpy as np

from groupfit.aggregation.totals import LOG_WEIGHTS
from groupfit.config.model import Model
from groupfit.estimation.inference.covariance import Covariance
from groupfit.estimation.inference.decay import compute_decay_counts
from groupfit.estimation.models.ols import Solution
from groupfit.linalg.arrays import Array
from groupfit.linalg.matrices import dot


def compute_goodness_of_fit(model: Model, solution: Solution, covariance: Covariance) -> dict[str, Array]:
    """Return SSE, R², σ, residual df, AIC and BIC by column name in `fits`. They are NaN without estimates."""
    regression, n = solution.regression, solution.cells.n
    mask_unfitted = solution.mask_unfitted
    sse, df, parameter_count = mask_unfitted(regression.sse), mask_unfitted(solution.df), n - solution.df
    if model.endogenous:  # the second stage's explained SS refers to the projected x
        within_ss = solution.design.net_ss[-1]
        explained_ss = within_ss - sse
    else:
        explained_ss = dot(regression.orthonormal_slopes, regression.orthonormal_slopes)
        within_ss = sse + explained_ss
    total_ss = solution.design.total_ss[-1] if model.absorb else within_ss

    sigma, effective_n, deviance = np.sqrt(sse / df), n, np.full(len(n), np.nan)
    if model.half_life:
        _, effective_n, decay_df = compute_decay_counts(model, solution)
        sigma, df = mask_unfitted(covariance.scale), np.where(df == 0, 0, mask_unfitted(decay_df))
    elif not model.endogenous:  # −2 · the Gaussian log-likelihood, at its maximum
        deviance = n * (np.log(sse / n) + (1 + np.log(2 * np.pi))) - solution.cells.totals.get(LOG_WEIGHTS, 0)
    statistics = {
        "sse": sse,
        "r2": mask_unfitted((total_ss - sse if model.absorb else explained_ss) / total_ss),
        "adj_r2": 1 - sse / total_ss * (effective_n - (not model.no_intercept)) / df,
        "sigma": sigma,
        "df_resid": df,
        "aic": deviance + 2 * (parameter_count + 1),
        "bic": deviance + np.log(n) * (parameter_count + 1),
    }
    if model.absorb:
        absorbed_ss = np.square(regression.orthonormal_slopes[: solution.absorbed_count]).sum(axis=0)
        statistics["r2_within"] = mask_unfitted((explained_ss - absorbed_ss) / (within_ss - absorbed_ss))
    return statistics


def compute_means_and_sums(model: Model, solution: Solution) -> dict[str, Array]:
    """Return the means and centered sums of y and of a single x, for every group that has a usable row."""
    design, nan_mask = solution.design, np.where(solution.cells.n > 0, 1.0, np.nan)
    squares = design.total_ss if model.no_intercept else design.net_ss
    statistics = {"y_mean": design.means[-1], "syy": squares[-1]}
    if model.has_one_slope:
        [x], (d, u) = solution.slope_columns, design.centered_factor
        statistics |= {
            "x_mean": design.means[x],
            "sxx": squares[x],
            "sxy": dot(d[: x + 1] * u[: x + 1, x], u[: x + 1, -1]),
        }
    return {name: values * nan_mask for name, values in statistics.items()}
