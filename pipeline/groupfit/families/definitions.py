"""The families that --family, --link and --loss select."""

import math
from dataclasses import replace

lazy import numpy as np
lazy from scipy import special

from groupfit.families.family import DevianceTotal, Family, NonCanonicalTerms, ResponseCheck
from groupfit.families.links import IDENTITY, LOG, LOGIT, PROBIT, Array


def _compute_poisson_deviance(y: Array, eta: Array) -> Array:
    """Return 2·(y·ln(y/μ) − (y − μ)). log1p avoids cancellation where y is large, and so relatively close to μ."""
    mean = np.exp(eta)
    residual = y - mean
    log_ratio = -np.log1p(-residual / np.where(y > 0, y, np.inf))
    far_below = np.flatnonzero(mean < y / 100)
    log_ratio[far_below] = np.log(y[far_below]) - eta[far_below]
    return np.asarray(2 * (y * log_ratio - residual))


def _compute_poisson_within_deviance(mean: Array, weight: Array, centered_ss: Array, total: Array | float) -> Array:
    """Return 2·(Σw·y·ln y − W·ȳ·ln ȳ), or its limit Σw·(y − ȳ)²/ȳ where y varies so little that this cancels."""
    is_nearly_constant = centered_ss < 3e-9 * weight * mean * mean
    deviance = np.where(is_nearly_constant, centered_ss / mean, 2 * (total - weight * special.xlogy(mean, mean)))
    return np.where(centered_ss > 0, deviance, 0)


def _compute_logistic_loss(y: Array, eta: Array) -> Array:
    """Return ln(1 + exp η) − y·η, without overflow or cancellation."""
    return np.asarray(np.log1p(np.exp(-np.abs(eta))) + ((eta > 0) - y) * eta)


def _compute_entropy(y: Array) -> Array:
    """Return −y·ln y − (1 − y)·ln(1 − y)."""
    entropy, interior = np.zeros(len(y)), np.flatnonzero((y > 0) & (y < 1))
    entropy[interior] = -special.xlogy(y[interior], y[interior]) - special.xlogy(1 - y[interior], 1 - y[interior])
    return entropy


def _compute_probit_loss(y: Array, eta: Array) -> Array:
    """Return −y·ln Φ(η) − (1 − y)·ln Φ(−η)."""
    log_tail, tail_share = special.log_ndtr(-np.abs(eta)), np.abs((eta > 0) - y)
    return np.asarray(-tail_share * log_tail - (1 - tail_share) * np.log1p(-np.exp(log_tail)))


def _compute_probit_variance(eta: Array) -> Array:
    tail = special.ndtr(-np.abs(eta))
    return np.asarray(tail * (1 - tail))


def _compute_probit_derivatives(y: Array, eta: Array) -> tuple[Array, Array]:
    """Return the score and the observed information, from the inverse Mills ratios φ/Φ at −|η| and |η|."""
    distance, tail_share = np.abs(eta), np.abs(~np.signbit(eta) - y)
    tail_ratio = math.sqrt(2 / math.pi) / special.erfcx(distance / math.sqrt(2))
    density = np.exp(-eta * eta / 2) / math.sqrt(math.tau)
    body_ratio = density / (1 - density / tail_ratio)
    tail, body = tail_share * tail_ratio, (1 - tail_share) * body_ratio
    return (body - tail) * np.copysign(1, eta), body * (body_ratio + distance) + tail * (tail_ratio - distance)


def _compute_gamma_derivatives(y: Array, eta: Array) -> tuple[Array, Array]:
    """Return the score y/μ − 1 and the observed information y/μ."""
    ratio = y * np.exp(-eta)
    return ratio - 1, ratio


def _compute_gamma_deviance(y: Array, eta: Array) -> Array:
    """Return 2·(y/μ − 1 − ln(y/μ))."""
    log_ratio = np.log(y) - eta
    return np.asarray(2 * (np.expm1(log_ratio) - log_ratio))


def _compute_gamma_within_deviance(mean: Array, weight: Array, centered_ss: Array, total: Array | float) -> Array:
    """Return 2·(W·ln ȳ − Σw·ln y), or its limit Σw·(y − ȳ)²/ȳ² where y varies so little that this cancels."""
    chi2 = centered_ss / mean / mean
    return np.asarray(np.where(chi2 < 3e-9 * weight, chi2, 2 * (weight * np.log(mean) - total)))


def _divide_log1p(alpha: Array | float, x: Array) -> Array:
    """Return ln(1 + α·x)/α, or its limit x where α is 0."""
    return np.where(alpha == 0, x, np.log1p(np.maximum(alpha * x, 1e-16 - 1)) / np.where(alpha == 0, 1, alpha))


