"""A model is derived from its options, which stay as the user gave them."""

import json

import pytest

from groupfit.config import model as model_module
from groupfit.config.model_options import ModelOptions
from groupfit.config.options import FitOptions
from groupfit.config.validation import parse_model, parse_options

FORMULAS = [
    "y ~ C(a) * x * I(w + 1)",
    "y ~ i(a, x, ref = 2):w:z + i(b, 1) + i(c)",
    'y ~ C(a, ref = "it\'s") + C(b, ref = c(1, -2)):C(c, ref = T) + relevel(factor(d), 2020)',
    "y ~ `a:b` + `C(x)`:as.numeric(w) | g^I(h^2) + `k^l` + factor(m)",
    "y ~ w | g | x + x:w ~ C(z) * v",
]


def test_options_are_unchanged_by_resolving_the_model():
    options = parse_options(FitOptions, source="a.csv", formula="y ~ x | g", cluster_by="g")
    model = options.model
    assert (model.formula, model.y, model.x, model.absorb, model.se) == (None, ("y",), ("x",), ("g",), "cluster")
    assert (options.formula, options.y, options.x, options.absorb, options.se) == ("y ~ x | g", (), (), (), None)


@pytest.mark.parametrize("formula", FORMULAS)
def test_formula_terms_are_not_parsed_again(formula, monkeypatch):
    monkeypatch.delattr(model_module, "parse_regressor")
    monkeypatch.delattr(model_module, "split_top_level")
    assert parse_model(formula=formula).cell_keys


@pytest.mark.parametrize("formula", FORMULAS)
def test_stored_term_names_parse_to_the_terms_of_the_formula(formula):
    model = parse_model(formula=formula)
    stored = parse_model(**json.loads(json.dumps(model.get_values(ModelOptions))))
    assert stored == model
    assert (stored.regressors, stored.instruments) == (model.regressors, model.instruments)
    assert (stored.effects, stored.cell_keys) == (model.effects, model.cell_keys)
