"""Work that is more than one fit of one file: a job, a join and predictions. speed.py runs these."""

import os
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

import groupfit
import lower_bounds
import peers
from agreement import assert_agrees
from datasets import get_dataset_path
from lower_bounds import LOWER_BOUND, with_stage_profile
from timing import remove_output, time_competitors

JOB, JOIN, PREDICT = "A job of six fits on one CSV file", "A join to 2,500 days", "`predict`"


def measure_job_file(directory: Path) -> dict[str, float]:
    """Time a job of six fits on one CSV file. The peers also parse the file once."""
    path, fits = get_dataset_path("job.csv"), {f"{y}_{by}": (y, by) for y in ("y0", "y1") for by in "ghk"}
    tables = "".join(f'[fits.{name}]\ny = "{y}"\nby = "{by}"\n' for name, (y, by) in fits.items())
    (directory / "job.toml").write_text(f"out = 'groupfit'\n[defaults]\nsource = '{path}'\nx = 'x'\n{tables}")

    def run_polars() -> None:
        rows = pl.read_csv(path).lazy()
        for name, (y, by) in fits.items():
            peers.fit_polars_frame(rows.select(by, "x", y=y), [by], directory / f"polars_{name}")

    def run_duckdb() -> None:
        peers.DUCKDB.execute(f"CREATE OR REPLACE TABLE rows AS FROM '{path}'")
        for name, (y, by) in fits.items():
            relation = f"(SELECT {by}, x, {y} AS y FROM rows)"
            sql = f"SELECT {by}, {peers.build_regr_sql()} FROM {relation} GROUP BY ALL ORDER BY {by}"
            peers.write_fits(peers.DUCKDB.sql(sql).pl(), [by], directory / f"DuckDB_{name}")

    def run_lower_bound() -> None:
        rows = pl.read_csv(path).to_arrow()
        for y, by in fits.values():
            lower_bounds.compute_plain_sums(rows, [by], y=[y])

    groupfit_result = with_stage_profile(JOB, partial(groupfit.run, directory / "job.toml"))
    times = time_competitors(
        {"groupfit": groupfit_result, "polars": run_polars, "DuckDB": run_duckdb, LOWER_BOUND: run_lower_bound},
        directory,
    )
    peers.DUCKDB.execute("DROP TABLE rows")
    for name in fits:
        for peer in ("polars", "DuckDB"):
            assert_agrees(groupfit.load(directory / "groupfit" / name), pl.read_parquet(directory / f"{peer}_{name}"))
    return times


def measure_join(directory: Path) -> dict[str, float]:
    returns, factors = get_dataset_path("returns.parquet"), get_dataset_path("factors.parquet")

    def run_polars() -> None:
        rows = pl.scan_parquet(returns).join(pl.scan_parquet(factors), "day", "left")
        peers.fit_polars_frame(rows, ["g"], directory / "polars")

    def run_duckdb() -> None:
        relation = f"'{returns}' LEFT JOIN '{factors}' USING (day)"
        sql = f"SELECT g, {peers.build_regr_sql()} FROM {relation} GROUP BY g ORDER BY g"
        peers.write_fits(peers.DUCKDB.sql(sql).pl(), ["g"], directory / "DuckDB")

    def run_groupfit() -> None:
        groupfit.fit(returns, x="x", y="y", by="g", join=[factors], on="day", out=directory / "groupfit")

    bare = partial(lower_bounds.compute_plain_sums, f"'{returns}' LEFT JOIN '{factors}' USING (day)", ["g"])
    times = time_competitors(
        {
            "groupfit": with_stage_profile(JOIN, run_groupfit),
            "polars": run_polars,
            "DuckDB": run_duckdb,
            LOWER_BOUND: bare,
        },
        directory,
    )
    for peer in ("polars", "DuckDB"):
        assert_agrees(groupfit.load(directory / "groupfit"), pl.read_parquet(directory / peer))
    return times


def measure_predict(directory: Path) -> dict[str, float]:
    """Time `predict` beside polars, which joins the rows to their fits, writes the same columns and syncs them."""
    path = get_dataset_path("weights.parquet")
    result = groupfit.fit(path, x="x", y="y", by="g", out=directory / "model")

    def run_polars() -> None:
        fits = pl.read_parquet(
            directory / "model/fits.parquet",
            columns=["g", "n", "status", "intercept", "slope", "sigma", "x_mean", "sxx", "df_resid"],
        )
        fits = fits.with_columns(reach=peers.compute_critical_t(fits["df_resid"].to_numpy()) * fits["sigma"])
        c = pl.col
        fitted, h = c.intercept + c.slope * c.x, 1 / c.n + (c.x - c.x_mean) ** 2 / c.sxx
        mean, single, standard = c.reach * h.sqrt(), c.reach * (1 + h).sqrt(), (c.y - fitted) / c.sigma / (1 - h).sqrt()
        added = {"predicted": fitted, "mean_low": fitted - mean, "mean_high": fitted + mean}
        added |= {
            "prediction_low": fitted - single,
            "prediction_high": fitted + single,
            "leverage": h,
            "fit_status": c.status,
        }
        added |= {"residual": c.y - fitted, "std_residual": standard, "cooks_distance": standard**2 * h / (1 - h) / 2}
        added["extrapolated"] = h > 5 * 2 / c.n
        rows = pl.scan_parquet(path).join(fits.lazy(), "g", "left", maintain_order="left")
        rows.select("g", "x", "y", "w", **added).sink_parquet(directory / "polars", compression="uncompressed")
        with (directory / "polars").open("rb") as written:
            os.fsync(written.fileno())

    scored = partial(groupfit.predict, result, path, out=directory / "groupfit")
    remove_output(directory / "groupfit")
    scored()
    bare = partial(lower_bounds.write_with_fsync, (directory / "groupfit").read_bytes(), directory / LOWER_BOUND)
    times = time_competitors(
        {"groupfit": with_stage_profile(PREDICT, scored), "polars": run_polars, LOWER_BOUND: bare}, directory
    )
    groupfit_result, peer_result = (
        pl.read_parquet(directory / name, n_rows=100_000).drop("fit_status") for name in ("groupfit", "polars")
    )
    np.testing.assert_allclose(groupfit_result, peer_result, rtol=1e-6, atol=1e-9)
    return times


TASKS = {JOB: measure_job_file, JOIN: measure_join, PREDICT: measure_predict}
