"""Whole files, folders and outputs, in any store."""

import io
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from shuttle import cancel
from shuttle.errors import ShuttleError, UsageError
from shuttle.storage import leases
from shuttle.storage.attributes import NO_ATTRIBUTES, Attributes
from shuttle.storage.claims import FolderClaim
from shuttle.storage.errors import AccessError, not_found
from shuttle.storage.replacing import OldFiles, free_names, replace_files
from shuttle.storage.search import SUCCESS, natural_key
from shuttle.storage.store import (
    Buffer,
    FileInfo,
    Limits,
    Location,
    Receipt,
    Source,
    Staged,
    as_bytes,
    in_parallel,
    is_scratch,
    scratch_beside,
    scratch_prefix,
)

_LOOPBACK = re.compile(r"https?://(localhost|127\.|0\.0\.0\.0|\[::1?\])")


def stage(
    location: Location,
    token: str,
    parts: int,
    sizes: Sequence[int] | None,
    *,
    block_size: int | None = None,
    attributes: Attributes = NO_ATTRIBUTES,
) -> Staged:
    """Begin an output of `parts` parts, of any `sizes`; `None` if they are not known yet.

    `token` tells this job's output from another's. `block_size` matters only on HDFS.
    """
    if sizes is not None and len(sizes) != parts:
        raise UsageError(f"{len(sizes)} sizes were given for the {parts} parts of {location}")
    known = None if sizes is None else tuple(int(size) for size in sizes)
    return location.store.stage(
        location, token, parts, known if parts else (), block_size, attributes
    )


def put_file(
    location: Location,
    buffers: Iterable[Buffer],
    *,
    block_size: int | None = None,
    token: str | None = None,
    attributes: Attributes = NO_ATTRIBUTES,
) -> None:
    """Publish a small output in one step, making any folders above it. On S3, one request.

    Whoever gives a `token` keeps the record of its hidden file.
    """
    with nullcontext() if token else leases.hold_lease():
        location.store.write(location, buffers, False, block_size, token, attributes)


@leases.hold_lease()
def copy_file(
    source: Source,
    location: Location,
    *,
    block_size: int | None = None,
    attributes: Attributes = NO_ATTRIBUTES,
) -> None:
    """Like `put_file`, with the bytes of `source`. They stay inside the store where it can copy."""
    location.store.copy(source, location, block_size, attributes)


@leases.hold_lease()
def check_writable(location: Location, *, block_size: int | None = None) -> None:
    """Fail now if `location` could not be published later."""
    location.store.check_writable(location, block_size)


def takes_any_parts(location: Location) -> bool:
    """Whether hidden files can be kept beside `location`, as parts of any size need.

    If not, `stage` takes only one part, or parts that the store joins as they are.
    """
    return location.store.takes_any_parts(location)


def is_same_server(location: Location, host: str) -> bool:
    """Whether this process surely reaches the server that one on `host` resolved `location` to."""
    theirs, ours = location.endpoint, location.store.endpoint
    if theirs is None or theirs != ours:
        return False
    return host == os.uname().nodename or not _LOOPBACK.match(theirs.url)


def limits(location: Location) -> Limits:
    return location.store.limits


def write_file(location: Location, buffers: Iterable[Buffer]) -> None:
    """Write a file that only this user can read. It appears whole or not at all."""
    location.store.write(location, buffers, True, None)


def read_into(location: Location, offset: int, buffer: Buffer) -> None:
    """Fill `buffer`. A missing file is a `NotFoundError`, and a short one an `InputError`."""
    if view := as_bytes(buffer):
        location.store.read_into(location, offset, view, None)


def read_file(location: Location) -> bytes:
    """All of a file. A missing one is a `NotFoundError`."""
    found = file_info(location)
    if found is None or found.is_folder:
        raise not_found(location)
    return bytes(Source(location, found.size, found.version).read())


def file_info(location: Location) -> FileInfo | None:
    """The file or folder at `location`, if there is one."""
    return location.store.info(location)


def list_files(location: Location, *, recursive: bool = False) -> list[FileInfo]:
    """The finished files in a folder, in natural order; none if it is missing."""
    found = location.store.walk(location) if recursive else location.store.children(location)
    return [entry for entry in _finished(found) if not entry.is_folder]


def list_folders(location: Location) -> list[Location]:
    """The folders directly in a folder, in natural order; none if it is missing."""
    found = location.store.children(location)
    return [entry.location for entry in _finished(found) if entry.is_folder]


def remove_file(location: Location) -> None:
    """Remove a file, if it is there."""
    location.store.remove(location)


def remove_tree(location: Location) -> None:
    """Remove a folder and all in it, if it is there."""
    location.store.remove_tree(location)


def discard_staged(output: Location, token: str) -> None:
    """Remove what `stage` or `stage_folder` made with `token`, unless it was published."""
    if output.is_local and os.path.islink(output.path):
        output = output.with_path(os.path.realpath(output.path))
    output.store.discard(scratch_beside(output, token))
    with suppress(AccessError):  # keys that may only add objects
        output.store.discard_all(output, scratch_prefix(token))  # in a folder that was there


def make_folder(location: Location) -> None:
    """Make a folder and those above it, if they are missing."""
    location.store.make_folder(location, False)


def make_private_folder(location: Location) -> None:
    """Make a folder that only this user can enter. Another user's folder is refused."""
    location.store.make_folder(location, True)


