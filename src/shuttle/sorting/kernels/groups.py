"""The hash table that keeps one entry of each group, and the blocks that it is emptied into.

Entries are in one group if their first `span` bytes are equal. What is left of the key after those
is the entry's rank, and the entry of least rank stands for its group; among equals, the first.

An item is an entry as a run stores it, behind a number of 8 bytes: its place in the input, or else
how many records it stands for. An item that a better one has replaced has the number `_DEAD`.
"""

from typing import NamedTuple

from shuttle.kernels.intrinsics import (
    bytes_at,
    copy,
    folded_product,
    get,
    leading_zeros,
    load8,
    plus,
    prefetch,
    put,
    shift_right,
    store4,
    store8,
    swap_bytes,
)
from shuttle.kernels.jit import Bytes, Offsets, Words, inline, kernel
from shuttle.sorting.cells.scan import TEXT, put_decimal
from shuttle.sorting.kernels.entries import (
    KEY,
    LONG_HEADER,
    SIZE,
    SPAN,
    START,
    Entries,
    Rows,
    Table,
    compare,
    copy_over,
    describe_row,
    field,
    read_header,
    shared_length,
    write_header,
)
from shuttle.sorting.keys.words import MINUS, ZERO, read_digits

HASHES = 1 << 32  # the low halves of hashes, which say in which partition a group is
ITEM_OVERHEAD = 28  # about what an item takes in `slots` and `partitions`
# The numbers in `HashTable.state`.
FILLED, ITEMS, GROUPS, REPEATS = range(4)

LONGEST_PREFIX = 255

_NUMBER = 8
_DEAD = -1
_LOW = HASHES - 1
_AHEAD = 12  # entries by which a prefetch leads


class HashTable(NamedTuple):
    """`items` follow each other up to `state[FILLED]`, and `partitions` has the partition of each.

    A slot is 0, or the high half of a group's hash and, below it, 1 + where its item is. `totals`
    has the items and bytes of each partition. With `counting`, the numbers of a group add up.
    """

    slots: Words
    items: Bytes
    partitions: Rows
    totals: Offsets
    state: Offsets
    counting: bool


@inline
def _first_bytes(word: int, count: int) -> int:
    """The word's first `count` bytes, from 0 to 8, and then zeros."""
    return word & ~(-1 << 4 * count << 4 * count)


@kernel
def hash_entries(entries: Entries, secrets: tuple[int, int], hashes: Words) -> None:
    """Hash what each entry compares by. With unknown `secrets`, no input can aim at one slot."""
    data, table = entries.data, entries.table
    one, other = secrets
    for row in range(entries.total):
        at, left = field(table, row, START), field(table, row, SPAN)
        state = other ^ left
        while left > 16:
            state = folded_product(load8(data, at) ^ one, load8(data, at + 8) ^ state)
            at, left = at + 16, left - 16
        first = _first_bytes(load8(data, at), min(left, 8))
        second = _first_bytes(load8(data, at + 8), max(left - 8, 0))
        state = folded_product(first ^ one, second ^ state)
        put(hashes, row, folded_product(state ^ other, 0x61C8864680B583EB))


@inline
def _item(items: Bytes, at: int) -> tuple[int, int, int, int]:
    """Where the entry of the item at `at` starts, then its size, span and key length."""
    header, size, span, key = read_header(
        bytes_at(plus(items.ctypes.data, at + _NUMBER), LONG_HEADER)
    )
    return at + _NUMBER + header, size, span, key


@inline
def _add_to_totals(table: HashTable, partition: int, items: int, size: int) -> None:
    put(table.totals, 2 * partition, get(table.totals, 2 * partition) + items)
    put(table.totals, 2 * partition + 1, get(table.totals, 2 * partition + 1) + size)


