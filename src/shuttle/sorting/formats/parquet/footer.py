"""Parquet's footers, read and written in their own encoding, compact Thrift.

Arrow takes a kilobyte for each column of each row group that it parses, cannot move the offsets in
a footer, and cannot give a leaf just any logical type. The field ids are those of `parquet.thrift`.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shuttle.kernels.jit import Bytes, Offsets
from shuttle.sorting.formats.base import WrittenPart
from shuttle.sorting.kernels.thrift import END, PATH_BITS, PLACE_FIELDS, STACK, VALUE, find_fields

MAGIC = b"PAR1"
BOOLEAN, INT32, INT64, INT96, FLOAT, DOUBLE, BYTE_ARRAY, FIXED_BYTES = range(8)  # physical types
I32, BINARY, STRUCT = 5, 8, 12  # Thrift's kinds
NO_SCHEMA = b"\x36\x00\x19\x0c\x00"  # a footer with only its rows and row groups, both none

# A logical type starts with its field's header, and a time's goes on with `isAdjustedToUTC`.
_UTC_TIME, _LOCAL_TIME, _JSON = b"\x7c\x11", b"\x7c\x12", b"\xcc"
GEOMETRY, GEOGRAPHY = b"\x0c\x22", b"\x0c\x24"
_CONVERTED_TIMES = {0x1C: b"\x0e", 0x2C: b"\x10"}  # TIME_MILLIS and TIME_MICROS, by the unit
_CONVERTED_JSON = b"\x26"
_NAME, _CONVERTED_TYPE, _LOGICAL_TYPE = 4, 6, 10  # fields of an element of the schema

Edit = tuple[int, int, bytes]  # the start and end of some bytes, and what replaces them


class UnreadableError(Exception):
    """Bytes of a Parquet file are damaged, or of a kind that only Arrow reads."""


class ThriftQuery:
    """The `fields` to find in each struct at the path `record`. A list's items have the id 0."""

    def __init__(self, record: tuple[int, ...], *fields: tuple[int, ...]) -> None:
        def path(ids: tuple[int, ...]) -> int:
            return functools.reduce(lambda high, low: high << PATH_BITS | low, ids, 0)

        self._record = path(record)
        self._wanted = np.array([path(record + each) for each in fields])

    def find(self, data: Bytes, start: int = 0, count: int = 1) -> tuple[Offsets, int]:
        """The START, END and VALUE of each field of each record, or zeros; and the struct's end."""
        found = np.zeros(count * len(self._wanted) * PLACE_FIELDS, np.int64)
        end = find_fields(data, start, self._record, self._wanted, found, np.empty(STACK, np.int64))
        if end < 0:
            raise UnreadableError("its metadata makes no sense")
        return found.reshape(count, len(self._wanted), PLACE_FIELDS), end


_FILE = ThriftQuery((), (2,), (3,), (4,), (6,), (8,))
_ELEMENTS = ThriftQuery((2, 0), (), *((field,) for field in range(1, 11)))
_GROUPS = ThriftQuery((4, 0), (), (1,), (2,), (3,), (5,), (7,))
_CHUNKS = ThriftQuery(
    (1, 0), (1,), (3, 2, 0), (3, 4), (3, 7), (3, 9), (3, 11), (3, 12, 6), (3, 12, 5)
)
_OFFSETS = ThriftQuery((1, 0), (), (3, 6), (2,), (3, 9), (3, 10), (3, 11))


class SchemaLeaf(NamedTuple):
    """A column as Parquet describes it. `length` is that of fixed bytes; `logical` is encoded."""

    name: bytes
    physical: int
    length: int
    optional: bool
    logical: bytes


class ColumnChunk(NamedTuple):
    """A leaf's pages in one row group. `encodings` has a bit for each; the bounds may be empty."""

    codec: int
    encodings: int
    start: int
    end: int
    least: bytes
    greatest: bytes


class WrittenChunk(NamedTuple):
    """A leaf's pages, their uncompressed size, and what gives their encoded chunk at an offset."""

    pages: Sequence[Bytes]
    size: int
    described: Callable[[int], bytes]


