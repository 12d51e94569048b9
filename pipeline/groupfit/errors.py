"""The exceptions that users see, and functions for formatting their messages.

A message names an option by its command-line flag. config/spelling.py translates it for Python and job files.
"""

import importlib.util
from collections.abc import Iterable
from typing import Any
lazy import difflib


class GroupfitError(Exception):
    """An error whose message explains the cause. `exit_code` is the command's exit status for it."""

    exit_code = 1
    is_translated = False  # whether the message already spells options as the caller's interface does


class DataError(GroupfitError):
    """The data is invalid, or the storage failed."""


class UsageError(GroupfitError):
    """An option or the job file is invalid."""

    exit_code = 2


class BusyError(GroupfitError):
    """Another run holds the lock on the output. Retry later."""

    exit_code = 75


class JobError(GroupfitError):
    """Some fits of a job failed, after all were attempted. `results` and `errors` are keyed by the fit's name."""

    is_translated = True

    def __init__(self, results: dict[str, Any], errors: dict[str, GroupfitError]) -> None:
        lines = "".join(f"\n{name}: {error}" for name, error in errors.items())
        super().__init__(f"{len(errors)} of {len(results) + len(errors)} fits failed.{lines}")
        self.results, self.errors = results, errors
        # BusyError's code, which asks for a retry, applies only if there is no other error.
        self.exit_code = min(error.exit_code for error in errors.values())

    def __reduce__(self) -> tuple[Any, ...]:
        return JobError, ({}, self.errors)


def escape_unprintable(text: str) -> str:
    """Escape control characters, so that user text can't inject terminal sequences or log lines."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, pluralized if needed."""
    return f"{count:,} {noun}" if abs(count) == 1 else f"{count:,} {noun}s"


def format_names(names: Iterable[str], max_count: int = 40) -> str:
    """Return up to `max_count` names, quoted and joined with commas, and the count of the others."""
    quoted = [f'"{name[:80]}"' for name in names]
    return ", ".join(quoted[:max_count]) + (f" and {len(quoted) - max_count} more" if len(quoted) > max_count else "")


def format_suggestion(name: str, known_names: Iterable[str]) -> str:
    """Return " Did you mean …?" with the known names closest to `name`, or an empty string if none is close."""
    candidates = {candidate.casefold(): candidate for candidate in known_names}
    matches = difflib.get_close_matches(name.casefold(), candidates)
    return f" Did you mean {' or '.join(format_names([candidates[match]]) for match in matches)}?" if matches else ""


def summarize_error(error: BaseException) -> str:
    """Return the first line of a library's error message, which omits its advice on that library's options."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:400].rstrip(". ")


def require_extra(extra: str, feature: str, *modules: str) -> None:
    """Raise a UsageError that says how to install `extra` if any of the `modules` of `feature` is missing."""
    if any(importlib.util.find_spec(module) is None for module in modules):
        raise UsageError(
            f"{feature} requires the extra \"{extra}\": in groupfit's source directory, run pip install '.[{extra}]'."
        )
