"""The observed rates of a category's levels, which a report shows beside percent effects and odds ratios."""

import polars as pl

from groupfit.config.aggregation_plan import HOLDOUT_KEY, OFFSET_KEY
from groupfit.linalg.levels import format_level_labels
from groupfit.reporting.levels import ReportTerm
from groupfit.results.schema import ResultSchema
from groupfit.runtime.engine import Engine
from groupfit.runtime.sql import build_key_match_sql, render_sql_file


def list_rated_categories(schema: ResultSchema) -> dict[str, str]:
    """Return, by regressor, the cell key of each category that is a regressor on its own and has rates.

    Windows share their cells, and only a log link makes an offset an exposure, so other such models have no rates.
    """
    model, link = schema.model, schema.model.response_family.link
    if link.is_identity or model.is_rolling or (model.offset and not link.is_log):
        return {}
    return {
        regressor.text: model.level_keys[regressor.categories[0].term].name
        for regressor in model.regressors
        if len(regressor.categories) == 1 and not regressor.numeric
    }


def add_level_rates(rows: pl.DataFrame, terms: list[ReportTerm], schema: ResultSchema, engine: Engine) -> pl.DataFrame:
    """Add `rate` and `base_rate` to the `rows` of `FitSelection.load_terms`, from the view `stats`."""
    if not (categories := list_rated_categories(schema)):
        return rows
    rates = pl.concat(
        _load_rates(key, schema, engine).with_columns(regressor=pl.lit(regressor))
        for regressor, key in categories.items()
    )
    levels = pl.DataFrame(
        [(index, term.regressor, term.levels[0]) for index, term in enumerate(terms) if term.regressor in categories],
        {"term": pl.Int64, "regressor": pl.String, "level": pl.String},
        orient="row",
    )
    base_rates = rates.rename({"level": "base", "rate": "base_rate"})
    return (
        rows.join(levels, "term", "left", maintain_order="left")
        .join(rates, ["fit", "regressor", "level"], "left", maintain_order="left")
        .join(base_rates, ["fit", "regressor", "base"], "left", maintain_order="left")
        .drop("regressor", "level")
    )


def _load_rates(level_key: str, schema: ResultSchema, engine: Engine) -> pl.DataFrame:
    """Return `fit`, `level` and `rate` for the category whose column in `stats` is `level_key`."""
    model = schema.model
    pairs = [(t"s.{key:identifier}", t"f.{f'key{index}':identifier}") for index, key in enumerate(schema.row_keys)]
    sql = render_sql_file(
        "report/level_rates",
        level=level_key,
        weight=schema.weight_column,
        exposure=t"exp(s.{OFFSET_KEY:identifier})" if model.offset else 1,
        key_match=build_key_match_sql(pairs),
        is_fitted=t"s.{HOLDOUT_KEY:identifier} IS NOT true" if model.holdout else True,
    )
    rates = engine.collect_query(sql)
    return rates.with_columns(level=format_level_labels(rates["level"]))
