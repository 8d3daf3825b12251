"""What a sorter does: turn chunks into sorted runs, and merge runs back into records."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from shuttle.errors import InputError
from shuttle.kernels.jit import Bytes
from shuttle.sorting.chunks import Loaded
from shuttle.sorting.formats.base import Format


class Splitter(NamedTuple):
    """Where a partition ends. Records with this very key are before it if their chunk is."""

    key: Any
    chunk: int


class Sample(NamedTuple):
    """Some records, in input order, out of `size` bytes. `total` is their number, if known."""

    records: bytes
    size: int
    total: int | None = None


class Block(NamedTuple):
    """Part of a run, which holds `records` that take `size` bytes in the output.

    A merge that dropped `repeats` ends with a block that only says how many, and is in no run.
    """

    data: Bytes
    records: int
    size: int
    partition: int = 0
    repeats: int = 0

    @classmethod
    def dropping(cls, repeats: int) -> Self:
        return cls(np.empty(0, np.uint8), 0, 0, repeats=repeats)


class SortedRun(NamedTuple):
    """The blocks of a run, and how many records went into it.

    Of those it dropped `repeats`, and `left_out` that cannot be among the sorter's `top`.
    The blocks' bytes are new, and whoever takes the run may free them.
    """

    blocks: list[Block]
    records: int
    repeats: int
    left_out: int = 0


class UnfitError(Exception):
    """This sorter cannot hold these records, so the next one must."""


@dataclass(frozen=True)
class Sorter(ABC):
    """`run_size` is about the most bytes in a run, and `block_size` what its blocks aim at.

    With `top`, only so many records are wanted, and none of them is after the key `cutoff`.
    """

    name: ClassVar[str]  # for journals

    format: Format
    run_size: int
    block_size: int
    _: KW_ONLY
    top: int | None = None
    cutoff: bytes | None = None

    def fitted(self, sample: bytes) -> Self:
        """This sorter, reading spellings as `sample` suggests. `UnfitError` if it does not suit."""
        loaded = Loaded.of(sample)
        self._sample_keys(loaded)
        return replace(self, format=self.format.settled(loaded.evidence, final=False))

    def with_cutoff(self, sample: Sample) -> Self:
        """This sorter, with a `cutoff` that `sample` suggests is safely after the `top` records."""
        return self

    def splitters(self, sample: bytes, partitions: int, chunks: int) -> list[Splitter]:
        """Splitters that cut `sample`, which is in input order, into even partitions.

        Equal keys are spread over partitions by which of `chunks` they are in; with 0, never.
        """
        keys = self._sample_keys(Loaded.of(sample)) if partitions > 1 else []
        ranked = sorted(range(len(keys)), key=keys.__getitem__, reverse=self._keys_descend)
        rows = [ranked[len(keys) * i // partitions] for i in range(1, partitions if keys else 0)]
        return [Splitter(keys[row], round(row * chunks / len(keys))) for row in rows]

    @abstractmethod
    def sort(
        self, chunk: Iterable[Loaded], index: int, splitters: Sequence[Splitter]
    ) -> Iterator[SortedRun]:
        """The sorted runs of the chunk at `index`, cut into partitions. The blocks are new."""

    @abstractmethod
    def merge(self, runs: Sequence[Iterable[Bytes]], final: bool) -> Iterator[Block]:
        """Merge runs into output if `final`, else into a run. A block is valid until the next."""

    @abstractmethod
    def _sample_keys(self, sample: Loaded) -> list[Any]: ...

    @property
    def _keys_descend(self) -> bool:
        return False


def first_fit(sorters: Sequence[Sorter], sample: bytes) -> Sorter:
    """The first sorter that suits the sample, or else the last, which takes any records."""
    for sorter in sorters if len(sorters) > 1 or sorters[0].format.is_provisional else ():
        # A sort task will meet any bad record, and can say where it is.
        with contextlib.suppress(UnfitError, InputError):
            return sorter.fitted(sample)
    return sorters[-1]
