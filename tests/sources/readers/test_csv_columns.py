"""The column split with which the first and last rows of a CSV file are compared with the others."""

import csv
import io
from itertools import zip_longest

import pytest

from groupfit.sources.readers.csv.text import CsvLayout, split_columns
from groupfit.sources.requirements import ColumnMatch


@pytest.mark.parametrize(
    "text",
    [
        "a,1,2\nb,3,4\n",
        "a,1,2\r\nb,3,4\r\n",
        "a,1,2\rb,3,4\r",
        "\na,1,2\nb,,\n\n",
        "a,1,2\n\nb,3,4",
        "a,1\nb,3,4,5\n",
        "a\n1\nb,3,4\n",
        "a,1,2,b,3,4,5\n",
        '"a,\nb",1,2\nc,3,4\n',
        "a\x0cb\u2028,1,2\n",
        "",
    ],
)
def test_split_columns_matches_the_csv_module(text):
    layout = CsvLayout(ColumnMatch((), ()), ",", ("g", "x", "y"), 1, None, None, False, (2,))
    expected = zip_longest(*filter(None, csv.reader(io.StringIO(text, newline=""))), fillvalue="")
    non_empty_rows = filter(any, zip(*split_columns(text.encode(), layout), strict=True))
    assert list(non_empty_rows) == list(zip(*expected, strict=True))
