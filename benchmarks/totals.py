"""`predict --sum-by` beside plain `predict`, both written to Parquet: python benchmarks/totals.py [ROW_COUNT]"""

import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

import groupfit
from timing import print_header, print_row, time_competitors

LINE = {"formula": "y ~ price + promo", "by": "store"}
COUNTS = {"formula": "units ~ price + promo | store", "family": "poisson"}
TASKS: list[tuple[str, dict[str, Any], list[str]]] = [
    ("2,000 fits, by region", LINE, ["region"]),
    ("2,000 fits, by store", LINE, ["store"]),
    ("2,000 fits, by day", LINE, ["day"]),
    ("Poisson with an effect, by region", COUNTS, ["region"]),
    ("The same, clustered by day", COUNTS | {"cluster_by": "day"}, ["region"]),
]


def make_sales(row_count: int) -> pl.DataFrame:
    """Return sales of 2,000 stores on 100 days, in the order of the days."""
    rng = np.random.default_rng(0)
    store, day = rng.integers(2000, size=row_count), np.arange(row_count) * 100 // row_count
    price, promo = rng.integers(1, 4, row_count), rng.integers(2, size=row_count)
    eta = 2 - price / 2 + promo / 3 + rng.normal(0, 0.1, 100)[day]
    columns = {"store": store, "region": store % 10, "day": day, "price": price, "promo": promo}
    return pl.DataFrame(columns | {"y": eta + rng.normal(size=row_count), "units": rng.poisson(np.exp(eta))})


def main(row_count: int, directory: Path) -> None:
    make_sales(row_count).write_parquet(path := directory / "sales.parquet")
    fitted_rows = make_sales(200_000)
    print_header("Totals", "`predict`", "With `--sum-by`", "Times as long")
    for title, options, sum_by in TASKS:
        predict = partial(groupfit.predict, groupfit.fit(fitted_rows, **options), path)
        competitors = {
            "rows": partial(predict, out=directory / "rows"),
            "totals": partial(predict, out=directory / "totals", sum_by=sum_by),
        }
        times = time_competitors(competitors, directory)
        print_row([title, times["rows"], times["totals"], f"{times['totals'] / times['rows']:.2f}"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch_directory:
        main(int(sys.argv[1]) if len(sys.argv) > 1 else 10_000_000, Path(scratch_directory))
