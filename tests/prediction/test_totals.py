"""The totals of --sum-by: exact values, keys, and the reasons for NULL."""

import logging

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from polars.testing import assert_frame_equal
from scipy import stats

import groupfit
from groupfit.prediction import fit_loader, row_chunks

INTERVALS = ["mean_low", "mean_high", "prediction_low", "prediction_high"]


@pytest.fixture
def data():
    rng, index = np.random.default_rng(0), np.arange(900)
    x, g, store = rng.normal(size=900), index % 3, index // 3 % 10
    columns = {"x": x, "g": g, "store": store, "day": index // 30, "month": index // 300}
    columns |= {"kind": rng.integers(2 + 9 * g), "w": rng.integers(1, 4, 900), "sales": rng.poisson(np.exp(1 + x / 2))}
    return pl.DataFrame(columns | {"y": 20 + x + store + rng.normal(size=30)[index // 30] + rng.normal(size=900)})


@pytest.fixture
def predict_with_summary(caplog):
    def predict(*args, **options):
        caplog.clear()
        with caplog.at_level(logging.INFO, "groupfit"):
            return groupfit.predict(*args, **options), "\n".join(caplog.messages)

    return predict


@pytest.mark.parametrize("formula", ["y ~ x + C(store)", "y ~ x | store", "y ~ 0 + x + C(store)"])
def test_weighted_total_matches_the_dummy_regression(data, formula):
    totals = groupfit.predict(groupfit.fit(data, formula=formula, weights="w", confidence=0.9), data, sum_by="month")
    design = np.column_stack([data["x"], np.eye(10)[data["store"]]])
    reference = sm.WLS(data["y"].to_numpy(), design, data["w"].to_numpy()).fit()
    for month, row in enumerate(totals.iter_rows(named=True)):
        rows = data[300 * month : 300 * (month + 1)]
        a = design[300 * month : 300 * (month + 1)].sum(axis=0)
        variances = a @ reference.cov_params() @ a + np.array([0, reference.scale * (1 / rows["w"]).sum()])
        margins = np.outer(stats.t.ppf(0.95, reference.df_resid) * np.sqrt(variances), [-1, 1]).ravel()
        assert [row[name] for name in INTERVALS] == pytest.approx(a @ reference.params + margins, rel=1e-10)
        assert (row["n"], row["n_unpredicted"], row["observed"]) == (300, 0, pytest.approx(rows["y"].sum()))


@pytest.mark.parametrize(
    "options",
    [
        {"y": "y", "offset": "w"},
        {"y": "y", "cluster_by": "day"},
        {"y": "y", "se": "newey-west", "time": "day"},
        {"y": "y", "half_life": 5, "time": "day"},
        {"y": "y", "endogenous": "store", "instrument": "store % 5"},
        {"y": "sales", "family": "poisson", "offset": "ln(w)"},
        {"y": "sales > 2", "family": "binomial", "cluster_by": ["day", "store"]},
    ],
)
def test_total_of_one_row_has_the_interval_of_its_mean(data, options):
    result, new = groupfit.fit(data, x="x", by="g", **options), data.tail(20).with_row_index("id")
    new = new.with_columns(day=30)
    names = ["predicted", "mean_low", "mean_high"]
    assert_frame_equal(groupfit.predict(result, new, sum_by="id")[names], groupfit.predict(result, new)[names])


def test_groups_add_as_independent_with_welchs_degrees_of_freedom(data, predict_with_summary):
    result = groupfit.fit(data, x="x", y="y", by="g")
    parts = groupfit.predict(result, data, sum_by="g")
    total, summary = predict_with_summary(result, data, sum_by="'all'")
    variances = np.square((parts["mean_high"] - parts["predicted"]).to_numpy() / stats.t.ppf(0.975, 298))
    margin = stats.t.ppf(0.975, variances.sum() ** 2 / (variances**2 / 298).sum()) * np.sqrt(variances.sum())
    assert total["mean_high"].item() == pytest.approx(parts["predicted"].sum() + margin, rel=1e-10)
    assert "different groups are independent" in summary


@pytest.mark.parametrize("options", [{"y": "y"}, {"y": "sales", "family": "poisson", "cluster_by": "day"}])
def test_counts_equal_repeated_rows(data, options):
    repeated = data[np.arange(900).repeat(data["w"])]
    expected = groupfit.predict(groupfit.fit(repeated, x="x", **options), repeated, sum_by="month")
    assert_frame_equal(
        groupfit.predict(groupfit.fit(data, x="x", counts="w", **options), data, sum_by="month"), expected
    )


@pytest.mark.parametrize("options", [{"y": "y"}, {"y": "sales", "family": "poisson"}])
def test_totals_do_not_depend_on_chunks_or_blocks(data, options, monkeypatch):
    result = groupfit.fit(data, x=["C(kind)", "x"], absorb="store", by="g", cluster_by="day", **options)
    expected = groupfit.predict(result, data, sum_by="month")
    initialize = fit_loader.FitLoader.__init__

    def initialize_without_cache(self, *args):
        initialize(self, *args)
        self._is_cached = False

    monkeypatch.setattr(fit_loader.FitLoader, "__init__", initialize_without_cache)
    monkeypatch.setattr(fit_loader.FitLoader, "efficient_row_count", 1)
    monkeypatch.setattr(fit_loader, "classify_widths", np.zeros_like)
    monkeypatch.setattr(row_chunks, "SCORES_PER_CHUNK", 170)
    assert expected.null_count().sum_horizontal().item() == 0
    assert_frame_equal(groupfit.predict(result, data.sort("g"), sum_by="month"), expected, rel_tol=1e-9)


def test_unpredicted_rows_are_counted_and_a_missing_y_nullifies_observed(data, predict_with_summary):
    result = groupfit.fit(data, x="x", y="y", by="g")
    new = pl.DataFrame(
        {"n": ["a", "a", "a", "b", None], "g": [0, 0, 7, 7, 1], "x": [1, None, 1, 1, 1], "y": [5, 6, 7, 8, None]}
    )
    totals, summary = predict_with_summary(result, new, sum_by="n")
    assert totals.select("n_key", "n", "n_unpredicted", "observed").rows() == [
        ("a", 1, 2, 5),
        ("b", 0, 1, None),
        (None, 1, 0, None),
    ]
    assert totals["predicted"].is_null().to_list() == [False, True, False]
    for text in ("Scored 2 of 5 rows, in 3 totals.", "2 rows not scored, unknown_group", "1 total: observed is NULL"):
        assert text in summary
    assert groupfit.predict(result, new.drop("y").clear(), sum_by="n").columns == totals.columns[:-1]


def test_responses_and_expressions_are_keys(data):
    data.write_csv("rows.csv")
    groupfit.predict(
        groupfit.fit(data, y=["y", "sales"], cluster_by="store"), "rows.csv", sum_by=["day < 9"], out="a.csv"
    )
    totals = pl.read_csv("a.csv")
    assert totals.select("day < 9", "response").rows() == [(a, b) for a in (False, True) for b in ("sales", "y")]
    assert totals["observed"][2] == data.filter(pl.col("day") < 9)["sales"].sum()


@pytest.mark.parametrize(
    ("options", "null_columns", "reason"),
    [
        ({"absorb": ["store", "month"]}, INTERVALS, "two or more effects"),
        ({"se": "hc1"}, INTERVALS[:2], "requires the fitted rows"),
        ({"cluster_by": "day + 0 * kind"}, INTERVALS[2:], "some rows lack that value"),
        ({"cluster_by": "day // 100"}, INTERVALS, "fewer than 2 effective"),
        ({"weights": "1 / (1 + kind)", "where": "kind >= 0"}, INTERVALS[2:], "weight is missing"),
        ({"window": 5, "time": "day"}, INTERVALS[:2], "several windows"),
    ],
)
def test_summary_explains_null_intervals(data, options, null_columns, reason, predict_with_summary):
    new = data.tail(300).with_columns(kind=None)
    totals, summary = predict_with_summary(groupfit.fit(data, x="x", y="y", **options), new, sum_by="month")
    assert [name for name in totals.columns if totals[name].has_nulls()] == null_columns
    assert reason in summary


def test_level_without_events_adds_zero(data):
    data = data.with_columns(sales=pl.col("sales") * (pl.col("store") > 0))
    result = groupfit.fit(data, x="x", y="sales", absorb="store", family="poisson")
    expected = groupfit.predict(result, data.filter(pl.col("store") > 0), sum_by="month")
    assert_frame_equal(groupfit.predict(result, data, sum_by="month"), expected.with_columns(n=pl.col("n") + 30))


def test_a_total_for_each_of_many_rows_spills_and_stays_sorted():
    rng = np.random.default_rng(0)
    rows = pl.DataFrame({"id": rng.permutation(400_000), "x": rng.normal(size=400_000), "y": rng.normal(size=400_000)})
    result, names = groupfit.fit(rows.head(100), x="x", y="y"), ["id", "predicted", *INTERVALS]
    groupfit.predict(result, rows, sum_by="id", memory_limit="200MB", out="totals.parquet")
    assert_frame_equal(pl.read_parquet("totals.parquet")[names], groupfit.predict(result, rows).sort("id")[names])


@pytest.mark.parametrize("function", ["log", "log10", "log1p"])
def test_logarithm_is_refused_with_the_poisson_model_as_the_remedy(data, function):
    with pytest.raises(groupfit.UsageError, match='y="y", family="poisson" instead'):
        groupfit.predict(groupfit.fit(data, formula=f"{function}(y) ~ x"), data, sum_by="month")


def test_lead_of_a_logarithm_is_refused(data):
    rows = data.with_row_index("row_index")
    result = groupfit.fit(rows, formula="lead(log(y), 2) ~ x", time="row_index")
    with pytest.raises(groupfit.UsageError, match=r'y="lead\(y, 2\)", family="poisson" instead'):
        groupfit.predict(result, rows, sum_by="month")


def test_inverse_and_an_unknown_column_are_refused(data):
    with pytest.raises(groupfit.UsageError, match="can't be combined"):
        groupfit.predict(groupfit.fit(data, formula="y ~ x"), data, sum_by="month", inverse=True)
    with pytest.raises(groupfit.DataError, match='no column "region" for `sum_by`'):
        groupfit.predict(groupfit.fit(data, formula="y ~ x"), data, sum_by="region")
