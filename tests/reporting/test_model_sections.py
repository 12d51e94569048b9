"""The report's sections for categories, hypothesis tests, holdouts and GLMs, in a real browser."""

import numpy as np
import polars as pl
import pytest

from browsing import (
    FIT_NAME_SELECTOR,
    count_marks,
    fit_frame,
    get_column_texts,
    get_mark_centers,
    get_texts,
    open_report,
    parse_numbers,
    sort_by_heading,
    wait_until_rendered,
)
from oracle import make_regression_data


def test_event_study_plots_levels_in_order_and_lists_tests(page):
    unit, period, g = (axis.ravel() for axis in np.meshgrid(range(20), [-10, -2, -1, 0, 1, 2, 10], range(21)))
    noise = np.random.default_rng(0).normal(size=len(unit))
    data = pl.DataFrame({"g": g, "unit": unit, "t": period, "d": unit % 2, "y": unit % 2 * (period >= 0) * 3 + noise})
    tests = ['pre: "t=-10:d" = 0, "t=-2:d" = 0', 'first: "t=0:d" = 3']
    result = fit_frame(data, x="i(t, d, ref = -1)", absorb=["unit", "t"], by="g", test=tests)
    open_report(page, group="1")
    assert get_texts(page, "#levels .role-axis-label text")[:7] == ["-10", "-2", "-1", "0", "1", "2", "10"]
    heights = get_mark_centers(page, "estimates", "y") - get_mark_centers(page, "base", "y")
    estimates = result.terms.filter(g=1)["estimate"].to_numpy()
    assert heights / heights[-1] == pytest.approx(estimates / estimates[-1], abs=0.01)
    assert np.searchsorted(get_mark_centers(page, "estimates", "x"), get_mark_centers(page, "base", "x")) == [2]
    assert get_column_texts(page, "relative to", "#terms") == ["t=-1"] * 6
    assert parse_numbers(get_column_texts(page, "p", "#tests")) == pytest.approx(
        list(result.tests.filter(g=1)["p"]), rel=6e-4
    )

    page.select_option("#term", "test pre")
    sort_by_heading(page, "F")
    page.click(FIT_NAME_SELECTOR)
    page.reload()
    wait_until_rendered(page)
    expected = result.tests.filter(test="pre").sort("f").head(10)
    assert get_texts(page, FIT_NAME_SELECTOR) == [str(key) for key in expected["g"]]
    assert parse_numbers(get_column_texts(page, "p")) == pytest.approx(list(expected["p"]), rel=6e-4)
    assert get_texts(page, "#distributions h3") == ["p of the test pre", "R²"]


def test_levels_keep_their_declared_order_and_each_fit_its_own_base(page):
    sizes = ["small", "medium, <b>", "large"]
    data = make_regression_data(0, groups=2).with_columns(size=pl.Series(sizes * 100, dtype=pl.Enum(sizes)))
    fit_frame(data.filter((pl.col("g") == 0) | (pl.col("size") != "small")), x=["C(size)", "x", "C(size):x"], by="g")
    open_report(page)
    for group, levels in enumerate([sizes, sizes[1:]]):
        page.locator(FIT_NAME_SELECTOR).nth(group).click()
        assert count_marks(page, "base") == 2
        for figure in page.locator("#levels figure").all():
            assert [text for text in figure.locator("svg text").all_text_contents() if text in sizes] == levels
            assert f"relative to size={levels[0]}." in figure.inner_text()
    page.select_option("#term", "size=large")
    assert get_column_texts(page, "relative to") == ["size=small", "size=medium, <b>"]
    assert sorted(get_texts(page, ".finding:has-text('size is large') .name small")) == [
        "relative to size=medium, <b>",
        "relative to size=small",
    ]


def test_histogram_says_that_base_levels_differ(page):
    data = make_regression_data(0, rows=1500, groups=21).with_columns(size=pl.int_range(pl.len()) % 3)
    fit_frame(data.filter((pl.col("g") == 0) | (pl.col("size") > 0)), x="C(size)", by="g")
    open_report(page, "#term=size=2")
    assert "2 different base levels" in page.inner_text("#distributions")


