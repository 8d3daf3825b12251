"""A tree of any size as a stream in the order of its names, so that two can be paired."""

import os
import stat
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from shuttle import cancel
from shuttle.errors import InputError, ShuttleError, StoreError
from shuttle.storage.errors import NotFoundError, reading
from shuttle.storage.local import refuse_loop, version_of
from shuttle.storage.store import FileInfo, Location, Source, in_parallel, is_scratch

_Steps: TypeAlias = "dict[str, _Steps | None]"  # the names to keep in a folder; None keeps all
_HIDDEN = ".shuttle-"
_MOST_LEVELS = 200  # each takes a frame of the stack, and on disk an open folder
_new: Any = tuple.__new__  # half the time of a named tuple's own


class Entry(NamedTuple):
    """Something in a tree. "other" is a pipe, a broken link, or what went while it was listed."""

    name: str  # its path below the top; a folder's ends with a slash, and the top's is empty
    kind: Literal["file", "folder", "link", "other"]
    size: int = 0
    mtime: float = 0.0
    version: str = ""  # of a link, where it points
    mode: int | None = None
    changed: int = 0

    def source(self, top: Location) -> Source:
        file = top.with_path(f"{top.path.rstrip('/')}/{self.name}")
        return Source(file, self.size, self.version, self.mtime, self.name, self.mode, self.changed)


