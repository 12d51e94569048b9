"""Degenerate and ill-conditioned fits, where a plausible number would be wrong."""

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm

import groupfit
from groupfit.runtime.engine import Engine
from oracle import make_regression_data
from panels import make_panel


@pytest.mark.parametrize("name", ["x", "y"])
def test_two_way_fit_is_invariant_to_a_large_shift(name):
    rows = make_panel(0).with_columns((pl.col("x", "y") * 1000).round().cast(int))
    unshifted, shifted = (
        groupfit.fit(data, formula="y ~ x | firm + year", by="g").fits["slope", "slope_se", "r2", "r2_within"]
        for data in (rows, rows.with_columns(pl.col(name) + 17 * 10**17))
    )
    np.testing.assert_allclose(shifted, unshifted, rtol=1e-9)


@pytest.mark.parametrize("firms", [40, 400])
def test_weighted_chain_panel_matches_first_differences(firms):
    rng, worker = np.random.default_rng(firms), np.arange(firms).repeat(4)
    firm, (x, noise, log_weights) = worker + np.tile([0, 0, 1, 1], firms), rng.normal(size=(3, len(worker)))
    rows = pl.DataFrame({"worker": worker, "firm": firm, "x": x, "y": x + firm + noise, "w": np.exp(4 * log_weights)})
    # Each pair of rows has a parameter of its own, so only their difference is informative.
    dx, dy = (rows[name].to_numpy().reshape(-1, 2) @ [1, -1] for name in "xy")
    weight = 1 / (1 / rows["w"].to_numpy()).reshape(-1, 2).sum(axis=1)
    fits = groupfit.fit(rows, formula="y ~ x | worker + firm", weights="w").fits
    assert fits["status", "slope"].row(0) == ("ok", pytest.approx(weight @ (dx * dy) / (weight @ dx**2), rel=1e-9))


def test_an_intercept_of_rounding_size_is_not_significant():
    x = np.random.default_rng(0).uniform(1, 9, (50, 20))
    rows = pl.DataFrame({"g": np.arange(50).repeat(20), "x": x.ravel(), "y": 0.1 * x.ravel()})
    fits = groupfit.fit(rows, x="x", y="y", by="g").fits
    assert (fits["slope_p"] == 0).all() and not (fits["intercept_p"] < 0.05).any()


def test_leverage_of_one_gives_status_no_inference():
    rows = make_regression_data(0).with_columns(once=(pl.int_range(pl.len()) == 0).cast(int))
    assert groupfit.fit(rows, x=["x", "once"], y="y", se="hc3").fits["status"].item() == "no_inference"


def test_row_that_violates_a_collinearity_is_not_estimable():
    result = groupfit.fit(make_regression_data(1).with_columns(z=2 * pl.col("x")), x=["x", "z"], y="y")
    predictions = groupfit.predict(result, pl.DataFrame({"x": [3.0, 3.0], "z": [6.0, 7.0]}))
    assert predictions["fit_status"].to_list() == ["collinear", "not_estimable"]
    assert predictions["predicted"].is_null().to_list() == [False, True]


def test_prediction_with_hc1_has_no_confidence_band():
    predictions = groupfit.predict(
        groupfit.fit(make_regression_data(1), x="x", y="y", se="hc1"), make_regression_data(1)
    )
    assert (predictions["mean_low"].count(), predictions["predicted"].null_count()) == (0, 0)


def test_inverse_prediction_evaluates_the_weight_at_the_estimate():
    rng, x = np.random.default_rng(0), np.tile([1.0, 2, 5, 10, 20, 50], 5)
    rows = pl.DataFrame({"x": x, "y": 3 * x * (1 + 0.02 * rng.normal(size=30))})
    result = groupfit.fit(rows, x="x", y="y", weights="1 / x^2")
    inverse = groupfit.predict(result, pl.DataFrame({"y": [90.0]}), inverse=True).row(0, named=True)
    fit = sm.WLS(rows["y"].to_numpy(), sm.add_constant(x), x**-2).fit()
    bounds = fit.get_prediction([[1, inverse["x_low"]], [1, inverse["x_high"]]], weights=inverse["x_estimate"] ** -2)
    np.testing.assert_allclose(bounds.conf_int(obs=True)[[0, 1], [1, 0]], 90)


def test_coefficient_aliased_with_a_dropped_term_is_not_pooled():
    rows = make_regression_data(2, rows=4000, groups=20).with_columns(
        z=pl.when(pl.col("g") < 10).then("x").otherwise("z")
    )
    rows = rows.with_columns(y=pl.col("x") + 1.5 * pl.col("z") + pl.col("w") + pl.col("y").shuffle(0) / 10)
    pooled = groupfit.fit(rows, x=["x", "z", "w"], y="y", by="g").pooled
    assert pooled.filter(term="x")["groups", "estimate"].row(0) == (10, pytest.approx(1, abs=0.02))
    assert pooled.filter(term="w")["groups"].item() == 20


@pytest.mark.parametrize("se_options", [{"cluster_by": "c"}, {"se": "newey-west", "time": "t"}], ids=str)
@pytest.mark.parametrize("clusters", [3, 6])
def test_equal_slopes_with_few_clusters_are_not_heterogeneous(se_options, clusters):
    rng, (g, t) = np.random.default_rng(clusters), np.divmod(np.arange(300 * 60), 60)
    x, noise = rng.normal(size=(2, len(g)))
    rows = pl.DataFrame({"g": g, "t": t // (12 // clusters), "c": t % clusters, "x": x, "y": x + noise})
    pooled = groupfit.fit(rows, x="x", y="y", by="g", **se_options).pooled.filter(term="x").row(0, named=True)
    assert pooled["heterogeneity_p"] > 0.001 and pooled["i2"] < 0.25 and pooled["ci_low"] < 1 < pooled["ci_high"]


def test_outlying_group_is_not_shrunk():
    rng, g = np.random.default_rng(0), np.r_[np.arange(200).repeat(400), np.full(20, 200)]
    x, noise = rng.normal(size=(2, len(g)))
    adjusted = groupfit.fit(
        pl.DataFrame({"g": g, "x": x, "y": np.where(g == 200, -3, 0) * x + noise}), x="x", y="y", by="g"
    ).adjusted
    slopes = adjusted.filter(term="x")
    assert (
        slopes["shrunk"][-1] == slopes["estimate"][-1]
        and slopes["shrunk"][:-1].std() < slopes["estimate"][:-1].std() / 2
    )


@pytest.mark.parametrize("levels", [[1, 1, 1], [1, 1, 3]])
def test_groups_without_any_term_are_published(levels, monkeypatch):
    monkeypatch.setattr(Engine, "choose_batch_size", lambda *_, **__: 2)
    rows = pl.concat(
        make_regression_data(g).with_columns(g=g, kind=pl.col("g") % count, store=pl.col("z") > 0)
        for g, count in enumerate(levels)
    )
    result = groupfit.fit(rows, formula="y ~ C(kind) | store", by="g", out="out")
    assert (len(result.fits), len(result.terms), len(result.adjusted)) == (3, levels[-1] - 1, levels[-1] - 1)
    groupfit.report(result, out="page.html")
