"""The SQL of the view `alarms`: the buckets of a back-test, with their false discovery rates."""

from groupfit.results.schema import ResultSchema, rename_reserved_key
from groupfit.runtime.sql import build_key_match_sql, render_sql_file

ALARM_COLUMNS = ("bucket_start", "observed", "expected", "score", "p", "q")
MAX_GAP_BUCKETS = 10  # listed for each gap in a series


def build_alarms_sql(schema: ResultSchema, fits_sql: str, stats_sql: str) -> str:
    """Return SQL for the view `alarms`. A key that is named like one of its columns gets the suffix `_key`."""
    assert schema.calendar
    aliases = {f"key{index}": key for index, key in enumerate(schema.group_keys)}
    series = [*aliases, "response"]
    series_columns = [t"{key:identifier} AS {alias:identifier}" for alias, key in aliases.items()]
    series_columns.append(t"response" if schema.has_multiple_responses else t"0 AS response")
    keys = [
        t"{alias:identifier} AS {rename_reserved_key(key, ALARM_COLUMNS):identifier}" for alias, key in aliases.items()
    ]
    return render_sql_file(
        "views/alarms",
        fits=fits_sql,
        stats=stats_sql,
        series=series,
        series_columns=series_columns,
        series_match=build_key_match_sql((t"w.{name:identifier}", t"b.{name:identifier}") for name in series),
        window_series=[t"w.{name:identifier}" for name in series],
        weight=schema.weight_column,
        bias_se="holdout_bias_se" if schema.format_version >= 4 else "previous_sigma / sqrt(weight)",
        # If every timestamp ends a window, series are not expected to share their ends.
        max_gap_buckets=0 if schema.calendar.grid.has_bucket_per_timestamp else MAX_GAP_BUCKETS,
        keys=[*keys, *schema.row_keys[len(aliases) : -2], "window_end"],
    )
