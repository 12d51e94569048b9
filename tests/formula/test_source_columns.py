"""Formulas whose meaning depends on the source: categories without C(), a categorical y, `.` and `pi`."""

from datetime import date, datetime, timedelta
from pathlib import Path

import duckdb
import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import groupfit
from groupfit.formula.sql_keywords import SQL_KEYWORDS


@pytest.fixture
def rows():
    rng = np.random.default_rng(0)
    x, plan = rng.normal(size=120), rng.choice(["pro", "basic", "plus"], 120)
    y = x + (plan == "pro") + rng.normal(size=120)
    return pl.DataFrame({"y": y, "x": x, "plan": plan, "paid": np.where(y > 0.3, "yes", "no"), "g": np.arange(120) % 2})


def assert_same_terms(actual, expected):
    assert_frame_equal(actual.terms.drop("run_id"), expected.terms.drop("run_id"))


def get_estimates(result):
    return dict(result.terms.select("term", "estimate").rows())


def test_words_are_a_category_through_refresh_rollup_and_predict(rows):
    Path("in").mkdir()
    rows.filter(plan="pro").write_csv("in/1.csv")
    options = {"formula": "y ~ x * plan", "by": "g", "out": "out"}
    groupfit.fit("in", **options)
    rows.filter(pl.col("plan") != "pro").write_csv("in/2.csv")
    result, expected = groupfit.fit("in", **options), groupfit.fit(rows, formula="y ~ x * C(plan)", by="g")
    assert result.summary["files_read"] == 1
    assert_same_terms(result, expected)
    assert_same_terms(groupfit.rollup("out"), groupfit.fit(rows, formula="y ~ x * C(plan)"))
    np.testing.assert_allclose(
        groupfit.predict(result, rows)["predicted"], groupfit.predict(expected, rows)["predicted"]
    )


def test_declared_category_keeps_its_order(rows):
    rows = rows.with_columns(pl.col("plan").cast(pl.Enum(["pro", "plus", "basic"])))
    result = groupfit.fit(rows, formula="y ~ plan", test="all: C(plan)")
    assert result.terms["term"].to_list() == ["intercept", "plan=plus", "plan=basic"]
    assert result.tests["df"].item() == 2


def test_words_in_a_partition_a_lookup_or_after_missing_values_are_categories(rows):
    expected = groupfit.fit(rows, formula="y ~ x + C(plan)")
    rows.write_parquet("hive", partition_by="plan")
    assert_same_terms(groupfit.fit("hive", formula="y ~ x + plan"), expected)
    rows.with_row_index("id").select("id", "plan").write_csv("plans.csv")
    facts = rows.with_row_index("id").drop("plan")
    assert_same_terms(groupfit.fit(facts, formula="y ~ x + plan", join="plans.csv", on="id"), expected)
    pl.concat([rows.sample(5000, with_replacement=True).with_columns(plan=pl.lit(None, pl.String)), rows]).write_csv(
        "late.csv"
    )
    assert_same_terms(groupfit.fit("late.csv", formula="y ~ x + plan"), expected)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["1", "2", "three", "4"], "three"),
        (["1 EUR", "2 EUR", "3 EUR"], "1 EUR"),
        (["unknown"] * 5000 + ["1", "2"], "both words and numbers"),
    ],
)
def test_numbers_with_words_are_an_error(values, message):
    pl.DataFrame({"x": values, "y": range(len(values))}).write_csv("data.csv")
    with pytest.raises(groupfit.DataError, match=message):
        groupfit.fit("data.csv", formula="y ~ x")


def test_second_level_of_binomial_y_is_the_success(rows):
    rows.sort("paid", descending=True).write_csv("data.csv")
    expected = groupfit.fit(rows, formula="I(y > 0.3) ~ x", family="binomial")
    result = groupfit.fit("data.csv", formula="paid ~ x", family="binomial")
    assert get_estimates(result) == pytest.approx(get_estimates(expected))
    np.testing.assert_allclose(groupfit.predict(result, rows)["residual"], groupfit.predict(expected, rows)["residual"])
    declared = rows.with_columns(pl.col("paid").cast(pl.Enum(["yes", "no"])))
    reversed_result = groupfit.fit(declared, formula="paid ~ x", family="binomial")
    np.testing.assert_allclose(reversed_result.terms["estimate"], -expected.terms["estimate"])


def test_third_level_of_binomial_y_is_an_error(rows):
    with pytest.raises(groupfit.DataError, match='two levels in "plan"'):
        groupfit.fit(rows, formula="plan ~ x", family="binomial")
    rows.write_csv("1.csv")
    rows.with_columns(paid=pl.lit("Yes")).write_csv("2.csv")
    with pytest.raises(groupfit.DataError, match=r'two levels in "paid".*"Yes"'):
        groupfit.fit("*.csv", formula="paid ~ x", family="binomial")


