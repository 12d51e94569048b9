"""The parsed terms of a model, and the columns of a header that they require."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Self

from groupfit.config.aggregation_plan import CellKey
from groupfit.config.model import Model
from groupfit.config.options import ReadOptions, RowKeyOptions
from groupfit.config.renames import parse_renames
from groupfit.errors import DataError, GroupfitError, UsageError, format_names, format_suggestion
from groupfit.expressions.joins import LookupJoin
from groupfit.expressions.parser import Expression, ExpressionParser
from groupfit.expressions.rewriter import CLOCK_FUNCTIONS
from groupfit.expressions.shifts import CALENDAR_UNITS, ShiftedUse
from groupfit.formula.r_syntax import NAME_PATTERN, QUOTED_PATTERN, mask_nested_text
from groupfit.runtime.engine import Engine
from groupfit.sources.columns import FREE_TEXT_ROLES, ColumnUse, Role, Schema
from groupfit.sources.requirements import ColumnMatch, Header

CELL_KEY_ROLES: dict[str, Role] = {"level": "level", "time": "time", "bucket": "time", "condition": "value"}
# In a formula these operators combine columns. SQL would compute one number, which unrelated rows may share.
COMBINED_COLUMNS = re.compile(
    rf"\s*(?:{NAME_PATTERN}|{QUOTED_PATTERN})(?:\s*[+*^/&|]\s*(?:{NAME_PATTERN}|{QUOTED_PATTERN}))+\s*"
)
R_CONSTANT_HINTS = {"NA": " For a missing value, write NULL.", "pi": " For the number, write pi()."}
RENAME_HINT = " If one of them is that column under another name, give --rename."
BIT_MASK = re.compile(r"[^<>=&|]*(?:[&|]\s*\d\w*\s*)+[<>=!]+[^<>=&|]*")


class OptionTerm(NamedTuple):
    """One value of an option: the name of a column if there is one, and otherwise an expression."""

    option: str
    text: str
    role: Role

    @property
    def use(self) -> ColumnUse:
        """The use of the column whose name is the whole text."""
        return ColumnUse(self.text, self.role)

    def __str__(self) -> str:
        return f"--{self.option} {format_names([self.text])}"


@dataclass(frozen=True)
class ParsedModel:
    """A model with its terms parsed, and the lookups that may supply their columns. Implements ColumnRequirements."""

    model: Model
    read_options: ReadOptions
    terms: dict[OptionTerm, Expression | str | None]  # each term's expression, its parse error, or None for a bare name
    is_prediction: bool = False  # if so, every column is carried to the output
    optional_options: tuple[str, ...] = ()  # the options whose terms may be absent
    joins: tuple[LookupJoin, ...] = ()
    text_levels: Collection[str] = ()  # the terms whose levels were text in the fit, so that 1.10 is not 1.1
    keeps_empty_text: bool = False  # an empty string is a value, as in results stored before 0.4.0
    # For a stored model, the terms whose date differences were converted to --time-unit. None for a new fit.
    scaled_terms: Collection[str] | None = None
    row_key: RowKeyOptions = field(default_factory=RowKeyOptions)
    extra_keys: tuple[OptionTerm, ...] = ()  # evaluated for each row, though the model doesn't use them

    @classmethod
    def from_model(
        cls,
        model: Model,
        read_options: ReadOptions,
        engine: Engine,
        is_prediction: bool = False,
        is_stored: bool = False,
        text_levels: Collection[str] = (),
        extra_keys: tuple[OptionTerm, ...] = (),
    ) -> Self:
        """Parse every term of `model`. A parse error is raised only later, if no column has the term's name."""
        options: list[tuple[str, Sequence[str | None], Role]] = [
            *((_get_regressor_option(term, model), [term], "x") for term in model.numeric_x),
            ("y", model.responses, "number"),
            ("by", model.by, "key"),
            *((option, [getattr(model, option)], "number") for option in ("weights", "counts", "offset")),
            *(
                (key.option, [key.term], _get_cell_key_role(key, text_levels))
                for key in model.cell_keys
                if key.value_kind != "number"
            ),
            *(("formula", [term], "x" if term in model.numeric_x else "operand") for term in model.without_margins),
            ("where", [] if is_prediction else [model.where], "value"),
        ]
        parser = ExpressionParser(engine, read_options, is_stored or is_prediction)
        terms = [OptionTerm(option, text, role) for option, texts, role in options for text in texts if text]
        expressions = {term: parse_option_term(parser, term) for term in (*terms, *extra_keys)}
        if model.time and any(isinstance(item, Expression) and item.shifted_uses for item in expressions.values()):
            terms = [
                OptionTerm("series-by", text, "key" if text in text_levels else "level") for text in model.series_by
            ]
            terms.append(OptionTerm("time", model.time, "time"))
            expressions |= {term: parse_option_term(parser, term) for term in terms}
        return cls(model, read_options, expressions, is_prediction, text_levels=text_levels, extra_keys=extra_keys)

    @property
    def by_file(self) -> bool:
        return self.model.by_file

    @property
    def numeric_x(self) -> list[OptionTerm]:
        return [OptionTerm(_get_regressor_option(term, self.model), term, "x") for term in self.model.numeric_x]

    @property
    def row_key_uses(self) -> list[ColumnUse]:
        return [ColumnUse(column, "unique") for column in self.row_key.unique]

    @cached_property
    def lookup_schema(self) -> Schema:
        """The types of the uses that the lookup tables supply."""
        return {use: dtype for join in self.joins for use, dtype in join.types.items()}

    @property
    def lookup_checksums(self) -> list[str]:
        return [join.checksum for join in self.joins]

    @cached_property
    def _new_names(self) -> dict[str, str]:
        """The new name of each old name in --rename."""
        return parse_renames(self.read_options.rename)

    @property
    def _expressions(self) -> list[Expression]:
        return [expression for expression in self.terms.values() if isinstance(expression, Expression)]

    def get_option_terms(self, option: str) -> list[OptionTerm]:
        return [term for term in self.terms if term.option == option]

    def get_cell_key_term(self, key: CellKey) -> OptionTerm:
        """Return the term whose values the cell key holds."""
        return OptionTerm(key.option, key.term, _get_cell_key_role(key, self.text_levels))

    def resolve_term(self, term: OptionTerm, uses: Collection[ColumnUse]) -> Expression | None:
        """Return `term` as a column or an expression over `uses` and the lookups, or None if a column is absent."""
        uses = {*uses, *self.lookup_schema} if self.joins else uses
        if term.use in uses:
            return Expression("", (term.use,), column=term.use)
        expression = self.terms[term]
        if isinstance(expression, Expression) and all(use in uses for use in expression.uses):
            return expression
        return None

    def find_shifted_uses(self, uses: Collection[ColumnUse]) -> dict[OptionTerm, Sequence[ShiftedUse]]:
        """Return the shifted columns of each term that has any, when it is resolved over `uses`."""
        expressions = {term: self.resolve_term(term, uses) for term in self.terms}
        return {term: item.shifted_uses for term, item in expressions.items() if item and item.shifted_uses}

    def is_column(self, term: OptionTerm) -> bool:
        """Return whether `term` can only be the name of a column."""
        expression = self.terms[term]
        return not isinstance(expression, Expression) or expression.column is not None

    def get_possible_uses(self, term: OptionTerm) -> list[ColumnUse]:
        """Return the uses that `term` reads if they are present."""
        expression = self.terms[term]
        return list(expression.uses) if isinstance(expression, Expression) else [term.use]

    def may_have_unmatched_rows(self, dropped_count: int) -> bool:
        """Return whether any row may lack a match in a lookup, given that the fit dropped `dropped_count` rows.

        If a lookup's column is an x or a y, then every unmatched row was either dropped or filtered by --where.
        """
        required_uses = {term.use for term in self.terms if term in self.numeric_x or term.option == "y"}
        return any(dropped_count or self.model.where or required_uses.isdisjoint(join.types) for join in self.joins)

    def uses_clock(self) -> bool:
        """Return whether any term reads the current date or time."""
        return any(expression.uses_clock for expression in self._expressions)

    def get_plain_key_columns(self, uses: Collection[ColumnUse]) -> dict[str, str]:
        """Return the column name of each group key and level that is a bare column or its lag, by its name in SQL."""
        terms = {f"k{index}": term for index, term in enumerate(self.get_option_terms("by"), self.model.by_file)}
        terms |= {key.name: self.get_cell_key_term(key) for key in self.model.level_keys.values()}
        return {
            name: term.text if expression.column else expression.copied_column.column
            for name, term in terms.items()
            if (expression := self.resolve_term(term, uses)) and expression.copied_column
        }

    def list_candidate_names(self) -> list[str]:
        columns = (use.column for expression in self._expressions for use in expression.uses)
        return [*(term.text for term in self.terms), *columns, *self.row_key.unique, *self._new_names]

    def apply_renames(self, header: Header) -> Header:
        return header.rename_columns(self._new_names) if self._new_names else header

    def select_response_uses(self, uses: Collection[ColumnUse]) -> list[ColumnUse]:
        ys = [] if self.is_prediction else [self.resolve_term(term, uses) for term in self.get_option_terms("y")]
        return [use for y in ys if y for use in y.uses if use.role not in FREE_TEXT_ROLES and use in uses]

    def get_calendar_uses(self) -> set[ColumnUse]:
        has_buckets = self.model.is_rolling and (self.model.every or not self.model.has_observation_window)
        paths = (shifted.path for expression in self._expressions for shifted in expression.shifted_uses)
        has_calendar_shifts = any(offset.unit in CALENDAR_UNITS for path in paths for offset in path)
        time_terms = self.get_option_terms("time") if has_buckets or has_calendar_shifts else []
        time_terms += [OptionTerm("on", *use) for join in self.joins for use in join.calendar_keys]
        uses = {term.use for term in time_terms}
        uses |= {use for term in time_terms if self.is_column(term) for use in self.get_possible_uses(term)}
        return uses | {use for expression in self._expressions for use in expression.calendar_uses}

    def get_compared_uses(self) -> set[ColumnUse]:
        return {use for expression in self._expressions for use in expression.compared_uses}

    def find_missing_terms(self, header: Header) -> list[OptionTerm]:
        header = self.apply_renames(header)
        terms = [term for term in self.terms if self._find_uses(term, header) is None and not self._is_optional(term)]
        if self.is_prediction and not self.find_shifted_uses(self._list_required_uses(header)):  # y is absent, say
            series_options = ("series-by",) if self.model.is_rolling else ("series-by", "time")
            terms = [term for term in terms if term.option not in series_options]
        return terms + [OptionTerm("unique", *use) for use in self.row_key_uses if not self._is_available(use, header)]

    def match_header(self, header: Header, file: str) -> ColumnMatch:
        missing_terms, header = self.find_missing_terms(header), self.apply_renames(header)
        if missing_terms:
            raise self._make_missing_column_error(missing_terms[0], header, file)
        index_by_use: dict[ColumnUse, int] = {}
        for use in [*self._list_required_uses(header), *self.row_key_uses]:
            if not (indexes := header.find_indexes(use.column)):
                continue
            if use in self.lookup_schema:
                lookup = next(join.files[0].display_path for join in self.joins if use in join.types)
                cause = " after --rename" if use.column in self._new_names.values() else ""
                raise DataError(
                    f'{file} and {lookup} both have a column "{use.column}"{cause}. Rename one, or add it to --on.'
                )
            if len(indexes) > 1:
                names = format_names(header.stored_names[index] for index in indexes)
                raise DataError(f'{file}: column "{use.column}" occurs twice or more ({names}). Rename all but one.')
            index_by_use[use] = indexes[0]
        if self.is_prediction:
            index_by_use |= {ColumnUse(name, "carried"): index for name, index in header.get_unique_names().items()}
        return header.make_column_match(index_by_use)

    def _is_optional(self, term: OptionTerm) -> bool:
        return term.option in self.optional_options

    def _list_required_uses(self, header: Header) -> list[ColumnUse]:
        """Return the uses to load from a file with `header`."""
        return [use for term in self.terms for use in self._find_uses(term, header) or ()]

    def _is_available(self, use: ColumnUse, header: Header) -> bool:
        """Return whether `header` or a lookup supplies `use`."""
        return bool(header.find_indexes(use.column)) or use in self.lookup_schema

    def _find_uses(self, term: OptionTerm, header: Header) -> tuple[ColumnUse, ...] | None:
        """Return the uses that `term` reads in a file with `header`, or None if any of them is absent."""
        if self._is_available(term.use, header):
            return (term.use,)
        expression = self.terms[term]
        if isinstance(expression, Expression) and all(self._is_available(use, header) for use in expression.uses):
            return expression.uses
        return None

    def _make_missing_column_error(self, term: OptionTerm, header: Header, file: str) -> GroupfitError:
        """Return the error for a term that is neither a column of `file` nor a valid expression over its columns."""
        names = [name for name in header.names if name.strip()]
        expression, listing = self.terms.get(term), f"Its columns are {format_names(names)}."
        listing += "".join(
            f" {join.files[0].display_path} lacks it too." for join in self.joins if term.option not in ("on", "unique")
        )
        if isinstance(expression, str):
            suggestion = format_suggestion(term.text, names)
            return UsageError(f"{term} is not a column of {file}, and it {expression}.{suggestion} {listing}")
        uses = expression.uses if expression else [term.use]
        missing = next(use.column for use in uses if not self._is_available(use, header))
        option = f"--{term.option}" if missing == term.text else term
        hint = R_CONSTANT_HINTS.get(missing) or format_suggestion(missing, names) or format_suggestion(term.text, names)
        if re.search(rf'(=|<>) *"{re.escape(missing)}"', term.text):
            hint += f" Double quotes name a column. For text, write '{missing}'."
        return DataError(f'{file} has no column "{missing}" for {option}.{hint} {listing}{RENAME_HINT}')


