"""What the statistics in Parquet footers prove about the values of the required columns."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import polars as pl
import pyarrow.parquet as pq

from groupfit.sources.columns import CODED_DATE_ROLES, MEASURE_ROLES, ColumnUse, Schema, get_canonical_dtype


class FooterStatistics(NamedTuple):
    """Facts about columns that are known without reading a row."""

    null_free_uses: set[ColumnUse]  # the x and y columns without nulls
    nonempty_uses: set[ColumnUse]  # the String columns without an empty string
    known_values: dict[ColumnUse, tuple[float, ...]]  # of numeric columns that may be coded dates

    @classmethod
    def from_footers(
        cls, footers: list[pq.FileMetaData], leaf_indexes: dict[ColumnUse, int], types: Schema
    ) -> FooterStatistics:
        """Collect the statistics of the non-nested columns in `leaf_indexes`."""
        statistics = cls(set(), set(), {})
        for use, leaf_index in leaf_indexes.items():
            dtype = types[use]
            if use.role in MEASURE_ROLES and all(count == 0 for count, _ in iter_null_counts(footers, leaf_index)):
                statistics.null_free_uses.add(use)
            is_text = use.role != "carried" and get_canonical_dtype(dtype, use.role) == pl.String
            if is_text and _has_nonempty_minimum(footers, leaf_index):
                statistics.nonempty_uses.add(use)
            if use.role in CODED_DATE_ROLES and dtype.is_numeric() and dtype != pl.Float16:
                statistics.known_values[use] = _get_first_maximum(footers[0], leaf_index)
        return statistics


def iter_null_counts(footers: list[pq.FileMetaData], leaf_index: int) -> Iterator[tuple[int | None, int]]:
    """Yield a column's (null count, row count) in every row group. The null count is None if it wasn't recorded."""
    for row_group in _iter_row_groups(footers):
        yield getattr(row_group.column(leaf_index).statistics, "null_count", None), row_group.num_rows


def _iter_row_groups(footers: list[pq.FileMetaData]) -> Iterator[Any]:
    return (footer.row_group(index) for footer in footers for index in range(footer.num_row_groups))


def _has_nonempty_minimum(footers: list[pq.FileMetaData], leaf_index: int) -> bool:
    """Return whether a string column has a recorded minimum other than "" in every row group."""
    statistics = (row_group.column(leaf_index).statistics for row_group in _iter_row_groups(footers))
    return all(entry is not None and entry.has_min_max and entry.min_raw != b"" for entry in statistics)


def _get_first_maximum(footer: pq.FileMetaData, leaf_index: int) -> tuple[float, ...]:
    """Return a column's maximum in the first row group, as a tuple that is empty if it wasn't recorded."""
    statistics = footer.row_group(0).column(leaf_index).statistics if footer.num_row_groups else None
    return (statistics.max,) if statistics and statistics.has_min_max else ()
