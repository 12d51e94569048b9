"""Holdouts, back-tests, half-lives and categories in windows: each statistic against one computed from the rows."""

from fractions import Fraction
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from scipy import stats

import groupfit
from groupfit.runtime.engine import Engine
from oracle import assert_same_fits, assert_within_error_bounds, fit_exact_line
from panels import DESIGNS, make_panel

HOLDOUT_COLUMNS = ("holdout_n", "holdout_rmse", "holdout_bias", "holdout_p")


def build_design_matrix(rows, x=(), absorb=(), no_intercept=False):
    """Return a design matrix with a column for every level. It is singular, so solve it by pseudo-inverse."""
    levels = [*absorb, *(term[2:-1] for term in x if term.startswith("C("))]
    columns = [rows[term] for term in x if not term.startswith("C(")]
    columns += rows.select(levels).to_dummies().get_columns() if levels else []
    return np.column_stack([*([] if no_intercept else [np.ones(len(rows))]), *columns]).astype(float)


def compute_reference_holdout(design, y, w, is_held_out):
    """Return n, RMSE, bias and Chow's p of the held-out rows that lie in the span of the training rows."""

    def fit_rows(rows):
        root = np.sqrt(w[rows])
        b, _, rank, _ = np.linalg.lstsq(design[rows] * root[:, None], y[rows] * root, rcond=1e-10)
        return y - design @ b, rank

    errors, rank = fit_rows(~is_held_out)
    is_scored = is_held_out & np.isclose(
        design @ np.linalg.pinv(design[~is_held_out], 1e-10) @ design[~is_held_out], design
    ).all(axis=1)
    if not (n := is_scored.sum()):
        return 0, np.nan, np.nan, np.nan
    combined, df = ~is_held_out | is_scored, (~is_held_out).sum() - rank
    sse, combined_sse = (w * errors**2)[~is_held_out].sum(), (w * fit_rows(combined)[0] ** 2)[combined].sum()
    p = stats.f.sf((combined_sse - sse) / n / (sse / df), n, df) if df else np.nan
    errors, w = errors[is_scored], w[is_scored]
    return n, np.sqrt(np.average(errors**2, weights=w)), np.average(errors, weights=w), p


@pytest.mark.parametrize(("seed", "design"), list(enumerate(DESIGNS)))
def test_holdout_statistics_match_row_level_fit(seed, design, monkeypatch):
    model = DESIGNS[design] | {"y": "y", "weights": "w" if seed % 2 else None, "holdout": "z > 6.5 OR firm = 'f3'"}
    data = make_panel(seed).drop_nulls("firm")
    single_run = groupfit.fit(data, by="g", **model)
    for fit, rows in zip(single_run.fits.iter_rows(named=True), data.sort("g").partition_by("g"), strict=True):
        is_held_out = ((rows["z"] > 6.5) | (rows["firm"] == "f3")).to_numpy()
        w = rows["w"].to_numpy() if model["weights"] else np.ones(len(rows))
        expected = compute_reference_holdout(
            build_design_matrix(rows, **DESIGNS[design]), rows["y"].to_numpy(), w, is_held_out
        )
        assert [fit[name] for name in HOLDOUT_COLUMNS] == pytest.approx(expected, rel=1e-7)
        assert (fit["n"], fit["holdout_unscored"]) == ((~is_held_out).sum(), is_held_out.sum() - expected[0])

    monkeypatch.setattr(Engine, "choose_batch_size", lambda *_, **__: 40)
    Path("in").mkdir()
    for file_index, rows in enumerate(data.sort("z").iter_slices(500)):
        rows.write_parquet(f"in/{file_index}.parquet")
        result = groupfit.fit("in", by="g", out="out", **model)
    assert result.summary["files_read"] == 1
    assert_same_fits(result.fits, single_run.fits)
    assert_same_fits(groupfit.rollup(result).fits, groupfit.fit(data, **model).fits)


@pytest.mark.parametrize(
    "model",
    [
        {"formula": "count ~ x + C(kind) + offset(log(w)) | year", "family": "poisson"},
        {"formula": "yes ~ x", "family": "binomial"},
        {"formula": "y ~ C(kind):x + z", "se": "hc3"},
        {"formula": "y ~ z | year | x ~ region", "cluster_by": "year"},
    ],
    ids=str,
)
def test_holdout_matches_fit_then_predict(model):
    data = make_panel(1).with_columns(count=pl.col("y").abs().round(), yes=(pl.col("y") > 8).cast(int))
    fits = groupfit.fit(data, by="g", holdout="w > 3", **model).fits
    trained = groupfit.fit(data, by="g", where="w <= 3", **model)
    error = pl.col(model["formula"].split()[0]) - pl.col("predicted")
    expected = groupfit.predict(trained, data.filter(pl.col("w") > 3)).group_by("g")
    expected = expected.agg(n=pl.len(), rmse=(error**2).mean().sqrt(), bias=error.mean()).sort("g").drop("g")
    np.testing.assert_allclose(fits.select(HOLDOUT_COLUMNS[:3]), expected, rtol=1e-7)
    assert fits["holdout_p"].count() == 0
    assert_same_fits(fits.select(trained.fits.columns), trained.fits)


