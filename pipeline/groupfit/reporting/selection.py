"""Selection and summary of the fits that a report shows, out of up to millions. The statements are in sql/report/."""

from collections.abc import Iterable
from string.templatelib import Template
from typing import Any

import numpy as np
import polars as pl

from groupfit.config.model_options import ModelOptions
from groupfit.errors import UsageError, format_names
from groupfit.formula.r_syntax import mask_nested_text, split_top_level
from groupfit.linalg.arrays import Array
from groupfit.reporting.effect_scales import convert_to_effects
from groupfit.reporting.level_rates import list_rated_categories
from groupfit.reporting.levels import ReportTerm, TermOrder
from groupfit.reporting.metrics import list_metrics
from groupfit.results.result_set import ResultSet
from groupfit.results.schema import BASE_LEVEL_COLUMN, BUCKET_START, CARRIES_DROPPED_COLUMN, ResultSchema
from groupfit.results.views import create_views
from groupfit.runtime.engine import Engine
from groupfit.runtime.sql import build_index_sql, build_key_match_sql, render_sql, render_sql_file

MAX_FITS = 100_000
MAX_TERMS = 400_000
MAX_EXTREMES = 200  # fits at each end of each column, when only some fits are selected
MAX_MISSING_EXAMPLES = 5
BIN_COUNT = 40
UNIT_INTERVAL_COLUMNS = ("r2", "p", "holdout_p")  # their histograms span [0, 1]
TERM_COLUMNS = ("estimate", "se", "ci_low", "ci_high", "p", "q", "shrunk", "shrunk_se")
SORTABLE_TERM_COLUMNS = ("estimate", "se", "f", "p", "q", "shrunk", "change")


def find_fit_positions(schema: ResultSchema, engine: Engine, group: str) -> list[int]:
    """Return the row positions in `fits` whose leading keys equal the comma-separated values in `group`.

    Of several matching windows of one series, only the latest is returned. Raise UsageError if no fit matches.
    """
    keys = [t"coalesce({key:identifier}::VARCHAR, 'NULL')" for key in schema.row_keys]
    group_key_count, spellings = len(schema.group_keys), [group, group.replace(", ", ",")]
    conditions = [
        render_sql(t"concat_ws(',', {keys[:length]}) IN ({spellings})")
        for length in range(max(group_key_count, 1), len(keys) + 1)
    ]
    is_match = (" OR ".join(conditions) or "false") if group or group_key_count else "true"
    series_keys = [*keys[: group_key_count + schema.has_multiple_responses], ""]
    sql = render_sql_file("report/matching_fits", is_match=is_match, series_keys=series_keys)
    if positions := engine.collect_query(sql).to_series().to_list():
        return positions
    sql = render_sql(t"SELECT concat_ws(',', {keys[:group_key_count] or None}) FROM fits LIMIT 1")
    example = engine.collect_query(sql).item()
    hint = f' Pass the values of {format_names(schema.group_keys)}, as in "{example}".' if example else ""
    raise UsageError(f'The group "{group}" is not in the result.{hint}')


def build_response_index_sql(schema: ResultSchema, column: str) -> str:
    """Return SQL for the index, among the model's responses, of the response named in `column`."""
    return build_index_sql(schema.model.responses, column) if schema.has_multiple_responses else "0"


