"""Predictions from a --by-file fit, for rows that name their group in a column `file`."""

from pathlib import Path

import polars as pl
import pytest

import groupfit


def test_file_column_of_new_rows_names_the_group():
    Path("data").mkdir()
    for name, slope in (("a", 2), ("b", 10)):
        pl.DataFrame({"file": "photo.png", "g": 1, "x": [1, 2], "y": [slope, 2 * slope]}).write_csv(f"data/{name}.csv")
    result = groupfit.fit("data", x="x", y="y", by="g", by_file=True, out="out")
    rows = pl.DataFrame({"file": ["b.csv", "a.csv", "c.csv"], "g": 1, "x": 3})
    rows.write_csv("a.csv")
    rows.write_parquet("new.parquet")
    for source in ("a.csv", "new.parquet", rows):
        assert groupfit.predict(result, source)["predicted"].to_list() == pytest.approx([30, 6, None])
    # The fit's own files keep their names, whatever their columns are.
    assert groupfit.predict(result, "data")["predicted"].to_list() == pytest.approx([2, 4, 10, 20])
