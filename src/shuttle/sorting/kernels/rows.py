"""Kernels that move cells between columns and rows, which `parquet/rows.py` lays out.

A table has a line for each column. Its slot is SLOT_WIDTH bytes at SLOT in a row's head. VALUES is
the address of its values, of WIDTH bytes each, and VALID that of a byte for each row, or 0.

By its KIND, a slot holds a WHOLE value; the distance of a NARROW integer from BASE; or for TEXT,
one of BASE known words, or else BASE plus the length of a string in the row's tail. A slot of all
ones means that the integer or the length is in the tail too. NESTED is text that a null has too.

The values of text are spans: an address and a length. CODES is 0, or the address of each row's
place among the spans, and WORDS is 0, or that of each span's known word, or -1.
"""

import numpy as np
from numpy.typing import NDArray

from shuttle.kernels.intrinsics import (
    bytes_at,
    copy,
    get,
    load4,
    load8,
    minus,
    plus,
    prefetch,
    put,
    shift_right,
    store4,
    store8,
    swap_bytes,
)
from shuttle.kernels.jit import Bytes, Offsets, inline, kernel

Codes = NDArray[np.int32]

SLOT, SLOT_WIDTH, KIND, BASE, WIDTH, VALUES, VALID, CODES, WORDS, SPANS, FIELDS = range(11)
WHOLE, NARROW, TEXT, NESTED = range(4)
NULLS = 4  # where a row's null bits start, after its size
KEY_CODES = 4  # that a narrow key keeps for nulls and for integers out of its range

BLOCK = 64  # rows that stay in the first cache while each column is moved
AHEAD = 1024  # bytes that are fetched early, where each item says where the next one is
_SHORT = 64  # bytes that are copied with no regard to a string's length


@inline
def move(target: Bytes, to: int, source: Bytes, start: int, width: int) -> None:
    """`copy`, with no call for the usual widths."""
    if width == 8:
        store8(target, to, load8(source, start))
    elif width == 4:
        store4(target, to, load4(source, start))
    elif width == 16:
        store8(target, to, load8(source, start))
        store8(target, to + 8, load8(source, start + 8))
    elif width == 1:
        put(target, to, get(source, start))
    else:
        copy(target, to, source, start, width)


@inline
def copy_text(target: Bytes, to: int, address: int, length: int) -> None:
    """Copy a string, and perhaps some bytes after it."""
    # With an `else`, the compiler would make one call of the two copies.
    copy(target, to, bytes_at(address, _SHORT), 0, _SHORT)
    if length > _SHORT:
        copy(target, to + _SHORT, bytes_at(address, length), _SHORT, length - _SHORT)


@inline
def signed_at(values: Bytes, width: int, row: int) -> int:
    """An integer of 4 or 8 bytes."""
    return int(load8(values, 8 * row) if width == 8 else load4(values, 4 * row) << 32 >> 32)


@inline
def _ones(width: int) -> int:
    return int(shift_right(-1, 64 - 8 * width))


@inline
def _is_valid(valid: int, row: int) -> bool:
    return bool(not valid or get(bytes_at(valid + row, 1), 0))


@inline
def _distance(value: int, base: int, ones: int) -> int:
    """From `base` to `value`, or `ones` if it is less, or that far or further."""
    distance = minus(value, base)
    return int(distance) if 0 <= distance < ones else ones


@inline
def _text_cell(spans: int, codes: int, words: int, row: int) -> tuple[int, int, int]:
    """A row's known word, or else -1, its address and its length."""
    at = load4(bytes_at(codes + 4 * row, 4), 0) if codes else row
    word = signed_at(bytes_at(words + 4 * at, 4), 4, 0) if words else -1
    if word >= 0:
        return word, 0, 0
    span = bytes_at(spans + 16 * at, 16)
    return -1, load8(span, 0), load8(span, 8)


@kernel
def find_sized_rows(data: Bytes, end: int, starts: Offsets) -> int:
    """Note where each row in `data[:end]` starts, and the last ends. Returns their count."""
    count = position = 0
    put(starts, 0, 0)
    while position < end:
        prefetch(data, position + AHEAD)
        position += load4(data, position)
        count += 1
        put(starts, count, position)
    return count


