"""The levels that a GLM excludes because all their y are at a bound, whose predicted mean is that bound."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from groupfit.aggregation.cells import Cells
from groupfit.config.model import Model
from groupfit.linalg.arrays import Array

type RowMatcher = Callable[[pl.DataFrame, pl.DataFrame], pl.Series]


@dataclass(frozen=True)
class BoundLevels:
    """For each effect and category with its own intercepts: its levels, and the bound of each, or NaN for none."""

    tables: list[tuple[pl.DataFrame, Array]]

    @classmethod
    def from_cells(cls, cells: Cells, model: Model) -> Self:
        """Return the bound of every level of `cells`, separated or not: 0 or, if binary, 1 where all its y are that."""
        level_keys = [effect.keys for effect in model.effects] + [
            tuple(model.level_keys[category.term].name for category in regressor.categories)
            for regressor in model.regressors
            if not regressor.numeric
        ]
        y, tables = cells.stats.origin[-1], []
        for keys in dict.fromkeys(level_keys):
            levels = cells.split_by_keys(*keys)
            is_all_ones = (levels.sum(y < 1) == 0) & model.response_family.is_binary
            bounds = np.select([levels.sum(y > 0) == 0, is_all_ones], [0.0, 1.0], np.nan)
            values = {name: cells.cell_keys[name].gather(levels.representative_cell) for name in keys}
            tables.append((pl.DataFrame({"fit": levels.fit, **values}), bounds))
        return cls(tables)

    def find_bounds(self, fit: Array, values: Mapping[str, pl.Series], match_rows: RowMatcher) -> Array:
        """Return each row's bound. It is NaN if the row has none, has both, or has a level that its fit lacks."""
        low, high = np.full((2, len(fit)), np.nan)
        is_known = np.ones(len(fit), bool)
        for levels, bounds in self.tables:
            rows = pl.DataFrame({"fit": fit, **{name: values[name] for name in levels.columns[1:]}})
            level = match_rows(levels, rows).cast(pl.Int64)
            is_known &= level.is_not_null().to_numpy()
            bound = bounds[level.fill_null(0).to_numpy()]
            low, high = np.fmin(low, bound), np.fmax(high, bound)
        return np.asarray(np.where(is_known & (low == high), low, np.nan))
