"""The scale on which a report shows each coefficient, and the words that describe it."""

import re
from typing import Literal

import numpy as np

from groupfit.config.model import Model
from groupfit.formula.r_syntax import mask_nested_text
from groupfit.formula.regressors import Regressor
from groupfit.linalg.arrays import Array

# `percent` is 100·(exp β − 1) and `odds_ratio` is exp β. The others are β itself: a `difference` is in the units of y,
# and a `coefficient` has no plain interpretation.
type EffectScale = Literal["difference", "percent", "odds_ratio", "elasticity", "coefficient"]


def get_log_argument(term: str) -> str | None:
    """Return the argument of `term` if it is a natural logarithm, and otherwise None."""
    return term[3:-1] if re.fullmatch(r"(?i)ln\(_+\)", mask_nested_text(term)) else None


def has_log_responses(model: Model) -> bool:
    """Return whether `model` is linear in the natural logarithms of all its responses."""
    return model.response_family.link.is_identity and all(map(get_log_argument, model.y))


def get_model_scale(model: Model) -> EffectScale:
    """Return the scale for a unit change in an x, which the link and the responses determine."""
    link = model.response_family.link
    if link.is_log or has_log_responses(model):
        return "percent"
    if link.is_identity:
        return "difference"
    return "odds_ratio" if link.has_ratios else "coefficient"


def choose_effect_scale(model: Model, regressor: Regressor) -> EffectScale:
    """Return the scale for the coefficients of `regressor`."""
    scale, numeric = get_model_scale(model), regressor.numeric or ""
    has_base = any(category.has_base for category in regressor.categories)
    if not (numeric or has_base):
        return "coefficient"  # an intercept compares nothing
    if scale in ("percent", "odds_ratio") and re.search(r"(?i)\bln\(", numeric):
        # Relative to a base level, or in a product, it is a difference of elasticities.
        is_plain = get_log_argument(numeric) and not has_base
        return "elasticity" if is_plain else "coefficient"
    return scale


@np.errstate(over="ignore")
def convert_to_effects(coefficients: Array, scale: EffectScale) -> Array:
    """Return `coefficients` on `scale`, like `convertToEffect` in effects.js."""
    if scale == "percent":
        return np.asarray(100 * np.expm1(coefficients))
    return np.exp(coefficients) if scale == "odds_ratio" else coefficients


def format_effect_label(name: str, scale: EffectScale, is_slope: bool) -> str:
    """Return the axis title for the estimates of the term `name`."""
    nouns = {"percent": "effect in %", "odds_ratio": "odds ratio", "elasticity": "elasticity"}
    noun = nouns.get(scale, "slope" if is_slope else "coefficient")
    return f"{noun} {'with respect to' if scale == 'elasticity' else 'of'} {name}"


def describe_increase(model: Model, term: str, scale: EffectScale, is_time: bool) -> str:
    """Return the clause that says for which increase in the numeric `term` its effect is given."""
    if scale == "elasticity":
        return f"When {get_log_argument(term)} is 1% higher"
    return f"When {term} is one {model.time_unit} later" if is_time else f"When {term} goes up by 1"


def is_entangled(model: Model, regressor: Regressor) -> bool:
    """Return whether a column of `regressor` occurs in another regressor, as in a polynomial or an interaction."""
    columns = _list_column_words(regressor)
    return any(columns & _list_column_words(other) for other in model.regressors if other != regressor)


def _list_column_words(regressor: Regressor) -> set[str]:
    """Return the quoted identifiers of `regressor`, and its words that are neither numbers nor function names."""
    terms = [regressor.numeric or "", *(category.term for category in regressor.categories)]
    return {word.strip('"').lower() for term in terms for word in re.findall(r'"[^"]*"|\b[^\W\d]\w*\b(?!\()', term)}


def list_outcomes(model: Model) -> list[str]:
    """Return, for each response, the name of the quantity that an effect changes."""
    if has_log_responses(model):
        return [str(get_log_argument(response)) for response in model.responses]
    prefix = "the odds of " if get_model_scale(model) == "odds_ratio" else ""
    return [prefix + response for response in model.responses]
