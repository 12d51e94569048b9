"""--unique and --on-duplicate. The expected rows come from polars' own `unique` of the files' frames."""

import json
import os
import random
import re
from datetime import UTC, date, datetime, time
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import boto3
import numpy as np
import polars as pl
import pytest

import groupfit
from groupfit.execution import incremental
from groupfit.scan.row_filter import RowFilter
from oracle import assert_same_fits, make_regression_data

MODEL = {"x": "x", "y": "y", "by": "g"}
LAST = {"unique": "id", "on_duplicate": "last"}
EXAMPLE_UUID = UUID("6f1e8a52-90cb-4c6e-b1d7-03a5f2c94e88")
WRITERS = {
    "csv": pl.DataFrame.write_csv,
    "parquet": pl.DataFrame.write_parquet,
    "jsonl": pl.DataFrame.write_ndjson,
    "arrow": pl.DataFrame.write_ipc,
    "xlsx": pl.DataFrame.write_excel,
}
ID_FORMATS = [
    pl.col("id"),
    pl.col("id").cast(pl.Int16),
    pl.col("id").cast(pl.Float64),
    pl.col("id").cast(pl.String),
    pl.col("id").cast(pl.Decimal(10, 2)),
    pl.format(" {}.0", "id").alias("id"),
]


def write_file(name, data):
    path = Path("data", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    WRITERS[path.suffix[1:]](data, path)


def make_rows(seed, ids):
    ids = pl.Series(ids)
    return make_regression_data(seed, rows=len(ids), groups=3).with_columns(id=ids)


def keep_last_rows(*frames):
    return pl.concat(frames).unique("id", keep="last", maintain_order=True)


def fit_source(**options):
    return groupfit.fit("data", **MODEL | LAST | {"out": "out"} | options)


def get_file_counts(result):
    return result.summary["files_read"], result.summary["files_reused"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "options"),
    list(enumerate([{}, {"where": "z > -0.3"}, {"x": ["x", "z"], "weights": "w"}, {"join": "lookup.csv", "on": "g"}])),
)
def test_any_history_equals_a_fit_of_the_last_rows(seed, options, monkeypatch):
    monkeypatch.setattr(incremental, "MAX_BATCHES", 4)
    monkeypatch.setattr(incremental, "MIN_BATCH_FILES", 2)
    Path("lookup.csv").write_text("g,region\n0,east\n1,west\n")
    options = options | ({"by": "region"} if "join" in options else {})
    rng, files, reused_count = random.Random(seed), {"m.parquet": make_rows(99, range(60))}, 0
    write_file("m.parquet", files["m.parquet"])
    for run_index in range(20):
        for _ in range(rng.choice([0, 1, 1, 1, 2])):
            names = sorted(files.keys() - {"m.parquet"})
            action = rng.choice(["append", "append", "correct", "correct", "rewrite", "delete"]) if names else "correct"
            name = f"{rng.choice('azz')}{rng.random()}.{rng.choice(['csv', 'parquet', 'arrow', 'jsonl'])}"
            name = rng.choice(names) if action in ("rewrite", "delete") else name
            if action == "delete":
                del files[name]
                os.remove(f"data/{name}")
                continue
            known_ids = pl.concat(files.values())["id"].to_list()
            ids = range(max(known_ids) + 1, max(known_ids) + 9) if action == "append" else rng.choices(known_ids, k=8)
            files[name] = make_rows(rng.randrange(1000), list(ids))
            write_file(name, files[name].with_columns(rng.choice(ID_FORMATS)))
        current_rows = keep_last_rows(*(files[name] for name in sorted(files)))
        refreshed, expected = fit_source(**options), groupfit.fit(current_rows, **MODEL | options)
        assert_same_fits(refreshed.fits, expected.fits)
        assert refreshed.summary["unmatched"] == expected.summary["unmatched"]
        assert refreshed.summary["rows_replaced"] == sum(map(len, files.values())) - len(current_rows), run_index
        reused_count += refreshed.summary["files_reused"]
    assert_same_fits(fit_source(full=True, **options).fits, expected.fits)
    assert reused_count > 20


