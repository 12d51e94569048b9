"""Windows with fixed effects, clusters and Newey–West errors, compared with direct fits of their rows."""

from datetime import date, datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import groupfit
from groupfit.config.options import ResourceOptions
from groupfit.estimation import batching
from groupfit.estimation.estimator import Estimator
from groupfit.reporting.content import build_page_data
from groupfit.runtime.engine import start_engine
from test_limits import run_with_memory_cap

WINDOW_COLUMNS = ["window_start", "window_end"]
NEWEY_WEST = {"se": "newey-west", "time": "t"}
MODELS = {
    "effect": {"formula": "y ~ x | unit", "weights": "w"},
    "two effects": {"formula": "y ~ x + z | unit + t", "cluster_by": "unit", "test": "equal: x = z"},
    "transient levels": {"formula": "y ~ x | visit", "cluster_by": "visit"},
    "two-way clusters": {"formula": "y ~ x + C(kind)", "cluster_by": ["unit", "t"], "test": "kinds: C(kind)"},
    "newey-west": {"formula": "cbind(y, z) ~ x", **NEWEY_WEST},
    "newey-west with levels": {"formula": "y ~ x * C(kind) | unit", "weights": "w", "lags": 2, **NEWEY_WEST},
}
CALENDARS = {
    "days": (pl.Date, {"window": "12d", "every": "3d"}),
    "expanding": (pl.Date, {"window": "all", "every": "1w"}),
    "timestamps": (pl.Datetime, {"window": "2w"}),
    "observations": (pl.Date, {"window": "9obs", "min_n": 1}),
    "timestamp observations": (pl.Datetime, {"window": "9obs", "min_n": 1}),
    "observations by week": (pl.Datetime, {"window": "11obs", "every": "1w", "min_n": 1}),
}


def make_panel(time_type=pl.Date, row_count=1500):
    """Return an unbalanced panel with gaps in time, missing values, and visits that last a few days."""
    rng = np.random.default_rng(38)
    day, unit = rng.choice(np.r_[0:20, 24:41], row_count), rng.integers(0, 7, row_count)
    x, z, noise = rng.normal(size=(3, row_count))
    start, step = (date(2026, 1, 1), timedelta(1)) if time_type == pl.Date else (datetime(2026, 1, 1), timedelta(0.8))
    rows = pl.DataFrame(
        {
            "g": rng.integers(0, 2, row_count),
            "t": [start + step * int(value) for value in day],
            "unit": unit,
            "visit": (day + unit) // 2 * 40 + rng.integers(0, 40, row_count) // (1 + 9 * (unit > 0)),
            "kind": rng.choice(list("abc"), row_count),
            "w": rng.uniform(0.5, 2, row_count),
            "x": x + unit,
            "z": z,
            "y": x * np.sin(day / 9) + unit + np.cos(day) + noise,
        }
    )
    return rows.with_columns(pl.when(pl.Series(rng.random(row_count) > 0.02)).then(name) for name in ("x", "unit"))


def repeat_rows_by_window(rows, result):
    """Return a copy of the rows of each window of `result`, with the window's bounds."""
    windows = result.fits.select("g", *WINDOW_COLUMNS).unique()
    return rows.join(windows, on="g").filter(pl.col("t").is_between(*WINDOW_COLUMNS, closed="left"))


def assert_same_tables(actual, expected, model, ignored=()):
    names = ["fits", "terms", *["effects"] * ("|" in model["formula"]), *["tests"] * ("test" in model)]
    for name in names:
        frames = (getattr(result, name).drop("run_id", *ignored, strict=False) for result in (actual, expected))
        assert_frame_equal(*frames, rel_tol=1e-7, abs_tol=1e-9, check_column_order=False, check_row_order=False)


@pytest.mark.parametrize("calendar", CALENDARS)
@pytest.mark.parametrize("name", MODELS)
def test_each_window_equals_a_direct_fit(name, calendar, monkeypatch):
    (time_type, periods), model = CALENDARS[calendar], MODELS[name]
    rows = make_panel(time_type)
    with monkeypatch.context() as patch:
        patch.setattr(batching, "DEFAULT_BATCH_CELLS", 1000)
        rolled = groupfit.fit(rows, by="g", **model | periods | {"time": "t"})
    plain = groupfit.fit(rows.drop_nulls(), x="x", y="y", by="g", time="t", **periods)
    assert set(rolled.fits["window_end"]) == set(plain.fits["window_end"])
    assert set(rolled.fits["window_start"]) == set(plain.fits["window_start"])
    direct = groupfit.fit(repeat_rows_by_window(rows, rolled), by=["g", *WINDOW_COLUMNS], **model)
    assert rolled.terms["se"].is_not_null().mean() > 0.5
    assert_same_tables(rolled, direct, model)


