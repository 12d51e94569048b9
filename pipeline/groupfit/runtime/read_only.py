"""The check that a user's query writes nothing. Its statement type is not enough: a WITH clause can hold a COPY."""

import re

import duckdb

from groupfit.runtime.sql import render_sql
from groupfit.runtime.sql_tokens import evaluate_constant, find_calls, is_parsable, split_tokens

WRITING_KEYWORDS = ("copy", "insert", "update", "delete", "merge", "truncate")
# Table functions that write files, change the database, or run SQL that can't be checked.
WRITING_FUNCTIONS = re.compile(
    r"enable_(logging|profiling)|(force_)?checkpoint|json_execute_serialized_sql"
    r"|(add|remove)_grammar_extension|(create|destroy|register|deregister)_external_resource(_type)?"
)


def validate_read_only(query: str, connection: duckdb.DuckDBPyConnection) -> None:
    """Raise duckdb.InvalidInputException if `query`, which must be parsable, has a clause or call that writes."""
    for token in split_tokens(query):
        # These keywords are also valid column names. Only a name can be quoted.
        if token.text.lower() in WRITING_KEYWORDS and not is_parsable(
            render_sql(t"{query[: token.start]:sql}{token.text:identifier}{query[token.end :]:sql}"), connection
        ):
            raise duckdb.InvalidInputException(f"The query must be read-only, but contains {token.text.upper()}")
    for call in find_calls(query):
        if WRITING_FUNCTIONS.fullmatch(call.name):
            raise duckdb.InvalidInputException(f"The query must be read-only, but calls {call.name}()")
        if call.name == "query" and call.arguments:
            inner_query = evaluate_constant(call.arguments[0], connection)
            if isinstance(inner_query, str):
                validate_read_only(inner_query, connection)
