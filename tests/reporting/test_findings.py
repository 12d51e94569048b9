"""What the report says in words, and on which scale, in a real browser."""

import re
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from statsmodels.stats.multitest import multipletests

from browsing import (
    FIT_NAME_SELECTOR,
    download_csv,
    fit_backtest,
    fit_event_study,
    fit_experiments,
    fit_frame,
    get_column_texts,
    get_mark_centers,
    get_texts,
    open_report,
    parse_numbers,
    sort_by_heading,
    wait_until_rendered,
)
from groupfit.reporting import selection
from groupfit.reporting.heading import shorten_path
from oracle import make_regression_data


def make_sales():
    """Return three products with elasticities of −1, −2 and −3, whose promotion multiplies sales by exp(0.4)."""
    rng = np.random.default_rng(0)
    g, price, promo = np.arange(3000) % 3, rng.uniform(1, 2, 3000), rng.integers(0, 2, 3000)
    units = rng.poisson(200 * price ** -(1.0 + g) * np.exp(0.4 * promo))
    return pl.DataFrame({"g": g, "price": price, "promo": promo, "y": units, "days": rng.integers(1, 4, 3000)})


def test_log_link_shows_percent_effects_and_elasticities(page):
    data = make_sales()
    fit_frame(data, x=["ln(price)", "promo"], family="poisson", by="g", test="unit: ln(price) = -1")
    rows = data.filter(g=2)
    design = np.column_stack([np.ones(len(rows)), np.log(rows["price"]), rows["promo"]])
    _, elasticity, promo = sm.GLM(rows["y"].to_numpy(), design, sm.families.Poisson()).fit().params
    open_report(page)
    assert get_texts(page, ".finding h3") == [
        "When price is 1% higher, y is clearly lower in all 3 groups.",
        "When promo goes up by 1, y is clearly higher in all 3 groups.",
        "The test “unit” rejects its hypothesis in 2 of 3 groups.",
    ]
    assert get_texts(page, ".intervals .axis .value") == ["elasticity", "effect", "difference"]
    values = get_texts(page, ".intervals button:has-text('g 2') b")
    assert parse_numbers(values) == pytest.approx([elasticity, 100 * np.expm1(promo), elasticity + 1], rel=5e-3)
    assert re.fullmatch(r"\+\d\d(\.\d)?%", values[1])
    assert not get_texts(page, "#distributions figure")
    assert get_column_texts(page, "difference", "#tests")

    assert "percent" not in pl.read_csv(download_csv(page)).columns
    page.select_option("#term", "promo")
    row = pl.read_csv(download_csv(page)).row(2, named=True)
    expected = [promo, np.exp(promo), 100 * np.expm1(promo), 100 * np.expm1(row["ci_low"])]
    assert [row[name] for name in ("estimate", "ratio", "percent", "percent_low")] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("options", "expected_heading", "expected_phrase"),
    [
        ({"y": "ln(y)", "x": "promo"}, "effect", "When promo goes up by 1, y is "),
        ({"y": "ln(y)", "x": "ln(price)"}, "elasticity", "When price is 1% higher, y is about "),
        ({"x": "ln(price)"}, "estimate", "When ln(price) goes up by 1, y is "),
        ({"x": ["price", "price * price"]}, "estimate", "only part of its effect"),
        ({"x": "ln(price) * promo", "family": "poisson"}, "estimate", "The slope of ln(price) * promo is "),
        ({"x": "C(promo)", "family": "poisson", "no_intercept": True}, "estimate", "The coefficient of promo=0 is "),
        ({"x": [], "family": "poisson"}, "estimate", "The intercept is "),
    ],
    ids=str,
)
def test_only_ratios_are_shown_as_effects(page, options, expected_heading, expected_phrase):
    fit_frame(make_sales(), **options)
    open_report(page)
    assert get_texts(page, "#fits thead th")[1] == expected_heading
    assert expected_phrase in page.locator(".finding").first.inner_text()


def test_interval_plot_is_to_scale_and_opens_a_fit(page):
    terms = fit_frame(make_regression_data(0), by="g").terms.filter(term="x").sort("estimate", descending=True)
    open_report(page)
    assert get_texts(page, ".intervals .name") == [f"g {key}" for key in terms["g"]]
    origin = page.locator(".intervals .neutral").first.bounding_box()["x"]
    boxes = [mark.bounding_box() for mark in page.locator(".intervals .interval").all()]
    positions = np.array([[box["x"], box["x"] + box["width"]] for box in boxes]) - origin
    bounds = terms.select("ci_low", "ci_high").to_numpy()
    assert positions / np.abs(positions).max() == pytest.approx(bounds / np.abs(bounds).max(), abs=2e-3)
    page.locator(".intervals button").last.click()
    assert page.inner_text("#selected-fit") == str(terms["g"][-1])


