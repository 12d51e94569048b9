"""Row-by-row parsing of CSV, and detection of non-data lines: repeated headers, units, notes and further tables."""

import csv
import io
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from groupfit.errors import DataError
from groupfit.sources.files import SourceFile
from groupfit.sources.readers.csv.text import (
    CsvBlock,
    CsvLayout,
    decode_lines,
    find_line_number,
    find_open_quote,
    make_encoding_error,
    read_line_range,
    split_rows,
)
from groupfit.sources.schema.value_formats import DEFAULT_NA_VALUES

CONTEXT_LINES = 200  # on each side of an invalid line, from which the error's hint is inferred
NUMBER_PATTERN = re.compile(r"(?i)[\W_]*\d[\W\d_]*(e[-+]?\d+)?|true|false")
NA_LIKE_PATTERN = re.compile(r"(?i)[-\u2013.?*:]{0,2}|n\.[ad]\.?|missing")


class _ContextRow(NamedTuple):
    first_line: int
    last_line: int
    cells: list[str]


def parse_rows(block: CsvBlock, layout: CsvLayout) -> Iterator[tuple[int, list[str]]]:
    """Yield (line offset in the block, cells) for each row with Python's parser, which is slow but locates errors."""
    try:
        text = block.data.decode()
    except UnicodeDecodeError as error:
        raise make_encoding_error(block.file, find_line_number(block, layout, error.start), layout.encoding) from None
    line_offset, field_count = 0, layout.field_count
    try:
        for next_offset, row in split_rows(io.StringIO(text, newline=""), layout, strict=True):
            if len(row) <= field_count + layout.trailing_separators and not "".join(row[field_count:]).strip():
                del row[field_count:]
            # In a space-separated row, nothing shows which field is absent.
            if (is_long := len(row) > field_count) or (layout.separator == " " and 1 < len(row) < field_count):
                remedy = f'Quote values that contain "{layout.separator}"' if is_long else "Write NA in empty cells"
                raise csv.Error(
                    f"the row has {len(row)} fields, but the header has {field_count}. {remedy}, or check --separator"
                )
            yield line_offset, row
            line_offset = next_offset
    except csv.Error as error:
        reason = "a quote is never closed" if "end of data" in str(error) else error
        raise make_row_error(block.file, layout, find_line_number(block, layout) + line_offset, f"{reason}.") from None


def make_row_error(file: SourceFile, layout: CsvLayout, line_number: int, reason: str) -> DataError:
    """Return the error for an invalid line, with the option that excludes it if it is outside the table."""
    hint = suggest_line_option(file, layout, line_number)
    return DataError(f"{file.display_path}, line {line_number}: {reason} {hint}".rstrip())


def find_header_field(layout: CsvLayout) -> int | None:
    """Return a field whose name is a word, and so distinguishes a repeated header from data. None if there is none."""
    fields = [*layout.parsed_fields, *range(layout.field_count)]
    return next((field for field in fields if _is_word(layout.names[field])), None)


def blank_repeated_headers(block: CsvBlock, layout: CsvLayout) -> CsvBlock:
    """Return `block` with repeated headers replaced by blank lines, or `block` itself if it has none."""
    if find_header_field(layout) is None:
        return block
    data, segments, offset = block.data, [], 0
    for header in _compile_header_pattern(layout.names, layout.separator).finditer(data):
        preceding_rows = data[offset : header.start()]
        if find_open_quote(preceding_rows, layout.separator) is None:
            _validate_single_table(block, layout, header)
            segments += [preceding_rows, b" ", re.sub(rb"[^\r\n]", b"", header[0])]
            offset = header.end()
    return block._replace(data=b"".join([*segments, data[offset:]])) if segments else block


def _validate_single_table(block: CsvBlock, layout: CsvLayout, header: re.Match[bytes]) -> None:
    """Raise DataError if a repeated `header` starts a second table, that is, follows a blank line or a title."""
    if start := header.start():
        previous_lines = decode_lines(block.data[block.data.rfind(b"\n", 0, start - 1) + 1 : start])[-1:]
    else:
        previous = find_line_number(block, layout) - 1
        previous_lines = read_line_range(block.file, layout, previous, previous) if block.position else []
    # The last line of a quoted value can resemble a title.
    if not previous_lines or previous_lines[0].count('"') % 2:
        return
    if not _is_blank_or_title(next(split_rows(previous_lines, layout))[1], layout):
        return
    line_number = find_line_number(block, layout, start)
    context = _read_context(block.file, layout, line_number)
    if data_lines := [row.last_line for row in context if row.last_line < line_number and _is_data(row.cells, layout)]:
        raise DataError(
            f"{block.file.display_path}, line {line_number}: a second table starts here. Use --last-line "
            f"{data_lines[-1]} for the first, or --first-line {line_number + len(header[0].splitlines())} for this one."
        )


