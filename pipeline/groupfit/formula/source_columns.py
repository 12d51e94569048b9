"""The parts of a formula whose meaning depends on the source: `.`, categories without C(), and `pi`."""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from groupfit.formula.r_syntax import DOT, RNode, unquote_token
from groupfit.formula.spellings import PI
lazy from groupfit.runtime.sql import render_sql

TERM_OPERATORS = ("(", "+", "-", "*", ":", "/", "^", "%in%")
CATEGORY_OPERATORS = (*TERM_OPERATORS, "lag", "lead")  # a category among their operands stays one
R_CONSTANTS = {"pi": PI, "NA": RNode("NULL")}


class SourceColumns(NamedTuple):
    """The names and kinds of a source's columns, which resolve a formula. The default is for an unread source."""

    names: tuple[str, ...] = ()  # of the source and its lookup tables
    dot_names: tuple[str, ...] = ()  # those that `.` can stand for
    declared_categories: frozenset[str] = frozenset()
    word_columns: frozenset[str] = frozenset()
    response_levels: Mapping[str, tuple[str, str]] = {}  # the failure and the success of a binomial y, by column

    def find_column(self, name: str) -> str:
        """Return the column that `name` refers to, preferring the same letter case, or `name` if there is none."""
        matches = (column for column in self.names if column.casefold() == name.casefold())
        return name if name in self.names else next(matches, name)

    def get_column(self, node: RNode) -> str:
        """Return the column that the name `node` refers to."""
        return self.find_column(unquote_token(node.head))


def iter_names(node: RNode, operators: Collection[str] | None = None) -> Iterator[RNode]:
    """Yield the names in a tree. With `operators`, only those that have no other ancestor."""
    if node.is_name:
        yield node
    elif operators is None or node.head in operators:
        for argument in node.arguments:
            yield from iter_names(argument, operators)


def resolve_constants(node: RNode, columns: SourceColumns) -> RNode:
    """Return the tree with `pi` and `NA` as constants. As in R, a column of that name comes first."""
    if node.head in R_CONSTANTS and node.is_name and node.head not in columns.names:
        return R_CONSTANTS[node.head]
    return RNode(node.head, tuple(resolve_constants(argument, columns) for argument in node.arguments))


def resolve_terms(terms: RNode, columns: SourceColumns, other_parts: Collection[RNode] = ()) -> RNode:
    """Return `terms` with C() around each category, and with the columns that `.` stands for as its arguments.

    Those are the columns that `other_parts` of the formula don't use, in the spelling that they have in `terms`.
    """
    spellings = {columns.get_column(name): name for name in iter_names(terms, TERM_OPERATORS)}
    used_columns = {columns.get_column(name) for part in other_parts for name in iter_names(part)}
    dot_columns = [column for column in columns.names if column in columns.dot_names or column in spellings]
    dot_names = [
        spellings.get(column) or _make_name(column)
        for column in dict.fromkeys([*dot_columns, *spellings])
        if column not in used_columns
    ]
    categories = columns.declared_categories | columns.word_columns

    def resolve_node(node: RNode) -> RNode:
        value = unwrap_shift(node)
        if value.is_name:
            return RNode("C", (node,)) if columns.get_column(value) in categories else node
        if node.head == DOT or node.head in TERM_OPERATORS:
            return RNode(node.head, tuple(map(resolve_node, dot_names if node.head == DOT else node.arguments)))
        return node

    return resolve_node(terms)


def unwrap_shift(node: RNode) -> RNode:
    """Return the term that a lag or a lead shifts, or any other node unchanged."""
    return unwrap_shift(node.arguments[0]) if node.head in ("lag", "lead") and node.arguments else node


def has_dot(node: RNode) -> bool:
    return node.head == DOT or any(map(has_dot, node.arguments))


def _make_name(column: str) -> RNode:
    """Return the node that refers to `column`."""
    return RNode(column if column.isidentifier() else render_sql(t"{column:identifier}"))
