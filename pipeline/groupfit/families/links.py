"""Link functions η = g(μ), which relate the mean of y to the linear predictor."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

lazy import numpy as np
lazy from scipy import special

type Array = np.ndarray[Any, Any]  # an alias is evaluated lazily, so annotations don't import numpy


@dataclass(frozen=True, kw_only=True)
class Link:
    """A strictly increasing link function."""

    name: str
    compute_eta: Callable[[Array], Array]  # g(μ)
    compute_mean: Callable[[Array], Array]  # g⁻¹(η)
    compute_residual_and_derivative: Callable[[Array, Array], tuple[Array, Array]]  # y − μ and dμ/dη, from y and η
    vega_mean: str  # g⁻¹ as a Vega expression, with {} for η
    has_ratios: bool = False  # exp of a coefficient is a ratio of means or of odds

    @property
    def is_identity(self) -> bool:
        """Whether effects and offsets add to the mean."""
        return self.name == "identity"

    @property
    def is_log(self) -> bool:
        """Whether effects and offsets multiply the mean."""
        return self.name == "log"


def _linearize_log(y: Array, eta: Array) -> tuple[Array, Array]:
    """Return y − μ and dμ/dη = μ."""
    mean = np.exp(eta)
    return y - mean, mean


def _linearize_logit(y: Array, eta: Array) -> tuple[Array, Array]:
    """Return y − μ and dμ/dη = μ·(1 − μ), from the smaller of μ and 1 − μ to avoid cancellation."""
    odds = np.exp(-np.abs(eta))
    larger = 1 / (1 + odds)
    smaller = odds * larger
    return (y - ~np.signbit(eta)) + np.copysign(smaller, eta), smaller * larger


def _linearize_probit(y: Array, eta: Array) -> tuple[Array, Array]:
    """Return y − μ and dμ/dη = φ(η), from the smaller of μ and 1 − μ to avoid cancellation."""
    smaller = special.ndtr(-np.abs(eta))
    return (y - ~np.signbit(eta)) + np.copysign(smaller, eta), np.exp(-eta * eta / 2) / math.sqrt(math.tau)


IDENTITY = Link(
    name="identity",
    compute_eta=lambda mean: mean,
    compute_mean=lambda eta: eta,
    compute_residual_and_derivative=lambda y, eta: (y - eta, np.ones_like(eta)),
    vega_mean="{}",
)
LOG = Link(
    name="log",
    compute_eta=lambda mean: np.log(mean),
    compute_mean=lambda eta: np.exp(eta),
    compute_residual_and_derivative=_linearize_log,
    vega_mean="exp({})",
    has_ratios=True,
)
LOGIT = Link(
    name="logit",
    compute_eta=lambda mean: special.logit(mean),
    compute_mean=lambda eta: special.expit(eta),
    compute_residual_and_derivative=_linearize_logit,
    vega_mean="1 / (1 + exp(-({})))",
    has_ratios=True,
)
PROBIT = Link(
    name="probit",
    compute_eta=lambda mean: special.ndtri(mean),
    compute_mean=lambda eta: special.ndtr(eta),
    compute_residual_and_derivative=_linearize_probit,
    vega_mean="cumulativeNormal({})",
)