def test_discoveries_are_counted_sorted_filtered_and_downloaded_by_sign(page):
    data, result = fit_experiments()
    terms = result.terms.filter(term="arm=banner").sort("p")
    discoveries = terms.filter(multipletests(terms["p"].to_numpy(), method="fdr_bh")[0])
    winners, losers = (discoveries.filter(sign * pl.col("estimate") > 0)["g"].to_list() for sign in (1, -1))
    open_report(page)
    assert page.inner_text(".finding h3") == (
        "When arm is banner rather than control, the odds of clicks / visitors are "
        f"clearly higher in {len(winners)} of 60 groups and clearly lower in {len(losers)}."
    )
    sort_by_heading(page, "q")
    rows = pl.read_csv(download_csv(page))
    assert set(rows["g"][: len(winners)]) == set(winners)
    assert rows["discovery"].drop_nulls().to_list() == ["positive"] * len(winners) + ["negative"] * len(losers)

    page.click("#discoveries [name=negative]")
    page.reload()
    wait_until_rendered(page)
    rows = pl.read_csv(download_csv(page))
    assert set(rows["g"]) == set(losers)
    assert int(page.inner_text("#selected-fit")) in losers
    rates = data.group_by("g", "arm").agg(rate=pl.col("clicks").sum() / pl.col("visitors").sum())
    rates = rows.join(rates.pivot("arm", index="g"), "g", maintain_order="left")
    np.testing.assert_allclose(rates.select("rate", "base_rate"), rates.select("banner", "control"))
    odds_ratios = rates["banner"] / (1 - rates["banner"]) / (rates["control"] / (1 - rates["control"]))
    np.testing.assert_allclose(rates["ratio"], odds_ratios)
    assert parse_numbers(get_column_texts(page, "odds ratio")) == pytest.approx(list(odds_ratios), rel=5e-3)
    assert parse_numbers(get_column_texts(page, "rate")) == pytest.approx(list(100 * rates["banner"]), rel=5e-3)


def test_counts_of_discoveries_cover_fits_outside_the_page(page, monkeypatch):
    fit_experiments()
    open_report(page)
    expected = page.inner_text(".finding h3")
    monkeypatch.setattr(selection, "MAX_FITS", 5)
    page.goto("about:blank")
    open_report(page)
    assert (len(get_texts(page, FIT_NAME_SELECTOR)), page.inner_text(".finding h3")) == (5, expected)


def test_rates_follow_weights_exposure_and_the_holdout(page):
    data = make_sales().with_columns(level=pl.col("promo") * 1.0, twice=2 * pl.col("y"))
    options = {"family": "poisson", "offset": "ln(days)", "weights": "price", "holdout": "price > 1.8"}
    fit_frame(data, x="C(level)", y=["twice", "y"], by="g", **options)
    open_report(page, "#response=y")
    rate = (pl.col("price") * pl.col("y")).sum() / (pl.col("price") * pl.col("days")).sum()
    expected = data.filter(pl.col("price") <= 1.8).group_by("promo", "g").agg(rate=rate).sort("promo", "g")["rate"]
    rows = pl.read_csv(download_csv(page))
    np.testing.assert_allclose([*rows["base_rate"], *rows["rate"]], expected)
    assert "Rows are weighted by price." in page.inner_text("#model-description")


def test_only_an_outlier_is_marked_as_exempt_from_shrinkage(page):
    data = make_regression_data(0, rows=4000, groups=40)
    noise = np.random.default_rng(0).normal(size=len(data))
    fit_frame(data.with_columns(y=pl.col("z") * (1 + 3 * (pl.col("g") == 7)) + noise), x="z", by="g")
    open_report(page)
    assert ["exempt" in text for text in get_column_texts(page, "shrunk")] == [g == 7 for g in range(10)]
    assert pl.read_csv(download_csv(page)).filter("is_shrinkage_exempt")["g"].to_list() == [7]


