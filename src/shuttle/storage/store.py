"""Locations, the sources and staged outputs at them, and what a kind of store must be able to do.

These refer to each other, so they share a module. Each kind of store has a row in `_STORES`.
"""

from __future__ import annotations

import functools
import hashlib
import importlib
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar, cast

from xxhash import xxh3_64_hexdigest

from shuttle import cancel
from shuttle.errors import InputError, StoreError, UsageError
from shuttle.sizes import MIB, format_size
from shuttle.storage.attributes import NO_ATTRIBUTES, Attributes
from shuttle.storage.checksum import Checksum
from shuttle.storage.errors import AccessError, NotFoundError, changed, too_short
from shuttle.storage.urls import join_url, split_url

if TYPE_CHECKING:
    from numpy.typing import NDArray

_AWS = (
    *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_PROFILE"),
    *("AWS_ACCESS_KEY", "AWS_SECRET_KEY", "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"),
    *("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_REGION", "AWS_DEFAULT_REGION"),
    *("AWS_USE_FIPS_ENDPOINT", "AWS_USE_DUALSTACK_ENDPOINT"),
)
_HADOOP = ("HADOOP_CONF_DIR", "HADOOP_USER_NAME")

# Scheme: its module, imported at first use; its class; variables that call for a new connection.
_STORES = {
    "file": ("local", "LocalStore", ()),
    "s3": ("s3.store", "S3Store", _AWS),
    "hdfs": ("hdfs.native", "NativeStore", _HADOOP),
    "viewfs": ("hdfs.native", "NativeStore", _HADOOP),
    "webhdfs": ("hdfs.web", "WebStore", _HADOOP),
    "swebhdfs": ("hdfs.web", "WebStore", _HADOOP),
    **dict.fromkeys(("http", "https"), ("other.http", "HttpStore", ())),
    **dict.fromkeys(("sftp", "ssh"), ("other.sftp", "SftpStore", ())),
    "ftp": ("other.ftp", "FtpStore", ()),
    **dict.fromkeys(("zip", "tar"), ("other.archive", "ArchiveStore", ())),
    **dict.fromkeys(("abfs", "abfss", "az"), ("other.plain", "AzureStore", ())),
}
_OTHER_STORES = ("other.plain", "PlainStore", ())
_STEP = 16 * MIB
Buffer: TypeAlias = "bytes | bytearray | memoryview | NDArray[Any]"
T = TypeVar("T")
R = TypeVar("R")
_SCRATCH = re.compile(r"\.shuttle-[0-9a-f]{24}")
_UNLIMITED = 1 << 62


class S3Endpoint(NamedTuple):
    """Where one process found S3 to be."""

    url: str  # "" for Amazon's own
    region: str
    fips: bool
    dual_stack: bool


class _ResolvedName(str):
    endpoint: S3Endpoint | None


def resolved_name(name: str | None, options: Mapping[str, Any] | None = None) -> str | None:
    """`name`, which any process will now parse as being on the server that this one would reach."""
    if not name or isinstance(name, _ResolvedName):
        return name
    if not (endpoint := Location.parse(name, options).resolved().endpoint):
        return name
    resolved = _ResolvedName(name)
    resolved.endpoint = endpoint
    return resolved


