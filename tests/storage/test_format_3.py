"""Release 0.3.0 wrote the fixtures from ROWS, with the options in MODELS. Never regenerate them."""

import shutil
from datetime import date

import numpy as np
import polars as pl
import pytest
from scipy import stats

import groupfit

ROWS = pl.DataFrame(
    {
        "g": ["a"] * 24 + ["b"] * 24,
        "x": [float(row * 7 % 11) for row in range(48)],
        "z": [float(row * 5 % 13) for row in range(48)],
        "y": [row * 7 % 11 + row * row % 7 + 1 for row in range(48)],
        "unit": [row % 6 for row in range(48)],
        "day": [date(2026, 1, 1 + row % 24) for row in range(48)],
    }
)
MODELS = {
    "line": {"x": "x", "holdout": "unit = 5"},
    "clustered": {"x": ["x", "z"], "absorb": "unit", "cluster_by": "unit", "test": "equal: x = z"},
    "poisson": {"x": ["x", "z"], "family": "poisson"},
    "backtest": {"x": "x", "time": "day", "window": "12d", "every": "4d", "backtest": True},
}


@pytest.fixture
def fixture_directory(root):
    return root / "tests/storage/format_3"


def fit_current_release(name, **options):
    return groupfit.fit(ROWS, y="y", **MODELS[name], **options)


@pytest.mark.parametrize("name", MODELS)
def test_every_view_and_the_report_open(fixture_directory, name):
    directory = fixture_directory / name
    views = groupfit.query(directory, "SELECT DISTINCT table_name FROM information_schema.tables")["table_name"]
    assert {"fits", "terms", "adjusted", "pooled", "changes"} <= set(views)
    for view in views:
        groupfit.query(directory, f'FROM "{view}"')
    result = groupfit.load(directory)
    assert len(result.adjusted) == len(result.changes) == len(result.terms) and len(result.pooled) and str(result)
    groupfit.report(result, out="page.html")


@pytest.mark.parametrize("name", MODELS)
def test_predictions_match_a_new_fit(fixture_directory, name):
    stored, current = groupfit.load(fixture_directory / name), fit_current_release(name, by="g")
    np.testing.assert_allclose(stored.terms["estimate"], current.terms["estimate"])
    rows = ROWS.filter(pl.col("day") > date(2026, 1, 20))
    predicted = groupfit.predict(stored, rows)["predicted"]
    assert predicted.null_count() == 0
    np.testing.assert_allclose(predicted, groupfit.predict(current, rows)["predicted"])


@pytest.mark.parametrize("name", ["line", "clustered", "backtest"])
def test_rollup_matches_a_new_fit(fixture_directory, name):
    rollup, current = groupfit.rollup(fixture_directory / name), fit_current_release(name)
    np.testing.assert_allclose(rollup.terms["estimate", "se", "p"], current.terms["estimate", "se", "p"])


def test_stored_p_values_are_unchanged(fixture_directory):
    terms = groupfit.load(fixture_directory / "clustered").terms
    np.testing.assert_allclose(terms["p"], 2 * stats.t.sf(terms["t"].abs(), 5))


def test_new_run_is_compared_with_a_format_3_run(fixture_directory):
    shutil.copytree(fixture_directory / "clustered", "out", symlinks=True)
    rows = ROWS.with_columns(y=pl.col("y") + pl.col("x"))
    result = groupfit.fit(rows, y="y", by="g", out="out", **MODELS["clustered"])
    np.testing.assert_allclose(result.changes.filter(term="x")["change"], 1)
