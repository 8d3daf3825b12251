"""Times the fault-free cases of `frames` with this version of shuttle and with another.

The two take turns, each on a new cluster, so that a busy moment does not favour one.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import shuttle
from benchmarks import frames
from benchmarks.measure import Bench, print_header, print_row
from shuttle.sizes import parse_size

_ROOT = Path(__file__).parents[1]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.frames_cost", description=__doc__)
    parser.add_argument("other", type=Path, help="the `src` folder of the other version")
    parser.add_argument("--size", type=parse_size, default="1G")
    parser.add_argument("--cases", type=re.compile, default="", help="a regex for case names")
    parser.add_argument("--turns", type=int, default=2, help="clusters for each version and case")
    parser.add_argument("--repeat", type=int, default=5, help="runs on each cluster")
    args = parser.parse_args()
    sources = [args.other.resolve(), _ROOT / "src"]
    print_header("case", "other", "this", "this ÷ other")
    for name, case in frames.CASES.items():
        if case.kill or case.cramped or not args.cases.search(name):
            continue
        times, digests = ([], []), set()
        for turn in range(args.turns):
            for side in (1, 0) if turn % 2 else (0, 1):
                seconds, digest = _time_with(sources[side], name, args.size, args.repeat)
                times[side].append(seconds)
                digests.add(digest)
        if len(digests) > 1:
            sys.exit(f"{name}: the results differ: {digests}")
        cells = [" ".join(f"{seconds:.2f}" for seconds in each) + " s" for each in times]
        other, this = map(statistics.median, times)
        print_row(name, *cells, f"{this / other:.2f}")


def _time_with(source, *arguments):
    code = f"from benchmarks.frames_cost import time_case; time_case{(str(source), *arguments)!r}"
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=_ROOT,
        env=os.environ | {"PYTHONPATH": str(source)},
        stdout=subprocess.PIPE,
        check=True,
    )
    return json.loads(done.stdout)


def time_case(source, name, size, repeat):
    if not Path(shuttle.__file__).is_relative_to(source):
        sys.exit(f"there is no shuttle in {source}")
    with tempfile.TemporaryDirectory(prefix="shuttle-benchmark-") as folder:
        bench = Bench(Path(folder), size, re.compile(""), re.compile(""), repeat, False)
        (run,) = frames.measure(bench, frames.CASES[name], ["shuttle"]).values()
    print(json.dumps([run.seconds, str(run.result)]))


if __name__ == "__main__":
    main()
