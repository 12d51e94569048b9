"""Splitting of a CSV file into UTF-8 blocks of whole rows, and conversion of block offsets to line numbers."""

import csv
import io
import os
import re
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice, zip_longest
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa

from groupfit.errors import DataError, summarize_error
from groupfit.sources.columns import PARSED_ROLES
from groupfit.sources.files import COMPRESSIONS, SourceFile
from groupfit.sources.requirements import ColumnMatch

MAX_LINE_BYTES = 16 << 20


class CsvLayout(NamedTuple):
    """The dialect of a CSV file, and the position of its table. A field is the 0-based index of a column."""

    match: ColumnMatch
    separator: str
    names: tuple[str, ...]  # the header's column names, stripped
    skipped_lines: int  # above the first data row
    last_line: int | None  # of the data; None for the end of the file
    encoding: str | None  # set if lines can be found only by decoding, because of the encoding or of CR line ends
    is_padded: bool  # the header has spaces around its separators, so the rows are assumed to have them too
    response_fields: tuple[int, ...]  # the fields that y uses, whose sums identify a row of totals
    first_line: int | None = None  # --first-line
    trailing_separators: int = 0  # at the end of each row, but not of the header
    has_decimal_commas: bool = False  # in any column of the first rows, required or not
    term_names: tuple[str, ...] = ()  # `names` as a term must write them: after --rename, and column_N if blank

    @property
    def field_count(self) -> int:
        return len(self.names)

    @property
    def parsed_fields(self) -> list[int]:
        """The required fields that must contain numbers or dates."""
        return [field for use, field in self.match.columns if use.role in PARSED_ROLES]


class CsvBlock(NamedTuple):
    """Consecutive whole rows of a file."""

    file: SourceFile
    position: int  # the offset of `data` among all the bytes that `read_blocks` yields for the file
    data: bytes
    is_unterminated: bool = False  # the file ends here, without a line end


@contextmanager
def open_decompressed(file: SourceFile, encoding: str | None) -> Generator[IO[Any]]:
    """Open the decompressed content of `file`: as text if `encoding` is given, or else as bytes."""
    compression = COMPRESSIONS.get(os.path.splitext(file.path)[1].lower())
    with file.open() as raw_stream:
        stream = io.BufferedReader(pa.CompressedInputStream(raw_stream, compression)) if compression else raw_stream
        try:
            # Undecodable bytes become lone surrogates, which are rejected later, when their line number is known.
            yield io.TextIOWrapper(stream, encoding, "surrogateescape", newline="") if encoding else stream
        except UnicodeError:
            raise DataError(
                f"{file.display_path} is not valid {encoding} text. Set --encoding to the file's encoding."
            ) from None
        except OSError as error:
            raise DataError(f"{file.display_path} is truncated or corrupt: {summarize_error(error)}.") from None


def make_encoding_error(file: SourceFile, line_number: int, encoding: str | None) -> DataError:
    return DataError(
        f"{file.display_path}, line {line_number}: the text is not valid {(encoding or 'UTF-8').upper()}. "
        "Set the file's encoding, such as --encoding cp1252 or --encoding utf-16."
    )


def make_row_size_error(file: SourceFile, line_number: int) -> DataError:
    return DataError(
        f"{file.display_path}, line {line_number}: a row exceeds the limit of {MAX_LINE_BYTES >> 20} MiB, "
        "or a quote is never closed."
    )


def read_blocks(file: SourceFile, layout: CsvLayout, block_size: int) -> Iterator[CsvBlock]:
    """Yield the data rows in blocks of about `block_size` bytes, each ending with a line feed."""
    position, remaining_lines = 0, None if layout.last_line is None else layout.last_line - layout.skipped_lines
    with open_decompressed(file, layout.encoding) as stream:
        _skip_lines(stream, layout.skipped_lines)
        while (remaining_lines is None or remaining_lines > 0) and (
            data := _read_whole_lines(stream, block_size, file)
        ):
            extra_size, quote_offset = 0, None
            while (
                extra_size < MAX_LINE_BYTES
                and (quote_offset := find_open_quote(data, layout.separator)) is not None
                and (next_lines := _read_whole_lines(stream, extra_size, file))
            ):
                data, extra_size = data + next_lines, extra_size + len(next_lines)
            if remaining_lines is not None:
                line_count = _count_line_ends(data)
                if line_count >= remaining_lines:
                    data, extra_size = b"".join(data.splitlines(keepends=True)[:remaining_lines]), 0
                remaining_lines -= line_count
            is_terminated = data.endswith((b"\n", b"\r"))
            if extra_size >= MAX_LINE_BYTES or (not is_terminated and stream.read(1)):
                offset = len(data) if quote_offset is None else quote_offset
                raise make_row_size_error(file, find_line_number(CsvBlock(file, position, data), layout, offset))
            yield CsvBlock(file, position, data if data.endswith(b"\n") else data + b"\n", not is_terminated)
            position += len(data)


def blank_first_lines(blocks: Iterator[CsvBlock], line_count: int) -> Iterator[CsvBlock]:
    """Yield `blocks` with the first `line_count` lines replaced by spaces, which keeps offsets and line numbers."""
    for block in blocks:
        if line_count <= 0:
            yield block
            continue
        lines = block.data.splitlines(keepends=True)[:line_count]
        line_count, prefix = line_count - len(lines), b"".join(lines)
        yield block._replace(data=re.sub(rb"[^\r\n]", b" ", prefix) + block.data[len(prefix) :])


