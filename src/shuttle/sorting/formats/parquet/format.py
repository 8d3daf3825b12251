"""The Parquet format: how its rows are split into chunks, keyed and written."""

import dataclasses
import functools
import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from shuttle.kernels.jit import Bytes, Offsets, Words
from shuttle.kernels.scratch import SLACK, Scratch
from shuttle.sizes import KIB, MIB
from shuttle.sorting.cells.column import ColumnFormat
from shuttle.sorting.cells.spec import CellType, ColumnKey
from shuttle.sorting.chunks import Framing, Loaded
from shuttle.sorting.formats.base import bare_entries, keyed_entries
from shuttle.sorting.formats.counts import count_name
from shuttle.sorting.formats.parquet.arrays import cast, plain, plain_type, restored
from shuttle.sorting.formats.parquet.footer import joined_footer
from shuttle.sorting.formats.parquet.reading import RowGroup, groups_of
from shuttle.sorting.formats.parquet.row_groups import GroupReader, LoadedColumns, RowGroupChunk
from shuttle.sorting.formats.parquet.rows import (
    ColumnData,
    PackedCells,
    Packing,
    RowCodec,
    Values,
    raw,
    with_slack,
)
from shuttle.sorting.formats.parquet.writing import PAGE_ROWS, Columns, FileWriter
from shuttle.sorting.formats.table import Cells, Table
from shuttle.sorting.inputs import Input
from shuttle.sorting.kernels.entries import FIELDS, KEY, SIZE, START, Entries
from shuttle.sorting.kernels.rows import narrow_keys
from shuttle.sorting.keys.encode import KeyColumn, encode_column
from shuttle.sorting.keys.spec import KeyType
from shuttle.storage import Buffer

COLUMN_COST = 14 * KIB  # the memory that a task takes for each column, whatever its rows

_ROWS_A_PLACE = 16
_ROW_GROUP = 48 * MIB  # of packed rows
_NO_NULLS = np.empty(0, np.uint8)


