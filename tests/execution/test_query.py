import csv
import io
import json
import re
import subprocess
import sys
from html import unescape
from pathlib import Path

import polars as pl
import pytest
from markdown_it import MarkdownIt
from typer.testing import CliRunner

import groupfit
from groupfit.cli.commands import app
from groupfit.execution import query
from oracle import make_regression_data


def run_query_command(sql, output_format):
    result = CliRunner().invoke(app, ["query", "job/one", sql, "--format", output_format], catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return result


@pytest.fixture(autouse=True)
def results(working_directory):
    groupfit.fit(make_regression_data(0), x="x", y="y", by="g", out="job/one")
    groupfit.fit(make_regression_data(0), x=["x", "z"], y="y", by="g", out="job/two-x")


@pytest.mark.parametrize("name", ["one", "two-x"])
@pytest.mark.parametrize("table", ["fits", "terms", "stats"])
def test_views_equal_the_result_attributes(name, table):
    expected = getattr(groupfit.load(f"job/{name}"), table)
    assert groupfit.query(f"job/{name}", f"FROM {table}").equals(expected)
    assert groupfit.query("job", f'FROM "{name}".{table}').equals(expected)


def test_each_output_format_prints_duplicate_and_nested_columns():
    sql = "SELECT g, g, sum(n) OVER () AS total, 1.5 AS d, [g] AS l, INTERVAL 1 DAY AS i FROM fits ORDER BY g LIMIT 1"
    assert run_query_command(sql, "csv").stdout == "g,g_2,total,d,l,i\n0,0,300,1.5,[0],1 day\n"
    row = {"g": 0, "g_2": 0, "total": 300, "d": 1.5, "l": [0], "i": "1 day"}
    assert json.loads(run_query_command(sql, "json").stdout) == [row]
    assert run_query_command(sql, "table").stdout.splitlines()[2].split() == ["0", "0", "300", "1.5", "[0]", "1", "day"]
    for row_count in (0, 100_000):
        assert len(json.loads(run_query_command(f"FROM range({row_count})", "json").stdout)) == row_count


def test_errors_suggest_the_intended_column_table_or_directory(cli):
    assert "slope" in cli("query", "job/one", "SELECT slop FROM fits", code=2).stderr
    assert "slope" in cli("query", "job", "SELECT slop FROM fits", code=2).stderr
    assert "no readable groupfit result" in cli("query", "nowhere", "FROM fits", code=1).stderr
    with pytest.raises(groupfit.DataError, match="such as job/one"):
        groupfit.load("job")


def test_fits_named_like_duckdb_catalogs_can_be_queried():
    for rows, name in enumerate(["memory", "temp"], 10):
        groupfit.fit(make_regression_data(0, rows=rows), x="x", y="y", out=f"job/{name}")
    sql = "SELECT a.n, b.n AS m FROM memory.fits a, temp.fits b, temp.terms LIMIT 1"
    assert groupfit.query("job", sql).rows() == [(10, 11)]


@pytest.mark.parametrize("row_count", [4, 1000, 1001, 1200])
def test_every_batch_is_printed(monkeypatch, row_count):
    fetch_frames = query.fetch_frames

    def fetch_tiny_frames(*arguments):
        for frame in pl.concat(fetch_frames(*arguments)).iter_slices(3):
            yield from (frame.clear(), frame)

    monkeypatch.setattr(query, "fetch_frames", fetch_tiny_frames)
    sql, numbers = f"FROM range({row_count})", list(range(row_count))
    assert run_query_command(sql, "csv").stdout.split() == ["range", *map(str, numbers)]
    assert [row["range"] for row in json.loads(run_query_command(sql, "json").stdout)] == numbers
    assert run_query_command(sql, "markdown").stdout.splitlines()[2:] == [f"| {number} |" for number in numbers]
    table = run_query_command(sql, "table")
    assert list(map(int, table.stdout.split()[2:])) == numbers[:1000]
    assert ("Only the first 1,000" in table.stderr) == (row_count > 1000)


def test_csv_escapes_spreadsheet_formulas():
    formulas, inert = ["=1+1", "+f(1)", "-a|b", "@a\n!b"], ["-5", "+44 20", "@home", "a=(b)", "a\n=b"]
    values = ", ".join(f"'{text}'" for text in formulas + inert)
    sql = f'SELECT unnest([{values}]) AS "=h", -1.5 AS "-n"'
    rows = list(csv.reader(io.StringIO(run_query_command(sql, "csv").stdout)))
    assert rows == [["'=h", "-n"], *([text, "-1.5"] for text in [*("'" + text for text in formulas), *inert])]
    assert [row["=h"] for row in json.loads(run_query_command(sql, "json").stdout)] == formulas + inert


def test_text_stays_text_in_markdown():
    texts = ["a | b", r"a\|b\\", "*a* _b_ __c__ d_e", "`a` ~~b~~", "<b>&amp;", "![a](b) <http://a.b>", "$1 and $2", ""]
    values = ", ".join(f"'{text}'" for text in texts)
    sql = f"""SELECT unnest([{values}]) AS "a|*b*", 1 / 3 AS slope_se, NULL AS c, 'a' || chr(10) || chr(27) AS d"""
    markdown = run_query_command(sql, "markdown").stdout
    html = MarkdownIt().enable(["table", "strikethrough"]).render(markdown)
    cells = [unescape(cell) for cell in re.findall("<t[hd](?: [^>]*)?>([^<]*)</t[hd]>", html)]
    rows = [["a|*b*", "slope_se", "c", "d"], *([text, "0.333333", "NULL", r"a\n\x1b"] for text in texts)]
    assert cells == [cell for row in rows for cell in row]
    assert "| slope_se |" in markdown and "| --- | ---: |" in markdown
    groupfit.query("job/one", sql, out="rows.md")
    assert Path("rows.md").read_text(encoding="utf-8") == markdown


def test_a_query_loads_no_reader_and_no_estimator():
    code = "import groupfit, sys; groupfit.query('job/one', 'FROM fits'); print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True, timeout=120
    ).stdout
    assert "groupfit.execution.query" in loaded
    assert not re.findall(r"groupfit\.(?:sources|scan|expressions|estimation)\S*|scipy", loaded)
