"""Newton's method for well-conditioned GLMs, by the normal equations on the sums of each level.

Unlike a step of IRLS, a step demeans and factors no column of cells, and so takes about half the time. It only finds
η: the estimates still come from factoring the working problem there.
"""

from collections.abc import Sequence
from functools import partial
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np

from groupfit.estimation.models.objectives import STEP_TOLERANCE, CellResponses
from groupfit.families.family import Family
from groupfit.linalg.arrays import Array
from groupfit.linalg.levels import Levels
from groupfit.runtime.streams import map_in_threads
lazy from groupfit.estimation.fixed_effects.connectivity import LevelPairs
lazy from groupfit.estimation.fixed_effects.demeaning import Demeaner

MAX_STEPS = 10
MAX_STEP_SIZE = 5  # in η, after the first step. Longer steps may need halving
MIN_EIGENVALUE = 1e-6  # of XᵀWX net of the effects, with each x scaled by its uncentered norm
# Of the regressions on the effects. The first step is far from exact anyway, and an error in an x only scales a step.
FIRST_TOLERANCE, X_TOLERANCE, RESIDUAL_TOLERANCE = 1e-4, 1e-9, 1e-12
MIN_UNFINISHED_FRACTION = 0.05  # of the cells. IRLS on fewer costs less than another step on all
NEAR_CONVERGENCE_STEP_SIZE = 0.1  # at most three more steps follow, which is worth it for any fit
MIN_CHUNK_CELLS = 1 << 16  # the arrays of such a chunk stay in the CPU cache


class _Chunk(NamedTuple):
    """A slice of the cells. Each partition is the range of its levels there, and those levels numbered from 0."""

    cells: slice
    fits: tuple[slice, Levels]
    effects: list[tuple[slice, Levels]]


