"""The values of partition columns, one per file: from directory names, or from a Delta table's log."""

from dataclasses import replace

import polars as pl
import pyarrow as pa

from groupfit.config.options import ReadOptions
from groupfit.errors import DataError
from groupfit.sources.columns import KEY_ROLES, PARSED_ROLES, VERBATIM_ROLES, ColumnUse, get_canonical_dtype
from groupfit.sources.files import SourceFile
from groupfit.sources.reader import Reader
from groupfit.sources.requirements import ColumnMatch
from groupfit.sources.schema.inference import guess_format, matches_format, parse_column
from groupfit.sources.schema.na_values import nullify_na_values
from groupfit.sources.schema.value_formats import get_candidate_formats

type ValuesPerFile = dict[ColumnUse, pl.Series]


def parse_partition_values(
    files: list[SourceFile], match: ColumnMatch, read_options: ReadOptions
) -> tuple[ValuesPerFile, ValuesPerFile]:
    """Return the values of each required partition, and the original text of those that were parsed from text."""
    values: ValuesPerFile = {}
    texts: ValuesPerFile = {}
    for use, name in match.partitions:
        delta_values = _get_delta_values(files, name)
        if delta_values is not None and not _needs_parsing(delta_values.dtype, use, read_options):
            values[use] = delta_values.cast(get_canonical_dtype(delta_values.dtype, use.role))
            continue
        text = pl.Series([file.partitions[name] or None for file in files], dtype=pl.String)
        texts[use] = text if use.role in VERBATIM_ROLES else nullify_na_values(text, read_options)
        if (parsed_values := _parse_partition_text(texts[use], use, files, read_options)) is None:
            raise DataError(
                f'{files[0].display_path}: the directories "{name}=…" hold neither numbers nor dates. '
                "For dates, give --date-format."
            )
        values[use] = parsed_values
    return values, texts


def _get_delta_values(files: list[SourceFile], name: str) -> pl.Series | None:
    """Return partition `name` in the type that the files' Delta table declares, or None if no table declares it."""
    entries = [file.delta_entry for file in files if file.delta_entry]
    if not entries or name not in entries[0].schema.names:
        return None
    if name not in entries[0].partitions:  # the column was added after these files were written
        return pl.repeat(None, len(files), eager=True)
    values = pl.Series(pa.array([entry.partitions[name] for entry in entries], entries[0].schema.field(name).type))
    return values.replace("", None) if values.dtype == pl.String else values


def _needs_parsing(dtype: pl.DataType, use: ColumnUse, read_options: ReadOptions) -> bool:
    """Return whether values stored as `dtype` are still parsed as text, as they would be in a Parquet column."""
    if dtype == pl.String:
        return use.role in PARSED_ROLES or (bool(read_options.date_format) and use.role in (*KEY_ROLES, "value"))
    return dtype.is_integer() and bool(read_options.date_format)


def _parse_partition_text(
    text: pl.Series, use: ColumnUse, files: list[SourceFile], read_options: ReadOptions
) -> pl.Series | None:
    """Parse `text` with the first format that matches all of it. Return None if no format does."""
    read_options = replace(read_options, decimal=None)  # --decimal describes the files' contents, not their paths
    formats = get_candidate_formats(use.role, read_options)
    guess = guess_format(text, use, Reader(files, {}), read_options)
    for name in [guess] if guess else ["given", "quarter", "text"]:
        if name in formats and matches_format(text, formats[name]):
            return parse_column(text, formats[name])
    return None
