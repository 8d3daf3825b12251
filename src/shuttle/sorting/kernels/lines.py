"""Finding where lines and white-space separated tokens start."""

from shuttle.kernels.intrinsics import (
    choose,
    count_ones,
    get,
    matches64,
    minus,
    put,
    trailing_zeros,
)
from shuttle.kernels.jit import Bytes, Offsets, kernel

SPACE, _PLUS, _MINUS, _ZERO = b" +-0"


@kernel
def find_lines(data: Bytes, start: int, end: int, ending: int, starts: Offsets, most: int) -> int:
    """Find up to `most` lines in `data[start:end]`. Returns how many.

    Line i is `data[starts[i]:starts[i + 1]]`, its `ending` byte included. Both arrays have slack.
    """
    put(starts, 0, start)
    count = 0
    while start < end and count < most:
        endings = matches64(data, start, ending)
        if end - start < 64:
            endings &= minus(1 << end - start, 1)
        found = count + count_ones(endings)
        # Four at a time, needed or not: a loop as long as the matches is mispredicted.
        while True:
            for i in range(1, 5):
                put(starts, count + i, start + trailing_zeros(endings) + 1)
                endings &= minus(endings, 1)
            count += 4
            if not endings:
                break
        count = found
        start += 64
    return min(count, most)


@kernel
def blank_to_spaces(data: Bytes, end: int) -> None:
    """Turn tabs, line ends and the other white space of `data[:end]` into spaces."""
    for i in range(end):
        byte = get(data, i)
        put(data, i, choose((byte >= 9) & (byte <= 13), SPACE, byte))


@kernel
def find_integer_tokens(data: Bytes, starts: Offsets, begins: Offsets, ends: Offsets) -> int:
    """Note where each token that isn't empty begins, after any `+`, and ends. Returns how many.

    If token i is no integer, returns `~i` instead.
    """
    count = 0
    for row in range(len(starts) - 1):
        start, end = get(starts, row), get(starts, row + 1) - 1
        if start == end:
            continue
        sign = get(data, start)
        digits = start + ((sign == _PLUS) | (sign == _MINUS))
        wrong = digits == end
        for i in range(digits, end):
            wrong |= (get(data, i) < _ZERO) | (get(data, i) > _ZERO + 9)
        if wrong:
            return ~row
        put(begins, count, start + (sign == _PLUS))
        put(ends, count, end)
        count += 1
    return count
