"""Patches that the faults suite applies inside each process of a cluster."""

import json
import time
from collections import defaultdict

import dask.config

from shuttle.jobs.journal import Journal
from shuttle.jobs.worker import JobWorker
from shuttle.shuffle import blocks, reader, writer


def remove_safeguards():
    async def skip(self, work):
        pass

    Journal._in_turn = skip
    for module in (blocks, reader, writer):
        module.checksum = len
    dask.config.set({"shuttle.jobs.speculation": False})


def log_attempts(path):
    """Have workers note when each attempt's thread is free again."""
    run = JobWorker._run_and_report

    def logged(self, attempt, assignment):
        began = time.monotonic()
        run(self, attempt, assignment)
        with open(path, "a") as log:
            task = f"{assignment.stage} {assignment.index}"
            print(json.dumps([task, time.monotonic(), began]), file=log)

    JobWorker._run_and_report = logged


def stopping_times(log):
    """For each attempt that was running when its rival ended, how long it went on."""
    tasks = defaultdict(list)
    for task, *times in map(json.loads, log):
        tasks[task].append(times)
    return [
        ended - won
        for (won, _), *others in map(sorted, tasks.values())
        for ended, began in others
        if began < won
    ]
