import pickle
from dataclasses import replace
from datetime import date
from decimal import Decimal
from fractions import Fraction
from functools import partial
from pathlib import Path

import duckdb
import numpy as np
import polars as pl
import pytest

import groupfit
from groupfit.aggregation import aggregate, strategy
from groupfit.aggregation.sufficient_stats import SufficientStats
from groupfit.linalg.arrays import broadcast_zeros
from groupfit.runtime.engine import Engine
from groupfit.sources.readers.parquet import ParquetReader
from oracle import (
    assert_all_within_error_bounds,
    assert_same_fits,
    assert_within_error_bounds,
    fit_exact_line,
    make_ill_conditioned_groups,
    make_regression_data,
)


@pytest.fixture(params=["duckdb scans", "polars streams", "pyarrow streams", "memory"])
def fit(request, monkeypatch):
    """A function that fits a frame, through each path by which data reaches DuckDB."""
    if request.param == "polars streams":
        monkeypatch.setattr(ParquetReader, "is_duckdb_scannable", lambda self: False)
    if request.param == "pyarrow streams":
        original = ParquetReader.from_footers
        monkeypatch.setattr(ParquetReader, "from_footers", lambda *arguments: original(*arguments).with_fallback())

    def fit_frame(data, **options):
        data.write_parquet("data.parquet")
        source = data if request.param == "memory" else "data.parquet"
        return groupfit.fit(source, **{"x": "x", "y": "y"} | options).fits

    return fit_frame


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("seed", range(3))
def test_ill_conditioned_groups_meet_error_bounds(fit, seed, weights):
    data = make_ill_conditioned_groups(seed)
    assert_all_within_error_bounds(fit(data, by="g", weights=weights), data, weights=weights)


@pytest.mark.parametrize(
    ("dtype", "start", "step"),
    [
        (pl.Int8, -128, 20),
        (pl.Int32, 2**31 - 100, 1),
        (pl.Int64, 2**63 - 100, 1),
        (pl.Int64, -(2**63), 2**60),
        (pl.UInt64, 2**64 - 100, 1),
        (pl.Float32, 2.0**24 - 100, 1.0),
        (pl.Decimal(9, 2), Decimal("9999990.01"), Decimal("0.01")),
        (pl.Decimal(18, 4), Decimal("-12345678901234.5678"), Decimal("0.0001")),
        (pl.Decimal(38, 18), Decimal("123456789.123456789012345678"), Decimal("1e-18")),
        (pl.Decimal(38, 0), Decimal(10**34), Decimal(10**18)),
    ],
    ids=str,
)
def test_every_numeric_type_meets_error_bounds(fit, dtype, start, step):
    x = [start + step * k for k in (0, 1, 2, 5, 9, 3, 3, 3, 4)]
    y = [start + step * k for k in (1, 3, 2, 8, 9, 1, 2, 3, 4)]
    data = pl.DataFrame({"g": [1] * 5 + [2] * 3 + [3], "x": pl.Series(x, dtype=dtype), "y": pl.Series(y, dtype=dtype)})
    assert_all_within_error_bounds(fit(data, by="g"), data)


@pytest.mark.parametrize("zone", [None, "Asia/Tokyo"])
@pytest.mark.parametrize(("unit", "seconds"), [("second", 1), ("day", 86400), ("year", 31557600)])
def test_nanosecond_timestamps_meet_error_bounds(fit, unit, seconds, zone):
    ticks, y = [1_790_000_000_123_456_789 + k for k in (0, 1, 3, 7)], [1.0, 2.5, 3.0, 8.0]
    data = pl.DataFrame({"x": pl.Series(ticks).cast(pl.Datetime("ns", zone)), "y": y})
    line = fit_exact_line([Fraction(tick, 10**9 * seconds) for tick in ticks], y)
    assert_within_error_bounds(fit(data, time_unit=unit).row(0, named=True), line)


def test_date_is_measured_from_the_unix_epoch(fit):
    data = pl.DataFrame({"x": [date(1969, 12, 25), date(1970, 1, 8), date(1970, 1, 22), None], "y": [1, 2, 4, 5]})
    assert_within_error_bounds(fit(data, time_unit="week").row(0, named=True), fit_exact_line([-1, 1, 3], [1, 2, 4]))


