"""Each retryable read error is recovered from, and names its cause if it reaches the user."""

import pickle
from pathlib import Path

import duckdb
import polars as pl
import pytest

import groupfit
from groupfit.config.options import FitOptions
from groupfit.config.validation import parse_options
from groupfit.execution.planning import prepare_model
from groupfit.runtime.engine import start_engine
from groupfit.scan.batches import scan_files
from groupfit.sources.discovery.listing import discover_files
from groupfit.sources.read_errors import FastReadError, ValueFormatError
from groupfit.sources.readers.parquet import ParquetReader

LEADING_ROWS = "x,y\n" + "1,2\n3,5\n" * 2000  # more rows than a format is guessed from


def scan_source(source, consume_scan, **model):
    options = parse_options(FitOptions, source=source, **{"x": "x", "y": "y"} | model)
    with start_engine(options) as engine:
        return scan_files(discover_files(source).files, prepare_model(options, engine), engine, consume_scan)


def collect_rows(scan):
    return pl.concat(scan.run_query("FROM source_rows ORDER BY ALL", {}, 1000))


@pytest.fixture
def failing_polars_scan(monkeypatch):
    def raise_error(*arguments, **options):
        raise pl.exceptions.ComputeError("unsupported encoding")

    monkeypatch.setattr(pl, "scan_parquet", raise_error)


@pytest.mark.parametrize(("last_value", "expected_sum"), [("0.5", 14_000.5), ('"1,000.5"', 15_000.5)])
def test_late_value_changes_the_guessed_format(last_value, expected_sum):
    Path("a.csv").write_text(f"{LEADING_ROWS}1,{last_value}\n")
    assert groupfit.fit("a.csv", x="x", y="y").fits["y_mean"][0] == pytest.approx(expected_sum / 4001)


def test_value_that_changes_after_full_inference_is_named():
    Path("a.csv").write_text(f'{LEADING_ROWS}1,"1,000.5"\n')

    def change_file_and_collect(scan):
        if "point" in scan.file_groups[0].format_names.values():
            Path("a.csv").write_text(f"{LEADING_ROWS}1,12 EUR\n")
        return collect_rows(scan)

    with pytest.raises(ValueFormatError, match='a.csv: column "y" failed to parse as Float64: "12 EUR"') as caught:
        scan_source("a.csv", change_file_and_collect)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (str(copy), copy.use.column, copy.values) == (str(caught.value), "y", ["12 EUR"])


def test_duckdb_error_in_a_later_pass_keeps_its_cause():
    pl.DataFrame({"x": [1.0, 2.0], "y": [1.0, 3.0]}).write_parquet("a.parquet")

    def truncate_file_and_collect(scan):
        Path("a.parquet").write_bytes(b"PAR1")
        with pytest.raises(FastReadError, match=r"^a\.parquet: .*too small") as caught:
            collect_rows(scan)
        return caught.value

    assert isinstance(scan_source("a.parquet", truncate_file_and_collect).__cause__, duckdb.Error)


@pytest.mark.usefixtures("failing_polars_scan")
@pytest.mark.parametrize("y", [["1", "3", "5"], ["$1", "$3", "$5"]], ids=["guessed", "inferred"])
def test_pyarrow_reads_what_polars_fails_to_read(y):
    pl.DataFrame({"x": [1, 2, 3], "y": y}).write_parquet("a.parquet")
    assert groupfit.fit("a.parquet", x="x", y="y").fits["slope"][0] == pytest.approx(2)


@pytest.mark.usefixtures("failing_polars_scan")
def test_polars_error_without_a_fallback_keeps_its_cause(monkeypatch):
    pl.DataFrame({"x": [1.0, 2.0], "y": [1.0, 3.0]}).write_parquet("a.parquet")
    monkeypatch.setattr(ParquetReader, "with_fallback", lambda reader: reader)
    with pytest.raises(FastReadError, match=r"^a\.parquet: unsupported encoding") as caught:
        scan_source("a.parquet", lambda scan: list(scan.iter_frames()))
    assert isinstance(caught.value.__cause__, pl.exceptions.ComputeError)


def test_error_in_a_sql_source_does_not_show_a_password():
    pl.DataFrame({"x": range(5000), "y": 1.0}).write_parquet("a.parquet")
    Path("a.sql").write_text(
        "SELECT x::DOUBLE AS x, CASE WHEN x < 4999 THEN y ELSE error('password=secret') END AS y FROM 'a.parquet'"
    )

    def collect_error(scan):
        with pytest.raises(FastReadError, match=r"a\.sql: .*password") as caught:
            collect_rows(scan)
        return caught.value

    error = scan_source("a.sql", collect_error, x="x + 0")
    assert "secret" not in str(error)
    assert error.__cause__ is None
