"""Incremental refresh: every decision on which stored statistics a run reuses, and which files it reads.

A batch of files is reused only if the cache key is equal, its files are unchanged, no lookup table has changed for its
rows, and its stored statistics pass their checksum. With --unique, deduplication.py then rereads the batches in which
other rows are replaced than before.
"""

import json
from dataclasses import dataclass, replace
from itertools import accumulate, groupby

import duckdb
import polars as pl

from groupfit.config.cache_key import build_model_cache_key
from groupfit.config.options import FitOptions, ReadOptions, RowKeyOptions
from groupfit.config.validation import parse_options
from groupfit.execution.manifest import Manifest, StoredBatch, has_valid_checksum, list_stats_names
from groupfit.expressions.parsed_model import ParsedModel
from groupfit.results.schema import ResultSchema
from groupfit.runtime.database import DUCKDB_CONFIG
from groupfit.runtime.engine import Engine
from groupfit.scan.lookups import find_added_keys
from groupfit.sources.files import SourceFile
from groupfit.sources.readers.registry import is_persistent
from groupfit.storage.interface import Storage
from groupfit.storage.runs import PublishedRun
from groupfit.version import VERSION

MAX_BATCHES = 16  # above this count, the smallest are merged
MIN_BATCH_FILES = 8
TARGET_BATCH_BYTES = 256 << 20


@dataclass(frozen=True)
class RefreshPlan:
    """The batches that a run reuses, and the files that it reads."""

    cache_key: str | None
    previous_manifest: Manifest | None
    reused_batches: list[StoredBatch]
    files_to_read: list[SourceFile]
    merged_stats_name: str | None = None  # a stored merge of all the reused batches, which avoids merging them again
    is_up_to_date: bool = False  # the previous run's tables are still correct
    is_repeat: bool = False  # the previous run had the same inputs and options, whether or not it can be reused

    def list_stats_to_merge(self, batches: list[StoredBatch]) -> list[str]:
        """Return the names of the stored files that together cover `batches`, which are all aggregated."""
        if self._can_use_merged_stats(batches):
            return [str(self.merged_stats_name), *list_stats_names(batch for batch in batches if batch.scan)]
        return list_stats_names(batches)

    def invalidate_corrupt_batches(self, batches: list[StoredBatch], storage: Storage) -> list[StoredBatch]:
        """Mark as stale the batches that fail their checksum, if planning skipped that check for the stored merge."""
        if not self.merged_stats_name or self._can_use_merged_stats(batches):
            return batches
        return [
            batch if has_valid_checksum(batch.result, storage) else replace(batch, read_schema=None)
            for batch in batches
        ]

    def _can_use_merged_stats(self, batches: list[StoredBatch]) -> bool:
        """Return whether the stored merge is valid. A new file can change a column's type, and so force a reread."""
        return bool(self.merged_stats_name) and sum(batch.scan is None for batch in batches) == len(self.reused_batches)


