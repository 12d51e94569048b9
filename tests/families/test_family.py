"""The families with a non-canonical link, compared with statsmodels on the rows."""

import math

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from scipy import optimize
from scipy.special import digamma, ndtr

import groupfit

OPTIONS = {
    "probit": {"family": "binomial", "link": "probit"},
    "gamma": {"family": "gamma"},
    "negative binomial": {"family": "negative-binomial"},
}


def fit_negative_binomial(y, x):
    """Return statsmodels' fit at the θ that maximizes the profile likelihood."""

    def fit_at(theta):
        return sm.GLM(y, x, sm.families.NegativeBinomial(alpha=1 / theta)).fit(tol=1e-13, tol_criterion="params")

    def compute_score(theta):
        mean = fit_at(theta).mu
        return np.sum(digamma(theta + y) - digamma(theta) - np.log1p(mean / theta) + (mean - y) / (theta + mean))

    return fit_at(optimize.brentq(compute_score, 0.1, 30))


@pytest.fixture(params=OPTIONS, scope="module")
def case(request):
    """The options of a family, rows with several per cell, and statsmodels' fit of them."""
    rng = np.random.default_rng(0)
    x, z = rng.integers(0, 5, 600) / 2, rng.integers(-2, 3, 600)
    eta, design = 0.5 * x - 0.3 * z - 0.4, sm.add_constant(np.c_[x, z])
    tolerance = {"tol": 1e-13, "tol_criterion": "params"}
    if request.param == "probit":
        y = (rng.random(600) < ndtr(eta)) * 1.0
        expected = sm.GLM(y, design, sm.families.Binomial(sm.families.links.Probit())).fit(**tolerance)
    elif request.param == "gamma":
        y = rng.gamma(3, np.exp(eta) / 3)
        expected = sm.GLM(y, design, sm.families.Gamma(sm.families.links.Log())).fit(**tolerance, use_t=True)
    else:
        y = rng.poisson(rng.gamma(2, np.exp(eta) / 2))
        expected = fit_negative_binomial(y, design)
    return OPTIONS[request.param], pl.DataFrame({"x": x, "z": z, "y": y, "store": rng.integers(0, 12, 600)}), expected


def test_estimates_and_deviances_match_statsmodels(case):
    family, rows, expected = case
    result = groupfit.fit(rows, formula="y ~ x + z", **family)
    np.testing.assert_allclose(
        result.terms["estimate", "se", "p", "ci_low", "ci_high"],
        np.c_[expected.params, expected.bse, expected.pvalues, expected.conf_int()],
        rtol=1e-7,
    )
    assert result.fits["deviance", "null_deviance", "dispersion"].row(0) == pytest.approx(
        (expected.deviance, expected.null_deviance, expected.pearson_chi2 / expected.df_resid), rel=1e-8
    )


def test_predictions_match_statsmodels(case):
    family, rows, expected = case
    predictions = groupfit.predict(groupfit.fit(rows, formula="y ~ x + z", **family), rows)
    leverage = expected.get_hat_matrix_diag(observed=False)
    variance = expected.scale * (1 - leverage)
    cooks_distance = expected.resid_pearson**2 / variance * leverage / (1 - leverage) / 3
    np.testing.assert_allclose(
        predictions["predicted", "residual", "leverage", "std_residual", "cooks_distance"],
        np.c_[expected.mu, expected.resid_deviance, leverage, expected.resid_deviance / variance**0.5, cooks_distance],
        rtol=1e-6,
    )


@pytest.mark.parametrize("se", ["hc0", "hc3", "cluster"])
def test_sandwich_standard_errors_match_row_level_scores(case, se):
    family, rows, expected = case
    scores, bread = expected.model.score_obs(expected.params, scale=1), expected.normalized_cov_params
    if se == "hc3":
        scores = scores / (1 - expected.get_hat_matrix_diag(observed=False))[:, None]
    elif se == "cluster":
        scores = rows["store"].to_dummies().to_numpy().T @ scores * math.sqrt(12 / 11 * 599 / 597)
    options = {"cluster_by": "store"} if se == "cluster" else {"se": se}
    terms = groupfit.fit(rows, formula="y ~ x + z", **family, **options).terms
    np.testing.assert_allclose(terms["se"], np.sqrt(np.diag(bread @ scores.T @ scores @ bread)), rtol=1e-6)


