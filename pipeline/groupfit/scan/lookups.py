"""Loading of the lookup tables of --join, and detection of the keys added to them since the last run."""

from collections.abc import Sequence
from dataclasses import replace
from string.templatelib import Template

import polars as pl

from groupfit.config.options import ReadOptions
from groupfit.errors import DataError, GroupfitError
from groupfit.expressions.join_keys import KeyTerms, find_shared_key_names, parse_join_keys
from groupfit.expressions.joins import LookupJoin
from groupfit.expressions.parsed_model import LookupRequirements, ParsedModel
from groupfit.expressions.parser import ExpressionParser
from groupfit.runtime.engine import Engine
from groupfit.runtime.formatting import format_as_text
from groupfit.runtime.sql import render_sql
from groupfit.scan.batches import scan_files
from groupfit.scan.relation import Scan
from groupfit.scan.unmatched import ANY_KEY
from groupfit.sources.columns import ColumnUse, Role, to_frame_schema
from groupfit.sources.discovery.listing import discover_files
from groupfit.sources.keys import normalize_join_key
from groupfit.sources.readers.csv.header import SEPARATORS
from groupfit.sources.schema.format_selection import open_file_groups

DATE_PATTERN = r"^\s*[0-9]{1,4}[-/.][0-9]{1,2}[-/.][0-9]{2,4}([T ][0-9]{1,2}:.*)?\s*$"


def load_lookups(parsed_model: ParsedModel, engine: Engine) -> ParsedModel:
    """Return `parsed_model` with its lookup tables loaded, and with the source's side of each key among its terms."""
    joins: list[LookupJoin] = []
    read_options = parsed_model.read_options
    # A lookup can hold the key of a later one, so they are loaded in reverse order.
    for path, on in reversed(list(zip(read_options.join, read_options.on, strict=True))):
        join, key_terms = _load_lookup(str(path), on, parsed_model, engine)
        for other in joins:
            for use in join.types.keys() & other.types.keys():
                raise DataError(
                    f'{path} and {other.files[0].display_path} both have a column "{use.column}". Rename one.'
                )
        joins.insert(0, join)
        parsed_model = replace(parsed_model, terms=parsed_model.terms | key_terms)
    return replace(parsed_model, joins=tuple(joins)) if joins else parsed_model


def get_lookup_read_options(read_options: ReadOptions) -> ReadOptions:
    """Return the read options that apply to a lookup table."""
    # --first-line and --last-line describe only the source's files, as does a --separator that would be detected.
    separator = None if read_options.separator in tuple(SEPARATORS) else read_options.separator
    return replace(read_options, first_line=None, last_line=None, separator=separator)


def _load_lookup(path: str, on: str, parsed_model: ParsedModel, engine: Engine) -> tuple[LookupJoin, KeyTerms]:
    """Load the keys of the lookup table at `path` and the columns that the terms need, and parse the source's keys."""
    files = discover_files(path).files
    read_options = get_lookup_read_options(parsed_model.read_options)
    base_requirements = LookupRequirements(
        parsed_model.model, read_options, parsed_model.terms, keeps_empty_text=parsed_model.keeps_empty_text
    )

    def has_column(name: str) -> bool:
        try:
            requirements = replace(base_requirements, terms={}, key_uses=(ColumnUse(name, "key"),))
            return bool(open_file_groups(files[:1], requirements, engine))
        except GroupfitError:
            return False

    keys, parser = parse_join_keys(on, has_column), ExpressionParser(engine, read_options, is_stored=False)
    key_columns = [key.lookup_column for key in keys]
    shared_key_names = find_shared_key_names(keys, parser)

    def collect_rows(scan: Scan) -> tuple[Scan, pl.DataFrame]:
        return scan, pl.concat([pl.DataFrame(schema=to_frame_schema(scan.schema)), *scan.iter_frames()], rechunk=True)

    def read_table(key_roles: Sequence[Role]) -> tuple[LookupRequirements, Scan, pl.DataFrame]:
        key_uses = tuple(map(ColumnUse, key_columns, key_roles, strict=True))
        requirements = replace(base_requirements, key_uses=key_uses, shared_key_names=shared_key_names)
        result = scan_files(files, requirements, engine, collect_rows)
        assert result
        return requirements, *result

    requirements, scan, rows = read_table(["key"] * len(keys))
    key_uses = requirements.key_uses
    # Dates match by value, whatever format each side uses.
    roles: list[Role] = ["operand" if _has_only_dates(rows[use.name]) else "key" for use in key_uses]
    if any(role != "key" and rows[use.name].dtype == pl.String for use, role in zip(key_uses, roles, strict=True)):
        requirements, scan, rows = read_table(roles)
        key_uses = requirements.key_uses
    types = {use: dtype for use, dtype in scan.schema.items() if requirements.is_supplied(use)}
    key_names = [f"on{index}" for index in range(len(keys))]
    key_values = (_normalize_keys(rows[use.name], engine) for use in key_uses)
    rows = pl.DataFrame([*map(pl.Series.alias, key_values, key_names, strict=True), *(rows[use.name] for use in types)])
    rows = rows.drop_nulls(key_names)
    date_time_zones: dict[str, str] = {}
    for use, name in zip(key_uses, key_names, strict=True):
        time_zone = _get_stored_time_zone(use, scan)
        if (dates := _convert_midnights_to_dates(rows[name], time_zone, engine)) is not None:
            rows = rows.with_columns(dates)
            date_time_zones |= {name: time_zone} if time_zone else {}
    _validate_unique_keys(rows.select(key_names), key_columns, path)
    traits = {key: example for group in scan.file_groups for key, example in group.traits.items() if key[0] in types}
    hash_sum_sql = render_sql(t"SELECT sum({_render_row_hash(rows)})::VARCHAR FROM rows")
    hash_sum = engine.collect_query(hash_sum_sql, {"rows": rows}).item()
    checksum = ":".join([f"{len(rows)}:{hash_sum}", *date_time_zones.values()])
    parsed_keys = [key.parse_source_term(role, parser) for key, role in zip(keys, roles, strict=True)]
    source_key_uses = [term.use for term, _ in parsed_keys]
    return LookupJoin(files, source_key_uses, types, rows, traits, checksum, date_time_zones), dict(parsed_keys)


