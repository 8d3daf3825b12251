"""The merge kernel: a tree of losers over offset-value codes.

Each loser in the tree has a code: where it first differs from the entry that beat it, in words of
six bytes, and its word there. Codes on one path all refer to the last winner, so one comparison
of integers settles a match, however long a prefix the keys share. Only equal codes touch the keys.
"""

from typing import NamedTuple

import numpy as np

from shuttle.kernels.intrinsics import bytes_at, choose, copy, divide, get, prefetch, put
from shuttle.kernels.jit import Bytes, Offsets, Words, inline, kernel
from shuttle.sorting.kernels.entries import (
    LONG_HEADER,
    PADDING,
    compare,
    copy_over,
    leading_word,
    read_header,
    shared_length,
)
from shuttle.sorting.kernels.sort import GREATEST

# What `merge_entries` returns, when it does not name a run that needs its next block.
FULL, CUT, DONE = -1, -2, -3
# The numbers in `MergeState.progress`.
_RUN, _BASE, _LAST, FILLED, _RECORDS, _RECORD_BYTES, REPEATS = range(7)

_WIDTH = 6
_WORD_BITS = 8 * _WIDTH + 3
_DEEPEST = 4000  # from this many words on, all entries get one code and compare in full
_EQUAL = 0
_EXHAUSTED = GREATEST


class MergeState(NamedTuple):
    """A merge between two calls of the kernel.

    `tree` holds (code, run) for each inner node, `cursors` the (address of the next entry, end of
    the block) for each run. In `progress`, _RUN won last, _BASE is the address of the entry that
    the codes refer to, and _LAST that of the entry taken last. The rest count what is in `out`,
    and the repeats that were left out of it. With `by_prefix`, an entry repeats the last if they
    start alike for as many bytes as the one after its span says.
    """

    tree: Words
    cursors: Offsets
    progress: Offsets
    descending: bool
    unique: bool
    keep_keys: bool
    by_prefix: bool


