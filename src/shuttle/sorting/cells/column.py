"""Settles a column's format and order from the evidence of all its cells."""

import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from enum import IntFlag
from functools import cached_property
from typing import Any

from shuttle.errors import InputError
from shuttle.sorting.cells.evidence import DOUBTFUL_ZONES, CellCounts, CellKind, Example
from shuttle.sorting.cells.spec import CellType, ColumnKey


class Holds(IntFlag):
    """The classes of cell that sort by value in a column. Others are strays, or it is all text."""

    NUMBERS = 1
    DATES = 2
    TIMES = 4
    FLAGGED = 8
    NULLS = 16  # null markers, whose value is an empty cell

    @classmethod
    def of_type(cls, key: ColumnKey) -> "Holds":
        if key.type is CellType.DATE:
            return cls.DATES | cls.TIMES | cls.NULLS
        return cls.NUMBERS | cls.NULLS | (cls.FLAGGED if key.flagged else cls(0))


class CellError(InputError):
    """A cell cannot be read. `row` counts within the cells given; `place` is an `Example`'s."""

    def __init__(self, problem: str, row: int | None = None, place: Any = None) -> None:
        super().__init__(problem)
        self.problem = problem
        self.row = row
        self.place = place


@dataclass(frozen=True)
class ColumnFormat:
    """How each ambiguous kind of spelling is read, and what the column holds.

    `holds` is `None` in a job that 0.2.0 began, where each cell is classed by itself.
    """

    comma_is_decimal: bool = False
    point_is_decimal: bool = True
    point_groups_are_numbers: bool = False
    addresses_are_numbers: bool = False
    day_first: bool = True
    short_dates_are_dates: bool = True
    holds: Holds | None = None

    @classmethod
    def default(cls, semicolon: bool) -> "ColumnFormat":
        """The format to start with: right for any column of one class with no ambiguous cell."""
        return cls(comma_is_decimal=semicolon, point_is_decimal=not semicolon, holds=~Holds(0))


_Seen = dict[CellKind, Example]
_SHORT_DATES = {
    CellKind(CellKind.SHORT_DATE + order): CellKind(CellKind.DATE + order) for order in range(4)
}


def settle_spellings(
    key: ColumnKey, seen: Mapping[str, Example], semicolon: bool, final: bool
) -> ColumnFormat:
    """The format that the kinds `seen` call for. Doubt is an error if they are `final`.

    A choice that no cell depends on keeps its default, so equal orders have equal formats.
    """
    kinds = {CellKind[name]: example for name, example in seen.items()}
    column_format = _settle_numbers(key, kinds, semicolon, final)
    return _settle_dates(key, kinds, column_format, final)


def _settle_numbers(key: ColumnKey, seen: _Seen, semicolon: bool, final: bool) -> ColumnFormat:
    point, comma = seen.get(CellKind.POINT_DECIMAL), seen.get(CellKind.COMMA_DECIMAL)
    codes = CellKind.CODE in seen
    if not point and not codes:
        comma = comma or seen.get(CellKind.POINT_GROUPS)
    proves_commas = key.decimal_mark == "," or (not key.decimal_mark and bool(comma) and not point)

    if key.decimal_mark or bool(point) != bool(comma):
        commas = proves_commas
    else:
        commas = semicolon and not codes
        doubtful = seen.get(CellKind.COMMA_EITHER)
        if commas or comma:
            doubtful = doubtful or seen.get(CellKind.POINT_EITHER)
        if final and doubtful and (point or key.type is not CellType.NUMBER):
            raise _doubtful_number(key, doubtful, point, comma)

    default = ColumnFormat.default(semicolon)
    return ColumnFormat(
        comma_is_decimal=commas if CellKind.COMMA_EITHER in seen else default.comma_is_decimal,
        point_is_decimal=not commas if CellKind.POINT_EITHER in seen else default.point_is_decimal,
        point_groups_are_numbers=proves_commas and CellKind.POINT_GROUPS in seen,
        addresses_are_numbers=proves_commas and CellKind.ADDRESS in seen and not codes,
    )


