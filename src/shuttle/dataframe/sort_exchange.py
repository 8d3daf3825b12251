"""The map and the reducer of a `sort_values` that reads its input once.

1. The first map to get there cuts a sample of its keys into buckets, which all maps then use.
   That is only a guess: a map that has too many rows in a bucket sorts them, and writes slices.
2. Each map notes a sample of its rows, and the first and last row of each slice.
3. Each worker sorts all samples, and picks a row to begin each partition. The input alone decides
   which, so a partition is the same whenever it is computed.
4. A reducer sorts the buckets and slices that reach into its range, and keeps that range.

Rows travel with their map and row number, which orders ties, so one key can fill many partitions.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from shuttle.dataframe import buffers, kernels, ordering, placement
from shuttle.dataframe.exchange import FrameReader, FrameWriter
from shuttle.dataframe.kernels import Places
from shuttle.errors import UsageError
from shuttle.graphs.tasks import (
    BarrierResult,
    ReducerInput,
    agree,
    read_shuffle,
    report_reduced,
    run_map,
)
from shuttle.kernels.jit import Words
from shuttle.shuffle.access import Writer
from shuttle.sizes import KIB

_MOST_BUCKETS = 8  # for each partition; a reducer reads one more than its share
_SMALL_BLOCK = 64 * KIB  # more buckets must not make blocks smaller
_SAMPLES_A_BUCKET = 64
_SAMPLES_A_PARTITION = 128
_SAMPLES_IN_ALL = 1 << 18  # unless there are so many rows or partitions that more are needed
_ROWS_A_SAMPLE = 512
_FIRST_SLICE = 1 << 20  # the runs below it are not sorted
_ROW_BITS = 40
_IDS = "_shuttle_row"
_REMEDY = "Cut even partitions, by a sample of all rows."


@dataclass(frozen=True)
class FrameSort:
    """A `sort_values`. `dtypes` are those that the plan has for its keys."""

    by: list[Any]
    dtypes: list[Any]
    ascending: list[bool]
    nulls_last: bool
    ignore_index: bool
    maps: int
    partitions: int

    @property
    def slots(self) -> int:
        """How many partitions the shuffle has for buckets."""
        return _MOST_BUCKETS * self.partitions

    def slot_of(self, buckets: int) -> Places:
        """The slot of each bucket. Far maps send it where its likely reducer will be placed."""
        partition, part = np.divmod(np.arange(buckets) * self.slots // buckets, _MOST_BUCKETS)
        return np.array(partition + part * self.partitions, np.int32)

    def keys(self, frame: Any) -> list[Any]:
        columns = zip(placement.key_columns(frame, self.by), self.dtypes, strict=True)
        return [ordering.comparable(column, dtype)[0] for column, dtype in columns]

    def order(self, keys: list[Any], rows: Any) -> Words:
        """The order of some `rows` of `keys`, as positions among those."""
        return ordering.row_order([k.iloc[rows] for k in keys], self.ascending, self.nulls_last)


class Slices(NamedTuple):
    """Sorted runs of rows: each with its bucket, and the ids of its first and last row."""

    buckets: Words
    firsts: Words
    lasts: Words


class RowSample(NamedTuple):
    """Some rows of a map, by rising id. Each stands for `weights` rows."""

    keys: list[Any]
    ids: Words
    buckets: Places
    weights: kernels.Array
    slices: Slices
    bucket_count: int


def write(frame: Any, name: str, map: int, sort: FrameSort) -> None:
    keys, ids = sort.keys(frame), buffers.counting(map << _ROW_BITS, len(frame))
    keep_index = not sort.ignore_index or any(label not in frame.columns for label in sort.by)
    width = max(1, int(frame.memory_usage(index=False).sum()) // max(1, len(frame)))
    rows = frame.copy(deep=False)
    rows.columns = pd.Index([*frame.columns], dtype=object, tupleize_cols=False)
    rows[_IDS] = pd.Series(ids, rows.index, copy=False)

    def write(writer: Writer) -> bytes:
        out = FrameWriter(writer, rows, keep_index, sort.slots)
        if not len(rows):
            return out.write(rows, np.empty(0, np.int32))
        bounds, count = agree(name, partial(_guess_bounds, sort, keys, width))
        buckets = placement.search_rows(keys, bounds, sort.ascending, sort.nulls_last)
        slots = sort.slot_of(len(bounds) + 1)
        step = max(len(rows) // count, _SMALL_BLOCK // 2 // width, 1)
        counts = np.zeros(len(slots), np.int64)
        kernels.count_rows(kernels.frozen(buckets), counts)
        full = counts > 3 * step
        sliced = np.flatnonzero(full[buckets]) if full.any() else np.empty(0, np.int64)
        sliced = sliced[sort.order(keys, sliced)] if len(sliced) else sliced
        edges = _slice_edges(buckets[sliced], step)
        firsts, lasts = sliced[edges[:-1]], sliced[edges[1:] - 1]
        slices = Slices(buckets[firsts].astype(np.int64), ids[firsts], ids[lasts])
        drawn = _draw(len(rows), _sample_size(sort, len(rows)), map)
        noted = np.unique(np.concatenate([drawn, firsts, lasts]))
        weights = np.isin(noted, drawn) * (len(rows) / len(drawn))
        some = [column.take(noted).reset_index(drop=True) for column in keys]
        sample = RowSample(some, ids[noted], buckets[noted], weights, slices, len(slots))
        if not len(sliced):
            return out.write(rows, buffers.take(slots, buckets), sample)
        targets = [(int(slots[b]), _FIRST_SLICE + n) for n, b in enumerate(slices.buckets)]
        places = np.repeat(np.arange(len(targets), dtype=np.int32), np.diff(edges))
        out.write_runs(buffers.take_rows(rows, sliced), places, targets)
        rest = np.flatnonzero(~full[buckets])
        return out.write(buffers.take_rows(rows, rest), slots[buckets[rest]], sample)

    run_map(name, map, write)


def _guess_bounds(sort: FrameSort, keys: list[Any], width: int) -> tuple[list[Any], int]:
    """Bounds for buckets, of as few keys as tell them apart; and how many buckets were wanted."""
    rows = len(keys[0])
    each = rows * width // (sort.partitions * _SMALL_BLOCK)
    count = sort.partitions * min(max(each, 1), _MOST_BUCKETS)
    drawn = _draw(rows, count * _SAMPLES_A_BUCKET, 0)
    picked = drawn[sort.order(keys, drawn)][np.arange(1, count) * len(drawn) // count]
    columns = [column.take(picked).astype(object) for column in keys]
    values = [column.where(column.notna(), None).tolist() for column in columns]
    prefixes = [
        [row for row, _ in groupby(zip(*values[: used + 1], strict=True))]
        for used in range(len(values))
    ]
    return next(p for p in prefixes if len(p) >= 0.9 * len(prefixes[-1])), count


def _sample_size(sort: FrameSort, rows: int) -> int:
    """Enough for even partitions, also if this map has most of the rows."""
    least = _SAMPLES_A_PARTITION * sort.partitions // sort.maps + 1
    wanted = max(_SAMPLES_IN_ALL // sort.maps, rows // _ROWS_A_SAMPLE)
    return max(least, min(wanted, _SAMPLES_A_PARTITION * sort.partitions // 2))


def _draw(rows: int, count: int, seed: int) -> Words:
    """A random row from each of `count` equal stretches, or all `rows` if they are no more."""
    edges = np.arange(min(count, rows) + 1) * rows // min(count, rows)
    return np.random.default_rng(seed).integers(edges[:-1], edges[1:])


def _slice_edges(buckets: Places, step: int) -> Words:
    """Cuts for sorted rows: wherever the bucket changes, and every `step` rows."""
    changes = np.flatnonzero(np.diff(buckets)) + 1
    return np.unique(np.concatenate([changes, np.arange(0, len(buckets), step), [len(buckets)]]))


class SortCuts:
    """Where each partition begins, as a position among the sorted samples of all maps."""

    def __init__(self, sort: FrameSort, samples: list[RowSample]) -> None:
        keys = [ordering.unite_keys([*c]) for c in zip(*(s.keys for s in samples), strict=True)]
        ids, buckets, weights = (
            np.concatenate([getattr(sample, name) for sample in samples])
            for name in ("ids", "buckets", "weights")
        )
        order = sort.order(keys, slice(None))
        order = order[np.argsort(buckets[order], kind="stable")]
        self.ids, self.buckets = ids[order], buckets[order]
        self.slots = sort.slot_of(samples[0].bucket_count)
        # Only drawn rows begin a partition, as the ends of slices depend on the guessed buckets.
        drawn = np.flatnonzero(weights[order])
        totals = np.cumsum(weights[order[drawn]])
        shares = np.arange(1, sort.partitions) * totals[-1] / sort.partitions
        starts = np.append(drawn[1:], len(ids))[totals.searchsorted(shares)]
        self.starts = [0, *starts.tolist(), len(ids)]
        positions = np.argsort(order)
        firsts, lasts = (np.concatenate([s.slices[end] for s in samples]) for end in (1, 2))
        self._firsts, self._lasts = (positions[ids.searchsorted(e)] for e in (firsts, lasts))
        numbers = np.concatenate([np.arange(len(s.slices.firsts)) for s in samples])
        self._runs = firsts >> _ROW_BITS << 32 | _FIRST_SLICE + numbers

    def runs_between(self, start: int, end: int) -> Callable[[Words, Words], Any]:
        """Chooses the runs that may have a row from the sample at `start` to that at `end`."""
        wanted = self._runs[(self._firsts <= end) & (self._lasts >= start)]
        return lambda maps, runs: (runs < _FIRST_SLICE) | np.isin(maps << 32 | runs, wanted)


def read(barrier: BarrierResult, partition: int, sort: FrameSort, meta: Any) -> Any:
    def read(source: ReducerInput) -> Any:
        reader = FrameReader(source, sort.slots)
        if not (samples := reader.notes.facts):
            return _labelled(reader.frames([])[0], meta)
        cuts = source.shared("cuts", partial(SortCuts, sort, samples))
        start, end = cuts.starts[partition : partition + 2]
        if start == end:
            return _labelled(reader.frames([])[0], meta)
        is_first, is_last = start == 0, end == len(cuts.ids)
        low = 0 if is_first else cuts.buckets[start]
        slots = cuts.slots[low : None if is_last else cuts.buckets[end] + 1]
        chosen = cuts.runs_between(start, end)
        source.plan_reads(slots.tolist())
        batches = [batch for slot in slots.tolist() for batch in reader.batches(slot, chosen)]
        edges = np.cumsum([0, *(batch.rows.sum() for batch in batches)]).tolist()
        frames = reader.frames(batches)
        del batches
        parts = [frame[_IDS].to_numpy() for frame in frames]
        ids = parts[0] if len(parts) == 1 else np.concatenate(parts)
        frames = [_labelled(frame, meta) for frame in frames]
        keys = [ordering.unite_keys([*c]) for c in zip(*map(sort.keys, frames), strict=True)]
        # Each bucket by itself, so that neighbours agree on the one that they share.
        order = buffers.empty(len(ids), np.int64)
        for first, stop in pairwise(edges):
            np.add(sort.order(keys, slice(first, stop)), first, out=order[first:stop])
        head = None if is_first else _find(ids[order[: edges[1]]], cuts.ids[start])
        tail = None if is_last else edges[-2] + _find(ids[order[edges[-2] :]], cuts.ids[end])
        return buffers.take_rows(reader.whole(frames), order[head:tail], not sort.ignore_index)

    rows = read_shuffle(barrier, partition, read)
    report_reduced(barrier, partition, len(rows), _REMEDY)
    if sort.ignore_index:
        rows.index = pd.RangeIndex(len(rows))
    return rows


def _labelled(rows: Any, meta: Any) -> Any:
    """`rows` without their ids, and with labels of the type that they had before the shuffle."""
    rows = rows.copy(deep=False)
    del rows[_IDS]
    if list(rows.columns) == list(meta.columns):
        rows.columns = meta.columns
    return rows


def _find(ids: Words, id: int) -> int:
    if not len(found := np.flatnonzero(ids == id)):
        raise UsageError("the keys of this sort_values are of a type that has no consistent order")
    return int(found[0])
