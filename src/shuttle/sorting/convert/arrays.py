"""Arrow arrays from NumPy's and back, and their values as text.

Arrow's own conversions are avoided, as their first use imports pandas.
"""

import base64
import json
import re
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from shuttle.errors import InputError
from shuttle.kernels.jit import Bytes, Offsets
from shuttle.kernels.scratch import SLACK
from shuttle.sorting.chunks import Loaded
from shuttle.sorting.convert import kernels
from shuttle.sorting.convert.kernels import Flags
from shuttle.sorting.formats.parquet.arrays import cast, items_of
from shuttle.sorting.writers import Texts

_TYPES = {"date": pa.date32(), "timestamp": pa.timestamp("us"), "json": pa.json_()}
_TYPES["timestamptz"] = pa.timestamp("us", "UTC")
_FRACTION_DIGITS = {"s": 0, "ms": 3, "us": 6, "ns": 9}


def compute() -> Any:
    """Arrow's functions, which take 60 ms to import. Most conversions need none."""
    return import_module("pyarrow.compute")


def arrow_type(name: str) -> pa.DataType:
    if decimal := re.fullmatch(r"decimal\((\d+),(\d+)\)", name):
        return pa.decimal128(int(decimal[1]), int(decimal[2]))
    return _TYPES[name] if name in _TYPES else pa.type_for_alias(name)


def as_given(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """Values as a type that was given for them. ArrowInvalid if one would change.

    Floats may be rounded. Arrow's own cast also lets 1e300 be infinite, 5 be true, a timestamp lose
    its time, a decimal lose digits, and 0xFF be -1.
    """
    array = array.dictionary_decode() if types.is_dictionary(array.type) else array
    own, new = array.type, cast(array, kind)
    is_text = own in (pa.string(), pa.large_string())
    if types.is_floating(kind) and compute().any(infinite := compute().is_inf(new)).as_py():
        array = array.filter(infinite)
        changed = compute().match_substring_regex(array.cast(pa.string()), r"\d")
    elif is_text and types.is_signed_integer(kind) and (compute().min(new).as_py() or 0) < 0:
        changed = compute().xor(
            compute().starts_with(new.cast(own), "-"), compute().starts_with(array, "-")
        )
        changed = compute().and_(changed, new.cast(pa.bool_()))  # -0 is 0
    elif is_text or types.is_null(own):
        return new
    elif kind in (pa.bool_(), pa.date32()):
        changed = compute().not_equal(cast(new, own), array)
    elif types.is_decimal(kind) and types.is_floating(own):
        changed = compute().not_equal(new.cast(pa.string()).cast(own), array)
    else:
        return new
    if len(lost := array.filter(changed)):
        raise pa.ArrowInvalid(f"{lost[0]} is no {kind}")
    return new


def array_of(
    kind: pa.DataType, valid: Flags, *buffers: NDArray[Any], children: list[pa.Array] | None = None
) -> pa.Array:
    bits = None if valid.all() else pa.py_buffer(np.packbits(valid, bitorder="little"))
    own = [bits, *map(pa.py_buffer, buffers)]
    return pa.Array.from_buffers(kind, len(valid), own, children=children)


def strings_of(texts: Texts, valid: Flags) -> pa.Array:
    if texts.starts[-1] >= 1 << 31:
        raise InputError("a few rows take over 2 GiB as text")
    return array_of(pa.string(), valid, texts.starts.astype(np.int32), texts.data)


def valid_of(array: pa.Array) -> Flags:
    if not array.null_count:
        return np.ones(len(array), np.bool_)
    bits = np.unpackbits(np.frombuffer(array.buffers()[0], np.uint8), bitorder="little")
    return bits[array.offset :][: len(array)].view(np.bool_)


def texts_of(strings: pa.Array) -> Texts:
    _, offsets, data = strings.buffers()
    starts = np.frombuffer(offsets, np.int32, len(strings) + 1, 4 * strings.offset).astype(np.int64)
    text = np.frombuffer(data or b"", np.uint8)[starts[0] : starts[-1]]
    return Texts(Loaded.of(text).data, starts - starts[0])


def distinct(array: pa.Array) -> tuple[list[bytes | None], NDArray[np.int32]]:
    """The different strings of an array, and for each row its place among them."""
    encoded = array.view(pa.binary()).dictionary_encode("encode")
    return encoded.dictionary.to_pylist(), np.frombuffer(
        encoded.indices.buffers()[1], np.int32, len(array)
    )


def joined(columns: Sequence[Texts], between: Sequence[bytes], count: int) -> Texts:
    """`count` rows, each with a cell of every column, and one of `between` around each cell."""
    starts = np.arange(count + 1) * sum(map(len, between))
    for column in columns:
        starts += column.starts - column.starts[0]
    out, ends = np.empty(starts[-1] + SLACK, np.uint8), starts[:-1].copy()
    nothing = Texts(out, np.zeros(count + 1, np.int64))
    for column, before in zip([*columns, nothing], between, strict=True):
        kernels.append_cells(column.data, column.starts, _writable(before), out, ends)
    return Texts(out, starts)


def joined_items(items: Texts, firsts: Offsets, brackets: bytes) -> Texts:
    """For each row, the `items` from its first to the next row's, within `brackets`."""
    out = np.empty(items.nbytes + len(items) + SLACK, np.uint8)
    starts = np.zeros(len(firsts), np.int64)
    kernels.join_items(items.data, items.starts, firsts, out, starts[1:])
    return joined([Texts(out, starts)], [brackets[:1], brackets[1:]], len(firsts) - 1)


def spelt(array: pa.Array, how: int, delimiter: bytes = b",") -> Texts:
    """Strings, as `kernels.spell` writes them."""
    texts = texts_of(array)
    data, starts = texts.data, texts.starts
    out, edges = np.empty(6 * (len(data) + len(array)), np.uint8), np.zeros_like(starts)
    kernels.spell(data, starts, valid_of(array), how, delimiter[0], out, edges[1:])
    return Texts(out, edges)


def as_json(array: pa.Array) -> Texts:
    array = _unwrapped(array)
    kind = array.type
    is_number = types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind)
    is_bare = is_number or types.is_boolean(kind) or types.is_nested(kind) or _is_json(kind)
    return spelt(as_text(array), kernels.AS_JSON if is_bare else kernels.AS_JSON_STRING)


