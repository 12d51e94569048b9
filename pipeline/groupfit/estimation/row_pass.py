"""The extra pass over the rows that heteroskedasticity-robust standard errors of least squares require."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from groupfit.aggregation.cells import Cells, SquaredLeverages
from groupfit.aggregation.residual_moments import ResidualMomentsPass, RowSums
from groupfit.aggregation.rows import RowSource
from groupfit.aggregation.sufficient_stats import RESPONSE, KeyedStats
from groupfit.config.aggregation_plan import HOLDOUT_KEY
from groupfit.config.model import Model
from groupfit.estimation.batching import FitPartition
from groupfit.estimation.coefficients import Coefficients
from groupfit.estimation.estimator import Estimator
from groupfit.estimation.inference.effective_df import MAX_EFFECTIVE_COUNT
from groupfit.estimation.inference.partial_leverage import select_row_forms
from groupfit.estimation.inference.sandwich import adjust_for_leverage
from groupfit.estimation.inference.scores import compute_residual_forms
from groupfit.estimation.inference.standard_errors import EstimationSample
from groupfit.estimation.inference.wald import stack_tested_loadings
from groupfit.linalg.arrays import Array
from groupfit.linalg.qr import Factor
from groupfit.runtime.streams import Spool, map_in_threads

# Beyond one form for each numeric x and the intercept. Each form costs a dot product per row.
MAX_EXTRA_FORMS = 4


class _ResidualForms(NamedTuple):
    """A row's residual and leverage, as a linear and a quadratic form in its cell's basis."""

    residual: Array
    leverage: Array | None
    net_regressors: Array  # by form, basis variable and cell: the x̃ of partial leverages. A first stage has none


def attach_residual_moments(
    batches: Iterable[list[FitPartition]], estimator: Estimator, rows: RowSource
) -> Iterator[list[FitPartition]]:
    """Yield the batches with `residual_moments` and `squared_leverages` set on their cells.

    1. Solve each fit, to express a row's residual and leverage in terms of its values.
    2. Sum the moments of all cells with several rows, in one query per equation.
    3. Compute the moments of single-row cells from their sufficient statistics.
    """
    model = estimator.model
    queries: list[ResidualMomentsPass] = []  # by equation; an endogenous category has one for each level
    spool: Spool[list[FitPartition]] = Spool(rows.engine.spool_budget_bytes)

    def solve_batch(batch: list[FitPartition]) -> list[tuple[FitPartition, list[_ResidualForms], Array]]:
        return [(partition, *_compute_forms(estimator, partition.cells)) for partition in batch]

    for batch in map_in_threads(solve_batch, batches, rows.engine.thread_count):
        partitions = []
        for partition, forms, estimate_index in batch:
            queries += [
                ResidualMomentsPass(rows, model.covariance_type.leverage_exponent, 1 / MAX_EFFECTIVE_COUNT)
                for _ in forms[len(queries) :]
            ]
            if len(multirow_indices := _find_multirow_cells(partition.cells)):
                cells = _select_keyed_stats(partition.cells, multirow_indices, rows)
                for query, (residual, leverage, net_regressors) in zip(queries, forms, strict=False):
                    query.add_cells(
                        cells,
                        residual[:, multirow_indices],
                        None if leverage is None else leverage[..., multirow_indices],
                        net_regressors[..., multirow_indices],
                        are_whole_fits=not partition.cells.cell_keys,
                    )
            moments = [
                _compute_single_row_moments(partition.cells, form, model.covariance_type.leverage_exponent)
                for form in forms
            ]
            leverages = SquaredLeverages(
                estimate_index, np.zeros(estimate_index.shape), 1 / partition.cells.stats.n.clip(1)
            )
            solved_cells = replace(partition.cells, residual_moments=moments, squared_leverages=leverages)
            partitions.append(replace(partition, cells=solved_cells))
        spool.append(partitions, 2 * sum(partition.cells.nbytes for partition in partitions))

    results = list(map(iter, queries))
    for partitions in spool:
        yield [replace(partition, cells=_merge_multirow_sums(partition.cells, results)) for partition in partitions]
    for query, result in zip(queries, results, strict=True):
        if query.has_cells:
            next(result, None)  # lets the query close


@np.errstate(all="ignore")
def _compute_forms(estimator: Estimator, cells: Cells) -> tuple[list[_ResidualForms], Array]:
    """Solve the fits. Return the forms of each equation, and the estimate of each net regressor, by form and cell."""
    solution, model = estimator.solve_least_squares(cells), estimator.model
    equations = [
        EstimationSample(model, solution, equation).standardized_equation for equation in solution.build_equations()
    ]
    loadings = stack_tested_loadings(model.hypotheses, Coefficients.from_solution(solution, model))
    estimate_index, net_regressors = select_row_forms(solution.design, equations[0], loadings, _count_forms(model))
    if model.weights:  # the constant 1/√Σw gives Σw² / (Σw)²
        constant = np.zeros((1, *net_regressors.shape[1:]))
        constant[0, 0] = 1 / np.sqrt(cells.stats.weight)
        net_regressors = np.concatenate([net_regressors, constant])
    forms = [
        _ResidualForms(
            *compute_residual_forms(solution.design, equation, bool(model.covariance_type.leverage_exponent)),
            net_regressors[:0] if index else net_regressors,
        )
        for index, equation in enumerate(equations)
    ]
    return forms, estimate_index


def _count_forms(model: Model) -> int:
    """Return the number of estimates whose squared partial leverages are summed over the rows of each cell."""
    if not model.numeric_x:
        return 0
    constraint_count = sum(len(hypothesis.constraints) for hypothesis in model.hypotheses)
    extra_count = MAX_EXTRA_FORMS if model.has_categories else min(constraint_count, MAX_EXTRA_FORMS)
    return model.has_intercept + len(model.regressors) + extra_count


def _find_multirow_cells(cells: Cells) -> Array:
    """Return the indices of the cells that have more than one row."""
    return np.flatnonzero(cells.stats.n > 1)


def _select_keyed_stats(cells: Cells, indices: Array, rows: RowSource) -> KeyedStats:
    """Return the statistics of the cells at `indices`, keyed by the key columns of `rows`."""
    keys = cells.keys[cells.fit.code[indices]]
    columns = {name: keys[name] for name in keys.columns}
    columns |= {name: values.gather(indices) for name, values in cells.cell_keys.items()}
    columns[HOLDOUT_KEY] = pl.repeat(False, len(indices), eager=True)
    return KeyedStats(
        pl.DataFrame({name: columns[name] for name in [*rows.columns.keys, RESPONSE]}), cells.stats[indices]
    )


@np.errstate(all="ignore")
def _compute_single_row_moments(cells: Cells, forms: _ResidualForms, leverage_exponent: float) -> Factor:
    """Return (w·e)², adjusted for leverage, at each cell's mean. This is exact for a cell with one row."""
    squares = np.square(cells.stats.weight * forms.residual[0])
    if forms.leverage is not None:
        squares = adjust_for_leverage(squares, cells.stats.weight * forms.leverage[0, 0], leverage_exponent)
    return Factor.from_diagonal(squares[None])


def _merge_multirow_sums(cells: Cells, results: list[Iterator[RowSums]]) -> Cells:
    """Return `cells` with the sums of its multi-row cells taken from the next item of each query result."""
    if not len(multirow_indices := _find_multirow_cells(cells)):
        return cells
    moments, row_sums = [], list(map(next, results[: len(cells.residual_moments)]))
    for single_row_moments, sums in zip(cells.residual_moments, row_sums, strict=True):
        d, u = Factor.from_diagonal(np.zeros((cells.stats.variable_count, len(cells.stats))))
        d[0] = single_row_moments.d[0]
        d[..., multirow_indices], u[..., multirow_indices] = sums.moments
        moments.append(Factor(d, u))
    assert cells.squared_leverages is not None
    leverages, summed = SquaredLeverages(*map(np.copy, cells.squared_leverages)), row_sums[0].squared_leverages
    leverages.sums[:, multirow_indices] = summed[: len(leverages.sums)]
    if len(summed) > len(leverages.sums):
        leverages.weight_concentration[multirow_indices] = summed[-1]
    return replace(cells, residual_moments=moments, squared_leverages=leverages)
