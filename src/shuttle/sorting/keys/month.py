"""`-M` keys: one byte, 1 to 12 for text that starts with JAN to DEC in any case, or else 0."""

import numpy as np

from shuttle.kernels.intrinsics import get, load8, put
from shuttle.kernels.jit import Bytes, Offsets, kernel
from shuttle.sorting.keys.words import EACH, LOWER_CASE, skip_blanks

_NAMES = b"jan feb mar apr may jun jul aug sep oct nov dec"
_MONTHS = np.array([int.from_bytes(name, "little") for name in _NAMES.split()], np.int64)


@kernel
def encode(
    data: Bytes, begins: Offsets, ends: Offsets, count: int, out: Bytes, out_starts: Offsets
) -> None:
    for row in range(count):
        end = get(ends, row)
        at = skip_blanks(data, get(begins, row), end)
        name = (load8(data, at) | LOWER_CASE * EACH) & 0xFFFFFF
        month = 0
        for index in range(12):
            month += (index + 1) * (name == get(_MONTHS, index))
        put(out, row, month if end - at >= 3 else 0)
        put(out_starts, row, row)
    put(out_starts, count, count)
