"""The view `alarms`: its columns against the rows, its false alarm rate, and its power."""

import numpy as np
import polars as pl
import pytest
from scipy import signal, stats

import groupfit
from groupfit.errors import DataError, UsageError

MODEL = {"formula": "y ~ C(day %% 7)", "by": "g", "time": "day", "window": 56, "every": 7, "backtest": True}


def make_stations(noise):
    g, day = np.indices(noise.shape).reshape(2, -1)
    return pl.DataFrame({"g": g, "day": day, "y": np.where(day % 7 < 5, 1000, 600) + 30 * noise.ravel()})


@pytest.mark.parametrize("errors", ["heavy_tails", "autocorrelated"])
def test_false_alarm_rate_holds_and_a_halved_station_is_detected(errors):
    rng, shape = np.random.default_rng(0), (30, 7 * 300)
    noise = (
        rng.standard_t(3, shape) if errors == "heavy_tails" else signal.lfilter([1], [1, -0.7], rng.normal(size=shape))
    )
    is_halved = (pl.col("g") == 17) & (pl.col("day") >= 7 * 299)
    alarms = groupfit.fit(make_stations(noise).with_columns(pl.col("y") / (1 + is_halved)), **MODEL).alarms
    quiet = alarms.filter(pl.col("window_end") < 7 * 300).drop_nulls("q")
    assert 0.04 < (quiet["p"] < 0.05).mean() < 0.06
    assert (quiet.group_by("window_end").agg(pl.col("q").min())["q"] < 0.05).mean() < 0.07
    strongest = alarms.filter(window_end=7 * 300).sort("p").row(0, named=True)
    assert strongest["g"] == 17 and strongest["q"] < 0.001


def test_columns_match_the_rows():
    rng = np.random.default_rng(1)
    rows = make_stations(rng.normal(size=(20, 140))).with_columns(w=rng.uniform(1, 3, 2800), z=rng.normal(size=2800))
    rows = rows.with_columns(score=pl.col("g").replace(3, None))  # a NULL key, named like a column of the view
    model = MODEL | {"formula": "cbind(y, z) ~ 1", "by": "score", "weights": "w"}
    alarms = groupfit.fit(rows, **model).alarms
    keys = ["score_key", "response", "window_end"]
    assert alarms.columns == [*keys, "bucket_start", "observed", "expected", "score", "p", "q"]
    assert len(alarms) == 20 * 2 * 19
    last = alarms.filter(response="z", window_end=140)
    z, w = (rows[name].to_numpy().reshape(20, 140)[[0, 1, 2, *range(4, 20), 3]] for name in "zw")
    np.testing.assert_allclose(last["observed"], np.average(z[:, 133:], 1, w[:, 133:]))
    np.testing.assert_allclose(last["expected"], np.average(z[:, 77:133], 1, w[:, 77:133]))
    np.testing.assert_allclose(last["q"], stats.false_discovery_control(last["p"]))
    earlier = alarms.filter(pl.col("window_end") < 140, response="z")["score"].to_numpy()
    ranked = last.filter(pl.col("p") > 0.1)
    expected_p = [(1 + (earlier >= score).sum()) / (1 + len(earlier)) for score in ranked["score"]]
    assert len(ranked) > 10 and list(ranked["p"]) == pytest.approx(expected_p)
    truncated = groupfit.fit(rows, where="day < 105", **model).alarms  # later rows change no earlier alarm
    np.testing.assert_allclose(truncated["q"], alarms.filter(pl.col("window_end") <= 105)["q"])


def test_groups_without_rows_are_listed_and_can_fail_a_rule():
    rows = make_stations(np.random.default_rng(2).normal(size=(4, 7 * 30)))
    week, g = pl.col("day") // 7, pl.col("g")
    rows = rows.remove(((g == 1) & (week == 12)) | ((g == 2) & (week >= 10)) | ((g == 3) & (week < 5)))
    missing = groupfit.fit(rows, **MODEL).alarms.filter(pl.col("observed").is_null())
    assert missing["g", "bucket_start"].rows() == [(1, 84), *((2, 7 * week) for week in [*range(10, 20), 29])]
    rule = "SELECT count(*) = 0 FROM alarms WHERE observed IS NULL AND window_end = 210"
    with pytest.raises(DataError, match="gave false"):
        groupfit.fit(rows, require=rule, out="out", **MODEL)
    groupfit.fit(rows, where="g <> 2", require=rule, out="out", **MODEL)


def test_a_constant_series_has_an_alarm_only_when_it_changes():
    rows = make_stations(np.random.default_rng(3).normal(size=(10, 140)))
    constant = pl.when(pl.col("day") < 133).then(0.1).otherwise(5)
    rows = rows.with_columns(y=pl.when(pl.col("g") == 0).then(constant).otherwise("y"))
    alarms = groupfit.fit(rows, **MODEL).alarms.filter(pl.col("q") < 0.05, g=0)
    assert alarms["window_end"].to_list() == [140]


def test_a_backtest_of_format_3_has_alarms(root):
    result = groupfit.load(root / "tests/storage/format_3/backtest")
    fits = result.fits.filter(pl.col("holdout_n") > 0)
    np.testing.assert_allclose(result.alarms["observed"] - result.alarms["expected"], fits["holdout_bias"])
    assert result.alarms["q"].count() >= 6


def test_a_job_has_the_alarms_of_its_backtests():
    rows = make_stations(np.random.default_rng(4).normal(size=(3, 70)))
    expected = groupfit.fit(rows, out="job/baseline", **MODEL).alarms
    groupfit.fit(rows, x="day", y="y", out="job/trend")
    assert groupfit.query("job", "SELECT fit, count(*) FROM alarms GROUP BY fit").rows() == [
        ("baseline", len(expected))
    ]


def test_alarms_require_a_backtest():
    with pytest.raises(UsageError, match="backtest"):
        groupfit.fit(make_stations(np.ones((1, 9))), x="day", y="y").alarms  # noqa: B018
