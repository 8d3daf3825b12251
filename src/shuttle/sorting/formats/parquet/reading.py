"""Reading Parquet files: their footers and row groups, and the columns that Arrow decodes."""

import base64
import functools
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from shuttle.errors import InputError
from shuttle.sizes import KIB, MIB
from shuttle.sorting.formats.parquet.arrays import (
    ARROW_VERSION,
    cast,
    fixed_bytes,
    int64_range,
    leaf_values,
    sources_of,
)
from shuttle.sorting.formats.parquet.footer import (
    GEOGRAPHY,
    GEOMETRY,
    INT96,
    MAGIC,
    Footer,
    SchemaLeaf,
    UnreadableError,
)
from shuttle.sorting.hive import folder_values
from shuttle.sorting.inputs import Input
from shuttle.storage import Source
from shuttle.storage.files import SourceFile

RANGE_INDEX = b"shuttle.range-index"  # marks the column that stands for one, with its name
ARROW_SCHEMA = b"ARROW:schema"
SPARK_SCHEMA = b"org.apache.spark.sql.parquet.row.metadata"

_SAMPLED_GROUPS = 16
_TAIL = 64 * KIB  # holds most footers
_ENCRYPTED = b"PARE"
# A table of many small files would have each footer read once to plan, and again for its rows.
_SMALL_FOOTER, _MOST_SMALL_FOOTERS = 4 * KIB, 2048
_small_footers: dict[Input, Footer] = {}


@contextmanager
def as_input_errors(file: Input) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError, UnreadableError) as error:
        raise InputError(
            f"{file.name} is cut short, damaged or not Parquet that Arrow can read: {error}"
        ) from None


@functools.lru_cache(maxsize=16)
def encoded_footer(file: Input) -> Footer:
    if known := _small_footers.get(file):
        return known
    size = file.source.size
    tail = file.source.read(max(size - _TAIL, 0))
    length = int.from_bytes(tail[-8:-4], "little")
    with as_input_errors(file):
        if tail[-4:] not in (MAGIC, _ENCRYPTED) or not 0 < length <= size - 12:
            raise UnreadableError("it does not end with a footer")
        if tail[-4:] == MAGIC:
            fits = length + 8 <= len(tail)
            found = Footer(tail[-8 - length : -8] if fits else file.source.read(size - 8 - length))
    if tail[-4:] != MAGIC or found.is_encrypted:
        raise InputError(f"{file.name} has encrypted columns, which shuttle cannot read")
    if length <= _SMALL_FOOTER:
        if len(_small_footers) >= _MOST_SMALL_FOOTERS:
            _small_footers.clear()
        _small_footers[file] = found
    return found


@functools.lru_cache(maxsize=16)
def footer(file: Input, *groups: int) -> pq.FileMetaData:
    """A file's footer as Arrow reads it, with only these row groups."""
    encoded = encoded_footer(file)
    with as_input_errors(file):
        for leaf in encoded.leaves if ARROW_VERSION < 21 else ():
            if kind := {GEOMETRY: "GEOMETRY", GEOGRAPHY: "GEOGRAPHY"}.get(leaf.logical[:2]):
                raise InputError(
                    f"{file.name}: the column {leaf.name.decode(errors='replace')!r} is of type "
                    f"{kind}, which pyarrow {pa.__version__} cannot read; "
                    "install pyarrow 21 or later"
                )
        return pq.read_metadata(pa.BufferReader(encoded.only(*groups)))


@dataclass(frozen=True)
class Description:
    """What a file's footer says apart from its rows. Files that say the same share the answers."""

    encoded: bytes
    file: Input = field(compare=False)

    @property
    def leaves(self) -> list[SchemaLeaf]:
        return _leaves(self)

    def schema(self, unit: str) -> pa.Schema:
        """As Arrow reads it. `unit` is INT96's."""
        return _schema(self, unit)


def description(file: Input) -> Description:
    return Description(encoded_footer(file).description, file)


@functools.lru_cache(maxsize=16)
def _leaves(described: Description) -> list[SchemaLeaf]:
    return encoded_footer(described.file).leaves


@functools.lru_cache(maxsize=16)
def _schema(described: Description, unit: str) -> pa.Schema:
    return open_file(described.file, unit).schema_arrow


