"""Least squares from a triangular factor whose last column is y, with detection of aliased columns."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from groupfit.linalg.arrays import Array
from groupfit.linalg.matrices import dot
from groupfit.linalg.qr import Factor


class RankRevealedFactor(NamedTuple):
    """A factor in which aliased columns, those that depend linearly on earlier ones, have rows of zeros."""

    factor: Factor
    is_aliased: Array  # by column
    loadings: Array  # L = U⁻¹·diag(d)^-½, so that X·L is orthonormal and (XᵀWX)⁻¹ = L·Lᵀ
    aliases: Array  # column j, if it is aliased, is the linear combination of the columns that equals 0
    tolerance: Array  # by column, the largest norm of that combination that counts as 0


class Regression(NamedTuple):
    """The regression of a factor's last column on the others. The last four fields are RankRevealedFactor's."""

    slopes: Array  # 0 for an aliased column
    orthonormal_slopes: Array  # the coefficients on X·L, whose squares sum to the explained sum of squares
    sse: Array
    is_aliased: Array
    loadings: Array
    aliases: Array
    tolerance: Array


def drop_aliased_columns(factor: Factor, noise: Array) -> RankRevealedFactor:
    """Drop the aliased columns among the first len(noise). `noise` is the rounding error in each column's norm.

    1. Column j of U⁻¹ is the combination of the columns that gives the residual of column j, whose norm is √dⱼ.
    2. Column j is aliased if the noise in that combination's terms could account for that norm.
    3. Row j of the factor is then rotated into the later columns, as one more weighted row.
    """
    (d, u), column_count = factor, len(noise)
    inverse, aliases = np.zeros((2, column_count, column_count, d.shape[-1]))
    is_aliased, tolerance = np.zeros(noise.shape, bool), np.zeros(noise.shape)
    for j in range(column_count):
        # 1.
        inverse[j, j] = 1
        if j:
            inverse[:j, j] = -dot(inverse[:j, :j], u[:j, j])
        # 2.
        tolerance[j] = dot(np.abs(inverse[: j + 1, j]), noise[: j + 1]) if j else noise[j]
        is_aliased[j] = np.sqrt(d[j]) <= tolerance[j]
        if not len(aliased_fits := np.flatnonzero(is_aliased[j])):
            continue
        # 3.
        if d is factor.d:
            d, u = d.copy(), u.copy()
        if len(fits := aliased_fits[d[j, aliased_fits] > 0]):
            trailing = Factor(d[j + 1 :], u[j + 1 :, j + 1 :]).select_fits(fits)
            d[j + 1 :, fits], u[j + 1 :, j + 1 :, fits] = trailing.add_row(d[j, fits], u[j, j + 1 :][:, fits])
        d[j, aliased_fits], u[j, j + 1 :, aliased_fits] = 0, 0
        aliases[:, j, aliased_fits], inverse[:, j, aliased_fits] = inverse[:, j, aliased_fits], 0
    inverse /= np.sqrt(d[:column_count] + is_aliased)
    return RankRevealedFactor(Factor(d, u), is_aliased, inverse, aliases, tolerance)


def solve_least_squares(
    factor: Factor, noise: Array, priority: Sequence[int] = (), present: Array | None = None
) -> Regression:
    """Solve U·β = u_y by back substitution. For one x this is β̂₁ = S_xy / S_xx, with SSE = S_yy − β̂₁·S_xy.

    Of linearly dependent columns, the last in `priority` is dropped, as in R. Columns that aren't `present` in a fit
    are padding. `noise` is as in `drop_aliased_columns`.
    """
    (d, u), is_aliased, loadings, aliases, tolerance = drop_aliased_columns(factor, noise)
    y = len(d) - 1
    slopes = u[:y, y].copy()
    for j in reversed(range(y - 1)):
        slopes[j] -= dot(u[j, j + 1 : y], slopes[j + 1 :])
    regression = Regression(slopes, np.sqrt(d[:y]) * u[:y, y], d[y].copy(), is_aliased, loadings, aliases, tolerance)

    if list(priority) != sorted(priority) and len(fits := np.flatnonzero((is_aliased & present).any(axis=0))):
        permuted_factor = factor.select_fits(fits).select_columns([*priority, y])
        permuted = solve_least_squares(permuted_factor, noise[list(priority)][:, fits])
        inverse_order = np.argsort(priority)
        permuted = permuted._replace(aliases=permuted.aliases[:, inverse_order])
        for name, values in permuted._asdict().items():
            is_by_column = name not in ("orthonormal_slopes", "sse")
            getattr(regression, name)[..., fits] = values[inverse_order] if is_by_column else values
    return regression