@kernel
def add_entries(
    table: HashTable,
    entries: Entries,
    hashes: Words,
    numbers: Words,
    first: int,
    wanted: tuple[int, int],
    room: int,
    frozen: bool,
) -> int:
    """Add the entries from `first` on whose hashes have a low half in the range `wanted`.

    If `frozen`, a new group takes no slot, so each of its entries becomes an item.
    Returns the row at which half of the slots were taken, or that `room` bytes could not hold.
    """
    slots, items, partitions, totals, state, counting = table
    data, rows = entries.data, entries.table
    filled, count = get(state, FILLED), get(state, ITEMS)
    groups, repeats = get(state, GROUPS), get(state, REPEATS)
    shift, last = leading_zeros(len(slots)) + 1, entries.total - 1
    row = first
    while row <= last and 2 * groups < len(slots):
        prefetch(slots, shift_right(get(hashes, min(row + 2 * _AHEAD, last)), shift))
        coming = get(hashes, min(row + _AHEAD, last))
        held = get(slots, shift_right(coming, shift))
        likely = (held & _LOW) * ((held ^ coming) >> 32 == 0)
        prefetch(items, likely)
        prefetch(items, likely + 64)

        hashed = get(hashes, row)
        if not wanted[0] <= hashed & _LOW < wanted[1]:
            row += 1
            continue
        start, size = field(rows, row, START), field(rows, row, SIZE)
        span, key = field(rows, row, SPAN), field(rows, row, KEY)
        slot = shift_right(hashed, shift)
        at = begin = old_size = old_key = 0
        held = get(slots, slot)
        while held:
            if (held ^ hashed) >> 32 == 0:
                at = (held & _LOW) - 1
                begin, old_size, old_span, old_key = _item(items, at)
                if old_span == span and shared_length(data, start, items, begin, span) == span:
                    break
            slot = slot + 1 & len(slots) - 1
            held = get(slots, slot)

        is_new = held == 0
        if not is_new and counting:
            store8(items, at, load8(items, at) + get(numbers, row))
        elif not is_new and key > span:
            rank, old_rank = start + span, begin + span
            is_new = compare(data, rank, key - span, items, old_rank, old_key - span) < 0
            if is_new and size == old_size and key == old_key:
                store8(items, at, get(numbers, row))
                copy(items, begin, data, start, size)
                is_new = False
        if is_new:
            if filled + _NUMBER + LONG_HEADER + size + ITEM_OVERHEAD * count > room:
                break
            partition = (hashed & _LOW) * (len(totals) >> 1) >> 32
            if held:
                store8(items, at, _DEAD)
                _add_to_totals(table, partition, -1, at - begin - old_size)
            if held or not frozen:
                put(slots, slot, hashed & ~_LOW | filled + 1)
                groups += held == 0
            store8(items, filled, get(numbers, row))
            length = _NUMBER + write_header(items, filled + _NUMBER, size, span, key)
            copy_over(items, filled + length, data, start, size)
            put(partitions, count, partition)
            _add_to_totals(table, partition, 1, length + size)
            filled, count = filled + length + size, count + 1
        repeats, row = repeats + (held != 0), row + 1
    put(state, FILLED, filled)
    put(state, ITEMS, count)
    put(state, GROUPS, groups)
    put(state, REPEATS, repeats)
    return row


@kernel
def move_slots(slots: Words, larger: Words) -> None:
    """Put each taken slot in its place among the `larger` ones, which are all 0."""
    shift = leading_zeros(len(larger)) + 1
    for old in range(len(slots)):
        held = get(slots, old)
        if held:
            slot = shift_right(held, shift)
            while get(larger, slot):
                slot = slot + 1 & len(larger) - 1
            put(larger, slot, held)


@kernel
def scatter_items(table: HashTable, positions: Offsets, out: Bytes) -> None:
    """Copy each live item to its partition's position in `out`. Up to `PADDING` bytes follow it."""
    items, at = table.items, 0
    for index in range(get(table.state, ITEMS)):
        begin, size, _, _ = _item(items, at)
        if load8(items, at) != _DEAD:
            partition = get(table.partitions, index)
            to = get(positions, partition)
            prefetch(out, to + 256)
            prefetch(out, to + 320)
            copy_over(out, to, items, at, begin + size - at)
            put(positions, partition, to + begin + size - at)
        at = begin + size


