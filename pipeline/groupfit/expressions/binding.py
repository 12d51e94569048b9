"""Bind the terms of a model to typed columns, as the SQL relation `source_rows`."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import polars as pl

from groupfit.aggregation.rows import RowColumns, Variable
from groupfit.aggregation.totals import list_required_totals
from groupfit.errors import UsageError
from groupfit.expressions.conversions import get_time_type, render_condition
from groupfit.expressions.input_columns import render_input_columns, render_select_list
from groupfit.expressions.joins import SOURCE_PLACEHOLDER, ComputedKey, render_joins
from groupfit.expressions.parsed_model import OptionTerm, ParsedModel
from groupfit.expressions.parser import Expression
from groupfit.expressions.row_builder import RowBuilder
from groupfit.expressions.series import SeriesLayout, build_series_layout
from groupfit.expressions.term_types import TypeResolver
from groupfit.runtime.engine import Engine
from groupfit.runtime.sql import render_sql, render_sql_file
from groupfit.sources.columns import FREE_TEXT_ROLES, ColumnUse, Schema, to_frame_schema


class SeriesBinding(NamedTuple):
    """What a scan needs to compute the shifted columns."""

    layout: SeriesLayout
    binding: Binding  # its `source_rows` has the columns of `layout`, for all rows, and reads no shifted column
    shifted_schema: Schema


@dataclass(frozen=True)
class Binding:
    """The relation `source_rows` of sql/source_rows.sql, and the meaning of its columns."""

    columns: RowColumns  # those that are aggregated
    xs: list[Variable]  # every numeric x, including those that are aggregated as cell keys
    x_is_time: list[bool]
    extra_keys: dict[OptionTerm, str]  # the column of each of the parsed model's extra keys
    scaled_terms: tuple[str, ...]  # the terms with a date difference that is converted to --time-unit
    time_type: str | None
    # The loaded column behind each column, if the relation only renames columns.
    source_columns: dict[str, str] | None
    _clauses: dict[str, str]  # the values of the placeholders of sql/source_rows.sql, except the source
    _joins_sql: str
    series: SeriesBinding | None = None  # if a term has a lag, a lead or a difference

    def render_joined_source(self, source: str) -> str:
        """Return SQL for the relation `source` with the columns of the lookup tables."""
        return self._joins_sql.replace(SOURCE_PLACEHOLDER, source)

    def render_rows(self, source: str) -> str:
        """Return the query that computes `source_rows` from the relation `source`."""
        return render_sql_file("source_rows", source=source, **self._clauses)


def fill_null_types(schema: Schema) -> Schema:
    """Return `schema` with String or Float64 for the columns that are empty in every file."""
    fallback = {use: pl.String() if use.role in FREE_TEXT_ROLES else pl.Float64() for use in schema}
    return {use: fallback[use] if dtype == pl.Null else dtype for use, dtype in schema.items()}


def bind_model(parsed_model: ParsedModel, schema: Schema, time_zone: str, engine: Engine) -> Binding:
    """Type-check the terms of `parsed_model` against `schema`, and return their SQL."""
    model = parsed_model.model
    schema = {use: dtype for use, dtype in schema.items() if use.role != "carried"} | parsed_model.lookup_schema
    shifts = parsed_model.find_shifted_uses(schema)
    shifted_schema = {
        shifted.use: schema[shifted.source] if shifted.source else pl.Boolean()
        for uses in shifts.values()
        for shifted in uses
    }
    unshifted_schema, schema = schema, schema | shifted_schema
    inputs = render_input_columns(schema, parsed_model)
    resolver = TypeResolver(schema, render_select_list(inputs), engine)
    parsed_model = resolver.reparse_terms(parsed_model)
    typed_terms = resolver.infer_term_types(parsed_model)
    for term in parsed_model.get_option_terms("formula"):
        if typed_terms[term].sql_type.id == "boolean":
            raise UsageError(
                f'--formula: "{term.text}" is true or false, and R would fit a coefficient for each value here. '
                "Add the lower-order terms, as in a*b or + 1, or write as.numeric(a) to use it as 0 or 1."
            )

    builder = RowBuilder(parsed_model, schema, time_zone, typed_terms)
    group_keys = builder.add_group_keys()
    xs = [builder.add_x(f"x{number}", term) for number, term in enumerate(parsed_model.numeric_x, 1)]
    builder.add_weights_and_offset()
    cell_keys = [builder.add_cell_key(key) for key in model.cell_keys]
    y_terms = parsed_model.get_option_terms("y")
    ys = [builder.add_y(f"y{number}", term) for number, term in enumerate(y_terms, 1)]
    extra_keys = builder.add_extra_keys()
    conditions = [render_condition(typed_terms[term]) for term in parsed_model.get_option_terms("where")]

    pool_keys = [*group_keys, *(key.name for key in model.unpooled_keys)]
    columns = RowColumns(
        keys=[*group_keys, *cell_keys],
        pool_keys=pool_keys if len(pool_keys) < len(group_keys) + len(cell_keys) else None,
        xs=xs if model.response_family.is_least_squares else [],
        ys=ys,
        has_weights=bool(model.weights or model.counts),
        has_counts=bool(model.counts),
        has_zero_origin=not model.response_family.is_least_squares,
        totals=list_required_totals(model, any(y.undefined_column for y in ys)),
    )
    scaled_terms = tuple(
        term.text
        for term, expression in parsed_model.terms.items()
        if isinstance(expression, Expression) and expression.has_scaled_difference
    )
    time_terms = parsed_model.get_option_terms("time")
    binding = Binding(
        columns,
        xs,
        x_is_time=[typed_terms[term].is_time for term in parsed_model.numeric_x],
        extra_keys=extra_keys,
        scaled_terms=scaled_terms,
        time_type=get_time_type(typed_terms[time_terms[0]]) if model.is_rolling else None,
        source_columns=None
        if conditions or parsed_model.joins
        else _find_source_columns(builder.columns, inputs, schema),
        _clauses={
            "terms": render_select_list(builder.columns),
            "inputs": resolver.inputs_sql,
            "where_clause": render_sql(t"\nWHERE {conditions[0]:sql}") if conditions else "",
        },
        _joins_sql=render_joins(parsed_model.joins, schema, _bind_join_keys(parsed_model, schema, engine), engine),
    )
    if not shifts:
        return binding
    layout = build_series_layout(parsed_model, shifts, typed_terms, time_zone)
    unshifted_inputs = render_select_list(render_input_columns(unshifted_schema, parsed_model))
    series_binding = replace(
        binding,
        source_columns=None if parsed_model.joins else _find_source_columns(layout.columns, inputs, schema),
        _clauses={"terms": render_select_list(layout.columns), "inputs": unshifted_inputs, "where_clause": ""},
        _joins_sql=render_joins(
            parsed_model.joins, unshifted_schema, _bind_join_keys(parsed_model, schema, engine), engine
        ),
    )
    return replace(binding, series=SeriesBinding(layout, series_binding, shifted_schema))


def _bind_join_keys(
    parsed_model: ParsedModel, schema: Schema, engine: Engine
) -> dict[ColumnUse, ColumnUse | ComputedKey]:
    """Return the column or the typed expression of each term of --on."""
    keys: dict[ColumnUse, ColumnUse | ComputedKey] = {}
    for term in parsed_model.get_option_terms("on"):
        expression = parsed_model.resolve_term(term, schema)
        assert expression
        if expression.column:
            keys[term.use] = expression.column
            continue
        input_schema = {use: schema[use] for use in expression.uses}
        inputs = render_input_columns(input_schema, parsed_model)
        query = render_sql(
            t"SELECT {expression.sql:sql} AS key FROM (SELECT {render_select_list(inputs):sql} FROM source)"
        )
        no_keys = engine.collect_query(query, {"source": pl.DataFrame(schema=to_frame_schema(input_schema))})
        keys[term.use] = ComputedKey(expression.sql, inputs, no_keys["key"].dtype)
    return keys


def _find_source_columns(columns: dict[str, str], inputs: dict[str, str], schema: Schema) -> dict[str, str] | None:
    """Return the loaded column that each of `columns` equals, or None if any of them needs computing."""
    names_by_sql = {
        render_sql(t"{name:sql}::DOUBLE") if dtype == pl.Float64 else name: use.name
        for use, dtype in schema.items()
        if inputs[name := render_sql(t"{use.name:identifier}")] == name
        and (dtype.is_integer() or dtype in (pl.Float64, pl.String, pl.Date))
    }
    if not set(columns.values()) <= names_by_sql.keys():
        return None
    return {name: names_by_sql[sql] for name, sql in columns.items()}
