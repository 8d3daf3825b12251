"""Keeping one record of each group, for `uniq` and `--unique-by`, by hashing rather than sorting.

`GroupSorter` combines the repeats within each chunk, and sends each group to the partition of its
hash. It then reduces each partition to one item a group, and those are sorted like any input: by
`KeptSorter`, or as the records that `Format.with_counts` makes of them.

Where the sort's own keys start with those of the groups, `AdjacentSorter` needs no hashing.
"""

import itertools
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeAlias

import numpy as np

from shuttle.buffers import new_bytes
from shuttle.kernels.jit import Bytes, Words
from shuttle.kernels.scratch import SLACK, Scratch
from shuttle.sizes import MIB
from shuttle.sorting.chunks import Loaded
from shuttle.sorting.kernels import groups as kernels
from shuttle.sorting.kernels.entries import FIELDS, PADDING, Entries
from shuttle.sorting.kernels.groups import FILLED, GROUPS, HASHES, REPEATS, HashTable
from shuttle.sorting.kernels.merge import MergeState, start_merge
from shuttle.sorting.kernels.sort import GREATEST
from shuttle.sorting.keys.random import secrets_of
from shuttle.sorting.sorters import Block, SortedRun, Splitter, UnfitError
from shuttle.sorting.sorters.entries import BATCH, EntrySorter, entries_of, with_words
from shuttle.sorting.writers import in_pieces

Items: TypeAlias = Iterator[tuple[Entries, Words]]

RECORD_BITS = 40  # a record's place is its chunk's index and, in this many bits, its own
LARGE_BATCH = 4 * BATCH  # each batch of a table costs many calls
_JOINED = MIB  # of blocks, which are often small
_FIRST_SLOTS = 1 << 14
# Once a chunk has shown this many groups with few repeats, it combines only into those. The table
# then stays in cache, and the commonest groups, which would make a partition large, are in it.
_FIRST_GROUPS, _GROUPS_A_REPEAT = 1 << 16, 4
_MOST_REPEATS = 8  # records a group, in a sample; with more, hashing them beats sorting them


@dataclass(frozen=True, kw_only=True)
class GroupSorter(EntrySorter):
    """Its runs are in input order, and its hash table takes about `run_size` bytes."""

    name = "groups"

    seed: int
    partitions: int

    def splitters(self, sample: bytes, partitions: int, chunks: int) -> list[Splitter]:
        return [Splitter(hashes_of(i, self.partitions).start, 0) for i in range(1, self.partitions)]

    def sort(
        self, chunk: Iterable[Loaded], index: int, splitters: Sequence[Splitter]
    ) -> Iterator[SortedRun]:
        groups = _Groups(self, len(splitters) + 1)
        for entries, numbers in self._numbered(chunk, index):
            if self.format.counted and (repeats := int(numbers.sum()) - entries.total):
                yield SortedRun([], repeats, repeats)  # the format has already combined these
            for _ in groups.add(entries, numbers, range(HASHES)):
                yield groups.emptied()
            has_few_repeats = groups.count > max(_FIRST_GROUPS, _GROUPS_A_REPEAT * groups.repeats)
            groups.is_frozen |= has_few_repeats
        if groups.count:
            yield groups.emptied()

    def _numbered(self, chunk: Iterable[Loaded], index: int) -> Items:
        place, scratch = index << RECORD_BITS, Scratch()
        for piece in chunk:
            for entries in entries_of(self.format, [piece], scratch, LARGE_BATCH):
                numbers = np.arange(place, place + entries.total)
                if self.format.counted:
                    weights = self.format.weights(piece)
                    numbers[:] = 1 if weights is None else weights[entries.starts[: entries.total]]
                place += entries.total
                yield entries, numbers

    def reduce(
        self, read: Callable[[], Iterable[Bytes]], items: int, hashes: range, scratch: Scratch
    ) -> Generator[Loaded, None, int]:
        """What stands for each group with these `hashes`, among the `items` that `read` gives.

        If those groups outgrow the table, it reads again for each share of them. Returns the
        repeats that it dropped.
        """
        groups, pending, repeats = _Groups(self, 1, scratch, items), [hashes], 0
        while pending:
            wanted, seen = pending.pop(), 0
            joined = in_pieces((block[:-PADDING] for block in read()), _JOINED)
            batches = (each for own in joined for each in _items(own.data, own.size, scratch))
            for entries, numbers in batches:
                seen += entries.total
                if any(groups.add(entries, numbers, wanted)):
                    shares = min(math.ceil(1.25 * items / seen), len(wanted))
                    pending += [_share(wanted, i, shares) for i in range(shares)]
                    break
            else:
                repeats += groups.repeats
                yield from self._pieces(groups.items, scratch)
            groups.clear()
        return repeats

    def _pieces(self, items: Loaded, scratch: Scratch) -> Iterator[Loaded]:
        if not self.format.counted:
            yield items
            return
        for entries, counts in _items(items.data, items.size, scratch):
            yield self.format.with_counts(entries, counts, scratch)


