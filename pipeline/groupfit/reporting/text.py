"""Text output: tables for the terminal, and a run's summary as text or as HTML for a notebook."""

from collections.abc import Iterable, Sequence
from html import escape
from itertools import islice
from typing import Any

# These are slow to import, and `groupfit --help` imports this module.
lazy import polars as pl
lazy from rich.cells import cell_len

from groupfit.config.spelling import format_options, translate_options
from groupfit.errors import escape_unprintable, format_count, format_names
from groupfit.estimation.status import STATUS_DESCRIPTIONS, Status, has_no_estimates
from groupfit.reporting.descriptions import (
    describe_model_options,
    format_formula,
    suggest_undefined_y_remedies,
)
from groupfit.storage.metadata import RunMetadata
lazy from groupfit.results.export import to_display_rows
lazy from groupfit.results.result_set import ResultSet

PREVIEW_ROW_COUNT = 10
MAX_CELL_WIDTH = 40
MAX_FORMULA_TERMS = 12  # terms in each part of a printed formula


def _format_cell(value: Any) -> str:
    """Return `value` as printable text, with floats rounded to six significant digits."""
    return escape_unprintable("NULL" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value))


def format_table(header: Sequence[str], rows: Sequence[Sequence[Any]], max_width: int | None = None) -> str:
    """Return `rows` in aligned columns, with cells truncated to `max_width`. rich's Table is 35 times slower."""

    def truncate_cell(value: Any) -> str:
        text = _format_cell(value)
        return text if max_width is None or len(text) <= max_width else text[: max_width - 1] + "…"

    lines: list[list[str]] = [[] for _ in range(len(rows) + 2)]
    for index, name in enumerate(header):
        values = [row[index] for row in rows]
        cells = [truncate_cell(name), "", *map(truncate_cell, values)]
        width = max(map(cell_len, cells))
        cells[1] = "-" * width
        is_numeric = any(isinstance(value, int | float) for value in values) or all(value is None for value in values)
        for line, text in zip(lines, cells, strict=True):
            padding = " " * (width - cell_len(text))
            line.append(padding + text if is_numeric else text + padding)
    return "\n".join("  ".join(line).rstrip() for line in lines)


def format_frame(frame: pl.DataFrame, max_width: int | None = None) -> str:
    """Return `frame` in aligned columns, with cells truncated to `max_width`."""
    return format_table(frame.columns, to_display_rows(frame), max_width)


def format_status_counts(metadata: RunMetadata) -> str:
    """Return the number of fits with each status, as one line."""
    counts = metadata.groups_by_status
    listing = ", ".join(f"{count:,} {status}" for status, count in counts.items())
    return f"{listing}. No group has a fit" if has_no_estimates(counts) else listing


def _get_fit_noun(metadata: RunMetadata) -> str:
    """Return the noun for one row of `fits`: fit, window or group. run.json counts them all as `groups`."""
    model = metadata.model
    return "fit" if len(model["y"]) > 1 else "window" if metadata.time_type else "group"


def format_run_change(metadata: RunMetadata) -> str:
    """Return the change in the number of files, rows and fits since the previous run, or "" without one."""
    if not (delta := metadata.since_last_run):
        return ""
    counts = {"file": delta["files"], "row": delta["rows_used"], _get_fit_noun(metadata): delta["groups"]}
    return ", ".join(("+" if count >= 0 else "") + format_count(count, noun) for noun, count in counts.items())


