"""Vega-Lite chart templates over named datasets, which the page's script or `Result.plot` supplies.

User text appears only in axis titles and data values, never in an expression or a field name.
"""

from typing import Any

import altair as alt

TEXT_COLOR, MUTED_COLOR, GRID_COLOR, LINE_COLOR, RESIDUAL_COLOR = "#1f2937", "#565e6c", "#eceef2", "#1d4ed8", "#c2410c"
HELD_OUT_COLOR, ALARM_COLOR = "#7e22ce", "#dc2626"
CURVE_STEPS = 80


def _build_number_expression(value: str, digits: int) -> str:
    """Return a Vega expression that formats `value` like `formatNumber` in format.js."""
    magnitude = f"abs({value})"
    return (
        f"!isValid({value}) ? '–' : {value} == 0 ? '0'"
        f" : {magnitude} < 1e-4 || {magnitude} >= 1e9 ? format({value}, '.{digits - 1}~e')"
        f" : {magnitude} >= 1e4 ? format({value}, ',.{max(digits - 4, 0)}~f') : format({value}, '.{digits}~r')"
    )


def _build_axis(title: str | None) -> alt.Axis:
    # Ticks are round numbers, but in a narrow range they need 12 digits to differ.
    return alt.Axis(title=title, labelExpr=_build_number_expression("datum.value", 12), tickCount=6)


def _encode_x(field: str, title: str | None, is_temporal: bool = False) -> alt.X:
    """Return the x encoding of a numeric or temporal `field`."""
    if is_temporal:
        axis = alt.Axis(title=title, tickCount=6)
        return alt.X(field, type="temporal", title="x", axis=axis, scale=alt.Scale(type="utc", padding=10))
    scale = alt.Scale(zero=False, nice=False, padding=10)
    axis = _build_axis(title)
    # If the domain is a single value, its only tick is not a round number.
    axis["labelExpr"] = f"span(domain('x')) ? ({axis['labelExpr']}) : ({_build_number_expression('datum.value', 4)})"
    return alt.X(field, type="quantitative", title="x", axis=axis, scale=scale)


def _encode_y(field: str, title: str | None) -> alt.Y:
    """Return the y encoding of a numeric `field`."""
    scale = alt.Scale(zero=False, nice=False, padding=10)
    return alt.Y(field, type="quantitative", title="y", axis=_build_axis(title), scale=scale)


def _create_chart(dataset: str) -> alt.Chart:
    """Return a chart without marks over the named `dataset`."""
    return alt.Chart(alt.NamedData(name=dataset))


def _combine_layers(layers: dict[str, alt.Chart], description: str, height: int) -> alt.TopLevelMixin:
    """Combine named `layers` into one chart in the report's style. Later layers are drawn on top."""
    chart: alt.TopLevelMixin = (
        alt.layer(*(layer.properties(name=name) for name, layer in layers.items()))
        .properties(width=560, height=height, description=description)
        .configure(font="system-ui, sans-serif")
        .configure_mark(aria=False)  # screen readers use the tables, not hundreds of marks
        .configure_view(stroke=None)
        .configure_axis(
            domain=False,
            ticks=False,
            gridColor=GRID_COLOR,
            labelColor=MUTED_COLOR,
            labelFontSize=11,
            labelOverlap=True,
            labelPadding=6,
            labelSeparation=8,
            titleColor=TEXT_COLOR,
            titleFontSize=12,
            titleFontWeight=500,
            titleLimit=280,
        )
    )
    return chart


