"""One schema for all the inputs: fields are matched by name, and their types widened."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import pyarrow as pa
from pyarrow import types

from shuttle.errors import InputError
from shuttle.sorting.formats.parquet import reading
from shuttle.sorting.formats.parquet.arrays import (
    ARROW_VERSION,
    cast,
    children_of,
    leaf_fields,
    plain_type,
    storage_type,
    with_children,
)
from shuttle.sorting.formats.parquet.footer import SchemaLeaf
from shuttle.sorting.formats.parquet.reading import SPARK_SCHEMA
from shuttle.sorting.inputs import Input

# Arrow reads these as bare bytes or structs, and could not write them back as they were.
_LOSSY_TYPE = re.compile(r"^.* field_id=\S+ (.+) \((Interval|Variant|BSON|Enum)\b", re.MULTILINE)
EXTENSION_NAME, EXTENSION_METADATA = b"ARROW:extension:name", b"ARROW:extension:metadata"
_FIELD_ID = b"PARQUET:field_id"
_UNITS = ["s", "ms", "us", "ns"]
_DIGITS = {8: 3, 16: 5, 32: 10, 64: 19}
_STRINGS = pa.string(), pa.large_string(), pa.string_view()
_BINARIES = pa.binary(), pa.large_binary(), pa.binary_view()


class InputFile(NamedTuple):
    """An input, with the keys of its footer."""

    input: Input
    rows: int
    metadata: dict[bytes, bytes]

    def json(self, key: bytes) -> dict[str, Any]:
        return reading.json_object(self.metadata.get(key))


@dataclass(eq=False)
class FileSet:
    """A schema, and the files that have it. `unit` is that of its INT96 timestamps."""

    files: list[InputFile]
    unit: str = "ns"

    @cached_property
    def schema(self) -> pa.Schema:
        return reading.description(self.files[0].input).schema(self.unit)

    @cached_property
    def columns(self) -> list[Any]:
        """Parquet's own description of each leaf."""
        return list(reading.footer(self.files[0].input).schema)


class StoredField(NamedTuple):
    """A field as one set of files stores it. `leaf` is the index of its first leaf."""

    file_set: FileSet
    field: pa.Field
    leaf: int
    column: pa.Field  # which it is, or is within

    @property
    def file(self) -> str:
        return self.file_set.files[0].input.name

    @property
    def encoded(self) -> SchemaLeaf:
        return reading.description(self.file_set.files[0].input).leaves[self.leaf]

    @property
    def is_int96(self) -> bool:
        return bool(self.file_set.columns[self.leaf].physical_type == "INT96")

    @property
    def logical_type(self) -> Any:
        return self.file_set.columns[self.leaf].logical_type

    def values(
        self, files: Sequence[InputFile] | None = None
    ) -> Iterator[tuple[InputFile, pa.Array]]:
        """The values of its leaves. This reads data, so it is for inputs that disagree."""
        leaves = range(self.leaf, self.leaf + len(list(leaf_fields(self.field))))
        for file in files or self.file_set.files:
            for group in reading.groups_of([file.input]):
                for arrays in group.leaves(leaves, self.file_set.unit):
                    yield from ((file, array) for array in arrays if len(array))

    def is_all_null(self, files: Sequence[InputFile] | None = None) -> bool:
        return next(self.values(files), None) is None


def survey(inputs: Sequence[Input]) -> tuple[list[InputFile], list[FileSet]]:
    files = []
    file_sets: dict[tuple[str, bytes], FileSet] = {}
    promised: dict[Input, str | None] = {}
    last = None
    for each in inputs:
        if (described := reading.description(each)) != last:
            last, footer, schema = described, reading.footer(each), described.schema("ns")
            metadata = {**(footer.metadata or {}), **(schema.metadata or {})}
            metadata.pop(reading.ARROW_SCHEMA, None)
            text = str(footer.schema).partition("\n")[2]  # the first line has an address
            key = text, schema.remove_metadata().serialize().to_pybytes()
            if key not in file_sets:
                _check(each, text, schema)
            promise = reading.promised_unit(each) if " int96 " in text else None
        files.append(InputFile(each, reading.encoded_footer(each).total_rows, metadata))
        list(reading.groups_of([each]))  # noted while the footer is at hand
        file_sets.setdefault(key, FileSet([])).files.append(files[-1])
        if " int96 " in text:
            promised[each] = promise
    unit = reading.int96_unit(promised)
    return files, [FileSet(file_set.files, unit) for file_set in file_sets.values()]