def start_merge(
    runs: int, descending: bool, unique: bool, keep_keys: bool, by_prefix: bool
) -> MergeState:
    """A tree of negative codes: they win first, and so ask for each run's first block."""
    leaves = 1 << (runs - 1).bit_length()
    tree = np.zeros((leaves, 2), np.int64)
    for level in range(leaves.bit_length() - 1):
        step = leaves >> level
        tree[1 << level : 2 << level, 1] = np.arange(step // 2, leaves, step)
    tree[:, 0] = tree[:, 1] - leaves
    cursors = np.zeros((leaves, 2), np.int64)
    cursors[runs:, 1] = -1
    progress = np.zeros(7, np.int64)
    return MergeState(
        tree.ravel(), cursors.ravel(), progress, descending, unique, keep_keys, by_prefix
    )


@inline
def _key_at(address: int) -> tuple[Bytes, int]:
    header, _, span, _ = read_header(bytes_at(address, LONG_HEADER))
    return bytes_at(address + header, span + PADDING), span


@inline
def _code(depth: int, word: int) -> int:
    return (_DEEPEST + 1 - depth) << _WORD_BITS | word if depth < _DEEPEST else 1


@inline
def _match(address: int, other: int, depth: int, flip: int) -> tuple[int, int]:
    """Compare two entries that share `depth` words. Returns their order and the later's code."""
    key, span = _key_at(address)
    other_key, other_span = _key_at(other)
    known = min(_WIDTH * depth, span)
    shared = known + shared_length(key, known, other_key, known, min(span, other_span) - known)
    depth = divide(shared, _WIDTH)
    at = _WIDTH * depth
    word = leading_word(key, at, span - at, _WIDTH) ^ flip
    other_word = leading_word(other_key, at, other_span - at, _WIDTH) ^ flip
    code = choose(word == other_word, _EQUAL, _code(depth, max(word, other_word)))
    return word - other_word, code


@inline
def _replay(state: MergeState, code: int, run: int, flip: int) -> tuple[int, int]:
    """Play a run's next entry from its leaf to the root. Returns the winner's code and run."""
    tree, cursors = state.tree, state.cursors
    node = ((len(tree) >> 1) + run) >> 1
    while node:
        rival_code, rival = get(tree, 2 * node), get(tree, 2 * node + 1)
        if rival_code != code:
            beaten = rival_code < code
            put(tree, 2 * node, max(code, rival_code))
            put(tree, 2 * node + 1, choose(beaten, run, rival))
            code, run = min(code, rival_code), choose(beaten, rival, run)
        else:
            order = 0
            if _EQUAL < code < _EXHAUSTED:
                depth = min(_DEEPEST + 2 - (code >> _WORD_BITS), _DEEPEST)
                order, later = _match(get(cursors, 2 * run), get(cursors, 2 * rival), depth, flip)
                put(tree, 2 * node, later)
            beaten = choose(order, order, run - rival) > 0
            put(tree, 2 * node + 1, choose(beaten, run, rival))
            run = choose(beaten, rival, run)
        node >>= 1
    return code, run


@inline
def _save(address: int, saved: Bytes, position: int) -> int:
    """Copy an entry's key out of a block that is about to go. Returns its new address."""
    home = np.int64(saved.ctypes.data) + position
    if address and address != home:
        header, _, span, _ = read_header(bytes_at(address, LONG_HEADER))
        copy(saved, position, bytes_at(address, header + span), 0, header + span)
    return int(home) if address else 0


@kernel
def merge_entries(
    state: MergeState, block: int, length: int, saved: Bytes, out: Bytes, limit: int, most: int
) -> int:
    """Append entries to `out` in order, equal ones by run, until it is FULL.

    It is full when it holds `limit` bytes or `most` records.
    When a run's block is used up, returns that run. The next call brings the address and length
    of its next block, or length 0 at the run's end, and keeps it alive. Each half of `saved`, and
    `out` beyond `limit`, has room for any block so far; a `saved` that was outgrown stays alive.

    An entry with a key but no record is a splitter: it is not written, and the call returns CUT.
    An entry that is out of order in its run is taken at once, which is what GNU's merge does.
    """
    cursors, progress = state.cursors, state.progress
    run, base, last = get(progress, _RUN), get(progress, _BASE), get(progress, _LAST)
    filled, records = get(progress, FILLED), get(progress, _RECORDS)
    record_bytes = get(progress, _RECORD_BYTES)
    flip = (1 << _WORD_BITS) - 1 if state.descending else 0
    if get(cursors, 2 * run + 1) == 0:
        put(cursors, 2 * run, block)
        put(cursors, 2 * run + 1, block + length - PADDING if length else -1)

    outcome = FULL
    while filled < limit and records < most:
        address, end = get(cursors, 2 * run), get(cursors, 2 * run + 1)
        order, code = 1, _EXHAUSTED
        if address < end:
            if base:
                order, code = _match(address, base, 0, flip)
            else:
                key, span = _key_at(address)
                code = _code(0, leading_word(key, 0, span, _WIDTH) ^ flip)
        elif end >= 0:
            base, last = _save(base, saved, 0), _save(last, saved, len(saved) >> 1)
            put(cursors, 2 * run + 1, 0)
            outcome = run
            break
        if order > 0:
            code, run = _replay(state, code, run, flip)
            if code == _EXHAUSTED:
                outcome = DONE
                break
            if code < 0:
                continue
            base = address = get(cursors, 2 * run)

        header, size, span, key_length = read_header(bytes_at(address, LONG_HEADER))
        entry = bytes_at(address, header + size + PADDING)
        put(cursors, 2 * run, address + header + size)
        prefetch(entry, header + size + 128)
        prefetch(entry, header + size + 192)
        if size == key_length:
            outcome = CUT
            break
        repeated = False
        if state.unique and last:
            key, last_span = _key_at(last)
            if state.by_prefix:
                span = get(entry, header + span)
                last_span = min(last_span, span)
            repeated = not compare(entry, header, span, key, 0, last_span)
        last = address
        if not repeated:
            skipped = 0 if state.keep_keys else header + key_length
            copy_over(out, filled, entry, skipped, header + size - skipped)
            filled += header + size - skipped
            records += 1
            record_bytes += size - key_length
        else:
            put(progress, REPEATS, get(progress, REPEATS) + 1)

    put(progress, _RUN, run)
    put(progress, _BASE, base)
    put(progress, _LAST, last)
    put(progress, FILLED, filled)
    put(progress, _RECORDS, records)
    put(progress, _RECORD_BYTES, record_bytes)
    return outcome
