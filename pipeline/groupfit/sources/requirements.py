"""The columns that a model requires, and their lookup in a file's header."""

import unicodedata
from collections.abc import Collection, Mapping, Sequence, Sized
from typing import NamedTuple, Protocol

from groupfit.config.options import ReadOptions
from groupfit.sources.columns import ColumnUse


class ColumnMatch(NamedTuple):
    """The location of each required column in one file: a column index, or the name of a partition."""

    columns: tuple[tuple[ColumnUse, int], ...]
    partitions: tuple[tuple[ColumnUse, str], ...]


class Header:
    """A file's column names followed by its partition names. A column takes precedence over a partition."""

    def __init__(self, columns: Sequence[str], partitions: Collection[str] = ()) -> None:
        columns = [name if name.strip() else f"column_{number}" for number, name in enumerate(columns, 1)]
        self.names, self.width = [*columns, *partitions], len(columns)
        self.stored_names = self.names  # before `rename_columns`
        self._indexes_by_variant: list[dict[str, list[int]]] = [{}, {}, {}]
        for index, name in enumerate(self.names):
            for indexes, variant in zip(self._indexes_by_variant, _get_name_variants(name), strict=True):
                if index < self.width or variant not in indexes:
                    indexes.setdefault(variant, []).append(index)

    def find_indexes(self, name: str) -> list[int]:
        """Return the indexes that match `name`: exactly, else ignoring whitespace, else also ignoring case."""
        matches = map(dict.get, self._indexes_by_variant, _get_name_variants(name), strict=True)
        return next(filter(None, matches), [])

    def make_column_match(self, index_by_use: Mapping[ColumnUse, int]) -> ColumnMatch:
        """Return the locations of the uses, given the index of each in `names`."""
        return ColumnMatch(
            tuple((use, index) for use, index in index_by_use.items() if index < self.width),
            tuple((use, self.stored_names[index]) for use, index in index_by_use.items() if index >= self.width),
        )

    def rename_columns(self, new_names: Mapping[str, str]) -> Header:
        """Return the header in which each old name is replaced by its new name, unless this header has that one.

        Renames chain in any order: with a=b and b=c, the column a becomes c.
        """
        names = list(self.names)
        for old_name in new_names:
            name = old_name
            for _ in new_names:  # bounds a cycle
                if name in new_names and not self.find_indexes(new_names[name]):
                    name = new_names[name]
            for index in self.find_indexes(old_name) if name != old_name else ():
                names[index] = name
        if names == self.names:
            return self
        header = Header(names[: self.width], names[self.width :])
        header.stored_names = self.stored_names
        return header

    def get_unique_names(self) -> dict[str, int]:
        """Return the index of each column and unshadowed partition, by name. A repeated name gets a numeric suffix."""
        indexes: dict[str, int] = {}
        for index, name in enumerate(self.names):
            name = name.strip()
            if index < self.width or name not in indexes:
                indexes[f"{name}_{index + 1}" if name in indexes else name] = index
        return indexes


def _get_name_variants(name: str) -> tuple[str, str, str]:
    """Return `name` as written, with whitespace and Unicode form normalized, and also case-folded."""
    normalized = " ".join(unicodedata.normalize("NFC", name).split())
    return name, normalized, normalized.casefold()


class ColumnRequirements(Protocol):
    """The interface through which readers query a model. ParsedModel implements it."""

    @property
    def read_options(self) -> ReadOptions: ...

    @property
    def by_file(self) -> bool: ...

    def list_candidate_names(self) -> list[str]:
        """Return every name that may refer to a required column."""

    def apply_renames(self, header: Header) -> Header:
        """Return `header` as --rename changes it. The other methods take a header as it is stored."""

    def find_missing_terms(self, header: Header) -> Sized:
        """Return the terms whose columns are missing from `header`."""

    def match_header(self, header: Header, file: str, /) -> ColumnMatch:
        """Locate the required columns in `header`, or raise an error that names `file`."""

    def select_response_uses(self, uses: Collection[ColumnUse]) -> list[ColumnUse]:
        """Return those of `uses` that y is computed from. Their sums identify a totals row."""

    def get_calendar_uses(self) -> set[ColumnUse]:
        """Return the uses whose terms depend on the time zone, if they hold instants."""

    def get_compared_uses(self) -> set[ColumnUse]:
        """Return the uses compared with a literal that may be a date or a boolean, such as '2025-10' or 'T'."""