def free_space(location: Location) -> int | None:
    """Bytes that can still be written at `location`, if its store tells."""
    return location.store.free_space(location)


def _finished(entries: Iterable[FileInfo]) -> list[FileInfo]:
    kept = (entry for entry in entries if not is_scratch(entry.location.name))
    return sorted(kept, key=lambda entry: natural_key(entry.location.path))


def check_folder_writable(folder: Location) -> None:
    """Fail now unless `folder` is missing or empty, and could be filled."""
    there = file_info(folder)
    if there and not there.is_folder:
        raise AccessError(f"cannot write the folder {folder}: it is a file")
    if there and any(not is_scratch(old.location.name) for old in folder.store.children(folder)):
        raise AccessError(
            f"cannot write {folder}: it is not empty, and old parts would mix in; "
            "--overwrite replaces an earlier output"
        )
    check_writable(folder / SUCCESS if there else folder)


def stage_folder(
    folder: Location,
    token: str,
    names: Sequence[str],
    sizes: Sequence[int] | None,
    old: OldFiles = (),
    overwrite: bool = False,
) -> Staged:
    """Begin a folder in which part i is the file at the path `names[i]`, to replace any `old`.

    A new folder on disk or in HDFS appears whole. In any other, files appear one by one as it is
    published, and `_SUCCESS` last. With `old` or `overwrite`, other such runs are locked out then.
    """
    scratch = scratch_beside(folder, token)
    place = folder
    inner = {name.rpartition("/")[0] for name in names} - {""}
    moves_files = bool(old) or overwrite
    if folder.store.renames_folders and (not (is_there := file_info(folder)) or old or inner):
        # Inside a folder that is there, as it may be a disk of its own.
        scratch = leases.new_scratch(folder / SUCCESS if is_there else folder, token)
        make_private_folder(scratch)
        place, moves_files = scratch / "whole", bool(is_there)
    paths = free_names(names, old)
    begun: dict[int, Staged] = {}

    def begin(index: int) -> None:
        size = None if sizes is None else [sizes[index]]
        begun[index] = stage(place / paths[index], token, 1, size)

    def so_far() -> Staged:
        each = tuple(begun[index] for index in sorted(begun))
        known = None if sizes is None else tuple(sizes)
        staged = StagedFolder(folder, scratch, len(names), known, place, each, token=token)
        return replace(staged, names=tuple(names), old=old) if moves_files else staged

    try:
        _make_folders(place, inner)
        if moves_files:
            FolderClaim(folder, token).open()
        in_parallel(begin, range(len(names)))
    except BaseException:
        with suppress(ShuttleError), cancel.shielded():
            so_far().abort()
        raise
    return so_far()


def _make_folders(place: Location, inner: set[str]) -> None:
    make_folder(place)
    in_parallel(lambda path: make_folder(place / path), inner, 1 if place.is_local else 16)
    if place.is_local and len({os.stat((place / path).path).st_ino for path in inner}) < len(inner):
        raise AccessError("some folders' names differ only in case, which this disk ignores")


@dataclass(frozen=True)
class StagedFolder(Staged):
    """An output that is a folder: a file for each part, and a marker once all are there.

    With `names`, its files go into a folder that is there, in place of any `old` ones.
    """

    place: Location  # where the files are published: the folder, or one that is renamed to it
    each: tuple[Staged, ...]
    token: str = field(default="", kw_only=True)
    names: tuple[str, ...] = ()
    old: OldFiles = ()

    def write_part(self, index: int, attempt: str, buffers: Iterable[Buffer]) -> Receipt:
        return replace(self.each[index].write_part(0, attempt, buffers), index=index)

    @cancel.shielded()
    def abort(self) -> None:
        if self.place == self.location:
            in_parallel(lambda file: file.abort(), self.each)
        else:
            super().abort()
        if self.names:
            FolderClaim(self.location, self.token).discard()

    def _publish(self, receipts: Sequence[Receipt], durable: bool) -> None:
        moves = self.place != self.location
        if self.names:
            add, sizes = partial(self._add, receipts, durable), [each.size for each in receipts]
            replace_files(FolderClaim(self.location, self.token), self.old, self.names, sizes, add)
            return
        if moves and file_info(self.place) is None:
            if file_info(self.location / SUCCESS) is None:
                raise self._gone()
            return  # it was published before
        in_parallel(lambda r: self.each[r.index].publish([replace(r, index=0)], durable), receipts)
        put_file(
            self.place / SUCCESS, [], token=self.token and f"{self.token}:{os.urandom(8).hex()}"
        )
        if moves:
            self.location.store.rename(self.place, self.location)

    def _add(self, receipts: Sequence[Receipt], durable: bool, paths: Sequence[str]) -> None:
        """Make the files appear in the folder, but for those that have."""

        def add(receipt: Receipt) -> None:
            file, target = self.each[receipt.index], self.location / paths[receipt.index]
            if self.place == self.location:
                file.publish([replace(receipt, index=0)], durable)
            elif not ((there := file_info(target)) and there.size == receipt.size):
                file.publish([replace(receipt, index=0)], durable)
                make_folder(target.parent)
                target.store.rename(file.location, target)

        in_parallel(add, receipts)


class SourceFile(io.RawIOBase):
    """A source as a file object, for the libraries that want one."""

    def __init__(self, source: Source) -> None:
        self._source, self._position = source, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._source.size)[whence], 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)[: max(self._source.size - self._position, 0)]
        self._source.read_into(self._position, view)
        self._position += len(view)
        return len(view)
