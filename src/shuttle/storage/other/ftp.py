"""The store for `ftp://`.

fsspec connects and logs in. Its file methods are not used: they list a whole folder to find one
file, and take a folder that may not be read for an empty one.
"""

import errno
import re
import socket
import ssl
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from ftplib import FTP_TLS, error_perm, error_temp
from types import SimpleNamespace
from typing import Any

from fsspec.implementations.ftp import FTPFileSystem

from shuttle.errors import StoreError
from shuttle.storage.errors import writing
from shuttle.storage.other.plain import PlainStore
from shuttle.storage.store import FileInfo, Location

# One code, 550, stands for both a missing file and a refusal.
_DENIED = re.compile("denied|privilege|not permitted", re.IGNORECASE)
# A line of `ls -l`, where the name follows the date.
_LINK = re.compile(r"l.*? [^\W\d]{3} +\d\d? +(?:\d\d?:\d\d|\d{4}) (.+?)(?: -> |$)")
_NO_FILES = re.compile("no files", re.IGNORECASE)


class _ImplicitTls(FTP_TLS):
    """Speaks TLS from its first byte, as servers on port 990 expect."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "sock" and type(value) is socket.socket:
            value = self.context.wrap_socket(value, server_hostname=self.host)
        super().__setattr__(name, value)


class _FtpClient(FTPFileSystem):  # type: ignore[misc]
    """As fsspec's, which checks no certificate, and under implicit TLS sends files in the clear."""

    def _connect(self) -> None:
        if not self.tls:
            super()._connect()
            return
        kind = _ImplicitTls if isinstance(self.tls, str) else FTP_TLS
        context = ssl.create_default_context()
        self.ftp = kind(context=context, timeout=self.timeout, encoding=self.encoding)
        self.ftp.connect(self.host, self.port)
        self.ftp.login(*self.cred)
        self.ftp.prot_p()


class FtpStore(PlainStore):
    passing = (*PlainStore.passing, error_temp)

    def rename(self, old: Location, new: Location) -> None:
        try:
            super().rename(old, new)
        except StoreError:  # servers on Windows do not rename over a file
            with writing(new):
                if not self._swapped(old, new, self._renamed):
                    raise

    def _renamed(self, old: Location, new: Location) -> bool:
        with suppress(OSError):
            self._change(self._move, old, new)
            return True
        return False

    def _connect(self) -> Any:
        given = _FtpClient._get_kwargs_from_urls(f"{self._origin}/") | self._options
        return _FtpClient(skip_instance_cache=True, **given)

    def _close(self, files: Any) -> None:
        if files:
            files.ftp.close()

    def _translated(self, error: Exception) -> Exception:
        if isinstance(error, error_perm | error_temp) and str(error).startswith(("452", "552")):
            return OSError(errno.ENOSPC, str(error))
        refused = isinstance(error, error_perm) and not str(error).startswith("550")
        refused |= isinstance(error, error_perm) and bool(_DENIED.search(str(error)))
        return super()._translated(PermissionError(str(error)) if refused else error)

    def _path(self, location: Location) -> str:
        return location.path

    def _info(self, files: Any, location: Location) -> FileInfo:
        ftp = files.ftp
        ftp.voidcmd("TYPE I")
        try:
            size = ftp.size(location.path)
        except error_perm as error:
            if self._is_folder(files, location):
                return FileInfo(location, 0, 0, "", True)
            raise _missing_or(error) from None
        mark, mtime = "", 0.0
        with suppress(error_perm, ValueError):
            mark = ftp.voidcmd(f"MDTM {location.path}")[4:]
            mtime = datetime.strptime(mark[:14], "%Y%m%d%H%M%S").replace(tzinfo=UTC).timestamp()
        return FileInfo(location, size, mtime, f"{size}-{mark}")

    def _is_folder(self, files: Any, location: Location) -> bool:
        try:
            files.ftp.cwd(location.path)
        except error_perm as error:
            if _DENIED.search(str(error)):
                raise
            return False
        return True

    def _list(self, files: Any, folder: Location) -> list[FileInfo]:
        if not self._is_folder(files, folder):
            raise FileNotFoundError(folder.path)
        found = []
        # Each is asked for by name, as servers list links, sizes and times in many ways.
        for name in _names(files.ftp) - {".", ".."}:
            with suppress(FileNotFoundError):
                found.append(self._info(files, folder / name))
        return found

    def _links(self, files: Any, folder: Location) -> set[str]:
        """Only `LIST` shows links, in the form of `ls -l`."""
        if not self._is_folder(files, folder):
            raise FileNotFoundError(folder.path)
        lines: list[str] = []
        for command in ("LIST -a", "LIST"):
            with suppress(error_perm):
                files.ftp.retrlines(command, lines.append)
        return {link[1] for link in map(_LINK.match, lines) if link}

    def _read(self, files: Any, file: Location, offset: int, view: memoryview) -> int:
        ftp, done = files.ftp, 0
        size = self._info(files, file).size
        if offset + len(view) > size:
            return 0
        with ftp.transfercmd(f"RETR {file.path}", offset or None) as data:
            while done < len(view) and (count := data.recv_into(view[done:])):
                done += count
        with suppress(error_temp, error_perm):  # it complains of a hang-up before the file's end
            ftp.voidresp()
        if done < len(view):
            raise ConnectionError("the transfer was cut short")
        return done

    def _write(
        self, files: Any, file: Location, views: Iterator[memoryview], private: bool
    ) -> None:
        files.ftp.storbinary(f"STOR {file.path}", SimpleNamespace(read=lambda _: next(views, b"")))

    def _move(self, files: Any, old: Location, new: Location) -> None:
        files.ftp.rename(old.path, new.path)

    def _delete(self, files: Any, file: Location) -> None:
        try:
            files.ftp.delete(file.path)
        except error_perm:
            self._info(files, file)  # raises if it is just missing
            raise

    def _make_folders(self, files: Any, folder: Location, private: bool) -> None:
        if not self._is_folder(files, folder) and folder.path != "/":
            self._make_folders(files, folder.parent, False)
            try:
                files.ftp.mkd(folder.path)
            except error_perm:
                if not self._is_folder(files, folder):  # else another thread was quicker
                    raise


def _names(ftp: Any) -> set[str]:
    """What is in the current folder, hidden or not."""
    try:
        entries = list(ftp.mlsd())
        return {name for name, facts in entries if facts.get("type") not in ("cdir", "pdir")}
    except error_perm as error:
        if not str(error).startswith(("500", "502")):
            raise
    names = set()
    with suppress(error_perm, error_temp):
        names.update(ftp.nlst("-a"))
    try:
        names.update(ftp.nlst())
    except (error_perm, error_temp) as error:
        if not _NO_FILES.search(str(error)):
            raise
    return names


def _missing_or(error: error_perm) -> Exception:
    is_missing = str(error).startswith("550") and not _DENIED.search(str(error))
    return FileNotFoundError(str(error)) if is_missing else error
