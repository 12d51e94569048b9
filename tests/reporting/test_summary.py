"""The summary that `fit` prints and that the report starts with."""

import re
import shlex
from dataclasses import dataclass, replace
from datetime import date
from typing import Annotated

import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

import groupfit
from groupfit.cli.commands import app
from groupfit.config.declaration import Option, get_declared_options
from groupfit.config.model import Model
from groupfit.config.model_options import ModelOptions
from groupfit.config.options import ReadOptions
from groupfit.config.spelling import current_interface
from groupfit.reporting import descriptions, text
from oracle import make_regression_data

ROLLING = {"time": "g", "window": "4"}
INSTRUMENTED = {"endogenous": "z", "instrument": "w"}
# For each option of a model: what else it needs, a value, and what that value adds to the summary.
CASES = {
    "x": ({}, "z", "y ~ z"),
    "y": ({}, "z", "z ~ x"),
    "formula": ({}, "w ~ z", "w ~ z"),
    "absorb": ({}, "g", "| g"),
    "by": ({}, "g", "by g"),
    "by_file": ({}, True, "by file"),
    "where": ({}, "z < 0.5", "z < 0.5"),
    "family": ({"y": "w"}, "poisson", "poisson"),
    "link": ({"y": "(z > 0)::int", "family": "binomial"}, "probit", "probit"),
    "loss": ({}, "huber", "huber"),
    "series_by": ({"x": "lag(x, '1obs')", "time": "z"}, "g + 1", "g + 1"),
    "offset": ({}, "ln(w)", "ln(w)"),
    "weights": ({}, "1 / w", "1 / w"),
    "counts": ({}, "g + 1", "g + 1"),
    "endogenous": (INSTRUMENTED, "g", "| g ~ w"),
    "instrument": (INSTRUMENTED, "g", "| z ~ g"),
    "no_intercept": ({}, True, "x - 1"),
    "se": ({"y": "w", "family": "poisson"}, "classical", "classical"),
    "cluster_by": ({}, "g", "clustered by g"),
    "lags": ({"se": "newey-west", "time": "g"}, 0, "0 lags"),
    "test": ({}, "two: x = 2", "two: x = 2"),
    "holdout": ({}, "g = 4", "g = 4"),
    "confidence": ({}, 0.9, "0.9"),
    "min_n": ({}, 17, "17"),
    "time_unit": ({"x": "day"}, "week", "weeks"),
    "time": (ROLLING, "g + 1", "of g + 1"),
    "window": (ROLLING, "2", "2 of g"),
    "half_life": ({"time": "g", "half_life": "4"}, "2", "2 of g"),
    "every": (ROLLING, "2", "every 2"),
    "backtest": (ROLLING, True, "Backtest"),
    "covariance": ({}, True, "Covariance"),
}


def get_summary_header(result):
    return repr(result).partition("\n\n")[0]


@pytest.mark.parametrize("name", get_declared_options(ModelOptions))
def test_every_model_option_appears_in_the_summary(name):
    make_regression_data(0).with_columns(day=pl.lit(date(2026, 1, 1)) + pl.duration(days="g")).write_parquet(
        "rows.parquet"
    )
    required_options, value, expected_text = CASES[name]
    base = {"x": "x", "y": "y"} | required_options
    assert expected_text not in get_summary_header(groupfit.fit("rows.parquet", **base))
    assert expected_text in get_summary_header(
        groupfit.fit("rows.parquet", **({} if name == "formula" else base) | {name: value})
    )


@pytest.mark.parametrize("option", get_declared_options(ReadOptions).values(), ids=lambda option: option.name)
def test_every_read_option_appears_in_the_summary(option):
    result = groupfit.fit(make_regression_data(0), x="x", y="y")
    assert "Reading" not in text.describe_run(result.result_set)
    value, expected_argument = {bool: (True, ""), int: (3, " 3"), list: (["a b"], ' "a b"')}.get(
        option.value_type, ("a", " a")
    )
    result.summary["reading"][option.name] = value
    with current_interface.set("cli"):
        assert text.describe_run(result.result_set)["Reading"] == option.flag + expected_argument


def test_new_model_option_appears_without_custom_formatting():
    @dataclass(frozen=True, kw_only=True)
    class ExtendedModel(Model):
        ridge_penalty: Annotated[float, Option(float, "SIZE", "")] = 0.0

    model = ExtendedModel.from_options(ModelOptions(y=("y",)))
    assert descriptions.describe_model_options(model, False) == {}
    assert descriptions.describe_model_options(replace(model, ridge_penalty=0.5), False) == {"Ridge penalty": "0.5"}


