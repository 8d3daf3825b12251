"""Joining the footers of Parquet files whose row groups are written end to end as one file.

Arrow can join footers but not move their offsets, so those are changed here, in the footer's
encoding: Thrift's compact protocol.
"""

import io
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

MAGIC = b"PAR1"

_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _, _STRUCT = range(1, 13)
# Field ids, from the file's metadata down: 4 row groups, 1 columns, 3 a column's metadata.
_OFFSETS = [(4, 5), (4, 1, 2), (4, 1, 3, 9), (4, 1, 3, 10), (4, 1, 3, 11)]
_ORDINAL = (4, 7)


class Part(NamedTuple):
    """The bytes of a file's row groups, and the footer that described them there."""

    size: int
    footer: bytes


def joined_footer(parts: Sequence[Part]) -> bytes:
    """What ends a file that is the magic number and then the row groups of each part."""
    whole, offset = None, 0
    for part in parts:
        shifts = dict.fromkeys(_OFFSETS, offset)
        shifts[_ORDINAL] = whole.num_row_groups if whole else 0
        moved = _Rewriter(part.footer, shifts).rewritten()
        metadata = pq.read_metadata(
            pa.py_buffer(MAGIC + moved + len(moved).to_bytes(4, "little") + MAGIC)
        )
        if whole is None:
            whole = metadata
        else:
            whole.append_row_groups(metadata)
        offset += part.size
    assert whole is not None
    file = io.BytesIO()
    whole.write_metadata_file(file)
    return file.getvalue().removeprefix(MAGIC)


class _Rewriter:
    """Copies a Thrift struct, adding to the integers at some paths of field ids."""

    def __init__(self, footer: bytes, shifts: Mapping[tuple[int, ...], int]) -> None:
        self._source, self._out, self._shifts = io.BytesIO(footer), bytearray(), shifts

    def rewritten(self) -> bytes:
        self._value(_STRUCT, ())
        return bytes(self._out)

    def _value(self, kind: int, path: tuple[int, ...]) -> None:
        if kind in (_I16, _I32, _I64):
            # Signed numbers are doubled. An offset of zero means that there is none.
            value = self._varint()
            if value or path == _ORDINAL:
                value += 2 * self._shifts.get(path, 0)
            self._write(value & 0xFFFE if path == _ORDINAL else value)
        elif kind == _BINARY:
            self._copy(self._write(self._varint()))
        elif kind in (_LIST, _SET):
            size, item = divmod(self._copy(1)[0], 16)
            for _ in range(size if size < 15 else self._write(self._varint())):
                self._value(item, path)
        elif kind == _STRUCT:
            field = 0
            while header := self._copy(1)[0]:
                step, inner = divmod(header, 16)
                field = field + step if step else self._write(self._varint()) >> 1
                if inner not in (_TRUE, _FALSE):
                    self._value(inner, (*path, field))
        else:
            self._copy({_TRUE: 1, _FALSE: 1, _BYTE: 1, _DOUBLE: 8}[kind])

    def _copy(self, count: int) -> bytes:
        data = self._source.read(count)
        self._out += data
        return data

    def _varint(self) -> int:
        value = shift = 0
        while (byte := self._source.read(1)[0]) & 0x80:
            value, shift = value | (byte & 0x7F) << shift, shift + 7
        return value | byte << shift

    def _write(self, value: int) -> int:
        rest = value
        while rest > 0x7F:
            self._out.append(rest & 0x7F | 0x80)
            rest >>= 7
        self._out.append(rest)
        return value
