"""Detection of text keys that are probably one value in two formats. It inspects the cells, not the rows."""

from collections.abc import Collection

import numpy as np
import polars as pl

from groupfit.aggregation.sufficient_stats import KeyedStats
from groupfit.errors import DataError
from groupfit.formula.r_syntax import unquote_token
from groupfit.runtime.sql import render_sql
from groupfit.sources.keys import ANY_DATE, DATE_DIGITS, NA_MARKERS, FormatExamples, find_format_examples
from groupfit.sources.schema.value_formats import VALUE_FORMATS

ISO_DATE = f"^{DATE_DIGITS}$"
# Next to these, NA is Namibia or North America.
TWO_LETTER_CODE = "^[A-Z]{2}$"
SALES_REGIONS = ["EMEA", "APAC", "LATAM"]


class KeyCheck:
    """Accumulates the formats of the text keys in a stream of cells.

    `columns` maps the name of each key that is a plain column to that column. The text that an expression returns is
    intentional, so it is not checked. A formula made categories of `word_columns`, judging by their first values.
    """

    def __init__(self, columns: dict[str, str], group_keys: list[str], word_columns: Collection[str] = ()) -> None:
        self._word_columns = {name.casefold() for name in word_columns}
        self._columns, self._group_keys = columns, group_keys
        self._hashes: dict[str, list[pl.DataFrame]] = {}
        self._date_examples: dict[str, dict[bool, str]] = {}  # column -> whether in ISO format -> example value
        self._formats: dict[str, FormatExamples] = {name: {} for name in columns}
        self._level_classes: dict[str, set[str]] = {name: set() for name in columns if name not in group_keys}

    def add_keys(self, cells: KeyedStats) -> None:
        """Inspect the keys of one batch. Raise a DataError as soon as a column has dates in two formats."""
        for name, column in self._columns.items():
            if (keys := cells.keys[name]).dtype != pl.String:
                continue
            values = keys.unique().drop_nulls()
            if name in self._group_keys:  # the hashes of levels would be stored again for every batch
                hashes = pl.DataFrame({"exact": values.hash(), "lowercase": values.str.to_lowercase().hash()})
                self._hashes.setdefault(column, []).append(hashes)
            else:
                self._level_classes[name] |= _classify_levels(keys.filter(cells.stats.n > 0).unique().drop_nulls())
                if unquote_token(column).casefold() in self._word_columns:
                    _validate_no_numbers(column, values)
            if "word" not in self._formats[name]:  # in a column with words, every distinct text is a distinct value
                for value_type, examples in find_format_examples(values).items():
                    self._formats[name].setdefault(value_type, {}).update(examples)
            self._validate_dates(column, values)

    def validate_values(self) -> None:
        """After the last batch, raise a DataError for an NA level, or for numbers, booleans or times in two formats."""
        for name, formats in self._formats.items():
            column = self._columns[name]
            column_sql = column if column.isidentifier() else render_sql(t"{column:identifier}")
            text_remedy = f"To keep the text as it is, write {column_sql}::varchar."
            if marker := _find_ambiguous_na_marker(self._level_classes.get(name, set())):
                raise DataError(
                    f'"{column}" has the level "{marker}", which usually marks a missing value. '
                    f'If it is missing, specify --na "{marker}". {text_remedy}'
                )
            if "word" in formats:
                continue
            for value_type, examples in formats.items():
                if len(examples) > 1 and (value_type == "timestamp" or formats.keys() <= {value_type, "na_marker"}):
                    first, second, *_ = sorted(examples.values())
                    raise DataError(
                        f'The key "{column}" has values in two formats, such as "{first}" and "{second}". '
                        f"To merge them, write {column_sql}::{value_type}. {text_remedy}"
                    )

    def count_case_variants(self) -> dict[str, int]:
        """Return, by column, how many fewer distinct values there would be if letter case were ignored."""
        counts = {
            column: np.subtract(*pl.concat(hashes).select(pl.all().n_unique()).row(0))
            for column, hashes in self._hashes.items()
        }
        return {column: int(count) for column, count in counts.items() if count}

    def _validate_dates(self, column: str, values: pl.Series) -> None:
        """Raise a DataError if `column` has had dates both in ISO format and in another."""
        dates, examples = values.filter(values.str.contains(ANY_DATE)), self._date_examples.setdefault(column, {})
        for is_iso in (True, False):
            if len(matches := dates.filter(dates.str.contains(ISO_DATE) == is_iso)):
                examples[is_iso] = matches[0]
        if len(examples) > 1:
            raise DataError(
                f'The key "{column}" has dates in two formats, such as "{examples[True]}" and "{examples[False]}". '
                "To merge them, specify the second format with --date-format, such as %d/%m/%Y."
            )


def _validate_no_numbers(column: str, levels: pl.Series) -> None:
    """Raise a DataError if a column that starts with words also holds numbers, so that it may be numeric."""
    is_number = pl.any_horizontal(VALUE_FORMATS[name].parse_text(pl.first()).is_finite() for name in ("point", "comma"))
    if len(numbers := levels.to_frame().filter(is_number)):
        raise DataError(
            f'Column "{column}" holds both words and numbers, such as "{numbers.item(0, 0)}". If it is a category, '
            f"write C({column}). If the words mark missing values, list them in --na."
        )


def _classify_levels(levels: pl.Series) -> set[str]:
    """Return the NA_MARKERS among `levels`, plus "region", "code" and "other" if it has such values."""
    is_marker, is_code = levels.is_in(NA_MARKERS), levels.str.contains(TWO_LETTER_CODE)
    masks = {"region": levels.is_in(SALES_REGIONS), "code": is_code & ~is_marker, "other": ~is_code & ~is_marker}
    return {*levels.filter(is_marker), *(name for name, mask in masks.items() if mask.any())}


def _find_ambiguous_na_marker(classes: set[str]) -> str | None:
    """Return the level that probably marks a missing value, given `_classify_levels` of a whole column."""
    is_na_a_code = "region" in classes or ("code" in classes and "other" not in classes)
    return next((marker for marker in NA_MARKERS if marker in classes and not (marker == "NA" and is_na_a_code)), None)
