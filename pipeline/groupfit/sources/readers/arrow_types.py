"""Conversion of Arrow data to polars, which lacks some Arrow types."""

import polars as pl
import pyarrow as pa

from groupfit.errors import DataError
from groupfit.sources.columns import ColumnUse
from groupfit.sources.files import SourceFile


def validate_not_period(file: SourceFile, use: ColumnUse, field: pa.Field) -> None:
    """Raise DataError for a column of pandas periods, which are stored as ordinals that only pandas can decode."""
    extension = getattr(field.type, "extension_name", "") or (field.metadata or {}).get(b"ARROW:extension:name")
    if extension in ("pandas.period", b"pandas.period") and use.role != "carried":
        raise DataError(
            f'{file.display_path}: column "{use.column}" has the unsupported type pandas.period. '
            "Convert it with .dt.to_timestamp() before saving."
        )


def get_supported_type(arrow_type: pa.DataType) -> pa.DataType:
    """Return the closest Arrow type that polars supports."""
    if pa.types.is_decimal(arrow_type):
        return pa.decimal128(arrow_type.precision, arrow_type.scale) if arrow_type.precision <= 38 else pa.float64()
    return arrow_type.storage_type if isinstance(arrow_type, pa.BaseExtensionType) else arrow_type


def convert_arrow_table(table: pa.Table) -> pl.DataFrame:
    """Return `table` as a polars frame, with unsupported types cast to supported ones."""
    schema = pa.schema([(field.name, get_supported_type(field.type)) for field in table.schema])
    return pl.DataFrame(table if schema.types == table.schema.types else table.cast(schema))
