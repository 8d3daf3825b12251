"""The expressions that stand in for one of Dask's shuffles: maps, a barrier, reducers.

Maps and reducers are blockwise, so Dask fuses each with its neighbours into one task. A source
partition then never waits in a worker's memory, and a join reads both its sides where it runs.
"""

# mypy: allow-subclassing-any

import functools
import pickle
from bisect import bisect_left, bisect_right
from typing import Any

from dask.base import tokenize
from dask.task_spec import Task, TaskRef
from dask.typing import Key
from distributed.protocol.pickle import dumps

from shuttle._dask.expressions import (
    Blockwise,
    BlockwiseIO,
    Expr,
    Fused,
    PartitionsFiltered,
    PlanStep,
    RepartitionDivisions,
    concat,
    layer_of,
    meta_of,
    name_of,
)
from shuttle._dask.graphs import queued_task
from shuttle.dataframe import exchange, placement
from shuttle.graphs.tasks import Operation, barrier_task

PLACES = "_shuttle_partition"  # the column of partition numbers


def lower(shuffle: Any) -> Any:
    """What replaces Dask's abstract `shuffle` by columns, by the index, or by a series or frame."""
    frame, keys, by_index = shuffle.frame, shuffle.partitioning_index, bool(shuffle.index_shuffle)
    meta, partitions, gathered = meta_of(frame), shuffle.npartitions_out, set()
    if not isinstance(keys, Expr) and not by_index:
        keys = keys if isinstance(keys, list) else [keys]
        gathered = {tuple(keys)}
        if meta.ndim == 2 and meta.columns.nlevels > 1:
            # Dask turns such labels into text in its keys, but fails to in the frame.
            labels = {str(label): label for label in meta.columns}
            keys = [labels.get(key, key) for key in keys]
    columns = placement.key_columns(
        meta, meta_of(keys) if isinstance(keys, Expr) else keys, by_index
    )
    placed = HashKeys(frame, keys, PLACES, partitions, [c.dtype for c in columns], by_index)
    title = titled("shuffle on", [placement.Level(0)] if by_index else keys)
    read = shuffled(placed, partitions, shuffle.ignore_index, gathered, title)
    return read if meta.ndim == 2 else read[read.columns[0]]


def titled(verb: str, keys: Any) -> str:
    """What the status page calls an operation by `keys`: labels, or a series or frame of them."""
    if isinstance(keys, Expr):
        meta = meta_of(keys)
        keys = meta.columns if meta.ndim == 2 else ["a series" if meta.name is None else meta.name]
    names = ("the index" if isinstance(key, placement.Level) else str(key) for key in keys)
    return f"{verb} {', '.join(dict.fromkeys(names))}"


def shuffled(frame: Any, partitions: int, ignore_index: bool, keys: set[Any], title: str) -> Any:
    """The rows of `frame` in the partitions that its column `PLACES` names, without that column."""
    meta = meta_of(frame).copy()
    del meta[PLACES]
    # That column's name has made all labels objects, even if they were numbers.
    before = meta_of(frame.operands[0])
    if before.ndim == 2 and list(before.columns) == list(meta.columns):
        meta.columns = before.columns
    arguments = PLACES, partitions, ignore_index, meta.columns.dtype
    maps = ShuttleMap(frame, exchange.write_frame, arguments, exchange.with_notes(partitions))
    meta = meta.reset_index(drop=True) if ignore_index else meta
    barrier = ShuttleBarrier(maps, Operation(title, partitions))
    return ShuttleRead(exchange.read_frame, (partitions,), meta, partitions, keys, barrier)


class Common:
    """An argument that all tasks of a step have in common, and that none of them changes.

    Even an empty frame takes a millisecond to pickle and load, so that is done once, not per task.
    """

    def __init__(self, value: object) -> None:
        self._value = value

    @property
    def argument(self) -> Task:
        return Task(None, Common._get, self)

    def _get(self) -> object:
        return self._value

    @functools.cached_property
    def _pickled(self) -> bytes:
        return bytes(dumps(self._value))

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_common, (self._pickled,)

    def __dask_tokenize__(self) -> str:
        return tokenize(self._value)  # equal frames need not pickle alike


@functools.lru_cache(maxsize=16)
def _load_common(pickled: bytes) -> Common:
    return Common(pickle.loads(pickled))


class HashKeys(PlanStep, Blockwise, parameters="frame keys column partitions_out likes by_index"):
    """Adds the column of partition numbers."""

    operation = staticmethod(placement.hash_keys)


