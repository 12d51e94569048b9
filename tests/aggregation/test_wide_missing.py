"""Wide models with missing values, on both sides of each width at which the generated SQL changes."""

import numpy as np
import polars as pl
import pytest

import groupfit
from groupfit.aggregation import aggregate, residual_moments
from groupfit.aggregation.basis import MAX_SCALAR_TERMS

GROUP_SIZE = 80
# An hc pass lists x_count + 2 terms, and a basis x_count. At 20 x the sums exceed MAX_SUMS_PER_PASS.
X_COUNTS = [*range(MAX_SCALAR_TERMS - 2, MAX_SCALAR_TERMS + 2), 2 * MAX_SCALAR_TERMS, 2 * MAX_SCALAR_TERMS + 1, 20]


def make_table(x_count, group_count):
    """Return the x names and rows with NULL, NaN and inf in each role. The offset of group 0 forces refinement."""
    rng = np.random.default_rng(x_count)
    groups = np.arange(group_count).repeat(GROUP_SIZE)
    x = rng.normal(size=(x_count, len(groups)))
    noise = rng.normal(size=(2, len(groups)))
    x_names = [f"x{index}" for index in range(x_count)]
    columns = dict(zip(x_names, x + 1e6 * (groups == 0), strict=True))
    columns |= {"y": x.sum(axis=0) + noise[0], "y2": x[1] + noise[1], "w": rng.uniform(0.5, 2, len(groups))}
    table = pl.DataFrame({"g": groups, **columns})
    return x_names, table.with_columns(
        table[name].scatter([3 * index, 3 * index + 1, 3 * index + 2], [None, np.nan, np.inf])
        for index, name in enumerate([x_names[0], x_names[-1], "y", "y2", "w"])
    )


def fit_with_numpy(rows, x_names, y_name, weights, se):
    """Return the row count, the slopes and their standard standard_errors, by QR on the complete rows."""
    values = rows.select(*x_names, y_name, weights or pl.lit(1.0)).to_numpy()
    values = values[np.isfinite(values).all(axis=1)]
    centered, root_weights = values[:, :-1] - values[0, :-1], np.sqrt(values[:, -1])
    design = np.column_stack([np.ones(len(values)), centered[:, :-1]]) * root_weights[:, None]
    q, r = np.linalg.qr(design)
    pseudo_inverse, y = np.linalg.solve(r, q.T), centered[:, -1] * root_weights
    residuals = y - q @ (q.T @ y)
    variances = {
        "classical": np.full(len(y), residuals @ residuals / (len(y) - len(r))),
        "hc0": residuals**2,
        "hc3": (residuals / (1 - (q**2).sum(axis=1))) ** 2,
    }[se]
    return len(y), (pseudo_inverse @ y)[1:], np.sqrt(pseudo_inverse**2 @ variances)[1:]


def assert_matches_numpy(table, x_names, y_names, weights, se):
    result = groupfit.fit(table, x=x_names, y=y_names, by="g", weights=weights, se=se)
    for (group,), rows in table.group_by("g"):
        for y_name in y_names:
            row_count, slopes, standard_errors = fit_with_numpy(rows, x_names, y_name, weights, se)
            selector = {"g": group} | ({"response": y_name} if len(y_names) > 1 else {})
            assert result.fits.filter(**selector).select("n", "n_dropped").row(0) == (row_count, len(rows) - row_count)
            terms = result.terms.filter(pl.col("term").is_in(x_names), **selector)
            np.testing.assert_allclose(terms["estimate"], slopes, rtol=1e-8, atol=1e-10)
            np.testing.assert_allclose(terms["se"], standard_errors, rtol=1e-7)


@pytest.mark.parametrize("x_count", X_COUNTS)
@pytest.mark.parametrize(
    ("y_names", "weights", "se", "group_count"),
    [(["y"], None, "classical", 6), (["y", "y2"], "w", "hc3", 2)],  # 1 group of 6 is few enough for a semi-join
    ids=["refinement", "hc3"],
)
def test_later_passes_drop_missing_values(x_count, y_names, weights, se, group_count, monkeypatch):
    pass_numbers, run_pass = [], aggregate.run_refinement_pass
    monkeypatch.setattr(aggregate, "run_refinement_pass", lambda bases, n: pass_numbers.append(n) or run_pass(bases, n))
    x_names, table = make_table(x_count, group_count)
    assert_matches_numpy(table, x_names, y_names, weights, se)
    assert 2 in pass_numbers


@pytest.mark.parametrize("x_count", [MAX_SCALAR_TERMS, MAX_SCALAR_TERMS + 1])
def test_refined_hc_pass_drops_missing_values(x_count, monkeypatch):
    monkeypatch.setattr(residual_moments, "MIN_RELATIVE_PIVOT", 2)  # every cell's moments are then refined
    x_names, table = make_table(x_count, 2)
    assert_matches_numpy(table, x_names, ["y"], "w", "hc0")
