"""`shuttle sort` beside GNU sort, Polars and DuckDB. Every tool's output must be the same bytes."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks import data
from benchmarks.measure import SHUTTLE, digest, print_header, print_row, time_process

PEER = [sys.executable, Path(__file__).with_name("peer_sort.py")]
TOOLS = ["shuttle", "shuttle --workers", "polars", "polars-streaming", "duckdb", "gnu"]


@dataclass(frozen=True)
class Case:
    """`types` and `key` describe the lines to the peers. Only GNU sort takes a `budget`."""

    generator: Callable
    flags: tuple[str, ...] = ()
    types: str = "s"
    key: int = 0
    budget: str | None = None


CASES = {
    "random lines": Case(data.random_lines),
    "log lines": Case(data.log_lines),
    "int64, -n": Case(data.int64_lines, ("-n",), "i"),
    "small integers, -n": Case(data.small_integer_lines, ("-n",), "i"),
    "number key, -t, -k3,3n": Case(data.sales_lines, ("-t,", "-k3,3n"), "ssiis", 2),
    "text key, -t, -k2,2": Case(data.sales_lines, ("-t,", "-k2,2"), "ssiis", 1),
    "budget of 256M, random": Case(data.random_lines, budget="256M"),
    "budget of 256M, equal": Case(data.equal_lines, budget="256M"),
}


def command(tool, case, source, target):
    cores = len(os.sched_getaffinity(0))
    shared = [*case.flags, "-T", target.parent, source, "-o", target]
    budget = ["-S", case.budget] if case.budget else []
    if tool == "shuttle":
        return [SHUTTLE, "sort", *budget, *shared]
    if tool == "shuttle --workers":
        return [SHUTTLE, "sort", "--workers", cores, *budget, *shared]
    if tool == "gnu":
        return ["sort", f"--parallel={cores}", "-S", case.budget or "60%", *shared]
    return None if case.budget else [*PEER, tool, source, target, case.types, case.key]


def run(bench):
    tools = [tool for tool in TOOLS if bench.tools.search(tool)]
    print_header("case", *tools, "fastest peer ÷ shuttle")
    target = bench.folder / "sorted"
    for name, case in CASES.items():
        if not bench.cases.search(name):
            continue
        source = data.generate(bench.folder, case.generator, bench.size)
        small = data.generate(bench.folder, case.generator, 100_000)
        warm_up = [*command("shuttle", case, small, target), "--chunk-size", "20K"]
        lines = {tool: command(tool, case, source, target) for tool in tools}
        compare(bench, name, warm_up, lines, source, target, digest)


def compare(bench, name, warm_up, commands, source, target, fingerprint):
    """Time each tool's command, check that they agree, and print a row. `warm_up` compiles."""
    time_process(warm_up)
    timings, outputs = {}, {}
    for tool, line in commands.items():
        if line:
            timings[tool] = bench.time(line, partial(reset, source, target), {"LC_ALL": "C"})
            if timings[tool]:
                outputs[tool] = fingerprint(target)
    target.unlink(missing_ok=True)
    if len(set(outputs.values())) > 1:
        sys.exit(f"{name}: the outputs differ: {outputs}")
    cells = [timings.get(tool, "") or ("failed" if tool in timings else "") for tool in commands]
    print_row(name, *cells, ratio(timings))


def reset(source, target):
    """Every run finds its input in the page cache, and no output to replace."""
    target.unlink(missing_ok=True)
    digest(source)


def ratio(timings):
    peers = [each.seconds for tool, each in timings.items() if each and "shuttle" not in tool]
    ours = timings.get("shuttle")
    return f"{min(peers) / ours.seconds:.1f}" if peers and ours else ""
