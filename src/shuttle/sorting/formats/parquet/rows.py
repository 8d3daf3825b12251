"""Arrow columns as rows of bytes, and back.

A row is its size (4 bytes), a bit for each column that is null, a slot for each column, and then
the bytes of each cell that varies in length. A slot holds the value itself, or that length. The
cell of a struct is a row of its fields, and the cell of a list a row for each of its items.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from shuttle.errors import InputError
from shuttle.kernels.jit import Bytes, Offsets
from shuttle.kernels.scratch import SLACK
from shuttle.sizes import format_size
from shuttle.sorting.chunks import LARGEST_RECORD
from shuttle.sorting.kernels.rows import cells_to_rows, find_sized_rows, rows_to_cells


class Cells(NamedTuple):
    """Cell or row i is `data[starts[i]:starts[i + 1]]`."""

    data: Bytes
    starts: Offsets


def plain_type(kind: pa.DataType) -> pa.DataType:
    """The type that holds a column's values in rows, where several types hold the same."""
    if isinstance(kind, pa.BaseExtensionType):
        return plain_type(kind.storage_type)
    if types.is_dictionary(kind):
        return plain_type(kind.value_type)
    if types.is_string(kind) or types.is_string_view(kind):
        return pa.large_string()
    if types.is_binary(kind) or types.is_binary_view(kind):
        return pa.large_binary()
    return pa.uint8() if types.is_boolean(kind) or types.is_null(kind) else kind


def plain(array: pa.Array) -> pa.Array:
    if isinstance(array, pa.ExtensionArray):
        return plain(array.storage)
    if types.is_dictionary(array.type):
        return plain(array.dictionary_decode())
    kind = plain_type(array.type)
    return array if array.type == kind else array.cast(kind)


