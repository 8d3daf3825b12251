"""The kernel that decodes DEFLATE (RFC 1951), from any bit at which it last stopped.

A table gives the entry for the next few bits of input. Its bits 0 to 5 are how many of those it
takes. Bits 6 and 7 count its literals, up to two, which are in bits 16 to 31. With no literal,
those hold a length or a distance, to which the input's bits after the code are added; the code's
own length is in bits 8 to 11. An entry of 0 is for a longer code, which is looked for in `ranks`.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shuttle.kernels.intrinsics import choose, copy, get, load8, put, shift_right, store4, store8
from shuttle.kernels.jit import Bytes, Offsets, inline, kernel, routine

# The numbers in `InflateState.progress`: the bit of input, the byte of output, and what is next.
BIT, FILLED, STEP, _IS_LAST, _STORED_LEFT = range(5)
_HEADER, _STORED, _CODED, ENDED, DAMAGED = range(5)
TRAILER = 8  # bytes that must follow what is decoded, so that no step reads beyond the input
INPUT_SLACK = 1024  # a block's header is read before it is known to be whole
OUTPUT_SLACK = 320  # the longest match, in whole words

_LITERALS, _ONE_LITERAL, _END = 0xC0, 0x40, 1 << 12
_LETTER_BITS, _DISTANCE_BITS, _LENGTH_BITS, _LONGEST = 12, 10, 7, 15
_LETTERS, _DISTANCES = 288, 32  # the symbols of each code; a letter is a literal or a length
_FIRST_RANK = 2 * (_LONGEST + 1)


def _spans(first: int, extras: list[int]) -> list[int]:
    starts = np.cumsum([first, *(1 << extra for extra in extras)]).tolist()
    return [start << 16 | extra for start, extra in zip(starts, extras, strict=False)]


# Each symbol's entry, but for the length of its code. Those that stand for nothing are -1.
_LETTER_ENTRIES = np.array(
    [
        *(byte << 16 | _ONE_LITERAL for byte in range(256)),
        _END,
        *_spans(3, [max(each // 4 - 1, 0) for each in range(28)]),
        *(258 << 16, -1, -1),
    ]
)
_DISTANCE_ENTRIES = np.array([*_spans(1, [max(each // 2 - 1, 0) for each in range(30)]), -1, -1])
_LENGTH_ENTRIES = np.arange(19) << 16
_LENGTH_ORDER = np.array([16, 17, 18, 0, 8, 7, 9, 6, 10, 5, 11, 4, 12, 3, 13, 2, 14, 1, 15])
_FIXED_LENGTHS = np.repeat([8, 9, 7, 8, 5], [144, 112, 24, 8, _DISTANCES])
_REVERSED = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], np.uint8)


class HuffmanCode(NamedTuple):
    """`ranks` has the count of codes of each length, where those end, and the entries by code.

    Above its 32 bits, an entry that is in the table has its place there.
    """

    table: NDArray[np.uint32]
    ranks: Offsets


class InflateState(NamedTuple):
    progress: Offsets
    lengths: Bytes  # of the block's codes
    letters: HuffmanCode
    distances: HuffmanCode


def start_inflating() -> InflateState:
    def code(bits: int) -> HuffmanCode:
        return HuffmanCode(
            np.empty(1 << bits, np.uint32), np.empty(_FIRST_RANK + _LETTERS, np.int64)
        )

    lengths = np.empty(_LETTERS + _DISTANCES, np.uint8)
    return InflateState(np.zeros(5, np.int64), lengths, code(_LETTER_BITS), code(_DISTANCE_BITS))


@inline
def _bits_at(data: Bytes, bit: int, count: int) -> int:
    return int(load8(data, bit >> 3) >> (bit & 7) & (1 << count) - 1)


@inline
def _add_pairs(code: HuffmanCode, length: int, other_length: int) -> None:
    """Give an entry to each literal of one length that is followed by one of the other."""
    table, ranks = code
    end, other_end = get(ranks, _LONGEST + 1 + length), get(ranks, _LONGEST + 1 + other_length)
    for other_rank in range(other_end - get(ranks, other_length), other_end):
        other = get(ranks, other_rank)
        if not other & _LITERALS:  # which come first
            break
        added = other >> 32 << 32 + length | other << 8 & 0xFF000000 | other & 0xFF
        for rank in range(end - get(ranks, length), end):
            if not get(ranks, rank) & _LITERALS:
                break
            put(table, get(ranks, rank) + added >> 32, get(ranks, rank) + added)


@routine
def _build(
    code: HuffmanCode, bits: int, lengths: Bytes, first: int, count: int, entries: Offsets
) -> bool:
    """Make the code for `count` of the `lengths`. False if they ask for more codes than exist."""
    table, ranks = code
    places = _LONGEST + 1
    for length in range(places):
        put(ranks, length, 0)
    for symbol in range(count):
        put(ranks, get(lengths, first + symbol), get(ranks, get(lengths, first + symbol)) + 1)
    rank, left = _FIRST_RANK, 1
    for length in range(1, places):
        put(ranks, places + length, rank)
        rank, left = rank + get(ranks, length), 2 * left - get(ranks, length)
    if left < 0:
        return False
    for symbol in range(count):
        length, entry = get(lengths, first + symbol), get(entries, symbol)
        if length:
            rank = get(ranks, places + length)
            put(ranks, rank, choose(entry < 0, 0, entry + length + (length << 8)))
            put(ranks, places + length, rank + 1)
    # The table for codes of one more bit is two of the last, and then those codes.
    put(table, 0, 0)
    rank, word = _FIRST_RANK, 0
    for length in range(1, bits + 1):
        copy(table, 1 << length - 1, table, 0, 1 << length - 1)
        for _ in range(get(ranks, length)):
            turned = get(_REVERSED, word & 0xFF) << 8 | get(_REVERSED, word >> 8)
            put(table, turned >> 16 - length, get(ranks, rank))
            put(ranks, rank, get(ranks, rank) | turned >> 16 - length << 32)
            rank, word = rank + 1, word + 1
        for own in range(1, length):
            _add_pairs(code, own, length - own)
        word *= 2
    return True


@routine
def _long_entry(ranks: Offsets, bits: int) -> int:
    """The entry for the code that `bits` start with, or 0 if there is none."""
    rank, word = _FIRST_RANK, 0
    for length in range(1, _LONGEST + 1):
        word = 2 * word + (bits >> length - 1 & 1)
        if word < get(ranks, length):
            return int(get(ranks, rank + word) & 0xFFFFFFFF)  # less its place in the table
        rank, word = rank + get(ranks, length), word - get(ranks, length)
    return 0


@inline
def _read_lengths(state: InflateState, data: Bytes, bit: int, count: int) -> tuple[int, bool]:
    """The lengths of a block's own `count` codes. Returns where they end, and if they are sound."""
    lengths, given = state.lengths, 4 + _bits_at(data, bit, 4)
    for index in range(len(_LENGTH_ORDER)):
        length = _bits_at(data, bit + 4 + 3 * index, 3) if index < given else 0
        put(lengths, get(_LENGTH_ORDER, index), length)
    bit, at = bit + 4 + 3 * given, 0
    if not _build(state.distances, _LENGTH_BITS, lengths, 0, len(_LENGTH_ORDER), _LENGTH_ENTRIES):
        return bit, False
    while at < count:
        entry = get(state.distances.table, _bits_at(data, bit, _LENGTH_BITS))
        bit, length, times = bit + (entry & 63), entry >> 16, 1
        if not entry or (length == 16 and not at):
            return bit, False
        if length >= 16:
            extra = 7 if length == 18 else length - 14
            times = (11 if length == 18 else 3) + _bits_at(data, bit, extra)
            bit, length = bit + extra, get(lengths, at - 1) if length == 16 else 0
        if at + times > count:
            return bit, False
        for _ in range(times):
            put(lengths, at, length)
            at += 1
    return bit, True


