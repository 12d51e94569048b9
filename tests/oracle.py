"""Expected values from exact rational arithmetic, the documented error bounds, and shared test data."""

import math
from collections import defaultdict
from fractions import Fraction
from pathlib import Path

import numpy as np
import polars as pl
from polars.testing import assert_frame_equal


def fit_exact_line(xs, ys, weights=None):
    """Return the weighted least-squares line and its sums, as fractions. A constant x has no slope."""
    xs, ys = [Fraction(x) for x in xs], [Fraction(y) for y in ys]
    ws = [Fraction(w) for w in weights] if weights is not None else [1] * len(xs)
    total_weight = sum(ws)
    x_mean = sum(w * x for w, x in zip(ws, xs, strict=True)) / total_weight
    y_mean = sum(w * y for w, y in zip(ws, ys, strict=True)) / total_weight
    sxx = sum(w * x * x for w, x in zip(ws, xs, strict=True)) - total_weight * x_mean**2
    syy = sum(w * y * y for w, y in zip(ws, ys, strict=True)) - total_weight * y_mean**2
    sxy = sum(w * x * y for w, x, y in zip(ws, xs, ys, strict=True)) - total_weight * x_mean * y_mean
    line = {"n": len(xs), "weight": total_weight, "x_mean": x_mean, "y_mean": y_mean, "sxx": sxx, "syy": syy}
    if sxx:
        slope = sxy / sxx
        line |= {"slope": slope, "intercept": y_mean - slope * x_mean, "sse": syy - slope * sxy}
    return line


def assert_within_error_bounds(row, line):
    """Assert that one row of `fits` is within the documented error bounds of the exact `line`."""
    n = line["n"]
    status = "too_few_rows" if n < 2 else "constant_x" if not line["sxx"] else "ok" if n > 2 else "no_residual_df"
    assert (row["n"], row["status"]) == (n, status), row
    if "slope" not in line:
        assert row["slope"] is None
        return
    slope_scale = math.sqrt(line["syy"] / line["sxx"])
    variance = line["sse"] / max(n - 2, 1)
    slope_se = math.sqrt(variance / line["sxx"])
    intercept_se = math.sqrt(variance * (Fraction(1) / line["weight"] + line["x_mean"] ** 2 / line["sxx"]))
    floor = 1e-13 * (abs(line["y_mean"]) + abs(line["x_mean"]) * slope_scale)
    assert (
        abs(Fraction(row["slope"]) - line["slope"]) <= 1e-9 * max(abs(line["slope"]), slope_se) + 1e-13 * slope_scale
    ), row
    bound = 1e-9 * max(abs(line["intercept"]), intercept_se) + floor
    assert abs(Fraction(row["intercept"]) - line["intercept"]) <= bound, row
    root = math.sqrt(line["sse"])
    assert abs(math.sqrt(row["sse"]) - root) <= 1e-9 * root + 1e-13 * math.sqrt(line["syy"]), row


def assert_all_within_error_bounds(fits, data, key="g", weights=None):
    """Assert that each group's fit of y on x is within the error bounds of its exact line."""
    rows = defaultdict(list)
    for group, *values in data.select(key, "x", "y", *([weights] if weights else [])).iter_rows():
        rows[group].append(values)
    assert fits[key].to_list() == sorted(rows)
    for row in fits.iter_rows(named=True):
        assert_within_error_bounds(row, fit_exact_line(*zip(*rows[row[key]], strict=True)))


def solve_exact_coefficients(columns, y):
    """Solve least squares by Gauss-Jordan elimination on the exact normal equations."""
    columns = [[Fraction(value) for value in column] for column in [*columns, y]]
    rows = [[sum(a * b for a, b in zip(left, right, strict=True)) for right in columns] for left in columns[:-1]]
    for i in range(len(rows)):
        rows[i] = pivot = [value / rows[i][i] for value in rows[i]]
        rows = [row if row is pivot else [a - row[i] * b for a, b in zip(row, pivot, strict=True)] for row in rows]
    return [float(row[-1]) for row in rows]


def make_ill_conditioned_groups(seed, groups=150):
    """Return shuffled rows with offsets up to 1e12 times the spread, noise down to 1e-13, ties and tiny groups."""
    rng = np.random.default_rng(seed)
    frames = []
    for group in range(groups):
        n = int(rng.choice([1, 2, 3, 4, 7, 30]))
        spread = 10.0 ** rng.uniform(-8, 8)
        steps = rng.integers(0, 3, n) if rng.random() < 0.2 else rng.normal(size=n)
        x = spread * (steps + rng.choice([0, 1, -1]) * 10.0 ** rng.uniform(0, 12))
        scale = 10.0 ** rng.uniform(-8, 8)
        noise = rng.choice([0, 1, 1, 1]) * 10.0 ** rng.uniform(-13, 1) * rng.normal(size=n)
        y = scale * (rng.choice([0, 1, 1, -3]) * steps + noise + rng.choice([0, 1]) * 10.0 ** rng.uniform(0, 10))
        frames.append(pl.DataFrame({"g": group, "x": x, "y": y, "w": 10.0 ** rng.uniform(-4, 4, n)}))
    return pl.concat(frames).sample(fraction=1, shuffle=True, seed=seed)


def make_regression_data(seed, rows=300, groups=5):
    """Return well-conditioned rows with y = 4 + 2x − 3z + heteroskedastic noise, a key g and a weight w."""
    rng = np.random.default_rng(seed)
    x, z = rng.normal(10, 3, rows), rng.uniform(-1, 1, rows)
    y = 4 + 2 * x - 3 * z + rng.normal(size=rows) * (1 + abs(z))
    keys = rng.integers(0, groups, rows)
    return pl.DataFrame({"g": keys, "x": x, "y": y, "z": z, "w": rng.uniform(0.2, 5, rows)})


def assert_same_fits(actual, expected):
    """Assert that two result tables are equal up to rounding, ignoring run_id."""
    assert_frame_equal(actual.drop("run_id"), expected.drop("run_id"), rel_tol=1e-8, abs_tol=1e-11)


def write_data_file(data, name, **csv_options):
    """Write `data` as CSV or Parquet, by the extension of `name`, creating its directory."""
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    data.write_csv(name, **csv_options) if name.endswith("csv") else data.write_parquet(name)
