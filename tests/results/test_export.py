import zipfile
from datetime import date, datetime
from pathlib import Path

import duckdb
import openpyxl
import polars as pl
import pytest

import groupfit

TEXTS = ["=1+1", "{=1+1}", "007", "http://example.org", "-5"]
ROWS = pl.DataFrame(
    {"g": TEXTS * 3, "x": range(15), "y": [k * k / 8 for k in range(15)], "day": date(2026, 1, 2), "id": 2**60 + 1}
)


@pytest.fixture
def result():
    return groupfit.fit(ROWS, x="x", y="y", by="g", out="out")


def test_format_follows_the_file_extension(result, cli):
    scored = groupfit.predict(result, ROWS)
    for name in ("a.csv", "a.xlsx", "a.parquet"):
        groupfit.predict(result, ROWS, out=name)
    assert pl.read_parquet("a.parquet").equals(scored)
    text, sheet = pl.read_csv("a.csv", schema_overrides={"g": pl.String}), pl.read_excel("a.xlsx")
    assert text["g"].to_list()[:5] == ["'=1+1", *TEXTS[1:]]
    assert sheet.select("g", "day", "id").rows()[:5] == [(g, date(2026, 1, 2), str(2**60 + 1)) for g in TEXTS]
    assert b"<f" not in zipfile.ZipFile("a.xlsx").read("xl/worksheets/sheet1.xml")
    for table in (text, sheet):
        assert table["predicted"].to_list() == pytest.approx(scored["predicted"].to_list(), rel=1e-14)
    cli("query", "out", "SELECT g, [n] AS n FROM fits WHERE g = '007'", "--out", "q.csv")
    assert Path("q.csv").read_text() == "g,n\n007,[3]\n"


@pytest.mark.parametrize(
    ("name", "sql", "expected_message"),
    [("a.json", "FROM fits", "must name a .parquet"), ("a.xlsx", "FROM range(2000000)", "limit of 1,048,575 rows")],
)
def test_rejected_export_writes_no_file(result, name, sql, expected_message):
    with pytest.raises(groupfit.GroupfitError, match=expected_message):
        groupfit.query(result, sql, out=name)
    assert [path.name for path in Path().iterdir()] == ["out"]


@pytest.mark.parametrize(
    ("value", "cell"),
    [
        ("12345678901234.5678", "12345678901234.5678"),
        ("-0.000123456789012345000", -0.000123456789012345),
        ("DATE '1900-02-28'", "1900-02-28"),
        ("DATE '1900-03-01'", date(1900, 3, 1)),
        ("TIMESTAMP '1850-01-01 12:00'", "1850-01-01 12:00:00.000000"),
        ("TIMESTAMP '2026-01-01 12:00:00.000001'", "2026-01-01 12:00:00.000001"),
        ("TIMESTAMP '2026-01-01 12:00:00.25'", datetime(2026, 1, 1, 12, 0, 0, 250_000)),
        ("TIME '12:00:00.000001'", "12:00:00.000001"),
        ("1.7976931348623157e308", "1.7976931348623157e+308"),
        (f"{10**30 + 1}::HUGEINT", str(10**30 + 1)),
        (f"{10**30 + 1}::UHUGEINT", str(10**30 + 1)),
        (f"'{10**50}'::BIGNUM", str(10**50)),
        ("'POINT(1 2)'::GEOMETRY", "POINT (1 2)"),
        ("[1]::VARIANT", "[1]"),
        ("row(1, 2)", "(1, 2)"),
        ("'<r>a & b</r>'", "<r>a & b</r>"),
        ("repeat('😀', 16383)", "😀" * 16383),
    ],
    ids=lambda value: str(value)[:30],
)
def test_excel_cell_is_exact_or_written_as_text(result, value, cell):
    groupfit.query(result, f"SELECT {value} AS a, 1 AS b UNION ALL SELECT NULL, 2 ORDER BY b", out="a.xlsx")
    assert pl.read_excel("a.xlsx").rows() == [(cell, 1), (None, 2)]


