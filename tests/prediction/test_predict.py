"""Predictions, intervals, diagnostics and inverse predictions from stored results."""

from datetime import date, datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm

import groupfit
from groupfit.results.schema import PREDICTION_COLUMNS
from oracle import make_regression_data


@pytest.mark.parametrize("no_intercept", [False, True])
@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("xs", [["x"], ["x", "z"]])
def test_intervals_and_diagnostics_match_statsmodels(xs, weights, no_intercept):
    data = make_regression_data(0)
    groupfit.fit(data, x=xs, y="y", by="g", weights=weights, no_intercept=no_intercept, confidence=0.9, out="out")
    scored = groupfit.predict("out", data)
    assert scored.columns == [*data.columns, *PREDICTION_COLUMNS]
    assert scored.select(data.columns).equals(data)
    for _, rows in scored.group_by("g"):
        design = rows.select(xs).to_numpy() if no_intercept else sm.add_constant(rows.select(xs).to_numpy())
        y, w = rows["y"].to_numpy(), rows["w"].to_numpy() if weights else np.ones(len(rows))
        model = sm.WLS(y, design, w).fit()
        bands = model.get_prediction(design, weights=w).summary_frame(0.1).drop(columns="mean_se")
        influence = sm.OLS(y * w**0.5, design * w[:, None] ** 0.5).fit().get_influence()
        expected = np.column_stack(
            [
                bands,
                influence.hat_matrix_diag,
                model.resid,
                influence.resid_studentized_internal,
                influence.cooks_distance[0],
            ]
        )
        np.testing.assert_allclose(
            rows.select(PREDICTION_COLUMNS).drop("fit_status", "extrapolated").to_numpy(), expected, rtol=1e-8
        )


def test_rows_without_a_fit_are_kept_with_a_status():
    data = pl.DataFrame({"g": [None, None, None, 2, 3, 3], "x": [1, 2, 3, 1, 1, 2], "y": [2, 4, 6, 1, 1, 3]})
    groupfit.fit(data, x="x", y="y", by="g", where="x < 9", out="out")
    Path("new.csv").write_text("zip,g,x,leverage\n007,,10,a\n1,2,1,b\n2,other,1,c\n3,,NA,d\n4,3,3,e\n")
    groupfit.predict("out", "new.csv", out="scored.parquet")
    scored = pl.read_parquet("scored.parquet")
    assert scored.select("zip", "leverage_input", "predicted", "fit_status").rows() == [
        ("007", "a", pytest.approx(20), "ok"),
        ("1", "b", None, "too_few_rows"),
        ("2", "c", None, "unknown_group"),
        ("3", "d", None, "missing_x"),
        ("4", "e", pytest.approx(5), "no_residual_df"),
    ]
    assert scored["mean_low"].is_null().to_list() == [False, True, True, True, True]
    assert "residual" not in scored.columns


def test_prediction_uses_the_expressions_and_time_unit_of_the_fit():
    ticks = [1_790_000_000_000_000_000 + k for k in (0, 1, 2, 4)]
    data = pl.DataFrame({"t": pl.Series(ticks).cast(pl.Datetime("ns")), "y": np.exp([0, 2, 4, 8])})
    groupfit.fit(data.head(3), x="t", y="ln(y)", time_unit="year", out="out")
    assert groupfit.predict("out", data).select("predicted", "residual").row(3) == pytest.approx((8, 0), abs=1e-9)
    with pytest.raises(groupfit.DataError, match="a number here"):
        groupfit.predict("out", data.cast({"t": pl.Int64}))


def test_rolling_prediction_uses_only_earlier_windows():
    levels = {("a", 1): 10, ("a", 2): 20, ("a", 5): 50, ("b", 3): 99}
    rows = [(g, date(2026, month, 15), x, y, -y) for (g, month), y in levels.items() for x in (1, 2, 3)]
    data = pl.DataFrame(rows, schema=["g", "t", "x", "y", "z"], orient="row")
    groupfit.fit(data, x="x", y=["y", "z"], by="g", time="t", window="1mo", out="out")
    cases = [
        ("a", datetime(2026, 1, 31, 23), None),
        ("a", datetime(2026, 2, 1), 10),
        ("a", datetime(2026, 5, 31), 20),
        ("a", datetime(2030, 1, 1), 50),
        ("a", None, None),
        ("b", datetime(2026, 3, 20), None),
        ("b", datetime(2026, 4, 1), 99),
        ("c", datetime(2026, 9, 1), None),
    ]
    scored = groupfit.predict("out", pl.DataFrame(cases, schema=["g", "t", "expected"], orient="row").with_columns(x=5))
    assert scored["response"].to_list() == ["y", "z"] * len(cases)
    assert scored["predicted"].to_list() == [level and sign * level for *_, level in cases for sign in (1, -1)]


def test_row_order_is_kept_across_files_and_batches():
    data = make_regression_data(1, rows=700_000, groups=1000).with_row_index("id")
    Path("data").mkdir()
    data.head(400_000).write_parquet("data/a.parquet")
    data.tail(300_000).with_columns(extra=1).write_csv("data/b.csv")
    groupfit.fit("data", x="x", y="y", by="g", by_file=True, out="out")
    groupfit.predict("out", "data", out="scored.parquet")
    scored = pl.read_parquet("scored.parquet")
    assert scored["id"].to_list() == list(range(700_000))
    assert scored["extra"].null_count() == 400_000
    assert scored["leverage"].sum() == pytest.approx(2 * 2000)


