"""The `predict` command: open a stored result and the new rows, and write or return their predictions."""

import re
from dataclasses import replace

import polars as pl

from groupfit.aggregation.sufficient_stats import make_key_names
from groupfit.config.model import Model
from groupfit.config.options import PredictionOptions, ReadOptions
from groupfit.config.renames import merge_renames
from groupfit.config.spelling import format_options
from groupfit.config.validation import parse_options
from groupfit.errors import DataError, GroupfitError, UsageError
from groupfit.execution.manifest import list_input_files, validate_output_address
from groupfit.expressions.parsed_model import OptionTerm, ParsedModel
from groupfit.formula.r_syntax import parse_log_or_sqrt
from groupfit.prediction.output_frames import iter_output_frames
from groupfit.prediction.scoring import ResultScorer, make_scoring_model
from groupfit.prediction.summary import PredictionSummary
from groupfit.prediction.totals import iter_total_frames, list_extra_keys
from groupfit.results.export import export_frames
from groupfit.results.result_set import ResultSet, open_result_set
from groupfit.runtime.engine import Engine, start_engine
from groupfit.scan.batches import open_batch, scan_files
from groupfit.scan.lookups import load_lookups
from groupfit.scan.relation import Scan
from groupfit.sources.discovery.listing import discover_files, exclude_lookup_files
from groupfit.sources.files import SourceFile
from groupfit.sources.requirements import Header
from groupfit.sources.schema.format_selection import open_file_groups
from groupfit.storage.atomic_file import write_atomically


def run_prediction(options: PredictionOptions) -> tuple[pl.DataFrame | None, PredictionSummary]:
    """Score each row of the source with its group's fit. Return the output, unless it goes to --out, and a summary."""
    with start_engine(options) as engine:
        result_set = open_result_set(options.result, ["stats", "fits"])
        model, fitted_files = result_set.schema.model, {file.real_path: file for file in list_input_files(result_set)}
        # A file that was fitted keeps its label, by whichever path it is reached now.
        files = [
            replace(file, label=fitted_files.get(file.real_path, file).label)
            for file in discover_files(options.source).files
        ]
        files = exclude_lookup_files(files, options.join or result_set.metadata.reading.get("join", ()))
        new_files = [file for file in files if file.real_path not in fitted_files]
        _validate_model(model, options)
        scorer, sum_by = ResultScorer(result_set, engine), list(dict.fromkeys(options.sum_by))

        read_options = _merge_read_options(options, result_set, has_new_files=bool(new_files))
        parsed_model = ParsedModel.from_model(
            make_scoring_model(model, keeps_counts=bool(sum_by)),
            read_options,
            engine,
            is_prediction=True,
            text_levels=scorer.text_levels,
            extra_keys=list_extra_keys(model, sum_by) if sum_by else (),
        )
        predicted_options = ("x", "endogenous") if options.inverse else ("y",)
        parsed_model = replace(
            parsed_model,
            optional_options=(*predicted_options, "weights", "counts", "cluster-by"),
            scaled_terms=result_set.schema.scaled_terms,
            keeps_empty_text=not result_set.metadata.empty_text_is_missing,
        )
        if options.join or not (read_options.join and _has_lookup_columns(files, parsed_model, engine)):
            parsed_model = load_lookups(parsed_model, engine)
        if model.by_file and "file" not in model.by and _has_file_column(new_files, parsed_model, engine):
            terms = {OptionTerm("by", "file", "key"): None} | parsed_model.terms
            parsed_model = replace(_drop_file_key(parsed_model), terms=terms)

        def score_scan(scan: Scan) -> tuple[pl.DataFrame | None, PredictionSummary]:
            _reconcile_text_rules(scorer, scan, result_set.metadata.format_version)
            summary = PredictionSummary(model, options.inverse)
            frames = (
                iter_total_frames(scorer, scan, sum_by, summary)
                if sum_by
                else iter_output_frames(scorer, scan, summary)
            )
            if not options.out:
                return pl.concat(frames).cast({} if sum_by else {"fit_status": pl.String}), summary
            lookup_files = [file for join in scan.parsed_model.joins for file in join.files]
            validate_output_address(options.out, [*fitted_files.values(), *scan.files, *lookup_files])
            with write_atomically(options.out, engine.scratch_directory) as path:
                export_frames(frames, str(options.out), path)
            return None, summary

        outcome = scan_files(files, parsed_model, engine, score_scan)
        assert outcome
        return outcome


