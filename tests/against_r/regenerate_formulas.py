"""Generate models with R's other formula syntax, and fit them with R: python tests/against_r/regenerate_formulas.py

They are fitted to the panels of regenerate.py, so run this after it.
"""

import json
import subprocess
from pathlib import Path

import numpy as np

DIRECTORY = Path(__file__).parent
SEED, REPEAT_COUNT = 2028, 2
RESPONSES = {"gaussian": "price", "poisson": "units", "binomial": "clicked"}
# R computes poly() before it drops incomplete rows, so those models use only complete columns.
TERMS = [
    "x + kind",
    "kind * x - 1",
    "kind/x",
    "kind/factor(side) + x",
    "x + x:z %in% kind",
    "(x + z + kind)^2 - x:z",
    "poly(x, 3) + factor(side)",
    "poly(x, 2) + poly(w, degree = 2)",
    "poly(x, 2, raw = TRUE) * side",
    "x + sin(2 * pi * year / 5) + log(w, base = 3)",
    "poly(x, 2) + tax | region",
    "kind + x | region + year",
    "x + z | region[tax] + year",
]
LINEAR_FORMULAS = [
    "y ~ x | kind ~ factor(region) + cost",
    "y ~ x | year | price ~ cost + kind",
    "y ~ x | region^side[tax, cost]",
]
R_PROGRAM = """source("fit.R")
write_results(lapply(readLines("formula_models.jsonl"), fromJSON), fit_one, "formula_expected.csv.gz")"""


def make_model_options(rng, formula, family):
    se = str(rng.choice(["classical", "hc1", "cluster"]))
    options = {"formula": formula, "family": family, "se": se}
    options |= {"weights": "w"} if "poly" not in formula and rng.random() < 0.5 else {}
    return options | ({"cluster_by": ["worker"]} if se == "cluster" else {})


def main():
    rng = np.random.default_rng(SEED)
    models = [make_model_options(rng, formula, "gaussian") for formula in LINEAR_FORMULAS * REPEAT_COUNT]
    for terms in TERMS:
        for family in ["gaussian", str(rng.choice(["poisson", "binomial"]))]:
            models.append(make_model_options(rng, f"{RESPONSES[family]} ~ {terms}", family))
    (DIRECTORY / "formula_models.jsonl").write_text("".join(json.dumps(model) + "\n" for model in models))
    command = ["Rscript", "-e", R_PROGRAM]
    subprocess.run(command, cwd=DIRECTORY, check=True, timeout=3600)


if __name__ == "__main__":
    main()
