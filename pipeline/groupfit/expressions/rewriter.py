"""The traversal that validates the syntax tree of an expression and rewrites it over the loaded columns."""

import secrets
from collections.abc import Callable
from datetime import datetime
from typing import Any, NamedTuple

from groupfit.errors import UsageError
from groupfit.expressions.durations import (
    is_numeric_operand,
    make_difference_template,
    make_product_template,
    validate_units,
)
from groupfit.expressions.literals import ISO_DATE, convert_comparison
from groupfit.expressions.null_propagation import (
    NAN_GUARD,
    NAN_PROPAGATING_FUNCTIONS,
    choose_null_guard,
    find_required_columns,
    insert_null_checks,
    make_domain_error_template,
)
from groupfit.expressions.role_inference import (
    depends_on_time_zone,
    get_unified_operands,
    infer_operand_role,
    is_condition,
)
from groupfit.expressions.syntax_tree import (
    ARITHMETIC_OPERATORS,
    DEPTH_MESSAGE,
    MAX_DEPTH,
    Node,
    TreeBuilder,
    find_column_refs,
    get_children,
    get_column_name,
    get_function_name,
    get_text_literal,
    is_comparison,
    is_numeric_cast,
    is_order_comparison,
    replace_node,
)
from groupfit.formula.r_functions import R_ARITHMETIC, R_MACROS
from groupfit.sources.columns import EXPRESSION_ROLES, KEY_ROLES, ColumnUse, Role

MAX_NODES = 20_000  # an argument counts once for each copy that a guard makes of it
MAX_FORMAT_DEPTH = 25  # DuckDB deserializes only shallow trees
WIDENED_SUFFIX = "w"  # of the copy of a column that is widened for arithmetic

FORBIDDEN_NODE_CLASSES = {
    "SUBQUERY": "a subquery",
    "WINDOW": "a window function",
    "STAR": "a list of columns",
    "PARAMETER": "a parameter",
    "POSITIONAL_REFERENCE": "a column number",
}
# These are replaced by constants, so that every pass and every worker of a run sees the same time.
CLOCK_FUNCTIONS = {
    **dict.fromkeys(["current_date", "today"], "DATE '{:%Y-%m-%d}'"),
    **dict.fromkeys(["now", "current_timestamp", "get_current_timestamp", "transaction_timestamp"], "TIMESTAMPTZ '{}'"),
    **dict.fromkeys(["localtimestamp", "current_localtimestamp"], "TIMESTAMP '{:%Y-%m-%d %H:%M:%S.%f}'"),
}
# Templates that replace a call before any other rewrite, by function name and argument count. All but `if` are R's.
MACROS = {
    **R_MACROS,
    ("if", 3): "CASE WHEN _0 THEN _1 ELSE _2 END",
    ("ifelse", 3): "CASE WHEN _0 THEN _1 WHEN NOT _0 THEN _2 END",
    # The quotient corrects the rounding error of 1 + x (Goldberg 1991, theorem 4). Adding 0 makes x an operand of
    # arithmetic in the first branch too, so that a key or a level is parsed as a number there.
    ("log1p", 1): "CASE WHEN 1 + _0 = 1 THEN _0 + 0 ELSE ln(1 + _0) * (_0 / ((1 + _0) - 1)) END",
}
FUNCTION_ALIASES = {"pmax": "greatest", "pmin": "least"}


class TypeContext(NamedTuple):
    """The type information for the second parse of an expression, after its columns have been typed."""

    get_type: Callable[[str], Any]  # returns the DuckDB type of SQL over the loaded columns
    time_unit: str | None = None  # of date differences; None leaves them unconverted
    converts_intervals: bool = False  # whether timestamp differences become numbers too


class _NodeContext(NamedTuple):
    """What the ancestors of a node determine about it."""

    role: Role  # of a column at this position
    is_compared: bool = False  # whether that column's values decide how a string literal is read
    is_widened: bool = False  # whether that column is widened for arithmetic
    depends_on_time_zone: bool = True
    is_nan_handled: bool = False  # whether a NaN here propagates into a value that is checked for it
    depth: int = 0
    copy_count: int = 1  # how often the ancestors' guards repeat the node
    uses_time_unit: bool = False  # whether a date difference here is converted to --time-unit


