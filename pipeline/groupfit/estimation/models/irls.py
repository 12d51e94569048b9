"""Maximum likelihood for GLMs by iteratively reweighted least squares (IRLS) on the cells.

The working weights are the observed information, so IRLS is Newton's method and converges quadratically.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from groupfit.aggregation.cells import Cells
from groupfit.aggregation.sufficient_stats import SufficientStats
from groupfit.config.model import Model
from groupfit.estimation.design_matrix.layout import DesignMatrixLayout
from groupfit.estimation.design_matrix.matrix import MIN_CELLS_FOR_THREADING, FactoredDesign, factor_design
from groupfit.estimation.models.huber import HuberObjective
from groupfit.estimation.models.negative_binomial import NegativeBinomialObjective
from groupfit.estimation.models.normal_equations import NormalEquationsSolver
from groupfit.estimation.models.objectives import CellResponses, Objective
from groupfit.estimation.models.ols import compute_rank_tolerance
from groupfit.estimation.models.separation import (
    find_bound_directions,
    find_cells_fitted_at_bounds,
    find_cells_in_mixed_levels,
    find_separated_cells,
)
from groupfit.linalg.arrays import Array, broadcast_zeros
from groupfit.linalg.levels import Levels
from groupfit.linalg.matrices import MAX_NARROW_COLUMNS, dot
from groupfit.linalg.solver import solve_least_squares

MAX_HALVINGS = 60
STEPS_BEFORE_SEPARATION_CHECK = 6
OBJECTIVES_BY_PARAMETER: dict[str | None, type[Objective]] = {
    None: Objective,
    "theta": NegativeBinomialObjective,
    "sigma": HuberObjective,
}

type DerivativeFunction = Callable[[Array], tuple[Array, Array]]  # from η, each cell's score and working weight


class IrlsResult(NamedTuple):
    """The linear predictor at the maximum of the likelihood."""

    eta: Array  # by cell
    is_retained: Array  # by cell: it is not separated
    converged: Array  # by fit
    parameter: Array  # by fit: see objectives.py. NaN if the family has none


def compute_fitted_values(design: FactoredDesign, residual_weights: Array) -> Array:
    """Return each cell's fitted value, given the combination of the columns that is the residual."""
    fitted = np.empty(len(design.stats))
    for cells, points, deviations in design.iter_chunks():
        fitted[cells] = points.origin[-1] - dot(design.fits.slice_cells(cells).broadcast(residual_weights), deviations)
    return fitted


