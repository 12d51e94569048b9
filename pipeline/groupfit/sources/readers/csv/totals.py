"""Detection of rows of totals in a CSV file, which a fit would count a second time.

Only a first or last row that passes the test in `edges.py` is examined. Labels alone prove nothing, since a group may
be called Total, so the values must match the sums too:

- A row labelled Total or Sum, whose y is the sum of the other rows, is excluded.
- So is a row with any label or none, if `column_sums.py` finds that its sums are no coincidence.
- If the sum matches only without some similarly labelled rows, those are subtotals. They are flagged, and the fit
  fails unless --where excludes them.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import polars as pl

from groupfit.errors import DataError
from groupfit.sources.columns import KEY_ROLES
from groupfit.sources.files import SourceFile
from groupfit.sources.reader import SubtotalRule
from groupfit.sources.readers.csv.column_sums import (
    FORMAT_BY_DECIMAL_MARK,
    SumComparison,
    compare_sums,
    count_decimals,
    estimate_rounding_error,
)
from groupfit.sources.readers.csv.edges import SUBTOTAL_DEPTHS, EdgeRow
from groupfit.sources.readers.csv.text import CsvLayout
from groupfit.sources.schema.value_formats import VALUE_FORMATS

GRAND_TOTAL_LABEL = r"(?i)^\W*(?:(?:grand|overall)\s+)?(?:totals?|sums?)\W*$"
# ILIKE patterns for the labels of subtotals. The narrower ones don't match a store named Total Wine.
SUBTOTAL_PATTERNS = ("%total%", "%subtotal%", "%total", "total%", "total", "%sum", "sum%")
# Bounds on the probability that a data row matches the sums by coincidence.
MAX_TOTAL_PROBABILITY = 1e-5  # below it, the row is excluded
MAX_AMBIGUOUS_PROBABILITY = 1e-4  # below it, the row is an error

type ReadRows = Callable[[], Iterable[pl.DataFrame]]


class FileTotals(NamedTuple):
    """The row of totals and the subtotals of one file."""

    line_number: int | None = None  # of the first or last row, if it is a row of totals
    subtotals: SubtotalRule | None = None
    is_first: bool = False


NO_TOTALS = FileTotals()


class _ResponseSum(NamedTuple):
    """The sum of y over some rows."""

    total: float
    magnitude: float  # the sum of absolute values
    row_count: int
    decimals: int  # the maximum number of decimal places

    @classmethod
    def from_label_sums(cls, sums: pl.DataFrame) -> _ResponseSum:
        """Combine rows of the frame that `_sum_by_labels` returns."""
        return cls(*sums.select(pl.sum("total", "magnitude", "row_count"), pl.max("decimals").fill_null(0)).row(0))

    @property
    def rounding_error(self) -> float:
        """The error of `total` if each value was rounded to the digits shown."""
        return estimate_rounding_error(self.row_count, self.decimals)

    def matches_total(self, other: _ResponseSum, multiple: float = 1) -> bool:
        """Return whether `multiple` times this total equals the total of `other`, within rounding errors."""
        tolerance = multiple * self.rounding_error + other.rounding_error
        if not (self.decimals and other.decimals):  # small counts are exact
            tolerance = min(tolerance, self.magnitude / 50)
        error = abs(multiple * self.total - other.total)
        return bool(self.magnitude and other.row_count) and error <= tolerance + self.magnitude * 1e-12


def classify_edge_row(file: SourceFile, row: EdgeRow, read_others: ReadRows, layout: CsvLayout) -> FileTotals:
    """Return the totals that a first or last `row` reveals. `read_others` yields all fields of the other rows."""
    line_number = row.get_line_number(layout)
    candidate = FileTotals(line_number, is_first=row.is_first)
    if row.is_labelled and (totals := _classify_by_labels(file, row, candidate, read_others, layout)) != NO_TOTALS:
        return totals
    comparison = compare_sums(row.cells, read_others(), layout)
    label_fields = {
        field for field in comparison.unique_fields if re.match(GRAND_TOTAL_LABEL, row.cells[field].strip())
    }
    if comparison.probability < MAX_TOTAL_PROBABILITY or (
        label_fields and comparison.has_sum and comparison.is_consistent
    ):
        return candidate
    if comparison.nested_probability < MAX_TOTAL_PROBABILITY / 10:
        totals = _classify_by_labels(file, row, candidate, read_others, layout, is_total=True)
        if totals.line_number is None:
            raise _make_subtotals_error(file, candidate)
        return totals
    is_confirmed_data = line_number == (layout.first_line if row.is_first else layout.last_line)
    if _is_ambiguous(comparison, label_fields, layout) and not is_confirmed_data:
        option, adjacent_line = _get_line_option(candidate)
        raise DataError(
            f"{file.display_path}, line {line_number}: this row may contain the totals of the other rows, but its "
            f"values are inconclusive. Use {option} {adjacent_line} to exclude it, or {option} {line_number} to fit it."
        )
    return NO_TOTALS


def _get_key_fields(layout: CsvLayout) -> set[int]:
    return {field for use, field in layout.match.columns if use.role in KEY_ROLES}


def _is_ambiguous(comparison: SumComparison, label_fields: set[int], layout: CsvLayout) -> bool:
    """Return whether a row matches the sums weakly, or is labelled Total and has only values that may be averages."""
    has_label = bool(label_fields - _get_key_fields(layout))
    return comparison.is_consistent and (comparison.probability < MAX_AMBIGUOUS_PROBABILITY or has_label)


def _get_line_option(totals: FileTotals) -> tuple[str, int]:
    """Return the option, and its value, that exclude the row of `totals`."""
    assert totals.line_number
    return ("--first-line", totals.line_number + 1) if totals.is_first else ("--last-line", totals.line_number - 1)


def _make_subtotals_error(file: SourceFile, totals: FileTotals) -> DataError:
    option, adjacent_line = _get_line_option(totals)
    return DataError(
        f"{file.display_path}, line {totals.line_number}: the other rows sum to a multiple of this total, so some are "
        "subtotals, but no label identifies them. Delete them, or exclude them with --where and use "
        f"{option} {adjacent_line}."
    )


def _classify_by_labels(
    file: SourceFile,
    row: EdgeRow,
    candidate: FileTotals,
    read_others: ReadRows,
    layout: CsvLayout,
    is_total: bool = False,
) -> FileTotals:
    """Classify `row` from the sums of y by label. With `is_total`, it is known to be a total whatever its label."""
    edge_sums = _sum_by_labels(pl.DataFrame({str(field): [cell] for field, cell in enumerate(row.cells)}), layout)
    other_sums = pl.concat([edge_sums.clear(), *(_sum_by_labels(frame, layout) for frame in read_others())])
    results = (
        _classify_variant(
            file, candidate, edge_sums.filter(variant=variant), other_sums.filter(variant=variant), layout, is_total
        )
        for variant in edge_sums["variant"]
    )
    return next((totals for totals in results if totals != NO_TOTALS), NO_TOTALS)


def _sum_by_labels(rows: pl.DataFrame, layout: CsvLayout) -> pl.DataFrame:
    """Return the sums of y grouped by label, for each `variant`, which is a field of y and a decimal mark.

    A field's label is its text if that contains "total" or "sum", "" if it is empty, and "-" otherwise.
    """
    fields = [str(field) for field in range(layout.field_count)]
    cell = pl.col(fields).str.strip_chars().fill_null("")
    labels = rows.select(pl.when((cell == "") | cell.str.contains("(?i)total|sum")).then(cell).otherwise(pl.lit("-")))
    text, value = pl.col("text"), pl.col("value")
    seconds = VALUE_FORMATS["duration"].parse_text(text).dt.total_seconds()
    return pl.concat(
        labels.with_columns(text=rows[str(field)])
        .with_columns(value=pl.coalesce(VALUE_FORMATS[format_name].parse_text(text), seconds))
        .filter(value.is_finite())
        .group_by(fields, maintain_order=True)
        .agg(
            total=value.sum(),
            magnitude=value.abs().sum(),
            row_count=pl.len(),
            decimals=count_decimals(text, mark).max(),
        )
        .with_columns(variant=pl.lit(f"{field} {format_name}"))
        for field in layout.response_fields
        for mark, format_name in FORMAT_BY_DECIMAL_MARK.items()
    )


def _classify_variant(
    file: SourceFile,
    candidate: FileTotals,
    edge_sums: pl.DataFrame,
    other_sums: pl.DataFrame,
    layout: CsvLayout,
    is_total: bool,
) -> FileTotals:
    """Classify the edge row from the label sums of one variant."""
    labels = [name for name in map(str, range(layout.field_count)) if re.match(GRAND_TOTAL_LABEL, edge_sums[name][0])]
    edge_sum, other_sum = _ResponseSum.from_label_sums(edge_sums), _ResponseSum.from_label_sums(other_sums)
    # A label that also occurs in other rows of its column is that of a group, or of subtotals.
    has_unique_label = bool(labels) and edge_sums[labels[0]][0] not in other_sums[labels[0]]
    if has_unique_label and other_sum.matches_total(edge_sum):
        return candidate._replace(subtotals=_find_subtotal_rule(file, other_sums, layout))
    if labels or is_total:
        for rule in _iter_candidate_rules(file, other_sums, layout):
            if _ResponseSum.from_label_sums(other_sums.filter(~rule.predicate)).matches_total(edge_sum):
                return candidate._replace(subtotals=rule)
    if has_unique_label and any(other_sum.matches_total(edge_sum, 1 / (1 + depth)) for depth in SUBTOTAL_DEPTHS):
        raise _make_subtotals_error(file, candidate)
    subtotals = _find_subtotal_rule(file, pl.concat([other_sums, edge_sums]), layout)
    # Without a grand total, a key such as sex = Male, Female or Total gives the totals a fit or a level of their own.
    return FileTotals(
        None, subtotals if subtotals and not _get_key_fields(layout).issuperset(subtotals.columns) else None
    )


def _find_subtotal_rule(file: SourceFile, sums: pl.DataFrame, layout: CsvLayout) -> SubtotalRule | None:
    """Return a rule that matches two or more labelled rows whose sum is a multiple of the sum of all other rows."""
    for rule in _iter_candidate_rules(file, sums, layout):
        labelled = _ResponseSum.from_label_sums(sums.filter(rule.predicate))
        others = _ResponseSum.from_label_sums(sums.filter(~rule.predicate))
        is_multiple = any(others.matches_total(labelled, depth) for depth in SUBTOTAL_DEPTHS)
        if rule.pattern and labelled.row_count > 1 and labelled.magnitude and is_multiple:
            return rule
    return None


def _iter_candidate_rules(file: SourceFile, sums: pl.DataFrame, layout: CsvLayout) -> Iterator[SubtotalRule]:
    """Yield the rules that match some row: by a label in any column, by one in a single column, or by an empty cell."""
    for pattern in (*SUBTOTAL_PATTERNS, ""):
        rules = []
        for field, name in enumerate(layout.term_names):
            rule = SubtotalRule(file.display_path, {field: name}, pattern, "")
            if len(labels := sums.filter(rule.predicate)[str(field)]):
                rules.append(rule._replace(example_label=labels[0]))
        if pattern and len(rules) > 1:
            yield rules[0]._replace(columns={field: name for rule in rules for field, name in rule.columns.items()})
        yield from rules
