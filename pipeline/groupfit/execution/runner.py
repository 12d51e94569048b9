"""One fit, from source to result: plan, aggregate, merge, estimate, publish."""

import time
from contextlib import ExitStack
from dataclasses import replace

from groupfit.aggregation.aggregate import aggregate_rows
from groupfit.aggregation.sufficient_stats import make_key_names
from groupfit.config.options import FitOptions
from groupfit.errors import DataError, GroupfitError, format_names
from groupfit.execution import planning, run_metadata
from groupfit.execution.batch_aggregation import BatchAggregator, ScanAggregator
from groupfit.execution.finalization import publish_run, restage_previous_tables
from groupfit.execution.fitting import GroupFitter
from groupfit.execution.key_check import KeyCheck
from groupfit.results.result_set import ResultSet
from groupfit.results.schema import list_stored_tables
from groupfit.runtime.engine import start_engine
from groupfit.runtime.logs import log
from groupfit.scan.shared_scan import SharedScanCache
from groupfit.sources.discovery.listing import SourceListing, find_changed_files, get_source_paths
from groupfit.storage.transaction import begin_transaction
lazy from groupfit.execution.dask import connect_cluster

MAX_ATTEMPTS = 3


class _SourceChangedError(DataError):
    """A source file changed while it was being read."""


def run_fit(options: FitOptions, scan_cache: SharedScanCache | None = None) -> ResultSet:
    """Run one fit and publish it, restarting if a source file changes. The fits of a job share `scan_cache`."""
    start_time = time.time()
    with start_engine(options) as engine, ExitStack() as stack:
        options, parsed_model, listing = planning.prepare_fit(options, engine)
        transaction = stack.enter_context(begin_transaction(options.out, options.keep_runs, engine.scratch_directory))
        aggregate_scan: ScanAggregator = (
            (lambda scan: aggregate_rows(scan_cache.attach_frames(scan))) if scan_cache else aggregate_rows
        )
        if options.cluster:
            aggregate_scan = stack.enter_context(connect_cluster(options, listing.files))
        parsed_model = planning.inherit_cell_keys(
            options, parsed_model, transaction.previous_run if transaction else None
        )
        aggregator = BatchAggregator(parsed_model, engine, aggregate_scan, transaction)
        for _ in range(MAX_ATTEMPTS):
            try:
                return _attempt_fit(options, listing, aggregator, start_time)
            except (GroupfitError, OSError) as error:
                # A file that changes during a read can cause any kind of error.
                changed_paths = [file.display_path for file in find_changed_files(options.source, listing.files)]
                if not changed_paths and not isinstance(error, _SourceChangedError):
                    raise
                log.warning("%s changed during the run; restarting.", format_names(changed_paths, 3))
                listing = planning.list_source_files(options)
        raise DataError(
            f"The source kept changing during {MAX_ATTEMPTS} attempts to read it: {format_names(changed_paths, 3)}. "
            "Nothing was published. Retry when the files are complete."
        )


def _attempt_fit(
    options: FitOptions, listing: SourceListing, aggregator: BatchAggregator, start_time: float
) -> ResultSet:
    """Fit the listed files once, and publish the result.

    A cell is the rows of a group that share their time and every level of the model's effects, categories and clusters.
    A model without any of those has one cell per group. A cell's sufficient statistics are n, Σw, the means, and the
    centered sums of products.
    """
    files, parsed_model = listing.files, aggregator.parsed_model
    engine, transaction = aggregator.engine, aggregator.transaction

    # 1. Decide which files to read, and which stored statistics to reuse.
    previous_run = transaction.previous_run if transaction else None
    plan = planning.plan_run(options, parsed_model, files, previous_run, engine)
    if transaction:
        transaction.validate_stable_paths(list_stored_tables(options.model))
        transaction.remove_orphan_files(plan.previous_manifest.reusable_names if plan.previous_manifest else [])
        if plan.is_up_to_date and plan.previous_manifest and previous_run:
            manifest = restage_previous_tables(transaction, plan.previous_manifest)
            metadata = run_metadata.add_inputs(previous_run.metadata, options, listing, manifest, files_read=0)
            return publish_run(options, metadata, manifest, {}, engine, transaction, start_time, is_repeat=True)

    # 2. Aggregate the rows of those files, and merge the batches into the sufficient statistics of each cell.
    source = aggregator.aggregate_files(plan)
    stats = aggregator.merge_stats(source)

    # 3. Fit each group, write the tables, and validate what was seen.
    key_columns = parsed_model.get_plain_key_columns(source.unified_schema.types)
    key_check = KeyCheck(key_columns, make_key_names(len(options.model.keys)), options.model.word_columns)
    fitter = GroupFitter(source.schema, engine, transaction, key_check)
    fitter.fit_groups(stats, source.scan)
    key_check.validate_values()
    source = aggregator.count_unmatched_rows(source, fitter.counts.unusable_rows)
    source_name = files[0].display_path if len(files) == 1 else "The source"
    fitter.validate_fits(source_name)
    fitter.counts.validate_holdout(source_name)
    if fitter.counts.mixed_cells and options.model.holdout and not parsed_model.model.has_holdout_x_keys:
        log.info("Some held-out rows can't be predicted; aggregating again to score the others.")
        aggregator = replace(aggregator, parsed_model=planning.add_holdout_x_keys(parsed_model))
        return _attempt_fit(options, listing, aggregator, start_time)

    # 4. Publish the tables, with a manifest of what the next run may reuse.
    if find_changed_files(options.source, files):
        raise _SourceChangedError
    recorder = fitter.recorder
    manifest = aggregator.build_manifest(source, plan, recorder.persist_tables())
    metadata = run_metadata.build_metadata(fitter.schema, recorder.run_id, fitter.counts)
    metadata = run_metadata.add_inputs(metadata, options, listing, manifest, source.files_read)
    metadata = run_metadata.add_diagnostics(metadata, source, parsed_model, key_check)
    result = publish_run(options, metadata, manifest, recorder.spools, engine, transaction, start_time, plan.is_repeat)
    return replace(result, source_data=None if get_source_paths(options.source) else options.source)
