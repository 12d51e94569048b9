"""Generate seeded rolling models, and fit one window of each to the panels with R.

Run it after regenerate.py: python tests/against_r/regenerate_rolling.py
"""

import json
import subprocess

import numpy as np
from regenerate import DIRECTORY, SEED, make_model_options

MODEL_COUNT = 40


def iter_models(rng):
    """Yield the random models that can roll and have effects or robust errors, each with the window to compare."""
    while True:
        model = make_model_options(rng)
        is_supported = model["family"] == "gaussian" and "price" not in model["formula"] and "hc" not in model["se"]
        if is_supported and (model["se"] != "classical" or "|" in model["formula"]):
            window, window_end = str(rng.choice(["6", "all"], p=[0.8, 0.2])), int(rng.choice([2006, 2008, 2010]))
            yield model | {"time": "year", "window": window, "every": 2, "window_end": window_end}


def main():
    models = iter_models(np.random.default_rng([SEED, 2]))
    lines = (json.dumps(next(models)) + "\n" for _ in range(MODEL_COUNT))
    (DIRECTORY / "rolling_models.jsonl").write_text("".join(lines))
    subprocess.run(["Rscript", "fit_rolling.R"], cwd=DIRECTORY, check=True, timeout=3600)


if __name__ == "__main__":
    main()