def plan_refresh(
    options: FitOptions,
    parsed_model: ParsedModel,
    files: list[SourceFile],
    previous_run: PublishedRun | None,
    engine: Engine,
) -> RefreshPlan:
    """Choose which stored batches of `previous_run` to reuse, and which of `files` to read."""
    cache_key = _build_cache_key(options, parsed_model, files)
    manifest = Manifest.from_dict(previous_run.manifest_content) if previous_run else None
    if not (previous_run and manifest):
        return RefreshPlan(cache_key, manifest, [], files)
    storage, metadata = previous_run.storage, previous_run.metadata
    is_same_model = ResultSchema.from_metadata(metadata).model == options.model
    is_repeat = (
        is_same_model
        and is_persistent(files[0])
        and not parsed_model.uses_clock()
        and set(files) == set(manifest.files)
        and manifest.lookup_checksums == parsed_model.lookup_checksums
        and parse_options(RowKeyOptions, **metadata.row_key or {}) == parsed_model.row_key
        and parse_options(ReadOptions, **metadata.reading | {"join": options.join, "on": options.on})
        == options.extract_options(ReadOptions)
    )

    def build_plan(reused_batches: list[StoredBatch], merged_stats_name: str | None = None) -> RefreshPlan:
        reused_files = {file for batch in reused_batches for file in batch.files}
        files_to_read = [file for file in files if file not in reused_files]
        return RefreshPlan(cache_key, manifest, reused_batches, files_to_read, merged_stats_name, is_repeat=is_repeat)

    def is_table_intact(table: str) -> bool:
        return storage.get_checksum(previous_run.get_table_name(table)) == manifest.checksums[table]

    is_reusable = cache_key is not None and manifest.cache_key == cache_key and not options.full
    if options.model.has_shifts:  # any new row can be the lag or the lead of an old one
        is_same_input = set(files) == set(manifest.files) and manifest.lookup_checksums == parsed_model.lookup_checksums
        is_reusable = is_reusable and is_same_input
    if not is_reusable or (added_keys := _find_added_lookup_keys(manifest, storage, parsed_model, engine)) is None:
        return RefreshPlan(cache_key, manifest, [], files, is_repeat=is_repeat)
    unchanged_batches = [
        batch
        for batch in manifest.select_unchanged_batches(files)
        if all(added_keys.isdisjoint(unmatched.key_hashes) for unmatched in batch.unmatched)
    ]
    is_all_unchanged = len(unchanged_batches) == len(manifest.batches)
    if is_all_unchanged and previous_run.has_files(manifest.reusable_names) and is_table_intact("stats"):
        plan = build_plan(unchanged_batches, previous_run.get_table_name("stats"))
        other_tables = manifest.checksums.keys() - {"stats"}
        if is_same_model and not plan.files_to_read and all(map(is_table_intact, other_tables)):
            return replace(plan, is_up_to_date=True)
        # Unless batches will be compacted, their own files are not read, so their checksums can wait.
        if len(unchanged_batches) + len(split_into_batches(plan.files_to_read)) <= MAX_BATCHES:
            return plan
    return build_plan([batch for batch in unchanged_batches if has_valid_checksum(batch.result, storage)])


def split_into_batches(files: list[SourceFile], max_count: int = MAX_BATCHES) -> list[list[SourceFile]]:
    """Split `files`, in order, into a few batches of similar size. Each batch costs a query and a stored file."""
    total_bytes = sum(file.size for file in files)
    target_count = max(min(len(files) // MIN_BATCH_FILES, 2), total_bytes // TARGET_BATCH_BYTES)
    batch_count = max(1, min(target_count, max_count, MAX_BATCHES * 3 // 4))
    offsets = accumulate((file.size for file in files), initial=0)
    batches = groupby(zip(files, offsets, strict=False), lambda item: item[1] * batch_count // max(total_bytes, 1))
    return [[file for file, _ in batch] for _, batch in batches]


def select_batches_to_compact(batches: list[StoredBatch]) -> list[StoredBatch]:
    """Return the smallest batches if there are over MAX_BATCHES. Taking extra ones lets most runs skip compaction."""
    excess_count = len(batches) - MAX_BATCHES
    by_size = sorted(batches, key=lambda batch: sum(file.size for file in batch.files))
    return by_size[: excess_count + MAX_BATCHES // 4] if excess_count > 0 else []


def _build_cache_key(options: FitOptions, parsed_model: ParsedModel, files: list[SourceFile]) -> str | None:
    """Return all that stored statistics depend on besides the data, or None if they can never be reused."""
    if (
        not options.out
        or options.model.needs_row_pass
        or parsed_model.uses_clock()
        or not all(map(is_persistent, files))
    ):
        return None
    widened_types = sorted({change for file in files if file.delta_entry for change in file.delta_entry.widened_types})
    read_options = options.get_values(ReadOptions) | options.get_values(RowKeyOptions) | {"join": None}
    return json.dumps(
        [
            VERSION,
            widened_types,
            duckdb.__version__,
            DUCKDB_CONFIG,
            build_model_cache_key(parsed_model.model),
            read_options,
        ]
    )


def _find_added_lookup_keys(
    manifest: Manifest, storage: Storage, parsed_model: ParsedModel, engine: Engine
) -> frozenset[int] | None:
    """Return the hashes of the keys added to the lookup tables, or None if any earlier row may have changed."""
    if manifest.lookup_checksums == parsed_model.lookup_checksums:
        return frozenset()
    if not (manifest.lookup_rows and has_valid_checksum(manifest.lookup_rows, storage)):
        return None
    path = storage.fetch_file(manifest.lookup_rows.name, engine.scratch_directory)
    return find_added_keys(pl.read_parquet(path, glob=False)["row"], parsed_model, engine)
