import json
from pathlib import Path

import boto3
import polars as pl
import pytest
from typer.testing import CliRunner

import groupfit
from groupfit.cli.commands import app

DEFAULTS = '[defaults]\nx = "x"\ny = "y"\n'
GLOB_FIT = '[fits."${feed}"]\nfor_each = { feed = { glob = "in/*" } }\nsource = "in/${feed}/*.csv"\n'


def write_line(path, slope):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pl.DataFrame({"x": range(10), "y": [slope * x + 1 for x in range(10)]}).write_csv(path)


def write_job(text, out="out"):
    Path("job.toml").write_text(f'out = "{out}"\n{DEFAULTS}{text}')


def get_slopes(results):
    return {name: round(result.fits["slope"][0], 9) for name, result in results.items()}


def test_for_each_gives_the_product_and_only_takes_a_pattern():
    expected = {"east_2025": 1, "east_2026": 2, "west_2025": 3, "west_2026": 4}
    for name, slope in expected.items():
        write_line(f"{name.replace('_', '/')}.csv", slope)
    write_job(
        'source = "${path}"\n[variables]\npath = "${region}/${year}.csv"\n'
        '[fits."${region}_${year}"]\nfor_each = { region = ["east", "west"], year = [2025, 2026] }'
    )
    checked = json.loads(CliRunner().invoke(app, ["check", "job.toml", "--json"]).stdout)["fits"]
    assert list(checked) == list(expected)
    assert checked["west_2025"]["sources"] == ["./west/2025.csv"]
    assert get_slopes(groupfit.run("job.toml")) == expected
    assert list(groupfit.run("job.toml", only=["*_2026", "east_2025"])) == ["east_2025", "east_2026", "west_2026"]
    assert list(groupfit.run("job.toml", set="region=west")) == ["west_2025", "west_2026"]
    with pytest.raises(groupfit.UsageError, match=r'Unknown fit "north_\*"'):
        groupfit.run("job.toml", only="north_*")


def test_set_overrides_variables_in_options_of_any_type():
    write_line("a$b.csv", 2)
    write_job(
        "[variables]\nlimit = 5\nminimum = 3\nday = 2026-01-31\n"
        '[fits.a]\nsource = "a$b.csv"\nwhere = "x < ${limit} AND \'$\' = $$$$ || chr(36)"\nmin_n = "${minimum}"',
        out="out/${day}",
    )
    assert groupfit.run("job.toml")["a"].fits.select("n", "status").rows() == [(5, "ok")]
    groupfit.run("job.toml", set={"limit": 7, "minimum": 8, "day": "backfill"})
    assert groupfit.load("out/backfill/a").fits.select("n", "status").rows() == [(7, "too_few_rows")]
    assert groupfit.load("out/2026-01-31/a").summary["rows_used"] == 5
    with pytest.raises(groupfit.UsageError, match='Unknown variable "limt". Did you mean "limit"'):
        groupfit.run("job.toml", set="limt=3")
    with pytest.raises(groupfit.UsageError, match="must be NAME=VALUE"):
        groupfit.run("job.toml", set="limit")


@pytest.mark.parametrize(
    ("text", "expected_pattern"),
    [
        ('[fits.a]\nsource = "${day}.csv"', r"line 6, in \[fits.a\]: \$\{day\} is undefined"),
        ('[variables]\na = "${b}"\nb = "${a}"\n[fits.a]\nsource = "${a}"', "in terms of itself"),
        ('[variables]\na = [1]\n[fits.a]\nsource = "${a}"', "line 6.*must be a string, a number"),
        ('[fits.a]\nsource = "${n}"\nfor_each = { n = [1, 2] }', "each variable of `for_each`"),
        ('[fits."${n}"]\nsource = "a"\nfor_each = { n = ["../up"] }', "also its directory name"),
        ('[fits."${n}"]\nsource = "a"\nfor_each = { n = [] }', "line 7.*non-empty list"),
        ('[fits."job.parquet"]\nsource = "a"', "also its directory name"),
        (GLOB_FIT + "where = \"g = '${feed}'\"", "line 8.*comes from a glob.*not in `where`"),
        (GLOB_FIT + 'by = ["${key}"]\n[variables]\nkey = "${feed}"', "comes from a glob.*not in `by`"),
    ],
)
def test_invalid_template_is_rejected_before_any_output(text, expected_pattern):
    write_line("in/a/1.csv", 1)
    write_job(text)
    with pytest.raises(groupfit.UsageError, match=expected_pattern):
        groupfit.run("job.toml")
    assert not Path("out").exists()


def test_matched_names_are_data():
    names = ["a", "*", "[a]", "o'brien\"; --", "${feed}", "region=east", "~root", "-", "temp", "main"]
    for slope, name in enumerate([*names, "line\nbreak", "_temporary", ".hidden"]):
        write_line(f"in/{name}/1.csv", slope)
    Path("in/README").write_text("text")
    Path("in/script.sql").write_text("SELECT 1 AS x, 1 AS y")
    write_job(GLOB_FIT)
    with pytest.raises(groupfit.JobError) as error:
        groupfit.run("job.toml")
    expected = {name: slope for slope, name in enumerate(names)}
    assert get_slopes(error.value.results) == expected
    assert list(error.value.errors) == [r"line\nbreak"]
    assert {path.name for path in Path("out").iterdir()} == {*names, "job.parquet", "_groupfit"}
    assert dict(groupfit.query("out", "SELECT fit, round(slope, 9) FROM fits").rows()) == expected


def test_glob_skips_the_output_and_must_match():
    write_line("feeds/a/1.csv", 2)
    write_job('[fits."${feed}"]\nfor_each = { feed = { glob = "feeds/*" } }\nsource = "feeds/${feed}"', "feeds/out")
    for _ in range(2):
        assert get_slopes(groupfit.run("job.toml")) == {"a": 2}
    assert groupfit.fit("feeds", x="x", y="y").summary["files_read"] == 1
    write_job(GLOB_FIT)
    with pytest.raises(groupfit.DataError, match="matches nothing"):
        groupfit.run("job.toml")


def test_glob_lists_s3_prefixes(mock):
    client = boto3.Session().client("s3")
    client.create_bucket(Bucket="template-feeds")
    for slope, name in enumerate(["a", "[a]", "_temporary"]):
        write_line("rows.csv", slope)
        client.upload_file("rows.csv", "template-feeds", f"in/{name}/1.csv")
    write_job(GLOB_FIT.replace('"in/', '"s3://template-feeds/in/'))
    assert get_slopes(groupfit.run("job.toml")) == {"a": 0, "[a]": 1}
