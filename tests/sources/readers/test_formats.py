"""Behavior that all file formats share, and each format's type conversions and errors."""

import datetime as dt
import gzip
import importlib.util
import json
import sqlite3
from pathlib import Path

import boto3
import duckdb
import polars as pl
import pytest
import xlsxwriter
from deltalake import DeltaTable, write_deltalake
from polars.testing import assert_frame_equal

import groupfit

MODEL = {"x": "x", "y": "y", "by": "g"}
ROWS = pl.DataFrame(
    {"g": ["007", "7"] * 4, "x": [1, 2, 3, 5, 8, 13, 21, 1 / 3], "y": [1e-12, 4, 2, 8, 5, 7, 1, 9]}, strict=False
)


def assert_fit_matches(source, rows=ROWS, **options):
    """Assert that `source` has the same fits as `rows`, and return its result."""
    result = groupfit.fit(source, **MODEL | options)
    actual, expected = (fit.fits.drop("run_id") for fit in (result, groupfit.fit(rows, **MODEL)))
    assert_frame_equal(actual, expected, rel_tol=1e-12, abs_tol=1e-13)
    return result


def write_workbook(path, **sheets):
    with xlsxwriter.Workbook(path, {"default_date_format": "dd/mm/yyyy"}) as workbook:
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            for index, row in enumerate(rows):
                sheet.write_row(index, 0, row)


def write_query(path):
    ROWS.write_parquet("rows.parquet")
    Path(path).write_text("FROM 'rows.parquet'")


