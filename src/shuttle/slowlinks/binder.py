"""Early binding and push: a task waits for its inputs on a worker, not on the scheduler.

The graph stays on Dask's scheduler, which stays the judge of what has been done.

1. The binder picks a worker for a waiting task whose inputs are all finished, running or bound,
   and sends it to that worker's waiting room. It tells the inputs' workers where to send them.
2. The waiting room hands the task to Dask's worker once each input has been pushed or announced.
3. When the scheduler has heard that the inputs are finished, the binder confirms the task: Dask
   counts it as processing on that worker, and gets the reports that came before their time.
   If it has not started, it starts now. So a lost push costs time, and never needs a time-out.
4. If an input fails, is lost or is cancelled before that, the task and all that was bound behind
   it are unbound. Their results are dropped, and Dask schedules them as usual.

Every binding ends in exactly one of 3 and 4, on the stream that carries Dask's own orders.
"""

import asyncio
import itertools
from collections import defaultdict, deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from dask.typing import Key
from distributed import Scheduler
from distributed.scheduler import TaskState, WorkerState

from shuttle._dask import core
from shuttle._dask import slowlinks as hooks
from shuttle.sizes import MIB
from shuttle.slowlinks.outputs import OutputCache
from shuttle.slowlinks.placement import Distances, Forecast, Frontier
from shuttle.slowlinks.round_trips import MAX_DEPTH_PER_THREAD, SLOW_SECONDS, round_trips
from shuttle.slowlinks.waiting_room import NAME, NO_RUN, Order, is_bound_run, run_id

_TRIPS_AHEAD = 3  # of work to bind to each thread: one to hide, and two for wrong forecasts
_LONG_TRIPS = 20  # a task that takes longer gains too little to give up Dask's late choice
_BYTES_PER_THREAD = 16 * MIB  # of bound tasks themselves, whose arguments can be large
_ROOTS_PER_THREAD = 4  # a wider fan-out is left to Dask's queue, which bounds its memory


@dataclass(slots=True)
class _Binding:
    """A task that is on a worker while Dask still counts it as waiting."""

    worker: WorkerState
    number: int
    share: float  # of one thread's window
    spec: object
    inputs: list[TaskState]
    reports: list[hooks.Replay] = field(default_factory=list)  # that came before their time


@dataclass(slots=True)
class _UntrackedReplicas:
    """The copies of one result that bound tasks use, which Dask may not know of."""

    users: set[TaskState] = field(default_factory=set)  # bound and not yet confirmed
    tokens: dict[str, int] = field(default_factory=dict)  # by worker
    sources: dict[str, str] = field(default_factory=dict)  # by worker: who sends it there


