"""Work that one thread does best, with no cluster: a lone chunk, `--merge` and `--check`."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from shuttle.errors import DisorderError
from shuttle.jobs import TaskCounts
from shuttle.sizes import KIB, MIB
from shuttle.sorting.chunks import Chunk, split
from shuttle.sorting.formats.base import Format
from shuttle.sorting.inputs import Input
from shuttle.sorting.kernels.entries import Entries, first_disorder
from shuttle.sorting.kernels.jit import Bytes
from shuttle.sorting.kernels.scratch import Scratch
from shuttle.sorting.output import Output
from shuttle.sorting.plan import Outcome
from shuttle.sorting.sorters.base import Run, Sorter, UnfitError
from shuttle.sorting.sorters.entries import EntrySorter, entries_of
from shuttle.storage import Buffer

_STEP = MIB  # read this much at a time, so that it stays in cache


@dataclass(frozen=True)
class Finished:
    outcome: Outcome
    tasks: dict[str, TaskCounts]


def sort_alone(chunk: Chunk, sorters: Sequence[Sorter], header: bytes, output: Output) -> Finished:
    started = time.perf_counter()
    sorter, runs = _first_fit(chunk, sorters)
    sorting = _one_task(started)
    started = time.perf_counter()
    written, size = _write(
        sorter, [[block.data for block in run.blocks] for run in runs], header, output
    )
    outcome = Outcome(sum(run.records for run in runs), written, size, 1)
    return Finished(outcome, {"sort": sorting, "merge": _one_task(started)})


def merge_inputs(
    inputs: Sequence[Input], format: Format, memory: int, header: bytes, output: Output
) -> Finished:
    """Merge the inputs as they are, each as one run."""
    started = time.perf_counter()
    step = min(max(memory // 8 // max(len(inputs), 1), 4 * KIB), _STEP)
    sorter, scratch, records = EntrySorter(format, step, step), Scratch(), 0

    def blocks(file: Input) -> Iterator[Bytes]:
        nonlocal records
        for chunk in split([file], format.framing, step):
            # Packed whole before any is given, as the next file reuses the scratch.
            packed = []
            for lot in entries_of(format, chunk.load(format.framing), step, scratch):
                records += lot.total
                packed += sorter.pack(
                    lot, np.arange(lot.total, dtype=np.int32), np.array([lot.total])
                )
            yield from (block.data for block in packed)

    written, size = _write(sorter, [blocks(each) for each in inputs], header, output)
    tasks = {"sort": TaskCounts(), "merge": _one_task(started)}
    return Finished(Outcome(records, written, size, 1), tasks)


def check_inputs(inputs: Sequence[Input], format: Format) -> Finished:
    """Raise `DisorderError` unless the inputs, one after the other, are in order."""
    scratch, previous, records = Scratch(), None, 0
    for file in inputs:
        line = file.line
        for chunk in split([file], format.framing, _STEP):
            for lot in entries_of(format, chunk.load(format.framing), _STEP, scratch):
                follows = previous is None or _follows(lot, previous, format.unique)
                row = first_disorder(lot, format.unique) if follows else 0
                if row < lot.total:
                    record = lot.record(row)
                    shown = record[:-1].decode(errors="surrogateescape")
                    shown = shown if format.framing.endings else record.hex()
                    raise DisorderError(f"{file.name}:{line + row}: disorder: {shown}")
                previous = lot.compared(lot.total - 1)
                line += lot.total
        records += line - file.line
    return Finished(Outcome(records, 0, 0, 0), {"sort": TaskCounts(), "merge": TaskCounts()})


def _follows(lot: Entries, previous: bytes, strict: bool) -> bool:
    first = lot.compared(0)
    return not strict if first == previous else (first < previous) == lot.descending


def _first_fit(chunk: Chunk, sorters: Sequence[Sorter]) -> tuple[Sorter, list[Run]]:
    loaded = chunk.load(sorters[0].format.framing)
    for sorter in sorters[:-1]:
        try:
            return sorter, list(sorter.sort(loaded, 0, []))
        except UnfitError:
            continue
    return sorters[-1], list(sorters[-1].sort(loaded, 0, []))


def _write(
    sorter: Sorter, runs: Sequence[Iterable[Bytes]], header: bytes, output: Output
) -> tuple[int, int]:
    """Merge runs into the output. Returns the records and bytes written."""
    written, size = 0, len(header)

    def records() -> Iterator[Buffer]:
        nonlocal written, size
        for block in sorter.merge(runs, final=True):
            written += block.records
            size += block.size
            yield block.data

    def buffers() -> Iterator[Buffer]:
        yield header
        yield from sorter.format.finish(records())

    output.write(buffers())
    return written, size


def _one_task(started: float) -> TaskCounts:
    seconds = time.perf_counter() - started
    return TaskCounts(total=1, scheduled=1, successful=1, average_seconds=seconds)
