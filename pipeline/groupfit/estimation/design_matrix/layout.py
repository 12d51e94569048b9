"""The column layout of the design matrix: each column's regressor, and its value at any cell or row."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import polars as pl

from groupfit.aggregation.cells import Cells
from groupfit.aggregation.merge import index_within_runs
from groupfit.config.model import Model
from groupfit.errors import DataError
from groupfit.formula.regressors import Category, Regressor
from groupfit.linalg.arrays import Array, add_arrays, is_broadcast_zeros
from groupfit.linalg.levels import Levels, format_level_labels

MAX_LEVELS = 100  # per fit, summed over its categories
MAX_COLUMNS = 500
type Role = Literal["absorbed", "exogenous", "instrument", "endogenous", "response"]
type LevelKeys = tuple[str, ...]  # the cell keys of a category, effect or cluster; () is the whole fit


class DesignPoints(NamedTuple):
    """Points at which the design matrix is evaluated: cell means or single rows."""

    levels: dict[LevelKeys, Array]
    origin: list[Array]  # by variable, with y last; the value is origin + remainder
    remainder: list[Array]

    @property
    def fit(self) -> Array:
        return self.levels[()]

    def select_points(self, indices: Array | slice) -> DesignPoints:
        """Return the points at `indices`, without materializing broadcast zeros."""

        def select_values(values: Array) -> Array:
            return (
                values[: len(indices)]
                if is_broadcast_zeros(values) and not isinstance(indices, slice)
                else values[indices]
            )

        levels = {keys: code[indices] for keys, code in self.levels.items()}
        return DesignPoints(levels, list(map(select_values, self.origin)), list(map(select_values, self.remainder)))


@dataclass(frozen=True)
class CategoryCoding:
    """The dummy coding of one category: which levels have a column in each fit."""

    category: Category
    keys: LevelKeys
    column_index: Array  # by level: its index among the fit's columns, or -1 for the base or the missing level
    column_count: Array  # by fit
    labels: pl.Series  # of the columns, concatenated over the fits
    base_label: pl.Series  # by fit
    has_ref: Array  # by fit: it has the requested reference level
    is_ref_known: bool  # some fit has that level, possibly only in unusable rows

    @staticmethod
    def from_levels(
        category: Category, keys: LevelKeys, levels: Levels, labels: pl.Series, is_used: Array, may_rebase: bool
    ) -> CategoryCoding:
        """Code a category against its reference level, or else its first. An unused level gets a column of zeros.

        Unless `may_rebase`, a fit that lacks a requested reference level has a column for every level.
        """
        is_ref, has_label = _match_reference_levels(labels, category.reference_levels), labels.is_not_null().to_numpy()
        is_base = is_ref & is_used
        has_ref, has_levels = levels.fit_partition.sum(is_base) > 0, levels.level_counts > 0
        base = _find_first_selected(is_base | (is_used & has_label & ~has_ref[levels.fit]), levels)
        if category.has_base and (may_rebase or not category.reference_levels):
            is_base[base[has_levels]] = True
        # If every level has a column, the reference level is last, so that it is the one dropped if they are collinear.
        order = np.lexsort((is_base, levels.fit))
        order = order[(has_label & ~is_base if category.has_base else has_label)[order]]
        column_index = np.full(len(levels), -1)
        column_index[order] = index_within_runs(np.diff(levels.fit[order], prepend=-1) > 0)
        column_count = np.bincount(levels.fit[order], minlength=levels.fit_count)
        bases = labels.gather(pl.Series(base).set(pl.Series(~has_levels), None))
        if category.reference_levels:
            bases = bases.set(pl.Series(~has_ref), category.reference_levels[0])
        return CategoryCoding(
            category,
            keys,
            column_index[is_used],
            column_count,
            labels.gather(order),
            bases,
            has_ref,
            bool(is_ref.any()),
        )


@dataclass(frozen=True)
class ColumnBlock:
    """The columns of one regressor. Fits with fewer columns than `width` are padded with zeros."""

    regressor: Regressor
    role: Role
    variable: int | None  # the index of the numeric variable that multiplies the columns
    codings: list[CategoryCoding]
    column_count: Array  # by fit
    start: int
    width: int

    @property
    def columns(self) -> range:
        return range(self.start, self.start + self.width)

    def find_column_indices(self, points: DesignPoints) -> Array:
        """Return each point's column in a categorical block, or -1 for a base. The first category varies fastest."""
        column = self.codings[0].column_index.take(points.levels[self.codings[0].keys])
        stride = self.codings[0].column_count
        for coding in self.codings[1:]:
            column_index = coding.column_index.take(points.levels[coding.keys])
            column = np.where((column_index < 0) | (column < 0), -1, column + column_index * stride.take(points.fit))
            stride = stride * coding.column_count
        return column


