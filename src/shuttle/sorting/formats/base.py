"""What a format does: find records, and turn their keys into order-preserving bytes."""

import bisect
import codecs
import itertools
import os
import random
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from shuttle.errors import InputError
from shuttle.kernels.jit import Bytes, Offsets, Words
from shuttle.kernels.scratch import Scratch
from shuttle.sizes import KIB, MIB
from shuttle.sorting.cells.evidence import Evidence, Note
from shuttle.sorting.chunks import Framing, Loaded, Origin, Work
from shuttle.sorting.compressed import split
from shuttle.sorting.inputs import Input
from shuttle.sorting.kernels import entries as kernels
from shuttle.sorting.kernels.entries import FIELDS, Entries, find_lines
from shuttle.sorting.keys.encode import KeyColumn
from shuttle.storage import Buffer
from shuttle.storage.store import in_parallel

WHOLE = (1 << 32) - 1


@dataclass(frozen=True)
class IntegerText:
    """How records that are plain integers are written, and whether they sort greatest first."""

    ending: int
    descending: bool
    skip_empty: bool = False


@dataclass(frozen=True, kw_only=True)
class Format(ABC):
    """A kind of record and the order to put it in.

    For `--unique-by`, the first `group_keys` keys only say which records repeat each other. If it
    is `counted`, for `uniq --count`, its entries have only their keys' text for records.
    """

    rewrites_records: ClassVar[bool] = False  # so the output's size is not that of its records
    marks_strings: ClassVar[bool] = False  # a group's key ends with 1 for a string, and else 0

    descending: bool
    unique: bool
    group_keys: int = 0
    counted: bool = False

    @property
    @abstractmethod
    def framing(self) -> Framing: ...

    @property
    def integer_text(self) -> IntegerText | None:
        """Set if records that are plain integers sort by their values alone."""
        return None

    @property
    def separator(self) -> bytes | None:
        """What is between a row's cells, if it has several."""
        return None

    @property
    def output_size(self) -> int:
        """Bytes of records that `write` takes at a time: by default, what is still in cache."""
        return 512 * KIB

    @property
    def overhead(self) -> int:
        """Bytes that a task needs to read or write this format, beyond those of its records."""
        return 0

    @property
    def is_provisional(self) -> bool:
        """Whether `settled` may change the order."""
        return False

    def settled(self, evidence: Evidence, final: bool) -> Self:
        """The format that `evidence` call for. They are `final` if they cover all the input."""
        return self

    def notes(self, evidence: Evidence) -> list[Note]:
        """What a person should hear of all the input's `evidence`."""
        return []

    def second_guess(self, text: bytes) -> Self | None:
        """Another way to read the input, if the `text` around a bad record suggests one."""
        return None

    def widened(self, chunk: Loaded) -> Loaded:
        """The chunk, with the values of their folders in its rows."""
        gains = any(each.added is not None for each in chunk.origins)
        return self._widen(chunk) if gains else chunk

    def _widen(self, chunk: Loaded) -> Loaded:
        raise NotImplementedError  # only a format that can gives its inputs something to add

    def prepare(self, chunk: Loaded) -> None:  # noqa: B027
        """Bring a chunk, in place, into the form that its records are written in."""

    @abstractmethod
    def entries(self, chunk: Loaded, most: int, scratch: Scratch) -> Iterator[Entries]:
        """The records of a prepared chunk, `most` at a time. Each batch is valid until the next."""

    def weights(self, chunk: Loaded) -> Words | None:
        """How many records each of a `counted` chunk's stands for, by its start. None if one."""
        return None

    def with_counts(self, entries: Entries, counts: Words, scratch: Scratch) -> Loaded:
        """The records of `counted` entries with their counts, as records of `of_counts`."""
        raise NotImplementedError  # a format that cannot is never opened as `counted`

    def of_counts(self) -> "Format":
        """The format of counted records, in which the commonest come first."""
        raise NotImplementedError

    def count_records(self, chunks: Sequence[object]) -> list[int] | None:
        """How many records each of these chunks of `split` has, if that needs no reading."""
        return None

    def size_of(self, inputs: Sequence[Input]) -> int:
        """About how many bytes the records take in chunks."""
        return sum(each.size for each in inputs)

    def split(self, inputs: Sequence[Input], size: int) -> Iterator[Work]:
        """Chunks of about `size` bytes, in input order."""
        return split(inputs, self.framing, size)

    def sample(self, inputs: Sequence[Input], places: int) -> bytes:
        """Records from about as many `places` all over the inputs, in input order."""
        return take_sample(inputs, self.framing, places, self.widened)

    def place(self, file: Input, offset: int) -> tuple[str, int]:
        """Where a record is, for people: ("line", 7)."""
        return "line", file.line_at(offset, self.framing.endings)

    def shown(self, record: bytes) -> str:
        return os.fsdecode(record[:-1])

    def write(
        self, records: Iterable[Buffer], header: bytes, first: bool, last: bool
    ) -> Generator[Buffer, None, Any]:
        """The bytes of one part of a file. Returns what `trailer` needs to know of it."""
        yield header if first else b""
        yield from records

    def trailer(self, summaries: Sequence[Any]) -> bytes:
        """What follows a file's last part, if the format `rewrites_records`."""
        return b""


class WrittenPart(NamedTuple):
    """The bytes of a file's row groups, and the footer that described them there."""

    size: int
    footer: bytes


