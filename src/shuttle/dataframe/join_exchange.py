"""The maps and the reducer of a join that shuffles both its sides.

The smaller side may go first, and write a mark of each key. The other's maps then leave out the
rows whose marks are missing, as those have no partner.

A map notes the partitions that get far more than their share of its rows. Several reducers then
each join the rows of some maps to all that the other side has in that partition.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice, pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from shuttle.dataframe import buffers, hashing, kernels
from shuttle.dataframe.exchange import FrameReader, FrameWriter, with_notes
from shuttle.dataframe.kernels import Places
from shuttle.dataframe.pairing import Keys, join, pair_rows
from shuttle.dataframe.placement import Level, key_columns, with_types
from shuttle.graphs.tasks import (
    BarrierResult,
    ReducerInput,
    read_shuffle,
    report_filtered,
    report_reduced,
    run_map,
)
from shuttle.kernels.jit import Words
from shuttle.shuffle.access import Writer
from shuttle.sizes import MIB

MOST_MARKS = 1 << 23  # which every worker reads, at four bytes each
SMALLEST_SHARE = 1 << 15  # rows

_TOO_MANY_MARKS = b"-"
_BITS_A_MARK = 16  # at least, which lets through one row in 16 that has no partner
_TRIAL_ROWS = 4096
_WORTH_A_COPY = 0.7  # the largest share of its rows for which a map filters them
_OVERSIZED = 1.5  # times the mean
_SCANNED_AT_ONCE = 16 * MIB
_NUMBER = "_shuttle_row"


def with_marks(partitions: int) -> int:
    """How many partitions the shuffle has in all. The marks are in the last."""
    return with_notes(partitions) + 1


def keeps_unpaired(how: str, side: int) -> bool:
    """Whether the result has the rows of `side`, 0 for the left, that have no partner."""
    return how in ("outer", ("left", "right")[side])


class Oversized(NamedTuple):
    """The rows that a map has in all, and those in each of its oversized partitions.

    Bytes would not do: `joined.x` and `joined.y` must be cut alike if they are computed apart.
    """

    map: int
    size: int
    partitions: dict[int, int]


def write(
    frame: Any,
    name: str,
    map: int,
    keys: list[Any],
    likes: list[Any],
    partitions: int,
    most_marks: int,
    other_side: BarrierResult | None = None,
) -> None:
    """Write marks unless `most_marks` is 0, or else go by those of the `other_side`, if given."""
    hashes = hashing.hash_rows(key_columns(frame, keys), likes)
    if other_side and (kept := _rows_with_marks(hashes, other_side, partitions)) is not None:
        report_filtered(name, map, len(frame) - len(kept))
        frame, hashes = buffers.take_rows(frame, kept), buffers.take(hashes, kept)
    places = hashing.partitions_of(hashes, partitions)

    def write(writer: Writer) -> bytes:
        if most_marks and len(hashes):
            marks = _marks(hashes).tobytes() if len(hashes) <= most_marks else _TOO_MANY_MARKS
            writer.write(with_marks(partitions) - 1, marks)
        facts = _find_oversized(places, partitions, map)
        return FrameWriter(writer, frame, True, partitions).write(frame, places, facts)

    run_map(name, map, write)


def _marks(hashes: hashing.Hashes) -> kernels.Array:
    return kernels.frozen((hashes >> np.uint64(32)).astype(np.uint32))


def _rows_with_marks(hashes: hashing.Hashes, side: BarrierResult, partitions: int) -> Words | None:
    """The rows that may have a partner on the other `side`, unless most do."""
    last = with_marks(partitions) - 1
    bits = read_shuffle(side, last, lambda s: s.shared("marks", partial(_read_marks, s, last)))
    if bits is None:
        return None
    found = buffers.empty(len(hashes), np.int64)
    for tried in (hashes[:: len(hashes) // _TRIAL_ROWS + 1], hashes):
        count = kernels.rows_with_bits(kernels.frozen(tried), bits, found)
        if count > _WORTH_A_COPY * len(tried):
            return None
    return found[:count]


def _read_marks(source: ReducerInput, partition: int) -> Words | None:
    blocks = []
    for block in source.reader(partition).blocks():
        if len(block) == len(_TOO_MANY_MARKS):
            return None
        blocks.append(kernels.frozen(np.frombuffer(block.tobytes(), np.uint32)))
    bits = np.zeros(1 << (sum(map(len, blocks)) * _BITS_A_MARK // 64).bit_length(), np.int64)
    for marks in blocks:
        kernels.set_bits(marks, bits)
    return bits


def _find_oversized(places: Places, partitions: int, map: int) -> Oversized | None:
    rows = np.zeros(partitions, np.int64)
    kernels.count_rows(kernels.frozen(places), rows)
    mean = len(places) / partitions
    large = np.flatnonzero(rows > max(_OVERSIZED * mean, mean + 5 * mean**0.5 + 5)).tolist()
    return Oversized(map, len(places), {p: int(rows[p]) for p in large}) if large else None


@dataclass(frozen=True)
class FrameJoin:
    """A merge with these `options`, of sides like `metas`, whose result is like `meta`."""

    options: dict[str, Any]
    keys: Keys
    metas: tuple[Any, Any]
    meta: Any
    partitions: int


class Split(NamedTuple):
    """An oversized partition of one side, cut into shares at the maps in `edges`."""

    size: int
    side: int
    edges: list[int]


def _splits(facts: list[Oversized], side: int, partitions: int) -> dict[int, Split]:
    """Shares of about half the mean partition, so that no reducer gets much more than the mean."""
    blocks: defaultdict[int, dict[int, int]] = defaultdict(dict)
    for fact in facts:
        for partition, size in fact.partitions.items():
            blocks[partition][fact.map] = size
    mean = sum(fact.size for fact in facts) / partitions  # or more, if other maps are even
    found = {}
    for partition, sizes in blocks.items():
        size = sum(sizes.values())
        shares = min(round(size / max(mean / 2, SMALLEST_SHARE)), partitions)
        before = np.cumsum([0, *sizes.values()])[:-1]
        firsts = np.unique(before * shares // max(size, 1), return_index=True)[1]
        if size > _OVERSIZED * mean and len(firsts) > 1:
            edges = np.array([*sizes])[firsts[1:]].tolist()
            found[partition] = Split(size, side, [0, *edges, 1 << 32])
    return found


class _Side:
    """One side, as one reducer reads it. Reads do not nest, so a loss names its shuffle."""

    def __init__(self, barrier: BarrierResult, side: int, partition: int, task: FrameJoin) -> None:
        self._barrier, self._task = barrier, task
        self._meta, self._keys = task.metas[side], task.keys[side]
        self._early: dict[int, Any] = {}
        self._taken = 0  # rows

        def begin(reader: FrameReader) -> dict[int, Split]:
            load = partial(_splits, reader.notes.facts, side, task.partitions)
            if not (splits := reader.source.shared(f"splits {side}", load)):
                self._early[partition] = reader.own(partition)  # which spares a second question
            self.empty = with_types(reader.frames([])[0], self._meta)
            return splits

        self.splits: dict[int, Split] = self._read(partition, begin)

    def whole(self, partition: int) -> Any:
        if (rows := self._early.pop(partition, None)) is None:
            rows = self._read(partition, lambda reader: reader.own(partition))
        return self._take(rows)

    def share(self, partition: int, start: int, end: int) -> Any:
        def read(reader: FrameReader) -> Any:
            batches = reader.batches(partition, lambda maps, _: (maps >= start) & (maps < end))
            return reader.whole(reader.frames([*batches]))

        return self._take(self._read(partition, read))

    def distinct(self, partition: int) -> Any:
        """One row for each key of a partition that may be too large to hold."""

        def read(reader: FrameReader) -> Any:
            batches = reader.batches(partition, size=_SCANNED_AT_ONCE)
            frames = (frame for batch in batches for frame in reader.frames([batch]))
            return reader.whole([_distinct(frame, self._keys) for frame in frames])

        return with_types(_distinct(self._read(partition, read), self._keys), self._meta)

    def report(self, reducer: int, splits: dict[int, Split]) -> None:
        """Each partition of this side that was shared is told by its own reducer."""
        remedies = []
        if (split := splits.get(reducer)) and split is self.splits.get(reducer):
            if (self._task.options["how"], split.side) == ("leftsemi", 1):
                remedies.append(f"Read only one row for each key of partition {reducer}.")
            else:
                remedies.append(
                    f"Shared partition {reducer} among {len(split.edges) - 1} reducers."
                )
        report_reduced(self._barrier, reducer, self._taken, *remedies)

    def _take(self, rows: Any) -> Any:
        self._taken += len(rows)
        return with_types(rows, self._meta)

    def _read(self, partition: int, read: Any) -> Any:
        partitions = self._task.partitions
        return read_shuffle(self._barrier, partition, lambda s: read(FrameReader(s, partitions)))


def read(left: BarrierResult, right: BarrierResult, partition: int, task: FrameJoin) -> Any:
    """The join of `partition`, unless it is oversized, and of this reducer's shares of such."""
    sides = _Side(left, 0, partition, task), _Side(right, 1, partition, task)
    splits = {
        each: max(side.splits[each] for side in sides if each in side.splits)
        for each in sorted(sides[0].splits | sides[1].splits)
    }
    how, pieces = task.options["how"], []

    def add(side: int, rows: Any, others: Any) -> None:
        pieces.append(_join(task, _as_pair(side, rows, others)))

    if partition not in splits:
        add(0, *(side.whole(partition) for side in sides))
    elif (how, side := splits[partition].side) == ("leftsemi", 1):
        add(side, sides[side].distinct(partition), sides[1 - side].whole(partition))
    elif keeps_unpaired(how, 1 - side):  # which no share can tell by itself
        others = sides[1 - side].whole(partition)
        paired = _have_partners(task, side, sides[side].distinct(partition), others)
        add(side, sides[side].empty, others[~paired])
    for shared, side, start, end in _shares(splits, partition, task.partitions):
        if (how, side) != ("leftsemi", 1):
            rows, others = sides[side].share(shared, start, end), sides[1 - side].whole(shared)
            if keeps_unpaired(how, 1 - side):
                others = others[
                    _have_partners(task, side, _distinct(rows, task.keys[side]), others)
                ]
            add(side, rows, others)
    if not pieces:
        add(0, *(side.empty for side in sides))
    for each_side in sides:
        each_side.report(partition, splits)
    pieces = [piece for piece in pieces if len(piece)] or pieces[:1]
    by_index = task.options["left_index"] or task.options["right_index"]
    numbered = not by_index and task.meta.index.names == [None]
    return buffers.concat_rows(pieces, not numbered)


