"""Solution of a batch of least-squares problems, with each fit's rank, degrees of freedom and status."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from groupfit.aggregation.cells import Cells
from groupfit.aggregation.totals import UNDEFINED
from groupfit.config.model import Model
from groupfit.estimation.bound_levels import BoundLevels
from groupfit.estimation.design_matrix.layout import DesignMatrixLayout
from groupfit.estimation.design_matrix.matrix import FactoredDesign
from groupfit.estimation.fixed_effects.absorption import count_effect_parameters
from groupfit.estimation.models.iv import IvStages, build_iv_stages
from groupfit.estimation.status import LAST_WITH_ESTIMATES, Status
from groupfit.linalg.arrays import EPSILON, RELATIVE_SS_FLOOR, UNDERFLOW_SS, Array
from groupfit.linalg.matrices import dot, transform_vectors
from groupfit.linalg.solver import Regression, solve_least_squares

SOLVER_ROUNDING = 1e-13  # relative to a column's norm
MEAN_ROUNDING = 2.0**-100  # relative error of a double-double mean
# Lower and upper bounds on the relative rounding error of an input x, by type. The upper bound covers text written
# with 15 digits, and a few operations in single precision.
INPUT_ROUNDING = {"float": (2 * EPSILON, 16 * EPSILON), "float32": (2.0**-24, 2.0**-21)}
MIN_POLYNOMIAL_NORM = 1e-11  # relative to its power; a smaller polynomial has under five correct digits
MAX_UNDEFINED_FRACTION = 0.05  # of a group's rows


class RegressionEquation(NamedTuple):
    """One regression, as the two linear maps of a design matrix row r that its covariance depends on."""

    residual_weights: Array  # by column: the row's residual is residual_weights·r
    whitening: Array  # by regressor and column: the row's orthonormal regressors are whitening·r
    sse: Array
    rank: Array  # of those regressors


@dataclass(frozen=True)
class Solution:
    """The slopes of a batch of fits, in design matrix order."""

    cells: Cells
    design: FactoredDesign
    slope_columns: list[int]  # the design matrix columns that have a slope
    regression: Regression
    stages: IvStages | None  # None without instruments
    status: Array
    rank: Array  # the number of estimated slopes
    df: Array  # residual
    has_separated: Array | bool = False  # by fit: a GLM excluded perfectly predicted rows
    bound_levels: BoundLevels | None = None  # if any fit did so
    pearson_chi2: Array | None = None  # of a GLM; NaN if its residuals are rounding error
    family_parameter: Array | None = None  # by fit, for `Family.bind_parameter`
    relative_noise: Array | float = 1  # by fit: the variance of a row over the dispersion, which outliers raise

    @cached_property
    def residual_weights(self) -> Array:
        """The combination of the design matrix columns that gives y − x·β."""
        weights = np.zeros(self.design.means.shape)
        weights[self.slope_columns], weights[-1] = -self.regression.slopes, 1
        return weights

    @property
    def absorbed_count(self) -> int:
        """The number of slopes, and of orthonormal regressors, that belong to effects such as a[x]. They come first."""
        return len(self.design.matrix.layout.get_columns_by_role("absorbed"))

    @property
    def term_rank(self) -> Array:
        """The number of estimated slopes that are not absorbed."""
        return np.asarray(self.rank - (~self.regression.is_aliased[: self.absorbed_count]).sum(axis=0))

    @cached_property
    def has_estimates(self) -> Array:
        return np.asarray(self.status <= LAST_WITH_ESTIMATES)

    def compute_slope_loadings(self, x: Array, fit: Array) -> Array:
        """Return the loadings of x·slopes. `x` is by slope and point, and `fit` is by point."""
        return transform_vectors(self.regression.loadings.swapaxes(0, 1), x, fit)

    def compute_gradient_loadings(self, intercept_gradient: Array, slope_gradient: Array, fit: Array) -> Array:
        """Return the loadings of sums of fitted values, from their gradients by the intercept and by the slopes."""
        loadings = self.compute_slope_loadings(slope_gradient, fit)
        if not self.design.has_intercept:
            return loadings
        return np.concatenate([[intercept_gradient / np.sqrt(self.design.weight).take(fit)], loadings])

    def mask_unfitted(self, values: Array | float) -> Array:
        """Return `values` with NaN for the fits that have no estimates."""
        return np.where(self.has_estimates, values, np.nan)

    def build_equations(self) -> list[RegressionEquation]:
        """Return the main equation, followed by the first stage of each endogenous term."""
        whitening = self.stages.whitening if self.stages else self.regression.loadings.swapaxes(0, 1)
        equations = [RegressionEquation(self.residual_weights, whitening, self.regression.sse, self.rank)]
        if self.stages:
            whitening_z = self.stages.instrument_basis.loadings.swapaxes(0, 1)
            rank = len(whitening_z) - self.stages.instrument_basis.is_aliased.sum(axis=0)
            equations += [
                RegressionEquation(stage.residual_weights, whitening_z, stage.sse, rank)
                for stage in self.stages.first_stages
            ]
        return equations

    def compute_first_stage_loadings(self) -> Array:
        """Return the loadings of a first stage's coefficients on its orthonormal regressors, intercept first."""
        assert self.stages
        return prepend_intercept_loadings(
            self.stages.instrument_basis.loadings, self.design, list(range(len(self.stages.instrument_basis.loadings)))
        )