def _settle_dates(
    key: ColumnKey, seen: _Seen, column_format: ColumnFormat, final: bool
) -> ColumnFormat:
    short = {_SHORT_DATES[kind]: seen[kind] for kind in _SHORT_DATES if kind in seen}
    if short and CellKind.CODE in seen and key.day_first is None:
        column_format = replace(column_format, short_dates_are_dates=False)
    else:
        seen = short | seen
    if CellKind.EITHER_FIRST not in seen:
        return column_format
    if key.day_first is not None:
        return replace(column_format, day_first=key.day_first)
    day, month = seen.get(CellKind.DAY_FIRST), seen.get(CellKind.MONTH_FIRST)
    if final and bool(day) == bool(month):
        raise _doubtful_date(key, seen[CellKind.EITHER_FIRST], day, month)
    return replace(column_format, day_first=not month)


def by_option(key: ColumnKey, **changes: Any) -> str:
    """The option that gives `key` with some changes, ready for a shell."""
    text = str(replace(key, descending=key.descending != key.reversed, **changes))
    return f"--by{'=' if text.startswith('-') else ' '}{shlex.quote(text)}"


def _doubtful_number(
    key: ColumnKey, cell: Example, point: Example | None, comma: Example | None
) -> CellError:
    options = [by_option(key, decimal_mark=mark) for mark in ".,"]
    fix = f"{options[0]} for a decimal point, {options[1]} for a decimal comma"
    return _doubt(key, cell, "may have decimals or thousands", point, comma, fix)


def _doubtful_date(
    key: ColumnKey, cell: Example, day: Example | None, month: Example | None
) -> CellError:
    fix = f"{by_option(key, day_first=True)}, {by_option(key, day_first=False)}"
    return _doubt(key, cell, "may have the day or the month first", day, month, fix)


def _doubt(
    key: ColumnKey, cell: Example, doubt: str, one: Example | None, other: Example | None, fix: str
) -> CellError:
    if one and other:
        reason = f"the column has both '{one.text}' and '{other.text}'"
    else:
        reason = "no other value tells which"
    problem = f"'{cell.text}' in column '{key.column}' is ambiguous: it {doubt}, and {reason}"
    return CellError(f"{problem}; give {fix}, or {as_text(key)} for text", place=cell.place)


def as_text(key: ColumnKey, type: CellType = CellType.TEXT) -> str:
    """The option that sorts by `key` with no regard to values."""
    return by_option(
        key,
        type=type,
        date_format=None,
        decimal_mark=None,
        day_first=None,
        flagged=False,
        strays_last=False,
    )


# The bits of `rules_of`, which tell the kernels a key's type and its column's format.
# What a cell may be. With TEXTS, its class is a guess.
NUMBERS, DATES, TEXTS = 1, 2, 4
COMMA_IS_DECIMAL, POINT_IS_DECIMAL, POINT_GROUPS, ADDRESSES = 8, 16, 32, 64
DAY_FIRST, SHORT_DATES = 128, 256
# The cells come from JSON, and this cell is not a string.
JSON, LITERAL = 512, 1024
# Not set for a job that 0.2.0 began, whose keys must match those in its stored runs.
ONE_ORDER = 2048
# Other cells are no error, and their keys go below those of values, to be inverted.
STRAYS, STRAYS_LOW = 4096, 8192
# The classes that sort by value, as `Holds`.
_HOLDS = 14
HOLDS_NUMBERS, HOLDS_DATES, HOLDS_TIMES, HOLDS_FLAGGED, HOLDS_NULLS = (
    int(each) << _HOLDS
    for each in (Holds.NUMBERS, Holds.DATES, Holds.TIMES, Holds.FLAGGED, Holds.NULLS)
)

_TYPE_RULES = {
    CellType.AUTOMATIC: NUMBERS | DATES | TEXTS | STRAYS,
    CellType.NUMBER: NUMBERS,
    CellType.DATE: DATES,
}


