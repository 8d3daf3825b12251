"""The whole sort: choose splitters, sort each chunk, merge each key range, publish the output."""

import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from shuttle import storage
from shuttle.errors import InputError, JobError
from shuttle.jobs import Attempt, Stage, StageResult
from shuttle.sorting import quoting
from shuttle.sorting.chunks import Chunk, Findings, Framing, Loaded, Origin
from shuttle.sorting.formats.base import Format
from shuttle.sorting.layout import Layout
from shuttle.sorting.sorters.base import Block, Sorter, Splitter, UnfitError, first_fit
from shuttle.storage import Buffer, Location, Receipt, Staged

FED = "input"

Stages: TypeAlias = Generator[Stage, StageResult, Any]


@dataclass(frozen=True)
class FedChunk:
    """A chunk that the client read, and put in the shuffle `FED`."""

    size: int
    origins: tuple[Origin, ...]


class Sorted(NamedTuple):
    """What a sort task read, and the size of the largest block of each run that it wrote."""

    records: int
    runs: tuple[int, ...]
    findings: Findings


class Runs(NamedTuple):
    """The runs in a shuffle, as (map, run), with the records and bytes of each partition."""

    shuffle: str
    names: list[tuple[int, int]]
    records: list[int]
    sizes: list[int]


class Outcome(NamedTuple):
    records: int
    written: int
    size: int
    passes: int
    blank_rows: int = 0


