"""Cutting the inputs into chunks of whole records, and reading one."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from shuttle.errors import InputError
from shuttle.kernels.jit import Bytes, Offsets
from shuttle.kernels.scratch import SLACK
from shuttle.settings.sections import LatencySettings
from shuttle.sizes import KIB, MIB, format_size
from shuttle.sorting.cells.evidence import Evidence
from shuttle.sorting.inputs import Input, RecordError
from shuttle.sorting.kernels.csv import Dialect, follow_quotes
from shuttle.storage import Source
from shuttle.storage.prefetch import FileRange, PrefetchedSource, Prefetcher

LARGEST_RECORD = 256 * MIB
LARGEST_CHUNK = 512 * MIB

_LOOK_AHEAD = 4 * KIB
_PIECE = MIB  # stays in cache from being read to being sorted
_REMOTE_PIECE = 16 * MIB  # worth a request


@dataclass(frozen=True)
class Framing:
    """Where records end: after any byte of `endings`, or else every `size` bytes.

    `closing` ends a file's last record if nothing does; by default, the first ending. With a
    `delimiter`, records are rows in which quotes can hide an ending: see `quoting.py`. The
    rest is their `Dialect`.
    """

    endings: bytes = b""
    size: int = 1
    closing: bytes = b""
    delimiter: int | None = None
    quotes: bool = True
    escapes: bool = False
    spaces: bool = False

    @property
    def dialect(self) -> Dialect:
        assert self.delimiter is not None
        return Dialect(self.delimiter, self.endings[0], -self.quotes, self.escapes, self.spaces)

    @property
    def is_table(self) -> bool:
        """Whether records are rows of CSV or lines of JSON."""
        return bool(self.closing)

    def piece_size(self, chunk_size: int) -> int:
        """Bytes to read at a time. A piece of a table costs many calls, so it is larger."""
        return min(max(chunk_size // 8 * self.is_table, _PIECE), 4 * _PIECE)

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
    """The records of an input that begin in `[start, end)`. If `exact`, one begins there."""

    input: Input
    start: int
    end: int
    exact: bool = False


@dataclass(frozen=True, order=True)
class Origin:
    """From `position` on, a loaded chunk holds the file `name` from `offset`.

    Its rows have yet to gain any `added`: see `Input`.
    """

    position: int
    name: str
    offset: int
    added: bytes | None = None


@dataclass(frozen=True)
class Loaded:
    """Whole records, each with its ending, in `data[:size]`. `data` is writable and has slack.

    Where bytes were put into the records, `shifts` has the position after each group of them, and
    how many were put in up to there. `origins` know nothing of them.
    """

    data: Bytes
    size: int
    origins: tuple[Origin, ...] = ()
    evidence: Evidence = field(default_factory=Evidence)
    shifts: tuple[Offsets, Offsets] | None = None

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

    def as_read(self, positions: Offsets) -> Offsets:
        """Where bytes were before any were put in."""
        if self.shifts is None:
            return positions
        after, moved = self.shifts
        return positions - moved[after.searchsorted(positions, "right") - 1]

    def locate(self, position: int) -> tuple[str, int]:
        """The file and the offset that a byte came from."""
        position = int(self.as_read(np.array([position]))[0])
        after = bisect.bisect_right(self.origins, position, key=lambda origin: origin.position)
        origin = self.origins[after - 1] if after else Origin(0, "the sample", 0)
        return origin.name, origin.offset + position - origin.position


class Work(Protocol):
    """What one sort task reads."""

    @property
    def size(self) -> int: ...

    @property
    def is_local(self) -> bool: ...

    @property
    def spans(self) -> list[FileRange]:
        """What to read ahead."""

    def through(self, sources: Sequence[Source]) -> "Work":
        """This work, to be read from the stand-ins for its `spans`."""

    def pieces(self, framing: Framing, evidence: Evidence) -> Iterator[Loaded]:
        """The records, a few at a time. Each piece is valid until the next is taken."""


@dataclass(frozen=True)
class Chunk:
    """Work that is part of a large file, or several small ones."""

    slices: tuple[Slice, ...]

    @property
    def size(self) -> int:
        return sum(each.end - each.start for each in self.slices)

    @property
    def spans(self) -> list[FileRange]:
        """What reading each slice will take, but for the rest of a long last record."""
        return [
            FileRange(
                each.input.source,
                max(each.start - 1, each.input.start),
                min(each.end + _LOOK_AHEAD, each.input.end),
            )
            for each in self.slices
        ]

    @property
    def is_local(self) -> bool:
        return all(each.input.source.location.is_local for each in self.slices)

    def through(self, sources: Sequence[Source]) -> "Chunk":
        pairs = zip(self.slices, sources, strict=True)
        slices = tuple(replace(s, input=replace(s.input, source=new)) for s, new in pairs)
        return replace(self, slices=slices)

    def pieces(self, framing: Framing, evidence: Evidence) -> Iterator[Loaded]:
        fetched = [
            s for each in self.slices if isinstance(s := each.input.source, PrefetchedSource)
        ]
        if self.is_local or any(source.is_ahead for source in fetched):
            yield from self._read(framing, framing.piece_size(self.size), evidence)
        elif fetched or (self.size <= _REMOTE_PIECE and len(self.slices) == 1):
            yield from self._read(framing, _REMOTE_PIECE, evidence)
        else:  # outside a job, where no worker has begun on it
            with Prefetcher(LatencySettings.load(), threads=1).fetch(self.spans) as sources:
                yield from self.through(sources).pieces(framing, evidence)

    def load(self, framing: Framing) -> Loaded:
        """All the records at once."""
        return next(self._read(framing, self.size + LARGEST_CHUNK, Evidence()), Loaded.of(b""))

    def _read(self, framing: Framing, step: int, evidence: Evidence) -> Iterator[Loaded]:
        step = max(step // framing.size, 1) * framing.size
        buffer = _Buffer(min(step, self.size) + _LOOK_AHEAD, framing)
        for part in self.slices:
            while part.start < part.end:
                part = buffer.append(part, min(part.end, part.start + step - buffer.size))
                if buffer.size >= step:
                    yield buffer.take(evidence)
        if buffer.size:
            yield buffer.take(evidence)


def split(inputs: Sequence[Input], framing: Framing, chunk_size: int) -> Iterator[Chunk]:
    """Chunks of about `chunk_size` bytes, in input order."""
    chunk_size = max(chunk_size // framing.size, 1) * framing.size
    slices: list[Slice] = []
    room = chunk_size
    for each in inputs:
        start = each.start
        each = replace(each, moved=()) if each.moved else each  # only the client numbers lines
        while start < each.end:
            end = min(start + room, each.end)
            slices.append(Slice(each, start, end))
            room -= end - start
            start = end
            if not room:
                yield Chunk(tuple(slices))
                slices, room = [], chunk_size
    if slices:
        yield Chunk(tuple(slices))


def long_record(file: Input, offset: int) -> InputError:
    return InputError(
        f"{file.name}: the record around offset {offset} is longer than the "
        f"limit of {format_size(LARGEST_RECORD)}; is this the right --format?"
    )


def cut_record(file: Input, end: int, extra: int, size: int) -> InputError:
    """For a file of records of `size` bytes that has `extra` more."""
    return InputError(
        f"{file.name}: the record at offset {end - extra} has {extra} bytes, "
        f"not {size}; is the file cut short, or --record-size wrong?"
    )


class _Buffer:
    """Gathers whole records in `data[first:end]`."""

    def __init__(self, capacity: int, framing: Framing) -> None:
        self._data = np.empty(capacity + SLACK, np.uint8)
        self._first = self._end = 0
        self._origins: list[Origin] = []
        self._framing = framing

    @property
    def size(self) -> int:
        return self._end - self._first

    def take(self, evidence: Evidence) -> Loaded:
        loaded = Loaded(self._data[self._first :], self.size, tuple(self._origins), evidence)
        self._first, self._end, self._origins = 0, 0, []
        return loaded

    def append(self, part: Slice, stop: int) -> Slice:
        """Add the records of `part` that begin before `stop`. Returns the rest."""
        framing, file, base = self._framing, part.input, self._end
        if not framing.endings:
            self._origins.append(Origin(self.size, file.name, part.start))
            file.source.read_into(part.start, self._extend(stop - part.start))
            return Slice(file, stop, part.end)

        # Only a chunk's first slice starts mid-file. The byte before shows if a record does too.
        unsure = part.start > file.start and not part.exact
        shift = part.start - unsure - base  # from a position here to an offset in the file
        self._read_to(file, shift, stop + _LOOK_AHEAD)
        if unsure:
            first = framing.next_start(self._data, base, stop - 1 - shift)
            if first is None:
                self._end = base
                return Slice(file, stop, part.end)
            self._first = base = first
        self._origins.append(Origin(base - self._first, file.name, base + shift, file.added))
        end = self._record_end(file, shift, stop - 1 - shift)
        while part.exact and end + shift < part.end and self._ends_in_quotes(base, end):
            stop = min(2 * end - base + shift, part.end)
            self._read_to(file, shift, stop)
            end = self._record_end(file, shift, stop - 1 - shift)
        self._end = end
        return Slice(file, end + shift, part.end, exact=True)

    def _record_end(self, file: Input, shift: int, position: int) -> int:
        """The end of the line that holds `position`, reading on as far as it takes."""
        searched = position
        while (end := self._framing.next_start(self._data, searched, self._end)) is None:
            searched = self._end
            if searched - position > LARGEST_RECORD:
                raise long_record(file, position + shift)
            if searched + shift < file.end:
                self._read_to(file, shift, 2 * searched - position + shift + _LOOK_AHEAD)
            else:
                closing = self._framing.closing or self._framing.endings[:1]
                closing = closing.removeprefix(self._data[searched - 1 : searched].tobytes())
                self._extend(len(closing))[:] = list(closing)
        return end

    def _ends_in_quotes(self, start: int, end: int) -> bool:
        if self._framing.delimiter is None:
            return False
        return follow_quotes(self._data[start:], end - start, self._framing.dialect, 0)[2]

    def _read_to(self, file: Input, shift: int, offset: int) -> None:
        read = self._end + shift
        file.source.read_into(read, self._extend(max(min(offset, file.end) - read, 0)))

    def _extend(self, count: int) -> Bytes:
        """`count` more bytes, to be filled in."""
        if self._end + count + SLACK > len(self._data):
            grown = np.empty((self._end + count) * 5 // 4 + SLACK, np.uint8)
            grown[: self._end] = self._data[: self._end]
            self._data = grown
        self._end += count
        return self._data[self._end - count : self._end]
