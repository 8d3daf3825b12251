"""How kernels are compiled, and the array types that they take."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import event
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Offsets = NDArray[np.int64]
Words = NDArray[np.int64]

F = TypeVar("F", bound=Callable[..., Any])

# Without the runtime a kernel cannot allocate, and passing an array costs no atomic count.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def kernel(function: F) -> F:
    """Compile on first use, for calls from Python: cached on disk, with the GIL released."""
    return cast(F, numba.njit(function, nogil=True, cache=True, **_OPTIONS))


def inline(function: F) -> F:
    """Compile a small helper into each kernel that calls it."""
    return cast(F, numba.njit(function, forceinline=True, no_cpython_wrapper=True, **_OPTIONS))


def routine(function: F) -> F:
    """Compile a helper that is too large to repeat at each of its calls."""
    return cast(F, numba.njit(function, no_cpython_wrapper=True, **_OPTIONS))


class _FirstRunNotice(event.Listener):  # type: ignore[misc]
    """Explains, once, why a run that has no cached kernels is slow to start."""

    given = False

    def on_start(self, compiling: Any) -> None:
        if not self.given and compiling.data["dispatcher"].__module__.startswith("shuttle."):
            self.given = True
            logging.getLogger(__name__).warning(
                "shuttle: compiling kernels for this kind of sort; later runs skip this step"
            )

    def on_end(self, compiled: Any) -> None:
        pass


event.register("numba:compile", _FirstRunNotice())
