"""Lookup tables of --join, held in memory, and the SQL that left-joins them to a source."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from string.templatelib import Template
from typing import NamedTuple

import polars as pl

from groupfit.errors import DataError, format_names
from groupfit.runtime.engine import Engine
from groupfit.runtime.formatting import format_as_text
from groupfit.runtime.sql import render_sql, render_sql_file
from groupfit.sources.columns import ColumnUse, Schema, find_common_dtype, get_canonical_dtype
from groupfit.sources.files import SourceFile
from groupfit.sources.keys import NUMBER, normalize_join_key
from groupfit.sources.schema.column_traits import ColumnTraits

SOURCE_PLACEHOLDER = "\0"  # marks the source relation in SQL; no identifier or literal can contain it


@dataclass(frozen=True, eq=False)
class LookupJoin:
    """One loaded lookup table."""

    files: list[SourceFile]
    keys: list[ColumnUse]  # the source's side of each key: the text and the role of a term of --on
    types: Schema  # of the columns that the join adds
    rows: pl.DataFrame  # those columns, and the keys as on0, on1, …. Text keys are normalized
    traits: ColumnTraits
    checksum: str  # of `rows`, independent of their order
    date_time_zones: dict[str, str]  # by key column: the time zone of dates that were stored as zoned midnights

    @property
    def key_columns(self) -> list[str]:
        """The names of the keys in `rows`."""
        return [f"on{index}" for index in range(len(self.keys))]

    @property
    def calendar_keys(self) -> list[ColumnUse]:
        """The source's keys that are truncated to a day in the source's time zone."""
        pairs = zip(self.keys, self.key_columns, strict=True)
        return [use for use, name in pairs if self.rows[name].dtype == pl.Date and name not in self.date_time_zones]

    def render_key_hash(self, lookup_index: int, keys: Sequence[str]) -> str:
        """Return SQL for the hash of the SQL `keys`, which have the lookup's types. Matching keys have equal hashes."""
        dtypes = [self.rows[name].dtype for name in self.key_columns]
        return render_sql(t"hash({lookup_index}, {map(_normalize_for_hash, keys, dtypes, strict=True)})")

    def make_no_match_error(self, source_key: str) -> DataError:
        """Return the error for a join that matched no row. `source_key` is a value of unmatched_key in sql/join.sql."""
        texts = [format_as_text(self.rows[name].head(1)) for name in self.key_columns]
        first_key = pl.select(pl.concat_str(texts, separator=", ")).to_series()
        lookup_key = format_names(first_key) if len(first_key) else "no row with a key"
        return DataError(
            f"No row of the source has a match in {self.files[0].display_path} for --on "
            f"{format_names(use.column for use in self.keys)}: the source has {format_names([source_key])}, and the "
            f"lookup has {lookup_key}. Check that both sides write the key in the same format and the same type."
        )


class ComputedKey(NamedTuple):
    """A key of the source that is an expression."""

    sql: str
    inputs: dict[str, str]  # the SQL of the columns that `sql` reads, by quoted name
    dtype: pl.DataType


class _KeyComparison(NamedTuple):
    """SQL for one key column of the source and of the lookup, in forms that are equal where the keys match."""

    source: Template
    lookup: Template
    is_lossy: bool = False  # distinct keys of the lookup can compare equal


def _normalize_for_hash(key: str, dtype: pl.DataType) -> Template:
    """Return SQL for a lookup key of type `dtype` that is equal for all the values that can match it."""
    if dtype == pl.String:  # text can match a number by its value, so 1.50 is hashed like 1.5
        return t"coalesce((TRY_CAST({key:sql} AS DOUBLE) + 0)::VARCHAR, {key:sql})"
    return t"TRY_CAST({key:sql} AS FLOAT)" if _is_fractional(dtype) else t"{key:sql}"


def _is_fractional(dtype: pl.DataType) -> bool:
    return dtype.is_float() or bool(getattr(dtype, "scale", 0))


def render_joins(
    joins: Sequence[LookupJoin], schema: Schema, keys: Mapping[ColumnUse, ColumnUse | ComputedKey], engine: Engine
) -> str:
    """Return SQL that joins SOURCE_PLACEHOLDER to the tables lookup0, lookup1, ….

    `schema` has the types of all their columns, and `keys` the column or the expression of each of the joins' keys.
    """
    sql = SOURCE_PLACEHOLDER
    for lookup_index, join in enumerate(joins):
        sql_types = engine.infer_column_types("FROM source", join.rows.schema)
        comparisons, source_keys = [], []
        for index, key in enumerate(keys[use] for use in join.keys):
            if isinstance(key, ComputedKey):
                name, dtype = f"join{lookup_index}_key{index}", key.dtype
                sql = _add_computed_key(sql, name, key, schema)
            else:
                name, dtype = key.name, schema[key]
            source_keys.append(t"s.{name:identifier}")
            comparisons.append(
                _build_key_comparison(
                    join, index, source_keys[-1], get_canonical_dtype(dtype, "key"), isinstance(key, ComputedKey)
                )
            )
        if any(comparison.is_lossy for comparison in comparisons):
            _validate_distinct_keys(join, [comparison.lookup for comparison in comparisons], engine)
        keys_in_lookup_types = [
            render_sql(t"TRY_CAST({comparison.source} AS {str(sql_types[name]):sql})")
            for comparison, name in zip(comparisons, join.key_columns, strict=True)
        ]
        key_texts = (render_sql(t"coalesce({source_key}::VARCHAR, '')") for source_key in source_keys)
        query = render_sql_file(
            "join",
            source=sql,
            lookup_index=lookup_index,
            columns=[t"s.*", *(t"l.{use.name:identifier}" for use in join.types)],
            key_hash=join.render_key_hash(lookup_index, keys_in_lookup_types),
            key_text=" || ', ' || ".join(key_texts),
            condition=" AND ".join(render_sql(t"{source} = {lookup}") for source, lookup, _ in comparisons),
        )
        sql = render_sql(t"({query:sql})")
    return sql


