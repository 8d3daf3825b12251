"""Classes each cell as a number, a date, text or empty, and writes its key.

`encode_common` takes the spellings that most tables hold, and is quick to compile. Only a table
with others pays for `encode_any`. Both start at `row`, write key `i` at `out[starts[i]]`, lower
`firsts[kind]` to each row of that `Kind`, and return the first row that they cannot take.
"""

import numpy as np

from shuttle.kernels.intrinsics import get, put
from shuttle.kernels.jit import Bytes, Offsets, inline, kernel
from shuttle.sorting.cells.dates import put_date, put_iso_date
from shuttle.sorting.cells.layout import put_text
from shuttle.sorting.cells.numbers import put_number, put_plain_number
from shuttle.sorting.cells.rules import DATES, JSON, LITERAL, NUMBERS, POINT_IS_DECIMAL, TEXTS
from shuttle.sorting.cells.scan import guess_name, skip_spaces
from shuttle.sorting.keys.words import MINUS

# The bytes that can start a number, a date or a space, other than the letters of names.
_STARTS = b"0123456789+-.,($% \t\n\v\f\r\xc2\xe2"
_MAY_BE_VALUE = np.array([byte in _STARTS for byte in range(256)], np.uint8)
# The letters that end no date or number, as those of PM, Z, UTC, GMT, inf and infinity do.
_WORD_ENDS = b"abdeghijklnopqrsuvwx"
_ENDS_WORD = np.array([byte in _WORD_ENDS + _WORD_ENDS.upper() for byte in range(256)], np.uint8)


@inline
def _rules_for(row: int, strings: Bytes, rules: int) -> int:
    """In JSON only a given type makes a string a number, and a number has one spelling."""
    if not rules & JSON:
        return rules
    if get(strings, row):
        return rules & ~NUMBERS if rules & TEXTS else rules
    return rules | LITERAL | POINT_IS_DECIMAL


@inline
def _note(firsts: Offsets, kind: int, row: int, rules: int) -> None:
    if (row < get(firsts, kind)) & (rules & LITERAL == 0):
        put(firsts, kind, row)


@inline
def _may_have_name(data: Bytes, at: int, end: int) -> bool:
    """Tells March 2025 and infinity from Maria, but for a few words."""
    return guess_name(data, at) > 0 and get(_ENDS_WORD, get(data, end - 1)) == 0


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
    firsts: Offsets,
) -> int:
    to = get(starts, row)
    while row < count:
        at, end = get(begins, row), get(ends, row)
        own, key_end = _rules_for(row, strings, rules), to
        if at == end:
            put(out, to, empty)
            key_end += 1
        elif not get(_MAY_BE_VALUE, get(data, at)):
            if own & TEXTS and not _may_have_name(data, at, end):
                key_end = put_text(out, to, data, at, end)
        elif (end - at >= 10) & (get(data, at + 4) == MINUS):
            if own & DATES:
                key_end = put_iso_date(out, to, data, at, end)
        elif own & NUMBERS:
            key_end, kind = put_plain_number(out, to, data, at, end, own)
            _note(firsts, kind, row, own)
        if key_end == to:
            break
        row, to = row + 1, key_end
        put(starts, row, to)
    return row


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
    firsts: Offsets,
) -> int:
    while row < count:
        at, end, to = get(begins, row), get(ends, row), get(starts, row)
        own, key_end, kind = _rules_for(row, strings, rules), to, 0
        if skip_spaces(data, at, end) == end:
            put(out, to, empty)
            key_end += 1
        elif own & NUMBERS:
            key_end, kind = put_number(out, to, data, at, end, own)
        if key_end == to and own & DATES and not kind:
            key_end, kind = put_date(out, to, data, at, end, own)
        if key_end == to:
            if not own & TEXTS:
                break
            key_end = put_text(out, to, data, at, end)
        _note(firsts, kind, row, own)
        put(starts, row + 1, key_end)
        row = encode_common(
            data, begins, ends, row + 1, count, strings, rules, empty, out, starts, firsts
        )
    return row
