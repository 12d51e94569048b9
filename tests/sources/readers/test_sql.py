"""A .sql source reads every value exactly, and users' SQL writes nothing outside the query command."""

import datetime as dt
import gzip
from pathlib import Path

import duckdb
import polars as pl
import pytest

import groupfit

SAMPLED_ROWS = 30_000  # more than DuckDB samples
FILE_COUNT = 40  # likewise
ROWS = "(VALUES ('a', 1, 2), ('a', 2, 5), ('A', 1, 3), ('A', 3, 4)) AS t(g, x, y)"
COPY_CLAUSE = "WITH w AS (COPY (SELECT 1) TO 'keep.csv')"


def fit_query(sql, directory=".", **options):
    Path(directory, "a.sql").write_text(sql, encoding="utf-8")
    return groupfit.fit(f"{directory}/a.sql", **{"y": "y"} | options)


def assert_mean(sql, values, directory="."):
    fits = fit_query(sql, directory).fits
    assert fits.select("n", "intercept").row(0) == (len(values), pytest.approx(sum(values) / len(values), rel=1e-12))


def write_late_fraction(directory="."):
    values = [1] * SAMPLED_ROWS + [1.5]
    text = "y\n" + "".join(f"{value}\n" for value in values)
    Path(directory, "late.csv").write_text(text)
    Path(directory, "late.csv.gz").write_bytes(gzip.compress(text.encode()))
    Path(directory, "late.jsonl").write_text("".join(f'{{"y": {value}}}\n' for value in values))
    return values


@pytest.mark.parametrize(
    "sql",
    [
        "FROM'late.csv.gz'",
        "FROM 'late.jsonl'",
        "SELECT 'é late.csv' AS name, late.y FROM \"late.csv\" -- é",
        "SELECT t.y FROM (SELECT 1), late.csv t",
        "SELECT y FROM 'late.csv' WHERE filename LIKE '%late.csv'",
        "WITH t AS (TABLE 'late.csv') FROM t",
        "FROM read_csv('late' || '.csv' /* , ) */, header = true -- comment\n)",
        "FROM system.main.READ_CSV_AUTO(['late.csv'])",
        "FROM read_ndjson('late.jsonl')",
        "FROM query_table('late.csv')",
        "FROM query('FROM ''late.csv''')",
    ],
)
def test_late_fraction_is_not_rounded(sql):
    assert_mean(sql, write_late_fraction())


@pytest.mark.parametrize("options", ["", ", ignore_errors = true"])
@pytest.mark.parametrize("label", ['"a,""b"', r'"a,\"b"', "'a,b'"])
@pytest.mark.parametrize("last_value", [2, 1.5])
def test_late_value_is_exact_under_any_quoting(options, label, last_value):
    values = [1] * SAMPLED_ROWS + [last_value]
    Path("a.csv").write_text(
        "g,y\n" + "".join(f"{label if index % 2 == 0 else 'c'},{value}\n" for index, value in enumerate(values))
    )
    assert_mean(f"FROM read_csv('a.csv'{options})", values)


def test_late_fraction_is_not_rounded_in_a_pivot():
    values = write_late_fraction()
    assert_mean("SELECT \"true\" AS y FROM (PIVOT 'late.csv' ON y > 0 USING sum(y))", [sum(values)])


@pytest.mark.parametrize("directory", ["q", "q[1]"])
def test_late_fraction_is_not_rounded_in_another_directory(directory):
    Path(directory).mkdir()
    assert_mean("FROM 'late.csv'", write_late_fraction(directory), directory)


def test_late_malformed_row_is_reported_with_its_line():
    Path("a.csv").write_text("x,y\n" + "1,1\n" * SAMPLED_ROWS + "1,1,1\n")
    with pytest.raises(groupfit.DataError, match=f"Line: {SAMPLED_ROWS + 2}"):
        fit_query("FROM 'a.csv'")


def test_with_clause_is_not_replaced_by_a_file_of_the_same_name():
    write_late_fraction()
    with pytest.raises(groupfit.DataError, match="both a file and a WITH clause"):
        fit_query('WITH "late.csv" AS (SELECT 7 AS y) FROM "late.csv"')


def test_database_files_are_not_cast_to_the_types_of_the_first():
    for index, value in enumerate(["1", "2.6::DOUBLE"]):
        with duckdb.connect(f"{index}.duckdb") as database:
            database.execute(f"CREATE TABLE t AS SELECT {value} AS y")
    assert_mean("FROM '*.duckdb'", [1, 2.6])


def test_table_names_beside_a_rewritten_path_stay_names():
    values = write_late_fraction()
    assert_mean("WITH t AS (SELECT 7 AS y) FROM query_table(['late.csv', 't'])", [*values, 7])
    with pytest.raises(groupfit.DataError, match="does not exist"):
        fit_query("FROM query_table(['late.csv', 'range(3)'])")


def test_explicit_column_types_are_kept():
    write_late_fraction()
    assert_mean("FROM read_csv('late.csv', types = {y: 'BIGINT'})", [1] * SAMPLED_ROWS + [2])


