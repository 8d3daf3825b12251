"""The tasks of a shuffle in a lazy graph: maps, one barrier, and reducers that depend on it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NoReturn, SupportsIndex, TypeVar

from dask.task_spec import Task, TaskRef
from dask.typing import Key
from distributed import Reschedule, Worker, get_worker
from distributed.core import Status

from shuttle import rpc
from shuttle.errors import ClusterError, DataLostError, ShuttleError, UsageError
from shuttle.shuffle import Shuffle
from shuttle.shuffle.access import Reader, Writer, open_reader, open_writer

T = TypeVar("T")

COORDINATOR = "graph-shuffles"
NOT_INSTALLED = "shuttle is not on this cluster; call shuttle.install(client) first"


class Barrier(Task):  # type: ignore[misc,unused-ignore]
    """Names a shuffle and its maps to the coordinator, which puts another task in its place."""

    __slots__ = ()

    @property
    def block_fusion(self) -> bool:
        return True


def barrier_task(key: Key, name: str, partitions: int, maps: Iterable[Key]) -> Task:
    """`name` must stand for the data, as a Dask key does: graphs that share it share a shuffle."""
    return Barrier(key, unseen_barrier, name, partitions, *map(TaskRef, maps))


def whole_number(name: str, value: object, least: int = 0) -> int:
    """A caller's count or position as an `int`. NumPy's integers will do, but no float."""
    if not isinstance(value, SupportsIndex) or (number := value.__index__()) < least:
        raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return number


def unseen_barrier(name: str, *_: object) -> NoReturn:
    raise _unseen(name)


@dataclass
class Ticket:
    """A barrier's result, which lets reducers in."""

    name: str
    _kept: dict[int, Any] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return Ticket, (self.name,)


@dataclass(frozen=True)
class Source:
    """What a reducer reads from."""

    records: int  # in its partition
    _ticket: Ticket
    _worker: Worker
    _shuffle: Shuffle

    def reader(self, partition: int) -> Reader:
        return open_reader(self._worker, self._shuffle, partition)

    def shared(self, load: Callable[[], T]) -> T:
        """What `load` gave the first reducer of this shuffle on this worker."""
        kept, token = self._ticket._kept, self._shuffle.token
        if token not in kept:
            kept[token] = load()
        value: T = kept[token]
        return value


def run_map(name: str, map: int, write: Callable[[Writer], None]) -> None:
    """Let `write` make the blocks of a map and commit them, unless another attempt has."""
    worker = _worker()
    key = worker.get_current_task()
    shuffle, committed = _ask(worker, name, "find_map", map)
    if committed:
        return
    with _starting_over_if_stale(worker, shuffle):
        writer = open_writer(worker, shuffle, map)
        try:
            write(writer)
            commit = writer.finish()
        finally:
            writer.abort()
        _coordinator(worker).ask_sync("commit", name, commit, key)


def run_reducer(ticket: Ticket, partition: int, read: Callable[[Source], T]) -> T:
    worker = _worker()
    shuffle, records = _ask(worker, ticket.name, "find_partition", partition)
    try:
        with _starting_over_if_stale(worker, shuffle):
            return read(Source(records, ticket, worker, shuffle))
    except DataLostError as error:
        remedy = (
            "release this computation and compute it again; to outlive whole hosts, "
            "set shuttle.shuffle.store to a store that all workers share"
        )
        raise DataLostError(f"{error}; {remedy}", error.shuffle, error.maps) from None


def _worker() -> Worker:
    try:
        worker = get_worker()
    except ValueError:
        raise UsageError(
            'the "shuttle" shuffle needs a distributed cluster: '
            "make a Client, and call shuttle.install(client)"
        ) from None
    return worker


def _coordinator(worker: Worker) -> rpc.Ref:
    return rpc.node(worker).ref(rpc.SCHEDULER, COORDINATOR)


def _ask(worker: Worker, name: str, method: str, number: int) -> Any:
    with _starting_over_if_stale(worker, None):
        try:
            found = _coordinator(worker).ask_sync(method, name, number)
        except rpc.UnknownEndpointError:
            raise ClusterError(NOT_INSTALLED) from None
        if found:
            return found
        if _coordinator(worker).ask_sync("is_orphan", name, worker.get_current_task()):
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
        if closing or (shuffle and not _coordinator(worker).ask_sync("is_open", shuffle.id)):
            raise Reschedule from None
        raise


def _unseen(name: str) -> ClusterError:
    return ClusterError(
        f"the scheduler found no barrier for shuffle {name}: it was fused with other tasks, or "
        "the graph came before shuttle.install(client); persist what follows the shuffle"
    )
