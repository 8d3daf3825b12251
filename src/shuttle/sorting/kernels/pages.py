"""Kernels that decode and encode the values in Parquet's pages.

Text is given as spans: an address and a length for each value, with `SLACK` readable bytes after
it. Pages come from users' files, so each decoder checks its bounds, and returns -1 for damage.
"""

import numpy as np

from shuttle.kernels.intrinsics import (
    bytes_at,
    choose,
    copy,
    get,
    leading_zeros,
    load4,
    load8,
    prefetch,
    put,
    shift_right,
    store4,
    store8,
)
from shuttle.kernels.jit import Bytes, Offsets, inline, kernel, routine
from shuttle.kernels.scratch import SLACK
from shuttle.sorting.kernels.entries import compare, leading_word, shared_length
from shuttle.sorting.kernels.rows import AHEAD, Codes, copy_text, move, signed_at
from shuttle.sorting.kernels.thrift import read_varint

ENTRIES, TEXT_SIZE = range(2)  # the numbers in a dictionary's state
# The numbers in a page's cursor: where its LEVELS begin (or -1), where its values START and END,
# how many ROWS and VALUES were read, and where the next STRING is.
LEVELS, START, END, ROWS, VALUES, STRING = range(6)
# What a page holds, and so what is made of it.
FIXED, BITS, BIT_RUNS, STRINGS, LOOKED_UP, CODES = range(6)

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_LONGEST_PACKED = 63  # groups of eight values, so that a run's header is one byte
_NEAR = 2048  # bytes, within which a copy in Snappy takes two
_FAR, _LONGEST_COPY, _SHORT_LITERAL = 1 << 16, 64, 60  # Snappy's limits for short tags
_LEAST_RUN = 24  # equal values that are worth a run of their own


@routine
def _decode_hybrid(
    page: Bytes, position: int, end: int, bits: int, skip: int, count: int, out: Codes
) -> int:
    """Read `count` values of runs and bit-packed groups, after `skip`. Returns the greatest."""
    filled, mask, greatest = 0, (1 << bits) - 1, 0
    while filled < count:
        header, position = read_varint(page, position, end)
        if not 1 < header < 1 << 40:
            return -1
        length = (header >> 1) * (8 if header & 1 else 1)
        first = min(skip, length)
        taken = min(length - first, count - filled)
        if header & 1:
            if taken and position + ((first + taken) * bits + 7 >> 3) > end:
                return -1
            bit = 8 * position + first * bits
            for i in range(filled, filled + taken):
                put(out, i, load8(page, bit >> 3) >> (bit & 7) & mask)
                bit += bits
            position += (header >> 1) * bits
        else:
            if position + (bits + 7 >> 3) > end:
                return -1
            value = load8(page, position) & (1 << (bits + 7 & -8)) - 1
            for i in range(filled, filled + taken):
                put(out, i, value)
            position += bits + 7 >> 3
        skip, filled = skip - first, filled + taken
    for i in range(count):
        greatest = max(greatest, get(out, i) & 0xFFFFFFFF)
    return greatest


@kernel
def find_text(page: Bytes, position: int, end: int, count: int, spans: Bytes) -> int:
    """Fill `spans` from strings that each follow their length. Returns where the last ends."""
    address = np.int64(page.ctypes.data)
    for i in range(count):
        prefetch(page, position + AHEAD)
        length = load4(page, position)
        store8(spans, 16 * i, address + position + 4)
        store8(spans, 16 * i + 8, length)
        position += 4 + length
        if position > end:
            return -1
    return position


@kernel
def look_up(dictionary: Bytes, width: int, codes: Codes, count: int, out: Bytes) -> None:
    """Replace each of `count` codes by its entry, of `width` bytes."""
    if width == 8:
        for i in range(count):
            move(out, 8 * i, dictionary, 8 * get(codes, i), 8)
    elif width == 4:
        for i in range(count):
            move(out, 4 * i, dictionary, 4 * get(codes, i), 4)
    else:
        for i in range(count):
            move(out, width * i, dictionary, width * get(codes, i), width)


@inline
def _read_levels(page: Bytes, cursor: Offsets, codes: Codes, valid: Bytes) -> int:
    """Fill `valid`. Returns how many rows have a value."""
    rows, start, end = len(valid), get(cursor, LEVELS), get(cursor, START)
    run, at = read_varint(page, max(start, 0), end)
    is_long = at < end and not run & 1 and run >> 1 >= get(cursor, ROWS) + rows
    if start < 0 or (is_long and get(page, at) == 1):
        for row in range(rows):
            put(valid, row, 1)
        return rows
    if not 0 <= _decode_hybrid(page, start, end, 1, get(cursor, ROWS), rows, codes) <= 1:
        return -1
    count = 0
    for row in range(rows):
        put(valid, row, get(codes, row))
        count += get(codes, row)
    return count