@dataclass(frozen=True)
class KeptSorter(EntrySorter):
    """Sorts the items that stand for groups, by their ranks and then their places in the input."""

    name = "kept"

    def sort(
        self, chunk: Iterable[Loaded], index: int, splitters: Sequence[Splitter]
    ) -> Iterator[SortedRun]:
        if self.format.group_keys or self.top:
            return super().sort(chunk, index, splitters)
        # With no ranks, the first of each group was kept, so a piece is in order as it is.
        ends = [*(int.from_bytes(each.key) for each in splitters), GREATEST]
        return (self._as_run(piece, ends) for piece in chunk)

    def _as_run(self, piece: Loaded, ends: Sequence[int]) -> SortedRun:
        """`ends` has the first place that is beyond each partition."""
        size = piece.size + piece.size // 64  # a key may turn a short header into a long one
        out = new_bytes(size + PADDING * (size // self.block_size + len(ends)) + SLACK)
        blocks, at = [], 0
        for partition, end in enumerate(ends):
            while True:
                at, filled, records, size = kernels.pack_places(
                    piece.data, at, piece.size, end, out, self.block_size
                )
                if not records:
                    break
                out[filled : filled + PADDING] = 0
                blocks.append(Block(out[: filled + PADDING], records, size, partition))
                out = out[filled + PADDING :]
        return SortedRun(blocks, sum(block.records for block in blocks), 0)

    def _entries(self, chunk: Iterable[Loaded], index: int, scratch: Scratch) -> Iterator[Entries]:
        for piece in chunk:
            for entries, places in _items(piece.data, piece.size, scratch):
                yield with_words(entries, places, scratch)


@dataclass(frozen=True)
class AdjacentSorter(EntrySorter):
    """Sorts by ranks that bring each group together, and keeps its first: see `rank_first`."""

    name = "adjacent"

    def fitted(self, sample: bytes) -> Self:
        plain = EntrySorter(self.format, self.run_size, self.block_size)
        sorter = replace(self, format=plain.fitted(sample).format)
        keys = sorter._sample_keys(Loaded.of(sample))
        if _MOST_REPEATS * len(set(keys)) < len(keys):
            raise UnfitError
        return sorter

    def _entries(self, chunk: Iterable[Loaded], index: int, scratch: Scratch) -> Iterator[Entries]:
        has_cells = self.format.framing.is_table
        spare = scratch.take("integer key", 2 * kernels.LONGEST_PREFIX, np.uint8)
        for entries in entries_of(self.format, chunk, scratch, LARGE_BATCH):
            if not kernels.rank_first(entries, has_cells, self.format.marks_strings, spare):
                raise UnfitError
            yield entries._replace(descending=False)

    def _start_merge(self, runs: int, keep_keys: bool) -> MergeState:
        return start_merge(runs, False, True, keep_keys, True)

    def _sample_key(self, entries: Entries, row: int) -> bytes:
        """Only what tells the group, so that no splitter parts one."""
        key = entries.compared(row)
        return key[: entries.data[int(entries.table[FIELDS * row]) + len(key)]]

    @property
    def _keys_descend(self) -> bool:
        return False


def hashes_of(partition: int, partitions: int) -> range:
    """The low halves of the hashes that go to a partition."""
    return _share(range(HASHES), partition, partitions)


def _share(hashes: range, index: int, shares: int) -> range:
    return hashes[-(-len(hashes) * index // shares) : -(-len(hashes) * (index + 1) // shares)]


def _items(data: Bytes, size: int, scratch: Scratch) -> Items:
    """The entries of the items in `data[:size]` and their numbers, a batch at a time."""
    table = scratch.take("items", FIELDS * BATCH, np.uint32)
    numbers = scratch.take("item numbers", BATCH, np.int64)
    at = 0
    while at < size:
        count, at = kernels.describe_items(data, at, size, BATCH, table, numbers)
        if count:
            yield Entries(data, table, numbers, count, False), numbers


def _no_slots(count: int) -> Words:
    slots = new_bytes(8 * count)
    slots[:] = 0
    return slots.view(np.int64)


class _Groups:
    """A hash table that grows up to its sorter's `run_size`."""

    def __init__(
        self,
        sorter: GroupSorter,
        partitions: int,
        scratch: Scratch | None = None,
        expected: int = 0,
    ) -> None:
        self.is_frozen = False
        self._secrets, self._scratch = secrets_of(sorter.seed), scratch or Scratch()
        self._room = sorter.run_size
        self._table = HashTable(
            slots=_no_slots(
                max(1 << min(expected, self._room // 128).bit_length() + 1, _FIRST_SLOTS)
            ),
            items=self._scratch.take("groups", self._room, np.uint8),
            partitions=self._scratch.take("homes", self._room // kernels.ITEM_OVERHEAD, np.int32),
            totals=np.zeros(2 * partitions, np.int64),
            state=np.zeros(4, np.int64),
            counting=sorter.format.counted,
        )

    @property
    def count(self) -> int:
        return int(self._table.state[GROUPS])

    @property
    def repeats(self) -> int:
        return int(self._table.state[REPEATS])

    @property
    def items(self) -> Loaded:
        return Loaded(self._table.items, int(self._table.state[FILLED]))

    def add(self, entries: Entries, numbers: Words, wanted: range) -> Iterator[bool]:
        """Add the entries with `wanted` hashes. It yields when it is full, and must be cleared."""
        hashes, row = self._scratch.take("hashes", entries.total, np.int64), 0
        kernels.hash_entries(entries, self._secrets, hashes)
        ends = wanted.start, wanted.stop
        while True:
            table = self._table
            row = kernels.add_entries(
                table, entries, hashes, numbers, row, ends, self._room, self.is_frozen
            )
            if row == entries.total:
                return
            if 2 * self.count >= len(table.slots):
                more = len(table.slots) * (4 if 64 * len(table.slots) < self._room // 8 else 2)
                self._table = table._replace(slots=_no_slots(more))
                kernels.move_slots(table.slots, self._table.slots)
            elif self.count > 1 and len(wanted) > 1:
                yield True
            else:  # no share of the hashes would be smaller
                self._grow()

    def emptied(self) -> SortedRun:
        """The items as a run with one block for each partition. This clears the table."""
        records, sizes = self._table.totals.reshape(-1, 2).T
        edges = np.append(0, np.cumsum((sizes + PADDING) * (sizes > 0)))
        out = new_bytes(int(edges[-1]) + SLACK)
        kernels.scatter_items(self._table, edges.copy(), out)
        blocks = [
            Block(out[start:end], int(records[i]), end - start - PADDING, i)
            for i, (start, end) in enumerate(itertools.pairwise(edges.tolist()))
            if end > start
        ]
        for block in blocks:
            block.data[-PADDING:] = 0
        run = SortedRun(blocks, int(records.sum()) + self.repeats, self.repeats)
        self.clear()
        return run

    def clear(self) -> None:
        self.is_frozen = False
        for array in (self._table.slots, self._table.totals, self._table.state):
            array[:] = 0

    def _grow(self) -> None:
        self._room *= 2
        table = self._table
        self._table = table._replace(
            items=np.resize(table.items, self._room + SLACK),
            partitions=np.resize(table.partitions, self._room // kernels.ITEM_OVERHEAD + 1),
        )
