"""Rewrites the text of keys before it is encoded: `-f`, `-d` and `-i`.

Each kernel copies the keys to `out`, and points `begins` and `ends` at the copies.
"""

import string

import numpy as np

from shuttle.kernels.intrinsics import get, load8, plus, put, shift_right, store8
from shuttle.kernels.jit import Bytes, Offsets, kernel
from shuttle.sorting.keys.words import EACH, HIGH_BITS, LOW_BITS

_A, _Z = b"az"


def _table(characters: str) -> Bytes:
    return np.array([chr(byte) in characters for byte in range(256)], np.uint8)


DICTIONARY = _table(string.ascii_letters + string.digits + " \t\n")
PRINTING = _table(string.ascii_letters + string.digits + string.punctuation + " ")


@kernel
def keep_only(
    data: Bytes, begins: Offsets, ends: Offsets, count: int, out: Bytes, kept: Bytes
) -> None:
    """Drop each byte for which the table `kept` holds 0."""
    to = 0
    for row in range(count):
        begin = get(begins, row)
        put(begins, row, to)
        for at in range(begin, get(ends, row)):
            byte = get(data, at)
            put(out, to, byte)
            to += get(kept, byte)
        put(ends, row, to)


@kernel
def fold_case(data: Bytes, begins: Offsets, ends: Offsets, count: int, out: Bytes) -> None:
    """Turn ASCII letters to upper case."""
    to = 0
    for row in range(count):
        begin = get(begins, row)
        length = get(ends, row) - begin
        for offset in range(0, length, 8):
            word = load8(data, begin + offset)
            from_a = plus(word & LOW_BITS, (0x80 - _A) * EACH)
            past_z = plus(word & LOW_BITS, (0x7F - _Z) * EACH)
            lower = from_a & ~past_z & ~word & HIGH_BITS
            store8(out, to + offset, word ^ shift_right(lower, 2))
        put(begins, row, to)
        to += length
        put(ends, row, to)
