"""Dataframe shuffles beside Dask's `p2p` and `tasks`, on two worker processes of one thread.

Each time includes making the data. Every method must give the same rows.
"""

import logging
import os
import signal
import sys
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
from distributed import Client, KilledWorker, LocalCluster

import shuttle
from benchmarks.measure import RATIO, cells, print_header, print_row
from shuttle.sizes import format_size

TOOLS = ["shuttle", "p2p", "tasks"]
ROW = 64  # bytes
SMALLEST_MEMORY_LIMIT = 512 << 20  # half of it is Python, pandas and Numba
_TOO_LONG_TO_REPEAT = 15  # seconds


def numbers(random, rows, total):
    columns = {f"x{i}": random.random(rows) for i in range(7)}
    return pd.DataFrame({"key": random.integers(0, total, rows), **columns}, copy=False)


def skewed(random, rows, total):
    """One key has a third of the rows."""
    return numbers(random, rows, total).assign(key=random.zipf(1.4, rows) % total)


def one_heavy_key(random, rows, total):
    """One key has 60% of the rows."""
    frame = numbers(random, rows, total)
    return frame.assign(key=frame["key"].where(frame["x0"] > 0.6, 0))


def two_values(random, rows, total):
    return numbers(random, rows, total).assign(flag=random.integers(0, 2, rows))


@cache
def vocabulary():
    return pa.array([f"{i:x}" * (1 + i % 5) for i in range(50_000)], pa.large_string())


def strings(random, rows, total):
    columns = {f"s{i}": vocabulary().take(random.integers(0, 50_000, rows)) for i in range(3)}
    texts = {name: pd.array(column, "string[pyarrow]") for name, column in columns.items()}
    return pd.DataFrame({"key": random.integers(0, total, rows), **texts})


def shuffle(source, method):
    return source(0).shuffle("key", shuffle_method=method)


def merge(source, method):
    return source(0).merge(source(1), on="key", shuffle_method=method)


def look_up(source, method):
    """Each row has one partner."""
    facts = source(0)
    rows = source.total // facts.npartitions

    def keys(number):
        return pd.DataFrame({"key": np.arange(rows) + number * rows, "y": 1.0})

    return facts.merge(dd.from_map(keys, range(facts.npartitions)), on="key", shuffle_method=method)


def sort_by_two(source, method):
    return source(0).sort_values(["flag", "key"], shuffle_method=method)


def set_index(source, method):
    return source(0).set_index("key", shuffle_method=method)


def sort_values(source, method):
    return source(0).sort_values("key", shuffle_method=method)


def shuffle_by_text(source, method):
    return source(0).shuffle("s0", shuffle_method=method)


def sort_by_text(source, method):
    return source(0).sort_values("s0", shuffle_method=method)


@dataclass(frozen=True)
class Case:
    """`share` is the size of each source, as a share of the benchmark's."""

    operation: Callable = shuffle
    share: float = 1
    partitions: int = 32
    make: Callable = numbers
    tools: tuple[str, ...] = tuple(TOOLS)
    kill: bool = False
    cramped: bool = False
    own_disks: bool = False


CASES = {
    "32 partitions": Case(),
    "500 partitions": Case(share=1 / 2, partitions=500),
    "merge": Case(merge, 1 / 4),
    "look-up, even keys": Case(look_up, 1 / 2),
    "look-up, one key in 60%": Case(look_up, 1 / 2, make=one_heavy_key),
    "look-up, even keys, little memory": Case(look_up, 1, 128, tools=("shuttle",), cramped=True),
    "look-up, one key beyond memory": Case(
        look_up, 1, 128, one_heavy_key, tools=("shuttle",), cramped=True
    ),
    "sort by two keys": Case(sort_by_two, 1 / 4, make=two_values),
    "set_index": Case(set_index, 1 / 2),
    "sort_values": Case(sort_values, 1 / 2),
    "strings": Case(share=1 / 2, make=strings),
    "string keys": Case(shuffle_by_text, 1 / 4, make=strings),
    "sort by strings": Case(sort_by_text, 1 / 8, make=strings),
    "own disks": Case(share=1 / 2, own_disks=True),
    "skew": Case(share=1 / 2, make=skewed),
    "worker killed at 80%": Case(tools=("shuttle", "p2p"), kill=True),
    "five times the memory": Case(share=2.5, partitions=256, tools=("shuttle",), cramped=True),
}


def load(number, make, side, rows, total, log):
    with open(log, "a") as calls:
        calls.write(".")
    return make(np.random.default_rng([side, number]), rows, total)


def summarize(part):
    keys = part.get("key", part.index)
    return pd.Series([len(part), keys.to_numpy().sum()])


