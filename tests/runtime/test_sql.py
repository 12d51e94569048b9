import duckdb
import numpy as np
import pytest

from groupfit.runtime.sql import render_sql


@pytest.mark.parametrize("value", ["it's", "'; DROP TABLE t; --", "{x}", "", 0.1, -3, 2**62, True, None])
def test_value_round_trips_as_a_constant(value):
    [(selected,)] = duckdb.sql(render_sql(t"SELECT {value}")).fetchall()
    assert selected == value
    assert type(selected) is type(value)


def test_identifiers_are_quoted_and_joined():
    names = ['a"b', "select"]
    assert duckdb.sql(render_sql(t"FROM (VALUES (1, 2)) AS t({names:identifier})")).columns == names


def test_negative_number_after_minus_does_not_start_a_comment():
    assert duckdb.sql(render_sql(t"SELECT 1 -{np.int64(-2)}")).fetchall() == [(3,)]


def test_nested_templates_and_sql_text_are_not_quoted():
    condition, relation = t"'a' = {'a'}", "range(2)"
    assert duckdb.sql(render_sql(t"FROM {relation:sql} WHERE {condition}")).fetchall() == [(0,), (1,)]


def test_unsupported_value_is_rejected():
    with pytest.raises(TypeError, match="Cannot render a bytes"):
        render_sql(t"SELECT {b'x'}")
