"""DuckDB views of a run: its stored tables, and the views derived from them by the statements in sql/views/."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from statistics import NormalDist
from string.templatelib import Template
from typing import NamedTuple

import duckdb

from groupfit.config.covariance_types import DEFAULT_LAGS_SQL
from groupfit.results.alarms import build_alarms_sql
from groupfit.results.schema import (
    BASE_LEVEL_COLUMN,
    CARRIES_DROPPED_COLUMN,
    SINGLE_X_COLUMNS,
    TERM_STATISTICS,
    WINDOW_COLUMNS,
    ResultSchema,
    rename_reserved_key,
)
from groupfit.runtime.file_names import TABLE_NAMES
from groupfit.runtime.sql import build_key_match_sql, render_sql, render_sql_file
from groupfit.storage.metadata import RunMetadata
lazy from groupfit.estimation.status import MIN_FIRST_STAGE_F
lazy from groupfit.results.sql_functions import register_sql_functions  # scipy is slow to import

VIEW_NAMES = ("runs", "changes", "pooled", "adjusted", "alarms")
# The columns that views add beside the keys. A key of the same name gets the suffix `_key` there.
DERIVED_COLUMNS = ("previous_estimate", "previous_se", "change", "q", "shrunk", "shrunk_se")
MISSING_DF_SQL = t"NULL::DOUBLE AS df"


class RunSnapshot(NamedTuple):
    """A run's metadata, with lazy access to its tables and to the runs before it."""

    metadata: RunMetadata
    get_table_sql: Callable[[str], str]  # may download or verify the table first
    load_earlier_runs: Callable[[], Sequence[RunSnapshot]] = list  # the retained runs, newest first

    @property
    def schema(self) -> ResultSchema:
        return ResultSchema.from_metadata(self.metadata)


def create_views(database: duckdb.DuckDBPyConnection, runs: Mapping[str, RunSnapshot], sql: str) -> None:
    """Create the views that `sql` mentions, or all if it mentions none. `runs` maps SQL schema names to runs."""
    names = set(re.findall(r"\w+", sql.lower()))
    if not names & {*TABLE_NAMES, *VIEW_NAMES}:
        names |= {*TABLE_NAMES, *VIEW_NAMES}
    if names & {"pooled", "adjusted", "alarms", "t_p"}:
        register_sql_functions(database)
    for schema_name, run in runs.items():
        _create_run_views(database, run, schema_name, names)


def _create_run_views(database: duckdb.DuckDBPyConnection, run: RunSnapshot, schema_name: str, names: set[str]) -> None:
    """Create those views of `run` that are in `names`, in the SQL schema `schema_name`."""
    builders: dict[str, Callable[[], str]] = {
        name: partial(_build_stored_table_sql, run, name) for name in run.schema.table_names
    }
    builders["terms"] = lambda: build_terms_sql(run.schema, run.get_table_sql)
    builders |= {
        "runs": lambda: _build_runs_sql([run, *run.load_earlier_runs()]),
        "changes": lambda: _build_changes_sql(database, run, run.load_earlier_runs()),
        "pooled": lambda: _build_pooled_sql(run.schema, _build_moderated_sql(run, "estimate", "se", "df")),
        "adjusted": lambda: _build_adjusted_sql(run),
    }
    if run.schema.model.backtest:
        builders["alarms"] = lambda: build_alarms_sql(run.schema, run.get_table_sql("fits"), run.get_table_sql("stats"))
    # A schema named after one of DuckDB's built-in catalogs would be ambiguous, so that catalog is used instead.
    if schema_name.lower() in ("memory", "temp"):
        prefix = t"{schema_name:identifier}.main"
    else:
        prefix = t"memory.{schema_name:identifier}"
        database.execute(render_sql(t"CREATE SCHEMA IF NOT EXISTS {prefix}"))
    view_type = t"TEMP VIEW" if schema_name.lower() == "temp" else t"VIEW"
    for name in builders.keys() & names:
        database.execute(render_sql(t"CREATE {view_type} {prefix}.{name:identifier} AS {builders[name]():sql}"))


def _build_stored_table_sql(run: RunSnapshot, name: str) -> str:
    return render_sql(t"FROM {run.get_table_sql(name):sql}")


def _has_term_df(schema: ResultSchema) -> bool:
    return schema.format_version >= 4