@pytest.mark.filterwarnings("ignore:String length")
@pytest.mark.parametrize("text", ["repeat('😀', 16384)", "repeat('a', 32768)", "'<r>' || repeat('a', 32768)"])
def test_overlong_excel_cell_is_rejected(result, text):
    with pytest.raises(groupfit.DataError, match=r"Row 2 .* 32,767 characters"):
        groupfit.query(result, f"SELECT {text} AS a, 1 AS b", out="a.xlsx")
    assert not Path("a.xlsx").exists()


def test_csv_escapes_formulas_after_leading_whitespace(result):
    texts = ["\t=1+1", "  =1+1", "\r\n@SUM(1)", " -5", "\tplain"]
    groupfit.predict(result, ROWS.head(5).with_columns(note=pl.Series(texts)), out="a.csv")
    assert pl.read_csv("a.csv")["note"].to_list() == ["'\t=1+1", "'  =1+1", "'\r\n@SUM(1)", " -5", "\tplain"]


@pytest.mark.parametrize("name", ["a.xlsx", "a.csv", "a.md"])
def test_extremes_of_every_duckdb_type_are_written_or_rejected(result, name):
    rejected = {
        "hugeint",
        "uhugeint",
        "date",
        "time",
        "time_ns",
        "timestamp",
        "timestamp_s",
        "timestamp_ms",
        "timestamp_tz",
    }
    for column in rejected:
        with pytest.raises(groupfit.GroupfitError, match="200,000 years|24:00:00|Could not cast"):
            groupfit.query(result, f'SELECT "{column}" FROM test_all_types()', out=name)
    groupfit.query(result, f"SELECT COLUMNS(lambda c: c NOT IN {sorted(rejected)}) FROM test_all_types()", out=name)
    if name == "a.xlsx":
        expected = [column for column in duckdb.sql("FROM test_all_types()").columns if column not in rejected]
        assert [cell.value for cell in openpyxl.load_workbook(name).active[1]] == expected


def test_infinite_timestamp_in_seconds_is_rejected(result):
    with pytest.raises(groupfit.DataError, match="infinite date"):
        groupfit.query(result, "SELECT 'infinity'::TIMESTAMP_S", out="a.xlsx")


@pytest.mark.parametrize(
    ("column", "name", "expected"),
    [
        (pl.Series([object()], dtype=pl.Object), "a.xlsx", "Python objects"),
        (pl.Series([object()], dtype=pl.Object), "a.parquet", "Python objects"),
        (pl.Series([{}], dtype=pl.Struct({})), "a.parquet", "struct without fields"),
        (pl.Series([2**127 - 1], dtype=pl.Int128), "a.parquet", "38 digits"),
        (pl.Series([2**31 - 2]).cast(pl.Date), "a.xlsx", "200,000 years"),
        (pl.Series([-(2**63)]).cast(pl.Datetime("ms")), "a.xlsx", "200,000 years"),
        (pl.Series([b"a"]).ext.to(pl.Extension("example.bytes", pl.Binary)), "a.xlsx", "only Parquet"),
    ],
)
def test_predict_rejects_a_column_that_the_format_cannot_hold(result, column, name, expected):
    with pytest.raises(groupfit.DataError, match=f'"extra" .*{expected}'):
        groupfit.predict(result, ROWS.head(1).with_columns(extra=column), out=name)


@pytest.mark.parametrize("dtype", [pl.Int128, pl.UInt128])
def test_predict_writes_128_bit_integers_to_parquet(result, dtype):
    groupfit.predict(result, ROWS.head(1).with_columns(extra=pl.Series([2**100 + 1], dtype=dtype)), out="a.parquet")
    assert pl.read_parquet("a.parquet")["extra"].item() == 2**100 + 1


@pytest.mark.parametrize("value", ["{}", "[{}]", "{a: {}, b: 1}", "row()", "map([1], [{}])", "array_value({})"])
def test_query_rejects_an_empty_struct_in_parquet(result, value):
    with pytest.raises(groupfit.DataError, match='"extra" has a struct without fields'):
        groupfit.query(result, f"SELECT 1 AS id, {value} AS extra", out="a.parquet")
    assert not Path("a.parquet").exists()
