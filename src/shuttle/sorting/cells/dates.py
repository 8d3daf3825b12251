"""Kernels that read dates and times, by their shape or by a format. With no offset they are UTC."""

import numpy as np

from shuttle.kernels.intrinsics import get, load8, plus, put
from shuttle.kernels.jit import Bytes, Offsets, inline, kernel, routine
from shuttle.sorting.cells.column import DAY_FIRST, ONE_ORDER, SHORT_DATES, STRAYS, TEXTS
from shuttle.sorting.cells.evidence import DOUBTFUL_ZONES, CellKind, count_kind, note_kind
from shuttle.sorting.cells.scan import (
    COLON,
    COMMA,
    DECEMBER,
    PERCENT,
    SLASH,
    SUNDAY,
    is_digit,
    is_letter,
    packed,
    peek,
    peek_word,
    put_moment,
    read_integer,
    read_name,
    skip_spaces,
)
from shuttle.sorting.cells.text import is_marker, put_stray
from shuttle.sorting.keys.words import (
    EACH,
    HIGH_BITS,
    LOW_BITS,
    LOWER_CASE,
    MINUS,
    PLUS,
    POINT,
    SPACE,
    ZERO,
    read_digits,
)

_PLAIN, _CODE, _DATE, _SHORT_DATE = map(
    int, (CellKind.PLAIN, CellKind.CODE, CellKind.DATE, CellKind.SHORT_DATE)
)

MINUTES_A_DAY = 24 * 60
_MONTH_LENGTHS = np.array([0, 31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31], np.int64)
_DAYS_BEFORE = np.cumsum(_MONTH_LENGTHS) - _MONTH_LENGTHS

_M, _T, _Z = b"mtz"
_AM, _PM, _UTC, _GMT = map(packed, ("am", "pm", "utc", "gmt"))
_DOTTED_AM, _DOTTED_PM = packed("a.m."), packed("p.m.")
# `DOUBTFUL_ZONES` have their commonest meanings here.
_NAMES_BY_HOURS = {
    -11: "sst",
    -10: "hst",
    -9: "hdt akst",
    -8: "akdt pst",
    -7: "pdt mst",
    -6: "mdt cst",
    -5: "cdt est cot pet",
    -4: "edt ast clt vet",
    -3.5: "nst",
    -3: "adt brt art clst uyt",
    -2.5: "ndt",
    -2: "brst",
    0: "wet",
    1: "west bst cet met wat",
    2: "cest mest eet cat sast",
    3: "eest msk idt eat trt",
    3.5: "irst",
    4: "gst",
    5: "pkt",
    5.5: "ist",
    5.75: "npt",
    7: "wib ict",
    8: "wita hkt sgt awst myt pht",
    9: "wit jst kst",
    9.5: "acst",
    10: "aest chst",
    10.5: "acdt",
    11: "aedt",
    12: "nzst",
    13: "nzdt",
}
_ZONES = {name: hours for hours, names in _NAMES_BY_HOURS.items() for name in names.split()}
_ZONE_NAMES = np.array([packed(name) for name in _ZONES], np.int64)
_ZONE_MINUTES = np.array([60 * hours for hours in _ZONES.values()], np.int64)
_ST, _ND, _RD, _TH = map(packed, ("st", "nd", "rd", "th"))
_LOWER_2, _LOWER_3 = packed("  "), packed("   ")
_ISO_MONTH, _ISO_DAY, _ISO_TIME, _ISO_OFFSET = map(
    packed, ("0000-00-", "00-00-00", "00:00:00", "00:00")
)
# The width of a field that is a month's name, and of one that is missing.
NAMED, _MISSING = -1, 0


@inline
def day_number(year: int, month: int, day: int) -> int:
    """Days since a little before the year 1, or -1 if there is no such date."""
    if (year < 1) | (month < 1) | (month > DECEMBER):
        return -1
    leap = (year & 3 == 0) & ((year % 100 != 0) | (year & 15 == 0))
    if (day < 1) | (day > get(_MONTH_LENGTHS, month) + (leap & (month == 2))):
        return -1
    past = year - (month <= 2)
    return 365 * year + past // 4 - past // 100 + past // 400 + int(get(_DAYS_BEFORE, month)) + day


