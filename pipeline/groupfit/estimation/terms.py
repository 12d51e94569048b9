"""The names and order of the coefficients of a batch of fits."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from groupfit.config.model import Model
from groupfit.estimation.design_matrix.layout import CategoryCoding, ColumnBlock, DesignMatrixLayout
from groupfit.formula.regressors import INTERCEPT, Regressor
from groupfit.linalg.arrays import Array


@dataclass(frozen=True)
class CoefficientTerms:
    """The intercept, if any, followed by the columns of each regressor. Levels can differ between fits."""

    has_intercept: bool
    blocks: list[ColumnBlock]
    is_present: Array  # by term and fit

    @staticmethod
    def from_layout(model: Model, layout: DesignMatrixLayout) -> CoefficientTerms:
        """Order the columns of `layout` as the model's regressors were specified."""
        blocks_by_regressor = {block.regressor: block for block in layout.blocks[:-1]}
        blocks = [blocks_by_regressor[regressor] for regressor in model.regressors]
        is_present = layout.compute_presence_mask()
        rows = [column for block in blocks for column in block.columns]
        return CoefficientTerms(model.has_intercept, blocks, is_present[[-1, *rows] if model.has_intercept else rows])

    @property
    def columns(self) -> list[int]:
        """The design matrix column of each slope."""
        return [column for block in self.blocks for column in block.columns]

    def get_term_indices(self, regressor: Regressor) -> range:
        """Return the indices of the terms of `regressor`, or of the intercept if it has no block."""
        start = int(self.has_intercept)
        for block in self.blocks:
            if block.regressor == regressor:
                return range(start, start + block.width)
            start += block.width
        return range(1)

    @cached_property
    def term_table(self) -> pl.DataFrame:
        """One row per fit and term, with the columns `fit`, `term_index`, `term` and `relative_to`."""
        frames = []
        for block in [None, *self.blocks] if self.has_intercept else self.blocks:
            regressor = block.regressor if block else INTERCEPT
            indices = self.get_term_indices(regressor)
            column, fit = np.nonzero(self.is_present[indices.start : indices.stop])
            names = _format_term_names(block, column, fit) if block and block.codings else pl.lit(regressor.text)
            frame = pl.DataFrame({"fit": fit, "term_index": column + indices.start})
            frames.append(frame.with_columns(term=names, relative_to=self._format_base_labels(regressor).gather(fit)))
        return pl.concat(frames).sort("fit", "term_index")

    def get_base_codings(self, regressor: Regressor) -> list[CategoryCoding]:
        """Return the codings whose base level the terms of `regressor` refer to: its own and its interactions'."""
        codings = [
            coding for block in self.blocks if block.regressor.includes_regressor(regressor) for coding in block.codings
        ]
        has_base = {category.term: category.has_base for category in regressor.categories}
        base_codings = {
            coding.category.term: coding
            for coding in codings
            if has_base.get(coding.category.term, coding.category.has_base)
        }
        return list(base_codings.values())

    def _format_base_labels(self, regressor: Regressor) -> pl.Series:
        """Return each fit's `relative_to` label for `regressor`, such as "a=1, b=shop", or null."""
        labels = [f"{coding.category.term}=" + coding.base_label for coding in self.get_base_codings(regressor)]
        return join_strings(labels, ", ") if labels else pl.Series(dtype=pl.String).clear(self.is_present.shape[1])


def get_column_labels(block: ColumnBlock, column: Array, fit: Array) -> list[pl.Series]:
    """Return, by category, the level of each given column of a categorical block."""
    labels = []
    for coding in block.codings:
        column, rank = np.divmod(column, coding.column_count[fit])
        label_offsets = np.cumsum(coding.column_count) - coding.column_count
        labels.append(coding.labels.gather(label_offsets[fit] + rank))
    return labels


def _format_term_names(block: ColumnBlock, column: Array, fit: Array) -> pl.Series:
    """Return the name of each given column of a categorical block, such as a=2:b=web:x."""
    pairs = zip(block.codings, get_column_labels(block, column, fit), strict=True)
    names = join_strings([f"{coding.category.term}=" + labels for coding, labels in pairs], ":")
    return names + f":{block.regressor.numeric}" if block.regressor.numeric else names


def join_strings(parts: list[pl.Series], separator: str) -> pl.Series:
    """Concatenate string series element-wise. The result is null where any part is null."""
    joined = parts[0]
    for part in parts[1:]:
        joined = joined + separator + part
    return joined
