"""Writing a Parquet file, or one part of a file."""

import functools
import itertools
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import types

from shuttle import __version__
from shuttle.buffers import joined
from shuttle.errors import InputError
from shuttle.kernels.jit import Bytes
from shuttle.sizes import KIB, MIB
from shuttle.sorting.formats.base import WrittenPart
from shuttle.sorting.formats.parquet import footer
from shuttle.sorting.formats.parquet.arrays import (
    ARROW_VERSION,
    TICKS,
    cast,
    children_of,
    fixed_bytes,
    is_stored_as_it_is,
    leaf_fields,
    leaf_values,
    plain,
    plain_type,
    restored,
    storage_type,
    varies,
    with_children,
)
from shuttle.sorting.formats.parquet.footer import (
    MAGIC,
    Footer,
    WrittenChunk,
    footer_of,
    items,
    number,
)
from shuttle.sorting.formats.parquet.metadata import changed_metadata
from shuttle.sorting.formats.parquet.page_writer import PageCompressor, PageWriter
from shuttle.sorting.formats.parquet.pages import FlatColumn
from shuttle.sorting.formats.parquet.rows import ColumnData, dtype_of
from shuttle.storage import Buffer

PAGE_ROWS = 1 << 15

_LARGEST_PAGE = 8 * MIB  # of the columns of a table, on average
_BUFFER = 8 * MIB  # large enough for huge pages of memory
_LARGE_PAGE = 256 * KIB  # is worth a write of its own, which spares a copy
_PROBED_ROWS = 4096
_DICTIONARIES = 32 * MIB  # those of all the columns of a row group

LeafName = tuple[str, int]  # a column, and the place of a leaf among its own
Columns = Sequence[ColumnData | pa.Array]


def leaf_names(schema: pa.Schema) -> dict[LeafName, pa.Field]:
    return {(c.name, i): leaf for c in schema for i, leaf in enumerate(leaf_fields(c))}


