"""The part of the cache key that a model determines: the options on which its sufficient statistics depend."""

from typing import Any

from groupfit.config.model import Model
from groupfit.config.model_options import ModelOptions
from groupfit.config.periods import SECONDS_PER_DAY, BucketGrid

# These options only affect how statistics become results. A change in any other option, including one that is added
# later, invalidates the stored statistics.
POST_AGGREGATION_OPTIONS = ("confidence", "min_n", "no_intercept", "lags", "test", "covariance", "backtest")
# These affect the statistics only through the grids of the calendar.
GRID_OPTIONS = ("window", "half_life", "every")


def build_model_cache_key(model: Model) -> dict[str, Any]:
    """Return the JSON-serializable values that must be equal for two models to share sufficient statistics."""
    key = model.get_values(ModelOptions)
    for name in (*POST_AGGREGATION_OPTIONS, *GRID_OPTIONS):
        del key[name]
    if model.has_adaptive_se:  # it has totals that explicit standard errors don't need
        key["se"] = None
    if model.response_levels:  # the rows were checked against both
        key["response_levels"] = model.response_levels
    if model.has_holdout_x_keys:
        key["cells"] = "held-out x"
    if not model.is_rolling:
        return key
    # The type of the time column decides whether `--window all` steps by days or by 1, and only one grid is valid.
    calendar = model.build_calendar("integer")
    grid = calendar.grid
    is_default_grid = grid in (BucketGrid("second", SECONDS_PER_DAY), BucketGrid("number", 1))
    key["grid"] = None if is_default_grid else grid
    if calendar.decay_grid not in (None, grid):
        key["decay_grid"] = calendar.decay_grid
    if model.has_observation_window:
        key["cells"] = "distinct times in buckets" if model.every else "distinct times"
    return key
