"""Helpers for the browser tests of the report."""

from pathlib import Path

import numpy as np
import polars as pl

import groupfit

FIT_NAME_SELECTOR = "#fits tbody th"


def fit_frame(data, **options):
    data.write_parquet("data.parquet")
    return groupfit.fit("data.parquet", out="out", **{"x": "x", "y": "y"} | options)


def make_rows_for_keys(keys):
    """Return eight data rows for each row of `keys`."""
    rows = keys.join(pl.DataFrame({"x": range(8)}), how="cross")
    noise = np.random.default_rng(0).normal(size=(2, len(rows)))
    return rows.with_columns(z=noise[0], y=pl.col("x") + noise[1])


def fit_experiments():
    """Return the tallies and the result of 60 A/B tests, of which six raise the rate and three lower it."""
    rng = np.random.default_rng(1)
    g, arm, _ = np.indices((60, 2, 3)).reshape(3, -1)
    visitors = rng.poisson(4000, g.size)
    clicks = rng.binomial(visitors, 0.05 * (1 + arm * (0.4 * (g % 10 == 0) - 0.4 * (g % 20 == 1))))
    data = pl.DataFrame({"g": g, "arm": np.array(["control", "banner"])[arm], "visitors": visitors, "clicks": clicks})
    model = {"x": "C(arm, ref = 'control')", "y": "clicks / visitors", "counts": "visitors", "family": "binomial"}
    return data, fit_frame(data, by="g", **model)


def fit_event_study(group_count=3):
    """Return the result of an event study whose effect from period 0 on is 2 in the first group, then 4, 6, …."""
    g, unit, t = np.indices((group_count, 40, 6)).reshape(3, -1)
    y = 2 * (g + 1) * (unit % 2) * (t >= 3) + np.random.default_rng(0).normal(size=g.size)
    data = pl.DataFrame({"g": g, "unit": unit, "t": t - 3, "d": unit % 2, "y": y})
    return fit_frame(data, x="i(t, d, ref = -1)", absorb=["unit", "t"], by="g", test='pre: "t=-3:d" = 0, "t=-2:d" = 0')


def fit_backtest():
    """Back-test 40 daily series, and return their rows. In the last week, series 17 halves and series 5 has no rows."""
    g, day = np.indices((40, 84)).reshape(2, -1)
    y = np.random.default_rng(0).normal(500, 20, g.size) / (1 + (g == 17) * (day >= 77))
    data = pl.DataFrame(
        {"g": g, "t": np.datetime64("2026-01-05") + day.astype("timedelta64[D]"), "week": day // 7, "y": y}
    )
    data = data.filter((g != 5) | (day < 77))
    fit_frame(data, x=[], by="g", time="t", window="4w", every="1w", backtest=True)
    return data


def open_report(page, fragment="", **options):
    groupfit.report("out", out="report.html", **options)
    page.goto(Path("report.html").absolute().as_uri() + fragment)
    wait_until_rendered(page)


def wait_until_rendered(page):
    page.wait_for_selector("main[aria-busy=false]")


def get_texts(page, selector):
    return page.locator(selector).all_text_contents()


def count_marks(page, name):
    wait_until_rendered(page)
    return page.locator(f"g.{name}_marks > *").count()


def get_mark_centers(page, layer, axis, scope="#close"):
    wait_until_rendered(page)
    boxes = [mark.bounding_box() for mark in page.locator(f"{scope} g.{layer}_marks > *").all()]
    return np.array([box[axis] + box["width" if axis == "x" else "height"] / 2 for box in boxes])


def download_csv(page):
    with page.expect_download() as download_event:
        page.click("#download")
    return Path(download_event.value.path())


def parse_numbers(cells):
    return [
        float(part.replace("−", "-").replace(",", "").removesuffix("%"))
        for cell in cells
        for part in cell.split(" to ")
    ]


def sort_by_heading(page, heading):
    page.locator("#fits thead").get_by_role("button", name=heading).first.click()


def get_column_texts(page, heading, table="#fits"):
    return get_texts(page, f'{table} td[data-heading="{heading}"]')
