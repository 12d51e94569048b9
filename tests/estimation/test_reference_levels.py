"""The status `no_reference`, and the untreated rows of i(rel, treated) that have no level."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import groupfit
from oracle import assert_same_fits, write_data_file

EVENT_STUDY = "y ~ i(rel, treated, ref = -1) + x | unit + t"


@pytest.fixture(scope="module")
def arms():
    """Two experiments, of which the second has no control arm."""
    rng = np.random.default_rng(0)
    arm = ["control", "b", "c"] * 10 + ["b", "c"] * 15
    x, y = rng.normal(size=(2, 60))
    return pl.DataFrame({"g": np.arange(60) // 30, "arm": arm, "x": x, "z": rng.normal(size=60), "y": y})


@pytest.fixture(scope="module")
def panel():
    """A panel whose untreated units have no event time, with two rows for each unit and time."""
    rng = np.random.default_rng(1)
    unit, t, _ = np.indices((60, 5, 2)).reshape(3, -1)
    columns = {"unit": unit, "t": t, "treated": unit % 2, "x": rng.normal(size=600), "y": rng.poisson(4, 600)}
    return pl.DataFrame(columns).with_columns(rel=pl.when(treated=1).then(pl.col("t") - 2))


@pytest.mark.parametrize(
    ("formula", "equivalent", "retained_terms"),
    [
        ("y ~ C(arm, ref = 'control') + z", "y ~ C(arm) + z", ["z"]),
        ("y ~ C(arm, ref = 'control') * x + z", "y ~ C(arm) * x + z", ["z"]),
        ("y ~ i(arm, x, ref = 'control') + z", "y ~ i(arm, x) + z", ["intercept", "z"]),
    ],
)
def test_only_estimates_relative_to_a_missing_ref_are_null(arms, formula, equivalent, retained_terms):
    result, expected = groupfit.fit(arms, formula=formula, by="g"), groupfit.fit(arms, formula=equivalent, by="g")
    assert result.fits["status"].to_list() == ["ok", "no_reference"]
    terms, is_retained = result.terms.filter(g=1), pl.col("term").is_in(retained_terms)
    assert terms.filter(~is_retained)["estimate", "se", "p", "relative_to"].unique().rows() == [
        (None, None, None, "arm=control")
    ]
    assert_same_fits(
        terms.filter(is_retained).drop("relative_to"), expected.terms.filter(is_retained, g=1).drop("relative_to")
    )
    actual, expected = (groupfit.predict(fitted, arms.filter(g=1)) for fitted in (result, expected))
    np.testing.assert_allclose(actual["predicted"], expected["predicted"])
    assert set(actual["fit_status"]) == {"no_reference"}


def test_other_terms_of_a_no_reference_fit_are_pooled(arms):
    actual, expected = (
        groupfit.fit(arms, formula=f"y ~ {category} + z", by="g").pooled.filter(term="z")
        for category in ("C(arm, ref = 'control')", "C(arm)")
    )
    assert actual.row(0) == pytest.approx(expected.row(0))


def test_ref_is_not_required_if_every_level_has_a_column(arms):
    fits = groupfit.fit(arms, formula="y ~ 0 + C(arm, ref = 'control')", by="g").fits
    assert fits["status"].to_list() == ["ok", "ok"]


def test_slope_may_be_zero_throughout_the_reference_level(arms):
    doses = arms.filter(g=0).with_columns(x=pl.col("x") * (pl.col("arm") != "control"))
    assert groupfit.fit(doses, formula="y ~ i(arm, x, ref = 'control')").fits["status"].item() == "ok"


def test_format_3_result_predicts_with_its_original_status(arms):
    groupfit.fit(arms, formula="y ~ C(arm, ref = 'control')", by="g", out="out")
    for path in Path("out/_groupfit/runs").glob("*/run.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 3}))
    assert set(groupfit.predict("out", arms)["fit_status"]) == {"ok"}


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
@pytest.mark.parametrize(
    ("formula", "treated"),
    [
        ("y ~ i(t, treated, ref = 1) + x | unit + t", 1),
        ("y ~ i(t, treated, ref = 1) + x | unit + t", 0),
        ("y ~ i(t, treated, ref = 1) + x + treated | t", 1),
        ("y ~ i(coalesce_rel, treated, ref = -1) + x | unit + t", 1),
    ],
)
def test_treated_or_control_units_without_the_reference_period(panel, formula, treated, family):
    rows = panel.remove(t=1, treated=treated).with_columns(coalesce_rel=pl.col("rel").fill_null(-1))
    result = groupfit.fit(rows, formula=formula, family=family)
    assert result.fits["status"].item() == "no_reference"
    assert result.terms.drop_nulls("estimate")["term"].to_list() == ["x"]


def test_treated_units_without_another_period_are_only_collinear(panel):
    result = groupfit.fit(panel.remove(t=4, treated=1), formula="y ~ i(t, treated, ref = 1) | unit + t")
    assert result.fits["status", "dropped_terms"].row(0) == ("collinear", "t=4:treated")
    assert result.terms["estimate"].null_count() == 1


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"se": "hc1"},
        {"formula": "y ~ i(rel, treated) + x", "se": "hc3"},
        {"cluster_by": "unit"},
        {"family": "poisson", "offset": "x / 10"},
        {"holdout": "x > 1"},
        {"formula": "y ~ i(rel, treated) + x"},
        {"formula": "y ~ i(rel, treated) + x", "time": "unit", "window": 40, "every": 20},
        {"formula": "y ~ i(rel, treated) + i(rel, I(treated * x))"},
    ],
    ids=str,
)
def test_untreated_rows_without_a_level_are_controls(panel, options):
    options, filled = {"formula": EVENT_STUDY} | options, panel.with_columns(pl.col("rel").fill_null(0))
    actual, expected = groupfit.fit(panel, **options), groupfit.fit(filled, **options)
    assert actual.summary["rows_dropped"] == 0
    assert_same_fits(actual.fits, expected.fits)
    assert_same_fits(actual.terms, expected.terms)
    for result in (actual, expected):
        predictions = groupfit.predict(result, panel)
        np.testing.assert_allclose(predictions["predicted"], groupfit.predict(expected, filled)["predicted"])


def test_treated_row_without_a_level_is_dropped_and_not_predicted(panel):
    rows = panel.with_columns(rel=pl.when(pl.col("unit") != 1).then("rel"))
    result = groupfit.fit(rows, formula="y ~ i(rel, treated, ref = -1) | t")
    assert result.fits["n_dropped"].item() == 10
    assert groupfit.predict(result, rows).filter(fit_status="unknown_level")["unit"].to_list() == [1] * 10


@pytest.mark.parametrize("terms", ["i(rel, treated) + C(rel)", "i(rel, treated) | rel", "C(rel):treated"])
def test_level_is_required_outside_i(panel, terms):
    assert groupfit.fit(panel, formula=f"y ~ {terms}").fits["n_dropped"].item() == 300


def test_controls_survive_refresh_and_rollup(panel):
    model = {"formula": EVENT_STUDY, "by": "unit < 30"}
    for treated in (1, 0):  # the second file has no value in `rel`
        write_data_file(panel.filter(treated=treated), f"in/{treated}.csv", null_value="NA")
        refreshed = groupfit.fit("in", out="out", **model)
    assert_same_fits(refreshed.terms, groupfit.fit(panel, **model).terms)
    assert_same_fits(groupfit.rollup("out").terms, groupfit.fit(panel, formula=EVENT_STUDY).terms)
