"""Kernels that profile and parse cells of text, take JSON values apart, and write rows of text.

Cell i is `data[begins[i]:ends[i]]`, or `data[starts[i]:starts[i + 1]]`, and is null unless
`valid[i]`. JSON has been checked before it comes here.
"""

import numpy as np
from numpy.typing import NDArray

from shuttle.kernels.intrinsics import (
    copy,
    find,
    get,
    load8,
    matches64,
    minus,
    plus,
    put,
    store8,
    trailing_zeros,
)
from shuttle.kernels.jit import Bytes, Offsets, inline, kernel, routine
from shuttle.sorting.cells.dates import day_number, digit_pairs
from shuttle.sorting.cells.scan import is_digit, packed, peek, peek_word
from shuttle.sorting.conversion import (
    ARRAY,
    BIG,
    BOOLEAN,
    DATE,
    EMPTY,
    FLOAT,
    FRACTION,
    INEXACT,
    INTEGER,
    NOT_FINITE,
    NULL,
    OBJECT,
    OPAQUE,
    PADDED,
    TEXT,
    TIMESTAMP,
    UTC_TIMESTAMP,
)
from shuttle.sorting.kernels.entries import copy_over, shared_length
from shuttle.sorting.kernels.json import read_hex, skip_space, skip_string, unescape
from shuttle.sorting.keys.words import EACH, HIGH_BITS, LOW_BITS

Flags = NDArray[np.bool_]

# The words of a profile.
KINDS, WHOLE, LEAST_SCALE, MOST_SCALE, VALUES, TEXTS, FIRST_TEXT = range(7)
# The words for each value that `split_values` finds.
ROW, NAME_BEGIN, NAME_END, BEGIN, END, MEMBER = range(6)
# How `spell` writes a cell.
AS_CSV, AS_JSON_STRING, AS_JSON, AS_FLOAT = range(4)

_QUOTE, _BACKSLASH, _COMMA, _POINT, _MINUS, _PLUS, _ZERO = b'"\\,.-+0'
_BRACE, _BRACKET, _SPACE, _NEWLINE, _RETURN, _TAB, _E, _I, _N, _T, _U, _Z = b"{[ \n\r\teinTuZ"
_CLOSES = 2  # `}` and `]` are this far from `{` and `[`
_LOWER = packed(" " * 8)
_TRUE, _FALSE, _NULL, _NAN, _INF = map(packed, ("true", "false", "null", "nan", "inf"))
_INFINITY, _JSON_NAN, _JSON_INFINITY = map(packed, ("infinity", "NaN", "Infinity"))
_MONTH, _DAY, _TIME = map(packed, ("0000-00-", "00-00-00", "00:00:00"))
_NO_OFFSET, _SHORT_NO_OFFSET, _CODE_POINT = map(packed, ("+00:00", "+00", "\\u00"))
_HEX = np.array(list(b"0123456789abcdef"), np.uint8)
_INT64_TENTH = (1 << 63) // 10
_DOUBTFUL = 1 << 32  # a kind of number that only Python can compare with its double
_FARTHEST = 250


def _power(exponent: int) -> tuple[float, float]:
    """A power of ten, as the nearest double and what that lacks."""
    top, bottom = 10 ** max(exponent, 0), 10 ** max(-exponent, 0)
    near_top, near_bottom = (top / bottom).as_integer_ratio()
    return top / bottom, (top * near_bottom - near_top * bottom) / (bottom * near_bottom)


_POWERS = np.array([_power(exponent) for exponent in range(-_FARTHEST, _FARTHEST + 1)])


@inline
def _halves(value: float) -> tuple[float, float]:
    scaled = 134217729.0 * value
    high = scaled - (scaled - value)
    return high, value - high


@inline
def _shortfall(digits: int, value: float, scale: int) -> float:
    """`digits - value * 10 ** scale`, by Dekker's exact product."""
    power, rest = _POWERS[_FARTHEST + scale, 0], _POWERS[_FARTHEST + scale, 1]
    (a, b), (c, d), product = _halves(value), _halves(power), value * power
    error = a * c - product + a * d + b * c + b * d
    high = float(digits)
    return float(high - product - error + (digits - int(high)) - value * rest)


