"""Joining one partition of each side of a merge, as pandas does, and quicker on integers."""

from typing import Any

import numpy as np
import pandas as pd
from dask.dataframe.utils import strip_unknown_categories
from pandas.api.types import infer_dtype, union_categoricals

from shuttle.dataframe import buffers, kernels
from shuttle.dataframe.ordering import stable_order
from shuttle.dataframe.placement import Level, key_columns
from shuttle.kernels.jit import Words

Keys = tuple[list[Any], list[Any]]  # of each side, in pairs: labels of columns, and `Level`s

_MOST_ROWS = 1 << 29  # for a table of 32-bit row numbers
_FEW_SLOTS = 1 << 17  # a table that stays in the cache
_NUMBERS = {"integer", "floating", "mixed-integer-float", "decimal", "boolean"}
_COMPARABLE = _NUMBERS, {"string"}, {"bytes"}, {"date"}


def join(left: Any, right: Any, options: dict[str, Any], keys: Keys, meta: Any) -> Any:
    """The rows that pandas' `merge` gives with these `options`, laid out like `meta`."""
    joined = pair_rows(left, right, options, keys)
    if not len(joined):
        return strip_unknown_categories(meta, just_drop_unknown=True)
    if not len(left) and not joined.columns.equals(meta.columns):  # pandas may then reorder them
        joined = joined[meta.columns]
    for place, (found, wanted) in enumerate(zip(joined.dtypes, meta.dtypes, strict=True)):
        if isinstance(wanted, pd.CategoricalDtype) and not isinstance(found, pd.CategoricalDtype):
            joined.isetitem(place, joined.iloc[:, place].astype("category"))
    return joined


def pair_rows(left: Any, right: Any, options: dict[str, Any], keys: Keys) -> Any:
    if (joined := join_on_integers(left, right, options, keys)) is not None:
        return joined
    left, right = left.copy(deep=False), right.copy(deep=False)
    if not options["left_index"] and not options["right_index"]:
        _unite_categories(left, right, keys)
    if options["how"] == "leftsemi":
        right, options = right.drop_duplicates(), options | {"how": "inner"}
    if not len(left) and options["how"] == "outer" and options["right_index"]:
        options = options | {"how": "right"}  # the same rows, where pandas fails on repeated nulls
    return merge_frames(left, right, options, keys)


def join_on_integers(left: Any, right: Any, options: dict[str, Any], keys: Keys) -> Any:
    """The commonest joins, by a hash table of our own. None for those that are left to pandas."""
    how = options["how"]
    if how not in ("inner", "left", "leftsemi") or options["indicator"]:
        return None
    if not (_has_integer_keys(left, keys[0]) and _has_integer_keys(right, keys[1])):
        return None
    ones, others = key_columns(left, keys[0]), key_columns(right, keys[1])
    if any(one.dtype != other.dtype for one, other in zip(ones, others, strict=True)):
        return None
    shared = {one for one, other in zip(*keys, strict=True) if one == other}
    rest = [label for label in right.columns if label not in shared]
    labels = _suffixed(list(left.columns), rest, options["suffixes"])
    if labels is None or (rest and how == "leftsemi"):
        return None
    rows, partners = _partners(_as_words(ones), _as_words(others), how)
    if len(rows) == len(left) and (rows[1:] > rows[:-1]).all():  # each row once
        left = left.copy(deep=False)
        left.index = pd.RangeIndex(len(left))
        arrays = [column for _, column in left.items()]  # as series, so pandas knows them shared
    else:
        arrays = [buffers.take(buffers.array_of(column), rows) for _, column in left.items()]
    others = [buffers.array_of(right[label]) for label in rest]
    if len(partners) and partners.min() < 0:
        arrays += [pd.api.extensions.take(each, partners, allow_fill=True) for each in others]
    else:
        arrays += [buffers.take(each, partners) for each in others]
    index, columns = pd.RangeIndex(len(rows)), pd.Index(labels, dtype=left.columns.dtype)
    joined = buffers.frame_of(arrays, index, columns)
    if left.attrs == right.attrs:
        joined.attrs = left.attrs
    return joined


def _has_integer_keys(frame: Any, keys: list[Any]) -> bool:
    if type(frame) is not pd.DataFrame or len(frame) >= _MOST_ROWS:
        return False
    labels = frame.columns
    return bool(
        labels.inferred_type == "string"
        and labels.is_unique
        and labels.name is None
        and all(key in labels and key not in frame.index.names for key in keys)
        and all(isinstance(d := frame[key].dtype, np.dtype) and d.kind in "iumM" for key in keys)
    )


def _suffixed(left: list[str], right: list[str], suffixes: Any) -> list[str] | None:
    """The labels of the result, unless some would be the same."""
    both = {*left} & {*right}
    if both and not (isinstance(suffixes, list | tuple) and len(suffixes) == 2):
        return None
    labels = [
        f"{label}{suffixes[side] or ''}" if label in both else label
        for side, labels in enumerate((left, right))
        for label in labels
    ]
    return labels if len({*labels}) == len(labels) else None


