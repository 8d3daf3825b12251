"""From the names that a user gives to the files to make. Every refusal comes before any write."""

import functools
import hashlib
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from shuttle import storage
from shuttle.errors import InputError, UsageError
from shuttle.storage import SUCCESS, AccessError, FileInfo, Location, Source
from shuttle.storage.search import DataFinder, Filter, natural_key
from shuttle.storage.store import in_parallel
from shuttle.storage.trees import Tree
from shuttle.transfer.changes import Changes, FolderWalk, folders_above
from shuttle.transfer.manifest import Manifest
from shuttle.transfer.options import CopyOptions
from shuttle.transfer.outputs import CopyOutput, cut, joined

_PART = re.compile(r"part-\d{5,}")
_FEW = 1000  # so many targets are asked for by name, as their folder may hold millions of others


@dataclass(frozen=True)
class NamedSource:
    """One source as it was named, and the files that it means."""

    location: Location
    files: list[Source]
    summary: str = ""
    """Stands for all the files of a folder, where `files` has only those to copy."""

    def describe(self, is_joined: bool) -> str:
        """Words that change when any of its files does."""
        if self.summary:
            return f"{self.location} ({self.summary})"
        files = (
            self.files
            if is_joined
            else sorted(self.files, key=lambda f: natural_key(f.location.path))
        )
        versions = repr([(file.relative, file.size, file.version) for file in files])
        return (
            f"{self.location} ({sum(file.size for file in files)} bytes, "
            f"version {hashlib.sha256(versions.encode()).hexdigest()[:16]})"
        )


@dataclass
class CopyRequest(Changes):
    found: list[NamedSource] = field(default_factory=list)
    markers: tuple[Location, ...] = ()  # empty files, written once all else is there
    old_links: tuple[Location, ...] = ()  # that a file or a folder takes the place of
    linked_folders: tuple[Location, ...] = ()  # that files are written in by way of a link
    notes: tuple[str, ...] = ()

    @property
    def size(self) -> int:
        return sum(output.size for output in self.outputs)

    @property
    def is_empty(self) -> bool:
        return not (self.targets or self.modes or self.extra_files or self.extra_folders)


def open_request(
    sources: Sequence[Location],
    destination: Location,
    into: bool,
    options: CopyOptions,
    manifest: Manifest | None = None,
) -> CopyRequest:
    """`into` says that `destination` was written as a folder, with a slash at its end."""
    request = CopyRequest(destination, options, manifest)
    _refuse_unkept(sources, destination, options)
    is_compared = False
    if options.concat:
        if into or ((there := _existing(destination)) and there.is_folder):
            raise UsageError(
                f"--concat makes one file, and {destination} is a folder; name the file"
            )
        join(request, sources)
    else:
        is_compared = _mirror(request, sources, into)
        _drop_unfinished(request)
    _follow_links(request)
    _refuse_clashes(request)
    if options.concat is False:
        _cut_into_parts(request)
    if options.skip_existing and not is_compared:
        _drop_unchanged(request)
    if request.extra_files:
        _spare_targets(request)
    return request


def join(request: CopyRequest, sources: Sequence[Location]) -> None:
    """Add the one output of `--concat`."""
    finder = DataFinder(Filter(request.options.include, request.options.exclude))
    request.found = [NamedSource(*each) for each in zip(sources, finder.find(sources), strict=True)]
    request.notes = finder.notes
    if not (files := [file for each in request.found for file in each.files]):
        raise InputError(f"there is no file to join in {sources[0]}")
    request.outputs = [CopyOutput(request.destination, joined(files, request.options.header))]


def _refuse_unkept(sources: Sequence[Location], top: Location, options: CopyOptions) -> None:
    for name in options.preserve:
        is_there = any(name in source.store.preserves for source in sources)
        if is_there and name not in top.store.preserves:
            raise UsageError(f"--preserve {name}: the store of {top} cannot keep that")


def _mirror(request: CopyRequest, sources: Sequence[Location], into: bool) -> bool:
    """Add a copy of each file. Gives whether those that are current are left out already."""
    destination, options, alone = request.destination, request.options, len(sources) == 1
    named = [None if storage.is_stream(each) else storage.file_info(each) for each in sources]
    is_tree = bool(alone and named[0] and named[0].is_folder)
    if not is_tree and (options.delete or options.only is not None):
        storage.find_sources(sources)  # which explains one that is missing
        raise UsageError(f"{'--delete' if options.delete else '--files-from'} needs one folder")
    there = _existing(destination)
    one_file = bool(alone and named[0] and not is_tree)
    if there and not there.is_folder and (into or not one_file or options.concat is False):
        if not any(named):
            storage.find_sources(sources)
        raise UsageError(f"{destination} is a file, and this copy needs a folder")
    is_exact = (
        one_file and not into and (not there or not there.is_folder or options.concat is False)
    )
    compares = is_tree and options.skip_existing and options.concat is None
    for source, found in zip(sources, named, strict=True):
        if found and found.is_folder:
            # A lone folder becomes the destination even if that exists, so a repeat does the same.
            top = destination if alone else destination / _real_path(source).rpartition("/")[2]
            _add_folder(request, found, top, compares)
        else:
            _add_files(request, source, found, is_exact)
    return compares


