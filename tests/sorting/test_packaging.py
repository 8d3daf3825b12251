"""Compressed inputs and outputs, and folders of parts."""

import bz2
import gzip
import itertools
import lzma
import resource
import struct
import zlib

import pyarrow as pa
import pytest

import shuttle
from shuttle.errors import InputError, ShuttleError, UsageError
from shuttle.session.cluster import Cluster
from shuttle.sorting import compression
from tests.sorting.support import in_order, random_lines, run_sort

TEXT = random_lines(5000)
CHUNKED = pytest.mark.parametrize("chunk_size", [None, "20K"])


def by_arrow(codec):
    """Arrow's codecs, as a witness that is not the library under test."""
    return (
        lambda data: pa.compress(data, codec, asbytes=True),
        lambda data: pa.input_stream(pa.py_buffer(data), compression=codec).read(),
    )


CODECS = {
    "gz": (gzip.compress, gzip.decompress),
    "BZ2": (bz2.compress, bz2.decompress),
    "xz": (lzma.compress, lzma.decompress),
    "zst": by_arrow("zstd"),
    "lz4": by_arrow("lz4"),
}


@CHUNKED
@pytest.mark.parametrize("extension", CODECS)
def test_all_members_are_read_and_the_output_is_compressed_by_its_name(
    write, tmp_path, monkeypatch, extension, chunk_size
):
    monkeypatch.setattr(compression, "_MEMBER", 1)
    compress, decompress = CODECS[extension]
    path = write(compress(TEXT[:777]) + compress(b"") + compress(TEXT[777:]), f"in.{extension}")
    shuttle.sort(path, path, chunk_size=chunk_size)
    assert decompress(path.read_bytes()) == in_order(TEXT)
    shuttle.sort(write(""), path)
    assert path.stat().st_size and decompress(path.read_bytes()) == b""


@pytest.mark.parametrize("extension", CODECS)
def test_a_file_that_is_cut_short_or_not_compressed_is_an_error(sort, write, temp_dir, extension):
    whole = CODECS[extension][0](TEXT)
    for content in (whole[:-3], whole[:100], whole + whole[:100], whole + b"?" + whole[1:], TEXT):
        with pytest.raises(InputError, match=f"bad.{extension} is cut short, damaged or not"):
            sort(write(content, f"bad.{extension}"))
    assert not list(temp_dir.iterdir())


def test_padding_between_xz_streams_hides_nothing(sort, write):
    padded = lzma.compress(b"b\n" * 1_000_000) + bytes(8) + lzma.compress(b"a\n") + bytes(4)
    assert sort(write(padded, "in.xz")) == b"a\n" + b"b\n" * 1_000_000


def test_bgzf_is_read_to_its_end(sort, write):
    def block(data):
        body = zlib.compress(data, wbits=-15)
        head = b"\x1f\x8b\x08\x04\0\0\0\0\0\xff\x06\0BC\x02\0" + struct.pack("<H", len(body) + 25)
        return head + body + struct.pack("<II", zlib.crc32(data), len(data))

    blocks = [block(TEXT[at : at + 5000]) for at in range(0, len(TEXT) + 5000, 5000)]
    assert sort(write(b"".join(blocks), "in.bgz")) == in_order(TEXT)
    for name, cut in ("in.bgz", blocks[:-1]), ("in.gz", blocks + blocks[:2]):
        with pytest.raises(InputError, match=f"{name} is cut short: it lacks the empty block"):
            sort(write(b"".join(cut), name))


@pytest.mark.parametrize("name", ["out.gz", "out.bgz"])
def test_gzip_is_about_as_small_as_at_its_usual_level(write, tmp_path, name):
    log = b"".join(
        b"GET /items/%d 200 from host-%d\n" % (n * n % 997, n % 89) for n in range(40_000)
    )
    for text in (log, random_lines(5000) * (len(log) // len(TEXT) + 1)):
        shuttle.compact(write(text), out := tmp_path / name, parallel=1, chunk_size="4M")
        assert gzip.decompress(out.read_bytes()) == text
        assert name == "out.bgz" or out.stat().st_size < 1.1 * len(gzip.compress(text, 6))


def test_more_compressed_files_than_can_be_open_keep_their_order_and_format(write, tmp_path):
    for n in range(300):
        write(gzip.compress(b"k,n\n%d,%d" % (n % 2, n)), f"in/{n}.CSV.gz")

    def few_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))

    done = run_sort(tmp_path / "in", "--by", "k", preexec_fn=few_files)
    expected = [b"%d,%d\n" % (n % 2, n) for n in (*range(0, 300, 2), *range(1, 300, 2))]
    assert done.stdout == b"k,n\n" + b"".join(expected)


def test_a_job_on_copied_input_cannot_be_resumed(sort, write):
    with pytest.raises(UsageError, match="lasts only as long as this command"):
        sort(write(gzip.compress(TEXT), "in.gz"), footer=1, resume=True)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("name", ["out", "out.csv.gz"])
def test_parts_are_ordered_whole_files_that_share_no_key(
    write, tmp_path, monkeypatch, streamed, name
):
    monkeypatch.setattr(Cluster, "sees", lambda *_: not streamed)
    rows = [f"{n * 7 % 11},{n}\n" for n in range(5000)]
    path = write("k,n\n" + "".join(rows), "in.csv")
    shuttle.sort(path, tmp_path / name, by="k", parts=True, chunk_size="2K", parallel=2)
    files = sorted((tmp_path / name).glob("part-*"))
    assert [file.name for file in files[:2]] == [f"part-0000{n}.csv{name[7:]}" for n in (0, 1)]
    parts = [(gzip.open if name[7:] else open)(file, "rt").readlines() for file in files]
    assert {part.pop(0) for part in parts} == {"k,n\n"}
    assert list(itertools.chain(*parts)) == sorted(rows, key=lambda row: int(row.split(",")[0]))
    assert sum(len({row.split(",")[0] for row in part}) for part in parts) == 11
    assert shuttle.sort(tmp_path / name, by="k", check=True).records == 5000


def test_parts_never_mix_with_what_is_there_and_a_failure_leaves_none(write, tmp_path):
    old = write("old", "out/part-00009")
    with pytest.raises(ShuttleError, match="out"):
        shuttle.sort(write(TEXT), old.parent, parts=True)
    assert list(old.parent.iterdir()) == [old]
    with pytest.raises(InputError):
        shuttle.sort(write("1 x"), tmp_path / "new", format="numbers", parts=True, merge=True)
    assert not list(tmp_path.glob("*new*"))
