"""Turns the cells of a column into bytes that compare as the cells do.

`encode_common` takes the spellings that most tables hold, and is quick to compile. Only a table
with others pays for `encode_any`. Both start at `row`, write key `i` at `out[starts[i]]`, and
return the first row that they cannot take. A value of a class that the column does not hold gets
the key of text, but is counted all the same: so the counts do not depend on the rules.
"""

from collections import Counter
from dataclasses import replace

import numpy as np

from shuttle.kernels.intrinsics import get, put
from shuttle.kernels.jit import Bytes, Offsets, inline, kernel, routine
from shuttle.kernels.scratch import Scratch
from shuttle.sorting.cells import scan, text
from shuttle.sorting.cells.column import (
    DATES,
    HOLDS_DATES,
    HOLDS_FLAGGED,
    HOLDS_NULLS,
    HOLDS_NUMBERS,
    HOLDS_TIMES,
    JSON,
    LITERAL,
    NUMBERS,
    ONE_ORDER,
    POINT_IS_DECIMAL,
    STRAYS,
    TEXTS,
    ColumnFormat,
    holds_times,
    misfit,
    rules_of,
)
from shuttle.sorting.cells.dates import (
    COUNTED_ZONES,
    count_zones,
    encode_formatted,
    put_date,
    put_iso_date,
    put_time,
    put_year_last,
)
from shuttle.sorting.cells.evidence import (
    CellCounts,
    CellKind,
    count_kind,
    length_bit,
    new_counts,
    note_flag,
    note_kind,
    note_lengths,
    read_counts,
)
from shuttle.sorting.cells.numbers import put_number, put_plain_number
from shuttle.sorting.cells.scan import guess_name, is_letter, skip_spaces, trimmed_end
from shuttle.sorting.cells.spec import CellType, ColumnKey, expand_date_format
from shuttle.sorting.cells.text import (
    find_flag,
    is_marker,
    kind_of_other,
    kind_of_text,
    may_be_marker,
    put_stray,
    quick_kind,
)
from shuttle.sorting.keys.encode import KeyColumn
from shuttle.sorting.keys.words import MINUS

LONGEST_QUOTED = 80
_NO_STRINGS = np.empty(0, np.uint8)


def encode_cells(
    key: ColumnKey,
    column_format: ColumnFormat,
    data: Bytes,
    begins: Offsets,
    ends: Offsets,
    count: int,
    size: int,
    strings: Bytes | None,
    scratch: Scratch,
    name: str,
) -> tuple[KeyColumn, dict[str, int], CellCounts]:
    """Encode `count` cells, of at most `size` bytes in all, into the scratch called `name`.

    Cell `i` is `data[begins[i]:ends[i]]`, and `data` has `SLACK` bytes to spare. For JSON,
    `strings[i]` tells whether it was a string. Keys ascend and none starts another. Empty cells
    are placed for the caller to invert the bytes of a descending key.

    Also returns the first row of each `CellKind`, by its name, and the counts.
    """
    if key.nulls:
        given, ends = ends, scratch.take("ends but for nulls", count, np.int64)
        text.empty_listed(data, begins, given, count, text.lookup_of(key.nulls, False), ends)
    if key.nocase and key.type not in (CellType.NUMBER, CellType.DATE):
        size *= text.FOLDED_GROWTH
        folded = scratch.take("folded cells", size, np.uint8)
        edges = scratch.take("folded cell starts", count + 1, np.int64)
        text.fold_case(data, begins, ends, count, text.case_folds(), folded, edges)
        data, begins, ends, size = folded, edges, edges[1:], int(edges[count])

    is_natural = key.type in (CellType.NATURAL, CellType.LISTED)
    growth = text.NATURAL_GROWTH if is_natural else scan.GROWTH
    column = KeyColumn(
        scratch.take(name, growth * size + scan.OVERHEAD * count, np.uint8),
        scratch.take(f"{name} starts", count + 1, np.int64),
    )
    column.starts[0] = 0
    empty = scan.EMPTY_FIRST if key.nulls_first != key.descending else scan.EMPTY_LAST
    counts, row = new_counts(), count
    zones = np.zeros(len(COUNTED_ZONES), np.int64)
    if key.type is CellType.TEXT:
        text.encode_text(data, begins, ends, count, empty, *column)
    elif key.type is CellType.NATURAL:
        text.encode_natural(data, begins, ends, count, empty, *column)
    elif key.type is CellType.LISTED:
        order = text.lookup_of(key.order, key.nocase)
        text.encode_listed(data, begins, ends, count, order, key.descending, empty, *column, counts)
    elif key.date_format:
        form = np.frombuffer(expand_date_format(key.date_format), np.uint8)
        rules = rules_of(key, column_format, json=False)
        row = encode_formatted(data, begins, ends, count, form, rules, empty, *column, counts)
    else:
        rules = rules_of(key, column_format, json=strings is not None)
        marks = _NO_STRINGS if strings is None else strings
        row = encode_common(data, begins, ends, 0, count, marks, rules, empty, *column, counts)
        if row < count:
            row = encode_any(data, begins, ends, row, count, marks, rules, empty, *column, counts)
            if key.type is CellType.AUTOMATIC and holds_times(read_counts(counts)[1]):
                count_zones(data, begins, ends, count, zones, counts)
    firsts, counted = read_counts(counts)
    if zones.any():
        named = dict(zip(COUNTED_ZONES, zones.tolist(), strict=True))
        counted = replace(counted, zones=+Counter(named))
    if row < count:
        cell = data[begins[row] : ends[row]]
        value = cell[:LONGEST_QUOTED].tobytes().decode(errors="replace")
        is_flagged = bool(counted.flags) and not (key.flagged or key.date_format)
        raise misfit(key, value, len(cell) <= LONGEST_QUOTED, is_flagged, row)
    return column, firsts, counted


