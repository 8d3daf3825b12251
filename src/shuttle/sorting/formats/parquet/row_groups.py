"""Row groups as the work of sort tasks: their columns in batches, their rows, and a sample."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from shuttle.cancel import ThreadPool
from shuttle.errors import InputError
from shuttle.kernels.jit import Offsets
from shuttle.sizes import KIB, MIB
from shuttle.sorting.cells.evidence import Evidence
from shuttle.sorting.chunks import Framing, Loaded, Origin
from shuttle.sorting.formats.parquet import reading
from shuttle.sorting.formats.parquet.arrays import (
    TICKS,
    is_stored_as_it_is,
    leaf_fields,
    sources_of,
)
from shuttle.sorting.formats.parquet.footer import (
    FIXED_BYTES,
    ColumnChunk,
    SchemaLeaf,
    UnreadableError,
)
from shuttle.sorting.formats.parquet.pages import ChunkSource, FlatColumn, PageReader
from shuttle.sorting.formats.parquet.reading import RowGroup
from shuttle.sorting.formats.parquet.rows import ColumnData, ColumnRows, Packing, RowCodec, joined
from shuttle.sorting.formats.parquet.tallies import tallied
from shuttle.sorting.kernels.rows import KEY_CODES
from shuttle.storage import Source
from shuttle.storage.prefetch import FileRange
from shuttle.system import cpu_count

_PIECE = 5 * MIB  # of packed rows, at most
_PIECE_ROWS = 1 << 14  # as many as the sorter takes at once
_BATCH = 8 * MIB  # of columns
_BATCH_A_COLUMN = 512 * KIB  # more for each column, which costs a few calls however few its rows
_MOST_SLICES = 16  # of a row group; each reads the headers of all the pages before it
_LEAST_SLICE = 1 << 15  # rows, so that few pages are in two slices
_LEAST_SHARED = 1 << 12  # rows in a batch; threads that read fewer mostly wait for the GIL
_SAMPLED_GROUPS = 16
_SAMPLED_ROWS = 1 << 16  # the most that are read of one group
_SAMPLE_SIZE = 4 * MIB
_MEASURED_ROWS = 256
_MEASURED_CHUNKS = 1 << 12  # whose statistics are read, or all of two row groups
_MOST_WORDS = 4096  # in one column
_SHORT_WORD = 32  # bytes
_WORDS_SIZE, _WORD_COST = 4 * MIB, 128  # the memory of all, and of each beyond its text


@dataclass(frozen=True)
class GroupReader:
    """Reads row groups in the output's `schema`, with about `memory` bytes for their pages.

    `unit` is that of INT96 timestamps.
    """

    schema: Any
    packing: tuple[Packing, ...]
    unit: str
    memory: int

    def codec(self) -> RowCodec:
        return RowCodec(self.schema.types, self.packing)

    def flat(self, codec: RowCodec, group: RowGroup) -> dict[int, tuple[FlatColumn, ColumnChunk]]:
        """The columns whose pages are read here, and not by Arrow."""
        footer = reading.encoded_footer(group.file)
        described = reading.description(group.file)
        names, stored = _stored_columns(described, self.unit)
        with reading.as_input_errors(group.file):
            chunks, found = footer.chunks(group.index), {}
        if len(chunks) != len(described.leaves):
            return {}
        for index, place in enumerate(sources_of(self.schema.names, names)):
            if place is None or (own := stored[place]) is None:
                continue
            (at, leaf, kind), wanted = own, self.schema.field(index).type
            if kind == wanted or (_is_text(kind) and _is_text(wanted)):
                kind = codec.kinds[index]
                tick = 10**9 // TICKS[getattr(kind, "unit", "ns")]
                column = FlatColumn(leaf, codec.dtypes[index], types.is_decimal(kind), tick)
                if column.is_readable(chunks[at]):
                    found[index] = column, chunks[at]
        return found

    def batches(
        self, codec: RowCodec, group: RowGroup, rows: int, wanted: Sequence[int], threads: int = 1
    ) -> Iterator[list[ColumnData]]:
        """The `wanted` columns, `rows` at a time. The `threads` each take some of them."""
        done = 0
        # After a page that cannot be read here, Arrow reads the rest, or says what is wrong.
        for flat in self.flat(codec, group), {}:
            with suppress(UnreadableError):
                rest = group.part(done, group.rows)
                for batch in self._side_by_side(codec, rest, rows, wanted, flat, threads):
                    done += batch[0].rows
                    yield batch
                break
        if done != group.rows:
            raise InputError(f"{group.file.name} is damaged: row group {group.index} is short")

    def _side_by_side(
        self,
        codec: RowCodec,
        group: RowGroup,
        rows: int,
        wanted: Sequence[int],
        flat: dict[int, tuple[FlatColumn, ColumnChunk]],
        threads: int,
    ) -> Iterator[list[ColumnData]]:
        memory, source = self.memory // len(wanted), group.stand_in or group.file.source

        def read(indexes: Sequence[int]) -> Iterator[list[ColumnData]]:
            chunks = ChunkSource(source, [flat[i][1] for i in indexes if i in flat])
            pages = {i: PageReader(chunks, *flat[i], memory) for i in indexes if i in flat}
            for reader in pages.values() if group.skipped else ():
                reader.skip(group.skipped)
            names = [self.schema.field(i).name for i in indexes if i not in flat]
            for count, arrays in group.batches(self.schema, rows, names, self.unit, memory):
                others = iter(arrays)
                yield [
                    pages[i].read(count) if i in pages else codec.data(i, next(others))
                    for i in indexes
                ]

        if (threads := min(threads, len(wanted))) == 1:
            yield from read(wanted)
            return
        shares = [read(wanted[first::threads]) for first in range(threads)]
        with ThreadPool(threads) as pool:
            while any(parts := list(pool.map(_next_batch, shares))):
                if len({part[0].rows if part else 0 for part in parts}) > 1:
                    raise InputError(f"{group.file.name} is damaged: its columns differ in length")
                yield [parts[at % threads][at // threads] for at in range(len(wanted))]

    def slices(self, group: RowGroup, count: int) -> list[RowGroup]:
        """A group in up to `count` even parts, if each can be read without the others."""
        count = min(count, _MOST_SLICES, group.rows // _LEAST_SLICE)
        if count < 2 or not group.file.source.location.is_local:
            return [group]
        names, _ = _stored_columns(reading.description(group.file), self.unit)
        if len(self.flat(self.codec(), group)) < len(names):
            return [group]
        ends = [group.rows * part // count for part in range(count + 1)]
        return [group.part(a, b) for a, b in itertools.pairwise(ends) if a < b]

    def sample(self, groups: Sequence[RowGroup], keys: Sequence[int], count: int) -> bytes:
        """About `count` rows from all over, with only the columns `keys` filled in."""
        codec, total, parts = self.codec(), sum(group.rows for group in groups), []
        count = min(count, max(_SAMPLE_SIZE // codec.head, count // 128))
        step = max(total // _SAMPLED_GROUPS, _SAMPLED_ROWS)
        groups = [part for group in groups for part in self.slices(group, group.rows // step)]
        places = (np.arange(_SAMPLED_GROUPS) + 0.5) * total / _SAMPLED_GROUPS
        chosen = np.cumsum([group.rows for group in groups]).searchsorted(places)
        for index, share in zip(*np.unique(chosen, return_counts=True), strict=True):
            group = groups[index].part(0, min(groups[index].rows, _SAMPLED_ROWS * int(share)))
            step = max(group.rows * _SAMPLED_GROUPS // (count * int(share)), 1)
            for columns in self.batches(codec, group, max(min(1 << 14, 64 * step), step), keys):
                parts.append([each.part(0, each.rows, step).copied() for each in columns])
        taken = dict(zip(keys, map(joined, zip(*parts, strict=True)), strict=True))
        count = taken[keys[0]].rows
        columns = [taken.get(i) or codec.nulls(i, count) for i in range(len(self.schema))]
        data, starts = codec.encode(columns, count)
        return data[: starts[-1]].tobytes()

    def fitted(
        self, groups: Sequence[RowGroup], measured: Sequence[RowGroup]
    ) -> "tuple[GroupReader, int]":
        """This reader with the packing that suits the `groups`, and the size of a packed row."""
        whole = replace(self, packing=(Packing(),) * len(self.schema))
        if not groups:
            return whole, 1
        codec, every = whole.codec(), range(len(self.schema))
        rows = min(_MEASURED_ROWS, _SAMPLE_SIZE // codec.head + 1)
        firsts = [next(whole.batches(codec, each, rows, every)) for each in measured]
        packing, room = [], _WORDS_SIZE
        ranges, is_complete = whole._ranges(codec, groups)
        for index, (dtype, data) in enumerate(zip(codec.dtypes, firsts[0], strict=True)):
            if dtype is None:
                packing.append(_text_packing(data, measured[0].rows, room))
                room -= sum(len(word) + _WORD_COST for word in packing[-1].words)
            elif index in ranges:
                packing.append(_integer_packing(*ranges[index], dtype.itemsize, is_complete))
            else:
                packing.append(Packing())
        reader = replace(self, packing=tuple(packing))
        codec = reader.codec()
        sizes = (int(codec.encode(b, b[0].rows).starts[-1]) // b[0].rows for b in firsts)
        return reader, max(sizes)

    def _ranges(
        self, codec: RowCodec, groups: Sequence[RowGroup]
    ) -> tuple[dict[int, tuple[int, int]], bool]:
        """The bounds of signed integers in some groups' statistics, and whether those were all."""
        count = min(len(groups), max(_MEASURED_CHUNKS // len(self.schema), 2))
        if len({group.file for group in groups}) > _SAMPLED_GROUPS:
            count = min(count, _SAMPLED_GROUPS)  # each footer would be read again
        ranges: dict[int, tuple[int, int]] = {}
        for at in np.linspace(0, len(groups) - 1, count).round().astype(int):
            for index, (column, chunk) in self.flat(codec, groups[at]).items():
                if (
                    column.dtype in (np.int32, np.int64)
                    and 0 < len(chunk.least) == len(chunk.greatest) <= 8
                ):
                    is_bytes = column.leaf.physical == FIXED_BYTES
                    found = [
                        int.from_bytes(each, "big" if is_bytes else "little", signed=True)
                        for each in (chunk.least, chunk.greatest)
                    ]
                    found += ranges.get(index, ())
                    ranges[index] = min(found), max(found)
        return ranges, count == len(groups)


def _next_batch(batches: Iterator[list[ColumnData]]) -> list[ColumnData]:
    return next(batches, [])


def _integer_packing(least: int, greatest: int, whole: int, is_complete: bool) -> Packing:
    needed = (greatest - least) * (4 if is_complete else 5) // 4 + KEY_CODES
    if (width := needed.bit_length() + 7 >> 3) >= whole:
        return Packing()
    spare = (1 << 8 * width) - 1 - KEY_CODES - (greatest - least)
    return Packing(width, max(least - spare // 2, -(2**63)))


def _text_packing(first: ColumnData, rows: int, room: int) -> Packing:
    """The words are those of the first dictionary, if they are few."""
    lengths = first.values[:, 1]
    is_few = first.codes is not None and len(lengths) <= min(_MOST_WORDS, rows // 4)
    words = (
        ColumnData(first.values).strings()
        if is_few and (lengths + _WORD_COST).sum() <= room
        else []
    )
    return Packing(1 if len(words) + lengths.mean() < 200 else 2, 0, tuple(words))


def _bytes_a_row(data: ColumnData, rows: int) -> int:
    """Its share of any dictionary for so many `rows`, and a long word, which may be written out."""
    if data.values.ndim == 1:
        return max(data.values.itemsize, 8)
    lengths = data.values[:, 1]
    size = int(lengths.sum()) + data.values.nbytes
    if data.codes is None:
        return 8 + size // data.rows
    words = int(lengths[data.codes].mean()) if lengths.max() > _SHORT_WORD else 0
    return 8 + size // rows + max(words - _SHORT_WORD, 0)


def _is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string())


@functools.lru_cache(maxsize=4)
def _stored_columns(
    described: reading.Description, unit: str
) -> tuple[list[str], list[tuple[int, SchemaLeaf, pa.DataType] | None]]:
    """A file's column names, and for each whose values are as stored, its leaf's place and type."""
    schema, leaves = described.schema(unit), described.leaves
    columns, place = list[Any](), 0
    for field in schema:
        kind, count = field.type, len(list(leaf_fields(field)))
        is_flat = (
            next(leaf_fields(field)) is field and is_stored_as_it_is(kind) and place < len(leaves)
        )
        columns.append((place, leaves[place], kind) if is_flat else None)
        place += count
    return schema.names, columns


@dataclass(frozen=True)
class LoadedColumns(Loaded):
    """Packed rows, with their `starts`, that came from these `columns` from the row `first` on.

    With `counts`, each stands for so many equal rows.
    """

    starts: Offsets | None = None
    columns: Sequence[ColumnData] = ()
    first: int = 0
    counts: Offsets | None = None


@dataclass(frozen=True)
class RowGroupChunk:
    """The work of one sort task, of about `aim` bytes. Origins count rows and not bytes.

    If it is `tallied`, one row of a piece may stand for all that are equal to it.
    """

    groups: tuple[RowGroup, ...]
    reader: GroupReader
    row_size: int
    aim: int
    tallied: bool = False

    @property
    def size(self) -> int:
        return self.row_size * sum(group.rows for group in self.groups)

    @property
    def is_local(self) -> bool:
        return all(group.file.source.location.is_local for group in self.groups)

    @property
    def spans(self) -> list[FileRange]:
        # A group's columns are read side by side.
        return [
            FileRange(group.file.source, *group.extent, in_order=False) for group in self.groups
        ]

    def through(self, sources: Sequence[Source]) -> "RowGroupChunk":
        pairs = zip(self.groups, sources, strict=True)
        return replace(self, groups=tuple(replace(group, stand_in=new) for group, new in pairs))

    def pieces(self, framing: Framing, evidence: Evidence) -> Iterator[Loaded]:
        codec = self.reader.codec()
        for group in self.groups:
            row, (rows, step) = group.first_row, self._sizes(group)
            batches = self._batches(codec, group, rows)
            for columns, counts in (
                tallied(batches) if self.tallied else ((b, None) for b in batches)
            ):
                first = 0
                for data, starts in codec.encode_in_steps(columns, columns[0].rows, step):
                    where = int(starts[-1]), (Origin(0, group.file.name, row),), evidence, None
                    own = None if counts is None else counts[first:]
                    yield LoadedColumns(data, *where, starts, columns, first, own)
                    row, first = row + len(starts) - 1, first + len(starts) - 1

    def load(self, framing: Framing) -> Loaded:
        origins, position = [], 0
        for group in self.groups:
            origins.append(Origin(position, group.file.name, group.first_row))
            position += group.rows
        pieces = replace(self, tallied=False).pieces(framing, Evidence())
        data = np.concatenate([each.data[: each.size] for each in pieces])
        return Loaded.of(data, tuple(origins))

    def columns(self) -> Iterator[tuple[ColumnRows, int]]:
        """The rows, a batch at a time, and about the bytes of memory that each row holds."""
        codec = self.reader.codec()
        for group in self.groups:
            for columns in self._batches(codec, group, self._sizes(group)[0]):
                size = sum(_bytes_a_row(each, group.rows) for each in columns)
                yield ColumnRows(list(columns)), size

    def tables(self) -> Iterator[pa.Table]:
        """The rows, a batch at a time."""
        codec = self.reader.codec()
        return (codec.table(rows.columns, self.reader.schema) for rows, _ in self.columns())

    def _batches(self, codec: RowCodec, group: RowGroup, rows: int) -> Iterator[list[ColumnData]]:
        """Each is emptied when the next is taken."""
        if not group.skipped:
            group.check_int96(self.reader.unit)
        # Other threads may have nothing to do while one task reads a huge group.
        is_huge = group.rows * self.row_size > 8 * max(self.aim, 2 * MIB)
        threads = cpu_count() if is_huge and rows >= _LEAST_SHARED else 1
        for columns in self.reader.batches(codec, group, rows, range(len(codec.kinds)), threads):
            yield columns
            columns.clear()

    def _sizes(self, group: RowGroup) -> tuple[int, int]:
        """The rows that are read at a time, and packed at a time. Runs end where the latter do."""
        columns = len(self.reader.schema)
        if not self.reader.packing:
            size = min(2 * MIB + 64 * KIB * columns, 8 * MIB)
            return (rows := int(np.clip(size // self.row_size, 64, _PIECE_ROWS))), rows
        size = min(_BATCH + _BATCH_A_COLUMN * columns, max(self.reader.memory, MIB))
        rows = size // max(self.row_size, group.row_size, 8 * columns)
        rows = min(rows - rows % _PIECE_ROWS or rows or 1, 4 * _PIECE_ROWS)
        return rows, int(np.clip(min(_PIECE, size // 4) // self.row_size, 1, _PIECE_ROWS))