def test_event_study_opens_on_one_scale_with_its_test(page):
    result = fit_event_study()
    open_report(page)
    assert page.locator(".finding").first.get_attribute("id") == "event-study"
    assert page.inner_text("#event-study h3").startswith("After t -1, the effect on y is clearly positive in 9 of 9")
    heights = get_mark_centers(page, "estimates", "y", "#event-study").reshape(3, -1)
    heights -= get_mark_centers(page, "base", "y", "#event-study")[:, None]
    estimates = result.terms["estimate"].to_numpy().reshape(3, -1)
    assert heights / heights[-1, -1] == pytest.approx(estimates / estimates[-1, -1], abs=0.01)
    shown = [re.findall(r"[pq] = ([\d.e-]*\d)", text) for text in get_texts(page, "#event-study figcaption")]
    p = result.tests["p"].to_numpy()
    expected = np.column_stack([p, multipletests(p, method="fdr_bh")[1]])
    assert np.array(shown, float) == pytest.approx(expected, rel=0.05)


def test_event_study_of_many_groups_opens_on_their_average(page):
    fit_event_study(group_count=15)
    open_report(page, group="14")
    assert get_texts(page, "#event-study h4")[:3] == ["Average over the groups", "g 14", "g 0"]
    assert len(get_mark_centers(page, "base", "y", "#event-study")) == 6


def test_backtest_opens_on_its_alarms(page):
    data = fit_backtest()
    open_report(page)
    assert page.locator(".finding").first.get_attribute("id") == "alarms"
    assert page.inner_text("#alarms h3") == "1 alarm among 39 checked in the latest period, which ends at 2026-03-30."
    assert "1 series had no usable rows in the latest period, such as 5." in page.inner_text("#alarms")
    weekly = data.filter(g=17).group_by("week").agg(pl.col("y").mean()).sort("week")["y"]
    assert get_texts(page, "#alarms h4")[0] == "g 17"
    assert get_texts(page, "#alarms figure p")[0].startswith(
        f"From 2026-03-23 until 2026-03-30, y averaged {weekly[-1]:.4g}, where {weekly[-5:-1].mean():.4g} was expected"
    )
    heights = get_mark_centers(page, "dots", "y", "#alarms figure:first-child")[-11:]
    assert np.corrcoef(heights, weekly[1:])[0, 1] < -0.9999
    assert page.inner_text("#selected-fit").startswith("17, ")


def test_backtest_shows_the_alarms_of_every_response(page):
    data = fit_backtest().with_columns(a=pl.col("y").sort().shuffle(seed=0).clip(440))
    fit_frame(data, x=[], y=["a", "y"], by="g", time="t", window="4w", every="1w", backtest=True)
    open_report(page, group="0")
    assert page.inner_text("#selected-fit").startswith("0 · a")
    assert "y averaged 2" in page.locator("#alarms figure", has_text="g 17").first.inner_text()


def test_hypothesis_is_written_with_its_implied_zero(page):
    fit_frame(make_sales(), x=["price", "C(days)"], test="joint: C(days), price = 1")
    open_report(page)
    assert "The hypothesis is C(days) = 0, price = 1." in page.inner_text("#findings")


def test_heading_names_the_source_without_its_path_and_counts_as_counts(page):
    data, result = fit_experiments()
    open_report(page)
    assert page.inner_text("h1") == "How clicks / visitors varies with arm, by g"
    assert re.fullmatch(
        rf"From {data['visitors'].sum():,} observations \(the sum of visitors\) in data.parquet. "
        rf"Run on \d+ \w+ \d{{4}} at {result.result_set.metadata.finished_at[11:16]} UTC.",
        page.inner_text("#provenance"),
    )
    assert "Rows" not in get_texts(page, ".facts dt")
    assert "visitors" in get_texts(page, "#fits thead th")


def test_page_holds_no_directory_of_a_source_or_lookup(page):
    pl.DataFrame({"g": range(4), "size": range(4)}).write_parquet("lookup.parquet")
    fit_frame(make_regression_data(0), by="size", join=str(Path("lookup.parquet").absolute()), on="g")
    open_report(page)
    assert "lookup.parquet" in page.inner_text(".facts")
    assert Path.cwd().name not in page.inner_text("body")


@pytest.mark.parametrize(
    ("path", "expected"),
    [("/home/a/sales.csv", "sales.csv"), ("s3://b/in/sales/", "sales"), ("/home/a/in/*/x.csv", "in/*/x.csv")],
)
def test_shorten_path(path, expected):
    assert shorten_path(path) == expected