def make_time_series(seed, groups=3, times=40):
    """Return series with gaps, repeated times, and a level of `day` that first occurs late."""
    rng = np.random.default_rng(seed)
    size = groups * times * 2
    t, x = rng.integers(0, times, size), rng.normal(size=size)
    day = np.where(t < 15, t % 2, t % 3)
    columns = {"t": t, "day": day, "x": x, "y": 2 * x + day + rng.normal(size=size), "w": rng.uniform(0.5, 2, size)}
    return pl.DataFrame({"g": rng.integers(0, groups, size)} | columns)


@pytest.mark.parametrize("x", [["x"], ["x", "C(day)"]], ids=len)
@pytest.mark.parametrize(("window", "every"), [(12, 1), (12, 4), ("all", 5), ("9obs", None)])
def test_windows_and_backtests_match_row_level_fits(x, window, every, monkeypatch):
    data = make_time_series(len(x))
    model = {"x": x, "y": "y", "by": "g", "weights": "w", "time": "t", "window": window, "every": every}
    result = groupfit.fit(data, backtest=True, **model)
    slopes = result.terms.filter(term="x")["estimate"]
    previous, checked_count = None, 0
    for fit, slope in zip(result.fits.iter_rows(named=True), slopes, strict=True):
        rows = data.filter(pl.col("g") == fit["g"], pl.col("t") < fit["window_end"])
        design, (t, y, w) = build_design_matrix(rows, x), rows["t", "y", "w"].to_numpy().T
        is_in_window = t >= fit["window_start"]
        assert fit["n"] == is_in_window.sum()
        if fit["status"] == "ok":
            root = np.sqrt(w[is_in_window])
            assert slope == pytest.approx(
                np.linalg.lstsq(design[is_in_window] * root[:, None], y[is_in_window] * root)[0][1]
            )
        if not previous or previous["g"] != fit["g"]:
            assert fit["holdout_n"] == 0
        elif previous["status"] == "ok":
            combined = t >= previous["window_start"]
            expected = compute_reference_holdout(
                design[combined], y[combined], w[combined], t[combined] >= previous["window_end"]
            )
            actual = np.array([fit[name] for name in HOLDOUT_COLUMNS], float)
            np.testing.assert_allclose(actual, expected, rtol=1e-7)
            checked_count += 1
        previous = fit
    assert checked_count > 15
    monkeypatch.setattr(Engine, "choose_batch_size", lambda *_, **__: 3)
    assert_same_fits(groupfit.fit(data, backtest=True, **model).fits, result.fits)


def test_backtest_p_value_is_uniform_and_detects_a_level_shift():
    rng, stations, days = np.random.default_rng(0), 400, 140
    station, day = np.divmod(np.arange(stations * days), days)
    riders = (1000 - 300 * (day % 7 > 4) + rng.normal(0, 50, len(day))) * np.where(
        (station == 7) & (day >= 133), 0.5, 1
    )
    rows = pl.DataFrame({"station": station, "day": day, "riders": riders})
    model = {"formula": "riders ~ C(day %% 7)", "by": "station", "time": "day", "window": 56, "every": 7}
    fits = groupfit.fit(rows, backtest=True, **model).fits.filter(pl.col("window_end") > 56)
    stable = fits.filter(pl.col("station") != 7)["holdout_p"]
    assert stats.kstest(stable, "uniform").pvalue > 0.01 and (stable < 0.05).mean() == pytest.approx(0.05, abs=0.01)
    assert fits.filter(pl.col("holdout_p") < 1e-9)["station", "window_end"].rows() == [(7, 140)]


@pytest.mark.parametrize("x", [["x"], ["x", "C(day)"]], ids=len)
@pytest.mark.parametrize(("half_life", "every"), [(6, 1), (8, 4), ("5obs", None)])
def test_half_life_fit_matches_row_level_formulas(x, half_life, every):
    data = make_time_series(3)
    result = groupfit.fit(data, x=x, y="y", by="g", weights="w", time="t", half_life=half_life, every=every)
    terms, checked_count = result.terms.filter(term="x"), 0
    for fit, term in zip(result.fits.iter_rows(named=True), terms.iter_rows(named=True), strict=True):
        rows = data.filter(pl.col("g") == fit["g"], pl.col("t") < fit["window_end"])
        if fit["status"] != "ok":
            continue
        t, y, w = rows["t", "y", "w"].to_numpy().T
        bucket = stats.rankdata(t, "dense") / 5 if every is None else t / half_life
        design, decay = build_design_matrix(rows, x)[:, : -1 if x[1:] else None], 0.5 ** (bucket.max() - bucket)
        a, b = ((design.T * w * decay**power) @ design for power in (1, 2))
        estimate = np.linalg.solve(a, design.T @ (w * decay * y))
        variance = (w * decay) @ (y - design @ estimate) ** 2 / (decay.sum() - np.trace(np.linalg.solve(a, b)))
        se = np.sqrt(variance * np.linalg.solve(a, np.linalg.solve(a, b).T)[1, 1])
        df = decay.sum() ** 2 / (decay**2).sum() - len(a)
        assert (term["estimate"], term["se"], fit["df_resid"]) == pytest.approx((estimate[1], se, df), rel=1e-7)
        checked_count += 1
    assert checked_count > 20


