"""The slow-links tier: the hooks with which tasks reach a worker before Dask would send them."""

import functools
import logging
import time
from collections.abc import Awaitable, Callable, Collection, Iterable
from typing import Any

from dask.task_spec import DataNode
from dask.typing import Key
from distributed import Scheduler, Worker
from distributed.protocol import pickle
from distributed.scheduler import TaskState, WorkerState
from distributed.shuffle._core import P2PBarrierTask
from distributed.worker_state_machine import (
    ComputeTaskEvent,
    FreeKeysEvent,
    GatherDepFailureEvent,
    RefreshWhoHasEvent,
)

from shuttle._dask.tiers import SLOW_LINKS

logger = logging.getLogger(__name__)

# Pipelining.

TaskRun = tuple[Key, int]  # a task, and Dask's number for one sending of it


def send_queued(scheduler: Scheduler, task: TaskState, worker: WorkerState) -> None:
    """Make Dask's own transition out of its queue, to a worker that it takes to be full."""
    name = "decide_worker_rootish_queuing_enabled"
    undo = SLOW_LINKS.apply(scheduler, scheduler, name, lambda: worker)
    try:
        scheduler.transitions({task.key: "processing"}, f"shuttle-pipeline-{time.time()}")
    finally:
        undo()


def drop_unstarted(worker: Worker, runs: Iterable[TaskRun]) -> list[TaskRun]:
    """Drop those of `runs` that have not started, and return them."""
    dropped = [
        (key, run_id)
        for key, run_id in runs
        if (task := worker.state.tasks.get(key))
        and task.run_id == run_id
        and task.state in ("waiting", "ready")
    ]
    keys = [key for key, _ in dropped]
    worker.handle_stimulus(FreeKeysEvent(keys=keys, stimulus_id=f"shuttle-drop-{time.time()}"))
    return dropped


def schedule_again(scheduler: Scheduler, runs: Iterable[TaskRun]) -> None:
    """Place anew what a worker has dropped, unless the scheduler has moved it meanwhile."""
    tasks = [
        task
        for key, run_id in runs
        if (task := scheduler.tasks.get(key)) and task.processing_on and task.run_id == run_id
    ]
    stimulus_id = f"shuttle-recall-{time.time()}"
    for task in sorted(tasks, key=lambda task: task.priority or ()):
        scheduler._reschedule(task.key, stimulus_id=stimulus_id)
    scheduler.stimulus_queue_slots_maybe_opened(stimulus_id=stimulus_id)


def spare_from_suspicion(
    scheduler: Scheduler, innocents: Callable[[WorkerState], Iterable[TaskState]]
) -> None:
    """Ask `innocents` at each death. Plugins hear of one only after Dask has failed its tasks."""
    remove = scheduler.remove_worker

    @functools.wraps(remove)
    async def remove_worker(address: str, *, expected: bool = False, **options: Any) -> Any:
        worker = scheduler.workers.get(scheduler.coerce_address(address))
        if worker and not expected:
            try:
                for task in innocents(worker):  # `remove` adds one to each before it first yields
                    task.suspicious -= 1
                    task.prefix.suspicious -= 1
            except Exception:  # a dead worker that stayed would stall the cluster
                logger.exception("Could not tell which tasks had started on %s", address)
        return await remove(address, expected=expected, **options)

    SLOW_LINKS.apply(scheduler, scheduler, "remove_worker", remove_worker)
    SLOW_LINKS.apply(scheduler, scheduler.handlers, "unregister", remove_worker)


def before_executing(
    worker: Worker, annotation: str, prepare: Callable[[], Awaitable[None]]
) -> None:
    """Await `prepare` between giving a thread to a task that has `annotation`, and running it."""
    execute = worker.execute

    @functools.wraps(execute)
    async def prepared(key: Key, **options: Any) -> Any:
        task = worker.state.tasks.get(key)
        if task and task.annotations and annotation in task.annotations:
            await prepare()
        return await execute(key, **options)

    SLOW_LINKS.apply(worker, worker, "execute", prepared)


# Early binding, on the scheduler: a task can be on a worker while it is still waiting.

Replay = Callable[[], None]

_REPORTS = ("task-finished", "task-erred", "long-running", "reschedule")


def steer(scheduler: Scheduler, claim: Callable[[TaskState], tuple[str, int] | None]) -> None:
    """Ask `claim` about each task whose inputs are done, before Dask picks a worker for it.

    If it names a worker and a run, that worker has the task already: Dask counts it as
    processing there, and sends nothing.
    """
    table = dict(scheduler._TRANSITIONS_TABLE)
    usual = table["waiting", "processing"]

    def waiting_processing(state: Any, key: Key, stimulus_id: str) -> Any:
        task = state.tasks[key]
        if not (claimed := claim(task)):
            return usual(state, key, stimulus_id)
        address, run_id = claimed
        outcome = state._add_to_processing(task, state.workers[address], stimulus_id)
        if task.state != "processing":  # its inputs would not fit, so Dask has failed it
            return outcome
        task.run_id = run_id
        return {}, {}, {}

    table["waiting", "processing"] = waiting_processing
    SLOW_LINKS.apply(scheduler, scheduler, "_TRANSITIONS_TABLE", table)


def screen_reports(
    scheduler: Scheduler, screen: Callable[[Key, str, int | None, Replay], None]
) -> None:
    """Give `screen` each report on a task: its key, worker and run, and a way to let it through."""

    def handle(usual: Callable[..., None], **report: Any) -> None:
        replay = functools.partial(usual, **report)
        screen(report["key"], report["worker"], report.get("run_id"), replay)

    for op in _REPORTS:
        _wrap_handler(scheduler, op, handle)


