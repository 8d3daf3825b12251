"""The whole copy: begin the large outputs, move files and parts, check, publish, and delete."""

import secrets
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

from shuttle import cancel, storage
from shuttle.errors import InputError
from shuttle.jobs import Attempt, Stage, StageResult
from shuttle.jobs.plan import ExpectedStage
from shuttle.jobs.recipe import job_kind
from shuttle.storage import AccessError, Location, Source, Staged
from shuttle.storage.attributes import Attributes
from shuttle.storage.checksum import crc_text
from shuttle.storage.errors import damaged, unchecked
from shuttle.storage.local import make_link
from shuttle.storage.store import in_parallel, scratch_prefix
from shuttle.transfer.compare import Keeping, checksum_of
from shuttle.transfer.layout import batches
from shuttle.transfer.mover import FILE_ERRORS, Moved, Mover, Throttle
from shuttle.transfer.outputs import (
    CopyLayout,
    CopyOutput,
    CopyPart,
    FileResult,
    FolderMode,
    LargeOutput,
    Link,
)

T = TypeVar("T")
Stages: TypeAlias = Generator[Stage, StageResult, Any]

_FILES_A_TASK = 16  # to begin or to publish
_DELETIONS_A_TASK = 1000
_ROUNDS = 4


class HiddenFiles(NamedTuple):
    """The journal's record of a copy's hidden files: their mark, and the folders they may be in."""

    owner: str
    folders: tuple[Location, ...]
    failures: tuple[FileResult, ...] = ()  # of the folders that were to be made


class CopyResult(NamedTuple):
    notes: tuple[str, ...] = ()
    files: tuple[FileResult, ...] = ()
    """Those that failed; and for a manifest, the others too."""
    has_deleted: bool = False


