import math
import re

import duckdb
import pytest

from groupfit.errors import UsageError
from groupfit.formula.parser import parse_formula
from groupfit.formula.regressors import parse_regressor


def get_term_names(text):
    formula = parse_formula(text)
    x = tuple(regressor.text for regressor in formula.regressors)
    return formula.responses, x, tuple(formula.effects), formula.no_intercept


@pytest.mark.parametrize(
    ("right", "x"),
    [
        ("1", []),
        ("a:b + c", ["c", "a * b"]),
        ("b + a*b + b:a + a:a", ["b", "a", "b * a"]),
        ("a*b*c", ["a", "b", "c", "a * b", "a * c", "b * c", "a * b * c"]),
        ("(a + b):I(c - 1)", ["a * (c - 1)", "b * (c - 1)"]),
        ("a/b + c %in% a", ["a", "a * b", "a * c"]),
        ("(a + b)/c", ["a", "b", "a * b * c"]),
        ("(a + b + c)^2 - a:b - c + c", ["a", "b", "c", "a * c", "b * c"]),
        ("order + order:end + I(group^2) + sin(pi * t)", ["order", '"group" ^ 2', "sin(pi() * t)", '"order" * "end"']),
        ("np.log(a) + np.power(b, 2) + log(c, base = 2) + Q('d e')", ["ln(a)", "b ^ 2", "log2(c)", '"d e"']),
        ("C(a, Treatment()) + C(b, Treatment('u'))", ["C(a)", "C(b, ref = 'u')"]),
        ("(poly(a, 2, raw = TRUE) + b)^2", ["a", "a ^ 2", "b", "a * b", "(a ^ 2) * b"]),
        ('i(a, i.b, ref = 5, ref2 = 1) + i(c, x, "u")', ["i(c, x, ref = 'u')", "i(a, ref = 5):i(b, ref = 1)"]),
        ("I(a + b) + sqrt(log(a))", ["a + b", "sqrt(ln(a))"]),
        ("C(m) + factor(m) + as.factor(month(day))", ["C(m)", "C(month(day))"]),
        ('`a + b` + "log(c)" + Sepal.Width', ['"a + b"', '"log(c)"', '"Sepal.Width"']),
    ],
)
def test_terms_are_ordered_as_in_r(right, x):
    assert get_term_names(f"y ~ {right}") == (("y",), tuple(x), (), False)


def test_responses_effects_and_intercept_are_parsed():
    assert get_term_names("cbind(log(a), b) ~ x | s + factor(w)") == (("ln(a)", "b"), ("x",), ("s", "w"), False)
    assert parse_formula("c(a, b - rf) ~ x").responses == ("a", "b - rf")
    assert all(parse_formula(f"y ~ {right}").no_intercept for right in ("x - 1", "x + 0", "0 + x", "-1 + x"))
    assert not parse_formula("y ~ 0 + x + 1").no_intercept


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("-x^2", -9),
        ("2^x**2", 512),
        ("2^-x * 8", 1),
        ("1--x", 4),
        ("--x", 3),
        ("x / I(x - 1)", 1.5),
        ("1 / log(x, 2)", 1 / math.log2(3)),
        ("round(x - 0.5)", 2),
        ("!x == 2 & x != 1 | x < 0", 1),
        ("-x %% 2", 1),
        ("-x %% 5", 2),
        ("-x %/% 2", -2),
        ("x %in% c(1, 3) & !(x %in% 4:6)", 1),
        ("as.integer(-x / 2)", -1),
    ],
)
def test_translated_sql_matches_r_value(expression, expected):
    [regressor] = parse_formula(f"y ~ I({expression})").regressors
    assert duckdb.sql(f"SELECT ({regressor.numeric})::DOUBLE FROM (SELECT 3::DOUBLE x)").fetchall() == [
        (pytest.approx(expected),)
    ]


@pytest.mark.parametrize(
    ("formula", "expected_text"),
    [
        ("y ~ x^2", "I(x^2)"),
        ("y ~ a %in% c(1, 2)", "I(a %in% c(1, 2))"),
        ("y ~ log(.)", "only among the x"),
        ("y ~ poly(x, 2) * w", "raw = TRUE"),
        ("y ~ poly(x, w, degree = 2)", "poly() with these arguments"),
        ("y ~ a - b", "I(x - w)"),
        ("y ~ log(C(m))", "C()"),
        ("y ~ x | a*b", "* among the effects"),
        ("y ~ x | a[[b]]", "y ~ w | a[x]"),
        ("y ~ x | a | b", "these parts"),
        ("y ~ x + (1 | g)", "random effects"),
        ("a + b ~ x", "cbind"),
        ("y ~ x + y", "both sides"),
        ("y ~ x > 1", "inside I()"),
        ("y ~ pmax(x, w = 2)", "by position"),
        ("y ~ a b", "b at this position"),
        ("y ~ log(x", "is incomplete"),
        ("y + x", "requires a response"),
        pytest.param("y ~ " + "(" * 5000, "too deeply", id="deep"),
        ("y ~ " + "*".join("abcdefghijklmnop"), "over 1,000 interactions"),
        *((f"y ~ {name}(x)", f"{name}()") for name in ("scale", "sunab")),
    ],
)
def test_error_names_unsupported_construct(formula, expected_text):
    with pytest.raises(UsageError, match=re.escape(expected_text)):
        parse_formula(formula)


def test_category_is_recognized_only_as_whole_factor():
    [category] = parse_regressor(" C(left(a, 1) || ')') ").categories
    assert category.term == "left(a, 1) || ')'"
    assert not any(parse_regressor(term).categories for term in ("x", "Vitamin C(mg)", '"C(t)"', "TRUNC(x)"))
    for term in ("x + C(m)", "C(C(m))", "C()"):
        with pytest.raises(UsageError):
            parse_regressor(term)
