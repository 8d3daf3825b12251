"""The job master: the endpoint on the scheduler that clients and workers talk to."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import logging
import time
from collections import OrderedDict
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any

from distributed import Scheduler

from shuttle import rpc
from shuttle.errors import CancelledError, DataLostError, ShuttleError, UsageError
from shuttle.jobs import leftovers
from shuttle.jobs.job import RunningJob, ShutdownError
from shuttle.jobs.journal import History, Journal, Owner, find_journals, journal_folder
from shuttle.jobs.messages import (
    JOB_MASTER,
    JOB_WORKER,
    Conclusion,
    Ending,
    Finished,
    JobOpened,
    JobRequest,
    JobStatus,
    Ready,
    StageSpec,
)
from shuttle.jobs.plan import Identity, Plan
from shuttle.jobs.resume import find_unfinished
from shuttle.settings.sections import JobSettings
from shuttle.shuffle import Shuffle
from shuttle.shuffle.master import ShuffleMaster
from shuttle.shuffle.metrics import ServiceStatus
from shuttle.shuffle.store import store_root
from shuttle.storage import Location
from shuttle.storage.leases import Leftover

__all__ = ["ENDINGS_KEPT", "JOB_MASTER", "JobMaster"]

logger = logging.getLogger(__name__)

ENDINGS_KEPT = 100
_SWEEP_INTERVAL = 600.0
_HINT_SECONDS = 2.0


class JobMaster(rpc.Endpoint):
    concurrent = True

    def __init__(
        self, scheduler: Scheduler, shuffles: ShuffleMaster, settings: JobSettings
    ) -> None:
        self._scheduler = scheduler
        self._shuffles = shuffles
        self._defaults = settings
        self._jobs: dict[str, RunningJob] = {}
        self.running: Mapping[str, RunningJob] = self._jobs
        self.watchers: list[Callable[[RunningJob], None]] = []
        """Each is given a job that has ended, as it leaves `running`."""
        self._endings: OrderedDict[str, Ending] = OrderedDict()
        self.conclusions: OrderedDict[str, Conclusion] = OrderedDict()
        self._next_sweep: dict[str, float] = {}
        self._hopeless: ShuttleError | None = None
        members = rpc.node(scheduler).members
        self._undo = [members.listen(JOB_WORKER, self._hear), members.on_leave(self._worker_left)]
        self._opening = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()

    # From a job's own client

    async def open(self, request: JobRequest) -> JobOpened:
        """Make a job that waits for its plan."""
        store, unfinished = self._root(request.store), None
        if request.resume:
            unfinished = await asyncio.to_thread(find_unfinished, store, request.identity)
        unused = None if request.resume else await self._resumable(store, request.identity)
        id = unfinished or request.identity.new_id()
        job = await self._open(id, dataclasses.replace(request, resume=bool(unfinished)), store)
        if request.resume and not unfinished:
            job.runner.note(f"nothing to resume in {store}, so the job ran from its start")
        if request.client not in self._scheduler.clients:
            self.client_left(request.client)
        if not request.resume:
            self._sweep(store)
        return JobOpened(id, unused)

    def open_feed(self, job: str, name: str) -> Shuffle:
        """An aligned shuffle for the client to write."""
        running = self._running(job)
        if running.runner.error:
            raise running.runner.error
        return running.shuffles.begin(name, maps=0, partitions=0, aligned=True)

    async def start(self, job: str, plan: Plan, detach: bool, streams: bool) -> None:
        await self._running(job).start(plan, detach, streams)

    async def ready(self, job: str) -> Ready | None:
        """The next partitions to take, or None when the job has ended."""
        return await self._jobs[job].ready() if job in self._jobs else None

    def took(self, job: str, partition: int) -> None:
        if running := self._jobs.get(job):
            running.took(partition)

    def missed(self, job: str, partition: int, error: DataLostError) -> None:
        if running := self._jobs.get(job):
            running.missed(partition, error)

    def conclude(self, job: str, conclusion: Conclusion) -> None:
        """Keep the command's last word on a job, for the status page and `shuttle jobs`."""
        if conclusion.error and (ending := self._endings.get(job)):
            status = dataclasses.replace(ending.status, error=conclusion.error)
            self._endings[job] = dataclasses.replace(ending, status=status)
        self.conclusions[job] = conclusion
        if len(self.conclusions) > ENDINGS_KEPT:
            self.conclusions.popitem(last=False)

    # From any client

    def check_serving(self) -> None:
        """Raise if this master is a standby."""

    def jobs(self) -> list[JobStatus]:
        """Jobs that ended lately, then those that are running."""
        self.check_serving()
        ended = [ending.status for ending in self._endings.values()]
        return ended + [job.status() for job in self._jobs.values()]

    def show(self, job: str) -> Ending:
        """The status of a job, and its report so far."""
        if ending := self._endings.get(job):
            return ending
        running = self._running(job)
        return Ending(running.status(), running.report())

    def status(self, job: str) -> JobStatus:
        return self._jobs[job].status() if job in self._jobs else self.show(job).status

    async def wait(self, job: str) -> Ending:
        return await self._jobs[job].wait() if job in self._jobs else self.show(job)

    async def cancel(self, job: str) -> Ending:
        """Stop a job, unless it has ended, and wait for its cleanup."""
        if running := self._jobs.get(job):
            running.stop(CancelledError(f"job {job} was cancelled"))
        return await self.wait(job)

    def service(self) -> tuple[str, ServiceStatus]:
        """The default store, and the state of the shuffle service."""
        return str(self._root(None)), self._shuffles.status()

    def excluded(self, add: Sequence[str] = (), remove: Sequence[str] = ()) -> list[str]:
        """Change the list of workers that get no blocks, by name, host or address, and give it."""
        self.check_serving()
        if add or remove:
            self._shuffles.exclude(self._shuffles.state.health.edited_list(add, remove))
        return sorted(self._shuffles.state.health.listed)

    async def clean(self, store: str | None, idle: float, dry_run: bool) -> list[Leftover]:
        self.check_serving()
        return await asyncio.to_thread(leftovers.clean, self._root(store), idle, dry_run)

    async def adopt(
        self, store: str | None = None, depose: bool = False, prefix: str = ""
    ) -> list[str]:
        """Go on, detached, with the resumable jobs in `store` whose master is dead.

        With `depose`, also with those whose master is alive: from then on it can record nothing.
        `prefix` leaves out the jobs whose ids begin otherwise.
        """
        root, adopted = self._root(store), []
        for id, folder in (await asyncio.to_thread(find_journals, root, prefix)).items():
            owner = await asyncio.to_thread(Owner.of, folder)
            history = await asyncio.to_thread(History.read, folder, work=False)
            if id in self._jobs or (owner.alive and not depose):
                continue
            if history and history.resumable:
                request = JobRequest(history.identity, "", history.settings, store, resume=True)
                job = await self._open(id, request, root)
                await job.start(None, detach=False, streams=False)
                adopted.append(id)
        return adopted

    # From workers

    def worker_joined(self) -> None:
        for job in self._jobs.values():
            job.dispatcher.survey()
            job.act()

    def stage_spec(self, job: str, stage: str) -> StageSpec:
        return self._running(job).stage_spec(stage)

    def lease(self, job: str, attempt: str) -> float:
        """For how many seconds the attempt's worker may begin writes; 0 if it is not wanted."""
        return self._jobs[job].dispatcher.lease(attempt) if job in self._jobs else 0.0

    def finished(self, finished: Finished) -> bool:
        """Take an attempt's outcome. Gives whether its job now answers for its value."""
        job = self._jobs.get(finished.job)
        return job is not None and job.finished(finished)

    # From the scheduler plugin

    def client_left(self, client: str) -> None:
        for job in self._jobs.values():
            job.client_left(client)

    def transition(self, key: object, finish: str) -> None:
        if finish == "erred":
            for job in self._jobs.values():
                job.task_erred(key)

    def give_up(self, why: ShuttleError) -> None:
        """Fail every job, present or future, as no worker will ever come."""
        self._hopeless = why
        for job in self._jobs.values():
            job.stop(why)

    async def close(self) -> None:
        for job in self._jobs.values():
            job.stop(ShutdownError(f"the scheduler closed while it ran job {job.id}"))
        await asyncio.gather(*self._tasks)
        while self._undo:
            self._undo.pop()()

    def _hear(
        self, member: rpc.ClusterMember, running: dict[str, tuple[float, int]]
    ) -> dict[str, float]:
        return {id: job.dispatcher.hear(member.address, running) for id, job in self._jobs.items()}

    def _worker_left(self, address: str) -> None:
        for job in self._jobs.values():
            job.dispatcher.worker_left(address)

    def _root(self, store: str | None) -> Location:
        settings = self._shuffles.settings
        return store_root(store or settings.store, settings.store_options)

    def _running(self, job: str) -> RunningJob:
        if job in self._jobs:
            return self._jobs[job]
        if job in self._endings:
            raise self._endings[job].status.error or CancelledError(f"job {job} has ended")
        self.check_serving()
        raise UsageError(f"this cluster knows no job {job}; `shuttle jobs` lists them")

    async def _open(self, id: str, request: JobRequest, store: Location) -> RunningJob:
        settings = self._defaults.override(**request.settings)
        async with self._opening:
            if id in self._jobs:
                raise UsageError(f"cannot resume job {id}: it is still running")
            journal = await self._journal(store, id, request.resume)
        if self._hopeless:
            raise self._hopeless
        self._endings.pop(id, None)
        self.conclusions.pop(id, None)
        job = RunningJob(id, request, settings, self._scheduler, self._shuffles, journal)
        self._jobs[id] = job
        self._spawn(self._see_through(job))
        return job

    async def _journal(self, store: Location, job: str, resume: bool) -> Journal:
        return Journal(journal_folder(store, job))

    async def _run(self, job: RunningJob) -> Ending:
        return await job.run()

    async def _see_through(self, job: RunningJob) -> None:
        self._endings[job.id] = await self._run(job)
        del self._jobs[job.id]
        for watcher in self.watchers:
            watcher(job)
        if len(self._endings) > ENDINGS_KEPT:
            self._endings.popitem(last=False)

    async def _resumable(self, store: Location, identity: Identity) -> str | None:
        """The dead job that `--resume` would go on with, unless the sweep is about to take it."""

        def find() -> str | None:
            if job := find_unfinished(store, identity):
                idle = time.time() - Owner.of(journal_folder(store, job)).seen
                return job if idle < self._shuffles.settings.retention else None
            return None

        with contextlib.suppress(ShuttleError, TimeoutError):  # it is only a hint
            return await asyncio.wait_for(asyncio.to_thread(find), _HINT_SECONDS)
        return None

    def _sweep(self, store: Location) -> None:
        now = time.monotonic()
        if now >= self._next_sweep.get(str(store), now):
            self._next_sweep[str(store)] = now + _SWEEP_INTERVAL
            retention = self._shuffles.settings.retention
            self._spawn(asyncio.to_thread(leftovers.sweep, store, retention))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
