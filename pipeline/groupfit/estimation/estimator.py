"""The estimator, which turns a batch of cells into a FitBatch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from groupfit.aggregation.cells import Cells
from groupfit.aggregation.totals import UNDEFINED
from groupfit.config.model import Model
from groupfit.estimation.coefficients import Coefficients
from groupfit.estimation.design_matrix.layout import DesignMatrixLayout
from groupfit.estimation.design_matrix.matrix import factor_design
from groupfit.estimation.fitted import FitBatch
from groupfit.estimation.holdout import compute_holdout_statistics
from groupfit.estimation.inference import wald
from groupfit.estimation.inference.covariance import Covariance
from groupfit.estimation.inference.effective_df import EffectiveDf
from groupfit.estimation.inference.goodness_of_fit import compute_goodness_of_fit, compute_means_and_sums
from groupfit.estimation.inference.standard_errors import EstimationSample, estimate_covariance
from groupfit.estimation.models.glm import convert_x_keys_to_variables, solve_glm
from groupfit.estimation.models.huber import find_flat_terms
from groupfit.estimation.models.ols import Solution, solve_design
from groupfit.estimation.predictor import Predictor
from groupfit.estimation.reference_levels import find_missing_references
from groupfit.estimation.status import MIN_FIRST_STAGE_F, Status
from groupfit.linalg.arrays import Array
from groupfit.linalg.qr import Factor


@dataclass(frozen=True)
class Estimator:
    """Fits one model, given the types and level orders of its data."""

    model: Model
    x_types: Sequence[str]  # of each numeric x
    level_orders: Mapping[str, Sequence[str]]  # declared level order, by term
    thread_count: int = 1  # used within one large group

    @np.errstate(all="ignore")
    def fit_batch(self, cells: Cells) -> FitBatch:
        """Fit the model to each group or window in `cells`.

        1. Solve for the slopes: by least squares, or by IRLS for a GLM.
        2. Estimate their covariance, according to the model's covariance type, and each estimate's df.
        3. Compute goodness of fit, hypothesis tests and holdout statistics.

        For least squares with hc0 to hc3, `cells` must come from `row_pass.attach_residual_moments`.
        """
        model = self.model
        statistics: dict[str, Array]
        # 1.
        if model.response_family.is_least_squares:
            solution, moments, statistics = self.solve_least_squares(cells), cells.residual_moments, {}
        else:
            cells = convert_x_keys_to_variables(cells, model)
            solution, glm_moments, statistics = solve_glm(
                cells, model, self.x_types, self.level_orders, self.thread_count
            )
            moments = [] if glm_moments is None else [glm_moments]
        coefficients = Coefficients.from_solution(solution, model)
        # 2.
        covariance, *first_stage_covariances = self._estimate_covariances(solution, coefficients, moments)
        standard_errors = covariance.compute_standard_errors(coefficients.term_combinations.loadings)
        effective_df = EffectiveDf(solution, covariance.dimensions, covariance.df, covariance.scale == 0)
        df = effective_df.compute_df(wald.stack_tested_loadings(model.hypotheses, coefficients))
        term_df = df[: len(standard_errors)]
        if covariance.dimensions:
            standard_errors[np.isnan(term_df)] = np.nan
            if model.loss == "huber":
                loadings = coefficients.term_combinations.loadings
                standard_errors[find_flat_terms(standard_errors, loadings, covariance.scale)] = np.nan
        # 3.
        statistics = _count_rows(cells, model) | covariance.counts | statistics
        if model.response_family.is_least_squares:
            statistics |= compute_goodness_of_fit(model, solution, covariance) | compute_means_and_sums(model, solution)
        if model.regressors:
            f = wald.compute_overall_f(solution, covariance) if solution.slope_columns else np.nan
            is_untestable = coefficients.is_infinite.any(axis=0) | np.isnan(term_df[model.has_intercept :]).any(axis=0)
            statistics["f_statistic"] = solution.mask_unfitted(np.where(is_untestable, np.nan, f))
        if model.endogenous:
            f = wald.compute_first_stage_f(solution, first_stage_covariances, model.has_intercept)
            statistics["first_stage_f"] = solution.mask_unfitted(f)
        tests = wald.run_wald_tests(model.hypotheses, coefficients, covariance, effective_df, df)
        predictor = Predictor(solution)
        if (held_out := cells.held_out) is not None:
            if not model.response_family.is_least_squares:
                held_out = convert_x_keys_to_variables(held_out, model)
            statistics |= compute_holdout_statistics(model, predictor, covariance, held_out, self.solve_least_squares)
        status = _refine_status(solution, coefficients, standard_errors, statistics.get("first_stage_f"))
        missing_references = find_missing_references(coefficients)
        if not model.is_legacy:
            status[missing_references.by_fit & (status < Status.no_reference)] = Status.no_reference
        return FitBatch(
            model,
            cells.keys,
            cells.windows,
            status,
            coefficients,
            covariance,
            standard_errors,
            term_df,
            effective_df,
            statistics,
            tests,
            predictor,
            missing_references.by_term & (not model.is_legacy),
        )

    def solve_least_squares(self, cells: Cells) -> Solution:
        """Lay out the design matrix, factor it, and solve for the slopes."""
        model = self.model
        layout = DesignMatrixLayout.from_cells(model, cells, self.level_orders)
        effects = [effect.keys for effect in model.effects]
        design = factor_design(cells.stats, layout, effects, model.no_intercept, self.thread_count)
        return solve_design(cells, design, model, self.x_types)

    def _estimate_covariances(
        self, solution: Solution, coefficients: Coefficients, moments: list[Factor]
    ) -> list[Covariance]:
        """Return the covariance of the main equation, followed by that of each first stage."""
        equations = solution.build_equations()
        loadings = [
            coefficients.term_combinations.loadings,
            *(solution.compute_first_stage_loadings() for _ in equations[1:]),
        ]
        return [
            estimate_covariance(
                EstimationSample(self.model, solution, equation, moments[index] if moments else None, loadings[index])
            )
            for index, equation in enumerate(equations)
        ]


def _count_rows(cells: Cells, model: Model) -> dict[str, Array]:
    """Return each fit's counts of used rows, dropped rows and rows with an undefined y."""
    undefined_count = cells.totals.get(UNDEFINED, np.zeros(len(cells)))
    if model.holdout and cells.held_out is not None:
        undefined_count = undefined_count + cells.held_out.totals.get(UNDEFINED, 0)
    return {"n": cells.n, "n_dropped": cells.dropped, UNDEFINED: undefined_count}


def _refine_status(
    solution: Solution, coefficients: Coefficients, standard_errors: Array, first_stage_f: Array | None
) -> Array:
    """Return the solver's status, downgraded where a standard error is undefined or the instruments are weak."""
    status = solution.status.copy()
    lacks_error = (np.isnan(standard_errors) & coefficients.terms.is_present & ~coefficients.is_dropped).any(axis=0)
    status[((status == Status.ok) | (status == Status.collinear)) & lacks_error] = Status.no_inference
    if first_stage_f is not None:
        status[np.isin(status, [Status.ok, Status.collinear]) & ~(first_stage_f >= MIN_FIRST_STAGE_F)] = (
            Status.weak_instrument
        )
    return status
