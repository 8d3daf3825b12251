"""What the tasks of a sort do on workers. Each takes what all share, an attempt and its item."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeAlias

from shuttle.buffers import freed_in_turn
from shuttle.errors import InputError, JobError
from shuttle.jobs import Attempt, Partition, StageResult
from shuttle.jobs.plain import Fields, updated
from shuttle.kernels.jit import Bytes
from shuttle.kernels.scratch import Scratch
from shuttle.session.memory_shuffle import MemoryWriter
from shuttle.sizes import KIB
from shuttle.sorting import quoting
from shuttle.sorting.cells.evidence import Evidence
from shuttle.sorting.chunks import Chunk, Framing, Loaded, Origin, Work
from shuttle.sorting.compressed import CompressedChunk
from shuttle.sorting.conversion import Conversion
from shuttle.sorting.decompression import DecompressedChunk
from shuttle.sorting.formats.base import Format
from shuttle.sorting.inputs import BadRecord, Input, RecordError
from shuttle.sorting.kernels.groups import HASHES
from shuttle.sorting.sorters import (
    Block,
    Sample,
    SortedRun,
    Sorter,
    Splitter,
    UnfitError,
    first_fit,
)
from shuttle.sorting.sorters.entries import entries_of
from shuttle.sorting.sorters.groups import GroupSorter, hashes_of
from shuttle.storage.prefetch import FileRange

FED = "input"

_AROUND = 64 * KIB
_GROUP_SAMPLE = 512 * KIB


@dataclass(frozen=True)
class FedChunk:
    """A chunk that the client read, and put in the shuffle `FED`."""

    size: int
    origins: tuple[Origin, ...]


@dataclass(frozen=True)
class GroupedChunk:
    """Some of the `partitions` that `sorter` wrote to `shuffle`. `items` has the items in each."""

    sorter: GroupSorter
    shuffle: str
    partitions: int
    items: dict[int, int]
    size: int


AnyChunk: TypeAlias = Work | FedChunk | GroupedChunk | DecompressedChunk
Watch: TypeAlias = Callable[[Format, Iterator[Loaded]], Iterator[Loaded]]


class Cuts(NamedTuple):
    """How many partitions to make.

    With `spread`, equal keys may be in several. With `cut_off`, a sorter with a `top` may leave out
    what its sample suggests is beyond that.
    """

    partitions: int
    spread: bool = True
    cut_off: bool = False


class SorterChoice(NamedTuple):
    """What the sample calls for: a sorter by its name, changes to its format, and splitters."""

    sorter: str
    format: Fields
    splitters: list[Splitter]
    cutoff: bytes | None = None

    def among(self, sorters: Sequence[Sorter]) -> Sorter:
        sorter = {each.name: each for each in sorters}[self.sorter]
        return replace(sorter, format=updated(sorter.format, self.format), cutoff=self.cutoff)


class Sorted(NamedTuple):
    """What a sort task read, and the size of the largest block of each run that it wrote.

    Of the `records`, it dropped `repeats`, and `left_out` that cannot be among the top ones. A
    version 1 journal may not say how many repeats.
    """

    records: int
    runs: tuple[int, ...]
    evidence: Evidence
    repeats: int | None = None
    left_out: int = 0


class BadCut(NamedTuple):
    """A range of a compressed file could not be read, perhaps as it was cut in the wrong place."""


class Runs(NamedTuple):
    """The runs in a shuffle, as (map, run), with the records and bytes of each partition.

    `block_size` is that of a run's largest block, on average.
    """

    shuffle: str
    names: list[tuple[int, int]]
    records: list[int]
    sizes: list[int]
    block_size: int

    @classmethod
    def of(cls, shuffle: str, result: StageResult, largest: Sequence[Sequence[int]]) -> "Runs":
        """`largest` has, for each map, the size of the largest block of each of its runs."""
        assert result.totals is not None
        names = [(map, run) for map, own in enumerate(largest) for run in range(len(own))]
        records, sizes = result.totals.records.tolist(), result.totals.size.tolist()
        return cls(shuffle, names, records, sizes, sum(map(sum, largest)) // max(len(names), 1))


def reads_of(chunks: Sequence[AnyChunk], index: int) -> Sequence[FileRange] | Partition:
    chunk = chunks[index]
    if isinstance(chunk, FedChunk):
        return Partition(FED, index)
    if isinstance(chunk, DecompressedChunk):
        return Partition(chunk.shuffle, chunk.partition)
    if isinstance(chunk, GroupedChunk):
        return Partition(chunk.shuffle, min(chunk.items))
    return () if chunk.is_local else chunk.spans


def survey_chunk(framing: Framing, attempt: Attempt, chunk: Chunk) -> quoting.Survey:
    with attempt.fetched() as sources:
        return quoting.survey(framing, chunk.through(sources) if sources else chunk)


def read_around(file: Input, _: Attempt, offset: int) -> bytes:
    return file.read(max(offset - _AROUND, 0), 2 * _AROUND)


def choose_splitters(
    sorters: Sequence[Sorter], guess: bool, cuts: Cuts, chunks: int, _: Attempt, sample: Sample
) -> SorterChoice:
    """If it may not `guess` from the sample, it takes the last of `sorters` as it is."""
    sorter = first_fit(sorters, sample.records) if guess else sorters[-1]
    try:
        sorter = sorter.with_cutoff(sample) if cuts.cut_off else sorter
        splitters = sorter.splitters(sample.records, cuts.partitions, chunks * cuts.spread)
    except InputError:
        splitters = []  # a sort task will meet the bad record, and can say where it is
    changes = Fields.of(sorter.format).unlike(sorters[0].format)
    return SorterChoice(sorter.name, changes, splitters, sorter.cutoff)


def sample_groups(attempt: Attempt, chunk: GroupedChunk) -> Sample:
    """The groups that have a few of one partition's hashes, which are a fair sample of all."""
    ((partition, items),) = chunk.items.items()
    hashes = hashes_of(partition, chunk.partitions)
    hashes = hashes[: max(len(hashes) * _GROUP_SAMPLE // max(chunk.size, 1), 1)]
    read = partial(_blocks, attempt, chunk.shuffle, partition)
    pieces = chunk.sorter.reduce(read, items, hashes, Scratch())
    records = b"".join(each.data[: each.size].tobytes() for each in pieces)
    if len(records) > 4 * _GROUP_SAMPLE:  # a few very long records, which say little
        return Sample(b"", 0)
    return Sample(records, len(records) * HASHES // len(hashes))


def sort_chunk(
    sorter: Sorter,
    splitters: Sequence[Splitter],
    watch: Watch | None,
    is_retry: bool,
    attempt: Attempt,
    chunk: AnyChunk,
) -> Sorted | BadRecord | BadCut | None:
    """Each piece of the chunk passes through `watch`."""

    def runs(pieces: Iterator[Loaded]) -> Iterable[SortedRun]:
        pieces = watch(sorter.format, pieces) if watch else pieces
        return sorter.sort(pieces, attempt.index, splitters)

    return _ChunkTask(sorter.format, attempt, chunk).run(runs, is_retry)


def profiled(conversion: Conversion, format: Format, pieces: Iterator[Loaded]) -> Iterator[Loaded]:
    """The pieces, which add what a conversion needs to know of their columns to their evidence."""
    from shuttle.sorting.convert.reading import text_reader  # Arrow is slow to import

    return text_reader(format, conversion).profiled(map(format.widened, pieces))


def scan_chunk(
    format: Format, is_retry: bool, attempt: Attempt, chunk: AnyChunk
) -> Sorted | BadRecord | BadCut | None:
    """Read a chunk as `sort_chunk` does, but only count its records."""

    def runs(pieces: Iterator[Loaded]) -> Iterable[SortedRun]:
        return (SortedRun([], each.total, 0) for each in entries_of(format, pieces, Scratch()))

    return _ChunkTask(format, attempt, chunk).run(runs, is_retry)


class _ChunkTask:
    """One attempt to read a chunk of any kind, and to push the runs that are made of it."""

    def __init__(self, format: Format, attempt: Attempt, chunk: AnyChunk) -> None:
        self._format, self._attempt, self._chunk = format, attempt, chunk
        self._evidence = Evidence()
        self._last = Loaded.of(b"")
        self._reduced = 0  # repeats that were dropped before they were in a piece

    def run(
        self, runs: Callable[[Iterator[Loaded]], Iterable[SortedRun]], is_retry: bool
    ) -> Sorted | BadRecord | BadCut | None:
        """None if the chunk needs another sorter, or a survey. `is_retry` with a later dialect."""
        try:
            done = push_runs(self._attempt, runs(self._pieces()))
        except UnfitError:
            return None
        except InputError as error:
            if isinstance(self._chunk, quoting.Unsurveyed):
                return None
            if isinstance(self._chunk, CompressedChunk):
                if not self._chunk.is_whole:
                    return BadCut()
                is_retry |= self._format.framing.delimiter is not None  # it also cuts the rows
            # An error that no dialect can explain ends the job without waiting for other tasks.
            text = self._last.data[: self._last.size].tobytes()
            if isinstance(error, RecordError) and (is_retry or self._format.second_guess(text)):
                return BadRecord(*error.args)
            raise
        records, repeats = done.records + self._reduced, (done.repeats or 0) + self._reduced
        return done._replace(records=records, repeats=repeats, evidence=self._evidence)

    def _pieces(self) -> Iterator[Loaded]:
        attempt, chunk, evidence = self._attempt, self._chunk, self._evidence
        if isinstance(chunk, GroupedChunk):
            yield from (replace(each, evidence=evidence) for each in self._groups(chunk))
        elif isinstance(chunk, FedChunk):
            for block in _blocks(attempt, FED, attempt.index):
                yield replace(Loaded.of(block, chunk.origins), evidence=evidence)
        elif isinstance(chunk, DecompressedChunk):
            for piece in chunk.read(attempt):
                attempt.advance(piece.size)
                self._last = piece
                yield replace(piece, evidence=evidence)
        else:
            with attempt.fetched() as sources:
                work = chunk.through(sources) if sources else chunk
                for piece in work.pieces(self._format.framing, evidence):
                    attempt.advance(piece.size)
                    self._last = piece
                    yield piece

    def _groups(self, chunk: GroupedChunk) -> Iterator[Loaded]:
        scratch = Scratch()
        for partition, items in chunk.items.items():
            read = partial(_blocks, self._attempt, chunk.shuffle, partition)
            hashes = hashes_of(partition, chunk.partitions)
            repeats = yield from chunk.sorter.reduce(read, items, hashes, scratch)
            self._reduced += repeats
            self._attempt.advance(chunk.size // len(chunk.items))


def _blocks(attempt: Attempt, shuffle: str, partition: int) -> Iterator[Bytes]:
    """A partition's blocks, in the order of the maps."""
    for run in attempt.reader(shuffle, partition).runs():
        for block in run:
            attempt.check()
            yield block


def merge_group(
    sorter: Sorter, shuffle: str, partitions: int, attempt: Attempt, group: list[tuple[int, int]]
) -> int | None:
    """Merge the runs of `group`, as (map, run), into one of at most the sorter's `top` records.

    Returns the repeats that it dropped, for which a version 1 journal has None.
    """
    kept = repeats = 0
    maps = range(group[0][0], group[-1][0] + 1)
    for partition in range(partitions):
        if kept == sorter.top:
            break
        found = attempt.reader(shuffle, partition).runs(maps)
        runs = [run for run in found if group[0] <= (run.map, run.run) <= group[-1]]
        for block in replace(sorter, top=sorter.top and sorter.top - kept).merge(runs, final=False):
            kept, repeats = kept + block.records, repeats + block.repeats
            if len(block.data):
                _push(attempt, block._replace(data=block.data.copy(), partition=partition), 0)
                attempt.advance(block.size)
    return repeats


def reconcile(taken: int, kept: int, repeats: Sequence[int | None]) -> None:
    """Check that each record that went into a step came out, or was dropped as a repeat."""
    dropped = sum(filter(None, repeats))
    if kept + dropped != taken and None not in repeats:
        raise JobError(
            f"{taken} records went in and {kept} came out"
            f"{f', with {dropped} repeats' * bool(dropped)}, so nothing is published"
        )


def push_runs(attempt: Attempt, runs: Iterable[SortedRun]) -> Sorted:
    """Write runs to the stage's shuffle, and add up what went into them."""
    records, repeats, left_out, largest = 0, 0, 0, list[int]()
    for run in runs:
        attempt.check()
        parts = [block.data for block in run.blocks]
        if parts and isinstance(attempt.writer, MemoryWriter):  # which holds them for the merge
            parts = freed_in_turn(parts)
        for block, data in zip(run.blocks, parts, strict=True):
            _push(attempt, block._replace(data=data), len(largest))
        if run.blocks:
            largest.append(max(len(block.data) for block in run.blocks))
        records, repeats = records + run.records, repeats + run.repeats
        left_out += run.left_out
    return Sorted(records, tuple(largest), Evidence(), repeats, left_out)


def _push(attempt: Attempt, block: Block, run: int) -> None:
    data, records, size, partition, _ = block
    attempt.writer.write(partition, data, run=run, records=records, size=size)