@kernel
def describe_items(
    items: Bytes, at: int, end: int, most: int, table: Table, numbers: Words
) -> tuple[int, int]:
    """Describe up to `most` live items of `items[at:end]`. Returns how many, and the next one."""
    count = 0
    while at < end and count < most:
        prefetch(items, at + 1024)
        begin, size, span, key = _item(items, at)
        describe_row(table, count, begin, size, span, key)
        put(numbers, count, load8(items, at))
        count += load8(items, at) != _DEAD
        at = begin + size
    return count, at


@kernel
def pack_places(
    items: Bytes, at: int, end: int, until: int, out: Bytes, limit: int
) -> tuple[int, int, int, int]:
    """Write items as entries whose keys are their numbers, up to number `until` or `limit` bytes.

    Returns the next item, the bytes written, and the count and bytes of their records.
    """
    filled = records = record_bytes = 0
    while at < end and filled < limit and load8(items, at) < until:
        prefetch(items, at + 1024)
        begin, size, _, key = _item(items, at)
        filled += write_header(out, filled, _NUMBER + size - key, _NUMBER, _NUMBER)
        store8(out, filled, swap_bytes(load8(items, at)))
        copy_over(out, filled + _NUMBER, items, begin + key, size - key)
        filled, at = filled + _NUMBER + size - key, begin + size
        records, record_bytes = records + 1, record_bytes + size - key
    return at, filled, records, record_bytes


@kernel
def keep_sizes(entries: Entries, out: Bytes) -> None:
    """Write the entries to `out`, each with its record's size in 4 bytes in place of the record."""
    table, to = entries.table, 0
    for row in range(entries.total):
        key = field(table, row, KEY)
        copy_over(out, to, entries.data, field(table, row, START), key)
        store4(out, to + key, field(table, row, SIZE) - key)
        describe_row(table, row, to, key + 4, field(table, row, SPAN), key)
        to += key + 4


@kernel
def copy_spans(data: Bytes, starts: Offsets, sizes: Offsets, out: Bytes) -> None:
    to = 0
    for row in range(len(starts)):
        prefetch(data, get(starts, min(row + _AHEAD, len(starts) - 1)))
        copy_over(out, to, data, get(starts, row), get(sizes, row))
        to += get(sizes, row)


@inline
def _as_integer(data: Bytes, start: int, span: int, out: Bytes) -> int:
    """From a cell's key as text to its key as a number, whose length this returns.

    That is 0 unless the cell is an integer as programs print it, which no other has the key of.
    """
    negative = get(data, start + 1) == MINUS
    at, end = start + 1 + negative, start + span - 1
    if get(data, start) != TEXT or at >= end or read_digits(data, at, end)[0] < end:
        return 0
    if get(data, at) == ZERO and span > 3:
        return 0
    return int(put_decimal(out, 0, data, at, end, end, 0, -int(negative)))


@kernel
def rank_first(entries: Entries, has_cells: bool, has_marks: bool, spare: Bytes) -> bool:
    """Make each entry's key its rank, and then the length of that part which tells its group.

    False, with the entries spoilt, unless each rank starts with its group's key. Where entries
    are a table's rows and so `has_cells`, it may start with that cell's key as an integer instead.
    With `has_marks` (see `Format.marks_strings`), those integers are numbers and the rest strings.
    """
    data, table = entries.data, entries.table
    for row in range(entries.total):
        start, span, key = field(table, row, START), field(table, row, SPAN), field(table, row, KEY)
        rank, length = start + span, span - has_marks
        if not 0 < length <= LONGEST_PREFIX:
            return False
        is_same = shared_length(data, start, data, rank, min(length, key - span)) == length
        if has_marks and get(data, rank - 1) != is_same:
            return False
        if not is_same:
            length = _as_integer(data, start, length, spare) if has_cells else 0
            if not length or shared_length(spare, 0, data, rank, min(length, key - span)) < length:
                return False
        # The rank moves back a byte, to make room for the length.
        following = load8(data, start + key)
        for at in range(rank, start + key, 8):
            store8(data, at - 1, load8(data, at))
        put(data, start + key - 1, length)
        store8(data, start + key, following)
        size = field(table, row, SIZE) - span + 1
        describe_row(table, row, rank - 1, size, key - span, key - span + 1)
    return True
