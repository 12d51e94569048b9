"""Measure the false positive rates and the power of `holdout_bias_p` and of the view `alarms`, on simulated data.

Usage: python benchmarks/holdout_calibration.py [FLIGHTS.parquet]

The optional file has nycflights13's date, dest and dep_delay. Daily means are shuffled within each weekday.
"""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl
from scipy.signal import lfilter

import groupfit

GROUP_COUNT, TRAINING_ROWS = 3000, 120
STATION_COUNT, WEEK_COUNT, SEEDS = 100, 52, range(5)
HOLDOUT_DESIGNS: dict[str, tuple[int, dict[str, Any]]] = {  # the number of held-out rows, and the model
    "Classical": (30, {"y": "normal"}),
    "Classical, one effect": (30, {"y": "normal", "absorb": "t % 10"}),
    "Instruments": (30, {"y": "normal", "x": [], "endogenous": "x", "instrument": "z"}),
    "`hc1`, held-out rows 3 times as noisy": (30, {"y": "noisier", "se": "hc1"}),
    "`hc1`, 3 such rows": (3, {"y": "noisier", "se": "hc1"}),
    "`hc1`, survey weights": (30, {"y": "normal", "se": "hc1", "weights": "w"}),
    "10 clusters in both parts": (30, {"y": "panel", "cluster_by": "t % 10"}),
    "The same with their effects": (30, {"y": "panel", "cluster_by": "t % 10", "absorb": "t % 10"}),
    "3 new clusters": (30, {"y": "blocks", "cluster_by": "t // 10"}),
    "Newey–West, AR(1) with 0.5": (30, {"y": "autocorrelated", "se": "newey-west", "time": "t"}),
    "Poisson, overdispersed": (30, {"y": "count", "family": "poisson"}),
    "The same, 3 rows": (3, {"y": "count", "family": "poisson"}),
    "Logistic": (30, {"y": "won", "family": "binomial"}),
}


def simulate_holdout_rows(held_out_count: int, shift: float) -> pl.DataFrame:
    """Return groups with a y for each design, whose linear predictor rises by `shift` in the held-out rows."""
    rng, shape = np.random.default_rng(0), (GROUP_COUNT, TRAINING_ROWS + held_out_count)
    g, t = np.indices(shape)
    z, noise = rng.normal(size=(2, *shape))
    x, cluster_errors = z + rng.normal(size=shape) / 2, rng.normal(size=shape)
    eta = x / 2 + shift * (t >= TRAINING_ROWS)
    columns = {
        "normal": eta + noise,
        "noisier": eta + noise * np.where(t >= TRAINING_ROWS, 3, 1),
        "panel": eta + noise + cluster_errors[g, t % 10] + cluster_errors[g, 10 + t % 10] * (t >= TRAINING_ROWS),
        "blocks": eta + noise + cluster_errors[g, t // 10],
        "autocorrelated": eta + lfilter([1], [1, -0.5], noise),
        "count": rng.poisson(np.exp(1 + eta) * rng.gamma(2, 0.5, shape)),
        "won": 1 * (rng.logistic(size=shape) < eta),
    }
    columns |= {"g": g, "t": t, "x": x, "z": z, "w": rng.lognormal(size=shape)}
    return pl.DataFrame({name: values.ravel() for name, values in columns.items()})


def measure_rejections(held_out_count: int, model: dict[str, Any], shift: float) -> float:
    """Return the share of groups whose `holdout_bias_p` is under 0.05."""
    rows = simulate_holdout_rows(held_out_count, shift)
    fits = groupfit.fit(rows, by="g", holdout=f"t >= {TRAINING_ROWS}", **{"x": "x"} | model).fits
    return float(np.mean(fits["holdout_bias_p"].drop_nulls().to_numpy() < 0.05))


def iter_daily_series(seed: int, flights: pl.DataFrame | None) -> Iterator[tuple[str, pl.DataFrame]]:
    """Yield the name and the rows of each design without a break."""
    rng, shape = np.random.default_rng(seed), (STATION_COUNT, 7 * WEEK_COUNT)
    g, day = np.indices(shape)
    for name, noise in {
        "Normal": rng.normal(size=shape),
        "t with 3 df": rng.standard_t(3, shape),
        "AR(1) with 0.7": lfilter([1], [1, -0.7], rng.normal(size=shape)),
    }.items():
        y = np.where(day % 7 < 5, 1000, 600) + 30 * noise
        yield name, pl.DataFrame({"g": g.ravel(), "day": day.ravel(), "y": y.ravel()})
    if flights is not None:
        shuffle = pl.col("y").sort_by("order").over("g", pl.col("day") % 7)
        yield "Shuffled flight delays", flights.with_columns(order=rng.random(len(flights))).with_columns(shuffle)


def fit_backtest(rows: pl.DataFrame) -> groupfit.Result:
    """Score each week by the weekday means of the eight weeks before it."""
    return groupfit.fit(rows, formula="y ~ C(day %% 7)", by="g", time="day", window=56, every=7, backtest=True)


def load_daily_delays(path: str) -> pl.DataFrame:
    """Return the mean departure delay of each destination and day."""
    day = pl.col("date").dt.ordinal_day() - 1
    delays = pl.read_parquet(path).group_by(g="dest", day=day).agg(y=pl.col("dep_delay").mean()).drop_nulls()
    return delays.filter(pl.len().over("g") > 300, pl.col("day") < 7 * WEEK_COUNT).sort("g", "day")


def main() -> None:
    print("| Design | No shift | A shift of 0.7 |\n|---|---|---|")
    for name, design in HOLDOUT_DESIGNS.items():
        print(f"| {name} | {measure_rejections(*design, 0):.1%} | {measure_rejections(*design, 0.7):.0%} |", flush=True)
    flights = load_daily_delays(sys.argv[1]) if sys.argv[1:] else None
    counts = []
    for seed in SEEDS:
        for name, rows in iter_daily_series(seed, flights):
            weeks = fit_backtest(rows).alarms.drop_nulls("q").group_by("window_end").agg(pl.col("q").min())
            counts.append((name, (weeks["q"] < 0.05).sum(), len(weeks)))
    print("\n| Errors | Weeks with a false alarm |\n|---|---|")
    totals = pl.DataFrame(counts, ["name", "alarms", "weeks"], orient="row").group_by("name", maintain_order=True).sum()
    for name, alarm_count, week_count in totals.rows():
        print(f"| {name} | {alarm_count} of {week_count}, {alarm_count / week_count:.1%} |")


if __name__ == "__main__":
    main()
