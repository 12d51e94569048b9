"""The rows of a scan with their shifted columns: the values that lags, leads and differences take from other rows."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from groupfit.errors import DataError
from groupfit.expressions.series import TIME_COLUMN, SeriesLayout
from groupfit.expressions.shifts import OffsetPath, ShiftedUse
from groupfit.runtime.formatting import format_as_text, is_infinite_date
from groupfit.runtime.progress import progress
from groupfit.runtime.streams import Rebatcher, Spool, map_in_threads
from groupfit.scan.series_index import DENSE_BYTES_PER_ROW, DenseSeriesIndex, JoinedSeriesIndex
from groupfit.sources.columns import FILE_INDEX_COLUMN
from groupfit.sources.reader import BATCH_ROWS

if TYPE_CHECKING:
    from groupfit.scan.relation import Scan


class ShiftedRows:
    """Reads a scan once and computes its shifted columns. The frames can then be iterated any number of times."""

    def __init__(self, scan: Scan, layout: SeriesLayout) -> None:
        self._scan, self._layout = scan, layout
        self._frames = Spool[pl.DataFrame](scan.engine.spool_budget_bytes)
        self._uses_by_path: dict[OffsetPath, list[ShiftedUse]] = {}
        for shifted in layout.shifted_uses:
            self._uses_by_path.setdefault(shifted.path, []).append(shifted)
        self._shifted_frames: dict[OffsetPath, Iterable[pl.DataFrame]] = {}
        if (index := self._build_index()) is None:
            return
        if positions := index.find_duplicate():
            raise self._make_duplicate_error(sorted(positions))
        for path, uses in self._uses_by_path.items():
            self._shifted_frames[path] = index.shift_columns(path, list(dict.fromkeys(map(_get_source_name, uses))))

    def __iter__(self) -> Iterator[pl.DataFrame]:
        schema = self._scan.frame_schema
        readers = {path: Rebatcher(frames, pl.concat) for path, frames in self._shifted_frames.items()}
        for frame in self._frames:
            columns = []
            for path, reader in readers.items():
                values = reader.take_exactly(len(frame))
                for shifted in self._uses_by_path[path]:
                    column = values[_get_source_name(shifted)].alias(shifted.use.name)
                    columns.append(column.cast(schema[column.name]) if shifted.source else _mark_non_null(column))
            yield frame.hstack(columns)[list(schema)]  # DuckDB reads the columns by position

    def _build_index(self) -> DenseSeriesIndex | JoinedSeriesIndex | None:
        """Read and spool the rows, and return the index of their series, or None if there is no row."""
        scan, layout, engine = self._scan, self._layout, self._scan.engine
        progress.begin_stage("Computing lags")
        series_frames = Spool[pl.DataFrame](engine.spool_budget_bytes)
        month_end_columns = {distance.month_end_column for distance in layout.distances.values()} - {None}
        has_only_month_ends, required_bytes = True, 0
        frames = Rebatcher(scan.iter_frames(), pl.concat).iter_batches(BATCH_ROWS)
        for frame, rows in map_in_threads(lambda frame: (frame, self._locate_rows(frame)), frames, engine.thread_count):
            self._frames.append(frame, int(frame.estimated_size()))
            series_frames.append(rows, int(rows.estimated_size()))
            required_bytes += int(rows.estimated_size())
            required_bytes += len(rows) * (DENSE_BYTES_PER_ROW + 8 * len(layout.shifted_uses))
            for name in filter(None, month_end_columns):
                has_only_month_ends &= not (rows[name].is_null() & rows[TIME_COLUMN].is_not_null()).any()
        if not required_bytes:
            return None
        # By the calendar, a month before April 30 is March 30, which a source of month ends doesn't have.
        distances = {
            offset: month_end_column if month_end_column and has_only_month_ends else ticks
            for offset, (ticks, month_end_column) in layout.distances.items()
        }
        keys = list(layout.keys)
        if required_bytes <= engine.memory_bytes // 3 and (
            index := DenseSeriesIndex.from_rows(pl.concat(series_frames), keys, distances)
        ):
            return index
        budget_bytes = engine.spool_budget_bytes // (len(self._uses_by_path) + 1)
        return JoinedSeriesIndex(series_frames, keys, distances, engine, budget_bytes)

    def _locate_rows(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Return the columns of the layout and the values to shift, with the time in ticks."""
        rows = self._scan.evaluate_series(frame)
        time = rows[TIME_COLUMN]
        exclusions = [rows[name].is_null() for name in self._layout.required_keys if rows[name].has_nulls()]
        exclusions += [is_infinite_date(time)] if time.dtype.is_temporal() else []
        time = time if time.dtype.is_float() else time.to_physical().cast(pl.Int64, strict=False)
        for is_excluded in exclusions:
            time = time.set(is_excluded, None) if is_excluded.any() else time
        names = dict.fromkeys(map(_get_source_name, self._layout.shifted_uses))
        return rows.drop(TIME_COLUMN).hstack([time, *(frame[name] for name in names if name not in rows.columns)])

    def _make_duplicate_error(self, positions: Sequence[int]) -> DataError:
        """Return the error for the two rows at `positions`, which have the same series and time."""
        model = self._scan.parsed_model.model
        [row] = _select_rows(self._frames, positions[:1])
        values = self._scan.evaluate_series(row)
        terms = self._layout.keys | {TIME_COLUMN: str(model.time)}
        texts = {term: format_as_text(values[name])[0] for name, term in terms.items()}
        key = ", ".join(f"{term} = {'NULL' if text is None else f'"{text[:80]}"'}" for term, text in texts.items())
        first, second = (
            f"{self._scan.files[location['file'].item()].display_path} (data row {location['row'].item():,})"
            for location in _select_rows(self._iter_locations(), positions)
        )
        cause = f"A lag needs one row for each time of a series, but {key} is in {first} and in {second}."
        if self._scan.parsed_model.is_prediction:
            return DataError(f"{cause} predict replaces no rows: remove one, or predict them in separate runs.")
        hint = " Lags are computed before --where, so name its columns too." if model.where else ""
        return DataError(
            f"{cause} If they are different series, name the column that tells them apart with --series-by.{hint} "
            "If one replaces the other, give --unique and --on-duplicate last."
        )

    def _iter_locations(self) -> Iterator[pl.DataFrame]:
        """Read the files again, and yield the index of each row's `file` in the scan and its `row` number there."""
        scan = self._scan

        def iter_all_locations() -> Iterator[pl.DataFrame]:
            row_counts = np.zeros(len(scan.files), int)
            for _, first_file_index, load_frame in scan.iter_raw_loaders():
                files = load_frame()[FILE_INDEX_COLUMN].to_numpy().astype(int) + first_file_index
                locations = pl.DataFrame({"file": files, "row": row_counts[files]})
                yield locations.with_columns(pl.col("row") + pl.int_range(1, pl.len() + 1).over("file"))
                row_counts += np.bincount(files, minlength=len(row_counts))

        return scan.row_filter.filter_frames(iter_all_locations()) if scan.row_filter else iter_all_locations()


def _get_source_name(shifted: ShiftedUse) -> str:
    """Return the column to shift. The marker of a row's existence shifts the time, which every such row has."""
    return shifted.source.name if shifted.source else TIME_COLUMN


def _mark_non_null(column: pl.Series) -> pl.Series:
    """Return true where `column` has a value, and null elsewhere."""
    return column == column


def _select_rows(frames: Iterable[pl.DataFrame], positions: Sequence[int]) -> Iterator[pl.DataFrame]:
    """Yield the row at each of the sorted `positions` among the rows of `frames`."""
    start = 0
    for frame in frames:
        yield from (frame.slice(position - start, 1) for position in positions if 0 <= position - start < len(frame))
        start += len(frame)