def restored(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """The reverse of `plain`."""
    if isinstance(kind, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage(kind, restored(array, kind.storage_type))
    if types.is_dictionary(kind):
        return restored(array, kind.value_type).dictionary_encode().cast(kind)
    if types.is_null(kind):
        return pa.nulls(len(array))
    return array if array.type == kind else array.cast(kind)


def varies(kind: pa.DataType) -> bool:
    """Whether the cells of a plain type vary in length."""
    return bool(types.is_nested(kind) or kind in (pa.large_string(), pa.large_binary()))


def fixed_bytes(array: pa.Array) -> Bytes:
    """The values of a plain array that doesn't vary, one a row."""
    width = array.type.byte_width
    values = np.frombuffer(array.buffers()[1], np.uint8, len(array) * width, array.offset * width)
    return values.reshape(len(array), width)


def null_mask(array: pa.Array) -> NDArray[np.bool_]:
    """Where a plain array that has nulls has them. Arrow's own conversions would import pandas."""
    bits = np.frombuffer(array.buffers()[0], np.uint8)[array.offset >> 3 :]
    skipped = array.offset & 7
    valid = np.unpackbits(bits, count=skipped + len(array), bitorder="little")
    return ~valid[skipped:].view(np.bool_)


def text_cells(array: pa.Array) -> Cells:
    """The cells of a plain string or binary array, with slack."""
    _, offsets, data = array.buffers()
    starts = np.frombuffer(offsets, np.int64, len(array) + 1, 8 * array.offset)
    text = np.empty(starts[-1] - starts[0] + SLACK, np.uint8)
    text[:-SLACK] = np.frombuffer(data or b"", np.uint8)[starts[0] : starts[-1]]
    return Cells(text, starts - starts[0])


class RowCodec:
    """Turns columns of `kinds` into rows, and rows into columns."""

    def __init__(self, kinds: Sequence[pa.DataType]) -> None:
        self._kinds = [plain_type(kind) for kind in kinds]
        self._inner = [
            RowCodec([kind.field(i).type for i in range(kind.num_fields)])
            if types.is_nested(kind)
            else None
            for kind in self._kinds
        ]
        slots = [
            (str(i), np.uint32 if varies(kind) else f"V{kind.byte_width}")
            for i, kind in enumerate(self._kinds)
        ]
        nulls = ("nulls", np.uint8, ((len(kinds) + 7) // 8,))
        self._head = np.dtype([("size", np.uint32), nulls, *slots])

    def encode(self, columns: Sequence[pa.Array], count: int) -> Cells:
        """New rows, with slack."""
        heads = np.zeros(count, self._head)
        sizes = np.full(count, heads.itemsize)
        pieces = [Cells(heads.view(np.uint8), np.arange(count + 1) * heads.itemsize)]
        for index, array in enumerate(map(plain, columns if count else ())):
            slot = heads[str(index)]
            if varies(array.type):
                pieces.append(self._cells(index, array))
                slot[:] = lengths = np.diff(pieces[-1].starts)
                sizes += lengths
            else:
                slot[:] = fixed_bytes(array).view(slot.dtype)[:, 0]
            if array.null_count:
                null = null_mask(array)
                heads["nulls"][:, index >> 3] |= null.view(np.uint8) << (index & 7)
                if not varies(array.type):
                    slot[null] = (
                        b"\0"  # Arrow leaves these bytes to chance, and attempts must agree
                    )
        if sizes.max(initial=0) > LARGEST_RECORD:
            raise InputError(f"a row is larger than the limit of {format_size(LARGEST_RECORD)}")
        heads["size"] = sizes
        starts = _starts(sizes)
        rows, positions = np.empty(starts[-1] + SLACK, np.uint8), starts[:-1].copy()
        for piece in pieces:
            cells_to_rows(*piece, rows, positions)
        return Cells(rows, starts)

    def find(self, data: Bytes, size: int) -> Cells:
        """The rows of `data[:size]`, which has slack."""
        starts = np.empty(size // self._head.itemsize + 1, np.int64)
        return Cells(data, starts[: find_sized_rows(data, 0, size, starts, size) + 1])

    def decode(self, rows: Cells, wanted: Sequence[int] | None = None) -> list[pa.Array]:
        """New plain arrays for the columns that are `wanted`; by default, all."""
        count, positions = len(rows.starts) - 1, rows.starts[:-1].copy()
        heads = np.empty(count, self._head)
        rows_to_cells(
            heads.view(np.uint8), np.arange(count + 1) * heads.itemsize, rows.data, positions
        )
        wanted = range(len(self._kinds)) if wanted is None else wanted
        has_nulls, arrays = heads["nulls"].any(), {}
        for index, kind in enumerate(self._kinds[: max(wanted, default=-1) + 1]):
            slot = heads[str(index)]
            if index not in wanted:
                if varies(kind):
                    positions += slot
                continue
            valid = None
            if has_nulls and (null := heads["nulls"][:, index >> 3] & 1 << (index & 7)).any():
                valid = pa.py_buffer(np.packbits(null == 0, bitorder="little"))
            if varies(kind):
                starts = _starts(slot)
                cells = Cells(np.empty(starts[-1] + SLACK, np.uint8), starts)
                rows_to_cells(*cells, rows.data, positions)
                arrays[index] = self._array(index, cells, valid)
            else:
                values = pa.py_buffer(slot.copy().view(np.uint8))
                arrays[index] = pa.Array.from_buffers(kind, count, [valid, values])
        return [arrays[index] for index in wanted]

    def _cells(self, index: int, array: pa.Array) -> Cells:
        kind, inner = self._kinds[index], self._inner[index]
        if inner is None:
            return text_cells(array)
        if types.is_struct(kind):
            return inner.encode([array.field(i) for i in range(kind.num_fields)], len(array))
        if types.is_fixed_size_list(kind):
            offsets = (np.arange(len(array) + 1) + array.offset) * kind.list_size
        elif _is_view(kind):
            offsets = _starts(array.value_lengths().fill_null(0).to_numpy())
        else:
            stored: Offsets = np.frombuffer(array.buffers()[1], _offset_type(kind))
            offsets = stored[array.offset :][: len(array) + 1].astype(np.int64)
        items = array.flatten() if _is_view(kind) else array.values[offsets[0] : offsets[-1]]
        rows = inner.encode([items], len(items))
        return Cells(rows.data, rows.starts[offsets - offsets[0]])

    def _array(self, index: int, cells: Cells, valid: pa.Buffer | None) -> pa.Array:
        kind, inner, count = self._kinds[index], self._inner[index], len(cells.starts) - 1
        if inner is None:
            return pa.Array.from_buffers(kind, count, [valid, *map(pa.py_buffer, cells[::-1])])
        rows = cells if types.is_struct(kind) else inner.find(cells.data, int(cells.starts[-1]))
        children = [restored(a, kind.field(i).type) for i, a in enumerate(inner.decode(rows))]
        buffers = [valid]
        if not types.is_struct(kind) and not types.is_fixed_size_list(kind):
            offsets: Offsets = rows.starts.searchsorted(cells.starts).astype(_offset_type(kind))
            buffers += map(
                pa.py_buffer, [offsets, np.diff(offsets)] if _is_view(kind) else [offsets]
            )
        return pa.Array.from_buffers(kind, count, buffers, children=children)


def _starts(lengths: Any) -> Offsets:
    starts = np.zeros(len(lengths) + 1, np.int64)
    starts[1:] = lengths  # summing a strided column of another type is several times slower
    np.cumsum(starts, out=starts)
    return starts


def _is_view(kind: pa.DataType) -> bool:
    return bool(types.is_list_view(kind) or types.is_large_list_view(kind))


def _offset_type(kind: pa.DataType) -> type:
    return np.int64 if types.is_large_list(kind) or types.is_large_list_view(kind) else np.int32