@dataclass(frozen=True)
class FileWriter:
    """How the output's files are written. `compression` is one of `pages.CODECS`."""

    schema: Any
    compression: str
    categories: Mapping[str, Any] = field(default_factory=dict)  # each such column's dictionary
    int96: bool = False
    integer_decimals: bool = True  # for up to 18 digits, or else fixed bytes
    sorted_by: tuple[tuple[LeafName, bool, bool], ...] = ()  # descending, nulls first
    local_times: frozenset[LeafName] = frozenset()  # other times of day are marked as in UTC
    logical_types: Mapping[LeafName, bytes] = field(default_factory=dict)  # that Arrow may lose

    @classmethod
    def for_schema(cls, schema: pa.Schema, compression: str) -> "FileWriter":
        """The writer of a table that did not come from Parquet."""
        return cls(schema, compression, local_times=frozenset(leaf_names(schema)))

    def changed(self, schema: pa.Schema, compression: str | None = None) -> "FileWriter":
        """This writer for a `schema` in which some columns are dropped, or have other types."""
        kinds = dict(zip(self.schema.names, self.schema.types, strict=True))
        same = {each.name for each in schema if each.type == kinds.get(each.name)}
        return replace(
            self,
            schema=schema.with_metadata(changed_metadata(self.schema, schema, same, self.int96)),
            compression=compression or self.compression,
            categories={name: own for name, own in self.categories.items() if name in same},
            sorted_by=tuple(itertools.takewhile(lambda key: key[0][0] in same, self.sorted_by)),
            logical_types={at: own for at, own in self.logical_types.items() if at[0] in same},
        )

    def part(
        self, tables: Iterable[pa.Table], first: bool = True, last: bool = True
    ) -> Generator[Buffer, None, WrittenPart | None]:
        """`write`, with a row group for each table."""

        def batches(table: pa.Table) -> Iterator[Columns]:
            size = table.get_total_buffer_size() // (len(table.columns) or 1)
            rows = min(max(len(table) * _LARGEST_PAGE // (size or 1), 1), PAGE_ROWS)
            return (each.columns for each in table.to_batches(rows) if len(each))

        return self.write(map(batches, tables), first, last)

    def write(
        self, groups: Iterable[Iterable[Columns]], first: bool, last: bool
    ) -> Generator[Buffer, None, WrittenPart | None]:
        """The bytes of some row groups: a whole file, if they are the `first` and the `last`.

        A group comes in batches. A column of one is an array, or if it is `flat`, may be its data.
        """
        compressor = PageCompressor(self.compression)
        memory = min(max(_DICTIONARIES // max(len(self.flat), 1), 4 * KIB), MIB)
        writers = {at: PageWriter(each, compressor, memory) for at, each in self.flat.items()}
        described, total, offset = list[bytes](), 0, len(MAGIC)
        yield MAGIC * first
        for batches in groups:
            others: dict[int, list[pa.Array]] = {}
            rows = 0
            for columns in batches:
                for index, column in enumerate(columns):
                    if index in writers:
                        is_data = isinstance(column, ColumnData)
                        writers[index].add(column if is_data else ColumnData.of_array(column))
                    else:
                        others.setdefault(index, []).append(column)
                rows += columns[0].rows if isinstance(columns[0], ColumnData) else len(columns[0])
            if rows:
                group = self._row_group(self._chunks(writers, others), rows, len(described), offset)
                offset, description = yield from group
                described.append(description)
                total += rows
        if first and last:
            yield self._footer.ending(described, total)
            return None
        # The first part's footer gives the schema to the whole file.
        own = self._footer if first else Footer(footer.NO_SCHEMA)
        return WrittenPart(offset - len(MAGIC), own.with_groups(described, total))

    @functools.cached_property
    def flat(self) -> dict[int, FlatColumn]:
        """The columns whose pages are made here, and not by Arrow."""
        flat, places = {}, self._places
        for index, column in enumerate(self.schema):
            own, leaf = storage_type(column.type), self._footer.leaves[places[column.name, 0]]
            kind = plain_type(own)
            unit = getattr(kind, "unit", "ns")
            is_flat = is_stored_as_it_is(own) and not types.is_nested(own)
            if not is_flat or types.is_dictionary(own) or _is_geometry(leaf.logical):
                continue
            dtype = None if varies(kind) else dtype_of(kind, narrow=True)
            if leaf.physical == footer.FIXED_BYTES:
                if types.is_decimal(kind) and kind.precision <= 18:
                    flat[index] = FlatColumn(leaf, np.dtype(np.int64), True)
                continue
            if dtype is not None and leaf.physical != footer.BOOLEAN:
                dtype = np.dtype(f"{dtype.kind}{min(FlatColumn(leaf, None).width, 8)}")
            flat[index] = FlatColumn(leaf, dtype, tick=10**9 // TICKS[unit])
        return flat

    @functools.cached_property
    def _places(self) -> dict[LeafName, int]:
        return {name: place for place, name in enumerate(leaf_names(self.schema))}

    @functools.cached_property
    def _footer(self) -> Footer:
        """That of a file with no rows."""
        leaves = leaf_names(self.schema).items()
        utc = {
            place: name not in self.local_times
            for place, (name, leaf) in enumerate(leaves)
            if types.is_time(leaf.type)
        }
        logical = {self._places[name]: own for name, own in self.logical_types.items()}
        writer = f"shuttle version {__version__} (build pyarrow {pa.__version__})"
        empty = self._arrow_file(self.schema, None).to_pybytes()
        return footer_of(empty).retyped(logical, utc, writer)

    def _row_group(
        self, chunks: Iterable[WrittenChunk], rows: int, ordinal: int, start: int
    ) -> Generator[Buffer, None, tuple[int, bytes]]:
        """The bytes of a row group at `start`. Returns its end, and what describes it."""
        described, held, size, offset, flushed = [], list[Bytes](), 0, start, start
        for chunk in chunks:
            described.append(chunk.described(offset))
            size += chunk.size
            for page in chunk.pages:
                is_large = len(page) >= _LARGE_PAGE
                if held and (is_large or offset - flushed >= _BUFFER):
                    yield joined(held).data
                    held, flushed = [], offset
                offset += len(page)
                if is_large:
                    yield page.data
                    flushed = offset
                else:
                    held.append(page)
        yield joined(held).data if held else b""
        keys = [
            b"\x15%b%c%c\0" % (number(self._places[leaf]), 0x12 - descending, 0x12 - nulls_first)
            for leaf, descending, nulls_first in self.sorted_by
        ]
        fields = [
            b"\x19" + items(footer.STRUCT, described),
            b"\x16" + number(size),
            b"\x16" + number(rows),
            b"\x19%b\x16" % items(footer.STRUCT, keys) if keys else b"\x26",
            number(start),
            b"\x16" + number(offset - start),
            b"\x14" + number(ordinal & 0x7FFF),
        ]
        return offset, b"".join(fields) + b"\0"

    def _chunks(
        self, writers: Mapping[int, PageWriter], others: Mapping[int, list[pa.Array]]
    ) -> Iterator[WrittenChunk]:
        """Each leaf's, in order."""
        by_arrow = iter(self._by_arrow(others) if others else ())
        for index in range(len(self.schema)):
            if index in writers:
                yield writers[index].finish()
            else:
                yield from (next(by_arrow) for _ in leaf_fields(self.schema.field(index)))

    def _by_arrow(self, others: Mapping[int, list[pa.Array]]) -> list[WrittenChunk]:
        """The chunks of a file that Arrow writes of these columns alone."""
        fields, columns = [], []
        for index, arrays in others.items():
            column = self.schema.field(index)
            if column.name in self.categories:
                values = pa.concat_arrays([plain(each) for each in arrays])
                arrays = [_categorical(values, self.categories[column.name], column.type)]
            if self.int96 and ARROW_VERSION < 23:
                _check_int96(column.name, arrays)
            fields.append(self._with_geometries(column))
            kind = fields[-1].type
            columns.append(pa.chunked_array([cast(each, kind) for each in arrays], kind))
        table = pa.Table.from_arrays(columns, schema=pa.schema(fields))
        file = np.frombuffer(self._arrow_file(table.schema, table), np.uint8)
        return footer_of(file.data).written_chunks(file)

    def _arrow_file(self, schema: pa.Schema, table: pa.Table | None) -> pa.Buffer:
        sink = pa.BufferOutputStream()
        with pq.ParquetWriter(
            sink,
            schema,
            store_schema=table is None,
            compression=self.compression,
            use_dictionary=table is not None and _repeating(table),
            write_statistics=table is None or _without_nan(table),
            use_deprecated_int96_timestamps=self.int96,
            store_decimal_as_integer=self.integer_decimals,
            write_page_index=False,  # it would hold offsets that `footer.py` cannot move
        ) as writer:
            if table is not None:
                writer.write_table(table, row_group_size=len(table))
        return sink.getvalue()

    def _with_geometries(self, column: pa.Field) -> pa.Field:
        """The field under which Arrow gives geometries boxes, and not a least and greatest."""
        leaves = itertools.count()

        def marked(field: pa.Field) -> pa.Field:
            if children := children_of(field.type):
                return field.with_type(with_children(field.type, list(map(marked, children))))
            if not _is_geometry(
                logical := self.logical_types.get((column.name, next(leaves)), b"")
            ):
                return field
            large = storage_type(field.type) == pa.large_binary()
            edges = b'{"edges":"spherical"}' if logical.startswith(footer.GEOGRAPHY) else b"{}"
            return field.with_type(_Geometry(pa.large_binary() if large else pa.binary(), edges))

        return marked(column)


def _is_geometry(logical_type: bytes) -> bool:
    return logical_type.startswith((footer.GEOMETRY, footer.GEOGRAPHY))


def _repeating(table: pa.Table) -> list[str]:
    """The leaves worth a dictionary. Trying one on distinct values is most of writing them."""
    distinct = set()
    for name, column in zip(table.column_names, table.columns, strict=True):
        values = plain(column.chunk(0)[:_PROBED_ROWS])
        if not (types.is_nested(values.type) or types.is_dictionary(column.type)):
            if not varies(values.type):
                values = values.view(pa.binary(values.type.byte_width))  # any type, by its bytes
            distinct |= {name} if 10 * len(values.unique()) >= 9 * len(values) else set()
    return [path for path in _leaf_paths(table.schema) if path not in distinct]


def _without_nan(table: pa.Table) -> list[str] | bool:
    """The leaves that may have statistics, or True for all. Readers would skip a NaN by them."""

    def has_nan(values: pa.Array) -> bool:
        if not (types.is_floating(values.type) and len(values)):
            return False
        return bool(np.isnan(fixed_bytes(values).view(dtype_of(values.type))).any())

    found = list[bool]()
    for column in table.columns:
        leaves = [types.is_floating(leaf.type) for leaf in leaf_fields(pa.field("", column.type))]
        if any(leaves):
            chunks = (map(has_nan, leaf_values(chunk)) for chunk in column.chunks)
            leaves = list(map(any, zip(*chunks, strict=True)))
        found += leaves
    if not any(found):
        return True
    return [path for path, nan in zip(_leaf_paths(table.schema), found, strict=True) if not nan]


def _leaf_paths(schema: pa.Schema) -> list[str]:
    sink = pa.BufferOutputStream()
    pq.write_metadata(schema, sink)
    return [leaf.path for leaf in pq.read_metadata(sink.getvalue()).schema]


def _check_int96(name: str, arrays: Iterable[pa.Array]) -> None:
    for values in (each for array in arrays for each in leaf_values(array)):
        if types.is_timestamp(values.type) and len(values):
            ticks = fixed_bytes(values).view(np.int64)
            if (ticks[ticks < 0] % (86_400 * TICKS[values.type.unit])).any():
                raise InputError(
                    f"the column {name!r} has INT96 timestamps before 1970 within it, which "
                    f"pyarrow {pa.__version__} would write wrongly; install pyarrow 23 or later"
                )


def _categorical(values: pa.Array, categories: pa.Array, kind: pa.DataType) -> pa.Array:
    """The input's categories come first and in their order, used or not, as pandas needs."""
    import pyarrow.compute as pc  # which takes 30 ms

    known = pa.concat_arrays([categories, values.drop_null()]).unique()
    indices = pc.index_in(values, known).cast(kind.index_type)
    return pa.DictionaryArray.from_arrays(
        indices, restored(known, kind.value_type), ordered=kind.ordered
    )


class _Geometry(pa.ExtensionType):  # type: ignore[misc]
    """GeoArrow's WKB. It is not registered, as that would change how the whole process reads."""

    def __init__(self, storage: pa.DataType, metadata: bytes) -> None:
        self._metadata = metadata
        super().__init__(storage, "geoarrow.wkb")

    def __arrow_ext_serialize__(self) -> bytes:
        return self._metadata

    @classmethod
    def __arrow_ext_deserialize__(cls, storage: pa.DataType, metadata: bytes) -> "_Geometry":
        return cls(storage, metadata)
