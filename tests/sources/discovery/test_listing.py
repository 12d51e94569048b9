"""No data file in a directory, glob or S3 prefix is skipped."""

from pathlib import Path

import boto3
import polars as pl
import pytest

import groupfit
import s3_mock
from groupfit.runtime import s3

MODEL = {"x": "x", "y": "y"}
WRITERS = {
    "jsonl": pl.DataFrame.write_ndjson,
    "xlsx": pl.DataFrame.write_excel,
    "arrow": pl.DataFrame.write_ipc,
    "csv": pl.DataFrame.write_csv,
    "parquet": pl.DataFrame.write_parquet,
    "parquet.gzip": pl.DataFrame.write_parquet,
}


def write_file(name, row_count):
    Path("data").mkdir(exist_ok=True)
    WRITERS[name.partition(".")[2]](s3_mock.make_rows(row_count, row_count).drop("t"), f"data/{name}")


def count_rows(source, **options):
    return groupfit.fit(source, **MODEL, **options).summary["rows_used"]


def test_every_format_is_read_from_a_directory_a_glob_and_s3(mock):
    for index, extension in enumerate(WRITERS):
        write_file(f"{index}.{extension}", 2**index)
    prefix = s3_mock.upload_directory({path.name: path.read_bytes() for path in Path("data").iterdir()})
    assert [count_rows(source) for source in ("data", "data/*", prefix, f"{prefix}/*")] == [63] * 4
    assert count_rows("data/*.csv") == 8


def test_refresh_keeps_the_history_when_a_csv_file_arrives():
    write_file("a.jsonl", 10)
    assert count_rows("data", out="out") == 10
    write_file("b.csv", 3)
    assert count_rows("data", out="out") == 13


@pytest.mark.parametrize("name", ["b.orc", "b.avro", "b.csv.bz2", "b.csv.zip"])
def test_data_in_an_unsupported_format_is_an_error(name):
    write_file("a.csv", 10)
    Path("data", name).write_bytes(b"rows")
    with pytest.raises(groupfit.DataError, match=f"{name} has a format that groupfit can't read"):
        count_rows("data")


def test_a_workbook_beside_its_csv_export_is_an_error():
    write_file("sales.xlsx", 10)
    write_file("sales.csv", 10)
    with pytest.raises(groupfit.DataError, match=r"sales\.csv and .*sales\.xlsx differ only in extension"):
        count_rows("data")
    assert count_rows("data/*.xlsx") == 10
    assert count_rows("data", keep_duplicates=True) == count_rows(["data/sales.csv", "data/sales.xlsx"]) == 20


def test_an_export_does_not_hide_the_prefix_with_its_name(mock):
    source = s3_mock.upload_directory({"a.parquet": s3_mock.encode_parquet(s3_mock.make_rows(0, 100))})
    groupfit.predict(groupfit.fit(source, **MODEL), s3_mock.make_rows(1, 7), out=source)
    assert count_rows(source) == 100


def test_an_object_and_a_prefix_with_one_name_are_ambiguous(mock):
    source = s3_mock.upload_directory({"a.parquet": s3_mock.encode_parquet(s3_mock.make_rows(0, 100))})
    client = boto3.Session().client("s3")
    client.put_object(**s3.split_address(source), Body=b"")  # a directory marker
    assert count_rows(source) == 100
    client.put_object(**s3.split_address(source), Body=s3_mock.encode_parquet(s3_mock.make_rows(1, 7)))
    with pytest.raises(groupfit.DataError, match="both an object and a prefix"):
        count_rows(source)
    assert count_rows(f"{source}/") == 100
