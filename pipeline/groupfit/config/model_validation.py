"""Validation of a resolved model, before any data is read."""

from collections import Counter
from collections.abc import Iterable

from groupfit.config.conflicts import find_conflict
from groupfit.config.covariance_types import MAX_LAGS
from groupfit.config.declaration import format_flag, require_valid
from groupfit.config.model import Model
from groupfit.errors import UsageError, format_names
from groupfit.formula.hypotheses import validate_test_name
from groupfit.formula.r_syntax import unquote_token
from groupfit.formula.regressors import INTERCEPT

MAX_TERM_COUNTS = {"x": 50, "absorb": 4, "cluster_by": 2}


def validate_model(model: Model) -> None:
    """Raise a UsageError if the model's options are invalid or conflict. Every stored model passes these checks."""
    _validate_terms(model)
    if model.endogenous or model.instrument:
        _validate_instruments(model)
    if conflict := find_conflict(model.active_features):
        raise UsageError(conflict)
    _validate_inference(model)
    require_valid(
        model.has_shifts or not model.series_by, "--series-by requires --time, and a term with lag(), lead() or diff()."
    )
    is_time_unused = model.time and model.se != "newey-west" and not model.has_shifts
    if model.is_rolling or model.every or model.backtest or is_time_unused:
        require_valid(model.time and model.is_rolling, "A rolling fit requires --time, and --window or --half-life.")
        model.build_calendar("integer")
    require_valid(
        not model.half_life or len(model.absorb) < 2,
        f"--half-life accepts one fixed effect; got {len(model.absorb)}. Write the others as C(term), or use --window.",
    )
    _validate_polynomials(model)
    hypotheses = [] if model.column_query else model.hypotheses
    if duplicates := _find_duplicates(hypothesis.name for hypothesis in hypotheses):
        raise UsageError(f"Each --test requires a distinct name; got {format_names(duplicates)} more than once.")


def validate_new_model(model: Model) -> None:
    """Run `validate_model`, and the checks that a model stored by an earlier release may fail."""
    validate_model(model)
    require_valid((model.lags or 0) <= MAX_LAGS, f"--lags must be at most {MAX_LAGS:,}; got {model.lags}.")
    for text in model.test:
        validate_test_name(text, model.regressors)
    hint = " For instruments, write y ~ w | x ~ z." if model.ambiguous_effects else ""
    effects = {unquote_token(term).lower() for term in model.absorb}
    for regressor in model.regressors:
        terms = [*(category.term for category in regressor.categories), *filter(None, [regressor.numeric])]
        # As in fixest, the margin of an interaction is dropped as collinear: treated * i(year) | year.
        is_margin = any(
            other != regressor and other.includes_regressor(regressor) for other in model.regressors
        ) or any(
            other.numeric and other.variables[0] == regressor.variables[0] and not regressor.numeric
            for other in model.regressors
        )
        require_valid(
            len(terms) > 1 or is_margin or unquote_token(terms[0]).lower() not in effects,
            f'"{regressor.text}" is both an x and a fixed effect, which would absorb it. Remove one of them.{hint}',
        )


def _find_duplicates(names: Iterable[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]


def _validate_terms(model: Model) -> None:
    """Check that the terms of each option are distinct and within its limit, and that the required ones exist."""
    for name in ("x", "y", "by", "absorb", "cluster_by", "endogenous", "instrument", "series_by"):
        terms, flag = getattr(model, name), format_flag(name)
        if duplicates := _find_duplicates(terms):
            raise UsageError(f"{flag} lists {format_names(duplicates)} twice.")
        if max_count := MAX_TERM_COUNTS.get(name):
            require_valid(len(terms) <= max_count, f"{flag} accepts up to {max_count} terms; got {len(terms)}.")
    require_valid(model.y, "A model requires --y or --formula.")
    has_x = model.regressors or (model.column_query and model.column_query.has_dot)
    require_valid(has_x or not model.no_intercept, "A model without an intercept requires --x.")
    require_valid(
        INTERCEPT.text not in (*model.x, *model.endogenous) or model.no_intercept,
        'The term "intercept" is reserved. To use a column of that name, write it in double quotes.',
    )


def _validate_polynomials(model: Model) -> None:
    """Check that each orthogonal polynomial is complete, and can be computed from the fit's statistics."""
    for polynomial in {regressor.polynomial for regressor in model.regressors if regressor.polynomial}:
        name = f"poly({polynomial.term}, {polynomial.degree})"
        require_valid(
            set(polynomial.list_regressors()) <= set(model.regressors), f"--x must list every power of {name}."
        )
        # R orthogonalizes without weights, and about the mean.
        unsupported = {
            "--weights": model.weights and model.response_family.is_least_squares,
            "--half-life": model.half_life,
            "--no-intercept": model.no_intercept,
        }
        for flag, is_used in unsupported.items():
            require_valid(not is_used, f"{flag} can't be combined with {name}. Add raw = TRUE to fit the powers.")


def _validate_instruments(model: Model) -> None:
    """Check that the endogenous terms are distinct from the other terms, and identified."""
    require_valid(model.endogenous, "--instrument requires --endogenous.")
    terms = [*model.x, *model.endogenous, *model.instrument]
    if duplicates := _find_duplicates(terms):
        raise UsageError(
            f"{format_names(duplicates)} can be in only one of --x, --endogenous and --instrument. "
            "Each --x is already its own instrument."
        )
    may_have_categories = model.column_query or any(item.categories for item in model.instruments)
    require_valid(
        len(model.instrument) >= len(model.endogenous) or may_have_categories,
        f"There are too few instruments: {len(model.instrument)} for {len(model.endogenous)} endogenous terms. "
        "Pass at least one --instrument for each --endogenous term.",
    )
    require_valid(
        len(terms) <= MAX_TERM_COUNTS["x"],
        f"--x, --endogenous and --instrument accept up to {MAX_TERM_COUNTS['x']} terms together; got {len(terms)}.",
    )


def _validate_inference(model: Model) -> None:
    """Check the options of the standard errors and intervals."""
    require_valid(
        0 < model.confidence < 1, f"--confidence must be between 0 and 1, as 0.95 is; got {model.confidence}."
    )
    require_valid((model.min_n or 0) >= 0, f"--min-n must be at least 0; got {model.min_n}.")
    require_valid(model.se != "cluster" or model.cluster_by, "--se cluster requires --cluster-by.")
    require_valid(model.se != "newey-west" or model.time, "--se newey-west requires --time.")
    require_valid(model.lags is None or model.se == "newey-west", f"--lags requires --se newey-west; got {model.se}.")
    require_valid((model.lags or 0) >= 0, f"--lags must be at least 0; got {model.lags}.")
