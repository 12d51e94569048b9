"""Stream the rows of a scan through a ResultScorer, as frames of the input columns followed by the predictions."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import polars as pl

from groupfit.expressions.durations import SECONDS_PER_UNIT
from groupfit.linalg.arrays import Array
from groupfit.prediction.row_chunks import RowChunk, has_option, has_x, map_row_chunks
from groupfit.prediction.scoring import STATUSES, ResultScorer, get_row_weights, get_variable_values
from groupfit.prediction.summary import PredictionSummary
from groupfit.results.schema import INVERSE_PREDICTION_COLUMNS, PREDICTION_COLUMNS, ResultSchema
from groupfit.scan.relation import Scan
from groupfit.sources.columns import ColumnUse
from groupfit.sources.requirements import Header


def iter_output_frames(scorer: ResultScorer, scan: Scan, summary: PredictionSummary) -> Iterator[pl.DataFrame]:
    """Yield the output of `predict` as frames in the order of the rows. There is at least one, even if it is empty."""
    for frame, status in map_row_chunks(scorer, scan, partial(_score_chunk, scorer, scan)):
        summary.count_statuses(status)
        yield frame


def _score_chunk(scorer: ResultScorer, scan: Scan, chunk: RowChunk) -> tuple[pl.DataFrame, Array]:
    """Return one output row for each row and response, and its status."""
    inputs, rows, fits = chunk
    xs, scores = [get_variable_values(rows, x) for x in scan.binding.xs], []
    for fit, variable in zip(fits, scan.columns.ys, strict=True):
        y = get_variable_values(rows, variable) if has_option(scan, "y") else None
        scores.append(scorer.predict_rows(rows, fit, xs, y, has_option(scan, "weights")) if has_x(scan) else {})
        if y and "x" in scan.parsed_model.optional_options:
            scores[-1] |= scorer.predict_inverse(rows, fit, y, None)
            if scorer.schema.model.weights and scorer.schema.model.response_family.link.is_identity:
                weight = _evaluate_weights(scores[-1]["x_estimate"], scan, inputs, rows)
                scores[-1] |= scorer.predict_inverse(rows, fit, y, weight)
    columns = []
    if len(scores) > 1:
        responses = pl.Series("response", scorer.schema.model.responses)
        columns.append(responses.gather(np.tile(np.arange(len(scores)), len(rows))))
        inputs = inputs[np.arange(len(rows)).repeat(len(scores))]
    for name in (name for name in (*PREDICTION_COLUMNS, *INVERSE_PREDICTION_COLUMNS) if name in scores[0]):
        values = np.stack([score[name] for score in scores], axis=1).ravel() if len(scores) > 1 else scores[0][name]
        if name == "fit_status":
            columns.append(pl.Series(name, STATUSES, pl.Enum(STATUSES)).gather(values))
        elif name == "extrapolated":
            columns.append(pl.Series(name, values, nan_to_null=True) > 0)
        elif name in INVERSE_PREDICTION_COLUMNS and scorer.schema.x_types[0] == "time":
            columns.append(_convert_to_timestamps(values, scorer.schema).alias(name))
        elif (is_finite := np.isfinite(values)).all():
            columns.append(pl.Series(name, values))
        else:
            columns.append(pl.Series(name, np.where(is_finite, values, np.nan), nan_to_null=True))
    frame = pl.DataFrame([*_iter_input_columns(scan, inputs, {column.name for column in columns}), *columns])
    return frame, np.concatenate([score["fit_status"] for score in scores])


def _convert_to_timestamps(values: Array, schema: ResultSchema) -> pl.Series:
    """Convert times in --time-unit since 1970 to timestamps, which are null outside the years 1 to 9999."""
    ticks = np.round(values * SECONDS_PER_UNIT[schema.model.time_unit] * 1e6)
    ticks = np.where((ticks >= -62_135_596_800e6) & (ticks < 253_402_300_800e6), ticks, np.nan)
    time_zone = None if schema.time_zone == "UTC" else schema.time_zone
    return pl.Series(ticks, nan_to_null=True).cast(pl.Int64).cast(pl.Datetime("us", time_zone))


def _evaluate_weights(x_estimates: Array, scan: Scan, inputs: pl.DataFrame, rows: pl.DataFrame) -> Array | None:
    """Return each row's weight for --inverse, if any. One that depends on x, like 1/x², is taken at `x_estimates`."""
    parsed_model = scan.parsed_model
    x_term = parsed_model.numeric_x[0]
    x_columns = {use.column.lower() for use in parsed_model.get_possible_uses(x_term)}
    weight_uses = [
        use for term in parsed_model.get_option_terms("weights") for use in parsed_model.get_possible_uses(term)
    ]
    if not (estimated_uses := [use for use in weight_uses if use.column.lower() in x_columns]):
        return get_row_weights(rows) if has_option(scan, "weights") else None
    if (
        not parsed_model.is_column(x_term)
        or scan.binding.x_is_time[0]
        or not all(use in scan.schema or use in estimated_uses for use in weight_uses)
    ):
        return np.full(len(rows), np.nan)  # the estimate of x doesn't determine the weight
    inputs = inputs.with_columns(pl.Series(use.name, x_estimates) for use in estimated_uses)
    unified_schema = scan.unified_schema._replace(types=scan.schema | dict.fromkeys(estimated_uses, pl.Float64()))
    return get_row_weights(Scan(scan.engine, parsed_model, [], unified_schema).evaluate_terms(inputs))


def _iter_input_columns(scan: Scan, inputs: pl.DataFrame, reserved_names: set[str]) -> Iterator[pl.Series]:
    """Yield the columns of the source, renamed where they clash. Text that the model parsed keeps its parsed type."""
    carried_uses = [use for use in scan.schema if use.role == "carried"]
    header = Header([use.column for use in carried_uses])
    parsed_uses = {use for group in scan.file_groups for use in [*group.format_names, *group.constants]}
    model_uses: dict[int, ColumnUse] = {}
    for role in ("value", "operand", "number", "x", "time", "key"):  # a later role takes precedence
        model_uses |= {
            index: use for use in parsed_uses if use.role == role for index in header.find_indexes(use.column)[:1]
        }
    for index, use in enumerate(carried_uses):
        name = use.column
        while name.lower() in reserved_names:
            name += "_input"
        yield inputs[(model_uses.get(index, use) if use in parsed_uses else use).name].alias(name)