def _join(task: FrameJoin, frames: tuple[Any, Any]) -> Any:
    joined = join(*frames, task.options, task.keys, task.meta)
    by_index = task.options["left_index"], task.options["right_index"]
    if by_index[0] != by_index[1] and len(joined):
        # The result has the index of the side that is joined by columns, with nulls for missing
        # rows. If this part of that side is empty, pandas takes the other's index instead.
        side = by_index.index(False)
        if not len(frames[side]) and not any(isinstance(key, Level) for key in task.keys[side]):
            joined.index = _null_index(frames[side], len(joined))
    return joined


def _null_index(empty: Any, rows: int) -> Any:
    levels = [pd.Series(level).reindex(range(rows)) for level in key_columns(empty, None, True)]
    index = pd.MultiIndex.from_arrays(levels) if len(levels) > 1 else pd.Index(levels[0])
    return index.set_names(empty.index.names)


def _shares(splits: dict[int, Split], reducer: int, reducers: int) -> list[tuple[int, ...]]:
    """The partition, side and range of maps of each share that falls to `reducer`."""
    # The reducers of oversized partitions have nothing else to do, so they come first.
    turns = cycle([*splits, *(each for each in range(reducers) if each not in splits)])
    found: list[tuple[int, ...]] = []
    for partition, (_, side, edges) in splits.items():
        takers = sorted(islice(turns, len(edges) - 1))  # so that a key's rows keep their order
        for taker, maps in zip(takers, pairwise(edges), strict=True):
            found += [(partition, side, *maps)] if taker == reducer else []
    return found


def _as_pair(side: int, rows: Any, others: Any) -> tuple[Any, Any]:
    return (others, rows) if side else (rows, others)


def _distinct(frame: Any, keys: list[Any]) -> Any:
    columns = (pd.Series(c.array, dtype=c.dtype, copy=False) for c in key_columns(frame, keys))
    return frame[~pd.DataFrame(dict(enumerate(columns)), copy=False).duplicated().to_numpy()]


def _have_partners(task: FrameJoin, side: int, rows: Any, others: Any) -> Any:
    """Which of `others` pair with one of the `rows` of `side`, which all have different keys."""
    numbered = others.assign(**{_NUMBER: np.arange(len(others))})
    options = task.options | {"how": "inner", "indicator": False}
    paired = np.zeros(len(others), bool)
    if len(rows) and len(others):
        pairs = pair_rows(*_as_pair(side, rows, numbered), options, task.keys)
        paired[pairs[_NUMBER].to_numpy(np.int64)] = True
    return paired
