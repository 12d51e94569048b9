from dataclasses import replace
from fractions import Fraction
from itertools import product
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import groupfit
from groupfit.aggregation import aggregate, strategy
from groupfit.estimation.fixed_effects import demeaning
from groupfit.runtime.engine import Engine
from oracle import assert_same_fits, fit_exact_line, make_regression_data
from panels import DESIGNS, SE_OPTIONS, assert_matches_dummy_regression, fit_with_dummies, make_panel


@pytest.mark.parametrize(("seed", "names"), list(enumerate(product(DESIGNS, SE_OPTIONS))), ids=str)
def test_every_design_and_covariance_type_matches_dummy_regression(seed, names, monkeypatch):
    model = (
        DESIGNS[names[0]]
        | SE_OPTIONS[names[1]]
        | {"y": ["y", "v"][: 1 + seed % 2], "weights": "w" if seed % 4 > 1 else None}
    )
    data = make_panel(seed)
    if "absorb" in model and names[1] == "hc3":
        with pytest.raises(groupfit.UsageError, match="Leverage"):
            groupfit.fit("absent", **model)
        return
    assert_matches_dummy_regression(groupfit.fit(data, by="g", **model), data, **model)
    monkeypatch.setattr(Engine, "choose_batch_size", lambda *_, **__: 40)
    monkeypatch.setattr(Engine, "spool_budget_bytes", 0)
    Path("d").mkdir()
    for file_index, rows in enumerate(data.sort("year", "kind").iter_slices(500)):  # each file adds new levels
        rows.write_csv(f"d/{file_index}.csv") if file_index else rows.write_parquet("d/0.parquet")
        result = groupfit.fit("d", by="g", out="out", **model)
    assert_matches_dummy_regression(result, data, **model)
    if not names[1].startswith("hc"):
        assert result.summary["files_read"] == 1
        assert_same_fits(groupfit.rollup(result).terms, groupfit.fit(data, **model).terms)


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("model", [{"x": "x", "absorb": "level"}, {"x": ["x", "C(level)"]}], ids=str)
@pytest.mark.parametrize("seed", range(4))
def test_huge_offsets_between_levels_lose_no_precision(seed, model, weights):
    rng, rows = np.random.default_rng(seed), 60
    level, x = rng.integers(0, 12, rows), rng.normal(size=rows)
    offsets = 10.0 ** rng.uniform(0, 11, (2, 12))
    y = 3 * x + rng.normal(size=rows) * 10.0**-seed + offsets[1, level]
    data = pl.DataFrame(
        {
            "level": level,
            "x": x + offsets[0, level],
            "y": y,
            "w": rng.uniform(0.1, 9, rows),
            "c": rng.integers(0, 3, rows),
        }
    )
    lines = [
        fit_exact_line(level_rows["x"], level_rows["y"], weights and level_rows["w"])
        for level_rows in data.partition_by("level")
    ]
    sxx, syy = (sum(line[name] for line in lines) for name in ("sxx", "syy"))
    sxy = sum(line.get("slope", Fraction(0)) * line["sxx"] for line in lines)
    for cluster_by in ([], "c"):
        result = groupfit.fit(data, y="y", weights=weights, cluster_by=cluster_by, **model)
        assert result.terms.filter(term="x")["estimate"][0] == pytest.approx(float(sxy / sxx), rel=1e-9)
        assert result.fits["sse"][0] == pytest.approx(float(syy - sxy**2 / sxx), rel=1e-9)