def prepend_intercept_loadings(loadings: Array, design: FactoredDesign, columns: list[int]) -> Array:
    """Return the slope `loadings` of `columns`, preceded by those of the intercept ȳ − β·x̄ if there is one."""
    if not design.has_intercept:
        return loadings
    extended = np.zeros((len(columns) + 1, len(columns) + 1, len(design.weight)))
    extended[0, 0], extended[1:, 1:] = 1 / np.sqrt(design.weight), loadings
    extended[0, 1:] = -dot(loadings.swapaxes(0, 1), design.means[columns])
    return extended


@np.errstate(all="ignore")
def solve_design(cells: Cells, design: FactoredDesign, model: Model, x_types: Sequence[str]) -> Solution:
    """Regress y on the x, or on their projections on the instruments, and determine each fit's status."""
    layout, tolerance = design.matrix.layout, compute_rank_tolerance(design, model, x_types)
    columns = layout.get_columns_by_role("absorbed", "exogenous", "endogenous")
    is_present = layout.compute_presence_mask()[columns]
    stages = build_iv_stages(design.factor, tolerance, layout) if model.endogenous else None
    factor = stages.second_stage_factor if stages else design.factor
    regression = solve_least_squares(
        factor, tolerance[columns], _order_slopes_by_priority(layout, model, columns), is_present
    )
    if stages:
        regression, stages = stages.apply_structural_residuals(regression, design.factor, columns)

    rank = len(columns) - regression.is_aliased.sum(axis=0)
    effects = [layout.levels[effect.keys] for effect in model.effects]
    df = cells.n - rank - (count_effect_parameters(effects) if effects else int(model.has_intercept))
    regression = _zero_rounding_errors(regression, design, model, df)
    status = _determine_status(cells, design, model, regression, columns, df)
    if stages:
        if regression.is_aliased.any():
            # A term that is aliased in the second stage but not in the observed data lacks an instrument.
            observed = solve_least_squares(
                design.factor.select_columns([*columns, layout.column_count - 1]), tolerance[columns]
            )
            lacks_instrument = regression.is_aliased.sum(axis=0) > observed.is_aliased.sum(axis=0)
            status[lacks_instrument & np.isin(status, [Status.collinear, Status.constant_x])] = Status.not_identified
        stages.mark_too_few_rows(status, df + rank)
    return Solution(cells, design, columns, regression, stages, status, rank, df)


def compute_rank_tolerance(design: FactoredDesign, model: Model, x_types: Sequence[str]) -> Array:
    """Return, for each column but y, the largest residual norm that rounding error can leave if it is collinear."""
    layout, root_weight = design.matrix.layout, np.sqrt(design.weight)
    norms, tolerance = np.sqrt(design.net_ss[:-1]), np.zeros((layout.column_count - 1, len(root_weight)))
    for block in layout.blocks[:-1]:
        block_columns = slice(block.start, block.start + block.width)
        x_type = "exact" if block.variable is None else x_types[block.variable]
        if (
            x_type not in INPUT_ROUNDING
            and block.variable is not None
            and (block.codings or not model.response_family.is_least_squares)
        ):
            x_type = "float"  # it has been rounded to a single double
        mean_norm = root_weight * np.abs(design.means[block_columns])
        if model.has_one_slope and not model.absorb:
            # A single x can't be collinear, so any variation is real unless its means were converted between units.
            tolerance[block_columns] = 0 if x_type in INPUT_ROUNDING else MEAN_ROUNDING * mean_norm
            continue
        centered_norm = np.sqrt(design.total_ss[block_columns])
        min_rounding, max_rounding = (
            fraction * np.hypot(mean_norm, centered_norm)
            for fraction in INPUT_ROUNDING.get(x_type, [MEAN_ROUNDING] * 2)
        )
        # More than 1% of an x's variation counts as rounding error only if it is within the lower bound.
        tolerance[block_columns] = SOLVER_ROUNDING * norms[block_columns] + np.clip(
            centered_norm / 100, min_rounding, max_rounding
        )
        if block.regressor.polynomial and block.regressor.numeric != block.regressor.polynomial.term:
            tolerance[block_columns] += MIN_POLYNOMIAL_NORM * np.hypot(mean_norm, centered_norm)
    return tolerance if design.demeaning_error is None else tolerance + design.demeaning_error[:-1]


