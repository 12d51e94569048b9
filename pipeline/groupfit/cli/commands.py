"""The commands. Each one calls the Python function of the same name, and prints its result."""

import sys
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict
from itertools import chain
from typing import Annotated, Any, NamedTuple
lazy import json

import typer
lazy import polars as pl

import groupfit
from groupfit.cli.process import prepare_execution
from groupfit.cli.registration import app as app
from groupfit.cli.registration import register_command
from groupfit.config.options import (
    FitOptions,
    JobOptions,
    PredictionOptions,
    QueryOptions,
    ReportOptions,
    RollupOptions,
)
from groupfit.config.validation import parse_options
from groupfit.errors import GroupfitError, JobError, escape_unprintable, format_count
lazy from groupfit.execution.query import stream_query
lazy from groupfit.prediction.runner import run_prediction
lazy from groupfit.reporting.text import (
    format_frame,
    format_run_change,
    format_status_counts,
    format_summary_text,
    format_table,
)
lazy from groupfit.results.export import format_csv, format_markdown, validate_date_range

MAX_TABLE_ROWS = 1000
OUTPUT_FORMATS = ("table", "csv", "json", "markdown")


class _JobOutcome(NamedTuple):
    """The return value or the error of each fit of a job, by name."""

    results: dict[str, Any]
    errors: dict[str, GroupfitError]
    exit_code: int


def _validate_output_format(name: str) -> str:
    if name not in OUTPUT_FORMATS:
        raise typer.BadParameter(f"{name!r} is not one of {', '.join(OUTPUT_FORMATS)}.")
    return name


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"groupfit {groupfit.__version__}")
        raise typer.Exit


