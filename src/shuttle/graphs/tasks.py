"""The tasks of a shuffle in a lazy graph: maps, one barrier, and reducers that depend on it."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn, Self, SupportsIndex, TypeVar

from dask.task_spec import Task, TaskRef
from dask.typing import Key
from distributed import Client, Reschedule, Worker, get_worker
from distributed.core import Status

from shuttle import rpc
from shuttle._dask.core import tell_scheduler
from shuttle.errors import (
    ClusterError,
    DataLostError,
    ShuttleError,
    StoreError,
    StoreFullError,
    UsageError,
)
from shuttle.graphs.metadata import STREAM, Contents, cached_metadata
from shuttle.shuffle import Shuffle
from shuttle.shuffle.access import Reader, Writer, open_reader, open_writer
from shuttle.shuffle.flow_control import slots_of
from shuttle.shuffle.messages import MASTER, ReadPlan
from shuttle.storage import AccessError

T = TypeVar("T")

COORDINATOR = "graph-shuffles"
PROGRESS = "shuttle-progress"  # of reducers, for the status page
NOT_INSTALLED = "shuttle is not on this cluster; call shuttle.install(client) first"


class Barrier(Task):  # type: ignore[misc,unused-ignore]
    """Names a shuffle and its maps to the coordinator, which puts another task in its place."""

    __slots__ = ()

    @property
    def block_fusion(self) -> bool:
        return True


@dataclass(frozen=True)
class Operation:
    """What a shuffle is for, as the status page tells it."""

    title: str
    reducers: int
    partitions_each: int = 1
    """Reducer r has the partitions r, r + reducers, and so on. Any after those hold no rows."""
    group: str = ""
    """Shuffles that have the same one are shown as one."""


def barrier_task(
    key: Key, name: str, partitions: int, maps: Iterable[Key], operation: Operation
) -> Task:
    """`name` must stand for the data, as a Dask key does: graphs that share it share a shuffle."""
    return Barrier(key, unseen_barrier, name, partitions, operation, *map(TaskRef, maps))


def whole_number(name: str, value: object, least: int = 0) -> int:
    """A caller's count or position as an `int`. NumPy's integers will do, but no float."""
    if not isinstance(value, SupportsIndex) or (number := value.__index__()) < least:
        raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return number


def unseen_barrier(name: str, *_: object) -> NoReturn:
    raise _unseen(name)


class Caller(NamedTuple):
    """The task that writes or reads, if it is one, and its worker."""

    key: Key | None = None
    worker: str = ""

    @classmethod
    def on(cls, host: Worker | Client) -> Self:
        if isinstance(host, Worker):
            with suppress(KeyError):
                return cls(host.get_current_task(), rpc.node(host).address)
        return cls()


class ReadPermit(NamedTuple):
    """The scheduler's leave to read a partition of a complete shuffle."""

    shuffle: Shuffle
    records: int | None  # in its partition; unknown once a map has given other data
    plans: dict[int, ReadPlan]  # by partition; a reader that has none asks for its own
    generation: int = 0  # of the shuffle's content
    recoveries: int = 0


@dataclass
class BarrierResult:
    """A barrier's result, which names its shuffle to the reducers."""

    name: str
    _kept: dict[tuple[int, int, str], Any] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return BarrierResult, (self.name,)


@dataclass(frozen=True)
class ReducerInput:
    """What a reducer reads from."""

    _permit: ReadPermit
    _barrier_result: BarrierResult
    _worker: Worker
    _contents: Contents | None

    @property
    def records(self) -> int | None:
        """How many its partition has, if that is known."""
        return self._permit.records

    @property
    def notes(self) -> tuple[bytes, ...] | None:
        """The different notes of all maps, in their order, if they were sent ahead."""
        return self._contents.notes if self._contents else None

    def plan_reads(self, partitions: list[int]) -> None:
        """Spare the readers of these `partitions` a question each."""
        if not self._contents:
            master = rpc.node(self._worker).ref(rpc.SCHEDULER, MASTER)
            self._permit.plans.update(master.ask_sync("plans", self._permit.shuffle, partitions))

    def reader(self, partition: int) -> Reader:
        sent_ahead = self._contents and self._contents.read_plans.plan(partition)
        plan = sent_ahead or self._permit.plans.get(partition)
        return open_reader(self._worker, self._permit.shuffle, partition, plan=plan)

    def shared(self, name: str, load: Callable[[], T]) -> T:
        """What `load` gave the first reader of this shuffle on this worker."""
        kept = self._barrier_result._kept
        content = self._permit.shuffle.token, self._permit.generation, name
        if content not in kept:
            kept[content] = load()
        value: T = kept[content]
        return value