def _add_folder(request: CopyRequest, found: FileInfo, top: Location, compares: bool) -> None:
    folder, options = found.location, request.options
    if _is_inside(top, folder):
        raise UsageError(f"cannot copy {folder} into itself, at {top}")
    if options.is_sync and (_is_inside(folder, top) or (options.delete and _shows_in(folder, top))):
        raise UsageError(f"cannot sync {folder} to {top}, which holds it")
    walk = FolderWalk(request, folder, found.mode, top, compares)
    walk.run()
    if options.delete and not walk.count:
        which = "that passes --include and --exclude " * options.is_filtered
        raise InputError(
            f"there is no file {which}in {folder}, so --delete would empty {top}; nothing was "
            "deleted. If that is meant, remove it yourself"
        )
    summary = f"{walk.size} bytes, version {walk.versions % 2**64:016x}" * options.is_sync
    request.found.append(NamedSource(folder, walk.files, summary))


def _add_files(
    request: CopyRequest, name: Location, found: FileInfo | None, is_exact: bool
) -> None:
    """Add a file, or what a pattern matches."""
    top, wanted = request.destination, Filter(request.options.include, request.options.exclude)
    files = []
    try:
        files = [Source.of(found)] if found else storage.find_sources(name)
    except (InputError, AccessError) as error:
        request.fail(top / name.name, error)
    files = [file for file in files if wanted.wants(file.relative or file.location.name)]
    request.found.append(NamedSource(name, files))
    for file in files:
        steps = (file.relative or file.location.name).split("/")
        if top.has_folders:  # where `a//b` and `a/./b` are `a/b`
            steps = [step for step in steps if step not in ("", ".")]
        request.outputs.append(CopyOutput.copy_of(file, top if is_exact else top / "/".join(steps)))


def _drop_unfinished(request: CopyRequest) -> None:
    """Refuse the sources that are still being written."""
    try:
        for each in request.found:
            each.location.store.check_finished(each.files)
    except InputError:
        outputs, request.outputs = request.outputs, []
        for output in outputs:
            try:
                output.sources[0].location.store.check_finished(output.sources)
                request.outputs.append(output)
            except InputError as error:
                request.fail(output.target, error)


def _existing(destination: Location) -> FileInfo | None:
    try:
        return storage.file_info(destination)
    except AccessError:
        # Keys that may only add objects will do: to this very key, or below it.
        try:
            storage.check_writable(destination / "probe")
        except AccessError:
            storage.check_writable(destination)
        return None


def _real_path(location: Location) -> str:
    return os.path.realpath(location.path) if location.is_local else location.path


def _is_inside(inner: Location, folder: Location) -> bool:
    if not inner.store.is_same(folder.store):
        return False
    path = _real_path(inner)
    if inner.is_local and (inode := _inode(folder.path, os.stat)):
        # Not by name, for a second mount or a disk that ignores case.
        return inode in {_inode(each, os.stat) for each in (path, *folders_above([path]))}
    return f"{path}/".startswith(f"{_real_path(folder).rstrip('/')}/")


def _shows_in(folder: Location, top: Location) -> bool:
    """Whether `top` holds `folder`, though their store is spelled in two ways."""
    if not folder.path.startswith(f"{top.path.rstrip('/')}/"):
        return False
    files = (entry for entry in Tree(folder, failed=lambda *_: None) if entry.kind == "file")
    if not (first := next(files, None)):
        return False
    twin = storage.file_info(top.with_path(first.source(folder).location.path))
    return twin is not None and (twin.size, int(twin.mtime)) == (first.size, int(first.mtime))


def _follow_links(request: CopyRequest) -> None:
    """Find the links that writes would pass through."""
    top = request.destination
    if not (top.is_local or request.links_met):
        return
    is_link: Callable[[str], bool]
    is_link = os.path.islink if top.is_local else request.links_met.__contains__
    files = [each.target for each in request.outputs if is_link(each.target.path)]
    if not request.options.replaces_links or files == [top]:
        request.linked_folders = tuple({top.with_path(_real_path(f)).parent: 0 for f in files})
        return
    # These may be copies of links, and what they point to is not this copy's to change.
    folders = folders_above(each.path for each in request.targets)
    folders |= {each.path for each in (*request.empty_folders, *(m.folder for m in request.modes))}
    start, links = f"{top.path.rstrip('/')}/", set[str]()
    for path in sorted(folders | {file.path for file in files}):  # outer ones first
        if path.startswith(start) and is_link(path) and not links & folders_above([path]):
            links.add(path)
    request.old_links = tuple(map(top.with_path, sorted(links)))


