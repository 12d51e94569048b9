"""The report in a real browser, against the values in the Parquet files."""

import os
from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest

import groupfit
from browsing import (
    FIT_NAME_SELECTOR,
    count_marks,
    fit_frame,
    get_column_texts,
    get_texts,
    open_report,
    parse_numbers,
    sort_by_heading,
    wait_until_rendered,
)
from oracle import make_regression_data

# F. J. Anscombe, "Graphs in Statistical Analysis", The American Statistician 27 (1973).
X = [10, 8, 13, 9, 11, 14, 6, 4, 12, 7, 5]
ANSCOMBE = [
    (X, [8.04, 6.95, 7.58, 8.81, 8.33, 9.96, 7.24, 4.26, 10.84, 4.82, 5.68]),
    (X, [9.14, 8.14, 8.74, 8.77, 9.26, 8.10, 6.13, 3.10, 9.13, 7.26, 4.74]),
    (X, [7.46, 6.77, 12.74, 7.11, 7.81, 8.84, 6.08, 5.39, 8.15, 6.42, 5.73]),
    ([8] * 7 + [19] + [8] * 3, [6.58, 5.76, 7.71, 8.84, 8.47, 7.04, 5.25, 12.50, 5.56, 7.91, 6.89]),
]
MARKUP = ["</script><script>console.error(1)</script>", "<img src=x>", "{{ 7 * 7 }} $a$", '"><b>bold']


def test_sorting_covers_every_fit(page):
    fits = fit_frame(make_regression_data(0, rows=40_000, groups=3869), by="g").fits.drop_nulls("slope")
    open_report(page)
    for descending in (False, True):
        sort_by_heading(page, "estimate")
        top = fits.sort("slope", descending=descending).head(3)
        assert get_texts(page, FIT_NAME_SELECTOR)[:3] == [str(key) for key in top["g"]]
        assert parse_numbers(get_texts(page, "#fits tbody td:nth-child(2)")[:3]) == pytest.approx(
            list(top["slope"]), rel=6e-4
        )


def test_search_and_status_buttons_filter_the_table(page):
    towns = pl.DataFrame({"g": range(4), "town": ["São Paulo", "São Tomé", "Tromsø", None], "kind": list("abab")})
    data = make_regression_data(0, groups=4).join(towns, "g")
    fit_frame(pl.concat([data, data.head(1).with_columns(town=pl.lit("Alone"))]), by=["town", "kind"])
    open_report(page)
    for query, expected_count in {"SAO": 2, "b tome sao": 1, "tromso": 1, "null": 1, "nowhere": 0}.items():
        page.fill("#search", query)
        assert len(get_texts(page, FIT_NAME_SELECTOR)) == expected_count
        assert page.inner_text("#count").startswith(f"{expected_count} of 5 fits match")
    page.fill("#search", "")
    page.locator("#statuses button", has_text="too_few_rows").click()
    assert [name[:5] for name in get_texts(page, FIT_NAME_SELECTOR)] == ["Alone"]
    page.click(FIT_NAME_SELECTOR)
    wait_until_rendered(page)
    assert "too_few_rows" in page.inner_text("#fit-status")


def test_keyboard_selection_shows_every_term(page):
    result = fit_frame(make_regression_data(0, rows=900, groups=21), x=["x", "z"], y=["y", "w"], by="g", se="hc1")
    open_report(page)
    page.select_option("#response", "w")
    page.select_option("#term", "z")
    page.locator(f"{FIT_NAME_SELECTOR} button").first.press("Enter")
    page.keyboard.press("ArrowDown")
    terms = result.terms.filter(g=1, response="w")
    assert page.inner_text("#selected-fit") == "1 · w"
    assert get_texts(page, "#terms tbody th") == list(terms["term"])
    expected = terms.select("estimate", "ci_low", "ci_high", "se").to_numpy().ravel()
    assert parse_numbers(get_texts(page, "#terms td:nth-child(-n+4)")) == pytest.approx(expected, rel=6e-4)
    shown = parse_numbers(get_texts(page, "#fits tbody td:nth-child(2)"))
    assert shown == pytest.approx(list(result.terms.filter(term="z", response="w")["estimate"][:10]), rel=6e-4)
    assert count_marks(page, "observed") == result.fits.filter(g=1, response="w")["n"].item()
    assert get_texts(page, "#distributions h3") == ["w: slope of z", "w: R²"]


