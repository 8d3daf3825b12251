"""How kernels are declared and called, and the array types that they take.

Numba takes longer to import than a small sort takes to run. So only `compiler` imports it, and
only for a kernel that is not in the cache.
"""

import ctypes
import functools
import logging
import struct
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from shuttle.kernels import machine_code

Bytes = NDArray[np.uint8]
Offsets = NDArray[np.int64]
Words = NDArray[np.int64]

F = TypeVar("F", bound=Callable[..., Any])

_NUMBERS: dict[type, type] = {int: int, bool: bool}  # the usual ones, found at once
_loading = threading.Lock()


def kernel(function: F) -> F:
    """Compile on first use, for calls from Python: cached on disk, with the GIL released.

    It takes arrays, numbers and tuples of them, by position. It returns None, a number or a
    tuple of numbers, and cannot allocate.
    """
    return cast(F, Kernel(function))


def inline(function: F) -> F:
    """Compile a small helper into each kernel that calls it."""
    return cast(F, Helper(function, inlined=True))


def routine(function: F) -> F:
    """Compile a helper that is too large to repeat at each of its calls."""
    return cast(F, Helper(function, inlined=False))


class Helper:
    """A function that compiled code can call."""

    def __init__(self, function: Callable[..., Any], inlined: bool) -> None:
        self.function, self.inlined = function, inlined

    @functools.cached_property
    def _numba_type_(self) -> Any:
        """What Numba asks of an object that it does not know."""
        from shuttle.kernels.compiler import helper_type

        return helper_type(self.function, self.inlined)


class Kernel(Helper):
    """A function that Python can call too."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function, inlined=False)
        self.__module__ = function.__module__  # so that it is pickled by name
        self.loaded: dict[tuple[Any, ...], Callable[[list[Any]], Any]] = {}  # by arguments' kinds

    def __call__(self, *arguments: Any) -> Any:
        kinds: list[Any] = []
        words: list[Any] = []
        _flatten(arguments, kinds, words)
        return (self.loaded.get(key := tuple(kinds)) or self._load(key))(words)

    def __reduce__(self) -> str:
        return self.function.__qualname__

    def _load(self, kinds: tuple[Any, ...]) -> Callable[[list[Any]], Any]:
        with _loading:
            if kinds not in self.loaded:
                name = machine_code.name(self.function, kinds)
                if (code := machine_code.read(name)) is None:
                    from shuttle.kernels.compiler import compile_kernel

                    _explain_first_run()
                    machine_code.write(name, code := compile_kernel(self.function, kinds, name))
                self.loaded[kinds] = self._caller(machine_code.load(name, code), code)
            return self.loaded[kinds]

    def _caller(self, entry: Any, code: machine_code.Code) -> Callable[[list[Any]], Any]:
        pack, layout = struct.Struct(code.takes).pack, struct.Struct(code.gives)
        room, is_tuple = ctypes.c_char * layout.size, code.gives_tuple

        def call(words: list[Any]) -> Any:
            if entry(pack(*words), out := room()):  # which only a bounds check can cause
                raise IndexError(f"{self.function.__qualname__} went outside an array")
            values = layout.unpack(out)
            return values if is_tuple else values[0] if values else None

        return call


def _flatten(values: tuple[Any, ...], kinds: list[Any], words: list[Any]) -> None:
    """Add the kind of each value, and the words that stand for it in the compiled code's input.

    A tuple's kind is its class and length, and comes before those of its items.
    """
    for value in values:
        if isinstance(value, np.ndarray):
            kinds.append((value.dtype, value.ndim, value.flags.c_contiguous))
            words.append(id(value))
        elif isinstance(value, tuple):
            kinds.append((type(value), len(value)))
            _flatten(value, kinds, words)
        else:
            kind = _NUMBERS.get(type(value)) or _number_kind(value)
            kinds.append(kind)
            words.append(kind(value))


def _number_kind(value: Any) -> type:
    for kind, numpy_kind in ((bool, np.bool_), (int, np.integer), (float, np.floating)):
        if isinstance(value, kind | numpy_kind):
            return kind
    raise TypeError(f"a kernel cannot take a {type(value).__name__}")


@functools.cache
def _explain_first_run() -> None:
    later = "later runs skip this step"
    if machine_code.writable_folder() is None:
        later = "to keep them for later runs, set NUMBA_CACHE_DIR to a folder you can write"
    logging.getLogger(__name__).warning("shuttle: compiling kernels for this job; %s", later)
