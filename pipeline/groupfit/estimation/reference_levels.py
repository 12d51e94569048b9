"""Detection of the fits in which a category's `ref` can't be the base level of its estimates."""

from typing import NamedTuple

import numpy as np

from groupfit.estimation.coefficients import Coefficients
from groupfit.estimation.design_matrix.layout import ColumnBlock
from groupfit.formula.regressors import INTERCEPT
from groupfit.linalg.arrays import Array


class MissingReferences(NamedTuple):
    """Where a requested reference level is not the base."""

    by_fit: Array
    by_term: Array  # by term and fit: the estimate would be relative to another level


def find_missing_references(coefficients: Coefficients) -> MissingReferences:
    """Return the fits that lack a requested reference level or can't identify contrasts with it, and their terms."""
    terms = coefficients.terms
    by_term = np.zeros(terms.is_present.shape, np.bool)
    by_fit = np.zeros(terms.is_present.shape[1], np.bool)
    regressors = [block.regressor for block in terms.blocks]
    for block in terms.blocks:
        for coding in block.codings:
            if not (coding.category.reference_levels and coding.category.has_base):
                continue
            is_missing = ~coding.has_ref | _is_rebased_by_collinearity(coefficients, block)
            by_fit |= is_missing
            for regressor in [INTERCEPT, *regressors] if terms.has_intercept else regressors:
                is_relative = any(
                    base.category.term == coding.category.term for base in terms.get_base_codings(regressor)
                )
                if is_relative and block.regressor.includes_regressor(regressor):
                    by_term[terms.get_term_indices(regressor)] |= is_missing
    return MissingReferences(by_fit, by_term)


def _is_rebased_by_collinearity(coefficients: Coefficients, block: ColumnBlock) -> Array:
    """Return, by fit, whether every estimate of `block` is aliased with a dropped term of it or of its margins.

    The dropped level is then their actual base. This happens in i(period, treated) beside unit effects, if no treated
    unit has the reference period.
    """
    terms, combinations = coefficients.terms, coefficients.term_combinations
    if combinations.aliases is None:
        return np.zeros(terms.is_present.shape[1], bool)
    is_related = np.zeros(len(terms.is_present), bool)
    for other in terms.blocks:
        is_related[terms.get_term_indices(other.regressor)] = block.regressor.includes_regressor(other.regressor)
    aliases = combinations.aliases * is_related[terms.has_intercept :, None]
    indices = terms.get_term_indices(block.regressor)
    is_aliased = coefficients.has_dropped_alias(combinations._replace(aliases=aliases))[indices]
    is_estimated = (terms.is_present & ~coefficients.is_dropped)[indices]
    return np.asarray(is_estimated.any(axis=0) & (is_aliased | ~is_estimated).all(axis=0))
