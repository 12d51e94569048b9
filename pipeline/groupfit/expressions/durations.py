"""Convert differences of dates and timestamps in an x, a y or an offset to --time-unit."""

from collections.abc import Sequence
from typing import Any

from groupfit.errors import UsageError
from groupfit.expressions.syntax_tree import (
    ARITHMETIC_OPERATORS,
    Node,
    find_column_refs,
    get_cast_type,
    get_children,
    get_function_name,
    is_numeric_cast,
)
from groupfit.runtime.sql import render_sql

SECONDS_PER_UNIT = {"second": 1, "minute": 60, "hour": 3600, "day": 86400, "week": 604800, "year": 31557600}
SAME_UNIT_FUNCTIONS = ("+", "-", "%", "greatest", "least", "nullif", "ifnull")  # all their operands have one unit
SCALING_OPERATORS = ("*", "/", "//")
NUMERIC_FUNCTIONS = (
    *ARITHMETIC_OPERATORS,
    *SAME_UNIT_FUNCTIONS,
    *("abs", "pow", "power", "sqrt", "cbrt", "exp", "ln", "log", "log2", "log10"),
    *("floor", "ceil", "ceiling", "round", "round_even", "r_round", "trunc", "sin", "cos", "tanh", "asinh"),
)


def is_numeric_operand(node: Node, child: Node) -> bool:
    """Return whether `node` computes a number from `child`, as opposed to testing it or building a date from it."""
    if node["class"] == "CASE":
        return all(child is not check["when_expr"] for check in node["case_checks"])
    return get_function_name(node) in NUMERIC_FUNCTIONS or node["type"] == "OPERATOR_COALESCE" or is_numeric_cast(node)


def is_date_or_timestamp(sql_type: Any) -> bool:
    return bool(sql_type.id == "date" or sql_type.id.startswith("timestamp"))


def make_difference_template(operand_types: Sequence[Any], time_unit: str, converts_intervals: bool) -> str | None:
    """Return a template that converts the subtraction _0 to `time_unit`, or None if it needs no conversion."""
    if not all(map(is_date_or_timestamp, operand_types)):
        return None
    unit_seconds = SECONDS_PER_UNIT[time_unit]
    if all(operand_type.id == "date" for operand_type in operand_types):
        return None if time_unit == "day" else render_sql(t"_0 * {SECONDS_PER_UNIT['day']}e0 / {unit_seconds}e0")
    return render_sql(t"epoch_us(_0) / {unit_seconds * 10**6}e0") if converts_intervals else None


def make_product_template(operator: str, operand_types: Sequence[Any], time_unit: str) -> str | None:
    """Return a template for _1 * _2 or _1 ^ _2 in which a date counts `time_unit` since 1970. None without a date."""
    if not any(map(is_date_or_timestamp, operand_types)):
        return None
    operands = []
    for index, operand_type in enumerate(operand_types, 1):
        cast = "" if operand_type.id == "date" else "::TIMESTAMPTZ"
        elapsed = t"(epoch(_{index}{cast:sql}) / {SECONDS_PER_UNIT[time_unit]}e0)"
        operands.append(render_sql(elapsed if is_date_or_timestamp(operand_type) else t"_{index}"))
    return f" {operator} ".join(operands)


def validate_units(node: Node, has_difference: Sequence[bool], time_unit: str) -> None:
    """Raise a UsageError if `node` combines a date difference with a number of ambiguous unit, as in (a - b) / 7.

    `has_difference` says, for each child, whether it contains a difference that was converted to `time_unit`.
    """
    if time_unit == "day" or not any(has_difference):
        return
    numbers = [
        child
        for child, is_converted in zip(get_children(node), has_difference, strict=True)
        if not is_converted and is_numeric_operand(node, child) and not _is_unitless(child)
    ]
    if get_function_name(node) in SCALING_OPERATORS:
        is_ambiguous = not all(map(find_column_refs, numbers))
    elif get_function_name(node) in SAME_UNIT_FUNCTIONS or node["type"] in ("OPERATOR_COALESCE", "CASE_EXPR"):
        is_ambiguous = bool(numbers)
    else:
        is_ambiguous = "INT" in get_cast_type(node)
    if is_ambiguous:
        raise UsageError(
            f"combines a difference of dates with a number that may assume days or --time-unit {time_unit}; "
            "write a - b as date_diff('day', b, a), which is always in days"
        )


def _is_unitless(node: Node) -> bool:
    """Return whether `node` is the literal 0 or NULL, which are the same in every unit."""
    constant = node.get("literal", {})
    text = constant.get("text", "")
    return "NULL" in constant.get("kind", "") or (text != "" and text.strip("0.") == "")
