"""The master's real state machines, with simulated workers and no network.

At the default size: 1,000 workers, 100,000 maps and 10,000 partitions. Smaller sizes scale down.
"""

import multiprocessing
import time
from collections import deque
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import psutil

from benchmarks.measure import print_header, print_row
from shuttle.jobs.runner import Runner
from shuttle.settings.jobs import JobSettings
from shuttle.settings.shuffle import ShuffleSettings
from shuttle.shuffle.blocks import ENTRY
from shuttle.shuffle.messages import Commit, Holding, Report, Shuffle
from shuttle.shuffle.state import MasterState

_FULL_SIZE = 2 * 10**9
_SORT = 100e12
_WORKER_SPEED = 200e6  # bytes a second through each of the two stages: an assumption


class Figures(NamedTuple):
    memory: int
    commits_a_second: float
    plans_a_second: float
    heartbeat_seconds: float
    commit_size: int


def simulate(workers, maps, partitions):
    before = psutil.Process().memory_info().rss
    settings = ShuffleSettings()
    state, runner = MasterState(settings), Runner("job", JobSettings(), 0)
    shuffle = Shuffle("sort", 1, 1, maps, partitions, False, None, settings)
    state.open(shuffle)
    reports = [Report(f"worker-{n}", sites={shuffle.token: "site"}) for n in range(workers)]

    def heartbeat():
        runner.heartbeat(0.0)
        for report in reports:
            state.hear(report, 0.0)
            runner.heard(report.address, {}, 0.0)

    for report in reports:
        runner.worker_seen(report.address, 1, True)
    heartbeat()
    # The dearest commit: blocks in every partition, on every assigned worker.
    route = state.route(shuffle)
    spans = zip(route.assigned, (0, *route.bounds), route.bounds, strict=False)
    holdings = tuple(Holding(to.site, to.address, first, end - 1) for to, first, end in spans)
    tallies = np.ones((partitions, 3), np.uint64)
    commit = Commit("sort", 1, 0, 1, holdings, np.arange(partitions, dtype=np.uint32), tallies)

    runner.add_stage("sort", "sort", [1] * maps, (), False)
    running, began = deque(runner.decide(0.0)), time.perf_counter()
    beat = _seconds(heartbeat)
    while running:
        launch = running.popleft()
        state.commit(replace(commit, map=launch.task))
        runner.succeeded(launch.attempt, 1.0, 0.0)
        running.extend(runner.decide(0.0))
    committing = time.perf_counter() - began
    assert runner.current is None and (state.ledger("sort").totals().records == maps).all()
    planning = sum(_seconds(state.plan, shuffle, partition) for partition in range(partitions))
    memory = psutil.Process().memory_info().rss - before
    return Figures(memory, maps / committing, partitions / planning, beat, len(commit.encode()))


def _seconds(call, *arguments):
    began = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - began


def run(bench):
    scale = min(bench.size / _FULL_SIZE, 1)
    workers, maps, partitions = (max(round(n * scale), 1) for n in (1000, 100_000, 10_000))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        found = fresh.submit(simulate, workers, maps, partitions).result()
    print_header(f"{workers:,} workers, {maps:,} maps, {partitions:,} partitions", "simulated")
    print_row("memory of the shuffle master and the runner", f"{found.memory / 1e6:,.0f} MB")
    print_row("commits a second, each with the next launch", f"{found.commits_a_second:,.0f}")
    print_row("read plans a second", f"{found.plans_a_second:,.0f}")
    print_row("one heartbeat of every worker", f"{found.heartbeat_seconds * 1000:,.1f} ms")
    print()
    stage = _SORT / workers / _WORKER_SPEED
    print_header(f"100 TB on them, at {_WORKER_SPEED / 1e6:.0f} MB/s a worker", "an estimate")
    sizes = _SORT / maps / 1e9, _SORT / partitions / 1e9, _SORT / maps / partitions / 1e3
    print_row("chunk, partition, block", "{:,.0f} GB, {:,.0f} GB, {:,.0f} kB".format(*sizes))
    print_row("both stages", f"{2 * stage / 60:,.0f} minutes")
    print_row("commits a second that it needs", f"{maps / stage:,.0f}")
    print_row("of one core, for the state machines", f"{maps / stage / found.commits_a_second:.0%}")
    journal = maps * found.commit_size
    print_row("journal", f"{journal / 1e9:,.1f} GB, at {journal / stage / 1e6:,.0f} MB/s")
    print_row("indexes in the store", f"{maps * partitions * ENTRY.itemsize / 1e9:,.0f} GB")
    print(
        "\nDask's own work for each task, the network and the journal's writes are not simulated."
    )
