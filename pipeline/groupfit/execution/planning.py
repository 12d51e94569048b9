"""The planning stage, shared by a run, `groupfit check` and --show-sql."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from groupfit.aggregation.aggregate import build_first_pass_sql
from groupfit.aggregation.sufficient_stats import RESPONSE, KeyedStats, SufficientStats
from groupfit.config.cache_key import build_model_cache_key
from groupfit.config.options import FitOptions, ReadOptions, RowKeyOptions
from groupfit.errors import UsageError
from groupfit.estimation.batching import FitBatcher
from groupfit.estimation.estimator import Estimator
from groupfit.execution.batch_aggregation import build_result_schema
from groupfit.execution.incremental import RefreshPlan, plan_refresh
from groupfit.execution.manifest import StoredBatch
from groupfit.execution.run_counts import RunCounts
from groupfit.execution.run_metadata import build_metadata
from groupfit.execution.validation_rules import validate_rules
from groupfit.expressions.parsed_model import ParsedModel
from groupfit.results.arrays import build_table_with_run_id
from groupfit.results.result_set import ResultSet
from groupfit.results.schema import ResultSchema
from groupfit.results.stats_files import build_stats_columns
from groupfit.results.table_builder import build_tables
from groupfit.runtime.engine import Engine, start_engine
from groupfit.scan.batches import open_batch, unify_batches
from groupfit.scan.formula_columns import resolve_formula
from groupfit.scan.lookups import load_lookups
from groupfit.scan.relation import Scan
from groupfit.scan.replaced_rows import scan_current_rows
from groupfit.scan.sql_display import format_readable_sql
from groupfit.sources.columns import to_frame_schema
from groupfit.sources.discovery.duplicates import validate_no_duplicates
from groupfit.sources.discovery.listing import SourceListing, discover_files, exclude_lookup_files, get_source_paths
from groupfit.sources.files import SourceFile
from groupfit.sources.readers.registry import is_persistent
from groupfit.storage.runs import PublishedRun, open_storage, read_current_run


@dataclass(frozen=True)
class RunPreview:
    """The input that a run of one fit would read and reuse now."""

    files_to_read: int
    bytes_to_read: int
    files_to_reuse: int
    sources: list[str]


def prepare_model(options: FitOptions, engine: Engine) -> ParsedModel:
    """Parse the terms of a fit, and load its lookup tables."""
    parsed_model = ParsedModel.from_model(options.model, options.extract_options(ReadOptions), engine)
    return load_lookups(replace(parsed_model, row_key=options.extract_options(RowKeyOptions)), engine)


def prepare_fit(options: FitOptions, engine: Engine) -> tuple[FitOptions, ParsedModel, SourceListing]:
    """List the files of a fit, and return its options with the formula resolved against them, and its parsed model."""
    listing = list_source_files(options)
    options = resolve_formula(options, listing.files, engine)
    return options, prepare_model(options, engine), listing


def add_holdout_x_keys(parsed_model: ParsedModel) -> ParsedModel:
    """Return `parsed_model` with each numeric x as a cell key of the held-out rows."""
    return replace(parsed_model, model=replace(parsed_model.model, has_holdout_x_keys=True))


def inherit_cell_keys(options: FitOptions, parsed_model: ParsedModel, previous_run: PublishedRun | None) -> ParsedModel:
    """Return `parsed_model` with the holdout's x keys if the reusable statistics of `previous_run` have them."""
    if options.full or options.model.needs_row_pass or not (previous_run and previous_run.metadata.has_holdout_x_keys):
        return parsed_model
    keyed, stored_model = add_holdout_x_keys(parsed_model), ResultSchema.from_metadata(previous_run.metadata).model
    return keyed if build_model_cache_key(keyed.model) == build_model_cache_key(stored_model) else parsed_model


