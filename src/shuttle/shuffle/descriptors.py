"""Reads of local segments through a bounded set of open files."""

import os
import resource
from contextlib import suppress

from shuttle.errors import StoreError
from shuttle.shuffle.blocks import Bytes

_MOST_OPEN = 4096


class _File:
    """Closes when the last thread lets go, so eviction cannot pull it from under a read."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    def __del__(self) -> None:
        os.close(self.descriptor)


def _allowance() -> int:
    """A quarter of this process's descriptors, once their soft limit is raised if it can be."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 4 * _MOST_OPEN if hard == resource.RLIM_INFINITY else min(4 * _MOST_OPEN, hard)
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return wanted // 4
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
        soft = wanted
    return soft // 4


class OpenFiles:
    """Safe in threads."""

    def __init__(self, limit: int | None = None) -> None:
        self._limit = limit
        self._files: dict[str, _File] = {}

    def read_into(self, path: str, offset: int, buffer: Bytes) -> None:
        file: _File | None
        try:
            file = self._files.get(path) or self._open(path)
            done = 0
            while done < len(buffer):
                count = os.preadv(file.descriptor, (buffer[done:].data,), offset + done)
                if not count:
                    raise StoreError(f"{path} is cut short: it ends at byte {offset + done}")
                done += count
        except OSError as error:
            raise StoreError(f"cannot read {path}: {error.strerror}") from None
        finally:
            file = None  # or an error's traceback would keep it open until the next collection

    def _open(self, path: str) -> _File:
        self._limit = self._limit or _allowance()
        # Every reader scans all segments in turn, so the newest file is the one needed last.
        with suppress(KeyError):
            while len(self._files) >= self._limit:
                self._files.popitem()
        file = self._files[path] = _File(os.open(path, os.O_RDONLY))
        return file

    def forget(self, folder: str) -> None:
        for path in list(self._files):
            if path.startswith(f"{folder}/"):
                self._files.pop(path, None)
