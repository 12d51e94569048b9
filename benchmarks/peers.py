"""Equivalent fits in other libraries: each goes from the file to a sorted table with groupfit's columns."""

import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path
from unittest.mock import patch

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import polars_ds as pds
import statsmodels.api as sm
from scipy.special import stdtr, stdtrit

CORE_COUNT = os.process_cpu_count()
X, Y = pl.col("x"), pl.col("y")
DUCKDB = duckdb.connect(config={"enable_external_file_cache": False})  # a scheduled run starts with no cache


def scan_source(path: Path) -> pl.LazyFrame:
    if path.is_dir() and next(path.glob("*.csv"), None):
        return pl.scan_csv(path / "*.csv", include_file_paths="file").with_columns(
            pl.col("file").str.split("/").list.last()
        )
    return pl.scan_csv(path) if path.suffix == ".csv" else pl.scan_parquet(path)


def build_source_sql(path: Path) -> str:
    if path.is_dir() and next(path.glob("*.csv"), None):
        return f"(SELECT x, y, parse_filename(filename) AS file FROM read_csv('{path}/*.csv'))"
    return f"'{path}/*.parquet'" if path.is_dir() else f"'{path}'"


REGR = {"n": "count", "x_mean": "avgx", "y_mean": "avgy", "sxx": "sxx", "sxy": "sxy", "syy": "syy"}


def build_regr_sql(over: str = "") -> str:
    return ", ".join(
        [f"count(*) {over} AS rows", *(f"regr_{kind}(y, x) {over} AS {name}" for name, kind in REGR.items())]
    )


def build_moment_expressions(x: pl.Expr = X, y: pl.Expr = Y) -> dict[str, pl.Expr]:
    n = pl.len() if y is Y else y.count()
    df = n - 1
    sums = {"sxx": x.var() * df, "sxy": pl.cov(x, y) * df, "syy": y.var() * df}
    return {"n": n, "x_mean": x.mean(), "y_mean": y.mean(), **sums}


def compute_t_tests(
    estimate: np.ndarray, se: np.ndarray, df: np.ndarray, critical: np.ndarray
) -> dict[str, np.ndarray]:
    t = estimate / se
    return {
        "se": se,
        "t": t,
        "p": 2 * stdtr(df, -np.abs(t)),
        "ci_low": estimate - critical * se,
        "ci_high": estimate + critical * se,
    }


def compute_critical_t(df: np.ndarray) -> np.ndarray:
    distinct = pl.Series(df).unique().sort().to_numpy()
    return stdtrit(distinct, 0.975)[np.searchsorted(distinct, df)]


@np.errstate(all="ignore")
def write_fits(sums: pl.DataFrame, keys: Sequence[str], out: Path) -> None:
    """Compute inference from sorted centered sums and write the fits. Robust standard errors in `sums` are kept."""
    n, x_mean, y_mean, sxx, sxy, syy = (
        sums[name].cast(pl.Float64).to_numpy() for name in ("n", "x_mean", "y_mean", "sxx", "sxy", "syy")
    )
    weight = sums["weight"].to_numpy() if "weight" in sums.columns else n
    slope, df = sxy / sxx, sums["df"].to_numpy() if "df" in sums.columns else n - 2
    intercept, sse = y_mean - slope * x_mean, syy - slope * sxy
    sigma, critical = np.sqrt(sse / df), compute_critical_t(df)
    errors = {"slope": sigma / np.sqrt(sxx), "intercept": sigma * np.sqrt(1 / weight + x_mean**2 / sxx)}
    if "slope_se" in sums.columns:
        errors = {term: sums[f"{term}_se"].to_numpy() for term in errors}
    columns = {
        "intercept": intercept,
        "slope": slope,
        "sse": sse,
        "r2": 1 - sse / syy,
        "adj_r2": 1 - sse / syy * (n - 1) / df,
        "sigma": sigma,
        "df_resid": df,
    }
    for term, se in errors.items():
        columns |= {f"{term}_{name}": value for name, value in compute_t_tests(columns[term], se, df, critical).items()}
    status = (
        pl.when(pl.col("n") > 2)
        .then(pl.lit("ok"))
        .when(n=2)
        .then(pl.lit("no_residual_df"))
        .otherwise(pl.lit("too_few_rows"))
    )
    dropped = pl.col("rows") - pl.col("n") if "rows" in sums.columns else pl.lit(0)
    table = sums.select(
        *keys, "n", "x_mean", "y_mean", "sxx", "sxy", "syy", n_dropped=dropped, status=status, run_id=pl.lit("run")
    )
    table.hstack(pl.DataFrame(columns, nan_to_null=True)).write_parquet(out, compression="snappy")


