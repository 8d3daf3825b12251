"""Finds the unchanged files of a sync between disks a folder at a time, with no object for each."""

import os
from collections.abc import Callable
from contextlib import ExitStack

from shuttle.storage import Location
from shuttle.storage.local import version_of
from shuttle.system import get_note
from shuttle.transfer.compare import origin_of


class UnchangedFiles:
    """Gives both `Tree`s their `sifts`. The copy's must list a folder before the source's does."""

    def __init__(
        self,
        source: Location,
        copy: Location,
        preserve: tuple[str, ...],
        wants: Callable[[str], bool] | None,
    ) -> None:
        self.count = self.size = self.origins = 0
        """Of the files found: how many, their bytes, and the sum of their origins."""
        self.paired: str | None = None
        """The folder that both trees have, and are about to list."""
        self._source, self._copy, self._preserve, self._wants = source, copy, preserve, wants
        self._found: dict[str, set[str]] = {}

    def sift_copy(self, prefix: str, folder: int) -> set[str] | None:
        if prefix != self.paired:
            return None
        with ExitStack() as stack:
            try:
                source = os.open(f"{self._source.path}/{prefix}", os.O_RDONLY | os.O_DIRECTORY)
            except OSError:  # which the source's own listing tells of
                return None
            stack.callback(os.close, source)
            names = os.listdir(folder)
            wanted = [n for n in names if self._wants(prefix + n)] if self._wants else names
            self._found = {prefix: (found := self._noted(prefix, wanted, source, folder))}
        return set() if len(found) == len(names) else set(names) - found

    def sift_source(self, prefix: str, folder: int) -> set[str] | None:
        found = self._found.pop(prefix, None)
        return set(os.listdir(folder)) - found if found else None

    def _noted(self, prefix: str, names: list[str], source: int, copy: int) -> set[str]:
        """Those whose copy has a note that fits both. That of a link or a folder never does."""
        url, path = (f"{str(top).rstrip('/')}/{prefix}" for top in (self._source, self._copy))
        preserve, seal, stat = ",".join(self._preserve), self._copy.store.seal, os.lstat
        any_mode, found, size, origins = "mode" not in preserve, set(), 0, 0
        for name in names:
            try:
                ours = stat(name, dir_fd=source)
                theirs = stat(name, dir_fd=copy)
            except OSError:
                continue
            mode = ours.st_mode & 0o777
            origin = origin_of(url + name, version_of(ours), mode, ours.st_ctime_ns, preserve)
            is_like = any_mode or mode == theirs.st_mode & 0o777
            if is_like and get_note(path + name).startswith(seal(origin, version_of(theirs))):
                found.add(name)
                size += ours.st_size
                origins += int(origin, 16)
        self.count += len(found)
        self.size += size
        self.origins += origins
        return found