SourcesArgument = Annotated[
    list[str],
    typer.Argument(
        metavar="SOURCE...", description="Files, directories, globs or s3:// addresses; - for standard input."
    ),
]
ResultArgument = Annotated[str, typer.Argument(metavar="DIR", description="A published result.")]
JobArgument = Annotated[str, typer.Argument(metavar="JOB.toml", description="The job file.")]
FormatOption = Annotated[
    str,
    typer.Option(
        "--format",
        metavar="FORMAT",
        description=f"How to print the rows. One of: {' '.join(OUTPUT_FORMATS)}",
        callback=_validate_output_format,
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", description="Print the summary as JSON.")]
VersionOption = Annotated[bool, typer.Option("--version", callback=_print_version, description="Print the version.")]


@app.callback(
    epilog="\b\nExamples:\n  groupfit fit sales.parquet --x price --y units --by store --out out/sales\n"
    '  groupfit query out/sales "FROM fits ORDER BY slope LIMIT 5"\n  groupfit fit --help'
)
def _declare_root_options(version: VersionOption = False) -> None:
    """Fit a regression to every group of a large table."""


@register_command(
    FitOptions,
    "data/gapminder.csv --x year --y lifeExp --by country --out out/life",
    'sales/ --x "ln(price)" --x promo --y "ln(units)" --by store --se hc3',
    "returns.parquet --x market --y ret --by ticker --time day --window 60mo",
)
def fit(source: SourcesArgument, *, as_json: JsonOption = False, **options: Any) -> None:
    """Fit a regression to each group, and print the first fits."""
    with prepare_execution(options["threads"]):
        result = groupfit.fit(source, **options)
    print(result if options["show_sql"] else _format_summary(result, as_json))


@register_command(JobOptions, "configs/gapminder.toml", 'nightly.toml --only "sales_*" --set day=2026-01-31 --json')
def run(job: JobArgument, *, as_json: JsonOption = False, **options: Any) -> None:
    """Run every fit in a job file, reading only new and changed files."""
    results, errors, exit_code = _execute_job(groupfit.run, job, options)
    for name in [name for name, result in results.items() if isinstance(result, str)]:  # from --show-sql
        print(f"-- {name}\n{results.pop(name).rstrip()};\n")
    if not results and not errors:
        return
    summaries = {name: {"out": result.out} | result.summary for name, result in results.items()}
    if not as_json:
        for name, summary in summaries.items():
            metadata = results[name].result_set.metadata
            summary |= {"groups": format_status_counts(metadata), "change": format_run_change(metadata)}
    columns = ["groups", "rows_used", "rows_dropped", "files_read", "files_reused", "change", "out"]
    _print_job_and_exit(_JobOutcome(summaries, errors, exit_code), columns, as_json)


@register_command(JobOptions, "configs/gapminder.toml")
def check(job: JobArgument, *, as_json: JsonOption = False, **options: Any) -> None:
    """Validate a job, and print its fits and what a run would read."""
    outcome = _execute_job(groupfit.check, job, options)
    previews = {name: asdict(preview) for name, preview in outcome.results.items()}
    if not as_json:
        previews = {name: preview | {"sources": ", ".join(preview["sources"])} for name, preview in previews.items()}
    columns = ["files_to_read", "bytes_to_read", "files_to_reuse", "sources"]
    _print_job_and_exit(outcome._replace(results=previews), columns, as_json)


@register_command(
    QueryOptions,
    'out/life "SELECT country, slope FROM fits ORDER BY slope LIMIT 5"',
    'out "FROM life_expectancy.terms" --format csv',
    'out "SELECT fit, status, finished_at FROM job"',
)
def query(
    result: Annotated[str, typer.Argument(metavar="DIR", description="A published result, or a job's output.")],
    sql: Annotated[
        str,
        typer.Argument(
            metavar="SQL",
            description="SQL over fits, terms, effects, tests, stats, runs, changes, pooled, adjusted and alarms.",
        ),
    ],
    *,
    output_format: FormatOption = "table",
    **options: Any,
) -> None:
    """Run SQL over published results."""
    with prepare_execution(options["threads"]):
        if options["out"]:
            groupfit.query(result, sql, **options)
            _print_output_path(options["out"])
            return
        query_options = parse_options(QueryOptions, result=result, sql=sql, **options)
        stream = stream_query(query_options, flat=output_format != "json")
        frames = map(validate_date_range, stream)
        head = next(frames)
        while len(head) <= MAX_TABLE_ROWS and (frame := next(frames, None)) is not None:  # a batch can have any size
            head = pl.concat([head, frame])
    with closing(stream):
        if output_format == "table":
            print(format_frame(head.head(MAX_TABLE_ROWS)))
            if len(head) > MAX_TABLE_ROWS:
                note = f"Only the first {MAX_TABLE_ROWS:,} rows are shown. --format csv prints them all."
                print(note, file=sys.stderr)
        elif output_format == "csv":
            sys.stdout.writelines(format_csv(chain([head], frames)))
        elif output_format == "markdown":
            sys.stdout.writelines(format_markdown(chain([head], frames)))
        else:
            sys.stdout.write(head.write_json()[:-1])
            sys.stdout.writelines("," + frame.write_json()[1:-1] for frame in frames if len(frame))
            print("]")


@register_command(
    RollupOptions, "out/by_store_and_item --by store --out out/by_store", "out/2025 out/2026 --by store --out out/both"
)
def rollup(
    results: Annotated[list[str], typer.Argument(metavar="DIR...", description="Published results of one model.")],
    *,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Fit coarser or combined groups, without the raw data."""
    with prepare_execution(options["threads"]):
        result = groupfit.rollup(results, **options)
    print(_format_summary(result, as_json))


@register_command(
    PredictionOptions,
    "out/life data/gapminder.csv --out out/scored.parquet",
    "out/demand plan.csv --sum-by region --out out/forecast.csv",
    required="out",
)
def predict(result: ResultArgument, source: SourcesArgument, **options: Any) -> None:
    """Score rows with their group's fit, or forecast their totals."""
    with prepare_execution(options["threads"]):
        _, summary = run_prediction(parse_options(PredictionOptions, result=result, source=source, **options))
    print(*map(escape_unprintable, [*summary.describe_rows(), *summary.describe_totals()]), sep="\n")
    _print_output_path(options["out"])


@register_command(ReportOptions, "out/life --out out/life.html --group Norway")
def report(result: ResultArgument, **options: Any) -> None:
    """Write one self-contained page with plots."""
    with prepare_execution(options["threads"]):
        groupfit.report(result, **options)
    _print_output_path(options["out"])


def _format_summary(result: groupfit.Result, as_json: bool) -> str:
    return json.dumps(result.summary, indent=2) if as_json else format_summary_text(result.result_set)


def _print_output_path(path: str) -> None:
    print(escape_unprintable(f"Wrote {path}."))


def _execute_job(function: Callable[..., dict[str, Any]], job: str, options: dict[str, Any]) -> _JobOutcome:
    """Call `groupfit.run` or `groupfit.check`, and return the outcome even if some fits fail."""
    try:
        with prepare_execution(options["threads"]):
            return _JobOutcome(function(job, **options), {}, 0)
    except JobError as error:
        return _JobOutcome(error.results, error.errors, error.exit_code)


def _print_job_and_exit(outcome: _JobOutcome, columns: list[str], as_json: bool) -> None:
    """Print each fit's summary as JSON, or its `columns` in a table, and exit with the job's exit code."""
    summaries, errors, exit_code = outcome
    if as_json:
        fits = {name: {"status": "ok"} | summary for name, summary in summaries.items()}
        for name, error in errors.items():
            fits[name] = {"status": "failed", "error": str(error), "exit_code": error.exit_code}
        print(json.dumps({"exit_code": exit_code, "fits": fits}, indent=2))
    else:
        rows = [[name, "ok", *(summary[column] for column in columns)] for name, summary in summaries.items()]
        rows += [[name, "failed", *[""] * len(columns)] for name in errors]
        print(format_table(["fit", "status", *columns], rows))
        if errors:
            print(f"\n{len(errors)} of {format_count(len(rows), 'fit')} failed. Their previous results are unchanged.")
            print(*(escape_unprintable(f"{name}: {error}") for name, error in errors.items()), sep="\n")
    raise typer.Exit(exit_code)
