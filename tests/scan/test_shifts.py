"""Lags, leads and differences, compared with fits of columns that are shifted by dictionary lookups."""

from datetime import date, datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import pytest

import groupfit
from groupfit.scan.series_index import DenseSeriesIndex

SERIES = {"by": "g", "series_by": "unit", "time": "t"}


@pytest.fixture(params=["dense", "joined"])
def series_index(request, monkeypatch):
    if request.param == "joined":
        monkeypatch.setattr(DenseSeriesIndex, "from_rows", lambda *_: None)


@pytest.fixture
def rows():
    """A shuffled panel with gaps and missing values."""
    rng, index = np.random.default_rng(0), np.arange(240)
    frame = pl.DataFrame(
        {
            "g": index % 2,
            "unit": np.array(list("abc"))[index // 2 % 3],
            "t": index // 6 - 10,
            "x": rng.uniform(1, 9, 240).round(3),
            "y": rng.uniform(1, 9, 240).round(3),
            "kind": rng.choice(["low", "high"], 240),
        }
    )
    frame = frame.with_columns(x=pl.when(pl.Series(rng.random(240) > 0.05)).then("x"))
    return frame.sample(fraction=0.85, shuffle=True, seed=1)


def shift_values(rows, values, offset):
    """Return, for each row, the item of `values` that belongs to the row of its series at t − `offset`."""
    keys = rows.select("g", "unit", "t").rows()
    by_key = dict(zip(keys, values, strict=True))
    return pl.Series([by_key.get((group, unit, time - offset)) for group, unit, time in keys])


def assert_same_terms(actual, expected):
    assert actual.fits["n"].to_list() == expected.fits["n"].to_list()
    assert expected.terms["estimate"].count()
    for name in ("estimate", "se"):
        np.testing.assert_allclose(actual.terms[name].to_numpy(), expected.terms[name].to_numpy(), rtol=1e-8)


def shift_rows(rows, offset):
    return rows.select(pl.col("x").shift(offset).over("g", "unit", order_by="t")).to_series()


EXPECTED_COLUMNS = {
    "lag(x)": lambda rows: shift_values(rows, rows["x"], 1),
    "l(x, 3)": lambda rows: shift_values(rows, rows["x"], 3),
    "LAG(x, -2)": lambda rows: shift_values(rows, rows["x"], -2),
    "f(x)": lambda rows: shift_values(rows, rows["x"], -1),
    "d(ln(x), 2)": lambda rows: rows["x"].log() - shift_values(rows, rows["x"].log(), 2),
    "diff(diff(x))": lambda rows: (step := rows["x"] - shift_values(rows, rows["x"], 1)) - shift_values(rows, step, 1),
    "lag(coalesce(x, 0))": lambda rows: shift_values(rows, rows["x"].fill_null(0), 1),
    "coalesce(lag(x), 0)": lambda rows: shift_values(rows, rows["x"], 1).fill_null(0),
    "y * lag(x > 5)": lambda rows: rows["y"] * shift_values(rows, rows["x"] > 5, 1),
    "lag(kind) = 'low'": lambda rows: shift_values(rows, rows["kind"], 1) == "low",
    "if(lead(x) > 5, 1, 0)": lambda rows: shift_values(rows, rows["x"], -1) > 5,
    "lag(x, '2obs')": lambda rows: shift_rows(rows, 2),
    "lead(x, '1obs')": lambda rows: shift_rows(rows, -1),
    "lag(lead(x, '1obs'), 2)": lambda rows: shift_values(rows, shift_rows(rows, -1), 2),
}


@pytest.mark.usefixtures("series_index")
@pytest.mark.parametrize("term", EXPECTED_COLUMNS)
def test_sql_term_matches_shifted_column(term, rows):
    expected = groupfit.fit(rows.with_columns(z=EXPECTED_COLUMNS[term](rows)), y="y", x="z", by="g")
    assert_same_terms(groupfit.fit(rows, y="y", x=term, **SERIES), expected)


@pytest.mark.parametrize(
    "options",
    [
        {"y": "y", "x": "{x}", "where": "t > 5 AND kind = 'low'"},
        {"y": "y", "x": "x", "where": "{x} > 3"},
        {"y": "y", "x": "{x}", "holdout": "t > 20", "se": "hc1"},
        {"y": "{x}", "x": "y", "se": "newey-west", "time": "t"},
        {"y": "y", "x": "{x}", "window": 20, "every": 10, "time": "t"},
        {"y": "y", "x": "{x}", "absorb": "unit", "cluster_by": "t", "family": "poisson"},
        {"y": "y", "endogenous": "x", "instrument": "{x}"},
        {"y": "y", "x": "x", "weights": "{x}"},
        {"y": "y", "x": "C({kind})"},
    ],
    ids=str,
)
def test_lag_combines_with_other_options(options, rows):
    def fill_options(**terms):
        return {name: value.format(**terms) if isinstance(value, str) else value for name, value in options.items()}

    shifted = rows.with_columns(z=shift_values(rows, rows["x"], 1), k=shift_values(rows, rows["kind"], 1))
    actual = groupfit.fit(rows, **SERIES | fill_options(x="lag(x)", kind="lag(kind)"))
    expected = groupfit.fit(shifted, by="g", **fill_options(x="z", kind="k"))
    assert_same_terms(actual, expected)
    if "holdout" in options:
        np.testing.assert_allclose(actual.fits["holdout_rmse"], expected.fits["holdout_rmse"])


def get_lagged_indexes(times, offset, **options):
    """Return the index of the row that lag(…, offset) reads for each of `times`, as `predict` sees it."""
    training = pl.DataFrame({"t": times, "x": np.arange(len(times), dtype=float)})
    term = f"coalesce(lag(x, {offset}), -1)"
    result = groupfit.fit(training, y=term, x=f"{term} + 0", time="t", **options)
    return groupfit.predict(result, training)["predicted"].round().to_list()


BERLIN = ZoneInfo("Europe/Berlin")
SPRING_NOONS = [datetime(2026, 3, day, 12, tzinfo=BERLIN) for day in (27, 28, 29, 30)]


@pytest.mark.usefixtures("series_index")
@pytest.mark.parametrize(
    ("times", "offset", "expected"),
    [
        ([date(2026, month, 1) for month in (1, 2, 3, 5, 6)], "'1mo'", [-1, 0, 1, -1, 3]),
        ([date(2026, month, 1) - timedelta(1) for month in (2, 3, 4, 5, 7)], "'1mo'", [-1, 0, 1, 2, -1]),
        ([date(2026, month, 1) - timedelta(1) for month in (1, 4, 7, 10)], "'-1q'", [1, 2, 3, -1]),
        ([date(2026, month, 28) for month in (1, 2, 3, 4)], "'1mo'", [-1, 0, 1, 2]),
        ([date(2026, 1, day) for day in (1, 8, 9, 15)], "'1w'", [-1, 0, -1, 1]),
        ([datetime(2026, 1, 1, hour) for hour in (0, 1, 3, 4)], "'60min'", [-1, 0, -1, 2]),
        (pl.Series([datetime(2026, month, 1) for month in (1, 2, 4)]).dt.cast_time_unit("ns"), "'1mo'", [-1, 0, -1]),
        (pl.Series([datetime(2026, 1, day) for day in (1, 2, 4)]).dt.cast_time_unit("ms"), "'1d'", [-1, 0, -1]),
        (SPRING_NOONS, "'1d'", [-1, 0, 1, 2]),
        (SPRING_NOONS, "'24h'", [-1, 0, -1, 2]),
        ([2001.0, 2002.0, None, None, 2004.0, 2005.0], 1, [-1, 0, -1, -1, -1, 4]),
        ([0.5, 0.25, None, None, 7.0], "'1obs'", [1, -1, -1, -1, 0]),
        (pl.Series([0, 1, 255], dtype=pl.UInt8), 1, [-1, 0, -1]),
        ([-(10**15), 10**15, 10**15 + 1], 1, [-1, -1, 1]),
    ],
)
def test_offset_finds_expected_rows(times, offset, expected):
    assert get_lagged_indexes(times, offset) == expected


@pytest.mark.usefixtures("series_index")
def test_null_group_key_is_a_series_but_null_series_key_is_not(rows):
    def nullify_value(name, value):
        return rows.with_columns(pl.when(pl.col(name) != value).then(name))

    expected = groupfit.fit(rows, y="y", x="lag(x)", **SERIES)
    assert sorted(groupfit.fit(nullify_value("g", 1), y="y", x="lag(x)", **SERIES).fits["n"]) == sorted(
        expected.fits["n"]
    )
    expected = groupfit.fit(rows.filter(pl.col("unit") != "a"), y="y", x="lag(x)", **SERIES)
    assert_same_terms(groupfit.fit(nullify_value("unit", "a"), y="y", x="lag(x)", **SERIES), expected)


def test_refresh_matches_full_run_across_files(rows):
    Path("in").mkdir()
    options = {"y": "y", "x": ["lag(x)", "lead(x)"], **SERIES, "out": "out"}
    shifted = rows.with_columns(a=shift_values(rows, rows["x"], 1), b=shift_values(rows, rows["x"], -1))
    for is_late in (False, True):
        for (time,), part in rows.filter((pl.col("t") % 7 == 0) == is_late).partition_by("t", as_dict=True).items():
            part.write_csv(f"in/{time}.csv") if time % 2 else part.write_parquet(f"in/{time}.parquet")
        result = groupfit.fit("in", **options)
    assert_same_terms(result, groupfit.fit(shifted, y="y", x=["a", "b"], by="g"))
    assert groupfit.fit("in", **options).summary["files_read"] == 0


@pytest.mark.usefixtures("series_index")
def test_duplicate_time_names_both_rows_unless_one_is_replaced(rows):
    correction = rows[7].with_columns(x=100.0)
    rows.write_csv("a.csv")
    correction.write_csv("b.csv")
    group, unit, time = correction.row(0)[:3]
    message = (
        rf'g = "{group}", unit = "{unit}", t = "{time}" is in .*a.csv \(data row 8\) and in .*b.csv \(data row 1\)'
    )
    with pytest.raises(groupfit.DataError, match=message):
        groupfit.fit(["a.csv", "b.csv"], y="y", x="lag(x)", **SERIES)
    keys = ["g", "unit", "t"]
    actual = groupfit.fit(["a.csv", "b.csv"], y="y", x="lag(x)", **SERIES, unique=keys, on_duplicate="last")
    assert_same_terms(actual, groupfit.fit(rows.update(correction, on=keys), y="y", x="lag(x)", **SERIES))


@pytest.mark.usefixtures("series_index")
def test_lookup_supplies_time_series_and_lagged_column(rows):
    rows = rows.with_row_index("id")
    rows.select("id", "unit", "t", "x").write_parquet("lookup.parquet")
    actual = groupfit.fit(rows.select("id", "g", "y"), y="y", x="diff(x)", **SERIES, join="lookup.parquet", on="id")
    assert_same_terms(actual, groupfit.fit(rows, y="y", x="diff(x)", **SERIES))


@pytest.mark.usefixtures("series_index")
def test_rollup_predicts_and_reports_with_the_original_series(rows):
    rows.write_parquet("rows.parquet")
    shifted = rows.with_columns(z=shift_values(rows, rows["x"], 1))
    groupfit.fit("rows.parquet", y="y", x="lag(x)", **SERIES, out="fine")
    actual, expected = groupfit.rollup("fine"), groupfit.fit(shifted, y="y", x="z")
    assert_same_terms(actual, expected)
    predictions = groupfit.predict(actual, rows.drop("y"))
    assert predictions.select(rows.drop("y").columns).equals(rows.drop("y"))
    np.testing.assert_allclose(predictions["predicted"], groupfit.predict(expected, shifted)["predicted"])
    groupfit.report("fine", out="report.html")
    assert f"raw rows: {expected.fits['n'].item()} points" in Path("report.html").read_text()


def test_rollup_across_series_boundaries_is_refused(rows):
    for name, part in (("a", rows.filter(pl.col("t") < 9)), ("b", rows.filter(pl.col("t") >= 9))):
        part.write_csv(f"{name}.csv")
        groupfit.fit(f"{name}.csv", y="y", x="lag(x)", **SERIES, by_file=True, out=name)
    with pytest.raises(groupfit.UsageError, match="Fit their sources together"):
        groupfit.rollup(["a", "b"], by="file")
    with pytest.raises(groupfit.UsageError, match="within each file"):
        groupfit.rollup("a", by="g")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time": None, "series_by": ()}, "requires `time`"),
        ({"series_by": ()}, "series_by"),
        ({"x": "x"}, "`series_by` requires"),
        ({"x": "lag(x, '1mo')"}, "must be a plain number"),
        ({"x": "lag(x, 1.5)"}, "invalid offset"),
        ({"x": "lag(x, t)"}, "invalid offset"),
        ({"x": "lag(x, 1, 0)"}, "a term and an offset"),
        ({"time": "DATE '2026-01-01' + t::int"}, "must be a period"),
        ({"time": "DATE '2026-01-01' + t::int", "x": "lag(x, '1h')"}, "in days or a longer unit"),
        ({"time": "t * 5"}, "no usable row.*exactly that much earlier"),
        ({"time": "t / 4"}, "requires whole numbers"),
        ({"by": "lag(g)"}, "can't have a lag"),
        ({"cluster": "unused"}, "matched on one machine"),
    ],
    ids=str,
)
def test_invalid_shift_is_refused(options, message, rows):
    with pytest.raises(groupfit.GroupfitError, match=message):
        groupfit.fit(rows, **{"y": "y", "x": "lag(x)"} | SERIES | options)


