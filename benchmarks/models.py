"""Effects, families and instruments beside fixest and pyfixest: python benchmarks/models.py [WORD...]

With words, only the jobs whose titles hold one of them run. A peer that is not installed is skipped. pyfixest has no
wheel for Python 3.15, so GROUPFIT_PYFIXEST_PYTHON names the interpreter of an environment with pyfixest and polars.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

import groupfit
import lower_bounds
import peers
from datasets import get_dataset_path
from timing import (
    ROUNDS,
    TIME_BUDGET_SECONDS,
    print_header,
    print_row,
    record_ratio,
    time_competitors,
)

PYFIXEST_PYTHON = os.environ.get("GROUPFIT_PYFIXEST_PYTHON")
SQL_PEER = "DuckDB SQL"


class Job(NamedTuple):
    """Rows with a column g are fitted once for each of its values."""

    title: str
    data: str
    formula: str
    family: str = "gaussian"  # or a key of OPTIONS_BY_FAMILY
    cluster_by: str | None = "unit"
    weights: str | None = None
    peers: tuple[str, ...] = ("fixest",)

    @property
    def by(self) -> list[str]:
        return ["g"] if "g" in pl.read_parquet_schema(get_dataset_path(self.data)) else []


ONE, TWO, BOTH = "y ~ x0 + x1 | unit", "y ~ x0 + x1 | unit + period", ("fixest", "pyfixest")
JOBS = [
    Job("One group, one effect", "firms.parquet", ONE, peers=BOTH),
    Job("One group, two effects", "firms.parquet", TWO, peers=BOTH),
    Job("2,000 groups, one effect", "stores.parquet", ONE),
    Job("2,000 groups, two effects", "stores.parquet", TWO),
    Job("Weak links: moves to near firms", "movers.parquet", TWO, peers=("pyfixest, LSMR",)),
    Job("Weak links, lognormal weights", "movers.parquet", TWO, weights="w", peers=("pyfixest, LSMR",)),
    Job("Weak links: a chain", "chain.parquet", TWO, peers=("pyfixest, LSMR",)),
    Job("A clustered category of 100", "levels.parquet", "y ~ x + factor(kind)"),
    Job("Instruments, one effect", "markets.parquet", "y ~ x1 | unit | x0 ~ cost"),
    Job("Poisson, one effect", "sales.parquet", "y ~ log(price) + promo | unit", "poisson"),
    Job("Poisson, two effects", "sales.parquet", "y ~ log(price) + promo | unit + period", "poisson"),
    Job("Poisson, one large group", "one_product.parquet", "y ~ log(price) + promo | unit + period", "poisson"),
    Job("Logistic, arms and segments", "arms.parquet", "y ~ factor(arm) + factor(segment)", "binomial", None),
    Job("Logistic, a continuous x", "doses.parquet", "y ~ x", "binomial", None),
    Job("Logistic, one large group", "one_dose.parquet", "y ~ x", "binomial", None),
    *(
        Job(f"{title}, groups of {size} rows", data, f"{y} ~ x", family, None, peers=(peer,))
        for size, data in (("200", "responses.parquet"), ("2,000", "long_responses.parquet"))
        for title, y, family, peer in (
            ("Probit", "paid", "probit", "glm"),
            ("Gamma", "cost", "gamma", "glm"),
            ("Negative binomial", "visits", "negative-binomial", "glm.nb"),
            ("Huber", "reading", "huber", "rlm"),
        )
    ),
]
OPTIONS_BY_FAMILY = {
    "probit": {"family": "binomial", "link": "probit"},
    "huber": {"family": "gaussian", "loss": "huber"},
}


@cache
def is_installed(peer: str) -> bool:
    if peer.startswith("pyfixest"):
        return bool(PYFIXEST_PYTHON)
    probe = ["Rscript", "-e", "library(arrow); library(data.table); library(fixest)"]
    return bool(shutil.which("Rscript")) and not subprocess.run(probe, capture_output=True, check=False).returncode


def time_r_peer(job: Job, out: Path) -> float:
    errors = f"~{job.cluster_by}" if job.cluster_by else "iid"
    arguments = [
        get_dataset_path(job.data),
        out,
        job.formula,
        job.family,
        errors,
        job.weights or "",
        ROUNDS,
        TIME_BUDGET_SECONDS,
    ]
    command = ["Rscript", Path(__file__).with_name("fixest.R"), *arguments]
    return float(subprocess.check_output(list(map(str, command)), text=True))


def time_pyfixest(job: Job, out: Path, demeaner: str = "default") -> float:
    arguments = [get_dataset_path(job.data), out, job.formula, job.cluster_by, job.weights or "", demeaner]
    command = [PYFIXEST_PYTHON, Path(__file__).with_name("pyfixest_peer.py"), *arguments]
    return float(subprocess.check_output(list(map(str, command)), text=True))


PEERS: dict[str, Callable[[Job, Path], float]] = {
    **dict.fromkeys(("fixest", "glm", "glm.nb", "rlm"), time_r_peer),  # fixest.R chooses by the family
    "pyfixest": time_pyfixest,
    "pyfixest, LSMR": partial(time_pyfixest, demeaner="lsmr"),
}


def measure_job(job: Job, directory: Path) -> dict[str, float]:
    options = {name: getattr(job, name) for name in ("formula", "family", "by", "weights")}
    options |= OPTIONS_BY_FAMILY.get(job.family, {})
    fit = partial(
        groupfit.fit, get_dataset_path(job.data), cluster_by=job.cluster_by or [], out=directory / "groupfit", **options
    )
    competitors = {"groupfit": lower_bounds.with_stage_profile(job.title, fit)}
    if job.formula in (ONE, TWO) and not job.weights:
        cell_keys = [*job.by, *job.formula.partition("| ")[2].split(" + ")]
        competitors[lower_bounds.LOWER_BOUND] = partial(
            lower_bounds.compute_plain_sums, get_dataset_path(job.data), cell_keys, ["x0", "x1"]
        )
    if job.formula == ONE:
        competitors[SQL_PEER] = partial(
            peers.fit_duckdb_absorbed, get_dataset_path(job.data), job.by, directory / SQL_PEER
        )
    times = time_competitors(competitors, directory)
    groupfit_result = groupfit.load(directory / "groupfit").terms
    for name in filter(is_installed, job.peers):
        times[name] = PEERS[name](job, directory / name)
    for name in times.keys() - {"groupfit", lower_bounds.LOWER_BOUND}:
        peer_result = pl.read_parquet(directory / name)
        # By default fixest stops iterating at about four digits of a family's errors, and glm and rlm stop sooner.
        for column in ("estimate", "se"):
            tolerance = 1e-6 if job.family == "gaussian" else {"glm": 1e-2, "rlm": 1e-1}.get(name, 1e-3)
            # groupfit gives no standard error to a term that rests on fewer than 2 effective clusters.
            is_given = groupfit_result[column].is_not_null()
            assert is_given.mean() > 0.99
            actual, expected = (terms[column].filter(is_given) for terms in (groupfit_result, peer_result))
            np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance / 100)
    return times


def main(title_filters: list[str]) -> None:
    with tempfile.TemporaryDirectory(dir=get_dataset_path("tiny.parquet").parent) as name:
        print_header(
            "Job", "groupfit", "Fastest peer", "Its time", "Ratio", *lower_bounds.STAGES, lower_bounds.LOWER_BOUND
        )
        for job in (job for job in JOBS if not title_filters or any(word in job.title for word in title_filters)):
            times = measure_job(job, Path(name))
            groupfit_result, bare = times.pop("groupfit"), times.pop(lower_bounds.LOWER_BOUND, "")
            peer = min(times, key=times.__getitem__, default="")
            compared = [times[peer], record_ratio(job.title, times[peer], groupfit_result)] if peer else ["", ""]
            print_row([job.title, groupfit_result, peer, *compared, *lower_bounds.get_stage_times(job.title), bare])


if __name__ == "__main__":
    main(sys.argv[1:])