def make_data_with_final_shift():
    """Return 30 groups over six weeks, of which three shift in the last week by 9, 4 and 2.5."""
    data = make_regression_data(0, rows=9000, groups=30).with_columns(week=pl.int_range(pl.len()) % 6)
    shift = pl.col("g").replace_strict({3: 9.0, 11: 4.0, 20: 2.5}, default=0.0)
    return data.with_columns(y=pl.col("y") + shift * (pl.col("week") == 5))


def test_holdout_section_shows_the_scores_and_has_no_alarms(page):
    fits = fit_frame(make_data_with_final_shift(), by="g", holdout="week = 5").fits
    open_report(page, group="3")
    assert "there can be no alarms" in page.inner_text("#holdout")
    assert get_texts(page, "#holdout h3") == ["Holdout RMSE", "Holdout p"]
    shown = fits[[int(name) for name in get_texts(page, FIT_NAME_SELECTOR)]]
    assert parse_numbers(get_column_texts(page, "holdout RMSE")) == pytest.approx(list(shown["holdout_rmse"]), rel=6e-4)
    assert (count_marks(page, "observed"), count_marks(page, "held_out")) == fits["n", "holdout_n"].row(3)


def test_backtest_chart_marks_each_alarm(page):
    alarms = fit_frame(make_data_with_final_shift(), by="g", time="week", window=3, backtest=True).alarms
    expected = alarms.filter(pl.col("q") < 0.05)
    assert {3, 11} <= set(expected.filter(window_end=6)["g"])
    open_report(page, group="3")
    assert f"raises {len(expected)} alarms among 120" in page.inner_text("#holdout")
    assert f"end last, {len(expected.filter(window_end=6))} of 30" in page.inner_text("#holdout")
    shown = [int(text.split()[0]) for text in get_texts(page, "#plotted-groups button")]
    assert page.locator("#backtest-chart g.alarms_marks > *").count() == expected["g"].is_in(shown).sum() > 0
    page.click("#holdout button")
    assert len(get_texts(page, FIT_NAME_SELECTOR)) == len(expected)
    assert "Alarm" in page.inner_text("#fit-status")


@pytest.mark.parametrize(
    "options",
    [
        {"y": "sold", "family": "poisson", "offset": "ln(w)", "absorb": "shop", "cluster_by": "shop"},
        {"y": ["sold", "w"], "family": "poisson", "x": ["x", "C(shop)"], "holdout": "z > 0.8", "weights": "w"},
        {"y": "won", "family": "binomial", "counts": "shop + 1"},
        {"y": "won", "family": "binomial", "x": []},
        {"x": "z", "endogenous": "x", "instrument": "C(shop)", "absorb": "won"},
        {"offset": "z", "time": "shop", "half_life": 2},
        {"x": ["x", "C(won)"], "time": "shop", "window": 2, "backtest": True},
    ],
    ids=str,
)
def test_each_model_shows_its_own_metrics(page, options):
    rng = np.random.default_rng(1)
    data = make_regression_data(0, rows=900).with_columns(sold=rng.poisson(2, 900), won=rng.integers(0, 2, 900))
    result = fit_frame(data.with_columns(shop=rng.integers(0, 6, 900)), by="g", **options)
    open_report(page)
    metric, heading = ("deviance", "deviance") if "family" in options else ("r2", "R²")
    assert parse_numbers(get_column_texts(page, heading)) == pytest.approx(list(result.fits[metric].head(10)), rel=6e-4)
    assert count_marks(page, "observed") > 0
    assert "L" in page.get_attribute("g.fitted_marks path", "d")


def test_separated_groups_are_listed_and_drawn_without_a_curve(page):
    data = make_regression_data(0).with_columns(
        y=pl.when(g=0).then(pl.col("x") > 10).otherwise(pl.col("z") > 0).cast(pl.Int8)
    )
    fits = fit_frame(data, by="g", family="binomial").fits
    open_report(page, group="0")
    assert "separated" in page.inner_text("#fit-status")
    assert (count_marks(page, "fitted"), count_marks(page, "observed")) == (0, fits["n"][0])
