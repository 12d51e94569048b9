"""Parsing of --test values into linear constraints on a model's coefficients."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from groupfit.errors import UsageError, format_names, format_suggestion
from groupfit.formula.parser import expand_regressors
from groupfit.formula.r_functions import resolve_functions
from groupfit.formula.r_syntax import END_OF_INPUT, RNode, RParser, UnexpectedTokenError, unquote_token
from groupfit.formula.regressors import Regressor
from groupfit.formula.shifts import expand_shifts

CONSTANT_TERM = ""  # the key of the constant in a mapping from terms to weights
LINEAR_OPERATORS = ("(", "+", "-", "*", "/")
WORD_PATTERN = re.compile(r"\w+")


class LinearConstraint(NamedTuple):
    """Σ weight · coefficient = value, with the weights by term."""

    weights: dict[str, float]
    value: float


class Hypothesis(NamedTuple):
    """The null hypothesis of one Wald test."""

    name: str
    constraints: list[LinearConstraint]
    regressors: list[Regressor]  # the categorical regressors whose coefficients are all 0


def parse_hypothesis(text: str, regressors: Sequence[Regressor]) -> Hypothesis:
    """Parse "name: equation, equation, …" against the model's `regressors`, which include any intercept."""
    name, colon, body = text.partition(":")
    if not (colon and re.fullmatch(r'[^"=(]+', name.strip()) and body.strip()):
        raise UsageError(
            f'--test "{text}" requires a name, a colon and equations, as in --test "total: promo + last_promo = 0".'
        )
    hypothesis, resolver = Hypothesis(name.strip(), [], []), _TermResolver(text, regressors)
    try:
        parser = RParser(body)
        while True:
            left = parser.parse_expression()
            if left.head == "==":
                left, right = left.arguments
            else:
                right = parser.parse_expression() if parser.accept_token("=") else RNode("0")
            if right.head == "0" and (tested := resolver.find_joint_regressors(left)):
                hypothesis.regressors.extend(item for item in tested if item.categories)
                hypothesis.constraints.extend(
                    LinearConstraint({item.text: 1}, 0) for item in tested if not item.categories
                )
            else:
                hypothesis.constraints.append(resolver.build_constraint(left, right))
            if not parser.accept_token(","):
                break
        parser.expect_token(END_OF_INPUT)
    except (UnexpectedTokenError, RecursionError) as error:
        location = error.token if isinstance(error, UnexpectedTokenError) and error.token else "its end"
        raise UsageError(
            f'--test "{text}" has a syntax error at {location}. Join equations with commas, and put a name like '
            '"month=2" in double quotes.'
        ) from None
    return hypothesis


def validate_test_name(text: str, regressors: Sequence[Regressor]) -> None:
    """Raise a UsageError if the colon after a test's name could be that of an interaction, as in "a:b = 0"."""
    name, _, body = text.partition(":")
    name_words, body_words = WORD_PATTERN.findall(name), WORD_PATTERN.findall(body)
    if not (name_words and body_words):
        return
    left, right = name_words[-1], body_words[0]
    regressors_with_left = [words for item in regressors if left in (words := WORD_PATTERN.findall(item.text))]
    if body[0].isspace() and not name[-1].isspace():  # the documented spacing of a name
        is_ambiguous = left not in body_words and any(right in words for words in regressors_with_left)
    else:
        is_ambiguous = left != right and bool(regressors_with_left)
    if is_ambiguous:
        raise UsageError(
            f'--test "{text}" is ambiguous: "{name.strip()}" could be the name of the test or part of an interaction. '
            f'Start with a name that is not a variable: "h1: {text}" tests the interaction, and '
            f'"h1: {body.strip()}" does not.'
        )


def make_unknown_term_error(test: str, name: str, terms: Sequence[str]) -> UsageError:
    """Return the error for a test that refers to `name`, which is not among the model's `terms`."""
    return UsageError(
        f'--test "{test}": "{name}" is not a term.{format_suggestion(name, terms)} The terms are '
        f'{format_names(terms)}. Put a name like "month=2" in double quotes.'
    )


