"""Read access to the tables of a finished run, whether published or held in this process."""

import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, Self

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from groupfit.errors import DataError, summarize_error
from groupfit.results.parquet_writer import TableWriter
from groupfit.results.schema import ResultSchema
from groupfit.results.views import RunSnapshot
from groupfit.runtime.sql import build_read_parquet_sql
from groupfit.storage.metadata import RunMetadata
from groupfit.storage.runs import PublishedRun, deduplicate_runs, open_run, read_runs


@dataclass(frozen=True)
class ResultSet:
    """The metadata and tables of a finished run."""

    metadata: RunMetadata
    load_input_record: Callable[[], dict[str, Any] | None]  # returns the content of the manifest
    run: PublishedRun | None = None
    spools: Mapping[str, Iterable[pa.Table]] = field(default_factory=dict)  # the tables, if there is no published run
    source_data: Any = None  # the source, if it was in-memory data
    _mapped_tables: dict[str, pa.Buffer] = field(default_factory=dict)

    @classmethod
    def from_run(cls, run: PublishedRun) -> Self:
        """Return the result set of a published run."""
        return cls(run.metadata, lambda: run.manifest_content, run)

    @property
    def schema(self) -> ResultSchema:
        return ResultSchema.from_metadata(self.metadata)

    def map_tables(self) -> Self:
        """Memory-map the tables, so that they stay readable after later runs delete their files. Return self."""
        # An S3 refresh that found no new input has no local tables, and downloads them only on demand.
        if self.run:
            for table in list(self.run.open_files) if self.run.storage.is_remote else self.schema.table_names:
                self._mapped_tables[table] = self.run.map_table(table)
        return self

    def _read_verified_table(self, table: str) -> pa.Buffer:
        """Return the Parquet bytes of a published table, after verifying their checksum."""
        assert self.run
        if table not in self._mapped_tables:
            self._mapped_tables[table] = self.run.map_table(table)
        self.run.verify_checksum(table, pa.BufferReader(self._mapped_tables[table]))
        return self._mapped_tables[table]

    def iter_frames(self, table: str) -> Iterator[pl.DataFrame]:
        """Yield the rows of `table` in batches. Raise DataError if its file is corrupt."""
        try:
            for batch in _iter_batches(self._read_verified_table(table)) if self.run else self.spools[table]:
                yield pl.DataFrame(batch).with_columns(pl.col(pl.Categorical).cast(pl.String))
        except (pa.ArrowException, OSError) as error:
            location = self.run.storage.address if self.run else "The result"
            raise DataError(
                f"{location}: {table}.parquet is damaged: {summarize_error(error)}. Run the fit again."
            ) from None

    def get_table_path(self, table: str, scratch_directory: Path) -> Path:
        """Return the path of a Parquet file of `table`, which is readable for the lifetime of this object."""
        if self.run and table not in self._mapped_tables:
            return self.run.fetch_table(table, scratch_directory)
        path = scratch_directory / f"{secrets.token_hex(4)}-{table}.parquet"
        if self.run:
            path.write_bytes(self._read_verified_table(table))
            return path
        with TableWriter(path) as writer:
            for batch in self.spools[table]:
                writer.append_table(batch)
        return path

    def create_snapshot(self, scratch_directory: Path) -> RunSnapshot:
        """Return the run as input for SQL views. Its tables and earlier runs are loaded on first use."""
        earlier_directories = deduplicate_runs(self.run.list_retained_runs())[1:] if self.run else []
        get_table_sql = cache(lambda name: build_read_parquet_sql(self.get_table_path(name, scratch_directory)))
        return RunSnapshot(
            self.metadata,
            get_table_sql,
            cache(lambda: load_earlier_snapshots(self.run, earlier_directories, scratch_directory)),
        )


def _iter_batches(content: pa.Buffer) -> Iterable[pa.RecordBatch | pa.Table]:
    """Return the rows of a Parquet file as record batches, or as one empty table if it has no rows."""
    file = pq.ParquetFile(pa.BufferReader(content), pre_buffer=False)
    return file.iter_batches() if file.metadata.num_rows else [file.read()]


def load_earlier_snapshots(
    current_run: PublishedRun | None, run_directories: list[str], scratch_directory: Path
) -> list[RunSnapshot]:
    """Return a snapshot of each run in `run_directories` that still exists in the storage of `current_run`."""
    runs = read_runs(current_run.storage, run_directories) if current_run else []
    return [ResultSet.from_run(run).create_snapshot(scratch_directory) for run in runs]


def open_result_set(result: Any, tables: Iterable[str] | None = None) -> ResultSet:
    """Open `result`, which is a path, a URL or a Result. For a published Result, open the latest run at its path."""
    passed: ResultSet | None = getattr(result, "result_set", None)
    if passed and passed.run is None:
        return passed
    latest = ResultSet.from_run(open_run(result) if tables is None else open_run(result, list(tables)))
    return (
        replace(latest, source_data=passed.source_data)
        if passed and passed.metadata.run_id == latest.metadata.run_id
        else latest
    )
