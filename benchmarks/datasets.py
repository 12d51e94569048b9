"""Seeded tables for the benchmarks, generated on first use. Every group has its own intercept, slope and noise."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

DATA_DIRECTORY = Path(os.environ.get("GROUPFIT_BENCHMARK_DATA", Path(__file__).parent / "data"))
SEED = int(os.environ.get("GROUPFIT_BENCHMARK_SEED", "7"))
SCALE = float(os.environ.get("GROUPFIT_BENCHMARK_SCALE", "1"))
MILLION = int(1_000_000 * SCALE)


def generate_table(rows: int, groups: int, xs: int = 1, ys: int = 1, part: int = 0) -> pl.DataFrame:
    coefficient_rng, rng = np.random.default_rng(SEED), np.random.default_rng([SEED, part])
    g = rng.integers(0, groups, rows)
    columns = {"g": g} | {name: rng.normal(50, 10, rows) for name in make_column_names("x", xs)}
    for name in make_column_names("y", ys):
        noise = coefficient_rng.uniform(2, 10, groups)[g] * rng.normal(size=rows)
        linear_term = sum(coefficient_rng.normal(1, 0.5, groups)[g] * columns[x] for x in make_column_names("x", xs))
        columns[name] = coefficient_rng.normal(20, 10, groups)[g] + linear_term + noise
    return pl.DataFrame(columns)


def make_column_names(letter: str, count: int) -> list[str]:
    return [letter] if count == 1 else [f"{letter}{index}" for index in range(count)]


def _with_text_keys(data: pl.DataFrame) -> pl.DataFrame:
    return data.with_columns(g=pl.format("store-{}", "g"))


def _generate_panel(groups: int, days: int, per_day: int) -> pl.DataFrame:
    index = np.arange(groups * days * per_day) // per_day
    data = generate_table(len(index), 1)
    return data.with_columns(g=index // days, t=pl.Series(index % days + 16_000, dtype=pl.Int32).cast(pl.Date))


def _with_effects(g: np.ndarray, unit: np.ndarray, period: np.ndarray) -> pl.DataFrame:
    """Return rows in which both effects shift x as well as y, so that ignoring them biases the fit."""
    rng = np.random.default_rng(SEED)
    effect = sum(rng.normal(0, 5, level.max() + 1)[level] for level in (unit, period))
    data = generate_table(len(g), 1, xs=2).with_columns(pl.col("x0", "y") + effect)
    return data.with_columns(g=g, unit=unit, period=period)


def _generate_firms(rows: int) -> pl.DataFrame:
    rng = np.random.default_rng([SEED, 1])
    return _with_effects(np.zeros(rows), rng.integers(0, rows // 100, rows), rng.integers(0, 20, rows)).drop("g")


def _generate_movers(rows: int, firms: int) -> pl.DataFrame:
    """Return a panel of workers with ten rows each, who move only to near firms."""
    rng, unit = np.random.default_rng([SEED, 2]), np.arange(rows) // 10
    moves = (rng.random(rows) < 0.2) * rng.integers(-5, 6, rows)
    firm = np.clip(unit * firms // (rows // 10) + moves, 0, firms - 1)
    return _with_effects(unit, unit, firm).drop("g").with_columns(w=rng.lognormal(0, 1, rows))


def _generate_chain(firms: int) -> pl.DataFrame:
    """Return a chain of firms, in which one worker in five moves to the next firm."""
    row = np.arange(firms * 50)
    return _with_effects(row, row // 10, row // 50 + (row % 50 >= 45)).drop("g")


def _generate_levels() -> pl.DataFrame:
    data, rng = generate_table(2 * MILLION, MILLION // 500), np.random.default_rng([SEED, 3])
    return data.with_columns(kind=rng.integers(0, 100, len(data)), unit=rng.integers(0, 40, len(data)))


def _generate_markets() -> pl.DataFrame:
    data = _with_effects(*np.indices((MILLION // 1000, 50, 104)).reshape(3, -1))
    return data.with_columns(cost=pl.col("x0") + np.random.default_rng([SEED, 4]).normal(0, 10, len(data)))


def _generate_sales(products: int, stores: int) -> pl.DataFrame:
    """Return weekly units, a third of them 0, at five prices."""
    rng, (g, unit, period) = np.random.default_rng([SEED, 5]), np.indices((products, stores, 104)).reshape(3, -1)
    price, promo = 2 + rng.integers(0, 5, len(g)) / 4, (rng.random(len(g)) < 0.2) * 1
    eta = 2 + rng.normal(-2, 0.3, products)[g] * np.log(price) + 0.4 * promo
    eta += sum(rng.normal(0, 0.4, level.max() + 1)[level] for level in (unit, period))
    y = rng.poisson(np.exp(eta) * rng.gamma(4, 0.25, len(g)))
    return pl.DataFrame({"g": g, "unit": unit, "period": period, "price": price, "promo": promo, "y": y})


def _generate_clicks(rows: int, groups: int) -> pl.DataFrame:
    rng = np.random.default_rng([SEED, 6])
    (g, arm, segment), x = (rng.integers(0, count, rows) for count in (groups, 2, 4)), rng.normal(size=rows)
    eta = rng.normal(-2, 0.4, groups)[g] + 0.1 * arm + 0.2 * segment + 0.5 * x
    return pl.DataFrame({"g": g, "arm": arm, "segment": segment, "x": x, "y": (rng.logistic(size=rows) < eta) * 1})


def _generate_responses(groups: int, rows_per_group: int) -> pl.DataFrame:
    """Return one response for each of the probit, gamma, negative binomial and Huber fits."""
    rng, rows = np.random.default_rng([SEED, 20]), groups * rows_per_group
    g, x = rng.integers(0, groups, rows), rng.normal(size=rows)
    eta = rng.normal(0, 0.4, groups)[g] + 0.5 * x
    cost = rng.gamma(2, np.exp(eta))
    responses = {"paid": (rng.normal(size=rows) < eta) * 1, "cost": cost, "visits": rng.poisson(cost)}
    return pl.DataFrame({"g": g, "x": x, **responses, "reading": eta + rng.standard_t(3, rows)})


def _write_parquet_files(count: int, rows: int, groups: int, path: Path) -> None:
    path.mkdir()
    for part in range(count):
        generate_table(rows, groups, part=part).write_parquet(path / f"{part:05}.parquet", compression="snappy")


def _write_small_csvs(count: int, path: Path) -> None:
    path.mkdir()
    for part, rows in enumerate(generate_table(count * 100, 1).drop("g").iter_slices(100)):
        rows.write_csv(path / f"{part:05}.csv")


TABLES: dict[str, Callable[[], pl.DataFrame]] = {
    "tiny.parquet": lambda: generate_table(1000, 10),
    "few.parquet": lambda: generate_table(20 * MILLION, 1000),
    "few_text.parquet": lambda: _with_text_keys(generate_table(20 * MILLION, 1000)),
    "many.parquet": lambda: generate_table(20 * MILLION, MILLION // 10),
    "many_text.parquet": lambda: _with_text_keys(generate_table(20 * MILLION, MILLION // 10)),
    "sorted.parquet": lambda: generate_table(20 * MILLION, MILLION // 10).sort("g"),
    "two_keys.parquet": lambda: generate_table(20 * MILLION, MILLION // 10).with_columns(
        g=pl.col("g") // 250, h=pl.col("g") % 250
    ),
    "huge.parquet": lambda: generate_table(20 * MILLION, 2 * MILLION),
    "few.csv": lambda: generate_table(10 * MILLION, 1000),
    "five_x.parquet": lambda: generate_table(10 * MILLION, MILLION // 100, xs=5),
    "twenty_x.parquet": lambda: generate_table(2 * MILLION, 1000, xs=20),
    "forty_x.parquet": lambda: generate_table(2 * MILLION, 1000, xs=40),
    "job.csv": lambda: generate_table(10 * MILLION, 1000, ys=2).with_columns(h=pl.col("g") % 50, k=pl.col("g") // 4),
    "returns.parquet": lambda: (
        generate_table(20 * MILLION, 1000).with_columns(day=pl.int_range(pl.len()) % 2500).drop("x")
    ),
    "factors.parquet": lambda: generate_table(2500, 1).select("x", day=pl.int_range(pl.len())),
    "weights.parquet": lambda: generate_table(10 * MILLION, MILLION // 100).with_columns(
        w=pl.int_range(pl.len()) % 7 / 2 + 0.5
    ),
    "many_y.parquet": lambda: generate_table(MILLION // 2, 500, ys=200),
    "daily.parquet": lambda: _generate_panel(MILLION // 500, 2500, 1),
    "monthly.parquet": lambda: _generate_panel(MILLION // 250, 2500, 2),
    "firms.parquet": lambda: _generate_firms(10 * MILLION),
    "stores.parquet": lambda: _with_effects(*np.indices((MILLION // 500, 50, 104)).reshape(3, -1)),
    "movers.parquet": lambda: _generate_movers(MILLION, MILLION // 50),
    "chain.parquet": lambda: _generate_chain(MILLION // 100),
    "levels.parquet": _generate_levels,
    "markets.parquet": _generate_markets,
    "seasons.parquet": lambda: generate_table(10 * MILLION, MILLION // 500).with_columns(
        month=pl.int_range(pl.len()) % 12
    ),
    "sales.parquet": lambda: _generate_sales(MILLION // 1000, 50),
    "one_product.parquet": lambda: _generate_sales(1, MILLION // 20).drop("g"),
    "arms.parquet": lambda: _generate_clicks(10 * MILLION, MILLION // 500).drop("x"),
    "doses.parquet": lambda: _generate_clicks(10 * MILLION, MILLION // 500).select("g", "x", "y"),
    "responses.parquet": lambda: _generate_responses(MILLION // 200, 200),
    "long_responses.parquet": lambda: _generate_responses(MILLION // 1000, 2000),
    "one_dose.parquet": lambda: _generate_clicks(5 * MILLION, 1).select("x", "y"),
}
DIRECTORY_WRITERS: dict[str, Callable[[Path], None]] = {
    "small_files": partial(_write_parquet_files, 800, MILLION // 40, 1000),
    "nightly": partial(_write_parquet_files, 101, MILLION * 6 // 10, MILLION // 50),
    "small_csvs": partial(_write_small_csvs, MILLION // 100),
}


def get_dataset_path(name: str) -> Path:
    path = DATA_DIRECTORY / f"seed-{SEED}-scale-{SCALE:g}" / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial_path = path.with_name(f".{name}")
        if name in DIRECTORY_WRITERS:
            DIRECTORY_WRITERS[name](partial_path)
        elif name.endswith(".csv"):
            TABLES[name]().write_csv(partial_path, float_precision=6)
        else:
            TABLES[name]().write_parquet(partial_path, compression="snappy")
        partial_path.rename(path)
    return path
