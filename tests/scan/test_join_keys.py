"""--on with differing names and with expressions of the source."""

from datetime import date, datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import groupfit
from oracle import assert_same_fits, make_regression_data, write_data_file

START = datetime(2026, 1, 13)


def make_readings(first_hour=0, row_count=240):
    rows = make_regression_data(first_hour, row_count)
    times = pl.Series([START + timedelta(hours=first_hour + hour) for hour in range(row_count)])
    return rows.with_columns(t=times, code="S" + pl.col("g").cast(pl.String))


def make_lookup(keys):
    keys = keys.unique(maintain_order=True)
    return keys.with_columns(f=np.random.default_rng(0).normal(size=len(keys)))


def assert_line(result, rows):
    assert result.fits["n"].item() == len(rows)
    assert result.fits["slope"].item() == pytest.approx(np.polyfit(rows["f"], rows["y"], 1)[0], rel=1e-9)


@pytest.mark.parametrize("extension", ["csv", "parquet"])
@pytest.mark.parametrize(
    ("on", "keys"),
    [
        ("g = id", {"id": pl.col("g")}),
        ('"g"=="a = b"', {"a = b": pl.col("g")}),
        ("t = day", {"day": pl.col("t").dt.date()}),
        ("t::date = day", {"day": pl.col("t").dt.date()}),
        ("t - INTERVAL 1 DAY = day", {"day": pl.col("t").dt.date() - timedelta(1)}),
        ("hour(t) = hour of day", {"hour of day": pl.col("t").dt.hour()}),
        ("strftime(t, '%m, d=%d') = label", {"label": pl.col("t").dt.strftime("%m, d=%d")}),
        ("lower(code) = code", {"code": pl.col("code").str.to_lowercase()}),
        ("floor(x) = bin", {"bin": pl.col("x").floor().cast(pl.Int64)}),
        ("g + 1 = a, g * 2 = b, code", {"a": pl.col("g") + 1, "b": pl.col("g") * 2, "code": pl.col("code")}),
        ("CASE WHEN g = 1 AND z >= 0 THEN 1 ELSE 2 END = k", {"k": 2 - ((pl.col("g") == 1) & (pl.col("z") >= 0))}),
    ],
)
def test_key_matches_a_join_in_polars(on, keys, extension):
    readings = make_readings()
    keyed = readings.with_columns(**keys)
    lookup = make_lookup(keyed.select(list(keys)))
    write_data_file(readings, f"a.{extension}")
    write_data_file(lookup, f"lookup.{extension}")
    result = groupfit.fit(f"a.{extension}", join=f"lookup.{extension}", on=on, x="f", y="y")
    assert_line(result, keyed.join(lookup, list(keys)))


@pytest.mark.parametrize("name", ["g=id", "size (n=3)"])
def test_column_name_with_an_equals_sign_stays_a_column(name):
    readings = make_readings().with_columns(pl.col("g").alias(name))
    lookup = make_lookup(readings.select(name, "code")).with_columns(id=4 - pl.col(name))
    lookup.write_csv("lookup.csv")
    result = groupfit.fit(readings, join="lookup.csv", on=f"{name},code", x="f", y="y")
    assert_line(result, readings.join(lookup, name))


def test_lookup_key_is_available_to_terms_and_later_joins():
    readings = make_readings()
    keyed = readings.with_columns(day=pl.col("t").dt.date(), weekday=pl.col("t").dt.weekday())
    days, weekdays = make_lookup(keyed.select("day")), make_lookup(keyed.select("weekday")).rename({"f": "h"})
    days.write_csv("days.csv")
    weekdays.write_csv("weekdays.csv")
    model = {"x": "x * f + h", "y": "y", "by": "day"}
    joins = {"join": ["days.csv", "weekdays.csv"], "on": ["t::date = day", "isodow(day) = weekday"]}
    expected = groupfit.fit(keyed.join(days, "day").join(weekdays, "weekday"), **model)
    assert_same_fits(groupfit.fit(readings, **model, **joins).fits, expected.fits)


def test_source_supplies_a_column_that_both_sides_of_the_key_name():
    readings = make_readings()
    make_lookup(readings.select(pl.col("code").str.to_lowercase())).write_csv("lookup.csv")
    result = groupfit.fit(readings, join="lookup.csv", on="lower(code) = code", x="x + f", y="y", by="code")
    assert sorted(result.fits["code"]) == ["S0", "S1", "S2", "S3", "S4"]


def test_expression_uses_the_source_time_zone_and_missing_values():
    readings = make_readings().with_columns(pl.col("t").dt.replace_time_zone("Asia/Tokyo"))
    keyed = readings.with_columns(day=pl.col("t").dt.date(), id=pl.col("g") + 1)
    lookup = make_lookup(keyed.select("day", "id"))
    lookup.write_csv("lookup.csv")
    readings.write_parquet("a.parquet")
    result = groupfit.fit("a.parquet", join="lookup.csv", on="t::date = day, g + 1 = id", x="f", y="y", na="3")
    assert_line(result, keyed.join(lookup, ["day", "id"]).filter(pl.col("g") != 3))


def test_refresh_predict_and_report_follow_an_expression():
    batches = [make_readings(0, 120), make_readings(120, 120)]
    keyed = pl.concat(batches).with_columns(day=pl.col("t").dt.date())
    days = make_lookup(keyed.select("day"))
    options = {"join": "days.csv", "on": "t::date = day", "x": "f", "y": "y", "out": "out"}
    days.filter(pl.col("day") < date(2026, 1, 21)).write_csv("days.csv")
    for index, batch in enumerate(batches):
        write_data_file(batch, f"d/{index}.csv")
        result = groupfit.fit("d", **options)
    assert [(entry["rows"], entry["example"]) for entry in result.summary["unmatched"]] == [(48, "2026-01-21")]
    days.write_csv("days.csv")
    result, joined = groupfit.fit("d", **options), keyed.join(days, "day", maintain_order="left")
    assert_line(result, joined)
    assert (result.summary["files_read"], result.summary["files_reused"]) == (1, 1)
    expected = np.polyval(np.polyfit(joined["f"], joined["y"], 1), joined["f"])
    for source in ("d", keyed.select("t"), joined.select("f")):
        assert groupfit.predict("out", source)["predicted"].to_list() == pytest.approx(expected)
    groupfit.report("out", out="a.html")
    assert "No points are drawn" not in Path("a.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("on", "pattern"),
    [
        ("g =", "a term of the source = a column of the lookup"),
        ("g = id AND t = day", "Separate several keys with commas"),
        ("store = id", 'no column "store" for `on`'),
        ("day = t::date", 'lookup.csv has no column "t::date"'),
        ("1 = id", "uses no column"),
        ("sum(g) = id", "aggregate"),
        ("nothing(g) = id", "can't be computed"),
        ("g + 100 = id", 'No row .* the source has "100"'),
        ("t::date = id", "Cast the expression"),
    ],
)
def test_invalid_key_is_an_error(on, pattern):
    pl.DataFrame({"id": [1, 2], "day": [date(2026, 1, 13), date(2026, 1, 14)], "f": [1, 2]}).write_csv("lookup.csv")
    with pytest.raises(groupfit.GroupfitError, match=pattern):
        groupfit.fit(make_readings(), join="lookup.csv", on=on, x="f", y="y")
