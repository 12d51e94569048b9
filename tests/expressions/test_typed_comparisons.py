"""A text literal is read as a value of the type that it is compared with, in every format."""

from datetime import date, datetime, timedelta
from pathlib import Path

import polars as pl
import pytest

import groupfit

DAYS = [date(2025, 9, 20) + timedelta(5 * index) for index in range(24)]
FLAGS = [(True, False, True, None)[index % 4] for index in range(24)]
TABLE = pl.DataFrame({"d": DAYS, "v": FLAGS, "y": [2.0**index for index in range(24)]})
CUTOFF = date(2025, 10, 15)


def write_source(layout):
    if layout == "typed":
        return TABLE
    date_format = "%Y-%m-%d" if layout.startswith("iso") else "%m/%d/%Y"
    text = TABLE.with_columns(pl.col("d").dt.strftime(date_format), pl.col("v").cast(pl.String).str.to_titlecase())
    if layout == "iso text frame":
        return text
    if layout.endswith("parquet"):
        text = text.cast({"d": pl.Categorical, "v": pl.Categorical}) if layout == "categorical parquet" else text
        text.write_parquet("a.parquet")
        return "a.parquet"
    text.write_csv("a.csv")
    return "a.csv"


def assert_selects_rows(source, where, predicate):
    expected = [y for d, v, y in TABLE.rows() if predicate(d, v)]
    fits = groupfit.fit(source, formula="y ~ 1", where=where).fits
    assert fits.select("n", "y_mean").row(0) == (len(expected), pytest.approx(sum(expected) / len(expected)))


CONDITIONS = {
    "d >= '10/15/2025'": lambda d, v: d >= CUTOFF,
    "'15.10.2025' > d": lambda d, v: d < CUTOFF,
    "d <> 'Oct 15, 2025'": lambda d, v: d != CUTOFF,
    "d >= '10/15/2025 1:30 PM'": lambda d, v: d > CUTOFF,
    "d IN ('10/15/2025', '2025-10-20')": lambda d, v: d in (CUTOFF, date(2025, 10, 20)),
    "d >= '2025-10'": lambda d, v: d >= date(2025, 10, 1),
    "d BETWEEN '2025-10' AND '2025-11'": lambda d, v: d.month in (10, 11),
    "d > '2025-Q4'": lambda d, v: d.year == 2026,
    "d + 1 > '10/15/2025'": lambda d, v: d >= CUTOFF,
    "greatest(d, '10/15/2025') > '10/30/2025'": lambda d, v: d > date(2025, 10, 30),
    "CASE WHEN y > 4 THEN d ELSE '01/31/2026' END > '12/31/2025'": lambda d, v: d.year == 2026 or d.month == 9,
    "coalesce(v, 'FALSE') = 'false'": lambda d, v: not v,
    "d <> 'TBD'": lambda d, v: True,
    "v <> 'true'": lambda d, v: v is False,
    "v IN ('TRUE')": lambda d, v: v is True,
    "CASE v WHEN 'false' THEN 1 ELSE 0 END = 1": lambda d, v: v is False,
    "CASE WHEN d < '10/15/2025' THEN v = 'true' ELSE false END": lambda d, v: d < CUTOFF and v,
}


@pytest.mark.parametrize("layout", ["typed", "iso csv", "us csv", "text parquet"])
@pytest.mark.parametrize("where", CONDITIONS)
def test_comparison_selects_rows_by_value(layout, where):
    assert_selects_rows(write_source(layout), where, CONDITIONS[where])


@pytest.mark.parametrize("layout", ["typed", "us csv", "text parquet", "categorical parquet", "iso text frame"])
def test_month_and_boolean_abbreviations_match_by_value(layout):
    source = write_source(layout)
    assert_selects_rows(source, "d = '2025-10'", lambda d, v: d.month == 10)
    assert_selects_rows(source, "d IN ('2025-10-15', 'TBD')", lambda d, v: d == CUTOFF)
    assert_selects_rows(source, "v IN ('true', 'maybe')", lambda d, v: v)
    assert_selects_rows(source, "nullif(v, 'true') IS NULL", lambda d, v: v is not False)
    assert_selects_rows(source, "v = 'T' OR v = '1'", lambda d, v: v)


