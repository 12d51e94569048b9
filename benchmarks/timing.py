"""Timing competitors side by side, and printing tables."""

import os
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

ROUNDS = int(os.environ.get("GROUPFIT_BENCHMARK_ROUNDS", "7"))
TIME_BUDGET_SECONDS = 6  # seconds of one competitor's time, after which it gets no more rounds
RATIOS: dict[str, float] = {}  # by job


def measure_best_times(
    competitors: Mapping[str, Callable[[], object]], before: Callable[[str], object] = str
) -> dict[str, float]:
    """Return each competitor's best time. They alternate, so that noise affects all alike. `before` is not timed."""
    times: dict[str, list[float]] = {name: [] for name in competitors}
    for _ in range(ROUNDS):
        for name, competitor in competitors.items():
            if sum(times[name]) < TIME_BUDGET_SECONDS:
                before(name)
                os.sync()  # or whoever syncs would wait for what its competitors left unwritten
                start = time.perf_counter()
                competitor()
                times[name].append(time.perf_counter() - start)
    return {name: min(values) for name, values in times.items()}


def remove_output(path: Path) -> None:
    """Delete a competitor's last output, so that replacing it is not timed."""
    shutil.rmtree(path, ignore_errors=True)
    path.unlink(missing_ok=True)


def time_competitors(competitors: Mapping[str, Callable[[], object]], directory: Path) -> dict[str, float]:
    """Return the best times of competitors that each write to their own name in a directory."""
    return measure_best_times(competitors, lambda name: remove_output(directory / name))


def record_ratio(title: str, peer: float, groupfit_result: float) -> str:
    """Format the peer's time over groupfit's, and record it for the mean over all the jobs."""
    RATIOS[title] = peer / groupfit_result
    return f"{peer / groupfit_result:.2f}×"


def print_header(*names: str) -> None:
    print()
    print_row(names)
    print("|" + "---|" * len(names))


def print_row(cells: Sequence[object]) -> None:
    print(
        "| " + " | ".join(f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in cells) + " |", flush=True
    )