def describe_run(result_set: ResultSet) -> dict[str, str]:
    """Return, by label, the model and its input counts. Both the CLI summary and the report start with these."""
    metadata, schema = result_set.metadata, result_set.schema
    model = schema.model
    facts = {"Model": format_formula(model, MAX_FORMULA_TERMS)} | describe_model_options(
        model, "time" in schema.x_types
    )
    if read_options := {name: value for name, value in metadata.reading.items() if value}:
        facts["Reading"] = format_options(**read_options)
    if schema.time_zone != "UTC" and not metadata.reading.get("time_zone"):
        facts["Zone"] = schema.time_zone
    facts["Rows"] = _format_row_counts(metadata, len(model.y))
    facts[f"{_get_fit_noun(metadata).capitalize()}s"] = f"{metadata.groups:,}: {format_status_counts(metadata)}"
    if metadata.since_last_run:
        facts["Change"] = f"{format_run_change(metadata)} since the last run"
    if metadata.files_read or metadata.files_reused:
        facts["Files"] = f"{metadata.files_read:,} read, {metadata.files_reused:,} reused"
        if metadata.first_ignored:
            facts["Files"] += f", {metadata.files_ignored:,} not data (such as {metadata.first_ignored[0]})"
    if metadata.skipped_rules:
        facts["Rules"] = f"{len(metadata.skipped_rules)} skipped"
    return facts | _describe_key_mismatches(metadata)


def _describe_key_mismatches(metadata: RunMetadata) -> dict[str, str]:
    """Return, by label, the rows without a match in a lookup table, and the keys that differ only in case."""
    facts = {}
    if unmatched := metadata.unmatched:
        facts["No match"] = "; ".join(
            f"{format_count(entry['rows'], 'row')} in {entry['lookup']}, "
            f"such as {format_names([str(entry['example'])])}"
            for entry in unmatched
        )
    if case_variant_keys := metadata.keys_differing_in_case:
        facts["Keys"] = (
            f"some values of {format_names(case_variant_keys)} differ only in letter case, and are groups of their own"
        )
    return facts


def list_notices(result_set: ResultSet) -> list[str]:
    """Return the parts of a run's summary that need attention, as lines for a job's log."""
    metadata = result_set.metadata
    notices = [f"{label}: {text}." for label, text in _describe_key_mismatches(metadata).items()]
    if metadata.first_ignored:
        count = format_count(metadata.files_ignored, "file")
        notices.append(f"Ignored {count} as not data, such as {metadata.first_ignored[0]}.")
    if metadata.rows_replaced:
        notices.append(f"Replaced {format_count(metadata.rows_replaced, 'row')} by later rows with the same key.")
    if metadata.total_rows:
        notices.append(f"Left out {format_count(metadata.total_rows, 'row')} of totals.")
    for name, description in describe_statuses(result_set).items():
        if name != Status.ok.name:
            count = format_count(metadata.groups_by_status[name], _get_fit_noun(metadata))
            notices.append(f"{name}: {description} ({count})")
    return notices


def _format_row_counts(metadata: RunMetadata, response_count: int) -> str:
    """Return the numbers of rows used, dropped and held out, as one line."""
    text = f"{metadata.rows_used:,} used, {metadata.rows_dropped:,} dropped"
    if undefined := metadata.rows_undefined:
        text += f" ({undefined:,} for an undefined y)"
    if metadata.model.get("holdout"):
        text += f", {metadata.rows_held_out:,} held out"
    if metadata.rows_unscored:
        text += f", {metadata.rows_unscored:,} not scored"
    if response_count > 1:
        text += f", over {response_count} responses"
    if metadata.rows_replaced:
        text += f", {format_count(metadata.rows_replaced, 'row')} replaced"
    if metadata.total_rows:
        text += f", {format_count(metadata.total_rows, 'row')} of totals left out"
    return text


def describe_statuses(result_set: ResultSet) -> dict[str, str]:
    """Return a description of each status in the result, with remedies for `y_undefined`."""
    descriptions = {
        name: translate_options(STATUS_DESCRIPTIONS[Status[name]]) for name in result_set.metadata.groups_by_status
    }
    if (name := Status.y_undefined.name) in descriptions:
        model = result_set.schema.model
        responses = model.responses
        if result_set.schema.has_multiple_responses:
            affected = (
                fits["response"].filter(fits["status"] == name).unique() for fits in result_set.iter_frames("fits")
            )
            responses = sorted({response for batch_responses in affected for response in batch_responses})
        descriptions[name] += f" {suggest_undefined_y_remedies(model, responses)}"
    return descriptions