@pytest.mark.parametrize("layout", ["typed", "us csv", "text parquet"])
@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("d >= '10/11/2025'", "'10/11/2025', in which the day or the month may be first"),
        ("d >= '10/13/25'", "'10/13/25', which is not a date"),
        ("d = '10/13/25'", "'10/13/25', which is not a date"),
        ("d < 'yesterday'", "'yesterday', which is not a date"),
        ("d BETWEEN '10/13/2025' AND '2025-12'", "periods of different lengths"),
    ],
)
def test_ambiguous_date_literal_is_rejected(layout, where, message):
    with pytest.raises(groupfit.UsageError, match=message):
        groupfit.fit(write_source(layout), formula="y ~ 1", where=where)


def test_date_format_applies_to_literals():
    fits = groupfit.fit(write_source("us csv"), formula="y ~ 1", where="d < '10/01/2025'", date_format="%m/%d/%Y").fits
    assert fits["n"][0] == 3


@pytest.mark.parametrize(
    ("where", "row_count"),
    [("year = '2011-12'", 1), ("sex = 'F'", 2), ("grade <> 'F'", 3), ("sex >= 'G'", 1), ("code = '1'", 1)],
)
def test_codes_are_compared_as_text(where, row_count):
    Path("a.csv").write_text("year,sex,grade,code,y\n2011-12,F,1,1,1\n2012-13,F,2,01,2\n2013-14,M,3,2,3\n")
    assert groupfit.fit("a.csv", formula="y ~ 1", where=where).fits["n"][0] == row_count


@pytest.mark.parametrize(
    ("values", "where", "row_count"),
    [
        (["T", "TRUE", "F"], "k = 'T'", 1),
        (["TRUE"] * 70_000 + ["T"], "k = 'T'", 1),
        ([None] * 70_000 + ["True", "", "False"], "k = 'T'", 1),
        ([None] * 70_000 + ["y", "", "n"], "k <> 'y'", 1),
        (["1", "1.0", "01"], "k = '1'", 1),
        (["2011-12", "2012-13", "2011-12"], "k = '2011-12'", 2),
    ],
    ids=["tickers", "late ticker", "late booleans", "late answers", "numbers", "fiscal years"],
)
def test_all_values_of_a_string_column_decide_whether_it_is_compared_as_text(values, where, row_count):
    pl.DataFrame({"k": values, "y": 1}).write_parquet("a.parquet")
    assert groupfit.fit("a.parquet", y="y", where=where).fits["n"][0] == row_count


def test_string_columns_are_compared_by_value_in_terms_and_predictions():
    formula = "y ~ I(d == '2025-10') + I(v == 'T')"
    expected = groupfit.predict(groupfit.fit(TABLE, formula=formula), TABLE)["predicted"].to_list()
    source = write_source("text parquet")
    result = groupfit.fit(source, formula=formula)
    assert result.fits["status"][0] == "ok"
    assert groupfit.predict(result, source)["predicted"].to_list() == pytest.approx(expected)


def test_literals_are_converted_in_terms_holdouts_and_predictions():
    source = write_source("us csv")
    typed = groupfit.fit(TABLE, formula="y ~ I(d >= '2025-10-15') + I(v == FALSE)", holdout="d >= '2026-01-01'")
    text = groupfit.fit(source, formula="y ~ I(d >= '10/15/2025') + I(v != 'true')", holdout="d > '2025-12'", out="out")
    assert text.terms["estimate"].to_list() == pytest.approx(typed.terms["estimate"].to_list())
    assert text.fits["holdout_rmse"][0] == pytest.approx(typed.fits["holdout_rmse"][0])
    intercept, late, unflagged = typed.terms["estimate"]
    expected = [
        None if v is None else intercept + late * (d >= CUTOFF) + unflagged * (not v) for d, v, _ in TABLE.rows()
    ]
    assert groupfit.predict("out", source)["predicted"].to_list() == pytest.approx(expected)


def test_literal_without_offset_is_in_the_time_zone():
    data = pl.DataFrame({"t": [datetime(2025, 10, 14, hour) for hour in (21, 22, 23)], "y": 1})
    data = data.with_columns(pl.col("t").dt.replace_time_zone("UTC"))
    for where, row_count in (("t >= '10/15/2025'", 2), ("t >= '10/15/2025 01:00+02:00'", 1)):
        assert groupfit.fit(data, formula="y ~ 1", where=where, time_zone="Europe/Berlin").fits["n"][0] == row_count
