"""The sorter for records of every format."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from shuttle.sizes import KIB
from shuttle.sorting.chunks import Loaded
from shuttle.sorting.formats.base import Format
from shuttle.sorting.kernels import merge, sort
from shuttle.sorting.kernels.entries import (
    FIELDS,
    LONG_HEADER,
    PADDING,
    SHORT_HEADER,
    SHORT_SIZE,
    SIZE,
    Entries,
    Rows,
)
from shuttle.sorting.kernels.jit import Bytes, Offsets
from shuttle.sorting.kernels.scratch import SLACK, Scratch
from shuttle.sorting.kernels.words import word_space
from shuttle.sorting.sorters.base import Block, Run, Sorter, Splitter

_OUTPUT_SIZE = 512 * KIB  # small enough to be still in cache when it is written
_NO_BLOCK = np.empty(0, np.uint8)


@dataclass(frozen=True)
class EntrySorter(Sorter):
    name = "records"

    def sort(self, chunk: Loaded, index: int, splitters: Sequence[Splitter]) -> Iterator[Run]:
        scratch = Scratch()
        keys = Loaded.of(b"".join(splitter.key for splitter in splitters)).data
        key_starts = np.cumsum([0, *(len(splitter.key) for splitter in splitters)])
        ties_before = np.array([index < splitter.chunk for splitter in splitters], np.uint8)
        for entries in entries_of(self.format, chunk, self.run_records, scratch):
            order = scratch.take("order", entries.total, np.int32)[: entries.total]
            groups = scratch.take("groups", entries.total, np.int32)
            sort.sort_entries(entries, order, groups, word_space(entries.total, scratch))
            if self.format.unique:
                order = order[: sort.drop_repeats(entries, order)]
            cuts = np.full(len(splitters) + 1, len(order))
            if splitters:
                sort.find_cuts(entries, order, keys, key_starts, ties_before, cuts)
            yield Run(self.pack(entries, order, cuts), entries.total)

    def pack(self, entries: Entries, order: Rows, cuts: Offsets) -> list[Block]:
        """The entries of `order` as the blocks of a run, whose partitions end at `cuts`."""
        sizes = entries.table[SIZE : FIELDS * entries.total : FIELDS]
        size = int((sizes if len(order) == entries.total else sizes[order]).sum())
        size += SHORT_HEADER * len(order) + LONG_HEADER * (size // SHORT_SIZE)
        most_blocks = size // self.block_size + len(cuts)
        run = np.empty(size + PADDING * most_blocks + SLACK, np.uint8)
        table = np.empty((most_blocks, 4), np.int64)
        count = sort.pack_run(entries, order, cuts, self.block_size, run, table.ravel())
        blocks, start = [], 0
        for partition, end, records, record_bytes in table[:count].tolist():
            blocks.append(Block(run[start:end], records, record_bytes, partition))
            start = end
        return blocks

    def merge(self, runs: Sequence[Iterable[Bytes]], final: bool) -> Iterator[Block]:
        if not runs:
            return
        readers = [iter(run) for run in runs]
        current = [_NO_BLOCK] * len(runs)
        state = merge.start_merge(len(runs), self.format.descending, self.format.unique, not final)
        limit = _OUTPUT_SIZE if final else self.block_size
        out, saved = _NO_BLOCK, [_NO_BLOCK]
        wanted = 0
        while wanted != merge.DONE:
            block = _NO_BLOCK
            if wanted >= 0:
                block = current[wanted] = next(readers[wanted], _NO_BLOCK)
                if len(out) < limit + len(block) + SLACK:
                    room = 2 * len(block) + SLACK
                    pending, out = out[:limit], np.empty(limit + room, np.uint8)
                    out[: len(pending)] = pending
                    saved.append(np.empty(2 * room, np.uint8))
            wanted = merge.merge_entries(
                state, block.ctypes.data, len(block), saved[-1], out, limit
            )
            if wanted < 0 and state.progress[merge.FILLED]:
                filled, records, size = state.progress[merge.FILLED :].tolist()
                state.progress[merge.FILLED :] = 0
                out[filled : filled + PADDING] = 0
                yield Block(out[: filled if final else filled + PADDING], records, size)

    def _sample_keys(self, sample: Loaded) -> list[bytes]:
        lots = entries_of(self.format, sample, self.run_records, Scratch())
        return [lot.compared(row) for lot in lots for row in range(lot.total)]

    @property
    def _keys_descend(self) -> bool:
        return self.format.descending


def entries_of(format: Format, chunk: Loaded, most: int, scratch: Scratch) -> Iterator[Entries]:
    """The entries of a chunk, in lots of one to `most`."""
    format.prepare(chunk)
    return (entries for entries in format.entries(chunk, most, scratch) if entries.total)
