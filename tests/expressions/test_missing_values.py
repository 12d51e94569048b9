"""Missing and undefined values in terms, and terms that R and SQL read differently. Expected values follow R."""

from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest

import groupfit
from oracle import assert_same_fits, make_regression_data

ROW = pl.DataFrame({"temp": [None], "promo": [None], "t": [5.0], "y": [1.0]}).cast({"temp": float, "promo": str})


def evaluate_term(term):
    """Return the value of `term` in ROW, whose temp and promo are missing."""
    return groupfit.fit(ROW, y="y", by=term).fits[0, 0]


@pytest.mark.parametrize(
    "term",
    [
        "greatest(65 - temp, 0)",
        "least(temp, t)",
        "pmax(temp, 0)",
        "concat(promo, '-', t)",
        "concat_ws('-', promo, t)",
        "CASE WHEN temp < 65 THEN 65 - temp ELSE 0 END",
        "CASE WHEN temp < 65 THEN 'cold' ELSE 'warm' END",
        "if(temp > 65, temp - 65, 0)",
        "ifelse(promo = 'y', 1, 0)",
    ],
)
def test_missing_input_makes_the_term_missing(term):
    assert evaluate_term(term) is None


@pytest.mark.parametrize(
    ("term", "value"),
    [
        ("greatest(coalesce(temp, 60), 0)", 60),
        ("CASE WHEN temp IS NULL THEN 7 WHEN temp < 65 THEN temp ELSE 0 END", 7),
        ("CASE WHEN promo = 'y' THEN 1 ELSE 0 END", 0),
        ("CASE WHEN t > 3 THEN t ELSE temp END", 5),
        ("least(t, 3)", 3),
    ],
)
def test_null_tested_or_unused_input_leaves_the_term_defined(term, value):
    assert evaluate_term(term) == value


def test_t_in_a_formula_is_true():
    rows = make_regression_data(0).with_columns(t=pl.col("z"), flag=pl.col("x") > 10)
    actual, expected = (groupfit.fit(rows, formula=f"y ~ I(flag == {true})").fits for true in ("T", "TRUE"))
    assert_same_fits(actual, expected)


@pytest.mark.parametrize("y", ["ln(units)", "log10(units)", "sqrt(units - 1)", "2 * ln(units / w)"])
def test_many_undefined_responses_give_the_status_y_undefined(y):
    row = pl.int_range(pl.len()).over("g")
    units = pl.when(row < pl.col("g") * 5).then(0).when(row < 100).then(2 + pl.col("x").abs())
    rows = make_regression_data(0, rows=600, groups=3).with_columns(units=units)
    fits = groupfit.fit(rows, x="x", y=y, by="g").fits
    assert fits["status", "n", "n_undefined"].rows() == [("ok", 100, 0), ("ok", 95, 5), ("y_undefined", 90, 10)]
    assert fits["slope"].is_null().to_list() == [False, False, True]
    assert groupfit.fit(rows, x="x", y=y, by="g", where="units > 0").fits["status"].to_list() == ["ok"] * 3


def test_caret_gives_one_level_for_each_pair():
    row = pl.int_range(pl.len())
    rows = make_regression_data(1).with_columns(a=pl.when(row > 3).then(row % 4), b=row % 3)
    rows = rows.with_columns(pair=pl.col("a") * 10 + pl.col("b"))
    actual, expected = (groupfit.fit(rows, x="x", y="y", absorb=term, cluster_by=term).fits for term in ("a^b", "pair"))
    assert_same_fits(actual, expected)
    assert actual["n_clusters", "n_dropped"].row(0) == (12, 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cluster_by": "g + w"}, "repeat `cluster_by`"),
        ({"absorb": "x"}, "both"),
        ({"absorb": "g * w"}, "a\\^b"),
    ],
)
def test_ambiguous_effect_or_cluster_term_is_rejected(options, message):
    with pytest.raises(groupfit.UsageError, match=message):
        groupfit.fit(make_regression_data(0), x="x", y="y", **options)


