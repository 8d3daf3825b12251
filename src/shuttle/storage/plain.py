"""Any other store that fsspec knows, through the calls that all of them have."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Any

import fsspec

from shuttle.errors import ShuttleError, UsageError
from shuttle.storage.errors import reading, too_short, writing
from shuttle.storage.location import Location
from shuttle.storage.renaming import RenamingStore
from shuttle.storage.store import Buffer, FileInfo, as_bytes

_TIMES = ("mtime", "LastModified", "last_modified", "updated", "modify", "created")
_VERSIONS = ("generation", "ETag", "etag", *_TIMES)


class PlainStore(RenamingStore):
    def __init__(self, root: Location) -> None:
        super().__init__(root)
        options = {"use_listings_cache": False, **root.options}
        login, query = options.pop("login", ""), options.pop("query", "")
        self._origin = f"{root.scheme}://{login}{login and '@'}{root.host}"
        self._query = query and f"?{query}"
        try:
            self._files = fsspec.url_to_fs(f"{self._origin}/", **options)[0]
        except Exception as error:
            raise UsageError(f"cannot use {root}: {self._without_secrets(error)}") from None

    def info(self, location: Location) -> FileInfo | None:
        with reading(location), suppress(FileNotFoundError), self._as_os_errors():
            return _describe(location, self._files.info(self._path(location)))
        return None

    def children(self, folder: Location) -> Iterator[FileInfo]:
        entries, path = [], self._path(folder)
        with reading(folder), suppress(FileNotFoundError), self._as_os_errors():
            entries = self._files.ls(path, detail=True)
        for entry in entries:
            name = entry["name"].rstrip("/")
            if name != path.rstrip("/"):
                yield _describe(folder / name.rpartition("/")[2], entry)

    def read_into(self, file: Location, offset: int, view: memoryview, version: str | None) -> None:
        with reading(file), self._as_os_errors():
            data = self._files.cat_file(self._path(file), start=offset, end=offset + len(view))
        if version is not None:
            self.check_version(file, version)
        if len(data) < len(view):
            raise too_short(file, offset + len(view))
        if len(data) > len(view):
            raise UsageError(f"cannot read {file} in ranges: its server only sends all of it")
        view[:] = data

    def create(
        self, file: Location, buffers: Iterable[Buffer], private: bool, block_size: int | None
    ) -> None:
        with writing(file), self._as_os_errors(), self._files.open(self._path(file), "wb") as out:
            for buffer in buffers:
                out.write(as_bytes(buffer))

    def rename(self, old: Location, new: Location) -> None:
        with writing(new), self._as_os_errors():
            if type(self._files).mv is fsspec.AbstractFileSystem.mv:  # that one expands wildcards
                self._files.cp_file(self._path(old), self._path(new))
                self._files.rm_file(self._path(old))
            else:
                self._files.mv(self._path(old), self._path(new))

    def remove(self, file: Location) -> None:
        with writing(file), suppress(FileNotFoundError), self._as_os_errors():
            self._files.rm_file(self._path(file))

    def remove_tree(self, folder: Location) -> None:
        found = self.info(folder)
        if found and not found.is_folder:
            self.remove(folder)
        elif found:
            for child in list(self.children(folder)):
                self.remove_tree(child.location)
            with suppress(OSError), self._as_os_errors():  # it may have gone with its last file
                self._files.rmdir(self._path(folder))

    def make_folder(self, folder: Location, private: bool) -> None:
        with writing(folder), self._as_os_errors():
            self._files.makedirs(self._path(folder), exist_ok=True)

    def _path(self, location: Location) -> str:
        return str(self._files._strip_protocol(f"{self._origin}{location.path}{self._query}"))

    @contextmanager
    def _as_os_errors(self) -> Iterator[None]:
        """Each of fsspec's stores lets through the errors of its own library."""
        try:
            yield
        except (ShuttleError, FileNotFoundError):
            raise
        except NotImplementedError:
            raise PermissionError(f"{self.root.scheme}:// cannot do that") from None
        except Exception as error:
            kind = PermissionError if isinstance(error, PermissionError) else OSError
            raise kind(self._without_secrets(error)) from None

    def _without_secrets(self, error: Exception) -> str:
        message = str(error) or type(error).__name__
        for value in self.root.options.values():
            if value and isinstance(value, str):
                message = message.replace(value, "***")
        return message


def _describe(location: Location, entry: Mapping[str, Any]) -> FileInfo:
    size, is_folder = entry.get("size"), entry["type"] == "directory"
    if size is None and not is_folder:
        raise UsageError(f"cannot read {location} in ranges: its server does not tell its size")
    mark = next(filter(None, map(entry.get, _VERSIONS)), "")
    mtime = _seconds(next(filter(None, map(entry.get, _TIMES)), 0))
    # One store gives the same time in different forms when it lists and when it is asked.
    mark = mtime if isinstance(mark, datetime | float) else mark
    return FileInfo(location, size or 0, mtime, f"{size}-{mark}", is_folder)


def _seconds(moment: datetime | str | float) -> float:
    with suppress(ValueError):
        moment = datetime.fromisoformat(moment) if isinstance(moment, str) else moment
        return moment.timestamp() if isinstance(moment, datetime) else float(moment)
    return 0.0
