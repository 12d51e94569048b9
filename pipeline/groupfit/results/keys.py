"""The key columns that start every result table: group keys, response, and window bounds or cell keys."""

import polars as pl
import pyarrow as pa

from groupfit.aggregation.cells import WindowBounds
from groupfit.aggregation.sufficient_stats import RESPONSE, make_key_names
from groupfit.config.aggregation_plan import BUCKET_KEY, TIME_KEY
from groupfit.config.periods import SECONDS_PER_DAY
from groupfit.results.arrays import to_dictionary_array
from groupfit.results.schema import BUCKET_START, TIME_TYPES, WINDOW_COLUMNS, ResultSchema
from groupfit.sources.schema.value_formats import localize_timestamps


def build_key_columns(
    keys: pl.DataFrame, schema: ResultSchema, windows: WindowBounds | None = None
) -> dict[str, pa.Array]:
    """Return the key columns under their published names, including any cell keys and the bounds of `windows`."""
    columns = {
        name: keys[key].to_arrow()
        for name, key in zip(schema.group_keys, make_key_names(len(schema.group_keys)), strict=True)
    }
    columns |= {name: keys[name].to_arrow() for name in schema.cell_columns if name in keys.columns}
    if BUCKET_KEY in keys.columns:
        columns[BUCKET_START] = compute_bucket_starts(keys[BUCKET_KEY], schema).to_arrow()
    if schema.has_multiple_responses:
        columns["response"] = to_dictionary_array(keys[RESPONSE].to_numpy(), schema.model.responses)
    if windows:
        starts = pl.Series(windows.first)
        if schema.model.has_observation_window and TIME_KEY in schema.cell_columns:
            starts = starts.cast(TIME_TYPES[str(schema.time_type)])
        else:
            starts = compute_bucket_starts(starts, schema)
        ends = compute_bucket_starts(pl.Series(windows.end), schema)
        columns |= dict(zip(WINDOW_COLUMNS, (starts.to_arrow(), ends.to_arrow()), strict=True))
    return columns


def compute_bucket_starts(buckets: pl.Series, schema: ResultSchema) -> pl.Series:
    """Convert bucket indices to start times, in the type of the time column."""
    assert schema.calendar and schema.time_type
    grid, dtype = schema.calendar.grid, TIME_TYPES[schema.time_type]
    if dtype == pl.Date and grid.base_unit == "second":
        return (buckets * (grid.step // SECONDS_PER_DAY) + grid.start // SECONDS_PER_DAY).cast(dtype)
    offsets = buckets * grid.step + grid.start
    if grid.base_unit == "number" or grid.has_bucket_per_timestamp:
        return offsets.cast(dtype)
    if grid.base_unit == "month":
        first_days = pl.Series(offsets.to_numpy().astype("datetime64[M]").astype("datetime64[D]"))
        if dtype == pl.Date:
            return first_days
        offsets = first_days.cast(pl.Int64) * SECONDS_PER_DAY
    # Cast via microseconds, so that a bound outside the nanosecond range raises an error instead of overflowing.
    starts = (offsets * 10**6).cast(pl.Datetime("us"))
    if getattr(dtype, "time_zone", None) and grid.depends_on_time_zone(schema.time_zone):
        starts = starts.to_frame().select(localize_timestamps(pl.first(), schema.time_zone, "earliest")).to_series()
    return starts.cast(dtype)
