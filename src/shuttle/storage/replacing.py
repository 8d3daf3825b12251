"""Replacing the files of an earlier output, so that the folder holds a whole output at all times.

The new files go in beside the old, under names that those don't have, and only then are the old
removed. Meanwhile the file `REPLACING` lists those that are no data: first the new, then the old.
A run that dies leaves that list, and the next one to read the folder goes by it.

One run at a time does this, and only if the folder is still as that run found it.
"""

import json
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Sequence

from shuttle.storage.claims import FolderClaim
from shuttle.storage.errors import AccessError, writing
from shuttle.storage.local import sync
from shuttle.storage.search import REPLACING, SUCCESS, not_data
from shuttle.storage.store import FileInfo, Location, Source, in_parallel, is_scratch

OldFiles = tuple[tuple[str, str], ...]  # the path within the folder, and the version

# As shuttle, Spark, Dask, Arrow, DuckDB and Hive name them.
_CODEC = r"(?:\.(?:gz|bgz|bz2|xz|zst|lz4|snappy|deflate))?"
_TABLE = rf"{_CODEC}\.(?:parquet|orc|csv|tsv|jsonl?|arrow|feather){_CODEC}"
_COUNTED = rf"(?:part[-.]|data_|[0-9a-f]{{32}}-)(?P<number>\d+){_TABLE}"
_DATA = rf"(?:part-\d{{5,}}(?:[-._][-.\w]+)?|0\d{{5}}_\d{{1,4}}(?:_copy_\d+)?{_CODEC}|{_COUNTED})"
_MARKERS = rf"{SUCCESS}|{REPLACING}|_(?:common_)?metadata|_(?:started|committed)_\d+"
_FOLDERS = r"(?:[^/=]+=[^/]*/)*"
_DATA_FILE = re.compile(_FOLDERS + _DATA)
_OUTPUT_FILE = re.compile(
    rf"{_FOLDERS}(?:(?P<checksum>\.)?(?:{_DATA}|{_MARKERS})(?(checksum)\.crc)"
    r"|[^/=]+=[^/]*_\$folder\$)"
)


def old_files(folder: Location) -> OldFiles:
    """The files to replace. A folder that holds anything but an output is refused."""
    found = {path: f for path, f in _listed(folder).items() if f.location.name != ".DS_Store"}
    names = {path: name for path in found if (name := _OUTPUT_FILE.fullmatch(path))}
    # Writers count from 0, and `data_2024.csv` is someone's own. A swap may have removed the first.
    counted = {path: int(name["number"]) for path, name in names.items() if name["number"]}
    own = counted.keys() - _hidden(folder) if all(counted.values()) else set()
    for path, file in found.items():
        is_linked = folder.is_local and path_within(folder, file.location) != path
        if is_linked or path not in names or path in own:
            why = "is behind a link" if is_linked else "does not look like part of an output"
            raise AccessError(
                f"cannot overwrite {folder}: {path} {why}, so nothing was deleted; move it, or "
                "write somewhere else"
            )
    return tuple((path, file.version) for path, file in sorted(found.items()))


def data_among(folder: Location, paths: Sequence[str]) -> list[str]:
    """Those of an output's files that hold its rows."""
    hidden = _hidden(folder)
    return [path for path in paths if _DATA_FILE.fullmatch(path) and path not in hidden]


def path_within(folder: Location, file: Location) -> str | None:
    """The path from `folder` to `file`, if that is inside it. Links to folders are followed."""
    if folder.is_local != file.is_local or not folder.store.is_same(file.store):
        return None
    resolve = os.path.realpath if folder.is_local else posixpath.normpath
    start = resolve(folder.path).rstrip("/") + "/"
    path = posixpath.join(resolve(file.parent.path), file.name)
    return path.removeprefix(start) if path.startswith(start) else None


def free_names(names: Sequence[str], old: OldFiles) -> list[str]:
    """The names, with a suffix such as that of `part-00000-1.csv` if an old file has any."""
    taken, free, number = {path for path, _ in old}, list(names), 0
    while not taken.isdisjoint(free):
        number += 1
        free = [re.sub(r"(\.[^/]*)?$", rf"-{number}\1", name, count=1) for name in names]
    return free


