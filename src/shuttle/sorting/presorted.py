"""`--merge` and `--check`, which take their input to be sorted. Their plans run on threads.

A request for them has been `scanned`, if that can change its format.
"""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from itertools import repeat
from typing import NamedTuple

from shuttle.cancel import ThreadPool, checkpoint
from shuttle.errors import DisorderError, InputError
from shuttle.jobs import Attempt, Report, Stage, TaskCounts
from shuttle.kernels.jit import Bytes
from shuttle.kernels.scratch import Scratch
from shuttle.session.threads import run_on_threads
from shuttle.sizes import KIB, MIB
from shuttle.sorting.cells.evidence import Evidence
from shuttle.sorting.chunks import Loaded, Work
from shuttle.sorting.formats.base import Format
from shuttle.sorting.inputs import Input
from shuttle.sorting.kernels.entries import Entries, first_disorder
from shuttle.sorting.plan import Outcome
from shuttle.sorting.quoting import whole_chunks
from shuttle.sorting.request import SortRequest
from shuttle.sorting.rounds import Stages
from shuttle.sorting.sorters.entries import EntrySorter, entries_of, packed
from shuttle.sorting.tasks import reconcile
from shuttle.sorting.writers import Measured, RecordWriter
from shuttle.storage.prefetch import ahead
from shuttle.system import cpu_count

_CHUNK = 32 * MIB
_STEP = MIB  # the most that a merge holds of each input


