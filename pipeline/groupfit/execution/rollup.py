"""Roll-ups: fits for a subset of the keys, or for several results combined, from their stored statistics."""

import os
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import polars as pl

from groupfit.config.addresses import is_s3_url
from groupfit.config.declaration import get_declared_options, validate_known_names
from groupfit.config.model_options import ModelOptions
from groupfit.config.options import Address, RollupOptions
from groupfit.config.validation import parse_model
from groupfit.errors import UsageError, format_names
from groupfit.execution.finalization import publish_run
from groupfit.execution.fitting import GroupFitter
from groupfit.execution.manifest import Manifest, StoredBatch
from groupfit.execution.run_metadata import add_rollup_inputs, build_metadata
from groupfit.results.result_set import ResultSet
from groupfit.results.schema import TIME_TYPES, ResultSchema
from groupfit.results.stats_files import StatsFile, get_column_sql, regroup_stats_files
from groupfit.runtime.engine import Engine, start_engine
from groupfit.runtime.sql import render_sql
from groupfit.scan.batches import FileBatch
from groupfit.sources.columns import ColumnUse, to_frame_schema, unify_schemas
from groupfit.sources.schema.unified_schema import SourceProfile
from groupfit.storage.runs import PublishedRun, open_run
from groupfit.storage.transaction import begin_transaction

X_TYPES = ("float32", "float", "exact", "time")  # in order of increasing precision

type InputSchemas = list[tuple[str, ResultSchema]]  # the address and the schema of each result to roll up


def run_rollup(options: RollupOptions) -> ResultSet:
    """Merge the stored statistics of `options.results` by the keys in `options.by`, then fit and publish them."""
    start_time = time.time()
    with start_engine(options) as engine:
        addresses = [options.results] if isinstance(options.results, str | os.PathLike) else options.results
        if not addresses:
            raise UsageError("A roll-up needs a result; got none.")
        runs = [open_run(address, ["stats"]) for address in addresses]
        if options.out and _resolve_address(options.out) in map(_resolve_address, addresses):
            raise UsageError(
                f"--out {options.out} is one of the results to roll up, whose fits would be lost. "
                "Specify another directory."
            )
        inputs = [(run.storage.address, ResultSchema.from_metadata(run.metadata)) for run in runs]
        _validate_compatible(inputs)
        schema = _merge_schemas(inputs, options.by)
        paths = [run.fetch_table("stats", engine.scratch_directory) for run in runs]
        manifest = _merge_manifests(runs)
        stats = regroup_stats_files(_describe_stats_files(inputs, paths, schema, engine), schema, engine)

        with begin_transaction(options.out, options.keep_runs, engine.scratch_directory) as transaction:
            if transaction:
                transaction.validate_stable_paths(schema.table_names)
            fitter = GroupFitter(schema, engine, transaction)
            fitter.fit_groups(stats)
            fitter.validate_fits("The roll-up")
            metadata = build_metadata(fitter.schema, fitter.recorder.run_id, fitter.counts)
            metadata = add_rollup_inputs(metadata, [run.metadata for run in runs])
            manifest = replace(manifest, checksums=fitter.recorder.persist_tables())
            return publish_run(options, metadata, manifest, fitter.recorder.spools, engine, transaction, start_time)


def _resolve_address(address: Address) -> str:
    """Return the canonical form of a local path or an S3 URL, for comparison."""
    address = os.fspath(address)
    return address.rstrip("/") if is_s3_url(address) else os.path.realpath(os.path.expanduser(address))


def _validate_compatible(inputs: InputSchemas) -> None:
    """Raise a UsageError unless all results have the same model, and their statistics suffice to refit it."""
    first_address, expected_settings = inputs[0][0], _get_shared_settings(inputs[0][1])
    for address, schema in inputs:
        if schema.model.needs_row_pass:
            raise UsageError(
                f"{address}: rollup can't be combined with --se {schema.model.se}. These robust standard errors "
                "require the rows, so they can't be rolled up. Fit the coarser groups from the source data."
            )
        if schema.model.has_shifts and len(inputs) > 1:
            raise UsageError(
                f"{address} has a lag, a lead or a difference, so it can't be combined with other results: a series "
                "may continue from one to the next. Fit their sources together."
            )
        for name, actual in _get_shared_settings(schema).items():
            if actual != expected_settings[name]:
                raise UsageError(
                    f"{first_address} and {address} are different models: "
                    f"{name} is {expected_settings[name]!r} in one and {actual!r} in the other."
                )


def _get_shared_settings(schema: ResultSchema) -> dict[str, object]:
    """Return the settings that all results of a roll-up must share, keyed by their names in error messages."""
    model = schema.model
    date_terms = [term for term, x_type in zip(model.numeric_x, schema.x_types, strict=True) if x_type == "time"]
    # Keys and published tables may differ, and the calendar covers the periods.
    excluded = ("by", "by_file", "covariance", "window", "half_life", "every")
    declared = get_declared_options(ModelOptions)
    return {option.flag: getattr(model, name) for name, option in declared.items() if name not in excluded} | {
        "--y": model.responses,
        "--se": None if model.has_adaptive_se else model.se,
        "the list of x that are dates": date_terms,
        "the list of terms whose differences of dates follow --time-unit": schema.scaled_terms,
        "whether a half-life counts whole buckets, as before 0.4.0,": schema.decays_by_bucket,
        "the window": schema.calendar,
        "whether an observation is a distinct time": model.has_observation_window
        and (schema.format_version >= 3 or not model.every),
        "the time zone": schema.time_zone,
    }


