"""Chunks of compressed input, which tasks decompress as they read them.

A chunk is whole files, or a range of one that has many members. A range holds the members that
begin in it, and the lines whose preceding line ending is in those. Its task finds the first member
by its looks, and takes its first line to start outside quotes. The task of the range before checks
both, as it ends there, and raises if either is wrong. The file must then be read whole.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from shuttle.buffers import new_bytes
from shuttle.errors import InputError
from shuttle.kernels.scratch import SLACK
from shuttle.settings.sections import LatencySettings
from shuttle.sizes import KIB, MIB, format_size
from shuttle.sorting import chunks
from shuttle.sorting.cells.evidence import Evidence
from shuttle.sorting.chunks import LARGEST_RECORD, Chunk, Framing, Loaded, Origin
from shuttle.sorting.compression import Codec
from shuttle.sorting.inputs import MEMBER_BITS, Input, RecordError, packed_blocks
from shuttle.sorting.kernels.csv import follow_quotes
from shuttle.sorting.quoting import unclosed_quote
from shuttle.storage import Source
from shuttle.storage.prefetch import FileRange, PrefetchedSource, Prefetcher

_REMOTE_READ = 8 * MIB
_LOOK_AHEAD = 256 * KIB
_ROW = 4 * KIB


@dataclass(frozen=True)
class PackedRange:
    """The members of a compressed input that begin in `[start, end)` of its source."""

    input: Input
    start: int
    end: int

    @property
    def codec(self) -> Codec:
        assert self.input.packing
        return self.input.packing.codec

    @property
    def is_whole(self) -> bool:
        return (self.start, self.end) == (0, self.input.source.size)

    @property
    def size(self) -> int:
        """About how many bytes its records take."""
        file = self.input
        assert file.packing
        content = max(file.packing.size - file.start, not file.packing.is_exact)
        return -(-content * (self.end - self.start) // file.source.size)

    @property
    def span(self) -> FileRange:
        source = self.input.source
        return FileRange(source, self.start, min(self.end + _LOOK_AHEAD, source.size))

    def first_member(self) -> int | None:
        return self.start and self.codec.find_member(self.input.source, self.start, self.end)

    def lines(self, first: int, framing: Framing) -> Iterator[bytes]:
        """The content from the member at `first`, to the end of the line after the last member."""
        file, is_own = self.input, True
        source = file.source
        is_near = source.location.is_local or getattr(source, "is_ahead", False)
        step = MIB if is_near else _REMOTE_READ
        packed = packed_blocks(source, first, step, step)
        for each in self.codec.members(packed, file.name, source.size):
            if isinstance(each, int):
                if is_own and first + each >= self.end:
                    is_own = not self._is_next_range(first + each)
                    if not is_own:
                        yield b""
            elif is_own or not (ending := _ending(framing).search(each)):
                yield each
            else:
                yield each[: ending.end()]
                return
        if is_own:
            self._is_next_range(source.size)

    def _is_next_range(self, offset: int) -> bool:
        """Whether the task of a later range begins at `offset`, where a member does."""
        found = self.codec.find_member(self.input.source, self.end, offset + 1)
        if found not in (None, offset):
            raise InputError(f"{self.input.name} has no member at {found}, though it looks so")
        return found is not None


@dataclass(frozen=True)
class CompressedChunk:
    """Work that is several small compressed files, a large one, or a range of one."""

    ranges: tuple[PackedRange, ...]
    piece_size: int = MIB

    @property
    def size(self) -> int:
        return sum(each.size for each in self.ranges)

    @property
    def is_whole(self) -> bool:
        return all(each.is_whole for each in self.ranges)

    @property
    def is_size_exact(self) -> bool:
        return all(each.input.is_size_exact for each in self.ranges)

    @property
    def is_local(self) -> bool:
        return all(each.input.source.location.is_local for each in self.ranges)

    @property
    def spans(self) -> list[FileRange]:
        return [each.span for each in self.ranges]

    def through(self, sources: Sequence[Source]) -> "CompressedChunk":
        pairs = zip(self.ranges, sources, strict=True)
        ranges = (replace(each, input=replace(each.input, source=new)) for each, new in pairs)
        return replace(self, ranges=tuple(ranges))

    def pieces(self, framing: Framing, evidence: Evidence) -> Iterator[Loaded]:
        if not (self.is_local or isinstance(self.ranges[0].input.source, PrefetchedSource)):
            # Outside a job, where no worker has begun on it.
            with Prefetcher(LatencySettings.load(), threads=1).fetch(self.spans) as sources:
                yield from self.through(sources).pieces(framing, evidence)
            return
        piece = _Piece(max(self.piece_size // framing.size, 1) * framing.size, framing)
        for each in self.ranges:
            content = _Content(each, framing)
            while content.has_more:
                piece.fill(content)
                if piece.is_full:
                    yield piece.take(evidence)
        if piece.size:
            yield piece.take(evidence)


def split(
    inputs: Sequence[Input], framing: Framing, chunk_size: int
) -> Iterator[Chunk | CompressedChunk]:
    """Chunks of about `chunk_size` bytes, in input order. No compressed file is cut."""
    piece_size = min(chunk_size, framing.piece_size(chunk_size))
    for is_packed, group in itertools.groupby(inputs, lambda each: bool(each.packing)):
        if not is_packed:
            yield from chunks.split(list(group), framing, chunk_size)
            continue
        ranges, size = list[PackedRange](), 0
        for whole in (PackedRange(each, 0, each.source.size) for each in group):
            if ranges and size + whole.size > chunk_size:
                yield CompressedChunk(tuple(ranges), piece_size)
                ranges, size = [], 0
            if whole.size:
                ranges.append(whole)
                size += whole.size
        if ranges:
            yield CompressedChunk(tuple(ranges), piece_size)


def _ending(framing: Framing) -> re.Pattern[bytes]:
    return re.compile(b"[%s]" % re.escape(framing.endings))


class _Content:
    """The records of a range, as bytes. The next byte to be taken is at `offset`."""

    def __init__(self, packed: PackedRange, framing: Framing) -> None:
        self.file = packed.input
        first = packed.first_member()
        self.offset = (first or 0) << MEMBER_BITS
        self._blocks = iter(()) if first is None else packed.lines(first, framing)
        self._held = memoryview(b"")
        if first:
            self._skip_line(framing)
        else:
            self._skip_header()

    @property
    def has_more(self) -> bool:
        if not self._held:
            self._held = memoryview(next(filter(None, self._blocks), b""))
        return bool(self._held)

    def take(self, most: int) -> memoryview:
        """Some of the next bytes, or none at the end."""
        taken = self._held[:most] if self.has_more else self._held
        self._held, self.offset = self._held[len(taken) :], self.offset + len(taken)
        return taken

    def take_line(self, ending: re.Pattern[bytes]) -> tuple[memoryview, bool]:
        """Some of the rest of this line, and whether they end it."""
        found = ending.search(self._held) if self.has_more else None
        return self.take(found.end() if found else len(self._held)), bool(found)

    def put_back(self, data: bytes) -> None:
        self._held, self.offset = memoryview(data + self._held), self.offset - len(data)

    def _skip_line(self, framing: Framing) -> None:
        """The first line is the earlier range's. An empty block marks the end of our members."""
        for block in itertools.takewhile(bool, self._blocks):
            found = _ending(framing).search(block)
            self.offset += found.end() if found else len(block)
            if found:
                self._held = memoryview(block)[found.end() :]
                return
        self._blocks = iter(())

    def _skip_header(self) -> None:
        while self.offset < self.file.start and (block := next(self._blocks, None)) is not None:
            if not block:
                raise InputError(f"the header of {self.file.name} is longer than its first range")
            self._held = memoryview(block)[self.file.start - self.offset :]
            self.offset += len(block) - len(self._held)


