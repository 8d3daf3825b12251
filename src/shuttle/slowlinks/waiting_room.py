"""A worker's side of early binding: it keeps bound tasks, and forwards their small results."""

import asyncio
import contextlib
import math
import pickle
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import cloudpickle
from dask.typing import Key
from distributed import Worker

from shuttle import rpc
from shuttle._dask import core
from shuttle._dask import slowlinks as hooks
from shuttle._dask.slowlinks import Holders
from shuttle.errors import ClusterError
from shuttle.sizes import KIB, MIB
from shuttle.slowlinks.outputs import send_output

NAME = "shuttle-binding"  # of the endpoint, and of the listeners on Dask's streams
NO_RUN = -1  # Dask's, for a result that a worker only fetches


class Order(NamedTuple):
    """A task for a waiting room.

    Bindings are numbered upwards from 2. The token of an input is the number of the binding that
    first brought it to this worker: a delivery with another token is of some other run.
    """

    key: Key
    number: int
    packed: bytes
    tokens: dict[Key, int]


def run_id(number: int) -> int:
    """Dask numbers its own runs from 0 up."""
    return -number


def is_bound_run(run: int | None) -> bool:
    return run is not None and run < NO_RUN


_PINGS = 3
_MOST_RELAYED = 64 * KIB


class ResultMessage(NamedTuple):
    """A result, or the news that it is made."""

    key: Key
    token: int
    holder: str
    size: int
    value: tuple[Any] | None  # None: fetch it from the holder


class ResultInbox(rpc.Endpoint):
    def __init__(self, receive: Callable[[ResultMessage], None]) -> None:
        self._receive = receive

    def deliver(self, delivery: ResultMessage) -> None:
        self._receive(delivery)


class ResultForwarder:
    """Sends other workers small results, news of large ones, and pings.

    A connection takes three round trips to open, so until then a tiny result also goes by way of
    the scheduler. Nothing is sent again: a task whose input goes astray starts when confirmed.
    """

    def __init__(
        self, worker: Worker, push_limit: int, receive: Callable[[ResultMessage], None]
    ) -> None:
        self._worker, self._push_limit = worker, push_limit
        self._node = rpc.node(worker)
        self.address = worker.address  # until the scheduler says what it calls this worker
        self.inbox = ResultInbox(receive)
        self._targets: dict[Key, dict[str, int]] = {}  # with their tokens
        self._dialled: set[str] = set()
        self._reached: set[str] = set()

    def forward(self, key: Key, target: str, token: int) -> None:
        """Send `key` to `target` as soon as it is here."""
        self._targets.setdefault(key, {})[target] = token
        if target not in self._dialled:  # so that the connection is up by then
            self.time_peers([target])
        self.dispatch(key)

    def cancel(self, key: Key) -> None:
        self._targets.pop(key, None)

    def dispatch(self, key: Key) -> None:
        if key not in self._targets or (size := hooks.size_held(self._worker, key)) is None:
            return
        is_small = self._push_limit and size <= self._push_limit
        for target, token in self._targets.pop(key).items():
            try:
                value = (self._worker.data[key],) if is_small else None
                delivery = ResultMessage(key, token, self.address, size, value)
                self._node.ref(target, NAME).send("deliver", delivery)
                if value and size <= _MOST_RELAYED and target not in self._reached:
                    packed = cloudpickle.dumps(delivery)
                    core.tell_scheduler_first(self._worker, NAME, "relay", target, packed)
            except ClusterError:
                continue
            except Exception:  # pickling runs users' code, which may raise anything
                core.tell_scheduler(self._worker, NAME, "immovable", key)
                return

    def time_peers(self, peers: list[str]) -> None:
        self._dialled.update(peers)
        for peer in peers:
            self._node.spawn(self._time(peer))

    async def _time(self, peer: str) -> None:
        inbox, least = self._node.ref(peer, NAME), math.inf
        with contextlib.suppress(ClusterError):
            await inbox.drain()  # this one also pays for the connection
            self._reached.add(peer)
            for _ in range(_PINGS):
                began = time.perf_counter()
                await inbox.drain()
                least = min(least, time.perf_counter() - began)
                core.tell_scheduler(self._worker, NAME, "timed", self.address, peer, least)


# Inputs are only freed once the scheduler knows that their users are done. So that they cannot pile
# up, a worker stops running ahead when it holds this much that the scheduler has not confirmed.
_AHEAD_BYTES = 256 * MIB
_AHEAD_SHARE = 0.1  # of its memory limit, if that is less


@dataclass(slots=True)
class _BoundTask:
    """A task that is bound here, and not yet confirmed or unbound."""

    order: Order
    lacking: set[Key]
    is_started: bool = False
    size: int = 0  # of its result


