"""Demeaning by several fixed effects: one sparse linear system per batch, solved by conjugate gradients or LU.

Import this module lazily: scipy.sparse is slow to load.
"""

import threading
from collections.abc import Sequence
from itertools import pairwise, permutations
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array, diags_array
from scipy.sparse.csgraph import reverse_cuthill_mckee
lazy from scipy.sparse.linalg import splu

from groupfit.estimation.fixed_effects.connectivity import CrossWeightMatrix, LevelPairs, build_sparse_matrix
from groupfit.linalg.arrays import Array, add_arrays
from groupfit.linalg.levels import Levels

ROUND_TOLERANCES = (1e-12, 1e-13, 1e-13)  # per round of conjugate gradients, relative to the column's current norm
MAX_FAST_STEPS = 30  # a panel that needs more steps is weakly connected
MAX_STEPS = 50_000
MAX_ROUNDS = 40
MIN_REMAINING_SS_FRACTION = 1e-4  # if a round leaves less, its rounding error may be significant
DIRECT_SS_TOLERANCES = (1e-22, 1e-30)  # for a direct round's change, relative to the current and initial SS
RIDGE = 1e-13  # relative to level weight; the system is singular, since a constant can move between effects
MAX_FILL = 50_000_000  # nonzeros in the LU factor
FLOPS_PER_ENTRY = 50  # factorization flops in the time conjugate gradients spend on one matrix entry


class EffectComponents(NamedTuple):
    """The fixed effects' components of some columns, by column and level."""

    major_component: Array
    minor_components: list[Array]
    converged: Array  # by fit


class _DirectSolver(NamedTuple):
    """The sparse LU factor for the fits on which conjugate gradients converge slowly."""

    fits: Array  # mask of those fits
    levels: Array
    factor: Any