class FitSelection:
    """Creates and queries the tables `all_fits` and `all_terms`, which identify a fit by its `position` in `fits`.

    Their keys are named key0, key1, …, so that no key collides with another column.
    """

    def __init__(self, result_set: ResultSet, engine: Engine) -> None:
        self._schema = schema = result_set.schema
        self._engine, self._fit_count = engine, result_set.metadata.groups
        self._snapshot = result_set.create_snapshot(engine.scratch_directory)
        self._keys = [f"key{index}" for index in range(len(schema.row_keys))]
        # The keys that all windows of one series share.
        self._series_keys = self._keys[: len(schema.group_keys) + schema.has_multiple_responses]
        views = ["fits", "adjusted", "pooled", "tests", "alarms"]
        views += ["stats"] if list_rated_categories(schema) else []
        views += ["changes"] if self._snapshot.load_earlier_runs() else []
        create_views(engine.database, {"main": self._snapshot}, " ".join(views))
        stored_columns = self._get_columns("fits")[len(self._keys) :]
        self.metrics = [metric for metric in list_metrics(schema.model) if metric.name in stored_columns]
        self._create_fits_table(stored_columns)
        self._create_terms_table()
        self._term_order = TermOrder(schema)
        names = schema.common_terms
        if schema.model.has_categories:
            names = self._run_query(t"SELECT DISTINCT term FROM all_terms WHERE NOT is_test")["term"].to_list()
            names = names or [schema.model.regressors[0].text]  # no group has a level other than its base
        tests = [
            ReportTerm(
                test.name, f"difference in the test {test.name}", is_test=True, condition=_format_equations(text)
            )
            for test, text in zip(schema.model.hypotheses, schema.model.test, strict=True)
        ]
        self.terms = [*self._term_order.sort_terms(names), *tests]
        self._term_indices = {(term.name, term.is_test): index for index, term in enumerate(self.terms)}
        self._term_table = pl.DataFrame(
            [(*term, index) for term, index in self._term_indices.items()],
            {"term": pl.String, "is_test": pl.Boolean, "term_index": pl.Int64},
            orient="row",
        )

    @property
    def _window_end(self) -> Template:
        """SQL for the window end of `all_fits AS f`, or a constant if the result is not rolling."""
        return t"f.{self._keys[-1]:identifier}" if self._schema.calendar else t"0"

    @property
    def _latest_condition(self) -> Template:
        """SQL for whether a row of `all_fits AS f` is among the windows that end last. True without windows."""
        return t"{self._window_end} = (SELECT max({self._window_end}) FROM all_fits AS f)"

    def _run_query(self, query: Template) -> pl.DataFrame:
        return self._engine.collect_query(render_sql(query))

    def _create_table(self, name: str, sql: str) -> None:
        self._engine.database.execute(render_sql(t"CREATE TABLE {name:identifier} AS {sql:sql}"))

    def _get_columns(self, table: str) -> list[str]:
        return self._engine.database.sql(render_sql(t"FROM {table:identifier}")).columns

    def _alias_view(self, view: str, alias: str) -> Template:
        """Return a FROM item for `view` whose leading columns are renamed to key0, key1, …."""
        item = t"{view:identifier} AS {alias:identifier}"
        return t"{item}({self._keys:identifier})" if self._keys else item

    def _build_join_condition(self, left: str, right: str, cast: Template = t"") -> str:
        """Return SQL for the equality of all keys of the aliases `left` and `right`, each after `cast`."""
        pairs = [[t"{alias:identifier}.{key:identifier}{cast}" for alias in (left, right)] for key in self._keys]
        return build_key_match_sql(pairs)

    def _create_fits_table(self, stored_columns: list[str]) -> None:
        """Create `all_fits`, with each fit's position, keys, response index, metrics and status."""
        response = build_response_index_sql(self._schema, f"key{len(self._schema.group_keys)}")
        names = [*(metric.name for metric in self.metrics), "status"]
        if "dropped_terms" in stored_columns:
            names.append("dropped_terms")
        columns = [*(t"{key:identifier}" for key in self._keys), t"{response:sql} AS response", t"{names:identifier}"]
        sql = render_sql(t"SELECT row_number() OVER () - 1 AS position, {columns} FROM {self._alias_view('fits', 'f')}")
        if self._schema.model.backtest:
            keys = [*self._series_keys, self._keys[-1]]  # `alarms` has no window_start
            key_match = build_key_match_sql([(t"f.{key:identifier}", t"a.{key:identifier}") for key in keys])
            sql = render_sql_file("report/alarms", fits=sql, keys=keys, key_match=key_match)
        self._create_table("all_fits", sql)

    def _create_terms_table(self) -> None:
        """Create `all_terms`, with each fit's adjusted coefficients, their changes, and its hypothesis tests."""
        available = self._get_columns("adjusted")[len(self._keys) :]
        names = (*TERM_COLUMNS, BASE_LEVEL_COLUMN, CARRIES_DROPPED_COLUMN)
        columns = [t"t.{name:identifier}" for name in names if name in available]
        changes_join = t""
        if self._snapshot.load_earlier_runs():
            columns += [t"c.previous_estimate", t"c.change"]
            condition = self._build_join_condition("c", "t", t"::VARCHAR")  # a key's type can differ between runs
            changes_join = t"LEFT JOIN {self._alias_view('changes', 'c')} ON {condition:sql} AND c.term = t.term"
        key_match, terms = self._build_join_condition("f", "t"), self._alias_view("adjusted", "t")
        sql = render_sql_file("report/terms", columns=columns, terms=terms, key_match=key_match, changes=changes_join)
        if self._schema.model.test:
            tests = self._alias_view("tests", "t")
            sql += render_sql_file("report/tests", tests=tests, key_match=key_match, window_end=self._window_end)
        self._create_table("all_terms", sql)

    def select_fits(self, requested: list[int]) -> None:
        """Create `selected_fits`, with the `position` and page index `fit` of the `requested` fits and of others."""
        term_count = self._run_query(t"SELECT count(*) FROM all_terms").item()
        max_fits = min(MAX_FITS, MAX_TERMS * self._fit_count // max(term_count, 1))
        positions = "SELECT position FROM all_fits"
        if max_fits < self._fit_count:
            fit_columns = [metric.name for metric in self.metrics if metric.is_in_table]
            term_columns = [name for name in SORTABLE_TERM_COLUMNS if name in self._get_columns("all_terms")]
            column_count = len(self._schema.model.y) * (len(fit_columns) + len(term_columns) * len(self.terms))
            extreme_count = max(1, min(MAX_EXTREMES, max_fits // (8 * column_count)))
            sampling_keys = self._series_keys if self._schema.calendar else ["position"]
            positions = render_sql_file(
                "report/selected_fits",
                fit_extremes=_build_extremes_sql(fit_columns, extreme_count),
                term_extremes=_build_extremes_sql(term_columns, extreme_count),
                extreme_count=extreme_count,
                requested=requested,
                sampling_keys=t"{sampling_keys:identifier}" if sampling_keys else 0,
                max_fits=max_fits,
            )
        query = t"SELECT position, row_number() OVER (ORDER BY position) - 1 AS fit FROM ({positions:sql})"
        self._create_table("selected_fits", render_sql(query))

    def load_fits(self) -> pl.DataFrame:
        """Return the selected fits, with their keys as text. A window also has its `series`, and its end as `time`."""
        columns = [t"{key:identifier}::VARCHAR AS {key:identifier}" for key in self._series_keys]
        names = self._get_columns("all_fits")
        time_columns = [name for name in (*self._keys[len(self._series_keys) :], BUCKET_START) if name in names]
        for name in time_columns:
            columns.append(
                t"regexp_replace({name:identifier}::VARCHAR, ' 00:00:00([-+].*)?$', '') AS {name:identifier}"
            )
        columns += [t"{name:identifier}" for name in names if name not in (*self._keys, *time_columns)]
        if self._schema.calendar:
            series_keys = [t"f.{key:identifier}" for key in self._series_keys]
            partition = t"PARTITION BY {series_keys}" if series_keys else t""
            columns += [
                t"min(position) OVER ({partition}) AS series",
                t"bool_and(fit IS NOT NULL) OVER ({partition}) AS is_series_complete",
                t"{self._build_time_sql(self._window_end)} AS time",
            ]
        rows = t"SELECT fit, {columns} FROM all_fits AS f LEFT JOIN selected_fits USING (position)"
        return self._run_query(t"SELECT * EXCLUDE fit FROM ({rows}) WHERE fit IS NOT NULL ORDER BY fit")

    def _build_time_sql(self, column: Template) -> Template:
        """Return SQL for a window bound as a number: an integer time itself, or else milliseconds since 1970."""
        return t"{column}::DOUBLE" if self._schema.time_type == "integer" else t"epoch_ms({column}::TIMESTAMP)"

    def load_terms(self) -> pl.DataFrame:
        """Return the terms and tests of the selected fits, sorted by `fit` and `term` (an index into `self.terms`)."""
        # DuckDB joins and sorts within its memory limit, where polars would copy the table for each step.
        batches = self._engine.stream_query(
            render_sql_file("report/selected_terms"), {"term_indices": self._term_table}
        )
        return pl.concat(map(self._add_base_levels, batches), rechunk=False)

    def _add_base_levels(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Add each categorical term's `base` level, and `after_base`: whether the term's level sorts after it."""
        if BASE_LEVEL_COLUMN not in rows.columns:
            return rows
        bases = [
            (term, relative_to, *base)
            for term, relative_to in rows.select("term", BASE_LEVEL_COLUMN).unique().drop_nulls().rows()
            if (base := self._term_order.find_base_level(self.terms[term], relative_to))
        ]
        schema = pl.Schema({"term": int, BASE_LEVEL_COLUMN: str, "base": str, "after_base": bool})
        base_table = pl.DataFrame(bases, schema, orient="row")
        return rows.join(base_table, ["term", BASE_LEVEL_COLUMN], "left", maintain_order="left")

    def load_pooled(self) -> pl.DataFrame:
        """Return up to MAX_FITS rows of the view `pooled`, preferring the latest windows."""
        names = ["term", "groups", "estimate", "se", "ci_low", "ci_high", "tau", "i2", "heterogeneity_p"]
        if self._schema.model.has_categories:
            names.append(BASE_LEVEL_COLUMN)
        response = build_response_index_sql(self._schema, "response")
        columns, order = [t"{response:sql} AS response, false AS is_test, {names:identifier}"], t""
        if self._schema.calendar:
            columns.append(t"{self._build_time_sql(t'window_end')} AS time")
            order = t"ORDER BY time DESC"
        rows = self._index_terms(self._run_query(t"SELECT {columns} FROM pooled {order} LIMIT {MAX_FITS}"))
        return rows.sort(name for name in ("time", "response", "term", BASE_LEVEL_COLUMN) if name in rows)

    def summarize_changes(self) -> dict[str, Any] | None:
        """Return counts of the estimates that changed since the previous run, and the model options that differ."""
        if not (earlier_runs := self._snapshot.load_earlier_runs()):
            return None
        current, previous = (schema.model.get_values(ModelOptions) for schema in (self._schema, earlier_runs[0].schema))
        return self._engine.collect_query(render_sql_file("report/changes")).row(0, named=True) | {
            "finished_at": earlier_runs[0].metadata.finished_at,
            "options": [f"--{name.replace('_', '-')}" for name in current if current[name] != previous[name]],
        }

    def count_alarms(self) -> dict[str, Any] | None:
        """Count the fits that were scored on held-out rows, that `alarms` tests, and that have an alarm."""
        if self._schema.model.holdout:
            return self._run_query(t"SELECT count(holdout_rmse) AS scored FROM all_fits").row(0, named=True)
        if not self._schema.model.backtest:
            return None
        rate = 1 - self._schema.model.confidence
        query = t"SELECT count(holdout_rmse) AS scored, count(holdout_q) AS tested, "
        query += t"count(*) FILTER (holdout_q < {rate}) AS alarms FROM all_fits AS f"
        alarms = self._run_query(query).row(0, named=True) | {"rate": rate}
        latest = self._run_query(query + t" WHERE {self._latest_condition}").row(0, named=True)
        # A series without rows in a bucket has no window there, so only the view has it.
        keys = [t"coalesce(#{index}::VARCHAR, 'NULL')" for index in range(1, len(self._series_keys) + 1)] or [t"''"]
        query = (
            t"SELECT count(*) AS count, min(concat_ws(' · ', {keys}), {MAX_MISSING_EXAMPLES}) AS examples FROM alarms "
        )
        query += t"WHERE observed IS NULL AND window_end = (SELECT max(window_end) FROM alarms)"
        return alarms | {"latest": latest, "missing": self._run_query(query).row(0, named=True)}

    def count_discoveries(self) -> list[dict[str, Any]]:
        """Count, over all fits, each term's and test's discoveries by sign. `term` is an index into `self.terms`."""
        rate = 1 - self._schema.model.confidence
        counts = self._engine.collect_query(
            render_sql_file("report/discoveries", rate=rate, is_latest=self._latest_condition)
        )
        return self._index_terms(counts).to_dicts()

    def count_latest_fits(self) -> dict[int, int]:
        """Return the number of fits by response index. Of a rolling result, count the windows that end last."""
        query = t"SELECT response, count(*) FROM all_fits AS f WHERE {self._latest_condition} GROUP BY ALL"
        return dict(self._run_query(query).iter_rows())

    def _index_terms(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Replace the columns `term` and `is_test` of `rows` with `term`, an index into `self.terms`."""
        return (
            rows.join(self._term_table, ["term", "is_test"])
            .with_columns(term="term_index")
            .drop("is_test", "term_index")
        )

    def compute_histograms(self) -> list[dict[str, Any]]:
        """Return histograms, over all fits of each response, of each estimate, each test's p, and some metrics."""
        base_count_sql = t"count(DISTINCT relative_to)" if self._schema.model.has_categories else 0
        sql = render_sql_file("report/distributions", base_count=base_count_sql)
        for name in (metric.name for metric in self.metrics if metric.has_histogram):
            query = t"SELECT response, NULL, NULL, {name}, 0, list({name:identifier}) FROM all_fits GROUP BY ALL"
            sql += render_sql(t"UNION ALL {query}\n")
        histograms = []
        for response, term, is_test, column, base_count, values in zip(*self._engine.collect_query(sql), strict=True):
            term_index = self._term_indices.get((term, is_test))
            scale = "coefficient" if term_index is None else self.terms[term_index].scale
            effects = convert_to_effects(values.to_numpy(), scale)
            if len(finite_values := effects[np.isfinite(effects)]):
                labels = {"response": response, "term": term_index, "column": column}
                histogram = _compute_histogram(finite_values, column in UNIT_INTERVAL_COLUMNS)
                histograms.append(labels | {"base_count": base_count} | histogram)
        metric_names = [metric.name for metric in self.metrics]

        def get_sort_key(histogram: dict[str, Any]) -> tuple[int, int, bool]:
            term, column = histogram["term"], histogram["column"]
            index = len(self.terms) + metric_names.index(column) if term is None else term
            return histogram["response"], index, column == "p"

        return sorted(histograms, key=get_sort_key)

    def drop_tables(self) -> None:
        """Free the memory of this selection's tables. Only `load_pooled` works afterwards."""
        self._engine.database.execute("DROP TABLE all_fits; DROP TABLE all_terms; DROP TABLE selected_fits")


def _format_equations(test: str) -> str:
    """Return the equations of a --test value, with any implied "= 0" written out."""
    equations = (equation.strip() for equation in split_top_level(test.partition(":")[2], ","))
    return ", ".join(equation if "=" in mask_nested_text(equation) else f"{equation} = 0" for equation in equations)


def _build_extremes_sql(columns: Iterable[str], count: int) -> list[Template]:
    """Return aggregates that list the positions of the `count` lowest and highest values of each of `columns`."""
    functions = (t"arg_min", t"arg_max")
    return [t"{function}(position, {name:identifier}, {count})" for name in columns for function in functions]


def _compute_histogram(values: Array, is_unit_interval: bool) -> dict[str, Any]:
    """Bin `values`. Outliers over 4 interquartile ranges outside the quartiles are only counted, not binned."""
    lower, median, upper = np.quantile(values, [0.25, 0.5, 0.75])
    fence = 4 * (upper - lower) if upper > lower and len(values) > BIN_COUNT else np.inf
    low, high = (0, 1) if is_unit_interval else (max(values.min(), lower - fence), min(values.max(), upper + fence))
    padding = 0 if high - low > 1e-9 * abs(median) else 0.05 * abs(median) or 1
    counts, edges = np.histogram(values, BIN_COUNT, (low - padding, high + padding))
    return {
        "edges": edges.tolist(),
        "counts": counts.tolist(),
        "median": float(median),
        "size": len(values),
        "outlier_count": len(values) - int(counts.sum()),
    }
