"""Distribution functions that DuckDB lacks, as vectorized user-defined functions."""

from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from inspect import signature
from typing import Any

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
from scipy.special import chdtrc, digamma, polygamma, stdtr

from groupfit.linalg.arrays import Array
from groupfit.results.empirical_null import register_empirical_p_values


def _compute_t_p_value(t: Array, df: Array) -> Array:
    """Return the two-sided p-value of a t statistic."""
    return np.asarray(2 * stdtr(df, -np.abs(t)))


def _invert_trigamma(value: Array) -> Array:
    """Solve trigamma(x) = `value` by Newton's method on 1 / trigamma, which is nearly linear (Smyth 2004)."""
    x = 0.5 + 1 / value
    for _ in range(30):
        trigamma = polygamma(1, x)
        x = x + trigamma * (1 - trigamma / value) / polygamma(2, x)
    return x


def _compute_q_values(p_lists: pa.ChunkedArray) -> pa.Array:
    """Return (p, q) for each distinct p of each list, where q(i) = min over j ≥ i of m·p(j) / j.

    This is the Benjamini-Hochberg adjustment of m sorted p-values. SQL window functions take twice as long.
    """
    p = pl.element().sort()
    q = (p * p.len() / p.cum_count()).cum_min(reverse=True)
    return pl.Series(p_lists).list.eval(pl.struct(p=p, q=q).filter(p.ne_missing(p.shift()))).to_arrow()


NUMERIC_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "t_p": _compute_t_p_value,
    "chi2_p": lambda statistic, df: chdtrc(df, statistic),
    "digamma": lambda x: digamma(x),
    "trigamma": lambda x: polygamma(1, x),
    "inverse_trigamma": _invert_trigamma,
}


def register_sql_functions(connection: duckdb.DuckDBPyConnection) -> None:
    """Register `false_discovery_rates`, `empirical_p_values` and NUMERIC_FUNCTIONS, unless `connection` has them."""
    with suppress(duckdb.CatalogException):
        connection.execute("SELECT false_discovery_rates(NULL) WHERE false")
        return
    options: dict[str, Any] = {"type": "arrow", "null_handling": "special"}
    list_types: list[Any] = [connection.sqltype("DOUBLE[]"), connection.sqltype("STRUCT(p DOUBLE, q DOUBLE)[]")]
    connection.create_function("false_discovery_rates", _compute_q_values, list_types[:1], list_types[1], **options)
    register_empirical_p_values(connection)
    for name, function in NUMERIC_FUNCTIONS.items():
        types: list[Any] = ["DOUBLE"] * len(signature(function).parameters)
        connection.create_function(name, _wrap_for_arrow(function), types, types[0], **options)


def _wrap_for_arrow(function: Callable[..., Any]) -> Callable[..., pa.Array]:
    """Adapt a numpy `function` to take and return Arrow arrays, with NULL for NaN."""

    @wraps(function)
    def call_function(*columns: pa.ChunkedArray) -> pa.Array:
        with np.errstate(all="ignore"):
            values = function(*(pl.Series(column).to_numpy() for column in columns))
        return pl.Series(values, nan_to_null=True).to_arrow()

    return call_function
