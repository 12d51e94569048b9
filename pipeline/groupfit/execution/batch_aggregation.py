"""The aggregation stage: aggregate the new batches of files, and merge them with the reused ones."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from groupfit.aggregation.rows import Variable
from groupfit.aggregation.strategy import estimate_rows_per_group
from groupfit.aggregation.sufficient_stats import KeyedStats
from groupfit.execution.deduplication import Deduplicator, merge_stored_keys
from groupfit.execution.incremental import RefreshPlan, select_batches_to_compact, split_into_batches
from groupfit.execution.manifest import Manifest, StoredBatch, list_stats_names
from groupfit.expressions.binding import bind_model, fill_null_types
from groupfit.expressions.parsed_model import OptionTerm, ParsedModel
from groupfit.results import stats_files
from groupfit.results.schema import ResultSchema
from groupfit.runtime.engine import Engine
from groupfit.runtime.progress import progress
from groupfit.scan.batches import FileBatch, StoredFile, open_batch, read_stale_batches
from groupfit.scan.lookups import hash_lookup_rows
from groupfit.scan.relation import Scan
from groupfit.scan.unmatched import UnmatchedRows, count_unmatched_rows, merge_unmatched_rows
from groupfit.sources.files import SourceFile
from groupfit.sources.read_errors import RetryableReadError
from groupfit.sources.schema.unified_schema import SourceProfile, UnifiedSchema
from groupfit.storage.transaction import Transaction

SMALL_BATCH_ROWS = 500_000
MIN_ROWS_PER_CELL = 200  # aggregating this many rows costs several times as much as storing and merging their cell

type ScanAggregator = Callable[[Scan], Iterator[KeyedStats]]


class AggregatedSource(NamedTuple):
    """A source whose files have all been aggregated, by this run or an earlier one."""

    schema: ResultSchema
    batches: list[StoredBatch]
    unified_schema: UnifiedSchema
    stats: list[str] | Iterator[KeyedStats]  # the names of the stored files to merge, or the stream of a single batch
    scan: Scan | None = None  # of that single batch

    @property
    def files_read(self) -> int:
        return sum(file.is_tracked for batch in self.batches if batch.scan for file in batch.files)

    @property
    def unmatched(self) -> list[UnmatchedRows]:
        """The unmatched rows of all batches, for each lookup table."""
        return merge_unmatched_rows([batch.unmatched for batch in self.batches])

    @property
    def total_row_count(self) -> int:
        """The number of rows that were skipped because they hold a table's totals."""
        return sum(batch.profile.total_row_count for batch in self.batches)

    @property
    def replaced_row_count(self) -> int:
        """The number of rows that a later row with the same --unique key replaced."""
        return sum(batch.keys.replaced_count for batch in self.batches if batch.keys)


def build_result_schema(parsed_model: ParsedModel, unified_schema: UnifiedSchema, engine: Engine) -> ResultSchema:
    """Return the schema of the result tables, from the model and the column types of its source."""
    model, types, time_zone = parsed_model.model, unified_schema.types, unified_schema.time_zone
    binding = bind_model(parsed_model, fill_null_types(types), time_zone, engine)

    def get_x_type(term: OptionTerm, variable: Variable, is_time: bool) -> str:
        if variable.is_integer:
            return "time" if is_time else "exact"
        expression = parsed_model.resolve_term(term, types)
        return (
            "float32"
            if expression and not unified_schema.single_precision_uses.isdisjoint(expression.uses)
            else "float"
        )

    x_types = tuple(map(get_x_type, parsed_model.numeric_x, binding.xs, binding.x_is_time, strict=True))
    level_orders = {}
    for key in model.level_keys.values():
        expression = parsed_model.resolve_term(parsed_model.get_cell_key_term(key), types)
        if expression and (column := expression.copied_column) and column in unified_schema.level_orders:
            level_orders[key.term] = unified_schema.level_orders[column]
    return ResultSchema(
        model, x_types, binding.time_type, time_zone, binding.columns.totals, level_orders, binding.scaled_terms
    )


