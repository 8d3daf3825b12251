"""The partition of each row, by the hash of its keys or by the range that its key is in."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from dask.dataframe.utils import UNKNOWN_CATEGORIES

from shuttle.dataframe import buffers, hashing, kernels

Side = Literal["left", "right"]


class Level(NamedTuple):
    """A key that is a level of the index."""

    position: int


def key_columns(frame: Any, keys: Any, by_index: bool = False) -> list[Any]:
    """The series and indexes that `keys` stands for: labels, or a series or frame of its own."""
    if hasattr(keys, "ndim"):
        return [keys] if keys.ndim == 1 else [column for _, column in keys.items()]
    columns = []
    for key in map(Level, range(frame.index.nlevels)) if by_index else keys:
        if isinstance(key, Level):
            # By a name of our own, as pandas would take a position for a level of that name.
            index = frame.index
            columns.append(index.set_names(range(index.nlevels)).get_level_values(key.position))
        elif frame.ndim == 1 and key == frame.name:
            columns.append(frame)
        elif key in getattr(frame, "columns", ()):
            columns += key_columns(frame, frame[key])  # a repeated label gives a frame
        else:
            columns.append(frame.index.get_level_values(key))
    return columns


def hash_keys(frame: Any, keys: Any, name: str, partitions: int, likes: Any, by_index: bool) -> Any:
    """`frame` with a column `name` of partition numbers. `likes` has a type for each key."""
    hashes = hashing.hash_rows(key_columns(frame, keys, by_index), likes)
    places = hashing.partitions_of(hashes, partitions)
    frame = frame.to_frame() if frame.ndim == 1 else frame.copy(deep=False)
    frame[name] = pd.Series(places, frame.index, copy=False)
    return frame


def search_keys(
    keys: Any,
    bounds: Sequence[Any],
    ascending: bool = True,
    nulls_last: bool = True,
    side: Side = "right",
) -> kernels.Places:
    """The range that each key is in. Each of the sorted `bounds` is the least key of a range."""
    nulls = np.asarray(pd.isna(keys))
    found = buffers.empty(len(keys), np.int32)
    found[:] = len(bounds) if nulls_last else 0
    if len(bounds) and not nulls.all():
        rows = ~nulls if nulls.any() else slice(None)
        places = _search(keys.array[rows], bounds, side)
        found[rows] = places if ascending else len(bounds) - places
    return found


def search_rows(
    columns: list[Any], bounds: list[tuple[Any, ...]], ascending: list[bool], nulls_last: bool
) -> kernels.Places:
    """A range for each row, from 0 to `len(bounds)`, that rises with the order of its keys.

    `bounds` are different rows in that order. They have None for nulls, and may have fewer keys.
    """
    places = np.zeros(len(columns[0]), np.int64)
    tied: Any = slice(None)  # the rows that equal a bound so far; `places` has the first such
    firsts = np.zeros(len(bounds), np.int64)  # of the bounds that equal each so far
    for keys, edges, rises in zip(columns, zip(*bounds, strict=True), ascending, strict=False):
        values = sorted({edge for edge in edges if edge is not None})
        if len(bounds[0]) == 1:
            return search_keys(keys, values, rises, nulls_last)
        span = 2 * len(values) + 3
        words = firsts * span + _ranks(pd.Series(edges, dtype=object), values, rises, nulls_last)
        own = places[tied] * span + _ranks(keys.iloc[tied], values, rises, nulls_last)
        firsts, found = words.searchsorted(words), words.searchsorted(own)
        places[tied] = found
        tied = np.arange(len(places))[tied][words.take(found, mode="clip") == own]
    return places.astype(np.int32)


def _ranks(keys: Any, values: list[Any], ascending: bool, nulls_last: bool) -> Any:
    """Numbers in the order of `keys`. Each of `values`, each gap between, and nulls have one."""
    low, high = (search_keys(keys, values, ascending, nulls_last, s) for s in ("left", "right"))
    return np.where(keys.isna(), (2 * len(values) + 2) * nulls_last, low + high + 1)


def _search(keys: Any, bounds: Sequence[Any], side: Side) -> Any:
    if isinstance(keys.dtype, pd.CategoricalDtype):
        return _search(keys.categories.array, bounds, side)[keys.codes]
    objects = np.fromiter(bounds, object, len(bounds))
    typed = _exactly_as(keys.dtype, objects)
    if typed is None:
        return objects.searchsorted(np.asarray(keys.astype(object)), side)
    values, edges = _as_numbers(keys), _as_numbers(typed)
    if values is None or edges is None:
        codes, distinct = keys.factorize()
        return objects.searchsorted(np.asarray(distinct.astype(object)), side)[codes]
    if side == "left":
        return edges.searchsorted(values)
    found = buffers.empty(len(values), np.int32)
    kernels.search(kernels.frozen(values), np.array(edges), found)
    return found


def _exactly_as(dtype: Any, objects: Any) -> Any:
    """An array of `dtype`, or None if that would change a value. Objects are best left alone."""
    if dtype.kind != "O" or isinstance(dtype, pd.StringDtype):
        with suppress(TypeError, ValueError, OverflowError, NotImplementedError):
            typed = pd.Series(objects, dtype=object).astype(dtype).array
            if list(typed.astype(object)) == list(objects):
                return typed
    return None


def _as_numbers(array: Any) -> Any:
    """NumPy numbers in the order of `array`, which has no nulls, or None."""
    if isinstance(array, pd.arrays.DatetimeArray | pd.arrays.TimedeltaArray):
        return array.view(np.int64)
    if array.dtype.kind in "mM":  # Arrow's
        return array.__arrow_array__().to_numpy().view(np.int64)
    dtype = getattr(array.dtype, "numpy_dtype", np.dtype(object))
    usable = dtype.isnative and dtype.kind in "iuf" and dtype != np.float16
    return np.asarray(array, dtype) if usable else None


def with_types(frame: Any, meta: Any) -> Any:
    """`frame`, where each column that has no values has its type in `meta`.

    Readers can only guess the type of such a column, and pandas refuses to compare some guesses.
    """
    if getattr(frame, "ndim", 0) != 2:
        return frame
    alike = frame.index.dtype == meta.index.dtype and list(frame.dtypes) == list(meta.dtypes)
    if alike or not frame.columns.equals(meta.columns):
        return frame
    frame = frame.copy(deep=False)
    for place, (found, wanted) in enumerate(zip(frame.dtypes, meta.dtypes, strict=True)):
        if found != wanted and (nulls := _nulls_as(frame.iloc[:, place], wanted)) is not None:
            frame.isetitem(place, nulls.set_axis(frame.index))
    index, wanted = frame.index, meta.index.dtype
    differs = index.nlevels == meta.index.nlevels == 1 and index.dtype != wanted
    if differs and (nulls := _nulls_as(index, wanted)) is not None:
        frame.index = pd.Index(nulls, name=index.name)
    return frame


def _nulls_as(column: Any, dtype: Any) -> Any:
    if isinstance(column.dtype, pd.CategoricalDtype) or not column.isna().all():
        return None
    if isinstance(dtype, pd.CategoricalDtype) and not has_known_categories(dtype):
        dtype = pd.CategoricalDtype(dtype.categories[:0], dtype.ordered)
    return pd.Series([], dtype=dtype).reindex(range(len(column)))


def has_known_categories(dtype: Any) -> bool:
    return isinstance(dtype, pd.CategoricalDtype) and UNKNOWN_CATEGORIES not in dtype.categories
