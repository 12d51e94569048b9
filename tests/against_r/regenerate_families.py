"""Generate seeded gamma, negative binomial, probit and Huber models, and fit them to the panels with R.

Run it after regenerate.py: python tests/against_r/regenerate_families.py
"""

import json
import subprocess

import numpy as np
from regenerate import DIRECTORY, SEED

MODEL_COUNT = 64
TERMS = ["x", "x + z", "x * z", "x + factor(kind)", "x + pmax(z - 5, 0) + log1p(w)", "x + z - 1"]
MODELS = {
    "exp(y / 8)": {"family": "gamma"},
    "units": {"family": "negative-binomial"},
    "clicked": {"family": "binomial", "link": "probit"},
    "y": {"family": "gaussian", "loss": "huber"},
}


def make_model_options(rng, response):
    se = rng.choice(["classical", "classical", "hc0", "hc1", "hc2", "hc3", "cluster", "cluster", "newey-west"])
    has_effect = se not in ("hc2", "hc3") and rng.random() < 0.4
    terms = rng.choice(TERMS[:-1] if has_effect else TERMS)
    terms += " + offset(log(w))" if response != "y" and "(w)" not in terms and rng.random() < 0.3 else ""
    options = {"formula": f"{response} ~ {terms}{' | year' * has_effect}", **MODELS[response], "se": se}
    options |= {"weights": "w"} if rng.random() < 0.5 else {}
    return options | {"cluster": {"cluster_by": ["firm"]}, "newey-west": {"time": "year", "lags": 1}}.get(se, {})


def main():
    rng = np.random.default_rng([SEED, 1])
    models = [make_model_options(rng, response) for response in MODELS for _ in range(MODEL_COUNT // len(MODELS))]
    (DIRECTORY / "family_models.jsonl").write_text("".join(json.dumps(model) + "\n" for model in models))
    subprocess.run(["Rscript", "fit_families.R"], cwd=DIRECTORY, check=True, timeout=3600)


if __name__ == "__main__":
    main()
