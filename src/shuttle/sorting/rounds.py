"""The first half of a plan: reading all of the input, in as many rounds as it takes.

A round reads the input in the way that its first rows and its sample suggest. If the rest shows
that a key's type, the sorter, the cuts between chunks or the CSV dialect was wrong, it starts over.
"""

from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from shuttle.jobs import Stage, StageResult
from shuttle.jobs.plan import ExpectedStage
from shuttle.sorting import quoting, tasks
from shuttle.sorting.cells.evidence import Evidence
from shuttle.sorting.chunks import Chunk
from shuttle.sorting.compressed import CompressedChunk
from shuttle.sorting.decompression import Decompression
from shuttle.sorting.formats.base import Format
from shuttle.sorting.inputs import BadRecord, Input, RecordError
from shuttle.sorting.sorters import Sample, Sorter
from shuttle.sorting.tasks import AnyChunk, BadCut, Cuts, Runs, Sorted, Watch

Stages: TypeAlias = Generator[Stage, StageResult, Any]


class Round(NamedTuple):
    """What the tasks of a sort stage returned, and the runs that they made with `sorter`."""

    sorter: Sorter
    results: list[Any]
    runs: Runs

    @property
    def records(self) -> int:
        return sum(each.records for each in self.results)

    @property
    def left_out(self) -> int:
        return sum(each.left_out for each in self.results)

    @property
    def evidence(self) -> Evidence:
        return Evidence.joined(each.evidence for each in self.results)


