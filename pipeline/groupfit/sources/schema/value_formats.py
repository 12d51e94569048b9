"""Text formats of numbers and dates. Each parses text into a value, or into null if the text doesn't match."""

import re
from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

import polars as pl

from groupfit.config.options import ReadOptions
from groupfit.sources.columns import KEY_ROLES, Role

DEFAULT_NA_VALUES = ["", "na", "n/a", "#n/a", "#na", "<na>", "nan", "-nan", "nat", "null", "none", r"\n"]
CURRENCIES = "$€£¥₹"
SPACES = " \u00a0\u202f\u2009"


class ValueFormat(NamedTuple):
    """A text representation of the values of `dtype`."""

    dtype: pl.DataType
    parser: Callable[[pl.Expr], pl.Expr]
    has_na_values: bool = True  # whether DEFAULT_NA_VALUES are missing, and surrounding whitespace is ignored

    def parse_text(self, text: pl.Expr) -> pl.Expr:
        """Return the parsed values of `text`, with null where it doesn't match."""
        return self.parser(text.str.strip_chars() if self.has_na_values else text)

    def is_invalid(self, text: pl.Expr) -> pl.Expr:
        """Return a mask of the values of `text` that neither parse nor are missing."""
        return self.parse_text(text).is_null() & ~(is_missing(text) if self.has_na_values else text.is_null())


def is_missing(text: pl.Expr) -> pl.Expr:
    """Return a mask of the values of `text` that are null or in DEFAULT_NA_VALUES."""
    return text.str.strip_chars().str.to_lowercase().is_in(DEFAULT_NA_VALUES).fill_null(True)


def _make_cast_format(dtype: pl.DataType) -> ValueFormat:
    """Return the format that parses text with a polars cast to `dtype`."""
    return ValueFormat(dtype, lambda text: text.cast(dtype, strict=False))


def _keep_full_matches(pattern: str, text: pl.Expr) -> pl.Expr:
    """Return `text` where all of it matches `pattern`, and null elsewhere."""
    return pl.when(text.str.contains(f"^(?:{pattern})$")).then(text)


def _parse_comma_float(text: pl.Expr) -> pl.Expr:
    """Parse a plain number with a decimal comma, such as 1234,5."""
    without_points = pl.when(~text.str.contains(".", literal=True)).then(text)
    return without_points.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)


def _parse_formatted_number(mark: str, text: pl.Expr) -> pl.Expr:
    """Parse a spreadsheet-formatted number with decimal `mark`, such as 1,234.5 or (€ 1.234,50) or 12.5%."""
    separators = ("," if mark == "." else ".") + "'’" + SPACES
    lakhs = r"|[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}" if mark == "." else ""
    digits = rf"(?:[1-9][0-9]{{0,2}}(?:[{separators}][0-9]{{3}})+{lakhs}|[0-9]*)(?:[{mark}][0-9]*)?(?:[eE][-+]?[0-9]+)?"
    prefix, suffix = f"(?:[{CURRENCIES}][{SPACES}]*)?", f"(?:[{SPACES}]*[{CURRENCIES}%])?"
    pattern = rf"[-+−]?{prefix}[-+−]?{digits}{suffix}|{prefix}\({prefix}{digits}{suffix}\)|[-+]?(?i:inf|infinity)"
    replacements = dict.fromkeys(separators + CURRENCIES + ")", "") | {mark: ".", "−": "-", "(": "-", "%": "e-2"}
    text = text.str.replace(r"^'([-+])", "${1}")  # a spreadsheet's formula escape
    text = text.str.replace(rf"^([{CURRENCIES}])\s*-$|^-\s*([{CURRENCIES}])$", "${1}0${2}")  # the accounting zero
    text = pl.when(text.str.ends_with("-")).then("-" + text.str.strip_suffix("-")).otherwise(text)  # trailing minus
    return _keep_full_matches(pattern, text).str.replace_many(replacements).cast(pl.Float64, strict=False)


