"""Parquet page checksums are verified in the required columns, by every reader and command."""

import io
from pathlib import Path

import polars as pl
import pyarrow.parquet as pq
import pytest

import groupfit
import s3_mock
from groupfit.sources.readers import parquet, parquet_checksums, parquet_metadata
from oracle import assert_same_fits

ROWS = s3_mock.make_rows(0, 3000).with_columns(id=pl.int_range(3000), label=pl.lit("text" * 200))
MODEL = {"x": "x", "y": "y"}
ERROR = r"bad\.parquet is (truncated, )?corrupt.*checksum"


def encode_parquet(rows=ROWS, **options):
    defaults = {"compression": "none", "use_dictionary": False, "row_group_size": 1000, "max_rows_per_page": 300}
    return s3_mock.encode_parquet(rows, **defaults | {"write_page_checksum": True} | options)


def flip_bit(content, column, row_group=2):
    """Return `content` with one bit flipped near the end of a column chunk."""
    group = pq.read_metadata(io.BytesIO(content)).row_group(row_group)
    [chunk] = [chunk for chunk in map(group.column, range(group.num_columns)) if chunk.path_in_schema == column]
    corrupted = bytearray(content)
    corrupted[(chunk.dictionary_page_offset or chunk.data_page_offset) + chunk.total_compressed_size - 2] ^= 0x10
    return bytes(corrupted)


@pytest.mark.parametrize("block_size", [7, 1 << 19])
@pytest.mark.parametrize(
    "options",
    [{}, {"use_dictionary": True, "compression": "snappy"}, {"data_page_version": "2.0", "compression": "zstd"}],
    ids=str,
)
def test_only_required_columns_are_verified(monkeypatch, options, block_size):
    monkeypatch.setattr(parquet_checksums, "LOCAL_BLOCK_BYTES", block_size)
    Path("bad.parquet").write_bytes(flip_bit(encode_parquet(**options), "id"))
    model = MODEL | {"by": "label"}
    assert_same_fits(groupfit.fit("bad.parquet", **model).fits, groupfit.fit(ROWS, **model).fits)
    with pytest.raises(groupfit.DataError, match=r'bad\.parquet is corrupt: in column "id", row group 2, .* checksum'):
        groupfit.fit("bad.parquet", x="id", y="y")


@pytest.mark.parametrize("reader", ["duckdb", "polars", "pyarrow"])
def test_every_reader_detects_a_flipped_bit(reader):
    path = Path("[1]bad.parquet" if reader == "polars" else "bad.parquet")
    path.write_bytes(flip_bit(encode_parquet(use_deprecated_int96_timestamps=reader == "pyarrow"), "y"))
    with pytest.raises(groupfit.DataError, match=ERROR):
        groupfit.fit(path, by="t", **MODEL)


def test_refresh_predict_and_lookup_detect_a_flipped_bit():
    Path("data").mkdir()
    Path("data/a.parquet").write_bytes(encode_parquet(write_page_checksum=False))
    result = groupfit.fit("data", out="out", **MODEL)
    Path("data/bad.parquet").write_bytes(flip_bit(encode_parquet(), "x"))
    with pytest.raises(groupfit.DataError, match=ERROR):
        groupfit.fit("data", out="out", **MODEL)
    with pytest.raises(groupfit.DataError, match=ERROR):
        groupfit.predict(result, "data")
    with pytest.raises(groupfit.DataError, match=ERROR):
        groupfit.fit(ROWS.select("id", "y"), join="data/bad.parquet", on="id", **MODEL)


def test_predict_verifies_a_nested_column():
    Path("bad.parquet").write_bytes(flip_bit(encode_parquet(ROWS.with_columns(point=pl.struct("x", "y"))), "point.y"))
    with pytest.raises(groupfit.DataError, match=ERROR):
        groupfit.predict(groupfit.fit(ROWS, **MODEL), "bad.parquet")


def test_corrupt_first_page_header_does_not_disable_verification():
    content = flip_bit(encode_parquet(), "id")
    Path("bad.parquet").write_bytes(content[:4] + bytes(8) + content[12:])
    with pytest.raises(groupfit.DataError, match=ERROR):
        groupfit.fit("bad.parquet", y="id")
    with pytest.raises(groupfit.DataError, match=r'bad\.parquet is corrupt: in column "x".*header is invalid'):
        groupfit.fit("bad.parquet", y="x")


def test_pages_are_not_read_twice_without_checksums(monkeypatch):
    monkeypatch.setattr(parquet, "verify_chunk", lambda *_: pytest.fail("the file has no checksums"))
    Path("a.parquet").write_bytes(encode_parquet(write_page_checksum=False))
    assert groupfit.fit("a.parquet", **MODEL).fits["n"].item() == len(ROWS)


def test_empty_files_and_null_columns_pass_verification():
    Path("a.parquet").write_bytes(encode_parquet(ROWS.clear(), use_dictionary=True))
    Path("b.parquet").write_bytes(encode_parquet(ROWS.with_columns(x=pl.lit(None, pl.Float64)), use_dictionary=True))
    Path("c.parquet").write_bytes(encode_parquet())
    assert groupfit.fit(".", **MODEL).fits.select("n", "n_dropped").row(0) == (len(ROWS), len(ROWS))


@pytest.mark.parametrize("small_object_size", [0, 10_000, 2 << 20])
def test_objects_on_s3_are_verified(monkeypatch, mock, small_object_size):
    monkeypatch.setattr(parquet_metadata, "MAX_SMALL_OBJECT_BYTES", small_object_size)
    monkeypatch.setattr(parquet_checksums, "REMOTE_BLOCK_BYTES", 5000)
    rows = ROWS.drop("label")
    objects = {"a.parquet": encode_parquet(rows.head(10)), "bad.parquet": flip_bit(encode_parquet(rows), "id")}
    source = s3_mock.upload_directory(objects)
    assert_same_fits(groupfit.fit(source, **MODEL).fits, groupfit.fit(pl.concat([rows.head(10), rows]), **MODEL).fits)
    with pytest.raises(groupfit.DataError, match=ERROR):
        groupfit.fit(source, x="id", y="y")
