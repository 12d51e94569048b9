"""Parquet files and in-memory tables: type drift, unusual columns, corruption and encryption."""

import base64
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow.parquet import encryption

import groupfit
from groupfit.sources.readers.parquet_metadata import TYPICAL_FOOTER_BYTES
from oracle import (
    assert_all_within_error_bounds,
    assert_same_fits,
    assert_within_error_bounds,
    fit_exact_line,
    make_regression_data,
)


def fit_files(*columns, name="x", **options):
    for index, column in enumerate(columns):
        table = {"x": range(len(column)), "y": [k * k + index for k in range(len(column))]} | {name: column}
        pq.write_table(pa.table(table), f"{index}.parquet")
    return groupfit.fit(".", x="x", y="y", **options).fits


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (pa.array([1, 2], pa.int32()), pa.array([2.6, 3.5])),
        (pa.array([2**24 + 1, 2**24 + 3]), pa.array([2.0**24, 2.0**24 + 2], pa.float32())),
        (pa.array([2**60 + 1, 2**60 + 3]), pa.array([2.0**60, 2.0**60 + 256])),
        (pa.array([-1, 5]), pa.array([2**64 - 1, 7], pa.uint64())),
        (pa.array([Decimal("1.5"), Decimal("2.5")]), pa.array([Decimal("100.125"), Decimal("3")])),
        (pa.array([True, False]), pa.array([3, 4], pa.uint8())),
        (pa.array(np.array([1.5, 2], np.float16)), pa.array([Decimal(3), Decimal(5)], pa.decimal256(50, 2))),
    ],
    ids=lambda array: str(array.type),
)
def test_drifting_numbers_widen_without_loss(first, second):
    xs = [float(x) if isinstance(x, np.floating) else x for x in first.to_pylist() + second.to_pylist()]
    assert_within_error_bounds(fit_files(first, second).row(0, named=True), fit_exact_line(xs, [0, 1, 1, 2]))


def test_drifting_time_types_and_null_columns_are_unified():
    day = datetime(1970, 1, 2)
    fits = fit_files(
        [date(1970, 1, 4)], pa.array([day], pa.timestamp("ms")), pa.array([day], pa.timestamp("ns", "UTC")), pa.nulls(1)
    )
    assert fits.select("n", "n_dropped", "x_mean").row(0) == (3, 1, pytest.approx(5 / 3))


@pytest.mark.parametrize(
    ("first", "second", "keys"),
    [
        (pa.array([7], pa.int8()), pa.array([7, 2**40]), [7, 2**40]),
        (pa.array([7]), pa.array(["7", "007"]).dictionary_encode(), ["007", "7"]),
        (pa.array([7]), pa.array([7.0, None]), [7, None]),
        (pa.array(["a"]), pa.nulls(2, pa.float64()), ["a", None]),
    ],
)
def test_drifting_key_types_are_unified(first, second, keys):
    assert fit_files(first, second, name="g", by="g")["g"].to_list() == keys


def test_lossy_type_drift_is_rejected():
    with pytest.raises(groupfit.DataError, match=r"Date in ./0.parquet but Int64 in ./1.parquet"):
        fit_files([date(2026, 1, 1)], [5])
    with pytest.raises(groupfit.DataError, match="merge different keys"):
        fit_files([2**60, 2**60 + 1], [1.0], name="g", by="g")


def test_term_must_resolve_to_same_columns_in_all_files():
    pl.DataFrame({"a-b": [1], "y": [1]}).write_parquet("0.parquet")
    pl.DataFrame({"a": [1], "b": [1], "y": [1]}).write_parquet("1.parquet")
    with pytest.raises(groupfit.DataError, match="different columns"):
        groupfit.fit(".", x="a-b", y="y")


