"""The output of `predict --sum-by`. The rows are read once, and partial sums spill to disk like any aggregation."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np
import polars as pl

from groupfit.config.model import Model
from groupfit.expressions.parsed_model import OptionTerm
from groupfit.linalg.arrays import Array
from groupfit.prediction import total_intervals
from groupfit.prediction.row_chunks import has_option, map_row_chunks
from groupfit.prediction.scoring import ResultScorer
from groupfit.prediction.summary import PredictionSummary
from groupfit.prediction.total_intervals import VARIANCE_COLUMNS
from groupfit.prediction.total_sums import FIT_SUMS, TotalKeys, list_cluster_terms, sum_chunk
from groupfit.results.arrays import to_numeric_array
from groupfit.results.schema import TOTAL_COLUMNS, rename_reserved_key
from groupfit.runtime.engine import Engine
from groupfit.runtime.frames import FrameStream
from groupfit.runtime.sql import render_sql, render_sql_file
from groupfit.runtime.streams import Spool, map_in_threads
from groupfit.scan.relation import Scan

LINEAR_COLUMNS = ("n", "n_unpredicted", "size", "predicted", "observed", "unclustered", "at_bound")


class _SpooledTable:
    """Frames in bounded memory, as one table. A column that a frame lacks is 0 there."""

    def __init__(self, engine: Engine) -> None:
        self._frames: Spool[pl.DataFrame] = Spool(engine.spool_budget_bytes)
        self.schema: dict[str, pl.DataType] = {}

    def append_frame(self, frame: pl.DataFrame) -> None:
        self.schema |= frame.schema
        if len(frame):
            self._frames.append(frame, int(frame.estimated_size()))

    def open_stream(self) -> FrameStream:
        def pad_frame(frame: pl.DataFrame) -> pl.DataFrame:
            zeros = {name: np.zeros(len(frame)) for name in self.schema.keys() - frame.columns}
            return pl.DataFrame({name: zeros[name] if name in zeros else frame[name] for name in self.schema})

        return FrameStream(self.schema, map(pad_frame, self._frames))


def list_extra_keys(model: Model, sum_by: Sequence[str]) -> tuple[OptionTerm, ...]:
    """Return the terms that totals need besides the model's: those of --sum-by that aren't keys, and the clusters."""
    terms = [OptionTerm("sum-by", text, "key") for text in sum_by if text not in model.keys]
    terms += [OptionTerm("cluster-by", text, "key") for texts in list_cluster_terms(model) for text in texts]
    return tuple(dict.fromkeys(terms))


def iter_total_frames(
    scorer: ResultScorer, scan: Scan, sum_by: Sequence[str], summary: PredictionSummary
) -> Iterator[pl.DataFrame]:
    """Yield one row for each distinct value of `sum_by` and each response, sorted. There is at least one frame.

    1. Sum the rows by total and fit, and by level and cluster within those.
    2. Compute the variances of each fit's part of each total.
    3. Add the parts as independent, and compute the intervals.
    """
    model, engine, columns = scorer.schema.model, scan.engine, scan.binding.extra_keys
    key_columns = dict(zip(model.keys, scan.columns.keys, strict=False))
    keys = TotalKeys(
        [key_columns.get(text) or columns[OptionTerm("sum-by", text, "key")] for text in sum_by],
        [[columns[OptionTerm("cluster-by", text, "key")] for text in texts] for texts in list_cluster_terms(model)],
    )
    # 1.
    tables: dict[str, _SpooledTable] = defaultdict(partial(_SpooledTable, engine))
    for sums, status in map_row_chunks(scorer, scan, partial(sum_chunk, scorer, scan, keys)):
        summary.count_statuses(status)
        for name, frame in sums:
            tables[name].append_frame(frame)
    # 2.
    parts, key_names = _SpooledTable(engine), [*keys.total, "response"]
    fit_sums = _merge_sums(tables, [*key_names, "fit"], scan)
    for frame in map_in_threads(partial(_compute_parts, scorer, key_names), fit_sums, engine.thread_count):
        parts.append_frame(frame)
    # 3.
    reserved_names = (*TOTAL_COLUMNS, "response") if len(model.y) > 1 else TOTAL_COLUMNS
    sql = render_sql_file("prediction_totals", keys=key_names)
    for totals in engine.stream_query(sql, {"parts": parts.open_stream()}, setup_sql=scan.time_zone_sql):
        key_values = [
            totals[column].alias(rename_reserved_key(text, reserved_names))
            for text, column in zip(sum_by, keys.total, strict=True)
        ]
        if len(model.y) > 1:
            key_values.append(pl.Series("response", model.responses).gather(totals["response"]))
        values = _compute_totals(model, totals, has_option(scan, "y"), summary)
        yield pl.DataFrame(
            key_values + [pl.Series(name, to_numeric_array(values[name], name[0] == "n")) for name in values]
        )


def _merge_sums(tables: dict[str, _SpooledTable], key_names: list[str], scan: Scan) -> Iterable[pl.DataFrame]:
    """Return one row per total and fit: its linear sums, and for each other table its squares and its count."""
    selects = [t"FROM {FIT_SUMS:identifier}"]
    for name in tables.keys() - {FIT_SUMS}:
        units = t"SELECT * EXCLUDE value, sum(value) AS total FROM {name:identifier} GROUP BY ALL"
        squares, count = f"{name}_squares", f"{name}_count"
        values = t"total * total AS {squares:identifier}, 1e0 AS {count:identifier}"
        selects.append(t"SELECT {key_names:identifier}, {values} FROM ({units})")
    union = " UNION ALL BY NAME ".join(map(render_sql, selects))
    sums = t"coalesce(sum(COLUMNS(* EXCLUDE ({key_names:identifier}))), 0)"
    sql = render_sql(
        t"SELECT {key_names:identifier}, {sums} AS '\\0' FROM ({union:sql}) GROUP BY {key_names:identifier}"
    )
    streams = {name: table.open_stream() for name, table in tables.items()}
    batch_size = scan.engine.choose_batch_size(len(tables[FIT_SUMS].schema))
    return scan.engine.stream_query(sql, streams, batch_size, scan.time_zone_sql)


def _compute_parts(scorer: ResultScorer, key_names: list[str], sums: pl.DataFrame) -> pl.DataFrame:
    """Return the linear sums and the variances of each row of `sums`."""
    fit = sums["fit"].to_numpy()
    columns = {name: sums[name].to_numpy() for name in sums.columns if name not in key_names}
    variances = np.zeros((len(VARIANCE_COLUMNS), len(sums)))
    for block, rows, fit_index in scorer.iter_estimated_chunks(fit, np.empty(len(fit), int)):
        block_sums = defaultdict(partial(np.zeros, len(fit_index)), {name: columns[name][rows] for name in columns})
        variances[:, rows] = total_intervals.compute_variances(block, fit_index, block_sums)
    values = {name: columns.get(name, np.zeros(len(sums))) for name in LINEAR_COLUMNS}
    values |= dict(zip(VARIANCE_COLUMNS, variances, strict=True))
    values["series"] = np.where(fit >= 0, scorer.index.series_index[fit], -1)
    return sums.select(key_names).hstack(pl.DataFrame(values))


def _compute_totals(
    model: Model, totals: pl.DataFrame, has_observed: bool, summary: PredictionSummary
) -> dict[str, Array]:
    """Return TOTAL_COLUMNS, and record in `summary` why any are undefined."""
    sums = {name: totals[name].to_numpy() for name in totals.columns[totals.get_column_index("response") + 1 :]}
    has_rows, shares_rows = sums["size"] > 0, sums["fit_count"] > sums["series_count"]
    total = np.where(has_rows, sums["predicted"], np.nan)
    # The windows of a series overlap, so their estimates of the mean and of σ are not independent.
    mean_variance = np.where(shares_rows | model.needs_row_pass, np.nan, sums["mean_variance"])
    uncertainty = np.where(shares_rows, sums["dependent_uncertainty"], sums["prediction_uncertainty"])
    mean_margin = total_intervals.compute_margin(mean_variance, sums["mean_uncertainty"], model.confidence)
    margin = total_intervals.compute_margin(sums["prediction_variance"], uncertainty, model.confidence)
    values = [
        *(sums["n"], sums["n_unpredicted"], total),
        *total_intervals.compute_mean_interval(model, total, sums["size"], mean_margin),
        *total_intervals.compute_prediction_interval(model, total, sums["size"], margin),
        *([np.where(has_rows, sums["observed"], np.nan)] if has_observed else []),
    ]
    lacks_error = ~np.isfinite(sums["mean_variance"])
    summary.count_totals(
        len(totals),
        several_groups=sums["series_count"] > 1,
        several_windows=shares_rows,
        several_effects=has_rows & (len(model.effects) > 1),
        row_pass=has_rows & model.needs_row_pass,
        no_error=lacks_error & (len(model.effects) <= 1),
        no_cluster=sums["unclustered"] > 0,
        no_variance=~np.isfinite(margin) & ~lacks_error & (sums["unclustered"] == 0),
        at_bound=sums["at_bound"] > 0,
        no_y=~np.isfinite(sums["observed"]) & has_observed,
    )
    return dict(zip(TOTAL_COLUMNS, values, strict=False))
