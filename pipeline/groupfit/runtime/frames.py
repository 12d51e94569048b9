"""Streaming of polars frames into and out of DuckDB, through Arrow."""

from collections.abc import Generator, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress

import duckdb
import polars as pl
import pyarrow as pa

from groupfit.runtime.disk import wrap_temporary_write_errors


def to_arrow(frame: pl.DataFrame) -> pa.Table:
    """Convert `frame` to an Arrow table with view types, which avoids copying its strings."""
    return frame.to_arrow(compat_level=pl.CompatLevel.newest())


class FrameStream:
    """Frames as a table that one query reads once. `error` is the producer's exception, which DuckDB stringifies."""

    def __init__(self, schema: Mapping[str, pl.DataType], frames: Iterable[pl.DataFrame]) -> None:
        self.error: BaseException | None = None
        self._schema = pa.RecordBatchReader.from_stream(pl.DataFrame(schema=schema)).schema
        self._batches = self._iter_record_batches(frames)

    def _iter_record_batches(self, frames: Iterable[pl.DataFrame]) -> Generator[pa.RecordBatch]:
        try:
            for frame in frames:
                # to_arrow would concatenate the chunks, and pa.table would import pandas.
                yield from pa.RecordBatchReader.from_stream(frame).read_all().to_batches(1 << 17)
        except (Exception, KeyboardInterrupt, pl.exceptions.PanicException) as error:
            self.error = error
            raise

    def __arrow_c_schema__(self) -> object:
        return self._schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return pa.RecordBatchReader.from_batches(self._schema, self._batches).__arrow_c_stream__()

    def close(self) -> None:
        with suppress(ValueError):  # an interrupted query may still be running the generator
            self._batches.close()


# A list is bound as a $parameter, so that the parser doesn't have to read thousands of paths.
type QueryTables = Mapping[str, pl.DataFrame | FrameStream | list[str]]


@contextmanager
def open_cursor(connection: duckdb.DuckDBPyConnection, tables: QueryTables) -> Generator[duckdb.DuckDBPyConnection]:
    """Yield a cursor with `tables` registered. A stream's own exception is raised in place of DuckDB's wrapper."""
    streams = [table for table in tables.values() if isinstance(table, FrameStream)]
    cursor = connection.cursor()
    try:
        for name, table in tables.items():
            if not isinstance(table, list):
                cursor.register(name, table if isinstance(table, FrameStream) else FrameStream(table.schema, [table]))
        yield cursor
    except Exception as error:
        for stream in streams:
            if stream.error:
                raise stream.error from None
        if isinstance(error.__cause__, KeyboardInterrupt) or str(error) == "Query interrupted":
            raise KeyboardInterrupt from None
        raise
    finally:
        cursor.close()
        for stream in streams:
            stream.close()


def fetch_frames(
    connection: duckdb.DuckDBPyConnection, relation: duckdb.DuckDBPyRelation, batch_size: int
) -> Iterator[pl.DataFrame]:
    """Yield the rows of `relation` as at least one frame. A worker thread fetches, since signals can't stop a fetch."""

    def read_frames() -> Iterator[pl.DataFrame]:
        reader = relation.to_arrow_reader(batch_size)
        yield pl.DataFrame(first) if (first := next(reader, None)) else pl.DataFrame(schema=pl.Schema(reader.schema))
        yield from map(pl.DataFrame, reader)

    frames = read_frames()
    with wrap_temporary_write_errors(), ThreadPoolExecutor(1) as executor:
        future = executor.submit(next, frames, None)
        try:
            while (frame := future.result()) is not None:
                future = executor.submit(next, frames, None)
                yield frame
        finally:
            while not future.done():
                connection.interrupt()
                wait([future], timeout=0.05)