@dataclass(frozen=True, repr=False)
class Location:
    """An absolute path in a store, with what it takes to reach that store."""

    scheme: str
    host: str  # a bucket, a name node, "::" and an archive's URL, or "" on disk
    path: str  # starts with a slash, and only the root ends with one
    # Every secret is here: the `storage_options`, and the "login" and "query" that a URL had.
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    # Set as an S3 location leaves the process that named it, so that all reach the same server.
    endpoint: S3Endpoint | None = field(default=None, compare=False)

    @classmethod
    def parse(
        cls, name: str | os.PathLike[str] | Location, options: Mapping[str, Any] | None = None
    ) -> Location:
        """The location of a path or a URL. `options` are the store's `storage_options`."""
        if isinstance(name, Location):
            return name
        scheme, host, path, options = split_url(os.fsdecode(name), options or {})
        is_given = any("endpoint_url" in o for o in (options, options.get("client_kwargs") or ()))
        endpoint = name.endpoint if isinstance(name, _ResolvedName) and not is_given else None
        return cls(scheme, host, path, options, endpoint)

    @property
    def is_local(self) -> bool:
        return self.scheme == "file"

    @property
    def has_folders(self) -> bool:
        """Whether folders exist in this store by themselves, and not only as parts of names."""
        return self.scheme != "s3"

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> Location:
        return self.with_path(self.path.rpartition("/")[0] or "/")

    @property
    def store(self) -> Store:
        """This process's connection to the store. Locations that are made from this share it."""
        # A forked process must not share sockets with its parent.
        if (known := self.__dict__.get("_store")) is None or known.pid != os.getpid():
            known = self.__dict__["_store"] = self._connect()
        return cast(Store, known)

    def _connect(self) -> Store:
        module, name, variables = _STORES.get(self.scheme, _OTHER_STORES)
        circumstances = (os.getpid(), *map(os.environ.get, variables))
        if self.scheme == "s3":
            from fsspec.config import conf

            circumstances += (repr(conf.get("s3")),)
        root = Location(self.scheme, self.host, "/", self.options)
        store = _connect(root, module, name, circumstances)
        return store.at(self.endpoint) if self.endpoint else store

    def resolved(self) -> Location:
        """This location, held to the server that this process would reach for it now."""
        if not (self.scheme == "s3" or "::s3://" in self.host) or self.endpoint:
            return self
        return Location(self.scheme, self.host, self.path, self.options, self.store.endpoint)

    def __getstate__(self) -> dict[str, Any]:
        return {name: v for name, v in vars(self.resolved()).items() if name != "_store"}

    def with_path(self, path: str) -> Location:
        """Another absolute path in the same store."""
        other = object.__new__(Location)  # five times as quick as a frozen class's `__init__`
        other.__dict__.update(self.__dict__, path=path)
        return other

    def __truediv__(self, name: str) -> Location:
        """A location inside this folder. A name that would lead out of it is an error."""
        if ".." in name.split("/") or "\0" in name:
            raise InputError(f"the name {name!r} would not stay inside {self}")
        return self.with_path(f"{self.path.rstrip('/')}/{name}")

    def __str__(self) -> str:
        return join_url(self.scheme, self.host, self.path)

    def __repr__(self) -> str:
        return f"Location({str(self)!r})"


@functools.lru_cache(maxsize=64)
def _connect(root: Location, module: str, name: str, circumstances: tuple[object, ...]) -> Store:
    store: Store = getattr(importlib.import_module(f"shuttle.storage.{module}"), name)(root)
    return store


@dataclass(frozen=True)
class Source:
    """A file as it was when it was found. Reading it after any change is an `InputError`."""

    location: Location
    size: int
    version: str
    mtime: float = 0.0
    relative: str = ""  # its path below the folder or pattern that found it; "" if named itself
    mode: int | None = field(default=None, compare=False)
    changed: int = field(default=0, compare=False)

    @classmethod
    def of(cls, file: FileInfo, relative: str = "") -> Source:
        facts = file.size, file.version, file.mtime, relative, file.mode, file.changed
        return cls(file.location, *facts)

    def read_into(self, offset: int, buffer: Buffer) -> None:
        """Fill `buffer` with the bytes from `offset`. A whole file is held to its checksum."""
        self._read_into(offset, buffer, verify=True)

    def read_unchecked(self, offset: int, buffer: Buffer) -> None:
        """As `read_into`, for a caller that takes the checksum itself or wants none."""
        self._read_into(offset, buffer, verify=False)

    def _read_into(self, offset: int, buffer: Buffer, verify: bool) -> None:
        view = as_bytes(buffer)
        if not view:
            return
        if offset + len(view) > self.size:
            raise too_short(self.location, offset + len(view))
        try:
            if verify and len(view) == self.size:
                self.location.store.read_whole(self, view)
            else:
                self.location.store.read_into(self.location, offset, view, self.version)
        except NotFoundError:
            raise changed(self.location) from None

    def read(self, offset: int = 0, length: int | None = None) -> bytearray:
        """Up to `length` bytes from `offset`; by default, all."""
        left = max(self.size - offset, 0)
        data = bytearray(left if length is None else min(length, left))
        self.read_into(offset, data)
        return data

    def read_ranges(self, ranges: Iterable[tuple[int, int]]) -> list[bytes]:
        """The bytes of each (offset, length), cut at the end of the file."""

        def read(span: tuple[int, int]) -> bytes:
            return bytes(self.read(*span))

        if self.location.is_local:
            return [read(span) for span in ranges]
        return in_parallel(read, ranges)

    def buffers(self, offset: int, length: int) -> Iterable[memoryview]:
        """A range, ready for `write_part`. Each view is valid until the next is taken."""
        views = self._read_in_steps(offset, length)
        # A list tells the writer that the bytes stay where they are, which spares it a copy.
        return list(views) if length <= _STEP else views

    def _read_in_steps(self, offset: int, length: int) -> Iterator[memoryview]:
        buffer = memoryview(bytearray(min(_STEP, length)))
        for start in range(offset, offset + length, _STEP):
            view = buffer[: offset + length - start]
            self.read_into(start, view)
            yield view

    def check_unchanged(self) -> None:
        self.location.store.check_version(self.location, self.version)


