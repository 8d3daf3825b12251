"""The expressions that stand in for one of Dask's shuffles: maps, a barrier, reducers.

Maps and reducers are blockwise, so Dask fuses each with its neighbours into one task. A source
partition then never waits in a worker's memory, and a join reads both its sides where it runs.
"""

# mypy: allow-subclassing-any

import functools
from typing import Any

from dask.task_spec import Task, TaskRef
from dask.typing import Key

from shuttle.dataframe import exchange, placement
from shuttle.graphs.tasks import barrier_task
from shuttle.internals.expressions import (
    INDEX_AS_KEY,
    AssignPartitioningIndex,
    Blockwise,
    BlockwiseIO,
    Expr,
    FindDivisions,
    Fused,
    PartitionsFiltered,
    Projection,
)


def lower(shuffle: Any) -> Any:
    """What replaces Dask's abstract `shuffle`, whose frame has a column of partition numbers."""
    frame, column = shuffle.frame, shuffle.partitioning_index
    if type(frame) is AssignPartitioningIndex:
        frame = HashKeys(*frame.operands)
    elif any(type(operand) is FindDivisions for operand in frame.operands):
        frame = type(frame)(
            *(SearchKeys(*o.operands) if type(o) is FindDivisions else o for o in frame.operands)
        )
    meta = frame._meta.copy()
    del meta[column]
    # That column's name has made all labels objects, even if they were numbers.
    before: Any = getattr(frame.operands[0], "_meta", None)
    if getattr(before, "ndim", 0) == 2 and list(before.columns) == list(meta.columns):
        meta.columns = before.columns
    maps = ShuttleMap(
        frame, column, shuffle.npartitions_out, shuffle.ignore_index, meta.columns.dtype
    )
    # A key that is a series names no columns, and Dask fails if asked for them.
    by_series = isinstance(shuffle.original_partitioning_index, Expr)
    read = ShuttleRead(
        ShuttleBarrier(maps),
        meta.reset_index(drop=True) if shuffle.ignore_index else meta,
        shuffle.npartitions_out,
        set() if by_series else shuffle.unique_partition_mapping_columns_from_shuffle,
    )
    return StandIn(read, column) if meta.columns.nlevels > 1 else read


class StandIn(Blockwise):
    """Stands in for the column of partition numbers, until it has struck it from a selection.

    Where labels have several levels, Dask fails to recognise that column, and selects it too.
    """

    _parameters = ["frame", "column"]  # noqa: RUF012

    @staticmethod
    def operation(frame: Any, column: str) -> Any:
        # It goes first, as Dask would drop a selection of all columns in their order.
        frame = frame.copy(deep=False)
        frame.insert(0, (column, *[""] * (frame.columns.nlevels - 1)), 0)
        return frame

    def _simplify_up(self, parent: Expr, dependents: Any) -> Any:
        if isinstance(parent, Projection) and parent.ndim == 2:
            helpers = self.column, INDEX_AS_KEY
            return self.frame[[label for label in parent.columns if label[0] not in helpers]]
        return None


class HashKeys(AssignPartitioningIndex):
    operation = staticmethod(placement.hash_keys)


class SearchKeys(FindDivisions):
    operation = staticmethod(placement.search_keys)


class ShuttleMap(Blockwise):
    _parameters = ["frame", "column", "partitions_out", "ignore_index", "labels"]  # noqa: RUF012

    @functools.cached_property
    def _meta(self) -> Any:
        return self.frame._meta

    def _task(self, name: Key, index: int) -> Task:
        frame = TaskRef((self.frame._name, index))
        return Task(name, exchange.write_frame, frame, self._name, index, *self.operands[1:])


class ShuttleBarrier(Expr):
    _parameters = ["frame"]  # noqa: RUF012
    _meta = None
    asks_for_fusion = True

    def _divisions(self) -> tuple[None, None]:
        return None, None

    def _task(self, name: Key, index: int) -> Task:
        maps = self.frame
        keys = [(maps._name, map) for map in range(maps.npartitions)]
        while isinstance(maps, Fused):
            maps = maps.exprs[0]
        return barrier_task(name, maps._name, exchange.with_schemas(maps.partitions_out), keys)


class ShuttleRead(PartitionsFiltered, BlockwiseIO):
    _parameters = ["barrier", "meta", "partitions_out", "keys", "_partitions"]  # noqa: RUF012
    _defaults = {"_partitions": None}  # noqa: RUF012

    @functools.cached_property
    def _meta(self) -> Any:
        return self.operand("meta")

    @functools.cached_property
    def unique_partition_mapping_columns_from_shuffle(self) -> Any:
        return self.operand("keys")

    def _divisions(self) -> tuple[None, ...]:
        return (None,) * int(self.partitions_out + 1)

    def _broadcast_dep(self, dep: Expr) -> bool:
        return True

    def _filtered_task(self, name: Key, index: int) -> Task:
        # As a producer of data it waits in the scheduler's queue, for whichever worker is free.
        ticket, partitions = TaskRef((self.barrier._name, 0)), self.partitions_out
        return Task(name, exchange.read_frame, ticket, index, partitions, _data_producer=True)
