"""Conversion of a caller's arguments into validated option records."""

import codecs
from functools import lru_cache
from typing import Any
lazy import zoneinfo

from groupfit.config.declaration import get_declared_options, require_valid
from groupfit.config.model import Model
from groupfit.config.model_options import ModelOptions
from groupfit.config.model_validation import validate_model, validate_new_model
from groupfit.config.options import (
    MIN_MEMORY_BYTES,
    ExecutionOptions,
    FitOptions,
    OutputOptions,
    ReadOptions,
    ResourceOptions,
    parse_memory_limit,
)
from groupfit.config.renames import parse_renames
from groupfit.errors import UsageError, format_names, format_suggestion


def parse_options[T](record_type: type[T], /, **arguments: Any) -> T:
    """Return a record of `arguments`, each in its canonical form, or raise a UsageError for an invalid one."""
    declared = get_declared_options(record_type)
    values = {name: declared[name].validate_value(value) for name, value in arguments.items() if name in declared}
    options = record_type(**arguments | values | _normalize_read_values(values))
    if isinstance(options, FitOptions):
        validate_new_model(options.model)
        _validate_row_key(options)
    if isinstance(options, OutputOptions):
        require_valid(options.keep_runs >= 1, f"--keep-runs must be at least 1; got {options.keep_runs}.")
    if isinstance(options, ReadOptions):
        _validate_read_options(options)
    if isinstance(options, ResourceOptions):
        _validate_resource_options(options)
    if isinstance(options, ExecutionOptions):
        require_valid(
            not options.cluster or ":" in options.cluster,
            "--cluster must be the address of a Dask scheduler, such as tcp://host:8786. "
            "For clustered standard errors, use --cluster-by.",
        )
    return options


def parse_model(**arguments: Any) -> Model:
    """Return the validated model for the option values in `arguments`, such as those that run.json stores."""
    return _parse_model_items(
        tuple((name, tuple(value) if isinstance(value, list) else value) for name, value in arguments.items())
    )


@lru_cache(maxsize=64)  # the fits of a template share one model, which is parsed whenever a result is opened
def _parse_model_items(items: tuple[tuple[str, Any], ...]) -> Model:
    model = Model.from_options(parse_options(ModelOptions, **dict(items)))
    validate_model(model)
    return model


def _normalize_read_values(values: dict[str, Any]) -> dict[str, Any]:
    """Return the canonical form of each read option in `values` that has several spellings."""
    canonical: dict[str, Any] = {}
    if values.get("separator") in ("tab", r"\t"):
        canonical["separator"] = "\t"
    if len(values.get("join", ())) == 1 and len(values.get("on", ())) > 1:
        canonical["on"] = (",".join(values["on"]),)
    if encoding := values.get("encoding"):
        try:
            "".encode(encoding)  # unlike codecs.lookup, this rejects binary codecs such as hex
        except LookupError:
            raise UsageError(f'--encoding "{encoding}" is unknown. Try cp1252, latin-1 or utf-16.') from None
        canonical["encoding"] = codecs.lookup(encoding).name
    return canonical


def _validate_read_options(options: ReadOptions) -> None:
    separator, date_format = options.separator, options.date_format
    require_valid(
        separator is None or (len(separator.encode()) == 1 and separator not in '"\r\n'),
        f"--separator must be one ASCII character or `tab`; got {separator!r}.",
    )
    if date_format:
        require_valid("%" in date_format, f'--date-format "{date_format}" has no strftime codes, such as %d/%m/%Y.')
        require_valid("%Z" not in date_format, "--date-format can't contain %Z: zone names are ambiguous. Use %z.")
    first_line = 1 if options.first_line is None else options.first_line
    last_line = 1 << 62 if options.last_line is None else options.last_line
    require_valid(first_line >= 1, f"--first-line must be at least 1; got {first_line}.")
    require_valid(
        first_line <= last_line, f"--first-line must not exceed --last-line; got {first_line} and {last_line}."
    )
    require_valid(
        len(options.on) == len(options.join),
        f"Each --join requires one --on; got {len(options.join)} and {len(options.on)}. "
        'For a key of two columns, write --on "a,b".',
    )
    parse_renames(options.rename)
    if options.time_zone:
        _validate_time_zone(options.time_zone)


def _validate_row_key(options: FitOptions) -> None:
    require_valid(
        options.unique or options.on_duplicate == "error",
        "--on-duplicate last requires --unique, with the columns that identify a row.",
    )
    require_valid(
        len(set(options.unique)) == len(options.unique),
        f"--unique must name each column once; got {format_names(options.unique)}.",
    )
    require_valid(
        not (options.unique and options.cluster),
        "--unique can't be combined with --cluster. The keys of all files are compared on one machine.",
    )
    require_valid(
        not (options.cluster and options.has_shifts),
        "--cluster can't be combined with lag(), lead() or diff(). The rows of a series are matched on one machine.",
    )


def _validate_time_zone(name: str) -> None:
    """Raise a UsageError, with the closest names, unless `name` is in the IANA time zone database."""
    try:
        zoneinfo.ZoneInfo(name)
    except KeyError, ValueError, OSError:
        zones = zoneinfo.available_timezones()
        city_zone = next((zone for zone in zones if zone.lower().endswith(f"/{name.lower()}")), name)
        remedy = format_suggestion(city_zone, zones) or " Use a name like Europe/Berlin."
        raise UsageError(f'--time-zone "{name}" is unknown.{remedy}') from None


def _validate_resource_options(options: ResourceOptions) -> None:
    threads, limit = options.threads, options.memory_limit
    require_valid(threads is None or threads >= 1, f"--threads must be at least 1; got {threads}.")
    require_valid(
        not limit or parse_memory_limit(limit) >= MIN_MEMORY_BYTES,
        f'--memory-limit must be at least 200MB; got "{limit}".',
    )
