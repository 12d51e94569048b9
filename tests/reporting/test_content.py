"""The data of a report page: selected fits, lines and sampled points."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from polars.testing import assert_frame_equal

import groupfit
from groupfit.config.options import ResourceOptions
from groupfit.reporting import chart_data, points, selection
from groupfit.reporting.content import build_page_data
from groupfit.runtime.engine import start_engine
from oracle import make_regression_data
from panels import DESIGNS, make_panel


def build_page(result, groups=(), include_points=True):
    with start_engine(ResourceOptions(), private=True) as engine:
        return build_page_data(result.result_set, engine, list(groups), include_points)


@pytest.mark.parametrize("by", [[], ["g"]])
@pytest.mark.parametrize(
    "model",
    [*DESIGNS.values(), {"x": "x", "time": "year", "window": 3}, {"x": ["x", "z"], "time": "year", "window": "4obs"}],
    ids=str,
)
def test_each_fit_has_its_own_points_with_fitted_values_on_its_line(model, by):
    result = groupfit.fit(make_panel(0, rows=400), y=["y", "v"], by=by, weights="w", **model)
    page = build_page(result)
    fits = page["lines"].with_row_index("fit")
    assert page["terms"]["estimate"].sort().equals(result.terms["estimate"].sort())
    sampled = page["points"].join(fits, "fit")
    assert (
        sampled.group_by("fit").len().sort("fit")["len"].to_list()
        == result.fits["n"]
        .filter(result.fits["sse"].is_not_null() | (len(model.get("x", "")) == 1 and "absorb" not in model))
        .to_list()
    )
    sampled = sampled.drop_nulls("fitted")
    fraction = ((sampled["x"] - sampled["x_low"]) / (sampled["x_high"] - sampled["x_low"])).fill_nan(0)
    assert fraction.is_between(0, 1).all()
    on_line = sampled["eta_low"] + fraction * (sampled["eta_high"] - sampled["eta_low"])
    np.testing.assert_allclose(sampled["fitted"], on_line, atol=1e-8)


def test_point_limit_is_split_between_fits_and_keeps_the_most_influential_row(monkeypatch):
    monkeypatch.setattr(points, "MAX_POINTS", 50)
    data = make_regression_data(0, rows=2000)
    page = build_page(groupfit.fit(data, x="x", y="y", by="g"))
    assert page["points"].group_by("fit").len()["len"].to_list() == [10] * 5
    for (g,), rows in data.group_by("g"):
        fit = sm.OLS(rows["y"].to_numpy(), sm.add_constant(rows["x"].to_numpy())).fit()
        influential_x = rows["x"][int(fit.get_influence().cooks_distance[0].argmax())]
        assert page["points"].filter(fit=g, is_influential=True)["x"].to_list() == [influential_x]
        assert page["lines"].select("x_low", "x_high").row(g) == (rows["x"].min(), rows["x"].max())


def test_rows_tied_for_highest_influence_are_not_oversampled(monkeypatch):
    monkeypatch.setattr(points, "MAX_POINTS_PER_FIT", 200)
    data = pl.DataFrame({"x": [0] * 4000 + [1] * 4000, "y": [0, 1] * 2000 + [1, 0, 0, 0] * 1000})
    sampled = build_page(groupfit.fit(data, x="x", y="y", family="binomial"))["points"]
    assert (len(sampled), sampled["is_influential"].sum()) == (200, 1)
    assert 10 < len(sampled.filter(x=1, y=1)) < 45  # an eighth of the rows


@pytest.mark.parametrize(
    "model",
    [
        {"x": "x", "se": "hc1"},
        {"x": "x", "cluster_by": "firm"},
        {"x": ["x", "C(kind)"], "absorb": "firm"},
        {"x": "x", "time": "year", "window": 3},
    ],
    ids=str,
)
@pytest.mark.slow
def test_partial_page_has_the_same_lines_as_the_full_page(monkeypatch, model):
    data = (
        make_panel(0, rows=300_000, groups=3).with_columns(g=pl.int_range(pl.len()) // 150).sample(fraction=1, seed=0)
    )
    data = data.with_columns(g=pl.when(pl.col("g") > 0).then(pl.format("g{}", "g")))
    result = groupfit.fit(data, y=["y", "v"], by="g", **model)
    full_page = build_page(result)
    monkeypatch.setattr(selection, "MAX_FITS", 300)
    partial_page = build_page(result, ["NULL"])
    positions = partial_page["fits"]["position"]
    assert (len(positions), partial_page["fits"]["key0"][partial_page["requested"][0]]) == (300, None)
    assert_frame_equal(partial_page["lines"], full_page["lines"][positions], rel_tol=1e-6)
    sampled = partial_page["points"].group_by("fit").len().sort("fit")
    assert sampled["len"].to_list() == partial_page["fits"]["n"].to_list()


@pytest.mark.parametrize("max_fits", [10**6, 20])
@pytest.mark.parametrize(
    "model", [{"x": "x", "se": "hc1"}, {"x": ["x", "C(kind)"]}, {"x": "x", "time": "year", "window": 3}], ids=str
)
def test_groups_are_loaded_in_batches_when_memory_is_short(monkeypatch, model, max_fits):
    data = make_panel(0, rows=1200).with_columns(g=(pl.int_range(pl.len()) % 12).replace(0, None))
    result = groupfit.fit(data, y=["y", "v"], by="g", **model)
    expected = build_page(result)
    loaded_fit_counts, create_scorer = [], chart_data.ResultScorer

    def record_scorer(*arguments):
        scorer = create_scorer(*arguments)
        loaded_fit_counts.append(len(scorer.loader.keys))
        return scorer

    monkeypatch.setattr(chart_data, "ResultScorer", record_scorer)
    monkeypatch.setattr(chart_data, "STATS_MEMORY_FRACTION", 1e-15)
    monkeypatch.setattr(points, "MAX_PAIRS_PER_BATCH", 50)
    monkeypatch.setattr(selection, "MAX_FITS", max_fits)
    actual = build_page(result)
    assert len(loaded_fit_counts) > 1
    assert max(loaded_fit_counts) == result.fits["g"].value_counts()["count"].max()
    positions = actual["fits"]["position"]
    assert_frame_equal(actual["lines"], expected["lines"][positions], rel_tol=1e-6)
    assert_frame_equal(
        actual["points"].with_columns(fit=positions.gather(actual["points"]["fit"])).sort("fit", "y"),
        expected["points"].filter(pl.col("fit").is_in(positions.to_list())).sort("fit", "y"),
    )


def test_selection_above_max_fits_keeps_extremes_and_every_status(monkeypatch):
    monkeypatch.setattr(selection, "MAX_FITS", 1000)
    result = groupfit.fit(make_regression_data(1, rows=20_000, groups=3000), x="x", y=["y", "w"], by="g")
    page = build_page(result, ["17"])
    selected = result.fits[page["fits"]["position"]]
    assert (len(selected), set(selected["status"])) == (1000, set(result.fits["status"]))
    for column in ("slope", "intercept_se", "r2", "n"):
        for response in ("y", "w"):
            extremes = [
                table.filter(response=response)[column].drop_nulls().sort().gather([0, 1, 2, -3, -2, -1])
                for table in (selected, result.fits)
            ]
            assert extremes[0].equals(extremes[1])
    assert "1,000 of" in page["notes"][0]
    assert page["fits"]["key0"].gather(page["requested"]).to_list() == ["17", "17"]


def test_result_renders_as_text_html_chart_and_report():
    result = groupfit.fit(make_regression_data(0).with_columns(g=pl.format("<b>{}", "g")), x="x", y="y", by="g")
    assert "Groups  5: 5 ok" in repr(result)
    assert "&lt;b&gt;3" in result._repr_html_()
    datasets = result.plot("<b>3").to_dict()["datasets"]
    [line] = datasets["line"]
    assert len(datasets["points"]) == result.fits["n"][3]
    slope = (line["eta_high"] - line["eta_low"]) / (line["x_high"] - line["x_low"])
    assert slope == pytest.approx(result.fits["slope"][3])
    assert groupfit.fit(make_regression_data(0), x="x", y="y").plot().to_dict()["datasets"]["points"]
    with pytest.raises(groupfit.UsageError, match='as in "<b>0"'):
        result.plot("none")
    groupfit.report(result, out="page.html")
    assert [path.name for path in Path().iterdir()] == ["page.html"]