@inline
def full_year(year: int) -> int:
    """Two digits stand for 1969 to 2068, as in POSIX."""
    return year + (1900 if year >= 69 else 2000)


@inline
def digit_pairs(word: int, pattern: int) -> int:
    """Byte i is the two-digit number at byte i, if `word` has digits where `pattern` has zeros
    and equals it elsewhere. If not, the result is -1."""
    word ^= pattern
    marks = (plus(pattern ^ ZERO * EACH, LOW_BITS) & HIGH_BITS) >> 7 & EACH
    if (plus(word & LOW_BITS, (0x80 - 10) * EACH) | word) & HIGH_BITS | word & marks * 0x0F:
        return -1
    return word * 10 + (word >> 8)


@inline
def put_iso_date(out: Bytes, to: int, data: Bytes, at: int, end: int) -> int:
    """Only 2025-03-04, or 2025-03-04T05:06:07 with a fraction, Z or +08:00. Else returns `to`."""
    years, days = (
        digit_pairs(load8(data, at), _ISO_MONTH),
        digit_pairs(load8(data, at + 2), _ISO_DAY),
    )
    day = day_number((years & 0xFF) * 100 + (days & 0xFF), days >> 24 & 0xFF, days >> 48 & 0xFF)
    if years | days | day < 0:
        return to
    minute, second, fraction, stop = day * MINUTES_A_DAY, 0, end, end
    if end - at != 10:
        gap, time = get(data, at + 10), digit_pairs(load8(data, at + 11), _ISO_TIME)
        hours, minutes, second = time & 0xFF, time >> 24 & 0xFF, time >> 48 & 0xFF
        if (end - at < 19) | (gap != SPACE) & (gap | LOWER_CASE != _T):
            return to
        if (hours > 23) | (minutes > 59) | (second > 60):
            return to
        minute += 60 * hours + minutes
        fraction = at + 19 + ((peek(data, at + 19, end) == POINT) & (at + 20 < end))
        stop = read_digits(data, fraction, end)[0]
        if (stop > fraction) != (fraction > at + 19):
            return to
        zone = peek(data, stop, end)
        if (end - stop == 6) & ((zone == PLUS) | (zone == MINUS)):
            offset = digit_pairs(peek_word(data, stop + 1, end, 5), _ISO_OFFSET)
            hours, minutes = offset & 0xFF, offset >> 24 & 0xFF
            if (hours > 23) | (minutes > 59):
                return to
            minute += (60 * hours + minutes) * (1 if zone == MINUS else -1)
        elif stop + (zone | LOWER_CASE == _Z) != end:
            return to
    return put_moment(out, to, minute, second, data, fraction, stop)


@routine
def read_zone(data: Bytes, at: int, end: int) -> tuple[int, int]:
    """Pass Z, UTC, GMT, +08, +0800, +08:00 or UTC+8, if it is there: its end, and its minutes."""
    if peek(data, at, end) | LOWER_CASE == _Z:
        return at + 1, 0
    name = peek_word(data, at, end, 3) | _LOWER_3
    at += 3 * ((name == _UTC) | (name == _GMT))
    sign = peek(data, at, end)
    if (sign != PLUS) & (sign != MINUS):
        return at, 0
    stop, hours = read_integer(data, at + 1, end)
    digits, minutes = stop - at - 1, 0
    if digits == 4:
        digits, hours, minutes = 2, hours // 100, hours % 100
    elif peek(data, stop, end) == COLON:
        colon = stop
        stop, minutes = read_integer(data, colon + 1, end)
        digits *= stop - colon == 3
    if (digits < 1) | (digits > 2) | (hours > 23) | (minutes > 59):
        return at, 0
    return stop, (60 * hours + minutes) * (-1 if sign == MINUS else 1)


@routine
def read_any_zone(data: Bytes, at: int, end: int) -> tuple[int, int]:
    """As `read_zone`, and also a name such as CET."""
    length = 0
    while length < 5 and is_letter(peek(data, at + length, end)):
        length += 1
    name = peek_word(data, at, end, length) | LOWER_CASE * EACH & (1 << 8 * length) - 1
    for index in range(len(_ZONE_NAMES) * (length >= 3)):
        if get(_ZONE_NAMES, index) == name:
            return at + length, get(_ZONE_MINUTES, index)
    return read_zone(data, at, end)