def rules_of(key: ColumnKey, column_format: ColumnFormat, json: bool) -> int:
    if column_format.holds is None:
        order = HOLDS_NUMBERS | HOLDS_DATES
    else:
        holds = column_format.holds if key.type is CellType.AUTOMATIC else Holds.of_type(key)
        order = ONE_ORDER | int(holds) << _HOLDS | STRAYS_LOW * (key.descending and bool(holds))
    return (
        _TYPE_RULES[key.type]
        | order
        | STRAYS * key.strays_last
        | COMMA_IS_DECIMAL * column_format.comma_is_decimal
        | POINT_IS_DECIMAL * column_format.point_is_decimal
        | POINT_GROUPS * column_format.point_groups_are_numbers
        | ADDRESSES * column_format.addresses_are_numbers
        | DAY_FIRST * column_format.day_first
        | SHORT_DATES * column_format.short_dates_are_dates
        | JSON * json
    )


_TEXT = Holds(0)
_NOUNS = {Holds.NUMBERS: "number", Holds.DATES: "date", Holds.TIMES: "time"}
_CLASSES = {
    **{
        kind: Holds.NUMBERS
        for kind in CellKind
        if CellKind.POINT_DECIMAL <= kind <= CellKind.ADDRESS
    },
    **{
        kind: Holds.DATES
        for kind in CellKind
        if CellKind.DATE <= kind <= CellKind.SHORT_EITHER_FIRST
    },
    **dict.fromkeys((CellKind.TIME, CellKind.TIME_IN_SECONDS, CellKind.LONG_TIME), Holds.TIMES),
    **dict.fromkeys((CellKind.FLAGGED, CellKind.LETTERED, CellKind.LABEL), Holds.FLAGGED),
    CellKind.NUMBER: Holds.NUMBERS,
    CellKind.MOMENT: Holds.DATES,
    CellKind.MARKER: Holds.NULLS,
}


def holds_times(counts: CellCounts) -> bool:
    """Whether any cell is a time or a date."""
    timed = Holds.DATES | Holds.TIMES
    return any(_CLASSES.get(CellKind[name], _TEXT) & timed for name in counts.kinds)