_DAY, _YEAR, _MONTH = r"([0-9]{1,2})", r"([0-9]{4})", r"([A-Za-z]{3,9})\.?"
# For each order of fields: its pattern, the replacement that gives year-month-day, and the strptime month code.
DATE_ORDERS = {
    "ymd": (rf"{_YEAR}[-/.]{_DAY}[-/.]{_DAY}", "${1}-${2}-${3}", "%m"),
    "dmy": (rf"{_DAY}[-/.] ?{_DAY}[-/.] ?{_YEAR}", "${3}-${2}-${1}", "%m"),
    "mdy": (rf"{_DAY}[-/.] ?{_DAY}[-/.] ?{_YEAR}", "${3}-${1}-${2}", "%m"),
    "d-name-y": (rf"{_DAY}\.?[-/ ]?{_MONTH}[-/ ]?{_YEAR}", "${3}-${2}-${1}", "%B"),
    "name-d-y": (rf"{_MONTH}[-/ ]{_DAY},?[-/ ]{_YEAR}", "${3}-${1}-${2}", "%B"),
    "ym": (rf"{_YEAR}-([0-9]{{2}})$", "${1}-${2}-1", "%m"),
}
ANY_FULL_DATE = "|".join(pattern for order, (pattern, _, _) in DATE_ORDERS.items() if order != "ym")
QUARTER_PATTERNS = {rf"^{_YEAR}[- ]?[Qq]([1-4])$": "${1} ${2}", rf"^[Qq]([1-4])[-/ ]{_YEAR}$": "${2} ${1}"}
_CODED_MONTH = r"(?:1[89]|2[01])[0-9]{2}(?:0[1-9]|1[0-2])"
CODED_DATE = rf"^\s*{_CODED_MONTH}(?:0[1-9]|[12][0-9]|3[01])?(?:\.0*)?\s*$"  # 202603 or 20260321
ZONE_SUFFIX = r":[0-9]{2}(?:\.[0-9]+)? ?(?:Z|UTC|[-+][0-9]{2}(?::?[0-9]{2})?)\s*$"
UTC_SUFFIX = r"(?:Z|UTC|[-+]00(?::?00)?)\s*$"
DTYPES_BY_PRECISION: dict[str, pl.DataType] = {"day": pl.Date(), "us": pl.Datetime("us"), "ns": pl.Datetime("ns")}


def _parse_date(order: str, precision: str, text: pl.Expr) -> pl.Expr:
    """Parse a date in one of the DATE_ORDERS, with an optional time unless `precision` is "day"."""
    pattern, replacement, month_code = DATE_ORDERS[order]
    dtype, day_format = DTYPES_BY_PRECISION[precision], f"%Y-{month_code}-%d"
    if precision == "day":
        return _parse_temporal(_keep_full_matches(pattern, text).str.replace(pattern, replacement), day_format, dtype)
    reordered = _keep_full_matches(rf"{pattern}(?:(?:T|,? +)[0-9].*)?", text).str.replace(
        rf"^{pattern}(?:T|,? *)", replacement + " "
    )
    minutes, zone = r"\S+ [0-9]{1,2}:[0-9]{2}", r" ?(?:Z|[-+][0-9]{2}(?::?[0-9]{2})?)"
    seconds = rf"{minutes}:[0-9]{{2}}(?:\.[0-9]{{1,{6 if precision == 'us' else 9}}})?"
    time_formats = {r"\S+ ": "", minutes: "%H:%M", seconds: "%H:%M:%S%.f"}
    time_formats |= {
        minutes + zone: "%H:%M %#z",
        seconds + zone: "%H:%M:%S%.f %#z",
        seconds + " UTC": "%H:%M:%S%.f UTC",
    }
    time_formats |= {minutes + " ?(?i:[ap]m)": "%I:%M %p", seconds + " ?(?i:[ap]m)": "%I:%M:%S%.f %p"}
    return pl.coalesce(
        _parse_temporal(_keep_full_matches(time_pattern, reordered), f"{day_format} {time_format}", dtype)
        for time_pattern, time_format in time_formats.items()
    )