class NormalEquationsSolver:
    """Takes full Newton steps on `eta`, in chunks of cells. `effects` starts with the one that has the most levels."""

    def __init__(
        self,
        family: Family,
        responses: CellResponses,
        xs: Sequence[Array],
        fits: Levels,
        effects: Sequence[Levels],
        eta: Array,
    ) -> None:
        self._family, self._responses, self._xs, self._fits, self._effects = family, responses, xs, fits, effects
        self.eta, self._weight = eta.copy(), np.empty(len(eta))
        self._pairs = LevelPairs(effects[0], effects[1:]) if effects[1:] else None
        # A chunk may have sums for all levels, so it must have more cells than those.
        chunk_size = max(MIN_CHUNK_CELLS, 2 * len(effects[0]))
        slices = (slice(start, start + chunk_size) for start in range(0, len(eta), chunk_size))
        self._chunks = [
            _Chunk(cells, fits.renumber_slice(cells), [levels.renumber_slice(cells) for levels in effects])
            for cells in slices
        ]

    def run_steps(self, guess: Array, is_present: Array, thread_count: int) -> Array:
        """Step from `guess`, and return the mask of fits that converged. The `eta` of the others is meaningless.

        A fit is abandoned if it may be collinear, separated or weakly connected. `is_present` is by x and fit.
        """
        fit_count = len(self._fits)
        cell_counts, is_valid = np.bincount(self._fits.code, minlength=fit_count), np.ones(fit_count, bool)
        for step_index in range(MAX_STEPS):
            products, level_sums = self._sum_chunks(None if step_index else guess, thread_count)
            tolerances = np.array([*[X_TOLERANCE] * len(self._xs), RESIDUAL_TOLERANCE])
            slopes, components, is_valid = self._solve_step(
                products, level_sums, tolerances if step_index else np.array([FIRST_TOLERANCE]), is_present, is_valid
            )
            if step_index and self._family.link.is_log and self._family.has_canonical_link:
                self._correct_poisson_step(components, level_sums)
            step_size = np.zeros(fit_count)
            chunk_sizes = map_in_threads(partial(self._apply_step, slopes, components), self._chunks, thread_count)
            for chunk, sizes in zip(self._chunks, chunk_sizes, strict=True):
                step_size[chunk.fits[0]] = np.maximum(step_size[chunk.fits[0]], sizes)
            is_valid &= step_size < (MAX_STEP_SIZE if step_index else np.inf)
            converged = is_valid & (step_size <= STEP_TOLERANCE) & (step_index > 0)
            is_unfinished = is_valid & ~converged
            is_worthwhile = cell_counts[is_unfinished].sum() >= MIN_UNFINISHED_FRACTION * len(self.eta)
            if not (is_worthwhile or (step_size[is_unfinished] < NEAR_CONVERGENCE_STEP_SIZE).any()):
                break
        return converged

    def _sum_chunks(self, guess: Array | None, thread_count: int) -> tuple[Array, list[Array]]:
        """Return the sums of `_sum_chunk` over all cells."""
        x_count = len(self._xs)
        products = np.zeros((x_count, x_count + 1, len(self._fits)))
        level_sums = [np.zeros((x_count + 2, len(levels))) for levels in self._effects]
        results = map_in_threads(partial(self._sum_chunk, guess), self._chunks, thread_count)
        for chunk, (chunk_products, chunk_sums) in zip(self._chunks, results, strict=True):
            products[..., chunk.fits[0]] += chunk_products
            for (level_range, _), totals, sums in zip(chunk.effects, level_sums, chunk_sums, strict=True):
                totals[:, level_range] += sums
        return products, level_sums

    @np.errstate(all="ignore")
    def _sum_chunk(self, guess: Array | None, chunk: _Chunk) -> tuple[Array, list[Array]]:
        """Return XᵀW·[X r] by fit, and each effect's sums of W·[X r 1] by level. r is the working residual."""
        cells, (_, fits) = chunk.cells, chunk.fits
        y, prior_weight, _ = (values[cells] for values in self._responses)
        xs, eta = [x[cells] for x in self._xs], self.eta[cells]
        score, information = self._family.compute_newton_terms(y, eta if guess is None else guess[cells])
        if guess is not None:
            score = score + information * (guess[cells] - eta)
        weight = np.multiply(prior_weight, information, out=self._weight[cells])
        weighted = [*(weight * x for x in xs), prior_weight * score, weight]
        products = np.empty((len(xs), len(xs) + 1, len(fits)))
        for i, j in combinations_with_replacement(range(len(xs)), 2):
            products[i, j] = products[j, i] = fits.dot(xs[i], weighted[j])
        for i, x in enumerate(xs):
            products[i, -1] = fits.dot(x, weighted[-2])
        return products, [np.array([levels.sum(values) for values in weighted]) for _, levels in chunk.effects]

    def _solve_step(
        self, products: Array, level_sums: list[Array], tolerances: Array, is_present: Array, is_valid: Array
    ) -> tuple[Array, list[Array], Array]:
        """Return the step's slopes by fit and each effect's values by level, and the fits that are still valid.

        1. Regress each x and r on the effects.
        2. Subtract the explained part from `products`, and solve for the slopes (Frisch–Waugh–Lovell).
        3. The effects of the step are those of r, minus those of X·slopes.
        """
        sums, level_weights = [values[:-1] for values in level_sums], [values[-1] for values in level_sums]
        squares = np.diagonal(products).T
        # 1.
        if self._pairs is None:
            components = [sums[0] / level_weights[0]]
        else:
            # The error of r is absolute, as η's is.
            total_weight = self._effects[0].fit_partition.sum(level_weights[0])
            target_ss = np.square(tolerances)[:, None] * np.vstack([squares, total_weight])
            demeaner = Demeaner(self._pairs, self._weight, self._fits, level_weights)
            major, minor, is_solved = demeaner.solve_level_sums(sums, np.where(is_valid, target_ss, np.inf))
            components, is_valid = [major, *minor], is_valid & is_solved
        # 2.
        net_products = products.copy()
        for levels, effect_sums, component in zip(self._effects, sums, components, strict=True):
            for row, x_sums in zip(net_products, effect_sums, strict=False):
                row -= levels.fit_partition.sum(x_sums * component)
        slopes, is_regular = _solve_scaled_systems(net_products, squares, is_present)
        # 3.
        steps = [
            component[-1] - (levels.fit_partition.broadcast(slopes) * component[:-1]).sum(axis=0)
            for levels, component in zip(self._effects, components, strict=True)
        ]
        return slopes, steps, is_valid & is_regular

    def _correct_poisson_step(self, components: list[Array], level_sums: list[Array]) -> None:
        """Add the second-order term of each level's step to `components`, which saves about two steps in six.

        On its own, a level with m = Σ(y − μ)/Σμ would take the Newton step m, whereas its exact step is ln(1 + m).
        """

        def compute_correction(sums: Array) -> Array:
            mean_residual = sums[0] / sums[1]
            return np.asarray(np.log1p(mean_residual) - mean_residual)

        for index, (levels, component, sums) in enumerate(zip(self._effects, components, level_sums, strict=True)):
            component += compute_correction(sums[-2:])
            if index:  # the major effect already corrects the fit's mean
                component -= compute_correction(levels.fit_partition.sum(sums[-2:])).take(levels.fit)

    @np.errstate(all="ignore")
    def _apply_step(self, slopes: Array, components: list[Array], chunk: _Chunk) -> Array:
        """Add the step to the chunk's η, and return its largest size in each of the chunk's fits."""
        fit_range, fits = chunk.fits
        step = np.zeros(len(fits.code))
        for (level_range, levels), component in zip(chunk.effects, components, strict=True):
            step += levels.broadcast(component[level_range])
        for x, slope in zip(self._xs, slopes, strict=True):
            step += fits.broadcast(slope[fit_range]) * x[chunk.cells]
        self.eta[chunk.cells] += step
        return fits.max(np.abs(step, out=step))


def _solve_scaled_systems(systems: Array, squares: Array, is_present: Array) -> tuple[Array, Array]:
    """Solve each fit's [A b] for A⁻¹·b. Also return whether A, scaled by √`squares`, has no small eigenvalue."""
    scale, identity = np.where(is_present, 1 / np.sqrt(squares), 0).T, np.eye(len(squares))
    matrices = systems[:, :-1].T * scale[:, None] * scale[..., None] + identity * ~is_present.T[:, None]
    is_regular = np.isfinite(matrices).all(axis=(1, 2))
    matrices[~is_regular] = identity
    eigenvalues, vectors = np.linalg.eigh(matrices)
    solution = np.matvec(vectors, np.vecmat(systems[:, -1].T * scale, vectors) / eigenvalues) * scale
    return solution.T, is_regular & (eigenvalues >= MIN_EIGENVALUE).all(axis=1)
