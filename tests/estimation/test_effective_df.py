"""Effective degrees of freedom, compared with partial leverages that numpy computes from the rows."""

import numpy as np
import polars as pl
import pytest
from scipy import stats

import groupfit
from groupfit.estimation.inference.distributions import interpolate_critical_value
from panels import compute_expected_df

ROW_COUNT = 120


@pytest.fixture(scope="module")
def rows():
    rng, index = np.random.default_rng(5), np.arange(ROW_COUNT)
    z = rng.lognormal(0, 0.8, ROW_COUNT)
    return pl.DataFrame(
        {
            "x": z + rng.normal(0, 0.2, ROW_COUNT),
            "z": z,
            "u": rng.normal(size=ROW_COUNT),
            "treated": (index % 30 < 4).astype(float),
            "holiday": (index == 7).astype(float),
            "y": rng.poisson(6, ROW_COUNT),
            "success": rng.integers(0, 2, ROW_COUNT),
            "w": rng.uniform(0.5, 2, ROW_COUNT),
            "copies": rng.integers(1, 3, ROW_COUNT),
            "firm": index % 30,
            "day": index // 3,
            "region": index // 40,
            "kind": np.where(index < 5, 8, index % 8),
        }
    )


def build_design(rows, *columns, effect=None):
    constants = rows[effect].to_dummies().to_numpy() if effect else np.ones((len(rows), 1))
    return np.hstack([constants, rows[list(columns)].to_numpy()]).astype(float)


def assert_terms_follow_df(terms, expected_df, rtol=1e-6):
    assert (expected_df < 19).any()
    np.testing.assert_allclose(terms["df"].fill_null(np.inf), expected_df, rtol=rtol)
    np.testing.assert_allclose(terms["p"], 2 * stats.t.sf(terms["t"].abs(), expected_df), rtol=10 * rtol)
    margin = stats.t.ppf(0.975, expected_df) * terms["se"].to_numpy()
    np.testing.assert_allclose(terms["ci_high"] - terms["estimate"], margin, rtol=10 * rtol)


@pytest.mark.parametrize("se", ["hc0", "hc1", "hc2", "hc3"])
@pytest.mark.parametrize(("weights", "effect"), [(None, None), ("w", "region")])
def test_robust_df_match_row_leverages(rows, se, weights, effect):
    effect = effect if se in ("hc0", "hc1") else None
    terms = groupfit.fit(rows, y="y", x=["x", "u", "treated"], se=se, weights=weights, absorb=effect or []).terms
    design = build_design(rows, "x", "u", "treated", effect=effect)
    expected = compute_expected_df(design, ROW_COUNT - design.shape[1], weights=rows["w"] if weights else 1.0)
    assert_terms_follow_df(terms, expected[-len(terms) :])


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_counts_have_the_df_of_repeated_rows(rows, family):
    repeated = rows[np.arange(ROW_COUNT).repeat(rows["copies"])]
    options = {"y": "y", "x": ["x", "u"], "se": "hc1", "family": family}
    expected = groupfit.fit(repeated, **options).terms["df"].fill_null(np.inf).to_numpy()
    assert_terms_follow_df(groupfit.fit(rows, counts="copies", **options).terms, expected)


@pytest.mark.parametrize(("columns", "rtol"), [([], 1e-6), (["x"], 0.02)])
def test_robust_df_of_a_wide_category(rows, columns, rtol):
    terms = groupfit.fit(rows, y="y", x=[*columns, "C(kind)"], se="hc1", weights="w").terms
    design = np.hstack([build_design(rows, "u", *columns)[:, [0, *[2] * len(columns)]], np.eye(9)[rows["kind"], 1:]])
    assert_terms_follow_df(terms, compute_expected_df(design, ROW_COUNT - len(terms), weights=rows["w"]), rtol)


@pytest.mark.parametrize("cluster_by", [["firm"], ["firm", "day"]])
def test_clustered_df_match_cluster_leverages(rows, cluster_by):
    terms = groupfit.fit(rows, formula="y ~ x + treated | region", cluster_by=cluster_by, weights="w").terms
    design = build_design(rows, "x", "treated", effect="region")
    expected = np.min([compute_expected_df(design, 29, rows[name], rows["w"]) for name in cluster_by], axis=0)
    assert_terms_follow_df(terms, expected[-2:])


