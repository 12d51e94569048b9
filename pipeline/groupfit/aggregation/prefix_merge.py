"""Prefix scans of sufficient statistics over many runs at once, with optional exponential decay."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from groupfit.aggregation.merge import merge_stats
from groupfit.aggregation.sufficient_stats import SufficientStats
from groupfit.linalg.arrays import Array, is_broadcast_zeros

DECAYED_N = "decayed_n"  # the name of the total of the rows' decay factors
MIN_ELEMENTS_PER_STEP = 1000  # with fewer, Python's overhead exceeds numpy's work


class ExponentialDecay(NamedTuple):
    """Weights that halve every `half_life`. Each element's statistics are weighted as of its `time`."""

    time: Array
    half_life: float

    def select_elements(self, indices: Array) -> ExponentialDecay:
        """Return the decay of the elements at `indices`."""
        return ExponentialDecay(self.time[indices], self.half_life)

    def decay_stats(self, stats: SufficientStats, since: Array, until: Array) -> SufficientStats:
        """Scale the weights by 2^((since − until) / half_life). Doing so before each merge prevents overflow."""
        scale = np.exp2((since - until) / self.half_life)
        d = [pivot if is_broadcast_zeros(pivot) else pivot * scale for pivot in stats.factor.d]
        totals = stats.totals | {DECAYED_N: stats.totals[DECAYED_N] * scale}
        return replace(stats, weight=stats.weight * scale, factor=stats.factor._replace(d=d), totals=totals)


def merge_prefixes(
    stats: SufficientStats, position: Array, order: Array, decay: ExponentialDecay | None = None
) -> tuple[SufficientStats, Array]:
    """Merge each element with those before it in its run. Return the results, and each element's index among them.

    The elements are stats[order], `position` is each one's index within its run, and `decay` has their times. The
    results end with the statistics of no rows.
    """
    max_length = position.max(initial=0) + 1
    if max_length * MIN_ELEMENTS_PER_STEP > len(position):
        return _merge_prefixes_pairwise(stats[order], position, decay)
    # There are enough runs to advance them in lockstep. With the longest first, each step is one slice.
    starts = np.flatnonzero(position == 0)
    starts = starts[np.argsort(-np.diff(starts, append=len(position)), kind="stable")]
    run_counts = np.bincount(position).tolist()  # at each step
    step_order = np.concatenate([starts[:count] + step for step, count in enumerate(run_counts)])
    elements = stats[order[step_order]]
    steps, end = [elements[: run_counts[0]]], run_counts[0]
    for count in run_counts[1:]:
        current, previous = slice(end, end + count), steps[-1] if count == len(steps[-1]) else steps[-1][:count]
        steps.append(merge_stats(_decay_to_next(previous, decay, step_order[current] - 1), elements[current]))
        end += count
    indices = np.empty_like(step_order)
    indices[step_order] = np.arange(len(step_order))
    return SufficientStats.concat([*steps, stats.make_empty()]), indices


def _merge_prefixes_pairwise(
    stats: SufficientStats, position: Array, decay: ExponentialDecay | None
) -> tuple[SufficientStats, Array]:
    """Scan a few long runs in two merges per element: merge adjacent pairs, scan those, then fill in even positions."""
    if not position.any():
        return SufficientStats.concat([stats, stats.make_empty()]), np.arange(len(position))
    first, odd = np.flatnonzero(position == 0), np.flatnonzero(position & 1)
    even = np.flatnonzero((position & 1 == 0) & (position > 0))
    pairs = merge_stats(_decay_to_next(stats[odd - 1], decay, odd - 1), stats[odd])
    pair_decay = decay and decay.select_elements(odd)
    indices = np.empty(len(position), np.intp)
    odd_prefixes, indices[odd] = merge_prefixes(pairs, position[odd] >> 1, np.arange(len(odd)), pair_decay)
    even_prefixes = merge_stats(_decay_to_next(odd_prefixes[indices[even - 1]], decay, even - 1), stats[even])
    indices[even], indices[first] = np.split(len(odd_prefixes) + np.arange(len(even) + len(first)), [len(even)])
    return SufficientStats.concat([odd_prefixes, even_prefixes, stats[first], stats.make_empty()]), indices


def _decay_to_next(stats: SufficientStats, decay: ExponentialDecay | None, elements: Array) -> SufficientStats:
    """Decay `stats` from the times of `elements` to the times of the elements that follow them."""
    return decay.decay_stats(stats, decay.time[elements], decay.time[elements + 1]) if decay else stats