def _parse_quarter(text: pl.Expr) -> pl.Expr:
    """Parse 2026-Q1 or Q1 2026 as the quarter's first day."""
    year_and_quarter = pl.coalesce(
        _keep_full_matches(pattern, text).str.replace(pattern, replacement)
        for pattern, replacement in QUARTER_PATTERNS.items()
    )
    return pl.date(year_and_quarter.str.head(4).cast(pl.Int32), year_and_quarter.str.tail(1).cast(pl.Int32) * 3 - 2, 1)


def _parse_duration(text: pl.Expr) -> pl.Expr:
    """Parse 8:30:00 or 125:00:00.5. Seconds are required, since 8:30 could be hours or minutes."""
    text = text.str.replace(r"^(-?)PT([0-9]+)H([0-9]{2})M([0-9.]+)S$", "${1}${2}:${3}:${4}")  # as .ods stores it
    fields = text.str.extract_groups(r"^(-?)([0-9]{1,6}):([0-5][0-9]):([0-5][0-9])(?:\.([0-9]{1,9}))?$").struct
    seconds = 3600 * fields[1].cast(pl.Int64) + 60 * fields[2].cast(pl.Int64) + fields[3].cast(pl.Int64)
    nanoseconds = seconds * 10**9 + fields[4].fill_null("").str.pad_end(9, "0").cast(pl.Int64)
    return pl.when(fields[0] == "-").then(-nanoseconds).otherwise(nanoseconds).cast(pl.Duration("ns"))


def localize_timestamps(
    local_times: pl.Expr, time_zone: str, ambiguous: Literal["earliest", "latest"] = "latest"
) -> pl.Expr:
    """Convert `local_times` in `time_zone` to UTC. An ambiguous time defaults to the later instant, as in DuckDB."""
    instants = [
        local_times.dt.offset_by(f"{hours}h").dt.replace_time_zone(time_zone, ambiguous=ambiguous, non_existent="null")
        for hours in (0, 1)  # one hour later for a time in a daylight-saving gap
    ]
    return pl.coalesce(instants).dt.convert_time_zone("UTC")


def _make_zoned_format(value_format: ValueFormat, time_zone: str) -> ValueFormat:
    """Return a variant of a timestamp format that gives instants. Values without an offset are in `time_zone`."""

    def parse_instant(text: pl.Expr) -> pl.Expr:
        value = value_format.parser(text)
        return (
            pl.when(text.str.contains(ZONE_SUFFIX))
            .then(value.dt.replace_time_zone("UTC"))
            .otherwise(localize_timestamps(value, time_zone))
        )

    assert isinstance(value_format.dtype, pl.Datetime)
    return ValueFormat(pl.Datetime(value_format.dtype.time_unit, "UTC"), parse_instant)


def _parse_temporal(text: pl.Expr, date_format: str, dtype: pl.DataType) -> pl.Expr:
    """Parse `text` with the strptime format `date_format`, as a Date or a naive Datetime."""
    if isinstance(dtype, pl.Datetime):
        return text.str.to_datetime(
            date_format, time_unit=dtype.time_unit, strict=False, cache=False
        ).dt.replace_time_zone(None)
    return text.str.to_date(date_format, strict=False, cache=False)


def _parse_iso_date(text: pl.Expr) -> pl.Expr:
    return _parse_temporal(_keep_full_matches("[0-9]{4}-[0-9]{2}-[0-9]{2}", text), "%Y-%m-%d", pl.Date())


def _parse_iso_timestamp(time_zone: str | None, text: pl.Expr) -> pl.Expr:
    pattern = r"[0-9]{4}-[0-9]{2}-[0-9]{2}[T ][0-9]{2}:[0-9]{2}:[0-9]{2}(?:\.[0-9]{1,6})?"
    normalized = (
        _keep_full_matches(f"{pattern}Z" if time_zone else pattern, text)
        .str.replace("T", " ", literal=True)
        .str.strip_suffix("Z")
    )
    return _parse_temporal(normalized, "%Y-%m-%d %H:%M:%S%.f", pl.Datetime("us")).dt.replace_time_zone(time_zone)


