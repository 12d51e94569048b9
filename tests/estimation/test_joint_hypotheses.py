"""Wald tests that name several terms at once: polynomials, ranges of lags, and categories without C()."""

import numpy as np
import polars as pl
import pytest
import statsmodels.formula.api as smf

import groupfit


@pytest.fixture
def rows():
    rng = np.random.default_rng(0)
    x, w, noise = rng.normal(size=(3, 60))
    color = rng.choice(["red", "green", "blue"], 60)
    return pl.DataFrame({"t": range(60), "x": x, "w": w, "color": color, "y": 0.3 * x**2 + w + noise})


@pytest.mark.parametrize(
    ("terms", "tested", "full", "restricted"),
    [
        ("w + poly(x, 3)", "poly(x, 3)", "w + x + I(x**2) + I(x**3)", "w"),
        ("w + poly(x, 2)", "poly(x, 2) = 0, w = 0", "w + x + I(x**2)", "1"),
        ("w + poly(x, 2, raw = TRUE)", "poly(x, 2, raw = TRUE)", "w + x + I(x**2)", "w"),
        ("l(x, 0:2)", "l(x, 1:2)", "x + x1 + x2", "x"),
        ("(x + t):w", "(x + t):w", "x:w + t:w", "1"),
        ("w + color", "color", "w + color", "w"),
        ("w * color", "color:w", "w * color", "w + color"),
        ("w + lag(color)", "lag(color)", "w + color1", "w"),
    ],
)
def test_joint_test_matches_the_f_test_of_nested_models(rows, terms, tested, full, restricted):
    time = "t" if "l(" in terms or "lag(" in terms else None
    result = groupfit.fit(rows, formula=f"y ~ {terms}", test=f"h: {tested}", time=time)
    data = rows.with_columns(x1=pl.col("x").shift(1), x2=pl.col("x").shift(2), color1=pl.col("color").shift(1))
    data = data.tail(result.fits["n"].item()).to_pandas()
    f, p, df = smf.ols(f"y ~ {full}", data).fit().compare_f_test(smf.ols(f"y ~ {restricted}", data).fit())
    assert result.tests["f", "p", "df"].row(0) == pytest.approx((f, p, df))


@pytest.mark.parametrize("equation", ["poly(x, 2) = 1", "poly(x, 2) + w = 0", "w = poly(x, 2)"])
def test_several_terms_are_refused_as_one_coefficient(rows, equation):
    with pytest.raises(groupfit.UsageError, match=r'"poly\(x, 2\)1", "poly\(x, 2\)2" as one coefficient'):
        groupfit.fit(rows, formula="y ~ w + poly(x, 2)", test=f"h: {equation}")


def test_unknown_term_error_lists_the_published_names_of_a_polynomial(rows):
    with pytest.raises(groupfit.UsageError, match=r'The terms are "intercept", "poly\(x, 2\)1", "poly\(x, 2\)2"'):
        groupfit.fit(rows, formula="y ~ poly(x, 2)", test="h: w = 0")
