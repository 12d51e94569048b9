"""Simulated designs with a known effect, for the size and power of tests. Each draw is one group of a fit."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
import polars as pl
from scipy.signal import lfilter
from scipy.special import expit

import groupfit

SIGNIFICANCE_LEVEL = 0.05
MAX_SIZE = 0.07


class Design(NamedTuple):
    """A data-generating process and the model that is fitted to it."""

    simulate: Callable[..., dict[str, np.ndarray]]  # from a generator, a draw count and the effect, by draw and row
    effect: float  # under the alternative
    options: dict[str, Any]  # of groupfit.fit. Its `test`, or else the term x, is tested


def simulate_ar1(rng, shape, coefficient):
    """Return stationary AR(1) series of variance 1 along the last axis."""
    shocks = rng.normal(size=shape)
    shocks[..., 1:] *= np.sqrt(1 - coefficient**2)
    return lfilter([1], [1, -coefficient], shocks)


def simulate_treated_clusters(rng, draws, effect, treated_count, cluster_count, family="gaussian"):
    """Return a panel of 8 periods with serially correlated shocks, whose first units are treated from period 4."""
    unit, t = np.divmod(np.arange(cluster_count * 8), 8)
    treated = (unit < treated_count) * 1
    x = treated * (t >= 4)
    shock = simulate_ar1(rng, (draws, cluster_count, 8), 0.6).reshape(draws, -1)
    y = effect * x + shock if family == "gaussian" else rng.poisson(np.exp(2 + effect * x + 0.3 * shock))
    return {"unit": unit, "t": t, "treated": treated, "x": x, "y": y}


def simulate_unequal_clusters(rng, draws, effect, sizes):
    unit = np.arange(len(sizes)).repeat(sizes)
    x, shock = rng.normal(size=(2, draws, len(sizes)))[..., unit]
    return {"unit": unit, "x": x, "y": effect * x + 0.5 * shock + rng.normal(size=x.shape)}


def simulate_two_way_clusters(rng, draws, effect, unit_count, period_count):
    unit, t = np.divmod(np.arange(unit_count * period_count), period_count)
    x, shock = (
        rng.normal(size=(2, draws, unit_count))[..., unit]
        + rng.normal(size=(2, draws, period_count))[..., t]
        + rng.normal(size=(2, draws, len(unit)))
    )
    return {"unit": unit, "t": t, "x": x, "y": effect * x + shock}


def simulate_heteroskedastic(rng, draws, effect, row_count, distribution):
    x = getattr(rng, distribution)(size=(draws, row_count))
    return {"x": x, "y": effect * x + np.sqrt(1 + np.abs(x)) * rng.normal(size=x.shape)}


def simulate_sampling_weights(rng, draws, effect):
    x, noise = rng.normal(size=(2, draws, 100))
    return {"x": x, "w": rng.lognormal(0, 1.2, x.shape), "y": effect * x + noise}


def simulate_instrument(rng, draws, effect, strength, encouraged_count=None):
    """Return 30 clusters of 8 rows with an endogenous x. z is normal, or 1 in `encouraged_count` clusters."""
    unit = np.arange(240) // 8
    z, confounder, noise = rng.normal(size=(3, draws, 240))
    if encouraged_count:
        z, noise = (unit < encouraged_count) * 1, noise + rng.normal(size=(draws, 30))[:, unit]
    x = strength * z + confounder + rng.normal(size=(draws, 240))
    return {"unit": unit, "z": z, "x": x, "y": effect * x + confounder + noise}


def simulate_time_series(rng, draws, effect, row_count, autocorrelation):
    x, noise = simulate_ar1(rng, (2, draws, row_count), autocorrelation)
    return {"t": np.arange(row_count), "x": x, "y": effect * x + noise}


def simulate_lagged_panel(rng, draws, effect):
    """Return 40 units in 12 periods, each with a gap, whose y follows the previous period's x."""
    x, noise = simulate_ar1(rng, (2, draws, 40, 13), 0.6)
    unit, t = np.divmod(np.arange(40 * 12), 12)
    is_observed = t != unit % 12
    y = (effect * x[..., :-1] + noise[..., 1:]).reshape(draws, -1)
    columns = {"unit": unit, "t": t, "x": x[..., 1:].reshape(draws, -1), "y": y}
    return {name: values[..., is_observed] for name, values in columns.items()}


def simulate_counts(rng, draws, effect, row_count, holiday_count=None):
    """Return overdispersed counts. x is normal, or 1 on `holiday_count` rows."""
    shape = (draws, row_count)
    x = (np.arange(row_count) < holiday_count) * 1 if holiday_count else rng.normal(size=shape)
    return {"x": x, "y": rng.poisson(np.exp(2.5 + effect * x) * rng.gamma(10, 0.1, shape))}