COUNTED_ZONES = [*DOUBTFUL_ZONES, *filter(None, DOUBTFUL_ZONES.values())]
_COUNTED_NAMES = np.array([packed(name.lower()) for name in COUNTED_ZONES], np.int64)
_DOUBTFUL_NAMES, _DOUBTFUL_ZONE = len(DOUBTFUL_ZONES), int(CellKind.DOUBTFUL_ZONE)


@kernel
def count_zones(
    data: Bytes, begins: Offsets, ends: Offsets, count: int, zones: Offsets, counts: Offsets
) -> None:
    """Add to `zones` the cells in which each of `COUNTED_ZONES` follows a time."""
    for row in range(count):
        begin, end, has_time = get(begins, row), get(ends, row), False
        for at in range(begin + 1, end - 2):
            before = get(data, at - 1)
            has_time |= (before == COLON) | (before | LOWER_CASE == _M)  # as in 5 PM
            if is_letter(before) or not has_time or is_letter(peek(data, at + 3, end)):
                continue
            name = peek_word(data, at, end, 3) | _LOWER_3
            for index in range(len(_COUNTED_NAMES) * is_letter(get(data, at))):
                if get(_COUNTED_NAMES, index) == name:
                    put(zones, index, get(zones, index) + 1)
                    if index < _DOUBTFUL_NAMES:
                        note_kind(counts, _DOUBTFUL_ZONE, row)


@inline
def read_half_day(data: Bytes, at: int, end: int) -> int:
    """The hour at which AM or PM starts, or -1 for other text."""
    word = peek_word(data, at, end, 2) | _LOWER_2
    return 0 if word == _AM else 12 if word == _PM else -1


@routine
def put_clock(
    out: Bytes, to: int, minute: int, data: Bytes, at: int, end: int, most_hours: int, rules: int
) -> int:
    """Write the key of the time at `at`, counted from `minute`. Returns `to` for other text."""
    stop, hours = read_integer(data, at, end)
    if (stop == at) | (stop - at > (4 if most_hours > 99 else 2)):
        return to
    minutes = second = fields = 0
    while fields < 2 and peek(data, stop, end) == COLON:
        start = stop + 1
        stop, value = read_integer(data, start, end)
        if stop - start != 2:
            return to
        minutes, second = (minutes, value) if fields else (value, 0)
        fields += 1
    fraction, mark = stop, peek(data, stop, end)
    if (fields == 2) & ((mark == POINT) | (mark == COMMA)) & is_digit(peek(data, stop + 1, end)):
        fraction += 1
        stop = read_integer(data, fraction, end)[0]
    at = skip_spaces(data, stop, end)
    half, width, dotted = read_half_day(data, at, end), 2, peek_word(data, at, end, 4) | _LOWER_3
    if rules & ONE_ORDER and (dotted == _DOTTED_AM) | (dotted == _DOTTED_PM):
        half, width = 12 * (dotted == _DOTTED_PM), 4
    if (half >= 0) & (hours >= 1) & (hours <= 12):
        at, hours = skip_spaces(data, at + width, end), hours % 12 + half
    elif not fields:
        return to
    at, offset = read_any_zone(data, at, end) if rules & ONE_ORDER else read_zone(data, at, end)
    if (skip_spaces(data, at, end) < end) | (hours > most_hours) | (minutes > 59) | (second > 60):
        return to
    return put_moment(out, to, minute + 60 * hours + minutes - offset, second, data, fraction, stop)


@inline
def _put_with_time(
    out: Bytes, to: int, day: int, data: Bytes, at: int, end: int, rules: int
) -> int:
    """Write the key of `day` at the time from `at` on, if any. Returns `to` for other text."""
    if skip_spaces(data, at, end) == end:
        return put_moment(out, to, day * MINUTES_A_DAY, 0, data, at, at)
    gap = get(data, at)
    marked = (gap | LOWER_CASE == _T) | (gap == COMMA) | (gap == COLON)
    start = skip_spaces(data, at + marked, end)
    if start == at:
        return to
    return put_clock(out, to, day * MINUTES_A_DAY, data, start, end, 23, rules)


