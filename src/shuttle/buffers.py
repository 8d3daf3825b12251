"""Large buffers that are used again once nothing refers to them.

The allocator gives such a buffer back to the system, which must then clear the pages of the next.
Idle ones are kept only while others are in use, so a process with no work keeps none.
"""

import threading
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shuttle.sizes import KIB, MIB
from shuttle.system import discard_pages

_HUGE_PAGE = 2 * MIB
_LEAST = 512 * KIB
_MOST_IDLE, _IDLE_FOR_USED = 256 * MIB, 4

_idle = deque[NDArray[np.uint8]]()  # the oldest first
_used: dict[int, int] = {}  # sizes, by identity
_taking = threading.Lock()


def new_bytes(size: int) -> NDArray[np.uint8]:
    """As `np.empty`."""
    if size < _LEAST:
        return np.empty(size, np.uint8)
    if (buffer := _take(size)) is None:
        buffer = np.empty(size + size // 16, np.uint8)
    _used[id(buffer)] = len(buffer)
    # Through a memoryview, so that views of this array refer to it and not to `buffer`.
    array = np.frombuffer(buffer.data, np.uint8, size)
    weakref.finalize(array, _give_back, buffer).atexit = False
    return array


def joined(parts: Iterable[Any]) -> NDArray[np.uint8]:
    """As `b"".join`, which holds the GIL unless all parts are `bytes`."""
    arrays = [np.frombuffer(each, np.uint8) for each in parts]
    arrays.append(np.empty(0, np.uint8))  # there may be no parts
    return np.concatenate(arrays, out=new_bytes(sum(map(len, arrays))))


def free_idle() -> None:
    _idle.clear()


def _take(size: int) -> NDArray[np.uint8] | None:
    """An idle buffer of about `size`. If there is none, as many idle bytes make way for it."""
    with _taking, suppress(IndexError):  # none is left
        for _ in range(len(_idle)):
            if size <= len(buffer := _idle.pop()) <= size + size // 4:
                return buffer
            _idle.appendleft(buffer)
        while size > 0:
            size -= len(_idle.popleft())
    return None


def _give_back(buffer: NDArray[np.uint8]) -> None:
    """Takes no lock, as the garbage collector may call it anywhere."""
    del _used[id(buffer)]
    size = sum(map(len, _idle.copy())) + len(buffer)
    if size > _IDLE_FOR_USED * sum(_used.values()):
        free_idle()
    elif size <= _MOST_IDLE:
        _idle.append(buffer)


def freed_in_turn(parts: Sequence[NDArray[np.uint8]]) -> list[NDArray[np.uint8]]:
    """The same bytes, but as the first parts go out of use their memory goes back to the system.

    That takes `parts` that lie back to back, and which are never read again but through the result.
    """
    starts = [part.ctypes.data for part in parts]
    ends = [start + len(part) for start, part in zip(starts, parts, strict=True)]
    if not parts or starts[1:] != ends[:-1] or ends[-1] - starts[0] < 2 * _HUGE_PAGE:
        return list(parts)
    in_use, freed = [True] * len(parts), starts[0] + -starts[0] % _HUGE_PAGE

    def free(index: int, _: object) -> None:
        nonlocal freed
        in_use[index] = False
        until = [*starts, 0][[*in_use, True].index(True)]  # the last frees all in the usual way
        if (size := until - until % _HUGE_PAGE - (start := freed)) > 0:
            freed = start + size
            discard_pages(start, size)

    own = [np.frombuffer(part.data, np.uint8) for part in parts]
    for index, each in enumerate(own):
        weakref.finalize(each, free, index, parts).atexit = False  # `parts` keeps the buffers
    return own