@routine
def _exactness(digits: int, scale: int) -> int:
    """0 if the double nearest to `digits / 10 ** scale` prints as those digits again."""
    while digits >= 10**15 and digits % 10 == 0:
        digits, scale = digits // 10, scale - 1
    if digits >= 10**17:
        return INEXACT
    if abs(scale) > _FARTHEST:
        return _DOUBTFUL
    if digits < 10**15:
        return 0
    power = _POWERS[_FARTHEST + scale, 0]
    value = digits / power
    value += _shortfall(digits, value, scale) / power
    return 0 if abs(_shortfall(digits, value, scale)) <= 0.5000001 else INEXACT


@inline
def _number(data: Bytes, at: int, end: int, is_json: bool) -> tuple[int, int, int]:
    """The kind of a number as JSON spells it, or 0, and its digits before and after the point."""
    negative = get(data, at) == _MINUS
    at += negative
    first, point, digits, dropped, lost = at, -1, 0, 0, False
    while at < end:
        byte = get(data, at)
        if is_digit(byte):
            if digits < 10**17:
                digits = 10 * digits + byte - _ZERO
            else:
                dropped, lost = dropped + 1, lost | (byte != _ZERO)
        elif (byte == _POINT) & (point < 0):
            point = at
        else:
            break
        at += 1
    whole, scale = (at - first, 0) if point < 0 else (point - first, at - point - 1)
    if not whole or (whole > 1) & (get(data, first) == _ZERO) or (point >= 0) & (scale == 0):
        return 0, 0, 0
    exponent, last = 0, get(data, at - 1) - _ZERO
    if at < end:
        sign = peek(data, at + 1, end)
        signed = (sign == _MINUS) | (sign == _PLUS)
        # With no point and no sign, 12e3 is as likely an id.
        if get(data, at) | _SPACE != _E or at + 1 + signed >= end or not scale | signed | is_json:
            return 0, 0, 0
        for position in range(at + 1 + signed, end):
            if not is_digit(get(data, position)):
                return 0, 0, 0
            exponent = min(10 * exponent + get(data, position) - _ZERO, 9999)
        kind, exponent = FLOAT, -exponent if sign == _MINUS else exponent
    elif scale:
        kind = FRACTION | PADDED * ((scale > 1) & (last == 0))
    elif negative & (digits == 0):
        kind = FLOAT
    else:
        is_big = (whole > 19) | (whole == 19) & (digits + (last > 7 + negative) > _INT64_TENTH)
        return INTEGER | BIG * is_big | INEXACT * (digits > 1 << 53), whole, 0
    if lost:
        kind |= INEXACT
    elif (digits >= 10**15) | (abs(scale - exponent) > _FARTHEST):
        kind |= _exactness(digits, scale - dropped - exponent)
    return kind, whole, scale


@inline
def _non_digits(text: int) -> int:
    """The high bit of each of 8 bytes that is no digit."""
    word = text ^ _ZERO * EACH
    return int((plus(word & LOW_BITS, (0x80 - 10) * EACH) | word) & HIGH_BITS)


@inline
def _short_number(data: Bytes, at: int, end: int) -> tuple[int, int, int]:
    """As `_number`, for up to 8 bytes with no sign or exponent. It has no loop to mispredict."""
    size, text = end - at, load8(data, at)
    others = _non_digits(text) & ~(-1 << 4 * size << 4 * size)
    whole = min(trailing_zeros(others) >> 3, size)
    scale = max(size - whole - 1, 0)
    has_point = (others & minus(others, 1) == 0) & (get(data, at + whole) == _POINT) & (scale > 0)
    is_plain = (whole == 1) | (whole > 1) & (text & 0xFF != _ZERO)
    if not is_plain & ((others == 0) | has_point):
        return 0, 0, 0
    padded = PADDED * ((scale > 1) & (get(data, end - 1) == _ZERO))
    return FRACTION | padded if others else INTEGER, whole, scale


