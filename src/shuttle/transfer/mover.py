"""The task that moves bytes: a batch of small files and parts, several at a time."""

import math
import mmap
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

from shuttle import cancel, storage
from shuttle.errors import CancelledError, InputError, StoreError, UsageError
from shuttle.jobs import Attempt
from shuttle.sizes import MIB
from shuttle.storage import Checksum, Digests, Location, Receipt, Source, Staged
from shuttle.storage.checksum import CRC, crc_text
from shuttle.storage.errors import TransientError
from shuttle.transfer.compare import Keeping, checksum_of
from shuttle.transfer.outputs import CopyOutput, CopyPart, FileResult, SourceRange, cut, length_of

_LOCAL_STEP = MIB  # what is read from disk is still in the processor's cache when it is written
_CHECK_SECONDS = 0.05
# Python takes about this long over a file. Threads beyond those that hide the store's delay only
# pass the GIL about: on loopback, 48 took a quarter more CPU than 8.
_FILE_SECONDS = 0.0008
_LEAST_THREADS = 4
_GROWTH_SECONDS = 0.005
_MOST_OUTAGES = 20  # files of a task whose retries ran out, before the store is taken to be down

FILE_ERRORS = (InputError, StoreError, UsageError)
"""Those that `--keep-going` goes on after."""
BUFFER = 16 * MIB
_NOT_WORTH_KEEPING = MIB


