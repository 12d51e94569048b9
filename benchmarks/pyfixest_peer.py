"""Print pyfixest's best time for one model, and write its terms. models.py runs this in pyfixest's environment."""

import sys

import polars as pl
from pyfixest import LsmrDemeaner, feols

from timing import measure_best_times


def main(source: str, out: str, formula: str, cluster_by: str, weights: str, demeaner: str) -> None:
    options = {"vcov": {"CRV1": cluster_by}, "weights": weights or None, "copy_data": False, "lean": True}

    def fit_once(row_count: int | None = None) -> None:
        rows = pl.read_parquet(source, n_rows=row_count).to_pandas()
        fit = feols(formula, rows, demeaner=LsmrDemeaner() if demeaner == "lsmr" else None, **options)
        pl.DataFrame({"estimate": fit.coef().to_numpy(), "se": fit.se().to_numpy()}).write_parquet(out)

    fit_once(50_000)  # its first call compiles
    print(measure_best_times({"pyfixest": fit_once})["pyfixest"])


if __name__ == "__main__":
    main(*sys.argv[1:])
