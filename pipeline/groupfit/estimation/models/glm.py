"""A GLM or a Huber fit, solved as the weighted least-squares problem that holds at its optimum."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from groupfit.aggregation.cells import Cells
from groupfit.aggregation.sufficient_stats import SufficientStats
from groupfit.aggregation.totals import FRACTIONAL, TALLY_PRODUCTS
from groupfit.config.aggregation_plan import OFFSET_KEY, WEIGHT_KEY
from groupfit.config.model import Model
from groupfit.config.validation import parse_model
from groupfit.estimation.bound_levels import BoundLevels
from groupfit.estimation.design_matrix.layout import DesignMatrixLayout
from groupfit.estimation.inference.sandwich import adjust_for_leverage
from groupfit.estimation.inference.scores import compute_residual_forms
from groupfit.estimation.models.huber import HuberObjective, compute_small_sample_factor
from groupfit.estimation.models.irls import IrlsResult, IrlsSolver, compute_fitted_values
from groupfit.estimation.models.objectives import CellResponses, limit_working_residuals
from groupfit.estimation.models.ols import Solution, solve_design
from groupfit.estimation.status import LAST_WITH_ESTIMATES, Status
from groupfit.families.family import MIN_VARIANCE, Family
from groupfit.linalg.arrays import Array, broadcast_zeros
from groupfit.linalg.qr import Factor

MIN_RELATIVE_CHI2 = 1e-20  # Pearson's χ² over the total working weight; smaller residuals are rounding error
MIN_TRIALS_PER_LEVEL = 8  # the incidental parameter bias of a logistic slope is 100% at 2 trials, and about 15% at 8


class GlmSolution(NamedTuple):
    """The solution of a batch of GLMs, and what their residuals give."""

    solution: Solution  # of the last working problem
    moments: Factor | None  # for hc0 to hc3
    statistics: dict[str, Array]  # by column name in `fits`


def convert_x_keys_to_variables(cells: Cells, model: Model) -> Cells:
    """Return `cells` with each x, which a GLM aggregates as a cell key, as a variable that is constant in each cell."""
    stats = cells.stats
    x_keys = [key for key in model.cell_keys if key.value_kind == "number" and key.option == "x"]
    y = stats.get_mean(0)
    variables = [*(cells.cell_keys[key.name].to_numpy() for key in x_keys), y]
    # With --counts, a proportion stands for rows of ones and zeros.
    y_ss = stats.weight * y * (1 - y) if model.response_family.is_binary and model.counts else stats.factor.d[0]
    points = SufficientStats.from_points(stats.n, stats.weight, variables, [broadcast_zeros(len(y))] * len(variables))
    factor = points.factor._replace(d=[*points.factor.d[:-1], y_ss])
    return replace(cells, stats=replace(points, factor=factor, totals=stats.totals))


def extract_responses(cells: Cells) -> CellResponses:
    """Return each cell's mean of y, weight and offset."""
    offset = cells.cell_keys[OFFSET_KEY].to_numpy() if OFFSET_KEY in cells.cell_keys else np.zeros(len(cells.stats))
    return CellResponses(cells.stats.origin[-1], cells.stats.weight, offset)


