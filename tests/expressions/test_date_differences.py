"""A difference of dates in an x, a y or an offset is counted in --time-unit."""

import json
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import groupfit

DAYS = np.array([-400, -30, 0, 10, 45, 200, 731])
START = date(2022, 1, 1)
TABLE = pl.DataFrame({"d": [START + timedelta(int(days)) for days in DAYS], "start": START, "y": np.arange(7) ** 2})
HINGE = "greatest(d - date '2022-01-01', 0)"


@pytest.mark.parametrize("dtype", [pl.Date, pl.Datetime])
@pytest.mark.parametrize(("time_unit", "unit_days"), [("day", 1), ("year", 365.25), ("hour", 1 / 24)])
@pytest.mark.parametrize(
    ("x", "expected_days"),
    [
        ("d - start", DAYS),
        (HINGE, np.maximum(DAYS, 0)),
        ("abs(start - d) * y", abs(DAYS) * TABLE["y"].to_numpy()),
        ("CASE WHEN d > start THEN d - start ELSE 0 END", np.maximum(DAYS, 0)),
    ],
)
def test_difference_follows_time_unit(dtype, time_unit, unit_days, x, expected_days):
    fits = groupfit.fit(TABLE.cast({"d": dtype}), x=x, y="y", time_unit=time_unit).fits
    assert fits["slope"][0] == pytest.approx(np.polyfit(expected_days / unit_days, TABLE["y"], 1)[0], rel=1e-12)


def test_conditions_keys_and_date_arithmetic_stay_in_days():
    options = {"y": "y", "time_unit": "week"}
    assert groupfit.fit(TABLE, x="d", where="d - start > 30", **options).fits["n"][0] == 3
    assert groupfit.fit(TABLE, x="d", by="d - start", **options).fits.to_series().to_list() == list(DAYS)
    for x, expected in {
        "(d - start) * (d - start > 30)": DAYS * (DAYS > 30) / 7,
        "date_diff('day', start, d) / 10": DAYS / 10,
        "start + (d - start)::int": TABLE["d"].to_physical().to_numpy() / 7,
        "y - y * 3": -2 * TABLE["y"].to_numpy(),
    }.items():
        assert groupfit.fit(TABLE, x=x, **options).fits["x_mean"][0] == pytest.approx(expected.mean())


@pytest.mark.parametrize("x", ["(d - start) / 365.25", "least(d - start, 90)", "d - start - y", "(d - start)::int"])
def test_number_of_unknown_unit_beside_a_difference_is_rejected(x):
    assert groupfit.fit(TABLE, x=x, y="y").fits["status"][0] == "ok"
    with pytest.raises(groupfit.UsageError, match='time_unit="year".*date_diff'):
        groupfit.fit(TABLE, x=x, y="y", time_unit="year")


def test_predictions_use_the_unit_of_the_stored_fit():
    hinge = np.maximum(DAYS, 0)
    expected = np.polyval(np.polyfit(hinge, TABLE["y"], 1), hinge)
    groupfit.fit(TABLE, x=HINGE, y="y", by="start", time_unit="year", out="years")
    groupfit.rollup("years", out="rolled")
    # Before 0.4.0 the difference was in days under any time_unit, and run.json had no scaled_terms.
    groupfit.fit(TABLE, x=HINGE, y="y", out="old")
    for path in Path("old").rglob("run.json"):
        summary = json.loads(path.read_text())
        summary["model"]["time_unit"] = "year"
        summary.pop("scaled_terms", None)
        path.write_text(json.dumps(summary))
    for result in ("years", "rolled", "old"):
        assert groupfit.predict(result, TABLE)["predicted"].to_numpy() == pytest.approx(expected)