def _order_slopes_by_priority(layout: DesignMatrixLayout, model: Model, columns: list[int]) -> list[int]:
    """Return the slope indices in the order in which the terms were specified, with endogenous terms last."""
    blocks = sorted(
        (block for block in layout.blocks if block.role in ("exogenous", "endogenous")),
        key=lambda block: (block.role == "endogenous", model.regressors.index(block.regressor)),
    )
    slope_indices = {column: index for index, column in enumerate(columns)}
    term_columns = [column for block in blocks for column in block.columns]
    return [slope_indices[column] for column in [*layout.get_columns_by_role("absorbed"), *term_columns]]


def _zero_rounding_errors(regression: Regression, design: FactoredDesign, model: Model, df: Array) -> Regression:
    """Return `regression` with slopes of exactly 0 for a constant y, and an SSE of exactly 0 for a perfect fit."""
    squares = design.net_ss[-1]
    demeaning_ss = 0 if design.demeaning_error is None else design.demeaning_error[-1] ** 2
    # Equal means can differ in their last bits after a unit conversion. With weights, a tiny variance of y may instead
    # come from rows of small weight.
    conversion_ss = 0 if model.weights or model.half_life else design.weight * (MEAN_ROUNDING * design.means[-1]) ** 2
    has_variation = ~(squares <= conversion_ss + demeaning_ss)
    is_imperfect = regression.sse > RELATIVE_SS_FLOOR * squares + demeaning_ss
    if model.no_intercept and not model.has_categories:  # a large mean of y must not mask its residuals
        is_imperfect |= design.centered_factor.d[-1] > RELATIVE_SS_FLOOR * design.total_ss[-1]
    sse = regression.sse * ((df > 0) & has_variation & is_imperfect)
    if has_variation.all():
        return regression._replace(sse=sse)
    slopes, orthonormal = (
        np.where(has_variation, values, 0) for values in (regression.slopes, regression.orthonormal_slopes)
    )
    return regression._replace(slopes=slopes, orthonormal_slopes=orthonormal, sse=sse)


def _determine_status(
    cells: Cells, design: FactoredDesign, model: Model, regression: Regression, columns: list[int], df: Array
) -> Array:
    """Return each fit's status before inference. Later assignments take precedence."""
    is_term = design.matrix.layout.compute_presence_mask()[columns]
    is_term[design.matrix.layout.get_columns_by_role("absorbed")] = False
    has_aliased = (regression.is_aliased & is_term).any(axis=0)
    status = np.where(df == 0, Status.no_residual_df, Status.ok).astype(np.int8)
    status[has_aliased] = Status.collinear
    if len(regression.slopes):
        is_finite = np.isfinite(dot(regression.slopes, design.means[columns]))
        status[~is_finite] = Status.out_of_range
    if model.has_one_slope:
        status[has_aliased] = Status.constant_x
    status[_is_out_of_range(design)] = Status.out_of_range
    status[~design.converged] = Status.not_converged
    status[(df < 0) | ((df == 0) & has_aliased) | (cells.n < max(model.min_n or 0, 1))] = Status.too_few_rows
    if cells.windows and model.min_n is None:
        status[cells.windows.is_incomplete] = Status.too_few_rows
    if UNDEFINED in cells.totals:
        undefined_count = cells.totals[UNDEFINED]
        status[undefined_count > MAX_UNDEFINED_FRACTION * (cells.n + undefined_count)] = Status.y_undefined
    return status


def _is_out_of_range(design: FactoredDesign) -> Array:
    """Return whether a fit has a sum of squares that overflowed or lost precision to underflow."""
    is_out_of_range = ~np.isfinite(design.net_ss.sum(axis=0))
    if (is_small := design.net_ss < UNDERFLOW_SS).any():
        mean_norm = np.abs(design.means)
        is_out_of_range |= (is_small & ((design.net_ss > 0) | ((mean_norm > 0) & (mean_norm < 1e-140)))).any(axis=0)
    return np.asarray(is_out_of_range)
