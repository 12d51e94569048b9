"""Lower bounds on a job's time, and a profile of groupfit's stages."""

import os
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations_with_replacement, pairwise
from pathlib import Path
from unittest.mock import patch

import duckdb
import pyarrow as pa

import peers
from groupfit.aggregation.passes import MAX_SUMS_PER_PASS
from groupfit.runtime.database import DUCKDB_CONFIG
from groupfit.runtime.progress import progress
from timing import print_header, print_row

LOWER_BOUND = "Bare"
STAGES = {
    "Open": ("Opening", "Loading", "Inferring", "Comparing", "Reading"),
    "Sum": ("Summing", "Sorting"),
    "Refine": ("Refining",),
    "Fit and write": ("Merging", "Fitting", "Solved", "Predicting"),
    "Publish": ("Publishing",),
}
COLUMN_OF = {word: column for column, title_filters in STAGES.items() for word in title_filters}
DUCKDB = duckdb.connect(config=DUCKDB_CONFIG | {"perfect_ht_threshold": 21})

profiles: dict[str, Counter[str]] = {}


def compute_plain_sums(
    source: Path | str | pa.Table, by: Sequence[str], x: Sequence[str] = ("x",), y: Sequence[str] = ("y",)
) -> None:
    """Compute plain sums about zero, into Arrow: no check, no inference and no file."""
    if isinstance(source, Path) and source.suffix == ".csv":
        source = pa.RecordBatchReader.from_stream(peers.scan_source(source).collect_batches())
    if not isinstance(source, Path | str):
        DUCKDB.register("given", source)
        source = "given"
    source = peers.build_source_sql(source) if isinstance(source, Path) else source
    products = (f"{a} * {b}" for response in y for a, b in combinations_with_replacement([*x, response], 2))
    terms, keys = [f"sum({term})" for term in dict.fromkeys([*x, *y, *products])], ", ".join(by)
    for start in range(0, len(terms), MAX_SUMS_PER_PASS):
        aggregates = ", ".join(terms[start : start + MAX_SUMS_PER_PASS])
        DUCKDB.sql(f"SELECT {keys}, count(*), {aggregates} FROM {source} GROUP BY ALL ORDER BY {keys}").to_arrow_table()


def write_with_fsync(content: bytes, path: Path) -> None:
    """Write `content` durably, syncing each chunk while the next is copied."""
    with path.open("wb", buffering=0) as file, ThreadPoolExecutor(1) as flusher:
        for start in range(0, len(content), 16 << 20):
            file.write(memoryview(content)[start : start + (16 << 20)])
            flusher.submit(os.fsync, file.fileno())


def with_stage_profile(title: str, call: Callable[[], object]) -> Callable[[], None]:
    """Wrap `call` so that it records the stage times of its fastest run."""

    def run_profiled() -> None:
        marks = [("Opening", time.perf_counter())]
        with patch.object(progress, "begin_stage", lambda stage: marks.append((stage, time.perf_counter()))):
            call()
        seconds: Counter[str] = Counter()
        for (stage, start), (_, end) in pairwise([*marks, ("", time.perf_counter())]):
            seconds[COLUMN_OF[stage.split()[0]]] += end - start
        profiles[title] = min(profiles.get(title, seconds), seconds, key=Counter.total)

    return run_profiled


def get_stage_times(title: str) -> list[object]:
    return [profiles[title].get(stage, "") for stage in STAGES]


def print_stage_table(jobs: Mapping[str, tuple[float, float]]) -> None:
    """Print each job's stage times. `jobs` maps a title to its fastest peer's time and its lower bound."""
    print_header("Job", *STAGES, LOWER_BOUND, "Ceiling")
    for title, (peer, bare) in jobs.items():
        print_row([title, *get_stage_times(title), bare, f"{peer / bare:.2f}×"])
