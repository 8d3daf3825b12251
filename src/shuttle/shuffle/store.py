"""Where shuffles live in a store: their folders, sites and leases."""

import os
import re
import secrets
import socket
import stat
import tempfile
import time
from collections.abc import Container, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shuttle import storage
from shuttle.errors import StoreError
from shuttle.settings.caller import configured
from shuttle.shuffle.messages import Shuffle, check_name
from shuttle.storage import Location, leases
from shuttle.storage.errors import writing

_FOLDER = re.compile(r"shuttle-(.+)\.shuffle")
_LEASE = re.compile(r"epoch-(\d+)-.+")
_DASK_SCRATCH = re.compile(r"dask-scratch-space(-\d+)?")
_MARKER = "site"
_SITE_LENGTH = 16

LEASE_TERM = 600.0
"""Several times the longest that a live shuffle goes, by default, without renewing its lease."""


def default_store(worker_folder: str | None = None) -> Location:
    """Dask's `local-directory`, given the folder that a worker made under it.

    With none, Dask's `temporary-directory`, which is what `local-directory` defaults to.
    """
    named = configured("temporary-directory")
    chosen = Path(named).absolute() if named else None
    if worker_folder and worker_folder != os.devnull:
        # Dask deletes a worker's own folder, and the other workers of the host do not know it.
        chosen = Path(worker_folder).absolute().parent
        if _DASK_SCRATCH.fullmatch(chosen.name) and os.access(chosen.parent, os.W_OK):
            chosen = chosen.parent
    if chosen is None or chosen == Path(tempfile.gettempdir()):
        return temporary_folder()
    with suppress(OSError):  # as Dask would; if it fails, the first write says why
        chosen.mkdir(parents=True, exist_ok=True)
    return Location.parse(chosen)


def temporary_folder() -> Location:
    """The system's temporary folder; or `/var/tmp`, if only that one is on disk."""
    temporary, on_disk = Location.parse(tempfile.gettempdir()), Location.parse("/var/tmp")
    if storage.is_in_memory(temporary) and os.access(on_disk.path, os.W_OK):
        return temporary if storage.is_in_memory(on_disk) else on_disk
    return temporary


def store_root(store: str | None, options: Mapping[str, Any] | None = None) -> Location:
    """The root of `store`. Others may use it too, so each folder made in it must be private."""
    return default_store() if store is None else Location.parse(store, options)


def is_remote(shuffle: Shuffle) -> bool:
    """Whether the store that the master names for `shuffle` is something other than a disk."""
    store = shuffle.store or shuffle.settings.store
    return bool(store) and not store_root(store).is_local


def shuffle_folder(root: Location, id: str) -> Location:
    """The folder that holds all of a shuffle."""
    return root / f"shuttle-{check_name(id)}.shuffle"


def mark_site(folder: Location) -> None:
    """Give the folder a marker with a random id, unless it has one."""
    marker = folder / _MARKER
    found = storage.file_info(marker)
    if found is None or found.size != _SITE_LENGTH:  # a power cut may have emptied it
        site = secrets.token_hex(_SITE_LENGTH // 2)
        candidate = folder / f"site-{site}" if folder.is_local and not found else marker
        storage.write_file(candidate, [site.encode()])
        if candidate != marker:
            _claim(candidate, marker)


def read_site(folder: Location) -> str:
    """The id in the marker. All who see the same id share the folder."""
    site = bytearray(_SITE_LENGTH)
    # Not `read_file`, to which a rival's marker arriving at this moment would be an error.
    storage.read_into(folder / _MARKER, 0, site)
    return site.decode(errors="replace")


def _claim(candidate: Location, marker: Location) -> None:
    # Of workers that start together, the first wins. Where there are no links the last does, and
    # until their next probe the others think they are apart, which only costs a second copy.
    try:
        os.link(candidate.path, marker.path)
    except FileExistsError:
        pass
    except OSError:
        with suppress(OSError):
            os.replace(candidate.path, marker.path)
    storage.remove_file(candidate)


def renew_lease(folder: Location, epoch: int, worker: str) -> None:
    """Show sweepers that the shuffle is alive, which also shows that the store works."""
    lease, text = (
        folder / check_name(f"epoch-{epoch}-{worker}"),
        f"{epoch}\n{socket.gethostname()}".encode(),
    )
    storage.write_file(lease, [text])
    found = bytearray(len(text))
    storage.read_into(lease, 0, found)  # `read_file` would take a second request
    if found != text:
        raise StoreError(f"{lease} does not hold what was written to it")


def check_root(root: Location, worker: str) -> None:
    """Raise unless a shuffle could begin in `root`. Nothing is left there."""
    if root.is_local:
        folder = Path(root.path)
        with writing(root):  # a shuffle would make the folders that are missing
            nearest = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
            with tempfile.TemporaryFile(dir=nearest, buffering=0) as file:
                file.write(b"probe")
        return
    empty = shuffle_folder(root, f"probe-{worker}")  # so that a sweep finds it after a crash
    storage.make_private_folder(empty)
    renew_lease(empty, 0, worker)
    storage.remove_tree(empty)


def delete_folder(folder: Location, epoch: int) -> None:
    """Delete a shuffle, unless a later epoch has taken it over."""
    if _is_foreign(folder):
        return
    found = (_LEASE.fullmatch(file.location.name) for file in storage.list_files(folder))
    if all(int(lease[1]) <= epoch for lease in found if lease):
        storage.remove_tree(folder)


def _is_foreign(folder: Location) -> bool:
    """Whether `folder` is a link, or another user's."""
    try:
        found = os.lstat(folder.path) if folder.is_local else None
    except OSError:
        return False
    return bool(found and (found.st_uid != os.geteuid() or not stat.S_ISDIR(found.st_mode)))


@dataclass(frozen=True)
class _StoredShuffle(leases.Leased):
    folder: Location

    def __str__(self) -> str:
        return f"shuffle {self.folder}"

    def lease(self) -> leases.Lease:
        folder = self.folder
        if running := leases.is_locked(folder.path) if folder.is_local else None:
            return leases.Lease(running, time.time())
        files = storage.list_files(folder) or storage.list_files(folder, recursive=True)
        if running is False and any(map(_is_held_elsewhere, files)):
            running = None  # a lock on a shared folder shows only on its own host
        if folder.is_local and (itself := storage.file_info(folder)):
            files.append(itself)
        renewed = max((file.mtime for file in files), default=time.time())
        return leases.Lease(running, renewed, LEASE_TERM)

    def remove(self) -> None:
        storage.remove_tree(self.folder)


def _is_held_elsewhere(file: storage.FileInfo) -> bool:
    if not _LEASE.fullmatch(file.location.name):
        return False
    host = Path(file.location.path).read_text(errors="replace").partition("\n")[2]
    return host not in ("", socket.gethostname())


def sweep(
    root: Location, idle: float, live: Container[str] = (), dry_run: bool = False
) -> list[leases.Leftover]:
    """Remove the shuffles in `root` that have been dead for `idle` seconds, bar the `live` ids."""
    found = (
        _StoredShuffle(folder)
        for folder in root.store.starting_with(root, "shuttle-")
        if (name := _FOLDER.fullmatch(folder.name))
        if name[1] not in live and not _is_foreign(folder)
    )
    return leases.sweep(found, idle, dry_run)
