"""Writing the pages of columns that are not nested: plain, or by dictionary."""

import ctypes
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shuttle.buffers import new_bytes
from shuttle.kernels.jit import Bytes
from shuttle.kernels.scratch import SLACK, Scratch
from shuttle.sizes import KIB, MIB
from shuttle.sorting.formats.parquet import footer
from shuttle.sorting.formats.parquet.footer import (
    BOOLEAN,
    INT96,
    WrittenChunk,
    binary,
    items,
    number,
    varint,
)
from shuttle.sorting.formats.parquet.pages import (
    CODECS,
    CODED,
    DATA_PAGE,
    DICTIONARY_PAGE,
    PLAIN,
    POOL,
    RLE,
    SNAPPY,
    FlatColumn,
)
from shuttle.sorting.formats.parquet.rows import (
    NO_CODES,
    NO_OFFSETS,
    ColumnData,
    Values,
    raw,
    resized,
)
from shuttle.sorting.kernels import pages as kernels
from shuttle.sorting.kernels.pages import ENTRIES, TEXT_SIZE
from shuttle.sorting.kernels.rows import Codes

_HEADER_ROOM = 40
# A page is "skimmed" if it is written as Snappy with no search, which takes a fifth of the time.
_MOST_SKIMMED = 16  # pages, after which the search is tried again to see what it gains
_SEARCHED = 32 * KIB  # of a large page, to see that
# The most that skimming may add. For each byte that it adds, it saves the most time on text.
_TEXT_GROWTH, _NUMBERS_GROWTH, _FILE_GROWTH = 0.25, 0.1, 0.04
_LEAST_SKIMMED = 4 * KIB
_SEEN = 4096  # numbers in the hash table of a skimmed page
_PROBE = 2048  # values, of which some must repeat for a dictionary to be tried
_LONGEST_BOUND = 4 * KIB  # of a string in the statistics, as in Arrow