def scan_without_grouping(path: Path) -> None:
    """Decode every value without grouping: a lower bound, not a peer."""
    scan_source(path).select(pl.selectors.numeric().sum(), pl.selectors.string().str.len_bytes().sum()).collect()


def fit_duckdb_regr(path: Path, by: Sequence[str], out: Path) -> None:
    keys = ", ".join(by)
    write_fits(
        DUCKDB.sql(
            f"SELECT {keys}, {build_regr_sql()} FROM {build_source_sql(path)} GROUP BY ALL ORDER BY {keys}"
        ).pl(),
        by,
        out,
    )


def fit_polars_cov(path: Path, by: Sequence[str], out: Path) -> None:
    fit_polars_frame(scan_source(path), by, out)


def fit_polars_frame(rows: pl.LazyFrame, by: Sequence[str], out: Path) -> None:
    write_fits(rows.drop_nulls(["x", "y"]).group_by(by).agg(**build_moment_expressions()).sort(by).collect(), by, out)


def fit_duckdb_many_y(path: Path, by: Sequence[str], out: Path, y: Sequence[str]) -> None:
    sums = {name: ", ".join(f"{column} := regr_{kind}({name}, x)" for column, kind in REGR.items()) for name in y}
    fits = ", ".join(f"struct_pack(response := '{name}', {sql})" for name, sql in sums.items())
    sql = f"SELECT g, unnest([{fits}], recursive := true) FROM {build_source_sql(path)} GROUP BY g"
    write_fits(DUCKDB.sql(f"FROM ({sql}) ORDER BY g, response").pl(), ["g", "response"], out)


def fit_polars_many_y(path: Path, by: Sequence[str], out: Path, y: Sequence[str]) -> None:
    def build_sums(name: str) -> dict[str, pl.Expr]:
        # Each response has its own missing rows.
        present = pl.when(X.is_not_null() & pl.col(name).is_not_null())
        return {
            f"{name}.{key}": value
            for key, value in build_moment_expressions(present.then(X), present.then(name)).items()
        }

    wide = (
        scan_source(path)
        .group_by(by)
        .agg(**{key: value for name in y for key, value in build_sums(name).items()})
        .collect()
    )
    parts = [
        wide.select(*by, response=pl.lit(name), **{key: f"{name}.{key}" for key in build_moment_expressions()})
        for name in y
    ]
    write_fits(pl.concat(parts).sort(*by, "response"), [*by, "response"], out)


def fit_duckdb_weighted(path: Path, by: Sequence[str], out: Path) -> None:
    """Fit from raw weighted sums, since regr_* takes no weights. This is fast, but wrong on offset data."""
    sql = f"""
        SELECT g, count(*) AS n, sum(w) AS weight, sum(w * x) / weight AS x_mean, sum(w * y) / weight AS y_mean,
            sum(w * x * x) - weight * x_mean ^ 2 AS sxx, sum(w * x * y) - weight * x_mean * y_mean AS sxy,
            sum(w * y * y) - weight * y_mean ^ 2 AS syy
        FROM {build_source_sql(path)} WHERE x IS NOT NULL AND y IS NOT NULL AND w > 0 GROUP BY g ORDER BY g"""
    write_fits(DUCKDB.sql(sql).pl(), by, out)


