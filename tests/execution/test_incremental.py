import os
import random
from decimal import Decimal
from pathlib import Path

import polars as pl
import pytest

import groupfit
from groupfit.execution import batch_aggregation, incremental, runner
from oracle import assert_all_within_error_bounds, assert_same_fits, make_ill_conditioned_groups, make_regression_data


def fit_source(**options):
    return groupfit.fit("data", **{"x": "x", "y": "y", "by": "g", "out": "out"} | options)


def get_file_counts(result):
    return result.summary["files_read"], result.summary["files_reused"]


def write_file(name, data):
    Path("data").mkdir(exist_ok=True)
    if name.endswith(".csv"):
        data.write_csv(f"data/{name}")
    else:
        data.write_parquet(f"data/{name}", compression="uncompressed")


MODELS = [
    {},
    {"x": ["x", "z"], "y": ["y", "w"], "weights": "w"},
    {"by_file": True},
    {"time": "t", "window": 3},
    {"where": "z > 0.9 OR w < 0.5", "by": []},
]


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.slow
def test_any_history_equals_a_full_run(seed, monkeypatch):
    monkeypatch.setattr(incremental, "MAX_BATCHES", 4)
    monkeypatch.setattr(incremental, "MIN_BATCH_FILES", 2)
    rng, options = random.Random(seed), MODELS[seed % len(MODELS)]
    write_file("base.parquet", make_regression_data(99).with_columns(t=0))
    reused_count = 0
    for run_index in range(14):
        for _ in range(rng.randint(0, 3)):
            existing_names = sorted(set(os.listdir("data")) - {"base.parquet"})
            action = rng.choice(["add"] * 4 + ["replace", "delete"]) if existing_names else "add"
            name = (
                f"{run_index}-{rng.random()}.{rng.choice(['csv', 'parquet'])}"
                if action == "add"
                else rng.choice(existing_names)
            )
            data = make_regression_data(rng.randrange(1000), rows=rng.choice([0, 1, 20, 20]), groups=8).with_columns(
                t=run_index
            )
            drift = rng.choice([[]] * 8 + [[pl.col("x").cast(pl.Int32)], [pl.format("0{}", "g").alias("g")]])
            os.remove(f"data/{name}") if action == "delete" else write_file(name, data.with_columns(drift))
        refreshed, full = fit_source(**options), fit_source(out=None, **options)
        assert_same_fits(refreshed.fits, full.fits)
        assert sum(get_file_counts(refreshed)) == len(os.listdir("data"))
        assert refreshed.summary["rows_used"] == full.summary["rows_used"]
        reused_count += get_file_counts(refreshed)[1]
    assert reused_count > 14


@pytest.mark.slow
def test_many_refreshes_keep_error_bounds_and_a_bounded_batch_count():
    data = make_ill_conditioned_groups(0, groups=60)
    for run_index, rows in enumerate(data.iter_slices(len(data) // 45)):
        write_file(f"{run_index}.parquet", rows)
        result = fit_source()
        assert get_file_counts(result) == (1, run_index)
        assert len(list(Path("out/_groupfit").glob("state/*"))) <= incremental.MAX_BATCHES
    assert_all_within_error_bounds(result.fits, data)
    os.utime("data/0.parquet")
    assert_all_within_error_bounds(fit_source().fits, data)


def test_only_changed_batches_are_read(monkeypatch):
    for index in range(20):
        write_file(f"{index}.parquet", make_regression_data(index))
    first = fit_source()
    with monkeypatch.context() as patch:
        patch.setattr(batch_aggregation.BatchAggregator, "aggregate_files", lambda *_: pytest.fail("data was read"))
        repeated = fit_source()
    assert (get_file_counts(first), get_file_counts(repeated)) == ((20, 0), (0, 20))
    assert repeated.fits.equals(first.fits)
    assert repeated.summary["run_id"] == repeated.fits["run_id"][0]

    before = os.stat("data/3.parquet")
    write_file("3.parquet", make_regression_data(3).with_columns(pl.col("y").reverse()))
    os.utime("data/3.parquet", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert os.stat("data/3.parquet").st_size == before.st_size
    replaced = fit_source()
    assert get_file_counts(replaced) == (10, 10)
    assert_same_fits(replaced.fits, fit_source(out=None).fits)
    assert get_file_counts(fit_source(full=True)) == (20, 0)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, {"y": "z"}),
        ({}, {"where": "z > 0"}),
        ({}, {"decimal": "."}),
        ({"se": "hc1"},) * 2,
        ({"x": "x + year(today())"},) * 2,
    ],
    ids=str,
)
def test_everything_is_read_where_reuse_could_be_wrong(before, after):
    write_file("a.csv", make_regression_data(0))
    fit_source(**before)
    assert get_file_counts(fit_source(**after)) == (1, 0)