@kernel
def measure_rows(table: Offsets, head: int, starts: Offsets) -> int:
    """Fill in where each row will start, and the last end. Returns the largest row's size.

    This sets SPANS to 1 for each column that has anything for the tails.
    """
    count, largest = len(starts) - 1, 0
    for row in range(count):
        put(starts, row + 1, head)
    for line in range(0, len(table), FIELDS):
        kind, base, width = (
            get(table, line + KIND),
            get(table, line + BASE),
            get(table, line + WIDTH),
        )
        address, valid = get(table, line + VALUES), get(table, line + VALID)
        codes, words = get(table, line + CODES), get(table, line + WORDS)
        ones, tails = _ones(min(get(table, line + SLOT_WIDTH), 8)), 0
        if kind == NARROW:
            values = bytes_at(address, count * width)
            for row in range(count):
                tails |= _distance(signed_at(values, width, row), base, ones) == ones
            for row in range(count if tails else 0):
                far = _distance(signed_at(values, width, row), base, ones) == ones
                put(starts, row + 1, get(starts, row + 1) + 8 * (far and _is_valid(valid, row)))
        for row in range(count if kind >= TEXT else 0):
            word, _, length = _text_cell(address, codes, words, row)
            if word < 0 and (kind == NESTED or _is_valid(valid, row)):
                tails = 1
                put(starts, row + 1, get(starts, row + 1) + length + 4 * (base + length >= ones))
        put(table, line + SPANS, tails)
    put(starts, 0, 0)
    for row in range(count):
        largest = max(largest, get(starts, row + 1))
        put(starts, row + 1, get(starts, row + 1) + get(starts, row))
    return largest


@inline
def _write_tail(tailed: Offsets, row: int, rows: Bytes, position: int) -> None:
    for line in range(0, len(tailed), FIELDS):
        kind = get(tailed, line + KIND)
        if kind != NESTED and not _is_valid(get(tailed, line + VALID), row):
            continue
        address, base = get(tailed, line + VALUES), get(tailed, line + BASE)
        ones = _ones(get(tailed, line + SLOT_WIDTH))
        if kind == NARROW:
            width = get(tailed, line + WIDTH)
            value = signed_at(bytes_at(address + width * row, width), width, 0)
            store8(rows, position, value)
            position += 8 * (_distance(value, base, ones) == ones)
            continue
        codes, words = get(tailed, line + CODES), get(tailed, line + WORDS)
        word, address, length = _text_cell(address, codes, words, row)
        if word < 0:
            store4(rows, position, length)
            position += 4 * (base + length >= ones)
            copy_text(rows, position, address, length)
            position += length


@inline
def _set_slot(rows: Bytes, at: int, ones: int, code: int) -> None:
    store8(rows, at, load8(rows, at) & ~ones | code)


@kernel
def columns_to_rows(
    table: Offsets, tailed: Offsets, head: int, starts: Offsets, rows: Bytes
) -> None:
    """Write the rows that `measure_rows` measured. `tailed` has the lines that it marked."""
    count = len(starts) - 1
    for first in range(0, count, BLOCK):
        block = range(first, min(first + BLOCK, count))
        # Tails go first, as each may run over into the next row.
        for row in block:
            start = get(starts, row)
            store4(rows, start, get(starts, row + 1) - start)
            for at in range(NULLS, get(table, SLOT), 8):
                store8(rows, start + at, 0)
            _write_tail(tailed, row, rows, start + head)
        for line in range(0, len(table), FIELDS):
            slot, slot_width = get(table, line + SLOT), get(table, line + SLOT_WIDTH)
            base, width = get(table, line + BASE), get(table, line + WIDTH)
            address, valid = get(table, line + VALUES), get(table, line + VALID)
            values, ones = bytes_at(address, count * width), _ones(min(slot_width, 8))
            # The processor follows only a few columns by itself.
            for at in range(0, 0 if get(table, line + CODES) else BLOCK * width, 64):
                prefetch(values, block.stop * width + at)
            if get(table, line + KIND) == NARROW and slot + 8 <= head:  # later slots follow
                for row in block:
                    code = _distance(signed_at(values, width, row), base, ones)
                    store8(rows, get(starts, row) + slot, code)
            elif get(table, line + KIND) == NARROW:
                for row in block:
                    code = _distance(signed_at(values, width, row), base, ones)
                    _set_slot(rows, get(starts, row) + slot, ones, code)
            elif get(table, line + KIND) >= TEXT:
                codes, words = get(table, line + CODES), get(table, line + WORDS)
                for row in block:
                    word, _, length = _text_cell(address, codes, words, row)
                    code = word if word >= 0 else min(base + length, ones)
                    _set_slot(rows, get(starts, row) + slot, ones, code)
            else:
                for row in block:
                    move(rows, get(starts, row) + slot, values, row * width, width)
            if valid:
                _mark_nulls(table, line, block.start, block.stop, starts, rows)