def fit_polars_ds_weighted(path: Path, by: Sequence[str], out: Path) -> None:
    """Fit rows scaled by √w, since the `weights` option of polars-ds fails on polars 2."""
    root = pl.col("w").sqrt()
    fit_polars_ds(path, by, out, x=[(pl.col("x") * root).alias("x"), root], target=pl.col("y") * root, add_bias=False)


def fit_polars_ds_hc3(path: Path, by: Sequence[str], out: Path) -> None:
    """Fit with one call per group, since its robust errors fail inside group_by on polars 2."""
    report = pds.lin_reg_report("x", target="y", add_bias=True, std_err="hc3").alias("report")
    groups = scan_source(path).drop_nulls().collect().partition_by(list(by))
    with ThreadPoolExecutor(CORE_COUNT) as pool:
        terms = pl.concat(pool.map(lambda group: group.select(pl.col(by).first(), report), groups)).unnest("report")
    terms.sort(by, maintain_order=True).write_parquet(out, compression="snappy")


def fit_polars_ds(path: Path, by: Sequence[str], out: Path, x: Sequence[str] = ("x",), **options: object) -> None:
    report = pds.lin_reg_report(*x, **{"target": "y", "add_bias": True, "null_policy": "skip"} | options).alias(
        "report"
    )
    terms = scan_source(path).group_by(by).agg(report).explode("report").unnest("report").sort(by, maintain_order=True)
    terms.collect().write_parquet(out, compression="snappy")


@cache
def get_process_pool() -> ProcessPoolExecutor:
    """Return a pool with one single-threaded worker per core, started so that their imports are not timed."""
    pool = ProcessPoolExecutor(CORE_COUNT, get_context("spawn"))
    with patch.dict(os.environ, OPENBLAS_NUM_THREADS="1", POLARS_MAX_THREADS="1"):
        list(pool.map(build_regr_sql, [""] * CORE_COUNT))
    return pool


def _fit_statsmodels_shard(
    path: Path, by: Sequence[str], x: Sequence[str], cov_type: str, shard: int
) -> list[tuple[object, ...]]:
    """Return a row for each term of the groups whose hash falls in `shard`."""
    source = scan_source(path).filter(pl.col(by[0]).hash() % CORE_COUNT == shard).drop_nulls().collect()
    rows = []
    for key, group in source.partition_by(list(by), as_dict=True).items():
        design = np.column_stack([group.select(x).to_numpy(), np.ones(len(group))])
        model = sm.OLS(group["y"].to_numpy(), design).fit(cov_type=cov_type, use_t=True)
        values = zip(
            [*x, "intercept"], model.params, model.bse, model.tvalues, model.pvalues, *model.conf_int().T, strict=True
        )
        rows += [(*key, *term, model.rsquared, model.ssr) for term in values]
    return rows


def fit_statsmodels_loop(
    path: Path, by: Sequence[str], out: Path, x: Sequence[str] = ("x",), cov_type: str = "nonrobust"
) -> None:
    """Fit one model per group, with the groups divided among one process per core."""
    shards = get_process_pool().map(partial(_fit_statsmodels_shard, path, by, x, cov_type), range(CORE_COUNT))
    names = [*by, "features", "beta", "std_err", "t", "p", "ci_low", "ci_high", "r2", "sse"]
    terms = pl.DataFrame([row for shard in shards for row in shard], schema=names, orient="row")
    terms.sort(by, maintain_order=True).write_parquet(out, compression="snappy")