def test_neither_a_source_nor_a_result_is_overwritten():
    make_regression_data(0).write_parquet("a.parquet")
    groupfit.fit("a.parquet", x="x", y="y", out="out")
    for target in ("a.parquet", "out/fits.parquet", "out"):
        with pytest.raises(groupfit.GroupfitError, match="one of the sources|a published result"):
            groupfit.predict("out", "a.parquet", out=target)
    with pytest.raises(groupfit.UsageError, match="one of the sources"):
        groupfit.report("out", out="a.parquet")


def test_prediction_reuses_the_file_labels_and_decimal_mark_of_the_fit():
    Path("data/old").mkdir(parents=True)
    for name, y in (("data/a.csv", 1), ("data/old/a.csv", 2)):
        Path(name).write_text(f"x;y\n1.000;{y}\n2.000;{2 * y}\n")
    groupfit.fit("data", x="x", y="y", by_file=True, decimal=",", out="out")
    assert groupfit.predict("out", "data/old/a.csv")["predicted"].to_list() == pytest.approx([2, 4])
    Path("a.csv").write_text("x\n4.000\n")
    assert groupfit.predict("out", "a.csv")["predicted"].to_list() == pytest.approx([4])


@pytest.mark.parametrize("options", [{}, {"weights": "w"}, {"no_intercept": True}, {"absorb": "g"}], ids=str)
def test_inverse_bounds_are_where_the_prediction_band_equals_y(options):
    data = make_regression_data(0, rows=40, groups=2)
    result = groupfit.fit(data, x="x", y="y", **options)
    inverse_rows = groupfit.predict(result, data.drop("x"), inverse=True)
    for x, bound_column in (("x_estimate", "predicted"), ("x_low", "prediction_high"), ("x_high", "prediction_low")):
        np.testing.assert_allclose(
            groupfit.predict(result, data.with_columns(x=inverse_rows[x]))[bound_column], data["y"], rtol=1e-9
        )


def test_inverse_gives_dates_and_no_bounds_for_a_flat_line():
    days = [date(2026, 1, day) for day in (1, 2, 3, 4)]
    data = pl.DataFrame({"g": [1] * 4 + [2] * 4, "x": days * 2, "y": [0, 1, 2, 3, 0, 5, 1, 2]})
    result = groupfit.fit(data, x="x", y="y", by="g", time_unit="week")
    inverse_rows = groupfit.predict(result, pl.DataFrame({"g": [1, 2, 3], "y": 10.5}), inverse=True)
    assert inverse_rows["x_estimate"][0] == pytest.approx(datetime(2026, 1, 11, 12), abs=timedelta(milliseconds=1))
    assert (inverse_rows["x_estimate"].null_count(), inverse_rows["x_low"][1], inverse_rows["fit_status"][2]) == (
        1,
        None,
        "unknown_group",
    )
    with pytest.raises(groupfit.UsageError, match="one x"):
        groupfit.predict(groupfit.fit(data, y="y"), data, inverse=True)


def test_padded_keys_match_only_if_they_stay_distinct(tmp_path):
    data = make_regression_data(0, groups=3).with_columns(k=pl.col("g").replace_strict({0: "a", 1: "a ", 2: "b "}))
    data.write_csv(tmp_path / "rows.csv")
    with pytest.raises(groupfit.DataError, match="only in spaces"):
        groupfit.predict(groupfit.fit(data, x="x", y="y", by="k"), tmp_path)
    result = groupfit.fit(data.filter(pl.col("g") > 0), x="x", y="y", by="k")
    assert groupfit.predict(result, tmp_path)["predicted"].null_count() == 0


@pytest.mark.parametrize("se", ["classical", "hc1", "hc3"])
def test_unknown_level_has_no_prediction_under_any_covariance_type(se):
    rows = make_regression_data(0)
    scored = groupfit.predict(groupfit.fit(rows, formula="y ~ x + C(g)", se=se), pl.DataFrame({"x": 1.0, "g": [0, 99]}))
    assert scored["fit_status"].to_list() == ["ok", "unknown_level"]
    assert scored["predicted"].is_null().to_list() == [False, True]


def test_row_with_a_negative_weight_has_a_prediction_but_no_interval():
    standards = pl.DataFrame({"x": [1, 2, 5, 10, 50, 100], "y": [3.1, 5.9, 15.3, 29, 153, 296]})
    result = groupfit.fit(standards, x="x", y="y", weights="1 / x")
    slope, intercept = np.polyfit(standards["x"], standards["y"], 1, w=standards["x"].cast(float) ** -0.5)
    scored = groupfit.predict(result, pl.DataFrame({"x": [3, -1]}))
    assert scored["predicted"].to_list() == pytest.approx([intercept + 3 * slope, intercept - slope])
    assert scored["prediction_low"].is_null().to_list() == [False, True]
    inverse_rows = groupfit.predict(result, pl.DataFrame({"y": [150.0, -0.5]}), inverse=True)
    assert inverse_rows["x_estimate"].to_list() == pytest.approx([(y - intercept) / slope for y in (150, -0.5)])
    assert inverse_rows["x_low"].is_null().to_list() == [False, True]


@pytest.mark.parametrize("kind", ["date", "timestamp"])
@pytest.mark.parametrize("out", ["a.csv", "a.md", "a.xlsx"])
def test_export_of_an_infinite_date_is_rejected_with_the_column_name(kind, out):
    result = groupfit.fit(make_regression_data(0), x="x", y="y")
    groupfit.query(result, f"SELECT 1 AS x, 'infinity'::{kind} AS valid_to", out="new.parquet")
    with pytest.raises(groupfit.DataError, match='"valid_to" has an infinite date'):
        groupfit.predict(result, "new.parquet", out=out)