class _Piece:
    """Gathers about `capacity` bytes of whole records."""

    def __init__(self, capacity: int, framing: Framing) -> None:
        self.size = 0
        self._data = new_bytes(capacity + _ROW + SLACK)
        self._capacity, self._framing = capacity, framing
        self._origins: list[Origin] = []

    @property
    def is_full(self) -> bool:
        return self.size >= self._capacity

    def take(self, evidence: Evidence) -> Loaded:
        loaded = Loaded(self._data, self.size, tuple(self._origins), evidence)
        self.size, self._origins = 0, []
        return loaded

    def fill(self, content: _Content) -> None:
        """Add records until this is full, or `content` is over."""
        file, framing, start = content.file, self._framing, self.size
        self._origins.append(Origin(start, file.name, content.offset, file.added))
        self._add_bytes(content, self._capacity - start)
        if not framing.endings:
            if extra := self.size % framing.size:
                raise chunks.cut_record(file, content.offset, extra, framing.size)
            return
        self._end_line(content)
        if framing.delimiter is not None:
            self._end_row(content, start)

    def _end_line(self, content: _Content) -> None:
        framing, start = self._framing, self.size
        is_ended = self._data[start - 1] in framing.endings
        while not is_ended:
            data, is_ended = content.take_line(_ending(framing))
            if not data:
                closing = framing.closing or framing.endings[:1]
                self._add(closing.removeprefix(self._data[self.size - 1 : self.size].tobytes()))
                return
            self._add(data)
            if self.size - start > LARGEST_RECORD:
                raise chunks.long_record(content.file, content.offset - self.size + start)

    def _end_row(self, content: _Content, start: int) -> None:
        """Go on to the end of the row, if the lines from `start` end within quotes."""
        origin, dialect, step = self._origins[-1], self._framing.dialect, _ROW
        _, opened, inside = follow_quotes(self._data[start:], self.size - start, dialect, 0)
        opened += start
        while inside:
            place, start = origin.offset + opened - origin.position, self.size
            if not content.has_more:
                raise unclosed_quote(origin.name, place)
            if start - self._capacity > LARGEST_RECORD:
                limit = format_size(LARGEST_RECORD)
                raise RecordError(origin.name, place, f"this quote is not closed within {limit}")
            self._add_bytes(content, step)
            self._end_line(content)
            row, opens, inside = follow_quotes(self._data[start:], self.size - start, dialect, -1)
            if row >= 0:
                read = content.offset - origin.offset + origin.position  # but for any closing
                content.put_back(self._data[start + row : read].tobytes())
                self.size = start + row
                return
            opened, step = opened if opens < 0 else start + opens, min(2 * step, 16 * MIB)

    def _add_bytes(self, content: _Content, count: int) -> None:
        while count and (data := content.take(count)):
            self._add(data)
            count -= len(data)

    def _add(self, data: bytes | memoryview) -> None:
        end = self.size + len(data)
        if end + SLACK > len(self._data):
            grown = np.empty(end * 5 // 4 + SLACK, np.uint8)
            grown[: self.size] = self._data[: self.size]
            self._data = grown
        self._data[self.size : end] = np.frombuffer(data, np.uint8)
        self.size = end
