"""Layout of a batch of fits as rows of `fits`, `terms`, `effects` and `tests`. FitBatch computes the values."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from groupfit.aggregation.cells import expand_ranges
from groupfit.estimation.fitted import FitBatch
from groupfit.estimation.status import Status
from groupfit.linalg.arrays import Array
from groupfit.results.arrays import build_table_with_run_id, to_dictionary_array, to_numeric_array
from groupfit.results.keys import build_key_columns
from groupfit.results.schema import (
    BASE_LEVEL_COLUMN,
    CARRIES_DROPPED_COLUMN,
    FITS_COLUMNS,
    SINGLE_X_COLUMNS,
    TERM_STATISTICS,
    TESTS_COLUMNS,
    ResultSchema,
)

COUNT_COLUMNS = {
    "n",
    "n_dropped",
    "n_undefined",
    "n_downweighted",
    "df_resid",
    "n_clusters",
    "n_times",
    "holdout_n",
    "holdout_unscored",
}


class TableRows(NamedTuple):
    """The rows of one table for one FitBatch, without key columns."""

    fit_index: Array | None  # each row's fit, or None if there is one row per fit
    columns: dict[str, pa.Array]


def build_tables(
    partitions: Sequence[tuple[Array, FitBatch]], schema: ResultSchema, run_id: str
) -> dict[str, pa.Table]:
    """Return a batch's tables by name. Each partition is paired with the indices of its fits within the batch."""
    chunks: dict[str, list[tuple[Array, pa.Table]]] = {}
    for fit_indices, fit_batch in partitions:
        keys = build_key_columns(fit_batch.keys, schema, fit_batch.windows)
        for name, (fit_index, columns) in _build_rows(fit_batch, schema).items():
            row_keys = (
                keys
                if fit_index is None
                else {key: values.take(to_numeric_array(fit_index, True)) for key, values in keys.items()}
            )
            chunks.setdefault(name, []).append(
                (
                    fit_indices if fit_index is None else fit_indices[fit_index],
                    build_table_with_run_id(row_keys | columns, run_id),
                )
            )
    return {name: _concat_in_fit_order(tables) for name, tables in chunks.items()}


def _concat_in_fit_order(chunks: list[tuple[Array, pa.Table]]) -> pa.Table:
    """Concatenate tables and sort their rows, stably, by the fit indices that each table is paired with."""
    fit_indices, tables = zip(*chunks, strict=True)
    if len(tables) == 1:
        return tables[0]
    return pa.concat_tables(tables).take(to_numeric_array(np.argsort(np.concatenate(fit_indices), kind="stable"), True))


def _build_rows(fit_batch: FitBatch, schema: ResultSchema) -> dict[str, TableRows]:
    """Return the rows of each table that `schema` stores, except `stats`."""
    inference = fit_batch.compute_term_inference()
    tables = {"fits": _build_fit_rows(fit_batch, inference, schema)}
    if schema.has_terms_table:
        tables["terms"] = _build_term_rows(fit_batch, inference, schema)
    if schema.model.absorb:
        tables["effects"] = _build_effect_rows(fit_batch, schema)
    if schema.model.test:
        tables["tests"] = _build_test_rows(fit_batch, schema)
    if schema.model.covariance:
        tables["covariance"] = _build_covariance_rows(fit_batch, inference["se"], schema)
    return tables


def _build_fit_rows(fit_batch: FitBatch, inference: dict[str, Array], schema: ResultSchema) -> TableRows:
    """Return one row per fit."""
    model, undefined = schema.model, np.full(len(fit_batch.status), np.nan)
    values = {"aic": undefined, "bic": undefined} | fit_batch.statistics
    for name, column in SINGLE_X_COLUMNS["intercept"].items():
        values[column] = inference[name][0] if model.has_intercept else undefined
    if model.has_one_slope:
        values |= {column: inference[name][-1] for name, column in SINGLE_X_COLUMNS["slope"].items()}
    if model.regressors:
        values["f_p"] = fit_batch.compute_overall_p_value(inference["p"])
    count_columns = COUNT_COLUMNS - {"df_resid"} if model.half_life else COUNT_COLUMNS
    columns = {name: to_numeric_array(column, name in count_columns) for name, column in values.items()}
    columns["status"] = to_dictionary_array(fit_batch.status, [status.name for status in Status])
    if schema.has_terms_table and model.regressors:
        columns["dropped_terms"] = _list_dropped_terms(fit_batch).to_arrow()
    return TableRows(None, {name: columns[name] for name in FITS_COLUMNS if name in columns})