def test_sql_term_with_a_range_is_several_terms(rows):
    actual, expected = (
        groupfit.fit(rows, **model, **SERIES)
        for model in ({"y": "y", "x": "l(x, -1:1)"}, {"formula": "y ~ l(x, -1:1)"})
    )
    assert actual.terms.drop("run_id").equals(expected.terms.drop("run_id"))


def test_lagged_category_keeps_its_declared_order(rows):
    result = groupfit.fit(rows.cast({"kind": pl.Enum(["low", "high"])}), formula="y ~ l(kind)", **SERIES)
    assert result.terms.filter(g=0)["term"].to_list() == ["intercept", "lag(kind, 1)=high"]


def test_prediction_needs_no_series_if_only_the_absent_y_is_shifted(rows):
    result = groupfit.fit(rows, formula="d(y) ~ x", **SERIES)
    expected = groupfit.predict(result, rows)["predicted"]
    assert groupfit.predict(result, rows.select("g", "x"))["predicted"].equals(expected)


def test_lag_keeps_the_checks_of_its_column(rows):
    with pytest.raises(groupfit.DataError, match='"NA" in column "kind"'):
        groupfit.fit(rows.with_columns(pl.col("kind").replace("high", "NA")), y="y", x="lag(kind) = 'low'", **SERIES)
    marked = rows.with_columns(pl.col("x").fill_null(-999))
    expected = groupfit.fit(rows, y="y", x="lag(x)", **SERIES)
    assert_same_terms(groupfit.fit(marked, y="y", x="lag(x)", na="-999", **SERIES), expected)


