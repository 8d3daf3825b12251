"""Sorting CSV, JSON Lines and Parquet, beside Polars, DuckDB and (for CSV) GNU sort.

`--size` is that of the text, and for Parquet that of the columns in memory. The keys never tie, so
all tools must give the rows in the same order.
"""

import sys
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from benchmarks import data
from benchmarks.measure import SHUTTLE, digest, print_header
from benchmarks.sort import compare

PEER = [sys.executable, Path(__file__).with_name("peer_tables.py")]
TOOLS = ["shuttle", "polars", "polars-streaming", "duckdb", "gnu"]
KEYS = {"a number": ["id"], "text": ["customer"], "several keys": ["region", "quantity", "id"]}
GNU_KEYS = {"region": "-k1,1", "customer": "-k2,2", "id": "-k3,3n", "quantity": "-k4,4n"}
_LOT = 500_000


def generate(folder, extension, size):
    path = folder / f"sales-{size}.{extension}"
    if path.exists():
        return path
    rng, draft = np.random.default_rng(2027), path.with_suffix(".draft")
    probe = data.sales(rng, 10**7, 1000)
    sizes = {"csv": len(probe.write_csv()), "jsonl": len(probe.write_ndjson())}
    rows = size * 1000 // sizes.get(extension, probe.to_arrow().nbytes)
    lots = (data.sales(rng, at, min(_LOT, rows - at)) for at in range(0, rows, _LOT))
    with open(draft, "wb") as file:
        if extension == "parquet":
            with pq.ParquetWriter(file, probe.to_arrow().schema) as writer:
                for lot in lots:
                    writer.write_table(lot.to_arrow())
        for place, lot in enumerate(lots):
            if extension == "csv":
                lot.write_csv(file, include_header=not place)
            else:
                lot.write_ndjson(file)
    return draft.rename(path)


def order_of(path):
    if path.suffix != ".parquet":
        return digest(path)
    return xxhash.xxh3_64_hexdigest(pl.read_parquet(path, columns=["id"])["id"].to_numpy())


def command(tool, keys, source, target, flags=()):
    if tool == "shuttle":
        return [SHUTTLE, "sort", source, "-o", target, *flags, *(f"--by={key}" for key in keys)]
    if flags or (tool == "gnu" and source.suffix != ".csv"):
        return None
    if tool == "gnu":
        sort = f"sort -S 60% -t, {' '.join(GNU_KEYS[key] for key in keys)}"
        script = f'(head -n 1 "$0"; tail -n +2 "$0" | {sort}) > "$1"'
        return ["sh", "-c", script, source, target]
    return [*PEER, tool, source, target, *keys]


def run(bench):
    tools = [tool for tool in TOOLS if bench.tools.search(tool)]
    print_header("case", *tools, "fastest peer ÷ shuttle")
    budget = ("-S", f"{bench.size // 10 >> 20}M")
    for extension in ("csv", "jsonl", "parquet"):
        cases = {f"{extension} by {name}": (keys, ()) for name, keys in KEYS.items()}
        cases[f"{extension} with a budget of a tenth, {budget[1]}"] = ["id"], budget
        for name, (keys, flags) in cases.items():
            if bench.cases.search(name):
                run_case(bench, name, tools, extension, keys, flags)
    for extension in ("csv.gz", "jsonl.zst"):
        if bench.cases.search(name := f"{extension} with a budget of a tenth, {budget[1]}"):
            run_case(bench, name, tools, extension, ["id"], budget)


def run_case(bench, name, tools, extension, keys, flags):
    kind, _, codec = extension.partition(".")
    source, small = (generate(bench.folder, kind, size) for size in (bench.size, 100_000))
    if codec:
        source = compressed(source, source.with_name(f"{source.name}.{codec}"))
    target = bench.folder / f"sorted.{extension}"
    warm_up = command("shuttle", keys, small, target, ["--chunk-size=20K"])
    lines = {tool: command(tool, keys, source, target, flags) for tool in tools}
    compare(bench, name, warm_up, lines, source, target, order_of)


def compressed(source, path):
    if not path.exists():
        with pa.output_stream(path, compression="detect") as packed, open(source, "rb") as file:
            packed.upload(file)
    return path
