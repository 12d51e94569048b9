"""Views that span a job's output: `job`, and the union by name of each view of its fits, with the column `fit`."""

import re
from collections.abc import Callable, Collection, Mapping
from functools import partial
from itertools import batched
from string.templatelib import Template

from groupfit.results.result_set import ResultSet
from groupfit.results.schema import rename_reserved_key
from groupfit.results.views import VIEW_NAMES, create_views
from groupfit.runtime.engine import Engine
from groupfit.runtime.file_names import TABLE_NAMES
from groupfit.runtime.frames import to_arrow
from groupfit.runtime.sql import render_sql
from groupfit.storage.interface import Storage, run_concurrently
from groupfit.storage.job_table import JobRow, build_job_frame, list_fit_directories, read_job_rows
from groupfit.storage.runs import open_storage, try_open_run

JOB_SCHEMA_NAME = "_job"  # no fit's name starts with _
# A larger job is copied into tables this many fits at a time, which bounds the open files and the size of a plan.
FITS_PER_BATCH = 50
INTEGER_TYPE = re.compile(r"U?(TINYINT|SMALLINT|INTEGER|BIGINT|HUGEINT)")
FRACTION_TYPE = re.compile(r"FLOAT|DOUBLE|DECIMAL.*")
LOCAL_TIME_TYPE = re.compile(r"DATE|TIMESTAMP(_\w+)?")

type ColumnTypes = dict[str, str]


