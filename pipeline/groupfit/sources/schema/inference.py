"""Inference of the format of text columns: a guess from the first rows, or full inference from all values."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import polars as pl

from groupfit.config.options import ReadOptions
from groupfit.errors import DataError, UsageError, format_names, summarize_error
from groupfit.runtime.progress import progress
from groupfit.runtime.streams import map_in_threads
from groupfit.sources.columns import CODED_DATE_ROLES, FILE_INDEX_COLUMN, FREE_TEXT_ROLES, ColumnUse
from groupfit.sources.files import SourceFile
from groupfit.sources.reader import FrameLoader, Reader
from groupfit.sources.schema.column_traits import DECADES, ColumnTraits, ExampleValue, find_mixed_units
from groupfit.sources.schema.value_formats import (
    CODED_DATE,
    CURRENCIES,
    DATE_FORMAT_NAMES,
    PLAIN_FORMAT_NAMES,
    UTC_SUFFIX,
    VALUE_FORMATS,
    ZONE_SUFFIX,
    ValueFormat,
    get_candidate_formats,
    is_missing,
)

type FormatNames = dict[ColumnUse, str]
# For one column of one file: the first value that satisfies each predicate, by the predicate's name.
# The predicate that is named after a format holds for the values that fail to parse in it.
type Examples = dict[str, Any]
type ErrorFactory = Callable[[ColumnUse, str, str], DataError]

# Pairs of formats that can both match a column and give different values.
AMBIGUOUS_FORMATS = {"point": "comma"} | {
    name: name.replace("dmy", "mdy") for name in DATE_FORMAT_NAMES if name.startswith("dmy")
}


def guess_format(
    text: pl.Series, use: ColumnUse, reader: Reader, read_options: ReadOptions, after: str | None = None
) -> str | None:
    """Return the name of the first format after `after` that matches `text`, or None if full inference is needed."""
    formats = get_candidate_formats(use.role, read_options)
    names = list(formats)
    for name in names[names.index(after) + 1 if after else 0 :]:
        if name == "given" and matches_format(text.head(0) if after else text, formats[name], match_any=True):
            return None
        if (use.role in FREE_TEXT_ROLES or name in PLAIN_FORMAT_NAMES) and matches_format(text, formats[name]):
            # The mark may separate thousands: in 1,234 always, and in 1.234 between semicolons.
            # Each file must rule that out.
            other = {"comma float": "point", "float": "comma" if _may_have_decimal_commas(reader) else None}.get(name)
            if other and not read_options.decimal:
                return None if len(reader.files) > 1 or matches_format(text, VALUE_FORMATS[other]) else name
            return name
    return None


def _may_have_decimal_commas(reader: Reader) -> bool:
    return reader.text_table is not None and reader.text_table.may_have_decimal_commas


def has_consistent_decimal_mark(format_names: FormatNames) -> bool:
    """Return whether guessed formats use one decimal mark. A comma in one column makes points in others ambiguous."""
    return not {"float", "comma float"} <= set(format_names.values())


def matches_format(text: pl.Series, value_format: ValueFormat, match_any: bool = False) -> bool:
    """Return whether every value of `text` is valid in `value_format`, or with `match_any`, whether any parses."""
    column = pl.first()
    matches = (
        value_format.parse_text(column).is_not_null().any() if match_any else ~value_format.is_invalid(column).any()
    )
    try:
        return bool(text.to_frame().select(matches).item())
    except pl.exceptions.ComputeError as error:
        raise UsageError(f"--date-format can't be used: {summarize_error(error)}.") from None


def parse_column(text: pl.Series, value_format: ValueFormat) -> pl.Series:
    """Parse `text` in `value_format`. Invalid values become null; `find_invalid_rows` locates them."""
    if value_format.dtype == pl.Null:
        return pl.repeat(None, len(text), eager=True)
    if value_format.dtype == pl.Date:  # dates are slow to parse, but have few distinct values
        distinct = text.unique().to_frame("text").with_columns(value=value_format.parse_text(pl.col("text")))
        return text.to_frame("text").join(distinct, "text", "left", maintain_order="left")["value"]
    return text.to_frame().select(value_format.parse_text(pl.first())).to_series()


def find_invalid_rows(text: pl.Series, values: pl.Series, value_format: ValueFormat, max_count: int = 100) -> list[int]:
    """Return the first `max_count` indexes at which `text` is not missing but its parsed `values` are null."""
    if values.null_count() == text.null_count():
        return []
    rows = text.to_frame("text").with_row_index().filter(values.is_null()).drop_nulls()
    if value_format.has_na_values:
        rows = rows.filter(~is_missing(pl.col("text")))
    return rows["index"].head(max_count).to_list()


def infer_formats(
    reader: Reader, uses: list[ColumnUse], read_options: ReadOptions, thread_count: int
) -> list[tuple[FormatNames, ColumnTraits]]:
    """Read all values of `uses`, and return each file's formats and traits. Raise DataError if no format matches."""
    progress.begin_stage("Inferring number and date formats")
    formats = {use: get_candidate_formats(use.role, read_options) for use in uses}

    def examine_frame(load_frame: FrameLoader) -> list[pl.DataFrame]:
        frame = load_frame()
        return [
            _collect_examples(frame.select(FILE_INDEX_COLUMN, text=use.name), formats[use], read_options)
            for use in uses
        ]

    examples_by_frame = list(map_in_threads(examine_frame, reader.iter_loaders({}), thread_count))
    examples_by_file: list[dict[ColumnUse, Examples]] = [{use: {} for use in uses} for _ in reader.files]
    for use, frames in zip(uses, zip(*examples_by_frame, strict=True), strict=False):
        rows_by_file = pl.concat(frames, how="diagonal").group_by(FILE_INDEX_COLUMN, maintain_order=True)
        for row in rows_by_file.agg(pl.all().drop_nulls().first()).iter_rows(named=True):
            examples = {name: value for name, value in row.items() if value is not None}
            examples_by_file[row[FILE_INDEX_COLUMN]][use] = examples

    # A decimal comma in one file makes 1.234 ambiguous in the others. Checking here lets the error name the line.
    is_point_ambiguous = _may_have_decimal_commas(reader) or any(
        "comma" in _find_decimal_marks(examples_by_use) for examples_by_use in examples_by_file
    )
    return [
        _choose_formats(examples_by_use, formats, is_point_ambiguous, reader, file)
        for file, examples_by_use in zip(reader.files, examples_by_file, strict=True)
    ]


