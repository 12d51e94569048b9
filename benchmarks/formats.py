"""Each format beside polars reading it and doing the same fit: python benchmarks/formats.py [ROWS]"""

import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl
import pyarrow.parquet as pq

import groupfit
import peers
from agreement import assert_agrees
from datasets import generate_table
from timing import print_header, print_row, record_ratio, time_competitors


class Format(NamedTuple):
    title: str
    name: str
    write: Callable[[pl.DataFrame, Path], object]
    scan: Callable[[Path], pl.LazyFrame]
    share: float = 1  # of the rows


def write_query(extension: str, rows: pl.DataFrame, path: Path) -> None:
    """Write `rows` to a file with `extension`, and a query of that file to `path`."""
    write_rows = rows.write_csv if extension == ".csv" else rows.write_parquet
    write_rows(path.with_suffix(extension))
    path.write_text(f"FROM '{path.stem}{extension}'")


def scan_queried_file(extension: str, path: Path) -> pl.LazyFrame:
    return peers.scan_source(path.with_suffix(extension))


def write_parquet(rows: pl.DataFrame, path: Path, has_checksums: bool = False) -> None:
    pq.write_table(rows.to_arrow(), path, write_page_checksum=has_checksums)


FORMATS = [
    Format("Parquet", "a.parquet", write_parquet, pl.scan_parquet),
    # polars doesn't verify them, so the difference from the row above is the cost of verification.
    Format("Parquet with page checksums", "a.parquet", partial(write_parquet, has_checksums=True), pl.scan_parquet),
    Format("JSON lines", "a.jsonl", pl.DataFrame.write_ndjson, pl.scan_ndjson, 0.5),
    Format("Arrow", "a.arrow", pl.DataFrame.write_ipc, pl.scan_ipc),
    Format("Workbook", "a.xlsx", pl.DataFrame.write_excel, lambda path: pl.read_excel(path).lazy(), 0.02),
    Format("Delta", "delta", pl.DataFrame.write_delta, pl.scan_delta),
    Format("A query over Parquet", "a.sql", partial(write_query, ".parquet"), partial(scan_queried_file, ".parquet")),
    Format("A query over CSV", "a.sql", partial(write_query, ".csv"), partial(scan_queried_file, ".csv")),
    Format("CSV on standard input", "-", pl.DataFrame.write_csv, lambda path: pl.scan_csv(path.read_bytes())),
]


def fit_groupfit(path: Path, out: Path) -> None:
    options: dict[str, Any] = {"x": "x", "y": "y", "by": "g", "out": out}
    if path.name == "-":
        with path.open() as sys.stdin:
            groupfit.fit("-", **options)
    else:
        groupfit.fit(path, **options)


def fit_polars(file_format: Format, path: Path, out: Path) -> None:
    peers.fit_polars_frame(file_format.scan(path), ["g"], out)


def measure_format(file_format: Format, rows: int, directory: Path) -> None:
    path, out = directory / file_format.name, directory / "groupfit"
    file_format.write(generate_table(rows, min(1000, rows // 50)), path)
    competitors = {
        "groupfit": partial(fit_groupfit, path, out),
        "polars": partial(fit_polars, file_format, path, directory / "polars"),
    }
    times = time_competitors(competitors, directory)
    assert_agrees(groupfit.load(out), pl.read_parquet(directory / "polars"))
    print_row(
        [
            file_format.title,
            f"{rows:,}",
            times["groupfit"],
            times["polars"],
            record_ratio(file_format.title, times["polars"], times["groupfit"]),
        ]
    )


def main(rows: int = 10_000_000) -> None:
    print_header("Format", "Rows", "groupfit", "polars", "Ratio")
    for file_format in FORMATS:
        with tempfile.TemporaryDirectory() as name:
            measure_format(file_format, int(rows * file_format.share), Path(name))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
