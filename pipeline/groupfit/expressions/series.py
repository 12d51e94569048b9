"""The SQL of the columns that locate each row in its series: the keys, the time, and the distance of each offset."""

from collections.abc import Sequence
from string.templatelib import Template
from typing import NamedTuple

from groupfit.config.periods import PERIOD_UNITS, SECONDS_PER_DAY
from groupfit.errors import UsageError
from groupfit.expressions.conversions import (
    FLOAT_TYPES,
    INTEGER_TYPES,
    TypedTerm,
    render_key,
    render_value_check,
)
from groupfit.expressions.durations import is_date_or_timestamp
from groupfit.expressions.parsed_model import OptionTerm, ParsedModel
from groupfit.expressions.shifts import CALENDAR_UNITS, OBSERVATION_UNIT, Offset, ShiftedUse
from groupfit.runtime.sql import render_sql
from groupfit.sources.columns import FILE_LABEL_USE

TIME_COLUMN = "series_time"
MAX_TICKS = 2**62


class Distance(NamedTuple):
    """The length of an offset in ticks, the integer unit in which the time is stored."""

    ticks: int | str  # a constant, or the column that has it for each row
    month_end_column: str | None = None  # the distance between month ends; null for a row on any other day


class SeriesLayout(NamedTuple):
    """The columns that `scan/shifting.py` needs from each row."""

    columns: dict[str, str]  # their SQL, by name
    keys: dict[str, str]  # by column: the term, as messages name it
    required_keys: list[str]  # those of --series-by. A row that lacks one is in no series
    distances: dict[Offset, Distance]  # of the offsets that don't count rows
    shifted_uses: Sequence[ShiftedUse]


def build_series_layout(
    parsed_model: ParsedModel,
    shifts: dict[OptionTerm, Sequence[ShiftedUse]],
    typed_terms: dict[OptionTerm, TypedTerm],
    time_zone: str,
) -> SeriesLayout:
    """Return the layout for `shifts`, the shifted columns of each term. Raise a UsageError for an invalid one."""
    for term in shifts:
        if term.option in ("by", "series-by", "time", "on"):
            raise UsageError(f"{term} can't have a lag, lead or difference, since those are computed from it.")
        if not parsed_model.model.time:
            raise UsageError(f"{term} requires --time. If a group has several series, name them with --series-by.")
    [time] = (typed_terms[term] for term in parsed_model.get_option_terms("time"))
    terms = [*parsed_model.get_option_terms("by"), *parsed_model.get_option_terms("series-by")]
    key_terms = {f"series{index}": term for index, term in enumerate(terms)}
    columns = {name: render_key(typed_terms[term]) for name, term in key_terms.items()}
    keys = {name: term.text for name, term in key_terms.items()}
    if parsed_model.by_file:
        columns["series_file"], keys["series_file"] = render_sql(t"{FILE_LABEL_USE.name:identifier}"), "file"

    offset_terms = {offset: term for term, uses in shifts.items() for shifted in uses for offset in shifted.path}
    periods = {offset: term for offset, term in offset_terms.items() if offset.unit != OBSERVATION_UNIT}
    columns[TIME_COLUMN] = _render_time(time, time_zone, needs_integer=bool(periods))
    distances = {}
    for offset, term in periods.items():
        _validate_unit(offset, term, time)
        distances[offset] = _add_distance(columns, offset, time, time_zone)

    shifted_uses = list(dict.fromkeys(shifted for uses in shifts.values() for shifted in uses))
    for source in (shifted.source for shifted in shifted_uses):
        if source and source in parsed_model.lookup_schema:
            name = render_sql(t"{source.name:identifier}")
            columns[name] = name
    required_keys = [name for name, term in key_terms.items() if term.option == "series-by"]
    return SeriesLayout(columns, keys, required_keys, distances, shifted_uses)


