"""Compressed inputs and outputs, known by their extensions."""

import posixpath
import re
import struct
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from typing import Any

from shuttle.cancel import checkpoint
from shuttle.errors import InputError, ShuttleError
from shuttle.sizes import KIB, MIB
from shuttle.storage import Buffer, Source
from shuttle.storage.prefetch import ahead
from shuttle.storage.store import as_bytes
from shuttle.system import ZSTD_MODULE

_MEMBER = 4 * MIB  # large enough to compress as well as one stream would
_INPUT = 128 * KIB  # for a decompressor at a time: it copies what follows the end of a member
_SEARCH = 256 * KIB, 8 * MIB
_LONGEST_MAGIC = 10
_LARGE_FILE, _LARGE_MEMBER = MIB, 128 * KIB  # packed; a member is judged by the one before
_PROBE = 64 * KIB
_QUICK_LEVELS, _USUAL_LEVEL = (1, 4, 5), 6  # of libdeflate
_QUICK_GROWTH = 1.06
_BGZF_BLOCK = 0xFF00  # so that a member is under 64 KiB even if it does not shrink
_BGZF_HEADER = bytes.fromhex("1f8b08040000000000ff060042430200")
_BGZF_START = re.compile(rb"\x1f\x8b\x08\x04.{8}BC\x02\0", re.DOTALL)


@dataclass(frozen=True)
class Codec:
    """A file is members, or frames, end to end. Each starts with the pattern `magic`.

    `compress` and `decompressor` take the library `module`, which is imported when it is needed,
    unless another is the `compressing_module`.
    If it is `padded`, zero bytes may follow a member. `large_decompressor` takes a member's first
    bytes, and may give one that is quicker but slow to start.
    """

    name: str
    module: str
    magic: bytes
    compress: Callable[[Any, bytearray], bytes]
    decompressor: Callable[[Any], Any]
    padded: bool = False
    end_mark: bytes = b""
    compressing_module: str = ""
    large_decompressor: Callable[[Any], Any] = lambda _: None

    def read(self, packed: Iterable[Buffer], name: str) -> Iterator[bytes]:
        """The content of all members, in blocks of up to 1 MiB."""
        return (each for each in self.members(packed, name) if isinstance(each, bytes))

    def members(self, packed: Iterable[Buffer], name: str, size: int = 0) -> Iterator[bytes | int]:
        """As `read`, with the offset in `packed` of each member before its content.

        Given the `size` of the file, a block may be a view that is valid only until the next.
        The libraries' own `open` gives no offsets, and some stop silently at a damaged member.
        """
        new = partial(self.decompressor, import_module(self.module))
        views = map(as_bytes, packed)
        steps = (view[at : at + _INPUT] for view in views for at in range(0, len(view), _INPUT))
        member, taken, start = None, 0, -_LARGE_MEMBER
        header, is_empty = b"", True  # of the last member
        try:
            for step in steps:
                data: bytes | memoryview = step
                taken += len(step)
                while data or (member and not member.needs_input):
                    if member is None:
                        if self.padded and not data[0] and taken > len(data):
                            data = bytes(data).lstrip(b"\0")
                            continue
                        last, start = start, taken - len(data)
                        yield start
                        is_large = size >= _LARGE_FILE and start - last >= _LARGE_MEMBER
                        member = (is_large and self.large_decompressor(data)) or new()
                        header, is_empty = b"", True
                    header += data[: len(_BGZF_HEADER) - len(header)]
                    if content := member.decompress(data, MIB):
                        is_empty = False
                        yield content
                    member, data = (
                        (None, member.unused_data or b"") if member.eof else (member, b"")
                    )
            if member:
                raise EOFError("it ends in the middle of a stream")
            if _BGZF_START.match(header) and not is_empty:
                raise InputError(
                    f"{name} is cut short: it lacks the empty block that ends BGZF; if its writer "
                    "leaves that out, pipe it in through: gzip -dc"
                )
        except ShuttleError:
            raise
        except Exception as error:  # each library has errors of its own
            if "requires too much memory" in str(error):
                raise InputError(
                    f"{name} has a zstd window over the limit of 128 MiB, as from --long; pipe it "
                    "in through: zstd -dc --long=31"
                ) from None
            raise InputError(f"{name} is cut short, damaged or not {self.name}: {error}") from None

    def find_member(self, source: Source, start: int, end: int) -> int | None:
        """The first offset in `[start, end)` that looks like a member's. It may be data in one."""
        size, end = _SEARCH[0], min(end, source.size)
        while start < end:
            checkpoint()
            size = min(size, end - start)
            for found in re.finditer(self.magic, source.read(start, size + _LONGEST_MAGIC)):
                offset = start + found.start()
                if found.start() < size and self._starts_well(source.read(offset, _INPUT)):
                    return offset
            start, size = start + size, min(2 * size, _SEARCH[1])
        return None

    def write(self, buffers: Iterable[Buffer], threads: int, last: bool) -> Iterator[bytes]:
        """Members that hold `buffers`, compressed by `threads` at once. The `last` end a file."""
        module = import_module(self.compressing_module or self.module)
        with ThreadPoolExecutor(threads) as pool:
            calls = (partial(self.compress, module, content) for content in _gathered(buffers))
            yield from ahead(pool, calls, threads)
        if last and self.end_mark:
            yield self.end_mark

    def _starts_well(self, packed: bytearray) -> bool:
        try:
            self.decompressor(import_module(self.module)).decompress(packed, _INPUT)
        except Exception:
            return False
        return True