@np.errstate(all="ignore")
def solve_glm(
    cells: Cells, model: Model, x_types: Sequence[str], level_orders: Mapping[str, Sequence[str]], thread_count: int
) -> GlmSolution:
    """Fit a GLM by maximum likelihood to cells from `convert_x_keys_to_variables`.

    1. Run IRLS, which excludes the separated cells.
    2. Solve the last working problem on the retained cells, for the coefficients, the bread and the
       statistics of the residuals.
    3. Determine the status, and count the rows.
    """
    solver = IrlsSolver(model, x_types, thread_count)
    # 1.
    all_cells, layout = cells, DesignMatrixLayout.from_cells(model, cells, level_orders)
    irls_result = solver.maximize_likelihood(cells, extract_responses(cells), layout)
    eta = irls_result.eta
    if not irls_result.is_retained.all():
        retained = np.flatnonzero(irls_result.is_retained)
        layout = DesignMatrixLayout.from_cells(model, cells, level_orders, retained)
        cells, eta = cells.select_cells(retained), eta[retained]
        cells = replace(cells, n=cells.fit.sum(cells.stats.n).astype(np.int64))
    # 2.
    if model.loss == "huber":
        solution, moments, statistics = _solve_huber_problem(solver, cells, layout, eta)
    else:
        solution, moments, statistics = _solve_fisher_problem(solver, cells, layout, eta, irls_result.parameter)
    # 3.
    solution = replace(
        solution,
        status=_determine_status(solution, all_cells, irls_result, model),
        has_separated=cells.n < all_cells.n,
        bound_levels=None if irls_result.is_retained.all() else BoundLevels.from_cells(all_cells, model),
    )
    statistics["df_resid"] = solution.df
    statistics = {name: solution.mask_unfitted(np.maximum(values, 0)) for name, values in statistics.items()}
    has_estimates = solution.has_estimates
    n = np.where(has_estimates, cells.n, all_cells.n)
    statistics |= {"n": n, "n_dropped": cells.dropped + (all_cells.n - n)}
    for name, variable in ({"y_mean": -1, "x_mean": 0} if model.has_one_slope else {"y_mean": -1}).items():
        mean = _compute_mean(cells, variable)
        if not has_estimates.all():
            mean = np.where(has_estimates, mean, _compute_mean(all_cells, variable))
        statistics[name] = mean
    return GlmSolution(solution, moments, statistics)


def _solve_fisher_problem(
    solver: IrlsSolver, cells: Cells, layout: DesignMatrixLayout, eta: Array, parameter: Array
) -> GlmSolution:
    """Solve the working problem with Fisher's information, as R's glm does, and compute the deviances and χ²."""
    model, responses, fits = solver.model, extract_responses(cells), cells.fit
    family = model.response_family.bind_parameter(parameter, fits.code)

    def compute_derivatives(eta: Array) -> tuple[Array, Array]:
        return limit_working_residuals(*family.evaluate_likelihood(responses.y, eta)[2:])

    design = solver.factor_working_design(cells, responses, layout, eta, compute_derivatives)
    solution = solve_design(cells, design, model, solver.x_types)
    eta = compute_fitted_values(design, solution.residual_weights) + responses.offset
    residual, variance, _, information = family.evaluate_likelihood(responses.y, eta)
    residual_ss = cells.stats.factor.d[-1] + responses.weight * residual * residual
    chi2 = fits.sum(residual_ss / np.maximum(variance, MIN_VARIANCE))
    if family.has_estimated_dispersion:
        is_out_of_range = fits.sum((variance < MIN_VARIANCE) | np.isinf(variance + residual_ss)) > 0
        solution.status[solution.has_estimates & is_out_of_range] = Status.out_of_range
    pearson_chi2 = np.where(chi2 > MIN_RELATIVE_CHI2 * design.weight, chi2, np.nan)
    solution = replace(solution, pearson_chi2=pearson_chi2, family_parameter=parameter)
    moments = None
    if model.covariance_type.score_unit == "rows":
        has_products = TALLY_PRODUCTS[0] in cells.stats.totals
        score_ss = _sum_tally_squares(cells.stats, residual_ss, model, eta) if has_products else residual_ss
        if not family.has_canonical_link:
            score_ss = score_ss * (information / np.maximum(variance, MIN_VARIANCE))
        moments = _compute_moments(solution, model, score_ss, information)
    statistics = {
        "deviance": _compute_deviance(family, cells, eta),
        "null_deviance": _compute_null_deviance(model, cells, parameter),
        "dispersion": chi2 / solution.df,
    }
    if family.parameter_column:
        statistics[family.parameter_column] = np.where(parameter > 0, 1 / parameter, np.nan)
    return GlmSolution(solution, moments, statistics)


