"""Runs a copy's plan in this process, where a cluster would take longer to start than to copy."""

import secrets
import threading
import time
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, cast

from shuttle.errors import CancelledError, ShuttleError, StoreError, StoreFullError, UsageError
from shuttle.jobs import Attempt, Plan, Report, Stage, StageResult, TaskCounts
from shuttle.session.control import checkpoint

_TASKS_AT_ONCE = 2  # one task's last requests overlap the next task's first
_TRIES = 3
_CHECK_SECONDS = 0.1
_GRACE_SECONDS = 3.0  # for requests in flight to end, before cleaning up regardless


@dataclass(frozen=True)
class _Attempt:
    """As much of an `Attempt` as a copy's tasks use."""

    id: str
    stopped: threading.Event

    def check(self) -> None:
        if self.stopped.is_set():
            raise CancelledError("the copy was stopped")

    def advance(self, nbytes: int) -> None:
        self.check()


def run_directly(plan: Plan) -> Report:
    run, stages = _Run(), plan.stages()
    with run.undoing:
        with suppress(StopIteration):
            stage = next(stages)
            while True:
                stage = stages.send(run.stage(stage))
        run.undoing.pop_all()
    done, failed = len(run.seconds), len(run.failures)
    average = sum(run.seconds) / max(done, 1)
    return Report(tasks={"copy": TaskCounts(done, done + failed, done, failed, 0, average)})


class _Run:
    def __init__(self) -> None:
        self.undoing = ExitStack()
        self.seconds: list[float] = []
        self.failures: list[StoreError] = []
        self._stopped = threading.Event()

    def stage(self, stage: Stage) -> StageResult:
        # In threads even for one task, so that Ctrl-C never lands between a write and its record.
        pool, tasks = ThreadPoolExecutor(_TASKS_AT_ONCE), []
        try:
            for item in stage.items:
                tasks.append(pool.submit(self._task, stage, item))
            running = set(tasks)
            while running:
                ended, running = wait(running, _CHECK_SECONDS, FIRST_EXCEPTION)
                for task in ended:
                    task.result()
                checkpoint()
        except BaseException:
            self._stopped.set()
            wait(tasks, _GRACE_SECONDS)
            raise
        finally:
            pool.shutdown(wait=False)
        return StageResult([task.result() for task in tasks])

    def _task(self, stage: Stage, item: object, tries: int = _TRIES) -> Any:
        attempt, started = _Attempt(secrets.token_hex(8), self._stopped), time.perf_counter()
        attempt.check()
        try:
            value = stage.task(cast(Attempt, attempt), item)
        except StoreError as error:
            if tries == 1 or isinstance(error, UsageError | StoreFullError):
                raise
            self.failures += [error] if stage.kind else []
            return self._task(stage, item, tries - 1)
        self.undoing.callback(_undo, stage, value)
        self.seconds += [time.perf_counter() - started] if stage.kind else []
        return value


def _undo(stage: Stage, value: object) -> None:
    if stage.undo:
        with suppress(ShuttleError):  # the error that stopped the copy is the one to tell
            stage.undo(value)
