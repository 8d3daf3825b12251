"""The sorter of `--partition-by`, which brings the rows of each folder together, in their order.

Folders are few beside rows, so runs hold groups of rows, and a merge compares each group once. A
group is a header (its rows, their bytes and the length of the name), its folder and the rows.
"""

import heapq
import struct
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from shuttle.buffers import joined
from shuttle.kernels.jit import Bytes
from shuttle.sorting.chunks import Loaded
from shuttle.sorting.sorters import Block, SortedRun, Sorter, Splitter
from shuttle.sorting.writers import Texts

_HEADER = struct.Struct("<III")


class FolderRows(NamedTuple):
    folder: str
    records: int
    data: Bytes


@dataclass(frozen=True)
class FolderSorter(Sorter):
    """`grouper` makes a function that gives the rows of a piece for each of their folders."""

    name = "folders"

    grouper: Callable[[], Callable[[Loaded], Iterable[tuple[str, Texts]]]]

    def sort(
        self, chunk: Iterable[Loaded], index: int, splitters: Sequence[Splitter]
    ) -> Iterator[SortedRun]:
        by_folder, size, group = defaultdict[str, list[FolderRows]](list), 0, self.grouper()
        for piece in chunk:
            for folder, rows in group(piece):
                by_folder[folder] += self._cut(folder, rows)
            if (size := size + piece.size) >= self.run_size // 2:  # its blocks are a copy
                yield self._run(by_folder, index, splitters)
                by_folder, size = defaultdict(list), 0
        if by_folder:
            yield self._run(by_folder, index, splitters)

    def merge(self, runs: Sequence[Iterable[Bytes]], final: bool) -> Iterator[Block]:
        if final:
            return (Block(e.data, e.records, len(e.data)) for e in self.groups(runs))
        return self._blocks((e._replace(data=e.data.copy()) for e in self.groups(runs)), 0)

    def groups(self, runs: Sequence[Iterable[Bytes]]) -> Iterator[FolderRows]:
        """The groups of all runs, by folder. Each is valid until the next."""
        return heapq.merge(*map(_groups, runs), key=attrgetter("folder"))

    def _cut(self, folder: str, rows: Texts) -> list[FolderRows]:
        if rows.nbytes <= self.block_size:
            return [FolderRows(folder, len(rows), rows.view)]
        marks = np.arange(rows.starts[0], rows.starts[-1], self.block_size)
        edges = sorted({*rows.starts.searchsorted(marks).tolist(), len(rows)})
        return [FolderRows(folder, b - a, rows.slice(a, b - a).view) for a, b in pairwise(edges)]

    def _run(
        self, by_folder: dict[str, list[FolderRows]], index: int, splitters: Sequence[Splitter]
    ) -> SortedRun:
        blocks = list[Block]()
        places = groupby(sorted(by_folder), lambda name: bisect_right(splitters, (name, index)))
        for partition, names in places:
            blocks += self._blocks((each for name in names for each in by_folder[name]), partition)
        return SortedRun(blocks, sum(block.records for block in blocks), 0)

    def _blocks(self, groups: Iterable[FolderRows], partition: int) -> Iterator[Block]:
        pieces, records, size = list[Any](), 0, 0
        for folder, count, data in groups:
            if pieces and size + len(data) > self.block_size:
                yield Block(joined(pieces), records, size, partition)
                pieces, records, size = [], 0, 0
            name = folder.encode()
            pieces += _HEADER.pack(count, len(data), len(name)), name, data
            records, size = records + count, size + len(data)
        if pieces:
            yield Block(joined(pieces), records, size, partition)

    def _sample_keys(self, sample: Loaded) -> list[Any]:
        return [folder for folder, rows in self.grouper()(sample) for _ in range(len(rows))]


def _groups(run: Iterable[Bytes]) -> Iterator[FolderRows]:
    for block in run:
        at = 0
        while at < len(block):
            records, size, length = _HEADER.unpack_from(block.data, at)
            start = at + _HEADER.size + length
            folder, at = block[start - length : start].tobytes().decode(), start + size
            yield FolderRows(folder, records, block[start:at])
