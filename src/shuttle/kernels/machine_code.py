"""Compiled kernels: their cache on disk, and loading them into this process."""

import contextlib
import ctypes
import functools
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
import xxhash
from llvmlite import binding as llvm

# All that goes into kernels, in this package: an edit to any of it compiles them again.
SOURCES = (
    "kernels/*.py",
    "sorting/kernels/*.py",
    "sorting/keys/*.py",
    "sorting/cells/*.py",
    "sorting/convert/kernels.py",
    "sorting/conversion.py",
    "dataframe/kernels.py",
)

_PACKAGE = Path(__file__).parents[1]
_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p)
_OPTIONS = ("BOUNDSCHECK", "OPT", "CPU_NAME", "CPU_FEATURES", "ENABLE_AVX")

# LLVM may count a loop's turns by a 128-bit division, and a kernel that cannot find it crashes.
with contextlib.suppress(RuntimeError):
    llvm.load_library_permanently("libgcc_s.so.1")


class Code(NamedTuple):
    """An object file with one function, `int32 name(input, output)`, which returns 0 if it ran.

    `takes` and `gives` are the layouts of the input and the output, as `struct` spells them.
    """

    takes: str
    gives: str
    gives_tuple: bool
    object_file: bytes


def name(function: Callable[..., Any], kinds: tuple[Any, ...]) -> str:
    """The name of a kernel's code for such arguments, from these sources, for this processor."""
    digest = xxhash.xxh3_64_hexdigest(f"{_build()} {kinds}".encode())
    return f"{function.__module__}.{function.__qualname__}.{digest}"


def _sources() -> str:
    files = (file for pattern in SOURCES for file in sorted(_PACKAGE.glob(pattern)))
    return xxhash.xxh3_64_hexdigest(b"".join(file.read_bytes() for file in files))


_IMPORTED_SOURCES = _sources()  # now, as shuttle may be upgraded while a worker runs


@functools.cache
def _build() -> str:
    options = {option: os.environ.get(f"NUMBA_{option}") for option in _OPTIONS}
    processor = llvm.get_process_triple()
    if options["CPU_NAME"] != "generic":
        processor += llvm.get_host_cpu_name()
        with contextlib.suppress(RuntimeError):  # LLVM cannot tell them on every system
            processor += llvm.get_host_cpu_features().flatten()
    # Each release of Numba has its own llvmlite. Kernels read arrays past Python's own header.
    versions = f"{llvmlite.__version__} {object.__basicsize__}"
    return f"{_IMPORTED_SOURCES} {options} {processor} {versions}"


def _folders() -> list[Path]:
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(chosen, "shuttle")]
    personal = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return [_PACKAGE / "kernels/__pycache__", Path(personal, "numba/shuttle")]


@functools.cache
def writable_folder() -> Path | None:
    """Where this process can keep what it compiles."""
    for folder in _folders():
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                return folder
    return None


def read(name: str) -> Code | None:
    """The cached code, if it is there and whole."""
    for folder in _folders():
        with contextlib.suppress(OSError):
            digest, _, content = (folder / name).read_bytes().partition(b"\n")
            if digest == _digest(content):
                head, _, object_file = content.partition(b"\n")
                return Code._make([*json.loads(head), object_file])
    return None


def write(name: str, code: Code) -> None:
    """Cache the code where that is possible. A reader tells a part of it by the digest."""
    content = json.dumps(code[:-1]).encode() + b"\n" + code.object_file
    if folder := writable_folder():
        with contextlib.suppress(OSError):  # a full disk must not stop the job itself
            if _sources() == _IMPORTED_SOURCES:  # or the code may be of either version
                (folder / name).write_bytes(_digest(content) + b"\n" + content)


def _digest(content: bytes) -> bytes:
    return xxhash.xxh3_64_hexdigest(content).encode()


def load(name: str, code: Code) -> Callable[[Any, Any], int]:
    """The code's function, which runs without the GIL. One thread may load at a time."""
    engine = _engine()
    engine.add_object_file(llvm.ObjectFileRef.from_data(code.object_file))
    engine.finalize_object()
    return _ENTRY(engine.get_function_address(name))


@functools.cache
def _engine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