class Footer:
    """An encoded footer, with the `rows` and the uncompressed `sizes` of its row groups."""

    def __init__(self, encoded: bytes | bytearray | memoryview) -> None:
        self._text = encoded if isinstance(encoded, bytearray) else bytearray(encoded)
        self._data = np.frombuffer(self._text, np.uint8)
        found, self._end = _FILE.find(self._data)
        self._schema, self._total, self._list, self._writer, encryption = found[0].tolist()
        self.is_encrypted = bool(encryption[END])
        self._groups = _GROUPS.find(self._data, 0, self._counted(self._list))[0]
        self.sizes: list[int] = self._groups[:, 2, VALUE].tolist()
        self.rows: list[int] = self._groups[:, 3, VALUE].tolist()

    @property
    def total_rows(self) -> int:
        return int(self._total[VALUE])

    @functools.cached_property
    def description(self) -> bytes:
        """This footer with no rows, which the files of one table mostly share."""
        return self.with_groups([], 0)

    def _counted(self, found: Sequence[int]) -> int:
        if not 0 <= found[VALUE] <= found[END] - found[0]:
            raise UnreadableError("its metadata makes no sense")
        return found[VALUE]

    def _string(self, found: Sequence[int]) -> bytes:
        return bytes(self._text[found[END] - found[VALUE] : found[END]])

    def _leaf_elements(self) -> Iterator[list[list[int]]]:
        elements = _ELEMENTS.find(self._data, 0, self._counted(self._schema))[0][1:]
        is_leaf = (elements[:, 1, END] > 0) & (elements[:, 5, VALUE] == 0)  # a type, no children
        return (each.tolist() for each in elements[is_leaf])

    @functools.cached_property
    def leaves(self) -> list[SchemaLeaf]:
        return [
            SchemaLeaf(
                self._string(each[_NAME]),
                each[1][VALUE],
                each[2][VALUE],
                each[3][VALUE] == 1,
                bytes(self._text[slice(*each[_LOGICAL_TYPE][:2])]),
            )
            for each in self._leaf_elements()
        ]

    def _columns(self, query: ThriftQuery, group: int) -> Iterator[list[list[int]]]:
        whole, columns = self._groups[group, :2].tolist()
        return (
            each.tolist() for each in query.find(self._data, whole[0], self._counted(columns))[0]
        )

    def chunks(self, group: int) -> list[ColumnChunk]:
        """Those of a row group. One that is in another file has no codec."""
        chunks = []
        for elsewhere, encodings, codec, size, data, words, low, high in self._columns(
            _CHUNKS, group
        ):
            start = words[VALUE] if 0 < words[VALUE] < data[VALUE] else data[VALUE]
            own = -1 if elsewhere[VALUE] else codec[VALUE]
            bounds = self._string(low), self._string(high)
            chunks.append(ColumnChunk(own, encodings[VALUE], start, start + size[VALUE], *bounds))
        return chunks

    def extent(self, group: int) -> tuple[int, int]:
        """From a row group's first column to its last."""
        chunks = self.chunks(group)
        return (chunks[0].start, chunks[-1].end) if chunks else (0, 0)

    def written_chunks(self, file: Bytes) -> list[WrittenChunk]:
        """Those of a `file` that has this footer, and one row group."""

        def described(found: Sequence[Sequence[int]], start: int, offset: int) -> bytes:
            return self._edited(_shifted(found[2:], offset - start), *found[0][:2])

        return [
            WrittenChunk(
                [file[chunk.start : chunk.end]],
                found[1][VALUE],
                functools.partial(described, found, chunk.start),
            )
            for chunk, found in zip(self.chunks(0), self._columns(_OFFSETS, 0), strict=True)
        ]

    def moved_group(self, group: int, shift: int, ordinal: int) -> bytes:
        """An encoded row group, for another place in another file."""
        whole, *_, offset, place = self._groups[group].tolist()
        found = [
            offset,
            *(each for own in self._columns(_OFFSETS, group) for each in own[2:] if each[VALUE]),
        ]
        edits = _shifted(found, shift)
        edits += [(place[0], place[END], number(ordinal & 0x7FFF))] * bool(place[END])
        return self._edited(edits, *whole[:2])

    def with_groups(self, groups: Sequence[bytes], rows: int) -> bytes:
        """This footer, with other row groups."""
        edits: list[Any] = [
            (*self._total[:2], number(rows)),
            (*self._list[:2], items(STRUCT, groups)),
        ]
        return self._edited(edits, 0, self._end)

    def ending(self, groups: Sequence[bytes], rows: int) -> bytes:
        """What ends a file of these row groups. Many columns make it large, so it is one copy."""
        empty = Footer(self.with_groups([], rows))
        start, end = empty._list[:2]
        pieces: list[bytes | bytearray] = [
            empty._text[:start],
            _list_header(STRUCT, len(groups)),
            *groups,
            empty._text[end:],
        ]
        return b"".join([*pieces, sum(map(len, pieces)).to_bytes(4, "little"), MAGIC])

    def only(self, *groups: int) -> bytes:
        """A file with no data, whose footer has only these row groups, but counts all rows."""
        kept = [bytes(self._text[slice(*self._groups[each, 0, :2])]) for each in groups]
        return MAGIC + self.ending(kept, self._total[VALUE])

    def retyped(
        self, logical: Mapping[int, bytes], utc: Mapping[int, bool], writer: str
    ) -> "Footer":
        """With some leaves' `logical` types, whether times are in `utc`, and its `writer`."""
        edits: list[Any] = [(*self._writer[:2], binary(writer.encode()))]
        for leaf, (whole, *found) in enumerate(self._leaf_elements() if logical or utc else ()):
            own = {id: self._text[a:b] for id, (a, b, _) in enumerate(found, 1) if b}
            if leaf in logical:
                own[_LOGICAL_TYPE] = bytearray(logical[leaf])
                if logical[leaf].startswith(_JSON):
                    own[_CONVERTED_TYPE] = bytearray(_CONVERTED_JSON)
            elif leaf in utc:
                own[_LOGICAL_TYPE][:2] = _UTC_TIME if utc[leaf] else _LOCAL_TIME
                own.pop(_CONVERTED_TYPE, None)
                if utc[leaf] and (converted := _CONVERTED_TIMES.get(own[_LOGICAL_TYPE][3])):
                    own[_CONVERTED_TYPE] = bytearray(converted)
            encoded, last = b"", 0
            for id, value in sorted(own.items()):
                kind = {_NAME: BINARY, _LOGICAL_TYPE: STRUCT}.get(id, I32)
                encoded, last = encoded + bytes([id - last << 4 | kind]) + value, id
            edits.append((*whole[:2], encoded + b"\0"))
        return Footer(self._edited(edits, 0, self._end))

    def _edited(self, edits: Iterable[Edit], start: int, end: int) -> bytes:
        pieces, text = list[bytes | memoryview](), memoryview(self._text)
        for first, last, new in sorted(edits):
            pieces += text[start:first], new
            start = last
        return b"".join([*pieces, text[start:end]])


