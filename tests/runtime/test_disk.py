"""A full disk gives an error that names the cause and the path."""

import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest

import groupfit
from oracle import make_regression_data, write_data_file

MODEL_ARGUMENTS = ["--x", "x", "--y", "y", "--by", "g"]
SORT_SQL = "SELECT md5(i::varchar) AS text FROM range(6000000) AS t(i) ORDER BY text"
LOW_MEMORY_ARGUMENTS = ["--memory-limit", "200MB", "--threads", "1"]
OUTPUT_COMMANDS = {
    "small/out": ["fit", "rows.csv", *MODEL_ARGUMENTS, "--out", "small/out"],
    "small/a.parquet": ["predict", "result", "rows.csv", "--out", "small/a.parquet"],
    "small/a.xlsx": ["query", "result", "SELECT random() FROM range(30000)", "--out", "small/a.xlsx"],
    "small/a.csv": ["query", "result", "FROM fits", "--out", "small/a.csv"],
    "small/copy.csv": ["query", "result", "COPY fits TO 'small/copy.csv'"],
}
TMPDIR_COMMANDS = {
    "standard input": ["fit", "-", *MODEL_ARGUMENTS, "--out", "out"],
    "spool": ["fit", "many.sql", *MODEL_ARGUMENTS, *LOW_MEMORY_ARGUMENTS],
    "spill": ["query", "result", SORT_SQL, "--out", "a.csv", *LOW_MEMORY_ARGUMENTS],
    "spill of a source": ["fit", "sort.sql", "--y", "length(text)", "--out", "out", *LOW_MEMORY_ARGUMENTS],
    "workbook": ["query", "result", "FROM fits", "--out", "a.xlsx"],
}


@pytest.fixture(autouse=True)
def input_files(working_directory):
    write_data_file(make_regression_data(0, rows=10_000, groups=3000), "rows.csv")
    groupfit.fit("rows.csv", x="x", y="y", by="g", out="result")
    Path("many.sql").write_text("SELECT i // 3 AS g, i AS x, i % 7 AS y FROM range(300000) AS t(i)")
    Path("sort.sql").write_text(SORT_SQL)
    Path("small").mkdir()


def run_on_small_disk(arguments, **environment):
    """Run the command with a 64 kB tmpfs at `small`, in a private mount namespace, and return its stderr."""
    mount_command = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=64k x small && "$@"',
        "sh",
    ]
    if sys.platform != "linux" or subprocess.run([*mount_command, "true"], capture_output=True, timeout=30).returncode:
        pytest.skip("A small disk can't be mount_command here.")
    process = subprocess.run(
        [*mount_command, sys.executable, "-m", "groupfit", *arguments],
        input=Path("rows.csv").read_text(),
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert process.returncode == 1, process.stderr
    return process.stderr


@pytest.mark.parametrize("path", OUTPUT_COMMANDS)
def test_full_disk_error_names_the_output_path(path):
    [line] = run_on_small_disk(OUTPUT_COMMANDS[path]).splitlines()
    assert line.startswith(f"Error: The disk is full: {path} can't be written")


@pytest.mark.slow
@pytest.mark.parametrize("case", TMPDIR_COMMANDS)
def test_full_disk_error_names_the_temporary_directory(case):
    directory = os.path.abspath("small")
    [line] = run_on_small_disk(TMPDIR_COMMANDS[case], TMPDIR=directory).splitlines()
    assert line.startswith(f"Error: The disk is full: temporary files in {directory} can't be written")
    assert "TMPDIR" in line


@pytest.mark.parametrize("path", ["small/out", "small/a.parquet", "small/a.csv"])
def test_file_size_limit_error_names_the_output_path(path, cli):
    process = cli(
        *OUTPUT_COMMANDS[path], code=1, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))
    )
    assert f"{path} can't be written (File too large)" in process.stderr
    assert not os.listdir("small")
