"""Parsing of --rename."""

import re
from collections.abc import Sequence

from groupfit.errors import UsageError

QUOTED_NAME = r'"(?:[^"]|"")+"'
NAME = rf"{QUOTED_NAME}|[^=\s][^=]*?"


def parse_renames(renames: Sequence[str]) -> dict[str, str]:
    """Return the new name of each old name in `renames`, which are written OLD=NEW."""
    new_names: dict[str, str] = {}
    for rename in renames:
        if not (match := re.fullmatch(rf"\s*({NAME})\s*=\s*({NAME})\s*", rename)):
            raise UsageError(f'--rename "{rename}" must be OLD=NEW. Put a name that contains = in double quotes.')
        old_name, new_name = map(unquote_name, match.groups())
        if new_names.setdefault(old_name, new_name) != new_name:
            raise UsageError(f'--rename gives "{old_name}" two new names: "{new_names[old_name]}" and "{new_name}".')
    return new_names


def merge_renames(stored: Sequence[str], given: Sequence[str]) -> list[str]:
    """Return the `given` renames, and those of `stored` that have another old name."""
    given_names = parse_renames(given).keys()
    return [*(rename for rename in stored if given_names.isdisjoint(parse_renames([rename]))), *given]


def unquote_name(name: str) -> str:
    """Return a column name without SQL's double quotes, if it has them."""
    return name[1:-1].replace('""', '"') if re.fullmatch(QUOTED_NAME, name) else name