def _collect_examples(frame: pl.DataFrame, formats: dict[str, ValueFormat], read_options: ReadOptions) -> pl.DataFrame:
    """Return the Examples of the column "text" of `frame`, as one row per file."""
    text = pl.col("text")
    frame = frame.unique(maintain_order=True).filter(~is_missing(text))
    # Most formats fail on the first value of every file, and needn't parse the rest.
    first_rows = frame.filter(pl.col(FILE_INDEX_COLUMN).is_first_distinct())
    is_rejected = first_rows.select(**{name: formats[name].parse_text(text).is_null().all() for name in formats})
    viable_names = [name for name in formats if not is_rejected[name][0]]
    values = frame.with_columns(**{name: formats[name].parse_text(text) for name in viable_names})
    predicates = {name: pl.col(name).is_null() for name in viable_names}
    for name, other in AMBIGUOUS_FORMATS.items():
        if name in viable_names and other in viable_names:
            predicates[f"{name} differs"] = pl.col(name) != pl.col(other)
    if "given" in viable_names:
        predicates["given matches"] = pl.col("given").is_not_null()
        if re.search("%[yD]", read_options.date_format or ""):
            predicates |= {f"decade {decade}": pl.col("given").dt.year() // 10 == decade for decade in DECADES}
    if any(formats[name].dtype == pl.Datetime for name in viable_names):
        predicates["zoned"] = text.str.contains(ZONE_SUFFIX)
        predicates["offset"] = predicates["zoned"] & ~text.str.contains(UTC_SUFFIX)
    if "integer" in viable_names or "float" in viable_names:
        predicates["uncoded"] = ~text.str.contains(CODED_DATE)
    if "point" in viable_names or "comma" in viable_names:
        predicates |= {symbol: text.str.contains(symbol, literal=True) for symbol in CURRENCIES + "%"}
        predicates["no %"] = ~predicates["%"] & text.str.contains("[1-9]")
    first_matches = {name: text.filter(predicate).first() for name, predicate in predicates.items()}
    examples = values.group_by(FILE_INDEX_COLUMN).agg(first=text.first(), **first_matches)
    return examples.with_columns(
        **{name: pl.col("first") for name in formats if name not in viable_names},
        unparsable=pl.lit(_find_unparsable_value(values, viable_names), pl.String),
    )


def _find_unparsable_value(values: pl.DataFrame, names: list[str]) -> str | None:
    """Return a value that parses in none of the formats `names`, provided that all `values` are from one file."""
    rows = values.filter(*(pl.col(name).is_null() for name in names if name != "text"), pl.lit(True))
    file_indexes = values[FILE_INDEX_COLUMN]
    return rows["text"][0] if len(rows) and file_indexes[0] == file_indexes[-1] else None


def _find_decimal_marks(examples_by_use: dict[ColumnUse, Examples]) -> set[str]:
    """Return the decimal marks, "point" or "comma", of a file's columns that match only one of the two."""
    return {
        "comma" if "point" in examples else "point"
        for examples in examples_by_use.values()
        if ("point" in examples) != ("comma" in examples)
    }


def _choose_formats(
    examples_by_use: dict[ColumnUse, Examples],
    formats: dict[ColumnUse, dict[str, ValueFormat]],
    is_point_ambiguous: bool,
    reader: Reader,
    file: SourceFile,
) -> tuple[FormatNames, ColumnTraits]:
    """Return the formats and traits of `file`. `is_point_ambiguous` says that 1.234 may mean 1234 in this source."""
    make_error = partial(reader.make_parse_error, file)
    marks = _find_decimal_marks(examples_by_use)
    date_format_uses = _select_date_format_uses(examples_by_use, make_error)
    chosen_names: FormatNames = {}
    traits: ColumnTraits = {}
    for use, examples in examples_by_use.items():
        names = [name for name in formats[use] if name not in examples and (name != "given" or use in date_format_uses)]
        if use in date_format_uses and "given" in examples:
            raise make_error(use, examples["given"], "which doesn't match --date-format.")
        if not names:
            raise make_error(use, *_explain_parse_failure(use, examples, formats[use]))
        name = names[0]
        trait_values = {
            trait: value
            for trait, value in examples.items()
            if trait in (*CURRENCIES, "%", "offset") or "decade" in trait
        }
        if name in ("float", "point", "comma float", "comma"):
            if "point" in names and "comma" in names and "point differs" in examples:
                if len(marks) != 1 and (is_point_ambiguous or name != "float"):
                    reason = "whose mark may be for decimals or thousands. Give --decimal . or --decimal ,"
                    raise make_error(use, examples["point differs"], reason)
                name = "comma" if marks == {"comma"} else name
                trait_values |= {} if len(marks) == 1 else {"point by default": examples["point differs"]}
            trait_values |= {"comma": examples["first"]} if "comma" in name else {}
            for first, other in find_mixed_units(examples):
                raise make_error(use, other, f'but also "{first}". Give the column one unit.')
        elif AMBIGUOUS_FORMATS.get(name) in names and f"{name} differs" in examples:
            reason = "and no value shows whether the day or the month is first. Give --date-format, such as %d/%m/%Y."
            raise make_error(use, examples[f"{name} differs"], reason)
        dtype = formats[use][name].dtype
        if dtype.is_numeric():
            is_coded = use.role in CODED_DATE_ROLES and name in ("integer", "float") and "uncoded" not in examples
            trait_values["coded" if is_coded else "uncoded"] = examples["first"]
            if "%" not in examples:
                trait_values["no %"] = examples["first"]
        is_naive = isinstance(dtype, pl.Datetime) and not dtype.time_zone
        chosen_names[use] = f"{name} zoned" if is_naive and "zoned" in examples else name
        traits |= {(use, trait): ExampleValue(file.display_path, value) for trait, value in trait_values.items()}
    return chosen_names, traits


def _select_date_format_uses(examples_by_use: dict[ColumnUse, Examples], make_error: ErrorFactory) -> set[ColumnUse]:
    """Return the uses that --date-format applies to.

    A format such as %Y%m also matches plain integers, so it applies to at most one integer column, preferably --time.
    """
    matching_uses = [use for use, examples in examples_by_use.items() if "given matches" in examples]
    integer_uses = [use for use in matching_uses if "integer" not in examples_by_use[use]]
    columns = {use.column for use in integer_uses if use.role == "time"} or {use.column for use in integer_uses}
    if len(columns) > 1:
        reason = f"and --date-format matches all of {format_names(sorted(columns))}. Use strptime() on the dates."
        raise make_error(integer_uses[0], examples_by_use[integer_uses[0]]["given matches"], reason)
    return {use for use in matching_uses if use not in integer_uses or use.column in columns}


def _explain_parse_failure(use: ColumnUse, examples: Examples, formats: dict[str, ValueFormat]) -> tuple[str, str]:
    """Return the value to report, and the reason with a remedy, for a column that matches none of `formats`."""
    late_failures = {name: examples[name] for name in formats if examples[name] != examples["first"]}
    value = examples.get("unparsable") or next(reversed(late_failures.values()), examples["first"])
    starts_with_number = "point" in late_failures or "comma" in late_failures
    if "given" in formats and not starts_with_number:
        return value, "which is not a number, and doesn't match --date-format."
    if use.role == "x" and not late_failures:
        hint = f'For categories write "C({use.column})"; else give --date-format or --na.'
        return value, f"which is not a number. {hint}"
    if not starts_with_number and use.role != "number":
        hint = "Give --date-format, or --na if it is a missing value."
        return value, f"which is not a number, nor a date like the others. {hint}"
    if any(matches_format(pl.Series([value]), VALUE_FORMATS[name]) for name in ("point", "comma")):
        return value, "whose decimal mark differs from that of other values, or from --decimal."
    if not starts_with_number and value.isalpha():
        return value, f"which is not a number. For a yes/no outcome, write {use.column} == '{value}'; else give --na."
    return value, "which is not a number. Correct it, or mark it as missing with --na."
