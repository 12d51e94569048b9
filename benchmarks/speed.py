"""groupfit beside its peers, in process, from the file to the published table: python benchmarks/speed.py [WORD...]

With words, only the jobs whose titles hold one of them run.
"""

import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

import groupfit
import lower_bounds
import peers
import workflows
from agreement import assert_agrees
from datasets import get_dataset_path, make_column_names
from groupfit.estimation.inference import distributions
from lower_bounds import LOWER_BOUND, with_stage_profile
from timing import measure_best_times, print_header, print_row, record_ratio, remove_output

SUMS = {"DuckDB": peers.fit_duckdb_regr, "polars": peers.fit_polars_cov}
LOOPS = {"polars-ds": peers.fit_polars_ds, "statsmodels": peers.fit_statsmodels_loop}
NO_PEERS = ("groupfit", LOWER_BOUND, "Scan alone")
INEXACT = ("DuckDB raw sums", "polars raw sums")  # wrong on offset data, so they count in no mean
REFRESH = "Refresh, one new file"
FIVE, MANY = make_column_names("x", 5), make_column_names("y", 200)


@dataclass
class Job:
    title: str
    data: str
    peers: dict[str, Callable[..., None]]
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def is_plain(self) -> bool:
        return self.options.keys() <= {"x", "y", "by"}


MATRIX = [
    Job("1,000 groups, integer key", "few.parquet", SUMS | LOOPS),
    Job("1,000 groups, text key", "few_text.parquet", SUMS | LOOPS),
    Job("100,000 groups, integer key", "many.parquet", SUMS | {"polars-ds": peers.fit_polars_ds}),
    Job("100,000 groups, text key", "many_text.parquet", SUMS | {"polars-ds": peers.fit_polars_ds}),
    Job("100,000 groups, sorted", "sorted.parquet", SUMS | {"polars-ds": peers.fit_polars_ds}),
    Job("100,000 groups, two keys", "two_keys.parquet", SUMS | {"polars-ds": peers.fit_polars_ds}, {"by": ["g", "h"]}),
    Job("2 million groups", "huge.parquet", SUMS),
    Job("CSV, 1,000 groups", "few.csv", SUMS | LOOPS),
    Job("800 small files, 1,000 groups", "small_files", SUMS | LOOPS),
    Job(
        "Five x, 10,000 groups",
        "five_x.parquet",
        {name: partial(peer, x=FIVE) for name, peer in LOOPS.items()},
        {"x": FIVE},
    ),
]
OTHERS = [
    *(
        Job(
            f"{count} x",
            f"{word}_x.parquet",
            {"polars-ds": partial(peers.fit_polars_ds, x=make_column_names("x", count))},
            {"x": make_column_names("x", count)},
        )
        for count, word in ((20, "twenty"), (40, "forty"))
    ),
    Job(
        "Weights",
        "weights.parquet",
        {"polars-ds": peers.fit_polars_ds_weighted, "DuckDB raw sums": peers.fit_duckdb_weighted},
        {"weights": "w"},
    ),
    Job(
        "200 responses",
        "many_y.parquet",
        {"DuckDB": partial(peers.fit_duckdb_many_y, y=MANY), "polars": partial(peers.fit_polars_many_y, y=MANY)},
        {"y": MANY},
    ),
    Job(
        "HC3 errors",
        "weights.parquet",
        {
            "polars-ds": peers.fit_polars_ds_hc3,
            "statsmodels": partial(peers.fit_statsmodels_loop, cov_type="HC3"),
        },
        {"se": "hc3"},
    ),
    Job("10,000 small CSV files, by file", "small_csvs", SUMS, {"by": [], "by_file": True}),
    Job(
        "252-day windows",
        "daily.parquet",
        {"DuckDB": peers.fit_duckdb_windows, "polars raw sums": peers.fit_polars_raw_windows},
        {"time": "t", "window": "252d"},
    ),
    Job(
        "A half-life of 60 days",
        "daily.parquet",
        {"pandas": peers.fit_pandas_half_life, "polars": peers.fit_polars_half_life},
        {"time": "t", "half_life": "60d"},
    ),
    Job("12-month windows", "monthly.parquet", {"polars": peers.fit_polars_dynamic}, {"time": "t", "window": "12mo"}),
]


