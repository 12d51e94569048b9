"""Coefficients by term, and linear combinations of them."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from groupfit.config.model import Model
from groupfit.estimation.models.ols import Solution, prepend_intercept_loadings
from groupfit.estimation.polynomials import compute_orthogonalization
from groupfit.estimation.terms import CoefficientTerms
from groupfit.linalg.arrays import EPSILON, Array
from groupfit.linalg.matrices import dot, multiply_matrices

ALIAS_TOLERANCE_FACTOR = 8  # multiplies the rank tolerance at which a column was found aliased


class LinearCombinations(NamedTuple):
    """Linear combinations cᵀβ of the coefficients, by combination and fit.

    With L such that X·L is orthonormal, β = L·θ. The loadings of cᵀβ are cᵀL, so its variance is cᵀL·Cov(θ)·Lᵀc.
    """

    values: Array
    loadings: Array  # a Covariance holds Cov(θ)
    aliases: Array | None  # by combination and slope: the weight on a dropped slope, as in R's alias()


@dataclass(frozen=True)
class Coefficients:
    """The coefficients of a batch, as arrays by term and fit. A dropped term has the value 0."""

    terms: CoefficientTerms
    term_combinations: LinearCombinations
    is_dropped: Array  # the term is linearly dependent on others
    is_infinite: Array  # the term was dropped in a fit with separation, so its true estimate may be infinite
    tolerance: Array  # by slope: the rank tolerance at which it was dropped
    rounding_bound: Array  # by fit: the bound on the rounding error of an orthonormal coefficient
    polynomial_mean: Array | None = None  # by fit: the constant that centering the poly() terms moves out of them

    @staticmethod
    def from_solution(solution: Solution, model: Model) -> Coefficients:
        """Order the slopes by term and prepend the intercept β̂₀ = ȳ − β̂·x̄."""
        regression, design = solution.regression, solution.design
        terms = CoefficientTerms.from_layout(model, design.matrix.layout)
        slope_indices = {column: index for index, column in enumerate(solution.slope_columns)}
        order, first_slope = [slope_indices[column] for column in terms.columns], int(terms.has_intercept)
        means = design.means[terms.columns]
        values, is_dropped = np.zeros(terms.is_present.shape), np.zeros(terms.is_present.shape, bool)
        values[first_slope:] = regression.slopes[order]
        loadings = prepend_intercept_loadings(regression.loadings[order], design, terms.columns)
        is_dropped[first_slope:] = regression.is_aliased[order] & terms.is_present[first_slope:]
        if terms.has_intercept:
            values[0] = design.means[-1] - dot(values[1:], means)
        aliases = None
        if is_dropped.any():
            aliases = regression.aliases[order][:, order] * is_dropped[first_slope:]
            if terms.has_intercept:
                constant = -dot(aliases.swapaxes(0, 1), means)
                is_nonzero = np.abs(constant) > 1e-13 * dot(np.abs(aliases).swapaxes(0, 1), np.abs(means))
                aliases = np.concatenate([(constant * is_nonzero)[None], aliases])
        rounding_bound = np.zeros(len(design.weight))
        if (regression.sse == 0).any():
            norms = np.hypot(np.sqrt(design.weight) * design.means, np.sqrt(design.total_ss))
            rounding_bound = 64 * EPSILON * dot(np.abs(solution.residual_weights), norms)
        combinations, is_infinite = LinearCombinations(values, loadings, aliases), is_dropped & solution.has_separated
        fitted = Coefficients(terms, combinations, is_dropped, is_infinite, regression.tolerance[order], rounding_bound)
        if not (orthogonalization := compute_orthogonalization(solution, terms)):
            return fitted
        transform, power_means = orthogonalization
        return replace(
            fitted, term_combinations=fitted.combine_terms(transform), polynomial_mean=dot(values, power_means)
        )

    def combine_terms(self, weights: Array) -> LinearCombinations:
        """Return the linear combinations given by `weights`, an array by combination, term and fit."""
        values, loadings, aliases = self.term_combinations
        aliases = None if aliases is None else multiply_matrices(weights, aliases)
        return LinearCombinations(dot(weights, values), multiply_matrices(weights, loadings), aliases)

    def has_dropped_alias(self, combinations: LinearCombinations) -> Array:
        """Return whether each combination is non-estimable: its value depends on which aliased term was dropped."""
        if combinations.aliases is None:
            return np.zeros(combinations.values.shape, bool)
        norms = np.sqrt(dot(combinations.loadings, combinations.loadings))
        return np.asarray(
            (np.abs(combinations.aliases) > ALIAS_TOLERANCE_FACTOR * norms[:, None] * self.tolerance).any(axis=1)
        )

    def is_rounding_error(self, values: Array, loadings: Array) -> Array:
        """Return whether each value is within rounding error of 0, and so is not significant even in a perfect fit."""
        return np.asarray(np.abs(values) <= self.rounding_bound * np.sqrt(dot(loadings, loadings)))
