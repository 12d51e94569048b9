"""A job of many small datasets, and its rerun with nothing new: python benchmarks/many_datasets.py [COUNT [COMMAND]]

COMMAND is the groupfit of another release, to time beside this one. Every time of a job includes its start.
"""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import duckdb
import numpy as np
import polars as pl

import groupfit
from agreement import assert_agrees
from timing import measure_best_times, print_header, print_row, remove_output

ROW_COUNT, GROUP_COUNT = 1000, 10
LOOP = "DuckDB's `regr_*` in a Python loop"
LOOP_DIRECTORY = "loop"
REGR_SQL = """
    regr_count(y, x) AS n, regr_intercept(y, x) AS intercept, regr_slope(y, x) AS slope, regr_r2(y, x) AS r2,
    sqrt(regr_syy(y, x) * (1 - r2) / (n - 2) / regr_sxx(y, x)) AS slope_se"""


def write_datasets(directory: Path, dataset_count: int) -> list[str]:
    """Write the datasets to `directory`, and return their names."""
    directory.mkdir()
    rng, names = np.random.default_rng(0), [f"feed{index:05}" for index in range(dataset_count)]
    for name in names:
        x, groups = rng.normal(size=ROW_COUNT), rng.integers(GROUP_COUNT, size=ROW_COUNT)
        rows = pl.DataFrame({"g": groups, "x": x, "y": 2 * x + rng.normal(size=ROW_COUNT)})
        rows.write_parquet(directory / f"{name}.parquet")
    return names


def write_job(path: Path, names: list[str]) -> None:
    """Write a job with one table per dataset, which every release can read."""
    tables = "".join(f'[fits.{name}]\nsource = "in/{name}.parquet"\n' for name in names)
    path.with_suffix(".toml").write_text(f'out = "{path.name}"\n[defaults]\nx = "x"\ny = "y"\nby = "g"\n{tables}')


def run_loop(directory: Path, names: list[str]) -> None:
    (directory / LOOP_DIRECTORY).mkdir()
    with duckdb.connect() as connection:
        for name in names:
            query = f"SELECT g, {REGR_SQL} FROM '{directory}/in/{name}.parquet' GROUP BY g ORDER BY g"
            connection.execute(f"COPY ({query}) TO '{directory / LOOP_DIRECTORY / name}' (FORMAT parquet)")


def main(dataset_count: int, other_command: str | None) -> None:
    commands = {"groupfit": [sys.executable, "-m", "groupfit"]} | ({"other": [other_command]} if other_command else {})
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        names, jobs = write_datasets(directory / "in", dataset_count), {}
        for label, command in commands.items():
            write_job(directory / label, names)
            arguments = [*command, "run", f"{directory / label}.toml"]
            jobs[label] = partial(subprocess.run, arguments, check=True, capture_output=True)
        competitors = jobs | {LOOP_DIRECTORY: partial(run_loop, directory, names)}
        first_times = measure_best_times(competitors, lambda label: remove_output(directory / label))
        rerun_times = first_times | measure_best_times(jobs)  # the loop does all its work again
        for dataset in (names[0], names[-1]):
            peer_result = pl.read_parquet(directory / LOOP_DIRECTORY / dataset)
            assert_agrees(groupfit.load(directory / "groupfit" / dataset), peer_result)
    print_header(f"{dataset_count:,} datasets, seconds", *commands, LOOP)
    print_row(["First run", *first_times.values()])
    print_row(["Rerun with nothing new", *rerun_times.values()])


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1000, sys.argv[2] if sys.argv[2:] else None)
