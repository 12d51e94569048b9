"""Scale tests: every command on results of many batches, and every documented limit under caps on memory and time."""

import io
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

import groupfit
from groupfit.cli.commands import app
from groupfit.runtime.engine import Engine
from groupfit.runtime.frames import fetch_frames
from oracle import assert_same_fits, make_regression_data

pytestmark = pytest.mark.slow

TIMEOUT_SECONDS = 240
MEMORY_CAPPED_MAIN = """
import os, sys, threading, time
from groupfit.cli import main

def watch_memory(cap):
    while int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE") < cap:
        time.sleep(0.01)
    print("memory cap exceeded", file=sys.stderr, flush=True)
    os._exit(9)

threading.Thread(target=watch_memory, args=[int(sys.argv.pop(1)) * 10**6], daemon=True).start()
main()
"""


def run_with_memory_cap(megabytes, *arguments):
    command = [sys.executable, "-c", MEMORY_CAPPED_MAIN, str(megabytes), *map(str, arguments), "--threads", "2"]
    process = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    assert process.returncode == 0, process.stderr


def write_wide_table(x_count, y_count, group_count, group_size):
    """Write wide.parquet, and return its rows and the --x and --y arguments for its columns."""
    rng, row_count = np.random.default_rng(x_count), group_count * group_size
    columns = {
        f"{letter}{j}": rng.normal(size=row_count)
        for letter, count in (("x", x_count), ("y", y_count))
        for j in range(count)
    }
    data = pl.DataFrame({"g": rng.permutation(row_count) % group_count} | columns)
    data.write_parquet("wide.parquet")
    return data, [f"--{name[0]}={name}" for name in columns]


def assert_group_matches_numpy(data, group, x_count, response=None):
    rows = data.filter(g=group)
    design = np.column_stack([np.ones(len(rows)), rows.select(f"x{j}" for j in range(x_count))])
    where = f"g = {group}" + (f" AND response = '{response}'" if response else "")
    estimate = groupfit.query("out", f"SELECT estimate FROM terms WHERE {where}")["estimate"]
    np.testing.assert_allclose(estimate[: x_count + 1], np.linalg.lstsq(design, rows[response or "y0"])[0], rtol=1e-8)


@pytest.mark.parametrize("se", ["classical", "hc1", "hc3"])
def test_fifty_x_fit_within_memory_cap(se):
    data, arguments = write_wide_table(50, 1, 10, 300)
    data = data.with_columns(y0=pl.col("y0") + pl.col("g") * 1e4)  # forces a refinement pass
    data.write_parquet("wide.parquet")
    run_with_memory_cap(500, "fit", "wide.parquet", *arguments, "--by", "g", "--se", se, "--out", "out")
    assert_group_matches_numpy(data, 3, 50)


@pytest.mark.parametrize(
    ("x_count", "y_count", "group_count", "group_size"),
    [(20, 1, 100_000, 25), (50, 1, 20_000, 60), (1, 1000, 10_000, 5)],
)
def test_wide_models_with_many_groups_fit_within_memory_cap(x_count, y_count, group_count, group_size):
    data, arguments = write_wide_table(x_count, y_count, group_count, group_size)
    run_with_memory_cap(1200, "fit", "wide.parquet", *arguments, "--by", "g", "--memory-limit", "1GB", "--out", "out")
    assert_group_matches_numpy(data, group_count - 1, x_count, "y999" if y_count > 1 else None)


@pytest.mark.parametrize(("response_count", "column_count"), [(200, 200), (1, 1200)])
def test_wide_predictions_run_within_memory_cap(response_count, column_count):
    data, _ = write_wide_table(1, column_count, 10, 300)
    groupfit.fit(data, x="x0", y=[f"y{j}" for j in range(response_count)], by="g", out="out")
    run_with_memory_cap(700, "predict", "out", "wide.parquet", "--memory-limit", "500MB", "--out", "scored.parquet")
    scored = pl.read_parquet("scored.parquet", columns=["residual"])["residual"]
    assert (len(scored), scored.sum()) == (3000 * response_count, pytest.approx(0, abs=1e-8))