class WaitingRoom:
    """Keeps bound tasks, without a thread, until their inputs are there.

    The methods from `welcome` to `unbind` are the binder's messages.
    """

    def __init__(self, worker: Worker, push_limit: int) -> None:
        self._worker, self._push_limit = worker, push_limit
        self.forwarder = ResultForwarder(worker, push_limit, self._receive)
        self._tasks: dict[Key, _BoundTask] = {}
        self._awaited: defaultdict[Key, set[Key]] = defaultdict(set)  # by input: who lacks it
        self._ready: dict[Key, None] = {}  # in order
        self._pins: Counter[Key] = Counter()  # bound tasks and their inputs
        self._tokens: dict[Key, int] = {}  # for each input, until it is recalled
        self._sources: dict[Key, Holders] = {}  # of the inputs that were pushed or announced
        self._unlisted: set[Key] = set()  # inputs held here that the scheduler does not list
        self._premature: list[ResultMessage] = []  # they overtook the binding that they are for
        self._last_number = 0
        self._ahead = 0
        limit = worker.memory_manager.memory_limit
        self._most_ahead = min(limit * _AHEAD_SHARE, _AHEAD_BYTES) if limit else _AHEAD_BYTES
        rpc.node(worker).setup(NAME, self.forwarder.inbox)
        hooks.screen_removals(worker, self.keeps)
        hooks.hang_up_after_failed_fetches(worker)
        core.listen(worker, NAME, self)

    def stop(self) -> None:
        rpc.node(self._worker).stop(NAME)

    def welcome(self, address: str) -> None:
        self.forwarder.address = address

    def time_peers(self, peers: list[str]) -> None:
        self.forwarder.time_peers(peers)

    def forward(self, key: Key, target: str, token: int) -> None:
        self.forwarder.forward(key, target, token)

    def relayed(self, packed: bytes) -> None:
        self._receive(pickle.loads(packed))

    def bind(self, order: Order) -> None:
        self._last_number = order.number
        self._tokens.update(order.tokens)
        self._pins.update([order.key, *order.tokens])
        lacking = {key for key in order.tokens if not self._source(key)}
        self._tasks[order.key] = _BoundTask(order, lacking)
        for key in lacking:
            self._awaited[key].add(order.key)
        if not lacking:
            self._ready[order.key] = None
        premature, self._premature = self._premature, []
        for delivery in premature:
            self._receive(delivery)
        self._start_ready()

    def confirm(self, key: Key, inputs: dict[Key, Holders]) -> None:
        task = self._settle(key)
        if task.is_started:
            hooks.redirect(self._worker, key, inputs)
        else:
            self._start(task, inputs)
        self._start_ready()

    def unbind(self, keys: list[Key], recalled: list[Key]) -> None:
        """Drop the tasks `keys`, and whatever was sent or received of the results `recalled`."""
        hooks.free(self._worker, [key for key in keys if self._settle(key).is_started])
        received = [key for key in recalled if self._tokens.pop(key, None)]
        hooks.free(self._worker, [key for key in received if self._holds(key)])
        for key in recalled:
            self._sources.pop(key, None)
            self._unlisted.discard(key)
            self.forwarder.cancel(key)
        self._start_ready()

    def keeps(self, key: Key) -> bool:
        """Whether to ignore an order to drop `key`, from a scheduler that is behind this worker.

        An order that is meant comes after the tasks that use the key are confirmed or unbound.
        """
        if key in self._pins and key in self._tokens:
            self._unlisted.add(key)
        return key in self._pins

    def transition(self, key: Key, start: str, finish: str, **kwargs: Any) -> None:
        if finish != "memory":
            return
        if start in ("executing", "long-running"):
            send_output(self._worker, key, self._push_limit)
        self.forwarder.dispatch(key)
        if key in self._pins:
            asyncio.get_running_loop().call_soon(self._made, key)  # Dask is in mid-transition

    def _made(self, key: Key) -> None:
        if (size := hooks.size_held(self._worker, key)) is None:
            return
        if (task := self._tasks.get(key)) and task.is_started:
            self._ahead += size - task.size
            task.size = size
        self._arrived(key)

    def _receive(self, delivery: ResultMessage) -> None:
        key = delivery.key
        if delivery.token > self._last_number:
            self._premature.append(delivery)
        elif self._tokens.get(key) == delivery.token:
            self._sources[key] = [delivery.holder], delivery.size
            if delivery.value and key in self._pins and hooks.is_vacant(self._worker, key):
                self._worker.update_data({key: delivery.value[0]})
                self._unlisted.add(key)
            self._arrived(key)

    def _arrived(self, key: Key) -> None:
        # Those that an input frees together were bound in order of priority.
        for user in sorted(self._awaited.pop(key, ()), key=lambda k: self._tasks[k].order.number):
            lacking = self._tasks[user].lacking
            lacking.discard(key)
            if not lacking:
                self._ready[user] = None
        self._start_ready()

    def _start_ready(self) -> None:
        while self._ready and self._ahead < self._most_ahead:
            key = next(iter(self._ready))
            del self._ready[key]
            task = self._tasks[key]
            inputs = {name: found for name in task.order.tokens if (found := self._source(name))}
            # If a cancelled run of it still has a thread, Dask sorts that out after `confirm`.
            if len(inputs) == len(task.order.tokens) and hooks.is_vacant(self._worker, key):
                self._start(task, inputs)

    def _start(self, task: _BoundTask, inputs: dict[Key, Holders]) -> None:
        key, number, packed, _ = task.order
        try:
            fields = hooks.unpack_task(packed)
        except Exception:
            core.tell_scheduler(self._worker, NAME, "refused", key, number)
        else:
            task.is_started = True
            hooks.start(self._worker, key, run_id(number), fields, inputs)

    def _settle(self, key: Key) -> _BoundTask:
        task = self._tasks.pop(key)
        self._ready.pop(key, None)
        self._ahead -= task.size
        for name in task.lacking:
            self._awaited[name].discard(key)
            if not self._awaited[name]:
                del self._awaited[name]
        for name in (key, *task.order.tokens):
            self._pins[name] -= 1
            if not self._pins[name]:
                del self._pins[name]
        unlisted = self._unlisted.intersection(task.order.tokens)
        self._unlisted -= unlisted
        if held := {name: task.order.tokens[name] for name in unlisted if self._holds(name)}:
            core.tell_scheduler(self._worker, NAME, "holds", self.forwarder.address, held)
        return task

    def _holds(self, key: Key) -> bool:
        return hooks.size_held(self._worker, key) is not None

    def _source(self, key: Key) -> Holders | None:
        size = hooks.size_held(self._worker, key)
        return self._sources.get(key) if size is None else ([self._worker.address], size)
