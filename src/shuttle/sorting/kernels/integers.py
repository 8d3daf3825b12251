"""Kernels for records that are plain 64-bit integers, which a run stores as bare words.

Plain means that printing the value gives the very same text: no `+`, `007` or `-0`.
"""

from shuttle.sorting.kernels.intrinsics import (
    bytes_at,
    choose,
    divide,
    get,
    load8,
    minus,
    plus,
    prefetch,
    put,
    shift_right,
    store8,
    trailing_zeros,
)
from shuttle.sorting.kernels.jit import Bytes, Offsets, Words, inline, kernel
from shuttle.sorting.kernels.words import GREATEST

LONGEST_TEXT = 21  # a sign, 19 digits and the ending

_ZEROS = 0x3030303030303030
_MINUS = ord("-")
_E8 = 10**8


@inline
def _eight_digits(text: int) -> tuple[int, int]:
    """The value of eight digits less `_ZEROS`, and a word whose bytes' top bits mark others."""
    wrong = text | plus(text, 0x7676767676767676)
    text = (text * 2561 >> 8) & 0x00FF00FF00FF00FF
    text = (text * 6553601 >> 16) & 0x0000FFFF0000FFFF
    return int(shift_right(text * 42949672960001, 32)), wrong


@kernel
def parse_integers(
    data: Bytes, starts: Offsets, count: int, skip_empty: bool, flip: int, words: Words
) -> int:
    """Write each line's value, xor `flip`, to `words`. Returns how many; -1 if any isn't plain."""
    parsed = wrong = 0
    odd = False
    for row in range(count):
        start, end = get(starts, row), get(starts, row + 1) - 1
        if start == end and skip_empty:
            continue
        negative = get(data, start) == _MINUS
        start += negative
        digits = end - start
        text = load8(data, start) ^ _ZEROS
        odd |= (digits == 0) | (text & 0xFF == 0) & (digits + negative > 1)
        if digits <= 8:
            value, bad = _eight_digits(text << (64 - 8 * digits & 63))
        else:
            low, bad = _eight_digits(load8(data, end - 8) ^ _ZEROS)
            value, worse = _eight_digits(text << (-8 * digits & 63))
            bad |= worse
            if digits > 16:
                middle, worse = _eight_digits(load8(data, end - 16) ^ _ZEROS)
                bad |= worse
                value = value * _E8 + middle
            value = plus(value * _E8, low)
            odd |= (digits > 19) | (minus(value, negative) < 0)
        wrong |= bad
        put(words, parsed, choose(negative, minus(0, value), value) ^ flip)
        parsed += 1
    return -1 if odd or (wrong >> 7) & 0x0101010101010101 else parsed


@inline
def _spread_digits(value: int) -> int:
    """The eight digits of a value below 10**8, a byte each, the first in the lowest."""
    high = divide(value, 10000)
    word = high | (value - high * 10000) << 32
    high = (word * 10486 >> 20) & 0x0000007F0000007F
    word = high | (word - high * 100) << 16
    high = (word * 103 >> 10) & 0x000F000F000F000F
    return int(high | (word - high * 10) << 8)


@inline
def _print_leading(out: Bytes, position: int, value: int) -> int:
    digits = _spread_digits(value)
    zeros = trailing_zeros(digits | 1 << 56) >> 3
    store8(out, position, shift_right(digits | _ZEROS, 8 * zeros))
    return int(position + 8 - zeros)


@kernel
def print_integers(words: Words, count: int, flip: int, ending: int, out: Bytes) -> int:
    """The reverse of `parse_integers`, with `ending` after each. Returns the bytes written."""
    position = 0
    for i in range(count):
        value = get(words, i) ^ flip
        put(out, position, _MINUS)
        position += value < 0
        value = choose(value < 0, minus(0, value), value)
        high = divide(value, _E8)
        if not high:
            position = _print_leading(out, position, value)
        else:
            top = divide(high, _E8)
            position = _print_leading(out, position, top if top else high)
            if top:
                store8(out, position, _spread_digits(high - top * _E8) | _ZEROS)
                position += 8
            store8(out, position, _spread_digits(minus(value, high * _E8)) | _ZEROS)
            position += 8
        put(out, position, ending)
        position += 1
    return position


@kernel
def drop_repeated_words(words: Words, count: int, previous: int) -> int:
    """Drop each word that equals the one before it, or `previous`. Returns how many are left."""
    kept = 0
    for i in range(count):
        word = get(words, i)
        put(words, kept, word)
        kept += word != previous
        previous = word
    return kept


@kernel
def take_window(cursors: Offsets, step: int, window: Words) -> int:
    """Move the least words of some sorted runs to `window`, unordered. Returns how many.

    `cursors` holds the (address, end address) of what is left of each run's block. A sweep takes
    at most `step` words from each run; sweeps go on until a block is used up, or `window`, which
    has room for `2 * step` words a run, is a quarter full.
    """
    runs = len(cursors) >> 1
    count = 0
    used_up = False
    while not used_up and 2 * count < runs * step:
        bound = GREATEST
        for run in range(runs):
            reach = min(get(cursors, 2 * run) + 8 * step, get(cursors, 2 * run + 1))
            bound = min(bound, load8(bytes_at(reach - 8, 8), 0))
        for run in range(runs):
            address, end = get(cursors, 2 * run), get(cursors, 2 * run + 1)
            block = bytes_at(address, min(8 * step, end - address))
            following = bytes_at(get(cursors, 2 * min(run + 1, runs - 1)), 0)
            taken = 0
            while taken < len(block) and load8(block, taken) <= bound:
                prefetch(following, taken)
                put(window, count, load8(block, taken))
                count += 1
                taken += 8
            put(cursors, 2 * run, address + taken)
            used_up |= address + taken == end
    return count