def build_fit_chart(axes: dict[str, Any], response: int) -> alt.TopLevelMixin:
    """Return the chart of one fit's curve, band, points and residuals, over the datasets `line` and `points`."""
    x, y_title, apply_inverse_link = (
        _encode_x("x", axes["x"], axes["x_is_time"]),
        axes["y"][response],
        axes["inverse_link"].format,
    )
    curve = (
        _create_chart("line")
        .transform_filter("isValid(datum.eta_low) && isValid(datum.eta_high)")
        .transform_calculate(step=f"sequence(0, {CURVE_STEPS + 1})")
        .transform_flatten(["step"])
        .transform_calculate(t=f"datum.step / {CURVE_STEPS}")
        .transform_calculate(x="datum.x_low + (datum.x_high - datum.x_low) * datum.t")
        .transform_calculate(eta="datum.eta_low + (datum.eta_high - datum.eta_low) * datum.t")
        .transform_calculate(y=apply_inverse_link("datum.eta"))
    )
    # Lagrange interpolation of the squared margins at t = 0, ½ and 1.
    squared_margin = (
        "pow(datum.margin_low, 2) * (1 - datum.t) * (1 - 2 * datum.t)"
        " + pow(datum.margin_middle, 2) * 4 * datum.t * (1 - datum.t)"
        " + pow(datum.margin_high, 2) * datum.t * (2 * datum.t - 1)"
    )
    band = (
        curve.transform_filter(
            "isValid(datum.margin_low) && isValid(datum.margin_middle) && isValid(datum.margin_high)"
        )
        .transform_calculate(margin=f"sqrt(max(0, {squared_margin}))")
        .transform_calculate(
            low=apply_inverse_link("datum.eta - datum.margin"), high=apply_inverse_link("datum.eta + datum.margin")
        )
        .mark_area(color=LINE_COLOR, opacity=0.15)
        .encode(x, _encode_y("low", y_title), y2="high:Q")
    )
    line = curve.mark_line(color=LINE_COLOR, strokeWidth=2).encode(x, _encode_y("y", y_title))
    # An intercept-only model has one fitted value, so its line would have zero length.
    mean = (
        curve.transform_filter("datum.step == 0 && datum.x_low == datum.x_high")
        .mark_tick(color=LINE_COLOR, orient="horizontal", size=120, thickness=2, opacity=1)
        .encode(x, _encode_y("y", y_title))
    )
    points = _create_chart("points").encode(x, _encode_y("y", y_title))
    residuals = points.transform_filter("isValid(datum.fitted)").mark_rule(color=RESIDUAL_COLOR, opacity=0.5)
    x_text = "utcFormat(datum.x, '%Y-%m-%d %H:%M:%S')" if axes["x_is_time"] else _build_number_expression("datum.x", 4)
    points_with_tooltip = points.transform_calculate(
        x_text=x_text,
        y_text=_build_number_expression("datum.y", 4),
        fitted_text=_build_number_expression("datum.fitted", 4),
    ).encode(tooltip=[alt.Tooltip(f"{name}_text:N", title=name) for name in ("x", "y", "fitted")])
    observed = points_with_tooltip.transform_filter("!datum.held_out").mark_circle(
        color=TEXT_COLOR, opacity=0.75, size=28
    )
    held_out = points_with_tooltip.transform_filter("datum.held_out").mark_point(
        color=HELD_OUT_COLOR, shape="diamond", size=44
    )
    ring = points.transform_filter("datum.is_influential").mark_point(
        color=RESIDUAL_COLOR, size=170, strokeWidth=1.5, opacity=1
    )
    layers = {
        "band": band,
        "residuals": residuals.encode(y2="fitted:Q"),
        "influential": ring,
        "observed": observed,
        "held_out": held_out,
        "fitted": line,
        "mean": mean,
    }
    if axes["is_binary"]:  # residual lines from every 0 and 1 would hide the curve
        del layers["residuals"]
    return _combine_layers(layers, "The fit with its band, and its rows", height=320)


