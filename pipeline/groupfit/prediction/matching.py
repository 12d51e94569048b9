"""Match the keys of new rows to those of a result, across differences of type and text format."""

import polars as pl

from groupfit.estimation.predictor import match_rows_exactly
from groupfit.runtime.formatting import format_as_text, is_infinite_date
from groupfit.sources.columns import find_common_dtype, get_canonical_dtype
from groupfit.sources.keys import canonicalize_keys, has_alternative_formats

NANOSECONDS_PER_TICK = {"day": 86_400 * 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
INFINITE_NANOSECONDS = 2**100  # exceeds every finite date


def match_keys(known: pl.DataFrame, rows: pl.DataFrame) -> pl.Series:
    """Return the index of each of `rows` among the distinct keys `known`, or null.

    A key without an exact match still matches if exactly one known key has the same value in another format.
    """
    types = pl.Schema({name: _find_comparison_dtype(dtype, rows[name].dtype) for name, dtype in known.schema.items()})
    cast_names = [name for name in types if not known[name].dtype == rows[name].dtype == types[name]]
    known_keys, row_keys = (
        side.with_columns(_cast_keys(side[name], types[name]) for name in cast_names) for side in (known, rows)
    )
    # A cast to Float64 can make two long integers equal.
    match_rows = match_rows_exactly if types == known.schema else _match_unique_keys
    indexes = match_rows(known_keys, row_keys)
    unmatched = indexes.is_null().arg_true()
    row_keys = row_keys[unmatched]
    # Skipping columns of words saves 30% on rows of unknown groups.
    if not (names := [column.name for column in row_keys if has_alternative_formats(column)]):
        return indexes
    for name in names:
        # Text such as 1.10 may be a code, so it counts as a number only against a float or decimal column.
        parses_fractions = any(side[name].dtype.is_float() or side[name].dtype.is_decimal() for side in (known, rows))
        known_keys = known_keys.with_columns(canonicalize_keys(known[name], parses_fractions))
        row_keys = row_keys.with_columns(canonicalize_keys(rows[name][unmatched], parses_fractions))
    return indexes.scatter(unmatched, _match_unique_keys(known_keys, row_keys))


def _match_unique_keys(known: pl.DataFrame, rows: pl.DataFrame) -> pl.Series:
    """Return the index of each of `rows` in `known`, or null if it doesn't occur there exactly once."""
    unique_indexes = known.is_unique().arg_true()
    return unique_indexes.gather(match_rows_exactly(known[unique_indexes], rows))


def _find_comparison_dtype(a: pl.DataType, b: pl.DataType) -> pl.DataType:
    return find_common_dtype(get_canonical_dtype(a, "key"), get_canonical_dtype(b, "key")) or pl.String()


def _cast_keys(keys: pl.Series, dtype: pl.DataType) -> pl.Series:
    """Convert keys for comparison as `dtype`. Timestamps become Int128 nanoseconds, which hold 9999-12-31 too."""
    if dtype == pl.String:
        return format_as_text(keys)
    if dtype != pl.Datetime:
        return keys.cast(dtype)
    if keys.dtype == pl.Null:
        return keys.cast(pl.Int128)
    ticks = pl.lit(keys.to_physical()).cast(pl.Int128)
    nanoseconds = ticks * NANOSECONDS_PER_TICK[getattr(keys.dtype, "time_unit", "day")]
    infinity = ticks.sign() * pl.lit(INFINITE_NANOSECONDS, pl.Int128)
    return pl.select(pl.when(is_infinite_date(keys)).then(infinity).otherwise(nanoseconds).alias(keys.name)).to_series()