def build_terms_sql(schema: ResultSchema, get_table_sql: Callable[[str], str]) -> str:
    """Return SQL for `terms`, with the columns that a model with one x or an earlier format doesn't store."""
    if not schema.has_terms_table:
        terms = _build_unpivot_sql(schema, get_table_sql("fits"), [*TERM_STATISTICS, "run_id"])
        return render_sql(t"FROM (SELECT * EXCLUDE run_id, {_list_ratios(schema):sql} run_id FROM ({terms:sql}))")
    added = t"" if _has_term_df(schema) else t"{_list_ratios(schema):sql} {MISSING_DF_SQL}"
    # The subquery renames an added column if a key has its name.
    return render_sql(t"FROM (SELECT *, {added} FROM {get_table_sql('terms'):sql})")


def _list_ratios(schema: ResultSchema) -> str:
    """Return the select items of the ratios, each followed by a comma. A ratio that overflows is NULL."""
    return " ".join(
        render_sql(t"nullif(exp({statistic:identifier}), 'inf') AS {name:identifier},")
        for name, statistic in schema.ratio_columns.items()
    )


def _build_unpivot_sql(
    schema: ResultSchema, fits_sql: str, columns: Sequence[str], key_aliases: Mapping[str, str] | None = None
) -> str:
    """Return SQL that unpivots the fits of a model with one x into `terms`, with the keys, `term` and `columns`."""
    terms = ["intercept", "slope"] if schema.model.has_intercept else ["slope"]
    aliases = key_aliases or {key: key for key in schema.row_keys}
    selected = [t"{key:identifier} AS {alias:identifier}" for key, alias in aliases.items()]
    selected.append(t"unnest([{schema.common_terms}]) AS term")
    for name in columns:
        if name == "df" and not _has_term_df(schema):
            selected.append(MISSING_DF_SQL)
        elif name in TERM_STATISTICS:
            source_columns = [SINGLE_X_COLUMNS[term][name] for term in terms]
            selected.append(t"unnest([{source_columns:identifier}]) AS {name:identifier}")
        else:
            selected.append(t"{name:identifier}")
    return render_sql(t"SELECT {selected} FROM {fits_sql:sql}")


def _get_key_aliases(schema: ResultSchema) -> dict[str, str]:
    """Map each row key to its name inside a view. Group keys become key0, key1, …, which collide with no column."""
    return {key: f"key{index}" if index < len(schema.group_keys) else key for index, key in enumerate(schema.row_keys)}


def _get_output_key_names(schema: ResultSchema) -> dict[str, str]:
    """Map each key alias to the name under which a view outputs it."""
    aliases = _get_key_aliases(schema)
    return {alias: rename_reserved_key(key, DERIVED_COLUMNS) for key, alias in aliases.items()}


def _build_aliased_terms_sql(run: RunSnapshot, *term_columns: str, fit_columns: Sequence[str] = ()) -> str:
    """Return SQL for each term's aliased keys, `term`, `term_columns`, and the `fit_columns` of its fit."""
    schema = run.schema
    aliases = _get_key_aliases(schema)
    if not schema.has_terms_table:
        return _build_unpivot_sql(schema, run.get_table_sql("fits"), [*term_columns, *fit_columns], aliases)
    selected = [*(t"t.{key:identifier} AS {alias:identifier}" for key, alias in aliases.items()), t"t.term"]
    if schema.model.has_categories:
        selected.append(t"coalesce(t.relative_to, '') AS relative_to")
    selected += [
        MISSING_DF_SQL if name == "df" and not _has_term_df(schema) else t"t.{name:identifier}" for name in term_columns
    ]
    selected += [t"f.{name:identifier}" for name in fit_columns]
    query = t"SELECT {selected} FROM {run.get_table_sql('terms'):sql} AS t"
    if fit_columns:
        condition = build_key_match_sql([(t"t.{key:identifier}", t"f.{key:identifier}") for key in aliases])
        query += t" JOIN {run.get_table_sql('fits'):sql} AS f ON {condition:sql}"
    return render_sql(query)