def simulate_binary(rng, draws, effect, row_count, rate=0.4):
    x = rng.normal(size=(draws, row_count))
    y = rng.binomial(1, expit(np.log(rate / (1 - rate)) + effect * x))
    return {"x": x, "y": y, "w": rng.lognormal(7, 0.5, x.shape)}


def simulate_whole_survey_weights(rng, draws, effect):
    columns = simulate_binary(rng, draws, effect, 200)
    return columns | {"w": columns["w"].round()}


def simulate_shares(rng, draws, effect, concentration):
    """Return the shares of successes in 200 trials, whose probability is beta with this `concentration`, if any."""
    x = rng.normal(size=(draws, 60))
    mean = expit(effect * x - 1)
    probability = rng.beta(concentration * mean, concentration * (1 - mean)) if concentration else mean
    return {"x": x, "y": rng.binomial(200, probability) / 200, "w": np.full(60, 200)}


def simulate_binary_panel(rng, draws, effect, period_count):
    unit = np.arange(240) // period_count
    x = rng.normal(size=(draws, 240))
    return {"unit": unit, "x": x, "y": rng.binomial(1, expit(effect * x + rng.normal(size=x.shape)[:, unit]))}


def simulate_gamma(rng, draws, effect, row_count, shape):
    x = rng.normal(size=(draws, row_count))
    return {"x": x, "y": rng.gamma(shape, np.exp(effect * x) / shape)}


def simulate_count_panel(rng, draws, effect, period_count):
    unit = np.arange(240) // period_count
    x, unit_effect = rng.normal(size=(2, draws, 240))
    return {
        "unit": unit,
        "x": x,
        "y": rng.poisson(np.exp(2 + effect * x + unit_effect[:, unit]) * rng.gamma(2, 0.5, x.shape)),
    }


def simulate_outliers(rng, draws, effect, row_count):
    """Return normal errors, of which a tenth are 10 times as large."""
    x, noise = rng.normal(size=(2, draws, row_count))
    return {"x": x, "y": effect * x + noise * np.where(rng.random(x.shape) < 0.1, 10, 1)}


def simulate_long_panel(rng, draws, effect, has_period_shocks):
    """Return 10 units over 48 periods. x and the error have a component for each period, or else for each unit."""
    unit, t = np.divmod(np.arange(480), 48)
    x, shock = rng.normal(size=(2, draws, 48))[..., t if has_period_shocks else unit] + rng.normal(size=(2, draws, 480))
    return {"unit": unit, "t": t, "x": x, "y": effect * x + shock}


def make_decay_design(effect, half_life, has_period_shocks, **options):
    options |= {"time": "t", "half_life": half_life, "every": 48}
    return make_design(simulate_long_panel, effect, options, has_period_shocks=has_period_shocks)


def make_treated_design(treated_count, cluster_count, effect=1.0, family="gaussian", **options):
    simulate = partial(
        simulate_treated_clusters, treated_count=treated_count, cluster_count=cluster_count, family=family
    )
    return Design(simulate, effect, {"formula": "y ~ x | unit + t", "cluster_by": ["unit"], "family": family} | options)


def make_design(simulate, effect, options, **parameters):
    return Design(partial(simulate, **parameters), effect, {"formula": "y ~ x"} | options)


CLUSTERED, TWO_WAY, ROBUST = {"cluster_by": ["unit"]}, {"cluster_by": ["unit", "t"]}, {"se": "hc1"}
POISSON, LOGIT = {"family": "poisson"}, {"family": "binomial"}
WEIGHTED_LOGIT, PANEL_LOGIT = LOGIT | {"weights": "w"}, LOGIT | {"formula": "y ~ x | unit"}
GAMMA, NEGATIVE_BINOMIAL = {"family": "gamma"}, {"family": "negative-binomial"}
PROBIT, HUBER = LOGIT | {"link": "probit"}, {"loss": "huber"}
COUNT_PANEL = NEGATIVE_BINOMIAL | {"formula": "y ~ x | unit"}
INSTRUMENTED, NEWEY_WEST = {"formula": "y ~ 1 | x ~ z"}, {"se": "newey-west", "time": "t"}
EVENT_STUDY = {"formula": "y ~ i(t, treated, ref = 3) | unit + t"}
ONE_PERIOD = EVENT_STUDY | {"test": 'first: "t=4:treated" = 0'}
ALL_PERIODS = EVENT_STUDY | {"test": "after: " + ", ".join(f'"t={t}:treated" = 0' for t in range(4, 8))}

