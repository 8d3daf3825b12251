"""The sort kernel: order some entries, and pack them as a block."""

from shuttle.kernels.intrinsics import get, leading_zeros, prefetch, put, store8
from shuttle.kernels.jit import Bytes, inline, kernel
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
from shuttle.sorting.kernels.words import WordSpace, sort_words

_FEW = 4  # comparing this many entries directly beats sorting their words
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
    stacked = 3 if total > 1 else 0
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
                elif first + i - tied <= _FEW:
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
