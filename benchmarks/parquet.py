"""Sorts of Parquet tables in real and awkward shapes, beside Polars and DuckDB.

`--size` is the scale of TPC-H, as gigabytes: 3G is scale 3. A cell also has the size of the
output. All write Snappy, and must give the keys in the same order.
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.measure import (
    FIGURES,
    RATIO,
    SHUTTLE,
    Timing,
    cells,
    digest,
    peer_ratio,
    print_header,
    print_row,
)
from shuttle.sizes import GIB, MIB, parse_size

SIZES = ["3G"]
_TOOLS = ["shuttle", "DuckDB", "Polars", "Polars eager"]
_SHIPPING = "l_shipdate", "l_partkey"
_ALLOWANCE = 150 * MIB  # what shuttle takes beyond its budget, so DuckDB may too


class Case(NamedTuple):
    make: object
    keys: tuple[str, ...]
    budget: str | None = None


def lineitem(folder, scale):
    if not (path := folder / f"tpch-{scale}" / "lineitem.parquet").exists():
        command = [Path(sys.executable).with_name("tpchgen-cli"), "parquet", "-s", str(scale)]
        flags = ["--tables", "lineitem", "--output-dir", path.parent]
        subprocess.run([*command, *flags], check=True, capture_output=True)
    return path


def one_row_group(folder, scale):
    source = lineitem(folder, scale)
    if not (path := source.with_name("one-row-group.parquet")).exists():
        table = pq.read_table(source)
        pq.write_table(table, path, row_group_size=len(table))
    return path


def many_columns(folder, scale):
    """Floats, integers and words, in two row groups: 480 MB in memory at scale 3."""
    if not (path := folder / f"many-columns-{scale}.parquet").exists():
        rng, rows = np.random.default_rng(2027), max(int(2000 * scale), 2)
        kinds = [
            lambda: rng.random(rows),
            lambda: rng.integers(0, 10**6, rows),
            lambda: rng.random(rows),
            lambda: pa.array(rng.integers(0, 50, rows)).cast(pa.string()),
        ]
        table = pa.table({f"c{i}": kinds[i % 4]() for i in range(10_000)})
        pq.write_table(table, path, row_group_size=rows // 2)
    return path


CASES = {
    "lineitem": Case(lineitem, _SHIPPING),
    "lineitem, -S 256M": Case(lineitem, _SHIPPING, "256M"),
    "one row group": Case(one_row_group, _SHIPPING),
    "one row group, -S 256M": Case(one_row_group, _SHIPPING, "256M"),
    "10,000 columns": Case(many_columns, ("c0",)),
    "10,000 columns, -S 256M": Case(many_columns, ("c0",), "256M"),
}


def run(bench):
    print_header(FIGURES, *_TOOLS, RATIO)
    for name, case in CASES.items():
        if bench.cases.search(name):
            print_row(name, *_compare(bench, case))


def _compare(bench, case):
    source, target = case.make(bench.folder, bench.size / GIB), bench.folder / "sorted.parquet"
    sizes, expected = {}, []

    def reset(_):
        target.unlink(missing_ok=True)
        digest(source)

    def check(tool):
        keys = pq.read_table(target, columns=list(case.keys)).columns
        expected[:] = expected or keys
        if keys != expected:
            sys.exit(f"the output of {tool} is in another order")
        sizes[tool] = target.stat().st_size / 1e6

    tools = [tool for tool in _TOOLS if not (case.budget and tool.startswith("Polars"))]
    commands = {t: _command(t, case, source, target) for t in filter(bench.tools.search, tools)}
    timings = bench.alternate(commands, reset, check, _TOOLS[1:])
    target.unlink(missing_ok=True)
    shown = {
        tool: f"{each}; wrote {sizes[tool]:,.0f} MB" if isinstance(each, Timing) else each
        for tool, each in timings.items()
    }
    return *cells(shown, _TOOLS), peer_ratio(timings, _TOOLS[1:])


def _command(tool, case, source, target):
    if tool == "shuttle":
        budget = ["-S", case.budget, "-T", target.parent] if case.budget else []
        return [SHUTTLE, "sort", source, *(f"--by={k}" for k in case.keys), *budget, "-o", target]
    job = {
        "source": str(source),
        "target": str(target),
        "scratch": str(target.parent),
        "format": "parquet",
        "separator": ",",
        "types": {},
        "order": ", ".join(case.keys),
        "unique": False,
        "codec": None,
        "memory": case.budget and f"{parse_size(case.budget) + _ALLOWANCE}B",
    }
    return [sys.executable, Path(__file__).with_name("peer_sort.py"), tool, json.dumps(job)]
