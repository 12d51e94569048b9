"""The option records of each command. They import no data library, which keeps --help fast."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Annotated, Any, Literal, Protocol

lazy import polars as pl

from groupfit.config.declaration import Option, OptionRecord, StringList
from groupfit.config.model import Model
from groupfit.config.model_options import ModelOptions
from groupfit.errors import UsageError
from groupfit.formula.source_columns import SourceColumns

MIN_MEMORY_BYTES = 200 * 10**6


class ArrowData(Protocol):
    """A polars or pandas DataFrame, an Arrow table, or any other object that exports an Arrow stream."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


type Address = str | os.PathLike[str]
type Source = Address | Sequence[Address] | pl.LazyFrame | ArrowData


@dataclass(frozen=True, kw_only=True)
class ReadOptions(OptionRecord):
    """The options for parsing sources, where a file's content is ambiguous, and for joining lookup tables."""

    separator: Annotated[str | None, Option(str, "CHAR", "The CSV field separator (`tab` for a tab).")] = None
    decimal: Annotated[Literal[".", ","] | None, Option((".", ","), "MARK", "The decimal mark.")] = None
    encoding: Annotated[str | None, Option(str, "NAME", "The encoding of CSV that isn't UTF-8: cp1252.")] = None
    date_format: Annotated[str | None, Option(str, "FORMAT", "The strftime format of dates: %d/%m/%Y.")] = None
    na: Annotated[StringList, Option(list, "TEXT", "An extra marker of a missing value: - or -999. Repeats.")] = ()
    time_zone: Annotated[
        str | None, Option(str, "NAME", "The zone of the calendar and of times without one: Europe/Berlin.")
    ] = None
    first_line: Annotated[int | None, Option(int, "N", "The first line of data, numbered as in an editor.")] = None
    last_line: Annotated[int | None, Option(int, "N", "The last line of data.")] = None
    keep_duplicates: Annotated[bool, Option(bool, "", "Accept two files with the same bytes or stem.")] = False
    sheet: Annotated[str | None, Option(str, "NAME", "The sheet of a workbook.")] = None
    rename: Annotated[
        StringList, Option(list, "OLD=NEW", "Read column OLD as NEW, in the files that lack NEW. Repeats.")
    ] = ()
    join: Annotated[Sequence[Address], Option(list, "FILE", "A lookup table, joined by --on. Repeats.")] = ()
    on: Annotated[
        StringList, Option(list, "KEY", "The key of each --join: a column, a,b for two, or `term = column`. Repeats.")
    ] = ()


@dataclass(frozen=True, kw_only=True)
class RowKeyOptions(OptionRecord):
    """The columns that identify a row of the source, and the handling of rows that share their values."""

    unique: Annotated[StringList, Option(list, "COLUMN", "A column of the row key. Repeats.")] = ()
    on_duplicate: Annotated[
        Literal["error", "last"], Option(("error", "last"), "ACTION", "For a repeated key: fail, or keep the last row.")
    ] = "error"


@dataclass(frozen=True, kw_only=True)
class ResourceOptions(OptionRecord):
    """The memory and thread limits of one process."""

    memory_limit: Annotated[str | None, Option(str, "SIZE", "Spill to disk to stay near this limit: 4GB.")] = None
    threads: Annotated[int | None, Option(int, "N", "The number of threads. By default, one per core.")] = None


@dataclass(frozen=True, kw_only=True)
class RuleOptions(OptionRecord):
    """The override of the validation rules, which a fit, a job and a roll-up all accept."""

    skip_rules: Annotated[bool, Option(bool, "", "Publish without the rules of --require, and record that.")] = False


@dataclass(frozen=True, kw_only=True)
class ExecutionOptions(ResourceOptions, RuleOptions):
    """The options that control how a fit runs, and never change its result."""

    full: Annotated[bool, Option(bool, "", "Read every file again, without reusing stored statistics.")] = False
    show_sql: Annotated[bool, Option(bool, "", "Print the SQL that aggregates the rows, and stop.")] = False
    cluster: Annotated[str | None, Option(str, "ADDRESS", "Aggregate on the workers of this Dask scheduler.")] = None


