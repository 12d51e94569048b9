"""Parsing of job files, which define several fits that are validated together."""

import glob
import os
import re
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
lazy import tomllib

from groupfit.config.addresses import STDIN, is_s3_url
from groupfit.config.declaration import Option, get_declared_options, require_valid, validate_known_names
from groupfit.config.options import ExecutionOptions, FitOptions, JobOptions
from groupfit.config.spelling import current_interface, translate_errors
from groupfit.config.templates import (
    PLACEHOLDER,
    REFERENCE,
    Variables,
    expand_for_each,
    format_variable,
    validate_no_placeholders,
)
from groupfit.config.validation import parse_options
from groupfit.errors import DataError, GroupfitError, UsageError, escape_unprintable

OUT_OPTION = Option(str, "DIR", "", "out")
# The keys of [defaults] and of each [fits.NAME] table.
FIT_KEYS = {"source": Option(list, "SOURCE", "", "source")} | {
    name: option for name, option in get_declared_options(FitOptions).items() if name != "out"
}
PATH_KEYS = ("source", "join")
RESERVED_NAME = "job.parquet"  # the job's own table
MAX_NAME_BYTES = 255

type MatchLister = Callable[[str, str], list[str]]  # the names that match a glob, other than an excluded address
type _Entries = dict[str, tuple[str, Any]]  # by key, the name of its table and its TOML value


class Job(NamedTuple):
    """The fits of a job file by name, after the expansion of its templates."""

    output_directory: str
    fits: dict[str, FitOptions]
    # The fits of matches whose names can't be directories. One such delivery must not stop the other fits.
    rejected_fits: dict[str, GroupfitError]


def read_job_file(options: JobOptions, list_matches: MatchLister) -> Job:
    """Validate a whole job file, and return the fits that --only selects."""
    overrides = {name: value for name, value in options.get_values(ExecutionOptions).items() if value}
    assignments = dict(map(_parse_assignment, options.set))
    with current_interface.set("job"), translate_errors(options.job):
        job_file = _JobFile(Path(options.job), list_matches)
    variable_names = job_file.list_variable_names()
    require_valid(variable_names or not assignments, "--set has no effect: the job file has no variables.")
    validate_known_names(assignments, variable_names, "variable")
    with current_interface.set("job"), translate_errors(options.job):
        job = job_file.parse_job(overrides, assignments)
    if not options.only:
        return job
    selected = _select_names(options.only, [*job.fits, *job.rejected_fits])
    return job._replace(
        fits={name: fit for name, fit in job.fits.items() if name in selected},
        rejected_fits={name: error for name, error in job.rejected_fits.items() if name in selected},
    )


def _parse_assignment(assignment: str) -> tuple[str, str]:
    name, separator, value = assignment.partition("=")
    require_valid(separator, f'--set must be NAME=VALUE; got "{assignment}".')
    return name.strip(), value


def _select_names(patterns: Iterable[str], names: list[str]) -> set[str]:
    """Return the `names` that equal or match one of `patterns`. Raise a UsageError for a pattern without a match."""
    selected: set[str] = set()
    for pattern in patterns:
        matches = [pattern] if pattern in names else [name for name in names if fnmatchcase(name, pattern)]
        if not matches:
            validate_known_names([pattern], names, "fit")
        selected.update(matches)
    return selected


def _is_directory_name(name: str) -> bool:
    """Return whether `name` is one printable path segment, on any system."""
    return name.isprintable() and not re.search(r"[/\\]", name) and len(name.encode()) <= MAX_NAME_BYTES


