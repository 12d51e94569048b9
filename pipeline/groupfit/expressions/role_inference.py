"""Infer the role of each operand of an expression. The role determines how a text column is parsed for it."""

import re

from groupfit.expressions.literals import ISO_DATE, NUMBER, choose_compared_role, is_typed_literal
from groupfit.expressions.syntax_tree import (
    ARITHMETIC_OPERATORS,
    PREDICATE_TYPES,
    Node,
    ProbeStatus,
    TreeBuilder,
    get_cast_type,
    get_children,
    get_function_name,
    get_text_literal,
    is_comparison,
    is_numeric_cast,
    is_order_comparison,
)
from groupfit.sources.columns import Role

TEXT_SAMPLE, DOUBLE_SAMPLE = "'1'::VARCHAR", "1::DOUBLE"
TYPED_SAMPLES = ("1::BIGINT", DOUBLE_SAMPLE, "DATE '2026-01-01'", "TIMESTAMP '2026-01-01'")


def is_condition(node: Node, builder: TreeBuilder) -> bool:
    """Return whether `node` evaluates to a boolean, which SQL doesn't accept in arithmetic."""
    if node["class"] == "FUNCTION" and get_function_name(node) not in ARITHMETIC_OPERATORS and get_children(node):
        return any(builder.probe_call(node, 0, sample)[1] == "BOOLEAN" for sample in (TEXT_SAMPLE, DOUBLE_SAMPLE))
    if node["type"] in ("OPERATOR_COALESCE", "CASE_EXPR"):
        return is_condition(node.get("else_expr") or get_children(node)[-1], builder)
    is_predicate = PREDICATE_TYPES.match(node["type"]) is not None
    return is_predicate or get_cast_type(node).startswith("BOOL") or node.get("literal", {}).get("kind") == "BOOLEAN"


def depends_on_time_zone(node: Node) -> bool:
    """Return whether the value of `node` can depend on the time zone when its operands are instants."""
    has_only_columns = all(child["class"] == "COLUMN_REF" for child in get_children(node))
    if has_only_columns and (get_function_name(node) == "-" or re.match("COMPARE_|OPERATOR_IS_", node["type"])):
        return False
    return not re.match("timezone$|epoch", get_function_name(node))


def get_unified_operands(node: Node) -> list[Node]:
    """Return the operands that SQL casts to a common type: both sides of a comparison, or the results of a choice."""
    if is_comparison(node):
        return get_children(node)
    if node["class"] == "CASE":
        operands = [*(check["then_expr"] for check in node["case_checks"]), node["else_expr"]]
    elif node["type"] == "OPERATOR_COALESCE" or get_function_name(node) in ("nullif", "ifnull", "greatest", "least"):
        operands = get_children(node)
    else:
        return []
    # A label, as in coalesce(code, 'none'), makes the result text.
    return operands if all(map(is_typed_literal, _get_text_literals(operands))) else []


def _get_text_literals(nodes: list[Node]) -> list[str]:
    return [text for node in nodes if (text := get_text_literal(node)) is not None]


def _has_numeric_literal(node: Node) -> bool:
    return any(
        NUMBER.fullmatch(child.get("literal", {}).get("text", ""))
        for child in get_children(node)
        if get_text_literal(child) is None
    )


def infer_operand_role(node: Node, operand_index: int, node_role: Role, builder: TreeBuilder) -> Role:
    """Return the role of one operand of `node`, whose own result has `node_role`.

    Numeric comparisons get the role "operand", so that one invalid value is an error and can't make them textual.
    """
    function = get_function_name(node)
    if node["class"] == "CAST":
        if node["try_cast"] or get_cast_type(node) in ("VARCHAR", "TEXT", "STRING"):
            return "text"
        return "operand" if is_numeric_cast(node) else "value"
    if function in ARITHMETIC_OPERATORS or (function in ("greatest", "least") and _has_numeric_literal(node)):
        return "operand"
    texts = _get_text_literals(get_children(node))
    is_ordered = is_order_comparison(node)
    if texts and get_unified_operands(node) and (is_comparison(node) or not all(map(ISO_DATE.match, texts))):
        return choose_compared_role(texts, is_ordered)
    if function and (role := _infer_argument_role(node, operand_index, builder)):
        return role
    if not all(map(ISO_DATE.match, texts)) or node["type"] == "ARRAY_SLICE":
        return "text"
    if not PREDICATE_TYPES.match(node["type"]):
        return node_role
    has_constant = any("literal" in child and "NULL" not in child["literal"]["kind"] for child in get_children(node))
    return "operand" if is_ordered or (is_comparison(node) and has_constant) else "value"


def _infer_argument_role(call: Node, argument_index: int, builder: TreeBuilder) -> Role | None:
    """Probe which types a function accepts. Return None if it passes its argument through, as greatest() does."""
    text_status, text_result_type = builder.probe_call(call, argument_index, TEXT_SAMPLE)
    typed_status, typed_result_type = ProbeStatus.REJECTED, ""
    for sample in TYPED_SAMPLES:
        if typed_status < ProbeStatus.EXECUTED:
            probe = builder.probe_call(call, argument_index, sample)
            typed_status, typed_result_type = max((typed_status, typed_result_type), probe)
    if text_status != typed_status:
        return "text" if text_status > typed_status else "operand"
    # A function that accepts any type, such as format(), must see the original text, which the role "key" preserves.
    return "key" if text_status != ProbeStatus.REJECTED and text_result_type == typed_result_type else None
