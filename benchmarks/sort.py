"""`shuttle sort` through each interface, beside its peers. All must give the same records."""

import shutil
import sys
from contextlib import ExitStack
from dataclasses import replace

import polars as pl
import pyarrow as pa
import xxhash

from benchmarks import inputs
from benchmarks.measure import (
    FIGURES,
    RATIO,
    cells,
    digest,
    peer_ratio,
    print_header,
    print_row,
    time_process,
)
from benchmarks.sort_cases import CASES
from benchmarks.sort_tools import CORES, INTERFACES, PEERS, WARM, Work, command
from shuttle.sizes import MIB
from tests.support.clusters import ProcessCluster

SIZES = ["1M", "200M", "2G"]
_TOOLS = [*INTERFACES, *PEERS, "copy"]
_ENV = {"LC_ALL": "C", "DO_NOT_TRACK": "1"}  # Daft reports its use unless told not to
_LEAST_BUDGET = 16 * MIB  # below this, no tool keeps to a budget


def run(bench):
    tools = [tool for tool in _TOOLS if bench.tools.search(tool)]
    print_header(FIGURES, *_TOOLS, RATIO)
    with ExitStack() as stack:
        scheduler = None
        if "--scheduler" in tools:
            (store := bench.folder / "store").mkdir(exist_ok=True)
            cluster = ProcessCluster("--store", store, workers=CORES)
            scheduler = stack.enter_context(cluster).address
        for name, case in CASES.items():
            if bench.cases.search(name) and not (case.tight and bench.size < 10 * _LEAST_BUDGET):
                print_row(name, *_compare(bench, case, tools, scheduler))
                for path in [] if bench.keeps_inputs else bench.folder.glob(f"*-{bench.size}.*"):
                    _remove(path)  # all together, they would take fifty times the size


def _compare(bench, case, tools, scheduler):
    def source(size):
        plain = inputs.generate(bench.folder, case.generator, size, case.format)
        return inputs.repack(plain, case.packing)

    extension = "txt" if case.format == "lines" else case.format
    target = bench.folder / f"sorted.{extension}{case.suffix}"
    budget = f"{bench.size // 10 // MIB}M" if case.tight else None
    work = Work(case, source(bench.size), target, budget, scheduler)
    small = replace(work, case=replace(case, flags=case.flags + " --chunk-size=50K"))
    if work.writes:  # compiles the kernels, and loads them on the cluster
        warmed = "--scheduler" if scheduler else "shuttle"
        time_process(command(warmed, replace(small, source=source(300_000))))

    outputs, sizes = {}, {}

    def note_output(tool):
        if work.writes and tool != "copy":
            outputs[tool] = _fingerprint(target)
            sizes[tool] = target.stat().st_size

    commands = {tool: line for tool in tools if (line := command(tool, work))}
    timings = bench.alternate(commands, lambda _: _reset(work), note_output, PEERS, _ENV, WARM)
    _remove(target)
    ours = {outputs[tool] for tool in outputs if tool in INTERFACES}
    theirs = {outputs[tool] for tool in outputs if tool in PEERS}
    if len(ours) > 1 or (theirs and not ours <= theirs):
        sys.exit(f"the outputs differ: {outputs}")
    timings |= {tool: "other output" for tool in outputs if ours and outputs[tool] not in ours}
    ratio = peer_ratio(timings, set(PEERS) - set(WARM))
    for tool, size in sizes.items() if case.suffix else ():
        timings[tool] = f"{timings[tool]}; {size / 1e6:,.1f} MB written"
    return *cells(timings, _TOOLS), ratio


def _reset(work):
    """Every run finds its input in the page cache, and no output to replace."""
    _remove(work.target)
    for file in work.files:
        digest(file)


def _remove(path):
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def _fingerprint(path):
    if path.suffix == ".parquet":
        return xxhash.xxh3_64_hexdigest(pl.read_parquet(path, columns=["id"])["id"].to_numpy())
    hashed = xxhash.xxh3_64()
    is_csv = ".csv" in path.suffixes  # in which some peers quote every text
    for file in sorted(path.glob("part-*")) if path.is_dir() else [path]:
        with pa.input_stream(file, compression="detect") as stream:
            while block := stream.read(MIB):
                hashed.update(block.replace(b'"', b"") if is_csv else block)
    return hashed.hexdigest()
