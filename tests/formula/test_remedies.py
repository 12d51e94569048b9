"""Each error for unsupported R or fixest syntax names a remedy. These tests extract it from the message and run it."""

import re
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import groupfit
from groupfit.formula.sql_translation import REMEDIES

UNSUPPORTED_FORMULAS = {
    ".": "y ~ log(.)",
    "[": "y ~ a[x]",
    "=": "y ~ pmax(x, w = 2)",
    "^": "y ~ x^2",
    "-": "y ~ x - w",
    "%in%": "y ~ a %in% c(1, 2)",
    "poly": "y ~ log(poly(x, 2))",
    "poly in a product": "y ~ poly(x, 2) * w",
    "offset": "y ~ log(offset(w))",
    "interaction": "y ~ x | interaction(a, b)",
    **{name: f"y ~ log({name}(a))" for name in ("C", "factor", "as.factor", "relevel", "i")},
    "a position": "y ~ relevel(factor(a), ref = 2)",
    "random effects": "y ~ x + (1 | a)",
    "two responses": "y + w ~ x",
    "arguments": "y ~ i(a, keep = 2)",
    "I of two": "y ~ I(x, w)",
    "effects": "y ~ x | a:b",
}
# The remedy for sunab() is compared with fixest in tests/against_r.
UNSUPPORTED_FORMULAS |= {name: f"y ~ {name}(x)" for name in REMEDIES.keys() - UNSUPPORTED_FORMULAS.keys() - {"sunab"}}
# A remedy is a formula, or terms in the columns of the `rows` fixture.
REMEDY_START, REMEDY_END = r"[Ww]rite|as in|For their sum,|, or", r"\.|, or|, and|, C\(| or i| before|$"
REMEDY_PATTERN = rf"(?:{REMEDY_START}) ((?:[a-zCI]\w*\(|[xya]\b)[^.]*?)(?={REMEDY_END})"


@pytest.fixture
def rows():
    rng, (unit, period) = np.random.default_rng(0), np.divmod(np.arange(200), 10)
    columns = {"a": rng.integers(1, 4, 200), "b": unit % 2, "x": rng.uniform(1, 30, 200), "w": rng.uniform(1, 2, 200)}
    rows = pl.DataFrame(columns | {"unit": unit, "period": period, "y": rng.normal(size=200)}).sample(170, seed=0)
    rows.write_parquet("data.parquet")
    return rows


def get_error_message(formula):
    with pytest.raises(groupfit.UsageError) as error:
        groupfit.fit("data.parquet", formula=formula)
    return str(error.value)


def build_formula(example):
    if "~" in example:
        return example
    if example == "a^b":
        return f"y ~ x | {example}"
    return f"{example} ~ x" if re.search(r"\by\b", example) else f"y ~ {example}"


@pytest.mark.parametrize("name", sorted(UNSUPPORTED_FORMULAS))
def test_remedy_in_error_message_gives_estimates(name, rows):
    message = get_error_message(UNSUPPORTED_FORMULAS[name])
    if query := re.search(r"SELECT .*(?=\.$)", message):
        Path("query.sql").write_text(query[0])
        results = [groupfit.fit("query.sql", formula="y ~ z")]
    elif "job file" in message:
        Path("job.toml").write_text(
            'out = "out"\n[defaults]\nsource = "data.parquet"\n'
            '[fits.small]\nformula = "y ~ x"\n[fits.large]\nformula = "y ~ x + w"'
        )
        results = list(groupfit.run("job.toml").values())
    else:
        results = [
            groupfit.fit(rows, formula=build_formula(example)) for example in re.findall(REMEDY_PATTERN, message)
        ]
    assert results and all(result.terms["estimate"].count() for result in results), message


@pytest.mark.parametrize(
    ("formula", "old", "new"),
    [
        ('y ~ I(s == "u")', '"u"', "'u'"),
    ],
)
def test_hint_for_r_idiom_gives_estimates(formula, old, new, rows):
    rows = rows.with_columns(s=pl.col("b").replace_strict({0: "u", 1: "v"}))
    with pytest.raises(groupfit.GroupfitError, match=f"write {re.escape(new)}"):
        groupfit.fit(rows, formula=formula)
    assert groupfit.fit(rows, formula=formula.replace(old, new)).terms["estimate"].count() == 2
