"""The counts of a run's rows and fits, and the errors for a source without usable rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from groupfit.aggregation.sufficient_stats import COUNT_OVERFLOW_MESSAGE, MAX_ROW_COUNT, KeyedStats
from groupfit.aggregation.totals import UNDEFINED
from groupfit.config.aggregation_plan import HOLDOUT_KEY
from groupfit.config.model import Model
from groupfit.errors import DataError
from groupfit.estimation.fitted import FitBatch
from groupfit.estimation.holdout import MIXED_CELL_COUNT
from groupfit.estimation.status import Status
from groupfit.linalg.arrays import Array


class FitCounts(NamedTuple):
    """The counts of a batch of fits."""

    by_status: Array
    fitted_rows: int
    unscored_rows: int
    mixed_cells: int  # held-out cells that may have both estimable and non-estimable rows


def count_fits(fits: Sequence[FitBatch]) -> FitCounts:
    """Return the number of fits with each status, of rows in them, and of held-out rows that they can't score."""
    status_counts = np.bincount(np.concatenate([batch.status for batch in fits]), minlength=len(Status))
    names = ("n", "holdout_unscored", MIXED_CELL_COUNT)
    totals = (sum(int(np.nansum(batch.statistics.get(name, 0))) for batch in fits) for name in names)
    return FitCounts(status_counts, *totals)


class RunCounts:
    """Accumulates row counts from the sufficient statistics, and status counts from the fits."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._status_counts = np.zeros(len(Status), int)
        self._usable_rows = self._fitted_rows = 0
        self.unusable_rows = 0  # dropped during aggregation, for a missing or non-finite value
        self.undefined_rows = 0  # those of them whose y is an undefined logarithm or root
        self.held_out_rows = self.unscored_rows = self.mixed_cells = 0

    @property
    def fit_count(self) -> int:
        return int(self._status_counts.sum())

    @property
    def fits_by_status(self) -> dict[str, int]:
        return {status.name: int(count) for status in Status if (count := self._status_counts[status])}

    @property
    def used_rows(self) -> int:
        """The number of rows in the fits. A row can be in many windows, so a rolling fit counts its buckets' rows."""
        return self._usable_rows if self._model.is_rolling else self._fitted_rows

    @property
    def dropped_rows(self) -> int:
        """The number of rows that aggregation or estimation dropped."""
        return self.unusable_rows + self._usable_rows - self.used_rows - self.held_out_rows

    def add_stats(self, cells: KeyedStats) -> None:
        """Count the rows of a batch of cells. Raise a DataError if the total would overflow."""
        stats = cells.stats
        # A total that fits in 64 bits bounds every sum over cells, groups and windows.
        row_count = stats.n.sum(dtype=float) + stats.dropped.sum(dtype=float)
        if self._usable_rows + self.unusable_rows + row_count >= MAX_ROW_COUNT:
            raise DataError(f"{COUNT_OVERFLOW_MESSAGE}.")
        self._usable_rows += int(stats.n.sum())
        self.unusable_rows += int(stats.dropped.sum())
        if self._model.holdout:
            self.held_out_rows += int(stats.n[cells.keys[HOLDOUT_KEY].fill_null(False).to_numpy()].sum())
        self.undefined_rows += int(np.nansum(stats.totals.get(UNDEFINED, 0)))

    def add_fits(self, counts: FitCounts) -> None:
        """Add one result of `count_fits`."""
        self._status_counts += counts.by_status
        self._fitted_rows += counts.fitted_rows
        self.unscored_rows += counts.unscored_rows
        self.mixed_cells += counts.mixed_cells

    def validate_usable_rows(self, source_name: str) -> None:
        """Raise a DataError that gives the cause if no row was available to fit."""
        model = self._model
        if self._usable_rows and self._usable_rows == self.held_out_rows:
            raise DataError(
                f'--holdout "{model.holdout}" is true for every usable row, so none is left to fit. '
                "Narrow the condition."
            )
        if self._usable_rows:
            return
        if self.undefined_rows:
            cause = f"y is an undefined logarithm or root in {self.undefined_rows:,}. For zeros, use --family poisson"
        elif self.unusable_rows:
            cause = (
                f"all {self.unusable_rows:,} lack a finite x, y or weight{', or a level' if model.cell_keys else ''}"
            )
            if model.has_shifts:
                cause += ". A lag is missing unless the series has a row exactly that much earlier in --time. "
                cause += "For the previous row, write lag(x, '1obs')"
        else:
            cause = "it is empty, or --where excluded every row" if model.where else "it is empty"
        raise DataError(f"{source_name} has no usable row: {cause}.")

    def validate_holdout(self, source_name: str) -> None:
        """Raise a DataError if the model has a holdout that selected no usable row."""
        if (holdout := self._model.holdout) and not self.held_out_rows:
            raise DataError(
                f'{source_name} has no usable row that meets --holdout "{holdout}", so none can be scored. '
                "Correct the condition, or remove --holdout."
            )
