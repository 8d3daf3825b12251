"""Segments: their format, the index of a folder of them, and the two caches.

The format is version 1: header, index, blocks. See docs/stored-formats.md.
"""

import itertools
import logging
import re
import struct
import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

import numpy as np

from shuttle import cancel, storage
from shuttle.errors import ShuttleError, StoreError
from shuttle.shuffle.blocks import ENTRY, Bytes, Entries, PushBatch, checksum
from shuttle.shuffle.flow_control import ByteBudget
from shuttle.shuffle.messages import check_name
from shuttle.shuffle.metrics import Counters
from shuttle.sizes import KIB, MIB
from shuttle.storage.store import in_parallel

T = TypeVar("T")
R = TypeVar("R")

logger = logging.getLogger(__name__)

MAGIC = b"SHUTSEG\0"
VERSION = 1

_FIELDS = struct.Struct("<8sIIQQ")  # magic, version, blocks, file length, index checksum
_SEAL = struct.Struct("<Q")  # the checksum of the fields
HEADER_SIZE = _FIELDS.size + _SEAL.size
_FIRST_READ = 64 * KIB  # one request to a remote store gets an index of up to 1,000 blocks
# An entry, and the number of the segment that has it.
LOCATED = np.dtype([*ENTRY.descr, ("segment", "<u8")])
_OPAQUE = np.dtype((np.void, LOCATED.itemsize))

_IN_MEMORY = ".mem"
REMOTE_READS = 32  # requests to a remote store that are under way at once
_SEGMENT = re.compile(r"([0-9a-f]{16})\.seg")
_CACHE_SIZE = 64 * MIB
# From a remote store, such a segment is read once and whole, and not once for each partition.
_SMALL_SEGMENT = 4 * MIB
_MOST_KEPT = 32 * MIB
_KEPT_SHARE = 1 / 8  # of the worker's buffers


def write_segment(location: storage.Location, batch: PushBatch) -> None:
    index = batch.entries.copy()
    start = HEADER_SIZE + index.nbytes
    index["offset"] = np.cumsum(index["length"]) - index["length"] + np.uint64(start)
    stored = index.tobytes()
    fields = _FIELDS.pack(MAGIC, VERSION, len(index), start + batch.nbytes, checksum(stored))
    storage.write_file(location, [fields + _SEAL.pack(checksum(fields)), stored, *batch.buffers])


def read_index(file: storage.FileInfo, whole_file: Bytes | None = None) -> Entries:
    """The entries of the blocks that are still whole in `file`, if it was cut short.

    `whole_file` is filled with all of it, in the same request.
    """
    guess = 0 if file.location.is_local else min(file.size, _FIRST_READ)
    header = np.empty(max(guess, HEADER_SIZE), np.uint8) if whole_file is None else whole_file
    storage.read_into(file.location, 0, header)
    magic, version, count, _, index_checksum = _FIELDS.unpack_from(header.data)
    (seal,) = _SEAL.unpack_from(header.data, _FIELDS.size)
    if magic != MAGIC or seal != checksum(header[: _FIELDS.size]):
        raise StoreError(f"the header of {file.location} is damaged")
    if version != VERSION:
        raise StoreError(f"{file.location} has format {version}; this shuttle reads {VERSION}")
    stored = np.empty(count * ENTRY.itemsize, np.uint8)
    known = header[HEADER_SIZE:][: len(stored)]
    stored[: len(known)] = known
    storage.read_into(file.location, HEADER_SIZE + len(known), stored[len(known) :])
    if checksum(stored) != index_checksum:
        raise StoreError(f"the index of {file.location} is damaged")
    index = stored.view(ENTRY)
    whole: Entries = index[index["offset"] + index["length"] <= file.size]
    return whole


def memory_folder(name: str) -> str:
    """The name of a folder's segments in memory, whose offsets count blocks and not bytes."""
    return name + _IN_MEMORY


def is_in_memory(folder: str) -> bool:
    return folder.endswith(_IN_MEMORY)


def aligned_folder(partition: int) -> str:
    """An aligned partition has a folder to itself, so that it can be released alone."""
    return f"p{partition}"


def plain_entries(located: Entries) -> Entries:
    return located[list(ENTRY.names or ())].astype(ENTRY)