def replace_files(
    claim: FolderClaim,
    old: OldFiles,
    names: Sequence[str],
    sizes: Sequence[int],
    add: Callable[[Sequence[str]], None],
) -> None:
    """Put the files `names` in place of the `old`. Safe to repeat, from wherever it stopped.

    `add` makes each appear whole, under its name among the `free_names` that it is given. Where
    the store can rename, they then take their own.
    """
    folder = claim.folder
    if claim.is_open:
        with claim.locked():
            # In this order, as another attempt of this run may be at work.
            if _is_as_found(_listed(folder), old) or claim.has_begun:
                claim.begin()
                _swap(folder, old, names, sizes, add, claim.token)
                claim.close()
                return
    if claim.is_open or not _holds(_listed(folder), old, names, sizes):
        raise AccessError(
            f"cannot overwrite {folder}: its files were changed meanwhile, as by another run, so "
            "they were left as they are; run this again to replace them"
        )


def _is_as_found(there: dict[str, FileInfo], old: OldFiles) -> bool:
    """Files may have been added, but not by a run that replaces the folder."""
    is_kept = all(path in there and there[path].version == version for path, version in old)
    return is_kept and there.keys() & {SUCCESS, REPLACING} <= dict(old).keys()


def _holds(
    there: dict[str, FileInfo], old: OldFiles, names: Sequence[str], sizes: Sequence[int]
) -> bool:
    """Whether the new files are all there, under either of their names."""
    fresh = {path: file.size for path, file in there.items()}
    for path, version in old:
        if path in there and there[path].version == version:
            del fresh[path]
    files = zip(free_names(names, old), names, sizes, strict=True)
    return all(size in map(fresh.get, paths) for *paths, size in files)


def _swap(
    folder: Location,
    old: OldFiles,
    names: Sequence[str],
    sizes: Sequence[int],
    add: Callable[[Sequence[str]], None],
    token: str,
) -> None:
    store, passing, there = folder.store, free_names(names, old), _listed(folder)
    stale = [path for path, version in old if path in there and there[path].version == version]
    stale = [path for path in stale if path not in (SUCCESS, REPLACING)]

    def put(name: str, content: bytes) -> None:
        store.write(folder / name, [content], False, None, f"{token}:{os.urandom(8).hex()}")

    def hide(paths: Iterable[str]) -> None:
        put(REPLACING, json.dumps(sorted(paths)).encode())
        _sync(folder, [REPLACING], REPLACING)

    if not _holds(there, old, names, sizes):
        hide(_hidden(folder) | set(passing))
        store.remove(folder / SUCCESS)
        add(passing)
        _sync(folder, passing)
    if stale:
        hide(stale)
        in_parallel(lambda path: store.remove(folder / path), stale)
        _sync(folder, stale)
    store.remove(folder / REPLACING)
    if store.renames_folders:
        for path, name in zip(passing, names, strict=True):
            if path != name and store.info(folder / path):
                store.rename(folder / path, folder / name)
        for path in sorted(_folders(stale) - {""}, reverse=True):
            if not any(True for _ in store.children(folder / path)):
                store.remove_tree(folder / path)
    put(SUCCESS, b"")


def _listed(folder: Location) -> dict[str, FileInfo]:
    start = len(folder.path.rstrip("/")) + 1
    found = {file.location.path[start:]: file for file in folder.store.walk(folder)}
    return {path: f for path, f in found.items() if not any(map(is_scratch, path.split("/")))}


def _hidden(folder: Location) -> set[str]:
    found = folder.store.info(folder / REPLACING)
    return not_data(Source(found.location, found.size, found.version)) if found else set()


def _folders(paths: Iterable[str]) -> set[str]:
    """All folders on the way to the paths."""
    return {path[: step.start()] for path in paths for step in re.finditer("^|/", path)}


def _sync(folder: Location, paths: Iterable[str], *files: str) -> None:
    """On disk, let no power cut undo this step and keep the next."""
    for path in (*files, *_folders(paths)) if folder.is_local else ():
        place = os.path.join(folder.path, path)
        if os.path.exists(place):
            with writing(folder):
                sync(place)
