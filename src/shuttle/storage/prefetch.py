"""Reading ahead, for all of shuttle.

A `Window` begins fetches in the order in which they are needed, under a byte budget. The shuffle's
reader has one over its blocks, and `Prefetcher` one for the remote files of each task. `ahead` is
for work whose sizes are not known.
"""

from __future__ import annotations

import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from sys import maxsize
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from shuttle.cancel import CancelToken
from shuttle.settings.sections import LatencySettings
from shuttle.sizes import KIB, MIB
from shuttle.storage.store import Buffer, Source, as_bytes

T = TypeVar("T")

# What a thread that does its own reading holds, so reading ahead takes no more memory than that.
_WINDOW_PER_THREAD = 16 * MIB
_PIECES = MIB, 8 * MIB
_SMALL_READS_A_SLOT = (
    8  # of under a piece each, which wait for the store more than they fill a link
)
_OVERLAP = 64 * KIB  # neighbouring spans may have this much in common


class Fetch(Protocol):
    """`size` bytes to fetch. It has a `future` once it has begun."""

    @property
    def size(self) -> int: ...
    @property
    def future(self) -> Future[Any] | None: ...


F = TypeVar("F", bound=Fetch)


class Window(Generic[F]):
    """Fetches in the order of their need, and the bytes of those begun but not yet released."""

    def __init__(self, fetches: Iterable[F]) -> None:
        self.waiting = OrderedDict.fromkeys(each for each in fetches if each.future is None)
        self.held: set[F] = set()
        self.nbytes = 0

    def next(self, budget: int) -> F | None:
        """The first fetch that waits, if `budget` has room for it."""
        first = next(iter(self.waiting), None)
        return first if first and self.nbytes + first.size <= budget else None

    def hold(self, fetch: F) -> None:
        """Count `fetch`, which the caller begins now, in its turn or before."""
        self.waiting.pop(fetch, None)
        self.held.add(fetch)
        self.nbytes += fetch.size

    def release(self, fetch: F) -> None:
        """`fetch` has been used, or is not needed after all."""
        self.waiting.pop(fetch, None)
        if fetch in self.held:
            self.held.remove(fetch)
            self.nbytes -= fetch.size


def ahead(executor: Executor, calls: Iterable[Callable[[], T]], window: int) -> Iterator[T]:
    """The results of `calls` in order. While one is used, `window` later ones are under way."""
    begun: deque[Future[T]] = deque()
    try:
        for call in calls:
            begun.append(executor.submit(call))
            if len(begun) > window:
                yield begun.popleft().result()
        while begun:
            yield begun.popleft().result()
    finally:
        for future in begun:
            future.cancel()


class FileRange(NamedTuple):
    """The bytes of a file from `start` up to `end`."""

    source: Source
    start: int
    end: int
    in_order: bool = True
    """If not, all of it is held until the next span is read."""


@dataclass(eq=False)
class _RangeFetch:
    span: FileRange
    place: int  # of the span that it is part of
    future: Future[memoryview] | None = None

    @property
    def size(self) -> int:
        return self.span.end - self.span.start

    @property
    def slots(self) -> float:
        return 1 if self.size >= _PIECES[0] else 1 / _SMALL_READS_A_SLOT

    def begin(self) -> Callable[[], None]:
        """Claim the piece, and give the call that reads it."""
        data = self.future = Future()

        def read() -> None:
            try:
                view = np.empty(self.size, np.uint8).data
                self.span.source.read_into(self.span.start, view)
                data.set_result(view)
            except Exception as error:
                data.set_exception(error)

        return read


