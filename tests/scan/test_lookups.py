"""Lookup tables of --join: key matching, errors and refreshes."""

from datetime import date, datetime, timedelta
from pathlib import Path

import duckdb
import polars as pl
import pytest

import groupfit
from groupfit.config.options import FitOptions
from groupfit.config.validation import parse_options
from groupfit.execution.planning import prepare_model
from groupfit.runtime.engine import start_engine
from groupfit.scan.batches import scan_files
from groupfit.sources.discovery.listing import discover_files
from oracle import assert_same_fits, make_regression_data, write_data_file

START = date(2026, 1, 13)
STORES = pl.DataFrame({"store": [0, 1, 2, 3], "region": ["n", "n", "s", "007"], "size": [1.0, 2, 3, 4]})
REGIONS = pl.DataFrame({"region": ["n", "s", "007", "7"], "tax": [0.1, 0.2, 0.3, 9]})


def make_sales(seed, days=range(10)):
    rows = make_regression_data(seed, rows=40 * len(days)).rename({"g": "store"})
    return rows.with_columns(day=pl.Series([START + timedelta(day) for day in days] * 40))


def make_factors(days):
    return pl.DataFrame({"day": [START + timedelta(day) for day in days], "f": [float(day * day % 7) for day in days]})


@pytest.mark.parametrize("extensions", [("csv", "parquet"), ("parquet", "csv"), ("parquet", "parquet")], ids=str)
def test_lookup_columns_work_in_every_term(extensions):
    tables = {"factors": make_factors(range(9)), "stores": STORES, "regions": REGIONS}
    write_data_file(make_sales(0), f"sales.{extensions[0]}", date_format="%d/%m/%Y")
    for name, table in tables.items():
        write_data_file(table, f"{name}.{extensions[1]}", date_format="%d.%m.%Y")
    model = {
        "x": ["f", "x * tax"],
        "y": "y",
        "by": "region",
        "weights": "size",
        "where": "f < 4 OR z > 0",
        "cluster_by": "day",
    }
    joins = {"join": [f"{name}.{extensions[1]}" for name in tables], "on": ["day", "store", "region"]}
    joined = make_sales(0).join(tables["factors"], "day", "left", maintain_order="left")
    joined = joined.join(STORES, "store", "left", maintain_order="left").join(
        REGIONS, "region", "left", maintain_order="left"
    )
    result = groupfit.fit(f"sales.{extensions[0]}", out="out", **model, **joins)
    assert_same_fits(result.fits, groupfit.fit(joined, **model).fits)
    assert result.summary["rows_dropped"] > 0
    expected = groupfit.predict(result, joined)["predicted"]
    assert groupfit.predict(result, f"sales.{extensions[0]}")["predicted"].to_list() == pytest.approx(
        expected.to_list()
    )


def test_composite_key_of_other_types_joins_also_in_show_sql():
    write_data_file(make_sales(0), "sales.parquet")
    lookup = make_sales(0).select("store", "day").unique().with_columns(f=pl.col("store") + pl.col("day").dt.day())
    write_data_file(lookup.cast({"store": pl.String, "day": pl.Datetime}), "f.parquet")
    options = {"x": "f", "y": "y", "join": Path("f.parquet"), "on": "store,day"}
    assert groupfit.fit("sales.parquet", **options).summary["rows_used"] == 400
    assert duckdb.sql(groupfit.fit("sales.parquet", show_sql=True, **options)).pl()["n"][0] == 400


@pytest.mark.parametrize(
    ("lookup", "message"),
    [
        (make_factors([0, 1, 1]), 'f.csv has more than one row with day = "2026-01-14"'),
        (make_factors([0]).with_columns(y=1), 'both have a column "y"'),
        (make_factors([0]).rename({"day": "date"}), 'f.csv has no column "day" for `on`'),
        (make_factors([0]).rename({"f": "other"}), 'no column "f".*f.csv lacks it too'),
        (make_factors([0]).with_columns(day=20260113), 'on="day".*`date_format`'),
    ],
)
def test_invalid_lookup_is_rejected(lookup, message):
    write_data_file(lookup, "f.csv")
    with pytest.raises(groupfit.DataError, match=message):
        groupfit.fit(make_sales(0), x="f", y="y", join="f.csv", on="day")


