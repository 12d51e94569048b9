"""The syntax of shifts: lags, leads and differences, under their own names and fixest's."""

import re
from collections.abc import Iterable
from functools import reduce

from groupfit.formula.r_syntax import QUOTED_PATTERN, RNode, mask_nested_text, split_top_level
from groupfit.formula.source_columns import TERM_OPERATORS
from groupfit.formula.sql_translation import make_formula_error, translate_constants

SHIFT_FUNCTIONS = {"lag": "lag", "l": "lag", "lead": "lead", "f": "lead", "diff": "diff", "d": "diff"}
OFFSET_ARGUMENT_NAMES = ("k", "lag", "lead", "n")  # in fixest, plm and dplyr
SHIFT_CALL_PATTERN = re.compile(rf"(?i)(?<![\w.])({'|'.join(SHIFT_FUNCTIONS)})\s*\(")


def has_shift_call(term: str) -> bool:
    """Return whether the SQL `term` calls a shift function. It may still be the name of a column, such as f(x)."""
    return SHIFT_CALL_PATTERN.search(re.sub(QUOTED_PATTERN, "_", term)) is not None


def expand_shifts(node: RNode, is_term: bool = True) -> RNode:
    """Return the tree of a formula with canonical shifts. Among terms, one with several offsets becomes their sum."""
    has_terms = is_term and node.head in (*TERM_OPERATORS, "~", "|", "[")
    arguments = tuple(expand_shifts(item, has_terms) for item in node.arguments)
    if node.head == "~" and arguments[0].head != "~":  # as a response, a sum would be one term
        arguments = (_expand_responses(node.arguments[0]), *arguments[1:])
    first, *others = _expand_shift_call(node._replace(arguments=arguments))
    if others and not is_term:
        raise make_formula_error(
            "several lags inside an expression", "Make the lag the outermost call, as in y ~ lag(log(x), 0:2)"
        )
    return RNode("(", (reduce(lambda left, right: RNode("+", (left, right)), others, first),)) if others else first


def expand_shift_ranges(terms: Iterable[str]) -> tuple[str, ...]:
    """Return the SQL `terms`, in which one such as l(x, 0:2) is replaced by a term for each offset."""
    return tuple(item for term in terms for item in _expand_shift_range(term))


def _expand_shift_range(term: str) -> list[str]:
    """Return the terms that a SQL term such as l(x, 0:2) stands for, as a formula names them. Else only `term`."""
    call = re.fullmatch(rf"({'|'.join(SHIFT_FUNCTIONS)})\((_+)\)", mask_nested_text(term))
    arguments = split_top_level(term[slice(*call.span(2))], ",") if call else []
    if not (call and len(arguments) == 2 and (bounds := re.fullmatch(r"(-?\d+)\s*:\s*(-?\d+)", arguments[1]))):
        return [term]
    first, last = (RNode("-", (RNode(text[1:]),)) if text[0] == "-" else RNode(text) for text in bounds.groups())
    calls = _expand_shift_call(RNode(call[1], (RNode(arguments[0]), RNode(":", (first, last)))))
    return [f"{head}({', '.join(item.head for item in items)})" if items else head for head, items in calls]


def _expand_shift_call(node: RNode) -> list[RNode]:
    """Return a canonical call for each offset of a shift: l(x, -1:1) gives lead(x, 1), x and lag(x, 1).

    Any other node is returned unchanged.
    """
    if node.head not in SHIFT_FUNCTIONS or not node.arguments:
        return [node]
    value, *others = node.arguments
    offsets = [
        item.arguments[1] if item.head == "=" and item.arguments[0].head in OFFSET_ARGUMENT_NAMES else item
        for item in others
    ]
    if len(offsets) > 1 or any(item.head == "=" for item in (value, *offsets)):
        raise make_formula_error(
            f"{node.head}() with these arguments",
            "Write lag(x, 2) or lag(x, 0:2). To replace a missing lag, write coalesce(lag(x, 2), 0)",
        )
    constants = translate_constants(offsets[0]) if offsets else ["1"]
    return [_make_canonical_call(SHIFT_FUNCTIONS[node.head], value, constant) for constant in constants]


def _expand_responses(node: RNode) -> RNode:
    """Return the left side of a formula with canonical shifts. One with several offsets is several responses."""
    calls = tuple(expand_shifts(call, is_term=False) for call in _expand_shift_call(node))
    return RNode("c", calls) if len(calls) > 1 else calls[0]


def _make_canonical_call(function: str, value: RNode, offset: str) -> RNode:
    """Return the call of `function` with the SQL constant `offset`, as a lag or lead whose offset is positive."""
    offset = re.sub(r"^-0$", "0", offset)
    if function != "diff" and offset == "0":
        return RNode("I", (value,)) if value.is_operator else value
    if function != "diff" and offset.startswith("-"):
        function, offset = "lead" if function == "lag" else "lag", offset[1:]
    return RNode(function, (value, RNode("-", (RNode(offset[1:]),)) if offset[0] == "-" else RNode(offset)))
