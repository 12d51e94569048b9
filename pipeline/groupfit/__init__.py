"""A regression for every group of a large table, designed for unattended runs."""

from groupfit.api import check, fit, load, predict, query, report, rollup, run
from groupfit.errors import BusyError, DataError, GroupfitError, JobError, UsageError
from groupfit.version import VERSION as __version__
lazy from groupfit.result import Result  # it imports polars, which --help must not load

__all__ = [
    "BusyError",
    "DataError",
    "GroupfitError",
    "JobError",
    "Result",
    "UsageError",
    "__version__",
    "check",
    "fit",
    "load",
    "predict",
    "query",
    "report",
    "rollup",
    "run",
]
