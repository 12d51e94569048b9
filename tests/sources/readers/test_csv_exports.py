"""Exported tables: rows of totals with any label, pivot tables, trailing separators and guarded numbers."""

from pathlib import Path

import numpy as np
import pytest

import groupfit

X = [738, 421, 803, 816, 631, 587, 554, 601]
Y = [29, -44, 32, 30, -31, 34, -6, 40]
ROWS = [(f"p{index}", x, y) for index, (x, y) in enumerate(zip(X, Y, strict=True))]


def write_table(rows, header=("page", "x", "y"), separator=",", suffix=""):
    lines = [separator.join(header), *(separator.join(map(str, row)) + suffix for row in rows)]
    Path("a.csv").write_text("\n".join(lines) + "\n")
    return "a.csv"


def assert_fit(source, x, y, total_rows=0, **options):
    result = groupfit.fit(source, x="x", y="y", **options)
    assert result.fits.select("n", "slope").row(0) == (len(x), pytest.approx(np.polyfit(x, y, 1)[0]))
    assert result.summary["total_rows"] == total_rows


@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize("label", ["Grand total", "Gesamtergebnis", "合計", ""])
@pytest.mark.parametrize("is_rate", [False, True])
def test_total_is_excluded(is_first, label, is_rate):
    rows = [(page, x, abs(y), round(abs(y) / x, 4) if is_rate else y) for page, x, y in ROWS]
    clicks = sum(map(abs, Y))
    total = (label, sum(X), clicks, round(clicks / sum(X), 4) if is_rate else sum(Y))
    source = write_table([total, *rows] if is_first else [*rows, total], ("page", "x", "clicks", "y"))
    assert_fit(source, X, [row[3] for row in rows], total_rows=1)


@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize("kind", ["positive", "late negative", "missing x", "unused columns"])
@pytest.mark.parametrize("row_count", [30, 400])
def test_unlabelled_total_is_excluded_in_a_later_small_file(is_first, kind, row_count):
    tables = np.random.default_rng(1).uniform(50, 100, (3, row_count, 4)).round(2)
    if kind == "late negative":
        tables[:, 15:] *= -1
    if kind == "missing x":
        tables[1, 7, 0] = np.nan
    total = np.nansum(tables[1], axis=0)
    if kind == "unused columns":
        total[:2] = tables[1, :, :2].mean(axis=0)
    Path("files").mkdir()
    for index, table in enumerate(tables):
        rows = np.insert(table, 0 if is_first else len(table), total, axis=0) if index == 1 else table
        lines = (",".join(f"{value:.2f}" for value in row).replace("nan", "") for row in rows)
        Path(f"files/{index}.csv").write_text("\n".join(["x,y,cost,tax", *lines, ""]))
    x, y = tables[~np.isnan(tables[..., 0])].T[:2]
    assert_fit("files", x, y, total_rows=1)


@pytest.mark.parametrize("is_first", [False, True])
def test_total_is_excluded_across_blocks(is_first, monkeypatch):
    monkeypatch.setattr("groupfit.sources.readers.csv.reader.BLOCK_BYTES", 1 << 13)
    x, y = np.random.default_rng(1).uniform(0, 100, (2, 3000))
    rows, total = list(zip(x.round(2), y.round(2), strict=True)), (round(x.sum(), 2), round(y.sum(), 2))
    assert_fit(write_table([total, *rows] if is_first else [*rows, total], ("x", "y")), x.round(2), y.round(2), 1)


@pytest.mark.parametrize(
    "x", [[1, 2, 3], [3, 2, 1], [100, 200, 300], [0, 15, 30, 45, 90], [144, 233, 377], [1000 / 2**k for k in range(45)]]
)
def test_designed_values_are_not_totals(x):
    y = [2 * value for value in x]
    assert_fit(write_table(zip(x, y, strict=True), ("x", "y")), x, y)


def test_total_of_averages_is_ambiguous():
    source = write_table([("Total", 644, 10), *ROWS])
    with pytest.raises(groupfit.DataError, match=r"line 2: .*first_line=3 to exclude it, or first_line=2 to"):
        groupfit.fit(source, x="x", y="y")
    assert_fit(source, X, Y, first_line=3)
    assert_fit(source, [644, *X], [10, *Y], first_line=2)


def test_subtotals_in_another_language_are_rejected():
    subtotals = [("Ergebnis", sum(X[part]), sum(Y[part])) for part in (slice(4), slice(4, 8))]
    source = write_table([*ROWS[:4], subtotals[0], *ROWS[4:], subtotals[1], ("Gesamt", sum(X), sum(Y))])
    with pytest.raises(groupfit.DataError, match=r"line 12: .*subtotals"):
        groupfit.fit(source, x="x", y="y")


def test_error_line_is_correct_below_leading_total():
    with pytest.raises(groupfit.DataError, match=r"line 11: .*oops"):
        groupfit.fit(write_table([("Total", sum(X), sum(Y)), *ROWS, ("q", "oops", 0)]), x="x", y="y")


@pytest.mark.parametrize("suffix", [",", ",,", ",\r"])
def test_trailing_separator_is_ignored(suffix):
    assert_fit(write_table(ROWS, suffix=suffix), X, Y)
    with pytest.raises(groupfit.DataError, match=r"line 82: the row has \d fields"):
        groupfit.fit(write_table([*ROWS * 10, ("p", "1,000", 3)], suffix=suffix), x="x", y="y")


def test_apostrophe_before_sign_is_ignored():
    assert_fit(write_table((page, x, f"'{y}" if y < 0 else y) for page, x, y in ROWS), X, Y)


@pytest.mark.parametrize(("separator", "rate"), [("\t", "0,15"), ("|", "12,5 %"), (",", '"0,150"')])
def test_decimal_comma_in_unused_column_makes_points_ambiguous(separator, rate):
    rows = [(rate, "850", 196), (rate, "1.200", 264), (rate, "2.300", 521)]
    source = write_table(rows, separator=separator)
    with pytest.raises(groupfit.DataError, match=r"line 3: .*1\.200.*decimal="):
        groupfit.fit(source, x="x", y="y")
    assert_fit(source, [850, 1200, 2300], [196, 264, 521], decimal=",")


@pytest.mark.parametrize("key", ["region", "year"])
def test_pivot_labels_are_rejected(key):
    labels = zip(["East", "", "", "", "West", "", "", ""], [2025, "", 2026, ""] * 2, X, Y, strict=True)
    source = write_table(labels, ("region", "year", "x", "y"))
    with pytest.raises(groupfit.DataError, match=f'"{key}" .*pivot table'):
        groupfit.fit(source, x="x", y="y", by=key)
    assert len(groupfit.fit(source, x="x", y="y", by=f"coalesce({key}, '')").fits) == 3


def test_missing_keys_are_not_pivot_labels():
    source = write_table(zip(["a", "", "", "b", "", "a", "", ""], X, Y, strict=True))
    assert sorted(groupfit.fit(source, x="x", y="y", by="page").fits["n"]) == [1, 2, 5]
