"""Writing frames to a shuffle and reading them back; and the map and reducer of a plain shuffle.

Dask's partitions need not have the types that their metadata claims, and categories differ among
them. So each map writes a note with its schema to one extra partition, which each worker reads
once. The maps of joins and sorts add facts about their rows to it.
"""

import pickle
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd
from distributed.protocol.pickle import dumps

from shuttle._dask.expressions import concat
from shuttle.dataframe import buffers
from shuttle.dataframe.blocks import RowBlocks, Schema, pack, schema_id, template_of
from shuttle.dataframe.kernels import Places
from shuttle.dataframe.placement import with_types
from shuttle.errors import UsageError
from shuttle.graphs.tasks import BarrierResult, ReducerInput, run_map, run_reducer
from shuttle.shuffle.access import Writer
from shuttle.shuffle.reader import RunChoice
from shuttle.sizes import MIB

_BATCH = 2 * MIB  # stays in the cache between the read and the copy
_WHOLE = 1 << 62


def with_notes(partitions: int) -> int:
    """How many partitions the shuffle has in all."""
    return partitions + 1


def typed(frame: Any, meta: Any) -> Any:
    """A map's input, where columns that have no values have their types in `meta`."""
    if not isinstance(frame, pd.DataFrame):
        raise UsageError(f"shuttle shuffles pandas frames, not {type(frame).__qualname__}")
    return with_types(frame, meta)


def write_frame(
    frame: Any, name: str, map: int, column: str, partitions: int, ignore_index: bool, labels: Any
) -> None:
    """Send each row of `frame` to the partition in `column`, which itself stays behind.

    `labels` is the type that the names of the other columns should have.
    """
    frame = frame.copy(deep=False)
    places = frame.pop(column).to_numpy(np.int32)
    if frame.columns.dtype != labels:
        frame.columns = frame.columns.astype(labels)
    if len(places) and not 0 <= places.min() <= places.max() < partitions:
        raise UsageError(f"column {column!r} names a partition that is not among {partitions}")

    def write(writer: Writer) -> bytes:
        return FrameWriter(writer, frame, not ignore_index, partitions).write(frame, places)

    run_map(name, map, write)


def read_frame(barrier: BarrierResult, partition: int, partitions: int) -> Any:
    """The rows of `partition`, by map and then in their order."""
    return run_reducer(barrier, partition, lambda s: FrameReader(s, partitions).own(partition))


class FrameWriter:
    """Writes the rows of one map, which are those of `frame` or some of them."""

    def __init__(self, writer: Writer, frame: Any, keep_index: bool, partitions: int) -> None:
        self._writer = writer
        self._keep_index = keep_index
        self._partitions = partitions
        self._schema = dumps((template_of(frame, keep_index), len(frame) > 0))

    def write(self, rows: Any, places: Places, facts: object = None) -> bytes:
        """Send `rows` to the partitions in `places`, and give the map's note. Call this once."""
        note = pickle.dumps((self._schema, facts))
        id, partitions = schema_id(self._schema), self._partitions
        for run, piece in enumerate(pack(rows, self._keep_index, id, places, partitions, note)):
            self._writer.write_slices(piece.data, piece.edges, piece.rows, run=run)
        if not len(rows):
            self._writer.write(partitions, note)
        return note

    def write_runs(self, rows: Any, places: Places, targets: list[tuple[int, int]]) -> None:
        """Send `rows` to the (partition, run) that `places` picks for each from `targets`."""
        for piece in pack(rows, self._keep_index, schema_id(self._schema), places, len(targets)):
            for place in np.flatnonzero(piece.rows).tolist():
                partition, run = targets[place]
                block = piece.data[piece.edges[place] : piece.edges[place + 1]]
                self._writer.write(partition, block, run=run, records=int(piece.rows[place]))


class FrameNotes:
    """What all maps of a shuffle have noted."""

    def __init__(self, source: ReducerInput, partition: int) -> None:
        blocks: Iterable[Any] = source.notes or source.reader(partition).blocks()
        notes = [pickle.loads(note) for note in dict.fromkeys(map(bytes, blocks))]
        self.facts = [facts for _, facts in notes if facts is not None]  # in the order of the maps
        found = {schema_id(each): pickle.loads(each) for each in dict.fromkeys(n[0] for n in notes)}
        # Maps with no rows may have only guessed their types.
        any_rows = any(had_rows for _, had_rows in found.values())
        schemas = {id: Schema(each) for id, (each, rows) in found.items() if rows == any_rows}
        self.first = first = next(iter(schemas.values()))
        # Equal frames need not pickle alike: one that came over the network often does not.
        self.schemas = {id: first if first.is_like(each) else each for id, each in schemas.items()}
        self.are_alike = all(schema is first for schema in self.schemas.values())


class FrameReader:
    """Reads rows from a shuffle of so many `partitions`, by map and then in their order."""

    def __init__(self, source: ReducerInput, partitions: int) -> None:
        self.source = source
        self.notes = source.shared("notes", lambda: FrameNotes(source, partitions))

    def own(self, partition: int) -> Any:
        """All of the `partition` that the reader was let in for."""
        records = self.source.records
        if records and self.notes.are_alike:
            return self.notes.first.unpack(records, self.batches(partition, size=_BATCH))
        return self.whole(self.frames([] if records == 0 else [*self.batches(partition)]))

    def batches(
        self, partition: int, chosen: RunChoice | None = None, size: int = _WHOLE
    ) -> Iterator[RowBlocks]:
        """Each is valid until the next is taken. By default there is at most one."""
        for data, edges in self.source.reader(partition).batches(size, chosen, buffers.empty):
            yield RowBlocks(data, edges[:-1])

    def frames(self, batches: list[RowBlocks]) -> list[Any]:
        """Their rows: in one frame, unless the maps' types differ."""
        notes = self.notes
        if notes.are_alike or not batches:
            rows = sum(int(batch.rows.sum()) for batch in batches)
            return [notes.first.unpack(rows, batches) if rows else notes.first.template.copy()]
        return [
            notes.schemas[int(part.schemas[0])].unpack(int(part.rows.sum()), [part])
            for batch in batches
            for part in _by_schema(batch)
        ]

    def whole(self, frames: list[Any]) -> Any:
        return frames[0] if len(frames) == 1 else concat(frames, not self.notes.first.has_index)


def _by_schema(batch: RowBlocks) -> list[RowBlocks]:
    changes = np.flatnonzero(np.diff(batch.schemas)) + 1
    return [RowBlocks(batch.data, starts) for starts in np.split(batch.starts, changes)]
