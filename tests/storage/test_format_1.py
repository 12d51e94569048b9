"""The fixture is y = 1, 3, 4 (g = a) and 2, 2, 8 (g = b) at x = 1, 2, 3. Never regenerate it."""

import json
import shutil
from pathlib import Path

import duckdb
import polars as pl
import pytest

import groupfit
from groupfit.storage.runs import PublishedRun


@pytest.fixture
def stored_result(root):
    return root / "tests/storage/format_1"


def test_result_supports_load_rollup_predict_and_sql(stored_result):
    result = groupfit.load(stored_result)
    assert result.fits["slope"].to_list() == pytest.approx([1.5, 3])
    assert result.terms["estimate"].to_list() == pytest.approx([-1 / 3, 1.5, -2, 3])
    assert groupfit.rollup(stored_result).fits["slope"].to_list() == pytest.approx([2.25])
    assert groupfit.predict(stored_result, pl.DataFrame({"g": ["b"], "x": [10]}))[
        "predicted"
    ].to_list() == pytest.approx([28])
    assert duckdb.sql(f"SELECT sum(n) FROM '{stored_result}/fits.parquet'").fetchall() == [(6,)]


@pytest.mark.parametrize("sxx", [4.6665e-320, 1e-301])  # the two forms in which format 1 stored an underflow
def test_rollup_of_underflowed_stats_is_out_of_range(stored_result, sxx, monkeypatch):
    shutil.copytree(stored_result, "out", symlinks=True)
    path = Path("out/stats.parquet").resolve()
    pl.read_parquet(path.read_bytes()).with_columns(d_x=pl.Series([sxx, 2])).write_parquet(path)
    monkeypatch.setattr(PublishedRun, "verify_checksum", lambda *_: None)
    assert groupfit.rollup("out").fits["status", "slope"].rows() == [("out_of_range", None)]


def test_predict_rejects_keys_with_a_different_time_zone_conversion():
    Path("a.csv").write_text("at,x,y\n" + "".join(f"2026-01-01T23:00:00Z,{x},{x * x}\n" for x in range(4)))
    key = "(\"at\" AT TIME ZONE 'Asia/Tokyo')::date"
    groupfit.fit("a.csv", x="x", y="y", by=key, time_zone="UTC", out="out")
    assert groupfit.predict("out", "a.csv")["predicted"].to_list() == pytest.approx([-1, 2, 5, 8])
    path = Path("out/run.json").resolve()
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 1}))
    with pytest.raises(groupfit.DataError, match="Fit it again"):
        groupfit.predict("out", "a.csv")