def _validate_model(model: Model, options: PredictionOptions) -> None:
    """Raise a UsageError if `model` doesn't support --inverse or --sum-by."""
    if options.inverse and options.sum_by:
        raise UsageError("--inverse can't be combined with --sum-by, which adds predictions of y.")
    if options.sum_by and model.loss == "huber":
        raise UsageError(
            "--sum-by can't add the predictions of a fit with --loss huber: they discount the outliers, which a total "
            "includes. Use a fit without --loss huber."
        )
    if options.inverse and not model.has_one_slope:
        raise UsageError("--inverse requires a model with one x and no categories, poly() or varying slopes.")
    for y in model.y if options.sum_by else ():
        function, argument = parse_log_or_sqrt(y)
        if function == "log":
            raise UsageError(
                f'--sum-by can\'t add predictions of "{y}": a sum of logarithms is not the logarithm of a total, and '
                f"exp(predicted) is below the mean. Fit {format_options(y=argument, family='poisson')} instead, whose "
                "coefficients are on the same log scale."
            )


def _drop_file_key(parsed_model: ParsedModel) -> ParsedModel:
    """Return `parsed_model` without the key that holds the name of each file."""
    return replace(parsed_model, model=replace(parsed_model.model, by_file=False))


def _has_file_column(files: list[SourceFile], parsed_model: ParsedModel, engine: Engine) -> bool:
    """Return whether any of `files` has a column `file`, which then names each row's group in a --by-file result."""
    file_groups = open_file_groups(files, _drop_file_key(parsed_model), engine) if files else []
    columns = [use.column for group in file_groups for use in group.types if use.role == "carried"]
    return bool(Header(columns).find_indexes("file"))


def _has_lookup_columns(files: list[SourceFile], parsed_model: ParsedModel, engine: Engine) -> bool:
    """Return whether the first of `files` itself has the columns that the fit took from its lookups."""
    try:
        return bool(open_batch(files[:1], _drop_file_key(parsed_model), engine))
    except GroupfitError:
        return False


def _merge_read_options(options: PredictionOptions, result_set: ResultSet, has_new_files: bool) -> ReadOptions:
    """Return the read options of the fit, overridden by `options`. Its file layout applies only to its own files."""
    stored = result_set.metadata.reading | {"time_zone": result_set.schema.time_zone}
    if has_new_files:
        stored |= dict.fromkeys(["separator", "encoding", "first_line", "last_line", "sheet"])
    overrides = {name: value for name, value in options.get_values(ReadOptions).items() if value}
    overrides["rename"] = merge_renames(stored.get("rename", ()), options.rename)
    return parse_options(ReadOptions, **stored | overrides)


def _reconcile_text_rules(scorer: ResultScorer, scan: Scan, format_version: int) -> None:
    """Normalize the result's keys as `scan` normalizes text. Raise a DataError if it parses time zones differently."""
    parsed_types = {use: group.get_format(use).dtype for group in scan.file_groups for use in group.format_names}
    group_keys = make_key_names(len(scorer.schema.group_keys))
    for key_name, column in scan.parsed_model.get_plain_key_columns(scan.schema).items():
        if key_name in group_keys and any(use.column == column and use.role == "key" for use in parsed_types):
            scorer.index.normalize_key(key_name, column)
    model = scorer.schema.model
    has_zoned_text = any(getattr(dtype, "time_zone", None) for dtype in parsed_types.values())
    converts_time_zone = re.search(r"(?i)time ?zone", " ".join([*model.x, *model.y, *model.by]))
    if format_version == 1 and has_zoned_text and converts_time_zone:
        raise DataError(
            "This result is from groupfit 0.1.0, which parsed time zones in text differently. Fit it again."
        )
