"""The last stages of a sort: from the runs of each key range to the published output.

One task merges each range into its part of a file, or into its file of a folder. Where files are
cut by size, count or partition, the ranges are encoded as segments into a shuffle instead, and a
further stage joins those into files. Rows are first sorted again by their folder, if they have one.
"""

import itertools
import json
import struct
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from shuttle.jobs import Attempt, Partition, Stage
from shuttle.jobs.plan import ExpectedStage
from shuttle.kernels.jit import Bytes
from shuttle.sizes import MIB
from shuttle.sorting.cells.evidence import Evidence
from shuttle.sorting.chunks import Loaded, Work
from shuttle.sorting.formats.base import Format, WrittenPart
from shuttle.sorting.layout import SortLayout
from shuttle.sorting.output import Output
from shuttle.sorting.rounds import Stages
from shuttle.sorting.segments import Segment, Span, cut_segments, pack_files, shard_cuts
from shuttle.sorting.sorters import Block, Sorter, Splitter
from shuttle.sorting.sorters.folders import FolderSorter
from shuttle.sorting.tasks import Runs, Sorted, push_runs, reads_of, reconcile
from shuttle.sorting.writers import (
    Measured,
    OutputBatch,
    RecordWriter,
    Texts,
    in_pieces,
    record_starts,
)
from shuttle.storage import Buffer, Receipt, Staged
from shuttle.storage.prefetch import FileRange
from shuttle.storage.store import as_bytes

if TYPE_CHECKING:
    from shuttle.sorting.convert.writing import TableWriter


# Before each block that streams to the client: its part, and how many parts there are.
_LABEL = struct.Struct("<II")
_GROUPED_AT_ONCE = 4 * MIB  # each folder of a piece costs a few calls
_SAMPLED_RANGES = 64
_FOLDER_SAMPLES = 32  # from each of those


class Range(NamedTuple):
    """A partition of the runs, or else a `chunk` of the input that needs no sorting.

    A new shard starts at each of its rows `cuts`.
    """

    partition: int
    records: int
    size: int
    chunk: Work | None = None
    last: bool = False
    cuts: tuple[int, ...] = ()


class Merged(NamedTuple):
    records: int
    size: int
    receipt: Receipt | None
    summary: WrittenPart | None = None


class OutputTarget(NamedTuple):
    """An output of `parts` parts. Unless it is `staged`, they stream to the client."""

    parts: int
    staged: Staged | None


def open_writer(format: Format, header: bytes, output: Output, memory: int = 0) -> RecordWriter:
    if output.conversion is None:
        return RecordWriter(format, header, output, memory)
    from shuttle.sorting.convert.writing import table_writer  # Arrow is slow to import

    return table_writer(format, output, memory)


