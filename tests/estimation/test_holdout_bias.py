"""The test of a holdout's mean error, and the scoring of rows at the edge of what a fit can predict."""

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from scipy import stats

import groupfit


@pytest.mark.parametrize("model", [{"x": ["x", "C(unit)"]}, {"x": "x", "absorb": "unit"}], ids=["category", "effect"])
@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_classical_standard_error_matches_the_delta_method(model, family):
    rng, t = np.random.default_rng(0), np.arange(80)
    x, unit, w = rng.normal(t / 40), rng.integers(0, 3, 80), rng.integers(1, 4, 80)
    y, design = rng.poisson(np.exp(x / 3 + 1)), np.column_stack([x, np.eye(3)[unit]])
    distribution = sm.families.Poisson() if family == "poisson" else sm.families.Gaussian()
    reference = sm.GLM(y[:60], design[:60], distribution, var_weights=w[:60]).fit(tol=1e-12)
    mean = reference.predict(design[60:])
    variance = w[60:] * distribution.variance(mean)  # with a canonical link, also w·dμ/dη
    gradient = variance @ design[60:]
    se = np.sqrt(gradient @ reference.cov_params() @ gradient + reference.scale * variance.sum()) / w[60:].sum()
    p = 2 * stats.t.sf(abs(np.average(y[60:] - mean, weights=w[60:])) / se, np.inf if family == "poisson" else 56)
    rows = pl.DataFrame({"t": t, "x": x, "unit": unit, "w": w, "y": y})
    fits = groupfit.fit(rows, y="y", weights="w", family=family, se="classical", holdout="t >= 60", **model).fits
    assert fits["holdout_bias_se", "holdout_bias_p"].row(0) == pytest.approx((se, p), rel=1e-6)


@pytest.mark.parametrize(
    "model",
    [
        {"y": "noisier", "se": "hc1", "holdout": "t >= 48"},
        {"y": "clustered", "cluster_by": "t // 4", "holdout": "t >= 40"},
        {"y": "count", "family": "poisson", "holdout": "t >= 48"},
        {"y": "normal", "time": "t", "window": 24, "every": 12, "backtest": True},
        {"y": "normal", "time": "t", "half_life": 12, "every": 12, "backtest": True},
    ],
    ids=str,
)
def test_rejection_rate_without_a_shift(model):
    rng, (g, t) = np.random.default_rng(1), np.indices((1500, 60)).reshape(2, -1)
    x, noise, cluster_errors = rng.normal(size=(3, len(t)))
    rows = pl.DataFrame({"g": g, "t": t, "x": x, "normal": x + noise}).with_columns(
        noisier=x + noise * np.where(t >= 48, 3, 1),
        clustered=x + noise + cluster_errors[g * 60 + t // 4],
        count=rng.poisson(np.exp(1 + x / 2) * rng.gamma(2, 0.5, len(t))),
    )
    p = groupfit.fit(rows, x="x", by="g", **model).fits["holdout_bias_p"]
    assert p.count() >= 1490 and 0.015 < (p < 0.05).mean() < 0.07


@pytest.mark.parametrize("formula", ["y ~ x | store", "y ~ x + C(store)"])
@pytest.mark.parametrize(("family", "bound"), [("poisson", 0), ("binomial", 0), ("binomial", 1)])
def test_a_level_at_a_bound_is_predicted_as_that_bound(formula, family, bound):
    rng, (store, t) = np.random.default_rng(2), np.indices((4, 60)).reshape(2, -1)
    y = np.where(store == 1, np.where(t < 50, bound, 1 - bound), rng.integers(0, 2, 240))
    rows = pl.DataFrame({"store": store, "t": t, "x": rng.normal(size=240), "y": y}).filter((store < 3) | (t >= 50))
    result = groupfit.fit(rows, formula=formula, family=family, holdout="t >= 50")
    predictions = groupfit.predict(result, rows.filter(pl.col("t") >= 50))
    assert predictions.filter(store=1)["predicted", "mean_high"].unique().rows() == [(bound, None)]
    assert predictions.filter(store=3)["fit_status"].unique().to_list() == ["unknown_level"]
    rmse = ((predictions["y"] - predictions["predicted"]) ** 2).mean() ** 0.5
    assert result.fits["holdout_n", "holdout_unscored", "holdout_rmse"].row(0) == (30, 10, pytest.approx(rmse))
    assert result.summary["rows_unscored"] == 10 and "10 not scored" in str(result)


@pytest.mark.parametrize("term", ["promo", "price", "twice_x"])
def test_one_inestimable_row_leaves_the_rest_of_its_cell_scored(term):
    rng, (g, t) = np.random.default_rng(3), np.indices((20, 40)).reshape(2, -1)
    x, is_new = rng.normal(size=800), t == 30 + g % 10
    rows = pl.DataFrame({"g": g, "t": t, "x": x, "y": x + rng.normal(size=800) + 50 * is_new})
    rows = rows.with_columns(promo=1 * is_new, price=9.99 - 2.3 * is_new, twice_x=2 * x + is_new)
    model = {"x": ["x", term], "y": "y", "by": "g", "holdout": "t >= 30"}
    fits, expected = (groupfit.fit(data, **model).fits for data in (rows, rows.filter(~is_new)))
    assert fits["holdout_n", "holdout_unscored"].unique().rows() == [(9, 1)]
    columns = ["holdout_rmse", "holdout_bias", "holdout_bias_se", "holdout_p"]
    np.testing.assert_allclose(fits[columns], expected[columns], rtol=1e-8)