@pytest.mark.parametrize(
    "pattern", ["state/*", "live/stats.parquet", "live/fits.parquet", "live/inputs.json", "live/run.json"]
)
@pytest.mark.parametrize("damage", ["delete", "flip"])
@pytest.mark.parametrize("has_new_file", [True, False])
def test_damaged_stored_files_are_rebuilt(pattern, damage, has_new_file):
    for index in range(2):
        write_file(f"{index}.parquet", make_regression_data(index))
        fit_source()
    for path in Path("out/_groupfit").glob(pattern):
        content = bytearray(path.read_bytes())
        content[len(content) // 10] ^= 0x80
        path.unlink() if damage == "delete" else path.write_bytes(content)
    if has_new_file:
        write_file("2.parquet", make_regression_data(2))
    assert_same_fits(fit_source().fits, fit_source(out=None).fits)
    os.remove("data/0.parquet")
    assert_same_fits(fit_source().fits, fit_source(out=None).fits)


@pytest.mark.parametrize("change_count", [1, 99])
def test_run_restarts_a_limited_number_of_times_when_a_file_changes(monkeypatch, change_count):
    write_file("a.parquet", make_regression_data(0))
    aggregate_rows, changes = runner.aggregate_rows, iter(range(1, change_count + 1))

    def aggregate_and_modify_source(scan):
        stats = aggregate_rows(scan)
        if seed := next(changes, None):
            write_file("a.parquet", make_regression_data(seed, rows=300 + seed))
        return stats

    monkeypatch.setattr(runner, "aggregate_rows", aggregate_and_modify_source)
    if change_count == 1:
        assert_same_fits(fit_source().fits, fit_source(out=None).fits)
    else:
        with pytest.raises(groupfit.DataError, match="kept changing"):
            fit_source()


@pytest.mark.parametrize(
    ("name", "first"),
    [
        ("csv", [1_700_000_000_000_000_000 + 100 * k for k in (1, 2, 4)]),
        ("parquet", [Decimal("1700000000.0000000001") + Decimal(k) / 10**9 for k in (1, 2, 4)]),
    ],
)
def test_floats_in_one_file_never_round_another(name, first):
    precise_rows = pl.DataFrame({"g": 1, "x": first, "y": [1, 2, 5]})
    write_file(f"0.{name}", precise_rows)
    fit_source()
    write_file(f"1.{name}", pl.DataFrame({"g": 2, "x": [1.5, 2.5], "y": [1, 2]}))
    for result in (fit_source(), fit_source(full=True)):
        assert_all_within_error_bounds(result.fits.head(1), precise_rows)


def test_a_constant_stays_constant_from_decimals_to_floats():
    write_file("0.parquet", pl.DataFrame({"g": 1, "x": [Decimal("19.99")] * 3, "y": [1, 2, 5]}))
    fit_source()
    write_file("1.parquet", pl.DataFrame({"g": 1, "x": [19.99] * 3, "y": [1, 2, 9]}))
    assert [result.fits["status"][0] for result in (fit_source(), fit_source(full=True))] == ["constant_x"] * 2


@pytest.mark.parametrize(("groups", "stored_count"), [(3, 2), (2000, 0)])
def test_small_groups_are_not_stored_once_per_batch(monkeypatch, groups, stored_count):
    monkeypatch.setattr(batch_aggregation, "SMALL_BATCH_ROWS", 0)
    for index in range(16):
        write_file(f"{index}.parquet", make_regression_data(index, groups=groups))
    assert_same_fits(fit_source().fits, fit_source(out=None).fits)
    assert len(list(Path("out/_groupfit").glob("state/*"))) == stored_count


def test_damaged_stats_are_not_merged_when_a_type_widens():
    for index, dtype in enumerate([pl.Decimal(9, 2), pl.Int64]):
        write_file(f"{index}.parquet", make_regression_data(index).cast({"x": dtype}))
        fit_source()
    for path in Path("out/_groupfit").glob("state/*"):
        pl.read_parquet(path).with_columns(pl.col("y_origin") + 1).write_parquet(path)
    write_file("2.parquet", make_regression_data(2))
    result = fit_source()
    assert_same_fits(result.fits, fit_source(out=None).fits)
    assert get_file_counts(result) == (3, 0)


@pytest.mark.parametrize("file_count", [1, 20])
@pytest.mark.parametrize(
    "change", [{"confidence": 0.8}, {"min_n": 50}, {"no_intercept": True}, {"window": 3}, {"window": "all"}], ids=str
)
def test_changing_a_post_aggregation_option_reads_no_file(file_count, change):
    for index in range(file_count):
        write_file(f"{index}.parquet", make_regression_data(index).with_columns(t=pl.int_range(pl.len()) % 6))
    rolling = {"time": "t", "window": 2}
    fit_source(**rolling)
    for options in (rolling | change, rolling):
        result = fit_source(keep_runs=1, **options)
        assert get_file_counts(result) == (0, file_count)
        assert_same_fits(result.fits, fit_source(out=None, **options).fits)
