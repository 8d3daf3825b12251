"""The files that a copy makes, each as the ranges of sources that fill it."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self, cast

from shuttle.errors import InputError, ShuttleError, UsageError
from shuttle.sizes import KIB, MIB
from shuttle.storage import Checksum, Location, Source
from shuttle.storage.store import in_parallel

_PARQUET = b"PAR1"


class SourceRange(NamedTuple):
    """A range of a file, or of bytes that shuttle adds."""

    source: Source | bytes
    offset: int
    length: int


@dataclass(frozen=True)
class CopyOutput:
    target: Location
    spans: tuple[SourceRange, ...]

    @classmethod
    def copy_of(cls, source: Source, target: Location) -> Self:
        return cls(target, (SourceRange(source, 0, source.size),))

    @property
    def size(self) -> int:
        return length_of(self.spans)

    @property
    def sources(self) -> list[Source]:
        return [span.source for span in self.spans if isinstance(span.source, Source)]

    @property
    def is_copied_by_server(self) -> bool:
        return bool((source := self.original) and self.target.store.can_copy(source))

    @property
    def original(self) -> Source | None:
        """The file that this is an exact copy of, if there is one."""
        source, _, length = self.spans[0]
        is_whole = len(self.spans) == 1 and isinstance(source, Source) and source.size == length
        return cast(Source, source) if is_whole else None


class Link(NamedTuple):
    """A symbolic link to make."""

    target: Location
    to: str


class FolderMode(NamedTuple):
    """The mode of a folder; or unless it `is_exact`, the most that a new one may allow."""

    folder: Location
    mode: int
    is_exact: bool
    group: int | None = None  # as in `Attributes`


class FileResult(NamedTuple):
    """The checksum of a file that was copied, or why it was not. `path` is its target's."""

    path: str
    checksum: str = ""
    error: ShuttleError | None = None

    @classmethod
    def failed(cls, target: Location, error: ShuttleError) -> Self:
        error.__traceback__ = error.__context__ = error.__cause__ = None  # they hold its buffers
        return cls(target.path, error=error)


class CopyPart(NamedTuple):
    """Part `number` of the large output `file`. Its bytes count towards `checksum`."""

    file: int
    number: int
    spans: tuple[SourceRange, ...]
    checksum: Checksum | None

    @property
    def size(self) -> int:
        return length_of(self.spans)


@dataclass(frozen=True)
class LargeOutput:
    """An output that is staged, and written in one part or more."""

    output: CopyOutput
    part_size: int
    checksum: Checksum | None

    def parts(self, file: int) -> list[CopyPart]:
        spans = cut(self.output.spans, self.part_size)
        return [CopyPart(file, number, each, self.checksum) for number, each in enumerate(spans)]


@dataclass(frozen=True)
class CopyLayout:
    small: list[CopyOutput]
    large: list[LargeOutput]

    @property
    def parts(self) -> int:
        return len(self.small) + sum(-(-each.output.size // each.part_size) for each in self.large)


def length_of(spans: Sequence[SourceRange]) -> int:
    return spans[0].length if len(spans) == 1 else sum(span.length for span in spans)


def cut(spans: Iterable[SourceRange], size: int) -> Iterator[tuple[SourceRange, ...]]:
    """The same bytes in parts of `size`. Only the last is shorter, and none is empty."""
    part: list[SourceRange] = []
    room = size
    for source, offset, length in spans:
        while step := min(length, room):
            part.append(SourceRange(source, offset, step))
            offset, length, room = offset + step, length - step, room - step
            if not room:
                yield tuple(part)
                part, room = [], size
    if part:
        yield tuple(part)


def joined(sources: Sequence[Source], header: int) -> tuple[SourceRange, ...]:
    """All of `sources` in order. The first `header` lines of each are kept only once."""
    filled = [source for source in sources if source.size]
    if len(filled) < 2:
        return tuple(SourceRange(source, 0, source.size) for source in filled or sources[:1])
    _refuse_parquet(filled)
    if not header:
        return tuple(SourceRange(source, 0, source.size) for source in filled)
    spans = []
    ends = in_parallel(partial(_ends, header), filled)
    for place, (source, (head, ends_line)) in enumerate(zip(filled, ends, strict=True)):
        if head.splitlines() != ends[0][0].splitlines():
            raise InputError(
                f"the header of {source.location} differs from that of {filled[0].location}"
            )
        start = len(head) if place else 0
        spans.append(SourceRange(source, start, source.size - start))
        if not ends_line and start < source.size and place + 1 < len(filled):
            newline = b"\r\n" if head.endswith(b"\r\n") else b"\n"
            spans.append(SourceRange(newline, 0, len(newline)))
    return tuple(spans)


def _ends(lines: int, source: Source) -> tuple[bytes, bool]:
    """The first `lines` lines of a file, and whether its last line is ended."""
    for length in (16 * KIB, 4 * MIB):
        start = bytes(source.read(0, length))
        head = re.match(rb"(?:[^\n]*\n){%d}" % lines, start)
        if head or len(start) == source.size:
            return head[0] if head else start, source.read(source.size - 1) == b"\n"
    raise InputError(f"the header of {source.location} does not end within 4 MiB")


def _refuse_parquet(sources: Sequence[Source]) -> None:
    # By both of its ends, as the parts that `--no-concat` made of one Parquet file may be joined.
    named = (each for each in sources if each.location.name.lower().endswith((".parquet", ".parq")))
    suspect = next(named, sources[0])
    if suspect.read_ranges([(0, 4), (max(suspect.size - 4, 0), 4)]) == [_PARQUET] * 2:
        raise UsageError(
            f"{suspect.location} is Parquet, and Parquet files joined end to end cannot be read; "
            "copy the folder without --concat"
        )