def _build_previews(result_set: ResultSet) -> list[pl.DataFrame]:
    """Return the first rows and main columns of `fits` and, if they are stored, of `terms` and `tests`."""
    schema, model = result_set.schema, result_set.schema.model
    fit_columns = ["n", "status"]
    if model.has_one_slope:
        fit_columns += ["slope", "slope_se"] if model.absorb else ["intercept", "slope", "slope_se"]
    if model.response_family.is_least_squares:
        fit_columns += ["r2", "sse"] if model.has_one_slope else ["r2", "sigma", "sse"]
    elif model.loss == "huber":
        fit_columns += ["sigma", "n_downweighted"]
    else:
        fit_columns += ["deviance", model.response_family.parameter_column or "dispersion"]
    if model.endogenous:
        fit_columns.append("first_stage_f")
    if model.holdout or model.backtest:
        fit_columns += ["holdout_rmse", "holdout_p"]
        if schema.format_version >= 4:
            fit_columns += ["holdout_bias", "holdout_bias_p"]
    columns_by_table = {
        "fits": fit_columns,
        "terms": ["term", "estimate", "se", "t", "p", *(["relative_to"] if model.has_categories else [])],
        "tests": ["test", "estimate", "se", "f", "df", "p"],
    }
    return [
        frame.select([frame[column] for column in [*schema.row_keys, *columns_by_table[name]]]).head(PREVIEW_ROW_COUNT)
        for name in columns_by_table
        if name in schema.table_names
        for frame in islice(result_set.iter_frames(name), 1)
    ]


def _format_omitted_count(result_set: ResultSet) -> str:
    """Return a line with the number of fits that the preview omits, or "" if it omits none."""
    return (
        f"… and {result_set.metadata.groups - PREVIEW_ROW_COUNT:,} more"
        if result_set.metadata.groups > PREVIEW_ROW_COUNT
        else ""
    )


def _build_footer_lines(result_set: ResultSet) -> list[str]:
    """Return the descriptions of statuses other than `ok`, and the output location or a hint to pass --out."""
    lines = [
        f"{name}: {description}"
        for name, description in describe_statuses(result_set).items()
        if name != Status.ok.name
    ]
    if result_set.run is None:
        return [*lines, f"Nothing was written. Add {format_options(out='DIR')} to publish."]
    files = ", ".join(f"{name}.parquet" for name in result_set.schema.table_names)
    return [*lines, f"Published to {result_set.run.storage.address}: {files} and run.json."]


def format_summary_text(result_set: ResultSet) -> str:
    """Return a run's summary for the terminal."""
    fits, *others = (format_frame(frame, MAX_CELL_WIDTH) for frame in _build_previews(result_set))
    facts = describe_run(result_set)
    width = max(7, *map(len, facts))
    header = "\n".join(f"{label:<{width}} {escape_unprintable(text)}" for label, text in facts.items())
    footer = "\n".join(map(escape_unprintable, _build_footer_lines(result_set)))
    return "\n\n".join([header, f"{fits}\n{_format_omitted_count(result_set)}".rstrip(), *others, footer])


def format_summary_html(result_set: ResultSet) -> str:
    """Return a run's summary as HTML for a notebook."""

    def format_rows(lines: Iterable[Sequence[Any]], tag: str = "td") -> str:
        return "".join(
            f"<tr>{''.join(f'<{tag}>{escape(_format_cell(value))}</{tag}>' for value in line)}</tr>" for line in lines
        )

    header = "".join(f"<div><b>{label}</b> {escape(text)}</div>" for label, text in describe_run(result_set).items())
    fits, *others = (
        f"<table><thead>{format_rows([frame.columns], 'th')}</thead>"
        f"<tbody>{format_rows(to_display_rows(frame))}</tbody></table>"
        for frame in _build_previews(result_set)
    )
    footer = "".join(f"<p>{escape(line)}</p>" for line in _build_footer_lines(result_set))
    body = f"{header}{fits}<p>{_format_omitted_count(result_set)}</p>{''.join(others)}{footer}"
    # The classes keep a notebook from reading $…$ in users' text as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'
