"""The shuffles of the thread executor: blocks stay where they were made, or spill to a file."""

from __future__ import annotations

import os
import tempfile
import threading
import weakref
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

from xxhash import xxh3_64_intdigest

from shuttle.errors import DataLostError
from shuttle.storage import Buffer
from shuttle.storage.errors import reading, writing
from shuttle.storage.store import as_bytes

if TYPE_CHECKING:
    from shuttle.shuffle import Totals
    from shuttle.shuffle.blocks import Bytes


class _Spilled(NamedTuple):
    """A block in a spill file."""

    file: _SpillFile
    offset: int
    length: int
    checksum: int


class _SpillFile:
    """A file with no name, which therefore cannot outlast the process."""

    def __init__(self, folder: str) -> None:
        self._where = f"a spill file in {folder}"
        self._lock = threading.Lock()
        self._size = 0
        with writing(self._where):
            self._file = tempfile.TemporaryFile(buffering=0, dir=folder)  # noqa: SIM115
        # Not sooner, as a task that was stopped may still be using its descriptor.
        weakref.finalize(self, self._file.close)

    def add(self, data: Buffer) -> _Spilled:
        view = as_bytes(data)
        with self._lock:
            offset, self._size = self._size, self._size + len(view)
        with writing(self._where):
            done = 0
            while done < len(view):
                done += os.pwrite(self._file.fileno(), view[done:], offset + done)
        return _Spilled(self, offset, len(view), xxh3_64_intdigest(view))

    def read(self, block: _Spilled) -> Buffer:
        from shuttle.buffers import new_bytes  # here, as a copy has no other use for NumPy

        data = new_bytes(block.length).data
        with reading(self._where):
            done = 0
            while count := os.preadv(self._file.fileno(), [data[done:]], block.offset + done):
                done += count
        if xxh3_64_intdigest(data) != block.checksum:
            raise DataLostError(f"{self._where} was damaged; check that disk, or name another")
        return data


@dataclass(frozen=True)
class MemoryRun:
    """A `BlockRun`."""

    map: int
    run: int
    blocks: list[Buffer | _Spilled]

    def __iter__(self) -> Iterator[Bytes]:
        import numpy as np  # here, as a copy has no other use for it

        for block in self.blocks:
            data = block.file.read(block) if isinstance(block, _Spilled) else block
            yield np.frombuffer(as_bytes(data), np.uint8)


@dataclass(frozen=True)
class MemoryReader:
    """A `BlockReader`."""

    found: list[MemoryRun]

    def runs(self, maps: range | None = None) -> list[MemoryRun]:
        return [run for run in self.found if maps is None or run.map in maps]

    def blocks(self) -> Iterator[Bytes]:
        return chain.from_iterable(self.found)


class MemoryWriter:
    """A `BlockWriter`, and what it was given."""

    def __init__(self, shuffles: MemoryShuffles, shuffle: str) -> None:
        self.records, self.sizes = Counter[int](), Counter[int]()
        self.partitions: dict[int, dict[int, list[Buffer | _Spilled]]] = {}
        self._shuffles = shuffles
        self._shuffle = shuffle

    def write(
        self,
        partition: int,
        data: Buffer,
        *,
        run: int = 0,
        records: int = 0,
        size: int | None = None,
    ) -> None:
        length = len(as_bytes(data))
        block = self._shuffles.hold(self._shuffle, data, length)
        self.partitions.setdefault(partition, {}).setdefault(run, []).append(block)
        self.records[partition] += records
        self.sizes[partition] += length if size is None else size


class MemoryShuffles:
    """Holds `memory` bytes. Other blocks spill into `store`, or the default if that is remote."""

    def __init__(self, memory: int, store: str | None) -> None:
        self._memory = memory
        self._store = store
        self._lock = threading.Lock()
        self._maps: dict[str, dict[int, MemoryWriter]] = {}
        self._held = Counter[str]()
        self._files: dict[str, _SpillFile] = {}

    def writer(self, shuffle: str, map: int) -> MemoryWriter:
        """A writer that replaces that of any earlier attempt."""
        writer = self._maps.setdefault(shuffle, {})[map] = MemoryWriter(self, shuffle)
        return writer

    def reader(self, shuffle: str, partition: int) -> MemoryReader:
        if shuffle not in self._maps:
            raise DataLostError(f"shuffle {shuffle} is not there to read", shuffle)
        return MemoryReader(
            [
                MemoryRun(map, run, blocks)
                for map, writer in sorted(self._maps[shuffle].items())
                for run, blocks in sorted(writer.partitions.get(partition, {}).items())
            ]
        )

    def open(self, shuffle: str) -> None:
        self._maps[shuffle] = {}

    def hold(self, shuffle: str, data: Buffer, length: int) -> Buffer | _Spilled:
        with self._lock:
            if self._held.total() + length <= self._memory:
                self._held[shuffle] += length
                return data
            if shuffle not in self._files:
                self._files[shuffle] = _SpillFile(self._folder())
            file = self._files[shuffle]
        return file.add(data)

    def totals(self, shuffle: str, partitions: int) -> Totals:
        import numpy as np

        from shuttle.shuffle import Totals

        totals = Totals(np.zeros(partitions, np.int64), np.zeros(partitions, np.int64))
        for writer in self._maps[shuffle].values():
            totals.records[list(writer.records)] += np.fromiter(writer.records.values(), np.int64)
            totals.size[list(writer.sizes)] += np.fromiter(writer.sizes.values(), np.int64)
        return totals

    def release(self, shuffles: Collection[str]) -> None:
        """Free their blocks now, whatever still refers to their writers."""
        with self._lock:
            for shuffle in shuffles:
                for writer in list(self._maps.pop(shuffle, {}).values()):
                    writer.partitions.clear()
                del self._held[shuffle]
                self._files.pop(shuffle, None)

    def release_partition(self, shuffle: str, partition: int) -> None:
        """Free its blocks, so that what is written next can have their memory."""
        for writer in list(self._maps.get(shuffle, {}).values()):
            writer.partitions.pop(partition, None)

    def close(self) -> None:
        self.release(list(self._maps))

    def _folder(self) -> str:
        from shuttle.shuffle.store import store_root

        root = store_root(self._store)
        return (root if root.is_local else store_root(None)).path
