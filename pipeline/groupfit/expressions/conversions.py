"""Render SQL that converts a term of a known DuckDB type to a key, a variable or a time bucket."""

from fractions import Fraction
from string.templatelib import Template
from typing import Any, Literal, NamedTuple

from groupfit.config.periods import SECONDS_PER_DAY, BucketGrid
from groupfit.errors import DataError, UsageError
from groupfit.expressions.durations import SECONDS_PER_UNIT, is_date_or_timestamp
from groupfit.expressions.parsed_model import OptionTerm
from groupfit.runtime.sql import render_sql, render_sql_file

SMALL_INTEGER_TYPES = ("tinyint", "smallint", "integer", "utinyint", "usmallint", "uinteger")  # exact as doubles
HUGE_INTEGER_TYPES = ("ubigint", "hugeint", "uhugeint")
INTEGER_TYPES = (*SMALL_INTEGER_TYPES, "bigint", *HUGE_INTEGER_TYPES)
FLOAT_TYPES = ("float", "double")
NUMERIC_TYPES = ("boolean", *INTEGER_TYPES, *FLOAT_TYPES, "decimal")
KEY_TYPES = (*NUMERIC_TYPES, "varchar", "date", "blob")


class TypedTerm(NamedTuple):
    """A term with its SQL and the DuckDB type of that SQL."""

    term: OptionTerm
    sql: str
    sql_type: Any

    @property
    def is_time(self) -> bool:
        return is_date_or_timestamp(self.sql_type) or self.sql_type.id == "interval"

    @property
    def tick_unit(self) -> Literal["ns", "us"]:
        return "ns" if str(self.sql_type).endswith("_NS") else "us"

    @property
    def ticks_per_second(self) -> int:
        return 10**9 if self.tick_unit == "ns" else 10**6

    def make_type_error(self, expected: str) -> DataError:
        return DataError(f"{self.term} is of type {self.sql_type}, but must be {expected}.")


class SplitValue(NamedTuple):
    """SQL for a value as (high + low) · unit, where high and low are doubles that together hold all its digits."""

    high: str
    low: str | None = None
    unit: Fraction = Fraction(1)

    @property
    def double_sql(self) -> str:
        """SQL for the value rounded to one double."""
        value = render_sql(t"({self.high:sql} + {self.low:sql})") if self.low else self.high
        if self.unit == 1:
            return value
        return render_sql(t"({value:sql} * {self.unit.numerator}e0 / {self.unit.denominator}e0)")


def render_key(value: TypedTerm) -> str:
    """Return SQL for a term as a grouping key, in which NaN is NULL."""
    sql, type_id = value.sql, value.sql_type.id
    if type_id in ("enum", "uuid"):
        return render_sql(t"{sql:sql}::VARCHAR")
    if type_id not in KEY_TYPES and not type_id.startswith("time"):
        raise value.make_type_error("text, a number or a date (add ::varchar)")
    # Adding 0 makes -0.0 and 0.0 one key.
    return render_sql(t"CASE WHEN NOT isnan({sql:sql}) THEN {sql:sql} + 0 END") if type_id in FLOAT_TYPES else sql


def render_condition(value: TypedTerm) -> str:
    """Return the SQL of a term that must be a boolean."""
    if value.sql_type.id != "boolean":
        raise value.make_type_error("a condition, such as price > 0")
    return value.sql


def render_double(value: TypedTerm) -> str:
    """Return SQL that casts a numeric term to DOUBLE."""
    if value.sql_type.id not in NUMERIC_TYPES:
        raise value.make_type_error("a number")
    return render_sql(t"{value.sql:sql}::DOUBLE")


def render_value_check(sql: str, is_invalid: str | Template, prefix: str, suffix: str) -> str:
    """Wrap the double `sql` to fail where it is finite and `is_invalid`, with the message prefix + value + suffix."""
    message = rt"{prefix} || regexp_replace({sql:sql}::VARCHAR, '\.0$', '') || {suffix}"
    return render_sql(t"CASE WHEN ({is_invalid:sql}) AND isfinite({sql:sql}) THEN error({message}) ELSE {sql:sql} END")


