"""Text descriptions of a model: its formula, its other options, and remedies for a status."""

import re
from collections.abc import Sequence

from groupfit.config.conflicts import find_conflict
from groupfit.config.declaration import get_declared_options
from groupfit.config.model import Model
from groupfit.config.spelling import format_options
from groupfit.errors import format_count
from groupfit.formula.r_syntax import mask_nested_text, parse_log_or_sqrt

# Options with custom formatting below. Any other option, including one added later, is shown under its own name.
FORMULA_OPTIONS = ("formula", "y", "x", "no_intercept", "absorb", "endogenous", "instrument", "by", "by_file")
CUSTOM_FORMAT_OPTIONS = (
    *FORMULA_OPTIONS,
    "family",
    "se",
    "cluster_by",
    "lags",
    "time",
    "window",
    "half_life",
    "every",
    "time_unit",
)


def format_formula(model: Model, max_terms: int | None = None) -> str:
    """Return the model in fixest's syntax, followed by its keys. A list of terms is truncated to `max_terms`."""

    def join_terms(terms: Sequence[str], separator: str) -> str:
        if max_terms is not None and len(terms) > max_terms:
            terms = [*terms[: max_terms - 1], f"… ({len(terms) - max_terms + 1} more)"]
        return separator.join(terms)

    def format_sum(terms: Sequence[str]) -> str:
        # Parenthesize a term that contains an operator, so that it doesn't read as two terms.
        return join_terms(
            [f"({term})" if re.search(r".[-+|]", mask_nested_text(term)) else term for term in terms], " + "
        )

    parts = [f"{join_terms(model.y, ', ')} ~ {format_sum(model.x) or 1}{' - 1' if model.no_intercept else ''}"]
    if model.absorb:
        parts.append(format_sum(model.absorb))
    if model.endogenous:
        parts.append(f"{format_sum(model.endogenous)} ~ {format_sum(model.instrument)}")
    return " | ".join(parts) + (f" by {', '.join(model.keys)}" if model.keys else "")


def describe_model_options(model: Model, has_time_as_x: bool) -> dict[str, str]:
    """Return, by label, the non-default options of `model` that its formula doesn't show."""
    descriptions, family = {}, model.response_family
    if family.estimate_description:
        descriptions["Family"] = f"{family.name}: {family.estimate_description}"
    for name, option in get_declared_options(type(model)).items():
        if name not in CUSTOM_FORMAT_OPTIONS and (value := getattr(model, name)) != option.default:
            text = "yes" if value is True else "; ".join(value) if option.value_type is list else str(value)
            descriptions[name.replace("_", " ").capitalize()] = text
    if model.is_rolling:
        span = f"{model.window or model.half_life} of {model.time}"
        descriptions["Window" if model.window else "Half-life"] = (
            f"{span}, every {model.every}" if model.every else span
        )
    if model.has_shifts:
        descriptions["Lags"] = f"along {model.time}"
    if model.se != "classical" or not family.is_least_squares:
        descriptions["Errors"] = _describe_standard_errors(model)
    if has_time_as_x:
        descriptions["Time"] = f"x is in {model.time_unit}s since 1970-01-01 UTC"
    return descriptions


def _describe_standard_errors(model: Model) -> str:
    if model.cluster_by:
        return f"clustered by {' and '.join(model.cluster_by)}"
    if model.se == "newey-west":
        return f"Newey–West over {model.time}" + ("" if model.lags is None else f", {format_count(model.lags, 'lag')}")
    if not model.has_adaptive_se:
        return str(model.se)
    if model.se != "classical":
        return f"{model.se}, since some rows' successes or trials are not whole numbers"
    is_cbind = model.y[0].endswith(f"/ ({model.weights})")
    if model.weights and not is_cbind:
        return f"classical, with the weights as numbers of trials. For survey weights, pass {format_options(se='hc1')}"
    return "classical"


def suggest_undefined_y_remedies(model: Model, responses: Sequence[str]) -> str:
    """Return advice on options that avoid `y_undefined` for `responses`, which are logarithms or square roots."""
    calls = [parse_log_or_sqrt(y) for y in responses]
    conditions = [f"({model.where})"] if model.where else []
    for y, (function, argument) in zip(responses, calls, strict=True):
        conditions.append({"log": f"{argument} > 0", "sqrt": f"{argument} >= 0"}.get(function, f"({y}) IS NOT NULL"))
    filter_remedy = f"To exclude those rows, pass {format_options(where=' AND '.join(conditions))}."

    all_calls = [parse_log_or_sqrt(y) for y in model.y]
    can_be_poisson = model.response_family.is_least_squares and not find_conflict(
        model.active_features | {"--family poisson"}
    )
    if not can_be_poisson or any(function != "log" for function, _ in all_calls):
        return filter_remedy
    arguments = " and ".join(argument for _, argument in all_calls)
    family = format_options(family="poisson")
    return f"If the cause is zeros, pass {family} with {arguments} as y, which keeps them. {filter_remedy}"
