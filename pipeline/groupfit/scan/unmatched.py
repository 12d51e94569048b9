"""Rows without a match in a lookup table: counted for the summary, and recorded for a refresh."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import polars as pl

from groupfit.runtime.sql import render_sql_file
from groupfit.scan.relation import Scan

MAX_KEYS = 10_000
ANY_KEY = -1  # a wildcard hash, recorded instead of more than MAX_KEYS hashes


class UnmatchedRows(NamedTuple):
    """The rows of some files that have no match in one lookup table."""

    row_count: int = 0
    is_every_row: bool = False
    example_key: str | None = None
    key_hashes: Sequence[int] = ()

    @classmethod
    def from_batches(cls, batches: Sequence[Self]) -> Self:
        """Merge the unmatched rows of several batches of files."""
        key_hashes = sorted({key_hash for batch in batches for key_hash in batch.key_hashes})
        example_key = next((batch.example_key for batch in batches if batch.example_key), "" if key_hashes else None)
        row_count = sum(batch.row_count for batch in batches)
        return cls(row_count, all(batch.is_every_row for batch in batches), example_key, key_hashes)


def count_unmatched_rows(scan: Scan) -> list[UnmatchedRows]:
    """Return the unmatched rows of `scan` for each lookup table. Each takes a pass over the rows."""
    by_lookup = []
    for index in range(len(scan.parsed_model.joins)):
        sql = render_sql_file("unmatched", index=index, max_keys=MAX_KEYS + 1)
        row_count, unmatched_count, example_key, key_hashes = pl.concat(scan.run_query(sql, {}, 1)).row(0)
        key_hashes = [ANY_KEY] if len(key_hashes or ()) > MAX_KEYS else key_hashes or []
        by_lookup.append(UnmatchedRows(unmatched_count or 0, unmatched_count == row_count, example_key, key_hashes))
    return by_lookup


def merge_unmatched_rows(by_batch: Sequence[Sequence[UnmatchedRows]]) -> list[UnmatchedRows]:
    """Return the unmatched rows for each lookup table, merged over batches of files."""
    return [UnmatchedRows.from_batches(batches) for batches in zip(*by_batch, strict=True)]
