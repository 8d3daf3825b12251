"""Multipart uploads, and how parts of any size are fitted to their limits."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple, Self
from xml.etree import ElementTree

from shuttle.errors import StoreError
from shuttle.storage.body import Body
from shuttle.storage.errors import NotFoundError
from shuttle.storage.location import Location
from shuttle.storage.s3.client import Client, RefusedError, quoted, text
from shuttle.storage.source import Source
from shuttle.storage.store import Limits


class Span(NamedTuple):
    part: int
    offset: int
    length: int


def fit(sizes: Sequence[int], limits: Limits) -> list[list[Span]]:
    """Regroup parts of `sizes` into slots, the parts of an upload, each a list of spans.

    A part within the limits is one slot. A huge one is split, and small ones share a slot.
    """
    slots = _fit(sizes, limits.min_part, limits.max_part)
    if len(slots) > limits.max_parts:
        least = limits.part_size(sum(sizes), preferred=limits.min_part)
        slots = _fit(sizes, least, limits.max_part)
    return slots


def _fit(sizes: Sequence[int], least: int, most: int) -> list[list[Span]]:
    slots: list[list[Span]] = []
    filled = least  # of the last slot
    for part, size in enumerate(sizes):
        offset = 0
        while left := size - offset:
            if filled >= least:
                slots.append([])
                filled = 0
            # A slot that others began takes only what it lacks, unless a crumb would be left.
            length = min(left, least - filled if filled else most)
            if left - length < least and filled + left <= most:
                length = left
            slots[-1].append(Span(part, offset, length))
            offset, filled = offset + length, filled + length
    return slots


def open_uploads(client: Client, prefix: str) -> Iterator[ElementTree.Element]:
    markers = {"key-marker": "NextKeyMarker", "upload-id-marker": "NextUploadIdMarker"}
    for page in client.pages(client.bucket, {"uploads": "", "prefix": prefix}, markers):
        yield from page.iterfind("{*}Upload")


def copy_headers(source: Source) -> dict[str, str]:
    return {
        "x-amz-copy-source": quoted(f"/{source.location.host}{source.location.path}", "/"),
        "x-amz-copy-source-if-match": f'"{source.version}"',
    }


@dataclass(frozen=True)
class Upload:
    """An open multipart upload. Its slots count from 0, and each is known by its ETag."""

    location: Location
    id: str

    @classmethod
    def open(cls, client: Client, location: Location, headers: Mapping[str, str]) -> Self:
        headers = {**client.access.object_headers, **headers}
        started = time.monotonic()
        reply = client.request("POST", location, {"uploads": ""}, headers)
        upload = cls(location, text(client.parse(reply, location), "UploadId"))
        if reply.unanswered:
            with suppress(StoreError, NotFoundError):
                upload._abort_twins(client, reply.unanswered, time.monotonic() - started)
        return upload

    def put(self, client: Client, slot: int, body: Body) -> str:
        return client.request("PUT", self.location, self._query(slot), body=body).headers["etag"]

    def copy(self, client: Client, slot: int, source: Source, offset: int, length: int) -> str:
        headers = copy_headers(source)
        if length < source.size:
            headers["x-amz-copy-source-range"] = f"bytes={offset}-{offset + length - 1}"
        return text(client.document("PUT", self.location, self._query(slot), headers), "ETag")

    def listed(self, client: Client, field: str) -> Iterator[str]:
        """One field of each slot that is filled now."""
        markers = {"part-number-marker": "NextPartNumberMarker"}
        for page in client.pages(self.location, {"uploadId": self.id}, markers):
            yield from (text(part, field) for part in page.iterfind("{*}Part"))

    def complete(self, client: Client, etags: Sequence[str]) -> str:
        """Make the object appear, and return its ETag."""
        manifest = ElementTree.Element("CompleteMultipartUpload")
        for number, etag in enumerate(etags, 1):
            part = ElementTree.SubElement(manifest, "Part")
            ElementTree.SubElement(part, "PartNumber").text = str(number)
            ElementTree.SubElement(part, "ETag").text = etag
        body = Body([ElementTree.tostring(manifest)])
        return text(
            client.document("POST", self.location, {"uploadId": self.id}, body=body), "ETag"
        )

    def abort(self, client: Client) -> None:
        try:
            with suppress(NotFoundError):
                client.request("DELETE", self.location, {"uploadId": self.id})
        except RefusedError as error:
            if error.status != 404:
                raise

    def _abort_twins(self, client: Client, most: int, seconds: float) -> None:
        """Abort what up to `most` requests opened in the `seconds` before this, whose replies were
        lost. Only if nothing else fits: the same key, the same user, and still empty."""
        opened = {
            text(entry, "UploadId"): (
                entry.findtext("{*}Initiator/{*}ID"),
                datetime.fromisoformat(text(entry, "Initiated")).timestamp(),
            )
            for entry in open_uploads(client, self.location.path[1:])
            if text(entry, "Key") == self.location.path[1:]
        }
        user, moment = opened.pop(self.id, (None, 0.0))
        twins = [
            Upload(self.location, id)
            for id, (by, at) in opened.items()
            if by == user and 0 <= moment - at <= seconds
        ]
        for twin in twins if len(twins) <= most else ():
            if not any(twin.listed(client, "ETag")):
                twin.abort(client)

    def _query(self, slot: int) -> dict[str, str]:
        return {"uploadId": self.id, "partNumber": str(slot + 1)}