class Opened(NamedTuple):
    """A format, what goes on top of the output, and the inputs without that."""

    format: Format
    header: bytes
    inputs: Sequence[Input]


def refuse_wide_text(file: Input, start: bytes) -> None:
    wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE))
    if wide or re.match(rb"(?:[^\0]\0){4}|(?:\0[^\0]){4}", start):
        raise InputError(f"{file.name} is not UTF-8; give --encoding {_wide_codec(start)}")


def _wide_codec(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return "utf-16-le" if start[0] else "utf-16-be"


def without_byte_order_marks(inputs: Sequence[Input]) -> list[Input]:
    mark = codecs.BOM_UTF8
    starts = in_parallel(lambda each: each.read(0, len(mark)), inputs)
    return [
        replace(each, start=len(mark)) if start == mark else each
        for each, start in zip(inputs, starts, strict=True)
    ]


def lines_of(chunk: Loaded, ending: int, most: int, scratch: Scratch) -> Iterator[Offsets]:
    """Where a chunk's lines start, and where the last one ends, for `most` lines at a time."""
    starts = scratch.take("starts", min(most, chunk.size), np.int64)
    position = 0
    while position < chunk.size:
        count = find_lines(chunk.data, position, chunk.size, ending, starts, most)
        position = int(starts[count])
        yield starts[: count + 1]


def bare_entries(
    data: Bytes, starts: Offsets, trim: int, span: int, descending: bool, scratch: Scratch
) -> Entries:
    """Records that compare by their first `span` bytes, leaving out their last `trim`."""
    count = len(starts) - 1
    table = scratch.take("records", FIELDS * count, np.uint32)
    kernels.describe_records(starts, count, trim, span, table)
    return Entries(data, table, starts, count, descending)


def keyed_entries(
    records: Entries,
    columns: Sequence[KeyColumn],
    descending: Sequence[bool],
    scratch: Scratch,
    grouping: int = 0,
) -> Entries:
    """Put keys in front of records, which then only break ties. `descending` is for each key.

    If some columns are `grouping`, entries compare by those first ones alone.
    """
    count = records.total
    size = int(records.table[kernels.SIZE : FIELDS * count : FIELDS].sum())
    size += sum(int(column.starts[count] - column.starts[0]) for column in columns)
    if size > WHOLE:
        raise InputError("the keys of one chunk take over 4 GiB; give a smaller --chunk-size")
    places = [(keys.ctypes.data, len(keys), starts.ctypes.data) for keys, starts in columns]
    inverted = [-(each != records.descending) for each in descending]
    data = scratch.take("entries", size, np.uint8)
    kernels.join_keys(records, np.array(places).ravel(), np.array(inverted), data)
    if grouping:
        spans = sum(np.diff(column.starts[: count + 1]) for column in columns[:grouping])
        records.table[kernels.SPAN : FIELDS * count : FIELDS] = spans
    return records._replace(data=data)


_KEPT = 2 * KIB  # of each window; neighbours in a file often have like keys, so more adds little
_WINDOWS = (4 * KIB, 64 * KIB, 256 * KIB, MIB, 4 * MIB)  # larger ones find where long records start
_REQUESTS_AT_ONCE = 16


def take_sample(
    inputs: Sequence[Input], framing: Framing, places: int, widened: Callable[[Loaded], Loaded]
) -> bytes:
    """Records from `places` even stretches of the inputs, in order. Long ones are cut short."""
    ends = list(itertools.accumulate(each.size for each in inputs))
    if not any(ends):
        return b""
    places = min(places, ends[-1] // 64 + 1)
    stretch = ends[-1] / places
    # Seeded, so that a job repeats; not evenly spaced, so that a period in the data can't fool it.
    jitter = random.Random(0)
    positions = [int((place + jitter.random()) * stretch) for place in range(places)]

    def read(position: int) -> bytes:
        index = bisect.bisect_right(ends, position)
        within = position - ends[index] + inputs[index].size
        file = inputs[index]
        if file.packing:  # all of it is sampled in its first bytes
            within = within * max(file.near_end - file.start, 0) // file.size
        records = _records_near(file, within, framing, min(_KEPT, int(stretch)), stretch)
        if file.added is None:
            return records
        try:
            rows = widened(Loaded.of(records, (Origin(0, file.name, 0, file.added),)))
        except InputError:  # cut short, or begun within quotes
            return b""
        return rows.data[: rows.size].tobytes()

    if all(each.packing or each.source.location.is_local for each in inputs):
        return b"".join(map(read, positions))
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return b"".join(pool.map(read, positions))


def _records_near(file: Input, position: int, framing: Framing, kept: int, reach: float) -> bytes:
    offset = file.start + position - position % framing.size
    if not framing.endings:
        size = min(max(kept, framing.size), file.near_end - offset)
        return file.read(offset, size - size % framing.size)
    ending = framing.endings[:1]
    unify = bytes.maketrans(framing.endings, ending * len(framing.endings))
    for window in _WINDOWS:
        data = file.read(offset, max(min(window, file.near_end - offset), 0))
        records = (data.translate(unify) if framing.endings[1:] else data).partition(ending)[2]
        if records or window > reach / 16:
            break
    end = records.rfind(ending, 0, kept) + 1 or records.find(ending, 0, _KEPT) + 1
    return records[:end] or (records and records[:_KEPT] + ending)
