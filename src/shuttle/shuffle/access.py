"""Writers and readers, for tasks and for clients. They block, so use them in a thread."""

from distributed import Client, Worker

from shuttle import rpc
from shuttle.cancel import CancelToken
from shuttle.shuffle.handle import Far, ShuffleHandle, expect_pushes
from shuttle.shuffle.messages import ReadPlan, Route, Shuffle
from shuttle.shuffle.reader import Reader, Run
from shuttle.shuffle.worker import ShuffleWorker
from shuttle.shuffle.writer import Writer
from shuttle.slowlinks.round_trips import own_round_trip

__all__ = [
    "Far",
    "Reader",
    "Run",
    "Writer",
    "open_reader",
    "open_writer",
    "prepare_to_write",
]


def open_writer(
    host: Worker | Client,
    shuffle: Shuffle,
    map: int,
    *,
    token: CancelToken | None = None,
    far: Far | None = None,
    attempt: int | None = None,
    route: Route | None = None,
) -> Writer:
    """A new attempt of `map`. Cancelling `token` stops any wait.

    A `route` that has just come from the master spares it a question.
    """
    return Writer(_handle(host, shuffle, token, far), map, attempt, route)


def prepare_to_write(worker: Worker, shuffle: Shuffle, far: Far) -> None:
    """Fetch now what the first far writer of `shuffle` would wait for. Does not block."""
    expect_pushes(_handle(worker, shuffle, None, far))


def open_reader(
    host: Worker | Client,
    shuffle: Shuffle,
    partition: int,
    *,
    token: CancelToken | None = None,
    plan: ReadPlan | None = None,
) -> Reader:
    """A reader of `partition`. Cancelling `token` stops any wait.

    A `plan` that was sent ahead spares it a question to the master, and may be stale.
    """
    return Reader(_handle(host, shuffle, token), partition, plan)


def _handle(
    host: Worker | Client, shuffle: Shuffle, token: CancelToken | None, far: Far | None = None
) -> ShuffleHandle:
    node, token = rpc.node(host), token or CancelToken()
    worker = ShuffleWorker.running.get(node)
    if not worker and shuffle.settings.in_memory and node.host.in_process:
        # The client of an embedded cluster can take the same short cut as its tasks.
        running = ShuffleWorker.running.copy()
        worker = next(
            (running[n] for n in running if n.host.scheduler == node.host.scheduler), None
        )
    if worker:
        local, counters = worker.shuffles.get(shuffle), worker.resources.counters
        round_trip = own_round_trip(host) if isinstance(host, Worker) else 0.0
        return ShuffleHandle(node, shuffle, token, local, counters, far, round_trip)
    return ShuffleHandle(node, shuffle, token)