_NUMBER, _MOMENT, _MARKER = int(CellKind.NUMBER), int(CellKind.MOMENT), int(CellKind.MARKER)

# The bytes that can start a number, its flag, a date or a space, other than the letters of names.
_STARTS = b"0123456789+-.,($%<>~ \t\n\v\f\r\xc2\xe2"
_MAY_BE_VALUE = np.array([byte in _STARTS for byte in range(256)], np.uint8)
# The letters that end no date or number, as those of PM, Z, UTC, GMT, inf and infinity do.
_WORD_ENDS = b"abdeghijklnopqrsuvwx"
_ENDS_WORD = np.array([byte in _WORD_ENDS + _WORD_ENDS.upper() for byte in range(256)], np.uint8)


@inline
def _rules_for(row: int, strings: Bytes, rules: int) -> int:
    """The rules for one cell. A JSON number has one spelling; 0.2.0 guessed at no JSON string."""
    if not rules & JSON:
        return rules
    if get(strings, row):
        return rules & ~NUMBERS if rules & (TEXTS | ONE_ORDER) == TEXTS else rules
    return rules | LITERAL | POINT_IS_DECIMAL


@inline
def _kind_of_number(kind: int, rules: int) -> int:
    """A JSON number proves nothing about how strings are spelt."""
    return kind if (kind != 0) & (rules & LITERAL == 0) else _NUMBER


@inline
def _may_have_name(data: Bytes, at: int, end: int) -> bool:
    """Tells March 2025 and infinity from Maria, but for a few words."""
    return get(_ENDS_WORD, get(data, end - 1)) == 0 and guess_name(data, at) > 0