def open_file(
    file: Input, unit: str, group: "RowGroup | None" = None, memory: int = 8 * MIB
) -> pq.ParquetFile:
    """A file that has only one `group`, and `memory` for each column. `unit` is INT96's."""
    with as_input_errors(file):
        return pq.ParquetFile(
            SourceFile((group and group.stand_in) or file.source),
            metadata=footer.__wrapped__(file, group.index) if group else footer(file),
            buffer_size=min(
                max(memory // 2, KIB), MIB // 4 if file.source.location.is_local else 4 * MIB
            ),
            pre_buffer=False,
            coerce_int96_timestamp_unit=unit,
            page_checksum_verification=True,
        )


def promised_unit(file: Input) -> str | None:
    """The unit that holds all of a file's INT96 timestamps, if its writer had only one."""
    writer, metadata = footer(file).created_by or "", footer(file).metadata or {}
    if writer.startswith("parquet-mr") and SPARK_SCHEMA in metadata:
        return "us"
    if writer.startswith(("parquet-cpp", "shuttle ")) and ARROW_SCHEMA in metadata:
        with as_input_errors(file):
            schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(metadata[ARROW_SCHEMA])))
        units = set(re.findall(r"timestamp\[(\w+)", str(schema.types)))
        if "ns" not in units and re.match(r"parquet-cpp\S* version (1?\d|2[0-2])\.", writer):
            return None  # times before 1970 may be stored in a way that only nanoseconds read
        return "us" if "ns" not in units else "ns" if len(units) == 1 else None
    return None


