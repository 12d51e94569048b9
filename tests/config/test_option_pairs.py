"""Each pair of these options gives statsmodels' numbers, or is rejected. tests/estimation covers the others."""

from datetime import date, timedelta
from itertools import combinations
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from scipy import stats

import groupfit
from oracle import make_regression_data

BASE_OPTIONS = {"x": ["x"], "y": ["y"], "by": ["g"]}
OPTION_CASES = {
    "two x": {"x": ["x", "z"]},
    "date as x": {"x": ["day"], "time_unit": "week"},
    "two y": {"y": ["y", "v"]},
    "no key": {"by": []},
    "two keys": {"by": ["g", "h"]},
    "by file": {"by_file": True},
    "where": {"where": "z > -0.5"},
    "weights": {"weights": "w"},
    "no intercept": {"no_intercept": True},
    "robust": {"se": "hc1"},
    "confidence": {"confidence": 0.8},
    "min n": {"min_n": 150},
    "rolling": {"time": "t", "window": 2},
    "csv": {"separator": ";", "decimal": ",", "encoding": "utf-16", "date_format": "%d/%m/%Y", "na": ["-"]},
    "resources": {"memory_limit": "200MB", "threads": 1},
    "published": {"out": "out", "keep_runs": 1, "full": True},
}
PAIRS = [(a, b) for a, b in combinations(OPTION_CASES, 2) if not OPTION_CASES[a].keys() & OPTION_CASES[b].keys()]
REJECTED_PAIRS = {("robust", "rolling"): "Each window would reread its rows"}


def write_sources(as_csv):
    """Write two source files, and return their rows with `day` in weeks."""
    row_index = pl.int_range(pl.len())
    data = make_regression_data(0, rows=300, groups=2).with_columns(
        v=pl.when(row_index % 11 > 0).then(pl.col("y") * pl.col("z")),
        h=pl.format("h{}", row_index % 2),
        t=row_index % 3,
        day=pl.Series(date(2026, 1, 1) + timedelta(days) for days in range(300)),
        file=pl.format("{}.{}", row_index // 150, pl.lit("csv" if as_csv else "parquet")),
    )
    Path("in").mkdir()
    for (name,), rows in data.partition_by("file", as_dict=True, include_key=False).items():
        if as_csv:
            text = rows.write_csv(separator=";", decimal_comma=True, date_format="%d/%m/%Y", null_value="-")
            Path("in", name).write_text(text, "utf-16")
        else:
            rows.write_parquet(Path("in", name))
    return data.with_columns(day=pl.col("day").cast(pl.Int64) / 7)


def compute_robust_df(weighted_design, residual_df):
    """Return each term's df: its effective row count minus 1, if that count is under 20 and under half of the rows."""
    squares = np.linalg.pinv(weighted_design) ** 2
    effective_counts = squares.sum(axis=1) ** 2 / (squares**2).sum(axis=1)
    return np.where(effective_counts < min(20, len(weighted_design) / 2), effective_counts - 1, residual_df)


def fit_with_statsmodels(data, options):
    """Yield each fit's terms, in the order of the result."""
    keys = ["file"] * options.get("by_file", False) + options["by"]
    data = data.filter(pl.sql_expr(options.get("where", "true"))).sort([*keys, "t"])
    for group in data.partition_by(keys) if keys else [data]:
        for y in sorted(options["y"]):
            for last_time in range(3) if "window" in options else [None]:
                rows = (
                    group if last_time is None else group.filter(pl.col("t").is_between(last_time - 1, last_time))
                ).drop_nulls(y)
                design = rows[options["x"]].to_numpy()
                design = design if "no_intercept" in options else sm.add_constant(design)
                model = sm.WLS(rows[y].to_numpy(), design, rows["w"].to_numpy() if "weights" in options else 1)
                fit = model.fit(method="qr", cov_type="HC1" if "se" in options else "nonrobust", use_t=True)
                df = compute_robust_df(model.wexog, fit.df_resid) if "se" in options else fit.df_resid
                margin = fit.bse * stats.t.ppf((1 + options.get("confidence", 0.95)) / 2, df)
                terms = np.column_stack([fit.params, fit.bse, fit.params - margin, fit.params + margin])
                yield terms if len(rows) >= options.get("min_n", 0) else np.full_like(terms, np.nan)


@pytest.mark.parametrize("pair", PAIRS, ids=" + ".join)
def test_option_pair_matches_statsmodels_or_is_rejected(pair):
    options = BASE_OPTIONS | OPTION_CASES[pair[0]] | OPTION_CASES[pair[1]]
    if pair in REJECTED_PAIRS:
        with pytest.raises(groupfit.UsageError, match=REJECTED_PAIRS[pair]):
            groupfit.fit("absent", **options)
        return
    data = write_sources(as_csv="csv" in pair)
    terms = groupfit.fit("in", **options).terms.select("estimate", "se", "ci_low", "ci_high")
    np.testing.assert_allclose(terms.to_numpy(), np.vstack(list(fit_with_statsmodels(data, options))), rtol=1e-8)