@inline
def _has_backslash(data: Bytes, at: int, end: int) -> bool:
    """For a short cell, this is quicker than a call of `find`."""
    if end - at > 64:
        return bool(find(data, at, end, _BACKSLASH) < end)
    return bool(trailing_zeros(matches64(data, at, _BACKSLASH)) < end - at)


@inline
def _day(data: Bytes, at: int) -> int:
    """The `day_number` of an ISO date, or a negative number."""
    years, days = digit_pairs(load8(data, at), _MONTH), digit_pairs(load8(data, at + 2), _DAY)
    day = day_number((years & 0xFF) * 100 + (days & 0xFF), days >> 24 & 0xFF, days >> 48 & 0xFF)
    return -1 if years | days < 0 else day


@inline
def _moment(data: Bytes, at: int, end: int) -> int:
    """The kind of an ISO date, or of a timestamp to the microsecond with no offset, or 0."""
    if _day(data, at) < 0:
        return 0
    if end - at == 10:
        return DATE
    gap, time = get(data, at + 10), digit_pairs(load8(data, at + 11), _TIME)
    if (end - at < 19) | (gap != _SPACE) & (gap != _T):
        return 0
    if (time & 0xFF > 23) | (time >> 24 & 0xFF > 59) | (time >> 48 & 0xFF > 59):
        return 0
    stop = at + 19
    if (peek(data, stop, end) == _POINT) & is_digit(peek(data, stop + 1, end)):
        stop += 1
        while (stop < at + 26) & is_digit(peek(data, stop, end)):
            stop += 1
    if stop == end:
        return TIMESTAMP
    zone = peek_word(data, stop, end, end - stop) if end - stop <= 6 else 0
    return UTC_TIMESTAMP * ((zone == _Z) | (zone == _NO_OFFSET) | (zone == _SHORT_NO_OFFSET))


@inline
def _word(data: Bytes, at: int, end: int) -> int:
    """The kind of true, false, NaN or infinity in any case, or `TEXT`."""
    negative = get(data, at) == _MINUS
    at += negative
    if not 3 <= end - at <= 8:
        return TEXT
    word = load8(data, at) | _LOWER
    word &= -1 if end - at == 8 else (1 << 8 * (end - at)) - 1
    if (word == _NAN) | (word == _INF) | (word == _INFINITY):
        return NOT_FINITE
    return BOOLEAN if not negative and (word == _TRUE) | (word == _FALSE) else TEXT


@routine
def _has_half_pair(data: Bytes, at: int, end: int) -> bool:
    """Whether a JSON string has a surrogate without its partner, which UTF-8 cannot hold."""
    partner = -1
    while True:
        at = find(data, at, end, _BACKSLASH)
        half = read_hex(data, at + 2) >> 10 if at < end and get(data, at + 1) == _U else 0
        if (partner >= 0) != (half == 0x37) or (partner >= 0) & (at != partner):
            return True
        if at == end:
            return False
        partner, at = at + 6 if half == 0x36 else -1, at + 2


