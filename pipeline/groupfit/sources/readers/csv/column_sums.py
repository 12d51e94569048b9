"""Comparison of one row with the column sums of the other rows, and the probability of a coincidental match.

An ordinary value is modelled with the heavy-tailed density m / (m + |v|)², where m is the column's mean magnitude. The
probability of a match is that density at the sum, times the width of the match. So 1, 2, 3 proves nothing, while a
sum of many rows or with many digits does. The probabilities of independent columns multiply.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import polars as pl

from groupfit.sources.readers.csv.edges import SUBTOTAL_DEPTHS
from groupfit.sources.readers.csv.text import CsvLayout
from groupfit.sources.schema.value_formats import VALUE_FORMATS, is_missing

FORMAT_BY_DECIMAL_MARK = {".": "point", ",": "comma"}
MIN_ADDENDS = 3  # one of three values is often the sum of the others by design
# The odds for a total from an empty cell or a label in a required or first column that has none elsewhere, and the
# odds against from a required value that is neither a sum nor an average.
STRUCTURE_ODDS = 100


class SumComparison(NamedTuple):
    """The result of comparing one row with the column sums of the other rows."""

    probability: float  # that a data row matches the sums as well
    nested_probability: float  # the same, for sums that count each row again in subtotals
    has_sum: bool  # some value equals its column's sum
    is_consistent: bool  # each required number is a sum, or is within the range of its column as an average is
    unique_fields: set[int]  # whose text no other row has


class _ColumnSummary(NamedTuple):
    """The numbers of one column under one decimal mark."""

    total: float
    magnitude: float  # the sum of absolute values
    number_count: int
    nonzero_count: int
    decimals: int
    unit: float  # the greatest common divisor
    minimum: float
    maximum: float
    largest: tuple[float, ...]  # the two largest absolute values

    def merge_with(self, other: _ColumnSummary) -> _ColumnSummary:
        return _ColumnSummary(
            self.total + other.total,
            self.magnitude + other.magnitude,
            self.number_count + other.number_count,
            self.nonzero_count + other.nonzero_count,
            max(self.decimals, other.decimals),
            min(self.unit, other.unit),
            min(self.minimum, other.minimum),
            max(self.maximum, other.maximum),
            tuple(sorted(self.largest + other.largest, reverse=True)[:2]),
        )

    def estimate_probability(self, row: _ColumnSummary, multiple: int) -> float | None:
        """Return the probability of matching `row` times `multiple` by coincidence, or None if the sum differs."""
        error = abs(self.total - multiple * row.total)
        tolerance = estimate_rounding_error(self.number_count, self.decimals) + multiple * estimate_rounding_error(
            1, row.decimals
        )
        if not self.nonzero_count or not error <= min(tolerance, self.magnitude / 50) + self.magnitude * 1e-12:
            return None
        # In a halving series, such as serial dilutions, the largest value is the sum of the rest.
        halves = (
            math.isclose(value * 2**power, abs(row.total), rel_tol=0.1) for power, value in enumerate(self.largest, 1)
        )
        if all(halves):
            return 1
        mean = self.magnitude / self.nonzero_count
        scale = mean + abs(row.total)
        return min(1, (2 * error + self.unit) / scale * mean / scale)


def estimate_rounding_error(value_count: int, decimals: int) -> float:
    """Return the error of a sum of `value_count` values that are rounded to `decimals`. The errors mostly cancel."""
    return min(value_count / 2, 2 * math.sqrt(value_count)) * 10.0**-decimals


def count_decimals(text: pl.Expr, mark: str) -> pl.Expr:
    """Return the number of decimal places that each number shows after the decimal mark `mark`."""
    return text.str.extract(rf"[{mark}](\d+)").str.len_bytes().fill_null(0) + 2 * text.str.contains("%")


def compare_sums(cells: list[str], others: Iterable[pl.DataFrame], layout: CsvLayout) -> SumComparison:
    """Compare the row of `cells` with `others`, which has the text of the other rows in columns named by field."""
    row = _summarize_columns(pl.DataFrame({str(field): [cell] for field, cell in enumerate(cells)}), range(len(cells)))
    numeric_fields = {field for field, _ in row}
    summaries: dict[tuple[int, str], _ColumnSummary] = {}
    unique_fields = set(range(len(cells))) - numeric_fields
    label_fields = unique_fields & {0, *(field for _, field in layout.match.columns)}
    for frame in others:
        for key, summary in _summarize_columns(frame, numeric_fields).items():
            summaries[key] = summaries[key].merge_with(summary) if key in summaries else summary
        text = {field: frame[str(field)].str.strip_chars().fill_null("") for field in unique_fields}
        unique_fields = {field for field in unique_fields if cells[field].strip() not in text[field]}
        label_fields = {field for field in label_fields & unique_fields if _is_distinctive(cells[field], text[field])}
    pairs = {key: (summaries[key], row[key]) for key in row if key in summaries}

    def compare_multiple(multiple: int) -> tuple[float, bool, bool]:
        """Return (probability, has_sum, is_consistent) if the column sums are `multiple` times the row."""
        matches: dict[int, tuple[float, _ColumnSummary]] = {}
        for (field, _), (column, value) in pairs.items():
            if (probability := column.estimate_probability(value, multiple)) is not None:
                is_trivial = column.nonzero_count < MIN_ADDENDS * multiple - bool(label_fields)
                matches.setdefault(field, (1 if is_trivial else probability, column))
        in_range = {key[0] for key, (column, value) in pairs.items() if column.minimum <= value.total <= column.maximum}
        is_consistent = numeric_fields.intersection(layout.parsed_fields) <= in_range | matches.keys()
        # Proportional columns match together, so they count once.
        independent = {round(column.largest[0] / column.magnitude, 4): p for p, column in matches.values()}
        joint = math.prod(independent.values()) * min(math.comb(len(numeric_fields), len(matches)), 10**100)
        odds = (STRUCTURE_ODDS if label_fields else 1) / (1 if is_consistent else STRUCTURE_ODDS)
        return joint / odds, bool(matches), is_consistent

    probability, has_sum, is_consistent = compare_multiple(1)
    nested_probability = min(compare_multiple(1 + depth)[0] for depth in SUBTOTAL_DEPTHS)
    return SumComparison(probability, nested_probability, has_sum, is_consistent, unique_fields)


def _is_distinctive(cell: str, others: pl.Series) -> bool:
    """Return whether `cell` is empty, or is a label in a column whose `others` start with a digit, as dates do."""
    if not cell.strip():
        return True
    is_label = cell.strip()[0].isalpha() and not pl.select(is_missing(pl.lit(cell))).item()
    return is_label and others.str.contains(r"^-?\d").all()


def _summarize_columns(frame: pl.DataFrame, fields: Iterable[int]) -> dict[tuple[int, str], _ColumnSummary]:
    """Return a summary by field and decimal mark, for those of `fields` that have numbers under that mark."""
    summaries, text = {}, pl.first()
    for field in fields:
        for mark, format_name in FORMAT_BY_DECIMAL_MARK.items():
            numbers = frame[[str(field)]].select(
                value=VALUE_FORMATS[format_name].parse_text(text), decimals=count_decimals(text, mark)
            )
            numbers = numbers.filter(numbers["value"].abs() < 1e290)  # finite, and so is their sum
            if len(numbers):
                summaries[field, mark] = _summarize_numbers(numbers["value"], int(numbers["decimals"].to_numpy().max()))
    return summaries


def _summarize_numbers(numbers: pl.Series, decimals: int) -> _ColumnSummary:
    values = numbers.to_numpy()
    magnitudes = np.abs(values)
    largest, unit = tuple(numbers.abs().top_k(2).sort(descending=True)), 10.0**-decimals
    if largest[0] < unit * 2**53:
        unit *= max(1, int(np.gcd.reduce(np.rint(magnitudes / unit).astype(np.int64))))
    else:
        unit = largest[0] / 2**53
    counts = len(values), int(np.count_nonzero(values))
    total, magnitude, minimum, maximum = map(float, (values.sum(), magnitudes.sum(), values.min(), values.max()))
    return _ColumnSummary(total, magnitude, *counts, decimals, unit, minimum, maximum, largest)
