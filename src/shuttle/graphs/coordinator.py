"""Follows the shuffles of lazy graphs, and those that users open, on the scheduler.

A graph's shuffle opens when its barrier arrives, and ends when Dask forgets the barrier. Each
commit cuts its map from the barrier, so that the loss of a worker does not make Dask run it again.
Only `recovery` does that, when blocks are gone.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any, Protocol

from dask.typing import Key
from distributed import Scheduler

from shuttle import rpc
from shuttle._dask import graphs, lineage
from shuttle._dask.core import listen, release, task_error
from shuttle.errors import DataLostError, ShuttleError
from shuttle.graphs import stragglers
from shuttle.graphs.metadata import STREAM, MetadataPusher
from shuttle.graphs.recovery import Recovery, TrackedShuffle
from shuttle.graphs.tasks import (
    COORDINATOR,
    PROGRESS,
    BarrierResult,
    Caller,
    Operation,
    ReadPermit,
    unseen_barrier,
)
from shuttle.settings.sections import JobSettings
from shuttle.shuffle import Commit, Shuffle
from shuttle.shuffle.master import ShuffleMaster
from shuttle.shuffle.messages import Route
from shuttle.slowlinks.service import bind_early

logger = logging.getLogger(__name__)

_MOST_FAILED_WRITES = 8


class ShuffleWatcher(Protocol):
    """Hears of each shuffle of a lazy graph, and gets what its tasks tell `PROGRESS`."""

    def opened(self, name: str, entry: TrackedShuffle, operation: Operation) -> None: ...

    def failed(self, name: str, error: str) -> None: ...

    def ended(self, name: str) -> None: ...


class GraphShuffles:
    """All such shuffles of one scheduler. For its event loop."""

    def __init__(self, scheduler: Scheduler, master: ShuffleMaster, settings: JobSettings) -> None:
        self.master = master
        self.open: dict[str, TrackedShuffle] = {}  # by name, or by id if a user opened it
        self.owners: dict[str, str] = {}  # the clients of the shuffles that users opened
        self._watcher: ShuffleWatcher | None = None
        self.scheduler = scheduler
        self.recovery = Recovery(scheduler, master)
        self._settings = settings
        self._barriers: dict[Key, str] = {}
        self._maps: dict[Key, tuple[TrackedShuffle, int]] = {}  # those yet to commit
        self._deferred: dict[Key, dict[tuple[str, str, int], Commit]] = {}  # worker, name, map
        self._undo: list[Callable[[], object]] = []
        # Of the graph that is being admitted: whether it has a shuffle, and the lineage it renews.
        self._renewed: dict[Key, tuple[TrackedShuffle, int]] | None = None

    def start(self) -> None:
        node = rpc.node(self.scheduler)
        node.setup(COORDINATOR, CoordinatorEndpoint(self))
        listen(self.scheduler, STREAM, self)  # maps commit there, ahead of their finishing
        self._undo = [
            lambda: node.stop(COORDINATOR),
            graphs.edit_new_graphs(self.scheduler, self._admit),
            lineage.Anchor.clear_on_restart(self.scheduler),
            asyncio.create_task(self._keep_tending()).cancel,
        ]
        if self._settings.speculation:
            watch = stragglers.keep_watching(self.scheduler, self._maps, self._settings)
            self._undo.append(asyncio.create_task(watch).cancel)

    def watch(self, watcher: ShuffleWatcher) -> None:
        self._watcher = watcher
        listen(self.scheduler, PROGRESS, watcher)

    def stop(self) -> None:
        while self._undo:
            self._undo.pop()()
        for entry in self.recovery.under_way:
            if entry.recovery:
                entry.recovery.cancel()

    def _admit(self, graph: graphs.Graph) -> set[Key] | None:
        found = [k for k, task in graph.items() if getattr(task, "func", None) is unseen_barrier]
        if not found:
            self._renewed = None
            return None
        self._renewed = {}
        for key in found:
            name, partitions, operation, *refs = graph[key].args
            maps = [graphs.task_behind(graph, ref) for ref in refs]
            if name not in self.open:
                entry = self.open[name] = self.begin(len(maps), partitions)
                entry.metadata_pusher = MetadataPusher(
                    self.scheduler, self.master, name, entry.shuffle
                )
                if self._watcher:
                    self._watcher.opened(name, entry, operation)
            entry = self.open[name]
            for map, maker in entry.makers.items():
                if maker not in self.scheduler.tasks and maps[map] in graph:
                    self._renewed[maps[map]] = entry, map
            # Of two tasks with one key, Dask keeps the first.
            maps = entry.barriers.setdefault(key, maps)
            self._barriers[key] = name
            pending = {k: (entry, map) for map, k in enumerate(maps) if map not in entry.digests}
            self._maps |= pending
            graph[key] = graphs.gate(key, BarrierResult(name), pending)
        # A barrier may be above nothing but committed maps, and so never become a task.
        asyncio.get_running_loop().call_soon(self._drop_barriers, found)
        return set(self._renewed)

    def graph_added(self, client: str, keys: set[Key]) -> None:
        if self._renewed is not None:
            for key, (entry, map) in self._renewed.items():
                self.recovery.remember(entry, map, key)
            # Like a duplicate, a task that is bound early may come to run twice at once.
            if self._settings.speculation:
                bind_early(self.scheduler, keys)
            self._renewed = None

    def begin(self, maps: int, partitions: int) -> TrackedShuffle:
        return TrackedShuffle(self.scheduler, self.master, maps, partitions)

    def commit(self, name: str, commit: Commit, caller: Caller, note: bytes | None = None) -> None:
        if caller.key is not None and caller.key in self.recovery.restarted:
            # Only Dask can tell the present run from one that it has cancelled, by finishing it.
            self._deferred.setdefault(caller.key, {})[caller.worker, name, commit.map] = commit
            # A worker that has once been sent a barrier with inputs waits for them ever after.
            if (entry := self.open.get(name)) and not entry.is_written:
                for barrier in entry.barriers:
                    entry.barrier_hold.add_waiting(barrier)
        else:
            self._commit(name, commit, caller.key, note)

    def _commit(self, name: str, commit: Commit, committer: Key | None, note: bytes | None) -> None:
        entry, map = self.open.get(name), commit.map
        if not (entry and entry.opening and entry.opening.id == commit.shuffle):
            return  # it wrote to an earlier opening; if the map is wanted, it runs again
        if map in entry.committed:
            return
        gates = {barrier: maps[map] for barrier, maps in entry.barriers.items()}
        keys = gates.values()
        if map in entry.lost and keys and committer != entry.makers.get(map):
            return  # a duplicate from long ago, whose input may have been replaced since
        known = (key for key in keys if key in self.scheduler.tasks)
        self.recovery.commit(
            entry, commit, committer if committer in keys else next(known, committer)
        )
        completing: Any = nullcontext()
        if metadata_pusher := entry.metadata_pusher:
            metadata_pusher.note(map, note)
            if entry.is_written:
                entry.let_reader_in()  # far ones will not ask
                completing = metadata_pusher.completing(entry.barriers, BarrierResult(name))
        with completing:
            for barrier, key in gates.items():
                self._maps.pop(key, None)
                graphs.cut(self.scheduler, barrier, key, finishing=key == committer)
            if entry.is_written:
                entry.barrier_hold.release()
        if (duplicate := entry.duplicates.pop(map, None)) is not None:
            release(self.scheduler, [duplicate])

    def transition(self, key: Key, start: str, finish: str, **details: Any) -> None:
        # Dask is in the middle of its own changes, so ours wait for the next turn of the loop.
        if finish == "memory" and (key in self._maps or key in self._deferred):
            asyncio.get_running_loop().call_soon(self._finished, key, details.get("worker"))
        elif start == "processing" and key in self._barriers:
            asyncio.get_running_loop().call_soon(self._cut_committed, key)
        if finish == "no-worker":
            graphs.drop_preference(self.scheduler, key)
        elif finish == "erred" and self._watcher:  # a barrier does when a map has
            for barrier in self._barriers.keys() & {key, *graphs.inputs(self.scheduler, key)}:
                self._watcher.failed(self._barriers[barrier], task_error(self.scheduler, key))
        elif finish == "forgotten":
            if key in self._deferred:  # it may have just finished
                asyncio.get_running_loop().call_soon(self._deferred.pop, key, None)
            if key in self._barriers:
                self._drop_barrier(key)
        self.recovery.transition(key, finish)

    def _finished(self, key: Key, worker: str | None) -> None:
        for (address, name, _), commit in self._deferred.pop(key, {}).items():
            if address == worker:
                self._commit(name, commit, key, None)
        if key in self._maps:  # it committed to an earlier opening
            graphs.run_again(self.scheduler, key)

    def _cut_committed(self, barrier: Key) -> None:
        for key in graphs.inputs(self.scheduler, barrier):
            if key not in self._maps:
                graphs.cut(self.scheduler, barrier, key, finishing=False)

    def client_left(self, client: str) -> None:
        for id in [id for id, owner in self.owners.items() if owner == client]:
            self._close_soon(self.end(id))

    def _drop_barriers(self, keys: list[Key]) -> None:
        for key in keys:
            if key in self._barriers and key not in self.scheduler.tasks:
                self._drop_barrier(key)

    def _drop_barrier(self, key: Key) -> None:
        name = self._barriers.pop(key)
        entry = self.open[name]
        for map, map_key in enumerate(entry.barriers.pop(key)):
            if all(maps[map] != map_key for maps in entry.barriers.values()):
                self._maps.pop(map_key, None)
        if not entry.barriers:
            self._close_soon(self.end(name))

    def end(self, name: str) -> Shuffle | None:
        """Stop following a shuffle. Gives what is left for the master to close."""
        if self._watcher:
            self._watcher.ended(name)
        entry = self.open.pop(name)
        self.owners.pop(name, None)
        entry.withdraw_metadata()
        self.recovery.forget(entry)
        asyncio.get_running_loop().call_soon(
            release, self.scheduler, list(entry.duplicates.values())
        )
        return entry.opening

    def _close_soon(self, shuffle: Shuffle | None) -> None:
        async def close(id: str) -> None:
            try:
                await self.master.close(id)
            except ShuttleError as error:
                logger.warning("Could not delete shuffle %s: %s", id, error)

        if shuffle:
            rpc.node(self.scheduler).spawn(close(shuffle.id))

    async def _keep_tending(self) -> None:
        while True:
            await asyncio.sleep(self.master.settings.heartbeat_interval)
            if not self.recovery.under_way:
                self._free_unneeded()
            elif not self.scheduler.workers:  # an adaptive cluster only counts tasks that can run
                for entry in list(self.recovery.under_way):
                    entry.hold.release()

    def _free_unneeded(self) -> None:
        """Delete the data that only the lineage of later shuffles leads to.

        Otherwise a chain of shuffles would keep the data of them all. Content that has changed
        stays until the later ones have all been made from it, as another run could differ again.
        """
        unmade = {entry for entry in self.open.values() if entry.opening and entry.lost}
        for entry in self.open.values():
            needs = (lineage.is_needed(self.scheduler, key) for key in entry.barriers)
            if (
                entry.opening
                and entry.barriers
                and unmade.isdisjoint(entry.later)
                and not any(needs)
            ):
                self._close_soon(entry.give_up_data())


class CoordinatorEndpoint(rpc.Endpoint):
    """What tasks and clients ask."""

    concurrent = True

    def __init__(self, shuffles: GraphShuffles) -> None:
        self._shuffles = shuffles
        self._master = shuffles.master
        self._recovery = shuffles.recovery

    def find_map(self, name: str, map: int) -> tuple[Shuffle, bool, Route | None] | None:
        """The shuffle, whether `map` has committed, and its route if that needs no wait."""
        if not (entry := self._shuffles.open.get(name)):
            return None
        state, route = self._master.state, None
        with suppress(ShuttleError):  # the writer then asks by itself, and hears why
            route = state.route(entry.shuffle) if state.settled(entry.shuffle) else None
        return entry.shuffle, map in entry.committed, route

    def agree(self, name: str, proposal: bytes | None) -> tuple[bytes | None] | None:
        """The first proposal for the shuffle, if there has been one."""
        if entry := self._shuffles.open.get(name):
            entry.agreed = entry.agreed or proposal
            return (entry.agreed,)
        return None

    def commit(self, name: str, commit: Commit, caller: Caller) -> bool:
        """Gives whether the shuffle is still there."""
        self._shuffles.commit(name, commit, caller)
        return name in self._shuffles.open

    async def may_write_again(self, name: str, map: int) -> bool:
        """For a map whose blocks could not be stored. Workers that come and go can cause that."""
        if entry := self._shuffles.open.get(name):
            entry.failures[map] += 1
            if entry.failures[map] <= _MOST_FAILED_WRITES:
                await asyncio.sleep(self._master.settings.heartbeat_interval)
                return True
            del entry.failures[map]
        return False

    async def find_partition(self, name: str, partition: int, caller: Caller) -> ReadPermit | None:
        """None if the shuffle is not complete, or the caller was made to wait for its blocks."""
        entry = self._shuffles.open.get(name)
        if entry is None or not entry.is_written:
            return None
        if entry.lost or entry.recovery:
            try:
                await self._recovery.detain(entry, caller)
            except DataLostError as why:
                id = why.shuffle
                raise DataLostError(f"lost blocks of shuffle {id}; {why}", id) from None
            return None
        if caller.key is not None and not entry.barriers:
            self._recovery.note_reader(entry, caller.key)
        entry.let_reader_in()
        records, plans = None, {}
        if partition < entry.partitions:
            records = entry.records(partition)
            plans[partition] = self._master.state.plan(entry.shuffle, partition)
        return ReadPermit(entry.shuffle, records, plans, entry.generation, entry.recoveries)

    async def missed(
        self, name: str, recoveries: int, maps: tuple[int, ...], caller: Caller
    ) -> None:
        """A reader that was let in after so many `recoveries` found too little, or bad `maps`."""
        entry = self._shuffles.open.get(name)
        if entry and entry.recoveries == recoveries and entry.is_written:
            if not entry.recovery:  # which may have replaced those blocks already
                entry.lose(maps)
            await self._recovery.detain(entry, caller)

    def make_final(self, name: str, generation: int) -> bool:
        """For a reader that cannot be restarted. False if the content has changed already."""
        entry = self._shuffles.open.get(name)
        if entry is None or entry.generation != generation or entry.void:
            return False
        entry.is_final = True
        return True

    def progress(self, name: str) -> int | None:
        """How many maps have ever committed, if the shuffle is known."""
        entry = self._shuffles.open.get(name)
        return len(entry.digests) if entry else None

    def is_orphan(self, name: str, key: Key) -> bool:
        """Whether Dask wants the task `key` although its shuffle is unknown."""
        task = self._shuffles.scheduler.tasks.get(key)
        return bool(name not in self._shuffles.open and task and (task.waiters or task.who_wants))

    def is_open(self, id: str) -> bool:
        return any(shuffle.id == id for shuffle in self._master.state.shuffles)

    def open(self, client: str, maps: int, partitions: int) -> Shuffle:
        entry = self._shuffles.begin(maps, partitions)
        self._shuffles.open[entry.shuffle.id] = entry
        self._shuffles.owners[entry.shuffle.id] = client
        return entry.shuffle

    async def close(self, id: str) -> None:
        if id in self._shuffles.owners:
            self._shuffles.end(id)
            await self._master.close(id)
