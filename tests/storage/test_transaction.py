import itertools
import json
import os
import resource
import select
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import polars as pl
import pytest

import groupfit
from oracle import assert_same_fits, make_regression_data, write_data_file

TIMEOUT_SECONDS = 120
FIT_ARGUMENTS = ["fit", "data", "--x", "x", "--y", "y", "--by", "g", "--out", "out", "--keep-runs", "1"]


def write_input_file(index):
    write_data_file(make_regression_data(index, rows=50), f"data/{index}.parquet")


def publish_fit(**options):
    return groupfit.fit("data", **{"x": "x", "y": "y", "by": "g", "out": "out", "keep_runs": 1} | options)


def start_with_fault(fault, step):
    command = [sys.executable, Path(__file__).with_name("inject_fault.py"), fault, str(step), *FIT_ARGUMENTS]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    Path("tmp").mkdir(exist_ok=True)
    return subprocess.Popen(command, text=True, env=os.environ | {"TMPDIR": os.path.abspath("tmp")}, **pipes)


def wait_for_fault(process):
    assert select.select([process.stdout], [], [], TIMEOUT_SECONDS)[0]
    assert process.stdout.readline() == "fault\n"


def count_published_rows():
    """Return the row count at the stable paths, asserting that they all belong to one complete run."""
    summary, fits = json.loads(Path("out/run.json").read_text()), pl.read_parquet("out/fits.parquet")
    current_stats = pl.read_parquet(f"out/{Path('out/CURRENT').read_text()}/stats.parquet")
    assert {*fits["run_id"], *pl.read_parquet("out/stats.parquet")["run_id"], *current_stats["run_id"]} == {
        summary["run_id"]
    }
    assert fits["n"].sum() == summary["rows_used"]
    return summary["rows_used"]


def list_internal_files():
    return sorted(path for path in Path("out/_groupfit").rglob("*") if path.is_file())


@pytest.mark.parametrize("has_previous_run", [False, True], ids=["first run", "refresh"])
@pytest.mark.parametrize("fault", ["kill", "fail"])
@pytest.mark.slow
def test_fault_at_any_step_leaves_a_complete_result(fault, has_previous_run):
    write_input_file(0)
    row_counts = set()
    for step in itertools.count(1):
        shutil.rmtree("out", ignore_errors=True)
        Path("data/1.parquet").unlink(missing_ok=True)
        if has_previous_run:
            publish_fit()
        write_input_file(1)
        process = start_with_fault(fault, step)
        output, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
        if not output.startswith("fault"):
            break
        rows = count_published_rows() if has_previous_run or Path("out/fits.parquet").exists() else 0
        row_counts.add(rows)
        if fault == "fail":
            assert "Traceback" not in stderr
            assert (process.returncode, rows) == (0, 100) or (process.returncode == 1 and "No space left" in stderr)
        assert_same_fits(publish_fit().fits, publish_fit(out=None).fits)
        assert len(list(Path("out/_groupfit/runs").iterdir())) == 1
        assert len(list(Path("out/_groupfit").glob("state/*"))) <= 2
    assert step > 12
    assert row_counts == {50 * has_previous_run, 100}


def test_file_size_limit_error_publishes_nothing(cli):
    write_input_file(0)
    publish_fit()
    before = list_internal_files()
    limit_file_size = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))  # noqa: E731
    assert "too large" in cli(*FIT_ARGUMENTS, "--full", code=1, preexec_fn=limit_file_size).stderr
    assert (list_internal_files(), count_published_rows()) == (before, 50)


@pytest.mark.slow
def test_concurrent_run_exits_with_75(cli):
    write_input_file(0)
    first = start_with_fault("pause", 4)
    wait_for_fault(first)
    assert "Another run" in cli(*FIT_ARGUMENTS, code=75).stderr
    first.communicate("\n", timeout=TIMEOUT_SECONDS)
    assert (first.returncode, count_published_rows()) == (0, 50)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_a_signal_while_publishing_cleans_up(signal_number):
    write_input_file(0)
    publish_fit()
    before = list_internal_files()
    write_input_file(1)
    process = start_with_fault("pause", 9)
    wait_for_fault(process)
    process.send_signal(signal_number)
    assert "Traceback" not in process.communicate(timeout=TIMEOUT_SECONDS)[1]
    assert (process.returncode, count_published_rows(), list_internal_files(), os.listdir("tmp")) == (
        128 + signal_number,
        50,
        before,
        [],
    )