def list_source_files(options: FitOptions) -> SourceListing:
    """List the files of a fit's source, excluding any lookup table among them."""
    listing = discover_files(options.source)
    if options.cluster and not all(map(is_persistent, listing.files)):
        raise UsageError(
            "--cluster needs files that the workers can read; got a query, standard input or data in memory. "
            "Write the data to files, or remove --cluster."
        )
    return listing._replace(files=exclude_lookup_files(listing.files, options.join))


def plan_run(
    options: FitOptions,
    parsed_model: ParsedModel,
    files: list[SourceFile],
    previous_run: PublishedRun | None,
    engine: Engine,
) -> RefreshPlan:
    """Choose which files to read, and raise an error if one of them duplicates another file."""
    plan = plan_refresh(options, parsed_model, files, previous_run, engine)
    if not options.unique:  # otherwise the keys identify every repeated row
        validate_no_duplicates(files, plan.files_to_read, parsed_model, engine)
    return plan


def preview_run(options: FitOptions) -> RunPreview:
    """Validate a fit against the schemas of its sources, without locking or writing, and return what it would read."""
    with start_engine(options) as engine:
        options, parsed_model, listing = prepare_fit(options, engine)
        previous_run = read_current_run(open_storage(options.out)) if options.out else None
        parsed_model = inherit_cell_keys(options, parsed_model, previous_run)
        plan = plan_run(options, parsed_model, listing.files, previous_run, engine)
        new_batches: list[StoredBatch] = (
            open_batch(plan.files_to_read, parsed_model, engine) if plan.files_to_read else []
        )
        unified_schema, batches = unify_batches([*plan.reused_batches, *new_batches], parsed_model, engine)
        schema = build_result_schema(parsed_model, unified_schema, engine)
        if options.require:
            placeholder = _build_placeholder_result(schema, Scan(engine, parsed_model, [], unified_schema))
            validate_rules(options.require, placeholder.create_snapshot(engine.scratch_directory), options)
        stale_files = [file for batch in batches if batch.is_stale(unified_schema) for file in batch.files]
        file_count = sum(len(batch.files) for batch in batches)
        byte_count, sources = sum(file.size for file in stale_files), get_source_paths(options.source) or []
        return RunPreview(len(stale_files), byte_count, file_count - len(stale_files), sources)


def render_first_statement(options: FitOptions) -> str:
    """Return the SQL of the first aggregation pass over all the files, formatted for reading."""
    with start_engine(options) as engine:
        _, parsed_model, (files, _) = prepare_fit(options, engine)
        return str(
            scan_current_rows(
                files, parsed_model, engine, lambda scan: format_readable_sql(scan, build_first_pass_sql(scan))
            )
        )


def _build_placeholder_result(schema: ResultSchema, empty_scan: Scan) -> ResultSet:
    """Fit one synthetic row, to obtain tables with the columns and types of a real run."""
    model = schema.model
    no_rows = empty_scan.evaluate_terms(pl.DataFrame(schema=to_frame_schema(empty_scan.schema)))
    key_types = no_rows.select(empty_scan.columns.keys).schema
    keys = [pl.Series(name, ["0" if dtype == pl.Binary else 0]).cast(dtype) for name, dtype in key_types.items()]
    values = [np.zeros(1)] * len(schema.variable_names)
    stats = SufficientStats.from_points(np.ones(1, int), np.ones(1), values, values)
    stats = replace(stats, totals=dict.fromkeys(schema.totals, np.zeros(1)))
    cells = KeyedStats(pl.DataFrame([*keys, pl.Series(RESPONSE, [0])]), stats)
    estimator = Estimator(replace(model, se="classical") if model.needs_row_pass else model, schema.x_types, {})
    partitions = FitBatcher(model, schema.calendar, empty_scan.engine).build_single_batch([cells])
    fits = [(partition.fit_indices, estimator.fit_batch(partition.cells)) for partition in partitions]
    tables = build_tables(fits, schema, "") | {"stats": build_table_with_run_id(build_stats_columns(cells, schema), "")}
    metadata = build_metadata(schema, "", RunCounts(model))
    return ResultSet(metadata, dict, None, {name: [table] for name, table in tables.items()})
