"""Removal of replaced rows from a stream of frames, by their positions."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from groupfit.errors import DataError
from groupfit.linalg.arrays import Array


@dataclass(frozen=True, eq=False)
class RowFilter:
    """The replaced rows of one scan. A position is the index of a row among all rows of the source, in path order."""

    replaced_positions: Array  # sorted, and not empty
    first_positions: Array  # by file of the scan
    row_counts: Array  # by file of the scan

    def filter_frames(self, frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        """Yield `frames`, which are all rows of the scan in order, without the replaced rows."""
        file_ends, start = np.cumsum(self.row_counts), 0
        shifts = self.first_positions - (file_ends - self.row_counts)
        for frame in frames:
            row_indexes = np.arange(start, start := start + len(frame))
            if start > file_ends[-1]:
                break
            positions = row_indexes + shifts[np.searchsorted(file_ends, row_indexes, "right")]
            nearest = self.replaced_positions.take(np.searchsorted(self.replaced_positions, positions), mode="clip")
            yield frame.filter(nearest != positions)
        if start != file_ends[-1]:
            raise DataError(
                f"The files no longer have the {file_ends[-1]:,} rows whose --unique keys were read. Give --full."
            )