def _add_computed_key(source: str, name: str, key: ComputedKey, schema: Schema) -> str:
    """Return the relation `source` with `key` as the column `name`.

    Missing values become NULL in the columns that the key reads, as they do again later for the model's terms.
    """
    loaded_names = {render_sql(t"{use.name:identifier}") for use in schema}
    replaced = [t"{sql:sql} AS {column:sql}" for column, sql in key.inputs.items() if column in loaded_names]
    widened = {column: sql for column, sql in key.inputs.items() if column not in loaded_names}
    inputs = [t"* REPLACE ({replaced})", *(t"{sql:sql} AS {column:sql}" for column, sql in widened.items())]
    exclusion = t" EXCLUDE ({list(widened):sql})" if widened else t""
    return render_sql(
        t"(SELECT *{exclusion}, {key.sql:sql} AS {name:identifier} FROM (SELECT {inputs} FROM {source:sql}))"
    )


def _build_key_comparison(
    join: LookupJoin, key_index: int, source_key: Template, source_type: pl.DataType, is_computed: bool
) -> _KeyComparison:
    """Return the SQL that compares one key column. Raise a DataError if the two types are not comparable."""
    use, name, lookup_path = join.keys[key_index], join.key_columns[key_index], join.files[0].display_path
    lookup_key, lookup_type = t"l.{name:sql}", join.rows[name].dtype
    types = (source_type, lookup_type)
    if source_type == pl.String:
        source_key = normalize_join_key(source_key)
    if pl.String in types and all(dtype == pl.String or dtype.is_numeric() for dtype in types):
        is_numeric = any(map(_is_fractional, types))
        cast_key = _cast_to_double if is_numeric else _cast_to_text
        return _KeyComparison(cast_key(source_key, source_type), cast_key(lookup_key, lookup_type), is_lossy=is_numeric)
    is_one_temporal = source_type.is_temporal() != lookup_type.is_temporal() and pl.Null not in types
    if is_one_temporal or find_common_dtype(*types) is None:
        has_dates = any(dtype.is_temporal() for dtype in types)
        remedy = "If both are dates, give --date-format." if has_dates else "Store both in the same type."
        remedy = "Cast the expression to the lookup's type." if is_computed else remedy
        raise DataError(
            f'--on "{use.column}" is {source_type} in the source but {lookup_type} in {lookup_path}. {remedy}'
        )
    if pl.Float32 in types and source_type != lookup_type and all(map(_is_fractional, types)):
        return _KeyComparison(t"TRY_CAST({source_key} AS FLOAT)", t"TRY_CAST({lookup_key} AS FLOAT)", is_lossy=True)
    if source_type == pl.Date and lookup_type == pl.Datetime:
        raise DataError(
            f'--on "{use.column}" holds dates in the source but times of day in {lookup_path}, so only midnight '
            "would match. Give the lookup one row for each date, or the source a timestamp."
        )
    if source_type == pl.Datetime and lookup_type == pl.Date:
        if time_zone := join.date_time_zones.get(name):
            source_key = t"timezone({time_zone}, {source_key}::TIMESTAMPTZ)"
        return _KeyComparison(t"{source_key}::DATE", lookup_key)
    if {getattr(dtype, "time_unit", None) for dtype in types} == {"us", "ns"} and source_type == pl.Datetime:
        return _KeyComparison(
            _cast_to_nanoseconds(source_key, source_type), _cast_to_nanoseconds(lookup_key, lookup_type)
        )
    return _KeyComparison(source_key, lookup_key)


def _cast_to_nanoseconds(key: Template, dtype: pl.DataType) -> Template:
    """Return SQL for a timestamp in nanoseconds. It is NULL, and matches nothing, outside the years 1677 to 2262."""
    sql_type = t"TIMESTAMPTZ_NS" if getattr(dtype, "time_zone", None) else t"TIMESTAMP_NS"
    return t"TRY_CAST({key} AS {sql_type})"


def _cast_to_text(key: Template, dtype: pl.DataType) -> Template:
    return key if dtype == pl.String else t"{key}::VARCHAR"


def _cast_to_double(key: Template, dtype: pl.DataType) -> Template:
    """Return SQL for a key as a double. Other numeric types are cast through text, so a float32 0.1 becomes 0.1."""
    if dtype == pl.String:
        return t"TRY_CAST(regexp_extract({key}, {NUMBER}) AS DOUBLE)"
    return key if dtype == pl.Float64 else t"{key}::VARCHAR::DOUBLE"


def _validate_distinct_keys(join: LookupJoin, compared_keys: list[Template], engine: Engine) -> None:
    """Raise a DataError if two lookup keys, such as 1.5 and 1.50, are equal as `compared_keys`."""
    is_present = " AND ".join(render_sql(t"{key} IS NOT NULL") for key in compared_keys)
    query = render_sql(
        t"SELECT list(concat_ws(', ', {join.key_columns:sql})) FROM lookup AS l WHERE {is_present:sql} "
        t"GROUP BY {compared_keys} HAVING count(*) > 1 LIMIT 1"
    )
    if len(duplicates := engine.collect_query(query, {"lookup": join.rows})):
        raise DataError(
            f"{join.files[0].display_path} has the keys {format_names(sorted(duplicates.item()))}, which match the "
            "same number in the source. A lookup needs one row for each key."
        )
