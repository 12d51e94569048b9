"""Time and peak memory of the whole process as rows and groups grow: python benchmarks/scale.py [MOST_ROWS]

A large input repeats one block of rows: as row groups of one Parquet file, lines of one CSV file, or gzip members.
"""

import gzip
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from datasets import DATA_DIRECTORY, generate_table
from timing import print_header, print_row

BLOCK_ROWS = 1_000_000


def measure_command(*arguments: object) -> tuple[float, int]:
    """Return seconds and peak megabytes. A launcher starts the command, since a child inherits its parent's peak."""
    launcher = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-c", launcher, sys.executable, "-m", "groupfit", *map(str, arguments)]
    start = time.perf_counter()
    peak = int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return time.perf_counter() - start, peak * (1 if sys.platform == "darwin" else 1024) // 10**6


def write_dataset(path: Path, rows: int) -> None:
    block = generate_table(BLOCK_ROWS, 1000)
    if path.suffix == ".parquet":
        with pq.ParquetWriter(path, block.to_arrow().schema, use_dictionary=["g"]) as writer:
            for _ in range(rows // BLOCK_ROWS):
                writer.write_table(block.to_arrow(), 1 << 17)
    else:
        compress = gzip.compress if path.suffix == ".gz" else bytes
        lines = compress(block.write_csv(include_header=False, float_precision=3).encode())
        with path.open("wb") as file:
            file.writelines([compress(b"g,x,y\n"), *[lines] * (rows // BLOCK_ROWS)])
    os.sync()


def main(max_rows: int) -> None:
    DATA_DIRECTORY.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=DATA_DIRECTORY) as name:
        directory = Path(name)
        model = ["--x", "x", "--y", "y", "--by", "g", "--full", "--out", directory / "out"]
        print_header("Input", "Rows", "Seconds", "Peak MB")
        for kind in ("parquet", "csv", "csv.gz"):
            path, rows = directory / f"data.{kind}", BLOCK_ROWS
            while rows <= max_rows:
                write_dataset(path, rows)
                seconds, peak = measure_command("fit", path, *model)
                print_row([kind, f"{rows:,}", f"{seconds:.2f}", peak])
                rows *= 10
            path.unlink()

        path = directory / "data.parquet"
        print_header("Predicted rows", "Seconds", "Peak MB")
        for rows in (10 * BLOCK_ROWS, min(max_rows, 100 * BLOCK_ROWS)):
            write_dataset(path, rows)
            seconds, peak = measure_command("predict", directory / "out", path, "--out", directory / "scored.parquet")
            print_row([f"{rows:,}", f"{seconds:.2f}", peak])

        print_header("Groups (4 rows each), under --memory-limit 1GB", "Key", "Seconds", "Peak MB")
        for groups in (BLOCK_ROWS, 10 * BLOCK_ROWS):
            data = generate_table(4 * groups, 1).with_columns(g=np.random.default_rng(0).permutation(4 * groups) // 4)
            for key, keyed in (
                ("integer", data),
                ("text", data.with_columns(g="customer-number-" + data["g"].cast(str))),
            ):
                keyed.write_parquet(path)
                seconds, peak = measure_command("fit", path, *model, "--memory-limit", "1GB")
                print_row([f"{groups:,}", key, f"{seconds:.2f}", peak])


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 10**9)
