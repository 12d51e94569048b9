"""Reduction of a batch of cells to each fit's triangular factor, net of its intercept or fixed effects."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from groupfit.aggregation.merge import merge_runs
from groupfit.aggregation.sufficient_stats import SufficientStats
from groupfit.estimation.design_matrix.layout import DesignMatrixLayout, DesignPoints, LevelKeys
from groupfit.estimation.fixed_effects.absorption import center_columns
from groupfit.linalg.arrays import Array, is_broadcast_zeros
from groupfit.linalg.levels import Levels, SingleCellLevels
from groupfit.linalg.matrices import MAX_NARROW_COLUMNS
from groupfit.linalg.qr import Factor, WeightedRows, factorize_rows
from groupfit.runtime.streams import map_in_threads
lazy from groupfit.estimation.fixed_effects.connectivity import LevelPairs
lazy from groupfit.estimation.fixed_effects.demeaning import Demeaner

MAX_CHUNK_ENTRIES = 1 << 20  # a wide matrix is evaluated in chunks of this size
RELATIVE_DEMEANING_ERROR = 1e-12  # the residual norm of a fully absorbed column, relative to its norm
MIN_CELLS_FOR_THREADING = 500_000  # such a batch is one large group, whose columns are demeaned in parallel


@dataclass(frozen=True)
class DesignMatrix:
    """The design matrix, centered on each fit's means or fixed effects, or uncentered for a fit through the origin."""

    layout: DesignMatrixLayout
    effects: list[LevelKeys]  # the effect with the most levels comes first; an intercept is ()
    anchor: Array  # by column and level of the first effect
    effect_components: list[Array]  # by effect, column and level: the component beyond the anchor

    def compute_deviations(self, points: DesignPoints) -> Array:
        """Return the centered matrix at `points`, by column and point."""
        deviations = np.empty((self.layout.column_count, len(points.fit)))
        for j, (origin, remainder) in enumerate(self.layout.iter_column_values(points)):
            deviations[j] = origin - self.anchor[j].take(points.levels[self.effects[0]]) if self.effects else origin
            if remainder is not None:
                deviations[j] += remainder
            for keys, component in zip(self.effects, self.effect_components, strict=True):
                deviations[j] -= component[j].take(points.levels[keys])
        return deviations

    def iter_chunks(
        self, points: DesignPoints, vectors_per_point: int = 1
    ) -> Iterator[tuple[slice, DesignPoints, Array]]:
        """Yield (slice, points, deviations) in cache-sized chunks, allowing for `vectors_per_point` working vectors."""
        chunk_size = max(1, MAX_CHUNK_ENTRIES // (self.layout.column_count * vectors_per_point))
        for start in range(0, len(points.fit), chunk_size):
            chunk = points.select_points(slice(start, start + chunk_size))
            yield slice(start, start + chunk_size), chunk, self.compute_deviations(chunk)

    def compute_y_center(self, points: DesignPoints) -> tuple[Array | float, Array | float]:
        """Return the value that y is centered on at `points`, as (origin, remainder)."""
        if not self.effects:
            return 0.0, 0.0
        components = (
            component[-1].take(points.levels[keys])
            for keys, component in zip(self.effects, self.effect_components, strict=True)
        )
        return self.anchor[-1].take(points.levels[self.effects[0]]), sum(components)


@dataclass(frozen=True)
class FactoredDesign:
    """The design matrix of a batch with its triangular factor. Arrays are by column and fit."""

    matrix: DesignMatrix
    stats: SufficientStats  # of the cells
    factor: Factor  # of the matrix
    centered_factor: Factor  # differs from `factor` only in a fit through the origin
    weight: Array  # by fit
    means: Array
    net_ss: Array  # column sums of squares, net of the effects
    total_ss: Array  # centered sums of squares, before the effects are removed
    demeaning_error: Array | None  # bound on the norm that iterative demeaning leaves in a column
    converged: Array  # by fit
    cached_deviations: Array | None = None  # the matrix at the cells, if it is narrow

    @property
    def points(self) -> DesignPoints:
        return self.matrix.layout.make_points(self.stats.origin, self.stats.remainder)

    @property
    def has_intercept(self) -> bool:
        return self.matrix.effects == [()]

    @property
    def fits(self) -> Levels:
        return self.matrix.layout.levels[()]

    def iter_chunks(self, vectors_per_point: int = 1) -> Iterator[tuple[slice, DesignPoints, Array]]:
        """Yield (slice, points, deviations) for the cells in chunks, from the cached matrix if there is one."""
        if self.cached_deviations is None:
            yield from self.matrix.iter_chunks(self.points, vectors_per_point)
            return
        chunk_size, points = MAX_CHUNK_ENTRIES // (len(self.cached_deviations) * vectors_per_point), self.points
        for start in range(0, len(self.stats), chunk_size):
            cells = slice(start, start + chunk_size)
            yield cells, points.select_points(cells), self.cached_deviations[:, cells]


@np.errstate(all="ignore")
def factor_design(
    stats: SufficientStats,
    layout: DesignMatrixLayout,
    effects: Sequence[LevelKeys],
    through_origin: bool = False,
    thread_count: int = 1,
) -> FactoredDesign:
    """Factor the design matrix of each fit, given the sufficient statistics of its cells.

    A fit's cross products are the sum of the between-cell and within-cell cross products. So:

    1. Subtract the fixed effects, or else the fit's means, from each column of cell means.
    2. Factor those rows, weighted by their cells' weights, together with the rows of the cells' own factors.
    3. For a fit through the origin, add the means back as one more row.
    """
    is_numeric_only = [block.variable for block in layout.blocks] == list(range(stats.variable_count))
    if isinstance(layout.levels[()], SingleCellLevels) and is_numeric_only:
        design = _factor_single_cells(stats, layout)
    else:
        design = _factor_multiple_cells(stats, layout, effects or [()], thread_count)
    if not through_origin:
        return design
    factor = design.factor.add_row(design.weight, design.means)
    matrix = replace(design.matrix, effects=[], effect_components=[])
    return replace(design, matrix=matrix, factor=factor, net_ss=factor.sum_column_squares(), cached_deviations=None)


def _factor_single_cells(stats: SufficientStats, layout: DesignMatrixLayout) -> FactoredDesign:
    """Return the design of single-cell fits, whose statistics already are the factor."""
    anchor, remainder, factor = np.array(stats.origin), np.array(stats.remainder), stats.factor.to_dense()
    matrix, squares = DesignMatrix(layout, [()], anchor, [remainder]), factor.sum_column_squares()
    converged = np.ones(len(stats), bool)
    return FactoredDesign(
        matrix, stats, factor, factor, stats.weight, anchor + remainder, squares, squares, None, converged
    )


def _factor_multiple_cells(
    stats: SufficientStats, layout: DesignMatrixLayout, effects: Sequence[LevelKeys], thread_count: int
) -> FactoredDesign:
    """Run steps 1 and 2 of `factor_design` for fits with several cells."""
    fits = layout.levels[()]
    effects = sorted(effects, key=lambda keys: -len(layout.levels[keys]))
    merged, levels = _merge_cluster_cells(stats, layout, effects)
    points = DesignPoints({keys: partition.code for keys, partition in levels.items()}, merged.origin, merged.remainder)

    # 1.
    absorbed = _absorb_effects(
        layout, points, merged.weight, [levels[keys] for keys in effects], levels[()], thread_count
    )
    matrix = DesignMatrix(layout, list(effects), absorbed.anchor, absorbed.components)

    # 2.
    chunks = matrix.iter_chunks(points) if absorbed.deviations is None else [(slice(None), points, absorbed.deviations)]
    centering = (
        _LevelCentering(layout, points, merged.weight, levels[()]) if effects == [()] and _has_dummies(layout) else None
    )
    between = (
        WeightedRows(
            merged.weight[cells],
            centering.center_chunk(deviations, cells) if centering else deviations,
            levels[()].slice_cells(cells),
        )
        for cells, _, deviations in chunks
    )
    within = list(_iter_within_rows(merged, layout, points, levels))
    factor = factorize_rows(chain(between, within), layout.column_count, len(fits))
    if centering:
        centering.restore_factor(factor)

    # Recover each column's mean and total sum of squares from before the effects were removed.
    major, squares = levels[effects[0]], factor.sum_column_squares()
    level_weight = major.sum(merged.weight)
    if effects == [()]:
        means, total_ss, demeaning_error = absorbed.anchor + absorbed.components[0], squares, None
    else:
        overall = center_columns(
            zip(absorbed.anchor, absorbed.major_means, strict=True), level_weight, major.fit_partition
        )
        means, total_ss = overall.anchor + overall.mean, major.fit_partition.sum(level_weight * overall.deviations**2)
        if absorbed.squares is None:
            total_ss, demeaning_error = total_ss + squares, None
        else:
            within_ss = sum(rows.fit.sum(rows.weight * np.square(rows.columns)) for rows in within)
            total_ss = total_ss + absorbed.squares + within_ss
            demeaning_error = RELATIVE_DEMEANING_ERROR * np.sqrt(absorbed.squares)
    weight = major.fit_partition.sum(level_weight)
    return FactoredDesign(
        matrix,
        stats,
        factor,
        factor,
        weight,
        means,
        squares,
        total_ss,
        demeaning_error,
        absorbed.converged,
        absorbed.deviations,
    )


def _merge_cluster_cells(
    stats: SufficientStats, layout: DesignMatrixLayout, effects: Sequence[LevelKeys]
) -> tuple[SufficientStats, dict[LevelKeys, Levels]]:
    """Return the cells' statistics and levels, merging adjacent cells of equal effects and categories if X is wide.

    This halves the run time for a category of 100 levels with clustered standard errors.
    """
    required_keys = {(), *effects, *(coding.keys for block in layout.blocks for coding in block.codings)}
    levels = {keys: layout.levels[keys] for keys in required_keys}
    if layout.column_count <= max(MAX_NARROW_COLUMNS, 4 * stats.variable_count):
        return stats, levels
    starts = np.logical_or.reduce([np.diff(partition.code, prepend=-1) != 0 for partition in levels.values()])
    if 2 * np.count_nonzero(starts) > len(starts):
        return stats, levels
    return merge_runs(stats, starts), {
        keys: Levels(partition.code[starts], partition.fit, partition.fit_count) for keys, partition in levels.items()
    }


class _AbsorbedColumns(NamedTuple):
    """The decomposition of columns into fixed effects and, for a narrow matrix, the deviations from them."""

    anchor: Array
    components: list[Array]
    major_means: Array  # relative to the anchor, before other effects are removed
    squares: Array | None  # sums of squares net of the major effect, if there are other effects
    converged: Array
    deviations: Array | None


def _absorb_effects(
    layout: DesignMatrixLayout,
    points: DesignPoints,
    weight: Array,
    effects: list[Levels],
    fits: Levels,
    thread_count: int,
) -> _AbsorbedColumns:
    """Compute each effect's component of each column: exactly for the first effect, iteratively for the others."""
    major, minor = effects[0], effects[1:]
    demeaner = None
    if minor and len(weight):
        demeaner = Demeaner(LevelPairs(major, minor), weight, fits, [levels.sum(weight) for levels in effects])
    is_narrow, is_large = layout.column_count <= MAX_NARROW_COLUMNS, len(weight) >= MIN_CELLS_FOR_THREADING

    @np.errstate(all="ignore")
    def absorb_columns(values: list[tuple[Array, Array | None]]) -> _AbsorbedColumns:
        anchor, means, deviations = center_columns(values, weight, major)
        cached = deviations if is_narrow else None
        if demeaner is None:
            components = [means, *(np.zeros((len(values), 0)) for _ in minor)]
            return _AbsorbedColumns(anchor, components, means, None, np.ones(len(fits), bool), cached)
        squares = np.array([fits.dot(weight * column, column) for column in deviations])
        major_component, minor_components, converged = demeaner.demean_columns(deviations, squares)
        return _AbsorbedColumns(anchor, [means + major_component, *minor_components], means, squares, converged, cached)

    values = layout.iter_column_values(points)
    column_groups = iter(lambda: list(islice(values, 1 if is_large else MAX_NARROW_COLUMNS)), [])
    results = list(map_in_threads(absorb_columns, column_groups, thread_count if is_large else 1))
    if len(results) == 1:
        return results[0]
    anchor, components, means, squares, converged, deviations = zip(*results, strict=True)
    return _AbsorbedColumns(
        np.concatenate(anchor),
        [np.concatenate(effect_components) for effect_components in zip(*components, strict=True)],
        np.concatenate(means),
        np.concatenate(squares) if demeaner else None,
        np.logical_and.reduce(converged),
        np.concatenate(deviations) if is_narrow else None,
    )


def _iter_within_rows(
    stats: SufficientStats, layout: DesignMatrixLayout, points: DesignPoints, levels: dict[LevelKeys, Levels]
) -> Iterator[WeightedRows]:
    """Yield the within-cell variation as weighted rows, pooling the cells whose x are in the same columns."""
    if not stats.has_variation:
        return
    interaction_keys = {
        coding.keys for block in layout.blocks if block.variable is not None for coding in block.codings
    }
    shared_columns = reduce(Levels.cross_with, (levels[keys] for keys in sorted(interaction_keys)), levels[()])
    factor = factorize_rows(stats.factor.iter_rows(shared_columns), stats.variable_count, len(shared_columns))
    shared_points = points.select_points(shared_columns.representative_cell)
    for weight, row in zip(*factor, strict=True):
        yield WeightedRows(weight, layout.compute_column_changes(shared_points, row), shared_columns.fit_partition)


def _has_dummies(layout: DesignMatrixLayout) -> bool:
    """Return whether the first block consists of the dummies of one category with a base level."""
    first = layout.blocks[0]
    return first.variable is None and len(first.codings) == 1 and bool(first.codings[0].category.has_base)


class _LevelCentering:
    """Avoids cancellation when the levels of the first category have very different means.

    Numeric columns are factored about their mean in each level. That removes a multiple of each dummy, the difference
    between the level's mean and the base level's, which is then added back to the factor exactly.
    """

    def __init__(self, layout: DesignMatrixLayout, points: DesignPoints, weight: Array, fits: Levels) -> None:
        self._dummies = layout.blocks[0]
        numeric_blocks = [block for block in layout.blocks if block.variable is not None and not block.codings]
        self._numeric_columns = [block.start for block in numeric_blocks]
        self._dummy_indices = self._dummies.find_column_indices(points)
        self._levels = fits.split_by_rank(self._dummy_indices + 1, self._dummies.width + 1)
        means = [
            (points.origin[j], points.remainder[j]) for block in numeric_blocks if (j := block.variable) is not None
        ]
        self._centered = center_columns(
            [(high, None if is_broadcast_zeros(low) else low) for high, low in means], weight, self._levels
        )

    def center_chunk(self, deviations: Array, cells: slice) -> list[Array]:
        """Return the columns of a chunk, with the numeric ones centered within levels."""
        centered_columns = dict(zip(self._numeric_columns, self._centered.deviations[:, cells], strict=True))
        return [centered_columns.get(j, column) for j, column in enumerate(deviations)]

    def restore_factor(self, factor: Factor) -> None:
        """Add the differences between level means back into `factor`, in place."""
        levels, (anchor, mean, _), width = self._levels, self._centered, self._dummies.width
        base, column = levels.first_levels[levels.fit], self._dummy_indices[levels.representative_cell]
        # the last row is the base level
        mean_differences = np.zeros((width + 1, len(self._numeric_columns), levels.fit_count))
        mean_differences[column, :, levels.fit] = ((anchor - anchor[:, base]) + (mean - mean[:, base])).T
        factor.u[:width, self._numeric_columns] += np.einsum(
            "ikf,kjf->ijf", factor.u[:width, :width], mean_differences[:width]
        )
