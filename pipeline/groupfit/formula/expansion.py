"""Expansion of R's term operators (+, -, :, *, /, ^ and %in%) into interactions of variables."""

import re
from collections.abc import Callable

from groupfit.formula.r_syntax import DOT, RNode
from groupfit.formula.regressors import Regressor
from groupfit.formula.source_columns import has_dot
from groupfit.formula.sql_translation import REMEDIES, make_formula_error

MAX_INTERACTIONS = 1000  # far above a model's limit; it bounds the exponential expansion of a*b*c*…
STRUCTURE_REMEDY = (
    "A formula is y ~ x | effects | endogenous ~ instruments. There are no random effects: write y ~ x | a"
)

type Interaction = list[Regressor]  # the variables that one term multiplies
type _VariableSet = frozenset[Regressor]


def expand_terms(node: RNode, build_variable: Callable[[RNode], Regressor]) -> list[Interaction]:
    """Return the interactions in `node` in R's order: lower orders first, and variables by first appearance."""
    variables: list[Regressor] = []

    def expand_node(node: RNode) -> list[_VariableSet]:
        match node.head, node.arguments:
            case head, operands if head in ("(", "+", DOT):
                return list(dict.fromkeys(term for operand in operands for term in expand_node(operand)))
            case "^", (base, exponent):
                return _raise_to_power(expand_node(base), exponent, has_dot(base))
            case "-" | ":" | "*" | "/" | "%in%", (left, right) if right.is_name or right.head != "c":
                return _combine_terms(node.head, expand_node(left), expand_node(right))
            case "|" | "~", _:
                raise make_formula_error(f"a {node.head} in parentheses", STRUCTURE_REMEDY)
        if node.is_operator or node.is_number or node.head[0] == "'":
            raise make_formula_error(node.head, REMEDIES.get(node.head, "Put arithmetic and conditions inside I()"))
        variables.append(build_variable(node))
        return [frozenset(variables[-1:])]

    return sorted((sorted(term, key=variables.index) for term in expand_node(node)), key=len)


def _combine_terms(operator: str, left: list[_VariableSet], right: list[_VariableSet]) -> list[_VariableSet]:
    """Return the distinct terms of a binary operation other than + and ^."""
    match operator:
        case "-":
            if set(left).isdisjoint(right):  # R would ignore it, but it was probably meant as arithmetic
                raise make_formula_error("- before a term that the model lacks", REMEDIES["-"])
            terms = [term for term in left if term not in right]
        case "*":
            terms = [*left, *right, *_cross_terms(left, right)]
        case "/":
            terms = [*left, *_cross_terms([frozenset().union(*left)], right)]
        case "%in%":
            terms = _cross_terms(left, [frozenset().union(*right)])
        case _:
            terms = _cross_terms(left, right)
    return list(dict.fromkeys(terms))


def _cross_terms(left: list[_VariableSet], right: list[_VariableSet]) -> list[_VariableSet]:
    """Return the interaction of each term of `left` with each of `right`."""
    if len(left) * len(right) > MAX_INTERACTIONS:
        raise make_formula_error(f"over {MAX_INTERACTIONS:,} interactions", "List those that you need, as x:w")
    return [first | second for first in left for second in right]


def _raise_to_power(terms: list[_VariableSet], exponent: RNode, is_dot: bool) -> list[_VariableSet]:
    """Return the interactions of up to `exponent` of `terms`. R reads x^2 as x, so that is refused."""
    if not re.fullmatch(r"[1-9][0-9]?", exponent.head) or (len(terms) < 2 and not is_dot):
        raise make_formula_error("^")
    power = terms
    for _ in range(int(exponent.head) - 1):
        power = _combine_terms(":", power, terms)
    return power
