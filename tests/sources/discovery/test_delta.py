"""A Delta table is read as its log declares it, whatever its files hold."""

import json
import shutil
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import polars as pl
import pyarrow.parquet as pq
import pytest
from deltalake import write_deltalake

import groupfit
from oracle import assert_same_fits, make_regression_data

INSTANTS = [datetime(2026, 3, 1, hour, 0, 0, 250, UTC) for hour in (3, 9, 18)]


@pytest.mark.parametrize("uses_int96", [True, False])
@pytest.mark.parametrize(("time_zone", "hours"), [("UTC", [4, 13, 22]), (None, [3, 9, 18])])
def test_timestamp_is_an_instant_in_any_parquet_encoding(time_zone, hours, uses_int96):
    rows = pl.DataFrame({"t": INSTANTS, "y": 1}).with_columns(pl.col("t").dt.replace_time_zone(time_zone))
    write_deltalake("t", rows.to_arrow())
    [path] = Path("t").glob("*.parquet")
    naive_rows = rows.with_columns(pl.col("t").dt.replace_time_zone(None)).to_arrow()
    pq.write_table(naive_rows, path, use_deprecated_int96_timestamps=uses_int96, store_schema=False)
    result = groupfit.fit("t", y="y", by="hour(t)", time_zone="America/New_York")
    assert result.fits["hour(t)"].to_list() == hours
    assert groupfit.predict(result, "t")["t"].to_list() == rows["t"].to_list()


@pytest.mark.parametrize(
    "values",
    [
        INSTANTS,
        [instant.replace(tzinfo=None) for instant in INSTANTS],
        [date(2026, 1, 1), date(2026, 1, 3), None],
        ["1", "2", "10"],
        [1, 2, 10],
        [0.5, 2.0, 1e-7],
        [Decimal("1.50"), Decimal("2.00"), Decimal("10.25")],
        [True, False, None],
    ],
    ids=lambda values: repr(values[0]),
)
def test_a_partition_has_its_declared_type(values):
    rows = make_regression_data(0, rows=30).with_columns(p=pl.Series(values * 10))
    write_deltalake("t", rows.to_arrow(), partition_by="p")
    for model in ({"x": "x", "by": "p"}, {"x": "p"}, {"x": "x", "absorb": "p"}):
        assert_same_fits(groupfit.fit("t", y="y", **model).fits, groupfit.fit(rows, y="y", **model).fits)


def test_partition_of_coded_dates_requires_date_format():
    write_deltalake("t", pl.DataFrame({"p": [20260131, 20260201], "y": [1, 4]}).to_arrow(), partition_by="p")
    with pytest.raises(groupfit.DataError, match="date_format="):
        groupfit.fit("t", x="p", y="y")
    assert groupfit.fit("t", x="p", y="y", date_format="%Y%m%d").fits["slope"][0] == pytest.approx(3)


@pytest.mark.parametrize(
    "model",
    [
        {"x": "z", "y": "y"},
        {"y": "z"},
        {"y": "z", "by": "g"},
        {"x": "coalesce(z, 0)", "y": "y", "by": "name", "se": "hc1"},
        {"x": "x", "y": "y", "absorb": "name"},
        {"x": "at", "y": "y"},
    ],
    ids=str,
)
def test_a_column_that_was_added_is_null_in_older_files(model):
    old = make_regression_data(0).drop("z")
    new = make_regression_data(1).with_columns(name=pl.Series(["a", "b"] * 150), at=pl.Series(INSTANTS * 100))
    write_deltalake("t", old.to_arrow(), partition_by="g")
    write_deltalake("t", new.to_arrow(), mode="append", schema_mode="merge")
    actual, expected = (groupfit.fit(rows, **model) for rows in ("t", pl.concat([old, new], how="diagonal")))
    assert_same_fits(actual.fits, expected.fits)
    assert len(groupfit.predict(actual, "t")) == 600


def test_identical_files_in_one_table_are_not_duplicates():
    for _ in range(2):
        write_deltalake("t", make_regression_data(0).to_arrow(), mode="append")
    assert len({path.read_bytes() for path in Path("t").glob("*.parquet")}) == 1
    assert groupfit.fit("t", x="x", y="y").fits["n"][0] == 600
    shutil.copytree("t", "copy")
    with pytest.raises(groupfit.DataError, match="t/.* and copy/.* have the same bytes"):
        groupfit.fit(["t", "copy"], x="x", y="y")


def widen_column(column, to_type):
    """Commit a type widening to the table "t", as Spark's ALTER COLUMN does. The data files stay as they are."""
    actions = map(json.loads, Path(f"t/_delta_log/{0:020}.json").read_text().splitlines())
    metadata = next(action["metaData"] for action in actions if "metaData" in action)
    schema = json.loads(metadata["schemaString"])
    [field] = [field for field in schema["fields"] if field["name"] == column]
    field |= {"type": to_type, "metadata": {"delta.typeChanges": [{"fromType": field["type"], "toType": to_type}]}}
    features = ["typeWidening", "timestampNtz"]
    protocol = {"minReaderVersion": 3, "minWriterVersion": 7, "readerFeatures": features, "writerFeatures": features}
    commit = [{"protocol": protocol}, {"metaData": metadata | {"schemaString": json.dumps(schema)}}]
    Path(f"t/_delta_log/{1:020}.json").write_text("\n".join(map(json.dumps, commit)))


@pytest.mark.parametrize(
    ("values", "delta_type", "expected_type"),
    [
        (pl.Series([1, 2, 10], dtype=pl.Int16), "long", pl.Int64),
        (pl.Series([1, 2, 10], dtype=pl.Int32), "double", pl.Float64),
        (pl.Series([1, 2, 10], dtype=pl.Int32), "decimal(12,2)", pl.Decimal(12, 2)),
        (pl.Series([0.1, 0.2, 0.7], dtype=pl.Float32), "double", pl.Float64),
        (pl.Series(["1.5", "2.5", "3.0"]).cast(pl.Decimal(4, 1)), "decimal(10,3)", pl.Decimal(10, 3)),
        (pl.Series([date(2026, 1, day) for day in (1, 2, 5)]), "timestamp_ntz", pl.Datetime("us")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_widened_column_has_the_type_of_the_table(values, delta_type, expected_type):
    rows = make_regression_data(0, rows=30).with_columns(dose=pl.concat([values] * 10))
    write_deltalake("t", rows.to_arrow())
    groupfit.fit("t", x="x", y="y", by="dose", out="out")
    widen_column("dose", delta_type)
    expected = rows.cast({"dose": expected_type})
    result = groupfit.fit("t", x="x", y="y", by="dose", out="out")
    assert result.fits.schema["dose"] == expected_type
    assert_same_fits(result.fits, groupfit.fit(expected, x="x", y="y", by="dose").fits)
    assert_same_fits(groupfit.fit("t", x="dose", y="y").fits, groupfit.fit(expected, x="dose", y="y").fits)
    assert groupfit.predict(result, "t")["dose"].equals(expected["dose"], check_dtypes=True)


def test_a_value_that_does_not_fit_the_type_of_the_table_is_an_error():
    write_deltalake("t", pl.DataFrame({"x": [1, 2, 3], "y": [1, 2, 4]}).to_arrow())
    [path] = Path("t").glob("*.parquet")
    pl.DataFrame({"x": [1.0, 2.5, 3.0], "y": [1, 2, 4]}).write_parquet(path)
    with pytest.raises(groupfit.DataError, match=r'parquet: column "x" is stored as double.*int64.*2\.5'):
        groupfit.fit("t", x="x", y="y")
