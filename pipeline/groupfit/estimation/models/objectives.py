"""The functions that IRLS minimizes: a fixed likelihood, and those with a parameter that is estimated for each fit.

Such a parameter, the negative binomial's θ or Huber's scale, is estimated again before each step. It depends on the
residual of each row, so those models have y as a cell key.
"""

from typing import NamedTuple

import numpy as np

from groupfit.aggregation.cells import Cells
from groupfit.families.family import MIN_VARIANCE, Family
from groupfit.linalg.arrays import Array

STEP_TOLERANCE = 3e-5  # on the largest change in η. Newton's method leaves an error of about its square
MAX_WORKING_RESIDUAL = 1e7  # enforced by raising the working weight, which doesn't change the solution


class CellResponses(NamedTuple):
    """The mean of y, the total weight and the offset of each cell."""

    y: Array
    weight: Array
    offset: Array

    def select_cells(self, indices: Array) -> CellResponses:
        return CellResponses(*(values[indices] for values in self))


def limit_working_residuals(score: Array, information: Array) -> tuple[Array, Array]:
    """Return `score`, and `information` raised to where their ratio is at most MAX_WORKING_RESIDUAL."""
    return score, np.maximum(information, np.abs(score) / MAX_WORKING_RESIDUAL + MIN_VARIANCE)


class Objective:
    """The negative log-likelihood of some cells, at a fixed `parameter` by fit. Subclasses estimate it from NaN."""

    max_steps = 100

    def __init__(self, family: Family, cells: Cells, responses: CellResponses, parameter: Array) -> None:
        self._family, self._fits, self._responses, self.parameter = family, cells.fit, responses, parameter
        self.step_tolerance: Array | float = STEP_TOLERANCE
        # With a canonical link, a Newton step that changes no η by more than 1 always lowers the deviance.
        self.max_unchecked_step = 1 if family.has_canonical_link else 0.25

    def update_parameter(self, eta: Array) -> Array:
        """Estimate the parameter at `eta`, and return the mask of fits in which it has converged."""
        return np.ones(len(self.parameter), bool)

    def compute_derivatives(self, eta: Array) -> tuple[Array, Array]:
        """Return each cell's score and working weight, for a weight of 1."""
        return limit_working_residuals(*self._bind_family().compute_newton_terms(self._responses.y, eta))

    def compute_loss(self, eta: Array) -> Array:
        """Return each cell's loss, for a weight of 1."""
        return self._bind_family().compute_loss(self._responses.y, eta)

    def _bind_family(self) -> Family:
        return self._family.bind_parameter(np.nan_to_num(self.parameter), self._fits.code)
