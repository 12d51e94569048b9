"""The effective counts of a fit whose rows have the decay weights λ of a half-life."""

from typing import NamedTuple

import numpy as np

from groupfit.aggregation.prefix_merge import DECAYED_N
from groupfit.config.model import Model
from groupfit.estimation.models.ols import Solution
from groupfit.linalg.arrays import Array


class DecayCounts(NamedTuple):
    """The counts, by fit."""

    net_decay_sum: Array  # Σλ, minus the fixed effect's part of tr A⁻¹B
    effective_n: Array  # Kish's (Σλ)² / Σλ²
    df: Array  # effective_n − K, or NaN if that is not positive


def compute_decay_counts(model: Model, solution: Solution) -> DecayCounts:
    """Return the counts of a fit with at most one fixed effect.

    Each level of the effect adds its Σλ²·w / Σλ·w to the trace. It adds that ratio, relative to Σλ² / Σλ, to K: about
    1 while it has recent rows, and 0 once they have decayed.
    """
    cells = solution.cells
    assert cells.squared_decay_stats is not None
    decay_sum, squared_sum = (
        cells.fit.sum(stats.totals[DECAYED_N]) for stats in (cells.stats, cells.squared_decay_stats)
    )
    effect_trace = np.zeros(len(cells))
    for effect in model.effects:
        levels = solution.design.matrix.layout.levels[effect.keys]
        ratios = levels.sum(cells.squared_decay_stats.weight) / levels.sum(cells.stats.weight)
        effect_trace = levels.fit_partition.sum(ratios)
    net_decay_sum = decay_sum - effect_trace
    df = net_decay_sum * decay_sum / squared_sum - solution.rank - model.has_intercept
    return DecayCounts(net_decay_sum, decay_sum * decay_sum / squared_sum, np.where(df > 0, df, np.nan))