def _shifted(offsets: Iterable[Sequence[int]], shift: int) -> list[Edit]:
    """An offset of zero means that there is none."""
    return [(start, end, number(value + shift)) for start, end, value in offsets if value]


def joined_footer(parts: Sequence[WrittenPart]) -> bytes:
    """What ends a file that is the magic number and then the row groups of each part."""
    groups, rows, offset = list[bytes](), 0, 0
    for part in parts:
        footer = Footer(part.footer)
        for index, count in enumerate(footer.rows):
            groups.append(footer.moved_group(index, offset, len(groups)))
            rows += count
        offset += part.size
    return Footer(parts[0].footer).ending(groups, rows)


def footer_of(file: bytes | memoryview) -> Footer:
    """That of a whole file."""
    return Footer(file[-8 - int.from_bytes(file[-8:-4], "little") : -8])


def varint(value: int) -> bytes:
    if value < 1 << 7:
        return b"%c" % value
    if value < 1 << 14:
        return b"%c%c" % (value & 0x7F | 0x80, value >> 7)
    return b"%c%c%b" % (value & 0x7F | 0x80, value >> 7 & 0x7F | 0x80, varint(value >> 14))


def number(value: int) -> bytes:
    return varint(value << 1 ^ value >> 63)


def binary(value: bytes) -> bytes:
    return varint(len(value)) + value


def items(kind: int, encoded: Sequence[bytes]) -> bytes:
    return b"".join([_list_header(kind, len(encoded)), *encoded])


def _list_header(kind: int, count: int) -> bytes:
    return bytes([count << 4 | kind]) if count < 15 else bytes([0xF0 | kind]) + varint(count)