def _make_date_format(date_format: str) -> ValueFormat:
    """Return the format that --date-format specifies."""
    has_time = any(code in date_format for code in ("%H", "%I", "%T", "%R", "%s", "%k", "%l"))
    time_zone = "UTC" if re.search("%[:#]*z|%s|Z$", date_format) else None
    dtype = pl.Datetime("ns" if "f" in date_format else "us", time_zone) if has_time else pl.Date()
    # Python's %f is any number of decimals, and its %Y has four digits.
    date_format = date_format.replace(".%f", "%.f")

    def parse_date(text: pl.Expr) -> pl.Expr:
        text = _keep_full_matches(".*[0-9]{4}.*" if "%Y" in date_format else ".*", text)
        value = _parse_temporal(
            text if "." in date_format else text.str.replace(r"^([0-9]+)\.0*$", "$1"), date_format, dtype
        )
        return value.dt.replace_time_zone(time_zone) if has_time else value

    return ValueFormat(dtype, parse_date)


def _make_date_key_format(date_format: ValueFormat) -> ValueFormat:
    """Return a variant of `date_format` for keys, which also accepts the ISO dates of other files."""

    def parse_key(text: pl.Expr) -> pl.Expr:
        value = date_format.parser(text)
        plausible = pl.when(value.dt.year().is_between(1800, 2199)).then(value)  # else it is an identifier
        return pl.coalesce(plausible, _parse_iso_date(text).cast(date_format.dtype))

    return ValueFormat(date_format.dtype, parse_key, has_na_values=False)


def _parse_integer_key(text: pl.Expr) -> pl.Expr:
    """Parse integers that round-trip. 007, +7 and -0 are excluded by string comparisons, which are fast."""
    return pl.when((text >= "1") | (text == "0") | ((text >= "-1") & (text < "."))).then(
        text.cast(pl.Int64, strict=False)
    )


def _accept_booleans(number_format: ValueFormat) -> ValueFormat:
    """Return a variant of `number_format` that also parses TRUE and FALSE, as 1 and 0."""
    return ValueFormat(
        number_format.dtype,
        lambda text: pl.coalesce(number_format.parser(text), _parse_boolean(text).cast(number_format.dtype)),
    )


def _parse_boolean(text: pl.Expr) -> pl.Expr:
    return _keep_full_matches("(?i:true|false)", text).str.len_bytes() == len("true")


VALUE_FORMATS = {
    "missing": ValueFormat(pl.Null(), lambda text: pl.when(text.is_null() & text.is_not_null()).then(text)),
    "empty": ValueFormat(pl.Null(), lambda text: pl.when(text.is_null()).then(text), has_na_values=False),
    "integer": _make_cast_format(pl.Int64()),
    "unsigned": _make_cast_format(pl.UInt64()),
    "float": _make_cast_format(pl.Float64()),
    "comma float": ValueFormat(pl.Float64(), _parse_comma_float),
    "point": ValueFormat(pl.Float64(), partial(_parse_formatted_number, ".")),
    "comma": ValueFormat(pl.Float64(), partial(_parse_formatted_number, ",")),
    "boolean": ValueFormat(pl.Boolean(), _parse_boolean),
    "iso date": ValueFormat(pl.Date(), _parse_iso_date),
    "iso timestamp": ValueFormat(pl.Datetime("us"), partial(_parse_iso_timestamp, None)),
    "iso instant": ValueFormat(pl.Datetime("us", "UTC"), partial(_parse_iso_timestamp, "UTC")),
    "quarter": ValueFormat(pl.Date(), _parse_quarter),
    "duration": ValueFormat(pl.Duration("ns"), _parse_duration),
    "time of day": ValueFormat(
        pl.Datetime("ns"), lambda text: _parse_duration(text).cast(pl.Int64).cast(pl.Datetime("ns"))
    ),
    **{
        f"{order} {precision}": ValueFormat(dtype, partial(_parse_date, order, precision))
        for order in DATE_ORDERS
        for precision, dtype in DTYPES_BY_PRECISION.items()
        if order != "ym" or precision == "day"
    },
    "integer key": ValueFormat(pl.Int64(), _parse_integer_key, has_na_values=False),
    "date key": ValueFormat(pl.Date(), _parse_iso_date, has_na_values=False),
    # No leading zeros, and no more digits than a double keeps: an identifier stays text.
    "short float": ValueFormat(
        pl.Float64(),
        lambda text: _keep_full_matches(r"-?(?:0|[1-9][0-9]{0,14})(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?", text).cast(
            pl.Float64, strict=False
        ),
    ),
    "text": ValueFormat(pl.String(), lambda text: text, has_na_values=False),
}
# Levels that are TRUE in one file and 1 in another are one level, also when both files are read together.
VALUE_FORMATS |= {
    "integer or boolean": _accept_booleans(VALUE_FORMATS["integer key"]),
    "float or boolean": _accept_booleans(VALUE_FORMATS["short float"]),
}
DATE_FORMAT_NAMES = [name for name in VALUE_FORMATS if name.partition(" ")[0] in DATE_ORDERS]
ISO_FORMAT_NAMES = ["iso date", "iso timestamp", "iso instant"]
# Plain formats are fast to parse and may be guessed from the first rows, since a later mismatch is detected.
PLAIN_FORMAT_NAMES = {"missing", "empty", "integer", "unsigned", "float", "comma float", "boolean", *ISO_FORMAT_NAMES}


