from datetime import date, datetime, timedelta

import numpy as np
import polars as pl
import pytest

import groupfit
from oracle import (
    assert_same_fits,
    assert_within_error_bounds,
    fit_exact_line,
    make_ill_conditioned_groups,
    make_regression_data,
)


@pytest.mark.parametrize(("window", "every"), [(1, 1), (2, 1), (7, 1), (12, 3), (100, 1), ("all", 2)])
def test_each_window_meets_error_bounds(window, every):
    rng = np.random.default_rng(0)
    data = make_ill_conditioned_groups(7, groups=25)
    data = data.with_columns(t=rng.choice([-9, -8, -4, -1, 0, 1, 2, 3, 5, 6, 7, 20, 21, 40], len(data)))
    fits = groupfit.fit(data, x="x", y="y", by="g", time="t", window=window, every=every).fits
    ends = sorted({(g, (t // every + 1) * every) for g, t in data.select("g", "t").iter_rows()})
    assert fits.select("g", "window_end").rows() == ends
    for row in fits.iter_rows(named=True):
        rows = data.filter(pl.col("t") < row["window_end"], g=row["g"])
        start = rows["t"].min() // every * every if window == "all" else row["window_end"] - window
        rows = rows.filter(pl.col("t") >= start)
        assert row["window_start"] == start
        assert_within_error_bounds(row, fit_exact_line(rows["x"], rows["y"]))


@pytest.mark.parametrize("window", [60, "all"])
def test_many_series_with_growing_weights_meet_error_bounds(window):
    """There are has_enough_rows series for the lockstep scan, and each mean ends far from its first value."""
    rng = np.random.default_rng(0)
    t = np.tile(np.arange(60), 1100)
    data = pl.DataFrame(
        {"g": np.arange(len(t)) // 60, "t": t, "x": rng.normal(size=len(t)) + 1e12 * (t == 0), "w": 8.0**t}
    )
    data = data.with_columns(y=3 * pl.col("x") + rng.normal(size=len(t)))
    fits = groupfit.fit(data, x="x", y="y", weights="w", by="g", time="t", window=window).fits
    for row in fits.filter(g=7).iter_rows(named=True):
        rows = data.filter(pl.col("t") < row["window_end"], g=7)
        assert_within_error_bounds(row, fit_exact_line(rows["x"], rows["y"], rows["w"]))


def test_overflowing_value_does_not_affect_later_windows():
    data = pl.DataFrame(
        {"t": range(9), "x": [1e150, 1, 2, 4, 1e300, 3, 5, 6, 8], "y": [-1e100, 2, 3, 7, 1, 1, 4, 4, 9]}
    )
    fits = groupfit.fit(data, x="x", y="y", time="t", window=3).fits
    assert fits["status"][4:7].to_list() == ["out_of_range"] * 3
    for end in (4, 8, 9):
        assert_within_error_bounds(
            fits.row(end - 1, named=True), fit_exact_line(data["x"][end - 3 : end], data["y"][end - 3 : end])
        )


@pytest.mark.parametrize(
    ("window", "every", "start", "end"),
    [
        ("6h", None, datetime(1969, 8, 14, 8), datetime(1969, 8, 14, 14)),
        ("2d", "12h", datetime(1969, 8, 13), datetime(1969, 8, 15)),
        ("2w", None, datetime(1969, 8, 4), datetime(1969, 8, 18)),
        ("1y", "1mo", datetime(1968, 9, 1), datetime(1969, 9, 1)),
        ("2q", None, datetime(1969, 4, 1), datetime(1969, 10, 1)),
        ("3y", None, datetime(1967, 1, 1), datetime(1970, 1, 1)),
        ("all", None, datetime(1969, 8, 14), datetime(1969, 8, 15)),
    ],
)
@pytest.mark.parametrize("dtype", [pl.Datetime("us"), pl.Datetime("ns"), pl.Datetime("us", "UTC")], ids=str)
def test_window_bounds_follow_the_calendar(window, every, start, end, dtype):
    data = pl.DataFrame({"t": pl.Series([datetime(1969, 8, 14, 13, 30), None]).cast(dtype), "x": 1, "y": 1})
    result = groupfit.fit(data, x="x", y="y", time="t", window=window, every=every)
    bounds = result.fits.select("window_start", "window_end")
    assert bounds.dtypes == [dtype, dtype]
    assert bounds.select(pl.all().dt.replace_time_zone(None)).rows() == [(start, end)]
    assert (result.summary["rows_used"], result.summary["rows_dropped"]) == (1, 1)


def test_weighted_multiresponse_windows_match_direct_fits():
    data = make_regression_data(8, rows=600, groups=2).with_columns(
        t=pl.Series([date(2026, 1, 1) + timedelta(k % 150) for k in range(600)])
    )
    options = {"x": ["x", "z"], "y": ["y", "x * x"], "weights": "w", "by": "g"}
    fits = groupfit.fit(data, time="t", window="3mo", **options).fits
    assert len(fits) == 2 * 2 * 5
    for (start, end), window_fits in fits.group_by("window_start", "window_end"):
        expected = groupfit.fit(data.filter(pl.col("t").is_between(start, end, "left")), **options).fits
        assert_same_fits(window_fits.drop("window_start", "window_end"), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time": "t"}, "requires `time`, and `window` or `half_life`"),
        ({"time": "t", "window": "7"}, "take a unit"),
        ({"time": "g", "window": "7d"}, "plain numbers"),
        ({"time": "t", "window": "7h"}, "whole days"),
        ({"time": "t", "window": "90d", "every": "1mo"}, "whole number of buckets"),
        ({"time": "t", "window": "a week"}, "not a period"),
        ({"time": "x", "window": 3}, "a date, a timestamp or an integer"),
        ({"time": "t", "window": "7d", "se": "hc1"}, '`window` can\'t be combined with se="hc1"'),
    ],
)
def test_invalid_window_options_are_rejected(options, message):
    with pytest.raises(groupfit.GroupfitError, match=message):
        groupfit.fit(make_regression_data(0).with_columns(t=date(2026, 1, 1)), x="x", y="y", **options)


def test_long_nanosecond_windows_do_not_mix_groups():
    day = 86400 * 10**9
    data = pl.DataFrame(
        {"g": np.arange(12_000) // 3, "t": np.tile([20_000, 20_020, 20_040], 4000) * day, "x": 1, "y": 1}
    )
    assert groupfit.fit(data, x="x", y="y", by="g", time="t", window=30 * day).fits["n"].to_list() == [1, 2, 2] * 4000


def test_single_row_buckets_meet_error_bounds():
    data = make_regression_data(3, rows=40).with_row_index("t")
    for row in groupfit.fit(data, x="x", y="y", time="t", window=9).fits.iter_rows(named=True):
        rows = data[max(0, row["window_start"]) : row["window_end"]]
        assert_within_error_bounds(row, fit_exact_line(rows["x"], rows["y"]))


@pytest.mark.parametrize("min_n", [None, 3])
def test_observation_window_covers_the_last_distinct_times(min_n):
    data = make_regression_data(5, rows=120, groups=2).with_columns(t=pl.int_range(pl.len()) // 3 * 7)
    fits = groupfit.fit(data, x="x", y="y", by="g", time="t", window="5obs", min_n=min_n).fits
    for g, start, end, n, status, slope in fits.select(
        "g", "window_start", "window_end", "n", "status", "slope"
    ).rows():
        times = data.filter(pl.col("g") == g, pl.col("t") < end)["t"].unique().sort()[-5:]
        rows = data.filter(pl.col("g") == g, pl.col("t").is_in(times.to_list()))
        assert (start, end, n) == (times[0], times[-1] + 1, len(rows))
        has_enough_rows = n >= min_n if min_n else len(times) == 5
        assert slope == (
            pytest.approx(float(fit_exact_line(rows["x"], rows["y"])["slope"])) if has_enough_rows else None
        )
        assert status == ("ok" if has_enough_rows else "too_few_rows")
    assert len(fits) == data.select("g", "t").n_unique()
