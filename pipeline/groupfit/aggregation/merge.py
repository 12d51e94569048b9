"""Merging of sufficient statistics without subtraction, for file batches, roll-ups, windows and workers alike."""

from collections.abc import Iterable, Iterator

import numpy as np

from groupfit.aggregation.sufficient_stats import COUNT_OVERFLOW_MESSAGE, KeyedStats, SufficientStats, mark_run_starts
from groupfit.errors import DataError
from groupfit.linalg.arrays import Array, has_nonzero
from groupfit.linalg.qr import Factor


@np.errstate(all="ignore")
def merge_stats(a: SufficientStats, b: SufficientStats) -> SufficientStats:
    """Return the statistics of the rows of `a` and `b` together, group by group.

    This is the pairwise update of Chan, Golub and LeVeque. With the weights W_a and W_b, and δ = mean_b − mean_a:

    1. mean = mean_a + δ · W_b / (W_a + W_b)
    2. S = S_a + S_b + δ·δᵀ · W_a·W_b / (W_a + W_b), by rotating the rows of b's factor, and δ, into a's factor.
    """
    # 1.
    size, weight = a.variable_count, a.weight + b.weight
    divisor = weight + (weight == 0)
    deltas = [(b.origin[j] - a.origin[j]) + (b.remainder[j] - a.remainder[j]) for j in range(size)]
    b_fraction = b.weight / divisor
    origin, remainder = a.origin, [a.remainder[j] + b_fraction * deltas[j] for j in range(size)]
    # Updating a's mean loses digits if a has little of the weight. Then b's mean is updated instead.
    if (is_b_dominant := a.weight * 16 < b.weight).any():
        a_fraction = a.weight / divisor
        origin = [np.where(is_b_dominant, b.origin[j], origin[j]) for j in range(size)]
        remainder = [
            np.where(is_b_dominant, b.remainder[j] - a_fraction * deltas[j], remainder[j]) for j in range(size)
        ]
    nearest = [origin[j] + remainder[j] for j in range(size)]
    remainder = [remainder[j] - (nearest[j] - origin[j]) for j in range(size)]

    # 2.
    factor = Factor(list(a.factor.d), dict(a.factor.u))
    for i in range(size - 1):
        if has_nonzero(b.factor.d[i]):  # the factor of a single row is 0
            factor.rotate_in_row(b.factor.d[i], [np.ones(()), *(b.factor.u[i, j] for j in range(i + 1, size))])
    factor.d[-1] = factor.d[-1] + b.factor.d[-1]
    factor.rotate_in_row(a.weight * b_fraction, deltas)

    n, dropped = _add_counts(a.n, b.n), _add_counts(a.dropped, b.dropped)
    totals = {name: a.totals[name] + b.totals[name] for name in a.totals}
    return SufficientStats(n, dropped, weight, nearest, remainder, factor, totals)


def _add_counts(a: Array, b: Array) -> Array:
    """Add row counts. They are never negative, so a negative sum is an integer overflow."""
    total = a + b
    if total.min(initial=0) < 0:
        raise DataError(f"{COUNT_OVERFLOW_MESSAGE}.")
    return total


def index_within_runs(is_start: Array) -> Array:
    """Return each element's zero-based index within its run, given a mask of where the runs start."""
    starts = np.flatnonzero(is_start)
    indices = np.arange(len(is_start))
    indices -= np.repeat(starts, np.diff(starts, append=len(is_start)))
    return indices


def merge_equal_keys(batches: Iterable[KeyedStats]) -> Iterator[KeyedStats]:
    """Yield batches with one element per distinct key, from a stream that is sorted by key."""
    pending = None
    for batch in batches:
        # The last key of a batch may continue in the next.
        if pending and pending.keys[-1].equals(batch.keys[0]):
            pending, batch = pending[:-1], KeyedStats.concat([pending[-1:], batch])
        if pending:
            yield pending
        is_start = mark_run_starts(batch.keys, batch.keys.columns)
        pending = (
            batch if is_start.all() else KeyedStats(batch.keys.filter(is_start), merge_runs(batch.stats, is_start))
        )
    if pending:
        yield pending


def merge_runs(stats: SufficientStats, is_start: Array) -> SufficientStats:
    """Merge each run of elements into one by pairwise reduction, given a mask of where the runs start."""
    position = index_within_runs(is_start)
    while position.any():
        even, odd = np.flatnonzero(position & 1 == 0), np.flatnonzero(position & 1)
        merged = merge_stats(stats[odd - 1], stats[odd])
        stats = merged if len(odd) == len(even) else stats[even].replace_groups(odd - 1 - np.arange(len(odd)), merged)
        position = position[even] >> 1
    return stats
