"""Local disks, and network file systems that are mounted like them.

An output grows in a private folder beside its target, and one rename shows it. Every write opens
its file by the staged name, so an attempt that comes too late finds nothing to write to.
"""

import errno
import itertools
import os
import shutil
import stat
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Self

from shuttle import cancel, system
from shuttle.errors import InputError, StoreFullError
from shuttle.sizes import format_size
from shuttle.storage import leases
from shuttle.storage.attributes import NO_ATTRIBUTES, Attributes
from shuttle.storage.errors import AccessError, changed, reading, too_short, writing
from shuttle.storage.store import (
    Buffer,
    FileInfo,
    Location,
    Receipt,
    Source,
    Staged,
    Store,
    as_bytes,
)
from shuttle.system import file_system_type, is_descriptor_folder

_MOST_LINKS = 40
_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW
_IOV_MAX = os.sysconf("SC_IOV_MAX")


class LocalStore(Store):
    renames_folders = True
    preserves = ("times", "mode", "links")
    notes_are_free = True

    def info(self, location: Location) -> FileInfo | None:
        with reading(location), suppress(FileNotFoundError, NotADirectoryError):
            return _describe(location, os.stat(location.path))
        return None

    def children(self, folder: Location) -> Iterator[FileInfo]:
        names = []
        with reading(folder), suppress(FileNotFoundError, NotADirectoryError):
            names = os.listdir(folder.path)
        for location in (folder / name for name in names):
            with reading(location):
                try:
                    found = os.stat(location.path)
                except FileNotFoundError:  # removed since, or a link to nothing
                    continue
            if stat.S_ISREG(found.st_mode) or stat.S_ISDIR(found.st_mode):
                yield _describe(location, found)

    def walk(self, folder: Location) -> Iterator[FileInfo]:
        refuse_loop(folder)
        return super().walk(folder)

    def starting_with(self, folder: Location, start: str) -> list[Location]:
        with writing(folder), suppress(FileNotFoundError, NotADirectoryError):
            return [folder / name for name in os.listdir(folder.path) if name.startswith(start)]
        return []

    def read_into(self, file: Location, offset: int, view: memoryview, version: str | None) -> None:
        # Opening anew is what makes a network file system look at the server's attributes.
        with reading(file), _opened(file.path, os.O_RDONLY) as descriptor:
            while view and (count := os.preadv(descriptor, [view], offset)):
                view, offset = view[count:], offset + count
            if version is not None and version_of(os.fstat(descriptor)) != version:
                raise changed(file)
        if view:
            raise too_short(file, offset + len(view))

    def write(
        self,
        file: Location,
        buffers: Iterable[Buffer],
        private: bool,
        block_size: int | None,
        token: str | None = None,
        attributes: Attributes = NO_ATTRIBUTES,
    ) -> None:
        with cancel.write_in_flight(), writing(file):
            inherits = not private and os.path.lexists(file.path)
            target = _replaceable(file, attributes) if inherits else file
            if not os.path.isdir(folder := os.path.dirname(target.path)):
                os.makedirs(folder, 0o700 if private else 0o777, exist_ok=True)
            hidden = leases.new_scratch(target, token).path
            inherits = inherits and os.path.exists(target.path)
            is_private = private or inherits or attributes.mode is not None
            mode = 0o600 if is_private else 0o666 & attributes.mask
            try:
                with _opened(hidden, _NEW_FILE | os.O_EXCL, mode) as descriptor:
                    if attributes.group is not None and not is_private:  # before it holds anything
                        group = Attributes(mask=attributes.mask, group=attributes.group)
                        self.set_attributes(file.with_path(hidden), group)
                    _write_at(descriptor, 0, buffers)
                    if inherits:  # or a power cut could take both the old file and the new
                        system.sync(descriptor)
                if inherits:
                    _copy_permissions(target.path, hidden, attributes.inherited)
                if attributes.sets_mode or attributes.mtime_ns is not None:
                    self.set_attributes(file.with_path(hidden), attributes)
                elif attributes.origin:  # the usual case, in half the time
                    system.set_note(
                        hidden, self.seal(attributes.origin, version_of(os.stat(hidden)))
                    )
                cancel.checkpoint()
                os.replace(hidden, target.path)
            except BaseException:
                with suppress(OSError):
                    os.unlink(hidden)
                raise

    def stage(
        self,
        target: Location,
        token: str,
        parts: int,
        sizes: Sequence[int] | None,
        block_size: int | None,
        attributes: Attributes = NO_ATTRIBUTES,
    ) -> Staged:
        with cancel.write_in_flight():
            return replace(
                LocalStaged.begin(target, token, parts, sizes, attributes), attributes=attributes
            )

    def check_writable(self, target: Location, block_size: int | None) -> None:
        if not is_stream(target):
            super().check_writable(target, block_size)

    def rename(self, old: Location, new: Location) -> None:
        with cancel.write_in_flight(), writing(new):
            os.replace(old.path, new.path)

    def remove(self, file: Location) -> None:
        with writing(file), suppress(FileNotFoundError):
            os.unlink(file.path)

    def remove_tree(self, folder: Location) -> None:
        if os.path.islink(folder.path) or not os.path.isdir(folder.path):
            self.remove(folder)
            return
        with writing(folder):
            # Others may be removing it too, or still adding to it.
            for _ in range(8):
                shutil.rmtree(folder.path, ignore_errors=True)
                if not os.path.lexists(folder.path):
                    return
            shutil.rmtree(folder.path)

    @leases.removing()
    def discard(self, scratch: Location) -> None:
        self.remove_tree(scratch)

    def make_folder(self, folder: Location, private: bool) -> None:
        with cancel.write_in_flight(), writing(folder):
            os.makedirs(folder.parent.path if private else folder.path, exist_ok=True)
            if private:
                make_private(folder.path)

    def attributes(self, source: Source) -> Attributes:
        with reading(source.location):  # for the nanoseconds
            return Attributes(mtime_ns=os.stat(source.location.path).st_mtime_ns, mode=source.mode)

    def set_attributes(self, location: Location, attributes: Attributes) -> None:
        if attributes.group is not None:
            with writing(location):
                with suppress(OSError):  # it is not one of this user's
                    os.chown(location.path, -1, attributes.group)
                if os.stat(location.path).st_gid != attributes.group:
                    mode = attributes.mode and attributes.mode & ~0o070
                    attributes = replace(attributes, mode=mode, mask=attributes.mask & ~0o070)
        super().set_attributes(location, attributes)

    def set_time(self, location: Location, mtime_ns: int) -> None:
        with writing(location):
            os.utime(location.path, ns=(time.time_ns(), mtime_ns))

    def set_mode(self, location: Location, mode: int) -> None:
        with writing(location), suppress(PermissionError):  # FAT and some shares have no modes
            # A folder's setgid bit gives what is put in it the folder's group.
            found = os.stat(location.path).st_mode
            os.chmod(location.path, mode | found & stat.S_ISGID * stat.S_ISDIR(found))

    def read_note(self, file: Location) -> str:
        return system.get_note(file.path)

    def write_note(self, file: Location, text: str) -> None:
        system.set_note(file.path, text)

    def delete(self, files: Sequence[Location]) -> None:
        for file in files:
            with cancel.write_in_flight():
                self.remove(file)

    def remove_if_empty(self, folder: Location) -> None:
        with suppress(OSError):
            os.rmdir(folder.path)

    def free_space(self, location: Location) -> int | None:
        with reading(location):
            disk = os.statvfs(nearest_existing(location.path))
        return disk.f_bavail * disk.f_frsize if disk.f_blocks else None


