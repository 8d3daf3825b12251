import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from shuttle.kernels import machine_code
from shuttle.settings.caller import usual_folders
from tests.sorting.support import run_sort

PACKAGE = Path(machine_code.__file__).parents[1]


def test_only_the_first_run_compiles_and_it_says_so(write, tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    first, second = (run_sort(write("b\na\n"), env=environment) for _ in range(2))
    assert first.stderr == b"shuttle: compiling kernels for this job; later runs skip this step\n"
    assert (second.stdout, second.stderr) == (b"a\nb\n", b"")
    cached = list((tmp_path / "cache/shuttle").iterdir())
    assert {file.name.split(".")[-3] for file in cached} <= {"entries", "merge", "sort", "words"}
    smallest = min(cached, key=os.path.getsize)
    whole = smallest.read_bytes()
    smallest.write_bytes(whole[:-9])  # as a power cut may leave it
    third = run_sort(write("b\na\n"), env=environment)
    assert (third.stdout, third.stderr) == (b"a\nb\n", first.stderr)


def test_a_small_sort_imports_no_heavy_library(write, tmp_path):
    program = "import sys, shuttle; shuttle.sort(*sys.argv[1:]); print(*sys.modules)"
    command = [sys.executable, "-c", program, write("b\na\n"), tmp_path / "out"]
    plain = {name: value for name, value in os.environ.items() if not name.startswith("DASK_")}
    for _ in range(2):  # the first may have to compile
        imported = set(subprocess.check_output(command, text=True, env=plain).split())
    assert not {"distributed", "fsspec", "numba", "pandas", "pyarrow", "rich"} & imported
    assert ("dask" in imported) == any(map(os.path.exists, usual_folders()))


def test_dask_has_no_config_folder_that_a_small_sort_would_overlook():
    plain = {name: value for name, value in os.environ.items() if not name.startswith("DASK_")}
    command = [sys.executable, "-c", "import dask; print(*dask.config.paths, sep='\\n')"]
    paths = subprocess.check_output(command, text=True, env=plain).splitlines()
    assert set(paths) == usual_folders()


def test_a_change_to_a_helper_in_another_file_compiles_its_kernels_again(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "shuttle", ignore=shutil.ignore_patterns("__pycache__"))
    folder = tmp_path / "shuttle/kernels"
    imports = "from shuttle.kernels.jit import inline, kernel\n"
    (folder / "caller.py").write_text(
        f"{imports}from shuttle.kernels.helper import value\n@kernel\ndef call(): return value()\n"
    )

    def helper(value):
        return f"{imports}@inline\ndef value(): return {value}\n"

    def result(value, upgrade=None):
        (folder / "helper.py").write_text(helper(value))
        edit = f"open('shuttle/kernels/helper.py', 'w').write({helper(upgrade or value)!r})"
        code = f"from shuttle.kernels.caller import call; {edit}; print(call())"
        done = subprocess.run([sys.executable, "-Bc", code], cwd=tmp_path, capture_output=True)
        return int(done.stdout), b"compiling kernels" in done.stderr

    assert [result(1), result(1)] == [(1, True), (1, False)]
    # A process that outlives an upgrade must not leave its old code for the new version.
    assert result(1, upgrade=2)[0] == 1
    assert result(2) == (2, True)


def test_the_cache_is_keyed_on_every_file_that_has_kernels():
    keyed = {file for pattern in machine_code.SOURCES for file in PACKAGE.glob(pattern)}
    decorator = re.compile(r"^ *@(kernel|inline|routine)$", re.MULTILINE)
    assert {file for file in PACKAGE.rglob("*.py") if decorator.search(file.read_text())} <= keyed
