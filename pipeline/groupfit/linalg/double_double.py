"""Double-double arithmetic: a number is the nearest double, `high`, plus a remainder, `low`."""

from fractions import Fraction

import numpy as np

from groupfit.linalg.arrays import Array


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """Return a + b as the nearest double and the exact remainder (Knuth's TwoSum)."""
    rounded = a + b
    rounded_b = rounded - a
    return rounded, (a - (rounded - rounded_b)) + (b - rounded_b)


def scale_double_double(high: Array, low: Array, factor: Fraction) -> tuple[Array, Array]:
    """Return (high + low) · factor as a double-double, to about 31 digits (Dekker's product)."""
    high, low = two_sum(high, low)
    if factor == 1:
        return high, low
    nearest = float(factor)
    (a1, a2), (b1, b2) = _split_mantissa(high), _split_mantissa(np.array(nearest))
    product = high * nearest
    remainder = ((a1 * b1 - product) + a1 * b2 + a2 * b1) + a2 * b2
    return two_sum(product, remainder + (high * float(factor - Fraction(nearest)) + low * nearest))


def _split_mantissa(values: Array) -> tuple[Array, Array]:
    """Split doubles into two terms of at most 26 bits each, whose products are exact (Veltkamp's method)."""
    scaled = values * (2.0**27 + 1)
    upper = scaled - (scaled - values)
    return upper, values - upper