class Binder:
    """The scheduler's side: binds waiting tasks to workers, and confirms or unbinds each one."""

    def __init__(self, scheduler: Scheduler, push_limit: int) -> None:
        self._scheduler = scheduler
        self._trips = round_trips(scheduler)
        self._distances = Distances(self._trips.of)
        self._cache = OutputCache(scheduler) if push_limit else None
        self._forecast = Forecast(scheduler, self._distances, self._holders, push_limit)
        self._frontier = Frontier(self._is_placed, self._forecast.ready_at)
        self._numbers = itertools.count(2)
        self._windows: dict[WorkerState, float] = {}  # for each worker with a waiting room, the use
        self._bindings: dict[TaskState, _Binding] = {}
        self._replicas: dict[TaskState, _UntrackedReplicas] = {}
        self._requests: dict[str, set[Key]] = {}  # by client: outputs of graphs on their way
        self._outputs: list[Key] = []
        self._started: list[TaskState] = []
        self._replays: deque[hooks.Replay] = deque()
        self._is_due = False
        hooks.steer(scheduler, self.claim)
        hooks.screen_reports(scheduler, self.screen)
        core.listen(scheduler, NAME, self)

    # What clients and other parts of shuttle ask for.

    def is_binding(self) -> bool:
        return bool(self._bindings or self._replays)

    def stop(self) -> None:
        """Bind nothing more, and tell the workers nothing more."""
        self._windows = {}
        self._bindings.clear()
        self._replicas.clear()

    def expect_graph(self, client: str, keys: Iterable[Key]) -> None:
        if self._trips.any_slow():
            self._requests.setdefault(client, set()).update(keys)

    def bind_early(self, keys: Iterable[Key]) -> None:
        if self._trips.any_slow():
            self._outputs += keys
            self._soon()
            for worker in self._windows:
                self.time_peers(worker.address)

    # What Dask tells its plugins. Tasks must not be moved from in here.

    def graph_added(self, client: str, keys: set[Key]) -> None:
        if asked := self._requests.get(client, set()) & keys:
            self._requests[client] -= asked
            if self._cache:
                self._cache.expect(asked)
            self.bind_early(asked)

    def transition(self, key: Key, start: str, finish: str, **kwargs: Any) -> None:
        if self._cache and finish in ("erred", "forgotten"):
            self._cache.forget(key)
        if not (self._frontier or self._forecast or self._bindings or self._replicas):
            return
        task = self._scheduler.tasks[key]
        if start == "waiting" != finish:
            self._frontier.drop(task)
        if finish == "processing":
            if task in self._bindings:
                self._confirm(task)
            elif self._frontier:
                self._started.append(task)
                self._soon()
        elif finish == "memory":
            self._forecast.strike(task)
        elif finish in ("released", "erred", "forgotten"):
            self._unbind([task])

    def worker_left(self, worker: str) -> None:
        self._unbind([t for t, bound in self._bindings.items() if bound.worker.address == worker])
        self._windows = {w: used for w, used in self._windows.items() if w.address != worker}
        self._distances.forget(worker)

    def client_left(self, client: str) -> None:
        self._requests.pop(client, None)

    def claim(self, task: TaskState) -> tuple[str, int] | None:
        """The worker and the run of a task that has become ready, if its binding still holds."""
        if not (bound := self._bindings.get(task)):
            return None
        allowed = hooks.allowed_workers(self._scheduler, task)
        if bound.worker in allowed and task.run_spec is bound.spec:
            return bound.worker.address, run_id(bound.number)
        self._unbind([task])
        return None

    def runs_ahead(self, worker: WorkerState) -> bool:
        return any(bound.worker is worker for bound in self._bindings.values())

    # What workers report.

    def screen(self, key: Key, worker: str, run: int | None, replay: hooks.Replay) -> None:
        task = self._scheduler.tasks.get(key)
        bound = self._bindings.get(task) if task else None
        if bound and bound.worker.address == worker and run in (run_id(bound.number), None):
            bound.reports.append(replay)
        elif run == NO_RUN and task in self._replicas:  # a fetch failed: Dask would wait for ever
            self.immovable(key)
        elif not is_bound_run(run) or (task and _address(task.processing_on) == worker):
            self._replays.append(replay)
            self._replay()
        # Otherwise the run was called off, and its worker has been told to drop it.

    def joined(self, address: str) -> None:
        if worker := self._scheduler.workers.get(address):
            self._windows.setdefault(worker, 0.0)
            self._tell(worker.address, "welcome", worker.address)
            self.time_peers(worker.address)

    def time_peers(self, address: str) -> None:
        if self._trips.is_slow(address) and self._scheduler.workers.get(address) in self._windows:
            workers = [worker.address for worker in self._windows]
            if peers := self._distances.due(address, workers):
                self._tell(address, "time_peers", peers)

    def timed(self, worker: str, peer: str, seconds: float) -> None:
        if worker in self._scheduler.workers and peer in self._scheduler.workers:
            self._distances.note(worker, peer, seconds)

    def relay(self, target: str, packed: bytes) -> None:
        self._tell(target, "relayed", packed)

    def holds(self, worker: str, tokens: dict[Key, int]) -> None:
        """Let Dask know of untracked replicas, so that it can use, count and move them."""
        for key, token in tokens.items():
            task = self._scheduler.tasks.get(key)
            replicas = self._replicas.get(task) if task and task.state == "memory" else None
            if replicas and replicas.tokens.get(worker) == token:
                hooks.note_replica(self._scheduler, worker, key)

    def refused(self, key: Key, number: int) -> None:
        """A worker could not load a task. What follows from that is for Dask to decide."""
        task = self._scheduler.tasks.get(key)
        if task in self._bindings and self._bindings[task].number == number:
            self._unbind([task])
        hooks.schedule_again(self._scheduler, [(key, run_id(number))])

    def immovable(self, key: Key) -> None:
        """A result cannot travel. Leave its users to Dask, which runs them where it is."""
        if task := self._scheduler.tasks.get(key):
            users = list(task.dependents)
            for user in users:
                self._frontier.drop(user)
            self._unbind([user for user in users if user in self._bindings])
            astray = [user for user in users if user.processing_on not in (task.who_has or ())]
            runs = [(user.key, user.run_id) for user in astray if user.run_id is not None]
            hooks.schedule_again(self._scheduler, runs)

    # Binding.

    def _soon(self) -> None:
        if not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_soon(self._catch_up)

    def _replay(self) -> None:
        while self._replays:
            self._replays.popleft()()

    def _catch_up(self) -> None:
        self._is_due = False
        self._replay()
        outputs, started, self._outputs, self._started = self._outputs, self._started, [], []
        tasks = self._scheduler.tasks
        self._frontier.want(tasks[key] for key in outputs if key in tasks)
        for task in started:
            self._frontier.placed(task)
        for task in self._frontier:
            if not self._offer(task):
                break
            self._frontier.drop(task)

    def _offer(self, task: TaskState) -> bool:
        """Bind `task` or leave it to Dask. False if it must first wait for room on its worker."""
        scheduler = self._scheduler
        allowed = hooks.allowed_workers(scheduler, task) & self._windows.keys()
        is_wide = len(task.group) > _ROOTS_PER_THREAD * scheduler.total_nthreads
        if not allowed or hooks.needs_the_scheduler(task):
            return True
        if is_wide and scheduler.is_rootish(task):
            return True
        worker, start = self._forecast.choose(task, allowed)
        trip = max(self._trips.of(worker.address), SLOW_SECONDS)
        seconds = self._forecast.seconds(task, worker)
        if seconds > _LONG_TRIPS * trip:
            return True
        if self._windows[worker] >= worker.nthreads:
            return False
        try:
            packed = hooks.pack_task(task)
        except Exception:  # Dask meets the same error, and reports it its own way
            return True
        share = min(max(seconds / (_TRIPS_AHEAD * trip), 1 / MAX_DEPTH_PER_THREAD), 1 / 2)
        share = max(share, len(packed) / _BYTES_PER_THREAD)
        self._forecast.book(task, worker, start)
        self._bind(task, worker, share, packed)
        return True

    def _bind(self, task: TaskState, worker: WorkerState, share: float, packed: bytes) -> None:
        number, address = next(self._numbers), worker.address
        inputs = list(task.dependencies)
        tokens = {}
        for needed in inputs:
            replicas = self._replicas.setdefault(needed, _UntrackedReplicas())
            replicas.users.add(task)
            tokens[needed.key] = token = replicas.tokens.setdefault(address, number)
            if address not in self._holders(needed):
                source = min(self._homes(needed), key=lambda w: self._distances.between(w, address))
                replicas.sources[address] = source
                self._tell(source, "forward", needed.key, address, token)
        self._tell(address, "bind", Order(task.key, number, packed, tokens))
        self._bindings[task] = _Binding(worker, number, share, task.run_spec, inputs)
        self._windows[worker] += share
        self._frontier.placed(task)

    def _confirm(self, task: TaskState) -> None:
        bound = self._close(task)
        inputs = {needed.key: (self._homes(needed), needed.nbytes) for needed in task.dependencies}
        self._tell(bound.worker.address, "confirm", task.key, inputs)
        self._replays += bound.reports

    def _unbind(self, tasks: Collection[TaskState]) -> None:
        """No result of `tasks` may be used any more, nor of what was bound behind them."""
        unbound, recalled = defaultdict(list), defaultdict(list)
        stack = list(tasks)
        while stack:
            task = stack.pop()
            self._forecast.strike(task)
            if task in self._bindings:
                unbound[self._close(task).worker.address].append(task.key)
            if replicas := self._replicas.pop(task, None):
                stack += replicas.users
                for address in {*replicas.tokens, *replicas.sources.values()}:
                    recalled[address].append(task.key)
        for address in {*unbound, *recalled}:
            self._tell(address, "unbind", unbound[address], recalled[address])

    def _close(self, task: TaskState) -> _Binding:
        bound = self._bindings.pop(task)
        self._windows[bound.worker] -= bound.share
        for needed in bound.inputs:
            if needed in self._replicas:
                self._replicas[needed].users.discard(task)
        self._soon()
        return bound

    def _is_placed(self, task: TaskState) -> bool:
        return task.state in ("memory", "processing") or task in self._bindings

    def _homes(self, task: TaskState) -> list[str]:
        """Where the result of a placed task is, or will be made."""
        maker = self._bindings[task].worker if task in self._bindings else task.processing_on
        return [worker.address for worker in ([maker] if maker else task.who_has or ())]

    def _holders(self, task: TaskState) -> list[str]:
        replicas = self._replicas.get(task)
        return [*self._homes(task), *(replicas.sources if replicas else ())]

    def _tell(self, address: str, method: str, *args: object) -> None:
        if self._scheduler.workers.get(address) in self._windows:
            core.tell_workers(self._scheduler, [address], NAME, method, *args)


def _address(worker: WorkerState | None) -> str | None:
    return worker.address if worker else None
