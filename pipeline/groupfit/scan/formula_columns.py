"""Inspection of a source for the columns that decide what its formula means.

Only the start of the source is read, whether or not a run reuses its files, so that a refresh and a full run resolve a
formula alike. The fit then checks the conclusions against all rows.
"""

import re
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace

import polars as pl

from groupfit.config.model_validation import validate_new_model
from groupfit.config.options import FitOptions, ReadOptions, ResolvedFitOptions
from groupfit.errors import DataError, format_names
from groupfit.expressions.parsed_model import ParsedModel
from groupfit.formula.r_syntax import unquote_token
from groupfit.formula.source_columns import SourceColumns
from groupfit.runtime.engine import Engine
from groupfit.scan.lookups import get_lookup_read_options
from groupfit.sources.columns import ColumnUse
from groupfit.sources.discovery.listing import discover_files
from groupfit.sources.files import SourceFile
from groupfit.sources.keys import NA_MARKERS
from groupfit.sources.read_errors import RetryableReadError
from groupfit.sources.requirements import ColumnMatch, Header
from groupfit.sources.schema.file_groups import FileGroup
from groupfit.sources.schema.format_selection import open_file_groups
from groupfit.sources.schema.level_order import merge_level_orders
from groupfit.sources.schema.na_values import nullify_na_values
from groupfit.sources.schema.value_formats import get_candidate_formats, is_missing

LEADING_DIGIT = r"^\P{L}*\d"  # as in 3 EUR or <5, which are numbers in an unknown format rather than words
UNNAMED_COLUMN = r"column_\d+"  # such as the row names that R and pandas write


@dataclass(frozen=True)
class _ColumnProbe(ParsedModel):
    """Requirements that load some columns as levels. The model's terms serve only to locate a header line."""

    column_names: Sequence[str] | None = ()  # None for all
    found_names: list[str] = field(default_factory=list)  # every column of the last header

    def match_header(self, header: Header, file: str) -> ColumnMatch:
        if missing_terms := self.find_missing_terms(header):
            raise self._make_missing_column_error(missing_terms[0], self.apply_renames(header), file)
        header = self.apply_renames(header)
        names = {index: name for name, index in header.get_unique_names().items()}
        self.found_names[:] = names.values()
        selected = set(names)
        if self.column_names is not None:
            selected &= {index for name in self.column_names for index in header.find_indexes(name)}
        return header.make_column_match({ColumnUse(names[index], "level"): index for index in sorted(selected)})


class _TableSample:
    """The first values of some columns of a source or a lookup table. Files are opened as they are needed."""

    def __init__(self, files: list[SourceFile], probe: _ColumnProbe, engine: Engine) -> None:
        self._files, self._probe, self._engine = files, probe, engine
        self._groups_by_file: dict[SourceFile, list[FileGroup]] = {}
        group = next(self._iter_groups(), None)
        self.names = list(probe.found_names)
        self.uses = list(group.types) if group else []
        self.traits = group.traits if group else {}

    def has_words(self, use: ColumnUse) -> bool:
        """Return whether the first values of `use` are all text that is no number, date or boolean in any format."""
        values = self._collect_values(use, lambda values: len(_drop_missing(values)) > 0, is_text_only=True)
        values = _drop_missing(values)
        if values.is_empty() or values.str.contains(LEADING_DIGIT).any():
            return False
        formats = get_candidate_formats("x", self._probe.read_options).values()
        has_parsed = pl.any_horizontal(item.parse_text(pl.first()).is_not_null().any() for item in formats)
        return not values.to_frame().select(has_parsed).item()

    def find_response_levels(self, use: ColumnUse) -> tuple[str, str]:
        """Return the failure and the success of a categorical y: its levels in their declared or sorted order."""
        declared = merge_level_orders(self.traits, {}).get(use, ())
        levels = list(declared)
        if len(declared) != 2:
            values = self._collect_values(use, lambda values: len(values) > 1)
            levels = sorted(values, key=lambda level: (declared.index(level) if level in declared else 0, level))
        if len(levels) != 2:
            raise DataError(
                f'--family binomial requires two levels in "{use.column}"; got {format_names(levels) or "none"}. '
                f"Name the success, as in I({use.column} == '{levels[-1] if levels else 'yes'}')."
            )
        return levels[0], levels[1]

    def _iter_groups(self) -> Iterator[FileGroup]:
        for file in self._files:
            if file not in self._groups_by_file:
                self._groups_by_file[file] = open_file_groups([file], self._probe, self._engine)
            yield from self._groups_by_file[file]

    def _collect_values(
        self, use: ColumnUse, is_enough: Callable[[pl.Series], bool], is_text_only: bool = False
    ) -> pl.Series:
        """Return the distinct text of `use`, without missing values, up to the frame at which it `is_enough`."""
        values = pl.Series(dtype=pl.String)
        for group in self._iter_groups():
            if use not in group.types or (is_text_only and group.types[use] not in (pl.String, pl.Null)):
                break
            with closing(_iter_frames(group)) as frames:
                for frame in frames:
                    text = group.constants[use] if use in group.constants else frame[use.name]
                    text = nullify_na_values(text.unique().cast(pl.String), self._probe.read_options)
                    values = pl.concat([values, text.filter(~text.is_in(["", *NA_MARKERS]))]).unique()
                    if is_enough(values):
                        return values
        return values