@dataclass(frozen=True)
class Tree:
    """A folder to be listed. It takes memory for the names of one folder at each depth."""

    top: Location
    follows: Callable[[str, bool], bool] = lambda name, is_folder: True
    """Whether the link of this name, to a folder or not, stands for what it points to."""
    enters: Callable[[str], bool] | None = None
    """Whether the folder of this name is worth listing. S3 lists it anyway."""
    only: frozenset[str] | None = None
    """The files and folders to list, if not all."""
    failed: Callable[[str, ShuttleError], None] | None = None
    """Hears of what cannot be listed, which is otherwise an error."""
    asks_for_links: bool = False
    """Whether to ask a server which names are links. If not, all are followed."""
    sifts: Callable[[str, int], set[str] | None] | None = None
    """For an open folder on disk, the names to list, or None for all. It overrides `only`."""

    def __iter__(self) -> Iterator[Entry]:
        if not self.top.has_folders:
            return self._keys() if self.only is None else self._named_keys(self.only)
        steps = None if self.only is None else _as_steps(self.only)
        return self._disk("", steps) if self.top.is_local else self._remote("", steps)

    def _disk(self, prefix: str, steps: "_Steps | None") -> Iterator[Entry]:
        cancel.checkpoint()
        folder = self.top / prefix[:-1] if prefix else self.top
        try:
            with reading(folder):
                refuse_loop(folder)
                self._refuse_depth(prefix)
                descriptor = os.open(folder.path, os.O_RDONLY | os.O_DIRECTORY)
        except ShuttleError as error:
            has_gone = prefix and isinstance(error, NotFoundError)
            yield Entry(prefix, "other") if has_gone else self._unlisted(prefix, error)
            return
        try:
            with reading(folder):
                names, links = self._names(descriptor, prefix, steps)
            for name in names:
                try:
                    if name in links:
                        to = os.readlink(name, dir_fd=descriptor)
                        yield Entry(prefix + name, "link", version=to)
                        continue
                    found = os.stat(name, dir_fd=descriptor)
                except FileNotFoundError:
                    yield Entry(prefix + name, "other")
                    continue
                except OSError as error:
                    problem = InputError(f"cannot read {folder / name}: {error.strerror}")
                    yield self._unlisted(prefix + name, problem)
                    continue
                mode, size = found.st_mode, found.st_size
                if stat.S_ISREG(mode):
                    facts = size, found.st_mtime, version_of(found), mode & 0o777, found.st_ctime_ns
                    yield _new(Entry, (prefix + name, "file", *facts))
                elif name[-1] == "/":
                    yield Entry(prefix + name, "folder", mode=mode & 0o777)
                    yield from self._disk(prefix + name, steps and steps[name[:-1]])
                else:
                    yield Entry(prefix + name, "other")
        finally:
            os.close(descriptor)

    def _names(
        self, descriptor: int, prefix: str, steps: "_Steps | None"
    ) -> tuple[list[str], set[str]]:
        """The names in an open folder, in order, and which of them are links not to follow."""
        names, links = list[str](), set[str]()
        kept = self.sifts(prefix, descriptor) if self.sifts else steps
        if kept is not None and not kept:
            return names, links
        with os.scandir(descriptor) as entries:
            for entry in entries:
                name = entry.name
                if (kept is not None and name not in kept) or (name[0] == "." and _is_ours(name)):
                    continue
                try:
                    is_folder = entry.is_dir()
                except OSError:  # a loop of links, which is met again when it is followed
                    is_folder = False
                if entry.is_symlink() and not self.follows(prefix + name, is_folder):
                    links.add(name)
                elif is_folder:
                    if self.enters and not self.enters(prefix + name):
                        continue
                    name += "/"
                names.append(name)
        names.sort()
        return names, links

    def _remote(self, prefix: str, steps: "_Steps | None") -> Iterator[Entry]:
        folder = self.top / prefix[:-1] if prefix else self.top
        try:
            self._refuse_depth(prefix)
            found = {
                each.location.name + "/" * each.is_folder: each
                for each in folder.store.children(folder)
                if (steps is None or each.location.name in steps)
                if not _is_ours(each.location.name)
            }
            links = folder.store.links_in(folder) if self.asks_for_links else ()
            if not found and not folder.store.info(folder):
                yield Entry(prefix, "other")
        except (InputError, StoreError) as error:
            yield self._unlisted(prefix, error)
            return
        unfollowed: dict[str, Entry] = {}
        for name in (name for name in links if steps is None or name in steps):
            if not self.follows(prefix + name, f"{name}/" in found):
                found.pop(f"{name}/", None)
                unfollowed[name] = Entry(prefix + name, "link")
            elif not (name in found or f"{name}/" in found):
                unfollowed[name] = Entry(prefix + name, "other")
        for name in sorted(found.keys() | unfollowed.keys()):
            if name in unfollowed:
                yield unfollowed[name]
            elif not (each := found.pop(name)).is_folder:
                yield _file(prefix + name, each)
            elif not self.enters or self.enters(prefix + name[:-1]):
                yield Entry(prefix + name, "folder", mode=each.mode)
                yield from self._remote(prefix + name, steps and steps[name[:-1]])

    def _keys(self, folder: Location | None = None) -> Iterator[Entry]:
        start, last = len(self.top.path.rstrip("/")) + 1, ""
        files: Iterable[FileInfo] = self.top.store.walk(folder or self.top)
        if self.top.host.endswith("--x-s3"):  # a directory bucket lists in no order
            files = sorted(files, key=lambda file: file.location.path)
        for file in files:
            if (name := file.location.path[start:]) < last:
                raise StoreError(f"cannot read {self.top}: its server lists keys out of order")
            last = name
            if not _is_ours(file.location.name):
                yield _file(name, file)

    def _named_keys(self, names: Iterable[str]) -> Iterator[Entry]:
        def look(name: str) -> list[Entry]:
            if not (found := self.top.store.info(self.top / name)):
                return []
            return list(self._keys(found.location)) if found.is_folder else [_file(name, found)]

        return iter(sorted({entry for found in in_parallel(look, names) for entry in found}))

    def _refuse_depth(self, prefix: str) -> None:
        if prefix.count("/") > _MOST_LEVELS:
            raise InputError(
                f"cannot read {self.top / prefix}: it is over {_MOST_LEVELS} folders deep"
            )

    def _unlisted(self, name: str, error: ShuttleError) -> Entry:
        if not self.failed:
            raise error
        self.failed(name.rstrip("/"), error)
        return Entry(name, "other")


def side_by_side(
    first: Iterable[Entry], second: Iterable[Entry]
) -> Iterator[tuple[Entry | None, Entry | None]]:
    """The entries of two trees, paired by name."""
    others = iter(second)
    other = next(others, None)
    for entry in first:
        name = entry[0]
        while other and other[0] < name:
            yield None, other
            other = next(others, None)
        if other and other[0] == name:
            yield entry, other
            other = next(others, None)
        else:
            yield entry, None
    while other:
        yield None, other
        other = next(others, None)


def _file(name: str, found: FileInfo) -> Entry:
    return Entry(name, "file", found.size, found.mtime, found.version, found.mode, found.changed)


def _is_ours(name: str) -> bool:
    return name.startswith(_HIDDEN) and is_scratch(name)


def _as_steps(paths: Iterable[str]) -> "_Steps":
    top: _Steps = {}
    for path in paths:
        *folders, name = path.split("/")
        steps: _Steps | None = top
        for folder in folders:
            steps = None if steps is None else steps.setdefault(folder, {})
        if steps is not None:
            steps[name] = None
    return top
