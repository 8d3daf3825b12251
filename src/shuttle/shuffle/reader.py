"""One partition's way out of a shuffle: find its blocks, fetch them, and verify them."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shuttle.errors import ClusterError, DataLostError, ShuttleError, StoreError
from shuttle.shuffle.blocks import Bytes, Entries, block_hashes, checksum, decompress
from shuttle.shuffle.handle import ShuffleHandle
from shuttle.shuffle.messages import ReadPlan
from shuttle.shuffle.segments import LOCATED, is_in_memory, joined_rows
from shuttle.sizes import MIB
from shuttle.storage.prefetch import Window

_MOST_REQUESTS = 64
_LARGEST_REQUEST = 8 * MIB  # several at once are quicker than one that is larger
RunChoice = Callable[[NDArray[np.int64], NDArray[np.int64]], NDArray[np.bool_]]
"""Given the map and the run of each block, it says which to read."""

_FIELDS = ["segment", "offset", "length", "checksum", "codec"]
_empty: Callable[..., Any] = partial(np.empty, dtype=np.uint8)


@dataclass(frozen=True)
class BlockOrigin:
    """A folder, and the workers to read it through. With none, this process can reach it."""

    folder: str
    addresses: tuple[str, ...] = ()

    async def fetch(
        self, handle: ShuffleHandle, segment: int, offset: int, length: int, patient: bool = False
    ) -> Bytes:
        request = self.folder, segment, offset, length
        if handle.local and not self.addresses:
            return await handle.local.fetch(*request)
        stored: Bytes = await handle.ask_site(self.addresses, "read", *request, patient=patient)
        return stored


class Copies:
    """Blocks of winning attempts by (map, run, sequence); copies of one in the order found."""

    def __init__(self, plan: ReadPlan) -> None:
        self.origins: list[BlockOrigin] = []
        self.rows: Entries = np.empty(0, LOCATED)
        self.origin_of = np.empty(0, np.intp)
        self.hashes = np.empty(0, np.uint64)
        self.dropped = 0  # blocks of attempts that lost
        self.troubles: list[str] = []  # why some places could not be searched
        self._plan = plan

    def add(self, found: dict[str, Entries], addresses: tuple[str, ...] = ()) -> None:
        numbers = np.arange(len(found)) + len(self.origins)
        self.origins += [BlockOrigin(folder, addresses) for folder in found]
        rows = joined_rows([self.rows, *found.values()])
        origin_of = np.r_[self.origin_of, np.repeat(numbers, [*map(len, found.values())] or 0)]
        order = np.lexsort((rows["sequence"], rows["run"], rows["map"]))
        order = order[self._plan.winners.made(rows)[order]]
        self.dropped += len(rows) - len(order)
        self.rows, self.origin_of = rows.take(order), origin_of[order]
        self.hashes = block_hashes(self.rows)

    def firsts(self) -> NDArray[np.intp]:
        """The row of one copy of each block."""
        fresh = np.ones(len(self.hashes), bool)
        fresh[1:] = self.hashes[1:] != self.hashes[:-1]
        return np.flatnonzero(fresh)

    @property
    def complete(self) -> bool:
        """Whether these are exactly the blocks that were committed."""
        return int(self.hashes[self.firsts()].sum()) == self._plan.digest

    async def add_remote(
        self, handle: ShuffleHandle, partition: int, refresh: bool, spares: bool
    ) -> None:
        """Ask the other sites, until complete unless `spares` are wanted too."""
        own = handle.local.site if handle.local else None
        request = self._plan.folders, partition, refresh

        async def locate(addresses: tuple[str, ...]) -> None:
            try:
                self.add(await handle.ask_site(addresses, "locate", *request), addresses)
            except ShuttleError as error:
                self.troubles.append(str(error))

        others = (addresses for site, addresses in self._plan.sites.items() if site != own)
        asking = {asyncio.create_task(locate(addresses)) for addresses in others}
        try:
            while asking and (spares or not self.complete):
                done, asking = await asyncio.wait(asking, return_when=asyncio.FIRST_COMPLETED)
                await asyncio.gather(*done)
        finally:
            for task in asking:
                task.cancel()


def find_copies(
    handle: ShuffleHandle,
    partition: int,
    *,
    refresh: bool,
    spares: bool = False,
    plan: ReadPlan | None = None,
) -> Copies:
    """Look for `partition` nearby and then further off. `refresh` distrusts cached listings."""
    plan = plan or handle.ask_master("plan", handle.shuffle, partition, refresh, not handle.local)
    copies = Copies(plan)
    if handle.local:
        try:
            copies.add(handle.local.locate(plan.folders, partition, refresh))
        except ShuttleError as error:
            copies.troubles.append(str(error))
    if spares or not copies.complete:
        handle.wait(handle.start(copies.add_remote(handle, partition, refresh, spares)))
    return copies


@dataclass(eq=False)
class _Extent:
    """Blocks that lie end to end in a segment."""

    origin: BlockOrigin
    segment: int
    offset: int
    size: int
    rank: int  # how soon the first of them is needed
    untaken: set[int]  # their rows
    future: Future[Bytes] | None = None


class ReadAhead:
    """Fetches far blocks through a `Window`, joining neighbours into one request.

    `rows` are the rows of `copies` to fetch, in the order in which they will probably be taken.
    """

    def __init__(self, handle: ShuffleHandle, copies: Copies, rows: NDArray[np.intp]) -> None:
        self._handle = handle
        self._copies = copies
        self._budget = (
            handle.local.read_ahead if handle.local else handle.shuffle.settings.read_ahead
        )
        self._last_row = -2
        self._reserve = 0  # of the budget, for blocks that are needed sooner than was expected
        extents = self._extents(rows)
        self._extent_of = {row: extent for extent in extents for row in extent.untaken}
        fitting = (extent for extent in extents if extent.size <= self._budget - self._reserve)
        self._window = Window(sorted(fitting, key=lambda extent: extent.rank))
        self._failed: dict[BlockOrigin, ClusterError] = {}

    def _extents(self, rows: NDArray[np.intp]) -> list[_Extent]:
        entries, origins = self._copies.rows[rows], self._copies.origin_of[rows]
        ranks = np.lexsort((entries["offset"], entries["segment"], origins))
        places = entries[["segment", "offset", "length"]][ranks].tolist()
        # An extent is held until its last block is taken. Unless all fit, it has only blocks that
        # are needed at about the same time, or else a few runs would take the whole budget.
        lengths, quarter = entries["length"].astype(np.int64), max(self._budget // 4, 1)
        fits = lengths.sum() <= self._budget
        turns = np.zeros_like(lengths) if fits else (np.cumsum(lengths) - lengths) // quarter
        self._reserve = 0 if fits else quarter
        largest = min(quarter, _LARGEST_REQUEST)
        extents: list[_Extent] = []
        for rank, (segment, offset, length) in zip(ranks.tolist(), places, strict=True):
            origin, row = self._copies.origins[origins[rank]], int(rows[rank])
            last = extents[-1] if extents else None
            if (
                last
                and (last.origin, last.segment) == (origin, segment)
                and last.offset + last.size == offset
                and last.size + length <= largest
                and turns[last.rank] == turns[rank]
                and not is_in_memory(origin.folder)
            ):
                last.size += length
                last.rank = min(last.rank, rank)
                last.untaken.add(row)
            else:
                extents.append(_Extent(origin, segment, offset, length, rank, {row}))
        return extents

    def begin(self, least: int) -> None:
        """Start on the first blocks before any is taken, if there are `least` bytes to fetch."""
        if sum(extent.size for extent in self._window.waiting) >= least:
            # Until it has a thread, a reader has only what its slot was charged.
            self._top_up(self._handle.shuffle.settings.read_ahead)

    def take(self, row: int, origin: BlockOrigin, segment: int, offset: int, length: int) -> Bytes:
        """The stored bytes of a block, fetched now unless they were fetched ahead."""
        if origin in self._failed:  # not worth another wait for each of its blocks
            self._pass(row)
            raise self._failed[origin].with_traceback(None)
        self._top_up()
        extent = self._extent_of.get(row)
        if extent and extent.future is None:
            self._catch_up(row)
        self._last_row = row
        try:
            if extent is None or extent.future is None:
                fetch = origin.fetch(self._handle, segment, offset, length)
                return self._handle.wait(self._handle.start(fetch))
            data = self._handle.wait(extent.future)
            if len(data) != extent.size:
                raise StoreError(f"a read of folder {origin.folder} came back short")
            block = data[offset - extent.offset :][:length]
            # A view would keep the whole extent alive after it has left the budget.
            return block if length == extent.size else block.copy()
        except ClusterError as error:
            self._failed[origin] = error
            raise
        finally:
            self._pass(row)

    def _pass(self, row: int) -> None:
        if extent := self._extent_of.pop(row, None):
            extent.untaken.remove(row)
            if not extent.untaken:
                if extent.future:
                    extent.future.cancel()
                self._window.release(extent)
                self._top_up()

    def _top_up(self, most: int | None = None) -> None:
        window, most = self._window, min(most or self._budget, self._budget - self._reserve)
        while len(window.held) < _MOST_REQUESTS and (extent := window.next(most)):
            if extent.origin in self._failed:
                window.release(extent)
            else:
                self._start(extent)

    def _catch_up(self, row: int) -> None:
        """Fetch a block that is needed early, and those after it if a run is being read through."""
        for wanted in range(row, row + (_MOST_REQUESTS if row == self._last_row + 1 else 1)):
            extent = self._extent_of.get(wanted)
            if extent and not extent.future:
                if self._window.nbytes + extent.size > self._budget:
                    return
                self._start(extent)

    def _start(self, extent: _Extent) -> None:
        place = extent.segment, extent.offset, extent.size
        extent.future = self._handle.start(extent.origin.fetch(self._handle, *place))
        self._window.hold(extent)


@dataclass(frozen=True, slots=True)
class Run:
    """The blocks that one map wrote to one run of a partition, in their order.

    Each block has been verified. It is valid until the next is taken, and must not be changed.
    """

    map: int
    run: int
    _blocks: Callable[[], Iterator[Bytes]]

    def __iter__(self) -> Iterator[Bytes]:
        return self._blocks()


class Reader:
    """Gives the committed blocks of one partition, all or none. For one thread, not the loop's."""

    def __init__(self, handle: ShuffleHandle, partition: int, plan: ReadPlan | None = None) -> None:
        self.partition = int(partition)
        self._handle = handle
        self._plan = plan
        self._copies: Copies | None = None
        self._begun: list[Run] | None = None

    def look_ahead(self, least: int) -> None:
        """Prepare `runs` for a thread that comes later. Start to fetch if `least` bytes are far."""
        self._begun = self._runs(None, side_by_side=True, begin_at=least)

    def runs(self, maps: range | None = None) -> list[Run]:
        """The runs of the winning attempts of `maps`, by (map, run), to be read side by side."""
        return self._runs(maps, side_by_side=True)

    def blocks(self) -> Iterator[Bytes]:
        """All blocks, by (map, run, sequence). Each is valid until the next is taken."""
        return (block for run in self._runs(None, side_by_side=False) for block in run)

    def batches(
        self, size: int, chosen: RunChoice | None = None, allocate: Callable[[int], Bytes] = _empty
    ) -> Iterator[tuple[Bytes, NDArray[np.int64]]]:
        """As `blocks`, but end to end in a buffer of about `size` bytes, with the edges of each."""
        copies = self._copies = self._copies or self._reconcile()
        rows = copies.firsts()
        if chosen:
            rows = rows[chosen(*(copies.rows[f][rows].astype(np.int64) for f in ("map", "run")))]
        if not len(rows):
            return
        fetcher = _BlockReads(self._handle, self.partition, copies, rows, rows)
        lengths = copies.rows["raw_length"][rows].astype(np.int64)
        edges = np.concatenate([[0], np.cumsum(lengths)])
        buffer = allocate(min(edges[-1], max(size, lengths.max())))
        start = 0
        while start < len(rows):
            stop = int(edges.searchsorted(edges[start] + len(buffer), "right")) - 1
            within = edges[start : stop + 1] - edges[start]
            fetcher.fill(start, stop, buffer.data, within.tolist())
            yield buffer[: within[-1]], within
            start = stop

    def _reconcile(self) -> Copies:
        copies = find_copies(self._handle, self.partition, refresh=False, plan=self._plan)
        if not copies.complete:
            copies = find_copies(self._handle, self.partition, refresh=True)
        if not copies.complete:
            raise _lost(
                self._handle, self.partition, "; ".join(copies.troubles) or "some are missing"
            )
        spare = len(copies.rows) - len(copies.firsts())
        self._handle.counters.add("duplicates_dropped", copies.dropped + spare)
        return copies

    def _runs(
        self, maps: range | None, side_by_side: bool, begin_at: int | None = None
    ) -> list[Run]:
        begun, self._begun = self._begun, None
        if begun is not None and maps is None:
            return begun
        copies = self._copies = self._copies or self._reconcile()
        rows = copies.firsts()
        if maps is not None:
            rows = rows[np.isin(copies.rows["map"][rows], np.array(maps))]
        if not len(rows):
            return []
        entries = copies.rows[rows]
        starts = np.flatnonzero(entries["sequence"] == 0)
        counts = np.diff(starts, append=len(rows))
        progress = entries["sequence"] / np.repeat(counts, counts)
        expected = rows[np.argsort(progress, kind="stable")] if side_by_side else rows
        fetcher = _BlockReads(self._handle, self.partition, copies, rows, expected)
        if begin_at is not None:
            fetcher.ahead.begin(begin_at)
        return [
            Run(map, run, partial(fetcher.blocks, start, stop, largest))
            for (map, run), largest, (start, stop) in zip(
                entries[["map", "run"]][starts].tolist(),
                np.maximum.reduceat(entries["raw_length"], starts).tolist(),
                pairwise([*starts.tolist(), len(rows)]),
                strict=True,
            )
        ]