class _TermResolver:
    """Resolves the expressions in one test to the terms of a model."""

    def __init__(self, test: str, regressors: Sequence[Regressor]) -> None:
        self._test, self._regressors = test, regressors
        self._numeric_terms = {_normalize_name(item.text): item.text for item in regressors if not item.categories}

    def find_joint_regressors(self, node: RNode) -> list[Regressor]:
        """Return the model's regressors that `node` names as a whole, as C(a), poly(x, 2) and lag(x, 1:2) do.

        The list is empty if `node` is a linear expression or names one coefficient.
        """
        if node.is_number or node.head in LINEAR_OPERATORS or (node.is_operator and node.head != ":"):
            return []
        targets = self._build_regressors(node)
        if len(targets) == 1 and not targets[0].categories:
            return []
        regressors = []
        for target in targets:
            if not (regressor := self._find_regressor(target)):
                raise make_unknown_term_error(self._test, target.text, [item.text for item in self._regressors])
            regressors.append(regressor)
        return regressors

    def build_constraint(self, left: RNode, right: RNode) -> LinearConstraint:
        """Return the constraint `left` = `right`."""
        weights = self._compute_weights(RNode("-", (left, right)))
        value = -weights.pop(CONSTANT_TERM, 0)
        if not any(weights.values()):
            raise UsageError(f'--test "{self._test}" has an equation without a term.')
        return LinearConstraint(weights, value)

    def _compute_weights(self, node: RNode) -> dict[str, float]:
        """Return the weight of each term in a linear expression."""
        head, arguments = node
        if node.is_number:
            return {CONSTANT_TERM: float(head)}
        if head not in LINEAR_OPERATORS:
            return {self._resolve_term(node): 1}
        left, right = [{}, *map(self._compute_weights, arguments)][-2:]
        if head in ("(", "+", "-"):
            sign = -1 if head == "-" else 1
            return {name: left.get(name, 0) + sign * right.get(name, 0) for name in left | right}
        if head == "*" and left.keys() == {CONSTANT_TERM}:
            left, right = right, left
        if right.keys() != {CONSTANT_TERM} or (head == "/" and not right[CONSTANT_TERM]):
            raise UsageError(
                f'--test "{self._test}" is not linear: terms can only be multiplied or divided by numbers. '
                "For the term of a product, write a:b."
            )
        factor = right[CONSTANT_TERM] if head == "*" else 1 / right[CONSTANT_TERM]
        return {name: weight * factor for name, weight in left.items()}

    def _find_regressor(self, target: Regressor) -> Regressor | None:
        """Return the model's regressor that equals `target`, regardless of the coding of categories."""
        for regressor in self._regressors:
            if target.categories:
                if regressor.variables == target.variables:
                    return regressor
            elif _normalize_name(regressor.text) == _normalize_name(target.text):
                return regressor
        return None

    def _build_regressors(self, node: RNode) -> tuple[Regressor, ...]:
        """Return the regressors of `node`: as a formula reads it if the model has those, and otherwise as SQL does."""
        with suppress(UsageError):
            terms = expand_shifts(resolve_functions(node))
            for candidate in (terms, self._wrap_categories(terms)):
                regressors = expand_regressors(candidate)
                if all(map(self._find_regressor, regressors)):
                    return regressors
        if node.arguments:
            return expand_regressors(node)
        return (Regressor(name := unquote_token(node.head), (), name),)

    def _wrap_categories(self, node: RNode) -> RNode:
        """Return `node` with C() around each variable that the model has as a category."""
        if node.head in ("(", "+", ":"):
            return RNode(node.head, tuple(map(self._wrap_categories, node.arguments)))
        category = RNode("C", (node,))
        with suppress(UsageError):
            term = expand_regressors(category)[0].categories[0].term
            if any(term in regressor.variables[0] for regressor in self._regressors):
                return category
        return node

    def _resolve_term(self, node: RNode) -> str:
        """Return the name of the coefficient that `node` refers to."""
        if node.is_operator and node.head != ":":
            raise UnexpectedTokenError(node.head)
        regressors = self._build_regressors(node) if node.arguments else ()
        if len(regressors) > 1:
            names = format_names([regressor.text for regressor in regressors])
            raise UsageError(
                f'--test "{self._test}" uses the terms {names} as one coefficient. Together they can only be tested '
                "against 0. In any other equation, name each term in double quotes."
            )
        name = regressors[0].text if regressors else unquote_token(node.head)
        if term := self._numeric_terms.get(_normalize_name(name)):
            return term
        # The levels are unknown until the data is read, so only the category is checked here.
        if any(name.startswith(f"{item.categories[0].term}=") for item in self._regressors if item.categories):
            return name
        terms = [
            ":".join([*(f"{category.term}=…" for category in item.categories), *filter(None, [item.numeric])])
            if item.categories
            else item.text
            for item in self._regressors
        ]
        raise make_unknown_term_error(self._test, name, terms)


def _normalize_name(name: str) -> str:
    """Return a term's name without whitespace and double quotes, and with R's "Intercept" in lower case."""
    normalized = re.sub(r'[\s"]', "", name)
    return normalized.lower() if normalized == "Intercept" else normalized