def _merge_schemas(inputs: InputSchemas, by: Sequence[str]) -> ResultSchema:
    """Return the schema of the roll-up: the shared model grouped by `by`, with types that hold those of all inputs."""
    schemas = [schema for _, schema in inputs]
    first = schemas[0]
    # `response` and the window keys are always retained. A key may be given as its term or as its column name.
    terms_by_column = dict(zip(first.group_keys, first.model.keys, strict=True))
    by = [
        name if name in first.model.keys else terms_by_column.get(name, name)
        for name in by
        if name not in first.row_keys[len(first.group_keys) :]
    ]
    for address, schema in inputs:
        try:
            validate_known_names(by, schema.model.keys)
        except UsageError as error:
            raise UsageError(f"--by must be a subset of the keys of {address}. {error}") from None
    by_file = "file" in by and first.model.by_file
    by = [name for name in by if not (by_file and name == "file")]
    se = None if first.model.has_adaptive_se else first.model.se
    overrides = {"by": by, "by_file": by_file, "se": se, "covariance": any(item.model.covariance for item in schemas)}
    if first.model.has_shifts:
        if first.model.by_file and not by_file:
            raise UsageError("The lags of this result are within each file, so its roll-up requires --by file.")
        # The keys that are rolled up still identify the series.
        series_by = [*(term for term in first.model.by if term not in by), *first.model.series_by]
        overrides["series_by"] = list(dict.fromkeys(series_by))
    model = parse_model(**first.model.get_values(ModelOptions) | overrides)
    model = replace(model, has_holdout_x_keys=all(schema.model.has_holdout_x_keys for schema in schemas))
    x_types = tuple(
        min(types, key=X_TYPES.index) for types in zip(*(schema.x_types for schema in schemas), strict=True)
    )
    time_type = None
    if first.time_type:
        [common_dtype] = unify_schemas(
            (address, {ColumnUse(str(model.time), "time"): TIME_TYPES[str(schema.time_type)]})
            for address, schema in inputs
        ).values()
        time_type = next(name for name, dtype in TIME_TYPES.items() if dtype == common_dtype)
    totals = tuple(dict.fromkeys(name for schema in schemas for name in schema.totals))
    level_orders = {term: order for schema in reversed(schemas) for term, order in schema.level_orders.items()}
    return ResultSchema(
        model,
        x_types,
        time_type,
        first.time_zone,
        totals,
        level_orders,
        first.scaled_terms,
        decays_by_bucket=first.decays_by_bucket,
    )


def _merge_manifests(runs: list[PublishedRun]) -> Manifest:
    """Return a manifest of the inputs of all `runs`. Raise a UsageError if two runs share an input."""
    addresses_by_input: dict[str, str] = {}
    batches: list[StoredBatch] = []
    in_memory_run_ids = []
    for run in runs:
        manifest = Manifest.from_dict(run.manifest_content)
        assert manifest  # otherwise the checksum of `stats` could not have been verified
        input_names = [file.real_path for file in manifest.files]
        input_names += [f"the data of run {run_id}" for run_id in manifest.in_memory_run_ids]
        if shared_names := [name for name in input_names if name in addresses_by_input]:
            raise UsageError(
                f"{addresses_by_input[shared_names[0]]} and {run.storage.address} share an input file, "
                f"whose rows would count twice: {format_names(shared_names, 3)}."
            )
        addresses_by_input |= dict.fromkeys(input_names, run.storage.address)
        batches.append(FileBatch(manifest.files, SourceProfile("", {}, {})))
        in_memory_run_ids += manifest.in_memory_run_ids
    return Manifest(None, batches, {}, in_memory_run_ids)


def _describe_stats_files(
    inputs: InputSchemas, paths: list[Path], schema: ResultSchema, engine: Engine
) -> list[StatsFile]:
    """Return each input's `stats` file, with SQL for its totals and for its keys cast to common types."""
    uses = [ColumnUse(key, "key") for key in schema.group_keys]
    for key in schema.model.cell_keys:  # error messages name a level by its term
        uses.append(ColumnUse(key.term, "level") if key.value_kind == "level" else ColumnUse(key.name, "key"))
    key_columns, key_types = [], []
    for (address, stored), path in zip(inputs, paths, strict=True):
        columns = [stored.group_keys[stored.model.keys.index(term)] for term in schema.model.keys]
        columns += [get_column_sql(stored, name) for name in schema.cell_columns]
        file_schema = pl.scan_parquet(path, glob=False, hive_partitioning=False).collect_schema()
        key_columns.append(columns)
        key_types.append((address, {use: file_schema[name] for use, name in zip(uses, columns, strict=True)}))
    common_types = to_frame_schema(unify_schemas(key_types))
    sql_types = list(map(str, engine.infer_column_types("FROM source", common_types).values())) if uses else []
    return [
        StatsFile(
            path,
            [
                render_sql(t"{name:identifier}::{sql_type:sql}")
                for name, sql_type in zip(columns, sql_types, strict=True)
            ],
            [get_column_sql(stored, name) if name in stored.totals else "0e0" for name in schema.totals],
        )
        for path, columns, (_, stored) in zip(paths, key_columns, inputs, strict=True)
    ]
