"""The shuffle master: the shell around `MasterState`, on the scheduler's event loop."""

import asyncio
import logging
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace

from distributed import Scheduler

from shuttle import rpc
from shuttle._dask.core import guard_retirement
from shuttle.errors import ClusterError, ShuttleError, StoreError, UsageError
from shuttle.settings.sections import LatencySettings, ShuffleSettings
from shuttle.shuffle import store
from shuttle.shuffle.handle import Far, ShuffleHandle, ask_while_alive
from shuttle.shuffle.ledger import AlignedLedger, fold
from shuttle.shuffle.messages import (
    MASTER,
    TOPIC,
    WORKER,
    AuditResult,
    Commit,
    Contacts,
    Holding,
    ReadPlan,
    Route,
    Shuffle,
    Totals,
    WorkerReport,
    workers_of,
)
from shuttle.shuffle.metrics import LISTED, RETIRING, SILENT, ServiceStatus
from shuttle.shuffle.recovery import Replicator
from shuttle.shuffle.state import MasterState
from shuttle.slowlinks.round_trips import round_trips
from shuttle.storage import resolved_name

logger = logging.getLogger(__name__)


class MasterEndpoint(rpc.Endpoint):
    """What workers, writers and readers ask of the master, and the waits that this takes."""

    concurrent = True

    def __init__(self, state: MasterState) -> None:
        self._state = state
        self._changed = asyncio.Event()

    def wake(self) -> None:
        """Let those who wait for a shuffle to settle look again."""
        self._changed.set()
        self._changed = asyncio.Event()

    async def outlast(self, version: int, seconds: float) -> None:
        """Wait until the health is past `version`, or else for `seconds`."""
        await self._until(lambda: self._state.health.version != version, seconds)

    async def _until(self, condition: Callable[[], bool], seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition():
                    await self._changed.wait()

    async def settle(self, shuffle: Shuffle, including: str | None = None) -> None:
        """Wait, within the timeout, until the workers have said which sites they are on."""

        def settled() -> bool:
            member = self._state.health.members.get(including or "")
            has_spoken = member is None or shuffle.token in member.report.sites
            return self._state.settled(shuffle) and has_spoken

        if not settled():
            await self._until(settled, shuffle.settings.timeout)

    async def route(self, shuffle: Shuffle, far_writer: str | None = None) -> Route:
        """A far writer that is left out of its route would send away what it could keep."""
        await self.settle(shuffle, including=far_writer)
        return self._state.route(shuffle)

    async def plan(
        self, shuffle: Shuffle, partition: int, refresh: bool, is_client: bool
    ) -> ReadPlan:
        if refresh or is_client:
            await self.settle(shuffle)
        return self._state.plan(shuffle, partition, patient=is_client)

    def plans(self, shuffle: Shuffle, partitions: list[int]) -> dict[int, ReadPlan]:
        """For a task that reads several partitions."""
        return {partition: self._state.plan(shuffle, partition) for partition in partitions}

    def commit(self, commit: Commit, repair: bool) -> bool:
        return self._state.commit(commit, repair)

    def hold(self, shuffle: Shuffle, holdings: list[Holding]) -> None:
        self._state.current(shuffle).hold(holdings)

    def is_open(self, shuffle: Shuffle) -> bool:
        return any(other.token == shuffle.token for other in self._state.shuffles)

    def complain(self, shuffle: Shuffle, address: str, complaint: str) -> None:
        if self.is_open(shuffle):  # or else the refusal was the writer's own fault
            logger.info("A push to %s failed: %s", address, complaint)
            self._state.health.penalize(address, complaint, time.monotonic())

    async def leave(self, address: str) -> list[tuple[Shuffle, Contacts]]:
        """Retire a worker. Gives the shuffles whose site it is the last of, and who stays."""
        health = self._state.health
        if address not in health.members:
            return []  # Dask has given it up, and its successor starts only once it has closed
        health.set_retiring(address, True, time.monotonic())
        for shuffle in self._state.shuffles:
            with suppress(ClusterError):  # it has ended meanwhile
                await self.settle(shuffle)
        sites = health.members[address].report.sites if address in health.members else {}
        duties = []
        for shuffle in self._state.shuffles:
            site = sites.get(shuffle.token)
            staying = health.contacts(shuffle, without=(RETIRING, SILENT))
            takers = health.contacts(shuffle, without=(RETIRING, SILENT, LISTED))
            if site and site not in staying and takers:
                duties.append((shuffle, staying))
        return duties


class _NoStoreError(StoreError, ClusterError):
    """There are workers, but the store fails them all."""


class ShuffleMaster:
    """Opens, audits and closes shuffles. Use it on the scheduler's loop; no method blocks it."""

    def __init__(
        self, scheduler: Scheduler, settings: ShuffleSettings, latency: LatencySettings
    ) -> None:
        self.settings = settings
        self.latency = latency
        self.state = MasterState(settings)
        self._scheduler = scheduler
        self._node = rpc.node(scheduler)
        self._endpoint = MasterEndpoint(self.state)
        self._replicator = Replicator(self._node, self.state)
        self._last_epoch = 0
        self._cleanups: list[Callable[[], object]] = []

    async def start(self) -> None:
        self._node.setup(MASTER, self._endpoint)
        members = self._node.members
        repairs = self._replicator.keep_repairing(self.settings.heartbeat_interval)
        self._cleanups = [
            lambda: self._node.stop(MASTER),
            members.listen(TOPIC, self._hear),
            members.on_leave(self._forget_worker),
            members.beat_every(self.settings.heartbeat_interval),
            guard_retirement(self._scheduler, self._evacuate, self._stay),
            asyncio.create_task(self._keep_reviewing()).cancel,
            asyncio.create_task(repairs).cancel,
        ]

    async def stop(self) -> None:
        """Stop serving. Open shuffles stay in the store, for a later master to take over."""
        while self._cleanups:
            self._cleanups.pop()()

    def open(
        self,
        id: str,
        *,
        maps: int = 0,
        partitions: int = 0,
        aligned: bool = False,
        compressed: bool = False,
        store: str | None = None,
        epoch: int | None = None,
    ) -> Shuffle:
        """Begin a shuffle, or take over what an earlier epoch with the same `id` has stored.

        `epoch` defaults to the clock. In an `aligned` shuffle map i writes only partition i, and
        `maps` may be left out.
        """
        if epoch is None:
            epoch = self._last_epoch = max(time.time_ns() // 1000, self._last_epoch + 1)
        if aligned:
            maps = partitions = maps or partitions
        token = secrets.randbits(63)
        # Workers find the cluster's store where this process does.
        usual = resolved_name(self.settings.store, self.settings.store_options)
        settings = replace(self.settings, store=usual)
        if compressed and settings.compression in ("auto", "none"):
            settings = replace(settings, compression="zstd")
        shuffle = Shuffle(id, epoch, token, maps, partitions, aligned, store, settings)
        self.state.open(shuffle)
        self._announce(id)
        return shuffle

    def far(self, compress: bool = False) -> Far | None:
        """How to write a shuffle that begins now, if some worker's link is slow."""
        if not round_trips(self._scheduler).any_slow():
            return None
        members, limit = self.state.health.members, self.latency.push_limit
        seats = sorted(
            (thread, address)
            for address, worker in self._scheduler.workers.items()
            if limit and address in members and not members[address].exclusion
            for thread in range(worker.nthreads)
        )
        return Far(tuple(address for _, address in seats), compress, limit)

    def homes(self, shuffle: Shuffle, far: Far | None) -> Callable[[int], str] | None:
        """The worker on which to read each partition, if `far` writers sent the blocks there."""
        if far and far.homes and not shuffle.aligned and len(self.state.contacts(shuffle)) > 1:
            return far.home
        return None

    def commit(self, commit: Commit, repair: bool = False) -> bool:
        """Whether the attempt is now its map's winner: the first to commit is.

        A `repair` is the rerun of a map whose blocks were lost. It must give the same data.
        """
        return self.state.commit(commit, repair)

    async def replay(self, shuffle: Shuffle, commits: Iterable[Commit]) -> None:
        """Take over the winners of an earlier epoch. `audit` then tells what has survived.

        `commits` is read in a thread, so it may block.
        """
        self.state.replace(await asyncio.to_thread(fold, shuffle, commits))

    def totals(self, id: str) -> Totals:
        return self.state.ledger(id).totals()

    async def audit(self, id: str) -> tuple[int, ...]:
        """The committed maps that have blocks in no index that any worker can reach now."""
        return (await self._audit(self.state.ledger(id).shuffle)).lost

    async def find_lost(
        self, id: str, seconds_to_remake: Callable[[tuple[int, ...]], float] = lambda maps: 0.0
    ) -> tuple[int, ...]:
        """Audit until nothing is missing, or no site that is away is worth waiting for.

        Each gets `grace`. A silent one gets as long as it would take to do without it, if that is
        longer. With no other way that is infinite: the wait then ends when Dask gives the site up.
        """
        shuffle = self.state.ledger(id).shuffle
        health, settings, began = self.state.health, shuffle.settings, time.monotonic()
        while True:
            version, awake = health.version, self.state.awake(shuffle).keys()
            try:
                audit = await self._audit(shuffle)
            except ShuttleError:
                self.state.current(shuffle)  # raises if it has ended
                if (until := began + settings.grace) <= time.monotonic():
                    raise
            else:
                ledger = self.state.current(shuffle)
                if not audit.lost:
                    ledger.lost.clear()
                    return ()
                away, grace = ledger.sites - audit.sites, settings.grace
                silence = seconds_to_remake(audit.lost)
                until = max(
                    health.awaited_until(shuffle, away, began, grace, grace),
                    health.awaited_until(shuffle, away - awake, began, silence, grace),
                )
                if away and self._awaits_news(shuffle):  # it may be one of those
                    until = max(until, began + grace)
                if until <= time.monotonic():
                    ledger.lost = set(audit.lost)
                    return audit.lost
            await self._endpoint.outlast(version, min(until - time.monotonic(), settings.silence))

    def release(self, id: str, partition: int) -> None:
        """Delete one partition of an aligned shuffle."""
        ledger = self.state.ledger(id)
        if not isinstance(ledger, AlignedLedger):
            raise UsageError(f"shuffle {id} is not aligned, so it can only be closed as a whole")
        ledger.release(partition)
        if not self.settings.keep:
            # Any of them may have its segments open, which would keep the space in use.
            for address in self.state.health.members:
                self._worker(address).send("release", ledger.shuffle, partition)

    async def close(self, id: str, delete: bool = True) -> None:
        """End a shuffle, if it is open. Its data goes too, unless the setting `keep` is on."""
        delete = delete and not self.settings.keep
        shuffle = self.state.close(id, delete)
        if shuffle is None:
            return
        self._endpoint.wake()
        if delete and store.is_remote(shuffle):
            await self._delete_first(shuffle)
        drops = {
            address: self._node.spawn(self._drop(shuffle, address, delete))
            for address in self.state.health.members
        }
        self.state.deleting.update([id] * len(drops))
        # One worker can delete for its whole site, so a stopped one need not hold this up.
        sites = self.state.health.contacts(shuffle, without=(SILENT,)).values() or [tuple(drops)]
        dropped = await asyncio.gather(*(_any(drops[a] for a in site) for site in sites))
        if delete and not all(dropped):
            await asyncio.to_thread(_delete, shuffle)

    def exclude(self, names: Iterable[str]) -> None:
        """Replace the list of names, hosts and addresses of workers that must not store blocks."""
        self.state.health.listed = set(names)
        self.state.health.review(time.monotonic())

    def status(self) -> ServiceStatus:
        return self.state.status()

    def _hear(self, peer: rpc.ClusterMember, report: WorkerReport) -> object:
        version = self.state.health.version
        answer = self.state.hear(peer, report)
        if self.state.health.version != version:
            self._endpoint.wake()
        return answer

    def _forget_worker(self, address: str) -> None:
        self.state.health.remove(address, time.monotonic())
        self._endpoint.wake()

    def _awaits_news(self, shuffle: Shuffle) -> bool:
        """Whether some worker has joined Dask, but has yet to say which site it is on."""
        unheard = self._scheduler.workers.keys() - self.state.health.members.keys()
        return bool(unheard) or not self.state.settled(shuffle)

    async def _audit(self, shuffle: Shuffle) -> AuditResult:
        """Have one worker go through the indexes of all sites that are not silent."""
        await self._endpoint.settle(shuffle)
        ledger, sites = self.state.current(shuffle), self._sites(shuffle)
        revision, handle = ledger.revision, ShuffleHandle(self._node, shuffle)
        audit: AuditResult = await handle.ask_site(
            workers_of(sites), "audit", sites, *ledger.expected()
        )
        ledger.hold(audit.holdings)
        if not (audit.lost or ledger.is_summed) and ledger.revision == revision:
            ledger.sum_again(audit.digests)
        winners, _ = ledger.expected()  # some may have been released meanwhile
        return replace(audit, lost=tuple(map for map in audit.lost if winners.attempts[map]))

    def _sites(self, shuffle: Shuffle) -> Contacts:
        if sites := self.state.awake(shuffle):
            return sites
        message = f"no worker can reach the store of shuffle {shuffle.id}"
        for member in self.state.health.members.values():
            if problem := member.report.problems.get(shuffle.token):
                raise _NoStoreError(f"{message}: {problem.message}")
        raise ClusterError(message)

    async def _delete_first(self, shuffle: Shuffle) -> None:
        """Have one worker of each site delete, so that the others find nothing left."""
        handle = ShuffleHandle(self._node, shuffle)
        sites = self.state.health.contacts(shuffle, without=(SILENT,))
        self.state.deleting[shuffle.id] += 1
        self.state.withheld.add(shuffle.token)
        try:
            asks = (handle.ask_site(site, "drop", True, patient=False) for site in sites.values())
            await asyncio.gather(*asks, return_exceptions=True)
        finally:
            self.state.deleting -= Counter([shuffle.id])
            self.state.withheld.discard(shuffle.token)
            self._announce(shuffle.id)

    async def _drop(self, shuffle: Shuffle, address: str, delete: bool) -> bool:
        worker, patience = self._worker(address), self.settings.patience
        try:
            await ask_while_alive(worker, "drop", shuffle, delete, patience=patience)
        except ClusterError:
            return False  # if it wakes, the answer to its heartbeat tells it
        finally:
            self.state.deleting -= Counter([shuffle.id])
            self._announce(shuffle.id)
        return True

    def _announce(self, id: str) -> None:
        for shuffle in self.state.shuffles:
            if shuffle.id == id and id not in self.state.deleting:
                for address in self.state.health.members:
                    self._worker(address).send("join", shuffle)

    async def _evacuate(self, address: str) -> bool:
        if address not in self.state.health.members:
            return True
        self.state.health.set_retiring(address, True, time.monotonic())
        try:
            await ask_while_alive(self._worker(address), "evacuate", patience=self.settings.silence)
        except (rpc.PeerLostError, rpc.UnknownEndpointError, rpc.AskTimeoutError):
            pass  # as good as gone already
        except ShuttleError as error:
            logger.warning("Not retiring %s, whose blocks have nowhere to go: %s", address, error)
            return False
        return True

    def _stay(self, address: str) -> None:
        self.state.health.set_retiring(address, False, time.monotonic())
        self._worker(address).send("stay")

    async def _keep_reviewing(self) -> None:
        while True:
            await asyncio.sleep(self.settings.heartbeat_interval)
            self.state.health.review(time.monotonic())
            self._endpoint.wake()

    def _worker(self, address: str) -> rpc.Ref:
        return self._node.ref(address, WORKER)


async def _any(tasks: Iterable[asyncio.Task[bool]]) -> bool:
    for task in asyncio.as_completed(list(tasks)):
        if await task:
            return True
    return False


def _delete(shuffle: Shuffle) -> None:
    """Stand in for workers that are gone, in case the scheduler sees their store."""
    try:
        settings = shuffle.settings
        root = store.store_root(shuffle.store or settings.store, settings.store_options)
        store.delete_folder(store.shuffle_folder(root, shuffle.id), shuffle.epoch)
    except ShuttleError as error:
        logger.warning("Could not delete shuffle %s: %s", shuffle.id, error)