@dataclass(frozen=True, kw_only=True)
class OutputOptions(RuleOptions):
    """The options for publishing a result."""

    out: Annotated[Address | None, Option(str, "DIR", "Publish to this directory or s3:// address.")] = None
    keep_runs: Annotated[int, Option(int, "N", "The number of runs to retain in the output.")] = 3
    require: Annotated[StringList, Option(list, "SQL", "Publish only if this query returns true. Repeats.")] = ()


@dataclass(frozen=True)
class FitOptions(ExecutionOptions, RowKeyOptions, ReadOptions, OutputOptions, ModelOptions):
    """The options of one fit, as the user gave them. Read the model's terms and defaults from `model`."""

    source: Source

    @cached_property
    def model(self) -> Model:
        return Model.from_options(self)


@dataclass(frozen=True)
class ResolvedFitOptions(FitOptions):
    """The options of a fit, with the columns that its formula is resolved against."""

    source_columns: SourceColumns

    @cached_property
    def model(self) -> Model:
        return Model.from_options(self, self.source_columns)


@dataclass(frozen=True)
class JobOptions(ExecutionOptions):
    """The options for running a job file. They override those in the file."""

    job: Address
    _: KW_ONLY
    only: Annotated[StringList, Option(list, "NAME", "Only this fit, or those that match: sales_*. Repeats.")] = ()
    set: Annotated[
        StringList | Mapping[str, object], Option(list, "NAME=VALUE", "Set a variable of the job file. Repeats.")
    ] = ()


@dataclass(frozen=True)
class QueryOptions(ResourceOptions):
    """The options of a SQL query over published results."""

    result: Address
    sql: str
    _: KW_ONLY
    out: Annotated[Address | None, Option(str, "FILE", "Write a .parquet, .csv, .md or .xlsx file, also at s3://.")] = (
        None
    )


@dataclass(frozen=True)
class RollupOptions(ResourceOptions, OutputOptions):
    """The options for fitting coarser or combined groups from stored statistics."""

    results: Address | Sequence[Address]
    _: KW_ONLY
    by: Annotated[StringList, Option(list, "KEY", "A key to keep. Repeats. With none, all rows form one group.")] = ()


@dataclass(frozen=True)
class PredictionOptions(ResourceOptions, ReadOptions):
    """The options for scoring rows with a published result."""

    result: Address
    source: Source
    _: KW_ONLY
    out: Annotated[Address | None, Option(str, "FILE", "The .parquet, .csv or .xlsx file to write, also at s3://.")] = (
        None
    )
    inverse: Annotated[bool, Option(bool, "", "Estimate each row's x from its y.")] = False
    sum_by: Annotated[StringList, Option(list, "TERM", "Write totals with intervals, one per value. Repeats.")] = ()


@dataclass(frozen=True)
class ReportOptions(ResourceOptions):
    """The options of the HTML report on a published result."""

    result: Address
    _: KW_ONLY
    out: Annotated[Address, Option(str, "FILE", "The HTML file to write.")]
    group: Annotated[
        StringList, Option(list, "KEYS", "Feature this group: its key values, joined by commas. Repeats.")
    ] = ()
    no_points: Annotated[bool, Option(bool, "", "Omit the raw rows from the page.")] = False


def parse_memory_limit(text: str) -> int:
    """Return the number of bytes in a size such as 500MB or 1.5GiB."""
    match = re.fullmatch(r"\s*([0-9]+(?:\.[0-9]+)?)\s*([KMGT])(i?)B?\s*", text, re.IGNORECASE)
    if not match:
        raise UsageError(f'--memory-limit "{text}" is not a size. Write it like 500MB, 4GB or 1.5GiB.')
    return int(float(match[1]) * (1024 if match[3] else 1000) ** ("KMGT".index(match[2].upper()) + 1))
