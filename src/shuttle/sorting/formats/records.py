"""Binary records of one size, ordered by their first bytes, as in the Sort Benchmark."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from shuttle.errors import InputError
from shuttle.sorting.chunks import Framing, Loaded
from shuttle.sorting.formats.base import Format, bare_entries
from shuttle.sorting.inputs import Input
from shuttle.sorting.kernels.entries import Entries
from shuttle.sorting.kernels.scratch import Scratch


@dataclass(frozen=True, kw_only=True)
class Records(Format):
    record_size: int
    key_size: int

    @property
    def framing(self) -> Framing:
        return Framing(size=self.record_size)

    def take_header(self, inputs: Sequence[Input]) -> tuple[bytes, list[Input]]:
        for each in inputs:
            if extra := each.size % self.record_size:
                raise InputError(
                    f"{each.name}: the record at offset {each.size - extra} has {extra} bytes, "
                    f"not {self.record_size}; is the file cut short, or --record-size wrong?"
                )
        return super().take_header(inputs)

    def entries(self, chunk: Loaded, most: int, scratch: Scratch) -> Iterator[Entries]:
        step = most * self.record_size
        for start in range(0, chunk.size, step):
            starts = np.arange(start, min(start + step, chunk.size) + 1, self.record_size)
            yield bare_entries(chunk.data, starts, 0, self.key_size, self.descending, scratch)