@pytest.mark.parametrize("on_duplicate", ["error", "last"])
def test_appending_new_keys_reads_only_the_new_file(on_duplicate, monkeypatch):
    monkeypatch.setattr(incremental, "MAX_BATCHES", 4)
    frames = [make_rows(index, range(10 * index, 10 * index + 10)) for index in range(8)]
    for index, frame in enumerate(frames):
        write_file(f"{index}.parquet", frame)
        result = fit_source(on_duplicate=on_duplicate)
        assert get_file_counts(result) == (1, index)
    assert_same_fits(result.fits, groupfit.fit(pl.concat(frames), **MODEL).fits)
    assert get_file_counts(fit_source(on_duplicate=on_duplicate)) == (0, 8)
    write_file("8.csv", make_rows(8, [100, 13]))
    message = r'The key id = "13" is in .*data/1.parquet \(data row 4\) and in data/8.csv \(data row 2\)'
    if on_duplicate == "error":
        with pytest.raises(groupfit.DataError, match=message):
            fit_source(on_duplicate="error")
    else:
        assert fit_source().summary["rows_replaced"] == 1


def test_only_batches_with_other_replaced_rows_are_read():
    frames = {"a.csv": make_rows(0, range(20)), "b.csv": make_rows(1, range(20, 40))}
    frames |= {"c.csv": make_rows(2, [3, 4]), "d.csv": make_rows(3, [40, 41]), "e.csv": make_rows(4, [3])}
    counts = []
    for name, frame in frames.items():
        write_file(name, frame)
        counts.append(get_file_counts(fit_source()))
    assert counts == [(1, 0), (1, 1), (2, 1), (1, 3), (2, 3)]
    for name in ("c.csv", "e.csv"):
        os.remove(f"data/{name}")
        del frames[name]
        assert_same_fits(fit_source().fits, groupfit.fit(keep_last_rows(*frames.values()), **MODEL).fits)


