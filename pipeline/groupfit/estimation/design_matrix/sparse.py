"""Products with a wide design matrix that never materialize its dummies: six times faster at 100 levels.

A point has at most one nonzero column per categorical regressor. The fixed effects' components of those columns are
constant within a level, so they are applied per level.
"""

from dataclasses import replace

import numpy as np
from scipy.sparse import csr_array

from groupfit.estimation.design_matrix.layout import ColumnBlock, DesignMatrixLayout, DesignPoints
from groupfit.estimation.design_matrix.matrix import DesignMatrix
from groupfit.linalg.arrays import Array
from groupfit.linalg.levels import Levels
from groupfit.linalg.matrices import dot


class SparseDesignMatrix:
    """The design matrix at given points, with dummies stored as column indices."""

    def __init__(self, matrix: DesignMatrix, points: DesignPoints) -> None:
        self._points, self._layout = points, matrix.layout
        numeric_blocks = [block for block in matrix.layout.blocks if not block.codings]
        self._numeric_columns = [block.start for block in numeric_blocks]
        numeric_layout = DesignMatrixLayout(
            [replace(block, start=j) for j, block in enumerate(numeric_blocks)], matrix.layout.levels
        )
        components = [component[self._numeric_columns] for component in matrix.effect_components]
        self._deviations = DesignMatrix(
            numeric_layout, matrix.effects, matrix.anchor[self._numeric_columns], components
        ).compute_deviations(points)
        self._categorical_blocks = [
            (block, block.find_column_indices(points)) for block in matrix.layout.blocks if block.codings
        ]
        # By effect: each level's component of the categorical columns.
        self._effect_components = {
            keys: component.copy() for keys, component in zip(matrix.effects, matrix.effect_components, strict=True)
        }
        for keys, level_components in self._effect_components.items():
            if keys == matrix.effects[0]:
                level_components += matrix.anchor
            level_components[self._numeric_columns] = 0

    def _get_numeric_values(self, block: ColumnBlock) -> Array | float:
        """Return the numeric variable that multiplies the block's dummies, or 1 if there is none."""
        points = self._points
        return 1.0 if block.variable is None else points.origin[block.variable] + points.remainder[block.variable]

    def multiply_coefficients(self, coefficients: Array) -> Array:
        """Return X·β at each point, for `coefficients` by column and fit."""
        fit = self._points.fit
        result = dot(coefficients[self._numeric_columns].take(fit, axis=1), self._deviations)
        for block, column in self._categorical_blocks:
            result += np.where(column < 0, 0, coefficients[block.start + column, fit] * self._get_numeric_values(block))
        for keys, level_components in self._effect_components.items():
            by_level = dot(coefficients.take(self._layout.levels[keys].fit, axis=1), level_components)
            result -= by_level.take(self._points.levels[keys])
        return result

    def sum_by_level(self, weight: Array, variable_addends: Array | None, levels: Levels) -> Array:
        """Return Σ weight·X by column and level, adding each variable's `variable_addends` to its columns."""
        sums = np.zeros((self._layout.column_count, len(levels)))

        def compute_summands(block: ColumnBlock, values: Array | float) -> Array:
            return (
                weight * values
                if variable_addends is None or block.variable is None
                else weight * values + variable_addends[block.variable]
            )

        numeric_blocks = (block for block in self._layout.blocks if not block.codings)
        for block, deviations in zip(numeric_blocks, self._deviations, strict=True):
            sums[block.start] = levels.sum(compute_summands(block, deviations))
        for block, column in self._categorical_blocks:  # the base level's -1 maps to row 0, which is discarded
            indices, bin_count = (column + 1) * len(levels) + levels.code, (block.width + 1) * len(levels)
            by_column = np.bincount(
                indices, compute_summands(block, self._get_numeric_values(block)), bin_count
            ).reshape(-1, len(levels))
            sums[block.start : block.start + block.width] = by_column[1:]
        for keys, level_components in self._effect_components.items():
            cross_weights = csr_array(
                (weight, (levels.code, self._points.levels[keys])), (len(levels), level_components.shape[1])
            )
            sums -= (cross_weights @ level_components.T).T
        return sums
