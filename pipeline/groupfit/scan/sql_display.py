"""Formatting of a pass over the rows as one readable SQL statement, for --show-sql."""

import re
from collections import Counter
from textwrap import indent

import polars as pl

from groupfit.expressions.rewriter import WIDENED_SUFFIX
from groupfit.runtime.engine import Engine
from groupfit.runtime.sql import render_sql
from groupfit.scan.relation import Scan

# A string, a quoted identifier, a comment or the parameter $paths.
TOKEN_PATTERN = re.compile(r"""'(?:[^']|'')*'|"(?:[^"]|"")*"|[ \t]*--[^\n]*\n?|\$paths""")


def format_readable_sql(scan: Scan, sql: str) -> str:
    """Return `sql` with its input relations. Unless DuckDB scans the files itself, it needs a table `source`."""
    relations = {name: _render_values_query(rows, scan.engine) for name, rows in scan.lookup_tables.items()}
    replacements = _get_display_identifiers(scan)
    if reader := scan.direct_reader:
        source_sql, tables = scan.build_direct_scan(reader)
        if isinstance(constants := tables.get("constants"), pl.DataFrame):
            relations["constants"] = _render_values_query(constants, scan.engine)
        relations["source"] = source_sql
        replacements["$paths"] = render_sql(t"[{[file.path for file in reader.files]}]")
    relations |= scan.build_relations("source")

    def simplify_sql(text: str) -> str:
        """Apply `replacements` to `text`, and remove its comments and blank lines."""
        text = TOKEN_PATTERN.sub(
            lambda token: "" if token[0].lstrip().startswith("--") else replacements.get(token[0], token[0]), text
        )
        return "\n".join(line for line in text.splitlines() if line.strip())

    ctes = [t"{name:sql} AS (\n{indent(simplify_sql(query), '    '):sql}\n)" for name, query in relations.items()]
    return render_sql(t"{scan.time_zone_sql:sql}WITH {ctes}\n{simplify_sql(sql):sql}")


def _get_display_identifiers(scan: Scan) -> dict[str, str]:
    """Map each use's quoted unique name to its quoted column name, plus its role if the column has several uses."""
    uses = [*scan.schema, *scan.shifted_schema, *scan.parsed_model.lookup_schema]
    use_counts = Counter(use.column.lower() for use in uses)
    names: dict[str, str] = {}
    for index, use in enumerate(uses):
        name = use.column if use_counts[use.column.lower()] == 1 else f"{use.column} as {use.role} {index}"
        names |= {use.name: name, use.name + WIDENED_SUFFIX: f"{name} widened"}
    return {render_sql(t"{unique:identifier}"): render_sql(t"{name:identifier}") for unique, name in names.items()}


def _render_values_query(frame: pl.DataFrame, engine: Engine) -> str:
    """Return a VALUES query that reproduces `frame`."""
    types = engine.infer_column_types("FROM source", frame.schema)
    texts = engine.collect_query("SELECT COLUMNS(*)::VARCHAR FROM source", {"source": frame})
    casts = [t"col{index}::{str(types[name]):sql} AS {name:identifier}" for index, name in enumerate(types)]
    rows = [t"({row})" for row in texts.rows()] or t"()"
    return render_sql(t"SELECT {casts} FROM (VALUES {rows})")