@dataclass(frozen=True)
class LookupRequirements(ParsedModel):
    """The columns to load from a lookup table: its keys, and whichever of the model's columns it has."""

    key_uses: tuple[ColumnUse, ...] = ()
    shared_key_names: tuple[str, ...] = ()  # of the keys that are also columns of the source, which supplies them

    @property
    def by_file(self) -> bool:
        return False

    @cached_property
    def _new_names(self) -> dict[str, str]:
        """The renames whose old name is neither a key nor read by a term, which would mean the lookup's own column."""
        uses = [*self.key_uses, *self._term_uses]
        required_names = Header([use.column for use in uses])
        new_names = parse_renames(self.read_options.rename)
        return {name: new_name for name, new_name in new_names.items() if not required_names.find_indexes(name)}

    @cached_property
    def _term_uses(self) -> set[ColumnUse]:
        return {use for term in self.terms for use in (term.use, *self.get_possible_uses(term))}

    def is_supplied(self, use: ColumnUse) -> bool:
        """Return whether the join adds the loaded `use` to the source's rows, and doesn't only match on it."""
        return use not in self.key_uses or (use in self._term_uses and use.column not in self.shared_key_names)

    def list_candidate_names(self) -> list[str]:
        return [*super().list_candidate_names(), *(use.column for use in self.key_uses)]

    def find_missing_terms(self, header: Header) -> list[OptionTerm]:
        header = self.apply_renames(header)
        return [OptionTerm("on", *use) for use in self.key_uses if not header.find_indexes(use.column)]

    def select_response_uses(self, uses: Collection[ColumnUse]) -> list[ColumnUse]:
        return []

    def _list_required_uses(self, header: Header) -> list[ColumnUse]:
        uses = []
        for term in self.terms:
            uses += [term.use] if header.find_indexes(term.text) else self.get_possible_uses(term)
        key_indexes = list(map(header.find_indexes, self.shared_key_names))
        return [*self.key_uses, *(use for use in uses if header.find_indexes(use.column) not in key_indexes)]


