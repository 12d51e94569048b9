"""Release 0.2.0 wrote the fixtures from ROWS, with the models that their run.json show. Never regenerate them."""

import shutil
from datetime import datetime

import numpy as np
import polars as pl
import pytest
import statsmodels.formula.api as smf

import groupfit

ROWS = pl.DataFrame(
    {
        "g": ["a"] * 6 + ["b"] * 6,
        "x": [1.0, 2, 3, 4, 5, 6] * 2,
        "y": [1.0, 3, 4, 8, 7, 9, 2, 2, 8, 5, 9, 12],
        "w": [1.0, 2] * 6,
        "a": [2, 2, 4, 4, 3, 3] * 2,
        "b": [2, 2, 1, 1, 1, 1] * 2,
        "at": [datetime(2026, 1, 1 + row // 2, 12 * (row % 2)) for row in range(6)] * 2,
    }
)
FORMULAS = {"weighted": "np.log(y) ~ x", "power": "y ~ x + C(a ** b)", "category": "y ~ x + C(b)"}


@pytest.fixture
def fixture_directory(root):
    return root / "tests/storage/format_2"


def fit_reference_model(name, rows):
    return smf.wls(FORMULAS[name], rows.to_pandas(), weights=rows["w"].to_numpy() if name == "weighted" else 1.0).fit()


@pytest.mark.parametrize("name", FORMULAS)
def test_stored_model_keeps_its_meaning(fixture_directory, name):
    result, group_rows = groupfit.load(fixture_directory / name), ROWS.filter(g="a")
    assert result.terms.filter(g="a", term="x")["estimate"].item() == pytest.approx(
        fit_reference_model(name, group_rows).params["x"]
    )
    np.testing.assert_allclose(
        groupfit.predict(result, group_rows)["predicted"], fit_reference_model(name, group_rows).fittedvalues
    )
    rollup = groupfit.rollup(result, out="coarse")
    assert rollup.terms.filter(term="x")["estimate"].item() == pytest.approx(
        fit_reference_model(name, ROWS).params["x"]
    )
    np.testing.assert_allclose(
        groupfit.predict("coarse", ROWS)["predicted"], fit_reference_model(name, ROWS).fittedvalues
    )


@pytest.mark.parametrize("name", [*FORMULAS, "rolling"])
def test_every_view_and_the_report_open(fixture_directory, name):
    result = groupfit.load(fixture_directory / name)
    assert len(result.adjusted) == len(result.changes) == len(result.terms) and len(result.pooled) and str(result)
    groupfit.report(result, out="page.html")


def test_statistics_that_format_2_lacks_are_null(fixture_directory):
    assert groupfit.rollup(fixture_directory / "weighted").fits["aic", "n_undefined"].row(0) == (None, None)


def test_observation_window_still_counts_days(fixture_directory):
    fits = groupfit.rollup(fixture_directory / "rolling").fits
    last = ROWS.filter(pl.col("at") >= datetime(2026, 1, 2))
    assert fits["n"].to_list() == [4, 8, 8]
    assert fits["slope"][-1] == pytest.approx(np.polyfit(last["x"], last["y"], 1)[0])


def test_new_run_is_compared_with_a_format_2_run(fixture_directory):
    shutil.copytree(fixture_directory / "category", "out", symlinks=True)
    result = groupfit.fit(ROWS.with_columns(y=pl.col("y") + pl.col("x")), x=["x", "C(b)"], y="y", by="g", out="out")
    np.testing.assert_allclose(result.changes.filter(term="x")["change"], 1)