def test_summary_shows_formula_row_counts_and_statuses():
    rows = pl.DataFrame({"y": [1, 4, 2, 8, 5, 9], "a": [1, 2, 4, 7, 8, 13], "b": [0, 1] * 3, "s": [1, 1, 2, 2, 3, 3]})
    printed = repr(groupfit.fit(rows, formula="y ~ I(a + b) | s", cluster_by="s"))
    assert "y ~ (a + b) | s" in printed and "clustered by s" in printed and "intercept" not in printed
    assert "y ~ 1" in repr(groupfit.fit(rows, y="y"))
    assert re.search(r"s=1 .* s=2\n", repr(groupfit.fit(rows, formula="y ~ C(s, ref = 2)")))
    assert "4 used, 0 dropped, 2 held out" in repr(groupfit.fit(rows, x="a", y="y", holdout="s = 3"))
    assert "no_inference: Fitted, but" in repr(groupfit.fit(rows, x="a", y="y", cluster_by="s > 0"))


def test_a_long_formula_keeps_its_effects_and_keys():
    result = groupfit.fit(
        make_regression_data(0), x=[f"sin({k} * x)" for k in range(1, 41)], y="y", absorb="z > 0", by="g"
    )
    assert "sin(11 * x) + … (29 more) | z > 0 by g" in get_summary_header(result)


@pytest.mark.parametrize(
    ("options", "offers_poisson"),
    [
        (["--y", "ln(units)"], True),
        (["--y", 'log10("units sold")', "--where", "x > 8 OR z > 0"], True),
        (["--y", "ln(units)", "--y", "ln(w)"], True),
        (["--y", "ln(units)", "--y", "y"], False),
        (["--y", "ln(units)", "--time", "t", "--window", "all"], False),
        (["--y", "ln(units)", "--endogenous", "z", "--instrument", "z + w / 9"], False),
        (["--y", "sqrt(units - 1)"], False),
        (["--y", "ln(units) - ln(w)"], False),
        (["--y", "(units - 1) ^ 0.5"], False),
    ],
    ids=str,
)
def test_each_suggested_remedy_for_undefined_y_succeeds(options, offers_poisson):
    units = np.random.default_rng(0).poisson(1.5, 600)
    make_regression_data(0, rows=600).with_columns(pl.Series("units sold", units), units=units, t=1).write_parquet(
        "rows.parquet"
    )

    def run_fit_command(*options):
        with current_interface.set("cli"):  # CliRunner skips the entry point, which sets this
            process = CliRunner().invoke(app, ["fit", "rows.parquet", "--x", "x", "--by", "g", *options])
        assert process.exit_code == 0, process.exception
        return process.stdout

    [advice] = re.findall("^y_undefined: .*", run_fit_command(*options), re.MULTILINE)
    remedies = [[*options, *shlex.split(re.search(r"pass (--where .*)\.$", advice)[1])]]
    if poisson := re.search("pass --family poisson with (.*) as y", advice):
        others = options[2 * options.count("--y") :]
        remedies.append(["--family", "poisson", *others, *(f"--y={y}" for y in poisson[1].split(" and "))])
    assert bool(poisson) == offers_poisson
    for remedy in remedies:
        assert re.search(r"^\w+ +(\d+): \1 ok$", run_fit_command(*remedy), re.MULTILINE)
        assert "--where" not in options or "x > 8 OR z > 0" in run_fit_command(*remedy)


def test_results_of_earlier_releases_print_and_report(root):
    assert "Weights w" in get_summary_header(groupfit.load(root / "tests/storage/format_2/weighted"))
    assert "| (a^b)" in get_summary_header(groupfit.load(root / "tests/storage/format_2/power")).replace(" ^ ", "^")
    result = groupfit.load(root / "tests/storage/format_1")
    assert get_summary_header(result).splitlines() == [
        "Model   y ~ x by g",
        "Rows    6 used, 0 dropped",
        "Groups  2: 2 ok",
    ]
    [line] = result.plot(result.fits["g"][0]).to_dict()["datasets"]["line"]
    assert line["eta_low"] == pytest.approx(result.fits["intercept"][0] + result.fits["slope"][0] * line["x_low"])
    groupfit.report(result, out="old.html")