def run_map(name: str, map: int, write: Callable[[Writer], bytes | None]) -> None:
    """Let `write` make the blocks of a map and commit them, unless another attempt has.

    `write` may give a note, which a far reducer would otherwise fetch: see `ReducerInput.notes`.
    """
    worker = _worker()
    caller, metadata = Caller.on(worker), cached_metadata(worker, name)
    if metadata:
        shuffle, committed, route = metadata.shuffle, bool(metadata.contents), None
    else:
        shuffle, committed, route = _ask(worker, name, "find_map", map)
    if committed:
        return
    with _starting_over_if_stale(worker, shuffle), writing(worker, name, map):
        writer = open_writer(
            worker, shuffle, map, far=metadata.far if metadata else None, route=route
        )
        try:
            note = write(writer)
            commit = writer.finish(slots_of(worker).aside)
        finally:
            writer.abort()
        # On Dask's own stream, it arrives before the news that the task has finished.
        tell_scheduler(worker, STREAM, "commit", name, commit, caller, note if metadata else None)


def agree(name: str, propose: Callable[[], T]) -> T:
    """One value for all maps of a shuffle: the first that any of them has proposed."""
    worker = _worker()
    (value,) = _ask(worker, name, "agree", None)
    if value is None:
        (value,) = _ask(worker, name, "agree", pickle.dumps(propose()))
    agreed: T = pickle.loads(value)
    return agreed


def run_reducer(
    barrier_result: BarrierResult, partition: int, read: Callable[[ReducerInput], T]
) -> T:
    """The whole of a reducer that reads once."""
    result = read_shuffle(barrier_result, partition, read)
    report_reduced(barrier_result, partition)
    return result


def report_reduced(
    barrier_result: BarrierResult, reducer: int, rows: int | None = None, *remedies: str
) -> None:
    """Tell the status page that a reducer is done, and what it did about skew."""
    tell_scheduler(_worker(), PROGRESS, "reduced", barrier_result.name, reducer, rows, remedies)


def report_filtered(name: str, map: int, rows: int) -> None:
    """Tell the status page that a map left out `rows` which have no partner in a join."""
    tell_scheduler(_worker(), PROGRESS, "filtered", name, map, rows)


def read_shuffle(
    barrier_result: BarrierResult, partition: int, read: Callable[[ReducerInput], T]
) -> T:
    """Call `read` once the shuffle is complete. If blocks are lost, the task starts again."""
    worker = _worker()
    caller, metadata = Caller.on(worker), cached_metadata(worker, barrier_result.name)
    contents = metadata.contents if metadata else None
    if metadata and contents:
        permit = ReadPermit(metadata.shuffle, contents.records[partition], {})
    else:
        permit = _ask(worker, barrier_result.name, "find_partition", partition, caller)
    with _starting_over_if_stale(worker, permit.shuffle):
        try:
            return read(ReducerInput(permit, barrier_result, worker, contents))
        except DataLostError as error:
            report_missing(worker, barrier_result.name, permit, error)
    raise Reschedule


@contextmanager
def writing(host: Worker | Client, name: str, map: int) -> Iterator[None]:
    """Have the task start again if its blocks find no worker, which may be a passing state."""
    try:
        yield
    except (StoreFullError, AccessError):
        raise
    except (ClusterError, StoreError):
        is_task = Caller.on(host).key is not None
        if is_task and coordinator(host).ask_sync("may_write_again", name, map):
            raise Reschedule from None
        raise


def report_missing(
    host: Worker | Client, name: str, permit: ReadPermit, error: DataLostError
) -> None:
    """Have the blocks brought back, or else raise. A task must then raise `Reschedule`."""
    try:
        request = name, permit.recoveries, error.maps, Caller.on(host)
        coordinator(host).ask_sync("missed", *request)
    except DataLostError as why:
        raise DataLostError(f"{error}; {why}", error.shuffle, error.maps) from None


def coordinator(host: Worker | Client) -> rpc.Ref:
    return rpc.node(host).ref(rpc.SCHEDULER, COORDINATOR)


def _worker() -> Worker:
    try:
        worker = get_worker()
    except ValueError:
        raise UsageError(
            'the "shuttle" shuffle needs a distributed cluster: '
            "make a Client, and call shuttle.install(client)"
        ) from None
    return worker


def _ask(worker: Worker, name: str, method: str, *args: object) -> Any:
    with _starting_over_if_stale(worker, None):
        try:
            found = coordinator(worker).ask_sync(method, name, *args)
        except rpc.UnknownEndpointError:
            raise ClusterError(NOT_INSTALLED) from None
        if found:
            return found
        if coordinator(worker).ask_sync("is_orphan", name, worker.get_current_task()):
            raise _unseen(name)
    raise Reschedule


@contextmanager
def _starting_over_if_stale(worker: Worker, shuffle: Shuffle | None) -> Iterator[None]:
    """An error must not fail the graph if it only says that this worker or shuffle has ended.

    When a cancelled graph comes again, Dask takes up the threads that still run its old tasks.
    """
    try:
        yield
    except ShuttleError:
        closing = worker.status in (Status.closing, Status.closed)
        if closing or (shuffle and not coordinator(worker).ask_sync("is_open", shuffle.id)):
            raise Reschedule from None
        raise


def _unseen(name: str) -> ClusterError:
    return ClusterError(
        f"the scheduler found no barrier for shuffle {name}: it was fused with other tasks, or "
        "the graph came before shuttle.install(client); persist what follows the shuffle"
    )
