"""The size and power of tests in some of the designs of benchmarks/calibration.py, with fewer draws."""

import numpy as np
import pytest
from scipy import stats

import groupfit
from calibration_designs import DESIGNS, MAX_SIZE, compute_p_values, compute_rejection_rate, simulate_draws

DRAW_COUNT = 1500


@pytest.mark.parametrize(
    ("name", "min_power"),
    [
        ("20 treated clusters of 40", 0.6),
        ("2 treated clusters of 25", 0.25),
        ("4 treated clusters of 40", 0.3),
        ("Event study, joint test of 4, 6 treated of 40", 0.3),
        ("Instrument in 4 clusters of 30", 0.5),
        ("Poisson, a holiday on 3 days of 120", 0.7),
        ("Window of 6 periods, 4 treated clusters of 40", 0.3),
        ("Half-life of 8 periods, an effect of 10 units", 0.7),
        ("A lag in 40 clusters with gaps", 0.7),
        ("Poisson, 12 rows", 0.5),
        ("Logistic, survey weights", 0.6),
        ("Logistic, shares without trials", 0.6),
    ],
)
def test_size_is_at_most_7_percent_and_effects_are_detected(name, min_power):
    null_p_values = compute_p_values(name, simulate_draws(name, DRAW_COUNT, has_effect=False))
    assert null_p_values.null_count() < 0.05 * DRAW_COUNT
    assert compute_rejection_rate(null_p_values) <= MAX_SIZE
    assert compute_rejection_rate(compute_p_values(name, simulate_draws(name, 200, has_effect=True))) >= min_power


@pytest.mark.parametrize(
    "name",
    ["1 treated cluster of 25", "Poisson, a holiday on 1 day of 120", "Logistic, an effect of 2 rows per level"],
)
def test_design_without_a_valid_test_has_no_p_value(name):
    assert compute_p_values(name, simulate_draws(name, 20, has_effect=False)).null_count() == 20


def test_joint_test_on_few_clusters_uses_hotellings_distribution():
    name = "Event study, joint test of 4, 6 treated of 40"
    draws, options = simulate_draws(name, 5, has_effect=True), DESIGNS[name].options
    tests = groupfit.fit(draws, by="draw", **options).tests
    # Each unit has the same share of every constraint: its squared deviation from the mean of `treated`.
    squares = np.square((np.arange(40) < 6) - 6 / 40)
    count = squares.sum() ** 2 / np.square(squares).sum()
    np.testing.assert_allclose(tests["p"], stats.f.sf(tests["f"], 4, count - 4))
    # Three treated units can't estimate the covariance of four terms.
    assert groupfit.fit(draws.filter(draws["unit"] >= 3), by="draw", **options).tests["p"].null_count() == 5
