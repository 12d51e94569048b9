import logging
import os
import signal
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

import groupfit
from groupfit.config.jobs import read_job_file
from groupfit.config.options import JobOptions
from groupfit.jobs import scheduling
from groupfit.runtime.workers import map_in_processes
from groupfit.sources.discovery.matches import list_matching_names

JOB = """out = "out"
[fits."${feed}"]
for_each = { feed = { glob = "in/*" } }
source = "in/${feed}"
x = "x"
y = "y"
"""


def write_feeds(feed_count):
    Path("job.toml").write_text(JOB)
    for index in range(feed_count):
        Path(f"in/{index:03}").mkdir(parents=True)
        pl.DataFrame({"x": range(9), "y": [index * x for x in range(9)]}).write_parquet(f"in/{index:03}/a.parquet")


def test_workers_return_results_errors_and_logs_in_order(caplog):
    write_feeds(64)
    Path("in/005/a.parquet").write_text("damaged")
    caplog.set_level(logging.INFO, "groupfit")
    with pytest.raises(groupfit.JobError) as error:
        groupfit.run("job.toml", threads=2, memory_limit="2GB")
    assert (error.value.exit_code, type(error.value.errors["005"])) == (1, groupfit.DataError)
    expected = {f"{index:03}": index for index in range(64) if index != 5}
    assert {name: result.fits["slope"][0] for name, result in error.value.results.items()} == pytest.approx(expected)
    assert [record.message[:3] for record in caplog.records] == [f"{index // 2:03}" for index in range(128)]
    assert len({record.process for record in caplog.records} - {os.getpid()}) == 2
    rows = groupfit.query("out", "SELECT fit, slope FROM job JOIN fits USING (fit, run_id) WHERE job.status = 'ok'")
    assert dict(rows.rows()) == pytest.approx(expected)


def test_large_and_dependent_fits_run_alone_and_memory_limits_workers(monkeypatch):
    write_feeds(130)
    monkeypatch.setattr(scheduling, "MAX_SMALL_FIT_BYTES", 10_000)
    Path("in/064/a.parquet").write_bytes(bytes(10_001))
    Path("job.toml").write_text(JOB + '[fits.second]\nsource = "out/129/fits.parquet"\ny = "slope"')

    def list_stages(memory_limit):
        job = read_job_file(JobOptions("job.toml", threads=8, memory_limit=memory_limit), list_matching_names)
        stages = scheduling.plan_stages(job.fits, job.output_directory)
        return [(len(fits), count, next(iter(fits.values())).memory_limit) for fits, _, count in stages]

    assert list_stages("1GB") == [(64, 2, "400MB"), (1, 1, "1GB"), (65, 2, "400MB"), (1, 1, "1GB")]
    assert [count for _, count, _ in list_stages("900MB")] == [1] * 4


def test_dead_worker_fails_one_call_and_is_replaced():
    first, failure, last = map_in_processes(eval, ["1", "__import__('os')._exit(3)", "2"], 1)
    assert (first, last) == (1, 2)
    assert "exit code 3" in str(failure)


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_signal_stops_the_workers(signal_number):
    write_feeds(200)
    command = [sys.executable, "-m", "groupfit", "run", "job.toml", "--threads", "2", "--memory-limit", "2GB"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "002: published" in line)
        process.send_signal(signal_number)
        assert "Traceback" not in process.stderr.read()  # returns when the workers have closed it too
    assert process.returncode == (-signal_number if signal_number == signal.SIGKILL else 128 + signal_number)
    published = sorted(path.parent.name for path in Path("out").glob("*/CURRENT") if path.exists())
    assert 3 <= len(published) < 200
    assert groupfit.query("out", "SELECT fit FROM job WHERE status = 'ok'")["fit"].to_list() == published
