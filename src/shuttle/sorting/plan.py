"""The one plan: sort each chunk into runs, merge each key range, and publish the output.

`shuf` first counts the records, to number them. `uniq` and `--unique-by` first group them by
hashing, and sort one of each group, unless the sort itself brings each group together. `--top`
cuts the runs short before they are written. `compact` keeps the order of the input.
`delivery.py` writes what comes of any of them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple, cast

from shuttle.errors import JobError
from shuttle.jobs import Stage
from shuttle.jobs.plan import ExpectedStage
from shuttle.sorting import tasks
from shuttle.sorting.cells.evidence import Note
from shuttle.sorting.chunks import Chunk, Work
from shuttle.sorting.decompression import Decompression
from shuttle.sorting.delivery import Delivery
from shuttle.sorting.formats.base import Format
from shuttle.sorting.layout import SortLayout
from shuttle.sorting.output import Output
from shuttle.sorting.rounds import InputReader, Round, Stages
from shuttle.sorting.sorters import Sample, Sorter
from shuttle.sorting.sorters.entries import EntrySorter
from shuttle.sorting.sorters.groups import AdjacentSorter, GroupSorter, KeptSorter
from shuttle.sorting.sorters.random import RandomSorter
from shuttle.sorting.sorters.spans import KeptSpanSorter, SpanGroupSorter
from shuttle.sorting.sorters.unsorted import InputOrderSorter
from shuttle.sorting.tasks import Cuts, FedChunk, GroupedChunk, Runs, Watch


class Outcome(NamedTuple):
    """Of the `records`, those not `written` were `left_out` by `--top`, or else were repeats."""

    records: int
    written: int
    size: int
    passes: int
    blank_rows: int = 0
    notes: Sequence[Note] = ()
    left_out: int = 0
    seed: int | None = None
    remarks: Sequence[str] = ()  # notes that are about no one record
    chunks: int = 0  # that were read, if those may be more than the plan began with


@dataclass(frozen=True)
class SortPlan:
    """If `streamed`, the output goes to the client, which writes it.

    With `rows_as_lines`, delimited text is surveyed only if cutting it at line breaks goes wrong.
    Records are `shuffled` by `seed`, or `grouped` by hashes that depend on it.
    """

    chunks: Sequence[Work | FedChunk]
    sample: bytes
    format: Format
    layout: SortLayout
    header: bytes
    output: Output
    streamed: bool
    rows_as_lines: bool = False
    shuffled: bool = False
    grouped: bool = False
    seed: int = 0
    top: int | None = None
    keeps_order: bool = False
    compressed: bool = False

    def stages(self) -> Stages:
        return _compressing(self._stages()) if self.compressed else self._stages()

    def outline(self) -> list[ExpectedStage]:
        """The stages of a sort that needs no second round, and no extra pass of merging."""
        writing = self._delivery(self.output).outline(self.format)
        is_fed = any(isinstance(chunk, FedChunk) for chunk in self.chunks)
        needs_counts = self.keeps_order or self.shuffled
        is_counted = needs_counts and not is_fed and self.format.count_records(self.chunks)
        if self.keeps_order and is_counted:
            return writing
        decompression = Decompression(self.layout, self.sample)
        reader = InputReader(self.format, self.chunks, self.rows_as_lines, None, decompression)
        scans = self.shuffled and not is_counted
        stages = reader.outline() + [ExpectedStage("scan-1", "scan")] * scans
        for round in range(1 + scans, 2 + scans + self.grouped):
            stages += [ExpectedStage("sample")] * (round > 1 + scans)
            stages += [ExpectedStage(f"split-{round}"), ExpectedStage(f"sort-{round}", "sort")]
        return stages + [ExpectedStage("top", "merge")] * (self.top is not None) + writing

    def _stages(self) -> Stages:
        chunks = [chunk for chunk in self.chunks if not isinstance(chunk, FedChunk)]
        if self.keeps_order and chunks and (counts := self.format.count_records(chunks)):
            # These records need no first reading, so they are read only as they are written.
            (sorter,) = self._in_input_order(self.format)
            written, size = yield from self._delivery(self.output).of_chunks(sorter, chunks, counts)
            return Outcome(sum(counts), written, size, 0)
        decompression = Decompression(self.layout, self.sample)
        reader = InputReader(self.format, self.chunks, self.rows_as_lines, None, decompression)
        groups = (yield from self._group(reader)) if self.grouped else None
        if groups and isinstance(groups.sorter, AdjacentSorter):
            sort = partial(_sorted_already, groups)
        elif groups:
            sort = yield from self._sorting_of_groups(reader, groups)
        else:
            sort = yield from self._sorting_of_input(reader)
        done, runs, passes, left_out = yield from self._sort(reader, sort)
        profiles = (done.evidence if self.format.counted else reader.evidence).profiles
        output = self.output.with_profiles(profiles, done.records)
        sorter = replace(done.sorter, top=None)
        written, size = yield from self._delivery(output).of_runs(sorter, runs)
        return Outcome(
            records=(groups or done).records,
            written=written,
            size=size,
            passes=passes,
            blank_rows=reader.evidence.blank_rows,
            notes=reader.format.notes(reader.evidence),
            left_out=left_out,
            seed=self.seed if self.shuffled else None,
            remarks=tuple(output.conversion.notes() if output.conversion else ()),
            chunks=len((groups or done).results),
        )

    def _delivery(self, output: Output) -> Delivery:
        return Delivery(self.header, output, self.layout, self.streamed, self._fewer_runs)

    def _in_input_order(self, format: Format) -> list[Sorter]:
        return [InputOrderSorter(format, self.layout.run_size, self.layout.block_size)]

    @property
    def _watch(self) -> Watch | None:
        """What must see the records that are written, or all that they were chosen from."""
        conversion = self.output.conversion
        is_text = conversion and conversion.source != "parquet"
        return partial(tasks.profiled, conversion) if conversion and is_text else None

    def _sorting_of_input(self, reader: InputReader) -> Stages:
        """Returns a function from `Cuts` to the stages that sort the input."""
        sorters: Callable[[Format], list[Sorter]] = partial(self.layout.sorters, top=self.top)
        counts = self.format.count_records(self.chunks)
        if self.keeps_order:
            sorters = self._in_input_order
        if self.shuffled:
            counts = counts or (yield from reader.stages())
            sorters = partial(self._random_sorters, tuple(accumulate(counts, initial=0)))
        sample = Sample(self.sample, self._size, sum(counts) if counts else None)
        return partial(reader.sort, sorters, sample, watch=self._watch)

    def _random_sorters(self, firsts: tuple[int, ...], format: Format) -> list[Sorter]:
        sizes = self.layout.run_size, self.layout.block_size
        return [RandomSorter(format, *sizes, top=self.top, seed=self.seed, firsts=firsts)]

    def _group(self, reader: InputReader) -> Stages:
        """Send each group of the input to one partition. Returns that `Round`."""
        done = yield from reader.sort(
            self._group_sorters,
            Sample(self.sample, self._size),
            Cuts(self.layout.partitions, spread=False),
            None if self.format.counted else self._watch,
        )
        _reconcile(done)
        return done

    def _group_sorters(self, format: Format) -> list[Sorter]:
        layout, partitions = self.layout, self.layout.hash_partitions(self._size)
        sizes = layout.table_size, layout.block_size
        hashing = GroupSorter(format, *sizes, seed=self.seed, partitions=partitions)
        if self.top or format.counted:
            return [hashing]
        if format.group_keys:
            return [AdjacentSorter(format, layout.run_size, layout.block_size), hashing]
        if format.framing.is_table and all(
            isinstance(c, Chunk) and c.is_local for c in self.chunks
        ):
            return [SpanGroupSorter(format, *sizes, seed=self.seed, partitions=partitions), hashing]
        return [hashing]

    def _sorting_of_groups(self, reader: InputReader, groups: Round) -> Stages:
        """Returns a function from `Cuts` to the stages that sort one record of each group."""
        runs, format = groups.runs, groups.sorter.format
        assert isinstance(groups.sorter, GroupSorter)
        chunk_of = partial(_grouped_chunk, groups.sorter, runs)
        chunks = list(map(chunk_of, self.layout.gathered(runs.sizes)))
        first = [chunk_of([0])]
        sampling = Stage("sample", tasks.sample_groups, first, reads=partial(tasks.reads_of, first))
        (sample,) = (yield sampling).values
        sizes = min(self.layout.run_size, self.layout.table_size), self.layout.block_size
        if format.counted:
            sorter, watch = EntrySorter(format.of_counts(), *sizes, top=self.top), self._watch
        else:
            kept = replace(format, unique=False, descending=False)
            sorter, watch = KeptSorter(kept, *sizes, top=self.top), None
            if isinstance(groups.sorter, SpanGroupSorter):
                sorter = KeptSpanSorter(kept, *sizes, chunks=cast("list[Chunk]", reader.chunks))

        def sort(cuts: Cuts) -> Stages:
            releases = () if cuts.cut_off else (runs.shuffle,)
            cuts = cuts._replace(partitions=min(cuts.partitions, len(chunks)), spread=False)
            done = yield from reader.sort_once([sorter], sample, cuts, watch, chunks, releases)
            tasks.reconcile(sum(runs.records), done.records, ())
            return done

        return sort

    def _sort(self, reader: InputReader, sort: Callable[[Cuts], Stages]) -> Stages:
        """Returns the `Round`, runs that a task can merge, the passes, and what `top` left out."""
        # One merge must see all of a key to drop its repeats, and parts must not overlap.
        spread = not (self.format.unique or (self.output.is_folder and not self.output.is_cut))
        cuts, again = Cuts(self.layout.partitions, spread, cut_off=self.top is not None), ""
        while True:
            done = yield from sort(cuts)
            _reconcile(done)
            sorter = replace(done.sorter, top=None)
            runs, passes = yield from self._fewer_runs(sorter, done.runs, f"pass{again}")
            if self.top is None or not done.records:
                return done, runs, passes, 0
            if runs.names:
                runs, left_out = yield from _merge_runs(
                    done.sorter, runs, len(runs.names), f"top{again}"
                )
                if sum(runs.records) == self.top or not done.left_out:
                    return done, runs, passes, done.left_out + left_out
            # The sample misled, and too much was cut off.
            cuts, again, reader.abandoned = cuts._replace(cut_off=False), "-again", (runs.shuffle,)

    def _fewer_runs(self, sorter: Sorter, runs: Runs, name: str) -> Stages:
        """Merge runs until one task can take a range's. Returns them, and the passes with that."""
        batch_size, passes = self.layout.runs_at_once(runs.block_size), 1
        while len(runs.names) > batch_size and not isinstance(sorter, InputOrderSorter):
            runs, _ = yield from _merge_runs(sorter, runs, batch_size, f"{name}-{passes}")
            passes += 1
        return runs, passes

    @property
    def _size(self) -> int:
        return sum(chunk.size for chunk in self.chunks)


