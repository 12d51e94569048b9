"""Parse a term's SQL text into an Expression over the loaded columns."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

from groupfit.config.options import ReadOptions
from groupfit.errors import UsageError
from groupfit.expressions.literals import ISO_DATE
from groupfit.expressions.null_propagation import find_null_tested_columns
from groupfit.expressions.rewriter import CLOCK_FUNCTIONS, FUNCTION_ALIASES, ExpressionRewriter, TypeContext
from groupfit.expressions.shifts import ShiftedUse, ShiftExpander
from groupfit.expressions.syntax_tree import (
    Node,
    TreeBuilder,
    get_children,
    get_column_name,
    get_function_name,
    is_order_comparison,
)
from groupfit.formula.shifts import has_shift_call
from groupfit.runtime.engine import Engine
from groupfit.runtime.sql import render_sql
from groupfit.sources.columns import ColumnUse, Role

MAX_LENGTH = 20_000


@dataclass(frozen=True)
class Expression:
    """A term as SQL over the loaded columns."""

    sql: str
    uses: tuple[ColumnUse, ...]
    uses_clock: bool = False
    column: ColumnUse | None = None  # set if the term is a bare column, in which case `sql` is empty
    calendar_uses: tuple[ColumnUse, ...] = ()  # those whose effect can depend on the time zone
    # The condition that a row has no missing input, but one is outside the domain of a logarithm or a root.
    undefined_sql: str | None = None
    ordered_uses: tuple[ColumnUse, ...] = ()  # those that are direct operands of an order comparison
    compared_uses: tuple[ColumnUse, ...] = ()  # those compared with a literal that may be a date or a boolean
    needs_types: bool = False  # it has a subtraction or a compared literal, whose SQL depends on the column types
    has_scaled_difference: bool = False  # it converts a date difference to --time-unit
    shifted_uses: tuple[ShiftedUse, ...] = ()  # the columns that `sql` takes from other rows. `uses` has their sources
    parsed_at: datetime | None = field(default=None, compare=False, repr=False)  # the value of its clock functions

    @property
    def copied_column(self) -> ColumnUse | None:
        """The column whose values the term has unchanged: a bare column, or a lag or a lead of one."""
        sources = (item.source for item in self.shifted_uses if self.sql == render_sql(t"({item.use.name:identifier})"))
        return self.column or next(sources, None)


class ExpressionParser:
    """Parses the terms of one model. `is_stored` skips the ambiguity checks, which applied when it was fitted."""

    def __init__(self, engine: Engine, read_options: ReadOptions, is_stored: bool, now: datetime | None = None) -> None:
        self._builder, self._read_options, self.is_stored = TreeBuilder(engine), read_options, is_stored
        self._now = now or datetime.now(ZoneInfo(read_options.time_zone) if read_options.time_zone else UTC)

    def parse_term(self, text: str, role: Role, types: TypeContext | None = None) -> Expression:
        """Return the Expression for `text`, or raise a UsageError whose message is a clause without its subject."""
        if len(text) > MAX_LENGTH:
            raise UsageError(f"is longer than the limit of {MAX_LENGTH:,} characters")
        tree = self._builder.parse_sql(text)
        names = tree["column_names"] if tree["class"] == "COLUMN_REF" else []
        if len(names) == 1 and names[0].lower() not in CLOCK_FUNCTIONS:
            use = ColumnUse(names[0], role)
            return Expression("", (use,), column=use)
        expander = ShiftExpander(self._builder)
        if has_shift_call(text):
            expander.expand_tree(tree)
        null_tested_columns, ordered_columns = find_null_tested_columns(tree), _find_ordered_columns(tree)
        rewriter = ExpressionRewriter(self._builder, self._now, self._read_options.date_format, self.is_stored, types)
        sql = rewriter.rewrite_tree(tree, role)
        if rewriter.casts_text and self._read_options.decimal == "," and "replace" not in text.lower():
            raise UsageError(
                "casts text to a number, which ignores --decimal; to skip invalid values, list them in --na"
            )
        return Expression(
            sql,
            expander.list_source_uses(rewriter.uses),
            uses_clock=rewriter.uses_clock,
            calendar_uses=expander.list_source_uses(rewriter.calendar_uses),
            undefined_sql=_render_undefined_condition(rewriter, null_tested_columns) if role == "number" else None,
            ordered_uses=expander.list_source_uses(
                use for use in rewriter.uses if use.column.lower() in ordered_columns
            ),
            compared_uses=expander.list_source_uses(rewriter.compared_uses),
            needs_types=rewriter.needs_types,
            has_scaled_difference=rewriter.difference_count > 0,
            shifted_uses=expander.list_shifted_uses(rewriter.uses),
            parsed_at=self._now,
        )


def _render_undefined_condition(rewriter: ExpressionRewriter, null_tested_columns: set[str]) -> str | None:
    """Return `Expression.undefined_sql`, or None if the expression has no logarithm or root."""
    if not rewriter.domain_errors:
        return None
    has_domain_error = " OR ".join(map(rewriter.format_node, rewriter.domain_errors))
    required_uses = [use for use in rewriter.uses if use.column.lower() not in null_tested_columns]
    conditions = [t"({has_domain_error:sql})", *(t"{use.name:identifier} IS NOT NULL" for use in required_uses)]
    return " AND ".join(map(render_sql, conditions))


def _find_ordered_columns(node: Node) -> set[str]:
    """Return the columns that are direct operands of an order comparison, greatest() or least()."""
    children = get_children(node)
    names = {name for child in children for name in _find_ordered_columns(child)}
    is_ordering = is_order_comparison(node) or get_function_name(node) in (
        *FUNCTION_ALIASES,
        *FUNCTION_ALIASES.values(),
    )
    # ISO dates sort correctly as text.
    if is_ordering and not any(ISO_DATE.match(child.get("literal", {}).get("text", "")) for child in children):
        names |= {get_column_name(child) for child in children if child["class"] == "COLUMN_REF"}
    return names
