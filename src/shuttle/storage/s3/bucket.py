"""The objects of one bucket: listing, reading, writing, copying and removing them whole."""

from __future__ import annotations

import itertools
import logging
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from shuttle.errors import InputError, StoreError
from shuttle.sizes import GIB, MIB, format_size
from shuttle.storage import leases
from shuttle.storage.attributes import NO_ATTRIBUTES, Attributes
from shuttle.storage.checksum import Checksum, Digests
from shuttle.storage.errors import (
    AccessError,
    NotFoundError,
    TransientError,
    changed,
    damaged,
    unchecked,
)
from shuttle.storage.s3 import metadata, objects, removal
from shuttle.storage.s3.client import RefusedError, S3Client
from shuttle.storage.s3.curl import MOST_IN_MEMORY, Body, Cutter, Reply
from shuttle.storage.s3.multipart import Upload
from shuttle.storage.s3.objects import bare
from shuttle.storage.s3.session import who
from shuttle.storage.search import SUCCESS
from shuttle.storage.store import (
    Buffer,
    FileInfo,
    Limits,
    Location,
    S3Endpoint,
    Source,
    Store,
    is_scratch,
)

logger = logging.getLogger(__name__)

# The size of the requests that carry a stream. It doubles every 1,000, to stay within 10,000.
_REQUEST = 32 * MIB
_READS = 4  # of an object that fails its checksum


class _Remembered(threading.local):
    headers: dict[str, Mapping[str, str]] | None = None  # by path


