"""The loaded columns as the terms of a model see them: with NaN and --na values as NULL, and widened for arithmetic."""

from collections.abc import Mapping

import polars as pl

from groupfit.expressions.parsed_model import ParsedModel
from groupfit.expressions.rewriter import WIDENED_SUFFIX
from groupfit.runtime.sql import render_sql
from groupfit.sources.columns import EXPRESSION_ROLES, MEASURE_ROLES, VERBATIM_ROLES, Schema
from groupfit.sources.schema.value_formats import get_numeric_na_values


def render_input_columns(schema: Schema, parsed_model: ParsedModel) -> dict[str, str]:
    """Return the SQL of each use in `schema`, and of its widened copy if it has one, by quoted name."""
    na_texts, na_numbers = parsed_model.read_options.na, get_numeric_na_values(parsed_model.read_options)
    # An --na value that a term names, as in note <> '-', is left for that term to handle.
    unnamed_na_texts = [
        text for text in na_texts if not any(render_sql(t"{text}") in term.text for term in parsed_model.terms)
    ]
    na_texts_by_role = {"level": na_texts, "text": unnamed_na_texts, "value": unnamed_na_texts}
    columns = {}
    for use, dtype in schema.items():
        name = value = t"{use.name:identifier}"
        if dtype.is_float() and use.role not in (*MEASURE_ROLES, "remainder"):
            value = t"CASE WHEN NOT isnan({name}) THEN {name} END"
        if na_numbers and dtype.is_numeric() and use.role not in (*VERBATIM_ROLES, "remainder"):
            float_type = t"FLOAT" if dtype == pl.Float32 else t"DOUBLE"
            constants = [t"{number}::{float_type}" for number in na_numbers]
            value = t"CASE WHEN {name}::{float_type} NOT IN ({constants}) THEN {value} END"
        if dtype == pl.String and (texts := na_texts_by_role.get(use.role)):
            value = t"CASE WHEN {name} NOT IN ({texts}) THEN {name} END"
        columns[render_sql(name)] = render_sql(value)
        if use.role in EXPRESSION_ROLES:
            widened_name = render_sql(t"{use.name + WIDENED_SUFFIX:identifier}")
            columns[widened_name] = render_sql(t"({value}){_get_widening_cast(dtype):sql}")
    return columns


def _get_widening_cast(dtype: pl.DataType) -> str:
    """Return the cast that keeps arithmetic on `dtype` from overflowing or rounding early, or "" if it needs none."""
    if dtype.is_float():
        return "::DOUBLE"
    if dtype == pl.UInt64:
        return "::HUGEINT"
    return "::BIGINT" if dtype.is_integer() or dtype == pl.Boolean else ""


def render_select_list(columns: Mapping[str, str]) -> str:
    """Return a select list with one line for each of `columns`, which maps SQL names to SQL expressions."""
    return ",\n    ".join(
        name if sql == name else render_sql(t"{sql:sql} AS {name:sql}") for name, sql in columns.items()
    )
