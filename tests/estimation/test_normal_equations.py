"""Newton's method by the normal equations: it gives the fits of IRLS, and leaves the hard ones to it."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import groupfit
from groupfit.estimation.models import irls, normal_equations


def make_outcomes(family, is_balanced):
    rng, (g, store, week) = np.random.default_rng(0), np.indices((3, 12, 40)).reshape(3, -1)
    x, z, brand = rng.normal(size=len(g)), rng.normal(50, 1, len(g)), rng.integers(0, 3, len(g))
    mean = np.exp(0.5 * x + np.sin(store) / 2 + np.cos(week) / 3)
    y = {
        "poisson": rng.poisson(mean),
        "binomial": rng.binomial(8, mean / (1 + mean)) / 8,
        "gamma": rng.gamma(8, mean / 8),
    }[family]
    data = pl.DataFrame({"g": g, "store": store, "week": week, "brand": brand, "x": x, "z": z, "y": y})
    return data.with_columns(w=8 + store) if is_balanced else data.filter(rng.random(len(g)) < 0.7).with_columns(w=8)


@pytest.fixture
def irls_fit_counts(monkeypatch):
    """The number of fits in each step of IRLS."""
    counts, solve_step = [], irls.IrlsSolver.solve_step

    def record_step(solver, cells, *arguments):
        counts.append(len(cells))
        return solve_step(solver, cells, *arguments)

    monkeypatch.setattr(irls.IrlsSolver, "solve_step", record_step)
    return counts


def assert_matches_irls(result, data, options, monkeypatch):
    monkeypatch.setattr(irls._ActiveSet, "solve_normal_equations", lambda *_: None)
    expected = groupfit.fit(data, **options)
    assert result.fits["status"].equals(expected.fits["status"])
    for table, columns in (("terms", ["estimate", "se"]), ("fits", ["n", "deviance"])):
        actual_frame, expected_frame = (getattr(one, table).select(columns) for one in (result, expected))
        assert_frame_equal(actual_frame, expected_frame, rel_tol=1e-8, abs_tol=1e-12)


@pytest.mark.parametrize(
    ("family", "formula", "is_balanced"),
    [
        ("poisson", "y ~ x + z | store + week", True),
        ("poisson", "y ~ x | store + week + brand", False),
        ("binomial", "y ~ x + factor(brand) | week", False),
        ("gamma", "y ~ x + z", True),
    ],
)
def test_chunks_in_threads_converge_without_irls(family, formula, is_balanced, irls_fit_counts, monkeypatch):
    monkeypatch.setattr(normal_equations, "MIN_CHUNK_CELLS", 100)
    monkeypatch.setattr(irls, "MIN_CELLS_FOR_THREADING", 0)
    data = make_outcomes(family, is_balanced)
    options = {"formula": formula, "family": family, "by": "g", "weights": "w", "threads": 2}
    result = groupfit.fit(data, **options)
    assert not irls_fit_counts
    assert_matches_irls(result, data, options, monkeypatch)


@pytest.mark.parametrize(
    "z",
    [
        2 * pl.col("x") + pl.col("store").sin() + pl.col("week").cos(),
        (pl.col("y") == 0) * pl.col("z"),
        pl.col("z") + 1e9,
    ],
    ids=["collinear", "separated", "far from zero"],
)
def test_only_the_ill_conditioned_fit_is_left_to_irls(z, irls_fit_counts, monkeypatch):
    data = make_outcomes("poisson", is_balanced=True).with_columns(z=pl.when(g=1).then(z).otherwise("z"))
    options = {"formula": "y ~ x + z | store + week", "family": "poisson", "by": "g"}
    result = groupfit.fit(data, **options)
    assert set(irls_fit_counts) == {1}
    assert_matches_irls(result, data, options, monkeypatch)
