"""--rename, in every format and through every command."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest

import groupfit
from oracle import assert_same_fits, make_regression_data, write_data_file

MODEL = {"x": "x", "y": "y", "by": "g"}
FIRST, SECOND = make_regression_data(0), make_regression_data(1)
WRITERS = {
    "csv": pl.DataFrame.write_csv,
    "parquet": pl.DataFrame.write_parquet,
    "jsonl": pl.DataFrame.write_ndjson,
    "arrow": pl.DataFrame.write_ipc,
    "xlsx": pl.DataFrame.write_excel,
}


def assert_slopes(result, rows):
    expected = [np.polyfit(group["x"], group["y"], 1)[0] for group in rows.sort("g").partition_by("g")]
    assert result.fits.sort("g")["slope"].to_list() == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("extension", WRITERS)
def test_rename_applies_to_the_files_that_lack_the_new_name(extension):
    Path("d").mkdir()
    WRITERS[extension](FIRST.with_columns(Amount=-1), f"d/1.{extension}")
    WRITERS[extension](SECOND.rename({"y": "Amount", "g": "Store No"}), f"d/2.{extension}")
    assert_slopes(groupfit.fit("d", rename=["amount=y", "Store No = g"], **MODEL), pl.concat([FIRST, SECOND]))


def test_rename_applies_to_frames_and_queries():
    renamed = FIRST.rename({"y": "a=b"})
    renamed.write_parquet("a.parquet")
    Path("a.sql").write_text("FROM 'a.parquet'")
    for source in (renamed, renamed.lazy(), renamed.to_arrow(), "a.sql"):
        assert_slopes(groupfit.fit(source, rename='"a=b"=y', **MODEL), FIRST)


@pytest.mark.parametrize("first_line", [None, 4])
def test_header_with_only_old_names_is_found_below_a_title(first_line):
    table = FIRST.select(A="g", B="x", C="y").write_csv(separator=";")
    Path("a.csv").write_text(f"{'g;x;y' if first_line else 'Report'}\n\n{table}")
    assert_slopes(groupfit.fit("a.csv", rename=["A=g", "B=x", "C=y"], first_line=first_line, **MODEL), FIRST)


@pytest.mark.parametrize("extension", ["csv", "parquet"])
def test_rename_applies_to_partitions(extension):
    for (key,), rows in FIRST.partition_by("g", as_dict=True, include_key=False).items():
        write_data_file(rows, f"d/{'g' if key % 2 else 'store'}={key}/a.{extension}")
    assert_slopes(groupfit.fit("d", rename="store=g", **MODEL), FIRST)


@pytest.mark.parametrize("renames", [["a=b", "b=y"], ["b=y", "a=b"], ["a=y", "b=y"]], ids=str)
def test_column_with_two_old_names(renames):
    write_data_file(FIRST.rename({"y": "a"}), "d/1.csv")
    write_data_file(SECOND.rename({"y": "b"}), "d/2.csv")
    assert_slopes(groupfit.fit("d", rename=renames, **MODEL), pl.concat([FIRST, SECOND]))


@pytest.mark.parametrize(
    ("renames", "pattern"),
    [
        (["z"], "must be OLD=NEW"),
        (["z= "], "must be OLD=NEW"),
        (["z=a=b"], "double quotes"),
        (["z=a", "z=b"], "two new names"),
        (["z=y", "w=y"], 'occurs twice or more \\("z", "w"\\)'),
        (["z=a", "a=b", "b=a"], 'no column "y"'),
        ([], 'no column "y".*give `rename`'),
    ],
)
def test_invalid_rename_is_an_error(renames, pattern):
    with pytest.raises(groupfit.GroupfitError, match=pattern):
        groupfit.fit(FIRST.drop("y"), rename=renames, **MODEL)


def test_refresh_follows_added_and_changed_renames():
    write_data_file(FIRST, "d/1.csv")
    groupfit.fit("d", out="out", **MODEL)
    write_data_file(SECOND.rename({"y": "Amount"}), "d/2.csv")
    with pytest.raises(groupfit.DataError, match='2.csv has no column "y"'):
        groupfit.fit("d", out="out", **MODEL)
    assert_slopes(groupfit.fit("d", out="out", rename="z=y", **MODEL), pl.concat([FIRST, SECOND.with_columns(y="z")]))
    assert_slopes(groupfit.fit("d", out="out", rename="Amount=y", **MODEL), pl.concat([FIRST, SECOND]))
    third = make_regression_data(2)
    write_data_file(third.rename({"y": "Amount"}), "d/3.csv")
    result = groupfit.fit("d", out="out", rename="Amount=y", **MODEL)
    assert_slopes(result, pl.concat([FIRST, SECOND, third]))
    assert result.summary["files_read"] == 1


def test_rename_applies_to_a_lookup_unless_the_old_name_is_required():
    stores = pl.DataFrame({"id": range(5), "Area": [3.0, 1, 4, 1, 5], "value": [2.0, 7, 1, 8, 2]})
    stores.write_csv("stores.csv")
    model = {"x": ["size", "value"], "y": "y"}
    source = FIRST.rename({"g": "id", "y": "value"})
    result = groupfit.fit(source, join="stores.csv", on="g = id", rename=["id=g", "Area=size", "value=y"], **model)
    joined = FIRST.join(stores.rename({"id": "g", "Area": "size"}), "g")
    assert_same_fits(result.terms, groupfit.fit(joined, **model).terms)


def test_job_predict_and_report_use_the_renames():
    write_data_file(FIRST.rename({"x": "Price"}), "a.csv")
    Path("job.toml").write_text('out = "o"\n[fits.a]\nsource = "a.csv"\nx = "x"\ny = "y"\nrename = ["Price=x"]')
    groupfit.run("job.toml")
    expected = np.polyval(np.polyfit(FIRST["x"], FIRST["y"], 1), FIRST["x"])
    write_data_file(FIRST.rename({"x": "Cost"}), "b.csv")
    predictions = groupfit.predict("o/a", ["a.csv", "b.csv"], rename="Cost=x")
    assert predictions["predicted"].to_list() == pytest.approx([*expected, *expected])
    assert predictions["x"].to_list() == FIRST["x"].to_list() * 2
    overridden = groupfit.predict("o/a", FIRST.select(Price="z", Cost="x"), rename=["Cost=x", "Price=z"])
    assert overridden["predicted"].to_list() == pytest.approx(expected)
    groupfit.report("o/a", out="a.html")
    assert "No points are drawn" not in Path("a.html").read_text(encoding="utf-8")


def test_report_of_a_rollup_uses_the_renames_of_every_input():
    write_data_file(FIRST, "a.csv")
    write_data_file(SECOND.rename({"y": "Amount"}), "b.csv")
    groupfit.fit("a.csv", out="a", **MODEL)
    groupfit.fit("b.csv", out="b", rename="Amount=y", **MODEL)
    groupfit.rollup(["a", "b"], out="total")
    groupfit.report("total", out="a.html")
    assert "No points are drawn" not in Path("a.html").read_text(encoding="utf-8")


def test_subtotal_remedy_uses_the_new_name():
    rows = ["a,1,2", "a,2,3", "a total,3,5", "b,3,5", "b,5,6", "b total,8,11", "c,1,1", "c,4,8", "c total,5,9"]
    Path("a.csv").write_text("\n".join(["Store,x,y", *rows]))
    with pytest.raises(groupfit.DataError, match=r"coalesce\(g, "):
        groupfit.fit("a.csv", x="x", y="y", rename="Store=g")