def _skip_lines(stream: IO[Any], line_count: int) -> None:
    next(islice(stream, line_count, line_count), None)


def read_line_range(file: SourceFile, layout: CsvLayout, first_line: int, last_line: int) -> list[str]:
    """Return the lines numbered `first_line` to `last_line`, 1-based and inclusive, up to the table's last line."""
    last_line = min(last_line, layout.last_line or last_line)
    with open_decompressed(file, layout.encoding or "utf-8") as text:
        return list(islice(text, first_line - 1, max(first_line - 1, last_line)))


def _read_whole_lines(stream: IO[Any], size: int, file: SourceFile) -> bytes:
    """Read `size` bytes or characters and the rest of that line, and return them as UTF-8."""
    if isinstance(stream, io.TextIOWrapper):
        return (stream.read(size) + stream.readline(MAX_LINE_BYTES)).encode("utf-8", "surrogatepass")
    if file.is_remote or not stream.seekable():
        return bytes(stream.read(size) + stream.readline(MAX_LINE_BYTES))
    # Finding the line end first avoids a copy of the block.
    start = stream.tell()
    if start + size < file.size:
        stream.seek(start + size)
        size += len(stream.readline(MAX_LINE_BYTES))
        stream.seek(start)
    return bytes(stream.read(min(size, max(0, file.size - start))))


def count_character(data: bytes, character: str) -> int:
    """Count the occurrences of `character`. This is several times as fast as bytes.count, and releases the GIL."""
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord(character)))


def find_open_quote(data: bytes, separator: str) -> int | None:
    """Return the offset of the quoted field inside which `data` ends, or None if there is none."""
    if b'"' not in data or count_character(data, '"') % 2 == 0:
        return None
    # A quote opens a field only at its start: 5" is five inches.
    fields = re.finditer(rb'(?<![^%s\r\n]) *"(?:[^"]++|"")*+("?)' % re.escape(separator.encode()), data)
    return next((field.start() for field in fields if not field[1]), None)


def _count_line_ends(data: bytes) -> int:
    return data.count(b"\n") + data.count(b"\r") - data.count(b"\r\n")


def find_line_number(block: CsvBlock, layout: CsvLayout, offset: int = 0) -> int:
    """Return the line number of `offset` in `block`. This rereads the file, so that other reads needn't count lines."""
    line_number, remaining_size = layout.skipped_lines + 1 + _count_line_ends(block.data[:offset]), block.position
    with open_decompressed(block.file, layout.encoding) as stream:
        _skip_lines(stream, layout.skipped_lines)
        while remaining_size > 0 and (data := _read_whole_lines(stream, min(remaining_size - 1, 1 << 22), block.file)):
            line_number += _count_line_ends(data[:remaining_size])
            remaining_size -= len(data)
    return line_number


def create_csv_reader(lines: Iterable[str], separator: str, skip_spaces: bool, strict: bool = False) -> Any:
    """Return a csv.reader that accepts fields of up to MAX_LINE_BYTES. The csv module has only a global limit."""
    if csv.field_size_limit() < MAX_LINE_BYTES:
        csv.field_size_limit(MAX_LINE_BYTES)
    return csv.reader(lines, delimiter=separator, skipinitialspace=skip_spaces, strict=strict)


def split_rows(lines: Iterable[str], layout: CsvLayout, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
    """Yield (number of lines consumed, cells) for each row in `lines`, with Python's csv module."""
    is_space_separated, lines = layout.separator == " ", list(lines)
    rows = create_csv_reader(lines, layout.separator, layout.is_padded or is_space_separated, strict)
    line_count = 0
    for row in rows:
        if is_space_separated and lines[rows.line_num - 1].rstrip("\r\n").endswith(" "):
            row.pop()
        if is_space_separated and len(row) < layout.field_count and not layout.is_padded:
            # If single spaces separate fields, two consecutive spaces enclose an empty field.
            with_empty_cells = next(create_csv_reader(lines[line_count : rows.line_num], " ", False))
            row = with_empty_cells if len(with_empty_cells) == layout.field_count else row
        line_count = rows.line_num
        yield line_count, row


def split_columns(data: bytes, layout: CsvLayout) -> list[Sequence[str]]:
    """Return the cells of the rows in `data` by field, with "" for those that a short row lacks."""
    separator, field_count = layout.separator, layout.field_count
    if b'"' not in data and separator != " " and not layout.is_padded:
        # One split takes a tenth of the csv module's time. It is valid if every line end follows the last field.
        text = data.decode(errors="replace").replace("\r\n", "\n").strip("\n")
        cells = text.replace("\n", f"{separator}\n{separator}").split(separator)
        line_ends = cells[field_count :: field_count + 1]
        if (
            "\r" not in text
            and len(cells) % (field_count + 1) == field_count
            and line_ends == ["\n"] * text.count("\n")
        ):
            return [cells[field :: field_count + 1] for field in range(field_count)]
    return list(zip_longest(*(row for _, row in split_rows(decode_lines(data), layout)), fillvalue=""))


def decode_lines(data: bytes) -> list[str]:
    return [line.decode(errors="replace") for line in data.splitlines(keepends=True)]


def collapse_spaces(data: bytes) -> bytes:
    """Return unquoted, space-aligned rows with one space between fields and none at the start or end of a line."""
    codes = np.frombuffer(data, np.uint8)
    is_delimiter = (codes == 32) | (codes == 10) | (codes == 13)
    codes = codes[(codes != 32) | np.append(~is_delimiter[1:], False)]
    return bytes(codes[(codes != 32) | np.append(False, codes[:-1] != 10)].data)