class ShuttleMap(
    PlanStep, Blockwise, parameters="frame write arguments partitions_out after", optional="after"
):
    """Calls `write(partition, the shuffle's name, map, *arguments)` to write each partition.

    If it must come `after` a barrier, that barrier's result is one more argument.
    """

    def make_meta(self) -> Any:
        return meta_of(self.frame)

    def make_divisions(self) -> tuple[None, ...]:
        return (None,) * int(self.frame.npartitions + 1)

    def is_broadcast(self, dep: Expr) -> bool:
        return isinstance(dep, ShuttleBarrier)

    @functools.cached_property
    def common_meta(self) -> Task:
        return Common(meta_of(self)).argument

    def make_task(self, name: Key, index: int) -> Task:
        frame = Task(None, exchange.typed, TaskRef((name_of(self.frame), index)), self.common_meta)
        arguments = *self.arguments, *_results(self.after)
        return Task(name, self.write, frame, name_of(self), index, *arguments)


def _results(*barriers: Any) -> list[TaskRef]:
    return [TaskRef((name_of(barrier), 0)) for barrier in barriers if barrier is not None]


class ShuttleBarrier(PlanStep, Expr, parameters="frame purpose"):
    """One task that is done once every map has committed."""

    asks_for_fusion = True

    def make_meta(self) -> None:
        return None

    def make_divisions(self) -> tuple[None, None]:
        return None, None

    def make_task(self, name: Key, index: int) -> Task:
        maps = self.frame
        keys = [(name_of(maps), map) for map in range(maps.npartitions)]
        while isinstance(maps, Fused):
            maps = maps.exprs[0]
        return barrier_task(name, name_of(maps), maps.partitions_out, keys, self.purpose)


class ShuttleRead(
    PlanStep,
    PartitionsFiltered,
    BlockwiseIO,
    parameters="read arguments meta partitions_out keys barrier second",
    optional="second",
):
    """Calls `read(barrier, partition, *arguments)` for each partition. A join has two barriers."""

    def make_meta(self) -> Any:
        return self.operand("meta")

    @functools.cached_property
    def unique_partition_mapping_columns_from_shuffle(self) -> Any:
        return self.operand("keys")

    def make_divisions(self) -> tuple[None, ...]:
        return (None,) * int(self.partitions_out + 1)

    def is_broadcast(self, dep: Expr) -> bool:
        return True

    @functools.cached_property
    def common_arguments(self) -> list[Any]:
        return [a if isinstance(a, int) else Common(a).argument for a in self.arguments]

    def make_selected_task(self, name: Key, index: int) -> Task:
        barriers = _results(self.barrier, self.second)
        return queued_task(name, self.read, *barriers, index, *self.common_arguments)


def lower_repartition(step: Any) -> Any:
    return CutAtDivisions(*step.operands) if type(step) is RepartitionDivisions else None


class CutAtDivisions(PlanStep, RepartitionDivisions):
    """A `repartition` that ends its last partition with the null keys, which Dask would drop."""

    def make_layer(self) -> dict[Any, Any]:
        inputs = [(name_of(self.frame), place) for place in range(self.frame.npartitions)]
        layer = layer_of(self, RepartitionDivisions)
        for key, task in layer.items():
            if callable(task[0]) and task[1][0] == name_of(self.frame):
                layer[key] = _slice, *task
        nulls = {(f"nulls-{name_of(self)}", key[1]): (_null_rows, key) for key in inputs}
        last = name_of(self), self.npartitions - 1
        return layer | nulls | {last: (_append, layer[last], list(nulls))}


def _slice(dasks: Any, frame: Any, start: Any, stop: Any, has_stop: bool) -> Any:
    if (nulls := _keys(frame).isna()).any():
        frame = frame[~nulls]
    keys = _keys(frame)
    if not keys.is_monotonic_increasing:
        return dasks(frame, start, stop, has_stop)
    # Dask would use `loc`, which refuses booleans and numbers in objects, and rounds large ones.
    rows = slice(bisect_left(keys, start), (bisect_right if has_stop else bisect_left)(keys, stop))
    return getattr(frame, "iloc", frame)[rows]


def _null_rows(frame: Any) -> Any:
    return frame[_keys(frame).isna()]


def _keys(frame: Any) -> Any:
    return getattr(frame, "index", frame).get_level_values(0)


def _append(frame: Any, more: list[Any]) -> Any:
    more = [each for each in more if len(each)]
    return concat([frame, *more]) if more else frame
