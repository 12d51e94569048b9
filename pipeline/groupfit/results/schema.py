"""The columns of every result table, in output order. The docs are tested against these declarations."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import polars as pl

from groupfit.config.model import Model
from groupfit.config.periods import WindowCalendar
from groupfit.config.validation import parse_model
from groupfit.linalg.arrays import list_upper_indices
from groupfit.results.migrations import upgrade_metadata
from groupfit.storage.metadata import FORMAT_VERSION, RunMetadata

TERM_STATISTICS = ("estimate", "se", "t", "p", "ci_low", "ci_high", "df")
# The column of `fits` for each term and statistic, in a model with one x.
SINGLE_X_COLUMNS = {
    term: {name: term if name == "estimate" else f"{term}_{name}" for name in TERM_STATISTICS}
    for term in ("intercept", "slope")
}
RATIO_COLUMNS = {"ratio": "estimate", "ratio_low": "ci_low", "ratio_high": "ci_high"}  # each is exp of a statistic
GLM_COLUMNS = ("deviance", "null_deviance", "dispersion")
HOLDOUT_COLUMNS = (
    "holdout_n",
    "holdout_unscored",
    "holdout_rmse",
    "holdout_bias",
    "holdout_p",
    "holdout_bias_se",
    "holdout_bias_p",
)
FITS_COLUMNS = (
    *("n", "n_dropped", "status", "dropped_terms", "intercept", "slope"),
    *(
        "sse",
        "r2",
        "adj_r2",
        "r2_within",
        "sigma",
        *GLM_COLUMNS,
        "theta",
        "n_downweighted",
        "df_resid",
        "n_clusters",
        "n_times",
    ),
    *(column for term in ("slope", "intercept") for column in list(SINGLE_X_COLUMNS[term].values())[1:]),
    *("x_mean", "y_mean", "sxx", "sxy", "syy", "f_statistic", "f_p"),
    *("first_stage_f", "aic", "bic", "n_undefined", *HOLDOUT_COLUMNS, "run_id"),
)
BASE_LEVEL_COLUMN = "relative_to"  # in `terms`, if the model has categorical regressors
CARRIES_DROPPED_COLUMN = "carries_dropped"  # in `terms`, if the model has several x
TERMS_COLUMNS = ("term", *TERM_STATISTICS, CARRIES_DROPPED_COLUMN, "run_id")
TESTS_COLUMNS = ("test", "estimate", "se", "ci_low", "ci_high", "f", "df", "p", "run_id")
COVARIANCE_COLUMNS = ("term", "other_term", "covariance", "run_id")
EFFECTS_COLUMNS = ("effect", "level", "estimate", "run_id")
WINDOW_COLUMNS = ("window_start", "window_end")
BUCKET_START = "bucket_start"
PREDICTION_COLUMNS = (
    *("predicted", "mean_low", "mean_high", "prediction_low", "prediction_high", "leverage"),
    *("fit_status", "residual", "std_residual", "cooks_distance", "extrapolated"),
)
INVERSE_PREDICTION_COLUMNS = ("x_estimate", "x_low", "x_high")
TOTAL_COLUMNS = ("n", "n_unpredicted", *PREDICTION_COLUMNS[:5], "observed")
TIME_TYPES: dict[str, pl.DataType] = {
    "integer": pl.Int64(),
    "date": pl.Date(),
    "timestamp": pl.Datetime("us"),
    "timestamp_ns": pl.Datetime("ns"),
    "timestamptz": pl.Datetime("us", "UTC"),
    "timestamptz_ns": pl.Datetime("ns", "UTC"),
}


def list_stored_tables(model: Model) -> list[str]:
    """Return the names of the tables that a result of `model` stores."""
    is_stored = {"fits": True, "terms": not model.has_one_slope, "effects": model.absorb, "tests": model.test}
    is_stored["covariance"] = model.covariance
    return [*(table for table, stored in is_stored.items() if stored), "stats"]


def rename_reserved_key(name: str, reserved_names: Container[str]) -> str:
    """Return `name`, with `_key` appended until it is not among the lowercase `reserved_names`."""
    while name.lower() in reserved_names:
        name += "_key"
    return name


@dataclass(frozen=True)
class ResultSchema:
    """A model and the data types inferred for it, which together determine the columns of every table."""

    model: Model
    x_types: tuple[str, ...]  # of each numeric x: float, float32, exact or time
    time_type: str | None
    time_zone: str
    totals: tuple[str, ...]  # see aggregation/totals.py
    level_orders: Mapping[str, Sequence[str]] = field(default_factory=dict)  # declared orders, by term
    scaled_terms: tuple[str, ...] = ()  # terms with a date difference that was converted to --time-unit
    # Set when a stored result is opened:
    published_keys: tuple[str, ...] | None = None  # unchanged even if a later release adds a column of the same name
    format_version: int = FORMAT_VERSION
    decays_by_bucket: bool = False  # see RunMetadata

    @classmethod
    def from_metadata(cls, metadata: RunMetadata) -> Self:
        """Return the schema recorded in `metadata`, of any format version."""
        metadata = upgrade_metadata(metadata)
        model = parse_model(**metadata.model)
        model = replace(
            model,
            has_adaptive_se=metadata.has_adaptive_se,
            has_holdout_x_keys=metadata.has_holdout_x_keys,
            is_legacy=metadata.format_version < 4,
        )
        return cls(
            model,
            tuple(metadata.x_types),
            metadata.time_type,
            metadata.time_zone,
            tuple(metadata.totals),
            metadata.level_orders,
            tuple(metadata.scaled_terms),
            tuple(metadata.keys[: len(model.keys)]),
            metadata.format_version,
            decays_by_bucket=bool(metadata.decays_by_bucket),
        )

    @cached_property
    def calendar(self) -> WindowCalendar | None:
        calendar = self.model.build_calendar(self.time_type) if self.time_type else None
        return calendar.with_decay_by_bucket() if calendar and self.decays_by_bucket else calendar

    @property
    def cell_columns(self) -> list[str]:
        return [key.name for key in self.model.cell_keys]

    @property
    def has_terms_table(self) -> bool:
        return not self.model.has_one_slope

    @property
    def ratio_columns(self) -> Mapping[str, str]:
        """The ratios in `terms`, each with the statistic that is its logarithm."""
        return RATIO_COLUMNS if self.model.response_family.link.has_ratios else {}

    @property
    def has_multiple_responses(self) -> bool:
        return len(self.model.y) > 1

    @property
    def table_names(self) -> list[str]:
        return list_stored_tables(self.model)

    @property
    def common_terms(self) -> list[str]:
        """The terms that every group has: the intercept and the numeric regressors."""
        slopes = [regressor.text for regressor in self.model.regressors if not regressor.categories]
        return ["intercept", *slopes] if self.model.has_intercept else slopes

    @cached_property
    def variable_names(self) -> list[str]:
        """The names, in `stats`, of the summed variables."""
        x_count = len(self.model.numeric_x) if self.model.response_family.is_least_squares else 0
        return ["x", "y"] if x_count == 1 else [*(f"x{index + 1}" for index in range(x_count)), "y"]

    @property
    def weight_column(self) -> str:
        """The column of `stats` that has each cell's total weight."""
        return "sum_w" if self.model.weights else "n"

    @cached_property
    def stats_columns(self) -> list[str]:
        """The columns of `stats` that store SufficientStats, in the order of its `to_arrays`."""
        names = self.variable_names
        return [
            *("n", "n_dropped", self.weight_column),
            *(f"{name}_origin" for name in names),
            *(f"sum_{name}" for name in names),
            *(f"d_{name}" for name in names),
            *(f"u_{names[i]}_{names[j]}" for i, j in list_upper_indices(len(names))),
            *self.totals,
        ]

    @property
    def raw_sum_columns(self) -> dict[str, tuple[int, int]]:
        """The extra columns of `stats` for one x, each with the indices of the two variables whose product it sums."""
        return {"sum_xx": (0, 0), "sum_xy": (0, 1), "sum_yy": (1, 1)} if self.variable_names[0] == "x" else {}

    @cached_property
    def group_keys(self) -> list[str]:
        """The published names of the group keys. One that equals a result column, ignoring case, gets `_key` added."""
        if self.published_keys is not None:
            return list(self.published_keys)
        model = self.model
        reserved_names = {*FITS_COLUMNS, *TERMS_COLUMNS, *self.stats_columns, *self.raw_sum_columns, *self.cell_columns}
        if model.response_family.is_least_squares:
            reserved_names -= set(GLM_COLUMNS)
        reserved_names -= {"theta", "n_downweighted"}
        for is_present, columns in (
            (model.response_family.parameter_column == "theta", ["theta"]),
            (model.loss == "huber", ["n_downweighted"]),
            (self.ratio_columns, RATIO_COLUMNS),
            (model.absorb, EFFECTS_COLUMNS),
            (model.test, TESTS_COLUMNS),
            (model.covariance, COVARIANCE_COLUMNS),
            (model.has_categories, [BASE_LEVEL_COLUMN]),
            (self.has_multiple_responses, ["response"]),
            (model.is_rolling, [*WINDOW_COLUMNS, BUCKET_START]),
        ):
            if is_present:
                reserved_names.update(columns)
        names = []
        for name in model.keys:
            names.append(rename_reserved_key(name, reserved_names))
            reserved_names.add(names[-1].lower())
        return names

    @property
    def row_keys(self) -> list[str]:
        """The columns that identify a row of `fits`."""
        return [
            *self.group_keys,
            *(["response"] if self.has_multiple_responses else []),
            *(WINDOW_COLUMNS if self.model.is_rolling else ()),
        ]
