"""The sorter for records that are all plain 64-bit integers. Only their values travel."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from shuttle.sorting.chunks import Loaded
from shuttle.sorting.formats.base import IntegerText, lines_of
from shuttle.sorting.kernels import integers as kernels
from shuttle.sorting.kernels.jit import Bytes, Words
from shuttle.sorting.kernels.scratch import Scratch
from shuttle.sorting.kernels.words import WordSpace, sort_words, word_space
from shuttle.sorting.sorters.base import Block, Run, Sorter, Splitter, UnfitError

_LINES_AT_ONCE = 1 << 15  # their starts and text stay in cache between finding and parsing
_WINDOW = 1 << 15  # words that a merge sorts at once, in cache
_LEAST_STEP = 128
# The least value of each stretch whose text has one length, and that length with the ending.
_EDGES = np.array([-(1 << 63), *(1 - 10**n for n in range(18, 0, -1)), 0, *10 ** np.arange(1, 19)])
_LENGTHS = np.array([len(str(edge)) + 1 for edge in _EDGES.tolist()])


@dataclass(frozen=True)
class IntegerSorter(Sorter):
    """A descending sort stores each value's complement, so that words always ascend."""

    name = "integers"

    text: IntegerText

    def sort(self, chunk: Loaded, index: int, splitters: Sequence[Splitter]) -> Iterator[Run]:
        keys = np.array([splitter.key for splitter in splitters], np.int64)
        ties_before = np.array([index < splitter.chunk for splitter in splitters], bool)
        for space, count in self._parse(chunk):
            sort_words(space, count, 0)
            words = space.words[: self._distinct(space.words, count, None)].copy()
            cuts = np.where(
                ties_before, words.searchsorted(keys, "right"), words.searchsorted(keys)
            )
            blocks = []
            for partition, ends in enumerate(itertools.pairwise([0, *cuts.tolist(), len(words)])):
                blocks += self._blocks(words[slice(*ends)], partition)
            yield Run(blocks, count)

    def merge(self, runs: Sequence[Iterable[Bytes]], final: bool) -> Iterator[Block]:
        """Takes the least few words of all runs and sorts them, which beats a tree of losers."""
        scratch = Scratch()
        readers = [iter(run) for run in runs]
        current: list[Bytes | None] = [None] * len(runs)
        cursors = np.zeros((len(runs), 2), np.int64)
        capacity = max(_WINDOW, _LEAST_STEP * len(runs))
        space = word_space(2 * capacity, scratch)
        out = scratch.take("text", 2 * capacity * kernels.LONGEST_TEXT, np.uint8)
        previous = None
        while True:
            for run in np.flatnonzero(cursors[:, 0] == cursors[:, 1])[::-1].tolist():
                block = current[run] = next(readers[run], None)
                if block is None:
                    del readers[run], current[run]
                    cursors = np.delete(cursors, run, axis=0)
                else:
                    cursors[run] = block.ctypes.data, block.ctypes.data + len(block)
            if not readers:
                return
            taken = kernels.take_window(cursors.ravel(), capacity // len(readers), space.words)
            sort_words(space, taken, 0)
            greatest = int(space.words[taken - 1])
            count = self._distinct(space.words, taken, previous)
            previous = greatest
            if final:
                size = kernels.print_integers(space.words, count, self._flip, self.text.ending, out)
                yield Block(out[:size], count, size)
            else:
                yield from self._blocks(space.words[:count], 0)

    def _sample_keys(self, sample: Loaded) -> list[int]:
        return [
            word for space, count in self._parse(sample) for word in space.words[:count].tolist()
        ]

    @property
    def _flip(self) -> int:
        return -self.text.descending

    def _parse(self, chunk: Loaded) -> Iterator[tuple[WordSpace, int]]:
        """The chunk's words in input order, a run's worth at a time."""
        self.format.prepare(chunk)
        scratch = Scratch()
        most = min(self.run_records, chunk.size)
        space, count = word_space(most, scratch), 0
        for starts in lines_of(chunk, self.text.ending, min(most, _LINES_AT_ONCE), scratch):
            lines = len(starts) - 1
            if count + lines > most:
                yield space, count
                count = 0
            parsed = kernels.parse_integers(
                chunk.data, starts, lines, self.text.skip_empty, self._flip, space.words[count:]
            )
            if parsed < 0:
                raise UnfitError
            count += parsed
        if count:
            yield space, count

    def _distinct(self, words: Words, count: int, previous: int | None) -> int:
        if not self.format.unique:
            return count
        unlike_first = ~int(words[0])
        return kernels.drop_repeated_words(
            words, count, unlike_first if previous is None else previous
        )

    def _blocks(self, words: Words, partition: int) -> list[Block]:
        """Sorted words as blocks. Only partitions' sizes are used, so the first has them all."""
        values = ~_EDGES if self.text.descending else _EDGES
        at_least = words.searchsorted(values, "right" if self.text.descending else "left")
        if not self.text.descending:
            at_least = len(words) - at_least
        size = int(at_least @ np.diff(_LENGTHS, prepend=0))
        step = max(self.block_size // 8, 1)
        parts = (words[start : start + step] for start in range(0, len(words), step))
        return [
            Block(part.view(np.uint8), len(part), 0 if place else size, partition)
            for place, part in enumerate(parts)
        ]