def test_declared_level_order_is_kept():
    sizes = ["small", "medium", "large"]
    make_regression_data(2, groups=3).with_columns(
        size=pl.col("g").replace_strict(range(3), sizes).cast(pl.Enum(sizes))
    ).write_parquet("a.parquet")
    terms = groupfit.fit("a.parquet", formula="y ~ C(size)").terms
    assert terms["term", "relative_to"][1:].rows() == [("size=medium", "size=small"), ("size=large", "size=small")]


def test_float32_column_that_differs_only_by_rounding_is_collinear():
    rows = make_regression_data(3).with_columns(copy=(pl.col("x") * 1.8 + 32).cast(pl.Float32))
    assert groupfit.fit(rows, x=["x", "copy"], y="y").fits["status", "dropped_terms"].row(0) == ("collinear", "copy")
    nearly_dependent = rows.with_columns(copy=(pl.col("x") + pl.col("z") * 1e-3).cast(pl.Float32))
    assert groupfit.fit(nearly_dependent, x=["x", "copy"], y="y").fits["status"].item() == "ok"


@pytest.mark.parametrize(("window", "every", "sizes"), [("24obs", None, range(1, 25)), ("30obs", "1d", [24, 30])])
def test_observation_window_counts_distinct_times(window, every, sizes):
    hours = np.datetime64("2026-01-01T00", "us") + np.arange(240) * np.timedelta64(1, "h")
    rows = make_regression_data(4, rows=240).with_columns(at=hours)
    fits = groupfit.fit(rows, x="x", y="y", time="at", window=window, every=every).fits
    last = rows.tail(max(sizes))
    assert fits["n"].unique().to_list() == list(sizes)
    assert fits["slope"][-1] == pytest.approx(np.polyfit(last["x"], last["y"], 1)[0])


def test_na_text_in_a_compared_response_is_rejected():
    Path("a.csv").write_text("x,answer\n1,yes\n2,no\n3,NA\n4,yes\n5,no\n")
    with pytest.raises(groupfit.DataError, match='give na="NA"') as error:
        groupfit.fit("a.csv", formula="I(answer == 'yes') ~ x")
    assert groupfit.fit("a.csv", formula="I(answer == 'yes') ~ x", na="NA").fits["n", "y_mean"].row(0) == (4, 0.5)
    suggested_term = str(error.value).partition("as in ")[2].removesuffix(".")
    assert groupfit.fit("a.csv", x="x", y=suggested_term).fits["n", "y_mean"].row(0) == (5, 0.4)


@pytest.mark.parametrize("condition", ["t > 6 & b", "b | t > 6", "(b & t>6) OR t = 0", "ln(t + 1) > 1 & b"])
@pytest.mark.parametrize("option", ["where", "holdout"])
def test_r_logical_operators_are_rejected_in_sql(condition, option):
    with pytest.raises(groupfit.UsageError, match="Write AND or OR"):
        groupfit.fit(make_regression_data(0).with_columns(t="g", b=1), x="x", y="y", **{option: condition})


@pytest.mark.parametrize("condition", ["g & 1 = 1", "1 = (g & 1) AND 'a|b' || 'c' <> '&'"])
def test_bit_mask_is_evaluated_as_sql(condition):
    assert groupfit.fit(make_regression_data(0), y="y", by="g", where=condition).fits["g"].to_list() == [1, 3]


@pytest.mark.parametrize("formula", ["y ~ x + C(version)", "y ~ x | version"])
def test_prediction_reads_levels_in_the_type_of_the_fit(formula):
    versions = {"1.1": 10, "1.10": 50, "beta": 90}
    Path("a.csv").write_text(
        "version,x,y\n" + "".join(f"{name},{x},{y + x}\n" for name, y in versions.items() for x in range(3))
    )
    Path("new.csv").write_text("version,x\n1.10,2\n")
    scored = groupfit.predict(groupfit.fit("a.csv", formula=formula), "new.csv")
    assert scored["version", "predicted"].row(0) == ("1.10", pytest.approx(52))


