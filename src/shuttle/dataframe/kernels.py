"""Kernels that cut rows into blocks, join blocks into columns, and pair the rows of a join.

A block is a header of two words, its rows and its schema's id, and then a section for each lane,
each padded to whole words. A fixed lane has one item a row. A text lane has a word with its number
of bytes, an int32 length a row (-1 for null), and the bytes. A pickle has its size and bytes.

Each kernel works on one lane of all blocks. `at[i]` is where that lane starts in block i, and the
kernel moves it on to the next.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shuttle.kernels.intrinsics import choose, copy, get, plus, prefetch, put, shift_right, times
from shuttle.kernels.jit import Bytes, Words, inline, kernel

Array = NDArray[Any]
Places = NDArray[np.int32]

WORD = 8
HEADER = 2 * WORD
HASHED_AT_ONCE = 1 << 14

_NAN, _INFINITY, _MAGNITUDE = 0x7FF8 << 48, 0x7FF0 << 48, (1 << 63) - 1
_GOLDEN = 0x9E3779B97F4A7C15 - (1 << 64)
_AHEAD = 12  # rows


def frozen(array: Array) -> Array:
    """`array`, contiguous and read-only, so that a kernel is compiled for just one kind."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


@inline
def _padded(size: int) -> int:
    return (size + WORD - 1) & -WORD


@kernel
def hash_rows(floats: Array, found: Array) -> None:
    """pandas' hash of each row of float64 columns, given as `floats[column, row]` bits."""
    u, count = np.uint64, floats.shape[0]
    for row in range(floats.shape[1]):
        hashed, multiplier = u(0x345678), u(1000003)
        for column in range(count):
            bits = floats[column, row]
            size = bits & u(_MAGNITUDE)
            bits = u(_NAN) if size > u(_INFINITY) else u(0) if size == u(0) else bits
            bits = (bits ^ (bits >> u(30))) * u(0xBF58476D1CE4E5B9)
            bits = (bits ^ (bits >> u(27))) * u(0x94D049BB133111EB)
            hashed = (hashed ^ bits ^ (bits >> u(31))) * multiplier
            multiplier += u(82520 + 2 * (count - column))
        found[row] = hashed + u(97531)


@kernel
def remainders(hashes: Array, partitions: int, found: Places) -> None:
    for row in range(len(hashes)):
        put(found, row, hashes[row] % np.uint64(partitions))


@kernel
def search(keys: Array, bounds: Array, found: Places) -> None:
    """How many of the sorted `bounds` each key has reached. There is at least one."""
    for row in range(len(keys)):
        key, low, count = keys[row], 0, len(bounds)
        while count > 1:
            half = count >> 1
            low = choose(bounds[np.uint64(low + half)] <= key, low + half, low)
            count -= half
        put(found, row, low + (bounds[np.uint64(low)] <= key))


@kernel
def count_from(start: int, step: int, found: Words) -> None:
    for row in range(len(found)):
        put(found, row, plus(start, times(row, step)))


@kernel
def sort_by_digit(words: Words, shift: int, starts: Words, found: Words) -> None:
    """One stable pass of a radix sort, by the bits from `shift` on. `starts` has one a digit."""
    mask, total = len(starts) - 1, 0
    for digit in range(len(starts)):
        put(starts, digit, 0)
    for row in range(len(words)):
        digit = shift_right(get(words, row), shift) & mask
        put(starts, digit, get(starts, digit) + 1)
    for digit in range(len(starts)):
        count = get(starts, digit)
        put(starts, digit, total)
        total += count
    for row in range(len(words)):
        word = get(words, row)
        digit = shift_right(word, shift) & mask
        position = get(starts, digit)
        put(found, position, word)
        put(starts, digit, position + 1)


@kernel
def count_rows(places: Places, counts: Words) -> None:
    for row in range(len(places)):
        place = get(places, row)
        put(counts, place, get(counts, place) + 1)


@kernel
def scatter(items: Array, places: Places, out: Array, at: Words) -> None:
    """A fixed lane. `out` is the blocks' buffer seen as items of the same width."""
    width = out.itemsize
    for block in range(len(at)):
        at[block] //= width
    for row in range(len(items)):
        place = get(places, row)
        position = get(at, place)
        put(out, position, get(items, row))
        put(at, place, position + 1)
    for block in range(len(at)):
        at[block] = _padded(at[block] * width)


@kernel
def gather(data: Bytes, at: Words, rows: Words, width: int, out: Bytes) -> None:
    """A fixed lane, to the start of `out`."""
    end = 0
    for block in range(len(at)):
        size = rows[block] * width
        copy(out, end, data, at[block], size)
        end += size
        at[block] += _padded(size)


