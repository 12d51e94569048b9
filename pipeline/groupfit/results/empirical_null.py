"""P-values from the empirical distribution of earlier scores, which need no assumption about the errors."""

from typing import Any

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa

from groupfit.linalg.arrays import Array

TAIL_FRACTION = 0.02  # of the reference scores, beyond which p is extrapolated
TAIL_SIZE_RANGE = (5, 20)  # a small reference uses a quarter of its scores as the tail, within this range
MIN_REFERENCE_GROWTH = 0.02  # merging new scores only at this growth keeps the total cost O(n log n)


def register_empirical_p_values(connection: duckdb.DuckDBPyConnection) -> None:
    """Register the SQL function `empirical_p_values` on `connection`."""
    types: list[Any] = [connection.sqltype(f"STRUCT(end_index BIGINT, score DOUBLE{p})[]") for p in ("", ", p DOUBLE")]
    options: dict[str, Any] = {"type": "arrow", "null_handling": "special"}
    connection.create_function("empirical_p_values", _add_p_values, types[:1], types[1], **options)


def _add_p_values(score_lists: pa.ChunkedArray) -> pa.Array:
    """Return each list of (end_index, score) as a list of (end_index, score, p)."""
    results = []
    for scores in pl.Series(score_lists):
        frame = scores.struct.unnest().sort("end_index", "score")
        p = compute_empirical_p_values(frame["end_index"].to_numpy(), frame["score"].to_numpy())
        results.append(frame.with_columns(p=pl.Series(p, nan_to_null=True)).to_struct().implode())
    return pl.concat(results).to_arrow()


def compute_empirical_p_values(time: Array, scores: Array) -> Array:
    """Return the p-value of each score among those with an earlier `time`, which is sorted. NaN if there are none."""
    p, reference = np.full(len(scores), np.nan), scores[:0]
    end = int(np.searchsorted(time, time[0], "right"))
    while (start := end) < len(scores):
        added = np.sort(scores[len(reference) : start])
        reference = np.insert(reference, np.searchsorted(reference, added), added)
        last = min(int(start * (1 + MIN_REFERENCE_GROWTH)), len(scores) - 1)
        end = int(np.searchsorted(time, time[last], "right"))
        p[start:end] = _compute_tail_probabilities(reference, scores[start:end])
    return p


@np.errstate(all="ignore")
def _compute_tail_probabilities(reference: Array, scores: Array) -> Array:
    """Return the probability that a new draw from the distribution of the sorted `reference` reaches each score.

    It is the score's rank, up to the threshold u below the k largest finite values. Beyond u is a Pareto tail. With
    Hill's sum H = Σ ln(value / u), a new value there exceeds s with probability (1 + ln(s / u) / H)^−k, which allows
    for the sampling error of the exponent.
    """
    size, finite_count = len(reference), int(np.searchsorted(reference, np.inf))
    p: Array = (1 + size - np.searchsorted(reference, scores)) / (size + 1)
    tail_size = max(int(TAIL_FRACTION * finite_count), min(finite_count // 4, TAIL_SIZE_RANGE[1]))
    if tail_size < TAIL_SIZE_RANGE[0]:
        return p
    threshold = reference[finite_count - tail_size - 1]
    hill_sum = np.log(reference[finite_count - tail_size : finite_count] / threshold).sum()
    if 0 < hill_sum < np.inf:
        in_tail = scores > threshold
        survival = (1 + np.log(scores[in_tail] / threshold) / hill_sum) ** -tail_size
        p[in_tail] = (size - finite_count + (tail_size + 1) * survival) / (size + 1)
    return p