class Prefetcher:
    """Reads remote files ahead of `threads` threads, a piece in each slot. Safe in threads."""

    def __init__(self, settings: LatencySettings, threads: int) -> None:
        self._slots = settings.communication_slots
        self._threshold = settings.decoupling_threshold
        self._threads = threads
        self._lock = threading.Lock()
        self._fetches: list[Prefetch] = []
        self._reading = 0.0  # the slots in use

    def fetch(self, spans: Sequence[FileRange], token: CancelToken | None = None) -> Prefetch:
        """Begin on `spans`, which one thread will read in order. `token` stops its waits."""
        budget = self._threads * min(_size(spans), _WINDOW_PER_THREAD)
        # Small files that a thread read itself would each cost it a round trip.
        least = 1 if len(spans) > 1 else self._threshold
        return self._begin(spans, least, budget, token, list(_head_starts))

    @contextmanager
    def head_start(self, spans: Sequence[FileRange]) -> Iterator[None]:
        """Read all of `spans`, for whichever fetches of this process come to ask."""
        fetch = self._begin(spans, self._threshold, _size(spans), None, [])
        _head_starts.append(fetch)
        try:
            yield
        finally:
            _head_starts.remove(fetch)
            fetch.close()

    def _begin(
        self,
        spans: Sequence[FileRange],
        least: int,
        budget: int,
        token: CancelToken | None,
        heads: list[Prefetch],
    ) -> Prefetch:
        # Twice as many pieces as slots: those that have arrived leave room for the next.
        step = int(np.clip(budget // max(2 * self._slots, 1), *_PIECES))
        pieces = [
            piece
            for place, span in enumerate(spans)
            if self._slots and (size := span.end - span.start) >= least
            if span.in_order or size <= _WINDOW_PER_THREAD
            if not span.source.location.is_local
            for piece in _cut(span, place, step, heads if size >= self._threshold else [])
        ]
        fetch = Prefetch(self, spans, pieces, budget, token)
        with self._lock:
            self._fetches.append(fetch)
            self._top_up()
        return fetch

    def _top_up(self) -> None:
        while read := self._next():
            # A daemon, so that a store that does not answer cannot keep the process from ending.
            threading.Thread(None, self._work, "shuttle-fetch", (read,), daemon=True).start()

    def _work(self, read: tuple[Callable[[], None], float] | None) -> None:
        while read:
            call, slots = read
            call()
            with self._lock:
                self._reading -= slots
                read = self._next()
                self._top_up()

    def _next(self) -> tuple[Callable[[], None], float] | None:
        """A read, and the slots that it now holds. Running tasks take turns, before queued ones."""
        if self._reading >= self._slots:
            return None
        if not (wanting := [fetch for fetch in self._fetches if fetch._window.waiting]):
            return None
        fetch = min(wanting, key=lambda f: (not f._in_use, f._in_use * f._window.nbytes))
        held = sum(each._window.nbytes for each in self._fetches)
        # The budget is for all tasks together. One piece may pass it, if nothing else is held.
        piece = fetch._window.next(fetch._budget - held + fetch._window.nbytes if held else maxsize)
        if not piece:
            return None
        self._reading += piece.slots
        return fetch._claim(piece), piece.slots


class Prefetch:
    """What one task reads. Entering it gives a stand-in for the source of each span."""

    def __init__(
        self,
        fetcher: Prefetcher,
        spans: Sequence[FileRange],
        pieces: list[_RangeFetch],
        budget: int,
        token: CancelToken | None,
    ) -> None:
        self._fetcher = fetcher
        self._spans = spans
        self._pieces = deque(pieces)
        self._window = Window(pieces)
        self._budget = budget
        self._token = token or CancelToken()
        self._in_use = False
        self._handed_over: set[FileRange] = set()

    def __enter__(self) -> list[Source]:
        ahead = {piece.place for piece in self._pieces}
        return [
            PrefetchedSource(
                file.location,
                file.size,
                file.version,
                is_ahead=place in ahead,
                reader=partial(self._read, place),
            )
            for place, (file, *_) in enumerate(self._spans)
        ]

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Free what is held. Later reads go straight to the store."""
        with self._fetcher._lock:
            if self in self._fetcher._fetches:
                self._fetcher._fetches.remove(self)
            self._pieces.clear()
            self._window.waiting.clear()
            self._fetcher._top_up()

    def _read(self, place: int, offset: int, view: memoryview) -> None:
        span = self._spans[place]
        self._pass(place, offset if span.in_order else 0)
        while view and (data := self._from(place, offset)):
            count = min(len(data), len(view))
            np.copyto(np.asarray(view[:count]), np.asarray(data[:count]))  # without the GIL
            offset, view = offset + count, view[count:]
        span.source.read_into(offset, view)

    def _pass(self, place: int, offset: int) -> None:
        with self._fetcher._lock:
            self._in_use, pieces = True, self._pieces
            while pieces and (pieces[0].place, pieces[0].span.end) <= (place, offset):
                self._window.release(pieces.popleft())
            self._fetcher._top_up()

    def _from(self, place: int, offset: int) -> memoryview | None:
        """The rest of the piece that has `offset`. If no slot is on it, this thread reads it."""
        with self._fetcher._lock:
            later = (p for p in self._pieces if (p.place, p.span.end) > (place, offset))
            piece = next(later, None)
            if piece is None or (piece.place, piece.span.start) > (place, offset):
                return None
            read = self._claim(piece) if piece.future is None else None
        if read:
            read()
        assert piece.future
        return self._token.result(piece.future)[offset - piece.span.start :]

    def _claim(self, piece: _RangeFetch) -> Callable[[], None]:
        self._window.hold(piece)
        return piece.begin()

    def _hand_over(self, span: FileRange) -> list[_RangeFetch]:
        """End a head start, and give what it has begun of `span`.

        Only once, as a retry or a duplicate must not meet the same failed or stuck read.
        """
        with self._fetcher._lock:
            self._window.waiting.clear()
            # The next span may need what is near the end of this one.
            kept_from = span.end - _OVERLAP * (span.end < span.source.size)
            ours = [p for p in self._pieces if p.future and p.span.source == span.source]
            found = [p for p in ours if p.span.start < span.end and p.span.end > span.start]
            if not found or span in self._handed_over:
                return []
            self._handed_over.add(span)
            for piece in found:
                if piece.span.end <= kept_from:
                    self._pieces.remove(piece)
        return found


_head_starts: list[Prefetch] = []


@dataclass(frozen=True)
class PrefetchedSource(Source):
    """A file read through a `Prefetch`. If it `is_ahead`, reads in order cost no request."""

    is_ahead: bool = field(kw_only=True, compare=False)
    reader: Callable[[int, memoryview], None] = field(kw_only=True, compare=False)

    def read_into(self, offset: int, buffer: Buffer, verify: bool = True) -> None:
        self.reader(offset, as_bytes(buffer))


def _size(spans: Iterable[FileRange]) -> int:
    return sum(span.end - span.start for span in spans)


def _cut(span: FileRange, place: int, step: int, heads: list[Prefetch]) -> Iterator[_RangeFetch]:
    source, start, end, _ = span
    if end - start == source.size <= _WINDOW_PER_THREAD:
        step = source.size  # a store can check a whole file against its checksum
    begun = [piece for head in heads for piece in head._hand_over(span)]
    for piece in begun:
        if piece.span.start <= start < piece.span.end:
            yield _RangeFetch(piece.span, place, future=piece.future)
            start = piece.span.end
    for at in range(start, end, step):
        yield _RangeFetch(FileRange(source, at, min(at + step, end)), place)