@inline
def _spread(out: Bytes, width: int, count: int, valid: Bytes) -> None:
    """Move the first `count` items to where `valid` is set. The others get a neighbour."""
    for row in range(len(valid) - 1, -1, -1):
        count -= get(valid, row)
        source = max(count - 1 + get(valid, row), 0)
        if source == row:
            break
        move(out, width * row, out, width * source, width)


@kernel
def read_page(
    page: Bytes,
    cursor: Offsets,
    kind: int,
    width: int,
    dictionary: Bytes,
    codes: Codes,
    valid: Bytes,
    out: Bytes,
) -> int:
    """Read a row for each byte of `valid`, and its value of `width` bytes into `out`.

    Returns how many are not null. If none is, `out` stays as it was. `codes` is room for a number
    for each row; it is `out` itself for the kind CODES, where `width` is that of an entry.
    """
    count = _read_levels(page, cursor, codes, valid)
    start, end, skip = get(cursor, START), get(cursor, END), get(cursor, VALUES)
    put(cursor, ROWS, get(cursor, ROWS) + len(valid))
    put(cursor, VALUES, skip + count)
    if count <= 0:
        return count
    if kind == FIXED and start + width * (skip + count) <= end:
        copy(out, 0, page, start + width * skip, width * count)
    elif kind == BITS and start + (skip + count + 7 >> 3) <= end:
        for i in range(count):
            put(out, i, get(page, start + (skip + i >> 3)) >> (skip + i & 7) & 1)
    elif kind == STRINGS:
        put(cursor, STRING, find_text(page, get(cursor, STRING), end, count, out))
        if get(cursor, STRING) < 0:
            return -1
    elif kind in (BIT_RUNS, LOOKED_UP, CODES):
        bits, start = (1, start + 4) if kind == BIT_RUNS else (get(page, start), start + 1)
        greatest = _decode_hybrid(page, start, end, bits, skip, count, codes) if bits <= 32 else -1
        if not 0 <= greatest * width < len(dictionary):
            return -1
        if kind != CODES:
            look_up(dictionary, width, codes, count, out)
    else:
        return -1
    if count < len(valid):
        _spread(out, 4 if kind == CODES else width, count, valid)
    return count


@kernel
def gather_text(spans: Offsets, out: Bytes, position: int, starts: Offsets) -> int:
    """Write strings end to end, and note their `starts`; or with none, each after its length."""
    for i in range(len(spans) >> 1):
        length = get(spans, 2 * i + 1)
        if len(starts):
            put(starts, i, position)
        else:
            store4(out, position, length)
            position += 4
        copy_text(out, position, get(spans, 2 * i), length)
        position += length
    return position


@inline
def _write_varint(out: Bytes, position: int, value: int) -> int:
    while value > 0x7F:
        put(out, position, value | 0x80)
        position, value = position + 1, value >> 7
    put(out, position, value)
    return position + 1


@inline
def _run_at(codes: Codes, start: int) -> int:
    """How many values from `start` are equal, or 0 if too few are."""
    count, value = len(codes), get(codes, start)
    if start + _LEAST_RUN > count:
        return 0
    others = get(codes, start + 1) ^ value | get(codes, start + _LEAST_RUN - 1) ^ value
    for i in range(2, 8):
        others |= get(codes, start + i) ^ value
    end = start + 8
    while not others and end < count and get(codes, end) == value:
        end += 1
    return end - start if end - start >= _LEAST_RUN else 0


@kernel
def encode_hybrid(codes: Codes, bits: int, out: Bytes, position: int) -> int:
    """The reverse of `_decode_hybrid`, for up to 16 `bits`. Returns where it ends."""
    count, i, header, groups = len(codes), 0, 0, 0
    while i < count:
        run = _run_at(codes, i)
        if run:
            position = _write_varint(out, position, run << 1)
            store4(out, position, get(codes, i))
            position, i, groups = position + (bits + 7 >> 3), i + run, 0
            continue
        if groups in (0, _LONGEST_PACKED):
            header, position, groups = position, position + 1, 0
        low = high = 0
        for j in range(4):
            low |= get(codes, min(i + j, count - 1)) << j * bits
            high |= get(codes, min(i + j + 4, count - 1)) << j * bits
        store8(out, position, low | high << 2 * bits << 2 * bits)
        store8(out, position + 8, shift_right(high, 64 - 4 * bits))
        position, i, groups = position + bits, i + 8, groups + 1
        put(out, header, groups << 1 | 1)
    return position


