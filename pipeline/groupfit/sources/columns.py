"""The roles of a column in a model, and the promotion of its types across files."""

import zlib
from collections.abc import Collection, Iterable, Mapping
from fractions import Fraction
from functools import cache
from typing import Literal, NamedTuple

import numpy as np
import polars as pl

from groupfit.errors import DataError
from groupfit.linalg.double_double import scale_double_double
from groupfit.runtime.formatting import INFINITE_TICKS, is_infinite_date

type Role = Literal[
    "key",  # a group key: text, unless every value is an integer or a date that round-trips
    "level",  # of a fixed effect, category or cluster: as a key, but numbers and booleans compare by value
    "text",  # a text argument in an expression
    "operand",  # an arithmetic operand in an expression: a number, a date or a boolean
    "value",  # elsewhere in an expression: a number, a date or a boolean if it parses as one, else text
    "number",  # y or weights
    "x",  # a number or a date
    "time",  # --time: a number or a date
    "remainder",  # the rounding error of an integer or decimal that is cast to double because other files hold floats
    "unique",  # a column of the row key: loaded as stored, and in no Schema. See row_keys.py
    "label",  # the file's name
    "carried",  # passed through to the output of a prediction
]
MEASURE_ROLES = ("number", "x")  # these are aggregated
KEY_ROLES = ("key", "level")
VERBATIM_ROLES = ("key", "text", "carried", "unique")  # --na doesn't apply
FREE_TEXT_ROLES = (*VERBATIM_ROLES, "level")  # any text is valid
PARSED_ROLES = (*MEASURE_ROLES, "time", "operand")  # text must parse as numbers or dates
EXPRESSION_ROLES = ("operand", "value")
CODED_DATE_ROLES = ("x", "time")  # a date such as 20260321, read as a number, would give a wrong fit


class ColumnUse(NamedTuple):
    """A column in one role. The role determines how text is parsed: 007 is a string as a key, and 7 as an x."""

    column: str
    role: Role

    @property
    def name(self) -> str:
        """The unique name of this use in frames and in SQL."""
        return _make_unique_name(self)

    @property
    def remainder(self) -> ColumnUse:
        """The use that holds this one's rounding error after a cast to double."""
        return ColumnUse(self.name, "remainder")


@cache
def _make_unique_name(use: ColumnUse) -> str:
    # DuckDB ignores case in names, and polars interprets some names as patterns.
    return f"{use.column}#{zlib.crc32(repr(tuple(use)).encode()):08x}"


type Schema = dict[ColumnUse, pl.DataType]
FILE_INDEX_COLUMN = "#file"  # the index of each row's file among its reader's files
SUBTOTAL_COLUMN = "#subtotal"  # true for subtotal rows; present only if the reader has any
FILE_LABEL_USE = ColumnUse("file", "label")


def add_file_index(frame: pl.DataFrame, index: int = 0) -> pl.DataFrame:
    """Return `frame` with the constant `index` in FILE_INDEX_COLUMN."""
    # pl.lit would go through the lazy engine, at a fixed cost per frame.
    return frame.hstack([pl.Series(FILE_INDEX_COLUMN, [index], pl.UInt32).new_from_index(0, len(frame))])


def to_frame_schema(schema: Mapping[ColumnUse, pl.DataType]) -> dict[str, pl.DataType]:
    """Return `schema` keyed by the unique names of its uses."""
    return {use.name: dtype for use, dtype in schema.items()}


def get_canonical_dtype(dtype: pl.DataType, role: Role) -> pl.DataType:
    """Return the type that `dtype` is loaded as: a lossless one that DuckDB and polars interpret identically."""
    if isinstance(dtype, pl.Categorical | pl.Enum):
        return pl.String()
    if role == "carried":
        return dtype
    if dtype == pl.Float16:
        return pl.Float32()
    if dtype in (pl.Int128, pl.UInt128):
        return pl.Decimal(38, 0)
    if isinstance(dtype, pl.Datetime):
        return pl.Datetime("ns" if dtype.time_unit == "ns" else "us", "UTC" if dtype.time_zone else None)
    if role in MEASURE_ROLES and isinstance(dtype, pl.Duration | pl.Time):
        # An offset from the epoch keeps nanoseconds, which an INTERVAL would drop.
        return pl.Datetime("ns" if getattr(dtype, "time_unit", "ns") == "ns" else "us", "UTC")
    return dtype


def cast_column(column: pl.Series, dtype: pl.DataType) -> pl.Series:
    """Cast `column` to its unified type `dtype`, preserving infinite dates."""
    if column.dtype == dtype:
        return column
    if column.null_count() == len(column):
        return pl.repeat(None, len(column), dtype=dtype, eager=True)
    if isinstance(column.dtype, pl.BaseExtension):
        column = column.ext.storage()
    if isinstance(dtype, pl.Datetime) and isinstance(column.dtype, pl.Duration | pl.Time):
        column = column.cast(pl.Duration(dtype.time_unit)).to_physical()
    if column.dtype == pl.Boolean and dtype.is_numeric():
        column = column.cast(pl.UInt8)
    if (
        dtype == pl.Datetime
        and column.dtype in (pl.Date, pl.Datetime)
        and (is_infinite := is_infinite_date(column)).any()
    ):
        ticks = column.to_physical()
        finite_ticks = ticks.set(is_infinite, None).cast(column.dtype).cast(dtype).to_physical()
        return finite_ticks.zip_with(~is_infinite, ticks.sign().cast(pl.Int64) * INFINITE_TICKS).cast(dtype)
    return column.cast(dtype)


