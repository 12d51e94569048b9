"""The unified schema is independent of the batches and of the order in which files arrive."""

import random
from datetime import date
from pathlib import Path

import polars as pl
import pytest

import groupfit
from oracle import assert_same_fits, write_data_file

FILES = {
    "plain": "g\tx\ty\na\t1\t2\na\t2\t5\n",
    "points": "g\tx\ty\na\t1.5\t2.25\na\t3\t1\n",
    "ambiguous": "g\tx\ty\na\t1.150\t2\na\t2.250\t3\n",
    "commas": "g\tx\ty\na\t1.050,5\t2\na\t7\t4\n",
    "percent": "g\tx\ty\na\t4\t10%\n",
    "dollars": "g\tx\ty\na\t5\t$10\n",
    "euros": "g\tx\ty\na\t6\t€11\n",
    "coded": "g\tx\ty\na\t202401\t1\na\t202402\t3\n",
    "iso key": "g\tx\ty\n2024-03-21\t8\t1\n",
    "other key": "g\tx\ty\n21/03/2024\t9\t2\n",
    "padded key": "g\tx\ty\na \t10\t2\n",
    "missing": "g\tx\ty\na\tNA\t\n",
}


def fit_or_get_error_cause(**options):
    try:
        return groupfit.fit("d", x="x", y="y", by="g", **options).fits
    except groupfit.DataError as error:
        [cause] = [
            phrase for phrase in ("decimal=", "one unit", "date_format", "no usable row") if phrase in str(error)
        ]
        return cause


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_refresh_matches_full_run_for_any_arrival_order(seed):
    rng, error_count = random.Random(seed), 0
    Path("d").mkdir()
    for name in rng.sample(sorted(FILES), 4):
        Path(f"d/{rng.random()}.tsv").write_text(FILES[name])
        refreshed, full = fit_or_get_error_cause(out="out"), fit_or_get_error_cause()
        error_count += isinstance(full, str)
        if isinstance(full, str):
            assert isinstance(refreshed, str)
            assert refreshed == full or error_count > 1  # of two errors, either may be raised
        else:
            assert_same_fits(refreshed, full)


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("ambiguous,commas", "decimal="),
        ("plain,percent", "one unit"),
        ("dollars,euros", "one unit"),
        ("iso key,other key", "date_format"),
    ],
)
@pytest.mark.parametrize("step", [1, -1])
def test_refresh_rejects_a_conflicting_file_on_arrival(names, cause, step):
    Path("d").mkdir()
    for arrival, name in enumerate(names.split(",")[::step]):
        Path(f"d/{name}.tsv").write_text(FILES[name])
        result = fit_or_get_error_cause(out="out")
        assert result == cause if arrival else isinstance(result, pl.DataFrame)


def test_date_format_unifies_keys_across_file_formats():
    Path("a.tsv").write_text(FILES["iso key"])
    Path("b.tsv").write_text(FILES["other key"])
    for name, key in (("c", "21/03/2024"), ("d", date(2024, 3, 21))):
        pl.DataFrame({"g": [key], "x": 1, "y": 1}).write_parquet(f"{name}.parquet")
    fits = groupfit.fit(".", x="x", y="y", by="g", date_format="%d/%m/%Y").fits
    assert fits.select("g", "n").rows() == [(date(2024, 3, 21), 4)]


def test_summary_reports_keys_that_differ_only_in_case(cli):
    Path("a.csv").write_text("g,x,y\nOslo,1,1\nOSLO,1,1\nRome,1,1\n")
    assert groupfit.fit("a.csv", x="x", y="y", by="g").summary["keys_differing_in_case"] == {"g": 1}
    assert "letter case" in cli("fit", "a.csv", "--x", "x", "--y", "y", "--by", "g").stdout


@pytest.mark.parametrize("code", ["-999", "-99.9"])
@pytest.mark.parametrize("kind", [pl.Float32, pl.Float64, pl.Decimal(9, 2), pl.String, "csv"], ids=str)
def test_numeric_na_value_matches_every_stored_type(kind, code):
    data = pl.DataFrame({"x": ["1", f"{float(code):.2f}", "3", "5"], "y": [1, 2, 4, 5]})
    data.write_csv("data") if kind == "csv" else data.cast({"x": kind}).write_parquet("data")
    for x in ("x", "x * 1"):
        assert groupfit.fit("data", x=x, y="y", na=code).fits.select("n", "n_dropped", "x_mean").row(0) == (3, 1, 3)


LEVELS = {"integers": ["1", "2"], "floats": ["1.0", "2.50"], "words": ["a", "2.50"], "booleans": ["TRUE", "false"]}
LEVELS["dates"] = ["2026-01-01", "2026-01-02"]


@pytest.mark.parametrize("location", ["column", "directory"])
@pytest.mark.parametrize(
    ("arrivals", "level_count"),
    [
        ("floats,words", 3),
        ("words,booleans", 4),
        ("integers,dates", 4),
        ("integers,floats", 3),
        ("booleans,integers", 3),
        ("floats,booleans", 3),
        ("floats,integers,words", 5),
    ],
)
def test_refresh_infers_levels_as_a_full_run_does(arrivals, level_count, location):
    rng, model = random.Random(0), {"x": "x", "y": "y", "absorb": "level"}
    for arrival in arrivals.split(","):
        for level in LEVELS[arrival]:
            rows = pl.DataFrame({"x": [1, 2, 4], "y": [rng.random() for _ in range(3)]})
            if location == "column":
                write_data_file(rows.with_columns(level=pl.lit(level)), f"d/{arrival}-{level}.csv")
            else:
                write_data_file(rows, f"d/level={level}/{arrival}.parquet")
        refreshed = groupfit.fit("d", out="out", **model)
    assert_same_fits(refreshed.fits, groupfit.fit("d", **model).fits)
    assert len(refreshed.effects) == level_count


def test_float_levels_and_text_levels_are_incompatible():
    write_data_file(pl.DataFrame({"level": [1.5], "x": 1, "y": 1}), "d/a.parquet")
    write_data_file(pl.DataFrame({"level": ["a"], "x": 1, "y": 1}), "d/b.csv")
    with pytest.raises(groupfit.DataError, match="these types are incompatible"):
        groupfit.fit("d", x="x", y="y", absorb="level")