def resolve_formula(options: FitOptions, files: list[SourceFile], engine: Engine) -> FitOptions:
    """Return `options` with a model that is resolved against the columns of `files` and of the lookup tables."""
    if not (query := options.model.column_query):
        return options
    read_options, response = options.extract_options(ReadOptions), query.response
    response = response if options.model.response_family.is_binary else None
    names = [*query.names, *filter(None, [response])]
    lookup_probe = _ColumnProbe(options.model, get_lookup_read_options(read_options), {}, column_names=names)
    lookup_probe = replace(lookup_probe, model=replace(options.model, by_file=False))
    lookups = [_TableSample(discover_files(path).files, lookup_probe, engine) for path in options.join]
    lookup_header = Header([name for lookup in lookups for name in lookup.names])
    parsed_model = ParsedModel.from_model(options.model, read_options, engine)
    terms = {
        term: expression
        for term, expression in parsed_model.terms.items()
        if not options.join or not _may_use_lookup(parsed_model.get_possible_uses(term), lookup_header)
    }
    probe = _ColumnProbe(lookup_probe.model, read_options, terms, column_names=None if query.has_dot else names)
    source = _TableSample(files, probe, engine)

    columns = SourceColumns((*source.names, *lookup_header.names))
    samples = {use: sample for sample in [*lookups, source] for use in sample.uses}
    declared = {use for use, sample in samples.items() if (use, "category") in sample.traits}
    words = {use for use, sample in samples.items() if use not in declared and sample.has_words(use)}
    group_keys = {columns.find_column(unquote_token(key)) for key in options.by}
    columns = columns._replace(
        dot_names=tuple(
            name for name in source.names if name not in group_keys and not re.fullmatch(UNNAMED_COLUMN, name)
        ),
        declared_categories=frozenset(use.column for use in declared),
        word_columns=frozenset(use.column for use in words),
        response_levels={
            use.column: samples[use].find_response_levels(use)
            for use in declared | words
            if response and use.column == columns.find_column(response)
        },
    )
    resolved = ResolvedFitOptions(options.source, columns, **options.get_values(FitOptions))
    validate_new_model(resolved.model)
    return resolved


def _drop_missing(text: pl.Series) -> pl.Series:
    """Return `text` without the values that are missing in a numeric column."""
    return text.to_frame().filter(~is_missing(pl.first())).to_series()


def _may_use_lookup(uses: list[ColumnUse], lookup_header: Header) -> bool:
    return any(lookup_header.find_indexes(use.column) for use in uses)


def _iter_frames(group: FileGroup) -> Generator[pl.DataFrame]:
    """Yield the first rows of `group`, and then all its rows. The fit recovers from a read error, or reports it."""
    with suppress(RetryableReadError):
        yield group.reader.read_head()
        for load_frame in group.reader.with_fallback().iter_loaders({}):
            yield load_frame()