@dataclass(frozen=True)
class SortPlan:
    """With no `output`, the merged records stream to the client."""

    chunks: Sequence[Chunk | FedChunk]
    sample: bytes
    format: Format
    layout: Layout
    header: bytes
    output: Location | None
    replaces_input: bool

    def stages(self) -> Stages:
        chunks = yield from self._whole_chunks()
        sorter, results, runs = yield from self._sort(chunks)
        records = sum(result.records for result in results)
        largest = [size for result in results for size in result.runs]
        batch_size = self.layout.runs_at_once(sum(largest) // max(len(largest), 1))
        passes = 1
        while len(runs.names) > batch_size:
            runs = yield from self._merge_batches(sorter, runs, batch_size, f"pass-{passes}")
            passes += 1
        if not sorter.format.unique:
            _reconcile(records, sum(runs.records))
        written, size = yield from self._merge(sorter, runs)
        blank_rows = sum(result.findings.blank_rows for result in results)
        return Outcome(records, written, size + len(self.header), passes, blank_rows)

    def _whole_chunks(self) -> Stages:
        chunks = [chunk for chunk in self.chunks if isinstance(chunk, Chunk) and chunk.slices]
        if self.format.framing.delimiter is None or not chunks:
            return self.chunks
        task = partial(survey_chunk, self.format.framing)
        result = yield Stage("survey", task, chunks, kind="survey", sizes=_sizes(chunks))
        return quoting.align(chunks, result.values)

    def _sort(self, chunks: Sequence[Chunk | FedChunk]) -> Stages:
        """Sort with the quickest sorter that might do, and again if the input proves it wrong."""
        sorters, guess, abandoned = self.layout.sorters(self.format), True, tuple[str, ...]()
        for round in itertools.count(1):
            choose = partial(choose_splitters, sorters, guess, self.layout.partitions, len(chunks))
            split = yield Stage(f"split-{round}", choose, [self.sample], releases=abandoned)
            ((sorter, splitters),) = split.values
            name = f"sort-{round}"
            task = partial(sort_chunk, sorter, splitters)
            partitions = len(splitters) + 1
            result = yield Stage(name, task, chunks, "sort", _sizes(chunks), partitions)
            format = self.format
            if None not in result.values:
                findings = Findings.joined(done.findings for done in result.values)
                if (format := sorter.format.settled(findings, final=True)) == sorter.format:
                    break
            sorters, guess, abandoned = self.layout.sorters(format), False, (name,)
        names = [(i, run) for i, done in enumerate(result.values) for run in range(len(done.runs))]
        return sorter, result.values, _runs(name, names, result)

    def _merge_batches(self, sorter: Sorter, runs: Runs, batch_size: int, name: str) -> Stages:
        batches = [runs.names[i : i + batch_size] for i in range(0, len(runs.names), batch_size)]
        result = yield Stage(
            name,
            partial(merge_batch, sorter, runs.shuffle, len(runs.sizes)),
            batches,
            kind="merge",
            sizes=[sum(runs.sizes) * len(batch) // len(runs.names) for batch in batches],
            partitions=len(runs.sizes),
            releases=(runs.shuffle,),
        )
        return _runs(name, [(i, 0) for i in range(len(batches))], result)

    def _merge(self, sorter: Sorter, runs: Runs) -> Stages:
        ranges = [Range(p, records) for p, records in enumerate(runs.records) if records]
        ranges = ranges or [Range(0, 0)]
        ranges[-1] = ranges[-1]._replace(last=True)
        sizes = [runs.sizes[each.partition] for each in ranges]
        staged = None
        if self.output is not None:
            known = None if sorter.format.unique else [len(self.header) + sizes[0], *sizes[1:]]
            begin = partial(stage_output, self.output, len(ranges))
            (staged,) = (yield Stage("stage", begin, [known], undo=_abort)).values
        result = yield Stage(
            "merge",
            partial(merge_range, sorter, runs.shuffle, self.header, staged),
            ranges,
            kind="merge",
            sizes=sizes,
            partitions=0 if staged else len(ranges),
            streamed=not staged,
        )
        if staged:
            receipts = [merged.receipt for merged in result.values]
            yield Stage("publish", partial(publish, staged, self.replaces_input), [receipts])
        return sum(m.records for m in result.values), sum(m.size for m in result.values)


def survey_chunk(framing: Framing, attempt: Attempt, chunk: Chunk) -> quoting.Survey:
    return quoting.survey(framing, chunk)


def choose_splitters(
    sorters: Sequence[Sorter], guess: bool, partitions: int, chunks: int, _: Attempt, sample: bytes
) -> tuple[Sorter, list[Splitter]]:
    sorter = first_fit(sorters, sample) if guess else sorters[-1]
    try:
        return sorter, sorter.splitters(sample, partitions, chunks)
    except InputError:
        return sorter, []


def sort_chunk(
    sorter: Sorter, splitters: Sequence[Splitter], attempt: Attempt, chunk: Chunk | FedChunk
) -> Sorted | None:
    findings = Findings()

    def pieces() -> Iterator[Loaded]:
        if isinstance(chunk, Chunk):
            loaded = chunk.pieces(sorter.format.framing, findings)
        else:
            blocks = attempt.reader(FED, attempt.index).blocks()
            loaded = (replace(Loaded.of(b, chunk.origins), findings=findings) for b in blocks)
        for piece in loaded:
            attempt.advance(piece.size)
            yield piece

    records, largest = 0, list[int]()
    try:
        for run in sorter.sort(pieces(), attempt.index, splitters):
            attempt.check()
            for block in run.blocks:
                _push(attempt, block, len(largest))
            records += run.records
            largest.append(max(len(block.data) for block in run.blocks))
    except UnfitError:
        return None
    return Sorted(records, tuple(largest), findings)


def merge_batch(
    sorter: Sorter, shuffle: str, partitions: int, attempt: Attempt, batch: list[tuple[int, int]]
) -> None:
    maps = range(batch[0][0], batch[-1][0] + 1)
    for partition in range(partitions):
        found = attempt.reader(shuffle, partition).runs(maps)
        runs = [run for run in found if batch[0] <= (run.map, run.run) <= batch[-1]]
        for block in sorter.merge(runs, final=False):
            _push(attempt, block._replace(data=block.data.copy(), partition=partition), 0)
            attempt.advance(block.size)


class Range(NamedTuple):
    partition: int
    records: int
    last: bool = False


@dataclass
class Merged:
    records: int = 0
    size: int = 0
    receipt: Receipt | None = None


def merge_range(
    sorter: Sorter,
    shuffle: str,
    header: bytes,
    staged: Staged | None,
    attempt: Attempt,
    part: Range,
) -> Merged:
    merged = Merged()

    def records() -> Iterator[Buffer]:
        for block in sorter.merge(attempt.reader(shuffle, part.partition).runs(), final=True):
            attempt.advance(block.size)
            merged.records += block.records
            merged.size += block.size
            yield block.data
        if not sorter.format.unique:
            _reconcile(part.records, merged.records)

    def buffers() -> Iterable[Buffer]:
        if header and attempt.index == 0:
            yield header
        yield from sorter.format.finish(records()) if part.last else records()

    if staged:
        merged.receipt = staged.write_part(attempt.index, attempt.id, buffers())
    else:
        for buffer in buffers():
            attempt.writer.write(attempt.index, bytes(buffer))
    return merged


def stage_output(output: Location, parts: int, attempt: Attempt, sizes: list[int] | None) -> Staged:
    return storage.stage(output, attempt.id, parts, sizes)


def publish(staged: Staged, durable: bool, attempt: Attempt, receipts: list[Receipt]) -> None:
    staged.publish(receipts, durable)


def _abort(staged: Staged) -> None:
    staged.abort()


def _push(attempt: Attempt, block: Block, run: int) -> None:
    attempt.writer.write(
        block.partition, block.data, run=run, records=block.records, size=block.size
    )


def _sizes(chunks: Sequence[Chunk | FedChunk]) -> list[int]:
    return [chunk.size for chunk in chunks]


def _runs(shuffle: str, names: list[tuple[int, int]], result: StageResult) -> Runs:
    assert result.totals is not None
    return Runs(shuffle, names, result.totals.records.tolist(), result.totals.size.tolist())


def _reconcile(expected: int, found: int) -> None:
    if found != expected:
        raise JobError(f"{expected} records went in and {found} came out, so nothing is published")
