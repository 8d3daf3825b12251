"""The map and the reducer of a dataframe shuffle.

Dask's partitions need not have the types that their metadata claims, and categories differ among
them. So each map writes its own schema to one extra partition, which each worker reads once.
"""

import pickle
from typing import Any

import numpy as np
import pandas as pd
from distributed.protocol.pickle import dumps

from shuttle.dataframe.blocks import Batch, are_alike, pack, template_of, unpack
from shuttle.errors import UsageError
from shuttle.graphs.tasks import Source, Ticket, run_map, run_reducer
from shuttle.internals.expressions import concat
from shuttle.shuffle.access import Writer
from shuttle.shuffle.blocks import Buffer, checksum
from shuttle.sizes import MIB

_BATCH = 2 * MIB  # stays in the cache between the read and the copy


def with_schemas(partitions: int) -> int:
    """How many partitions the shuffle has in all."""
    return partitions + 1


def write_frame(
    frame: Any, name: str, map: int, column: str, partitions: int, ignore_index: bool, labels: Any
) -> None:
    """Send each row of `frame` to the partition in `column`, which itself stays behind.

    `labels` is the type that the names of the other columns should have.
    """
    if not isinstance(frame, pd.DataFrame):
        raise UsageError(f"shuttle shuffles pandas frames, not {type(frame).__qualname__}")
    frame = frame.copy(deep=False)
    places = frame.pop(column).to_numpy(np.int32)
    if frame.columns.dtype != labels:
        frame.columns = frame.columns.astype(labels)
    if len(places) and not 0 <= places.min() <= places.max() < partitions:
        raise UsageError(f"column {column!r} names a partition that is not among {partitions}")

    def write(writer: Writer) -> None:
        template = template_of(frame, not ignore_index)
        schema = dumps((template, len(frame) > 0))
        id = _schema_id(schema)
        for run, piece in enumerate(pack(frame, not ignore_index, id, places, partitions)):
            writer.write_slices(piece.data, piece.edges, piece.rows, run=run)
        writer.write(partitions, schema)

    run_map(name, map, write)


def read_frame(ticket: Ticket, partition: int, partitions: int) -> Any:
    """The rows of `partition`, by map and then in their order."""

    def read(source: Source) -> Any:
        templates = source.shared(lambda: _read_templates(source, partitions))
        first = next(iter(templates.values()))
        if not source.records:
            return first.copy()
        batches = (
            Batch(data, edges[:-1]) for data, edges in source.reader(partition).batches(_BATCH)
        )
        if all(template is first for template in templates.values()):
            return unpack(first, source.records, batches)
        frames = [
            unpack(templates[int(part.schemas[0])], int(part.rows.sum()), [part])
            for batch in batches
            for part in _by_schema(batch)
        ]
        return concat(frames, isinstance(first.index, pd.RangeIndex))

    return run_reducer(ticket, partition, read)


def _schema_id(schema: Buffer) -> int:
    return checksum(schema) >> 1


def _read_templates(source: Source, partition: int) -> dict[int, Any]:
    """The templates of the maps that had rows, by id; or else those of all maps."""
    schemas: dict[int, tuple[Any, bool]] = {}
    for block in source.reader(partition).blocks():
        if (id := _schema_id(block)) not in schemas:
            schemas[id] = pickle.loads(block.data)
    templates = {id: template for id, (template, used) in schemas.items() if used}
    templates = templates or {id: template for id, (template, _) in schemas.items()}
    # Equal frames need not pickle alike: one that came over the network often does not.
    first = next(iter(templates.values()))
    return {id: first if are_alike(first, each) else each for id, each in templates.items()}


def _by_schema(batch: Batch) -> list[Batch]:
    changes = np.flatnonzero(np.diff(batch.schemas)) + 1
    return [Batch(batch.data, starts) for starts in np.split(batch.starts, changes)]
