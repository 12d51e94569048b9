"""Rolling betas with Newey–West errors, beside window sums and a loop of fits: python benchmarks/rolling_errors.py"""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import statsmodels.api as sm

import groupfit
from timing import print_header, print_row, record_ratio, time_competitors

GROUP_COUNT, TIME_COUNT, WINDOW, LAGS = 1000, 1260, 252, 5
WORKER_COUNT = 2
MAX_LOOP_FITS = 20_000  # the loop's time is scaled up from this many fits


def write_returns(path: Path) -> None:
    rng = np.random.default_rng(0)
    g, t = np.indices((GROUP_COUNT, TIME_COUNT)).reshape(2, -1)
    x = rng.normal(0, 0.01, TIME_COUNT)[t]
    pl.DataFrame({"g": g, "t": t, "x": x, "y": x + rng.normal(0, 0.02, len(t))}).write_parquet(path)


def fit_by_window_sums(source: Path, every: int, output: Path) -> None:
    """Write each full window's slope and error from uncentered moving sums. The times must have no gaps.

    The slope's score, (x − x̄)·(y − a − b·x), is linear in z = [1, x, y, x², xy], so the meat is a quadratic form in the
    sums of the Bartlett-weighted products of z. A window has the products within it, so the pairs that reach before
    its start are subtracted.
    """
    variables = [pl.repeat(1.0, pl.len()), pl.col("x"), pl.col("y"), pl.col("x") ** 2, pl.col("x") * pl.col("y")]
    z = [pl.col(f"z{i}") for i in range(len(variables))]
    pairs = [(i, j) for i in range(len(z)) for j in range(i, len(z))]

    def sum_neighbors(i: int, direction: int) -> pl.Expr:
        terms = ((1 - lag / (LAGS + 1)) * z[i].shift(direction * lag, fill_value=0) for lag in range(1, LAGS + 1))
        return pl.sum_horizontal(terms)

    def sum_pairs(i: int, j: int, side: str) -> pl.Expr:
        return z[i] * pl.col(f"{side}{j}") + z[j] * pl.col(f"{side}{i}")

    # A pair is counted at its later time in `back`, and at its earlier time in `forward`, so the difference of their
    # cumulative sums has the pairs that span a time.
    products = {
        f"m{i}{j}": (z[i] * z[j] + sum_pairs(i, j, "back")).rolling_sum(WINDOW)
        - (sum_pairs(i, j, "forward") - sum_pairs(i, j, "back")).cum_sum().shift(WINDOW, fill_value=0)
        for i, j in pairs
    }
    x, y, xx, xy = (pl.col(f"s{i}") for i in range(1, 5))
    sxx, slope = xx - x * x / WINDOW, pl.col("slope")
    x_mean, intercept = x / WINDOW, (y - slope * x) / WINDOW
    score = [x_mean * intercept, x_mean * slope - intercept, -x_mean, -slope, pl.lit(1.0)]
    meat = pl.sum_horizontal((1 + (i < j)) * score[i] * score[j] * pl.col(f"m{i}{j}") for i, j in pairs)
    (
        pl.scan_parquet(source)
        .sort("g", "t")
        .with_columns(value.alias(f"z{i}") for i, value in enumerate(variables))
        .with_columns(
            sum_neighbors(i, direction).alias(f"{side}{i}")
            for i in range(len(z))
            for side, direction in (("back", 1), ("forward", -1))
        )
        .select("g", "t", *(z[i].rolling_sum(WINDOW).alias(f"s{i}") for i in range(1, 5)), **products)
        .filter(pl.col("t") >= WINDOW - 1, (pl.col("t") + 1) % every == 0)
        .with_columns(slope=(xy - x * y / WINDOW) / sxx)
        .select("g", "t", "slope", slope_se=(meat * WINDOW / (WINDOW - 2)).sqrt() / sxx)
        .sink_parquet(output)
    )


def fit_group_in_loop(every: int, series: np.ndarray) -> list[float]:
    design, y = sm.add_constant(series[:, 0]), series[:, 1]
    options = {"cov_type": "HAC", "cov_kwds": {"maxlags": LAGS, "use_correction": True}}
    ends = range(WINDOW, TIME_COUNT + 1, every)
    return [sm.OLS(y[end - WINDOW : end], design[end - WINDOW : end]).fit(**options).bse[1] for end in ends]


def fit_in_loop(executor: ProcessPoolExecutor, source: Path, every: int, group_count: int) -> None:
    rows = pl.scan_parquet(source).filter(pl.col("g") < group_count).sort("g", "t").select("x", "y").collect()
    list(executor.map(partial(fit_group_in_loop, every), np.split(rows.to_numpy(), group_count), chunksize=5))


def main(directory: Path, executor: ProcessPoolExecutor) -> None:
    write_returns(source := directory / "returns.parquet")
    model = {"formula": "y ~ x", "by": "g", "time": "t", "window": WINDOW, "se": "newey-west", "lags": LAGS}
    print_header("Newey–West errors in 252-day windows", "groupfit", "Peer", "Its time", "Ratio")
    for title, every in (("Every 21 days", 21), ("Every day", 1)):
        loop_group_count = min(GROUP_COUNT, MAX_LOOP_FITS * every // (TIME_COUNT - WINDOW))
        competitors = {
            "groupfit": partial(groupfit.fit, source, every=every, out=directory / "groupfit", **model),
            "polars raw sums": partial(fit_by_window_sums, source, every, directory / "polars raw sums"),
            "statsmodels loop": partial(fit_in_loop, executor, source, every, loop_group_count),
        }
        times = time_competitors(competitors, directory)
        times["statsmodels loop"] *= GROUP_COUNT / loop_group_count
        fits = pl.read_parquet(directory / "groupfit" / "fits.parquet").filter(n=WINDOW)
        np.testing.assert_allclose(fits["slope_se"], pl.read_parquet(directory / "polars raw sums")["slope_se"], 1e-6)
        own_time = times.pop("groupfit")
        for peer, peer_time in times.items():
            print_row([title, own_time, peer, peer_time, record_ratio(f"{title}, {peer}", peer_time, own_time)])


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as scratch_directory,
        ProcessPoolExecutor(WORKER_COUNT, multiprocessing.get_context("spawn")) as pool,
    ):
        main(Path(scratch_directory), pool)