class BufferPool:
    """Lends buffers, and makes borrowers wait once `limit` bytes are in use."""

    def __init__(self, limit: int) -> None:
        self._free = limit
        self._changed = threading.Condition()
        # Kept, as the kernel takes longer to hand over fresh pages than a socket to fill them.
        self._spare: deque[mmap.mmap] = deque(maxlen=limit // BUFFER)

    @contextmanager
    def lend(self, size: int, beside: int, check: Callable[[], None]) -> Iterator[memoryview]:
        """A buffer of `size` bytes, at most `BUFFER`, to one who holds `beside` bytes more."""
        with self._changed:
            while not self._changed.wait_for(lambda: self._free >= size + beside, _CHECK_SECONDS):
                check()
            self._free -= size + beside
            kept = None
            if size > _NOT_WORTH_KEEPING:
                kept = self._spare.pop() if self._spare else mmap.mmap(-1, BUFFER, mmap.MAP_PRIVATE)
        try:
            yield memoryview(bytearray(size) if kept is None else kept)[:size]
        finally:
            with self._changed:
                if kept is not None:
                    self._spare.append(kept)
                self._free += size + beside
                self._changed.notify_all()


# Shared by every task in the process, so that more threads need no more memory.
_BUFFERS = BufferPool(8 * BUFFER)


class Throttle:
    """Holds the threads that share it to `rate` bytes a second."""

    def __init__(self, rate: float) -> None:
        self.rate = rate
        self._lock = threading.Lock()
        self._paid_until = 0.0

    def __reduce__(self) -> tuple[type["Throttle"], tuple[float]]:
        return Throttle, (self.rate,)

    def wait(self, nbytes: int, check: Callable[[], None]) -> None:
        with self._lock:
            due = self._paid_until = max(self._paid_until, time.monotonic()) + nbytes / self.rate
        while (left := due - time.monotonic()) > 0:
            check()
            time.sleep(min(left, _CHECK_SECONDS))


class Moved(NamedTuple):
    file: int
    receipt: Receipt
    digests: bytes
    crc: bytes = b""  # for the manifest


@dataclass(frozen=True)
class Mover:
    owner: str  # marks this job's hidden files
    staged: Mapping[int, Staged]
    block_size: int | None
    requests: int
    throttle: Throttle | None
    verify: bool
    keeping: Keeping
    keep_going: bool
    checksums: bool  # tell each file's, for a manifest

    def __call__(
        self, attempt: Attempt, batch: Sequence[CopyOutput | CopyPart]
    ) -> list[Moved | FileResult]:
        return _Batch(self, attempt, batch).run()


class _Batch:
    def __init__(
        self, mover: Mover, attempt: Attempt, pieces: Sequence[CopyOutput | CopyPart]
    ) -> None:
        self._mover = mover
        self._attempt = attempt
        self._waiting = deque(pieces)
        self._moved: list[Moved | FileResult] = []
        self._outages = 0
        self._failures: list[Exception] = []
        self._began = time.perf_counter()
        self._quickest = math.inf

    def run(self) -> list[Moved | FileResult]:
        """If it is stopped it leaves its reads behind. Its attempt waits for the writes."""
        most = min(self._mover.requests, len(self._waiting))
        if all(self._is_on_disk(piece) for piece in self._waiting):
            most = min(most, 2)  # no waits to overlap, and threads contend for the folder
        pool, working = cancel.ThreadPool(most, "copy"), list[Future[None]]()
        try:
            while len(working) < most and self._waiting and not self._failures:
                is_known = self._quickest < math.inf
                numbers = range(len(working), min(self._threads_needed(), most))
                working += [pool.submit(self._work, number) for number in numbers]
                if is_known or not wait(working, _GROWTH_SECONDS).not_done:
                    break
                self._attempt.check()
        finally:
            pool.shutdown(wait=False)
        while wait(working, _CHECK_SECONDS).not_done:
            self._attempt.check()
        if self._failures:
            raise self._failures[0]
        return self._moved

    def _threads_needed(self) -> int:
        """Enough threads to keep Python busy while the quickest request so far is under way."""
        delay = min(self._quickest, time.perf_counter() - self._began)
        return max(int(delay / _FILE_SECONDS), _LEAST_THREADS)

    def _work(self, number: int) -> None:
        while self._quickest == math.inf or number < self._threads_needed():
            started = time.perf_counter()
            try:
                piece = self._waiting.popleft()
            except IndexError:
                return
            try:
                self._check()
                self._move(piece)
            except Exception as error:
                self._failures.append(error)
                return
            if piece.size and not self._is_on_disk(piece):
                self._quickest = min(self._quickest, time.perf_counter() - started)

    def _move(self, piece: CopyOutput | CopyPart) -> None:
        try:
            if isinstance(piece, CopyPart):
                self._moved.append(self._move_part(piece))
            elif checksum := self._move_file(piece):
                self._moved.append(FileResult(piece.target.path, checksum))
        except FILE_ERRORS as error:
            self._outages += isinstance(error, TransientError)
            if not self._mover.keep_going or self._outages > _MOST_OUTAGES:
                raise
            self._moved.append(FileResult.failed(self._target(piece), error))

    def _move_file(self, output: CopyOutput) -> str:
        """Gives its checksum, if that is wanted."""
        mover, target, source = self._mover, output.target, output.original
        if source and target.store.can_copy(source):
            attributes = mover.keeping.attributes(output, by_server=True)
            storage.copy_file(source, target, block_size=mover.block_size, attributes=attributes)
            self._attempt.advance(source.size)
            return checksum_of(source) if mover.checksums else ""
        token, crc = f"{mover.owner}:{self._attempt.id}", self._new_crc()
        remembering = source.location.store.remembering_reads() if source else nullcontext()
        with remembering, self._bytes(output.spans, target, None, crc) as buffers:
            attributes = mover.keeping.attributes(output)  # a small file has been read by now
            storage.put_file(
                target, buffers, block_size=mover.block_size, token=token, attributes=attributes
            )
        return crc_text(crc.finish()) if crc else ""

    def _move_part(self, part: CopyPart) -> Moved:
        staged, name = self._mover.staged[part.file], self._attempt.id
        (source, offset, length), *others = part.spans
        if not others and isinstance(source, Source) and staged.location.store.can_copy(source):
            receipt = staged.copy_part(part.number, name, source, offset, length)
            self._attempt.advance(length)
            return Moved(part.file, receipt, b"")
        digests, crc = Digests(part.checksum) if part.checksum else None, self._new_crc()
        with self._bytes(part.spans, staged.location, digests, crc) as buffers:
            receipt = staged.write_part(part.number, name, buffers)
        return Moved(part.file, receipt, *(d.finish() if d else b"" for d in (digests, crc)))

    def _new_crc(self) -> Digests | None:
        return Digests(Checksum(0, "", CRC)) if self._mover.checksums else None

    @contextmanager
    def _bytes(
        self,
        spans: Sequence[SourceRange],
        target: Location,
        digests: Digests | None,
        crc: Digests | None,
    ) -> Iterator[Iterable[memoryview]]:
        """The bytes of `spans`, as a store takes them."""
        size, held = length_of(spans), target.store.limits.held
        source = spans[0].source if len(spans) == 1 and size > _LOCAL_STEP else None
        if isinstance(source, Source) and source.location.store.streams and not (held or digests):
            # It counts as a whole buffer, since the store's client reads ahead.
            with _BUFFERS.lend(_LOCAL_STEP, BUFFER - _LOCAL_STEP, self._check) as buffer:
                yield _through(crc, self._stream(source, spans[0].offset, size, buffer))
            return
        step = min(size, _LOCAL_STEP if not held and _are_local(spans) else BUFFER)
        with _BUFFERS.lend(step, min(size, held) if step < size else 0, self._check) as buffer:
            views = _through(crc, self._read(spans, buffer, digests))
            # A list tells the store that the bytes stay where they are, which spares it a copy.
            yield views if step < size else list(views)

    def _stream(
        self, source: Source, offset: int, length: int, buffer: memoryview
    ) -> Iterator[memoryview]:
        file = source.location
        for view in file.store.stream(file, offset, length, source.version, buffer):
            self._check()
            if throttle := self._mover.throttle:
                throttle.wait(len(view), self._check)
            self._attempt.advance(len(view))
            yield view

    def _read(
        self, spans: Sequence[SourceRange], buffer: memoryview, digests: Digests | None
    ) -> Iterator[memoryview]:
        for step in cut(spans, len(buffer)):
            if throttle := self._mover.throttle:
                throttle.wait(length_of(step), self._check)
            filled = 0
            for source, offset, length in step:
                self._check()
                if isinstance(source, Source):
                    is_checked = self._mover.verify and not digests
                    read = source.read_into if is_checked else source.read_unchecked
                    read(offset, buffer[filled : filled + length])
                else:
                    buffer[filled : filled + length] = source[offset : offset + length]
                filled += length
            if digests:
                digests.update(buffer[:filled])
            self._attempt.advance(filled)
            yield buffer[:filled]

    def _check(self) -> None:
        self._attempt.check()
        if self._failures:
            raise CancelledError("another file of the task failed")

    def _is_on_disk(self, piece: CopyOutput | CopyPart) -> bool:
        return self._target(piece).is_local and _are_local(piece.spans)

    def _target(self, piece: CopyOutput | CopyPart) -> Location:
        return (
            piece.target
            if isinstance(piece, CopyOutput)
            else self._mover.staged[piece.file].location
        )


def _through(digests: Digests | None, views: Iterator[memoryview]) -> Iterator[memoryview]:
    for view in views:
        if digests:
            digests.update(view)
        yield view


def _are_local(spans: Iterable[SourceRange]) -> bool:
    return all(isinstance(source, bytes) or source.location.is_local for source, _, _ in spans)