def _refuse_clashes(request: CopyRequest) -> None:
    real_folder = functools.cache(os.path.realpath)

    def real(file: Location) -> tuple[str, str]:
        if not file.is_local:
            return "", file.path
        path = os.path.realpath(file.path) if os.path.islink(file.path) else file.path
        folder, _, name = path.rpartition("/")
        return real_folder(folder or "/"), name

    root, replaced = request.destination.with_path("/"), {e.path for e in request.old_links}
    nearby = (each for each in request.found if each.location.store.is_same(root.store))
    read = {real(file.location) for each in nearby for file in each.files}
    made: dict[str, CopyOutput] = {}
    for output in request.outputs:
        target = output.target
        if read and real(target) in read and not replaced & {target.path, *_above(target)}:
            raise UsageError(f"cannot copy onto {target}: it is one of the sources")
        if (other := made.setdefault(target.path, output)) is not output:
            first, second = (each.sources[0].location for each in (other, output))
            raise UsageError(f"{first} and {second} would both be copied to {target}")
    for link in request.links:
        if link.target.path in made:
            raise UsageError(f"{link.target} would be both a file and a link")
    if root.is_local and not request.options.replaces_links:
        _refuse_linked_targets(request, real)
    if root.has_folders:
        files = {*made, *(link.target.path for link in request.links)}
        for path in files & folders_above(files):
            raise UsageError(f"{root.with_path(path)} would be both a file and a folder")


def _refuse_linked_targets(request: CopyRequest, real: Callable[[Location], object]) -> None:
    """Links in the destination must not lead two files to one, of which one may be skipped."""
    pairs = [(each.sources[0].location, each.target) for each in request.outputs]
    if pairs and request.skipped:
        top, files = request.destination, request.found[0].files
        pairs += [(each.location, top.with_path(f"{top.path}/{each.relative}")) for each in files]
    writers: dict[object, tuple[Location, Location]] = {}
    for source, target in pairs:
        first, other = writers.setdefault(real(target), (source, target))
        if first is not source and real(first) != real(source):
            raise UsageError(
                f"{first} and {source} would both be copied to one file, as a link makes "
                f"{other} and {target} the same; remove the link"
            )


def _above(file: Location) -> set[str]:
    return folders_above([file.path])


def _cut_into_parts(request: CopyRequest) -> None:
    """Make each file a folder of parts."""
    wholes, request.outputs = request.outputs, []
    size = request.options.part_size or storage.limits(request.destination).usual_part
    for whole in wholes:
        parts = {
            f"part-{number:05}": spans
            for number, spans in enumerate(list(cut(whole.spans, size)) or [whole.spans])
        }
        for old in storage.list_files(whole.target):
            if _PART.fullmatch(old.location.name) and old.location.name not in parts:
                raise UsageError(
                    f"{old.location} would pass for a part of this copy; remove the old parts first"
                )
        request.outputs += [CopyOutput(whole.target / name, spans) for name, spans in parts.items()]
    request.markers = tuple(whole.target / SUCCESS for whole in wholes)


def _drop_unchanged(request: CopyRequest) -> None:
    outputs, markers = request.outputs, request.markers
    targets = [*(output.target for output in outputs), *markers]
    there = (
        in_parallel(storage.file_info, targets)
        if len(targets) <= _FEW
        else storage.list_files(request.destination, recursive=True)
    )
    copies = {f.location.path: Source.of(f) for f in there if f and not f.is_folder}
    replaced = {each.path for each in request.old_links}
    pairs = [
        (output, copies[output.target.path])
        for output in outputs
        if output.target.path in copies
        if not (replaced and replaced & {output.target.path, *_above(output.target)})
    ]
    current = {
        pair[0].target.path: pair
        for pair, is_current in zip(pairs, request.are_current(pairs), strict=True)
        if is_current
    }
    if markers:  # a folder of parts has no marker while any part is being replaced
        stale = {output.target.parent for output in outputs if output.target.path not in current}
        stale |= {marker.parent for marker in markers if marker.path not in copies}
        current = {
            path: pair for path, pair in current.items() if pair[0].target.parent not in stale
        }
        request.markers = tuple(marker for marker in markers if marker.parent in stale)
    request.outputs = [output for output in outputs if output.target.path not in current]
    request.skip(list(current.values()))


def _spare_targets(request: CopyRequest) -> None:
    """Nothing that this copy writes is extra, under whatever name the source has it."""
    written = {each.path for each in (*request.targets, *request.old_links)}
    if request.destination.is_local:
        # A disk that ignores case or accents takes `A` for `a`.
        links = {each.path for each in request.old_links}
        direct = (path for path in written if not (links and links & folders_above([path])))
        inodes = {_inode(path, os.lstat) for path in direct} - {None}
        extras = (each.path for each in request.extra_files)
        written |= {path for path in extras if _inode(path, os.lstat) in inodes}
    request.extra_files = [each for each in request.extra_files if each.path not in written]


def _inode(path: str, stat: Callable[[str], os.stat_result]) -> tuple[int, int] | None:
    try:
        found = stat(path)
    except OSError:
        return None
    return found.st_dev, found.st_ino
