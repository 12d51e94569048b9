"""A half-life's weights depend on the rows' times, and not on --every or on the unit in which it is written."""

import shutil
from datetime import date, datetime

import numpy as np
import polars as pl
import pytest

import groupfit
from groupfit.errors import UsageError


def make_rows(times):
    x, noise = np.random.default_rng(0).normal(size=(2, len(times)))
    return pl.DataFrame({"t": times, "x": x, "y": x * np.linspace(0, 2, len(times)) + noise})


def compute_slope(rows, age_in_half_lives):
    return np.polyfit(rows["x"], rows["y"], 1, w=0.5 ** (np.asarray(age_in_half_lives) / 2))[0]


@pytest.mark.parametrize("rows_per_day", [1, 24], ids=["dates", "timestamps"])
@pytest.mark.parametrize(("half_life", "every"), [("4w", None), ("28d", None), ("672h", "5d"), ("4w", "1mo")])
def test_weights_follow_the_age_of_each_row(rows_per_day, half_life, every):
    times = pl.datetime_range(datetime(2026, 1, 3), datetime(2026, 4, 9), f"{24 // rows_per_day}h", eager=True)
    rows = make_rows(times.cast(pl.Date) if rows_per_day == 1 else times)
    result = groupfit.fit(rows, x="x", y="y", time="t", half_life=half_life, every=every, out="out")
    expected = compute_slope(rows, np.arange(len(rows))[::-1] / rows_per_day / 28)
    assert result.fits["slope"][-1] == pytest.approx(expected, rel=1e-9)
    assert groupfit.rollup(result).fits["slope"][-1] == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize(("half_life", "every"), [("1q", None), ("3mo", "1w"), ("3mo", "1y")])
def test_months_decay_by_the_fraction_of_each_month(half_life, every):
    rows = make_rows(pl.date_range(date(2026, 1, 1), date(2026, 8, 20), eager=True))
    months = (rows["t"].dt.month() + (rows["t"].dt.day() - 1) / rows["t"].dt.days_in_month()).to_numpy()
    fits = groupfit.fit(rows, x="x", y="y", time="t", half_life=half_life, every=every).fits
    assert fits["slope"][-1] == pytest.approx(compute_slope(rows, (months[-1] - months) / 3), rel=1e-9)


@pytest.mark.parametrize("name", ["half_life_weeks", "half_life_months"])
def test_a_result_of_format_3_still_decays_by_bucket(root, name):
    """Release 0.3.0 wrote these, with --half-life 4w and with --half-life 1y --every 1q."""
    stored = groupfit.load(shutil.copytree(root / "tests/storage/format_3" / name, "stored", symlinks=True))
    last = stored.fits.row(-1, named=True)
    rows = pl.DataFrame({"t": [date(2027, 1, 1)], "x": [2.0]})
    for result in (stored, groupfit.rollup(stored, out="rolled")):
        assert groupfit.predict(result, rows)["predicted"].item() == pytest.approx(
            last["intercept"] + 2 * last["slope"]
        )
    model = {key: stored.summary["model"][key] for key in ("x", "y", "time", "half_life", "every")}
    with pytest.raises(UsageError, match=r"before 0\.4\.0"):
        groupfit.rollup([stored, groupfit.fit(rows.with_columns(y=1.0), out="new", **model)])


def make_panel():
    """Return 60 times of a panel whose units 0 and 1 leave after time 20."""
    rng = np.random.default_rng(1)
    t, unit = np.indices((60, 12)).reshape(2, -1)
    x, noise = rng.normal(size=(2, len(t)))
    columns = {"t": t, "unit": unit, "w": rng.uniform(0.5, 2, len(t)), "x": x + unit, "y": x + unit**2 + noise}
    return pl.DataFrame(columns).filter((unit > 1) | (t < 20), rng.random(len(t)) < 0.8)


def test_effect_equals_its_dummies_and_departed_levels_leave_the_df():
    rows, model = make_panel(), {"time": "t", "half_life": 4, "every": 20, "weights": "w"}
    absorbed = groupfit.fit(rows, formula="y ~ x | unit", out="absorbed", **model)
    dummies = groupfit.fit(rows, formula="y ~ x + C(unit)", out="dummies", **model)
    np.testing.assert_allclose(
        absorbed.terms["estimate", "se"], dummies.terms.filter(term="x")["estimate", "se"], rtol=1e-9
    )
    np.testing.assert_allclose(absorbed.fits["sigma", "r2"], dummies.fits["sigma", "r2"], rtol=1e-9)
    np.testing.assert_allclose(absorbed.fits["df_resid"] - dummies.fits["df_resid"], [0, 2, 2], atol=0.5)
    actual, expected = (groupfit.predict(name, rows.filter(pl.col("t") >= 20)) for name in ("absorbed", "dummies"))
    np.testing.assert_allclose(actual["predicted"], expected["predicted"], rtol=1e-9)
    # Without a band, the prediction interval takes A⁻¹ for A⁻¹BA⁻¹, which is slightly wider.
    margin, exact_margin = (frame["prediction_high"] - frame["predicted"] for frame in (actual, expected))
    assert (margin / exact_margin).is_between(1, 1.2).all()


@pytest.mark.parametrize("formula", ["y ~ x", "y ~ x | unit"])
@pytest.mark.parametrize("cluster_by", ["unit", "t", ["unit", "t"]], ids=str)
def test_clustered_errors_equal_those_of_a_weighted_fit(formula, cluster_by):
    rows, model = make_panel(), {"formula": formula, "time": "t", "half_life": 4, "every": 20, "weights": "w"}
    rolled = groupfit.fit(rows, cluster_by=cluster_by, backtest=True, **model)
    weighted = groupfit.fit(rows, formula=formula, cluster_by=cluster_by, weights="w * pow(0.5, (59 - t) / 4)")
    columns = ["estimate", "se", "df"]
    np.testing.assert_allclose(rolled.terms.filter(window_end=60)[columns], weighted.terms[columns], rtol=1e-8)
    columns = ["sigma", "df_resid", "adj_r2"]
    np.testing.assert_allclose(rolled.fits[columns], groupfit.fit(rows, **model).fits[columns], rtol=1e-9)


@pytest.mark.parametrize(
    ("options", "message"), [({"absorb": ["a", "b"]}, "accepts one fixed effect"), ({"se": "newey-west"}, "decayed")]
)
def test_unsupported_models_are_refused_before_reading(options, message):
    with pytest.raises(UsageError, match=message):
        groupfit.fit("absent", x="x", y="y", time="t", half_life=4, **options)
