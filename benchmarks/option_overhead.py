"""What an option adds to the time of a fit: python benchmarks/option_overhead.py [WORD...]"""

import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import groupfit
import lower_bounds
from datasets import get_dataset_path
from timing import print_header, print_row, time_competitors


class Cost(NamedTuple):
    title: str
    data: str
    without: dict[str, Any]
    added: dict[str, Any]


LINE = {"formula": "y ~ x", "by": "g"}
NEWEY_WEST = LINE | {"se": "newey-west", "time": "t", "lags": 10}
SEASONAL = LINE | {"formula": "y ~ x + C(month)"}
PANEL = LINE | {"formula": "y ~ x0 + x1 | unit + period"}
LAGGED_PANEL = {"formula": "y ~ x0 + lag(x1) | unit + period", "time": "period", "series_by": "unit"}
POISSON = LINE | {"formula": "y ~ log(price) | unit", "family": "poisson"}
COSTS = [
    Cost("An interaction with 12 levels", "seasons.parquet", SEASONAL, {"formula": "y ~ x * C(month)"}),
    Cost("A test of 11 terms", "seasons.parquet", SEASONAL, {"test": "months: C(month)"}),
    Cost("`--holdout`, 2,000 groups", "seasons.parquet", LINE, {"holdout": "month = 11"}),
    Cost("`--holdout`, 100,000 groups", "many.parquet", LINE, {"holdout": "x > 60"}),
    Cost("`--holdout`, two effects", "stores.parquet", PANEL, {"holdout": "x1 > 60"}),
    Cost("`--holdout`, Poisson", "sales.parquet", POISSON, {"holdout": "period > 90"}),
    Cost("`--backtest`, monthly", "monthly.parquet", LINE | {"time": "t", "window": "12mo"}, {"backtest": True}),
    Cost("`--backtest`, daily", "daily.parquet", LINE | {"time": "t", "window": "252d"}, {"backtest": True}),
    Cost("2,000 Newey–West lags for 10", "daily.parquet", NEWEY_WEST, {"lags": 2000}),
    Cost("A lag", "daily.parquet", LINE, {"formula": "y ~ lag(x, '1d')", "time": "t"}),
    Cost("A lag, Newey–West errors", "daily.parquet", NEWEY_WEST, {"formula": "y ~ lag(x, '1d')"}),
    Cost("A lag, two effects", "stores.parquet", PANEL, LAGGED_PANEL),
    Cost("`--unique`, two columns", "daily.parquet", LINE, {"unique": ["g", "t"], "on_duplicate": "last"}),
]


def main(title_filters: list[str], directory: Path) -> None:
    print_header("Option", "Without", "With", "Times as long", "The same of the bare query")
    for cost in (cost for cost in COSTS if not title_filters or any(word in cost.title for word in title_filters)):
        fit = partial(groupfit.fit, get_dataset_path(cost.data), **cost.without)
        competitors = {
            "without": partial(fit, out=directory / "without"),
            "with": partial(fit, out=directory / "with", **cost.added),
        }
        if cost.without == LINE and "holdout" in cost.added:
            bare = partial(lower_bounds.compute_plain_sums, get_dataset_path(cost.data))
            competitors |= {"bare": partial(bare, ["g"]), "bare with": partial(bare, ["g", cost.added["holdout"]])}
        times = time_competitors(competitors, directory)
        lower_bound_ratio = f"{times['bare with'] / times['bare']:.2f}" if "bare" in times else ""
        print_row(
            [cost.title, times["without"], times["with"], f"{times['with'] / times['without']:.2f}", lower_bound_ratio]
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=get_dataset_path("tiny.parquet").parent) as scratch_directory:
        main(sys.argv[1:], Path(scratch_directory))