@lru_cache(16)
def _compile_header_pattern(names: tuple[str, ...], separator: str) -> re.Pattern[bytes]:
    """Return a pattern for a line that repeats `names`, in any letter case and with or without quotes."""
    cells = (f'"? *{re.escape(name).replace(chr(34), chr(34) + "+")} *"?' for name in names)
    delimiter = " +" if separator == " " else f" *{re.escape(separator)} *"
    return re.compile(rf"(?i)(?<![^\r\n])(?:{chr(0xFEFF)})? *{delimiter.join(cells)} *(?=[\r\n])".encode())


def suggest_line_option(file: SourceFile, layout: CsvLayout, line_number: int) -> str:
    """Return a sentence that suggests --first-line or --last-line if an invalid line is outside the table, or ""."""
    context = _read_context(file, layout, line_number)
    data_line_above, data_line_below, gap_rows = 0, 0, list[list[str]]()
    for index, (first_line, last_line, row) in enumerate(context):
        cells = _get_parsed_cells(row, layout)
        # A note such as "Source: ONS, 2024" contains a number too.
        is_note = index and _is_blank(context[index - 1].cells) and any(map(_is_word, cells))
        if first_line <= line_number <= last_line and any(cells) and all(map(NA_LIKE_PATTERN.fullmatch, cells)):
            return ""
        if is_note or not _is_data(row, layout):
            gap_rows.append(row)
        elif last_line < line_number:
            data_line_above, gap_rows = last_line, []
        else:
            data_line_below = first_line
            break
    if 0 < data_line_below <= line_number:
        return ""
    if not data_line_above:
        if data_line_below and context[0].first_line == layout.skipped_lines + 1:
            return f"If the lines under the header are units or notes, use --first-line {data_line_below}."
        return ""
    names = {layout.names[field].casefold() for field in layout.parsed_fields}
    has_break = any(_is_blank(row) or names <= {cell.strip().casefold() for cell in row} for row in gap_rows)
    if has_break or (not data_line_below and context[-1].last_line < line_number + CONTEXT_LINES):
        return f"If the table ends before this line, use --last-line {data_line_above}."
    return ""


def _read_context(file: SourceFile, layout: CsvLayout, line_number: int) -> list[_ContextRow]:
    """Return the rows within CONTEXT_LINES of `line_number`."""
    first_line = max(layout.skipped_lines + 1, line_number - CONTEXT_LINES)
    lines = read_line_range(file, layout, first_line, line_number + CONTEXT_LINES)
    # Drop the lines that begin inside a quoted value.
    if first_line > layout.skipped_lines + 1 and "".join(lines[: line_number - first_line]).count('"') % 2:
        dropped_count = next(count for count, line in enumerate(lines, 1) if line.count('"') % 2)
        first_line, lines = first_line + dropped_count, lines[dropped_count:]
    rows, row_start = [], first_line
    for line_count, cells in split_rows(lines, layout):
        rows.append(_ContextRow(row_start, first_line + line_count - 1, cells))
        row_start = first_line + line_count
    return rows


def _get_parsed_cells(row: list[str], layout: CsvLayout) -> list[str]:
    """Return the cells of `row` that must contain numbers or dates."""
    return [row[field].strip() for field in layout.parsed_fields if field < len(row)]


def _is_word(cell: str) -> bool:
    """Return whether `cell` is text, rather than a number, a date or a missing-value marker."""
    return (
        any(map(str.isalpha, cell))
        and not NUMBER_PATTERN.fullmatch(cell)
        and cell.lower() not in DEFAULT_NA_VALUES
        and not cell[0].isdigit()
    )


def _is_data(row: list[str], layout: CsvLayout) -> bool:
    """Return whether `row` has a number or a date in a field that requires one."""
    return any(map(NUMBER_PATTERN.fullmatch, _get_parsed_cells(row, layout)))


def _is_blank(row: list[str]) -> bool:
    return not any(map(str.strip, row))


def _is_blank_or_title(row: list[str], layout: CsvLayout) -> bool:
    values = [cell.strip() for cell in row if cell.strip()]
    if len(row) < layout.field_count:
        return len(values) < 2 or not _is_data(row, layout)
    return not values or (len(values) == 1 < layout.field_count and _is_word(values[0]))