@dataclass(frozen=True)
class Receipt:
    """Proof that an attempt wrote a whole part."""

    index: int
    attempt: str
    size: int
    tags: tuple[str, ...] = ()  # what the store needs to find the bytes again


@dataclass(frozen=True)
class Staged(ABC):
    """Where `sizes` are known, attempts at a part share its place, so must write the same bytes."""

    location: Location
    scratch: Location  # the hidden folder beside it
    parts: int
    sizes: tuple[int, ...] | None
    attributes: Attributes = field(default=NO_ATTRIBUTES, kw_only=True)

    @abstractmethod
    def write_part(self, index: int, attempt: str, buffers: Iterable[Buffer]) -> Receipt:
        """Write one part. A buffer is used only until the next is taken, unless they are a list.

        Attempts may overlap. One that comes after `publish` or `abort` is a `StoreError`.
        """

    def copy_part(
        self, index: int, attempt: str, source: Source, offset: int, length: int
    ) -> Receipt:
        """Write one part from a range of `source`, inside the store where it can do that."""
        return self.write_part(index, attempt, source.buffers(offset, length))

    def publish(self, receipts: Iterable[Receipt], durable: bool = False) -> None:
        """Make the output appear, given one receipt a part. Atomic, and safe to repeat.

        With `durable`, a file on disk also survives a power cut.
        """
        ordered = sorted(receipts, key=lambda receipt: receipt.index)
        if [receipt.index for receipt in ordered] != list(range(self.parts)):
            raise StoreError(f"cannot finish {self.location}: it needs each of its parts once")
        self._publish(ordered, durable)
        self.abort()

    @cancel.shielded()
    def abort(self) -> None:
        """Remove all that is unpublished. Safe to repeat."""
        self.scratch.store.discard(self.scratch)

    @abstractmethod
    def _publish(self, receipts: Sequence[Receipt], durable: bool) -> None: ...

    def _measured(self, index: int, buffers: Iterable[Buffer]) -> Iterator[memoryview]:
        """The buffers of a part, stopped before they can overrun a neighbour."""
        size = 0
        for buffer in buffers:
            view = as_bytes(buffer)
            size += len(view)
            if self.sizes is not None and size > self.sizes[index]:
                break
            if view:
                yield view
        self._check_size(index, size)

    def _check_size(self, index: int, size: int) -> None:
        if self.sizes is not None and size != self.sizes[index]:
            raise StoreError(
                f"part {index} of {self.location} should have {self.sizes[index]} bytes, not {size}"
            )

    def _gone(self) -> StoreError:
        return StoreError(f"the unfinished {self.location} is gone: its job has ended")


def as_bytes(buffer: Buffer) -> memoryview:
    """A flat view of a contiguous buffer, with no copy."""
    view = memoryview(buffer)  # type: ignore[arg-type]
    return view.cast("B") if view.nbytes else memoryview(bytearray())


def in_parallel(request: Callable[[T], R], items: Iterable[T], threads: int = 16) -> list[R]:
    """`request` for each item, with their waits for a remote store overlapping."""
    items = list(items)
    if min(len(items), threads) < 2:
        return list(map(request, items))
    with cancel.ThreadPool(threads) as pool:
        return list(pool.map(request, items))


def scratch_beside(target: Location, token: str | None = None) -> Location:
    """The hidden name where `target` is put together: the same for a token, else a new one.

    The names of all tokens that start with `OWNER:` start with `scratch_prefix(OWNER)`.
    """
    token = os.urandom(16).hex() if token is None else token
    # A digest, as the target's own name may be as long as a name can be.
    own = hashlib.blake2b(os.fsencode(f"{token}/{target.name}"), digest_size=6).hexdigest()
    folder = target.path.rpartition("/")[0]
    return target.with_path(f"{folder}/{scratch_prefix(token.partition(':')[0])}{own}")


@functools.lru_cache(maxsize=16)
def scratch_prefix(owner: str) -> str:
    return f".shuttle-{hashlib.blake2b(owner.encode(), digest_size=6).hexdigest()}"


def is_scratch(name: str) -> bool:
    return _SCRATCH.fullmatch(name) is not None


@dataclass(frozen=True)
class FileInfo:
    location: Location
    size: int
    mtime: float
    version: str = ""  # differs once the contents may differ
    is_folder: bool = False
    mode: int | None = None
    changed: int = 0  # on disk and in S3, the nanosecond of its last change of any kind


