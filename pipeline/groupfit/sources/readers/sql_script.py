"""Parsing of a .sql file into ATTACH statements and one query, with DuckDB's own lexer and parser."""

import os
from itertools import dropwhile
from typing import NamedTuple

import duckdb

from groupfit.errors import DataError
from groupfit.runtime.read_only import validate_read_only
from groupfit.runtime.sql import render_sql
from groupfit.runtime.sql_tokens import QUOTED, split_tokens
from groupfit.sources.files import SourceFile

QUERY_KEYWORDS = ("select", "from", "with", "pivot", "unpivot")


class SqlScript(NamedTuple):
    """The statements of a .sql file."""

    attachments: list[str]  # read-only ATTACH statements with absolute paths
    query: str
    directory: str | None = None  # the base of the query's relative paths; None for the working directory

    def needs_own_directory(self) -> bool:
        """Return whether the query's paths resolve correctly only if `directory` is the working directory.

        DuckDB searches file_search_path only after the working directory, and parses it as comma-separated globs.
        """
        if self.directory is None:
            return False
        paths = [token.value for token in split_tokens(self.query) if QUOTED.fullmatch(token.text)]
        is_shadowed = any(path.strip("./") and not os.path.isabs(path) and os.path.exists(path) for path in paths)
        return is_shadowed or any(character in self.directory for character in ",*?[")


def read_script(file: SourceFile, connection: duckdb.DuckDBPyConnection) -> SqlScript:
    """Parse a .sql file. Raise DataError for any statement that could write."""
    with file.open() as stream:
        statements = connection.extract_statements(stream.read().decode("utf-8-sig"))
    directory = os.path.dirname(file.path)
    attachments = [_rewrite_attach(statement, directory, connection) for statement in statements[:-1]]
    if not (statements and all(attachments) and _is_query(statements[-1])):
        raise DataError(f"{file.display_path} must contain one query, preceded only by ATTACH 'file' AS name.")
    query = _strip_semicolon(statements[-1].query)
    validate_read_only(query, connection)
    return SqlScript(attachments, query, None if os.path.samefile(directory, os.curdir) else directory)


def _list_tokens(sql: str) -> list[str]:
    """Return the text of a statement's tokens, without comments and the final semicolon."""
    return [token.text for token in split_tokens(_strip_semicolon(sql))]


def _strip_semicolon(sql: str) -> str:
    """Return a statement up to its semicolon. DuckDB can't select from a statement with a comment after that."""
    return sql[: next((token.start for token in split_tokens(sql) if token.text == ";"), None)]


def _is_query(statement: duckdb.Statement) -> bool:
    if statement.type.name == "MULTI":  # a PIVOT, which first collects its column names in a separate statement
        return next(token for token in _list_tokens(statement.query) if token != "(").lower() in QUERY_KEYWORDS
    return statement.type.name == "SELECT"


def _rewrite_attach(statement: duckdb.Statement, directory: str, connection: duckdb.DuckDBPyConnection) -> str:
    """Return ATTACH 'file' AS name as a read-only ATTACH with an absolute path, or "" for any other statement."""
    if statement.type.name != "ATTACH":
        return ""
    # The path follows the keywords ATTACH [DATABASE] [IF NOT EXISTS].
    path_literal, *alias = list(dropwhile(str.isalpha, _list_tokens(statement.query))) or [""]
    if "".join(alias[-3:]).lower() == "(read_only)":
        alias = alias[:-3]
    if not QUOTED.fullmatch(path_literal) or (alias and (len(alias) != 2 or alias[0].lower() != "as")):
        return ""
    [(path,)] = connection.execute(render_sql(t"SELECT {path_literal:sql}")).fetchall()
    if "://" not in path:
        path = os.path.join(directory, os.path.expanduser(path))
    return render_sql(t"ATTACH {path} {' '.join(alias):sql} (READ_ONLY)")
