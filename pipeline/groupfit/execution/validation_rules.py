"""Validation rules (--require): queries over a run's tables and earlier runs, which must be true for it to publish."""

import json
from collections.abc import Generator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import duckdb

from groupfit.config.options import ResourceOptions
from groupfit.errors import UsageError
from groupfit.expressions.syntax_tree import Node, get_children, is_comparison
from groupfit.results.views import RunSnapshot, create_views
from groupfit.runtime.engine import format_duckdb_error, start_engine
from groupfit.runtime.read_only import validate_read_only
from groupfit.runtime.sql import render_sql

MAX_VALUE_LENGTH = 200


def validate_rules(rules: Sequence[str], run: RunSnapshot, resources: ResourceOptions) -> None:
    """Raise a UsageError unless every rule binds to the tables of `run`. No rule is evaluated."""
    with _bind_rules(rules, run, resources):
        pass


def find_rule_failures(rules: Sequence[str], run: RunSnapshot, resources: ResourceOptions) -> list[str]:
    """Evaluate the rules, and return a sentence for each whose result is not one row that starts with true."""
    if not rules:
        return []
    failures = []
    with _bind_rules(rules, run, resources) as (database, relations):
        for rule, relation in relations.items():
            with _wrap_rule_errors(rule):
                rows = _fetch_as_text(relation)
            if (outcomes := [row[0] for row in rows]) == ["true"]:
                continue
            if len(rows) == 1:
                observed = _format_observed_values(relation, rows[0]) or _observe_operands(rule, database)
                actual = (outcomes[0] or "NULL") + (f", with {observed}" if observed else "")
            else:
                actual = "more than one row" if rows else "no row"
            failures.append(f'The rule "{" ".join(rule.split())}" gave {actual}.')
    return failures


def _fetch_as_text(relation: duckdb.DuckDBPyRelation) -> list[tuple[str | None, ...]]:
    """Return up to two rows of `relation`, with every value cast to text."""
    columns = [t"#{number}::VARCHAR" for number in range(1, len(relation.columns) + 1)]
    return relation.limit(2).project(render_sql(t"{columns}")).fetchall()


def _format_observed_values(relation: duckdb.DuckDBPyRelation, row: tuple[str | None, ...]) -> str:
    """Return the columns of `row` after the first, as in `n = 3, store = "a"`."""

    def format_value(value: str | None, sql_type: Any) -> str:
        text = "NULL" if value is None else value[:MAX_VALUE_LENGTH] + "…" * (len(value) > MAX_VALUE_LENGTH)
        is_quoted = value is not None and (sql_type.id == "varchar" or not text.isprintable())
        return json.dumps(text, ensure_ascii=False) if is_quoted else text

    values = map(format_value, row[1:], relation.types[1:], strict=True)
    return ", ".join(f"{name} = {value}" for name, value in zip(relation.columns[1:], values, strict=True))


def _observe_operands(rule: str, database: duckdb.DuckDBPyConnection) -> str:
    """Return the values that a one-column `rule` compares, or "" if selecting them doesn't give one row."""
    with suppress(duckdb.Error, RecursionError):
        [(serialized,)] = database.sql(render_sql(t"SELECT json_serialize_sql({rule})")).fetchall()
        document = json.loads(serialized)
        if document["error"] or not (select_list := document["statements"][0]["node"].get("select_list")):
            return ""
        select_list += _find_compared_operands(select_list[0])
        [(query,)] = database.sql(render_sql(t"SELECT json_deserialize_sql({json.dumps(document)})")).fetchall()
        if len(rows := _fetch_as_text(relation := database.sql(query))) == 1:
            return _format_observed_values(relation, rows[0])
    return ""


def _find_compared_operands(node: Node) -> list[Node]:
    """Return the non-constant operands of the comparisons in `node`, also below AND, OR, NOT and coalesce."""
    if is_comparison(node):
        return [child for child in get_children(node) if "literal" not in child]
    if node["class"] == "CONJUNCTION" or node["type"] in ("OPERATOR_NOT", "OPERATOR_COALESCE"):
        return [operand for child in get_children(node) for operand in _find_compared_operands(child)]
    return []


@contextmanager
def _bind_rules(
    rules: Sequence[str], run: RunSnapshot, resources: ResourceOptions
) -> Generator[tuple[duckdb.DuckDBPyConnection, dict[str, duckdb.DuckDBPyRelation]]]:
    """Yield a private database that has the views of `run`, and the unevaluated relation of each rule in it."""
    with start_engine(resources, private=True) as engine:
        create_views(engine.database, {"main": run}, " ".join(rules))
        relations = {}
        for rule in rules:
            with _wrap_rule_errors(rule):
                statement_types = [statement.type for statement in engine.database.extract_statements(rule)]
                relation = None
                if statement_types == [duckdb.StatementType.SELECT]:
                    validate_read_only(rule, engine.database)
                    relation = engine.database.sql(rule)
            if relation is None or str(relation.types[0]) != "BOOLEAN":
                raise UsageError(f'--require must be one query whose first column is true or false; got "{rule}".')
            relations[rule] = relation
        yield engine.database, relations


@contextmanager
def _wrap_rule_errors(rule: str) -> Generator[None]:
    """Convert DuckDB's errors to a UsageError that names `rule`."""
    try:
        yield
    except (duckdb.ProgrammingError, duckdb.DataError) as error:
        raise UsageError(f'--require "{rule}" can\'t be run. {format_duckdb_error(error)}') from None