@pytest.mark.parametrize("name", MODELS)
def test_backtest_and_prediction_equal_those_of_a_direct_fit(name):
    rows, model = make_panel(), MODELS[name]
    rolled = groupfit.fit(rows, by="g", window="3w", backtest=True, out="out", **model | {"time": "t"})
    start, end = date(2026, 1, 12), date(2026, 2, 2)
    selected = rows.filter(pl.col("t").is_between(start, end + timedelta(6)))
    direct = groupfit.fit(selected, by="g", holdout=f"t >= '{end}'", out="direct", **model)
    scores = rolled.fits.filter(window_end=end + timedelta(7))
    assert_frame_equal(scores.select("^holdout_.*$"), direct.fits.select("^holdout_.*$"), rel_tol=1e-7)
    new_rows = selected.filter(pl.col("t") >= end)
    assert_frame_equal(groupfit.predict("out", new_rows), groupfit.predict("direct", new_rows), rel_tol=1e-7)
    for view in ("alarms", "pooled"):
        assert len(groupfit.query("out", f"FROM {view}"))


@pytest.mark.parametrize("name", ["two effects", "newey-west with levels"])
@pytest.mark.parametrize("periods", [{"window": "2w"}, {"window": "9obs", "every": "1w", "min_n": 1}], ids=str)
def test_refresh_rollup_and_report(name, periods):
    rows, model = make_panel(), MODELS[name] | {"time": "t"} | periods
    Path("data").mkdir()
    for index, part in enumerate(rows.iter_slices(800)):
        part.write_parquet(f"data/{index}.parquet")
        refreshed = groupfit.fit("data", by="g", out="out", **model)
    assert_same_tables(refreshed, groupfit.fit(rows, by="g", **model), model)
    assert_same_tables(groupfit.rollup("out"), groupfit.fit(rows, **model), model)
    with start_engine(ResourceOptions(), private=True) as engine:
        page = build_page_data(refreshed.result_set, engine, [], True)
    assert set(refreshed.terms["se"]) <= set(page["terms"]["se"])
    assert page["points"].group_by("fit").len().sort("fit")["len"].to_list() == refreshed.fits["n"].to_list()


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [["--se", "newey-west", "--lags", "5"], ["--absorb", "t // 3", "--cluster-by", "t // 3"]], ids=str
)
def test_long_windows_fit_and_predict_within_memory_cap(options, monkeypatch):
    x, y = np.random.default_rng(0).normal(size=(2, 100_200))
    rows = pl.DataFrame({"t": np.arange(len(x)), "x": x, "y": y})  # its windows have 7 million rows together
    rows.write_parquet("rows.parquet")
    model = ["--x", "x", "--y", "y", "--time", "t", "--window", "60000", "--every", "600", *options]
    run_with_memory_cap(450, "fit", "rows.parquet", *model, "--memory-limit", "200MB", "--out", "out")
    run_with_memory_cap(450, "predict", "out", "rows.parquet", "--memory-limit", "200MB", "--out", "scored.parquet")
    if "--absorb" in options:
        x, y = (values - values.reshape(-1, 3).mean(axis=1).repeat(3) for values in (x, y))
    slope = groupfit.query("out", "SELECT slope FROM fits ORDER BY window_end DESC LIMIT 1").item()
    assert slope == pytest.approx(np.polyfit(x[-60_000:], y[-60_000:], 1)[0], rel=1e-8)

    fit_counts, fit_batch = [], Estimator.fit_batch
    monkeypatch.setattr(
        Estimator, "fit_batch", lambda self, cells: fit_counts.append(len(cells)) or fit_batch(self, cells)
    )
    groupfit.predict("out", rows.tail(1), memory_limit="16GB")
    assert sum(fit_counts) < 60


def test_window_over_the_memory_limit_is_refused_with_a_limit_that_works():
    rows = pl.DataFrame({"t": range(200_000)}).with_columns(x=pl.col("t").sin(), y=pl.col("t").cos())
    model = {"x": "x", "y": "y", "every": 50_000, **NEWEY_WEST}
    assert len(groupfit.fit(rows, window=50_000, memory_limit="200MB", **model).fits) == 4
    with pytest.raises(groupfit.DataError, match="200,000 cells, which are fitted together and need about 300MB"):
        groupfit.fit(rows, window="all", memory_limit="200MB", **model)
    assert groupfit.fit(rows, window="all", memory_limit="300MB", **model).fits["n"].max() == 200_000
