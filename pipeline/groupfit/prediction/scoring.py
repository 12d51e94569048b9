"""Score rows with the fits of one result."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from groupfit.aggregation.rows import Variable
from groupfit.aggregation.sufficient_stats import make_key_names
from groupfit.config.aggregation_plan import OFFSET_KEY
from groupfit.config.model import Model
from groupfit.estimation.design_matrix.layout import DesignPoints
from groupfit.estimation.fitted import FitBatch
from groupfit.estimation.predictor import EvaluatedPoints
from groupfit.estimation.status import LAST_WITH_ESTIMATES, Status
from groupfit.linalg.arrays import Array, broadcast_zeros
from groupfit.linalg.double_double import scale_double_double
from groupfit.prediction.fit_index import FitIndex
from groupfit.prediction.fit_loader import BlockRows, FitLoader
from groupfit.prediction.intervals import BlockScorer
from groupfit.prediction.matching import match_keys
from groupfit.results.result_set import ResultSet
from groupfit.runtime.engine import Engine
from groupfit.runtime.progress import progress
from groupfit.runtime.sql import build_read_parquet_sql, render_sql

ROW_STATUS_DESCRIPTIONS = {
    "unknown_group": "The result has no fit for the row's keys, or no window that ends before its time.",
    "unknown_level": "A level is missing, or the group's fit has not seen it.",
    "not_estimable": "The fit doesn't determine the row's value: its x are collinear, or no x gives this y.",
    "missing_x": "An x, the offset or the count is missing or undefined.",
    "missing_y": "y or the offset is missing or undefined.",
}
STATUSES = [*(status.name for status in Status), *ROW_STATUS_DESCRIPTIONS]
UNKNOWN_GROUP, UNKNOWN_LEVEL, NOT_ESTIMABLE, MISSING_X, MISSING_Y = range(len(Status), len(STATUSES))
MAX_GATHERED_ENTRIES = 1 << 23  # of the fits' matrices, for one chunk of rows
VECTORS_PER_ROW = 8  # the working arrays of a fit's width that evaluating and summing a row takes

type SplitArray = tuple[Array, Array]  # the high and low parts of double-double values
# Takes a block's scorer, its evaluated points and their row indexes, and returns output columns by name.
type ScoreFunction = Callable[[BlockScorer, EvaluatedPoints, Array | slice], dict[str, Array]]


class EvaluatedChunk(NamedTuple):
    """Some rows whose fits have estimates and are in one block."""

    scorer: BlockScorer
    evaluated: EvaluatedPoints
    indexes: Array | slice
    is_valid: Array  # the fit determines the row's linear predictor
    bound: Array | None  # the mean where the linear predictor is infinite, and else NaN; None if all rows are valid


def make_scoring_model(model: Model, keeps_counts: bool = False) -> Model:
    """Return `model` without the options that don't affect a prediction. The other terms keep their order and names."""
    return replace(
        model,
        x=(*model.endogenous, *model.x),
        endogenous=(),
        instrument=(),
        time=model.time if model.is_rolling or model.has_shifts else None,
        counts=None if model.response_family.link.is_identity and not keeps_counts else model.counts,
        se="classical",
        cluster_by=(),
        lags=None,
        test=(),
        holdout=None,
        backtest=False,
    )


@np.errstate(all="ignore")
def get_variable_values(rows: pl.DataFrame, variable: Variable) -> SplitArray:
    """Return the values of `variable` in `rows`, multiplied by its unit."""
    high = rows[variable.high].to_numpy()
    if variable.low is None and variable.unit == 1:
        return high, broadcast_zeros(len(high))
    return scale_double_double(high, rows[variable.low].to_numpy() if variable.low else np.zeros(()), variable.unit)


def get_row_weights(rows: pl.DataFrame) -> Array:
    """Return the weight of each row, or NaN where it is not positive and finite."""
    if "w" not in rows.columns:
        return np.ones(len(rows))
    weight = rows["w"].to_numpy()
    return np.where((weight > 0) & (weight < np.inf), weight, np.nan)


def get_row_counts(rows: pl.DataFrame) -> Array:
    """Return the number of observations in each row, or NaN where its --counts is missing."""
    return rows["copies"].cast(pl.Float64).to_numpy() if "copies" in rows.columns else np.ones(len(rows))


