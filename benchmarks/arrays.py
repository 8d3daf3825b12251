"""Rechunks beside Dask's `p2p` and `tasks`, on two worker processes of one thread.

Each time includes making the data. Every method must give the same chunks.
"""

import math
import time
import uuid
from dataclasses import dataclass

import dask.array as da
import numpy as np

from benchmarks.frames import TOOLS, alternate, cluster_for, memory_limit, run_cases


@dataclass(frozen=True)
class Case:
    """`old` and `new` say how many chunks each axis has. `share` is of the benchmark's size."""

    old: tuple[int, ...] = (32, 1)
    new: tuple[int, ...] = (1, 32)
    share: float = 1
    cramped: bool = False
    tools: tuple[str, ...] = tuple(TOOLS)


CASES = {
    "rows to columns": Case(),
    "columns to rows": Case((1, 32), (32, 1)),
    "256 chunks": Case((256, 1), (1, 256)),
    "maps to time series": Case((64, 2, 2), (1, 15, 15)),
    "five times the memory": Case((256, 1), (1, 256), share=2.5, cramped=True),
}


def summarize(chunk):
    """A sum of some values from every piece, which costs next to nothing."""
    return chunk[(slice(None, None, 7),) * chunk.ndim].sum(keepdims=True)


def compute(case, tool, size):
    """The seconds, and a digest of the result."""
    side = round((size * case.share / 8) ** (1 / len(case.old)))
    old, new = ([math.ceil(side / count) for count in counts] for counts in (case.old, case.new))
    source = da.random.default_rng(0).random([side] * len(old), chunks=tuple(old))
    source = source.map_blocks(np.asarray, name=f"new-{uuid.uuid4().hex}")  # so nothing is reused
    started = time.perf_counter()
    result = source.rechunk(tuple(new), method=tool)
    sums = result.map_blocks(summarize, chunks=(1,) * result.ndim, dtype=float).compute()
    return time.perf_counter() - started, round(float(sums.std()), 6)


def measure(bench, case, tools):
    with cluster_for(bench.folder, memory_limit(bench, case), own_disks=False) as client:
        for tool in tools:
            compute(Case((4, 1), (1, 4)), tool, 1 << 20)
        return alternate(client, tools, bench.repeat, lambda t: (*compute(case, t, bench.size), ""))


def run(bench):
    run_cases(bench, CASES, measure)