@routine
def _read_header(state: InflateState, data: Bytes, bit: int) -> tuple[int, int]:
    """Returns where a block's header ends, and the next step."""
    progress, lengths, kind = state.progress, state.lengths, _bits_at(data, bit + 1, 2)
    put(progress, _IS_LAST, _bits_at(data, bit, 1))
    bit, letters, distances, is_sound = bit + 3, _LETTERS, _DISTANCES, kind == 1
    if kind == 0:
        bit = bit + 7 & -8
        size = _bits_at(data, bit, 16)
        put(progress, _STORED_LEFT, size)
        return bit + 32, _STORED if size + _bits_at(data, bit + 16, 16) == 0xFFFF else DAMAGED
    if kind == 2:
        letters, distances = 257 + _bits_at(data, bit, 5), 1 + _bits_at(data, bit + 5, 5)
        bit, is_sound = _read_lengths(state, data, bit + 10, letters + distances)
    else:
        for symbol in range(len(lengths)):
            put(lengths, symbol, get(_FIXED_LENGTHS, symbol))
    if (
        is_sound
        and _build(state.letters, _LETTER_BITS, lengths, 0, letters, _LETTER_ENTRIES)
        and _build(state.distances, _DISTANCE_BITS, lengths, letters, distances, _DISTANCE_ENTRIES)
    ):
        return bit, _CODED
    return bit, DAMAGED


