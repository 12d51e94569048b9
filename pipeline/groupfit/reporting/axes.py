"""The axes of a fit's chart, and the coordinates of data rows on them."""

import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from groupfit.config.model import Model
from groupfit.estimation.predictor import EvaluatedPoints
from groupfit.formula.r_syntax import mask_nested_text
from groupfit.linalg.arrays import Array
from groupfit.prediction.intervals import BlockScorer


class Coordinates(NamedTuple):
    """The plotted positions of rows. `fitted` is the value of the fitted line or curve at `x`."""

    x: Array
    y: Array
    fitted: Array


@dataclass(frozen=True)
class ChartAxes:
    """The axes for a model: x is the regressor if there is one slope, and otherwise the linear predictor.

    Fixed effects and offsets vary among rows with equal x, so they are removed from y: by subtraction with the
    identity link, and by division with the log link. With any other link, such a fit uses the linear predictor.
    """

    model: Model

    @property
    def is_against_x(self) -> bool:
        """Whether the x axis is the regressor rather than the linear predictor."""
        model = self.model
        link = model.response_family.link
        return model.has_one_slope and (link.is_identity or link.is_log or not (model.absorb or model.offset))

    @property
    def x_title(self) -> str:
        model = self.model
        if not (self.is_against_x or model.response_family.link.is_identity):
            return "linear predictor"
        title = model.regressors[0].text if self.is_against_x else "fitted value"
        return f"{title}, net of effects" if model.absorb else title

    def get_y_title(self, response: str) -> str:
        """Return the title of the y axis: `response`, and any adjustment for effects or an offset."""
        model = self.model
        if model.response_family.link.is_identity:
            title = f"{response} less {model.offset}" if model.offset else response
            return f"{title}, net of effects" if model.absorb else title
        if not self.is_against_x:
            return response
        if model.absorb:
            return f"{response}, relative to the effects" + (" and offset" if model.offset else "")
        if model.offset and re.fullmatch(r"ln\(_+\)", mask_nested_text(model.offset)):
            return f"{response} per {model.offset[3:-1]}"
        return f"{response} / exp({model.offset})" if model.offset else response

    @property
    def has_cooks_distance(self) -> bool:
        """False with instruments or several effects (no leverage), and with a half-life (leverage depends on age)."""
        return not (self.model.endogenous or self.model.absorb[1:] or self.model.half_life)

    def compute_scores(
        self, block_scorer: BlockScorer, evaluated: EvaluatedPoints, weight: Array, offset: Array
    ) -> dict[str, Array]:
        """Return the inputs of `compute_coordinates`, and Cook's distance, for rows that have a fit."""
        columns = block_scorer.predict_rows(evaluated, weight, offset, has_y=True)
        scores = {name: columns[name] for name in ("predicted", "residual", "cooks_distance")}
        scores |= {
            "net_y": evaluated.y,
            "slope_contribution": evaluated.slope_contribution,
            "eta": evaluated.linear_predictor + offset,
        }
        return scores | {"net_x": evaluated.x[0]} if self.is_against_x else scores

    def compute_coordinates(self, scores: dict[str, Array], x: Array, y: Array, offset: Array) -> Coordinates:
        """Return the plotted positions of rows whose first regressor is `x`: NaN where one needs a missing fit."""
        model, predicted = self.model, scores["predicted"]
        if model.response_family.link.is_identity:
            y, fitted = (scores["net_y"], scores["slope_contribution"]) if model.absorb else (y, y - scores["residual"])
            return Coordinates((scores["net_x"] if model.absorb else x) if self.is_against_x else fitted, y, fitted)
        if not self.is_against_x:
            return Coordinates(scores["eta"], y, predicted)
        scale = np.exp(scores["eta"] - scores["slope_contribution"] if model.absorb else offset)
        return Coordinates(scores["net_x"] if model.absorb else x, y / scale, predicted / scale)
