"""Fits without a finite maximum. Which rows are separated is found here by linear programming, not by iterating."""

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from scipy.linalg import orth
from scipy.optimize import linprog

import groupfit

FAMILIES = {"poisson": sm.families.Poisson(), "binomial": sm.families.Binomial()}


def find_separated_rows(design, y, family):
    """Return the largest set of rows that a combination of the columns moves toward their bounds, and no others."""
    direction = np.where(y == 0, -1, (y == 1) * (family == "binomial"))
    is_at_bound, count = direction != 0, np.count_nonzero(direction)
    solution = linprog(
        np.r_[np.zeros(design.shape[1]), -np.ones(count)],
        A_ub=np.c_[-direction[is_at_bound, None] * design[is_at_bound], np.eye(count)],
        b_ub=np.zeros(count),
        A_eq=np.c_[design[~is_at_bound], np.zeros((len(y) - count, count))],
        b_eq=np.zeros(len(y) - count),
        bounds=[(None, None)] * design.shape[1] + [(0, 1)] * count,
    )
    is_at_bound[is_at_bound] = solution.x[design.shape[1] :] > 0.5
    return is_at_bound


def make_sparse_groups(seed, family, groups=60):
    """Return groups with few rows and many zeros, so that most are separated."""
    rng = np.random.default_rng(seed)
    g = np.arange(groups).repeat(rng.integers(8, 40, groups))
    a, b, x = (rng.integers(0, count, len(g)) for count in (4, 4, 3))
    z, flag = rng.integers(-4, 5, len(g)) / 2, (rng.random(len(g)) < 0.2) * 1
    eta = 0.7 * z - 0.5 * flag + rng.normal(-0.5, 0.7, groups)[g]
    y = rng.poisson(np.exp(eta - 0.7)) if family == "poisson" else (rng.random(len(g)) < 1 / (1 + np.exp(-eta))) * 1
    return pl.DataFrame({"g": g, "a": a, "b": b, "x": x, "z": z, "flag": flag, "y": y})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("effects", ["", "a", "a + b"])
@pytest.mark.parametrize("seed", range(2))
def test_separated_rows_match_linear_programming(seed, family, effects):
    data, names = make_sparse_groups(seed, family), effects.split(" + ") if effects else []
    formula = " | ".join(filter(None, ["y ~ z + x + flag", effects]))
    # With 8 trials per row, no binomial fit is `short_panel`. A constant weight changes no estimate.
    result = groupfit.fit(data, formula=formula, by="g", family=family, se="classical", weights="8")
    predictions, seen_outcomes = groupfit.predict(result, data), set()
    for fit, rows in zip(result.fits.iter_rows(named=True), predictions.partition_by("g"), strict=True):
        levels = [rows.select(names).to_dummies().to_numpy()] if names else []
        design, y = np.column_stack([np.ones(len(rows)), *levels, rows["z", "x", "flag"]]), rows["y"].to_numpy()
        is_retained = ~find_separated_rows(design, y, family)
        seen_outcomes.add((fit["status"] == "separated", is_retained.all()))
        rank, without_slopes = (
            np.linalg.matrix_rank(matrix) if is_retained.any() else 0
            for matrix in (design[is_retained], design[is_retained, :-3])
        )
        if not is_retained.all() and rank in (without_slopes, is_retained.sum()):
            assert fit["status"] == "separated", fit
        else:
            assert (fit["n"], fit["n_dropped"], fit["df_resid"]) == (
                is_retained.sum(),
                (~is_retained).sum(),
                is_retained.sum() - rank,
            ), fit
            assert (fit["status"] == "collinear") == (rank < without_slopes + 3), fit
            expected = sm.GLM(y[is_retained], orth(design[is_retained]), FAMILIES[family]).fit(tol=1e-12, maxiter=300)
            np.testing.assert_allclose(
                rows["predicted"].filter(is_retained), expected.fittedvalues, rtol=1e-6, atol=1e-9
            )
    assert len(seen_outcomes) > 1