@inline
def _mark_nulls(
    table: Offsets, line: int, first: int, end: int, starts: Offsets, rows: Bytes
) -> None:
    """A null's slot is zeroed, as its value is left to chance and attempts must agree."""
    slot, width, bit = get(table, line + SLOT), get(table, line + SLOT_WIDTH), line // FIELDS
    valid = bytes_at(get(table, line + VALID), end)
    ones = 0 if get(table, line + KIND) == NESTED else _ones(min(width, 8))
    for row in range(first, end):
        start, null = get(starts, row), 1 - get(valid, row)
        put(
            rows,
            start + NULLS + (bit >> 3),
            get(rows, start + NULLS + (bit >> 3)) | null << (bit & 7),
        )
        _set_slot(rows, start + slot, ones & -null, 0)
        for at in range(8, width * null):
            put(rows, start + slot + at, 0)


@kernel
def find_nulls(starts: Offsets, rows: Bytes, nulls: Offsets) -> None:
    """Set the bit in `nulls` of each column that is null in any row."""
    for word in range(len(nulls)):
        bits = 0
        for row in range(len(starts) - 1):
            bits |= load8(rows, get(starts, row) + NULLS + 8 * word)
        put(nulls, word, bits)


@kernel
def rows_to_columns(table: Offsets, head: int, starts: Offsets, rows: Bytes, ends: Offsets) -> None:
    """The reverse of `columns_to_rows`. `ends` is room for a number for each row of a block.

    Text with known words gets CODES. Those from BASE on are for its spans, which SPANS counts.
    """
    count = len(starts) - 1
    for first in range(0, count, BLOCK):
        block = range(first, min(first + BLOCK, count))
        for row in block:
            put(ends, row - first, get(starts, row) + head)
        for line in range(0, len(table), FIELDS):
            slot, base, width = (
                get(table, line + SLOT),
                get(table, line + BASE),
                get(table, line + WIDTH),
            )
            values = bytes_at(get(table, line + VALUES), count * width)
            ones = _ones(min(get(table, line + SLOT_WIDTH), 8))
            if get(table, line + KIND) == NARROW:
                for row in block:
                    code = load8(rows, get(starts, row) + slot) & ones
                    value = plus(base, code)
                    if code == ones:
                        value = load8(rows, get(ends, row - first))
                        put(ends, row - first, get(ends, row - first) + 8)
                    if width == 8:
                        store8(values, 8 * row, value)
                    else:
                        store4(values, 4 * row, value)
            elif get(table, line + KIND) >= TEXT:
                codes, spans = (
                    bytes_at(get(table, line + CODES), 4 * count),
                    get(table, line + SPANS),
                )
                for row in block:
                    code = load8(rows, get(starts, row) + slot) & ones
                    if code >= base:
                        at, length = get(ends, row - first), code - base
                        if code == ones:
                            at, length = at + 4, load4(rows, at)
                        put(ends, row - first, at + length)
                        store8(values, 16 * spans, np.int64(rows.ctypes.data) + at)
                        store8(values, 16 * spans + 8, length)
                        code, spans = base + spans, spans + 1
                    if base:
                        store4(codes, 4 * row, code)
                put(table, line + SPANS, spans)
            else:
                for row in block:
                    move(values, row * width, rows, get(starts, row) + slot, width)
            if get(table, line + VALID):
                valid, bit = bytes_at(get(table, line + VALID), count), line // FIELDS
                for row in block:
                    put(
                        valid,
                        row,
                        ~get(rows, get(starts, row) + NULLS + (bit >> 3)) >> (bit & 7) & 1,
                    )


@kernel
def narrow_keys(
    values: Bytes,
    valid: Bytes,
    base: int,
    size: int,
    nulls_last: bool,
    keys: Bytes,
    starts: Offsets,
) -> None:
    """Signed integers as ordered keys of `size` bytes: their distance from `base`, plus 2.

    The codes on either side are for integers out of that range, which then follow in full. The
    least or the greatest code is for nulls. `valid` is empty if there are none.
    """
    count, ones, position = len(starts) - 1, _ones(size), 0
    width = len(values) // max(count, 1)
    for row in range(count):
        value, code = signed_at(values, width, row), ones * nulls_last
        is_whole = False
        if not len(valid) or get(valid, row):
            code = _distance(value, base, ones - KEY_CODES + 1) + 2 if value >= base else 1
            is_whole = code in (1, ones - 1)
        put(starts, row, position)
        store8(keys, position, swap_bytes(code << 64 - 8 * size))
        position += size
        if is_whole:
            store8(keys, position, swap_bytes(value ^ -1 << 63))
            position += 8
    put(starts, count, position)
