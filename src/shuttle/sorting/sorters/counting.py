"""The sorter for plain integers that repeat a lot. A run holds (word, count) pairs."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from shuttle.kernels.jit import Bytes, Words
from shuttle.kernels.scratch import Scratch
from shuttle.sorting.chunks import Loaded
from shuttle.sorting.kernels.integers import LONGEST_TEXT, count_repeats, print_counted
from shuttle.sorting.kernels.words import WordSpace
from shuttle.sorting.sorters.base import Block, UnfitError
from shuttle.sorting.sorters.integers import WINDOW, IntegerSorter

_LEAST_REPEATS = 4  # with fewer of each value in the sample, bare words are quicker


@dataclass(frozen=True)
class CountingSorter(IntegerSorter):
    width = 2

    def merge(self, runs: Sequence[Iterable[Bytes]], final: bool) -> Iterator[Block]:
        out = Scratch().take("text", 2 * WINDOW * LONGEST_TEXT, np.uint8)
        for space, taken in self._windows(runs):
            pairs = space.words[:taken].reshape(-1, 2)
            pairs = pairs[pairs[:, 0].argsort(kind="stable")]
            if not final:
                yield from self._blocks(pairs, 0)
            while final and len(pairs):
                used, records, size = print_counted(
                    pairs.ravel(), self._flip, self.text.ending, out, 2 * WINDOW
                )
                yield Block(out[:size], records, size)
                pairs = pairs[used:]

    def _sample_keys(self, sample: Loaded) -> list[int]:
        keys = super()._sample_keys(sample)
        if self.format.unique or _LEAST_REPEATS * len(set(keys)) > len(keys):
            raise UnfitError
        return keys

    def _items(self, space: WordSpace, count: int) -> Words:
        pairs = np.empty((count, 2), np.int64)
        return pairs[: count_repeats(space.words, count, pairs.ravel())].copy()

    def _records(self, items: Words, spans: Words) -> Words:
        order = slice(None, None, -1 if self.text.descending else 1)
        before = np.concatenate(([0], items[:, 1].cumsum()))
        records: Words = np.diff(before[spans[order].cumsum()], prepend=0)
        return records[order]