def test_complete_and_quasi_separation_are_detected_but_overlap_is_fitted():
    x = {"complete": [1, 2, 3, 4, 5, 6], "quasi": [1, 2, 3, 3, 5, 6], "overlap": [1, 2, 4, 3, 5, 6]}
    rows = pl.concat(pl.DataFrame({"g": g, "x": x_values, "y": [0, 0, 0, 1, 1, 1]}) for g, x_values in x.items())
    fits = groupfit.fit(rows, x="x", y="y", by="g", family="binomial").fits
    slope = sm.Logit([0, 0, 0, 1, 1, 1], sm.add_constant(x["overlap"])).fit(disp=0).params[1]
    assert fits["g", "status", "slope"].rows() == [
        ("complete", "separated", None),
        ("overlap", "ok", pytest.approx(slope)),
        ("quasi", "separated", None),
    ]


def test_separation_by_a_linear_combination_is_detected():
    """Table 1 of Correia, Guimarães and Zylkin (2019): x2 + 1.5·x3 − 2.5·x4 separates the first three rows."""
    rows = pl.DataFrame(
        {
            "y": [0, 0, 0, 0, 1, 2, 3, 4, 5],
            "x2": [-1, 2, 0, 0, 3, 6, 5, 7, 4],
            "x3": [5, 0, -6, 0, 3, 6, 5, 7, 4],
            "x4": [3, 1, -3, 0, 3, 6, 5, 7, 4],
        }
    )
    result = groupfit.fit(rows, formula="y ~ x2 + x3 + x4", family="poisson")
    assert result.fits["status", "n", "n_dropped", "dropped_terms"].row(0) == ("collinear", 6, 3, "x3, x4")
    expected = sm.GLM(rows["y"][3:].to_numpy(), sm.add_constant(rows["x2"][3:].to_numpy()), FAMILIES["poisson"]).fit()
    np.testing.assert_allclose(result.terms["estimate"][:2], expected.params)


@pytest.mark.parametrize(("tiny", "separated"), [(0, 1), (3, 0)])
def test_separation_by_two_effects_is_detected_only_for_exact_zeros(tiny, separated):
    """From ppmlhdfe's primer. Three more rows with a tiny y end the separation, but mislead a rule on μ."""
    rows = [(0.0, 1, 1), (1, 1, 1), (0, 2, 1), (0, 2, 2), (1, 2, 2), *[(1e-6, 2, 1)] * tiny]
    rows = pl.DataFrame(rows, ["y", "a", "b"], orient="row").with_columns(x=pl.int_range(pl.len()) % 3)
    fits = groupfit.fit(
        pl.concat([rows, rows.with_columns(x=1 - pl.col("x"))]), formula="y ~ x | a + b", family="poisson"
    ).fits
    assert fits["status", "n_dropped"].row(0) == ("ok", 2 * separated)


def test_separated_or_overflowing_group_does_not_affect_other_groups():
    rng = np.random.default_rng(0)
    regular_rows = pl.DataFrame(
        {"g": rng.integers(0, 30, 3000), "x": rng.normal(size=3000), "y": rng.integers(0, 2, 3000)}
    )
    x = np.r_[-np.logspace(-9, 9, 50), np.logspace(-9, 9, 50)]
    extreme_rows = pl.concat(
        pl.DataFrame({"g": np.full(100, g), "x": x * scale, "y": (x > 0) * 1}) for g, scale in ((30, 1), (31, 1e200))
    )
    regular_fits, all_fits = (
        groupfit.fit(rows, x="x", y="y", by="g", family="binomial").fits
        for rows in (regular_rows, pl.concat([regular_rows, extreme_rows]))
    )
    np.testing.assert_allclose(all_fits["slope"][:30], regular_fits["slope"], rtol=1e-8)
    assert all_fits["status", "slope"][30:].rows() == [("separated", None), ("out_of_range", None)]
