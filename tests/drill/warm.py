"""Imported once by the process that all others fork from, so that they start in milliseconds."""

import gc
import importlib
import pkgutil
import tempfile
from pathlib import Path

import shuttle
from shuttle.cli.main import run

for package in ("jobs", "shuffle", "session"):
    for module in pkgutil.iter_modules([f"{shuttle.__path__[0]}/{package}"]):
        importlib.import_module(f"shuttle.{package}.{module.name}")
for name in ("shuttle.plugin", "shuttle.sorting.clustered", "tests.drill.cluster"):
    importlib.import_module(name)

with tempfile.TemporaryDirectory() as folder:  # loads the kernels
    source = Path(folder, "input")
    source.write_text("".join(f"{n * 7919 % 100_003}\n" for n in range(100_000)))
    for flags in ([], ["-n"]):
        run(["sort", *flags, "--parallel=1", "--no-stats", str(source), "-o", f"{folder}/output"])
gc.freeze()
