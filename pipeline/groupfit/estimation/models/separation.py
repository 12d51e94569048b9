"""Detection of separation: outcomes that a GLM predicts perfectly as some coefficients tend to infinity.

Separated rows carry no information on the other coefficients, which are estimated from the remaining rows (Correia,
Guimarães and Zylkin 2019). A row can be separated only if its y is at a bound of the family: 0, or 1 if y is binary.
"""

from collections.abc import Sequence

import numpy as np

from groupfit.linalg.arrays import Array
from groupfit.linalg.levels import Levels

MAX_RELATIVE_DRIFT = 1e-10  # of a non-separated cell, relative to the step's largest move toward a bound
BOUND_TOLERANCE = 1e-9  # distance of μ from a bound, relative to the smaller of 1 and the fit's largest y
MIN_CERTIFICATE_MOVE = 0.01  # a separated η moves by about 1 in each step, or by 1/|η| with the probit link
MIN_RELATIVE_MOVE = 1e-6  # of a separated cell, relative to the step's largest move toward a bound


def find_bound_directions(y: Array, max_y: float) -> Array:
    """Return the direction in which η can diverge without lowering each cell's likelihood: -1, +1, or 0 for neither."""
    return np.asarray((y >= max_y).astype(np.int8) - (y <= 0))


def find_cells_in_mixed_levels(
    direction: Array, n: Array, intercepts: Sequence[Levels], effects: Sequence[Levels]
) -> Array:
    """Return the mask of cells left after excluding each level with its own intercept whose y are all at one bound.

    An exclusion can leave another level with one outcome, so this iterates. A singleton row of a fixed effect is always
    fitted exactly, so it is retained but doesn't count toward its other levels.
    """
    is_retained, row_counts = np.ones(len(direction), bool), n.astype(float)
    off_bound_masks = [direction != bound for bound in (-1, 1) if (direction == bound).any()]
    while off_bound_masks:
        previous_count = np.count_nonzero(row_counts)
        for levels in intercepts:
            has_single_outcome = np.logical_or.reduce(
                [levels.sum(row_counts * is_off_bound) == 0 for is_off_bound in off_bound_masks]
            )
            if has_single_outcome.any():
                is_excluded = levels.broadcast(has_single_outcome) & (row_counts > 0)
                is_retained &= ~is_excluded
                row_counts[is_excluded] = 0
        for levels in effects if len(effects) > 1 else ():
            if (is_singleton := levels.sum(row_counts) == 1).any():
                row_counts[levels.broadcast(is_singleton) & (direction == 0)] = 0
        if np.count_nonzero(row_counts) == previous_count:
            break
    return is_retained


def find_separated_cells(step: Array, direction: Array, fits: Levels) -> Array:
    """Return the mask of cells for which the `step` in η is a certificate of separation.

    A step is a linear combination of the columns. If it moves some cells toward their bounds and no other cell, the
    likelihood increases along it indefinitely (Albert and Anderson 1984). Under separation, IRLS steps converge to such
    a direction.
    """
    move_to_bound = step * direction
    gain, loss = fits.max(move_to_bound), fits.max(np.where(direction == 0, np.abs(step), -move_to_bound))
    is_certificate = (gain > MIN_CERTIFICATE_MOVE) & (loss <= MAX_RELATIVE_DRIFT * gain)
    return np.asarray(move_to_bound > fits.broadcast(np.where(is_certificate, MIN_RELATIVE_MOVE * gain, np.inf)))


def find_cells_fitted_at_bounds(y: Array, mean: Array, direction: Array, fits: Levels) -> Array:
    """Return the mask of cells whose fitted mean is numerically at their bound (ppmlhdfe's criterion on μ).

    With several effects, their working weights can become too small for the solver before any step is a certificate.
    """
    return np.asarray(
        (direction != 0) & (np.abs(y - mean) < BOUND_TOLERANCE * fits.broadcast(np.minimum(fits.max(y), 1)))
    )
