"""The report's URL state, CSV download, search and small-screen layout, in a real browser."""

import csv
from itertools import product
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import groupfit
from browsing import (
    FIT_NAME_SELECTOR,
    count_marks,
    download_csv,
    fit_frame,
    get_texts,
    make_rows_for_keys,
    open_report,
    sort_by_heading,
    wait_until_rendered,
)
from oracle import make_regression_data


def get_view_state(page):
    wait_until_rendered(page)
    values = [page.input_value(f"#{name}") for name in ("term", "response", "search")]
    return (
        page.inner_text("#selected-fit"),
        get_texts(page, FIT_NAME_SELECTOR),
        get_texts(page, "#statuses [aria-pressed=true]"),
        values,
    )


@pytest.mark.usefixtures("empty_text_as_value")
@pytest.mark.slow
def test_url_state_is_restored_on_reload_and_in_a_later_report(page):
    towns = ["a & b = #c", "a, 100%", "São a", "", None]
    keys = pl.DataFrame(list(product(towns, range(12))), ["town", "month"], orient="row")
    options = {"x": ["x", "z"], "y": ["y", "2 * y"], "by": ["town", "month"]}
    fit_frame(make_rows_for_keys(keys), **options)
    open_report(page)
    page.select_option("#term", "z")
    page.select_option("#response", "2 * y")
    page.click("#statuses button")
    sort_by_heading(page, "estimate")
    sort_by_heading(page, "estimate")
    for search in ("a", "null", "empty", "#c"):
        page.fill("#search", search)
        page.click("#next")
        page.locator(FIT_NAME_SELECTOR).last.click()
        before = get_view_state(page)
        page.reload()
        assert get_view_state(page) == before
    assert 0 <= page.locator("#selected-fit").bounding_box()["y"] < page.viewport_size["height"]

    fragment = "#" + page.url.partition("#")[2]
    fit_frame(make_rows_for_keys(pl.concat([pl.DataFrame({"town": ["a new one"], "month": [1]}), keys])), **options)
    page.goto("about:blank")
    open_report(page, fragment)
    assert page.inner_text("#selected-fit") == before[0]
    assert page.is_hidden("#not-found")
    page.evaluate("location.hash = 'fit=Gone&term=<b>w&order=nothing&status=odd'")
    page.wait_for_selector("#not-found")
    assert "the fit Gone or the term <b>w" in page.inner_text("#not-found")
    assert len(get_texts(page, FIT_NAME_SELECTOR)) == 10


def test_the_download_has_every_filtered_row_and_digit(page):
    keys = pl.DataFrame(list(product(["north", "south"], range(700))), ["region", "q"], orient="row")
    result = fit_frame(make_rows_for_keys(keys), x=["x", "z"], by=["region", "q"])
    open_report(page)
    page.select_option("#term", "z")
    page.fill("#search", "south")
    sort_by_heading(page, "estimate")
    rows = pl.read_csv(download_csv(page))
    expected = result.adjusted.filter(term="z", region="south").sort("estimate")
    expected = expected.join(result.fits.rename({"q": "q_key"}), ["region", "q_key"], maintain_order="left")
    exact = ["region", "q_key", "term", "estimate", "se", "ci_low", "ci_high", "p", "r2", "sigma", "n", "status"]
    assert rows.select(exact).rows() == expected.select(exact).rows()
    np.testing.assert_allclose(rows.select("q", "shrunk"), expected.select("q", "shrunk"), rtol=1e-9)


@pytest.mark.usefixtures("empty_text_as_value")
def test_download_escapes_spreadsheet_formulas(page):
    formulas, inert = ["=1+1", "+A1", "-a+b", "@x", "\t=1", " =1"], ["-5", "007", 'a,"b"\nc', "Tromsø", "", None]
    fit_frame(make_rows_for_keys(pl.DataFrame({"=key": formulas + inert})), by="=key")
    open_report(page)
    content = download_csv(page).read_bytes().decode()
    header, *rows = csv.reader(content.removeprefix("\ufeff").splitlines(keepends=True))
    assert (content[0], header[:2]) == ("\ufeff", ["'=key", "term"])
    assert sorted(row[0] for row in rows) == sorted(
        [*("'" + text for text in formulas), *(text or "" for text in inert)]
    )
    assert '\r\n"","x"' in content and '\r\n,"x"' in content