def make_connected_panel(shape, length=150):
    rng = np.random.default_rng(0)
    a = np.arange(length).repeat(6)
    b = {
        "chain": a + np.tile([0, 0, 0, 1, 1, 1], length),
        "islands": a // 5 * 3 + rng.integers(0, 3, len(a)),
        "nested": a // 4,
    }[shape]
    x = rng.normal(size=len(a)) + a * 0.1 + np.sin(b)
    y = x + 50 * np.cos(a) + b + rng.normal(size=len(a))
    return pl.DataFrame(
        {"g": 0, "a": a, "b": b, "x": x, "y": y, "w": 10 ** rng.uniform(-1, 1, len(a)), "sum": a / 7 + np.sqrt(b)}
    )


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("shape", ["chain", "islands", "nested"])
def test_weakly_connected_and_disconnected_panels_match_dummy_regression(shape, weights):
    data, model = make_connected_panel(shape), {"absorb": ["a", "b"], "y": ["y"], "weights": weights}
    result = groupfit.fit(data, by="g", x="x", out="out", **model)
    assert_matches_dummy_regression(result, data, x=["x"], **model)
    fit, _, _ = fit_with_dummies(data, "y", ["x"], ["a", "b"], weights=weights)
    np.testing.assert_allclose(groupfit.predict(result, data)["predicted"], fit.fittedvalues, rtol=0, atol=1e-7)
    assert groupfit.fit(data, x="sum", **model).fits["status"][0] == "constant_x"
    with_aliased_x = groupfit.fit(data, x=["sum", "x"], **model)
    assert with_aliased_x.fits.select("status", "dropped_terms").row(0) == ("collinear", "sum")
    assert with_aliased_x.terms["estimate"].to_list() == [None, pytest.approx(result.fits["slope"][0], rel=1e-8)]


def test_a_panel_that_does_not_converge_gets_a_status(monkeypatch):
    monkeypatch.setattr(demeaning, "MAX_STEPS", 20)
    data = pl.concat([make_connected_panel("chain"), make_connected_panel("nested").with_columns(g=1)])
    fits = groupfit.fit(data, by="g", x="x", y="y", absorb=["a", "b"]).fits
    assert (fits["status"].to_list(), fits["slope"][0]) == (["not_converged", "ok"], None)


@pytest.mark.parametrize("design", [name for name in DESIGNS if name != "origin"])
def test_predictions_and_effects_match_dummy_regression(design):
    data, model = make_panel(1, groups=1), DESIGNS[design] | {"y": "y", "weights": "w"}
    fit, rows, _ = fit_with_dummies(data, **model)
    result = groupfit.fit(data, cluster_by="region" if design == "one x" else [], out="out", **model)
    predictions = groupfit.predict(result, rows.drop("region"))
    np.testing.assert_allclose(predictions["predicted"], fit.fittedvalues, rtol=1e-8)
    if design == "one x":
        robust = fit.get_robustcov_results("cluster", groups=rows["region"].to_numpy(), use_t=True)
        line = np.column_stack([np.ones(len(rows)), rows["x"]])
        np.testing.assert_allclose(predictions["mean_low"], robust.t_test(line).conf_int()[:, 0], rtol=1e-8)
    elif len(model.get("absorb", ())) < 2:
        np.testing.assert_allclose(predictions["mean_low"], fit.get_prediction().conf_int()[:, 0], rtol=1e-8)
    else:
        assert predictions["mean_low"].null_count() == len(rows)
        level = sum(
            rows[name].cast(str).replace_strict(*result.effects.filter(effect=name).select("level", "estimate"))
            for name in model["absorb"]
        )
        np.testing.assert_allclose(
            level + rows.select("x", "z").to_numpy() @ result.terms["estimate"].to_numpy(), fit.fittedvalues
        )
    if design not in ("mean", "one x"):
        unseen = groupfit.predict(result, rows.head(1).with_columns(firm=pl.lit("new"), kind=pl.lit("new")))
        assert unseen.select("fit_status", "predicted").row(0) == ("unknown_level", None)


