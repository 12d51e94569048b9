"""Parsing of term names into regressors and levels, and their display order."""

import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from groupfit.formula.regressors import INTERCEPT, Regressor
from groupfit.reporting.effect_scales import (
    EffectScale,
    choose_effect_scale,
    describe_increase,
    format_effect_label,
    is_entangled,
)
from groupfit.results.schema import ResultSchema

PERIOD_PATTERN = r"-?\d[-\d.: ]*(Q\d)?"  # a number, a date or a quarter


class ReportTerm(NamedTuple):
    """A coefficient or a hypothesis test that the report can display."""

    name: str
    label: str  # the axis title for its estimates
    regressor: str | None = None  # the regressor's text, if it is categorical
    levels: tuple[str, ...] = ()  # one level per categorical variable of the regressor
    is_test: bool = False
    scale: EffectScale = "coefficient"
    condition: str | None = None  # the comparison that the coefficient measures, as a clause; a test's equations
    is_entangled: bool = False  # its columns also occur in other regressors
    is_event: bool = False  # a period of an event study
    is_intercept: bool = False


class TermOrder:
    """Parses and sorts the term names of one result, such as `period=3:treated`."""

    def __init__(self, schema: ResultSchema) -> None:
        self._schema, self._regressors = (
            schema,
            {regressor.text: regressor for regressor in (INTERCEPT, *schema.model.regressors)},
        )
        # `a=2:x` could also be the level "2:x" of C(a), so the regressors with most parts are tried first.
        categorical = [regressor for regressor in schema.model.regressors if regressor.categories]
        categorical.sort(key=lambda regressor: -len(regressor.categories) - bool(regressor.numeric))
        self._is_entangled = {text: is_entangled(schema.model, item) for text, item in self._regressors.items()}
        self._patterns = [(regressor, _compile_term_pattern(regressor)) for regressor in categorical]

    def sort_terms(self, names: Iterable[str]) -> list[ReportTerm]:
        """Parse `names`, and sort the terms by their regressor's position in the model and then by level."""
        indices = {text: index for index, text in enumerate(self._regressors)}
        return sorted(
            map(self._parse_term, names),
            key=lambda term: (
                indices.get(term.regressor or term.name, len(indices)),
                self._rank_levels(term),
                term.name,
            ),
        )

    def find_base_level(self, term: ReportTerm, relative_to: str) -> tuple[str, bool] | None:
        """Return the base level and whether it sorts before `term`, if `term` has exactly one category with a base."""
        categories = self._regressors[term.regressor].categories if term.regressor else ()
        if len(categories) != 1 or not categories[0].has_base:
            return None
        separators = "|".join(re.escape(f", {name}=") for name in self._schema.model.level_keys)
        base = re.search(rf"(?s)(?:^|, ){re.escape(categories[0].term)}=(.*?)(?:{separators}|\Z)", relative_to)
        return (
            (base[1], self._rank_levels(term._replace(levels=(base[1],))) < self._rank_levels(term)) if base else None
        )

    def _parse_term(self, name: str) -> ReportTerm:
        """Return the term `name` with its label and, if it is categorical, its regressor and levels."""
        model = self._schema.model
        if name == INTERCEPT.text and model.has_intercept:
            return ReportTerm(name, name, is_intercept=True)
        if name in self._schema.common_terms:
            return self._describe_term(name, self._regressors[name], ())
        for regressor, pattern in self._patterns:
            if levels := pattern.fullmatch(name):
                return self._describe_term(name, regressor, levels.groups())
        return ReportTerm(name, f"coefficient of {name}")

    def _describe_term(self, name: str, regressor: Regressor, levels: tuple[str, ...]) -> ReportTerm:
        """Return the term of `regressor` at `levels`. A product with a category has no `condition`."""
        model, condition = self._schema.model, None
        scale = choose_effect_scale(model, regressor)
        if scale != "coefficient" and not levels:
            is_time = self._schema.x_types[model.numeric_x.index(str(regressor.numeric))] == "time"
            condition = describe_increase(model, name, scale, is_time)
        elif scale != "coefficient" and len(levels) == 1 and not regressor.numeric:
            condition = f"When {regressor.categories[0].term} is {levels[0]}"
        return ReportTerm(
            name,
            format_effect_label(name, scale, is_slope=not levels),
            regressor.text if levels else None,
            levels,
            scale=scale,
            condition=condition,
            is_entangled=self._is_entangled[regressor.text],
            is_event=self._is_event_study(regressor, levels),
        )

    def _is_event_study(self, regressor: Regressor, levels: tuple[str, ...]) -> bool:
        """Return whether the term is like one of i(period, treated, ref = 3) or i(lag, ref = -1), beside effects."""
        model = self._schema.model
        if len(levels) != 1 or not model.absorb or model.is_rolling or not re.fullmatch(PERIOD_PATTERN, levels[0]):
            return False
        references = regressor.categories[0].reference_levels
        return bool(references and (regressor.numeric or any(level.startswith("-") for level in references)))

    def _rank_levels(self, term: ReportTerm) -> list[tuple[Any, ...]]:
        """Return a sort key for the levels of `term`: declared order, then numeric value, then text."""
        ranks: list[tuple[Any, ...]] = []
        for index, level in enumerate(term.levels):
            category = self._regressors[str(term.regressor)].categories[index]
            declared = list(self._schema.level_orders.get(category.term, ()))
            number = float(level) if re.fullmatch(r"-?\d+(\.\d+)?(e[-+]?\d+)?", level) else math.inf
            ranks.append((declared.index(level) if level in declared else len(declared), number, level))
        return ranks


def _compile_term_pattern(regressor: Regressor) -> re.Pattern[str]:
    """Return a pattern that matches the term names of `regressor` and captures their levels."""
    parts = [f"{re.escape(category.term)}=(.*?)" for category in regressor.categories]
    if regressor.numeric:
        parts.append(re.escape(regressor.numeric))
    return re.compile(":".join(parts), re.DOTALL)
