import numpy as np
import polars as pl
import pytest
from scipy import stats
from statsmodels.stats.meta_analysis import combine_effects

import groupfit
from oracle import make_regression_data, write_data_file

MODEL = {"x": "x", "y": "y", "by": "g"}


def simulate_slopes(seed, sizes, spread=0.25):
    """Return heteroskedastic groups with slopes around 1, their true slopes, and their sampling variances."""
    rng = np.random.default_rng(seed)
    true_slopes, noise, g = (
        rng.normal(1, spread, len(sizes)),
        np.exp(rng.normal(0, 0.5, len(sizes))),
        np.arange(len(sizes)).repeat(sizes),
    )
    x = rng.normal(size=len(g))
    data = pl.DataFrame(
        {"g": g, "x": x, "z": rng.normal(size=len(g)), "y": true_slopes[g] * x + noise[g] * rng.normal(size=len(g))}
    )
    return (
        data,
        true_slopes,
        noise**2 / data.group_by("g").agg(pl.col("x").var() * (pl.len() - 1)).sort("g")["x"].to_numpy(),
    )


@pytest.mark.parametrize("seed", range(4))
def test_shrunk_slopes_have_near_oracle_mean_squared_error(seed):
    sizes = (
        np.exp(np.random.default_rng(seed).uniform(np.log(3), np.log(200 if seed % 2 else 30), 1500))
        .round()
        .astype(int)
    )
    data, true_slopes, variance = simulate_slopes(seed, sizes)
    result = groupfit.fit(data, **MODEL)
    adjusted = result.adjusted.filter(term="x")
    oracle = 1 + (adjusted["estimate"].to_numpy() - 1) * 0.0625 / (0.0625 + variance)
    assert np.mean((adjusted["shrunk"].to_numpy() - true_slopes) ** 2) < 1.15 * np.mean((oracle - true_slopes) ** 2)
    assert result.pooled.filter(term="x")["tau"][0] == pytest.approx(0.25, rel=0.2)


@pytest.mark.parametrize("options", [{}, {"x": ["x", "z"], "y": ["y", "z * x"]}, {"se": "hc1"}], ids=str)
def test_pooling_of_large_groups_matches_dersimonian_laird(options):
    result = groupfit.fit(simulate_slopes(0, [4000] * 30, 0.02)[0], **MODEL | options)
    filters = {"term": "x"} | ({"response": "y"} if "y" in options else {})
    terms, pooled = result.adjusted.filter(**filters), result.pooled.filter(**filters).row(0, named=True)
    expected = combine_effects(terms["estimate"].to_numpy(), terms["se"].to_numpy() ** 2, method_re="dl")
    actual = [pooled[name] for name in ("groups", "estimate", "se", "tau", "i2", "ci_high")]
    assert actual == pytest.approx(
        [30, expected.mean_effect_re, expected.sd_eff_w_re, expected.tau2**0.5, expected.i2, expected.conf_int()[1][1]],
        rel=5e-3,
    )
    assert np.log(pooled["heterogeneity_p"]) == pytest.approx(np.log(expected.test_homogeneity().pvalue), rel=0.02)
    weight = expected.tau2 / (expected.tau2 + terms["se"] ** 2)
    np.testing.assert_allclose(
        terms["shrunk"], expected.mean_effect_re + weight * (terms["estimate"] - expected.mean_effect_re), rtol=1e-4
    )


@pytest.mark.parametrize("options", [{}, {"x": ["x", "z"], "y": ["y", "w"]}, {"time": "t", "window": "all"}], ids=str)
def test_q_values_match_scipy(options):
    data = make_regression_data(1, rows=400, groups=40).with_columns(t=pl.int_range(pl.len()) % 3).rename({"g": "q"})
    data = pl.concat([data, data.filter(q=3).with_columns(q=pl.lit(None, pl.Int64))])  # a tie, under a NULL key
    result = groupfit.fit(data, **MODEL | {"by": "q"} | options)
    adjusted = result.adjusted
    assert adjusted.rename({"q": "rate", "q_key": "q"}).select(result.terms.columns).equals(result.terms)
    for rows in adjusted.drop_nulls("p").partition_by(pl.selectors.matches("^(term|response|window_end)$")):
        np.testing.assert_allclose(rows["q"], stats.false_discovery_control(rows["p"]), rtol=1e-12)


def test_views_handle_a_single_group_exact_fits_and_format_1(root):
    data = pl.DataFrame({"g": [1, 1, 1, 2, 2, 2, 3], "x": [1, 2, 3, 1, 2, 3, 1], "y": [2, 4, 6, 1, 3, 4, 0]})
    result = groupfit.fit(data, **MODEL)
    assert result.adjusted.filter(term="x")["shrunk"].to_list() == [pytest.approx(2), pytest.approx(1.5), None]
    assert result.pooled.filter(term="x").select("groups", "estimate", "tau").row(0) == (1, pytest.approx(1.5), None)
    format_1_result = groupfit.load(root / "tests/storage/format_1")
    assert (
        len(format_1_result.pooled),
        len(format_1_result.adjusted),
        len(format_1_result.changes),
        format_1_result.runs["groups_ok"].to_list(),
    ) == (2, 4, 4, [2])


def test_t_p_function_matches_scipy():
    result = groupfit.fit(make_regression_data(0), **MODEL)
    rows = groupfit.query(
        result, "SELECT (slope - 2) / slope_se AS t, df_resid, t_p(t, df_resid) AS p, t_p(NULL, 1) AS none FROM fits"
    )
    np.testing.assert_allclose(rows["p"], 2 * stats.t.sf(rows["t"].abs(), rows["df_resid"]))
    assert rows["none"].null_count() == 5


def write_daily_file(day, data):
    write_data_file(data, f"d/{day}.csv")


@pytest.mark.parametrize("options", [{}, {"se": "hc1"}, {"x": ["x", "z"]}], ids=str)
def test_reruns_without_new_input_preserve_runs_and_changes(options):
    def run_fit(**overrides):
        return groupfit.fit("d", out="out", keep_runs=2, **MODEL | options | overrides)

    write_daily_file(0, make_regression_data(0))
    first = run_fit()
    assert (first.summary["since_last_run"], first.changes["change"].null_count()) == (None, len(first.terms))
    write_daily_file(
        1,
        make_regression_data(1, rows=50).with_columns(
            g=pl.when(g=0).then(pl.lit("new")).otherwise(pl.col("g").cast(str))
        ),
    )
    assert run_fit().summary["since_last_run"] == {"files": 1, "rows_used": 50, "rows_dropped": 0, "groups": 1}
    for full in (False, True, False):
        result = run_fit(full=full)
    assert result.runs.select("age", "rows_used", "groups", "files").rows() == [(0, 350, 6, 2), (1, 300, 5, 1)]
    changes = result.changes.filter(term="x")
    assert changes["g"].to_list() == [*"01234", "new"]
    assert changes["previous_estimate"].to_list() == [*first.terms.filter(term="x")["estimate"], None]
    assert changes["change"].to_list() == (changes["estimate"] - changes["previous_estimate"]).to_list()
    assert groupfit.query(f"out/{result.summary['earlier_runs'][0]}", "FROM fits").equals(first.fits)
