"""A decompressor for large gzip members, which is quicker than zlib-ng's.

libdeflate is as quick, but needs all of a member's content in memory at once.
"""

import re
import struct

import numpy as np
from zlib_ng.zlib_ng import crc32

from shuttle.buffers import new_bytes
from shuttle.sizes import KIB, MIB
from shuttle.sorting.kernels import inflate as kernels
from shuttle.sorting.kernels.inflate import BIT, FILLED, STEP, TRAILER

# With a file's name or with nothing, as nearly all writers but BGZF's have it.
_HEADER = re.compile(rb"\x1f\x8b\x08(?:\0.{6}|\x08.{6}[^\0]*\0)", re.DOTALL)
_WINDOW = 32 * KIB


class Inflater:
    """As the standard library's decompressors, but what it gives is valid until its next call."""

    def __init__(self, header_size: int) -> None:
        self.eof, self.needs_input, self.unused_data = False, True, b""
        self._state = kernels.start_inflating()
        self._state.progress[BIT] = 8 * header_size
        self._data, self._size = np.empty(0, np.uint8), 0
        self._out = new_bytes(_WINDOW + MIB + kernels.OUTPUT_SLACK)
        self._checksum = self._total = 0

    @classmethod
    def of(cls, start: bytes | memoryview) -> "Inflater | None":
        """One for the member that begins with `start`, unless its header is unusual."""
        header = _HEADER.match(start)
        return cls(header.end()) if header else None

    def decompress(self, data: bytes | memoryview, most: int) -> memoryview:
        """It may give a few hundred bytes over the `most`."""
        progress, out = self._state.progress, self._out
        if data:
            self._take(data)
        filled = int(progress[FILLED])
        progress[FILLED] = start = min(filled, _WINDOW)
        out[:start] = out[filled - start : filled]
        end = start + min(most, MIB)
        kernels.inflate(self._state, self._data, self._size, out, end)
        bit, filled, step = progress[: STEP + 1].tolist()
        if step == kernels.DAMAGED:
            raise ValueError("it holds a code that stands for nothing")
        content = out[start:filled].data
        self._checksum, self._total = crc32(content, self._checksum), self._total + len(content)
        self.needs_input = filled < end
        if step == kernels.ENDED and (after := -(-bit // 8) + TRAILER) <= self._size:
            expected = struct.unpack_from("<II", self._data.data, after - TRAILER)
            if expected != (self._checksum, self._total % (1 << 32)):
                raise ValueError("its content does not match its checksum")
            self.eof, self.unused_data = True, self._data[after : self._size].tobytes()
        return content

    def _take(self, data: bytes | memoryview) -> None:
        """Put `data` after the input that is left."""
        progress = self._state.progress
        used = min(int(progress[BIT]) // 8, self._size)
        left = self._data[used : self._size]
        progress[BIT] -= 8 * used
        self._size = len(left) + len(data)
        if self._size + kernels.INPUT_SLACK > len(self._data):
            self._data = np.empty(self._size + 2 * kernels.INPUT_SLACK, np.uint8)
        self._data[: len(left)] = left
        self._data[len(left) : self._size] = np.frombuffer(data, np.uint8)
