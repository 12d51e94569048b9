"""Key normalization: the rules by which differently written text keys are equal.

Each stage applies the rules that it needs:

    rule                                   CSV reader   --join   predict
    padding and Unicode form: " é" = "é"   yes          yes      for text sources
    integers: 7.0 = 7, 1e+05 = 100000                   yes      yes
    booleans and ISO times: TRUE = true                          yes

--unique applies them all.

A fit merges no values of a group key, since 7 and 7.0 may be different codes. It rejects a key whose
`find_format_examples` differ. The patterns are valid in both polars and DuckDB.
"""

from string.templatelib import Template

import polars as pl

from groupfit.runtime.formatting import format_as_text
from groupfit.sources.schema.value_formats import ANY_FULL_DATE, CODED_DATE, VALUE_FORMATS, ZONE_SUFFIX

PADDING = r"^[\s\v\x00\x85\pZ]+|[\s\v\x00\x85\pZ]+$"  # fixed-width exports pad with spaces or NUL
INTEGER = r"-?(?:0|[1-9][0-9]*)"  # a leading zero makes it a code
INTEGRAL_FLOAT = rf"^({INTEGER})\.0+$"
R_SCIENTIFIC_INTEGER = r"^[1-9](?:\.[0-9]{1,4})?e\+(?:0[5-9]|1[0-4])$"  # R writes 100000 as 1e+05
NUMBER = rf"^{INTEGER}(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?$"
BOOLEAN = "^(?i:true|false)$"
DATE_DIGITS, TIME_DIGITS = "[0-9]{4}-[0-9]{2}-[0-9]{2}", "[0-9]{2}:[0-9]{2}:"
ANY_DATE = rf"^(?:{ANY_FULL_DATE}|[0-9]{{1,2}}[-/.]\w{{1,3}}[-/.][0-9]{{2}})(?:[T ]00:00.*)?$|{CODED_DATE}"
WHOLE_SECOND = rf"^{DATE_DIGITS}[T ]{TIME_DIGITS}[0-9]{{2}}(?:\.0+)?(?:Z|[-+][0-9:]+)?$"
MAY_BE_CANONICALIZED = rf"^-?[0-9][-+0-9.:eETZUC ]*$|{BOOLEAN}"
FORMATTED = r"^[\W\d]*\d(?:T\d)?[\W\d]*(?:Z|UTC|[AP]M)?$"  # any other number or date, such as 2,5 or 5% or 3/21/2026
NA_MARKERS = ["NA", "#N/A"]  # as R and Excel write missing values

type FormatExamples = dict[str, dict[str, str]]  # value type -> format -> example value


def normalize_text(text: pl.Series) -> pl.Series:
    """Return `text` without padding, and in Unicode form NFC."""
    distinct = text.unique().drop_nulls()
    normalized = distinct.str.replace_all(PADDING, "").str.normalize("NFC")
    return text if normalized.equals(distinct) else text.replace(distinct, normalized)


def normalize_join_key(key: Template) -> Template:
    """Return SQL that applies `normalize_text` and the integer rules to the text `key`. An empty result is NULL."""
    text = t"nfc_normalize(regexp_replace({key}, {PADDING}, '', 'g'))"
    normalized = (
        t"CASE WHEN regexp_full_match({text}, {R_SCIENTIFIC_INTEGER}) THEN {text}::DOUBLE::BIGINT::VARCHAR "
        rt"ELSE nullif(regexp_replace({text}, {INTEGRAL_FLOAT}, '\1'), '') END"
    )
    # Most keys are already normalized, and this test takes a third of the time of normalizing them.
    is_normalized = (
        t"strlen({key}) = length({key}) AND {key} >= '!' AND {key}[-1] >= '!' "
        t"AND NOT contains({key}, '.') AND NOT contains({key}, '+')"
    )
    return t"CASE WHEN {is_normalized} THEN {key} ELSE {normalized} END"


def canonicalize_keys(keys: pl.Series, parses_fractions: bool) -> pl.Series:
    """Return `keys` as text with one format for each integer, boolean and ISO time.

    `parses_fractions` extends that to all numbers, so that 1.10 becomes 1.1.
    """
    column, text = format_as_text(keys), pl.col("text")
    instant = VALUE_FORMATS["ymd ns"].parse_text(text).cast(pl.String)
    rules = {
        BOOLEAN: text.str.to_lowercase(),
        f"^{DATE_DIGITS}(?:[T ][0-9]|$)": pl.when(text.str.contains(ZONE_SUFFIX))
        .then(instant + "Z")
        .otherwise(instant),
        f"^{TIME_DIGITS}": VALUE_FORMATS["time of day"].parse_text(text).cast(pl.String) + " of any day",
        R_SCIENTIFIC_INTEGER: text.cast(pl.Float64).cast(pl.Int64).cast(pl.String),
    }
    if parses_fractions:
        rules["^-?[0-9]+[.eE]"] = VALUE_FORMATS["short float"].parse_text(text).cast(pl.String)
    for pattern, canonical in rules.items():
        if len(matches := column.filter(column.str.contains(pattern)).unique()):
            column = column.replace(matches, matches.to_frame("text").select(pl.coalesce(canonical, text)).to_series())
    return column.str.replace(INTEGRAL_FLOAT, "$1")


def has_alternative_formats(keys: pl.Series) -> bool:
    """Return whether any of `keys` could be written in another format that `canonicalize_keys` knows."""
    if keys.dtype == pl.String:
        return keys.str.contains(MAY_BE_CANONICALIZED).any()
    return keys.dtype.is_float() and len(keys) > 0


def find_format_examples(values: pl.Series) -> FormatExamples:
    """Return an example of each format of each value type in `values`. Types that SQL has use its names."""
    text = pl.col("text")
    # For each type, in order of precedence: its predicate, and an expression that distinguishes its formats.
    classifiers = {
        "bigint": (text.str.contains(rf"^{INTEGER}(\.0)?$"), text.str.ends_with(".0")),
        "boolean": (text.str.contains(BOOLEAN), text.str.count_matches("[A-Z]").clip(0, 2)),
        "timestamp": (text.str.contains(WHOLE_SECOND), text.str.replace_all("[-+0-9]", "0")),
        "na_marker": (text.is_in(NA_MARKERS), pl.lit("")),
        "formatted": (text.str.contains(FORMATTED), pl.lit("")),
        "word": (pl.lit(True), pl.lit("")),
    }
    examples, remaining = {}, values.to_frame("text")
    for value_type, (predicate, format_id) in classifiers.items():
        if len(matches := remaining.filter(predicate)):
            by_format = matches.select(format_id.cast(pl.String).alias("format"), text).unique("format", keep="first")
            examples[value_type], remaining = dict(by_format.rows()), remaining.filter(~predicate)
    return examples
