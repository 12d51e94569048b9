"""Huber fits: predictions, extreme outliers and degenerate scales. tests/against_r compares them with MASS."""

import numpy as np
import polars as pl
import pytest
from scipy import stats

import groupfit


@pytest.fixture
def rows():
    rng = np.random.default_rng(0)
    x = rng.normal(size=60)
    return pl.DataFrame({"x": x, "y": 1 + 2 * x + rng.standard_t(2, 60), "z": rng.normal(size=60)})


def fit_huber(rows, formula="y ~ x", **options):
    return groupfit.fit(rows, formula=formula, loss="huber", **options)


def test_predictions_use_the_scale_and_the_offset(rows):
    result = fit_huber(rows, "I(y + z) ~ x + offset(z)")
    intercept, slope, sigma = result.fits["intercept", "slope", "sigma"].row(0)
    x, y, z = rows.to_numpy().T
    residual = y - intercept - slope * x
    assert sigma == pytest.approx(np.median(np.abs(residual)) / 0.6745)
    clipped = np.clip(residual / sigma, -1.345, 1.345)
    np.testing.assert_allclose([clipped.mean(), (clipped * x).mean()], 0, atol=1e-7)

    predicted, leverage = y + z - residual, 1 / 60 + (x - x.mean()) ** 2 / (60 * x.var())
    margin = stats.t.ppf(0.975, 58) * sigma * np.sqrt(1 + leverage)
    np.testing.assert_allclose(
        groupfit.predict(result, rows)["predicted", "residual", "leverage", "prediction_high"],
        np.c_[predicted, residual, leverage, predicted + margin],
        atol=1e-9,
    )


def test_holdout_bias_error_includes_the_outliers(rows):
    doubled = pl.concat([rows.with_columns(is_new=False), rows.with_columns(is_new=True)])
    [fit] = fit_huber(doubled, holdout="is_new").fits.to_dicts()
    x, y, _ = rows.to_numpy().T
    residual = y - fit["intercept"] - fit["slope"] * x
    variance = fit["slope_se"] ** 2 * x.var() + (residual**2).sum() / 58 / 60
    assert (fit["holdout_bias"], fit["holdout_rmse"], fit["holdout_bias_se"]) == pytest.approx(
        (residual.mean(), np.sqrt((residual**2).mean()), np.sqrt(variance))
    )


@pytest.mark.parametrize("se", ["classical", "hc1"])
@pytest.mark.parametrize("index", [0, 30])
def test_size_of_an_outlier_has_no_effect(rows, index, se):
    moderate, extreme = (
        fit_huber(rows.sort("x").with_columns(y=pl.when(pl.row_index() == index).then(value).otherwise("y")), se=se)
        for value in (1000, 9.9e37)
    )
    np.testing.assert_allclose(extreme.terms["estimate", "se"], moderate.terms["estimate", "se"], rtol=1e-6)


@pytest.mark.parametrize("outlier_count", [0, 5])
def test_zero_mad_gives_the_exact_line_without_inference(rows, outlier_count):
    rows = rows.with_columns(y=1 + 2 * pl.col("x") + 50 * (pl.row_index() < outlier_count))
    fits = fit_huber(rows).fits
    assert fits["status", "sigma", "slope_se", "n_downweighted"].row(0) == ("no_inference", 0, None, outlier_count)
    assert fits["intercept", "slope"].row(0) == pytest.approx((1, 2), abs=1e-9)


def test_term_of_only_downweighted_rows_has_no_robust_error(rows):
    index = pl.row_index()
    rows = rows.with_columns(z=(index < 6) * 1, y=pl.col("y") + (index < 6) * (index % 2 * 200.0 - 100))
    result = fit_huber(rows, "y ~ x + z", se="hc1")
    assert result.fits["status"][0] == "no_inference"
    assert result.terms["se"].is_null().to_list() == [False, False, True]


def test_totals_are_rejected(rows):
    with pytest.raises(groupfit.UsageError, match="discount the outliers"):
        groupfit.predict(fit_huber(rows), rows, sum_by="z > 0")
