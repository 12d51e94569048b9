"""Offsets and counts that no fit can represent are rejected."""

import math

import polars as pl
import pytest

import groupfit

RATE_MODEL = {"formula": "y ~ x + offset(log(exposure))", "family": "poisson"}


def make_events(exposure, events, x=1):
    return pl.DataFrame({"x": [0, 0, 1, 1, x], "exposure": [1.0, 3.0, 1.0, 1.0, exposure], "y": [2, 2, 2, 4, events]})


@pytest.mark.parametrize("exposure", [0.0, -1.0])
def test_events_without_exposure_are_rejected(exposure):
    with pytest.raises(groupfit.DataError, match="has the value 5 in a row whose exposure is not positive"):
        groupfit.fit(make_events(exposure, 5), **RATE_MODEL)


def test_events_with_a_stored_offset_of_negative_infinity_are_rejected():
    data = make_events(0.0, 5).with_columns(pl.col("exposure").log())
    with pytest.raises(groupfit.DataError, match="exposure is not positive"):
        groupfit.fit(data, x="x", y="y", offset="exposure", family="poisson")


@pytest.mark.parametrize("last_row", [(0.0, 0), (None, 5), (0.0, 5, None)])
def test_rows_without_information_are_dropped(last_row):
    fits = groupfit.fit(make_events(*last_row), se="classical", **RATE_MODEL).fits
    assert fits.select("status", "n_dropped", "slope").row(0) == ("ok", 1, pytest.approx(math.log(3)))


def test_rows_without_exposure_can_be_filtered_and_predicted():
    groupfit.fit(make_events(0.0, 5), where="exposure > 0", out="out", **RATE_MODEL)
    assert groupfit.predict("out", make_events(0.0, 5))["predicted"][:4].to_list() == pytest.approx([1, 3, 3, 3])


def make_counted_rows(count):
    return pl.DataFrame({"g": [0, 1, 2], "x": [1, 2, 4], "y": [1, 3, 2], "c": count})


@pytest.mark.parametrize("count", [2.0**63, 1e30, 2**62])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"by": "g"},
        {"absorb": "g"},
        {"family": "poisson"},
        {"time": "g", "window": "3"},
        {"where": "g < 2", "y": "y / 0"},
    ],
    ids=str,
)
def test_count_overflow_is_rejected(count, options):
    with pytest.raises(groupfit.DataError, match=r"`counts` must add up to less than 2\^63"):
        groupfit.fit(make_counted_rows(count), **{"x": "x", "y": "y", "counts": "c"} | options)


def test_count_overflow_is_rejected_in_refresh_and_rollup():
    options = {"x": "x", "y": "y", "counts": "c"}
    for name in "ab":
        make_counted_rows(2**61).with_columns(name=pl.lit(name)).write_parquet(f"{name}.parquet")
        assert groupfit.fit(f"{name}.parquet", out=name, **options).fits["n"][0] == 3 * 2**61
        if name == "a":
            groupfit.fit("*.parquet", out="all", **options)
    with pytest.raises(groupfit.DataError, match=r"less than 2\^63"):
        groupfit.fit("*.parquet", out="all", **options)
    with pytest.raises(groupfit.DataError, match=r"less than 2\^63"):
        groupfit.rollup(["a", "b"])