def _solve_huber_problem(solver: IrlsSolver, cells: Cells, layout: DesignMatrixLayout, eta: Array) -> GlmSolution:
    """Solve the working problem that has Huber's covariance. Its dispersion is that of MASS's summary.rlm."""
    model, responses = solver.model, extract_responses(cells)
    score_unit = model.covariance_type.score_unit
    objective = HuberObjective(model.response_family, cells, responses, np.full(len(cells), np.nan))
    terms = objective.compute_final_terms(eta, has_sandwich=score_unit is not None)
    design = solver.factor_working_design(cells, responses, layout, eta, lambda _: (terms.score, terms.information))
    solution = solve_design(cells, design, model, solver.x_types)
    chi2 = terms.score_ss * compute_small_sample_factor(cells.n, cells.n - solution.df, terms.downweighted_count) ** 2
    residual_ss = cells.fit.sum(responses.weight * np.square(responses.y - eta))
    solution = replace(solution, pearson_chi2=chi2, relative_noise=residual_ss / chi2)
    moments = None
    if score_unit == "rows":
        moments = _compute_moments(solution, model, responses.weight * terms.score**2, terms.information)
    sigma = np.where(solution.df > 0, terms.scale, np.nan)
    return GlmSolution(solution, moments, {"sigma": sigma, "n_downweighted": terms.downweighted_count})


def _determine_status(solution: Solution, all_cells: Cells, irls_result: IrlsResult, model: Model) -> Array:
    """Return each fit's status: `separated` if excluding cells leaves rank 0 or, unless y is binary, no residual df."""
    family, status, has_excluded = model.response_family, solution.status.copy(), solution.cells.n < all_cells.n
    status[solution.has_estimates & ~irls_result.converged] = Status.not_converged
    has_no_slope = (solution.rank == 0) & (solution.design.matrix.layout.widths > 1)
    # These standard errors need no residual df, so even two counts can be compared.
    if model.se == "classical" and not family.has_estimated_dispersion:
        status[status == Status.no_residual_df] = Status.ok
        is_saturated = has_excluded & irls_result.converged & (solution.df == 0)
        has_min_n = solution.cells.n >= (model.min_n or 0)
        status[(status == Status.too_few_rows) & is_saturated & has_min_n] = Status.collinear
    is_separated = has_excluded & (has_no_slope | ((solution.df <= 0) & (not family.is_binary)))
    status[is_separated & (all_cells.n >= max(model.min_n or 0, 2))] = Status.separated
    if family.is_binary and model.absorb and not model.is_legacy:
        status[(status <= LAST_WITH_ESTIMATES) & _is_short_panel(solution, model)] = Status.short_panel
    return status


def _is_short_panel(solution: Solution, model: Model) -> Array:
    """Return whether a binomial fit has an effect whose retained levels average under MIN_TRIALS_PER_LEVEL trials."""
    cells, levels = solution.cells, solution.design.matrix.layout.levels
    trials = np.maximum(cells.fit.sum(cells.stats.weight), cells.n)
    if FRACTIONAL in cells.totals:
        # Fractional weights of ones and zeros are sampling weights, so each row is one trial.
        has_binary_y = _get_deviance_total(model.response_family, cells.totals) == 0
        trials = np.where(has_binary_y & (cells.totals[FRACTIONAL] > 0), cells.n, trials)
    level_count = np.maximum.reduce([levels[effect.keys].level_counts for effect in model.effects])
    return np.asarray(trials < MIN_TRIALS_PER_LEVEL * level_count)


