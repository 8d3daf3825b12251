"""Turns keys into bytes that compare as the keys do.

`fields.py` finds the text of a key in each line, and an encoder turns that text into bytes.
An encoder is `encode(data, begins, ends, count, out, out_starts)`: it reads key `i` from
`data[begins[i]:ends[i]]` and writes it to `out[out_starts[i]:out_starts[i + 1]]`. Its bytes
ascend, are equal only for keys that tie, and never start another key's bytes. So columns can be
joined, and inverted to descend. `data` and `out` both need `SLACK` bytes to spare.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from shuttle.kernels.jit import Bytes, Offsets
from shuttle.kernels.scratch import Scratch
from shuttle.sorting.keys import (
    filters,
    general_numeric,
    human_numeric,
    month,
    numeric,
    text,
    version,
)
from shuttle.sorting.keys.fields import find_fields
from shuttle.sorting.keys.spec import KeyType, LineKey


class KeyColumn(NamedTuple):
    """Key `i` is `data[starts[i]:starts[i + 1]]`. Both arrays run on past the last key."""

    data: Bytes
    starts: Offsets


class Encoder(NamedTuple):
    """Text of `n` bytes takes at most `growth * n + overhead` bytes as a key."""

    encode: Callable[[Bytes, Offsets, Offsets, int, Bytes, Offsets], None]
    growth: int
    overhead: int


ENCODERS = {
    KeyType.TEXT: Encoder(text.encode, 2, 1),
    KeyType.NUMERIC: Encoder(numeric.encode, 1, 1),
    KeyType.HUMAN_NUMERIC: Encoder(human_numeric.encode, 1, 2),
    KeyType.GENERAL_NUMERIC: Encoder(general_numeric.encode, 1, general_numeric.LONGEST_ROUNDED),
    KeyType.MONTH: Encoder(month.encode, 0, 1),
    KeyType.VERSION: Encoder(version.encode, 2, 5),
}


def encode_keys(
    keys: Sequence[LineKey], data: Bytes, starts: Offsets, count: int, scratch: Scratch
) -> list[KeyColumn]:
    """An ascending column for each key, valid until the next call with this `scratch`.

    Line `i` is `data[starts[i]:starts[i + 1] - 1]`, and its terminator follows it.
    """
    size = int(starts[count] - starts[0])
    begins = scratch.take("key begins", count, np.int64)
    ends = scratch.take("key ends", count, np.int64)
    columns = []
    for index, key in enumerate(keys):
        find_fields(key, data, starts, count, begins, ends)
        source = data
        if key.dictionary_order or key.ignore_nonprinting:
            kept = filters.DICTIONARY if key.dictionary_order else filters.PRINTING
            source = scratch.take("kept key text", size, np.uint8)
            filters.keep_only(data, begins, ends, count, source, kept)
        if key.ignore_case:
            folded = scratch.take("folded key text", size, np.uint8)
            filters.fold_case(source, begins, ends, count, folded)
            source = folded
        name = f"key column {index}"
        columns.append(encode_column(key.type, source, begins, ends, count, size, scratch, name))
    return columns


def encode_column(
    kind: KeyType,
    data: Bytes,
    begins: Offsets,
    ends: Offsets,
    count: int,
    size: int,
    scratch: Scratch,
    name: str,
) -> KeyColumn:
    """Encode `count` texts, of at most `size` bytes in all, into the scratch called `name`."""
    encode, growth, overhead = ENCODERS[kind]
    # Only the pages that keys reach are touched, so room for the worst case is nearly free.
    column = KeyColumn(
        scratch.take(name, growth * size + overhead * count, np.uint8),
        scratch.take(f"{name} starts", count + 1, np.int64),
    )
    encode(data, begins, ends, count, *column)
    return column