@pytest.mark.parametrize("file_format", ["parquet", "csv"])
@pytest.mark.slow
def test_a_signal_stops_a_query(file_format):
    Path("data").mkdir()
    getattr(make_regression_data(0, rows=2_000_000), f"write_{file_format}")(f"data/a.{file_format}")
    slow_condition = "md5(repeat(x::varchar, 2000)) > '1'"  # would outlast the timeout below many times over
    process = subprocess.Popen(
        [sys.executable, "-m", "groupfit", *FIT_ARGUMENTS, "--where", slow_condition], stderr=subprocess.PIPE, text=True
    )
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not Path("out/_groupfit/lock").exists():
        assert time.monotonic() < deadline
        assert process.poll() is None
        time.sleep(0.02)
    time.sleep(0.5)
    process.terminate()
    assert "Stopped by SIGTERM" in process.communicate(timeout=15)[1]
    assert (process.returncode, Path("out").exists()) == (143, False)


def test_old_runs_are_deleted_but_user_files_are_not():
    write_input_file(0)
    first = publish_fit(x=["x", "z"])
    run_directory = Path("out", Path("out/CURRENT").read_text())
    user_files = [Path("out/notes.txt"), run_directory / "notes.txt", Path("out/_groupfit/runs/mine.parquet")]
    for path in user_files:
        path.write_text("mine")
    for min_n in range(4):
        publish_fit(min_n=min_n, keep_runs=2)
    assert len(list(Path("out/_groupfit/runs").glob("*/fits.parquet"))) == 2
    assert [path.read_text() for path in user_files] == ["mine"] * 3
    assert not os.path.lexists("out/terms.parquet")
    assert (len(first.terms), len(first.stats)) == (15, 5)


@pytest.mark.parametrize("name", ["fits.parquet", "run.json", "CURRENT"])
def test_a_foreign_file_is_not_replaced(name):
    write_input_file(0)
    Path("out").mkdir()
    Path("out", name).write_text("mine")
    with pytest.raises(groupfit.DataError, match=f"{name} was not written by groupfit"):
        publish_fit()
    assert Path("out", name).read_text() == "mine"


def test_failed_run_leaves_the_output_unchanged():
    write_input_file(0)
    publish_fit()
    before = list_internal_files()
    with pytest.raises(groupfit.DataError, match="no usable row"):
        publish_fit(where="x > 1000")
    assert (list_internal_files(), count_published_rows()) == (before, 50)


@pytest.mark.parametrize("symlinks", [True, False])
def test_copied_output_can_be_refreshed(symlinks):
    write_input_file(0)
    publish_fit(out="original")
    shutil.copytree("original", "out", symlinks=symlinks)
    write_input_file(1)
    assert (publish_fit().summary["files_reused"], count_published_rows()) == (1, 100)


def test_newer_format_is_rejected():
    write_input_file(0)
    publish_fit()
    Path("out/run.json").write_text('{"format_version": 5}')
    for operation in (publish_fit, lambda: groupfit.load("out"), lambda: groupfit.query("out", "FROM fits")):
        with pytest.raises(groupfit.DataError, match="format_version 5"):
            operation()


@pytest.mark.parametrize("damage", [lambda: os.remove("out/CURRENT"), lambda: Path("out/run.json").write_text("{")])
def test_a_failed_run_deletes_nothing_from_a_damaged_output(damage):
    write_input_file(0)
    for _ in range(2):
        publish_fit(full=True, keep_runs=2)
    damage()
    before = list_internal_files()
    with pytest.raises(groupfit.DataError, match="typo"):
        publish_fit(x="typo")
    assert (list_internal_files(), len(pl.read_parquet("out/fits.parquet"))) == (before, 5)
    publish_fit()
    assert count_published_rows() == 50
