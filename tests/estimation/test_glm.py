"""Poisson and logistic fits, against statsmodels. Random models with every covariance type are in against_r/."""

import math
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from scipy.optimize import brentq

import groupfit
from groupfit.runtime.engine import Engine
from oracle import assert_same_fits

REFERENCE_FAMILIES = {"poisson": sm.families.Poisson(), "binomial": sm.families.Binomial()}


def make_glm_data(seed, family, rows=900, groups=3):
    rng = np.random.default_rng(seed)
    g, store, week = (rng.integers(0, count, rows) for count in (groups, 6, 5))
    x, z, days = rng.integers(0, 4, rows) / 2, rng.normal(size=rows), rng.integers(1, 4, rows)
    eta = 0.5 * x - 0.4 * z + np.sin(store) / 2 + np.cos(week) / 3 - 0.5
    y, v = (
        rng.poisson(np.exp(eta) * days) if family == "poisson" else (rng.random(rows) < 1 / (1 + np.exp(-eta))) * 1
        for _ in range(2)
    )
    data = {"g": g, "store": store, "week": week, "x": x, "z": z, "days": days, "y": y, "v": v}
    return pl.DataFrame(data).with_columns(v=pl.when(pl.Series(rng.random(rows) > 0.1)).then("v"))


def fit_reference_glm(y, columns, family, **options):
    return sm.GLM(np.asarray(y), np.column_stack(columns), REFERENCE_FAMILIES[family], **options).fit(
        tol=1e-13, maxiter=500
    )


@pytest.mark.parametrize("family", REFERENCE_FAMILIES)
def test_fits_and_predictions_match_statsmodels(family):
    rows = make_glm_data(0, family, groups=1)
    expected = fit_reference_glm(
        rows["y"], [np.ones(len(rows)), rows["x"], rows["z"]], family, offset=np.log(rows["days"].to_numpy())
    )
    result = groupfit.fit(rows, formula="y ~ x + z + offset(log(days))", family=family, se="classical")
    actual = result.terms.select("estimate", "se", "p", "ci_low", "ci_high").to_numpy()
    expected_values = np.column_stack([expected.params, expected.bse, expected.pvalues, expected.conf_int()])
    np.testing.assert_allclose(actual, expected_values, rtol=1e-6)
    assert result.fits.select("deviance", "null_deviance", "dispersion").row(0) == pytest.approx(
        (expected.deviance, expected.null_deviance, expected.pearson_chi2 / expected.df_resid), rel=1e-7
    )
    predictions = groupfit.predict(result, rows).select("predicted", "mean_low", "mean_high", "residual", "leverage")
    band = expected.get_prediction(expected.model.exog, offset=expected.model.offset).conf_int()
    leverage = expected.get_hat_matrix_diag()
    expected_values = np.column_stack([expected.fittedvalues, band, expected.resid_deviance, leverage])
    np.testing.assert_allclose(predictions.to_numpy(), expected_values, rtol=1e-6)


