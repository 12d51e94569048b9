"""Validation that a fit doesn't count rows twice: once on their own, and once within a subtotal row."""

from collections.abc import Iterator

from groupfit.config.spelling import format_options
from groupfit.errors import DataError, format_names
from groupfit.runtime.engine import Engine
from groupfit.runtime.sql import render_sql
from groupfit.scan.relation import Scan
from groupfit.sources.columns import SUBTOTAL_COLUMN
from groupfit.sources.reader import SubtotalRule
from groupfit.sources.schema.file_groups import FileGroup


def validate_subtotals_excluded(scan: Scan) -> None:
    """Raise DataError, suggesting a --where, if the fit keeps both subtotal rows and other rows of a file."""
    where = scan.parsed_model.model.where
    for group in scan.file_groups:
        table = group.reader.text_table
        for index, rule in table.subtotals.items() if table else ():
            if not where or len(set(_iter_kept_subtotal_flags(scan, group.select_files([index])))) > 1:
                condition = _render_exclusion(rule, scan.engine)
                condition = render_sql(t"({where:sql}) AND {condition:sql}") if where else condition
                example = f"such as {format_names([rule.example_label])}" if rule.pattern else "the rows with nothing"
                raise DataError(
                    f"{rule.display_path} has subtotals, {example} in column {format_names(rule.columns.values(), 1)}, "
                    f"so its rows would count twice. Exclude them with {format_options(where=condition)}"
                )


def _iter_kept_subtotal_flags(scan: Scan, group: FileGroup) -> Iterator[bool]:
    """For each frame of `group`, yield True if --where keeps subtotal rows, and False if it keeps other rows."""
    for load_frame in group.reader.iter_loaders({}):
        for rows in load_frame().partition_by(SUBTOTAL_COLUMN):
            if len(scan.evaluate_terms(group.load_typed_frame(scan.schema, scan.unified_schema.time_zone, rows.clone))):
                yield rows[SUBTOTAL_COLUMN][0]


def _render_exclusion(rule: SubtotalRule, engine: Engine) -> str:
    """Return a SQL condition that holds for every row except the subtotals, also where the label is NULL."""
    keywords = engine.collect_query("SELECT keyword_name FROM duckdb_keywords() WHERE keyword_category <> 'unreserved'")
    comparison = t"NOT ILIKE {rule.pattern}" if rule.pattern else t"<> ''"
    conditions = []
    for name in (" ".join(name.split()) for name in rule.columns.values()):
        needs_quotes = not name.isidentifier() or name.lower() in keywords.to_series()
        column = t"{name:identifier}" if needs_quotes else t"{name:sql}"
        conditions.append(render_sql(t"coalesce({column}, '') {comparison}"))
    return " AND ".join(conditions)
