"""The data of fit charts: each fit's line or curve, its confidence band, and a sample of its rows."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import pyarrow.parquet as pq

from groupfit.aggregation.sufficient_stats import make_key_names, mark_run_starts
from groupfit.estimation.predictor import EvaluatedPoints
from groupfit.expressions.durations import SECONDS_PER_UNIT
from groupfit.linalg.arrays import Array, broadcast_zeros
from groupfit.prediction.intervals import BlockScorer
from groupfit.prediction.scoring import ResultScorer, make_zeros
from groupfit.reporting import points
from groupfit.reporting.axes import ChartAxes
from groupfit.reporting.selection import build_response_index_sql
from groupfit.results.result_set import ResultSet
from groupfit.results.schema import ResultSchema
from groupfit.runtime.engine import Engine
from groupfit.runtime.sql import build_key_match_sql, build_read_parquet_sql, render_sql

UNIFORM_HALF_RANGE = 3**0.5  # half the range of a uniform distribution, in standard deviations
STATS_MEMORY_FRACTION = 1 / 64  # of the limit; a scorer needs many times the size of its statistics
MAX_EPOCH_MILLISECONDS = 2.5e14  # just before the end of the year 9999


class ChartData(NamedTuple):
    """The data for the charts of some fits.

    `lines` has one row per fit: the linear predictor η at both ends of the x range, and the half-width (margin) of η's
    confidence interval at both ends and at the midpoint. η is linear in x and the squared margin is quadratic, so these
    values determine the curve and its band.
    """

    axes: dict[str, Any]
    response_indices: Array  # by fit, into the model's responses
    lines: pl.DataFrame
    points: pl.DataFrame
    note: str  # describes the sample, or why it is empty


@np.errstate(all="ignore")
def build_chart_data(result_set: ResultSet, engine: Engine, positions: Array, include_points: bool) -> ChartData:
    """Return the chart data of the fits at the sorted row `positions` of the view `fits`."""
    schema, axes = result_set.schema, ChartAxes(result_set.schema.model)
    fits = engine.collect_query(_build_fits_sql(schema))
    plan = points.SamplingPlan.from_row_counts(schema, fits["row_count"].to_numpy()[positions])
    line_batches, point_batches, error, offset = [], [], "", 0
    for subset, subset_fits, fit_indices in _split_by_group(result_set, engine, fits, positions):
        scorer, selected_fits = ResultScorer(subset, engine, fit_indices), subset_fits[fit_indices]
        sample = points.make_empty_sample(len(fit_indices))
        if include_points and not error:
            row_counts = selected_fits["row_count"].to_numpy()
            sample = points.sample_points(result_set, engine, scorer, fit_indices, row_counts, plan)
            error = sample.error
        line_batches.append(_compute_lines(axes, scorer, fit_indices, selected_fits, sample))
        point_batches.append(sample.points.with_columns(pl.col("fit") + offset))
        offset += len(fit_indices)
        del scorer  # free it before the next one is loaded
    lines = {name: np.concatenate([batch[name] for batch in line_batches]) for name in line_batches[0]}
    sampled_points = pl.concat(point_batches).clear() if error else pl.concat(point_batches)
    note = (error or plan.describe_sample(len(sampled_points))) if include_points else "This page holds no raw rows."

    milliseconds_per_unit = SECONDS_PER_UNIT[schema.model.time_unit] * 1000
    is_time_axis = axes.is_against_x and schema.x_types[0] == "time" and not schema.model.absorb
    if is_time_axis:  # fall back to numbers if x is outside the range or resolution of a JavaScript Date
        max_time = np.nanmax([0, *np.abs(lines["x_high"])]) * milliseconds_per_unit
        time_range = np.nanmax([0, *(lines["x_high"] - lines["x_low"])]) * milliseconds_per_unit
        is_time_axis = bool(max_time < MAX_EPOCH_MILLISECONDS and time_range > 1000)
    if is_time_axis:
        lines |= {name: lines[name] * milliseconds_per_unit for name in ("x_low", "x_high")}
        sampled_points = sampled_points.with_columns(pl.col("x") * milliseconds_per_unit)
    axis_options = {
        "x": axes.x_title,
        "y": list(map(axes.get_y_title, schema.model.responses)),
        "x_is_time": is_time_axis,
        "inverse_link": schema.model.response_family.link.vega_mean,
        "is_binary": schema.model.response_family.is_binary,
    }
    return ChartData(
        axis_options,
        fits["response"].to_numpy()[positions],
        _replace_non_finite(pl.DataFrame(lines)),
        _replace_non_finite(sampled_points),
        note,
    )


def _build_fits_sql(schema: ResultSchema) -> str:
    """Return SQL for each fit's group keys, response index, row count, and the stored columns that charts need."""
    model = schema.model
    keys = make_key_names(len(schema.group_keys))
    columns = [t"#{position} AS {name:identifier}" for position, name in enumerate(keys, 1)]
    row_count = t"n + holdout_n + holdout_unscored" if model.holdout else t"n"
    columns += [t"{build_response_index_sql(schema, 'response'):sql} AS response", t"{row_count} AS row_count"]
    if model.needs_row_pass:
        columns.append(t"status")
    if model.has_one_slope and model.absorb:
        columns += [t"slope", t"slope_ci_high - slope AS slope_margin"]
    return render_sql(t"SELECT {columns} FROM fits")