@kernel
def profile_cells(
    data: Bytes,
    begins: Offsets,
    ends: Offsets,
    valid: Flags,
    row: int,
    is_json: bool,
    profile: Offsets,
) -> int:
    """Add the cells from `row` on to `profile`. Returns the row of a number that is so large or
    small that the caller must see if a double holds it, or else the number of rows."""
    kinds, most_whole = get(profile, KINDS), get(profile, WHOLE)
    least_scale, most_scale = get(profile, LEAST_SCALE), get(profile, MOST_SCALE)
    values, texts, first_text = 0, get(profile, TEXTS), get(profile, FIRST_TEXT)
    while row < len(valid):
        at, end = get(begins, row), get(ends, row)
        first = get(data, at)
        if not valid[row]:
            kind = NULL
        elif at == end:
            kind = EMPTY
        elif is_json and (first == _BRACE) | (first == _BRACKET):
            kind = OBJECT if first == _BRACE else ARRAY
        elif is_json and first == _QUOTE:
            is_opaque = _has_backslash(data, at, end) and _has_half_pair(data, at, end)
            kind = OPAQUE if is_opaque else TEXT
        else:
            kind = whole = scale = 0
            if end - at <= 8:
                kind, whole, scale = _short_number(data, at, end)
            elif (end - at >= 10) & (get(data, at + 4) == _MINUS):
                kind = _moment(data, at, end)
            if not kind:
                kind, whole, scale = _number(data, at, end, is_json)
            most_whole = max(most_whole, whole)
            if scale:
                least_scale, most_scale = min(least_scale, scale), max(most_scale, scale)
            kind = kind or _word(data, at, end)
            values += kind != TEXT
        if kind == TEXT:
            texts, first_text = texts + 1, min(first_text, row)
        kinds |= kind & ~_DOUBTFUL
        if kind & _DOUBTFUL:
            break
        row += 1
    put(profile, TEXTS, texts)
    put(profile, FIRST_TEXT, first_text)
    put(profile, KINDS, kinds)
    put(profile, WHOLE, most_whole)
    put(profile, LEAST_SCALE, least_scale)
    put(profile, MOST_SCALE, most_scale)
    put(profile, VALUES, get(profile, VALUES) + values)
    return row


@kernel
def is_ascii(data: Bytes, size: int) -> bool:
    bits = 0
    for at in range(0, size - 7, 8):
        bits |= load8(data, at)
    for at in range(size & -8, size):
        bits |= get(data, at)
    return not bits & HIGH_BITS


@kernel
def parse_scaled(data: Bytes, begins: Offsets, ends: Offsets, scale: int, out: Offsets) -> None:
    """Each plain number times `10 ** scale`, which its profile has shown to be an int64."""
    for row in range(len(out)):
        at, end = get(begins, row), get(ends, row)
        negative = (at < end) & (get(data, at) == _MINUS)
        value, missing = 0, scale
        for position in range(at + negative, end):
            byte = get(data, position)
            if byte == _POINT:
                missing -= end - position - 1
            else:
                value = plus(10 * value, byte - _ZERO)
        for _ in range(missing):
            value *= 10
        put(out, row, minus(0, value) if negative else value)


@kernel
def parse_floats(data: Bytes, begins: Offsets, ends: Offsets, out: NDArray[np.float64]) -> bool:
    """False, unless each is a plain number of so few digits that one division gives its double."""
    for row in range(len(out)):
        at, end = get(begins, row), get(ends, row)
        negative = (at < end) & (get(data, at) == _MINUS)
        if end - at - negative > 15:
            return False
        digits = scale = 0
        for position in range(at + negative, end):
            byte = get(data, position)
            if byte == _POINT:
                scale = end - position - 1
            elif is_digit(byte):
                digits = 10 * digits + byte - _ZERO
            else:
                return False
        value = digits / _POWERS[_FARTHEST + scale, 0]
        out[row] = -value if negative else value
    return True


@kernel
def parse_moments(data: Bytes, begins: Offsets, ends: Offsets, out: Offsets) -> None:
    """The days since 1970 of each date, or the microseconds of each timestamp, as profiled."""
    for row in range(len(out)):
        at, end = get(begins, row), get(ends, row)
        value = _day(data, at) - day_number(1970, 1, 1) if at < end else 0
        if end - at > 10:
            time = digit_pairs(load8(data, at + 11), _TIME)
            value = 24 * value + (time & 0xFF)
            value = (60 * value + (time >> 24 & 0xFF)) * 60 + (time >> 48 & 0xFF)
            has_more = peek(data, at + 19, end) == _POINT
            for position in range(at + 20, at + 26):
                byte = peek(data, position, end)
                has_more &= is_digit(byte)
                value = 10 * value + (byte - _ZERO) * has_more
        put(out, row, value)


