"""SQL queries over published results."""

from collections.abc import Callable, Generator

import duckdb
import polars as pl

from groupfit.config.options import QueryOptions
from groupfit.errors import UsageError
from groupfit.results.job_views import JobViews
from groupfit.results.result_set import ResultSet, open_result_set
from groupfit.results.views import create_views
from groupfit.runtime.engine import Engine, format_duckdb_error, start_engine
from groupfit.runtime.frames import fetch_frames
from groupfit.runtime.scratch import create_scratch_directory
from groupfit.runtime.sql import render_sql
from groupfit.storage.runs import open_storage, try_open_run

# Only --out needs the lazy imports, which load every reader and take longer than a small query.
lazy from groupfit.execution.manifest import list_input_files, validate_output_address
lazy from groupfit.results.export import export_frames, is_flat_format
lazy from groupfit.storage.atomic_file import write_atomically

BATCH_ROWS = 1 << 16
NESTED_TYPES = ("list", "array", "struct", "tuple", "map", "variant", "blob", "geometry")
NON_POLARS_TYPES = ("interval", "union", "enum", "bit", "bignum", "time with time zone")
# Without a cast, a UHUGEINT from 2^127 wraps around, and an infinite TIMESTAMP_S becomes 1969-12-31.
COMMON_CASTS = dict.fromkeys(NON_POLARS_TYPES, "VARCHAR") | {"timestamp_s": "TIMESTAMP_MS"}
TYPED_CASTS = COMMON_CASTS | {"hugeint": "BIGINT", "uhugeint": "UBIGINT", "decimal": "DOUBLE"}
FLAT_CASTS = (
    COMMON_CASTS | dict.fromkeys(NESTED_TYPES, "VARCHAR") | dict.fromkeys(["hugeint", "uhugeint"], "DECIMAL(38, 0)")
)


def run_query(options: QueryOptions) -> pl.DataFrame:
    """Return the rows of a query, or write them to `options.out` and return an empty frame."""
    if not options.out:
        return pl.concat(stream_query(options))
    with create_scratch_directory() as scratch_directory, write_atomically(options.out, scratch_directory) as path:
        export_frames(stream_query(options, flat=is_flat_format(str(options.out))), str(options.out), path)
    return pl.DataFrame()


def stream_query(options: QueryOptions, flat: bool = False) -> Generator[pl.DataFrame]:
    """Yield the rows of a query in batches. `flat` casts nested values to text."""
    with start_engine(options, private=True) as engine:
        time_zones = set()

        def inspect_result(result: ResultSet) -> None:
            time_zones.add(result.metadata.time_zone)
            if options.out:
                validate_output_address(options.out, list_input_files(result))

        _open_files = _create_query_views(options, engine, inspect_result)
        if len(time_zones) == 1:
            engine.database.execute(render_sql(t"SET TimeZone = {time_zones.pop()}"))
        try:
            relation = engine.database.sql(options.sql)
            if relation is None:  # a statement without a result, such as COPY
                yield pl.DataFrame()
            else:
                projected = relation.project(_build_projection_sql(relation, flat))
                yield from fetch_frames(engine.database, projected, BATCH_ROWS)
        except (duckdb.ProgrammingError, duckdb.DataError) as error:
            raise UsageError(f"The query failed. {format_duckdb_error(error)}") from None


def _create_query_views(options: QueryOptions, engine: Engine, inspect_result: Callable[[ResultSet], None]) -> object:
    """Create the views of one result or of a job's output. Return an object that keeps their files open."""
    if getattr(options.result, "result_set", None):
        result = open_result_set(options.result)
    elif run := try_open_run(storage := open_storage(options.result)):
        result = ResultSet.from_run(run)
    elif (job_views := JobViews(engine, storage, inspect_result)).create_views(options.sql):
        return job_views
    else:
        result = open_result_set(options.result)  # raises the error, unless a run has just been published
    inspect_result(result)
    snapshot = result.create_snapshot(engine.scratch_directory)
    create_views(engine.database, {"main": snapshot}, options.sql)
    return snapshot


def _build_projection_sql(relation: duckdb.DuckDBPyRelation, flat: bool) -> str:
    """Return a select list that gives the columns of `relation` distinct names, and types that polars supports."""
    aliases: list[str] = []
    columns = []
    for position, (name, sql_type) in enumerate(zip(relation.columns, relation.types, strict=True), 1):
        aliases.append(f"{name}_{position}" if name.lower() in map(str.lower, aliases) else name)
        column = t"#{position}"
        if target_type := (FLAT_CASTS if flat else TYPED_CASTS).get(sql_type.id):
            column = t"{column}::{target_type:sql}"
        elif sql_type.id in ("time", "time_ns"):  # polars would convert 24:00:00 to NULL
            message = f'Column "{name}" has the time 24:00:00. Cast it to varchar.'
            column = t"CASE WHEN hour({column}) = 24 THEN error({message}) ELSE {column} END"
        columns.append(t"{column} AS {aliases[-1]:identifier}")
    return render_sql(t"{columns}")