def _build_negative_binomial(alpha: Array | float) -> Family:
    """Return the family with the variance μ + α·μ², where α = 1/θ is given for each y."""

    def compute_variance(eta: Array) -> Array:
        mean = np.exp(eta)
        return np.asarray(mean * (1 + alpha * mean))

    def compute_derivatives(y: Array, eta: Array) -> tuple[Array, Array]:
        mean = np.exp(eta)
        inflation = 1 + alpha * mean
        return (y - mean) / inflation, (mean / inflation) * ((1 + alpha * y) / inflation)

    def compute_deviance(y: Array, eta: Array) -> Array:
        # 2·(y·ln(y/μ) − (y + θ)·ln((y + θ)/(μ + θ))), with the logarithms that y multiplies combined.
        score, _ = compute_derivatives(y, eta)
        log_ratio = -np.log1p(np.maximum(-score / np.where(y > 0, y, np.inf), 1e-16 - 1))
        return np.asarray(2 * (y * log_ratio - _divide_log1p(alpha, score)))

    return Family(
        name="negative-binomial",
        link=LOG,
        non_canonical=NonCanonicalTerms(compute_variance, compute_derivatives),
        compute_loss=lambda y, eta: (1 + alpha * y) * _divide_log1p(alpha, np.exp(eta)) - y * eta,
        compute_unit_deviance=compute_deviance,
        compute_within_deviance=lambda mean, *_: np.zeros(len(mean)),  # y is constant in a cell
        response_check=POISSON.response_check,
        has_estimated_dispersion=False,
        default_se="classical",
        estimate_description=POISSON.estimate_description,
        parameter_column="theta",
        from_parameter=_build_negative_binomial,
    )


GAUSSIAN = Family(
    name="gaussian",
    link=IDENTITY,
    compute_loss=lambda y, eta: (y - eta) ** 2 / 2,
    compute_unit_deviance=lambda y, eta: (y - eta) ** 2,
    compute_within_deviance=lambda _mean, _weight, centered_ss, _total: centered_ss,
    has_estimated_dispersion=True,
    default_se="classical",
)
POISSON = Family(
    name="poisson",
    link=LOG,
    compute_loss=lambda y, eta: np.exp(eta) - y * eta,
    compute_unit_deviance=_compute_poisson_deviance,
    compute_within_deviance=_compute_poisson_within_deviance,
    deviance_total=DevianceTotal("sum_y_log_y", lambda y: t"{y:sql} > 0", lambda y: t"{y:sql} * ln({y:sql})"),
    response_check=ResponseCheck(lambda y: t"{y:sql} < 0", "a y of 0 or more. Exclude such rows with --where"),
    has_estimated_dispersion=False,
    default_se="hc1",
    estimate_description="estimates are on the log scale, so exp(estimate) is a ratio of means",
)
BINOMIAL = Family(
    name="binomial",
    link=LOGIT,
    compute_loss=_compute_logistic_loss,
    compute_unit_deviance=lambda y, eta: 2 * (_compute_logistic_loss(y, eta) - _compute_entropy(y)),
    compute_within_deviance=lambda mean, weight, _centered_ss, total: 2 * (weight * _compute_entropy(mean) - total),
    deviance_total=DevianceTotal(
        "sum_entropy",
        lambda y: t"{y:sql} > 0 AND {y:sql} < 1",
        lambda y: t"-({y:sql} * ln({y:sql}) + (1 - {y:sql}) * ln(1 - {y:sql}))",
    ),
    response_check=ResponseCheck(
        lambda y: t"{y:sql} < 0 OR {y:sql} > 1",
        "a y from 0 to 1. For tallies, pass the proportion as --y and the number of trials as --counts",
    ),
    is_binary=True,
    has_estimated_dispersion=False,
    default_se="classical",
    estimate_description="estimates are log odds, so exp(estimate) is an odds ratio",
)
BINOMIAL_PROBIT = replace(
    BINOMIAL,
    link=PROBIT,
    non_canonical=NonCanonicalTerms(_compute_probit_variance, _compute_probit_derivatives),
    compute_loss=_compute_probit_loss,
    compute_unit_deviance=lambda y, eta: 2 * (_compute_probit_loss(y, eta) - _compute_entropy(y)),
    estimate_description="estimates are on the probit scale, in standard deviations of a latent normal variable",
)
GAMMA = Family(
    name="gamma",
    link=LOG,
    non_canonical=NonCanonicalTerms(lambda eta: np.exp(2 * eta), _compute_gamma_derivatives),
    compute_loss=lambda y, eta: y * np.exp(-eta) + eta,
    compute_unit_deviance=_compute_gamma_deviance,
    compute_within_deviance=_compute_gamma_within_deviance,
    deviance_total=DevianceTotal("sum_log_y", lambda y: t"{y:sql} > 0", lambda y: t"ln({y:sql})"),
    response_check=ResponseCheck(lambda y: t"{y:sql} <= 0", "a y above 0. For zeros, use --family poisson"),
    has_estimated_dispersion=True,
    default_se="classical",
    estimate_description=POISSON.estimate_description,
)
NEGATIVE_BINOMIAL = _build_negative_binomial(math.nan)  # its functions need `bind_parameter`
HUBER = replace(GAUSSIAN, parameter_column="sigma")  # estimation/models/huber.py has its loss

# By name, with the default link.
FAMILIES = {family.name: family for family in (GAUSSIAN, POISSON, BINOMIAL, GAMMA, NEGATIVE_BINOMIAL)}
FAMILIES_BY_LINK = {(family.name, family.link.name): family for family in (*FAMILIES.values(), BINOMIAL_PROBIT)}
