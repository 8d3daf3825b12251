"""The thread executor: runs a plan in this process, where a cluster would cost more than it saves.

There is no journal, and nothing here imports `distributed`.
"""

from __future__ import annotations

import logging
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from itertools import islice
from typing import Any

from shuttle import cancel
from shuttle.errors import InputError, ShuttleError, StoreError, StoreFullError, UsageError
from shuttle.jobs import AttemptRecord, Partition, Plan, Report, Stage
from shuttle.jobs.driver import Driver
from shuttle.jobs.plan import BlockReader, BlockWriter
from shuttle.jobs.report import Progress, count_by_kind
from shuttle.jobs.timeline import Outcome
from shuttle.session.memory_shuffle import MemoryShuffles
from shuttle.session.progress import progress_bar
from shuttle.sizes import MIB
from shuttle.storage import Buffer, Source, hold_lease
from shuttle.storage.store import as_bytes

logger = logging.getLogger(__name__)

_TRIES = 3
_CHECK_SECONDS = 0.1
_GRACE_SECONDS = 3.0  # for stopped tasks to clean up after themselves
_LEAST_AHEAD = MIB  # that a task of a streamed stage may make before it is taken


@hold_lease()
def run_on_threads(
    plan: Plan,
    threads: int,
    *,
    progress: bool,
    memory: int = 0,
    store: str | None = None,
    take: Callable[[Iterator[Buffer]], object] | None = None,
) -> tuple[Any, Report]:
    """As `OpenJob.run`. Blocks beyond `memory` bytes spill into `store`."""
    with closing(MemoryShuffles(memory, store)) as shuffles:
        executor = _ThreadExecutor(threads, memory, shuffles)
        blocks = executor.run(plan, streams=take is not None)
        try:
            with progress_bar(executor.progress, progress), closing(blocks):
                if take:
                    take(blocks)
                deque(blocks, maxlen=0)
        except ShuttleError as error:
            error.report = executor.report()
            raise
    return executor.driver.result, executor.report()