@inline
def _mixed(word: int) -> int:
    """The product is unsigned, as Numba assumes that a signed one never wraps around."""
    return int(np.int64(np.uint64(word) * _GOLDEN))


@inline
def _slot(hashed: int, slots: Codes) -> int:
    return int(shift_right(_mixed(hashed), 32) * len(slots) >> 32)


@kernel
def code_numbers(
    values: Bytes, width: int, slots: Codes, entries: Offsets, state: Offsets, codes: Codes
) -> int:
    """Give each value of 4 or 8 bytes its place in `entries`, which gains the new ones.

    `slots` is a hash table of places, or -1. Returns how many were coded before it was full.
    """
    known, mask = get(state, ENTRIES), len(slots) - 1
    for i in range(len(codes)):
        value = signed_at(values, width, i)
        slot = _slot(value, slots)
        while get(slots, slot) >= 0 and get(entries, get(slots, slot)) != value:
            slot = slot + 1 & mask
        code = get(slots, slot)
        if code < 0:
            if known == len(entries):
                return i
            code, known = known, known + 1
            put(slots, slot, code)
            put(entries, code, value)
            put(state, ENTRIES, known)
        put(codes, i, code)
    return len(codes)


@inline
def _hash_text(text: Bytes, length: int) -> int:
    hashed = length
    for at in range(0, length, 8):
        word = load8(text, at) << 8 * max(at + 8 - length, 0)
        hashed = _mixed(hashed ^ word ^ shift_right(word, 29))
        hashed ^= shift_right(hashed, 32)
    return hashed


@inline
def _code_string(
    address: int, length: int, slots: Codes, entries: Offsets, text: Bytes, state: Offsets
) -> int:
    value = bytes_at(address, length + 8)
    slot = _slot(_hash_text(value, length), slots)
    while get(slots, slot) >= 0:
        at = get(entries, get(slots, slot))
        if load4(text, at) == length and shared_length(text, at + 4, value, 0, length) == length:
            return int(get(slots, slot))
        slot = slot + 1 & len(slots) - 1
    code, end = get(state, ENTRIES), get(state, TEXT_SIZE)
    if code == len(entries) or end + length + SLACK > len(text):
        return -1
    store4(text, end, length)
    copy_text(text, end + 4, address, length)
    put(slots, slot, code)
    put(entries, code, end)
    put(state, ENTRIES, code + 1)
    put(state, TEXT_SIZE, end + 4 + length)
    return int(code)


@kernel
def code_text(
    spans: Offsets,
    given: Codes,
    seen: Codes,
    slots: Codes,
    entries: Offsets,
    text: Bytes,
    state: Offsets,
    codes: Codes,
) -> int:
    """`code_numbers` for strings. An entry is where its length, and then it, are in `text`.

    If codes are `given`, they pick among the spans, and `seen` keeps each one's new code, or -1.
    """
    for i in range(len(codes)):
        span = get(given, i) if len(given) else i
        code = get(seen, span) if len(given) else -1
        if code < 0:
            address, length = get(spans, 2 * span), get(spans, 2 * span + 1)
            code = _code_string(address, length, slots, entries, text, state)
            if code < 0:
                return i
            if len(given):
                put(seen, span, code)
        put(codes, i, code)
    return len(codes)


@inline
def _word_at(text: Bytes, length: int, depth: int) -> int:
    return leading_word(text, depth, length - depth, 7)


@kernel
def text_bounds(spans: Offsets) -> tuple[int, int, int, int]:
    """Of one or more strings: the least, the greatest, the size of all, and the bytes all share.

    Most are seen to lie between the two from the word after the `depth` bytes that those share.
    """
    least = greatest = size = depth = high = low = low_length = 0
    low_text = bytes_at(get(spans, 0), get(spans, 1) + 8)
    for i in range(len(spans) >> 1):
        length = get(spans, 2 * i + 1)
        text = bytes_at(get(spans, 2 * i), length + 8)
        size += length
        is_alike = shared_length(text, 0, low_text, 0, min(depth, length)) == depth
        if is_alike and low < _word_at(text, length, depth) < high:
            continue
        if _compare_spans(spans, i, least) < 0:
            least = i
        elif _compare_spans(spans, i, greatest) > 0:
            greatest = i
        low_length, high_length = get(spans, 2 * least + 1), get(spans, 2 * greatest + 1)
        low_text = bytes_at(get(spans, 2 * least), low_length + 8)
        high_text = bytes_at(get(spans, 2 * greatest), high_length + 8)
        depth = shared_length(low_text, 0, high_text, 0, min(low_length, high_length))
        low, high = _word_at(low_text, low_length, depth), _word_at(high_text, high_length, depth)
    return least, greatest, size, depth


