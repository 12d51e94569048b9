"""LDLᵀ factorization of sums of products, with error bounds that decide whether a group needs refinement."""

from dataclasses import dataclass, replace

import numpy as np

from groupfit.linalg.arrays import (
    EPSILON,
    RELATIVE_SS_FLOOR,
    UNDERFLOW_SS,
    Array,
    Triangle,
    add_arrays,
    list_upper_indices,
)
from groupfit.linalg.qr import EntrywiseFactor, Factor

MAX_RELATIVE_ERROR = 1e-9  # the documented error bound
REFINED_RELATIVE_ERROR = 1e-12  # a group that is refined is brought close to full precision
COLLINEAR_VARIANCE_INFLATION = 100  # above this, the x count as nearly collinear


@dataclass
class ProductSums:
    """Weighted sums of the deviations z from an origin."""

    n: Array
    weight: Array  # Σw
    linear: list[Array]  # Σw·zᵢ
    quadratic: Triangle  # Σw·zᵢ·zⱼ, for i ≤ j
    relative_error: Array | float  # a bound on the rounding error of each sum
    error_scales: list[Array] | None = None  # what that error is relative to, if not Σw·z²
    x_product_error: Array | float | None = None  # an additional relative error, in the products of two x


@dataclass
class FactorizedSums:
    """The variables' means, relative to the origin of the sums, and the factor of their centered sums of products."""

    means: list[Array]
    factor: EntrywiseFactor
    is_accurate: Array  # by group


def bound_summation_error(n: Array, is_compensated: bool) -> Array | float:
    """Bound the relative error of a sum of n terms. Repeated values round alike, so it grows with n, not √n."""
    return 2 * EPSILON if is_compensated else (n + 32) * (EPSILON / 16)


@np.errstate(all="ignore")
def factorize_sums(sums: ProductSums, basis: Triangle | None) -> FactorizedSums:
    """Compute the LDLᵀ (Cholesky) factorization of the centered sums, one column j at a time.

    The sums are of z, and the variables are origin + z·basis. The first pass has no basis.

    1. S_ij = Σzᵢ·zⱼ − n·z̄ᵢ·z̄ⱼ, minus the part that the variables before i explain. Then u_ij = S_ij / dᵢ and
       dⱼ = S_jj. For one x these are β̂₁ = S_xy / S_xx and SSE = S_yy − β̂₁·S_xy.
    2. Transform that column of the factor of z into a column of the factor of the variables.
    3. Bound the rounding error of the pivot dⱼ, and compare it with the tolerance.
    """
    size = len(sums.linear)
    means = [linear / (sums.weight + (sums.weight == 0)) for linear in sums.linear]
    norms = [np.sqrt(sums.error_scales[j] if sums.error_scales else sums.quadratic[j, j]) for j in range(size)]
    d: list[Array] = []
    divisors: list[Array] = []
    z_u: Triangle = {}  # the U of the factor of z
    u: Triangle = {}
    accuracy_checks, pivot_errors = [], []
    for j in range(size):
        # 1.
        residuals: list[Array] = []
        for i in range(j + 1):
            explained = add_arrays([sums.linear[i] * means[j], *(z_u[k, i] * residuals[k] for k in range(i))])
            residuals.append(sums.quadratic[i, j] - explained)
            if i < j:
                z_u[i, j] = residuals[i] / divisors[i]
        # 2.
        for i in range(j):
            u[i, j] = z_u[i, j]
            if basis:
                u[i, j] = add_arrays([u[i, j], basis[i, j], *(z_u[i, k] * basis[k, j] for k in range(i + 1, j))])
        # 3.
        pivot, error = residuals[j], _bound_pivot_error(sums, z_u, j, means, norms)
        if basis is None:
            is_significant = pivot > error
            pivot_errors.append(error / pivot)
            accuracy_checks.append((error < MAX_RELATIVE_ERROR * pivot) & (pivot > UNDERFLOW_SS))
        else:
            total_ss = add_arrays([np.maximum(pivot, 0), *(d[i] * u[i, j] * u[i, j] for i in range(j))])
            floor = RELATIVE_SS_FLOOR * total_ss
            is_significant = pivot > np.maximum(error, floor)
            has_underflowed = total_ss + error < UNDERFLOW_SS
            accuracy_checks.append((error < REFINED_RELATIVE_ERROR * pivot) | (error < floor) | has_underflowed)
        # A pivot below its error explains nothing of later variables. NaN is kept, to mark an overflow.
        d.append(np.abs(pivot * is_significant))
        divisors.append(np.where(is_significant, pivot, np.inf))

    if basis is None:
        accuracy_checks.append(_check_coefficient_accuracy(sums, means, d, pivot_errors))
    else:
        means = [add_arrays([means[j], *(means[i] * basis[i, j] for i in range(j))]) for j in range(size)]
    factor = Factor(d, {index: u[index] for index in list_upper_indices(size)})
    return FactorizedSums(means, factor, np.logical_and.reduce(accuracy_checks))