def version_of(found: os.stat_result) -> str:
    # No device number: each host that mounts a network file system gives it its own.
    return f"{found.st_ino}-{found.st_size}-{found.st_mtime_ns}"


def _describe(location: Location, found: os.stat_result) -> FileInfo:
    is_folder = stat.S_ISDIR(found.st_mode)
    facts = version_of(found), is_folder, found.st_mode & 0o777, found.st_ctime_ns
    return FileInfo(location, found.st_size, found.st_mtime, *facts)


@dataclass(frozen=True)
class LocalStaged(Staged):
    """Parts of known sizes share one file. Others get a file each, and are joined to the first."""

    target: str  # with links followed
    offsets: tuple[int, ...] = ()
    inode: int = 0  # of the shared file

    @classmethod
    def begin(
        cls,
        location: Location,
        token: str,
        parts: int,
        sizes: Sequence[int] | None,
        attributes: Attributes,
    ) -> Self:
        with writing(location):
            target = _replaceable(location, attributes)
            scratch = leases.new_scratch(target, token)
            try:
                make_private(scratch.path)
            except FileNotFoundError:
                raise AccessError(f"cannot write {location}: no folder {target.parent}") from None
            if sizes is None:
                return cls(location, scratch, parts, None, target.path)
            offsets = (0, *itertools.accumulate(sizes))
            try:
                inode = _allocate(f"{scratch.path}/whole", offsets[-1], location)
            except BaseException:
                scratch.store.discard(scratch)
                raise
            return cls(location, scratch, parts, tuple(sizes), target.path, offsets, inode)

    def write_part(self, index: int, attempt: str, buffers: Iterable[Buffer]) -> Receipt:
        path = self._file(index, attempt)
        flags = _NEW_FILE | os.O_TRUNC if self.sizes is None else os.O_WRONLY
        start = offset = self.offsets[index] if self.offsets else 0
        with ExitStack() as stack:
            with cancel.write_in_flight(), self._writing():
                descriptor = stack.enter_context(_opened(path, flags))
                inode = os.fstat(descriptor).st_ino
            for view in self._measured(index, buffers):
                with cancel.write_in_flight(), self._writing():
                    os.stat(path)  # gone once the output is published, which stops a late attempt
                    offset = _write_at(descriptor, offset, [view])
            with self._writing():
                stack.close()  # a network file system may report a full disk only now
        return Receipt(index, attempt, offset - start, (str(inode),))

    def _publish(self, receipts: Sequence[Receipt], durable: bool) -> None:
        first = receipts[0] if receipts else Receipt(0, "", 0, (str(self.inode),))
        whole = self._file(first.index, first.attempt)
        with self._writing():
            try:
                if self.sizes is None:
                    self._append(whole, first.size, receipts[1:])
                # A power cut must not take both files, or leave a note on space that is unwritten.
                if durable or self.attributes.origin or os.path.exists(self.target):
                    sync(whole)
                with cancel.write_in_flight():
                    _copy_permissions(self.target, whole, self.attributes.inherited)
                    self.location.store.set_attributes(
                        self.scratch.with_path(whole), self.attributes
                    )
                    os.replace(whole, self.target)
            except FileNotFoundError:
                found, size = os.stat(self.target), sum(receipt.size for receipt in receipts)
                if (str(found.st_ino), found.st_size) != (first.tags[0], size):
                    raise  # else it was published before
            if durable:
                sync(os.path.dirname(self.target))

    def _append(self, whole: str, offset: int, receipts: Sequence[Receipt]) -> None:
        with _opened(whole, os.O_WRONLY) as target:
            for receipt in receipts:
                cancel.checkpoint()
                with _opened(self._file(receipt.index, receipt.attempt), os.O_RDONLY) as part:
                    _copy_range(part, target, receipt.size, offset)
                offset += receipt.size

    def _file(self, index: int, attempt: str) -> str:
        name = f"{index}-{attempt}" if self.sizes is None else "whole"
        return (self.scratch / name).path

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with writing(self.location):
            try:
                yield
            except FileNotFoundError:
                raise self._gone() from None


