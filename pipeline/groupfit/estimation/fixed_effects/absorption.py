"""Centering of columns within the levels of a fixed effect, and the degrees of freedom that effects use.

By the Frisch–Waugh–Lovell theorem, regressing the demeaned y on the demeaned x gives the slopes and residuals of the
fit with a dummy for every level. An intercept is an effect with one level per fit.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from groupfit.linalg.arrays import Array, add_arrays
from groupfit.linalg.levels import Levels
lazy from groupfit.estimation.fixed_effects.connectivity import count_connected_components


class CenteredColumns(NamedTuple):
    """Columns minus their level means. A level's mean is anchor + mean."""

    anchor: Array  # by column and level
    mean: Array
    deviations: Array  # by column and cell


def center_columns(columns: Iterable[tuple[Array, Array | None]], weight: Array, levels: Levels) -> CenteredColumns:
    """Subtract each level's weighted mean from columns given as (origin, remainder).

    Values are first shifted by one of the level's own cells, its anchor, so that neither a large constant nor a
    difference between levels causes cancellation.
    """
    columns = list(columns)
    anchor, mean = np.zeros((2, len(columns), len(levels)))
    deviations = np.empty((len(columns), len(weight)))
    if not len(weight):
        return CenteredColumns(anchor, mean, deviations)
    level_weight = levels.sum(weight)
    divisor = level_weight + (level_weight == 0)
    for j, (origin, remainder) in enumerate(columns):
        anchor[j] = origin.take(levels.representative_cell)
        np.subtract(origin, levels.broadcast(anchor[j]), out=deviations[j])
        if remainder is not None:
            mean[j] = remainder.take(levels.representative_cell)
            deviations[j] += remainder - levels.broadcast(mean[j])
        mean_deviation = levels.sum(weight * deviations[j]) / divisor
        deviations[j] -= levels.broadcast(mean_deviation)
        mean[j] += mean_deviation
    return CenteredColumns(anchor, mean, deviations)


def count_effect_parameters(effects: Sequence[Levels]) -> Array:
    """Return the number of identified fixed-effect parameters in each fit.

    Two effects have one redundant level per connected component. A further effect is assumed to have as many as its
    maximum with any earlier effect. This is reghdfe's bound, and nearly always the exact rank.
    """
    parameter_count = add_arrays(levels.level_counts for levels in effects)
    if len(effects) == 1 or not len(effects[0]):
        return parameter_count
    for index, levels in enumerate(effects[1:], 1):
        parameter_count = parameter_count - np.maximum.reduce(
            [count_connected_components(earlier, levels) for earlier in effects[:index]]
        )
    return parameter_count


def find_non_singleton_cells(effects: Sequence[Levels], n: Array) -> Array | None:
    """Return the mask of cells left after iteratively removing singleton rows, or None if there are no singletons."""
    is_retained = None
    while True:
        row_counts = n if is_retained is None else n * is_retained
        singletons = [
            (levels, is_singleton) for levels in effects if (is_singleton := levels.sum(row_counts) == 1).any()
        ]
        if not singletons:
            return is_retained
        is_retained = (row_counts > 0) & ~np.logical_or.reduce(
            [levels.broadcast(is_singleton) for levels, is_singleton in singletons]
        )
