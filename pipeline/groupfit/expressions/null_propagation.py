"""Propagate missing values through the SQL constructs that would otherwise replace them with data."""

import re

from groupfit.expressions.syntax_tree import (
    ARITHMETIC_OPERATORS,
    Node,
    TreeBuilder,
    find_column_refs,
    get_children,
    get_column_name,
    get_function_name,
    is_order_comparison,
)
from groupfit.runtime.sql import render_sql

# These skip a NULL argument, so greatest(65 - temp, 0) would be 0 where temp is missing.
NULL_SKIPPING_FUNCTIONS = ("greatest", "least", "concat", "concat_ws", "list_value")
NULL_TEST_TYPES = re.compile("OPERATOR_(COALESCE|IS_NULL|IS_NOT_NULL)|COMPARE_(NOT_)?DISTINCT_FROM")
LOGARITHMS = ("ln", "log", "log2", "log10")
# DuckDB sorts NaN above every number, so `ln(y) > 0` would hold for a negative y. The guards make NaN a missing value.
FUNCTION_GUARDS = {
    **dict.fromkeys([*LOGARITHMS, "sqrt"], "CASE WHEN isfinite(_0) THEN _0 END"),
    "isnan": "coalesce(_0, true)",
}
NAN_FUNCTIONS = ("/", "//", "%", "**", "^", "pow", "power", "fdiv", "fmod", "asin", "acos", "acosh", "atanh")
NAN_GUARD = "nullif(_0, TRY(cast_to_type('NaN', _0)))"  # valid for any type
NAN_PROPAGATING_FUNCTIONS = (*ARITHMETIC_OPERATORS, *NAN_FUNCTIONS, *FUNCTION_GUARDS)


def choose_null_guard(node: Node, is_nan_handled: bool) -> str | None:
    """Return a template that makes `node` NULL where its value is missing, or None if it needs none.

    In the template, _0 is the node and _1, _2, … are its arguments. `is_nan_handled` says that a NaN from the node
    propagates into a value that has a guard of its own.
    """
    function = get_function_name(node)
    if function in NULL_SKIPPING_FUNCTIONS:
        indexes = [index for index, child in enumerate(get_children(node), 1) if find_column_refs(child)]
        condition = " AND ".join(render_sql(t"_{index} IS NOT NULL") for index in indexes)
        return render_sql(t"CASE WHEN {condition:sql} THEN _0 END") if indexes else None
    return FUNCTION_GUARDS.get(function, NAN_GUARD if not is_nan_handled and _can_return_nan(node) else None)


def _can_return_nan(node: Node) -> bool:
    function = get_function_name(node)
    return function in NAN_FUNCTIONS or (
        function in ARITHMETIC_OPERATORS and any(map(_can_return_nan, get_children(node)))
    )


def make_domain_error_template(node: Node) -> str | None:
    """Return the condition on the arguments _0, _1, … under which a logarithm or a root is undefined, else None."""
    function, arguments = get_function_name(node), get_children(node)
    if function in LOGARITHMS:
        last_index = len(arguments) - 1
        # A ratio is infinite where its denominator is 0.
        return render_sql(t"_{last_index} <= 0 OR isinf(_{last_index}::DOUBLE)")
    if function in ("^", "**", "pow", "power") and arguments[-1].get("literal", {}).get("kind") != "INTEGER":
        return "_0 < 0"
    return "_0 < 0" if function == "sqrt" else None


def find_null_tested_columns(node: Node) -> set[str]:
    """Return the columns whose missing values the expression handles explicitly, as with coalesce or IS NULL."""
    if NULL_TEST_TYPES.match(node["type"]) or get_function_name(node) in ("isnan", "ifnull"):
        return set(map(get_column_name, find_column_refs(node)))
    return {name for child in get_children(node) for name in find_null_tested_columns(child)}


def find_required_columns(case: Node) -> list[list[Node]]:
    """Return, for each WHEN of `case`, the columns whose NULL makes the CASE NULL if the condition is NULL.

    They are the columns that the condition compares by order, since a missing temperature is neither cold nor warm,
    and those that a result uses. A NULL that is only tested for equality, as in promo = 'y', counts as not equal.
    """
    results = [*(check["then_expr"] for check in case["case_checks"]), case["else_expr"]]
    result_columns = {get_column_name(column) for result in results for column in find_column_refs(result)}
    null_tested_columns = find_null_tested_columns(case)
    required_columns = []
    for check in case["case_checks"]:
        names = (result_columns | _find_order_compared_columns(check["when_expr"])) - null_tested_columns
        required_columns.append([ref for ref in find_column_refs(check["when_expr"]) if get_column_name(ref) in names])
    return required_columns


def _find_order_compared_columns(node: Node) -> set[str]:
    """Return the columns that occur anywhere inside an order comparison."""
    if is_order_comparison(node):
        return set(map(get_column_name, find_column_refs(node)))
    return {name for child in get_children(node) for name in _find_order_compared_columns(child)}


def insert_null_checks(case: Node, required_columns: list[list[Node]], builder: TreeBuilder) -> None:
    """Precede each WHEN of `case` by one that returns NULL if the condition and a required column are NULL."""
    checks = []
    for check, columns in zip(case["case_checks"], required_columns, strict=True):
        if columns:
            is_missing = " OR ".join(render_sql(t"_{index} IS NULL") for index in range(1, len(columns) + 1))
            template = render_sql(t"CASE WHEN ({is_missing:sql}) AND _0 IS NULL THEN NULL END")
            checks += builder.fill_template(template, [check["when_expr"], *columns])["case_checks"]
        checks.append(check)
    case["case_checks"] = checks
