"""Convert string literals to the type of the operand that they are compared with."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import polars as pl

from groupfit.config.options import ReadOptions
from groupfit.errors import UsageError
from groupfit.expressions.durations import is_date_or_timestamp
from groupfit.runtime.sql import render_sql
from groupfit.sources.columns import Role
from groupfit.sources.schema.value_formats import (
    ANY_FULL_DATE,
    CODED_DATE,
    DATE_FORMAT_NAMES,
    QUARTER_PATTERNS,
    ZONE_SUFFIX,
    get_candidate_formats,
)

ISO_DATE = re.compile(r"\d{4}-\d\d?-\d\d?")
NUMBER = re.compile(r"[-+]?\d*\.?\d+")
FULL_DATE = re.compile(rf"(?:{ANY_FULL_DATE})(?!\d)")
SHORT_YEAR_DATE = re.compile(r"\d\d?([-/.])(?:\d\d?|[A-Za-z]{3})\1\d\d(?!\S)")
CALENDAR_VERSION = re.compile(r"\d{4}\.\d+\.\d+")
PERIOD_PATTERNS = {"month": re.compile(r"\d{4}-(?:0[1-9]|1[0-2])"), "quarter": re.compile("|".join(QUARTER_PATTERNS))}
# The strings that DuckDB casts to a boolean.
BOOLEANS = dict.fromkeys(["true", "t", "yes", "y", "1"], True) | dict.fromkeys(["false", "f", "no", "n", "0"], False)


class LiteralComparison(NamedTuple):
    """The SQL that replaces both sides of a comparison with literals."""

    operand_template: str  # _0 is the operand
    literals: Sequence[str]


def choose_compared_role(texts: Sequence[str], is_ordered: bool) -> Role:
    """Return the role of a column compared with the literals `texts`: "text" only if no other type could match."""
    role = max((_choose_role(text, is_ordered) for text in texts), key=["operand", "level", "value", "text"].index)
    if role == "text" and any(map(is_typed_literal, texts)):  # as in d IN ('10/13/2025', 'TBD')
        return "value" if any(map(FULL_DATE.match, texts)) else "level"
    return role


def is_typed_literal(text: str) -> bool:
    """Return whether a literal is a full date, "true" or "false"."""
    return bool(FULL_DATE.match(text)) or text.lower() in ("true", "false")


def _choose_role(text: str, is_ordered: bool) -> Role:
    """Return the role of a column that is compared with one literal."""
    if is_ordered:
        return "operand" if NUMBER.fullmatch(text) or FULL_DATE.match(text) or _get_period(text) else "value"
    if text.lower() in BOOLEANS or re.match(CODED_DATE, text):
        return "level"
    # These may also be codes, such as the fiscal year 2011-12, so the column's values decide.
    if _get_period(text) or SHORT_YEAR_DATE.match(text) or CALENDAR_VERSION.fullmatch(text):
        return "value"
    return "operand" if FULL_DATE.match(text) else "text"


def _get_period(text: str) -> str | None:
    """Return "month" or "quarter" if the literal names one, else None."""
    return next((period for period, pattern in PERIOD_PATTERNS.items() if pattern.fullmatch(text)), None)


def convert_comparison(
    texts: Sequence[str], is_ordered: bool, operand_type: Any, date_format: str | None
) -> LiteralComparison | None:
    """Convert the literals `texts` to the DuckDB type `operand_type`. Return None if SQL's implicit cast is correct."""
    if is_date_or_timestamp(operand_type):
        return _convert_dates(texts, is_ordered, date_format)
    if is_ordered or all(map(NUMBER.fullmatch, texts)):
        return None
    type_id, lowered = operand_type.id, [text.lower() for text in texts]
    if all(text in ("true", "false") for text in lowered):
        if type_id == "varchar":
            return LiteralComparison("lower(_0)", [render_sql(t"{text}") for text in lowered])
        return LiteralComparison("_0", lowered)
    if type_id == "boolean":
        return LiteralComparison("_0::INTEGER", [str(int(BOOLEANS.get(text, -1))) for text in lowered])
    if type_id != "varchar" and all(text in BOOLEANS for text in lowered):  # grade <> 'F' on a column of numbers
        return LiteralComparison("_0::VARCHAR", [render_sql(t"{text}") for text in texts])
    return None


def _convert_dates(texts: Sequence[str], is_ordered: bool, date_format: str | None) -> LiteralComparison:
    """Convert literals to dates. A month or a quarter matches all its days, so the operand is truncated to it."""
    periods = set(map(_get_period, texts))
    if len(periods) > 1:
        listing = render_sql(t"{texts}")
        raise UsageError(f"compares dates with periods of different lengths, {listing}; write each as YYYY-MM-DD")
    period = periods.pop()
    values = []
    for text in texts:
        value = _render_date(text, date_format)
        if value is None and (is_ordered or re.search(r"\d", text)):
            raise UsageError(f"compares dates with '{text}', which is not a date; write it as YYYY-MM-DD")
        values.append(value or "DATE '-infinity'")  # a word, as in d <> 'TBD', equals no date
    return LiteralComparison(render_sql(t"date_trunc({period}, _0)") if period else "_0", values)


@lru_cache(maxsize=4096)
def _render_date(text: str, date_format: str | None) -> str | None:
    """Return a SQL constant for a date or a timestamp in any format that CSV may have, or None if `text` is neither."""
    if ISO_DATE.match(text) or text.lower() in ("infinity", "-infinity"):
        return render_sql(t"{text}")
    formats = get_candidate_formats("time", ReadOptions(date_format=date_format))
    frame = pl.DataFrame({"text": [text]})
    day_format_names = [*(name for name in DATE_FORMAT_NAMES if name.endswith(" day")), "quarter"]
    for names in (["given"], day_format_names, DATE_FORMAT_NAMES):
        parsed = {
            name: formats[name].parse_text(pl.col("text")).cast(pl.Datetime("us")) for name in names if name in formats
        }
        values = {column[0] for column in frame.select(**parsed)} - {None}
        if len(values) > 1:
            raise UsageError(
                f"compares dates with '{text}', in which the day or the month may be first; write it as YYYY-MM-DD"
            )
        if not values:
            continue
        timestamp = values.pop()
        if all(formats[name].dtype == pl.Date for name in parsed):
            return render_sql(t"DATE {str(timestamp.date())}")
        if re.search(ZONE_SUFFIX, text):
            return render_sql(t"TIMESTAMPTZ {f'{timestamp}+00'}")
        return render_sql(t"TIMESTAMP {str(timestamp)}")
    return None
