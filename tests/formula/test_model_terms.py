"""Polynomials, varying slopes, endogenous categories and effects without x, against numpy on the rows."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import groupfit


@pytest.fixture
def rows():
    rng = np.random.default_rng(0)
    unit, year = np.divmod(np.arange(480), 12)
    x, w, z, noise = rng.normal(size=(4, 480))
    choice = np.array(["a", "b", "c"])[np.digitize(z + noise / 3, [-0.5, 0.5])]
    y = x + w * np.sin(unit) + (choice == "b") + noise
    columns = {"unit": unit, "year": 2000 + year, "x": x, "w": w, "z": z, "choice": choice, "y": y}
    return pl.DataFrame(columns).with_columns(g=pl.col("unit") % 2, treated=(pl.col("unit") < 20).cast(int))


def build_dummies(column):
    return column.to_numpy()[:, None] == np.unique(column)


def solve_rows(y, *columns):
    """Return the least-squares coefficients and the residual sum of squares."""
    design = np.column_stack(columns).astype(float)
    coefficients = np.linalg.lstsq(design, y)[0]
    return coefficients, np.square(y - design @ coefficients).sum()


def build_polynomials(x, degree):
    q, r = np.linalg.qr(np.vander((x - x.mean()).to_numpy(), degree + 1, increasing=True))
    return (q * np.sign(np.diag(r)))[:, 1:]


def test_polynomials_are_orthonormal_within_each_group(rows):
    result = groupfit.fit(rows, formula="y ~ poly(year, 3) + x", by="g")
    for (g,), group in rows.group_by("g"):
        expected, _ = solve_rows(group["y"], np.ones(len(group)), build_polynomials(group["year"], 3), group["x"])
        np.testing.assert_allclose(result.terms.filter(g=g)["estimate"], expected, rtol=1e-6)


def test_effects_are_relative_to_centered_polynomials(rows):
    result = groupfit.fit(rows, formula="y ~ poly(x, 2) | unit")
    expected, _ = solve_rows(rows["y"], build_polynomials(rows["x"], 2), build_dummies(rows["unit"]))
    np.testing.assert_allclose([*result.terms["estimate"], *result.effects["estimate"]], expected)


def test_polynomial_that_rounding_would_corrupt_is_dropped(rows):
    result = groupfit.fit(rows.with_columns(pl.col("x") + 2e4), formula="y ~ poly(x, 3)")
    assert result.fits["dropped_terms"].item() == "poly(x, 3)3"


def test_orthogonal_polynomial_with_weights_is_refused(rows):
    with pytest.raises(groupfit.UsageError, match="raw = TRUE"):
        groupfit.fit(rows, formula="y ~ poly(x, 2)", weights="year")


def test_varying_slopes_are_published_as_effects(rows):
    result, dummies = groupfit.fit(rows, formula="y ~ x | unit[w]"), build_dummies(rows["unit"])
    slopes = dummies * rows["w"].to_numpy()[:, None]
    (expected, sse), (_, null_sse) = (
        solve_rows(rows["y"], rows["x"], dummies, slopes),
        solve_rows(rows["y"], dummies, slopes),
    )
    np.testing.assert_allclose([*result.terms["estimate"], *result.effects["estimate"]], expected)
    assert result.effects["effect"].to_list() == ["unit"] * 40 + ["unit[w]"] * 40
    assert result.fits["df_resid", "r2_within", "f_statistic", "f_p"].row(0) == pytest.approx(
        (399, 1 - sse / null_sse, (null_sse - sse) / sse * 399, result.terms["p"].item()), rel=1e-9, abs=0
    )


def test_varying_slope_of_a_constant_is_null(rows):
    rows = rows.with_columns(w=pl.when(unit=3).then(1).otherwise("w"))
    result = groupfit.fit(rows, formula="y ~ x | unit[w]")
    assert result.fits["status"].item() == "ok"
    assert result.effects.filter(pl.col("estimate").is_null())["effect", "level"].rows() == [("unit[w]", "3")]


def test_varying_slopes_have_a_column_limit(rows):
    rows = pl.concat([rows] * 4).with_columns(unit=pl.int_range(pl.len()) // 3)
    assert groupfit.fit(rows.filter(pl.col("unit") < 150), formula="y ~ x | unit[w]").fits["status"].item() == "ok"
    with pytest.raises(groupfit.DataError, match=r"641 columns with the slopes of unit\[w\]"):
        groupfit.fit(rows, formula="y ~ x | unit[w]")


def test_effects_without_x_are_fitted(rows):
    result = groupfit.fit(rows, formula="y ~ 1 | unit + year")
    _, sse = solve_rows(rows["y"], build_dummies(rows["unit"]), build_dummies(rows["year"]))
    assert result.fits["sse", "df_resid"].row(0) == pytest.approx((sse, 480 - 51))
    assert result.terms.is_empty() and len(result.effects) == 52


def test_margins_that_effects_absorb_are_dropped(rows):
    result = groupfit.fit(rows, formula="y ~ treated * i(year, ref = 2005) | unit + year")
    interactions = np.delete(build_dummies(rows["year"]), 5, axis=1) * rows["treated"].to_numpy()[:, None]
    expected, _ = solve_rows(rows["y"], interactions, build_dummies(rows["unit"]), build_dummies(rows["year"]))
    np.testing.assert_allclose(result.terms["estimate"].drop_nulls(), expected[:11])


@pytest.mark.parametrize("se", ["classical", "hc1"])
def test_endogenous_category_equals_its_dummies_in_each_group(se, rows):
    rows = rows.filter((pl.col("g") == 0) | (pl.col("choice") != "c"))
    result = groupfit.fit(rows, formula="y ~ x + [choice ~ z + I(z^2)]", by="g", se=se)
    for g, dummies in enumerate(["I(choice == 'b') + I(choice == 'c')", "I(choice == 'b')"]):
        expected = groupfit.fit(rows.filter(g=g), formula=f"y ~ x | {dummies} ~ z + I(z^2)", se=se)
        np.testing.assert_allclose(result.terms.filter(g=g)["estimate", "se"], expected.terms["estimate", "se"])
        assert result.fits["first_stage_f"][g] == pytest.approx(expected.fits["first_stage_f"].item())


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ poly(x, 1)",
        "y ~ poly(x, 2) + choice",
        "y ~ x | year[w]",
        "y ~ 1 | year[w, x]",
        "y ~ 1 | treated + year",
        "y ~ treated * i(year) | year",
        "y ~ x | choice ~ z + I(z^2)",
    ],
)
def test_model_refreshes_rolls_up_predicts_and_reports(formula, rows):
    Path("in").mkdir()
    for name, part in enumerate(rows.iter_slices(240)):
        part.write_parquet(f"in/{name}.parquet")
        refreshed = groupfit.fit("in", formula=formula, by="g", out="out")
    for actual, by in [(refreshed, "g"), (groupfit.rollup("out"), None)]:
        expected = groupfit.fit(rows, formula=formula, by=by)
        for table in ("fits", "terms"):
            assert_frame_equal(*(getattr(result, table).drop("run_id") for result in (actual, expected)))
    residuals = groupfit.predict(refreshed, rows)["residual"]
    assert (residuals**2).sum() == pytest.approx(refreshed.fits["sse"].sum())
    groupfit.report("out", out="report.html")
    assert Path("report.html").stat().st_size


def test_lead_of_y_beside_lag_and_lead_of_x(rows):
    result = groupfit.fit(rows, formula="f(y) ~ l(x, -1:1)", time="year", series_by="unit")
    shifts = {"y": pl.col("y").shift(-1), "lead": pl.col("x").shift(-1), "lag": pl.col("x").shift(1)}
    shifted = rows.with_columns(**{name: value.over("unit") for name, value in shifts.items()}).drop_nulls()
    expected, _ = solve_rows(shifted["y"], np.ones(len(shifted)), shifted["lead", "x", "lag"])
    np.testing.assert_allclose(result.terms["estimate"], expected)