@pytest.mark.parametrize("stream", [False, True])
def test_unused_columns_of_unsupported_types_are_ignored(stream):
    unused_columns = {
        "half": np.ones(3, np.float16),
        "huge": pa.array([Decimal(1)] * 3, pa.decimal256(60, 2)),
        "nested": [{"a": [1]}] * 3,
        "nothing": pa.nulls(3),
    }
    table = pa.table(unused_columns | {"x": [1, 2, 4], "y": [2, 4, 8]} | ({"X": [9, 9, 9]} if stream else {}))
    pq.write_table(table, "a.parquet")
    for source in ("a.parquet", table):
        assert groupfit.fit(source, x="x", y="y").fits["slope"][0] == pytest.approx(2)


def test_columns_that_differ_in_case_are_distinct():
    pl.DataFrame({"x": [1, 2, 4], "X": [3, 6, 12]}).write_parquet("a.parquet")
    assert groupfit.fit("a.parquet", x="x", y="X").fits["slope"][0] == pytest.approx(3)
    assert groupfit.fit("a.parquet", x="X + 0", y="x").fits["slope"][0] == pytest.approx(1 / 3)


def test_int96_timestamps_beyond_nanosecond_range_do_not_overflow():
    timestamps = [datetime(2026, 1, 1), datetime(9999, 12, 31)]
    pq.write_table(pa.table({"x": timestamps, "y": [0, 1]}), "a.parquet", use_deprecated_int96_timestamps=True)
    assert groupfit.fit("a.parquet", x="x", y="y").fits["slope"][0] == pytest.approx(
        1 / (timestamps[1] - timestamps[0]).days
    )


def test_durations_and_numeric_strings_are_read_as_numbers():
    assert fit_files([timedelta(hours=1), timedelta(hours=3)], time_unit="minute")["x_mean"][0] == pytest.approx(120)
    assert fit_files(["1.5", "NA", "2.5"]).select("n", "x_mean").row(0) == (2, 2)


@pytest.mark.parametrize("excess", [-1, 0, 1, 100_000])
def test_footer_of_any_length_is_read(excess):
    data = make_regression_data(0)
    table = data.to_arrow()

    def write_padded_footer(padding):
        with pq.ParquetWriter("data.parquet", table.schema) as writer:
            writer.write_table(table)
            writer.add_key_value_metadata({"note": "." * padding})
        return pq.read_metadata("data.parquet").serialized_size + 8

    write_padded_footer(200 + TYPICAL_FOOTER_BYTES + excess - write_padded_footer(200))
    assert_all_within_error_bounds(groupfit.fit("data.parquet", x="x", y="y", by="g").fits, data)


@pytest.mark.parametrize("ending", [b"", b"\xff\xff\xff\xffPAR1", b"\x00\x20\x00\x00PAR1", b"\0\0\0\0PAR1"])
def test_corrupt_footer_error_names_the_file(ending):
    make_regression_data(0, rows=5000).write_parquet("data.parquet")
    Path("data.parquet").write_bytes(Path("data.parquet").read_bytes()[:-8] + ending)
    with pytest.raises(groupfit.DataError, match=r"data\.parquet is truncated, corrupt"):
        groupfit.fit("data.parquet", x="x", y="y", by="g")


def test_corrupt_page_error_names_the_file():
    for name in "ab":
        make_regression_data(0, rows=5000).write_parquet(f"{name}.parquet")
    content = Path("b.parquet").read_bytes()
    Path("b.parquet").write_bytes(content[:32] + bytes(20_000) + content[20_032:])
    with pytest.raises(groupfit.DataError, match=r"b\.parquet is truncated, corrupt"):
        groupfit.fit(".", x="x", y="y", by="g")


@pytest.mark.parametrize(
    "convert",
    [
        pl.DataFrame.lazy,
        pl.DataFrame.to_arrow,
        lambda data: data.to_arrow().to_reader(),
        lambda data: data.to_pandas().assign(mixed=[1, "a", object()] * 100).set_index("g"),
    ],
)
def test_in_memory_source_matches_polars_frame(convert):
    data = make_regression_data(0).with_columns(x=pl.col("x") + 1e9 * pl.col("g"))
    assert_same_fits(
        groupfit.fit(convert(data), x="x", y="y", by="g").fits, groupfit.fit(data, x="x", y="y", by="g").fits
    )


