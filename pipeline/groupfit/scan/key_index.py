"""The key index of a batch of files: the row key of each of its rows, in a Parquet file."""

import tempfile
from collections.abc import Iterator, Sequence
from functools import reduce
from operator import and_
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow.parquet as pq

from groupfit.aggregation.sufficient_stats import make_key_names
from groupfit.errors import DataError, format_names
from groupfit.runtime.frames import to_arrow
from groupfit.runtime.progress import progress
from groupfit.runtime.streams import Rebatcher, Spool, map_in_threads
from groupfit.scan.relation import Scan
from groupfit.sources.columns import FILE_INDEX_COLUMN, SUBTOTAL_COLUMN
from groupfit.sources.files import SourceFile
from groupfit.sources.reader import BATCH_ROWS, FrameLoader
from groupfit.sources.readers.registry import is_persistent
from groupfit.sources.row_keys import find_key_traits, format_row_keys, is_missing_key
from groupfit.sources.schema.column_traits import ColumnTraits, ExampleValue, merge_traits
from groupfit.sources.schema.file_groups import FileGroup


class KeyIndex(NamedTuple):
    """A file with a row for each row of `files`, in order: `file`, an index into `files`, and the key as k0, k1, …

    The key is all null for a row that is not data, such as a subtotal.
    """

    path: Path
    files: list[SourceFile]
    row_counts: Sequence[int]  # by file
    traits: ColumnTraits  # see find_key_traits
    frames: Spool[pl.DataFrame] | None = None  # the rows themselves, if another read could return another order


def build_key_index(scan: Scan) -> KeyIndex:
    """Read all rows of `scan`, and write their keys to a temporary file.

    The other columns are parsed too, so that any recovery that changes the rows, such as excluding totals, is done.
    """
    progress.begin_stage("Reading row keys")
    engine, files = scan.engine, scan.files
    row_counts, traits = np.zeros(len(files), int), list[ColumnTraits]()
    is_order_stable = all(map(is_persistent, files)) or all(group.reader.is_in_memory for group in scan.file_groups)
    needs_rows = scan.parsed_model.row_key.on_duplicate == "last" and not is_order_stable
    spool = Spool[pl.DataFrame](engine.spool_budget_bytes) if needs_rows else None

    def iter_keys() -> Iterator[pl.DataFrame]:
        for rows, keys, key_traits in map_in_threads(
            lambda task: _load_keys(scan, *task), scan.iter_raw_loaders(), engine.thread_count
        ):
            row_counts[:] += np.bincount(keys["file"].to_numpy(), minlength=len(files))
            traits[:] = [merge_traits([*traits, key_traits])]
            if spool is not None:
                spool.append(rows, int(rows.estimated_size()))
            yield keys

    path = Path(tempfile.mkdtemp(dir=engine.scratch_directory), "keys.parquet")
    _write_keys(iter_keys(), len(scan.parsed_model.row_key.unique), path)
    return KeyIndex(path, files, row_counts.tolist(), merge_traits(traits), spool)


def concatenate_key_files(indexes: Sequence[tuple[Path, int]], column_count: int, path: Path) -> None:
    """Write the key files of several batches, given as (path, number of source files), to `path` as one."""

    def iter_keys() -> Iterator[pl.DataFrame]:
        first_file_index = 0
        for key_path, file_count in indexes:
            with pq.ParquetFile(key_path, pre_buffer=False) as key_file:
                for batch in key_file.iter_batches(BATCH_ROWS):
                    yield pl.DataFrame(batch).with_columns(pl.col("file") + first_file_index)
            first_file_index += file_count

    _write_keys(iter_keys(), column_count, path)


def _write_keys(frames: Iterator[pl.DataFrame], column_count: int, path: Path) -> None:
    schema = {"file": pl.UInt32} | dict.fromkeys(make_key_names(column_count), pl.String)
    arrow_schema = to_arrow(pl.DataFrame(schema=schema)).schema
    with pq.ParquetWriter(path, arrow_schema, compression="lz4", write_statistics=False) as writer:
        for frame in Rebatcher(frames, pl.concat).iter_batches(BATCH_ROWS):
            writer.write_table(to_arrow(frame))


def _load_keys(
    scan: Scan, group: FileGroup, first_file_index: int, load_frame: FrameLoader
) -> tuple[pl.DataFrame, pl.DataFrame, ColumnTraits]:
    """Load one frame of `group`, and return its typed rows, its rows of the key index, and the traits of its keys."""
    raw_frame, time_zone = load_frame(), scan.unified_schema.time_zone
    rows = scan.nullify_empty_text(group.load_typed_frame(scan.schema, time_zone, raw_frame.clone))
    file_indexes, uses = raw_frame[FILE_INDEX_COLUMN], scan.parsed_model.row_key_uses
    is_subtotal = raw_frame.get_column(SUBTOTAL_COLUMN, default=pl.repeat(False, len(rows), eager=True))

    def get_display_path(row: int) -> str:
        return group.reader.files[int(file_indexes[row])].display_path

    keys, traits = {}, {}
    for use, name in zip(uses, make_key_names(len(uses)), strict=True):
        values = group.extract_column(raw_frame, use, pl.String())
        try:
            text = format_row_keys(values, scan.parsed_model.read_options, time_zone)
        except DataError as error:
            raise DataError(f'{group.reader.files[0].display_path}: --unique "{use.column}": {error}.') from None
        keys[name] = text = text.set(is_subtotal, None) if is_subtotal.any() else text
        for trait, row in find_key_traits(values, text).items():
            traits[use, trait] = ExampleValue(get_display_path(row), text[row])
    if (has_no_key := reduce(and_, map(is_missing_key, keys.values()))).any():
        data = pl.DataFrame(rows[use.name] for use in group.reader.types if use in group.types)
        is_blank = data.select(pl.all_horizontal(pl.all().is_null())).to_series() if data.width else False
        for row in (has_no_key & ~(is_subtotal | is_blank)).arg_true().head(1):
            raise DataError(
                f"{get_display_path(row)} has a row without a value for --unique "
                f"{format_names(use.column for use in uses)}. Give every row a key, or add a column to --unique."
            )
        keys = {name: text.set(has_no_key, None) for name, text in keys.items()}
    return rows, pl.DataFrame({"file": file_indexes.cast(pl.UInt32) + first_file_index, **keys}), traits