class ExpressionRewriter:
    """Rewrites one expression: renames its columns, guards its missing values and records what it uses."""

    def __init__(
        self, builder: TreeBuilder, now: datetime, date_format: str | None, is_stored: bool, types: TypeContext | None
    ) -> None:
        self._builder, self._now, self._date_format = builder, now, date_format
        self._is_stored, self._types = is_stored, types
        self.uses: dict[ColumnUse, None] = {}  # an ordered set
        self.calendar_uses: set[ColumnUse] = set()
        self.compared_uses: set[ColumnUse] = set()
        self.needs_types = self.uses_clock = self.casts_text = False
        self.difference_count = 0  # of the date differences that were converted
        self.domain_errors: list[Node] = []  # for each logarithm and root, the condition under which it is undefined
        self._subtree_sql: dict[str, str] = {}  # of the subtrees that were formatted separately, by placeholder
        self._node_count = 0
        self._lambda_parameters: set[str] = set()

    def rewrite_tree(self, tree: Node, role: Role) -> str:
        """Rewrite `tree`, a term with `role`, in place, and return its SQL."""
        uses_time_unit = bool(self._types and self._types.time_unit)
        # A NaN at the root is handled like a NaN in a column.
        root = _NodeContext(
            role if role in KEY_ROLES else "operand", is_nan_handled=True, uses_time_unit=uses_time_unit
        )
        return self.format_node(self._rewrite_node(tree, root))

    def format_node(self, node: Node) -> str:
        """Return the SQL of a rewritten node, including its separately formatted subtrees."""
        sql = self._builder.format_node(node)
        for placeholder, subtree_sql in reversed(self._subtree_sql.items()):
            sql = sql.replace(placeholder, subtree_sql)
        return sql

    def _rewrite_node(self, node: Node, context: _NodeContext) -> Node:
        """Validate and rewrite the subtree of `node`, and return the node that replaces it."""
        builder = self._builder
        self._node_count += context.copy_count
        if alias_target := FUNCTION_ALIASES.get(get_function_name(node)):
            node["function_name"], node["qualified_name"] = alias_target, {"path": [alias_target]}
        self._validate_node(node, context)
        if macro := MACROS.get((get_function_name(node), len(get_children(node)))):
            node = builder.fill_template(macro, get_children(node))
        node_class, function = node["class"], get_function_name(node)
        name = get_column_name(node) if node_class == "COLUMN_REF" else function
        if name in CLOCK_FUNCTIONS and (node_class == "FUNCTION" or name not in ("now", "today")):
            self.uses_clock = True
            return builder.parse_sql(CLOCK_FUNCTIONS[name].format(self._now))
        if node_class == "COLUMN_REF":
            if name not in self._lambda_parameters:
                self._rename_column(node, context)
            return node
        if node_class == "LAMBDA":
            parameters = get_children(node["lhs"]) or [node["lhs"]]
            self._lambda_parameters |= {get_column_name(ref) for ref in parameters if "column_names" in ref}

        children = get_children(node)
        # The guards are chosen first, because the children are rewritten in place.
        guard = choose_null_guard(node, context.is_nan_handled)
        required_columns = find_required_columns(node) if node_class == "CASE" else []
        copy_count = 4 if guard == NAN_GUARD else 2 if guard or any(required_columns) or function == "nullif" else 1
        if (function, len(children)) in R_MACROS:
            guard = R_ARITHMETIC[function]
            copy_count = guard.count("_1")
        self._rewrite_children(node, context, copy_count)
        if not self._lambda_parameters:
            self._convert_literals(node)
            guard = (
                self._choose_difference_template(node, context) or self._choose_product_template(node, context) or guard
            )
            if domain_error := make_domain_error_template(node):
                self.domain_errors.append(builder.fill_template(domain_error, children))
        self.casts_text |= is_numeric_cast(node) and any(use.role == "text" for use in self.uses)
        if any(required_columns):
            insert_null_checks(node, required_columns, builder)
        if guard:
            node = builder.fill_template(guard, [node, *children])
        if context.depth % MAX_FORMAT_DEPTH == MAX_FORMAT_DEPTH - 1 and children:
            placeholder = f"subtree_{secrets.token_hex(8)}"
            self._subtree_sql[placeholder] = builder.format_node(node)
            return builder.parse_sql(placeholder)
        return node

    def _rename_column(self, column_ref: Node, context: _NodeContext) -> None:
        """Record the use of a column, and replace its name by that of the loaded column."""
        use = ColumnUse(column_ref["column_names"][0], context.role)
        self.uses[use] = None
        if context.depends_on_time_zone:
            self.calendar_uses.add(use)
        if context.is_compared and use.role in ("level", "value"):
            self.compared_uses.add(use)
        is_widened = context.is_widened and use.role in EXPRESSION_ROLES
        column_ref["column_names"][0] = use.name + WIDENED_SUFFIX if is_widened else use.name

    def _rewrite_children(self, node: Node, context: _NodeContext, copy_count: int) -> None:
        """Rewrite the children of `node` in place. Its guard repeats each of them `copy_count` times."""
        children, function, builder = get_children(node), get_function_name(node), self._builder
        is_choice = node["type"] in ("OPERATOR_COALESCE", "CASE_EXPR")
        child_context = context._replace(
            is_compared=context.is_compared or _has_type_dependent_literal(node),
            is_widened=node["class"] == "FUNCTION" or (context.is_widened and is_choice),
            depends_on_time_zone=depends_on_time_zone(node),
            is_nan_handled=function in NAN_PROPAGATING_FUNCTIONS,
            depth=context.depth + 1,
            copy_count=context.copy_count * copy_count,
        )
        roles = [
            infer_operand_role(node, index, context.role, builder) if find_column_refs(child) else context.role
            for index, child in enumerate(children)
        ]
        has_difference = []
        for child, role in zip(children, roles, strict=True):
            previous_count = self.difference_count
            uses_time_unit = context.uses_time_unit and is_numeric_operand(node, child)
            is_boolean_operand = function in ARITHMETIC_OPERATORS and is_condition(child, builder)
            rewritten = self._rewrite_node(child, child_context._replace(role=role, uses_time_unit=uses_time_unit))
            replace_node(child, builder.fill_template("_0::BIGINT", [rewritten]) if is_boolean_operand else rewritten)
            has_difference.append(self.difference_count > previous_count)
        if self._types and self._types.time_unit:
            validate_units(node, has_difference, self._types.time_unit)

    def _convert_literals(self, node: Node) -> None:
        """Convert the string literals of `node`, in place, to the type of the operands that they are unified with."""
        children, builder = get_unified_operands(node), self._builder
        literals = [(child, text) for child in children if (text := get_text_literal(child)) is not None]
        operands = [child for child in children if "literal" not in child]
        texts = [text for _, text in literals]
        if not operands or all(map(ISO_DATE.match, texts)):
            return
        self.needs_types = True
        if not self._types:
            return
        is_ordered = is_order_comparison(node)
        operand_type = self._types.get_type(self.format_node(operands[0]))
        is_explicit_text = operand_type.id == "varchar" and operands[0]["class"] in ("CAST", "FUNCTION")
        comparison = (
            None if is_explicit_text else convert_comparison(texts, is_ordered, operand_type, self._date_format)
        )
        if "" in texts and operand_type.id == "varchar" and not is_ordered:
            # An empty string is loaded as NULL, which code = '' must still match.
            replace_node(operands[0], builder.fill_template("coalesce(_0, '')", [operands[0]]))
        # A node other than a comparison returns one of its operands, whose value must not change.
        if comparison and (comparison.operand_template == "_0" or is_comparison(node)):
            for operand in operands:
                replace_node(operand, builder.fill_template(comparison.operand_template, [operand]))
            for (child, _), literal_sql in zip(literals, comparison.literals, strict=True):
                replace_node(child, builder.parse_sql(literal_sql))

    def _choose_difference_template(self, node: Node, context: _NodeContext) -> str | None:
        """Return a template that converts `node` to --time-unit if it is a date difference, else None."""
        children, types = get_children(node), self._types
        if get_function_name(node) != "-" or len(children) != 2:
            return None
        if any("literal" in child and get_text_literal(child) is None for child in children):
            return None
        self.needs_types = True
        if not (context.uses_time_unit and types and types.time_unit):
            return None
        operand_types = [types.get_type(self.format_node(child)) for child in children if "literal" not in child]
        template = make_difference_template(operand_types, types.time_unit, types.converts_intervals)
        self.difference_count += template is not None
        return template

    def _choose_product_template(self, node: Node, context: _NodeContext) -> str | None:
        """Return a template that converts the dates in `node` to --time-unit if it is a product or a power of terms."""
        children, operator, types = get_children(node), get_function_name(node), self._types
        factors = children[:1] if operator == "^" else children
        if operator not in ("*", "^") or not all(map(find_column_refs, factors)):
            return None
        self.needs_types = True
        if not (context.uses_time_unit and types and types.time_unit):
            return None
        template = make_product_template(
            operator, [types.get_type(self.format_node(child)) for child in children], types.time_unit
        )
        self.difference_count += template is not None
        return template

    def _validate_node(self, node: Node, context: _NodeContext) -> None:
        """Raise a UsageError if `node` exceeds a size limit or is not a deterministic function of one row."""
        node_class, function = node["class"], get_function_name(node)
        if context.depth > MAX_DEPTH:
            raise UsageError(DEPTH_MESSAGE)
        if self._node_count > MAX_NODES:
            raise UsageError(f"expands to more than the limit of {MAX_NODES:,} nodes")
        if description := FORBIDDEN_NODE_CLASSES.get(node_class):
            raise UsageError(f"contains {description}; only an expression over one row is allowed")
        if node_class == "COLLATE" and context.role in KEY_ROLES:
            raise UsageError("has a collation, but keys are compared exactly; use lower() or strip_accents()")
        if node_class != "FUNCTION" or node["is_operator"] or function in CLOCK_FUNCTIONS:
            return
        if node["schema"] not in ("", "main"):
            raise UsageError(f"calls a method; write {function}({node['schema']}) instead")
        if function == "log" and len(node["arguments"]) == 1 and not self._is_stored:
            raise UsageError("calls log(), which is base 10 in SQL but natural in R and numpy; write ln() or log10()")
        forbidden = self._builder.forbidden_functions
        if reason := forbidden.get(f"{function}/{len(node['arguments'])}") or forbidden.get(function):
            raise UsageError(f"calls {function}(), {reason}; only deterministic functions of one row are allowed")


def _has_type_dependent_literal(node: Node) -> bool:
    """Return whether `node` has a string literal whose meaning depends on the type of the other operands."""
    texts = [text.lower() for operand in get_unified_operands(node) if (text := get_text_literal(operand))]
    # A comparison with only 'true' and 'false' ignores case, so it needs no type.
    return bool(set(texts) - {"true", "false"} if is_comparison(node) else texts)