def answer_gathers(scheduler: Scheduler, take: Callable[[Key], object | None]) -> None:
    """Give a client what `take` has of the results that it asks for. Dask fetches the rest."""
    usual = scheduler.handlers["gather"]

    async def gather(keys: Collection[Key], serializers: list[str] | None = None) -> Any:
        held = {key: value for key in keys if (value := take(key)) and not serializers}
        reply = await usual(keys=[key for key in keys if key not in held], serializers=serializers)
        if reply["status"] == "OK":
            reply["data"].update(held)
        return reply

    SLOW_LINKS.apply(scheduler, scheduler.handlers, "gather", gather)


def note_replica(scheduler: Scheduler, worker: str, key: Key) -> None:
    """Tell Dask that `worker` holds a copy of a result."""
    scheduler.add_keys(worker, [key])


def needs_the_scheduler(task: TaskState) -> bool:
    """Whether a task is only right to run once the scheduler counts it as processing."""
    if task.actor or task.suspicious or task.run_spec is None:
        return True
    if isinstance(task.run_spec, DataNode):  # with inputs, it is a gate that the scheduler opens
        return True
    around = (task, *task.dependencies, *task.dependents)
    return any(near.actor or isinstance(near.run_spec, P2PBarrierTask) for near in around)


def allowed_workers(scheduler: Scheduler, task: TaskState) -> set[WorkerState]:
    """The running workers that the restrictions of `task` leave."""
    valid = scheduler.valid_workers(task)
    if valid is None or (not valid and task.loose_restrictions):
        return scheduler.running
    return valid & scheduler.running


def pack_task(task: TaskState) -> bytes:
    """What `start` takes."""
    fields = {
        "run_spec": task.run_spec,
        "priority": task.priority,
        "resource_restrictions": task.resource_restrictions,
        "annotations": task.annotations or {},
        "span_id": task.group.span_id,
    }
    packed: bytes = pickle.dumps(fields)
    return packed


# Early binding, on a worker: its state machine takes tasks and values from shuttle.

Holders = tuple[Collection[str], int]  # the workers that hold a value, and its size


def unpack_task(packed: bytes) -> dict[str, Any]:
    fields: dict[str, Any] = pickle.loads(packed)
    return fields


def start(
    worker: Worker, key: Key, run_id: int, fields: dict[str, Any], inputs: dict[Key, Holders]
) -> None:
    """As if the scheduler had sent the task just now."""
    event = ComputeTaskEvent(
        key=key,
        run_id=run_id,
        who_has={name: holders for name, (holders, _) in inputs.items()},
        nbytes={name: size for name, (_, size) in inputs.items()},
        actor=False,
        stimulus_id=_stimulus(),
        **fields,
    )
    worker.handle_stimulus(event)


def redirect(worker: Worker, key: Key, inputs: dict[Key, Holders]) -> None:
    """Tell a task that is still fetching its inputs where they are now."""
    if key in worker.state.tasks and worker.state.tasks[key].state == "waiting":
        who_has = {name: holders for name, (holders, _) in inputs.items()}
        worker.handle_stimulus(RefreshWhoHasEvent(who_has=who_has, stimulus_id=_stimulus()))


def free(worker: Worker, keys: list[Key]) -> None:
    if keys:
        worker.handle_stimulus(FreeKeysEvent(keys=keys, stimulus_id=_stimulus()))


def size_held(worker: Worker, key: Key) -> int | None:
    """The size of a value that the worker holds, or None."""
    task = worker.state.tasks.get(key)
    return task.nbytes if task and task.state == "memory" else None


def run_annotated(worker: Worker, key: Key, annotation: str) -> int | None:
    """The run of a task, if it has `annotation`."""
    task = worker.state.tasks.get(key)
    return task.run_id if task and annotation in (task.annotations or ()) else None


def is_vacant(worker: Worker, key: Key) -> bool:
    """Whether the worker neither holds `key` nor is running or fetching it."""
    task = worker.state.tasks.get(key)
    return task is None or task.state == "released"


def screen_removals(worker: Worker, keep: Callable[[Key], bool]) -> None:
    """Leave the keys that `keep` picks out of the scheduler's orders to drop keys."""

    def handle(usual: Callable[..., None], keys: Collection[Key], **order: Any) -> None:
        usual(keys=[key for key in keys if not keep(key)], **order)

    for op in ("free-keys", "remove-replicas"):
        _wrap_handler(worker, op, handle)


def hang_up_after_failed_fetches(worker: Worker) -> None:
    """Dask pools the connection of a fetch that it could not decode, which then fails the next."""
    fetch = worker.gather_dep

    @functools.wraps(fetch)
    async def gather_dep(holder: str, *args: Any, **options: Any) -> Any:
        outcome = await fetch(holder, *args, **options)
        if isinstance(outcome, GatherDepFailureEvent):
            for idle in worker.rpc.available.get(holder, ()):
                idle.abort()
        return outcome

    SLOW_LINKS.apply(worker, worker, "gather_dep", gather_dep)


def _wrap_handler(server: Scheduler | Worker, op: str, handle: Callable[..., None]) -> None:
    handlers = server.stream_handlers
    SLOW_LINKS.apply(server, handlers, op, functools.partial(handle, handlers[op]))


def _stimulus() -> str:
    return f"shuttle-binding-{time.time()}"
