"""The bytes of a journal file: a header, then checksummed msgpack records."""

import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import msgpack

from shuttle.errors import StoreError

VERSION = 1

_MAGIC = b"SHUTTLEJ"
_HEADER = struct.Struct("<8sII")  # magic, version, CRC-32 of both
_FRAME = struct.Struct("<II")  # length, CRC-32 of the length and the body

Record = dict[str, Any]


def encode(records: Iterable[Record]) -> bytes:
    parts = [_HEADER.pack(_MAGIC, VERSION, _checksum(VERSION, _MAGIC))]
    for record in records:
        # File names need not be UTF-8.
        body = msgpack.packb(record, unicode_errors="surrogateescape")
        parts += [_FRAME.pack(len(body), _checksum(len(body), body)), body]
    return b"".join(parts)


def decode(data: bytes, source: object) -> Iterator[Record]:
    """The records up to the first that is torn or damaged. The work after it is just done again."""
    if len(data) < _HEADER.size:
        return
    magic, version, checksum = _HEADER.unpack_from(data)
    if magic != _MAGIC or checksum != _checksum(version, magic):
        return
    if version != VERSION:
        raise StoreError(f"{source} is a version {version} journal; it needs a newer shuttle")
    offset = _HEADER.size
    while offset + _FRAME.size <= len(data):
        length, checksum = _FRAME.unpack_from(data, offset)
        offset += _FRAME.size
        body = data[offset : offset + length]
        if len(body) < length or checksum != _checksum(length, body):
            return
        yield msgpack.unpackb(body, unicode_errors="surrogateescape")
        offset += length


def _checksum(number: int, body: bytes) -> int:
    return zlib.crc32(body, zlib.crc32(struct.pack("<I", number)))