def _compute_moments(solution: Solution, model: Model, score_ss: Array, information: Array) -> Factor:
    """Return each cell's Σ (w·score)², in units of the Pearson dispersion.

    A cell's rows share one leverage and one weight w, and `score_ss` is Σw·score². With TALLY_PRODUCTS the weights may
    differ, and it is Σ (w·score)².
    """
    cells, exponent = solution.cells, model.covariance_type.leverage_exponent
    assert solution.pearson_chi2 is not None
    weight = cells.cell_keys[WEIGHT_KEY].to_numpy() if WEIGHT_KEY in cells.cell_keys else 1.0
    score_ss = weight * score_ss / cells.fit.broadcast(solution.pearson_chi2 / solution.df)
    if exponent:
        _, leverage = compute_residual_forms(solution.design, solution.build_equations()[0], with_leverage=True)
        assert leverage is not None
        score_ss = adjust_for_leverage(score_ss, weight * information * leverage[0, 0], exponent)
    return Factor.from_diagonal(score_ss[None])


def _sum_tally_squares(stats: SufficientStats, residual_ss: Array, model: Model, eta: Array) -> Array:
    """Return Σ (w·(y − μ))² = Σ ((1 − μ)·s − μ·f)² over each cell's rows, with s successes and f failures."""
    link = model.response_family.link
    mean, (complement, _) = link.compute_mean(eta), link.compute_residual_and_derivative(np.ones(len(eta)), eta)
    ss, sf, ff = (stats.totals[name] for name in TALLY_PRODUCTS)
    squares = np.maximum(complement * complement * ss - 2 * mean * complement * sf + mean * mean * ff, 0)
    return np.where(stats.n == 1, stats.weight * residual_ss, squares)  # a single row needs no subtraction


def _compute_mean(cells: Cells, variable: int) -> Array:
    """Return each fit's weighted mean of the variable with this index."""
    weight = cells.stats.weight
    return np.asarray(cells.fit.sum(weight * cells.stats.origin[variable]) / cells.fit.sum(weight))


def _get_deviance_total(family: Family, totals: Mapping[str, Array]) -> Array | float:
    """Return the family's deviance total, or 0 if the model needs none."""
    return totals.get(family.deviance_total.column, 0.0) if family.deviance_total else 0.0


def _compute_deviance(family: Family, cells: Cells, eta: Array) -> Array:
    """Return each fit's deviance: that of the cell means about the fit, plus that of the rows about the cell means."""
    stats = cells.stats
    deviance = stats.weight * family.compute_unit_deviance(stats.origin[-1], eta)
    if stats.has_variation:
        total = _get_deviance_total(family, stats.totals)
        deviance += family.compute_within_deviance(stats.origin[-1], stats.weight, stats.factor.d[-1], total)
    return cells.fit.sum(deviance)


def _compute_null_deviance(model: Model, cells: Cells, parameter: Array) -> Array:
    """Return the deviance of R's null model: the offset, and an intercept if the model has one or has effects."""
    responses, fits, stats = extract_responses(cells), cells.fit, cells.stats
    family = model.response_family.bind_parameter(parameter, fits.code)
    if model.no_intercept:
        return _compute_deviance(family, cells, responses.offset)
    if model.offset:
        null_model = parse_model(y="y", family=model.family, link=model.link)
        y_stats = SufficientStats.from_points(stats.n, stats.weight, stats.origin[-1:], stats.remainder[-1:])
        y_cells = replace(cells, stats=y_stats)
        layout = DesignMatrixLayout.from_cells(null_model, y_cells, {})
        eta = IrlsSolver(null_model, [], 1, parameter).maximize_likelihood(y_cells, responses, layout).eta
        return _compute_deviance(family, cells, eta)
    mean = _compute_mean(cells, -1)
    if family.parameter_column:
        return _compute_deviance(family, cells, fits.broadcast(family.link.compute_eta(mean)))
    # With only an intercept, the whole fit is one cell.
    centered_ss = fits.sum(stats.factor.d[-1] + responses.weight * np.square(responses.y - fits.broadcast(mean)))
    total = _get_deviance_total(family, {name: fits.sum(values) for name, values in stats.totals.items()})
    return family.compute_within_deviance(mean, fits.sum(responses.weight), centered_ss, total)
