"""Two-stage least squares from the triangular factor of [exogenous x, instruments, endogenous x, y].

The first two blocks form Z. The factor's leading rows, one per column of Z, hold every column's projection on Z, so
they are the data of the second stage and of each first stage.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from groupfit.estimation.design_matrix.layout import DesignMatrixLayout
from groupfit.estimation.status import Status
from groupfit.linalg.arrays import Array
from groupfit.linalg.matrices import dot, multiply_matrices
from groupfit.linalg.qr import Factor
from groupfit.linalg.solver import RankRevealedFactor, Regression, drop_aliased_columns, solve_least_squares


class FirstStage(NamedTuple):
    """The regression on Z of one endogenous term, net of the other endogenous terms."""

    orthonormal: Array  # the coefficients on the orthonormalized Z
    residual_weights: Array  # the combination of the columns that gives the residual
    sse: Array


@dataclass(frozen=True)
class IvStages:
    """The first and second stages of a batch of instrumental-variable fits."""

    instrument_basis: RankRevealedFactor  # Z without its aliased columns
    second_stage_factor: Factor  # of the projections of the x and y
    instruments: list[int]  # column indices in Z
    first_stages: list[FirstStage]
    whitening: Array  # maps a row's Z to its orthonormalized projected x

    def apply_structural_residuals(
        self, second_stage: Regression, factor: Factor, columns: list[int]
    ) -> tuple[Regression, IvStages]:
        """Return the second stage with the SSE of y − x·β at the observed x, and the stages with `whitening` set."""
        residual_weights = np.zeros(factor.d.shape)
        residual_weights[columns], residual_weights[-1] = -second_stage.slopes, 1
        (d, u), z_count = self.instrument_basis.factor, len(self.instrument_basis.is_aliased)
        projected = multiply_matrices(np.sqrt(d[:z_count, None]) * u[:z_count, columns], second_stage.loadings)
        whitening = multiply_matrices(self.instrument_basis.loadings, projected).swapaxes(0, 1)
        return second_stage._replace(sse=dot(factor.d, dot(factor.u, residual_weights) ** 2)), replace(
            self, whitening=whitening
        )

    def mark_too_few_rows(self, status: Array, available_df: Array) -> None:
        """Set `too_few_rows` in place where Z has as many columns as rows, so that 2SLS would reduce to OLS."""
        rank = len(self.instrument_basis.is_aliased) - self.instrument_basis.is_aliased.sum(axis=0)
        status[(available_df <= rank) & np.isin(status, [Status.ok, Status.collinear])] = Status.too_few_rows


def build_iv_stages(factor: Factor, rank_tolerance: Array, layout: DesignMatrixLayout) -> IvStages:
    """Project y and x on Z and solve the first stages. β = (XᵀPX)⁻¹·XᵀPy is then the regression of Py on PX."""
    exogenous = layout.get_columns_by_role("absorbed", "exogenous")
    instruments, endogenous = layout.get_columns_by_role("instrument"), layout.get_columns_by_role("endogenous")
    z_count = len(exogenous) + len(instruments)
    basis = drop_aliased_columns(factor, rank_tolerance[:z_count])
    second_stage = basis.factor.select_columns([*exogenous, *endogenous, layout.column_count - 1], row_count=z_count)
    stages = [_solve_first_stage(basis, rank_tolerance, exogenous, endogenous, column) for column in endogenous]
    return IvStages(basis, second_stage, instruments, stages, np.zeros(0))


def _solve_first_stage(
    basis: RankRevealedFactor, rank_tolerance: Array, exogenous: list[int], endogenous: list[int], target_column: int
) -> FirstStage:
    """Solve the first stage for Sanderson and Windmeijer's (2016) conditional F: the ordinary F for one term."""
    (d, u), z_count = basis.factor, len(basis.is_aliased)
    target = np.zeros(d.shape)
    target[target_column] = 1
    if other_endogenous := [column for column in endogenous if column != target_column]:
        columns = [*exogenous, *other_endogenous]
        target[columns] = -solve_least_squares(
            basis.factor.select_columns([*columns, target_column], row_count=z_count), rank_tolerance[columns]
        ).slopes
    row_components = np.sqrt(d) * dot(u, target)
    target[:z_count] -= dot(basis.loadings, row_components[:z_count])
    return FirstStage(row_components[:z_count], target, dot(row_components[z_count:], row_components[z_count:]))
