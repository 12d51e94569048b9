"""Read errors that a retry may resolve. `recover_file_groups` maps each type to its recovery."""

from collections.abc import Sequence

from groupfit.errors import DataError
from groupfit.sources.columns import ColumnUse


class RetryableReadError(DataError):
    """The base class. The message must stand on its own: users see it if no recovery is left, or in a later pass."""


class FastReadError(RetryableReadError):
    """DuckDB or polars failed to read the files. The retry uses the fallback reader."""


class TypeInferenceError(RetryableReadError):
    """The first rows were not representative of the files. The retry infers the formats from all values."""


class ValueFormatError(TypeInferenceError):
    """`values` of `use` failed to parse in its format. The retry first tries the next format that matches them."""

    def __init__(self, message: str, use: ColumnUse, values: Sequence[str]) -> None:
        super().__init__(message)
        self.use, self.values = use, values

    def __reduce__(self) -> tuple[object, ...]:  # Dask workers pickle it
        return ValueFormatError, (str(self), self.use, self.values)