def can_exceed_double_precision(dtype: pl.DataType | None) -> bool:
    """Return whether values of `dtype` can have more significant digits than a double."""
    return dtype in (pl.Int64, pl.UInt64) or isinstance(dtype, pl.Decimal)


def split_into_double_double(column: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Split integers or decimals v into two doubles: nearest = fl(v), and remainder = v - nearest.

    A decimal that round-trips through a double, such as 0.1, has remainder 0.
    """
    unscaled = column.to_physical().cast(pl.Int128)
    high = unscaled.cast(pl.Float64)
    low = (unscaled - high.cast(pl.Int128)).cast(pl.Float64)
    scale = column.dtype.scale if isinstance(column.dtype, pl.Decimal) else 0
    scaled = scale_double_double(high.to_numpy(), low.to_numpy(), Fraction(1, 10**scale))
    nearest, remainder = (pl.Series(values, nan_to_null=True) for values in scaled)
    if scale:
        remainder *= nearest.cast(pl.String).cast(column.dtype, strict=False).ne_missing(column)
    return nearest, remainder.fill_null(0)


def select_types_affecting_stats(source_types: Schema, file_types: Schema) -> Schema:
    """Return those of `source_types` that affect the statistics of files whose own types are `file_types`.

    Statistics are stored in final units, so x and y can keep each file's type. The exceptions are decimals promoted
    to floats, and times promoted to a finer unit or to a time zone.
    """
    return {
        use: dtype
        for use, dtype in source_types.items()
        if use.role not in MEASURE_ROLES
        or (dtype.is_float() and isinstance(file_types.get(use), pl.Decimal))
        or (dtype.is_temporal() and file_types.get(use) not in (dtype, pl.Null))
    }


def has_unique_text_form(dtype: pl.DataType) -> bool:
    """Return whether values of `dtype` can be compared with text: 7 is always "7", but 1.5 may be "1.50"."""
    return dtype.is_integer() or dtype in (pl.String, pl.Date, pl.Null)


def find_common_dtype(left: pl.DataType, right: pl.DataType) -> pl.DataType | None:
    """Return the type that holds the values of both types, or None if there is none."""
    dtypes = (left, right)
    if left == right or right == pl.Null:
        return left
    if left == pl.Null:
        return right
    if pl.String in dtypes:
        return pl.String() if all(map(has_unique_text_form, dtypes)) else None
    if all(dtype.is_numeric() or dtype == pl.Boolean for dtype in dtypes):
        return _find_common_numeric_dtype(*(pl.UInt8() if dtype == pl.Boolean else dtype for dtype in dtypes))
    if all(isinstance(dtype, pl.Date | pl.Datetime) for dtype in dtypes):
        datetimes = [dtype for dtype in dtypes if isinstance(dtype, pl.Datetime)]
        time_zone = "UTC" if any(dtype.time_zone for dtype in datetimes) else None
        return pl.Datetime("ns" if any(dtype.time_unit == "ns" for dtype in datetimes) else "us", time_zone)
    return None


def _find_common_numeric_dtype(left: pl.DataType, right: pl.DataType) -> pl.DataType:
    """Return the narrowest numeric type that holds both types."""
    if left.is_float() or right.is_float():
        return pl.Float64()
    if left.is_integer() and right.is_integer():
        promoted = np.promote_types(str(left).lower(), str(right).lower())
        if promoted.kind != "f":
            return pl.Series(np.empty(0, promoted)).dtype
    decimals = [dtype if isinstance(dtype, pl.Decimal) else pl.Decimal(20, 0) for dtype in (left, right)]
    scale = max(dtype.scale for dtype in decimals)
    precision = max((dtype.precision or 38) - dtype.scale for dtype in decimals) + scale
    return pl.Decimal(min(precision, 38), scale)  # a value that overflows fails its cast


def unify_schemas(
    schemas: Iterable[tuple[str, Schema]],
    allow_missing_columns: bool = False,
    text_fallback_uses: Collection[ColumnUse] = (),
) -> Schema:
    """Return the common schema of (display path, schema) pairs, or raise DataError if they are incompatible.

    A use in `text_fallback_uses` becomes String if its types have no common type.
    """
    unified: Schema = {}
    defining_paths: dict[ColumnUse, str] = {}
    for path, schema in schemas:
        if unified and not allow_missing_columns and schema.keys() != unified.keys():
            raise DataError(
                f"{path} and {next(iter(defining_paths.values()))} have different columns: "
                "a term is a column name in one, and would be an expression in the other."
            )
        for use, dtype in schema.items():
            current = unified.get(use, pl.Null())
            common = find_common_dtype(current, dtype)
            if common is None and use.role != "carried" and use not in text_fallback_uses:
                hint = " If both are dates, give --date-format." if pl.Date in (current, dtype) else ""
                raise DataError(
                    f'Column "{use.column}" is {current} in {defining_paths[use]} but {dtype} in {path}, '
                    f"and these types are incompatible.{hint}"
                )
            if common != current or use not in defining_paths:
                defining_paths[use] = path
            unified[use] = pl.String() if common is None else common
    return unified