def build_levels_chart(*, is_horizontal: bool) -> alt.TopLevelMixin:
    """Return a chart of effects over the dataset `levels` (level, estimate, low, high, neutral, is_base, text).

    Levels are on the x axis if `is_horizontal`, as in an event study, or else on the y axis, where long names fit.
    """
    labels = alt.Axis(title=None, labelAngle=0, labelOverlap=is_horizontal, labelLimit=160)
    scale = alt.Scale(zero=False, nice=False, padding=10)
    level_channel, value_channel, end_channel = (alt.X, alt.Y, alt.Y2) if is_horizontal else (alt.Y, alt.X, alt.X2)

    def encode_value(field: str) -> alt.X | alt.Y:
        return value_channel(field, type="quantitative", axis=_build_axis("estimate"), scale=scale)

    # All layers share one domain, so that levels without an estimate keep their position.
    order = alt.Scale(domain=alt.ExprRef("pluck(data('levels'), 'level')"))
    levels = _create_chart("levels").encode(level_channel("level", type="ordinal", axis=labels, scale=order))
    zero = _create_chart("levels").transform_sample(1).mark_rule(color=MUTED_COLOR, strokeDash=[4, 3])
    dots = levels.encode(encode_value("estimate"), tooltip=["level:N", alt.Tooltip("text:N", title="estimate")])
    layers = {
        "zero": zero.encode(encode_value("neutral")),
        "intervals": levels.mark_rule(color=LINE_COLOR, strokeWidth=1.5).encode(
            encode_value("low"), end_channel("high")
        ),
        "estimates": dots.transform_filter("!datum.is_base").mark_circle(color=LINE_COLOR, size=50, opacity=1),
        "base": dots.transform_filter("datum.is_base").mark_point(color=TEXT_COLOR, fill="white", size=50, opacity=1),
    }
    return _combine_layers(layers, "The coefficients of a category's levels", height=260)


def build_distribution_chart() -> alt.TopLevelMixin:
    """Return a histogram over the datasets `bins` (low, high, count, range) and `median` (value)."""
    counts = alt.Axis(title="fits", tickCount=5, labelExpr="datum.value % 1 ? '' : format(datum.value, ',')")
    bars = (
        _create_chart("bins")
        .mark_rect(color="#5b82e8", stroke="white", strokeWidth=0.5)
        .encode(
            _encode_x("low", None),
            alt.Y("count:Q", axis=counts),
            x2="high:Q",
            y2=alt.Y2Datum(0),
            tooltip=["range:N", alt.Tooltip("count:Q", format=",")],
        )
    )
    median = (
        _create_chart("median")
        .mark_rule(color=TEXT_COLOR, strokeDash=[4, 3], strokeWidth=1.5)
        .encode(_encode_x("value", None))
    )
    return _combine_layers({"bars": bars, "median": median}, "A histogram of the fits", height=180)


def build_time_chart(is_temporal: bool) -> alt.TopLevelMixin:
    """Return a time series chart over the dataset `windows`. Each `segment` is one line, so that gaps stay visible."""
    windows = _create_chart("windows").encode(
        _encode_x("time", "end of the window", is_temporal), alt.Color("color:N", scale=None)
    )
    windows_with_interval = windows.transform_filter("isValid(datum.low) && isValid(datum.high)")
    band = windows_with_interval.mark_area(opacity=0.12).encode(
        _encode_y("low", "estimate"), y2="high:Q", detail="segment:N"
    )
    whisker = (
        windows_with_interval.transform_filter("datum.isIsolated")
        .mark_rule(opacity=0.4)
        .encode(_encode_y("low", "estimate"), y2="high:Q")
    )
    line = windows.mark_line(strokeWidth=1.8, strokeJoin="round").encode(
        _encode_y("estimate", "estimate"), detail="segment:N"
    )
    dots = (
        windows.transform_filter("datum.hasDot || datum.isIsolated || datum.isAlarm")
        .mark_circle(size=22, opacity=1)
        .encode(
            _encode_y("estimate", "estimate"), tooltip=["group:N", "window:N", alt.Tooltip("text:N", title="value")]
        )
    )
    alarms = (
        windows.transform_filter("datum.isAlarm")
        .mark_point(size=130, strokeWidth=2, opacity=1)
        .encode(_encode_y("estimate", "estimate"), color=alt.value(ALARM_COLOR))
    )
    layers = {"intervals": band, "whiskers": whisker, "series": line, "alarms": alarms, "dots": dots}
    return _combine_layers(layers, "A value through time", height=320)
