"""TPC-H in Dask with each shuffle method, on two worker processes. DuckDB checks each result.

`--size` is the scale, as gigabytes: 3G is scale 3.
"""

import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import dask
import dask.dataframe as dd
import duckdb
import pandas as pd

from benchmarks.frames import TOOLS, Run, alternate, cluster_for, print_runs, print_titles
from benchmarks.tpch_queries import QUERIES
from shuttle.sizes import GIB

SIZES = ["3G"]
FILES = {"lineitem": 24, "orders": 6, "partsupp": 4, "part": 2, "customer": 2}
TABLES = [*FILES, "supplier", "nation", "region"]
_AS_PANDAS_HAS_IT = {"DECIMAL(15,2)": "DOUBLE", "DATE": "TIMESTAMP"}


def generate(folder, scale):
    """Parquet files of tpchgen-cli's rows, with floats for decimals and timestamps for dates."""
    if folder.exists():
        return
    raw, unfinished = folder.with_name("tpch-raw"), folder.with_name("tpch-unfinished")
    for table in TABLES:
        command = [Path(sys.executable).with_name("tpchgen-cli"), "parquet", "-s", str(scale)]
        flags = ["--tables", table, "--parts", str(FILES.get(table, 1)), "--output-dir", raw]
        subprocess.run([*command, *flags], check=True, capture_output=True)
        (unfinished / table).mkdir(parents=True, exist_ok=True)
        for file in raw.rglob("*.parquet"):
            rows = duckdb.read_parquet(str(file))
            kinds = (_AS_PANDAS_HAS_IT.get(str(kind), kind) for kind in rows.types)
            casts = (f"{c}::{kind} AS {c}" for c, kind in zip(rows.columns, kinds, strict=True))
            rows.select(", ".join(casts)).to_parquet(str(unfinished / table / file.name))
        shutil.rmtree(raw)
    unfinished.rename(folder)


def expected(folder, query):
    with duckdb.connect() as database:
        for table in TABLES:
            database.read_parquet(f"{folder}/{table}/*").create_view(table)
        return database.sql(query.__doc__).df()


def compute(folder, query, tool):
    """The seconds, with planning, and the result."""
    with dask.config.set({"dataframe.shuffle.method": tool}):
        started = time.perf_counter()
        tables = SimpleNamespace(**{name: dd.read_parquet(folder / name) for name in TABLES})
        result = query(tables).optimize(fuse=True).compute()  # `compute` would not fuse the peers
        return time.perf_counter() - started, result


def check(found, wanted):
    found, wanted = (
        frame.set_axis(range(frame.shape[1]), axis=1).reset_index(drop=True).astype(object)
        for frame in (found, wanted)
    )
    pd.testing.assert_frame_equal(found, wanted, check_exact=False, rtol=1e-9)


def checked(folder, query, wanted, tool):
    seconds, found = compute(folder, query, tool)
    check(found, wanted)
    return seconds, None, ""


def run(bench):
    folder = bench.folder / f"tpch-{bench.size / GIB:g}"
    generate(folder, bench.size / GIB)
    tools = [tool for tool in TOOLS if bench.tools.search(tool)]
    print_titles(tools, "query: time, CPU time")
    rows = []
    with cluster_for(bench.folder, "auto", own_disks=False) as client:
        for tool in tools:
            compute(folder, QUERIES["q10"], tool)
        for name, query in QUERIES.items():
            if bench.cases.search(name):
                once = partial(checked, folder, query, expected(folder, query))
                rows.append(alternate(client, tools, bench.repeat, once))
                print_runs(tools, rows[-1], name)
    totals = {
        tool: Run(sum(r[tool].seconds for r in rows), sum(r[tool].cpu for r in rows), None, "")
        for tool in tools
        if all(row[tool] for row in rows)
    }
    print_runs(tools, totals, "total")