DESIGNS = {
    "20 treated clusters of 40": make_treated_design(20, 40, 0.8),
    "1 treated cluster of 25": make_treated_design(1, 25, 2),
    "2 treated clusters of 25": make_treated_design(2, 25, 2),
    "4 treated clusters of 40": make_treated_design(4, 40),
    "2 treated clusters of 4": make_treated_design(2, 4, 2),
    "Poisson, 4 treated clusters of 40": make_treated_design(4, 40, 0.5, "poisson"),
    "Event study, one period, 5 treated of 40": make_treated_design(5, 40, **ONE_PERIOD),
    "Event study, joint test of 4, 20 treated of 40": make_treated_design(20, 40, **ALL_PERIODS),
    "Event study, joint test of 4, 8 treated of 16": make_treated_design(8, 16, 1.5, **ALL_PERIODS),
    "Event study, joint test of 4, 10 treated of 60": make_treated_design(10, 60, 1.2, **ALL_PERIODS),
    "Event study, joint test of 4, 6 treated of 40": make_treated_design(6, 40, 1.5, **ALL_PERIODS),
    "30 clusters of 1 to 55 rows": make_design(
        simulate_unequal_clusters, 0.4, CLUSTERED, sizes=np.geomspace(1, 55, 30).round().astype(int)
    ),
    "30 clusters, one with half of the rows": make_design(
        simulate_unequal_clusters, 0.5, CLUSTERED, sizes=[145] + [5] * 29
    ),
    "10 equal clusters": make_design(simulate_unequal_clusters, 0.6, CLUSTERED, sizes=[10] * 10),
    "Two-way clusters, 20 by 20": make_design(simulate_two_way_clusters, 0.3, TWO_WAY, unit_count=20, period_count=20),
    "Two-way clusters, 40 by 6": make_design(simulate_two_way_clusters, 0.5, TWO_WAY, unit_count=40, period_count=6),
    "hc1, normal x, 100 rows": make_design(simulate_heteroskedastic, 0.4, ROBUST, row_count=100, distribution="normal"),
    "hc1, lognormal x, 100 rows": make_design(
        simulate_heteroskedastic, 0.4, ROBUST, row_count=100, distribution="lognormal"
    ),
    "hc1, lognormal weights, 100 rows": make_design(simulate_sampling_weights, 0.5, ROBUST | {"weights": "w"}),
    "Instrument, hc1": make_design(simulate_instrument, 0.25, INSTRUMENTED | ROBUST, strength=1),
    "Instrument, first-stage F near 10": make_design(simulate_instrument, 0.7, INSTRUMENTED | ROBUST, strength=0.28),
    "Instrument in 4 clusters of 30": make_design(
        simulate_instrument, 0.6, INSTRUMENTED | CLUSTERED, strength=3, encouraged_count=4
    ),
    "Newey–West, 250 times, AR(1) of 0.3": make_design(
        simulate_time_series, 0.2, NEWEY_WEST, row_count=250, autocorrelation=0.3
    ),
    "Newey–West, 60 times, AR(1) of 0.3": make_design(
        simulate_time_series, 0.4, NEWEY_WEST, row_count=60, autocorrelation=0.3
    ),
    "Newey–West, 250 times, AR(1) of 0.8": make_design(
        simulate_time_series, 0.35, NEWEY_WEST, row_count=250, autocorrelation=0.8
    ),
    "A lag in 40 clusters with gaps": make_design(
        simulate_lagged_panel, 0.2, CLUSTERED | {"formula": "y ~ l(x, 1) | unit", "time": "t", "series_by": "unit"}
    ),
    "Poisson, a holiday on 1 day of 120": make_design(simulate_counts, 1, POISSON, row_count=120, holiday_count=1),
    "Poisson, a holiday on 3 days of 120": make_design(simulate_counts, 1, POISSON, row_count=120, holiday_count=3),
    "Poisson, 12 rows": make_design(simulate_counts, 0.4, POISSON, row_count=12),
    "Poisson, 100 rows": make_design(simulate_counts, 0.12, POISSON, row_count=100),
    "Logistic, 2% of 400 rows": make_design(simulate_binary, 0.8, LOGIT, row_count=400, rate=0.02),
    "Logistic, survey weights": make_design(simulate_binary, 0.45, WEIGHTED_LOGIT, row_count=200),
    "Logistic, whole survey weights": make_design(simulate_whole_survey_weights, 0.45, WEIGHTED_LOGIT),
    "Logistic, whole survey weights, hc1": make_design(simulate_whole_survey_weights, 0.45, WEIGHTED_LOGIT | ROBUST),
    "Logistic, shares without trials": make_design(simulate_shares, 0.2, LOGIT, concentration=20),
    "Logistic, tallies": make_design(simulate_shares, 0.06, WEIGHTED_LOGIT, concentration=None),
    "Logistic, overdispersed tallies": make_design(simulate_shares, 0.2, WEIGHTED_LOGIT, concentration=20),
    "Logistic, an effect of 2 rows per level": make_design(simulate_binary_panel, 0.6, PANEL_LOGIT, period_count=2),
    "Logistic, an effect of 8 rows per level": make_design(simulate_binary_panel, 0.4, PANEL_LOGIT, period_count=8),
    "Probit, 100 rows": make_design(simulate_binary, 0.6, PROBIT, row_count=100),
    "Probit, survey weights": make_design(simulate_binary, 0.45, PROBIT | {"weights": "w"}, row_count=200),
    "Gamma, shape 2, 30 rows": make_design(simulate_gamma, 0.4, GAMMA, row_count=30, shape=2),
    "Gamma, shape 0.5, 200 rows": make_design(simulate_gamma, 0.3, GAMMA, row_count=200, shape=0.5),
    "Gamma, shape 0.5, 30 rows": make_design(simulate_gamma, 0.7, GAMMA, row_count=30, shape=0.5),
    "Gamma, shape 0.5, 30 rows, hc3": make_design(simulate_gamma, 0.7, GAMMA | {"se": "hc3"}, row_count=30, shape=0.5),
    "Negative binomial, 100 rows": make_design(simulate_counts, 0.12, NEGATIVE_BINOMIAL, row_count=100),
    "Negative binomial, 12 rows": make_design(simulate_counts, 0.4, NEGATIVE_BINOMIAL, row_count=12),
    "Negative binomial, 12 rows, hc3": make_design(
        simulate_counts, 0.4, NEGATIVE_BINOMIAL | {"se": "hc3"}, row_count=12
    ),
    "Negative binomial, an effect of 4 rows per level": make_design(
        simulate_count_panel, 0.2, COUNT_PANEL, period_count=4
    ),
    "Negative binomial, an effect of 4 rows per level, hc1": make_design(
        simulate_count_panel, 0.2, COUNT_PANEL | ROBUST, period_count=4
    ),
    "Negative binomial, an effect of 4 rows per level, clustered": make_design(
        simulate_count_panel, 0.2, COUNT_PANEL | CLUSTERED, period_count=4
    ),
    "Negative binomial, 4 treated clusters of 40": make_treated_design(4, 40, 0.5, "negative-binomial"),
    "Huber, 10% outliers, 30 rows": make_design(simulate_outliers, 0.7, HUBER, row_count=30),
    "Huber, hc1, normal x, 100 rows": make_design(
        simulate_heteroskedastic, 0.4, HUBER | ROBUST, row_count=100, distribution="normal"
    ),
    "Huber, hc1, lognormal x, 100 rows": make_design(
        simulate_heteroskedastic, 0.4, HUBER | ROBUST, row_count=100, distribution="lognormal"
    ),
    "Huber, 4 treated clusters of 40": make_treated_design(4, 40, **HUBER),
    "Huber, Newey–West, 250 times, AR(1) of 0.3": make_design(
        simulate_time_series, 0.2, HUBER | NEWEY_WEST, row_count=250, autocorrelation=0.3
    ),
    "Window of 250 times, Newey–West, AR(1) of 0.3": make_design(
        simulate_time_series, 0.2, NEWEY_WEST | {"window": 250, "every": 125}, row_count=375, autocorrelation=0.3
    ),
    "Window of 6 periods, 20 treated clusters of 40": make_treated_design(20, 40, 0.8, time="t", window=6, every=2),
    "Window of 6 periods, 4 treated clusters of 40": make_treated_design(4, 40, time="t", window=6, every=2),
    "Half-life of 8 periods, an effect of 10 units": make_decay_design(0.2, 8, False, formula="y ~ x | unit"),
    "Half-life of 8 periods, clusters by period": make_decay_design(0.35, 8, True, cluster_by=["t"]),
    "Half-life of 3 periods, clusters by period": make_decay_design(0.5, 3, True, cluster_by=["t"]),
}


def simulate_draws(name, draw_count, has_effect):
    """Return seeded draws of the design `name`, numbered by the column `draw`."""
    design, rng = DESIGNS[name], np.random.default_rng([crc32(name.encode()), has_effect])
    columns = design.simulate(rng, draw_count, design.effect * has_effect)
    columns["draw"] = np.arange(draw_count)[:, None]
    return pl.DataFrame({key: np.broadcast_to(values, columns["y"].shape).ravel() for key, values in columns.items()})


def compute_p_values(name, draws):
    """Return groupfit's p-value in each draw, or null where it gives none. A rolling fit gives its last window's."""
    options = DESIGNS[name].options
    result = groupfit.fit(draws, by="draw", **options)
    return result.tests["p"] if "test" in options else result.fits.filter(pl.col("draw").is_last_distinct())["slope_p"]


def compute_rejection_rate(p_values):
    """Return the share of the p-values that are under SIGNIFICANCE_LEVEL, or None if all are null."""
    return (p_values < SIGNIFICANCE_LEVEL).mean()