def test_user_text_is_never_parsed_as_markup(page):
    x = "<i>x'].a\\"
    sets = [pl.DataFrame({"g": name, x: xs, "y": ys}) for name, (xs, ys) in zip(MARKUP, ANSCOMBE, strict=True)]
    fit_frame(pl.concat(sets), x=x, by="g")
    open_report(page)
    assert get_texts(page, FIT_NAME_SELECTOR) == sorted(MARKUP)
    for name in page.locator(FIT_NAME_SELECTOR).all():
        name.click()
        assert [count_marks(page, mark) for mark in ("observed", "residuals", "influential", "band")] == [11, 11, 1, 1]
        assert name.text_content() in page.get_attribute("#fit-chart", "aria-label")
    assert x in get_texts(page, "#fit-chart text")
    assert page.locator("img, table b, h1 i, svg i").count() == 0


def test_time_charts_keep_every_window_and_break_at_gaps(page):
    days = [day for day in range(1200) if not 500 <= day < 510]
    rows = pl.DataFrame({"t": [date(2020, 1, 1) + timedelta(day) for day in days]})
    rows = rows.join(pl.DataFrame({"g": range(8)}), how="cross").join(pl.DataFrame({"x": [1, 2, 4]}), how="cross")
    fit_frame(rows.with_columns(y=np.random.default_rng(0).normal(size=len(rows))), by="g", time="t", window="1d")
    open_report(page, group="7")
    lines = [path.get_attribute("d") for path in page.locator("g.series_marks path").all()]
    assert sorted(line.count("L") + 1 for line in lines) == [500] * 6 + [690] * 6
    assert get_texts(page, "#plotted-groups button")[0] == "7 ×"
    assert "6 of 8 groups" in page.inner_text("#time-note")
    page.get_by_role("button", name="Add all of these").click()
    page.check("#time-pooled")
    assert count_marks(page, "series") == 2 * 9


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"by": "g", "no_intercept": True, "weights": "w", "se": "hc1"},
        {"by": ["g", "z > 0"], "x": ["x", "z"], "y": ["y", "w"]},
        {"by": "g", "x": "t", "by_file": True},
        {"by": "g", "y": ["y", "z"], "weights": "w", "time": "t", "window": "2mo"},
        {"x": ["x", "z"], "time": "g", "window": "all"},
        {"by": "z > 0", "absorb": "g"},
        {"by": "g", "x": []},
    ],
    ids=str,
)
def test_every_kind_of_result_is_drawn(page, options):
    days = pl.Series([date(2026, 1, 1) + timedelta(day) for day in range(300)])
    fit_frame(make_regression_data(0).with_columns(t=days), **options)
    open_report(page)
    assert count_marks(page, "observed") == count_marks(page, "residuals") > 0
    assert "L" in page.get_attribute("g.fitted_marks path", "d")
    assert count_marks(page, "mean") == (options.get("x") == [])
    assert (count_marks(page, "series") > 0) == ("time" in options)
    assert all(chart.get_attribute("aria-label") for chart in page.locator(".chart:visible").all())


def test_pooled_adjusted_and_changes_match_the_views(page):
    fit_frame(make_regression_data(0), by="g")
    result = fit_frame(make_regression_data(1, groups=6), by="g")
    open_report(page)
    shown = parse_numbers(get_texts(page, "#pooled td:nth-child(2)"))
    assert shown == pytest.approx(list(groupfit.query("out", "SELECT estimate FROM pooled")["estimate"]), rel=6e-4)
    assert {"q", "shrunk", "change"} <= set(get_texts(page, "#fits thead th"))
    assert "2 new, 0 gone" in page.inner_text("#changes")
    assert [text == "new" for text in get_column_texts(page, "change")] == [False] * 5 + [True]
    page.click("#changes button")
    largest = groupfit.query(result, "SELECT g FROM changes WHERE term = 'x' ORDER BY abs(change) DESC NULLS LAST")
    assert get_texts(page, FIT_NAME_SELECTOR) == [str(key) for key in largest["g"]]


