"""Buffers that a thread reuses, as faulting in fresh pages costs as much as sorting them."""

from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from shuttle.buffers import new_bytes

# Kernels read and write whole words and vectors, up to this far past the bytes that count.
SLACK = 128

T = TypeVar("T", bound=np.generic)


class Scratch:
    """Named buffers that grow on demand. One thread uses a `Scratch` at a time."""

    def __init__(self) -> None:
        self._buffers: dict[str, NDArray[Any]] = {}

    def take(self, name: str, count: int, dtype: type[T]) -> NDArray[T]:
        """Room for `count` items and then `SLACK` more. What it held before may be lost."""
        size = (count + SLACK) * np.dtype(dtype).itemsize
        if name not in self._buffers or len(self._buffers[name]) < size:
            self._buffers.pop(name, None)
            self._buffers[name] = new_bytes(size + size // 8)
        return self._buffers[name][:size].view(dtype)