class _Dictionary:
    """The distinct values of a column chunk, in about `memory` bytes, and a hash table of them."""

    def __init__(self, dtype: np.dtype[Any] | None, memory: int, rows: int) -> None:
        self._dtype, self._most = dtype, min(memory // 16, 1 << 16)
        self._text = np.empty(memory + SLACK if dtype is None else 0, np.uint8)
        self._entries, self._slots, self.state = NO_OFFSETS, NO_CODES, np.zeros(2, np.int64)
        self._resize(1 << min(rows, self._most // 4, _PROBE).bit_length())

    def values(self) -> Values:
        entries = self._entries[: self.state[ENTRIES]]
        if self._dtype is not None:
            return entries.astype(f"i{self._dtype.itemsize}").view(self._dtype)
        lengths = np.diff(entries, append=self.state[TEXT_SIZE]) - 4
        return np.stack([entries + (self._text.ctypes.data + 4), lengths], 1)

    def code(self, data: ColumnData, codes: Codes) -> bool:
        """Fill in the `codes` of rows that have no null. False if the values are too many."""
        done = 0
        while (done := done + self._add(data.part(done, len(codes)), codes[done:])) < len(codes):
            if self.state[ENTRIES] < len(self._entries) or len(self._entries) >= self._most:
                return False
            self._resize(min(4 * len(self._entries), 1 << 16))
        return True

    def _resize(self, size: int) -> None:
        known = ColumnData(self.values(), owner=self._text) if len(self._entries) else None
        self._entries, self._slots = np.empty(size, np.int64), np.full(2 * size, -1, np.int32)
        self._text, self.state[:] = np.empty_like(self._text), 0
        if known:
            self._add(known, np.empty(known.rows, np.int32))

    def _add(self, data: ColumnData, codes: Codes) -> int:
        table = self._slots, self._entries
        if self._dtype is not None:
            return kernels.code_numbers(
                raw(data.values), self._dtype.itemsize, *table, self.state, codes
            )
        given = seen = NO_CODES
        if data.codes is not None:
            given, seen = data.codes, np.full(len(data.values), -1, np.int32)
        return kernels.code_text(
            data.values.reshape(-1), given, seen, *table, self._text, self.state, codes
        )


class _Page(NamedTuple):
    """A page of `size` bytes: its `head`, and then a `body` of bytes or of spans of text.

    Strings share their first `alike` bytes, and integers of 8 bytes their last.
    """

    head: bytes
    body: Values
    size: int
    alike: int = 0


class PageCompressor:
    """Compresses pages with a codec of `CODECS`, and holds the buffers of one file's writers.

    `spare` is how many bytes skimming may still add to the file.
    """

    def __init__(self, name: str) -> None:
        self.codec, self.scratch, self.spare = CODECS[name], Scratch(), 0.0
        self._arrow = pa.Codec("lz4_raw" if name == "lz4" else name) if self.codec else None
        # Pages go end to end into large buffers, as faulting in a small one for each is slow.
        self._room, self._next_size = np.empty(0, np.uint8), 64 * KIB
        self._seen = np.empty(_SEEN, np.int64)

    def room(self, size: int) -> Bytes:
        """Where to put the next page, of up to `size` bytes."""
        if len(self._room) < _HEADER_ROOM + size:
            self._room = new_bytes(max(self._next_size, _HEADER_ROOM + size))
            self._next_size = min(4 * self._next_size, 8 * MIB)
        return self._room[_HEADER_ROOM:]

    def compress(self, page: _Page) -> int:
        """Put a page in the room. Returns its size there."""
        body = self._compressed(page)
        self.room(len(body))[: len(body)] = body
        return len(body)

    def ratio(self, page: _Page) -> float:
        """To what share of its size the start of a large page is compressed."""
        body = page.body[: len(page.body) * _SEARCHED // page.size + 1]
        size = len(body) if body.ndim == 1 else int(body[:, 1].sum()) + 4 * len(body)
        return len(self._compressed(_Page(b"", body, size))) / size

    def _compressed(self, page: _Page) -> Bytes:
        head, body, size, _ = page
        whole = self.scratch.take("page", size, np.uint8)
        whole.data[: len(head)] = head
        if body.ndim == 1:
            whole[len(head) : size] = body
        else:
            kernels.gather_text(body.reshape(-1), whole, len(head), NO_OFFSETS)
        if self._arrow is None:
            return whole[:size]
        return np.frombuffer(self._arrow.compress(whole.data[:size], memory_pool=POOL), np.uint8)

    def skim(self, page: _Page) -> int:
        """`compress` as Snappy, with no search."""
        head, body, size, alike = page
        is_text = body.ndim > 1
        kept = 0 if is_text else 8 if alike else len(body)  # the body's share of the first literal
        start = varint(size)
        if literal := len(head) + kept:
            start += b"\xfc%b%b" % ((literal - 1).to_bytes(4, "little"), head)
        room, end = self.room(size + 5 * len(body) * is_text + SLACK), len(start) + kept
        room.data[: len(start)] = start
        if is_text:
            return kernels.snappy_text(body.reshape(-1), alike, self._seen, room, end)
        room[len(start) : end] = body[:kept]
        return kernels.snappy_integers(body, 8 - alike, self._seen, room, end) if alike else end

    def take(self, header: bytes, size: int) -> Bytes:
        """The page that is in the room, after its header."""
        page = self._room[_HEADER_ROOM - len(header) : _HEADER_ROOM + size]
        page.data[: len(header)], self._room = header, self._room[_HEADER_ROOM + size :]
        return page


class PageWriter:
    """Makes a page of each batch of a column. Its dictionary takes at most about `memory` bytes."""

    def __init__(self, column: FlatColumn, compressor: PageCompressor, memory: int) -> None:
        self._column, self._compressor, self._memory = column, compressor, memory
        self._tries_dictionary = column.leaf.physical != BOOLEAN
        # The shares of their size to which pages were last compressed and skimmed, or else 0.
        self._ratio = self._skimmed_ratio = 0.0
        self._age = 0  # of those, in pages
        self._begin()

    def _begin(self) -> None:
        self._dictionary: _Dictionary | None = None
        self._pages: list[Bytes] = []
        self._bounds: list[Any] = []
        self._is_plain = not self._tries_dictionary
        self._rows = self._nulls = self._size = self._coded_pages = 0

    def add(self, data: ColumnData) -> None:
        rows, valid, scratch = data.rows, data.valid, self._compressor.scratch
        if self._column.dtype is not None:
            data = ColumnData(resized(data.values, self._column.dtype))
        if valid is not None and data.codes is None:
            data = ColumnData(data.values.compress(valid.view(np.bool_), 0), owner=data.owner)
        elif valid is not None and data.codes is not None:
            data = data._replace(valid=None, codes=data.codes.compress(valid.view(np.bool_)))
        self._rows, self._nulls = self._rows + rows, self._nulls + rows - data.rows
        levels = b""
        if data.rows < rows:
            assert valid is not None and self._column.leaf.optional
            out = scratch.take("levels", rows, np.uint8)
            levels = out[: kernels.encode_hybrid(valid.astype(np.int32), 1, out, 0)].tobytes()
        elif self._column.leaf.optional:
            levels = varint(rows << 1) + b"\1"  # one run
        levels = levels and len(levels).to_bytes(4, "little") + levels

        codes = None if self._is_plain else scratch.take("codes", data.rows, np.int32)[: data.rows]
        if is_coded := codes is not None and bool(data.rows) and self._code(data, codes):
            assert self._dictionary is not None and codes is not None
            bits = max(int(self._dictionary.state[ENTRIES] - 1).bit_length(), 1)
            body = scratch.take("coded", 3 * len(codes), np.uint8)
            body = body[: kernels.encode_hybrid(codes, bits, body, 0)]
            page = _Page(b"%b%c" % (levels, bits), body, len(levels) + 1 + len(body))
            self._coded_pages += 1
        else:
            page = self._plain(levels, data.expanded())
        # The page's rows, the encoding of its values, and those of its two kinds of level.
        own = b"\x2c\x15%b\x15%c\x15\x06\x15\x06" % (number(rows), 2 * CODED * is_coded)
        self._pages.append(self._page(DATA_PAGE, page.size, self._compress(page), own))

    def _code(self, data: ColumnData, codes: Codes) -> bool:
        """Whether the dictionary took the rows. Once it fails, all later pages are plain."""
        dictionary = self._dictionary or _Dictionary(self._column.dtype, self._memory, len(codes))
        before, probe = dictionary.state.copy(), codes[:_PROBE]
        if self._dictionary is None:
            fits = dictionary.code(data, probe)
            self._is_plain = not fits or dictionary.state[ENTRIES] > len(probe) * 63 // 64
        if not self._is_plain and dictionary.code(data, codes):
            self._dictionary = dictionary
            return True
        dictionary.state[:] = before
        self._tries_dictionary = self._is_plain or self._coded_pages > 1
        self._is_plain, self._ratio = True, 0
        return False

    def _plain(self, levels: bytes, values: Values) -> _Page:
        """A page of values, whose bounds this notes."""
        if not len(values):
            return _Page(levels, raw(values), len(levels))
        if values.ndim > 1:
            *places, size, alike = kernels.text_bounds(values.reshape(-1))
            for address, length in (values[place].tolist() for place in places):
                self._bounds.append(ctypes.string_at(address, min(length, _LONGEST_BOUND + 1)))
            return _Page(levels, values, len(levels) + size + 4 * len(values), alike)
        body, alike = self._column.encoded(values), 0
        low, high = np.minimum.reduce(values).item(), np.maximum.reduce(values).item()
        self._bounds += low, high
        if self._column.leaf.physical == footer.INT64 and 0 <= low ^ high < 1 << 32:
            alike = 8 - max((low ^ high).bit_length() + 7 >> 3, 2)
        return _Page(levels, body, len(levels) + len(body), alike)

    def _compress(self, page: _Page) -> int:
        """Snappy's search takes most of the time, and is left out while it gains little."""
        compressor, size = self._compressor, page.size
        if compressor.codec != SNAPPY or not _LEAST_SKIMMED <= size < 1 << 31:
            return compressor.compress(page)
        self._age += 1
        if not self._ratio or self._age >= _MOST_SKIMMED:
            is_large = size > 2 * _SEARCHED and len(page.body)
            self._ratio = compressor.ratio(page) if is_large else 0
            self._skimmed_ratio = self._age = 0
        usual = self._ratio * size
        growth = _TEXT_GROWTH if page.body.ndim > 1 else _NUMBERS_GROWTH
        most = usual + min(growth * usual, _FILE_GROWTH * usual + compressor.spare)
        if self._skimmed_ratio * size < most:
            stored = compressor.skim(page)
            self._skimmed_ratio = stored / size
            if stored <= most:
                compressor.spare += (1 + _FILE_GROWTH) * usual - stored
                return stored
        stored = compressor.compress(page)
        compressor.spare += _FILE_GROWTH * stored
        self._ratio = stored / size
        return stored

    def _page(self, kind: int, size: int, stored: int, own: bytes) -> Bytes:
        header = b"\x15%b\x15%b\x15%b%b\0\0" % (number(kind), number(size), number(stored), own)
        self._size += len(header) + size
        return self._compressor.take(header, stored)

    def finish(self) -> WrittenChunk:
        """End a row group."""
        pages, leaf, first = self._pages, self._column.leaf, 0
        counts = [
            (DATA_PAGE, CODED, self._coded_pages),
            (DATA_PAGE, PLAIN, len(pages) - self._coded_pages),
        ]
        if self._dictionary is not None:
            words = self._dictionary.values()
            own = b"\x4c\x15%b\x15\0" % number(len(words))
            plain = self._plain(b"", words)
            page = self._page(DICTIONARY_PAGE, plain.size, self._compressor.compress(plain), own)
            pages, first, counts = (
                [page, *pages],
                len(page),
                [(DICTIONARY_PAGE, PLAIN, 1), *counts],
            )
        encodings = [PLAIN, RLE, CODED] if first else [PLAIN, RLE]
        kinds = [b"\x15%b\x15%b\x15%b\0" % tuple(map(number, each)) for each in counts if each[2]]
        fields = [
            b"\x26\0\x1c\x15" + number(leaf.physical),
            b"\x19" + items(footer.I32, list(map(number, encodings))),
            b"\x19" + items(footer.BINARY, [binary(leaf.name)]),
            b"\x15" + number(self._compressor.codec),
            b"\x16" + number(self._rows),
            b"\x16" + number(self._size),
            b"\x16" + number(sum(map(len, pages))),
        ]
        rest = b"\x36%b%b\0" % (number(self._nulls), self._encoded_bounds())
        rest += b"\x19%b\0\0" % items(footer.STRUCT, kinds)

        def described(offset: int) -> bytes:
            words = b"\x26%b\x1c" % number(offset) if first else b"\x3c"
            return b"".join([*fields, b"\x26", number(offset + first), words, rest])

        chunk = WrittenChunk(pages, self._size, described)
        self._begin()
        return chunk

    def _encoded_bounds(self) -> bytes:
        """Parquet has both zeros within them, and gives INT96 no order.

        Floats with a NaN have none, as DuckDB would skip it by the bounds of the others.
        """
        bounds, dtype = self._bounds, self._column.dtype
        has_nan = any(each != each for each in bounds)
        if not bounds or has_nan or self._column.leaf.physical == INT96:
            return b""
        low, high = min(bounds), max(bounds)
        if dtype is not None:
            both = np.array([low or -0.0, high or 0.0] if dtype.kind == "f" else [low, high], dtype)
            low, high = (self._column.encoded(each).tobytes() for each in (both[:1], both[1:]))
        if max(len(low), len(high)) > _LONGEST_BOUND:
            return b""
        return b"\x28%b\x18%b\x11\x11" % (binary(high), binary(low))
