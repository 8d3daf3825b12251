"""Writes rows as CSV, JSON Lines or Parquet, in the Hive folders that they belong to."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, starmap
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
from pyarrow import types

from shuttle import buffers
from shuttle.errors import InputError, UsageError
from shuttle.kernels.jit import Bytes, Offsets
from shuttle.kernels.scratch import SLACK
from shuttle.sizes import MIB
from shuttle.sorting.chunks import Loaded, Work
from shuttle.sorting.conversion import Conversion
from shuttle.sorting.convert import kernels
from shuttle.sorting.convert.arrays import (
    arrow_type,
    as_given,
    as_objects,
    as_text,
    distinct,
    joined,
    spelt,
    strings_of,
)
from shuttle.sorting.convert.reading import REST, text_reader
from shuttle.sorting.formats.base import Format, WrittenPart
from shuttle.sorting.formats.csv import Csv
from shuttle.sorting.formats.parquet.footer import MAGIC, joined_footer
from shuttle.sorting.formats.parquet.format import Parquet
from shuttle.sorting.formats.parquet.row_groups import RowGroupChunk
from shuttle.sorting.formats.parquet.rows import ColumnRows
from shuttle.sorting.formats.parquet.writing import FileWriter
from shuttle.sorting.formats.table import column_index
from shuttle.sorting.hive import MOST_PARTITIONS, folder_name, too_many_partitions
from shuttle.sorting.output import Output
from shuttle.sorting.writers import OutputBatch, RecordWriter, Texts, by_size, in_pieces
from shuttle.storage import Buffer
from shuttle.storage.store import as_bytes

_ROW_GROUP = 48 * MIB
_LARGEST_TABLE = 4 * MIB  # of text that is converted at a time
_USUAL_CODEC = "snappy"  # as Spark, Arrow and DuckDB write


class TableReader(Protocol):
    """Reads a format's records as Arrow tables. Their `schema` lacks the partition columns."""

    @property
    def schema(self) -> pa.Schema: ...

    @property
    def partition_columns(self) -> list[str]: ...

    def tables(self, records: Iterable[Bytes]) -> Iterator[pa.Table]: ...

    def partition_values(self, piece: Loaded) -> tuple[Offsets, list[pa.Array]]:
        """Where the records start, and each partition column."""


@dataclass(frozen=True)
class ParquetReader:
    conversion: Conversion
    format: Parquet

    @cached_property
    def schema(self) -> pa.Schema:
        schema = self._retyped
        kept = (field for field in schema if field.name not in self.partition_columns)
        return pa.schema(kept, schema.metadata)

    @cached_property
    def _retyped(self) -> pa.Schema:
        schema = self.format.writer.schema
        for name, kind in self.conversion.column_types:
            index = column_index(name, schema.names, "the table")
            schema = schema.set(index, schema.field(index).with_type(arrow_type(kind)))
        return schema

    @cached_property
    def partition_columns(self) -> list[str]:
        schema, names = self._retyped, self.conversion.partition_by
        fields = [schema.field(column_index(name, schema.names, "the table")) for name in names]
        for field in (each for each in fields if types.is_nested(each.type)):
            raise UsageError(f"--partition-by {field.name}: a {field.type} cannot name a folder")
        return [field.name for field in fields]

    def tables(self, records: Iterable[Bytes]) -> Iterator[pa.Table]:
        size = self.format.output_size
        return map(self._fitted, self.format.tables(_buffers(records, size), size))

    def _fitted(self, table: pa.Table) -> pa.Table:
        """One of the format's tables, with the columns and types of `schema`."""
        table = table.drop_columns(self.partition_columns)
        for index, field in enumerate(self.schema) if self.conversion.column_types else ():
            if (column := table[index]).type == field.type:
                continue
            try:
                is_text = field.type == pa.string() and "binary" not in str(column.type)
                chunks = [as_text(c) if is_text else as_given(c, field.type) for c in column.chunks]
            except pa.ArrowException as error:
                raise InputError(f"--column-type {field.name}: {error}") from None
            table = table.set_column(index, field, pa.chunked_array(chunks, field.type))
        return table

    def partition_values(self, piece: Loaded) -> tuple[Offsets, list[pa.Array]]:
        records = piece.data[: piece.size]
        columns = [self.format.column(records, name) for name in self.partition_columns]
        return self.format.row_starts(records), columns