def split_value(value: TypedTerm, time_unit: str, time_zone: str) -> SplitValue:
    """Return a number or a time as doubles, without rounding. A time is counted in `time_unit` since 1970."""
    sql, type_id = t"{value.sql:sql}", value.sql_type.id
    if type_id in FLOAT_TYPES:
        return SplitValue(render_sql(t"{sql}::DOUBLE"))
    unit, integer_type = Fraction(1), "HUGEINT" if type_id in HUGE_INTEGER_TYPES else "BIGINT"
    if type_id == "date":
        sql, unit = _count_epoch_days(sql), Fraction(SECONDS_PER_DAY, SECONDS_PER_UNIT[time_unit])
    elif value.is_time:
        if time_zone != "UTC" and type_id.startswith("timestamp"):
            sql += t"::TIMESTAMPTZ_NS" if value.tick_unit == "ns" else t"::TIMESTAMPTZ"
        sql, unit = (
            t"epoch_{value.tick_unit:sql}({sql})",
            Fraction(1, value.ticks_per_second * SECONDS_PER_UNIT[time_unit]),
        )
    elif type_id == "decimal":
        precision, scale = (number for _, number in value.sql_type.children)
        unit, integer_type = Fraction(1, 10**scale), "BIGINT" if precision <= 18 else "HUGEINT"
        sql = t"{render_sql_file('decimal_digits', value=sql, scale=scale, integer_type=integer_type):sql}"
    elif type_id not in NUMERIC_TYPES:
        hint = f'. For categories, write "C({value.term.text})"' if value.term.role == "x" else ""
        raise value.make_type_error(f"a number or a date{hint}")
    digits = t"({sql})::{integer_type:sql}"
    if type_id in ("date", "boolean", *SMALL_INTEGER_TYPES):
        return SplitValue(render_sql(t"{digits}::DOUBLE"), None, unit)
    if integer_type == "BIGINT":
        high, low = t"({digits} & -2048)::DOUBLE", t"({digits} & 2047)::DOUBLE"
    else:
        high, low = t"{digits}::DOUBLE", t"({digits} - {digits}::DOUBLE::HUGEINT)::DOUBLE"
    return SplitValue(render_sql(high), render_sql(low), unit)


def get_time_type(value: TypedTerm) -> str:
    """Return the type of the time of a rolling fit, as run.json names it."""
    sql_type = value.sql_type
    if sql_type.id == "date":
        return "date"
    if sql_type.id.startswith("timestamp"):
        name = "timestamptz" if "TIME ZONE" in str(sql_type) or "TZ" in str(sql_type) else "timestamp"
        return f"{name}_ns" if value.tick_unit == "ns" else name
    if sql_type.id in INTEGER_TYPES:
        return "integer"
    raise value.make_type_error("a date, a timestamp or an integer")


def render_bucket_index(value: TypedTerm, grid: BucketGrid, time_zone: str) -> str:
    """Return SQL for the index of the bucket that contains a time: ⌊(time − grid.start) / grid.step⌋."""
    term, sql, time_type = value.term, t"{value.sql:sql}", get_time_type(value)
    if (time_type == "integer") != (grid.base_unit == "number"):
        expected = "plain numbers" if time_type == "integer" else "a unit, such as 7d or 12mo"
        raise UsageError(f"{term} is of type {value.sql_type}, so --window, --half-life and --every take {expected}.")
    step, start = grid.step, grid.start
    if time_type.startswith("timestamptz") and grid.depends_on_time_zone(time_zone):
        sql += t"::TIMESTAMP_NS" if value.tick_unit == "ns" else t"::TIMESTAMP"
    if grid.base_unit == "month":
        count = t"((year({sql}) - 1970) * 12 + month({sql}) - 1)"
    elif time_type == "date":
        if step % SECONDS_PER_DAY:
            raise UsageError(f"{term} is of type DATE, which can't be divided into hours. Give --every in whole days.")
        count, step, start = _count_epoch_days(sql), step // SECONDS_PER_DAY, start // SECONDS_PER_DAY
    elif time_type == "integer":
        count = t"{sql}::BIGINT"
    else:
        ticks = 1 if grid.has_bucket_per_timestamp else value.ticks_per_second
        count, step, start = t"epoch_{value.tick_unit:sql}({sql})", step * ticks, start * ticks
    elapsed = t"({count} - {start})" if start else count
    # SQL's integer division truncates towards zero.
    index = t"({elapsed} // {step} - ({elapsed} % {step} < 0)::BIGINT)" if step > 1 else elapsed
    return render_sql(t"{index}::BIGINT")


def _count_epoch_days(date: Template) -> Template:
    """Return SQL for the days from 1970-01-01 to `date`, or NULL for an infinite date."""
    return t"(CASE WHEN isfinite({date}) THEN {date} - DATE '1970-01-01' END)"
