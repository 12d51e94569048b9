"""Each feature through each interface, on small and large inputs: python benchmarks/features.py

The command line and the job file are whole processes, so they also pay for the imports.
"""

import json
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

import groupfit
from commands import prepare_command
from datasets import MILLION, generate_table
from timing import measure_best_times, print_header, print_row

ALARM_RULE = "SELECT count(q) >= 0 FROM alarms"
FEATURES: dict[str, dict[str, Any]] = {
    "One line": {"x": ["x"]},
    "The mean, with Newey–West errors": {"se": "newey-west", "time": "day"},
    "A category of 12": {"x": ["x", "C(kind)"]},
    "Two effects, clustered": {"x": ["x"], "absorb": ["store", "kind"], "cluster_by": ["store"]},
    "One effect, HC1": {"x": ["x"], "absorb": ["store"], "se": "hc1"},
    "Windows of 60 observations": {"x": ["x"], "time": "day", "window": "60obs"},
    "Months in a time zone": {"x": ["x"], "time": "moment", "window": "3mo", "time_zone": "Europe/Berlin"},
    "A join": {"x": ["factor"], "join": ["factors.parquet"], "on": ["day"]},
    "Poisson, one effect": {"x": ["round(x / 10)"], "y": ["count"], "absorb": ["store"], "family": "poisson"},
    "Logistic, from tallies": {"x": ["C(kind)"], "y": ["share"], "counts": "count", "family": "binomial"},
    "An interaction and its test": {"x": ["x", "C(kind)", "C(kind):x"], "test": ["same: C(kind):x"]},
    "Instruments, clustered": {"endogenous": ["x"], "instrument": ["cost"], "cluster_by": ["store"]},
    "A holdout": {"x": ["x"], "holdout": "kind = 11"},
    "Weekday baselines, back-tested": {"x": ["C(dayofweek(day))"], "time": "day", "window": "8w", "backtest": True},
    "A half-life": {"x": ["x"], "time": "day", "half_life": "30d"},
    "A rule over `adjusted`": {"x": ["x"], "require": ["SELECT count(q) > 0 FROM adjusted"]},
    "A rule over `alarms`": {"x": ["x"], "time": "day", "window": "8w", "backtest": True, "require": [ALARM_RULE]},
    "`--unique`": {"x": ["x"], "unique": ["id"], "on_duplicate": "last"},
    "`--rename`, and `--on` an expression": {
        "x": ["factor"],
        "y": ["sales"],
        "rename": ["y=sales"],
        "join": ["factors.parquet"],
        "on": ["moment::date = day"],
    },
    "`--covariance`": {"x": ["x", "C(kind)"], "cluster_by": ["store"], "covariance": True},
    "A column of words, and `poly()`": {"y": [], "formula": "y ~ poly(x, 2) + plan"},
    "A slope for each level": {"y": [], "formula": "y ~ x | store[cost]"},
    "A lag": {"y": [], "formula": "y ~ x + lag(x, 1)", "time": "step"},
    "Windows with Newey–West errors": {"x": ["x"], "time": "day", "window": "6mo", "se": "newey-west"},
    "Windows with an effect, clustered": {
        "x": ["x"],
        "time": "day",
        "window": "6mo",
        "absorb": ["store"],
        "cluster_by": ["store"],
    },
    "Huber": {"x": ["x"], "loss": "huber"},
    "Gamma": {"x": ["x"], "y": ["count + 1"], "family": "gamma"},
    "Negative binomial": {"x": ["x"], "y": ["count * kind"], "family": "negative-binomial"},
    "Probit": {"x": ["x"], "y": ["(share > 0.5)::int"], "family": "binomial", "link": "probit"},
}


def time_interfaces(source: Path, options: dict[str, Any]) -> list[float]:
    options = {"y": ["y"], "by": ["g"]} | options
    options |= {"join": [str(source.with_name(name)) for name in options["join"]]} if "join" in options else {}
    flags = [
        f"--{name.replace('_', '-')}" + ("" if item is True else f"={item}")
        for name, value in options.items()
        for item in (value if isinstance(value, list) else [value])
    ]
    job, out = source.with_suffix(".toml"), source.with_suffix("")
    settings = "".join(f"{name} = {json.dumps(value)}\n" for name, value in options.items() if value)
    job.write_text(f'out = "job"\n[fits.one]\nsource = "{source.name}"\n{settings}')
    competitors = {
        "command": prepare_command("fit", source, *flags, "--full", "--out", out),
        "job": prepare_command("run", job, "--full"),
        "Python": partial(groupfit.fit, source, full=True, out=out, **options),
    }
    return list(measure_best_times(competitors).values())


def main(directory: Path) -> None:
    index = pl.int_range(pl.len())
    generate_table(500, 1).select(factor="x", day=index.cast(pl.Date)).write_parquet(directory / "factors.parquet")
    for name, rows, groups in (("small", 2000, 4), ("large", 2 * MILLION, 1000)):
        day = (index % 500).cast(pl.Date)
        data = generate_table(rows, groups).with_columns(
            day=day, moment=day.cast(pl.Datetime("us", "UTC")), store=index % 23, kind=index % 12
        )
        count = (pl.col("y") / 20).abs().round().cast(int)
        data = data.with_columns(count=count, share=(index % 5) / 4, cost=pl.col("x") + (index % 17))
        plan = pl.format("plan {}", (index % 3).replace_strict({0: "A", 1: "B", 2: "C"}))
        data = data.with_columns(id=index, step=index.over("g"), plan=plan)
        data.write_parquet(directory / f"{name}.parquet", compression="snappy")
    print_header("Feature", "Small: command", "job", "Python", "Large: command", "job", "Python")
    for title, options in FEATURES.items():
        times = [
            seconds
            for name in ("small", "large")
            for seconds in time_interfaces(directory / f"{name}.parquet", options)
        ]
        print_row([title, *(f"{seconds:.2f}" for seconds in times)])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch_directory:
        main(Path(scratch_directory))
