"""Timing whole processes, and printing what was measured."""

import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import xxhash

SHUTTLE = str(Path(sys.executable).with_name("shuttle"))
# A child's peak memory starts from its parent's, so a small process stands between the two.
_LAUNCHER = """
import os, subprocess, sys, time
started = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[2:]).pid, 0)
figures = time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss << 10
os.write(int(sys.argv[1]), " ".join(map(str, figures)).encode())
sys.exit(status != 0)
"""
_ENOUGH = 15  # seconds; a tool that has run this long in all is not run again


@dataclass(frozen=True)
class Timing:
    """`memory` is the peak resident size of the largest process."""

    seconds: float
    cpu: float
    memory: float

    def __str__(self):
        return f"{self.seconds:.2f} s, {self.memory / 1e6:,.0f} MB"


@dataclass(frozen=True)
class Bench:
    folder: Path
    size: int
    cases: re.Pattern
    tools: re.Pattern
    repeat: int

    def time(self, command, before=lambda: None, env=None):
        """The quickest run of `command`, or None if it fails. `before` is not timed."""
        timings = []
        while len(timings) < self.repeat and sum(t.seconds for t in timings) < _ENOUGH:
            before()
            os.sync()
            if (timing := time_process(command, env)) is None:
                return None
            timings.append(timing)
        return min(timings, key=lambda timing: timing.seconds)


def time_process(command, env=None):
    reading, writing = os.pipe()
    launcher = [sys.executable, "-S", "-c", _LAUNCHER, str(writing), *map(str, command)]
    done = subprocess.run(launcher, env=os.environ | (env or {}), pass_fds=[writing])
    os.close(writing)
    with open(reading) as figures:
        return None if done.returncode else Timing(*map(float, figures.read().split()))


def digest(path):
    hashed = xxhash.xxh3_128()
    with open(path, "rb") as file:
        while block := file.read(1 << 22):
            hashed.update(block)
    return hashed.hexdigest()


def print_header(*columns):
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
