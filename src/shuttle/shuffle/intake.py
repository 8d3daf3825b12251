"""Group commit: whatever was pushed while the last segment was being written becomes the next."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from shuttle.errors import ClusterError, StoreError
from shuttle.shuffle.blocks import Batch
from shuttle.shuffle.depot import Depot
from shuttle.shuffle.gauges import Counters
from shuttle.shuffle.messages import Holding


@dataclass(eq=False)
class _Push:
    depot: Depot
    batch: Batch
    travelled: bool
    stored: asyncio.Future[Holding]


class Intake:
    """For the event loop only."""

    def __init__(self, threads: int, counters: Counters) -> None:
        self._threads = threads
        self._counters = counters
        self._executor = ThreadPoolExecutor(threads, "shuttle-segments")
        self._pending: list[_Push] = []
        self._writers: set[asyncio.Task[None]] = set()
        self.refusing = False

    async def store(self, depot: Depot, batch: Batch, travelled: bool) -> Holding:
        """Returns once `batch` is durable. If it `travelled` here, it is verified first."""
        if self.refusing:
            raise ClusterError("the worker is leaving the cluster")
        push = _Push(depot, batch, travelled, asyncio.get_running_loop().create_future())
        self._pending.append(push)
        self._writers = {task for task in self._writers if not task.done()}
        if len(self._writers) < self._threads:
            self._writers.add(asyncio.create_task(self._write_pending()))
        return await push.stored

    async def drain(self) -> None:
        """Refuse new pushes, and wait for those that were taken."""
        self.refusing = True
        await asyncio.gather(*self._writers)

    def close(self) -> None:
        self._executor.shutdown(wait=False)

    async def _write_pending(self) -> None:
        loop = asyncio.get_running_loop()
        while self._pending:
            depot = self._pending[0].depot
            group = [push for push in self._pending if push.depot is depot]
            if depot.shuffle.aligned:
                del group[1:]
            taken = set(group)
            self._pending = [push for push in self._pending if push not in taken]
            try:
                holding = await loop.run_in_executor(self._executor, self._write, group)
            except Exception as error:
                for push in group:
                    if not push.stored.done():
                        push.stored.set_exception(error)
            else:
                for push in group:
                    if not push.stored.done():
                        push.stored.set_result(holding)

    def _write(self, group: list[_Push]) -> Holding:
        try:
            for push in group:
                if push.travelled:
                    push.batch.verify()
        except StoreError:
            self._counters.add("checksum_failures")
            raise
        return group[0].depot.put(Batch.grouped([push.batch for push in group]))
