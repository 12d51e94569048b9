from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import groupfit
from groupfit.results.parquet_writer import TableWriter
from oracle import assert_same_fits, make_regression_data


def read_time_units(path):
    return {name: dtype.time_unit for name, dtype in pl.read_parquet_schema(path).items() if dtype == pl.Datetime}


def make_timestamp_keyed_data(seed, nanoseconds=0, zone=None):
    return make_regression_data(seed).with_columns(
        g=(pl.col("g") * 86_400 * 10**9 + nanoseconds).cast(pl.Datetime("ns", zone))
    )


@pytest.mark.parametrize("store_arrow_schema", [False, True])
def test_a_late_nanosecond_widens_its_column_in_every_batch(store_arrow_schema):
    ticks = pl.DataFrame({"late": [1000, None, 3001, 4000], "whole": 5000}).cast(pl.Datetime("ns"))
    data = ticks.with_columns(nested=pl.concat_list(pl.struct("whole")), text=pl.lit("a", pl.Categorical))
    with TableWriter(Path("a.parquet"), store_arrow_schema) as writer:
        for row in data.iter_slices(1):
            writer.append_table(row.to_arrow())
    written = pl.read_parquet("a.parquet")
    assert read_time_units("a.parquet") == {"late": "ns", "whole": "us"}
    assert written.schema["nested"] == pl.List(pl.Struct({"whole": pl.Datetime("us")}))
    assert written.cast(data.schema).equals(data)


def test_int96_timestamps_are_written_as_microseconds():
    pq.write_table(
        make_timestamp_keyed_data(0).with_columns(t="g").to_arrow(), "a.parquet", use_deprecated_int96_timestamps=True
    )
    groupfit.fit("a.parquet", x=["x", "z"], y="y", by="g", time="t", window="2d", out="out")
    groupfit.predict("out", "a.parquet", out="scored.parquet")
    for path in ("out/fits.parquet", "out/terms.parquet", "out/stats.parquet", "scored.parquet"):
        assert list(read_time_units(path).values()) in (["us"] * 2, ["us"] * 3)


@pytest.mark.parametrize("zone", [None, "UTC"])
def test_keys_keep_nanoseconds_in_refresh_predict_and_rollup(zone):
    Path("data").mkdir()
    model = {"x": "x", "y": "y", "by": "g"}
    for index, (nanoseconds, unit) in enumerate([(0, "us"), (0, "us"), (1, "ns"), (0, "ns")]):
        make_timestamp_keyed_data(index, nanoseconds, zone).write_parquet(f"data/{index}.parquet")
        result, direct = groupfit.fit("data", out="out", **model), groupfit.fit("data", **model).fits
        assert (read_time_units("out/fits.parquet"), result.summary["files_reused"]) == ({"g": unit}, index)
        assert_same_fits(result.fits.cast(direct.schema), direct)
        assert set(groupfit.predict("out", "data")["fit_status"]) == {"ok"}
        groupfit.fit(f"data/{index}.parquet", out=f"part{index}", **model)
    assert_same_fits(groupfit.rollup([f"part{index}" for index in range(4)], by="g").fits, direct)


def test_late_null_makes_a_not_null_column_nullable():
    with TableWriter(Path("a.parquet"), nulls_are_rare=True) as writer:
        for values in ([1.0], [2.0, None], [3.0]):
            writer.append_table(pa.table({"a": values}))
    assert pl.read_parquet("a.parquet")["a"].to_list() == [1, 2, None, 3]
