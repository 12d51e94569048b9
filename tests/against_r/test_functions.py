"""The functions of formulas, against the values that functions.R stored."""

import gzip
import json
import re
from pathlib import Path

import duckdb
import numpy as np
import polars as pl
import pytest

import groupfit
from groupfit.formula.parser import parse_formula
from groupfit.formula.r_functions import REFUSED_FUNCTIONS, TESTED_ARGUMENT_COUNTS
from groupfit.formula.r_syntax import RParser
from groupfit.formula.sql_translation import REMEDIES

EXPECTED = json.loads(gzip.decompress(Path(__file__).with_name("functions.json.gz").read_bytes()))
ROWS = pl.DataFrame(EXPECTED["rows"], strict=False).with_columns(pl.col("t").str.to_datetime("%F %T%.f"), y=1.0)
# These are step functions, so a difference in the last bit would be another level.
STEP_FUNCTION_PATTERN = re.compile(r"round|floor|ceiling|trunc|.*%/%")


@pytest.mark.parametrize("expression", EXPECTED["values"])
def test_function_matches_r(expression):
    [regressor] = parse_formula(f"y ~ I({expression})").regressors
    fits = groupfit.fit(ROWS.with_row_index("row_index"), y="y", by=["row_index", f"({regressor.numeric})"]).fits
    actual, expected = fits.sort("row_index").to_series(1), EXPECTED["values"][expression]
    if actual.dtype.is_float():  # a fit drops an infinite value as it does a missing one
        actual = actual.set(~actual.is_finite().fill_null(False), None)
    if actual.dtype == pl.String:  # an empty text is a missing level
        assert [text or None for text in actual] == [text or None for text in expected]
    else:
        rtol, atol = (0, 0) if STEP_FUNCTION_PATTERN.match(expression) else (1e-13, 1e-15)
        np.testing.assert_allclose(np.array(actual.to_list(), float), np.array(expected, float), rtol, atol)


def test_every_allowed_argument_count_is_tested():
    calls = [RParser(expression).parse_expression() for expression in EXPECTED["values"]]
    allowed = {(name, count) for name, counts in TESTED_ARGUMENT_COUNTS.items() for count in counts}
    assert allowed <= {(call.head, len(call.arguments)) for call in calls}


def test_every_function_that_r_shares_with_duckdb_is_tested_or_rejected():
    query = "SELECT function_name FROM duckdb_functions() WHERE function_type IN ('scalar', 'macro')"
    shared_names = {name for (name,) in duckdb.sql(query).fetchall()} & set(EXPECTED["names"])
    reserved_words = {"if", "repeat"}  # R can't call these with SQL's arguments
    assert {"week", "substr"} <= shared_names
    assert shared_names - reserved_words <= {*TESTED_ARGUMENT_COUNTS, *REFUSED_FUNCTIONS, *REMEDIES}


@pytest.mark.parametrize("never_treated_cohort", [10000, 0, None])
def test_remedy_for_sunab_matches_fixest(never_treated_cohort):
    panel = pl.DataFrame(EXPECTED["panel"], strict=False).with_columns(
        pl.col("cohort").replace(10000, never_treated_cohort), treated=(pl.col("cohort") < 10000).cast(int)
    )
    with pytest.raises(groupfit.UsageError) as error:
        groupfit.fit(panel, formula="y ~ sunab(cohort, period) | unit + period")
    terms = groupfit.fit(panel, formula=re.search(r"y ~ .*(?=\.$)", str(error.value))[0]).terms
    actual = {}
    for term, estimate in terms["term", "estimate"].rows():
        cohort, period = map(int, term.rpartition("=")[2].split("_"))
        actual[f"period::{period - cohort}:cohort::{cohort}"] = estimate
    assert actual == pytest.approx(EXPECTED["sunab"], rel=1e-9)
