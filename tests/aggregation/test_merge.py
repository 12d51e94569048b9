import numpy as np
import polars as pl
import pytest

import groupfit
from oracle import (
    assert_all_within_error_bounds,
    assert_same_fits,
    make_ill_conditioned_groups,
    make_regression_data,
    solve_exact_coefficients,
)


def fit_and_merge_parts(data, part_count, seed, **options):
    """Fit random partitions of the rows separately, and return their roll-up by g."""
    part = np.random.default_rng(seed).integers(0, part_count, len(data))
    groupfit.fit(data.with_columns(part=part), by=["g", "part"], out="parts", **options)
    return groupfit.rollup("parts", by="g")


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize(("seed", "part_count"), [(0, 2), (1, 3), (2, 10), (3, 1000)])
def test_merged_parts_meet_error_bounds(seed, part_count, weights):
    data = make_ill_conditioned_groups(seed)
    assert_all_within_error_bounds(
        fit_and_merge_parts(data, part_count, seed, x="x", y="y", weights=weights).fits, data, weights=weights
    )


@pytest.mark.parametrize("part_count", [3, 25, 1000])
@pytest.mark.parametrize("options", [{}, {"weights": "w"}, {"no_intercept": True}, {"y": ["y", "w"]}], ids=str)
def test_merged_parts_match_direct_fit_with_several_x(part_count, options):
    data, options = make_regression_data(4), {"x": ["x", "z", "(x > 10)::int", "x * z"], "y": "y"} | options
    assert_same_fits(
        fit_and_merge_parts(data, part_count, 0, **options).terms, groupfit.fit(data, by="g", **options).terms
    )


def test_merge_preserves_integers_beyond_double_precision():
    rng = np.random.default_rng(0)
    g = np.arange(200) % 20
    data = pl.DataFrame(
        {"g": g, "x": 2**62 + g * 10**15 + rng.integers(0, 9, 200) * (g % 4), "y": rng.normal(size=200)}
    )
    assert_all_within_error_bounds(fit_and_merge_parts(data, 6, 0, x="x", y="y").fits, data)


@pytest.mark.parametrize("part_count", [4, 1000])
def test_merge_preserves_collinearity(part_count):
    fits = fit_and_merge_parts(make_regression_data(5), part_count, 0, x=["x", "z", "0.1 * x - z / 3 + 7"], y="y").fits
    assert fits["status"].unique().to_list() == ["collinear"]


@pytest.mark.parametrize("decay", [1.53, 1.05, 2.0])
@pytest.mark.parametrize("days", [1, 30])
def test_merging_part_with_negligible_variance_meets_error_bounds(decay, days):
    day = np.arange(730)
    x = np.exp(-day / decay)
    data = pl.DataFrame({"g": 0, "part": day // days, "x": x, "y": 3 * x + np.random.default_rng(0).normal(5, 3, 730)})
    groupfit.fit(data, x="x", y="y", by=["g", "part"], out="parts")
    assert_all_within_error_bounds(groupfit.rollup("parts", by="g").fits, data)
    reversed_parts = data.with_columns(part=-pl.col("part"))
    for rows in (data, reversed_parts):
        assert_all_within_error_bounds(
            groupfit.fit(rows, x="x", y="y", by="g", time="part", window="all").fits[-1], data
        )


def test_merge_meets_error_bounds_when_scale_ratio_underflows():
    x, y = [1e-150, 2e-150, 4e-150, 1e20, 3e20, 4e20], [1.0, 5, 9, 2, 1, 3]
    data = pl.DataFrame({"g": 0, "part": [0, 0, 0, 1, 1, 1], "x": x, "y": y})
    groupfit.fit(data, x="x", y="y", by=["g", "part"], out="parts")
    assert_all_within_error_bounds(groupfit.rollup("parts", by="g").fits, data)


def make_near_collinear_group(rng, k):
    """Return a design matrix with an intercept and k nearly collinear columns, and a response."""
    n, columns = int(rng.choice([k + 2, 12, 40])), []
    for _ in range(k):
        combination = sum(rng.normal() * column for column in columns) * (rng.random() < 0.8)
        columns.append(combination + (10.0 ** rng.uniform(-9, 0) if np.any(combination) else 1) * rng.normal(size=n))
    y = sum(rng.normal() * column for column in columns) + 10.0 ** rng.uniform(-10, 0) * rng.normal(size=n)
    columns = [(c + rng.choice([0, 0, 1]) * 10.0 ** rng.uniform(0, 3)) * 10.0 ** rng.uniform(-3, 3) for c in columns]
    return np.column_stack([np.ones(n), *columns]), y


@pytest.mark.parametrize("k", [2, 3, 5])
def test_near_collinear_fit_is_accurate_to_nine_digits_or_as_accurate_as_qr(k):
    rng, names = np.random.default_rng(k), [f"x{j}" for j in range(k)]
    groups = [make_near_collinear_group(rng, k) for _ in range(120)]
    data = pl.concat(
        pl.DataFrame(x[:, 1:], names, orient="row").with_columns(g=g, y=y) for g, (x, y) in enumerate(groups)
    )
    exact = np.array([solve_exact_coefficients(x.T, y) for x, y in groups])

    def solve_by_qr(x, y):
        order = rng.permutation(len(y))
        q, r = np.linalg.qr(x[order])
        return np.linalg.solve(r, q.T @ y[order])

    # QR's own error varies a hundredfold with the order of the rows, so take the maximum over several orders.
    qr_error = np.max([np.abs([solve_by_qr(*group) for group in groups] - exact) for _ in range(8)], axis=0)
    for result in (groupfit.fit(data, x=names, y="y", by="g"), fit_and_merge_parts(data, 4, 0, x=names, y="y")):
        estimate, se = (result.terms[name].to_numpy().reshape(exact.shape) for name in ("estimate", "se"))
        scale = np.maximum(np.abs(exact), se)
        assert ((np.abs(estimate - exact) / scale).max(1) <= np.maximum(1e-9, 4 * (qr_error / scale).max(1))).all()
