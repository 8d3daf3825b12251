"""One shuffle's data as one worker has it: in its memory, and in the store of its site."""

import asyncio
import logging
import os
import resource
import secrets
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from shuttle import cancel, storage
from shuttle.errors import InputError, StoreError, StoreFullError
from shuttle.shuffle import store
from shuttle.shuffle.blocks import Bytes, Entries, PushBatch
from shuttle.shuffle.flow_control import ByteBudget, TaskThreads
from shuttle.shuffle.messages import Endings, Holding, Problem, Shuffle, check_name
from shuttle.shuffle.metrics import Counters
from shuttle.shuffle.segments import (
    REMOTE_READS,
    IndexCache,
    MemorySegments,
    aligned_folder,
    is_in_memory,
    memory_folder,
    segment_name,
    write_segment,
)
from shuttle.sizes import MIB, format_size
from shuttle.storage.leases import Lock

logger = logging.getLogger(__name__)

_MOST_OPEN = 4096
_MOST_READ_AHEAD = 320 * MIB  # a sort's partition, with room to spare


class _Descriptor:
    """An open file. It closes when the last thread lets go, so never under a read."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    def __del__(self) -> None:
        os.close(self.descriptor)


@lru_cache(_MOST_OPEN)  # to make and hash a path takes as long as to read a small block
def _segment_path(folder: str, segment: int) -> str:
    return f"{folder}/{segment_name(segment)}"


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
    """Reads local segments through a bounded set of open files. Safe in threads."""

    def __init__(self, limit: int | None = None) -> None:
        self._limit = limit
        self._files: dict[str, _Descriptor] = {}

    def read_into(self, path: str, offset: int, buffer: Bytes | memoryview) -> None:
        file: _Descriptor | None
        try:
            file = self._files.get(path) or self._open(path)
            done = 0
            while done < len(buffer):
                rest: Any = buffer[done:] if done else buffer
                count = os.preadv(file.descriptor, (rest,), offset + done)
                if not count:
                    raise StoreError(f"{path} is cut short: it ends at byte {offset + done}")
                done += count
        except OSError as error:
            raise StoreError(f"cannot read {path}: {error.strerror}") from None
        finally:
            file = None  # or an error's traceback would keep it open until the next collection

    def _open(self, path: str) -> _Descriptor:
        self._limit = self._limit or _allowance()
        # Every reader scans all segments in turn, so the newest file is the one needed last.
        with suppress(KeyError):
            while len(self._files) >= self._limit:
                self._files.popitem()
        file = self._files[path] = _Descriptor(os.open(path, os.O_RDONLY))
        return file

    def forget(self, folder: str) -> None:
        for path in list(self._files):
            if path.startswith(f"{folder}/"):
                self._files.pop(path, None)


@dataclass(frozen=True)
class Resources:
    """What the shuffles of one worker share."""

    store: str | None  # the worker's own
    memory: ByteBudget
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    files: OpenFiles = field(default_factory=OpenFiles)
    counters: Counters = field(default_factory=Counters)
    threads: TaskThreads = field(default_factory=TaskThreads)
    default_store: str | None = None
    # The event loop's own executor has too few threads to hide a remote store's delay.
    reads: ThreadPoolExecutor = field(
        default_factory=lambda: ThreadPoolExecutor(REMOTE_READS, "shuttle-reads")
    )


class WorkerShuffle:
    """One shuffle on one worker. Safe in threads; all but `seal` may wait for the store."""

    def __init__(self, shuffle: Shuffle, resources: Resources) -> None:
        self.shuffle = shuffle
        self.memory = MemorySegments(resources.memory)
        # None until the first probe, and "" if that failed. Memory is a site of its own.
        self.site = resources.id if shuffle.settings.in_memory else None
        self.problem: Problem | None = None
        self.probed: float | None = None
        self.probes = 0
        self._resources = resources
        self._entering = threading.RLock()
        self._lock: Lock | None = None
        self._released: set[str] = set()
        self._sealed = self._doomed = False
        self._writes = cancel.CancelToken()

    @cached_property
    def root(self) -> storage.Location:
        settings = self.shuffle.settings
        name = self.shuffle.store or self._resources.store or settings.store
        return store.store_root(name or self._resources.default_store, settings.store_options)

    @cached_property
    def location(self) -> storage.Location:
        return store.shuffle_folder(self.root, self.shuffle.id)

    @property
    def on_disk(self) -> bool:
        return self.location.is_local

    @cached_property
    def _index_cache(self) -> IndexCache:
        keeps = not (self.on_disk or self.shuffle.aligned or self._sealed)
        resources = self._resources
        return IndexCache(self.location, resources.counters, resources.memory if keeps else None)

    @property
    def threads(self) -> TaskThreads:
        return self._resources.threads

    @property
    def read_ahead(self) -> int:
        """Bytes that one reader may fetch early. A remote store's share half the free buffers."""
        least, memory = self.shuffle.settings.read_ahead, self._resources.memory
        if self.on_disk:
            return least
        share = (memory.limit - memory.used) // 2 // self.threads.count
        return max(least, min(share, _MOST_READ_AHEAD))

    def probe(self) -> None:
        """Learn the site and renew the lease, or note why the store is unusable."""
        try:
            self._enter_store()
            self.problem = None
        except Exception as error:  # an fsspec store can fail in ways of its own
            if not (self.problem or self._sealed):
                logger.warning("Taking no blocks of shuffle %s for now: %s", self.shuffle.id, error)
            kinds = (k for k in (StoreFullError, storage.AccessError) if isinstance(error, k))
            self.problem = Problem(str(error), next(kinds, StoreError))
            self.site = self.site or ""

    def _enter_store(self) -> None:
        with self._entering, self._writing():
            if self.shuffle.store and self.root.is_local and not storage.file_info(self.root):
                raise storage.AccessError(f"cannot use {self.root} as the store: no such folder")
            storage.make_private_folder(self.location)
            self._lock = self._lock or Lock(self.location)
            store.mark_site(self.location)
            store.renew_lease(self.location, self.shuffle.epoch, self._resources.id)
            if not self.shuffle.settings.in_memory:
                self.site = store.read_site(self.location)  # last, after any rival's marker
            self.probes += 1
            self.probed = time.monotonic()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Refuse a write that overlaps the shuffle's end, and undo it if the rest was deleted."""
        if self._sealed:
            raise self.shuffle.ended()
        try:
            with cancel.under(self._writes):
                yield
        finally:
            if self._sealed:
                self.close()
                raise self.shuffle.ended()

    def put(self, batch: PushBatch) -> Holding:
        """Make `batch` one segment. It is durable, or else this raises."""
        if kept := self.keep(batch):
            return kept
        holding = self._holding(batch)
        self._write(holding.folder, batch)
        self._undo_if_released(holding)
        return holding._replace(site=self.site or "")  # the write may have been the first to look

    def keep(self, batch: PushBatch) -> Holding | None:
        """Make `batch` a segment in memory, if the shuffle is held there and has room."""
        settings = self.shuffle.settings
        if not settings.in_memory or settings.keep:
            return None
        # The other half is for the blocks that gather on their way to a remote store.
        share = 1.0 if self.on_disk else 0.5
        holding = self._holding(batch)
        if not self.memory.keep(memory_folder(holding.folder), batch, share):
            return None
        self._undo_if_released(holding)
        return holding._replace(folder=memory_folder(holding.folder))

    def _holding(self, batch: PushBatch) -> Holding:
        partitions = batch.entries["partition"]
        first, last = int(partitions.min()), int(partitions.max())
        folder = aligned_folder(first) if self.shuffle.aligned else self._resources.id
        return Holding(self._resources.id, folder, first, last)

    def _undo_if_released(self, holding: Holding) -> None:
        if holding.folder in self._released:  # a late duplicate
            self.release(holding.first)

    def _write(self, folder: str, batch: PushBatch) -> None:
        try:
            if self.probed is None:
                self._enter_store()
            with self._writing(), self._resources.counters.writes.timing():
                write_segment(self.location / folder / segment_name(secrets.randbits(64)), batch)
        except StoreFullError as error:
            raise StoreFullError(
                f"{error}; the store {self.root} needs room for {format_size(batch.nbytes)} more, "
                "and for the rest of the shuffle: free some space, or name another store"
            ) from None
        self._resources.counters.add("bytes_written", batch.nbytes)

    def locate(self, folders: tuple[str, ...], partition: int, refresh: bool) -> dict[str, Entries]:
        """The blocks of `partition` that are within reach, by folder."""
        found = self.memory.locate(list(filter(is_in_memory, folders)), partition)
        if stored := [folder for folder in folders if not is_in_memory(folder)]:
            found |= self._index_cache.locate(stored, partition, refresh)
        return found

    def inventory(self) -> dict[str, Entries]:
        """All blocks within reach, by folder, from a fresh look at the store."""
        stored = self._index_cache.inventory()
        self._resources.files.forget(self.location.path)
        if stored and self.probed is None:  # taken over from an earlier epoch
            self.probe()
        return self.memory.inventory() | stored

    def is_near(self, folder: str) -> bool:
        """Whether reading is so quick that there is no point in reading ahead."""
        return is_in_memory(folder) or self.on_disk

    def read(self, folder: str, segment: int, offset: int, length: int) -> Bytes:
        if is_in_memory(folder):
            return self.memory.block(segment, offset)
        buffer = np.empty(length, np.uint8)
        self.read_into(folder, segment, offset, buffer)
        return buffer

    async def fetch(self, folder: str, segment: int, offset: int, length: int) -> Bytes:
        """`read`, for the event loop."""
        loop, threads = asyncio.get_running_loop(), self._resources.reads
        return await loop.run_in_executor(threads, self.read, folder, segment, offset, length)

    def read_from_disk(
        self, folders: list[str], segments: list[int], offsets: list[int], into: list[Any]
    ) -> None:
        """`read_into` for many blocks, where each costs little more than its system call."""
        files = self._resources.files
        paths = {name: f"{self.location.path}/{check_name(name)}" for name in set(folders)}
        try:
            for name, segment, offset, buffer in zip(folders, segments, offsets, into, strict=True):
                files.read_into(_segment_path(paths[name], segment), offset, buffer)
        finally:
            # A late reader must not keep a segment open, and so its space in use, for good.
            for name, path in paths.items():
                if self._sealed or name in self._released:
                    files.forget(path)

    def read_into(self, folder: str, segment: int, offset: int, buffer: Bytes) -> None:
        if self.on_disk:
            self.read_from_disk([folder], [segment], [offset], [buffer])
            return
        name = f"{check_name(folder)}/{segment_name(segment)}"
        kept = self._index_cache.kept(folder, segment)
        if kept is not None and offset + len(buffer) <= len(kept):
            buffer[:] = kept[offset : offset + len(buffer)]
            return
        try:
            storage.read_into(self.location / name, offset, buffer)
        except InputError as error:  # a missing segment is not the user's mistake
            raise StoreError(str(error)) from None

    def release(self, partition: int) -> None:
        """Delete a partition of an aligned shuffle."""
        folder = check_name(aligned_folder(partition))
        self._released.add(folder)
        self.memory.release(memory_folder(folder))
        if self.probed is not None:
            self._index_cache.forget(folder)
            self._resources.files.forget((self.location / folder).path)
            storage.remove_tree(self.location / folder)

    def seal(self, delete: bool) -> None:
        """Refuse all writes from now on, and retry none."""
        self._doomed |= delete
        self._sealed = True
        self._writes.cancel()

    def close(self) -> None:
        """After `seal`: free what is held, and delete the data if `seal` said so."""
        self.memory.close()
        self._index_cache.close()
        if self._lock:
            self._lock.release()
        self._resources.files.forget(self.location.path)
        if self._doomed:
            self._writes.wait_for_writes()
            with self._entering:  # a probe that is under way would bring the folder back
                store.delete_folder(self.location, self.shuffle.epoch)


