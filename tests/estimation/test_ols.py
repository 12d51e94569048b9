from itertools import product

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from scipy import stats

import groupfit
from oracle import assert_same_fits, make_regression_data, solve_exact_coefficients
from panels import compute_expected_df

COMBINATIONS = list(
    product([["x"], ["x", "z", "zz"]], [None, "w"], [False, True], ["classical", "hc0", "hc1", "hc2", "hc3"])
)


@pytest.mark.parametrize(("xs", "weights", "no_intercept", "se"), COMBINATIONS, ids=str)
def test_least_squares_matches_statsmodels(xs, weights, no_intercept, se):
    seed = COMBINATIONS.index((xs, weights, no_intercept, se))
    data = make_regression_data(seed, rows=120, groups=3).with_columns(zz=pl.col("z") ** 2)
    data = data.with_columns(v=pl.when(pl.col("z") > -0.7).then(pl.col("y") * pl.col("z")), w=pl.col("w").round())
    ys, confidence = ["y", "v"], 0.9
    result = groupfit.fit(
        data, x=xs, y=ys, by="g", weights=weights, no_intercept=no_intercept, se=se, confidence=confidence
    )
    assert len(result.fits) == 6
    for fit in result.fits.iter_rows(named=True):
        group = data.filter(g=fit["g"])
        rows = group.filter(pl.col(fit["response"]).is_not_null(), pl.col("w") > 0 if weights else True)
        design = rows.select(xs).to_numpy() if no_intercept else sm.add_constant(rows.select(xs).to_numpy())
        y, w = rows[fit["response"]].to_numpy(), rows["w"].to_numpy() if weights else np.ones(len(rows))
        model = sm.WLS(y, design, w).fit()
        expected = (
            len(rows),
            len(group) - len(rows),
            model.df_resid,
            model.ssr,
            model.rsquared,
            model.rsquared_adj,
            model.scale**0.5,
        )
        names = ("n", "n_dropped", "df_resid", "sse", "r2", "adj_r2", "sigma")
        assert [fit[name] for name in names] == pytest.approx(expected, rel=1e-9)

        # Scaling the rows makes statsmodels' leverages those of R's weighted fit.
        scaled = sm.OLS(y * w**0.5, design * w[:, None] ** 0.5).fit(
            cov_type="nonrobust" if se == "classical" else se.upper(), use_t=True
        )
        df = model.df_resid if se == "classical" else compute_expected_df(design, model.df_resid, weights=w)
        standard_errors = np.where(np.isnan(df), np.nan, scaled.bse)
        t, margin = scaled.params / standard_errors, stats.t.ppf((1 + confidence) / 2, df) * standard_errors
        p = 2 * stats.t.sf(abs(t), df)
        expected = np.column_stack(
            [scaled.params, standard_errors, t, p, scaled.params - margin, scaled.params + margin]
        )
        terms = result.terms.filter(g=fit["g"], response=fit["response"])
        assert terms["term"].to_list() == ["intercept"] * (not no_intercept) + xs
        np.testing.assert_allclose(
            terms.select("estimate", "se", "t", "p", "ci_low", "ci_high").to_numpy(), expected, rtol=1e-8
        )
        assert (fit["intercept"] is None) == no_intercept


def test_an_ill_conditioned_polynomial_is_solved():
    rng = np.random.default_rng(0)
    x = rng.uniform(-9, -3, 80)
    data = pl.DataFrame(
        {f"x{power}": x**power for power in range(1, 11)} | {"y": np.tanh(x + 6) + rng.normal(0, 0.003, 80)}
    )
    terms = groupfit.fit(data, x=data.columns[:-1], y="y").terms
    exact = np.array(solve_exact_coefficients([[1] * 80, *data.drop("y")], data["y"]))
    # As in the error bounds, a coefficient that happens to be near zero is measured against its standard error.
    assert (abs(terms["estimate"].to_numpy() - exact) <= 1e-7 * np.maximum(abs(exact), terms["se"].to_numpy())).all()


def test_several_x_far_from_zero_match_the_exact_solution():
    data = make_regression_data(1, rows=40).with_columns(
        x=(pl.col("x") * 10).cast(pl.Int64) + 2**62, z=pl.col("z") + 1e9
    )
    estimates = groupfit.fit(data, x=["x", "z"], y="y").terms["estimate"]
    np.testing.assert_allclose(
        estimates, solve_exact_coefficients([[1] * 40, data["x"], data["z"]], data["y"]), rtol=1e-11
    )


@pytest.mark.parametrize("rows", [4, 5, 300])
@pytest.mark.parametrize("third", ["2 * x + 1", "0.1 * x + 1e6", "x / 3 - z / 7", "0 * x + 0.3", "x + 0"])
def test_dependent_columns_are_collinear(third, rows):
    result = groupfit.fit(make_regression_data(2, rows=rows), x=["x", "z", third], y="y")
    assert result.fits["status"].to_list() == ["collinear"]
    assert result.fits["dropped_terms"].to_list() == [third]
    full_rank_estimates = groupfit.fit(make_regression_data(2, rows=rows), x=["x", "z"], y="y").terms["estimate"]
    assert result.terms["estimate"].to_list() == [*map(pytest.approx, full_rank_estimates), None]


