"""The Python interface. Each function takes the options of its record type, and loads only the modules it uses."""

import inspect
from annotationlib import Format, get_annotations
from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any, cast

from groupfit.config.declaration import get_declared_options, validate_known_names
from groupfit.config.options import (
    Address,
    FitOptions,
    JobOptions,
    PredictionOptions,
    QueryOptions,
    ReportOptions,
    RollupOptions,
)
from groupfit.config.spelling import current_interface, translate_errors, translate_options
from groupfit.config.validation import parse_options
from groupfit.errors import DataError, UsageError, require_extra, summarize_error
from groupfit.runtime.logs import log
lazy from groupfit import result as result_module
lazy from groupfit.execution.planning import render_first_statement
lazy from groupfit.execution.query import run_query
lazy from groupfit.execution.rollup import run_rollup
lazy from groupfit.execution.runner import run_fit
lazy from groupfit.jobs.runner import check_job, run_job
lazy from groupfit.prediction.runner import run_prediction
lazy from groupfit.reporting.page import write_report
lazy from groupfit.results.result_set import open_result_set

# Reading a return annotation, even as a string, would resolve a lazy import and load polars for --help.
if TYPE_CHECKING:
    import polars as pl

    from groupfit.execution.planning import RunPreview
    from groupfit.result import Result


def _accept_options[**P, O, R](record_type: Callable[P, O]) -> Callable[[Callable[[O], R]], Callable[P, R]]:
    """Return a decorator that gives a function of one option record the parameters of that record.

    The resulting function validates its arguments, and translates the options in its error messages.
    """

    def decorate_function(function: Callable[[O], R]) -> Callable[P, R]:
        signature, record_class = inspect.signature(record_type), cast(type[O], record_type)

        @wraps(function)
        def call_function(*args: P.args, **kwargs: P.kwargs) -> R:
            validate_known_names(kwargs, signature.parameters, "option")
            try:
                arguments = signature.bind(*args, **kwargs).arguments
            except TypeError as error:
                raise UsageError(f"groupfit.{function.__name__}(): {error}.") from None
            with translate_errors(*arguments.values()):
                return function(parse_options(record_class, **arguments))

        parameters = [
            parameter.replace(annotation=getattr(parameter.annotation, "__origin__", parameter.annotation))
            for parameter in signature.parameters.values()
        ]
        return_type = get_annotations(function, format=Format.STRING)["return"]
        cast(Any, call_function).__signature__ = inspect.Signature(parameters, return_annotation=return_type)
        lines = [f"\n    {name}: {option.help}" for name, option in get_declared_options(record_class).items()]
        call_function.__doc__ = f"{inspect.getdoc(function)}\n\nOptions:{translate_options(''.join(lines))}"
        return call_function

    return decorate_function


@_accept_options(FitOptions)
def fit(options: FitOptions) -> Result:
    """Fit a regression to every group of `source`.

    The source is a file, a directory, a glob, an s3:// address or a list of these; or a polars DataFrame or LazyFrame,
    a pandas DataFrame or an Arrow table. Options that repeat take a list. With `show_sql`, the SQL is returned as a
    string instead.
    """
    if options.show_sql:
        return cast("Result", render_first_statement(options))
    return result_module.Result(run_fit(options))


def load(out: Address) -> Result:
    """Open the current result in a directory or at an s3:// address."""
    with translate_errors(out):
        try:
            return result_module.Result(open_result_set(out))
        except OSError as error:
            raise DataError(f"The result in {out} can't be read: {summarize_error(error)}.") from None


@_accept_options(JobOptions)
def run(options: JobOptions) -> dict[str, Result]:
    """Run the fits of a job file, and return their results by name. If any fail, raise a JobError after the rest."""
    return run_job(options)


@_accept_options(JobOptions)
def check(options: JobOptions) -> dict[str, RunPreview]:
    """Validate a job against its sources' schemas, and return what each fit would read. Failures raise a JobError."""
    return check_job(options)


@_accept_options(QueryOptions)
def query(options: QueryOptions) -> pl.DataFrame:
    """Run DuckDB SQL over the tables and views of `result`. In a job's output, they span the fits.

    With `out`, the rows are streamed to that file, and the returned frame is empty.
    """
    return run_query(options)


@_accept_options(RollupOptions)
def rollup(options: RollupOptions) -> Result:
    """Fit fewer keys, or several `results` together, from the stored statistics alone."""
    return result_module.Result(run_rollup(options))


@_accept_options(PredictionOptions)
def predict(options: PredictionOptions) -> pl.DataFrame | None:
    """Score every row of `source` with its group's fit in `result`. Stream the rows to `out`, or else return them.

    With `sum_by`, the output is their totals. The logger `groupfit` reports why any values are null.
    """
    output, summary = run_prediction(options)
    for line in summary.describe_rows():
        log.info("%s", line)
    for line in summary.describe_totals():
        log.warning("%s", line)
    return output


@_accept_options(ReportOptions)
def report(options: ReportOptions) -> None:
    """Write one self-contained HTML page about `result`."""
    require_extra("report", "A report", "altair", "vl_convert", "jinja2")
    with current_interface.set("cli"):  # the page is the same whichever interface writes it
        write_report(options)
