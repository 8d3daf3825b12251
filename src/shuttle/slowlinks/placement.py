"""Which waiting task to bind next, and to which worker."""

import heapq
import itertools
import random
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator

from distributed import Scheduler
from distributed.scheduler import TaskState, WorkerState

from shuttle.sizes import MIB
from shuttle.slowlinks.round_trips import SLOW_SECONDS, round_trips

_PEERS = 8  # that one worker times, so that a large cluster does not connect every pair
_FRESH_SECONDS = 60


class Distances:
    """Round trips in seconds. A pair that was never timed counts as the mean of those that were.

    Until any is, workers count as no nearer each other than the scheduler: near ones answer soon,
    and tasks that are spread over far ones lose more than tasks that are kept together.
    """

    def __init__(self, to_scheduler: Callable[[str], float]) -> None:
        self._to_scheduler = to_scheduler
        self._seconds: dict[frozenset[str], float] = {}
        self._total = 0.0
        self._asked: dict[str, float] = {}

    def between(self, one: str, other: str) -> float:
        if one == other:
            return 0.0
        if not self._seconds:
            return max(self._to_scheduler(one), self._to_scheduler(other))
        return self._seconds.get(frozenset((one, other)), self._total / len(self._seconds))

    def note(self, one: str, other: str, seconds: float) -> None:
        pair = frozenset((one, other))
        self._total += seconds - self._seconds.get(pair, 0.0)
        self._seconds[pair] = seconds

    def due(self, worker: str, workers: Collection[str]) -> list[str]:
        """The peers that `worker` should time now, if any."""
        now = time.monotonic()
        if worker in self._asked and now < self._asked[worker] + _FRESH_SECONDS:
            return []
        self._asked[worker] = now
        peers = [peer for peer in workers if peer != worker]
        return random.Random(worker).sample(peers, min(len(peers), _PEERS))

    def forget(self, worker: str) -> None:
        self._asked.pop(worker, None)
        self._seconds = {pair: trip for pair, trip in self._seconds.items() if worker not in pair}
        self._total = sum(self._seconds.values())


class Frontier:
    """The wanted tasks whose inputs are all placed, soonest first.

    A task is placed when it is finished, processing or bound. One in Dask's queue is not, so the
    queue still limits how much of a wide graph is under way.
    """

    def __init__(
        self, is_placed: Callable[[TaskState], bool], ready_at: Callable[[TaskState], float]
    ) -> None:
        self._is_placed, self._ready_at = is_placed, ready_at
        self._wanted: set[TaskState] = set()
        self._unplaced: dict[TaskState, set[TaskState]] = {}  # the inputs that a task still lacks
        self._heap: list[tuple[float, tuple[float, ...], int, TaskState]] = []
        self._count = itertools.count()

    def __bool__(self) -> bool:
        return bool(self._wanted)

    def want(self, outputs: Iterable[TaskState]) -> None:
        """Add the waiting tasks among `outputs` and above them."""
        found, stack = set(), list(outputs)
        while stack:
            task = stack.pop()
            if task.state == "waiting" and task not in found and task not in self._wanted:
                found.add(task)
                stack.extend(task.dependencies)
        found = {task for task in found if not self._is_placed(task)}
        self._wanted |= found
        first = [task for task in found if all(map(self._is_placed, task.dependencies))]
        for task in sorted(first, key=_priority):
            self._admit(task)

    def drop(self, task: TaskState) -> None:
        self._wanted.discard(task)
        self._unplaced.pop(task, None)
        if not self._wanted:
            self._heap.clear()

    def placed(self, task: TaskState) -> None:
        for user in task.dependents & self._wanted:
            if user not in self._unplaced:
                self._unplaced[user] = {t for t in user.dependencies if not self._is_placed(t)}
            elif task in self._unplaced[user]:
                self._unplaced[user].remove(task)
            else:  # or a task would be admitted once for each of the inputs that start together
                continue
            if not self._unplaced[user]:
                self._admit(user)

    def __iter__(self) -> Iterator[TaskState]:
        """Gives the same task again until it is dropped."""
        while self._heap:
            task = self._heap[0][-1]
            if task in self._wanted and all(map(self._is_placed, task.dependencies)):
                yield task
            else:
                heapq.heappop(self._heap)
                self._unplaced.pop(task, None)

    def _admit(self, task: TaskState) -> None:
        entry = self._ready_at(task), _priority(task), next(self._count), task
        heapq.heappush(self._heap, entry)


def _priority(task: TaskState) -> tuple[float, ...]:
    return task.priority or ()


_LIGHT = MIB  # no task is moved away from a larger input; also the guess for an unknown size
_OVERHEAD_SECONDS = 0.001  # what a task, or a push, costs a worker's event loop
_MOST_HOLDERS = 8
_MOST_STRANGERS = 64


