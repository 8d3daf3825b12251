"""Frames to blocks and back."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from shuttle.dataframe import buffers, kernels
from shuttle.dataframe.columns import codec_for
from shuttle.dataframe.kernels import HEADER, WORD, Places
from shuttle.kernels.jit import Bytes, Words
from shuttle.shuffle.blocks import Buffer, checksum
from shuttle.sizes import KIB, MIB

# A piece should stay in the cache while it is scattered, checksummed and written; but each piece
# adds a block to every partition, and small blocks are slow to read.
_PIECE = 8 * MIB
_SMALLEST_BLOCK = 32 * KIB
_LARGEST_PIECE = 64 * MIB


class FrameBlocks(NamedTuple):
    """Some rows of a frame: `rows[p]` of them are in the block `data[edges[p] : edges[p + 1]]`."""

    data: Bytes
    edges: Words
    rows: Words


class RowBlocks(NamedTuple):
    """Blocks that begin at `starts` in `data`."""

    data: Bytes
    starts: Words

    @property
    def rows(self) -> Words:
        return self.data.view(np.int64)[self.starts // WORD]

    @property
    def schemas(self) -> Words:
        return self.data.view(np.int64)[self.starts // WORD + 1]


def template_of(frame: Any, keep_index: bool) -> Any:
    """All of `frame` but its rows."""
    template = frame.iloc[np.empty(0, np.intp)]
    if not keep_index:
        template.index = pd.RangeIndex(0)
    elif isinstance(template.index, pd.MultiIndex):
        template.index = template.index.remove_unused_levels()
    elif isinstance(template.index, pd.RangeIndex):  # which in a template stands for no index
        template.index = pd.Index([], np.int64, name=template.index.name)
    return template


def schema_id(pickled: Buffer) -> int:
    return checksum(pickled) >> 1


class Schema:
    """Reads the blocks of frames like `template`."""

    def __init__(self, template: Any) -> None:
        self.template = template
        self.has_index = not isinstance(template.index, pd.RangeIndex)
        samples = _columns(template, self.has_index)
        self._dtypes = [sample.dtype for sample in samples]
        self._codecs = [codec_for(sample) for sample in samples]

    def is_like(self, other: "Schema") -> bool:
        """Whether it can read the blocks of `other` too."""
        return (
            type(self.template.index) is type(other.template.index)
            and self.template.index.names == other.template.index.names
            and self.template.columns.identical(other.template.columns)
            and all(map(_same_dtype, self._dtypes, other._dtypes))
        )

    def unpack(self, rows: int, batches: Iterable[RowBlocks]) -> Any:
        """The frame whose `rows` rows are in `batches`."""
        template, index = self.template, self.template.index
        builders = [codec.builder(rows) for codec in self._codecs]
        for batch in batches:
            at, counts = batch.starts + HEADER, batch.rows
            for builder in builders:
                builder.add(batch.data, at, counts)
        arrays = [builder.finish() for builder in builders]
        width = len(template.columns)
        levels = [pd.Index(a, a.dtype, copy=False, tupleize_cols=False) for a in arrays[width:]]
        if isinstance(index, pd.MultiIndex):
            index = pd.MultiIndex.from_arrays(levels, names=index.names)
        else:
            index = levels[0].rename(index.name) if self.has_index else pd.RangeIndex(rows)
        frame = buffers.frame_of(arrays[:width], index, template.columns.copy())
        if type(template) is not pd.DataFrame:
            frame = template._constructor(frame)
        return frame.__finalize__(template)


def _same_dtype(one: Any, other: Any) -> bool:
    if type(one) is not type(other) or one != other:
        return False
    # pandas calls unordered categories equal in any order, but their codes then differ.
    return not isinstance(one, pd.CategoricalDtype) or one.categories.identical(other.categories)


def pack(
    frame: Any, keep_index: bool, id: int, places: Places, partitions: int, note: bytes = b""
) -> Iterator[FrameBlocks]:
    """Each row of `frame`, in a block of the partition in `places`, in the order they came.

    `id` is that of its schema. The first piece also has `note`, as the block of one more partition.
    """
    columns = _columns(frame, keep_index)
    codecs = [codec_for(column) for column in columns]
    size = min(max(_PIECE, partitions * _SMALLEST_BLOCK), _LARGEST_PIECE)
    pieces = max(1, -(-sum(column.nbytes for column in columns) // size))
    step = max(1, -(-len(frame) // pieces))
    for start in range(0, len(frame), step):
        extra = np.frombuffer(b"" if start else note, np.uint8)
        some = kernels.frozen(places[start : start + step])
        rows = np.zeros(partitions, np.int64)
        kernels.count_rows(some, rows)
        lanes = [
            lane
            for codec, column in zip(codecs, columns, strict=True)
            for lane in codec.pack(column[start : start + step], some, rows)
        ]
        present = rows > 0
        edges = np.zeros(partitions + 1, np.int64)
        np.cumsum(sum((lane.sizes for lane in lanes), HEADER * present), out=edges[1:])
        data = buffers.empty(edges[-1] + len(extra))
        data[edges[-1] :] = extra
        blocks = data[: edges[-1]]
        words, headers = blocks.view(np.int64), edges[:-1][present] // WORD
        at = edges[:-1] + HEADER * present
        for lane in lanes:
            words[(at + lane.sizes)[lane.sizes > 0] // WORD - 1] = 0  # no stale bytes as padding
            lane.fill(blocks, at)
        words[headers], words[headers + 1] = rows[present], id
        yield FrameBlocks(data, np.append(edges, len(data)), np.append(rows, 0))


def _columns(frame: Any, keep_index: bool) -> list[Any]:
    """The arrays of the columns, and then of the index's levels."""
    columns = [column for _, column in frame.items()]
    if keep_index:
        columns += (frame.index.get_level_values(i) for i in range(frame.index.nlevels))
    return [buffers.array_of(column) for column in columns]
