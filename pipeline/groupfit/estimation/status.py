"""The status of a fit, and its description for users."""

from collections.abc import Iterable
from enum import IntEnum

MIN_FIRST_STAGE_F = 10  # Staiger and Stock's rule of thumb for weak instruments


class Status(IntEnum):
    """The outcome of a fit. Values up to LAST_WITH_ESTIMATES have estimates."""

    ok = 0
    no_residual_df = 1
    collinear = 2
    no_inference = 3
    no_reference = 4
    weak_instrument = 5
    too_few_rows = 6
    constant_x = 7
    out_of_range = 8
    not_converged = 9
    y_undefined = 10
    separated = 11
    not_identified = 12
    short_panel = 13


LAST_WITH_ESTIMATES = Status.weak_instrument
STATUS_DESCRIPTIONS = {
    Status.ok: "Fitted, with every estimate and standard error.",
    Status.no_residual_df: "As many rows as coefficients: the fit is exact, so it has no standard errors.",
    Status.collinear: "Fitted without the terms that are linearly dependent on the others or, in a GLM, that "
    "predict some outcomes perfectly.",
    Status.no_inference: "Fitted, but a standard error is undefined: the term rests on fewer than 2 effective rows, "
    "clusters or times, or the model forces a standard error to 0, as when the MAD of a Huber fit is 0.",
    Status.no_reference: "Fitted, but the estimates that are relative to a category's ref are NULL: the group lacks "
    "that level, or can't compare the others with it, as when no treated unit has it.",
    Status.weak_instrument: "Fitted, but the instruments' first-stage F is under 10, so the estimates may be biased.",
    Status.too_few_rows: "Too few usable rows for a fit.",
    Status.constant_x: "x is constant, so the slope is undefined.",
    Status.out_of_range: "The values are too large or too small to be squared.",
    Status.not_converged: "The iteration did not converge.",
    Status.y_undefined: "Over 5% of the rows have an undefined logarithm or root as y, so a fit would be biased.",
    Status.separated: "The x predict some outcomes perfectly, so there is no finite estimate.",
    Status.not_identified: "Too few instruments vary, or they are uncorrelated with an endogenous term.",
    Status.short_panel: "The levels of a fixed effect average under 8 trials, which inflates binomial slopes by up to "
    "a factor of 2. The linear model has no such bias: pass --family gaussian, with --cluster-by for that effect.",
}


def has_no_estimates(statuses: Iterable[str]) -> bool:
    """Return whether none of the named statuses has estimates."""
    return all(Status[name] > LAST_WITH_ESTIMATES for name in statuses)
