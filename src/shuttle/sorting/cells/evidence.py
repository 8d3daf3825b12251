"""What reading a table shows about its cells: the kinds of each key's, and how many there are.

A cell's kind depends on its text alone, so the evidence is the same however the input is cut into
chunks. Kernels count in one array of words: the first row of each kind, the cells of each, a bit
for each length of cell, and the least and greatest hash of a number's flag or unit.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from shuttle.kernels.intrinsics import get, put
from shuttle.kernels.jit import Offsets, inline
from shuttle.sorting.conversion import ColumnProfile, Path, add_profiles


class CellKind(IntEnum):
    """What a cell is. Those before `NUMBER` are spellings that prove a format, or need one."""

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
    NUMBER = 16  # any other number
    MOMENT = 17  # any other date
    TIME = 18  # 9:05, or Jan 2 09:05:00 with no year
    TIME_IN_SECONDS = 19  # 9:05:00
    LONG_TIME = 20  # 45:10, which may be minutes and seconds
    FLAGGED = 21  # 12.4 p, 5kg or <0.5
    LETTERED = 22  # 12a, which may be hexadecimal
    LABEL = 23  # 2 stars: one digit, and a flag or a word
    MARKER = 24  # NA
    ID = 25  # A7 or 3b0c11
    PHRASE = 26  # 12 Main St or 120 m2: a number, a space and more than a flag
    WORD = 27  # any other text
    DOUBTFUL_ZONE = 28  # 9:05 CST, which is counted as the time or date that it is


# Names that several zones share, each with the name of the same zone's other season, if it has one.
DOUBTFUL_ZONES = {
    "CST": "CDT",
    "PST": "PDT",
    "AST": "ADT",
    "BST": "GMT",
    "IST": "",
    "GST": "",
    "SST": "",
}


class Example(NamedTuple):
    """A cell of some kind. `place` is the caller's, and comes back in a `CellError`."""

    text: str
    place: Any = None


_NAMES = [kind.name for kind in CellKind]
_COUNTS = len(CellKind)
_LENGTHS, _LEAST_FLAG, _GREATEST_FLAG = range(2 * _COUNTS, 2 * _COUNTS + 3)
_NONE = 1 << 62
_EMPTY = np.array([_NONE] * _COUNTS + [0] * _COUNTS + [0, _NONE, -1], np.int64)


@dataclass(frozen=True)
class CellCounts:
    """The cells of each `CellKind` by its name. `flags` has one hash if all flags are the same.

    `zones` counts the names in `DOUBTFUL_ZONES`.
    """

    kinds: Counter[str] = field(default_factory=Counter)
    lengths: int = 0
    flags: frozenset[int] = frozenset()
    zones: Counter[str] = field(default_factory=Counter)

    def __add__(self, other: "CellCounts") -> "CellCounts":
        flags = frozenset(sorted(self.flags | other.flags)[:2])
        lengths = self.lengths | other.lengths
        return CellCounts(self.kinds + other.kinds, lengths, flags, self.zones + other.zones)

    @property
    def has_one_length(self) -> bool:
        return self.lengths.bit_count() == 1


def new_counts() -> Offsets:
    return _EMPTY.copy()


def read_counts(counts: Offsets) -> tuple[dict[str, int], CellCounts]:
    """The first row of each kind seen, earliest first, and the rest."""
    words = counts.tolist()
    seen = sorted((row, kind) for kind, row in enumerate(words[:_COUNTS]) if kind and row < _NONE)
    kinds = Counter({_NAMES[kind]: words[_COUNTS + kind] for _, kind in seen})
    flags = frozenset(words[_LEAST_FLAG:] if words[_GREATEST_FLAG] >= 0 else ())
    return {_NAMES[kind]: row for row, kind in seen}, CellCounts(kinds, words[_LENGTHS], flags)


@inline
def note_kind(counts: Offsets, kind: int, row: int) -> None:
    if row < get(counts, kind):
        put(counts, kind, row)


@inline
def count_kind(counts: Offsets, kind: int, row: int) -> None:
    note_kind(counts, kind, row)
    put(counts, _COUNTS + kind, get(counts, _COUNTS + kind) + 1)


@inline
def length_bit(length: int) -> int:
    return 1 << (length & 31)


@inline
def note_lengths(counts: Offsets, bits: int) -> None:
    put(counts, _LENGTHS, get(counts, _LENGTHS) | bits)


@inline
def note_flag(counts: Offsets, flag: int) -> None:
    put(counts, _LEAST_FLAG, min(get(counts, _LEAST_FLAG), flag))
    put(counts, _GREATEST_FLAG, max(get(counts, _GREATEST_FLAG), flag))


class Note(NamedTuple):
    """A remark on the record at `offset` in the input `name`. The client works out the line."""

    name: str
    offset: int
    text: str


@dataclass
class Evidence:
    """What reading some rows showed, besides their order.

    `spellings` has the first example of each (key, kind of cell), in input order, and `cell_counts`
    is by key. `present` has each key that some JSON line holds, and -1 if there was any line.
    `profiles` are of all columns, if the rows are to be converted.
    """

    blank_rows: int = 0
    spellings: dict[tuple[int, str], Example] = field(default_factory=dict)
    present: set[int] = field(default_factory=set)
    cell_counts: dict[int, CellCounts] = field(default_factory=dict)
    profiles: dict[Path, ColumnProfile] = field(default_factory=dict)

    def counts(self, key: int) -> CellCounts:
        return self.cell_counts.get(key) or CellCounts()

    def count(self, key: int, counts: CellCounts) -> None:
        self.cell_counts[key] = self.counts(key) + counts

    @classmethod
    def joined(cls, parts: Iterable["Evidence"]) -> "Evidence":
        whole = cls()
        for part in parts:
            whole.blank_rows += part.blank_rows
            for kind, example in part.spellings.items():
                whole.spellings.setdefault(kind, example)
            whole.present |= part.present
            for key, counts in part.cell_counts.items():
                whole.count(key, counts)
            add_profiles(whole.profiles, part.profiles.items())
        return whole
