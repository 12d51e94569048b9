"""The data that a report page renders: its text, and its tables as data frames."""

from typing import Any

import numpy as np
import polars as pl

from groupfit.config.model import Model
from groupfit.reporting import text
from groupfit.reporting.axes import ChartAxes
from groupfit.reporting.chart_data import ChartData, build_chart_data
from groupfit.reporting.effect_scales import get_model_scale, list_outcomes
from groupfit.reporting.heading import build_heading
from groupfit.reporting.level_rates import add_level_rates
from groupfit.reporting.selection import FitSelection, find_fit_positions
from groupfit.results.result_set import ResultSet
from groupfit.results.views import create_views
from groupfit.runtime.engine import Engine
from groupfit.runtime.logs import log
from groupfit.runtime.sql import render_sql

MAX_FITS_PER_GROUP = 24  # a --group has one fit per response
MARGIN_DIGITS = 7  # more digits only enlarge the page


def build_page_data(result_set: ResultSet, engine: Engine, groups: list[str], include_points: bool) -> dict[str, Any]:
    """Return the page's data. Its fits are indexed from 0, and the other tables refer to them in a column `fit`."""
    schema, model, metadata = result_set.schema, result_set.schema.model, result_set.metadata
    engine.database.execute(render_sql(t"SET GLOBAL TimeZone = {schema.time_zone}"))
    selection = FitSelection(result_set, engine)
    requested = [
        position for group in groups for position in find_fit_positions(schema, engine, group)[:MAX_FITS_PER_GROUP]
    ]
    selection.select_fits(requested)
    fits = selection.load_fits()
    positions = fits["position"].to_numpy()
    selection_data: dict[str, Any] = {
        "changes": selection.summarize_changes(),
        "alarms": selection.count_alarms(),
        "distributions": selection.compute_histograms(),
        "discoveries": selection.count_discoveries(),
        "latest_fit_counts": selection.count_latest_fits(),
        "terms": add_level_rates(selection.load_terms(), selection.terms, schema, engine),
    }
    selection.drop_tables()
    selection_data["pooled"] = selection.load_pooled()
    chart_data = build_chart_data(result_set, engine, positions, include_points)

    notes = [chart_data.note]
    if len(fits) < metadata.groups:
        notes.insert(0, (
            f"This page holds {len(fits):,} of {metadata.groups:,} fits: the extremes of each column, some of each "
            "status, and a random sample. Counts, distributions and pooled estimates cover them all."
        ))  # fmt: skip
    status_descriptions = text.describe_statuses(result_set)
    slope_indices = [
        index for index, term in enumerate(selection.terms) if term.name in schema.common_terms[model.has_intercept :]
    ]
    return {
        **selection_data,
        **build_heading(result_set),
        "outcomes": list_outcomes(model),
        "scale": get_model_scale(model),
        "has_exposure": bool(model.offset),
        "notes": notes,
        "captions": _build_chart_captions(model),
        "confidence": model.confidence,
        "fit_count": metadata.groups,
        "statuses": [
            {"name": name, "count": count, "description": status_descriptions[name]}
            for name, count in metadata.groups_by_status.items()
        ],
        "keys": schema.row_keys,
        "group_key_count": len(schema.group_keys),
        "responses": model.responses,
        "is_rolling": model.is_rolling,
        "time_is_date": schema.time_type not in (None, "integer"),
        "axes": chart_data.axes,
        "metrics": [metric._asdict() for metric in selection.metrics],
        "term_list": [term._asdict() for term in selection.terms],
        "main_term": slope_indices[0] if slope_indices else min(int(model.has_intercept), len(selection.terms) - 1),
        "requested": np.searchsorted(positions, list(dict.fromkeys(requested))).tolist(),
        "fits": fits,
        "lines": chart_data.lines.with_columns(pl.col("^margin_.*$").round_sig_figs(MARGIN_DIGITS)),
        "points": chart_data.points,
    }


def _build_chart_captions(model: Model) -> dict[str, str]:
    """Return the model-dependent phrases for the caption of a fit's chart."""
    axes, shape = ChartAxes(model), "line" if model.response_family.link.is_identity else "curve"
    no_band_caption = "It has no band."
    if axes.is_against_x and model.needs_row_pass and not model.absorb:
        no_band_caption = f"It has no band, since {model.se} errors are stored only for the coefficients."
    missing_se_reason = "the model forces an error to 0"
    if model.covariance_type.leverage_exponent:
        missing_se_reason = f"a row decides a coefficient on its own, which leaves {model.se} errors undefined"
    return {
        "line": f"The blue {shape} " + ("is the fit" if axes.is_against_x else "gives each row's fitted value"),
        "band": "of its slope" if model.absorb else "of the mean",
        "no_band": no_band_caption if axes.is_against_x else "",
        "ring": "most influential row" if axes.has_cooks_distance else f"row furthest from the {shape}",
        "rows": "Older rows weigh less in the fit, but are drawn alike." if model.half_life else "",
        "counts": model.counts or "",
        "missing_se_reason": missing_se_reason,
    }


def build_group_chart_data(result_set: ResultSet, engine: Engine, group: str) -> ChartData:
    """Return the chart data of the first fit that matches `group`."""
    engine.database.execute(render_sql(t"SET GLOBAL TimeZone = {result_set.schema.time_zone}"))
    create_views(engine.database, {"main": result_set.create_snapshot(engine.scratch_directory)}, "fits")
    chart_data = build_chart_data(
        result_set, engine, np.array(find_fit_positions(result_set.schema, engine, group)[:1]), include_points=True
    )
    if chart_data.points.is_empty() and chart_data.lines["eta_low"].has_nulls():
        log.warning("The chart is empty: the fit has no estimates, or its source rows are unavailable.")
    return chart_data
