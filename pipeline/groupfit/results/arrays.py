"""Conversion of numpy arrays to Arrow arrays, without copying and without making pyarrow import pandas."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import polars as pl
import pyarrow as pa

from groupfit.linalg.arrays import Array, is_broadcast_zeros


@np.errstate(all="ignore")
def to_numeric_array(values: Array, is_integer: bool = False) -> pa.Array:
    """Convert `values` to a float64 or int64 array in which non-finite values are NULL."""
    is_finite = np.isfinite(values[:1] if is_broadcast_zeros(values) else values)
    values = _allocate_zeros(len(values)) if is_broadcast_zeros(values) else values
    validity = None if is_finite.all() else pa.py_buffer(np.packbits(is_finite, bitorder="little"))
    data = np.ascontiguousarray(values, np.int64 if is_integer else np.float64)
    return pa.Array.from_buffers(pa.int64() if is_integer else pa.float64(), len(data), [validity, pa.py_buffer(data)])


@lru_cache(maxsize=2)
def _allocate_zeros(length: int) -> Array:
    """Return a contiguous array of zeros, which all-zero columns of this length share."""
    return np.zeros(length)


def to_dictionary_array(codes: Array, names: Sequence[str]) -> pa.Array:
    """Return a dictionary-encoded string array whose value i is `names[codes[i]]`."""
    indices = pa.Array.from_buffers(pa.int32(), len(codes), [None, pa.py_buffer(np.ascontiguousarray(codes, np.int32))])
    return pa.DictionaryArray.from_arrays(indices, pl.Series(names, dtype=pl.String).to_arrow(), safe=False)


def build_table_with_run_id(columns: dict[str, pa.Array], run_id: str) -> pa.Table:
    """Return a table of `columns`, followed by a constant `run_id` column."""
    row_count = len(next(iter(columns.values())))
    return pa.table(columns | {"run_id": to_dictionary_array(np.zeros(row_count, np.int32), [run_id])})