@kernel
def gather(
    data: Bytes, begins: Offsets, ends: Offsets, is_json: bool, out: Bytes, starts: Offsets
) -> None:
    """Put the cells end to end. If `is_json`, a string is replaced by what it says."""
    size = 0
    for row in range(len(starts) - 1):
        at, end = get(begins, row), get(ends, row)
        put(starts, row, size)
        is_string = is_json and at < end and get(data, at) == _QUOTE
        at, end = at + is_string, end - is_string
        if is_string and _has_backslash(data, at, end):
            size = unescape(data, at, end, out, size)
        else:
            copy_over(out, size, data, at, end - at)
            size += end - at
    put(starts, len(starts) - 1, size)


@inline
def _after_digits(data: Bytes, at: int) -> int:
    """Passes up to 8 digits."""
    return at + (int(trailing_zeros(_non_digits(load8(data, at)))) >> 3)


@inline
def _value_end(data: Bytes, at: int) -> int:
    if get(data, at) == _QUOTE:
        return skip_string(data, at + 1)[0]
    depth = 0
    if get(data, at) | _SPACE != _BRACE:  # digits, and then any point and more of them
        at = _after_digits(data, at)
        at = _after_digits(data, at + (get(data, at) == _POINT))
    while True:
        byte = get(data, at)
        is_closing = byte | _SPACE == _BRACE + _CLOSES
        if not depth and is_closing | (byte == _COMMA) | (byte <= _SPACE):
            return at
        at = skip_string(data, at + 1)[0] if byte == _QUOTE else at + 1
        depth += (byte | _SPACE == _BRACE) - is_closing


@kernel
def split_values(data: Bytes, begins: Offsets, valid: Flags, out: Offsets) -> int:
    """Describe each value within the objects or arrays, in `MEMBER` words. Returns how many."""
    count = 0
    for row in range(len(valid)):
        at = skip_space(data, get(begins, row))
        opening = get(data, at)
        while valid[row] and get(data, at) != opening + _CLOSES:
            at = name = name_end = skip_space(data, at + 1)
            if get(data, at) == opening + _CLOSES:
                break
            if opening == _BRACE:
                name_end = skip_string(data, at + 1)[0]
                at = skip_space(data, skip_space(data, name_end) + 1)
            end = _value_end(data, at)
            put(out, MEMBER * count + ROW, row)
            put(out, MEMBER * count + NAME_BEGIN, name)
            put(out, MEMBER * count + NAME_END, name_end)
            put(out, MEMBER * count + BEGIN, at)
            put(out, MEMBER * count + END, end)
            count, at = count + 1, skip_space(data, end)
    return count


@kernel
def split_fields(
    data: Bytes, rows: Offsets, valid: Flags, names: Bytes, starts: Offsets, out: Offsets
) -> bool:
    """As `split_values`, for objects whose names are all among `names`, with their quotes.

    The value of name k in row i begins at `out[2 * k * len(valid) + i]`, and ends `len(valid)`
    words on. `out` is all zeros. Returns False at another name, or one that a row has twice.
    """
    count, fields = len(valid), len(starts) - 1
    for row in range(count):
        at, field = skip_space(data, get(rows, row)), -1
        while valid[row] and get(data, at) != _BRACE + _CLOSES:
            at = skip_space(data, at + 1)
            if get(data, at) == _BRACE + _CLOSES:
                break
            length = 0
            for _ in range(fields):  # most often it is the next one
                field = field + 1 if field + 1 < fields else 0
                name = get(starts, field)
                size = get(starts, field + 1) - name
                if shared_length(data, at, names, name, size) == size:
                    length = size
                    break
            if not length or get(out, 2 * field * count + row):
                return False
            at = skip_space(data, skip_space(data, at + length) + 1)
            end = _value_end(data, at)
            put(out, 2 * field * count + row, at)
            put(out, (2 * field + 1) * count + row, at if get(data, at) == _N else end)
            at = skip_space(data, end)
    return True


@inline
def _spell_csv(data: Bytes, at: int, end: int, delimiter: int, out: Bytes, to: int) -> int:
    # Some readers skip leading spaces or take a leading # for a comment, but not within quotes.
    quoted = (at == end) | (get(data, at) == _SPACE) | (get(data, at) == 35)
    for position in range(at, end):
        byte = get(data, position)
        quoted |= (byte == delimiter) | (byte == _QUOTE) | (byte == _NEWLINE) | (byte == _RETURN)
    if not quoted:
        copy_over(out, to, data, at, end - at)
        return to + end - at
    put(out, to, _QUOTE)
    to += 1
    for position in range(at, end):
        byte = get(data, position)
        store8(out, to, byte | _QUOTE << 8)
        to += 1 + (byte == _QUOTE)
    put(out, to, _QUOTE)
    return to + 1


