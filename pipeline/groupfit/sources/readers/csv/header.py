"""Detection of a CSV file's layout. The header is the first line that has all required columns under some separator."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice, zip_longest
from typing import IO, NamedTuple

from groupfit.config.options import ReadOptions
from groupfit.errors import DataError
from groupfit.sources.files import SourceFile
from groupfit.sources.readers.csv.text import (
    MAX_LINE_BYTES,
    CsvLayout,
    create_csv_reader,
    make_encoding_error,
    make_row_size_error,
    open_decompressed,
    split_rows,
)
from groupfit.sources.requirements import ColumnRequirements, Header

MAX_TITLE_LINES = 1000
SEPARATORS = ",;\t|"
SAMPLE_LINES = 50  # below the header, from which trailing separators and decimal commas are inferred
# A number whose comma can't separate thousands: 0,150 or 12,5 or 1.234,567.
DECIMAL_COMMA = re.compile(r"\W*(?:(?:0|\d{4,}|\d+(?:\.\d{3})+),\d+|\d+,(?:\d\d?|\d{4,}))\W*")
COMMA_NUMBER = re.compile(r"[^\w,]*\d+(?:[.\s]\d{3})*(?:,\d+)?[^\w,]*|\D*")


class _HeaderCandidate(NamedTuple):
    """A row that may be the header, under one separator."""

    missing_count: int  # of the terms whose columns it lacks
    name_count: int  # of its non-blank names
    separator: str
    names: tuple[str, ...]
    header: Header
    start: int  # the 0-based index of its first line
    end: int  # the index after its last line

    @property
    def match_score(self) -> tuple[int, int]:
        """The sort key, which is higher for a better candidate."""
        return -self.missing_count, self.name_count


class LayoutDetector:
    """Detects the layouts of CSV files. The search is cached for files whose first line is the same header."""

    def __init__(self, requirements: ColumnRequirements, read_options: ReadOptions | None = None) -> None:
        self._requirements, self._options = requirements, read_options or requirements.read_options
        self._cache: dict[tuple[str, ...], CsvLayout] = {}

    def detect_layout(self, file: SourceFile) -> CsvLayout:
        """Return the layout of `file`. Raise DataError if no line has all required columns."""
        with open_decompressed(file, self._options.encoding or "utf-8") as text:
            lines = self._iter_leading_lines(file, text)
            first_line = next(lines, "")
            cache_key = (first_line, *file.partitions)
            lines_read = [first_line.removeprefix("\ufeff")]
            layout = self._cache.get(cache_key) or self._search_header(file, lines_read, lines)
            skipped_lines = layout.skipped_lines
            if skipped_lines == 1:
                self._cache[cache_key] = layout
            unread_lines = islice(_iter_lines(text), max(0, skipped_lines - len(lines_read)), None)
            row_count = min(SAMPLE_LINES, layout.last_line - skipped_lines) if layout.last_line else SAMPLE_LINES
            sample = list(islice(chain(lines_read[skipped_lines:], unread_lines), max(0, row_count)))
        return _add_row_traits(layout, sample)

    def _iter_leading_lines(self, file: SourceFile, text: IO[str]) -> Iterator[str]:
        """Yield the lines that may contain the header. Raise DataError for one that is undecodable or too long."""
        max_count = max(MAX_TITLE_LINES, self._options.first_line or 0)
        for line_number, line in enumerate(islice(_iter_lines(text), max_count), 1):
            if re.search("[\0\udc80-\udcff]", line):
                raise make_encoding_error(file, line_number, self._options.encoding)
            if len(line) == MAX_LINE_BYTES:
                raise make_row_size_error(file, line_number)
            yield line

    def _search_header(self, file: SourceFile, lines: list[str], unread_lines: Iterator[str]) -> CsvLayout:
        """Find the header in `lines`, which is extended from `unread_lines`. On failure, report the closest match."""

        def get_line(index: int) -> str:
            lines.extend(islice(unread_lines, max(0, index + 1 - len(lines))))
            return lines[index].removeprefix("\ufeff") if index < len(lines) else ""

        if first_line := self._options.first_line:
            get_line(first_line - 1)
            keywords = self._list_header_keywords()
            for start in reversed(range(min(first_line - 1, len(lines)))):
                if any(keyword in lines[start].casefold() for keyword in keywords):
                    candidate = self._parse_candidate(file, get_line, start)
                    if not candidate.missing_count and candidate.end < first_line:
                        return self._build_layout(file, candidate, lines)
        start, size, closest = 0, 0, None
        while get_line(start) and start < MAX_TITLE_LINES and (start < 20 or size <= 1 << 20):
            candidate = self._parse_candidate(file, get_line, start)
            if not candidate.missing_count:
                return self._build_layout(file, candidate, lines)
            if candidate.name_count and (closest is None or candidate.match_score > closest.match_score):
                closest = candidate
            start, size = start + 1, size + len(lines[start])
        is_at_limit = start == MAX_TITLE_LINES or get_line(start)
        limit = f" The header must be within the first {MAX_TITLE_LINES:,} lines and 1 MiB." if is_at_limit else ""
        if closest is None:
            raise DataError(f"{file.display_path} {'has no header' if is_at_limit else 'is empty'}.{limit}")
        try:
            self._requirements.match_header(closest.header, file.display_path)
        except DataError as error:
            hint = " If the file has another separator, set --separator." if closest.name_count == 1 else ""
            raise DataError(f"{error}{hint}{limit}") from None
        raise AssertionError("match_header accepted a header with missing terms")

    def _list_header_keywords(self) -> set[str]:
        """Return substrings of which the header must contain one, to avoid parsing every row above --first-line."""
        candidates = self._requirements.list_candidate_names()
        names = [name.casefold() for name in candidates if not re.fullmatch(r"(?i)column_\d+", name)]
        return {max(re.split(r"[a-z]?[^ -~]| ", name), key=len) for name in names} or {""}

    def _parse_candidate(self, file: SourceFile, get_line: Callable[[int], str], start: int) -> _HeaderCandidate:
        """Parse the row at line index `start` as a header, with the separator that finds most required columns."""
        candidates = []
        for separator in self._options.separator or SEPARATORS:
            # A quoted name may span several lines.
            rows = create_csv_reader((get_line(index) for index in range(start, start + 50)), separator, True)
            names = next(rows)
            end = start + rows.line_num
            if separator == " ":
                names = _adjust_space_separated_names(names, get_line, start, end)
            defaults = (f"column_{number}" for number in range(1, len(names) + 1))
            header = Header(
                [
                    name if name.strip() or default in names else default
                    for name, default in zip(names, defaults, strict=True)
                ],
                file.partitions,
            )
            missing_count = len(self._requirements.find_missing_terms(header))
            stripped_names = tuple(name.strip() for name in names)
            name_count = sum(map(bool, stripped_names))
            candidates.append(
                _HeaderCandidate(missing_count, name_count, separator, stripped_names, header, start, end)
            )
        return max(candidates, key=lambda candidate: candidate.match_score)

    def _build_layout(self, file: SourceFile, candidate: _HeaderCandidate, lines: list[str]) -> CsvLayout:
        """Return the layout of a file whose header is `candidate`."""
        options, separator, header_line = self._options, candidate.separator, lines[candidate.start]
        location = f"{file.display_path}, line {candidate.start + 1}"
        for option, value in (("--first-line", options.first_line), ("--last-line", options.last_line)):
            if value and value <= candidate.end:
                raise DataError(
                    f"{location}: this is the header, so {option} must be at least {candidate.end + 1}; got {value}."
                )
        skipped_lines = options.first_line - 1 if options.first_line else candidate.end
        has_cr_line_ends = any(line.endswith("\r") for line in lines[:skipped_lines])
        needs_decoding = options.encoding not in (None, "utf-8") or has_cr_line_ends
        match = self._requirements.match_header(candidate.header, location)
        fields, renamed = dict(match.columns), self._requirements.apply_renames(candidate.header)
        return CsvLayout(
            match,
            separator,
            candidate.names,
            skipped_lines,
            options.last_line,
            encoding=(options.encoding or "utf-8") if needs_decoding else None,
            is_padded=f"{separator} " in header_line or f" {separator}" in header_line,
            response_fields=tuple(sorted({fields[use] for use in self._requirements.select_response_uses(fields)})),
            first_line=options.first_line,
            term_names=tuple(name.strip() for name in renamed.names[: renamed.width]),
        )


def _iter_lines(text: IO[str]) -> Iterator[str]:
    return iter(partial(text.readline, MAX_LINE_BYTES), "")


def _add_row_traits(layout: CsvLayout, lines: list[str]) -> CsvLayout:
    """Return `layout` with the trailing separators and the decimal commas that its first `lines` of rows show."""
    separator, text = layout.separator, "".join(lines)
    may_trail = separator != " " and any(line.rstrip("\r\n ").endswith(separator) for line in lines[:3])
    may_have_commas = separator != ";" and "," in text and (separator != "," or '"' in text)
    if not (may_trail or may_have_commas):
        return layout
    rows = [row for _, row in split_rows(lines, layout) if any(row) and tuple(map(str.strip, row)) != layout.names]
    # A surplus field in only some rows is an unquoted separator, which shifts their values.
    surplus = {tuple(map(str.strip, row[layout.field_count :])) for row in rows if len(row) >= layout.field_count}
    trailing_cells = surplus.pop() if len(surplus) == 1 else ()
    has_decimal_commas = may_have_commas and any(
        any(map(DECIMAL_COMMA.fullmatch, column)) and all(map(COMMA_NUMBER.fullmatch, column))
        for column in zip_longest(*rows, fillvalue="")
    )
    return layout._replace(
        trailing_separators=0 if any(trailing_cells) else len(trailing_cells), has_decimal_commas=has_decimal_commas
    )


def _adjust_space_separated_names(names: list[str], get_line: Callable[[int], str], start: int, end: int) -> list[str]:
    """Drop the empty names that padding creates. A leading space is an unnamed column if rows have one more field."""
    if "  " in get_line(start):
        return [name for name in names if name]
    names = names[:-1] if get_line(end - 1).rstrip("\r\n").endswith(" ") else names
    first_row = next(create_csv_reader([get_line(end).strip()], " ", True))
    return ["", *names] if get_line(start).startswith(" ") and len(first_row) == len(names) + 1 else names
