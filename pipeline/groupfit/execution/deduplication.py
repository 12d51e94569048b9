"""The --unique stage of a run: index the keys of new files, find the replaced rows, and mark stale batches."""

import shutil
from collections.abc import Sequence
from dataclasses import replace

from groupfit.execution.incremental import RefreshPlan
from groupfit.execution.manifest import StoredBatch, has_valid_checksum
from groupfit.expressions.parsed_model import ParsedModel
from groupfit.runtime.engine import Engine
from groupfit.scan.batches import FileBatch, StoredFile, StoredKeys, read_stale_batches
from groupfit.scan.key_index import KeyIndex, build_key_index, concatenate_key_files
from groupfit.scan.relation import Scan
from groupfit.scan.replaced_rows import ReplacedRows
from groupfit.sources.files import SourceFile
from groupfit.sources.schema.column_traits import merge_traits
from groupfit.storage.transaction import Transaction


class Deduplicator:
    """Resolves the row keys of one attempt at a run. Without --unique it changes nothing."""

    def __init__(
        self, parsed_model: ParsedModel, engine: Engine, transaction: Transaction | None, plan: RefreshPlan
    ) -> None:
        self._parsed_model, self._engine, self._plan = parsed_model, engine, plan
        self._transaction = transaction if plan.cache_key else None  # otherwise no later run could use an index
        self._replaced_rows: ReplacedRows | None = None
        self._keys: list[StoredKeys] = []  # by batch
        self._new_files: set[SourceFile] = set()
        self._is_partial = False  # the replaced rows are known only for `_new_files`

    def mark_stale_batches(self, batches: list[StoredBatch]) -> list[StoredBatch]:
        """Return `batches`, in which those are stale whose set of replaced rows differs from the previous run's."""
        if not self._parsed_model.row_key.unique:
            return batches
        indexed = self._index_batches(batches)
        indexes = [batch.result for batch in indexed if batch.result]
        self._replaced_rows = replaced_rows = ReplacedRows(indexes, self._parsed_model, self._engine)
        reused = [batch for batch, current in zip(batches, indexed, strict=True) if not current.scan]
        previous = self._plan.previous_manifest
        # After an append, only the new keys can change anything. If they replace no old row, the old batches stand.
        is_append = previous is not None and 0 < len(reused) == len(previous.batches) < len(batches)
        if is_append:
            replaced_rows.find_positions([batch.result for batch in indexed if batch.scan and batch.result])
            is_append = not any(replaced_rows.count_rows(file) for batch in reused for file in batch.files)
        if not is_append:
            replaced_rows.find_positions()
        self._is_partial = is_append

        marked = []
        for batch, current, index in zip(batches, indexed, indexes, strict=True):
            stored_keys = None if current.scan else batch.keys
            keys = stored_keys if stored_keys and is_append else self._describe_keys(index, stored_keys, replaced_rows)
            self._keys.append(keys)
            marked.append(batch if keys == stored_keys else FileBatch(current.files, current.profile, current.scan))
        self._new_files = {file for batch in indexed if batch.scan for file in batch.files}
        return marked

    def exclude_replaced_rows(self, scan: Scan) -> Scan:
        """Return `scan`, of one of the batches, without its replaced rows."""
        if self._replaced_rows is None:
            return scan
        if self._is_partial and not self._new_files.issuperset(scan.files):  # an old batch's statistics are damaged
            self._replaced_rows.find_positions()
            self._is_partial = False
        return self._replaced_rows.exclude_from_scan(scan)

    def attach_keys(self, batches: list[StoredBatch]) -> list[StoredBatch]:
        """Return `batches`, which are in the order of `mark_stale_batches`, with their `keys`."""
        if not self._keys:
            return batches
        return [replace(batch, keys=keys) for batch, keys in zip(batches, self._keys, strict=True)]

    def _index_batches(self, batches: list[StoredBatch]) -> list[FileBatch[KeyIndex]]:
        """Return `batches` with their key indexes. Those that have a `scan` were read; the others' are stored ones."""
        unread = []
        for batch in batches:
            index = self._load_index(batch)
            unread.append(
                FileBatch(batch.files, batch.profile, batch.scan, batch.read_schema if index else None, index)
            )
        return read_stale_batches(unread, self._parsed_model, self._engine, build_key_index)[1]

    def _load_index(self, batch: StoredBatch) -> KeyIndex | None:
        """Return the stored key index of `batch`, or None if it has none or that fails its checksum."""
        keys, transaction = batch.keys, self._transaction
        if not (transaction and keys and keys.file and has_valid_checksum(keys.file, transaction.storage)):
            return None
        [path] = transaction.fetch_files([keys.file.name])
        return KeyIndex(path, batch.files, keys.row_counts, keys.traits)

    def _describe_keys(self, index: KeyIndex, stored_keys: StoredKeys | None, replaced: ReplacedRows) -> StoredKeys:
        """Return the manifest's entry for `index`, and store its file unless `stored_keys` has it."""
        stored_file = stored_keys.file if stored_keys else None
        if not stored_file and (transaction := self._transaction):
            name = transaction.allocate_stats_name()
            shutil.copyfile(index.path, transaction.stage_file(name))
            stored_file = StoredFile(name, transaction.persist_files([name])[name])
        digests = list(map(replaced.compute_digest, index.files))
        return StoredKeys(
            stored_file, index.row_counts, index.traits, digests, sum(map(replaced.count_rows, index.files))
        )


def merge_stored_keys(batches: Sequence[StoredBatch], column_count: int, transaction: Transaction) -> StoredKeys | None:
    """Store the key index of the concatenation of `batches`. Return None if they have no keys."""
    if not (all_keys := [batch.keys for batch in batches if batch.keys]):
        return None
    paths = transaction.fetch_files([keys.file.name for keys in all_keys if keys.file])
    name = transaction.allocate_stats_name()
    indexes = [(path, len(batch.files)) for path, batch in zip(paths, batches, strict=True)]
    concatenate_key_files(indexes, column_count, transaction.stage_file(name))
    return StoredKeys(
        StoredFile(name, transaction.persist_files([name])[name]),
        [count for keys in all_keys for count in keys.row_counts],
        merge_traits(keys.traits for keys in all_keys),
        [digest for keys in all_keys for digest in keys.replaced_digests],
        sum(keys.replaced_count for keys in all_keys),
    )