class _BlockReads:
    """Reads and verifies the `rows` of `copies`, turning to other copies where one is bad."""

    def __init__(
        self,
        handle: ShuffleHandle,
        partition: int,
        copies: Copies,
        rows: NDArray[np.intp],
        expected: NDArray[np.intp],
    ) -> None:
        self._handle = handle
        self._partition = partition
        self._copies = copies
        self._rows = rows
        self._fields = copies.rows.take(rows)[_FIELDS]
        self._origin_of = copies.origin_of[rows]
        local = handle.local
        self._near = [
            bool(local and not o.addresses and local.is_near(o.folder)) for o in copies.origins
        ]
        far = ~np.array(self._near)[copies.origin_of[expected]]
        self.ahead = ReadAhead(handle, copies, expected[far])
        self._are_plain_files = not (
            far.any()
            or self._fields["codec"].any()
            or any(is_in_memory(origin.folder) for origin in copies.origins)
        )
        self._spares: Copies | None = None
        self._unreachable: set[BlockOrigin] = set()

    def fill(self, start: int, stop: int, buffer: memoryview, edges: list[int]) -> None:
        """Put the blocks between these `edges` of `buffer`."""
        targets = [buffer[first:end] for first, end in pairwise(edges)]
        if self._are_plain_files and (local := self._handle.local):
            fields, folders = self._fields[start:stop], [o.folder for o in self._copies.origins]
            sources = [folders[number] for number in self._origin_of[start:stop].tolist()]
            with suppress(StoreError):  # `blocks` then finds the bad one, and another copy
                local.read_from_disk(
                    sources, fields["segment"].tolist(), fields["offset"].tolist(), targets
                )
                if list(map(checksum, targets)) == fields["checksum"].tolist():
                    self._handle.counters.add("bytes_read", edges[-1])
                    return
        largest = max(map(len, targets))
        for target, block in zip(targets, self.blocks(start, stop, largest), strict=True):
            target[:] = block.data

    def blocks(self, start: int, stop: int, largest: int) -> Iterator[Bytes]:
        """Stored blocks share one buffer."""
        local, buffer, total = self._handle.local, None, 0
        numbers, fields = self._origin_of[start:stop].tolist(), self._fields[start:stop].tolist()
        for place, number, entry in zip(range(start, stop), numbers, fields, strict=True):
            segment, offset, length, expected, codec = entry
            origin = self._copies.origins[number]
            try:
                if not (local and self._near[number]):
                    block = self.ahead.take(int(self._rows[place]), origin, segment, offset, length)
                elif is_in_memory(origin.folder):
                    block = local.memory.block(segment, offset)
                else:
                    if buffer is None:
                        buffer = np.empty(largest, np.uint8)
                    block = buffer[:length]
                    local.read_into(origin.folder, segment, offset, block)
                self._verify(block, expected)
            except (StoreError, ClusterError) as error:
                block = self._recover(int(self._rows[place]), origin, error)
            total += length
            yield decompress(block, codec) if codec else block
        self._handle.counters.add("bytes_read", total)

    def _verify(self, block: Bytes, expected: int) -> None:
        if checksum(block) != expected:
            self._handle.counters.add("checksum_failures")
            raise _ChecksumError("a block does not match its checksum")

    def _recover(self, row: int, failed: BlockOrigin, error: ShuttleError) -> Bytes:
        """The block from another copy that is known, or else from any that a new search finds."""
        handle, wanted = self._handle, self._copies.hashes[row]
        errors = [(failed, error)]
        for search in (False, True):
            if search:
                self._spares = find_copies(handle, self._partition, refresh=True, spares=True)
            spares = self._spares or self._copies
            self._unreachable.update(o for o, why in errors if isinstance(why, ClusterError))
            rows = np.flatnonzero(spares.hashes == wanted).tolist()
            choices = [(spares.origins[spares.origin_of[i]], spares.rows[_FIELDS][i]) for i in rows]
            for origin, entry in sorted(choices, key=lambda choice: choice[0] in self._unreachable):
                if not search and (origin == failed or origin in self._unreachable):
                    continue
                segment, offset, length, expected, _ = entry.item()
                try:
                    fetch = origin.fetch(handle, segment, offset, length, patient=search)
                    block: Bytes = handle.wait(handle.start(fetch))
                    self._verify(block, expected)
                    return block
                except (StoreError, ClusterError) as failure:
                    errors.append((origin, failure))
        # Whatever took a whole segment away has hit other maps too, so that takes an audit.
        corrupt = any(isinstance(why, _ChecksumError) for _, why in errors)
        map = int(self._copies.rows["map"][row])
        raise _lost(handle, self._partition, f"{error} (map {map})", (map,) if corrupt else ())


class _ChecksumError(StoreError):
    pass


def _lost(
    handle: ShuffleHandle, partition: int, why: str, maps: tuple[int, ...] = ()
) -> DataLostError:
    id = handle.shuffle.id
    return DataLostError(f"lost blocks of partition {partition} of shuffle {id}: {why}", id, maps)