class JobViews:
    """Creates the views of a job's output for one query. Keep it until the query ends: it holds the files open."""

    def __init__(self, engine: Engine, storage: Storage, inspect_result: Callable[[ResultSet], None]) -> None:
        self._engine, self._storage, self._inspect_result = engine, storage, inspect_result
        self._database = engine.database
        self._current_rows: dict[str, JobRow] = {}
        self._results: dict[str, ResultSet] = {}  # of the fits that the query names
        self._snapshots: list[object] = []
        self._key_names: set[str] = set()

    def create_views(self, sql: str) -> bool:
        """Create the views that `sql` mentions. Return False if the directory has neither a result nor `job`."""
        fits, text = list_fit_directories(self._storage), sql.lower()
        all_names = {*TABLE_NAMES, *VIEW_NAMES}
        # A view after a dot belongs to one fit's schema.
        words = set(re.findall(r"\w+", re.sub(r'\.\s*"?\w+', " ", text)))
        names, needs_job = words & all_names, "job" in words
        # A job can have thousands of fits, and opening one on S3 downloads it.
        named_fits = [fit for fit in fits if _is_schema_mentioned(fit, text)]
        if is_catalog_query := not (names or needs_job or named_fits):
            names, needs_job, named_fits = {"fits", "terms", "runs"}, True, fits[:FITS_PER_BATCH]
        recorded_rows = read_job_rows(self._storage) if needs_job else {}  # first, so that no run is older than its row
        self._results = self._open_results(named_fits, TABLE_NAMES)
        self._create_fit_views(self._results, sql)
        self._database.execute(render_sql(t"CREATE SCHEMA {JOB_SCHEMA_NAME:identifier}"))
        if names or needs_job:
            self._create_unions(fits, names, is_copied=is_catalog_query or len(fits) > FITS_PER_BATCH)
        self._database.execute(render_sql(t"SET search_path = {f'{JOB_SCHEMA_NAME},main'}"))
        if needs_job:
            self._database.from_arrow(to_arrow(build_job_frame(self._merge_rows(recorded_rows)))).create("job")
        return bool(self._current_rows or recorded_rows or read_job_rows(self._storage))

    def _open_results(self, fits: Collection[str], tables: Collection[str]) -> dict[str, ResultSet]:
        """Return the current result of each of `fits` that has one, with `tables` open."""

        def open_result(fit: str) -> ResultSet | None:
            if fit in self._results:
                return self._results[fit]
            run = try_open_run(open_storage(f"{self._storage.address}/{fit}"), tables)
            return ResultSet.from_run(run) if run else None

        opened = run_concurrently(self._storage, (partial(open_result, fit) for fit in fits))
        results = {fit: result for fit, result in zip(fits, opened, strict=True) if result}
        for fit, result in results.items():
            self._inspect_result(result)
            self._current_rows[fit] = JobRow.from_run(fit, result.metadata)
            self._key_names.update(map(str.lower, result.metadata.keys))
        return results

    def _create_fit_views(self, results: Mapping[str, ResultSet], sql: str) -> None:
        """Create the views that `sql` mentions, in a SQL schema for each of `results`."""
        snapshots = {name: result.create_snapshot(self._engine.scratch_directory) for name, result in results.items()}
        self._snapshots.append(snapshots)
        create_views(self._database, snapshots, sql)

    def _create_unions(self, fits: list[str], names: set[str], is_copied: bool) -> None:
        """Create each view in `names` as the union over `fits`."""
        tables = {"fits", "terms", *names} if names - {"runs", "stats"} else names
        batch_tables: dict[str, list[str]] = {name: [] for name in names}
        for batch_index, batch in enumerate(batched(fits, FITS_PER_BATCH, strict=False)):
            results = self._open_results(batch, tables)
            if not names:
                continue
            fits_by_schema = {f"_fit{index}": fit for index, fit in enumerate(results)}
            self._create_fit_views({schema: results[fit] for schema, fit in fits_by_schema.items()}, " ".join(names))
            for name in names:
                if results and (relations := self._read_column_types(fits_by_schema, [name])):
                    union_sql = self._build_union_sql(relations, fits_by_schema)
                    if is_copied:
                        batch_tables[name].append(f"{name}{batch_index}")
                        self._database.execute("CREATE SCHEMA IF NOT EXISTS _batches")
                        target = t"TABLE _batches.{batch_tables[name][-1]:identifier}"
                    else:
                        target = t"VIEW {JOB_SCHEMA_NAME:identifier}.{name:identifier}"
                    self._database.execute(render_sql(t"CREATE {target} AS {union_sql:sql}"))
            if is_copied:
                self._snapshots.pop()
                for schema in fits_by_schema:
                    self._database.execute(render_sql(t"DROP SCHEMA {schema:identifier} CASCADE"))
        for name, table_names in batch_tables.items():
            if table_names:
                union_sql = self._build_union_sql(self._read_column_types(["_batches"], table_names), {})
                self._database.execute(
                    render_sql(t"CREATE VIEW {JOB_SCHEMA_NAME:identifier}.{name:identifier} AS {union_sql:sql}")
                )

    def _read_column_types(self, schemas: Collection[str], names: list[str]) -> dict[tuple[str, str], ColumnTypes]:
        """Return the column types of each table or view that has one of `names` and is in one of `schemas`."""
        query = t"""
            SELECT schema_name, table_name, column_name, data_type FROM duckdb_columns()
            WHERE schema_name IN [{schemas}] AND table_name IN [{names}] ORDER BY table_oid, column_index"""
        relations: dict[tuple[str, str], ColumnTypes] = {}
        for schema, name, column, data_type in self._database.execute(render_sql(query)).fetchall():
            relations.setdefault((schema, name), {})[column] = data_type
        return relations

    def _build_union_sql(self, relations: Mapping[tuple[str, str], ColumnTypes], fits: Mapping[str, str]) -> str:
        """Return the union by name of `relations`. Those whose schema is in `fits` gain the column `fit`."""
        categories: dict[str, set[str]] = {}
        for column_types in relations.values():
            for column, data_type in column_types.items():
                category = _get_type_category(data_type, is_key=column.lower() in self._key_names)
                categories.setdefault(column.lower(), set()).add(category)
        text_columns = {column for column, values in categories.items() if len(values - {'"NULL"'}) > 1}
        selects = []
        for (schema, name), column_types in relations.items():
            columns: list[Template] = [t"{fits[schema]} AS fit"] if fits else []
            for column, data_type in column_types.items():
                alias = rename_reserved_key(column, ["fit"]) if fits else column
                cast = t"::VARCHAR" if column.lower() in text_columns and data_type != "VARCHAR" else t""
                columns.append(t"{column:identifier}{cast} AS {alias:identifier}")
            selects.append(render_sql(t"SELECT {columns} FROM memory.{schema:identifier}.{name:identifier}"))
        return " UNION ALL BY NAME ".join(selects)

    def _merge_rows(self, recorded_rows: dict[str, JobRow]) -> dict[str, JobRow]:
        """Return the rows of `job`, including the runs that were published after their fit's row was recorded."""
        rows = {}
        for fit, row in recorded_rows.items():
            if fit in self._current_rows or row.status != "ok":
                rows[fit] = row if fit in self._current_rows else row._replace(run_id=None, finished_at=None)
        for fit, current in self._current_rows.items():
            if fit not in rows or rows[fit].finished_at != current.finished_at:
                rows[fit] = current
        return rows


def _is_schema_mentioned(fit: str, sql: str) -> bool:
    """Return whether the lowercase `sql` can refer to the schema of `fit`."""
    name = fit.lower().replace('"', '""')
    return name in sql and bool(re.search(rf'(?<!\w){re.escape(name)}"?\s*\.|\buse\s+"?{re.escape(name)}(?!\w)', sql))


def _get_type_category(data_type: str, is_key: bool) -> str:
    """Return a name shared by the types that DuckDB unifies without loss. Columns of two categories become text."""
    if INTEGER_TYPE.fullmatch(data_type):
        return "integer" if is_key else "number"
    if FRACTION_TYPE.fullmatch(data_type) and not is_key:
        return "number"
    return "local time" if LOCAL_TIME_TYPE.fullmatch(data_type) else data_type