@dataclass(frozen=True)
class CopyPlan:
    # First, as a journal files credentials under the first location that has them, and the
    # command that resumes is sure to name these again.
    named: tuple[Location, ...]
    layout: CopyLayout
    empty_folders: tuple[Location, ...]
    markers: tuple[Location, ...]
    block_size: int | None
    slots: int
    requests: int
    rate: float | None  # bytes a second, for each worker
    verify: bool = True
    keeping: Keeping = field(default_factory=Keeping)
    keep_going: bool = False
    checksums: bool = False
    modes: tuple[FolderMode, ...] = ()
    links: tuple[Link, ...] = ()
    old_links: tuple[Location, ...] = ()
    linked_folders: tuple[Location, ...] = ()
    extra_files: tuple[Location, ...] = ()
    extra_folders: tuple[Location, ...] = ()  # inner ones first

    def stages(self) -> Stages:
        """The result is a `CopyResult`."""
        large, keep_going = self.layout.large, self.keep_going
        stage = Stage("prepare", partial(prepare, keep_going), [self._preparation()], undo=discard)
        (hidden,) = (yield stage).values
        results, staged = list(hidden.failures), dict[int, Staged]()
        task: Callable[..., Any]
        if large:
            task = partial(begin, hidden.owner, self.block_size, self.keeping, keep_going)
            begun = yield Stage("begin", task, _in_groups(large), undo=abort)
            staged = {n: each for n, each in enumerate(_joined(begun)) if isinstance(each, Staged)}
            results += (each for each in _joined(begun) if isinstance(each, FileResult))
        throttle = Throttle(self.rate) if self.rate else None
        how = self.verify, self.keeping, keep_going, self.checksums
        mover = Mover(hidden.owner, staged, self.block_size, self.requests, throttle, *how)
        moved, notes = yield from self._move_until_intact(mover, results)
        if staged:
            failed = {each.path for each in results if each.error}
            ready = [
                (each, None if each.location.path in failed else moved[file], large[file].output)
                for file, each in staged.items()
            ]
            task = partial(publish, keep_going, self.checksums)
            results += _joined((yield Stage("publish", task, _in_groups(ready))))
        incomplete = {each.path.rpartition("/")[0] for each in results if each.error}
        markers = [each for each in self.markers if each.parent.path not in incomplete]
        task = partial(finish, keep_going, markers, self.links)
        results += _joined((yield Stage("finish", task, [hidden])))
        if incomplete or not (self.extra_files or self.extra_folders):
            return CopyResult(notes, tuple(results))
        if groups := _in_groups(self.extra_files, _DELETIONS_A_TASK):
            results += _joined((yield Stage("delete", partial(delete, keep_going), groups)))
        if self.extra_folders:
            yield Stage("delete-folders", delete_folders, [self.extra_folders])
        return CopyResult(notes, tuple(results), True)

    def outline(self) -> list[ExpectedStage]:
        large = self.layout.large
        needed = {
            "prepare": True,
            "begin": large,
            "copy": large or self.layout.small,
            "publish": large,
            "finish": True,
            "delete": self.extra_files,
            "delete-folders": self.extra_folders,
        }
        return [ExpectedStage(n, n if n == "copy" else "") for n, is_so in needed.items() if is_so]

    def _preparation(self) -> "Preparation":
        staging = {each.output.target.parent: None for each in self.layout.large}
        others = [each.target.parent for each in self.layout.small if each.target.has_folders]
        others += [*self.linked_folders, *(each.target.parent for each in self.links)]
        return Preparation(
            (*self.markers, *self.old_links),
            self.modes,
            tuple(staging),
            self.empty_folders,
            tuple(staging | dict.fromkeys(others)),
        )

    def _move_until_intact(self, mover: Mover, results: list[FileResult]) -> Stages:
        """Move everything, and then again each file that fails its source's checksum."""
        large = self.layout.large
        moved: dict[int, list[Moved]] = {}
        digests: dict[int, bytes] = {}
        notes: list[str] = []
        doubtful, small = list(mover.staged), self.layout.small
        for round in range(_ROUNDS):
            pieces: list[CopyOutput | CopyPart]
            pieces = [part for file in doubtful for part in large[file].parts(file)]
            if not (tasks := list(batches(pieces + small, self.slots))):
                break
            sizes = [sum(piece.size for piece in task) for task in tasks]
            result = yield Stage(
                f"copy-{round + 1}" if round else "copy", mover, tasks, "copy", sizes
            )
            results += (each for each in _joined(result) if isinstance(each, FileResult))
            failed = {each.path for each in results if each.error}
            moved |= {file: [] for file in doubtful}
            for part in sorted((p for p in _joined(result) if isinstance(p, Moved)), key=_number):
                moved[part.file].append(part)
            whole = (file for file in doubtful if large[file].output.target.path not in failed)
            before = digests
            digests = {file: b"".join(part.digests for part in moved[file]) for file in whole}
            doubtful, small = [], []
            for file, read in digests.items():
                if not (promised := large[file].checksum) or promised.matches(read):
                    continue
                if promised.guessed and read == before.get(file):
                    notes.append(unchecked(large[file].output.sources[0].location))
                else:
                    doubtful.append(file)
        for output in (large[file].output for file in doubtful):
            if not self.keep_going:
                raise damaged(output.sources[0].location)
            results.append(FileResult.failed(output.target, damaged(output.sources[0].location)))
        return moved, tuple(notes)


class Preparation(NamedTuple):
    to_remove: tuple[Location, ...]
    modes: tuple[FolderMode, ...]  # outer ones first
    to_stage_in: tuple[Location, ...]
    empty_folders: tuple[Location, ...]
    to_record: tuple[Location, ...]


def prepare(keep_going: bool, attempt: Attempt, work: Preparation) -> HiddenFiles:
    def restrict(folder: Location, mode: int, is_exact: bool, group: int | None) -> None:
        attempt.check()
        if (is_new := not storage.file_info(folder)) or is_exact:
            folder.store.make_folder(folder, private=is_new and mode == 0o700)
            attributes = Attributes(mode=mode) if is_exact else Attributes(mask=mode)
            folder.store.set_attributes(folder, replace(attributes, group=group))

    def make(folder: Location) -> FileResult | None:
        return _guarded(keep_going, folder, partial(storage.make_folder, folder))

    in_parallel(storage.remove_file, work.to_remove)
    results = [_guarded(keep_going, each.folder, partial(restrict, *each)) for each in work.modes]
    results += in_parallel(make, work.empty_folders)
    in_parallel(
        make, [each for each in work.to_stage_in if each.has_folders]
    )  # or their files fail
    return HiddenFiles(secrets.token_hex(8), work.to_record, tuple(filter(None, results)))