def _build_runs_sql(runs: list[RunSnapshot]) -> str:
    """Return SQL for the view `runs`, from snapshots that are ordered newest first."""

    def build_row(age: int, metadata: RunMetadata) -> Template:
        counts = [metadata.rows_used, metadata.rows_dropped, metadata.groups]
        counts += [metadata.groups_by_status.get("ok", 0), metadata.file_count]
        return t"({age}, {metadata.run_id}, {metadata.finished_at}, {counts})"

    return render_sql_file("views/runs", rows=[build_row(age, run.metadata) for age, run in enumerate(runs)])


def _build_changes_sql(
    database: duckdb.DuckDBPyConnection, run: RunSnapshot, earlier_runs: Sequence[RunSnapshot]
) -> str:
    """Return SQL for the view `changes`. If the previous run has other keys, or there is none, every term is new."""
    current = _build_aliased_terms_sql(run, "estimate", "se")
    if earlier_runs and earlier_runs[0].metadata.keys == run.metadata.keys:
        previous = _build_aliased_terms_sql(earlier_runs[0], "estimate", "se")
    else:
        previous = render_sql(t"{current:sql} LIMIT 0")
    relations = map(database.sql, (current, previous))
    column_types = [dict(zip(relation.columns, map(str, relation.types), strict=True)) for relation in relations]

    def build_key_pair(alias: str) -> list[Template]:
        key_types = {types[alias] for types in column_types}  # a key becomes text once one of its values needs that
        cast = t"::VARCHAR" if len(key_types) > 1 and "VARCHAR" in key_types else t""
        return [t"now.{alias:identifier}{cast}", t"before.{alias:identifier}{cast}"]

    names = _get_output_key_names(run.schema)
    keys = [t"coalesce({build_key_pair(alias)}) AS {name:identifier}" for alias, name in names.items()]
    has_base_levels = all(BASE_LEVEL_COLUMN in types for types in column_types)
    return render_sql_file(
        "views/changes",
        keys=[*keys, t"coalesce(now.term, before.term) AS term"],
        current=current,
        previous=previous,
        key_match=build_key_match_sql([build_key_pair(alias) for alias in names]),
        has_same_base=t"now.relative_to = before.relative_to" if has_base_levels else True,
    )


def _list_comparison_keys(schema: ResultSchema, by_base_level: bool = False) -> list[str]:
    """Return the columns within whose values groups are compared: response, window end, base level and term.

    Windows that end together need not start together, so the start is not among them.
    """
    keys = [key for key in schema.row_keys[len(schema.group_keys) :] if key != WINDOW_COLUMNS[0]]
    return [*keys, BASE_LEVEL_COLUMN, "term"] if by_base_level and schema.model.has_categories else [*keys, "term"]


def _has_carries_dropped_column(schema: ResultSchema) -> bool:
    return schema.has_terms_table and schema.format_version >= 3


class _SeUncertainty(NamedTuple):
    """SQL expressions for the sampling distribution of a term's standard error."""

    scale: Template  # the estimated factor of the standard error: σ, or else se·√n
    df: Template  # the degrees of freedom of `scale`
    fit_columns: list[str]  # the columns of `fits` that the expressions read
    bias: Template = t"1"  # E[estimated variance] / true variance


def _build_se_uncertainty(schema: ResultSchema) -> _SeUncertainty:
    """Return the scale, degrees of freedom and bias of the model's type of standard error."""
    model = schema.model
    if model.se == "classical":
        if model.response_family.is_least_squares:  # only their errors are proportional to `sigma`
            return _SeUncertainty(t"sigma", t"df_resid", ["sigma", "df_resid"])
        if model.response_family.has_estimated_dispersion:
            return _SeUncertainty(t"se * sqrt(n)", t"df_resid", ["n", "df_resid"])
        return _SeUncertainty(t"se * sqrt(n)", t"1e6", ["n"])

    def build_sandwich(nominal_df: Template, column: str, bias: Template = t"1") -> _SeUncertainty:
        max_df = t"df_resid" if column == "df_resid" else t"least({column:identifier} - 1, df_resid)"
        # A term that rests on m = df + 1 effective units has a variance that is too low by about (m − 1) / m.
        effective_df = t"CASE WHEN df < {max_df} THEN df END"
        # Satterthwaite's df. A score is x times a residual, and its heavy tails add 3/n if both are normal.
        df = t"round(least(1 / (1 / greatest({nominal_df}, 1) + 3 / n), {effective_df}), 1)"
        bias = t"({bias}) * coalesce(1 - 1 / ({effective_df} + 1), 1)"
        return _SeUncertainty(t"se * sqrt(n)", df, list({"n", "df_resid", column}), bias)

    if model.cluster_by:
        return build_sandwich(t"n_clusters - 1", "n_clusters")
    if model.se == "newey-west" and schema.format_version >= 3:
        # Fixed-b moments of the Bartlett estimator, with b = (lags + 1) / n_times (Kiefer and Vogelsang 2005).
        lags = t"{DEFAULT_LAGS_SQL:sql}" if model.lags is None else t"{model.lags}"
        b = t"(({lags} + 1) / n_times)"
        bias = t"CASE WHEN {b} < 1 THEN 1 - {b} + {b} * {b} / 3 ELSE 1 / (3 * {b}) END"
        return build_sandwich(t"least(n_times - 1, 1.5 / least({b}, 0.6))", "n_times", bias)
    return build_sandwich(t"df_resid", "df_resid")


