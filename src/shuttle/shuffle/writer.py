"""One map attempt's way into a shuffle: `Writer` batches its blocks, and `Pusher` sends them."""

import asyncio
import math
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, pairwise

import numpy as np
from numpy.typing import NDArray

from shuttle.errors import ClusterError, ShuttleError, StoreError, StoreFullError, UsageError
from shuttle.rpc import AskTimeoutError
from shuttle.shuffle.blocks import (
    CODECS,
    ENTRY,
    LARGE_READ,
    Buffer,
    Bytes,
    PushBatch,
    as_bytes,
    block_hashes,
    checksum,
    compress,
)
from shuttle.shuffle.handle import Far, ShuffleHandle, expect_pushes, find_new_route, find_route
from shuttle.shuffle.messages import WORKER, Commit, Destination, Holding, Route, widen
from shuttle.sizes import MIB, format_size
from shuttle.storage import AccessError

# A worker that keeps its own blocks has some of every partition, so each reader needs its index.
_MOST_WORKERS_UNGROUPED = 32
Aside = Callable[[int], AbstractContextManager[object]]

_COLUMNS = ("partition", "run", "sequence", "length", "raw_length", "checksum", "codec")
_MOST_BLOCKS_PER_BATCH = 1 << 15  # tiny blocks cost more in objects than in bytes
_LARGEST_NUMBER = (1 << 32) - 1
_SLOW_STORE = 0.5  # seconds; a shorter wait is not worth the memory of another task


@dataclass
class _BatchCopies:
    batch: PushBatch
    preferred: Destination
    holdings: list[Holding] = field(default_factory=list)
    sites: set[str] = field(default_factory=set)  # with a copy, or being sent one
    errors: dict[str, ShuttleError] = field(default_factory=dict)  # by address
    full: set[str] = field(default_factory=set)  # sites
    mute: set[str] = field(default_factory=set)  # addresses that showed no life


