"""The core tier: what jobs, the shuffle, endpoints and monitoring need of Dask's private names.

It hooks a scheduler in three places: its `keep-alive` message, its retiring of workers, and its
HTTP routes. On a worker it only adds handlers and extends /metrics.
"""

import logging
import pickle
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from dask.task_spec import DataNode, GraphNode, Task
from dask.typing import Key
from distributed import Client, Scheduler, Worker, secede, spans, threadpoolexecutor
from distributed.comm.addressing import parse_address
from distributed.comm.core import Comm
from distributed.comm.registry import get_backend
from distributed.core import Status
from distributed.node import ServerNode
from tornado.routing import Rule
from tornado.web import RequestHandler

from shuttle._dask.tiers import CORE

logger = logging.getLogger(__name__)

# Tasks. They enter the scheduler's state from its own loop. A `Client` would serialize each graph
# and hold it in a 10 ms batch, which costs a short job a tenth of its time.

# Dask forgets this client's tasks as soon as they finish or fail.
_OWNER = "fire-and-forget"
# Otherwise Dask opens a span after each idle moment, and it and its workers keep every one.
_SPAN = {"name": ("shuttle",), "ids": ("shuttle",)}


def add_task(scheduler: Scheduler, task: GraphNode, **annotations: object) -> None:
    """Run a task that no client wants. `release` forgets it sooner."""
    now = time.time()
    scheduler._create_taskstate_from_graph(
        start=now,
        dsk={task.key: task},
        keys={task.key},
        ordered={task.key: 0},
        client=_OWNER,
        annotations_by_type={},
        global_annotations=annotations,
        stimulus_id=f"shuttle-submit-{now}",
        submitting_task=None,
        span_metadata=spans.SpanMetadata(collections=[]),
    )


def submit(
    scheduler: Scheduler, key: str, worker: str, call: Callable[[Any], None], arg: Any
) -> None:
    """Run `call(arg)` as the Dask task `key` on `worker`, behind what is already waiting there."""
    add_task(scheduler, Task(key, call, DataNode(None, arg)), workers=[worker], span=_SPAN)
    stream = scheduler.stream_comms.get(worker)
    if stream is not None:
        # Or the first attempts of a stage would wait out the stream's 5 ms batch.
        stream.next_deadline = None
        stream.waker.set()


def call_for_worker(scheduler: Scheduler, key: str) -> None:
    """Have a task wait for a worker, since an adaptive cluster starts one for nothing else."""
    if key not in scheduler.tasks:
        add_task(scheduler, Task(key, int))


def release(scheduler: Scheduler, keys: Iterable[Key]) -> None:
    """Forget these tasks. One that has not started never will."""
    known = [key for key in keys if key in scheduler.tasks]
    if known:
        scheduler.client_releases_keys(known, _OWNER)


def forget_ended(scheduler: Scheduler) -> None:
    """Drop the record that Dask would keep for ever of each attempt that has ended."""
    extension = scheduler.extensions.get("spans")
    if span := extension and extension.spans.get(_SPAN["ids"][0]):
        span.groups = {group for group in span.groups if not group.done}


def task_error(scheduler: Scheduler, key: Key) -> str:
    """Why Dask gave up on a task, or on one that it needs."""
    task = scheduler.tasks.get(key)
    task = task and (task.exception_blame or task)
    return task.exception_text if task and task.exception_text else "Dask could not run it"


def is_awaited(scheduler: Scheduler, key: Key) -> bool:
    """Whether some task that needs this one has yet to finish."""
    return bool((task := scheduler.tasks.get(key)) and task.waiters)


def was_retired(scheduler: Scheduler, worker: str) -> bool:
    """Whether Dask meant to remove the worker that has just left."""
    events = (event for _, event in reversed(scheduler.get_events(worker)))
    removals = (e for e in events if isinstance(e, dict) and e.get("action") == "remove-worker")
    return bool(next(removals, {}).get("expected"))


def is_accepting(scheduler: Scheduler, worker: str) -> bool:
    """Whether `worker` starts tasks, or is about to: it is not paused, retiring or gone."""
    state = scheduler.workers.get(worker)
    return state is not None and state.status in (Status.init, Status.running)