def merge_inputs(request: SortRequest, memory: int, progress: bool) -> tuple[Outcome, Report]:
    """Merge the inputs as they are, each as one run."""
    step = min(max(memory // 8 // max(len(request.inputs), 1), 4 * KIB), _STEP)
    outcome, report = run_on_threads(_MergePlan(request, step), 1, progress=progress, take=list)
    return outcome, replace(report, tasks={"sort": TaskCounts(), **report.tasks})


def check_inputs(request: SortRequest, progress: bool) -> tuple[Outcome, Report]:
    """Raise `DisorderError` unless the inputs, one after the other, are in order."""
    threads = request.options.parallel or cpu_count()
    records, _ = run_on_threads(_CheckPlan(request), threads, progress=progress)
    return Outcome(records, 0, 0, 0), Report(tasks={"sort": TaskCounts(), "merge": TaskCounts()})


class _MergePlan:
    """One task, which holds `step` bytes of each input and writes the output.

    It writes by itself, which spares a copy. Its stage is still `streamed`, so it has one try.
    """

    def __init__(self, request: SortRequest, step: int) -> None:
        self._request = request
        self._step = step
        self._records = self._written = 0

    def stages(self) -> Stages:
        format, evidence = self._request.format, self._request.evidence
        stage = Stage("merge", self._merge, [format], "merge", [self._request.size], streamed=True)
        (size,) = (yield stage).values
        notes = format.notes(evidence)
        return Outcome(self._records, self._written, size, 1, evidence.blank_rows, notes)

    def _merge(self, attempt: Attempt, format: Format) -> int:
        request, scratch = self._request, Scratch()
        writer = RecordWriter(format, request.header, request.output)
        with ThreadPool(1, "merge-reader") as reader:
            runs = [
                _read_ahead(self._blocks(attempt, format, each, scratch), reader)
                for each in request.inputs
            ]
            threads = request.options.parallel or cpu_count()
            part = Measured(writer.part(self._merged(format, runs), True, True, threads))
            request.output.write([part], 1)
        return part.size

    def _blocks(
        self, attempt: Attempt, format: Format, file: Input, scratch: Scratch
    ) -> Iterator[Bytes]:
        # Lines merge in any order, as for GNU sort. How a table's cells compare depends on all
        # the files, so one that was sorted alone may be out of order here.
        checks, previous = self._request.format_name != "lines", None
        for read in _read([file], format, self._step, Evidence()):
            attempt.advance(read.size)
            # Packed whole before any is given, as the next file reuses the scratch.
            piece, blocks = format.widened(read), []
            for batch in entries_of(format, [piece], scratch):
                if checks:
                    self._check_order(file, piece, batch, previous)
                    previous = batch.compared(batch.total - 1)
                blocks.append(packed(batch))
                self._records += batch.total
            yield from blocks

    def _check_order(
        self, file: Input, piece: Loaded, batch: Entries, previous: bytes | None
    ) -> None:
        follows = _follows(batch.compared(0), previous, batch.descending, False)
        if (row := first_disorder(batch, False) if follows else 0) < batch.total:
            problem = "it is out of order, so the inputs cannot be merged; sort them without -m"
            offset = _placed(piece, batch, row).offset
            raise InputError(self._request.placed(file.name, offset, problem))

    def _merged(self, format: Format, runs: Sequence[Iterable[Bytes]]) -> Iterator[Bytes]:
        repeats = 0
        for block in EntrySorter(format, self._step, self._step).merge(runs, final=True):
            self._written, repeats = self._written + block.records, repeats + block.repeats
            if block.records:
                yield block.data
            checkpoint()
        reconcile(self._records, self._written, [repeats])


class _CheckPlan:
    """A task checks each chunk, and the plan checks where they meet. The result is the records."""

    def __init__(self, request: SortRequest) -> None:
        self._request = request
        self._faulty: set[int] = set()  # the chunks after one of these need no check

    def stages(self) -> Stages:
        format, previous, records = self._request.format, None, 0
        for number, file in enumerate(self._request.inputs, 1):
            (chunks,) = (yield Stage(f"split-{number}", partial(_split, format), [file])).values
            task, sizes = partial(self._check, format), [chunk.size for chunk in chunks]
            checked = yield Stage(f"check-{number}", task, chunks, "check", sizes)
            for stretch in filter(None, checked.values):
                if isinstance(stretch, InputError):
                    raise stretch
                follows = _follows(stretch.first_key, previous, stretch.descending, format.unique)
                if wrong := stretch.disorder if follows else stretch.first:
                    yield Stage("explain", partial(_raise_disorder, format, file), [wrong])
                previous, records = stretch.last_key, records + stretch.records
        return records

    def _check(
        self, format: Format, attempt: Attempt, chunk: Work
    ) -> "_OrderedPrefix | InputError | None":
        """A bad record is only returned, as a disorder before it comes first."""
        if any(index < attempt.index for index in self._faulty.copy()):
            return None
        try:
            stretch = _check_chunk(format, chunk)
        except InputError as error:
            self._faulty.add(attempt.index)
            return error
        if stretch and stretch.disorder:
            self._faulty.add(attempt.index)
        attempt.advance(chunk.size)
        return stretch


class _Placed(NamedTuple):
    offset: int
    record: bytes


@dataclass
class _OrderedPrefix:
    """The records of a chunk, up to the first that is out of order."""

    first: _Placed
    first_key: bytes
    descending: bool
    last_key: bytes | None = None
    records: int = 0
    disorder: _Placed | None = None


def _split(format: Format, _: Attempt, file: Input) -> list[Work]:
    return list(whole_chunks(format.split([file], _CHUNK), format.framing))


def _raise_disorder(format: Format, file: Input, _: Attempt, wrong: _Placed) -> None:
    unit, number = format.place(file, wrong.offset)
    place = number if unit == "line" else f"{unit} {number}"
    raise DisorderError(f"{file.name}:{place}: disorder: {format.shown(wrong.record)}")


def _check_chunk(format: Format, chunk: Work) -> _OrderedPrefix | None:
    scratch, stretch = Scratch(), None
    for piece in map(format.widened, chunk.pieces(format.framing, Evidence())):
        for batch in entries_of(format, [piece], scratch):
            key = batch.compared(0)
            stretch = stretch or _OrderedPrefix(_placed(piece, batch, 0), key, batch.descending)
            follows = _follows(key, stretch.last_key, batch.descending, format.unique)
            if (row := first_disorder(batch, format.unique) if follows else 0) < batch.total:
                stretch.disorder = _placed(piece, batch, row)
                return stretch
            stretch.last_key = batch.compared(batch.total - 1)
            stretch.records += batch.total
    return stretch


def _placed(piece: Loaded, batch: Entries, row: int) -> _Placed:
    return _Placed(piece.locate(int(batch.starts[row]))[1], batch.record(row))


def _read(
    inputs: Sequence[Input], format: Format, size: int, evidence: Evidence
) -> Iterator[Loaded]:
    for chunk in whole_chunks(format.split(inputs, size), format.framing):
        for piece in chunk.pieces(format.framing, evidence):
            checkpoint()
            yield piece


def _read_ahead(blocks: Iterator[Bytes], reader: Executor) -> Iterator[Bytes]:
    """`blocks`, each made by `reader` while the one before it is merged."""
    for block in ahead(reader, repeat(partial(next, blocks, None)), 1):
        if block is None:
            return
        yield block


def _follows(key: bytes, previous: bytes | None, descending: bool, strict: bool) -> bool:
    return previous is None or (not strict if key == previous else (key < previous) == descending)
