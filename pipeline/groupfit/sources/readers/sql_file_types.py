"""Query rewriting that gives the files in a query column types which represent every value exactly.

DuckDB infers types from a sample of rows and files, and rounds later values to them. Each file scan is therefore
described twice, by default and from all rows and files. A scan is rewritten only if the types differ, because full
inference is repeated whenever the query is bound.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import duckdb

from groupfit.runtime.sql import render_sql
from groupfit.runtime.sql_tokens import SqlCall, evaluate_constant, find_calls, is_parsable, split_tokens

CSV_FUNCTIONS = ("read_csv", "read_csv_auto")
PARQUET_FUNCTIONS = ("read_parquet", "parquet_scan")
JSON_FUNCTIONS = ("read_json", "read_json_auto", "read_ndjson", "read_ndjson_auto")
FULL_INFERENCE_OPTIONS: dict[str, dict[str, int]] = {
    **{name: {"sample_size": -1, "files_to_sniff": -1} for name in CSV_FUNCTIONS},
    **{name: {"sample_size": -1, "maximum_sample_files": -1} for name in JSON_FUNCTIONS},
    **{name: {"union_by_name": True} for name in (*PARQUET_FUNCTIONS, "read_duckdb")},
}
# With these, a CSV scan has its own quoting, or may skip the rows that don't have the standard one.
QUOTING_OPTIONS = {"quote", "escape", "ignore_errors", "store_rejects", "null_padding", "strict_mode"}
# The function that DuckDB calls for a path in a FROM clause, by the path's extension.
FUNCTION_BY_EXTENSION = {
    **dict.fromkeys(["csv", "tsv"], "read_csv"),
    **dict.fromkeys(["json", "jsonl", "ndjson"], "read_json"),
    **dict.fromkeys(["duckdb", "ddb", "db"], "read_duckdb"),
    "parquet": "read_parquet",
}
DATA_PATH = re.compile(rf"(?is).*\.({'|'.join(FUNCTION_BY_EXTENSION)})(?:\.gz|\.zst)?")
TYPES_EXACT_IN_FLOAT = ("FLOAT", "BOOLEAN", "TINYINT", "UTINYINT", "SMALLINT", "USMALLINT", '"NULL"')


class _Replacement(NamedTuple):
    """SQL that replaces the characters of a query from `start` to `end`."""

    start: int
    end: int
    sql: str

    def apply_to(self, query: str) -> str:
        return query[: self.start] + self.sql + query[self.end :]


def rewrite_file_scans(query: str, connection: duckdb.DuckDBPyConnection) -> str:
    """Return `query` with full type inference in each file scan whose default types would alter a value."""
    for find_replacements in (_rewrite_calls, _rewrite_paths):
        for replacement in sorted(find_replacements(query, connection), reverse=True):
            query = replacement.apply_to(query)
    return query


def _rewrite_calls(query: str, connection: duckdb.DuckDBPyConnection) -> Iterator[_Replacement]:
    """Yield replacements for calls such as read_csv('a.csv'), query_table('a.csv') and query('FROM a.csv')."""
    for call in find_calls(query):
        if not call.arguments:
            continue
        if call.name in FULL_INFERENCE_OPTIONS:
            if exact_scan := _make_exact_scan(call.name, call.arguments, connection):
                yield _Replacement(call.start, call.end, exact_scan)
        elif (inner_query := _expand_dynamic_query(call, connection)) and inner_query != (
            rewritten := rewrite_file_scans(inner_query, connection)
        ):
            yield _Replacement(call.start, call.end, render_sql(t"query({rewritten})"))


def _expand_dynamic_query(call: SqlCall, connection: duckdb.DuckDBPyConnection) -> str | None:
    """Return the SQL that a call of query() or query_table() runs, or None if the call can't name a file."""
    if call.name not in ("query", "query_table"):
        return None
    value, *by_name = (evaluate_constant(argument, connection) for argument in call.arguments)
    if call.name == "query":
        return value if isinstance(value, str) else None
    names = list(map(str, value if isinstance(value, list) else [value]))
    if not any(map(DATA_PATH.fullmatch, names)):
        return None
    scans = [render_sql(t"FROM {name}" if DATA_PATH.fullmatch(name) else t"FROM query_table({name})") for name in names]
    return (" UNION ALL BY NAME " if any(by_name) else " UNION ALL ").join(scans)


