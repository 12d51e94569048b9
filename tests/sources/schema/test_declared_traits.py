"""What a file declares about a column: that it is a category, the order of its levels, and its precision."""

import json
from pathlib import Path

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import groupfit
from groupfit.config.options import FitOptions
from groupfit.config.validation import parse_options
from groupfit.execution.manifest import Manifest
from groupfit.execution.planning import prepare_model
from groupfit.runtime.engine import start_engine
from groupfit.scan.batches import open_batch, unify_batches
from groupfit.sources.discovery.listing import discover_files

ORDER = ("low", "mid", "high", "unused")
DOSES, CODES, Y = ["mid", "high", "low", "mid"], [30, 10, 20, 30], [7, 3, 5, 7]  # y = 1 + code / 5


def make_dictionary_table(values, levels, index, ordered=False):
    indices = pa.array([levels.index(value) for value in values], index)
    return pa.table({"c": pa.DictionaryArray.from_arrays(indices, list(levels), ordered=ordered), "y": Y})


ORDERED = {
    "pandas": pd.DataFrame({"c": pd.Categorical(DOSES, ORDER), "y": Y}),
    "enum": pl.DataFrame({"c": pl.Series(DOSES, dtype=pl.Enum(ORDER)), "y": Y}),
    "factor": make_dictionary_table(DOSES, ORDER, pa.int8()),  # as R's arrow and nanoparquet write one
    "ordered": make_dictionary_table(DOSES, ORDER, pa.int32(), ordered=True),
}
NUMERIC_CATEGORIES = {
    "pandas codes": pd.DataFrame({"c": pd.Categorical(CODES, [30, 20, 10]), "y": Y}),
    "ordered codes": make_dictionary_table(CODES, [30, 20, 10], pa.int32(), ordered=True),
}
CATEGORICAL = pl.DataFrame({"c": pl.Series(DOSES, dtype=pl.Categorical), "y": Y})
DECLARED = ORDERED | NUMERIC_CATEGORIES | {"categorical": CATEGORICAL}
LOCATIONS = ["memory", "a.parquet", "a.arrow"]


def store_table(data, location):
    if location == "memory":
        return data
    Path(location).parent.mkdir(exist_ok=True)
    if isinstance(data, pl.DataFrame):
        data.write_parquet(location) if location.endswith("parquet") else data.write_ipc(location)
        return location
    table = pa.Table.from_pandas(data) if isinstance(data, pd.DataFrame) else data
    if location.endswith("parquet"):
        pq.write_table(table, location)
    else:
        with pa.ipc.new_file(location, table.schema) as writer:
            writer.write(table)
    return location


def infer_unified_schema(source, manifest=None, **model):
    """Return the unified schema of `source`, from `manifest` alone if given."""
    options = parse_options(FitOptions, source=source, y="y", **model)
    with start_engine(options) as engine:
        parsed_model = prepare_model(options, engine)
        return unify_batches(
            manifest.batches if manifest else open_batch(discover_files(source).files, parsed_model, engine),
            parsed_model,
            engine,
        )[0]


def get_level_orders(source, **options):
    return {use.column: order for use, order in infer_unified_schema(source, x="C(c)", **options).level_orders.items()}


@pytest.mark.parametrize("location", LOCATIONS)
@pytest.mark.parametrize("name", DECLARED)
def test_category_is_rejected_as_a_numeric_x(name, location):
    source = store_table(DECLARED[name], location)
    with pytest.raises(groupfit.DataError, match=r'declares column "c".*C\(c\)'):
        groupfit.fit(source, x="c", y="y")
    assert len(groupfit.fit(source, x="C(c)", y="y").terms) == 3


@pytest.mark.parametrize(
    "model",
    [
        {"y": "c"},
        {"y": "y", "weights": "c"},
        {"y": "y", "x": "ln(c)"},
        {"formula": "y ~ I(c * y)"},
        {"y": "coalesce(c, 0)"},
    ],
    ids=str,
)
def test_category_is_rejected_in_arithmetic(model):
    with pytest.raises(groupfit.DataError, match="write c::double"):
        groupfit.fit(NUMERIC_CATEGORIES["pandas codes"], **model)


