"""Lookups of the row at an offset from each row: in memory for a dense panel, and otherwise by joins that can spill.

Both take frames with the keys of the series, TIME_COLUMN in ticks, and the values to shift. A row whose time is null
is in no series. An offset's distance is a constant or a column; an offset without one counts rows.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Self

import numpy as np
import polars as pl

from groupfit.expressions.series import TIME_COLUMN
from groupfit.expressions.shifts import Offset, OffsetPath
from groupfit.linalg.arrays import Array
from groupfit.runtime.engine import Engine
from groupfit.runtime.frames import FrameStream
from groupfit.runtime.sql import render_sql
from groupfit.runtime.streams import Spool

MAX_SLOTS_PER_ROW = 8  # a sparser table would need more memory than the joins
MIN_SLOT_LIMIT = 1 << 20
DENSE_BYTES_PER_ROW = 100  # of the table and the temporary arrays

type Distances = Mapping[Offset, int | str]


class _Encoder:
    """Maps values to their rank among the distinct values of a column, and any other value to `count`."""

    def __init__(self, column: pl.Series) -> None:
        self._table: Array | None = None
        low, high = column.min(), column.max()
        if isinstance(low, int) and isinstance(high, int) and high - low <= 2 * len(column) and max(-low, high) < 2**62:
            self._origin = low - 1  # the first and the last slot are for values outside the range
            is_present = np.zeros(high - low + 3, bool)
            is_present[self._find_slots(column)] = True
            is_present[0] = False
            self.count = int(is_present.sum())
            self._table = np.where(is_present, is_present.cumsum() - 1, self.count)
        else:
            self._distinct = column.unique().drop_nulls().sort()
            self.count = len(self._distinct)

    def encode_values(self, values: pl.Series) -> Array:
        if self._table is not None:
            return self._table.take(self._find_slots(values), mode="clip")
        ranks = pl.int_range(self.count, eager=True)
        return values.replace_strict(self._distinct, ranks, default=self.count, return_dtype=pl.Int64).to_numpy()

    def _find_slots(self, values: pl.Series) -> Array:
        return (values.cast(pl.Int64) - self._origin).fill_null(0).to_numpy()


class DenseSeriesIndex:
    """A table of row positions with a slot for each series and each distinct time. An empty slot is -1."""

    def __init__(self, rows: pl.DataFrame, distances: Distances, times: _Encoder, series_starts: Array) -> None:
        self._rows, self._distances, self._times, self._series_starts = rows, distances, times, series_starts
        self._slots = series_starts + times.encode_values(rows[TIME_COLUMN])
        self._table = np.full(series_starts.max() + times.count + 1, -1, np.int32)
        self._table[self._slots] = np.arange(len(rows), dtype=np.int32)
        self._table[times.count :: times.count + 1] = -1  # each series' last slot stands for an unknown time

    @classmethod
    def from_rows(cls, rows: pl.DataFrame, keys: Sequence[str], distances: Distances) -> Self | None:
        """Return the index of `rows`, or None if its table would be too sparse."""
        series, series_count = np.zeros(len(rows), np.int64), 1
        for index, name in enumerate(keys):
            encoder = _Encoder(key := rows[name].to_physical())
            codes = encoder.encode_values(key)
            if index:
                encoder = _Encoder(pairs := pl.Series(series * (encoder.count + 1) + codes))
                codes = encoder.encode_values(pairs)
            series, series_count = codes, encoder.count + 1
        times = _Encoder(rows[TIME_COLUMN])
        if series_count * (times.count + 1) > max(MAX_SLOTS_PER_ROW * len(rows), MIN_SLOT_LIMIT):
            return None
        return cls(rows, distances, times, series * (times.count + 1))

    def find_duplicate(self) -> tuple[int, int] | None:
        """Return the positions of two rows of a series with the same time, if there are any."""
        if np.count_nonzero(self._table >= 0) == self._rows[TIME_COLUMN].count():
            return None
        stored = self._table[self._slots]
        position = int(np.argmax((stored >= 0) & (stored != np.arange(len(stored)))))
        return position, int(stored[position])

    def shift_columns(self, path: OffsetPath, names: Sequence[str]) -> Iterable[pl.DataFrame]:
        """Return, for each row in order, the columns `names` of the row that `path` leads to."""
        positions = self._find_neighbors(path[0])
        for offset in path[1:]:
            positions = np.where(positions < 0, -1, self._find_neighbors(offset)[positions])
        return [self._rows.select(names)[pl.Series(positions).cast(pl.UInt32, strict=False)]]

    def _find_neighbors(self, offset: Offset) -> Array:
        """Return the position of the row at `offset` from each row, or -1."""
        if (distance := self._distances.get(offset)) is not None:
            target_times = self._rows[TIME_COLUMN] - (self._rows[distance] if isinstance(distance, str) else distance)
            return np.asarray(self._table.take(self._series_starts + self._times.encode_values(target_times)))
        ordered, count = self._table[self._table >= 0], abs(offset.period_count)
        earlier, later = ordered[:-count], ordered[count:]
        origins, targets = (later, earlier) if offset.period_count > 0 else (earlier, later)
        neighbors = np.full(len(self._rows), -1, np.int32)
        neighbors[origins] = np.where(self._series_starts[origins] == self._series_starts[targets], targets, -1)
        return neighbors


class JoinedSeriesIndex:
    """The lookups of DenseSeriesIndex as DuckDB queries, for any number of rows."""

    def __init__(
        self, frames: Spool[pl.DataFrame], keys: Sequence[str], distances: Distances, engine: Engine, budget_bytes: int
    ) -> None:
        self._frames, self._keys, self._distances = frames, keys, distances
        self._engine, self._budget_bytes = engine, budget_bytes

    def find_duplicate(self) -> tuple[int, int] | None:
        """Return the positions of two rows of a series with the same time, if there are any."""
        sql = render_sql(
            t"SELECT min(position) AS first, max(position) FROM rows WHERE {TIME_COLUMN:sql} IS NOT NULL "
            t"GROUP BY {[*self._keys, TIME_COLUMN]:sql} HAVING count(*) > 1 ORDER BY first LIMIT 1"
        )
        positions = self._engine.collect_query(sql, {"rows": _open_stream(self._iter_frames())})
        return (positions.item(0, 0), positions.item(0, 1)) if len(positions) else None

    def shift_columns(self, path: OffsetPath, names: Sequence[str]) -> Iterable[pl.DataFrame]:
        """Return, for each row in order, the columns `names` of the row that `path` leads to."""
        needs_rank = not set(path) <= self._distances.keys()

        def open_rows() -> FrameStream:
            return _open_stream(self._ranked_frames if needs_rank else self._iter_frames())

        # Each join and the sort is a separate query, since two of them together can exceed a small memory limit.
        origins = open_rows()
        for index, offset in enumerate(path, 1):
            columns = (
                [t"target.{name:identifier}" for name in names] if index == len(path) else t"target.* EXCLUDE position"
            )
            sql = render_sql(
                t"SELECT origin.position, {columns} FROM origin LEFT JOIN target ON {self._render_match(offset):sql}"
            )
            origins = _open_stream(self._spool_query(sql, {"origin": origins, "target": open_rows()}))
        return self._spool_query("SELECT * EXCLUDE position FROM rows ORDER BY position", {"rows": origins})

    def _render_match(self, offset: Offset) -> str:
        """Return the SQL condition that the row `target` is at `offset` from the row `origin`."""
        distance = self._distances.get(offset)
        column = "rank" if distance is None else TIME_COLUMN
        step = t"origin.{distance:sql}" if isinstance(distance, str) else t"{distance or offset.period_count}"
        conditions = [
            t"target.{column:sql} = origin.{column:sql} - {step}",
            *(t"target.{key:sql} IS NOT DISTINCT FROM origin.{key:sql}" for key in self._keys),
        ]
        return " AND ".join(map(render_sql, conditions))

    @cached_property
    def _ranked_frames(self) -> Spool[pl.DataFrame]:
        """The rows, with their `rank` in the order of series and time."""
        rank = t"CASE WHEN {TIME_COLUMN:sql} IS NOT NULL THEN row_number() OVER () END"
        sql = render_sql(t"SELECT *, {rank} AS rank FROM (FROM rows ORDER BY {[*self._keys, TIME_COLUMN]:sql})")
        return self._spool_query(sql, {"rows": _open_stream(self._iter_frames())})

    def _iter_frames(self) -> Iterator[pl.DataFrame]:
        """Yield the rows with their `position`."""
        start = 0
        for frame in self._frames:
            yield frame.hstack([pl.int_range(start, start := start + len(frame), eager=True).alias("position")])

    def _spool_query(self, sql: str, tables: dict[str, FrameStream]) -> Spool[pl.DataFrame]:
        spool = Spool[pl.DataFrame](self._budget_bytes)
        for frame in self._engine.stream_query(sql, tables):
            spool.append(frame, int(frame.estimated_size()))
        return spool


def _open_stream(frames: Iterable[pl.DataFrame]) -> FrameStream:
    """Return `frames`, of which there is at least one, as a table."""
    first = next(remaining := iter(frames))
    return FrameStream(first.schema, chain([first], remaining))
