"""The files that a copy makes, each as the ranges of sources that fill it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

from shuttle.storage import Location, Source


class Span(NamedTuple):
    """A range of a file, or of bytes that shuttle adds."""

    source: Source | bytes
    offset: int
    length: int


@dataclass(frozen=True)
class Output:
    target: Location
    spans: tuple[Span, ...]

    @classmethod
    def copy_of(cls, source: Source, target: Location) -> Self:
        return cls(target, (Span(source, 0, source.size),))

    @property
    def size(self) -> int:
        return length_of(self.spans)

    @property
    def sources(self) -> list[Source]:
        return [span.source for span in self.spans if isinstance(span.source, Source)]

    @property
    def original(self) -> Source | None:
        """The file that this is an exact copy of, if there is one."""
        sources = self.sources
        return sources[0] if len(self.spans) == 1 and sources[0].size == self.size else None


def length_of(spans: Iterable[Span]) -> int:
    return sum(span.length for span in spans)


def cut(spans: Iterable[Span], size: int) -> Iterator[tuple[Span, ...]]:
    """The same bytes in parts of `size`. Only the last is shorter, and none is empty."""
    part: list[Span] = []
    room = size
    for source, offset, length in spans:
        while step := min(length, room):
            part.append(Span(source, offset, step))
            offset, length, room = offset + step, length - step, room - step
            if not room:
                yield tuple(part)
                part, room = [], size
    if part:
        yield tuple(part)
