"""Rewrite lags, leads and differences as expressions over shifted columns, which scan/shifting.py computes.

lag(ln(x), 2) becomes ln(x'), where x' is the x of the row that is two periods earlier.
"""

import re
from collections.abc import Iterable
from copy import deepcopy
from typing import NamedTuple

from groupfit.config.periods import PERIOD_UNITS
from groupfit.errors import UsageError
from groupfit.expressions.rewriter import CLOCK_FUNCTIONS, MAX_NODES
from groupfit.expressions.syntax_tree import (
    Node,
    TreeBuilder,
    find_column_refs,
    get_children,
    get_column_name,
    get_function_name,
    replace_node,
)
from groupfit.formula.shifts import SHIFT_FUNCTIONS
from groupfit.sources.columns import ColumnUse

OBSERVATION_UNIT = "obs"
CALENDAR_UNITS = ("d", "w", "mo", "q", "y")  # their length depends on the time zone
OFFSET_PATTERN = re.compile(rf"(-?[0-9]{{1,15}})|(-?[0-9]{{1,5}})({'|'.join([*PERIOD_UNITS, OBSERVATION_UNIT])})")


class Offset(NamedTuple):
    """The distance back to another row of a series; negative for a lead. A plain number has an empty unit."""

    period_count: int
    unit: str

    def __str__(self) -> str:
        return f"{'lag' if self.period_count > 0 else 'lead'} {abs(self.period_count)}{self.unit}"


type OffsetPath = tuple[Offset, ...]  # of nested shifts, the outermost first


class ShiftedUse(NamedTuple):
    """A column whose value is that of `source` in the row that `path` leads to, or null if there is none."""

    use: ColumnUse
    source: ColumnUse | None  # None for the constant true, which only marks that the row exists
    path: OffsetPath


class ShiftExpander:
    """Expands the shifts of one expression, and records the columns that it introduces."""

    def __init__(self, builder: TreeBuilder) -> None:
        self._builder = builder
        self._origins: dict[str, tuple[str | None, OffsetPath]] = {}  # the source column and the path, by new name

    def expand_tree(self, node: Node) -> None:
        """Replace each shift in the tree of `node`, in place."""
        children = get_children(node)
        for child in children:
            self.expand_tree(child)
        if node["class"] != "FUNCTION" or not (function := SHIFT_FUNCTIONS.get(get_function_name(node))):
            return
        if len(children) not in (1, 2) or node["schema"] or not find_column_refs(children[0]):
            raise UsageError(f"must call {function}() with a term and an offset, as in {function}(x, 2)")
        value, offset = children[0], _parse_offset(children[1]) if len(children) == 2 else Offset(1, "")
        if function == "lead":
            offset = offset._replace(period_count=-offset.period_count)
        shifted = self._shift_tree(value, offset) if offset.period_count else value
        replace_node(node, self._builder.fill_template("_0 - _1", [value, shifted]) if function == "diff" else shifted)

    def list_shifted_uses(self, uses: Iterable[ColumnUse]) -> tuple[ShiftedUse, ...]:
        """Return those of `uses` that are shifted columns."""
        origins = ((use, *self._origins[use.column]) for use in uses if use.column in self._origins)
        return tuple(
            ShiftedUse(use, None if column is None else use._replace(column=column), path)
            for use, column, path in origins
        )

    def list_source_uses(self, uses: Iterable[ColumnUse]) -> tuple[ColumnUse, ...]:
        """Return the distinct uses to load for `uses`, in which a shifted column stands for its source."""
        uses = list(uses)
        sources = {shifted.use: shifted.source for shifted in self.list_shifted_uses(uses)}
        return tuple(dict.fromkeys(filter(None, (sources.get(use, use) for use in uses))))

    def _shift_tree(self, value: Node, offset: Offset) -> Node:
        """Return a copy of `value` that is evaluated in the row at `offset`."""
        value = deepcopy(value)
        column_refs = find_column_refs(value)
        if len(column_refs) > MAX_NODES // 20:  # each nested diff() doubles them
            raise UsageError(f"shifts more than the limit of {MAX_NODES // 20:,} columns")
        for column_ref in column_refs:
            name, names = get_column_name(column_ref), column_ref["column_names"]
            if name not in CLOCK_FUNCTIONS or name in ("now", "today"):
                column, path = self._origins.get(names[0], (names[0], ()))
                names[0] = self._add_column(column, (offset, *path))
        if value["class"] == "COLUMN_REF":
            return value
        # Without the row, even coalesce(x, 0) has no value.
        marker = self._builder.parse_sql("marker")
        marker["column_names"][0] = self._add_column(None, (offset,))
        return self._builder.fill_template("CASE WHEN _0 IS NULL THEN NULL ELSE _1 END", [marker, value])

    def _add_column(self, column: str | None, path: OffsetPath) -> str:
        """Record a shifted column, and return its name."""
        name = f"{'' if column is None else column} @ {', '.join(map(str, path))}"
        self._origins[name] = column, path
        return name


def _parse_offset(node: Node) -> Offset:
    """Return the offset in the second argument of a shift: a whole number, or a period such as '1mo'."""
    is_negated = get_function_name(node) == "-" and len(get_children(node)) == 1
    literal = (get_children(node)[0] if is_negated else node).get("literal", {})
    if not (match := OFFSET_PATTERN.fullmatch(literal.get("text", ""))):
        raise UsageError(
            "has an invalid offset; write a whole number, a period in s, min, h, d, w, mo, q or y such as '1mo', "
            "or a number of rows such as '1obs'"
        )
    return Offset(int(match[1] or match[2]) * (-1 if is_negated else 1), match[3] or "")