def _check(file: Input, text: str, schema: pa.Schema) -> None:
    if lossy := _LOSSY_TYPE.search(text):
        raise InputError(
            f"{file.name}: the column {lossy[1]!r} is of Parquet's type {lossy[2]}, which "
            "shuttle could not write back; cast it to another type first"
        )
    seen = set()
    for field in schema:
        if field.name in seen:
            raise InputError(f"{file.name} has several columns called {field.name!r}")
        seen.add(field.name)
        if pa.types.is_nested(field.type) and "ordered=1" in str(field.type):
            raise InputError(
                f"{file.name}: the column {field.name!r} has ordered categories within it, "
                "whose order shuttle could not keep"
            )


def agreed(mappings: Sequence[dict[Any, Any]]) -> dict[Any, Any]:
    """The items that all the mappings have."""
    first, *rest = mappings
    return {k: v for k, v in first.items() if all(k in each and each[k] == v for each in rest)}


def encoded(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


class OutputLeaf(NamedTuple):
    """A leaf of the output, and those of the inputs that fill it."""

    name: str
    kind: pa.DataType
    sources: Sequence[StoredField]


def united(file_sets: Sequence[FileSet]) -> tuple[pa.Schema, list[OutputLeaf]]:
    """The schema that holds every value of the inputs, and its leaves."""
    leaves: list[OutputLeaf] = []
    columns = [_placed(file_set, file_set.schema, 0, None) for file_set in file_sets]
    return pa.schema(_fields(columns, "", leaves, False)), leaves


def conflict(name: str, one: tuple[str, object], other: tuple[str, object], why: str) -> InputError:
    """`one` and `other` are each a file, and what the column `name` is there."""
    return InputError(
        f"the column {name!r} is {one[1]} in {one[0]} but {other[1]} in {other[0]}, {why}"
    )


def _placed(
    file_set: FileSet, fields: Iterable[pa.Field], leaf: int, column: pa.Field | None
) -> list[StoredField]:
    placed = []
    for field in fields:
        placed.append(StoredField(file_set, field, leaf, field if column is None else column))
        leaf += len(list(leaf_fields(field)))
    return placed


def _children(parent: StoredField) -> list[StoredField]:
    return _placed(parent.file_set, children_of(parent.field.type), parent.leaf, parent.column)


def _fields(
    parents: Sequence[Sequence[StoredField]], prefix: str, leaves: list[OutputLeaf], padded: bool
) -> list[pa.Field]:
    """The fields of a table or a struct, in the order in which they first appear."""
    names = [[each.field.name for each in own] for own in parents]
    if all(own == names[0] for own in names):
        groups: Iterable[Sequence[StoredField]] = zip(*parents, strict=True)
    else:
        # As in Spark, Hive and DuckDB, case does not count, unless a file relies on it.
        exact = any(len({name.lower() for name in own}) < len(own) for own in names)
        by_name: dict[str, list[StoredField]] = {}
        for own in parents:
            for each in own:
                name = each.field.name
                by_name.setdefault(name if exact else name.lower(), []).append(each)
        groups = by_name.values()
    return [
        _field(group, prefix + group[0].field.name, leaves, padded or len(group) < len(parents))
        for group in groups
    ]


def _field(
    stored: Sequence[StoredField], name: str, leaves: list[OutputLeaf], padded: bool
) -> pa.Field:
    """The output's field. It is `padded` if it must be filled with nulls for some file."""
    typed = _typed(stored)
    padded = padded or len(typed) < len(stored)
    for other in typed[1:]:
        if _family(other) != _family(typed[0]):
            raise _conflict(name, typed[0], other)
    if children_of(typed[0].field.type):
        kind = _nested_type(typed, name, leaves, padded)
    else:
        kind = _leaf_type(typed, name)
        leaves.append(OutputLeaf(name, kind, typed))
    own = [each.field.metadata or {} for each in typed]
    metadata = agreed(own)
    if padded:
        metadata.pop(_FIELD_ID, None)  # another file may have given the number to another field
    extension = next((each for each in own if EXTENSION_NAME in each), {})
    metadata |= {k: v for k, v in extension.items() if k in (EXTENSION_NAME, EXTENSION_METADATA)}
    nullable = padded or any(each.field.nullable for each in stored)
    return pa.field(stored[0].field.name, kind, nullable, metadata or None)


def _typed(stored: Sequence[StoredField]) -> Sequence[StoredField]:
    """The fields whose type counts. Writers guess the type of a column of nulls."""
    stored = [each for each in stored if not types.is_null(each.field.type)] or stored
    if len({(_family(each), _number_class(each)) for each in stored}) == 1:
        return stored
    # A list or struct with no values in it may still have a length, or be there and not null.
    filled = [each for each in stored if children_of(each.field.type) or not each.is_all_null()]
    return filled or stored[:1]


def _value_type(stored: StoredField) -> pa.DataType:
    kind = storage_type(stored.field.type)
    return kind.value_type if types.is_dictionary(kind) else kind


def _number_class(stored: StoredField) -> tuple[bool, bool]:
    return types.is_floating(_value_type(stored)), types.is_decimal(_value_type(stored))


def _family(stored: StoredField) -> object:
    """The family of a field's type. Types of different families are never united."""
    kind, metadata = stored.field.type, stored.field.metadata or {}
    extension = getattr(kind, "extension_name", metadata.get(EXTENSION_NAME, b"").decode())
    if extension and not extension.startswith(("arrow.json", "arrow.uuid", "geoarrow.")):
        return extension, str(kind), metadata.get(EXTENSION_METADATA)
    kind = _value_type(stored)
    if kind in _STRINGS or kind in _BINARIES:
        return "bytes"
    if types.is_integer(kind) or any(_number_class(stored)):
        return "number"
    if types.is_date(kind) or types.is_timestamp(kind):
        return "moment"
    if types.is_time(kind):
        return "time"
    if types.is_nested(kind) and not types.is_struct(kind) and not types.is_map(kind):
        return "list"
    return kind if types.is_fixed_size_binary(kind) else kind.id


def _nested_type(
    stored: Sequence[StoredField], name: str, leaves: list[OutputLeaf], padded: bool
) -> pa.DataType:
    first, children = stored[0].field.type, [_children(each) for each in stored]
    kinds = [storage_type(each.field.type) for each in stored]
    if types.is_struct(kinds[0]):
        fields = _fields(children, f"{name}.", leaves, padded)
        # Arrow cannot write more than a few rows of a struct that holds views.
        return with_children(first, [each.with_type(_unviewed(each.type)) for each in fields])
    if types.is_map(kinds[0]):
        keys, values = zip(*(_children(pair) for (pair,) in children), strict=True)
        key = _field(keys, f"{name}.key", leaves, False).with_nullable(False)
        pair = pa.struct([key, _field(values, f"{name}.value", leaves, False)])
        return with_children(first, [children[0][0].field.with_type(pair)])
    alike = len({(kind.id, getattr(kind, "list_size", None)) for kind in kinds}) == 1
    padded = padded and types.is_fixed_size_list(kinds[0])  # others have no items where null
    alike = alike and not (
        padded and ARROW_VERSION < 22
    )  # it could not write them where they are null
    item = _field([item for (item,) in children], name, leaves, padded)
    return with_children(first, [item]) if alike else pa.large_list(item)


def _unviewed(kind: pa.DataType) -> pa.DataType:
    return plain_type(kind) if types.is_string_view(kind) or types.is_binary_view(kind) else kind


def _leaf_type(stored: Sequence[StoredField], name: str) -> pa.DataType:
    own = [each.field.type for each in stored]
    if all(kind == own[0] for kind in own):
        return own[0]
    kinds = [_value_type(each) for each in stored]
    if all(kind == kinds[0] for kind in kinds):
        kind = kinds[0]
    elif _family(stored[0]) == "number":
        kind = _number_type(stored, name)
    elif _family(stored[0]) == "bytes":
        kind = pa.large_string() if all(kind in _STRINGS for kind in kinds) else pa.large_binary()
    else:
        kind = _temporal_type(stored, name)
    if all(map(types.is_dictionary, own)):
        return pa.dictionary(pa.int32(), kind, all(each.ordered for each in own))
    return kind


def _number_type(stored: Sequence[StoredField], name: str) -> pa.DataType:
    kinds = [_value_type(each) for each in stored]
    floats, decimals = _having(stored, types.is_floating), _having(stored, types.is_decimal)
    if floats and decimals:
        raise _conflict(name, floats[0], decimals[0])
    if len(floats) == len(stored):
        return max(kinds, key=lambda kind: kind.bit_width)
    if floats:
        if all(kind.bit_width < 64 for kind in kinds if types.is_integer(kind)):
            return pa.float64()
        return _first_to_fit([pa.float64(), pa.int64(), pa.uint64()], stored, name)
    if not decimals:
        signed = any(map(types.is_signed_integer, kinds))
        bits = max(k.bit_width << (signed and types.is_unsigned_integer(k)) for k in kinds)
        if bits <= 64:
            return pa.type_for_alias(f"{'' if signed else 'u'}int{bits}")
    widest = max(stored, key=lambda each: _digits(_value_type(each))[0])
    finest = max(stored, key=lambda each: _digits(_value_type(each))[1])
    whole, scale = _digits(_value_type(widest))[0], _digits(_value_type(finest))[1]
    if whole + scale <= 38:
        return pa.decimal128(whole + scale, scale)
    # Spark and DuckDB have no more than 38 digits, and Spark's default is to claim them all.
    choices = [pa.decimal128(38, scale)] * (scale <= 38)
    return _first_to_fit([*choices, pa.decimal256(min(whole + scale, 76), scale)], stored, name)


def _digits(kind: pa.DataType) -> tuple[int, int]:
    """How many there can be before the decimal point, and after it."""
    if types.is_decimal(kind):
        return kind.precision - kind.scale, kind.scale
    return _DIGITS[kind.bit_width] + (kind == pa.uint64()), 0


def _temporal_type(stored: Sequence[StoredField], name: str) -> pa.DataType:
    timed = [_value_type(each) for each in stored if not types.is_date(_value_type(each))]
    if not timed:
        return pa.date32()
    finest = max(timed, key=lambda kind: _UNITS.index(kind.unit))
    if not types.is_timestamp(finest):
        return finest
    zoned = _having(stored, lambda kind: bool(getattr(kind, "tz", None)))
    # INT96 does not say whether it is in UTC, so it goes with either.
    local = [e for e in stored if not getattr(_value_type(e), "tz", None) and not e.is_int96]
    if zoned and local:
        why = "and times without a zone are not instants; give both a zone, or neither, first"
        raise _conflict(name, zoned[0], local[0], why)
    zones = {_value_type(each).tz for each in zoned}
    zone = "UTC" if len(zones) > 1 else next(iter(zones), None)
    if finest.unit != "ns" or all(getattr(_value_type(e), "unit", "") == "ns" for e in stored):
        return pa.timestamp(finest.unit, zone)
    # Nanoseconds reach only from 1677 to 2262, and Spark does not read them.
    spark = any(SPARK_SCHEMA in each.file_set.files[0].metadata for each in stored)
    units = ["us", "ns"] if spark else ["ns", "us"]
    return _first_to_fit([pa.timestamp(unit, zone) for unit in units], stored, name)


def _having(
    stored: Sequence[StoredField], test: Callable[[pa.DataType], bool]
) -> list[StoredField]:
    return [each for each in stored if test(_value_type(each))]


def _first_to_fit(
    kinds: Sequence[pa.DataType], stored: Sequence[StoredField], name: str
) -> pa.DataType:
    """The first of `kinds` that holds every value, where no type holds all that could occur."""
    misfits = []
    for kind in kinds:
        if (misfit := _misfit(kind, stored)) is None:
            return kind
        misfits.append(misfit)
    others = [*misfits, *((each.file, each.field.type) for each in stored)]
    other = next(each for each in others if each[1] != misfits[0][1])
    raise conflict(name, misfits[0], other, "and no one type holds the values of both exactly")


def _misfit(kind: pa.DataType, stored: Sequence[StoredField]) -> tuple[str, pa.DataType] | None:
    for each in stored:
        for file, values in each.values() if each.field.type != kind else ():
            try:
                cast(values, kind)
            except pa.ArrowInvalid:
                return file.input.name, each.field.type
    return None


def _conflict(
    name: str,
    one: StoredField,
    other: StoredField,
    why: str = "which cannot be united; cast one first",
) -> InputError:
    def described(each: StoredField) -> tuple[str, str]:
        metadata = each.field.metadata or {}
        extension = b" ".join(
            metadata.get(key, b"") for key in (EXTENSION_NAME, EXTENSION_METADATA)
        )
        return each.file, f"{each.field.type} {extension.decode(errors='replace')}".strip()

    return conflict(name, described(one), described(other), why)
