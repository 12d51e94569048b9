"""The polars and the SQL form of the key normalization rules agree."""

import sys

import duckdb
import polars as pl
import pytest

from groupfit.runtime.sql import render_sql
from groupfit.sources.keys import canonicalize_keys, normalize_join_key, normalize_text

# str.isspace also accepts the separators U+001C to U+001F, which are not white space in Unicode.
WHITESPACE = [chr(code) for code in range(sys.maxunicode + 1) if chr(code).isspace() and not 0x1C <= code <= 0x1F]
NORMALIZED_KEYS = {
    **{f"{padding}a b{padding}": "a b" for padding in [*WHITESPACE, "\0"]},
    "e\u0301": "\u00e9",
    " 7.0": "7",
    "-7.00": "-7",
    "1e+05": "100000",
    "1.2e+07 ": "12000000",
    **{code: code for code in ("007", "007.0", "1.10", "1e5", "1e+15", "+7", "A", "\u200ba")},
}


def normalize_in_polars(keys):
    return canonicalize_keys(normalize_text(pl.Series(keys)), parses_fractions=False).to_list()


def normalize_in_sql(keys):
    query = render_sql(t"SELECT {normalize_join_key(t'key')} FROM unnest($keys) AS keys(key)")
    with duckdb.connect() as database:
        return [key for (key,) in database.execute(query, {"keys": keys}).fetchall()]


@pytest.mark.parametrize("normalize_keys", [normalize_in_polars, normalize_in_sql])
def test_padding_unicode_form_and_integers_are_normalized_and_codes_are_kept(normalize_keys):
    assert normalize_keys(list(NORMALIZED_KEYS)) == list(NORMALIZED_KEYS.values())