def _level(deflate: Any, data: bytearray) -> int:
    """The quickest level that packs some of `data` about as small as the usual one does."""
    probe = memoryview(data)[len(data) // 2 :][:_PROBE]
    if len(data) < 16 * _PROBE:
        return _USUAL_LEVEL
    most = _QUICK_GROWTH * len(deflate.deflate_compress(probe, _USUAL_LEVEL))
    quick = (each for each in _QUICK_LEVELS if len(deflate.deflate_compress(probe, each)) <= most)
    return next(quick, _USUAL_LEVEL)


def _bgzf_members(deflate: Any, data: bytearray) -> bytes:
    """BGZF is gzip whose members are small and state their size, so that tabix can seek in it."""
    view, pieces, level = memoryview(data), [], _level(deflate, data)
    for start in range(0, len(view), _BGZF_BLOCK):
        block = view[start : start + _BGZF_BLOCK]
        packed = deflate.deflate_compress(block, level)
        trailer = struct.pack("<II", deflate.crc32(block), len(block))
        size = struct.pack("<H", len(_BGZF_HEADER) + 2 + len(packed) + len(trailer) - 1)
        pieces += [_BGZF_HEADER, size, packed, trailer]
    return b"".join(pieces)


def _inflater(start: Buffer) -> Any:
    from shuttle.sorting.inflating import Inflater  # only gzip needs its libraries

    return Inflater.of(as_bytes(start))


_GZIP_BITS = 31  # zlib's largest window, with gzip's header and checksum
_GZIP = Codec(
    "gzip",
    "zlib_ng.zlib_ng",
    rb"\x1f\x8b\x08[\x00-\x1f]",
    lambda deflate, data: bytes(deflate.gzip_compress(data, _level(deflate, data))),
    lambda zlib: zlib._ZlibDecompressor(_GZIP_BITS),  # as the standard library's gzip does
    padded=True,
    compressing_module="deflate",  # which is quicker, but cannot read a stream
    large_decompressor=_inflater,
)
_BGZF = replace(
    _GZIP,
    compress=_bgzf_members,
    end_mark=bytes.fromhex("1f8b08040000000000ff0600424302001b0003000000000000000000"),
)
_ZSTD = Codec(
    "zstd",
    ZSTD_MODULE,
    rb"\x28\xb5\x2f\xfd",
    lambda zstd, data: zstd.compress(data, options={zstd.CompressionParameter.checksum_flag: 1}),
    lambda zstd: zstd.ZstdDecompressor(),
)
CODECS = {
    ".gz": _GZIP,
    ".gzip": _GZIP,
    ".bgz": _BGZF,
    ".bgzf": _BGZF,
    ".zst": _ZSTD,
    ".zstd": _ZSTD,
    ".bz2": Codec(
        "bz2",
        "bz2",
        rb"BZh[1-9]1AY&SY",
        lambda bz2, data: bz2.compress(data),
        lambda bz2: bz2.BZ2Decompressor(),
        padded=True,
    ),
    ".xz": Codec(
        "xz",
        "lzma",
        rb"\xfd7zXZ\x00",
        lambda lzma, data: lzma.compress(data),
        lambda lzma: lzma.LZMADecompressor(),
        padded=True,
    ),
    ".lz4": Codec(
        "lz4",
        "lz4.frame",
        rb"\x04\x22\x4d\x18",
        lambda lz4, data: lz4.compress(data, content_checksum=True),
        lambda lz4: lz4.LZ4FrameDecompressor(),
    ),
}
_TAR_NAMES = {".tgz": ".gz", ".tbz2": ".bz2", ".tbz": ".bz2", ".txz": ".xz", ".tzst": ".zst"}
ARCHIVES = (".zip", ".tar", *_TAR_NAMES, *(f".tar{each}" for each in CODECS))
# Tables with tabs, which tabix indexes.
GENOME_TABLES = {".vcf", ".gvcf", ".bed", ".bedgraph", ".gff", ".gff3", ".gtf", ".sam"}


def extensions(name: str) -> tuple[str, str]:
    """A file's extension for its format, and for its compression: ("", ".gz") for `log.gz`."""
    stem, last = posixpath.splitext(_own_name(name))
    if last in _TAR_NAMES:
        return ".tar", _TAR_NAMES[last]
    return (posixpath.splitext(stem)[1], last) if last in CODECS else (last, "")


def is_archive(name: str) -> bool:
    return _own_name(name).endswith(ARCHIVES)


def _own_name(name: str) -> str:
    """In lower case, and without the archive of a URL such as `zip://a.csv::s3://b/all.zip`."""
    return re.sub(r"^((?:zip|tar)://.*?)::.*", r"\1", name.lower())


def needs_bgzf(extension: str, compression: str) -> bool:
    return extension in GENOME_TABLES and CODECS.get(compression) is _GZIP


def _gathered(buffers: Iterable[Buffer]) -> Iterator[bytearray]:
    """The bytes in batches of `_MEMBER`. There is at least one, as an empty file is not valid."""
    content, given = bytearray(), False
    for buffer in buffers:
        content += as_bytes(buffer)
        if len(content) >= _MEMBER:
            yield content
            content, given = bytearray(), True
    if content or not given:
        yield content
