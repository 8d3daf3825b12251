"""The tests of the columns again, with every memory access checked against its array."""

import os
import subprocess
import sys
from pathlib import Path


def test_kernels_stay_within_their_arrays(tmp_path):
    checked = {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    tests = Path(__file__).with_name("test_columns.py")
    command = [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", tests]
    done = subprocess.run(command, env=os.environ | checked, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
