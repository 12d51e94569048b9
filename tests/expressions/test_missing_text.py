"""Empty strings and R's NA in columns of text."""

from pathlib import Path

import polars as pl
import pyarrow.parquet as pq
import pytest

import groupfit


@pytest.mark.parametrize("model", [{"x": "C(k)"}, {"x": "x", "absorb": "k"}, {"x": "x", "cluster_by": "k"}], ids=str)
@pytest.mark.parametrize("levels", [["no", "yes", "NA"], ["F", "M", "NA"], ["DE", "FR", "#N/A"]])
def test_na_among_words_is_rejected_as_a_level(model, levels):
    pl.DataFrame({"k": levels * 3, "x": [1, 4, 2, 8, 5, 7, 3, 9, 6], "y": range(9)}).write_csv("a.csv")
    with pytest.raises(groupfit.DataError, match=f'specify na="{levels[-1]}"'):
        groupfit.fit("a.csv", y="y", **model)
    assert groupfit.fit("a.csv", y="y", na=levels[-1], **model).fits["n"].item() == 6
    as_text = {option: term.replace("k", "k::varchar") for option, term in model.items()}
    assert groupfit.fit("a.csv", y="y", **as_text).fits["n"].item() == 9


@pytest.mark.parametrize("levels", [["BW", "ZA", "NA"], ["APAC", "EMEA", "NA"]])
def test_na_among_country_or_region_codes_is_a_level(levels):
    pl.DataFrame({"k": levels * 2, "y": range(6)}).write_csv("a.csv")
    assert "k=NA" in groupfit.fit("a.csv", formula="y ~ C(k)").terms["term"]


def test_na_level_in_dropped_rows_is_accepted():
    pl.DataFrame({"k": ["no", "yes", "NA"], "y": ["1", "3", "NA"]}).write_csv("a.csv")
    assert groupfit.fit("a.csv", formula="y ~ C(k)").terms["estimate"].to_list() == pytest.approx([1, 2])


ROWS = pl.DataFrame({"k": ["no", "yes", "", None] * 3, "x": [1, 4, 2, 8, 5, 7, 3, 9, 6, 0, 2, 2], "y": range(12)})


def write_source(source_format):
    """Return ROWS as a source in `source_format`."""
    if source_format == "memory":
        return ROWS
    if source_format == "sql":
        ROWS.write_parquet("rows.parquet")
        Path("rows.sql").write_text("FROM 'rows.parquet'")
    elif source_format == "categorical.parquet":
        ROWS.cast({"k": pl.Categorical}).write_parquet(f"rows.{source_format}")
    elif source_format == "parquet":  # the first row group has no empty string
        pq.write_table(ROWS.to_arrow(), "rows.parquet", row_group_size=2)
    elif source_format == "no_statistics.parquet":
        ROWS.write_parquet(f"rows.{source_format}", statistics=False)
    else:
        {"csv": ROWS.write_csv, "arrow": ROWS.write_ipc, "jsonl": ROWS.write_ndjson}[source_format](
            f"rows.{source_format}"
        )
    return f"rows.{source_format}"


@pytest.mark.parametrize(
    "source_format",
    ["csv", "parquet", "categorical.parquet", "no_statistics.parquet", "arrow", "jsonl", "sql", "memory"],
)
def test_empty_string_is_missing(source_format):
    source = write_source(source_format)
    by_level = groupfit.fit(source, formula="y ~ C(k)")
    assert dict(by_level.terms["term", "estimate"].rows()) == pytest.approx({"intercept": 4, "k=yes": 1})
    assert by_level.fits["n_dropped"].item() == 6
    by_key = groupfit.fit(source, y="y", by="k")
    assert by_key.fits["k", "n"].rows() == [("no", 3), ("yes", 3), (None, 6)]
    assert groupfit.predict(by_key, source)["predicted"].to_list() == pytest.approx([4, 5, 6.5, 6.5] * 3)
    assert groupfit.fit(source, y="y", where="k IS NULL OR k <> 'no'").fits["n"].item() == 9
    assert groupfit.fit(source, y="y", where="k <> 'no'").fits["n"].item() == 3


def test_empty_string_in_a_lookup_is_missing():
    ROWS.select("k", "y").write_parquet("lookup.parquet")
    assert groupfit.fit(ROWS.drop("k"), y="x", by="k", join="lookup.parquet", on="y").fits["n"].to_list() == [3, 3, 6]


def test_comparison_with_the_empty_string_finds_missing_text():
    for source in (write_source("csv"), write_source("parquet")):
        for condition, row_count in {"k = ''": 6, "k <> ''": 6, "k IN ('', 'no')": 9, "k NOT IN ('no', '')": 3}.items():
            assert groupfit.fit(source, y="y", where=condition).fits["n"].item() == row_count


@pytest.mark.parametrize("file_count", [1, 2])
def test_unquoted_na_among_quoted_text_is_missing(file_count):
    Path("data").mkdir()
    for index in range(file_count):
        Path(f"data/{index}.csv").write_text(f'"k","y","i"\nNA,50,{index}\n"BW",1,0\n"NA",3,0\n"ZA",7,0\n')
    terms = groupfit.fit("data", formula="y ~ C(k)").terms
    assert dict(terms["term", "estimate"].rows()) == pytest.approx({"intercept": 1, "k=NA": 2, "k=ZA": 6})
    assert groupfit.fit("data", y="y", by="k").fits["k"].to_list() == ["BW", "NA", "ZA", None]


def test_unquoted_na_is_a_key_where_quotes_are_optional():
    Path("a.csv").write_text('"k","note","y"\nBW,"a",1\nNA,"b",3\n"Z A",c,7\n')
    assert groupfit.fit("a.csv", y="y", by="k").fits["k"].to_list() == ["BW", "NA", "Z A"]


@pytest.mark.usefixtures("empty_text_as_value")
@pytest.mark.parametrize(("model", "expected_for_null"), [({"by": "k"}, 7), ({"x": "C(k)"}, None)], ids=str)
def test_result_with_an_empty_string_still_predicts_it(model, expected_for_null):
    groupfit.fit(ROWS, y="y", out="out", **model)
    for result in ("out", groupfit.rollup("out", by=model.get("by", []))):
        assert groupfit.predict(result, ROWS)["predicted"].to_list() == pytest.approx([4, 5, 6, expected_for_null] * 3)
