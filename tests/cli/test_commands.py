import json
import os
import pty
import re
import select
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import polars as pl
import pytest

import groupfit
from oracle import make_regression_data

MODEL_ARGUMENTS = ["--x", "x", "--y", "y"]


def test_fit_without_out_prints_summary_and_writes_nothing(cli, root):
    process = cli("fit", root / "data/gapminder.csv", "--x", "year", "--y", "lifeExp", "--by", "country")
    assert all(
        expected_text in process.stdout
        for expected_text in ("1,704 used", "142 ok", "Afghanistan", "0.275329", "132 more")
    )
    assert (process.stderr, os.listdir()) == ("", [])


@pytest.mark.parametrize(
    ("arguments", "code", "expected_text"),
    [
        (["absent.csv", *MODEL_ARGUMENTS], 1, "absent.csv"),
        (["a.csv", "--x", "x", "--y", "yy"], 1, 'Did you mean "y"'),
        (["a.csv", *MODEL_ARGUMENTS, "--out", "a.csv"], 1, "a.csv"),
        (["a.csv", "--x", "x"], 2, "--y"),
        (["a.csv", *MODEL_ARGUMENTS, "--confidence", "95"], 2, "between 0 and 1"),
        (["a.csv", *MODEL_ARGUMENTS, "--memory-limit", "lots"], 2, "not a size"),
        (["a.csv", *MODEL_ARGUMENTS, "--encoding", "klingon"], 2, "--encoding"),
    ],
)
def test_invalid_input_gives_message_and_exit_code(cli, arguments, code, expected_text):
    make_regression_data(0).write_csv("a.csv")
    assert expected_text in cli("fit", *arguments, code=code).stderr


def test_terminal_escape_in_key_is_printed_escaped(cli):
    pl.DataFrame({"g": ["\x1b[2J[red]"], "x": [1], "y": [1]}).write_parquet("a.parquet")
    assert r"\x1b[2J[red]" in cli("fit", "a.parquet", *MODEL_ARGUMENTS, "--by", "g").stdout


def test_no_result_depends_on_the_time_zone_or_locale(cli):
    timestamps = pl.Series([0, 82_800, 90_000]).cast(pl.Int64) * 10**6
    pl.DataFrame({"x": timestamps.cast(pl.Datetime("us", "UTC")), "y": [1, 2, 4]}).write_parquet("a.parquet")
    environment = os.environ | {"TZ": "Pacific/Kiritimati", "LC_ALL": "th_TH.UTF-8"}
    process = cli(
        "fit",
        "a.parquet",
        *MODEL_ARGUMENTS,
        "--by",
        "year(x) * 100 + day(x)",
        "--time-unit",
        "hour",
        "--out",
        "out",
        env=environment,
    )
    assert "x is in hours since 1970" in process.stdout
    assert [row[:2] for row in groupfit.load("out").fits.rows()] == [(197001, 2), (197002, 1)]


@pytest.mark.slow
def test_commands_import_no_unused_modules():
    make_regression_data(0).write_parquet("a.parquet")
    make_regression_data(0).write_csv("a.csv")
    unused_modules = (
        "pandas|pydantic|numpy.testing|numpy.f2py|scipy.sparse|polars.io.delta.functions|rich.console|"
        "groupfit.estimation.models.irls|groupfit.sources.readers.workbook.xml_scan"
    )
    for arguments, unexpected_modules in (
        (["fit", "--help"], "numpy|polars|duckdb|pyarrow|pydantic"),
        (["fit", "a.csv", *MODEL_ARGUMENTS, "--by", "g", "--min-n", "3"], unused_modules),
        (["fit", "a.parquet", *MODEL_ARGUMENTS, "--by", "g", "--out", "out"], unused_modules),
        (["predict", "out", "a.parquet", "--out", "scored.parquet"], unused_modules),
        (["query", "out", "FROM fits"], f"{unused_modules}|scipy.special"),
    ):
        process = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "groupfit", *arguments],
            capture_output=True,
            text=True,
            check=True,
            timeout=120,
        )
        assert not re.search(f" ({unexpected_modules})\n", process.stderr)
        assert " typer\n" in process.stderr


def test_version_option_prints_version(cli):
    assert cli("--version").stdout == f"groupfit {groupfit.__version__}\n"


def test_progress_bar_is_shown_on_terminal():
    make_regression_data(0).write_csv("a.csv")
    master_descriptor, terminal_descriptor = pty.openpty()
    program = "from groupfit.cli import main, process; process.PROGRESS_DELAY_SECONDS = 0; main()"
    process = subprocess.Popen(
        [sys.executable, "-c", program, "fit", "a.csv", *MODEL_ARGUMENTS],
        stderr=terminal_descriptor,
        stdout=subprocess.PIPE,
        env=os.environ | {"TERM": "xterm"},
    )
    os.close(terminal_descriptor)
    terminal_output = b""
    with suppress(OSError):
        while select.select([master_descriptor], [], [], 120)[0] and (chunk := os.read(master_descriptor, 4096)):
            terminal_output += chunk
    os.close(master_descriptor)
    assert b"300 used" in process.communicate(timeout=120)[0]
    assert b"0:00:0" in terminal_output


JOB = 'out = "out"\n[fits.a]\nsource = "a.csv"\nx = "x"\ny = "y"\n'


def test_newline_in_value_does_not_start_log_line(cli):
    Path("a.csv").write_text('x,y\n1,"a\n2026-01-01T00:00:00Z INFO forged"\n')
    Path("job.toml").write_text(JOB)
    started, failed = cli("run", "job.toml", code=1).stderr.splitlines()
    assert "started" in started
    assert r"a\n2026" in failed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("descriptor", "failure_mode", "code"),
    [(1, "full", 1), (1, "closed", 0), (1, "unread", 141), (2, "full", 0), (2, "closed", 0), (2, "unread", 0)],
)
def test_broken_standard_stream_does_not_prevent_publishing(cli, descriptor, failure_mode, code):
    def break_stream():
        if failure_mode == "closed":
            os.close(descriptor)
        else:
            os.dup2(os.open("/dev/full", os.O_WRONLY) if failure_mode == "full" else os.pipe()[1], descriptor)

    make_regression_data(0).write_csv("a.csv")
    Path("job.toml").write_text(JOB)
    for command in (["run", "job.toml"], ["query", "out/a", "FROM range(200000)", "--format", "csv"]):
        errors = cli(*command, code=code, preexec_fn=break_stream).stderr
        assert "Exception" not in errors
        assert ("standard output: No space" in errors) == (code == 1)
    assert groupfit.load("out/a").summary["rows_used"] == 300


def test_run_without_any_fit_logs_warning(cli):
    make_regression_data(0).write_csv("a.csv")
    process = cli("fit", "a.csv", "--x", "x", "--y", "y", "--by", "x", "--json")
    assert "No group has a fit" in process.stderr
    assert json.loads(process.stdout)["groups_by_status"] == {"too_few_rows": 300}
