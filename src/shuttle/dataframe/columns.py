"""How each kind of column is put into blocks and taken out; `kernels` gives their layout.

A codec's `pack` gives the bytes that each block needs for a column, and the function that fills
them. Its `Builder` takes batches of blocks, and in the end gives the column.
"""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd
import pyarrow as pa
from distributed.protocol.pickle import dumps

from shuttle.dataframe import buffers, kernels
from shuttle.dataframe.kernels import WORD, Array, Places, frozen
from shuttle.kernels.jit import Bytes, Words

_MASKED = pd.arrays.IntegerArray, pd.arrays.FloatingArray, pd.arrays.BooleanArray
_LARGE = {
    pa.string(): pa.large_string(),
    pa.large_string(): pa.large_string(),
    pa.binary(): pa.large_binary(),
    pa.large_binary(): pa.large_binary(),
}
_LONGEST_TEXT = (1 << 31) - 1


class Packed(NamedTuple):
    sizes: Words
    fill: Callable[[Bytes, Words], None]


class Builder(Protocol):
    def add(self, data: Bytes, at: Words, rows: Words) -> None: ...

    def finish(self) -> Any: ...


class ColumnCodec(Protocol):
    def pack(self, column: Any, places: Places, rows: Words) -> list[Packed]: ...

    def builder(self, rows: int) -> Builder: ...


def codec_for(sample: Any) -> ColumnCodec:
    """The codec for columns like `sample`, which is a NumPy array or an extension array."""
    dtype = sample.dtype
    if isinstance(dtype, np.dtype):
        if buffers.is_plain(dtype):
            return Fixed([dtype], lambda column: [column], lambda values: values)
    elif type(sample) in _MASKED:
        return Fixed([dtype.numpy_dtype, np.dtype(bool)], _unmask, type(sample))
    elif isinstance(dtype, pd.CategoricalDtype):
        return Fixed(
            [sample.codes.dtype],
            lambda column: [column.codes],
            lambda codes: pd.Categorical.from_codes(codes, dtype=dtype, validate=False),
        )
    elif isinstance(dtype, pd.DatetimeTZDtype | pd.PeriodDtype):
        return Fixed(
            [np.dtype("M8[ns]")],
            lambda column: [column.view("i8")],
            lambda ticks: pd.array(ticks, copy=False).view(dtype),
        )
    elif isinstance(sample, pd.arrays.ArrowExtensionArray):
        kind = sample.__arrow_array__().type
        if kind in _LARGE:
            return Text(kind, dtype)
        if pa.types.is_primitive(kind) and kind != pa.null() and kind.bit_width <= 8 * WORD:
            return _arrow_numbers(kind, dtype)
    return Pickled()


@dataclass(frozen=True)
class Fixed:
    """A column that `split` turns into lanes of these `dtypes`, and `join` turns back."""

    dtypes: list[np.dtype[Any]]
    split: Callable[[Any], list[Array]]
    join: Callable[..., Any]

    def pack(self, column: Any, places: Places, rows: Words) -> list[Packed]:
        return [_pack_lane(lane, places, rows) for lane in self.split(column)]

    def builder(self, rows: int) -> Builder:
        return _FixedBuilder([buffers.empty(rows, dtype) for dtype in self.dtypes], self.join)


@dataclass
class _FixedBuilder:
    lanes: list[Array]
    join: Callable[..., Any]
    filled: int = 0

    def add(self, data: Bytes, at: Words, rows: Words) -> None:
        for lane in self.lanes:
            kernels.gather(data, at, rows, lane.itemsize, lane[self.filled :].view(np.uint8))
        self.filled += int(rows.sum())

    def finish(self) -> Any:
        return self.join(*self.lanes)


def _pack_lane(lane: Array, places: Places, rows: Words) -> Packed:
    word = f"i{lane.itemsize}"
    return Packed(
        _padded(rows * lane.itemsize),
        lambda out, at: kernels.scatter(frozen(lane).view(word), places, out.view(word), at),
    )


def _unmask(column: Any) -> list[Array]:
    return [column.to_numpy(column.dtype.numpy_dtype, na_value=0), column.isna()]


def _arrow_numbers(kind: Any, dtype: Any) -> Fixed:
    boolean = kind == pa.bool_()
    word = np.dtype(bool if boolean else f"i{kind.bit_width // 8}")
    plain = pa.from_numpy_dtype(word)

    def split(column: Any) -> list[Array]:
        array = _whole(column.__arrow_array__()).view(plain)
        values = array.fill_null(word.type(0)) if array.null_count else array
        return [each.to_numpy(zero_copy_only=False) for each in (values, array.is_null())]

    def join(values: Array, nulls: Array) -> Any:
        return dtype.__from_arrow__(
            pa.array(values, mask=nulls if nulls.any() else None).view(kind)
        )

    return Fixed([word, np.dtype(bool)], split, join)


