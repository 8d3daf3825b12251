"""Arrays and frames in memory that is used again.

In a Dask worker, each large NumPy array gets fresh pages from the system. Filling those takes
about ten times as long as filling the ones that Arrow's allocator hands out.
"""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from shuttle._dask.expressions import concat
from shuttle.dataframe import kernels
from shuttle.dataframe.kernels import WORD, Array
from shuttle.kernels.jit import Words
from shuttle.sizes import KIB

_SMALL = 64 * KIB  # which `malloc` keeps at hand


def empty(count: int, dtype: Any = np.uint8) -> Array:
    size = int(count) * np.dtype(dtype).itemsize
    if size < _SMALL:
        return np.empty(count, dtype)
    return np.frombuffer(pa.allocate_buffer(size), dtype)


def counting(start: int, count: int, step: int = 1) -> Words:
    found = empty(count, np.int64)
    kernels.count_from(start, step, found)
    return found


def is_plain(dtype: Any) -> bool:
    """Whether it is a NumPy type that the kernels can copy."""
    return isinstance(dtype, np.dtype) and dtype.kind in "biufmM" and dtype.itemsize <= WORD


def take(array: Any, rows: Any) -> Any:
    """Some `rows` of a NumPy or extension array, which must all be there."""
    if not is_plain(array.dtype):
        return array.take(rows)
    # To check the rows, NumPy would fill another array first.
    return array.take(rows, out=empty(len(rows), array.dtype), mode="clip")


def array_of(column: Any) -> Any:
    """The values of a series or index."""
    if isinstance(column, pd.RangeIndex):
        return counting(column.start, len(column), column.step)
    return column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array


def frame_of(arrays: list[Any], index: Any, labels: Any) -> Any:
    """A frame that holds these very `arrays`, or series whose rows are numbered from 0."""
    rows = pd.RangeIndex(len(index))
    # Objects go in as series, or pandas would guess another type for them.
    columns = (pd.Series(a, rows, object, copy=False) if a.dtype == object else a for a in arrays)
    frame = pd.DataFrame(dict(enumerate(columns)), rows, copy=False)
    frame.index, frame.columns = index, labels
    return frame


def concat_rows(frames: list[Any], keep_index: bool) -> Any:
    """Dask's `concat` of frames that have the same columns."""
    first, dtypes = frames[0], list(frames[0].dtypes)
    if len(frames) == 1:
        return first
    alike = all(type(each) is pd.DataFrame and list(each.dtypes) == dtypes for each in frames)
    if keep_index or not alike or not all(map(is_plain, dtypes)):
        return concat(frames, not keep_index)
    rows = sum(map(len, frames))
    arrays = [
        np.concatenate([column.to_numpy() for _, column in parts], out=empty(rows, dtype))
        for dtype, *parts in zip(dtypes, *(each.items() for each in frames), strict=True)
    ]
    return frame_of(arrays, pd.RangeIndex(rows), first.columns.copy()).__finalize__(first)


def take_rows(frame: Any, rows: Words, keep_index: bool = True) -> Any:
    """`frame.take(rows)`, with the rows numbered afresh unless `keep_index`."""
    if type(frame) is not pd.DataFrame or len(rows) * WORD < _SMALL:
        return frame.take(rows) if keep_index else frame.take(rows).reset_index(drop=True)
    index = frame.index
    if not keep_index:
        index = pd.RangeIndex(len(rows))
    elif is_plain(index.dtype) and index.dtype.kind not in "mM":  # times have a frequency
        index = pd.Index(take(array_of(index), rows), name=index.name, copy=False)
    else:
        index = index.take(rows)
    arrays = [take(array_of(column), rows) for _, column in frame.items()]
    return frame_of(arrays, index, frame.columns.copy()).__finalize__(frame)