def fit_duckdb_absorbed(path: Path, by: Sequence[str], out: Path) -> None:
    """Fit y ~ x0 + x1 | unit, clustered by unit, from each unit's centered sums. `by` may be empty."""
    sql = f"""
        WITH units AS MATERIALIZED (
            SELECT {by[0] if by else "0"} AS key, count(*) AS n,
                regr_sxx(y, x0) AS s00, regr_sxy(x1, x0) AS s01, regr_sxx(y, x1) AS s11,
                regr_sxy(y, x0) AS s0y, regr_sxy(y, x1) AS s1y
            FROM {build_source_sql(path)} GROUP BY key, unit
        ), fits AS (
            SELECT key, sum(n) AS row_count, count(*) AS clusters, sum(s00) AS a, sum(s01) AS b, sum(s11) AS c,
                a * c - b * b AS determinant,
                (c * sum(s0y) - b * sum(s1y)) / determinant AS beta0,
                (a * sum(s1y) - b * sum(s0y)) / determinant AS beta1
            FROM units GROUP BY key
        ), scores AS (
            SELECT fits.*, s0y - s00 * beta0 - s01 * beta1 AS u0, s1y - s01 * beta0 - s11 * beta1 AS u1,
                sqrt(clusters / (clusters - 1) * (row_count - 1) / (row_count - 3)) / determinant AS scale
            FROM units JOIN fits USING (key)
        )
        SELECT key, clusters - 1 AS df, unnest(['x0', 'x1']) AS term, unnest([beta0, beta1]) AS estimate,
            unnest([scale * sqrt(sum((c * u0 - b * u1) ^ 2)), scale * sqrt(sum((a * u1 - b * u0) ^ 2))]) AS se
        FROM scores GROUP BY key, clusters, beta0, beta1, scale ORDER BY key, term"""
    terms = DUCKDB.sql(sql).pl()
    estimate, se, df = (terms[name].to_numpy() for name in ("estimate", "se", "df"))
    terms.with_columns(**compute_t_tests(estimate, se, df, compute_critical_t(df))).write_parquet(out)


WINDOW_KEYS = ["g", "window_start", "window_end"]


def fit_duckdb_windows(path: Path, by: Sequence[str], out: Path) -> None:
    sql = f"""
        SELECT g, t - 251 AS window_start, t + 1 AS window_end, {build_regr_sql(over="OVER w")}
        FROM {build_source_sql(path)}
        WINDOW w AS (PARTITION BY g ORDER BY t RANGE BETWEEN INTERVAL 251 DAYS PRECEDING AND CURRENT ROW)
        ORDER BY g, t"""
    write_fits(DUCKDB.sql(sql).pl(), WINDOW_KEYS, out)


def fit_polars_raw_windows(path: Path, by: Sequence[str], out: Path) -> None:
    """Fit from rolling raw sums. This is fast, but wrong on offset data."""
    terms = {"n": X * 0 + 1, "sx": X, "sy": Y, "xx": X * X, "xy": X * Y, "yy": Y * Y}
    rolled = (
        scan_source(path)
        .drop_nulls()
        .sort("g", "t")
        .with_columns(**{name: term.rolling_sum_by("t", "252d").over("g") for name, term in terms.items()})
    )
    n, sx, sy = pl.col("n"), pl.col("sx"), pl.col("sy")
    sums = rolled.with_columns(
        window_start=pl.col("t").dt.offset_by("-251d"),
        window_end=pl.col("t").dt.offset_by("1d"),
        x_mean=sx / n,
        y_mean=sy / n,
        sxx=pl.col("xx") - sx * sx / n,
        sxy=pl.col("xy") - sx * sy / n,
        syy=pl.col("yy") - sy * sy / n,
    )
    write_fits(sums.collect(), WINDOW_KEYS, out)


HALF_LIFE = 60  # days


