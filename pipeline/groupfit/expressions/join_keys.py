"""Parsing of --on: keys that are a column of both tables, or `term of the source = column of the lookup`."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from groupfit.config.renames import unquote_name
from groupfit.errors import UsageError
from groupfit.expressions.parsed_model import OptionTerm, parse_option_term
from groupfit.expressions.parser import Expression, ExpressionParser
from groupfit.formula.r_syntax import mask_nested_text, split_top_level
from groupfit.sources.columns import Role
from groupfit.sources.requirements import Header

type KeyTerms = dict[OptionTerm, Expression | str | None]

EQUALS_SIGN = r"(?<![<>!=])==?(?!=)"


class JoinKey(NamedTuple):
    """One key of a join."""

    source_term: str | None  # None for the column that has the name of `lookup_column`
    lookup_column: str

    def parse_source_term(self, role: Role, parser: ExpressionParser) -> tuple[OptionTerm, Expression | str | None]:
        """Return the source's side of the key as an item of `ParsedModel.terms`."""
        term = OptionTerm("on", self.source_term or self.lookup_column, role)
        return term, parse_option_term(parser, term) if self.source_term else None


def parse_join_keys(on: str, has_lookup_column: Callable[[str], bool]) -> list[JoinKey]:
    """Return the comma-separated keys in `on`. A key with = is a pair, unless the lookup has a column of that name."""
    items = split_top_level(on, ",") if "=" in on else [name.strip() for name in on.split(",")]
    keys = []
    for item in items:
        masked = mask_nested_text(item)
        signs = list(re.finditer(EQUALS_SIGN, masked))
        if not signs or has_lookup_column(item):
            keys.append(JoinKey(None, item))
            continue
        source_term, lookup_column = item[: signs[-1].start()].strip(), item[signs[-1].end() :].strip()
        is_conjunction = re.search(r"(?i)=.*\band\b.*=", masked) and not re.search(r"(?i)\bcase\b", masked)
        if is_conjunction or not (source_term and lookup_column):
            raise UsageError(
                f'--on "{item}" must be a column, or a term of the source = a column of the lookup. '
                'Separate several keys with commas, as in "a = b, c = d".'
            )
        keys.append(JoinKey(source_term, unquote_name(lookup_column)))
    return keys


def find_shared_key_names(keys: Sequence[JoinKey], parser: ExpressionParser) -> tuple[str, ...]:
    """Return the lookup's key columns whose name the source's side reads too, as in `lower(code) = code`."""
    source_names = []
    for term, expression in (key.parse_source_term("key", parser) for key in keys):
        source_names += [term.text, *(use.column for use in getattr(expression, "uses", ()))]
    header = Header(source_names)
    return tuple(key.lookup_column for key in keys if header.find_indexes(key.lookup_column))
