"""Wald tests: the hypotheses of --test, the overall F test, and the first-stage F test of the instruments."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from groupfit.estimation.coefficients import Coefficients, LinearCombinations
from groupfit.estimation.inference.covariance import Covariance
from groupfit.estimation.inference.effective_df import EffectiveDf
from groupfit.estimation.models.ols import Solution
from groupfit.estimation.terms import CoefficientTerms
from groupfit.formula.hypotheses import Hypothesis
from groupfit.formula.regressors import INTERCEPT
from groupfit.linalg.arrays import Array
from groupfit.linalg.matrices import dot, multiply_matrices

REDUNDANCY_TOLERANCE = 1e-13  # a constraint's norm after orthogonalization, relative to its initial norm


class WaldTestResult(NamedTuple):
    """The test of one hypothesis, by fit."""

    estimate: Array  # left side minus right side, if there is a single constraint
    se: Array
    f: Array
    equation_count: Array
    df: Array  # of the denominator
    found_term_names: set[str]  # the hypothesis's terms that occur in some fit


def compute_overall_f(solution: Solution, covariance: Covariance) -> Array:
    """Return the F statistic for all slopes being 0, computed on the orthonormal regressors."""
    regression = solution.regression
    slope_count, is_active = len(regression.slopes), np.asarray(regression.loadings.any(axis=0))
    is_active[: solution.absorbed_count] = False
    root_loadings = None if covariance.root is None else covariance.root[:, -slope_count:].swapaxes(0, 1)
    f = covariance.compute_wald_statistic(regression.orthonormal_slopes, root_loadings, is_active) / solution.term_rank
    return np.where((covariance.scale == 0) & ~regression.orthonormal_slopes.any(axis=0), np.nan, f)


def compute_first_stage_f(solution: Solution, covariances: list[Covariance], has_intercept: bool) -> Array:
    """Return the smallest first-stage F of the instruments. Each other endogenous term costs one numerator df."""
    stages = solution.stages
    assert stages
    is_active = ~stages.instrument_basis.is_aliased[stages.instruments]
    indices = np.add(stages.instruments, has_intercept, dtype=int)
    layout = solution.design.matrix.layout
    is_present = layout.compute_presence_mask()[layout.get_columns_by_role("endogenous")]
    instrument_count = is_active.sum(axis=0) - (is_present.sum(axis=0) - 1)
    statistics = []
    for stage, covariance in zip(stages.first_stages, covariances, strict=True):
        root_loadings = None if covariance.root is None else covariance.root[:, indices].swapaxes(0, 1)
        statistics.append(
            covariance.compute_wald_statistic(stage.orthonormal[stages.instruments], root_loadings, is_active)
        )
    smallest = np.reshape(statistics, is_present.shape).min(axis=0, initial=np.inf, where=is_present)
    return np.asarray(np.where((instrument_count > 0) & is_present.any(axis=0), smallest / instrument_count, np.nan))


def stack_tested_loadings(hypotheses: Sequence[Hypothesis], coefficients: Coefficients) -> Array:
    """Return the loadings of the terms, followed by those of each equation of `hypotheses`."""
    loadings = [coefficients.term_combinations.loadings]
    for hypothesis in hypotheses:
        weights = _build_constraints(hypothesis, coefficients)[0][: len(hypothesis.constraints)]
        loadings.append(multiply_matrices(weights, loadings[0]))
    return np.concatenate(loadings)


def run_wald_tests(
    hypotheses: Sequence[Hypothesis],
    coefficients: Coefficients,
    covariance: Covariance,
    effective_df: EffectiveDf,
    df: Array,
) -> list[WaldTestResult]:
    """Test each hypothesis with the least df of its constraints. `df` is in the order of `stack_tested_loadings`."""
    tests, start = [], len(coefficients.is_dropped)
    for hypothesis in hypotheses:
        indices = [
            *_list_category_terms(hypothesis, coefficients.terms),
            *range(start, start + len(hypothesis.constraints)),
        ]
        start += len(hypothesis.constraints)
        tests.append(
            _run_wald_test(hypothesis, coefficients, covariance, effective_df, df[indices].min(axis=0, initial=np.inf))
        )
    return tests


def _list_category_terms(hypothesis: Hypothesis, terms: CoefficientTerms) -> list[int]:
    """Return the indices of the terms of the regressors that `hypothesis` tests as a whole."""
    return [index for regressor in hypothesis.regressors for index in terms.get_term_indices(regressor)]


def _run_wald_test(
    hypothesis: Hypothesis, coefficients: Coefficients, covariance: Covariance, effective_df: EffectiveDf, df: Array
) -> WaldTestResult:
    """Test q independent constraints Rβ = r with F = (Rβ − r)ᵀ·(R·V·Rᵀ)⁻¹·(Rβ − r) / q.

    The result is NaN in a fit that lacks one of the terms, or in which one is aliased with a dropped term. On
    G effective clusters that are few and unbalanced, F is multiplied by Hotelling's (G − q)/(G − 1).
    """
    weights, targets, is_testable, found_term_names = _build_constraints(hypothesis, coefficients)
    combinations = coefficients.combine_terms(weights)
    if combinations.aliases is not None:
        # A category is tested on its terms that were not dropped.
        is_other = np.ones(len(coefficients.is_dropped), bool)
        for regressor in hypothesis.regressors:
            is_other[coefficients.terms.get_term_indices(regressor)] = False
        is_testable &= ~coefficients.is_infinite[~is_other].any(axis=0)
        aliases = combinations.aliases * is_other[coefficients.terms.has_intercept :, None]
        is_testable &= ~coefficients.has_dropped_alias(combinations._replace(aliases=aliases)).any(axis=0)
    distances = combinations.values - targets
    if len(hypothesis.constraints) == 1 and not hypothesis.regressors:
        estimate, se = distances[0], covariance.compute_standard_errors(combinations.loadings)[0]
    else:
        estimate = se = np.full(len(is_testable), np.nan)

    (orthonormal, loadings, _), is_active, is_consistent = _orthonormalize_constraints(distances, combinations.loadings)
    root_loadings = None if covariance.root is None else multiply_matrices(loadings, covariance.root.swapaxes(0, 1))
    constraint_count = is_active.sum(axis=0)
    f = covariance.compute_wald_statistic(orthonormal, root_loadings, is_active) / constraint_count
    f[(covariance.scale == 0) & coefficients.is_rounding_error(distances, combinations.loadings).all(axis=0)] = np.nan
    is_testable &= is_consistent & (constraint_count > 0)
    estimate, se, f, constraint_count = (
        np.where(is_testable, values, np.nan) for values in (estimate, se, f, constraint_count)
    )
    hotelling_df = effective_df.compute_hotelling_df(loadings, constraint_count, df)
    f, df = f / (1 + (constraint_count - 1) / hotelling_df), np.minimum(df, hotelling_df)
    se, f = (np.where(np.isnan(df), np.nan, values) for values in (se, f))
    return WaldTestResult(estimate, se, f, constraint_count, df, found_term_names)


def _build_constraints(hypothesis: Hypothesis, coefficients: Coefficients) -> tuple[Array, Array, Array, set[str]]:
    """Return R by constraint, term and fit; r; the mask of fits with all named terms; and the names found."""
    terms, (term_count, fit_count) = coefficients.terms, coefficients.is_dropped.shape
    category_indices = _list_category_terms(hypothesis, terms)
    weights = np.zeros((len(hypothesis.constraints) + len(category_indices), term_count, fit_count))
    targets, is_testable, found_term_names = np.zeros((len(weights), 1)), np.ones(fit_count, bool), set()
    for row, constraint in enumerate(hypothesis.constraints):
        targets[row] = constraint.value
        for name, weight in constraint.weights.items():
            matches = terms.term_table.filter(pl.col("term") == name)
            weights[row, matches["term_index"].to_numpy(), matches["fit"].to_numpy()] += weight
            is_testable &= np.bincount(matches["fit"].to_numpy(), minlength=fit_count) > 0
            found_term_names |= set(matches["term"][:1])
        is_testable &= _has_reference_levels(weights[row], terms)
    for row, index in enumerate(category_indices, len(hypothesis.constraints)):
        weights[row, index] = terms.is_present[index] & ~coefficients.is_dropped[index]
    return weights, targets, is_testable, found_term_names


def _has_reference_levels(weights: Array, terms: CoefficientTerms) -> Array:
    """Return, by fit, whether the requested reference levels exist or the constraint is a contrast that needs none."""
    is_valid = np.ones(weights.shape[1], bool)
    regressors = [block.regressor for block in terms.blocks]
    for regressor in [INTERCEPT, *regressors] if terms.has_intercept else regressors:
        block_weights = weights[terms.get_term_indices(regressor)]
        is_contrast = np.abs(block_weights.sum(axis=0)) <= 1e-12 * np.abs(block_weights).sum(axis=0)
        for coding in terms.get_base_codings(regressor):
            if coding.category.reference_levels:
                is_valid &= coding.has_ref | is_contrast
    return is_valid


def _orthonormalize_constraints(distances: Array, loadings: Array) -> tuple[LinearCombinations, Array, Array]:
    """Orthonormalize the constraints by modified Gram–Schmidt.

    Return the equivalent constraints, the mask of non-redundant ones, and the mask of fits in which the redundant ones
    are consistent with those.
    """
    magnitudes, initial_norms = np.abs(distances), np.sqrt(dot(loadings, loadings))
    distances, loadings = distances.copy(), loadings.copy()
    is_active, is_consistent = np.zeros(distances.shape, bool), np.ones(distances.shape[1], bool)
    for i in range(len(distances)):
        norm = np.sqrt(dot(loadings[i], loadings[i]))
        is_active[i] = norm > REDUNDANCY_TOLERANCE * initial_norms[i]
        is_consistent &= is_active[i] | (np.abs(distances[i]) <= 1e-9 * magnitudes[i])
        divisor = np.where(is_active[i], norm, np.inf)
        distances[i], loadings[i] = distances[i] / divisor, loadings[i] / divisor
        projections = dot(loadings[i + 1 :], loadings[i])
        distances[i + 1 :] -= projections * distances[i]
        magnitudes[i + 1 :] += np.abs(projections * distances[i])
        loadings[i + 1 :] -= projections[:, None] * loadings[i]
    return LinearCombinations(distances, loadings, None), is_active, is_consistent
