import os

import polars as pl
import pytest

import groupfit
from oracle import assert_all_within_error_bounds, assert_same_fits, make_ill_conditioned_groups, make_regression_data

MODEL = {"x": "x", "y": "y"}


def test_results_combine_without_their_data():
    data = make_ill_conditioned_groups(2).with_columns(n=pl.int_range(pl.len()) % 3)
    data.head(500).cast({"g": pl.Int16}).write_parquet("a.parquet")
    data.slice(500).write_csv("b.csv")
    groupfit.fit("a.parquet", by=["n", "g"], out="a", **MODEL)
    groupfit.fit("b.csv", by="g", by_file=True, out="b", **MODEL)
    os.remove("a.parquet")
    os.remove("b.csv")
    assert_all_within_error_bounds(groupfit.rollup(["a", "b"], by="g", out="both").fits, data)
    assert groupfit.rollup("both").fits["n"].to_list() == [len(data)]
    assert groupfit.rollup("a", by="n_key").fits["n_key"].to_list() == [0, 1, 2]
    assert groupfit.rollup("b", by="file").fits["file"].to_list() == ["b.csv"]


def test_rolling_results_roll_up():
    data = make_regression_data(0, rows=60).with_columns(t=pl.int_range(pl.len()) // 4)
    options = {"x": "x", "y": ["y", "z"], "time": "t", "window": 4}
    assert_same_fits(
        groupfit.rollup(groupfit.fit(data, by="g", out="out", **options)).fits, groupfit.fit(data, **options).fits
    )


@pytest.mark.parametrize(
    ("source", "options", "pattern"),
    [
        ("b.csv", {"y": "z"}, "different models: `y`"),
        ("b.csv", {"where": "z > 0"}, "different models: `where`"),
        (make_regression_data(0).with_columns(pl.col("x").cast(pl.Int32).cast(pl.Date)), {}, "x that are dates"),
        ("b.csv", {"se": "hc1"}, "robust standard errors"),
        ("b.csv", {"by": []}, 'subset of the keys of b. Unknown key "g"'),
        (["b.csv", "./a.csv"], {}, "share an input file.*a.csv"),
    ],
)
def test_incompatible_results_are_rejected(source, options, pattern):
    for seed, name in enumerate(("a.csv", "b.csv")):
        make_regression_data(seed).write_csv(name)
    groupfit.fit("a.csv", by="g", out="a", **MODEL)
    groupfit.fit(source, out="b", **MODEL | {"by": "g"} | options)
    with pytest.raises(groupfit.UsageError, match=pattern):
        groupfit.rollup(["a", "b"], by="g", out="both")
    assert not os.path.exists("both")


def test_rows_never_count_twice_through_an_earlier_roll_up():
    groupfit.fit(make_regression_data(0), by="g", out="a", **MODEL)
    groupfit.rollup("a", out="b")
    with pytest.raises(groupfit.UsageError, match="count twice"):
        groupfit.rollup(["a", "b"])
    with pytest.raises(groupfit.UsageError, match="would be lost"):
        groupfit.rollup("a", out="./a")


def test_damaged_stats_are_rejected():
    groupfit.fit(make_regression_data(0), by="g", out="a", **MODEL)
    with open("a/stats.parquet", "r+b") as file:
        file.seek(300)
        file.write(b"\xff")
    with pytest.raises(groupfit.DataError, match="damaged"):
        groupfit.rollup("a")


def test_output_that_resolves_to_an_input_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    groupfit.fit(make_regression_data(0), x="x", y="y", by="g", out="fine")
    with pytest.raises(groupfit.UsageError, match="would be lost"):
        groupfit.rollup("fine", out="~/fine")
