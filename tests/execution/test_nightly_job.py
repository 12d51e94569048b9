"""The options and rules of configs/nightly.toml, against sequences of valid and invalid deliveries."""

import tomllib
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import groupfit
from oracle import make_regression_data, write_data_file

STORE_COUNT, DAY_COUNT = 30, 12


def make_day(day, stores=range(STORE_COUNT)):
    rows = make_regression_data(day, len(stores))
    return rows.select("x", "y", store=pl.Series(stores), day=day)


def write_day(day, rows, suffix=""):
    write_data_file(rows, f"d/{day:02}{suffix}.csv")


def set_first_value(rows, column, value):
    return rows.with_columns(rows[column].clone().scatter(0, value))


@pytest.fixture
def publish(root):
    """The shipped fit on the directory d, after its first run."""
    options = tomllib.loads((root / "configs/nightly.toml").read_text(encoding="utf-8"))["fits"]["guarded"]
    options |= {"x": "x", "y": "y", "by": "store", "unique": ["store", "day"], "out": "out"}
    del options["source"]
    for day in range(DAY_COUNT):
        write_day(day, make_day(day))
    groupfit.fit("d", **options)
    return partial(groupfit.fit, "d", **options)


def assert_fits_last_rows(result):
    rows = pl.concat(map(pl.read_csv, sorted(Path("d").iterdir()))).unique(["store", "day"], keep="last").drop_nulls()
    groups = rows.sort("store").partition_by("store")
    fits = result.fits.sort("store")
    assert fits["n"].to_list() == list(map(len, groups))
    assert fits["slope"].to_list() == pytest.approx([np.polyfit(group["x"], group["y"], 1)[0] for group in groups])


@pytest.mark.slow
def test_valid_deliveries_are_published(publish):
    new_store = pl.concat(make_day(day, [99]) for day in range(DAY_COUNT))
    for deliver in [
        lambda: None,
        lambda: write_day(12, make_day(12)),
        lambda: write_day(13, make_day(13, range(27))),
        lambda: write_day(3, set_first_value(make_day(3), "y", 0.5)),
        lambda: write_day(4, set_first_value(make_day(4), "x", None)),
        lambda: write_day(4, make_day(4)),
        lambda: write_day(5, make_day(5).tail(-1)),
        lambda: write_day(6, set_first_value(make_day(6), "y", 0.5).head(1), "_v2"),
        lambda: write_day(7, set_first_value(make_day(7), "y", 0.5), "_v2"),
        Path("d/07_v2.csv").unlink,
        lambda: write_day(11, new_store, "_store_99"),
    ]:
        deliver()
        assert_fits_last_rows(publish())


@pytest.mark.slow
def test_invalid_deliveries_are_refused_until_they_are_repaired(publish):
    for day, rows, observed in [
        (12, make_day(12, range(3)), "new_rows = 3, changed_share = 0.1"),
        (13, make_day(13).with_columns(x=None), "newly_dropped = 30, newly_used = 0"),
        (2, make_day(2).with_columns(x=None), "newly_dropped = 30, newly_used = -30"),
        (3, make_day(3).head(10), "lost_rows = 20"),
        (4, None, "lost_rows = 30"),
    ]:
        summary = Path("out/run.json").read_bytes()
        Path(f"d/{day:02}.csv").unlink() if rows is None else write_day(day, rows)
        with pytest.raises(groupfit.DataError, match=observed):
            publish()
        assert Path("out/run.json").read_bytes() == summary
        write_day(day, make_day(day))
        assert_fits_last_rows(publish())


def test_loss_of_every_fit_is_refused(publish):
    for day in range(DAY_COUNT):
        write_day(day, make_day(day).with_columns(x=1.0))
    with pytest.raises(groupfit.DataError, match="retained_share = 0"):
        publish()


def test_deliberate_deletion_is_published_with_skip_rules(publish):
    Path("d/00.csv").unlink()
    publish(skip_rules=True)
    assert_fits_last_rows(publish())
    write_day(12, make_day(12))
    assert_fits_last_rows(publish())


def test_row_key_can_be_renamed(publish):
    corrected = set_first_value(make_day(3), "y", 0.5)
    write_day(3, corrected.rename({"store": "shop"}), "_v2")
    result = publish(rename="shop=store")
    write_day(3, corrected, "_v2")
    assert_fits_last_rows(result)