def test_cast_or_comparison_of_a_category_is_accepted():
    data = NUMERIC_CATEGORIES["pandas codes"]
    for x, slope in (("c::double", 0.2), ("2 * c::double", 0.1), ("c = 30", 2), ("y * (c IN (20, 30))", 1)):
        assert groupfit.fit(data, x=x, y="y", where="c > 10").fits["slope"][0] == pytest.approx(slope)
    result = groupfit.fit(data.astype(int), x="c", y="y")
    assert groupfit.predict(result, data)["predicted"].to_list() == pytest.approx(Y)


def test_lookup_category_is_rejected_as_a_numeric_x():
    store_table(NUMERIC_CATEGORIES["pandas codes"].head(3).rename(columns={"y": "k"}), "f.parquet")
    rows, join = pl.DataFrame({"k": Y, "y": Y}), {"join": "f.parquet", "on": "k"}
    with pytest.raises(groupfit.DataError, match=r"f\.parquet declares"):
        groupfit.fit(rows, x="c", y="y", **join)
    store_table(ORDERED["pandas"].head(3).rename(columns={"y": "k"}), "f.parquet")
    assert get_level_orders(rows, **join) == {"c": ORDER}


@pytest.mark.parametrize("location", LOCATIONS)
def test_dictionary_encoding_alone_declares_no_category_order(location):
    assert groupfit.fit(
        store_table(make_dictionary_table(CODES, [30, 10, 20], pa.int8()), location), x="c", y="y"
    ).fits["slope"][0] == pytest.approx(0.2)
    assert get_level_orders(store_table(pa.table({"c": pa.array(DOSES).dictionary_encode(), "y": Y}), location)) == {}
    assert get_level_orders(store_table(CATEGORICAL, location)) == {}


@pytest.mark.parametrize("location", LOCATIONS)
@pytest.mark.parametrize("name", ORDERED)
def test_a_declared_order_is_kept(name, location):
    assert get_level_orders(store_table(ORDERED[name], location)) == {"c": ORDER}


def test_parquet_without_its_dictionary_has_no_order():
    for location, expected in zip(LOCATIONS, [{"c": ("30", "20", "10")}, {}, {"c": ("30", "20", "10")}], strict=True):
        assert get_level_orders(store_table(NUMERIC_CATEGORIES["pandas codes"], location)) == expected
    ORDERED["pandas"].to_parquet("a.parquet", use_dictionary=False)
    assert get_level_orders("a.parquet") == {}


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize(
    ("orders", "merged"),
    [
        ("low mid,mid high", "low mid high"),
        ("a c d,b d", "a b c d"),
        ("1 10,1 2", "1 2 10"),
        ("low mid high,high low new", "high low new mid"),
        ("low mid high,high low", "low mid high"),
    ],
)
def test_orders_are_merged_and_survive_a_refresh(orders, merged, step):
    for arrival, order in enumerate(orders.split(",")[::step]):
        levels = order.split()
        store_table(pd.DataFrame({"c": pd.Categorical(levels, levels), "y": 1.0}), f"d/{arrival}.parquet")
        assert groupfit.fit("d", x="C(c)", y="y", out="out").summary["files_read"] == 1
    record = json.loads(Path("out", Path("out/CURRENT").read_text(), "inputs.json").read_text())
    assert (
        get_level_orders("d")
        == get_level_orders("d", manifest=Manifest.from_dict(record))
        == {"c": tuple(merged.split())}
    )


@pytest.mark.parametrize("options", [{}, {"na": "-999"}, {"date_format": "%Y%m%d"}], ids=str)
def test_single_precision_in_any_file_is_recorded(options):
    for name, types in (("a", {"a": pl.Float32}), ("b", {"b": pl.Float16}), ("c", {})):
        rows = pl.DataFrame({"a": [1.0], "b": 1.0, "c": 1.0, "y": 1.0})
        store_table(rows.cast(types), f"d/{name}.parquet")
    uses = infer_unified_schema("d", x=["a", "ln(b)", "c"], **options).single_precision_uses
    assert sorted(use.column for use in uses) == ["a", "b"]
