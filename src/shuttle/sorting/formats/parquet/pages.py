"""The pages of columns that are not nested, and how plain and dictionary ones are read.

Arrow reads all other columns. This is quicker, as it leaves strings where they are and
codes as codes, and it can begin in the middle of a row group.
"""

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shuttle.buffers import new_bytes
from shuttle.kernels.jit import Bytes, Offsets
from shuttle.kernels.scratch import SLACK
from shuttle.sizes import KIB, MIB
from shuttle.sorting.formats.parquet import footer
from shuttle.sorting.formats.parquet.footer import (
    BOOLEAN,
    BYTE_ARRAY,
    FIXED_BYTES,
    INT96,
    ColumnChunk,
    SchemaLeaf,
    ThriftQuery,
    UnreadableError,
    varint,
)
from shuttle.sorting.formats.parquet.rows import ColumnData, Values, empty_strings, raw, resized
from shuttle.sorting.kernels import pages as kernels
from shuttle.sorting.kernels.pages import BIT_RUNS, BITS, CODES, FIXED, LOOKED_UP, STRINGS
from shuttle.sorting.kernels.thrift import END, VALUE
from shuttle.storage import Source

CODECS = {"none": 0, "snappy": 1, "gzip": 2, "brotli": 4, "zstd": 6, "lz4": 7}
_NONE, SNAPPY, _GZIP, _ZSTD = 0, 1, 2, 6
DATA_PAGE, DICTIONARY_PAGE, _DATA_PAGE_2 = 0, 2, 3
PLAIN, _OLD_CODED, RLE, _OLD_LEVELS, CODED = 0, 2, 3, 4, 8  # encodings
_KNOWN_ENCODINGS = sum(1 << each for each in (PLAIN, _OLD_CODED, RLE, _OLD_LEVELS, CODED))
_WIDTHS = {
    BOOLEAN: 1,
    footer.INT32: 4,
    footer.INT64: 8,
    INT96: 12,
    footer.FLOAT: 4,
    footer.DOUBLE: 8,
}
_INT96 = np.dtype([("nanoseconds", "i8"), ("day", "i4")])
_DAY, _JULIAN_1970 = 86_400 * 10**9, 2_440_588
_HEADER = ThriftQuery(
    (),
    (1,),
    (2,),
    (3,),
    (4,),
    (5, 1),
    (5, 2),
    (5, 3),
    (7, 1),
    (8, 1),
    (8, 4),
    (8, 5),
    (8, 6),
    (8, 7),
)

_LARGEST_DROPPED = 4 * MIB  # decompressing a larger page again for each batch would take too long
_SMALL_CHUNK = 256 * KIB  # is read whole, with its neighbours
_GAP = 8 * KIB  # between neighbours, where some writers put metadata
_LEAST_SHARED, _SHARED_ROOM = 128 * KIB, 4 * MIB
_SLACK = np.zeros(SLACK, np.uint8)
_FLAGS = np.array([0, 1], np.uint8)  # the dictionary of booleans that are stored in runs
POOL = pa.system_memory_pool()  # NumPy's, so that what one frees, the other can take
_ARROW_SNAPPY = pa.Codec("snappy")  # has no state, so threads can share it