@dataclass(frozen=True)
class IrlsSolver:
    """Maximizes the likelihood of one model."""

    model: Model
    x_types: Sequence[str]
    thread_count: int
    fixed_parameter: Array | None = None  # by fit; by default, the family's parameter is estimated

    def maximize_likelihood(self, cells: Cells, responses: CellResponses, layout: DesignMatrixLayout) -> IrlsResult:
        """Return the η that maximizes each fit's likelihood, and the cells that are not separated.

        1. Exclude the levels that have only one outcome.
        2. Try Newton's method by the normal equations, which is faster but solves only well-conditioned fits.
        3. Take IRLS steps for the other fits together, halving any step that raises the deviance. If the family has a
           parameter, estimate it again before each step.
        4. Whenever most fits have converged, or some cells prove to be separated, continue with the remaining cells.
        """
        family = self.model.response_family
        direction = find_bound_directions(responses.y, 1 if family.is_binary else np.inf)
        direction *= not family.link.is_identity  # an unbounded y is never separated
        objective_type, parameter = OBJECTIVES_BY_PARAMETER[family.parameter_column], np.full(len(cells), np.nan)
        if self.fixed_parameter is not None:
            objective_type, parameter = Objective, self.fixed_parameter.copy()
        intercepts = self._list_intercept_levels(layout)
        effects = intercepts[: len(self.model.effects)]
        is_retained = find_cells_in_mixed_levels(direction, cells.stats.n, intercepts, effects) & (cells.stats.n > 0)
        eta, initial_guess = self._initialize_eta(responses, cells, is_retained, intercepts)
        step_counts = np.zeros(len(cells), int)
        converged, is_active = np.zeros(len(cells), bool), cells.fit.sum(is_retained) > 0
        may_use_normal_equations = (
            not (family.parameter_column or self.model.no_intercept) and layout.column_count <= MAX_NARROW_COLUMNS
        )
        while is_active.any():
            fits, indices = np.flatnonzero(is_active), np.flatnonzero(is_retained & cells.fit.broadcast(is_active))
            if len(indices) == len(is_retained) and is_active.all():
                objective = objective_type(family, cells, responses, parameter)
                active_set = _ActiveSet(self, objective, cells, responses, layout, eta, direction)
            else:
                subset = cells.select_cells(indices).select_fits(fits)
                subset_layout = DesignMatrixLayout.from_cells(self.model, subset, {})
                subset_responses = responses.select_cells(indices)
                objective = objective_type(family, subset, subset_responses, parameter[fits])
                active_set = _ActiveSet(
                    self, objective, subset, subset_responses, subset_layout, eta[indices], direction[indices]
                )
            guess = None if step_counts.any() else initial_guess[indices]
            if may_use_normal_equations:
                assert guess is not None
                active_set.solve_normal_equations(guess)
                may_use_normal_equations = False
            else:
                step_counts[fits] += active_set.run_steps(int(step_counts[fits].max()), guess)
            eta[indices], converged[fits], parameter[fits] = active_set.eta, active_set.converged, objective.parameter
            is_retained[indices[active_set.is_separated]] = False
            is_active[fits[active_set.has_failed]] = False
            is_active &= ~converged & (step_counts < objective.max_steps) & (cells.fit.sum(is_retained) > 0)
        return IrlsResult(eta, is_retained, converged, parameter)

    def factor_working_design(
        self,
        cells: Cells,
        responses: CellResponses,
        layout: DesignMatrixLayout,
        eta: Array,
        compute_derivatives: DerivativeFunction,
    ) -> FactoredDesign:
        """Factor the least-squares problem of the step from `eta`.

        It regresses z = η − offset + score/information on the x, with the weights w·information.
        """
        model, stats = self.model, cells.stats
        score, information = compute_derivatives(eta)
        z = (eta - responses.offset) + score / information
        weight, remainders = responses.weight * information, [broadcast_zeros(len(z))] * stats.variable_count
        del score, information  # a large group's peak memory is in the factorization
        working_stats = SufficientStats.from_points(stats.n, weight, [*stats.origin[:-1], z], remainders)
        effects = [effect.keys for effect in model.effects]
        return factor_design(working_stats, layout, effects, model.no_intercept, self.thread_count)

    def solve_step(
        self,
        cells: Cells,
        responses: CellResponses,
        layout: DesignMatrixLayout,
        eta: Array,
        compute_derivatives: DerivativeFunction,
    ) -> tuple[Array, Array]:
        """Return η after a full step from `eta`, and the mask of fits whose demeaning converged."""
        design = self.factor_working_design(cells, responses, layout, eta, compute_derivatives)
        slopes = solve_least_squares(design.factor, compute_rank_tolerance(design, self.model, self.x_types)).slopes
        residual_weights = np.concatenate([-slopes, np.ones((1, len(design.weight)))])
        return compute_fitted_values(design, residual_weights) + responses.offset, design.converged

    def _list_intercept_levels(self, layout: DesignMatrixLayout) -> list[Levels]:
        """Return the partitions with an intercept per level: effects by decreasing size, the fit, and categories."""
        model = self.model
        partitions = sorted((layout.levels[effect.keys] for effect in model.effects), key=len, reverse=True)
        if model.has_intercept:
            partitions.append(layout.levels[()])
        for block in layout.blocks:
            if block.variable is None and len(block.codings) == 1:
                category = block.codings[0].category
                if not category.has_base or (len(category.reference_levels) <= 1 and not model.no_intercept):
                    partitions.append(layout.levels[block.codings[0].keys])
        return partitions

    def _initialize_eta(
        self, responses: CellResponses, cells: Cells, is_retained: Array, intercepts: list[Levels]
    ) -> tuple[Array, Array]:
        """Return a feasible η, and a guess closer to the data at which to linearize the first step.

        The feasible η has one mean per level of the first intercept. The guess moves each cell toward its y.
        """
        (y, weight, offset), family = responses, self.model.response_family
        eta, link = offset.copy(), family.link
        if intercepts:
            levels, weight = intercepts[0], weight * is_retained
            total = levels.sum(weight)
            shift = link.compute_eta(levels.sum(weight * y) / total) - levels.sum(weight * offset) / total
            eta += levels.broadcast(np.nan_to_num(shift, posinf=0, neginf=0))
        n = cells.stats.n
        if family.is_binary and n.max(initial=1) == 1:  # a guess from a single trial would cost an extra step
            return eta, eta
        guess = link.compute_eta((n * y + link.compute_mean(eta)) / (n + 1))
        return eta, np.where(np.isfinite(guess), guess, eta)


