"""The degrees of freedom of a sandwich standard error that rests on few units: rows, clusters or times.

An estimate's effective count is 1/Σh², over the units' partial leverages h. It is the number of units if all have the
same leverage, and 1 if one unit determines the estimate.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from groupfit.aggregation.totals import TALLY_PRODUCTS
from groupfit.estimation.inference import partial_leverage
from groupfit.estimation.inference.sandwich import compute_cluster_root, compute_moving_sums, compute_newey_west_root
from groupfit.estimation.models.ols import Solution
from groupfit.linalg.arrays import Array
from groupfit.linalg.levels import Levels
from groupfit.linalg.matrices import MAX_NARROW_COLUMNS, dot, transform_vectors

MIN_EFFECTIVE_COUNT, MAX_EFFECTIVE_COUNT = 2, 20
# An effective count of this fraction of the units is balanced. The strict fraction applies with the normal
# distribution, which ignores the sample size, and to the first 3 units, so that 1 treated cluster of 3 is unbalanced.
BALANCED_FRACTION, STRICT_BALANCED_FRACTION, STRICT_UNIT_COUNT = 0.5, 0.75, 3
COUNT_TOLERANCE = 1e-9  # a count that equals a threshold must not fall below it by rounding
MAX_EXACT_POINT_REGRESSORS = 5  # Σh² at any point is a quartic form, whose size is the fourth power of this


class ScoreUnits(NamedTuple):
    """The units within which a sandwich estimator sums the scores."""

    levels: Levels | None  # None for rows
    unit_count: Array  # by fit, without singletons
    lags: Array | None = None  # by fit, if the units are the overlapping windows of lags + 1 times in `levels`

    def sum_squares(self, values: Array) -> Array:
        """Return Σh² over each fit's units, for each row h of `values`, which are by level."""
        assert self.levels is not None
        if self.lags is None:
            return self.levels.fit_partition.sum(values * values)
        moving_sums, fits = compute_moving_sums(values, self.levels.fit_partition, self.lags)
        return np.asarray(fits.sum(moving_sums * moving_sums) / (self.lags + 1))

    def compute_root(self, values: Array) -> Array:
        """Return a root of Σ v·vᵀ over each fit's units, given the cells' `values`."""
        assert self.levels is not None
        sums, fits = self.levels.sum(values), self.levels.fit_partition
        return compute_cluster_root(sums, fits) if self.lags is None else compute_newey_west_root(sums, fits, self.lags)


