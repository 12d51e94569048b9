"""Serialization of sufficient statistics to and from files in the format of `stats.parquet`."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from groupfit.aggregation.merge import merge_equal_keys
from groupfit.aggregation.sufficient_stats import RESPONSE, KeyedStats, SufficientStats, make_key_names
from groupfit.linalg.arrays import MIN_PIVOT, UNDERFLOW_SS, is_broadcast_zeros
from groupfit.results.arrays import to_numeric_array
from groupfit.results.keys import build_key_columns
from groupfit.results.migrations import get_missing_column_sql
from groupfit.results.parquet_writer import TableWriter
from groupfit.results.schema import ResultSchema
from groupfit.runtime.engine import Engine
from groupfit.runtime.sql import build_index_sql, build_read_parquet_sql, render_sql, render_sql_file


class StatsFile(NamedTuple):
    """A stats file, with the SQL expressions that map its columns to a target schema."""

    path: Path
    key_sql: Sequence[str]  # an expression for each group key, then for each cell key
    total_sql: Sequence[str]  # an expression for each of the schema's totals


@np.errstate(all="ignore")
def build_stats_columns(keyed_stats: KeyedStats, schema: ResultSchema) -> dict[str, pa.Array]:
    """Return the columns of `stats`, where sum_x = Σw·(x − origin) and sum_xx = Σw·(x − origin)²."""
    stats = keyed_stats.stats
    values = dict(zip(schema.stats_columns, stats.to_arrays(), strict=True)) | {"n": stats.n}
    sums = [remainder if is_broadcast_zeros(remainder) else stats.weight * remainder for remainder in stats.remainder]
    values |= {f"sum_{name}": value for name, value in zip(schema.variable_names, sums, strict=True)}
    values |= {
        name: stats.factor.compute_product_sum(i, j) + sums[i] * stats.remainder[j]
        for name, (i, j) in schema.raw_sum_columns.items()
    }
    column_order = sorted(values, key=lambda name: name.startswith(("d_", "u_")))
    count_columns = ("n", "n_dropped")
    return build_key_columns(keyed_stats.keys, schema) | {
        name: to_numeric_array(values[name], name in count_columns) for name in column_order
    }


def write_stats(batches: Iterable[KeyedStats], schema: ResultSchema, path: Path) -> int:
    """Write `batches` to `path` and return the row count. Without any batch, no file is created."""
    row_count = 0
    with TableWriter(path, nulls_are_rare=True) as writer:
        for keyed_stats in batches:
            writer.append_table(pa.table(build_stats_columns(keyed_stats, schema)))
            row_count += len(keyed_stats)
    return row_count


def get_column_sql(schema: ResultSchema, name: str) -> str:
    """Return SQL for the cell key or total `name`, with a substitute if the schema's format version lacks it."""
    return get_missing_column_sql(schema.format_version, schema.model.has_observation_window).get(name, name)


def merge_stats_files(paths: Iterable[Path], schema: ResultSchema, engine: Engine) -> Iterator[KeyedStats]:
    """Merge the statistics in files that share `schema`, and return them in batches sorted by key."""
    # Select keys by position, because options that don't affect the sums can change their names.
    keys = [render_sql(t"#{index + 1}") for index in range(len(schema.group_keys))]
    keys += [get_column_sql(schema, name) for name in schema.cell_columns]
    totals = [get_column_sql(schema, name) for name in schema.totals]
    return regroup_stats_files([StatsFile(path, keys, totals) for path in paths], schema, engine)


def regroup_stats_files(files: Sequence[StatsFile], schema: ResultSchema, engine: Engine) -> Iterator[KeyedStats]:
    """Merge the statistics in `files` by the keys of `schema`, and return them in batches sorted by key."""
    if not files:
        return iter(())
    key_names = [*make_key_names(len(schema.group_keys)), *schema.cell_columns, RESPONSE]
    response = build_index_sql(schema.model.responses, "response") if schema.has_multiple_responses else "0"
    common_columns = [name for name in dict.fromkeys(schema.stats_columns) if name not in schema.totals]

    def build_select_sql(file: StatsFile) -> str:
        aliases = zip([*file.key_sql, response, *file.total_sql], [*key_names, *schema.totals], strict=True)
        columns = [t"{expression:sql} AS {name:identifier}" for expression, name in aliases]
        return render_sql(t"SELECT {columns}, {common_columns:identifier} FROM {build_read_parquet_sql(file.path):sql}")

    sql = render_sql_file("sorted_stats", selects="\n    UNION ALL ".join(map(build_select_sql, files)), keys=key_names)
    frames = engine.stream_query(sql, batch_size=engine.choose_batch_size(len(schema.stats_columns)))
    return merge_equal_keys(_parse_stats_frame(frame, key_names, schema) for frame in frames if len(frame))


def _parse_stats_frame(frame: pl.DataFrame, keys: list[str], schema: ResultSchema) -> KeyedStats:
    """Convert rows of a stats file to KeyedStats. This is the inverse of `build_stats_columns`."""
    columns = [frame[name].to_numpy() for name in schema.stats_columns]
    stats = SufficientStats.from_arrays(columns, len(schema.variable_names), schema.totals)
    weight, d = stats.weight.astype(float), list(stats.factor.d)
    # In format 1, the cross products of an underflowed sum of squares are wrong. NaN keeps them out of a merge.
    for j, pivot in enumerate(stats.factor.d[:-1]):
        if (pivot < UNDERFLOW_SS).any():
            has_underflowed = (pivot == UNDERFLOW_SS / 1e6) | ((pivot > 0) & (pivot < MIN_PIVOT / 2))
            d[-1] = np.where(has_underflowed & (stats.factor.u[j, stats.variable_count - 1] != 0), np.nan, d[-1])
    remainder = [total / (weight + (weight == 0)) for total in stats.remainder]
    factor = stats.factor._replace(d=d)
    return KeyedStats(frame.select(keys), replace(stats, weight=weight, remainder=remainder, factor=factor))
