"""Validation that a model neither fits the codes of a categorical column as numbers nor orders it alphabetically."""

import json
from collections.abc import Iterator

import polars as pl

from groupfit.errors import DataError
from groupfit.expressions.parsed_model import LookupRequirements, OptionTerm, ParsedModel
from groupfit.expressions.parser import Expression
from groupfit.expressions.rewriter import WIDENED_SUFFIX
from groupfit.expressions.syntax_tree import PREDICATE_TYPES, Node, get_children
from groupfit.runtime.engine import Engine
from groupfit.runtime.sql import render_sql
from groupfit.sources.columns import MEASURE_ROLES, ColumnUse, Schema
from groupfit.sources.schema.column_traits import ColumnTraits


def validate_category_uses(parsed_model: ParsedModel, types: Schema, traits: ColumnTraits, engine: Engine) -> None:
    """Raise DataError if an x, a y or a weight is a declared category, or does arithmetic with one.

    A comparison such as `plant = 2` treats it as a category, and a cast states that its levels are numbers.
    Ordering text levels is an error in any term: R and pandas use the declared order, but SQL sees only the text.
    """
    # A prediction follows its stored model, and a lookup's columns are validated with those of the source.
    if parsed_model.is_prediction or isinstance(parsed_model, LookupRequirements):
        return
    declaring_files = {use: example.file for (use, trait), example in traits.items() if trait == "category"}
    joined_types = types | parsed_model.lookup_schema
    for term in parsed_model.terms:
        if not (expression := parsed_model.resolve_term(term, types)):
            continue
        if term.role in MEASURE_ROLES and not declaring_files.keys().isdisjoint(expression.uses):
            for use in _find_numeric_uses(expression, joined_types, engine):
                if use in declaring_files:
                    raise _make_numeric_use_error(term, use.column, declaring_files[use])
        for use in expression.ordered_uses:
            if use in declaring_files and joined_types[use] == pl.String:
                column = _quote_if_needed(use.column)
                raise DataError(
                    f'{declaring_files[use]}: column "{use.column}" is a category, which {term} would order '
                    f"alphabetically. Name the levels, as in {column} IN ('a', 'b'), or write {column}::varchar if "
                    "that is intended."
                )


def _find_numeric_uses(expression: Expression, types: Schema, engine: Engine) -> list[ColumnUse]:
    """Return the uses that `expression` treats as numbers without an explicit cast."""
    if expression.column:
        return [expression.column]
    query = render_sql(t"SELECT {expression.sql:sql}")
    tree = json.loads(engine.collect_query(render_sql(t"SELECT json_serialize_sql({query})")).item())
    names = set(_iter_operand_columns(tree["statements"][0]["node"]["select_list"][0]))
    sources = {use: use for use in expression.uses} | {item.use: item.source for item in expression.shifted_uses}
    operands = (source for use, source in sources.items() if {use.name, use.name + WIDENED_SUFFIX} & names)
    return [use for use in operands if use and use.role == "operand" and types[use].is_numeric()]


def _iter_operand_columns(node: Node) -> Iterator[str]:
    """Yield the columns below a `node` of DuckDB's parse tree, except those inside a cast or a predicate."""
    if node["class"] == "COLUMN_REF":
        yield node["column_names"][0]
    elif node["class"] != "CAST" and not PREDICATE_TYPES.match(node["type"]):
        for child in get_children(node):
            yield from _iter_operand_columns(child)


def _make_numeric_use_error(term: OptionTerm, column: str, display_path: str) -> DataError:
    category_hint = f"For one term per level, write C({column}). " if term.role == "x" else ""
    return DataError(
        f'{display_path} declares column "{column}" to be a category, but {term} would fit it as a number. '
        f"{category_hint}If its levels are quantities, write {_quote_if_needed(column)}::double."
    )


def _quote_if_needed(column: str) -> str:
    """Return `column` as a user would write it in an expression."""
    return column if column.isidentifier() else render_sql(t"{column:identifier}")
