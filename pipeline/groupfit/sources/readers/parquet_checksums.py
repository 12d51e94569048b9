"""Verification of the CRC-32 of Parquet pages, which DuckDB and polars ignore.

A CRC covers the stored bytes of a page, so nothing is decompressed or decoded. pyarrow verifies pages only while it
decodes them, and doesn't expose their headers, so those are parsed here (Thrift's compact protocol).
"""

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

import pyarrow.parquet as pq
from zlib_ng import zlib_ng

from groupfit.errors import DataError
from groupfit.runtime import s3
from groupfit.sources.files import SourceFile

PREFIX_BYTES = 32  # the magic number, and the first page header as far as its CRC
LOCAL_BLOCK_BYTES, REMOTE_BLOCK_BYTES = 1 << 19, 2 << 20
# A page header starts with 32-bit fields: type, uncompressed size, stored size and, optionally, CRC.
INT32_FIELD = rb"\x15([\x80-\xff]{0,4}[\x00-\x7f])"
PAGE_HEADER = re.compile(INT32_FIELD * 3 + b"(?:" + INT32_FIELD + b")?")
BOOLEAN_TYPES, INTEGER_TYPES, BINARY_TYPE, STRUCT_TYPE = (1, 2), (4, 5, 6), 8, 12


class ColumnChunk(NamedTuple):
    """The byte range of one column's pages in one row group."""

    column: str
    row_group: int
    start: int
    size: int


class PageHeader(NamedTuple):
    """The fields of a page header that verification needs."""

    header_size: int
    page_size: int
    crc: int | None


def may_have_checksums(prefix: bytes) -> bool:
    """Return False if a file's `prefix` shows a first page without a CRC. Writers enable CRCs for a whole file."""
    header = PAGE_HEADER.match(prefix, len(b"PAR1"))
    return header is None or header[4] is not None


def list_column_chunks(footer: pq.FileMetaData, leaves: Collection[int]) -> list[ColumnChunk]:
    """Return the non-empty chunks of the leaf columns with the indexes `leaves`."""
    chunks = []
    for index in range(footer.num_row_groups):
        for column in map(footer.row_group(index).column, leaves):
            if column.num_values:
                # Some writers store 0 for an absent dictionary page.
                start = min(column.data_page_offset, column.dictionary_page_offset or column.data_page_offset)
                chunks.append(ColumnChunk(column.path_in_schema, index, start, column.total_compressed_size))
    return chunks


def verify_chunk(file: SourceFile, chunk: ColumnChunk, content: bytes | None = None) -> None:
    """Raise DataError if a page of `chunk` fails its CRC. `content` is the whole file, if it is already in memory."""
    blocks = _read_blocks(file, chunk) if content is None else iter([memoryview(content)[chunk.start :][: chunk.size]])
    try:
        _verify_pages(blocks, chunk.size)
    except ValueError as error:
        raise DataError(
            f'{file.display_path} is corrupt: in column "{chunk.column}", row group {chunk.row_group}, {error}. '
            "Restore the file or write it again."
        ) from None


def _read_blocks(file: SourceFile, chunk: ColumnChunk) -> Iterator[memoryview]:
    """Yield the bytes of `chunk` in blocks of bounded size."""
    end = chunk.start + chunk.size
    if file.is_remote:
        for start in range(chunk.start, end, REMOTE_BLOCK_BYTES):
            byte_range = f"bytes={start}-{min(start + REMOTE_BLOCK_BYTES, end) - 1}"
            yield memoryview(s3.read_bytes(file.path, Range=byte_range, IfMatch=file.signature))
        return
    with file.open_unbuffered() as stream:
        position = stream.seek(chunk.start)
        while block := stream.read(min(LOCAL_BLOCK_BYTES, end - position)):
            position += len(block)
            yield memoryview(block)


def _verify_pages(blocks: Iterator[memoryview], chunk_size: int) -> None:
    """Raise ValueError unless `blocks` hold `chunk_size` bytes of whole pages, each matching its CRC if it has one."""

    def read_block() -> memoryview:
        if (block := next(blocks, None)) is None:
            raise ValueError("a page is truncated or its header is invalid")
        return block

    buffer, offset = read_block(), 0
    while offset < chunk_size:
        while (header := _parse_page_header(buffer)) is None:
            buffer = memoryview(bytes(buffer) + read_block())
        buffer, remaining_size, crc = buffer[header.header_size :], header.page_size, 0
        while remaining_size > len(buffer):
            crc = zlib_ng.crc32(buffer, crc)
            remaining_size -= len(buffer)
            buffer = read_block()
        if header.crc is not None and header.crc != zlib_ng.crc32(buffer[:remaining_size], crc):
            raise ValueError("a page fails its checksum")
        buffer = buffer[remaining_size:]
        offset += header.header_size + header.page_size


def _parse_page_header(buffer: memoryview) -> PageHeader | None:
    """Parse the page header at the start of `buffer`. Return None if it continues beyond `buffer`."""
    fields = PAGE_HEADER.match(buffer)
    if fields is None:
        if len(buffer) < PREFIX_BYTES:
            return None
        raise ValueError("a page header is invalid")
    try:
        header_size = _skip_struct(buffer, fields.end())
    except IndexError:
        return None
    return PageHeader(header_size, _decode_uint32(fields[3]), _decode_uint32(fields[4]) if fields[4] else None)


def _decode_uint32(encoded: bytes) -> int:
    """Decode a zigzag varint, and return its 32 bits as an unsigned integer."""
    value, _ = _read_varint(encoded, 0)
    return ((value >> 1) ^ -(value & 1)) & 0xFFFF_FFFF


def _read_varint(buffer: bytes | memoryview, position: int) -> tuple[int, int]:
    """Return the varint at `position`, and the position after it."""
    value = shift = 0
    while (byte := buffer[position]) & 0x80:
        value |= (byte & 0x7F) << shift
        position, shift = position + 1, shift + 7
    return value | byte << shift, position + 1


def _skip_struct(buffer: memoryview, position: int) -> int:
    """Return the position after the struct whose next field is at `position`."""
    depth = 1
    while depth:
        field, position = buffer[position], position + 1
        field_type = field & 0x0F
        if 0 < field < 0x10:  # the field id follows, instead of a delta in the high bits
            _, position = _read_varint(buffer, position)
        if field == 0:
            depth -= 1
        elif field_type in INTEGER_TYPES:
            _, position = _read_varint(buffer, position)
        elif field_type == STRUCT_TYPE:
            depth += 1
        elif field_type == BINARY_TYPE:
            length, position = _read_varint(buffer, position)
            position += length
        elif field_type not in BOOLEAN_TYPES:
            raise ValueError("a page header is invalid")
    return position
