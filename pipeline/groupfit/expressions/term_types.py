"""Infer the type of each term in DuckDB, and reparse the terms whose SQL depends on the types of their columns."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import duckdb
import polars as pl

from groupfit.errors import UsageError, summarize_error
from groupfit.expressions.conversions import TypedTerm
from groupfit.expressions.parsed_model import OptionTerm, ParsedModel
from groupfit.expressions.parser import Expression, ExpressionParser
from groupfit.expressions.rewriter import WIDENED_SUFFIX, TypeContext
from groupfit.runtime.engine import Engine
from groupfit.runtime.sql import render_sql, render_sql_file
from groupfit.sources.columns import MEASURE_ROLES, Schema, to_frame_schema


@dataclass(frozen=True)
class TypeResolver:
    """Determines the DuckDB types of terms over the columns of `schema`, without reading any row."""

    schema: Schema
    inputs_sql: str  # the select list of `render_input_columns`
    engine: Engine

    def reparse_terms(self, parsed_model: ParsedModel) -> ParsedModel:
        """Return `parsed_model` with its compared literals and date differences converted for the column types."""
        terms = dict(parsed_model.terms)
        for term in parsed_model.terms:
            expression = parsed_model.resolve_term(term, self.schema)
            if expression and expression.needs_types:
                try:
                    terms[term] = self._reparse_term(term, expression, parsed_model)
                except UsageError as error:
                    raise UsageError(f"{term} {error}.") from None
        return replace(parsed_model, terms=terms)

    def infer_term_types(self, parsed_model: ParsedModel) -> dict[OptionTerm, TypedTerm]:
        """Return each term with its SQL and type, or raise a UsageError for the first that DuckDB can't bind.

        A term whose columns are absent is a NULL double.
        """
        sql_by_term = {term: _render_term(parsed_model.resolve_term(term, self.schema)) for term in parsed_model.terms}
        try:
            sql_types = self._query_types(list(sql_by_term.values()), rejects_aggregates=True)
        except duckdb.Error:
            for term, sql in sql_by_term.items():
                try:
                    self._query_types([sql], rejects_aggregates=True)
                except duckdb.Error as error:
                    raise UsageError(f"{term} can't be computed: {format_term_error(error)}.") from None
            raise
        return {
            term: TypedTerm(term, sql, sql_type)
            for (term, sql), sql_type in zip(sql_by_term.items(), sql_types, strict=True)
        }

    def _reparse_term(self, term: OptionTerm, expression: Expression, parsed_model: ParsedModel) -> Expression:
        """Return `expression` parsed again with the types of its columns, and with --time-unit where that applies."""
        parser = ExpressionParser(self.engine, parsed_model.read_options, is_stored=True, now=expression.parsed_at)
        parse_term, time_unit = partial(parser.parse_term, term.text, term.role), parsed_model.model.time_unit
        with suppress(duckdb.Error):  # infer_term_types reports it
            has_only_doubles = all(self.schema[use] == pl.Float64 and use.role != "level" for use in expression.uses)
            if expression.uses_clock or not has_only_doubles:
                expression = parse_term(TypeContext(self._query_type))
            if not _uses_time_unit(term, parsed_model):
                return expression
            try:
                is_time = TypedTerm(term, expression.sql, self._query_type(expression.sql)).is_time
            except duckdb.BinderException:  # as in ln(a - b), which SQL can't compute from an INTERVAL
                return parse_term(TypeContext(self._query_type, time_unit, converts_intervals=True))
            if not is_time and time_unit != "day":
                return parse_term(TypeContext(self._query_type, time_unit))
        return expression

    def _query_type(self, sql: str) -> Any:
        return self._query_types([sql])[0]

    def _query_types(self, expressions: list[str], rejects_aggregates: bool = False) -> list[Any]:
        """Return the DuckDB type of each of the SQL `expressions`."""
        # An aggregate inside a macro passes the parser, but is an error in a WHERE clause.
        tests = [render_sql(t"{sql:sql} IS NULL") for sql in expressions if rejects_aggregates and sql.startswith("(")]
        query = render_sql_file(
            "source_rows",
            terms=[t"{sql:sql} AS t{index}" for index, sql in enumerate(expressions)],
            inputs=self.inputs_sql,
            source="source",
            where_clause=t" WHERE {' AND '.join(tests):sql}" if tests else "",
        )
        return list(self.engine.infer_column_types(query, to_frame_schema(self.schema)).values())


def _render_term(expression: Expression | None) -> str:
    if expression is None:
        return "NULL::DOUBLE"
    return render_sql(t"{expression.column.name:identifier}") if expression.column else expression.sql


def _uses_time_unit(term: OptionTerm, parsed_model: ParsedModel) -> bool:
    """Return whether the date differences in `term` are converted to --time-unit."""
    if term.role not in MEASURE_ROLES or term.option in ("weights", "counts"):
        return False
    return parsed_model.scaled_terms is None or term.text in parsed_model.scaled_terms


def format_term_error(error: duckdb.Error) -> str:
    """Return the first line of DuckDB's message, with the source's column names instead of the loaded ones."""
    return re.sub(rf"#[0-9a-f]{{8}}{WIDENED_SUFFIX}?", "", summarize_error(error)).removeprefix("Invalid Input Error: ")