def test_column_named_like_a_shift_is_a_column(rows):
    assert_same_terms(groupfit.fit(rows.rename({"x": "f(x)"}), y="y", x="f(x)"), groupfit.fit(rows, y="y", x="x"))


@pytest.mark.parametrize(
    ("formula", "terms"),
    [
        ("y ~ l(x, -1:2)", ["lead(x, 1)", "x", "lag(x, 1)", "lag(x, 2)"]),
        ("y ~ lag(x) + l(x, k = c(1, 3)) + f(x, -1)", ["lag(x, 1)", "lag(x, 3)"]),
        ("y ~ d(log(x), 1:2) + log(l(y))", ["diff(ln(x), 1)", "diff(ln(x), 2)", "ln(lag(y, 1))"]),
        ('y ~ lag(x, "1obs") + l(kind)', ["lag(x, '1obs')", "lag(kind, 1)=low"]),
        ("y ~ t:l(x, 0:1)", ["t * x", "t * lag(x, 1)"]),
    ],
)
def test_formula_expands_to_canonical_terms(formula, terms, rows):
    result = groupfit.fit(rows, formula=formula, **SERIES)
    assert result.terms.filter(g=0).drop_nulls("estimate")["term"].to_list() == ["intercept", *terms]


def test_several_leads_of_y_are_several_responses(rows):
    fits = groupfit.fit(rows, formula="f(y, 0:1) ~ x", **SERIES).fits
    assert fits.filter(g=0)["response"].to_list() == ["lead(y, 1)", "y"]


