from pathlib import Path

import duckdb
import polars as pl
import pytest

from groupfit.config.options import FitOptions, ReadOptions, ResourceOptions
from groupfit.config.validation import parse_options
from groupfit.expressions.parsed_model import ParsedModel
from groupfit.runtime.engine import start_engine
from groupfit.scan.batches import scan_files
from groupfit.scan.sql_display import format_readable_sql
from groupfit.sources.discovery.listing import discover_files


@pytest.mark.parametrize("options", [{}, {"by": ["day", "shop"], "by_file": True, "time_zone": "Europe/Berlin"}])
def test_a_printed_scan_runs_in_plain_duckdb(options):
    for day, shop in [("2026-01-01", "o'hare"), ("2026-01-02", "__HIVE_DEFAULT_PARTITION__")]:
        directory = Path(f"data/day={day}/shop={shop}")
        directory.mkdir(parents=True)
        pl.DataFrame({"x": [1.0, 2.0], "y": [3.0, 5.0]}).write_parquet(directory / "a.parquet")
    fit_options = parse_options(FitOptions, source="data", x="x", y="y", **options)

    def format_and_run(scan):
        return format_readable_sql(scan, "FROM source_rows"), pl.concat(scan.run_query("FROM source_rows", {}, 100))

    with start_engine(ResourceOptions()) as engine:
        parsed_model = ParsedModel.from_model(fit_options.model, fit_options.extract_options(ReadOptions), engine)
        sql, rows = scan_files(discover_files("data").files, parsed_model, engine, format_and_run)
    assert sql.startswith("SET TimeZone") == bool(options)
    printed = duckdb.connect().sql(sql).pl()
    assert len(rows) == 4
    assert printed.sort(pl.all()).equals(rows.sort(pl.all()))
