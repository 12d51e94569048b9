"""Formulas and options that have two interpretations are rejected, and the remedies in their messages work."""

import json
import re
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import groupfit
from groupfit.config.covariance_types import MAX_LAGS
from groupfit.config.validation import parse_model
from groupfit.execution.effect_check import EffectCheck
from groupfit.formula.r_functions import REFUSED_FUNCTIONS


@pytest.fixture
def rows():
    rng, index = np.random.default_rng(0), np.arange(60)
    columns = {"x": rng.uniform(1, 9, 60), "w": rng.uniform(1, 2, 60), "y": rng.normal(size=60), "z": index % 6 / 4}
    return pl.DataFrame(columns | {"t": index, "store": index % 5}).with_columns(
        d=pl.date(2026, 1, 1) + pl.duration(days="t"), s=pl.format("AB{}", "t")
    )


def fit_with_numpy(y, *columns):
    return np.linalg.lstsq(np.column_stack([np.ones(len(y)), *columns]), y.to_numpy())[0]


@pytest.mark.parametrize("text", ["x:w = 0", "x : w = 0", "x: w = 0", "w:x", "2 * x:w = 1", "x + x:w = 0", "`x`:w = 0"])
def test_unnamed_test_of_interaction_is_rejected(text, rows):
    with pytest.raises(groupfit.UsageError, match="is ambiguous"):
        groupfit.fit(rows, formula="y ~ x * w", test=text)


def test_unnamed_test_of_absent_interaction_is_rejected(rows):
    with pytest.raises(groupfit.UsageError, match="is ambiguous"):
        groupfit.fit(rows, formula="y ~ x + w", test="x:w = 0")


def test_named_tests_estimate_their_terms(rows):
    _, x, w, product = fit_with_numpy(rows["y"], rows["x"], rows["w"], rows["x"] * rows["w"])
    tests = groupfit.fit(rows, formula="y ~ x * w", test=["h1: x:w = 0", "h2:w = 0", "x:x = 0", "w: x + x:w = 0"]).tests
    expected = {"h1": product, "h2": w, "x": x, "w": x + product}
    assert dict(tests["test", "estimate"].rows()) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("options", "term"),
    [
        ({"formula": "y ~ log(x, 10)"}, "log(x, 10)"),
        ({"formula": "y ~ round(x, 1)"}, "round(x, 1)"),
        ({"y": "y", "x": "week(d)"}, "week(d)"),
    ],
)
def test_hypothesis_resolves_term_with_function(options, term, rows):
    result = groupfit.fit(rows, **options, test=f"h1: {term} = 0")
    assert result.tests["estimate"].item() == pytest.approx(result.fits["slope"].item())


def test_rounded_difference_of_dates_follows_time_unit(rows):
    rows = rows.with_columns(start=pl.date(2026, 1, 1))
    fits = groupfit.fit(rows, formula="y ~ round(d - start, 1)", time_unit="week").fits
    assert fits["slope"].item() == pytest.approx(fit_with_numpy(rows["y"], (rows["t"] / 7).round(1))[1])


def test_classical_errors_conflict_with_clusters(rows):
    with pytest.raises(groupfit.UsageError, match='`cluster_by` can\'t be combined with se="classical"'):
        groupfit.fit(rows, formula="y ~ x", se="classical", cluster_by="store")


def test_lags_above_maximum_are_rejected(rows):
    options = {"formula": "y ~ x", "se": "newey-west", "time": "t"}
    assert groupfit.fit(rows, **options, lags=MAX_LAGS).fits["slope_se"].item() > 0
    for lags in (MAX_LAGS + 1, 2**63 - 1, 10**30):
        with pytest.raises(groupfit.UsageError, match=f"`lags` must be at most 1,000,000,000; got {lags}"):
            groupfit.fit(rows, **options, lags=lags)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_holdout_without_rows_publishes_nothing(family, rows):
    with pytest.raises(groupfit.DataError, match='holdout="t > 59"'):
        groupfit.fit(rows, formula="w ~ x", family=family, holdout="t > 59", out="out")
    assert not Path("out/run.json").exists()
    fits = groupfit.fit(rows, formula="w ~ x", family=family, holdout="t > 58", by="store").fits
    assert fits["holdout_n"].sum() == 1


