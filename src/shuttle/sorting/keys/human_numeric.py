"""`-h` keys: a byte for the sign and the unit, then the `-n` key. So 2000K is below 1M."""

import numpy as np

from shuttle.kernels.intrinsics import get, put
from shuttle.kernels.jit import Bytes, Offsets, kernel
from shuttle.sorting.keys.numeric import NOUGHT, put_number

_UNITS = np.array([b"KMGTPEZY".find(byte) + 1 for byte in range(256)], np.uint8)
_UNITS[ord("k")] = _UNITS[ord("K")]


@kernel
def encode(
    data: Bytes, begins: Offsets, ends: Offsets, count: int, out: Bytes, out_starts: Offsets
) -> None:
    to = 0
    for row in range(count):
        put(out_starts, row, to)
        end = get(ends, row)
        key_end, stop = put_number(out, to + 1, data, get(begins, row), end)
        size = get(out, to + 1)
        sign = int(size > NOUGHT) - int(size < NOUGHT)
        unit = get(_UNITS, get(data, stop)) if stop < end else 0
        put(out, to, NOUGHT + sign * unit)
        to = key_end
    put(out_starts, count, to)
