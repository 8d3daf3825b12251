"""`Bag.groupby` through the shuffle service."""

import pickle
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from numbers import Number
from typing import Any

import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef
from distributed.protocol.pickle import dumps
from tlz import groupby as group  # type: ignore[import-untyped]

from shuttle._dask.graphs import queued_task
from shuttle.dataframe.custom_keys import stand_in
from shuttle.graphs.tasks import (
    BarrierResult,
    Operation,
    ReducerInput,
    barrier_task,
    run_map,
    run_reducer,
    whole_number,
)
from shuttle.shuffle.access import Writer

Groups = list[tuple[Any, list[Any]]]


def groupby(bag: Any, grouper: Any, partitions: int | None) -> Any:
    partitions = whole_number("npartitions", partitions or bag.npartitions, 1)
    token = tokenize(bag, grouper, partitions)
    maps = [(f"shuttle-map-{token}", map) for map in range(bag.npartitions)]
    barrier, name = f"shuttle-barrier-{token}", f"shuttle-groupby-{token}"
    tasks = [
        *(
            Task(k, _write, TaskRef((bag.name, k[1])), grouper, token, k[1], partitions)
            for k in maps
        ),
        barrier_task(barrier, token, partitions, maps, Operation("Bag.groupby", partitions)),
        *(queued_task((name, p), _read, TaskRef(barrier), p) for p in range(partitions)),
    ]
    layer: Any = {task.key: task for task in tasks}
    return type(bag)(HighLevelGraph.from_collections(name, layer, [bag]), name, partitions)


def _write(
    items: Iterable[Any], grouper: Callable[[Any], Any], name: str, map: int, partitions: int
) -> None:
    def write(writer: Writer) -> None:
        shares: defaultdict[int, Groups] = defaultdict(list)
        for key, members in group(grouper, items).items():
            shares[_spread(key) % partitions].append((key, members))
        for partition, groups in shares.items():
            writer.write(partition, dumps(groups))

    run_map(name, map, write)


def _plain(key: Any) -> Any:
    """`key` with Python's times for NumPy's, which before NumPy 2.2 hash unlike their equals."""
    if isinstance(key, np.datetime64 | np.timedelta64):
        with suppress(TypeError):  # months and years have no length
            time = key.astype(f"{key.dtype.kind}8[us]", casting="same_kind")
            if time == key and isinstance(time.item(), datetime | timedelta):
                return time.item()
    elif type(key) in (tuple, frozenset):
        return type(key)(map(_plain, key))
    return key


def _spread(key: Any) -> int:
    """The same in every process for keys that are equal, such as `1` and `1.0`."""
    key = _plain(stand_in(key))
    if isinstance(key, np.datetime64):
        key = key.astype("M8[us]").item()
    if isinstance(key, Number | np.bool_ | timedelta):
        key = hash(key) if key == key else None
    elif isinstance(key, str):
        key = key.encode(errors="surrogatepass")
    elif isinstance(key, tuple):
        key = list(map(_spread, key))
    elif isinstance(key, frozenset):
        key = sorted(map(_spread, key))
    elif isinstance(key, datetime) and key == key:
        key = (key.astimezone(UTC) if key.tzinfo else key).isoformat(timespec="microseconds")
    return int(tokenize(key), 16)


def _read(ticket: BarrierResult, partition: int) -> Groups:
    def read(source: ReducerInput) -> Groups:
        groups: dict[Any, tuple[Any, list[Any]]] = {}
        for block in source.reader(partition).blocks():
            for key, members in pickle.loads(block.data):
                groups.setdefault(_plain(key), (key, []))[1].extend(members)
        return list(groups.values())

    return run_reducer(ticket, partition, read)