def test_na_text_in_an_x_is_rejected_only_if_it_changes_the_value():
    Path("a.csv").write_text("promo,y\ny,10\nn,0\nNA,10\ny,12\nn,2\nNA,12\n")
    with pytest.raises(groupfit.DataError, match='give na="NA"'):
        groupfit.fit("a.csv", formula="y ~ ifelse(promo == 'y', 1, 0)")
    assert groupfit.fit("a.csv", formula="y ~ ifelse(promo == 'y', 1, 0)", na="NA").fits["slope"].item() == 10
    assert groupfit.fit("a.csv", y="y", x="CASE WHEN promo = 'y' THEN 1 ELSE 0 END").fits["slope"].item() == 5


@pytest.mark.parametrize("y", ["ln(units / days)", "ln(days / units)", "ln(1 / units)"])
def test_zeros_make_a_logarithm_undefined_on_either_side_of_a_ratio(y):
    rows = pl.DataFrame({"x": range(10), "units": [0, 1, 0, 2, 5, 3, 0, 8, 9, 7], "days": 7})
    assert groupfit.fit(rows, x="x", y=y).fits["status", "n_undefined"].row(0) == ("y_undefined", 3)


@pytest.mark.parametrize("na_value", ["NA", ""])
@pytest.mark.parametrize("first_file", ["a.csv", "b.csv"])
def test_level_may_be_missing_in_all_the_first_rows(na_value, first_file):
    Path("in").mkdir()
    Path("in/b.csv").write_text("store,y\n")
    Path("in", first_file).write_text("store,y\n" + f"{na_value},100\n" * 30_000)
    with Path("in/b.csv").open("a") as second_file:
        second_file.write("2,1\n2,3\n11,6\n11,8\n")
    result = groupfit.fit("in", formula="y ~ C(store)")
    assert result.fits["n"].item() == 4
    assert dict(result.terms["term", "estimate"].rows()) == pytest.approx({"intercept": 2, "store=11": 5})


@pytest.mark.parametrize("condition", ["size >= 'medium'", "size BETWEEN 'medium' AND 'z'", "pmax(size, 'm') <> 'm'"])
def test_order_comparison_of_a_declared_text_category_is_rejected(condition):
    sizes = ["small", "medium", "large"]
    rows = pl.DataFrame({"size": pl.Series(sizes, dtype=pl.Enum(sizes)), "y": [1.0, 2.0, 4.0]})
    with pytest.raises(groupfit.DataError, match="size::varchar"):
        groupfit.fit(rows, y="y", where=condition)
    assert groupfit.fit(rows, y="y", where="size IN ('medium', 'large')").fits["y_mean"].item() == 3
    assert groupfit.fit(rows, y="y", where=condition.replace("size", "size::varchar")).fits["y_mean"].item() == 1.5


@pytest.mark.parametrize(
    "options",
    [{"formula": "y ~ C(a^b)"}, {"formula": "y ~ i(a^b)"}, {"y": "y", "x": "x", "absorb": "a/b"}]
    + [{"y": "y", "cluster_by": term} for term in ("a & b", "a|b")],
)
def test_arithmetic_on_two_level_columns_is_rejected(options):
    rows = make_regression_data(0).with_columns(a="g", b=pl.int_range(pl.len()) % 3)
    with pytest.raises(groupfit.UsageError, match="one level for each pair"):
        groupfit.fit(rows, **options)
    assert len(groupfit.fit(rows, formula="y ~ C(a):C(b)").terms.drop_nulls("estimate")) == len(rows["a", "b"].unique())


@pytest.mark.parametrize(
    ("weeks", "condition"),
    [([2, 9, 10], "week > 5"), (["2026-01-05", "2026-02-02", "2026-03-02"], "week > '2026-01-31'")],
)
def test_category_of_numbers_or_dates_is_ordered_by_value(weeks, condition):
    rows = pd.DataFrame({"week": pd.Categorical(weeks), "y": [1.0, 2.0, 4.0]})
    assert groupfit.fit(rows, y="y", where=condition).fits["y_mean"].item() == 3