def test_half_life_intervals_have_nominal_coverage():
    rng, (g, t) = np.random.default_rng(0), np.divmod(np.arange(3000 * 80), 80)
    rows = pl.DataFrame({"g": g, "t": t, "x": (x := rng.normal(size=len(t))), "y": x + rng.normal(size=len(t))})
    fits = groupfit.fit(rows, x="x", y="y", by="g", time="t", half_life=10).fits.filter(window_end=80)
    # A large recent error raises both the estimate's error and σ, so the intervals are a little wide.
    assert 0.95 <= ((fits["slope_ci_low"] < 1) & (fits["slope_ci_high"] > 1)).mean() < 0.975


def test_thousands_of_half_lives_lose_no_precision():
    rng, t = np.random.default_rng(1), np.arange(4000).repeat(3)
    x = 1e9 + t * 1e3 + rng.normal(size=len(t))
    rows = pl.DataFrame({"t": t, "x": x, "y": 3 * x + rng.normal(size=len(t))})
    fit = groupfit.fit(rows, x="x", y="y", time="t", half_life=1).fits.row(-1, named=True)
    recent = rows.tail(900)  # older rows have under 2^-300 of the weight
    line = fit_exact_line(recent["x"], recent["y"], [Fraction(1, 2 ** (3999 - time)) for time in recent["t"]])
    assert_within_error_bounds(fit, line | {"n": len(rows)})


def test_a_window_is_accurate_on_its_own_scale():
    """The early rows are 1e12 times as spread out, which must not hide the rounding of the later ones."""
    rng, t = np.random.default_rng(2), np.arange(40).repeat(30)
    x = 1e7 + rng.normal(size=len(t)) * np.where(t < 10, 1e9, 1e-3)
    rows = pl.DataFrame({"t": t, "day": 0, "x": x, "y": 2 * x + rng.normal(size=len(t)) * np.where(t < 10, 1e9, 1e-3)})
    slope = groupfit.fit(rows, x=["x", "C(day)"], y="y", time="t", window=5).terms["estimate"][-1]
    assert slope == pytest.approx(float(fit_exact_line(*rows.tail(150)["x", "y"])["slope"]), rel=1e-9)


@pytest.mark.parametrize(
    "options", [{"holdout": "t >= 90"}, {"time": "t", "window": 90, "every": 10, "backtest": True}], ids=str
)
def test_holdout_statistics_are_null_when_log_y_is_often_undefined(options):
    t = np.arange(100)
    rows = pl.DataFrame({"t": t, "y": np.where(t < 96, 5 + np.sin(t), 0)})
    result = groupfit.fit(rows, formula="log(y) ~ t", **options)
    assert result.fits.select("n_undefined", "holdout_unscored", *HOLDOUT_COLUMNS).row(-1) == (
        4,
        4,
        6,
        None,
        None,
        None,
    )
    assert result.summary["rows_dropped"] == 4


def test_a_half_life_of_one_year_decays_within_the_year():
    rows = make_time_series(4, groups=1, times=360).with_columns(pl.col("t").cast(pl.Date))
    by_year, by_month = (groupfit.fit(rows, x="x", y="y", time="t", half_life=span).fits for span in ("1y", "12mo"))
    assert_same_fits(by_year, by_month)


def test_aic_and_bic_count_the_effects_and_the_variance():
    rows = make_panel(5, groups=1).drop_nulls("firm")
    fit = sm.OLS(rows["y"].to_numpy(), build_design_matrix(rows, ["x"], ["firm"])[:, 1:]).fit()
    actual = groupfit.fit(rows, x="x", y="y", absorb="firm").fits["aic", "bic"].row(0)
    assert actual == pytest.approx((fit.aic + 2, fit.bic + np.log(len(rows))))  # R counts σ too


@pytest.mark.parametrize(
    "options", [{"holdout": "t >= 112"}, {"time": "t", "window": 112, "every": 28, "backtest": True}]
)
def test_chow_test_is_defined_when_an_x_varies_only_in_the_holdout(options):
    rng, t = np.random.default_rng(0), np.arange(140)
    x = rng.normal(size=140)
    rows = pl.DataFrame({"t": t, "x": x, "promo": 1.0 * (t == 139), "y": x + rng.normal(size=140) - (t >= 112)})
    previous, combined = (sm.OLS(rows["y"][:n].to_numpy(), sm.add_constant(x[:n])).fit() for n in (112, 139))
    p = stats.f.sf((combined.ssr - previous.ssr) / 27 / previous.scale, 27, previous.df_resid)
    last = groupfit.fit(rows, formula="y ~ x + promo", **options).fits[-1]
    expected_counts = (27, 1) if "holdout" in options else (0, 28)  # a back-test scores only whole cells
    assert last["holdout_n", "holdout_unscored", "holdout_p"].row(0) == (*expected_counts, pytest.approx(p))
