"""Reduce a chunk of rows to the sums, by total and fit, that determine the totals of --sum-by and their variances."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import polars as pl

from groupfit.config.model import Model
from groupfit.estimation.status import LAST_WITH_ESTIMATES
from groupfit.linalg.arrays import Array
from groupfit.prediction.row_chunks import RowChunk, has_option
from groupfit.prediction.scoring import (
    EvaluatedChunk,
    ResultScorer,
    get_row_counts,
    get_row_offsets,
    get_row_weights,
    get_variable_values,
    make_zeros,
    mark_missing_predictions,
)
from groupfit.scan.relation import Scan

FIT_SUMS = "fit_sums"


class TotalKeys(NamedTuple):
    """The names of the columns of `source_rows` that identify a row's total and its clusters."""

    total: list[str]
    clusters: list[list[str]]  # by clustering


class PartialSums(NamedTuple):
    """Some rows of a table that is keyed by total, `response` and `fit`.

    FIT_SUMS has the linear sums. Each other table has the `value` of every level or cluster, to be summed and squared.
    """

    table: str
    frame: pl.DataFrame


def list_cluster_terms(model: Model) -> list[tuple[str, ...]]:
    """Return the terms of each clustering. Under Newey–West errors, the rows of one time are a cluster."""
    if model.covariance_type.score_unit == "times":
        return [(str(model.time),)]
    return [model.grouping_terms[name] for name in model.cluster_by]


@np.errstate(all="ignore")
def sum_chunk(scorer: ResultScorer, scan: Scan, keys: TotalKeys, chunk: RowChunk) -> tuple[list[PartialSums], Array]:
    """Return the partial sums of `chunk`, and the status of each row and response."""
    rows, sums, statuses = chunk.rows, [], []
    xs = [get_variable_values(rows, x) for x in scan.binding.xs]
    for response, (fit, variable) in enumerate(zip(chunk.fits, scan.columns.ys, strict=True)):
        y = get_variable_values(rows, variable) if has_option(scan, "y") else make_zeros(len(rows))
        status, counts = np.empty(len(rows), int), get_row_counts(rows)
        fit_rows = rows.with_columns(pl.Series("fit", fit))
        response_sums: list[PartialSums] = []
        for evaluated in scorer.iter_evaluated_chunks(rows, fit, xs, y, status, gathers_matrices=False):
            response_sums += _sum_evaluated_rows(evaluated, fit_rows[evaluated.indexes], keys, status)
        # This also gives every total a row, and the table its columns.
        unpredicted = fit_rows.select(*keys.total, fit=pl.lit(-1, pl.Int64))
        unpredicted = unpredicted.with_columns(pl.Series("n_unpredicted", np.nan_to_num(counts, nan=1)))
        response_sums.append(_sum_by(FIT_SUMS, unpredicted.filter(status > LAST_WITH_ESTIMATES), [*keys.total, "fit"]))
        sums += [PartialSums(table, frame.with_columns(response=response)) for table, frame in response_sums]
        statuses.append(status)
    return sums, np.concatenate(statuses)


def _sum_by(table: str, frame: pl.DataFrame, key_names: list[str]) -> PartialSums:
    return PartialSums(table, frame.group_by(key_names).sum())


