"""The store for `sftp://` and `ssh://`."""

import stat
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from shuttle import cancel
from shuttle.errors import StoreError, UsageError
from shuttle.storage.errors import writing
from shuttle.storage.other.plain import PlainStore
from shuttle.storage.store import FileInfo, Location

try:
    import paramiko
    from fsspec.implementations.sftp import SFTPFileSystem
except ImportError:
    raise UsageError("sftp:// needs the package paramiko") from None

_PACKET = 32_768  # the most that every server sends for one request
_PACKETS_AT_ONCE = 256
# What to do with a host that is not known, by fsspec's names.
_POLICIES = {
    "reject": paramiko.RejectPolicy,
    "warning": paramiko.WarningPolicy,
    "auto_add": paramiko.AutoAddPolicy,
}


class _SftpClient(SFTPFileSystem):  # type: ignore[misc]
    """As fsspec's, which by default gives the login and the files to any host that answers."""

    def __init__(self, host: str, host_key_policy: Any = None, **options: Any) -> None:
        self._policy = _POLICIES.get(host_key_policy or "reject", host_key_policy)
        if isinstance(self._policy, str):
            raise ValueError(f"host_key_policy must be one of {', '.join(_POLICIES)}")
        super().__init__(host, **options)

    def _connect(self) -> None:
        self.client = paramiko.SSHClient()
        self.client.load_system_host_keys()
        self.client.set_missing_host_key_policy(self._policy)
        try:
            self.client.connect(self.host, **self.ssh_kwargs)
            self.ftp = self.client.open_sftp()
        except BaseException as error:
            self.client.close()
            if isinstance(error, paramiko.BadHostKeyException):
                raise PermissionError("its key is not the one in ~/.ssh/known_hosts") from None
            if "not found in known_hosts" in str(error):
                raise PermissionError(
                    "its key is not in ~/.ssh/known_hosts; add it by connecting once with ssh, or "
                    "trust any host with the storage option host_key_policy=auto_add"
                ) from None
            if "authentication" in str(error).lower():
                raise PermissionError(str(error)) from None
            raise


class SftpStore(PlainStore):
    preserves = ("times", "mode")
    passing = (
        *PlainStore.passing,
        paramiko.SSHException,
        paramiko.ssh_exception.NoValidConnectionsError,
    )

    def rename(self, old: Location, new: Location) -> None:
        try:
            super().rename(old, new)
        except StoreError:  # only an extension of the protocol renames over a file
            with writing(new):
                if not (self._renamed(old, new) or self._swapped(old, new, self._renamed)):
                    raise

    def copy_permissions(self, old: Location, new: Location, mask: int | None) -> None:
        def copy(files: Any) -> None:
            model = files.ftp.stat(old.path)
            with suppress(OSError):
                files.ftp.chown(new.path, model.st_uid, model.st_gid)
            if mask is not None:
                self._set_mode(files, new, stat.S_IMODE(model.st_mode) & mask)

        with writing(old), suppress(FileNotFoundError):
            self._change(copy)

    def set_time(self, location: Location, mtime_ns: int) -> None:
        with writing(location):
            self._change(lambda files: files.ftp.utime(location.path, (mtime_ns // 10**9,) * 2))

    def set_mode(self, location: Location, mode: int) -> None:
        with writing(location):
            self._change(self._set_mode, location, mode)

    def _renamed(self, old: Location, new: Location) -> bool:
        with suppress(OSError):
            self._change(lambda files: files.ftp.rename(old.path, new.path))
            return True
        return False

    def _connect(self) -> Any:
        given = _SftpClient._get_kwargs_from_urls(f"{self._origin}/") | self._options
        given.setdefault("timeout", self._settings.connect_timeout)
        files = _SftpClient(skip_instance_cache=True, **given)
        files.ftp.get_channel().settimeout(self._settings.timeout)
        return files

    def _close(self, files: Any) -> None:
        if files:
            files.client.close()

    def _translated(self, error: Exception) -> Exception:
        closed = error.args == ("Socket is closed",)  # paramiko gives this no class of its own
        return super()._translated(ConnectionError(*error.args) if closed else error)

    def _path(self, location: Location) -> str:
        return location.path

    def _info(self, files: Any, location: Location) -> FileInfo:
        return _describe(location, files.ftp.stat(location.path))

    def _list(self, files: Any, folder: Location) -> list[FileInfo]:
        """As on disk: links are followed, and broken ones, pipes and devices left out."""
        found = []
        for entry in files.ftp.listdir_attr(folder.path):
            child = folder / entry.filename
            with suppress(FileNotFoundError):
                real = files.ftp.stat(child.path) if stat.S_ISLNK(entry.st_mode) else entry
                if stat.S_ISREG(real.st_mode) or stat.S_ISDIR(real.st_mode):
                    found.append(_describe(child, real))
        return found

    def _links(self, files: Any, folder: Location) -> set[str]:
        return {e.filename for e in files.ftp.listdir_attr(folder.path) if stat.S_ISLNK(e.st_mode)}

    def _delete(self, files: Any, file: Location) -> None:
        files.ftp.remove(file.path)  # fsspec takes a link to a folder for the folder

    def _read(self, files: Any, file: Location, offset: int, view: memoryview) -> int:
        with files.ftp.open(file.path, "rb") as source:
            end, done = min(offset + len(view), source.stat().st_size), 0
            packets = [(at, min(_PACKET, end - at)) for at in range(offset, end, _PACKET)]
            for first in range(0, len(packets), _PACKETS_AT_ONCE):
                cancel.checkpoint()
                for data in source.readv(packets[first : first + _PACKETS_AT_ONCE]):
                    view[done : done + len(data)] = data
                    done += len(data)
            return done

    def _write(
        self, files: Any, file: Location, views: Iterator[memoryview], private: bool
    ) -> None:
        with files.ftp.open(file.path, "wb", bufsize=0) as out:
            if private:
                self._set_mode(files, file, 0o600)
            for view in views:
                for start in range(0, len(view), _PACKET):
                    # Only a write that is not pipelined reads the replies, and so sees a failure.
                    out.set_pipelined(start + _PACKET < len(view))
                    out.write(bytes(view[start : start + _PACKET]))

    def _make_folders(self, files: Any, folder: Location, private: bool) -> None:
        if not files.isdir(folder.path) and folder.path != "/":
            self._make_folders(files, folder.parent, False)
            try:
                files.ftp.mkdir(folder.path, 0o700 if private else 0o777)
            except OSError:
                if not files.isdir(folder.path):  # else another thread was quicker
                    raise
        if private:
            self._set_mode(files, folder, 0o700)

    def _set_mode(self, files: Any, location: Location, mode: int) -> None:
        try:
            files.ftp.chmod(location.path, mode)
        except OSError as error:
            if "unsupported" not in str(error).lower():  # a gateway to a bucket has no modes
                raise


def _describe(location: Location, entry: Any) -> FileInfo:
    size, mtime = entry.st_size or 0, entry.st_mtime or 0
    is_folder, mode = stat.S_ISDIR(entry.st_mode), entry.st_mode & 0o777
    return FileInfo(location, size, mtime, f"{size}-{mtime}", is_folder, mode)
