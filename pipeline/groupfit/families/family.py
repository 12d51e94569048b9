"""The record of everything that validation, aggregation, estimation, prediction and the report need of a family."""

from collections.abc import Callable
from dataclasses import dataclass
from string.templatelib import Template
from typing import NamedTuple

lazy import numpy as np

from groupfit.families.links import Array, Link

MIN_VARIANCE = 1e-290  # keeps a division by a variance that underflowed finite


class ResponseCheck(NamedTuple):
    """The validation of y."""

    build_invalid_sql: Callable[[str], Template]  # from SQL for y, the condition on an invalid value
    requirement: str  # completes "--family NAME requires", and gives a remedy


class DevianceTotal(NamedTuple):
    """A weighted sum over the rows that the deviance needs besides the mean and the sum of squares of y."""

    column: str  # in `stats`
    build_condition_sql: Callable[[str], Template]  # from SQL for y; other rows add 0
    build_summand_sql: Callable[[str], Template]


class LikelihoodTerms(NamedTuple):
    """The terms of the likelihood at y and η, for a weight and a dispersion of 1."""

    residual: Array  # y − μ
    variance: Array  # V(μ)
    score: Array  # ∂ℓ/∂η = (y − μ)·(dμ/dη) / V
    information: Array  # Fisher's, (dμ/dη)² / V: the working weight of IRLS


class NonCanonicalTerms(NamedTuple):
    """The functions that a canonical link would imply."""

    compute_variance: Callable[[Array], Array]  # V(μ) from η
    compute_derivatives: Callable[[Array, Array], tuple[Array, Array]]  # ∂ℓ/∂η and −∂²ℓ/∂η² ≥ 0, from y and η


@dataclass(frozen=True, kw_only=True)
class Family:
    """A distribution of y, with its link. Functions take η rather than μ, since 1 − μ would lose precision."""

    name: str
    link: Link
    non_canonical: NonCanonicalTerms | None = None
    compute_loss: Callable[[Array, Array], Array]  # −ℓ from y and η, up to a term that doesn't depend on η
    compute_unit_deviance: Callable[[Array, Array], Array]  # from y and η
    # The deviance of a cell's rows about their mean, from ȳ, Σw, Σw·(y − ȳ)² and the deviance total.
    compute_within_deviance: Callable[[Array, Array, Array, Array | float], Array]
    deviance_total: DevianceTotal | None = None
    response_check: ResponseCheck | None = None
    is_binary: bool = False  # y is the proportion of successes among trials
    has_estimated_dispersion: bool  # tests then use t. Otherwise the dispersion is 1, and tests use the normal
    default_se: str
    estimate_description: str = ""  # how to interpret a coefficient, for the report
    # The column in `fits` of a parameter that is estimated from each fit's residuals, so that y is a cell key.
    parameter_column: str | None = None
    from_parameter: Callable[[Array], Family] | None = None  # if the functions above depend on it

    @property
    def has_canonical_link(self) -> bool:
        return self.non_canonical is None

    @property
    def is_least_squares(self) -> bool:
        """Whether one least-squares solution from pooled cross products is the fit. Other families need IRLS."""
        return self.link.is_identity and self.has_canonical_link and not self.parameter_column

    def bind_parameter(self, parameter: Array | None, fit: Array) -> Family:
        """Return the family for points of the fits `fit`, given each fit's estimated `parameter`."""
        return self if self.from_parameter is None or parameter is None else self.from_parameter(parameter.take(fit))

    def compute_newton_terms(self, y: Array, eta: Array) -> tuple[Array, Array]:
        """Return the score and the observed information of each y at its η."""
        if self.non_canonical is None:
            return self.link.compute_residual_and_derivative(y, eta)
        return self.non_canonical.compute_derivatives(y, eta)

    def evaluate_likelihood(self, y: Array, eta: Array) -> LikelihoodTerms:
        """Return the residual, the variance, the score and the Fisher information of each y at its η."""
        residual, derivative = self.link.compute_residual_and_derivative(y, eta)
        if self.non_canonical is None:
            return LikelihoodTerms(residual, derivative, residual, derivative)
        variance, (score, _) = self.non_canonical.compute_variance(eta), self.compute_newton_terms(y, eta)
        return LikelihoodTerms(
            residual, variance, score, derivative * (derivative / np.maximum(variance, MIN_VARIANCE))
        )