def get_row_offsets(rows: pl.DataFrame) -> Array:
    """Return the offset of each row, which is 0 in a model without one."""
    return rows[OFFSET_KEY].to_numpy() if OFFSET_KEY in rows.columns else broadcast_zeros(len(rows))


def make_zeros(row_count: int) -> SplitArray:
    return broadcast_zeros(row_count), broadcast_zeros(row_count)


def mark_missing_predictions(status: Array, predicted: Array) -> Array:
    """Return `status` with the reason for each row whose fit has estimates but whose `predicted` is not finite."""
    if (is_finite := np.isfinite(predicted)).all():
        return status
    reason = np.where(np.isnan(predicted), MISSING_X, Status.out_of_range)
    return np.where(is_finite | (status > LAST_WITH_ESTIMATES), status, reason)


class ResultScorer:
    """Scores rows with any fit of a result. A fit's index is its row number in the table `fits`."""

    def __init__(self, result_set: ResultSet, engine: Engine, selected: Array | None = None) -> None:
        """Load the result. `selected` has the sorted indexes of the only fits to be used; the default is all."""
        progress.begin_stage("Loading the fits")
        self.schema = schema = result_set.schema
        self.loader = loader = FitLoader(result_set, engine, selected)
        self._stored_status: Array | None = None
        if schema.model.needs_row_pass:
            fits_table = build_read_parquet_sql(result_set.get_table_path("fits", engine.scratch_directory))
            statuses = engine.collect_query(render_sql(t"SELECT status FROM {fits_table:sql}"))["status"]
            self._stored_status = statuses.cast(pl.Enum(STATUSES)).to_physical().to_numpy()
        window_ends = loader.windows.end if loader.windows else None
        self.index = FitIndex(loader.keys, make_key_names(len(schema.group_keys)), len(schema.model.y), window_ends)

    @property
    def text_levels(self) -> list[str]:
        """The terms whose levels are text."""
        types = self.loader.key_types
        return [term for term, key in self.schema.model.level_keys.items() if types[key.name] == pl.String]

    def gather_statistic(self, get_statistic: Callable[[FitBatch], Array], fits: Array) -> Array:
        """Return the value of `get_statistic` for each of `fits`."""
        values = np.empty(len(fits))
        for block in self.loader.load_blocks(fits):
            values[block.rows] = get_statistic(block.scorer.batch)[block.fit_index]
        return values

    def predict_rows(
        self, rows: pl.DataFrame, fit: Array, xs: list[SplitArray], y: SplitArray | None, has_weights: bool
    ) -> dict[str, Array]:
        """Return the columns of `predict`, given each row's `fit`, each numeric x, and y if it is known."""
        weight, offset = get_row_weights(rows), get_row_offsets(rows)
        unit_weight = weight / get_row_counts(rows) if has_weights else None

        def score_block(scorer: BlockScorer, evaluated: EvaluatedPoints, indexes: Array | slice) -> dict[str, Array]:
            unit_weights = None if unit_weight is None else unit_weight[indexes]
            return scorer.predict_rows(evaluated, weight[indexes], offset[indexes], y is not None, unit_weights)

        columns = self.score_rows(rows, fit, xs, y or make_zeros(len(rows)), score_block)
        return columns | {"fit_status": mark_missing_predictions(columns["fit_status"], columns["predicted"])}

    def predict_inverse(self, rows: pl.DataFrame, fit: Array, y: SplitArray, weight: Array | None) -> dict[str, Array]:
        """Return the columns of `predict --inverse`. `weight` is None if the rows have no weights."""
        offset = get_row_offsets(rows)

        def score_block(scorer: BlockScorer, evaluated: EvaluatedPoints, indexes: Array | slice) -> dict[str, Array]:
            return scorer.predict_inverse(evaluated, None if weight is None else weight[indexes], offset[indexes])

        columns = self.score_rows(rows, fit, [make_zeros(len(rows))], y, score_block)
        is_unsolved = ~np.isfinite(columns["x_estimate"]) & (columns["fit_status"] <= LAST_WITH_ESTIMATES)
        columns["fit_status"][is_unsolved] = np.where(np.isnan(y[0][is_unsolved]), MISSING_Y, NOT_ESTIMABLE)
        return columns

    @np.errstate(all="ignore")
    def score_rows(
        self, rows: pl.DataFrame, fit: Array, xs: list[SplitArray], y: SplitArray, score_block: ScoreFunction
    ) -> dict[str, Array]:
        """Return the columns of `score_block`, with NaN for the rows that can't be predicted, and `fit_status`."""
        status = np.empty(len(fit), int)
        columns: dict[str, Array] = {}
        for scorer, evaluated, indexes, is_valid, bound in self.iter_evaluated_chunks(rows, fit, xs, y, status):
            scores = score_block(scorer, evaluated, indexes)
            if bound is not None:
                # An infinite η has no interval and no diagnostics.
                scores = {
                    name: np.where(is_valid, column, bound if name == "predicted" else np.nan)
                    for name, column in scores.items()
                }
            if len(is_valid) == len(rows):
                columns = scores
                break
            columns = columns or {name: np.full(len(rows), np.nan) for name in scores}
            for name, column in scores.items():
                columns[name][indexes] = column
        return columns | {"fit_status": status}

    def iter_evaluated_chunks(
        self,
        rows: pl.DataFrame,
        fit: Array,
        xs: list[SplitArray],
        y: SplitArray,
        status: Array,
        gathers_matrices: bool = True,
    ) -> Iterator[EvaluatedChunk]:
        """Yield the rows whose fits have estimates, in at least one chunk, and fill in each row's `status`."""
        status[:] = UNKNOWN_GROUP
        instruments = [make_zeros(len(rows))] * (len(self.schema.model.numeric_x) - len(xs))
        highs, lows = map(list, zip(*xs, *instruments, y, strict=True))
        for scorer, indexes, fit_in_block in self.iter_estimated_chunks(fit, status, gathers_matrices):
            predictor, bound = scorer.batch.predictor, None
            level_values = {name: rows[name][indexes] for keys in predictor.required_level_keys for name in keys}
            levels, is_known = predictor.find_levels(fit_in_block, level_values, match_keys)
            points = DesignPoints({}, highs, lows).select_points(indexes)._replace(levels=levels)
            is_known &= predictor.has_required_levels(points, level_values)
            evaluated = predictor.evaluate_points(points)
            if not (is_valid := is_known & evaluated.is_estimable).all():
                bound = predictor.find_bound_means(fit_in_block, level_values, match_keys)
                is_valid &= np.isnan(bound)
                status[indexes] = np.select(
                    [~np.isnan(bound) | is_valid, ~is_known], [status[indexes], UNKNOWN_LEVEL], NOT_ESTIMABLE
                )
            yield EvaluatedChunk(scorer, evaluated, indexes, is_valid, bound)

    def iter_estimated_chunks(self, fit: Array, status: Array, gathers_matrices: bool = True) -> Iterator[BlockRows]:
        """Set each row's `status` to that of its fit, and yield the rows whose fits have estimates, in chunks.

        At least one chunk is yielded, even if it is empty, so that the caller gets the names of the columns.
        `gathers_matrices` means that the caller copies a matrix of the fit for each row, and not only a few vectors.
        """
        is_empty, stored_status = True, self._stored_status
        for block in self.loader.load_blocks(fit):
            batch, rows = block.scorer.batch, block.rows
            status[rows] = batch.status[block.fit_index] if stored_status is None else stored_status[fit[rows]]
            has_estimates = status[rows] <= LAST_WITH_ESTIMATES
            width = max(1, len(batch.terms.is_present))
            chunk_size = max(1, MAX_GATHERED_ENTRIES // (width * (width if gathers_matrices else VECTORS_PER_ROW)))
            is_empty &= not has_estimates.any()
            if has_estimates.all() and len(block.fit_index) <= chunk_size:
                yield block
                continue
            usable = np.flatnonzero(has_estimates)
            for start in range(0, len(usable), chunk_size):
                chunk = usable[start : start + chunk_size]
                yield BlockRows(block.scorer, chunk if isinstance(rows, slice) else rows[chunk], block.fit_index[chunk])
        if is_empty:
            yield BlockRows(self.loader.first_block, np.zeros(0, int), np.zeros(0, int))
