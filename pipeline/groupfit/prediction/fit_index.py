"""Look up the fit of each row by its group keys and, for a rolling result, its time."""

import numpy as np
import polars as pl

from groupfit.aggregation.sufficient_stats import RESPONSE, mark_run_starts
from groupfit.config.aggregation_plan import BUCKET_KEY
from groupfit.errors import DataError
from groupfit.linalg.arrays import Array
from groupfit.prediction.matching import match_keys
from groupfit.sources.keys import normalize_text


class FitIndex:
    """An index of the fits of a result, which are sorted by group, response and window."""

    def __init__(
        self, keys: pl.DataFrame, key_names: list[str], response_count: int, window_ends: Array | None
    ) -> None:
        """Index the fits with `keys`. For a rolling result, `window_ends` has the first bucket after each window."""
        self._key_names, self._response_count = key_names, response_count
        is_group_start = mark_run_starts(keys, key_names)
        self._groups = keys.filter(is_group_start).select(key_names)
        # A series is the fits of one group and one response.
        self.series_index = (np.cumsum(is_group_start) - 1) * response_count + keys[RESPONSE].to_numpy()
        self._distinct_ends: Array | None = None
        if window_ends is not None:
            self._distinct_ends, end_rank = np.unique(window_ends, return_inverse=True)
            self._sort_keys = self.series_index * len(self._distinct_ends) + end_rank

    def __len__(self) -> int:
        return len(self._groups) if self._key_names else 1

    def normalize_key(self, key_name: str, column: str) -> None:
        """Normalize the text of one key as the CSV reader does. Raise a DataError if that merges two groups."""
        keys = self._groups[key_name]
        if keys.dtype == pl.String and not (normalized := normalize_text(keys)).equals(keys):
            self._groups = self._groups.with_columns(normalized)
            if self._groups.is_duplicated().any():
                raise DataError(
                    f'The result has groups whose "{column}" differs only in spaces or Unicode form, which are '
                    f"normalized in CSV. Give the rows as Parquet, or fit again by trim({column})."
                )

    def find_fits(self, rows: pl.DataFrame) -> list[Array]:
        """Return, for each response, the index of each row's fit, or -1 if it has none.

        A row gets the latest window that ends before its own bucket, so no prediction uses later data.
        """
        group, count, ends = self.find_groups(rows), self._response_count, self._distinct_ends
        series_by_response = [np.where(group < 0, -1, group * count + response) for response in range(count)]
        if ends is None:
            return series_by_response
        earlier_end_count = np.searchsorted(ends, rows[BUCKET_KEY].fill_null(ends[0] - 1).to_numpy(), side="right")
        fits = []
        for series in series_by_response:
            latest = np.searchsorted(self._sort_keys, series * len(ends) + earlier_end_count) - 1
            fits.append(np.where(self.series_index[latest] == series, latest, -1))
        return fits

    def find_groups(self, rows: pl.DataFrame) -> Array:
        """Return the index of each row's group, or -1 if it has none."""
        if not self._key_names:
            return np.zeros(len(rows), int)
        return match_keys(self._groups, rows.select(self._key_names)).cast(pl.Int64).fill_null(-1).to_numpy()
