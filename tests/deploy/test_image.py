"""What the Dockerfile relies on, as far as that can be seen without building it."""

import re
import subprocess
import sys

from tests.deploy.compose import ROOT

DOCKERFILE = (ROOT / "Dockerfile").read_text()

UNCOMPILED = """
import gc, importlib, pkgutil, shuttle
from shuttle.cli.main import run
from shuttle.kernels.jit import Kernel

assert run(["compile"]) == 0
for module in pkgutil.walk_packages(shuttle.__path__, "shuttle."):
    if not module.name.endswith("__main__"):
        importlib.import_module(module.name)
kernels = [each for each in gc.get_objects() if type(each) is Kernel]
assert kernels
print([each.function.__qualname__ for each in kernels if not each.loaded])
"""


def test_compile_leaves_no_kernel_out():
    done = subprocess.run([sys.executable, "-c", UNCOMPILED], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("[]\n", ""), done.stderr


def test_the_build_is_given_what_it_copies_and_nothing_else():
    copied = " ".join(re.findall(r"^COPY (.*) \S+$", DOCKERFILE, re.MULTILINE)).split()
    rules = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if line[0] != "#"]
    assert rules[0] == "*"
    assert sorted(copied) == sorted(rule[1:] for rule in rules if rule.startswith("!"))
    assert all((ROOT / name).exists() for name in copied)