@dataclass(frozen=True)
class Ranges:
    """What the tasks share: the records that `sorter` merges from `shuffle`, and their output."""

    sorter: Sorter
    shuffle: str
    header: bytes
    output: Output
    layout: SortLayout

    def writer(self) -> RecordWriter:
        return open_writer(
            self.sorter.format, self.header, self.output, self.layout.merge_memory // 4
        )

    def grouper(self) -> Callable[[Loaded], Iterable[tuple[str, Texts]]]:
        return cast("TableWriter", self.writer()).by_folder

    def records(
        self, attempt: Attempt, keys: Range, count: Counter[str]
    ) -> Generator[Bytes, None, None]:
        """The merged records of a range, which `count` counts by their folder."""
        return (records for _, records in self._merged(attempt, keys, count))

    def folders(
        self, attempt: Attempt, keys: Range, count: Counter[str]
    ) -> Iterator[tuple[str, Iterator[Bytes]]]:
        """As `records`, for one folder after the other. With no partitions, that is only ""."""
        for folder, own in itertools.groupby(self._merged(attempt, keys, count), itemgetter(0)):
            yield folder, map(itemgetter(1), own)

    def batches(
        self, attempt: Attempt, keys: Range, count: Counter[str], writer: RecordWriter
    ) -> Iterator[tuple[str, Iterable[OutputBatch]]]:
        """As `folders`, in the batches that a `writer` makes segments of."""
        if keys.chunk and writer.batches_in(keys.chunk):
            yield "", self._unpacked(attempt, keys, count, writer)
            return
        yield from ((name, writer.batches(own)) for name, own in self.folders(attempt, keys, count))

    def _unpacked(
        self, attempt: Attempt, keys: Range, count: Counter[str], writer: RecordWriter
    ) -> Iterator[OutputBatch]:
        assert keys.chunk
        with attempt.fetched() as sources:
            chunk = keys.chunk.through(sources) if sources else keys.chunk
            for batch in writer.batches_in(chunk) or ():
                attempt.advance(len(batch.rows) * keys.size // keys.records)
                count[""] += len(batch.rows)
                yield batch
        reconcile(keys.records, count.total(), [0])

    def _merged(
        self, attempt: Attempt, keys: Range, count: Counter[str]
    ) -> Iterator[tuple[str, Bytes]]:
        repeats = 0
        for folder, block in self._blocks(attempt, keys):
            attempt.advance(block.size)
            count[folder] += block.records
            repeats += block.repeats
            if block.records:
                yield folder, block.data
        reconcile(keys.records, count.total(), [repeats])

    def _blocks(self, attempt: Attempt, keys: Range) -> Iterator[tuple[str, Block]]:
        format = self.sorter.format
        if keys.chunk:
            with attempt.fetched() as sources:
                chunk = keys.chunk.through(sources) if sources else keys.chunk
                for piece in chunk.pieces(format.framing, Evidence()):
                    records = len(record_starts(format, piece)) - 1
                    yield "", Block(piece.data[: piece.size], records, piece.size)
            return
        runs = attempt.reader(self.shuffle, keys.partition).runs()
        if isinstance(self.sorter, FolderSorter):
            for folder, records, data in self.sorter.groups(runs):
                yield folder, Block(data, records, len(data))
        else:
            yield from (("", block) for block in self.sorter.merge(runs, final=True))

    def stage(self, name: str, task: Any, ranges: Sequence[Range]) -> Stage:
        """A stage in which `task` takes these records, and each of the `ranges`."""

        def reads(index: int) -> Sequence[FileRange] | Partition:
            if chunk := ranges[index].chunk:
                return reads_of([chunk], 0)
            return Partition(self.shuffle, ranges[index].partition)

        return Stage(name, task, ranges, "merge", [each.size for each in ranges], reads=reads)

    @property
    def shuffles(self) -> tuple[str, ...]:
        return (self.shuffle,) if self.shuffle else ()


@dataclass(frozen=True)
class Delivery:
    """`fewer_runs` gives the stages that merge runs until one task can take a range's."""

    header: bytes
    output: Output
    layout: SortLayout
    streamed: bool
    fewer_runs: Callable[[Sorter, Runs, str], Stages]

    def of_runs(self, sorter: Sorter, runs: Runs) -> Stages:
        """Write the merged `runs`. Returns the records and bytes written."""
        source = Ranges(sorter, runs.shuffle, self.header, self.output, self.layout)
        return self._write(source, _ranges(runs))

    def of_chunks(self, sorter: Sorter, chunks: Sequence[Work], counts: Sequence[int]) -> Stages:
        """As `of_runs`, straight from `chunks` of the input, which have `counts` records."""
        ranges = [Range(i, counts[i], chunk.size, chunk) for i, chunk in enumerate(chunks)]
        ranges[-1] = ranges[-1]._replace(last=True)
        return self._write(Ranges(sorter, "", self.header, self.output, self.layout), ranges)

    def outline(self, format: Format) -> list[ExpectedStage]:
        """The stages that are expected to write records of `format`."""
        output, is_cut, is_staged = self.output, self.output.is_cut, not self.streamed
        by_folder = output.conversion and output.conversion.partition_by
        needed = [
            ("folders", "", by_folder),
            ("partition", "merge", by_folder),
            ("count", "merge", is_cut and output.shards and (by_folder or format.unique)),
            ("encode", "merge", is_cut),
            ("stage", "", is_staged),
            ("join", "join", is_cut),
            ("merge", "merge", not is_cut),
            ("trailer", "", not (is_cut or output.is_folder) and output.has_trailer(format)),
            ("publish", "", is_staged),
        ]
        return [ExpectedStage(name, kind) for name, kind, is_needed in needed if is_needed]

    def _write(self, source: Ranges, ranges: list[Range]) -> Stages:
        conversion = self.output.conversion
        if conversion and conversion.partition_by and ranges[0].records:
            source, ranges = yield from self._by_folder(source, ranges)
        write = self._write_files if self.output.is_cut else self._write_parts
        return (yield from write(source, ranges))

    def _write_parts(self, source: Ranges, ranges: list[Range]) -> Stages:
        output, sizes = self.output, [each.size for each in ranges]
        has_trailer = output.has_trailer(source.sorter.format) and not output.is_folder
        known = None
        if output.keeps_sizes(source.sorter.format):
            headed = len(sizes) if output.is_folder else 1
            known = [size + len(self.header) * (i < headed) for i, size in enumerate(sizes)]
            known[-1] += len(output.footer)
        to = yield from self._begin(len(ranges) + has_trailer, known)
        merge = source.stage("merge", partial(merge_range, source, to), ranges)
        parts = (yield self._writing(replace(merge, consumes=True))).values
        if has_trailer:
            summaries = [part.summary for part in parts]
            ending = Stage("trailer", partial(write_trailer, source, to), [summaries])
            parts = parts + (yield self._writing(ending)).values
        return (yield from self._publish(to, parts))

    def _write_files(self, source: Ranges, ranges: list[Range]) -> Stages:
        output = self.output
        if output.shards:
            counts = [[("", each.records)] for each in ranges]
            if isinstance(source.sorter, FolderSorter) or source.sorter.format.unique:
                counts = (yield source.stage("count", partial(count_rows, source), ranges)).values
            cuts = shard_cuts(counts, output.shards)
            ranges = [each._replace(cuts=own) for each, own in zip(ranges, cuts, strict=True)]
        encode = source.stage("encode", partial(encode_range, source), ranges)
        encode = replace(encode, partitions=len(ranges), aligned=True, releases=source.shuffles)
        encode = replace(encode, consumes=True)
        files = pack_files((yield encode).values, output)
        names = [name for name, _ in files]
        to = yield from self._begin(len(files), None, names)
        # A task joins the files that start in one range, so it reads little of any other.
        items: list[list[tuple[int, list[Span]]]] = []
        for index, (_, spans) in enumerate(files):
            if not items or (spans and spans[0].partition >= len(items)):
                items.append([])
            items[-1].append((index, spans))
        sizes = [sum(span.size for _, spans in item for span in spans) for item in items]
        join = partial(join_files, source, to, names if self.streamed else [])
        joined = (yield self._writing(Stage("join", join, items, "join", sizes))).values
        return (yield from self._publish(to, list(itertools.chain.from_iterable(joined))))

    def _by_folder(self, source: Ranges, ranges: list[Range]) -> Stages:
        """Sort the records by their folders, in each of which they keep their order."""
        step = len(ranges) // _SAMPLED_RANGES + 1
        stage = source.stage("folders", partial(sample_folders, source), ranges[::step])
        samples = (yield replace(stage, kind="", sizes=None)).values
        ranked = sorted(Splitter(name, i * step) for i, own in enumerate(samples) for name in own)
        count = self.layout.partitions
        splitters = [ranked[len(ranked) * place // count] for place in range(1, count)]
        stage = source.stage("partition", partial(sort_by_folder, source, splitters), ranges)
        result = yield replace(stage, partitions=count, releases=source.shuffles, consumes=True)
        runs = Runs.of("partition", result, [each.runs for each in result.values])
        reconcile(sum(each.records for each in result.values), sum(runs.records), [0])
        sorter = _folder_sorter(source)
        runs, _ = yield from self.fewer_runs(sorter, runs, "partition-pass")
        return replace(source, sorter=sorter, shuffle=runs.shuffle), _ranges(runs)

    def _begin(self, parts: int, sizes: list[int] | None, names: Sequence[str] = ()) -> Stages:
        if self.streamed:
            return OutputTarget(parts, None)
        assert self.output.location is not None
        begin = partial(stage_output, self.output, parts, names)
        stage = Stage("stage", begin, [sizes], undo=abort, outputs=[self.output.location])
        return OutputTarget(parts, (yield stage).values[0])

    def _writing(self, stage: Stage) -> Stage:
        return (
            replace(stage, partitions=len(stage.items), streamed=True) if self.streamed else stage
        )

    def _publish(self, to: OutputTarget, parts: Sequence[Merged]) -> Stages:
        if to.staged:
            task = partial(publish, to.staged, self.output.replaces_input)
            yield Stage("publish", task, [[part.receipt for part in parts]])
        return sum(part.records for part in parts), sum(part.size for part in parts)


def _ranges(runs: Runs) -> list[Range]:
    ranges = [Range(p, records, runs.sizes[p]) for p, records in enumerate(runs.records) if records]
    *others, last = ranges or [Range(0, 0, 0)]
    return [*others, last._replace(last=True)]


def _folder_sorter(source: Ranges) -> FolderSorter:
    sizes = source.layout.run_size, source.layout.block_size
    return FolderSorter(source.sorter.format, *sizes, source.grouper)


def merge_range(source: Ranges, to: OutputTarget, attempt: Attempt, keys: Range) -> Merged:
    count = Counter[str]()
    records = source.records(attempt, keys, count)
    part = Measured(source.writer().part(records, attempt.index == 0, keys.last))
    receipt = _deliver(attempt, to, attempt.index, part)
    return Merged(count.total(), part.size, receipt, part.summary)


def write_trailer(
    source: Ranges, to: OutputTarget, attempt: Attempt, summaries: list[Any]
) -> Merged:
    trailer = source.writer().trailer(summaries)
    return Merged(0, len(trailer), _deliver(attempt, to, to.parts - 1, [trailer]))


def sample_folders(source: Ranges, attempt: Attempt, keys: Range) -> list[str]:
    """The folders of some records from the start of a range, in order."""
    with closing(source.records(attempt, keys, Counter())) as records:
        first = Loaded.of(next(records))
    folders = sorted(name for name, rows in source.grouper()(first) for _ in range(len(rows)))
    return [folders[len(folders) * i // _FOLDER_SAMPLES] for i in range(_FOLDER_SAMPLES)]


def sort_by_folder(
    source: Ranges, splitters: Sequence[Splitter], attempt: Attempt, keys: Range
) -> Sorted:
    count = Counter[str]()
    size = min(_GROUPED_AT_ONCE, source.layout.run_size // 4)
    pieces = in_pieces(source.records(attempt, keys, count), size)
    done = push_runs(attempt, _folder_sorter(source).sort(pieces, attempt.index, splitters))
    return done._replace(records=count.total())


def count_rows(source: Ranges, attempt: Attempt, keys: Range) -> list[tuple[str, int]]:
    """The rows that a range has in each folder."""
    count, counts = Counter[str](), []
    for folder, records in source.folders(attempt, keys, count):
        for _ in records:
            pass
        counts.append((folder, count[folder]))
    return counts


def encode_range(source: Ranges, attempt: Attempt, keys: Range) -> list[Segment]:
    """Write each segment of a range as a run."""
    count, segments, writer = Counter[str](), list[Segment](), source.writer()
    folders = source.batches(attempt, keys, count, writer)
    for segment, data in cut_segments(writer, folders, keys.cuts):
        attempt.writer.write(attempt.index, data, run=len(segments), records=segment.rows)
        segments.append(segment)
    reconcile(count.total(), sum(segment.rows for segment in segments), [0])
    return segments


def join_files(
    source: Ranges,
    to: OutputTarget,
    names: Sequence[str],
    attempt: Attempt,
    files: list[tuple[int, list[Span]]],
) -> list[Merged]:
    """Write some files. If they stream to the client, the `names` of all go before the first."""
    writer, joined = source.writer(), []
    runs: dict[int, Sequence[Iterable[Bytes]]] = {}

    def segments(spans: list[Span]) -> Iterator[Bytes]:
        for partition, first, end, _, size in spans:
            if partition not in runs:
                runs.clear()
                runs[partition] = attempt.reader("encode", partition).runs()
            yield from itertools.chain.from_iterable(runs[partition][first:end])
            attempt.advance(size)

    if names and attempt.index == 0:
        attempt.writer.write(0, json.dumps(names).encode())
    for index, spans in files:
        file = Measured(writer.file(segments(spans), last=index == to.parts - 1))
        receipt = _deliver(attempt, to, index, file)
        joined.append(Merged(sum(span.rows for span in spans), file.size, receipt))
    return joined


def stage_output(
    output: Output, parts: int, names: Sequence[str], attempt: Attempt, sizes: list[int] | None
) -> Staged:
    return output.stage(attempt.id, parts, sizes, names)


def publish(staged: Staged, durable: bool, _: Attempt, receipts: list[Receipt]) -> None:
    staged.publish(receipts, durable)


def abort(staged: Staged) -> None:
    staged.abort()


def receive(output: Output, blocks: Iterator[Buffer]) -> None:
    """On the client, write the parts that streamed to it."""
    views = map(as_bytes, blocks)
    names = json.loads(bytes(next(views))) if output.is_cut else ()
    first = next(views)
    parts = itertools.groupby(itertools.chain([first], views), _LABEL.unpack_from)
    count = _LABEL.unpack_from(first)[1]
    output.write(((view[_LABEL.size :] for view in part) for _, part in parts), count, names)


def _deliver(
    attempt: Attempt, to: OutputTarget, part: int, buffers: Iterable[Buffer]
) -> Receipt | None:
    if to.staged:
        return to.staged.write_part(part, attempt.id, buffers)
    label = np.frombuffer(_LABEL.pack(part, to.parts), np.uint8)
    for buffer in itertools.chain([b""], buffers):  # an empty part is still a part
        # NumPy copies with the GIL released.
        block = np.concatenate([label, np.frombuffer(as_bytes(buffer), np.uint8)])
        attempt.writer.write(attempt.index, block.data)
    return None
