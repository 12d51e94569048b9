"""The columns of `fits` that a report shows, with their labels and model-dependent descriptions."""

from typing import Literal, NamedTuple

from groupfit.config.model import Model


class FitMetric(NamedTuple):
    """A fit-level statistic, and how the report displays it."""

    name: str  # the column of `fits`
    label: str
    value_type: Literal["number", "count"] = "number"
    is_in_table: bool = False  # if not, it appears only in the fit's details and in the CSV download
    has_histogram: bool = False
    description: str = ""


def list_metrics(model: Model) -> list[FitMetric]:
    """Return the metrics that a result of `model` may have, in display order."""
    metrics = [
        FitMetric("r2", "R²", is_in_table=True, has_histogram=True),
        FitMetric("r2_within", "R² within", description="R² within leaves out what the effects explain."),
        FitMetric(
            "sigma", "σ at weight 1" if model.weights else "σ", is_in_table=True, description=_describe_sigma(model)
        ),
    ]
    if model.loss == "huber":
        scale = "The scale is the median absolute residual over 0.6745. Rows beyond 1.345 scales are downweighted."
        metrics = [
            FitMetric("sigma", "scale", is_in_table=True, has_histogram=True, description=scale),
            FitMetric("n_downweighted", "rows downweighted", "count", is_in_table=True),
        ]
    elif not model.response_family.is_least_squares:
        dispersion = "Dispersion is Pearson's χ² over the residual df: " + (
            "the squared coefficient of variation of y."
            if model.response_family.has_estimated_dispersion
            else "about 1 where y varies as the family assumes."
        )
        theta = "θ gives the variance of y, μ + μ²/θ. It is missing where y varies no more than Poisson counts do."
        metrics = [
            FitMetric("deviance", "deviance", is_in_table=True),
            FitMetric("null_deviance", "null deviance"),
            FitMetric("dispersion", "dispersion", is_in_table=True, has_histogram=True, description=dispersion),
            FitMetric("theta", "θ", is_in_table=True, description=theta),
        ]
    strength = "First-stage F is the strength of the instruments, which are weak under 10."
    metrics.append(
        FitMetric("first_stage_f", "first-stage F", is_in_table=True, has_histogram=True, description=strength)
    )
    scored_rows = (
        "the window's newest bucket, as the window before predicted it" if model.backtest else "the held-out rows"
    )
    errors = f"Holdout RMSE and bias are the root mean square and the mean of y − predicted, over {scored_rows}."
    chow = "Holdout p is Chow's test that those rows follow the same model."
    unit = model.counts or "rows"
    bias_test = "Holdout bias p tests that the mean error is 0."
    return [
        *metrics,
        FitMetric("holdout_rmse", "holdout RMSE", is_in_table=True, has_histogram=True, description=errors),
        FitMetric("holdout_bias", "holdout bias"),
        FitMetric("holdout_bias_se", "holdout bias SE"),
        FitMetric("holdout_bias_p", "holdout bias p", is_in_table=True, description=bias_test),
        FitMetric("holdout_p", "holdout p", is_in_table=True, has_histogram=True, description=chow),
        FitMetric(
            "n",
            model.counts or "n",
            "count",
            is_in_table=True,
            description=f"The column {model.counts} is its sum over the rows." if model.counts else "",
        ),
        FitMetric("n_dropped", f"{unit} dropped", "count"),
        FitMetric("holdout_n", f"{unit} scored", "count"),
        FitMetric("holdout_unscored", f"{unit} not scored", "count"),
        FitMetric("n_clusters", "clusters", "count"),
        FitMetric("n_times", "times", "count"),
        FitMetric("df_resid", "residual df", "number" if model.half_life else "count"),
    ]


def _describe_sigma(model: Model) -> str:
    if not model.weights:
        return "σ is the residuals' standard deviation."
    return (
        f"σ is the residuals' standard deviation for a row whose weight ({model.weights}) is 1. "
        "For a row of weight w it is σ / √w."
    )