def measure_job(job: Job, directory: Path) -> dict[str, float]:
    path, options = get_dataset_path(job.data), {"x": ["x"], "y": ["y"], "by": ["g"]} | job.options
    competitors: dict[str, Callable[[], object]] = {
        "groupfit": with_stage_profile(job.title, partial(groupfit.fit, path, out=directory / "groupfit", **options))
    }
    competitors |= {
        name: partial(peer, path, options["by"] or ["file"], directory / name) for name, peer in job.peers.items()
    }

    if job.is_plain:
        competitors[LOWER_BOUND] = partial(lower_bounds.compute_plain_sums, path, **options)
    if job.title in (known.title for known in MATRIX):
        competitors["Scan alone"] = partial(peers.scan_without_grouping, path)

    def clear_output(name: str) -> None:
        distributions._build_interpolation_table.cache_clear()  # a scheduled run starts without these too
        remove_output(directory / name)

    times = measure_best_times(competitors, clear_output)
    for name in job.peers:
        assert_agrees(groupfit.load(directory / "groupfit"), pl.read_parquet(directory / name))
    return times


def measure_refresh(directory: Path) -> dict[str, float]:
    source, out = directory / "nightly", directory / "refreshed"
    shutil.copytree(get_dataset_path("nightly"), source)
    newest, held_back = source / "00100.parquet", directory / "newest"
    fit = partial(groupfit.fit, source, x="x", y="y", by="g", out=out)

    def prepare_round(name: str) -> None:
        if name == "One new file":
            newest.rename(held_back)
            fit(full=True)
            held_back.rename(newest)

    competitors = {
        "First run": partial(fit, full=True),
        "First run, not published": partial(fit, out=None),
        "One new file": with_stage_profile(REFRESH, fit),
        "Nothing new": fit,
        LOWER_BOUND: partial(lower_bounds.compute_plain_sums, newest, ["g"]),
    }
    times = measure_best_times(
        competitors | {"DuckDB": partial(peers.fit_duckdb_regr, source, ["g"], directory / "peer")}, prepare_round
    )
    assert_agrees(groupfit.load(out), pl.read_parquet(directory / "peer"))
    bare = times.pop(LOWER_BOUND)
    print_header("Refresh of 101 files", "Seconds", "Share of DuckDB's time")
    for name, seconds in times.items():
        print_row([name, seconds, f"{seconds / times['DuckDB']:.3f}"])
    return {"DuckDB": times["DuckDB"], LOWER_BOUND: bare}


def get_fastest_peer_time(times: dict[str, float]) -> float:
    return min(seconds for name, seconds in times.items() if name not in NO_PEERS)


def main(title_filters: list[str]) -> None:
    def is_selected(title: str) -> bool:
        return not title_filters or any(word in title for word in title_filters)

    peers.get_process_pool()
    measured: dict[str, dict[str, float]] = {}
    with tempfile.TemporaryDirectory(dir=get_dataset_path("tiny.parquet").parent) as name:
        directory, ratios = Path(name), []
        print_header("Job", "groupfit", "DuckDB", "polars", "polars-ds", "statsmodels", "Ratio", "Scan alone")
        for job in (job for job in MATRIX if is_selected(job.title)):
            times = measured[job.title] = measure_job(job, directory)
            ratios.append(get_fastest_peer_time(times) / times["groupfit"])
            seconds = [times.get(competitor, "") for competitor in ("groupfit", *SUMS, *LOOPS)]
            print_row(
                [
                    job.title,
                    *seconds,
                    record_ratio(job.title, get_fastest_peer_time(times), times["groupfit"]),
                    times["Scan alone"],
                ]
            )
        if ratios:
            print_row(["Geometric mean", *[""] * 5, f"{statistics.geometric_mean(ratios):.2f}×", ""])
        print_header("Job", "groupfit", "Peer", "Its time", "Ratio")
        for title, competitors in ({job.title: partial(measure_job, job) for job in OTHERS} | workflows.TASKS).items():
            if is_selected(title):
                times = measured[title] = competitors(directory)
                record_ratio(
                    title, min(times[name] for name in times if name not in (*NO_PEERS, *INEXACT)), times["groupfit"]
                )
                for peer in (name for name in times if name not in NO_PEERS):
                    print_row([title, times["groupfit"], peer, times[peer], f"{times[peer] / times['groupfit']:.2f}×"])
        if is_selected(REFRESH):
            measured[REFRESH] = measure_refresh(directory)
    lower_bounds.print_stage_table(
        {
            title: (get_fastest_peer_time(times), times[LOWER_BOUND])
            for title, times in measured.items()
            if LOWER_BOUND in times
        }
    )


if __name__ == "__main__":
    main(sys.argv[1:])