def _allocate(path: str, size: int, location: Location) -> int:
    """Reserve a file of `size` bytes, and return its inode."""
    with _opened(path, _NEW_FILE) as descriptor:
        disk, found = os.fstatvfs(descriptor), os.fstat(descriptor)
        # Asking for what cannot fit would fill the disk for a moment, under everyone's feet.
        fits = not disk.f_blocks or size - found.st_size <= disk.f_bfree * disk.f_frsize
        try:
            if fits:
                system.reserve(descriptor, size)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            fits = False
        if not fits:
            raise StoreFullError(
                f"no space for {location}: it needs {format_size(size)}, "
                f"and {format_size(disk.f_bavail * disk.f_frsize)} is free"
            )
        os.ftruncate(descriptor, size)
        return found.st_ino


def sharing_group(source: Location, mask: int, copy: Location) -> int | None:
    """The group of `source`, if its `privacy_mask` lets in only that and both are on disks."""
    if mask != 0o770 or not (source.is_local and copy.is_local):
        return None
    with reading(source):
        return os.stat(source.path).st_gid


def is_stream(location: Location) -> bool:
    """Whether this can only be read or written from end to end, and must never be replaced."""
    if not location.is_local:
        return False
    try:
        found = os.stat(location.path)
        if stat.S_ISDIR(found.st_mode):
            return False
        if not stat.S_ISREG(found.st_mode) or _names_descriptor(location.path):
            return True
        # The kernel's own files claim to be empty, or one page long.
        doubtful = not found.st_blocks and found.st_size in (0, os.sysconf("SC_PAGESIZE"))
        return doubtful and not os.statvfs(location.path).f_blocks
    except OSError:
        return False


