"""Out-of-sample statistics, computed from the sufficient statistics of the held-out cells."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import polars as pl

from groupfit.aggregation.cells import Cells
from groupfit.aggregation.merge import merge_stats
from groupfit.aggregation.sufficient_stats import SufficientStats
from groupfit.aggregation.totals import UNDEFINED
from groupfit.config.model import Model
from groupfit.estimation.design_matrix.layout import DesignPoints
from groupfit.estimation.design_matrix.matrix import MAX_CHUNK_ENTRIES
from groupfit.estimation.inference.covariance import Covariance
from groupfit.estimation.inference.distributions import StudentT
from groupfit.estimation.inference.holdout_bias import CellErrors, compute_bias_inference
from groupfit.estimation.models.glm import extract_responses
from groupfit.estimation.models.ols import MAX_UNDEFINED_FRACTION, Solution
from groupfit.estimation.predictor import Predictor
from groupfit.linalg.arrays import Array
from groupfit.linalg.levels import Levels, SingleCellLevels
from groupfit.linalg.matrices import dot

MIXED_CELL_COUNT = "holdout_mixed_cells"  # a statistic for the runner, and not a column of `fits`


def compute_holdout_statistics(
    model: Model, predictor: Predictor, covariance: Covariance, held_out: Cells, refit: Callable[[Cells], Solution]
) -> dict[str, Array]:
    """Return the row counts, the weighted mean and RMS of y − predicted, the test of that mean, and Chow's test."""
    solution = predictor.solution
    is_candidate = (held_out.stats.n > 0) & held_out.fit.broadcast(solution.has_estimates)
    cells = held_out if is_candidate.all() else held_out.select_cells(np.flatnonzero(is_candidate))
    errors, is_scored, is_mixed = _score_cells(model, predictor, cells)
    mixed_cell_count = cells.fit.sum(is_mixed)
    # Chow's test also accepts the cells whose sums can't be split into estimable and non-estimable rows.
    is_tested = is_scored | is_mixed
    tested_cells = cells if is_tested.all() else cells.select_cells(np.flatnonzero(is_tested))
    if not is_scored.all():
        cells = cells.select_cells(np.flatnonzero(is_scored))
        errors = CellErrors(*(values[..., is_scored] for values in errors))

    n, weight = cells.fit.sum(cells.stats.n), cells.fit.sum(cells.stats.weight)
    p = np.full(len(n), np.nan)
    if model.response_family.is_least_squares and model.se == "classical" and not model.endogenous:
        p = _compute_chow_p_value(solution, refit(_combine_cells(solution.cells, tested_cells)), covariance)
    bias = cells.fit.sum(cells.stats.weight * errors.mean) / weight
    bias_se, bias_p = compute_bias_inference(model, solution, covariance, cells, errors, bias)
    statistics = {
        "holdout_rmse": np.sqrt(cells.fit.sum(cells.stats.weight * errors.mean**2 + errors.centered_ss) / weight),
        "holdout_bias": bias,
        "holdout_bias_se": bias_se,
        "holdout_bias_p": bias_p,
        "holdout_p": p,
    }
    # As in a fit, statistics that exclude many rows with an undefined y would be biased.
    undefined_count = np.nan_to_num(held_out.totals.get(UNDEFINED, 0))
    is_biased = undefined_count > MAX_UNDEFINED_FRACTION * (held_out.n + undefined_count)
    counts = {"holdout_n": n, "holdout_unscored": held_out.n - n + undefined_count, MIXED_CELL_COUNT: mixed_cell_count}
    return counts | {name: np.where(is_biased, np.nan, values) for name, values in statistics.items()}


def _locate_cells(predictor: Predictor, cells: Cells) -> tuple[DesignPoints, Array]:
    """Return the means of `cells` as points of their fits, and whether each fit has the cell's levels."""
    fit = cells.fit.code
    if not len(fit):
        return DesignPoints({(): fit}, cells.stats.origin, cells.stats.remainder), np.zeros(0, bool)
    levels, is_known = predictor.find_levels(fit, cells.cell_keys)
    return DesignPoints(levels, cells.stats.origin, cells.stats.remainder), is_known


