"""The bytes that `--concat` joins."""

import re
from collections.abc import Sequence
from functools import partial

from shuttle.errors import InputError, UsageError
from shuttle.sizes import KIB, MIB
from shuttle.storage import Source
from shuttle.storage.store import in_parallel
from shuttle.transfer.outputs import Span

_PARQUET = b"PAR1"


def joined(sources: Sequence[Source], header: int) -> tuple[Span, ...]:
    """All of `sources` in order. The first `header` lines of each are kept only once."""
    filled = [source for source in sources if source.size]
    if len(filled) < 2:
        return tuple(Span(source, 0, source.size) for source in filled or sources[:1])
    _refuse_parquet(filled)
    if not header:
        return tuple(Span(source, 0, source.size) for source in filled)
    spans = []
    ends = in_parallel(partial(_ends, header), filled)
    for place, (source, (head, ends_line)) in enumerate(zip(filled, ends, strict=True)):
        if head.splitlines() != ends[0][0].splitlines():
            raise InputError(
                f"the header of {source.location} differs from that of {filled[0].location}"
            )
        start = len(head) if place else 0
        spans.append(Span(source, start, source.size - start))
        if not ends_line and start < source.size and place + 1 < len(filled):
            newline = b"\r\n" if head.endswith(b"\r\n") else b"\n"
            spans.append(Span(newline, 0, len(newline)))
    return tuple(spans)


def _ends(lines: int, source: Source) -> tuple[bytes, bool]:
    """The first `lines` lines of a file, and whether its last line is ended."""
    for length in (16 * KIB, 4 * MIB):
        start = bytes(source.read(0, length))
        head = re.match(rb"(?:[^\n]*\n){%d}" % lines, start)
        if head or len(start) == source.size:
            return head[0] if head else start, source.read(source.size - 1) == b"\n"
    raise InputError(f"the header of {source.location} does not end within 4 MiB")


def _refuse_parquet(sources: Sequence[Source]) -> None:
    # By both of its ends, as the parts that `--no-concat` made of one Parquet file may be joined.
    named = (each for each in sources if each.location.name.lower().endswith((".parquet", ".parq")))
    suspect = next(named, sources[0])
    if suspect.read_ranges([(0, 4), (max(suspect.size - 4, 0), 4)]) == [_PARQUET] * 2:
        raise UsageError(
            f"{suspect.location} is Parquet, and Parquet files joined end to end cannot be read; "
            "copy the folder without --concat"
        )