def compute(case, tool, size, folder):
    """The seconds, a digest of the result, and how many source partitions were computed."""
    total = max(int(size * case.share) // ROW, case.partitions)
    log = folder / f"calls-{uuid.uuid4().hex}"  # a new name also keeps Dask from reusing anything

    def source(side):
        arguments = [case.make, side, total // case.partitions, total, str(log)]
        meta = case.make(np.random.default_rng(), 0, 1)
        return dd.from_map(load, range(case.partitions), args=arguments, meta=meta)

    source.total = total
    started = time.perf_counter()
    summaries = case.operation(source, tool).map_partitions(summarize, meta=(None, "i8"))
    parts = summaries.optimize(fuse=True).compute()  # alone, `compute` would not fuse the peers
    seconds, calls = time.perf_counter() - started, log.stat().st_size
    log.unlink()
    return seconds, tuple(parts.groupby(level=0).sum()), calls


def use_own_disk(folder):
    store = folder / f"host-{os.getpid()}"
    store.mkdir()
    dask.config.set({"shuttle.worker.store": str(store)})


@contextmanager
def cluster_for(folder, memory_limit, own_disks):
    config = {"temporary-directory": str(folder)}
    with (
        dask.config.set(config),
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            memory_limit=memory_limit,
            host="127.0.0.1",
            protocol="tcp://",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            silence_logs=logging.CRITICAL,
        ) as cluster,
        Client(cluster) as client,
    ):
        if own_disks:
            client.run(use_own_disk, folder)
        shuttle.install(client, store=str(folder))
        yield client


class Run(NamedTuple):
    """`cpu` is that of all processes, and `result` must be the same for every method."""

    seconds: float
    cpu: float
    result: object
    remark: str

    def __str__(self):
        return f"{self.seconds:.2f} s, {self.cpu:.2f} s{self.remark}"


def alternate(client, tools, repeat, compute):
    """Each tool's median `Run`, or None if it kept killing workers. The tools take turns.

    `compute(tool)` gives the seconds, the result and a remark.
    """
    runs = {tool: [] for tool in tools}

    def cpu_seconds():
        return {**client.run(time.process_time), "client": time.process_time()}

    for tool in tools * repeat:
        if all(run and run.seconds < _TOO_LONG_TO_REPEAT for run in runs[tool]):
            client.wait_for_workers(2)
            os.sync()
            before = cpu_seconds()
            try:
                seconds, *outcome = compute(tool)
            except KilledWorker:
                runs[tool] = [None]
                continue
            after = cpu_seconds()
            cpu = sum(now - before.get(process, 0) for process, now in after.items())
            lost = len(before.keys() - after.keys())
            outcome[1] += f", {lost} workers lost" * bool(lost)
            runs[tool].append(Run(seconds, cpu, *outcome))
    return {
        tool: each[0] and sorted(each, key=lambda run: run.seconds)[len(each) // 2]
        for tool, each in runs.items()
    }


def print_titles(tools, *first):
    print_header(*first, *tools, *(f"{peer} ÷ shuttle" for peer in TOOLS[1:]), RATIO)


def print_runs(tools, runs, *first):
    ours, peers = runs.get("shuttle"), map(runs.get, TOOLS[1:])
    ratios = [f"{peer.seconds / ours.seconds:.2f}" if peer and ours else "" for peer in peers]
    least = min(filter(None, ratios), key=float, default="")
    print_row(*first, *cells(runs, tools), *ratios, least)


def run_cases(bench, cases, measure):
    tools = [tool for tool in TOOLS if bench.tools.search(tool)]
    print_titles(tools, "case: time, CPU time", "input")
    for name, case in cases.items():
        if bench.cases.search(name):
            runs = measure(bench, case, [tool for tool in tools if tool in case.tools])
            if len({run.result for run in runs.values() if run}) > 1:
                sys.exit(f"{name}: the results differ: {runs}")
            size = f"{bench.size * case.share / 1e9:.2f} GB"
            if case.cramped:
                size += f", {format_size(memory_limit(bench, case))} a worker"
            print_runs(tools, runs, name, size)


def memory_limit(bench, case):
    """Of each worker."""
    tenth = int(bench.size * case.share / 10)
    return max(tenth, SMALLEST_MEMORY_LIMIT) if case.cramped else "auto"


def measure(bench, case, tools):
    with cluster_for(bench.folder, memory_limit(bench, case), case.own_disks) as client:
        undisturbed = {}
        for tool in tools:
            compute(Case(case.operation, partitions=4, make=case.make), tool, 1 << 20, bench.folder)
            if case.kill:
                undisturbed[tool], _, _ = compute(case, tool, bench.size, bench.folder)

        def once(tool):
            if not case.kill:
                return *compute(case, tool, bench.size, bench.folder)[:2], ""
            pid = min(client.run(os.getpid).values())
            killer = threading.Timer(0.8 * undisturbed[tool], os.kill, (pid, signal.SIGKILL))
            killer.start()
            seconds, digest, calls = compute(case, tool, bench.size, bench.folder)
            killer.join()
            while pid in (nanny.pid for nanny in client.cluster.workers.values()):
                time.sleep(0.05)
            client.wait_for_workers(2)
            return seconds, digest, f", {calls - case.partitions} sources again"

        return alternate(client, tools, bench.repeat, once)


def run(bench):
    run_cases(bench, CASES, measure)
