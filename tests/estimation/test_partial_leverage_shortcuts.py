"""The effective degrees of freedom of large and wide fits, compared with partial leverages from numpy on the rows."""

import numpy as np
import polars as pl
import pytest

import groupfit


def compute_effective_counts(design, weights, units):
    net_x = np.linalg.pinv(design * np.sqrt(weights)[:, None])
    leverages = np.array([np.bincount(units, row**2) / (row @ row) for row in net_x])
    return 1 / np.square(leverages).sum(axis=1)


@pytest.mark.parametrize(("x_count", "scale"), [(1, 1), (2, 1), (2, 1e-90), (8, 1)])
def test_large_robust_fit_reduces_df_only_in_the_group_with_outliers(x_count, scale):
    rng, n, names = np.random.default_rng(0), 9000, [f"x{j}" for j in range(x_count)]
    x, w = rng.normal(size=(2 * n, x_count)), rng.uniform(1, 2, 2 * n)
    x[:6, 0] = 100
    rows = pl.DataFrame(x * scale, names).with_columns(g=np.arange(2 * n) // n, w=w, y=rng.normal(size=2 * n))
    terms = groupfit.fit(rows, x=names, y="y", by="g", weights="w", se="hc1").terms
    expected = []
    for group in (slice(n), slice(n, None)):
        counts = compute_effective_counts(np.column_stack([np.ones(n), x[group]]), w[group], np.arange(n))
        expected += list(np.where(counts < 20, counts - 1, n - x_count - 1))
    assert expected[1] < 19
    np.testing.assert_allclose(terms["df"], expected, rtol=1e-9)


@pytest.mark.parametrize("effect", ["", " | period"])
def test_clustered_category_matches_row_level_leverages(effect):
    rng, n = np.random.default_rng(0), 3000
    k, period, x = rng.integers(0, 12, n), rng.integers(0, 2, n), rng.lognormal(size=n)
    unit = np.where(rng.random(n) < 0.5, k, rng.integers(0, 60, n))
    rows = pl.DataFrame({"k": k, "period": period, "unit": unit, "x": x, "y": rng.normal(size=n)})
    terms = groupfit.fit(rows, formula=f"y ~ x + C(k){effect}", cluster_by="unit").terms
    design = np.column_stack([x, np.eye(12)[k, 1:], np.eye(2)[period] if effect else np.ones(n)])
    counts = compute_effective_counts(design, np.ones(n), unit)[:12]
    assert (counts[1:] < 20).all()
    np.testing.assert_allclose(terms["df"][-12:], np.where(counts < 20, counts - 1, 59), rtol=1e-9)
