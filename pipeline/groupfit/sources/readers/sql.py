"""The reader for .sql files: one DuckDB query, in a separate database, executed again for each pass over the rows."""

import json
import re
import subprocess
import sys
import uuid
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from string.templatelib import Template
from typing import Any

import duckdb
import polars as pl

from groupfit.errors import DataError, summarize_error
from groupfit.runtime.database import DUCKDB_CONFIG
from groupfit.runtime.disk import wrap_temporary_write_errors
from groupfit.runtime.engine import Engine
from groupfit.runtime.frames import fetch_frames
from groupfit.runtime.sql import render_sql
from groupfit.sources.columns import CODED_DATE_ROLES, ColumnUse, Schema
from groupfit.sources.files import SourceFile
from groupfit.sources.read_errors import FastReadError
from groupfit.sources.reader import (
    BATCH_ROWS,
    DEFAULT_ROW_ESTIMATE,
    HEAD_ROWS,
    SOURCE_VIEW,
    FileFormat,
    FrameLoader,
    Reader,
)
from groupfit.sources.readers.categories import make_category_traits
from groupfit.sources.readers.sequential import SequentialReader
from groupfit.sources.readers.sql_file_types import rewrite_file_scans
from groupfit.sources.readers.sql_script import SqlScript, read_script
from groupfit.sources.requirements import ColumnMatch, Header
from groupfit.sources.schema.column_traits import merge_traits

UNSUPPORTED_TYPE = re.compile(r"INTERVAL|UNION\(")  # polars can't load these, at any depth of a nested type
SIMPLE_TYPES = ("double", "bigint", "integer", "boolean", "varchar", "date", "timestamp")
MONTH_MICROSECONDS = 2_629_800_000_000  # a twelfth of --time-unit's year of 365.25 days
# A Python program that stores a query's rows in a new database.
MATERIALIZE_PROGRAM = """
import json, sys, duckdb
from groupfit.sources.readers.sql_file_types import rewrite_file_scans
job = json.load(sys.stdin)
try:
    with duckdb.connect(job["database"], config=job["config"]) as connection:
        connection.execute(job["setup"])
        connection.sql(rewrite_file_scans(job["query"], connection)).create("query_rows")
except duckdb.Error as error:
    sys.exit(str(error))
"""


class SqlFormat(FileFormat):
    extensions = (".sql",)
    is_dynamic = True

    def create_readers(self, entries: list[tuple[SourceFile, SourceFile]]) -> Iterator[tuple[Reader, ColumnMatch]]:
        return (self._create_reader(file) for file, _ in entries)

    def _create_reader(self, file: SourceFile) -> tuple[Reader, ColumnMatch]:
        query = _SourceQuery.from_file(file, self.engine, self.requirements.read_options.time_zone or "UTC")
        with query.open_database() as connection:
            query = query.rewrite_file_scans(connection)
            relation = connection.sql(query.script.query)
            match = self.requirements.match_header(Header(relation.columns, file.partitions), file.display_path)
            sql_types: dict[ColumnUse, Any] = {use: relation.types[index] for use, index in match.columns}
            columns = [
                t"{_build_column_sql(index, sql_types[use])} AS {use.name:identifier}" for use, index in match.columns
            ]
            projection = render_sql(t"{columns}") or "1"
            # The head is needed to rule out coded dates such as 20260321. Fetching it now saves opening a database.
            needs_head = any(
                use.role in CODED_DATE_ROLES and not sql_type.id.startswith(("date", "time"))
                for use, sql_type in sql_types.items()
            )
            head_relation = relation.project(projection).limit(HEAD_ROWS if needs_head else 0)
            head, *_ = fetch_frames(connection, head_relation, BATCH_ROWS)
        interval_columns = [use.name for use, sql_type in sql_types.items() if sql_type.id == "interval"]
        head = _cast_to_durations(head, interval_columns)
        reader = SqlReader(
            [file],
            {use: head.schema[use.name] for use in sql_types},
            DEFAULT_ROW_ESTIMATE,
            query,
            projection,
            interval_columns,
            prefetched_head=head if needs_head else None,
            runs_in_database=all(sql_type.id in SIMPLE_TYPES for sql_type in sql_types.values()),
            declared_traits=merge_traits(
                make_category_traits(file, use, [pl.Series(dict(sql_type.children)["values"])])
                for use, sql_type in sql_types.items()
                if sql_type.id == "enum"
            ),
        )
        return reader, match


@dataclass
class SqlReader(SequentialReader):
    query: _SourceQuery
    projection: str  # the SQL select list of the required columns
    interval_columns: list[str]  # fetched as microseconds
    prefetched_head: pl.DataFrame | None
    runs_in_database: bool  # passes run in the query's database; needs types that polars would leave unchanged

    def with_fallback(self) -> Reader:
        return replace(self, runs_in_database=False) if self.runs_in_database else self

    def open_source_database(self) -> AbstractContextManager[duckdb.DuckDBPyConnection] | None:
        return self._open_with_view() if self.runs_in_database else None

    @contextmanager
    def _open_with_view(self) -> Generator[duckdb.DuckDBPyConnection]:
        with self.query.open_relation() as (connection, relation):
            try:
                relation.project(self.projection).create_view(SOURCE_VIEW)
            except duckdb.InvalidInputException as error:  # a PIVOT can't be a view, so its rows are streamed
                raise FastReadError(f"{self.files[0].display_path}: {summarize_error(error)}.") from error
            yield connection

    def stream_loaders(self, head_only: bool, numeric_types: Schema) -> Iterator[FrameLoader]:
        if head_only and self.prefetched_head is not None:
            yield self.prefetched_head.clone
            return
        with self.query.open_relation() as (connection, relation):
            relation = relation.project(self.projection)
            for frame in fetch_frames(connection, relation.limit(HEAD_ROWS) if head_only else relation, BATCH_ROWS):
                yield _cast_to_durations(frame, self.interval_columns).clone