@dataclass(frozen=True)
class Column:
    """The evidence on one key. `seen` has the first of each `CellKind`, in input order."""

    key: ColumnKey
    seen: Mapping[str, Example]
    counts: CellCounts
    semicolon: bool

    def column_format(self, current: ColumnFormat, final: bool) -> ColumnFormat:
        """The format that the cells call for. Doubt is an error if they are `final`.

        It is `current` wherever that gives the same order, so that nothing is sorted in vain.
        """
        key = self.key
        if current.holds is None:
            return settle_spellings(key, self.seen, self.semicolon, final)
        if key.type is CellType.LISTED:
            if final and not self.counts.kinds["NUMBER"] and (cell := self.seen.get("WORD")):
                problem = f"no value of column '{key.column}' is in {key.order_file}"
                raise CellError(f"{problem}; the first is '{cell.text}'", place=cell.place)
            return current
        holds = self._holds
        if final:
            self._refuse_doubts()
        elif not holds and self._may_be_cut_rows:
            holds = self._commonest | Holds.NULLS
        seen = {
            name: cell
            for name, cell in self.seen.items()
            if name == "CODE" or _CLASSES.get(CellKind[name], _TEXT) & holds
        }
        column_format = settle_spellings(key, seen, self.semicolon, final)
        present = Holds(sum({_CLASSES.get(CellKind[name], _TEXT) for name in self.seen}))
        same = not (current.holds ^ holds) & present and (final or not self._classes)
        return replace(
            column_format, holds=current.holds if same or not self._is_untyped else holds
        )

    def notes(self) -> Iterator[tuple[Any, str]]:
        """Remarks on all of a column, each with the place of its first cell."""
        key, holds, name = self.key, self._holds, f"column '{self.key.column}'"
        strays = [kind for kind, of in self._classes.items() if not of & (holds | Holds.NULLS)]
        count = sum(self.counts.kinds[kind] for kind in strays)
        if key.implied and holds & Holds.FLAGGED and len(self.counts.flags) + self._has_plain > 1:
            cell = self._first(Holds.FLAGGED)
            yield cell.place, f"in {name}, '{cell.text}' and its like sort by their numbers alone"
        if not count:
            return
        if holds:
            cell = self.seen[strays[0]]
            wanted = f"a {_NOUNS[self._commonest]}"
            if key.type is CellType.LISTED:
                wanted = f"in {key.order_file}"
            others = f", with {count - 1:,} more" if count > 1 else ""
            yield cell.place, f"'{cell.text}' in {name} is not {wanted}, so it goes last{others}"
        elif self._is_labels and not self.counts.has_one_length:
            cell = self._first(Holds.FLAGGED)
            yield cell.place, f"{name} is sorted as text: '{cell.text}' is not read as an amount"
        elif 5 * self._count(self._commonest) >= count and not self.counts.has_one_length:
            cell = self.seen[next(k for k in strays if not self._classes[k] & self._commonest)]
            noun = _NOUNS[self._commonest]
            yield (
                cell.place,
                f"{name} is sorted as text, as too many cells such as '{cell.text}' are not "
                f"{noun}s; to put the {noun}s first, by value, give "
                + by_option(key, strays_last=True),
            )

    @property
    def _is_untyped(self) -> bool:
        return self.key.type is CellType.AUTOMATIC

    @cached_property
    def _classes(self) -> dict[str, Holds]:
        """The class of each kind that was counted, under the spellings that the column proves."""
        column_format = settle_spellings(self.key, self.seen, self.semicolon, final=False)
        counts = self.counts.kinds
        classes = {name: _CLASSES.get(CellKind[name], _TEXT) for name in self.seen if counts[name]}
        for name in classes:
            if (
                (name == "POINT_GROUPS" and not column_format.point_groups_are_numbers)
                or (name == "ADDRESS" and not column_format.addresses_are_numbers)
                or (name.startswith("SHORT") and not column_format.short_dates_are_dates)
            ):
                classes[name] = _TEXT
        return classes

    def _count(self, holds: Holds) -> int:
        return sum(self.counts.kinds[name] for name, of in self._classes.items() if of & holds)

    def _first(self, holds: Holds) -> Example:
        return self.seen[next(name for name, of in self._classes.items() if of & holds)]

    @property
    def _has_plain(self) -> bool:
        return bool(self._count(Holds.NUMBERS))

    @cached_property
    def _commonest(self) -> Holds:
        if self.key.type is CellType.DATE:
            return Holds.DATES
        return max(_NOUNS, key=lambda of: self._count(_with_flagged(of)))

    @cached_property
    def _holds(self) -> Holds:
        """The classes that sort by value: none in a column of text."""
        key, commonest = self.key, self._commonest
        if not self._is_untyped:
            return Holds.of_type(key)
        if not key.expects_values and self._is_text:
            return _TEXT
        one_unit = len(self.counts.flags) == 1 and not self._has_plain
        by_number = key.flagged or key.implied or one_unit
        return (_with_flagged(commonest) if by_number else commonest) | Holds.NULLS

    @property
    def _is_text(self) -> bool:
        counts = self.counts.kinds
        values = self._count(_with_flagged(self._commonest))
        if 2 * values < counts.total() - counts["MARKER"]:
            return True
        if self._commonest is not Holds.NUMBERS:
            return False
        if self._is_labels:
            return True
        # Many ids are all digits by chance, so it takes fewer than half to show what they are.
        texts = (name for name, of in self._classes.items() if not of)
        ids = sum(counts[name] for name in texts if name not in ("WORD", "PHRASE"))
        if self.counts.has_one_length and self._count(Holds.NUMBERS) == counts["NUMBER"]:
            return bool(ids + counts["LETTERED"])
        return bool(ids) and 3 * (ids + counts["LETTERED"]) > values - counts["LETTERED"]

    @property
    def _is_labels(self) -> bool:
        """Whether numbers only come with words, as in `1 Low` and `2 High`, or in no named key."""
        all_flagged = len(self.counts.flags) > 1 and not self._has_plain
        return all_flagged and (self.key.implied or not self.counts.kinds["FLAGGED"])

    @property
    def _may_be_cut_rows(self) -> bool:
        """Whether a sample's words may be the later lines of quoted cells, taken for rows."""
        counts = self.counts.kinds
        return 50 * self._count(self._commonest) > counts["WORD"] > counts["ID"]

    def _refuse_doubts(self) -> None:
        key, holds = self.key, self._holds
        text = f"{as_text(key)} for text"
        flagged = holds & Holds.NUMBERS and self._count(Holds.FLAGGED & ~holds)
        if flagged and not key.strays_last:
            cell = self._first(Holds.FLAGGED)
            raise CellError(
                f"'{cell.text}' in column '{key.column}' is a number with a flag or unit; give "
                f"{by_option(key, flagged=True)} to sort such cells by their numbers alone, "
                f"{by_option(key, strays_last=True)} to put them last, "
                f"{as_text(key, CellType.NATURAL)} for labels such as 12A, or {text}",
                place=cell.place,
            )
        phrase = self.seen.get("PHRASE")
        if holds & Holds.NUMBERS and phrase and not (key.strays_last or key.implied):
            raise CellError(
                f"'{phrase.text}' in column '{key.column}' is a number with more after it; give "
                f"{by_option(key, strays_last=True)} to put such cells last, "
                f"{as_text(key, CellType.NATURAL)} to sort runs of digits by value, or {text}",
                place=phrase.place,
            )
        long, full = self.seen.get("LONG_TIME"), self.seen.get("TIME_IN_SECONDS")
        if holds & Holds.TIMES and long and full and self._is_untyped:
            raise CellError(
                f"'{long.text}' in column '{key.column}' is ambiguous: beside '{full.text}' it may "
                "be minutes and seconds; write it with three fields, or give "
                f"{by_option(key, type=CellType.DATE, strays_last=True)} for hours and minutes, "
                f"or {text}",
                place=long.place,
            )
        zones, timed = self.counts.zones, self._count(holds & (Holds.DATES | Holds.TIMES))
        for name, sibling in DOUBTFUL_ZONES.items():
            if 0 < zones[name] < timed and not zones[sibling]:
                cell = self.seen["DOUBTFUL_ZONE"]
                raise CellError(
                    f"column '{key.column}' is ambiguous: beside cells like '{cell.text}' it has "
                    f"other zones, and several zones are called {name}; write an offset such as "
                    f"+08:00, or give {by_option(key, type=CellType.DATE, strays_last=True)} for "
                    f"the commonest meaning, or {text}",
                    place=cell.place,
                )


def _with_flagged(holds: Holds) -> Holds:
    return holds | Holds.FLAGGED if holds is Holds.NUMBERS else holds


def misfit(key: ColumnKey, value: str, is_whole: bool, is_flagged: bool, row: int) -> CellError:
    """The error for a cell that is not of its key's type."""
    wanted = f"a date like {key.date_format}" if key.date_format else f"a {key.type.value}"
    fixes = [f"{by_option(key, strays_last=True)} to put such cells last"]
    if is_flagged:
        fixes.insert(0, f"{by_option(key, flagged=True)} to ignore flags and units")
    elif is_whole and value.isprintable() and "\ufffd" not in value:
        fixes.append(f"--null={shlex.quote(value.strip())} if it stands for an empty cell")
    return CellError(
        f"{value + '...' * (not is_whole)!r} in column '{key.column}' is not {wanted}; "
        f"correct it, or give {', or '.join(fixes)}",
        row,
    )
