"""The result of a run, as the Python interface returns it."""

from functools import cached_property
from typing import Any

import polars as pl

from groupfit.config.options import ResourceOptions
from groupfit.config.spelling import translate_errors
from groupfit.errors import UsageError, require_extra
from groupfit.reporting.text import format_summary_html, format_summary_text
from groupfit.results.result_set import ResultSet
from groupfit.results.views import build_terms_sql, create_views
from groupfit.runtime.engine import start_engine
from groupfit.runtime.sql import build_index_sql, render_sql
lazy from groupfit.reporting.charts import build_fit_chart
lazy from groupfit.reporting.content import build_group_chart_data


class Result:
    """The tables of one run, each loaded on first use. Later runs into the same output don't affect them.

    Attributes:
        summary: The content of run.json: the model, groups by status, rows used and dropped, and files read.
        out: The address of the published result, or None. A published result can be passed as a path.
    """

    def __init__(self, result_set: ResultSet) -> None:
        self.result_set = result_set.map_tables()
        self.summary: dict[str, Any] = result_set.metadata.to_dict()
        self.out: str | None = result_set.run.storage.address if result_set.run else None

    @cached_property
    def fits(self) -> pl.DataFrame:
        """One row per group, sorted by the keys."""
        return self._load_table("fits")

    @cached_property
    def terms(self) -> pl.DataFrame:
        """One row per group and coefficient."""
        schema = self.result_set.schema
        stored_name, stored = ("terms", self._load_table("terms")) if schema.has_terms_table else ("fits", self.fits)
        if schema.has_terms_table and schema.format_version >= 4:
            return stored
        with translate_errors(), start_engine(ResourceOptions()) as engine:
            return engine.collect_query(build_terms_sql(schema, lambda name: name), {stored_name: stored})

    @cached_property
    def effects(self) -> pl.DataFrame:
        """One row per group and level of an absorbed effect."""
        if "effects" not in self.result_set.schema.table_names:
            raise UsageError("This model has no effects. Fit it with `absorb`.")
        return self._load_table("effects")

    @cached_property
    def tests(self) -> pl.DataFrame:
        """One row per group and test."""
        if "tests" not in self.result_set.schema.table_names:
            raise UsageError("This model has no tests. Fit it with `test`.")
        return self._load_table("tests")

    @cached_property
    def covariance(self) -> pl.DataFrame:
        """One row per group and ordered pair of terms."""
        if "covariance" not in self.result_set.schema.table_names:
            raise UsageError("This result has no covariance table. Fit it with `covariance=True`.")
        return self._load_table("covariance")

    @cached_property
    def stats(self) -> pl.DataFrame:
        """The sufficient statistics."""
        return self._load_table("stats")

    @cached_property
    def runs(self) -> pl.DataFrame:
        """One row for this run and for each retained earlier run."""
        return self._query_view("runs")

    @cached_property
    def changes(self) -> pl.DataFrame:
        """Each term, compared with the previous run."""
        return self._query_view("changes", sort_by_term=True)

    @cached_property
    def pooled(self) -> pl.DataFrame:
        """Each term's pooled estimate, and its heterogeneity across the groups."""
        return self._query_view("pooled")

    @cached_property
    def adjusted(self) -> pl.DataFrame:
        """The terms, with false discovery rates and shrinkage estimates."""
        return self._query_view("adjusted", sort_by_term=True)

    @cached_property
    def alarms(self) -> pl.DataFrame:
        """Each bucket of a back-test, with its score and false discovery rate, and the buckets that a group lacks."""
        schema = self.result_set.schema
        if not schema.model.backtest:
            raise UsageError("This model has no alarms. Fit it with `backtest`.")
        return self._query_view("alarms").sort(pl.nth(range(len(schema.row_keys) - 1)), nulls_last=True)

    def head(self, rows: int = 10) -> pl.DataFrame:
        """Return the first rows of `fits`, without loading the rest."""
        return next(self.result_set.iter_frames("fits")).head(rows)

    def plot(self, group: object = ()) -> Any:
        """Return the Altair chart that `report` shows for one fit: its points, line or curve, and residuals.

        `group` is a key value or a tuple of them, optionally followed by the response and the window. Those default
        to the first response and the latest window.
        """
        require_extra("report", "A chart", "altair")
        values = group if isinstance(group, tuple | list) else [group]
        group_text = ",".join(
            "NULL" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
            for value in values
        )
        with translate_errors(group_text), start_engine(ResourceOptions(), private=True) as engine:
            chart_data = build_group_chart_data(self.result_set, engine, group_text)
        datasets = {"line": chart_data.lines.to_dicts(), "points": chart_data.points.to_dicts()}
        return build_fit_chart(chart_data.axes, chart_data.response_indices[0]).properties(datasets=datasets)

    def _load_table(self, name: str) -> pl.DataFrame:
        return pl.concat(self.result_set.iter_frames(name))

    def _query_view(self, name: str, sort_by_term: bool = False) -> pl.DataFrame:
        """Return the rows of a view, optionally sorted by the keys and then in the order of the model's terms."""
        schema, statement = self.result_set.schema, t"FROM {name:identifier}"
        if sort_by_term:
            key_positions = [t"#{position}" for position in range(1, len(schema.row_keys) + 1)]
            sort_keys = [*key_positions, build_index_sql(schema.common_terms, "term"), "term"]
            statement += t" ORDER BY {sort_keys:sql}"
        with translate_errors(), start_engine(ResourceOptions(), private=True) as engine:
            snapshots = {"main": self.result_set.create_snapshot(engine.scratch_directory)}  # keeps earlier runs open
            create_views(engine.database, snapshots, name)
            return engine.collect_query(render_sql(statement))

    def __fspath__(self) -> str:
        if self.out is None:
            raise UsageError("This result is not published. Fit it with `out`.")
        return self.out

    def __repr__(self) -> str:
        return format_summary_text(self.result_set)

    def _repr_html_(self) -> str:
        return format_summary_html(self.result_set)