def test_categories_sort_as_text():
    data = pd.DataFrame({"g": pd.Categorical(["b", "a", None], ["b", "a"]), "x": [1, 2, 3], "y": [1, 2, 3]})
    assert groupfit.fit(data, x="x", y="y", by="g").fits["g"].to_list() == ["a", "b", None]


def test_pandas_periods_are_dates_in_memory_and_rejected_in_parquet():
    data = pd.DataFrame({"t": pd.period_range("1970-01", periods=2, freq="M"), "x": [1, 2], "y": [0, 31]})
    assert groupfit.fit(data, x="t", y="y").fits["slope"][0] == pytest.approx(1)
    data.to_parquet("a.parquet")
    with pytest.raises(groupfit.DataError, match=r"pandas\.period.*to_timestamp"):
        groupfit.fit("a.parquet", x="t", y="y")
    result = groupfit.fit("a.parquet", x="x", y="y", out="out")
    for source in ("a.parquet", data.assign(mixed=["a", 1])):
        assert groupfit.predict(result, source)["predicted"].to_list() == pytest.approx([0, 31])


def test_time_of_day_is_a_valid_key():
    data = pl.DataFrame({"g": [time(9), time(9), time(8)], "x": 1, "y": 1})
    assert groupfit.fit(data, x="x", y="y", by="g").fits.select("g", "n").rows() == [(time(8), 1), (time(9), 2)]


def test_arrow_stream_may_change_number_format_but_not_type():
    def make_stream(first, late):
        batches = [pa.record_batch({"x": x, "y": range(len(x))}) for x in (first * 5000, late)]
        return pa.RecordBatchReader.from_batches(batches[0].schema, batches)

    assert groupfit.fit(make_stream(["1"], ["1.5", "1,000.5"]), x="x", y="y").summary["rows_used"] == 5002
    with pytest.raises(groupfit.DataError, match=r"Cannot read the RecordBatchReader: Schema .* different"):
        groupfit.fit(make_stream([1], [1.5]), x="x", y="y")


@pytest.mark.parametrize(
    ("column", "plain_footer", "message"),
    [
        ("y", True, 'column "y" is encrypted'),
        ("g", True, 'column "g" is encrypted'),
        ("z", False, "is encrypted"),
        ("z", True, ""),
    ],
)
def test_encryption_is_an_error_only_for_footer_or_required_column(cli, column, plain_footer, message):
    class Base64KmsClient(encryption.KmsClient):
        def wrap_key(self, key, name):
            return base64.b64encode(key)

    settings = encryption.EncryptionConfiguration("f", column_keys={"k": [column]}, plaintext_footer=plain_footer)
    keys = encryption.CryptoFactory(lambda _: Base64KmsClient())
    properties = keys.file_encryption_properties(encryption.KmsConnectionConfig(), settings)
    pq.write_table(make_regression_data(0).to_arrow(), "a.parquet", encryption_properties=properties)
    process = cli("fit", "a.parquet", "--x", "x", "--y", "y", "--by", "g", code=1 if message else 0)
    assert message in process.stderr if message else "300 used" in process.stdout


def test_incorrect_page_index_drops_no_rows():
    """Some builds of parquet-mr mark every page as all null."""
    rows = pl.DataFrame({"a": range(5000), "y": 1.0})
    pq.write_table(rows.to_arrow(), "a.parquet", write_page_index=True, max_rows_per_page=2500)
    content, null_pages = Path("a.parquet").read_bytes(), b"\x19\x21\x02\x02\x19\x28"  # in Thrift: [false, false]
    assert content.count(null_pages) == 2
    Path("a.parquet").write_bytes(content.replace(null_pages, null_pages.replace(b"\x02", b"\x01")))
    assert groupfit.fit("a.parquet", y="y", where="a >= 1000").fits["n"][0] == 4000