def test_newey_west_df_without_lags_match_time_leverages(rows):
    terms = groupfit.fit(rows, y="y", x="x", se="newey-west", time="day", lags=0).terms
    assert_terms_follow_df(terms, compute_expected_df(build_design(rows, "x"), 39, rows["day"]))


def test_newey_west_df_discount_consecutive_times(rows):
    fits = groupfit.fit(rows, y="y", x="(day < 6)::int", se="newey-west", time="day", lags=2).fits
    days = np.arange(40)
    leverages = np.square((days < 6) - 0.15) / (6 * 0.85)
    bartlett_weights = np.maximum(1 - np.abs(days - days[:, None]) / 3, 0)
    assert fits["slope_df"].item() == pytest.approx(1 / (leverages @ bartlett_weights @ leverages) - 1)


def test_one_treated_cluster_of_three_has_one_df(rows):
    fits = groupfit.fit(rows, y="y", x="(region = 0)::int", cluster_by="region").fits
    assert fits["slope_df"].item() == pytest.approx(1)


def test_poisson_dummy_on_one_row_has_no_error_though_its_two_cells_fit_exactly(rows):
    assert groupfit.fit(rows, y="y", x="holiday", family="poisson").fits["status"].item() == "no_inference"


@pytest.mark.parametrize("options", [{"se": "hc1"}, {"cluster_by": "firm"}])
def test_instrumented_df_use_the_projected_regressor(rows, options):
    terms = groupfit.fit(rows, formula="y ~ 1 | x ~ z + treated", **options).terms
    instruments = build_design(rows, "z", "treated")
    projected = instruments @ np.linalg.lstsq(instruments, build_design(rows, "x"))[0]
    arguments = (ROW_COUNT - 2,) if "se" in options else (29, rows["firm"])
    assert_terms_follow_df(terms, compute_expected_df(projected, *arguments))


@pytest.mark.parametrize(("family", "y"), [("poisson", "y"), ("binomial", "success")])
def test_glm_df_use_the_working_weights(rows, family, y):
    terms = groupfit.fit(rows, y=y, x=["x", "treated"], family=family, se="hc1").terms
    design = build_design(rows, "x", "treated")
    odds = np.exp(design @ terms["estimate"].to_numpy())
    weights = odds if family == "poisson" else odds / (1 + odds) ** 2
    assert_terms_follow_df(terms, compute_expected_df(design, np.inf, weights=weights))


@pytest.mark.parametrize(("options", "nominal_df"), [({"se": "hc1"}, 117), ({"cluster_by": "firm"}, 29)])
def test_hypotheses_follow_their_least_df(rows, options, nominal_df):
    hypotheses = ["single: x + treated = 0", "joint: x = 0, treated = 0"]
    result = groupfit.fit(rows, y="y", x=["x", "treated"], test=hypotheses, **options)
    units, contrasts = rows["firm"] if "cluster_by" in options else None, [[0, 1, 1], [0, 1, 0], [0, 0, 1]]
    df = compute_expected_df(build_design(rows, "x", "treated"), nominal_df, units, contrasts=contrasts)
    single, joint = (result.tests.filter(test=name).row(0, named=True) for name in ("single", "joint"))
    assert single["p"] == pytest.approx(stats.f.sf(single["f"], 1, df[0]))
    assert single["ci_high"] - single["estimate"] == pytest.approx(stats.t.ppf(0.975, df[0]) * single["se"])
    f_values = [joint["f"], result.fits["f_statistic"].item()]
    np.testing.assert_allclose([joint["p"], result.fits["f_p"].item()], stats.f.sf(f_values, 2, df[1:].min()))
    factor = 1
    if units is not None:  # Hotelling's, from each firm's leverages of x̃ and then of the rest of `treated`
        basis = np.linalg.qr(build_design(rows, "treated", "x"))[0][:, :0:-1]
        leverages = units.to_dummies().to_numpy().T @ np.square(basis)
        count = 6 / (np.square(leverages.sum(axis=1)).sum() + np.square(leverages).sum())
        factor = (count - 2) / (count - 1)
    assert f_values[0] == pytest.approx(factor * f_values[1])


