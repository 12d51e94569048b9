"""The merge, the factor, the solver and the sandwich on random arrays, against dense linear algebra."""

import numpy as np
import pytest
from scipy.linalg import toeplitz

from groupfit.aggregation.merge import merge_runs, merge_stats
from groupfit.aggregation.sufficient_stats import SufficientStats
from groupfit.estimation.inference import sandwich
from groupfit.linalg.arrays import broadcast_zeros, is_broadcast_zeros
from groupfit.linalg.levels import Levels
from groupfit.linalg.qr import WeightedRows, factorize_rows
from groupfit.linalg.solver import solve_least_squares

FIT_COUNT = 5
pytestmark = pytest.mark.parametrize("size", [1, 2, 3, 7, 12, 30])  # both sides of the switch to LAPACK


def make_random_rows(size, seed=0):
    """Return columns, weights and the fit of each row. A single fit is much larger than the others."""
    rng = np.random.default_rng([size, seed])
    fit = np.arange(FIT_COUNT).repeat(rng.integers(size + 2, 2 * size + 9, FIT_COUNT) * [1, 1, 9, 1, 1])
    columns = rng.normal(size=(size, size)) @ rng.normal(3, 1, (size, len(fit)))
    return columns, rng.uniform(0.1, 5, len(fit)), fit


def compute_product_sums(factor):
    return np.einsum("if,ijf,ikf->fjk", factor.d, factor.u, factor.u)


def compute_gram_matrices(root):
    return np.einsum("ijf,ikf->fjk", root, root)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-11 * np.abs(expected).max())


def merge_rows(columns, weight, fit):
    points = SufficientStats.from_points(np.ones(len(fit), int), weight, list(columns), list(0 * columns))
    return merge_runs(points, np.diff(fit, prepend=-1) != 0)


def test_merged_rows_have_their_means_and_centered_sums(size):
    columns, weight, fit = make_random_rows(size)
    is_first = np.arange(len(fit)) % 3 == 0
    halves = (merge_rows(columns[:, rows], weight[rows], fit[rows]) for rows in (is_first, ~is_first))
    for stats in (merge_rows(columns, weight, fit), merge_stats(*halves)):
        for index in range(FIT_COUNT):
            values, w = columns[:, fit == index], weight[fit == index]
            assert_close([stats.get_mean(j)[index] for j in range(size)], np.average(values, 1, w))
            assert_close(
                compute_product_sums(stats.factor.to_dense())[index], np.cov(values, aweights=w, ddof=0) * w.sum()
            )


def test_factor_of_single_rows_takes_no_memory_after_selection_and_concatenation(size):
    columns, weight, fit = make_random_rows(size)
    points = SufficientStats.from_points(
        np.ones(len(fit), int), weight, list(columns), [broadcast_zeros(len(fit))] * size
    )
    factor = SufficientStats.concat([points[np.array([2, 0])], points[1:]]).factor
    assert all(map(is_broadcast_zeros, [*factor.d, *factor.u.values()]))


def test_factor_reproduces_sums_of_products_for_any_row_partition(size):
    columns, weight, fit = make_random_rows(size)
    expected = [(columns * weight * (fit == index)) @ columns.T for index in range(FIT_COUNT)]
    for slices in ([slice(None)], [slice(0, 7), slice(7, 7), slice(7, None)]):
        row_sets = [
            WeightedRows(weight[rows], columns[:, rows], Levels.from_fit_index(fit[rows], FIT_COUNT)) for rows in slices
        ]
        factor = factorize_rows(row_sets, size, FIT_COUNT)
        assert_close(compute_product_sums(factor), expected)
    order = np.random.default_rng(0).permutation(size)
    assert_close(compute_product_sums(factor.select_columns(order)), np.array(expected)[:, order][:, :, order])


@pytest.mark.parametrize("has_aliased_column", [False, True])
def test_solver_matches_numpy_least_squares(size, has_aliased_column):
    columns, weight, fit = make_random_rows(size + 1)
    independent = list(range(size))
    if has_aliased_column:
        columns = np.insert(columns, 1, 3 * columns[0], axis=0)
        independent = [0, *range(2, size + 1)]
    factor = factorize_rows(
        [WeightedRows(weight, columns, Levels.from_fit_index(fit, FIT_COUNT))], len(columns), FIT_COUNT
    )
    regression = solve_least_squares(factor, 1e-14 * np.sqrt(factor.sum_column_squares()[:-1]))
    assert regression.is_aliased.sum(axis=1).tolist() == [
        FIT_COUNT * (j not in independent) for j in range(len(columns) - 1)
    ]
    for index in range(FIT_COUNT):
        rows = (columns * np.sqrt(weight))[:, fit == index].T
        slopes, [sse], *_ = np.linalg.lstsq(rows[:, independent], rows[:, -1])
        inverse, loadings = np.linalg.pinv(rows[:, independent]), regression.loadings[independent, :, index]
        assert_close(regression.slopes[independent, index], slopes)
        assert_close(regression.sse[index], sse)
        assert_close(loadings @ loadings.T, inverse @ inverse.T)


@pytest.mark.parametrize("lags", [0, 1, 4, 1000])
def test_newey_west_meat_equals_the_double_sum(size, lags):
    scores, _, fit = make_random_rows(size)
    fits = Levels.from_fit_index(fit, FIT_COUNT)
    scores -= fits.broadcast(fits.sum(scores) / np.bincount(fit))
    meat = compute_gram_matrices(sandwich.compute_newey_west_root(scores, fits, np.full(FIT_COUNT, lags)))
    for index in range(FIT_COUNT):
        fit_scores = scores[:, fit == index]
        assert_close(
            meat[index],
            fit_scores @ toeplitz(np.maximum(1 - np.arange(fit_scores.shape[1]) / (lags + 1), 0)) @ fit_scores.T,
        )


def test_two_way_covariance_is_the_nearest_positive_semidefinite_matrix(size):
    roots = [
        sandwich.compute_cluster_root(s, Levels.from_fit_index(fit, FIT_COUNT))
        for s, _, fit in (make_random_rows(size, k) for k in range(3))
    ]
    loadings = np.triu(np.random.default_rng(size).normal(size=(FIT_COUNT, size, size)), 1) / size + np.eye(size)
    values, vectors = np.linalg.eigh(
        loadings
        @ (compute_gram_matrices(roots[0]) + compute_gram_matrices(roots[1]) - compute_gram_matrices(roots[2]))
        @ loadings.mT
    )
    meat = compute_gram_matrices(sandwich.compute_two_way_root(*roots, loadings.transpose(1, 2, 0)))
    assert_close(loadings @ meat @ loadings.mT, vectors * np.maximum(values, 0)[:, None] @ vectors.mT)
