"""The last stage of a fit or a roll-up: enforce the validation rules, and commit the tables."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache, partial

import pyarrow as pa

from groupfit.config.options import FitOptions, RollupOptions
from groupfit.errors import DataError
from groupfit.estimation.status import has_no_estimates
from groupfit.execution.manifest import Manifest
from groupfit.execution.run_metadata import add_execution
from groupfit.execution.validation_rules import find_rule_failures
from groupfit.results.result_set import ResultSet, load_earlier_snapshots
from groupfit.results.views import RunSnapshot
from groupfit.runtime.engine import Engine
from groupfit.runtime.logs import log
from groupfit.runtime.progress import progress
from groupfit.runtime.sql import build_read_parquet_sql
from groupfit.scan.batches import StoredFile
from groupfit.storage.metadata import RunMetadata
from groupfit.storage.transaction import Transaction


def restage_previous_tables(transaction: Transaction, manifest: Manifest) -> Manifest:
    """Copy the previous run's tables into `transaction`, and return `manifest` updated to refer to the copies."""
    checksums, batches = transaction.copy_previous_tables(manifest.checksums), manifest.batches
    if len(batches) == 1:
        batches = [replace(batches[0], result=StoredFile(transaction.get_table_name("stats"), checksums["stats"]))]
    return replace(manifest, batches=batches, checksums=checksums)


def publish_run(
    options: FitOptions | RollupOptions,
    metadata: RunMetadata,
    manifest: Manifest,
    spools: Mapping[str, Iterable[pa.Table]],
    engine: Engine,
    transaction: Transaction | None,
    start_time: float,
    is_repeat: bool = False,
) -> ResultSet:
    """Enforce the rules of --require, commit the staged tables, and return the result.

    Without a `transaction`, the tables are `spools`. `is_repeat` means the same inputs and options as the previous run.
    """
    previous_run = transaction.previous_run if transaction else None
    metadata = add_execution(metadata, start_time, previous_run.metadata if previous_run else None)
    metadata = replace(metadata, skipped_rules=list(options.require) if options.skip_rules else None)
    metadata = RunMetadata.from_dict(metadata.to_dict())  # the same value types as in a loaded result
    rules, scratch_directory = () if options.skip_rules else options.require, engine.scratch_directory
    if transaction is None:
        result = ResultSet(metadata, lambda: json.loads(manifest.to_bytes()), None, spools)
        _raise_rule_failures(find_rule_failures(rules, result.create_snapshot(scratch_directory), options))
    else:

        def evaluate_rules(earlier_runs: list[str]) -> list[str]:
            staged_run = RunSnapshot(
                metadata,
                lambda table: build_read_parquet_sql(*transaction.fetch_files([transaction.get_table_name(table)])),
                cache(partial(load_earlier_snapshots, previous_run, earlier_runs, scratch_directory)),
            )
            return find_rule_failures(rules, staged_run, options)

        failures = evaluate_rules(transaction.list_earlier_runs(is_repeat))
        if failures and is_repeat and previous_run and previous_run.metadata.skipped_rules:
            # The change since the run before was accepted with --skip-rules, so the accepted run is the baseline.
            failures = evaluate_rules(transaction.list_earlier_runs(is_repeat=False))
            metadata = replace(metadata, skipped_rules=previous_run.metadata.skipped_rules)
        _raise_rule_failures(failures)
        progress.begin_stage("Publishing")
        run = transaction.commit(metadata, manifest.to_bytes(), manifest.checksums, manifest.reusable_names, is_repeat)
        result = ResultSet.from_run(run)
    if options.skip_rules and options.require:
        log.warning("Published without the validation rules (%d skipped).", len(options.require))
    if has_no_estimates(metadata.groups_by_status):
        statuses = ", ".join(f"{count:,} {status}" for status, count in metadata.groups_by_status.items())
        log.warning("No group has a fit: %s.", statuses)
    return result


def _raise_rule_failures(failures: list[str]) -> None:
    """Raise a DataError that lists `failures`, if there are any."""
    if failures:
        raise DataError(
            f"{' '.join(failures)} Nothing was published, and the previous result is unchanged. "
            "To publish anyway, give --skip-rules."
        )
