"""The graphs of the `slow` suite, each with the result that it must give."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
from dask import delayed

from benchmarks import slow_tasks as tasks

WIDTH, ROUNDS = 4, 20
ORDERS, CUSTOMERS, PARTITIONS = 2_000_000, 500_000, 16


@dataclass(frozen=True)
class Work:
    """`prepare(client, shuffle_method)` is not timed, and gives the collections to compute."""

    prepare: Callable
    expected: Callable
    shuffles: bool = False


def naps(count):
    return Work(
        lambda client, method: [delayed(tasks.nap)(number) for number in range(count)],
        lambda: [number % 1009 for number in range(count)],
    )


def _rounds(call, rounds=ROUNDS):
    total = 0
    for _ in range(rounds):
        total = call(tasks.add)(*[call(tasks.nap)(number, total) for number in range(WIDTH)])
    return [total]


def _prepare_rounds(client, method):
    """One round opens the connections, as the preparation of k-means and of the join does."""
    dask.compute(_rounds(delayed, 1), scheduler=client)
    return _rounds(delayed)


def _k_means(call, chunks, rounds=ROUNDS):
    centres = tasks.points(0)[: tasks.CENTRES]
    for _ in range(rounds):
        centres = call(tasks.move)(*[call(tasks.assign)(chunk, centres) for chunk in chunks])
    return [centres]


def _at_once(function):
    return function


def _prepare_k_means(client, method):
    chunks = client.persist([delayed(tasks.points)(number) for number in range(WIDTH)])
    dask.compute(_k_means(delayed, chunks, rounds=1), scheduler=client)  # waits for the chunks
    return _k_means(delayed, chunks)


def _join(method, orders=ORDERS, customers=CUSTOMERS, partitions=PARTITIONS):
    left = dd.from_map(tasks.orders, range(partitions), args=[orders // partitions, customers])
    right = dd.from_map(tasks.customers, range(partitions), args=[customers // partitions])
    joined = left.merge(right, on="customer", shuffle_method=method, broadcast=False)
    # Alone, `compute` would not fuse p2p's tasks.
    return joined.groupby("region").cents.sum().optimize(fuse=True)


def _prepare_join(client, method):
    _join(method, 4000, 400, partitions=4).compute(scheduler=client)  # loads pandas and kernels
    return [_join(method)]


@cache
def _joined():
    parts = [tasks.orders(n, ORDERS // PARTITIONS, CUSTOMERS) for n in range(PARTITIONS)]
    return [sum(part.cents.groupby(part.customer % tasks.REGIONS).sum() for part in parts)]


def _anomalies():
    """Root tasks with large outputs: running them too early would show in the peak memory."""
    ones = da.ones((100, 2_000_000), chunks=(1, -1))
    return [((ones + 1) * (da.ones_like(ones, dtype="f4") + 2)).sum(axis=0).mean()]


ROUND_TASKS = Work(lambda client, method: _rounds(delayed), cache(lambda: _rounds(_at_once)))
LATER_ROUNDS = Work(_prepare_rounds, ROUND_TASKS.expected)
K_MEANS = Work(
    _prepare_k_means, cache(lambda: _k_means(_at_once, [*map(tasks.points, range(WIDTH))]))
)
JOIN = Work(_prepare_join, _joined, shuffles=True)
EMPTY_TASKS = Work(
    lambda client, method: [delayed(tasks.add)(number) for number in range(2000)],
    lambda: range(2000),
)
ARRAYS = Work(lambda client, method: _anomalies(), lambda: [100 * 6])


def is_right(work, results):
    found = [each.sort_index() if hasattr(each, "sort_index") else each for each in results]
    expected = np.array(work.expected())
    return np.shape(found) == expected.shape and np.allclose(found, expected, rtol=1e-11, atol=1e-9)