def get_candidate_formats(role: Role, read_options: ReadOptions) -> dict[str, ValueFormat]:
    """Return the formats that `role` allows, by name. A column takes the first that matches all its values."""
    points, commas = ["float", "point"], ["comma float", "comma"]
    floats = {None: [*points, *commas], ".": points, ",": commas}[read_options.decimal]
    numbers, dates = (
        ["missing", "integer", "unsigned", *floats, "boolean"],
        [*ISO_FORMAT_NAMES, *DATE_FORMAT_NAMES, "quarter"],
    )
    booleans = ["boolean", "integer or boolean", "float or boolean"]
    names = {
        "key": ["empty", "integer key", "date key", "text"],
        "level": ["missing", "integer key", "short float", *booleans, "date key", "text"],
        "carried": ["empty", "integer key", "short float", "date key", "text"],
        "text": ["text"],
        "unique": ["text"],
        "number": [*numbers, "duration"],
        "time": [*numbers, *dates, "time of day"],
        "value": [*numbers, *dates, "text"],
    }.get(role, [*numbers, *dates, "duration"])
    formats = {name: VALUE_FORMATS[name] for name in names}
    if role == "level":  # NA is missing among numbers or dates, but among words it may be Namibia
        formats |= {name: VALUE_FORMATS[name]._replace(has_na_values=True) for name in ("integer key", "date key")}
    if read_options.date_format and "iso date" in formats:
        return {"missing": VALUE_FORMATS["missing"], "given": _make_date_format(read_options.date_format)} | formats
    if role in KEY_ROLES and read_options.date_format and re.search("%-?[mbBjFD]", read_options.date_format):
        leading_formats = {name: formats[name] for name in (names[0], "date key")}
        return (
            leading_formats
            | {"given key": _make_date_key_format(_make_date_format(read_options.date_format))}
            | formats
        )
    return formats


def get_value_format(name: str, role: Role, read_options: ReadOptions) -> ValueFormat:
    """Return the candidate format `name` of `role`. With the suffix " zoned", its timestamps are instants."""
    value_format = get_candidate_formats(role, read_options)[name.removesuffix(" zoned")]
    return (
        _make_zoned_format(value_format, read_options.time_zone or "UTC") if name.endswith(" zoned") else value_format
    )


def get_numeric_na_values(read_options: ReadOptions) -> list[float]:
    """Return the values of --na that are numbers. They match a number in any format or stored type."""
    values = (value.strip().replace(",", ".") for value in read_options.na)
    return [float(value) for value in values if re.fullmatch(r"[-+]?[0-9]*\.?[0-9]+([eE][-+]?[0-9]+)?", value)]
