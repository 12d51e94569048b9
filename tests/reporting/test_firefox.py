"""The report in Firefox: each kind of opening, the table, the download and the link."""

import io
import os
import shutil
from pathlib import Path

import polars as pl
import pytest

import groupfit
from browsing import FIT_NAME_SELECTOR, fit_backtest, fit_event_study, fit_experiments
from firefox import start_firefox, wait_for_text

pytestmark = [pytest.mark.browser, pytest.mark.slow]


@pytest.fixture(scope="module")
def firefox(tmp_path_factory):
    executable = shutil.which("firefox-esr") or shutil.which("firefox")
    if not executable and not os.environ.get("CI"):
        pytest.skip("needs Firefox")
    with start_firefox(executable, tmp_path_factory.mktemp("profile")) as session:
        yield session


def open_report(firefox, width=1280):
    groupfit.report("out", out="report.html")
    firefox.send_command("SetWindowRect", width=width, height=900)
    firefox.open_url(Path("report.html").absolute().as_uri())


def test_discoveries_are_listed_downloaded_and_linked(firefox):
    _, result = fit_experiments()
    winners = result.adjusted.filter(pl.col("q") < 0.05, pl.col("estimate") > 0, term="arm=banner").sort("q")
    open_report(firefox)
    assert f"clearly higher in {len(winners)} of 60 groups" in firefox.get_texts(".finding h3")[0]
    firefox.click_element(".finding .controls button")
    firefox.click_element("#download")
    rows = pl.read_csv(io.StringIO(wait_for_text(firefox.download_directory / "fits.csv")))
    assert rows["g"].to_list() == winners["g"].to_list()

    firefox.type_text("#search", "20")
    assert firefox.get_texts("#selected-fit") == firefox.get_texts(FIT_NAME_SELECTOR) == ["20"]
    firefox.click_element("#copy-link")
    firefox.find_element("#link-status:not(:empty)")
    assert firefox.get_texts("#link-status") == ["Link copied."]
    firefox.open_url(firefox.send_command("GetCurrentURL"))
    assert firefox.get_texts("#selected-fit") == firefox.get_texts(FIT_NAME_SELECTOR) == ["20"]


@pytest.mark.parametrize(
    ("fit_model", "selector", "expected_count"),
    [
        (fit_experiments, ".intervals .point", 10),
        (fit_event_study, "#event-study g.estimates_marks > *", 3 * 5),
        (fit_backtest, "#alarms figure:first-child g.series_marks > *", 2),
    ],
)
def test_each_opening_is_drawn_within_a_narrow_window(firefox, fit_model, selector, expected_count):
    fit_model()
    open_report(firefox, width=500)
    assert len(firefox.get_texts(selector)) == expected_count
    assert firefox.get_texts("g.observed_marks > *")
    width, content_width = firefox.evaluate_script("[innerWidth, document.documentElement.scrollWidth]")
    assert content_width <= width <= 600
