"""Declaration of options. The command line, job files and Python signatures are all generated from it."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import MISSING, dataclass, fields
from functools import cache
from numbers import Integral, Real
from typing import Annotated, Any, NamedTuple, get_args, get_origin

from groupfit.errors import UsageError, format_names, format_suggestion

type StringList = str | Sequence[str]

ACCEPTED_TYPES: dict[type, type] = {bool: bool, int: Integral, float: Real}
TYPE_DESCRIPTIONS = {
    list: "a non-empty string or a list of them",
    str: "a non-empty string",
    bool: "a boolean",
    int: "an integer",
    float: "a number",
}


class Option(NamedTuple):
    """One option. `value_type` is list (of strings), str, bool, int, float, or the tuple of its choices."""

    value_type: Any
    metavar: str
    help: str
    name: str = ""
    default: Any = MISSING

    @property
    def flag(self) -> str:
        return format_flag(self.name)

    def validate_value(self, value: Any) -> Any:
        """Return `value` converted to the option's type, with a tuple for a list, or raise a UsageError."""
        if value is None and self.default in (None, ()):
            return self.default
        if self.value_type is list:
            items = [value] if isinstance(value, str | os.PathLike) else value
            if "=" in self.metavar and isinstance(value, Mapping):
                items = [
                    f"{key}={str(item).lower() if isinstance(item, bool) else item}" for key, item in value.items()
                ]
            if self.metavar == "FILE" and isinstance(items, Sequence):
                items = [os.fspath(item) if isinstance(item, os.PathLike) else item for item in items]
            if isinstance(items, Sequence) and all(isinstance(item, str) and item.strip() for item in items):
                return tuple(items)
        elif isinstance(self.value_type, tuple):
            if value in self.value_type:
                return value
        elif self.value_type is str:
            if value != "" and isinstance(value, str | os.PathLike):
                return os.fspath(value)
            if self.metavar == "PERIOD" and isinstance(value, Integral):
                return str(value)
        elif isinstance(value, bool) == (self.value_type is bool) and isinstance(
            value, ACCEPTED_TYPES[self.value_type]
        ):
            return self.value_type(value)
        expected = TYPE_DESCRIPTIONS.get(self.value_type) or f"one of {format_names(self.value_type)}"
        raise UsageError(f"{self.flag} must be {expected}; got {value!r}.")


@dataclass(frozen=True, kw_only=True)
class OptionRecord:
    """An immutable record of option values. `validation.parse_options` builds one from a caller's arguments."""

    def get_values(self, record_type: type) -> dict[str, Any]:
        """Return, by name, the values of the options that the base class `record_type` declares."""
        return {name: getattr(self, name) for name in get_declared_options(record_type)}

    def extract_options[T](self, record_type: type[T]) -> T:
        """Return a record of the base class `record_type`, with this record's values."""
        return record_type(**self.get_values(record_type))


def get_declared_options(record_type: type) -> dict[str, Option]:
    """Return, by name, the options of a subclass of OptionRecord."""
    return _read_declared_options(record_type)


@cache
def _read_declared_options(record_type: type) -> dict[str, Option]:
    return {
        field.name: get_args(field.type)[1]._replace(name=field.name, default=field.default)
        for field in fields(record_type)
        if get_origin(field.type) is Annotated
    }


def format_flag(name: str) -> str:
    """Return the command-line flag of an option: --min-n for min_n."""
    return "--" + name.replace("_", "-")


def validate_known_names(names: Iterable[str], known_names: Collection[str], noun: str = "key") -> None:
    """Raise a UsageError, with a suggestion, for the first of `names` that is not in `known_names`."""
    for name in names:
        if name not in known_names:
            remedy = format_suggestion(name, known_names) or f" Choose from {format_names(known_names)}."
            raise UsageError(f'Unknown {noun} "{name}".{remedy}')


def require_valid(condition: object, message: str) -> None:
    """Raise a UsageError with `message` unless `condition` is true."""
    if not condition:
        raise UsageError(message)
