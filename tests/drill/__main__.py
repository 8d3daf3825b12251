"""Sorts on real processes under seeded faults, and prints what struck and how the runs ended."""

import argparse
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.drill.run import Run
from tests.drill.scenario import Scenario


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.drill", description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0, help="of the first run; the next adds one")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the disks are unmounted
    outcomes, kinds, stages = Counter(), Counter(), Counter()
    for seed in range(args.seed, args.seed + args.runs):
        scenario, began = Scenario.of(seed), time.monotonic()
        folder = Path(tempfile.mkdtemp(prefix=f"shuttle-drill-{seed}-"))
        try:
            with Run(scenario, folder) as run:
                outcome = run.play()
            shutil.rmtree(folder)
        except AssertionError as failure:
            outcome = "FAILED"
            print(f"{scenario}\n{failure}\nThe logs are in {folder}")
        outcomes[outcome] += 1
        kinds.update(fault.kind for fault in run.struck)
        stages.update(fault.stage for fault in run.struck)
        struck = ", ".join(f"{fault.kind} in {fault.stage}" for fault in run.struck)
        print(f"{seed}: {outcome} in {time.monotonic() - began:.1f} s ({struck})", flush=True)
    for title, counts in (("Faults", kinds), ("Stages struck", stages), ("Outcomes", outcomes)):
        print(f"{title}:", ", ".join(f"{name} {count}" for name, count in counts.most_common()))
    sys.exit("FAILED" in outcomes)


if __name__ == "__main__":
    main()