class _ActiveSet:
    """The state of IRLS on a fixed set of cells."""

    def __init__(
        self,
        solver: IrlsSolver,
        objective: Objective,
        cells: Cells,
        responses: CellResponses,
        layout: DesignMatrixLayout,
        eta: Array,
        direction: Array,
    ) -> None:
        self._solver, self._cells, self._responses, self._layout = solver, cells, responses, layout
        self._family, self._direction, self.eta = solver.model.response_family, direction, eta
        self._objective = objective
        self.converged, self.has_failed = np.zeros((2, len(cells)), bool)
        self.is_separated = np.zeros(len(eta), bool)

    def solve_normal_equations(self, guess: Array) -> None:
        """Set η in the fits on which `NormalEquationsSolver` converges from `guess`, and leave the others unchanged."""
        layout, fits, stats = self._layout, self._cells.fit, self._cells.stats
        effects = sorted((layout.levels[effect.keys] for effect in self._solver.model.effects), key=len, reverse=True)
        *xs, _ = (origin for origin, _ in layout.iter_column_values(layout.make_points(stats.origin, stats.remainder)))
        solver = NormalEquationsSolver(self._family, self._responses, xs, fits, effects or [fits], self.eta)
        thread_count = self._solver.thread_count if len(stats) >= MIN_CELLS_FOR_THREADING else 1
        self.converged = solver.run_steps(guess, layout.compute_presence_mask()[:-1], thread_count)
        self.eta = (
            solver.eta if self.converged.all() else np.where(fits.broadcast(self.converged), solver.eta, self.eta)
        )

    def run_steps(self, previous_step_count: int, guess: Array | None) -> int:
        """Take steps until some cells are separated or most cells are finished, and return the number of steps."""
        fits, cell_counts = self._cells.fit, np.bincount(self._cells.fit.code)
        objective = self._objective
        for step_count in range(1, objective.max_steps - previous_step_count + 1):
            is_guess = guess is not None
            start, guess = self.eta if guess is None else guess, None
            has_final_parameter = False if is_guess else objective.update_parameter(start)
            step, is_demeaned = self._solver.solve_step(
                self._cells, self._responses, self._layout, start, objective.compute_derivatives
            )
            step -= self.eta
            step_size = fits.max(np.abs(step))
            self.has_failed |= ~(np.isfinite(step_size) & is_demeaned)
            if self.has_failed.any():
                step = np.where(fits.broadcast(self.has_failed), 0, step)
                step_size = np.where(self.has_failed, 0, step_size)
            if previous_step_count + step_count > STEPS_BEFORE_SEPARATION_CHECK and self._direction.any():
                self.is_separated = find_separated_cells(step, self._direction, fits)
            self.converged = (step_size <= objective.step_tolerance) & ~self.has_failed & has_final_parameter
            needs_check = (step_size > objective.max_unchecked_step) | is_guess
            self.eta = self.eta + (self._halve_step(step, needs_check) if needs_check.any() else step)
            unfinished_count = cell_counts[~(self.converged | self.has_failed)].sum()
            if self.is_separated.any() or 2 * unfinished_count < cell_counts.sum():
                break
        if self.has_failed.any():
            mean = self._family.link.compute_mean(self.eta)
            is_at_bound = find_cells_fitted_at_bounds(self._responses.y, mean, self._direction, fits)
            is_at_bound &= fits.broadcast(self.has_failed)
            self.is_separated = self.is_separated | is_at_bound
            self.has_failed = self.has_failed & (fits.sum(is_at_bound) == 0)
        return step_count

    def _halve_step(self, step: Array, needs_check: Array) -> Array:
        """Return `step`, halved in each fit in `needs_check` until it doesn't raise the deviance."""
        weight, fits, compute_loss = self._responses.weight, self._cells.fit, self._objective.compute_loss
        loss = compute_loss(self.eta)
        rounding_error = 1e-13 * fits.sum(weight * np.abs(loss))
        for _ in range(MAX_HALVINGS):
            increase = fits.sum(weight * (compute_loss(self.eta + step) - loss))
            if not (is_worse := needs_check & ~(increase <= rounding_error)).any():
                break
            step = step * fits.broadcast(np.where(is_worse, 0.5, 1))
        return step
