"""`shuttle shuf`, `shuttle uniq` and `sort --unique-by`, beside DuckDB, Polars and GNU's tools."""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks import data, inputs
from benchmarks.measure import (
    FIGURES,
    RATIO,
    SHUTTLE,
    cells,
    digest,
    peer_ratio,
    print_header,
    print_row,
    time_process,
)

SIZES = ["200M", "2G"]
_PEERS = ["Polars", "DuckDB", "Polars eager", "GNU"]  # the likely fastest first
_TOOLS = ["shuttle", *_PEERS]
_PEER = [sys.executable, Path(__file__).with_name("peer_shuf_uniq.py")]
_FLAGS = {
    "shuf": "shuf --seed=1",
    "uniq": "uniq",
    "count": "uniq --count",
    "latest": "sort --by=id --by=updated:desc --unique-by=id",
}
# Scripts from "$0" to "$1". GNU's uniq cannot keep the order, so awk stands in for it.
_SORT = "sort -S 60% -T $(dirname $1)"
_GNU = {
    "shuf": 'shuf "$0" -o "$1"',
    "uniq": """awk '!seen[$0]++' "$0" > "$1" """,
    "count": f'{_SORT} "$0" | uniq -c | {_SORT} -rn -o "$1"',
    "latest": f'(head -1 "$0"; tail -n+2 "$0" | {_SORT} -st, -k1,1n -k2,2nr '
    '| sort -mut, -k1,1n) > "$1"',
}


def crawl(rng, first, count):
    """URLs, each of which comes about three times, far apart."""
    page = rng.integers(0, (first + count) // 2, count).astype(np.uint64)
    name = page * np.uint64(0x9E3779B97F4A7C15)
    urls = pl.format(
        "https://site-{}.example.org/articles/2026/{}/index.html",
        *map(pl.Series, (page % 9973, name)),
    )
    return pl.select(urls).write_csv(include_header=False).encode()


def updates(rng, first, count):
    """Versions of rows, about three for each id, far apart."""
    ids = rng.integers(0, (first + count) // 2, count)
    times = 1_700_000_000_000 + rng.permutation(count) * 1000 + first * 7919 % 1000
    rest = data.sales(rng, first, count).drop("id")
    return pl.DataFrame({"id": ids, "updated": times, **rest.to_dict()})


def visits(rng, first, count):
    """Rows whose `page` is one of a million, and a few of those are most of them."""
    pages = "/items/" + pl.Series(rng.zipf(1.2, count) % 1_000_000).cast(pl.String)
    return data.sales(rng, first, count).with_columns(page=pages)


@dataclass(frozen=True)
class Case:
    job: str
    generator: Callable
    format: str = "lines"
    by: str | None = None


CASES = {
    "shuf, log lines": Case("shuf", data.log_lines),
    "shuf, CSV": Case("shuf", data.sales, "csv"),
    "shuf, Parquet": Case("shuf", data.sales, "parquet"),
    "uniq, Zipf words": Case("uniq", data.zipf_lines),
    "uniq, URLs": Case("uniq", crawl),
    "uniq, no repeats": Case("uniq", data.random_lines),
    "uniq --by, CSV": Case("uniq", updates, "csv", "id"),
    "uniq --by, JSON Lines": Case("uniq", updates, "jsonl", "id"),
    "uniq --count, Zipf words": Case("count", data.zipf_lines),
    "uniq --count, URLs": Case("count", crawl),
    "uniq --count --by, CSV": Case("count", visits, "csv", "page"),
    "uniq --count --by, JSON Lines": Case("count", visits, "jsonl", "page"),
    "uniq --count --by, Parquet": Case("count", visits, "parquet", "page"),
    "--unique-by, CSV": Case("latest", updates, "csv"),
    "--unique-by, JSON Lines": Case("latest", updates, "jsonl"),
    "--unique-by, Parquet": Case("latest", updates, "parquet"),
}


def run(bench):
    print_header(FIGURES, *_TOOLS, RATIO)
    for name, case in CASES.items():
        if bench.cases.search(name):
            print_row(name, *_compare(bench, case))


def _compare(bench, case):
    small, source = (
        inputs.generate(bench.folder, case.generator, size, case.format)
        for size in (3_000_000, bench.size)
    )
    target = bench.folder / f"output{source.suffix}"
    time_process(_command("shuttle", case, small, target))  # compiles the kernels
    tools, outputs = filter(bench.tools.search, _TOOLS), {}
    timings = bench.alternate(
        {tool: line for tool in tools if (line := _command(tool, case, source, target))},
        lambda _: _reset(source, target),
        lambda tool: outputs.update({tool: _fingerprint(case, target)}),
        _PEERS,
        {"LC_ALL": "C"},
    )
    for path in [target] if bench.keeps_inputs else [target, source]:
        path.unlink(missing_ok=True)
    if len(set(outputs.values())) > 1:
        sys.exit(f"the outputs differ: {outputs}")
    return *cells(timings, _TOOLS), peer_ratio(timings, _PEERS)


def _command(tool, case, source, target):
    if tool == "shuttle":
        by = [f"--by={case.by}"] if case.by else []
        return [SHUTTLE, *_FLAGS[case.job].split(), *by, source, "-o", target]
    if tool == "GNU":
        can = case.format == "lines" or (case.format, case.job) == ("csv", "latest")
        return can and ["bash", "-o", "pipefail", "-c", _GNU[case.job], source, target]
    types = {"c0": "s"}
    if case.format != "lines":
        schema = case.generator(np.random.default_rng(), 0, 2).schema
        types = {name: "i" if kind == pl.Int64 else "s" for name, kind in schema.items()}
    job = {"job": case.job, "format": case.format, "by": case.by, "types": types}
    return [*_PEER, tool, json.dumps(job | {"source": str(source), "target": str(target)})]


def _reset(source, target):
    """Every run finds its input in the page cache, and no output to replace."""
    target.unlink(missing_ok=True)
    digest(source)


def _fingerprint(case, path):
    """A sum over the records, which depends on their order unless they were shuffled."""
    if case.format == "parquet":
        rows = pl.scan_parquet(path)
    else:
        rows = pl.scan_lines(path).select(pl.first().str.strip_chars_start())
    rows = rows if case.job == "shuf" else rows.with_row_index()
    text = pl.concat_str(pl.all(), separator=",")
    return rows.select(text.hash().sum(), pl.len()).collect(engine="streaming").row(0)