def as_objects(names: Sequence[str], arrays: Sequence[pa.Array], count: int, end: bytes) -> Texts:
    """A JSON object for each row, and then `end`."""
    between = [b",%s:" % json.dumps(name, ensure_ascii=False).encode() for name in names]
    between.append(b"}" + end)
    between[0] = b"{" + between[0].removeprefix(b",")
    return joined(list(map(as_json, arrays)), between, count)


def as_text(array: pa.Array) -> pa.Array:
    """Any values as strings: JSON if they are nested, ISO 8601 for times, and base64 for bytes."""
    array = _unwrapped(array)
    kind = array.type
    if _is_json(kind):
        return array.storage.cast(pa.string())
    if types.is_nested(kind):
        return strings_of(_nested_json(array), valid_of(array))
    if types.is_floating(kind):
        wide = array.cast(pa.float32()) if types.is_float16(kind) else array
        return strings_of(spelt(wide.cast(pa.string()), kernels.AS_FLOAT), valid_of(array))
    if types.is_timestamp(kind) or types.is_time(kind) or types.is_date(kind):
        return _moments(array)
    if types.is_duration(kind):
        digits, ticks = _FRACTION_DIGITS[kind.unit], array.view(pa.int64()).to_pylist()
        return pa.array([t if t is None else _duration(t, digits) for t in ticks], pa.string())
    if isinstance(kind, pa.UuidType):
        return pa.array([each and str(each) for each in array.to_pylist()], pa.string())
    if "binary" in str(kind):
        return pa.array([b and base64.b64encode(b) for b in array.to_pylist()], pa.string())
    return array.cast(pa.string())


def _unwrapped(array: pa.Array) -> pa.Array:
    """Without a dictionary, or an extension type that has no spelling of its own."""
    if types.is_dictionary(array.type):
        return _unwrapped(array.dictionary_decode())
    is_spelt = _is_json(array.type) or isinstance(array.type, pa.UuidType)
    is_wrapped = isinstance(array, pa.ExtensionArray) and not is_spelt
    return _unwrapped(array.storage) if is_wrapped else array


def _is_json(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.JsonType)


def _nested_json(array: pa.Array) -> Texts:
    kind = array.type
    if types.is_struct(kind):
        fields = [array.field(index) for index in range(kind.num_fields)]
        return as_objects([field.name for field in kind], fields, len(array), b"")
    firsts, items = items_of(array)
    if not types.is_map(kind):
        return joined_items(as_json(items), firsts, b"[]")
    pair = [spelt(as_text(items.field(0)), kernels.AS_JSON_STRING), as_json(items.field(1))]
    return joined_items(joined(pair, [b"", b":", b""], len(items)), firsts, b"{}")


def _moments(array: pa.Array) -> pa.Array:
    """With no fraction where it is zero. Timestamps that have a zone are in UTC, and end in Z."""
    kind = array.type
    has_zone = types.is_timestamp(kind) and kind.tz
    text = (array.view(pa.timestamp(kind.unit)) if has_zone else array).cast(pa.string())
    if compute().any(compute().starts_with(text, "<")).as_py():
        raise InputError(f"a {kind} is beyond the years that text can hold")
    if digits := _FRACTION_DIGITS[getattr(kind, "unit", "s")]:
        text = compute().replace_substring(text, "." + "0" * digits, "")
    if not has_zone:
        return text
    return strings_of(joined([texts_of(text)], [b"", b"Z"], len(array)), valid_of(array))


def _duration(ticks: int, digits: int) -> str:
    seconds, fraction = divmod(abs(ticks), 10**digits)
    return f"{'-' * (ticks < 0)}PT{seconds}{f'.{fraction:0{digits}}' if fraction else ''}S"


def _writable(text: bytes) -> Bytes:
    return np.frombuffer(bytearray(text), np.uint8)