def test_fifty_x_are_fitted_and_fifty_one_are_rejected():
    rng = np.random.default_rng(0)
    design, y = rng.normal(5, 1, (200, 51)), rng.normal(size=200)
    data = pl.DataFrame(design).with_columns(y=y)
    terms = groupfit.fit(data, x=data.columns[:50], y="y", se="hc3").terms
    model = sm.OLS(y, sm.add_constant(design[:, :50])).fit(cov_type="HC3")
    np.testing.assert_allclose(
        terms.select("estimate", "se").to_numpy(), np.column_stack([model.params, model.bse]), rtol=1e-8
    )
    with pytest.raises(groupfit.UsageError, match="up to 50"):
        groupfit.fit(data, x=data.columns[:51], y="y")


def test_responses_of_mixed_types_equal_separate_fits():
    data = make_regression_data(3).with_columns(
        big=(pl.col("y") * 10).cast(pl.Int64) + pl.col("g") * 2**59,
        money=pl.col("y").cast(pl.Decimal(12, 2)),
        exact=2 * pl.col("x"),
    )
    combined_fits = groupfit.fit(data, x="x", y=["y", "big", "money", "exact"], by="g").fits
    for (name,), fits in combined_fits.group_by("response"):
        columns = ["g", "n", "slope", "sse", "y_mean", "run_id"]
        assert_same_fits(fits.select(columns), groupfit.fit(data, x="x", y=name, by="g").fits.select(columns))


@pytest.mark.parametrize(("se", "defined"), [("hc0", True), ("hc1", True), ("hc2", False), ("hc3", False)])
def test_leverage_of_one_makes_other_terms_undefined_only_under_hc2_and_hc3(se, defined):
    fit = groupfit.fit(pl.DataFrame({"x": [0.0, 0, 0, 0.6], "y": [1, 2, 4, 9]}), x="x", y="y", se=se).fits.row(
        0, named=True
    )
    assert (fit["slope"], fit["slope_se"], fit["slope_p"]) == (pytest.approx((9 - 7 / 3) / 0.6), None, None)
    assert (fit["intercept_se"] is not None, fit["intercept_p"] is not None) == (defined, defined)


def test_min_n_is_applied_and_negative_weights_are_rejected():
    data = pl.DataFrame({"g": [1] * 3 + [2] * 4, "x": [1, 2, 3, 1, 2, 3, 4], "y": [1, 3, 2, 5, 1, 2, -2]})
    assert groupfit.fit(data, x="x", y="y", by="g", min_n=4).fits["status"].to_list() == ["too_few_rows", "ok"]
    with pytest.raises(groupfit.DataError, match="negative value, -2"):
        groupfit.fit(data, x="x", y="y", weights="y")


def test_through_the_origin_a_constant_x_is_fitted_unless_it_is_zero():
    data = pl.DataFrame({"x": [0, 0, 0, 2, 2, 2], "y": [1, 2, 3, 1, 2, 6]})
    fits = groupfit.fit(data, x="x", y="y", by="x", no_intercept=True).fits
    assert fits.select("status", "slope").rows() == [("constant_x", None), ("ok", pytest.approx(1.5))]


def test_robust_standard_errors_neither_cancel_nor_overflow():
    data = pl.DataFrame({"x": [0, 0, 0, 1, 1, 1, 1], "y": [1e-8, 2e-8, 6e-8, 1, 5, 2, 9]})
    fit = groupfit.fit(data, x="x", y="y", se="hc0").fits
    assert fit["intercept_se"][0] == pytest.approx(14**0.5 / 3 * 1e-8, rel=1e-6, abs=0)
    for x, y in (("x * 1e100", "y * 1e-70"), ("x * 1e-100", "y * 1e70")):
        assert groupfit.fit(data, x=x, y=y, se="hc0").fits["slope_t"][0] == pytest.approx(fit["slope_t"][0])


def test_sse_through_the_origin_keeps_small_residuals_far_from_zero():
    x = 1_700_000_000 * 10**6 + np.arange(8) * 10**6
    data = pl.DataFrame({"x": x, "y": x + 3 * np.array([1, -1, 0, 2, -2, 1, 0, -1])})
    assert groupfit.fit(data, x="x", y="y", no_intercept=True).fits["sse"][0] == pytest.approx(108, rel=0.01)


def test_rows_of_tiny_weight_determine_the_slope():
    data = pl.DataFrame({"x": [1.0, 2, 3], "y": [1.7e9 + k for k in (1, 3, 4)], "w": [1.0, 1e-70, 1e-70]})
    assert groupfit.fit(data, x="x", y="y", weights="w").fits["slope"][0] == pytest.approx(1.6)
