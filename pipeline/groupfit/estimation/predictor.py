"""Evaluation of fits at new rows: level lookup, linear predictor and estimability."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np
import polars as pl

from groupfit.estimation.bound_levels import RowMatcher
from groupfit.estimation.coefficients import ALIAS_TOLERANCE_FACTOR
from groupfit.estimation.design_matrix.layout import DesignPoints, LevelKeys
from groupfit.estimation.models.ols import Solution
from groupfit.linalg.arrays import Array
from groupfit.linalg.matrices import dot, transform_vectors
lazy from groupfit.estimation.fixed_effects.connectivity import count_connected_components, label_connected_components


def match_rows_exactly(known: pl.DataFrame, rows: pl.DataFrame) -> pl.Series:
    """Return the index of each row among the distinct rows of `known`, or null if it has no match."""
    indexed = known.with_row_index("row_index")
    return rows.join(indexed, known.columns, "left", nulls_equal=True, maintain_order="left")["row_index"]


class EvaluatedPoints(NamedTuple):
    """Points relative to the center of their fit, which is its means or their fixed effects."""

    points: DesignPoints
    x: Array  # by slope: the deviation from the center
    y: Array  # the deviation from the center
    center: tuple[Array | float, Array | float]  # the linear predictor at the center, as origin + remainder
    slope_contribution: Array  # β·x
    is_estimable: Array

    @property
    def linear_predictor(self) -> Array:
        return np.asarray(self.center[0] + (self.center[1] + self.slope_contribution))


@dataclass(frozen=True)
class Predictor:
    """Evaluates the fits of a batch at new points."""

    solution: Solution

    @cached_property
    def required_level_keys(self) -> list[LevelKeys]:
        """The keys of the effects and categories that the linear predictor depends on."""
        matrix = self.solution.design.matrix
        category_keys = [
            coding.keys for block in matrix.layout.blocks if block.role != "instrument" for coding in block.codings
        ]
        return [keys for keys in dict.fromkeys([*matrix.effects, *category_keys]) if keys]

    @cached_property
    def _nullable_keys(self) -> set[LevelKeys]:
        """The keys of the categories that occur only with a numeric term, so a row where it is 0 needs no level."""
        matrix = self.solution.design.matrix
        blocks = [block for block in matrix.layout.blocks if block.role != "instrument" and block.variable is None]
        dummy_keys = {coding.keys for block in blocks for coding in block.codings}
        return set(self.required_level_keys) - dummy_keys - set(matrix.effects)

    @cached_property
    def _known_levels(self) -> dict[LevelKeys, pl.DataFrame]:
        """The fit index and key values of each level, by effect or category."""
        cells, known = self.solution.cells, {}
        for keys in self.required_level_keys:
            levels = self.solution.design.matrix.layout.levels[keys]
            values = {name: cells.cell_keys[name].gather(levels.representative_cell) for name in keys}
            known[keys] = pl.DataFrame({"fit": levels.fit, **values})
        return known

    @property
    def max_level_count(self) -> int:
        return max(map(len, self._known_levels.values()), default=0)

    @property
    def x_standard_deviation(self) -> Array:
        """The weighted standard deviation of each fit's first x, net of any effects."""
        design = self.solution.design
        return np.asarray(
            np.sqrt(design.centered_factor.sum_column_squares()[self.solution.slope_columns[0]] / design.weight)
        )

    @cached_property
    def _connected_components(self) -> dict[tuple[LevelKeys, LevelKeys], list[Array]]:
        """The component label of each level, for each pair of effects whose graph is disconnected in some fit."""
        matrix, components = self.solution.design.matrix, {}
        for pair in combinations(matrix.effects, 2):
            a, b = (matrix.layout.levels[keys] for keys in pair)
            if count_connected_components(a, b).max() > 1:
                components[pair] = label_connected_components(a, b)
        return components

    def find_levels(
        self, fit: Array, values: Mapping[str, pl.Series], match_rows: RowMatcher = match_rows_exactly
    ) -> tuple[dict[LevelKeys, Array], Array]:
        """Return each row's level codes, and whether its fit has all of those levels.

        The rows' fits must have estimates. The sum of two effects in different connected components is not identified,
        so such a pair counts as unknown too. A category of slopes may be missing: see `has_required_levels`.
        """
        layout = self.solution.design.matrix.layout
        # Categories of instruments keep their first level, since the linear predictor doesn't depend on them.
        levels = {
            coding.keys: layout.levels[coding.keys].first_levels[fit]
            for block in layout.blocks
            for coding in block.codings
        }
        levels[()], is_known = fit, np.ones(len(fit), bool)
        for keys, known in self._known_levels.items():
            rows = pl.DataFrame({"fit": fit, **{name: values[name] for name in keys}})
            level = match_rows(known, rows).cast(pl.Int64)
            is_missing = np.logical_or.reduce([values[name].is_null().to_numpy() for name in keys])
            is_known &= np.where(is_missing, keys in self._nullable_keys, level.is_not_null().to_numpy())
            levels[keys] = np.where(is_known, level.fill_null(0).to_numpy(), layout.levels[keys].first_levels[fit])
        for (a, b), (components_a, components_b) in self._connected_components.items():
            is_known &= components_a[levels[a]] == components_b[levels[b]]
        return levels, is_known

    def has_required_levels(self, points: DesignPoints, values: Mapping[str, pl.Series]) -> Array:
        """Return whether each row has a level in every category whose numeric term is nonzero there."""
        has_levels = np.ones(len(points.fit), bool)
        for block in self.solution.design.matrix.layout.blocks:
            if block.role != "instrument" and block.variable is not None:
                for coding in block.codings:
                    has_levels &= values[coding.keys[0]].is_not_null().to_numpy() | (points.origin[block.variable] == 0)
        return has_levels

    def find_bound_means(
        self, fit: Array, values: Mapping[str, pl.Series], match_rows: RowMatcher = match_rows_exactly
    ) -> Array:
        """Return 0 or 1 for each row of a level whose training y all had that value in a GLM, and NaN for others."""
        if self.solution.bound_levels is None or not len(fit):
            return np.full(len(fit), np.nan)
        return self.solution.bound_levels.find_bounds(fit, values, match_rows)

    def evaluate_points(self, points: DesignPoints) -> EvaluatedPoints:
        """Return the deviations, the linear predictor and the estimability of `points`."""
        solution, matrix = self.solution, self.solution.design.matrix
        deviations = matrix.compute_deviations(points)
        x = deviations[solution.slope_columns] if solution.stages else deviations[:-1]
        slope_contribution = dot(solution.regression.slopes.take(points.fit, axis=1), x)
        return EvaluatedPoints(
            points,
            x,
            deviations[-1],
            matrix.compute_y_center(points),
            slope_contribution,
            self.is_estimable(x, points.fit),
        )

    @cached_property
    def _aliases(self) -> tuple[Array, Array] | None:
        """The linear dependencies among the x, by dependency and slope, and their tolerances. None at full rank."""
        regression, design = self.solution.regression, self.solution.design
        is_dropped = regression.is_aliased & design.matrix.layout.compute_presence_mask()[self.solution.slope_columns]
        is_dropped &= self.solution.has_estimates
        if not len(dropped_indices := np.flatnonzero(is_dropped.any(axis=1))):
            return None
        tolerance = (
            ALIAS_TOLERANCE_FACTOR
            * regression.tolerance[dropped_indices]
            * np.sqrt(self.solution.cells.n / design.weight)
        )
        return regression.aliases[:, dropped_indices].swapaxes(0, 1), tolerance

    def is_estimable(self, x: Array, fit: Array) -> Array:
        """Return whether each row satisfies all linear dependencies among its fit's x, as a prediction requires."""
        if self._aliases is None:
            return np.ones(len(fit), bool)
        aliases, tolerance = self._aliases
        max_violation = tolerance.take(fit, axis=1) + 1e-9 * transform_vectors(np.abs(aliases), np.abs(x), fit)
        return np.asarray(~(np.abs(transform_vectors(aliases, x, fit)) > max_violation).any(axis=0))

    @cached_property
    def _level_loadings(self) -> Array:
        """1/√(total weight) of each level of the first effect."""
        design = self.solution.design
        return np.asarray(1 / np.sqrt(design.matrix.layout.levels[design.matrix.effects[0]].sum(design.stats.weight)))

    def compute_loadings(self, evaluated: EvaluatedPoints) -> Array:
        """Return the loadings of the linear predictor: on the intercept or effect, if any, and then on the slopes.

        With several effects the first loading is NaN, since it would require inverting their full cross-product matrix.
        """
        effects, points = self.solution.design.matrix.effects, evaluated.points
        slope_loadings = self.solution.compute_slope_loadings(evaluated.x, points.fit)
        if not effects:
            return slope_loadings
        level_loadings = self._level_loadings.take(points.levels[effects[0]])
        return np.concatenate(
            [(level_loadings if len(effects) == 1 else level_loadings * np.nan)[None], slope_loadings]
        )