def test_one_group_with_many_levels_does_not_pad_the_others():
    rng, g = np.random.default_rng(0), np.r_[np.zeros(1000, int), np.arange(1, 100_000).repeat(6)]
    level = np.arange(len(g)) % np.where(g == 0, 100, 2)
    pl.DataFrame({"g": g, "level": level, "y": rng.normal(size=len(g))}).write_parquet("a.parquet")
    run_with_memory_cap(
        600, "fit", "a.parquet", "--formula", "y ~ C(level)", "--by", "g", "--memory-limit", "500MB", "--out", "out"
    )
    assert groupfit.query("out", "SELECT count(estimate) FROM terms").item() == 100 + 2 * 99_999


def write_large_group(row_count):
    rng = np.random.default_rng(0)
    levels = {"unit": np.arange(row_count) // 50, "level": np.arange(row_count) % 50}
    pl.DataFrame(levels | {"x": rng.normal(size=row_count), "y": rng.poisson(2, row_count)}).write_parquet("a.parquet")


@pytest.mark.parametrize(
    "model",
    [
        ["--formula", "y ~ x + C(level) | unit"],
        ["--formula", "y ~ x | unit + level", "--cluster-by", "unit"],
        ["--formula", "y ~ x | unit + level", "--family", "poisson"],
    ],
    ids=" ".join,
)
def test_oversized_group_error_names_a_sufficient_memory_limit(model, cli):
    write_large_group(2_000_000)
    stderr = cli("fit", "a.parquet", *model, "--memory-limit", "200MB", code=1).stderr
    required_megabytes = int(re.search(r"2,000,000 cells.*--memory-limit (\d+)MB", stderr)[1])
    run_with_memory_cap(
        required_megabytes + 300,
        "fit",
        "a.parquet",
        *model,
        "--memory-limit",
        f"{required_megabytes}MB",
        "--out",
        "out",
    )


@pytest.mark.parametrize("family", ["poisson", "binomial"])
def test_glm_with_fifty_x_converges_within_memory_cap(family):
    data, arguments = write_wide_table(50, 1, 10, 600)
    data = data.with_columns(y0=(pl.col("y0") > pl.col("x0") / 3).cast(int))
    data.write_parquet("wide.parquet")
    run_with_memory_cap(
        500, "fit", "wide.parquet", *arguments, "--by", "g", "--family", family, "--se", "hc1", "--out", "out"
    )
    rows, result = data.filter(g=3), groupfit.load("out")
    residual = rows["y0"] - groupfit.predict(result, rows)["predicted"]
    np.testing.assert_allclose(
        residual.to_numpy() @ rows.drop("g", "y0").to_numpy(), 0, atol=1e-7
    )  # the score equations
    assert result.fits["status"].unique().to_list() == ["ok"]


MODELS = {
    "one x": ["--x", "x", "--y", "y"],
    "several": ["--x", "x", "--x", "z", "--y", "y", "--y", "w"],
    "robust": ["--x", "x", "--y", "y", "--weights", "w", "--se", "hc2"],
    "rolling": ["--x", "x", "--y", "y", "--time", "t", "--window", "2"],
    "effects": ["--x", "x", "--x", "C(z > 0)", "--y", "y", "--absorb", "t", "--cluster-by", "t"],
    "poisson": ["--formula", "w ~ x + C(z > 0) | t", "--family", "poisson", "--holdout", "z > 0.8", "--test", "a: x"],
    "instruments": ["--formula", "y ~ 1 | x ~ z + w", "--cluster-by", "t"],
    "half-life": ["--formula", "y ~ C(z > 0) * x", "--time", "t", "--half-life", "2", "--backtest"],
}


def iter_command_outputs(model, directory):
    """Run every command on `model`, and yield the outputs as tables."""

    def run_command(*arguments):
        process = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert process.exit_code == 0, process.output
        return process.stdout

    Path(directory, "in").mkdir(parents=True)
    for run_index in range(3):
        rows = make_regression_data(run_index, rows=500, groups=40).with_columns(
            h=pl.col("g") // 4, t=pl.int_range(pl.len()) % 3
        )
        rows.write_csv(f"{directory}/in/{run_index}.csv") if run_index else rows.write_parquet(
            f"{directory}/in/0.parquet"
        )
        run_command("fit", f"{directory}/in", *model, "--by", "h", "--by", "g", "--out", f"{directory}/out")
    result = groupfit.load(f"{directory}/out")
    yield from (result.fits, result.terms)
    sql = "SELECT * REPLACE ('' AS run_id) FROM terms"
    yield pl.read_csv(io.StringIO(run_command("query", result.out, sql, "--format", "csv")), infer_schema_length=None)
    yield pl.DataFrame(json.loads(run_command("query", result.out, sql, "--format", "json")), infer_schema_length=None)
    lines = run_command("query", result.out, "SELECT g FROM fits GROUP BY g").splitlines()
    assert sorted(int(word) for line in lines for word in line.split() if word.isdigit()) == list(range(40))
    run_command("predict", result.out, f"{directory}/in", "--out", f"{directory}/scored.parquet")
    yield pl.read_parquet(f"{directory}/scored.parquet").with_columns(run_id=0)
    if "--se" not in model:
        run_command("rollup", result.out, "--by", "h", "--out", f"{directory}/coarse")
        yield groupfit.load(f"{directory}/coarse").fits
    run_command("report", result.out, "--out", f"{directory}/page.html")


@pytest.mark.parametrize("model", MODELS)
def test_tiny_batches_change_no_output(model, monkeypatch):
    expected_tables = list(iter_command_outputs(MODELS[model], "whole"))

    def fetch_small_frames(*arguments):
        return (
            part for frame in fetch_frames(*arguments) for part in (frame.iter_slices(7) if len(frame) else [frame])
        )

    for module in [module for name, module in sys.modules.items() if name.startswith("groupfit.")]:
        if hasattr(module, "fetch_frames"):
            monkeypatch.setattr(module, "fetch_frames", fetch_small_frames)
    monkeypatch.setattr(Engine, "choose_batch_size", lambda *_: 5)
    monkeypatch.setattr(Engine, "spool_budget_bytes", 0)
    for actual, expected in zip(iter_command_outputs(MODELS[model], "tiny"), expected_tables, strict=True):
        assert_same_fits(actual, expected)


def test_row_keys_larger_than_memory():
    """The keys alone exceed the memory limit, and half of the first file's rows are replaced."""
    Path("data").mkdir()
    for name, ids, slope in (("a", range(4_000_000), 1), ("b", range(2_000_000, 5_000_000), 3)):
        index = pl.col("index")
        rows = pl.select(index=pl.int_range(ids.start, ids.stop)).select(
            id=pl.format("order-0000-0000-0000-0000-0000-0000-{}", index), g=index // 1_000_000, x=index % 97
        )
        rows.with_columns(y=pl.col("x") * slope).write_parquet(f"data/{name}.parquet")
    arguments = ["--x=x", "--y=y", "--by=g", "--unique=id", "--on-duplicate=last", "--memory-limit=200MB", "--out=out"]
    run_with_memory_cap(700, "fit", "data", *arguments)
    fits = groupfit.query("out", "SELECT n, slope FROM fits ORDER BY g")
    assert fits.rows() == [(1_000_000, pytest.approx(slope)) for slope in (1, 1, 3, 3, 3)]


@pytest.mark.parametrize(("offset", "row_count"), [("1", 4_500_000), ("'1obs'", 4_999_999)])
def test_lags_of_a_series_larger_than_memory(offset, row_count):
    """One shuffled series spans two files, and has a gap after every tenth row."""
    Path("data").mkdir()
    index = pl.col("index")
    rows = pl.select(index=pl.int_range(5_000_000) * 1_000_003 % 5_000_000)
    rows = rows.select(t=index + index // 10, x=index % 97, y=(index + 96) % 97 * 3)
    for name, part in enumerate(rows.iter_slices(2_500_000)):
        part.write_parquet(f"data/{name}.parquet")
    arguments = [f"--x=lag(x, {offset})", "--y=y", "--time=t", "--memory-limit=200MB", "--out=out"]
    run_with_memory_cap(700, "fit", "data", *arguments)
    assert groupfit.query("out", "SELECT n, slope FROM fits").row(0) == (row_count, pytest.approx(3))