class Pusher:
    """Gets batches to shuffle workers: the choice of worker, credits, copies and failover."""

    def __init__(self, handle: ShuffleHandle, route: Route) -> None:
        self._handle = handle
        self._route = route
        self._noticed = handle.shuffle.settings.silence + handle.shuffle.settings.heartbeat_interval
        self._may_wait = handle.gathers
        self._waiting: dict[str, int] = {}  # the attempt, by each worker that was told it may wait

    @property
    def crosses_network(self) -> bool:
        """Whether a far writer's blocks leave its host."""
        return self._handle.is_store_remote or self._has_several_sites or not self._own()

    def address(self, batch: PushBatch) -> list[tuple[PushBatch, Destination]]:
        """Cut `batch` into requests, each with the worker that should take it."""
        route, shuffle = self._route, self._handle.shuffle
        own = self._own()
        if shuffle.aligned:
            turn = int(batch.entries["partition"][0]) % len(route.assigned)
            return [(batch, own or route.assigned[turn])]
        large = batch.nbytes * 8 >= len(batch.entries) * shuffle.settings.block_size
        few = len(route.assigned) + len(route.spares) <= _MOST_WORKERS_UNGROUPED
        far = self._handle.far
        if far and far.homes and self._has_several_sites:
            return self._to_homes(batch, far)
        if far and own and few:  # grouping is not worth a slow link
            return [(batch, own)]
        local = self._handle.local
        if local and not local.on_disk:
            # Only a batch that is large in each of its partitions gains nothing from grouping.
            large = batch.nbytes >= len(batch.partitions) * LARGE_READ
        # On a disk, small reads cost less than cutting up such a batch and sending it away.
        sliced = len(batch.entries) > 1 and batch.is_one_grouped_buffer
        ready = sliced and local and local.on_disk
        if own and (large or ready) and few and route.copies == 1:
            return [(batch, own)]
        owners = np.searchsorted(route.bounds, batch.entries["partition"], "right")
        return [
            (part if large else part.joined(), route.assigned[owner])
            for owner, part in batch.split(owners).items()
        ]

    def _to_homes(self, batch: PushBatch, far: Far) -> list[tuple[PushBatch, Destination]]:
        """Send each partition to its reader, so that it crosses the network only once."""
        healthy = self._healthy
        places = {destination.address: place for place, destination in enumerate(healthy)}
        owners = np.array(
            [places.get(far.home(p), p % len(healthy)) for p in batch.entries["partition"].tolist()]
        )
        return [(part.joined(), healthy[owner]) for owner, part in batch.split(owners).items()]

    async def deliver(self, batch: PushBatch, preferred: Destination) -> list[Holding]:
        """Store `batch` as many times as the route wants, each on another site, or else raise."""
        settings = self._handle.shuffle.settings
        delivery = _BatchCopies(batch, preferred)
        # First pass over any worker that hesitates; then wait until the master would have noticed
        # a silent one; then wait for credit from whoever still shows life.
        for patience in (settings.patience, self._noticed, settings.timeout):
            delivery.errors.clear()
            missing = range(self._route.copies - len(delivery.holdings))
            await asyncio.gather(*(self._place_copy(delivery, patience) for _ in missing))
            if delivery.errors or len(delivery.holdings) < self._route.copies:
                self._route = await find_new_route(self._handle)
            if len(delivery.holdings) >= self._route.copies:
                return delivery.holdings
        raise self._failure(delivery)

    async def hurry(self) -> None:
        """Let no push wait for others from now on."""
        self._may_wait = False
        while self._waiting:
            address, attempt = self._waiting.popitem()
            self._handle.node.ref(address, WORKER).send("hurry", attempt)

    async def _place_copy(self, delivery: _BatchCopies, patience: float) -> None:
        for address, site in self._candidates(delivery.preferred):
            if site in delivery.sites or address in delivery.errors:
                continue
            if address in delivery.mute and site in delivery.full:
                continue  # even if it woke, it would have no room
            delivery.sites.add(site)
            try:
                delivery.holdings.append(await self._push(delivery.batch, address, patience))
                return
            except ShuttleError as error:
                delivery.sites.remove(site)
                delivery.errors[address] = error
                if isinstance(error, StoreFullError):
                    delivery.full.add(site)
                elif isinstance(error, AskTimeoutError):
                    delivery.mute.add(address)
                self._handle.counters.add("failovers")
                if not isinstance(error, _NoRoomError):
                    self._handle.master.send("complain", self._handle.shuffle, address, str(error))

    async def _push(self, batch: PushBatch, address: str, patience: float) -> Holding:
        handle, nbytes = self._handle, batch.nbytes
        timeout = handle.shuffle.settings.timeout + patience
        silence = min(patience, self._noticed)
        ask = partial(handle.ask, address, patience=silence, timeout=timeout)
        travelled = address != handle.node.address
        holding: Holding | None = None
        if self._may_wait:
            self._waiting[address] = int(batch.entries["attempt"][0])
        if travelled and handle.far and nbytes <= handle.far.push_limit:
            holding = await ask("offer", batch, patience, self._may_wait)
        elif (ticket := await ask("reserve", nbytes, patience)) is not None:
            holding = await ask("push", batch, ticket, travelled, self._may_wait)
        if holding is None:
            raise _NoRoomError(f"its buffers had no room for {patience:g} s")
        handle.counters.add("bytes_pushed", nbytes)
        return holding

    @property
    def _healthy(self) -> tuple[Destination, ...]:
        return self._route.assigned + self._route.spares

    @property
    def _has_several_sites(self) -> bool:
        return len({destination.site for destination in self._healthy}) > 1

    def _own(self) -> Destination | None:
        return next((d for d in self._healthy if d.address == self._handle.node.address), None)

    def _candidates(self, preferred: Destination) -> Iterator[Destination]:
        healthy = self._healthy
        # Going on from the preferred worker spreads replicas and failovers evenly.
        start = healthy.index(preferred) if preferred in healthy else 0
        turn = healthy[start:] + healthy[:start]
        if self._handle.far and (own := self._own()):  # a replica that stays here crosses no link
            turn = turn[0], own, *turn[1:]
        return chain(turn, self._route.last_resorts)

    def _failure(self, delivery: _BatchCopies) -> ShuttleError:
        errors = delivery.errors
        what = f"{format_size(delivery.batch.nbytes)} of shuffle {self._handle.shuffle.id}"
        why = "; ".join(f"{address}: {errors[address]}" for address in list(errors)[:3])
        message = f"no worker could store {what} ({why})"
        if delivery.holdings:
            message = (
                f"only {len(delivery.holdings)} of {self._route.copies} copies of {what} could be "
                f"stored ({why}); lower shuttle.shuffle.replicas to go on with fewer"
            )
        if errors and all(isinstance(error, AccessError) for error in errors.values()):
            return AccessError(message)
        for kind in (StoreFullError, StoreError):
            if any(isinstance(error, kind) for error in errors.values()):
                return kind(message)
        return ClusterError(message)


class _NoRoomError(ClusterError):
    """A worker is healthy, but has no credit to give."""


