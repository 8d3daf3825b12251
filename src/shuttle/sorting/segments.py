"""Cuts rows into segments, and packs those into the files of `--shards` and `--file-size`."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from shuttle.errors import UsageError
from shuttle.sorting.hive import MOST_PARTITIONS, too_many_partitions
from shuttle.sorting.options import MOST_FILES
from shuttle.sorting.output import Output
from shuttle.sorting.writers import OutputBatch, RecordWriter, by_size
from shuttle.storage import Buffer

# Shares of a file's size. A file ends within half a segment of that size, and so within 15%.
_USUAL_SEGMENT, _LARGEST_SEGMENT = 0.2, 0.3


class Segment(NamedTuple):
    """Encoded rows of one folder. They add `size` bytes to a file that has `overhead` anyway."""

    folder: str
    rows: int
    size: int
    overhead: int


class Span(NamedTuple):
    """The segments `first` to `end` of a range, with their rows and bytes."""

    partition: int
    first: int
    end: int
    rows: int
    size: int


def shard_cuts(counts: Sequence[Sequence[tuple[str, int]]], shards: int) -> list[tuple[int, ...]]:
    """For each range, which has `counts` rows in some folders, those at which a shard starts."""
    totals, passed = Counter[str](), Counter[str]()
    for folder, rows in itertools.chain.from_iterable(counts):
        totals[folder] += rows
    _check_count(len(totals), len(totals) * shards)
    cuts = []
    for folders in counts:
        own, row = list[int](), 0
        for folder, rows in (each for each in folders if each[1]):
            first, total = passed[folder], totals[folder]
            later = range(_shard(first, total, shards), _shard(first + rows - 1, total, shards))
            own += sorted({row - first - (-(shard + 1) * total // shards) for shard in later})
            passed[folder], row = first + rows, row + rows
        cuts.append(tuple(own))
    return cuts


def _shard(row: int, total: int, shards: int) -> int:
    return row * shards // total


def cut_segments(
    writer: RecordWriter, folders: Iterable[tuple[str, Iterable[OutputBatch]]], cuts: Sequence[int]
) -> Iterator[tuple[Segment, Buffer]]:
    """Segments that each lie in one folder, and between two of the rows `cuts`."""
    file_size = writer.output.file_size or 1 << 62
    overhead = sum(map(len, writer.file([], last=False)))
    shrinkage = 1.0  # bytes of rows for each of the last segment

    def size() -> float:
        return min(writer.segment_size, _USUAL_SEGMENT * file_size * shrinkage)

    def encoded(folder: str, group: list[OutputBatch]) -> Iterator[tuple[Segment, Buffer]]:
        nonlocal shrinkage
        data, rows = writer.segment(group), sum(len(batch.rows) for batch in group)
        added = max(len(data) - writer.segment_overhead, 1)
        shrinkage = sum(len(batch.rows) * batch.row_size for batch in group) / added
        if added <= _LARGEST_SEGMENT * file_size or rows == 1:
            yield Segment(folder, rows, added, overhead), data
            return
        for _, half in _between([(folder, group)], [rows // 2]):
            yield from encoded(folder, list(half))

    for folder, shard in _between(folders, cuts):
        for group in by_size(shard, size):
            yield from encoded(folder, group)


def _between(
    folders: Iterable[tuple[str, Iterable[OutputBatch]]], cuts: Sequence[int]
) -> Iterator[tuple[str, Iterator[OutputBatch]]]:
    """The batches, in groups that end at the rows `cuts` and where the folder changes."""

    def numbered() -> Iterator[tuple[tuple[int, str], OutputBatch]]:
        row = passed = 0
        for folder, rest in ((folder, each) for folder, own in folders for each in own):
            while len(rest.rows):
                batch, rest = rest.cut(cuts[passed] - row if passed < len(cuts) else len(rest.rows))
                yield (passed, folder), batch
                row += len(batch.rows)
                passed += passed < len(cuts) and row == cuts[passed]

    for (_, folder), group in itertools.groupby(numbered(), lambda pair: pair[0]):
        yield folder, (batch for _, batch in group)


def pack_files(ranges: Sequence[Sequence[Segment]], output: Output) -> list[tuple[str, list[Span]]]:
    """The path of each file and what it joins, given the segments of each range."""
    folders = defaultdict(list)
    for partition, segments in enumerate(ranges):
        for run, segment in enumerate(segments):
            span = Span(partition, run, run + 1, segment.rows, segment.size)
            folders[segment.folder].append((span, segment.overhead))
    files = []
    for folder, own in (folders or {"": []}).items():
        spans = [span for span, _ in own]
        if output.shards:
            groups = _into_shards(spans, output.shards)
        else:
            groups = _into_sizes(spans, output.file_size - (own[0][1] if own else 0))
        names = output.file_names(len(groups))
        files += [(folder + name, _joined(each)) for name, each in zip(names, groups, strict=True)]
        _check_count(len(folders), len(files))
    return files


def _into_shards(spans: Sequence[Span], shards: int) -> list[list[Span]]:
    groups, row, total = [list[Span]() for _ in range(shards)], 0, sum(s.rows for s in spans)
    for span in spans:
        groups[_shard(row, total, shards)].append(span)
        row += span.rows
    return groups


def _into_sizes(spans: Sequence[Span], size: int) -> list[list[Span]]:
    groups, filled = [list[Span]()], 0
    for span in spans:
        if filled and filled + span.size / 2 > size:
            groups.append([])
            filled = 0
        groups[-1].append(span)
        filled += span.size
    return groups


def _joined(spans: Sequence[Span]) -> list[Span]:
    """One span for each range."""
    joined = []
    for partition, group in itertools.groupby(spans, lambda span: span.partition):
        own = list(group)
        rows, size = sum(span.rows for span in own), sum(span.size for span in own)
        joined.append(Span(partition, own[0].first, own[-1].end, rows, size))
    return joined


def _check_count(folders: int, files: int) -> None:
    if folders > MOST_PARTITIONS:
        raise too_many_partitions()
    if files > MOST_FILES:
        raise UsageError(
            f"the output would have more than the limit of {MOST_FILES:,} files; give a larger "
            "--file-size or fewer --shards"
        )