def joined_rows(parts: list[Entries]) -> Entries:
    """`LOCATED` rows end to end, as plain bytes: NumPy would copy them field by field."""
    return np.concatenate([part.view(_OPAQUE) for part in parts]).view(LOCATED)


class FolderIndex:
    """The merged index of a folder's segments, which finds a partition in one search."""

    def __init__(self) -> None:
        self.segments: set[int] = set()
        self._rows: Entries = np.empty(0, LOCATED)
        self._partitions = np.empty(0, np.uint32)  # a search would copy the strided column
        self._unmerged: list[Entries] = []

    @property
    def rows(self) -> Entries:
        """All entries, ordered by partition."""
        if self._unmerged:
            rows = joined_rows([self._rows, *self._unmerged])
            self._unmerged.clear()
            self._set(rows.take(np.argsort(rows["partition"], kind="stable")))
        return self._rows

    def add(self, segment: int, entries: Entries) -> None:
        rows = np.empty(len(entries), LOCATED)
        rows[list(ENTRY.names or ())] = entries
        rows["segment"] = segment
        self._unmerged.append(rows)
        self.segments.add(segment)

    def remove(self, segments: set[int]) -> None:
        if segments:
            self._set(self.rows[~np.isin(self.rows["segment"], np.array([*segments], np.uint64))])
            self.segments -= segments

    def find(self, partition: int) -> Entries:
        rows, key = self.rows, np.uint32(partition)
        return rows[
            self._partitions.searchsorted(key) : self._partitions.searchsorted(key, "right")
        ]

    def _set(self, rows: Entries) -> None:
        self._rows, self._partitions = rows, np.ascontiguousarray(rows["partition"])


class MemorySegments:
    """One shuffle's blocks, held by reference. Safe in threads."""

    def __init__(self, memory: ByteBudget) -> None:
        self._memory = memory
        self._lock = threading.Lock()
        self._numbers = itertools.count()
        self._folders: dict[str, FolderIndex] = {}
        self._blocks: dict[int, list[Bytes]] = {}
        self._closed = False

    def keep(self, folder: str, batch: PushBatch, share: float = 1.0) -> bool:
        """Hold `batch` as one segment, if that share of the budget has room for it."""
        blocks, entries = batch.blocks, batch.entries.copy()
        entries["offset"] = np.arange(len(blocks))
        with self._lock:
            if self._closed or not self._memory.hold(blocks, share):
                return False
            segment = next(self._numbers)
            self._blocks[segment] = blocks
            self._folders.setdefault(folder, FolderIndex()).add(segment, entries)
            return True

    def locate(self, folders: list[str], partition: int) -> dict[str, Entries]:
        with self._lock:
            return {s: self._folders[s].find(partition) for s in folders if s in self._folders}

    def inventory(self) -> dict[str, Entries]:
        with self._lock:
            return {name: folder.rows for name, folder in self._folders.items()}

    def block(self, segment: int, position: int) -> Bytes:
        try:
            return self._blocks[segment][position]
        except KeyError:
            raise StoreError("blocks that were held in memory have been released") from None

    def discard(self, attempt: int) -> None:
        """Free the segments that hold nothing but the blocks of `attempt`."""
        with self._lock:
            for folder in self._folders.values():
                segments, own = folder.rows["segment"], folder.rows["attempt"] == attempt
                unwanted = set(np.setdiff1d(segments[own], segments[~own]).tolist())
                folder.remove(unwanted)
                self._free(unwanted)

    def release(self, folder: str) -> None:
        with self._lock:
            self._free(self._folders.pop(folder, FolderIndex()).segments)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._folders.clear()
            self._free(set(self._blocks))

    def _free(self, segments: set[int]) -> None:
        for segment in segments:
            self._memory.free(self._blocks.pop(segment))


def segment_name(segment: int) -> str:
    return f"{segment:016x}.seg"