def is_in_memory(location: Location) -> bool:
    """Whether files written at `location` take up RAM."""
    return location.is_local and file_system_type(location.path) in {"tmpfs", "ramfs", "devtmpfs"}


def refuse_loop(folder: Location) -> None:
    if os.path.islink(folder.path):
        above = os.path.realpath(folder.parent.path)
        if f"{above}/".startswith(f"{os.path.realpath(folder.path).rstrip('/')}/"):
            raise InputError(f"cannot read {folder}: it is a link to a folder that holds it")


def make_link(link: Location, to: str, token: str) -> None:
    """Make a symbolic link in one step, over any file or link that is there."""
    with cancel.write_in_flight(), writing(link):
        os.makedirs(link.parent.path, exist_ok=True)
        os.symlink(to, hidden := leases.new_scratch(link, token).path)
        try:
            os.replace(hidden, link.path)
        except OSError:
            os.unlink(hidden)
            raise


def nearest_existing(path: str) -> str:
    while not os.path.exists(path):
        path = os.path.dirname(path)
    return path


def _names_descriptor(path: str) -> bool:
    """Whether `path` is like /dev/stdout, which may stand for a file that is open to append."""
    for _ in range(_MOST_LINKS):
        folder = os.path.realpath(os.path.dirname(path))
        if is_descriptor_folder(folder):
            return True
        if not os.path.islink(path):
            break
        path = os.path.join(folder, os.readlink(path))
    return False


@contextmanager
def _opened(path: str, flags: int, mode: int = 0o666) -> Iterator[int]:
    descriptor = os.open(path, flags, mode)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _write_at(descriptor: int, offset: int, buffers: Iterable[Buffer]) -> int:
    """Write all of `buffers`, and return the offset after them."""
    views = filter(None, map(as_bytes, buffers))
    at_once = _IOV_MAX if isinstance(buffers, Sequence) else 1
    while batch := list(itertools.islice(views, at_once)):
        written = os.pwritev(descriptor, batch, offset)
        for view in batch:
            done = min(written, len(view))
            written -= done
            while done < len(view):
                done += os.pwrite(descriptor, view[done:], offset + done)
            offset += done
    return offset


def _copy_range(source: int, target: int, length: int, offset: int) -> None:
    """Copy the first `length` bytes of `source` to `offset` in `target`."""
    done = 0
    while done < length:
        step = system.copy_some(source, target, length - done, done, offset + done)
        if not step:
            raise OSError(errno.EIO, "one of its parts is cut short")
        done += step


def sync(path: str) -> None:
    with _opened(path, os.O_RDONLY) as descriptor:
        system.sync(descriptor)


def _replaceable(location: Location, attributes: Attributes) -> Location:
    """The file that writing to `location` would replace, once links are followed."""
    path = os.path.realpath(location.path) if os.path.islink(location.path) else location.path
    if path != location.path and _names_descriptor(location.path):  # it may be open on a log
        raise AccessError(f"cannot write {location}: it is a stream; standard output is -")
    with suppress(FileNotFoundError):
        mode = os.stat(path).st_mode
        if not stat.S_ISREG(mode):
            kind = "a folder" if stat.S_ISDIR(mode) else "a pipe or a device"
            raise AccessError(f"cannot write {location}: it is {kind}")
        # Where modes are copied, it may well be a copy of a read-only file.
        if attributes.mode is None and not os.access(path, os.W_OK, effective_ids=True):
            raise AccessError(f"cannot write {location}: it is read-only")
    return location.with_path(path)


def _copy_permissions(old: str, new: str, mask: int | None) -> None:
    """Give `new` the owner and group of `old` where allowed, and its mode within any `mask`."""
    try:
        model = os.stat(old)
    except FileNotFoundError:
        return
    for user, group in ((-1, model.st_gid), (model.st_uid, -1)):
        with suppress(OSError):
            os.chown(new, user, group)
    if mask is not None:
        with suppress(PermissionError):  # FAT and some shares have no modes
            os.chmod(new, stat.S_IMODE(model.st_mode) & mask)


def make_private(path: str) -> None:
    """Make a folder for this user alone, or make sure that the one there is such."""
    try:
        os.mkdir(path, 0o700)
    except FileExistsError:
        link, folder = os.lstat(path), os.stat(path)
        if not stat.S_ISDIR(folder.st_mode):
            raise
        if {link.st_uid, folder.st_uid} != {os.geteuid()}:
            raise AccessError(f"cannot use {path}: it belongs to another user") from None
        if folder.st_mode & 0o077:
            os.chmod(path, 0o700)