def _list_dropped_terms(fit_batch: FitBatch) -> pl.Series:
    """Return each fit's collinear terms as comma-separated text, or NULL if it has none."""
    dropped = pl.repeat(None, len(fit_batch.status), dtype=pl.String, eager=True)
    if not (is_dropped := fit_batch.coefficients.is_dropped & fit_batch.has_estimates).any():
        return dropped
    terms = fit_batch.terms.term_table
    dropped_rows = terms.filter(is_dropped[terms["term_index"].to_numpy(), terms["fit"].to_numpy()])
    joined = dropped_rows.group_by("fit", maintain_order=True).agg(pl.col("term").str.join(", "))
    return dropped.scatter(joined["fit"], joined["term"])


def _build_term_rows(fit_batch: FitBatch, inference: dict[str, Array], schema: ResultSchema) -> TableRows:
    """Return one row per coefficient of each fit."""
    fit_index, term_index = np.nonzero(fit_batch.terms.is_present.T)
    has_categories = schema.model.has_categories
    columns = {"term": _name_terms(fit_batch, term_index, schema)}
    columns |= {name: to_numeric_array(inference[name][term_index, fit_index]) for name in TERM_STATISTICS}
    with np.errstate(over="ignore"):
        for name, statistic in schema.ratio_columns.items():
            columns[name] = to_numeric_array(np.exp(inference[statistic][term_index, fit_index]))
    if has_categories:
        columns[BASE_LEVEL_COLUMN] = fit_batch.terms.term_table[BASE_LEVEL_COLUMN].to_arrow()
    columns[CARRIES_DROPPED_COLUMN] = pl.Series(fit_batch.find_aliased_terms()[term_index, fit_index]).to_arrow()
    return TableRows(fit_index, columns)


def _name_terms(fit_batch: FitBatch, term_index: Array, schema: ResultSchema) -> pa.Array:
    """Return the name of each coefficient of each fit, given its index among the terms of the batch."""
    if schema.model.has_categories:
        return fit_batch.terms.term_table["term"].to_arrow()
    return to_dictionary_array(term_index, schema.common_terms)


@np.errstate(all="ignore")
def _build_covariance_rows(fit_batch: FitBatch, se: Array, schema: ResultSchema) -> TableRows:
    """Return one row per ordered pair of coefficients of each fit. It is NULL if either has no standard error."""
    fit_index, term_index = np.nonzero(fit_batch.terms.is_present.T)
    term_counts = fit_batch.terms.is_present.sum(axis=0)
    first, second = expand_ranges((np.cumsum(term_counts) - term_counts)[fit_index], term_counts[fit_index])
    fit, a, b = fit_index[first], term_index[first], term_index[second]
    matrix = fit_batch.covariance.compute_matrix(fit_batch.coefficients.term_combinations.loadings)
    names = _name_terms(fit_batch, term_index, schema)
    columns = {
        "term": names.take(to_numeric_array(first, True)),
        "other_term": names.take(to_numeric_array(second, True)),
        "covariance": to_numeric_array(np.where(np.isfinite(se[a, fit] + se[b, fit]), matrix[a, b, fit], np.nan)),
    }
    return TableRows(fit, columns)


def _build_effect_rows(fit_batch: FitBatch, schema: ResultSchema) -> TableRows:
    """Return one row per level of each fixed effect of each fit."""
    fit_indices, labels, estimates = zip(*fit_batch.estimate_effects(), strict=True)
    names = [*(effect.term for effect in schema.model.effects), *(slope.text for slope in schema.model.absorbed_slopes)]
    order = np.argsort(fit_index := np.concatenate(fit_indices), kind="stable")
    columns = {
        "effect": to_dictionary_array(np.arange(len(fit_indices)).repeat(list(map(len, fit_indices)))[order], names),
        "level": pl.concat(labels).gather(order).to_arrow(),
        "estimate": to_numeric_array(np.concatenate(estimates)[order]),
    }
    return TableRows(fit_index[order], columns)


def _build_test_rows(fit_batch: FitBatch, schema: ResultSchema) -> TableRows:
    """Return one row per hypothesis of each fit."""
    names, inference = [hypothesis.name for hypothesis in schema.model.hypotheses], fit_batch.compute_test_inference()
    fit_index, test_index = np.divmod(np.arange(len(fit_batch.status) * len(names)), len(names))
    columns = {name: to_numeric_array(inference[name].ravel(), name == "df") for name in TESTS_COLUMNS[1:-1]}
    return TableRows(fit_index, {"test": to_dictionary_array(test_index, names)} | columns)
