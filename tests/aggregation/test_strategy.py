"""A first-pass strategy is only a heuristic, so none may change a result, even when every spool spills."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import groupfit
from groupfit.aggregation import aggregate, first_pass, strategy
from groupfit.runtime.engine import Engine
from oracle import assert_same_fits
from panels import make_panel

WIDE_X_NAMES = [f"x{index}" for index in range(10)]
MODELS = {
    "groups": {"by": ["firm", "year"]},
    "windows": {"by": "firm", "time": "t", "window": 100},
    "effects": {"x": ["x", "C(kind)"], "absorb": ["firm", "t"], "cluster_by": "firm", "by": []},
    "robust": {"absorb": "firm", "se": "hc1"},
    "lags": {"x": [], "time": "t", "se": "newey-west"},
    "wide": {"x": WIDE_X_NAMES, "y": "exact", "by": "year"},
}
STRATEGY_OVERRIDES = {
    "single rows": lambda default: replace(default, has_single_row_groups=True),
    "far origins": lambda default: replace(default, origins=dict.fromkeys(default.origins, 1e7)),
    "compensated": lambda default: replace(default, is_compensated=True, is_guarded=True),
}


@pytest.mark.parametrize("override", STRATEGY_OVERRIDES)
@pytest.mark.parametrize("model", MODELS)
def test_result_is_independent_of_strategy(model, override, monkeypatch):
    rng, data = np.random.default_rng(0), make_panel(0)
    data = data.with_columns(t=rng.integers(0, 300, len(data)), **{x: rng.normal(size=len(data)) for x in WIDE_X_NAMES})
    data = data.with_columns(exact=pl.col("x0") + pl.col("y") * pl.when(year=2000).then(1e-5).otherwise(1))
    options = {"x": "x", "y": ["y", "v"], "by": "g"} | MODELS[model]
    expected = groupfit.fit(data, **options)

    monkeypatch.setattr(
        aggregate, "choose_strategy", lambda rows: STRATEGY_OVERRIDES[override](strategy.choose_strategy(rows))
    )
    monkeypatch.setattr(first_pass, "MAX_SUMS_PER_PASS", 7)
    monkeypatch.setattr(Engine, "spool_budget_bytes", 0)
    monkeypatch.setattr(Engine, "choose_batch_size", lambda *_: 50)
    result = groupfit.fit(data, **options)
    assert_same_fits(result.fits, expected.fits)
    assert_same_fits(result.terms, expected.terms)
