"""Kernels for delimited text, which look at 64 bytes at a time as masks of one bit a byte.

A quote opens a field only at the field's start. Anywhere else, as in `5" nail`, it is text.
"""

from typing import NamedTuple

from shuttle.kernels.intrinsics import (
    copy,
    find,
    get,
    leading_zeros,
    matches64,
    minus,
    put,
    shift_right,
    trailing_zeros,
)
from shuttle.kernels.jit import Bytes, Offsets, inline, kernel
from shuttle.sorting.kernels.entries import Table, describe_row

_QUOTE, _RETURN, _SPACE, _TAB = b'"\r \t'


class Dialect(NamedTuple):
    delimiter: int
    ending: int
    quoting: int  # -1, or 0 if quotes are plain text


class Rows(NamedTuple):
    """Row i starts at `starts[i]`, and its cell for key k is at `k * room + i` of the rest."""

    starts: Offsets
    table: Table
    begins: Offsets
    ends: Offsets
    room: int


@inline
def _before(end: int, position: int) -> int:
    """The bits of the block at `position` that lie before `end`."""
    return -1 if end - position >= 64 else int(minus(1 << end - position, 1))


@inline
def _quoted(quotes: int, separators: int, inside: int, may_open: int) -> tuple[int, int]:
    """The bytes within quotes, with those that open but not those that close; and those that do.

    `inside` is -1 if the block starts within quotes. `may_open` is 1 if a quote may open there.
    """
    while True:
        within = quotes ^ quotes << 1
        within ^= within << 2
        within ^= within << 4
        within ^= within << 8
        within ^= within << 16
        within ^= (within << 32) ^ inside
        closing = quotes & ~within
        # After a closing quote, another one makes a pair that stands for one quote.
        stray = quotes & within & ~((separators | closing) << 1 | may_open)
        if not stray:
            return within, closing
        quotes ^= stray & minus(0, stray)


@kernel
def follow_quotes(data: Bytes, end: int, dialect: Dialect, inside: int) -> tuple[int, int, bool]:
    """Follow the quotes of whole lines, from `inside` them (-1) or outside (0).

    Returns where the first row starts and where the last quoted field opens, each -1 if nowhere,
    and whether that field is still open at the end.
    """
    first_row, opened, may_open = inside, -1, 1
    for position in range(0, end if find(data, 0, end, _QUOTE) < end else 0, 64):
        valid = _before(end, position)
        endings = matches64(data, position, dialect.ending) & valid
        separators = endings | matches64(data, position, dialect.delimiter)
        quotes = matches64(data, position, _QUOTE) & valid
        within, closing = _quoted(quotes, separators, inside, may_open)
        if first_row < 0 and endings & ~within:
            first_row = position + trailing_zeros(endings & ~within) + 1
        opening = quotes & within & ~(closing << 1)
        if opening:
            opened = position + 63 - leading_zeros(opening)
        inside, may_open = within >> 63, shift_right(separators | closing, 63)
    return first_row, opened, inside != 0


@kernel
def first_runaway(data: Bytes, position: int, end: int, dialect: Dialect, wary: bool) -> int:
    """The first quote that opens a field of several lines and is closed in mid-field, or -1.

    That is how a missing quote looks when a later field's opening quote stands in for it.
    If `wary`, a field of several lines that holds a delimiter counts too.
    """
    while position < end:
        opened = find(data, position, end, _QUOTE)
        position = opened + 1
        mid_field = opened and get(data, opened - 1) not in (dialect.delimiter, dialect.ending)
        if mid_field or opened == end:
            continue
        position = find(data, position, end, _QUOTE) + 1
        while position < end and get(data, position) == _QUOTE:
            position = find(data, position + 1, end, _QUOTE) + 1
        closed = min(position, end)
        while position < end and get(data, position) in (_SPACE, _RETURN):
            position += 1
        clean = position >= end or get(data, position) in (dialect.delimiter, dialect.ending)
        clean = clean and not (wary and find(data, opened, closed, dialect.delimiter) < closed)
        if not clean and find(data, opened, closed, dialect.ending) < closed:
            return int(opened)
        position = closed
    return -1


@inline
def _is_blank(data: Bytes, start: int, end: int) -> bool:
    while start < end and get(data, start) in (_SPACE, _RETURN, _TAB):
        start += 1
    return start >= end


@kernel
def find_rows(
    data: Bytes, start: int, end: int, dialect: Dialect, slots: Offsets, lenient: bool, rows: Rows
) -> tuple[int, int, int, int, int]:
    """Describe up to `rows.room` rows. `slots` has each column's key number, or -1.

    Blank rows of a table with several columns are skipped, and so, if `lenient`, are rows that
    don't fit it. Returns the rows, the blank ones, where to go on, whether there are quotes (1) and
    line breaks in them (2), and the position of the first cell beyond the columns, or -1.
    """
    starts, table, begins, ends, room = rows
    columns = len(slots)
    count = blank = column = seen = inside = 0
    row_start = cell_start = start
    may_open, beyond = 1, -1
    for position in range(start, end, 64):
        valid = _before(end, position)
        endings = matches64(data, position, dialect.ending) & valid
        separators = endings | matches64(data, position, dialect.delimiter) & valid
        quotes = matches64(data, position, _QUOTE) & valid & dialect.quoting
        closing = within = 0
        if quotes | inside:
            within, closing = _quoted(quotes, separators, inside, may_open)
            seen |= 3 if endings & within else 1
        inside, may_open = within >> 63, shift_right(separators | closing, 63)
        separators &= ~within
        while separators:
            bit = trailing_zeros(separators)
            separators &= minus(separators, 1)
            cell_end = position + bit
            last = endings >> bit & 1
            if column >= columns:
                if beyond < 0 and not _is_blank(data, cell_start, cell_end):
                    beyond = cell_start
            elif get(slots, column) >= 0:
                slot = get(slots, column)
                trimmed = last and cell_end > cell_start and get(data, cell_end - 1) == _RETURN
                put(begins, slot * room + count, cell_start)
                put(ends, slot * room + count, cell_end - (1 if trimmed else 0))
            column += 1
            cell_start = cell_end + 1
            if not last:
                continue
            if lenient and (column < columns or beyond >= 0):
                beyond = -1
            elif column == 1 < columns and _is_blank(data, row_start, cell_end):
                blank += 1
            else:
                for missing in range(column, columns):
                    slot = get(slots, missing)
                    if slot >= 0:
                        put(begins, slot * room + count, cell_end)
                        put(ends, slot * room + count, cell_end)
                put(starts, count, row_start)
                describe_row(table, count, row_start, cell_start - row_start, 0, 0)
                count += 1
            row_start, column = cell_start, 0
            if count == room or beyond >= 0:
                return count, blank, row_start, seen, beyond
    return count, blank, end, seen, -1


@kernel
def unquote(data: Bytes, begins: Offsets, ends: Offsets, count: int, out: Bytes) -> None:
    """Copy what each cell says to `out`, and make `begins` and `ends` point there."""
    size = 0
    for row in range(count):
        position, end = get(begins, row), get(ends, row)
        put(begins, row, size)
        inside = position < end and get(data, position) == _QUOTE
        position += inside
        while inside and position < end:
            byte = get(data, position)
            position += 1
            if byte == _QUOTE:
                inside = position < end and get(data, position) == _QUOTE
                position += inside
            put(out, size, byte)
            size += inside
        copy(out, size, data, position, end - position)
        size += end - position
        put(ends, row, size)
