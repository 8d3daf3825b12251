"""Sorting one partition: in pandas' stable order, and quicker for numbers."""

from typing import Any

import numpy as np
import pandas as pd

from shuttle.dataframe import buffers, kernels
from shuttle.dataframe.placement import has_known_categories
from shuttle.kernels.jit import Words

_DIGIT = 11  # bits; a counter for each value stays in the nearest cache
_MOST_DIGITS = 4  # with more, NumPy's sort is as quick


def sort_index(frame: Any) -> Any:
    order = None if frame.index.is_monotonic_increasing else stable_order(frame.index)
    return frame.sort_index(kind="stable") if order is None else buffers.take_rows(frame, order)


def sort_values(
    frame: Any, by: list[Any], ascending: Any, na_position: str, ignore_index: bool
) -> Any:
    order = None
    if all(label in frame.columns and label not in frame.index.names for label in by):
        order = _order_of_numbers([frame[label] for label in by], directions(by, ascending))
    if order is None:
        options = {"ascending": ascending, "na_position": na_position, "ignore_index": ignore_index}
        return frame.sort_values(by, kind="stable", **options)
    return buffers.take_rows(frame, order, not ignore_index)


def directions(by: list[Any], ascending: Any) -> list[bool]:
    """Whether each key ascends."""
    return list(map(bool, np.broadcast_to(ascending, len(by))))


def row_order(columns: list[Any], ascending: list[bool], nulls_last: bool) -> Words:
    """The rows in the order of the `comparable` series `columns`. Ties keep theirs."""
    if (order := _order_of_numbers(columns, ascending)) is None:
        keys = pd.DataFrame({n: c.reset_index(drop=True) for n, c in enumerate(columns)})
        nulls = "last" if nulls_last else "first"
        keys = keys.sort_values(list(keys), ascending=ascending, na_position=nulls, kind="stable")
        order = np.asarray(keys.index, np.int64)
    return order


def _order_of_numbers(columns: list[Any], ascending: list[bool]) -> Words | None:
    if not all(map(_is_sortable_number, columns)):
        return None
    order = stable_order(columns[-1], ascending[-1])
    for keys, rises in zip(columns[-2::-1], ascending[-2::-1], strict=True):
        if order is not None:
            step = stable_order(buffers.take(np.asarray(keys), order), rises)
            order = None if step is None else buffers.take(order, step)
    return order


def _is_sortable_number(keys: Any) -> bool:
    return buffers.is_plain(getattr(keys, "dtype", None))


def comparable(keys: Any, dtype: Any) -> tuple[Any, bool]:
    """A series in the order of `keys`, and whether it has codes in place of categories.

    `dtype` is their type in the plan. Codes mean the same in all partitions only if the
    categories are known or ordered.
    """
    keys = pd.Series(keys.array, name=keys.name, dtype=keys.dtype, copy=False)
    if keys.dtype.kind == "f" and not isinstance(keys.dtype, np.dtype):
        # Such a column may have NaN beside nulls, and NaN has no place in an order.
        return pd.Series(keys.to_numpy(np.float64, na_value=np.nan), name=keys.name), False
    if not isinstance(keys.dtype, pd.CategoricalDtype):
        return keys, False
    if has_known_categories(dtype):
        keys = keys.cat.set_categories(dtype.categories)
    elif not keys.dtype.ordered:
        return keys.cat.reorder_categories(keys.cat.categories.sort_values()), False
    codes = keys.cat.codes.to_numpy()
    return pd.Series(pd.arrays.IntegerArray(codes, codes < 0), name=keys.name), True


def unite_keys(parts: list[Any]) -> Any:
    """`comparable` series as one, with no value changed if their types differ."""
    parts = [part for part in parts if len(part)] or parts[:1]
    if any(part.dtype != parts[0].dtype for part in parts):
        plain = all(isinstance(p.dtype, np.dtype) and p.dtype.kind in "iuf" for p in parts)
        exact = plain and not any((part.astype(float).abs() >= 2**53).any() for part in parts)
        parts = [part.astype(float if exact else object) for part in parts]
    return parts[0] if len(parts) == 1 else pd.concat(parts, ignore_index=True)


def sort_categories(frame: Any, labels: list[Any]) -> Any:
    """`frame`, with the categories of these columns in ascending order, unless they have one."""
    frame = frame.copy(deep=False)
    for label in labels:
        dtype = frame[label].dtype
        if isinstance(dtype, pd.CategoricalDtype) and not dtype.ordered:
            frame[label] = frame[label].cat.reorder_categories(dtype.categories.sort_values())
    return frame


def stable_order(keys: Any, ascending: bool = True) -> Words | None:
    """The rows of `keys` in order, or None unless they are finite NumPy numbers or times.

    It sorts words of (leading bits, row), which is far quicker than `argsort`.
    """
    if not _is_sortable_number(keys):
        return None
    values = np.asarray(keys)
    if not len(values) or (values.dtype.kind in "fmM" and not np.isfinite(values).all()):
        return None
    ranks, row_bits = _ranks(values, ascending), len(values).bit_length()
    bits = int(ranks.max()).bit_length()
    dropped = max(bits + row_bits - 64, 0)
    words, spare = buffers.empty(len(ranks), np.int64), buffers.counting(0, len(ranks))
    np.right_shift(ranks, np.uint64(dropped), out=words.view(np.uint64))
    words <<= row_bits
    words |= spare
    digits = -(-(bits - dropped) // _DIGIT)
    if digits > _MOST_DIGITS:
        words.view(np.uint64).sort()
    elif digits:
        width = -(-(bits - dropped) // digits)
        starts = np.empty(1 << width, np.int64)
        for digit in range(digits):
            kernels.sort_by_digit(words, row_bits + digit * width, starts, spare)
            words, spare = spare, words
    words &= (1 << row_bits) - 1
    if not dropped:
        return words
    # What the dropped bits decide is nearly in order by now, which a merge sort is quick with.
    order: Words = buffers.take(words, np.argsort(buffers.take(ranks, words), kind="stable"))
    return order


def _ranks(values: kernels.Array, ascending: bool) -> kernels.Array:
    """Unsigned words from 0 up, in the order of `values`."""
    kind = values.dtype.kind
    ranks = buffers.empty(len(values), {"f": np.float64, "u": np.uint64}.get(kind, np.int64))
    np.copyto(ranks, values, casting="unsafe")
    if kind == "f":
        ranks += 0.0  # -0.0 ties with 0.0
        ranks = ranks.view(np.int64)
        signs = np.right_shift(ranks, 63, out=buffers.empty(len(ranks), np.int64))
        signs &= (1 << 63) - 1
        ranks ^= signs
    if ascending:
        ranks -= ranks.min()
    else:
        np.subtract(ranks.max(), ranks, out=ranks)
    return ranks.view(np.uint64)
