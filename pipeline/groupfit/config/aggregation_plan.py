"""The aggregation plan of a model: the keys that divide each group into cells.

Cells are aggregated like groups, and a group's fit is then computed from its cells.
"""

from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from groupfit.config.model import Model

HOLDOUT_KEY, BUCKET_KEY, TIME_KEY, DECAY_KEY = "held_out", "bucket", "cell_time", "decay_step"
OFFSET_KEY, WEIGHT_KEY = "cell_offset", "cell_weight"


class CellKey(NamedTuple):
    """A key that divides each group into cells."""

    name: str  # its column in SQL and in `stats`
    option: str
    term: str
    value_kind: Literal["level", "time", "bucket", "number", "condition"]


class Grouping(NamedTuple):
    """A fixed effect or a cluster variable. It has one level for each combination of the values of its cell keys."""

    term: str
    keys: tuple[str, ...]


def plan_level_keys(model: Model) -> dict[str, CellKey]:
    """Return, by term, the keys of the effects, categories and clusters. A term with several uses has one key."""
    terms = [("absorb", term) for name in model.absorb for term in model.grouping_terms[name]]
    for option, regressors in (("x", model.regressors), ("instrument", model.instruments)):
        terms += [(option, category.term) for regressor in regressors for category in regressor.categories]
    terms += [("cluster-by", term) for name in model.cluster_by for term in model.grouping_terms[name]]
    keys: dict[str, CellKey] = {}
    for option, term in terms:
        keys.setdefault(term, CellKey(f"cell_{len(keys) + 1}", option, term, "level"))
    return keys


def plan_grouping(model: Model, name: str) -> Grouping:
    """Return the grouping for one value of --absorb or --cluster-by."""
    return Grouping(name, tuple(model.level_keys[term].name for term in model.grouping_terms[name]))


def plan_unpooled_keys(model: Model) -> list[CellKey]:
    """Return the keys whose cells may have different slopes. The accuracy check pools only cells that share them."""
    keys = []
    if model.holdout:
        keys.append(CellKey(HOLDOUT_KEY, "holdout", model.holdout, "condition"))
    if model.is_rolling:
        keys.append(CellKey(BUCKET_KEY, "time", str(model.time), "bucket"))
    if model.half_life and (calendar := model.build_calendar("integer")).decay_grid not in (None, calendar.grid):
        keys.append(CellKey(DECAY_KEY, "time", str(model.time), "bucket"))
    if model.has_observation_window and model.every:
        keys.append(CellKey(TIME_KEY, "time", str(model.time), "time"))
    for regressor in model.design_regressors:
        if regressor.numeric:
            keys += [model.level_keys[category.term] for category in regressor.categories]
    return list(dict.fromkeys(keys))


def plan_cell_keys(model: Model) -> list[CellKey]:
    """Return all the cell keys, in the sort order of the cells."""
    keys = [*model.unpooled_keys, *model.level_keys.values()]
    if model.se == "newey-west":
        keys.append(CellKey(TIME_KEY, "time", str(model.time), "time"))
    if model.holdout and model.has_holdout_x_keys:
        keys += [CellKey(f"cell_x{index}", "holdout", term, "number") for index, term in enumerate(model.numeric_x, 1)]
    # In a GLM, a cell's rows must share one linear predictor and, for robust standard errors, one weight.
    if not (family := model.response_family).is_least_squares:
        keys += [CellKey(f"cell_x{number}", "x", term, "number") for number, term in enumerate(model.numeric_x, 1)]
        if model.offset and not family.link.is_identity:  # otherwise it is subtracted from y
            keys.append(CellKey(OFFSET_KEY, "offset", model.offset, "number"))
        # Adaptive standard errors use totals instead, since they are chosen after aggregation.
        has_row_scores = model.covariance_type.score_unit == "rows" and not model.has_adaptive_se
        if model.weights and (has_row_scores or model.loss == "huber"):
            keys.append(CellKey(WEIGHT_KEY, "weights", model.weights, "number"))
        if family.parameter_column:
            keys += [CellKey(f"cell_y{number}", "y", term, "number") for number, term in enumerate(model.responses, 1)]
    return list(dict.fromkeys(keys))
