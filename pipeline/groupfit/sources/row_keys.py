"""The canonical text of a row key's values, which doesn't depend on how a file stores or writes them."""

import polars as pl

from groupfit.config.options import ReadOptions
from groupfit.errors import DataError
from groupfit.runtime.formatting import format_as_text, is_infinite_date
from groupfit.sources.keys import ANY_DATE, DATE_DIGITS, MAY_BE_CANONICALIZED, canonicalize_keys, normalize_text
from groupfit.sources.schema.inference import parse_column
from groupfit.sources.schema.na_values import nullify_na_values
from groupfit.sources.schema.value_formats import (
    DEFAULT_NA_VALUES,
    VALUE_FORMATS,
    ZONE_SUFFIX,
    get_candidate_formats,
    is_missing,
    localize_timestamps,
)

MAX_NA_MARKER_BYTES = max(map(len, DEFAULT_NA_VALUES))
DIGITS = "^[0-9]+$"
ISO_TIME = f"^{DATE_DIGITS}[T ][0-9]"
TRAILING_ZEROS = r"^(-?[0-9]+\.[0-9]*[1-9])0+$"
UUID_FIELDS = "^(.{8})(.{4})(.{4})(.{4})(.{12})$"
HEX_OF_ASCII = "^(?:[2-7].)*$"
LEADING_ZEROS = "^0+([0-9]+)$"


def format_row_keys(values: pl.Series, read_options: ReadOptions, time_zone: str) -> pl.Series:
    """Return `values` as canonical text, with null where they are missing. Times are local to `time_zone`."""
    if isinstance(values.dtype, pl.BaseExtension):
        values = values.ext.storage()
    if values.dtype.is_nested():
        raise DataError(f"it has the type {values.dtype}; expected text, numbers or dates")
    if isinstance(values.dtype, pl.Datetime):
        if (is_infinite := is_infinite_date(values)).any():
            finite_times = values.to_physical().set(is_infinite, None).cast(values.dtype)
            return format_as_text(values).zip_with(is_infinite, _format_timestamps(finite_times, time_zone))
        return _format_timestamps(values, time_zone)
    text = _format_scalars(values)
    if date_format := get_candidate_formats("key", read_options).get("given key"):
        times = parse_column(text, date_format)
        # strptime accepts 2026111 for 20261101, which as identifiers are distinct.
        is_other_number = text.str.contains(DIGITS) & (times.dt.to_string(read_options.date_format) != text)
        formatted = _format_timestamps(times, time_zone) if times.dtype == pl.Datetime else format_as_text(times)
        text = formatted.zip_with((times.is_not_null() & ~is_other_number).fill_null(False), text)
    if not (values.dtype.is_integer() or values.dtype == pl.Date):
        text = _canonicalize_text(text, time_zone)
    return nullify_na_values(text, read_options)


def is_missing_key(text: pl.Series) -> pl.Series:
    """Return a mask of the nulls of `text`, and of markers such as NA if other values are numbers or dates."""
    short_values = text.filter(text.str.len_bytes() <= MAX_NA_MARKER_BYTES).unique()
    markers = short_values.to_frame().filter(is_missing(pl.first())).to_series()
    if len(markers) and text.str.contains("^[0-9]").any():
        return text.is_in(markers.implode()).fill_null(True)
    return text.is_null()


def find_key_traits(values: pl.Series, text: pl.Series) -> dict[str, int]:
    """Return the index of an example of each trait that affects the comparison with other files' keys.

    `text` is `format_row_keys` of `values`.
    """
    is_iso_date = text.str.contains(f"^{DATE_DIGITS}")
    masks = {"iso date": is_iso_date, "other date": text.str.contains(ANY_DATE) & ~is_iso_date}
    if values.dtype.is_numeric():
        masks["number"] = text.is_not_null()
        if not values.dtype.is_integer():
            masks["fraction"] = text.str.contains(".", literal=True)
    else:
        masks["leading zero"] = text.str.contains(LEADING_ZEROS)
    return {trait: int(mask.arg_true()[0]) for trait, mask in masks.items() if mask.any()}


def _format_scalars(values: pl.Series) -> pl.Series:
    """Return `values` as text. A number has no trailing zeros, and a whole number no exponent."""
    if values.dtype.is_float():
        values = values.fill_nan(None)
        integers = values.cast(pl.Float64).cast(pl.Int128, strict=False).cast(pl.String)
        return integers.zip_with((values == values.floor()) & integers.is_not_null(), values.cast(pl.String))
    if isinstance(values.dtype, pl.Duration | pl.Time):  # a cast would drop the fraction of a second
        return values.dt.to_string("iso")
    if values.dtype == pl.Binary:
        digits = values.bin.encode("hex")
        is_uuid = ((values.bin.size() == 16) & ~digits.str.contains(HEX_OF_ASCII)).fill_null(False)
        other_values = values.to_frame().select(pl.when(~is_uuid).then(pl.first())).to_series()
        return digits.str.replace(UUID_FIELDS, "$1-$2-$3-$4-$5").zip_with(is_uuid, format_as_text(other_values))
    text = format_as_text(values)
    return text.str.replace(TRAILING_ZEROS, "$1") if values.dtype.is_decimal() else text


def _canonicalize_text(text: pl.Series, time_zone: str) -> pl.Series:
    """Apply the rules of sources/keys.py to the few values of `text` that they may change. Empty text is null."""
    may_change = text.str.contains(f"[^!-~]|^$|{MAY_BE_CANONICALIZED}") & ~text.str.contains(DIGITS)
    if not len(distinct := text.filter(may_change).unique()):
        return text
    normalized = normalize_text(distinct)
    is_date = normalized.str.contains(f"^{DATE_DIGITS}")
    canonical = normalized.zip_with(is_date, canonicalize_keys(normalized.set(is_date, None), parses_fractions=False))
    is_time, has_nanoseconds = normalized.str.contains(ISO_TIME), normalized.str.contains(r"\.[0-9]{7}")
    for precision, mask in {"us": is_time & ~has_nanoseconds, "ns": is_time & has_nanoseconds}.items():
        if not mask.any():
            continue
        times = parse_column(normalized.set(~mask, None), VALUE_FORMATS[f"ymd {precision}"])
        formatted = _format_timestamps(times, time_zone)
        if (is_zoned := normalized.str.contains(ZONE_SUFFIX)).any():
            formatted = _format_timestamps(times.dt.replace_time_zone("UTC"), time_zone).zip_with(is_zoned, formatted)
        canonical = formatted.zip_with(formatted.is_not_null(), canonical)
    return text.replace(distinct, canonical.set(canonical == "", None))


def _format_timestamps(times: pl.Series, time_zone: str) -> pl.Series:
    """Return `times` as local times, and midnight as a date. The first pass of a repeated hour is given in UTC."""
    time, time_format = pl.first(), "%F %T%.f"
    if getattr(times.dtype, "time_zone", None):
        instant, local = (
            time.dt.convert_time_zone("UTC"),
            time.dt.convert_time_zone(time_zone).dt.replace_time_zone(None),
        )
        text = local.dt.to_string(time_format)
        if time_zone != "UTC":
            is_identified = localize_timestamps(local, time_zone) == instant
            text = pl.when(is_identified).then(text).otherwise(instant.dt.to_string(f"{time_format}Z"))
    else:
        text = time.dt.to_string(time_format)
    return times.to_frame().select(text.str.strip_suffix(" 00:00:00")).to_series()
