"""Conversion of the coefficients of powers to those of R's orthogonal polynomials."""

from dataclasses import replace

import numpy as np

from groupfit.estimation.design_matrix.matrix import factor_design
from groupfit.estimation.models.ols import Solution
from groupfit.estimation.terms import CoefficientTerms
from groupfit.linalg.arrays import Array


def compute_orthogonalization(solution: Solution, terms: CoefficientTerms) -> tuple[Array, Array] | None:
    """Return the linear maps from the fitted coefficients to the published ones, or None if there is no poly().

    Let X be a polynomial's powers and m their means over a fit's rows. The factorization X − m = Z·R is Gram–Schmidt's,
    so Z holds R's orthonormal polynomials, and X·β = m·β + Z·(R·β). The first map, by term, term and fit, gives R·β.
    The second, by term and fit, gives m·β, which is added to the intercept or to the first fixed effect.
    """
    if not (polynomials := {block.regressor.polynomial for block in terms.blocks if block.regressor.polynomial}):
        return None
    stats = solution.cells.stats
    unweighted = factor_design(replace(stats, weight=stats.n.astype(float)), solution.design.matrix.layout, [])
    term_count, fit_count = terms.is_present.shape
    transform, means = np.eye(term_count)[..., None].repeat(fit_count, axis=2), np.zeros((term_count, fit_count))
    for polynomial in polynomials:
        indices = [terms.get_term_indices(regressor).start for regressor in polynomial.list_regressors()]
        columns = [terms.columns[index - terms.has_intercept] for index in indices]
        d, u = unweighted.factor.select_columns(columns)
        transform[np.ix_(indices, indices)] = np.sqrt(d)[:, None] * u
        means[indices] = unweighted.means[columns]
    if terms.has_intercept:
        transform[0] += means
    return transform, means