def _sum_evaluated_rows(
    chunk: EvaluatedChunk, rows: pl.DataFrame, keys: TotalKeys, status: Array
) -> Iterator[PartialSums]:
    """Yield the sums of the predicted rows of `chunk`, and set the `status` of those that lack a value.

    A row adds c·μ to its total, where c is its count. In a binomial fit c includes the weight, which counts trials.
    """
    batch, residuals, evaluated = chunk.scorer.batch, chunk.scorer.residual_model, chunk.evaluated
    family, fit, solution = batch.model.response_family, evaluated.points.fit, batch.predictor.solution
    counts, offset = get_row_counts(rows), get_row_offsets(rows)
    multiplier = rows["w"].to_numpy() if family.is_binary and "w" in rows.columns else counts
    eta, y = evaluated.linear_predictor + offset, evaluated.points.origin[-1] + evaluated.points.remainder[-1]
    if chunk.bound is not None:
        eta = np.where(chunk.is_valid, eta, family.link.compute_eta(chunk.bound))
    _, derivative = family.link.compute_residual_and_derivative(y, eta)
    variance = derivative if family.has_canonical_link else batch.bind_family(fit).evaluate_likelihood(y, eta).variance
    predicted, gradient = multiplier * family.link.compute_mean(eta), multiplier * derivative
    own_variance = residuals.compute_own_variance(fit, get_row_weights(rows) / counts, variance, derivative)
    is_empty = multiplier == 0
    values = {
        "n": counts,
        "size": multiplier,
        "predicted": predicted,
        "observed": np.where(is_empty, 0, multiplier * (y + offset if family.is_least_squares else y)),
        "own_variance": np.where(is_empty, 0, multiplier * multiplier / counts * own_variance),
        "gradient": gradient,
        "at_bound": np.isinf(eta).astype(float),
    }
    is_present = solution.design.matrix.layout.compute_presence_mask()[solution.slope_columns]
    values |= _pack_slopes("x", gradient * evaluated.x, is_present, fit)
    status[chunk.indexes] = mark_missing_predictions(status[chunk.indexes], predicted)
    is_predicted, key_names = status[chunk.indexes] <= LAST_WITH_ESTIMATES, [*keys.total, "fit"]

    def sum_values(table: str, columns: dict[str, Array], unit: list[pl.Series], mask: Array) -> PartialSums:
        frame = rows.select(key_names).hstack([*unit, *(pl.Series(*column) for column in columns.items())])
        return _sum_by(table, frame if mask.all() else frame.filter(mask), [*key_names, *(key.name for key in unit)])

    if errors := residuals.effect_errors:
        effect = solution.design.matrix.effects[0]
        level, first_levels = evaluated.points.levels[effect], solution.design.matrix.layout.levels[effect].first_levels
        values |= {f"effect{index}": gradient * shared.take(level) for index, shared in enumerate(errors.shared)}
        if errors.x_covariance is not None:
            values |= _pack_slopes("effect_x", gradient * errors.x_covariance.take(level, axis=1), is_present, fit)
        unit = [pl.Series("level", level - first_levels.take(fit), pl.Int64)]
        yield sum_values("levels", {"value": gradient * errors.own.take(level)}, unit, is_predicted)
    for index, tau in enumerate(residuals.cluster_variances):
        if (is_correlated := is_predicted & (tau > 0).take(fit)).any():
            unit = [rows[name].alias(f"cluster{position}") for position, name in enumerate(keys.clusters[index])]
            lacks_cluster = is_correlated & np.logical_or.reduce([key.is_null().to_numpy() for key in unit])
            values["unclustered"] = values.get("unclustered", 0.0) + lacks_cluster
            yield sum_values(f"clusters{index}", {"value": gradient * np.sqrt(tau).take(fit)}, unit, is_correlated)
    yield sum_values(FIT_SUMS, values, [], is_predicted)


def _pack_slopes(prefix: str, values: Array, is_present: Array, fit: Array) -> dict[str, Array]:
    """Return `values`, by slope and row, as columns without the padding, which differs between blocks of fits."""
    if not is_present.all():
        source_indices = np.argsort(~is_present, axis=0, kind="stable").take(fit, axis=1)
        values = np.take_along_axis(np.where(is_present.take(fit, axis=1), values, 0), source_indices, axis=0)
    return {f"{prefix}{index}": column for index, column in enumerate(values)}


def unpack_slopes(prefix: str, columns: Mapping[str, Array], is_present: Array) -> Array:
    """Invert `_pack_slopes`. `is_present` is by slope and row."""
    packed = np.reshape([columns[f"{prefix}{index}"] for index in range(len(is_present))], is_present.shape)
    return np.where(is_present, np.take_along_axis(packed, np.cumsum(is_present, axis=0) - 1, axis=0), 0)
