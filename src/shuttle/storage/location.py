"""The name of a file or a folder in any store."""

from __future__ import annotations

import functools
import importlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from shuttle.errors import InputError, UsageError

if TYPE_CHECKING:
    from shuttle.storage.store import Store

# Scheme: (module, class). A module is imported when its store is first used.
_STORES = {
    "file": ("local.store", "LocalStore"),
    "s3": ("s3.store", "S3Store"),
    "hdfs": ("hdfs.native", "NativeStore"),
    "webhdfs": ("hdfs.web", "WebStore"),
    "swebhdfs": ("hdfs.web", "WebStore"),
}
_OTHER_STORES = ("plain", "PlainStore")
_ALIASES = {"s3a": "s3"}

# `?`, `#` and `%` are letters like any other in a file's name, so this is not `urlsplit`.
_URL = re.compile(r"([a-z][a-z0-9+.-]*)://(?:([^/]*)@)?([^/]*)(.*)", re.IGNORECASE | re.DOTALL)


@dataclass(frozen=True, repr=False)
class Location:
    """An absolute path in a store, with what it takes to reach that store."""

    scheme: str
    host: str  # a bucket, a name node, or "" on disk
    path: str  # starts with a slash, and only the root ends with one
    login: str = field(default="", compare=False)  # "user:password" in a URL
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)

    @classmethod
    def parse(
        cls, name: str | os.PathLike[str] | Location, options: Mapping[str, Any] | None = None
    ) -> Location:
        """The location of a path or a URL. `options` are the store's `storage_options`."""
        if isinstance(name, Location):
            return name
        text = os.fsdecode(name)
        if not text or "\0" in text:
            raise UsageError(f"{text!r} is not a file name")
        url = _URL.fullmatch(text)
        if not url:
            return cls("file", "", _absolute(text))
        scheme, login, host, path = url.groups("")
        scheme = _ALIASES.get(scheme.lower(), scheme.lower())
        if scheme == "file":
            return cls("file", "", _absolute(text.partition("://")[2].removeprefix("localhost")))
        return cls(scheme, host, path.rstrip("/") or "/", login, dict(options or {}))

    @property
    def is_local(self) -> bool:
        return self.scheme == "file"

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> Location:
        return self.with_path(self.path.rpartition("/")[0] or "/")

    @property
    def store(self) -> Store:
        """This process's connection to the store."""
        return _connect(self.with_path("/"))

    def with_path(self, path: str) -> Location:
        """Another absolute path in the same store."""
        return Location(self.scheme, self.host, path, self.login, self.options)

    def __truediv__(self, name: str) -> Location:
        """A location inside this folder. A name that would lead out of it is an error."""
        if ".." in name.split("/") or "\0" in name:
            raise InputError(f"the name {name!r} would not stay inside {self}")
        return self.with_path(f"{self.path.rstrip('/')}/{name}")

    def __str__(self) -> str:
        if self.is_local:
            return self.path
        # The query of a web address is often a signature.
        path = self.path.partition("?")[0] if self.scheme in ("http", "https") else self.path
        return f"{self.scheme}://{self.host}{path}"

    def __repr__(self) -> str:
        return f"Location({str(self)!r})"


def _absolute(path: str) -> str:
    # Not `abspath`: it drops `link/..`, which need not be the current folder.
    whole = path if path.startswith("/") else f"{os.getcwd()}/{path}"
    return "/" + "/".join(name for name in whole.split("/") if name not in ("", "."))


def _connect(root: Location) -> Store:
    return _store(root, root.login, os.getpid())


@functools.lru_cache(maxsize=64)
def _store(root: Location, login: str, process: int) -> Store:
    """One store for each login, and a forked process shares no sockets with its parent."""
    module, name = _STORES.get(root.scheme, _OTHER_STORES)
    store: Store = getattr(importlib.import_module(f"shuttle.storage.{module}"), name)(root)
    return store