@dataclass(frozen=True)
class DesignMatrixLayout:
    """The columns of a batch of fits, in order: absorbed slopes, dummies, other x, instruments, endogenous x, and y."""

    blocks: list[ColumnBlock]
    levels: dict[LevelKeys, Levels]  # of each category, effect and cluster

    @staticmethod
    def from_cells(
        model: Model, cells: Cells, level_orders: Mapping[str, Sequence[str]], used_cells: Array | None = None
    ) -> DesignMatrixLayout:
        """Build the layout of `model`. `level_orders` holds the declared level order by term.

        With `used_cells`, the columns are those of all cells, but the levels cover only the cells at those indices.
        """
        levels: dict[LevelKeys, Levels] = {(): cells.fit}
        for key in model.level_keys.values():
            levels[key.name,] = cells.fit.split_by_column(cells.cell_keys[key.name], level_orders.get(key.term, ()))
        for _, keys in [*model.effects, *model.clusters]:
            for length in range(2, len(keys) + 1):
                levels[keys[:length]] = levels[keys[: length - 1]].cross_with(levels[keys[length - 1],])

        def build_coding(regressor: Regressor, category: Category) -> CategoryCoding:
            name = model.level_keys[category.term].name
            all_levels = levels[name,]
            labels = format_level_labels(cells.cell_keys[name].gather(all_levels.representative_cell))
            # Another base reparameterizes dummies, but in i(a, x) it would force a level's slope to 0.
            may_rebase = regressor.numeric is None or model.is_legacy
            is_used = all_levels.has_any(used_cells)
            return CategoryCoding.from_levels(category, (name,), all_levels, labels, is_used, may_rebase)

        endogenous, exogenous = model.regressors[: len(model.endogenous)], model.regressors[len(model.endogenous) :]
        roles: dict[Role, list[Regressor]] = {
            "absorbed": model.absorbed_slopes,
            "exogenous": sorted(exogenous, key=lambda regressor: regressor.numeric is not None),
            "instrument": model.instruments,
            "endogenous": endogenous,
        }
        blocks, start, ones = [], 0, np.ones(len(cells), np.intp)
        for regressor, role in [
            (regressor, role) for role, role_regressors in roles.items() for regressor in role_regressors
        ]:
            codings = [build_coding(regressor, category) for category in regressor.categories]
            column_count = np.prod([coding.column_count for coding in codings], axis=0) if codings else ones
            variable = model.numeric_x.index(regressor.numeric) if regressor.numeric else None
            blocks.append(
                ColumnBlock(
                    regressor, role, variable, codings, column_count, start, int(column_count.max(initial=not codings))
                )
            )
            start += blocks[-1].width
        blocks.append(ColumnBlock(Regressor("y", (), "y"), "response", len(model.numeric_x), [], ones, start, 1))
        DesignMatrixLayout(blocks, levels)._validate_size()
        if used_cells is not None:
            levels = {keys: all_levels.select_cells(used_cells) for keys, all_levels in levels.items() if keys}
            levels[()] = Levels.from_fit_index(cells.fit.code[used_cells], len(cells))
        return DesignMatrixLayout(blocks, levels)

    def _validate_size(self) -> None:
        """Raise DataError if a fit exceeds MAX_LEVELS or MAX_COLUMNS."""
        absorbed = [block for block in self.blocks if block.role == "absorbed"]
        if absorbed and (max_count := self.widths.max(initial=0) - 1) > MAX_COLUMNS:
            raise DataError(
                f"A group has {max_count:,} columns with the slopes of {absorbed[0].regressor.text}, but the limit is "
                f"{MAX_COLUMNS}. Pass --by for a separate fit per level."
            )
        level_counts = {
            coding.category.term: self.levels[coding.keys].level_counts
            for block in self.blocks[len(absorbed) :]
            for coding in block.codings
        }
        if level_counts and (max_count := add_arrays(level_counts.values()).max(initial=0)) > MAX_LEVELS:
            largest_term = max(level_counts, key=lambda term: level_counts[term].max())
            raise DataError(
                f"A group has {max_count:,} levels in its categories, but the limit is {MAX_LEVELS}. "
                f'Replace C({largest_term}) with --absorb "{largest_term}", which has no limit.'
            )
        if level_counts and (max_count := self.widths.max(initial=0) - 1) > MAX_COLUMNS:
            raise DataError(
                f"A group's interactions have {max_count:,} columns, but the limit is {MAX_COLUMNS}. "
                "Pass --absorb a^b for a fixed effect per pair of levels, or --by for a separate fit per level."
            )

    @property
    def column_count(self) -> int:
        return self.blocks[-1].start + 1

    @property
    def widths(self) -> Array:
        """The number of columns of each fit, without padding."""
        return add_arrays(block.column_count for block in self.blocks)

    def get_columns_by_role(self, *roles: Role) -> list[int]:
        """Return the indices of the columns that have one of `roles`."""
        return [column for block in self.blocks if block.role in roles for column in block.columns]

    def compute_presence_mask(self) -> Array:
        """Return, by column and fit, whether the column belongs to the fit rather than being padding."""
        return np.concatenate([np.arange(block.width)[:, None] < block.column_count for block in self.blocks])

    def make_points(self, origin: list[Array], remainder: list[Array]) -> DesignPoints:
        """Return the layout's own cells as points, with the means origin + remainder."""
        return DesignPoints({keys: levels.code for keys, levels in self.levels.items()}, origin, remainder)

    def iter_column_values(self, points: DesignPoints) -> Iterator[tuple[Array, Array | None]]:
        """Yield each column's values at `points`, as (origin, remainder). A zero remainder is None."""
        for block in self.blocks:
            if block.variable is not None and not block.codings:
                remainder = points.remainder[block.variable]
                yield points.origin[block.variable], None if is_broadcast_zeros(remainder) else remainder
                continue
            column = block.find_column_indices(points)
            x = 1.0 if block.variable is None else points.origin[block.variable] + points.remainder[block.variable]
            for index in range(block.width):
                yield (column == index) * x, None

    def compute_column_changes(self, points: DesignPoints, steps: Sequence[Array] | Array) -> Array:
        """Return the change in each column at `points` when each variable changes by its entry in `steps`."""
        changes = np.zeros((self.column_count, len(points.fit)))
        for block in self.blocks:
            if block.variable is not None:
                is_in_column = (
                    np.arange(block.width)[:, None] == block.find_column_indices(points) if block.codings else 1
                )
                changes[block.start : block.start + block.width] = is_in_column * steps[block.variable]
        return changes

    def compute_gradient(self, points: DesignPoints, coefficients: Array) -> Array:
        """Return the gradient of X·coefficients by variable and point: the transpose of `compute_column_changes`."""
        gradient = np.zeros((len(points.origin), len(points.fit)))
        for block in self.blocks:
            if block.variable is not None and block.codings:
                column = block.find_column_indices(points)
                gradient[block.variable] += np.where(column < 0, 0, coefficients[block.start + column, points.fit])
            elif block.variable is not None:
                gradient[block.variable] += coefficients[block.start].take(points.fit)
        return gradient


def _match_reference_levels(labels: pl.Series, reference_levels: Sequence[str]) -> Array:
    """Return whether each label matches a reference level, as text or as the same number, timestamp or boolean."""
    if not reference_levels:
        return np.zeros(len(labels), bool)
    candidates = [
        candidate for ref in reference_levels for candidate in (ref, ref.rstrip("0").rstrip(".") if "." in ref else ref)
    ]
    times = [
        f"{ref}{time_suffix}.{'0' * digits}"
        for ref in reference_levels
        for time_suffix in ("", " 00:00:00")
        for digits in (3, 6, 9)
    ]
    times = [time for time in times if ":" in time]
    booleans = [ref.lower() for ref in reference_levels if ref in ("TRUE", "FALSE", "True", "False")]
    if booleans and labels.is_in(["true", "false"]).all():
        candidates = booleans
    return labels.is_in([*candidates, *times]).fill_null(False).to_numpy()


def _find_first_selected(is_selected: Array, levels: Levels) -> Array:
    """Return each fit's first selected level, or its first level if none is selected."""
    first, selected = levels.first_levels.copy(), np.flatnonzero(is_selected)[::-1]
    first[levels.fit[selected]] = selected
    return first
