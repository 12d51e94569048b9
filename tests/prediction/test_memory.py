"""Commands on many wide fits under a memory cap, and the estimate in an out-of-memory error."""

import re

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import groupfit
from groupfit.errors import DataError
from groupfit.estimation.estimator import Estimator
from groupfit.prediction import fit_loader
from groupfit.reporting import selection
from test_limits import run_with_memory_cap

WINDOW = 20


def make_rows(time_count, level_count, rows_per_time, group_count=1):
    row_count = group_count * time_count * rows_per_time
    random, index = np.random.default_rng(0), np.arange(row_count)
    keys = {"g": index // (time_count * rows_per_time), "t": index // rows_per_time % time_count}
    values = {"level": index % level_count, "x": random.normal(size=row_count), "y": random.normal(size=row_count)}
    return pl.DataFrame(keys | values).sample(fraction=1, shuffle=True, seed=0)


def fit_windows(rows):
    return groupfit.fit(rows, formula="y ~ x + C(level)", by="g", time="t", window=str(WINDOW), out="out")


def predict_with_numpy(rows, row):
    """Return the prediction for `row` from the window that ends before it."""
    window = rows.filter(pl.col("t").is_between(row["t"] - WINDOW, row["t"] - 1), g=row["g"])
    levels = window["level"].unique().to_numpy()
    matrix = np.column_stack([window["x"], window["level"].to_numpy()[:, None] == levels])
    return np.r_[row["x"], row["level"] == levels] @ np.linalg.lstsq(matrix, window["y"])[0]


@pytest.fixture
def estimated_fit_counts(monkeypatch):
    """The number of fits in each call of the estimator."""
    counts, fit = [], Estimator.fit_batch

    def count_fits(estimator, cells):
        counts.append(len(cells))
        return fit(estimator, cells)

    monkeypatch.setattr(Estimator, "fit_batch", count_fits)
    return counts


@pytest.mark.slow
def test_predict_is_bounded_when_rows_need_every_wide_window(estimated_fit_counts):
    rows = make_rows(time_count=900, level_count=99, rows_per_time=10)  # whose fits take 420 MB together
    fit_windows(rows)
    rows.write_parquet("rows.parquet")
    run_with_memory_cap(450, "predict", "out", "rows.parquet", "--memory-limit", "200MB", "--out", "scored.parquet")
    scored = pl.read_parquet("scored.parquet")
    assert_frame_equal(scored.select(rows.columns), rows)
    scored = scored.filter(pl.col("t") >= WINDOW)
    assert scored["fit_status"].unique().to_list() == ["ok"]
    for row in scored.head(20).iter_rows(named=True):
        assert row["predicted"] == pytest.approx(predict_with_numpy(rows, row), abs=1e-9)

    estimated_fit_counts.clear()
    predicted = groupfit.predict("out", scored.select(rows.columns).head(1), memory_limit="8GB")["predicted"]
    assert predicted.item() == pytest.approx(scored["predicted"][0], abs=1e-9)
    assert sum(estimated_fit_counts) < 200


@pytest.mark.parametrize("doubles_per_fit", [1000, 10**6], ids=["cached", "uncached"])
@pytest.mark.parametrize(
    "model",
    [
        {"formula": "y ~ x + C(level)", "time": "t", "half_life": "3"},
        {"formula": "cbind(y, x) ~ C(level)", "se": "hc1", "holdout": "t = 0"},
        {"formula": "y ~ x + C(level) | t", "cluster_by": "t"},
    ],
    ids=["rolling", "robust", "effects"],
)
def test_block_size_changes_no_prediction(model, doubles_per_fit, monkeypatch):
    rows = make_rows(time_count=5, level_count=40, rows_per_time=50, group_count=40)
    rows = rows.with_columns(level=pl.col("level") % (pl.col("g") + 1))
    fitted_rows = pl.concat([rows.filter(~pl.col("g").is_in([7, 9])), rows.filter(g=9).with_columns(x=None)])
    groupfit.fit(fitted_rows, by="g", out="out", **model)
    expected = groupfit.predict("out", rows)
    assert {"ok", "unknown_group", "too_few_rows"} <= set(expected["fit_status"])
    monkeypatch.setattr(fit_loader, "MAX_BLOCK_BYTES", 100_000)
    monkeypatch.setattr(fit_loader, "DOUBLES_PER_FIT", doubles_per_fit)
    assert_frame_equal(groupfit.predict("out", rows, memory_limit="200MB"), expected, rel_tol=1e-8)


@pytest.mark.slow
def test_report_estimates_only_the_windows_on_its_page(estimated_fit_counts, monkeypatch):
    make_rows(time_count=2000, level_count=12, rows_per_time=3).write_parquet("rows.parquet")
    fit_windows("rows.parquet")
    monkeypatch.setattr(selection, "MAX_FITS", 100)
    estimated_fit_counts.clear()
    groupfit.report("out", out="page.html")
    assert sum(estimated_fit_counts) == 100


@pytest.mark.slow
def test_many_hypotheses_stay_within_the_memory_limit():
    make_rows(time_count=1, level_count=1, rows_per_time=5, group_count=15_000).write_parquet("rows.parquet")
    tests = [f"--test=t{value}: x = {value}" for value in range(200)]
    run_with_memory_cap(
        450, "fit", "rows.parquet", "--x=x", "--y=y", "--by=g", *tests, "--memory-limit=200MB", "--out", "out"
    )
    sql = "SELECT count(*), max(abs(tests.estimate - (slope - test[2:]::INT))) FROM tests JOIN fits USING (g)"
    assert groupfit.query("out", sql).row(0) == (3_000_000, pytest.approx(0, abs=1e-9))


def write_large_group():
    random, index = np.random.default_rng(0), np.arange(400_000)
    xs = {f"x{number}": random.normal(size=len(index)) for number in range(12)}
    keys = {"row": index, "t": index // 50, "level": index % 50, "y": random.poisson(2, len(index))}
    pl.DataFrame(keys | xs).write_parquet("rows.parquet")


@pytest.mark.parametrize(
    ("model", "max_megabytes"),
    [
        ({"formula": "y ~ " + " + ".join(f"x{number}" for number in range(12)), "family": "poisson"}, 500),
        ({"formula": "y ~ x0 + C(level)", "se": "newey-west", "time": "row"}, 1500),
    ],
    ids=["poisson", "newey-west"],
)
@pytest.mark.slow
def test_memory_error_suggests_a_sufficient_and_tight_limit(model, max_megabytes):
    write_large_group()
    with pytest.raises(DataError, match="400,000 cells") as error:
        groupfit.fit("rows.parquet", **model, memory_limit="200MB")
    megabytes = int(re.search(r"need about (\d+)MB", str(error.value))[1])
    assert megabytes <= max_megabytes
    options = [f"--{name}={value}" for name, value in model.items()]
    run_with_memory_cap(
        megabytes + 300, "fit", "rows.parquet", *options, f"--memory-limit={megabytes}MB", "--out", "out"
    )


@pytest.mark.slow
def test_newey_west_memory_estimate_counts_times_and_not_cells():
    write_large_group()
    options = ["--formula=y ~ x0 + C(level)", "--se=newey-west", "--time=t", "--memory-limit=300MB"]
    run_with_memory_cap(600, "fit", "rows.parquet", *options, "--out", "out")