@inline
def _spell_json_string(data: Bytes, at: int, end: int, out: Bytes, to: int) -> int:
    put(out, to, _QUOTE)
    to += 1
    for position in range(at, end):
        byte = get(data, position)
        if (byte >= _SPACE) & (byte != _QUOTE) & (byte != _BACKSLASH):
            put(out, to, byte)
            to += 1
        elif (byte >= _SPACE) | (byte == _NEWLINE) | (byte == _TAB):
            letter = _N if byte == _NEWLINE else _T | _SPACE if byte == _TAB else byte
            store8(out, to, _BACKSLASH | letter << 8)
            to += 2
        else:
            store8(out, to, _CODE_POINT | get(_HEX, byte >> 4) << 32 | get(_HEX, byte & 15) << 40)
            to += 6
    put(out, to, _QUOTE)
    return to + 1


@inline
def _spell_float(data: Bytes, at: int, end: int, out: Bytes, to: int) -> int:
    """From Arrow's spelling to Python's, in which a whole number still shows that it is a float."""
    negative = get(data, at) == _MINUS
    copy_over(out, to, data, at, end - at)
    if get(data, at + negative) == _N:
        store8(out, to, _JSON_NAN)
        return to + 3
    if get(data, at + negative) == _I:
        store8(out, to + negative, _JSON_INFINITY)
        return int(to + negative + 8)
    is_whole = True
    for position in range(at + negative, end):
        is_whole &= is_digit(get(data, position))
    store8(out, to + end - at, _POINT | _ZERO << 8)
    return to + end - at + 2 * is_whole


@kernel
def spell(
    data: Bytes, starts: Offsets, valid: Flags, how: int, delimiter: int, out: Bytes, ends: Offsets
) -> None:
    """Write each cell as its format spells it, in at most 6 times its bytes and 6 more."""
    to = 0
    for row in range(len(valid)):
        at, end = get(starts, row), get(starts, row + 1)
        if not valid[row]:
            store8(out, to, _NULL)
            to += 4 * ((how == AS_JSON) | (how == AS_JSON_STRING))
        elif how == AS_CSV:
            to = _spell_csv(data, at, end, delimiter, out, to)
        elif how == AS_JSON_STRING:
            to = _spell_json_string(data, at, end, out, to)
        elif how == AS_FLOAT:
            to = _spell_float(data, at, end, out, to)
        else:
            for position in range(at, end):
                byte = get(data, position)
                put(out, to, _SPACE if (byte == _NEWLINE) | (byte == _RETURN) else byte)
                to += 1
        put(ends, row, to)


@kernel
def append_cells(data: Bytes, starts: Offsets, before: Bytes, out: Bytes, ends: Offsets) -> None:
    """Add `before` and a cell to each row of `out`, whose `ends` move on."""
    for row in range(len(ends)):
        to, at, end = get(ends, row), get(starts, row), get(starts, row + 1)
        for position in range(len(before)):
            put(out, to + position, get(before, position))
        copy(out, to + len(before), data, at, end - at)
        put(ends, row, to + len(before) + end - at)


@kernel
def join_items(data: Bytes, starts: Offsets, firsts: Offsets, out: Bytes, ends: Offsets) -> None:
    """Row i becomes the cells from `firsts[i]` to `firsts[i + 1]`, with commas between them."""
    to = 0
    for row in range(len(ends)):
        for item in range(get(firsts, row), get(firsts, row + 1)):
            at, end = get(starts, item), get(starts, item + 1)
            put(out, to, _COMMA)
            to += item > get(firsts, row)
            copy_over(out, to, data, at, end - at)
            to += end - at
        put(ends, row, to)
