"""Settles how a column's ambiguous spellings are read, from what the whole column shows.

Kernels report the kinds of spelling that they meet. A cell's kind depends on its text alone, so
the kinds of a column, and with them its `Reading`, are the same however it is cut into chunks.
"""

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, NamedTuple

from shuttle.errors import InputError
from shuttle.sorting.cells.spec import CellType, ColumnKey

# The name of each `Kind` seen, and the first row that showed it.
Evidence = dict[str, int]


class Kind(IntEnum):
    """Spellings that prove something, or that depend on a `Reading`."""

    PLAIN = 0
    POINT_DECIMAL = 1  # 1.5 or 1,234,567
    COMMA_DECIMAL = 2  # 1,5 or 1.234,5
    POINT_EITHER = 3  # 1.234
    COMMA_EITHER = 4  # 1,234
    POINT_GROUPS = 5  # 1.234.567, which may be a version
    ADDRESS = 6  # 192.168.100.200, which may be a number
    CODE = 7  # 1.2.3 or 40-47-84: neither a number nor a date
    # Kernels add to this 1 if the day can be first, and 2 if the month can.
    DATE = 8  # 03/03/2025
    DAY_FIRST = 9  # 25/04/2025
    MONTH_FIRST = 10  # 04/25/2025
    EITHER_FIRST = 11  # 03/04/2025
    # The same four for dates that may be codes, such as 10.11.12.
    SHORT_DATE = 12
    SHORT_DAY_FIRST = 13
    SHORT_MONTH_FIRST = 14
    SHORT_EITHER_FIRST = 15


class Example(NamedTuple):
    """A cell of some kind. `place` is the caller's, and comes back in a `CellError`."""

    text: str
    place: Any = None


class CellError(InputError):
    """A cell cannot be read. `row` counts within the cells given; `place` is an `Example`'s."""

    def __init__(self, problem: str, row: int | None = None, place: Any = None) -> None:
        super().__init__(problem)
        self.problem = problem
        self.row = row
        self.place = place


@dataclass(frozen=True)
class Reading:
    """How each ambiguous kind of spelling is read."""

    comma_is_decimal: bool = False
    point_is_decimal: bool = True
    point_groups_are_numbers: bool = False
    addresses_are_numbers: bool = False
    day_first: bool = True
    short_dates_are_dates: bool = True

    @classmethod
    def default(cls, semicolon: bool) -> "Reading":
        return cls(comma_is_decimal=semicolon, point_is_decimal=not semicolon)


_Seen = dict[Kind, Example]
_SHORT_DATES = {Kind(Kind.SHORT_DATE + order): Kind(Kind.DATE + order) for order in range(4)}


def settle(key: ColumnKey, seen: Mapping[str, Example], semicolon: bool, final: bool) -> Reading:
    """The reading that the kinds `seen` call for. Doubt is an error if they are `final`.

    A choice that no cell depends on keeps its default, so equal orders have equal readings.
    """
    kinds = {Kind[name]: example for name, example in seen.items()}
    reading = _settle_numbers(key, kinds, semicolon, final)
    return _settle_dates(key, kinds, reading, final)


def _settle_numbers(key: ColumnKey, seen: _Seen, semicolon: bool, final: bool) -> Reading:
    point, comma = seen.get(Kind.POINT_DECIMAL), seen.get(Kind.COMMA_DECIMAL)
    codes = Kind.CODE in seen
    if not point and not codes:
        comma = comma or seen.get(Kind.POINT_GROUPS)
    proves_commas = key.decimal_mark == "," or (not key.decimal_mark and bool(comma) and not point)

    if key.decimal_mark or bool(point) != bool(comma):
        commas = proves_commas
    else:
        commas = semicolon and not codes
        doubtful = seen.get(Kind.COMMA_EITHER)
        if commas or comma:
            doubtful = doubtful or seen.get(Kind.POINT_EITHER)
        if final and doubtful and (point or key.type is not CellType.NUMBER):
            raise _doubtful_number(key, doubtful, point, comma)

    default = Reading.default(semicolon)
    return Reading(
        comma_is_decimal=commas if Kind.COMMA_EITHER in seen else default.comma_is_decimal,
        point_is_decimal=not commas if Kind.POINT_EITHER in seen else default.point_is_decimal,
        point_groups_are_numbers=proves_commas and Kind.POINT_GROUPS in seen,
        addresses_are_numbers=proves_commas and Kind.ADDRESS in seen and not codes,
    )


def _settle_dates(key: ColumnKey, seen: _Seen, reading: Reading, final: bool) -> Reading:
    short = {_SHORT_DATES[kind]: seen[kind] for kind in _SHORT_DATES if kind in seen}
    if short and Kind.CODE in seen and key.day_first is None:
        reading = replace(reading, short_dates_are_dates=False)
    else:
        seen = short | seen
    if Kind.EITHER_FIRST not in seen:
        return reading
    if key.day_first is not None:
        return replace(reading, day_first=key.day_first)
    day, month = seen.get(Kind.DAY_FIRST), seen.get(Kind.MONTH_FIRST)
    if final and bool(day) == bool(month):
        raise _doubtful_date(key, seen[Kind.EITHER_FIRST], day, month)
    return replace(reading, day_first=not month)


def by_option(key: ColumnKey, **changes: Any) -> str:
    """The option that gives `key` with some changes, ready for a shell."""
    return f"--by {shlex.quote(str(replace(key, **changes)))}"


def _doubtful_number(
    key: ColumnKey, cell: Example, point: Example | None, comma: Example | None
) -> CellError:
    options = [by_option(key, type=CellType.NUMBER, decimal_mark=mark) for mark in ".,"]
    fix = f"give {options[0]} for a decimal point or {options[1]} for a decimal comma"
    if key.type is CellType.AUTOMATIC:
        fix += " (:decimal-point or :decimal-comma if the column also holds text)"
    return _doubt(key, cell, "may have decimals or thousands", point, comma, fix)


def _doubtful_date(
    key: ColumnKey, cell: Example, day: Example | None, month: Example | None
) -> CellError:
    fix = f"give {by_option(key, day_first=True)} or {by_option(key, day_first=False)}"
    if not day and (match := re.fullmatch(r"\d+(\D)\d+\D(\d+)", cell.text)):
        gap, year = match[1], "%Y" if len(match[2]) == 4 else "%y"
        formats = [gap.join([*order, year]) for order in (("%d", "%m"), ("%m", "%d"))]
        options = [by_option(key, type=CellType.DATE, date_format=form) for form in formats]
        fix += f" (for this spelling alone, {options[0]} or {options[1]})"
    return _doubt(key, cell, "may have the day or the month first", day, month, fix)


def _doubt(
    key: ColumnKey, cell: Example, doubt: str, one: Example | None, other: Example | None, fix: str
) -> CellError:
    if one and other:
        reason = f"the column has both '{one.text}' and '{other.text}'"
    else:
        reason = "no other value tells which"
    problem = f"'{cell.text}' in column '{key.column}' is ambiguous: it {doubt}, and {reason}"
    return CellError(f"{problem}; {fix}", place=cell.place)