@pytest.mark.parametrize("row_count", [1400, 400_000])
def test_repeated_values_in_large_group_meet_error_bounds(fit, row_count):
    x, y = [0.1, 0.1, 0.7, 0.7], [0.31, 0.29, 2.11, 2.09]
    data = pl.DataFrame({"x": np.repeat(x, row_count // 4), "y": np.repeat(y, row_count // 4)})
    assert_within_error_bounds(
        fit(data).row(0, named=True), fit_exact_line(x, y, [row_count // 4] * 4) | {"n": row_count}
    )


@pytest.mark.parametrize("leading_row_count", [0, 5000])
def test_missing_values_are_dropped_and_counted(fit, leading_row_count):
    complete_rows = make_regression_data(1, rows=leading_row_count + 50, groups=2).select("g", "x", "y")
    incomplete_rows = [
        (0, None, 1.0),
        (0, 1.0, np.nan),
        (1, np.inf, 2.0),
        (1, 1.0, None),
        (1, 3.0, -np.inf),
        (2, None, None),
    ]
    fits = fit(
        pl.concat([complete_rows, pl.DataFrame(incomplete_rows, schema=complete_rows.schema, orient="row")]), by="g"
    )
    assert fits["n_dropped"].to_list() == [2, 3, 1]
    assert fits.row(2)[:4] == (2, 0, 1, "too_few_rows")
    assert_all_within_error_bounds(fits.head(2), complete_rows)


def test_degenerate_groups_get_their_status_and_no_non_finite_values(fit):
    groups = {
        "constant_x": ([0.1, 0.1, 0.1], [1, 2, 3]),
        "no_residual_df": ([1, 2], [5, 9]),
        "ok": ([1, 1 + 2**-52, 1], [1, 2, 3]),
        "out_of_range": ([1e200, 2e200, 4e200], [1, 2, 3]),
        "out_of_range small x": ([1e-200, 2e-200, -3e-200], [1, 2, 3]),
        "out_of_range small y": ([1, 2, 3], [1e-200, 0, -1e-200]),
        "too_few_rows": ([1], [1]),
    }
    rows = [(name, float(x), float(y)) for name, values in groups.items() for x, y in zip(*values, strict=True)]
    fits = fit(pl.DataFrame(rows, schema=["g", "x", "y"], orient="row"), by="g")
    assert fits["status"].to_list() == [name.split()[0] for name in groups]
    assert fits["slope"].to_list() == [None, pytest.approx(4), pytest.approx(0, abs=1e3), None, None, None, None]
    assert fits.select("sse", "sigma", "slope_p").row(1) == (0, None, None)
    assert fits.select(pl.col(pl.Float64).is_finite().all()).row(0) == (True,) * fits.select(pl.col(pl.Float64)).width


def test_constant_y_and_perfect_fit_have_zero_sse(fit):
    data = pl.DataFrame({"g": [1, 1, 1, 2, 2, 2], "x": [1.0, 2, 4] * 2, "y": [100000000.1] * 3 + [3, 5, 9]})
    constant, perfect = fit(data, by="g").select("slope", "sse", "r2", "slope_t", "slope_p", "intercept_p").rows()
    assert constant == (0, 0, None, None, None, 0)
    assert perfect == (pytest.approx(2), 0, 1, None, 0, 0)


def test_null_and_nan_keys_are_one_group_that_can_be_refined(fit):
    data = pl.DataFrame({"g": [None, np.nan, None, 1.0], "x": [1e15, 1e15 + 1, 1e15 + 3, 0], "y": [1.0, 3, 7, 0]})
    assert fit(data, by="g").select("g", "n", "slope").rows() == [(1, 1, None), (None, 3, pytest.approx(2))]


def test_well_conditioned_data_needs_no_refinement(fit, monkeypatch):
    monkeypatch.setattr(aggregate, "run_refinement_pass", lambda *_: pytest.fail("unexpected refinement pass"))
    assert fit(make_regression_data(2, rows=20_000, groups=50), by="g")["status"].unique().to_list() == ["ok"]


@pytest.mark.parametrize("options", [{}, {"se": "hc1"}, {"y": ["y", "w"]}, {"time": "t", "window": 2}], ids=str)
def test_small_spilled_batches_give_the_same_result(monkeypatch, options):
    data = make_ill_conditioned_groups(5, groups=40).with_columns(t=pl.int_range(pl.len()) % 5)
    options = {"x": "x", "y": "y", "by": "g"} | options
    expected = groupfit.fit(data, **options).fits
    monkeypatch.setattr(Engine, "choose_batch_size", lambda *_: 3)
    monkeypatch.setattr(Engine, "spool_budget_bytes", 0)
    assert_same_fits(groupfit.fit(data, **options).fits, expected)
    assert not list(Path().iterdir())


def test_stats_table_reproduces_the_fit():
    result = groupfit.fit(make_regression_data(3), x="x", y="y", by="g")
    for stats, fit in zip(result.stats.iter_rows(named=True), result.fits.iter_rows(named=True), strict=True):
        n, x_mean, y_mean = stats["n"], stats["sum_x"] / stats["n"], stats["sum_y"] / stats["n"]
        sxy = stats["sum_xy"] - n * x_mean * y_mean
        slope = sxy / (stats["sum_xx"] - n * x_mean**2)
        intercept = stats["y_origin"] + y_mean - slope * (stats["x_origin"] + x_mean)
        sse = stats["sum_yy"] - n * y_mean**2 - slope * sxy
        assert (intercept, slope, sse) == pytest.approx((fit["intercept"], fit["slope"], fit["sse"]))


@pytest.mark.slow
def test_refining_many_groups_succeeds_under_minimum_memory_limit():
    x = np.random.default_rng(0).integers(0, 10**6, 900_000)
    data = pl.DataFrame({"g": np.arange(len(x)) % 300_000, "x": x, "y": 2 * x + 1})
    fits = groupfit.fit(data, x="x", y="y", by="g", memory_limit="200MB").fits
    assert (len(fits), fits["sse"].max(), fits["slope"].min()) == (300_000, 0, pytest.approx(2))


def test_show_sql_output_runs_in_duckdb(cli):
    Path("d/m=1").mkdir(parents=True)
    data = pl.DataFrame({"x": [-1, 0, 2], "y": [-2.0, 0, 5]})
    data.write_parquet("d/m=1/it's.parquet")
    sql = cli("fit", "d", "--x", "x", "--y", "y", "--by", "m", "--show-sql", "--out", "out").stdout
    sums = duckdb.sql(sql).pl().select("n", "sum_x", "sum_y", "sum_xx", "sum_xy", "sum_yy")
    assert sums.rows() == [(3, 1, 3, 5, 12, 29)]
    assert not Path("out").exists()


@pytest.mark.parametrize("seed", range(3))
def test_sorting_strategy_meets_error_bounds_on_multirow_groups(seed, monkeypatch):
    monkeypatch.setattr(
        aggregate, "choose_strategy", lambda rows: replace(strategy.choose_strategy(rows), has_single_row_groups=True)
    )
    monkeypatch.setattr(Engine, "choose_batch_size", lambda *_: 7)  # so that groups span batches
    data = make_ill_conditioned_groups(seed)
    assert_all_within_error_bounds(groupfit.fit(data, x="x", y="y", by="g").fits, data)


def test_single_row_cells_are_sorted_and_match_summed_result(monkeypatch):
    rng, row_count = np.random.default_rng(0), 200_000
    day = np.arange(row_count) % 400
    day[rng.integers(0, row_count, 300)] = 7
    rows = pl.DataFrame({"g": np.arange(row_count) // 400, "day": day, "x": 2**60 + rng.integers(0, 1000, row_count)})
    rows = rows.with_columns(
        y=pl.Series(rng.normal(size=row_count)).scatter([5, 70_000], [np.inf, None]),
        v=pl.Series(rng.integers(0, 10**6, row_count)).cast(pl.Decimal(12, 2)) / 100,
        day=pl.when(pl.int_range(row_count) != 9).then("day"),
    )
    rows.sample(fraction=1, shuffle=True, seed=0).write_parquet("a.parquet")
    fit = partial(groupfit.fit, "a.parquet", x="x", y=["y", "v"], by="g", time="day", window="20")
    summed = fit().fits
    assert "GROUP BY" in fit(show_sql=True)
    monkeypatch.setattr(strategy, "MIN_ROWS_TO_COUNT_KEYS", 0)
    assert "GROUP BY" not in fit(show_sql=True)
    assert_same_fits(fit().fits, summed)

    pl.concat([rows, rows.with_columns(g=pl.col("g") * 0, day=None)]).write_parquet("a.parquet")
    assert "GROUP BY" in fit(show_sql=True)  # one large cell is enough to need sums


def test_replace_groups_copies_shared_arrays_after_pickling():
    shared = broadcast_zeros(2)
    stats = pickle.loads(pickle.dumps(SufficientStats.from_arrays([shared] * 10, 2)))
    updated = stats.replace_groups(np.array([1]), SufficientStats.from_arrays(np.arange(10.0)[:, None], 2))
    assert np.array(updated.to_arrays()).T.tolist() == [[0] * 10, list(range(10))]
    assert not np.any(stats.to_arrays())


def test_mostly_single_row_clusters_fit_under_memory_limit():
    rows = make_regression_data(0, rows=520_000)
    cluster = np.arange(len(rows))
    cluster[1::400] -= 1
    rows.with_columns(c=np.random.default_rng(0).permutation(cluster)).write_parquet("a.parquet")
    fits = groupfit.fit("a.parquet", x="x", y="y", cluster_by="c", memory_limit="300MB").fits
    assert fits["slope"][0] == pytest.approx(np.polyfit(rows["x"], rows["y"], 1)[0], rel=1e-10)
