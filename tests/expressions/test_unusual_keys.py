"""Infinite dates, distant dates and binary values as keys and levels, through every command."""

from datetime import date, datetime
from pathlib import Path

import duckdb
import polars as pl
import pytest

import groupfit

# SQL for three ascending values, and their labels.
KEYS = {
    "date": ("['-infinity', '2024-01-01', 'infinity']::DATE[]", ["-infinity", "2024-01-01", "infinity"]),
    "timestamp": (
        "['-infinity', '2024-01-01', 'infinity']::TIMESTAMP[]",
        ["-infinity", "2024-01-01 00:00:00.000000", "infinity"],
    ),
    "instant": (
        "['-infinity', '2024-01-01 00:00:00Z', 'infinity']::TIMESTAMPTZ[]",
        ["-infinity", "2024-01-01 00:00:00.000000+00:00", "infinity"],
    ),
    "binary": (r"['ab', '\xFE', '\xFF']::BLOB[]", ["ab", r"\xfe", r"\xff"]),
}


def write_rows(path, keys_sql):
    """Write rows with y = 2x + 10 times the index of the key."""
    Path(path).parent.mkdir(exist_ok=True)
    rows = f"SELECT ({keys_sql})[i % 3 + 1] AS k, i % 2 AS g, i AS x, 2 * i + i % 3 * 10 AS y FROM range(18) t(i)"
    duckdb.connect().sql(rows).write_parquet(path)


@pytest.mark.parametrize("kind", KEYS)
def test_unusual_levels_are_labelled_and_predicted(kind):
    keys_sql, labels = KEYS[kind]
    write_rows("a.parquet", keys_sql)
    result = groupfit.fit("a.parquet", formula="y ~ x + C(k)", out="out")
    expected = {"intercept": 0, "x": 2, f"k={labels[1]}": 10, f"k={labels[2]}": 20}
    assert dict(result.terms["term", "estimate"].rows()) == pytest.approx(expected, abs=1e-9)
    absorbed = groupfit.fit("a.parquet", x="x", y="y", absorb="k", out="absorbed")
    assert groupfit.query("absorbed", "SELECT level FROM effects")["level"].to_list() == labels
    for fitted in (result, absorbed):
        scored = groupfit.predict(fitted, "a.parquet")
        assert scored["predicted"].to_list() == pytest.approx(scored["y"].to_list(), abs=1e-9)


@pytest.mark.parametrize("kind", KEYS)
def test_unusual_keys_survive_refresh_rollup_and_printing(kind):
    options = {"x": "x", "y": "y", "by": ["k", "g"], "out": "out", "keep_duplicates": True}
    for name in ("a", "b"):
        write_rows(f"data/{name}.parquet", KEYS[kind][0])
        groupfit.fit("data", **options)
    rolled_up = groupfit.rollup("out", by="k")
    assert rolled_up.fits["n"].to_list() == [12] * 3
    assert rolled_up.fits["intercept"].to_list() == pytest.approx([0, 10, 20], abs=1e-9)
    assert KEYS[kind][1][2] in repr(rolled_up)


def test_infinite_date_matches_infinite_timestamp():
    write_rows("dates.parquet", KEYS["date"][0])
    write_rows("timestamps.parquet", KEYS["timestamp"][0])
    scored = groupfit.predict(groupfit.fit("dates.parquet", x="x", y="y", by="k"), "timestamps.parquet")
    assert scored["predicted"].to_list() == pytest.approx(scored["y"].to_list(), abs=1e-9)
    both = groupfit.fit(["dates.parquet", "timestamps.parquet"], x="x", y="y", by="k")
    assert both.fits["n"].to_list() == [12] * 3


@pytest.mark.parametrize("date_type", [datetime, date])
def test_year_9999_key_is_kept_or_rejected_next_to_nanosecond_keys(date_type):
    distant = pl.DataFrame({"k": [date_type(2024, 1, 1), date_type(9999, 12, 31)], "y": [1.0, 2]})
    precise = pl.DataFrame({"k": pl.Series([datetime(2024, 1, 1), None], dtype=pl.Datetime("ns")), "y": [3.0, 4]})
    for rows, other, name in ((distant, precise, "distant"), (precise, distant, "precise")):
        rows.write_parquet(f"{name}.parquet")
        result = groupfit.fit(f"{name}.parquet", y="y", by="k", out=name)
        assert groupfit.predict(result, other)["predicted"].to_list() == [rows["y"][0], None]
    with pytest.raises(groupfit.DataError, match=r'distant.parquet.*"k"'):
        groupfit.fit(["precise.parquet", "distant.parquet"], y="y", by="k")
    assert groupfit.rollup(["precise", "distant"], by="k").fits["n"].to_list() == [2, 1, 1]
    groupfit.fit(precise.with_columns(pl.col("k").dt.offset_by("1ns")), y="y", by="k", out="precise")
    with pytest.raises(groupfit.GroupfitError, match="Conversion Error.*column k"):
        groupfit.rollup(["precise", "distant"], by="k")
