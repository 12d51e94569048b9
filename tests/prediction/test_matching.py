"""New rows match their own fit in any key type or format, and never another group's."""

from datetime import datetime, time
from decimal import Decimal
from itertools import product

import polars as pl
import pytest

import groupfit

HOURS = pl.Series([datetime(2024, 1, 1, 5), datetime(2024, 2, 1, 6)])
# Each has two keys as Parquet stores them, and then as various programs write them in CSV.
KEY_FORMATS = {
    "integer": (pl.Series([7, 100_000]), ["7.0", "100000.0"], ["7", "1e+05"]),
    "float32": (pl.Series([0.1, 1.5], dtype=pl.Float32), ["0.1", "1.5"]),
    "decimal": (pl.Series([Decimal("1.50"), Decimal("2.00")]), ["1.5", "2"]),
    "boolean": (pl.Series([True, False]), ["True", "False"], ["TRUE", "FALSE"]),
    "timestamp": (HOURS, ["2024-01-01 05:00:00", "2024-02-01 06:00:00"], ["2024-01-01T05:00", "2024-02-01T06:00"]),
    "midnight": (HOURS.dt.truncate("1d"), ["2024-01-01", "2024-02-01"], ["2024-01-01 00:00", "2024-02-01 00:00"]),
    "instant": (
        HOURS.dt.replace_time_zone("Europe/Paris"),
        ["2024-01-01 05:00:00+01:00", "2024-02-01 06:00:00+01:00"],
        ["2024-01-01T04:00:00Z", "2024-02-01T05:00:00Z"],
    ),
    "time": (pl.Series([time(5), time(6)]), ["05:00:00", "06:00:00"], ["05:00:00.000", "06:00:00.000"]),
}
KEY_OPTIONS = {"by": {"x": "x", "by": "k"}, "category": {"x": ["x", "C(k)"]}, "effect": {"x": "x", "absorb": "k"}}


def make_line_rows(keys):
    """Return three rows for each key, on the line y = x + 10·(the key's index)."""
    rows = pl.DataFrame({"k": keys}).with_row_index("key_index").join(pl.DataFrame({"x": [1, 2, 4]}), how="cross")
    return rows.select("k", "x", y=pl.col("x") + 10 * pl.col("key_index"))


@pytest.mark.parametrize("role", KEY_OPTIONS)
@pytest.mark.parametrize("kind", KEY_FORMATS)
def test_keys_match_across_types_and_formats(kind, role):
    typed, *texts = KEY_FORMATS[kind]
    make_line_rows(typed).write_parquet("typed.parquet")
    for number, text in enumerate(texts):
        make_line_rows(text).write_csv(f"{number}.csv")
    files = ["typed.parquet", *(f"{number}.csv" for number in range(len(texts)))]
    fits = [groupfit.fit(file, y="y", **KEY_OPTIONS[role]) for file in files]
    for fit, file in product(fits, files):
        assert groupfit.predict(fit, file)["predicted"].to_list() == pytest.approx([1, 2, 4, 11, 12, 14])


@pytest.mark.parametrize("role", KEY_OPTIONS)
@pytest.mark.parametrize(
    ("fitted", "new", "expected"),
    [
        (["1.1", "a"], ["1.10", "1.1"], [None, 1]),
        (["7", "a"], ["007", "7.0"], [None, 1]),
        (["7", "7.0", "a"], ["7.00", "7.0", "7"], [None, 11, 1]),
        (["true", "TRUE", "a"], ["True", "TRUE"], [None, 11]),
        (["2024-01-01 05:00", "a"], ["2024-01-01 05:00Z", "2024-01-01 05:01", "2024-13-01"], [None] * 3),
        ([2**60, 2**60 + 1, 5], [2.0**60, 5.0], [None, 21]),
    ],
)
def test_ambiguous_key_matches_nothing(fitted, new, expected, role):
    fit = groupfit.fit(make_line_rows(fitted), y="y", **KEY_OPTIONS[role])
    scored = groupfit.predict(fit, pl.DataFrame({"k": new, "x": 1}))
    assert scored["predicted"].to_list() == pytest.approx(expected)


def test_only_a_missing_key_matches_the_missing_group():
    fit = groupfit.fit(make_line_rows([None, 7]), x="x", y="y", by="k")
    scored = groupfit.predict(fit, pl.DataFrame({"k": ["other", None, "7.0"], "x": 1}))
    assert scored["predicted"].to_list() == pytest.approx([None, 1, 11])