def test_hypothesis_accepts_any_spelling_of_a_lag(rows):
    result = groupfit.fit(rows, formula="y ~ l(x, 0:1)", test="total: x + l(x) = 0", **SERIES)
    expected = (
        result.terms.filter(pl.col("term") != "intercept").group_by("g").agg(pl.sum("estimate")).sort("g")["estimate"]
    )
    np.testing.assert_allclose(result.tests["estimate"], expected)


@pytest.mark.parametrize(
    ("formula", "message"),
    [("y ~ I(l(x, 0:1) + t)", "several lags inside"), ("y ~ l(x, 1, fill = 0)", "coalesce")],
)
def test_unsupported_shift_in_formula_is_refused(formula, message, rows):
    with pytest.raises(groupfit.UsageError, match=message):
        groupfit.fit(rows, formula=formula, **SERIES)


def test_predict_does_not_recommend_fit_options_for_a_repeated_time():
    rows = pl.DataFrame({"t": range(6), "x": [1, 4, 2, 8, 5, 7], "y": [3, 1, 4, 1, 5, 9]})
    result = groupfit.fit(rows, formula="y ~ lag(x)", time="t")
    with pytest.raises(groupfit.DataError, match=r"data row 7\)\. predict replaces no rows"):
        groupfit.predict(result, pl.concat([rows, rows.head(1)]))
