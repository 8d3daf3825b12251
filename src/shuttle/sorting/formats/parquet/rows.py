"""Columns as NumPy arrays, and as the rows of bytes that are sorted.

A row is its size (4 bytes), a bit for each column that is null, a slot for each column, and a tail
with whatever the slots could not hold. The cell of a struct is a row of its fields, and the cell of
a list a row for each of its items. Runs hold these rows, so their layout must not change.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from shuttle.buffers import new_bytes
from shuttle.errors import InputError
from shuttle.kernels.jit import Bytes, Offsets
from shuttle.kernels.scratch import SLACK, Scratch
from shuttle.sizes import format_size
from shuttle.sorting.chunks import LARGEST_RECORD, Loaded
from shuttle.sorting.formats.parquet.arrays import (
    fixed_bytes,
    items_of,
    nested_array,
    plain,
    plain_type,
    restored,
    varies,
)
from shuttle.sorting.kernels import rows as kernels
from shuttle.sorting.kernels.pages import gather_text, look_up
from shuttle.sorting.kernels.rows import FIELDS, NARROW, NESTED, SPANS, TEXT, VALUES, WHOLE, Codes
from shuttle.storage import Buffer

Values = NDArray[Any]

NO_CODES, NO_OFFSETS = np.empty(0, np.int32), np.empty(0, np.int64)
_NO_TEXT = np.zeros(SLACK, np.uint8)


class Packing(NamedTuple):
    """A column's slot, of `width` bytes, or with 0 as wide as its values.

    An integer's has its distance from `base`, and a string's its place among the `words`, or its
    length. Any other value goes into the tail, so a bad choice costs only time.
    """

    width: int = 0
    base: int = 0
    words: tuple[bytes, ...] = ()


class PackedCells(NamedTuple):
    """Cell or row i is `data[starts[i]:starts[i + 1]]`. `data` has slack."""

    data: Bytes
    starts: Offsets


class ColumnData(NamedTuple):
    """Some rows of a column. `valid` has 0 for each null, whose value means nothing.

    The `values` of text are pairs of an address and a length, in memory that `owner` keeps alive.
    Text with `codes` has its distinct values, and the place of each row's among them.
    """

    values: Values
    valid: Bytes | None = None
    codes: Codes | None = None
    owner: object = None

    @classmethod
    def of_cells(cls, cells: PackedCells, valid: Bytes | None = None) -> "ColumnData":
        spans = np.empty((len(cells.starts) - 1, 2), np.int64)
        np.add(cells.starts[:-1], cells.data.ctypes.data, out=spans[:, 0], dtype=np.int64)
        np.subtract(cells.starts[1:], cells.starts[:-1], out=spans[:, 1])
        return cls(spans, valid, None, cells.data)

    @classmethod
    def of_array(cls, array: pa.Array) -> "ColumnData":
        """The values of an array that is not nested."""
        array = array if array.type in (pa.string(), pa.binary()) else plain(array)
        valid, short = _validity(array), array.type in (pa.string(), pa.binary())
        if not (short or varies(array.type)):
            values = fixed_bytes(array).reshape(-1).view(dtype_of(array.type))
            return cls(np.require(values, requirements="W"), valid)
        _, offsets, data = array.buffers()
        width = 4 if short else 8
        starts = np.frombuffer(offsets, f"i{width}", len(array) + 1, width * array.offset)
        text = np.empty(int(starts[-1] - starts[0]) + SLACK, np.uint8)
        text[:-SLACK] = np.frombuffer(data or b"", np.uint8)[starts[0] : starts[-1]]
        return cls.of_cells(PackedCells(text, starts - starts[0]), valid)

    @property
    def rows(self) -> int:
        return len(self.values if self.codes is None else self.codes)

    def part(self, start: int, stop: int, step: int = 1) -> "ColumnData":
        def cut(array: Values) -> Values:
            return np.ascontiguousarray(array[start:stop:step])

        valid = None if self.valid is None else cut(self.valid)
        if self.codes is None:
            return ColumnData(cut(self.values), valid, None, self.owner)
        return ColumnData(self.values, valid, cut(self.codes), self.owner)

    def expanded(self) -> Values:
        """A value for each row."""
        if self.codes is None:
            return self.values
        out = np.empty((len(self.codes), *self.values.shape[1:]), self.values.dtype)
        look_up(raw(self.values), width_of(out), self.codes, len(out), raw(out))
        return out

    def cells(self) -> PackedCells:
        """A copy of the text, in which nulls are empty."""
        spans = self.expanded()
        if self.valid is not None:
            spans = spans.copy()
            spans[:, 1] *= self.valid
        starts = np.empty(len(spans) + 1, np.int64)
        data = np.empty(int(spans[:, 1].sum()) + SLACK, np.uint8)
        starts[-1] = gather_text(spans.reshape(-1), data, 0, starts)
        return PackedCells(data, starts)

    def copied(self) -> "ColumnData":
        """The same rows, in memory of their own."""
        if self.values.ndim == 1:
            return ColumnData(self.values.copy(), self.valid)
        if self.codes is None or len(self.values) > len(self.codes):
            cells = (self._replace(valid=None) if self.codes is None else self).cells()
            return ColumnData.of_cells(cells, self.valid)
        return ColumnData(self.values).copied()._replace(valid=self.valid, codes=self.codes)

    def strings(self) -> list[bytes]:
        data, starts = self.cells()
        text = data.tobytes()
        return [text[start:end] for start, end in itertools.pairwise(starts.tolist())]


@dataclass(frozen=True)
class ColumnRows:
    """Some rows of all the columns."""

    columns: Sequence[ColumnData]

    def __len__(self) -> int:
        return self.columns[0].rows

    def slice(self, first: int, count: int) -> "ColumnRows":
        if not first and count >= len(self):
            return self
        return ColumnRows([each.part(first, first + count) for each in self.columns])

    @classmethod
    def joined(cls, parts: Sequence["ColumnRows"]) -> "ColumnRows":
        return cls(list(map(joined, zip(*(each.columns for each in parts), strict=True))))


def empty_strings(count: int) -> Values:
    return np.tile(np.array([_NO_TEXT.ctypes.data, 0]), (count, 1))


def joined(parts: Sequence[ColumnData]) -> ColumnData:
    """The rows of all the parts. They keep their codes if all have them, and few words."""
    if len(parts) == 1:
        return parts[0]
    valid, owners = None, [each.owner for each in parts]
    if any(each.valid is not None for each in parts):
        masks = [np.ones(p.rows, np.uint8) if p.valid is None else p.valid for p in parts]
        valid = np.concatenate(masks)
    codes, words = [p.codes for p in parts if p.codes is not None], [p.values for p in parts]
    if len(codes) == len(parts) and all(each is words[0] for each in words):
        return ColumnData(words[0], valid, np.concatenate(codes), owners)
    if len(codes) == len(parts) and sum(map(len, words)) < sum(map(len, codes)):
        firsts = itertools.accumulate(map(len, words), initial=0)
        moved = [own + np.int32(first) for own, first in zip(codes, firsts, strict=False)]
        return ColumnData(np.concatenate(words), valid, np.concatenate(moved), owners)
    return ColumnData(np.concatenate([each.expanded() for each in parts]), valid, None, owners)


def with_slack(buffer: Buffer) -> Bytes:
    """A buffer's bytes, with `SLACK` after them: in place, if they are part of a larger array."""
    data = np.frombuffer(buffer, np.uint8)
    whole = getattr(buffer, "base", None)
    if isinstance(whole, np.ndarray) and whole.flags.carray and whole.dtype == np.uint8:
        start = data.ctypes.data - whole.ctypes.data
        if start + len(data) + SLACK <= whole.size:
            return raw(whole)[start:]
    return Loaded.of(data).data