@inline
def _value(entry: int, bits: int) -> int:
    return (entry >> 16) + ((bits & ~(-1 << (entry & 63))) >> (entry >> 8 & 15))


@inline
def _repeat(out: Bytes, to: int, distance: int, length: int) -> None:
    at = to - distance
    if distance >= 32:
        copy(out, to, out, at, 32)
        for offset in range(32, length, 32):
            copy(out, to + offset, out, at + offset, 32)
        return
    # Of each word, only as many bytes are right as the distance.
    end, step = to + length, min(distance, 8)
    while to < end:
        store8(out, to, load8(out, to - distance))
        to += step


@inline
def _decode(
    state: InflateState, data: Bytes, bit: int, last_bit: int, out: Bytes, to: int, end: int
) -> tuple[int, int, int]:
    """Decode a block's symbols. Returns the next bit, the next byte of `out` and the next step.

    `bits` is the input from `held` bits before byte `at`. Each turn takes at most 48 of its 64.
    """
    letters, distances = state.letters.table, state.distances.table
    at, held, step = (bit >> 3) + 7, 56 - (bit & 7), _CODED
    bits = shift_right(load8(data, bit >> 3), bit & 7)
    entry = get(letters, bits & (1 << _LETTER_BITS) - 1)
    while (8 * at - held <= last_bit) & (to < end):
        bits |= load8(data, at) << held
        at, held = at + (63 - held >> 3), held | 56
        if entry & _LITERALS:
            for _ in range(4):
                store4(out, to, entry >> 16)
                to += entry >> 6 & 3
                bits, held = shift_right(bits, entry & 63), held - (entry & 63)
                entry = get(letters, bits & (1 << _LETTER_BITS) - 1)
                if not entry & _LITERALS:
                    break
            continue
        if not entry:
            entry = _long_entry(state.letters.ranks, bits)
            if not entry:
                return bit, to, DAMAGED
        value = _value(entry, bits)
        bits, held = shift_right(bits, entry & 63), held - (entry & 63)
        if entry & (_END | _LITERALS):
            if entry & _END:
                step = ENDED if get(state.progress, _IS_LAST) else _HEADER
                break
            put(out, to, value)
            to, entry = to + 1, get(letters, bits & (1 << _LETTER_BITS) - 1)
            continue
        entry = get(distances, bits & (1 << _DISTANCE_BITS) - 1)
        entry = entry or _long_entry(state.distances.ranks, bits)
        distance = _value(entry, bits)
        bits, held = shift_right(bits, entry & 63), held - (entry & 63)
        entry = get(letters, bits & (1 << _LETTER_BITS) - 1)  # before a likely misprediction
        if not 0 < distance <= to:
            return bit, to, DAMAGED
        _repeat(out, to, distance, value)
        to += value
    return 8 * at - held, to, step


@kernel
def inflate(state: InflateState, data: Bytes, size: int, out: Bytes, end: int) -> None:
    """Decode `data[:size]`, until `out` is filled to `end`, or the stream or the input is over.

    `out` starts with what came before, which matches may repeat.
    """
    progress, last_bit = state.progress, 8 * (size - TRAILER)
    bit, to, step = get(progress, BIT), get(progress, FILLED), get(progress, STEP)
    while bit <= last_bit and to < end and step < ENDED:
        if step == _HEADER:
            after, following = _read_header(state, data, bit)
            if after > last_bit:
                break
            bit, step = after, following
        elif step == _CODED:
            bit, to, step = _decode(state, data, bit, last_bit, out, to, end)
        else:
            left = get(progress, _STORED_LEFT)
            count = min(left, size - (bit >> 3), end - to)
            copy(out, to, data, bit >> 3, count)
            put(progress, _STORED_LEFT, left - count)
            bit, to = bit + 8 * count, to + count
            if count == left:
                step = ENDED if get(progress, _IS_LAST) else _HEADER
    put(progress, BIT, bit)
    put(progress, FILLED, to)
    put(progress, STEP, step)
