"""Rendering of SQL from t-strings and from the templates in sql/. This is the only module that quotes SQL.

An interpolated value is a quoted constant unless its format spec says otherwise:

    render_sql(t"SELECT {columns:identifier} FROM {relation:sql} WHERE city = {city} LIMIT {row_count}")
"""

import glob
from collections.abc import Iterable
from functools import cache
from importlib.resources import files
from numbers import Integral, Real
from pathlib import Path
from string import Formatter
from string.templatelib import Interpolation, Template


def render_sql(template: Template) -> str:
    """Return the SQL text of a t-string.

    Format specs: none for a constant, `identifier` for a quoted name, and `sql` for text that is already SQL.
    A nested t-string is rendered in turn, and the items of any other iterable are joined with commas.
    """
    return "".join(part if isinstance(part, str) else _render_value(part.value, part.format_spec) for part in template)


def render_sql_file(name: str, /, **values: object) -> str:
    """Return the statement in sql/<name>.sql, whose {placeholders} take the format specs of `render_sql`."""
    parts: list[str | Interpolation[object]] = []
    for text, placeholder, format_spec in _parse_sql_file(name):
        parts.append(text)
        if placeholder:
            parts.append(Interpolation(values[placeholder], placeholder, None, format_spec))
    return render_sql(Template(*parts))


def build_index_sql(names: Iterable[str], column_sql: str) -> str:
    """Return SQL for the zero-based index of the value of `column_sql` in `names`."""
    return render_sql(t"list_position([{names}], {column_sql:sql}) - 1")


def build_read_parquet_sql(path: Path) -> str:
    """Return SQL that reads one Parquet file, without treating `path` as a glob or a directory x=1 as a column."""
    return render_sql(t"read_parquet({glob.escape(str(path))}, hive_partitioning = false)")


def build_key_match_sql(key_pairs: Iterable[Iterable[Template]]) -> str:
    """Return a join condition that holds if both expressions of every pair are equal or both NULL."""
    return " AND ".join(render_sql(t"{left} IS NOT DISTINCT FROM {right}") for left, right in key_pairs) or "true"


@cache
def _parse_sql_file(name: str) -> list[tuple[str, str | None, str]]:
    """Return (text, placeholder, format spec) for each segment of sql/<name>.sql."""
    source = files("groupfit.sql").joinpath(*f"{name}.sql".split("/")).read_text(encoding="utf-8")
    return [(text, placeholder, format_spec or "") for text, placeholder, format_spec, _ in Formatter().parse(source)]


def _render_value(value: object, format_spec: str) -> str:
    """Return the SQL for one interpolated value."""
    match value, format_spec:
        case Template() as template, "" | "sql":
            return render_sql(template)
        case str() as text, "":
            return "'" + text.replace("'", "''") + "'"
        case str() as name, "identifier":
            return '"' + name.replace('"', '""') + '"'
        case str() as sql, "sql":
            return sql
        case None, "":
            return "NULL"
        case bool(), "":
            return "true" if value else "false"
        case Integral() as number, "":
            # After a minus sign, an unparenthesized negative number would start a comment.
            return f"({number})" if number < 0 else str(number)
        case Real() as number, "":
            # A bare 0.1 would be a DECIMAL, and be rounded twice.
            return f"'{float(number)!r}'::DOUBLE"
        case Iterable() as items, _ if not isinstance(value, str | bytes):
            return ", ".join(_render_value(item, format_spec) for item in items)
    raise TypeError(f"Cannot render a {type(value).__name__} as SQL with the format spec {format_spec!r}.")
