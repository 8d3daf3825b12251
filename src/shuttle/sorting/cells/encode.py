"""Turns the cells of a column into bytes that compare as the cells do."""

import numpy as np

from shuttle.kernels.jit import Bytes, Offsets
from shuttle.kernels.scratch import Scratch
from shuttle.sorting.cells import classify, layout, text
from shuttle.sorting.cells.date_format import encode_formatted
from shuttle.sorting.cells.reading import CellError, Evidence, Kind, Reading, by_option
from shuttle.sorting.cells.rules import rules_of
from shuttle.sorting.cells.spec import CellType, ColumnKey, expand_date_format
from shuttle.sorting.keys.encode import KeyColumn

_NO_STRINGS = np.empty(0, np.uint8)
_LONGEST_QUOTED = 80


def encode_cells(
    key: ColumnKey,
    reading: Reading,
    data: Bytes,
    begins: Offsets,
    ends: Offsets,
    count: int,
    size: int,
    strings: Bytes | None,
    scratch: Scratch,
    name: str,
) -> tuple[KeyColumn, Evidence]:
    """Encode `count` cells, of at most `size` bytes in all, into the scratch called `name`.

    Cell `i` is `data[begins[i]:ends[i]]`, and `data` has `SLACK` bytes to spare. For JSON,
    `strings[i]` tells whether it was a string. Keys ascend and none starts another. Empty cells
    are placed for the caller to invert the bytes of a descending key.
    """
    if key.nocase and key.type not in (CellType.NUMBER, CellType.DATE):
        size *= text.FOLDED_GROWTH
        folded = scratch.take("folded cells", size, np.uint8)
        edges = scratch.take("folded cell starts", count + 1, np.int64)
        text.fold_case(data, begins, ends, count, text.case_folds(), folded, edges)
        data, begins, ends, size = folded, edges, edges[1:], int(edges[count])

    growth = text.NATURAL_GROWTH if key.type is CellType.NATURAL else layout.GROWTH
    column = KeyColumn(
        scratch.take(name, growth * size + layout.OVERHEAD * count, np.uint8),
        scratch.take(f"{name} starts", count + 1, np.int64),
    )
    column.starts[0] = 0
    empty = layout.EMPTY_FIRST if key.nulls_first != key.descending else layout.EMPTY_LAST
    firsts = np.full(len(Kind), count, np.int64)
    row = count
    if key.type is CellType.TEXT:
        text.encode_text(data, begins, ends, count, empty, *column)
    elif key.type is CellType.NATURAL:
        text.encode_natural(data, begins, ends, count, empty, *column)
    elif key.date_format:
        form = np.frombuffer(expand_date_format(key.date_format), np.uint8)
        row = encode_formatted(data, begins, ends, count, form, empty, *column)
    else:
        rules = rules_of(key, reading, json=strings is not None)
        marks = _NO_STRINGS if strings is None else strings
        row = 0
        for encode in (classify.encode_common, classify.encode_any):
            if row < count:
                row = encode(data, begins, ends, row, count, marks, rules, empty, *column, firsts)
    if row < count:
        raise _misfit(key, data[begins[row] : ends[row]], row)
    return column, {kind.name: int(firsts[kind]) for kind in Kind if kind and firsts[kind] < count}


def _misfit(key: ColumnKey, cell: Bytes, row: int) -> CellError:
    value = cell[:_LONGEST_QUOTED].tobytes().decode(errors="replace")
    value += "..." * (len(cell) > _LONGEST_QUOTED)
    wanted = f"a date like {key.date_format}" if key.date_format else f"a {key.type.value}"
    untyped = by_option(key, type=CellType.AUTOMATIC, date_format=None)
    return CellError(
        f"{value!r} in column '{key.column}' is not {wanted}; "
        f"correct it, or give {untyped} to put text after numbers and dates",
        row,
    )