def _build_moderated_sql(run: RunSnapshot, *term_columns: str) -> str:
    """Return SQL for `term_columns` and each term's variance, moderated across groups by empirical Bayes."""
    schema = run.schema
    scale, df, fit_columns, bias = _build_se_uncertainty(schema)
    is_pooled = t"status = 'ok'"
    if _has_term_df(schema):  # a term without an error doesn't exclude the other terms of its fit
        is_pooled = t"status IN ('ok', 'no_inference')"
    if _has_carries_dropped_column(schema):
        term_columns = (*term_columns, CARRIES_DROPPED_COLUMN)
        is_pooled = t"({is_pooled} OR status IN ('collinear', 'no_reference')) AND NOT carries_dropped"
    if schema.model.endogenous:  # `no_inference` takes precedence over `weak_instrument`
        fit_columns.append("first_stage_f")
        is_pooled += t" AND first_stage_f >= {MIN_FIRST_STAGE_F}"
    source = _build_aliased_terms_sql(run, *term_columns, fit_columns=["status", *fit_columns])
    pooled_scale = t"CASE WHEN {is_pooled} THEN {scale} END"
    terms = t"SELECT *, {pooled_scale} AS scale, {df} AS scale_df, {bias} AS bias FROM ({source:sql})"
    partition = _list_comparison_keys(schema)
    prior = render_sql_file("views/variance_prior", terms=terms, partition=partition)
    return render_sql_file("views/moderated", terms=terms, prior=prior, partition=partition)


def _build_base_level_output(schema: ResultSchema) -> Template:
    """Return the select item, with its comma, that restores a NULL base level. Inside a view that level is ''."""
    return t"nullif(relative_to, '') AS relative_to," if schema.model.has_categories else t""


def _build_pooled_sql(schema: ResultSchema, moderated_sql: str) -> str:
    """Return SQL for the view `pooled`: each term's random-effects mean across groups."""
    return render_sql_file(
        "views/pooled",
        moderated=moderated_sql,
        partition=_list_comparison_keys(schema, by_base_level=True),
        window_start=t"window_start," if schema.calendar else t"",
        min_window_start=t"min(window_start) AS window_start," if schema.calendar else t"",
        keys=[*schema.row_keys[len(schema.group_keys) :], "term"],
        base_level=_build_base_level_output(schema),
        z=NormalDist().inv_cdf((1 + schema.model.confidence) / 2),
    )


def _build_adjusted_sql(run: RunSnapshot) -> str:
    """Return SQL for the view `adjusted`: the terms with their q-values and empirical Bayes estimates."""
    schema = run.schema
    keys = [t"{alias:identifier} AS {name:identifier}" for alias, name in _get_output_key_names(schema).items()]
    return render_sql_file(
        "views/adjusted",
        moderated=_build_moderated_sql(run, *TERM_STATISTICS, "run_id"),
        pooled=_build_pooled_sql(schema, "FROM moderated"),
        keys=[*keys, t"term"],
        partition=_list_comparison_keys(schema),
        pooling_partition=_list_comparison_keys(schema, by_base_level=True),
        ratios=_list_ratios(schema),
        pooled_base_level=t"coalesce(relative_to, '') AS relative_to," if schema.model.has_categories else t"",
        base_level=_build_base_level_output(schema),
        carries_dropped=t"carries_dropped," if _has_carries_dropped_column(schema) else t"",
    )