@dataclass(frozen=True, kw_only=True)
class Parquet(Table):
    """Parquet's rows as records. A job that 0.2.0 began has no `packing`, and goes on as it did.

    `paths` lead to each key: a column's index, and then those of fields within structs. A task may
    hold `memory` bytes of pages that it reads, or writes.
    """

    rewrites_records = True

    paths: tuple[tuple[int, ...], ...]
    row_size: int
    unit: str  # of INT96 timestamps
    writer: FileWriter = dataclasses.field(compare=False)
    hinted: tuple[int, ...] = ()  # the keys whose strings are read as numbers or dates
    packing: tuple[Packing, ...] = ()
    memory: int = 64 * MIB

    @property
    def schema(self) -> pa.Schema:
        return self.writer.schema

    @property
    def framing(self) -> Framing:
        return Framing()

    @property
    def output_size(self) -> int:
        # Each column costs a few calls, however few its rows.
        most = min(2 * MIB + 32 * KIB * len(self.schema), max(self.memory // 2, MIB))
        return min(PAGE_ROWS * self.row_size, most)

    @property
    def overhead(self) -> int:
        columns = len(self.schema)
        return min(4 * self.memory, 16 * MIB + 3 * MIB * columns) + COLUMN_COST * columns

    @functools.cached_property
    def _reader(self) -> GroupReader:
        return GroupReader(self.schema, self.packing, self.unit, self.memory)

    @functools.cached_property
    def _codec(self) -> RowCodec:
        return self._reader.codec()

    def __getstate__(self) -> dict[str, Any]:
        return {name: each for name, each in vars(self).items() if name != "_codec"}  # addresses

    @property
    def is_provisional(self) -> bool:
        read = (CellType.NUMBER, CellType.DATE)
        return bool(self.hinted) or any(key.type in read for key in self.keys)

    def size_of(self, inputs: Sequence[Input]) -> int:
        return self.row_size * sum(group.rows for group in groups_of(inputs))

    def split(self, inputs: Sequence[Input], size: int) -> Iterator[RowGroupChunk]:
        def slices(group: RowGroup) -> list[RowGroup]:
            count = group.rows * self.row_size // max(size, MIB) if self.packing else 1
            return self._reader.slices(group, count + count % 2 * (count > 1))

        # Other keys are read from text, which notes and errors must place in its rows.
        tallied = self.counted and not self.hinted and all(map(is_typed, self.keys))
        groups, rows = [], 0
        for group in (each for whole in groups_of(inputs) for each in slices(whole)):
            groups.append(group)
            rows += group.rows
            if rows * self.row_size >= size or group.skipped:
                yield RowGroupChunk(tuple(groups), self._reader, self.row_size, size, tallied)
                groups, rows = [], 0
        if groups:
            yield RowGroupChunk(tuple(groups), self._reader, self.row_size, size, tallied)

    def sample(self, inputs: Sequence[Input], places: int) -> bytes:
        groups, keys = list(groups_of(inputs)), sorted({path[0] for path in self.paths})
        return self._reader.sample(groups, keys, places * _ROWS_A_PLACE) if groups and keys else b""

    def place(self, file: Input, offset: int) -> tuple[str, int]:
        return "row", offset + 1

    def shown(self, record: bytes) -> str:
        columns = self._codec.decode(self._codec.find(Loaded.of(record).data, len(record)))
        return ", ".join(str(self._array_at(path, columns)[0]) for path in self.paths)

    def entries(self, chunk: Loaded, most: int, scratch: Scratch) -> Iterator[Entries]:
        if isinstance(chunk, LoadedColumns) and chunk.starts is not None:
            starts, end = chunk.starts, chunk.first + len(chunk.starts) - 1
            columns = {at: chunk.columns[at].part(chunk.first, end) for at, *_ in self.paths}
        else:
            _, starts = rows = self._codec.find(chunk.data, chunk.size)
            last = max((path[0] for path in self.paths), default=-1)
            columns = dict(enumerate(self._codec.decode(rows, last + 1)))
        values = [
            ColumnData.of_array(self._array_at(path, columns)) if path[1:] else columns[path[0]]
            for path in self.paths
        ]
        for first in range(0, len(starts) - 1, most):
            records = bare_entries(
                chunk.data, starts[first : first + most + 1], 0, 0, False, scratch
            )
            records = records._replace(starts=first + np.arange(records.total))
            keys, descending, grouping = [], [], 0
            for index, data in enumerate(values):
                part = data.part(first, first + most)
                for column in self._key_columns(chunk, index, part, records.starts, scratch):
                    keys.append(column)
                    descending.append(self.keys[index].descending)
                    grouping += index < self.group_keys
            yield keyed_entries(records, keys, descending, scratch, grouping)

    def count_records(self, chunks: Sequence[object]) -> list[int] | None:
        groups = [chunk.groups for chunk in chunks if isinstance(chunk, RowGroupChunk)]
        return [sum(group.rows for group in each) for each in groups] or None

    def weights(self, chunk: Loaded) -> Words | None:
        return chunk.counts if isinstance(chunk, LoadedColumns) else None

    def with_counts(self, entries: Entries, counts: Words, scratch: Scratch) -> Loaded:
        table = entries.table[: FIELDS * entries.total].reshape(-1, FIELDS).astype(np.int64)
        starts = np.append(table[:, START] + table[:, KEY], table[-1, START] + table[-1, SIZE])
        columns, codec = self._codec.decode(PackedCells(entries.data, starts)), self._counts._codec
        keys = [codec.data(i, self._array_at(path, columns)) for i, path in enumerate(self.paths)]
        rows = codec.encode([*keys, ColumnData(counts[: entries.total])], entries.total)
        return Loaded(rows.data, int(rows.starts[-1]))

    def of_counts(self) -> "Parquet":
        return self._counts

    @functools.cached_property
    def _counts(self) -> "Parquet":
        fields = []
        for first, *inner in self.paths:
            field = self.schema.field(first)
            for place in inner:
                child = plain_type(field.type).field(place)
                field = pa.field(f"{field.name}.{child.name}", plain_type(child.type))
            fields.append(field)
        fields.append(pa.field(count_name([each.name for each in fields]), pa.int64()))
        order = [len(fields) - 1, *range(len(fields) - 1)]
        return Parquet(
            descending=False,
            unique=False,
            keys=tuple(ColumnKey(fields[index].name, descending=True) for index in order),
            column_formats=(ColumnFormat.default(False),) * len(order),
            paths=tuple((index,) for index in order),
            row_size=self.row_size + 8,
            unit=self.unit,
            writer=dataclasses.replace(self.writer, schema=pa.schema(fields), sorted_by=()),
            packing=(Packing(),) * len(fields),
            memory=self.memory,
        )

    def write(
        self, records: Iterable[Buffer], header: bytes, first: bool, last: bool
    ) -> Generator[Buffer, None, Any]:
        return self.written(self.writer, records, first, last)

    def written(
        self, writer: FileWriter, records: Iterable[Buffer], first: bool, last: bool
    ) -> Generator[Buffer, None, Any]:
        """`write`, with a `writer` that may lack some of the columns, or give them other types."""
        decode = functools.partial(self._codec.decode, scratch=Scratch())
        groups = _grouped(records, min(max(self.memory, MIB), _ROW_GROUP))
        columns = (map(decode, map(self._rows, group)) for group in groups)
        return self.written_columns(writer, columns, first, last)

    def written_columns(
        self,
        writer: FileWriter,
        groups: Iterable[Iterable[Sequence[ColumnData]]],
        first: bool,
        last: bool,
    ) -> Generator[Buffer, None, Any]:
        """`written`, of row groups that come as batches of columns."""
        if not self.packing:
            writer = dataclasses.replace(writer, integer_decimals=False)
        codec, kinds = self._codec, self.schema.types
        places = {name: index for index, name in enumerate(self.schema.names)}
        sources = [(places[each.name], each.type) for each in writer.schema]
        as_data = [at in writer.flat and kind == kinds[i] for at, (i, kind) in enumerate(sources)]

        def fitted(batch: Sequence[ColumnData]) -> Columns:
            return [
                batch[i] if is_data else cast(restored(codec.array(i, batch[i]), kinds[i]), kind)
                for is_data, (i, kind) in zip(as_data, sources, strict=True)
            ]

        return writer.write((map(fitted, group) for group in groups), first, last)

    def trailer(self, summaries: Sequence[Any]) -> bytes:
        return joined_footer(summaries) if len(summaries) > 1 else b""

    def tables(self, records: Iterable[Buffer], size: int) -> Iterator[pa.Table]:
        """A table, in memory of its own, for about each `size` bytes of records."""
        for group in _grouped(records, size):
            yield pa.concat_tables(
                self._codec.table(self._codec.decode(self._rows(each)), self.schema)
                for each in group
            )

    def row_starts(self, records: Buffer) -> Offsets:
        """Where each record starts, and the last ends."""
        return self._rows(records).starts

    def column(self, records: Buffer, name: str) -> pa.Array:
        index = self.schema.names.index(name)
        data = self._codec.decode(self._rows(records), index + 1)[index]
        return restored(self._codec.array(index, data), self.schema.field(index).type)

    def _rows(self, records: Buffer) -> PackedCells:
        return self._codec.find(with_slack(records), len(records))

    def _array_at(
        self, path: tuple[int, ...], columns: Sequence[ColumnData] | dict[int, ColumnData]
    ) -> pa.Array:
        array = self._codec.array(path[0], columns[path[0]])
        for index in path[1:]:
            array = plain(array.flatten()[index])
        return array

    def _key_columns(
        self, chunk: Loaded, index: int, data: ColumnData, places: Offsets, scratch: Scratch
    ) -> Iterator[KeyColumn]:
        key, (column, *inner), count = self.keys[index], self.paths[index], data.rows
        # The bytes of a descending key are inverted later.
        nulls_last, name = key.nulls_first == key.descending, f"key {index}"
        if data.values.ndim == 1:
            packing = self.packing[column] if self.packing and not inner else Packing()
            if packing.width:
                yield _narrow_key(data, packing, nulls_last, scratch, name)
            else:
                yield _fixed_key(
                    _big_endian(data.values, self._is_bytes(index)), data.valid, nulls_last
                )
            return
        typed = is_typed(key) and index not in self.hinted
        text, starts = data.cells()
        begins, ends = starts[:-1], starts[1:]
        if typed:
            yield _fixed_key(np.empty((count, 0), np.uint8), data.valid, nulls_last)
            yield encode_column(KeyType.TEXT, text, begins, ends, count, len(text), scratch, name)
        else:
            yield self._encode(chunk, index, Cells(text, begins, ends), places, count, scratch)

    def _is_bytes(self, index: int) -> bool:
        """Whether a key is of fixed bytes, which are in order as they are."""
        kind = self._codec.kinds[self.paths[index][0]]
        for place in self.paths[index][1:]:
            kind = plain_type(kind.field(place).type)
        return pa.types.is_fixed_size_binary(kind) and not pa.types.is_decimal(kind)


def is_typed(key: ColumnKey) -> bool:
    """Whether a key, unless `hinted`, is in the order that Parquet itself gives its column."""
    return key.type in (CellType.AUTOMATIC, CellType.TEXT) and not key.nocase


def _grouped(records: Iterable[Buffer], size: int) -> Iterator[Iterator[Buffer]]:
    """The buffers, in groups that each end with the one that brings it to `size` bytes."""
    number = filled = 0

    def place(buffer: Buffer) -> int:
        nonlocal number, filled
        number, filled = (number + 1, 0) if filled >= size else (number, filled)
        filled += len(buffer)
        return number

    return (group for _, group in itertools.groupby(filter(len, records), place))


def _narrow_key(
    data: ColumnData, packing: Packing, nulls_last: bool, scratch: Scratch, name: str
) -> KeyColumn:
    keys = scratch.take(name, (packing.width + 8) * data.rows, np.uint8)
    starts = np.empty(data.rows + 1, np.int64)
    valid = _NO_NULLS if data.valid is None else data.valid
    narrow_keys(raw(data.values), valid, packing.base, packing.width, nulls_last, keys, starts)
    return KeyColumn(keys, starts)


def _fixed_key(values: Bytes, valid: Bytes | None, nulls_last: bool) -> KeyColumn:
    """For each row of `values`, a byte that places nulls, and then the row."""
    count, width = len(values), 1 + values.shape[1]
    data = np.ones(count * width + SLACK, np.uint8)
    keys = data[:-SLACK].reshape(count, width)
    if width > 1:
        keys[:, 1:].view(f"V{width - 1}")[:] = values.view(f"V{width - 1}")
    if valid is not None:
        keys[valid == 0] = 2 * nulls_last
    return KeyColumn(data, np.arange(count + 1) * width)


def _big_endian(values: Values, is_bytes: bool) -> Bytes:
    """A row of bytes for each value, in the order of the values."""
    width, kind = values.itemsize, values.dtype.kind
    if kind == "f":
        # All NaNs tie, after infinity, and so do the two zeros.
        floats = np.where(np.isnan(values), np.nan, np.where(values == 0, 0, values))
        bits = floats.astype(values.dtype, copy=False).view(f"i{width}")
        values = bits ^ (bits >> 8 * width - 1) & np.iinfo(bits.dtype).max
    if is_bytes:
        return raw(values).reshape(-1, width)
    swapped = (
        raw(values.byteswap()).reshape(-1, width)
        if width <= 8
        else raw(values).reshape(-1, width)[:, ::-1].copy()
    )
    if kind != "u":
        swapped[:, 0] ^= 0x80
    return swapped
