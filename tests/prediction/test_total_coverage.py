"""The coverage of the intervals of --sum-by. Each replication of a simulation is one group, and one total."""

import numpy as np
import polars as pl
import pytest
from scipy.signal import lfilter
from scipy.special import expit

import groupfit

REPLICATIONS = 1000  # the standard error of a coverage of 95% is 0.7 points


class Panel:
    """Arrays by replication, unit and time. The first `fitted_times` are fitted, and the others predicted."""

    def __init__(self, unit_count, fitted_times, new_times):
        self.rng, self.fitted_times = np.random.default_rng(1), fitted_times
        self.shape = (REPLICATIONS, unit_count, fitted_times + new_times)
        self.replication, self.unit, self.time = np.indices(self.shape)
        self.x = self.draw_normal() + 0.5 * (self.time >= fitted_times)

    def draw_normal(self, constant_along=None):
        axes = ("replication", "unit", "time")
        shape = [1 if axis == constant_along else size for axis, size in zip(axes, self.shape, strict=True)]
        return np.broadcast_to(self.rng.normal(size=shape), self.shape)

    def draw_autocorrelated(self, rho, constant_along=None):
        innovations = self.draw_normal(constant_along).copy()
        innovations[..., 0] /= np.sqrt(1 - rho * rho)
        return lfilter([1], [1, -rho], innovations)

    def draw_overdispersed(self, mean, theta):
        return self.rng.poisson(mean * self.rng.gamma(theta, 1 / theta, self.shape))

    def measure_coverage(self, y, mean, sum_by=(), trials=1, **options):
        """Return the fractions of the totals whose intervals contain the expected total and the observed total."""
        columns = {"replication": self.replication, "unit": self.unit, "time": self.time, "x": self.x}
        columns |= {"y": y / trials, "mean": mean * trials, "trials": trials}
        data = pl.DataFrame({name: np.broadcast_to(values, self.shape).ravel() for name, values in columns.items()})
        data = data.with_columns(store=pl.col("unit") + 1000 * (pl.col("time") >= self.fitted_times))
        new, keys = data.filter(pl.col("time") >= self.fitted_times), ["replication", *sum_by]
        result = groupfit.fit(
            data.filter(pl.col("time") < self.fitted_times), x="x", y="y", by="replication", **options
        )
        totals = groupfit.predict(result, new, sum_by=keys).join(new.group_by(keys).agg(pl.sum("mean")), keys)
        covered = totals.select(
            pl.col("mean").is_between("mean_low", "mean_high"),
            pl.col("observed").round(6).is_between("prediction_low", "prediction_high"),
        )
        assert covered.null_count().row(0) == (0, 0)
        return covered.mean().row(0)


def assert_nominal(*coverages):
    assert list(coverages) == pytest.approx([0.95] * len(coverages), abs=0.025)


def test_least_squares_with_an_effect():
    panel = Panel(8, 5, 4)
    mean = panel.x + 3 * panel.draw_normal("time")
    assert_nominal(*panel.measure_coverage(mean + panel.draw_normal(), mean, absorb="unit"))


def test_new_clusters_are_correlated_within():
    panel = Panel(25, 6, 6)
    shocks = np.where(panel.time < 6, panel.draw_normal("time"), panel.draw_normal("time"))
    assert_nominal(*panel.measure_coverage(panel.x + shocks + panel.draw_normal(), panel.x, cluster_by="store"))


@pytest.mark.parametrize("sum_by", [[], ["unit"]])
def test_effect_with_shocks_that_all_units_share(sum_by):
    panel = Panel(6, 30, 10)
    mean = panel.x + 3 * panel.draw_normal("time")
    y = mean + panel.draw_normal("unit") + panel.draw_normal()
    assert_nominal(*panel.measure_coverage(y, mean, sum_by, absorb="unit", cluster_by="time"))


def test_effect_that_is_also_the_cluster():
    panel = Panel(25, 6, 4)
    mean = panel.x + 3 * panel.draw_normal("time")
    assert_nominal(*panel.measure_coverage(mean + panel.draw_normal(), mean, absorb="unit", cluster_by="unit"))


@pytest.mark.parametrize(("rho", "new_times"), [(0, 30), (0.7, 1), (0.7, 200)])
def test_autocorrelated_series(rho, new_times):
    panel = Panel(1, 200, new_times)
    y = panel.x + panel.draw_autocorrelated(rho)
    assert_nominal(panel.measure_coverage(y, panel.x, se="newey-west", time="time")[1])


def test_autocorrelated_panel_with_an_effect():
    panel = Panel(4, 100, 30)
    mean = panel.x + 3 * panel.draw_normal("time")
    y = mean + panel.draw_autocorrelated(0.5) + panel.draw_autocorrelated(0.5, "unit")
    assert_nominal(*panel.measure_coverage(y, mean, absorb="unit", se="newey-west", time="time"))


@pytest.mark.parametrize("theta", [1e9, 2])
def test_counts_with_default_errors(theta):
    panel = Panel(1, 200, 60)
    mean = np.exp(2 + 0.5 * panel.x)
    assert_nominal(*panel.measure_coverage(panel.draw_overdispersed(mean, theta), mean, family="poisson"))


@pytest.mark.parametrize("sum_by", [[], ["unit"]])
def test_overdispersed_counts_in_levels_of_very_different_sizes(sum_by):
    panel = Panel(5, 40, 15)
    mean = np.exp(panel.unit + 0.3 * panel.x)
    y = panel.draw_overdispersed(mean, 4)
    assert_nominal(*panel.measure_coverage(y, mean, sum_by, family="poisson", absorb="unit"))


def test_counts_with_shocks_that_all_units_share():
    panel = Panel(5, 40, 15)
    mean = np.exp(1 + panel.unit / 2 + 0.3 * panel.x)
    y = panel.rng.poisson(mean * np.exp(0.3 * panel.draw_normal("unit") - 0.045))
    assert_nominal(*panel.measure_coverage(y, mean, family="poisson", absorb="unit", cluster_by="time"))


@pytest.mark.parametrize("expected_total", [0.5, 3, 10])
def test_small_counts_are_covered_at_least_nominally(expected_total):
    panel = Panel(1, 200, 5)
    mean = np.full(panel.shape, expected_total / 5)
    assert panel.measure_coverage(panel.rng.poisson(mean), mean, family="poisson")[1] >= 0.95


@pytest.mark.parametrize("options", [{"counts": "trials"}, {"weights": "trials"}])
def test_successes_among_trials(options):
    panel = Panel(1, 30, 20)
    trials, rate = panel.rng.integers(5, 40, panel.shape), expit(panel.x - 1)
    y = panel.rng.binomial(trials, rate)
    assert_nominal(*panel.measure_coverage(y, rate, trials=trials, family="binomial", **options))


def test_overdispersed_successes_with_robust_errors():
    panel = Panel(1, 100, 40)
    trials, rate = panel.rng.integers(5, 100, panel.shape), expit(0.5 * panel.x - 1)
    y = panel.rng.binomial(trials, panel.rng.beta(10 * rate, 10 * (1 - rate)))
    assert_nominal(*panel.measure_coverage(y, rate, trials=trials, family="binomial", weights="trials", se="hc1"))