def is_busy(scheduler: Scheduler, worker: str) -> bool:
    """Whether every thread of `worker` has a task, of whatever job or client."""
    state = scheduler.workers.get(worker)
    return state is None or len(state.processing) - len(state.long_running) >= state.nthreads


def give_up_thread() -> None:
    """Let the worker start another task while this one ends, unless it has done so already."""
    if getattr(threadpoolexecutor.thread_state, "proceed", False):
        secede()


# Connections.

Closer = Callable[[], Awaitable[None]]


async def connect_once(address: str, connection_args: dict[str, Any]) -> Comm:
    """Connect as `distributed.comm.connect` does, which would retry a dead peer for 30 s."""
    scheme, location = parse_address(address)
    comm: Comm = await get_backend(scheme).get_connector().connect(location, **connection_args)
    try:
        comm.local_info = comm.handshake_info()
        await comm.write(comm.local_info)
        comm.remote_info = await comm.read()
        comm.handshake_options = comm.handshake_configuration(comm.local_info, comm.remote_info)
    except BaseException:
        comm.abort()
        raise
    return comm


def root_cause(error: BaseException) -> BaseException:
    """What went wrong with a connection, under the wrappers of Dask and Tornado."""
    while error.__cause__:
        error = error.__cause__
    return getattr(error, "real_error", None) or error


def plain_reason(error: BaseException) -> str:
    cause = root_cause(error)
    return getattr(cause, "strerror", None) or str(cause) or type(cause).__name__


def on_worker_close(worker: Worker, close: Closer) -> None:
    """Await `close` when the worker closes, after its plugins, which may still send."""
    worker.extensions["shuttle-rpc"] = SimpleNamespace(close=close)


def on_client_close(client: Client, close: Closer) -> Callable[[], None]:
    """Await `close` when the client closes, unless the function that this gives is called first.

    The teardown of preloads is a client's only hook.
    """
    preloads: Any = client.preloads
    entry = SimpleNamespace(name="shuttle-rpc", teardown=close)
    preloads._preloads.append(entry)

    def undo() -> None:  # with a new list, as the client may be closing and going through this one
        preloads._preloads = [each for each in preloads._preloads if each is not entry]

    return undo


def heartbeat_seconds(worker: Worker) -> float:
    """The time between Dask's own heartbeats, which grows with the cluster."""
    return float(worker.periodic_callbacks["heartbeat"].callback_time) / 1000


# Retirement.


def guard_retirement(
    scheduler: Scheduler,
    prepare: Callable[[str], Awaitable[bool]],
    called_off: Callable[[str], None],
) -> Callable[[], None]:
    """Make `retire_workers` await `prepare(address)`, and keep the worker if that gives false.

    No plugin hook comes early enough: by `remove_worker`, the worker has been told to close.
    Gives the function that removes the guard.
    """
    track = scheduler._track_retire_worker

    async def guarded(ws: Any, policy: Any, *args: Any, **kwargs: Any) -> Any:
        if not await prepare(ws.address):
            # This is the state in which Dask itself calls a retirement off.
            policy.manager.policies.discard(policy)
            policy.no_recipients = True
        outcome = await track(ws, policy, *args, **kwargs)
        if outcome[1] != "OK":
            called_off(ws.address)
        return outcome

    return CORE.apply(scheduler, scheduler, "_track_retire_worker", guarded)


# Calls on Dask's own streams. Unlike an endpoint's messages, these keep their order with Dask's:
# one arrives before the task that is sent after it, or before the news that its sender has ended.
#
# Dask ends a stream whose message has no handler. So calls to the scheduler travel inside a
# message that it otherwise ignores, and do no harm once shuttle is uninstalled.
_CARRIER = "keep-alive"


class _Listeners(dict[str, object]):
    """The scheduler's handler for the carrier."""

    def __init__(self, usual: Callable[..., None]) -> None:
        self._usual = usual

    def __call__(self, to: str = "", call: bytes = b"", **fields: Any) -> None:
        if not to:
            self._usual(**fields)
        elif to in self:
            _deliver(self[to], call)


