"""The sorter of `shuttle compact`, which keeps records in the order of the input."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shuttle.buffers import joined
from shuttle.kernels.jit import Bytes
from shuttle.kernels.scratch import Scratch
from shuttle.sorting.chunks import Loaded
from shuttle.sorting.kernels.entries import FIELDS, KEY, SIZE, START, Entries
from shuttle.sorting.sorters import Block, SortedRun, Sorter, Splitter
from shuttle.sorting.sorters.entries import BATCH

_COUNT = 8  # bytes after a block's records, which say how many they are


@dataclass(frozen=True)
class InputOrderSorter(Sorter):
    """All keys tie, so a partition is some consecutive chunks, and a merge joins their runs."""

    name = "input-order"

    def splitters(self, sample: bytes, partitions: int, chunks: int) -> list[Splitter]:
        return [Splitter(b"", chunks * place // partitions) for place in range(1, partitions)]

    def sort(
        self, chunk: Iterable[Loaded], index: int, splitters: Sequence[Splitter]
    ) -> Iterator[SortedRun]:
        partition = sum(each.chunk <= index for each in splitters)
        scratch, blocks = Scratch(), list[Block]()
        for piece in map(self.format.widened, chunk):
            self.format.prepare(piece)
            for entries in self.format.entries(piece, 4 * BATCH, scratch):
                if entries.total:
                    data = joined([*_records(entries), entries.total.to_bytes(_COUNT, "little")])
                    blocks.append(Block(data, entries.total, len(data) - _COUNT, partition))
            if sum(block.size for block in blocks) >= self.run_size:
                yield SortedRun(blocks, sum(block.records for block in blocks), 0)
                blocks = []
        if blocks:
            yield SortedRun(blocks, sum(block.records for block in blocks), 0)

    def merge(self, runs: Sequence[Iterable[Bytes]], final: bool) -> Iterator[Block]:
        for data in (block for run in runs for block in run):
            size = len(data) - _COUNT
            records = int.from_bytes(data[size:].tobytes(), "little")
            yield Block(data[:size] if final else data, records, size)

    def _sample_keys(self, sample: Loaded) -> list[Any]:
        return []


def _records(entries: Entries) -> list[Bytes]:
    """The records without their keys, in as few pieces as they lie in."""
    table = entries.table[: FIELDS * entries.total].reshape(-1, FIELDS)
    starts, ends = table[:, START] + table[:, KEY], table[:, START] + table[:, SIZE]
    gaps = np.flatnonzero(starts[1:] != ends[:-1])
    spans = zip([starts[0], *starts[gaps + 1]], [*ends[gaps], ends[-1]], strict=True)
    return [entries.data[start:end] for start, end in spans]