class Demeaner:
    """Removes the minor effects from columns already centered on the major effect, the one with the most levels.

    With D the dummies of the minor effects, W the weights and M the projection that removes the major effect:

    1. Solve DᵀW·M·D·a = DᵀW·v by conjugate gradients, which converge quickly on a well-connected panel.
    2. Where they converge slowly, as on chains, factor DᵀW·M·D instead. Such panels cause little fill-in.
    3. Subtract M·D·a from v and repeat (iterative refinement), which corrects the solver's rounding error.
    """

    def __init__(self, pairs: LevelPairs, weight: Array, fits: Levels, level_weights: Sequence[Array]) -> None:
        """`level_weights` has the sums of `weight` in the levels of each effect, with the major one first."""
        self._weight, self._fits, self._major, self._minor = weight, fits, pairs.major, pairs.minor
        self._bounds, self._codes, self._by_fit = pairs.bounds, pairs.minor_codes, pairs.minor_fits
        self._minor_weight = np.concatenate(level_weights[1:])
        size = len(self._minor_weight)
        self._cross_weights = CrossWeightMatrix(pairs, weight, level_weights[0])
        self._minor_cross_weights = (
            build_sparse_matrix(weight, list(permutations(self._codes, 2)), (size, size)) if self._codes[1:] else None
        )
        self._direct = _DirectSolver(np.zeros(len(fits), bool), np.zeros(0, np.intp), None)
        self._factor_lock = threading.Lock()  # columns may be demeaned concurrently

    def demean_columns(self, columns: Array, squares: Array) -> EffectComponents:
        """Remove the effects from `columns` in place, and return them. `squares` holds the sums of squares by fit."""
        major_component = np.zeros((len(columns), len(self._major)))
        minor_components = np.zeros((len(columns), len(self._minor_weight)))
        remaining_ss, is_solvable = squares, np.ones(len(self._fits), bool)
        for round_index in range(MAX_ROUNDS):
            # 1 and 2.
            sums = np.array([self._sum_by_minor_level(self._weight * column) for column in columns])
            target_ss = (
                ROUND_TOLERANCES[round_index] ** 2 * remaining_ss
                if round_index < len(ROUND_TOLERANCES)
                else np.full_like(remaining_ss, np.inf)
            )
            step, step_count, has_failed = self._solve_conjugate_gradients(sums, target_ss, MAX_STEPS)
            direct = self._direct
            if direct.factor:
                step[:, direct.levels] = direct.factor.solve(sums[:, direct.levels].T).T
            # 3.
            minor_components += step
            means, change_ss = self._cross_weights.compute_major_means(step), np.zeros_like(remaining_ss)
            major_component -= means
            for j, column in enumerate(columns):
                change = add_arrays(step[j].take(code) for code in self._codes)
                change -= self._major.broadcast(means[j])
                column -= change
                if direct.factor:
                    change_ss[j] = self._sum_squares(change)
            previous_ss, remaining_ss = remaining_ss, np.array([self._sum_squares(column) for column in columns])
            # A small residual doesn't imply a small error on a weakly connected panel, or for an almost fully absorbed
            # column.
            needs_refinement = (step_count > MAX_FAST_STEPS) | (
                remaining_ss < MIN_REMAINING_SS_FRACTION * previous_ss
            ).any(axis=0)
            is_unconverged = direct.fits & (
                change_ss > DIRECT_SS_TOLERANCES[0] * remaining_ss + DIRECT_SS_TOLERANCES[1] * squares
            ).any(axis=0)
            is_solvable &= direct.fits | ~has_failed
            if not (
                is_unconverged
                | (needs_refinement & is_solvable & ~direct.fits & (round_index + 1 < len(ROUND_TOLERANCES)))
            ).any():
                break
            for j, column in enumerate(columns):
                major_component[j] += self._remove_major_effect(column)
        return EffectComponents(major_component, self._split_by_effect(minor_components), is_solvable & ~is_unconverged)

    def solve_level_sums(self, sums: Sequence[Array], target_ss: Array) -> EffectComponents:
        """Return the effects of columns from their weighted `sums` in each effect's levels, without reading a cell.

        `target_ss` bounds the squared error by column and fit. Weakly connected fits don't converge.
        """
        major_means = sums[0] / self._cross_weights.major_weight
        residual = np.concatenate(sums[1:], axis=1) - self._cross_weights.compute_minor_sums(major_means)
        minor_components, _, has_failed = self._solve_conjugate_gradients(residual, target_ss, MAX_FAST_STEPS)
        major_component = major_means - self._cross_weights.compute_major_means(minor_components)
        return EffectComponents(major_component, self._split_by_effect(minor_components), ~has_failed)

    def _split_by_effect(self, minor_values: Array) -> list[Array]:
        return [minor_values[:, start:stop] for start, stop in pairwise(self._bounds)]

    def _sum_by_minor_level(self, values: Array) -> Array:
        return np.concatenate([levels.sum(values) for levels in self._minor])

    def _sum_squares(self, column: Array) -> Array:
        return self._fits.dot(self._weight * column, column)

    def _remove_major_effect(self, column: Array) -> Array:
        """Subtract the major effect's level means from `column` in place, and return them."""
        mean = self._major.sum(self._weight * column) / self._cross_weights.major_weight
        column -= self._major.broadcast(mean)
        return np.asarray(mean)

    def _apply_system(self, steps: Array) -> Array:
        """Return DᵀW·M·D·step for each column."""
        product = self._minor_weight * steps - self._cross_weights.compute_minor_sums(
            self._cross_weights.compute_major_means(steps)
        )
        return np.asarray(
            product
            if self._minor_cross_weights is None
            else product + np.array([self._minor_cross_weights @ vector for vector in steps])
        )

    def _solve_conjugate_gradients(self, residual: Array, target_ss: Array, max_steps: int) -> tuple[Array, int, Array]:
        """Return the solution, the step count, and the mask of fits that did not reach `target_ss`.

        The preconditioner is the diagonal of level weights. Each fit and column is a separate system with its own
        target.
        """
        by_fit = self._by_fit
        solution, direction = np.zeros_like(residual), residual / self._minor_weight
        squared_norm = by_fit.sum(residual * direction)
        is_active, step_count, next_check_step = (squared_norm > target_ss) & ~self._direct.fits, 0, MAX_FAST_STEPS
        while is_active.any() and step_count < max_steps:
            product, is_unsolved = direction.copy(), is_active.any(axis=1)
            product[is_unsolved] = self._apply_system(direction[is_unsolved])
            curvature = by_fit.sum(direction * product)
            is_active &= curvature > 0
            step_length = by_fit.broadcast(np.where(is_active, squared_norm / curvature, 0))
            solution, residual = solution + step_length * direction, residual - step_length * product
            preconditioned = residual / self._minor_weight
            previous_norm, squared_norm = squared_norm, by_fit.sum(residual * preconditioned)
            is_active &= squared_norm > target_ss
            direction = (
                preconditioned + by_fit.broadcast(np.where(is_active, squared_norm / previous_norm, 0)) * direction
            )
            step_count = step_count + 1
            if step_count == next_check_step < max_steps and is_active.any():
                self._factor_if_cheap(
                    np.asarray(is_active.any(axis=0)), FLOPS_PER_ENTRY * step_count * self._cross_weights.entry_count
                )
                is_active, next_check_step = is_active & ~self._direct.fits, 2 * next_check_step
        return solution, step_count, np.asarray((squared_norm > target_ss).any(axis=0))

    def _factor_if_cheap(self, is_slow: Array, flop_budget: float) -> None:
        """Switch the slow fits to the direct solver, if a bound on its cost is within `flop_budget`."""
        with self._factor_lock:
            if not (is_slow & ~self._direct.fits).any():
                return
            fits = is_slow | self._direct.fits
            levels = np.flatnonzero(self._by_fit.broadcast(fits))
            cross_weights = self._cross_weights.sparse.tocsr()[:, levels]
            if np.square(np.diff(cross_weights.indptr), dtype=float).sum() > min(flop_budget, 4 * MAX_FILL):
                return
            system = diags_array(self._minor_weight[levels] * (1 + RIDGE))
            system = system - cross_weights.T @ (diags_array(1 / self._cross_weights.major_weight) @ cross_weights)
            if self._minor_cross_weights is not None:
                system = system + self._minor_cross_weights.tocsr()[levels][:, levels]
            row_fill = _bound_row_fill(csr_array(system))
            if row_fill.sum() <= MAX_FILL and np.square(row_fill).sum() <= flop_budget:
                options = {"SymmetricMode": True}
                self._direct = _DirectSolver(fits, levels, splu(system.tocsc(), "MMD_AT_PLUS_A", 0, options=options))


def _bound_row_fill(system: csr_array[np.float64]) -> Array:
    """Return a bound on the nonzeros in each row of the factor: the envelope in reverse Cuthill–McKee order.

    A hub, a level connected to very many others such as a year, is eliminated last and adds one entry to every row.
    """
    size = system.shape[0]
    non_hubs = np.flatnonzero(np.diff(system.indptr) <= 10 * np.sqrt(size))
    if not len(non_hubs):
        return np.arange(size, dtype=float)
    system = system[non_hubs][:, non_hubs]
    order = reverse_cuthill_mckee(system, symmetric_mode=True)
    system = system[order][:, order]
    first = np.minimum.reduceat(system.indices, system.indptr[:-1])
    hub_count = size - len(non_hubs)
    return np.concatenate([np.arange(len(order)) - first + hub_count, np.arange(hub_count)], dtype=float)
