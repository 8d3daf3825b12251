"""What differs between a folder and its copy. Only that is kept, however many files they hold."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from xxhash import xxh3_64_intdigest

from shuttle import storage
from shuttle.errors import InputError, ShuttleError, StoreError, UsageError
from shuttle.storage import FileInfo, Location, Source
from shuttle.storage.attributes import ANY_MODE, privacy_mask
from shuttle.storage.errors import not_found
from shuttle.storage.local import sharing_group
from shuttle.storage.search import Filter
from shuttle.storage.store import in_parallel
from shuttle.storage.trees import Entry, Tree, side_by_side
from shuttle.system import get_note
from shuttle.transfer.compare import Comparer, origin_of
from shuttle.transfer.manifest import Manifest
from shuttle.transfer.options import CopyOptions
from shuttle.transfer.outputs import CopyOutput, FileResult, FolderMode, Link
from shuttle.transfer.unchanged import UnchangedFiles

_COMPARED_AT_ONCE = 1000


@dataclass
class Changes:
    """What a copy has to do."""

    destination: Location
    options: CopyOptions
    manifest: Manifest | None = None
    outputs: list[CopyOutput] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)
    empty_folders: list[Location] = field(default_factory=list)
    modes: list[FolderMode] = field(default_factory=list)
    extra_files: list[Location] = field(default_factory=list)
    extra_folders: list[Location] = field(default_factory=list)
    failures: list[FileResult] = field(default_factory=list)
    skipped: int = 0
    links_met: set[str] = field(default_factory=set)  # paths in a destination on a server

    @property
    def comparer(self) -> Comparer:
        return Comparer(self.options.keeping, self.options.checksum, self.options.dry_run)

    @property
    def targets(self) -> list[Location]:
        files, links = (each.target for each in self.outputs), (each.target for each in self.links)
        return [*files, *links, *self.empty_folders]

    def name_of(self, path: str) -> str:
        """How reports and manifests name a path at the destination."""
        top = self.destination.path.rstrip("/")
        return path[len(top) + 1 :] if path != top else self.destination.name

    def fail(self, target: Location, error: ShuttleError) -> None:
        if not self.options.keep_going:
            raise error
        self.failures.append(FileResult.failed(target, error))

    def are_current(self, pairs: list[tuple[CopyOutput, Source]]) -> list[bool]:
        """Whether each of the copies that exist is the output that it stands for."""
        comparer = self.comparer
        return in_parallel(lambda pair: comparer.is_current(*pair), pairs, _threads(pairs))

    def skip(self, pairs: list[tuple[CopyOutput, Source]]) -> None:
        self.skipped += len(pairs)
        if manifest := self.manifest:
            comparer = self.comparer

            def add(pair: tuple[CopyOutput, Source]) -> None:
                name, size = self.name_of(pair[0].target.path), pair[1].size
                try:
                    manifest.add(name, "skipped", size, comparer.checksum(*pair))
                except (InputError, StoreError) as error:
                    manifest.add(name, "skipped", size, error=error)

            in_parallel(add, pairs, _threads(pairs))


class FolderWalk:
    """Adds one source folder to `changes`. If it `compares`, it lists the copy beside it."""

    def __init__(
        self, changes: Changes, folder: Location, mode: int | None, top: Location, compares: bool
    ) -> None:
        self.files: list[Source] = []
        """Those to copy; and but for a sync, which may have millions, those that are skipped."""
        self.count = self.size = 0
        self.versions = 0
        """A sum of digests, which changes when any file does."""
        self._changes, self._options = changes, changes.options
        self._folder, self._mode, self._top, self._compares = folder, mode, top, compares
        options = self._options
        self._filter = Filter(options.include, options.exclude) if options.is_filtered else None
        self._unseen = set(options.only or ())
        self._doubtful: list[tuple[CopyOutput, Source]] = []
        self._last_folder: Entry | None = None  # which may turn out to be empty
        self._lacking: list[str] = []  # the copy's folders above this point that may be extra
        self._uncertain: set[str] = set()  # names at and under which nothing is deleted
        # Folders whose copies are open, with their masks and any one group that those let in.
        self._private: list[tuple[str, int, int | None]] = []
        self._linked: set[str] = set()  # paths in the copy that the source's links lead to
        wants = self._filter.wants if self._filter else None
        self._unchanged = UnchangedFiles(folder, top, options.keeping.preserve, wants)

    def run(self) -> None:
        options, folder, top = self._options, self._folder, self._top
        first_mode = len(self._changes.modes)
        enters = Filter((), options.exclude).wants if options.exclude else None
        only = options.only
        sources = Tree(folder, self._reads_through, enters, only, self._unlisted, options.delete)
        # What cannot be listed of the copy is made again, which tells whether that matters.
        unlisted = self._unlisted if options.delete else lambda *_: None
        there = storage.file_info(top) if self._compares else None
        copies = Tree(top, self._follows, enters, only, unlisted, options.is_sync)
        old_top = Entry("", "folder", mode=there.mode) if there else None
        self._add_folder(Entry("", "folder", mode=self._mode), old_top)
        wants, is_noted = self._filter and self._filter.wants, self._quick_test()
        url, preserve = str(folder).rstrip("/") + "/", ",".join(options.keeping.preserve)
        keeps_all, unchanged = not options.is_sync, self._unchanged
        if is_noted and folder.is_local and only is None and not keeps_all:
            sources = replace(sources, sifts=unchanged.sift_source)
            copies = replace(copies, sifts=unchanged.sift_copy)
        for entry, copy in side_by_side(sources, copies if there else ()):
            if entry is None:
                assert copy
                self._add_extra(copy)
                continue
            if self._private:
                entry = self._as_private(entry)
            name, kind, size, _, version, mode, changed = entry
            if self._last_folder or self._unseen or self._lacking:
                self._note_seen(name)
            if kind != "file":
                self._add_other(entry, copy)
            elif not wants or wants(name):
                self.count += 1
                self.size += size
                origin = origin_of(url + name, version, mode, changed, preserve)
                self.versions += int(origin, 16)
                if keeps_all:
                    self.files.append(entry.source(folder))
                if copy and is_noted and is_noted(entry, copy, origin):
                    self._changes.skipped += 1
                else:
                    self._add_file(entry, copy)
        self.count += unchanged.count
        self.size += unchanged.size
        self.versions += unchanged.origins
        self._changes.skipped += unchanged.count
        self._note_seen(None)
        self._compare()
        for name in sorted(self._unseen):
            self._changes.fail(top / name, not_found(folder / name))
        if options.is_filtered or options.only is not None:
            self._drop_unused_modes(first_mode)
        if self._linked:
            self._spare_linked()

    def _quick_test(self) -> Callable[[Entry, Entry, str], bool] | None:
        """For a copy on disk, a test of its note that builds no object."""
        options, store = self._options, self._top.store
        if not self._top.is_local or options.checksum or self._changes.manifest:
            return None
        start, seal = self._top.path.rstrip("/") + "/", store.seal
        any_mode = "mode" not in options.preserve

        def is_noted(entry: Entry, copy: Entry, origin: str) -> bool:
            is_like = copy.kind == "file" and (any_mode or entry.mode == copy.mode)
            return is_like and get_note(start + copy.name).startswith(seal(origin, copy.version))

        return is_noted

    def _reads_through(self, name: str, is_folder: bool) -> bool:
        """Whether a link in the source is followed."""
        if not self._folder.is_local:
            return True
        if "links" in self._options.preserve:
            return False
        if self._options.delete and self._top.is_local:
            real, top = map(os.path.realpath, ((self._folder / name).path, self._top.path))
            if f"{real}/".startswith(f"{top}/"):
                self._linked.add(self._top.path + real[len(top) :])
        return True

    def _spare_linked(self) -> None:
        """What a link in the source leads to is part of the source, wherever it lies."""
        for extras in (self._changes.extra_files, self._changes.extra_folders):
            extras[:] = [e for e in extras if not self._linked & {e.path, *folders_above([e.path])}]

    def _follows(self, name: str, is_folder: bool) -> bool:
        """A `cp` writes through a link at the destination, if the source has that kind there."""
        if self._options.replaces_links:
            if not self._top.is_local:
                self._changes.links_met.add((self._top / name).path)
            return False
        there = storage.file_info(self._folder / name)
        return there is not None and there.is_folder == is_folder

    def _unlisted(self, name: str, error: ShuttleError) -> None:
        if not name:
            raise error
        self._changes.fail(self._top / name, error)

    def _note_seen(self, name: str | None) -> None:
        if (last := self._last_folder) and (name is None or not name.startswith(last.name)):
            self._changes.empty_folders.append(self._target(last.name))
        self._last_folder = None
        self._close_lacking(name)
        self._lacking.clear()  # S3 has no folders, but this is a key below them
        while name and self._unseen:
            self._unseen.discard(name)
            name = name.rpartition("/")[0]

    def _add_file(self, entry: Entry, copy: Entry | None) -> None:
        source = entry.source(self._folder)
        try:
            output = CopyOutput.copy_of(source, self._target(entry.name))
        except (InputError, UsageError) as error:
            self._changes.fail(entry.source(self._top).location, error)
            return
        if copy and copy.kind == "file" and copy.size == entry.size:
            self._doubtful.append((output, copy.source(self._top)))
            if len(self._doubtful) >= _COMPARED_AT_ONCE:
                self._compare()
        else:
            self._add_output(output)

    def _compare(self) -> None:
        pairs, self._doubtful = self._doubtful, []
        verdicts = self._changes.are_current(pairs)
        self._changes.skip([pair for pair, same in zip(pairs, verdicts, strict=True) if same])
        for (output, _), same in zip(pairs, verdicts, strict=True):
            if not same:
                self._add_output(output)

    def _add_output(self, output: CopyOutput) -> None:
        self._changes.outputs.append(output)
        if self._options.is_sync:
            self.files += output.sources

    def _add_other(self, entry: Entry, copy: Entry | None) -> None:
        changes = self._changes
        if entry.kind == "folder":
            self._add_folder(entry, copy)
        elif entry.kind == "other":
            self._uncertain.add(entry.name.rstrip("/"))
        elif not self._filter or self._filter.wants(entry.name):
            self.count += 1
            self.versions += xxh3_64_intdigest(repr(entry).encode())
            if not (copy and copy.kind == "link" and copy.version == entry.version):
                changes.links.append(Link(self._target(entry.name), entry.version))
                return
            changes.skipped += 1
            if changes.manifest:
                changes.manifest.add(entry.name, "skipped")

    def _add_folder(self, entry: Entry, copy: Entry | None) -> None:
        options, mode = self._options, entry.mode
        mask = privacy_mask(mode, is_folder=True)
        if not self._top.has_folders or not self._folder.has_folders:
            if "mode" in options.preserve and mask != ANY_MODE:  # only its files can keep that
                self._private.append((entry.name, mask, None))
            return
        is_asked_for = options.only is None or (entry.name and self._is_listed(entry.name[:-1]))
        if is_asked_for and not (copy or options.is_filtered):
            self._last_folder = entry
        group = sharing_group(entry.source(self._folder).location, mask, self._top)
        is_foreign = _lacks_group(self._top, entry.name, group)
        if mode is not None and "mode" in options.preserve:
            # Its owner must be able to fill it, now and in the next run.
            if not copy or copy.mode != mode | 0o700 or is_foreign:
                exact = FolderMode(self._target(entry.name), mode | 0o700, True, group)
                self._changes.modes.append(exact)
        elif mask != ANY_MODE:
            target = self._target(entry.name)
            if not copy:
                self._changes.modes.append(FolderMode(target, mask, False, group))
            there = copy if self._compares else _seen(target)
            if there and (there.mode or 0) & (0o011 if is_foreign else ~mask & 0o111):
                self._private.append((entry.name, mask, group))
        if copy and copy.kind == "folder" and not self._private:
            self._unchanged.paired = entry.name

    def _as_private(self, entry: Entry) -> Entry:
        """A file that a folder kept private is so itself, where that folder's copy is open."""
        self._private = [each for each in self._private if entry.name.startswith(each[0])]
        for _, mask, group in self._private if entry.kind == "file" else ():
            # The copy gets the file's group, which may be one that the folder shut out.
            allowed = 0o700 if _lacks_group(self._folder, entry.name, group) else mask
            entry = entry._replace(mode=(entry.mode or 0) & allowed)
        return entry

    def _is_listed(self, name: str) -> bool:
        while name and name not in (self._options.only or ()):
            name = name.rpartition("/")[0]
        return bool(name)

    def _add_extra(self, copy: Entry) -> None:
        name = copy.name.rstrip("/")
        if not self._options.delete or copy.kind == "other":
            return
        if self._filter and not self._filter.wants(name):
            return
        above = name
        while self._uncertain:
            if above in self._uncertain:
                return
            if not above:
                break
            above = above.rpartition("/")[0]
        self._close_lacking(copy.name)
        if copy.kind == "folder":
            self._lacking.append(copy.name)
        else:
            self._changes.extra_files.append(copy.source(self._top).location)

    def _close_lacking(self, name: str | None) -> None:
        """The folders that `name` is not in are extra. Inner ones come first."""
        while self._lacking and (name is None or not name.startswith(self._lacking[-1])):
            self._changes.extra_folders.append(self._top / self._lacking.pop()[:-1])

    def _drop_unused_modes(self, first: int) -> None:
        """With a filter, a folder is made only for what goes in it."""
        changes = self._changes
        used = folders_above(each.path for each in changes.targets)
        changes.modes[first:] = [each for each in changes.modes[first:] if each.folder.path in used]

    def _target(self, name: str) -> Location:
        if self._top.has_folders:  # where `a//b` and `a/./b` are `a/b`
            plain = "/".join(step for step in name.split("/") if step not in ("", "."))
            if plain != name.rstrip("/") and self._compares and ".." not in plain.split("/"):
                self._refuse_same_target(name, plain)
            name = plain
        return self._top / name if name else self._top

    def _refuse_same_target(self, name: str, plain: str) -> None:
        """The other may be skipped, and then no later check would see the two."""
        if storage.file_info(self._folder / plain):
            first, second, target = self._folder / plain, self._folder / name, self._top / plain
            raise UsageError(f"{first} and {second} would both be copied to {target}")


def _lacks_group(top: Location, name: str, group: int | None) -> bool:
    """Whether there is a `group`, and what is at `name` on disk is not known to have it."""
    try:
        return group is not None and os.stat(f"{top.path}/{name}").st_gid != group
    except OSError:
        return True


def _seen(folder: Location) -> FileInfo | None:
    with suppress(InputError, StoreError):  # writing there will tell whether that matters
        return storage.file_info(folder)
    return None


def folders_above(paths: Iterable[str]) -> set[str]:
    found: set[str] = set()
    for path in paths:
        while (path := os.path.dirname(path)) not in found:
            found.add(path)
    return found


def _threads(pairs: list[tuple[CopyOutput, Source]]) -> int:
    """Small files on a disk leave no wait to overlap."""
    places = (each for output, copy in pairs[:1] for each in (copy, *output.sources))
    is_quick = all(each.location.is_local for each in places)
    return 1 if is_quick and sum(copy.size for _, copy in pairs) < len(pairs) << 18 else 16
