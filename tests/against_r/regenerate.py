"""Generate the seeded panels and models, and fit them with R: python tests/against_r/regenerate.py

It needs Rscript with fixest, sandwich, data.table and jsonlite. The tests read only the files that this writes.
"""

import json
import subprocess
from pathlib import Path

import numpy as np
import polars as pl

DIRECTORY = Path(__file__).parent
SEED, GROUP_COUNT, MODEL_COUNT = 2027, 4, 240

TERMS = [
    "x",
    "x + z",
    "x + pmax(z - 5, 0) + log1p(w)",
    "x * z",
    "x + factor(kind)",
    "factor(kind) * x",
    "z + factor(kind):x",
    "x + factor(kind) * factor(side)",
    "x + I(year %% 2 == 0) + ifelse(z > 5, 1, 0)",
    "x + relevel(factor(kind), ref = 'b')",
]
FIXEST_TERMS = ["x + i(kind, z, ref = 'b')", "i(kind, x)"]
EFFECTS = ["firm", "firm + year", "worker + firm", "region^year", "firm + year + worker"]
INSTRUMENTS = ["price ~ cost", "price ~ cost + tax", "price ~ cost + factor(side)", "price + rival ~ cost + tax + w"]
CLUSTERS = [["firm"], ["region"], ["firm", "year"], ["region", "year"], ["region^side"]]
RESPONSES = {"gaussian": "y", "poisson": "units", "binomial": "clicked"}


def make_panel(rng, group):
    """Return an unbalanced panel with singletons, separated levels, missing values, and cells of one or more rows."""
    row_count = int(rng.integers(260, 420))
    firm = np.minimum(rng.geometric(0.09, row_count), 45)
    worker = (firm + rng.integers(0, 9, row_count)) // 2
    year, kind, side = (rng.integers(0, count, row_count) for count in (8, 3, 2))
    x, z = np.round(rng.normal(size=row_count) + firm / 20, 1), np.round(rng.normal(5, 1.5, row_count))
    cost, tax, shock = rng.normal(size=(3, row_count))
    price = cost + 0.6 * tax + 0.5 * side + shock + 0.3 * x
    rival = tax - 0.4 * cost + rng.normal(size=row_count)
    linear_predictor = 0.4 * x - 0.2 * (z - 5) + np.sin(firm) * 0.7 + np.cos(year) * 0.3 + 0.3 * kind
    data = {
        "g": group,
        "firm": firm,
        "worker": worker,
        "region": firm % 6,
        "year": 2001 + year,
        "kind": np.array(list("abc"))[kind],
        "side": side,
        "x": x,
        "z": z,
        "w": rng.integers(1, 8, row_count) / 2,
        "cost": cost,
        "tax": tax,
        "price": price,
        "rival": rival,
        "y": 3 * linear_predictor - price + (shock + rng.normal(size=row_count)) * (1 + np.abs(x)),
        "units": rng.poisson(np.exp(linear_predictor - 0.5) * rng.gamma(3, 1 / 3, row_count)),
        "clicked": (rng.random(row_count) < 1 / (1 + np.exp(0.5 - linear_predictor))).astype(int),
    }
    nullable_columns = {
        name: pl.when(pl.Series(rng.random(row_count) > 0.02)).then(name) for name in ("z", "y", "firm", "kind")
    }
    return pl.DataFrame(data).with_columns(**nullable_columns)


def make_model_options(rng):
    def choose_item(choices):
        return choices[rng.integers(len(choices))]

    family = choose_item(["gaussian", "gaussian", "gaussian", "poisson", "binomial"])
    # Binary outcomes in such small levels are separated in ways that fixest doesn't detect.
    effects = choose_item([None, choose_item(EFFECTS if family == "gaussian" else ["firm", "region + year"])])
    instruments = choose_item([None, choose_item(INSTRUMENTS)]) if family == "gaussian" else None
    covariance_types = ["classical", "hc1", "cluster", "cluster"]
    if not effects:
        covariance_types += ["newey-west", "hc0"] if instruments else ["newey-west", "hc0", "hc2", "hc3"]
    se = choose_item(covariance_types)
    uses_fixest = bool(effects or instruments or se == "cluster")
    terms = choose_item([*TERMS, *FIXEST_TERMS] if uses_fixest else [*TERMS, "0 + factor(kind) + x", "x + z - 1"])
    if instruments and ("side" in terms or "(w)" in terms):
        terms = "x"
    terms += " + offset(log(w))" if family != "gaussian" and rng.random() < 0.3 else ""
    options = {"formula": " | ".join(filter(None, [f"{RESPONSES[family]} ~ {terms}", effects, instruments]))}
    options |= {"family": family, "se": se, "weights": choose_item([None, "w"])}
    options |= {"cluster_by": choose_item(CLUSTERS)} if se == "cluster" else {}
    options |= {"time": "year", "lags": choose_item([1, 3])} if se == "newey-west" else {}
    return {name: value for name, value in options.items() if value}


def main():
    rng = np.random.default_rng(SEED)
    pl.concat(make_panel(rng, group) for group in range(GROUP_COUNT)).write_csv(
        DIRECTORY / "panels.csv", float_precision=4
    )
    (DIRECTORY / "models.jsonl").write_text(
        "".join(json.dumps(make_model_options(rng)) + "\n" for _ in range(MODEL_COUNT))
    )
    subprocess.run(["Rscript", "fit.R"], cwd=DIRECTORY, check=True, timeout=3600)


if __name__ == "__main__":
    main()
