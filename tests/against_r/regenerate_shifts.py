"""Generate seeded models with lags, and fit them with fixest: python tests/against_r/regenerate_shifts.py"""

import json
import subprocess

import numpy as np
import polars as pl
from regenerate import DIRECTORY, SEED, make_panel

GROUP_COUNT, MODEL_COUNT, FIRM_COUNT, YEAR_COUNT = 2, 30, 20, 22
RESPONSES = ["y", "y", "d(y)", "f(y, 1)"]
TERMS = [
    "l(x, 0:2)",
    "l(x, -1:1) + z",
    "l(y, 2) + x",
    "d(x) + d(z, 2)",
    "f(x, 1:2) + l(log(w))",
    "x * l(z)",
    "l(x) + factor(kind)",
]
PARTS = ["firm", "firm + year", "firm | price ~ l(cost, 0:1)"]


def make_gappy_panel(rng, group):
    """Return a shuffled panel with missing values, and with at most one row for each firm and year."""
    panel = make_panel(rng, group).select("g", "kind", "x", "z", "w", "cost", "price", "y")
    firm, year = np.divmod(rng.permutation(FIRM_COUNT * YEAR_COUNT)[: len(panel)], YEAR_COUNT)
    return panel.with_columns(firm=firm, year=2001 + year)


def make_model_options(rng):
    response, terms, parts = (rng.choice(choices) for choices in (RESPONSES, TERMS, PARTS))
    errors = [{"se": "classical"}, {"se": "hc1"}, {"se": "cluster", "cluster_by": ["firm"]}][rng.integers(3)]
    options = {"formula": f"{response} ~ {terms} | {parts}", "family": "gaussian", "time": "year", "series_by": "firm"}
    return options | errors | ({"weights": "w"} if rng.random() < 0.3 else {})


def main():
    rng = np.random.default_rng(SEED)
    panels = pl.concat(make_gappy_panel(rng, group) for group in range(GROUP_COUNT))
    panels.write_csv(DIRECTORY / "shift_panels.csv", float_precision=4)
    lines = (json.dumps(make_model_options(rng)) + "\n" for _ in range(MODEL_COUNT))
    (DIRECTORY / "shift_models.jsonl").write_text("".join(lines))
    subprocess.run(["Rscript", "fit_shifts.R"], cwd=DIRECTORY, check=True, timeout=3600)


if __name__ == "__main__":
    main()
