"""Tokens and function calls of users' SQL. DuckDB has a lexer for every query, but no parse tree for a PIVOT."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import duckdb

from groupfit.runtime.sql import render_sql

QUOTED = re.compile(r"""(?s)(?:[eE]?'|"|\$\w*\$)(.*?)(?:['"]|\$\w*\$)""")


class SqlToken(NamedTuple):
    """A keyword, identifier, constant or operator."""

    text: str
    start: int  # the index of its first character in the SQL

    @property
    def end(self) -> int:
        return self.start + len(self.text)

    @property
    def value(self) -> str:
        """The text without its quotes."""
        quoted, quote = QUOTED.fullmatch(self.text), self.text[-1:]
        if not quoted:
            return self.text
        return quoted[1] if quote == "$" else quoted[1].replace(quote * 2, quote)


class SqlCall(NamedTuple):
    """A function call, with its character range in the SQL."""

    name: str  # in lower case, without a schema
    arguments: list[str]  # the SQL of each, without comments around it
    start: int
    end: int


def split_tokens(sql: str) -> list[SqlToken]:
    """Return the keywords, identifiers, constants and operators of `sql`, without comments."""
    encoded = sql.encode()  # the lexer counts bytes
    offsets = [*duckdb.tokenize(sql), (len(encoded), duckdb.token_type.comment)]
    tokens, start = [], len(encoded[: offsets[0][0]].decode())
    for (offset, token_type), (next_offset, _) in pairwise(offsets):
        text = encoded[offset:next_offset].decode()
        if token_type != duckdb.token_type.comment:
            tokens.append(SqlToken(text.rstrip(), start))
        start += len(text)
    return tokens


def find_calls(sql: str) -> Iterator[SqlCall]:
    """Yield each token that parentheses follow, as a call, inner calls before the call that contains them."""
    tokens = split_tokens(sql)
    open_brackets: list[list[int]] = []  # for each, its token index and those of its commas
    for index, token in enumerate(tokens):
        if token.text in ("(", "[", "{"):
            open_brackets.append([index])
        elif token.text == "," and open_brackets:
            open_brackets[-1].append(index)
        elif token.text in (")", "]", "}") and open_brackets:
            bounds = [*open_brackets.pop(), index]
            if token.text == ")" and bounds[0] > 0:
                name = tokens[bounds[0] - 1]
                arguments = [sql[tokens[left + 1].start : tokens[right - 1].end] for left, right in pairwise(bounds)]
                yield SqlCall(name.value.lower(), list(filter(None, arguments)), name.start, token.end)


def is_parsable(sql: str, connection: duckdb.DuckDBPyConnection) -> bool:
    """Return whether DuckDB can parse `sql`."""
    try:
        connection.extract_statements(sql)
    except duckdb.ParserException:
        return False
    return True


def evaluate_constant(expression: str, connection: duckdb.DuckDBPyConnection) -> object:
    """Return the value of a SQL expression, or None if it is invalid or refers to a column."""
    try:
        [(value,)] = connection.sql(render_sql(t"SELECT ({expression:sql})")).fetchall()
    except duckdb.BinderException, duckdb.ParserException:
        return None
    return value