@pytest.mark.parametrize("x", ["f", "coalesce(f, 0)"])
def test_added_lookup_rows_reread_only_the_affected_files(x):
    def assert_refresh(lookup, files_read):
        write_data_file(lookup, "d/factors.csv")  # beside the data, and not part of it
        options = {"x": x, "y": "y", "by": "store", "join": "d/factors.csv", "on": "day"}
        result = groupfit.fit("d", out="out", **options)
        assert_same_fits(result.fits, groupfit.fit("d", **options).fits)
        assert result.summary["files_read"] == files_read

    write_data_file(make_sales(0, range(5)), "d/0.parquet")
    assert_refresh(make_factors(range(5)), 1)
    write_data_file(make_sales(1, range(5, 8)), "d/1.csv")
    assert_refresh(make_factors(range(6, -1, -1)), 1)
    assert_refresh(make_factors([*range(7), 20]), 0)
    assert_refresh(make_factors([*range(8), 20]), 1)
    assert_refresh(make_factors([*range(8), 20]).with_columns(pl.col("f").replace(4, 5)), 2)
    assert_refresh(make_factors(range(1, 8)), 2)


def test_timestamps_match_across_formats():
    timestamps = [datetime(2026, 1, 1, hour) for hour in range(3)]
    Path("f.csv").write_text(
        "t,f\n" + "".join(f"{timestamp:%Y-%m-%dT%H:%M},{timestamp.hour}\n" for timestamp in timestamps)
    )
    rows = pl.DataFrame({"t": timestamps, "y": [1, 3, 5]})
    assert groupfit.fit(rows, x="f", y="y", join="f.csv", on="t").fits["slope"][0] == pytest.approx(2)


def test_job_lookup_path_is_relative_to_the_job_file():
    write_data_file(make_sales(0), "jobs/sales.csv")
    write_data_file(make_factors(range(10)), "jobs/f.csv")
    Path("jobs/a.toml").write_text(
        'out = "o"\n[fits.a]\nsource = "sales.csv"\nx = "f"\ny = "y"\njoin = ["f.csv"]\non = ["day"]'
    )
    assert groupfit.check("jobs/a.toml")["a"].files_to_read == 1
    assert groupfit.run("jobs/a.toml")["a"].summary["rows_used"] == 400


def find_matches(source_keys, lookup_keys, source="s.parquet", lookup="f.parquet"):
    """Return the index of the lookup row that each source row matches, or -1."""
    write_data_file(pl.DataFrame({"k": source_keys}).with_row_index("y"), source)
    write_data_file(pl.DataFrame({"k": lookup_keys}).with_row_index("f"), lookup)
    return groupfit.fit(source, y="coalesce(f, -1)", by="y", join=lookup, on="k").fits["y_mean"].to_list()


@pytest.mark.parametrize("source", ["s.parquet", "s.csv"])
@pytest.mark.parametrize("lookup", ["f.parquet", "f.csv"])
def test_both_sides_follow_the_same_rules_for_keys(source, lookup):
    keys = ["A1  ", "\u00a0B\t\0", "C", "e\u0301", "\u00f6", "7.0", "8", "007", "1.10", "a1", " "]
    lookup_keys = ["A1", "B", " C ", "\u00e9", "o\u0308", "7", "8.00", "1.1", "  "]
    assert find_matches(keys, lookup_keys, source, lookup) == [0, 1, 2, 3, 4, 5, 6, -1, -1, -1, -1]


@pytest.mark.parametrize("dtype", [pl.Float64, pl.Float32, pl.Decimal(9, 2)], ids=str)
def test_text_matches_a_number_by_its_value(dtype):
    numbers, texts = pl.Series(["7", "0.1", "1.5", "9"]).cast(dtype), ["7", "0.1", "1.50", "009"]
    assert find_matches(numbers, texts) == find_matches(texts, numbers) == [0, 1, 2, -1]


@pytest.mark.parametrize("dtype", [pl.Int64, pl.Decimal(38, 0)], ids=str)
def test_text_matches_a_long_integer_exactly(dtype):
    numbers, texts = pl.Series([7, 2**60, 2**60 + 1]).cast(dtype), ["7.0", f" {2**60}", f"{2**60 + 2}"]
    assert find_matches(numbers, texts) == find_matches(texts, numbers) == [0, 1, -1]


@pytest.mark.parametrize(
    ("keys", "lookup_keys", "message"),
    [(["a"], ["a", "a "], 'k = "a"'), ([7], ["7", "7.0"], 'k = "7"'), ([1.5], ["1.5", "1.50"], '"1.5", "1.50"')],
)
def test_keys_that_normalize_equally_are_rejected(keys, lookup_keys, message):
    with pytest.raises(groupfit.DataError, match=f"{message}.*one row for each key"):
        find_matches(keys, lookup_keys)


