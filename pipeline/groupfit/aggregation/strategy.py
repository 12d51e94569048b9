"""The choice of a first-pass strategy from a sample of rows. A poor choice costs a refinement pass, never accuracy."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from groupfit.aggregation.rows import RowSource, Variable
from groupfit.aggregation.sufficient_stats import mark_run_starts
from groupfit.linalg.arrays import Array
from groupfit.runtime.sql import render_sql

MIN_COMPENSATED_GROUP_SIZE = 1500  # rows, from which compensation costs less than the refinement that it avoids
MIN_ROWS_TO_COUNT_KEYS = 500_000  # with fewer, an extra pass over the keys can't save time


@dataclass(frozen=True)
class FirstPassStrategy:
    """How the first pass sums the rows."""

    origins: dict[Variable, float]
    is_guarded: bool  # test each row, instead of letting a NaN propagate to its group's sums and force a refinement
    is_compensated: bool  # use Kahan summation
    # Also use it for the products of two x. They are most of a wide model's sums but cancel least, and plain sums of
    # them save 16% with 20 x in groups of 2,000 rows.
    is_x_compensated: bool
    has_single_row_groups: bool  # nearly every group is one row, so sort the rows instead


def choose_strategy(rows: RowSource) -> FirstPassStrategy:
    """Choose the origins and the summation method from the sample of `rows`."""
    sample, columns = rows.sample, rows.columns
    group_size = _estimate_typical_group_size(rows)
    can_count_keys = rows.estimated_row_count >= MIN_ROWS_TO_COUNT_KEYS and rows.has_cheap_projection
    if has_counted_keys := group_size < 2 and can_count_keys:
        group_size = _estimate_mean_group_size(rows)
    samples = {variable: _read_values(sample, variable) for variable in [*columns.xs, *columns.ys]}
    has_missing = not all(np.isfinite(values).all() for values in samples.values())
    # With an origin of 0, the sums of a one-row group are exact, so small groups tolerate a larger offset.
    max_offset = 16 if group_size < 2 else 0.5
    origins = {variable: _choose_origin(values, variable, max_offset) for variable, values in samples.items()}
    return FirstPassStrategy(
        origins=dict.fromkeys(origins, 0.0) if columns.has_zero_origin else origins,
        is_guarded=has_missing or not rows.has_no_nulls or columns.has_weights,
        is_compensated=group_size > MIN_COMPENSATED_GROUP_SIZE,
        is_x_compensated=group_size > MIN_COMPENSATED_GROUP_SIZE * (3 if len(columns.xs) > 4 else 1),
        has_single_row_groups=has_counted_keys and group_size < 1.05,
    )


def estimate_rows_per_group(rows: RowSource, max_count: int) -> float:
    """Estimate the rows per group, up to `max_count`. The keys are counted only if the sample suggests fewer."""
    if _estimate_typical_group_size(rows) >= max_count:
        return max_count
    return min(max_count, _estimate_mean_group_size(rows) or max_count)


def _estimate_mean_group_size(rows: RowSource) -> float:
    """Estimate the mean rows per group by counting one key in 64. A sample can't tell groups of one from ten."""
    hashes = t"SELECT hash({rows.columns.keys:sql}) AS key FROM source_rows"
    sql = render_sql(t"SELECT count(*), count(DISTINCT if(key % 64 = 0, key, NULL)) FROM ({hashes})")
    [counts] = rows.run_query(sql, {}, 1)
    row_count, sampled_key_count = counts.row(0)
    return float(row_count / max(64 * sampled_key_count, 1))


def _estimate_typical_group_size(rows: RowSource) -> float:
    """Estimate the size of the groups that contain most rows, from how often the sample's keys repeat."""
    sample, keys = rows.sample, rows.columns.keys
    if not keys or sample.is_empty():
        return rows.estimated_row_count
    _, counts = np.unique(sample.select(keys).hash_rows().to_numpy(), return_counts=True)
    if len(counts) > 1 and mark_run_starts(sample, keys).sum() == len(counts):
        return float(counts.max())  # sorted by key, or no key repeats
    collision_rate = float((counts * (counts - 1)).sum()) / len(sample) ** 2
    # Among many equal groups, chance alone gives one of them a few times its expected count.
    largest_fraction = float(counts.max() - 3 * np.sqrt(counts.max())) / len(sample)
    return rows.estimated_row_count * max(collision_rate, largest_fraction)


def _read_values(sample: pl.DataFrame, variable: Variable) -> Array:
    """Return high + low of `variable` in `sample`, without its unit."""
    high = sample[variable.high].to_numpy()
    return high + sample[variable.low].to_numpy() if variable.low else high


@np.errstate(all="ignore")
def _choose_origin(values: Array, variable: Variable, max_offset: float) -> float:
    """Return the median of the finite `values`, or 0 if that lies within `max_offset` interquartile ranges of it."""
    finite = np.sort(values[np.isfinite(values)])
    if not len(finite):
        return 0.0
    lower, median, upper = (float(finite[len(finite) * quartile // 4]) for quartile in (1, 2, 3))
    if abs(median) <= max_offset * (upper - lower):
        return 0.0
    return float(round(median)) if variable.is_integer else median