@pytest.mark.parametrize("family", REFERENCE_FAMILIES)
def test_four_fixed_effects_match_dummy_regression(family):
    row = pl.int_range(pl.len())
    rows = make_glm_data(1, family, rows=3000, groups=1).with_columns(a=row % 7, b=row // 500)
    effects = ["store", "week", "a", "b"]
    dummies = rows.select(effects).to_dummies(drop_first=True).to_numpy()
    expected = fit_reference_glm(rows["y"], [rows["x"], rows["z"], np.ones(len(rows)), dummies], family)
    result = groupfit.fit(rows, x=["x", "z"], y="y", absorb=effects, family=family, se="classical")
    np.testing.assert_allclose(result.terms["estimate", "se"], np.c_[expected.params, expected.bse][:2], rtol=1e-6)
    np.testing.assert_allclose(groupfit.predict(result, rows)["predicted"], expected.fittedvalues, rtol=1e-6)


@pytest.mark.parametrize("family", REFERENCE_FAMILIES)
@pytest.mark.parametrize(
    "model",
    [
        {"formula": "c(y, v) ~ x"},
        {"formula": "y ~ x * C(week) + offset(log(days))", "se": "hc3", "weights": "days"},
        {"formula": "c(y, v) ~ x + z | store + week", "cluster_by": "store", "holdout": "days = 3 AND z > 0"},
    ],
    ids=str,
)
def test_incremental_run_and_rollup_match_a_single_run(family, model, monkeypatch):
    rows, model = make_glm_data(2, family), model | {"family": family}
    single_run, ungrouped = groupfit.fit(rows, by="g", **model), groupfit.fit(rows, **model)
    monkeypatch.setattr(Engine, "choose_batch_size", lambda *_, **__: 40)
    monkeypatch.setattr(Engine, "spool_budget_bytes", 0)
    Path("in").mkdir()
    for file_index, file_rows in enumerate(rows.sort("week").iter_slices(400)):
        file_rows.write_parquet(f"in/{file_index}.parquet")
        result = groupfit.fit("in", by="g", out="out", **model)
    assert result.summary["files_read"] == 1
    for actual, expected in ((result, single_run), (groupfit.rollup(result), ungrouped)):
        assert_same_fits(actual.fits, expected.fits)
        assert_same_fits(actual.terms, expected.terms)


@pytest.mark.parametrize("family", ["gaussian", *REFERENCE_FAMILIES])
@pytest.mark.parametrize(
    "se_options",
    [{"se": "classical"}, {"se": "hc1"}, {"se": "hc3"}, {"cluster_by": "store"}, {"se": "newey-west", "time": "week"}],
    ids=str,
)
@pytest.mark.parametrize("weights", [None, "days"])
def test_counts_match_repeated_rows(family, se_options, weights):
    rows, keys = (
        make_glm_data(3, "binomial" if family == "binomial" else "poisson"),
        ["g", "store", "week", "x", "days"],
    )
    if family == "binomial":
        tallies = rows.group_by(keys).agg(y=pl.col("y").mean(), count=pl.len())
    else:
        tallies = rows.group_by(*keys, "y").agg(count=pl.len())
    model = {"formula": "y ~ x + C(week)", "by": "g", "family": family, "weights": weights} | se_options
    actual, expected = groupfit.fit(tallies, counts="count", **model), groupfit.fit(rows, **model)
    assert_same_fits(actual.terms, expected.terms)
    assert_same_fits(actual.fits, expected.fits)


def test_cbind_response_gives_the_log_odds_ratio_and_woolf_se():
    rows = pl.DataFrame({"arm": ["a", "b", "b"], "clicks": [30, 45, 0], "misses": [970, 955, 0]})
    result = groupfit.fit(rows, formula="cbind(clicks, misses) ~ C(arm)", family="binomial")
    log_odds_ratio, woolf = math.log(45 / 955 * 970 / 30), math.sqrt(1 / 30 + 1 / 45 + 1 / 970 + 1 / 955)
    assert result.terms["estimate", "se"].row(1) == pytest.approx((log_odds_ratio, woolf), rel=1e-9)
    assert result.fits["n", "status"].row(0) == (2, "ok")


def test_overdispersed_tallies_match_statsmodels():
    rng, arm = np.random.default_rng(0), np.arange(200) % 2
    rows = pl.DataFrame({"arm": arm, "s": rng.binomial(600, rng.beta(5, 5, 200))})
    expected = fit_reference_glm(rows["s"] / 600, [np.ones(200), arm], "binomial", var_weights=np.full(200, 600))
    fits = groupfit.fit(rows, formula="cbind(s, 600 - s) ~ arm", family="binomial", se="hc0").fits
    robust = expected.model.fit(tol=1e-13, cov_type="HC0").bse[1]
    expected_values = (expected.deviance, expected.pearson_chi2 / 198, robust)
    assert fits["deviance", "dispersion", "slope_se"].row(0) == pytest.approx(expected_values)


@pytest.mark.parametrize(("ref", "status"), [("a", "collinear"), ("c", "no_reference")])
def test_tests_are_null_when_a_level_is_separated(ref, status):
    rows = pl.DataFrame({"arm": ["a", "b", "c"], "clicks": [50, 52, 0]})
    formula = f"cbind(clicks, 1000 - clicks) ~ C(arm, ref = '{ref}')"
    result = groupfit.fit(rows, formula=formula, family="binomial", test="any: C(arm)")
    assert (*result.fits["status", "dropped_terms", "f_p"].row(0), result.tests["p"].item()) == (
        status,
        "arm=c",
        None,
        None,
    )


def test_rare_events_give_the_exact_log_odds_ratio():
    rows = pl.DataFrame({"arm": [0, 1], "share": [3 / 300_000, 11 / 700_000], "shown": [300_000, 700_000]})
    fits = groupfit.fit(rows, x="arm", y="share", counts="shown", family="binomial").fits
    log_odds_ratio, woolf = math.log(11 / 699_989 * 299_997 / 3), math.sqrt(1 / 3 + 1 / 11 + 1 / 299_997 + 1 / 699_989)
    assert fits["slope", "slope_se"].row(0) == pytest.approx((log_odds_ratio, woolf), rel=1e-9)


@pytest.mark.parametrize("family", REFERENCE_FAMILIES)
@pytest.mark.parametrize("absorb", [[], ["store"], ["store", "week"]], ids=len)
def test_fit_is_invariant_to_shifting_x_by_a_billion(family, absorb):
    rows, model = make_glm_data(4, family), {"y": "y", "by": "g", "family": family, "absorb": absorb}
    unshifted, shifted = (
        groupfit.fit(rows, x=x, **model).fits["slope", "slope_se", "deviance"] for x in ("x", "x + 1e9")
    )
    np.testing.assert_allclose(shifted, unshifted, rtol=1e-8)


@pytest.mark.parametrize("absorb", [[], ["store", "week"]], ids=len)
def test_poisson_deviance_is_accurate_for_y_near_a_billion(absorb):
    rows, rng = make_glm_data(5, "poisson", groups=1), np.random.default_rng(5)
    rows = rows.with_columns(y=rng.poisson(1e9 * np.exp(1e-4 * rows["x"].to_numpy())))
    dummies = [rows.select(absorb).to_dummies(drop_first=True).to_numpy()] if absorb else []
    expected = fit_reference_glm(rows["y"], [rows["x"], np.ones(len(rows)), *dummies], "poisson")
    y, mean = rows["y"].to_numpy(), expected.fittedvalues
    share = (y - mean) / mean
    deviance = (mean * (share**2 - share**3 / 3)).sum()  # the series, since the formula cancels
    fits = groupfit.fit(rows, x="x", y="y", absorb=absorb, family="poisson", se="classical").fits
    assert fits["slope", "slope_se"].row(0) == pytest.approx((expected.params[0], expected.bse[0]), rel=1e-6)
    assert fits["deviance"].item() == pytest.approx(deviance, rel=1e-5)


def test_step_halving_converges_where_full_steps_overshoot():
    x, y = np.array([-30.0, -1, 0, 0.5, 1, 60]), np.array([0, 1e6, 3, 2, 0, 1])
    slope = brentq(lambda b: (x * y).sum() / y.sum() - np.average(x, weights=np.exp(b * x)), -5, 5, xtol=1e-14)
    fits = groupfit.fit(pl.DataFrame({"x": x, "y": y}), x="x", y="y", family="poisson", se="classical").fits
    assert fits["status", "slope"].row(0) == ("ok", pytest.approx(slope, rel=1e-8))


@pytest.mark.parametrize(("family", "value"), [("poisson", -2), ("binomial", 1.5), ("binomial", -0.25)])
def test_error_for_y_out_of_range_names_the_value(family, value):
    with pytest.raises(groupfit.DataError, match=f'"y".*{value}'):
        groupfit.fit(pl.DataFrame({"x": [1, 2, 3], "y": [0.0, value, 1.0]}), x="x", y="y", family=family)


@pytest.mark.parametrize("count", [-1, 2.5])
def test_negative_or_fractional_counts_are_rejected(count):
    with pytest.raises(groupfit.DataError, match=str(count)):
        groupfit.fit(pl.DataFrame({"x": [1, 2, 3], "y": [0, 1, 1], "n": [1.0, count, 2.0]}), x="x", y="y", counts="n")


def test_views_and_validation_rules_accept_glm_results():
    rows = make_glm_data(6, "poisson", rows=4000, groups=20)
    model = {"x": "x", "y": "y", "by": "g", "family": "poisson", "out": "out"}
    groupfit.fit(rows.head(3000), **model)
    result = groupfit.fit(rows, require="SELECT max(dispersion) < 9 FROM fits", **model)
    pooled = result.pooled.filter(term="x").row(0, named=True)
    assert pooled["groups"] == 20 and pooled["ci_low"] < 0.5 < pooled["ci_high"]
    assert result.adjusted["shrunk"].count() == result.changes["change"].count() == 40


@pytest.mark.parametrize("option", ["weights", "counts"])
def test_zero_exposure_is_rejected_only_in_rows_of_positive_weight(option):
    rows = pl.DataFrame({"x": [0, 0, 1, 1, 1], "y": [1, 3, 4, 8, 5], "days": [1, 1, 2, 1, 0], "n": [1, 1, 2, 2, 0]})
    model = {"formula": "y ~ x + offset(log(days))", "family": "poisson", option: "n"}
    assert groupfit.fit(rows, **model).fits["slope"].item() == pytest.approx(math.log((12 / 3) / (4 / 2)))
    with pytest.raises(groupfit.DataError, match="exposure is not positive"):
        groupfit.fit(rows.with_columns(n=1), **model)
