"""Inverse prediction in a GLM, `extrapolated`, and what the command prints."""

import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from scipy.special import expit

import groupfit


@pytest.fixture
def doses():
    rng, x = np.random.default_rng(0), np.tile(np.arange(1.0, 9), 6)
    return pl.DataFrame({"x": x, "y": rng.binomial(20, expit(x - 4)) / 20, "trials": 20, "batch": np.arange(48) // 4})


@pytest.mark.parametrize(
    "options",
    [
        {"family": "binomial", "counts": "trials"},
        {"family": "binomial", "weights": "trials", "cluster_by": "batch"},
        {"family": "binomial", "counts": "trials", "absorb": "batch"},
        {"family": "poisson", "offset": "ln(trials / 10)"},
        {"family": "poisson", "no_intercept": True},
    ],
)
def test_glm_bounds_are_where_the_band_meets_the_target(doses, options):
    result, target = groupfit.fit(doses, x="x", y="y", **options), pl.DataFrame({"y": 0.6, "trials": 20, "batch": 1})
    inverse = groupfit.predict(result, target, inverse=True)
    xs = inverse.select("x_estimate", "x_low", "x_high").row(0)
    band = groupfit.predict(result, pl.DataFrame({"x": xs, "trials": 20, "batch": 1}))
    assert xs[1] < xs[0] < xs[2]
    assert band["predicted"][0] == pytest.approx(0.6, rel=1e-10)
    bounds = sorted(band[1:].select("mean_low", "mean_high").to_numpy().ravel())
    assert bounds[1:3] == pytest.approx([0.6, 0.6], rel=1e-9)


def test_glm_inverse_marks_missing_unreachable_and_distant_targets(doses):
    result = groupfit.fit(doses, x="x", y="y", family="binomial", counts="trials")
    inverse = groupfit.predict(result, pl.DataFrame({"y": [0.5, None, 1, 1e-9]}), inverse=True)
    assert inverse["fit_status"].to_list() == ["ok", "missing_y", "not_estimable", "ok"]
    assert inverse["extrapolated"].to_list() == [False, None, None, True]
    assert not groupfit.predict(result, doses)["extrapolated"].any()


def test_extrapolated_is_five_times_the_mean_leverage(doses):
    result = groupfit.fit(doses, x="x", y="y")
    scored = groupfit.predict(result, pl.DataFrame({"x": [*np.arange(-9.0, 20), None]}))
    assert scored["extrapolated"].to_list() == (scored["leverage"] > 5 * 2 / 48).to_list()
    assert scored["fit_status"][-1] == "missing_x"
    inverse = groupfit.predict(result, scored.select(y="predicted"), inverse=True)
    assert inverse["extrapolated"].to_list() == scored["extrapolated"].to_list()


@pytest.mark.parametrize("options", [{"weights": "w"}, {"half_life": 2, "time": "batch"}])
def test_extrapolated_does_not_depend_on_the_scale_of_the_weights(doses, options):
    result = groupfit.fit(doses.with_columns(w=1e6), x="x", y="y", **options)
    scored = groupfit.predict(result, pl.DataFrame({"x": [1, 8, 30], "batch": 12}))
    assert scored["extrapolated"].to_list() == [False, False, True]


def test_command_prints_counts_reasons_and_the_log_scale(doses):
    groupfit.fit(doses, x="x", y="ln(1 + y)", by="batch", out="out")
    pl.DataFrame({"x": [1, 2, None, 3], "batch": [0, 0, 0, 99]}).write_csv("new.csv")
    command = [sys.executable, "-m", "groupfit", "predict", "out", "new.csv", "--out", "scored.csv"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert [line.split(":")[0] for line in lines] == [
        "Scored 2 of 4 rows.",
        "1 row not scored, unknown_group",
        "1 row not scored, missing_x",
        "predicted is a logarithm",
        "Wrote scored.csv.",
    ]
