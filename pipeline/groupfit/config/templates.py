"""The variables of a job file: substitution of ${name}, and expansion of `for_each`."""

import glob
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import date, time
from typing import Any

from groupfit.config.declaration import require_valid
from groupfit.errors import UsageError, format_suggestion

NAME_PATTERN = r"[^\W\d]\w*"
REFERENCE = re.compile(rf"\$\{{({NAME_PATTERN})\}}")
# A name that a glob matched is data. It stays a placeholder until the text around it is validated and resolved.
PLACEHOLDER = re.compile(rf"\0({NAME_PATTERN})\0")


@dataclass(frozen=True)
class Variables:
    """The variables in scope. Each is looked up in `matches`, then `literals`, then `definitions`."""

    definitions: Mapping[str, str]  # from [variables]; they may refer to other variables
    overrides: Mapping[str, str]  # from --set
    literals: Mapping[str, str] = field(default_factory=dict)  # from the lists of `for_each`
    matches: Mapping[str, str] = field(default_factory=dict)  # from the globs of `for_each`

    def substitute_references(self, value: Any, enclosing_names: tuple[str, ...] = ()) -> Any:
        """Replace each ${name} in a TOML value by its value, or by a placeholder if that is a glob's match."""
        if isinstance(value, list):
            return [self.substitute_references(item) for item in value]
        if isinstance(value, dict):
            return {key: self.substitute_references(item) for key, item in value.items()}
        if not isinstance(value, str):
            return value
        return REFERENCE.sub(lambda match: self._resolve_reference(match[1], enclosing_names), value)

    def fill_placeholders(self, text: str, escape: Callable[[str], str] = str) -> str:
        """Replace each placeholder in `text` by the escaped name of its match."""
        return PLACEHOLDER.sub(lambda match: escape(self.matches[match[1]]), text)

    def fill_address(self, address: str) -> str:
        """Replace each placeholder in `address`, so that no character of a match's name acts as a wildcard."""
        return self.fill_placeholders(address, glob.escape)

    def _resolve_reference(self, name: str, enclosing_names: tuple[str, ...]) -> str:
        if name in self.matches:
            return f"\0{name}\0"
        for values in (self.overrides, self.literals):
            if name in values:
                return values[name]
        if name not in self.definitions:
            remedy = format_suggestion(name, [*self.definitions, *self.overrides, *self.literals, *self.matches])
            raise UsageError(f"${{{name}}} is undefined.{remedy or ' Define it in [variables], or with --set.'}")
        require_valid(name not in enclosing_names, f"${{{name}}} is defined in terms of itself.")
        return str(self.substitute_references(self.definitions[name], (*enclosing_names, name)))


def validate_no_placeholders(key: str, value: Any) -> None:
    """Raise a UsageError if `value`, of an option that is not a path, refers to a glob's match."""
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]:
        if isinstance(item, str) and (match := PLACEHOLDER.search(item)):
            raise UsageError(
                f"${{{match[1]}}} comes from a glob, so it can be used only in the fit's name, `source` and `join`, "
                f"not in `{key}`. To use it there, list its values in `for_each`."
            )


def format_variable(name: str, value: object) -> str:
    """Return the text of a variable's TOML value, after validating the value and the name."""
    require_valid(re.fullmatch(NAME_PATTERN, name), f'"{name}" is not a variable name: use letters, digits and _.')
    if isinstance(value, bool):
        return str(value).lower()
    require_valid(
        isinstance(value, str | int | float | date | time),
        f'The variable "{name}" must be a string, a number, a boolean or a date; got {value!r}.',
    )
    return str(value)


def expand_for_each(
    for_each: object, variables: Variables, list_matches: Callable[[str, Variables], list[str]]
) -> Iterator[Variables]:
    """Yield `variables` with each combination of the values in `for_each`. An entry may refer to earlier entries."""
    if not isinstance(for_each, dict):
        raise UsageError(f'`for_each` must be a table, such as {{ region = ["east", "west"] }}; got {for_each!r}.')
    if not for_each:
        yield variables
        return
    (name, values), *other_entries = for_each.items()
    match values:
        case _ if name in variables.overrides:
            scopes = [variables]
        case [_, *_]:
            texts = variables.substitute_references([format_variable(name, value) for value in values])
            scopes = [replace(variables, literals={**variables.literals, name: text}) for text in texts]
        case {"glob": str(pattern), **other_keys} if pattern and not other_keys:
            names = list_matches(format_variable(name, pattern), variables)
            scopes = [replace(variables, matches={**variables.matches, name: match}) for match in names]
        case _:
            raise UsageError(
                f'"{name}" in `for_each` must be a non-empty list or {{ glob = "pattern" }}; got {values!r}.'
            )
    for scope in scopes:
        yield from expand_for_each(dict(other_entries), scope, list_matches)