@routine
def read_field(data: Bytes, at: int, end: int) -> tuple[int, int, int]:
    """A number or a month's name: its end, its value and its width."""
    stop, value = read_integer(data, at, end)
    if stop > at:
        word = peek_word(data, stop, end, 2) | _LOWER_2
        ordinal = (word == _ST) | (word == _ND) | (word == _RD) | (word == _TH)
        return stop + 2 * (ordinal & (stop - at <= 2)), value, stop - at
    stop, value = read_name(data, at, end)
    return (stop, value, NAMED) if 0 < value <= DECEMBER else (at, 0, _MISSING)


@routine
def skip_gap(data: Bytes, at: int, end: int) -> int:
    byte = peek(data, at, end)
    marked = (byte == MINUS) | (byte == SLASH) | (byte == POINT) | (byte == COMMA)
    return skip_spaces(data, at + marked, end)


@routine
def put_date(out: Bytes, to: int, data: Bytes, at: int, end: int, rules: int) -> tuple[int, int]:
    """Any known spelling. Returns the key's end, or `to` for no date, and a `CellKind`."""
    at = skip_spaces(data, at, end)
    stop, name = read_name(data, at, end)
    if DECEMBER < name <= SUNDAY:
        at = skip_gap(data, stop, end)
    first_end, first, first_width = read_field(data, at, end)
    second_end, second, second_width = read_field(data, skip_gap(data, first_end, end), end)
    stop, third, third_width = read_field(data, skip_gap(data, second_end, end), end)
    if (first_width == _MISSING) | (second_width == _MISSING):
        return to, _PLAIN
    gap = peek(data, first_end, end)
    in_figures = (first_width > 0) & (second_width > 0)
    if in_figures and not (
        ((gap == MINUS) | (gap == SLASH) | (gap == POINT))
        & (gap == peek(data, second_end, end))
        & (third_width > 0)
    ):
        return to, _PLAIN

    alone = in_figures & (rules & TEXTS != 0) & (skip_spaces(data, stop, end) == end)
    has_year = (third_width == 2) | (third_width == 4)
    year = full_year(third) if third_width == 2 else third
    day, kind = -1, _PLAIN
    if (first_width == NAMED) & (second_width == 4) & (third_width == _MISSING):
        day, stop = day_number(second, first, 1), second_end
    elif (first_width == 4) & (second_width <= 2) & (third_width > 0) & (third_width <= 2):
        day = day_number(first, second, third)
    elif not (has_year & (first_width <= 2) & (second_width <= 2)):
        return to, _code_or_plain(data, at, end, gap) if in_figures else _PLAIN
    elif not in_figures:
        # In `Dec 31 23:00:00`, 23 is no year.
        is_hour = (third_width == 2) & (peek(data, stop, end) == COLON)
        if is_hour and rules & ONE_ORDER and get(data, stop - 3) == SPACE:
            return to, _PLAIN
        if first_width != second_width:
            month, date = (first, second) if first_width == NAMED else (second, first)
            day = day_number(year, month, date)
    else:
        loose = (gap == POINT) & (first_width + second_width < 4)
        unlikely = (max(first, second) > 31) | (min(first, second) > DECEMBER)
        if alone & (unlikely | loose & ((third_width == 2) | (year > 2999))):
            return to, _CODE
        day_first, month_first = day_number(year, second, first), day_number(year, first, second)
        kind = _SHORT_DATE if alone & (loose | (third_width == 2)) else _DATE
        if first != second:
            kind += (day_first >= 0) + 2 * (month_first >= 0)
        day = (
            day_first if month_first < 0 or (day_first >= 0 and rules & DAY_FIRST) else month_first
        )
        if (day >= 0) & (kind >= _SHORT_DATE) & (rules & SHORT_DATES == 0):
            return to, kind
    key_end = _put_with_time(out, to, day, data, stop, end, rules) if day >= 0 else to
    if key_end > to:
        return key_end, kind
    more_fields = in_figures & (peek(data, stop, end) == gap)
    return to, _code_or_plain(data, at, end, gap) if more_fields else _PLAIN


