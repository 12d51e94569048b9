"""Random models on unbalanced panels, compared with R, fixest 0.14.2, MASS and sandwich (see regenerate*.py)."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from scipy import stats

import groupfit

DIRECTORY = Path(__file__).parent
PREFIXES = ("", "family_", "formula_", "rolling_", "shift_")  # of each pair of files of models and expected values
MODELS = [
    (prefix, index, json.loads(line))
    for prefix in PREFIXES
    for index, line in enumerate((DIRECTORY / f"{prefix}models.jsonl").read_text().splitlines())
]


@pytest.fixture(scope="module")
def panels():
    """The rows for each prefix. Lags need a panel with one row for each firm and year."""
    shared_panels = pl.read_csv(DIRECTORY / "panels.csv")
    return dict.fromkeys(PREFIXES, shared_panels) | {"shift_": pl.read_csv(DIRECTORY / "shift_panels.csv")}


@pytest.fixture(scope="module")
def r_results():
    options = {"infer_schema_length": None, "schema_overrides": {"df": pl.Float64}}
    return {prefix: pl.read_csv(DIRECTORY / f"{prefix}expected.csv.gz", **options) for prefix in PREFIXES}


@pytest.mark.parametrize(
    ("prefix", "index", "model"), MODELS, ids=[f"{prefix}{index} {model['formula']}" for prefix, index, model in MODELS]
)
def test_random_model_matches_r(prefix, index, model, panels, r_results):
    expected = r_results[prefix].filter(model=index)
    result = groupfit.fit(
        panels[prefix], by="g", **{name: value for name, value in model.items() if name != "window_end"}
    )
    is_compared = pl.col("window_end") == model["window_end"] if "window_end" in model else pl.lit(True)
    actual_terms, actual_fits = (table.filter(is_compared) for table in (result.terms, result.fits))
    terms, fits = actual_terms.drop_nulls("estimate"), expected.group_by("g", maintain_order=True).first()
    # fixest lists the endogenous terms before the others too, so the order is enough to pair them.
    assert terms["g"].to_list() == expected["g"].to_list()
    np.testing.assert_allclose(terms["estimate"], expected["estimate"], rtol=1e-6, atol=1e-8)
    # Where a variance is repaired to 0, fixest gives a standard error of 1e-8. A term without df has no error.
    expected_se = np.where(expected["df"].is_null(), 1e-8, expected["se"])
    np.testing.assert_allclose(terms["se"].fill_null(1e-8), expected_se, rtol=1e-6)
    terms, expected = (table.filter(terms["se"].is_not_null()) for table in (terms, expected))
    np.testing.assert_allclose(terms["df"].fill_null(np.inf), expected["df"], rtol=1e-5)
    p = 2 * stats.t.sf((expected["estimate"] / expected["se"]).abs(), expected["df"])
    np.testing.assert_allclose(terms["p"], p, rtol=1e-4)
    for name in fits.columns[fits.get_column_index("df") + 1 :]:
        if (is_present := fits[name].is_not_null()).any():
            np.testing.assert_allclose(actual_fits[name].filter(is_present), fits[name].filter(is_present), rtol=1e-5)
