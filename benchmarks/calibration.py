"""Print the size and power of groupfit's tests in simulated designs, beside fixest's, as a Markdown table.

fixest's columns need Rscript with fixest on PATH.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import polars as pl

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from calibration_designs import DESIGNS, MAX_SIZE, compute_p_values, compute_rejection_rate, simulate_draws

POWER_DRAW_DIVISOR = 4  # power needs less precision than size


def get_fixest_errors(options):
    """Return fixest's `vcov` for the same request: the errors that were named, or else its default."""
    if clusters := options.get("cluster_by"):
        return "~" + "+".join(clusters)
    return {"hc1": "hetero", "newey-west": f"NW ~ {options.get('time')}", None: "iid"}[options.get("se")]


def compute_fixest_p_values(name, draws):
    """Return fixest's p-value in each draw."""
    options = DESIGNS[name].options
    tested_terms = [term.replace("=", "::") for term in re.findall(r'"(.*?)"', options.get("test", ""))]
    with tempfile.TemporaryDirectory() as directory:
        source, output = Path(directory, "draws.csv"), Path(directory, "p.csv")
        draws.write_csv(source)
        model = [options["formula"], options.get("family", "gaussian"), get_fixest_errors(options)]
        model += [options.get("weights", ""), "|".join(tested_terms) or r"^(fit_)?x$|^l\(x, 1\)$"]
        model.append(f"{options['series_by']},{options['time']}" if "series_by" in options else "")
        subprocess.run(["Rscript", Path(__file__).with_suffix(".R"), source, output, *model], check=True)
        return pl.read_csv(output, null_values="NA", schema={"p": pl.Float64})["p"]


def format_rate(rate, digits=0):
    return "–" if rate is None else f"{rate:.{digits}%}"


def measure_design(name, draw_count, fixest_draw_count):
    """Return the table's cells for one design. fixest gets the first of groupfit's draws."""
    if DESIGNS[name].options.keys() & {"window", "half_life"}:  # fixest has no rolling fits
        fixest_draw_count = 0
    null_draws = simulate_draws(name, draw_count, has_effect=False)
    effect_draws = simulate_draws(name, draw_count // POWER_DRAW_DIVISOR, has_effect=True)
    p_values = compute_p_values(name, null_draws)
    size, power = map(compute_rejection_rate, (p_values, compute_p_values(name, effect_draws)))
    size_text = f"**{format_rate(size, 1)}**" if size and round(size, 3) > MAX_SIZE else format_rate(size, 1)
    cells = [name, format_rate(p_values.is_not_null().mean()), size_text, format_rate(power)]
    for draws, count in ((null_draws, fixest_draw_count), (effect_draws, fixest_draw_count // POWER_DRAW_DIVISOR)):
        rate = (
            compute_rejection_rate(compute_fixest_p_values(name, draws.filter(pl.col("draw") < count)))
            if count
            else None
        )
        cells.append(format_rate(rate))
    return cells


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression that selects designs by name")
    parser.add_argument("--draws", type=int, default=4000)
    parser.add_argument("--fixest-draws", type=int, default=300 if shutil.which("Rscript") else 0)
    arguments = parser.parse_args()
    print(
        "| Design | Draws with a p-value | Size | Power | fixest's size | fixest's power |\n|---|---|---|---|---|---|"
    )
    for name in filter(re.compile(arguments.pattern).search, DESIGNS):
        print(f"| {' | '.join(measure_design(name, arguments.draws, arguments.fixest_draws))} |", flush=True)


if __name__ == "__main__":
    main()
