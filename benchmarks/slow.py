"""Graphs over emulated slow links, and on a fast network, beside stock Dask.

Every run has a new cluster, whose client is beside its scheduler. The time is that of one call of
`compute`, from the graph to the results in hand, and every result is checked.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import dask

import shuttle
import shuttle.dataframe
from benchmarks import slow_sort
from benchmarks import slow_work as work
from benchmarks.measure import RATIO, print_header, print_row
from benchmarks.slow_clusters import MEGABIT, SHARES, TOOLS, cluster_for, medians, ratio, timed

SIZES = []
PEERS = ["stock", "saturation inf"]
FAR_SCHEDULER = {"round_trip": 0.1, "jitter": 0.005}
ALL_FAR = FAR_SCHEDULER | {"between_workers": 0.1, "rate": 100 * MEGABIT}
BINDING = ("no early binding", "no push")


@dataclass(frozen=True)
class Case:
    """`shares` switch off the ideas that bear on it. Stock Dask always has `dask.compute`."""

    work: work.Work
    links: dict | None = None
    shares: tuple[str, ...] = ()
    compute: Callable = shuttle.compute


SLOW = {
    "400 tasks of 20 ms": Case(work.naps(400), FAR_SCHEDULER, ("no pipelining",), dask.compute),
    "20 rounds": Case(work.ROUND_TASKS, FAR_SCHEDULER, BINDING),
    "20 rounds, all far": Case(work.ROUND_TASKS, ALL_FAR, BINDING),
    "20 rounds, all far, not the first graph": Case(work.LATER_ROUNDS, ALL_FAR),
    "k-means": Case(work.K_MEANS, FAR_SCHEDULER),
    "k-means, all far": Case(work.K_MEANS, ALL_FAR),
    "join and groupby, all far": Case(work.JOIN, ALL_FAR, tuple(SHARES)),
}
FAST = {
    "fast: 2000 empty tasks": Case(work.EMPTY_TASKS),
    "fast: 20 rounds": Case(work.ROUND_TASKS),
    "fast: arrays": Case(work.ARRAYS),
    "fast: join and groupby": Case(work.JOIN),
}


def measure(bench, name, case, tool):
    plugin = TOOLS[tool].plugin
    compute = case.compute if plugin and tool != "all four off" else dask.compute
    own_stores = case.work.shuffles and bool(case.links)
    with cluster_for(bench, TOOLS[tool], case.links, own_stores) as cluster:
        # On a fast network, a first run's page faults would drown the few percent looked for.
        for _ in range(1 if case.links else 2):
            graphs = case.work.prepare(cluster.client, "shuttle" if plugin else "p2p")
            results, timing = timed(cluster, partial(compute, *graphs, scheduler=cluster.client))
            if not work.is_right(case.work, results):
                sys.exit(f"{name}: {tool} gave a wrong result")
    return timing


def run(bench):
    shuttle.dataframe.enable()
    if cases := {name: case for name, case in SLOW.items() if bench.cases.search(name)}:
        run_slow(bench, cases)
    slow_sort.run(bench)
    if cases := {name: case for name, case in FAST.items() if bench.cases.search(name)}:
        run_fast(bench, cases)


def run_slow(bench, cases):
    print(
        "Two workers of two threads, 100 ms ± 5 from the scheduler. Where all are far, they are "
        "also 100 ms from each other, on links of 100 Mbit/s, and share no store. "
        "CPU time is the scheduler's and the workers'.\n"
    )
    tools, all_found = ["shuttle", *PEERS], {}
    print_header("case: time, CPU time", *tools, *(f"{peer} ÷ shuttle" for peer in PEERS), RATIO)
    for name, case in cases.items():
        found = medians(bench, [*tools, *case.shares], partial(measure, bench, name, case))
        ratios = [ratio(found.get(peer), found.get("shuttle")) for peer in PEERS]
        least = min(filter(None, ratios), key=float, default="")
        print_row(name, *(with_cpu(found.get(tool)) for tool in tools), *ratios, least)
        if found.keys() & set(SHARES):
            all_found[name] = found
    if all_found:
        print("\nEach idea's share: the same with its setting off, and how many times as long.\n")
        print_header("case: time, CPU time, ÷ shuttle", *SHARES)
    for name, found in all_found.items():
        cells = [
            (with_cpu(found.get(t)), ratio(found.get(t), found.get("shuttle"))) for t in SHARES
        ]
        print_row(name, *(", ".join(filter(None, cell)) for cell in cells))


def run_fast(bench, cases):
    print("\nA second run on loopback. Memory is the largest worker's peak, with its imports.\n")
    others = ["all four off", "stock"]
    ratios = [f"{figure} ÷ {other}" for other in others for figure in ("time", "memory")]
    print_header("case: time, memory", "shuttle", *others, *ratios)
    for name, case in cases.items():
        found = medians(bench, ["shuttle", *others], partial(measure, bench, name, case))
        ratios = [
            ratio(found.get("shuttle"), found.get(other), figure)
            for other in others
            for figure in ("seconds", "memory")
        ]
        print_row(name, *(found.get(tool, "") for tool in ("shuttle", *others)), *ratios)


def with_cpu(timing):
    return f"{timing.seconds:.2f} s, {timing.cpu:.2f} s" if timing else ""
