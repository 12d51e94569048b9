"""A property test: one table gives the same result in every format, for random models and filters."""

import random
from datetime import date, timedelta
from pathlib import Path

import deltalake
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import groupfit

ROW_COUNT = 120
CUTOFF = date(2025, 10, 13)
# Each filter with its equivalent in polars, which selects the rows of the expected result.
FILTERS = {
    "d >= '10/13/2025'": pl.col("d") >= CUTOFF,
    "d < '2025-12'": pl.col("d") < date(2025, 12, 1),
    "d BETWEEN '2025-09' AND '2025-11'": pl.col("d").dt.month().is_between(9, 11),
    "d NOT IN ('13 Oct 2025', '2025-10-14')": ~pl.col("d").is_in([CUTOFF, CUTOFF + timedelta(1)]),
    "d - date '2025-10-13' < 40": pl.col("d") < CUTOFF + timedelta(40),
    "flag <> 'true'": ~pl.col("flag"),
    "flag IN ('TRUE', 'False')": pl.col("flag").is_not_null(),
    "CASE WHEN flag = 'T' THEN x > 2 ELSE true END": pl.when("flag").then(pl.col("x") > 2).otherwise(True),
    "word <> 'red'": pl.col("word").is_in(["green", "blue"]),
    "word IS NOT NULL": pl.col("word").is_in(["red", "green", "blue"]),
    "coalesce(word, 'none') IN ('none', 'red')": pl.col("word").fill_null("").is_in(["", "red"]),
    "x IS NULL OR x > 1": pl.col("x").fill_null(2) > 1,
}
REGRESSORS = ["x", "d", "flag", "ln(x)", "d > '10/31/2025'", "greatest(d - date '2025-10-13', 0)", "C(word)", "C(size)"]
OPTIONS = [
    {},
    {"by": "word"},
    {"by": "flag = 'true'"},
    {"by": "month(d) > 10", "weights": "size"},
    {"absorb": "word"},
    {"absorb": "flag", "time_unit": "week"},
    {"cluster_by": "word", "time_unit": "year"},
    {"holdout": "d >= '11/20/2025'"},
    {"family": "poisson"},
    {"family": "negative-binomial"},
    {"family": "gamma", "y": "y + 1"},
    {"family": "binomial", "link": "probit", "y": "y > 14"},
    {"loss": "huber"},
    {"time": "d", "window": "3mo", "se": "newey-west"},
    {"time": "d", "window": "20obs", "every": "1mo", "absorb": "word", "cluster_by": "d"},
]


def make_table(generator):
    values = {
        "d": [date(2025, 8, 15) + timedelta(days) for days in range(130)],
        "flag": [True, False],
        "word": ["red", "green", "blue", ""],
        "size": [1, 2, 10],
        "x": [eighths / 8 for eighths in range(60)],
        "y": range(30),
    }
    return pl.DataFrame(
        {
            name: [None if generator.random() < 0.04 else generator.choice(choices) for _ in range(ROW_COUNT)]
            for name, choices in values.items()
        }
    )


def write_sources(table):
    """Save the table in each format, and return the sources."""
    table.write_csv("a.csv")
    flags = pl.col("flag").cast(pl.String).str.to_titlecase()
    table.with_columns(flags, pl.col("d").dt.strftime("%m/%d/%Y")).write_csv("us.csv")
    table.write_parquet("a.parquet")
    table.write_ndjson("a.jsonl")
    table.write_ipc("a.arrow")
    table.write_excel("a.xlsx")
    deltalake.write_deltalake("delta", table.to_arrow())
    Path("a.sql").write_text("FROM 'a.parquet'")
    return ["a.csv", "us.csv", "a.parquet", "a.jsonl", "a.arrow", "a.xlsx", "delta", "a.sql", table]


def assert_same_results(actual, expected, description):
    for name in ("fits", "terms"):
        frames = (getattr(result, name).drop("run_id") for result in (actual, expected))
        try:
            assert_frame_equal(*frames, rel_tol=1e-8, abs_tol=1e-9)
        except AssertionError as error:
            error.add_note(f"{name} of {description}")
            raise


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        {"formula": "y ~ ."},
        {"formula": "y ~ word/x + d:size"},
        {"formula": "y ~ poly(x, 2) | word[size]"},
        {"formula": "word ~ I(pi * x)", "family": "binomial"},
    ],
)
def test_every_format_resolves_a_formula_alike(model):
    table = make_table(random.Random(0)).filter(pl.col("word").ne_missing("green"))
    expected = groupfit.fit(table, **model)
    assert expected.terms["estimate"].count() > 1
    for source in write_sources(table):
        assert_same_results(groupfit.fit(source, **model), expected, f"{source!s:.20}")


@pytest.mark.slow
def test_every_format_gives_the_same_lags():
    table = make_table(random.Random(0)).unique(["flag", "d"], keep="first", maintain_order=True)
    model = {
        "formula": "y ~ l(x, '1obs') + coalesce(d(size, '1w'), 0) + f(word, '1obs')",
        "time": "d",
        "series_by": "flag",
    }
    expected = groupfit.fit(table, **model)
    assert expected.terms["estimate"].count() == 5
    for source in write_sources(table):
        assert_same_results(groupfit.fit(source, **model), expected, f"{source!s:.20}")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(max(len(FILTERS), len(OPTIONS))))
def test_every_format_gives_the_same_result(seed):
    generator = random.Random(seed)
    table, where = make_table(generator), list(FILTERS)[seed % len(FILTERS)]
    options = OPTIONS[seed % len(OPTIONS)]
    regressors = [x for x in REGRESSORS if x not in (options.get("absorb"), f"C({options.get('absorb')})")]
    model = {"x": generator.sample(regressors, 3), "y": "y", **options}
    selected = table.filter(FILTERS[where]).with_columns(pl.col("word").replace("", None))
    expected = groupfit.fit(selected, **model)
    assert expected.terms["estimate"].count() > 1
    for source in write_sources(table):
        actual = groupfit.fit(source, where=where, **model)
        assert_same_results(actual, expected, f"{source!s:.20}: {where}, {model}")