def _sorted_already(done: Round, _: Cuts) -> Stages:
    yield from ()
    return done._replace(
        sorter=replace(done.sorter, format=replace(done.sorter.format, unique=True))
    )


def _grouped_chunk(sorter: GroupSorter, runs: Runs, partitions: Sequence[int]) -> GroupedChunk:
    items, size = {p: runs.records[p] for p in partitions}, sum(runs.sizes[p] for p in partitions)
    return GroupedChunk(sorter, runs.shuffle, len(runs.sizes), items, size)


def _merge_runs(sorter: Sorter, runs: Runs, at_once: int, name: str) -> Stages:
    """One pass. Returns the merged runs, and how many records the sorter's `top` left out."""
    groups = [runs.names[i : i + at_once] for i in range(0, len(runs.names), at_once)]
    result = yield Stage(
        name,
        partial(tasks.merge_group, sorter, runs.shuffle, len(runs.sizes)),
        groups,
        kind="merge",
        sizes=[sum(runs.sizes) * len(group) // len(runs.names) for group in groups],
        partitions=len(runs.sizes),
        releases=(runs.shuffle,),
    )
    merged = Runs.of(name, result, [[runs.block_size]] * len(groups))
    taken, kept = sum(runs.records), sum(merged.records)
    if kept == sorter.top:
        return merged, taken - kept - sum(result.values)
    tasks.reconcile(taken, kept, result.values if sorter.format.unique else ())
    return merged, 0


def _compressing(stages: Stages) -> Stages:
    result: Any = None
    while True:
        try:
            stage = stages.send(result)
        except StopIteration as end:
            return end.value
        result = yield replace(stage, compressed=not stage.streamed)


def _reconcile(done: Round) -> None:
    if isinstance(done.sorter, RandomSorter):
        read = accumulate((each.records for each in done.results), initial=0)
        if tuple(read) != done.sorter.firsts:
            raise JobError(
                "the input's records are not those that were counted, so nothing is published"
            )
    repeats = [each.repeats for each in done.results]
    if None in repeats and not done.sorter.format.unique:  # a version 1 journal did not count them
        repeats = []
    tasks.reconcile(done.records - done.left_out, sum(done.runs.records), repeats)