def _render_time(time: TypedTerm, time_zone: str, needs_integer: bool) -> str:
    """Return SQL for the time as a date, a timestamp or an integer. A double is allowed unless `needs_integer`."""
    type_id = time.sql_type.id
    if type_id.startswith("timestamp"):
        is_zoned = time_zone != "UTC" or "TIME ZONE" in str(time.sql_type) or "TZ" in str(time.sql_type)
        sql_type = f"TIMESTAMP{'TZ' if is_zoned else ''}{'_NS' if time.tick_unit == 'ns' else ''}"
        return render_sql(t"{time.sql:sql}::{sql_type:sql}")
    if type_id in ("hugeint", "uhugeint"):
        return render_sql(t"{time.sql:sql}::BIGINT")
    if type_id in ("date", *INTEGER_TYPES):
        return time.sql
    if type_id not in (*FLOAT_TYPES, "decimal"):
        raise time.make_type_error("a date, a timestamp or a number")
    value = render_sql(t"{time.sql:sql}::DOUBLE")
    if not needs_integer:
        return render_sql(t"CASE WHEN isfinite({value:sql}) THEN {value:sql} + 0 END")
    suffix = ", but a lag requires whole numbers. Count the periods, as in round(4 * t), or write lag(x, '1obs')"
    checked = render_value_check(value, t"{value:sql} <> floor({value:sql})", f"{time.term} has the value ", suffix)
    return render_sql(t"TRY_CAST({checked:sql} AS BIGINT)")


def _validate_unit(offset: Offset, term: OptionTerm, time: TypedTerm) -> None:
    """Raise a UsageError unless the unit of `offset`, from `term`, suits the type of `time`."""
    prefix = f"{time.term} is of type {time.sql_type}, so the offset in {term} must be"
    if not is_date_or_timestamp(time.sql_type):
        if offset.unit:
            raise UsageError(f"{prefix} a plain number, or a number of rows such as '1obs'.")
    elif not offset.unit:
        raise UsageError(f"{prefix} a period, as in lag(x, '1d') or lag(x, '1mo'), or '1obs' for the previous row.")
    elif time.sql_type.id == "date" and offset.unit not in CALENDAR_UNITS:
        raise UsageError(f"{prefix} in days or a longer unit.")


def _add_distance(columns: dict[str, str], offset: Offset, time: TypedTerm, time_zone: str) -> Distance:
    """Return the distance of `offset`. If it varies by row, add its SQL to `columns`."""
    base_unit, unit_size = PERIOD_UNITS[offset.unit]
    length, is_date = offset.period_count * unit_size, time.sql_type.id == "date"
    if base_unit == "number":
        return Distance(length)
    if base_unit == "second" and is_date:
        return Distance(length // SECONDS_PER_DAY)
    if base_unit == "second" and (time_zone == "UTC" or offset.unit not in CALENDAR_UNITS):
        return Distance(max(-MAX_TICKS, min(length * time.ticks_per_second, MAX_TICKS)))

    start = t"{time.sql:sql}::{'TIMESTAMP' if is_date or time_zone == 'UTC' else 'TIMESTAMPTZ':sql}"

    def render_distance(end: Template, condition: Template) -> str:
        microseconds = t"(epoch_us({start}) - epoch_us({end}))"
        ticks = t"// {SECONDS_PER_DAY * 10**6}" if is_date else t"* {time.ticks_per_second // 10**6}"
        return render_sql(t"CASE WHEN {condition} THEN {microseconds} {ticks} END")

    name, is_finite = f"distance{len(columns)}", t"isfinite({start})"
    if base_unit == "second":
        columns[name] = render_distance(t"{start} - to_days({length // SECONDS_PER_DAY})", is_finite)
        return Distance(name)
    columns[name] = render_distance(t"{start} - to_months({length})", is_finite)
    columns[f"{name}_month_end"] = render_distance(
        t"{start} + to_days(1) - to_months({length}) - to_days(1)", t"day({start} + to_days(1)) = 1"
    )
    return Distance(name, f"{name}_month_end")
