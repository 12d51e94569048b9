"""Running a wide query a few columns at a time. DuckDB spills rows, but holds a fixed number whatever their width."""

from collections.abc import Callable, Iterator
from itertools import chain

import duckdb
import polars as pl

from groupfit.runtime.streams import Rebatcher, Spool

MIN_SLICE_WIDTH = 4  # columns; if a query this narrow runs out of memory, slicing it further won't help


def query_in_column_slices(
    run_query: Callable[[list[str]], Iterator[pl.DataFrame]], columns: list[str], max_width: int | None = None
) -> Iterator[pl.DataFrame]:
    """Yield the rows of a sorted query, computing `max_width` columns at a time, or fewer if memory runs out.

    `run_query` returns the rows for a subset of `columns`, always in the same order.
    """
    width = max_width or len(columns)
    earlier_slices: list[Rebatcher[pl.DataFrame]] = []
    while True:
        frames = run_query(columns[:width])
        try:
            frames = chain([next(frames)], frames)
        except duckdb.OutOfMemoryException:
            if width <= MIN_SLICE_WIDTH:
                raise
            width = (width + 1) // 2
            continue
        if not (columns := columns[width:]):
            break
        spool: Spool[pl.DataFrame] = Spool(0)
        for frame in frames:
            spool.append(frame, 1)
        earlier_slices.append(Rebatcher(iter(spool), pl.concat))
    for frame in frames:
        for column_slice in earlier_slices if len(frame) else ():
            frame = frame.hstack(column_slice.take_exactly(len(frame)).drop(frame.columns, strict=False))
        yield frame
