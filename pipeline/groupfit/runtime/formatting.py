"""Formatting columns as text, including values that polars fails on: infinite dates and non-UTF-8 bytes."""

import polars as pl

INFINITE_DAYS, INFINITE_TICKS = 2**31 - 1, 2**63 - 1  # how DuckDB stores an infinite date, and an infinite timestamp


def is_infinite_date(values: pl.Series) -> pl.Series:
    """Test a Date or Datetime column for DuckDB's `infinity` and `-infinity`."""
    limit = INFINITE_DAYS if values.dtype == pl.Date else INFINITE_TICKS
    return values.to_physical().is_in([limit, -limit]).fill_null(False)


def format_as_text(values: pl.Series) -> pl.Series:
    r"""Cast a column to String. An infinite date becomes `infinity` or `-infinity`, and a non-UTF-8 byte `\xff`."""
    if values.dtype == pl.Binary:
        try:
            return values.cast(pl.String)
        except pl.exceptions.ComputeError:
            distinct = values.drop_nulls().unique()
            labels = [value.decode(errors="backslashreplace") for value in distinct]
            return values.replace_strict(distinct, labels, return_dtype=pl.String)
    return format_temporal(values) if values.dtype in (pl.Date, pl.Datetime) else values.cast(pl.String)


def format_temporal(values: pl.Series) -> pl.Series:
    """Format a temporal column in ISO form, and its infinite dates as `infinity` and `-infinity`."""
    if values.dtype not in (pl.Date, pl.Datetime) or not (is_infinite := is_infinite_date(values)).any():
        return values.dt.to_string("iso")
    ticks = values.to_physical()
    text = ticks.set(is_infinite, None).cast(values.dtype).dt.to_string("iso")
    return text.set(is_infinite & (ticks > 0), "infinity").set(is_infinite & (ticks < 0), "-infinity")
