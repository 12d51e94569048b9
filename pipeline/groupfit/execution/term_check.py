"""Detection of misspelled reference levels and --test terms: those that no group has."""

from collections.abc import Sequence
from typing import NamedTuple

from groupfit.config.model import Model
from groupfit.errors import DataError, format_names
from groupfit.estimation.fitted import FitBatch
from groupfit.formula.hypotheses import make_unknown_term_error
from groupfit.formula.regressors import Category


class FoundTerms(NamedTuple):
    """The terms of tests, and the categories with their reference level, that at least one fit has."""

    names: frozenset[str | Category] = frozenset()
    example_terms: Sequence[str] = ()  # the terms of one batch of fits, for error messages

    def merge_with(self, other: FoundTerms) -> FoundTerms:
        """Return the union of the names, with the longer list of examples."""
        return FoundTerms(self.names | other.names, max(self.example_terms, other.example_terms, key=len))


def find_terms(fits: Sequence[FitBatch], model: Model) -> FoundTerms:
    """Return the tested terms and the reference levels that occur in `fits`."""
    codings = [coding for batch in fits for block in batch.terms.blocks for coding in block.codings]
    if not (model.test or any(coding.category.reference_levels for coding in codings)):
        return FoundTerms()
    names: set[str | Category] = {coding.category for coding in codings if coding.is_ref_known}
    names |= {name for batch in fits for test in batch.tests for name in test.found_term_names}
    return FoundTerms(frozenset(names), fits[-1].terms.term_table["term"].unique(maintain_order=True).to_list())


def validate_terms(found: FoundTerms, model: Model) -> None:
    """Raise an error for a reference level or a tested term of `model` that no fit of the run has."""
    for category in (category for regressor in model.regressors for category in regressor.categories):
        if category.reference_levels and category not in found.names:
            raise DataError(
                f'No group has the level {format_names(category.reference_levels)} of "{category.term}", which is '
                f"specified as its ref. Without ref, the terms would be {format_names(found.example_terms)}."
            )
    for text, hypothesis in zip(model.test, model.hypotheses, strict=True):
        for name in (name for constraint in hypothesis.constraints for name in constraint.weights):
            if name not in found.names:
                raise make_unknown_term_error(text, name, list(found.example_terms))