@pytest.mark.parametrize("formula", ["y ~ x | z", "y ~ x | store + z", "y ~ x | sqrt(z)", "y ~ x | I(z + 1)"])
@pytest.mark.parametrize("csv_options", [{}, {"float_precision": 3}, {"separator": ";", "decimal_comma": True}, None])
def test_fractional_effect_is_rejected(formula, csv_options, rows):
    if csv_options is not None:
        rows.write_csv("rows.csv", **csv_options)
    with pytest.raises(groupfit.DataError, match=re.escape("y ~ 1 | x ~ z")):
        groupfit.fit(rows if csv_options is None else "rows.csv", formula=formula)


@pytest.mark.parametrize(
    "options", [{"formula": "y ~ x | factor(z)"}, {"formula": "y ~ x | I(z * 4)"}, {"y": "y", "x": "x", "absorb": "z"}]
)
def test_unambiguous_effect_is_fitted(options, rows):
    expected = fit_with_numpy(rows["y"], rows["x"], rows["z"].to_dummies(drop_first=True).to_numpy())[1]
    assert groupfit.fit(rows, **options).fits["slope"].item() == pytest.approx(expected)


def test_ivreg_formula_with_control_names_instrument_syntax(rows):
    with pytest.raises(groupfit.UsageError, match=re.escape("y ~ w | x ~ z")):
        groupfit.fit(rows, formula="y ~ x + w | store + w")


def test_text_effect_is_validated_on_all_batches():
    check = EffectCheck(parse_model(formula="y ~ x | z"))
    check.add_levels(pl.DataFrame({"cell_1": ["250.01", None]}))
    with pytest.raises(groupfit.DataError, match=r"250\.01"):
        check.validate_levels()
    check.add_levels(pl.DataFrame({"cell_1": ["V45.81"]}))
    check.validate_levels()


@pytest.mark.parametrize("name", [name for name, remedy in REFUSED_FUNCTIONS.items() if remedy])
def test_remedy_for_rejected_function_works(name, rows):
    with pytest.raises(groupfit.UsageError, match=rf"{name}\(\)") as error:
        groupfit.fit(rows, formula=f"y ~ {name}(x)")
    term = re.search(r"[Ww]rite (.*)\.$", str(error.value))[1]
    assert groupfit.fit(rows, formula=f"y ~ {term}").fits["status"].item() == "ok"


@pytest.mark.parametrize("term", ["trunc(x, 1)", "substr(s, 2)", "round(x, w)", "round(x, 0.5)", "format(x)"])
def test_untested_call_is_rejected(term):
    with pytest.raises(groupfit.UsageError, match=re.escape(term.partition("(")[0] + "()")):
        parse_model(formula=f"y ~ x | {term}")


def test_stored_model_with_rejected_options_still_predicts(rows):
    """The terms are those that 0.3.0 stored for y ~ round(x, 1) + log(w, 10) + week(d) + w | z."""
    terms = ["round_even(x, 1)", "(ln(w) / ln(10))", "week(d)", "w"]
    options = {"se": "newey-west", "time": "t", "test": "h1: w = 0"}
    groupfit.fit(rows, y="y", x=terms, absorb="z", **options, out="out")
    expected = groupfit.predict("out", rows)["predicted"]
    tests = ["week:w = 0", "h1: round(x, 1) + log(w, 10) + week(d) = 0"]
    for path in Path("out").rglob("run.json"):
        summary = json.loads(path.read_text())
        summary["model"] |= {"test": tests, "lags": 10**12}
        path.write_text(json.dumps(summary))
    assert groupfit.predict("out", rows)["predicted"].to_list() == pytest.approx(expected.to_list())
