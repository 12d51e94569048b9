"""The reader for JSON Lines. Values are read as text, and their types are inferred as for CSV.

polars parses a block where it can, and Python's json module otherwise. Both must format a value identically, or one
key would become two: a JSON number is formatted by its value, so that 1.0 is "1" and 1.10 is "1.1".
"""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import polars as pl

from groupfit.errors import DataError
from groupfit.sources.columns import ColumnUse, Schema
from groupfit.sources.files import COMPRESSIONS, SourceFile
from groupfit.sources.reader import FileFormat, FrameLoader, Reader
from groupfit.sources.readers.csv.parser import choose_field_types
from groupfit.sources.readers.csv.reader import HEAD_BYTES, get_block_size
from groupfit.sources.readers.csv.text import count_character, open_decompressed
from groupfit.sources.readers.sequential import SequentialReader
from groupfit.sources.requirements import ColumnMatch, Header


class JsonLinesFormat(FileFormat):
    extensions = tuple(base + suffix for base in (".jsonl", ".ndjson") for suffix in ("", *COMPRESSIONS))

    def create_readers(self, entries: list[tuple[SourceFile, SourceFile]]) -> Iterator[tuple[Reader, ColumnMatch]]:
        block_size, decimal_mark = get_block_size(self.engine), self.requirements.read_options.decimal or "."
        for file, _ in entries:
            names = _collect_keys(file, HEAD_BYTES, 1)
            if not self._has_required_keys(names, file):
                names = _collect_keys(file, block_size, None)
            match = self.requirements.match_header(Header(names, file.partitions), file.display_path)
            types: Schema = {use: pl.String() for use, _ in match.columns}
            keys = {use: names[index] for use, index in match.columns}
            row_estimate = file.size // (sum(len(name) + 12 for name in names) or 1)
            yield JsonLinesReader([file], types, row_estimate, keys, block_size, decimal_mark), match

    def _has_required_keys(self, names: list[str], file: SourceFile) -> bool:
        """Return whether `names` match every required column exactly, so that keys of later lines can't matter."""
        if self.requirements.find_missing_terms(header := Header(names)):
            return False
        match = self.requirements.match_header(header, file.display_path)
        return all(use.role != "carried" and use.column in names for use, _ in match.columns)


@dataclass
class JsonLinesReader(SequentialReader):
    keys: dict[ColumnUse, str]
    block_size: int
    decimal_mark: str
    parse_numbers: bool = True  # polars parses numbers itself, until that fails once

    def list_untyped_columns(self) -> list[ColumnUse]:
        return list(self.types)

    def stream_loaders(self, head_only: bool, numeric_types: Schema) -> Iterator[FrameLoader]:
        blocks = _read_blocks(self.files[0], HEAD_BYTES if head_only else self.block_size)
        return (partial(self._parse_block, *block, numeric_types) for block in blocks)

    def _parse_block(self, first_line: int, data: bytes, numeric_types: Schema) -> pl.DataFrame:
        """Return the required columns of a block that starts at line `first_line`."""
        frame = None
        if self.decimal_mark == ".":
            frame = self._parse_with_polars(data, numeric_types if self.parse_numbers else {})
        if frame is None:
            schema = dict.fromkeys(self.keys.values(), pl.String)
            rows = list(_parse_objects(self.files[0], first_line, data))
            columns = {key: [_format_value(row.get(key), self.decimal_mark) for row in rows] for key in schema}
            frame = pl.DataFrame(columns, schema)
        return pl.DataFrame([_nullify_empty_text(frame[key]).alias(use.name) for use, key in self.keys.items()])

    def _parse_with_polars(self, data: bytes, numeric_types: Schema) -> pl.DataFrame | None:
        """Parse a block with `numeric_types`, or else as text. Return None if both fail."""
        try:
            return pl.read_ndjson(data, schema=choose_field_types(self.keys.items(), numeric_types))
        except pl.exceptions.PolarsError:
            self.parse_numbers = False
            return self._parse_with_polars(data, {}) if numeric_types else None


def _nullify_empty_text(column: pl.Series) -> pl.Series:
    return column.replace("", None) if column.dtype == pl.String else column


def _read_blocks(file: SourceFile, block_size: int) -> Iterator[tuple[int, bytes]]:
    """Yield (first line number, bytes) for blocks of whole lines."""
    line_number = 1
    with open_decompressed(file, None) as stream:
        while data := stream.read(block_size) + stream.readline():
            yield line_number, data
            line_number += count_character(data, "\n")


def _collect_keys(file: SourceFile, block_size: int, max_blocks: int | None) -> list[str]:
    """Return the object keys that occur in the first `max_blocks` blocks, or in all if it is None."""
    keys: dict[str, Any] = {}
    for first_line, data in islice(_read_blocks(file, block_size), max_blocks):
        try:
            keys |= pl.scan_ndjson(data, infer_schema_length=None).collect_schema()
        except pl.exceptions.PolarsError:
            for row in _parse_objects(file, first_line, data):
                keys |= row
    return list(keys)


def _parse_objects(file: SourceFile, first_line: int, data: bytes) -> Iterator[dict[str, Any]]:
    """Yield a block's objects with Python's parser, which is slow but accepts a BOM and NaN, and locates errors."""
    for line_number, line in enumerate(data.split(b"\n"), first_line):
        if line.strip():
            try:
                row = json.loads(line.decode("utf-8-sig"))
            except ValueError, RecursionError:
                row = None
            if not isinstance(row, dict):
                raise DataError(f"{file.display_path}, line {line_number}: expected one complete JSON object in UTF-8.")
            yield row


def _format_value(value: object, decimal_mark: str = ".") -> str | None:
    """Return a JSON value as the text that polars would produce. NaN is a missing value, as in every other format."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, float):
        return None if math.isnan(value) else np.format_float_positional(value, trim="-").replace(".", decimal_mark)
    if isinstance(value, list):
        return f"[{', '.join(map(_format_nested, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_format_nested(key)}: {_format_nested(item)}" for key, item in value.items()) + "}"
    return str(value).lower()


def _format_nested(value: object) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else _format_value(value) or "null"
