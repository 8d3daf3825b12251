"""Whether a copy is the same as its source: by the origin recorded with it, or else by content.

An origin is a digest of a source's name, size, time and version. A store keeps it with a copy as a
note, sealed with that copy's own version, so that a change on either side makes it fit no longer.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

from xxhash import xxh3_64_hexdigest

from shuttle import cancel
from shuttle.errors import InputError, StoreError
from shuttle.sizes import KIB, MIB
from shuttle.storage import Checksum, Digests, Source
from shuttle.storage.attributes import ANY_MODE, NO_ATTRIBUTES, Attributes, privacy_mask
from shuttle.storage.checksum import CRC, crc_text, digest
from shuttle.storage.local import sharing_group
from shuttle.storage.store import in_parallel
from shuttle.transfer.outputs import CopyOutput, SourceRange, cut

_STEP = 4 * MIB
_CHEAPER_THAN_A_REQUEST = 64 * KIB  # to read from disk and take the MD5 of
_TICK = 0.02  # of the clock by which a disk or HDFS dates its files
_WHOLE_TICK = 2.0  # of a store that tells whole seconds


def origin_of(url: str, version: str, mode: int | None, changed: int, preserve: str) -> str:
    """`version` holds the size and the time, or stands for the bytes themselves."""
    facts = f"{url}\0{version}\0{mode}\0{changed}\0{preserve}"
    return xxh3_64_hexdigest(facts.encode("utf-8", "surrogatepass"))


@dataclass(frozen=True)
class Keeping:
    """What a copy gets from its sources besides their bytes."""

    preserve: tuple[str, ...] = ()
    always_origin: bool = False
    """Record the origin even where that costs a request."""

    def origin(self, output: CopyOutput) -> str:
        if source := output.original:
            return self._origin(source)
        ranges = [
            (self._origin(each) if isinstance(each, Source) else each, offset, length)
            for each, offset, length in output.spans
        ]
        return xxh3_64_hexdigest(repr(ranges).encode())

    def attributes(
        self, output: CopyOutput, by_server: bool = False, is_staged: bool = False
    ) -> Attributes:
        """For a copy that is about to be made: in one request `by_server`, or else by us."""
        source, target, mask = output.original, output.target, ANY_MODE
        own, sources = NO_ATTRIBUTES, output.sources
        has_headers = source and not by_server and source.location.scheme == target.scheme == "s3"
        if source and (has_headers or self.preserve):
            own = self.preserved(source)
        if own.mode is None and target.store.lists_modes:
            are_listed = all(each.location.store.lists_modes for each in sources)
            for mode in in_parallel(_mode_of, sources, 1 if are_listed else 16):
                mask &= privacy_mask(mode)
        shared = mask if own.mode is None else privacy_mask(own.mode)
        closed = (each for each in sources if privacy_mask(each.mode) != ANY_MODE)
        groups = {sharing_group(each.location, shared, target) for each in closed}
        if len(groups) > 1:  # joined files that different groups may read
            groups, mask = set(), mask & ~0o070
        is_free = target.store.notes_are_free and not by_server
        is_free &= not (is_staged and target.is_local)  # its note waits for the disk
        is_known = (self.always_origin or is_free) and all(map(is_settled, sources))
        origin = self.origin(output) if is_known else ""
        return Attributes(
            origin, own.mtime_ns, own.mode, mask, own.headers, next(iter(groups), None)
        )

    def preserved(self, source: Source) -> Attributes:
        own = source.location.store.attributes(source)
        return replace(
            own,
            mtime_ns=own.mtime_ns if "times" in self.preserve else None,
            mode=own.mode if "mode" in self.preserve else None,
        )

    def _origin(self, source: Source) -> str:
        url = str(source.location)
        return origin_of(url, source.version, source.mode, source.changed, ",".join(self.preserve))


@dataclass(frozen=True)
class Comparer:
    """Finds the copies that need not be made again."""

    keeping: Keeping
    by_content: bool
    dry_run: bool

    def is_current(self, output: CopyOutput, copy: Source) -> bool:
        if copy.size != output.size:
            return False
        try:
            return self._is_current(output, copy)
        except (InputError, StoreError):  # making the copy will tell whether that matters
            return False

    def checksum(self, output: CopyOutput, copy: Source) -> str:
        """That of a current copy. Once it has been read for that, its note keeps it."""
        store = copy.location.store
        if not store.seals_notes:
            return checksum_of(copy)
        sealed, _, crc = store.read_note(copy.location).partition(" ")
        is_ours = sealed == store.seal(self.keeping.origin(output), copy.version)
        if is_ours and crc and not self.by_content:
            return f"{CRC}:{crc}"
        checksum = checksum_of(copy)
        if is_ours:
            store.write_note(copy.location, f"{sealed} {checksum.partition(':')[2]}")
        return checksum

    def _is_current(self, output: CopyOutput, copy: Source) -> bool:
        source, store, preserve = output.original, copy.location.store, self.keeping.preserve
        if source and "mode" in preserve and len({source.mode, copy.mode} - {None}) > 1:
            return False
        if source and not preserve and _is_plainly_same(source, copy):
            return True
        if source and "times" in preserve and not self.by_content and _is_same_time(source, copy):
            return True
        note = store.read_note(copy.location).partition(" ")[0]
        sealed = store.seal(self.keeping.origin(output), copy.version)
        if note and not self.by_content:
            return note == sealed
        is_masked = "mode" not in preserve
        if source and is_masked and copy.mode and copy.mode & ~privacy_mask(_mode_of(source)):
            return False  # more can read the copy than the source
        if source and preserve and note != sealed and not self._has_attributes(source, copy):
            return False
        is_known = all(map(is_settled, output.sources))
        if not same_content(output, copy):
            return False
        if note != sealed and is_known and not self.dry_run:
            store.write_note(copy.location, sealed)  # so that the next run need not read it
        return True

    def _has_attributes(self, source: Source, copy: Source) -> bool:
        wanted, has = self.keeping.preserved(source), copy.location.store.attributes(copy)
        apart = 0 if wanted.mtime_ns is None else abs(wanted.mtime_ns - (has.mtime_ns or 0))
        tick = 10**6 if copy.mtime % 1 else 10**9
        return apart < tick and wanted.mode in (None, has.mode)


def is_settled(source: Source) -> bool:
    """Whether any later change must give it another version. One in the same tick would not."""
    if source.location.scheme == "s3":
        return True
    moment = source.changed / 1e9 or source.mtime
    return bool(moment) and abs(time.time() - moment) > (_TICK if moment % 1 else _WHOLE_TICK)


def same_content(output: CopyOutput, copy: Source) -> bool:
    """By a checksum that a store keeps, where that spares a download; or else byte for byte."""
    if output.size != copy.size or not copy.size:
        return output.size == copy.size
    if source := output.original:
        if _is_plainly_same(source, copy):
            return True
        ours, theirs = (each.location.store.checksum(each) for each in (source, copy))
        if ours and theirs and ours == theirs:
            return True
        for checksum, other in ((theirs, source), (ours, copy)):
            if checksum and ((fits := _fits(checksum, other)) or not checksum.guessed):
                return fits
    offset = 0
    for ranges in cut(output.spans, _STEP):
        cancel.checkpoint()
        data = b"".join(map(_read, ranges))
        if data != copy.read(offset, len(data)):
            return False
        offset += len(data)
    return True


def checksum_of(file: Source) -> str:
    """Its CRC; or from S3, which is not read for this, whatever that keeps."""
    if file.location.scheme == "s3":
        kept = file.location.store.checksum(file)
        is_crc = kept and not kept.part_size
        return f"{kept.algorithm}:{kept.expected}" if kept and is_crc else f"etag:{file.version}"
    return crc_text(_digests(Checksum(0, "", CRC), file))


def _mode_of(source: Source) -> int | None:
    store = source.location.store
    return source.mode if store.lists_modes else store.attributes(source).mode


def _is_plainly_same(source: Source, copy: Source) -> bool:
    """Whether an ETag shows it, with no request."""
    kinds = {source.location.scheme: source, copy.location.scheme: copy}
    if kinds.keys() == {"s3"}:
        return bool(source.version) and source.version == copy.version
    is_cheap = copy.location.scheme == "s3" and source.location.is_local
    if not is_cheap or source.size > _CHEAPER_THAN_A_REQUEST:
        return False
    return digest("md5", [memoryview(source.read())]).hex() == copy.version


def _is_same_time(source: Source, copy: Source) -> bool:
    """In HDFS a version is a size and a time, so a copy with its time preserved has it too."""
    in_hdfs = source.location.store.is_hdfs and copy.location.store.is_hdfs
    return in_hdfs and source.version == copy.version


def _fits(checksum: Checksum, file: Source) -> bool:
    return checksum.matches(_digests(checksum, file))


def _digests(checksum: Checksum, file: Source) -> bytes:
    digests = Digests(checksum)
    for view in _steps(file):
        digests.update(view)
    return digests.finish()


def _steps(file: Source) -> Iterator[memoryview]:
    for offset in range(0, file.size, _STEP):
        cancel.checkpoint()
        yield memoryview(file.read(offset, _STEP))


def _read(each: SourceRange) -> bytes | bytearray:
    source, offset, length = each
    if isinstance(source, Source):
        return source.read(offset, length)
    return source[offset : offset + length]
