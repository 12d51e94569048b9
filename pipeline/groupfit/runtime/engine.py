"""The engine of a run: a DuckDB database, a scratch directory, and budgets of memory and threads."""

import os
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import duckdb
import polars as pl
from threadpoolctl import ThreadpoolController

from groupfit.config.options import MIN_MEMORY_BYTES, ResourceOptions, parse_memory_limit
from groupfit.errors import DataError, UsageError, summarize_error
from groupfit.runtime import s3
from groupfit.runtime.database import Database, open_database
from groupfit.runtime.disk import wrap_temporary_write_errors
from groupfit.runtime.frames import FrameStream, QueryTables, fetch_frames, open_cursor
from groupfit.runtime.progress import progress
from groupfit.runtime.scratch import create_scratch_directory

ENABLE_PROGRESS_SQL = "SET enable_progress_bar = true; SET enable_progress_bar_print = false;"
MAX_CACHED_QUERIES = 1000


class Engine:
    """Runs the queries of one run within its budgets of memory and threads. Create it with `start_engine`."""

    def __init__(self, database: Database, scratch_directory: Path, resources: ResourceOptions) -> None:
        self.database, self.scratch_directory = database.connection, scratch_directory
        self._column_type_cache = database.column_type_cache
        memory_limit = resources.memory_limit
        self.memory_bytes = parse_memory_limit(memory_limit) if memory_limit else database.default_memory_bytes
        self.thread_count: int = resources.threads or max(
            1, min(database.default_thread_count, self.memory_bytes // MIN_MEMORY_BYTES)
        )
        database.set_limits(self.memory_bytes * 6 // 10, self.thread_count)

    def with_database(self, database: duckdb.DuckDBPyConnection) -> Engine:
        """Return a copy of this engine that runs its queries in `database`."""
        engine = copy(self)
        engine.database = database
        return engine

    @property
    def spool_budget_bytes(self) -> int:
        """The bytes that one spool may keep in memory."""
        return self.memory_bytes // 16

    def choose_batch_size(self, column_count: int, max_rows: int = 1 << 16) -> int:
        """Return the rows per batch: enough to amortize Python's overhead, few enough for every thread's arrays."""
        return max(256, min(max_rows, self.memory_bytes // (self.thread_count * column_count * 8 * 100)))

    def infer_column_types(self, query: str, source: Mapping[str, pl.DataType]) -> dict[str, Any]:
        """Return the DuckDB type of each column of `query`, which reads a table named `source` with that schema."""
        key, type_cache = f"{query} {source}", self._column_type_cache
        if key not in type_cache:
            if len(type_cache) > MAX_CACHED_QUERIES:
                type_cache.clear()
            with open_cursor(self.database, {"source": FrameStream(source, [])}) as cursor:
                relation = cursor.sql(query)
                type_cache[key] = dict(zip(relation.columns, relation.types, strict=True))
        return type_cache[key]

    def stream_query(
        self,
        query: str,
        tables: QueryTables | None = None,
        batch_size: int = 1 << 16,
        setup_sql: str = "",
        get_progress: Callable[[], float] | None = None,
    ) -> Iterator[pl.DataFrame]:
        """Yield the result of `query` as at least one frame. `get_progress` replaces DuckDB's progress estimate."""
        with wrap_temporary_write_errors(), open_cursor(self.database, tables or {}) as cursor:
            if setup_sql := (ENABLE_PROGRESS_SQL + setup_sql if progress.is_displayed else setup_sql):
                cursor.execute(setup_sql)
            progress.fraction_callback = get_progress or (lambda: cursor.query_progress() / 100)
            try:
                parameters = {name: value for name, value in (tables or {}).items() if isinstance(value, list)}
                yield from fetch_frames(cursor, cursor.sql(query, params=parameters), batch_size)
            finally:
                progress.fraction_callback = None

    def collect_query(self, query: str, tables: QueryTables | None = None) -> pl.DataFrame:
        """Return the whole result of `query` as one frame."""
        return pl.concat(self.stream_query(query, tables), rechunk=True)


@contextmanager
def start_engine(resources: ResourceOptions, private: bool = False) -> Generator[Engine]:
    """Yield an engine for one run, and convert memory, OS and DuckDB errors in the block into DataErrors.

    Work that creates views or changes global settings needs a `private` database.
    """
    if _get_first_process_id() != os.getpid():
        raise UsageError(
            "This process was forked from one that had used groupfit, so polars would deadlock on its missing threads. "
            'Start it with multiprocessing.get_context("spawn").'
        )
    _raise_mmap_threshold()
    s3.reset_connection()
    try:
        with (
            create_scratch_directory() as scratch_directory,
            open_database(scratch_directory / "spill", private) as database,
            # Fits already run in parallel, so BLAS's own threads would only spin.
            _get_threadpool_controller().limit(limits=1, user_api="blas"),
        ):
            yield Engine(database, scratch_directory, resources)
    except (duckdb.OutOfMemoryException, MemoryError) as error:
        raise DataError(f"{summarize_error(error)}. Raise --memory-limit or lower --threads.") from error
    except OSError as error:
        path_prefix = f"{error.filename}: " if error.filename else ""
        raise DataError(f"{path_prefix}{error.strerror or summarize_error(error)}.") from error
    except duckdb.Error as error:
        raise DataError(f"{summarize_error(error)}.") from error


def format_duckdb_error(error: duckdb.Error) -> str:
    """Return DuckDB's message about a user's query on one line, without its excerpt of the query."""
    return " ".join(str(error).partition("\n\nLINE")[0].split())


@cache
def _get_first_process_id() -> int:
    """Return the id of the first process that started an engine. A forked child inherits the cached value."""
    return os.getpid()


@cache
def _raise_mmap_threshold() -> None:
    """Raise glibc's dynamic mmap threshold (see mallopt), once, by allocating and freeing a large block.

    Otherwise malloc would return each batch's memory to the system, and fault it in again for the next batch.
    """
    bytes(16 << 20)


@cache
def _get_threadpool_controller() -> ThreadpoolController:
    import_module("numpy")  # the controller finds only the libraries that are loaded
    return ThreadpoolController()
