"""Plain sums that some models need besides the means and the factor. They merge by addition."""

from string.templatelib import Template

from groupfit.aggregation.rows import RowColumns, Variable
from groupfit.config.model import Model
from groupfit.families.definitions import FAMILIES
from groupfit.runtime.sql import render_sql

UNDEFINED = "n_undefined"  # the rows that were dropped only because y is an undefined logarithm or root
LOG_WEIGHTS = "sum_log_w"  # Σ ln w, a part of the likelihood of weighted least squares
FRACTIONAL = "n_fractional"  # the binomial rows whose successes or trials are not whole numbers
# Σs², Σs·f and Σf² of a binomial row's successes s = w·y and failures f = w·(1 − y), which give its squared scores.
TALLY_PRODUCTS = ("sum_ss", "sum_sf", "sum_ff")
MAX_PROPORTION_ROUNDING = 1e-6  # covers float32, and text with six decimals
MAX_WEIGHT_ROUNDING = 1e-9  # relative


def list_required_totals(model: Model, may_be_undefined: bool) -> tuple[str, ...]:
    """Return the names of the totals that `model` needs."""
    family, names = model.response_family, [UNDEFINED] if may_be_undefined else []
    if family.is_least_squares and model.weights:
        names.append(LOG_WEIGHTS)
    if family.deviance_total and not (family.is_binary and model.counts):  # counted trials are 0 or 1, and add 0
        names.append(family.deviance_total.column)
    if model.has_adaptive_se or (family.is_binary and model.weights and model.absorb):
        names.append(FRACTIONAL)
    if model.has_adaptive_se and model.weights:
        names += TALLY_PRODUCTS
    return tuple(names)


def build_summand_sql(name: str, columns: RowColumns, variable: Variable, usable_column: str | None = None) -> str:
    """Return SQL for one row's term of the total `name` of the response `variable`."""
    y = t"{variable.high:sql}"
    usable = t"{usable_column or columns.build_usable_sql([*columns.xs, variable]):sql}"
    times_w = t"w * " if columns.has_weights else t""
    if name == UNDEFINED:
        is_undefined = t"NOT coalesce(isfinite({y}), false) AND {variable.undefined_column or 'false':sql}"
        condition = t"{is_undefined} AND {columns.build_usable_sql(columns.xs):sql}"
        term = t"copies::DOUBLE" if columns.has_counts else t"1::DOUBLE"
    elif name == LOG_WEIGHTS:
        condition, term = usable, t"copies * ln(w / copies)" if columns.has_counts else t"ln(w)"
    elif name == FRACTIONAL:
        condition, term = t"{_build_fractional_sql(columns, y)} AND {usable}", t"1::DOUBLE"
    elif name in TALLY_PRODUCTS:
        if columns.has_counts:  # the row represents rows of ones and zeros, each of weight w / copies
            products = (t"{y} / copies", t"0", t"(1 - {y}) / copies")
        else:
            products = (t"{y} * {y}", t"{y} * (1 - {y})", t"(1 - {y}) * (1 - {y})")
        condition, term = usable, t"w * w * {products[TALLY_PRODUCTS.index(name)]}"
    else:
        totals = (family.deviance_total for family in FAMILIES.values())
        total = next(total for total in totals if total and total.column == name)
        condition = t"{total.build_condition_sql(variable.high)} AND {usable}"
        term = t"{times_w}{total.build_summand_sql(variable.high)}"
    return render_sql(t"CASE WHEN {condition} THEN {term} ELSE 0 END")


def _build_fractional_sql(columns: RowColumns, y: Template) -> Template:
    """Return a SQL condition: the row's successes or trials differ from a whole number by more than rounding error."""
    if not columns.has_weights:
        return t"{y} > 0 AND {y} < 1"
    successes, trials = t"(w * {y})", t"(w / copies)" if columns.has_counts else t"w"
    # A small positive number of successes is never a rounded 0.
    tolerance = t"least({MAX_PROPORTION_ROUNDING} * w, {successes} / 2)"
    has_fractional_trials = t"abs({trials} - round({trials})) > {MAX_WEIGHT_ROUNDING} * {trials}"
    return t"(abs({successes} - round({successes})) > {tolerance} OR {has_fractional_trials})"