class TableWriter(RecordWriter):
    """What the writers of a conversion share."""

    def __init__(self, format: Format, output: Output, memory: int) -> None:
        assert output.conversion
        super().__init__(format, b"", output, memory)
        self.conversion = conversion = output.conversion
        self.reader: TableReader = (
            ParquetReader(conversion, format)
            if isinstance(format, Parquet)
            else text_reader(format, conversion, min(max(memory // 8, MIB), _LARGEST_TABLE))
        )
        self.schema, dropped = self.reader.schema, self.reader.partition_columns
        if len(set(dropped)) < len(dropped):
            raise UsageError("--partition-by names a column twice")
        if dropped and not self.schema.names:
            raise UsageError("--partition-by names every column, so the files would hold nothing")
        self._folders: dict[tuple[bytes | None, ...], str] = {}

    def batches(self, records: Iterable[Bytes]) -> Iterator[OutputBatch]:
        return self.batches_of(self.reader.tables(records))

    def batches_of(self, tables: Iterable[pa.Table]) -> Iterator[OutputBatch]:
        for rows in map(self._rows, filter(len, tables)):
            yield OutputBatch(rows, max(rows.nbytes / len(rows), 1))

    def by_folder(self, piece: Loaded) -> Iterator[tuple[str, Texts]]:
        """Each folder that the records go to, with a copy of those that do."""
        starts, values = self.reader.partition_values(piece)
        names, codes = self._folders_for(values)
        # Two values may name one folder, and its rows must keep their order.
        numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
        codes = np.array([numbers[name] for name in names], np.min_scalar_type(len(names)))[codes]
        order = codes.argsort(kind="stable")
        rows = Texts(buffers.new_bytes(piece.size + SLACK), np.empty_like(starts))
        kernels.gather(piece.data, starts[order], starts[1:][order], False, rows.data, rows.starts)
        first = 0
        for name, count in zip(numbers, np.bincount(codes).tolist(), strict=True):
            yield name, rows.slice(first, count)
            first += count

    def _folders_for(self, values: Sequence[pa.Array]) -> tuple[list[str], Any]:
        """The folders for rows with these partition values, and each row's place among them."""
        columns = [distinct(as_text(array)) for array in values]
        keys: list[tuple[bytes | None, ...]] = [(value,) for value in columns[0][0]]
        codes: Any = columns[0][1]
        for own, own_codes in columns[1:]:
            pairs, codes = np.unique(codes * np.int64(len(own)) + own_codes, return_inverse=True)
            keys = [(*keys[pair // len(own)], own[pair % len(own)]) for pair in pairs.tolist()]
        return list(map(self._folder, keys)), codes

    def _folder(self, values: tuple[bytes | None, ...]) -> str:
        if (name := self._folders.get(values)) is None:
            if len(self._folders) > MOST_PARTITIONS:
                raise too_many_partitions()
            own = [value or None for value in values] if "" in self.conversion.nulls else values
            name = "".join(map(folder_name, self.reader.partition_columns, own))
            self._folders[values] = name
        return name

    def _rows(self, table: pa.Table) -> Any:
        return table


class TextTableWriter(TableWriter):
    def __init__(self, format: Format, output: Output, memory: int) -> None:
        super().__init__(format, output, memory)
        has_names = not isinstance(format, Csv) or any(format.names)
        if self.conversion.to == "csv" and has_names and self.schema:
            cells = (Texts.of([name.encode()]) for name in self.schema.names)
            header = [strings_of(cell, np.ones(1, np.bool_)) for cell in cells]
            self.header = self._lines(header, 1).view.tobytes()

    def _written(
        self, records: Iterable[Bytes], first: bool, last: bool
    ) -> Generator[Buffer, None, None]:
        yield self.header * first
        yield from (batch.rows.view for batch in self.batches(records))

    def _rows(self, table: pa.Table) -> Texts:
        try:
            return self._lines([column.combine_chunks() for column in table.columns], len(table))
        except pa.ArrowException as error:
            raise InputError(f"a column cannot be written as text: {error}") from None

    def _lines(self, columns: list[pa.Array], count: int) -> Texts:
        if self.schema.names == [REST]:
            return joined([spelt(as_text(columns[0]), kernels.AS_JSON)], [b"", b"\n"], count)
        if self.conversion.to == "jsonl":
            return as_objects(self.schema.names, columns, count, b"\n")
        delimiter = self.conversion.delimiter
        cells = [spelt(as_text(column), kernels.AS_CSV, delimiter) for column in columns]
        between = [delimiter * bool(place) for place in range(len(cells))]
        return joined(cells, [*between, b"\n"], count)


class ParquetTableWriter(TableWriter):
    """A segment is a whole file."""

    largest_segment = _ROW_GROUP

    @cached_property
    def _writer(self) -> FileWriter:
        codec = self.conversion.codec
        if isinstance(self.format, Parquet):
            own = self.format.writer
            return own.changed(self.schema, codec or own.compression)
        return FileWriter.for_schema(self.schema, codec or _USUAL_CODEC)

    def _written(
        self, records: Iterable[Bytes], first: bool, last: bool
    ) -> Generator[Buffer, None, Any]:
        groups = by_size(self.batches(records), lambda: self.segment_size)
        return self._writer.part(map(_table, groups), first, last)

    def trailer(self, summaries: Sequence[Any]) -> bytes:
        return joined_footer(summaries) if len(summaries) > 1 else b""

    def segment(self, batches: Sequence[OutputBatch]) -> Buffer:
        return _whole(self._writer.part([_table(batches)] if batches else []))

    @cached_property
    def segment_overhead(self) -> int:
        return len(self.segment([]))

    def file(self, segments: Iterable[Buffer], last: bool) -> Iterator[Buffer]:
        parts, ending = list[WrittenPart](), b""
        for view in map(as_bytes, segments):
            end = len(view) - 8 - int.from_bytes(view[-8:-4], "little")
            yield view[len(MAGIC) * bool(parts) : end]
            ending = bytes(view[end:])
            parts.append(WrittenPart(end - len(MAGIC), ending[:-8]))
        yield joined_footer(parts) if parts[1:] else ending or self.segment([])


class ParquetRecordWriter(ParquetTableWriter):
    """For Parquet whose columns keep their types, so that its rows need not pass through Arrow."""

    format: Parquet

    def _written(
        self, records: Iterable[Bytes], first: bool, last: bool
    ) -> Generator[Buffer, None, Any]:
        buffers = _buffers(records, self.format.output_size)
        return self.format.written(self._writer, buffers, first, last)

    def batches(self, records: Iterable[Bytes]) -> Iterator[OutputBatch]:
        return RecordWriter.batches(self, records)

    def batches_in(self, chunk: Work) -> Iterator[OutputBatch] | None:
        return starmap(OutputBatch, chunk.columns()) if isinstance(chunk, RowGroupChunk) else None

    def segment(self, batches: Sequence[OutputBatch]) -> Buffer:
        if batches and isinstance(batches[0].rows, ColumnRows):
            page = max(self.format.output_size // self.format.row_size, 1)
            pages = by_size((OutputBatch(batch.rows, 1) for batch in batches), lambda: page)
            columns = (ColumnRows.joined([each.rows for each in own]).columns for own in pages)
            return _whole(self.format.written_columns(self._writer, [columns], True, True))
        records = (batch.rows.view for batch in batches)
        return _whole(self._written(records, True, True))


def _buffers(records: Iterable[Bytes], size: int) -> Iterator[Bytes]:
    """Small buffers joined, as each makes a page. Each is valid until the next."""
    for is_large, own in groupby(records, lambda buffer: 2 * len(buffer) >= size):
        yield from own if is_large else (p.data[: p.size] for p in in_pieces(own, size))


def _whole(parts: Iterable[Buffer]) -> Buffer:
    return buffers.joined(map(as_bytes, parts)).data


def _table(batches: Sequence[OutputBatch]) -> pa.Table:
    return pa.concat_tables(batch.rows for batch in batches)


def table_writer(format: Format, output: Output, memory: int) -> TableWriter:
    assert output.conversion
    if output.conversion.to != "parquet":
        return TextTableWriter(format, output, memory)
    is_same = isinstance(format, Parquet) and not output.conversion.column_types
    return (ParquetRecordWriter if is_same else ParquetTableWriter)(format, output, memory)