@routine
def _code_or_plain(data: Bytes, at: int, end: int, gap: int) -> int:
    """A code is nothing but digits and one kind of `gap`."""
    while is_digit(peek(data, at, end)) | (peek(data, at, end) == gap):
        at += 1
    return _CODE if skip_spaces(data, at, end) == end else _PLAIN


_TIME, _TIME_IN_SECONDS, _LONG_TIME = map(
    int, (CellKind.TIME, CellKind.TIME_IN_SECONDS, CellKind.LONG_TIME)
)
# Timetables count on past midnight, and durations further.
_MOST_HOURS = 9999
# No clock shows this hour, even in a timetable, so `45:10` may be minutes and seconds.
_LONG = 30
_MOMENT = int(CellKind.MOMENT)
# For a time with no year: a leap year, before any real date.
_NO_YEAR = 4


@inline
def put_time(out: Bytes, to: int, data: Bytes, at: int, end: int, rules: int) -> tuple[int, int]:
    """`9:05`, `1:15 PM` or `25:10:00`. Returns the key's end (`to` for no time) and a kind."""
    stop, hours = read_integer(data, at, end)
    if peek(data, stop, end) == MINUS:  # A quick way out for codes and telephone numbers.
        return to, 0
    kind = _LONG_TIME if hours >= _LONG else _TIME
    if peek(data, stop + 3, end) == COLON:
        kind = _TIME_IN_SECONDS
    # A day is added, so that no offset makes it negative.
    return put_clock(out, to, MINUTES_A_DAY, data, at, end, _MOST_HOURS, rules), kind


@routine
def put_year_last(
    out: Bytes, to: int, data: Bytes, at: int, end: int, rules: int
) -> tuple[int, int]:
    """As `put_time`, for `Sat Jan  2 01:54:38 UTC 2027`, Git's `Sat Jan 2 01:54:38 2027 +0100`,
    and syslog's `Jan  2 01:54:38`, which has no place among dates that have a year."""
    stop, name = read_name(data, at, end)
    if DECEMBER < name <= SUNDAY:
        at = skip_gap(data, stop, end)
    at, first, first_width = read_field(data, at, end)
    at, second, second_width = read_field(data, skip_spaces(data, at, end), end)
    if min(first_width, second_width) != NAMED or not 0 < max(first_width, second_width) <= 2:
        return to, 0
    month, date = (first, second) if first_width == NAMED else (second, first)
    at = skip_spaces(data, at, end)
    for gap in range(at, end):
        if peek(data, gap, end) == SPACE:
            stop, year = read_integer(data, gap + 1, end)
            if stop - gap == 5:
                stop, offset = read_any_zone(data, skip_spaces(data, stop, end), end)
                day = day_number(year, month, date)
                if (day < 0) | (stop < end):
                    return to, 0
                minute = day * MINUTES_A_DAY - offset
                return put_clock(out, to, minute, data, at, gap, 23, rules), _MOMENT
    day = day_number(_NO_YEAR, month, date)
    if day < 0:
        return to, 0
    return put_clock(out, to, day * MINUTES_A_DAY, data, at, end, 23, rules), _TIME


_YEAR, _SHORT_YEAR, _MONTH, _MONTH_NAME, _DAY, _DAY_OF_YEAR, _WEEKDAY = b"Yymbdja"
_HOUR, _HOUR_OF_12, _HALF_DAY, _MINUTE, _SECOND, _FRACTION, _ZONE = b"HIpMSfz"
# For formats with no year: it has a 29 February.
_LEAP_YEAR = 1904
_STRAY = int(CellKind.WORD)

# For each code that stands for a number: the fewest and most digits, the least and largest value.
_LIMITS = np.zeros((128, 4), np.int64)
_LIMITS[[_YEAR, _SHORT_YEAR]] = (4, 4, 1, 9999), (2, 2, 0, 99)
_LIMITS[[_MONTH, _DAY, _DAY_OF_YEAR]] = (1, 2, 1, 12), (1, 2, 1, 31), (1, 3, 1, 366)
_LIMITS[[_HOUR, _HOUR_OF_12]] = (1, 2, 0, 23), (1, 2, 1, 12)
_LIMITS[[_MINUTE, _SECOND]] = (1, 2, 0, 59), (1, 2, 0, 60)


