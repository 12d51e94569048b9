"""DuckDB's syntax trees as JSON: conversion from and to SQL text, and accessors for their nodes."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from enum import IntEnum
from functools import cached_property
from string.templatelib import Template
from typing import Any

import duckdb

from groupfit.errors import UsageError
from groupfit.runtime.engine import Engine
from groupfit.runtime.sql import render_sql, render_sql_file

type Node = dict[str, Any]

MAX_DEPTH = 200
DEPTH_MESSAGE = f"is nested deeper than the limit of {MAX_DEPTH} levels"
ARITHMETIC_OPERATORS = ("+", "-", "*", "/", "//", "%", "**", "^")
PREDICATE_TYPES = re.compile("COMPARE_|CONJUNCTION_|OPERATOR_(NOT|IS_)")
NUMERIC_TYPE_NAMES = re.compile(r"DOUBLE|FLOAT\d?|REAL|DECIMAL|NUMERIC|U?(TINY|SMALL|BIG|HUGE)?INT(EGER|\d+)?")


class ProbeStatus(IntEnum):
    """How far DuckDB got with a function call on a sample argument."""

    REJECTED = 0
    BOUND = 1  # the argument's type is accepted, but its value is not
    EXECUTED = 2


class TreeBuilder:
    """Converts between SQL expressions and syntax trees with DuckDB's own parser."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def parse_sql(self, sql: str) -> Node:
        """Return the syntax tree of one expression. Raise a UsageError if `sql` is anything else."""
        node: Node = self._parse_select(sql)["statements"][0]["node"]["select_list"][0]
        return node

    def format_node(self, node: Node) -> str:
        """Return the SQL text of `node`, in parentheses."""
        document = self._select_document
        document["statements"][0]["node"]["select_list"] = [node]
        sql = self._fetch_text(t"SELECT json_deserialize_sql({json.dumps(document)})")
        return render_sql(t"({sql.removeprefix('SELECT '):sql})")

    def fill_template(self, template: str, nodes: Sequence[Node]) -> Node:
        """Return the tree of the SQL `template`, with each placeholder _i replaced by a copy of `nodes[i]`."""
        tree = self.parse_sql(template)
        for placeholder in find_column_refs(tree):
            replace_node(placeholder, deepcopy(nodes[int(get_column_name(placeholder)[1:])]))
        return tree

    def probe_call(self, call: Node, argument_index: int, argument_sql: str) -> tuple[ProbeStatus, str]:
        """Run `call` with one argument replaced by `argument_sql`, and return the status and the result type.

        The other arguments are replaced by NULL, unless they are constants.
        """
        call = deepcopy(call)
        for index, child in enumerate(get_children(call)):
            if index == argument_index or "literal" not in child:
                replace_node(child, self.parse_sql("argument" if index == argument_index else "NULL"))
        query = render_sql(t"SELECT {self.format_node(call):sql} FROM (SELECT {argument_sql:sql} AS argument)")
        status, result_type = ProbeStatus.REJECTED, ""
        with suppress(duckdb.Error):
            relation = self._engine.database.sql(query)
            status, result_type = ProbeStatus.BOUND, str(relation.types[0])
            relation.project("#1::VARCHAR").fetchall()
            status = ProbeStatus.EXECUTED
        return status, result_type

    @cached_property
    def forbidden_functions(self) -> dict[str, str]:
        """The reason that each aggregate or non-deterministic function is forbidden, by function name."""
        return dict(self._engine.database.sql(render_sql_file("forbidden_functions")).fetchall())

    @cached_property
    def _select_document(self) -> Node:
        return self._parse_select("1")

    def _parse_select(self, sql: str) -> Node:
        """Return the JSON document of `SELECT <sql>`, which must select one expression and have no other clause."""
        serialized = self._fetch_text(t"SELECT json_serialize_sql({'SELECT ' + sql})")
        try:
            document: Node = json.loads(serialized)
        except RecursionError:
            raise UsageError(DEPTH_MESSAGE) from None
        if document["error"]:
            raise UsageError(f"is not one SQL expression: {document['error_message'].splitlines()[0][:200]}")
        select, *other_statements = (item["node"] for item in document["statements"])
        clauses = ("where_clause", "group_expressions", "having", "qualify", "sample", "modifiers")
        select_list = select.get("select_list", [])
        if (
            other_statements
            or len(select_list) != 1
            or select_list[0]["alias"]
            or select["from_table"]["type"] != "EMPTY"
            or any(map(select.get, clauses))
        ):
            raise UsageError("is not one SQL expression")
        return document

    def _fetch_text(self, query: Template) -> str:
        [(text,)] = self._engine.database.sql(render_sql(query)).fetchall()
        return str(text)


def get_children(node: Any) -> list[Node]:
    """Return the expressions directly below `node`."""
    children = []
    for value in node.values() if isinstance(node, dict) else node:
        if isinstance(value, dict) and "class" in value:
            children.append(value)
        elif isinstance(value, dict | list):
            children += get_children(value)
    return children


def replace_node(node: Node, replacement: Node) -> None:
    """Overwrite `node` in place, so that its parent refers to `replacement`."""
    contents = dict(replacement)  # `replacement` may be `node` itself
    node.clear()
    node.update(contents)


def find_column_refs(node: Node) -> list[Node]:
    """Return the column references in the subtree of `node`."""
    if node["class"] == "COLUMN_REF":
        return [node]
    return [column for child in get_children(node) for column in find_column_refs(child)]


def get_column_name(column_ref: Node) -> str:
    """Return the name in a column reference, in lower case."""
    return str(column_ref["column_names"][0]).lower()


def get_function_name(node: Node) -> str:
    """Return the lower-case name of a function or an operator, or "" for any other node."""
    return str(node.get("function_name", "")).lower()


def get_cast_type(node: Node) -> str:
    """Return the upper-case target type of a cast, or "" for any other node."""
    return str(node["type_expr"]["type_name"]).upper() if node["class"] == "CAST" else ""


def get_text_literal(node: Node) -> str | None:
    """Return the value of a string literal, or None for any other node."""
    constant = node.get("literal", {})
    return str(constant["text"]) if constant.get("kind") == "STRING" else None


def is_numeric_cast(node: Node) -> bool:
    return NUMERIC_TYPE_NAMES.fullmatch(get_cast_type(node)) is not None


def is_comparison(node: Node) -> bool:
    return str(node["type"]).startswith("COMPARE_")


def is_order_comparison(node: Node) -> bool:
    """Return whether `node` is <, <=, >, >= or BETWEEN."""
    return re.match("COMPARE_.*(THAN|BETWEEN)", node["type"]) is not None