class _JobFile:
    """A TOML document, with its text for finding line numbers."""

    def __init__(self, path: Path, list_matches: MatchLister) -> None:
        self._path, self._list_matches = path, list_matches
        try:
            self._text = path.read_text(encoding="utf-8-sig")
            self._document = tomllib.loads(self._text)
        except OSError as error:
            raise UsageError(f"{path}: {error.strerror}.") from None
        except ValueError as error:
            raise UsageError(f"{path} is not valid TOML: {error}.") from None

    def list_variable_names(self) -> list[str]:
        """Return the names that the document defines in [variables] or refers to."""
        definitions = self._document.get("variables")
        return sorted(
            {*REFERENCE.findall(repr(self._document)), *(definitions if isinstance(definitions, dict) else ())}
        )

    def parse_job(self, overrides: dict[str, Any], assignments: dict[str, str]) -> Job:
        """Return every fit. `overrides` take precedence over its table, and that over [defaults]."""
        document = self._document
        for key in document:
            with self._locate_errors("", key):
                validate_known_names([key], ["out", "variables", "defaults", "fits"])
        variables = Variables(self._parse_variables(), assignments)
        with self._locate_errors("", "out"):
            require_valid(
                "out" in document and document.get("fits") and isinstance(document["fits"], dict),
                'A job requires out = "directory" and at least one [fits.NAME] table.',
            )
            out = OUT_OPTION.validate_value(variables.substitute_references(document["out"]))
        job = Job(self._resolve_address(out).rstrip("/"), {}, {})
        folded_names = {RESERVED_NAME}
        for template, entries, scope in self._expand_templates(variables, job.output_directory):
            values = self._parse_values(entries, scope) | overrides
            with self._locate_errors(f"fits.{template}"), translate_errors(*values.values()):
                unfilled_name = scope.substitute_references(template)
                name = scope.fill_placeholders(unfilled_name)
                is_free = name.lower() not in folded_names
                require_valid(
                    re.fullmatch(r"[^\W_][\w. -]*", PLACEHOLDER.sub("x", unfilled_name))
                    and (is_free or (name != unfilled_name and name not in job.fits)),
                    "A fit's name is also its directory name: use letters, digits, - and _, and make it unique, "
                    f'with each variable of `for_each` in it; got "{name}".',
                )
                folded_names.add(name.lower())
                fit = self._parse_fit(values, scope, f"{job.output_directory}/{name}")
            if is_free and _is_directory_name(name):
                job.fits[name] = fit
            else:
                job.rejected_fits[escape_unprintable(name)] = DataError(
                    "The name of this match can't be a fit's directory: it has an unprintable character or a "
                    "backslash, is too long, or differs from another name only in letter case. Rename the match."
                )
        return job

    def _parse_variables(self) -> dict[str, str]:
        """Return the text of each definition in [variables]."""
        definitions = {}
        for name, value in self._validate_table("variables", self._document.get("variables", {})).items():
            with self._locate_errors("variables", name):
                definitions[name] = format_variable(name, value)
        return definitions

    def _expand_templates(
        self, variables: Variables, output_directory: str
    ) -> Iterator[tuple[str, _Entries, Variables]]:
        """Yield the name in the table's header, the entries and the variables of each fit."""
        defaults = self._read_entries("defaults", self._document.get("defaults", {}))
        for template, table in self._document["fits"].items():
            entries = defaults | self._read_entries(f"fits.{template}", table)
            table_name, for_each = entries.pop("for_each", ("", {}))
            with self._locate_errors(table_name, "for_each"):
                scopes = list(expand_for_each(for_each, variables, partial(self._match_glob, output_directory)))
            yield from ((template, entries, scope) for scope in scopes)

    def _match_glob(self, output_directory: str, pattern: str, variables: Variables) -> list[str]:
        """Return the names that a glob of `for_each` matches, or raise a DataError if there are none."""
        pattern = variables.substitute_references(pattern)
        address = variables.fill_address(self._resolve_address(pattern, glob.escape))
        if not (names := self._list_matches(address, output_directory)):
            raise DataError(f"{self._path}: the glob {address} in `for_each` matches nothing.")
        return names

    def _read_entries(self, table_name: str, table: object) -> _Entries:
        """Return the entries of a table of options, after checking their keys and the values without variables."""
        entries = {}
        for key, value in self._validate_table(table_name, table).items():
            with self._locate_errors(table_name, key):
                validate_known_names([key], [*FIT_KEYS, "for_each"])
                if key in FIT_KEYS and not REFERENCE.search(repr(value)):
                    FIT_KEYS[key].validate_value(value)
            entries[key] = table_name, value
        return entries

    def _validate_table(self, table_name: str, table: object) -> dict[str, Any]:
        with self._locate_errors(table_name):
            if not isinstance(table, dict):
                raise UsageError(f"{table_name} must be a table; got {table!r}.")
        return table

    def _parse_values(self, entries: _Entries, variables: Variables) -> dict[str, Any]:
        """Return the option values of one fit, with its variables substituted."""
        values = {}
        for key, (table_name, raw_value) in entries.items():
            with self._locate_errors(table_name, key):
                option, value = FIT_KEYS[key], variables.substitute_references(raw_value)
                if key not in PATH_KEYS:
                    validate_no_placeholders(key, value)
                if value != raw_value and option.value_type in (int, float, bool):
                    with suppress(tomllib.TOMLDecodeError):  # validation reports the text
                        value = tomllib.loads(f"value = {value}")["value"]
                values[key] = option.validate_value(value)
        return values

    def _parse_fit(self, values: dict[str, Any], variables: Variables, out: str) -> FitOptions:
        """Return the validated options of one fit, with its paths resolved."""
        for key in ("source", "formula" if "formula" in values else "y"):
            require_valid(values.get(key), f"`{key}` is missing.")
        paths = {
            key: [
                item if (key, item) == ("source", STDIN) else variables.fill_address(self._resolve_address(item))
                for item in values.get(key, ())
            ]
            for key in PATH_KEYS
        }
        return parse_options(FitOptions, **values | paths, out=out)

    def _resolve_address(self, address: str, escape: Callable[[str], str] = str) -> str:
        """Return `address` with a relative path resolved against the job file's directory, after `escape`."""
        if is_s3_url(address):
            return address
        return os.path.join(escape(str(self._path.parent)), os.path.expanduser(address))

    @contextmanager
    def _locate_errors(self, table_name: str, key: str = "") -> Generator[None]:
        """Prefix the message of a UsageError in the block with the file, the line and the table."""
        try:
            yield
        except UsageError as error:
            line_number = self._find_line_number(table_name, key)
            line, table = f", line {line_number}" if line_number else "", f", in [{table_name}]" if table_name else ""
            error.args = (f"{self._path}{line}{table}: {error}",)
            raise

    def _find_line_number(self, table_name: str, key: str) -> int | None:
        """Return the line of `key` in a table, or of the table's header if `key` is empty. tomllib records neither."""
        header, key_pattern = "", rf"""\s*["']?{re.escape(key)}["']?\s*="""
        for line_number, line in enumerate(self._text.splitlines(), 1):
            if match := re.match(r"\s*\[([^\]=,]+)\]\s*(#|$)", line):
                header = re.sub(r"""["']""", "", match[1]).strip()
            is_top_level_table = not table_name and header.split(".")[0] == key
            if is_top_level_table or (header == table_name and (not key or re.match(key_pattern, line))):
                return line_number
        return None