class InputReader:
    """Yields the stages that read `chunks`, and remembers how they must be read.

    With `rows_as_lines`, delimited text is surveyed only if cutting it at line breaks goes wrong.
    `reopen` gives the chunks for another dialect, where they are not the same. Compressed files
    are each read by one task, unless there is a `decompression`.
    """

    def __init__(
        self,
        format: Format,
        chunks: Sequence[AnyChunk],
        rows_as_lines: bool = False,
        reopen: Callable[[Format], Sequence[AnyChunk]] | None = None,
        decompression: Decompression | None = None,
    ) -> None:
        self.format = format
        self.evidence = Evidence()
        self.abandoned: tuple[str, ...] = ()  # shuffles that the next stage releases
        self.dialect = format  # the format before any key's type is known
        self._uncut, self._reopen = chunks, reopen
        self._chunks: Sequence[AnyChunk] | None = None
        self._decompression = decompression
        self._decompressed: Sequence[AnyChunk] | None = None  # the chunks before any survey
        self._may_cut = rows_as_lines or format.framing.delimiter is None  # compressed files
        self._is_surveyed = not rows_as_lines
        self._guess = True  # whether the sample may choose the sorter and the keys' types
        self._failures: list[tuple[Format, RecordError]] = []
        self._round = self._surveys = 0

    @property
    def chunks(self) -> Sequence[AnyChunk]:
        """As the last round read them."""
        return self._chunks or self._uncut

    def stages(self) -> Stages:
        """As a plan of its own, it only reads all records. Returns how many each chunk has."""

        def once(chunks: Sequence[AnyChunk]) -> Stages:
            self._round += 1
            task = partial(tasks.scan_chunk, self.format, bool(self._failures))
            results = (yield _reading(f"scan-{self._round}", task, chunks, "scan")).values
            return [each.records for each in results] if self._take(self.format, results) else None

        return self._until_right(once)

    def outline(self) -> list[ExpectedStage]:
        """The stages that are expected before the first round."""
        chunks = self._uncut
        is_packed = any(isinstance(c, CompressedChunk) and not c.is_size_exact for c in chunks)
        is_quoted = self._is_surveyed and self.format.framing.delimiter is not None
        surveys = is_quoted and any(isinstance(c, Chunk) and c.slices for c in chunks)
        return [
            *[ExpectedStage("decompress-1", "decompress")] * is_packed,
            *[ExpectedStage("survey", "survey")] * surveys,
        ]

    def sort(
        self,
        sorters: Callable[[Format], list[Sorter]],
        sample: Sample,
        cuts: Cuts,
        watch: Watch | None,
    ) -> Stages:
        """Sort with the first of `sorters` that takes all records. Returns the last `Round`."""

        def once(chunks: Sequence[AnyChunk]) -> Stages:
            own = self._decompression
            taken = sample._replace(records=own.sample) if own else sample
            done = yield from self.sort_once(sorters(self.format), taken, cuts, watch, chunks)
            self.abandoned, format = (done.runs.shuffle,), done.sorter.format
            if not (self._take(format, done.results) and self.format == format):
                return None
            self.abandoned = ()
            if own and not cuts.cut_off:  # else another round may follow
                yield from own.release()
            return done

        return self._until_right(once)

    def sort_once(
        self,
        sorters: list[Sorter],
        sample: Sample,
        cuts: Cuts,
        watch: Watch | None,
        chunks: Sequence[AnyChunk],
        releases: tuple[str, ...] = (),
    ) -> Stages:
        """One `Round`: choose the splitters, and sort each of `chunks` into runs."""
        self._round += 1
        choose = partial(tasks.choose_splitters, sorters, self._guess, cuts, len(chunks))
        abandoned, self.abandoned = self.abandoned, ()
        split = yield Stage(f"split-{self._round}", choose, [sample], releases=abandoned)
        sorter, splitters = split.values[0].among(sorters), split.values[0].splitters
        task = partial(tasks.sort_chunk, sorter, splitters, watch, bool(self._failures))
        stage = _reading(f"sort-{self._round}", task, chunks, "sort")
        result = yield replace(stage, partitions=len(splitters) + 1, releases=releases)
        largest = [each.runs if isinstance(each, Sorted) else () for each in result.values]
        return Round(sorter, result.values, Runs.of(stage.name, result, largest))

    def _until_right(self, once: Callable[[Sequence[AnyChunk]], Stages]) -> Stages:
        """Run rounds until one returns something."""
        while True:
            try:
                if self._chunks is None:
                    self._chunks = yield from self._survey((yield from self._decompress()))
                if (done := (yield from once(self._chunks))) is not None:
                    return done
            except RecordError as error:
                yield from self._change_dialect(error)

    def _take(self, format: Format, results: list[Any]) -> bool:
        """Learn from the tasks that read as `format`. Returns whether they read everything."""
        if any(isinstance(each, BadCut) for each in results):
            self._chunks, self._decompressed, self._may_cut = None, None, False
            return False
        for bad in results:
            if isinstance(bad, BadRecord):
                raise RecordError(*bad)
        if None not in results:
            self.evidence = Evidence.joined(each.evidence for each in results)
            self.format, self._guess = format.settled(self.evidence, final=True), False
        elif self._is_surveyed:
            self._guess = False
        else:
            self._chunks, self._is_surveyed = None, True
        return None not in results

    def _decompress(self) -> Stages:
        if self._decompression and self._decompressed is None:
            stages = self._decompression.stages(self.dialect, self._uncut, self._may_cut)
            self._decompressed = yield from stages
        return self._decompressed or self._uncut

    def _survey(self, chunks: Sequence[AnyChunk]) -> Stages:
        """The chunks, cut where rows end, or where they are taken to until a round says no."""
        if not self._is_surveyed:
            return [quoting.Unsurveyed(c.slices) if isinstance(c, Chunk) else c for c in chunks]
        text = [chunk for chunk in chunks if isinstance(chunk, Chunk) and chunk.slices]
        if self.format.framing.delimiter is None or not text:
            return chunks
        task = partial(tasks.survey_chunk, self.format.framing)
        self._surveys += 1
        name = f"survey-{self._surveys}" if self._surveys > 1 else "survey"
        return quoting.align(chunks, (yield _reading(name, task, text, "survey")).values)

    def _change_dialect(self, error: RecordError) -> Stages:
        """Take up the dialect that the text around a bad record suggests, or else raise."""
        self._failures.append((self.dialect, error))
        files = self._files()
        if error.name not in files:
            raise error
        around = partial(tasks.read_around, files[error.name])
        (text,) = (yield Stage(f"guess-{len(self._failures)}", around, [error.offset])).values
        dialect = self.dialect.second_guess(text)
        if dialect is None or any(dialect == tried for tried, _ in self._failures):
            # The dialect that got furthest is the likeliest to be right.
            order = list(files)
            self.dialect, error = max(
                self._failures, key=lambda each: (order.index(each[1].name), each[1].offset)
            )
            raise error
        self.format = self.dialect = dialect
        self._uncut = self._reopen(dialect) if self._reopen else self._uncut
        self._chunks, self._is_surveyed, self._guess = None, True, True
        self._decompressed, self._may_cut = None, False

    def _files(self) -> dict[str, Input]:
        """The inputs of delimited text that tasks can read, by name."""
        if self.format.framing.delimiter is None:
            return {}
        chunks = (each for each in self._uncut if isinstance(each, Chunk | CompressedChunk))
        parts = (c.slices if isinstance(c, Chunk) else c.ranges for c in chunks)
        return {each.input.name: each.input for own in parts for each in own}


def _reading(name: str, task: Any, chunks: Sequence[AnyChunk], kind: str) -> Stage:
    sizes = [chunk.size for chunk in chunks]
    return Stage(name, task, chunks, kind, sizes, reads=partial(tasks.reads_of, chunks))
