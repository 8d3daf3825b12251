"""Measures shuttle beside its peers, and prints Markdown tables."""

import argparse
import importlib
import io
import os
import platform
import re
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

from benchmarks import page
from benchmarks.measure import SHUTTLE, Bench
from shuttle.sizes import format_size, parse_size

SUITES = [
    "sort",
    "parquet",
    "shuf_uniq",
    "tables",
    "cp",
    "sync",
    "frames",
    "arrays",
    "tpch",
    "faults",
    "slow",
    "remote_store",
    "endpoints",
]
_QUICK_SIZE = "64M"


class _Echo(io.StringIO):
    def write(self, text):
        print(text, end="", file=sys.__stdout__, flush=True)
        return super().write(text)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)} (default: all)")
    parser.add_argument("--quick", action="store_true", help=f"one run of each, at {_QUICK_SIZE}")
    parser.add_argument(
        "--size", nargs="+", help="input sizes (default: 2G, and for sort less too)"
    )
    parser.add_argument("--cases", type=re.compile, default="", help="a regex for case names")
    parser.add_argument("--tools", type=re.compile, default="", help="a regex for tool names")
    parser.add_argument("--repeat", type=int, default=3, help="the most runs of each")
    parser.add_argument("--folder", type=Path, help="keep generated inputs here, and reuse them")
    parser.add_argument("--write", type=Path, metavar="PAGE", help="update a page, and its chart")
    args = parser.parse_args()
    for unknown in set(args.suites) - set(SUITES):
        parser.error(f"there is no suite {unknown}")
    print(f"{platform.machine()}, {len(os.sched_getaffinity(0))} cores", flush=True)
    subprocess.run([SHUTTLE, "compile"], check=True)
    for name in args.suites or SUITES:
        suite = importlib.import_module(f"benchmarks.{name}")
        sizes = getattr(suite, "SIZES", ["2G"])  # none, where the cases fix their own
        for size in (sizes and (args.size or ([_QUICK_SIZE] if args.quick else sizes))) or [None]:
            _run(suite, name, size and parse_size(size), args)


def _run(suite, name, size, args):
    title = f"{name}, {format_size(size)}" if size else name
    print(f"\n## {title}\n", flush=True)
    with (
        tempfile.TemporaryDirectory(prefix="shuttle-benchmark-") as temporary,
        redirect_stdout(_Echo()) as text,
    ):
        folder = args.folder or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        repeat = 1 if args.quick else args.repeat
        suite.run(Bench(folder, size, args.cases, args.tools, repeat, bool(args.folder)))
    if args.write:
        page.update(args.write, title, text.getvalue(), partial=bool(args.cases.pattern))


if __name__ == "__main__":
    main()
