"""The sort kernel: order entries, cut them at the splitters and pack them as a run."""

from shuttle.sorting.kernels.entries import (
    FIELDS,
    KEY,
    PADDING,
    SIZE,
    SPAN,
    START,
    Entries,
    Rows,
    compare,
    compare_rows,
    copy_over,
    field,
    leading_word,
    shared_length,
    write_header,
)
from shuttle.sorting.kernels.intrinsics import get, leading_zeros, prefetch, put, store8
from shuttle.sorting.kernels.jit import Bytes, Offsets, inline, kernel
from shuttle.sorting.kernels.words import WordSpace, sort_words

_FEW = 4  # comparing this many entries directly beats sorting their words
_AHEAD = 16  # entries to prefetch ahead of a walk in sorted order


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
def drop_repeats(entries: Entries, order: Rows) -> int:
    """Keep the first of each stretch of equal entries in `order`. Returns how many are left."""
    kept = min(entries.total, 1)
    for i in range(1, entries.total):
        row = get(order, min(i + _AHEAD, entries.total - 1))
        prefetch(entries.data, field(entries.table, row, START))
        if compare_rows(entries, get(order, kept - 1), get(order, i), 0):
            put(order, kept, get(order, i))
            kept += 1
    return kept


@kernel
def find_cuts(
    entries: Entries, order: Rows, keys: Bytes, starts: Offsets, ties_before: Bytes, cuts: Offsets
) -> None:
    """For each splitter `keys[starts[i]:starts[i + 1]]`, how many entries of `order` precede it.

    Entries that equal a splitter precede it where `ties_before[i]` is 1.
    """
    data, table = entries.data, entries.table
    for i in range(len(ties_before)):
        at, length = get(starts, i), get(starts, i + 1) - get(starts, i)
        low, high = 0, len(order)
        while low < high:
            middle = (low + high) >> 1
            row = get(order, middle)
            side = compare(
                data, field(table, row, START), field(table, row, SPAN), keys, at, length
            )
            if (-side if entries.descending else side) < get(ties_before, i):
                low = middle + 1
            else:
                high = middle
        put(cuts, i, low)


@kernel
def pack_run(
    entries: Entries, order: Rows, cuts: Offsets, block_size: int, run: Bytes, blocks: Offsets
) -> int:
    """Write the entries of `order` into `run` as blocks. Returns the number of blocks.

    Partition p ends at `cuts[p]` in `order`. A block ends with its partition, or once it holds
    `block_size` bytes. `blocks` gets four numbers a block: its partition, its end in `run`, its
    records, and the bytes of those records without keys.
    """
    data, table = entries.data, entries.table
    last = len(order) - 1
    count = position = i = 0
    for partition in range(len(cuts)):
        cut = get(cuts, partition)
        while i < cut:
            first, full, record_bytes = i, position + block_size, 0
            while i < cut and position < full:
                prefetch(table, FIELDS * get(order, min(i + 2 * _AHEAD, last)))
                ahead = get(order, min(i + _AHEAD, last))
                start, size = field(table, ahead, START), field(table, ahead, SIZE)
                prefetch(data, start)
                prefetch(data, start + (size >> 1))
                prefetch(data, start + size - 1)

                row = get(order, i)
                size, key = field(table, row, SIZE), field(table, row, KEY)
                position += write_header(run, position, size, field(table, row, SPAN), key)
                copy_over(run, position, data, field(table, row, START), size)
                position += size
                record_bytes += size - key
                i += 1
            for offset in range(0, PADDING, 8):
                store8(run, position + offset, 0)
            position += PADDING
            put(blocks, 4 * count, partition)
            put(blocks, 4 * count + 1, position)
            put(blocks, 4 * count + 2, i - first)
            put(blocks, 4 * count + 3, record_bytes)
            count += 1
    return count
