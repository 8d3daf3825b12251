"""Signed requests to one bucket, and what their refusals mean."""

import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from urllib.parse import quote
from xml.etree import ElementTree

from shuttle.errors import ShuttleError, StoreError, StoreFullError, UsageError
from shuttle.storage.body import Body
from shuttle.storage.errors import AccessError, not_found
from shuttle.storage.http import BUSY, Http, Reply, TransientError, UnansweredError, split_url
from shuttle.storage.location import Location
from shuttle.storage.s3.access import find_access
from shuttle.storage.s3.signing import sign

_TRANSIENT = {
    *("BadDigest", "IncompleteBody", "InternalError", "OperationAborted", "RequestTimeout"),
    *("ServiceUnavailable", "SlowDown"),
}
_FULL = {"InsufficientCapacity", "QuotaExceeded", "XMinioStorageFull"}
_BAD_KEYS = {"ExpiredToken", "InvalidAccessKeyId", "InvalidToken", "SignatureDoesNotMatch"}
_HOST_LABEL = re.compile(r"[a-z0-9][a-z0-9-]+[a-z0-9]")


class RefusedError(StoreError):
    """S3 would not do something, for a reason that the caller may know how to get round."""

    def __init__(self, message: str, status: int = 0, code: str = "") -> None:
        super().__init__(message)
        self.status = status
        self.code = code


def text(element: ElementTree.Element, name: str) -> str:
    """The text of a child, in whatever namespace the store put it."""
    return element.findtext(f"{{*}}{name}", "")


def quoted(name: str, safe: str = "") -> str:
    try:
        return quote(name, safe)
    except UnicodeEncodeError:
        raise UsageError(f"names in S3 are UTF-8, which {name!r} is not") from None


class Client:
    def __init__(self, bucket: Location) -> None:
        if not re.fullmatch(r"[\w.:-]+", bucket.host, re.ASCII):
            raise UsageError("an S3 address is written s3://bucket/key")
        self.bucket = bucket
        self.access = find_access(bucket)
        self._http = Http(self.access.verify)
        self._move_to(self.access.region)

    def request(
        self,
        method: str,
        location: Location,
        query: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
        body: Body | None = None,
        into: memoryview | None = None,
    ) -> Reply:
        """Send a request until it is done or refused. The store checks a `body` by its MD5."""
        path = quoted(location.path, "/")
        if query:
            path += "?" + "&".join(f"{name}={quoted(query[name])}" for name in sorted(query))
        fixed = dict(headers or {})
        if body:
            fixed["content-md5"] = body.content_md5()
        if self.access.requester_pays:
            fixed["x-amz-request-payer"] = "requester"

        unanswered = 0

        def attempt() -> Reply:
            nonlocal unanswered
            region, origin, prefix = self._place
            target, sent = prefix + path, {**fixed, "host": origin.partition("://")[2]}
            if keys := self.access.keys():
                moment = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
                sent = sign(keys, region, moment, method, target, sent)
            try:
                reply = self._http.send(method, origin, target, sent, body, into)
            except UnansweredError:
                unanswered += 1
                raise
            unanswered += reply.unanswered
            # A copy or a join says 200 as it starts, and reports a failure in its body.
            if reply.status >= 300 or (method != "GET" and b"<Error>" in reply.data):
                raise self._error(reply, method, location, region)
            return replace(reply, unanswered=unanswered) if unanswered else reply

        return self._http.retrying(attempt)

    def document(
        self,
        method: str,
        location: Location,
        query: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
        body: Body | None = None,
    ) -> ElementTree.Element:
        """The XML that answers a request."""
        return self.parse(self.request(method, location, query, headers, body), location)

    def parse(self, reply: Reply, location: Location) -> ElementTree.Element:
        with suppress(ElementTree.ParseError):
            document = ElementTree.fromstring(reply.data.lstrip())
            if document.tag.endswith(("Result", "Response")):
                return document
        raise StoreError(f"the reply about {location} is not from S3; is {self._place[1]} right?")

    def pages(
        self, location: Location, query: Mapping[str, str], markers: Mapping[str, str]
    ) -> Iterator[ElementTree.Element]:
        """Each page of a listing. `markers` maps parameters to the elements that continue them."""
        while True:
            page = self.document("GET", location, query)
            yield page
            if text(page, "IsTruncated") != "true":
                return
            following = {name: text(page, element) for name, element in markers.items()}
            if not any(following.values()):
                raise StoreError(f"the listing of {location} stops short")
            query = {**query, **following}

    def _move_to(self, region: str) -> None:
        endpoint, style, name = self.access.endpoint, self.access.addressing, self.bucket.host
        domain = "amazonaws.com.cn" if region.startswith("cn-") else "amazonaws.com"
        origin, prefix = split_url(endpoint or f"https://s3.{region}.{domain}", "the S3 endpoint")
        if _HOST_LABEL.fullmatch(name) and (
            style == "virtual" or not (endpoint or style == "path")
        ):
            self._place = region, origin.replace("://", f"://{name}."), prefix
        else:
            self._place = region, origin, f"{prefix}/{name}"

    def _error(self, reply: Reply, method: str, location: Location, region: str) -> ShuttleError:
        try:
            details = ElementTree.fromstring(reply.data.lstrip())
        except ElementTree.ParseError:
            details = ElementTree.Element("Error")
        code, origin = text(details, "Code"), self._place[1]
        reason = ": ".join(filter(None, (code, text(details, "Message")))) or f"HTTP {reply.status}"
        what = f"cannot {'read' if method in ('GET', 'HEAD') else 'write'} {location}"
        home = reply.headers.get("x-amz-bucket-region") or text(details, "Region")
        if reply.status in (301, 307, 400) and home != region and _HOST_LABEL.fullmatch(home):
            self._move_to(home)
            return TransientError(f"{what}: its bucket is in {home}")
        if code in _FULL or reply.status == 507:
            return StoreFullError(f"{what}: the store is full ({reason})")
        if code in _TRANSIENT or reply.status in BUSY:
            return TransientError(f"{what}: {origin} keeps answering {reason}")
        if code in ("NoSuchBucket", "InvalidBucketName"):
            return AccessError(f"there is no bucket {self.bucket.host} at {origin}")
        if code in _BAD_KEYS:
            return AccessError(f"{what}: access denied, as the credentials are wrong ({code})")
        if reply.status in (401, 403):
            return AccessError(f"{what}: access denied ({reason})")
        if code == "NoSuchKey" or (reply.status == 404 and not code):
            return not_found(location)
        return RefusedError(f"{what}: {reason}", reply.status, code)
