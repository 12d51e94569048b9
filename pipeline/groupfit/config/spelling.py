"""The spelling of options in messages: --se hc1 on the command line, se="hc1" in Python, se = "hc1" in a job file.

Messages are written with command-line flags, and translated once, where they leave the package.
"""

import re
from collections.abc import Generator, Iterable
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import PurePath
from typing import Literal
lazy import json
lazy import shlex

from groupfit.config.declaration import format_flag, get_declared_options
from groupfit.config.options import FitOptions, JobOptions, PredictionOptions, ReportOptions
from groupfit.errors import GroupfitError

type Interface = Literal["cli", "python", "job"]
current_interface: ContextVar[Interface] = ContextVar("current_interface", default="python")

OPTIONS_BY_FLAG = {
    option.flag: option
    for record_type in (JobOptions, PredictionOptions, ReportOptions, FitOptions)
    for option in get_declared_options(record_type).values()
}
# Matches quoted text, which is the user's and is skipped, or a flag with the word or quote that follows it.
MESSAGE_PATTERN = r"""(?sx)
    (?<![^\s(\[=]) (?P<quote>["']) .*? (?P=quote) (?=[\s.,;:?)\]]|$)
    | (?<![^\s(]) (?P<flag>--[a-z]+(?:-[a-z]+)*)
      (?: [ ](?=["']) | (?:[ ](?P<word>(?!--)[^\s"']+?))? (?=[.,;:?)]*(?:\s|$)) )
"""


def translate_options(message: str, user_strings: Iterable[str] = ()) -> str:
    """Return `message` with its flags in the spelling of the current interface.

    Quoted text and occurrences of `user_strings` are left unchanged.
    """
    if current_interface.get() == "cli":
        return message
    protected_ranges = [
        range(*match.span()) for text in user_strings for match in re.finditer(re.escape(text), message)
    ]

    def translate_match(match: re.Match[str]) -> str:
        option, word = OPTIONS_BY_FLAG.get(match["flag"]), match["word"] or ""
        if not option or any(match.start() in indices for indices in protected_ranges):
            return match[0]
        suffix = match[0].removeprefix(option.flag)
        if option.value_type is bool:
            return _format_assignment(option.name, _format_literal(True)) + suffix
        if suffix == " ":  # a quoted value follows
            return _format_assignment(option.name, "")
        if not _is_value(word, option.value_type):
            return f"`{option.name}`{suffix}"
        return _format_assignment(option.name, word if option.value_type in (int, float) else _format_literal(word))

    return re.sub(MESSAGE_PATTERN, translate_match, message)


def translate_error(error: GroupfitError, user_strings: Iterable[str] = ()) -> str:
    """Return the message of `error` in the spelling of the current interface, unless it is already translated."""
    return str(error) if error.is_translated else translate_options(str(error), user_strings)


@contextmanager
def translate_errors(*arguments: object) -> Generator[None]:
    """Translate the message of a GroupfitError that leaves the block. Text from `arguments` is left unchanged."""
    try:
        yield
    except GroupfitError as error:
        values = (item for value in arguments for item in (value if isinstance(value, list | tuple) else [value]))
        texts = (str(value) for value in values if isinstance(value, str | PurePath))
        # A value that is only a flag is quoted wherever it appears, and must not hide the real flag.
        user_strings = [text for text in texts if " " in text and re.search("--[a-z]", text)]
        error.args, error.is_translated = (translate_error(error, user_strings),), True
        raise


def format_options(**values: object) -> str:
    """Return options with their values, as they must be typed in the current interface."""
    if current_interface.get() != "cli":
        return ", ".join(_format_assignment(name, _format_literal(value)) for name, value in values.items())
    return " ".join(
        format_flag(name) if item is True else f"{format_flag(name)} {_quote_for_shell(str(item))}"
        for name, value in values.items()
        for item in (value if isinstance(value, list | tuple) else [value])
    )


def _is_value(word: str, value_type: object) -> bool:
    """Return whether the unquoted `word` after a flag is its value, and not the next word of the sentence."""
    if isinstance(value_type, tuple):
        return word in value_type
    if value_type in (int, float):
        return re.fullmatch(r"-?[\d.]+", word) is not None
    return re.fullmatch(r"[a-z]*|[(.].*", word) is None


def _format_assignment(name: str, literal: str) -> str:
    return f"{name} = {literal}" if current_interface.get() == "job" else f"{name}={literal}"


def _format_literal(value: object) -> str:
    """Return `value` as a Python or TOML literal. Both accept JSON's syntax, except for Python's True."""
    return "True" if value is True and current_interface.get() == "python" else json.dumps(value, ensure_ascii=False)


def _quote_for_shell(text: str) -> str:
    """Return `text` as one shell word, in double quotes unless single quotes need less escaping."""
    quoted, escaped = shlex.quote(text), re.sub(r'(["\\$`])', r"\\\1", text)
    # In double quotes, an interactive shell expands ! even after a backslash.
    return quoted if quoted == text or "!" in text or len(quoted) < len(escaped) + 2 else f'"{escaped}"'
