"""Correct digits of groupfit and its peers: python benchmarks/digits.py [NIST_DIRECTORY]

NIST_DIRECTORY holds NIST's linear regression problems, each as NAME.csv with the columns y and x (or x1, x2, …), and
certified.json: {NAME: {"intercept": true, "terms": ["x^1", …], "coef": ["…", …]}}.
"""

import json
import math
import sys
import tempfile
import warnings
from fractions import Fraction
from pathlib import Path

import numpy as np
import polars as pl
import polars_ds as pds
import statsmodels.api as sm

import groupfit
import peers
from timing import print_header, print_row


def format_correct_digits(values: object, exact: list[Fraction]) -> str:
    """Return the number of correct digits of the least accurate value, up to 15."""
    errors = [
        abs(Fraction(value) / expected - 1) if value is not None and math.isfinite(value) else 1
        for value, expected in zip(values, exact, strict=True)
    ]
    return f"{max(0.0, -math.log10(max(*errors, 1e-15))):.1f}"


def fit_exact_line(data: pl.DataFrame) -> tuple[Fraction, Fraction]:
    """Return the slope and SSE in rational arithmetic."""
    x, y = ([Fraction(value) for value in data[name]] for name in "xy")
    sxx, sxy, syy = (
        sum(map(Fraction.__mul__, a, b, strict=True)) - sum(a) * sum(b) / len(x) for a, b in ((x, x), (x, y), (y, y))
    )
    return sxy / sxx, syy - sxy**2 / sxx


def compare_ill_conditioned_lines(directory: Path) -> None:
    rng = np.random.default_rng(0)
    steps, noise = np.arange(200), rng.normal(size=200)
    cases = {
        "Ordinary": (rng.normal(50, 10, 200), steps + noise),
        "x in Unix seconds": (1.7e9 + steps / 10, steps + noise),
        "x in Unix nanoseconds": (1_700_000_000_000_000_000 + steps * 1000, steps + noise),
        "y near 1e8": (steps / 10, 1e8 + steps / 100 + noise / 100),
        "1 − R² near 1e-15": (steps / 10, steps + noise * 2e-6),
    }
    print_header("Slope / SSE", "groupfit", "DuckDB", "polars", "polars-ds (slope)", "statsmodels")
    for title, (x, y) in cases.items():
        data, path = pl.DataFrame({"g": 0, "x": x, "y": y}), directory / "data.parquet"
        data.write_parquet(path)
        results = [groupfit.fit(path, x="x", y="y").fits.select("slope", "sse").row(0)]
        for peer in (peers.fit_duckdb_regr, peers.fit_polars_cov):
            peer(path, ["g"], directory / "out")
            results.append(pl.read_parquet(directory / "out").select("slope", "sse").row(0))
        peers.fit_polars_ds(path, ["g"], directory / "out")
        results.append((pl.read_parquet(directory / "out")["beta"][0],))
        model = sm.OLS(y, np.column_stack([x, np.ones(len(x))])).fit()
        results.append((model.params[0], model.ssr))
        exact = fit_exact_line(data)
        print_row(
            [
                title,
                *(
                    " / ".join(format_correct_digits([a], [b]) for a, b in zip(actual, exact, strict=False))
                    for actual in results
                ),
            ]
        )


def compare_window_slopes(directory: Path) -> None:
    rng = np.random.default_rng(0)
    days = pl.int_range(600, eager=True, dtype=pl.Int32).cast(pl.Date)
    print_header("Slope in the last 252-day window", "groupfit", "DuckDB", "polars raw sums")
    for offset in (0, 1e6, 1.7e9):
        x = rng.normal(size=600)
        data, path = (
            pl.DataFrame({"g": 0, "t": days, "x": x + offset, "y": x + rng.normal(size=600)}),
            directory / "days.parquet",
        )
        data.write_parquet(path)
        slopes = [groupfit.fit(path, x="x", y="y", time="t", window="252d").fits["slope"][-1]]
        for peer in (peers.fit_duckdb_windows, peers.fit_polars_raw_windows):
            peer(path, ["g"], directory / "out")
            slopes.append(pl.read_parquet(directory / "out")["slope"][-1])
        print_row(
            [
                f"x = {offset:g} ± 1",
                *(format_correct_digits([slope], [fit_exact_line(data.tail(252))[0]]) for slope in slopes),
            ]
        )


def compare_nist_problems(directory: Path) -> None:
    print_header("Worst coefficient", "groupfit", "polars-ds", "statsmodels", "statsmodels, QR")
    for name, problem in json.loads((directory / "certified.json").read_text()).items():
        path, terms, intercept = directory / f"{name}.csv", problem["terms"], problem["intercept"]
        groupfit_result = groupfit.fit(path, x=terms, y="y", no_intercept=not intercept).terms["estimate"]
        columns = ", ".join(
            ["1e0 AS one"] * intercept + [f"({term})::DOUBLE AS x{index}" for index, term in enumerate(terms)]
        )
        data = peers.DUCKDB.sql(f"SELECT {columns}, y::DOUBLE AS y FROM '{path}'").pl()
        report = pds.lin_reg_report(*data.columns[:-1], target="y").alias("report")
        peer_result = [data.select(report).unnest("report")["beta"]]
        model = sm.OLS(data["y"].to_numpy(), data.drop("y").to_numpy())
        peer_result += [model.fit(method=method).params for method in ("pinv", "qr")]
        print_row(
            [
                name,
                *(
                    format_correct_digits(values, [Fraction(value) for value in problem["coef"]])
                    for values in (groupfit_result, *peer_result)
                ),
            ]
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch_directory:
        compare_ill_conditioned_lines(Path(scratch_directory))
        compare_window_slopes(Path(scratch_directory))
    for argument in sys.argv[1:]:
        compare_nist_problems(Path(argument))
