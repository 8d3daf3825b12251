"""Helpers that the key kernels share, most of them for eight bytes of text at a time."""

import numpy as np

from shuttle.kernels.intrinsics import (
    get,
    load8,
    plus,
    put,
    shift_right,
    store8,
    trailing_zeros,
)
from shuttle.kernels.jit import Bytes, inline

# Multiply a byte by this to repeat it through a word.
EACH = 0x0101010101010101
LOW_BITS = 0x7F * EACH
HIGH_BITS = ~LOW_BITS

TAB, NEWLINE, SPACE, PLUS, MINUS, POINT, ZERO = b"\t\n +-.0"
# Set in a letter, this bit makes it lower case.
LOWER_CASE = 0x20

# Any integer of this many digits fits a word, taken as unsigned.
WORD_DIGITS = 19
_POWERS_OF_TEN = 10 ** np.arange(9, dtype=np.int64)


@inline
def is_blank(byte: int) -> bool:
    """A newline counts, as it can be inside a line under `-z`."""
    return (byte == SPACE) | (byte == TAB) | (byte == NEWLINE)


@inline
def skip_blanks(data: Bytes, at: int, end: int) -> int:
    while at < end and is_blank(get(data, at)):
        at += 1
    return at


@inline
def read_digits(data: Bytes, at: int, end: int) -> tuple[int, int]:
    """Where the digits at `at` end, and their value, which wraps beyond `WORD_DIGITS` of them."""
    value = 0
    while True:
        word = load8(data, at) ^ (ZERO * EACH)
        above_nine = (plus(word & LOW_BITS, (0x80 - 10) * EACH) | word) & HIGH_BITS
        count = min(trailing_zeros(above_nine) >> 3, end - at)
        # Shift out what follows the digits, in two halves since it may be the whole word.
        half = 32 - 4 * count
        word = word << half << half
        word = shift_right(word * (1 + (10 << 8)), 8) & 0x00FF00FF00FF00FF
        word = shift_right(word * (1 + (100 << 16)), 16) & 0x0000FFFF0000FFFF
        word = shift_right(word * (1 + (10_000 << 32)), 32)
        value = plus(value * get(_POWERS_OF_TEN, count), word)
        at += count
        if count < 8:
            return at, value


@inline
def put_digits(out: Bytes, to: int, data: Bytes, at: int, end: int, flip: int) -> int:
    """Write one or more digits so that they order as a fraction does. Returns where they end.

    A byte holds twice the value of two digits, plus one unless it is the last.
    Every byte is xored with `flip`, which is 0 or -1.
    """
    last = to + ((end - at - 1) >> 1)
    while at < end:
        word = load8(data, at) & (0x0F * EACH) & shift_right(-1, 8 * max(at + 8 - end, 0))
        word = shift_right(word * (1 + (10 << 8)), 8) & 0x00FF00FF00FF00FF
        word = (word | word >> 8) & 0x0000FFFF0000FFFF
        store8(out, to, ((word | word >> 16) << 1 | EACH) ^ flip)
        at += 8
        to += 4
    put(out, last, get(out, last) ^ 1)
    return last + 1
