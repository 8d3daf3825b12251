"""Runs every kernel of this package once, on a tiny frame."""

import numpy as np
import pandas as pd

from shuttle.dataframe import blocks, hashing, kernels, ordering, pairing, placement


def compile_kernels() -> None:
    numbers = {kind: np.arange(8, dtype=kind) for kind in ("i1", "i2", "i4", "i8", "f4", "f8")}
    frame = pd.DataFrame({**numbers, "text": list("abcdefgh")}).astype({"text": "string[pyarrow]"})
    hashes = hashing.hash_rows([frame["i8"]], [frame["i8"].dtype])
    for name in numbers:
        placement.search_keys(frame[name], frame[name][::3].tolist())
    (piece,) = blocks.pack(frame, False, 0, hashing.partitions_of(hashes, 1), 1)
    schema = blocks.Schema(blocks.template_of(frame, keep_index=False))
    schema.unpack(len(frame), [blocks.RowBlocks(piece.data, piece.edges[:1])])
    marks, bits = kernels.frozen(hashes.view(np.uint32)), np.zeros(1, np.int64)
    kernels.set_bits(marks, bits)
    kernels.rows_with_bits(kernels.frozen(hashes), bits, np.empty(len(marks), np.int64))
    ordering.stable_order(frame["i8"])
    options = {"how": "inner", "indicator": False, "suffixes": ("", "_right")}
    pairing.join_on_integers(frame, pd.concat([frame, frame]), options, (["i8"], ["i8"]))
