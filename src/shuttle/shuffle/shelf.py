"""The merged index of a set of segments, which finds a partition's blocks in one search."""

import numpy as np

from shuttle.shuffle.blocks import ENTRY, Entries

# An entry, and the number of the segment that has it.
LOCATED = np.dtype([*ENTRY.descr, ("segment", "<u8")])

_IN_MEMORY = ".mem"


def memory_shelf(name: str) -> str:
    """The twin of a shelf for segments in memory, whose offsets count blocks and not bytes."""
    return name + _IN_MEMORY


def is_in_memory(shelf: str) -> bool:
    return shelf.endswith(_IN_MEMORY)


def aligned_shelf(partition: int) -> str:
    """An aligned partition has a shelf to itself, so that it can be released alone."""
    return f"p{partition}"


def plain_entries(located: Entries) -> Entries:
    return located[list(ENTRY.names or ())].astype(ENTRY)


class Shelf:
    def __init__(self) -> None:
        self.segments: set[int] = set()
        self._rows: Entries = np.empty(0, LOCATED)
        self._partitions = np.empty(0, np.uint32)  # a search would copy the strided column
        self._unmerged: list[Entries] = []

    @property
    def rows(self) -> Entries:
        """All entries, ordered by partition."""
        if self._unmerged:
            rows = np.concatenate([self._rows, *self._unmerged])
            self._unmerged.clear()
            self._set(rows[np.argsort(rows["partition"], kind="stable")])
        return self._rows

    def add(self, segment: int, entries: Entries) -> None:
        rows = np.empty(len(entries), LOCATED)
        rows[list(ENTRY.names or ())] = entries
        rows["segment"] = segment
        self._unmerged.append(rows)
        self.segments.add(segment)

    def remove(self, segments: set[int]) -> None:
        if segments:
            self._set(self.rows[~np.isin(self.rows["segment"], np.array([*segments], np.uint64))])
            self.segments -= segments

    def find(self, partition: int) -> Entries:
        rows, key = self.rows, np.uint32(partition)
        return rows[
            self._partitions.searchsorted(key) : self._partitions.searchsorted(key, "right")
        ]

    def _set(self, rows: Entries) -> None:
        self._rows, self._partitions = rows, np.ascontiguousarray(rows["partition"])
