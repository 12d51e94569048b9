"""Rows written to S3, and the recipes of docs/warehouses.md that are not plain commands."""

import io
import re
import shlex
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import boto3
import duckdb
import jinja2
import numpy as np
import polars as pl
import pyarrow.dataset
import pytest
from typer.testing import CliRunner

import groupfit
from groupfit.cli.commands import app


@pytest.fixture(autouse=True)
def job(root, working_directory):
    for directory in ("data", "configs"):
        shutil.copytree(root / directory, directory)
    return groupfit.run("configs/gapminder.toml")


@pytest.fixture
def recipe(root):
    text = (root / "docs/warehouses.md").read_text(encoding="utf-8")
    return lambda language: re.search(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)[1]


@pytest.fixture
def bucket(mock):
    bucket = boto3.Session().resource("s3").create_bucket(Bucket="my-bucket")
    yield bucket
    bucket.objects.delete()


def read_objects(bucket):
    return {item.key: item.get()["Body"].read() for item in bucket.objects.all()}


def assert_slopes(rows):
    countries = pl.read_csv("data/gapminder.csv").partition_by("country", as_dict=True)
    expected = {name: np.polyfit(years["year"], years["lifeExp"], 1)[0] for (name,), years in countries.items()}
    assert len(rows) == 142
    assert dict(rows) == pytest.approx(expected)


def test_the_glob_finds_each_fit_once(job, recipe):
    groupfit.run("configs/gapminder.toml", full=True)
    assert duckdb.sql(recipe("sql")).fetchall() == [(name, "ok", len(job[name].fits), 1704) for name in sorted(job)]
    [(files,)] = duckdb.sql("SELECT count(*) FROM glob('out/**/fits.parquet')").fetchall()
    assert files > len(job)


def test_s3_export_matches_the_documented_hive_table(bucket, recipe):
    for day in ("01-31", "02-01", "02-01"):
        process = CliRunner().invoke(app, shlex.split(recipe("text").replace("01-31", day))[1:])
        assert process.exit_code == 0, process.exception
    for key, content in read_objects(bucket).items():
        Path(key).parent.mkdir(parents=True)
        Path(key).write_bytes(content)
    declared = recipe("hiveql")
    location = re.search("LOCATION 's3://my-bucket/(.*)'", declared)[1]
    table = pl.from_arrow(pyarrow.dataset.dataset(location, partitioning="hive").to_table())
    types = {"string": pl.String, "bigint": pl.Int64, "double": pl.Float64}
    assert dict(table.schema) == {
        name: types[sql_type] for name, sql_type in re.findall(r"(\w+) ([a-z]+)[,)]", declared)
    }
    assert len(table) == 2 * 142
    assert_slopes(table.filter(day="2026-02-01").select("country", "slope").rows())


@pytest.mark.parametrize(("name", "read"), [("a.parquet", pl.read_parquet), ("a b/é.csv", pl.read_csv)])
def test_predictions_are_written_to_s3(bucket, name, read):
    groupfit.predict("out/life_expectancy", "data/gapminder.csv", out=f"s3://my-bucket/{name}")
    rows = read(io.BytesIO(read_objects(bucket)[name])).filter(country="Peru")
    line = np.polyfit(rows["year"], rows["lifeExp"], 1)
    assert rows["predicted"].to_numpy() == pytest.approx(np.polyval(line, rows["year"]))


def test_failed_or_rejected_export_leaves_s3_unchanged(bucket, cli):
    groupfit.fit("data/gapminder.csv", x="year", y="lifeExp", out="s3://my-bucket/result")
    groupfit.query("out/life_expectancy", "FROM fits", out="s3://my-bucket/table/fits.parquet")
    before = read_objects(bucket)
    late_failure = "SELECT CASE WHEN range < 500000 THEN range ELSE error('late') END FROM range(600000)"
    with pytest.raises(groupfit.GroupfitError, match="late"):
        groupfit.query("out/life_expectancy", late_failure, out="s3://my-bucket/table/fits.parquet")
    for suffix in ("", "/", "/table/", "/result/fits.parquet", "/result/_groupfit/a.parquet"):
        with pytest.raises(groupfit.DataError, match="Specify a (separate )?file"):
            groupfit.query("out/life_expectancy", "FROM fits", out=f"s3://my-bucket{suffix}")
    assert read_objects(bucket) == before
    for address, code in (("s3://no-bucket/a.csv", 1), ("s3://id:dummy-secret@my-bucket/a.csv", 2)):
        process = cli("query", "out/life_expectancy", "FROM fits", "--out", address, code=code)
        assert "dummy-secret" not in process.stdout + process.stderr


def test_dbt_models_compute_slopes_without_dbt(recipe):
    settings, session, python = {}, duckdb.connect(), {}
    sql = jinja2.Template(recipe("jinja")).render(config=lambda **options: settings.update(options) or "")
    session.execute(settings["pre_hook"])
    assert_slopes(session.sql(sql).select("country, slope").fetchall())
    exec(recipe("python"), python)
    dbt = SimpleNamespace(ref=lambda name: session.read_csv(f"data/{name}.csv"))
    assert_slopes(python["model"](dbt, session).select("country", "slope").rows())


@pytest.mark.skipif(not shutil.which("dbt"), reason="needs dbt-duckdb")
@pytest.mark.slow
def test_dbt_models_compute_slopes_in_dbt(recipe):
    files = {
        "dbt_project.yml": "{name: recipes, profile: recipes, flags: {send_anonymous_usage_stats: false}}",
        "profiles.yml": "recipes: {target: dev, outputs: {dev: {type: duckdb, path: dev.duckdb}}}",
        "models/gapminder.sql": "SELECT * FROM 'data/gapminder.csv'",
        "models/slopes.sql": recipe("jinja"),
        "models/trends.py": recipe("python"),
    }
    Path("models").mkdir()
    for name, text in files.items():
        Path(name).write_text(text)
    process = subprocess.run(["dbt", "run", "--profiles-dir", "."], capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stdout
    with duckdb.connect("dev.duckdb") as database:
        for model in ("slopes", "trends"):
            assert_slopes(database.sql(f"SELECT country, slope FROM {model}").fetchall())