WRITERS = {
    "a.jsonl": ROWS.write_ndjson,
    "a.ndjson.gz": lambda path: Path(path).write_bytes(gzip.compress(ROWS.write_ndjson().encode())),
    "a.feather": lambda path: ROWS.write_ipc(path, compression="zstd"),
    "a.arrow": ROWS.write_ipc_stream,
    "a.xlsx": lambda path: write_workbook(path, data=[ROWS.columns, *ROWS.rows()]),
    "a.sql": write_query,
    "table": lambda path: write_deltalake(path, ROWS.to_arrow(), partition_by="g"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_is_fitted_refreshed_and_scored(name):
    WRITERS[name](name)
    assert assert_fit_matches(name, out="out").summary["files_ignored"] == 0
    assert bool(assert_fit_matches(name, out="out").summary["files_read"]) == (name == "a.sql")
    assert len(groupfit.predict("out", name)) == len(ROWS)
    assert len(groupfit.fit(name, **MODEL, se="hc3").fits) == 2


@pytest.mark.parametrize("name", ["a.jsonl", "a.arrow", "a.feather", "a.xlsx", "a.sql"])
def test_corrupt_file_error_names_the_file(name):
    Path(name).write_bytes(b"nothing of the kind\n")
    with pytest.raises(groupfit.DataError, match=name):
        assert_fit_matches(name)


def test_json_types_are_inferred_from_all_rows():
    early = [{"x": i, "y": i % 7, "other": [1]} for i in range(30_000)]
    late = [
        {"g": g, "x": x, "y": y, "other": {}} for g in ("007", 7) for x, y in ((0.5, "1"), (2, 2), (3, float("nan")))
    ]
    Path("a.jsonl").write_text("\n".join(map(json.dumps, early + late)))
    fits = groupfit.fit("a.jsonl", **MODEL).fits
    assert set(fits.select("g", "n", "x_mean").rows()) == {("007", 2, 1.25), ("7", 2, 1.25), (None, 30_000, 14999.5)}
    for last, message in (('{"x": 1, "y": "much"}', '"much"'), ('{"x": 1, "y"', "line 30001"), ("[1]", "line 30001")):
        Path("a.jsonl").write_text("\n".join([*map(json.dumps, early), last]))
        with pytest.raises(groupfit.DataError, match=message):
            groupfit.fit("a.jsonl", x="x", y="y")


@pytest.mark.parametrize("write", [pl.DataFrame.write_ndjson, pl.DataFrame.write_excel])
def test_whole_numbers_stay_integer_keys(write):
    name = "a.jsonl" if write is pl.DataFrame.write_ndjson else "a.xlsx"
    rows = ROWS.with_columns(g=pl.Series([10, 2] * 4))
    write(rows, name)
    assert_fit_matches(name, rows)


def test_stored_numbers_ignore_the_decimal_mark():
    rows = [{"x": 1.125, "y": "1.000"}, {"x": -2.125, "y": "2,5"}]
    Path("a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    write_workbook("a.xlsx", data=[["x", "y"], *(list(row.values()) for row in rows)])
    for name in ("a.jsonl", "a.xlsx"):
        assert groupfit.fit(name, x="x", y="y", decimal=",").fits.select("x_mean", "y_mean").row(0) == (-0.5, 501.25)


def test_sheet_with_titles_and_total_is_selected_and_read():
    table = [[], ["Sales"], [], ROWS.columns, *ROWS.rows()[:4], [], *ROWS.rows()[4:], ["Total", None, 36]]
    write_workbook("a.xlsx", notes=[["Read me"]], blank=[], data=table)
    assert assert_fit_matches("a.xlsx", separator=";", encoding="utf-16").summary["total_rows"] == 1
    write_workbook("a.xlsx", one=table, two=[*table[:5], ["7", 1, "much"], *table[5:]])
    assert_fit_matches("a.xlsx", sheet="one")
    for options, message in (
        ({}, "Choose one with `sheet`"),
        ({"sheet": "3"}, 'no sheet "3" for `sheet`'),
        ({"sheet": "two"}, 'sheet "two", line 6'),
    ):
        with pytest.raises(groupfit.DataError, match=message):
            assert_fit_matches("a.xlsx", **options)


def test_workbook_dates_are_keys_and_error_cells_are_reported():
    day = dt.date(2026, 2, 1)
    with xlsxwriter.Workbook("a.xlsx", {"default_date_format": "dd/mm/yyyy"}) as workbook:
        sheet = workbook.add_worksheet()
        for index, row in enumerate([["g", "x", "y"], [day, 1, 2], [day, 2, 5], [day, 3]], 1):
            sheet.write_row(index, 1, row)
        sheet.write_formula(4, 3, "=1/0", None, "#DIV/0!")
    with pytest.raises(groupfit.DataError, match=r"line 5.*#DIV/0!"):
        assert_fit_matches("a.xlsx")
    assert groupfit.fit("a.xlsx", **MODEL, na="#DIV/0!").fits.select("g", "n").rows() == [(day, 2)]


@pytest.mark.parametrize(
    "sql",
    [
        "-- it's here\nSELECT * FROM 'a.parquet' WHERE g IS DISTINCT FROM 'a.parquet';",
        "FROM read_parquet(['*.parquet'], hive_partitioning = false)",
        'SELECT t.* FROM (SELECT 1), "a.parquet" AS t',
        "ATTACH 'a.duckdb' AS db; FROM db.t",
        "PIVOT (UNPIVOT (SELECT *, row_number() OVER () FROM 'a.parquet') ON x, y) ON name USING first(value)",
        """SELECT trim(BOTH ' ' FROM "a.g") AS g, x, y FROM (SELECT g AS "a.g", x, y FROM 'a.parquet')""",
        """WITH "my.rows" AS (FROM read_parquet($p$a.parquet$p$)) FROM "my.rows" WHERE g <> E'it\\'s -- /*'""",
        """/* é /* ' */ */ ATTACH DATABASE $$a.duckdb$$ AS "d""b" (READ_ONLY) -- '\n; FROM "d""b".t; -- end""",
    ],
)
@pytest.mark.parametrize(("directory", "is_shadowed"), [("q", False), ("q", True), ("q[1], old", False), (".", False)])
def test_query_paths_are_relative_to_its_directory(sql, directory, is_shadowed):
    Path(directory).mkdir(exist_ok=True)
    ROWS.write_parquet(f"{directory}/a.parquet")
    if is_shadowed:
        ROWS.head(3).write_parquet("a.parquet")
    with duckdb.connect(f"{directory}/a.duckdb") as database:
        database.from_arrow(ROWS.to_arrow()).create("t")
    Path(directory, "a.sql").write_text(sql, encoding="utf-8")
    assert_fit_matches(f"{directory}/a.sql")


@pytest.mark.parametrize("directory", ["q", "q[1]"])
def test_query_intervals_are_durations_and_enums_are_categories(directory):
    Path(directory).mkdir()
    Path(directory, "a.sql").write_text(
        "SELECT d, y, [d] AS list, 'b'::ENUM('b', 'a') AS e FROM (VALUES "
        "(INTERVAL 0 DAY, 0), (TIMESTAMP '2026-01-02 12:00' - TIMESTAMP '2026-01-01', 3), "
        "(INTERVAL '2 years', 1461), (INTERVAL '-1 month 1 day', -58.875)) AS t(d, y)"
    )
    result = groupfit.fit(f"{directory}/a.sql", x="d", y="y")
    assert result.fits.select("slope", "intercept", "sse").row(0) == pytest.approx((2, 0, 0), abs=1e-9)
    assert groupfit.predict(result, f"{directory}/a.sql")["d"][1] == dt.timedelta(hours=36)
    with pytest.raises(groupfit.DataError, match=r"declares.*C\(e\)"):
        groupfit.fit(f"{directory}/a.sql", x="e", y="y")


@pytest.mark.parametrize("directory", ["q", "q[1]"])
def test_failed_query_error_names_the_file(directory):
    Path(directory).mkdir()
    Path(directory, "a.sql").write_text("FROM 'elsewhere.parquet'")
    ROWS.write_parquet("other.parquet")
    with pytest.raises(groupfit.DataError, match=r"a\.sql: .*elsewhere\.parquet"):
        assert_fit_matches(f"{directory}/a.sql")


@pytest.mark.parametrize(
    "sql",
    [
        "",
        "COPY (SELECT 1) TO 'made'",
        "SELECT 1; SELECT 2",
        "ATTACH 'made' AS db; SELECT 1",
        "ATTACH 'made' (READ_WRITE); SELECT 1",
    ],
)
def test_script_other_than_one_read_only_query_is_rejected(sql):
    Path("a.sql").write_text(sql)
    with pytest.raises(groupfit.DataError, match=r"a\.sql"):
        assert_fit_matches("a.sql")
    assert not Path("made").exists()


def test_directories_read_every_format_and_never_run_a_query():
    Path("d").mkdir()
    write_query("d/a.sql")
    for source in ("d", "d/*.sql"):
        with pytest.raises(groupfit.DataError, match="no data file"):
            assert_fit_matches(source)
    ROWS.head(3).write_ndjson("d/a.jsonl")
    ROWS.tail(5).write_ipc("d/b.arrow")
    assert assert_fit_matches("d").summary["files_ignored"] == 1
    ROWS.clear().write_csv("d/c.csv")
    assert assert_fit_matches("d").summary["files_ignored"] == 1


@pytest.mark.slow
def test_standard_input_is_read_by_fit_and_run(cli):
    for rows in (ROWS.head(6), ROWS):
        cli("fit", "-", "--x", "x", "--y", "y", "--by", "g", "--out", "out", input=rows.write_csv())
        assert groupfit.load("out").fits["n"].sum() == len(rows)
    assert groupfit.load("out").summary["sources"] == ["-"]
    Path("jobs").mkdir()
    Path("jobs/a.toml").write_text('out = "out"\n[defaults]\nsource = "-"\n[fits.a]\ny = "y"\n[fits.b]\ny = "x"')
    cli("run", "jobs/a.toml", input=ROWS.write_csv())
    assert groupfit.load("jobs/out/b").fits["n"].sum() == len(ROWS)


@pytest.mark.parametrize("source", ["-", "a.sql"])
def test_cluster_requires_persistent_files(cli, source):
    Path("a.sql").write_text("SELECT 1 AS y")
    process = cli("fit", source, "--y", "y", "--cluster", "tcp://127.0.0.1:1", input="y\n1\n", code=2)
    assert "--cluster needs files" in process.stderr


@pytest.fixture
def bucket(mock):
    client = boto3.Session().client("s3")
    client.create_bucket(Bucket="delta")
    return client


@pytest.mark.parametrize("source", ["t", "s3://delta/t"])
def test_delta_table_is_refreshed_after_append_and_delete(source, request):
    def upload_and_fit(rows):
        if source != "t":
            for path in sorted(set(Path("t").rglob("*.*")) - uploaded):
                request.getfixturevalue("bucket").put_object(
                    Bucket="delta", Key=path.as_posix(), Body=path.read_bytes()
                )
                uploaded.add(path)
        return assert_fit_matches(source, rows, out="out").summary

    uploaded, rows = set(), ROWS.with_columns(pl.col("g").replace("7", "a b/%"))
    write_deltalake("t", rows.head(7).to_arrow(), partition_by="g")
    upload_and_fit(rows.head(7))
    write_deltalake("t", rows.tail(1).to_arrow(), mode="append")
    assert upload_and_fit(rows)["files_read"] == 1
    DeltaTable("t").delete("x = 3")
    upload_and_fit(rows.filter(pl.col("x") != 3))


@pytest.mark.parametrize("message", ["deletion vectors", "column mapping", "somethingNew", "outside its directory"])
def test_unsupported_delta_feature_is_named_in_error(message):
    write_deltalake("t", ROWS.to_arrow())
    log = Path("t/_delta_log", f"{0:020}.json")
    actions = {name: value for line in log.read_text().splitlines() for name, value in json.loads(line).items()}
    features = ["somethingNew" if message == "somethingNew" else "deletionVectors"]
    actions["protocol"] = {
        "minReaderVersion": 3,
        "minWriterVersion": 7,
        "readerFeatures": features,
        "writerFeatures": features,
    }
    if message == "deletion vectors":
        log.write_text("\n".join(json.dumps({name: value}) for name, value in actions.items()))
        assert_fit_matches("t")  # enabled, but unused
        vector = {"storageType": "u", "pathOrInlineDv": "ab^-aqEH.-t@S}K{vb[*k^", "offset": 4}
        actions["add"]["deletionVector"] = vector | {"sizeInBytes": 40, "cardinality": 6}
    elif message == "column mapping":
        actions["protocol"] = {"minReaderVersion": 2, "minWriterVersion": 5}
        actions["metaData"]["configuration"] = {"delta.columnMapping.mode": "name"}
        schema = json.loads(actions["metaData"]["schemaString"])
        for index, field in enumerate(schema["fields"], 1):
            field["metadata"] = {"delta.columnMapping.id": index, "delta.columnMapping.physicalName": f"c{index}"}
        actions["metaData"]["schemaString"] = json.dumps(schema)
    elif message == "outside its directory":
        actions["add"]["path"] = Path("other.parquet").absolute().as_uri()
    log.write_text("\n".join(json.dumps({name: value}) for name, value in actions.items()))
    with pytest.raises(groupfit.DataError, match=message):
        assert_fit_matches("t")


def test_database_file_error_shows_how_to_query_it():
    database = sqlite3.connect("a.db")
    database.execute("CREATE TABLE t (x)")
    database.close()
    duckdb.connect("b.db").close()
    for name, message in (("a.db", "SQLite.*read_database"), ("b.db", r"\.sql.*ATTACH")):
        with pytest.raises(groupfit.DataError, match=message):
            assert_fit_matches(name)


@pytest.mark.parametrize(("name", "extra"), [("a.xlsx", "excel"), ("table", "delta")])
def test_missing_extra_is_named_in_error(name, extra, monkeypatch):
    WRITERS[name](name)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(groupfit.UsageError, match=f'extra "{extra}"'):
        assert_fit_matches(name)


@pytest.mark.parametrize("late", [{"x": 0.5}, {"y": "2.5"}, {"y": True}, {"g": "007"}, {"g": 1.5}, {"x": 2**63}])
def test_json_types_widen_for_late_values_as_in_csv(late):
    rows = [{"g": 7, "x": i, "y": i % 7} for i in range(5000)]
    rows.append(rows[1] | late)
    Path("a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("a.csv").write_text("\n".join(["g,x,y", *("{g},{x},{y}".format(**row) for row in rows)]))
    if late == {"y": True}:
        with pytest.raises(groupfit.DataError, match='"true"'):
            groupfit.fit("a.jsonl", **MODEL)
    else:
        assert_fit_matches("a.jsonl", "a.csv")


@pytest.mark.parametrize(
    ("literals", "key"),
    [
        (["1", "1.0", "1e0"], 1),
        (["0.5", "0.50", "5e-1"], "0.5"),
        (["1e-7", "0.0000001"], "0.0000001"),
        (["1e21", "1000000000000000000000"], "1000000000000000000000"),
        (["true"], "true"),
        (['[1.0,"é",null,{"a":1.50}]'], '[1, "é", null, {"a": 1.5}]'),
        (["NaN", "null"], None),
    ],
    ids=str,
)
def test_nan_does_not_change_how_json_keys_are_read(literals, key):
    Path("d").mkdir()
    lines = "".join(f'{{"g": {literal}, "y": 1}}\n' for literal in literals)
    Path("d/a.jsonl").write_text(lines, encoding="utf-8")
    Path("d/b.jsonl").write_text(f'{lines}{{"g": {literals[0]}, "y": NaN}}', encoding="utf-8")
    assert groupfit.fit("d", y="y", by="g").fits.select("g", "n", "n_dropped").rows() == [(key, 2 * len(literals), 1)]