def _score_cells(model: Model, predictor: Predictor, cells: Cells) -> tuple[CellErrors, Array, Array]:
    """Return the errors of `cells`, whether all rows of each are estimable, and whether only some may be.

    In least squares Σw·(e − ē)² = bᵀ·S·b, where S holds the cell's centered cross products and b maps its variables to
    e. A cell has non-estimable rows if it varies in a direction in which the training data is collinear.
    """
    solution, family, size = predictor.solution, model.response_family, len(cells.stats)
    matrix, (all_points, is_known) = solution.design.matrix, _locate_cells(predictor, cells)
    level = all_points.levels.get(matrix.effects[0], all_points.fit) if matrix.effects else all_points.fit
    x = np.zeros((len(solution.slope_columns), size))
    errors = CellErrors(np.zeros(size), np.zeros(size), np.ones(size), np.ones(size), x, level)
    is_scored, is_mixed, offset = is_known.copy(), np.zeros(size, bool), extract_responses(cells).offset
    chunk_size = MAX_CHUNK_ENTRIES // matrix.layout.column_count
    for chunk in (slice(start, start + chunk_size) for start in range(0, size, chunk_size)):
        stats, points = cells.stats[chunk], all_points.select_points(chunk)
        evaluated = predictor.evaluate_points(points)
        errors.x[:, chunk] = evaluated.x
        is_scored[chunk] &= evaluated.is_estimable
        if not family.link.is_identity:
            chunk_family = family.bind_parameter(solution.family_parameter, points.fit)
            terms = chunk_family.evaluate_likelihood(points.origin[-1], evaluated.linear_predictor + offset[chunk])
            errors.mean[chunk], errors.variance[chunk] = terms.residual, terms.variance
            errors.derivative[chunk] = np.sqrt(terms.information * terms.variance)
            errors.centered_ss[chunk] = stats.factor.d[-1]
            continue
        errors.mean[chunk] = evaluated.y - evaluated.slope_contribution
        for weight, row in _iter_factor_rows(stats):
            changes = matrix.layout.compute_column_changes(points, row)
            errors.centered_ss[chunk] += weight * dot(solution.residual_weights.take(points.fit, axis=1), changes) ** 2
            is_mixed[chunk] |= ~predictor.is_estimable(
                changes[solution.slope_columns] * np.sqrt(weight / stats.weight), points.fit
            )
    if solution.bound_levels:
        bound = predictor.find_bound_means(cells.fit.code, cells.cell_keys)
        is_bound = ~np.isnan(bound)
        errors.mean[is_bound] = (cells.stats.origin[-1] - bound)[is_bound]
        errors.variance[is_bound] = errors.derivative[is_bound] = 0
        is_scored |= is_bound
    return errors, is_scored & ~is_mixed, is_mixed & is_known


def _iter_factor_rows(stats: SufficientStats) -> Iterator[tuple[Array, list[Array]]]:
    """Yield the weight and the values, by variable, of each row of the cells' factors."""
    for weight, row, _ in stats.factor.iter_rows(SingleCellLevels(len(stats))):
        yield weight, [*[np.zeros(len(stats))] * (stats.variable_count - len(row)), *row]


def _combine_cells(training: Cells, held_out: Cells) -> Cells:
    """Return the union of the training and held-out cells of each fit."""
    n = training.n + held_out.fit.sum(held_out.stats.n).astype(np.int64)
    training_stats, holdout_stats = replace(training.stats, totals={}), replace(held_out.stats, totals={})
    if isinstance(training.fit, SingleCellLevels):
        return replace(
            training,
            n=n,
            stats=merge_stats(
                training_stats, Cells.from_stats(training.keys, held_out.fit.code, holdout_stats, {}).stats
            ),
        )
    fit = np.concatenate([training.fit.code, held_out.fit.code])
    cell_keys = {name: pl.concat([values, held_out.cell_keys[name]]) for name, values in training.cell_keys.items()}
    combined = Cells(
        training.keys,
        n,
        training.dropped,
        {},
        Levels.from_fit_index(fit, len(n)),
        SufficientStats.concat([training_stats, holdout_stats]),
        cell_keys,
    )
    return combined.select_cells(np.argsort(fit, kind="stable"))


def _compute_chow_p_value(training: Solution, combined: Solution, covariance: Covariance) -> Array:
    """Return the p-value of Chow's (1960) predictive test: F = (combined SSE − training SSE) / (n·σ²).

    n is the number of held-out rows, minus one for each slope that is estimable only with them.
    """
    n = combined.cells.n - training.cells.n - np.maximum(combined.rank - training.rank, 0)
    added_sse = np.maximum(combined.regression.sse - training.regression.sse, 0)
    return StudentT(covariance.df).compute_f_p_value(added_sse / n / covariance.scale**2, n)