class Bucket(Store):
    limits = Limits(min_part=5 * MIB, max_part=5 * GIB, max_parts=10_000, held=MOST_IN_MEMORY)
    preserves = ("times", "mode")
    notes_are_free = True
    lists_modes = seals_notes = False
    endpoint: S3Endpoint

    def __init__(self, root: Location) -> None:
        super().__init__(root)
        self.client = S3Client(root, root.endpoint)
        self.endpoint = self.client.endpoint
        self._writer = objects.ObjectWriter(self.client)
        self._streamed: dict[str, int] = {}  # the slots that `fill` began, by upload
        self._remembered = _Remembered()

    def info(self, location: Location) -> FileInfo | None:
        file, refusal = None, None
        try:
            file = self._head(location)
        except (AccessError, RefusedError) as error:
            refusal = error
        if file and file.size:
            return file
        try:
            # Some tools mark a folder with an empty key. And a listing can say what is wrong.
            if any(self._list(location, MaxKeys=1)) or location.path == "/":
                return FileInfo(location, 0, 0.0, is_folder=True)
        except AccessError:
            if not file:
                raise
        if isinstance(refusal, RefusedError):
            raise InputError(
                f"{refusal}. If it is encrypted with a key of your own, give SSECustomerAlgorithm "
                "and SSECustomerKey in the storage option s3_additional_kwargs"
            )
        if refusal:
            raise refusal
        return file

    def check_version(self, file: Location, version: str) -> None:
        if (found := self._head(file)) is None or found.version != version:
            raise changed(file)

    def children(self, folder: Location) -> Iterator[FileInfo]:
        return _without_markers(self._list(folder, Delimiter="/"))

    def walk(self, folder: Location) -> Iterator[FileInfo]:
        for file in _without_markers(self._list(folder)):
            if not any(map(is_scratch, file.location.path[len(folder.path) :].split("/")[:-1])):
                yield file

    def read_into(self, file: Location, offset: int, view: memoryview, version: str | None) -> None:
        self._get(file, offset, view, version)

    def read_whole(self, source: Source, view: memoryview) -> None:
        before = None
        for _ in range(_READS):
            reply = self._get(source.location, None, view, source.version)
            if not (checksum := objects.find_checksum(self.client, source, reply.headers)):
                return
            digests = Digests(checksum)
            digests.update(view)
            if checksum.matches(read := digests.finish()):
                return
            if checksum.guessed and read == before:
                logger.warning(unchecked(source.location))
                return
            before = read
        raise damaged(source.location)

    def write(
        self,
        file: Location,
        buffers: Iterable[Buffer],
        private: bool,
        block_size: int | None,
        token: str | None = None,
        attributes: Attributes = NO_ATTRIBUTES,
    ) -> None:
        self.put(file, buffers, attributes)

    def put(
        self, file: Location, buffers: Iterable[Buffer], attributes: Attributes = NO_ATTRIBUTES
    ) -> Source:
        """Write an object of any size: in one request, if it is small or all at hand."""
        self._refuse_bucket(file)
        lasting, cutter = isinstance(buffers, Sequence), Cutter(buffers)
        body = Body(cutter.take(self._request_size(0, lasting)), lasting=lasting)
        if not cutter.has_more():
            return Source(file, body.size, self._writer.put(file, body, self.headers(attributes)))
        upload, first = Upload.open(self.client, file, self.headers(attributes)), [body]
        del body
        leases.note_upload(file, upload.facts)
        try:
            size, tags = self.fill(upload, cutter, first, lasting)
            return Source(file, size, bare(upload.complete(self.client, tags)))
        except BaseException:
            with suppress(StoreError):
                self.abort_upload(file, upload.facts)
            raise
        finally:
            self._streamed.pop(upload.id, None)

    def fill(
        self, upload: Upload, cutter: Cutter, first: list[Body], lasting: bool
    ) -> tuple[int, list[str]]:
        """Send a stream to `upload`, after any `first` body. Gives its size and the slots' tags."""
        size, tags = 0, list[str]()
        while first or cutter.has_more():
            if len(tags) == self.limits.max_parts:
                raise AccessError(
                    f"cannot write {upload.location}: a stream to this store holds at most "
                    f"{format_size(size)}"
                )
            length = self._request_size(len(tags), lasting)
            body = first.pop() if first else Body(cutter.take(length), lasting=lasting)
            self._streamed[upload.id] = len(tags) + 1
            tags.append(upload.put(self.client, len(tags), body))
            size += body.size
            del body  # before the next takes as much memory again
        return size, tags

    def copy(
        self, source: Source, file: Location, block_size: int | None, attributes: Attributes
    ) -> None:
        def with_headers() -> Attributes:
            if attributes.headers is not None:
                return attributes
            return replace(attributes, headers=source.location.store.attributes(source).headers)

        self._refuse_bucket(file)
        if self.can_copy(source) and source.size <= self.limits.max_part:
            headers = None
            if metadata.is_replaced(attributes, self.client.session.defaults):
                headers = self.headers(attributes := with_headers())
            with suppress(RefusedError, AccessError, NotFoundError):
                return objects.copy(self.client, source, file, headers)
        return super().copy(source, file, block_size, with_headers())

    def headers(self, attributes: Attributes) -> dict[str, str]:
        return metadata.as_headers(attributes, self.client.session.defaults)

    def attributes(self, source: Source) -> Attributes:
        try:
            known = (self._remembered.headers or {}).get(source.location.path)
            headers = known or self._headers_of(source.location)
        except NotFoundError:
            raise changed(source.location) from None
        return metadata.attributes_in(headers, source)

    @contextmanager
    def remembering_reads(self) -> Iterator[None]:
        self._remembered.headers = {}
        try:
            yield
        finally:
            self._remembered.headers = None

    def read_note(self, file: Location) -> str:
        return self._headers_of(file).get(metadata.NOTE, "")

    def delete(self, files: Sequence[Location]) -> None:
        removal.delete_objects(self.client, files)

    def _get(
        self, file: Location, offset: int | None, view: memoryview, version: str | None
    ) -> Reply:
        reply = objects.get(self.client, file, offset, view, version)
        if self._remembered.headers is not None:
            self._remembered.headers[file.path] = reply.headers
        return reply

    def _headers_of(self, file: Location) -> Mapping[str, str]:
        return self.client.send("HeadObject", file, {}, {}).headers

    def is_same(self, other: Store) -> bool:
        if not isinstance(other, Bucket) or self.root.host != other.root.host:
            return False
        return self.endpoint.url == other.endpoint.url

    def can_copy(self, source: Source) -> bool:
        """Whether the server can copy `source` itself. Bucket names may differ by tenant."""
        other = source.location.store
        if not isinstance(other, Bucket) or self.endpoint.url != other.endpoint.url:
            return False
        return who(self.root.options) == who(other.root.options)

    def checksum(self, source: Source) -> Checksum | None:
        return objects.find_checksum(self.client, source, None)

    def check_writable(self, target: Location, block_size: int | None) -> None:
        self._refuse_bucket(target)
        # A part for no upload changes nothing, and is refused as a real one would be.
        try:
            Upload(target, "none").put(self.client, 0, Body(), retries=1)  # to learn the region
        except AccessError:
            Upload.open(self.client, target, {}).abort(self.client)  # a policy may want more
        except (RefusedError, NotFoundError, TransientError):  # some servers fail at it
            pass
        found = None
        with suppress(AccessError, InputError):  # keys that may only add objects
            found = self.info(target)
        if found and found.is_folder:
            raise AccessError(f"cannot write {target}: it is a folder")

    def remove(self, file: Location) -> None:
        if file.path != "/":  # that request would delete the bucket
            removal.remove_object(self.client, file, keep_versions=file.name == SUCCESS)

    def remove_tree(self, folder: Location) -> None:
        removal.remove_prefix(self.client, folder)

    def make_folder(self, folder: Location, private: bool) -> None:
        """Folders are only prefixes, but a missing bucket is worth hearing of now."""
        any(self._list(folder, MaxKeys=1))

    def starting_with(self, folder: Location, start: str) -> list[Location]:
        return [entry.location for entry in self._list(folder, start, Delimiter="/")]

    @leases.removing()
    def abort_upload(self, target: Location, facts: list[Any]) -> None:
        upload = Upload(target, *facts)
        replace(upload, slots=self._streamed.pop(upload.id, upload.slots)).abort(self.client)

    def _request_size(self, slot: int, lasting: bool) -> int:
        if lasting:
            return self.limits.max_part
        if self.client.wants_equal_parts:
            return 2 * _REQUEST
        return min(_REQUEST << slot // 1000, self.limits.max_part)

    def _head(self, file: Location) -> FileInfo | None:
        with suppress(NotFoundError):
            if file.path != "/":
                found = self.client.call("HeadObject", file)
                if not {"LastModified", "ETag"} <= found.keys():
                    raise StoreError(f"the reply about {file} is not from S3")
                return _describe(file, found["ContentLength"], found)
        return None

    def _list(self, folder: Location, start: str = "", **arguments: Any) -> Iterator[FileInfo]:
        """The keys in `folder` whose names begin with `start`, folder markers among them."""
        prefix = f"{folder.path[1:]}/{start}" if folder.path != "/" else start
        for page in removal.listing(self.client, prefix, **arguments):
            found = [
                _describe(folder.with_path(f"/{entry['Key']}"), entry["Size"], entry)
                for entry in page.get("Contents", ())
            ]
            for entry in page.get("CommonPrefixes", ()):
                path = "/" + entry["Prefix"].removesuffix("/")
                found.append(FileInfo(folder.with_path(path), 0, 0.0, is_folder=True))
            yield from sorted(found, key=_key)

    def _refuse_bucket(self, file: Location) -> None:
        if file.path == "/":
            raise AccessError(f"cannot write {file}: it is a bucket; name a file in it")


def _describe(file: Location, size: int, reply: Mapping[str, Any]) -> FileInfo:
    """New metadata leaves the ETag as it is, but not the time, which a HEAD tells in seconds."""
    mtime = reply["LastModified"].timestamp()
    return FileInfo(file, size, mtime, bare(reply.get("ETag")), changed=int(mtime) * 10**9)


def _without_markers(entries: Iterable[FileInfo]) -> Iterator[FileInfo]:
    """A key that ends in a slash marks a folder, and so does an empty one with others below it."""
    waiting: deque[FileInfo] = deque()  # from an empty key on, as `a.b` comes between `a` and `a/b`
    empty: set[str] = set()
    for entry in itertools.chain(entries, [None]):
        key = _key(entry) if entry else ""
        above = key.rpartition("/")[0]
        while empty and above:
            empty.discard(above)
            above = above.rpartition("/")[0]
        if entry and not entry.location.path.endswith("/"):
            waiting.append(entry)
            if not (entry.size or entry.is_folder):
                empty.add(key)
        while waiting:
            path = (first := waiting[0]).location.path
            if entry and path in empty and key < f"{path}/":
                break
            waiting.popleft()
            if first.size or first.is_folder or path in empty:
                yield first
            empty.discard(path)


def _key(entry: FileInfo) -> str:
    return entry.location.path + "/" * entry.is_folder
