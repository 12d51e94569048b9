"""The ratios in `terms`, and the table `covariance`."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from polars.testing import assert_frame_equal

import groupfit

RATIOS = ["ratio", "ratio_low", "ratio_high"]


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    x, z, g = rng.normal(size=600), rng.normal(size=600), np.arange(600) % 3
    level = np.where(g == 0, rng.integers(2, size=600), rng.integers(4, size=600))
    y = rng.poisson(np.exp(0.4 * x))
    return pl.DataFrame({"x": x, "z": z, "g": g, "level": level, "y": y, "won": y > 0, "store": np.arange(600) % 40})


def assert_ratios_are_exponentials(terms):
    expected = np.exp(terms.select("estimate", "ci_low", "ci_high").to_numpy())
    np.testing.assert_allclose(terms.select(RATIOS).to_numpy(), expected, rtol=1e-14)


@pytest.mark.parametrize("x", [["x"], ["x", "C(level)"]])
@pytest.mark.parametrize(("family", "y"), [("poisson", "y"), ("binomial", "won")])
def test_ratios_are_in_terms_and_adjusted(data, family, y, x):
    result = groupfit.fit(data, x=x, y=y, by="g", family=family, out="out")
    for terms in (result.terms, result.adjusted, groupfit.query("out", "FROM terms")):
        assert_ratios_are_exponentials(terms)


def test_ratio_is_a_reserved_name_only_with_a_log_or_logit_link(data):
    options = {"x": ["x", "z"], "y": "y", "by": "ratio"}
    linear = groupfit.fit(data.rename({"g": "ratio"}), **options).terms
    assert linear.columns[0] == "ratio"
    assert "ratio_low" not in linear.columns
    assert groupfit.fit(data.rename({"g": "ratio"}), family="poisson", **options).terms.columns[0] == "ratio_key"


@pytest.mark.parametrize("x", [["x / 1e4"], ["x / 1e4", "z"]])
def test_ratio_that_overflows_is_null(data, x):
    assert groupfit.fit(data, x=x, y="y", family="poisson").terms["ratio"][1] is None


def test_stored_results_of_earlier_formats_have_ratios():
    paths = [path.parent for path in (Path(__file__).parents[1] / "storage").glob("format_*/**/run.json")]
    results = [groupfit.load(path) for path in paths if "_groupfit" not in path.parts]
    glms = [result for result in results if result.summary["model"].get("family", "gaussian") != "gaussian"]
    assert glms
    for result in glms:
        for terms in (result.terms, result.adjusted, groupfit.query(result.out, "FROM terms")):
            assert_ratios_are_exponentials(terms)


@pytest.mark.parametrize(
    ("options", "cov_type"), [({}, "nonrobust"), ({"se": "hc3"}, "HC3"), ({"cluster_by": "store"}, "cluster")]
)
def test_covariance_matches_statsmodels_in_groups_with_different_levels(data, options, cov_type):
    result = groupfit.fit(data, x=["C(level)", "x"], y="y", by="g", covariance=True, **options)
    for (g,), rows in data.group_by("g"):
        levels = range(1, rows["level"].max() + 1)
        design = np.column_stack([np.ones(len(rows)), *(rows["level"] == level for level in levels), rows["x"]])
        cov_kwds = {"groups": rows["store"].to_numpy()} if cov_type == "cluster" else None
        expected = sm.OLS(rows["y"].to_numpy(), design).fit(cov_type=cov_type, cov_kwds=cov_kwds).cov_params()
        actual, names = result.covariance.filter(g=g), ["intercept", *(f"level={level}" for level in levels), "x"]
        assert actual.select("term", "other_term").rows() == [(a, b) for a in names for b in names]
        np.testing.assert_allclose(actual["covariance"], expected.ravel(), rtol=1e-8)


def test_covariance_of_a_dropped_term_is_null(data):
    covariance = groupfit.fit(data, x=["x", "2 * x"], y="y", covariance=True).covariance
    assert covariance["covariance"].is_null().to_list() == [False, False, True] * 2 + [True] * 3


def test_covariance_is_refreshed_rolled_up_and_queried_in_a_job(data):
    data.write_parquet("rows.parquet")
    options = {"x": "x", "y": "y", "family": "poisson"}
    with pytest.raises(groupfit.UsageError, match="covariance=True"):
        _ = groupfit.fit("rows.parquet", by="g", out="out", **options).covariance
    assert groupfit.fit("rows.parquet", by="g", out="out", covariance=True, **options).summary["files_read"] == 0
    assert len(pl.read_parquet("out/covariance.parquet")) == 12
    expected = groupfit.fit(data, covariance=True, **options).covariance.drop("run_id")
    assert_frame_equal(groupfit.rollup("out").covariance.drop("run_id"), expected)
    groupfit.fit("rows.parquet", by="g", out="out", **options)
    assert not Path("out/covariance.parquet").exists()

    job = '[fits.a]\nsource = "rows.parquet"\nx = "x"\ny = "y"\nfamily = "poisson"\ncovariance = true\n'
    Path("job.toml").write_text(f'out = "job"\n{job}')
    groupfit.run("job.toml")
    assert_frame_equal(groupfit.query("job", "SELECT * EXCLUDE (fit, run_id) FROM covariance"), expected)
