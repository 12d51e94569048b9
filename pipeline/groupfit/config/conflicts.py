"""The pairs of model options that can't be combined."""

from typing import NamedTuple

from groupfit.families.definitions import FAMILIES


class Conflict(NamedTuple):
    """An option, the options that it excludes, and the reason. Options are in their command-line form."""

    option: str
    excluded_options: tuple[str, ...]
    reason: str


ROBUST_OPTIONS = ("--se hc0", "--se hc1", "--se hc2", "--se hc3")
LEVERAGE_OPTIONS = ("--se hc2", "--se hc3")
GLM_OPTIONS = tuple(f"--family {name}" for name, family in FAMILIES.items() if not family.is_least_squares)
LEVERAGE_REMEDY = "Use --se hc1 or --cluster-by"
# Every other pair is supported. docs/reference.md shows this table.
CONFLICTS = [
    *(
        Conflict(option, excluded_options, reason)
        for option in ("--window", "--half-life")
        for excluded_options, reason in (
            ((*GLM_OPTIONS, "--endogenous"), "A rolling fit supports only least squares without instruments"),
            (ROBUST_OPTIONS, "Each window would reread its rows. With --window, use --se newey-west --lags 0"),
        )
    ),
    Conflict("--half-life", ("--se newey-west",), "Its lags and df would count times that have decayed. Use --window"),
    Conflict("--half-life", ("--window",), "With a half-life, every window starts at the group's first row"),
    Conflict("--holdout", ("--window", "--half-life"), "To score a rolling fit, use --backtest"),
    Conflict("--no-intercept", ("--absorb",), "A fixed effect is an intercept for each level"),
    Conflict("--absorb", LEVERAGE_OPTIONS, f"Leverage on the fixed effects is not computed. {LEVERAGE_REMEDY}"),
    Conflict("--endogenous", LEVERAGE_OPTIONS, f"Leverage is undefined with instruments. {LEVERAGE_REMEDY}"),
    Conflict("--endogenous", GLM_OPTIONS, "Instruments require least squares"),
    Conflict(
        "--loss huber",
        (*GLM_OPTIONS, "--endogenous", "--window", "--half-life"),
        "Huber's loss requires a linear model without instruments or windows",
    ),
    Conflict("--cluster-by", ("--se classical", *ROBUST_OPTIONS, "--se newey-west"), "A fit has one covariance type"),
]


def find_conflict(features: set[str]) -> str | None:
    """Return the error message for the first conflicting pair in `features`, or None if there is none."""
    for option, excluded_options, reason in CONFLICTS:
        for excluded in excluded_options:
            if {option, excluded} <= features:
                return f"{option} can't be combined with {excluded}. {reason}."
    return None