@dataclass(frozen=True)
class Text:
    """Arrow strings or binaries."""

    kind: Any
    dtype: Any

    def pack(self, column: Any, places: Places, rows: Words) -> list[Packed]:
        array = _whole(column.__arrow_array__().cast(_LARGE[self.kind]))
        _, offset_buffer, text_buffer = array.buffers()
        offsets = np.frombuffer(offset_buffer, np.int64, len(array) + 1, WORD * array.offset)
        spans = np.subtract(offsets[1:], offsets[:-1], out=buffers.empty(len(array), np.int64))
        if spans.max() > _LONGEST_TEXT:
            raise OverflowError("shuttle cannot shuffle a single string of 2 GiB or more")
        lengths = spans.astype(np.int32)
        if array.null_count:
            lengths[array.is_null().to_numpy(zero_copy_only=False)] = -1
        sizes = np.zeros_like(rows)
        kernels.measure_text(lengths, places, sizes)
        text = frozen(np.frombuffer(text_buffer or b"", np.uint8))

        def fill(out: Bytes, at: Words) -> None:
            kernels.scatter_text(text, frozen(offsets), lengths, places, out, at)

        return [
            _pack_sizes(sizes, rows),
            _pack_lane(lengths, places, rows),
            Packed(_padded(sizes), fill),
        ]

    def builder(self, rows: int) -> Builder:
        return _TextBuilder(self, [])


@dataclass
class _TextBuilder:
    """Each batch becomes an Arrow chunk, as the bytes of later batches are not known yet."""

    codec: Text
    chunks: list[Any]

    def add(self, data: Bytes, at: Words, rows: Words) -> None:
        sizes = _take_sizes(data, at)
        lengths = buffers.empty(rows.sum(), np.int32)
        kernels.gather(data, at, rows, lengths.itemsize, lengths.view(np.uint8))
        text = pa.allocate_buffer(sizes.sum())
        kernels.gather(data, at, sizes, 1, np.frombuffer(text, np.uint8))
        validity = None
        if lengths.min() < 0:
            validity = pa.py_buffer(np.packbits(lengths >= 0, bitorder="little"))
            np.maximum(lengths, 0, out=lengths)
        offsets = buffers.empty(len(lengths) + 1, np.int64)
        offsets[0], offsets[1:] = 0, lengths
        np.cumsum(offsets, out=offsets)
        kind, parts = self.codec.kind, [validity, pa.py_buffer(offsets), text]
        self.chunks.append(pa.Array.from_buffers(_LARGE[kind], len(lengths), parts).cast(kind))

    def finish(self) -> Any:
        return self.codec.dtype.__from_arrow__(pa.chunked_array(self.chunks, self.codec.kind))


class Pickled:
    """Any column at all, slowly."""

    def pack(self, column: Any, places: Places, rows: Words) -> list[Packed]:
        order, present = np.argsort(places, kind="stable"), np.flatnonzero(rows)
        spans = pairwise([0, *np.cumsum(rows)[present].tolist()])
        pickles = [dumps(column.take(order[start:stop])) for start, stop in spans]
        sizes = np.zeros_like(rows)
        sizes[present] = [*map(len, pickles)]

        def fill(out: Bytes, at: Words) -> None:
            for start, pickled in zip(at[present].tolist(), pickles, strict=True):
                out[start : start + len(pickled)] = np.frombuffer(pickled, np.uint8)
            at += _padded(sizes)

        return [_pack_sizes(sizes, rows), Packed(_padded(sizes), fill)]

    def builder(self, rows: int) -> Builder:
        return _PickledBuilder([])


@dataclass
class _PickledBuilder:
    pieces: list[Any]

    def add(self, data: Bytes, at: Words, rows: Words) -> None:
        sizes = _take_sizes(data, at)
        spans = zip(at.tolist(), (at + sizes).tolist(), strict=True)
        self.pieces += (pickle.loads(data[start:stop].data) for start, stop in spans)
        at += _padded(sizes)

    def finish(self) -> Any:
        if isinstance(self.pieces[0], np.ndarray):
            return np.concatenate(self.pieces)
        return type(self.pieces[0])._concat_same_type(self.pieces)


def _pack_sizes(sizes: Words, rows: Words) -> Packed:
    present = rows > 0

    def fill(out: Bytes, at: Words) -> None:
        out.view(np.int64)[at[present] // WORD] = sizes[present]
        at += WORD * present

    return Packed(WORD * present, fill)


def _take_sizes(data: Bytes, at: Words) -> Words:
    sizes: Words = data.view(np.int64)[at // WORD]
    at += WORD
    return sizes


def _padded(sizes: Words) -> Words:
    return (sizes + (WORD - 1)) & -WORD


def _whole(chunked: Any) -> Any:
    return chunked.chunk(0) if chunked.num_chunks == 1 else chunked.combine_chunks()
