"""The gamma, negative binomial, probit and Huber models through each command."""

import base64
import gzip
import re
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import groupfit

MODELS = {
    "gamma": {"y": "cost", "family": "gamma"},
    "negative binomial": {"y": "units", "family": "negative-binomial"},
    "probit": {"y": "clicked", "family": "binomial", "link": "probit"},
    "huber": {"y": "cost", "loss": "huber"},
}
pytestmark = pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)


def make_rows(row_count, group_count):
    rng = np.random.default_rng(0)
    x = rng.integers(0, 8, row_count) / 4
    cost = rng.gamma(2, np.exp(x))
    columns = {"x": x, "cost": cost.round(1) + 0.1, "units": rng.poisson(cost), "clicked": (cost > 4) * 1}
    return pl.DataFrame(columns | {"g": rng.integers(0, group_count, row_count), "w": rng.integers(1, 4, row_count)})


def assert_same_fits(actual, expected):
    assert set(expected["status"]) == {"ok"}
    assert_frame_equal(actual.drop("run_id"), expected.drop("run_id"), rel_tol=1e-5, abs_tol=1e-7)


def test_refresh_and_rollup_equal_a_full_run(model):
    rows, options = make_rows(600, 3), {"x": "x", "weights": "w", "se": "hc1", **model}
    Path("in").mkdir()
    for index, part in enumerate(rows.iter_slices(300)):
        part.write_parquet(f"in/{index}.parquet")
        refreshed = groupfit.fit("in", by="g", out="out", **options)
    assert refreshed.summary["files_read"] == 1
    assert_same_fits(refreshed.fits, groupfit.fit(rows, by="g", **options).fits)
    assert_same_fits(groupfit.rollup("out").fits, groupfit.fit(rows, **options).fits)
    assert len(groupfit.query("out", "FROM pooled")) == 2


@pytest.mark.parametrize("multiple", [1, 7])
def test_counts_equal_repeated_rows(model, multiple):
    rows = make_rows(200, 2).with_columns(pl.col("w") * multiple)
    repeated = rows[np.arange(200).repeat(rows["w"])]
    expected = groupfit.fit(repeated, x="x", by="g", **model).fits
    assert_same_fits(groupfit.fit(rows, x="x", by="g", counts="w", **model).fits, expected)


def test_responses_are_fitted_independently(model):
    rows = make_rows(300, 2).with_columns(other=pl.when(pl.row_index() % 3 > 0).then(pl.col(model["y"]).reverse()))
    fits = groupfit.fit(rows, x="x", by="g", **model | {"y": [model["y"], "other"]}).fits
    for y in (model["y"], "other"):
        expected = groupfit.fit(rows, x="x", by="g", **model | {"y": y}).fits
        assert_same_fits(fits.filter(response=y).drop("response"), expected)


def test_inverse_prediction_returns_the_x_of_a_prediction(model):
    rows = make_rows(300, 2)
    result = groupfit.fit(rows, x="x", by="g", **model)
    targets = groupfit.predict(result, rows["g", "x"]).select("g", pl.col("predicted").alias(model["y"]))
    inverse = groupfit.predict(result, targets, inverse=True)
    np.testing.assert_allclose(inverse["x_estimate"], rows["x"], atol=1e-9)
    assert ((inverse["x_low"] < rows["x"]) & (rows["x"] < inverse["x_high"])).all(ignore_nulls=False)


def test_report_shows_the_statistics_of_the_model(model):
    make_rows(300, 2).write_parquet("rows.parquet")
    groupfit.fit("rows.parquet", x="x", by="g", out="out", **model)
    groupfit.report("out", out="report.html")
    text = {
        "gamma": "coefficient of variation",
        "negative-binomial": "no more than Poisson counts",
        "binomial": "probit scale",
        None: "median absolute residual",
    }
    page = Path("report.html").read_text(encoding="utf-8")
    blobs = re.findall(r">(H4sI[\w+/=]+)<", page)  # gzip in Base64
    assert text[model.get("family")] in page + "".join(
        gzip.decompress(base64.b64decode(blob)).decode() for blob in blobs
    )


@pytest.mark.slow
def test_small_memory_limit_gives_the_same_fits(model):
    rows = make_rows(300_000, 1000).with_columns(pl.col("x") + pl.row_index() / 1e6)
    fits = groupfit.fit(rows, x="x", by="g", memory_limit="200MB", **model).fits
    assert_same_fits(fits.tail(5), groupfit.fit(rows.filter(pl.col("g") >= 995), x="x", by="g", **model).fits)
