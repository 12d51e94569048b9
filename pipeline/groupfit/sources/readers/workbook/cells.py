"""Lossless conversion of the cells of one column to CSV text."""

from datetime import date, datetime, time, timedelta
from typing import Any

import numpy as np
import polars as pl

MAX_HEADER_ROWS = 100
HOUR_MILLISECONDS = 3_600_000


def format_column(cells: list[Any], decimal_mark: str) -> pl.Series:
    """Return calamine's `cells`, which may have mixed types, as text. Numbers are written with `decimal_mark`."""
    cell_types = set(map(type, cells))
    if date in cell_types and not cell_types.isdisjoint(
        [datetime, time]
    ):  # calamine returns a time at midnight as a date
        cells = [datetime.combine(cell, time()) if type(cell) is date else cell for cell in cells]
        cell_types = set(map(type, cells))
    if time in cell_types and datetime in cell_types:
        cells = [_recover_duration(cell) if type(cell) is datetime else cell for cell in cells]
    # Below its titles and header, a column usually has one type, which converts three times as fast.
    return pl.concat(
        [
            _format_mixed_cells(cells[:MAX_HEADER_ROWS], decimal_mark),
            _format_mixed_cells(cells[MAX_HEADER_ROWS:], decimal_mark),
        ]
    )


def _format_mixed_cells(cells: list[Any], decimal_mark: str) -> pl.Series:
    cell_types = set(map(type, cells)) - {type(None)}
    if len(cell_types) == 1:
        return _format_cells(cell_types.pop(), cells, decimal_mark)
    text = pl.repeat(None, len(cells), dtype=pl.String, eager=True)
    for cell_type in cell_types:
        typed_cells = [cell if type(cell) is cell_type else None for cell in cells]
        text = text.zip_with(text.is_not_null(), _format_cells(cell_type, typed_cells, decimal_mark))
    return text


def _recover_duration(cell: datetime) -> datetime | timedelta:
    """Return a date early in 1900 or 1904 as a duration. In .xlsb, which isn't patched, 24:00 or more is read so."""
    for epoch in (datetime(1899, 12, 31), datetime(1904, 1, 1)):
        if timedelta() <= cell - epoch < timedelta(days=60):  # day 60 of 1900 doesn't exist
            return cell - epoch
    return cell


def _format_cells(cell_type: type, cells: list[Any], decimal_mark: str) -> pl.Series:
    """Return `cells`, each None or of `cell_type`, as text."""
    if cell_type is str:
        return pl.Series(cells, dtype=pl.String).replace("", None)
    if cell_type is float:
        return _format_numbers(pl.Series(cells, dtype=pl.Float64)).str.replace(".", decimal_mark, literal=True)
    if cell_type in (int, bool, date):
        return pl.Series(cells).cast(pl.String)
    if cell_type is datetime:
        return pl.Series(cells).dt.to_string("%Y-%m-%d %H:%M:%S%.f")
    if cell_type is time:
        return pl.Series(cells).dt.to_string("%H:%M:%S%.f")
    if cell_type is timedelta:
        return _format_durations(pl.Series(cells, dtype=pl.Duration("ms")))
    return pl.Series([None if cell is None else cell.value for cell in cells], dtype=pl.String)  # such as #DIV/0!


def _format_numbers(numbers: pl.Series) -> pl.Series:
    """Return `numbers` with every digit, as a sheet displays them: an integer has no .0, and an ID has no exponent."""
    text = numbers.cast(pl.String).str.strip_suffix(".0")
    indexes = (text.str.contains("e", literal=True) & numbers.abs().is_between(1e-9, 1e30)).arg_true()
    return text.scatter(indexes, [np.format_float_positional(number, trim="-") for number in numbers.gather(indexes)])


def _format_durations(durations: pl.Series) -> pl.Series:
    """Return the durations as a time of day is written, but with a sign and any number of hours: -125:30:00."""
    milliseconds = durations.dt.total_milliseconds()
    hours = (milliseconds.abs() // HOUR_MILLISECONDS).cast(pl.String).str.zfill(2)
    within_hour = (milliseconds.abs() % HOUR_MILLISECONDS).cast(pl.Datetime("ms")).dt.to_string(":%M:%S%.f")
    return ("-" + hours).zip_with(milliseconds < 0, hours) + within_hour