def int96_unit(promised: Mapping[Input, str | None]) -> str:
    """Spark's INT96 timestamps reach years that nanoseconds don't, and Impala's need those.

    `promised` has the `promised_unit` of each file that has any.
    """
    units, files = set(promised.values()), list(promised)
    if len(units) == 1 and (unit := next(iter(units))):
        return unit
    if "ns" in units:
        needs = (unit for group in groups_of(files) for unit in group.int96_needs())
        return next(filter(None, needs), "us")
    unknown = [file for file in files if promised[file] is None]
    for file in unknown[:: len(unknown) // _SAMPLED_GROUPS + 1]:
        for group in itertools.islice(groups_of([file]), _SAMPLED_GROUPS // len(unknown) + 1):
            if unit := next(group.int96_needs(), None):
                return unit
    return "us"


def json_object(text: bytes | None) -> dict[str, Any]:
    """A footer key's value. One that is missing, or is no JSON object, says nothing."""
    try:
        value = json.loads(text) if text else None
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def range_index(pandas: dict[str, Any], rows: int) -> tuple[Any, int, int] | None:
    """The name, start and step of the `RangeIndex` in a file's pandas key, if it fits."""
    match pandas:
        case {
            "index_columns": [{"kind": "range", "start": start, "stop": stop, "step": step} as it]
        }:
            if len(range(start, stop, step)) == rows:
                name = it["name"]
                return tuple(name) if isinstance(name, list) else name, start, step
    return None


@dataclass(frozen=True)
class RowGroup:
    """The `rows` of a row group after the `skipped` ones, from the file's row `first_row` on."""

    file: Input
    index: int
    first_row: int
    rows: int
    row_size: int  # as stored, uncompressed
    extent: tuple[int, int] = 0, 0  # where its bytes are, if the file is remote
    stand_in: Source | None = None  # reads them ahead
    skipped: int = 0

    def part(self, start: int, stop: int) -> "RowGroup":
        first_row, skipped = self.first_row + start, self.skipped + start
        return replace(self, first_row=first_row, rows=stop - start, skipped=skipped)

    def batches(
        self,
        schema: pa.Schema,
        rows: int,
        only: Sequence[str],
        unit: str = "ns",
        memory: int = 8 * MIB,
    ) -> Iterator[tuple[int, list[pa.Array]]]:
        """`only` these columns of the output's `schema` as Arrow reads them, and their length."""
        stored = description(self.file).schema(unit).names if only else []
        places = (
            dict(zip(schema.names, sources_of(schema.names, stored), strict=True)) if only else {}
        )
        names = [None if (at := places[name]) is None else stored[at] for name in only]
        row, end = self.first_row - self.skipped, self.first_row + self.rows
        with as_input_errors(self.file):
            batches: Iterable[Any] = itertools.repeat(None)
            if chosen := [name for name in names if name is not None]:
                file = open_file(self.file, unit, self, memory)
                batches = file.iter_batches(rows, [0], chosen, use_threads=False)
            else:
                row = self.first_row
            for batch in batches:
                start, stop = (
                    max(row, self.first_row),
                    min(row + (len(batch) if batch else rows), end),
                )
                read = (
                    dict(
                        zip(
                            batch.schema.names, batch[start - row : stop - row].columns, strict=True
                        )
                    )
                    if batch
                    else {}
                )
                if start < stop:
                    yield (
                        stop - start,
                        [
                            self._column(schema.field(wanted), read.get(name), start, stop - start)
                            for wanted, name in zip(only, names, strict=True)
                        ],
                    )
                if (row := stop) == end:
                    break

    def leaves(self, leaves: Sequence[int], unit: str) -> Iterator[list[pa.Array]]:
        """The values of some leaves, without nulls, a batch at a time."""
        reader = open_file(self.file, unit, self).reader
        with as_input_errors(self.file):
            for batch in reader.iter_batches(1 << 14, [0], list(leaves), False):
                yield [values for column in batch.columns for values in leaf_values(column)]

    def int96_needs(self) -> Iterator[str | None]:
        """For each batch, the unit that its INT96 timestamps need, or None if either will do."""
        schema = footer(self.file).schema
        leaves = [index for index, leaf in enumerate(schema) if leaf.physical_type == "INT96"]
        for both in zip(*(self.leaves(leaves, u) for u in ("ns", "us") if leaves), strict=True):
            nanos, micros = (np.concatenate([_ticks(one) for one in each]) for each in both)
            # Nanoseconds wrap around, and so does this product.
            fine = (nanos != 1000 * micros).any()
            # Arrow before 23 wrote negative times of day, which Arrow misreads in microseconds.
            misread = (nanos < 0) & (np.abs(micros - nanos // 1000 - 2**64 // 1000) <= 1)
            far = ((nanos // 1000 != micros) & ~(misread & (nanos != 1000 * micros))).any()
            if fine and far:
                raise self._no_unit()
            yield "ns" if fine else "us" if far else None

    def check_int96(self, unit: str) -> None:
        has_any = any(leaf.physical == INT96 for leaf in description(self.file).leaves)
        if has_any and promised_unit(self.file) != unit and set(self.int96_needs()) - {unit, None}:
            raise self._no_unit()

    def _no_unit(self) -> InputError:
        return InputError(
            f"{self.file.name}: some INT96 timestamps need nanoseconds, and others were found or "
            "taken to need microseconds, which reach beyond the years 1677 to 2262, so sorting "
            "would change some; store them as INT64 timestamps first"
        )

    def _column(self, field: pa.Field, stored: pa.Array | None, row: int, count: int) -> pa.Array:
        try:
            return self._implied(field, row, count) if stored is None else cast(stored, field.type)
        except (pa.ArrowException, UnicodeError) as error:
            raise InputError(
                f"{self.file.name}: the column {field.name!r} does not fit {field.type}, its type "
                f"in the output: {error}"
            ) from None

    def _implied(self, field: pa.Field, row: int, count: int) -> pa.Array:
        """A column that is not stored: it is in the footer, in a folder's name, or all null."""
        if (name := (field.metadata or {}).get(RANGE_INDEX)) is not None:
            metadata = footer(self.file)
            pandas = json_object((metadata.metadata or {}).get(b"pandas"))
            index = range_index(pandas, metadata.num_rows)
            if index and name in (b"", json.dumps(index[0]).encode()):
                _, start, step = index
                return int64_range(start + row * step, count, step)
        value = folder_values(self.file).get(field.name.lower())
        if value is None:
            return pa.nulls(count, field.type)
        return pa.repeat(pa.scalar(value, pa.string()).cast(field.type), count)


def _ticks(timestamps: pa.Array) -> NDArray[np.int64]:
    return fixed_bytes(timestamps).view(np.int64) if len(timestamps) else np.empty((0, 1), np.int64)


def groups_of(inputs: Sequence[Input]) -> Iterator[RowGroup]:
    return (group for file in inputs for group in _groups(file))


@functools.lru_cache(maxsize=1 << 14)
def _groups(file: Input) -> list[RowGroup]:
    """Those that have rows. Planning asks several times, for more files than footers are kept."""
    groups, first_row, encoded = [], 0, encoded_footer(file)
    for index, (rows, size) in enumerate(zip(encoded.rows, encoded.sizes, strict=True)):
        if rows > 0:
            with as_input_errors(file):
                extent = (0, 0) if file.source.location.is_local else encoded.extent(index)
            extent = extent if 0 <= extent[0] < extent[1] <= file.source.size else (0, 0)
            groups.append(RowGroup(file, index, first_row, rows, size // rows, extent))
            first_row += rows
    if first_row < (total := encoded.total_rows):
        raise InputError(
            f"{file.name} is damaged: its row groups have {first_row:,} of its {total:,} rows"
        )
    return groups