class IndexCache:
    """The indexes of one shuffle's stored segments, and a few small segments whole.

    Safe in threads. A segment whose index is unreadable is left out, as if it were missing.
    """

    def __init__(
        self, location: storage.Location, counters: Counters, memory: ByteBudget | None
    ) -> None:
        """Small segments are kept in `memory`, if there is any."""
        self._memory = memory
        self._kept: dict[tuple[str, int], Bytes] = {}
        self._filled: set[tuple[str, int]] = set()  # those of `_kept` that have arrived
        self._keeping = threading.Lock()  # never held during a request
        self._location = location
        self._counters = counters
        self._lock = threading.Lock()
        self._folders: dict[str, FolderIndex] = {}

    def locate(self, folders: list[str], partition: int, refresh: bool) -> dict[str, Entries]:
        """The blocks of `partition` in each folder. Only `refresh` lists a known folder again."""
        with self._lock:
            if refresh:
                self._drop_kept()
            unread = {
                name: self._folders.get(name) or FolderIndex()
                for name in folders
                if refresh or name not in self._folders
            }
            self._update(unread, keep=not refresh)
            self._folders |= unread
            if (
                unread
                and sum(folder.rows.nbytes for folder in self._folders.values()) > _CACHE_SIZE
            ):
                self._folders = {name: self._folders[name] for name in folders}
            return {name: self._folders[name].find(partition) for name in folders}

    def inventory(self) -> dict[str, Entries]:
        """Every block in the store as it is now, whatever was cached."""
        with self._lock:
            self._folders.clear()
            self._drop_kept()
        folders = {folder.name: FolderIndex() for folder in storage.list_folders(self._location)}
        self._update(folders, keep=False)
        return {name: folder.rows for name, folder in folders.items()}

    def kept(self, folder: str, segment: int) -> Bytes | None:
        """All the bytes of a segment, if they came with its index."""
        with self._keeping:
            return self._kept.get((folder, segment)) if (folder, segment) in self._filled else None

    def close(self) -> None:
        """Give the memory back, and take no more."""
        self._drop_kept(for_good=True)

    def forget(self, folder: str) -> None:
        with self._lock:
            self._folders.pop(folder, None)

    @cancel.shielded()  # other attempts rely on what is cached
    def _update(self, folders: dict[str, FolderIndex], keep: bool) -> None:
        """Make `folders` match the store: all listings at once, and then all new indexes."""
        new: dict[tuple[str, int], storage.FileInfo] = {}
        for name, files in zip(folders, self._each(self._list, folders), strict=True):
            folder = folders[name]
            folder.remove(folder.segments - files.keys())
            new |= {(name, segment): files[segment] for segment in files.keys() - folder.segments}
        buffers = self._make_room(new) if keep else {}
        indexes = self._each(lambda key: self._index(new[key], buffers.get(key)), new)
        for (name, segment), index in zip(new, indexes, strict=True):
            if index is not None:
                folders[name].add(segment, index)
                if (name, segment) in buffers:
                    self._filled.add((name, segment))

    def _make_room(
        self, files: dict[tuple[str, int], storage.FileInfo]
    ) -> dict[tuple[str, int], Bytes]:
        """Buffers to fill, for the smallest of `files`."""
        with self._keeping:
            room = _MOST_KEPT - sum(map(len, self._kept.values()))
            for key in sorted(files, key=lambda key: files[key].size):
                size = files[key].size
                if (
                    self._memory
                    and key not in self._kept
                    and HEADER_SIZE <= size <= min(room, _SMALL_SEGMENT)
                ):
                    buffer = np.empty(size, np.uint8)
                    if self._memory.hold([buffer], _KEPT_SHARE):
                        self._kept[key], room = buffer, room - size
            return {key: buffer for key, buffer in self._kept.items() if key not in self._filled}

    def _drop_kept(self, for_good: bool = False) -> None:
        with self._keeping:
            if self._memory:
                self._memory.free(list(self._kept.values()))
            self._kept, self._filled = {}, set()
            if for_good:
                self._memory = None

    def _each(self, request: Callable[[T], R], items: Iterable[T]) -> Iterable[R]:
        if self._location.is_local:
            return map(request, items)
        return in_parallel(request, items, REMOTE_READS)

    def _list(self, name: str) -> dict[int, storage.FileInfo]:
        return {
            int(match[1], 16): file
            for file in storage.list_files(self._location / check_name(name))
            if (match := _SEGMENT.fullmatch(file.location.name))
        }

    def _index(self, file: storage.FileInfo, whole_file: Bytes | None) -> Entries | None:
        try:
            return read_index(file, whole_file)
        except ShuttleError as error:
            self._counters.add("checksum_failures")
            logger.warning("Skipping a segment: %s", error)
            return None
