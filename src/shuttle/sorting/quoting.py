"""Cutting delimited text at the ends of rows, where a quoted field may hold line breaks.

After any line break, a file is either inside quotes or outside. So each chunk's lines are surveyed
for both cases, in parallel, and one quick pass over the surveys then finds which case holds.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from shuttle.sizes import format_size
from shuttle.sorting.chunks import LARGEST_RECORD, Chunk, Framing, Slice, split
from shuttle.sorting.inputs import Input, RecordError
from shuttle.sorting.kernels.csv import Dialect, follow_quotes

UNCLOSED = "this quote is never closed; if quotes are plain text in this file, sort it with -t"


class Course(NamedTuple):
    """The offsets where a slice's first row starts and its last quoted field opens, if any do."""

    first_row: int | None
    opened: int | None
    ends_inside: bool


Survey = list[tuple[Course, Course]]


def survey(framing: Framing, chunk: Chunk) -> Survey:
    """For each slice, how it runs if its first line starts outside quotes, and inside."""
    assert framing.delimiter is not None
    dialect = Dialect(framing.delimiter, framing.endings[0])

    def courses(part: Slice) -> tuple[Course, Course]:
        lines = Chunk((part,)).load(framing)

        def follow(inside: int) -> Course:
            *places, ends_inside = follow_quotes(lines.data, lines.size, dialect, inside)
            offsets = [lines.locate(at)[1] if 0 <= at < lines.size else None for at in places]
            return Course(offsets[0], offsets[1], ends_inside)

        outside = follow(0)
        return outside, follow(-1) if part.start > part.input.start else outside

    return [courses(part) for part in chunk.slices]


def align(chunks: Sequence[Chunk], surveys: Iterable[Survey]) -> list[Chunk]:
    """The chunks with their edges moved to where rows start. Those with no row are left out."""
    aligned: list[list[Slice]] = []
    last: list[Slice] = []  # the slices that end with the one that is still growing
    inside, opened = False, 0
    for chunk, courses in zip(chunks, surveys, strict=True):
        aligned.append([])
        for part, both in zip(chunk.slices, courses, strict=True):
            file = part.input
            first_row, opens, inside = both[inside]
            opened = opened if opens is None else opens
            if first_row is not None:
                if part.start > file.start:
                    last[-1] = Slice(file, last[-1].start, first_row, exact=True)
                last = aligned[-1]
                last.append(Slice(file, first_row, file.source.size, exact=True))
            if inside and part.end == file.source.size:
                raise RecordError(file.name, opened, UNCLOSED)
            if inside and part.end - opened > LARGEST_RECORD:
                limit = format_size(LARGEST_RECORD)
                raise RecordError(file.name, opened, f"this quote is not closed within {limit}")
    return [Chunk(tuple(slices)) for slices in aligned if slices]


def whole_chunks(inputs: Sequence[Input], framing: Framing, size: int) -> Iterator[Chunk]:
    """Chunks that are ready to load, surveyed by this thread if need be."""
    if framing.delimiter is None:
        return split(inputs, framing, size)
    chunks = list(split(inputs, framing, size))
    return iter(align(chunks, (survey(framing, chunk) for chunk in chunks)))