@pytest.mark.parametrize(
    ("keys", "lookup_keys"),
    [
        (["a", "b "], ["a", " b"]),
        (["1.0", "2.0"], [1, 2]),
        ([1, 2], ["1.0", "2.0"]),
        (pl.Series([1, 0.1], dtype=pl.Float32), ["1", "0.10"]),
        (["1", "0.10"], pl.Series([1, 0.1], dtype=pl.Float32)),
        (["1", "0.10"], pl.Series(["1", "0.1"]).cast(pl.Decimal(9, 3))),
    ],
    ids=repr,
)
def test_refresh_matches_an_added_key_in_another_format(keys, lookup_keys):
    write_data_file(pl.DataFrame({"k": keys, "y": [1, 3]}), "s.parquet")
    for row_count in (1, 2):
        write_data_file(pl.DataFrame({"k": lookup_keys, "f": [1, 2]}).head(row_count), "f.parquet")
        assert groupfit.fit("s.parquet", x="f", y="y", join="f.parquet", on="k", out="out").fits["n"][0] == row_count


def test_unmatched_keys_are_formatted_for_messages():
    write_data_file(pl.DataFrame({"k": ["a", "b ", None], "week": [1, 2, 3], "y": 1}), "s.parquet")
    write_data_file(pl.DataFrame({"k": ["a"], "week": [1], "f": 1}), "f.csv")
    options = parse_options(FitOptions, source="s.parquet", x="f", y="y", join="f.csv", on="k,week")
    with start_engine(options) as engine:
        parsed_model = prepare_model(options, engine)
        rows = scan_files(
            discover_files("s.parquet").files,
            parsed_model,
            engine,
            lambda scan: pl.concat(scan.run_query("SELECT unmatched_key0 FROM joined ORDER BY 1", {}, 10)),
        )
    assert rows.to_series().to_list() == [", 3", "b , 2", None]
    with pytest.raises(groupfit.DataError, match='f.csv for --on "k", "week": the source has "b , 2".*"a, 1"'):
        raise parsed_model.joins[0].make_no_match_error("b , 2")


def test_the_summary_counts_the_rows_without_a_match_across_refreshes():
    write_data_file(pl.DataFrame({"k": ["a", "b"], "f": [1.0, 2.0]}), "f.csv")
    for day, keys in enumerate(["aabz", "zzzz", "abab"]):
        write_data_file(pl.DataFrame({"k": list(keys), "y": [1.0, 2, 3, 4]}), f"in/{day}.parquet")
        result = groupfit.fit("in", x="f", y="y", join="f.csv", on="k", out="out")
    assert result.summary["unmatched"] == [{"lookup": "f.csv", "rows": 5, "example": "z"}]
    assert result.summary["files_read"] == 1 and '5 rows in f.csv, such as "z"' in str(result)
    with pytest.raises(groupfit.DataError, match='No row.*f.csv.*"z".*"a"'):
        groupfit.fit("in/1.parquet", x="f", y="y", join="f.csv", on="k")


def test_kept_runs_share_one_record_of_a_large_lookup():
    write_data_file(pl.DataFrame({"k": range(100_000), "f": range(100_000)}), "f.parquet")
    for day in range(3):
        write_data_file(pl.DataFrame({"k": [1, 2, day], "y": [1.0, 2, 3]}), f"in/{day}.parquet")
        groupfit.fit("in", x="f", y="y", join="f.parquet", on="k", out="out")
    assert sum(path.stat().st_size for path in Path("out/_groupfit").glob("*/**/*.*")) < 1_000_000


@pytest.mark.parametrize("lookup_keys", [[99999, 100000, 1200000], ["99999", "100000", "1200000"]])
def test_r_scientific_notation_matches_integer_keys(lookup_keys):
    pl.DataFrame({"k": ["99999", "1e+05", "1.2e+06"], "y": [2, 4, 6]}).write_csv("rows.csv")
    pl.DataFrame({"k": lookup_keys, "x": [1, 2, 3]}).write_parquet("lookup.parquet")
    fits = groupfit.fit("rows.csv", x="x", y="y", join="lookup.parquet", on="k").fits
    assert fits["n", "slope"].row(0) == (3, pytest.approx(2))


@pytest.mark.parametrize("lookup", ["in/lookup", "in/lookup/*.parquet", "in/lookup/f.parquet"])
def test_predict_excludes_a_lookup_inside_its_source(lookup):
    write_data_file(pl.DataFrame({"k": [1, 2, 3], "x": [1.0, 2, 4]}), "in/lookup/f.parquet")
    write_data_file(pl.DataFrame({"k": [1, 2, 3], "y": [2.0, 4, 8]}), "in/rows.parquet")
    result = groupfit.fit("in", x="x", y="y", join=lookup, on="k")
    assert groupfit.predict(result, "in")["predicted"].to_list() == pytest.approx([2, 4, 8])
