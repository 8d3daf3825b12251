"""A hash of keys that depends on their values, and not on the types that hold them.

Keys that pandas finds equal get one hash: `1`, `1.0`, `True` and `Decimal(1)`, or one instant in
two units or zones. A key is hashed `like` the type that the plan has for it. That fixes the unit
of times and the hash of nulls, so that numbers, strings and times go where Dask would put them.
"""

from collections.abc import Sequence
from datetime import date, timedelta
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from shuttle.dataframe import buffers, kernels
from shuttle.dataframe.custom_keys import stand_in

Hashes = NDArray[np.uint64]

_NANOSECONDS = {"ns": 1, "us": 10**3, "ms": 10**6, "s": 10**9}


def hash_rows(columns: Sequence[Any], likes: Sequence[Any]) -> Hashes:
    """The hash of each row of `columns`, which are series or indexes."""
    if not (all(_is_plain_number(c.dtype) for c in columns) and all(map(is_number, likes))):
        return _combine([_hash(column, like) for column, like in zip(columns, likes, strict=True)])
    arrays = [buffers.array_of(column) for column in columns]
    found = buffers.empty(len(arrays[0]), np.uint64)
    room = buffers.empty(len(arrays) * min(len(found), kernels.HASHED_AT_ONCE), np.float64)
    for start in range(0, len(found), kernels.HASHED_AT_ONCE):
        rows = slice(start, start + kernels.HASHED_AT_ONCE)
        floats = room[: len(arrays) * len(found[rows])].reshape(len(arrays), -1)
        for place, array in enumerate(arrays):
            floats[place] = array[rows]
        kernels.hash_rows(floats.view(np.uint64), found[rows])
    return found


def partitions_of(hashes: Hashes, partitions: int) -> kernels.Places:
    found = buffers.empty(len(hashes), np.int32)
    kernels.remainders(hashes, partitions, found)
    return found


def shared_like(one: Any, other: Any) -> Any:
    """The type to hash both sides of a join like, if their keys have these."""
    if hash_alike(one, other):
        return one
    return np.dtype(float if is_number(one) or is_number(other) else object)


def hash_alike(one: Any, other: Any) -> bool:
    """Whether a key gets the same hash like either type."""
    return _unit(one) == _unit(other) and _null(one) == _null(other)


def is_number(dtype: Any) -> bool:
    return bool(pd.api.types.is_numeric_dtype(_of_values(dtype)))


