"""Kernels that move cells between columns and rows. A row starts with its size, in 4 bytes."""

from shuttle.kernels.intrinsics import copy, get, load8, put
from shuttle.kernels.jit import Bytes, Offsets, kernel


@kernel
def find_sized_rows(data: Bytes, position: int, end: int, starts: Offsets, most: int) -> int:
    """Find up to `most` rows in `data[position:end]`, as `find_lines` finds lines."""
    count = 0
    put(starts, 0, position)
    while position < end and count < most:
        position += load8(data, position) & 0xFFFFFFFF
        count += 1
        put(starts, count, position)
    return count


@kernel
def cells_to_rows(column: Bytes, starts: Offsets, rows: Bytes, positions: Offsets) -> None:
    """Copy cell i, `column[starts[i]:starts[i + 1]]`, to `positions[i]`, and move that past it."""
    for i in range(len(positions)):
        length = get(starts, i + 1) - get(starts, i)
        copy(rows, get(positions, i), column, get(starts, i), length)
        put(positions, i, get(positions, i) + length)


@kernel
def rows_to_cells(column: Bytes, starts: Offsets, rows: Bytes, positions: Offsets) -> None:
    """The reverse of `cells_to_rows`."""
    for i in range(len(positions)):
        length = get(starts, i + 1) - get(starts, i)
        copy(column, get(starts, i), rows, get(positions, i), length)
        put(positions, i, get(positions, i) + length)
