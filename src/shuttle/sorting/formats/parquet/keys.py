"""Typed columns as order-preserving bytes."""

import numpy as np
import pyarrow as pa
from pyarrow import types

from shuttle.kernels.jit import Bytes
from shuttle.kernels.scratch import SLACK
from shuttle.sorting.cells.spec import ColumnKey
from shuttle.sorting.formats.parquet.rows import fixed_bytes, null_mask, varies
from shuttle.sorting.keys.encode import KeyColumn


def fixed_key(key: ColumnKey, array: pa.Array) -> KeyColumn:
    """A byte that places nulls, and then the value, unless it varies in length."""
    values = np.empty((len(array), 0), np.uint8) if varies(array.type) else _big_endian(array)
    width = 1 + values.shape[1]
    data = np.ones(len(array) * width + SLACK, np.uint8)
    keys = data[:-SLACK].reshape(len(array), width)
    if width > 1:
        keys[:, 1:].view(f"V{width - 1}")[:] = values.view(f"V{width - 1}")
    if array.null_count:
        # The bytes of a descending key are inverted later.
        keys[null_mask(array)] = 0 if key.nulls_first != key.descending else 2
    return KeyColumn(data, np.arange(len(array) + 1) * width)


def _big_endian(array: pa.Array) -> Bytes:
    kind, values = array.type, fixed_bytes(array)
    width = values.shape[1]
    if types.is_fixed_size_binary(kind) and not types.is_decimal(kind):
        return values
    if types.is_floating(kind):
        # All NaNs tie, after infinity, and so do the two zeros.
        floats = values.view(f"f{width}")
        floats = np.where(np.isnan(floats), np.nan, np.where(floats == 0, 0, floats))
        bits = floats.astype(f"f{width}", copy=False).view(f"i{width}")
        values = (bits ^ (bits >> 8 * width - 1) & np.iinfo(bits.dtype).max).view(np.uint8)
    swapped: Bytes = (
        values.view(f"u{width}").byteswap().view(np.uint8) if width <= 8 else values[:, ::-1].copy()
    )
    if not types.is_unsigned_integer(kind):
        swapped[:, 0] ^= 0x80
    return swapped