@dataclass(frozen=True)
class BatchAggregator:
    """The steps of a run that operate on batches of files."""

    parsed_model: ParsedModel
    engine: Engine
    aggregate_scan: ScanAggregator  # aggregates one batch, in this process or on a cluster
    transaction: Transaction | None

    def aggregate_files(self, plan: RefreshPlan) -> AggregatedSource:
        """Aggregate the files that `plan` does not reuse, and store the statistics of each batch."""
        parsed_model, engine = self.parsed_model, self.engine
        progress.begin_stage("Opening files")
        deduplicator = Deduplicator(parsed_model, engine, self.transaction, plan)
        batches = deduplicator.mark_stale_batches([*plan.reused_batches, *self._open_new_batches(plan)])
        if len(batches) == 1 and not plan.reused_batches:
            return self._aggregate_single_batch(batches[0], deduplicator)
        aggregate, prepare = self._aggregate_and_store, deduplicator.exclude_replaced_rows
        unified_schema, batches = read_stale_batches(batches, parsed_model, engine, aggregate, prepare)
        verified = plan.invalidate_corrupt_batches(batches, self._required_transaction.storage)
        if any(batch.is_stale(unified_schema) for batch in verified):
            unified_schema, batches = read_stale_batches(verified, parsed_model, engine, aggregate, prepare)
        batches = deduplicator.attach_keys(batches)
        schema = build_result_schema(parsed_model, unified_schema, engine)
        return AggregatedSource(schema, batches, unified_schema, plan.list_stats_to_merge(batches))

    def merge_stats(self, source: AggregatedSource) -> Iterator[KeyedStats]:
        """Return the sufficient statistics of the whole source, sorted by key."""
        progress.begin_stage("Merging")
        return self._merge_stored_stats(source.stats, source.schema) if isinstance(source.stats, list) else source.stats

    def count_unmatched_rows(self, source: AggregatedSource, dropped_count: int) -> AggregatedSource:
        """Return `source` with the counts of rows that match no lookup row. Raise an error if a lookup matches none."""
        joins, is_needed = self.parsed_model.joins, self.parsed_model.may_have_unmatched_rows(dropped_count)
        batches = [
            replace(batch, unmatched=count_unmatched_rows(batch.scan) if is_needed else [UnmatchedRows()] * len(joins))
            if batch.scan
            else batch
            for batch in source.batches
        ]
        source = source._replace(batches=batches)
        for join, unmatched in zip(joins, source.unmatched, strict=True):
            if unmatched.row_count and unmatched.is_every_row:
                raise join.make_no_match_error(str(unmatched.example_key))
        return source

    def build_manifest(self, source: AggregatedSource, plan: RefreshPlan, checksums: dict[str, str | None]) -> Manifest:
        """Return the manifest of the tables with `checksums`, storing the files that the next run may reuse."""
        if not source.batches[0].files[0].is_tracked:
            return Manifest(None, [], checksums, [self.transaction.run_id] if self.transaction else [])
        lookup_checksums = self.parsed_model.lookup_checksums
        if not plan.cache_key:
            return Manifest(None, source.batches, checksums, [], lookup_checksums)
        batches = self._compact_batches(source, checksums["stats"])
        lookup_rows = self._store_lookup_hashes(plan) if lookup_checksums else None
        return Manifest(plan.cache_key, batches, checksums, [], lookup_checksums, lookup_rows)

    @property
    def _required_transaction(self) -> Transaction:
        """The transaction, in a step that only a published run reaches."""
        assert self.transaction
        return self.transaction

    def _open_new_batches(self, plan: RefreshPlan) -> list[StoredBatch]:
        """Split the files to read into batches, and open them."""

        def open_batches(file_lists: list[list[SourceFile]]) -> list[StoredBatch]:
            batches: list[StoredBatch] = []
            for files in file_lists:
                batches += open_batch(files, self.parsed_model, self.engine)
            return batches

        files = plan.files_to_read
        is_divisible = plan.cache_key and not self.parsed_model.model.has_shifts  # a series can span files
        batches = open_batches(split_into_batches(files) if is_divisible else [files])
        if len(batches) > 1 and batches[0].scan and (fraction := _estimate_batch_fraction(batches[0].scan)) < 1:
            return open_batches(split_into_batches(files, int(len(batches) * fraction)))
        return batches

    def _aggregate_single_batch(self, batch: StoredBatch, deduplicator: Deduplicator) -> AggregatedSource:
        """Aggregate the only batch of a run without storing it: the `stats` table has the same content."""
        unread = FileBatch[Iterator[KeyedStats]](batch.files, batch.profile, batch.scan)
        unified_schema, [read] = read_stale_batches(
            [unread], self.parsed_model, self.engine, self.aggregate_scan, deduplicator.exclude_replaced_rows
        )
        assert read.result
        batch = FileBatch(read.files, read.profile, read.scan, read.read_schema)
        schema = build_result_schema(self.parsed_model, unified_schema, self.engine)
        return AggregatedSource(schema, deduplicator.attach_keys([batch]), unified_schema, read.result, read.scan)

    def _aggregate_and_store(self, scan: Scan) -> StoredFile | None:
        """Aggregate one batch, and store its statistics."""
        stats = self.aggregate_scan(scan)
        return self._store_stats(stats, build_result_schema(self.parsed_model, scan.unified_schema, self.engine))

    def _store_stats(self, stats: Iterator[KeyedStats], schema: ResultSchema) -> StoredFile | None:
        """Write `stats` to a new reusable file. Return None if they have no cells."""
        transaction = self._required_transaction
        name = transaction.allocate_stats_name()
        if stats_files.write_stats(stats, schema, transaction.stage_file(name)):
            return StoredFile(name, transaction.persist_files([name])[name])
        return None

    def _merge_stored_stats(self, names: list[str], schema: ResultSchema) -> Iterator[KeyedStats]:
        return stats_files.merge_stats_files(self._required_transaction.fetch_files(names), schema, self.engine)

    def _store_lookup_hashes(self, plan: RefreshPlan) -> StoredFile | None:
        """Store a hash of each lookup row, or reuse the previous run's file if no lookup table has changed."""
        previous, transaction = plan.previous_manifest, self._required_transaction
        if plan.reused_batches and previous and previous.lookup_checksums == self.parsed_model.lookup_checksums:
            return previous.lookup_rows
        name = transaction.allocate_stats_name()
        hashes = hash_lookup_rows(self.parsed_model, self.engine).select("row")
        hashes.write_parquet(transaction.stage_file(name), compression="uncompressed", statistics=False)
        return StoredFile(name, transaction.persist_files([name])[name])

    def _compact_batches(self, source: AggregatedSource, stats_checksum: str | None) -> list[StoredBatch]:
        """Return the batches for the manifest, each with a stored file, merging the smallest if there are too many."""
        if len(source.batches) == 1:
            stats_table = StoredFile(self._required_transaction.get_table_name("stats"), stats_checksum)
            return [replace(source.batches[0], result=stats_table)]
        batches = list(map(self._detach_from_run, source.batches))
        if smallest := select_batches_to_compact(batches):
            files = [file for batch in smallest for file in batch.files]
            profile = SourceProfile.from_profiles([batch.profile for batch in smallest])
            read_schema = source.unified_schema.restrict_to(profile)
            stats = self._merge_stored_stats(list_stats_names(smallest), source.schema)
            stored_file = self._store_stats(stats, source.schema)
            unmatched = merge_unmatched_rows([batch.unmatched for batch in smallest])
            keys = merge_stored_keys(smallest, len(self.parsed_model.row_key.unique), self._required_transaction)
            batches = [batch for batch in batches if not any(batch is other for other in smallest)]
            batches.append(FileBatch(files, profile, None, read_schema, stored_file, unmatched, keys))
        return batches

    def _detach_from_run(self, batch: StoredBatch) -> StoredBatch:
        """Copy a batch's statistics out of an earlier run's directory, which is deleted with that run."""
        if not (batch.result and batch.result.name.endswith("/stats.parquet")):
            return batch
        transaction = self._required_transaction
        name = transaction.allocate_stats_name()
        checksum = transaction.copy_file(batch.result.name, name, batch.result.checksum)
        return replace(batch, result=StoredFile(name, checksum))


def _estimate_batch_fraction(first_scan: Scan) -> float:
    """Return the fraction of planned batches to create: below 1 if their statistics would rival the data in size."""
    try:
        if first_scan.estimated_row_count < SMALL_BATCH_ROWS:
            return 1
        return estimate_rows_per_group(first_scan, MIN_ROWS_PER_CELL) / MIN_ROWS_PER_CELL
    except RetryableReadError:  # aggregation raises it again, and recovers
        return 1
