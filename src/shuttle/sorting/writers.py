"""Turns merged records into the bytes of output files.

A file is written in parts, one for each key range. Or, where files are cut by size or count, it is
joined from segments: a few megabytes of rows each, encoded before it is known which file they fit.
"""

import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from shuttle.buffers import joined, new_bytes
from shuttle.kernels.jit import Bytes, Offsets
from shuttle.kernels.scratch import SLACK
from shuttle.sizes import GIB, MIB
from shuttle.sorting.chunks import Loaded, Work
from shuttle.sorting.compression import CODECS
from shuttle.sorting.formats.base import Format
from shuttle.sorting.formats.numbers import Numbers
from shuttle.sorting.output import Output
from shuttle.storage import Buffer

if TYPE_CHECKING:
    from shuttle.sorting.formats.csv import Csv
    from shuttle.sorting.formats.parquet.format import Parquet


@dataclass(frozen=True)
class Texts:
    """Rows or cells, of which number i is `data[starts[i]:starts[i + 1]]`. `data` has slack."""

    data: Bytes
    starts: Offsets

    def __len__(self) -> int:
        return len(self.starts) - 1

    def slice(self, first: int, count: int) -> "Texts":
        return Texts(self.data, self.starts[first : first + count + 1])

    @classmethod
    def of(cls, texts: Sequence[bytes]) -> "Texts":
        return cls(Loaded.of(b"".join(texts)).data, np.cumsum([0, *map(len, texts)]))

    @property
    def nbytes(self) -> int:
        return int(self.starts[-1] - self.starts[0])

    @property
    def view(self) -> Bytes:
        return self.data[self.starts[0] : self.starts[-1]]


class OutputBatch(NamedTuple):
    """Some `rows`, as `Texts`, columns or an Arrow table, and the average bytes of one."""

    rows: Any
    row_size: float

    def cut(self, count: int) -> tuple["OutputBatch", "OutputBatch"]:
        """The first `count` rows, and the rest."""
        count, rows = min(count, len(self.rows)), self.rows
        first, rest = rows.slice(0, count), rows.slice(count, len(rows) - count)
        return self._replace(rows=first), self._replace(rows=rest)


class RecordWriter:
    """Writes records as they came in. A conversion's writer is a subclass."""

    largest_segment = 8 * MIB  # bytes of rows, before they are encoded

    def __init__(self, format: Format, header: bytes, output: Output, memory: int = GIB) -> None:
        """`memory` is for the rows that wait to be encoded."""
        self.format, self.header, self.output = format, header, output
        self.segment_size = min(self.largest_segment, max(memory, MIB))

    def part(
        self, records: Iterable[Bytes], first: bool, last: bool, threads: int = 1
    ) -> Generator[Buffer, None, Any]:
        """The bytes of the `first` or `last` part of the output, or of one between them.

        Returns what `trailer` needs to know of it. In a folder, each part is a whole file.
        """
        starts, ends = first or self.output.is_folder, last or self.output.is_folder
        summaries = []

        def written() -> Iterator[Buffer]:
            summaries.append((yield from self._written(records, starts, ends)))
            if last and self.output.footer:
                yield self.output.footer

        yield from self._encoded(written(), starts, ends, threads)
        return summaries[0]

    def trailer(self, summaries: Sequence[Any]) -> bytes:
        return self.format.trailer(summaries)

    def batches(self, records: Iterable[Bytes]) -> Iterator[OutputBatch]:
        """The records as rows that `segment` takes, which stay valid."""
        for piece in map(Loaded.of, records):
            rows = Texts(piece.data, record_starts(self.format, piece))
            yield OutputBatch(rows, rows.nbytes / len(rows))

    def batches_in(self, chunk: Work) -> Iterator[OutputBatch] | None:
        """`batches` of all of a chunk, if it has a quicker way to them than through records."""
        return None

    def segment(self, batches: Sequence[OutputBatch]) -> Buffer:
        return joined(self._encoded([batch.rows.view for batch in batches], False, False)).data

    @property
    def segment_overhead(self) -> int:
        """The bytes of a segment that a file has only once, however many it joins."""
        return 0

    def file(self, segments: Iterable[Buffer], last: bool) -> Iterator[Buffer]:
        """A whole file, which may be the `last` of the output."""
        yield from self._encoded([self.header], True, False)
        yield from segments
        # Numbers that share one line end it only here.
        ending = b"\n" * isinstance(self.format, Numbers) + self.output.footer * last
        if ending or self.output.bgzf:
            yield from self._encoded([ending], False, True)

    def _written(
        self, records: Iterable[Bytes], first: bool, last: bool
    ) -> Generator[Buffer, None, Any]:
        return self.format.write(records, self.header, first, last)

    def _encoded(
        self, buffers: Iterable[Buffer], first: bool, last: bool, threads: int = 1
    ) -> Iterable[Any]:
        """In the output's encoding and compression."""
        output = self.output
        codec = CODECS.get(".bgz" if output.bgzf else output.compression)
        buffers = output.encoding.encoded(buffers, first) if output.encoding else buffers
        return codec.write(buffers, threads, last) if codec else buffers


def record_starts(format: Format, piece: Loaded) -> Offsets:
    """Where records that were read or merged start, and where the last one ends."""
    framing = format.framing
    if format.rewrites_records:
        return cast("Parquet", format).row_starts(piece.data[: piece.size])
    if not framing.endings:
        return np.arange(0, piece.size + 1, framing.size)
    if framing.delimiter is not None:
        batches = cast("Csv", format).checked_rows(piece, [])
        starts = [batch.rows.starts[: len(batch.widths)].copy() for batch in batches]
        return np.concatenate([*starts, [piece.size]])
    return np.append(0, np.flatnonzero(piece.data[: piece.size] == framing.endings[0]) + 1)


def in_pieces(records: Iterable[Bytes], size: int) -> Iterator[Loaded]:
    """Buffers of records, joined until they have `size` bytes. Each is valid until the next."""
    data, filled = new_bytes(2 * size + SLACK), 0
    for buffer in records:
        if filled + len(buffer) + SLACK > len(data):
            data = np.resize(data, filled + len(buffer) + SLACK)
        data[filled : filled + len(buffer)] = buffer
        filled += len(buffer)
        if filled >= size:
            yield Loaded(data, filled)
            filled = 0
    if filled:
        yield Loaded(data, filled)


class Measured:
    """A part's buffers. Once they are taken, its `size` and `summary` are known."""

    def __init__(self, buffers: Iterable[Buffer]) -> None:
        self.size = 0
        self.summary: Any = None
        self._buffers = iter(buffers)

    def __iter__(self) -> Iterator[Buffer]:
        while True:
            try:
                buffer = next(self._buffers)
            except StopIteration as end:
                self.summary = end.value
                return
            self.size += len(buffer)
            yield buffer


def by_size(
    batches: Iterable[OutputBatch], size: Callable[[], float]
) -> Iterator[list[OutputBatch]]:
    """The batches, cut and gathered into lists of about `size()` bytes."""
    taken, room = list[OutputBatch](), size()
    for batch in batches:
        while len(batch.rows):
            first, batch = batch.cut(math.ceil(room / batch.row_size))
            taken.append(first)
            if (room := room - len(first.rows) * first.row_size) < 1:
                yield taken
                taken, room = [], size()
    if taken:
        yield taken
