"""What the status page knows of shuffles: their skew, and the operations that they serve."""

from __future__ import annotations

import time
from collections import deque
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

import numpy as np
from distributed import Scheduler
from numpy.typing import NDArray

from shuttle._dask.core import is_awaited
from shuttle.jobs.timeline import printable
from shuttle.shuffle.master import ShuffleMaster

if TYPE_CHECKING:
    from shuttle.graphs.recovery import TrackedShuffle
    from shuttle.graphs.tasks import Operation

LONGEST_ERROR = 10_000  # characters
OPERATIONS_KEPT = 100
_MOST_REMEDIES = 20
_MOST_PEAKS = 128


@dataclass(frozen=True)
class Skew:
    """How evenly a shuffle's bytes are spread over its partitions."""

    partitions: int
    bytes: int
    median: int
    largest: int
    largest_partition: int
    ratio: float  # of the largest to the mean; 1 is even
    peaks: list[int]  # the largest in each group of neighbours, so that no outlier is averaged away
    group: int  # partitions to a peak

    @classmethod
    def of(cls, sizes: NDArray[np.int64]) -> Self:
        total, largest = int(sizes.sum()), int(sizes.max())
        group = -(-len(sizes) // _MOST_PEAKS)
        return cls(
            partitions=len(sizes),
            bytes=total,
            median=int(np.median(sizes)),
            largest=largest,
            largest_partition=int(sizes.argmax()),
            ratio=largest * len(sizes) / total if total else 1.0,
            peaks=np.maximum.reduceat(sizes, np.arange(0, len(sizes), group)).tolist(),
            group=group,
        )


@dataclass(frozen=True)
class OperationSummary:
    """The shuffle of a DataFrame, bag or array, in a size that does not grow with it."""

    id: str
    operation: str
    state: str
    started: float
    ended: float | None
    seconds: float
    maps: int
    committed: int
    reducers: int
    reducers_done: int
    error: str | None
    skew: Skew  # of the bytes that the maps wrote for each reducer
    rows_read: Skew | None  # by each reducer, once all are done, if they evened anything out
    remedies: list[str]


@dataclass
class ShuffleProgress:
    """What is known of one open shuffle. `entry` is None once that has ended."""

    entry: TrackedShuffle | None
    operation: Operation
    maps: int
    committed: int = 0
    sizes: NDArray[np.int64] | None = None
    rows: dict[int, int | None] = field(default_factory=dict)  # by each reducer that is done
    filtered: dict[int, int] = field(default_factory=dict)  # rows, by map
    remedies: dict[str, None] = field(default_factory=dict)
    error: str | None = None
    active: float = field(default_factory=time.time)  # when it last got further

    def measure(self, master: ShuffleMaster) -> NDArray[np.int64]:
        """The bytes for each reducer. They are kept, as the data may be deleted before it ends."""
        reducers, each = self.operation.reducers, self.operation.partitions_each
        is_final = self.sizes is not None and self.committed == self.maps
        if self.entry and self.entry.opening and not is_final:
            sizes = master.totals(self.entry.opening.id).size[: reducers * each]
            self.sizes, self.committed = sizes.reshape(each, -1).sum(0), len(self.entry.digests)
        return np.zeros(reducers, np.int64) if self.sizes is None else self.sizes


@dataclass
class _OpenOperation:
    id: str
    started: float = field(default_factory=time.time)
    shuffles: list[ShuffleProgress] = field(default_factory=list)
    unended: int = 0


class OperationMonitor:
    """Follows the shuffles of lazy graphs, and remembers the last that ended."""

    def __init__(self, scheduler: Scheduler, master: ShuffleMaster) -> None:
        self._scheduler = scheduler
        self._master = master
        self._shuffles: dict[str, ShuffleProgress] = {}  # by name
        self._open: dict[str, _OpenOperation] = {}  # by group, or else by name
        self._ended: deque[OperationSummary] = deque(maxlen=OPERATIONS_KEPT)

    def count(self) -> int:
        return len(self._open) + len(self._ended)

    def summaries(self, chosen: str | None = None) -> list[OperationSummary]:
        """Some that are running, then others, the latest of each first; and any `chosen` one."""

        def rank(each: _OpenOperation | OperationSummary) -> tuple[bool, float]:
            return isinstance(each, OperationSummary) or not self._is_running(each), -each.started

        known: list[_OpenOperation | OperationSummary] = [*self._open.values(), *self._ended]
        return [
            each if isinstance(each, OperationSummary) else self._summary(each)
            for place, each in enumerate(sorted(known, key=rank))
            if place < OPERATIONS_KEPT or each.id == chosen
        ]

    def open_shuffles(self) -> dict[str, ShuffleProgress]:
        """By the id that each has in the shuffle service."""
        found = self._shuffles.values()
        return {each.entry.opening.id: each for each in found if each.entry and each.entry.opening}

    # From the coordinator

    def opened(self, name: str, entry: TrackedShuffle, operation: Operation) -> None:
        self._shuffles[name] = progress = ShuffleProgress(entry, operation, entry.maps)
        whole = self._open.setdefault(operation.group or name, _OpenOperation(entry.shuffle.id))
        whole.shuffles.append(progress)
        whole.unended += 1

    def failed(self, name: str, error: str) -> None:
        if (progress := self._shuffles.get(name)) and not progress.error:
            progress.error, progress.active = printable(error, LONGEST_ERROR), time.time()

    def ended(self, name: str) -> None:
        if (progress := self._shuffles.pop(name, None)) is None:
            return  # a user opened it
        progress.measure(self._master)
        if not (progress.rows or progress.error):
            progress.active = time.time()
        progress.entry, key = None, progress.operation.group or name
        self._open[key].unended -= 1
        if not self._open[key].unended:
            self._ended.append(self._summary(self._open.pop(key)))

    # From tasks, each of which may run more than once

    def reduced(self, name: str, reducer: int, rows: int | None, remedies: tuple[str, ...]) -> None:
        if (progress := self._shuffles.get(name)) and reducer not in progress.rows:
            progress.measure(self._master)
            progress.rows[reducer], progress.active = rows, time.time()
            progress.remedies |= dict.fromkeys(remedies)

    def filtered(self, name: str, map: int, rows: int) -> None:
        if progress := self._shuffles.get(name):
            progress.filtered[map] = rows

    def _is_running(self, whole: _OpenOperation) -> bool:
        parts = whole.shuffles
        barriers = (key for part in parts if part.entry for key in part.entry.barriers)
        is_done = all(len(part.rows) == part.operation.reducers for part in parts)
        return not is_done and any(is_awaited(self._scheduler, key) for key in barriers)

    def _summary(self, whole: _OpenOperation) -> OperationSummary:
        parts = whole.shuffles
        sizes = np.concatenate([part.measure(self._master) for part in parts])
        rows = [part.rows[reducer] for part in parts for reducer in sorted(part.rows)]
        error = next((part.error for part in parts if part.error), None)
        if len(rows) == len(sizes):
            state, error = "succeeded", None
        elif self._is_running(whole):
            state = "running"
        else:
            state = "failed" if error else "stopped"
        end = time.time() if state == "running" else max(part.active for part in parts)
        remedies = [remedy for part in parts for remedy in part.remedies]
        is_evened = remedies and state == "succeeded" and None not in rows
        if len(remedies) > _MOST_REMEDIES:
            remedies[_MOST_REMEDIES:] = [f"And {len(remedies) - _MOST_REMEDIES:,} more like these."]
        if filtered := sum(sum(part.filtered.values()) for part in parts):
            remedies.append(f"Left out {filtered:,} rows that have no partner, before shuffling.")
        return OperationSummary(
            id=whole.id,
            operation=printable(parts[0].operation.title),
            state=state,
            started=whole.started,
            ended=None if state == "running" else end,
            seconds=round(end - whole.started, 3),
            maps=sum(part.maps for part in parts),
            committed=sum(part.committed for part in parts),
            reducers=len(sizes),
            reducers_done=len(rows),
            error=error,
            skew=Skew.of(sizes),
            rows_read=Skew.of(np.array(rows, np.int64)) if is_evened else None,
            remedies=remedies,
        )
