"""Regressors: numeric terms, categories, and products of categories with one numeric term."""

import re
from collections.abc import Sequence
from typing import NamedTuple, Self

from groupfit.errors import UsageError
from groupfit.formula.r_syntax import NUMBER_PATTERN, QUOTED_PATTERN, mask_nested_text, split_top_level, unquote_token
from groupfit.formula.sql_keywords import quote_keyword
lazy from groupfit.runtime.sql import render_sql

SINGLE_COLON_PATTERN = r"(?<!:):(?![:=])"
MAX_DEGREE = 10
POLYNOMIAL_TERM_PATTERN = r"poly\((.+), (\d+)\)(\d+)"


class Category(NamedTuple):
    """A categorical variable, with its coding in one regressor."""

    term: str
    reference_levels: tuple[str, ...] = ()  # the levels requested as its base
    has_base: bool | None = None  # whether the base level has no column; None until `assign_base_levels` decides

    @classmethod
    def from_call(cls, function: str, term: str, constants: Sequence[str], has_slope: bool) -> Self:
        """Return the category of a call of C() or i(), whose `ref` argument holds the SQL `constants`."""
        levels = tuple(text.lower() if text in ("TRUE", "FALSE") else unquote_token(text) for text in constants)
        # fixest's i() omits the reference level if there is one, and otherwise gives every level a slope.
        return cls(term, levels, bool(levels) if function == "i" and (levels or has_slope) else None)


class Polynomial(NamedTuple):
    """A call of poly(). Its powers are aggregated and fitted, and their coefficients are then orthogonalized."""

    term: str
    degree: int
    is_raw: bool = False

    def list_regressors(self) -> list[Regressor]:
        """Return the regressor of each power, named as in R unless the polynomial is raw."""
        base = _render_operand(self.term)
        powers = [self.term, *(render_sql(t"{base:sql} ^ {power}") for power in range(2, self.degree + 1))]
        if self.is_raw:
            return [Regressor(sql, (), sql) for sql in powers]
        name = f"poly({self.term}, {self.degree})"
        return [Regressor(f"{name}{power}", (), sql, self) for power, sql in enumerate(powers, 1)]


class Regressor(NamedTuple):
    """One design matrix column for each combination of the categories' levels, multiplied by the numeric term."""

    text: str
    categories: tuple[Category, ...]
    numeric: str | None
    polynomial: Polynomial | None = None  # the one that `numeric` is a power of

    @property
    def variables(self) -> tuple[frozenset[str], str | None]:
        """The category terms and the numeric term, regardless of order and coding."""
        return frozenset(category.term for category in self.categories), self.numeric

    def includes_regressor(self, other: Regressor) -> bool:
        """Return whether `other` has the same numeric term and a subset of the categories."""
        return other.numeric == self.numeric and other.variables[0] <= self.variables[0]


INTERCEPT = Regressor("intercept", (), None)


def parse_regressor(text: str) -> Regressor:
    """Parse a value of --x, such as C(a), C(a, ref = 2):x or i(a, x, ref = 2). Other text is a numeric SQL term."""
    if (call := re.fullmatch(POLYNOMIAL_TERM_PATTERN, text)) and 1 <= int(call[3]) <= int(call[2]) <= MAX_DEGREE:
        return Polynomial(call[1], int(call[2])).list_regressors()[int(call[3]) - 1]
    categories: list[Category] = []
    numeric_terms: list[str] = []
    for factor in split_top_level(text, SINGLE_COLON_PATTERN):
        if not re.fullmatch(r"(C|i|factor)\(_*\)", mask_nested_text(factor)):
            numeric_terms.append(factor)
            continue
        function, _, arguments = factor[:-1].partition("(")
        arguments, *references = split_top_level(arguments.strip(), r",\s*ref\s*=")
        # Within C(), any other comma is part of a column name.
        term, *slopes = split_top_level(arguments, ",") if function == "i" else [arguments]
        if not term or len(references) > 1 or len(slopes) > 1:
            raise _make_category_error(text)
        constants = _split_constants(references[0], text) if references else []
        categories.append(Category.from_call(function, term, constants, has_slope=bool(slopes)))
        numeric_terms += slopes
    for term in [*numeric_terms, *(category.term for category in categories)]:
        # After a word, C( is part of a column name, as in Vitamin C(mg).
        if re.search(r"(^|[-+*/^:(,])\s*C\(", re.sub(QUOTED_PATTERN, "_", term)):
            raise _make_category_error(text)
    if not categories:
        return Regressor(text, (), text)
    return Regressor(text, tuple(categories), render_product(numeric_terms) or None)


def render_product(terms: Sequence[str]) -> str:
    """Return the SQL for the product of numeric terms, or an empty string if there are none."""
    if len(terms) == 1:
        return terms[0]
    return " * ".join(map(_render_operand, terms))


def _render_operand(term: str) -> str:
    """Return the SQL of `term` as an operand of * or ^."""
    return render_sql(t"({term:sql})") if re.search(r"[-+ ]", mask_nested_text(term)) else quote_keyword(term)


def assign_base_levels(regressors: Sequence[Regressor], has_constant: bool) -> list[Regressor]:
    """Return the regressors with `has_base` set for every category, by R's rule.

    A category omits its base level if the model also has the same regressor without that category, which then spans
    the base level. Without an intercept or fixed effects, the first category on its own has a column for every level,
    and so serves as the constant.
    """
    coded: list[Regressor] = []
    for regressor in regressors:
        categories = []
        for category in regressor.categories:
            margin = regressor._replace(categories=tuple(set(regressor.categories) - {category}))
            if margin.variables == INTERCEPT.variables:
                has_margin = has_constant
                has_constant = has_constant or category.has_base is None
            else:
                has_margin = any(other.variables == margin.variables for other in regressors) or any(
                    previous.includes_regressor(margin) for previous in coded
                )
            categories.append(category._replace(has_base=has_margin) if category.has_base is None else category)
        coded.append(regressor._replace(categories=tuple(categories)))
    return coded


def _split_constants(argument: str, regressor_text: str) -> list[str]:
    """Return the constants in a `ref` argument, which is one constant or a call of c()."""
    is_vector = re.fullmatch(r"c\(_*\)", mask_nested_text(argument))
    constants = split_top_level(argument[2:-1], ",") if is_vector else [argument]
    if not all(re.fullmatch(rf"{QUOTED_PATTERN}|-?{NUMBER_PATTERN}|\w+", constant) for constant in constants):
        raise _make_category_error(regressor_text)
    return constants


def _make_category_error(text: str) -> UsageError:
    return UsageError(
        f'--x "{text}": a category can\'t be part of an expression. Write C(a), C(a, ref = 2), C(a):x or i(a, x), '
        'or pass --formula "y ~ C(a) * x". For a column of that name, write it in double quotes.'
    )
