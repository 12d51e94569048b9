"""The resolved model: its options with the formula expanded and the defaults applied, and its parsed terms."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from groupfit.config import aggregation_plan
from groupfit.config.aggregation_plan import CellKey, Grouping
from groupfit.config.covariance_types import COVARIANCE_TYPES, CovarianceType
from groupfit.config.declaration import get_declared_options, require_valid
from groupfit.config.model_options import ModelOptions
from groupfit.config.periods import OBSERVATION_COUNT_PATTERN, WindowCalendar, parse_calendar
from groupfit.families.definitions import FAMILIES, FAMILIES_BY_LINK, HUBER
from groupfit.families.family import Family
from groupfit.formula.hypotheses import Hypothesis, parse_hypothesis
from groupfit.formula.parser import ColumnQuery, Formula, parse_formula
from groupfit.formula.r_syntax import split_top_level, split_varying_slope
from groupfit.formula.regressors import INTERCEPT, Category, Regressor, assign_base_levels, parse_regressor
from groupfit.formula.shifts import expand_shift_ranges
from groupfit.formula.source_columns import SourceColumns
from groupfit.formula.sql_keywords import quote_keyword
lazy from groupfit.runtime.sql import render_sql


@dataclass(frozen=True, kw_only=True)
class Model(ModelOptions):
    """A resolved model: `formula` is None and `se` is set. Its option values are what run.json stores."""

    parsed_regressors: Mapping[str, Regressor] = field(compare=False)  # by name in x, endogenous and instrument
    grouping_terms: Mapping[str, tuple[str, ...]] = field(compare=False)  # by name in absorb and cluster_by
    without_margins: tuple[str, ...] = field(compare=False)  # see Formula
    ambiguous_effects: tuple[str, ...] = field(compare=False)  # see Formula
    # If set, the terms are provisional until `resolve_formula` has looked up these columns.
    column_query: ColumnQuery | None = field(default=None, compare=False)
    word_columns: frozenset[str] = field(default=frozenset(), compare=False)  # categories only because they hold words
    response_levels: tuple[str, ...] = field(default=(), compare=False)  # see Formula
    has_adaptive_se: bool = False  # `se` is the binomial default, which becomes hc1 if a row's tally is fractional
    # The held-out rows are also keyed by each numeric x, so that every cell is wholly estimable or wholly not.
    has_holdout_x_keys: bool = field(default=False, compare=False)
    is_legacy: bool = False  # stored before format 4, so its fits are never `no_reference` or `short_panel`

    @classmethod
    def from_options(cls, options: ModelOptions, columns: SourceColumns | None = None) -> Self:
        """Return the model that `options` define, parsing each term once. `validate_model` checks the result."""
        regressors: dict[str, Regressor] = {}
        groupings: dict[str, tuple[str, ...]] = {}
        if formula := parse_formula(options.formula, columns) if options.formula else None:
            options = _expand_formula(options, formula)
            regressors |= {item.text: item for item in (*formula.regressors, *formula.endogenous, *formula.instruments)}
            groupings |= formula.effects
        else:
            names = ("x", "y", "endogenous", "instrument")
            expanded: dict[str, Any] = {name: expand_shift_ranges(getattr(options, name)) for name in names}
            options = replace(options, **expanded)
        for name in (*options.endogenous, *options.x, *options.instrument):
            regressors[name] = regressors.get(name) or parse_regressor(name)
        for name in (*options.absorb, *options.cluster_by):
            effect = split_varying_slope(name)[0] if name in options.absorb else name
            terms = groupings.get(name) or (tuple(split_top_level(effect, r"\^")) if "^" in effect else (effect,))
            groupings[name] = groupings[effect] = terms
        family = FAMILIES[options.family]
        links = [link for name, link in FAMILIES_BY_LINK if name == family.name]
        require_valid(
            options.link in (None, *links),
            f"--family {family.name} requires --link {' or '.join(links)}; got {options.link}.",
        )
        link = None if options.link == family.link.name else options.link
        se = options.se or ("cluster" if options.cluster_by else family.default_se)
        return cls(
            **replace(options, se=se, link=link).get_values(ModelOptions),
            parsed_regressors=regressors,
            grouping_terms=groupings,
            without_margins=formula.without_margins if formula else (),
            ambiguous_effects=formula.ambiguous_effects if formula else (),
            column_query=formula.column_query if formula else None,
            word_columns=columns.word_columns if columns else frozenset(),
            response_levels=formula.response_levels if formula else (),
            has_adaptive_se=family.is_binary and not (options.se or options.cluster_by),
        )

    @property
    def active_features(self) -> set[str]:
        """The options in use, in the form that `find_conflict` takes."""
        flags = (option.flag for name, option in get_declared_options(ModelOptions).items() if getattr(self, name))
        return {f"--se {self.se}", f"--family {self.family}", f"--loss {self.loss}", *flags}

    @property
    def covariance_type(self) -> CovarianceType:
        return COVARIANCE_TYPES[str(self.se)]

    @property
    def response_family(self) -> Family:
        """The record of the family that `family`, `link` and `loss` select."""
        if self.loss == "huber":
            return HUBER
        return FAMILIES_BY_LINK[self.family, self.link] if self.link else FAMILIES[self.family]

    @property
    def is_rolling(self) -> bool:
        return bool(self.window or self.half_life)

    @property
    def needs_row_pass(self) -> bool:
        """Whether the covariance needs a pass over the rows, which rules out incremental runs and rollups."""
        return self.response_family.is_least_squares and self.covariance_type.score_unit == "rows"

    @property
    def has_intercept(self) -> bool:
        return not (self.no_intercept or self.absorb)

    @property
    def has_one_slope(self) -> bool:
        """Whether the only regressor is numeric, so that `fits` holds every coefficient."""
        if len(self.regressors) != 1 or self.absorbed_slopes:
            return False
        return not (self.regressors[0].categories or self.regressors[0].polynomial)

    @property
    def has_categories(self) -> bool:
        return any(regressor.categories for regressor in self.regressors)

    @property
    def has_observation_window(self) -> bool:
        """Whether the window or half-life counts observations, as 252obs does."""
        return OBSERVATION_COUNT_PATTERN.fullmatch(str(self.window or self.half_life)) is not None

    @cached_property
    def regressors(self) -> list[Regressor]:
        """The endogenous and exogenous regressors, in the order of `terms`."""
        return self._code_regressors(*self.endogenous, *self.x)

    @cached_property
    def instruments(self) -> list[Regressor]:
        """The excluded instruments, coded as in the first stage."""
        return self._code_regressors(*self.x, *self.instrument)[len(self.x) :]

    @cached_property
    def absorbed_slopes(self) -> list[Regressor]:
        """For each effect a[x], a regressor with a column for every level. Its coefficients belong to `effects`."""
        return [
            Regressor(name, tuple(Category(term, has_base=False) for term in self.grouping_terms[name]), slope)
            for name in self.absorb
            if (slope := split_varying_slope(name)[1])
        ]

    @property
    def design_regressors(self) -> list[Regressor]:
        """Everything that has columns in the design matrix."""
        return [*self.regressors, *self.absorbed_slopes, *self.instruments]

    @cached_property
    def hypotheses(self) -> list[Hypothesis]:
        regressors = [INTERCEPT, *self.regressors] if self.has_intercept else self.regressors
        return [parse_hypothesis(text, regressors) for text in self.test]

    @cached_property
    def numeric_x(self) -> list[str]:
        """The distinct numeric terms of the regressors and the instruments."""
        return list(dict.fromkeys(item.numeric for item in self.design_regressors if item.numeric))

    @cached_property
    def optional_levels(self) -> dict[str, list[str]]:
        """The categories that occur only as in i(a, x), each with its x. Where x is 0, the level may be missing."""
        required = {term for terms in self.grouping_terms.values() for term in terms}
        multipliers: dict[str, list[str]] = {}
        for regressor in self.parsed_regressors.values():
            for category in regressor.categories:
                if regressor.numeric and category.has_base is not None:  # only i() decides has_base when it is parsed
                    multipliers.setdefault(category.term, []).append(regressor.numeric)
                else:
                    required.add(category.term)
        return {
            term: [name for name in self.numeric_x if name in names]
            for term, names in multipliers.items()
            if term not in required and not set(names).isdisjoint(self.numeric_x)
        }

    @property
    def keys(self) -> tuple[str, ...]:
        """The group keys, as the user wrote them."""
        return ("file", *self.by) if self.by_file else tuple(self.by)

    @property
    def responses(self) -> list[str]:
        """The values of --y, sorted, since `response` is a sort key of the result."""
        return sorted(self.y)

    @cached_property
    def level_keys(self) -> dict[str, CellKey]:
        return aggregation_plan.plan_level_keys(self)

    @cached_property
    def unpooled_keys(self) -> list[CellKey]:
        return aggregation_plan.plan_unpooled_keys(self)

    @cached_property
    def cell_keys(self) -> list[CellKey]:
        return aggregation_plan.plan_cell_keys(self)

    @property
    def window_cell_keys(self) -> list[str]:
        """The names of the keys that divide a window into cells, once its buckets are merged."""
        names = [key.name for key in self.level_keys.values()]
        return [*names, aggregation_plan.TIME_KEY] if self.se == "newey-west" else names

    @property
    def has_effect_within_cluster(self) -> bool:
        """Whether the keys of some effect include those of a clustering, so that each level is in one cluster."""
        return any(set(cluster.keys) <= set(effect.keys) for cluster in self.clusters for effect in self.effects)

    @property
    def effects(self) -> list[Grouping]:
        names = dict.fromkeys(split_varying_slope(name)[0] for name in self.absorb)
        return [aggregation_plan.plan_grouping(self, name) for name in names]

    @property
    def clusters(self) -> list[Grouping]:
        return [aggregation_plan.plan_grouping(self, name) for name in self.cluster_by]

    def build_calendar(self, time_type: str) -> WindowCalendar:
        """Return the calendar of a rolling fit whose time column has the type `time_type`."""
        flag, period = ("--window", self.window) if self.window else ("--half-life", self.half_life)
        return parse_calendar(flag, str(period), None if self.every is None else str(self.every), time_type)

    def _code_regressors(self, *names: str) -> list[Regressor]:
        """Return the named regressors, with the base levels that they have when fitted together."""
        return assign_base_levels([self.parsed_regressors[name] for name in names], not self.no_intercept)


def _expand_formula(options: ModelOptions, formula: Formula) -> ModelOptions:
    """Return a copy of `options` that has the names of the formula's terms instead of the formula."""
    formula_values: dict[str, Any] = {
        "y": formula.responses,
        "x": tuple(regressor.text for regressor in formula.regressors),
        "absorb": tuple(formula.effects),
        "endogenous": tuple(regressor.text for regressor in formula.endogenous),
        "instrument": tuple(regressor.text for regressor in formula.instruments),
        "offset": formula.offset,
    }
    values = {name: value for name, value in formula_values.items() if value or name in ("x", "absorb")}
    for name in values:
        require_valid(not getattr(options, name), f"--formula already defines --{name}. Pass only one of them.")
    if FAMILIES[options.family].is_binary and formula.has_cbind and len(formula.responses) == 2:
        # As in R, the response is the proportion of successes, weighted by the number of trials.
        require_valid(not options.counts, "--counts can't be combined with cbind(successes, failures) in --formula.")
        successes, failures = (
            t"({term:sql})" if " " in term else t"{quote_keyword(term):sql}" for term in formula.responses
        )
        trials = t"{successes} + {failures}"
        values["y"] = (render_sql(t"{successes} / ({trials})"),)
        values["weights"] = render_sql(t"({options.weights:sql}) * ({trials})" if options.weights else trials)
    return replace(options, **values, formula=None, no_intercept=options.no_intercept or formula.no_intercept)