def _get_cell_key_role(key: CellKey, text_levels: Collection[str]) -> Role:
    return "key" if key.value_kind == "level" and key.term in text_levels else CELL_KEY_ROLES[key.value_kind]


def _get_regressor_option(term: str, model: Model) -> str:
    """Return the option that supplied a numeric term of the design matrix."""
    if term in model.endogenous:
        return "endogenous"
    if any(regressor.numeric == term for regressor in model.regressors):
        return "x"
    return "absorb" if any(regressor.numeric == term for regressor in model.absorbed_slopes) else "instrument"


def parse_option_term(parser: ExpressionParser, term: OptionTerm) -> Expression | str | None:
    """Return the expression of `term`, its parse error, or None for a bare name."""
    try:
        if not parser.is_stored:
            _validate_no_r_operators(term)
        if re.fullmatch(r"[^\W\d]\w*", term.text) and term.text.lower() not in ("true", "false", *CLOCK_FUNCTIONS):
            return None
        expression = parser.parse_term(term.text, term.role)
    except UsageError as error:
        return str(error)
    # A column named 2020 that one file lacks must not become the number.
    may_be_constant = term.option in ("where", "weights", "counts", "offset", "sum-by")
    return expression if expression.uses or may_be_constant else "uses no column"


def _validate_no_r_operators(term: OptionTerm) -> None:
    """Raise a UsageError if `term` has an operator whose meaning in R differs from the one that SQL would apply."""
    if COMBINED_COLUMNS.fullmatch(term.text):
        if term.option in ("by", "absorb", "cluster-by"):
            alternative = "" if term.option == "by" else ", or write a^b for one level for each pair"
            raise UsageError(
                f"would compute one number from several columns; repeat --{term.option} for each column{alternative}. "
                "For arithmetic, put it in parentheses"
            )
        if term.role == "level" and "^" in mask_nested_text(term.text):
            raise UsageError(
                "would be a power; write C(a):C(b) for one level for each pair, or pow(a, b) for the power"
            )
    if _has_r_logical_operator(term.text):
        raise UsageError(
            "has & or | next to a comparison, which are bitwise operators in SQL. Write AND or OR. "
            "For a bitwise operation, put it in parentheses"
        )


def _has_r_logical_operator(text: str) -> bool:
    """Return whether `text` uses & or | as in t > 6 & treated. A bit mask, as in flags & 4 > 0, doesn't count."""
    masked = mask_nested_text(text)
    for condition in re.split(r"(?i),|\b(?:and|or|when|then|else)\b", re.sub(r"\|\||<<|>>|->", " ", masked)):
        if re.search("[&|]", condition) and re.search("[<>=]", condition) and not BIT_MASK.fullmatch(condition):
            return True
    return any(_has_r_logical_operator(text[slice(*inner.span(1))]) for inner in re.finditer(r"\((_+)\)", masked))