def _write_decayed_fits(rows: pl.DataFrame, out: Path) -> None:
    """Write fits with covariance σ²·A⁻¹BA⁻¹, from moments under the decay (A) and its square (B, suffix 2)."""
    c, age, decay = pl.col, pl.int_range(1, pl.len() + 1).over("g"), 0.5 ** (1 / HALF_LIFE)
    first, second = ((1 - rate**age) / (1 - rate) for rate in (decay, decay**2))
    rows = rows.with_columns(n=age, weight=first, second=second, gap=c.x_mean2 - c.x_mean)
    rows = rows.with_columns(c("sxx", "sxy", "syy") * c.weight, bxx=c.second * (c.sxx2 + c.gap**2))
    trace, ratio = c.second / c.weight + c.bxx / c.sxx, c.x_mean / c.sxx
    variance = (c.syy - c.sxy**2 / c.sxx) / (c.weight - trace)
    of_intercept = c.second / c.weight**2 - 2 * ratio * c.second * c.gap / c.weight + ratio**2 * c.bxx
    errors = {"slope_se": (variance * c.bxx).sqrt() / c.sxx, "intercept_se": (variance * of_intercept).sqrt()}
    bounds = {"window_start": c.t.first().over("g"), "window_end": c.t.dt.offset_by("1d")}
    write_fits(rows.with_columns(df=c.weight**2 / c.second - 2, **errors, **bounds), WINDOW_KEYS, out)


def fit_polars_half_life(path: Path, by: Sequence[str], out: Path) -> None:
    """Fit with polars' ewm functions. It has no weighted covariance, so that comes from three variances."""

    def roll_mean(column: pl.Expr, power: int = 1) -> pl.Expr:
        return column.ewm_mean(half_life=HALF_LIFE / power).over("g")

    def roll_variance(column: pl.Expr, power: int = 1) -> pl.Expr:
        return column.ewm_var(half_life=HALF_LIFE / power, bias=True).over("g")

    columns = {"x_mean": roll_mean(X), "y_mean": roll_mean(Y), "x_mean2": roll_mean(X, 2), "sxx2": roll_variance(X, 2)}
    columns |= {
        "sxx": roll_variance(X),
        "syy": roll_variance(Y),
        "sxy": (roll_variance(X + Y) - roll_variance(X) - roll_variance(Y)) / 2,
    }
    _write_decayed_fits(scan_source(path).drop_nulls().sort("g", "t").select("g", "t", **columns).collect(), out)


def fit_pandas_half_life(path: Path, by: Sequence[str], out: Path) -> None:
    """Fit with pandas' ewm functions, which release the GIL, on one thread per core."""

    def compute_moments(group: pd.DataFrame) -> np.ndarray:
        x, y, x2 = (group[name].ewm(halflife=HALF_LIFE / power) for name, power in (("x", 1), ("y", 1), ("x", 2)))
        second_moments = [*(one.var(bias=True) for one in (x, y, x2)), x.cov(group["y"], bias=True)]
        return np.array([x.mean(), y.mean(), x2.mean(), *second_moments])

    rows = scan_source(path).drop_nulls().sort("g", "t").collect()
    with ThreadPoolExecutor(CORE_COUNT) as pool:
        moments = list(pool.map(compute_moments, (group for _, group in rows.to_pandas().groupby("g"))))
    names = ("x_mean", "y_mean", "x_mean2", "sxx", "syy", "sxx2", "sxy")
    _write_decayed_fits(rows.select("g", "t", **dict(zip(names, np.hstack(moments), strict=True))), out)


def fit_polars_dynamic(path: Path, by: Sequence[str], out: Path) -> None:
    windows = (
        scan_source(path)
        .drop_nulls()
        .sort("g", "t")
        .group_by_dynamic("t", every="1mo", period="12mo", offset="-11mo", group_by="g")
    )
    # cov is many times slower than var over overlapping windows.
    sxy = ((X + Y).var() - X.var() - Y.var()) * (pl.len() - 1) / 2
    sums = windows.agg(**build_moment_expressions() | {"sxy": sxy}, latest=pl.col("t").last()).with_columns(
        window_start="t", window_end=pl.col("t").dt.offset_by("12mo")
    )
    write_fits(
        sums.filter(pl.col("latest") >= pl.col("t").dt.offset_by("11mo")).sort(WINDOW_KEYS).collect(), WINDOW_KEYS, out
    )