@pytest.mark.parametrize(
    "options", [{"se": "hc1"}, {"cluster_by": "firm"}, {"family": "poisson"}, {"se": "newey-west", "time": "day"}]
)
@pytest.mark.parametrize("dependent_terms", [[], ["2 * u"]])
def test_term_on_one_unit_has_no_error(rows, options, dependent_terms):
    x = ["u", "holiday", *dependent_terms]
    result = groupfit.fit(rows, y="y", x=x, test=["a: holiday = 0"], **options)
    assert result.fits["status", "f_p"].row(0) == ("no_inference", None)
    assert result.fits["dropped_terms"].is_null().item() == (not dependent_terms)
    holiday = result.terms.filter(term="holiday")
    assert holiday["estimate"].item() and set(holiday["se", "p", "ci_low", "df"].row(0)) == {None}
    assert result.tests["se", "p"].row(0) == (None, None)
    assert result.terms.filter(term="u")["p"].item() > 0
    assert ("u" in result.pooled["term"]) == (not dependent_terms)


def test_balanced_design_keeps_its_nominal_df(rows):
    fits = groupfit.fit(rows, y="y", x="firm % 2", cluster_by="firm % 10").fits
    assert fits["slope_df", "intercept_df"].row(0) == (9, 9)


def test_mean_of_two_rows_has_one_df(rows):
    terms = groupfit.fit(rows.with_row_index(), y="y", x="(index >= 2)::int", se="hc1").terms
    assert terms["df"][0] == pytest.approx(1)


def test_confidence_band_follows_the_df_of_each_point(rows):
    result = groupfit.fit(rows, y="y", x=["x", "treated"], cluster_by="firm")
    design, predicted = build_design(rows, "x", "treated"), groupfit.predict(result, rows)
    scores = (np.linalg.pinv(design) * predicted["residual"].to_numpy()) @ rows["firm"].to_dummies().to_numpy()
    se = np.linalg.norm(design @ scores, axis=1) * np.sqrt(30 / 29 * 119 / 117)
    df = compute_expected_df(design, 29, rows["firm"], contrasts=design)
    assert df.min() < 4 and df.max() == 29
    np.testing.assert_allclose(predicted["mean_high"] - predicted["predicted"], stats.t.ppf(0.975, df) * se)


@pytest.mark.parametrize("x", [["holiday"], ["holiday", "C(firm % 6)"]])
def test_only_the_row_that_determines_a_term_lacks_a_band(rows, x):
    predicted = groupfit.predict(groupfit.fit(rows, y="y", x=x, family="poisson"), rows)
    assert predicted["mean_low"].is_null().arg_true().to_list() == [7]


def test_tests_and_pooling_hold_their_rates_with_three_treated_clusters():
    rng, group_count, cluster_count = np.random.default_rng(1), 3000, 30
    group, cluster = np.divmod(np.arange(group_count * cluster_count), cluster_count)
    data = pl.DataFrame({"g": group, "c": cluster, "x": 1.0 * (cluster < 3), "y": rng.normal(size=len(group))})
    result = groupfit.fit(data, x="x", y="y", by="g", cluster_by="c")
    assert 0.02 < (result.fits["slope_p"] < 0.05).mean() < 0.07
    true_se = np.sqrt((1 / 3 + 1 / 27) / group_count)
    assert result.pooled.filter(term="x")["se"].item() == pytest.approx(true_se, rel=0.15)


@pytest.mark.parametrize("confidence", [0.5, 0.95, 0.999999])
def test_interpolated_critical_values_match_scipy(confidence):
    df = np.linspace(1, 19, 500)
    np.testing.assert_allclose(interpolate_critical_value(df, confidence), stats.t.isf((1 - confidence) / 2, df), 1e-11)
