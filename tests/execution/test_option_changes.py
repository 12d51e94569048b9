"""After any option changes, a refresh equals a first run. Each new model option needs an entry in CHANGES."""

import polars as pl
import pytest

import groupfit
from groupfit.config.cache_key import POST_AGGREGATION_OPTIONS
from groupfit.config.declaration import get_declared_options
from groupfit.config.model_options import ModelOptions
from oracle import assert_same_fits, make_regression_data

BASE = {"x": ["x"], "y": ["y"], "by": ["g"]}
ROLLING, INSTRUMENTED = {"time": "t", "window": 4}, {"endogenous": ["z"], "instrument": ["w"]}
# By option: the first run's options in addition to BASE, and the option's value in the second.
CHANGES = {
    "x": ({}, ["z"]),
    "y": ({}, ["w"]),
    "formula": ({"x": [], "y": [], "formula": "y ~ x"}, "y ~ z"),
    "absorb": ({"absorb": ["t"]}, ["k"]),
    "by": ({}, ["k"]),
    "by_file": ({}, True),
    "where": ({}, "z > 0"),
    "family": ({"y": ["k / 2"], "family": "poisson"}, "binomial"),
    "link": ({"y": ["k / 2"], "family": "binomial"}, "probit"),
    "loss": ({}, "huber"),
    "offset": ({"offset": "w"}, "z"),
    "weights": ({"weights": "w"}, "k"),
    "counts": ({"counts": "t"}, "k"),
    "endogenous": (INSTRUMENTED, ["k"]),
    "instrument": (INSTRUMENTED, ["k"]),
    "no_intercept": ({}, True),
    "se": ({"y": ["k"], "family": "poisson", "weights": "w", "se": "classical"}, "hc1"),
    "cluster_by": ({"cluster_by": ["t"]}, ["k"]),
    "lags": ({"se": "newey-west", "time": "t"}, 5),
    "confidence": ({}, 0.5),
    "covariance": ({}, True),
    "min_n": ({}, 1000),
    "test": ({}, ["t: x = 2"]),
    "holdout": ({"holdout": "z > 0.5"}, "z < 0"),
    "time_unit": ({"x": ["day"]}, "week"),
    "time": (ROLLING, "k"),
    "series_by": ({"x": ["lag(x, '1obs')"], "time": "z"}, ["k"]),
    "window": (ROLLING, "3obs"),
    "half_life": ({"time": "t", "half_life": 2}, 5),
    "every": (ROLLING, 2),
    "backtest": (ROLLING, True),
}


@pytest.mark.parametrize("option", get_declared_options(ModelOptions))
def test_refresh_after_an_option_change_equals_a_first_run(option):
    row = pl.int_range(pl.len())
    make_regression_data(0).with_columns(t=row % 8, k=row % 3, day=(row % 50).cast(pl.Date)).write_parquet("a.parquet")
    first_options, value = CHANGES[option]
    first = groupfit.fit("a.parquet", out="out", **BASE | first_options)
    second = groupfit.fit("a.parquet", out="out", **BASE | first_options | {option: value})
    expected = groupfit.fit("a.parquet", **BASE | first_options | {option: value})
    assert second.summary["model"] != first.summary["model"]
    assert_same_fits(second.fits, expected.fits)
    assert_same_fits(second.terms, expected.terms)
    assert second.summary["files_read"] == (option not in (*POST_AGGREGATION_OPTIONS, "half_life"))