@pytest.mark.parametrize("se_name", ["classical", "hc1", "by firm"])
def test_dependent_terms_are_dropped_in_the_order_given(se_name):
    data = (
        make_panel(2)
        .with_columns(flag=(pl.col("g") > 0) & (pl.col("z") > 5), late=pl.col("kind") == "c")
        .cast({"flag": int, "late": int})
    )
    result = groupfit.fit(data, x=["flag", "late", "x", "C(kind)", "x + late"], y="y", by="g", **SE_OPTIONS[se_name])
    assert result.fits["dropped_terms"].to_list() == ["flag, kind=c, x + late", *["kind=c, x + late"] * 2]
    rows = data.filter(g=0).with_columns((pl.col("kind") == "b").cast(int).alias("kind=b"))
    _, _, terms = fit_with_dummies(rows, "y", ["late", "x", "kind=b"], **SE_OPTIONS[se_name])
    actual = result.terms.filter(g=0).drop_nulls("estimate").select("term", "estimate", "se").rows()
    assert actual == [(name, pytest.approx(estimate), pytest.approx(se)) for name, estimate, se, _ in terms]


@pytest.mark.parametrize(
    "model", [{"x": ["x"]}, {"x": ["x", "C(kind)"]}, {"x": ["x", "z"], "no_intercept": True}], ids=str
)
def test_overall_f_test_matches_statsmodels(model):
    data = make_panel(3, rows=30, groups=1)
    fit, _, _ = fit_with_dummies(data, "y", **model)
    assert groupfit.fit(data, y="y", **model).fits.select("f_statistic", "f_p").row(0) == pytest.approx(
        (fit.fvalue, fit.f_pvalue)
    )


@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize("se_name", ["classical", "hc1", "two ways", "newey-west"])
def test_groups_with_zero_or_one_usable_row_do_not_affect_other_groups(design, se_name, monkeypatch):
    monkeypatch.setattr(Engine, "choose_batch_size", lambda *_, **__: 1)
    data = make_panel(4, rows=400, groups=1).drop_nulls("firm")
    data = pl.concat(
        [data.head(3).with_columns(g=-1, y=None), data, data.head(1).with_columns(g=1)], how="vertical_relaxed"
    )
    fits = groupfit.fit(data, y="y", by="g", **DESIGNS[design] | SE_OPTIONS[se_name]).fits
    has_dummy_on_one_unit = design == "two categories" and se_name in ("two ways", "newey-west")  # both sum by year
    assert fits["status"].to_list()[:2] == ["too_few_rows", "no_inference" if has_dummy_on_one_unit else "ok"]
    assert fits.select("n", "n_dropped", "sigma").rows()[::2] == [(0, 3, None), (1, 0, None)]


def test_single_cluster_gives_null_standard_errors():
    fits = groupfit.fit(make_regression_data(0), x="x", y="y", by="g", cluster_by="g").fits
    assert fits.select("status", "n_clusters", "slope_se", "slope_p").row(0) == ("no_inference", 1, None, None)


def test_errors_for_too_many_levels_and_for_text_x_name_a_remedy():
    data = make_regression_data(0, rows=2000).with_columns(level=pl.int_range(pl.len()) % 101, name=pl.lit("a"))
    assert groupfit.fit(data, x=["x", "C(level)"], y="y", where="level > 0", se="hc1").terms["se"].count() == 101
    with pytest.raises(groupfit.DataError, match='limit is 100.*absorb="level"'):
        groupfit.fit(data, x="C(level)", y="y")
    for x in ("name", "upper(name)"):
        with pytest.raises(groupfit.DataError, match=r"C\(.*name"):
            groupfit.fit(data, x=x, y="y")


def test_single_row_strategy_is_correct_for_multirow_cells(monkeypatch):
    monkeypatch.setattr(
        aggregate, "choose_strategy", lambda rows: replace(strategy.choose_strategy(rows), has_single_row_groups=True)
    )
    data, model = make_panel(6), DESIGNS["two effects"] | SE_OPTIONS["by firm"] | {"y": ["y", "v"]}
    assert_matches_dummy_regression(groupfit.fit(data, by="g", **model), data, **model)


def test_standard_error_that_the_effects_force_to_zero_is_null(root):
    rows = pl.read_csv(root / "data/gapminder.csv")
    formula = "lifeExp ~ log(gdpPercap) | country + year"
    fits = groupfit.fit(rows, formula=formula, by="continent", cluster_by="country").fits
    assert fits.filter(pl.col("slope_p").is_null())["continent", "n_clusters"].rows() == [("Oceania", 2)]
