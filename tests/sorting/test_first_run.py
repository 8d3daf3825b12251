import os
import subprocess
import sys

from tests.sorting.support import run_sort


def test_only_the_first_run_compiles_and_it_says_so(write, tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    first, second = (run_sort(write("b\na\n"), env=environment) for _ in range(2))
    assert first.stderr == b"shuttle: compiling kernels for this job; later runs skip this step\n"
    assert (second.stdout, second.stderr) == (b"a\nb\n", b"")
    compiled = {index.name.split(".")[0] for index in tmp_path.rglob("*.nbi")}
    assert compiled <= {"entries", "lines", "merge", "sort", "words"}


def test_a_small_sort_imports_no_heavy_library(write, tmp_path):
    program = "import sys, shuttle; shuttle.sort(*sys.argv[1:]); print(*sys.modules)"
    command = [sys.executable, "-c", program, write("b\na\n"), tmp_path / "out"]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert not {"distributed", "fsspec", "pandas", "pyarrow", "rich"} & set(imported)