@kernel
def encode_common(
    data: Bytes,
    begins: Offsets,
    ends: Offsets,
    row: int,
    count: int,
    strings: Bytes,
    rules: int,
    empty: int,
    out: Bytes,
    starts: Offsets,
    counts: Offsets,
) -> int:
    to, lengths = get(starts, row), 0
    while row < count:
        at, end = get(begins, row), get(ends, row)
        own, key_end, held = _rules_for(row, strings, rules), to, 0
        if at == end:
            put(out, to, empty)
            row, to = row + 1, to + 1
            put(starts, row, to)
            continue
        if not get(_MAY_BE_VALUE, get(data, at)):
            if not own & TEXTS or _may_have_name(data, at, end):
                break
            kind = kind_of_text(data, at, end)
            if may_be_marker(data, at, end) and is_marker(data, at, end):
                put(out, to, empty)
                key_end, kind, held = to + 1, _MARKER, HOLDS_NULLS
        else:
            kind = _MOMENT
            if (end - at >= 10) & (get(data, at + 4) == MINUS):
                if own & DATES:
                    key_end, held = put_iso_date(out, to, data, at, end), HOLDS_DATES
            elif own & NUMBERS:
                key_end, kind = put_plain_number(out, to, data, at, end, own)
                kind, held = _kind_of_number(kind, own), HOLDS_NUMBERS
            if key_end == to:
                kind, held = quick_kind(data, at, end), 0
                if not (own & TEXTS and kind):
                    break
        if not own & held:
            key_end = put_stray(out, to, data, at, end, own)
        count_kind(counts, kind, row)
        lengths |= length_bit(end - at) * (kind != _MARKER)
        row, to = row + 1, key_end
        put(starts, row, to)
    note_lengths(counts, lengths)
    return row


@inline
def _put_value(
    out: Bytes, to: int, data: Bytes, at: int, end: int, rules: int
) -> tuple[int, int, int]:
    """The key's end, the cell's kind and its class. A kind with no key is text in this format."""
    if rules & NUMBERS:
        key_end, kind = put_number(out, to, data, at, end, rules)
        if key_end > to or kind:
            return key_end, _kind_of_number(kind, rules), HOLDS_NUMBERS
    if rules & DATES:
        key_end, kind = put_date(out, to, data, at, end, rules)
        if key_end > to or kind:
            return key_end, kind or _MOMENT, HOLDS_DATES
    return to, 0, 0


@routine
def _put_other(
    out: Bytes, to: int, data: Bytes, at: int, end: int, rules: int, row: int, counts: Offsets
) -> tuple[int, int, int]:
    """As `_put_value`, for what is no plain number or date."""
    end = max(trimmed_end(data, at, end), at + 1)
    if rules & DATES and rules & ONE_ORDER:
        if is_letter(get(data, at)):
            key_end, kind = put_year_last(out, to, data, at, end, rules)
        else:
            key_end, kind = put_time(out, to, data, at, end, rules)
        if key_end > to:
            return key_end, kind, HOLDS_DATES if kind == _MOMENT else HOLDS_TIMES
    if rules & NUMBERS and rules & ONE_ORDER:
        start, stop, flag, kind = find_flag(data, at, end)
        if kind:
            key_end, spelling = put_number(out, to, data, start, stop, rules)
            if key_end > to or spelling:
                note_kind(counts, spelling, row)
                note_flag(counts, flag)
                return key_end, kind, HOLDS_FLAGGED
    return to, kind_of_other(data, at, end), 0


@kernel
def encode_any(
    data: Bytes,
    begins: Offsets,
    ends: Offsets,
    row: int,
    count: int,
    strings: Bytes,
    rules: int,
    empty: int,
    out: Bytes,
    starts: Offsets,
    counts: Offsets,
) -> int:
    while row < count:
        begin, end, to = get(begins, row), get(ends, row), get(starts, row)
        own, at = _rules_for(row, strings, rules), skip_spaces(data, begin, end)
        if at == end:
            put(out, to, empty)
            key_end = to + 1
        else:
            key_end, kind, held = _put_value(out, to, data, at, end, own)
            if not kind:
                if may_be_marker(data, at, end) and is_marker(data, at, end):
                    put(out, to, empty)
                    key_end, kind, held = to + 1, _MARKER, HOLDS_NULLS
                else:
                    key_end, kind, held = _put_other(out, to, data, at, end, own, row, counts)
            if key_end == to or not own & held:
                if not own & STRAYS:
                    break
                key_end = put_stray(out, to, data, begin, end, own)
            count_kind(counts, kind, row)
            note_lengths(counts, length_bit(end - begin) * (kind != _MARKER))
        put(starts, row + 1, key_end)
        row = encode_common(
            data, begins, ends, row + 1, count, strings, rules, empty, out, starts, counts
        )
    return row
