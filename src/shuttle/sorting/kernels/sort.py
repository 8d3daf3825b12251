"""The sort kernels: a radix sort of 64-bit words, and the sort of entries that is built on it."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shuttle.kernels.intrinsics import (
    choose,
    copy,
    get,
    leading_zeros,
    minus,
    prefetch,
    put,
    shift_right,
    store8,
)
from shuttle.kernels.jit import Bytes, Words, inline, kernel, routine
from shuttle.kernels.scratch import Scratch
from shuttle.sorting.kernels.entries import (
    KEY,
    PADDING,
    SIZE,
    SPAN,
    START,
    Entries,
    Rows,
    compare_rows,
    copy_over,
    field,
    leading_word,
    shared_length,
    write_header,
)

LEAST = -(1 << 63)
GREATEST = (1 << 63) - 1

_FEW = 24  # insertion sorts this many words faster than another radix pass
_CACHED = 1 << 16  # up to here a pass stays in cache, and can spread words one to a bucket
_WIDE_BITS = 11  # beyond it, more buckets than this thrash the cache
_MAPPED = 1 << 19  # and beyond this the TLB: 1.6M words took 15 ns each with 11 bits, 8 ns with 6
_NARROW_BITS = 6
_MOST_BITS = 16


class WordSpace(NamedTuple):
    """The words to sort, in the first half of `words`, and the room to sort them."""

    words: Words
    counts: NDArray[np.int32]
    pending: NDArray[np.int32]


def word_space(capacity: int, scratch: Scratch) -> WordSpace:
    """Room to sort up to `capacity` words."""
    return WordSpace(
        scratch.take("words", 2 * capacity, np.int64),
        scratch.take("word counts", 1 << _MOST_BITS, np.int32),
        scratch.take("pending words", 2 * (capacity // _FEW), np.int32),
    )


@inline
def _insert(words: Words, first: int, position: int, word: int) -> None:
    while position > first and get(words, position - 1) > word:
        put(words, position, get(words, position - 1))
        position -= 1
    put(words, position, word)


@routine
def _finish(words: Words, source: int, target: int, count: int) -> None:
    """Insertion sort of nearly sorted words. The three greatest so far ride in registers."""
    if count < 4:
        for i in range(count):
            _insert(words, target, target + i, get(words, source + i))
        return
    for i in range(3):
        _insert(words, target, target + i, get(words, source + i))
    low, middle, high = get(words, target), get(words, target + 1), get(words, target + 2)
    last = LEAST
    for i in range(count - 3):
        word = get(words, source + i + 3)
        least = min(low, word)
        low = min(max(low, word), middle)
        middle = min(max(middle, word), high)
        high = max(high, word)
        if least >= last:
            put(words, target + i, least)
            last = least
        else:
            _insert(words, target, target + i, least)
    put(words, target + count - 3, low)
    put(words, target + count - 2, middle)
    put(words, target + count - 1, high)


@inline
def _digit_bits(count: int, width: int) -> int:
    spread = 64 - int(leading_zeros(count - 1))
    if width <= min(spread + 1, _MOST_BITS):
        return width
    return spread if count <= _CACHED else _WIDE_BITS if count <= _MAPPED else _NARROW_BITS


@kernel
def sort_words(space: WordSpace, count: int, settled_bits: int) -> None:
    """Sort `space.words[:count]` as signed numbers.

    Words that differ only in their lowest `settled_bits` must be in order already.
    Each pass moves a stretch between `words[:count]` and `words[count:2 * count]`;
    `pending` stacks the (position, length) of stretches that need another.
    """
    words, counts, pending = space
    ordered = 1
    while ordered < count and get(words, ordered - 1) <= get(words, ordered):
        ordered += 1
    if ordered >= count:
        return
    put(pending, 0, 0)
    put(pending, 1, count)
    depth = 2
    while depth:
        depth -= 2
        source, length = get(pending, depth), get(pending, depth + 1)
        home = choose(source < count, source, source - count)
        target = choose(source < count, source + count, home)
        if length <= _FEW:
            _finish(words, source, home, length)
            continue
        least, greatest = GREATEST, LEAST
        for i in range(source, source + length):
            least, greatest = min(least, get(words, i)), max(greatest, get(words, i))
        if not (least ^ greatest) >> settled_bits:
            if source != home:
                copy(words, home, words, source, length)
            continue

        width = 64 - leading_zeros(minus(greatest, least))
        shift = width - _digit_bits(length, width)
        buckets = shift_right(minus(greatest, least), shift) + 1
        for bucket in range(buckets):
            put(counts, bucket, 0)
        for i in range(source, source + length):
            bucket = shift_right(minus(get(words, i), least), shift)
            put(counts, bucket, get(counts, bucket) + 1)
        if not shift:
            for bucket in range(buckets):
                for i in range(home, home + get(counts, bucket)):
                    put(words, i, least + bucket)
                home += get(counts, bucket)
            continue

        position, fullest = target, 0
        for bucket in range(buckets):
            held = get(counts, bucket)
            put(counts, bucket, position)
            position += held
            fullest |= choose(held > _FEW, 1, 0)
        for i in range(source, source + length):
            word = get(words, i)
            bucket = shift_right(minus(word, least), shift)
            position = get(counts, bucket)
            put(counts, bucket, position + 1)
            put(words, position, word)

        done = start = target
        for bucket in range(buckets if fullest else 0):
            end = get(counts, bucket)
            if end - start > _FEW:
                _finish(words, done, home + done - target, start - done)
                put(pending, depth, start)
                put(pending, depth + 1, end - start)
                depth += 2
                done = end
            start = end
        _finish(words, done, home + done - target, target + length - done)


_FEW_ENTRIES = 4  # comparing this many entries directly beats sorting their words
_AHEAD = 8  # entries to prefetch ahead of a walk in sorted order


@inline
def _insertion_sort(entries: Entries, order: Rows, first: int, end: int, depth: int) -> None:
    for i in range(first + 1, end):
        row, position = get(order, i), i
        while position > first and compare_rows(entries, get(order, position - 1), row, depth) > 0:
            put(order, position, get(order, position - 1))
            position -= 1
        put(order, position, row)


@inline
def _shared_depth(entries: Entries, order: Rows, first: int, end: int, depth: int) -> int:
    data, table = entries.data, entries.table
    start = field(table, get(order, first), START) + depth
    shared = field(table, get(order, first), SPAN) - depth
    # The last entry first: in input that is nearly sorted, it differs soonest.
    for i in range(end - 1, first, -1):
        row = get(order, i)
        most = min(shared, field(table, row, SPAN) - depth)
        shared = shared_length(data, start, data, field(table, row, START) + depth, most)
        if not shared:
            break
    return depth + shared


@kernel
def sort_entries(entries: Entries, order: Rows, groups: Rows, space: WordSpace) -> None:
    """Fill `order` with the rows of `entries` in sorted order, equal ones as they came.

    Each round takes a group of entries that are alike so far, skips what else they all share, and
    sorts words of (next few bytes, place in the group). Ties form the next groups, which `groups`
    stacks as (first, end, depth).
    """
    data, table, _, total, descending = entries
    words = space.words
    for row in range(total):
        put(order, row, row)
    put(groups, 0, 0)
    put(groups, 1, total)
    put(groups, 2, 0)
    ordered = 1
    while ordered < total and compare_rows(entries, ordered - 1, ordered, 0) <= 0:
        ordered += 1
    stacked = 3 if ordered < total else 0
    while stacked:
        stacked -= 3
        first, end = get(groups, stacked), get(groups, stacked + 1)
        count = end - first
        depth = _shared_depth(entries, order, first, end, get(groups, stacked + 2))
        place_bits = 64 - leading_zeros(count - 1)
        width = (60 - place_bits) >> 3
        flip = (8 << 8 * width) - 1 if descending else 0
        for i in range(count):
            row = get(order, first + i)
            start, span = field(table, row, START), field(table, row, SPAN)
            word = leading_word(data, start + depth, span - depth, width)
            put(words, i, (word ^ flip) << place_bits | i)
        sort_words(space, count, place_bits)

        for i in range(count):
            put(words, count + i, get(order, first + (get(words, i) & (1 << place_bits) - 1)))
        for i in range(count):
            put(order, first + i, get(words, count + i))
        i = 1
        while i < count:
            word = get(words, i - 1) >> place_bits
            if get(words, i) >> place_bits == word:
                tied = first + i - 1
                while i < count and get(words, i) >> place_bits == word:
                    i += 1
                if (word ^ flip) & 7 < width:
                    pass  # these end here, so they are equal
                elif first + i - tied <= _FEW_ENTRIES:
                    _insertion_sort(entries, order, tied, first + i, depth + width)
                else:
                    put(groups, stacked, tied)
                    put(groups, stacked + 1, first + i)
                    put(groups, stacked + 2, depth + width)
                    stacked += 3
            i += 1


@kernel
def pack_entries(entries: Entries, order: Rows, block: Bytes) -> int:
    """Write the entries of `order` as one block. Returns its length."""
    data, table = entries.data, entries.table
    position = 0
    for i in range(entries.total):
        prefetch(data, field(table, get(order, min(i + _AHEAD, entries.total - 1)), START))
        row = get(order, i)
        size, span, key = field(table, row, SIZE), field(table, row, SPAN), field(table, row, KEY)
        position += write_header(block, position, size, span, key)
        copy_over(block, position, data, field(table, row, START), size)
        position += size
    for offset in range(0, PADDING, 8):
        store8(block, position + offset, 0)
    return position + PADDING
