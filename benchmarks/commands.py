"""Every command as a whole process, on small and large inputs: python benchmarks/commands.py"""

import compileall
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import groupfit
from datasets import generate_table, get_dataset_path
from timing import measure_best_times, print_header, print_row, record_ratio, time_competitors

MODEL = ["--x", "x", "--y", "y", "--by", "g"]
STEEPEST = "FROM {} ORDER BY slope DESC LIMIT 10"
DUCKDB_FIT = (
    "COPY (SELECT g, regr_count(y, x), regr_intercept(y, x), regr_slope(y, x), regr_r2(y, x) FROM '{}' GROUP BY g) "
    "TO '{}'"
)


def prepare_python(*arguments: object) -> partial[object]:
    return partial(subprocess.run, [sys.executable, *map(str, arguments)], check=True, capture_output=True)


prepare_command = partial(prepare_python, "-m", "groupfit")


def write_job_file(path: Path, source: Path, fits: int) -> Path:
    tables = "".join(f"[fits.fit{index}]\n" for index in range(fits))
    path.write_text(f'out = "{path.stem}"\n[defaults]\nsource = "{source}"\nx = "x"\ny = "y"\nby = "g"\n{tables}')
    return path


def compare_fit_with_duckdb(directory: Path) -> None:
    """Print the time of `groupfit fit` beside that of a DuckDB script, each as a process with a new output."""
    small = directory / "small.parquet"
    generate_table(2000, 10).write_parquet(small)
    print_header("A line per group, as a process", "groupfit", "A DuckDB script", "Speedup")
    for title, source in [("20 million rows", get_dataset_path("few.parquet")), ("2,000 rows", small)]:
        statement = DUCKDB_FIT.format(source, directory / "duckdb.parquet")
        competitors = {
            "groupfit": prepare_command("fit", source, *MODEL, "--out", directory / "groupfit"),
            "duckdb.parquet": prepare_python("-c", f"import duckdb; duckdb.sql({statement!r})"),
        }
        groupfit_seconds, duckdb_seconds = time_competitors(competitors, directory).values()
        print_row([title, groupfit_seconds, duckdb_seconds, record_ratio(title, duckdb_seconds, groupfit_seconds)])


def main(directory: Path) -> None:
    compileall.compile_dir(Path(groupfit.__file__).parent, quiet=1)  # as an installed package is
    compare_fit_with_duckdb(directory)
    tiny = get_dataset_path("tiny.parquet")
    in_duckdb = STEEPEST.format(f"'{directory}/tiny/fits.parquet'")
    times = measure_best_times(
        {
            "importing typer": prepare_python("-c", "import typer"),
            "importing the dependencies": prepare_python(
                "-c", "import typer, numpy, duckdb, polars, pyarrow, scipy.special"
            ),
            "`--help`": prepare_command("--help"),
            "`fit --help`": prepare_command("fit", "--help"),
            "a 1,000-row fit": prepare_command("fit", tiny, *MODEL, "--full", "--out", directory / "tiny"),
            "a job of 100 such fits": prepare_command(
                "run", write_job_file(directory / "hundred.toml", tiny, 100), "--full"
            ),
            "`query`": prepare_command("query", directory / "tiny", STEEPEST.format("fits")),
            "the same query in DuckDB": prepare_python("-c", f"import duckdb; duckdb.sql({in_duckdb!r}).show()"),
            "importing what `query` uses": prepare_python("-c", "import typer, duckdb, polars, pyarrow"),
        }
    )
    print_header("Process", "Seconds", "Compared with", "Its seconds", "Ratio")
    for name, base in [
        ("`--help`", "importing typer"),
        ("`fit --help`", "importing typer"),
        ("a 1,000-row fit", "importing the dependencies"),
        ("a job of 100 such fits", "a 1,000-row fit"),
        ("`query`", "the same query in DuckDB"),
        ("`query`", "importing what `query` uses"),
    ]:
        print_row([name, times[name], base, times[base], f"{times[name] / times[base]:.2f}×"])

    columns = []
    for name in ("tiny", "few", "huge"):
        source, out = get_dataset_path(f"{name}.parquet"), directory / name
        fit = ["fit", source, *MODEL, "--out", out]
        commands = {
            "`fit`": prepare_command(*fit, "--full"),
            "`run`, one fit": prepare_command("run", write_job_file(directory / "one.toml", source, 1), "--full"),
            "`fit`, nothing new": prepare_command(*fit),
            "`query`, the ten highest slopes": prepare_command("query", out, STEEPEST.format("fits")),
            "`rollup` to one group": prepare_command("rollup", out, "--out", directory / "all"),
            "`predict` every row": prepare_command("predict", out, source, "--out", directory / "scored.parquet"),
            "`report`": prepare_command("report", out, "--out", directory / "report.html"),
        }
        columns.append(
            measure_best_times(commands) | {"The report's size in MB": (directory / "report.html").stat().st_size / 1e6}
        )
    print_header(
        "Seconds", "1,000 rows, 10 groups", "20 million rows, 1,000 groups", "20 million rows, 2 million groups"
    )
    for name in columns[0]:
        print_row([name, *(f"{column[name]:.2f}" for column in columns)])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=get_dataset_path("tiny.parquet").parent) as scratch_directory:
        main(Path(scratch_directory))