class WorkerShuffles:
    """A worker's shuffles. It refuses ended ones and earlier epochs. Safe in threads."""

    def __init__(self, resources: Resources) -> None:
        self._resources = resources
        self._lock = threading.Lock()
        self._shuffles: dict[str, WorkerShuffle] = {}
        self._endings = Endings()

    def __iter__(self) -> Iterator[WorkerShuffle]:
        return iter(list(self._shuffles.values()))

    def get(self, shuffle: Shuffle) -> WorkerShuffle:
        """This worker's part of `shuffle`, made when the first message names it."""
        with self._lock:
            known = self._shuffles.get(shuffle.id)
            if known and known.shuffle.token == shuffle.token:
                return known
            if shuffle.token in self._endings or (known and known.shuffle.epoch > shuffle.epoch):
                raise shuffle.ended()
            if known:
                self._endings.add(known.shuffle, delete=False)
                known.seal(delete=False)
                known.close()
            local = self._shuffles[check_name(shuffle.id)] = WorkerShuffle(shuffle, self._resources)
            return local

    def end(self, shuffle: Shuffle, delete: bool) -> WorkerShuffle | None:
        """Seal this worker's part of `shuffle`, for the caller to close. None if that is past."""
        with self._lock:
            if shuffle.token in self._endings:
                return None
            self._endings.add(shuffle, delete)
            known = self._shuffles.get(shuffle.id)
            if known and known.shuffle.token != shuffle.token:
                return None
            local = self._shuffles.pop(shuffle.id, None) or WorkerShuffle(shuffle, self._resources)
            local.seal(delete)
            return local