@inline
def _read_code(data: Bytes, at: int, end: int, code: int) -> tuple[int, int]:
    """The end and the value of the field at `at`. The end is `at` if it is not there."""
    fewest, most, least, largest = _LIMITS[code]
    if most:
        stop, value = read_integer(data, at, min(at + most, end))
        if (value > largest) & (stop - at > fewest):  # As 4 and 5 April are in 45 by %m%d.
            stop, value = stop - 1, value // 10
        return stop if stop - at >= fewest and least <= value <= largest else at, value
    if code == _FRACTION:
        return read_integer(data, at, end)
    if code | LOWER_CASE == _ZONE:
        return read_any_zone(data, at, end)
    if code == _HALF_DAY:
        value = read_half_day(data, at, end)
        return at + 2 * (value >= 0), value
    if code == PERCENT:
        return at + (peek(data, at, end) == PERCENT), 0
    stop, value = read_name(data, at, end)
    fits = value <= DECEMBER if code == _MONTH_NAME else DECEMBER < value <= SUNDAY
    return stop if fits else at, value


@inline
def _put_formatted(out: Bytes, to: int, data: Bytes, at: int, end: int, form: Bytes) -> int:
    """Write a key and return its end, which is `to` if the text does not fit the format."""
    year, month, date, day_of_year = _LEAP_YEAR, 1, 1, 0
    hour = minute = second = fraction = fraction_end = step = 0
    half = -1
    while step < len(form):
        byte = get(form, step)
        step += 1
        if byte == SPACE:
            at = skip_spaces(data, at, end)
            continue
        if byte != PERCENT:
            if peek(data, at, end) != byte:
                return to
            at += 1
            continue
        code = get(form, step)
        step += 1
        stop, value = _read_code(data, at, end, code)
        if stop == at:
            return to
        if code | LOWER_CASE == _SHORT_YEAR:
            year = value if code == _YEAR else full_year(value)
        elif (code == _MONTH) | (code == _MONTH_NAME):
            month = value
        elif code == _DAY:
            date = value
        elif code == _DAY_OF_YEAR:
            day_of_year = value - 1
        elif (code == _HOUR) | (code == _HOUR_OF_12):
            hour = value if code == _HOUR else value % 12
        elif code == _HALF_DAY:
            half = value
        elif code == _MINUTE:
            minute += value
        elif code == _SECOND:
            second = value
        elif code == _FRACTION:
            fraction, fraction_end = at, stop
        elif code | LOWER_CASE == _ZONE:
            minute -= value
        at = stop
    day = day_number(year, month, date)
    if day_of_year:
        day = day_number(year, 1, 1) + day_of_year
    if not 0 <= day <= day_number(year, DECEMBER, 31) or skip_spaces(data, at, end) < end:
        return to
    minute += day * MINUTES_A_DAY + 60 * (hour + half * ((half > 0) & (hour < 12)))
    return put_moment(out, to, minute, second, data, fraction, fraction_end)


@kernel
def encode_formatted(
    data: Bytes,
    begins: Offsets,
    ends: Offsets,
    count: int,
    form: Bytes,
    rules: int,
    empty: int,
    out: Bytes,
    starts: Offsets,
    counts: Offsets,
) -> int:
    """Returns the first row that does not fit the format, or `count`."""
    for row in range(count):
        to, end = get(starts, row), get(ends, row)
        at = skip_spaces(data, get(begins, row), end)
        put(out, to, empty)
        key_end = to + 1 if at == end else _put_formatted(out, to, data, at, end, form)
        if key_end == to:
            if is_marker(data, at, end):
                key_end += 1
            elif rules & STRAYS:
                key_end = put_stray(out, to, data, at, end, rules)
                count_kind(counts, _STRAY, row)
            else:
                return row
        put(starts, row + 1, key_end)
    return count