def _split_by_group(
    result_set: ResultSet, engine: Engine, fits: pl.DataFrame, positions: Array
) -> Iterator[tuple[ResultSet, pl.DataFrame, Array]]:
    """Yield the groups of the fits at `positions`, in batches whose statistics stay within a share of the memory limit.

    A batch is a result set of whole groups, their rows of `fits`, and the indices of the selected fits in those rows.
    """
    keys = make_key_names(len(result_set.schema.group_keys))
    is_group_start = mark_run_starts(fits, keys)
    group = np.cumsum(is_group_start) - 1
    needed_groups = np.unique(group[positions])
    group_keys = fits.select(*keys, group_index=group).filter(is_group_start)
    path = result_set.get_table_path("stats", engine.scratch_directory)
    stats = t"{build_read_parquet_sql(path):sql} AS stats({keys:identifier})"
    key_match = build_key_match_sql([(t"stats.{key:identifier}", t"needed.{key:identifier}") for key in keys])

    batches = [needed_groups]
    max_rows = engine.memory_bytes * STATS_MEMORY_FRACTION / (8 * len(result_set.schema.stats_columns))
    if len(needed_groups) > 1 and pq.read_metadata(path).num_rows > max_rows:
        sql = t"SELECT count(*) FROM {stats} JOIN needed ON {key_match:sql} GROUP BY needed.group_index"
        sql += t" ORDER BY needed.group_index"
        row_counts = engine.collect_query(render_sql(sql), {"needed": group_keys[needed_groups]}).to_series().to_numpy()
        batches = np.split(needed_groups, np.flatnonzero(np.diff((row_counts.cumsum() - row_counts) // max_rows)) + 1)
    if len(batches[0]) == len(group_keys):
        yield result_set, fits, positions
        return
    for groups in batches:
        is_in_batch = np.isin(group, groups, kind="table")
        batch_fits = fits.filter(is_in_batch)
        sql = t"FROM {stats} SEMI JOIN needed ON {key_match:sql}"
        batch_stats = engine.collect_query(render_sql(sql), {"needed": group_keys[groups]})
        subset = replace(
            result_set, run=None, spools={"stats": [batch_stats.to_arrow()], "fits": [batch_fits.to_arrow()]}
        )
        yield subset, batch_fits, np.cumsum(is_in_batch)[positions[is_in_batch[positions]]] - 1


def _compute_lines(
    axes: ChartAxes, scorer: ResultScorer, fit_indices: Array, fits: pl.DataFrame, sample: points.PointSample
) -> dict[str, Array]:
    """Return the columns of `ChartData.lines`. Without sampled rows, the x range is mean ± √3 standard deviations."""
    model, low, high = axes.model, sample.min_x, sample.max_x
    if axes.is_against_x:
        half_range = UNIFORM_HALF_RANGE * scorer.gather_statistic(
            lambda batch: batch.predictor.x_standard_deviation, fit_indices
        )
        mean = 0 if model.absorb else scorer.gather_statistic(lambda batch: batch.statistics["x_mean"], fit_indices)
        low, high = np.where(low <= high, low, mean - half_range), np.where(low <= high, high, mean + half_range)

    def evaluate_line(x: Array) -> tuple[Array, Array]:
        """Return η and its margin at `x`. Net of effects, the line has no intercept and only its slope is uncertain."""
        if not axes.is_against_x:
            return x, np.full(len(x), np.nan)
        if model.absorb:
            return fits["slope"].to_numpy() * x, fits["slope_margin"].to_numpy() * np.abs(x)
        scores = scorer.score_rows(
            fits, fit_indices, [(x, broadcast_zeros(len(x)))], make_zeros(len(x)), _compute_eta_and_margin
        )
        return scores["eta"], scores["margin"]

    (eta_low, margin_low), (_, margin_middle), (eta_high, margin_high) = map(
        evaluate_line, (low, (low + high) / 2, high)
    )
    endpoints = {"x_low": low, "x_high": high, "eta_low": eta_low, "eta_high": eta_high}
    return endpoints | {"margin_low": margin_low, "margin_middle": margin_middle, "margin_high": margin_high}


def _compute_eta_and_margin(
    block_scorer: BlockScorer, evaluated: EvaluatedPoints, _: Array | slice
) -> dict[str, Array]:
    """Return the linear predictor at the evaluated points, and the half-width of its confidence interval."""
    loadings = block_scorer.batch.predictor.compute_loadings(evaluated)
    return {
        "eta": evaluated.linear_predictor,
        "margin": block_scorer.compute_mean_margin(loadings, evaluated.points.fit),
    }


def _replace_non_finite(frame: pl.DataFrame) -> pl.DataFrame:
    """Replace NaN and infinity, which JSON lacks, with null."""
    return frame.with_columns(pl.when(pl.col(pl.Float64).is_finite()).then(pl.col(pl.Float64)))
