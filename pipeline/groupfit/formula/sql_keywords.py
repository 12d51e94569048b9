"""The words that name a column in R, but are syntax in a SQL expression."""

lazy from groupfit.runtime.sql import render_sql

# DuckDB's keywords of the categories reserved and type_function, except its constants.
_KEYWORD_TEXT = """
    all analyse analyze and anti any array as asc asof asymmetric at authorization binary both by case cast check
    collate collation column columns concurrently constraint create cross default deferrable desc describe distinct
    do else end except fetch for foreign freeze from full generated glob group having ilike in initially inner
    intersect into is isnull join lambda lateral leading left like limit map natural not notnull offset on only or
    order outer overlaps pivot pivot_longer pivot_wider placing positional primary qualify references returning
    right select semi show similar some struct summarize symmetric table tablesample then to trailing try_cast tuple
    union unique unpack unpivot using variadic verbose when where window with
"""
SQL_KEYWORDS = frozenset(_KEYWORD_TEXT.split())


def quote_keyword(term: str) -> str:
    """Return `term` in double quotes if it is a keyword, and otherwise unchanged."""
    return render_sql(t"{term:identifier}") if term.lower() in SQL_KEYWORDS else term
