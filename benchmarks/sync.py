"""`shuttle sync` beside `rclone sync`, on a tree in which nothing has changed.

Each tool makes its own copy first, which is not timed, and runs with its defaults. The last case
takes several minutes and 12 GB of disk to set up.

    python -m benchmarks sync --cases '100,000'
"""

import shutil
import subprocess
from contextlib import ExitStack
from dataclasses import replace

from benchmarks.cp import remove, start_stores
from benchmarks.measure import FIGURES, RATIO, SHUTTLE, cells, peer_ratio, print_header, print_row
from shuttle import storage
from shuttle.sizes import GIB
from shuttle.storage.store import in_parallel

SIZES = []
# Where from, where to, and how many files.
CASES = {
    "100,000 files, disk to disk": ("disk", "disk", 100_000),
    "10,000 files, disk to S3": ("disk", "s3", 10_000),
    "10,000 files, S3 to disk": ("s3", "disk", 10_000),
    "a million files, disk to disk": ("disk", "disk", 1_000_000),
}
FILES_A_FOLDER = 500


def command(tool, source, target):
    if tool == "shuttle":
        return [SHUTTLE, "sync", "--delete", str(source), str(target)]
    names = [
        each.path if each.is_local else f"s3:{each.host}{each.path}" for each in (source, target)
    ]
    return ["rclone", "sync", "--config=/dev/null", *names]


def run(bench):
    tools = [tool for tool in ("shuttle", "rclone") if bench.tools.search(tool)]
    if "rclone" in tools and not shutil.which("rclone"):
        print("rclone is not on PATH, so it is left out.\n")
        tools.remove("rclone")
    with ExitStack() as stack:
        _, roots = start_stores(replace(bench, size=GIB), stack, with_hdfs=False)
        print_header(FIGURES, *tools, RATIO)
        for name, (origin, goal, count) in CASES.items():
            if not bench.cases.search(name):
                continue
            provide(source := roots[origin] / "tree", count)
            lines = {tool: command(tool, source, roots[goal] / tool) for tool in tools}
            for line in lines.values():
                subprocess.run(line, check=True)
            timings = bench.alternate(lines, lambda _: None)
            for folder in (source, *(roots[goal] / tool for tool in tools)):
                remove(folder)
            print_row(name, *cells(timings, tools), peer_ratio(timings, ["rclone"]))


def provide(source, count):
    def fill(start):
        for number in range(start, min(start + FILES_A_FOLDER, count)):
            storage.write_file(source / f"{start}/file-{number}", [b"%d\n" % number])

    in_parallel(fill, range(0, count, FILES_A_FOLDER), 1 if source.is_local else 16)
