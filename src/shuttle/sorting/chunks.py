"""Cutting the inputs into chunks of whole records, and reading one."""

import bisect
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from shuttle.errors import InputError
from shuttle.sizes import KIB, MIB, format_size
from shuttle.sorting.cells.reading import Example
from shuttle.sorting.inputs import Input, RecordError
from shuttle.sorting.kernels.jit import Bytes
from shuttle.sorting.kernels.scratch import SLACK

LARGEST_RECORD = 256 * MIB
LARGEST_CHUNK = 512 * MIB

_LOOK_AHEAD = 4 * KIB


@dataclass(frozen=True)
class Framing:
    """Where records end: after any byte of `endings`, or else every `size` bytes.

    `closing` ends a file's last record if nothing does; by default, the first ending. With a
    `delimiter`, records are rows in which quotes can hide an ending: see `quoting.py`.
    """

    endings: bytes = b""
    size: int = 1
    closing: bytes = b""
    delimiter: int | None = None

    def next_start(self, data: Bytes, start: int, end: int) -> int | None:
        """The position after the first ending in `data[start:end]`."""
        step = _LOOK_AHEAD
        while start < end:
            window = data[start : min(start + step, end)].tobytes()
            if found := [at for ending in self.endings if (at := window.find(ending)) >= 0]:
                return start + min(found) + 1
            start += step
            step = min(2 * step, MIB)
        return None


@dataclass(frozen=True)
class Slice:
    """The records of an input that begin in `[start, end)`. If `exact`, they fill it."""

    input: Input
    start: int
    end: int
    exact: bool = False


@dataclass(frozen=True, order=True)
class Origin:
    """From `position` on, a loaded chunk holds the file `name` from `offset`."""

    position: int
    name: str
    offset: int


@dataclass
class Findings:
    """What reading some rows showed, besides their order.

    `spellings` has an example for each (key, kind of spelling). `present` has each key that some
    JSON line holds, and -1 if there was any line.
    """

    blank_rows: int = 0
    spellings: dict[tuple[int, str], Example] = field(default_factory=dict)
    present: set[int] = field(default_factory=set)

    @classmethod
    def joined(cls, parts: Iterable["Findings"]) -> "Findings":
        whole = cls()
        for part in parts:
            whole.blank_rows += part.blank_rows
            whole.spellings = part.spellings | whole.spellings
            whole.present |= part.present
        return whole


@dataclass(frozen=True)
class Loaded:
    """Whole records, each with its ending, in `data[:size]`. `data` is writable and has slack."""

    data: Bytes
    size: int
    origins: tuple[Origin, ...] = ()
    findings: Findings = field(default_factory=Findings)

    @classmethod
    def of(cls, records: bytes | Bytes, origins: tuple[Origin, ...] = ()) -> "Loaded":
        data = np.empty(len(records) + SLACK, np.uint8)
        data[: len(records)] = np.frombuffer(records, np.uint8)
        return cls(data, len(records), origins)

    @property
    def is_sample(self) -> bool:
        """A sample's records may be cut short, which is no error."""
        return not self.origins

    def error(self, position: int, problem: str) -> RecordError:
        return RecordError(*self.locate(position), problem)

    def locate(self, position: int) -> tuple[str, int]:
        """The file and the offset that a byte came from."""
        after = bisect.bisect_right(self.origins, position, key=lambda origin: origin.position)
        origin = self.origins[after - 1] if after else Origin(0, "the sample", 0)
        return origin.name, origin.offset + position - origin.position


@dataclass(frozen=True)
class Chunk:
    """The work of one sort task: part of a large file, or several small ones."""

    slices: tuple[Slice, ...]

    @property
    def size(self) -> int:
        return sum(each.end - each.start for each in self.slices)

    def load(self, framing: Framing) -> Loaded:
        buffer = _Buffer(self.size + len(self.slices) + _LOOK_AHEAD)
        origins = [_append_records(buffer, each, framing) for each in self.slices]
        return Loaded(buffer.data[buffer.first :], buffer.end - buffer.first, tuple(origins))


def split(inputs: Sequence[Input], framing: Framing, chunk_size: int) -> Iterator[Chunk]:
    """Chunks of about `chunk_size` bytes, in input order."""
    chunk_size = max(chunk_size // framing.size, 1) * framing.size
    slices: list[Slice] = []
    room = chunk_size
    for each in inputs:
        start = each.start
        while start < each.source.size:
            end = min(start + room, each.source.size)
            slices.append(Slice(each, start, end))
            room -= end - start
            start = end
            if not room:
                yield Chunk(tuple(slices))
                slices, room = [], chunk_size
    if slices:
        yield Chunk(tuple(slices))


class _Buffer:
    """Records in `data[first:end]`."""

    def __init__(self, capacity: int) -> None:
        self.data = np.empty(capacity + SLACK, np.uint8)
        self.first = self.end = 0

    def extend(self, count: int) -> Bytes:
        """`count` more bytes, to be filled in."""
        if self.end + count + SLACK > len(self.data):
            grown = np.empty(self.end + 2 * count + len(self.data) // 4 + SLACK, np.uint8)
            grown[: self.end] = self.data[: self.end]
            self.data = grown
        self.end += count
        return self.data[self.end - count : self.end]

    def close(self, framing: Framing) -> None:
        """End the last record of a file that does not."""
        closing = framing.closing or framing.endings[:1]
        closing = closing.removeprefix(self.data[self.end - 1 : self.end].tobytes())
        self.extend(len(closing))[:] = list(closing)


def _append_records(buffer: _Buffer, part: Slice, framing: Framing) -> Origin:
    source, name, base = part.input.source, part.input.name, buffer.end
    if part.exact or not framing.endings:
        source.read_into(part.start, buffer.extend(part.end - part.start))
        if framing.endings and buffer.data[buffer.end - 1] not in framing.endings:
            buffer.close(framing)
        return Origin(base, name, part.start)

    # Only a chunk's first slice starts mid-file. The byte before it tells if a record starts there.
    mid_file = part.start > part.input.start
    offset = part.start - mid_file
    read = min(part.end + _LOOK_AHEAD, source.size)
    source.read_into(offset, buffer.extend(read - offset))
    last = base + part.end - 1 - offset
    if mid_file:
        first = framing.next_start(buffer.data, base, last)
        if first is None:
            buffer.end = base
            return Origin(0, name, part.start)
        buffer.first = first

    searched = last
    while (end := framing.next_start(buffer.data, searched, buffer.end)) is None:
        searched = buffer.end
        if read - part.end > LARGEST_RECORD:
            raise InputError(
                f"{name}: the record around offset {part.end} is longer than the limit of "
                f"{format_size(LARGEST_RECORD)}; is this the right --format?"
            )
        if more := min(read - part.end, source.size - read):
            source.read_into(read, buffer.extend(more))
            read += more
        else:
            buffer.close(framing)
    buffer.end = end
    start = max(base, buffer.first)
    return Origin(start - buffer.first, name, offset + start - base)
