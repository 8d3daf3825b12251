"""The store for `webhdfs://` and `swebhdfs://`: a name node's REST interface, or HttpFS."""

import getpass
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from shuttle.errors import StoreError
from shuttle.storage.body import Body
from shuttle.storage.errors import reading, too_short, writing
from shuttle.storage.hdfs import common
from shuttle.storage.http import BUSY, Http, Reply, TransientError, split_url
from shuttle.storage.location import Location
from shuttle.storage.renaming import RenamingStore
from shuttle.storage.store import Buffer, FileInfo, as_bytes

_CONCAT_QUERY = 4000  # bytes of paths in one request, well within a server's limit on headers
_BYTES = {"Content-Type": "application/octet-stream"}


class WebStore(RenamingStore):
    limits = common.LIMITS
    renames_folders = True

    def __init__(self, root: Location) -> None:
        super().__init__(root)
        common.check_options(root, ("user", "token", "use_https", "session_verify"))
        options = root.options
        secure = root.scheme == "swebhdfs" or options.get("use_https")
        port = "" if ":" in root.host.rpartition("]")[2] else ":9871" if secure else ":9870"
        url = f"{'https' if secure else 'http'}://{root.host}{port}"
        self._origin = split_url(url, "the address of WebHDFS")[0]
        self._http = Http(options.get("session_verify", True))
        user = options.get("user") or options.get("login", "").partition(":")[0]
        self._identity = (
            {"delegation": options["token"]}
            if options.get("token")
            else {"user.name": user or os.environ.get("HADOOP_USER_NAME") or getpass.getuser()}
        )

    def info(self, location: Location) -> FileInfo | None:
        with reading(location), suppress(FileNotFoundError):
            return _describe(location, self._ask("GET", location, "GETFILESTATUS")["FileStatus"])
        return None

    def children(self, folder: Location) -> Iterator[FileInfo]:
        entries = []
        with reading(folder), suppress(FileNotFoundError):
            entries = self._ask("GET", folder, "LISTSTATUS")["FileStatuses"]["FileStatus"]
        return (_describe(folder / e["pathSuffix"], e) for e in entries if e["pathSuffix"])

    def read_into(self, file: Location, offset: int, view: memoryview, version: str | None) -> None:
        target = self._target(file, "OPEN", {"offset": offset, "length": len(view)})

        def attempt() -> Reply:
            reply = self._send("GET", self._origin, target, into=view)
            return self._send("GET", *_redirect(reply), into=view) if reply.status >= 300 else reply

        try:
            with reading(file):
                filled = self._http.retrying(attempt).filled
        except StoreError:
            found = self.info(file)
            if not found or found.size >= offset + len(view):
                raise
            filled = False
        if version is not None:
            self.check_version(file, version)
        if not filled:
            raise too_short(file, offset + len(view))

    def create(
        self, file: Location, buffers: Iterable[Buffer], private: bool, block_size: int | None
    ) -> None:
        common.check_block_size(block_size)
        query: dict[str, object] = {"overwrite": "true", "createparent": "false"}
        query |= {"permission": "600"} if private else {}
        query |= {"blocksize": block_size} if block_size else {}
        target = self._target(file, "CREATE", query)
        with writing(file):
            reply = self._http.retrying(lambda: self._send("PUT", self._origin, target))
            # A name node points to a data node. A gateway may take the bytes itself.
            place = (
                _redirect(reply) if reply.status >= 300 else (self._origin, f"{target}&data=true")
            )
            if isinstance(buffers, Sequence):
                self._http.retrying(lambda: self._send("PUT", *place, Body(buffers)))
            else:
                self._stream(*place, buffers)

    def rename(self, old: Location, new: Location) -> None:
        query = {"destination": common.checked_path(new), "renameoptions": "OVERWRITE"}
        with writing(new):
            if self._ask("PUT", old, "RENAME", query).get("boolean") is False:
                raise StoreError(f"cannot write {new}: the server would not rename {old} to it")

    def concat(self, first: Location, others: Sequence[Location]) -> None:
        if "," in first.path:  # it separates the sources, and has no escape
            return
        count = max(_CONCAT_QUERY // len(quote(others[-1].path, "")), 1)
        with suppress(OSError, StoreError):  # refused in encryption zones, for one
            paths = ",".join(other.path for other in others[:count])
            self._ask("POST", first, "CONCAT", {"sources": paths})

    def remove(self, file: Location) -> None:
        with writing(file):
            self._ask("DELETE", file, "DELETE")

    def remove_tree(self, folder: Location) -> None:
        with writing(folder):
            self._ask("DELETE", folder, "DELETE", {"recursive": "true"})

    def make_folder(self, folder: Location, private: bool) -> None:
        with writing(folder):
            self._ask("PUT", folder.parent if private else folder, "MKDIRS")
            if private:
                self._ask("PUT", folder, "MKDIRS", {"permission": "700"})
                # Only its owner may do this, so another user's folder is refused.
                self._ask("PUT", folder, "SETPERMISSION", {"permission": "700"})

    def _stream(self, origin: str, target: str, buffers: Iterable[Buffer]) -> None:
        """Send bytes as they come. The request is ended properly even if they stop coming.

        A data node that is hung up on may make the file later, after it has been cleaned up.
        """
        failures = []

        def until_failure() -> Iterator[memoryview]:
            try:
                yield from filter(None, map(as_bytes, buffers))
            except Exception as error:
                failures.append(error)

        try:
            self._send("PUT", origin, target, until_failure())
        finally:
            if failures:
                raise failures.pop()

    def _target(self, location: Location, operation: str, query: Mapping[str, object]) -> str:
        parameters = urlencode({"op": operation, **self._identity, **query}, quote_via=quote)
        return f"/webhdfs/v1{quote(common.checked_path(location))}?{parameters}"

    def _ask(
        self, method: str, place: Location, operation: str, query: Mapping[str, str] | None = None
    ) -> Any:
        target = self._target(place, operation, query or {})
        reply = self._http.retrying(lambda: self._send(method, self._origin, target))
        with suppress(ValueError):
            if reply.status < 300 and (reply.data or method != "GET"):
                return json.loads(reply.data or "{}")
        raise StoreError(f"the reply about {place} is not from WebHDFS; is the port right?")

    def _send(
        self,
        method: str,
        origin: str,
        target: str,
        body: Body | Iterator[memoryview] | None = None,
        into: memoryview | None = None,
    ) -> Reply:
        reply = self._http.send(method, origin, target, _BYTES if body else {}, body, into)
        if reply.status < 400:
            return reply
        try:
            remote = json.loads(reply.data)["RemoteException"]
        except (ValueError, KeyError, TypeError):
            if reply.status in BUSY:
                raise TransientError(f"{origin} keeps answering HTTP {reply.status}") from None
            kind = PermissionError if reply.status in (401, 403) else OSError
            raise kind(f"{origin} answers HTTP {reply.status}") from None
        if remote["exception"] == "RetriableException":
            raise TransientError(f"{origin} is not ready: {remote['message']}")
        raise common.java_error(remote["exception"], remote.get("message") or "")


def _redirect(reply: Reply) -> tuple[str, str]:
    url = urlsplit(reply.headers.get("location", ""))
    return split_url(url.geturl(), "a WebHDFS redirect")[0], f"{url.path}?{url.query}"


def _describe(location: Location, status: Mapping[str, Any]) -> FileInfo:
    is_folder = status["type"] == "DIRECTORY"
    return common.describe(location, status["length"], status["modificationTime"], is_folder)