class _ThreadExecutor:
    def __init__(self, threads: int, memory: int, shuffles: MemoryShuffles) -> None:
        self.threads = threads
        self.ahead = max(memory // (threads + 1), _LEAST_AHEAD)
        self.shuffles = shuffles
        self.driver = Driver()
        self.timeline: list[AttemptRecord] = []
        self._running: _RunningStage | None = None

    def run(self, plan: Plan, streams: bool) -> Generator[Buffer, None, None]:
        """Run each stage, giving the blocks of those that are streamed."""
        try:
            for stage in self.driver.drive(plan, streams):
                if holds_blocks := stage.writes_shuffle and not stage.streamed:
                    self.shuffles.open(stage.name)
                self._running = _RunningStage(self, stage)
                yield from self._running.run()
                partitions = len(stage.items) if stage.aligned else stage.partitions
                totals = self.shuffles.totals(stage.name, partitions) if holds_blocks else None
                self.shuffles.release(self.driver.end_stage(totals))
        except BaseException:
            with cancel.shielded():
                for undo in self.driver.undos():
                    for value in undo.values:
                        with suppress(ShuttleError):  # the job's own error is the one to tell
                            undo.call(value)
            raise
        finally:
            self._running = None

    def progress(self) -> Progress | None:
        return running.progress() if (running := self._running) else None

    def report(self) -> Report:
        stages = [(stage.kind, len(stage.items), 0) for stage in self.driver.stages.values()]
        return Report(tasks=count_by_kind(stages, self.timeline))


class _RunningStage:
    def __init__(self, executor: _ThreadExecutor, stage: Stage) -> None:
        self._executor = executor
        self._stage = stage
        self._attempts: dict[int, _ThreadAttempt] = {}  # the latest of each task
        self._done: list[int] = []
        self._wanted = len(stage.items)  # tasks from this one on should stop
        self._fatal: BaseException | None = None

    def run(self) -> Generator[Buffer, None, None]:
        """Takes the tasks in order, so that of several bad records the first is reported."""
        stage, executor = self._stage, self._executor
        # In threads even for one task, so that Ctrl-C never lands between a write and its record.
        pool = cancel.ThreadPool(executor.threads, "task")
        waiting = iter(range(len(stage.items)))
        window = executor.threads + 1 if stage.streamed else len(stage.items)
        started: deque[tuple[Future[None], _StreamWriter | None]] = deque()
        try:
            for _ in range(len(stage.items)):
                for index in islice(waiting, window - len(started)):
                    stream = _StreamWriter(executor.ahead) if stage.streamed else None
                    started.append((pool.submit(self._run_task, index, stream), stream))
                task, stream = started[0]
                yield from stream.blocks(self._check) if stream else ()
                while wait([task], _CHECK_SECONDS).not_done:
                    self._check()
                self._check()
                task.result()
                started.popleft()
        except BaseException:
            self._stop_from(0)
            for attempt in self._attempts.copy().values():
                attempt.token.wait_for_writes()
            wait([task for task, _ in started], _GRACE_SECONDS)
            raise
        finally:
            pool.shutdown(wait=False)

    def progress(self) -> Progress:
        stage, size = self._stage, sum(self._stage.sizes or ())
        done = min(sum(each.bytes_done for each in self._attempts.copy().values()), size)
        return Progress(stage.name, stage.kind, len(self._done), len(stage.items), done, size)

    def _check(self) -> None:
        cancel.checkpoint()
        if self._fatal:
            raise self._fatal

    def _stop_from(self, first: int) -> None:
        self._wanted = min(self._wanted, first)
        for index, attempt in self._attempts.copy().items():
            if index >= first:
                attempt.token.cancel()

    def _run_task(self, index: int, stream: _StreamWriter | None) -> None:
        try:
            # What has been streamed cannot be taken back, so such a task has one try.
            for tries_left in reversed(range(1 if stream else _TRIES)):
                try:
                    return self._attempt(index, stream)
                except StoreError as error:
                    if not tries_left or isinstance(error, UsageError | StoreFullError):
                        raise
                    logger.info(
                        "Task %d of stage %s runs again: %s", index, self._stage.name, error
                    )
        except BaseException as error:
            if isinstance(error, InputError) and not stream:
                self._stop_from(index)
            elif index < self._wanted:
                self._fatal = error
                self._stop_from(0)
            raise

    def _attempt(self, index: int, stream: _StreamWriter | None) -> None:
        stage, executor = self._stage, self._executor
        shuffles = executor.shuffles
        held = shuffles.writer(stage.name, index) if stage.writes_shuffle and not stream else None
        attempt = self._attempts[index] = _ThreadAttempt(index, stream or held, shuffles)
        if index >= self._wanted:
            attempt.token.cancel()
        attempt.check()
        start = time.perf_counter()
        outcome: Outcome = "failed"
        try:
            with cancel.attempting(attempt.token):
                value = stage.task(attempt, stage.items[index])
            executor.driver.commit(stage.name, index, value)
            outcome = "successful"
        finally:
            what = stage.name, stage.kind, index, ""
            executor.timeline.append(AttemptRecord(*what, start, time.perf_counter(), outcome))
        self._done.append(index)
        if stage.consumes and stage.reads and isinstance(read := stage.reads(index), Partition):
            shuffles.release_partition(*read)
        if stream:
            stream.end()


class _ThreadAttempt:
    """An `Attempt` that nothing reads ahead for."""

    def __init__(self, index: int, writer: BlockWriter | None, shuffles: MemoryShuffles) -> None:
        self.id = str(secrets.randbits(63))
        self.index = index
        self.token = cancel.CancelToken()
        self.bytes_done = 0
        self._writer = writer
        self._shuffles = shuffles

    @property
    def writer(self) -> BlockWriter:
        if self._writer is None:
            raise UsageError("this stage writes no shuffle")
        return self._writer

    def reader(self, shuffle: str, partition: int) -> BlockReader:
        return self._shuffles.reader(shuffle, partition)

    def fetched(self) -> AbstractContextManager[Sequence[Source]]:
        return nullcontext(())

    def check(self) -> None:
        self.token.check()

    def advance(self, nbytes: int) -> None:
        self.bytes_done += nbytes
        self.check()


class _StreamWriter:
    """A `BlockWriter` that hands one task's blocks to the caller, at most `ahead` bytes early."""

    def __init__(self, ahead: int) -> None:
        self._room = ahead
        self._blocks: deque[Buffer] = deque()
        self._ended = False
        self._changed = threading.Condition()

    def write(
        self,
        partition: int,
        data: Buffer,
        *,
        run: int = 0,
        records: int = 0,
        size: int | None = None,
    ) -> None:
        with self._changed:
            cancel.checkpoint()
            while not self._changed.wait_for(lambda: self._room > 0, _CHECK_SECONDS):
                cancel.checkpoint()
            self._blocks.append(data)
            self._room -= len(as_bytes(data))
            self._changed.notify()

    def end(self) -> None:
        with self._changed:
            self._ended = True
            self._changed.notify()

    def blocks(self, check: Callable[[], None]) -> Iterator[Buffer]:
        """`check` raises to stop the wait, as it must if the task fails."""
        while True:
            check()
            with self._changed:
                if not self._changed.wait_for(lambda: self._blocks or self._ended, _CHECK_SECONDS):
                    continue
                if not self._blocks:
                    return
                block = self._blocks.popleft()
                self._room += len(as_bytes(block))
                self._changed.notify()
            yield block
