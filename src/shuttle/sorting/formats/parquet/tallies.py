"""Counts equal rows by their dictionary codes, so that `uniq --count` hashes each only once."""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from shuttle.kernels.jit import Offsets
from shuttle.sorting.formats.parquet.rows import ColumnData

_MOST_COUNTS = 1 << 18  # one for each combination of the columns' codes
_COUNTS_A_ROW = 8  # of a batch; with more, clearing them costs more than hashing the rows


class _Tally:
    """How many rows have each combination of codes. A null's code follows a dictionary's last."""

    def __init__(self, columns: Sequence[ColumnData]) -> None:
        self._words = [ColumnData(each.values, owner=each.owner) for each in columns]
        self._counts = np.zeros(_shape(columns), np.int64)

    def takes(self, columns: Sequence[ColumnData]) -> bool:
        pairs = zip(columns, self._words, strict=True)
        return all(new.codes is not None and new.values is old.values for new, old in pairs)

    def add(self, columns: Sequence[ColumnData]) -> None:
        places = np.zeros(columns[0].rows, np.int64)
        for values, valid, codes, _ in columns:
            assert codes is not None
            places *= len(values) + 1
            places += codes if valid is None else np.where(valid, codes, len(values))
        self._counts.reshape(-1)[:] += np.bincount(places, minlength=self._counts.size)

    def rows(self) -> tuple[list[ColumnData], Offsets]:
        columns, found = [], self._counts.nonzero()
        for words, codes in zip(self._words, found, strict=True):
            valid = (codes < len(words.values)).view(np.uint8)
            columns.append(words._replace(valid=valid, codes=(codes * valid).astype(np.int32)))
        return columns, self._counts[found]


def _shape(columns: Sequence[ColumnData]) -> list[int]:
    return [len(each.values) + 1 for each in columns]


def tallied(
    batches: Iterable[list[ColumnData]],
) -> Iterator[tuple[list[ColumnData], Offsets | None]]:
    """Distinct rows with their counts; or batches as they are, where they lack such codes."""
    tally = None
    for columns in batches:
        if tally and not tally.takes(columns):
            yield tally.rows()
            tally = None
        if not tally and all(each.codes is not None for each in columns):
            most = min(_MOST_COUNTS, _COUNTS_A_ROW * columns[0].rows)
            tally = _Tally(columns) if math.prod(_shape(columns)) <= most else None
        if tally:
            tally.add(columns)
        else:
            yield columns, None
    if tally:
        yield tally.rows()