def test_search_ranks_whole_values_above_substrings(page):
    routes = [("AS", "EWR", "SEA"), ("DL", "JFK", "LAS"), ("B6", "JFK", "SFO"), ("B6", "SFO", "JFK")]
    routes += [("UA", "New York", "Guinea"), ("UA", "Newark", "Guinea Bissau")]
    keys = pl.DataFrame([(*route, month) for route in routes for month in range(1, 13)], list("abcm"), orient="row")
    fit_frame(make_rows_for_keys(keys), by=list("abcm"))
    open_report(page)
    cases = {"AS": 12, "jfk": 36, "new": 12, "ne": 24, "guinea": 12, "bissau guinea": 12, "1": 6, "B6 JFK SFO 6": 1}
    for search, matches in cases.items():
        page.fill("#search", search)
        assert page.inner_text("#count").startswith(f"{matches} of 72 fits match"), search
    assert page.inner_text("#selected-fit") == "B6 · JFK · SFO · 6"
    assert count_marks(page, "observed") == 8
    assert "B6 · JFK · SFO · 6" in page.get_attribute("#fit-chart", "aria-label")
    page.click("#partial-matches")
    assert page.inner_text("#count").startswith("24 of 72 fits match")


def test_mobile_and_print_layouts_do_not_overflow(page):
    fit_frame(make_regression_data(0), x=["x", "C(z > 0)"], by="g", holdout="w > 4", test="two: x = 2")
    page.set_viewport_size({"width": 360, "height": 740})
    open_report(page)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    edges = "cells => cells.map((cell) => [cell.getBoundingClientRect().right, cell.scrollWidth - cell.clientWidth])"
    right, hidden = np.array(page.locator("td").evaluate_all(edges)).T
    assert right.max() <= 360 and not hidden.any()
    assert page.locator("#fits td").first.evaluate("cell => getComputedStyle(cell, '::before').content") == '"estimate"'
    page.set_viewport_size({"width": 700, "height": 800})
    page.emulate_media(media="print")
    assert all(box["x"] + box["width"] <= 700 for box in (t.bounding_box() for t in page.locator("table").all()))


def test_wide_table_shows_a_scroll_hint_and_keeps_focus_visible(page):
    fit_frame(
        make_regression_data(0).with_columns(g=pl.format("a group with a long name, number {}", "g")),
        by="g",
        holdout="w > 4",
    )
    page.set_viewport_size({"width": 680, "height": 800})
    open_report(page)
    assert page.is_visible(".flush .overflow")
    page.locator("#fits thead button").last.focus()
    for _ in range(page.locator("#fits thead button").count() - 2):
        page.keyboard.press("Shift+Tab")
        sticky, focused = (page.locator(selector).first.bounding_box() for selector in ("#fits thead th", ":focus"))
        assert sticky["x"] + sticky["width"] <= focused["x"] <= 680 - focused["width"]
    page.set_viewport_size({"width": 1600, "height": 800})
    page.wait_for_selector(".flush .overflow", state="hidden")


@pytest.mark.parametrize("width", [390, 1280])
def test_selected_row_and_its_chart_are_both_visible(page, width):
    fit_frame(make_regression_data(0, rows=6000, groups=600), by="g")
    page.set_viewport_size({"width": width, "height": 800})
    open_report(page)
    page.select_option("#size", "500")
    for index in (1, 250):
        row = page.locator(FIT_NAME_SELECTOR).nth(index)
        row.click()
        wait_until_rendered(page)
        assert page.inner_text("#selected-fit") == str(index)
        assert 0 <= row.bounding_box()["y"] < page.locator("#fit-chart").bounding_box()["y"] < 800


@pytest.mark.parametrize("damage", ["style", "data", "scripts", "end", "altered"])
def test_corrupt_file_shows_an_error(browser, damage):
    fit_frame(make_regression_data(0), by="g")
    groupfit.report("out", out="report.html")
    content = Path("report.html").read_text(encoding="utf-8")
    data = content.index('id="data">') + 500
    ends = {"style": content.index("</style>") - 9, "data": data, "scripts": len(content) // 2, "end": -300}
    content = content[: ends[damage]] if damage in ends else content[:data] + "AAAA" + content[data + 4 :]
    Path("report.html").write_text(content, encoding="utf-8")
    page = browser.new_page()
    page.goto(Path("report.html").absolute().as_uri())
    assert "This report is damaged" in page.get_by_role("alert").inner_text()
    page.close()