@dataclass(frozen=True)
class EffectiveDf:
    """Computes the df of estimates from their loadings. NaN means that an estimate has no valid standard error."""

    solution: Solution
    dimensions: list[ScoreUnits]  # none for classical errors, and two with two-way clustering or Newey–West errors
    nominal_df: Array  # by fit
    is_perfect: Array  # by fit: it has no residuals, so its estimates are exact

    def compute_df(self, loadings: Array) -> Array:
        """Return the df by estimate and fit. `loadings` is by estimate, regressor and fit."""
        if not (self.dimensions and len(loadings)):
            return np.broadcast_to(self.nominal_df, (len(loadings), len(self.nominal_df)))
        return self._convert_to_df(self._sum_squared_leverages(loadings), slice(None))

    def compute_point_df(self, loadings: Array, fit: Array, term_loadings: Array, term_df: Array) -> Array:
        """Return the df of the fitted value at each point. `loadings` is by regressor and point.

        In a wide model, each term with a reduced df stands for the fitted values that are correlated with it: the
        effective count is the least of the terms' counts, each divided by its squared correlation.
        """
        loadings = loadings / np.sqrt(dot(loadings, loadings))
        if len(loadings) <= MAX_EXACT_POINT_REGRESSORS:
            a, b = np.triu_indices(len(loadings))
            products = loadings[a] * loadings[b] * np.where(a == b, 1, 2)[:, None]
            projections = (transform_vectors(root, products, fit) for root in self._quartic_roots)
            return self._convert_to_df([dot(values, values) for values in projections], fit)
        counts = np.where(term_df < self.nominal_df, term_df + 1, np.where(np.isnan(term_df), 1, np.inf))
        scaled = term_loadings / np.sqrt(dot(term_loadings, term_loadings) * counts)[:, None]
        squares = np.square(transform_vectors(np.nan_to_num(scaled), loadings, fit)).max(axis=0)
        return self._convert_to_df([squares] * len(self.dimensions), fit)

    def compute_hotelling_df(self, loadings: Array, constraint_count: Array, df: Array) -> Array:
        """Return the denominator df, G − q, of Hotelling's T² for q orthonormal constraints on G effective clusters.

        A covariance of q estimates from few clusters is nearly singular, which inflates their F beyond what `df` allows
        for. G = q·(q + 1) / Σ (tr(H)² + tr(H²)) matches its variance to a Wishart's, where H holds a cluster's partial
        leverages of the constraints, and is taken to be diagonal. The result is NaN if it is under 1, and infinite for
        a single constraint, a balanced design or errors by row.
        """
        hotelling_df, is_affected = np.full(len(df), np.inf), (constraint_count > 1) & (df < self.nominal_df)
        partitions = [units.levels for units in self.dimensions if units.levels is not None]
        if not (partitions and is_affected.any()):
            return hotelling_df
        design, equation = self.solution.design, self.solution.build_equations()[0]
        leverages = partial_leverage.sum_level_leverages(design, equation, loadings, partitions)
        for units, levels in zip(self.dimensions, partitions, strict=True):
            traces = leverages[levels].sum(axis=0, keepdims=True)
            variance = units.sum_squares(np.concatenate([traces, leverages[levels]])).sum(axis=0)
            count = constraint_count * (constraint_count + 1) / variance
            hotelling_df = np.where(is_affected, np.minimum(hotelling_df, count - constraint_count), np.inf)
        return np.where(hotelling_df + COUNT_TOLERANCE < 1, np.nan, np.maximum(hotelling_df, 1))

    def _convert_to_df(self, squared_leverage_sums: list[Array], fit: Array | slice) -> Array:
        """Return the effective count − 1 where it is small and unbalanced, and else the nominal df."""
        df = nominal_df = self.nominal_df[fit]
        strict_unit_count = np.where(np.isinf(nominal_df), np.inf, STRICT_UNIT_COUNT)
        for units, sums in zip(self.dimensions, squared_leverage_sums, strict=True):
            count, unit_count = 1 / sums, units.unit_count[fit]
            strict_threshold = STRICT_BALANCED_FRACTION * np.minimum(unit_count, strict_unit_count)
            threshold = np.minimum(MAX_EFFECTIVE_COUNT, np.maximum(BALANCED_FRACTION * unit_count, strict_threshold))
            reduced_df = np.where(count + COUNT_TOLERANCE < MIN_EFFECTIVE_COUNT, np.nan, np.maximum(count - 1, 1))
            df = np.where((count + COUNT_TOLERANCE < threshold) & ~self.is_perfect[fit], np.minimum(df, reduced_df), df)
        return np.asarray(df)

    def _sum_squared_leverages(self, loadings: Array) -> list[Array]:
        """Return Σh² for each dimension, by estimate and fit."""
        design, equation = self.solution.design, self.solution.build_equations()[0]
        if not (partitions := [units.levels for units in self.dimensions if units.levels is not None]):
            summed = self.solution.cells.squared_leverages
            return [partial_leverage.sum_squared_row_leverages(design, equation, loadings, self._row_counts, summed)]
        # Blocks of estimates keep the leverages of many tests no larger than the scores.
        block_size = max(loadings.shape[1], MAX_NARROW_COLUMNS)
        blocks = []
        for block in np.split(loadings, range(block_size, len(loadings), block_size)):
            leverages = partial_leverage.sum_level_leverages(design, equation, block, partitions)
            blocks.append(
                [units.sum_squares(leverages[units.levels]) for units in self.dimensions if units.levels is not None]
            )
        return [np.concatenate(sums) for sums in zip(*blocks, strict=True)]

    @cached_property
    def _row_counts(self) -> Array:
        """Each cell's effective row count, (Σw)²/Σw². A GLM's cell has one weight unless it has TALLY_PRODUCTS."""
        stats = self.solution.cells.stats
        if TALLY_PRODUCTS[0] not in stats.totals:
            return stats.n
        ss, sf, ff = (stats.totals[name] for name in TALLY_PRODUCTS)
        return np.asarray(stats.weight * stats.weight / (ss + 2 * sf + ff))

    @cached_property
    def _quartic_roots(self) -> list[Array]:
        """For each dimension, a root of Σ m·mᵀ over its units, where m is the upper triangle of a unit's Σw·x·xᵀ."""
        design, equation = self.solution.design, self.solution.build_equations()[0]
        size = len(equation.whitening) + design.has_intercept
        a, b = np.triu_indices(size)
        identity = np.broadcast_to(np.eye(size)[..., None], (size, size, len(design.weight)))
        products = np.zeros((len(a), len(design.stats)))
        for forms in partial_leverage.iter_cell_forms(design, equation, identity):
            products[:, forms.cells] = forms.sum_products(a, b)
        return [
            compute_cluster_root(products / np.sqrt(self._row_counts), design.fits)  # a GLM's cell has one x
            if units.levels is None
            else units.compute_root(products)
            for units in self.dimensions
        ]
