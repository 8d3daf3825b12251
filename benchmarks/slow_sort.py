"""A sort from a real S3 server behind one slow link, with and without reading ahead.

Reading ahead hides the wait for each request, so it gains on many files in a far store. It cannot
gain on a capped link that the tasks' threads keep full; there the measure is what the link needs.
"""

import os
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from unittest.mock import patch

import shuttle
from benchmarks import cp, data
from benchmarks.inputs import generate
from benchmarks.measure import print_header, print_row
from benchmarks.slow_clusters import MEGABIT, TOOLS, cluster_for, medians, ratio, timed
from shuttle import storage
from shuttle.sizes import MIB
from shuttle.storage.store import in_parallel
from tests.support.links import Link

SIZE = 256 * MIB
UNCAPPED = "shuttle, uncapped"


@dataclass(frozen=True)
class Case:
    """The sorted file goes to a `target` store. To S3, it crosses the link too."""

    megabits: int | None
    target: str


CASES = {
    "sort to disk, 100 Mbit/s": Case(100, "disk"),
    "sort to disk, 1500 Mbit/s": Case(1500, "disk"),
    "sort back to S3, 800 Mbit/s": Case(800, "s3"),
}
ROUND_TRIP, FILES = 0.05, 1000
FAR_CASES = {
    "sort of 1,000 files, 50 ms away": "files",
    "sort of one file, 50 ms away": "input.txt",
}


def run(bench):
    cases = {name: case for name, case in CASES.items() if bench.cases.search(name)}
    tools = [tool for tool in ("shuttle", "no decoupling") if bench.tools.search(tool)]
    far = {name: source for name, source in FAR_CASES.items() if bench.cases.search(name)}
    if not ((cases or far) and tools):
        return
    with ExitStack() as stack:
        s3, roots = cp.start_stores(replace(bench, size=SIZE), stack, with_hdfs=False)
        link = stack.enter_context(Link(s3.endpoint))
        stack.enter_context(patch.dict(os.environ, cp.reaching(link.url)))
        size, expected = _provide(bench, roots)

        def sort(tool, case, source="input.txt"):
            target = roots[case.target] / "sorted.txt"
            with cluster_for(bench, TOOLS["shuttle" if tool == UNCAPPED else tool]) as cluster:

                def call(source):
                    source = str(roots["s3"] / source)
                    shuttle.sort(source, str(target), client=cluster.client, progress=False)

                call("warm-up.txt")
                if case.megabits and tool != UNCAPPED:
                    link.up.rate = link.down.rate = case.megabits * MEGABIT
                _, timing = timed(cluster, lambda: call(source))
                link.up.rate = link.down.rate = None
            if cp.digest(target) != expected:
                sys.exit(f"{tool} sorted wrongly: {case}")
            cp.remove(target)
            return timing

        if cases:
            print(f"\n{size / 1e6:.0f} MB of lines from S3. Compute is the sort with no cap.\n")
            ratios = [f"{tool} ÷ the longer" for tool in tools]
            print_header("case", "transfer", "compute", *tools, *ratios)
        for name, case in cases.items():
            found = medians(bench, [*tools, UNCAPPED], lambda tool, case=case: sort(tool, case))
            compute = (found.get(UNCAPPED) or sort(UNCAPPED, case)).seconds
            # No output can be written before the last of the input is read.
            transfer = size * (2 if case.target == "s3" else 1) / (case.megabits * MEGABIT)
            seconds = [found[tool].seconds for tool in tools]
            cells = [f"{each:.2f} s" for each in (transfer, compute, *seconds)]
            print_row(name, *cells, *(f"{each / max(transfer, compute):.2f}" for each in seconds))
        if far:
            _cut_into_files(bench, roots["s3"] / "files")
            link = stack.enter_context(Link(s3.endpoint, round_trip=ROUND_TRIP))
            os.environ.update(cp.reaching(link.url))
            print(f"\n{size / 1e6:.0f} MB of lines from a far S3 to disk, with no cap.\n")
            print_header("case", *tools, "no decoupling ÷ shuttle")
        for name, source in far.items():
            found = medians(bench, tools, partial(sort, case=Case(None, "disk"), source=source))
            gain = ratio(found.get("no decoupling"), found.get("shuttle"))
            print_row(name, *(f"{found[tool].seconds:.2f} s" for tool in tools), gain)


def _cut_into_files(bench, folder):
    lines = generate(bench.folder, data.random_lines, SIZE).read_bytes()
    ends = [lines.rfind(b"\n", 0, len(lines) * n // FILES) + 1 for n in range(FILES + 1)]
    in_parallel(
        lambda n: storage.put_file(folder / str(n), [lines[ends[n] : ends[n + 1]]]), range(FILES)
    )


def _provide(bench, roots):
    """Put the inputs in S3. Gives the size of the timed one, and the digest of it sorted."""
    source = generate(bench.folder, data.random_lines, SIZE)
    storage.put_file(roots["s3"] / "input.txt", [source.read_bytes()])
    # Large enough that every worker connects to S3 and loads the kernels.
    warm_up = generate(bench.folder, data.random_lines, SIZE // 4)
    storage.put_file(roots["s3"] / "warm-up.txt", [warm_up.read_bytes()])
    ordered = roots["disk"] / "sorted.txt"
    subprocess.run(
        ["sort", "-o", ordered.path, source], env=os.environ | {"LC_ALL": "C"}, check=True
    )
    expected = cp.digest(ordered)
    cp.remove(ordered)
    return source.stat().st_size, expected