def _build_column_sql(index: int, sql_type: Any) -> Template:
    """Return SQL for the query's column at `index`, in a type that polars has. An interval becomes microseconds."""
    column = t"#{index + 1}"
    if sql_type.id == "varchar":  # a collation would apply only when rows are aggregated in the source database
        return t'{column} COLLATE "binary"'
    if sql_type.id == "interval":
        months = t"(12 * year({column}) + month({column}))"
        return t"epoch_us({column} - to_months({months}::INTEGER)) + {months} * {MONTH_MICROSECONDS}"
    return t"{column}::VARCHAR" if sql_type.id != "enum" and UNSUPPORTED_TYPE.search(str(sql_type)) else column


def _cast_to_durations(frame: pl.DataFrame, columns: list[str]) -> pl.DataFrame:
    return frame.with_columns(frame[name].cast(pl.Duration("us")) for name in columns) if columns else frame


@dataclass(frozen=True)
class _SourceQuery:
    """A parsed .sql file, with the settings of the database that executes it."""

    file: SourceFile
    script: SqlScript
    engine: Engine
    time_zone: str

    @classmethod
    def from_file(cls, file: SourceFile, engine: Engine, time_zone: str) -> _SourceQuery:
        if file.is_remote:
            raise DataError(f"{file.display_path}: a .sql file must be local. Download it first.")
        with _wrap_query_errors(file), engine.database.cursor() as parser:
            query = cls(file, read_script(file, parser), engine, time_zone)
            return query._materialize_rows() if query.script.needs_own_directory() else query

    def rewrite_file_scans(self, connection: duckdb.DuckDBPyConnection) -> _SourceQuery:
        """Return this query with exact column types in its file scans. `connection` is from `open_database`."""
        return replace(self, script=self.script._replace(query=rewrite_file_scans(self.script.query, connection)))

    @contextmanager
    def open_relation(self) -> Generator[tuple[duckdb.DuckDBPyConnection, duckdb.DuckDBPyRelation]]:
        """Open a new database, and yield its connection and the query's relation."""
        with self.open_database() as connection:
            yield connection, connection.sql(self.script.query)

    @contextmanager
    def open_database(self) -> Generator[duckdb.DuckDBPyConnection]:
        """Yield a connection to a new database with the query's settings and attachments."""
        with _wrap_query_errors(self.file), duckdb.connect(config=self._build_config()) as connection:
            connection.execute(self._build_setup_sql())
            if self.script.directory:
                connection.execute(render_sql(t"SET GLOBAL file_search_path = {self.script.directory}"))
            yield connection

    def _materialize_rows(self) -> _SourceQuery:
        """Execute the query once in its own directory, and return a query over the stored rows.

        This needs a subprocess, because all threads share the working directory, including those of the caller.
        """
        database = str(self.engine.scratch_directory / f"{uuid.uuid4().hex}.duckdb")
        job = {
            "database": database,
            "config": self._build_config(),
            "setup": self._build_setup_sql(),
            "query": self.script.query,
        }
        process = subprocess.run(
            # -P prevents the import of a json.py in the query's directory.
            [sys.executable, "-P", "-X", "utf8", "-c", MATERIALIZE_PROGRAM],
            input=json.dumps(job),
            cwd=self.script.directory,
            capture_output=True,
            encoding="utf-8",
        )
        if process.returncode:
            raise duckdb.Error(process.stderr or f"The query's process exited with code {process.returncode}")
        attachment = render_sql(t"ATTACH {database} AS stored (READ_ONLY)")
        return replace(self, script=SqlScript([attachment], "FROM stored.query_rows"))

    def _build_config(self) -> dict[str, Any]:
        return DUCKDB_CONFIG | {
            "disabled_optimizers": "partial_aggregate_pushdown",
            "memory_limit": f"{self.engine.memory_bytes * 4 // 10}B",
            "threads": self.engine.thread_count,
            "temp_directory": str(self.engine.scratch_directory / uuid.uuid4().hex),
        }

    def _build_setup_sql(self) -> str:
        settings = render_sql(
            t"SET GLOBAL TimeZone = {self.time_zone}; SET GLOBAL Calendar = 'gregorian'; "
            t"SET enable_progress_bar = false"
        )
        return "; ".join([settings, *self.script.attachments])


@contextmanager
def _wrap_query_errors(file: SourceFile) -> Generator[None]:
    """Convert a failure of the query into a DataError that names `file`, without its unredacted cause."""
    try:
        with wrap_temporary_write_errors():
            yield
    except duckdb.OutOfMemoryException:
        raise
    except FastReadError as error:
        raise FastReadError(_redact_credentials(str(error))) from None
    except (duckdb.Error, OSError, UnicodeError, pl.exceptions.PolarsError) as error:
        raise DataError(f"{file.display_path}: {_redact_credentials(summarize_error(error))}.") from None


def _redact_credentials(message: str) -> str:
    """Remove URLs and connection strings, which can contain a password, from `message`."""
    return re.sub(r"""(://|password\s*=)[^"']*""", r"\1…", message, flags=re.I)
