"""Detection of the columns that a file's writer declared categorical, and of their declared level order.

Arrow stores a categorical column as a dictionary of levels and an index per row. But some writers dictionary-encode any
column to save space, with the values in order of appearance. A declaration is recognized as follows:

    ordered dictionary, polars Enum     the type's `ordered` flag
    pandas categorical                  pandas' schema metadata
    R factor, DuckDB ENUM               strings with an 8- or 16-bit index, which requires the levels to be known
    polars Categorical                  polars' field metadata; it declares no order
"""

import json
from collections.abc import Callable, Iterable, Mapping

import polars as pl
import pyarrow as pa

from groupfit.sources.columns import ColumnUse
from groupfit.sources.files import SourceFile
from groupfit.sources.schema.column_traits import ColumnTraits, ExampleValue
from groupfit.sources.schema.level_order import make_level_order_trait

type ArrowMetadata = Mapping[bytes, bytes] | None


def find_pandas_categoricals(schema_metadata: ArrowMetadata) -> set[str]:
    """Return the names of the columns that pandas' schema metadata marks as categorical."""
    text = (schema_metadata or {}).get(b"pandas", b"")
    if b'"categorical"' not in text:  # avoids parsing the metadata of most files
        return set()
    columns = json.loads(text)["columns"]
    return {column.get("field_name") or column["name"] for column in columns if column["pandas_type"] == "categorical"}


def is_declared_category(field: pa.Field, schema_metadata: ArrowMetadata) -> bool:
    """Return whether an Arrow field is declared categorical, rather than only dictionary-encoded."""
    if not pa.types.is_dictionary(field.type):
        return False
    is_factor = is_string_type(field.type.value_type) and field.type.index_type.bit_width < 32
    return bool(
        field.type.ordered
        or is_factor
        or _is_polars_categorical(field)
        or field.name in find_pandas_categoricals(schema_metadata)
    )


def is_string_type(arrow_type: pa.DataType) -> bool:
    return arrow_type in (pa.string(), pa.large_string(), pa.string_view())


def _is_polars_categorical(field: pa.Field) -> bool:
    return any(key.startswith(b"_PL_CATEGORICAL") for key in field.metadata or ())


def read_field_traits(
    file: SourceFile, use: ColumnUse, field: pa.Field, read_dictionaries: Callable[[], Iterable[pa.Array]]
) -> ColumnTraits:
    """Return the traits of a categorical `field`. `read_dictionaries` is called only if the level order is needed."""
    if use.role != "level" or _is_polars_categorical(field):
        return make_category_traits(file, use)
    if isinstance(dtype := pl.Schema(pa.schema([field]))[field.name], pl.Enum):
        return make_category_traits(file, use, [dtype.categories])
    return make_category_traits(file, use, map(pl.Series, read_dictionaries()))


def make_category_traits(file: SourceFile, use: ColumnUse, level_orders: Iterable[pl.Series] = ()) -> ColumnTraits:
    """Return the traits which record that `file` declares a column categorical, with `level_orders`."""
    if use.role == "carried":
        return {}
    traits = ["category"]
    if use.role == "level":
        traits += filter(None, map(make_level_order_trait, level_orders))
    return {(use, trait): ExampleValue(file.display_path) for trait in traits}