def _validate_unique_keys(keys: pl.DataFrame, key_columns: list[str], path: str) -> None:
    """Raise DataError if a row of `keys` is repeated."""
    if len(duplicates := keys.filter(keys.is_duplicated())):
        columns = zip(key_columns, duplicates, strict=True)
        example = ", ".join(f'{name} = "{format_as_text(column)[0]}"' for name, column in columns)
        raise DataError(
            f"{path} has more than one row with {example}. A lookup needs one row for each key, "
            "and keys that differ only in padding or a final .0 are equal."
        )


def _get_stored_time_zone(use: ColumnUse, scan: Scan) -> str | None:
    """Return the time zone that a column is stored with, else that of `scan`. None if the column has no zone."""
    if not getattr(scan.schema[use], "time_zone", None):
        return None
    traits = (trait for group in scan.file_groups for other, trait in group.traits if other == use)
    time_zones = (trait.removeprefix("zone ") for trait in traits if trait.startswith("zone "))
    return next(time_zones, scan.unified_schema.time_zone)


def _convert_midnights_to_dates(keys: pl.Series, time_zone: str | None, engine: Engine) -> pl.Series | None:
    """Return `keys` as dates if all are timestamps at midnight in `time_zone`, as pandas stores dates. Else None."""
    if keys.dtype != pl.Datetime:
        return None
    local = t"timezone({time_zone}, key::TIMESTAMPTZ)" if time_zone else t"key"
    days = engine.collect_query(
        render_sql(t"SELECT {local}::DATE AS day, {local} = {local}::DATE AS is_midnight FROM keys ORDER BY index"),
        {"keys": keys.to_frame("key").with_row_index()},
    )
    return days["day"].alias(keys.name) if days["is_midnight"].all() else None


def _normalize_keys(keys: pl.Series, engine: Engine) -> pl.Series:
    """Normalize a lookup's text `keys` with the same SQL as the source's keys."""
    if keys.dtype != pl.String:
        return keys
    normalized = normalize_join_key(t"key")
    changes = engine.collect_query(
        render_sql(t"SELECT DISTINCT key, {normalized} AS new_key FROM keys WHERE new_key IS DISTINCT FROM key"),
        {"keys": keys.to_frame("key")},
    )
    return keys.replace(changes["key"], changes["new_key"]) if len(changes) else keys


def _has_only_dates(column: pl.Series) -> bool:
    if column.dtype == pl.String:
        return column.count() > 0 and bool(column.str.contains(DATE_PATTERN).all())
    return isinstance(column.dtype, pl.Date | pl.Datetime)


def _render_row_hash(rows: pl.DataFrame) -> Template:
    """Return SQL that hashes the schema of `rows` and all values of a row."""
    return t"hash({str(rows.schema)}, *COLUMNS(*))"


def hash_lookup_rows(parsed_model: ParsedModel, engine: Engine) -> pl.DataFrame:
    """Return two hashes per lookup row: of the whole `row`, and of its `key` as the join hashes keys."""
    frames = []
    for index, join in enumerate(parsed_model.joins):
        key_hash = join.render_key_hash(index, join.key_columns)
        sql = render_sql(t"SELECT hash({index}, {_render_row_hash(join.rows)}) AS row, {key_hash:sql} AS key FROM rows")
        frames.append(engine.collect_query(sql, {"rows": join.rows}))
    return pl.concat(frames)


def find_added_keys(old_row_hashes: pl.Series, parsed_model: ParsedModel, engine: Engine) -> frozenset[int] | None:
    """Return the key hashes of the lookup rows not in `old_row_hashes`, or None if a row was changed or removed."""
    hashes = hash_lookup_rows(parsed_model, engine)
    added_keys = hashes.filter(~pl.col("row").is_in(old_row_hashes.implode()))["key"]
    if len(hashes) - len(added_keys) != len(old_row_hashes):
        return None
    return frozenset([*added_keys, ANY_KEY]) if len(added_keys) else frozenset()