class Writer:
    """Takes the blocks of one attempt of one map. For one thread, which must not be the loop's."""

    def __init__(
        self,
        handle: ShuffleHandle,
        map: int,
        attempt: int | None = None,
        route: Route | None = None,
    ) -> None:
        shuffle = handle.shuffle
        maps = shuffle.maps or (_LARGEST_NUMBER if shuffle.aligned else 0)
        if not 0 <= map < maps:
            raise UsageError(f"shuffle {shuffle.id} has no map {map}")
        self.map = map
        self.attempt = attempt or secrets.randbits(63) + 1  # 0 stands for no attempt
        self._handle = handle
        self._settings = settings = shuffle.settings
        # A small budget for buffers must also hold for those that have yet to reach a worker.
        share = max(settings.memory // 4, MIB) if settings.memory else math.inf
        self._request_size = min(settings.request_size, share)
        self._most_in_flight = min(settings.bytes_in_flight, share)
        self._partitions = range(map, map + 1) if shuffle.aligned else range(shuffle.partitions)
        self._totals = np.zeros((len(self._partitions), 3), np.uint64)
        self._written = np.zeros(len(self._partitions), bool)
        self._sequences: dict[tuple[int, int], int] = {}
        self._rows: list[int] = []  # for each unsent block: _COLUMNS, records, size
        self._blocks: list[Bytes] = []
        self._unsent = 0
        self._routed = Pusher(handle, route) if route else None
        self._known_codec: int | None = None if handle.far and handle.far.compress else 0
        if settings.compression != "auto":
            self._known_codec = CODECS.index(settings.compression)
        self._taken = 0
        self._pushes: deque[tuple[Future[list[Holding]], int]] = deque()
        self._in_flight = 0
        self._holdings: dict[tuple[str, str], Holding] = {}
        self._copies = 0  # the fewest that a push has had
        self._commit: Commit | None = None
        self._open = True
        if handle.far:
            expect_pushes(handle)

    @property
    def _pusher(self) -> Pusher:
        handle = self._handle
        self._routed = self._routed or Pusher(handle, handle.wait(handle.start(find_route(handle))))
        return self._routed

    @property
    def _codec(self) -> int:
        if self._known_codec is None:
            self._known_codec = CODECS.index("zstd") if self._pusher.crosses_network else 0
        return self._known_codec

    def write(
        self,
        partition: int,
        data: Buffer,
        *,
        run: int = 0,
        records: int = 0,
        size: int | None = None,
    ) -> None:
        """Add a block to a run of `partition`. `data` is not copied, so it must never change.

        `records` and `size` are the caller's own measures, and are summed into the `Totals`.
        `size` is by default the length of `data`.
        """
        if not self._open:
            raise self._over()
        partition = int(partition)
        if partition not in self._partitions or not 0 <= run <= _LARGEST_NUMBER:
            raise UsageError(
                f"map {self.map} of shuffle {self._handle.shuffle.id} "
                f"cannot write run {run} of partition {partition}"
            )
        block = as_bytes(data)
        raw_length = len(block)
        block, codec = compress(block, self._codec) if self._codec else (block, 0)
        sequence = self._sequences.get((partition, run), 0)
        self._sequences[partition, run] = sequence + 1
        self._rows += partition, run, sequence, len(block), raw_length, checksum(block), codec
        self._rows += records, raw_length if size is None else size
        self._blocks.append(block)
        self._unsent += len(block)
        if self._unsent >= self._request_size or len(self._blocks) >= _MOST_BLOCKS_PER_BATCH:
            self._flush()

    def write_slices(
        self, data: Bytes, edges: NDArray[np.int64], records: NDArray[np.int64], *, run: int
    ) -> None:
        """`write` each `data[edges[p] : edges[p + 1]]` that is not empty to partition p, quickly.

        `edges` go from 0 to the end of `data`. Nothing else may be written to this `run`.
        """
        lengths = np.diff(edges)
        partitions = np.flatnonzero(lengths)
        spans = pairwise([*edges[partitions].tolist(), len(data)])
        plain = self._open and not self._codec and not self._handle.shuffle.aligned
        if not (plain and 0 < len(data) <= self._request_size) or (
            len(lengths) > len(self._partitions)
        ):
            for partition, (start, stop) in zip(partitions.tolist(), spans, strict=True):
                self.write(partition, data[start:stop], run=run, records=int(records[partition]))
            return
        self._flush()
        view, rows = data.data, np.zeros((len(_COLUMNS) + 2, len(partitions)), np.uint64)
        column = dict(zip((*_COLUMNS, "records", "size"), rows, strict=True))
        column["partition"][:], column["run"][:] = partitions, run
        column["length"][:] = column["raw_length"][:] = column["size"][:] = lengths[partitions]
        column["checksum"][:] = [checksum(view[start:stop]) for start, stop in spans]
        column["records"][:] = records[partitions]
        self._push(rows.T, [data])

    def finish(self, aside: Aside = nullcontext) -> Commit:
        """Wait until every block is durable. The attempt counts once the master has the result.

        A wait for a slow link is made within `aside`, which is told how many bytes were written:
        the blocks on their way may keep all of those alive.
        """
        if self._commit is None:
            if not self._open:
                raise self._over()
            self._flush()
            self._open = False
            self._collect(math.inf)
            with aside(self._taken) if self._is_held_up() else nullcontext():
                self._let_gather()
                self._collect(0)
            rows = np.flatnonzero(self._written)
            self._commit = Commit(
                shuffle=self._handle.shuffle.id,
                epoch=self._handle.shuffle.epoch,
                map=self.map,
                attempt=self.attempt,
                holdings=tuple(self._holdings.values()),
                partitions=(rows + self._partitions.start).astype(np.uint32),
                totals=self._totals[rows],
                copies=self._copies,
            )
        return self._commit

    def commit(self, *, repair: bool = False) -> bool:
        """Finish, and tell the master. Gives whether this attempt is the map's winner."""
        return bool(self._handle.ask_master("commit", self.finish(), repair))

    def abort(self) -> None:
        """Give up, unless finished. What is in the store stays there unread until the end."""
        self._open = False
        self._rows, self._blocks = [], []
        while self._pushes:
            self._pushes.pop()[0].cancel()
        if self._handle.local and self._commit is None:
            self._handle.local.memory.discard(self.attempt)

    def _is_held_up(self) -> bool:
        """Whether the pushes in flight are on a slow link. It may wait a while to find out."""
        handle, pushes = self._handle, [push for push, _ in self._pushes]
        if pushes and handle.gathers:
            return True
        if pushes and handle.far:
            return self._pusher.crosses_network
        deadline = time.monotonic() + _SLOW_STORE
        return handle.is_store_remote and not all(
            handle.wait_for_any([push], deadline - time.monotonic()) for push in pushes
        )

    def _let_gather(self) -> None:
        """Wait for the pushes for as long as the worker has other work for all its threads."""
        handle, pushes = self._handle, [push for push, _ in self._pushes]
        if handle.local and handle.gathers and pushes:
            threads = handle.local.threads
            idle = handle.start(threads.until_idle(threads.caller()))
            try:
                for push in pushes:
                    handle.wait_for_any([push, idle])
            finally:
                idle.cancel()

    def _flush(self) -> None:
        if blocks := self._blocks:
            rows = np.array(self._rows, np.uint64).reshape(len(blocks), -1)
            self._rows, self._blocks, self._unsent = [], [], 0
            self._push(rows, blocks)

    def _push(self, rows: NDArray[np.uint64], buffers: list[Bytes]) -> None:
        self._open = False  # and so it stays if these blocks go astray, which rules out a commit
        batch = self._counted(rows, buffers)
        local, holding = self._handle.local, None
        if local and self._settings.in_memory:
            holding = local.keep(batch) if self._handle.gathers else local.put(batch)
        if holding:
            widen(self._holdings, [holding])
            self._handle.counters.add("bytes_pushed", batch.nbytes)
        else:
            self._send(batch)
        self._open = True

    def _counted(self, rows: NDArray[np.uint64], buffers: list[Bytes]) -> PushBatch:
        entries = np.zeros(len(rows), ENTRY)
        entries["map"], entries["attempt"] = self.map, self.attempt
        for column, name in enumerate(_COLUMNS):
            entries[name] = rows[:, column]
        places = entries["partition"] - np.uint32(self._partitions.start)
        totals = np.column_stack([rows[:, len(_COLUMNS) :], block_hashes(entries)])
        np.add.at(self._totals, places, totals)
        self._written[places] = True
        self._taken += int(entries["raw_length"].sum())
        return PushBatch(entries, buffers)

    def _send(self, batch: PushBatch) -> None:
        handle = self._handle
        try:
            pusher = self._pusher
        except StoreFullError as error:
            raise StoreFullError(f"no room for {format_size(batch.nbytes)}, as {error}") from None
        for request, destination in pusher.address(batch):
            nbytes = request.nbytes
            self._collect(self._most_in_flight - nbytes)
            self._pushes.append((handle.start(pusher.deliver(request, destination)), nbytes))
            self._in_flight += nbytes

    def _collect(self, most: float) -> None:
        """Collect the pushes that are done, and wait until at most `most` bytes are in flight."""
        pushes = self._pushes
        while pushes and (most <= 0 or self._in_flight > most or pushes[0][0].done()):
            push, nbytes = pushes.popleft()
            self._in_flight -= nbytes
            if self._handle.gathers and not push.done():
                self._handle.start(self._pusher.hurry())
            holdings = self._handle.wait(push)
            self._copies = min(self._copies or len(holdings), len(holdings))
            widen(self._holdings, holdings)

    def _over(self) -> ClusterError:
        return ClusterError(
            f"this attempt of map {self.map} of shuffle {self._handle.shuffle.id} "
            "has finished, failed or been aborted"
        )