@pytest.mark.slow
def test_page_with_100_000_fits_can_be_sorted(page):
    data = make_regression_data(0, rows=500_000).with_columns(g=pl.int_range(pl.len()) // 5)
    fits = fit_frame(data, by="g").fits
    open_report(page, group="12345")
    assert page.inner_text("#selected-fit") == "12345"
    assert page.inner_text("#count").startswith("100,000 fits.")
    sort_by_heading(page, "R²")
    assert get_texts(page, FIT_NAME_SELECTOR)[:3] == [str(key) for key in fits.sort("r2")["g"].head(3)]
    with pytest.raises(groupfit.UsageError, match='"nobody" is not in the result'):
        groupfit.report("out", out="report.html", group="nobody")


@pytest.mark.parametrize(
    ("modify_source", "expected_note"), [(os.remove, "are gone"), (os.utime, "have changed"), (None, "no raw")]
)
def test_line_is_drawn_when_points_are_unavailable(page, modify_source, expected_note):
    fit_frame(make_regression_data(0), by="g")
    if modify_source:
        modify_source("data.parquet")
    open_report(page, no_points=not modify_source)
    assert expected_note in page.inner_text("#notes")
    assert (count_marks(page, "fitted"), count_marks(page, "observed")) == (1, 0)


@pytest.mark.parametrize(
    "options",
    [{}, {"family": "poisson", "holdout": "z > 0", "test": "one: x = 1"}],
    ids=str,
)
def test_group_without_estimates_shows_its_status(page, options):
    fits = fit_frame(make_regression_data(0, rows=30), by="x", **options).fits
    open_report(page)
    assert fits["status"][0] != "ok"
    assert fits["status"][0] in page.inner_text("#fit-status")


def test_window_end_after_year_9999_is_displayed(page):
    fit_frame(make_regression_data(0).with_columns(t=date(9999, 12, 31)), time="t", window="1y")
    open_report(page)
    assert "10000-01-01" in page.inner_text("#selected-fit")


@pytest.mark.parametrize("x", ["x", ["x", "z"]], ids=str)
def test_key_named_file_row_number_is_displayed(page, x):
    fit_frame(
        make_regression_data(0).with_columns(File_Row_Number=pl.format("shop {}", "g")), x=x, by="File_Row_Number"
    )
    open_report(page, group="shop 3")
    assert get_texts(page, FIT_NAME_SELECTOR) == [f"shop {index}" for index in range(5)]
    assert page.inner_text("#selected-fit") == "shop 3"


def test_header_lists_model_options(page):
    fit_frame(make_regression_data(0), by="g", weights="w", where="z < 0.9")
    open_report(page)
    facts = dict(zip(get_texts(page, ".facts dt"), get_texts(page, ".facts dd"), strict=True))
    assert (facts["Weights"], facts["Where"]) == ("w", "z < 0.9")
    assert "σ at weight 1" in get_texts(page, "#fits thead th")
    assert "for a row whose weight (w) is 1" in page.inner_text("#legend")


def test_featured_fits_match_their_labels(page):
    data = make_regression_data(0, rows=4000, groups=700).with_columns(
        y=pl.col("y") + pl.col("g") % 7 * pl.col("z") * pl.col("x")
    )
    result = fit_frame(data, x=["x", "z"], by="g")
    fits = result.fits
    open_report(page)
    for term in ("x", "z"):
        page.select_option("#term", term)
        chips = zip(get_texts(page, "#featured small"), get_texts(page, "#featured button"), strict=True)
        group_by_label = {
            label: int(text.split()[-1]) for labels, text in chips for label in labels.strip().split(" · ")
        }
        shrunk = result.adjusted.filter(term=term)
        assert group_by_label["Lowest R²"] == fits["g"][fits["r2"].arg_min()]
        assert group_by_label["Largest σ"] == fits["g"][fits["sigma"].arg_max()]
        assert group_by_label["Highest shrunk estimate"] == shrunk["g"][shrunk["shrunk"].arg_max()]
        assert group_by_label["Lowest shrunk estimate"] == shrunk["g"][shrunk["shrunk"].arg_min()]
        estimated = result.terms.filter(term=term)["estimate"].count()
        assert estimated < len(fits)
        assert f"Over the {estimated} of {len(fits)} fits" in get_texts(page, "#distributions .small")[0]


def test_rolling_page_labels_fits_as_windows(page):
    fit_frame(make_regression_data(0).with_columns(t=pl.int_range(pl.len()) // 60), by="g", time="t", window=2)
    open_report(page)
    assert "Windows" in get_texts(page, ".facts dt")
    assert page.inner_text("#count").startswith("25 windows.")
    assert "slope of x" in get_texts(page, "#time-chart text")
    assert "windows" in get_texts(page, "#distributions text")


@pytest.mark.parametrize(
    ("options", "expected_reason"),
    [
        ({"cluster_by": "one"}, "only one cluster"),
        ({"se": "newey-west", "time": "one"}, "of one time"),
        ({"se": "hc3", "x": ["x", "alone"]}, "a row decides a coefficient on its own"),
        ({"where": "row_index < 2"}, "no rows to spare"),
    ],
    ids=str,
)
def test_missing_standard_errors_are_explained(page, options, expected_reason):
    data = (
        make_regression_data(0)
        .with_row_index("row_index")
        .with_columns(one=1, alone=(pl.col("row_index") == 0).cast(pl.Float64))
    )
    fit_frame(data, **options)
    open_report(page)
    assert expected_reason in page.inner_text("#fit-status").partition("It lacks errors because")[2]