def begin(
    owner: str,
    block_size: int | None,
    keeping: Keeping,
    keep_going: bool,
    attempt: Attempt,
    files: Sequence[LargeOutput],
) -> list[Staged | FileResult]:
    begun: dict[int, Staged | FileResult] = {}

    def stage(file: LargeOutput) -> Staged:
        attempt.check()
        whole, rest = divmod(file.output.size, file.part_size)
        sizes = [file.part_size] * whole + [rest] * bool(rest)
        target, token = file.output.target, f"{owner}:{attempt.id}"
        attributes = keeping.attributes(file.output, is_staged=True)
        return storage.stage(
            target, token, len(sizes), sizes, block_size=block_size, attributes=attributes
        )

    def begin_one(number: int) -> None:
        file = files[number]
        begun[number] = _guarded(keep_going, file.output.target, partial(stage, file))

    try:
        in_parallel(begin_one, range(len(files)))
    except BaseException:
        abort(list(begun.values()))
        raise
    return [begun[number] for number in range(len(files))]


def publish(
    keep_going: bool,
    checksums: bool,
    attempt: Attempt,
    files: Sequence[tuple[Staged, list[Moved] | None, CopyOutput]],
) -> list[FileResult] | None:
    """A file with no parts has failed, and is aborted."""

    def publish_one(staged: Staged, parts: list[Moved] | None, output: CopyOutput) -> Any:
        attempt.check()
        if parts is None:
            return staged.abort()
        try:
            in_parallel(Source.check_unchanged, output.sources)
            staged.publish([part.receipt for part in parts])
        except FILE_ERRORS:
            if keep_going:  # else the task may be tried again
                staged.abort()
            raise
        if not checksums:
            return None
        if all(part.crc for part in parts):
            return FileResult(output.target.path, crc_text(b"".join(part.crc for part in parts)))
        made = storage.file_info(output.target)  # by the server
        return made and FileResult(output.target.path, checksum_of(Source.of(made)))

    results = in_parallel(
        lambda file: _guarded(keep_going, file[0].location, partial(publish_one, *file)), files
    )
    return list(filter(None, results))


def finish(
    keep_going: bool,
    markers: Sequence[Location],
    links: Sequence[Link],
    attempt: Attempt,
    hidden: HiddenFiles,
) -> list[FileResult] | None:
    discard(hidden)  # what a worker left as it died, or a run before this one
    token = f"{hidden.owner}:{attempt.id}"
    in_parallel(lambda marker: storage.put_file(marker, [], token=token), markers)
    # Last, so that no file of this copy is written through one.
    made = (_guarded(keep_going, e.target, partial(make_link, *e, token)) for e in links)
    return list(filter(None, made))


def delete(keep_going: bool, attempt: Attempt, files: Sequence[Location]) -> list[FileResult]:
    store = files[0].store
    try:
        store.delete(files)
    except FILE_ERRORS:
        if not keep_going:
            raise
        each = in_parallel(lambda f: _guarded(True, f, partial(store.delete, [f])), files)
        return list(filter(None, each))
    return []


def delete_folders(attempt: Attempt, folders: Sequence[Location]) -> None:
    for folder in folders:
        attempt.check()
        folder.store.remove_if_empty(folder)


@cancel.shielded()
def abort(begun: Sequence[Staged | FileResult]) -> None:
    in_parallel(lambda each: each.abort(), [each for each in begun if isinstance(each, Staged)])


def discard(hidden: HiddenFiles) -> None:
    def discard_in(folder: Location) -> None:
        with suppress(AccessError, InputError):  # keys that may only add objects; or no folder
            folder.store.discard_all(folder, scratch_prefix(hidden.owner))

    in_parallel(discard_in, hidden.folders)


job_kind("cp", {"abort": abort, "discard": discard}, CopyResult | None)(CopyPlan)


def _guarded(keep_going: bool, target: Location, call: Callable[[], T]) -> T | FileResult:
    try:
        return call()
    except FILE_ERRORS as error:
        if not keep_going:
            raise
        return FileResult.failed(target, error)


def _joined(result: StageResult) -> list[Any]:
    return [each for task in result.values for each in task or ()]


def _in_groups(items: Sequence[T], size: int = _FILES_A_TASK) -> list[Sequence[T]]:
    return [items[at : at + size] for at in range(0, len(items), size)]


def _number(part: Moved) -> int:
    return part.receipt.index