class FlatColumn(NamedTuple):
    """A leaf, and the `dtype` of its values: None for text. `tick` is INT96's, in nanoseconds."""

    leaf: SchemaLeaf
    dtype: np.dtype[Any] | None
    is_decimal: bool = False
    tick: int = 1

    @property
    def width(self) -> int:
        """The bytes of a stored value."""
        return _WIDTHS.get(self.leaf.physical, self.leaf.length)

    def is_readable(self, chunk: ColumnChunk) -> bool:
        if chunk.codec not in (_NONE, SNAPPY, _GZIP, _ZSTD) or chunk.encodings & ~_KNOWN_ENCODINGS:
            return False
        if self.dtype is None or self.leaf.physical == BYTE_ARRAY:
            return self.dtype is None and self.leaf.physical == BYTE_ARRAY
        return not self.is_decimal or 0 < self.width <= min(max(self.dtype.itemsize, 8), 16)

    def decoded(self, stored: Bytes, count: int) -> Values:
        """Values of a fixed width, from plain bytes with slack."""
        physical, dtype, width = self.leaf.physical, self.dtype, self.width
        assert dtype is not None
        if physical == INT96:
            pairs = stored[: 12 * count].view(_INT96)
            days = pairs["day"].astype(np.int64) - _JULIAN_1970
            return np.asarray(days * (_DAY // self.tick) + pairs["nanoseconds"] // self.tick)
        if physical == FIXED_BYTES and self.is_decimal:
            high = np.ndarray(count, ">i8", stored.data, 0, (width,)) >> 8 * (-width % 8)
            if width > 8:
                low = np.ndarray(count, ">i8", stored.data, width - 8, (width,))
                high = np.stack([low, high], 1).astype(np.int64).reshape(-1).view("V16")
            return resized(high, dtype)
        stored = stored[: width * count]
        return (
            stored.view(dtype)
            if dtype.itemsize == width
            else resized(stored.view(f"i{width}"), dtype)
        )

    def encoded(self, values: Values) -> Bytes:
        """The reverse of `decoded`."""
        if self.leaf.physical == BOOLEAN:
            return np.packbits(values, bitorder="little")
        if self.leaf.physical == INT96:
            pairs, (days, ticks) = np.empty(len(values), _INT96), divmod(values, _DAY // self.tick)
            pairs["day"], pairs["nanoseconds"] = days + _JULIAN_1970, ticks * self.tick
            return raw(pairs)
        if self.leaf.physical == FIXED_BYTES:
            swapped = raw(values.astype(">i8"))
            ends = np.ndarray(
                len(values), f"V{self.width}", swapped[8 - self.width :].data, 0, (8,)
            )
            return raw(ends.copy())
        return raw(values)


class _PageHeader(NamedTuple):
    """`levels` is the length of the uncompressed levels in a page of version 2, and else -1."""

    start: int
    stored_size: int
    size: int
    checksum: int | None
    values: int
    encoding: int
    levels: int
    is_compressed: bool


class ChunkSource:
    """Reads the bytes of some column chunks for one thread: small neighbours in one call."""

    def __init__(self, source: Source, chunks: Sequence[ColumnChunk]) -> None:
        self.source, self.ahead = source, MIB // 2 if source.location.is_local else 4 * MIB
        self._ends: dict[int, int] = {}  # of each stretch of small chunks, by each one's start
        after = reach = source.size + _GAP + 1
        for start, end in sorted(((each.start, each.end) for each in chunks), reverse=True):
            if not 0 <= start <= end <= source.size:
                raise UnreadableError
            if end - start <= _SMALL_CHUNK:
                reach = max(reach, end) if after - end <= _GAP else end
                after, self._ends[start] = start, max(reach, self._ends.get(start, 0))
        self._window, self._start, self._room = _SLACK, 0, _SLACK[:0]
        self._columns = len(chunks)

    def room(self, size: int) -> Bytes:
        """Memory for a batch's values. Large ones share buffers, which are used again."""
        if size < _LEAST_SHARED:
            return np.empty(size, np.uint8)
        if len(self._room) < size:
            self._room = new_bytes(max(size, min((size + 64) * self._columns, _SHARED_ROOM)))
        room, self._room = self._room[:size], self._room[size + 63 & -64 :]
        return room

    def whole(self, chunk: ColumnChunk) -> Bytes:
        """A small chunk with slack, in memory of its own."""
        at, size = chunk.start - self._start, chunk.end - chunk.start + SLACK
        if at < 0 or at + size > len(self._window):
            length = min(self._ends[chunk.start] - chunk.start, self.ahead)
            self._window, self._start, at = (
                self.read(chunk.start, length, _SLACK[:0]),
                chunk.start,
                0,
            )
        return self._window[at : at + size].copy()

    def read(self, start: int, size: int, known: Bytes) -> Bytes:
        """New bytes with slack, of which the first are `known`."""
        data = np.empty(size + SLACK, np.uint8)
        data[: len(known)] = known
        self.source.read_into(start + len(known), data[len(known) : size].data)
        return data


class PageReader:
    """Reads a column chunk in order. Between reads it holds `memory` bytes, or one large page."""

    __slots__ = (  # there may be ten thousand
        "_chunk",
        "_column",
        "_cursor",
        "_dictionary",
        "_dictionary_header",
        "_dictionary_size",
        "_header",
        "_left",
        "_memory",
        "_next",
        "_page",
        "_source",
        "_window",
        "_window_start",
    )

    def __init__(
        self, source: ChunkSource, column: FlatColumn, chunk: ColumnChunk, memory: int
    ) -> None:
        self._source, self._chunk, self._column, self._memory = source, chunk, column, memory
        self._window, self._window_start = _SLACK, 0
        self._next = chunk.start  # where the next page's header is
        self._dictionary_header: _PageHeader | None = None
        self._dictionary: ColumnData | None = None
        self._page: Bytes | None = None
        self._cursor: Offsets | None = None
        self._left = self._dictionary_size = 0  # the rows that are left in this page

    def skip(self, count: int) -> None:
        while count:
            if not self._left:
                self._turn_page(ahead=KIB)
            if count >= self._left:
                self._left, count = 0, count - self._left
            else:
                count -= self.read(min(count, 1 << 16)).rows

    def read(self, count: int) -> ColumnData:
        if not self._left:
            self._turn_page(self._ahead)
        data = self._text(count) if self._column.dtype is None else self._numbers(count)
        held = self._dictionary_size + (0 if self._page is None else len(self._page))
        is_done = not self._left and self._next == self._chunk.end
        is_over = self._memory < held + len(self._window) and held <= _LARGEST_DROPPED
        if is_done or is_over:
            self._window, self._page, self._dictionary = _SLACK, None, None
        elif 2 * (used := self._next - self._window_start) > len(self._window) > used:
            self._window, self._window_start = self._window[used:].copy(), self._next
        return data.copied() if is_over and self._column.dtype is None else data

    def _numbers(self, count: int) -> ColumnData:
        width, done, filled = self._column.width, 0, 0
        out, valid = self._source.room(count * width + SLACK), np.empty(count, np.uint8)
        while done < count:
            rows, own = self._next_rows(count - done), out[done * width :]
            found = self._decode(self._kind(), width, valid[done : done + rows], own)
            if not found:
                own[: rows * width] = 0
            done, filled = done + rows, filled + found
        return ColumnData(self._column.decoded(out, count), valid if filled < count else None)

    def _text(self, count: int) -> ColumnData:
        """Codes, if all the pages have them."""
        codes, valid = np.empty(count, np.int32), np.empty(count, np.uint8)
        spans, owners, done, filled = None, list[object](), 0, 0
        while done < count:
            rows, kind = self._next_rows(count - done), self._kind()
            own = slice(done, done + rows)
            if spans is None and kind == LOOKED_UP and len(self._words().values):
                if not (found := self._decode(CODES, 16, valid[own], raw(codes[own]))):
                    codes[own] = 0
            else:
                if spans is None:
                    spans = self._source.room(16 * count).view(np.int64).reshape(count, 2)
                    if done:
                        kernels.look_up(raw(self._words().values), 16, codes, done, raw(spans))
                if not (found := self._decode(kind, 16, valid[own], raw(spans[own]))):
                    spans[own] = empty_strings(1)
                owners.append(self._page)
            done, filled = done + rows, filled + found
        mask = valid if filled < count else None
        if spans is None:
            return self._words()._replace(valid=mask, codes=codes)
        if mask is not None:
            spans[:, 1] *= mask
        return ColumnData(spans, mask, None, (owners, self._dictionary))

    @property
    def _ahead(self) -> int:
        return min(max(self._memory // 2, 64 * KIB), self._source.ahead)

    def _next_rows(self, most: int) -> int:
        if not self._left:
            self._turn_page(self._ahead)
        return min(most, self._left)

    def _bytes(self, start: int, size: int, ahead: int) -> Bytes:
        """From `start` on: `size` bytes or more, unless the chunk ends, and then slack."""
        chunk = self._chunk
        at, size = start - self._window_start, min(size, chunk.end - start)
        if at >= 0 and at + size + SLACK <= len(self._window):
            return self._window[at:]
        if chunk.end - chunk.start <= _SMALL_CHUNK:
            self._window, self._window_start = self._source.whole(chunk), chunk.start
        else:
            known = self._window[at:-SLACK] if at >= 0 else _SLACK[:0]
            size = min(max(size + KIB, ahead), chunk.end - start)  # with the next header
            self._window, self._window_start = self._source.read(start, size, known), start
        return self._window[start - self._window_start :]

    def _turn_page(self, ahead: int) -> None:
        while not self._left:
            try:
                found, length = _HEADER.find(self._bytes(self._next, 64, ahead)[:-SLACK])
            except UnreadableError:  # it may hold long statistics
                found, length = _HEADER.find(self._bytes(self._next, 64 * KIB, ahead)[:-SLACK])
            kind, size, stored, crc, *rest = found[0, :, VALUE].tolist()
            count, encoding, levels_in, words, count_2, encoding_2, levels, repeats, packed = rest
            start, self._next = self._next + length, self._next + length + stored
            is_old = kind == DATA_PAGE and self._column.leaf.optional and levels_in != RLE
            if is_old or min(size, stored, *rest) < 0 or self._next > self._chunk.end or repeats:
                raise UnreadableError
            sizes = start, stored, size, crc & 0xFFFFFFFF if found[0, 3, END] else None
            if kind == DICTIONARY_PAGE and self._dictionary_header is None:
                self._dictionary_header = _PageHeader(*sizes, words, PLAIN, -1, True)
            elif kind == DATA_PAGE:
                self._header = _PageHeader(*sizes, count, encoding, -1, True)
                self._left = count
            elif kind == _DATA_PAGE_2 and levels <= min(size, stored):
                is_compressed = bool(packed or not found[0, -1, END])
                self._header = _PageHeader(*sizes, count_2, encoding_2, levels, is_compressed)
                self._left = count_2
            else:
                raise UnreadableError
        self._page = self._cursor = None

    def _load(self, header: _PageHeader) -> Bytes:
        """A page's bytes, decompressed, with slack."""
        stored = self._bytes(header.start, header.stored_size, self._ahead)
        stored, slack = stored[: header.stored_size], stored[: header.stored_size + SLACK]
        if header.checksum is not None and zlib.crc32(stored.data) != header.checksum:
            raise UnreadableError
        codec, levels = self._chunk.codec if header.is_compressed else _NONE, max(header.levels, 0)
        if codec == _NONE or levels == header.size:
            return slack
        try:
            body = _decompressed(codec, stored[levels:].data, header.size - levels)
        except (OSError, zlib.error):
            raise UnreadableError from None
        if codec == SNAPPY and not levels:
            return body
        return np.concatenate([stored[:levels], body[: header.size - levels], _SLACK])

    def _kind(self) -> int:
        encoding, is_boolean = self._header.encoding, self._column.leaf.physical == BOOLEAN
        if encoding == PLAIN:
            return STRINGS if self._column.dtype is None else BITS if is_boolean else FIXED
        if encoding not in ((RLE,) if is_boolean else (CODED, _OLD_CODED)):
            raise UnreadableError
        return BIT_RUNS if is_boolean else LOOKED_UP

    def _decode(self, kind: int, width: int, valid: Bytes, out: Bytes) -> int:
        """`read_page`, for the next rows of this page."""
        if self._page is None:
            self._page = self._load(self._header)
        if self._cursor is None:
            self._cursor = self._first_cursor(self._page)
        words = raw(self._words().values) if kind >= LOOKED_UP else _FLAGS
        codes = out.view(np.int32) if kind == CODES else np.empty(len(valid), np.int32)
        count = kernels.read_page(self._page, self._cursor, kind, width, words, codes, valid, out)
        if count < 0:
            raise UnreadableError
        self._left -= len(valid)
        return count

    def _first_cursor(self, page: Bytes) -> Offsets:
        levels, start, end = -1, max(self._header.levels, 0), len(page) - SLACK
        if self._column.leaf.optional:
            levels = 4 * (self._header.levels < 0)
            start = 4 + int.from_bytes(page[:4].data, "little") if levels else start
        if start > end:
            raise UnreadableError
        return np.array([levels, start, end, 0, 0, start])

    def _words(self) -> ColumnData:
        """The dictionary: spans, or the bytes of the values as they are stored."""
        if self._dictionary is None:
            if (header := self._dictionary_header) is None:
                raise UnreadableError
            data, count = self._load(header), header.values
            size = count * (4 if self._column.dtype is None else self._column.width)
            if size > len(data) - SLACK:
                raise UnreadableError
            self._dictionary, self._dictionary_size = ColumnData(data[:size]), len(data)
            if self._column.dtype is None:
                spans = np.empty((count, 2), np.int64)
                if kernels.find_text(data, 0, len(data) - SLACK, count, raw(spans)) < 0:
                    raise UnreadableError
                self._dictionary = ColumnData(spans, None, None, data)
                self._dictionary_size += spans.nbytes
        return self._dictionary


def _decompressed(codec: int, stored: memoryview, size: int) -> Bytes:
    """`size` bytes, and with Snappy, slack."""
    if codec == _ZSTD:  # Arrow checks the size of this one alone
        return np.frombuffer(pa.decompress(stored, size, "zstd", memory_pool=POOL), np.uint8)
    if codec == SNAPPY and stored[: len(said := varint(size))] == said:
        return np.frombuffer(
            _ARROW_SNAPPY.decompress(stored, size + SLACK, memory_pool=POOL), np.uint8
        )
    if codec == _GZIP and len(body := zlib.decompressobj(47).decompress(stored, size + 1)) == size:
        return np.frombuffer(body, np.uint8)
    raise UnreadableError
