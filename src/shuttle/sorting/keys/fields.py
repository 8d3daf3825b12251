"""Finds a key in each line, as GNU sort does."""

from shuttle.kernels.intrinsics import get, matches64, put, trailing_zeros
from shuttle.kernels.jit import Bytes, Offsets, inline, kernel
from shuttle.sorting.keys.spec import LineKey
from shuttle.sorting.keys.words import NEWLINE, SPACE, TAB, is_blank, skip_blanks

# In place of a separator: a field ends where a blank follows something else.
_BLANKS = -1


def find_fields(
    key: LineKey, data: Bytes, starts: Offsets, count: int, begins: Offsets, ends: Offsets
) -> None:
    """Set `begins` and `ends` so that `key` is `data[begins[i]:ends[i]]` in line `i`."""
    separator = _BLANKS if key.separator is None else key.separator
    start = (key.start.fields, key.start.characters, int(key.start.skip_blanks))
    end = (key.end.fields, key.end.characters, int(key.end.skip_blanks)) if key.end else (-1, 0, 0)
    _find(data, starts, count, separator, start, end, begins, ends)


@inline
def _field_ends(data: Bytes, at: int, line: int, end: int, separator: int) -> int:
    """Bit i tells whether a field ends at `at + i`. Bits past the line's `end` mean nothing."""
    if separator != _BLANKS:
        return int(matches64(data, at, separator))
    blanks: int = matches64(data, at, SPACE) | matches64(data, at, TAB)
    if get(data, end) != NEWLINE:
        blanks |= matches64(data, at, NEWLINE)
    follows_blank = at == line or is_blank(get(data, at - 1))
    return blanks & ~(blanks << 1 | follows_blank)


@inline
def _pass_fields(
    data: Bytes, line: int, end: int, separator: int, fewer: int, more: int
) -> tuple[int, int]:
    """Where the first `fewer` fields of a line end, and the first `more`, in one scan."""
    near, far = (end if fewer else line), line
    block, marks, passed = line - 64, 0, 0
    while passed < more:
        if marks:
            bit = trailing_zeros(marks)
            marks ^= 1 << bit
            far = min(block + bit, end)
            passed += 1
            if passed == fewer:
                near = far
        else:
            block += 64
            if block >= end:
                return near, end
            marks = _field_ends(data, block, line, end, separator)
    return near, far


@kernel
def _find(
    data: Bytes,
    starts: Offsets,
    count: int,
    separator: int,
    start: tuple[int, int, int],
    stop: tuple[int, int, int],
    begins: Offsets,
    ends: Offsets,
) -> None:
    """`start` and `stop` are `Position`s. A `stop` of -1 fields is the end of the line."""
    start_fields, start_characters, start_skips = start
    stop_fields, stop_characters, stop_skips = stop
    to_line_end = stop_fields < 0
    if not stop_characters:
        stop_fields += 1
    fewer, more = min(start_fields, stop_fields), max(start_fields, stop_fields)
    # A separator belongs to no field, while blanks belong to the field after them.
    start_gap = int(separator != _BLANKS and start_fields > 0)
    stop_gap = int(separator != _BLANKS and stop_fields > 0)
    for row in range(count):
        line, line_end = get(starts, row), get(starts, row + 1) - 1
        begin, end = _pass_fields(data, line, line_end, separator, fewer, more)
        if start_fields > stop_fields:
            begin, end = end, begin
        begin += start_gap
        if start_skips:
            begin = skip_blanks(data, begin, line_end)
        begin = min(begin + start_characters, line_end)
        if to_line_end:
            end = line_end
        elif stop_characters:
            end += stop_gap
            if stop_skips:
                end = skip_blanks(data, end, line_end)
            end = min(end + stop_characters, line_end)
        put(begins, row, begin)
        put(ends, row, max(begin, end))
