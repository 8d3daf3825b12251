"""The sorter for records of every format."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from shuttle.buffers import new_bytes
from shuttle.kernels.jit import Bytes, Words
from shuttle.kernels.scratch import SLACK, Scratch
from shuttle.sorting.chunks import Loaded
from shuttle.sorting.formats.base import Format
from shuttle.sorting.kernels import merge
from shuttle.sorting.kernels.entries import (
    FIELDS,
    LONG_HEADER,
    PADDING,
    SHORT_HEADER,
    SHORT_SIZE,
    SIZE,
    START,
    Entries,
    append_words,
    keep_until,
)
from shuttle.sorting.kernels.merge import MergeState
from shuttle.sorting.kernels.sort import GREATEST, pack_entries, sort_entries, word_space
from shuttle.sorting.sorters import Block, Sample, SortedRun, Sorter, Splitter

# A batch of this many entries is sorted within the cache, and a chunk's batches are then merged.
# Sorting a whole chunk at once took two to three times as long, for its misses of cache and TLB.
BATCH = 1 << 14

_BYTES_A_KEY = 64  # of a sample; ranking all of its very short records took a tenth of a second
_NO_BLOCK = np.empty(0, np.uint8)


@dataclass(frozen=True)
class EntrySorter(Sorter):
    name = "entries"

    def sort(
        self, chunk: Iterable[Loaded], index: int, splitters: Sequence[Splitter]
    ) -> Iterator[SortedRun]:
        scratch = Scratch()
        batches: list[Bytes] = []
        room, records, late = _NO_BLOCK, 0, 0
        for entries in self._entries(chunk, index, scratch):
            late += entries.total
            entries = self._until_cutoff(entries)
            late -= entries.total
            if not entries.total:
                continue
            order = scratch.take("order", entries.total, np.int32)
            groups = scratch.take("groups", entries.total, np.int32)
            sort_entries(entries, order, groups, word_space(entries.total, scratch))
            if (size := _packed_size(entries)) > len(room):
                if batches:
                    yield self._join(batches, records, index, splitters)
                batches, records = [], 0
                room = scratch.take("batches", max(self.run_size, size), np.uint8)
            size = pack_entries(entries, order, room)
            batches.append(room[:size])
            room, records = room[size:], records + entries.total
        if batches:
            yield self._join(batches, records, index, splitters)
        if late:
            yield SortedRun([], late, 0, late)

    def _entries(self, chunk: Iterable[Loaded], index: int, scratch: Scratch) -> Iterator[Entries]:
        return entries_of(self.format, chunk, scratch)

    def _until_cutoff(self, entries: Entries) -> Entries:
        if self.cutoff is None:
            return entries
        cutoff = Loaded.of(self.cutoff)
        return entries._replace(total=keep_until(entries, cutoff.data, cutoff.size))

    def _join(
        self, batches: list[Bytes], records: int, index: int, splitters: Sequence[Splitter]
    ) -> SortedRun:
        """Merge sorted batches into a run. The splitters take part, to mark the partitions."""
        before_ties = _as_block([each.key for each in splitters if each.chunk <= index])
        after_ties = _as_block([each.key for each in splitters if each.chunk > index])
        size = sum(map(len, batches))
        most_blocks = size // self.block_size + len(splitters) + 1
        run = new_bytes(size + PADDING * most_blocks + SLACK)
        runs = [before_ties, *([batch] for batch in batches), after_ties]
        blocks = list(self._merge(runs, False, run))
        repeats = blocks.pop().repeats if blocks[-1].repeats else 0
        used = sum(len(block.data) for block in blocks)
        if 2 * used < len(run):  # records were dropped, so don't keep all that room alive
            blocks = [block._replace(data=block.data.copy()) for block in blocks]
        is_cut = sum(block.records for block in blocks) == self.top
        left_out = records - repeats - (self.top or 0) if is_cut else 0
        return SortedRun(blocks, records, repeats, left_out)

    def merge(self, runs: Sequence[Iterable[Bytes]], final: bool) -> Iterator[Block]:
        return self._merge(runs, final, None) if runs else iter(())

    def _merge(
        self, runs: Sequence[Iterable[Bytes]], final: bool, whole: Bytes | None
    ) -> Iterator[Block]:
        """Blocks follow each other in `whole`, or else each takes the place of the last.

        It stops after `top` records.
        """
        readers = [iter(run) for run in runs]
        current = [_NO_BLOCK] * len(runs)
        state = self._start_merge(len(runs), not final)
        limit = self.format.output_size if final else self.block_size
        out, saved = _NO_BLOCK if whole is None else whole, [_NO_BLOCK]
        wanted, partition, most = 0, 0, self.top or GREATEST
        while wanted != merge.DONE and most:
            block = _NO_BLOCK
            if wanted >= 0:
                block = current[wanted] = next(readers[wanted], _NO_BLOCK)
                if len(saved[-1]) < 2 * (len(block) + SLACK):
                    room = len(block) * 5 // 4 + SLACK
                    saved.append(np.empty(2 * room, np.uint8))
                    if whole is None:
                        pending, out = out[:limit], np.empty(limit + room, np.uint8)
                        out[: len(pending)] = pending
            wanted = merge.merge_entries(
                state, block.ctypes.data, len(block), saved[-1], out, limit, most
            )
            if wanted < 0 and state.progress[merge.FILLED]:
                filled, records, size = state.progress[merge.FILLED : merge.REPEATS].tolist()
                state.progress[merge.FILLED : merge.REPEATS] = 0
                out[filled : filled + PADDING] = 0
                most -= records
                yield Block(out[: filled if final else filled + PADDING], records, size, partition)
                if whole is not None:
                    out = out[filled + PADDING :]
            partition += wanted == merge.CUT
        if repeats := int(state.progress[merge.REPEATS]):
            yield Block.dropping(repeats)

    def _start_merge(self, runs: int, keep_keys: bool) -> MergeState:
        return merge.start_merge(runs, self.format.descending, self.format.unique, keep_keys, False)

    def with_cutoff(self, sample: Sample) -> Self:
        assert self.top is not None
        loaded = Loaded.of(sample.records)
        keys = sorted(self._sample_keys(loaded), reverse=self._keys_descend)
        if self.format.unique:
            keys, rank = list(dict.fromkeys(keys)), self.top
        else:
            found = sum(each.total for each in self._entries([loaded], 0, Scratch()))
            total = sample.total or found * sample.size // max(loaded.size, 1)
            # Neighbours in a sample may be alike, so the margin is also a share of it.
            rank = int(len(keys) * (1.5 * self.top / max(total, 1) + 1 / 128)) + 32
        return replace(self, cutoff=keys[rank]) if rank < len(keys) else self

    def _sample_keys(self, sample: Loaded) -> list[bytes]:
        batches = map(self._until_cutoff, self._entries([sample], 0, Scratch()))
        return [
            self._sample_key(batch, row)
            for batch in batches
            for row in range(0, batch.total, 1 + _BYTES_A_KEY * batch.total // _packed_size(batch))
        ]

    def _sample_key(self, entries: Entries, row: int) -> bytes:
        return entries.compared(row)

    @property
    def _keys_descend(self) -> bool:
        return self.format.descending


def entries_of(
    format: Format, chunk: Iterable[Loaded], scratch: Scratch, most: int = BATCH
) -> Iterator[Entries]:
    """The entries of a chunk, in batches of one to `most`."""
    for piece in map(format.widened, chunk):
        format.prepare(piece)
        yield from (entries for entries in format.entries(piece, most, scratch) if entries.total)


def with_words(entries: Entries, words: Words, scratch: Scratch) -> Entries:
    """The entries, ordered by what their keys have after the compared bytes, then by `words`."""
    data = scratch.take("entries with words", _packed_size(entries) + 8 * entries.total, np.uint8)
    append_words(entries, words, data)
    return entries._replace(data=data, descending=False)


def packed(entries: Entries) -> Bytes:
    """A new block of the entries, in the order that they have."""
    block = np.empty(_packed_size(entries) + LONG_HEADER * entries.total, np.uint8)
    return block[: pack_entries(entries, np.arange(entries.total, dtype=np.int32), block)]


def _packed_size(entries: Entries) -> int:
    """Room enough for the entries as a block."""
    size = int(entries.table[SIZE : FIELDS * entries.total : FIELDS].sum())
    return size + SHORT_HEADER * entries.total + LONG_HEADER * (size // SHORT_SIZE) + SLACK


def _as_block(keys: Sequence[bytes]) -> list[Bytes]:
    """A run of entries that have these keys and no records."""
    if not keys:
        return []
    starts = np.cumsum([0, *map(len, keys)])
    table = np.repeat(np.diff(starts), FIELDS).astype(np.uint32)
    table[START::FIELDS] = starts[:-1]
    entries = Entries(Loaded.of(b"".join(keys)).data, table, starts, len(keys), False)
    return [packed(entries)]