def _bound_pivot_error(sums: ProductSums, u: Triangle, j: int, means: list[Array], norms: list[Array]) -> Array:
    """Bound the absolute rounding error of pivot j.

    The pivot is the squared norm of a combination of 1 and the z, whose coefficients are column j of U⁻¹. For sums
    with the relative error γ, its error is γ·(the sum of the norms of that combination's terms)².
    """
    coefficients: dict[int, Array] = {}
    for i in reversed(range(j)):  # back substitution
        coefficients[i] = -add_arrays([u[i, j], *(u[i, k] * coefficients[k] for k in range(i + 1, j))])
    constant = add_arrays([means[j], *(coefficient * means[i] for i, coefficient in coefficients.items())])
    earlier_norms = [np.abs(coefficient) * norms[i] for i, coefficient in coefficients.items()]
    error = add_arrays([norms[j], np.abs(constant) * np.sqrt(sums.weight), *earlier_norms]) ** 2 * sums.relative_error
    x_norms = earlier_norms if j == len(means) - 1 else [norms[j], *earlier_norms]
    if sums.x_product_error is not None and x_norms:
        error = error + add_arrays(x_norms) ** 2 * sums.x_product_error
    return np.asarray(error)


def _check_coefficient_accuracy(
    sums: ProductSums, means: list[Array], d: list[Array], pivot_errors: list[Array]
) -> Array:
    """Return whether even a coefficient near 0 meets the error bound, given the relative `pivot_errors`.

    Its error is relative to its standard error, which shrinks with √n. Sums of products square the condition number
    of nearly collinear x, where a QR solution can have more digits than the bound requires, so the tolerance is lower.
    """
    is_inflated = [
        sums.quadratic[j, j] - sums.linear[j] * means[j] > COLLINEAR_VARIANCE_INFLATION * d[j]
        for j in range(1, len(d) - 1)
    ]
    tolerance = np.where(np.any(is_inflated, axis=0), REFINED_RELATIVE_ERROR, MAX_RELATIVE_ERROR)
    return np.asarray(pivot_errors[-1] * np.maximum.reduce(pivot_errors[:-1] or pivot_errors) * sums.n < tolerance**2)


def check_pooled_accuracy(sums: ProductSums, pool_starts: Array, response_count: int) -> tuple[ProductSums, Array]:
    """Return regularized sums, and a mask of the cells that are accurate enough as members of their pool.

    A pool is a run of cells that are only ever fitted together; `pool_starts` are the indices of their first cells.
    A cell with no more rows than coefficients has an SSE of 0, and so fails the check on its own. But every fit has at
    least the variation within its cells, so it suffices that the errors of all of a pool's cells are negligible beside
    that. The squares of such cells are raised by their error, so that no pivot is negative.

    This saves 30% on a panel with five rows per cell.
    """
    size, weight = len(sums.linear), sums.weight + (sums.weight == 0)
    ridge = 8 * size
    error = sums.relative_error if sums.x_product_error is None else sums.relative_error + sums.x_product_error

    def sum_by_pool(values: Array) -> Array:
        return np.add.reduceat(values.reshape(-1, response_count), pool_starts).ravel()

    within_cell_sums = {
        (i, j): sum_by_pool(value - sums.linear[i] * sums.linear[j] / weight)
        for (i, j), value in sums.quadratic.items()
    }
    error_scales = [sum_by_pool(sums.quadratic[j, j] * error) for j in range(size)]
    n = sum_by_pool(sums.n)
    pooled_sums = ProductSums(n, n, [np.zeros(len(n))] * size, within_cell_sums, ridge + 4, error_scales)
    is_pool_accurate = factorize_sums(pooled_sums, None).is_accurate
    cell_counts = np.diff(pool_starts, append=len(sums.n) // response_count)
    is_accurate = is_pool_accurate.reshape(-1, response_count).repeat(cell_counts, axis=0).ravel()
    inflation = 1 + ridge * error * (is_accurate & (sums.n > 1))
    diagonal = {(j, j): sums.quadratic[j, j] * inflation for j in range(size)}
    return replace(sums, quadratic=sums.quadratic | diagonal), is_accurate
