"""`uniq --by` on files that cost little to read twice, where rows need not move with their keys.

Each row is grouped as its span: its place is its chunk and its position there, and its record is
only its size. The last merge then takes the rows of the spans that are left from the input.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from shuttle.kernels.jit import Bytes
from shuttle.kernels.scratch import Scratch
from shuttle.sorting.cells.evidence import Evidence
from shuttle.sorting.chunks import Chunk, Loaded
from shuttle.sorting.kernels import groups as kernels
from shuttle.sorting.kernels.entries import FIELDS, KEY, PADDING, SIZE
from shuttle.sorting.sorters import Block, SortedRun, UnfitError
from shuttle.sorting.sorters.entries import entries_of
from shuttle.sorting.sorters.groups import LARGE_BATCH, RECORD_BITS, GroupSorter, Items, KeptSorter

_LEAST_SAVED = 40  # bytes a row; shorter ones move as quickly as they are read again
_SPAN = np.dtype([("header", "<u4"), ("place", ">i8"), ("size", "<u4")])  # as an entry of a run


@dataclass(frozen=True, kw_only=True)
class SpanGroupSorter(GroupSorter):
    name = "span-groups"

    def fitted(self, sample: bytes) -> Self:
        rows = saved = 0
        for entries in entries_of(self.format, [Loaded.of(sample)], Scratch()):
            table = entries.table[: FIELDS * entries.total]
            saved += int(table[SIZE::FIELDS].sum() - table[KEY::FIELDS].sum())
            rows += entries.total
        if saved <= _LEAST_SAVED * rows:
            raise UnfitError
        return super().fitted(sample)

    def _numbered(self, chunk: Iterable[Loaded], index: int) -> Items:
        scratch, place = Scratch(), index << RECORD_BITS
        for piece in map(self.format.widened, chunk):
            for entries in entries_of(self.format, [piece], scratch, LARGE_BATCH):
                keys = int(entries.table[KEY : FIELDS * entries.total : FIELDS].sum())
                data = scratch.take("spans", keys + 4 * entries.total, np.uint8)
                kernels.keep_sizes(entries, data)
                yield entries._replace(data=data), place + entries.starts[: entries.total]
            place += piece.size


@dataclass(frozen=True, kw_only=True)
class KeptSpanSorter(KeptSorter):
    """Its runs hold spans of the `chunks`, and count the bytes of their rows."""

    name = "kept-spans"

    chunks: Sequence[Chunk]

    def _as_run(self, piece: Loaded, ends: Sequence[int]) -> SortedRun:
        run = super()._as_run(piece, ends)
        return run._replace(blocks=list(map(_measured, run.blocks)))

    def merge(self, runs: Sequence[Iterable[Bytes]], final: bool) -> Iterator[Block]:
        blocks = super().merge(runs, final=False)
        return self._rows(blocks) if final else map(_measured, blocks)

    def _rows(self, blocks: Iterable[Block]) -> Iterator[Block]:
        scratch, pieces = Scratch(), iter(list[Loaded]())
        piece, first = Loaded.of(b""), -1  # and its place
        for spans in map(_spans, blocks):
            places, sizes = spans["place"].astype(np.int64), spans["size"].astype(np.int64)
            while len(places):
                if (index := int(places[0]) >> RECORD_BITS) != first >> RECORD_BITS:
                    chunk = Chunk(self.chunks[index].slices)  # whose quotes need no second check
                    read = chunk.pieces(self.format.framing, Evidence())
                    pieces = map(self.format.widened, read)
                    piece, first = next(pieces), index << RECORD_BITS
                while not (count := int(places.searchsorted(first + piece.size))):
                    first, piece = first + piece.size, next(pieces)
                size = int(sizes[:count].sum())
                out = scratch.take("rows", size, np.uint8)
                kernels.copy_spans(piece.data, places[:count] - first, sizes, out)
                yield Block(out[:size], count, size)
                places, sizes = places[count:], sizes[count:]


def _spans(block: Block) -> NDArray[Any]:
    return block.data[:-PADDING].view(_SPAN)


def _measured(block: Block) -> Block:
    return block._replace(size=int(_spans(block)["size"].sum()))
