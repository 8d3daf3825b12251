"""The decompressor of large gzip members, beside zlib."""

import gzip
import io
import random
import zlib

import pytest

from shuttle.errors import InputError
from shuttle.sizes import GIB
from shuttle.sorting import compression
from shuttle.sorting.inflating import Inflater
from tests.sorting.support import random_lines

STRATEGIES = [zlib.Z_DEFAULT_STRATEGY, zlib.Z_FIXED, zlib.Z_RLE, zlib.Z_HUFFMAN_ONLY]


@pytest.fixture(autouse=True)
def every_member_is_large(monkeypatch):
    monkeypatch.setattr(compression, "_LARGE_MEMBER", 0)


def content(rng):
    """Text, noise, runs of each short period, and bytes so uneven that their codes are longest."""
    uneven = rng.choices(range(40), [1.6**-n for n in range(40)], k=30_000)
    parts = [random_lines(500), rng.randbytes(rng.choice([9, 70_000])), bytes(uneven)]
    parts += (rng.randbytes(period) * rng.randrange(200) for period in range(1, 40))
    return b"".join(rng.choices(parts, k=rng.randrange(30)))


def packed(rng, data):
    level, memory = rng.randrange(10), rng.randrange(1, 10)
    stream = zlib.compressobj(level, wbits=31, memLevel=memory, strategy=rng.choice(STRATEGIES))
    cut = rng.randrange(len(data) + 1)
    first = stream.compress(data[:cut]) + stream.flush(zlib.Z_SYNC_FLUSH)
    return first + stream.compress(data[cut:]) + stream.flush()


def unpacked(file, step):
    steps = [file[:20], *(file[at : at + step] for at in range(20, len(file), step))]
    blocks = compression.CODECS[".gz"].members(steps, "in.gz", GIB)
    return b"".join(bytes(each) for each in blocks if not isinstance(each, int))


def test_it_gives_what_zlib_took_wherever_the_input_is_cut():
    for rng in map(random.Random, range(60)):
        members = [content(rng), b"", content(rng)]
        file = b"".join(packed(rng, each) for each in members)
        assert Inflater.of(file)
        step = rng.choice([1 + len(file) // 300, 5000, 1 << 20])
        assert unpacked(file + bytes(rng.randrange(3)), step) == b"".join(members)


def test_matches_reach_back_over_the_blocks_that_it_gives():
    data = random.Random(0).randbytes(32_000) * 120
    with gzip.GzipFile("named", "wb", fileobj=(file := io.BytesIO())) as named:
        named.write(data)
    assert Inflater.of(file.getvalue()[:20])
    assert unpacked(file.getvalue(), 1 << 20) == data


def test_damage_is_an_error_unless_it_changes_nothing():
    data, refused = random_lines(300), 0
    for rng in map(random.Random, range(1000)):
        file = bytearray(packed(rng, data))
        with pytest.raises(InputError, match="is cut short"):
            unpacked(file[: -rng.choice([1, 8, 9, len(file) // 2])], 4000)
        at = rng.choice([rng.randrange(10, 60), rng.randrange(10, len(file)), -8, -1])
        file[at] ^= 1 << rng.randrange(8)
        try:
            assert unpacked(file, 4000) == data
        except InputError as error:
            assert "outside an array" not in str(error)
            refused += 1
    assert refused > 900


@pytest.mark.parametrize("code", ["11000110", "11000111", "0000001" + "11110", "0000001" + "11111"])
def test_a_fixed_code_that_stands_for_nothing_is_an_error(code):
    """The bits of a length's code would also do as a distance, after this many literals."""
    bits = "110" + "10010001" * 9000 + code
    file = gzip.compress(b"")[:10] + int(bits[::-1], 2).to_bytes(9100, "little")
    with pytest.raises(InputError, match="stands for nothing"):
        unpacked(file, 1 << 20)
