"""A Parquet writer that runs in a background thread while the next batch is computed."""

import base64
import shutil
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Self

import pyarrow as pa
import pyarrow.parquet as pq

from groupfit.runtime.file_names import OUTPUT_METADATA
from groupfit.storage.local import sync_to_disk

ROWS_PER_PAGE = 1 << 16
MIN_BACKGROUND_ROWS = 1000  # a smaller table is written in about the time that it takes to start a thread


def _to_microsecond_type(data_type: pa.DataType) -> pa.DataType:
    """Return `data_type` with nanosecond timestamps, including nested ones, replaced by microsecond timestamps."""
    if pa.types.is_struct(data_type):
        return pa.struct(field.with_type(_to_microsecond_type(field.type)) for field in data_type)
    if pa.types.is_large_list(data_type):
        return pa.large_list(data_type.value_field.with_type(_to_microsecond_type(data_type.value_type)))
    return (
        pa.timestamp("us", data_type.tz) if pa.types.is_timestamp(data_type) and data_type.unit == "ns" else data_type
    )


def _build_arrow_metadata(schema: pa.Schema) -> dict[str, str]:
    """Return the ARROW:schema metadata, with dictionary columns (faster to write) declared as plain strings."""
    fields = [
        pa.field(field.name, field.type.value_type) if pa.types.is_dictionary(field.type) else field for field in schema
    ]
    return {"ARROW:schema": base64.b64encode(pa.schema(fields).serialize()).decode()}


def _has_leading_zeros(column: pa.ChunkedArray) -> bool:
    """Return whether a column of over 1,000 rows starts with 16 zeros, and so is probably all zeros."""
    return len(column) > 1000 and not any(column[:16].to_pylist())


class TableWriter:
    """A context manager that writes one Parquet file, which is complete only if the block exits without an error.

    `store_arrow_schema` preserves types that only Arrow has. With `nulls_are_rare`, float columns are declared NOT NULL
    until a NULL occurs, which halves their write time.
    """

    def __init__(self, path: Path, store_arrow_schema: bool = False, nulls_are_rare: bool = False) -> None:
        self._path, self._store_arrow_schema, self._has_no_nulls = path, store_arrow_schema, nulls_are_rare
        self._writer: pq.ParquetWriter | None = None
        self._microsecond_types: dict[int, pa.DataType] = {}  # by column index, until a value needs nanoseconds
        self._write_executor = ThreadPoolExecutor(1)
        self._write_future: Future[None] | None = None
        self._sync_executor = ThreadPoolExecutor(1)
        self._sync_future: Future[None] | None = None

    def append_table(self, table: pa.Table) -> None:
        """Wait for the previous write to finish, then start writing `table` in the background, unless it is small."""
        if self._writer is None and self._write_future is None and len(table) < MIN_BACKGROUND_ROWS:
            self._write_table(table)
            return
        if self._write_future:
            self._write_future.result()
            # Syncing a large file while it grows shortens the final sync at commit.
            if self._sync_future is None or (self._sync_future.done() and not self._sync_future.exception()):
                self._sync_future = self._sync_executor.submit(sync_to_disk, self._path)
        self._write_future = self._write_executor.submit(self._write_table, table)

    def _write_table(self, table: pa.Table) -> None:
        """Write `table`. Timestamps are stored in microseconds unless that loses digits: Spark can't read ns."""
        if self._writer is None:
            data_types = enumerate(table.schema.types)
            self._microsecond_types = {
                index: converted
                for index, data_type in data_types
                if (converted := _to_microsecond_type(data_type)) != data_type
            }
        for index, data_type in list(self._microsecond_types.items()):
            try:
                table = table.set_column(index, table.field(index).with_type(data_type), table[index].cast(data_type))
            except pa.ArrowInvalid:
                del self._microsecond_types[index]
        float_columns = [column for column in table.columns if column.type == pa.float64()]
        self._has_no_nulls &= not any(column.null_count for column in float_columns)
        if self._has_no_nulls:
            fields = [field.with_nullable(field.type != pa.float64()) for field in table.schema]
            table = pa.Table.from_arrays(table.columns, schema=pa.schema(fields))
        if self._writer is None:
            self._writer = self._open_writer(table)
        elif self._writer.schema != table.schema:  # rewrite the previous row groups with the widened types
            self._writer.close()
            with tempfile.TemporaryFile(dir=self._path.parent) as backup:
                with self._path.open("rb") as current_file:
                    shutil.copyfileobj(current_file, backup)
                self._writer, previous_file = self._open_writer(table), pq.ParquetFile(backup)
                for index in range(previous_file.num_row_groups):
                    self._writer.write_table(previous_file.read_row_group(index).cast(table.schema))
        self._writer.write_table(table)

    def _open_writer(self, table: pa.Table) -> pq.ParquetWriter:
        """Open the file for the schema of `table`, choosing each column's compression and encoding."""
        # Compression and dictionary encoding of doubles only cost time. The exception is the all-zero columns of
        # single-row cells, which would triple the file size.
        schema = table.schema
        zero_columns = [
            name for name in schema.names if name.startswith(("sum_", "d_", "u_")) and _has_leading_zeros(table[name])
        ]
        non_float_columns = [field.name for field in schema if field.type != pa.float64()]
        dictionary_columns = [
            field.name
            for field in schema
            if pa.types.is_dictionary(field.type) or (self._store_arrow_schema and field.type == pa.large_string())
        ]
        writer = pq.ParquetWriter(
            self._path,
            schema,
            compression=dict.fromkeys(non_float_columns + zero_columns, "snappy") or "none",
            use_dictionary=dictionary_columns,
            write_statistics=[name for name in non_float_columns if name not in dictionary_columns],
            store_schema=False,
            write_batch_size=ROWS_PER_PAGE,
            max_rows_per_page=ROWS_PER_PAGE,
        )
        writer.add_key_value_metadata(
            OUTPUT_METADATA | (_build_arrow_metadata(schema) if self._store_arrow_schema else {})
        )
        return writer

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: object, error: BaseException | None, traceback: object) -> None:
        self._write_executor.shutdown()
        self._sync_executor.shutdown()
        try:
            for future in (self._write_future, self._sync_future):
                if future and not error:
                    future.result()
            if self._writer and not error:
                self._writer.close()
        finally:
            if self._writer:
                with suppress(OSError, pa.ArrowException):
                    self._writer.close()
                self._writer.is_open = False
