"""Text keys: the bytes themselves, then a 0. Inside a key, 0 is written 1 1 and 1 is 1 2."""

from shuttle.kernels.intrinsics import get, load8, plus, put, store8, trailing_zeros
from shuttle.kernels.jit import Bytes, Offsets, inline, kernel
from shuttle.sorting.keys.words import EACH, HIGH_BITS


@inline
def _plain_bytes(word: int) -> int:
    """How many bytes of the word come before the first 0 or 1."""
    return int(trailing_zeros(plus(word, -2 * EACH) & ~word & HIGH_BITS)) >> 3


@kernel
def encode(
    data: Bytes, begins: Offsets, ends: Offsets, count: int, out: Bytes, out_starts: Offsets
) -> None:
    to = 0
    for row in range(count):
        put(out_starts, row, to)
        at, end = get(begins, row), get(ends, row)
        while True:
            # Two words a turn take most fields whole, so the branch below is predictable.
            first, second = load8(data, at), load8(data, at + 8)
            store8(out, to, first)
            store8(out, to + 8, second)
            plain = _plain_bytes(first)
            plain += _plain_bytes(second) & -(plain >> 3)
            if plain >= end - at:
                break
            at += plain
            to += plain
            if plain < 16:
                put(out, to, 1)
                put(out, to + 1, get(data, at) + 1)
                at += 1
                to += 2
        to += end - at
        put(out, to, 0)
        to += 1
    put(out_starts, count, to)