def raw(values: Values) -> Bytes:
    return values.reshape(-1).view(np.uint8)


def width_of(values: Values) -> int:
    """The bytes of each value, or of its address and length."""
    return values.itemsize * values.ndim


def dtype_of(kind: pa.DataType, narrow: bool = False) -> np.dtype[Any]:
    """What holds a plain type that doesn't vary. If `narrow`, 8 bytes hold up to 18 digits."""
    width = kind.byte_width
    if types.is_decimal(kind):
        width = min(width, 8) if narrow and kind.precision <= 18 else width
    elif types.is_fixed_size_binary(kind):
        return np.dtype(f"V{width}")
    letter = "f" if types.is_floating(kind) else "u" if types.is_unsigned_integer(kind) else "i"
    return np.dtype(f"{letter if width <= 8 else 'V'}{width}")


def resized(values: Values, dtype: np.dtype[Any]) -> Values:
    """Integers in another width. Those of over 8 bytes are decimals."""
    if values.dtype == dtype:
        return values
    if max(values.itemsize, dtype.itemsize) <= 8:
        return values.astype(dtype)
    values = values if values.itemsize > 8 else values.astype(np.int64, copy=False)
    words = values.view(np.int64).reshape(-1, values.itemsize // 8)
    if dtype.itemsize <= 8:
        return words[:, 0].astype(dtype)
    wide = np.empty((len(words), dtype.itemsize // 8), np.int64)
    wide[:, : words.shape[1]], wide[:, words.shape[1] :] = words, words[:, -1:] >> 63
    return wide.reshape(-1).view(dtype)


def _validity(array: pa.Array) -> Bytes | None:
    """Arrow's own conversions would import pandas."""
    if not array.null_count:
        return None
    bits, skipped = np.frombuffer(array.buffers()[0], np.uint8), array.offset & 7
    count = skipped + len(array)
    return np.unpackbits(bits[array.offset >> 3 :], count=count, bitorder="little")[skipped:]


def _address(array: Values | None) -> int:
    return 0 if array is None else array.ctypes.data


class RowCodec:
    """Turns columns of `kinds` into rows, and back. With no `packing`, every value is whole."""

    def __init__(self, kinds: Sequence[pa.DataType], packing: Sequence[Packing] = ()) -> None:
        self.kinds = [plain_type(kind) for kind in kinds]
        self.dtypes = [None if varies(k) else dtype_of(k, bool(packing)) for k in self.kinds]
        self._inner = {
            index: RowCodec([kind.field(i).type for i in range(kind.num_fields)])
            for index, kind in enumerate(self.kinds)
            if types.is_nested(kind)
        }
        self._words: dict[int, tuple[ColumnData, dict[bytes, int]]] = {}
        self._matched: dict[int, tuple[Values, Codes]] = {}
        self._table = np.zeros((len(kinds), FIELDS), np.int64)
        self.head = kernels.NULLS + (len(kinds) + 7) // 8
        for index, dtype in enumerate(self.dtypes):
            width, base, words = packing[index] if packing else Packing()
            if dtype is None:
                line = width or 4, NESTED if index in self._inner else TEXT, len(words), 16
            else:
                line = width or dtype.itemsize, NARROW if width else WHOLE, base, dtype.itemsize
            self._table[index, :VALUES] = self.head, *line
            self.head += line[0]
            if words:
                text = np.frombuffer(b"".join(words) + bytes(SLACK), np.uint8)
                known = ColumnData.of_cells(PackedCells(text, np.cumsum([0, *map(len, words)])))
                self._words[index] = known, {word: code for code, word in enumerate(words)}

    def data(self, index: int, array: pa.Array) -> ColumnData:
        """A column of this codec, from Arrow."""
        if inner := self._inner.get(index):
            array = plain(array)
            if types.is_struct(array.type):
                children = [array.field(i) for i in range(array.type.num_fields)]
                cells = inner.encode(list(map(inner.data, itertools.count(), children)), len(array))
            else:
                offsets, items = items_of(array)
                rows = inner.encode([inner.data(0, items)], len(items))
                cells = PackedCells(rows.data, rows.starts[offsets])
            return ColumnData.of_cells(cells, _validity(array))
        if not len(array):
            return self.nulls(index, 0)
        data, dtype = ColumnData.of_array(array), self.dtypes[index]
        return data if dtype is None else data._replace(values=resized(data.values, dtype))

    def nulls(self, index: int, count: int) -> ColumnData:
        dtype = self.dtypes[index]
        values = empty_strings(count) if dtype is None else np.zeros(count, dtype)
        return ColumnData(values, np.zeros(count, np.uint8))

    def array(self, index: int, data: ColumnData) -> pa.Array:
        """The reverse of `data`: a plain array, in memory of its own."""
        kind, inner, count = self.kinds[index], self._inner.get(index), data.rows
        valid = None
        if data.valid is not None:
            valid = pa.py_buffer(np.packbits(data.valid, bitorder="little"))
        if self.dtypes[index] is not None:
            values = raw(resized(data.values, dtype_of(kind))).copy()
            return pa.Array.from_buffers(kind, count, [valid, pa.py_buffer(values)])
        if inner is None:
            text, starts = map(pa.py_buffer, data.cells())
            return pa.Array.from_buffers(kind, count, [valid, starts, text])
        cells = data._replace(valid=None).cells()  # Arrow has values under a null struct
        rows = cells if types.is_struct(kind) else inner.find(cells.data, int(cells.starts[-1]))
        children = [
            restored(inner.array(i, child), kind.field(i).type)
            for i, child in enumerate(inner.decode(rows))
        ]
        if types.is_struct(kind):
            return pa.Array.from_buffers(kind, count, [valid], children=children)
        return nested_array(kind, count, valid, rows.starts.searchsorted(cells.starts), children)

    def table(self, columns: Sequence[ColumnData], schema: pa.Schema) -> pa.Table:
        arrays = map(restored, map(self.array, itertools.count(), columns), schema.types)
        return pa.Table.from_arrays(list(arrays), schema=schema)

    def encode(self, columns: Sequence[ColumnData], count: int) -> PackedCells:
        """New rows."""
        return next(self.encode_in_steps(columns, count, count or 1))

    def encode_in_steps(
        self, columns: Sequence[ColumnData], count: int, step: int
    ) -> Iterator[PackedCells]:
        """New rows, `step` at a time."""
        assert all(each.rows == count for each in columns), "the kernels would read past the end"
        words = {index: self._match(index, columns[index]) for index in self._words}
        table = self._table.copy()
        table[:, VALUES:SPANS] = [
            (_address(values), _address(valid), _address(codes), _address(words.get(index)))
            for index, (values, valid, codes, _) in enumerate(columns)
        ]
        has_nulls, is_coded = table[:, kernels.VALID] > 0, table[:, kernels.CODES] > 0
        strides = np.stack([table[:, kernels.WIDTH] * ~is_coded, has_nulls, 4 * is_coded], 1)
        for first in range(0, count or 1, step):
            starts = np.empty(min(step, count - first) + 1, np.int64)
            if kernels.measure_rows(table.ravel(), self.head, starts) > LARGEST_RECORD:
                raise InputError(f"a row is larger than the limit of {format_size(LARGEST_RECORD)}")
            rows, tailed = new_bytes(int(starts[-1]) + SLACK), table[table[:, SPANS] > 0]
            kernels.columns_to_rows(table.ravel(), tailed.ravel(), self.head, starts, rows)
            yield PackedCells(rows, starts)
            table[:, VALUES : kernels.WORDS] += step * strides

    def _match(self, index: int, column: ColumnData) -> Codes | None:
        """The known word, or -1, for each value in a column's dictionary."""
        known = self._words[index][1]
        if column.codes is None or len(column.values) > 8 * len(known) + 256:
            return None
        last = self._matched.get(index)
        if last is None or last[0] is not column.values:
            found = [known.get(word, -1) for word in ColumnData(column.values).strings()]
            last = self._matched[index] = column.values, np.array(found, np.int32)
        return last[1]

    def find(self, data: Bytes, size: int) -> PackedCells:
        """The rows of `data[:size]`."""
        starts = np.empty(size // self.head + 1, np.int64)
        return PackedCells(data, starts[: kernels.find_sized_rows(data, size, starts) + 1])

    def decode(
        self, rows: PackedCells, first: int | None = None, scratch: Scratch | None = None
    ) -> list[ColumnData]:
        """All the columns, or the `first` so many. They last as long as the rows and `scratch`."""
        count, table = len(rows.starts) - 1, self._table[:first].copy()
        nulls = np.empty(len(table) + 63 >> 6, np.int64)
        kernels.find_nulls(rows.starts, rows.data, nulls)
        has_nulls = np.unpackbits(raw(nulls), count=len(table), bitorder="little")
        is_coded = (table[:, kernels.KIND] == TEXT) & (table[:, kernels.BASE] > 0)
        sizes = np.stack([table[:, kernels.WIDTH], has_nulls, 4 * is_coded], 1) * count
        room = sizes + 63 & -64
        places = room.cumsum().reshape(room.shape) - room
        whole = (scratch or Scratch()).take("columns", int(room.sum()), np.uint8)
        table[:, VALUES : kernels.WORDS] = (whole.ctypes.data + places) * (sizes > 0)
        ends = np.empty(kernels.BLOCK, np.int64)
        kernels.rows_to_columns(table.ravel(), self.head, rows.starts, rows.data, ends)

        columns = []
        lines = zip(places.tolist(), sizes.tolist(), table[:, SPANS].tolist(), strict=True)
        for index, (at, size, spans) in enumerate(lines):
            values, dtype = whole[at[0] : at[0] + size[0]], self.dtypes[index]
            valid = whole[at[1] : at[1] + count] if size[1] else None
            if dtype is not None:
                columns.append(ColumnData(values.view(dtype), valid))
                continue
            text, codes = values.view(np.int64).reshape(-1, 2)[:spans], None
            if size[2]:
                known = self._words[index][0].values
                codes = whole[at[2] : at[2] + size[2]].view(np.int32)
                text = np.concatenate([known, text]) if spans else known
            columns.append(ColumnData(text, valid, codes, (rows.data, self)))
        return columns
