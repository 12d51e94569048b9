"""The rows of some file groups as a SQL relation that supports any number of passes."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain

import duckdb
import polars as pl

from groupfit.aggregation.rows import RowColumns
from groupfit.errors import DataError
from groupfit.expressions.binding import Binding, bind_model, fill_null_types
from groupfit.expressions.parsed_model import ParsedModel
from groupfit.expressions.term_types import format_term_error
from groupfit.runtime.engine import Engine
from groupfit.runtime.frames import FrameStream, QueryTables
from groupfit.runtime.sql import render_sql
from groupfit.runtime.streams import map_in_threads
from groupfit.scan.row_filter import RowFilter
from groupfit.scan.shifting import ShiftedRows
from groupfit.sources.columns import (
    MEASURE_ROLES,
    ColumnUse,
    Schema,
    can_exceed_double_precision,
    select_types_affecting_stats,
    to_frame_schema,
)
from groupfit.sources.files import SourceFile, describe_files
from groupfit.sources.read_errors import FastReadError
from groupfit.sources.reader import HEAD_ROWS, SOURCE_VIEW, FrameLoader, Reader
from groupfit.sources.schema.file_groups import FileGroup
from groupfit.sources.schema.unified_schema import SourceProfile, UnifiedSchema


@dataclass(eq=False)
class Scan:
    """The rows of `file_groups`, read with their source's `unified_schema`. Implements aggregation/rows.py."""

    engine: Engine
    parsed_model: ParsedModel
    file_groups: list[FileGroup]
    unified_schema: UnifiedSchema
    shared_frames: Iterable[pl.DataFrame] | None = None  # the rows from a SharedScanCache, possibly with more columns
    non_null_uses: frozenset[ColumnUse] = frozenset()  # of `shared_frames`
    row_filter: RowFilter | None = None  # removes the rows that --on-duplicate last replaces
    _read_row_count: int = 0

    @property
    def files(self) -> list[SourceFile]:
        return [file for group in self.file_groups for file in group.reader.files]

    @cached_property
    def schema(self) -> Schema:
        """The types that the uses are loaded as, with a remainder use wherever a cast to double may round."""
        source_types, groups = self.unified_schema.types, self.file_groups
        own_types = SourceProfile.from_file_groups(groups, allow_missing_columns=True).types if groups else {}
        schema = fill_null_types(source_types | own_types | select_types_affecting_stats(source_types, own_types))
        float_uses = [use for use, dtype in schema.items() if use.role in MEASURE_ROLES and dtype.is_float()]
        for use in float_uses:
            if any(can_exceed_double_precision(group.types.get(use)) for group in groups):
                schema[use.remainder] = pl.Float64()
        return schema

    @cached_property
    def binding(self) -> Binding:
        return bind_model(self.parsed_model, self.schema, self.unified_schema.time_zone, self.engine)

    @property
    def columns(self) -> RowColumns:
        return self.binding.columns

    @property
    def shifted_schema(self) -> Schema:
        """The types of the columns that lags, leads and differences take from other rows."""
        return self.binding.series.shifted_schema if self.binding.series else {}

    @property
    def frame_schema(self) -> dict[str, pl.DataType]:
        """The schema of the frames of `iter_shifted_frames`."""
        return to_frame_schema(self.schema | self.shifted_schema)

    @property
    def has_cheap_projection(self) -> bool:
        is_typed_in_memory = all(group.reader.is_in_memory and not group.format_names for group in self.file_groups)
        return is_typed_in_memory or self.shared_frames is not None or self.direct_reader is not None

    @cached_property
    def estimated_row_count(self) -> int:
        return sum(group.reader.estimate_row_count() for group in self.file_groups)

    @cached_property
    def _single_reader(self) -> Reader | None:
        """The reader of all rows, if there is only one and its columns need no parsing, promotion, filter or shift."""
        if self.row_filter or self.parsed_model.find_shifted_uses(self.schema):
            return None
        if len(self.file_groups) != 1 or (group := self.file_groups[0]).format_names or group.types != self.schema:
            return None
        return group.reader

    @cached_property
    def direct_reader(self) -> Reader | None:
        """The reader whose files DuckDB can scan itself, which is faster than a stream from polars."""
        reader = self._single_reader
        return reader if reader and reader.is_duckdb_scannable() else None

    @property
    def has_no_nulls(self) -> bool:
        parsed_model, groups = self.parsed_model, self.file_groups
        uses = [term.use for term in [*parsed_model.numeric_x, *parsed_model.get_option_terms("y")]]
        return (
            # Expressions and infinite dates can produce NULLs.
            all(use.role in MEASURE_ROLES and self.schema.get(use, pl.Null()).is_numeric() for use in uses)
            and not (parsed_model.model.cell_keys or parsed_model.model.offset)  # a row can lack one
            and not parsed_model.read_options.na
            and (self.non_null_uses.issuperset(uses) or all(group.reader.is_null_free(uses) for group in groups))
            and (bool(self.shared_frames) or not any(group.format_names for group in groups))
        )

    def iter_frames(self) -> Iterator[pl.DataFrame]:
        """Yield all rows in order, as frames of `schema`."""
        self._read_row_count = 0
        time_zone = self.unified_schema.time_zone
        loaders = chain.from_iterable(group.iter_frame_loaders(self.schema, time_zone) for group in self.file_groups)
        # One extra thread keeps the cores busy while DuckDB consumes a frame.
        frames = map_in_threads(lambda load: self.nullify_empty_text(load()), loaders, self.engine.thread_count + 1)
        if self.shared_frames is not None:
            frames = (pl.DataFrame([frame[use.name] for use in self.schema]) for frame in self.shared_frames)
        for frame in self.row_filter.filter_frames(frames) if self.row_filter else frames:
            self._read_row_count += len(frame)
            yield frame

    def iter_raw_loaders(self) -> Iterator[tuple[FileGroup, int, FrameLoader]]:
        """Yield the loader of each unparsed frame, after its group and the index in `files` of that group's first."""
        first_file_index = 0
        for group in self.file_groups:
            yield from ((group, first_file_index, loader) for loader in group.iter_raw_loaders(self.schema))
            first_file_index += len(group.reader.files)

    def iter_shifted_frames(self) -> Iterator[pl.DataFrame]:
        """Yield all rows in order, with their shifted columns."""
        return self.iter_frames() if self._shifted_rows is None else iter(self._shifted_rows)

    @cached_property
    def _shifted_rows(self) -> ShiftedRows | None:
        return ShiftedRows(self, self.binding.series.layout) if self.binding.series else None

    @cached_property
    def _uses_with_empty_text(self) -> list[ColumnUse]:
        """The uses that may hold empty strings, which are missing values in every format."""
        if self.parsed_model.keeps_empty_text:
            return []
        return [
            use
            for use, dtype in self.schema.items()
            if dtype == pl.String and use.role != "carried"
            if any(use in group.reader.types and group.reader.may_have_empty_text(use) for group in self.file_groups)
        ]

    def nullify_empty_text(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Replace empty strings with null, in a frame of uses."""
        for use in self._uses_with_empty_text:
            if (is_empty := frame[use.name] == "").any():
                frame = frame.with_columns(frame[use.name].set(is_empty, None))
        return frame

    def _nullify_empty_text_in_sql(self, query: str) -> str:
        """Return a `query` of the uses with NULL for its empty strings."""
        columns = [t"nullif({use.name:identifier}, '') AS {use.name:identifier}" for use in self._uses_with_empty_text]
        return render_sql(t"SELECT * REPLACE ({columns}) FROM ({query:sql})") if columns else query

    def get_progress(self) -> float:
        """Return the fraction of the rows that `iter_frames` has yielded."""
        return self._read_row_count / max(self.estimated_row_count, self._read_row_count, 1)

    def evaluate_terms(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Return the `source_rows` of one frame of uses, in order. A shifted column that it lacks is null."""
        absent = [(use.name, dtype) for use, dtype in self.shifted_schema.items() if use.name not in frame.columns]
        nulls = [pl.Series(name, dtype=dtype).extend_constant(None, len(frame)) for name, dtype in absent]
        return self._evaluate_binding(self.binding, frame.hstack(nulls), self.schema | self.shifted_schema)

    def evaluate_series(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Return the columns of the SeriesLayout for every row of one frame of uses, in order."""
        assert self.binding.series
        return self._evaluate_binding(self.binding.series.binding, frame, self.schema)

    def _evaluate_binding(self, binding: Binding, frame: pl.DataFrame, uses: Iterable[ColumnUse]) -> pl.DataFrame:
        """Return the `source_rows` that `binding` computes from the `uses` of `frame`."""
        if binding.source_columns:
            return pl.DataFrame({name: frame[column] for name, column in binding.source_columns.items()})
        inputs = frame.select(frame[use.name] for use in uses if use.role != "carried")
        has_joins = bool(self.parsed_model.joins)
        # A join doesn't preserve the order of rows.
        tables = {"source": inputs.with_row_index("position") if has_joins else inputs}
        frames = self._execute_query("FROM source_rows", None, tables, ordered=has_joins, binding=binding)
        return pl.concat(frames, rechunk=True)

    @cached_property
    def sample(self) -> pl.DataFrame:
        if self.row_filter or self.shifted_schema:  # a term may be invalid in a replaced row, and first rows lack lags
            frames = self.iter_shifted_frames()
            for use in self.shifted_schema:
                frames = map(partial(_drop_null_rows, name=use.name), frames)
            no_rows = pl.DataFrame(schema=self.frame_schema)
            return self.evaluate_terms(next(filter(len, frames), no_rows).head(HEAD_ROWS))
        group = next((group for group in self.file_groups if group.reader.estimate_row_count()), self.file_groups[0])
        head = group.load_typed_frame(self.schema, self.unified_schema.time_zone, group.reader.read_head)
        return self.evaluate_terms(self.nullify_empty_text(head))

    def run_query(self, sql: str, tables: QueryTables, batch_size: int, setup_sql: str = "") -> Iterator[pl.DataFrame]:
        """Run `sql` over `source_rows`: as a direct scan, in the source's own database, or else over a stream."""
        if self.direct_reader:
            self.direct_reader.verify_checksums()
            source_sql, scan_tables = self.build_direct_scan(self.direct_reader)
            return self._execute_query(sql, source_sql, {**scan_tables, **tables}, batch_size, setup_sql)
        # The source's database plans joins by table sizes, which it can't know for our tables.
        needs_other_tables = tables or self.parsed_model.joins or self.file_groups[0].constants
        if self._single_reader and not needs_other_tables and (database := self._single_reader.open_source_database()):
            return self._execute_in_source_database(database, sql, batch_size, setup_sql)
        stream = FrameStream(self.frame_schema, self.iter_shifted_frames())
        return self._execute_query(sql, None, {"source": stream, **tables}, batch_size, setup_sql)

    def _execute_in_source_database(
        self, database: AbstractContextManager[duckdb.DuckDBPyConnection], sql: str, batch_size: int, setup_sql: str
    ) -> Iterator[pl.DataFrame]:
        """Run `sql` in the `database` that produces the rows, which takes half the time of streaming them."""
        with database as connection:
            source_sql = self._nullify_empty_text_in_sql(render_sql(t"FROM {SOURCE_VIEW:identifier}"))
            scan = replace(self, engine=self.engine.with_database(connection))
            yield from scan._execute_query(sql, source_sql, {}, batch_size, setup_sql)

    @property
    def lookup_tables(self) -> dict[str, pl.DataFrame]:
        """The rows of each lookup table, by its name in SQL."""
        return {f"lookup{index}": join.rows for index, join in enumerate(self.parsed_model.joins)}

    def build_direct_scan(self, reader: Reader) -> tuple[str, QueryTables]:
        """Return SQL for DuckDB's own scan of the files, and its inputs: their paths, partition values and labels."""
        constants = {use.name: values for use, values in self.file_groups[0].constants.items()}
        sql = self._nullify_empty_text_in_sql(reader.build_scan_sql(list(constants)))
        tables = {"paths": [file.path for file in reader.files]}
        if not constants:
            return sql, tables
        file_indexes = pl.int_range(pl.len(), dtype=pl.UInt64)
        return sql, {**tables, "constants": pl.DataFrame(constants).with_columns(position=file_indexes)}

    @property
    def time_zone_sql(self) -> str:
        """The statement that sets the source's time zone; empty for UTC."""
        time_zone = self.unified_schema.time_zone
        return "" if time_zone == "UTC" else render_sql(t"SET TimeZone = {time_zone};\n")

    def build_relations(self, source: str, ordered: bool = False, binding: Binding | None = None) -> dict[str, str]:
        """Return the CTEs, by name, that derive `source_rows` from the relation `source`."""
        binding = binding or self.binding
        if not self.parsed_model.joins:
            return {"source_rows": binding.render_rows(source)}
        order_by = t" ORDER BY position" if ordered else t""
        return {
            "joined": render_sql(t"FROM {binding.render_joined_source(source):sql}{order_by}"),
            "source_rows": binding.render_rows("joined"),
        }

    def _execute_query(
        self,
        sql: str,
        source_sql: str | None,
        tables: QueryTables,
        batch_size: int = 1 << 20,
        setup_sql: str = "",
        ordered: bool = False,
        binding: Binding | None = None,
    ) -> Iterator[pl.DataFrame]:
        """Run `sql` over the rows of `source_sql`, or of `tables["source"]` if that is None."""
        relations = self.build_relations(
            render_sql(t"({source_sql:sql})") if source_sql else "source", ordered, binding
        )
        ctes = [t"{name:sql} AS NOT MATERIALIZED ({query:sql})" for name, query in relations.items()]
        try:
            yield from self.engine.stream_query(
                render_sql(t"WITH {ctes}\n{sql:sql}"),
                {**tables, **self.lookup_tables},
                batch_size,
                self.time_zone_sql + setup_sql,
                None if source_sql else self.get_progress,
            )
        except duckdb.OutOfMemoryException:
            raise
        except duckdb.Error as error:
            hint = " Cast to a double first, as in x::double * x." if "Overflow" in str(error) else ""
            location = describe_files(self.files)
            # If DuckDB read the files itself, the fallback reader either succeeds or names the faulty file.
            error_type = FastReadError if source_sql else DataError
            raise error_type(f"{location}: {format_term_error(error)}.{hint}") from error


def _drop_null_rows(frame: pl.DataFrame, name: str) -> pl.DataFrame:
    return frame.filter(frame[name].is_not_null())
