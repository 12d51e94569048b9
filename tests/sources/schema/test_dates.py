"""Parsing of dates and timestamps, and their time zones."""

from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import polars as pl
import pytest

import groupfit
from oracle import assert_same_fits, assert_within_error_bounds, fit_exact_line

BERLIN = ZoneInfo("Europe/Berlin")
# Every five hours, across the day on which Berlin's clocks go forward and the end of a month.
INSTANTS = [datetime(2024, 3, 28, tzinfo=UTC) + timedelta(hours=5 * k) for k in range(30)]
ROWS = pl.DataFrame({"ts": INSTANTS, "x": [k * k % 7 for k in range(30)], "y": [k % 5 + 0.5 for k in range(30)]})


def write_timestamps(form):
    texts = {
        "z": [f"{instant:%Y-%m-%dT%H:%M:%SZ}" for instant in INSTANTS],
        "offsets": [instant.astimezone(BERLIN).isoformat() for instant in INSTANTS],
        "naive": [f"{instant.astimezone(BERLIN):%Y-%m-%d %H:%M:%S}" for instant in INSTANTS],
    }
    if form in texts:
        ROWS.with_columns(ts=pl.Series(texts[form])).write_csv(f"{form}.csv")
        return f"{form}.csv"
    ROWS.with_columns(pl.col("ts").dt.convert_time_zone(form)).write_parquet(f"{form[-3:]}.parquet")
    return f"{form[-3:]}.parquet"


def compute_fits(source, **options):
    return groupfit.fit(source, **{"x": "x", "y": "y"} | options).fits


def count_by_day(days):
    return [(day, days.count(day)) for day in sorted(set(days))]


@pytest.mark.parametrize("form", ["z", "offsets", "UTC", "Asia/Tokyo"])
def test_at_time_zone_is_the_same_in_every_format(form):
    by = "(ts AT TIME ZONE 'America/New_York')::date"
    days = [instant.astimezone(ZoneInfo("America/New_York")).date() for instant in INSTANTS]
    assert compute_fits(write_timestamps(form), by=by).select(by, "n").rows() == count_by_day(days)


@pytest.mark.parametrize(
    ("form", "time_zone"),
    [*((form, "Europe/Berlin") for form in ("z", "offsets", "naive", "Asia/Tokyo")), ("Europe/Berlin", None)],
)
def test_calendar_functions_and_windows_follow_the_time_zone(form, time_zone):
    source, days = write_timestamps(form), [instant.astimezone(BERLIN).date() for instant in INSTANTS]
    assert compute_fits(source, by="ts::date", time_zone=time_zone).select("ts::date", "n").rows() == count_by_day(days)
    result = groupfit.fit(source, x="x", y="y", time="ts", window="1d", time_zone=time_zone, out="out")
    starts = [start if form == "naive" else start.astimezone(BERLIN) for start in result.fits["window_start"]]
    assert [(start.date(), n) for start, n in zip(starts, result.fits["n"], strict=True)] == count_by_day(days)
    assert {start.hour for start in starts} == {0}
    unknown = groupfit.predict(result, source).filter(fit_status="unknown_group")
    assert len(unknown) == days.count(days[0])
    hours = [instant.timestamp() / 3600 for instant in INSTANTS]
    assert_within_error_bounds(
        compute_fits(source, x="ts", time_unit="hour", time_zone=time_zone).row(0, named=True),
        fit_exact_line(hours, ROWS["y"]),
    )


def test_naive_and_zoned_files_use_the_same_windows():
    both = compute_fits([write_timestamps("naive"), write_timestamps("Europe/Berlin")], time="ts", window="1d")
    assert (
        both["n"].to_list()
        == (2 * compute_fits(write_timestamps("Europe/Berlin"), time="ts", window="1d")["n"]).to_list()
    )


def test_repeated_daylight_saving_hour_is_two_buckets():
    instants = [datetime(2024, 10, 27, hour, tzinfo=UTC) for hour in range(3)]
    fits = compute_fits(
        ROWS.head(3).with_columns(ts=pl.Series(instants)), time="ts", window="1h", time_zone="Europe/Berlin"
    )
    assert fits["window_start"].to_list() == instants


@pytest.mark.parametrize("forms", [["offsets"], ["Europe/Berlin", "Asia/Tokyo"]])
@pytest.mark.parametrize(
    "options", [{"by": "month(ts)"}, {"time": "ts", "window": "1mo"}, {"where": "ts > '2024-04-01'"}]
)
def test_ambiguous_calendar_requires_time_zone(forms, options):
    sources = list(map(write_timestamps, forms))
    with pytest.raises(groupfit.DataError, match="time_zone="):
        compute_fits(sources, **options)
    assert compute_fits(sources, x="ts")["status"][0] == "ok"


def test_an_unknown_zone_gets_a_suggestion():
    with pytest.raises(groupfit.UsageError, match="Europe/Berlin"):
        compute_fits("absent", time_zone="berlin")


@pytest.mark.parametrize("source_kind", ["csv", "parquet", "float", "partition", "memory"])
@pytest.mark.parametrize("date_format", ["%Y%m%d", "%Y%m"])
def test_coded_dates_require_date_format(source_kind, date_format):
    days = [date(2023, 11, 1), date(2023, 12, 1), date(2024, 1, 1), date(2024, 4, 1)]
    source = data = pl.DataFrame({"x": [int(f"{day:{date_format}}") for day in days], "y": [1.0, 3, 2, 7]})
    if source_kind == "partition":
        for x, y in data.rows():
            Path(f"d/x={x}").mkdir(parents=True)
            Path(f"d/x={x}/a.csv").write_text(f"y\n{y}\n")
        source = "d"
    elif source_kind == "csv":
        data.write_csv(source := "a.csv")
    elif source_kind != "memory":
        data.cast({"x": pl.Float64 if source_kind == "float" else pl.Int32}).write_parquet(source := "a.parquet")
    for options in ({}, {"x": "y", "time": "x", "window": 12}):
        with pytest.raises(groupfit.DataError, match=rf'date_format="{date_format}" .*"x \+ 0"'):
            compute_fits(source, **options)
    assert_same_fits(compute_fits(source, date_format=date_format), compute_fits(data.with_columns(x=pl.Series(days))))
    assert compute_fits(source, x="x + 0")["x_mean"][0] == data["x"].mean()


@pytest.mark.parametrize("write", [pl.DataFrame.write_csv, pl.DataFrame.write_parquet])
def test_one_late_value_rules_out_coded_dates(write):
    write(pl.DataFrame({"x": [202401] * 20_000 + [202413], "y": 1}), "data")
    assert compute_fits("data")["n"][0] == 20_001


@pytest.mark.parametrize("template", ["{}-Q{}", "{}Q{}", "Q{1} {0}"])
def test_quarter_parses_as_its_first_day(template):
    Path("a.csv").write_text("x,y\n" + "".join(f"{template.format(1970, q)},{q}\n" for q in (1, 2, 4)))
    assert_within_error_bounds(compute_fits("a.csv").row(0, named=True), fit_exact_line([0, 90, 273], [1, 2, 4]))


def test_two_digit_years_spanning_the_pivot_are_rejected():
    for year in (65, 75, 99, 1):
        Path(f"{year}.csv").write_text(f"x,y\n01/01/{year:02},{year}\n")
    with pytest.raises(groupfit.DataError, match="01/01/65.*01/01/75.*four digits"):
        compute_fits(["65.csv", "75.csv"], date_format="%d/%m/%y")
    assert compute_fits(["99.csv", "1.csv"], date_format="%d/%m/%y")["slope"][0] == pytest.approx(-98 / 731)
