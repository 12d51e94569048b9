import json
from pathlib import Path

import polars as pl
import pytest

import groupfit
from groupfit.runtime.engine import Engine
from groupfit.sources.readers.csv import reader
from oracle import assert_same_fits, make_regression_data

FITS = {
    "a": {"x": "x", "y": "y", "by": "g"},
    "b": {"x": ["ln(w)", "late"], "y": "z", "by": "code", "where": "g > 0"},
    "c": {"x": "x", "y": "y", "by_file": True, "absorb": "g"},
    "d": {"x": "z", "y": "y", "time": "g", "window": 2},
}


def run_job(fits, data, **options):
    data = data.with_columns(late=pl.when(pl.int_range(pl.len()) < 2900).then(pl.lit("1")).otherwise(pl.lit("2.5")))
    data.with_columns(code=pl.when(late="1").then(pl.lit("7")).otherwise(pl.lit("007"))).write_csv("a.csv", **options)
    tables = [
        f"[fits.{name}]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in fit.items())
        for name, fit in fits.items()
    ]
    Path("job.toml").write_text('out = "out"\n[defaults]\nsource = "a.csv"\n' + "".join(tables))
    return groupfit.run("job.toml")


@pytest.mark.parametrize("is_spilled", [False, True])
def test_fits_of_a_job_parse_the_source_once(monkeypatch, is_spilled):
    passes, iter_loaders = [], reader.CsvReader.iter_loaders
    monkeypatch.setattr(
        reader.CsvReader, "iter_loaders", lambda *arguments: passes.append(1) or iter_loaders(*arguments)
    )
    if is_spilled:
        monkeypatch.setattr(Engine, "spool_budget_bytes", 0)
    results = run_job({name: FITS[name] for name in "acd"}, make_regression_data(0, rows=3000))
    assert len(passes) == 1
    for name, result in results.items():
        assert_same_fits(result.fits, groupfit.fit("a.csv", **FITS[name]).fits)


@pytest.mark.parametrize("options", [{}, {"separator": ";", "decimal_comma": True}], ids=str)
@pytest.mark.parametrize("invalid_fit", [{"y": "absent"}, {"y": "text"}, {"y": "y +"}], ids=str)
def test_invalid_fit_does_not_affect_the_others(invalid_fit, options):
    fits = {"bad": invalid_fit} | {name: fit for name, fit in FITS.items() if name != "b" or not options}
    with pytest.raises(groupfit.JobError) as caught:
        run_job(fits, make_regression_data(0, rows=3000).with_columns(text=pl.lit("words")), **options)
    assert list(caught.value.errors) == ["bad"]
    for name, result in caught.value.results.items():
        assert_same_fits(result.fits, groupfit.fit("a.csv", **FITS[name]).fits)