def listen(server: Scheduler | Worker, op: str, listener: object) -> None:
    """Call the methods of `listener` that are sent to `op`, until shuttle leaves `server`."""
    handlers = server.stream_handlers
    if isinstance(server, Worker):
        handlers[op] = lambda call, **_: _deliver(listener, call)
        return
    if not isinstance(listeners := handlers[_CARRIER], _Listeners):
        CORE.apply(server, handlers, _CARRIER, listeners := _Listeners(listeners))
    listeners[op] = listener


def _deliver(listener: object, call: bytes) -> None:
    try:
        method, args = pickle.loads(call)
        getattr(listener, method)(*args)
    except Exception:  # if raised, it would end the stream
        logger.exception("A message to %s failed", type(listener).__name__)


def tell_workers(
    scheduler: Scheduler, workers: Iterable[str], op: str, method: str, *args: object
) -> None:
    """Each of `workers` that is still in the cluster must be listening to `op`."""
    call = pickle.dumps((method, args))
    for address in workers:
        if address in scheduler.workers:
            scheduler.worker_send(address, {"op": op, "call": call})


def tell_scheduler(sender: Worker | Client, op: str, method: str, *args: object) -> None:
    """Call a method of the scheduler's listener to `op`, from any thread."""
    message = _carried(op, method, args)
    if isinstance(sender, Worker):
        sender.loop.add_callback(sender.batched_send, message)
    else:
        sender._send_to_scheduler(message)


def tell_scheduler_first(worker: Worker, op: str, method: str, *args: object) -> None:
    """The same from a plugin's `transition`, ahead of Dask's own report of that."""
    worker.batched_send(_carried(op, method, args))


def _carried(op: str, method: str, args: tuple[object, ...]) -> dict[str, Any]:
    return {"op": _CARRIER, "to": op, "call": pickle.dumps((method, args))}


async def call_workers(scheduler: Scheduler, workers: list[str], **message: object) -> None:
    """Have each of `workers` handle `message`, if it still can."""
    present = [address for address in workers if address in scheduler.workers]
    await scheduler.broadcast(msg=message, workers=present, on_error="ignore")


def drop_handlers(server: Scheduler | Worker) -> None:
    """Take every handler and extension of shuttle's from `server`."""
    for table in (server.handlers, server.stream_handlers, server.extensions):
        for name in [name for name in table if name.startswith("shuttle")]:
            del table[name]


# HTTP pages.

Route = tuple[str, type[RequestHandler], dict[str, Any]]


def serves_http(server: ServerNode) -> bool:
    return hasattr(server, "http_application")


def _rule(server: ServerNode, page: str) -> Rule | None:
    rules = server.http_application.wildcard_router.rules
    return next((rule for rule in rules if _pattern(rule).endswith(f"/{page}$")), None)


def _pattern(rule: Any) -> str:
    return str(rule.matcher.regex.pattern)


@contextmanager
def extend_metrics(server: ServerNode, render: Callable[[], bytes]) -> Iterator[None]:
    """Append `render()` to this server's /metrics, if it has that page.

    Dask's collectors are in the process's one registry, where two servers' would collide.
    """
    if (rule := _rule(server, "metrics")) is None:
        yield
        return
    plain = rule.target

    def get(handler: RequestHandler) -> None:
        plain.get(handler)
        handler.write(render())

    rule.target = type(plain.__name__, (plain,), {"get": get})
    try:
        yield
    finally:
        rule.target = plain


def page_prefix(server: ServerNode) -> str:
    """The dashboard's prefix, which a scheduler keeps only in its routes."""
    known = _rule(server, "health") or _rule(server, "metrics")
    return _pattern(known).rpartition("/")[0] if known else ""


def has_page(server: ServerNode, page: str) -> bool:
    return _rule(server, page) is not None


@contextmanager
def add_pages(server: ServerNode, routes: Sequence[Route]) -> Iterator[None]:
    """Serve `routes` under the dashboard's prefix."""
    prefix, router = page_prefix(server), server.http_application.wildcard_router
    router.add_rules([(prefix + path, handler, options) for path, handler, options in routes])
    added = router.rules[-len(routes) :]
    try:
        yield
    finally:
        router.rules[:] = [rule for rule in router.rules if rule not in added]