def _as_words(columns: list[Any]) -> kernels.Array:
    if len(columns) == 1 and columns[0].dtype.itemsize == kernels.WORD:
        return kernels.frozen(columns[0].to_numpy().view(np.int64)[np.newaxis])
    words = buffers.empty(len(columns) * len(columns[0]), np.int64).reshape(len(columns), -1)
    for place, column in enumerate(columns):
        np.copyto(words[place], column.to_numpy(), casting="unsafe")
    return kernels.frozen(words)


def _partners(left: kernels.Array, right: kernels.Array, how: str) -> tuple[Words, Words]:
    """For each row of the result, its left row, and its right or -1."""
    if not (left.size and right.size):
        kept = left.shape[1] if how == "left" else 0
        return np.arange(kept), np.full(kept, -1)
    if how == "inner" and 2 * left.size < right.size:  # a smaller table stays in the cache
        rights, lefts = _partners(right, left, how)
        order = stable_order(lefts) if len(lefts) else lefts
        return buffers.take(lefts, order), buffers.take(rights, order)
    # Where most slots are free, the processor seldom guesses wrong at a key that has no partner.
    slots = max(2 << right.shape[1].bit_length(), min(1 << left.shape[1].bit_length(), _FEW_SLOTS))
    table = buffers.empty(slots, np.int32)
    table[:] = -1
    earlier, counts = (buffers.empty(right.shape[1], np.int32) for _ in range(2))
    kernels.index_keys(right, _hashes(right), table, earlier, counts)
    rows, lasts = (buffers.empty(left.shape[1], np.int64) for _ in range(2))
    count = kernels.find_keys(left, _hashes(left), right, table, how == "left", rows, lasts)
    rows, lasts = rows[:count], lasts[:count]
    if how == "leftsemi" or earlier.max() < 0:
        return rows, lasts
    times = np.where(lasts < 0, 1, counts[lasts])
    partners = buffers.empty(times.sum(), np.int64)
    kernels.list_partners(lasts, earlier, partners)
    return np.repeat(rows, times), partners


def _hashes(keys: kernels.Array) -> kernels.Places:
    found = buffers.empty(keys.shape[1], np.int32)
    kernels.hash_words(keys, found)
    return found


def merge_frames(left: Any, right: Any, options: dict[str, Any], keys: Keys) -> Any:
    """pandas' `merge`. It may change the keys of both frames."""
    if options["left_index"] != options["right_index"]:
        _end_levels_with_null(left if options["left_index"] else right)
    try:
        return left.merge(right, **options)
    except (TypeError, ValueError, IndexError):
        # pandas may refuse a part of what it would join whole, such as a part with only nulls.
        if not _make_keys_objects(left, right, keys):
            raise
        return left.merge(right, **options)


def _end_levels_with_null(frame: Any) -> None:
    """pandas 2 looks a null's code, -1, up in its level, and so joins it to the last value."""
    index = frame.index
    if index.nlevels > 1 and any(has_nulls := [(codes < 0).any() for codes in index.codes]):
        levels = [
            pd.Index(pd.Series(level).reindex(range(len(level) + 1))) if needed else level
            for level, needed in zip(index.levels, has_nulls, strict=True)
        ]
        frame.index = pd.MultiIndex(levels, index.codes, names=index.names, verify_integrity=False)


def _unite_categories(left: Any, right: Any, keys: Keys) -> None:
    """Give paired keys the same categories, as pandas then joins their codes, which is quicker."""
    for pair in zip(*keys, strict=True):
        one, other = key_columns(left, pair[:1])[0], key_columns(right, pair[1:])[0]
        unordered = all(getattr(column.dtype, "ordered", None) is False for column in (one, other))
        if unordered and one.dtype.categories.dtype == other.dtype.categories.dtype:
            dtype = union_categoricals([one.array[:0], other.array[:0]]).dtype
            replace_key(left, pair[0], one.astype(dtype))
            replace_key(right, pair[1], other.astype(dtype))


def _make_keys_objects(left: Any, right: Any, keys: Keys) -> bool:
    """Turn paired keys of two types into objects, if their values compare. Whether any were."""
    changed = False
    for pair in zip(*keys, strict=True):
        columns = key_columns(left, pair[:1])[0], key_columns(right, pair[1:])[0]
        objects = [pd.Series(column.astype(object).array, dtype=object) for column in columns]
        kinds = {infer_dtype(values.dropna()) for values in objects} - {"empty"}
        if columns[0].dtype != columns[1].dtype and any(kinds <= each for each in _COMPARABLE):
            for frame, key, values in zip((left, right), pair, objects, strict=True):
                replace_key(frame, key, values.where(values.notna(), None))
            changed = True
    return changed


def replace_key(frame: Any, key: Any, values: Any) -> None:
    if not isinstance(key, Level):
        frame[key] = pd.Series(values.array, frame.index, values.dtype)
    elif frame.index.nlevels == 1:
        frame.index = pd.Index(values, values.dtype, name=frame.index.name)
    else:
        levels = key_columns(frame, None, by_index=True)
        levels[key.position] = values
        frame.index = pd.MultiIndex.from_arrays(levels, names=frame.index.names)