@inline
def _compare_spans(spans: Offsets, i: int, other: int) -> int:
    length, other_length = get(spans, 2 * i + 1), get(spans, 2 * other + 1)
    one = bytes_at(get(spans, 2 * i), length + 8)
    two = bytes_at(get(spans, 2 * other), other_length + 8)
    return compare(one, 0, length, two, 0, other_length)


@kernel
def snappy_integers(values: Bytes, width: int, seen: Offsets, out: Bytes, position: int) -> int:
    """Write all but the first of some integers as Snappy, with no search. Returns where they end.

    They have 8 bytes each, and differ only in their `width` low bytes, 2 to 4. Each becomes a
    literal, and a copy of the high bytes that it shares with the one before. `seen` is room for the
    last place of each value of the highest byte that differs, as that one may be copied too.
    """
    for byte in range(256):
        put(seen, byte, -_NEAR)
    for at in range(8, len(values), 8):
        value = load8(values, at)
        byte = value >> 8 * width - 8 & 0xFF
        is_near = at - get(seen, byte) < _NEAR
        distance, literal = choose(is_near, at - get(seen, byte), 8), width - is_near
        put(seen, byte, at)
        changed = 71 - leading_zeros(value ^ load8(values, at - 8) | 1) >> 3  # few, if in order
        distance, literal = choose(changed < literal, 8, distance), min(changed, literal)
        tag = 1 | 4 - literal << 2 | distance >> 8 << 5 | (distance & 0xFF) << 8
        store8(out, position, literal - 1 << 2 | value << 8)
        store4(out, position + 1 + literal, tag)
        position += literal + 3
    return position


@inline
def _literal_tag(out: Bytes, position: int, length: int) -> int:
    """Write what precedes so many bytes, if they are any. Returns where they go."""
    if length > _SHORT_LITERAL:
        store8(out, position, 63 << 2 | length - 1 << 8)
        return position + 5
    put(out, position, length - 1 << 2)
    return position + (length > 0)


@kernel
def snappy_text(spans: Offsets, depth: int, seen: Offsets, out: Bytes, position: int) -> int:
    """Write strings, each after its length, as Snappy with no search. Returns where they end.

    All share their first `depth` bytes. Each copies its length and start from the last that had
    the same length and two more bytes alike. `seen` is room for a hash table of those: each one's
    address, and its length and place in the page.
    """
    for slot in range(1, len(seen), 2):
        put(seen, slot, -1)
    place, last = 0, -1
    for i in range(0, len(spans), 2):
        address, length = get(spans, i), get(spans, i + 1)
        text = bytes_at(address, length + 8)
        after = load4(text, depth) & (1 << 8 * min(length - depth, 2)) - 1
        slot = 2 * (shift_right(_mixed(after | length << 16), 32) * len(seen) >> 33)
        other, distance = get(seen, slot), (place | length << 32) - get(seen, slot + 1)
        shared = 0
        if (get(seen, slot + 1) >> 32 == length) & (distance < _FAR):
            most = min(length, _LONGEST_COPY - 4)
            shared = shared_length(text, 0, bytes_at(other, length + 8), 0, most)
        elif length == last < _FAR - 4:
            distance = 4 + length
        else:
            distance = 0
        if distance:
            # With nothing more alike, the length alone has a shorter copy from the last string.
            is_short = (shared < 2) & (length == last) & (length < _NEAR - 4)
            shared, short = choose(is_short, 0, shared), 1 | (4 + length) >> 8 << 5
            short |= (4 + length & 0xFF) << 8
            store4(out, position, choose(is_short, short, 2 | shared + 3 << 2 | distance << 8))
            position = _literal_tag(out, position + 3 - is_short, length - shared)
        else:
            position = _literal_tag(out, position, 4 + length) + 4
            store4(out, position - 4, length)
        put(seen, slot, address)
        put(seen, slot + 1, place | length << 32)
        copy_text(out, position, address + shared, length - shared)
        position, place, last = position + length - shared, place + 4 + length, length
    return position
