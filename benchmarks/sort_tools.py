"""The command by which each tool does a case, or None where it cannot."""

import json
import os
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks import data
from benchmarks.measure import SHUTTLE
from benchmarks.sort_cases import Case
from shuttle.sizes import MIB, parse_size

CORES = len(os.sched_getaffinity(0))
INTERFACES = ["shuttle", "in Python", "embedded", "--workers", "--scheduler"]
DISTRIBUTED = ["Spark", "Daft"]
PEERS = ["Polars", "DuckDB", "ClickHouse", "DataFusion", "Polars eager", "GNU", *DISTRIBUTED]
WARM = ["in Python", *DISTRIBUTED]  # these time the second of two calls, and print its seconds
_PEER = [sys.executable, Path(__file__).with_name("peer_sort.py")]
_NEED_FILES = ["ClickHouse", "DataFusion"]
_ALLOWANCE = 150 * MIB  # what shuttle takes beyond its budget, so DuckDB may too
_TWICE = """
import sys, time
from shuttle.cli.sort import command
for _ in range(2):
    started = time.perf_counter()
    command.main(sys.argv[1:], standalone_mode=False)
print(time.perf_counter() - started)
"""


@dataclass(frozen=True)
class Work:
    case: Case
    source: Path
    target: Path
    budget: str | None = None
    scheduler: str | None = None

    @property
    def files(self):
        return sorted(self.source.iterdir()) if self.source.is_dir() else [self.source]

    @property
    def is_piped(self):
        return self.case.packing == "pipe"

    @property
    def writes(self):
        return self.case.flags != "-c"


def command(tool, work):
    if tool == "copy":
        return ["sh", "-c", 'cat "$@" > "$0"', work.target, *work.files]
    make = _shuttle if tool in INTERFACES else _gnu if tool == "GNU" else _engine
    line = make(tool, work)
    if line and work.is_piped:
        script = f'cat "$0" | {shlex.join(map(str, line))} | cat > "$1"'
        return None if tool in WARM else ["bash", "-o", "pipefail", "-c", script, *_ends(work)]
    return line


def _ends(work):
    return work.source, work.target


def _shuttle(tool, work):
    flags = [*work.case.flags.split(), *(["-S", work.budget] if work.budget else [])]
    if not work.is_piped:
        flags += [work.source, *(["-o", work.target] if work.writes else [])]
    if tool == "--scheduler":
        return [SHUTTLE, "sort", *flags, "--scheduler", work.scheduler]
    if work.budget or tool in ("embedded", "--workers"):
        flags += ["-T", work.target.parent]
    if tool == "in Python":
        return [sys.executable, "-c", _TWICE, *flags]
    if tool == "embedded":
        return ["env", "DASK_SHUTTLE__SORT__DIRECT_LIMIT=1", SHUTTLE, "sort", *flags]
    return [SHUTTLE, "sort", *flags, *(["--workers", CORES] if tool == "--workers" else [])]


def _gnu(_, work):
    case = work.case
    if case.format != "lines" or case.generator is data.binary_records:
        return None
    line = ["sort", *case.flags.split()]
    if work.writes:
        line += [f"--parallel={CORES}", "-S", work.budget or "60%", "-T", work.target.parent]
    if work.is_piped:
        return line
    unpack = {"gz": "gzip -dc", "bgz": "gzip -dc", "zst": "zstd -qdc"}.get(case.packing)
    pack = {".gz": "gzip", ".zst": "zstd -q -T0"}.get(case.suffix)
    if not (unpack or pack):
        return [*line, *work.files, *(["-o", work.target] if work.writes else [])]
    sort = shlex.join(map(str, line))
    script = f'{unpack} "$0" | {sort} -o "$1"' if unpack else f'{sort} "$0" | {pack} > "$1"'
    return ["bash", "-o", "pipefail", "-c", script, *_ends(work)]


def _engine(tool, work):
    case = work.case
    is_plain = case == Case(case.generator)
    if not case.order or (tool in DISTRIBUTED and not is_plain):
        return None
    if (work.budget and tool != "DuckDB") or (work.is_piped and tool in _NEED_FILES):
        return None
    types = {f"c{i}": kind for i, kind in enumerate(case.types)}
    if case.format != "lines":
        schema = case.generator(np.random.default_rng(), 0, 1).schema
        types = {name: "i" if kind == pl.Int64 else "s" for name, kind in schema.items()}
    source = f"{work.source}/*" if work.source.is_dir() else str(work.source)
    job = {
        "source": "/dev/stdin" if work.is_piped else source,
        "target": "/dev/stdout" if work.is_piped else str(work.target),
        "scratch": str(work.target.parent),
        "format": case.format,
        "separator": "\t" if case.format == "tsv" else "," if len(types) > 1 else "\x1f",
        "types": types,
        "order": case.order,
        "unique": case.flags == "-u",
        "codec": {".gz": "gzip", ".zst": "zstd"}.get(case.suffix),
        "memory": work.budget and f"{parse_size(work.budget) + _ALLOWANCE}B",
    }
    return [*_PEER, tool, json.dumps(job)]
