"""Reading Parquet files: their footers, their row groups as chunks, and a sample."""

import functools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shuttle.errors import InputError
from shuttle.sizes import MIB
from shuttle.sorting.chunks import Findings, Framing, Loaded, Origin
from shuttle.sorting.formats.parquet.rows import RowCodec, plain, plain_type
from shuttle.sorting.inputs import Input
from shuttle.sorting.spool import SourceFile

_BATCH = 2 * MIB  # stays in cache from columns to sorted rows
_BATCH_ROWS = 64, 1 << 14
_SAMPLED_GROUPS = 16
_SAMPLED_ROWS = 1 << 18  # the most that are read of one group
_FOLDER_COLUMN = re.compile(r"([^/=]+)=([^/]*)/")


@contextmanager
def _errors(file: Input) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{file.name} is cut short, damaged or not Parquet: {error}") from None


@functools.lru_cache(maxsize=16)
def footer(file: Input) -> pq.FileMetaData:
    with _errors(file):
        return pq.read_metadata(SourceFile(file.source))


def open_file(file: Input) -> pq.ParquetFile:
    with _errors(file):
        return pq.ParquetFile(
            SourceFile(file.source),
            metadata=footer(file),
            buffer_size=MIB // 4 if file.source.location.is_local else 4 * MIB,
            pre_buffer=False,
            page_checksum_verification=True,
        )


def folder_values(file: Input) -> dict[str, str | None]:
    """The columns that a Hive layout keeps in folder names, as in `year=2026/part-0.parquet`."""
    return {
        unquote(name): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        for name, value in _FOLDER_COLUMN.findall(file.original.relative if file.original else "")
    }


@dataclass(frozen=True)
class Group:
    """A row group, which starts at the file's row `first_row`."""

    file: Input
    index: int
    first_row: int
    rows: int

    def batches(
        self, schema: pa.Schema, rows: int, only: Sequence[str] | None = None
    ) -> Iterator[list[pa.Array]]:
        """The columns of `schema`, `rows` at a time. Those not among `only` are null."""
        values = folder_values(self.file)
        file = open_file(self.file)
        stored = file.schema_arrow.names
        names = None if only is None else [name for name in only if name in stored]
        with _errors(self.file):
            for batch in file.iter_batches(rows, [self.index], names, use_threads=False):
                read = dict(zip(batch.schema.names, batch.columns, strict=True))
                columns = batch.columns if only is None else []
                for field in list(schema)[len(columns) :]:
                    if field.name in read:
                        columns.append(read[field.name])
                    elif (value := values.get(field.name)) is None:
                        columns.append(pa.nulls(len(batch), field.type))
                    else:
                        columns.append(pa.repeat(pa.scalar(value).cast(field.type), len(batch)))
                yield columns


def groups_of(inputs: Sequence[Input]) -> Iterator[Group]:
    for file in inputs:
        first_row, metadata = 0, footer(file)
        for index in range(metadata.num_row_groups):
            if rows := metadata.row_group(index).num_rows:
                yield Group(file, index, first_row, rows)
                first_row += rows


@dataclass(frozen=True)
class GroupChunk:
    """The work of one sort task. In its pieces, origins count rows and not bytes."""

    groups: tuple[Group, ...]
    schema: Any
    row_size: int

    @property
    def size(self) -> int:
        return self.row_size * sum(group.rows for group in self.groups)

    def pieces(self, framing: Framing, findings: Findings) -> Iterator[Loaded]:
        codec = RowCodec(self.schema.types)
        batch_rows = int(np.clip(_BATCH // self.row_size, *_BATCH_ROWS))
        for group in self.groups:
            row = group.first_row
            for columns in group.batches(self.schema, batch_rows):
                data, starts = codec.encode(columns, len(columns[0]))
                yield Loaded(data, int(starts[-1]), (Origin(0, group.file.name, row),), findings)
                row += len(columns[0])
            if row != group.first_row + group.rows:
                raise InputError(f"{group.file.name} is damaged: row group {group.index} is short")

    def load(self, framing: Framing) -> Loaded:
        origins, position = [], 0
        for group in self.groups:
            origins.append(Origin(position, group.file.name, group.first_row))
            position += group.rows
        pieces = (piece.data[: piece.size] for piece in self.pieces(framing, Findings()))
        return Loaded.of(np.concatenate(list(pieces)), tuple(origins))


def sample_rows(groups: Sequence[Group], schema: pa.Schema, keys: list[str], count: int) -> bytes:
    """About `count` rows from all over, with only the columns `keys` filled in."""
    codec, sample = RowCodec(schema.types), []
    ends = np.cumsum([group.rows for group in groups])
    places = (np.arange(_SAMPLED_GROUPS) + 0.5) * ends[-1] / _SAMPLED_GROUPS
    for index, share in zip(*np.unique(ends.searchsorted(places), return_counts=True), strict=True):
        left = min(groups[index].rows, _SAMPLED_ROWS * share)
        step = max(left * _SAMPLED_GROUPS // (count * share), 1)
        for columns in groups[index].batches(pa.schema(map(schema.field, keys)), 1 << 14, keys):
            rows = pa.arange(0, len(columns[0]), int(step))
            taken = {
                name: plain(column).take(rows) for name, column in zip(keys, columns, strict=True)
            }
            whole = [
                taken.get(each.name, pa.nulls(len(rows), plain_type(each.type))) for each in schema
            ]
            data, starts = codec.encode(whole, len(rows))
            sample.append(data[: starts[-1]].tobytes())
            if (left := left - len(columns[0])) <= 0:
                break
    return b"".join(sample)