def _is_plain_number(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "biuf"


def _of_values(dtype: Any) -> Any:
    return dtype.categories.dtype if isinstance(dtype, pd.CategoricalDtype) else dtype


def _unit(dtype: Any) -> str:
    dtype = _of_values(dtype)
    if isinstance(dtype, np.dtype):
        return np.datetime_data(dtype)[0] if dtype.kind in "mM" else "ns"
    return getattr(getattr(dtype, "pyarrow_dtype", dtype), "unit", "ns")


def _null(like: Any) -> int:
    if is_number(like):
        return int(_hash_floats(np.array([np.nan]))[0])
    if like.kind in "mM" or isinstance(like, pd.PeriodDtype):
        return int(_mix(np.array([pd.NaT.value]))[0])
    return (1 << 64) - 1


def _hash(column: Any, like: Any) -> Hashes:
    array = column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array
    nulls = np.asarray(pd.isna(array))
    if not nulls.any():
        return _hash_values(array, like)
    hashes = np.full(len(array), _null(like), np.uint64)
    hashes[~nulls] = _hash_values(array[~nulls], like)
    return hashes


def _hash_values(array: Any, like: Any) -> Hashes:
    """`array` has no nulls."""
    dtype = array.dtype
    kind = getattr(dtype, "pyarrow_dtype", pa.null())
    if not len(array):
        return np.empty(0, np.uint64)
    if isinstance(dtype, pd.CategoricalDtype):
        return _hash(array.categories, like)[np.asarray(array.codes, np.intp)]
    if pa.types.is_decimal(kind):  # through text, as Arrow's own cast rounds by the scale
        floats = array.__arrow_array__().cast(pa.string()).cast(pa.float64())
        return _hash_floats(floats.to_numpy())
    if is_number(dtype):
        return _hash_floats(np.asarray(array.real if dtype.kind == "c" else array, np.float64))
    if pa.types.is_date(kind):
        return _hash_times(array.__arrow_array__().cast(pa.timestamp("ms")).to_numpy(), like)
    if pa.types.is_timestamp(kind) or pa.types.is_duration(kind):
        return _hash_times(array.__arrow_array__().to_numpy(), like)
    if isinstance(dtype, pd.DatetimeTZDtype):
        return _hash_times(array.tz_convert(None).to_numpy(), like)
    if isinstance(dtype, pd.PeriodDtype):
        return _mix(array.asi8)
    if isinstance(dtype, np.dtype) and dtype.kind in "mM":
        return _hash_times(array, like)
    if isinstance(array, pd.arrays.ArrowExtensionArray) and pd.api.types.is_string_dtype(dtype):
        codes, distinct = array.factorize()
        return _hash_objects(np.asarray(distinct, object), like)[np.asarray(codes, np.intp)]
    return _hash_objects(np.asarray(array.astype(object)), like)


def _hash_floats(floats: Any) -> Hashes:
    return _mix(np.where(np.isnan(floats), np.nan, floats + 0.0))  # -0.0 becomes 0.0


def _hash_times(times: Any, like: Any) -> Hashes:
    have, want = _NANOSECONDS[np.datetime_data(times.dtype)[0]], _NANOSECONDS[_unit(like)]
    ticks = times.view(np.int64)
    # A product may wrap around, but does so alike for equal times.
    return _mix(ticks * (have // want) if have >= want else ticks // (want // have))


def _hash_objects(objects: Any, like: Any) -> Hashes:
    if pd.api.types.infer_dtype(objects, skipna=False) == "string":
        try:
            return _hash_texts(objects)
        except UnicodeEncodeError:  # a lone surrogate
            pass
    forms = np.fromiter((_simplest(each, like) for each in objects), object, len(objects))
    types: Any = np.fromiter(map(type, forms), object, len(forms))
    hashes = np.empty(len(forms), np.uint64)
    floats, words, texts = (types == each for each in (float, int, bytes))
    hashes[floats] = _hash_floats(forms[floats].astype(np.float64))
    hashes[words] = _mix((forms[words] % (1 << 64)).astype(np.uint64))
    hashes[texts] = _hash_texts(forms[texts])
    return hashes


def _simplest(key: Any, like: Any) -> float | int | bytes:
    """A float for a number, an int for a time, and bytes for all else."""
    key = stand_in(key)
    if isinstance(key, str):
        return key.encode(errors="surrogatepass")
    if isinstance(key, bytes):
        return bytes(key)
    if pd.api.types.is_scalar(key) and pd.isna(key):  # inside a tuple
        return b""
    if isinstance(key, date | np.datetime64 | timedelta | np.timedelta64):
        span = isinstance(key, timedelta | np.timedelta64)
        time = (pd.Timedelta(key) if span else pd.Timestamp(key)).asm8
        nanoseconds = int(time.view(np.int64)) * _NANOSECONDS[np.datetime_data(time.dtype)[0]]
        return nanoseconds // _NANOSECONDS[_unit(like)]
    if isinstance(key, Number | np.bool_):
        number: Any = key
        try:
            return float(number.real)
        except OverflowError:
            return float("inf")
    if isinstance(key, pd.Period):
        return int(key.ordinal)
    if isinstance(key, pd.Interval):
        key = key.left, key.right
    if isinstance(key, tuple | frozenset):
        items = [_simplest(item, like) for item in key]
        texts = [repr(item + 0.0 if isinstance(item, float) else item) for item in items]
        return ",".join(texts if isinstance(key, tuple) else sorted(texts)).encode()
    return str(key).encode(errors="surrogatepass")


def _hash_texts(texts: Any) -> Hashes:
    hashes: Hashes = pd.util.hash_array(texts, categorize=False)
    return hashes


def _mix(words: Any) -> Hashes:
    """pandas' hash of 64-bit values."""
    bits: Hashes = words.view(np.uint64)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ bits >> np.uint64(31)


def _combine(columns: list[Hashes]) -> Hashes:
    """pandas' hash of rows, as in `kernels.hash_rows`."""
    hashes, multiplier = np.full(len(columns[0]), 0x345678, np.uint64), 1000003
    for place, column in enumerate(columns):
        hashes = (hashes ^ column) * np.uint64(multiplier)
        multiplier += 82520 + 2 * (len(columns) - place)
    return hashes + np.uint64(97531)
