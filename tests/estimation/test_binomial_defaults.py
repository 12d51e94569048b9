"""The default standard errors of a binomial fit, which depend on the data, and the status `short_panel`."""

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm

import groupfit
from groupfit.execution import fitting
from oracle import assert_same_fits, write_data_file

MODEL = {"x": "x", "family": "binomial"}


@pytest.fixture(scope="module")
def rows():
    """Rows with few distinct x, so that each cell has rows of several weights."""
    rng = np.random.default_rng(0)
    x, trials = rng.integers(0, 4, 240), rng.integers(1, 900, 240)
    successes = rng.binomial(trials, rng.beta(3 + x, 5))
    columns = {"g": np.arange(240) // 80, "x": x, "trials": trials, "successes": successes, "share": successes / trials}
    return pl.DataFrame(columns | {"yes": rng.integers(0, 2, 240), "w": rng.lognormal(7, 0.5, 240)})


def compute_reference_se(rows, y, weights, se):
    """Return the slope's standard error from statsmodels' fitted means and the sandwich formula on the rows."""
    y, w = (rows.with_columns(value=pl.sql_expr(term))["value"].to_numpy() * 1.0 for term in (y, weights or "1"))
    design = sm.add_constant(rows["x"].to_numpy())
    mean = sm.GLM(y, design, sm.families.Binomial(), var_weights=w).fit(tol=1e-13).mu
    bread, scores = np.linalg.inv(design.T * (w * mean * (1 - mean)) @ design), design.T * (w * (y - mean))
    covariance = bread if se == "classical" else bread @ scores @ scores.T @ bread * len(y) / (len(y) - 2)
    return np.sqrt(covariance[1, 1])


@pytest.mark.parametrize(
    ("y", "weights", "se"),
    [
        ("yes", None, "classical"),
        ("share", "trials", "classical"),
        ("round(share, 6)", "trials", "classical"),
        ("yes", "trials", "classical"),
        ("share", None, "hc1"),
        ("share / 1e7", None, "hc1"),
        ("share / 1e7", "1", "hc1"),
        ("share", "trials + 1", "hc1"),
        ("share", "w", "hc1"),
        ("yes", "w", "hc1"),
        ("yes", "w / 1e12", "hc1"),
    ],
)
def test_default_errors_are_robust_only_for_fractional_tallies(rows, y, weights, se):
    result = groupfit.fit(rows, y=y, weights=weights, **MODEL)
    assert (result.summary["model"]["se"], result.summary["has_adaptive_se"]) == (se, True)
    assert f"Errors  {se}" in repr(result)
    assert result.fits["slope_se"].item() == pytest.approx(compute_reference_se(rows, y, weights, se), rel=1e-6)


def test_float32_shares_and_cbind_keep_classical_errors(rows):
    narrow = groupfit.fit(rows.cast({"share": pl.Float32}), y="share", weights="trials", **MODEL)
    paired = groupfit.fit(rows, formula="cbind(successes, trials - successes) ~ x", family="binomial")
    expected = compute_reference_se(rows, "share", "trials", "classical")
    assert [result.fits["slope_se"].item() for result in (narrow, paired)] == pytest.approx([expected] * 2, rel=1e-6)
    assert "survey weights" in repr(narrow)
    assert "survey weights" not in repr(paired)


@pytest.mark.parametrize("weights", ["w", "pow(w / 1000, 4)"])  # the second leaves few effective rows
@pytest.mark.parametrize("options", [{"y": "yes"}, {"y": "share", "counts": "trials"}, {"y": "share", "absorb": "g"}])
def test_default_equals_explicit_hc1_without_a_cell_per_weight(rows, options, weights):
    default, explicit = (groupfit.fit(rows, weights=weights, se=se, **MODEL, **options) for se in (None, "hc1"))
    assert_same_fits(default.fits, explicit.fits)
    assert len(default.stats) <= 12
    actual, expected = (groupfit.predict(result, rows)["mean_low"].to_numpy() for result in (default, explicit))
    np.testing.assert_allclose(actual, expected, rtol=1e-8)


def test_explicit_classical_errors_are_kept(rows):
    result = groupfit.fit(rows, y="share", se="classical", **MODEL)
    assert result.fits["slope_se"].item() == pytest.approx(compute_reference_se(rows, "share", None, "classical"))


def test_unusable_rows_do_not_choose_the_errors(rows):
    rows = pl.concat([rows, rows[:1].with_columns(x=pl.lit(None, pl.Int64), share=0.123456789)])
    assert groupfit.fit(rows, y="share", weights="trials", **MODEL).summary["model"]["se"] == "classical"


def test_fractional_row_in_the_last_batch_changes_every_group(rows, monkeypatch):
    rows = rows.with_columns(w=pl.when(g=2).then("w").otherwise("trials"))
    fit_groups = fitting.GroupFitter.fit_groups

    def fit_small_batches(fitter, stats, source):
        fit_groups(fitter, (batch[start : start + 3] for batch in stats for start in range(0, len(batch), 3)), source)

    monkeypatch.setattr(fitting.GroupFitter, "fit_groups", fit_small_batches)
    expected = [compute_reference_se(group, "share", "w", "hc1") for group in rows.partition_by("g")]
    assert groupfit.fit(rows, y="share", weights="w", by="g", **MODEL).fits["slope_se"].to_list() == pytest.approx(
        expected
    )


def test_refresh_and_rollup_choose_as_a_full_run(rows, tmp_path):
    whole, fractional = rows[:120].with_columns(w=pl.col("trials") * 1.0), rows[120:]
    model = MODEL | {"y": "share", "weights": "w", "by": "g"}
    write_data_file(whole, "in/a.parquet")
    first = groupfit.fit("in", out="out", **model)
    assert first.summary["model"]["se"] == "classical"
    first_fits = first.fits

    write_data_file(fractional, "in/b.parquet")
    refreshed, full = groupfit.fit("in", out="out", **model), groupfit.fit("in", **model)
    assert (refreshed.summary["files_reused"], refreshed.summary["model"]["se"]) == (1, "hc1")
    assert_same_fits(refreshed.fits, full.fits)
    for part, name in ((whole, "whole"), (fractional, "fractional")):
        groupfit.fit(part, out=name, **model)
    assert_same_fits(groupfit.rollup(["whole", "fractional"], by="g").fits, full.fits)

    (tmp_path / "in/b.parquet").unlink()
    assert_same_fits(groupfit.fit("in", out="out", **model).fits, first_fits)
    assert groupfit.fit("in", out="out", se="classical", **model).summary["has_adaptive_se"] is False


def make_binary_panel(period_count):
    """Return 40 people, who all have both outcomes, so that none is separated."""
    person, period = np.divmod(np.arange(40 * period_count), period_count)
    rng = np.random.default_rng(1)
    columns = {"x": rng.normal(size=len(person)), "y": period % 2, "w": rng.uniform(500, 900, len(person))}
    return pl.DataFrame({"person": person} | columns)


@pytest.mark.parametrize(
    ("period_count", "options", "status"),
    [
        (7, {}, "short_panel"),
        (8, {}, "ok"),
        (7, {"cluster_by": "person"}, "short_panel"),
        (7, {"weights": "w"}, "short_panel"),
        (7, {"weights": "w", "cluster_by": "person"}, "short_panel"),
        (8, {"weights": "w / 1e6"}, "ok"),
        (2, {"counts": "4"}, "ok"),
        (2, {"counts": "3"}, "short_panel"),
        (2, {"y": "(1 + y) / 4", "weights": "4"}, "ok"),
        (2, {"y": "(1 + y) / 4", "weights": "w"}, "ok"),
        (2, {"family": "gaussian"}, "ok"),
        (2, {"family": "poisson"}, "ok"),
    ],
)
def test_short_panel_counts_trials_per_level(period_count, options, status):
    fits = groupfit.fit(make_binary_panel(period_count), **MODEL | {"y": "y", "absorb": "person"} | options).fits
    assert (fits["status"].item(), fits["slope"].item() is None) == (status, status == "short_panel")


def test_short_panel_has_no_predictions_and_names_the_remedy():
    rows = make_binary_panel(2)
    result = groupfit.fit(rows, y="y", absorb="person", **MODEL)
    assert "linear model" in repr(result)
    assert "gaussian" in repr(result)
    assert groupfit.predict(result, rows)["predicted", "fit_status"].unique().rows() == [(None, "short_panel")]


def test_separated_singletons_do_not_make_a_panel_short():
    rows = make_binary_panel(8)
    singletons = rows.with_columns(person=pl.int_range(100, 100 + len(rows)))
    fits = groupfit.fit(pl.concat([rows, singletons]), y="y", absorb="person", **MODEL).fits
    assert fits["status", "n"].row(0) == ("ok", len(rows))
