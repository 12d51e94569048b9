"""Student's t and F distributions for millions of fits. scipy is slow per value, but fits share few distinct df."""

from functools import cached_property, lru_cache

import numpy as np
from scipy.special import chdtrc, fdtrc, stdtr, stdtrit
lazy from numpy.polynomial import Chebyshev

from groupfit.linalg.arrays import Array

# Piecewise polynomials in the deviate √(2·decay), which interpolate scipy's values at Chebyshev nodes.
SEGMENT_COUNT, SEGMENTS_PER_UNIT, NODE_COUNT = 156, 4, 8
_CHEBYSHEV_NODES = (1 - np.cos((np.arange(NODE_COUNT) + 0.5) * np.pi / NODE_COUNT)) / 2
MIN_FITS_PER_TABLE = SEGMENT_COUNT * NODE_COUNT // 2  # each fit has about two terms to test
UNDERFLOW_DECAY = 750  # above this, p underflows to 0
# Effective df are all distinct, so their critical values come from one polynomial, which is within 1e-13 of scipy.
MAX_INTERPOLATED_DF, CRITICAL_VALUE_DEGREE = 20, 28


class StudentT:
    """The t distribution with one df per fit. An infinite df gives the normal distribution."""

    def __init__(self, df: Array) -> None:
        self.df = df

    @cached_property
    def _distinct_df(self) -> tuple[Array, Array, Array]:
        """The distinct df, each fit's index among them, and their counts. An undefined df is mapped to 0."""
        df = np.where(self.df > 0, self.df, 0)
        if df.max(initial=0) > 4 * len(df) or ((integer_df := df.astype(np.int64)) != df).any():
            return np.unique(df, return_inverse=True, return_counts=True)
        counts = np.bincount(integer_df)
        return np.flatnonzero(counts), (np.cumsum(counts > 0) - 1)[integer_df], counts[counts > 0]

    def compute_critical_value(self, confidence: float) -> Array:
        """Return the half-width of a two-sided confidence interval, in standard errors."""
        distinct, df_index, _ = self._distinct_df
        return np.negative(stdtrit(distinct, (1 - confidence) / 2))[df_index]

    @np.errstate(all="ignore")
    def compute_p_value(self, t: Array) -> Array:
        """Return two-sided p-values. Frequent df are interpolated: faster than scipy, and within 1e-11 of it."""
        t, (distinct, df_index, counts) = np.abs(t), self._distinct_df
        is_tabulated = (counts >= MIN_FITS_PER_TABLE) & (distinct >= 1) & (distinct < np.inf)
        if not is_tabulated.any():
            return _compute_exact_p_value(self.df, t)
        # The first table, like any out-of-range segment, is all NaN. NaN results fall back to scipy.
        tables = np.hstack(
            [
                np.full((NODE_COUNT, SEGMENT_COUNT + 1), np.nan),
                *map(_build_interpolation_table, distinct[is_tabulated].tolist()),
            ]
        )
        decay = _compute_decay(self.df, t)
        position = np.fmin(np.sqrt(2 * decay) * SEGMENTS_PER_UNIT, SEGMENT_COUNT)
        segment = position.astype(np.intp)
        fraction = position - segment
        segment += (np.cumsum(is_tabulated) * is_tabulated * (SEGMENT_COUNT + 1))[df_index]
        value = tables[-1].take(segment)
        for order in reversed(range(NODE_COUNT - 1)):  # Newton's form, by Horner's rule
            value *= fraction - _CHEBYSHEV_NODES[order]
            value += tables[order].take(segment)
        p: Array = np.exp(value - decay)
        p[(decay > UNDERFLOW_DECAY) & (decay < np.inf)] = 0
        fallback_indices = np.flatnonzero(~(p < 0.999) & (t >= 0))
        p[fallback_indices] = _compute_exact_p_value(self.df[fallback_indices], t[fallback_indices])
        return p

    @np.errstate(all="ignore")
    def compute_f_p_value(self, f: Array, constraint_count: Array) -> Array:
        """Return the p-values of F statistics. For an infinite df, constraint_count · f has a χ² distribution."""
        p = self.compute_p_value(np.sqrt(np.where(constraint_count == 1, f, np.nan)))
        if len(joint_indices := np.flatnonzero((constraint_count > 1) & (f >= 0))):
            f, constraint_count, df = f[joint_indices], constraint_count[joint_indices], self.df[joint_indices]
            is_normal = np.isinf(df)
            p[joint_indices[is_normal]] = chdtrc(constraint_count[is_normal], (constraint_count * f)[is_normal])
            p[joint_indices[~is_normal]] = fdtrc(constraint_count[~is_normal], df[~is_normal], f[~is_normal])
        return p


def interpolate_critical_value(df: Array, confidence: float) -> Array:
    """Return `StudentT(df).compute_critical_value(confidence)`, for `df` from 1 to MAX_INTERPOLATED_DF."""
    return np.asarray(np.exp(_fit_log_critical_value(confidence)(np.log(df))))


def _compute_exact_p_value(df: Array | float, t: Array) -> Array:
    return np.asarray(2 * stdtr(df, -t))


def _compute_decay(df: Array | float, t: Array) -> Array:
    """Return the dominant term of −log p. The remainder is smooth in √(2·decay), which tends to t for large df."""
    return np.asarray(df / 2 * np.log1p(t * t / df))


@lru_cache
def _fit_log_critical_value(confidence: float) -> Chebyshev:
    """Return the logarithm of the critical value as a polynomial in log df."""
    return Chebyshev.interpolate(
        lambda log_df: np.log(-stdtrit(np.exp(log_df), (1 - confidence) / 2)),
        CRITICAL_VALUE_DEGREE,
        [0, np.log(MAX_INTERPOLATED_DF)],
    )


@lru_cache(maxsize=256)
def _build_interpolation_table(df: float) -> Array:
    """Return Newton's divided differences of log p + decay, by order and segment."""
    deviate = (np.arange(SEGMENT_COUNT + 1) + _CHEBYSHEV_NODES[:, None]) / SEGMENTS_PER_UNIT
    t = np.sqrt(df * np.expm1(deviate * deviate / df))
    p = _compute_exact_p_value(df, t)
    table: Array = np.where(p > 1e-280, np.log(p) + _compute_decay(df, t), np.nan)
    table[:, -1] = np.nan
    for order in range(1, NODE_COUNT):
        table[order:] = (table[order:] - table[order - 1 : -1]) / (
            _CHEBYSHEV_NODES[order:] - _CHEBYSHEV_NODES[:-order]
        )[:, None]
    return table
