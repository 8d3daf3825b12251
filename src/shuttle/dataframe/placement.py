"""The partition that Dask's own shuffles choose for each row, found faster for plain numbers."""

import functools
from typing import Any

import numpy as np
import pandas as pd

from shuttle.dataframe import kernels
from shuttle.internals.expressions import AssignPartitioningIndex, FindDivisions


def hash_keys(
    frame: Any, keys: Any, name: str, partitions: int, meta: Any, index_shuffle: bool
) -> Any:
    """`frame` with a column `name` of partition numbers."""
    named = isinstance(keys, list) and keys and not index_shuffle and frame.ndim == 2 and len(frame)
    numbers = named and all(_is_number(each, key) for each in (frame, meta) for key in keys)
    if numbers and _hashes_as_dask_does():
        return frame.assign(**{name: _hash(frame, keys, partitions)})
    return AssignPartitioningIndex.operation(frame, keys, name, partitions, meta, index_shuffle)


def search_keys(
    keys: Any, divisions: Any, ascending: bool = True, na_position: str = "last"
) -> Any:
    """The partition of each key, among sorted `divisions`."""
    dtype = keys.dtype
    plain = isinstance(dtype, np.dtype) and dtype.isnative and dtype.kind in "iufmM"
    if not plain or dtype == np.float16 or dtype != divisions.dtype or len(divisions) < 2:
        return FindDivisions.operation(keys, divisions, ascending, na_position)
    values, bounds = np.ascontiguousarray(keys), np.array(divisions)
    if pd.isna(bounds).any() or pd.isna(values).any():
        return FindDivisions.operation(keys, divisions, ascending, na_position)
    if dtype.kind in "mM":
        values, bounds = values.view(np.int64), bounds.view(np.int64)
    found = np.empty(len(values), np.int32)
    kernels.search(kernels.frozen(values), bounds, ascending, found)
    return found


def _is_number(frame: Any, key: Any) -> bool:
    if not isinstance(key, str | int) or key not in frame.columns:
        return False
    dtype = getattr(frame[key], "dtype", None)  # a repeated name gives a frame
    return isinstance(dtype, np.dtype) and dtype.kind in "biuf"


def _hash(frame: Any, keys: list[Any], partitions: int) -> Any:
    found = np.empty(len(frame), np.int32)
    columns = [frame[key].to_numpy() for key in keys]
    for start in range(0, len(frame), kernels.HASHED_AT_ONCE):
        rows = slice(start, start + kernels.HASHED_AT_ONCE)
        floats = np.array([column[rows] for column in columns], np.float64)
        kernels.hash_rows(floats.view(np.uint64), partitions, found[rows])
    return found


@functools.cache
def _hashes_as_dask_does() -> bool:
    """Neither Dask nor pandas promises to keep its hash, and both sides of a join must agree."""
    sample = pd.DataFrame({"a": [0.0, -0.0, np.nan, -np.nan, 1.5, np.inf], "b": range(-3, 3)})
    return all(
        np.array_equal(
            _hash(sample, keys, 1009),
            AssignPartitioningIndex.operation(sample, keys, "p", 1009, sample, False)["p"],
        )
        for keys in (["a"], ["b", "a"])
    )