@kernel
def measure_text(lengths: Places, places: Places, sizes: Words) -> None:
    for row in range(len(places)):
        place = get(places, row)
        put(sizes, place, get(sizes, place) + max(get(lengths, row), 0))


@kernel
def scatter_text(
    text: Bytes, offsets: Words, lengths: Places, places: Places, out: Bytes, at: Words
) -> None:
    """The bytes of a text lane."""
    for row in range(len(places)):
        place, length = get(places, row), max(get(lengths, row), 0)
        position = get(at, place)
        copy(out, position, text, get(offsets, row), length)
        put(at, place, position + length)
    for block in range(len(at)):
        at[block] = _padded(at[block])


@kernel
def set_bits(marks: Array, bits: Words) -> None:
    """Set the bit that each mark names, modulo the number of bits, which is a power of two."""
    for row in range(len(marks)):
        mark = get(marks, row)
        word = mark >> 6 & len(bits) - 1
        put(bits, word, get(bits, word) | 1 << (mark & 63))


@kernel
def rows_with_bits(hashes: Array, bits: Words, found: Words) -> int:
    """Lists the rows whose bit `set_bits` has set, and gives their number.

    A mark is the upper half of a hash.
    """
    count = 0
    for row in range(len(hashes)):
        mark = shift_right(get(hashes, row), 32)
        put(found, count, row)
        count += get(bits, mark >> 6 & len(bits) - 1) >> (mark & 63) & 1
    return count


@kernel
def hash_words(keys: Array, found: Places) -> None:
    """A hash of each row of the int64 `keys[column, row]`, for a table of `index_keys`."""
    for column in range(keys.shape[0]):
        for row in range(keys.shape[1]):
            before, word = get(found, row) if column else 0, keys[column, row]
            hashed = times(times(before, _GOLDEN) ^ word, _GOLDEN)
            put(found, row, shift_right(times(hashed ^ shift_right(hashed, 32), _GOLDEN), 32))


@inline
def _rest_is_equal(keys: Array, row: int, held: Array, other: int) -> bool:
    for column in range(1, keys.shape[0]):
        if get(keys, column * keys.shape[1] + row) != get(held, column * held.shape[1] + other):
            return False
    return True


@inline
def _slot(keys: Array, hashes: Places, row: int, held: Array, table: Places) -> int:
    """Where `table` has the row of `held` that equals this one, or else where it would go."""
    mask, last = len(table) - 1, len(hashes) - 1
    # A large table is not in the cache, so ask early for what later rows will need.
    prefetch(table, get(hashes, min(row + 2 * _AHEAD, last)) & mask)
    prefetch(held, get(table, get(hashes, min(row + _AHEAD, last)) & mask))
    slot: int = get(hashes, row) & mask
    while get(table, slot) >= 0:
        other = get(table, slot)
        if get(keys, row) == get(held, other) and _rest_is_equal(keys, row, held, other):
            break
        slot = slot + 1 & mask
    return slot


@kernel
def index_keys(keys: Array, hashes: Places, table: Places, earlier: Places, counts: Places) -> None:
    """Fill a hash table of -1s with the last row of each of the int64 `keys[column, row]`.

    `earlier[row]` becomes the row before with the same key, and `counts[row]` how many such rows
    there are up to this one.
    """
    for row in range(keys.shape[1]):
        slot = _slot(keys, hashes, row, keys, table)
        before = get(table, slot)
        put(earlier, row, before)
        put(counts, row, 1 if before < 0 else get(counts, before) + 1)
        put(table, slot, row)


@kernel
def find_keys(
    keys: Array, hashes: Places, held: Array, table: Places, keep: bool, rows: Words, found: Words
) -> int:
    """Lists the `rows` of `keys` that equal one of `held`, which `table` indexes, and counts them.

    `found` has the last such for each. With `keep` the others are listed too, with -1.
    """
    count = 0
    for row in range(keys.shape[1]):
        last = get(table, _slot(keys, hashes, row, held, table))
        put(rows, count, row)
        put(found, count, last)
        count += keep | (last >= 0)
    return count


@kernel
def list_partners(lasts: Words, earlier: Places, found: Words) -> None:
    """Each of `lasts`, after the earlier rows with its key. A -1 stands for itself."""
    at = len(found)
    for row in range(len(lasts) - 1, -1, -1):
        partner = get(lasts, row)
        at -= 1
        put(found, at, partner)
        while partner >= 0 and get(earlier, partner) >= 0:
            partner = get(earlier, partner)
            at -= 1
            put(found, at, partner)