class Forecast:
    """List scheduling on Dask's averages. A wrong forecast costs time, and stealing repairs it."""

    def __init__(
        self,
        scheduler: Scheduler,
        distances: Distances,
        holders: Callable[[TaskState], Collection[str]],
        push_limit: int,
    ) -> None:
        """`holders` gives the workers that have a task's result, or will."""
        self._scheduler, self._distances = scheduler, distances
        self._holders, self._push_limit = holders, push_limit
        self._trips = round_trips(scheduler)
        self._ends: dict[TaskState, tuple[float, str]] = {}  # when and where
        self._threads: dict[str, list[float]] = {}  # a heap of when each is free
        self._sizes: dict[str, int] = {}  # the last result of each kind of task

    def __bool__(self) -> bool:
        return bool(self._ends)

    def seconds(self, task: TaskState, worker: WorkerState) -> float:
        known = max(task.prefix.duration_average, 0) or 2 * max(task.prefix.max_exec_time, 0)
        # A kind of task that has never run is taken to be one that binding is for.
        guess = max(self._trips.of(worker.address), SLOW_SECONDS) / 4
        return (known or guess) + _OVERHEAD_SECONDS

    def ready_at(self, task: TaskState) -> float:
        """When the inputs of `task`, which must all be placed, will have been made."""
        for needed in task.dependencies:
            if needed.processing_on and needed not in self._ends:
                self.book(needed, needed.processing_on, time.monotonic())
        ends = [self._ends[needed][0] for needed in task.dependencies if needed in self._ends]
        return max(ends, default=0.0)

    def choose(self, task: TaskState, allowed: set[WorkerState]) -> tuple[WorkerState, float]:
        """The best of `allowed`, and when `task` would start there."""
        now = time.monotonic()
        holders = {needed: self._holders(needed) for needed in task.dependencies}
        # Like Dask, stay with inputs that are large, or that no other task shares.
        anchors = [t for t in holders if len(t.dependents) == 1 or self._size(t) > _LIGHT]
        held: Counter[str] = Counter()
        for needed in anchors or holders:
            held.update(dict.fromkeys(holders[needed], self._size(needed)))
        workers = (self._scheduler.workers.get(address) for address, _ in held.most_common())
        near = [worker for worker in workers if worker and worker in allowed][:_MOST_HOLDERS]
        idlest = [] if anchors and near else heapq.nsmallest(2, allowed, key=self._first_free)

        best: tuple[float, WorkerState, float] | None = None
        for worker in dict.fromkeys(near + idlest):
            arrivals = [self._arrival(t, worker.address, holders[t], now) for t in holders]
            start = max(self._first_free(worker), now + self._other_work(worker), *arrivals)
            cost = start
            if near and not anchors:  # its result will most likely have to come back
                source = self._last_source(task) or near[0].address
                cost += self._distances.between(worker.address, source) / 2
            if best is None or cost < best[0]:
                best = cost, worker, start
        assert best
        return best[1:]

    def book(self, task: TaskState, worker: WorkerState, start: float) -> None:
        threads = self._threads.setdefault(worker.address, [0.0] * max(worker.nthreads, 1))
        end = max(start, threads[0]) + self.seconds(task, worker)
        heapq.heapreplace(threads, end)
        self._ends[task] = end, worker.address

    def strike(self, task: TaskState) -> None:
        """`task` has finished, or will not run as booked."""
        if self._ends.pop(task, None):
            if task.state == "memory":
                self._sizes[task.prefix.name] = task.nbytes
            if not self._ends:
                self._threads.clear()

    def _size(self, task: TaskState) -> int:
        return task.nbytes if task.nbytes >= 0 else self._sizes.get(task.prefix.name, _LIGHT)

    def _first_free(self, worker: WorkerState) -> float:
        return self._threads.get(worker.address, [0.0])[0]

    def _other_work(self, worker: WorkerState) -> float:
        tasks = itertools.islice(worker.processing, _MOST_STRANGERS)
        strangers = (t for t in tasks if t not in self._ends and t not in worker.long_running)
        return sum(self.seconds(task, worker) for task in strangers) / max(worker.nthreads, 1)

    def _last_source(self, task: TaskState) -> str | None:
        ends = [self._ends[needed] for needed in task.dependencies if needed in self._ends]
        return max(ends)[1] if ends else None

    def _arrival(
        self, needed: TaskState, worker: str, holders: Collection[str], now: float
    ) -> float:
        made, source = self._ends.get(needed) or (now, next(iter(holders)))
        if worker == source or (worker in holders and needed not in self._ends):
            return made
        size = self._size(needed)
        # A push goes one way. Otherwise the news does, and then a request and its answer.
        trips = 0.5 if size <= self._push_limit else 1.5
        way = trips * self._distances.between(source, worker) + _OVERHEAD_SECONDS
        return made + way + (0 if worker in holders else size / self._scheduler.bandwidth)
