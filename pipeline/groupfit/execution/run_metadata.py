"""Construction of a run's RunMetadata, the content of its run.json."""

import os
import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import reduce

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa

from groupfit.config.addresses import is_s3_url
from groupfit.config.model_options import ModelOptions
from groupfit.config.options import Address, FitOptions, ReadOptions, RowKeyOptions
from groupfit.config.renames import merge_renames
from groupfit.execution.batch_aggregation import AggregatedSource
from groupfit.execution.key_check import KeyCheck
from groupfit.execution.manifest import Manifest
from groupfit.execution.run_counts import RunCounts
from groupfit.expressions.parsed_model import ParsedModel
from groupfit.results.schema import ResultSchema
from groupfit.sources.discovery.listing import SourceListing, get_source_paths
from groupfit.storage.metadata import RunDelta, RunMetadata, UnmatchedSummary
from groupfit.version import VERSION

MAX_IGNORED_EXAMPLES = 5


def build_metadata(schema: ResultSchema, run_id: str, counts: RunCounts) -> RunMetadata:
    """Return metadata that describes a run's model and tables. The `add_` functions fill in the other fields."""
    return RunMetadata(
        format_version=schema.format_version,
        model=schema.model.get_values(ModelOptions),
        has_adaptive_se=schema.model.has_adaptive_se,
        has_holdout_x_keys=schema.model.has_holdout_x_keys,
        x_types=schema.x_types,
        time_type=schema.time_type,
        time_zone=schema.time_zone,
        totals=schema.totals,
        level_orders=schema.level_orders,
        scaled_terms=schema.scaled_terms,
        decays_by_bucket=schema.decays_by_bucket or None,
        keys=schema.row_keys,
        run_id=run_id,
        groups=counts.fit_count,
        groups_by_status=counts.fits_by_status,
        rows_used=counts.used_rows,
        rows_dropped=counts.dropped_rows,
        rows_undefined=counts.undefined_rows,
        rows_held_out=counts.held_out_rows,
        rows_unscored=counts.unscored_rows,
    )


def add_inputs(
    metadata: RunMetadata, options: FitOptions, listing: SourceListing, manifest: Manifest, files_read: int
) -> RunMetadata:
    """Return `metadata` with a fit's sources, read options and file counts."""
    used_files = set(manifest.files)
    unused_paths = [file.display_path for file in listing.files if file.is_tracked and file not in used_files]
    ignored_paths = listing.ignored_paths + unused_paths
    return replace(
        metadata,
        sources=list(map(_make_absolute, get_source_paths(options.source) or ())),
        reading=options.get_values(ReadOptions) | {"join": list(map(_make_absolute, options.join))},
        row_key=options.get_values(RowKeyOptions) if options.unique else None,
        empty_text_is_missing=True,
        files_read=files_read,
        files_reused=len(used_files) - files_read,
        files_ignored=len(ignored_paths),
        first_ignored=ignored_paths[:MAX_IGNORED_EXAMPLES],
    )


def add_rollup_inputs(metadata: RunMetadata, inputs: Sequence[RunMetadata]) -> RunMetadata:
    """Return `metadata` with the ids, sources and read options of the runs that were rolled up."""
    renames = reduce(merge_renames, (run.reading.get("rename", []) for run in inputs))
    return replace(
        metadata,
        sources=list(dict.fromkeys(source for run in inputs for source in run.sources)),
        reading=inputs[0].reading | {"rename": renames},
        empty_text_is_missing=all(run.empty_text_is_missing for run in inputs),
        rolled_up_from=[run.run_id for run in inputs],
    )


def add_diagnostics(
    metadata: RunMetadata, source: AggregatedSource, parsed_model: ParsedModel, key_check: KeyCheck
) -> RunMetadata:
    """Return `metadata` with the counts of total, replaced and unmatched rows, and of keys that differ only in case."""
    return replace(
        metadata,
        total_rows=source.total_row_count,
        rows_replaced=source.replaced_row_count if parsed_model.row_key.unique else None,
        keys_differing_in_case=key_check.count_case_variants(),
        unmatched=[
            UnmatchedSummary(lookup=join.files[0].display_path, rows=rows.row_count, example=rows.example_key)
            for join, rows in zip(parsed_model.joins, source.unmatched, strict=True)
            if rows.row_count
        ],
    )


def add_execution(metadata: RunMetadata, start_time: float, previous: RunMetadata | None) -> RunMetadata:
    """Return `metadata` with the run's times, the library versions, and the changes since the `previous` run."""
    end_time, delta = time.time(), None
    if previous:
        delta = RunDelta(
            files=metadata.file_count - previous.file_count,
            rows_used=metadata.rows_used - previous.rows_used,
            rows_dropped=metadata.rows_dropped - previous.rows_dropped,
            groups=metadata.groups - previous.groups,
        )
    return replace(
        metadata,
        started_at=_format_timestamp(start_time),
        finished_at=_format_timestamp(end_time),
        seconds=round(end_time - start_time, 3),
        versions={"groupfit": VERSION} | {module.__name__: module.__version__ for module in (duckdb, pl, pa, np)},
        since_last_run=delta,
    )


def _make_absolute(address: Address) -> str:
    """Return a local path as an absolute path. S3 URLs and "-" are unchanged."""
    path = os.fspath(address)
    return path if path == "-" or is_s3_url(path) else os.path.abspath(os.path.expanduser(path))


def _format_timestamp(unix_time: float) -> str:
    return datetime.fromtimestamp(unix_time, UTC).isoformat(timespec="milliseconds")