@pytest.mark.parametrize(
    "scan",
    [
        "'d/*.parquet'",
        "read_parquet('d')",
        "parquet_scan(['d/0*.parquet', 'd/[1-9]*.parquet'])",
        "'d/*.csv'",
        "'d/*.json'",
    ],
)
def test_files_are_not_cast_to_the_types_of_the_first(scan):
    Path("d").mkdir()
    values = [*range(FILE_COUNT - 1), 2.6]
    for index, value in enumerate(values):
        frame = pl.DataFrame({"y": [value]})
        frame.write_parquet(f"d/{index:02}.parquet")
        frame.write_csv(f"d/{index:02}.csv")
        frame.write_ndjson(f"d/{index:02}.json")
    assert_mean(f"FROM {scan}", values)


@pytest.mark.parametrize("extension", ["csv", "parquet"])
def test_times_are_not_cast_to_the_dates_of_the_first_file(extension):
    for index, value in enumerate([dt.date(2026, 1, 1), dt.datetime(2026, 1, 1, 12)]):
        getattr(pl.DataFrame({"t": [value]}), f"write_{extension}")(f"{index}.{extension}")
    assert_mean(f"SELECT hour(t::TIMESTAMP) AS y FROM '*.{extension}'", [0, 12])


@pytest.mark.parametrize("scan", ["'*.parquet'", "read_parquet(['b.parquet', 'a.parquet'], union_by_name = true)"])
def test_integers_are_not_rounded_to_float32(scan):
    pl.DataFrame({"y": [2.5]}, {"y": pl.Float32}).write_parquet("a.parquet")
    pl.DataFrame({"y": [2**24 + 1]}).write_parquet("b.parquet")
    with pytest.raises(groupfit.DataError, match=r'a\.sql: Column "y" is BIGINT in .*b\.parquet.*UNION ALL BY NAME'):
        fit_query(f"FROM {scan}")
    assert_mean("SELECT y::DOUBLE AS y FROM 'a.parquet' UNION ALL BY NAME FROM 'b.parquet'", [2.5, 2**24 + 1])


def test_missing_column_is_null_only_on_request():
    pl.DataFrame({"x": [1], "y": [1]}).write_parquet("a.parquet")
    pl.DataFrame({"x": [1.5]}).write_parquet("b.parquet")
    with pytest.raises(groupfit.DataError, match=r'b\.parquet lacks column "y".*union_by_name'):
        fit_query("FROM '*.parquet'")
    assert_mean("FROM read_parquet('*.parquet', union_by_name = true)", [1])


@pytest.mark.parametrize("y_type", ["DOUBLE", "DECIMAL(9, 2)"])
def test_keys_and_expressions_do_not_depend_on_the_type_of_y(y_type):
    with duckdb.connect("a.duckdb") as database:
        database.execute(f"CREATE TABLE t (g TEXT COLLATE nocase, x INT, y {y_type}); INSERT INTO t FROM {ROWS}")
    for sql in ("ATTACH 'a.duckdb' AS a; FROM a.t", f"SELECT g COLLATE nocase AS g, x, y::{y_type} AS y FROM {ROWS}"):
        assert fit_query(sql, x="x", by="g").fits.select("g", "n").rows() == [("A", 2), ("a", 2)]
        assert fit_query(sql, where="g = 'a'").fits["intercept"].to_list() == [3.5]
        assert fit_query(sql, y="y % (x - 1)").fits["n"].to_list() == [2]


@pytest.mark.parametrize(
    "sql",
    [
        f"{COPY_CLAUSE} SELECT true AS y",
        f"{COPY_CLAUSE} PIVOT (SELECT 'y' AS name) ON name USING count(*)",
        "WITH w AS MATERIALIZED (/* a */ copy (SELECT 1) TO 'keep.csv') SELECT true AS y",
        "WITH w AS (DELETE FROM fits) SELECT true AS y",
        "SELECT true AS y FROM json_execute_serialized_sql(json_serialize_sql($$" + COPY_CLAUSE + " SELECT 1$$))",
        "SELECT true AS y FROM query('FROM enable_' || 'logging(storage_path = ''keep.csv'')')",
    ],
)
def test_sources_rules_and_expressions_cannot_write(sql):
    Path("keep.csv").write_text("original")
    data = pl.DataFrame({"y": [1, 2]})
    with pytest.raises(groupfit.DataError, match=r"a\.sql: The query must be read-only"):
        fit_query(sql)
    with pytest.raises(groupfit.UsageError, match="must be one query" if "PIVOT" in sql else "must be read-only"):
        groupfit.fit(data, y="y", require=sql, out="out")
    for expression in (sql, f"({sql})", f"true; {sql}"):
        with pytest.raises(groupfit.GroupfitError, match="subquery|not one SQL expression"):
            groupfit.fit(data, y="y", where=expression)
    assert Path("keep.csv").read_text() == "original"


def test_columns_and_text_may_be_named_like_writing_statements():
    sql = "WITH query(copy, update) AS (SELECT 1, 2) SELECT (copy) + update AS y, 'COPY' AS delete FROM query"
    assert_mean(sql, [3])
    assert fit_query(sql, require=f"SELECT y = 3 FROM ({sql})", out="out").fits["n"][0] == 1