def test_total_and_holdout_bias_match_the_delta_method(case):
    family, rows, expected = case
    gradient = expected.family.link.inverse_deriv(expected.predict(which="linear")) @ expected.model.exog
    mean_variance = gradient @ expected.cov_params() @ gradient
    variance = mean_variance + expected.scale * expected.family.variance(expected.mu).sum()
    doubled = pl.concat([rows.with_columns(is_new=False), rows.with_columns(is_new=True)])
    result = groupfit.fit(doubled, formula="y ~ x + z", holdout="is_new", **family)
    assert result.fits["holdout_bias", "holdout_bias_se"].row(0) == pytest.approx(
        (expected.resid_response.mean(), math.sqrt(variance) / 600), rel=1e-5
    )
    [total] = groupfit.predict(result, rows.with_columns(region=1), sum_by="region").to_dicts()
    assert total["predicted"] == pytest.approx(expected.mu.sum())
    assert total["mean_high"] - total["mean_low"] == pytest.approx(3.92 * math.sqrt(mean_variance), rel=0.01)
    # The interval of a count is one step wider on each side.
    assert total["prediction_high"] - total["prediction_low"] == pytest.approx(3.92 * math.sqrt(variance) + 1, abs=1.5)


def test_theta_is_estimated_for_each_group_and_is_null_without_overdispersion():
    rng = np.random.default_rng(1)
    x = rng.normal(size=200)
    counts = [rng.negative_binomial(1, 0.2, 200), rng.binomial(10, 0.5, 200), rng.negative_binomial(5, 0.01, 200)]
    rows = pl.concat(pl.DataFrame({"g": g, "x": x, "y": y}) for g, y in enumerate(counts))
    fits = groupfit.fit(rows, formula="y ~ x", by="g", family="negative-binomial").fits
    expected = [1 / fit_negative_binomial(y, sm.add_constant(x)).family.alpha for y in counts[::2]]
    assert fits["theta"].to_list() == [pytest.approx(expected[0]), None, pytest.approx(expected[1])]
    poisson = sm.GLM(counts[1], sm.add_constant(x), sm.families.Poisson()).fit(tol=1e-13)
    assert fits["slope", "slope_se", "deviance"].row(1) == pytest.approx(
        (poisson.params[1], poisson.bse[1], poisson.deviance)
    )


def test_one_large_count_does_not_hide_overdispersion():
    y = np.r_[np.random.default_rng(2).negative_binomial(1, 0.2, 100), 10**6]
    x = (y == 10**6) * 1
    fits = groupfit.fit(pl.DataFrame({"x": x, "y": y}), formula="y ~ x", family="negative-binomial").fits
    assert fits["theta"][0] == pytest.approx(1 / fit_negative_binomial(y, sm.add_constant(x)).family.alpha)


@pytest.mark.parametrize("name", ["probit", "negative binomial"])
def test_separated_rows_are_excluded(name):
    rng = np.random.default_rng(3)
    x, dose = rng.normal(size=120), np.r_[np.zeros(100), rng.uniform(1, 3, 20)]
    y = (rng.random(120) < 0.5) * (dose == 0) * (1 if name == "probit" else rng.integers(1, 20, 120))
    rows = pl.DataFrame({"x": x, "dose": dose, "y": y})
    result = groupfit.fit(rows, formula="y ~ x + dose", **OPTIONS[name])
    assert result.fits["status", "dropped_terms", "n_dropped"].row(0) == ("collinear", "dose", 20)
    expected = groupfit.fit(rows.head(100), formula="y ~ x", **OPTIONS[name]).terms
    np.testing.assert_allclose(result.terms["estimate", "se"].head(2), expected["estimate", "se"], rtol=1e-6)
    assert groupfit.fit(rows, formula="y ~ dose", **OPTIONS[name]).fits["status"][0] == "separated"


@pytest.mark.parametrize(("y", "status"), [("exp(x)", "no_inference"), ("1e-150 * (2 + sin(x))", "out_of_range")])
def test_degenerate_gamma_fit_has_no_standard_error(y, status):
    fits = groupfit.fit(pl.DataFrame({"x": range(9)}), x="x", y=y, family="gamma").fits
    assert fits["status", "slope_se"].row(0) == (status, None)


def test_gamma_rejects_a_zero():
    with pytest.raises(groupfit.DataError, match="requires a y above 0"):
        groupfit.fit(pl.DataFrame({"x": range(9), "y": range(9)}), x="x", y="y", family="gamma")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"family": "poisson", "link": "probit"}, "requires .*log.*; got probit"),
        ({"family": "gamma", "loss": "huber"}, "requires a linear model"),
        ({"loss": "huber", "time": "t", "window": 3}, "requires a linear model"),
        ({"loss": "huber", "endogenous": "p", "instrument": "z"}, "requires a linear model"),
    ],
)
def test_invalid_combination_is_rejected_before_reading(options, message):
    with pytest.raises(groupfit.UsageError, match=message):
        groupfit.fit("absent", x="x", y="y", **options)
