"""Discovery of local files: directories, globs, links, partitions and duplicates."""

import os
import shutil
from pathlib import Path

import polars as pl
import pytest

import groupfit

ROWS = pl.DataFrame({"x": [1, 2, 3], "y": [1.0, 3.0, 4.0]})


def write_files(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        ROWS.write_csv(name) if name.endswith(".csv") else ROWS.write_parquet(name)


def fit_file_labels(source):
    fits = groupfit.fit(source, x="x", y="y", by_file=True).fits
    assert set(fits["n"]) == {3}
    return fits["file"].to_list()


def test_directory_listing_skips_hidden_files_and_own_outputs():
    write_files("d/a.csv", "d/sub/b.parquet", "d/000000_0", "d/.c.parquet", "d/_temporary/e.parquet", "d/.git/f.csv")
    for name in ("_SUCCESS", "README.txt", "chart.png"):
        Path("d", name).write_text("")
    groupfit.fit("d", x="x", y="y", out="d", keep_duplicates=True)
    groupfit.fit("d", x="x", y="y", out="d/results", keep_duplicates=True)
    groupfit.predict("d", "d/a.csv", out="d/scored.parquet")
    assert fit_file_labels("d") == fit_file_labels("d/**") == ["000000_0", "a.csv", "sub/b.parquet"]
    assert fit_file_labels("d/**/*.parquet") == ["sub/b.parquet"]
    assert fit_file_labels("d/scored.parquet") == ["scored.parquet"]


def test_a_file_reached_twice_counts_once():
    write_files("d/a.csv")
    os.symlink("d", "link")
    os.symlink("..", "d/loop")
    os.symlink("a.csv", "d/b.csv")
    assert fit_file_labels(["d", "./d/a.csv", "link/*.csv", Path("d/../d/a.csv")]) == ["a.csv"]


def test_existing_path_is_not_treated_as_a_glob():
    write_files("d[1].parquet", "d1.parquet", "it's/a.parquet")
    assert fit_file_labels("d[1].parquet") == ["d[1].parquet"]
    assert fit_file_labels("d[0-9].parquet") == ["d1.parquet"]
    assert fit_file_labels("it's") == ["a.parquet"]
    assert len(groupfit.query(groupfit.fit("d1.parquet", x="x", y="y", out="o[1]/g=1"), "FROM fits")) == 1


def test_files_with_the_same_name_get_distinct_labels():
    write_files("2025/sales.csv", "2026/sales.csv")
    assert fit_file_labels(["2025", "2026"]) == ["2025/sales.csv", "2026/sales.csv"]


@pytest.mark.parametrize("extension", ["csv", "parquet"])
@pytest.mark.parametrize("source", ["d", "d/*/*/*/*"])
def test_partitions_are_columns(extension, source):
    write_files(
        *(
            f"d/{directory}/x=9/a.{extension}"
            for directory in ("m=01/c=a%2Fb", "m=1/c=__HIVE_DEFAULT_PARTITION__", "m=10/c=z")
        )
    )
    fits = groupfit.fit(source, x="x", y="y", by=["m", "c"], where="m < 5").fits
    assert fits.select("m", "c", "x_mean").rows() == [("01", "a/b", 2), ("1", None, 2)]
    assert groupfit.fit(source, x="m", y="y").fits["x_mean"][0] == 4


@pytest.mark.parametrize(("marker", "name"), [("_delta_log/0.json", "Delta"), ("metadata/v1.metadata.json", "Iceberg")])
@pytest.mark.parametrize("source", ["lake", "lake/t", "lake/t/data", "lake/t/data/*.parquet"])
def test_files_inside_a_table_format_are_rejected(marker, name, source):
    write_files("lake/t/data/a.parquet", f"lake/t/{marker}")
    with pytest.raises(groupfit.DataError, match=name):
        fit_file_labels(source)


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "is empty"), (b"PAR1 and then nothing", "is truncated"), (None, 'has no column "y"')],
)
def test_error_names_the_invalid_file(content, message):
    write_files("d/a.parquet", "d/c.parquet")
    ROWS.drop("y").write_parquet("d/b.parquet") if content is None else Path("d/b.parquet").write_bytes(content)
    with pytest.raises(groupfit.DataError, match=f"d/b.parquet {message}"):
        fit_file_labels("d")


def test_error_names_a_missing_source_among_valid_ones():
    write_files("a.csv")
    with pytest.raises(groupfit.DataError, match=r"b\*.csv: no such file"):
        fit_file_labels(["a.csv", "b*.csv"])


@pytest.mark.parametrize("pattern", ["", "/*"])
def test_user_file_named_like_a_result_table_is_data(pattern):
    write_files("d/a.parquet", "d/terms.parquet")
    for directory in ("d", "d", "copy"):
        if directory == "copy":
            shutil.copytree("d", "copy")
        summary = groupfit.fit(directory + pattern, x="x", y="y", out=directory, keep_duplicates=True).summary
        assert (summary["rows_used"], summary["files_ignored"]) == (6, 0)


@pytest.mark.parametrize("extension", ["csv", "parquet"])
def test_duplicate_file_is_rejected_by_full_run_and_refresh(extension):
    write_files(f"d/a.{extension}")
    groupfit.fit("d", x="x", y="y", out="out")
    write_files(f"d/b.{extension}")
    for full in (False, True):
        with pytest.raises(groupfit.DataError, match=f"d/a.{extension} and d/b.{extension} .*keep_duplicates=True"):
            groupfit.fit("d", x="x", y="y", out="out", full=full)
    assert groupfit.fit("d", x="x", y="y", keep_duplicates=True).summary["rows_used"] == 6


def test_empty_partitioned_and_nearly_equal_files_are_not_duplicates():
    write_files("d/k=1/a.csv", "d/k=2/a.csv")
    for name in "ab":
        Path(f"d/{name}.csv").write_text("x,y\n")
        ROWS.clear().write_parquet(f"d/{name}.parquet")
        Path(f"d/long-{name}.csv").write_text("x,y,n\n" + "1,1,c\n" * 50_000 + f"1,1,{name}\n")
    assert groupfit.fit("d", x="x", y="y").summary["rows_used"] == 100_008


def test_spark_part_files_are_data():
    write_files("d/part-00000-a1.c000", "d/part-00001-a1.c000.snappy.parquet")
    ROWS.write_csv("d/part-00002-a1-c000")
    assert len(fit_file_labels("d")) == 3
    Path("d/part-00003-a1.c000").write_bytes(b"ORC\0")
    with pytest.raises(groupfit.DataError, match="part-00003-a1.c000"):
        fit_file_labels("d")
