"""Inputs for the sort's tests, and ways to run it."""

import os
import random
import subprocess
import sys
from pathlib import Path

SHUTTLE = str(Path(sys.executable).with_name("shuttle"))


def random_lines(count, seed=0):
    rng = random.Random(seed)
    return b"".join(rng.randbytes(rng.randrange(20)).hex().encode() + b"\n" for _ in range(count))


def in_order(text):
    return b"".join(line + b"\n" for line in sorted(text.removesuffix(b"\n").split(b"\n")))


def gnu_sort(*args):
    environment = {**os.environ, "LC_ALL": "C"}
    return subprocess.run(["sort", *args], env=environment, capture_output=True, check=True).stdout


def run_sort(*args, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    return subprocess.run([SHUTTLE, "sort", *map(str, args)], **options)


def start_sort(*args, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    return subprocess.Popen([SHUTTLE, "sort", *map(str, args)], **options)


def complaints(stderr):
    """Standard error, less the notice of a first run."""
    return [line for line in stderr.decode().splitlines() if "compiling kernels" not in line]