def test_damaged_state_is_rebuilt():
    frames = [make_rows(0, range(20)), make_rows(1, range(15, 30))]
    for index, frame in enumerate(frames):
        write_file(f"{index}.csv", frame)
        fit_source()
    for index in range(4):  # the keys and the statistics of both batches
        [manifest_path] = Path("out", Path("out/CURRENT").read_text()).glob("inputs.json")
        batch = json.loads(manifest_path.read_text())["batches"][index // 2]
        Path("out", batch["state"] if index % 2 else batch["keys"]["file"][0]).write_bytes(b"damaged")
        frames.append(make_rows(index, [100 + index]))
        write_file(f"9{index}.csv", frames[-1])
        assert_same_fits(fit_source().fits, groupfit.fit(keep_last_rows(*frames), **MODEL).fits)


def test_changing_the_row_key_invalidates_the_statistics():
    write_file("a.csv", make_rows(0, [1, 2, 3, 3]).with_columns(g=1))
    counts = [fit_source(**options).summary["rows_used"] for options in ({}, {"unique": ["id", "x"]}, {"unique": "g"})]
    assert [*counts, groupfit.fit("data", **MODEL, out="out").summary["rows_used"]] == [3, 4, 1, 4]


@pytest.mark.parametrize("extension", WRITERS)
def test_every_format_replaces_and_is_replaced(extension):
    frames = [make_rows(0, range(30)), make_rows(1, [*range(20, 40), 25]), make_rows(2, range(35, 45))]
    for name, frame in zip(["a.parquet", f"b.{extension}", "c.csv"], frames, strict=True):
        write_file(name, frame)
    assert_same_fits(fit_source().fits, groupfit.fit(keep_last_rows(*frames), **MODEL).fits)


@pytest.mark.parametrize("kind", ["frame", "lazy frame", "query"])
def test_sources_without_files(kind):
    rows = make_rows(0, [*range(30), *range(10)])
    rows.write_parquet("rows.parquet")
    Path("rows.sql").write_text("FROM 'rows.parquet'")
    result = groupfit.fit({"frame": rows, "lazy frame": rows.lazy(), "query": "rows.sql"}[kind], **MODEL, **LAST)
    assert_same_fits(result.fits, groupfit.fit(keep_last_rows(rows), **MODEL).fits)


@pytest.mark.parametrize("key_sql", ["md5(i::varchar)::uuid", "if(i = 0, 'infinity', make_timestamp(i))", "to_days(i)"])
def test_query_with_a_key_of_a_sql_type(key_sql):
    Path("rows.sql").write_text(f"SELECT {key_sql} AS id, i AS x, j AS y FROM range(5) a(i), range(3) b(j)")
    assert groupfit.fit("rows.sql", x="x", y="y", **LAST).summary["rows_replaced"] == 10


def test_query_with_unstable_order_keeps_one_row_per_key():
    Path("rows.sql").write_text("SELECT i % 50 AS id, i % 50 AS x, 1 AS y FROM range(150) t(i) ORDER BY random()")
    fit = groupfit.fit("rows.sql", x="x", y="y", **LAST).fits.row(0, named=True)
    assert (fit["n"], fit["x_mean"]) == (50, pytest.approx(24.5))


@pytest.mark.parametrize(
    "options",
    [
        {"se": "hc3"},
        {"cluster_by": "t"},
        {"absorb": "t"},
        {"y": "round(abs(y))", "family": "poisson"},
        {"time": "t", "window": 3},
        {"holdout": "z > 0.5"},
        {"endogenous": "x", "instrument": "z", "x": []},
        {"x": "id", "by": "id % 2"},
    ],
    ids=str,
)
def test_every_model_fits_the_last_rows(options):
    frames = [make_rows(seed, range(100 * seed, 200 + 50 * seed)).with_columns(t=pl.col("id") % 7) for seed in (0, 1)]
    write_file("a.parquet", frames[0])
    write_file("b.parquet", frames[1])
    assert_same_fits(fit_source(**options).terms, groupfit.fit(keep_last_rows(*frames), **MODEL | options).terms)


def test_invalid_value_in_a_replaced_row_is_ignored():
    rows = make_rows(0, range(20))
    write_file("a.parquet", rows.with_columns(w=-1.0))
    write_file("b.parquet", rows)
    assert_same_fits(fit_source(weights="w").fits, groupfit.fit(rows, **MODEL, weights="w").fits)


def test_report_and_summary_show_the_last_rows(cli):
    rows = make_rows(0, range(30))
    write_file("a.csv", rows.with_columns(y=1e6))
    write_file("b.csv", rows)
    arguments = ["--x=x", "--y=y", "--unique=id", "--on-duplicate=last", "--out=out"]
    assert "30 used, 0 dropped, 30 rows replaced" in cli("fit", "data", *arguments).stdout
    groupfit.report("out", out="report.html")
    assert "raw rows: 30 points" in Path("report.html").read_text()


def count_replaced_rows(first_keys, second_keys, **options):
    """Return the number of replaced rows of two files. A list of strings is written as CSV, and a Series as Parquet."""
    for stem, keys in (("a", first_keys), ("b", second_keys)):
        write_file(f"{stem}.{'csv' if isinstance(keys, list) else 'parquet'}", make_rows(0, keys))
    return fit_source(**options).summary["rows_replaced"]


@pytest.mark.parametrize(
    ("first_keys", "second_keys", "options"),
    [
        (["7.0", "1e+05", " 8 "], pl.Series([7, 100_000, 8]), {}),
        (pl.Series([1e17, -0.0]), pl.Series([10**17, 0]), {}),
        (pl.Series([0.1, 2.0], dtype=pl.Float32), pl.Series([Decimal("0.10"), Decimal("2.00")]), {}),
        (["1.50", "2"], pl.Series([1.5, 2.0]), {}),
        (["TRUE", "False"], pl.Series([True, False]), {}),
        (["é", "b"], pl.Series(["e\u0301", "b "], dtype=pl.Categorical), {}),
        (["2026-03-01T00:00:00", "2026-03-02"], pl.Series([date(2026, 3, 1), date(2026, 3, 2)]), {}),
        (["2026-03-01 08:30"], pl.Series([datetime(2026, 3, 1, 8, 30)], dtype=pl.Datetime("ns")), {}),
        (["2026-03-01T09:30:00.50+01:00"], pl.Series([datetime(2026, 3, 1, 8, 30, 0, 500_000, UTC)]), {}),
        (["2026-03-01 09:30:00"], ["2026-03-01T08:30:00Z"], {"time_zone": "Europe/Berlin"}),
        (["9999-12-31 23:59:59"], pl.Series([datetime(9999, 12, 31, 23, 59, 59)]), {}),
        ([str(EXAMPLE_UUID), "text"], pl.Series([EXAMPLE_UUID.bytes, b"text"]), {}),
        (["NA", "DE"], pl.Series(["NA", "DE"]), {}),
        (["08:30:00", "08:30:00.50"], pl.Series([time(8, 30), time(8, 30, 0, 500_000)]), {}),
        (["21/03/2026"], pl.Series([date(2026, 3, 21)]), {"date_format": "%d/%m/%Y"}),
        (pl.Series([20260321]), ["2026-03-21"], {"date_format": "%Y%m%d"}),
    ],
)
def test_equal_keys_in_other_formats_match(first_keys, second_keys, options):
    assert count_replaced_rows(first_keys, second_keys, **options) == len(first_keys)


@pytest.mark.parametrize(
    ("first_keys", "second_keys", "options"),
    [
        (["007", "1.10", "a"], ["7", "1.1", "A"], {}),
        (["007"], pl.Series([8]), {}),
        (pl.Series([2**63 - 1, 2**53 + 1]), pl.Series([2**63 - 2, 2**53]), {}),
        (["12345678901234567890123"], ["12345678901234567890124"], {}),
        (["2026-03-01 08:30:00.000000001"], ["2026-03-01 08:30:00.000000002"], {}),
        (["2026-10-25T02:30:00+02:00"], ["2026-10-25T02:30:00+01:00"], {"time_zone": "Europe/Berlin"}),
        (["2026-03-29 02:30:00"], ["2026-03-29 03:30:00"], {"time_zone": "Europe/Berlin"}),
        (["2026111"], ["20261101"], {"date_format": "%Y%m%d"}),
        (pl.Series([time(8, 30, 0, 1)]), pl.Series([time(8, 30, 0, 2)]), {}),
    ],
)
def test_distinct_keys_stay_distinct(first_keys, second_keys, options):
    assert count_replaced_rows(first_keys, second_keys, **options) == 0


@pytest.mark.parametrize(
    ("first_keys", "second_keys", "message"),
    [
        (["007"], pl.Series([7]), "is a number in data/b.parquet, but has leading zeros in data/a.csv"),
        (["2026-03-21"], ["21/03/2026"], 'two formats: "2026-03-21" in data/a.csv and "21/03/2026" in data/b.csv'),
        (["1"], ["2", None], "data/b.csv has a row without a value"),
        (["1"], ["2", "NULL"], "data/b.csv has a row without a value"),
        (["1"], pl.Series([2.0, float("nan")]), "data/b.parquet has a row without a value"),
        (["1"], pl.Series([[1]]), "data/b.parquet.*List"),
    ],
)
def test_ambiguous_keys_are_errors(first_keys, second_keys, message):
    with pytest.raises(groupfit.DataError, match=message):
        count_replaced_rows(first_keys, second_keys)


def test_composite_key_with_a_partition_and_a_missing_part():
    rows = make_rows(0, ["a,b", "a", "a"]).with_columns(part=pl.Series(["c", "b,c", None]))
    write_file("day=1/a.parquet", rows)
    write_file("day=2/a.parquet", rows)
    assert fit_source(unique=["day", "id", "part"], on_duplicate="error").summary["rows_used"] == 6
    write_file("day=1/b.csv", rows)
    summary = fit_source(unique=["day", "id", "part"]).summary
    assert (summary["rows_used"], summary["rows_replaced"]) == (6, 3)


def test_renamed_key_column_matches():
    write_file("a.csv", make_rows(0, range(10)).rename({"id": "order"}))
    write_file("b.csv", make_rows(1, range(6, 12)))
    assert fit_source(rename="order=id").summary["rows_replaced"] == 4


def test_path_order_decides_whatever_the_order_of_the_sources():
    frames = [make_rows(seed, range(20)) for seed in (0, 1)]
    write_file("01/z.csv", frames[0])
    write_file("01-fix/a.csv", frames[1])
    result = groupfit.fit(["data/01-fix", "data/01"], **MODEL, **LAST)
    assert_same_fits(result.fits, groupfit.fit(frames[1], **MODEL).fits)


def test_totals_and_blank_rows_have_no_key():
    Path("data").mkdir()
    Path("data/a.csv").write_text("id,x,y\n1,1,2\n\n2,2,9\n,,\n3,3,6\n4,4,8\nTotal,10,25\n")
    assert groupfit.fit("data", x="x", y="y", out="out", **LAST).summary["rows_used"] == 4
    Path("data/b.csv").write_text("id,x,y\n2,2,4\n5,5,10\n6,6,12\nTotal,13,26\n")
    result = groupfit.fit("data", x="x", y="y", out="out", **LAST)
    assert result.fits.select("n", "slope").row(0) == (6, pytest.approx(2))
    assert result.summary["rows_replaced"] == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"unique": []}, "requires `unique`"),
        ({"unique": ["id", "id"]}, "each column once"),
        ({"cluster": "tcp://127.0.0.1:1"}, "can't be combined with `cluster`"),
        ({"unique": "ids"}, 'has no column "ids" for `unique`'),
    ],
)
def test_invalid_options(options, message):
    write_file("a.csv", make_rows(0, range(5)))
    with pytest.raises(groupfit.GroupfitError, match=re.escape(message)):
        fit_source(**options)