def _rewrite_paths(query: str, connection: duckdb.DuckDBPyConnection) -> Iterator[_Replacement]:
    """Yield replacements for paths that are used as tables: 'a.csv', "a.csv" and a.csv."""
    tokens = split_tokens(query)
    for first in range(1, len(tokens)):
        last = first
        while last + 2 < len(tokens) and tokens[last + 1].text == ".":
            last += 2
        path = "".join(token.value for token in tokens[first : last + 1])
        previous, start, end = tokens[first - 1], tokens[first].start, tokens[last].end
        if previous.text == "." or not (match := DATA_PATH.fullmatch(path)):
            continue
        table, prefix = query[start:end], ""
        if previous.text.lower() in ("table", "summarize"):  # these take a name or a query, but no function
            start, prefix = previous.start if previous.text.lower() == "table" else start, "FROM "
        # A join is valid syntax only where a table is.
        probe = _Replacement(start, end, render_sql(t"{prefix:sql}(a CROSS JOIN b)"))
        if not is_parsable(probe.apply_to(query), connection):
            continue
        function = FUNCTION_BY_EXTENSION[match[1].lower()]
        exact_scan = _make_exact_scan(function, [render_sql(t"{path}")], connection)
        # An attached table, shop.json, has priority over a file of that name.
        if exact_scan and _describe_scan(table, connection) == _describe_scan(
            render_sql(t"{function:sql}({path})"), connection
        ):
            if re.search(rf"""(?i){re.escape(path)}["']\s*(\([^()]*\)\s*)?AS\s*(\(|(NOT\s+)?MATERIALIZED\b)""", query):
                raise duckdb.InvalidInputException(f"{table} names both a file and a WITH clause. Rename the clause")
            alias = (
                path if any(symbol in path for symbol in "*?[") else os.path.basename(path).lstrip(".").split(".")[0]
            )
            aliased = _Replacement(start, end, render_sql(t" {prefix:sql}{exact_scan:sql} AS {alias:identifier} "))
            has_own_alias = not is_parsable(aliased.apply_to(query), connection)
            yield aliased._replace(sql=render_sql(t" {prefix:sql}{exact_scan:sql}")) if has_own_alias else aliased


def _make_exact_scan(function: str, arguments: list[str], connection: duckdb.DuckDBPyConnection) -> str | None:
    """Return the call with full type inference, or None if its types are the same without it."""
    given_options = {split_tokens(argument)[0].value.lower() for argument in arguments[1:]}
    if "schema" in given_options:
        return None
    added_options = [
        t"{name:sql} = {value}" for name, value in FULL_INFERENCE_OPTIONS[function].items() if name not in given_options
    ]
    default_scan = render_sql(t"{function:sql}({arguments:sql})")
    default_types = _describe_scan(default_scan, connection)
    if not default_types:  # the query reports the failure, if it uses the scan
        return None
    exact_scan = render_sql(t"{function:sql}({[*arguments, *added_options]:sql})")
    if function in CSV_FUNCTIONS and given_options.isdisjoint(QUOTING_OPTIONS):
        # Inference parses all rows once for each candidate quoting. Trying the standard one alone is 3 times as fast.
        standard_arguments = [*arguments, *added_options, """quote = '"'""", """escape = '"'"""]
        if _describe_scan(render_sql(t"{function:sql}({standard_arguments:sql})"), connection) == default_types:
            return None
    try:
        exact_types = _read_types(exact_scan, connection) if added_options else default_types
    except duckdb.InvalidInputException:
        # The default scan's error names the malformed line.
        connection.sql(render_sql(t"SELECT count(COLUMNS(*)) FROM {default_scan:sql}")).fetchall()
        raise
    has_drift = any(exact_types.get(name) != column_type for name, column_type in default_types.items())
    if function in PARQUET_FUNCTIONS:
        _validate_parquet_union(arguments[0], exact_types, list(default_types) if has_drift else [], connection)
    return exact_scan if has_drift else None


def _read_types(scan: str, connection: duckdb.DuckDBPyConnection) -> dict[str, str]:
    relation = connection.sql(render_sql(t"FROM {scan:sql}"))
    return dict(zip(relation.columns, map(str, relation.types), strict=True))


def _describe_scan(scan: str, connection: duckdb.DuckDBPyConnection) -> dict[str, str]:
    """Return the type of each column of a scan, or no columns if it can't be bound."""
    with suppress(duckdb.ProgrammingError, duckdb.IOException):
        return _read_types(scan, connection)
    return {}


def _validate_parquet_union(
    paths: str, union_types: dict[str, str], required_columns: list[str], connection: duckdb.DuckDBPyConnection
) -> None:
    """Raise if union_by_name would round a column to FLOAT, or fill one of `required_columns` with NULL."""
    float_columns = [name for name, column_type in union_types.items() if column_type == "FLOAT"]
    if not (float_columns or required_columns):
        return
    file_types: dict[str, dict[str, str]] = {}
    for path, name, column_type in connection.sql(
        render_sql(t"SELECT file_name, lower(name), duckdb_type FROM parquet_schema({paths:sql})")
    ).fetchall():
        file_types.setdefault(path, {}).setdefault(name, column_type)
    first_types = next(iter(file_types.values()), {})
    for path, types in file_types.items():
        for name in float_columns:
            if len(file_types) > 1 and (column_type := types.get(name.lower()) or "FLOAT") not in TYPES_EXACT_IN_FLOAT:
                raise duckdb.InvalidInputException(
                    f'Column "{name}" is {column_type} in {path} but FLOAT in another file, and would be rounded. '
                    "Select from each file, cast the column to DOUBLE, and combine them with UNION ALL BY NAME"
                )
        for name in required_columns:
            if name.lower() in first_types and name.lower() not in types:
                raise duckdb.InvalidInputException(
                    f'{path} lacks column "{name}", and the files differ in their types. '
                    "To read the column as NULL there, use read_parquet(…, union_by_name = true)"
                )
