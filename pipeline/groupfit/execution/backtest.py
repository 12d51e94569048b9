"""Alignment of the scores of --backtest with the windows that report them."""

import numpy as np
import pyarrow as pa

from groupfit.results.arrays import to_numeric_array
from groupfit.results.schema import HOLDOUT_COLUMNS


class BacktestAligner:
    """Shifts the holdout columns of `fits` down by one row, across consecutive batches.

    Each window scores the bucket that ends the next window, which reports the score. The last window of a series
    scores no rows, which is also the correct value for the first window of the next series.
    """

    def __init__(self) -> None:
        count_columns, score_columns = HOLDOUT_COLUMNS[:2], HOLDOUT_COLUMNS[2:]
        self._last_row = {name: to_numeric_array(np.array([0.0]), True) for name in count_columns}
        self._last_row |= {name: to_numeric_array(np.array([np.nan])) for name in score_columns}

    def shift_scores(self, fits: pa.Table) -> pa.Table:
        """Return the next batch of `fits` with its scores shifted, and carry its last row over."""
        for name, carried in self._last_row.items():
            column = pa.chunked_array([carried, *fits[name].chunks]).combine_chunks()
            fits = fits.set_column(fits.column_names.index(name), name, column[:-1])
            self._last_row[name] = column[-1:]
        return fits
