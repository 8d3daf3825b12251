"""What holds a process's transfers back: its memory, and a limit on bandwidth."""

import mmap
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from shuttle.sizes import MIB

BUFFER = 16 * MIB
_NOT_WORTH_KEEPING = MIB
_CHECK_SECONDS = 0.05


class Memory:
    """Lends buffers, and makes borrowers wait once `limit` bytes are in use."""

    def __init__(self, limit: int) -> None:
        self._free = limit
        self._changed = threading.Condition()
        # Kept, as the kernel takes longer to hand over fresh pages than a socket to fill them.
        self._spare: deque[mmap.mmap] = deque(maxlen=limit // BUFFER)

    @contextmanager
    def lend(self, size: int, beside: int, check: Callable[[], None]) -> Iterator[memoryview]:
        """A buffer of `size` bytes, at most `BUFFER`, to one who holds `beside` bytes more."""
        with self._changed:
            while not self._changed.wait_for(lambda: self._free >= size + beside, _CHECK_SECONDS):
                check()
            self._free -= size + beside
            kept = None
            if size > _NOT_WORTH_KEEPING:
                kept = self._spare.pop() if self._spare else mmap.mmap(-1, BUFFER, mmap.MAP_PRIVATE)
        try:
            yield memoryview(bytearray(size) if kept is None else kept)[:size]
        finally:
            with self._changed:
                if kept is not None:
                    self._spare.append(kept)
                self._free += size + beside
                self._changed.notify_all()


MEMORY = Memory(8 * BUFFER)
"""Shared by every task in the process, so that more threads need no more memory."""


class Throttle:
    """Holds the threads that share it to `rate` bytes a second."""

    def __init__(self, rate: float) -> None:
        self.rate = rate
        self._lock = threading.Lock()
        self._paid_until = 0.0

    def __reduce__(self) -> tuple[type["Throttle"], tuple[float]]:
        return Throttle, (self.rate,)

    def wait(self, nbytes: int, check: Callable[[], None]) -> None:
        with self._lock:
            due = self._paid_until = max(self._paid_until, time.monotonic()) + nbytes / self.rate
        while (left := due - time.monotonic()) > 0:
            check()
            time.sleep(min(left, _CHECK_SECONDS))
