"""HTTP for S3 and WebHDFS: kept-alive connections, and retries with back-off.

It stands on `http.client` because that reads a reply straight into the caller's buffer.
"""

import base64
import http.client
import itertools
import random
import ssl
import time
import urllib.request
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar
from urllib.parse import unquote, urlsplit

from shuttle.errors import StoreError, UsageError
from shuttle.settings.storage import StorageSettings
from shuttle.storage.body import Body
from shuttle.storage.errors import AccessError

T = TypeVar("T")
Idle = defaultdict[str, deque[http.client.HTTPConnection]]

BUSY = {408, 429, 500, 502, 503, 504}
_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 10.0


class TransientError(StoreError):
    """The same request may well succeed in a moment."""


class UnansweredError(TransientError):
    """A request was sent, and may have been carried out."""


@dataclass(frozen=True)
class Reply:
    status: int
    headers: http.client.HTTPMessage
    data: bytes
    filled: bool  # the bytes went into the caller's buffer, and not into `data`
    unanswered: int = 0  # times that the request was sent before, and no reply came


def split_url(url: str, setting: str) -> tuple[str, str]:
    """The origin and the path of a server's address, without any login."""
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}", parts.path.rstrip("/")
    raise UsageError(f"{setting} must be a URL such as https://host:port")


class Http:
    """`verify` is whether to check certificates, or the file of authorities to check them by."""

    def __init__(self, verify: bool | str = True) -> None:
        self._verify = verify
        self._settings = StorageSettings.load()
        self._idle: Idle = defaultdict(deque)
        self._reached: set[str] = set()
        weakref.finalize(self, _close_all, self._idle)

    def retrying(self, request: Callable[[], T]) -> T:
        for retry in range(self._settings.retries):
            with suppress(TransientError):
                return request()
            time.sleep(min(_FIRST_PAUSE * 2**retry, _LONGEST_PAUSE) * random.uniform(0.5, 1))
        return request()

    def send(
        self,
        method: str,
        origin: str,
        target: str,
        headers: Mapping[str, str],
        body: Body | Iterator[memoryview] | None = None,
        into: memoryview | None = None,
    ) -> Reply:
        """One request. A good reply of just the length of `into` is read into it."""
        if isinstance(body, Body):
            headers = {**headers, "Content-Length": str(body.size)}
        # An iterator can be sent only once, so not on a connection that may have gone stale.
        idle = deque() if isinstance(body, Iterator) else self._idle[origin]
        unanswered = 0
        while True:
            try:
                connection, reused = idle.pop(), True
            except IndexError:
                connection, reused = self._connect(origin), False
            try:
                # A server that refuses may hang up early, and its reply then says why.
                with suppress(BrokenPipeError, ConnectionResetError):
                    connection.request(method, target, body, headers)
                reply = _receive(connection.getresponse(), into)
            except BaseException as error:
                connection.close()
                if not isinstance(error, OSError | http.client.HTTPException):
                    raise
                if reused and isinstance(error, ConnectionError | ssl.SSLEOFError):
                    unanswered += 1
                    continue  # servers close connections that lie idle
                raise UnansweredError(f"lost the connection to {origin}: {_why(error)}") from None
            if connection.sock and reply.status < 400 and idle is self._idle[origin]:
                idle.append(connection)
            else:
                connection.close()
            return replace(reply, unanswered=unanswered) if unanswered else reply

    def _connect(self, origin: str) -> http.client.HTTPConnection:
        for tries in itertools.count(1):
            connection = self._new_connection(origin)
            try:
                connection.connect()
                break
            except ssl.SSLCertVerificationError as error:
                raise AccessError(f"cannot trust {origin}: {error.verify_message}") from None
            except (OSError, UnicodeError) as error:
                message = f"cannot reach {origin}: {_why(error)}"
                if origin in self._reached:
                    raise TransientError(message) from None
                if tries == 2:  # it never answered, so it is more likely wrong than busy
                    raise StoreError(f"{message}; check the address, and that it is up") from None
        connection.sock.settimeout(self._settings.timeout)
        self._reached.add(origin)
        return connection

    def _new_connection(self, origin: str) -> http.client.HTTPConnection:
        scheme, _, host = origin.partition("://")
        timeout = self._settings.connect_timeout
        if scheme == "http":
            return http.client.HTTPConnection(host, timeout=timeout)
        named = urllib.request.getproxies().get("https")
        if not named or urllib.request.proxy_bypass(host):
            return http.client.HTTPSConnection(host, timeout=timeout, context=self._tls)
        proxy, headers = urlsplit(named if "://" in named else f"http://{named}"), {}
        if proxy.username:
            login = unquote(f"{proxy.username}:{proxy.password or ''}").encode()
            headers["Proxy-Authorization"] = f"Basic {base64.b64encode(login).decode()}"
        tunnel = http.client.HTTPSConnection(
            proxy.hostname or "", proxy.port or 80, timeout=timeout, context=self._tls
        )
        tunnel.set_tunnel(host, headers=headers)
        return tunnel

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        authorities = self._verify if isinstance(self._verify, str) else None
        try:
            context = ssl.create_default_context(cafile=authorities)
        except OSError as error:
            raise UsageError(f"cannot use the certificates in {authorities}: {error}") from None
        if not self._verify:
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
        return context


def _receive(response: http.client.HTTPResponse, into: memoryview | None) -> Reply:
    if (
        into is None
        or response.status not in (200, 206)
        or response.length not in (None, len(into))
    ):
        return Reply(response.status, response.headers, response.read(), False)
    count = response.readinto(into)
    if count < len(into) and response.length:
        raise http.client.IncompleteRead(b"")
    filled = count == len(into) and not response.read()
    return Reply(response.status, response.headers, b"", filled)


def _why(error: Exception) -> str:
    if isinstance(error, http.client.HTTPException):
        return "its reply was cut short, or is not HTTP"
    return getattr(error, "strerror", None) or str(error)


def _close_all(idle: Idle) -> None:
    for connection in itertools.chain.from_iterable(idle.values()):
        connection.close()