@pytest.mark.parametrize("row_count", [2, 4])
def test_filter_rejects_another_number_of_rows(row_count):
    row_filter = RowFilter(np.array([1]), np.array([0]), np.array([3]))
    with pytest.raises(groupfit.DataError, match="no longer have the 3 rows"):
        list(row_filter.filter_frames([make_rows(0, range(row_count))]))


def test_source_and_output_on_s3(mock):
    client, frames = boto3.Session().client("s3"), [make_rows(0, range(30)), make_rows(1, range(30, 40))]
    client.create_bucket(Bucket="corrections")
    frames.append(make_rows(2, range(10)))

    def refresh_result(frame_count):
        result = groupfit.fit("s3://corrections/data", **MODEL, **LAST, out="s3://corrections/out")
        assert_same_fits(result.fits, groupfit.fit(keep_last_rows(*frames[:frame_count]), **MODEL).fits)
        return get_file_counts(result)

    for index, expected_counts in enumerate([(1, 0), (1, 1), (2, 1)]):
        write_file("upload.parquet", frames[index])
        client.upload_file("data/upload.parquet", "corrections", f"data/{index}.parquet")
        assert refresh_result(index + 1) == expected_counts
    client.delete_object(Bucket="corrections", Key="data/2.parquet")
    assert refresh_result(2) == (1, 1)


def test_repeated_key_in_a_delta_table_is_rejected_even_with_last():
    rows = pl.DataFrame({"id": [1, 2, 3], "x": [1, 2, 4], "y": [2, 4, 8]})
    rows.write_delta("table")
    assert groupfit.fit("table", x="x", y="y", **LAST).fits["n"].to_list() == [3]
    rows.head(1).write_delta("table", mode="append")
    with pytest.raises(groupfit.DataError, match='id = "1".*Delta table have random names'):
        groupfit.fit("table", x="x", y="y", **LAST)
