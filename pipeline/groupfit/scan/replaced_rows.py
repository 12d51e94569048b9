"""The rows that a later row with the same --unique key replaces, found from the key indexes of a source."""

import hashlib
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from string.templatelib import Template

import numpy as np
import polars as pl

from groupfit.aggregation.sufficient_stats import make_key_names
from groupfit.errors import DataError
from groupfit.expressions.parsed_model import ParsedModel
from groupfit.linalg.arrays import Array
from groupfit.runtime.engine import Engine
from groupfit.runtime.progress import progress
from groupfit.runtime.sql import build_read_parquet_sql, render_sql, render_sql_file
from groupfit.scan.batches import FileBatch, open_batch, read_stale_batches, scan_files
from groupfit.scan.key_index import KeyIndex, build_key_index
from groupfit.scan.relation import Scan
from groupfit.scan.row_filter import RowFilter
from groupfit.sources.files import SourceFile
from groupfit.sources.row_keys import LEADING_ZEROS, TRAILING_ZEROS
from groupfit.sources.schema.column_traits import merge_traits

DIGEST_CHUNK_ROWS = 1 << 20


class ReplacedRows:
    """The replaced rows of a source, by position: the index of a row among all rows, with the files in path order."""

    def __init__(self, indexes: Sequence[KeyIndex], parsed_model: ParsedModel, engine: Engine) -> None:
        self._indexes, self._parsed_model, self._engine = indexes, parsed_model, engine
        self._uses = dict(zip(make_key_names(len(parsed_model.row_key_uses)), parsed_model.row_key_uses, strict=True))
        self._traits = merge_traits(index.traits for index in indexes)
        self._row_counts = {
            file: count for index in indexes for file, count in zip(index.files, index.row_counts, strict=True)
        }
        self._ordered_files = sorted(self._row_counts, key=lambda file: file.path.split("/"))
        starts = accumulate((self._row_counts[file] for file in self._ordered_files), initial=0)
        self._first_positions = dict(zip(self._ordered_files, starts, strict=False))
        self._positions: Array = np.zeros(0, np.int64)

    def find_positions(self, new_indexes: Collection[KeyIndex] | None = None) -> None:
        """Find the replaced rows: all, or those whose key is in `new_indexes`. Raise a DataError if none is allowed."""
        progress.begin_stage("Comparing row keys")
        self._validate_formats()
        is_delta = any(file.delta_entry for file in self._ordered_files)
        if self._parsed_model.row_key.on_duplicate == "error" or is_delta:
            remedy = (
                "The files of a Delta table have random names, so neither row is the last: delete one in the table."
                if is_delta
                else "To keep the later row, give --on-duplicate last."
            )
            for frame in self._query_repeated_keys(t"*", t"LIMIT 1", new_indexes):
                for position, *key, next_position in frame.rows():
                    raise DataError(
                        f"{self._describe_key(key)} is in {self._describe_row(position)} and in "
                        f"{self._describe_row(next_position)}. {remedy} "
                        "If the rows are distinct, add a column to --unique."
                    )
            return
        with tempfile.TemporaryFile(dir=self._engine.scratch_directory) as file:
            for frame in self._query_repeated_keys(t"position", t"", new_indexes):
                file.write(frame["position"].to_numpy().tobytes())
            file.flush()
            self._positions = np.asarray(np.memmap(file, np.int64, "r")) if file.tell() else np.zeros(0, np.int64)

    def count_rows(self, file: SourceFile) -> int:
        """Return the number of replaced rows of `file`."""
        return len(self._get_positions(file))

    def compute_digest(self, file: SourceFile) -> str:
        """Return a digest of the numbers of the replaced rows within `file`; empty if there is none."""
        positions, digest = self._get_positions(file), hashlib.blake2b(digest_size=16)
        for start in range(0, len(positions), DIGEST_CHUNK_ROWS):
            digest.update((positions[start : start + DIGEST_CHUNK_ROWS] - self._first_positions[file]).tobytes())
        return digest.hexdigest() if len(positions) else ""

    def exclude_from_scan(self, scan: Scan) -> Scan:
        """Return `scan` without the replaced rows."""
        files = scan.files
        if not any(map(self.count_rows, files)):
            return scan
        first_positions, row_counts = (
            np.array([values[file] for file in files]) for values in (self._first_positions, self._row_counts)
        )
        frames = next(index.frames for index in self._indexes if index.files == files)
        return replace(scan, row_filter=RowFilter(self._positions, first_positions, row_counts), shared_frames=frames)

    def _get_positions(self, file: SourceFile) -> Array:
        first = self._first_positions[file]
        return self._positions[slice(*np.searchsorted(self._positions, [first, first + self._row_counts[file]]))]

    def _query_repeated_keys(
        self, columns: Template, limit: Template, new_indexes: Collection[KeyIndex] | None
    ) -> Iterator[pl.DataFrame]:
        """Run sql/repeated_keys.sql."""
        shifts = [
            self._first_positions[file] - first_row
            for index in self._indexes
            for file, first_row in zip(index.files, accumulate(index.row_counts, initial=0), strict=False)
        ]
        files = pl.DataFrame({"file": range(len(shifts)), "shift": shifts})
        # If a file stores the column as fractional numbers, the text 1.50 is a number too, and not a code.
        fractional_keys = [name for name, use in self._uses.items() if (use, "fraction") in self._traits]
        hash_filter = t""
        if new_indexes is not None and not fractional_keys:
            key_hash = t"hash({list(self._uses):identifier})"
            hash_filter = t"WHERE {key_hash} IN (SELECT {key_hash} FROM ({self._build_union_sql(new_indexes):sql}))"
        sql = render_sql_file(
            "repeated_keys",
            selects=self._build_union_sql(self._indexes),
            keys=list(self._uses),
            key_expressions=[
                self._render_key(name, TRAILING_ZEROS if name in fractional_keys else None) for name in self._uses
            ],
            hash_filter=hash_filter,
            columns=columns,
            limit=limit,
        )
        return self._engine.stream_query(sql, {"files": files})

    @staticmethod
    def _render_key(name: str, pattern: str | None) -> Template:
        """Return a select item for the key column `name`, reduced to the first group of `pattern` where it matches."""
        column = t"{name:identifier}"
        return rt"regexp_replace({column}, {pattern}, '\1') AS {column}" if pattern else column

    def _build_union_sql(self, indexes: Collection[KeyIndex]) -> str:
        """Return a query of the rows of `indexes`, in which `file` counts their files consecutively."""
        first_file_indexes = accumulate((len(index.files) for index in indexes), initial=0)
        return "\n    UNION ALL ".join(
            render_sql(
                t"SELECT file::BIGINT + {first} AS file, file_row_number AS row_index, {list(self._uses):identifier} "
                t"FROM {build_read_parquet_sql(index.path):sql}"
            )
            for index, first in zip(indexes, first_file_indexes, strict=False)
        )

    def _validate_formats(self) -> None:
        """Raise a DataError if keys differ only in a format that may or may not distinguish them."""
        for name, use in self._uses.items():
            examples = {trait: example for (trait_use, trait), example in self._traits.items() if trait_use == use}
            if (iso_date := examples.get("iso date")) and (other_date := examples.get("other date")):
                raise DataError(
                    f'--unique "{use.column}" has dates in two formats: "{iso_date.value}" in {iso_date.file} and '
                    f'"{other_date.value}" in {other_date.file}. Give the second as --date-format, like %d/%m/%Y.'
                )
            if (number := examples.get("number")) and (code := examples.get("leading zero")):
                union_sql, column = self._build_union_sql(self._indexes), t"{name:identifier}"
                codes_sql = t"SELECT {self._render_key(name, LEADING_ZEROS)} FROM ({union_sql:sql}) AS codes"
                sql = render_sql(
                    t"SELECT {column} FROM ({union_sql:sql}) WHERE {column} IN "
                    t"({codes_sql} WHERE regexp_matches(codes.{column}, {LEADING_ZEROS})) LIMIT 1"
                )
                for value in self._engine.collect_query(sql).to_series():
                    raise DataError(
                        f'--unique "{use.column}" is a number in {number.file}, but has leading zeros in {code.file}, '
                        f"and {value} occurs with and without them. Store the column as text in every file."
                    )

    def _describe_key(self, key: Sequence[str | None]) -> str:
        values = ("NULL" if value is None else f'"{value[:80]}"' for value in key)
        pairs = zip(self._uses.values(), values, strict=True)
        return "The key " + ", ".join(f"{use.column} = {value}" for use, value in pairs)

    def _describe_row(self, position: int) -> str:
        file = next(file for file in reversed(self._ordered_files) if self._first_positions[file] <= position)
        return f"{file.display_path} (data row {position - self._first_positions[file] + 1:,})"


def scan_current_rows[T](
    files: list[SourceFile], parsed_model: ParsedModel, engine: Engine, consume_scan: Callable[[Scan], T | None]
) -> T | None:
    """Return `consume_scan` of one scan of all `files`, without their replaced rows."""
    if parsed_model.row_key.on_duplicate == "error":
        return scan_files(files, parsed_model, engine, consume_scan)
    _, [indexed] = read_stale_batches(open_batch(files, parsed_model, engine), parsed_model, engine, build_key_index)
    assert indexed.result
    replaced_rows = ReplacedRows([indexed.result], parsed_model, engine)
    replaced_rows.find_positions()
    unread = FileBatch[T](indexed.files, indexed.profile, indexed.scan)
    _, [batch] = read_stale_batches([unread], parsed_model, engine, consume_scan, replaced_rows.exclude_from_scan)
    return batch.result