@pytest.mark.parametrize(
    ("formula", "explicit"),
    [
        ("y ~ .", "y ~ x + C(plan) + C(paid)"),
        ("exp(y) ~ . - PAID - 1", "exp(y) ~ x + C(plan) - 1"),
        ("y ~ .^2 | paid", "y ~ x * C(plan) | paid"),
        ("y ~ . + `x` + I(x^2) - paid - plan", "y ~ `x` + I(x^2)"),
    ],
)
def test_dot_stands_for_the_other_columns(formula, explicit, rows):
    rows.with_row_index("").write_csv("data.csv")
    assert_same_terms(groupfit.fit("data.csv", formula=formula, by="g"), groupfit.fit(rows, formula=explicit, by="g"))


def test_column_named_pi_precedes_the_constant(rows):
    slope = get_estimates(groupfit.fit(rows, formula="y ~ x"))["x"]
    assert groupfit.fit(rows, formula="y ~ I(pi * x)").fits["slope"].item() == pytest.approx(slope / np.pi)
    with_column = groupfit.fit(rows.with_columns(pi=2), formula="y ~ I(pi * x)")
    assert with_column.fits["slope"].item() == pytest.approx(slope / 2)
    assert groupfit.fit(rows, formula="y ~ ifelse(x > 0, x, NA)").fits["n"].item() == (rows["x"] > 0).sum()


def test_keyword_names_a_column_in_an_expression(rows):
    keywords = duckdb.sql("FROM duckdb_keywords() WHERE keyword_category IN ('reserved', 'type_function')").fetchall()
    assert {keyword for keyword, _ in keywords} - {"true", "false", "null"} == SQL_KEYWORDS
    result = groupfit.fit(rows.rename({"x": "order", "g": "End"}), formula="y ~ order * End + I(order^2)")
    np.testing.assert_allclose(
        result.terms["estimate"], groupfit.fit(rows, formula="y ~ x * g + I(x^2)").terms["estimate"]
    )


@pytest.mark.parametrize("start", [date(1970, 1, 1), datetime(1970, 1, 1)])
@pytest.mark.parametrize(("time_unit", "days"), [("day", 1), ("week", 7)])
def test_date_in_a_product_counts_time_units(start, time_unit, days, rows):
    offsets = 20_000 + np.arange(120)
    rows = rows.with_columns(day=pl.Series([start + timedelta(int(offset)) for offset in offsets]), t=offsets / days)
    result = groupfit.fit(rows, formula="y ~ g * day", time_unit=time_unit)
    expected = groupfit.fit(rows, formula="y ~ g * t")
    np.testing.assert_allclose(result.terms["estimate"], expected.terms["estimate"], rtol=1e-6)
    np.testing.assert_allclose(
        groupfit.predict(result, rows)["predicted"], groupfit.predict(expected, rows)["predicted"], rtol=1e-6
    )


@pytest.mark.parametrize("start", [date(1970, 1, 1), datetime(1970, 1, 1)])
@pytest.mark.parametrize(("term", "time_unit", "days"), [("poly(day, 2)", "day", 1), ("day + I(day^2)", "week", 7)])
def test_power_of_a_date_counts_time_units(start, term, time_unit, days, rows):
    offsets = 20_000 + np.arange(120)
    rows = rows.with_columns(day=pl.Series([start + timedelta(int(offset)) for offset in offsets]))
    result = groupfit.fit(rows, formula=f"y ~ {term}", time_unit=time_unit)
    expected = np.polynomial.Polynomial.fit(offsets / days, rows["y"].to_numpy(), 2)
    np.testing.assert_allclose(groupfit.predict(result, rows)["predicted"], expected(offsets / days), rtol=1e-6)
    if "poly" not in term:
        np.testing.assert_allclose(result.terms["estimate"], expected.convert().coef, rtol=1e-6)


def test_lead_of_a_category_is_a_binomial_response(rows):
    rows = rows.with_row_index("t").with_columns(paid=pl.when(pl.col("t") != 7).then("paid"))
    rows.write_csv("rows.csv")
    options = {"formula": "lead(paid) ~ x + paid", "family": "binomial", "time": "t"}
    shifted = rows.with_columns(next_paid=pl.col("paid").shift(-1) == "yes")
    expected = groupfit.fit(shifted, formula="next_paid ~ x + C(paid)", family="binomial")
    result = groupfit.fit("rows.csv", **options)
    assert_same_terms(result, expected)
    np.testing.assert_allclose(
        groupfit.predict(result, rows)["residual"], groupfit.predict(expected, shifted)["residual"]
    )
    rows.tail(1).with_columns(t=120, paid=pl.lit("later")).write_csv("third_level.csv")
    with pytest.raises(groupfit.DataError, match='two levels in "paid".*"later"'):
        groupfit.fit(["rows.csv", "third_level.csv"], **options)


def test_power_of_a_dot_without_some_columns(rows):
    result = groupfit.fit(rows, formula="y ~ (. - paid - plan)^2")
    assert_same_terms(result, groupfit.fit(rows, formula="y ~ x * g"))
