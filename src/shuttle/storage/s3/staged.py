"""Outputs on S3: one multipart upload, which is completed to publish.

With known sizes, a span that fills a slot of the upload goes straight into it. All other bytes
wait as objects under the scratch prefix, until publishing copies or gathers them into slots.
"""

from __future__ import annotations

import json
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self, cast

from shuttle.errors import InputError, StoreError
from shuttle.storage.body import Body, Cutter
from shuttle.storage.errors import AccessError, NotFoundError
from shuttle.storage.location import Location
from shuttle.storage.s3.client import RefusedError
from shuttle.storage.s3.multipart import Span, Upload, fit
from shuttle.storage.source import Source
from shuttle.storage.staged import Receipt, Staged
from shuttle.storage.store import Buffer, in_parallel, scratch_beside

if TYPE_CHECKING:
    from shuttle.storage.s3.store import S3Store

# S3 does not say who opened an upload, so an object of this name claims each of ours.
CLAIM = "upload-"
_STAMP = "x-amz-meta-shuttle-output"
PART_SIZE = "x-amz-meta-shuttle-part-size"  # for readers to check the ETag by; 0 if parts differ
_SLOTS_AT_ONCE = 4


@dataclass(frozen=True)
class S3Staged(Staged):
    """A receipt has a tag for each span of its part: the ETag of a slot, or of a waiting object."""

    upload: Upload
    stamp: str  # marks the published object as this output
    # For each part, its spans as (slot, length). The slot is None where it is shared.
    layout: tuple[tuple[tuple[int | None, int], ...], ...]

    @classmethod
    def begin(
        cls, store: S3Store, target: Location, token: str, parts: int, sizes: Sequence[int] | None
    ) -> Self:
        spans = defaultdict(list)
        for slot, shared in enumerate(fit(sizes or (), store.limits)):
            for span in shared:
                spans[span.part].append((slot if len(shared) == 1 else None, span.length))
        layout = tuple(tuple(spans[part]) for part in range(len(sizes or ())))
        stamp = os.urandom(8).hex()
        lengths = [length for part in layout for _, length in part]
        even = len(set(lengths[:-1])) == 1 and lengths[0] >= max(lengths[-1], store.limits.min_part)
        marks = {_STAMP: stamp, PART_SIZE: str(lengths[0] if even else 0)}
        upload = Upload.open(store.client, target, marks)
        known = None if sizes is None else tuple(sizes)
        staged = cls(target, scratch_beside(target, token), parts, known, upload, stamp, layout)
        try:
            store.put(staged._claim, [json.dumps([target.name, upload.id]).encode()])
        except BaseException:
            upload.abort(store.client)
            raise
        return staged

    def write_part(self, index: int, attempt: str, buffers: Iterable[Buffer]) -> Receipt:
        if self.sizes is None:
            waiting = self._park(self._waiting(index, attempt, 0), buffers)
            return Receipt(index, attempt, waiting.size, (waiting.version,))
        lasting = isinstance(buffers, Sequence)
        cutter, tags = Cutter(self._measured(index, buffers)), []
        for number, (slot, length) in enumerate(self.layout[index]):
            body = Body(cutter.take(length), lasting=lasting)
            if slot is None:
                tags.append(self._park(self._waiting(index, attempt, number), list(body)).version)
            else:
                tags.append(self._put(slot, body))
        cutter.has_more()  # meets any bytes too many
        return Receipt(index, attempt, self.sizes[index], tuple(tags))

    def copy_part(
        self, index: int, attempt: str, source: Source, offset: int, length: int
    ) -> Receipt:
        if self.sizes is None or not self._store.can_copy(source):
            return super().copy_part(index, attempt, source, offset, length)
        self._check_size(index, length)
        tags = []
        for number, (slot, size) in enumerate(self.layout[index]):
            if slot is None:
                place = self._waiting(index, attempt, number)
                tags.append(self._park(place, source.buffers(offset, size)).version)
            else:
                tags.append(self._copy(slot, source, offset, size))
            offset += size
        source.check_unchanged()  # some stores ignore the condition on a copy
        return Receipt(index, attempt, length, tuple(tags))

    def abort(self) -> None:
        with suppress(AccessError):  # keys that may only add objects cannot tidy up
            self.upload.abort(self._store.client)
            super().abort()

    def _publish(self, receipts: Sequence[Receipt], durable: bool) -> None:
        client = self._store.client
        try:
            with suppress(AccessError):
                self._check_open()  # Ceph answers for an upload that is gone as if it were busy
            etags = self._fill_slots(receipts) or [self._put(0, Body())]
            try:
                self.upload.complete(client, etags)
            except RefusedError as error:
                # Under encryption, a duplicate attempt gives the same bytes another ETag.
                if error.code != "InvalidPart" or self.sizes is None:
                    raise
                current = list(self.upload.listed(client, "ETag"))
                self.upload.complete(client, current if len(current) == len(etags) else etags)
        except (StoreError, InputError) as error:
            with suppress(NotFoundError):
                if client.request("HEAD", self.location).headers[_STAMP] == self.stamp:
                    return  # it was published before
            if isinstance(error, InputError) or getattr(error, "status", 0) == 404:
                raise self._gone() from None
            raise

    def _fill_slots(self, receipts: Sequence[Receipt]) -> list[str]:
        slots = fit([receipt.size for receipt in receipts], self._store.limits)
        numbers: dict[Span, int] = {}  # of each span, within its part
        counts = [0] * self.parts
        for span in (span for spans in slots for span in spans):
            numbers[span] = counts[span.part]
            counts[span.part] += 1

        def waiting(span: Span) -> tuple[Source, int]:
            receipt, whole = receipts[span.part], self.sizes is None
            number, size = (0, receipt.size) if whole else (numbers[span], span.length)
            place = self._waiting(span.part, receipt.attempt, number)
            return Source(place, size, receipt.tags[number]), span.offset if whole else 0

        def fill(slot: int) -> str:
            first, *others = slots[slot]
            if not others and self.sizes is not None:
                return receipts[first.part].tags[numbers[first]]
            if not others:
                return self._copy(slot, *waiting(first), first.length)
            ranges = ((*waiting(span), span.length) for span in slots[slot])
            views = (view for source, at, length in ranges for view in source.buffers(at, length))
            return self._put(slot, Body(views, lasting=False))

        return in_parallel(fill, range(len(slots)), _SLOTS_AT_ONCE)

    def _put(self, slot: int, body: Body) -> str:
        try:
            return self.upload.put(self._store.client, slot, body)
        except (RefusedError, NotFoundError) as error:
            if getattr(error, "status", 404) == 404:
                raise self._gone() from None
            raise

    def _copy(self, slot: int, source: Source, offset: int, length: int) -> str:
        with suppress(RefusedError, AccessError, NotFoundError):
            return self.upload.copy(self._store.client, slot, source, offset, length)
        buffers = source.buffers(offset, length)
        return self._put(slot, Body(buffers, lasting=isinstance(buffers, Sequence)))

    def _park(self, place: Location, buffers: Iterable[Buffer]) -> Source:
        parked = self._store.put(place, buffers)
        # The claim is the first thing that a clean-up removes: while it is there, one is to come.
        try:
            self._check_open()
        except StoreError:
            self._store.remove(place)
            raise
        return parked

    def _check_open(self) -> None:
        if self._store.info(self._claim) is None:
            raise self._gone()

    def _waiting(self, index: int, attempt: str, number: int) -> Location:
        return self.scratch / f"{index}-{attempt}-{number}"

    @property
    def _claim(self) -> Location:
        return self.scratch / f"{CLAIM}{self.stamp}"

    @property
    def _store(self) -> S3Store:
        return cast("S3Store", self.location.store)
