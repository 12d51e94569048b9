"""The fit that the report keeps open, its link, and its touch targets, in a real browser."""

import polars as pl
import pytest

from browsing import (
    FIT_NAME_SELECTOR,
    fit_backtest,
    fit_experiments,
    fit_frame,
    get_column_texts,
    get_texts,
    make_rows_for_keys,
    open_report,
    parse_numbers,
    wait_until_rendered,
)
from oracle import make_regression_data


def test_changing_the_response_opens_the_same_group(page):
    terms = fit_frame(make_regression_data(0), y=["y", "w"], by="g").terms
    open_report(page, "#fit=3&fit=w")
    page.select_option("#response", "y")
    assert page.inner_text("#selected-fit") == "3 · y"
    expected = list(terms.filter(g=3, response="y")["estimate"])
    assert parse_numbers(get_column_texts(page, "estimate", "#terms")) == pytest.approx(expected, rel=6e-4)


def test_search_never_leaves_or_opens_another_fit(page):
    routes = [("B6", "JFK", "ABQ", 12), ("B6", "JFK", "SFO", 1), ("AS", "EWR", "SEA", 1), ("DL", "JFK", "LAS", 6)]
    fit_frame(make_rows_for_keys(pl.DataFrame(routes, list("abcm"), orient="row")), by=list("abcm"))
    open_report(page, group="AS,EWR,SEA,1")
    for search in ("B6 JFK ABQ 2", "B6 JFK ABQ 1", "B6 JFK ABQ 6", "AS JFK", "nowhere"):
        page.fill("#search", search)
        assert (get_texts(page, FIT_NAME_SELECTOR), page.is_visible("#detail")) == ([], False), search
        assert "fit=" not in page.url
    for search in ("B6", "sea", "jfk", "B6 JFK AB"):
        page.fill("#search", search)
        assert page.is_visible("#detail")
        assert page.inner_text("#selected-fit") in get_texts(page, FIT_NAME_SELECTOR), search
    page.fill("#search", "B6 JFK ABQ 2")
    page.click("#partial-matches")
    assert page.inner_text("#selected-fit") == "B6 · JFK · ABQ · 12"


def test_address_of_a_missing_fit_opens_none(page):
    fit_frame(make_regression_data(0), by="g")
    open_report(page, "#fit=99")
    assert (page.is_visible("#not-found"), page.is_visible("#detail")) == (True, False)


def test_copied_link_restores_the_time_chart(page):
    data = make_regression_data(0, rows=2000).with_columns(t=pl.int_range(pl.len()) % 4, kind=pl.col("z") > 0)
    fit_frame(data.with_columns(pl.col("g").replace(0, None)), by=["g", "kind"], time="t", window=2)
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    open_report(page)

    def get_chart_state():
        wait_until_rendered(page)
        return get_texts(page, "#plotted-groups button"), *map(page.is_checked, ["#time-bands", "#time-pooled"])

    def assert_link_restores_chart():
        expected = get_chart_state()
        page.click("#copy-link")
        page.wait_for_selector("#link-status:has-text('copied')")
        link = page.evaluate("navigator.clipboard.readText()")
        page.goto("about:blank")
        page.goto(link)
        assert get_chart_state() == expected

    page.get_by_role("button", name="Add all of these").click()
    page.click("#plotted-groups button")
    page.uncheck("#time-bands")
    page.check("#time-pooled")
    assert_link_restores_chart()
    for _ in range(9):
        page.click("#plotted-groups button")
    assert_link_restores_chart()


def test_link_is_shown_without_a_clipboard(page):
    fit_frame(make_regression_data(0), by="g")
    page.add_init_script("Object.defineProperty(navigator, 'clipboard', { value: undefined })")
    open_report(page, group="2")
    page.click("#copy-link")
    assert page.input_value("#link:visible").endswith("report.html#fit=2&term=x")


@pytest.mark.parametrize("fit_model", [fit_experiments, fit_backtest])
def test_touch_targets_are_at_least_44_pixels(page, fit_model):
    fit_model()
    page.set_viewport_size({"width": 360, "height": 740})
    open_report(page)
    targets = page.locator(":is(button, select, input[type=search], label:has([type=checkbox])):visible")
    sizes = targets.evaluate_all("nodes => nodes.map((node) => Math.min(node.offsetWidth, node.offsetHeight))")
    assert min(sizes) >= 44
    assert page.evaluate("document.documentElement.scrollWidth") == 360