@dataclass(frozen=True)
class Limits:
    """The parts that a store joins by its own means. Others work too, but move twice."""

    min_part: int = 1
    max_part: int = _UNLIMITED
    max_parts: int = _UNLIMITED
    usual_part: int = 16 * MIB
    held: int = 0  # bytes of a streamed part that the writer keeps in memory, to send them again
    joins: bool = True  # else parts are read back and written again

    def part_size(self, total: int, given: int | None = None, preferred: int = 0) -> int:
        """The size of parts for `total` bytes: `given` if it can work, else near `preferred`."""
        least = max(self.min_part, -(-total // self.max_parts))
        if least > self.max_part:
            most = format_size(self.max_part * self.max_parts)
            raise UsageError(f"a file in this store holds at most {most}, not {format_size(total)}")
        if given is None:
            return min(max(preferred or self.usual_part, -(-least // MIB) * MIB), self.max_part)
        if not least <= given <= self.max_part:
            bound = f"at least {format_size(least)}"
            if given > least:
                bound = f"at most {format_size(self.max_part)}"
            raise UsageError(
                f"parts of {format_size(given)} cannot make a file of {format_size(total)} "
                f"in this store: choose {bound}"
            )
        return given


class Store(ABC):
    """A connection to one disk, bucket or file system. It caches no listing."""

    limits = Limits()
    renames_folders = False
    streams = False  # whether `stream` is one request, however small its buffer
    preserves: tuple[str, ...] = ()  # of "times", "mode" and "links"
    notes_are_free = False  # whether a note costs no request of its own
    lists_modes = True  # else only `attributes` tells a file's mode
    seals_notes = True  # as a file can change under its note
    is_hdfs = False
    endpoint: S3Endpoint | None = None

    def __init__(self, root: Location) -> None:
        self.root = root
        self.pid = os.getpid()

    def at(self, endpoint: S3Endpoint) -> Store:
        """This store, at the `endpoint` that another process resolved."""
        return self

    @abstractmethod
    def info(self, location: Location) -> FileInfo | None:
        """The file or folder there, if any."""

    @abstractmethod
    def children(self, folder: Location) -> Iterable[FileInfo]:
        """The files and folders directly in `folder`; none if it is missing."""

    def links_in(self, folder: Location) -> set[str]:
        """The names of a server's symbolic links in `folder`, which `children` follows."""
        return set()

    def walk(self, folder: Location) -> Iterator[FileInfo]:
        """The files under `folder`, at any depth."""
        for child in self.children(folder):
            if not child.is_folder:
                yield child
            elif not is_scratch(child.location.name):
                yield from self.walk(child.location)

    @abstractmethod
    def read_into(self, file: Location, offset: int, view: memoryview, version: str | None) -> None:
        """Fill `view` from `offset`. With a `version`, bytes of any other are an error."""

    def stream(
        self, file: Location, offset: int, length: int, version: str | None, buffer: memoryview
    ) -> Iterator[memoryview]:
        """A range, in views of `buffer`. The bytes are sure only once the last has been taken."""
        for start in range(offset, offset + length, len(buffer)):
            self.read_into(file, start, view := buffer[: offset + length - start], version)
            yield view

    def read_whole(self, source: Source, view: memoryview) -> None:
        """Fill `view` with all of `source`, and check it by the store's checksum if it has one."""
        self.read_into(source.location, 0, view, source.version)

    @abstractmethod
    def write(
        self,
        file: Location,
        buffers: Iterable[Buffer],
        private: bool,
        block_size: int | None,
        token: str | None = None,
        attributes: Attributes = NO_ATTRIBUTES,
    ) -> None:
        """Make or replace `file` atomically, and any folders above it. `token` as in `stage`."""

    def reads_ranges(self, file: Location) -> bool:
        """Whether a range costs only its own bytes. If not, read the file once, in order."""
        return True

    def takes_any_parts(self, target: Location) -> bool:
        """Whether hidden files can be kept beside `target`, and removed again."""
        return True

    def check_finished(self, files: Sequence[Source]) -> None:
        """Refuse inputs that are still being written, where the store can tell."""
        return

    def is_same(self, other: Store) -> bool:
        """Whether a path is known to mean the same file in both."""
        return self.root == other.root

    def can_copy(self, source: Source) -> bool:
        """Whether the server can copy `source` itself."""
        return False

    def checksum(self, source: Source) -> Checksum | None:
        """What a read of `source` in ranges can be checked against, if the store has that."""
        return None

    def copy(
        self, source: Source, file: Location, block_size: int | None, attributes: Attributes
    ) -> None:
        """Like `write`, with the bytes of `source`."""
        self.write(file, source.buffers(0, source.size), False, block_size, None, attributes)

    @abstractmethod
    def stage(
        self,
        target: Location,
        token: str,
        parts: int,
        sizes: Sequence[int] | None,
        block_size: int | None,
        attributes: Attributes = NO_ATTRIBUTES,
    ) -> Staged:
        """Begin an output that is written in parts."""

    @abstractmethod
    def remove(self, file: Location) -> None:
        """Remove a file, if it is there."""

    @abstractmethod
    def remove_tree(self, folder: Location) -> None:
        """Remove a folder and all in it, if it is there."""

    @abstractmethod
    def make_folder(self, folder: Location, private: bool) -> None:
        """Make a folder and those above it, if they are missing."""

    def attributes(self, source: Source) -> Attributes:
        """Those that a copy of `source` could be given."""
        return Attributes(mtime_ns=round(source.mtime * 10**6) * 1000 or None, mode=source.mode)

    def remembering_reads(self) -> AbstractContextManager[object]:
        """A block in which `attributes` makes no request for a file that this thread has read."""
        return nullcontext()

    def set_attributes(self, location: Location, attributes: Attributes) -> None:
        """Give them to a file that is written whole, or to a folder."""
        if attributes.mtime_ns is not None:
            self.set_time(location, attributes.mtime_ns)
        if not (attributes.origin or attributes.sets_mode) or not (found := self.info(location)):
            return
        if attributes.origin:  # before a mode that may forbid it
            self.write_note(location, self.seal(attributes.origin, found.version))
        if found.mode is not None:
            mode = found.mode & attributes.mask if attributes.mode is None else attributes.mode
            if mode != found.mode:
                self.set_mode(location, mode)

    def set_time(self, location: Location, mtime_ns: int) -> None:
        return

    def set_mode(self, location: Location, mode: int) -> None:
        return

    def read_note(self, file: Location) -> str:
        """The line that shuttle keeps with `file`, or ""."""
        return ""

    def write_note(self, file: Location, text: str) -> None:
        """Keep a line with `file`, if the store can add one to a file that exists."""
        return

    def seal(self, origin: str, version: str) -> str:
        """The note that says that this `version` of a file was copied from `origin`."""
        return xxh3_64_hexdigest(f"{origin}{version}".encode()) if self.seals_notes else origin

    def delete(self, files: Sequence[Location]) -> None:
        """Remove files of the user's, as any tool would: a bucket keeps their versions."""
        in_parallel(self.remove, files)

    def remove_if_empty(self, folder: Location) -> None:
        if not any(self.children(folder)):
            self.remove_tree(folder)

    def rename(self, old: Location, new: Location) -> None:
        """Move a file, over any that is there; or if `renames_folders`, a folder."""
        raise AccessError(f"cannot write {new}: its store cannot rename")

    def starting_with(self, folder: Location, start: str) -> list[Location]:
        """The files and folders directly in `folder` whose names begin with `start`."""
        return [c.location for c in self.children(folder) if c.location.name.startswith(start)]

    def discard(self, scratch: Location) -> None:
        """Remove an unfinished output, given its hidden name."""
        self.remove_tree(scratch)

    def discard_all(self, folder: Location, prefix: str) -> None:
        """Remove the unfinished outputs directly in `folder` whose names begin with `prefix`."""
        for scratch in self.starting_with(folder, prefix):
            if is_scratch(scratch.name):
                self.discard(scratch)

    def abort_upload(self, target: Location, facts: list[Any]) -> None:
        """Abort an upload, given what the store had `leases.note_upload` record."""
        raise NotImplementedError

    def last_write(self, scratch: FileInfo) -> float:
        """When an unfinished output was last written to."""
        inside = self.walk(scratch.location) if scratch.is_folder else ()
        return max(entry.mtime for entry in (scratch, *inside))

    def free_space(self, location: Location) -> int | None:
        """Bytes that can still be written there, if the store tells."""
        return None

    def check_writable(self, target: Location, block_size: int | None) -> None:
        """Raise what writing `target` would raise, and leave nothing behind."""
        self.stage(target, os.urandom(8).hex(), 1, None, block_size).abort()

    def refuse_folder(self, target: Location) -> FileInfo | None:
        """The file that writing `target` would replace, if any."""
        if (found := self.info(target)) and found.is_folder:
            raise AccessError(f"cannot write {target}: it is a folder")
        return found

    def check_version(self, file: Location, version: str) -> None:
        if (found := self.info(file)) is None or found.version != version:
            raise changed(file)
