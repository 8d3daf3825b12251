"""Timing whole processes, and printing what was measured."""

import os
import re
import statistics
import subprocess
import sys
from dataclasses import astuple, dataclass, replace
from pathlib import Path

import xxhash

SHUTTLE = str(Path(sys.executable).with_name("shuttle"))
# A child's peak memory starts from its parent's, so a small process stands between the two.
_LAUNCHER = """
import os, signal, subprocess, sys, time
started = time.perf_counter()
child = subprocess.Popen(sys.argv[3:], process_group=0)
for number in signal.SIGALRM, signal.SIGINT:
    signal.signal(number, lambda *_: os.killpg(child.pid, signal.SIGKILL))
signal.setitimer(signal.ITIMER_REAL, float(sys.argv[2]))
_, status, usage = os.wait4(child.pid, 0)
figures = time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss << 10
os.write(int(sys.argv[1]), " ".join(map(str, figures)).encode())
sys.exit(status != 0)
"""
RATIO = "fastest peer ÷ shuttle"
FIGURES = "case: time, CPU time, memory"
SLOWER = "slower"
_CLEARLY = 1.2  # one slow run should not rule out the fastest peer


@dataclass(frozen=True)
class Timing:
    """`memory` is the peak resident size of the largest process."""

    seconds: float
    cpu: float
    memory: float

    def __str__(self):
        return f"{self.seconds:.2f} s, {self.cpu:.2f} s, {self.memory / 1e6:,.0f} MB"


@dataclass(frozen=True)
class Bench:
    folder: Path
    size: int
    cases: re.Pattern
    tools: re.Pattern
    repeat: int
    keeps_inputs: bool

    def alternate(self, commands, before, after=lambda _: None, peers=(), env=None, warm=()):
        """Run each tool's command in turn, `repeat` times over, and give their medians.

        `before(tool)` precedes each run, and `after(tool)` follows the first; neither is timed.
        Of the `peers`, one that is clearly behind another in the first turn is `SLOWER`, unless it
        is `warm`. A tool that fails has None.
        """
        runs, rivals = {}, [tool for tool in peers if tool not in warm]

        def run(tool, limit=None):
            before(tool)
            os.sync()
            return time_process(commands[tool], env, limit, tool in warm)

        def limit_of(tool):
            best = fastest({tool: each[0] for tool, each in runs.items()}, rivals)
            return best * _CLEARLY + 0.05 if best and tool in rivals else None

        for tool in commands:
            runs[tool] = [run(tool, limit_of(tool))]
            if isinstance(runs[tool][0], Timing):
                after(tool)
        for tool, (first,) in runs.items():
            if isinstance(first, Timing) and first.seconds > (limit_of(tool) or first.seconds):
                runs[tool] = [SLOWER]
        for tool in list(commands) * (self.repeat - 1):
            if isinstance(runs[tool][-1], Timing):
                runs[tool].append(run(tool))
        return {tool: _median(each) for tool, each in runs.items()}


def _median(runs):
    if not isinstance(runs[-1], Timing):
        return runs[-1]
    return Timing(*map(statistics.median, zip(*map(astuple, runs), strict=True)))


def fastest(timings, tools):
    """The least seconds of those `tools` that finished, or None."""
    done = (timings.get(tool) for tool in tools)
    return min((each.seconds for each in done if isinstance(each, Timing)), default=None)


def peer_ratio(timings, peers):
    """The cell under `RATIO`."""
    ours, peer = fastest(timings, ["shuttle"]), fastest(timings, peers)
    return f"{peer / ours:.2f}" if ours and peer else ""


def cells(timings, tools):
    return [timings.get(tool, "") or ("failed" if tool in timings else "") for tool in tools]


def time_process(command, env=None, limit=None, warm=False):
    """A `Timing`; None if it fails; or `SLOWER` if it was stopped, at `limit` seconds.

    A `warm` command prints the seconds of the part of it that counts.
    """
    reading, writing = os.pipe()
    done = subprocess.run(
        [sys.executable, "-S", "-c", _LAUNCHER, *map(str, [writing, limit or 0, *command])],
        env=os.environ | (env or {}),
        pass_fds=[writing],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE if warm else None,
    )
    os.close(writing)
    with open(reading) as figures:
        timing = Timing(*map(float, figures.read().split()))
    if done.returncode:
        return SLOWER if limit and timing.seconds >= limit else None
    return replace(timing, seconds=float(done.stdout)) if warm else timing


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
