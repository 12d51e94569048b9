"""Join keys that the source and the lookup table store at different precisions."""

from datetime import date, datetime, timedelta
from decimal import Decimal

import numpy as np
import polars as pl
import pytest

import groupfit
from oracle import write_data_file

HOURS = pl.Series([datetime(2024, 1, 1) + timedelta(hours=hour) for hour in range(72)])
DAYS = pl.Series([date(2024, 1, 1), date(2024, 1, 2)])
EXPECTED_DAYS = [0] * 24 + [1] * 24 + [-1] * 24


def find_matches(source_keys, lookup_keys, extension="parquet", **options):
    """Return the index of the lookup row that each source row matches, or -1."""
    source, lookup = f"source.{extension}", f"lookup.{extension}"
    write_data_file(pl.DataFrame({"k": source_keys}).with_row_index("y"), source)
    write_data_file(pl.DataFrame({"k": lookup_keys}).with_row_index("f"), lookup)
    return groupfit.fit(source, y="coalesce(f, -1)", by="y", join=lookup, on="k", **options).fits["y_mean"].to_list()


def test_float32_key_matches_the_same_float64():
    doubles = pl.Series([0.1, 0.5, 1 / 3, float(np.float32(0.7))])
    singles = doubles.cast(pl.Float32)
    assert find_matches(singles, doubles) == find_matches(doubles, singles) == [0, 1, 2, 3]
    assert find_matches(singles, [Decimal("0.7"), Decimal("0.1")]) == [1, -1, -1, 0]
    with pytest.raises(groupfit.DataError, match="match the same number"):
        find_matches(singles, [0.1, 0.1 + 1e-12])


@pytest.mark.parametrize(
    ("source_keys", "lookup_keys"),
    [
        (pl.Series([0.1, 0.2], dtype=pl.Float32), pl.Series([0.1, 0.2])),
        (HOURS[[5, 29]], DAYS),
        (HOURS[[0, 29]], HOURS[[0, 29]]),
    ],
)
def test_refresh_matches_a_key_that_the_lookup_gains(source_keys, lookup_keys):
    write_data_file(pl.DataFrame({"k": source_keys, "y": 1}), "source.parquet")
    for row_count in (1, 2):
        write_data_file(pl.DataFrame({"k": lookup_keys, "f": [1, 2]}).head(row_count), "lookup.parquet")
        result = groupfit.fit("source.parquet", y="f", join="lookup.parquet", on="k", out="out")
        assert result.fits["n"].item() == row_count


@pytest.mark.parametrize("extension", ["csv", "parquet"])
@pytest.mark.parametrize("dtype", [pl.Date, pl.Datetime("ns")])
def test_hourly_rows_match_their_day(extension, dtype):
    assert find_matches(HOURS, DAYS.cast(dtype), extension) == EXPECTED_DAYS


def test_zoned_rows_match_their_local_day():
    hours, midnights = (keys.cast(pl.Datetime).dt.replace_time_zone("Asia/Tokyo") for keys in (HOURS, DAYS))
    assert find_matches(hours, midnights) == EXPECTED_DAYS
    assert find_matches(hours.dt.convert_time_zone("UTC"), midnights) == EXPECTED_DAYS
    assert find_matches(hours.dt.convert_time_zone("UTC"), DAYS, time_zone="Asia/Tokyo") == EXPECTED_DAYS
    assert find_matches(DAYS, midnights) == [0, 1]


def test_daily_rows_do_not_match_only_midnight_of_an_hourly_lookup():
    with pytest.raises(groupfit.DataError, match="times of day in lookup.parquet"):
        find_matches(DAYS, HOURS)


def test_year_9999_matches_no_nanosecond_key():
    distant, precise = pl.Series([HOURS[1], datetime(9999, 12, 31)]), HOURS[:2].cast(pl.Datetime("ns"))
    assert find_matches(distant, precise) == [1, -1]
    assert find_matches(precise, distant) == [-1, 0]
    assert find_matches(precise, distant.cast(pl.Date)) == [0, 0]
